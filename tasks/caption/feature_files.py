"""Features that were extracted elsewhere, one array for each id, gathered into one HDF5 file."""

import hashlib
import io
import json
import posixpath
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np
import torch

from common.cli.errors import InputError, require
from common.data import cache, held_out
from common.logs import progress
from common.storage import checkpoints
from tasks.caption import photos, splits

LARGEST = float(np.finfo(np.float16).max)


class FeatureFiles:
    """Like a `FeatureStore`, but indexed by id, and with any number of regions."""

    def __init__(self, ids: Sequence[str], args: Namespace) -> None:
        self.args = args
        self.ids = list(dict.fromkeys(ids))
        self.cache_dir = Path(args.cache_dir)
        self.fc = Path(args.input_fc_dir) if args.input_fc_dir else None
        self.att = Path(args.input_att_dir)
        self.digest = cache.key_of([self.ids, [self._digests(source) for source in (self.fc, self.att) if source]])
        self.unreadable: dict[str, str] = {}

    def _digests(self, source: Path) -> Any:
        if not source.exists():
            raise InputError(f"{source}: no such folder or file of features")
        if not _has_file_per_photo(source):
            return cache.digest(source / "data.mdb" if source.is_dir() else source, self.cache_dir)
        files = [photos.Photo(source, str(path.relative_to(source))) for path in _owners(source, self.ids)]
        return photos.digests(files, self.cache_dir)

    def fill(self) -> None:
        self.file = cache.cached(self.args, "caption-feature-files", self.digest, self._gather, without=["encoding"])
        self.unreadable = json.loads(self.file["unreadable"][()])
        ends = self.file["ends"][:].tolist()
        self.places = dict(zip(self.ids, zip(range(len(ends)), [0, *ends], ends, strict=False), strict=True))

    def contents(self) -> dict[str, bytes]:
        """A hash of the features of each id that has any."""
        return {name: row.tobytes() for name, row in zip(self.ids, self.file["hashes"][:], strict=True) if row.any()}

    def __getitem__(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        row, start, end = self.places[name]
        return self.file["whole"][row], self.file["cells"][start:end]

    def _gather(self, file: cache.Draft) -> None:
        assert self.att
        read_att = _reader(self.att)
        read_fc = self.fc and _reader(self.fc)
        ends = []
        unreadable = {}
        end = 0
        hashes = np.zeros((len(self.ids), 16), np.uint8)
        for row, name in enumerate(progress(self.ids, "reading features", "photos")):
            try:
                whole = np.ravel(read_fc(name)) if read_fc else None
                cells = regions(read_att(name), None if whole is None else len(whole))
                whole = cells.mean(0) if whole is None else whole
                if not all(abs(features).max() <= LARGEST for features in (whole, cells)):
                    raise ValueError("it holds values that are not finite in float16")
            except Exception as error:  # a damaged array shows as almost any exception
                unreadable[name] = f"{getattr(error, 'filename', '') or ''} {getattr(error, 'strerror', error)}".strip()
                ends.append(end)
                continue
            if "whole" not in file:
                file.create_dataset("whole", (len(self.ids), len(whole)), np.float16)
                file.append("cells", cells[:0].astype(np.float16), chunk=16)
            if (widths := (len(whole), cells.shape[1])) != (known := (file["whole"].shape[1], file["cells"].shape[1])):
                raise InputError(f"{self.att}: the features of {name} have the widths {widths}, earlier ones {known}")
            whole = whole.astype(np.float16)
            cells = cells.astype(np.float16)
            end += len(cells)
            file["whole"][row] = whole
            file.append("cells", cells, chunk=16)
            hashes[row] = list(hashlib.sha256(whole.tobytes() + cells.tobytes()).digest()[:16])
            ends.append(end)
        file["ends"] = np.array(ends, np.int64)
        file["unreadable"] = json.dumps(unreadable)
        file["hashes"] = hashes


def regions(array: np.ndarray, width: int | None) -> np.ndarray:
    """(regions, width), from a list of regions or a grid with its channels first or last."""
    array = np.atleast_2d(array.squeeze())
    if array.ndim > 3 or not array.size:
        raise ValueError(f"the shape {array.shape} is neither a grid nor a list of regions")
    square_last = array.ndim == 3 and array.shape[0] != array.shape[1] == array.shape[2]
    if square_last or array.shape[0] == width != array.shape[-1]:
        array = np.moveaxis(array, 0, -1)
    return array.reshape(-1, array.shape[-1])


def check_bare_names(ids: Sequence[str], args: Namespace, with_training_photos: bool) -> None:
    """`0.npy` stands in for `test/0.png`, but it must not be the file of `train/0.png`.

    If the `ids` include the training photos, such a clash shows. Otherwise the folders have to vouch for it.
    """
    for flag in ("input_att_dir", "input_fc_dir"):
        if not getattr(args, flag) or not _has_file_per_photo(source := Path(getattr(args, flag))):
            continue
        for path, name in _owners(source, ids).items():
            folder = PurePosixPath(name).parent.name
            if with_training_photos or not folder or path.parent != source or not path.exists():
                continue
            problem = f"{path} may be the features of another photo than {name}"
            split = splits.of_folder(folder)
            if not split and flag not in args.given:
                raise InputError(f"{problem}; name the folder of these photos' features with --{flag}")
            if split and split not in held_out.splits_named(source.name) and folder not in path.name:
                raise InputError(
                    f"{problem}, as splits often share names. Give --{flag} a folder that is named for this split, "
                    f"such as {source.name}_{split}; a link will do"
                )


def _has_file_per_photo(source: Path) -> bool:
    return source.is_dir() and not (source / "data.mdb").exists()


def _owners(folder: Path, ids: Iterable[str]) -> dict[Path, str]:
    """The file of each id, which no other may have."""
    owners: dict[Path, str] = {}
    for name in ids:
        path = _file_of(folder, name)
        if owners.setdefault(path, name) != name:
            raise InputError(
                f"{path} could be the features of {owners[path]} or of {name}; "
                "give each its own file, in folders as the photos have them"
            )
    return owners


def _file_of(folder: Path, name: str) -> Path:
    stems = name.lstrip("/"), posixpath.splitext(name.lstrip("/"))[0], Path(name).name, Path(name).stem
    paths = [folder / f"{stem}{suffix}" for stem in dict.fromkeys(stems) for suffix in (".npy", ".npz")]
    return next((path for path in paths if path.exists()), paths[0])


def _decode(content: Any) -> np.ndarray:
    if content is None:
        raise ValueError("no entry has this id")
    if isinstance(content, bytes):
        content = np.load(io.BytesIO(content), allow_pickle=False)
    if isinstance(content, np.lib.npyio.NpzFile):
        content = content["feat" if "feat" in content else "z"]
    return content.float().numpy() if isinstance(content, torch.Tensor) else np.asarray(content, np.float32)


def _reader(source: Path) -> Callable[[str], np.ndarray]:
    if source.suffix.lower() == ".lmdb" or (source / "data.mdb").exists():
        lmdb = require("lmdb", "lmdb")
        try:
            transaction = lmdb.open(str(source), subdir=source.is_dir(), readonly=True, lock=False).begin()
        except lmdb.Error as error:
            raise InputError(f"{source}: cannot be read as LMDB: {error}") from error
        return lambda name: _decode(transaction.get(name.encode()))
    if source.is_dir():
        return lambda name: _decode(_file_of(source, name).read_bytes())
    entries = h5py.File(source, "r", locking=False) if h5py.is_hdf5(source) else _dictionary(source)
    return lambda name: _decode(entries.get(name))


def _dictionary(path: Path) -> dict[str, Any]:
    rebuild = np.zeros(0).__reduce__()[0]
    arrays: list[Any] = [np.ndarray, np.dtype, *(type(np.dtype(kind)) for kind in "efd")]
    arrays += [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    with torch.serialization.safe_globals(arrays):
        content = checkpoints.read(path, old_format=True)
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a dict of id -> features")
    return {str(name): value for name, value in content.items()}
