"""From flags to data sets: finding the files, joining records to features, and the order of training."""

import functools
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import cache
from common.batches import keyed_rng
from common.errors import InputError
from common.lines import COMPRESSED, windows
from common.logs import log
from common.skipped import Skipped
from tasks.caption import backbone, demo, layouts, photos, prepared
from tasks.caption.batch import DENSE_CAPTIONS, DENSE_LENGTH, Features, Item, by_photo
from tasks.caption.feature_files import FeatureFiles
from tasks.caption.feature_store import FeatureStore
from tasks.caption.layouts import Record
from tasks.caption.text import END, UNK, Vocabulary, words_of

CAPTION_PATHS = "captions", "val_captions", *prepared.PER_SPLIT, "metadata_json", "densecap_dir"
FEATURE_PATHS = "images", "input_fc_dir", "input_att_dir"
PATHS = "data_dir", *CAPTION_PATHS, *FEATURE_PATHS
# What --data_dir may hold; the first group with a match is taken.
KNOWN_FILES = (
    ["captions.*"],
    ["train.json*", "val.json*", "test.json*", "train.csv*", "val.csv*", "test.csv*"],
    ["dataset_*.json*"],
    ["Flickr8k.token.txt*", "*/Flickr8k.token.txt*", "**/funny_train.txt", "**/romantic_train.txt"],
    ["captions_*.json*", "annotations/captions_*.json*"],
)
SAMPLED_PHOTOS = 512


@dataclass
class Setting:
    """What a model is built on, and every .pth carries."""

    vocabulary: Vocabulary
    styles: list[str]
    has_dense: bool
    widths: list[int]  # of the features of a whole photo, and of a region
    backbone: dict[str, Any] | None  # None if the features were extracted elsewhere

    def carried(self) -> dict[str, Any]:
        return vars(self) | {"vocabulary": self.vocabulary.words}

    @classmethod
    def of(cls, content: dict[str, Any]) -> "Setting":
        return cls(
            Vocabulary(content["vocabulary"]), *(content[key] for key in ("styles", "has_dense", "widths", "backbone"))
        )

    def style_id(self, name: str | None, place: str) -> int:
        if not self.styles:
            return 0
        known = [each.casefold() for each in self.styles]
        if (wanted := unicodedata.normalize("NFKC", name or layouts.PLAIN_STYLE).strip().casefold()) not in known:
            problem = f"unknown style {name!r}" if name else "no style is named"
            raise InputError(f"{place}: {problem}; the model knows {', '.join(self.styles)}")
        return known.index(wanted)

    def dense_ids(self, texts: Sequence[str], rm_punc: bool) -> tuple[tuple[int, ...], ...]:
        sentences = (words_of(text, rm_punc)[:DENSE_LENGTH] for text in texts[:DENSE_CAPTIONS] if self.has_dense)
        return tuple(tuple(self.vocabulary.encode(each)) for each in sentences if each)


def locate(args: Namespace) -> Namespace:
    """A copy of the settings with the files of `data_dir`, or of the demo, filled in."""
    found, folder = Namespace(**vars(args)), args.data_dir and Path(args.data_dir)
    if not (folder or args.captions or args.input_json):
        if not args.demo_scenes:
            raise InputError("name the data: --captions with --images, --data_dir, or --input_json with its files")
        folder = demo.write(Path(args.cache_dir), args.demo_scenes)
        log.info("the data is synthetic: drawn scenes of two shapes")
    if folder and not folder.is_dir():
        raise InputError(f"--data_dir {folder}: no such folder")
    if folder and not (args.captions or args.input_json):
        groups = (
            [str(path) for each in group for path in sorted(folder.glob(each)) if _is_data(path)]
            for group in KNOWN_FILES
        )
        found.captions = next(filter(None, groups), None)
        if not found.captions:
            raise InputError(f"{folder}: holds no caption file that is known by its name; give it as --captions")
        log.info("captions: %s", ", ".join(found.captions))
    if folder and not (args.images or args.input_att_dir):
        found.images = [str(folder), *map(str, sorted(folder.glob("*.zip")))]
    return found


def _is_data(path: Path) -> bool:
    """Not a backup or an archive."""
    name = path.with_suffix("") if path.suffix in COMPRESSED else path
    return name.suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".txt")


def album_of(args: Namespace, skipped: Skipped) -> photos.Album | None:
    if not (args.images or args.input_att_dir):
        raise InputError("name the photos with --images, or their features with --input_att_dir")
    return None if args.input_att_dir else photos.Album(args.images, skipped)


