"""From the data flags to vocabularies, a training corpus and a dev set, cached where that saves time."""

import itertools
import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from common import cache
from common.distributed import World
from common.errors import InputError
from common.logs import log, progress
from tasks.nmt import corpus, demo, neutron, streams, text, vocabulary
from tasks.nmt.text import Line, Pair
from tasks.nmt.vocabulary import EOS, Vocabulary

DATA_FILES = "train_src", "train_tgt", "train_data", "dev_src", "dev_tgt", "dev_data"
VOCABULARY_FILES = "src_vocab", "tgt_vocab", "spm_model"
STARTING_FILES = *VOCABULARY_FILES, "src_emb", "tgt_emb"  # a checkpoint holds what they gave
LEARNING_SETTINGS = "vocab_size", "spm_type", "character_coverage"
DEFAULT_PIECES, DEFAULT_WORDS = 8000, 65536
SAMPLE_LINES = 2000  # enough to tell whether text is segmented


class DevSet(NamedTuple):
    pairs: list[Pair]
    references: list[str]


def locate(args: Namespace) -> None:
    """Fill in the file flags that `data_dir` or `data_id` imply, as absolute paths, and check that they agree."""
    if args.data_id and not (args.train_src or args.data_dir or args.demo_pairs):
        for name in ("train", "dev"):
            path = getattr(args, f"{name}_data") or Path(args.cache_dir, args.data_id, f"{name}.h5")
            setattr(args, f"{name}_data", str(path))
    if args.data_dir:
        if not Path(args.data_dir).is_dir():
            raise InputError(f"--data_dir {args.data_dir}: no such folder")
        for name, side in itertools.product(("train", "dev"), ("src", "tgt")):
            if not (getattr(args, f"{name}_{side}") or getattr(args, f"{name}_data")):
                stems, language = getattr(args, f"{name}_set"), getattr(args, f"{side}_lang")
                path = text.find_file(args.data_dir, stems, language)
                if not path and (name == "train" or "dev_set" in args.given):
                    raise InputError(f"{args.data_dir}: holds no {stems[0]}.{language} (--{name}_set, --{side}_lang)")
                setattr(args, f"{name}_{side}", path)
    for name in ("train", "dev"):
        source, target, h5 = (getattr(args, f"{name}_{kind}") for kind in ("src", "tgt", "data"))
        if bool(source) != bool(target) or (source and h5):
            raise InputError(f"give both --{name}_src and --{name}_tgt, or --{name}_data alone")
    if args.train_src or args.train_data:
        args.demo_pairs = None
    elif not args.demo_pairs:
        raise InputError("no training data: give --data_dir, or --train_src and --train_tgt, or Neutron's --train_data")
    if args.train_data and not (args.dev_data or args.dev_src):
        raise InputError("--train_data needs --dev_data, or --dev_src and --dev_tgt")
    if args.dev_data and not (args.train_data or args.src_vocab or args.init_from):
        raise InputError("--dev_data holds ids, so it needs the --src_vocab and --tgt_vocab that it was made with")
    for name in ("data_dir", "cache_dir", *DATA_FILES):
        if getattr(args, name):
            setattr(args, name, str(Path(getattr(args, name)).absolute()))


def given_vocabularies(args: Namespace) -> list[Vocabulary] | None:
    """From `src_vocab`, `tgt_vocab` and `spm_model`. One file serves both sides."""
    if len(args.spm_model or ()) > 2:
        raise InputError("--spm_model takes one joint model, or a source and a target model")
    if args.spm_model and args.tokenizer not in ("auto", "sentencepiece"):
        raise InputError(f"--spm_model segments raw text, which --tokenizer {args.tokenizer} rules out")
    models = [vocabulary.read_sentencepiece(args.spm_model[side], args.use_unk) for side in (0, -1) if args.spm_model]
    if not (args.src_vocab or args.tgt_vocab):
        return models or None
    if args.tokenizer == "sentencepiece" and not models:
        raise InputError("--tokenizer sentencepiece with a .vcb file needs the --spm_model that it was made with")
    paths = args.src_vocab or args.tgt_vocab, args.tgt_vocab or args.src_vocab
    listed = [neutron.read_vocabulary(path, args.tokenizer, args.use_unk) for path in paths]
    return [
        replace(each, kind=model.kind, spm=model.spm) for each, model in zip(listed, models, strict=False)
    ] or listed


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
    pairs = text.encode_pairs(lines, vocabularies, paths, counts)
    text.report("dev", {"pairs": len(pairs)} | counts)
    return DevSet(pairs, [vocabularies[1].join(line.target) for line in lines])


