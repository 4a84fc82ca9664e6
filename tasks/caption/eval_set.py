"""The data of `eval`."""

from argparse import Namespace
from dataclasses import replace

import torch

from common.cli.errors import InputError
from common.data.skipped import Skipped
from common.storage import stored
from common.storage.stored import Checkpoint
from tasks.caption import corpus, feature_files, splits
from tasks.caption.data import Dataset
from tasks.caption.inputs import Inputs
from tasks.caption.records import Record
from tasks.caption.sources import Sources
from tasks.caption.spec import DataSpec


def evaluation_set(args: Namespace, spec: DataSpec, checkpoint: Checkpoint, device: torch.device) -> Dataset:
    """The records of `input`, or else of the run's own files; of `split`, which for those is `val` unless given."""
    skipped = Skipped()
    split = args.split or (None if args.input else "val")
    if args.input:
        args = Namespace(**vars(args) | {"captions": args.input, "val_captions": None, "input_json": None})
    stored.check_own_validation(checkpoint, args, [] if args.input else ["val_share"], {})
    inputs = Inputs(args, skipped, format_1=spec.first_format == 1 and not args.input)
    held_by_us = not args.input and splits.hold_out(inputs.captioned, args.val_share)
    everything = _with_own_split(inputs.captioned, checkpoint) if args.input else inputs.captioned
    records = splits.chosen(everything, split)
    if not records:
        others = ", ".join(sorted({str(record.split) for record in inputs.captioned})) or "none"
        raise InputError(f"no record to evaluate; the splits with captions are: {others}")
    if not split:
        splits.check_one(records, ", ".join(args.input))
    is_named = args.input or not args.given.isdisjoint({"captions", "val_captions", "input_json", "data_dir"})
    is_own = split == "val" and (held_by_us or not is_named)
    if is_own:
        _check_own_validation(records, inputs, checkpoint)
    if is_own or "val_images_use" in args.typed:
        records = records[: args.val_images_use]
    corpus.check_references(records, args, "--input")
    if args.style:
        spec.style_id(args.style[0], "--style")
    else:
        corpus.check_styles(records, spec, skipped)
    spec.check_dense(records, args, skipped)
    if args.input_att_dir:
        with_training = _has_training_set(everything, checkpoint, inputs.words)
        ids = [record.feature_id for record in (everything if with_training else records)]
        feature_files.check_bare_names(ids, args, with_training)

    sources = Sources(records, inputs)
    may_skip = is_own and held_by_us  # as the run's own validation did
    if not may_skip:
        sources.require(records, "eval")
    sources.fill(records, spec.backbone, device)
    usable = sources.usable(records, skipped)
    if not may_skip or not usable:
        sources.require(records, "eval")
    skipped.report()
    return Dataset(usable, sources, spec, args)


def _with_own_split(records: list[Record], checkpoint: Checkpoint) -> list[Record]:
    """If these are the very captions that the run held some photos out of, they are split in the same way."""
    copies = [replace(record) for record in records]
    splits.hold_out(copies, checkpoint.settings["val_share"])
    return copies if _has_training_set(copies, checkpoint) else records


def _has_training_set(records: list[Record], checkpoint: Checkpoint, words: list[str] | None = None) -> bool:
    return corpus.training_digest(words, splits.chosen(records, "train")) == checkpoint.content["data"]["captions"]


def _check_own_validation(records: list[Record], inputs: Inputs, checkpoint: Checkpoint) -> None:
    validated = records[: checkpoint.settings["val_images_use"]]
    digests: dict[str, str | None] = {"validation captions": corpus.digest(validated)}
    sources = Sources(validated, inputs)
    if "validation photos" in checkpoint.content["data"]:
        digests["validation photos"] = sources.digest(validated)
    elif sources.faults:  # format 1 has one digest of all photos, which tells whether these were always missing
        trained_with = splits.chosen(inputs.captioned, "train") + validated
        digests["photos"] = Sources(trained_with, inputs).digest(trained_with)
    stored.check_own_validation(checkpoint, inputs.args, [], digests)
