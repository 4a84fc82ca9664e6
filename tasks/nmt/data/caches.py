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
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.text import Line, TextFile
from tasks.nmt.vocabulary import Vocabulary

DEFAULT_WORDS = 65536
# The flags that a stage reads and the earlier ones do not. One that is missing here only costs a needless rebuild.
LEARNING_FLAGS = "vocab_size", "spm_type", "character_coverage", "byte_fallback"
BATCHING_FLAGS = "max_tokens_gpu", "max_sentences_gpu", "max_pad_tokens_sentence", "normal_tokens_vs_pad_tokens"
CORPUS_FLAGS = *BATCHING_FLAGS, "max_len", "max_ratio", "max_unk_share", "deduplicate", "src_lang"
VOCABULARY_FLAGS = *LEARNING_FLAGS, "tokenizer", "use_unk", "share_emb", "grow_vocab"


class TrainingData(NamedTuple):
    """The corpora, and what is to be kept out of them."""

    corpora: list[list[TextFile]]  # the source and target of each, or one file of Neutron's
    dev_lines: list[list[Line]]  # those of each that are a dev set
    held_out_files: dict[TextFile, str]  # of the other dev and test sets -> the set's name in messages
    enforced: bool  # false for a run that began in format 1, which only counted the overlap

    @property
    def is_neutron(self) -> bool:
        return len(self.corpora[0]) == 1


def digest(file: TextFile, args: Namespace) -> str:
    """Of the content, and for a table also of the column that is read."""
    content = cache.digest(file.path, Path(args.cache_dir))
    column = "" if neutron_files.is_h5(file.path) else file.column_name()
    return f"{content} {cache.key_of(column.casefold())}" if column else content


def dev_lines(args: Namespace, files: Sequence[TextFile]) -> list[Line]:
    """The lines of a corpus that are held out as a dev set."""

    def build(file: cache.Draft) -> None:
        lines = text.read_filled(files, Skipped())
        file["lines"] = json.dumps(splits.choose_dev(lines, args.dev_size))

    later_flags = *VOCABULARY_FLAGS, *CORPUS_FLAGS
    with cache.cached(args, "nmt-held-out", _digests(args, files), build, without=later_flags) as file:
        return [Line(*line) for line in json.loads(file["lines"][()])]


def learned_vocabularies(args: Namespace, data: TrainingData, parents: Sequence[Vocabulary] = ()) -> list[Vocabulary]:
    """The source's and the target's: one joint vocabulary if the embeddings are shared. With `parents`, those grown."""

    def learn(sides: Sequence[str], index: int) -> str:
        return _to_json(_grow(args, data, sides, parents[index]) if parents else _learn(args, data, sides))

    def build(file: cache.Draft) -> None:
        if args.share_emb:
            file["source"] = file["target"] = learn(["source", "target"], 1)
        else:
            file["source"] = learn(["source"], 0)
            file["target"] = learn(["target"], 1)

    inputs = [_key_inputs(args, data), [[parent.fingerprint, parent.forbidden] for parent in parents]]
    with cache.cached(args, "nmt-vocabulary", inputs, build, without=CORPUS_FLAGS) as file:
        return [_from_json(file["source"][()]), _from_json(file["target"][()])]


def training_corpus(
    args: Namespace, data: TrainingData, index: int, vocabularies: Sequence[Vocabulary]
) -> corpus.Corpus:
    """Text is cleaned, encoded, sorted and cut into batches. Neutron's data is cleaned, and keeps its batches."""

    def build(file: cache.Draft) -> None:
        cleaner = _cleaner(args, data, index, vocabularies[0])
        if data.is_neutron:
            batches = cleaner.neutron_batches(vocabularies)
        else:
            lines = progress(cleaner.lines(data.dev_lines[index]), "encoding", "pairs")
            pairs = cleaner.pairs(lines, vocabularies)
            pairs = batching.sort(pairs, args.deduplicate, Path(args.cache_dir), cleaner.skipped, cleaner.path)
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
            raise InputError(f"{cleaner.path}: no pair is left to train on: {cause}")
        corpus.write_statistics(file, totals | cleaner.statistics(), cleaner.skipped)

    fingerprints = [side.fingerprint for side in vocabularies]
    return corpus.Corpus(cache.cached(args, "nmt-corpus", [_key_inputs(args, data), index, fingerprints], build))


