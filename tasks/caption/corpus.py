"""The data of a run, with held-out photos kept out of training."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from common.cli.errors import InputError
from common.data import cache, limits
from common.data.held_out import HeldOut
from common.data.skipped import Skipped
from common.logs import log
from common.storage.stored import Checkpoint
from tasks.caption import backbone, fitting, judge, retrieval, splits
from tasks.caption.data import Dataset, widths_of
from tasks.caption.inputs import Inputs
from tasks.caption.records import PLAIN_STYLE, Record
from tasks.caption.sources import Sources
from tasks.caption.spec import DataSpec
from tasks.caption.text import UNK

VALIDATION_DIGESTS = "validation captions", "validation photos"


class Corpus:
    """Reading a run's data gives the `digests`, and settles the flags that follow it. `prepare` does the slow part."""

    def __init__(self, args: Namespace, start: Checkpoint | None) -> None:
        """`start` is the run's own checkpoint, or the model that it starts from."""
        self.args = args
        self.start = start
        self.skipped = Skipped()
        saved = start if start and start.resumed else None
        self.format_1 = saved is not None and saved.content["first_format"] == 1
        inputs = Inputs(args, self.skipped, self.format_1)
        if count := splits.hold_out(inputs.captioned, args.val_share):
            log.info("no record is for validation, so %s photos are held out", f"{count:,}")
        # Photos that we hold out are the user's training data, of which missing ones may be skipped.
        self.may_skip = bool(count) or self.format_1
        train = splits.chosen(inputs.captioned, "train")
        self.valid = splits.chosen(inputs.captioned, "val")[: args.val_images_use]
        if not train:
            counts = Counter(record.split for record in inputs.captioned)
            others = ", ".join(f"{count:,} for {split}" for split, count in counts.items()) or "none at all"
            raise InputError(f"no record is for training ({'; '.join([others, *self.skipped.lines()])})")
        held = [record for record in inputs.records if record.split in splits.HELD_OUT]
        self.sources = Sources(train + held, inputs)
        self.digests: dict[str, str | None] = {
            "captions": training_digest(inputs.words, train),
            "validation captions": digest(self.valid),
            "photos": self.sources.digest(train + self.valid),
        }
        if not self.format_1:
            self.digests["validation photos"] = self.sources.digest(self.valid)
            self.digests["held-out photos"] = self.sources.digest(held)
            if args.language_eval or args.self_critical_after is not None:
                check_references(self.valid, args, "--val_captions")
        self.train = self._usable(train)
        self.valid = self._usable_to_validate()
        self.train = self._without(held)
        self._fit(inputs.words, saved)

    def _usable(self, records: Sequence[Record]) -> list[Record]:
        if not (usable := self.sources.usable(records, self.skipped)):
            raise InputError(f"no photo is left to train on: {self.skipped.summary()}. Check --images, --image_column")
        return usable

    def _usable_to_validate(self) -> list[Record]:
        usable = self.sources.usable(self.valid, self.skipped)
        if not self.may_skip or not (usable or self.format_1):
            self.sources.require(self.valid, "validation")
        return usable

    def _without(self, held: Sequence[Record]) -> list[Record]:
        """The training records whose photos are not held out, under any name."""
        contents = self.sources.contents()
        held_out = HeldOut("record(s)", self.skipped, enforced=not self.format_1)
        for split, name in splits.HELD_OUT.items():
            held_out.add(
                (contents[record.image] for record in splits.chosen(held, split) if record.image in contents), name
            )
        admitted = [record for record in self.train if held_out.admits(contents[record.image], record.place)]
        held_out.check_rest(self.train[0].place)
        return admitted

    def _fit(self, prepared_words: list[str] | None, saved: Checkpoint | None) -> None:
        args = self.args
        spec = DataSpec.of(saved.content) if saved else fitting.start(self.train, self.start, bool(prepared_words))
        self.train = fitting.without_outliers(self.train, spec, args, self.start, self.skipped)
        if saved:
            limits.settle(args, saved, "word_count_threshold", lambda: None)
        else:
            spec = fitting.learn(self.train, spec, args, prepared_words, is_new=not self.start)
        fitting.settle_schedule(len(self.train), args, saved)
        for record in self.train:
            spec.style_id(record.style, record.place)
        if self.format_1:
            self.valid = [record for record in self.valid if spec.find_style(record.style) is not None]
        check_styles(self.valid, spec, self.skipped)
        if args.data_dir or args.captions or args.input_json:  # the demo lacks some on purpose
            spec.check_dense(self.train + self.valid, args, self.skipped)
        self.spec = spec

    def backbone(self) -> dict[str, Any] | None:
        """A model that is gone on from brings its own, so no network is needed."""
        args = self.args
        carried = self.spec.backbone
        if args.input_att_dir:
            return None
        if carried and backbone.is_named(carried, args.backbone, args.feature_grid, args.image_size):
            return carried
        if self.spec.memory and not (self.start and self.start.resumed):
            raise InputError(
                "the starting model retrieves photos by its own features; leave out --backbone, --image_size and "
                "--feature_grid"
            )
        return backbone.fetch(args.backbone, args.feature_grid, args.image_size)

    def prepare(self, network: dict[str, Any] | None, device: torch.device) -> tuple[DataSpec, Dataset, Dataset]:
        self.sources.fill(self.valid, network, device)  # first, since a fault here stops the run
        self.valid = self._usable_to_validate()
        self.sources.fill(self.train, network, device)
        self.train = self._usable(self.train)
        self.skipped.report()
        widths = self.spec.widths or widths_of(self.sources.features, self.sources.key_of[self.train[0].image])
        spec = replace(self.spec, widths=widths, backbone=network)
        if spec.neighbours:
            spec.memory = spec.memory or self._memory(spec)
            carried = len(spec.memory["captions"])
            log.info("for retrieval, every .pth of this run carries %s training captions; share it as you would them",
                     f"{carried:,}")  # fmt: skip
        if not (self.start and self.start.resumed):
            spec.judge = self._judge(spec)
        train = Dataset(self.train, self.sources, spec, self.args, training=True)
        valid = Dataset(self.valid, self.sources, spec, self.args)
        log.info("train: %s", train.describe(spec.vocabulary))
        log.info("valid: %s", valid.describe(spec.vocabulary))
        if styles := spec.styles:
            log.info("%d styles: %s%s", len(styles), ", ".join(styles[:10]), ", ..." * (len(styles) > 10))
        return spec, train, valid

    def _memory(self, spec: DataSpec) -> dict[str, Any]:
        """The plain captions, if there are any, since those say most about what a photo shows."""
        plain = [record for record in self.train if str(record.style).casefold() == PLAIN_STYLE]
        captions: dict[str, list[list[int]]] = {}
        for record in plain or self.train:
            ids = [spec.vocabulary.encode(words) for words in record.words or () if words]
            captions.setdefault(self.sources.key_of[record.image], []).extend(ids)
        return retrieval.memorise(captions, self.sources.features, spec.dense_length)

    def _judge(self, spec: DataSpec) -> judge.Judge | None:
        """It must know all the model's styles: from these captions, or as the starting model's did."""
        if len(spec.styles) > 1 and len(judge.styles_of(self.train)) == len(spec.styles):
            return judge.fit_once(self.train, self.args)
        return spec.judge if spec.judge and len(spec.judge["styles"]) == len(spec.styles) else None


