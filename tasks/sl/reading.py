"""Finding game files, and cutting them into games. Cutting is quick; parsing, which is not, can be shared out."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from common.errors import InputError
from common.lines import read_lines
from common.run_folder import is_run
from tasks.sl import droidippy, saved_games
from tasks.sl.engine import BadGame, Game

LONGEST_TEXT = 1 << 28  # characters of one line, or of a file of JSON that spans lines
GAME_FILE = re.compile(r".+\.(json|jsonl|ndjson|txt)(\.(gz|bz2|xz))?", re.IGNORECASE)
_PATH_AND_GAME = re.compile(r"([^{\[\"]+?)\s(?=\{)")
_SPACE = re.compile(r"[\s,]*")
TOO_BIG = "nested too deeply, or with too long a number"


class Piece(NamedTuple):
    """Text that holds one game, or a few."""

    path: str
    line: int
    text: str
    name: str  # from the file's name: 123 for game_123.json


class Found(NamedTuple):
    where: str
    game: Game | BadGame
    name: str


def list_files(paths: Sequence[str], ignored: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The files named or under the folders named, and what else those hold. Run folders are not searched."""
    found, others, unwanted = [], list[str](), set(map(os.path.abspath, ignored))

    def wanted(folder: str, names: list[str]) -> list[Path]:
        visible = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        return [path for path in visible if os.path.abspath(path) not in unwanted]

    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path}: no such file or folder")
        found += [] if os.path.isdir(path) else [path]
        for folder, folders, names in os.walk(path, followlinks=True):
            folders[:] = [each.name for each in wanted(folder, folders) if not (_loops(each) or is_run(each))]
            for file in wanted(folder, names):
                (found if GAME_FILE.fullmatch(file.name) else others).append(str(file))
    return list(dict.fromkeys(found)), others


def _loops(folder: Path) -> bool:
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def name_of(path: str) -> str:
    return PurePath(path).name.split(".")[0].removeprefix("game_")


def cut(path: str) -> Iterator[Piece]:
    """Stray bytes pass, since a chat message in another encoding should not cost a game."""
    numbered = enumerate(read_lines(path, longest=LONGEST_TEXT, errors="surrogateescape"), 1)
    lines = ((number, line) for number, line in numbered if line.strip())
    start = list(itertools.islice(lines, 2))
    if not start:
        return
    (first_number, first), second = start[0], start[-1][1].strip()
    whole_lines = first.rstrip().endswith("}") or (first.strip()[0] != "[" and second[0] == "{" and second != "{")
    if droidippy.HEADING.fullmatch(first) or (first.strip()[0] in "{[" and not whole_lines):
        text = _joined(itertools.chain(start, lines), path)
        yield Piece(path, first_number, text, name_of(path))
        return
    for number, line in itertools.chain(start, lines):
        if named := _PATH_AND_GAME.match(line.strip()):
            yield Piece(path, number, line.strip()[named.end() :], name_of(named[1]))
        else:
            yield Piece(path, number, line, name_of(path) if len(start) == 1 else f"{name_of(path)}:{number}")


def _joined(lines: Iterator[tuple[int, str]], path: str) -> str:
    """With blank lines put back, so that line numbers stay true."""
    parts, size, last = [], 0, None
    for number, line in lines:
        if (size := size + len(line)) > LONGEST_TEXT:
            raise InputError(f"{path}: is over {LONGEST_TEXT:,} characters long; save it with one game a line")
        parts.append("\n" * (number - (last or number)) + line)
        last = number
    return "".join(parts)


def parse(piece: Piece) -> Iterator[Found]:
    if droidippy.HEADING.match(piece.text[:100]):
        lines = enumerate(piece.text.split("\n"), piece.line)
        yield Found(piece.path, _attempt(droidippy.parse, lines, piece.name), piece.name)
        return
    for line, value in _json_values(piece.text):
        game = value if isinstance(value, BadGame) else _attempt(saved_games.parse, value, piece.name)
        yield Found(f"{piece.path}, line {piece.line + line}", game, piece.name)


def _attempt(parser: Any, *arguments: Any) -> Game | BadGame:
    try:
        return parser(*arguments)
    except BadGame as problem:
        return problem
    except (LookupError, ValueError, TypeError, AttributeError) as error:  # the engine has no error of its own for junk
        return BadGame("broken game", f"{type(error).__name__}: {error}")


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Values one after another, or in one list, each with the lines before it. Reading goes on after a broken one."""
    text, decoder = text.rstrip(), json.JSONDecoder()
    listed = text.lstrip().startswith("[") and text.endswith("]")
    at, end = (text.index("[") + 1, len(text) - 1) if listed else (0, len(text))
    line = counted = 0
    while (at := _SPACE.match(text, at).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
            yield line, value
        except (ValueError, RecursionError) as error:
            place = getattr(error, "pos", at)
            cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else TOO_BIG
            yield line + text.count("\n", at, place), BadGame("not JSON", cause)
            if (at := text.find("\n{", max(at + 1, place - 1))) < 0:
                return


def read_games(path: str) -> Iterator[Game]:
    """Every game of a file or folder, or else an error: for `predict`, which owes an answer to each."""
    games = 0
    for file in [path] if path == "-" else list_files([path])[0]:
        for where, game, _ in itertools.chain.from_iterable(map(parse, cut(file))):
            if isinstance(game, BadGame):
                raise InputError(f"{where}: {game}")
            games += 1
            yield game
    if not games:
        raise InputError(f"{path}: holds no game")
