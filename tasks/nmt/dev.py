"""A set to validate or evaluate on. It is scored whole: duplicates, long pairs and empty sides stay."""

from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from common.cli.errors import InputError
from common.data.skipped import Skipped
from common.logs import log
from tasks.nmt import predict_io, text
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.paragraphs import Source
from tasks.nmt.text import Line, Pair
from tasks.nmt.vocabulary import Vocabulary


class DevSet(NamedTuple):
    """Ids for the loss, and text for BLEU and chrF."""

    pairs: list[Pair]  # each source with its first reference, unless both are blank
    texts: list[str] | None  # every source; if None, those of `pairs` are translated, and not split into sentences
    references: list[list[str]]  # those of every source

    def sources(self, vocabulary: Vocabulary, args: Namespace) -> list[Source]:
        """As `predict` reads them."""
        if self.texts is None:
            return [[pair.source] for pair in self.pairs]
        return predict_io.encode_sources(self.texts, vocabulary, args, "the dev set")


def read(source_path: str, reference_paths: Sequence[str], vocabularies: Sequence[Vocabulary], encoding: str) -> DevSet:
    """Text files; or without `reference_paths`, Neutron data."""
    if not reference_paths:
        return _read_neutron(source_path, vocabularies)
    rows = text.read_to_score([source_path, *reference_paths], encoding)
    for column, path in enumerate(reference_paths, 1):
        text.check_sides_differ((Line(0, row[0], row[column]) for row in rows), source_path, path)

    lines = []
    all_references = []
    for number, (source, *references) in enumerate(rows, 1):
        first_filled = next(filter(None, references), "")
        lines.append(Line(number, source, first_filled))
        all_references.append([vocabularies[1].join(reference) for reference in references])
    dev_set = of_lines(lines, vocabularies, [source_path, reference_paths[0]])
    return dev_set._replace(references=all_references)


def _read_neutron(path: str, vocabularies: Sequence[Vocabulary]) -> DevSet:
    pairs = list(neutron_files.read_pairs(path, vocabularies))
    if not pairs:
        raise InputError(f"{path}: holds no pairs")
    references = [[vocabularies[1].decode(pair.target)] for pair in pairs]
    return DevSet(pairs, None, references)


def of_lines(lines: Sequence[Line], vocabularies: Sequence[Vocabulary], paths: Sequence[str]) -> DevSet:
    """With one reference for each source. `paths` name the two files in messages."""
    if not any(line.source and line.target for line in lines):
        raise InputError(f"{paths[0]} and {paths[1]} give no pair with text on both sides to score")
    skipped = Skipped()
    filled_lines = [line for line in lines if line.source or line.target]
    pairs = text.encode_pairs(filled_lines, vocabularies, paths, skipped)
    for line, pair in zip(filled_lines, pairs, strict=True):
        text.check_length(pair.source, f"{paths[0]}, line {line.number}")
        text.check_length(pair.target, f"{paths[1]}, line {line.number}")
    log.info("dev: %s pairs", f"{len(lines):,}")
    skipped.report()
    references = [[vocabularies[1].join(line.target)] for line in lines]
    return DevSet(pairs, [line.source for line in lines], references)


def log_forbidden(dev_set: DevSet, target: Vocabulary) -> None:
    """Say why the loss will be high, if the references hold ids that the model never produces."""
    forbidden = set(target.forbidden)
    count = 0
    for pair in dev_set.pairs:
        count += sum(index in forbidden for index in pair.target)
    if count:
        log.info("%d reference tokens are forbidden to this model; each is an error, at a loss of about 50", count)
