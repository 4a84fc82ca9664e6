"""The vocabulary, styles and widths that a model is built on."""

import functools
import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from common.cli.errors import InputError
from common.data.skipped import Skipped
from common.storage.checkpoints import FORMAT_VERSION
from tasks.caption import backbone
from tasks.caption.batch import DENSE_CAPTIONS, Features
from tasks.caption.judge import Judge
from tasks.caption.records import PLAIN_STYLE, Record
from tasks.caption.retrieval import Retriever, Texts
from tasks.caption.text import FUNCTION_WORDS, Vocabulary, text_of, words_of


@dataclass
class DataSpec:
    """Every .pth carries it. The defaults are what models of format 1 have."""

    vocabulary: Vocabulary
    styles: list[str]
    has_dense: bool
    widths: list[int]  # of the features of a whole photo, and of a region
    backbone: dict[str, Any] | None  # None if the features were extracted elsewhere
    any_script: bool = False  # which tokens it has; see text.py
    bad_endings: list[str] = field(default_factory=lambda: sorted(FUNCTION_WORDS))  # no training caption ends on them
    doubled_words: list[str] = field(default_factory=list)  # some training caption has them twice running
    dense_length: int = 16  # the most words of a dense caption that are read
    needs_dense: bool = False  # every training photo had dense captions
    neighbours: int = 0  # the training photos whose captions stand in for dense captions
    memory: dict[str, Any] | None = None  # those photos and captions; see retrieval.py
    judge: Judge | None = None  # of style accuracy
    first_format: int = FORMAT_VERSION  # of its run

    def metadata(self) -> dict[str, Any]:
        """For every .pth."""
        shared = self.backbone and backbone.shared(self.backbone)
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        return values | {"vocabulary": self.vocabulary.words, "backbone": shared}

    @classmethod
    def of(cls, content: dict[str, Any]) -> "DataSpec":
        values = {part.name: content[part.name] for part in fields(cls) if part.name in content}
        values["vocabulary"] = Vocabulary(content["vocabulary"])
        return cls(**values)

    def text_of(self, words: Sequence[str]) -> str:
        return text_of(words, self.any_script)

    def find_style(self, name: str | None) -> int | None:
        if not self.styles:
            return 0
        known = [style.casefold() for style in self.styles]
        wanted = unicodedata.normalize("NFKC", name or PLAIN_STYLE).strip().casefold()
        return known.index(wanted) if wanted in known else None

    def style_id(self, name: str | None, place: str) -> int:
        if (style := self.find_style(name)) is None:
            problem = f"unknown style {name!r}" if name else "no style is named"
            raise InputError(f"{place}: {problem}; the model knows {', '.join(self.styles)}")
        return style

    @functools.cached_property
    def retriever(self) -> Retriever | None:
        return Retriever(self.memory, self.neighbours) if self.memory else None

    def texts_for(self, photos: Sequence[tuple[str, Record]], features: Features, args: Namespace) -> list[Texts]:
        """What the text branch reads, for each record with the key of its photo's features."""
        if self.retriever and args.use_dense_captions:
            retrieved = self.retriever([key for key, _ in photos], features)
            return [retrieved[key] for key, _ in photos]
        return [self.dense_ids(record.dense, args) for _, record in photos]

    def dense_ids(self, texts: Sequence[str], args: Namespace) -> Texts:
        if not self.has_dense or not args.use_dense_captions:
            return ()
        sentences = (words_of(text, args.rm_punc, self.any_script) for text in texts[:DENSE_CAPTIONS])
        return tuple(tuple(self.vocabulary.encode(words[: self.dense_length])) for words in sentences if words)

    def check_dense(self, records: Sequence[Record], args: Namespace, skipped: Skipped) -> None:
        """Count the photos that lack dense captions. If all do, and none did in training, they were forgotten."""
        if not self.has_dense or not args.use_dense_captions:
            return
        if self.neighbours:
            for name in dict.fromkeys(record.image for record in records if record.dense):
                skipped.note("photo(s) have dense captions, in whose place this model reads retrieved ones", name)
            return
        if self.needs_dense and records and not any(record.dense for record in records):
            raise InputError(
                f"{records[0].place}: these photos have no dense captions, and every training photo had some. "
                "Give them with --densecap_dir, or do without by --use_dense_captions false"
            )
        for name in dict.fromkeys(record.image for record in records if not record.dense):
            skipped.note("photo(s) have no dense captions, so the model's text branch reads nothing", name)
