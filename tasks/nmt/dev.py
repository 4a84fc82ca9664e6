"""A set to validate or evaluate on. It is scored whole: duplicates, long pairs and empty sides stay."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.cli.errors import InputError
from common.data.skipped import Skipped
from common.logs import log
from tasks.nmt import columns, predict_io, text
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.paragraphs import Source
from tasks.nmt.text import Line, Pair, TextFile
from tasks.nmt.vocabulary import Vocabulary


class DevSet(NamedTuple):
    """Ids for the loss, and text for BLEU and chrF."""

    pairs: list[Pair]  # each tagged source with its first reference, unless both are blank
    texts: list[str] | None  # every source; if None, those of `pairs` are translated, and not split into sentences
    references: list[list[str]]  # those of every source
    tag: str | None
    paths: list[str]  # of its source and its first reference
    name: str = ""  # among several sets, for the keys of its scores

    def sources(self, vocabulary: Vocabulary, args: Namespace) -> list[Source]:
        """As `predict` reads them."""
        if self.texts is None:
            return [[pair.source] for pair in self.pairs]
        return predict_io.encode_sources(enumerate(self.texts, 1), vocabulary, args, self.tag, self.paths[0])


def read(files: Sequence[TextFile], vocabularies: Sequence[Vocabulary], tag: str | None) -> DevSet:
    """A source and its references; or one file of Neutron's."""
    source_file, *reference_files = files
    if not reference_files:
        return _read_neutron(source_file.path, vocabularies, tag)
    rows = text.read_to_score(files)
    for index, file in enumerate(reference_files, 1):
        text.check_sides_differ((Line(number, row[0], row[index]) for number, row in rows), source_file, file)

    lines = []
    all_references = []
    for number, (source, *references) in rows:
        first_filled = next(filter(None, references), "")
        lines.append(Line(number, source, first_filled))
        all_references.append([vocabularies[1].join(reference) for reference in references])
    return of_lines(lines, vocabularies, files[:2], tag)._replace(references=all_references)


def _read_neutron(path: str, vocabularies: Sequence[Vocabulary], tag: str | None) -> DevSet:
    pairs = list(neutron_files.read_pairs(path, vocabularies))
    if not pairs:
        raise InputError(f"{path}: holds no pairs")
    references = [[vocabularies[1].decode(pair.target)] for pair in pairs]
    return DevSet(text.tagged(pairs, vocabularies[0].tag_ids(tag)), None, references, tag, [path, path])


def of_lines(
    lines: Sequence[Line], vocabularies: Sequence[Vocabulary], files: Sequence[TextFile], tag: str | None
) -> DevSet:
    """With one reference for each source. The lines come from these two `files`."""
    if not any(line.source and line.target for line in lines):
        raise InputError(f"{files[0]} and {files[1]} give no pair with text on both sides to score")
    skipped = Skipped()
    filled_lines = [line for line in lines if line.source or line.target]
    pairs = text.encode_pairs(filled_lines, vocabularies, files, skipped)
    for line, pair in zip(filled_lines, pairs, strict=True):
        text.check_length(pair.source, f"{files[0]}, line {line.number}")
        text.check_length(pair.target, f"{files[1]}, line {line.number}")
    log.info("dev: %s pairs%s", f"{len(lines):,}", f" with the tag {tag}" if tag else "")
    skipped.report()
    return DevSet(
        pairs=text.tagged(pairs, vocabularies[0].tag_ids(tag)),
        texts=[line.source for line in lines],
        references=[[vocabularies[1].join(line.target)] for line in lines],
        tag=tag,
        paths=[file.path for file in files],
    )


def named(dev_sets: Sequence[DevSet]) -> list[DevSet]:
    names = distinct_names([dev_set.paths for dev_set in dev_sets], [dev_set.tag for dev_set in dev_sets])
    return [dev_set._replace(name=name) for dev_set, name in zip(dev_sets, names, strict=True)]


def distinct_names(paths: Sequence[Sequence[str]], tags: Sequence[str | None]) -> list[str]:
    """For sets with these sources and references: the first thing that tells them all apart, or else numbers."""
    stems = [Path(source).name.split(".")[0] for source, _ in paths]
    choices = [
        [tag or "untagged" for tag in tags],
        stems,
        [f"{stem}-{tag}" for stem, tag in zip(stems, tags, strict=True)],
        [Path(source).absolute().parent.name for source, _ in paths],
        [columns.extension(reference) for _, reference in paths],
    ]
    numbers = [str(number) for number in range(1, len(paths) + 1)]
    return next((names for names in choices if all(names) and len(set(names)) == len(paths)), numbers)


def log_forbidden(dev_set: DevSet, target: Vocabulary) -> None:
    """Say why the loss will be high, if the references hold ids that the model never produces."""
    forbidden = set(target.forbidden)
    count = 0
    for pair in dev_set.pairs:
        count += sum(index in forbidden for index in pair.target)
    if count:
        log.info("%d reference tokens are forbidden to this model; each is an error, at a loss of about 50", count)
