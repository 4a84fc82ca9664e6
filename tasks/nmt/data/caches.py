"""The three cached stages of preparation: the held-out lines, the vocabularies, and the corpus.

A cache's key covers this file and all that it imports, so it imports only what prepares data.
"""

import itertools
import json
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import InputError
from common.data import cache
from common.data.skipped import Skipped
from common.logs import log, progress
from tasks.nmt import subwords, text, vocabulary
from tasks.nmt.data import batching, corpus, splits
from tasks.nmt.data.cleaning import Cleaner
from tasks.nmt.text import Line
from tasks.nmt.vocabulary import Vocabulary

DEFAULT_WORDS = 65536
# The flags that a stage reads and the earlier ones do not. One that is missing here only costs a needless rebuild.
LEARNING_FLAGS = "vocab_size", "spm_type", "character_coverage"
BATCHING_FLAGS = "max_tokens_gpu", "max_sentences_gpu", "max_pad_tokens_sentence", "normal_tokens_vs_pad_tokens"
CORPUS_FLAGS = *BATCHING_FLAGS, "max_len", "max_ratio", "max_unk_share", "src_lang"
VOCABULARY_FLAGS = *LEARNING_FLAGS, "tokenizer", "use_unk", "share_emb"


class TrainingData(NamedTuple):
    """The training files, and what is to be kept out of them."""

    paths: list[str]  # the source and target text, or one file of Neutron's
    dev_lines: list[Line]  # those of the text that are the dev set
    held_out_files: dict[str, str]  # the source file of each other dev or test set -> its name in messages
    enforced: bool  # false for a run that began in format 1, which only counted the overlap

    @property
    def is_neutron(self) -> bool:
        return len(self.paths) == 1


def dev_lines(args: Namespace, paths: Sequence[str]) -> list[Line]:
    """The lines of the training text that are held out as the dev set."""

    def build(file: cache.Draft) -> None:
        lines = text.read_filled(paths, args.encoding, Skipped())
        file["lines"] = json.dumps(splits.choose_dev(lines, args.dev_size))

    later_flags = *VOCABULARY_FLAGS, *CORPUS_FLAGS
    with cache.cached(args, "nmt-held-out", _digests(args, paths), build, without=later_flags) as file:
        return [Line(*line) for line in json.loads(file["lines"][()])]


def learned_vocabularies(args: Namespace, data: TrainingData) -> list[Vocabulary]:
    """The source's and the target's: one joint vocabulary if the embeddings are shared."""

    def build(file: cache.Draft) -> None:
        if args.share_emb:
            file["source"] = file["target"] = _to_json(_learn(args, data, ["source", "target"]))
        else:
            file["source"] = _to_json(_learn(args, data, ["source"]))
            file["target"] = _to_json(_learn(args, data, ["target"]))

    with cache.cached(args, "nmt-vocabulary", _key_inputs(args, data), build, without=CORPUS_FLAGS) as file:
        return [_from_json(file["source"][()]), _from_json(file["target"][()])]


def training_corpus(args: Namespace, data: TrainingData, vocabularies: Sequence[Vocabulary]) -> corpus.Corpus:
    """Text is cleaned, encoded, sorted and cut into batches. Neutron's data is cleaned, and keeps its batches."""

    def build(file: cache.Draft) -> None:
        cleaner = _cleaner(args, data, vocabularies[0])
        if data.is_neutron:
            batches = cleaner.neutron_batches(vocabularies)
        else:
            lines = progress(cleaner.lines(data.dev_lines), "encoding", "pairs")
            pairs = cleaner.pairs(lines, vocabularies)
            pairs = batching.sort_and_deduplicate(pairs, Path(args.cache_dir), cleaner.skipped, data.paths[0])
            batches = batching.cut_batches(
                pairs,
                max_tokens=args.max_tokens_gpu,
                max_sentences=args.max_sentences_gpu,
                max_pad=args.max_pad_tokens_sentence,
                tokens_per_pad=args.normal_tokens_vs_pad_tokens,
            )
        totals = corpus.write_batches(file, batches, len(vocabularies[1]))
        if not totals["pairs"]:
            cause = cleaner.skipped.summary() or "it has too few pairs to hold out a dev set"
            raise InputError(f"{data.paths[0]}: no pair is left to train on: {cause}")
        corpus.write_statistics(file, totals | cleaner.statistics(), cleaner.skipped)

    fingerprints = [side.fingerprint for side in vocabularies]
    return corpus.Corpus(cache.cached(args, "nmt-corpus", [_key_inputs(args, data), fingerprints], build))


def _digests(args: Namespace, paths: Iterable[str]) -> list[str]:
    return [cache.digest(path, Path(args.cache_dir)) for path in paths]


def _key_inputs(args: Namespace, data: TrainingData) -> list[Any]:
    """What the vocabularies and the corpus depend on, besides flags and code."""
    dev_line_numbers = [line.number for line in data.dev_lines]
    return [_digests(args, data.paths), _digests(args, data.held_out_files), dev_line_numbers, data.enforced]


def _cleaner(args: Namespace, data: TrainingData, source_vocabulary: Vocabulary | None) -> Cleaner:
    skipped = Skipped()
    held_out = splits.HeldOutSources(skipped, data.enforced, source_vocabulary, trains_on_ids=data.is_neutron)
    held_out.add_sentences([line.source for line in data.dev_lines], "the dev set")
    for path, name in data.held_out_files.items():
        held_out.add_file(path, args.encoding, name)
    return Cleaner(args, data.paths, held_out, skipped)


def _sentences(args: Namespace, data: TrainingData, sides: Sequence[str]) -> Iterator[str]:
    """The text of these sides that may be learned from."""
    lines = _cleaner(args, data, None).lines(data.dev_lines)
    for line in progress(lines, "reading", "pairs"):
        for side in sides:
            yield getattr(line, side)


def _learn(args: Namespace, data: TrainingData, sides: Sequence[str]) -> Vocabulary:
    sentences = _sentences(args, data, sides)
    sample = list(itertools.islice(sentences, vocabulary.LINES_TO_TELL_SEGMENTATION))
    if not sample:
        raise InputError(f"{' and '.join(data.paths)} hold too few pairs with text on both sides")
    kind = args.tokenizer
    if kind == "auto":
        segmentation = vocabulary.segmentation_of(" ".join(sample).split())
        kind = "sentencepiece" if segmentation == "words" else segmentation
    log.info("learning the %s vocabulary (--tokenizer %s)", " and ".join(sides), kind)

    all_sentences = itertools.chain(sample, sentences)
    if kind == "sentencepiece":
        return subwords.learn_sentencepiece(
            all_sentences, args.vocab_size, args.spm_type, args.character_coverage, args.use_unk
        )
    return vocabulary.count_words(all_sentences, args.vocab_size or DEFAULT_WORDS, kind, args.use_unk)


def _to_json(learned: Vocabulary) -> str:
    return json.dumps(learned.to_dict() | {"spm": (learned.spm or b"").hex()})


def _from_json(stored: bytes) -> Vocabulary:
    state = json.loads(stored)
    return Vocabulary.from_dict(state | {"spm": bytes.fromhex(state["spm"]) or None})
