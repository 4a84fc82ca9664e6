"""From the data flags to vocabularies, training corpora and dev sets, with the checks that come before training."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from common.cli.errors import InputError
from common.cli.flags import warn_of_idle
from common.data import cache
from common.data.skipped import Skipped
from common.distributed import World
from common.logs import log
from common.storage import checkpoints
from tasks.nmt import dev, tags, text, vocabulary_io
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.data import caches, locating, mixture
from tasks.nmt.data.corpus import Corpus
from tasks.nmt.data.locating import DEV_FILES, TextSet
from tasks.nmt.data.mixture import Mixture
from tasks.nmt.dev import DevSet
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.text import Line, TextFile
from tasks.nmt.vocabulary import EOS, Vocabulary, of_ids, with_tags

MOST_UNKNOWN = 0.25  # a larger share of unknown tokens points to the wrong vocabulary
VOCABULARY_FILES = "src_vocab", "tgt_vocab", "spm_model"
STARTING_FILES = *VOCABULARY_FILES, "src_emb", "tgt_emb"  # a checkpoint holds what they gave, so they may be gone
# A key of a run's digests. A test file may come or go between launches, as long as the same pairs are trained on.
OVERLAP = "both training and held-out files"


class Dataset:
    """The data that the flags name.

    A run that began in checkpoint format 1 is not `enforced`: it keeps the split, the checks and the dev set it had.
    """

    def __init__(
        self, args: Namespace, start: StoredModel | None = None, first_format: int = checkpoints.FORMAT_VERSION
    ) -> None:
        """`start` is the model that training goes on from."""
        self.args = args
        self.start = start
        self.located = locating.locate(args, start.vocabularies[0].tags if start else ())
        self.files = self.located.by_flag()
        self.enforced = first_format > 1
        self.holds_out = not self.located.dev_sets  # the dev sets are taken from the training text
        self._is_resumed = bool(start and start.resumed)

    # What a run must know to resume ---------------------------------------------------------------------------------

    @property
    def dev_inputs(self) -> tuple[str, ...]:
        """The files and flags that decide what the dev sets hold."""
        if self.holds_out:
            return *DEV_FILES, "train_src", "train_tgt", "dev_size"
        return DEV_FILES

    def digests(self) -> dict[str, str | None]:
        """For `Run.check`. That of `OVERLAP` is None here; `overlap` gives it once the corpora are prepared."""
        digests: dict[str, str | None] = {name: self.digest(name) for name in self.files}
        for name, paths in locating.paths_of(self.args, STARTING_FILES).items():
            if self._is_resumed and not all(Path(path).exists() for path in paths):
                digests[name] = None
            else:
                digests[name] = " ".join(cache.digest(path, Path(self.args.cache_dir)) for path in paths)
        if self.enforced:
            digests[OVERLAP] = None
        return digests

    def overlap(self, data: Mixture) -> dict[str, str]:
        """The digest of which training pairs were left out for being held out too."""
        return {OVERLAP: " ".join(corpus.statistics["overlap"] for corpus in data.corpora)} if self.enforced else {}

    def digest(self, flag: str) -> str:
        """Of the files that one of the data flags stands for."""
        return " ".join(caches.digest(file, self.args) for file in self.files[flag])

    # Preparing ------------------------------------------------------------------------------------------------------

    def prepare(self, world: World) -> tuple[list[Vocabulary], Mixture, list[DevSet]]:
        """Everything that training reads. Collective."""
        self._check_idle_flags()
        if self.enforced and not self.located.is_neutron:
            world.on_main(self._check_text)
            world.on_main(self._check_dev_is_unseen)
        vocabularies = world.on_main(self.vocabularies)
        self._check_vocabularies(vocabularies)
        with world.main_first():
            dev_sets = self.dev_sets(vocabularies)
            data = self.mixture(vocabularies)

        source, target = vocabularies
        in_targets = data.in_targets.copy()
        if not self.enforced:  # format 1 allowed the dev set's ids too
            for pair in dev_sets[0].pairs:
                in_targets[pair.target] = True
        target.forbidden = forbidden_ids(self.args.forbidden_indexes, target, in_targets)
        log.info("%d source and %d target ids, %d forbidden", len(source), len(target), len(target.forbidden))
        for dev_set in dev_sets:
            dev.log_forbidden(dev_set, target)
        return vocabularies, data, dev_sets

    def vocabularies(self) -> list[Vocabulary]:
        """The source's and the target's. A new run adds the tags of its corpora."""
        if self.start and self.start.resumed:
            return self.start.vocabularies
        source, target = self._inherited(self.start) if self.start else self._given_or_learned()
        # Search could only make nonsense of bytes that it has never learned. `prepare` allows those that targets hold.
        target = replace(target, forbidden=sorted({*target.forbidden, *target.byte_ids}))
        corpus_tags = [corpus.tag for corpus in self.located.corpora]
        return [with_tags(source, corpus_tags), with_tags(target, corpus_tags if self.args.share_emb else [])]

    def _inherited(self, start: StoredModel) -> list[Vocabulary]:
        if not self.args.grow_vocab:
            return start.vocabularies
        if self.located.is_neutron or any(side.kind == "ids" for side in start.vocabularies):
            raise InputError("--grow_vocab needs training text, and a model that has the words of its ids")
        source, target = caches.learned_vocabularies(self.args, self._training_data, start.vocabularies)
        return [replace(source, forbidden=[]), target]

    def _given_or_learned(self) -> list[Vocabulary]:
        if self.args.grow_vocab:
            raise InputError("--grow_vocab needs --init_from; a new vocabulary has --vocab_size")
        source, target = vocabulary_io.read_given(self.args)
        if source and target:
            return [source, target]
        if source or target:
            raise InputError("give both --src_vocab and --tgt_vocab, or one with --share_emb")
        if self.located.is_neutron:
            log.warning("without --src_vocab and --tgt_vocab, translations and BLEU are over ids, not words")
            sizes = neutron_files.vocabulary_sizes(self.files["train_data"][0].path)
            return [of_ids(size, self.args.use_unk) for size in sizes]
        return caches.learned_vocabularies(self.args, self._training_data)

    def mixture(self, vocabularies: Sequence[Vocabulary]) -> Mixture:
        args = self.args
        args.deduplicate = bool(args.deduplicate)
        text_sets = self.located.corpora
        weights = tags.for_each(args.corpus_weights, len(text_sets), "corpus_weights", "corpora")
        tag_ids = [vocabularies[0].tag_ids(text_set.tag) for text_set in text_sets]
        corpora = []
        for index, text_set in enumerate(text_sets):
            corpus = caches.training_corpus(args, self._training_data, index, vocabularies)
            log.info("train: %s", corpus.summary())
            corpus.skipped().report()
            if not self._is_resumed:
                self._check_unknown_share(corpus, text_set, vocabularies)
            corpora.append(corpus)

        sizes = [corpus.statistics["target tokens"] for corpus in corpora]
        data = Mixture(corpora, tag_ids, mixture.repeats_of(sizes, weights, args.corpus_temperature))
        if len(corpora) > 1:
            for text_set, size, repeats in zip(text_sets, sizes, data.repeats, strict=True):
                share = f"{size * repeats / data.epoch_tokens:.1%} of the tokens"
                log.info(
                    "%s: tag %s, %.3g times an epoch, %s", text_set.files[1], text_set.tag or "none", repeats, share
                )
        return data

    def dev_sets(self, vocabularies: Sequence[Vocabulary]) -> list[DevSet]:
        if self.holds_out:
            dev_sets = []
            for corpus, lines in zip(self.located.corpora, self._dev_lines, strict=True):
                dev_sets.append(dev.of_lines(lines, vocabularies, corpus.files, corpus.tag))
        else:
            dev_sets = [self._read_dev_set(text_set, vocabularies) for text_set in self.located.dev_sets]

        asks_for_splitting = self.args.split_over is not None or self.args.cut_over
        if not self.enforced and not asks_for_splitting:  # format 1 translated whole lines
            dev_sets = [dev_set._replace(texts=None) for dev_set in dev_sets]
        return dev.named(dev_sets)

    def _read_dev_set(self, text_set: TextSet, vocabularies: Sequence[Vocabulary]) -> DevSet:
        if self.enforced or "dev_data" in self.files:
            return dev.read(text_set.files, vocabularies, text_set.tag)
        skipped = Skipped()  # format 1 dropped the pairs with an empty side
        lines = list(text.read_filled(text_set.files, skipped))
        skipped.report()
        return dev.of_lines(lines, vocabularies, text_set.files, text_set.tag)

    @cached_property
    def _dev_lines(self) -> list[list[Line]]:
        """Those that are held out of each corpus."""
        return [caches.dev_lines(self.args, corpus.files) if self.holds_out else [] for corpus in self.located.corpora]

    @cached_property
    def _training_data(self) -> caches.TrainingData:
        corpora = [corpus.files for corpus in self.located.corpora]
        held_out_files: dict[TextFile, str] = {}
        for dev_set in self.located.dev_sets:
            held_out_files |= dict.fromkeys(dev_set.files if len(corpora) > 1 else dev_set.files[:1], "the dev set")
        if self.enforced:
            for file in locating.test_files(self.args, self.located):
                held_out_files.setdefault(file, Path(file.path).name)
        return caches.TrainingData(corpora, self._dev_lines, held_out_files, self.enforced)

    # Checks ---------------------------------------------------------------------------------------------------------

    def _check_idle_flags(self) -> None:
        """Typed flags that this data leaves without effect. A config may hold them for other data."""
        args = self.args
        is_neutron = self.located.is_neutron
        batching_flags = sorted(args.typed.intersection([*caches.BATCHING_FLAGS, "deduplicate"]))
        if self.enforced and is_neutron and batching_flags:
            raise InputError(
                f"--{batching_flags[0]}: Neutron data keeps its batches; --tokens_optm sets the size of an update"
            )
        if "dev_set" in args.typed and not args.data_dir:
            raise InputError("--dev_set needs --data_dir")
        has_vocabulary = is_neutron or args.init_from or args.src_vocab or args.tgt_vocab or args.spm_model
        is_segmented = args.tokenizer in ("bpe", "pieces", "words")
        rules = [
            (has_vocabulary, caches.LEARNING_FLAGS, "no vocabulary is learned"),
            (is_segmented, ["spm_type", "character_coverage", "byte_fallback"], "no SentencePiece model is learned"),
            (not self.holds_out, ["dev_size"], "there is a dev set"),
            (not args.data_dir, ["train_set"], "there is no --data_dir"),
            (len(self.located.corpora) == 1, ["corpus_temperature"], "there is only one corpus"),
            (args.data_dir or args.train_src or args.train_data, ["demo_pairs"], "real data is named"),
            (not args.lipschitz_initialization, ["lipschitz_scale"], "the initialisation is Glorot's"),
            (not (args.src_emb or args.tgt_emb), ["scale_down_emb"], "there are no pretrained embeddings"),
        ]
        warn_of_idle(args, rules)

    def _check_text(self) -> None:
        """The two sides of a corpus are not the same text."""
        for name in self.files:
            self.digest(name)  # which refuses a pipe, before anything is read from it
        for corpus in self.located.corpora:
            text.check_sides_differ(text.read_parallel(corpus.files), *corpus.files)
        reads_a_table = any(file.is_table for file in self.files["train_src"] + self.files.get("dev_src", []))
        warn_of_idle(self.args, [(not reads_a_table, ["columns"], "no file is a table")])

    def _check_dev_is_unseen(self) -> None:
        """Refuse to hold out pairs that the starting model was trained on."""
        start = self.start
        if not (self.holds_out and start):
            return
        trained_on = (start.digests.get("train_src") or "").split()
        contents = [cache.digest(file.path, Path(self.args.cache_dir)) for file in self.files["train_src"]]
        if not start.resumed and set(contents).isdisjoint(trained_on):
            return
        if not start.digests.keys().isdisjoint(DEV_FILES):
            raise InputError(f"{start.path}: held nothing out of its training text; name --dev_src and --dev_tgt")
        earlier_size = start.settings["dev_size"]
        if self.args.dev_size > earlier_size:
            raise InputError(
                f"--dev_size {self.args.dev_size} would hold out pairs that {start.path} was trained on; "
                f"give --dev_size {earlier_size}, or --dev_src and --dev_tgt"
            )

    def _check_vocabularies(self, vocabularies: Sequence[Vocabulary]) -> None:
        args = self.args
        source, target = vocabularies
        if args.share_emb and source.tokens != target.tokens:
            raise InputError("--share_emb needs one vocabulary for both sides")
        has_test_text = not all(map(neutron_files.is_h5, args.test_data or ()))
        reads_text = "train_src" in self.files or "dev_src" in self.files or has_test_text
        if reads_text and "ids" in (source.kind, target.kind):
            raise InputError("text cannot be read without the words of the ids; give --src_vocab and --tgt_vocab")
        size = max(len(side) - len(side.byte_ids) - len(side.tags) for side in vocabularies) - (args.grow_vocab or 0)
        if self.enforced and "vocab_size" in args.typed and args.vocab_size and size > args.vocab_size:
            raise InputError(
                f"--vocab_size {args.vocab_size}: the vocabulary in use has {size} ids; leave the flag out"
            )

    def _check_unknown_share(self, corpus: Corpus, text_set: TextSet, vocabularies: Sequence[Vocabulary]) -> None:
        """Refuse text that the vocabulary cannot spell, unless a flag says what to do with it."""
        if self.args.max_unk_share is not None or self.located.is_neutron:
            return
        for side, vocabulary, file in zip(("source", "target"), vocabularies, text_set.files, strict=True):
            unknown = corpus.skipped().counts[text.unknown_tokens(side, vocabulary)]
            tokens = corpus.statistics[f"{side} tokens read"]
            if not vocabulary.use_unk:  # they were dropped before the counting
                tokens += unknown
            if self.start and self.args.grow_vocab is None:  # a new script could be learned from bytes, but slowly
                unknown += corpus.statistics[f"{side} bytes"]
            if unknown > MOST_UNKNOWN * tokens:
                flag = self._vocabulary_flag()
                advice = "Add its tokens with --grow_vocab" if self.start else f"Leave out --{flag}"
                raise InputError(
                    f"{file}: {unknown / tokens:.0%} of its tokens are not in the vocabulary that --{flag} gives, so "
                    f"it cannot be learned. {advice}, segment the text as that vocabulary's was, or keep "
                    "only the pairs that it can spell with --max_unk_share"
                )

    def _vocabulary_flag(self) -> str:
        """The flag that decided the vocabulary."""
        for name in ("init_from", *VOCABULARY_FILES):
            if getattr(self.args, name):
                return name
        return "vocab_size"


def forbidden_ids(setting: list[str] | None, target: Vocabulary, in_targets: np.ndarray) -> list[int]:
    """What `--forbidden_indexes` means. `in_targets` (V,) says which ids occur in the training targets."""
    used = {EOS, *in_targets.nonzero()[0].tolist()}
    if setting is None:  # bytes and those of a starting model stay, unless the data has them
        return sorted(set(target.forbidden) - used)
    listed = {int(word) for word in setting if word.isdecimal()}
    for index in listed:
        if index >= len(target):
            raise InputError(f"--forbidden_indexes: {index} is past the last target id, {len(target) - 1}")
        if index in used:
            raise InputError(f"--forbidden_indexes: {index} ({target.tokens[index]}) occurs in the training targets")
    if "auto" in setting:
        return sorted(set(range(len(target))) - used)
    return sorted(listed)
