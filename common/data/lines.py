"""Lines of text, from files as people really save them. xopen unpacks them, and webencodings decodes them."""

import codecs
import contextlib
import io
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings
from xopen import xopen

from common.cli.errors import InputError
from common.storage import paths

LONGEST_LINE = 1 << 24  # characters
BLOCK = 1 << 16  # bytes decoded at once
COMPRESSED = ".gz", ".bz2", ".xz", ".zst"
_NOT_TEXT = "if this is text, name its encoding, as in --encoding cp1252"


def read_lines(
    path: str | Path,
    encoding: str = "utf-8",
    longest: int = LONGEST_LINE,
    errors: str = "strict",
    any_end: bool = False,
) -> Iterator[str]:
    """Yield each line without its ending. `-` is standard input. A byte-order mark wins over `encoding`.

    LF or CRLF ends a line. A bare CR does so only with `any_end`, or in a file that has no LF: a stray one inside a
    sentence must not put parallel files out of step.
    """
    paths.note_read(path)
    newlines = io.IncrementalNewlineDecoder(None, translate=any_end)
    number, pieces, length = 1, list[str](), 0  # of the line being read
    try:
        for block in itertools.chain(_decoded(path, encoding, errors), [""]):
            *ends, rest = newlines.decode(block, final=not block).split("\n")
            for end in ends:
                yield _checked("".join(pieces) + end, path, number, longest)
                number, pieces, length = number + 1, [], 0
            pieces.append(rest)
            if (length := length + len(rest)) > longest:
                _checked("".join(pieces), path, number, longest)
    except UnicodeDecodeError as error:
        number += error.object[: error.start].decode(error.encoding.replace("charmap", "latin-1"), "ignore").count("\n")
        cause = f"byte 0x{error.object[error.start]:02x} is not valid {encoding}"
        raise InputError(f"{path}, line {number}: {cause}; {_NOT_TEXT}") from error
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each compression library has errors of its own
        place = f", after line {number - 1}" if number > 1 else ""
        raise InputError(f"{path}{place}: cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if last := "".join(pieces).lstrip("\ufeff"):
        for offset, line in enumerate(last.removesuffix("\r").split("\r") if number == 1 else [last]):
            yield _checked(line, path, number + offset, longest)


def _decoded(path: str | Path, encoding: str, errors: str) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        raw = sys.stdin.buffer
        if path != "-":  # under no name, so that its content tells its compression: browsers unpack without renaming
            descriptor = stack.enter_context(open(path, "rb")).fileno()
            raw = stack.enter_context(open(descriptor, "rb", closefd=False))
        file: Any = xopen(raw, "rb", threads=0)
        blocks = iter(lambda: file.read1(BLOCK), b"")
        yield from webencodings.iter_decode(blocks, webencodings.Encoding(encoding, codecs.lookup(encoding)), errors)[0]


def _checked(line: str, path: str | Path, number: int, longest: int) -> str:
    if len(line) > longest:
        raise InputError(f"{path}, line {number}: longer than the limit of {longest:,} characters")
    if "\0" in line:
        raise InputError(f"{path}, line {number}: a NUL byte, as in an archive or a workbook; {_NOT_TEXT}")
    return line.lstrip("\ufeff").removesuffix("\r")  # files that were joined have a byte-order mark each
