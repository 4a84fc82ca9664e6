"""Lines of text, from files as people really save them."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from common.errors import InputError

T = TypeVar("T")
WINDOW = 10_000  # lines held at once
LONGEST_LINE = 1 << 24  # characters
COMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MAGIC = {".gz": rb"\x1f\x8b", ".bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)", ".xz": rb"\xfd7zXZ\x00"}
_UNREADABLE = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "zstd data", b"\x89HDF": "an HDF5 file"}
_BAD_CHARACTER = re.compile("[\0\ud800-\udfff]")


def read_lines(path: str | Path, longest: int = LONGEST_LINE, strict: bool = True) -> Iterator[str]:
    """Yield each line without its ending. `-` is standard input.

    Only LF or CRLF ends a line. Compression is told from the content, and so is UTF-16 by its byte-order mark;
    all else must be UTF-8. Byte-order marks are dropped, also where files were joined. Unless `strict`, other bytes
    pass as surrogates.
    """
    number = 0
    try:
        with contextlib.ExitStack() as stack:
            text = _open_text(str(path), stack)
            while line := text.readline(longest + 1):
                number += 1
                if problem := _problem(line, number, longest, strict):
                    raise InputError(f"{path}, line {number}: {problem}")
                if line := line.lstrip("\ufeff"):
                    yield line.removesuffix("\n").removesuffix("\r")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        place = f", after line {number}" if number else ""
        raise InputError(f"{path}{place}: cannot be read: {getattr(error, 'strerror', None) or error}") from error


def windows(items: Iterable[T], size: int = WINDOW) -> Iterator[list[T]]:
    iterator = iter(items)
    while window := list(itertools.islice(iterator, size)):
        yield window


def _open_text(path: str, stack: contextlib.ExitStack) -> io.TextIOWrapper:
    stream: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
    start = stream.peek(10)
    for suffix, magic in _MAGIC.items():
        if re.match(magic, start):
            stream = stack.enter_context(COMPRESSORS[suffix](stream, "rb"))
            start = stream.peek(10)
    if kind := _UNREADABLE.get(start[:4]):
        raise InputError(f"{path}: is {kind}; give text, plain or compressed with gzip, bzip2 or xz")
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="\n")
    stack.callback(text.detach)  # standard input stays open
    return text


def _problem(line: str, number: int, longest: int, strict: bool) -> str | None:
    if number == 1 and not line.endswith("\n") and line.count("\r") > 1:
        return "its lines end with a bare CR; save it with LF or CRLF line endings"
    if len(line) > longest:
        return f"longer than the limit of {longest:,} characters"
    if not strict or not (bad := _BAD_CHARACTER.search(line)):
        return None
    cause = "a NUL byte" if bad[0] == "\0" else f"byte 0x{ord(bad[0]) & 0xFF:02x} is not valid UTF-8"
    return f"{cause} (column {bad.start() + 1}); save the file as UTF-8"
