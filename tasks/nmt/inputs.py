"""What the data and vocabulary flags name, and whether they agree with each other."""

import itertools
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from common.errors import InputError
from common.flags import warn_of_idle
from common.logs import log
from tasks.nmt import demo, neutron, text, vocabulary
from tasks.nmt.vocabulary import Vocabulary

DATA_FILES = "train_src", "train_tgt", "train_data", "dev_src", "dev_tgt", "dev_data"
VOCABULARY_FILES = "src_vocab", "tgt_vocab", "spm_model"
STARTING_FILES = *VOCABULARY_FILES, "src_emb", "tgt_emb"  # a checkpoint holds what they gave
FINDING = "data_dir", "train_set", "dev_set", "src_lang", "tgt_lang"
LEARNING = "vocab_size", "spm_type", "character_coverage"
BATCHING = "max_tokens_gpu", "max_sentences_gpu", "max_pad_tokens_sentence", "normal_tokens_vs_pad_tokens"
CLEANING = "max_len", "max_ratio", "max_unk_share"


def locate(args: Namespace) -> dict[str, str]:
    """The files for those of DATA_FILES that are in use. Paths in `args` become absolute, for `eval` to find later."""
    for name in ("data_dir", "cache_dir", *DATA_FILES):
        if getattr(args, name):
            setattr(args, name, str(Path(getattr(args, name)).absolute()))
    found = {name: getattr(args, name) for name in DATA_FILES if getattr(args, name)}
    if args.data_dir:
        found = _find_in_folder(args, found) | found
    elif args.data_id and not (args.train_src or args.demo_pairs):
        sets = ("train",) if args.dev_src else ("train", "dev")
        found = {f"{name}_data": str(Path(args.cache_dir, args.data_id, f"{name}.h5")) for name in sets} | found
    elif args.demo_pairs and not any(name.startswith("train") for name in found):
        log.info("the training data is synthetic: simple English into a made-up language")
        found["train_src"], found["train_tgt"] = demo.write(Path(args.cache_dir), args.demo_pairs)

    for name in ("train", "dev"):
        source, target, h5 = (f"{name}_{kind}" in found for kind in ("src", "tgt", "data"))
        if source != target or (source and h5):
            raise InputError(f"give both --{name}_src and --{name}_tgt, or --{name}_data alone")
    if not found.keys() & {"train_src", "train_data"}:
        raise InputError("no training data: give --data_dir, or --train_src and --train_tgt, or Neutron's --train_data")
    if "train_data" in found and not found.keys() & {"dev_src", "dev_data"}:
        raise InputError("--train_data needs --dev_data, or --dev_src and --dev_tgt")
    if "dev_data" in found and not ("train_data" in found or args.src_vocab or args.init_from):
        raise InputError("--dev_data holds ids, so it needs the --src_vocab and --tgt_vocab that it was made with")
    return {name: found[name] for name in DATA_FILES if name in found}


def _find_in_folder(args: Namespace, named: dict[str, str]) -> dict[str, str]:
    if not Path(args.data_dir).is_dir():
        raise InputError(f"--data_dir {args.data_dir}: no such folder")
    found = {}
    for name, side in itertools.product(("train", "dev"), ("src", "tgt")):
        if not named.keys() & {f"{name}_{side}", f"{name}_data"}:
            stems, language = getattr(args, f"{name}_set"), getattr(args, f"{side}_lang")
            if path := text.find_file(args.data_dir, stems, language):
                found[f"{name}_{side}"] = path
            elif name == "train" or "dev_set" in args.typed:
                raise InputError(f"{args.data_dir}: holds no {stems[0]}.{language} (--{name}_set, --{side}_lang)")
    return found


def warn_of_unused(args: Namespace, files: dict[str, str]) -> None:
    """Typed flags that these inputs leave without effect. A config may hold them for other inputs."""
    supplied = args.init_from or args.src_vocab or args.tgt_vocab or args.spm_model or "train_data" in files
    warn_of_idle(args, [
        (supplied, LEARNING, "no vocabulary is learned"),
        (args.tokenizer in ("bpe", "pieces", "words"), LEARNING[1:], "no SentencePiece model is learned"),
        ("train_data" in files, (*BATCHING, *CLEANING), "Neutron data keeps its batches"),
        (files.keys() & {"dev_src", "dev_data"}, ["dev_size"], "there is a dev set"),
        (not args.data_dir, FINDING, "there is no --data_dir"),
        (args.data_dir or args.train_src or args.train_data, ["demo_pairs"], "real data is named"),
        (not args.lipschitz_initialization, ["lipschitz_scale"], "the initialisation is Glorot's"),
        (not (args.src_emb or args.tgt_emb), ["scale_down_emb"], "there are no pretrained embeddings"),
    ])  # fmt: skip


def given_vocabularies(args: Namespace) -> list[Vocabulary | None]:
    """The source's and the target's, as far as `src_vocab`, `tgt_vocab` and `spm_model` give them."""
    models = args.spm_model or [None]
    if len(models) > 2:
        raise InputError("--spm_model takes one joint model, or a source and a target model")
    if args.spm_model and args.tokenizer not in ("auto", "sentencepiece"):
        raise InputError(f"--spm_model segments raw text, which --tokenizer {args.tokenizer} rules out")
    lists = [args.src_vocab, args.tgt_vocab]
    if any(lists) and args.tokenizer == "sentencepiece" and not args.spm_model:
        raise InputError("--tokenizer sentencepiece with a .vcb file needs the --spm_model that it was made with")
    if args.share_emb:
        lists = [args.src_vocab or args.tgt_vocab, args.tgt_vocab or args.src_vocab]
    return [_read_side(*side, args) for side in zip(lists, (models[0], models[-1]), strict=True)]


def _read_side(listed: str | None, model: str | None, args: Namespace) -> Vocabulary | None:
    pieces = vocabulary.read_sentencepiece(model, args.use_unk) if model else None
    words = neutron.read_vocabulary(listed, args.tokenizer, args.use_unk) if listed else None
    return replace(pieces, tokens=words.tokens) if pieces and words else pieces or words
