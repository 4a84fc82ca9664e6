"""The vocabularies that `--src_vocab`, `--tgt_vocab` and `--spm_model` name."""

from argparse import Namespace
from dataclasses import replace

from common.cli.errors import InputError
from tasks.nmt import subwords
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.vocabulary import Vocabulary


def read_given(args: Namespace) -> list[Vocabulary | None]:
    """The source's and the target's. None for a side that no flag names."""
    spm_models = args.spm_model or [None]
    if len(spm_models) > 2:
        raise InputError("--spm_model takes one joint model, or a source and a target model")
    if args.spm_model and args.tokenizer not in ("auto", "sentencepiece"):
        raise InputError(f"--spm_model segments raw text, which --tokenizer {args.tokenizer} rules out")
    if (args.src_vocab or args.tgt_vocab) and args.tokenizer == "sentencepiece" and not args.spm_model:
        raise InputError("--tokenizer sentencepiece with a .vcb file needs the --spm_model that it was made with")

    source_vcb = args.src_vocab
    target_vcb = args.tgt_vocab
    if args.share_emb:  # one file serves both sides
        source_vcb = source_vcb or target_vcb
        target_vcb = target_vcb or source_vcb
    return [_read_side(source_vcb, spm_models[0], args), _read_side(target_vcb, spm_models[-1], args)]


def _read_side(vcb: str | None, spm_model: str | None, args: Namespace) -> Vocabulary | None:
    pieces = subwords.read_sentencepiece(spm_model, args.use_unk) if spm_model else None
    words = neutron_files.read_vocabulary(vcb, args.tokenizer, args.use_unk, args.encoding) if vcb else None
    if pieces and words:  # the model segments, and the .vcb file numbers its pieces
        return replace(pieces, tokens=words.tokens)
    return pieces or words
