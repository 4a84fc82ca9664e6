"""The inputs and outputs of `predict`, `rank` and `prune`, in chunks: text or Neutron data, with no line dropped."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from common.batches import chunks
from common.cli import command
from common.cli.errors import InputError
from common.data.skipped import Skipped
from tasks.nmt import paragraphs, tags, text
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.paragraphs import Source, Translation
from tasks.nmt.text import Pair, TextFile
from tasks.nmt.vocabulary import Vocabulary

MOST_TOKENS_A_CHARACTER = 4  # as bytes


def one_path(paths: Sequence[str] | None, flag: str, args: Namespace) -> str:
    """Without any, standard input."""
    if paths and len(paths) > 1:
        raise InputError(f"{args.verb} takes one --{flag}, not {len(paths)}")
    return paths[0] if paths else "-"


def read_sources(path: str, vocabulary: Vocabulary, args: Namespace) -> Iterator[Sequence[Source]]:
    """The lines to translate. From a terminal, each is a chunk of its own, so that it is answered at once."""
    (tag,) = tags.of_inputs(args, 1)
    tag_ids = vocabulary.tag_ids(tag)
    if neutron_files.is_h5(path):
        sources = ([tag_ids + pair.source] for pair in neutron_files.read_pairs(path, [vocabulary]))
        yield from chunks(sources, text.LINES_IN_MEMORY)
        return
    command.check_stdin(path)
    file = text.source_file(path, args)
    if Path(path).is_file():
        _check_long_lines(file, vocabulary, args)

    skipped = Skipped()
    is_interactive = path == "-" and sys.stdin.isatty()
    chunk_size = 1 if is_interactive else text.LINES_IN_MEMORY
    for cells in chunks(file.cells(text.LONGEST_PARAGRAPH, skipped), chunk_size):
        yield encode_sources([(cell.line, cell.text) for cell in cells], vocabulary, args, tag, path, skipped)
    skipped.report()


def _check_long_lines(file: TextFile, vocabulary: Vocabulary, args: Namespace) -> None:
    """A fault on the last line should not show only after hours of translating."""
    for cell in file.cells(text.LONGEST_PARAGRAPH):
        if len(cell.text) * MOST_TOKENS_A_CHARACTER > text.LONGEST_SENTENCE:
            encode_sources([(cell.line, cell.text)], vocabulary, args, None, file.path)


def encode_sources(
    numbered_lines: Iterable[tuple[int, str]],
    vocabulary: Vocabulary,
    args: Namespace,
    tag: str | None,
    origin: str,
    skipped: Skipped | None = None,
) -> list[Source]:
    """The tagged sentences of each line. Messages name a line by `origin` and number; `skipped` counts unknowns."""
    _check_has_words(vocabulary)
    tag_ids = vocabulary.tag_ids(tag)
    lines = list(numbered_lines)
    encoded, unknown_counts = vocabulary.encode_and_count([line for _, line in lines])
    sources = []
    for index, ((number, line), ids) in enumerate(zip(lines, encoded, strict=True)):
        place = f"{origin}, line {number}"
        if skipped is not None:
            skipped.note(text.unknown_tokens("source", vocabulary), place, unknown_counts.get(index, 0))
        sources.append([tag_ids + sentence for sentence in paragraphs.encode(line, ids, vocabulary, args, place)])
    return sources


def read_pairs(args: Namespace, vocabularies: Sequence[Vocabulary], tag: str | None) -> Iterator[Sequence[Pair]]:
    """The ids of each pair of `--input` and `--reference`, however long."""
    source = one_path(args.input, "input", args)
    references = [one_path(args.reference, "reference", args)] if args.reference else []
    files = pair_files(source, references, vocabularies, args, tag)
    tag_ids = vocabularies[0].tag_ids(tag)
    if len(files) == 1:
        for pairs in chunks(neutron_files.read_pairs(source, vocabularies), text.LINES_IN_MEMORY):
            yield text.tagged(pairs, tag_ids)
        return

    if all(Path(file.path).is_file() for file in files):
        for _ in text.read_parallel(files):  # which refuses unequal files, before any work
            pass
    skipped = Skipped()
    for lines in chunks(text.read_parallel(files, skipped), text.LINES_IN_MEMORY):
        yield text.tagged(text.encode_pairs(lines, vocabularies, files, skipped), tag_ids)
    skipped.report()


def pair_files(
    source: str, references: Sequence[str], vocabularies: Sequence[Vocabulary], args: Namespace, tag: str | None
) -> list[TextFile]:
    """Pairs are Neutron data alone, text with its references, or a table that holds both."""
    if neutron_files.is_h5(source):
        if references:
            raise InputError(f"{source}: holds its own targets; leave out --reference")
        return [TextFile(source)]
    source_file = text.source_file(source, args)
    if not references and not source_file.is_table:
        raise InputError(f"{source}: needs its translations as --reference; {text.TWO_FILES}")
    for vocabulary in vocabularies:
        _check_has_words(vocabulary)
    command.check_stdin(source, *references)
    return [source_file, *(text.target_file(path, args, tag) for path in references or [source])]


def references_by_input(args: Namespace, count: int) -> list[list[str]]:
    """`--reference` lists those of the first input, then as many of the second, and so on."""
    references = args.reference or []
    each, rest = divmod(len(references), count)
    if rest:
        raise InputError(f"{count} inputs cannot share {len(references)} references; give each as many, in their order")
    return [references[index * each : (index + 1) * each] for index in range(count)]


def _check_has_words(vocabulary: Vocabulary) -> None:
    if vocabulary.kind == "ids":
        raise InputError("this model has no words for its ids; to read text it needs --src_vocab and --tgt_vocab")


def as_nbest(translations: Sequence[Translation]) -> list[dict[str, Any]]:
    """What `--nbest` and `--samples` give for one line."""
    return [{"text": translation, "score": round(score, 6)} for translation, score in translations]