def _content(record: Record) -> list[Any]:
    return [record.image, record.style, record.captions, record.dense, record.words]


def digest(records: Sequence[Record]) -> str:
    return cache.key_of(list(map(_content, records)))


def training_digest(prepared_words: list[str] | None, records: Sequence[Record]) -> str:
    return cache.key_of([prepared_words, *map(_content, records)])


def check_references(records: Sequence[Record], args: Namespace, flag: str) -> None:
    """A prepared label file has lost the rare words, so scores against it are not those of the data set."""
    for record in records if not args.allow_unk_references else ():
        if record.words is not None and any(UNK in caption.split() for caption in record.captions):
            raise InputError(
                f"{record.place}: the references come from the label file, with rare words as {UNK}. Give the whole "
                f"captions as {flag}, or score against these all the same by --allow_unk_references"
            )


def check_styles(records: Sequence[Record], spec: DataSpec, skipped: Skipped) -> None:
    """A rare style may occur in held-out data alone, and then counts against the model."""
    unknown = [record for record in records if spec.find_style(record.style) is None]
    if unknown and len(unknown) == len(records):
        spec.style_id(unknown[0].style, unknown[0].place)  # which refuses it
    for record in unknown:
        reason = f"record(s) score as empty, as their style is none of {', '.join(spec.styles[:10])}"
        skipped.note(reason, f"{record.place} ({record.style})")
