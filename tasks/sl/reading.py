"""Finding game files, and cutting them into games. Cutting is quick; parsing, which is not, can be shared out."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from common.cli.errors import InputError
from common.data.json_values import json_values
from common.data.lines import COMPRESSED, read_lines
from common.storage.paths import note_read
from common.storage.run_folder import is_run
from tasks.sl import droidippy, saved_games, spelling, typed
from tasks.sl.engine import BadGame, Game

TITLE_LINES = 10  # of a file of typed positions, above the first
LONGEST_TEXT = 1 << 28  # characters of one line, or of a file of JSON that spans lines
GAME_FILE = re.compile(rf".+\.(json|jsonl|ndjson|txt)({'|'.join(map(re.escape, COMPRESSED))})?", re.IGNORECASE)
_PATH_AND_GAME = re.compile(r"([^{\[\"]+?)\s(?=\{)")


class Piece(NamedTuple):
    """Text that holds one game, or a few."""

    path: str
    line: int
    text: str
    name: str  # from the file's name: 123 for game_123.json
    ends_file: bool = False
    is_typed: bool = False  # positions as a player types them


class BadFile(NamedTuple):
    """A file that is cut off or damaged, so that nobody can say how many games are lost."""

    message: str


class Unreadable(NamedTuple):
    reason: str  # one of a few, to count by
    message: str  # with file and line


class NamedGame(NamedTuple):
    game: Game
    name: str  # from its file's name


Entry = NamedGame | Unreadable | BadFile


def list_files(paths: Sequence[str], ignored: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The files named or under the folders named, and what else those hold. Run folders are not searched."""
    game_paths = []
    others = list[str]()
    unwanted = set(map(os.path.abspath, ignored))

    def wanted(folder: str, names: list[str]) -> list[Path]:
        visible = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        return [path for path in visible if os.path.abspath(path) not in unwanted]

    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path}: no such file or folder")
        game_paths += [] if os.path.isdir(path) else [path]
        for folder, folders, names in os.walk(path, followlinks=True):
            folders[:] = [
                subfolder.name for subfolder in wanted(folder, folders) if not (_loops(subfolder) or is_run(subfolder))
            ]
            for file in wanted(folder, names):
                (game_paths if GAME_FILE.fullmatch(file.name) else others).append(str(file))
    for path in game_paths:  # now, since an output may be written before the last of them is opened
        note_read(path)
    return list(dict.fromkeys(game_paths)), others


def _loops(folder: Path) -> bool:
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def name_of(path: str) -> str:
    return PurePath(path).name.split(".")[0].removeprefix("game_")


def cut(path: str, encoding: str) -> Iterator[Piece | Unreadable | BadFile]:
    latest = None  # waits until it is known whether the file ends with it
    try:
        for piece in _pieces(path, encoding):
            if latest:
                yield latest
            latest = piece
    except InputError as error:
        if latest:
            yield latest
        yield BadFile(str(error))
    else:
        yield latest._replace(ends_file=True) if latest else Unreadable("empty file", f"{path}: holds no game")


def _pieces(path: str, encoding: str) -> Iterator[Piece]:
    """Stray bytes pass, since a chat message in another encoding should not cost a game."""
    numbered = enumerate(read_lines(path, encoding, LONGEST_TEXT, errors="replace"), 1)
    lines = ((number, line) for number, line in numbered if line.strip())
    start = list(itertools.islice(lines, 2))
    if not start:
        return
    (first_number, first) = start[0]
    is_droidippy = droidippy.HEADING.fullmatch(first) and not typed.POWER_LINE.match(start[-1][1])
    if not is_droidippy and not any("{" in line for _, line in start):
        start += itertools.islice(lines, TITLE_LINES)
        if any(typed.POWER_LINE.match(line) or spelling.phase(line) for _, line in start):
            yield Piece(path, first_number, _joined(itertools.chain(start, lines), path), name_of(path), is_typed=True)
            return
    second = start[:2][-1][1].strip()
    whole_lines = first.rstrip().endswith("}") or (first.strip()[0] != "[" and second[0] == "{" and second != "{")
    if is_droidippy or (first.strip()[0] in "{[" and not whole_lines):
        text = _joined(itertools.chain(start, lines), path)
        yield Piece(path, first_number, text, name_of(path))
        return
    for number, line in itertools.chain(start, lines):
        if named := _PATH_AND_GAME.match(line.strip()):
            yield Piece(path, number, line.strip()[named.end() :], name_of(named[1]))
        else:
            name = name_of(path) if len(start) == 1 else f"{name_of(path)}:{number}"
            yield Piece(path, number, line.rstrip(", \t"), name)


def _joined(lines: Iterator[tuple[int, str]], path: str) -> str:
    """With blank lines put back, so that line numbers stay true."""
    parts = []
    size = 0
    last = None
    for number, line in lines:
        if (size := size + len(line)) > LONGEST_TEXT:
            raise InputError(f"{path}: is over {LONGEST_TEXT:,} characters long; save it with one game a line")
        parts.append("\n" * (number - (last or number)) + line)
        last = number
    return "".join(parts)


def parse(piece: Piece | Unreadable | BadFile) -> Iterator[Entry]:
    if not isinstance(piece, Piece):
        yield piece
        return
    lines = piece.text.split("\n")
    if piece.is_typed:
        for number, section in enumerate(typed.sections(enumerate(lines, piece.line)), 1):
            yield _entry(typed.parse, section, piece.name if number == 1 else f"{piece.name}:{number}", piece.path)
        return
    if droidippy.HEADING.match(piece.text[:100]):
        yield _entry(droidippy.parse, enumerate(lines, piece.line), piece.name, piece.path)
        return
    try:
        for line, value in json_values(lines, piece.path, piece.line, allow_surrogates=True):
            place = f"{piece.path}, line {line}"
            if not isinstance(value, list):
                yield _entry(saved_games.parse, value, piece.name, place)
                continue
            for number, record in enumerate(value, 1):
                yield _entry(saved_games.parse, record, piece.name, f"{place}, item {number} of the list")
    except InputError as error:
        if piece.ends_file and piece.text.lstrip().startswith(("{", "[")):
            yield BadFile(str(error))
        else:
            yield Unreadable("not JSON", str(error))


def _entry(parser: Any, record: Any, name: str, place: str) -> NamedGame | Unreadable:
    try:
        return NamedGame(parser(record, name)._replace(place=place), name)
    except BadGame as problem:
        return Unreadable(problem.reason, f"{place}: {problem}")
    except (LookupError, ValueError, TypeError, AttributeError) as error:  # the engine has no error of its own for junk
        return Unreadable("broken game", f"{place}: broken game: {type(error).__name__}: {error}")


def read_games(*paths: str, encoding: str = "utf-8") -> Iterator[Game]:
    """Every game of these files or folders, or else an error: for `predict`, which owes an answer to each."""
    files_of = [(path, [path] if path == "-" else list_files([path])[0]) for path in paths]
    for path, files in files_of:
        games = 0
        for entry in (entry for file in files for piece in cut(file, encoding) for entry in parse(piece)):
            if not isinstance(entry, NamedGame):
                raise InputError(entry.message)
            games += 1
            yield entry.game
        if not games:
            raise InputError(f"{path}: holds no game")
