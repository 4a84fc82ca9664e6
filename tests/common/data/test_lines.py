import bz2
import gzip
import lzma
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.cli.errors import InputError
from common.data import lines

LINE = st.text(st.characters(codec="utf-8", exclude_characters="\n\0\ufeff"), max_size=8).filter(
    lambda line: not line.endswith("\r")
)


@given(
    st.lists(LINE, max_size=5),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress]),
    st.sampled_from([1, 5, lines.BLOCK]),
)
def test_lines_are_the_same_however_they_were_saved(content, ending, encoding, compress, block):
    Path("file").write_bytes(compress("".join(line + ending for line in content).encode(encoding)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK", block)
        assert list(lines.read_lines("file")) == content


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (b"a\rb\r\rc\r", {}, ["a", "b", "", "c"]),
        (b"a\rb\nc", {}, ["a\rb", "c"]),
        (b"a\rb\nc\r\nd", {"any_end": True}, ["a", "b", "c", "d"]),
        (b"It\x92s a caf\xe9\r\n", {"encoding": "cp1252"}, ["It\u2019s a café"]),
        ("\ufeffcafé\n".encode(), {"encoding": "cp1252"}, ["café"]),
        ("中文\n".encode("gb18030"), {"encoding": "gb18030"}, ["中文"]),
    ],
    ids=range(6),
)
def test_line_endings_and_encodings(content, options, expected):
    Path("unpacked.gz").write_bytes(content)
    assert list(lines.read_lines("unpacked.gz", **options)) == expected


@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\xfd7zXZ\x00", b"BZh91AY&SY"]), st.binary(max_size=30))
def test_any_bytes_give_text_or_a_message(start, rest):
    Path("file").write_bytes(start + rest)
    try:
        assert b"\0" not in "".join(lines.read_lines("file")).encode()
    except InputError as error:
        assert str(error).startswith("file")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\0c\n", "line 2: a NUL byte"),
        (b"a\n\nb\xff\n", "line 3: byte 0xff"),
        (b"a\n" * 99_999 + b"caf\xe9\n", "line 100000: byte 0xe9.*--encoding"),
        (gzip.compress(b"a\n" * 99)[:-9], "cannot be read"),
        (b"PK\x03\x04\x14\0", "archive"),
        (b"a\n" + b"b" * (lines.LONGEST_LINE + 1), "line 2: longer than"),
    ],
    ids=range(6),
)
def test_bad_text_is_named(content, message):
    Path("file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(lines.read_lines("file"))