def read(args: Namespace, album: photos.Album | None, skipped: Skipped) -> tuple[list[Record], list[str] | None]:
    """All records that have captions, and the words of a prepared vocabulary."""
    records, words = prepared.read(args) if args.input_json else (layouts.read_records(args.captions, skipped), None)
    for record in (each for each in records if each.split == "val" and args.val_captions):
        record.split = "val, replaced by --val_captions"
    records += layouts.read_records(args.val_captions or [], skipped, "val")
    names: dict[photos.Photo, str] = {}
    for record in records:  # files may spell one photo differently
        if album and (photo := album.find(record.image)):
            record.image = names.setdefault(photo, record.image)
    records = layouts.merged(records)
    add_dense(records, args, skipped)
    for record in (each for each in records if not each.captions or each.words == []):
        skipped.note("record(s) without a caption were skipped", record.place)
    return [each for each in records if each.captions and each.words != []], words


def note_lack_of_dense(records: Sequence[Record], setting: Setting, skipped: Skipped) -> None:
    for name in dict.fromkeys(record.image for record in records if setting.has_dense and not record.dense):
        skipped.note("photo(s) have no dense captions, so the model's text branch reads nothing", name)


def of_known_styles(records: Sequence[Record], setting: Setting, skipped: Skipped) -> list[Record]:
    """A rare style may occur in the validation set alone."""
    known, kept = {each.casefold() for each in setting.styles}, []
    for record in records:
        if known and (record.style or layouts.PLAIN_STYLE).casefold() not in known:
            reason = f"record(s) were skipped, as their style is none of {', '.join(setting.styles)}"
            skipped.note(reason, f"{record.place} ({record.style})")
        else:
            kept.append(record)
    return kept


def add_dense(records: Sequence[Record], args: Namespace, skipped: Skipped) -> None:
    """Dense captions belong to a photo, and must not give away its references."""
    given = args.densecap_dir and not prepared.is_encoded(args.densecap_dir)
    if args.densecap_dir and not given and not args.input_json:
        raise InputError(f"--densecap_dir {args.densecap_dir}: ids need their --input_json; else give JSON of texts")
    dense = layouts.read_dense(args.densecap_dir) if given else {}
    for record in records:
        name = Path(record.image)
        own = record.dense or dense.get(record.image) or dense.get(name.name) or dense.get(name.stem, [])
        dense[record.image] = own
    if given and not any(dense[record.image] for record in records):
        raise InputError(f"{args.densecap_dir}: has dense captions for none of these photos")
    answers = {(each.image, *words_of(text, True)) for each in records if dense[each.image] for text in each.captions}
    for record in records:
        record.dense = [text for text in dense[record.image] if (record.image, *words_of(text, True)) not in answers]
        if len(record.dense) < len(dense[record.image]):
            skipped.note("record(s) lost dense captions that repeat a reference of their photo", record.place)


def hold_out(records: Sequence[Record], args: Namespace) -> None:
    """If nothing is for validation, make it so for some photos, chosen by name alone."""
    names = {record.image for record in records if record.split == "train"}
    if args.val_share and len(names) > 1 and not any(record.split == "val" for record in records):
        held = set(sorted(names, key=cache.key_of)[: min(len(names) - 1, max(2, round(args.val_share * len(names))))])
        for record in records:
            record.split = "val" if record.split == "train" and record.image in held else record.split
        log.info("no record is for validation, so %s photos are held out", f"{len(held):,}")


class Sources:
    """Where the features of these records come from. Making one is quick; `fill` does the work."""

    def __init__(
        self, records: Sequence[Record], args: Namespace, album: photos.Album | None, skipped: Skipped
    ) -> None:
        self.args, self.skipped, self.files = args, skipped, None
        names = list(dict.fromkeys(record.image for record in records))
        if album is None:
            ids = {record.image: str(record.image if record.id is None else record.id) for record in records}
            self.files = FeatureFiles(list(ids.values()), args.input_fc_dir, args.input_att_dir, Path(args.cache_dir))
            self.key_of, self.digest = ids, self.files.digest
            return
        self.photos = {name: photo for name in names if (photo := album.find(name))}
        for name in (each for each in names if each not in self.photos):
            skipped.note(f"photo(s) are not in {', '.join(args.images[:2])}{'...' * (len(args.images) > 2)}", name)
        digests = photos.digests(list(self.photos.values()), Path(args.cache_dir))
        self.key_of, self.digest = dict(zip(self.photos, digests, strict=True)), cache.key_of(digests)

    def fill(self, stored: dict[str, Any] | None, device: torch.device) -> Features:
        """The features; photos that have none leave `key_of`."""
        store: FeatureFiles | FeatureStore
        if self.files:
            (store := self.files).fill()
        elif stored is None:
            raise InputError("this model was trained on features from elsewhere; give them with --input_att_dir")
        else:
            store = FeatureStore(Path(self.args.cache_dir), backbone.Backbone(stored, device))
            store.fill({self.key_of[name]: photo for name, photo in self.photos.items()})
        for name, key in list(self.key_of.items()):
            if key in store.unreadable:
                self.skipped.note("photo(s) cannot be read", f"{name} ({store.unreadable[key]})")
                del self.key_of[name]
        if not self.key_of:
            raise InputError(f"no photo is left: {'; '.join(self.skipped.lines())}")
        return store