class Data:
    """The files of a run, after `locate`."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.cache_dir = args, Path(args.cache_dir)
        self.files: dict[str, str] = {name: getattr(args, name) for name in DATA_FILES if getattr(args, name)}
        if args.demo_pairs:
            log.info("the training data is synthetic: simple English into a made-up language")
            self.files["train_src"], self.files["train_tgt"] = demo.write(self.cache_dir, args.demo_pairs)

    def digests(self, resuming: bool) -> dict[str, str | None]:
        found: dict[str, str | None] = {name: cache.digest(path, self.cache_dir) for name, path in self.files.items()}
        for name in STARTING_FILES:
            if value := getattr(self.args, name):
                paths = value if isinstance(value, list) else [value]
                gone = resuming and not all(Path(path).exists() for path in paths)
                found[name] = None if gone else " ".join(cache.digest(path, self.cache_dir) for path in paths)
        return found

    def prepare(self, world: World, known: list[Vocabulary] | None) -> tuple[list[Vocabulary], corpus.Corpus, DevSet]:
        """Everything that training reads. `known` are the vocabularies of the model that it starts from."""
        source, target = vocabularies = world.on_main(lambda: known or self.vocabularies())
        if self.args.share_emb and source.tokens != target.tokens:
            raise InputError("--share_emb needs one vocabulary for both sides")
        if source.kind == "ids" and {"train_src", "dev_src"} & self.files.keys():
            raise InputError("text cannot be read without the words of the ids; give --src_vocab and --tgt_vocab")
        with world.main_first():
            dev, train = self.dev(vocabularies), self.train(vocabularies)
        target.forbidden = forbidden_ids(self.args.forbidden_indexes, target, train.in_targets, dev)
        log.info("%d source and %d target ids, %d forbidden", len(source), len(target), len(target.forbidden))
        return vocabularies, train, dev

    def vocabularies(self) -> list[Vocabulary]:
        """Given, or learned from the training text: a joint one if the embeddings are shared."""
        args = self.args
        if given := given_vocabularies(args):
            return given
        if args.train_data:
            log.warning("without --src_vocab and --tgt_vocab, translations and BLEU are over ids, not words")
            return [vocabulary.of_ids(size, args.use_unk) for size in neutron.data_sizes(args.train_data)]

        def build(file: h5py.File) -> None:
            for sides in [("source", "target")] if args.share_emb else [("source",), ("target",)]:
                learned = self._learn(sides)
                for side in sides:
                    file[side] = json.dumps(learned.__getstate__() | {"spm": (learned.spm or b"").hex()})

        names = "tokenizer", "use_unk", "share_emb", *LEARNING_SETTINGS
        with cache.cached(self.cache_dir, "nmt-vocabulary", self._key(*names), build) as file:
            states = [json.loads(file[side][()]) for side in ("source", "target")]
        return [Vocabulary(**state | {"spm": bytes.fromhex(state["spm"]) or None}) for state in states]

    def train(self, vocabularies: Sequence[Vocabulary]) -> corpus.Corpus:
        args = self.args
        rule = ["max_tokens_gpu", "max_sentences_gpu", "max_pad_tokens_sentence", "normal_tokens_vs_pad_tokens"]

        def build(file: h5py.File) -> None:
            counts: Counter[str] = Counter()
            if args.train_data:
                batches = neutron.read_batches(args.train_data, vocabularies)
            else:
                pairs = corpus.sort_and_deduplicate(self._train_pairs(vocabularies, counts), self.cache_dir, counts)
                batches = corpus.cut_batches(pairs, *(getattr(args, name) for name in rule))
            corpus.write(file, batches, len(vocabularies[1]), counts)

        key = [self._key("max_len", *rule), [each.fingerprint for each in vocabularies]]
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
        return not (self.args.dev_src or self.args.dev_data)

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
        for lines in text.windows(self._train_lines("encoding", counts)):
            sources = vocabularies[0].encode([line.source for line in lines], counts)
            targets = vocabularies[1].encode([line.target for line in lines], counts)
            for pair in map(Pair, sources, targets):
                if not (pair.source and pair.target):
                    counts[text.EMPTY_SIDE] += 1
                elif max(map(len, pair)) > self.args.max_len:
                    counts[f"pairs over {self.args.max_len} tokens dropped"] += 1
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


def forbidden_ids(setting: list[str] | None, target: Vocabulary, in_train: np.ndarray, dev: DevSet) -> list[int]:
    """Ids as listed, or with `auto` all that no target holds. If unset, a starting model's that are still unused."""
    used = {EOS, *in_train.nonzero()[0].tolist(), *(each for pair in dev.pairs for each in pair.target)}
    if setting is None:
        return sorted(set(target.forbidden) - used)
    listed = {int(each) for each in setting if each != "auto"}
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
        if moved := bool(args.data_dir or args.train_src):
            vars(trained_with).update({name: getattr(args, name) for name in DATA_FILES})
        try:
            if moved or not (trained_with.dev_src or trained_with.dev_data or trained_with.train_src):
                locate(trained_with)
            dev = Data(trained_with).dev(vocabularies)
        except InputError as error:
            raise InputError(f"the run's dev set is not to be had ({error}); give --input and --reference") from error
    forbidden = set(vocabularies[1].forbidden)
    if impossible := sum(each in forbidden for pair in dev.pairs for each in pair.target):
        log.warning(
            "%d reference tokens are forbidden to this model; each adds about 50 to the summed loss", impossible
        )
    return dev
