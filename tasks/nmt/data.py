"""From the data flags to vocabularies, a training corpus and a dev set, cached where that saves time."""

import itertools
import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from common import cache
from common.distributed import World
from common.errors import InputError
from common.lines import windows
from common.logs import log, progress
from tasks.nmt import corpus, inputs, neutron, streams, text, vocabulary
from tasks.nmt.text import Line, Pair
from tasks.nmt.vocabulary import EOS, UNK, Vocabulary

DEFAULT_PIECES, DEFAULT_WORDS = 8000, 65536
MANY_UNKNOWN = 0.2  # a share of tokens that points to the wrong vocabulary
SAMPLE_LINES = 2000  # enough to tell whether text is segmented


class DevSet(NamedTuple):
    pairs: list[Pair]
    references: list[str]


def read_dev(source: str, target: str | None, vocabularies: Sequence[Vocabulary]) -> DevSet:
    """Two text files, or a Neutron data file as `source`. Duplicates and long pairs stay."""
    if target is None:
        pairs = [pair for batch in neutron.read_batches(source, vocabularies) for pair in batch]
        if not pairs:
            raise InputError(f"{source}: holds no pairs")
        return DevSet(pairs, [vocabularies[1].decode(pair.target) for pair in pairs])
    counts: Counter[str] = Counter()
    lines = list(text.drop_empty(text.read_parallel(source, target), counts))
    return _encode_dev(lines, vocabularies, (source, target), counts)


def _encode_dev(lines: list[Line], vocabularies: Sequence[Vocabulary], paths: Sequence[str], counts: Counter) -> DevSet:
    if not lines:
        raise InputError(f"{paths[0]} and {paths[1]} hold no pair with text on both sides")
    pairs = text.encode_pairs(lines, vocabularies, counts)
    for line, pair in zip(lines, pairs, strict=True):
        for ids, path in zip(pair, paths, strict=True):
            text.check_length(ids, path, line.number)
    text.report("dev", {"pairs": len(pairs)} | counts)
    if counts["unknown tokens"] > MANY_UNKNOWN * sum(len(side) for pair in pairs for side in pair):
        log.warning("many tokens of %s are unknown; is the vocabulary right, and the text segmented alike?", paths[0])
    return DevSet(pairs, [vocabularies[1].join(line.target) for line in lines])


