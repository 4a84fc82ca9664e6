"""The data of a run, with held-out photos kept out of training; and the data of `eval`."""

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
from common.storage import stored
from tasks.caption import backbone, feature_files, fitting, splits
from tasks.caption.data import Dataset, Setting, widths_of
from tasks.caption.inputs import Inputs
from tasks.caption.records import Record
from tasks.caption.sources import Sources
from tasks.caption.text import UNK

VALIDATION_DIGESTS = "validation captions", "validation photos"


class Corpus:
    """Reading a run's data gives the `digests`, and settles the flags that follow it. `prepare` does the slow part."""

    def __init__(self, args: Namespace, origin: dict[str, Any] | None, saved: dict[str, Any] | None) -> None:
        """`origin` is the model that is gone on from, and `saved` the same if that is the run's own checkpoint."""
        self.args, self.origin, self.skipped = args, origin, Skipped()
        self.format_1 = saved is not None and saved["first_format"] == 1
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
            "captions": _training_digest(inputs.words, train),
            "validation captions": _digest(self.valid),
            "photos": self.sources.digest(train + self.valid),
        }
        if not self.format_1:
            self.digests["validation photos"] = self.sources.digest(self.valid)
            self.digests["held-out photos"] = self.sources.digest(held)
            if args.language_eval or args.self_critical_after is not None:
                _check_references(self.valid, args, "--val_captions")
        self.train, self.valid = self._usable(train), self._usable_to_validate()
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
        contents, held_out = self.sources.contents(), HeldOut("record(s)", self.skipped, enforced=not self.format_1)
        for split, name in splits.HELD_OUT.items():
            held_out.add((contents[x.image] for x in splits.chosen(held, split) if x.image in contents), name)
        admitted = [record for record in self.train if held_out.admits(contents[record.image], record.place)]
        held_out.check_rest(self.train[0].place)
        return admitted

    def _fit(self, prepared_words: list[str] | None, saved: dict[str, Any] | None) -> None:
        args = self.args
        setting = Setting.of(saved) if saved else fitting.start(self.train, self.origin, bool(prepared_words))
        self.train = fitting.without_outliers(self.train, setting, args, saved, self.skipped)
        if saved:
            limits.settle(args, saved, "word_count_threshold", lambda: None)
        else:
            setting = fitting.learn(self.train, setting, args, prepared_words, is_new=not self.origin)
        fitting.settle_schedule(len(self.train), args, saved)
        for record in self.train:
            setting.style_id(record.style, record.place)
        if self.format_1:
            self.valid = [record for record in self.valid if setting.find_style(record.style) is not None]
        _check_styles(self.valid, setting, self.skipped)
        if args.data_dir or args.captions or args.input_json:  # the demo lacks some on purpose
            setting.check_dense(self.train + self.valid, args, self.skipped)
        self.setting = setting

    def backbone(self) -> dict[str, Any] | None:
        """A model that is gone on from brings its own, so no network is needed."""
        args, carried = self.args, self.setting.backbone
        if args.input_att_dir:
            return None
        if carried and backbone.is_named(carried, args.backbone, args.feature_grid):
            return carried
        return backbone.fetch(args.backbone, args.feature_grid)

    def prepare(self, network: dict[str, Any] | None, device: torch.device) -> tuple[Setting, Dataset, Dataset]:
        self.sources.fill(self.valid, network, device)  # first, since a fault here stops the run
        self.valid = self._usable_to_validate()
        self.sources.fill(self.train, network, device)
        self.train = self._usable(self.train)
        self.skipped.report()
        widths = self.setting.widths or widths_of(self.sources.features, self.sources.key_of[self.train[0].image])
        setting = replace(self.setting, widths=widths, backbone=network)
        train = Dataset(self.train, self.sources, setting, self.args, training=True)
        valid = Dataset(self.valid, self.sources, setting, self.args)
        log.info("train: %s", train.describe(setting.vocabulary))
        log.info("valid: %s", valid.describe(setting.vocabulary))
        if styles := setting.styles:
            log.info("%d styles: %s%s", len(styles), ", ".join(styles[:10]), ", ..." * (len(styles) > 10))
        return setting, train, valid


def _content(record: Record) -> list[Any]:
    return [record.image, record.style, record.captions, record.dense, record.words]


def _digest(records: Sequence[Record]) -> str:
    return cache.key_of(list(map(_content, records)))


