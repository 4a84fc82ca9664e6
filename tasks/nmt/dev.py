"""A set to validate or evaluate on. It is scored whole: duplicates, long pairs and empty sides stay."""

from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from common.cli.errors import InputError
from common.data.skipped import Skipped
from common.logs import log
from tasks.nmt import neutron, streams, text
from tasks.nmt.paragraphs import Source
from tasks.nmt.text import Line, Pair
from tasks.nmt.vocabulary import Vocabulary


class DevSet(NamedTuple):
    pairs: list[Pair]  # for the loss: each source with its first reference, unless both are blank
    texts: list[str] | None  # every source; without them, those of `pairs` are translated whole
    references: list[list[str]]  # those of every source

    def sources(self, vocabulary: Vocabulary, args: Namespace) -> list[Source]:
        """As `predict` reads them."""
        if self.texts is None:
            return [[pair.source] for pair in self.pairs]
        return streams.encode_sources(self.texts, 1, vocabulary, args, "the dev set", Skipped())


def read(source: str, targets: Sequence[str], vocabularies: Sequence[Vocabulary], encoding: str) -> DevSet:
    """Text files, or Neutron data without `targets`."""
    if not targets:
        pairs = [pair for batch in neutron.read_batches(source, vocabularies) for pair in batch]
        if not pairs:
            raise InputError(f"{source}: holds no pairs")
        return DevSet(pairs, None, [[vocabularies[1].decode(pair.target)] for pair in pairs])
    rows = text.read_to_score([source, *targets], encoding)
    for column, target in enumerate(targets, 1):
        text.check_sides_differ((Line(0, row[0], row[column]) for row in rows), source, target)
    lines = [Line(number, row[0], next(filter(None, row[1:]), "")) for number, row in enumerate(rows, 1)]
    references = [list(map(vocabularies[1].join, row[1:])) for row in rows]
    return of_lines(lines, vocabularies, [source, targets[0]])._replace(references=references)


def of_lines(lines: Sequence[Line], vocabularies: Sequence[Vocabulary], paths: Sequence[str]) -> DevSet:
    if not any(line.source and line.target for line in lines):
        raise InputError(f"{paths[0]} and {paths[1]} give no pair with text on both sides to score")
    skipped = Skipped()
    filled = [line for line in lines if line.source or line.target]
    pairs = text.encode_pairs(filled, vocabularies, paths, skipped)
    for line, pair in zip(filled, pairs, strict=True):
        for ids, path in zip(pair, paths, strict=True):
            text.check_length(ids, f"{path}, line {line.number}")
    log.info("dev: %s pairs", f"{len(lines):,}")
    skipped.report()
    return DevSet(pairs, [line.source for line in lines], [[vocabularies[1].join(line.target)] for line in lines])


def note_forbidden(dev: DevSet, target: Vocabulary) -> None:
    forbidden = set(target.forbidden)
    if impossible := sum(index in forbidden for pair in dev.pairs for index in pair.target):
        log.info("%d reference tokens are forbidden to this model; each is an error, at a loss of about 50", impossible)
