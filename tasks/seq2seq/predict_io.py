"""The inputs and outputs of `predict` and `convert`, a window at a time."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from common.batches import chunks
from common.cli import command, user_code
from common.cli.errors import InputError
from common.data import tables
from common.logs import log
from tasks.seq2seq import data, functions, problem, reading
from tasks.seq2seq.encoding import Encoding, Value, flatten, spell
from tasks.seq2seq.reading import ExampleFile

WINDOW = 10_000  # lines held at once
FORMS = "tokens", "csv", "jsonl"


def _checked(ids: list[int], args: Namespace) -> list[int]:
    if problem.room_for_answer(len(ids), args) < 0:
        raise InputError(f"has {len(ids)} tokens, too many for the {args.n_positions} positions of the model")
    return ids


def encode_items(items: Iterable[Value | str], encoding: Encoding, args: Namespace) -> list[list[int]]:
    """Integers, arrays of them, or lines as `predict` reads them."""
    sources = []
    for index, item in enumerate(items):
        try:
            if isinstance(item, str) and not item.strip():
                raise InputError("is blank")
            if isinstance(item, str):
                sources.append(_checked(reading.parse_input(item, encoding, args.n_inputs), args))
            else:
                sources.append(_checked(reading.encode_input(functions.as_value(item), encoding, args.n_inputs), args))
        except InputError as error:
            raise InputError(f"item {index}: {error}") from error
    return sources


def read_sources(path: str, encoding: Encoding, args: Namespace) -> Iterator[list[list[int] | None]]:
    """The ids of each line, or None for one that holds no input."""
    command.check_stdin(path)

    def lines(quiet: bool = False) -> Iterator[list[int] | None]:
        for number, ids in reading.read_inputs(path, encoding, args, quiet):
            with reading.located(path, number):
                source = ids and _checked(ids, args)
            yield source

    # A fault on the last line should not show only after hours of work.
    if Path(path).is_file() and (empty := sum(ids is None for ids in lines(quiet=True))):
        log.info("%s: %d blank, comment or header line(s) get a blank result", path, empty)
    return chunks(lines(), 1 if path == "-" and sys.stdin.isatty() else WINDOW)


def _form_of(output: str) -> str | None:
    """What the ending of a file's name asks for."""
    suffixes = [suffix[1:].lower() for suffix in Path(output).suffixes]
    return next((form for form in FORMS if form in suffixes), None)


def as_result(ids: list[int], encoding: Encoding, args: Namespace) -> str:
    """A line of `predict`, in the form of `--output`."""
    form = _form_of(args.output)
    value = encoding.answer(ids)
    text = as_text(ids, encoding, args.output_tokens or form == "tokens")
    is_plain = value is not None and not args.output_tokens
    if form == "csv":
        return tables.as_line(text.split() if is_plain else [text])
    if form == "jsonl":
        return _as_json(value) if is_plain else json.dumps(text)
    return text


def as_text(ids: list[int], encoding: Encoding, tokens: bool = False) -> str:
    """Plain integers between spaces; `?` and the tokens if they spell none."""
    value = None if tokens else encoding.answer(ids)
    if value is None:
        return " ".join([*["?"] * (not tokens), *encoding.words(ids)])
    return " ".join(map(spell, flatten(value)))


def as_question(ids: list[int], encoding: Encoding) -> str:
    """An input as `predict` takes it: plain integers where they say it all, else tokens."""
    with contextlib.suppress(InputError):
        line = " ".join(map(spell, flatten(encoding.read(ids, encoding.source) or 0)))
        if reading.parse_input(line, encoding) == ids:
            return line
    return " ".join(encoding.words(ids))


def _as_json(value: Value) -> str:
    return f"[{', '.join(map(_as_json, value))}]" if isinstance(value, list) else spell(value)


def _as_row(source: Value, target: Value, encoding: Encoding) -> str:
    """Where the types would not show the start of the output, it is one cell and the input another."""
    sides = [list(map(spell, flatten(value))) for value in (source, target)]
    is_open = not (encoding.source.size or encoding.target.size) and (len(sides[1]) > 1 or encoding.target.dims)
    return ",".join((" " if is_open else ",").join(side) for side in sides)


def convert(args: Namespace) -> Iterator[str]:
    """The examples of `--input` in another form."""
    form = args.to or _form_of(args.output) or "tokens"
    if user_code.file_of(args.operation) and not args.data_types:
        problem.Generator(args, "--data_types")
    command.check_stdin(args.input or "-")
    encoding = problem.encoding_of(args)
    file = ExampleFile(args.input or "-", encoding, args)
    data.settle_layout(args, encoding, file)
    if form != "tokens":
        data.check_base(file, args)
    for number, example in file:
        if form == "tokens":
            yield "\t".join(" ".join(encoding.words(side)) for side in example)
            continue
        source = encoding.read(example.source, encoding.source)
        target = encoding.read(example.target, encoding.target)
        with reading.located(file.path, number):
            for value, shape, ids in zip((source, target), (encoding.source, encoding.target), example, strict=True):
                if value is None or encoding.encode(value, shape) != ids:
                    raise InputError("plain integers would lose some of its tokens")
        if form == "jsonl":
            yield f'{{"input": {_as_json(source)}, "output": {_as_json(target)}}}'
        else:
            yield _as_row(source, target, encoding)
    file.skipped.report()