class Data:
    """The data that the flags name."""

    def __init__(self, args: Namespace) -> None:
        self.files = inputs.locate(args)
        self.args, self.cache_dir = args, Path(args.cache_dir)
        inputs.warn_of_unused(args, self.files)

    def digests(self, resuming: bool) -> dict[str, str | None]:
        found: dict[str, str | None] = {name: cache.digest(path, self.cache_dir) for name, path in self.files.items()}
        for name in inputs.STARTING_FILES:
            if value := getattr(self.args, name):
                paths = value if isinstance(value, list) else [value]
                gone = resuming and not all(Path(path).exists() for path in paths)
                found[name] = None if gone else " ".join(cache.digest(path, self.cache_dir) for path in paths)
        return found

    def prepare(
        self, world: World, known: list[Vocabulary] | None = None
    ) -> tuple[list[Vocabulary], corpus.Corpus, DevSet]:
        """Everything that training reads. `known` are the vocabularies of the model that it starts from."""
        source, target = vocabularies = world.on_main(lambda: known or self.vocabularies())
        if self.args.share_emb and source.tokens != target.tokens:
            raise InputError("--share_emb needs one vocabulary for both sides")
        if "ids" in (source.kind, target.kind) and {"train_src", "dev_src"} & self.files.keys():
            raise InputError("text cannot be read without the words of the ids; give --src_vocab and --tgt_vocab")
        with world.main_first():
            dev, train = self.dev(vocabularies), self.train(vocabularies)
        target.forbidden = forbidden_ids(self.args.forbidden_indexes, target, train.in_targets, dev)
        log.info("%d source and %d target ids, %d forbidden", len(source), len(target), len(target.forbidden))
        return vocabularies, train, dev

    def vocabularies(self) -> list[Vocabulary]:
        """Given, or learned from the training text: a joint one if the embeddings are shared."""
        args = self.args
        source, target = inputs.given_vocabularies(args)
        if source and target:
            return [source, target]
        if source or target:
            raise InputError("give both --src_vocab and --tgt_vocab, or one with --share_emb")
        if "train_data" in self.files:
            log.warning("without --src_vocab and --tgt_vocab, translations and BLEU are over ids, not words")
            return [vocabulary.of_ids(size, args.use_unk) for size in neutron.data_sizes(self.files["train_data"])]

        def build(file: h5py.File) -> None:
            for sides in [("source", "target")] if args.share_emb else [("source",), ("target",)]:
                learned = self._learn(sides)
                for side in sides:
                    file[side] = json.dumps(learned.to_dict() | {"spm": (learned.spm or b"").hex()})

        names = "tokenizer", "use_unk", "share_emb", *inputs.LEARNING
        with cache.cached(self.cache_dir, "nmt-vocabulary", self._key(*names), build) as file:
            states = [json.loads(file[side][()]) for side in ("source", "target")]
        return [Vocabulary.from_dict(state | {"spm": bytes.fromhex(state["spm"]) or None}) for state in states]

    def train(self, vocabularies: Sequence[Vocabulary]) -> corpus.Corpus:
        args = self.args

        def build(file: h5py.File) -> None:
            counts: Counter[str] = Counter()
            if "train_data" in self.files:
                batches = neutron.read_batches(self.files["train_data"], vocabularies)
            else:
                pairs = corpus.sort_and_deduplicate(self._train_pairs(vocabularies, counts), self.cache_dir, counts)
                batches = corpus.cut_batches(pairs, *(getattr(args, name) for name in inputs.BATCHING))
            corpus.write(file, batches, len(vocabularies[1]), counts)

        key = [self._key(*inputs.CLEANING, *inputs.BATCHING), [each.fingerprint for each in vocabularies]]
        result = corpus.Corpus(cache.cached(self.cache_dir, "nmt-corpus", key, build))
        text.report("train", result.counts)
        if not len(result.batch_tokens):
            raise InputError(f"{self._train_files[0]}: no pair is left to train on; see --max_len and --dev_size")
        return result

    def dev(self, vocabularies: Sequence[Vocabulary]) -> DevSet:
        if self._holds_out:
            return _encode_dev(self._held_out, vocabularies, self._train_files, Counter())
        return read_dev(self.files.get("dev_src") or self.files["dev_data"], self.files.get("dev_tgt"), vocabularies)

    @property
    def _train_files(self) -> list[str]:
        return [path for name, path in self.files.items() if name.startswith("train")]

    @property
    def _holds_out(self) -> bool:
        return not self.files.keys() & {"dev_src", "dev_data"}

    def _key(self, *settings: str) -> list:
        contents = [cache.digest(path, self.cache_dir) for path in self._train_files]
        values = [getattr(self.args, name) for name in settings]
        return [corpus.FORMAT, contents, self._holds_out and self.args.dev_size, values]

    @cached_property
    def _held_out(self) -> list[Line]:
        def build(file: h5py.File) -> None:
            lines = text.drop_empty(text.read_parallel(*self._train_files), Counter())
            file["lines"] = json.dumps(text.choose_held_out(lines, self.args.dev_size))

        if not self._holds_out:
            return []
        with cache.cached(self.cache_dir, "nmt-held-out", self._key(), build) as file:
            return [Line(*line) for line in json.loads(file["lines"][()])]

    def _train_lines(self, title: str, counts: Counter[str]) -> Iterator[Line]:
        held_out = {line.source for line in self._held_out}
        for line in progress(text.drop_empty(text.read_parallel(*self._train_files), counts), title, "pairs"):
            if line.source in held_out:
                counts["pairs held out as the dev set"] += 1
            else:
                yield line

    def _train_pairs(self, vocabularies: Sequence[Vocabulary], counts: Counter[str]) -> Iterator[Pair]:
        for lines in windows(self._train_lines("encoding", counts)):
            for pair in text.encode_pairs(lines, vocabularies, counts):
                if reason := _reason_to_drop(pair, self.args):
                    counts[reason] += 1
                else:
                    yield pair

    def _learn(self, sides: Sequence[str]) -> Vocabulary:
        args = self.args
        lines = (getattr(line, side) for line in self._train_lines("reading", Counter()) for side in sides)
        sample = list(itertools.islice(lines, SAMPLE_LINES))
        if not sample:
            raise InputError(f"{' and '.join(self._train_files)} hold too few pairs with text on both sides")
        kind = args.tokenizer
        if kind == "auto":
            kind = vocabulary.segmentation_of(" ".join(sample).split()).replace("words", "sentencepiece")
        log.info("learning the %s vocabulary (--tokenizer %s)", " and ".join(sides), kind)
        whole = itertools.chain(sample, lines)
        if kind != "sentencepiece":
            return vocabulary.count_words(whole, args.vocab_size or DEFAULT_WORDS, kind, args.use_unk)
        size = args.vocab_size or DEFAULT_PIECES
        return vocabulary.learn_sentencepiece(whole, size, args.spm_type, args.character_coverage, args.use_unk)


