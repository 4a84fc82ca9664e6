"""From the data flags to vocabularies, a training corpus and a dev set, with the checks that come before training."""

from argparse import Namespace
from collections.abc import Sequence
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
from tasks.nmt import dev, text, vocabulary_io
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.data import caches, locating
from tasks.nmt.data.corpus import Corpus
from tasks.nmt.data.locating import DEV_FILES, TRAIN_FILES
from tasks.nmt.dev import DevSet
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.text import Line
from tasks.nmt.vocabulary import EOS, Vocabulary, of_ids

MOST_UNKNOWN = 0.25  # a larger share of unknown tokens points to the wrong vocabulary
VOCABULARY_FILES = "src_vocab", "tgt_vocab", "spm_model"
STARTING_FILES = *VOCABULARY_FILES, "src_emb", "tgt_emb"  # a checkpoint holds what they gave, so they may be gone
# A key of a run's digests. A test file may come or go between launches, as long as the same pairs are trained on.
OVERLAP = "both training and held-out files"


class Dataset:
    """The data that the flags name.

    A run that began in checkpoint format 1 is not `enforced`: it keeps the split, the checks and the dev set it had.
    """

    def __init__(self, args: Namespace, first_format: int = checkpoints.FORMAT_VERSION) -> None:
        self.args = args
        self.files = locating.locate(args)
        self.enforced = first_format > 1
        self.holds_out = not locating.has_dev_set(self.files)  # the dev set is taken from the training text
        self._train_paths = [self.files[name] for name in TRAIN_FILES if name in self.files]

    # What a run must know to resume ---------------------------------------------------------------------------------

    @property
    def dev_inputs(self) -> tuple[str, ...]:
        """The files and flags that decide what the dev set holds."""
        if self.holds_out:
            return *DEV_FILES, "train_src", "train_tgt", "dev_size"
        return DEV_FILES

    def digests(self, resuming: bool) -> dict[str, str | None]:
        """For `Run.check`. That of `OVERLAP` is None here; `overlap` gives it once the corpus is prepared."""
        digests: dict[str, str | None] = {name: self.digest(path) for name, path in self.files.items()}
        for name in STARTING_FILES:
            value = getattr(self.args, name)
            if not value:
                continue
            paths = value if isinstance(value, list) else [value]
            if resuming and not all(Path(path).exists() for path in paths):
                digests[name] = None
            else:
                digests[name] = " ".join(map(self.digest, paths))
        if self.enforced:
            digests[OVERLAP] = None
        return digests

    def overlap(self, corpus: Corpus) -> dict[str, str]:
        """The digest of which training pairs were left out for being held out too."""
        return {OVERLAP: corpus.statistics["overlap"]} if self.enforced else {}

    def digest(self, path: str) -> str:
        return cache.digest(path, Path(self.args.cache_dir))

    # Preparing ------------------------------------------------------------------------------------------------------

    def prepare(self, world: World, start: StoredModel | None = None) -> tuple[list[Vocabulary], Corpus, DevSet]:
        """Everything that training reads. `start` is the model that it goes on from. Collective."""
        self._check_idle_flags()
        if self.enforced and "train_src" in self.files:
            world.on_main(self._check_text)
            world.on_main(lambda: self._check_dev_is_unseen(start))
        vocabularies = world.on_main(lambda: start.vocabularies if start else self.vocabularies())
        self._check_vocabularies(vocabularies)
        with world.main_first():
            dev_set = self.dev_set(vocabularies)
            corpus = self.corpus(vocabularies)
        if not (start and start.resumed):
            self._check_unknown_share(corpus, vocabularies)

        source, target = vocabularies
        in_targets = corpus.in_targets.copy()
        if not self.enforced:  # format 1 allowed the dev set's ids too
            for pair in dev_set.pairs:
                in_targets[pair.target] = True
        target.forbidden = forbidden_ids(self.args.forbidden_indexes, target, in_targets)
        log.info("%d source and %d target ids, %d forbidden", len(source), len(target), len(target.forbidden))
        dev.log_forbidden(dev_set, target)
        return vocabularies, corpus, dev_set

    def vocabularies(self) -> list[Vocabulary]:
        """The source's and the target's: given, or else learned from the training text."""
        source, target = vocabulary_io.read_given(self.args)
        if source and target:
            return [source, target]
        if source or target:
            raise InputError("give both --src_vocab and --tgt_vocab, or one with --share_emb")
        if "train_data" in self.files:
            log.warning("without --src_vocab and --tgt_vocab, translations and BLEU are over ids, not words")
            sizes = neutron_files.vocabulary_sizes(self.files["train_data"])
            return [of_ids(size, self.args.use_unk) for size in sizes]
        return caches.learned_vocabularies(self.args, self._training_data)

    def corpus(self, vocabularies: Sequence[Vocabulary]) -> Corpus:
        corpus = caches.training_corpus(self.args, self._training_data, vocabularies)
        log.info("train: %s", corpus.summary())
        corpus.skipped().report()
        return corpus

    def dev_set(self, vocabularies: Sequence[Vocabulary]) -> DevSet:
        paths = [self.files[name] for name in DEV_FILES if name in self.files]
        if self.holds_out:
            dev_set = dev.of_lines(self._dev_lines, vocabularies, self._train_paths)
        elif self.enforced or "dev_data" in self.files:
            dev_set = dev.read(paths[0], paths[1:], vocabularies, self.args.encoding)
        else:  # format 1 dropped the pairs with an empty side
            skipped = Skipped()
            dev_set = dev.of_lines(list(text.read_filled(paths, self.args.encoding, skipped)), vocabularies, paths)
            skipped.report()

        asks_for_splitting = self.args.split_over is not None or self.args.cut_over
        if not self.enforced and not asks_for_splitting:  # format 1 translated whole lines
            return dev_set._replace(texts=None)
        return dev_set

    @cached_property
    def _dev_lines(self) -> list[Line]:
        return caches.dev_lines(self.args, self._train_paths) if self.holds_out else []

    @cached_property
    def _training_data(self) -> caches.TrainingData:
        held_out_files = {self.files[name]: "the dev set" for name in ("dev_src", "dev_data") if name in self.files}
        if self.enforced:
            for path in locating.test_files(self.args, self.files):
                held_out_files.setdefault(path, Path(path).name)
        return caches.TrainingData(self._train_paths, self._dev_lines, held_out_files, self.enforced)

    # Checks ---------------------------------------------------------------------------------------------------------

    def _check_idle_flags(self) -> None:
        """Typed flags that this data leaves without effect. A config may hold them for other data."""
        args = self.args
        is_neutron = "train_data" in self.files
        batching_flags = sorted(args.typed.intersection(caches.BATCHING_FLAGS))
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
            (is_segmented, ["spm_type", "character_coverage"], "no SentencePiece model is learned"),
            (not self.holds_out, ["dev_size"], "there is a dev set"),
            (not args.data_dir, ["train_set", "tgt_lang"], "there is no --data_dir"),
            (args.data_dir or args.train_src or args.train_data, ["demo_pairs"], "real data is named"),
            (not args.lipschitz_initialization, ["lipschitz_scale"], "the initialisation is Glorot's"),
            (not (args.src_emb or args.tgt_emb), ["scale_down_emb"], "there are no pretrained embeddings"),
        ]
        warn_of_idle(args, rules)

    def _check_text(self) -> None:
        """The training files are plain text, and not the same text."""
        for path in self._train_paths:
            self.digest(path)  # which refuses a pipe, before anything is read from it
        source, target = self._train_paths
        text.check_sides_differ(text.read_parallel(source, target, self.args.encoding), source, target)
        for path in self._train_paths:
            text.check_plain(path, self.args.encoding)

    def _check_dev_is_unseen(self, start: StoredModel | None) -> None:
        """Refuse to hold out pairs that the starting model was trained on."""
        if not (self.holds_out and start):
            return
        is_same_text = start.resumed or start.digests.get("train_src") == self.digest(self.files["train_src"])
        if not is_same_text:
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
        has_test_text = args.test_data and not neutron_files.is_h5(args.test_data)
        reads_text = "train_src" in self.files or "dev_src" in self.files or has_test_text
        if reads_text and "ids" in (source.kind, target.kind):
            raise InputError("text cannot be read without the words of the ids; give --src_vocab and --tgt_vocab")
        size = max(len(source), len(target))
        if self.enforced and "vocab_size" in args.typed and args.vocab_size and size > args.vocab_size:
            raise InputError(
                f"--vocab_size {args.vocab_size}: the vocabulary in use has {size} ids; leave the flag out"
            )

    def _check_unknown_share(self, corpus: Corpus, vocabularies: Sequence[Vocabulary]) -> None:
        """Refuse text that the vocabulary cannot spell, unless `--max_unk_share` says what to do with it."""
        if self.args.max_unk_share is not None or "train_data" in self.files:
            return
        for side, vocabulary, path in zip(("source", "target"), vocabularies, self._train_paths, strict=True):
            unknown = corpus.skipped().counts[text.unknown_tokens(side, vocabulary)]
            tokens = corpus.statistics[f"{side} tokens read"]
            if not vocabulary.use_unk:  # they were dropped before the counting
                tokens += unknown
            if unknown > MOST_UNKNOWN * tokens:
                flag = self._vocabulary_flag()
                raise InputError(
                    f"{path}: {unknown / tokens:.0%} of its tokens are not in the vocabulary that --{flag} gives, so "
                    f"it cannot be learned. Leave out --{flag}, segment the text as that vocabulary's was, or keep "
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
    if setting is None:  # those of a starting model stay, unless the new data has them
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
