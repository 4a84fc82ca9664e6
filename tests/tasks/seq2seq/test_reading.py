"""Tables as people save them, and the meaning of their columns."""

import csv
import io
import json
from pathlib import Path

import pytest
from helpers import stored, write
from hypothesis import given
from hypothesis import strategies as st
from seq2seq_helpers import SCHEDULE, SHAPE, call, parse

import train_seq2seq
from common.cli.errors import InputError
from tasks.seq2seq import integers, problem, reading

GCD = "--data_types int[2]:int"
PAIRS = [([12, -18], 6), ([7, 0], 7)]
GCD_ARGS = parse("--base 10", GCD, "--numbered_header false")


def read(text, flags=GCD):
    args = parse("--base 10", flags) if isinstance(flags, str) else flags
    encoding = problem.encoding_of(args)
    Path("file").write_bytes(text if isinstance(text, bytes) else text.encode())
    file = reading.ExampleFile("file", encoding, args)
    return [(encoding.read(source, encoding.source), encoding.answer(target)) for _, (source, target) in file]


def questions(text, flags=GCD):
    args = parse("--base 10", flags)
    encoding = problem.encoding_of(args)
    Path("file").write_bytes(text.encode())
    return [ids and encoding.read(ids, encoding.source) for _, ids in reading.read_inputs("file", encoding, args)]


@pytest.mark.parametrize("flags", [GCD, ""])
@pytest.mark.parametrize(
    "text",
    [
        "Pairs of 2024,,\n,,\na,b,gcd\n12,-18,6\n7,0,7\n",
        "My pairs\n\na;b;gcd\n12;-18;6\n7;0;7\n",
        "a,b,gcd\r12,-18,6\r7,0,7\r",
        "1.2E+01,-1.800000000000000000e+01,6.0\n7,0.00E+00,7\n",
        "id,a,b,gcd\n42,12,-18,6\n43,7,0,7\n",
        "Label|a|b\n6|12|-18\n7|7|0\n",
        '"","V1","V2","V3"\n"1",12,-18,6\n"2",7,0,7\n',
        "V1,V2,V3\n12,-18,6\n7,0,7\n",
        ",0,1,2\n0,12,-18,6\n1,7,0,7\n",
        "input,output\n[12, -18],6\n7 0,7\n",
        "_a,_b,_gcd\n12,-18,6\n7,0,7\n",
        "a b gcd\n12 -18 6\n7 0 7\n",
    ],
)
def test_tables_as_they_are_saved(text, flags):
    assert read(text, flags) == PAIRS


@given(
    st.lists(st.tuples(st.integers(), st.integers(), st.integers()), min_size=1, max_size=5),
    st.permutations(["id", "a", "b", "output"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [["A title"], []]]),
)
def test_any_table_gives_its_numbers(rows, header, separator, ending, quoting, title):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    records = [{"id": "x", "a": a, "b": b, "output": output} for a, b, output in rows]
    writer.writerows([*title, header, *([record[name] for name in header] for record in records)])
    inputs = [name for name in header if name in "ab"]
    assert read(text.getvalue(), GCD_ARGS) == [([row[name] for name in inputs], row["output"]) for row in records]


@given(st.integers(-(10**15) + 1, 10**15 - 1), st.integers(0, 18))
def test_a_float_is_read_only_if_it_shows_every_digit(number, decimals):
    text = f"{number:.{decimals}E}"
    if decimals + 1 >= len(str(abs(number))):
        assert integers.integer(text) == number
    else:
        with pytest.raises(InputError, match="may have been rounded"):
            integers.integer(text)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("1.23457E+11,2,1\n", GCD, "line 1.*rounded"),
        ("a;b;gcd\n12,0;18,0;6,0\n", "", "line 2.*one number or several"),
        ("a,b,gcd\n12,18,6\n12,18\n", "", "line 3.*empty cell"),
        ("a,b,gcd\n12,18,6\n1,12,18,6\n", "", "line 3: has 4 field"),
        ('a,b,gcd\n12,"18,6\n7,0,7\n', "", "line 2.*quotation mark"),
        ("12,18,6\n1,12,18,6\n", "", "line 2: has 3 input"),
        ("0,1,2\n12,18,6\n", GCD, "line 1.*--numbered_header"),
        ("index,a,b,gcd\n0,12,18,6\n", "", "--input_columns"),
        ("target,a,output\n0,12,18\n", "", "several columns could be the output"),
        ("a,b,gcd\n12,18,6\n", "--input_columns a c", "needs one column 'c'"),
        ("12,18,6\n", "--output_columns gcd", "no table with a header"),
        ("a,gcd,set\n1,1,train\n2,2,test\n", "--input_columns a --output_columns gcd", "line 3: is marked as test"),
        ('{"input":1,"output":1,"split":"train"}\n{"input":2,"output":2,"split":"val"}', "", "line 2: is marked as"),
        ("V2 + 1 + 2\t+ 1\nV2 + 1 + 3 + 1\n", GCD, "line 2.*exactly one tab"),
        ("+ 1 <sep> + 2\t+ 1\n", GCD, "line 1.*--input_layout"),
    ],
)
def test_what_could_be_misread_is_refused(text, flags, cause):
    with pytest.raises(InputError, match=cause):
        read(text, flags)


