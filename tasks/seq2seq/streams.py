"""The inputs and outputs of `predict` and `convert`, a window at a time."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from common import command
from common.errors import InputError
from common.lines import WINDOW, windows
from common.logs import log
from tasks.seq2seq import problem, reading, user_code
from tasks.seq2seq.encoding import Encoding, Value, flatten, layout_of, spell
from tasks.seq2seq.reading import ExampleFile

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
                sources.append(_checked(reading.parse_input(item, encoding), args))
            else:
                sources.append(_checked(encoding.encode(user_code.as_value(item), encoding.source), args))
        except InputError as error:
            raise InputError(f"item {index}: {error}") from error
    return sources


def read_sources(path: str, encoding: Encoding, args: Namespace) -> Iterator[list[list[int] | None]]:
    """The ids of each line, or None for one that holds no input."""
    command.check_stdin(path)

    def lines() -> Iterator[list[int] | None]:
        for number, ids in reading.read_inputs(path, encoding):
            try:
                yield ids and _checked(ids, args)
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from error

    # A fault on the last line should not show only after hours of work.
    if Path(path).is_file() and (empty := sum(ids is None for ids in lines())):
        log.info("%s: %d blank, comment or header line(s) get a blank result", path, empty)
    return windows(lines(), 1 if path == "-" and sys.stdin.isatty() else WINDOW)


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


def convert(args: Namespace) -> Iterator[str]:
    """The examples of `--input` in another form."""
    suffixes = [suffix[1:].lower() for suffix in Path(args.output).suffixes]
    form = args.to or next((each for each in FORMS if each in suffixes), "tokens")
    if user_code.file_of(args.operation) and not args.data_types:
        problem.Generator(args, "--data_types")
    command.check_stdin(args.input or "-")
    encoding, wanted = problem.encoding_of(args), problem.encoding_of(args)
    file = ExampleFile(args.input or "-", encoding)
    if file.first_tokens:
        encoding.lay_out(*map(layout_of, file.first_tokens))
    wanted.lay_out(args.input_layout or encoding.source.layout, args.output_layout or encoding.target.layout)
    for number, example in file:
        if form == "tokens" and (wanted.source, wanted.target) == (encoding.source, encoding.target):
            yield "\t".join(" ".join(encoding.words(side)) for side in example)
            continue
        values = []
        for side, shape in zip(example, (encoding.source, encoding.target), strict=True):
            values.append(value := encoding.read(side, shape))
            try:
                if value is None or encoding.encode(value, shape) != side:
                    raise InputError("plain integers would lose some of its tokens")
            except InputError as error:
                raise InputError(f"{file.path}, line {number}: {error}") from error
        if form == "tokens":
            sides = wanted.encode(values[0], wanted.source), wanted.encode(values[1], wanted.target)
            yield "\t".join(" ".join(wanted.words(side)) for side in sides)
        elif form == "jsonl":
            yield f'{{"input": {_as_json(values[0])}, "output": {_as_json(values[1])}}}'
        else:
            yield ",".join(map(spell, flatten(values)))
    file.skipped.report(file.path)
