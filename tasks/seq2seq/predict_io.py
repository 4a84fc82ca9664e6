"""The inputs and outputs of `predict` and `convert`, a window at a time."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from common.batches import chunks
from common.cli import command, user_code
from common.cli.errors import InputError
from common.data import tables
from common.logs import log
from common.storage import files
from tasks.seq2seq import data, functions, problem, reading
from tasks.seq2seq.encoding import Encoding, Value, flatten, spell
from tasks.seq2seq.reading import ExampleFile

WINDOW = 10_000  # lines held at once
FORMS = "tokens", "csv", "jsonl"


def _checked(ids: list[int], encoding: Encoding, args: Namespace) -> list[int]:
    """As the model reads them."""
    ids = encoding.with_task(ids)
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
                ids = reading.parse_input(item, encoding, args.n_inputs)
            else:
                ids = reading.encode_input(functions.as_value([] if item is None else item), encoding, args.n_inputs)
            sources.append(_checked(ids, encoding, args))
        except InputError as error:
            raise InputError(f"item {index}: {error}") from error
    return sources


def read_sources(encoding: Encoding, args: Namespace) -> Iterator[Sequence[list[int] | None]]:
    """The ids of each line of `--input`, or None for one that holds no input. A problem without input is asked once."""
    if encoding.source.kind == "none" and not args.input:
        return iter([encode_items([[]], encoding, args)])
    path = args.input or "-"
    command.check_stdin(path)

    def lines(quiet: bool = False) -> Iterator[list[int] | None]:
        for number, ids in reading.read_inputs(path, encoding, args, quiet):
            with reading.located(path, number):
                source = ids and _checked(ids, encoding, args)
            yield source

    # A fault on the last line should not show only after hours of work.
    if Path(path).is_file() and (empty := sum(ids is None for ids in lines(quiet=True))):
        log.info("%s: %d blank, comment or header line(s) get a blank result", path, empty)
    return chunks(lines(), 1 if path == "-" and sys.stdin.isatty() else max(1, WINDOW // (args.samples or 1)))


def _form_of(output: str) -> str | None:
    """What the ending of a file's name asks for."""
    suffixes = [suffix[1:].lower() for suffix in Path(output).suffixes]
    return next((form for form in FORMS if form in suffixes), None)


def as_result(answers: Sequence[list[int]], encoding: Encoding, args: Namespace) -> str:
    """A line of `predict`, in the form of `--output`."""
    if args.samples or args.nbest:
        return _as_json([as_value(ids, encoding, args) for ids in answers])
    (ids,) = answers
    form = _form_of(args.output)
    value = encoding.answer(ids)
    text = as_text(ids, encoding, args.output_tokens or form == "tokens")
    is_plain = value is not None and not args.output_tokens
    if form == "csv":
        return tables.as_line(text.split() if is_plain else [text])
    if form == "jsonl":
        return _as_json(value) if is_plain else json.dumps(text)
    return text


def as_value(ids: list[int], encoding: Encoding, args: Namespace) -> Value | str | None:
    """A result of `predict` in Python."""
    return as_text(ids, encoding, tokens=True) if args.output_tokens else encoding.answer(ids)


def check_output(args: Namespace) -> None:
    if (args.samples or args.nbest) and _form_of(args.output) == "csv":
        raise InputError(f"--output {args.output}: --samples and --nbest write a JSON list a line; name it .jsonl")


def write_predictions(path: str, rows: Sequence[dict[str, Any]]) -> None:
    """The table of `eval --predictions`: JSON lines or tab-separated if it is named so, and else CSV."""
    separator = "\t" if ".tsv" in map(str.lower, Path(path).suffixes) else ","
    with files.open_output(path) as file:
        if _form_of(path) == "jsonl":
            file.writelines(f"{_as_json(row)}\n" for row in rows)
            return
        file.write(f"{tables.as_line(list(rows[0]), separator)}\n")
        for row in rows:
            cells = [value if value is None or isinstance(value, str) else _as_json(value) for value in row.values()]
            file.write(f"{tables.as_line(cells, separator)}\n")


def as_text(ids: list[int], encoding: Encoding, tokens: bool = False) -> str:
    """Plain integers between spaces; `?` and the tokens if they spell none."""
    value = None if tokens else encoding.answer(ids)
    if value is None:
        return " ".join([*["?"] * (not tokens), *encoding.words(ids)])
    return " ".join(map(spell, flatten(value)))


def as_question(ids: list[int], encoding: Encoding) -> str:
    """An input as `predict` takes it: plain integers where they say it all, else tokens."""
    if encoding.source.kind == "none":
        return "[]"
    ids = list(encoding.without_task(ids))
    with contextlib.suppress(InputError):
        line = " ".join(map(spell, flatten(encoding.read(ids, encoding.source) or 0)))
        if reading.parse_input(line, encoding) == ids:
            return line
    return " ".join(encoding.words(ids))


def _as_json(value: Value) -> str:
    """`json.dumps` has a limit on digits."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_as_json(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    return spell(value) if isinstance(value, int) else json.dumps(value)


def _as_row(source: Value, target: Value, encoding: Encoding) -> str:
    """Where the types would not show the start of the output, it is one cell and the input another."""
    sides = [list(map(spell, flatten(value))) for value in (source, target)]
    is_open = not (encoding.source.size or encoding.target.size) and (len(sides[1]) > 1 or encoding.target.dims)
    return ",".join((" " if is_open else ",").join(side) for side in sides if side)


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