def test_flags_settle_what_is_in_doubt():
    assert read("0,1,2\n12,-18,6\n7,0,7\n", "--numbered_header true") == PAIRS
    assert read("gcd,a,b\n6,12,-18\n7,7,0\n", "--operation gcd") == PAIRS
    assert read("0,1,2\n", "--numbered_header false") == [([0, 1], 2)]
    assert read("g,note,y,x\n6,hi,-18,12\n7,,0,7\n", "--input_columns x,y --output_columns g") == PAIRS
    assert read("größe,b,ggT\n12,-18,6\n7,0,7\n".encode("cp1252"), "--encoding cp1252") == PAIRS


def test_commas_part_the_numbers_of_a_side_that_is_an_array():
    for text in ("12,-18\t6\n7,0\t7\n", "x;y\n12,-18;6\n7,0;7\n"):
        assert read(text) == read(text, "--data_types int[]:int") == PAIRS
    assert questions("input\n8,3\n") == [None, [8, 3]]
    for flags in ("", "--data_types int:int"):
        with pytest.raises(InputError, match="one number or several"):
            read("1,234;5\n", flags)


def test_several_outputs():
    expected = [([0, 1, 1], [3, 2])]
    for flags in ("--data_types int[3]:int[2]", ""):
        for text in ("[[0, 1, 1], 3, 2]", "[0, 1, 1, [3, 2]]", "0 1 1,3 2", "a,b,c,output1,output2\n0,1,1,3,2"):
            assert read(text, flags) == expected
    assert call("convert --input", write("in", ["[[0, 1, 1], 3, 2]"]), "--output out.csv").status == 0
    assert read(Path("out.csv").read_text(), "") == expected


def test_tokens_are_brought_into_the_models_layout():
    assert read("+ 1 2 - 1 8\t+ 6\n+ 7 + 0\t+ 7\n") == PAIRS


def test_inputs_stay_line_for_line():
    assert questions("A title\n\nid,a,b\r43,8,3\r\r# more\n44,3,5\n,,\n") == [
        *[None] * 3,
        [8, 3],
        None,
        None,
        [3, 5],
        None,
    ]
    assert questions("name,a,b\n" + "x,8,3\n" * 60, f"{GCD} --input_columns a b") == [None, *[[8, 3]] * 60]
    assert questions("a,b,output\n8,3,0\n") == [None, [8, 3]]
    assert questions("input\toutput\nV2 + 8 + 3\t+ 1\n") == [None, [8, 3]]


def test_predict_matches_columns_by_the_training_header():
    rows = [f"{a},{b},{max(a, b)}" for a in range(9) for b in range(9)]
    write("train.csv", ["a,b,max", *rows]), write("valid.csv", ["max,b,a", "9,9,1"])
    result = call(SHAPE, SCHEDULE, "--max_steps 1 --run_dir run --train_data train.csv --eval_data valid.csv")
    assert "train.csv: its columns are taken as input: a, b; output: max" in result.err
    assert stored()["config"]["input_columns"] == ["a", "b"]
    model = train_seq2seq.load("run")

    def inputs(*lines):
        found = reading.read_inputs(str(write("in", lines)), model.encoding, model.args)
        return [model.encoding.read(ids, model.encoding.source) for _, ids in found if ids]

    for lines in (["id,a,b", "43,8,3"], ["a,b,output", "8,3,0"], ["b,note,A", "3,hi,8"], ["x,y", "8,3"], ["8 3"]):
        assert inputs(*lines) == [[8, 3]]
    for lines in (["43,8,3"], ["x,y,z", "43,8,3"], ["id,a", "43,8"], ["[8]"]):
        with pytest.raises(InputError, match="--input_columns"):
            inputs(*lines)
    with pytest.raises(InputError, match=r"item 0: has 3 input number\(s\), not 2"):
        train_seq2seq.predict(model, [[43, 8, 3]])
    result = call("predict --model run --input", write("in", ["x,y,z", "43,8,3"]), "--input_columns y z")
    assert len(result.lines) == 2 and "input: y, z; not used: x" in result.err
    assert call("predict --model run --input in --n_inputs 0 --output out.jsonl").status == 0
    assert json.loads(Path("out.jsonl").read_text()) is not None


def test_a_model_of_two_inputs_takes_no_third():
    write("train.jsonl", (f'{{"input": [{n}, 2], "output": 2}}' for n in range(9))), write("valid.csv", ["9,2,2"])
    call(SHAPE, SCHEDULE, "--max_steps 1 --run_dir run --train_data train.jsonl --eval_data valid.csv")
    assert call("predict --model run --input", write("in", ["43,8,3"])).refused(
        "line 1", "has 3 input number(s), not 2"
    )