def widths_of(features: Features, key: str) -> list[int]:
    return [each.shape[-1] for each in features[key]]


class Dataset:
    def __init__(
        self, records: Sequence[Record], sources: Sources, features: Features, setting: Setting, args: Namespace
    ) -> None:
        self.records = [record for record in records if record.image in sources.key_of]
        self.features, self.args, self.items = features, args, list[Item]()
        for number, record in enumerate(self.records):
            captions = [[*setting.vocabulary.encode(each[: args.max_length]), END] for each in self.words[number]]
            style = setting.style_id(*((args.style[0], "--style") if args.style else (record.style, record.place)))
            dense = setting.dense_ids(record.dense, args.rm_punc)
            self.items.append(Item(number, sources.key_of[record.image], style, dense, captions))
        if self.items and (widths := widths_of(features, self.items[0].photo)) != setting.widths:
            raise InputError(f"these features have the widths {widths}, but the model takes {setting.widths}")

    @functools.cached_property
    def words(self) -> list[list[list[str]]]:
        return [sentences_of(record, self.args.rm_punc) for record in self.records]

    def describe(self, vocabulary: Vocabulary) -> str:
        lengths = [len(each) for own in self.words for each in own]
        unknown = sum(word == UNK or word not in vocabulary.ids for own in self.words for each in own for word in each)
        return (
            f"{len(self.items):,} records of {len({each.image for each in self.records}):,} photos, {len(lengths):,} "
            f"captions ({sum(each > self.args.max_length for each in lengths):,} cut at {self.args.max_length} words), "
            f"{unknown / max(1, sum(lengths)):.1%} unknown words"
        )

    def plan(self, epoch: int) -> list[list[Item]]:
        """An epoch's global batches. Photos are shuffled whole, so that each is projected once for all its styles."""
        groups = by_photo(self.items)
        order = keyed_rng(self.args.seed, "order", epoch).permutation(len(groups))
        return list(windows((item for index in order for item in groups[index]), self.args.batch_size))

    def drawn(self, item: Item, epoch: int) -> Item:
        """With `seq_per_img` of its captions: a run of them, or draws with replacement if it has too few."""
        wanted, captions = self.args.seq_per_img, item.captions
        if wanted in (None, len(captions)):
            return item
        rng = keyed_rng(self.args.seed, "captions", epoch, item.number)
        if len(captions) < wanted:
            return item._replace(captions=[captions[each] for each in rng.integers(len(captions), size=wanted)])
        start = rng.integers(len(captions) - wanted + 1)
        return item._replace(captions=captions[start : start + wanted])

    def sample_features(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Those of photos from all over the set: whole ones, and regions."""
        keys = list(dict.fromkeys(item.photo for item in self.items))
        wholes, cells = zip(*(self.features[key] for key in keys[:: 1 + len(keys) // SAMPLED_PHOTOS]), strict=True)
        return torch.from_numpy(np.stack(wholes)).float(), torch.from_numpy(np.concatenate(cells)).float()


def sentences_of(record: Record, rm_punc: bool) -> list[list[str]]:
    if record.words is None:
        record.words = [words_of(each, rm_punc) for each in record.captions]
    return record.words


class Corpus:
    """A run's data. Reading it gives the `digests`; `prepare` then does the slow part."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.skipped = locate(args), Skipped()
        album = album_of(self.args, self.skipped)
        records, self.words = read(self.args, album, self.skipped)
        hold_out(records, args)
        self.train = [record for record in records if record.split == "train"]
        self.valid = [record for record in records if record.split == "val"][: args.val_images_use]
        if not self.train:
            splits = ", ".join(f"{count:,} for {split}" for split, count in Counter(x.split for x in records).items())
            raise InputError(
                f"no record is for training ({'; '.join([splits or 'none at all', *self.skipped.lines()])})"
            )
        self.sources = Sources(self.train + self.valid, self.args, album, self.skipped)
        self.digests: dict[str, str | None] = {
            "captions": cache.key_of([self.words, *map(_content, self.train)]),
            "validation captions": cache.key_of(list(map(_content, self.valid))),
            "photos": self.sources.digest,
        }

    def backbone(self, origin: dict[str, Any] | None) -> dict[str, Any] | None:
        """A model that is gone on from brings its own, so no network is needed."""
        args, own = self.args, origin and origin["backbone"]
        if args.input_att_dir:
            return None
        same = own and (own["name"], own["grid"]) == (args.backbone, args.feature_grid)
        return own if same else backbone.fetch(args.backbone, args.feature_grid)

    def prepare(
        self, stored: dict[str, Any] | None, origin: dict[str, Any] | None, device: torch.device
    ) -> tuple[Setting, Dataset, Dataset]:
        args, features, key_of = self.args, self.sources.fill(stored, device), self.sources.key_of
        if not (usable := [record for record in self.train if record.image in key_of]):
            raise InputError(f"no training photo is left: {'; '.join(self.skipped.lines())}")
        setting = Setting.of(origin | {"backbone": stored}) if origin else self._learn(usable, features, stored)
        if origin:
            self._check_fit(usable, setting)
        valid, trained_on = of_known_styles(self.valid, setting, self.skipped), {each.image for each in usable}
        for record in (each for each in valid if each.image in trained_on):
            self.skipped.note("validation record(s) are of photos that are also trained on", record.place)
        if args.data_dir or args.captions or args.input_json:  # the demo has such photos on purpose
            note_lack_of_dense(usable + valid, setting, self.skipped)
        self.skipped.report()
        sets = [Dataset(records, self.sources, features, setting, args) for records in (usable, valid)]
        for name, dataset in zip(("train", "valid"), sets, strict=True):
            log.info("%s: %s", name, dataset.describe(setting.vocabulary))
        if setting.styles:
            log.info(
                "%d styles: %s%s",
                len(setting.styles),
                ", ".join(setting.styles[:10]),
                ", ..." * (len(setting.styles) > 10),
            )
        return setting, sets[0], sets[1]

    def _check_fit(self, records: Sequence[Record], setting: Setting) -> None:
        """A model that is gone on from cannot gain or lose a part."""
        for flag, in_model, in_data in (
            ("use_styles", bool(setting.styles), any(record.style for record in records)),
            ("use_dense_captions", setting.has_dense, any(record.dense for record in records)),
        ):
            if in_model != (wanted := getattr(self.args, flag)) and (in_data or not wanted):
                raise InputError(f"the starting model was trained as with --{flag} {str(in_model).lower()}; give that")

    def _learn(self, records: Sequence[Record], features: Features, stored: dict[str, Any] | None) -> Setting:
        args = self.args
        styles = sorted({record.style for record in records if record.style and args.use_styles})
        dense = {record.image: record.dense[:DENSE_CAPTIONS] for record in records if args.use_dense_captions}
        sentences = [each for record in records for each in sentences_of(record, args.rm_punc)]
        sentences += [words_of(text, args.rm_punc) for own in dense.values() for text in own]
        vocabulary = Vocabulary(self.words) if self.words else Vocabulary.learn(sentences, args.word_count_threshold)
        if len(vocabulary.words) < 2:
            raise InputError(
                f"no word occurs more than {args.word_count_threshold} times; lower --word_count_threshold"
            )
        widths = widths_of(features, self.sources.key_of[records[0].image])
        return Setting(vocabulary, styles, any(dense.values()), widths, stored)


def _content(record: Record) -> list[Any]:
    return [record.image, record.style, record.captions, record.dense, record.words]


def evaluation_set(args: Namespace, setting: Setting, device: torch.device) -> Dataset:
    """The records of `input`, or else of the run's own files; of `split`, which for those is `val` unless given."""
    skipped, split = Skipped(), args.split or (None if args.input else "val")
    if args.input:
        args = Namespace(**vars(args) | {"captions": args.input, "val_captions": None, "input_json": None})
    args = locate(args)
    album = album_of(args, skipped)
    records, _ = read(args, album, skipped)
    if not args.input:
        hold_out(records, args)
    splits = sorted({str(record.split) for record in records})
    if not (records := [record for record in records if split in (None, record.split)]):
        raise InputError(f"no record to evaluate; the splits with captions are: {', '.join(splits) or 'none'}")
    if not split and len(splits) > 1:
        log.warning("evaluating the splits %s together; choose one with --split", ", ".join(splits))
    records = records[: args.val_images_use] if split == "val" or "val_images_use" in args.given else records
    if not (args.input or args.style) and not (records := of_known_styles(records, setting, skipped)):
        raise InputError(f"no record to evaluate: {'; '.join(skipped.lines())}")
    note_lack_of_dense(records, setting, skipped)
    sources = Sources(records, args, album, skipped)
    dataset = Dataset(records, sources, sources.fill(setting.backbone, device), setting, args)
    skipped.report()
    return dataset
