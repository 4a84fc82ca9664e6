"""From the data flags to vocabularies, a training corpus and a dev set, cached where that saves time."""

import itertools
import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from common.cli.errors import InputError
from common.data import cache
from common.data.skipped import Skipped
from common.distributed import World
from common.logs import log, progress
from common.storage import checkpoints
from tasks.nmt import corpus, dev, inputs, neutron, splits, text, vocabulary
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.cleaning import Cleaning
from tasks.nmt.dev import DevSet
from tasks.nmt.text import Line, Pair
from tasks.nmt.vocabulary import EOS, Vocabulary

DEFAULT_WORDS = 65536
MANY_UNKNOWN = 0.25  # a share of tokens that points to the wrong vocabulary
# Among a run's digests. A test file may come or go between launches, as long as the same pairs are trained on.
OVERLAP = "both training and held-out files"


class Data:
    """The data that the flags name. A run that began in format 1 keeps the split that it had."""

    def __init__(self, args: Namespace, first_format: int = checkpoints.FORMAT_VERSION) -> None:
        self.files = inputs.locate(args)
        self.args, self.cache_dir = args, Path(args.cache_dir)
        self.enforced = first_format > 1
        self.holds_out = not self.files.keys() & {"dev_src", "dev_data"}
        self._train_files = [path for name, path in self.files.items() if name.startswith("train")]

    @property
    def dev_inputs(self) -> tuple[str, ...]:
        """The files and flags that decide what the dev set holds."""
        return (*inputs.DEV_FILES, "train_src", "train_tgt", "dev_size") if self.holds_out else inputs.DEV_FILES

    def digests(self, resuming: bool) -> dict[str, str | None]:
        """`OVERLAP` is None here; `overlap` gives it once the corpus is prepared."""
        found: dict[str, str | None] = {name: self._digest(path) for name, path in self.files.items()}
        for name in inputs.STARTING_FILES:
            if value := getattr(self.args, name):
                paths = value if isinstance(value, list) else [value]
                gone = resuming and not all(Path(path).exists() for path in paths)
                found[name] = None if gone else " ".join(map(self._digest, paths))
        return found | {OVERLAP: None} if self.enforced else found

    def overlap(self, train: corpus.Corpus) -> dict[str, str]:
        return {OVERLAP: train.facts["overlap"]} if self.enforced else {}

    def prepare(self, world: World, start: StoredModel | None = None) -> tuple[list[Vocabulary], corpus.Corpus, DevSet]:
        """Everything that training reads. `start` is the model that it goes on from."""
        inputs.check_unused(self.args, self.files, self.enforced)
        if self.enforced:
            world.on_main(lambda: self._check_text(start))
        source, target = vocabularies = world.on_main(lambda: start.vocabularies if start else self.vocabularies())
        inputs.check_vocabularies(self.args, self.files, vocabularies)
        if self.enforced:
            inputs.check_vocab_size(self.args, max(len(source), len(target)))
        with world.main_first():
            dev_set, train = self.dev(vocabularies), self.train(vocabularies)
        if not (start and start.resumed):
            self._check_known(train, vocabularies)

        in_targets = train.in_targets.copy()
        if not self.enforced:
            in_targets[[index for pair in dev_set.pairs for index in pair.target]] = True
        target.forbidden = forbidden_ids(self.args.forbidden_indexes, target, in_targets)
        log.info("%d source and %d target ids, %d forbidden", len(source), len(target), len(target.forbidden))
        dev.note_forbidden(dev_set, target)
        return vocabularies, train, dev_set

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

        def build(file: cache.Draft) -> None:
            for sides in [("source", "target")] if args.share_emb else [("source",), ("target",)]:
                learned = self._learn(sides)
                for side in sides:
                    file[side] = json.dumps(learned.to_dict() | {"spm": (learned.spm or b"").hex()})

        with cache.cached(args, "nmt-vocabulary", self._inputs(), build, without=inputs.BATCHING) as file:
            states = [json.loads(file[side][()]) for side in ("source", "target")]
        return [Vocabulary.from_dict(state | {"spm": bytes.fromhex(state["spm"]) or None}) for state in states]

    def train(self, vocabularies: Sequence[Vocabulary]) -> corpus.Corpus:
        args = self.args

        def build(file: cache.Draft) -> None:
            cleaning = self._cleaning(vocabularies[0])
            if "train_data" in self.files:
                batches = cleaning.neutron_batches(vocabularies)
            else:
                pairs = cleaning.pairs(self._lines(cleaning, "encoding"), vocabularies)
                pairs = corpus.sort_and_deduplicate(pairs, self.cache_dir, cleaning.skipped, self._train_files[0])
                batches = corpus.cut_batches(pairs, *(getattr(args, name) for name in inputs.BATCHING))
            totals = corpus.write(file, batches, len(vocabularies[1]))
            if not totals["pairs"]:
                cause = cleaning.skipped.summary() or "it has too few pairs to hold out a dev set"
                raise InputError(f"{self._train_files[0]}: no pair is left to train on: {cause}")
            corpus.describe(file, totals | cleaning.facts(), cleaning.skipped)

        fingerprints = [known.fingerprint for known in vocabularies]
        result = corpus.Corpus(cache.cached(args, "nmt-corpus", [self._inputs(), fingerprints], build))
        log.info("train: %s", result.summary())
        result.skipped().report()
        return result

    def dev(self, vocabularies: Sequence[Vocabulary]) -> DevSet:
        """A run of format 1 is scored as it was: without empty sides, and by whole lines unless a flag says not."""
        paths = [self.files[name] for name in inputs.DEV_FILES if name in self.files]
        if self.holds_out:
            dev_set = dev.of_lines(self._dev_lines, vocabularies, self._train_files)
        elif self.enforced or "dev_data" in self.files:
            dev_set = dev.read(paths[0], paths[1:], vocabularies, self.args.encoding)
        else:
            skipped = Skipped()
            dev_set = dev.of_lines(list(self._filled_lines(paths, skipped)), vocabularies, paths)
            skipped.report()
        if self.enforced or self.args.split_over is not None or self.args.cut_over:
            return dev_set
        return dev_set._replace(texts=None)

    def _filled_lines(self, paths: Sequence[str], skipped: Skipped) -> Iterator[Line]:
        source, target = paths
        return text.drop_empty(text.read_parallel(source, target, self.args.encoding), source, skipped)

    def _check_text(self, start: StoredModel | None) -> None:
        if "train_src" not in self.files:
            return
        source, target = self._train_files
        digest = self._digest(source)  # which also refuses a pipe, before anything is read from it
        self._digest(target)
        text.check_sides_differ(text.read_parallel(source, target, self.args.encoding), source, target)
        for path in self._train_files:
            text.check_plain(path, self.args.encoding)
        if self.holds_out and start and (start.resumed or start.digests.get("train_src") == digest):
            if start.digests.keys() & inputs.DEV_FILES:
                raise InputError(f"{start.path}: held nothing out of its training text; name --dev_src and --dev_tgt")
            if self.args.dev_size > (earlier := start.settings["dev_size"]):
                raise InputError(
                    f"--dev_size {self.args.dev_size} would hold out pairs that {start.path} was trained on; "
                    f"give --dev_size {earlier}, or --dev_src and --dev_tgt"
                )

    def _check_known(self, train: corpus.Corpus, vocabularies: Sequence[Vocabulary]) -> None:
        """Refuse text that the vocabulary cannot spell, unless `--max_unk_share` says what to do with it."""
        if self.args.max_unk_share is not None or "train_data" in self.files:
            return
        for side, known, path in zip(Pair._fields, vocabularies, self._train_files, strict=True):
            unknown = train.skipped().counts[text.unknown_tokens(side, known)]
            share = unknown / (train.facts[f"{side} tokens read"] + (0 if known.use_unk else unknown))
            if share > MANY_UNKNOWN:
                flag = next(filter(vars(self.args).get, ("init_from", *inputs.VOCABULARY_FILES)), "vocab_size")
                raise InputError(
                    f"{path}: {share:.0%} of its tokens are not in the vocabulary that --{flag} gives, so it cannot "
                    f"be learned. Leave out --{flag}, segment the text as that vocabulary's was, or keep only the "
                    "pairs that it can spell with --max_unk_share"
                )

    def _digest(self, path: str) -> str:
        return cache.digest(path, self.cache_dir)

    def _inputs(self) -> list:
        """What the caches depend on, besides flags and code."""
        digests = [list(map(self._digest, paths)) for paths in (self._train_files, self._held_out_files)]
        return [digests, self.holds_out, self.enforced]

    @cached_property
    def _held_out_files(self) -> dict[str, str]:
        """The source side of each dev and test set, with what messages call it."""
        dev_files = {self.files[name]: "the dev set" for name in ("dev_src", "dev_data") if name in self.files}
        tests = inputs.test_files(self.args, self.files) if self.enforced else []
        return dev_files | {path: Path(path).name for path in tests if path not in dev_files}

    @cached_property
    def _dev_lines(self) -> list[Line]:
        """Those that are taken from the training text."""

        def build(file: cache.Draft) -> None:
            lines = self._filled_lines(self._train_files, Skipped())
            file["lines"] = json.dumps(splits.choose_dev(lines, self.args.dev_size))

        if not self.holds_out:
            return []
        with cache.cached(self.args, "nmt-held-out", self._inputs(), build, without=inputs.BATCHING) as file:
            return [Line(*line) for line in json.loads(file["lines"][()])]

    def _cleaning(self, source_vocabulary: Vocabulary | None) -> Cleaning:
        skipped = Skipped()
        held = splits.HeldOutSources(skipped, self.enforced, source_vocabulary, "train_data" in self.files)
        held.add_sentences([line.source for line in self._dev_lines], "the dev set")
        for path, name in self._held_out_files.items():
            held.add_file(path, self.args.encoding, name)
        return Cleaning(self.args, self._train_files, held, skipped)

    def _lines(self, cleaning: Cleaning, title: str) -> Iterator[Line]:
        return iter(progress(cleaning.lines(self._dev_lines), title, "pairs"))

    def _learn(self, sides: Sequence[str]) -> Vocabulary:
        args = self.args
        lines = (getattr(line, side) for line in self._lines(self._cleaning(None), "reading") for side in sides)
        sample = list(itertools.islice(lines, vocabulary.LINES_TO_TELL_SEGMENTATION))
        if not sample:
            raise InputError(f"{' and '.join(self._train_files)} hold too few pairs with text on both sides")
        kind = args.tokenizer
        if kind == "auto":
            kind = vocabulary.segmentation_of(" ".join(sample).split()).replace("words", "sentencepiece")
        log.info("learning the %s vocabulary (--tokenizer %s)", " and ".join(sides), kind)
        whole = itertools.chain(sample, lines)
        if kind != "sentencepiece":
            return vocabulary.count_words(whole, args.vocab_size or DEFAULT_WORDS, kind, args.use_unk)
        return vocabulary.learn_sentencepiece(
            whole, args.vocab_size, args.spm_type, args.character_coverage, args.use_unk
        )


def forbidden_ids(setting: list[str] | None, target: Vocabulary, in_targets: np.ndarray) -> list[int]:
    """Ids as listed, or with `auto` all that no training target holds. If unset, a starting model's still unused."""
    used = {EOS, *in_targets.nonzero()[0].tolist()}
    if setting is None:
        return sorted(set(target.forbidden) - used)
    listed = {int(word) for word in setting if word.isdecimal()}
    for index in listed:
        if index >= len(target):
            raise InputError(f"--forbidden_indexes: {index} is past the last target id, {len(target) - 1}")
        if index in used:
            raise InputError(f"--forbidden_indexes: {index} ({target.tokens[index]}) occurs in the training targets")
    return sorted(set(range(len(target))) - used if "auto" in setting else listed)
