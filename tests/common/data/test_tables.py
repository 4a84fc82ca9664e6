"""The one reader and writer of delimited tables."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.cli.errors import InputError
from common.data import tables
from common.data.lines import read_lines
from common.data.skipped import Skipped

HEADER = ["image", "style", "caption"]
CELL = (
    st.text(st.sampled_from("ab é中,;|\t\"'=\n"), max_size=8)
    .map(str.strip)
    .filter(lambda x: " \n" not in x or '"' not in x)
)
RECORDS = st.lists(st.tuples(st.integers(0, 99).map("{}.jpg".format), CELL, CELL).map(list), min_size=1, max_size=5)


def table(text, skipped=None, **options):
    Path("table").write_bytes(text.encode())
    lines = enumerate(read_lines("table", any_end=True), 1)
    is_header, is_record = (lambda cells: "image" in cells), (lambda cells: cells[0].endswith(".jpg"))
    return tables.Table(lines, "table", is_header, is_record, "a header or a photo", skipped or Skipped(), **options)


def cells(text, **options):
    return [row.cells for row in table(text, **options)]


@given(
    RECORDS,
    st.sampled_from(tables.SEPARATORS),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.lists(st.sampled_from([["Photos, by style; 2026"], ["Exported", "today", ""], []]), max_size=3),
    st.lists(st.sampled_from([[], ["", "", ""], HEADER]), max_size=2),
    st.integers(0, 2),
)
def test_a_table_is_the_same_however_it_was_saved(records, separator, ending, quoting, titles, between, spare):
    rows = [*titles, HEADER, *(row for record in records for row in (record, *between))]
    text = io.StringIO()
    for row in rows:
        csv.writer(text, delimiter=separator, quoting=quoting).writerow(row and [*row, *[""] * spare])
    skipped = Skipped()
    found = table("\ufeff" + text.getvalue().replace("\r\n", ending), skipped)
    assert (found.header, [row.cells for row in found]) == (HEADER, records)
    assert skipped.counts.total() == sum(map(bool, titles))


@given(RECORDS, st.data())
def test_stray_quotation_marks_never_swallow_a_record(records, data):
    separator = data.draw(st.sampled_from(tables.SEPARATORS))
    captions = st.sampled_from(["a dog", '"a dog', 'a dog"', 'a 12" pizza', '"a" dog'])
    rows = [HEADER, *([name, "wry", data.draw(captions)] for name, *_ in records)]
    try:
        found = cells("".join(separator.join(row) + "\n" for row in rows))
    except InputError as error:
        assert separator != "\t" and "quotation mark" in str(error) and "table, line " in str(error)
    else:
        assert found == rows[1:]


@given(st.lists(st.sampled_from([*',;\t"\n\r ', "image", "1.jpg", "a", "sep=;"]), max_size=20).map("".join))
def test_any_text_gives_even_rows_or_a_message(text):
    try:
        assert len(set(map(len, cells(text)))) <= 1
    except InputError as error:
        assert str(error).startswith("table, line ")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption\n\n1.jpg\n", "line 3: has 1 field"),
        ("image,caption\n1.jpg,a dog, a cat\n", "line 2: has 3 field.*quote"),
        ("1.jpg|0|a dog\n1.jpg|1 a cat\n", "line 2: has 2 field"),
        ('image,caption\n1.jpg,"a dog\n', "line 2: a quotation mark"),
        ("1.jgp,a dog\n2.jpg,a cat\n", "line 1: expected a header or a photo"),
    ],
)
def test_a_bad_row_is_named(text, message):
    with pytest.raises(InputError, match=message):
        cells(text)


def test_lines_hints_and_ragged_rows():
    assert [row.line for row in table('Title\nimage,caption\n1.jpg,"a\ndog"\n\n2.jpg,a cat\n')] == [3, 6]
    assert cells("sep=;\n1.jpg;a, b\n") == [["1.jpg", "a, b"]]
    assert cells("1.jpg,a\n2.jpg,a,b,,\n", ragged=True) == [["1.jpg", "a"], ["2.jpg", "a", "b"]]


@given(st.lists(st.text(st.sampled_from("=+-@'1a,\"\t\r\n "), max_size=5), min_size=2, max_size=3))
def test_written_text_is_no_formula_and_reads_back(row):
    (written,) = csv.reader(io.StringIO(tables.as_line(row), newline=""))
    assert list(map(tables.as_written, written)) == row
    assert not any(cell.lstrip().startswith(tuple("=+-@")) and not cell[1:].isdecimal() for cell in written)
