"""From flags to records: finding the caption files and the photos, and giving each record its split."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from common.cli.errors import InputError
from common.data import held_out
from common.data.lines import COMPRESSED
from common.data.skipped import Skipped
from common.logs import log
from common.storage import paths
from tasks.caption import demo, layouts, photos, prepared, splits
from tasks.caption.columns import Options
from tasks.caption.records import Record, merged
from tasks.caption.text import words_of

CAPTION_PATHS = "captions", "val_captions", *prepared.PER_SPLIT, "metadata_json", "densecap_dir"
FEATURE_PATHS = "images", "input_fc_dir", "input_att_dir"
PATHS = "data_dir", *CAPTION_PATHS, *FEATURE_PATHS
# What --data_dir may hold; the first group with a match is taken.
KNOWN_FILES = (
    ["captions.*"],
    ["train.json*", "val.json*", "test.json*", "train.csv*", "val.csv*", "test.csv*", "train.tsv*", "test.tsv*"],
    ["dataset_*.json*"],
    ["Flickr8k.token.txt*", "*/Flickr8k.token.txt*", "**/funny_train.txt", "**/romantic_train.txt"],
    ["captions_*.json*", "annotations/captions_*.json*"],
    ["metadata.*", "*/metadata.*"],
)


class Inputs:
    """All `records` that the flags name, also those without a caption, which may still hold a photo out."""

    def __init__(self, args: Namespace, skipped: Skipped, format_1: bool = False) -> None:
        """A run that began in `format_1` keeps the rules by which it was split."""
        self.args = locate(args, format_1)
        self.skipped = skipped
        self.options = Options.of(args, format_1)
        if not (self.args.images or args.input_att_dir):
            raise InputError("name the photos with --images, or their features with --input_att_dir")
        self.words: list[str] | None = None  # of a prepared vocabulary
        records = self._read()
        strict = not format_1 or args.verb == "eval"
        # The run's own folder of photos says nothing of where those of another caption file are.
        moved = not args.input or not args.given.isdisjoint({"images", "data_dir"})
        names = (record.image for record in records)
        self.album = None if args.input_att_dir else photos.Album(self.args.images, skipped, strict, moved, names)
        self._name_alike(records)
        if not format_1:
            splits.set_by_photo_folders(records, {record.image: self._folders_of(record) for record in records})
        self.records = merged(records)
        add_dense(self.records, args, skipped, format_1)
        self.captioned = [record for record in self.records if record.captions and record.words != []]

    def _read(self) -> list[Record]:
        args = self.args
        reader = layouts.Reader(self.options, self.skipped)
        if args.input_json:
            records, self.words = prepared.read(args)
        else:
            records = reader.read(args.captions)
        for record in records:
            if record.split == "val" and args.val_captions:
                record.split = splits.REPLACED
        records += reader.read(args.val_captions or [], "val")
        reader.check_columns([*(args.captions or [args.input_json]), *(args.val_captions or [])])
        for record in records:
            if not record.captions or record.words == []:
                self.skipped.note("record(s) without a caption were skipped", record.place)
        if args.data_dir and not self.options.format_1 and not args.input:
            # Another validation set would only contradict the data's own, as COCO's does Karpathy's.
            wanted = {"test"} if any(record.split == "val" for record in records) else {"val", "test"}
            for path, split in _other_files(args, wanted):
                records += self._held_out_in(path, split)
        return records

    def _held_out_in(self, path: Path, split: str) -> list[Record]:
        """Only the photos: the file may as well hold predictions, which must not become references."""
        try:
            records = layouts.Reader(self.options, Skipped()).read([path], captioned=False)
        except InputError as error:
            if path.name.split(".")[0].lower() in held_out.SPLITS:
                raise InputError(f"{error}. It is named as {splits.HELD_OUT[split]}; mend or move it") from error
            log.info("%s is not a list of photos (%s)", path, error)
            return []
        records = [record for record in records if record.split in (None, split)]
        log.info("%s is named as %s, so its photos are not trained on", path, splits.HELD_OUT[split])
        return [Record(record.image, record.place, split=split, id=record.id, folder=path.parent) for record in records]

    def _name_alike(self, records: Iterable[Record]) -> None:
        """Files may spell one photo differently, and two photos the same."""
        names: dict[photos.Photo, str] = {}
        for record in records:
            if self.album and (photo := self.album.find(name := self.album.name_beside(record.image, record.folder))):
                record.image = names.setdefault(photo, name)

    def _folders_of(self, record: Record) -> Sequence[str]:
        photo = self.album.find(record.image) if self.album else None
        return photo.folders if photo else PurePosixPath(record.image).parent.parts


def locate(args: Namespace, format_1: bool = False) -> Namespace:
    """A copy of the settings with the files of `data_dir`, or of the demo, filled in."""
    located = Namespace(**vars(args))
    folder = args.data_dir and Path(args.data_dir)
    if hidden := [name for name in PATHS if paths.has_hidden(getattr(args, name))]:
        captions = "" if args.input else "name the captions to score with --input, and "
        raise InputError(
            f"a model outside its run folder does not know where its --{hidden[0]} was; "
            f"{captions}give the photos as --images, or their features as --input_att_dir"
        )
    if not (folder or args.captions or args.input_json):
        if not args.demo_scenes:
            raise InputError("name the data: --captions with --images, --data_dir, or --input_json with its files")
        folder = demo.write(Path(args.cache_dir), args.demo_scenes)
        log.info("the data is synthetic: drawn scenes of two shapes")
    if folder and not folder.is_dir():
        raise InputError(f"--data_dir {folder}: no such folder")
    if folder and not (args.captions or args.input_json):
        located.captions = next(filter(None, (_data_files(folder, group) for group in KNOWN_FILES)), None)
        if not located.captions:
            raise InputError(f"{folder}: holds no caption file that is known by its name; give it as --captions")
        if not format_1:
            located.captions += _validation_beside(located.captions)
    if folder and not (args.images or args.input_att_dir):
        located.images = [str(folder), *map(str, sorted(folder.glob("*.zip")))]
    return located


def _data_files(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Not backups or archives."""
    files = []
    for path in (path for pattern in patterns for path in sorted(folder.glob(pattern))):
        plain = path.with_suffix("") if path.suffix in COMPRESSED else path
        if plain.suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".txt") and not path.name.startswith("."):
            files.append(str(path))
    return files


