"""Photos in folders and zip files: finding them by name, telling them apart by content, and decoding them."""

import contextlib
import functools
import hashlib
import io
import itertools
import os
import time
import unicodedata
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from common.cli.errors import InputError, require
from common.data import cache
from common.data.skipped import Skipped
from common.logs import progress
from common.storage import paths
from tasks.caption import splits

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic"})
FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF"  # Pillow hands some others to outside programs
LARGEST_FILE = 1 << 28  # bytes
MOST_PIXELS = 170_000_000
ORIENTATION = 0x0112  # the EXIF tag, and for each of its values the turn that sets the photo upright
TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE",
    8: "ROTATE_90",
}  # fmt: skip


class UnreadableError(Exception):
    """Why a photo cannot be decoded."""


@dataclass(frozen=True)
class Photo:
    source: Path  # what the user named: a folder, a zip file, or the photo itself
    name: str  # its path inside a folder or zip file
    archive: zipfile.ZipFile | None = field(default=None, compare=False)

    @functools.cached_property
    def path(self) -> Path:
        return self.source / self.name if self.archive or self.source.is_dir() else self.source

    @property
    def folders(self) -> tuple[str, ...]:
        """Those that it lies in, from the one that the user named down."""
        return self.source.name, *PurePosixPath(self.name).parent.parts

    def note_read(self) -> None:
        paths.note_read(self.source if self.archive else self.path, "photo")

    def stamp(self) -> list[int] | None:
        """What changes whenever the content does. None for a file so new that it could change unnoticed."""
        if self.archive:
            entry = self.archive.getinfo(self.name)
            return [entry.file_size, entry.CRC]
        stat = self.path.stat()
        settled = time.time() - stat.st_mtime > cache.SETTLED_SECONDS
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] if settled else None

    def read(self) -> bytes:
        try:
            size = self.archive.getinfo(self.name).file_size if self.archive else self.path.stat().st_size
            if size > LARGEST_FILE:
                raise UnreadableError(f"larger than the limit of {LARGEST_FILE >> 20} MiB")
            return self.archive.read(self.name) if self.archive else self.path.read_bytes()
        except Exception as error:  # a damaged or encrypted zip entry shows as almost any exception
            raise UnreadableError(getattr(error, "strerror", None) or str(error) or repr(error)) from error

    def open(self) -> "Image":
        pillow = require("PIL.Image", "caption", "pillow")
        pillow.init()
        content = self.read()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of odd metadata, and of sizes that are checked here
                image = pillow.open(
                    io.BytesIO(content),
                    formats=[image_format for image_format in FORMATS if image_format in pillow.OPEN],
                )
                if image.width * image.height > MOST_PIXELS:
                    raise UnreadableError(f"more than the limit of {MOST_PIXELS:,} pixels")
                return upright_rgb(image)
        except pillow.UnidentifiedImageError as error:
            raise UnreadableError(f"not a picture in one of the formats {', '.join(FORMATS)}") from error
        except MemoryError as error:
            raise UnreadableError("too large to decode in the memory that is free") from error
        except Exception as error:  # and so does a damaged picture
            raise UnreadableError(str(error) or repr(error)) from error


def upright_rgb(image: "Image") -> "Image":
    """As a viewer shows it: turned as its EXIF data says, in 8-bit RGB, and white where it is transparent."""
    from PIL import Image

    image.load()  # which turns a TIFF already
    turn = None
    with contextlib.suppress(Exception):  # odd metadata fails in any way, and `exif_transpose` would rewrite all of it
        turn = TURNS.get(image.getexif().get(ORIENTATION, 1))
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    image = image.convert("RGB")
    return image.transpose(Image.Transpose[turn]) if turn else image


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """32 bits state no range, so white is the first of 1, 255 and 65535 that fits, or else the highest value."""
    if values.itemsize == 2:
        return (values.clip(min=0) >> 8).astype(np.uint8)
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    values -= min(0, values.min())
    highest = values.max()
    white = next((level for level in (1, 255, 65535) if highest <= 1.1 * level), highest)  # filters overshoot a little
    return (values * (255 / white)).round().clip(0, 255).astype(np.uint8)


def list_photos(sources: Iterable[str | Path], skipped: Skipped | None = None) -> list[Photo]:
    """Source by source, and sorted within each. Hidden files and folders are left out, and other files counted."""
    photos = []
    for source in map(Path, sources):
        for photo in sorted(_files_of(source), key=lambda photo: photo.name):
            if photo.path == source or PurePosixPath(photo.name).suffix.lower() in SUFFIXES:
                photo.note_read()
                photos.append(photo)
            elif skipped:
                skipped.note("file(s) that are no photos by their name were skipped", str(photo.path))
    return photos


def _files_of(source: Path) -> Iterator[Photo]:
    if not source.exists():
        raise InputError(f"{source}: no such photo, folder or zip file")
    if source.is_dir():
        seen = set()
        for folder, inner, names in os.walk(source, followlinks=True):
            seen.add(os.path.realpath(folder))
            inner[:] = sorted(
                subfolder
                for subfolder in inner
                if _shown(subfolder) and os.path.realpath(Path(folder, subfolder)) not in seen
            )
            inside = Path(folder).relative_to(source)
            yield from (Photo(source, (inside / name).as_posix()) for name in names if _shown(name))
    elif source.suffix.lower() == ".zip":
        try:
            archive = zipfile.ZipFile(source)
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(f"{source}: cannot be read as a zip file: {error}") from error
        yield from (Photo(source, name, archive) for name in archive.namelist() if name[-1:] != "/" and _shown(name))
    else:
        yield Photo(source, source.name)