def _training_digest(prepared_words: list[str] | None, records: Sequence[Record]) -> str:
    return cache.key_of([prepared_words, *map(_content, records)])


def _with_own_split(records: list[Record], content: dict[str, Any]) -> list[Record]:
    """If these are the very captions that the run held some photos out of, they are split in the same way."""
    copies = [replace(record) for record in records]
    splits.hold_out(copies, content["config"]["val_share"])
    return copies if _has_training_set(copies, content) else records


def _has_training_set(records: list[Record], content: dict[str, Any], words: list[str] | None = None) -> bool:
    return _training_digest(words, splits.chosen(records, "train")) == content["data"]["captions"]


def _check_own_validation(records: list[Record], inputs: Inputs, content: dict[str, Any]) -> None:
    validated = records[: content["config"]["val_images_use"]]
    digests: dict[str, str | None] = {"validation captions": _digest(validated)}
    sources = Sources(validated, inputs)
    if "validation photos" in content["data"]:
        digests["validation photos"] = sources.digest(validated)
    elif sources.faults:  # format 1 has one digest of all photos, which tells whether these were always missing
        trained_with = splits.chosen(inputs.captioned, "train") + validated
        digests["photos"] = Sources(trained_with, inputs).digest(trained_with)
    stored.check_own_validation(content, inputs.args, [], digests)


def _check_references(records: Sequence[Record], args: Namespace, flag: str) -> None:
    """A prepared label file has lost the rare words, so scores against it are not those of the data set."""
    for record in records if not args.allow_unk_references else ():
        if record.words is not None and any(UNK in caption.split() for caption in record.captions):
            raise InputError(
                f"{record.place}: the references come from the label file, with rare words as {UNK}. Give the whole "
                f"captions as {flag}, or score against these all the same by --allow_unk_references"
            )


def _check_styles(records: Sequence[Record], setting: Setting, skipped: Skipped) -> None:
    """A rare style may occur in held-out data alone, and then counts against the model."""
    unknown = [record for record in records if setting.find_style(record.style) is None]
    if unknown and len(unknown) == len(records):
        setting.style_id(unknown[0].style, unknown[0].place)  # which refuses it
    for record in unknown:
        reason = f"record(s) score as empty, as their style is none of {', '.join(setting.styles[:10])}"
        skipped.note(reason, f"{record.place} ({record.style})")


def evaluation_set(args: Namespace, setting: Setting, content: dict[str, Any], device: torch.device) -> Dataset:
    """The records of `input`, or else of the run's own files; of `split`, which for those is `val` unless given."""
    skipped, split = Skipped(), args.split or (None if args.input else "val")
    if args.input:
        args = Namespace(**vars(args) | {"captions": args.input, "val_captions": None, "input_json": None})
    stored.check_own_validation(content, args, [] if args.input else ["val_share"], {})
    inputs = Inputs(args, skipped, format_1=setting.first_format == 1 and not args.input)
    held_by_us = not args.input and splits.hold_out(inputs.captioned, args.val_share)
    everything = _with_own_split(inputs.captioned, content) if args.input else inputs.captioned
    records = splits.chosen(everything, split)
    if not records:
        others = ", ".join(sorted({str(record.split) for record in inputs.captioned})) or "none"
        raise InputError(f"no record to evaluate; the splits with captions are: {others}")
    if not split:
        splits.check_one(records, ", ".join(args.input))
    is_named = args.input or not args.given.isdisjoint({"captions", "val_captions", "input_json", "data_dir"})
    is_own = split == "val" and (held_by_us or not is_named)
    if is_own:
        _check_own_validation(records, inputs, content)
    if is_own or "val_images_use" in args.typed:
        records = records[: args.val_images_use]
    _check_references(records, args, "--input")
    if args.style:
        setting.style_id(args.style[0], "--style")
    else:
        _check_styles(records, setting, skipped)
    setting.check_dense(records, args, skipped)
    if args.input_att_dir:
        with_training = _has_training_set(everything, content, inputs.words)
        ids = [record.feature_id for record in (everything if with_training else records)]
        feature_files.check_bare_names(ids, args, with_training)

    sources = Sources(records, inputs)
    may_skip = is_own and held_by_us  # as the run's own validation did
    if not may_skip:
        sources.require(records, "eval")
    sources.fill(records, setting.backbone, device)
    usable = sources.usable(records, skipped)
    if not may_skip or not usable:
        sources.require(records, "eval")
    skipped.report()
    return Dataset(usable, sources, setting, args)