def _digests(args: Namespace, files: Iterable[TextFile]) -> list[str]:
    return [digest(file, args) for file in files]


def _key_inputs(args: Namespace, data: TrainingData) -> list[Any]:
    """What the vocabularies and the corpora depend on, besides flags and code."""
    corpora = [_digests(args, files) for files in data.corpora]
    dev_line_numbers = [[line.number for line in lines] for lines in data.dev_lines]
    return [corpora, _digests(args, data.held_out_files), dev_line_numbers, data.enforced]


def _cleaner(args: Namespace, data: TrainingData, index: int, source_vocabulary: Vocabulary | None) -> Cleaner:
    skipped = Skipped()
    held_out = splits.HeldOutSentences(skipped, data.enforced, source_vocabulary, trains_on_ids=data.is_neutron)
    # Another corpus may hold a reference under a new source, as back-translated text does.
    held_out.on_both_sides = len(data.corpora) > 1
    for lines in data.dev_lines:
        held_out.add_sentences([line.source for line in lines], "the dev set")
        if held_out.on_both_sides:
            held_out.add_sentences([line.target for line in lines], "the dev set")
    for file, name in data.held_out_files.items():
        held_out.add_file(file, name)
    return Cleaner(args, data.corpora[index], held_out, skipped)


def _sentences(args: Namespace, data: TrainingData, sides: Sequence[str]) -> Iterator[str]:
    """The text of these sides that may be learned from."""
    for index, held_out_lines in enumerate(data.dev_lines):
        lines = _cleaner(args, data, index, None).lines(held_out_lines)
        for line in progress(lines, "reading", "pairs"):
            for side in sides:
                yield getattr(line, side)


def _grow(args: Namespace, data: TrainingData, sides: Sequence[str], parent: Vocabulary) -> Vocabulary:
    log.info("growing the %s vocabulary", " and ".join(sides))
    grow = subwords.with_new_pieces if parent.spm else vocabulary.with_new_words
    return grow(parent, _sentences(args, data, sides), args.grow_vocab)


def _learn(args: Namespace, data: TrainingData, sides: Sequence[str]) -> Vocabulary:
    sentences = _sentences(args, data, sides)
    sample = list(itertools.islice(sentences, vocabulary.LINES_TO_TELL_SEGMENTATION))
    if not sample:
        raise InputError(f"{' and '.join(map(str, data.corpora[0]))} hold too few pairs with text on both sides")
    kind = args.tokenizer
    if kind == "auto":
        segmentation = vocabulary.segmentation_of(" ".join(sample).split())
        kind = "sentencepiece" if segmentation == "words" else segmentation
    log.info("learning the %s vocabulary (--tokenizer %s)", " and ".join(sides), kind)

    all_sentences = itertools.chain(sample, sentences)
    if kind == "sentencepiece":
        return subwords.learn_sentencepiece(
            all_sentences, args.vocab_size, args.spm_type, args.character_coverage, args.use_unk, args.byte_fallback
        )
    return vocabulary.count_words(all_sentences, args.vocab_size or DEFAULT_WORDS, kind, args.use_unk)


def _to_json(learned: Vocabulary) -> str:
    return json.dumps(learned.to_dict() | {"spm": (learned.spm or b"").hex()})


def _from_json(stored: bytes) -> Vocabulary:
    state = json.loads(stored)
    return Vocabulary.from_dict(state | {"spm": bytes.fromhex(state["spm"]) or None})