def _shown(name: str) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(name).parts)


def _parts(name: str) -> list[str]:
    return [part for part in unicodedata.normalize("NFC", name).replace("\\", "/").split("/") if part not in ("", ".")]


class Album:
    """Finds the photo that a caption file means, whatever its letter case, missing suffix or outer folders."""

    def __init__(
        self,
        sources: Iterable[str | Path],
        skipped: Skipped,
        strict: bool = True,
        moved: bool = True,
        names: Iterable[str] = (),
    ) -> None:
        """`moved` lets a photo of the right name stand in where its folder seems to have been renamed.

        Unless `strict`, as in a run that began in format 1, it may do so from any folder. `names` will be looked for.
        """
        self.skipped = skipped
        self.strict = strict
        self.moved = moved
        self.wants_train_folder = any(splits.of_folder(PurePosixPath(name).parent.name) == "train" for name in names)
        self.folders: set[str] = set()
        self.by_ending: dict[tuple[str, ...], list[Photo]] = {}
        self.find = functools.cache(self._find)
        self._taken_for: dict[Photo, list[str]] = {}
        for photo in list_photos(sources):
            *folders, name = _parts(photo.path.absolute().as_posix().casefold())
            self.folders.update(folders[-1:])
            for start, last in itertools.product(range(len(folders) + 1), {name, PurePosixPath(name).stem}):
                self.by_ending.setdefault((*folders[start:], last), []).append(photo)

    def name_beside(self, name: str, folder: Path | None) -> str:
        """Of several photos with one name, a caption file in `folder` means the one that lies there too."""
        wanted = _parts(name.casefold())
        if folder is None or len(self.by_ending.get(tuple(wanted), ())) < 2:
            return name
        outer = _parts(os.path.abspath(folder))
        for start in reversed(range(len(outer))):
            if len(self.by_ending.get((*map(str.casefold, outer[start:]), *wanted), ())) == 1:
                return "/".join([*outer[start:], name])
        return name

    def _find(self, name: str) -> Photo | None:
        wanted = _parts(name.casefold())
        ending = next(filter(self.by_ending.__contains__, (tuple(wanted[at:]) for at in range(len(wanted)))), None)
        if ending is None or (len(ending) == 1 < len(wanted) and wanted[-2] in self.folders):
            return None  # its folder is there, so a photo of that name elsewhere is another one
        candidates = self.by_ending[ending]
        exact = [photo for photo in candidates if _parts(photo.name) == _parts(name)]
        first, *others = (
            exact or [photo for photo in candidates if _parts(photo.name)[-1] == _parts(name)[-1]] or candidates
        )
        if self.strict and len(ending) < len(wanted) and not self._may_have_moved(wanted, len(ending), first):
            return None
        for other in others:
            if _digest(other) != _digest(first):
                raise InputError(f"{name} could be {first.path} or {other.path}; give its folder and suffix too")
        if len(ending) == 1 < len(wanted):
            earlier = self._taken_for.setdefault(first, wanted)
            if self.strict and earlier[-2] != wanted[-2]:
                raise InputError(f"{first.path} could be {'/'.join(earlier)} or {name}; --images needs their folders")
            self.skipped.note("photo(s) were found by their name alone, in another folder", f"{name} as {first.path}")
        return first

    def _may_have_moved(self, wanted: list[str], shared: int, photo: Photo) -> bool:
        """Whether the photo is the wanted one, though only the last `shared` parts of their paths agree."""
        folder = wanted[-shared - 1]
        actual = _parts(photo.path.absolute().as_posix())[:-shared][-1:]
        split = splits.of_folder(folder)
        actual_split = splits.of_folder("".join(actual))
        if split and actual_split:
            return split == actual_split
        if shared > 1:
            return True
        if actual_split or not self.moved:
            return False
        if split and folder in wanted[-1]:  # as in COCO's names
            return True
        if split:  # splits often share names, and a clash shows only if the training photos are looked for too
            return self.wants_train_folder and len(self.folders) == 1
        return "/" not in photo.name or len(self.folders) == 1


def digests(photos: Sequence[Photo], cache_dir: Path) -> list[str]:
    """A hash of each photo's content, remembered for as long as its stamp stays the same."""
    memos = {
        source: cache_dir / "digests" / f"photos-{cache.key_of(str(source.resolve()))}"
        for source in {photo.source for photo in photos}
    }
    known: dict[Path, dict[str, Any]] = {source: cache.recall(memo) or {} for source, memo in memos.items()}
    photo_digests = []
    changed = set()
    for photo in progress(photos, "checking photos", "photos"):
        photo.note_read()
        try:
            stamp = photo.stamp()
        except OSError:  # a broken link, which extraction will report
            stamp = None
        if stamp is None or known[photo.source].get(photo.name, [None])[0] != stamp:
            known[photo.source][photo.name] = [stamp, _digest(photo)]
            changed.add(photo.source)
        photo_digests.append(known[photo.source][photo.name][1])
    for source in changed:
        cache.remember(memos[source], known[source])
    return photo_digests


def _digest(photo: Photo) -> str:
    try:
        content = photo.read()
    except UnreadableError as error:
        content = f"unreadable: {error}".encode(errors="replace")
    return hashlib.sha256(content).hexdigest()[:24]