def _validation_beside(files: Sequence[str]) -> list[str]:
    """`valid.csv` or its like beside `train.csv`, unless it is among the `files` already."""
    first = Path(files[0])
    stem, _, suffixes = first.name.partition(".")
    if stem != "train" or any(Path(name).name.startswith("val.") for name in files):
        return []
    return _data_files(first.parent, [f"{word}.{suffixes}" for word in ("val", "valid", "validation", "dev")])


def _other_files(args: Namespace, wanted: set[str]) -> Iterator[tuple[Path, str]]:
    """Those in `data_dir` that no flag names, and that are named as one of the `wanted` splits."""
    names = *(args.captions or []), *(args.val_captions or []), args.input_json, args.output, args.predictions
    named = {Path(name).resolve() for name in names if name}
    patterns = "*", "annotations/*", "*/metadata.*", "*/captions.*"
    for path in map(Path, _data_files(Path(args.data_dir), patterns)):
        if path.resolve() not in named and (split := splits.of_file(path)) in wanted:
            yield path, str(split)


def add_dense(records: Sequence[Record], args: Namespace, skipped: Skipped, format_1: bool = False) -> None:
    """Dense captions belong to a photo, and must not give away its references."""
    given = args.densecap_dir and not prepared.is_encoded(args.densecap_dir)
    if args.densecap_dir and not given and not args.input_json:
        raise InputError(f"--densecap_dir {args.densecap_dir}: ids need their --input_json; else give JSON of texts")
    listed = layouts.read_dense(args.densecap_dir, args.encoding) if given else {}
    dense = listed if format_1 else {}  # there, a photo's own also served others of its name
    owners: dict[str, str] = {}
    for record in records:
        path = Path(record.image)
        key = next(filter(listed.get, (record.image, path.name, path.stem)), "")
        if key and not record.dense and not format_1 and owners.setdefault(key, record.image) != record.image:
            raise InputError(f"{args.densecap_dir}: {key} could be {owners[key]} or {record.image}; name it in full")
        dense[record.image] = record.dense or dense.get(record.image) or listed.get(key, [])
    if given and not any(dense[record.image] for record in records):
        raise InputError(f"{args.densecap_dir}: has dense captions for none of these photos")
    answers = {
        (record.image, *words_of(text, True)) for record in records if dense[record.image] for text in record.captions
    }
    for record in records:
        record.dense = [text for text in dense[record.image] if (record.image, *words_of(text, True)) not in answers]
        if len(record.dense) < len(dense[record.image]):
            skipped.note("record(s) lost dense captions that repeat a reference of their photo", record.place)
