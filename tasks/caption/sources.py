"""Where the features of records come from: photos and a backbone, or files that were made elsewhere."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from common.cli.errors import InputError
from common.data import cache
from common.data.skipped import Skipped
from tasks.caption import backbone, photos
from tasks.caption.feature_files import FeatureFiles
from tasks.caption.feature_store import FeatureStore
from tasks.caption.inputs import Inputs
from tasks.caption.records import Record


class Sources:
    """`key_of` maps a record's photo to the key of its `features`, which `fill` extracts."""

    def __init__(self, records: Sequence[Record], inputs: Inputs) -> None:
        self.args = inputs.args
        self.cache_dir = Path(inputs.args.cache_dir)
        self.faults: dict[str, tuple[str, str]] = {}  # photo -> what is wrong, as `Skipped.note` takes it
        self._files: FeatureFiles | None = None
        self._store: FeatureStore | None = None
        if inputs.album is None:
            self.key_of = {record.image: record.feature_id for record in records}
            self._files = self._feature_files(records)
            self._files.fill()
            self._note_unreadable(self._files.unreadable)
            return
        places = ", ".join(self.args.images[:2]) + "..." * (len(self.args.images) > 2)
        self._photos = {}
        for record in records:
            if photo := inputs.album.find(record.image):
                self._photos[record.image] = photo
            else:
                self.faults[record.image] = f"photo(s) are not in {places}", record.image
        self.key_of = dict(zip(self._photos, photos.digests(list(self._photos.values()), self.cache_dir), strict=True))

    def _feature_files(self, records: Sequence[Record]) -> FeatureFiles:
        ids = {record.image: record.feature_id for record in records}
        return FeatureFiles(list(ids.values()), self.args)

    def _note_unreadable(self, causes: dict[str, str]) -> None:
        for name, key in self.key_of.items():
            if key in causes:
                self.faults[name] = "photo(s) cannot be read", f"{name} ({causes[key]})"

    @property
    def features(self) -> FeatureFiles | FeatureStore:
        store = self._files or self._store
        assert store, "call `fill` first"
        return store

    def digest(self, records: Sequence[Record]) -> str:
        if self._files:
            return self._feature_files(records).digest
        names = dict.fromkeys(record.image for record in records)
        return cache.key_of([self.key_of[name] for name in names if name in self.key_of])

    def contents(self) -> Mapping[str, Hashable]:
        """For each photo that is there, what all its copies share."""
        if not self._files:
            return self.key_of
        hashes = self._files.contents()
        return {name: hashes[key] for name, key in self.key_of.items() if key in hashes}

    def fill(self, records: Sequence[Record], stored: dict[str, Any] | None, device: torch.device) -> None:
        if self._files:
            return
        if stored is None:
            raise InputError("this model was trained on features from elsewhere; give them with --input_att_dir")
        self._store = self._store or FeatureStore(self.args, backbone.Backbone(stored, device))
        names = [record.image for record in records if record.image in self._photos]
        self._store.fill({self.key_of[name]: self._photos[name] for name in names})
        self._note_unreadable(self._store.unreadable)

    def usable(self, records: Sequence[Record], skipped: Skipped) -> list[Record]:
        """Without those whose photos are missing or have proved unreadable, which are counted."""
        for name in dict.fromkeys(record.image for record in records if record.image in self.faults):
            skipped.note(*self.faults[name])
        return [record for record in records if record.image not in self.faults]

    def require(self, records: Sequence[Record], purpose: str) -> None:
        """A score is of all its records, or it is not given."""
        faults = Skipped()
        flag = "--input_att_dir" if self._files else "--images"
        if len(self.usable(records, faults)) < len(records):
            raise InputError(
                f"{purpose} needs every photo, but {faults.summary()}. Give their folder with {flag}, "
                "or take their records out of the caption file"
            )