def _reason_to_drop(pair: Pair, args: Namespace) -> str | None:
    shorter, longer = sorted(map(len, pair))
    if not shorter:
        return text.EMPTY_SIDE
    if longer > args.max_len:
        return f"pairs over {args.max_len} tokens dropped"
    if args.max_ratio and longer > args.max_ratio * shorter:
        return f"pairs with a length ratio over {args.max_ratio:g} dropped"
    if args.max_unk_share is not None and any(side.count(UNK) > args.max_unk_share * len(side) for side in pair):
        return "pairs with too many unknown tokens dropped"
    return None


def forbidden_ids(setting: list[str] | None, target: Vocabulary, in_train: np.ndarray, dev: DevSet) -> list[int]:
    """Ids as listed, or with `auto` all that no target holds. If unset, a starting model's that are still unused."""
    used = {EOS, *in_train.nonzero()[0].tolist(), *(each for pair in dev.pairs for each in pair.target)}
    if setting is None:
        return sorted(set(target.forbidden) - used)
    listed = {int(each) for each in setting if each.isdecimal()}
    for index in listed:
        if index >= len(target):
            raise InputError(f"--forbidden_indexes: {index} is past the last target id, {len(target) - 1}")
        if index in used:
            raise InputError(f"--forbidden_indexes: {index} ({target.tokens[index]}) occurs in train or dev targets")
    return sorted(set(range(len(target))) - used if "auto" in setting else listed)


def evaluation_set(args: Namespace, trained_with: Namespace, vocabularies: Sequence[Vocabulary]) -> DevSet:
    """What `eval` reads: `--input`, or dev files named now, or else the dev set of the model's run."""
    source, target = (args.input, args.reference) if args.input else (args.dev_src or args.dev_data, args.dev_tgt)
    if source:
        streams.check_pair_files(source, target, vocabularies)
        dev = read_dev(source, target, vocabularies)
    elif args.reference:
        raise InputError("--reference needs --input")
    else:
        if args.data_dir or args.train_src or "dev_set" in args.given:  # the run's own paths give way
            vars(trained_with).update({name: getattr(args, name) for name in inputs.DATA_FILES if "dev" in name})
            if "dev_set" in args.given and not trained_with.data_dir:
                raise InputError("--dev_set needs --data_dir")
        try:
            dev = Data(trained_with).dev(vocabularies)
        except InputError as error:
            raise InputError(f"the run's dev set is not to be had ({error}); give --input and --reference") from error
    forbidden = set(vocabularies[1].forbidden)
    if impossible := sum(each in forbidden for pair in dev.pairs for each in pair.target):
        log.warning(
            "%d reference tokens are forbidden to this model; each adds about 50 to the summed loss", impossible
        )
    return dev
