"""Parallel text as TSV, CSV and JSON."""

import csv
import gzip
import json
import random
from pathlib import Path

import pytest
from helpers import TINY, call, parse, stored, train, write
from hypothesis import given
from hypothesis import strategies as st

from common.cli.errors import InputError
from tasks.nmt import demo, text
from tasks.nmt.vocabulary import single_spaced

PAIRS = list(dict.fromkeys(demo.sentence_pair(random.Random(index)) for index in range(60)))
SENTENCE = st.text(st.sampled_from("aé犬 ,;'\"=\\"), min_size=1, max_size=8).map(single_spaced).filter(bool)


def read(path, flags=""):
    args = parse(flags)
    files = [text.source_file(str(path), args), text.target_file(str(path), args)]
    return [(line.source, line.target) for line in text.read_parallel(files)]


def tsv(name, header, rows):
    return write(name, map("\t".join, [header, *rows]))


@given(
    st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_spreadsheet_writes_is_read(pairs, separator, quoting):
    with open("pairs.csv", "w", newline="", encoding="utf-8-sig") as file:
        rows = [(number, target, source) for number, (source, target) in enumerate(pairs)]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([("id", "DE", "En"), *rows])
    assert read("pairs.csv") == pairs


@given(st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1, max_size=5), st.booleans(), st.sampled_from([None, 1]))
def test_json_records_are_read(pairs, is_nested, indent):
    records = [{"en": source, "de": target} for source, target in pairs]
    records = [{"id": 1, "translation": record} if is_nested else record for record in records]
    assert read(write("pairs.jsonl", map(json.dumps, records))) == pairs
    assert read(write("pairs.json", [json.dumps(records, indent=indent)])) == pairs


def test_quotation_marks_between_tabs_are_text():
    pairs = [('"Stop."', '"Halt."'), ('"Go', 'Geh"'), ('"Why', "Warum"), ("so", "so"), ('"No", he said', '"Nein"')]
    assert read(tsv("pairs.tsv", ("en", "de"), pairs)) == pairs


@pytest.mark.parametrize("separator", ",\t")
def test_a_line_break_in_a_quoted_cell_is_a_space(separator):
    with open("pairs.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("en", "de"), ("a\nb", "c"), ("d", "e\nf"), ("g\nh", "i\nj")])
    assert read("pairs.csv") == [("a b", "c"), ("d", "e f"), ("g h", "i j")]


def test_flags_name_the_columns():
    tsv("named.txt", ("note", "Spanish", "es", "bzd"), [("x", "uno", "dos", "bö")])
    assert read("named.txt", "--src_lang es --tgt_lang bzd") == [("dos", "bö")]
    assert read("named.txt", "--columns bzd spanish") == [("bö", "uno")]
    assert read("named.txt", "--columns 4 3 --src_lang bzd --tgt_lang es") == [("bö", "dos")]
    assert read(write("bare.txt", ["one\teins\tCC-BY", "two\tzwei\tCC-BY"]), "--columns 2 1")[0] == ("eins", "one")
    assert read(write("usual.csv", ["My corpus", "", "target,source", "eins,one"])) == [("one", "eins")]


@pytest.mark.parametrize(
    ("name", "lines", "flags", "message"),
    [
        ("a.tsv", ["one\teins", "two\tzwei"], "", "a.tsv, line 1: .*--columns 1 2"),
        ("a.tsv", ["en\tfr", "one\tun"], "", "a.tsv, line 1: .*column de"),
        ("a.tsv", ["one\teins", "two\tzwei"], "--columns 1 3", "a.tsv, line 1: has 2 columns"),
        ("a.tsv", ["en\tde\tDE", "one\teins\tein"], "", "two columns are named"),
        ("a.csv", ["en,de", "one,eins", "well, two,zwei"], "", "a.csv, line 3: has 3 field"),
        ("a.jsonl", ['{"en": "one", "de": "eins"}', '{"en": "two"}'], "", "a.jsonl, line 2: .*no field de"),
        ("a.jsonl", ["# mine", '{"en": "one", "de": "eins"}'], "", "a.jsonl, line 1: not valid JSON"),
        ("a.jsonl", ['{"en": "one", "de": ["eins"]}'], "", "a.jsonl, line 1: the field de is not text"),
    ],
)
def test_a_doubt_is_refused(name, lines, flags, message):
    with pytest.raises(InputError, match=message):
        read(write(name, lines), flags)


def test_a_table_trains_the_model_that_two_files_do():
    Path("lines").mkdir(), Path("tables").mkdir()
    for name, pairs in {"train": PAIRS[:50], "dev": PAIRS[50:], "test": PAIRS[:3]}.items():
        write(f"lines/{name}.en", [source for source, _ in pairs])
        write(f"lines/{name}.de", [target for _, target in pairs])
        records = "".join(json.dumps({"translation": {"en": source, "de": target}}) + "\n" for source, target in pairs)
        Path(f"tables/{name}.jsonl.gz").write_bytes(gzip.compress(records.encode()))
    write("tables/test_scores.csv", ["bleu,chrf", "1,2"])
    train("--data_dir lines --max_steps 2", run="one")
    assert "3 training pair(s) were left out" in train("--data_dir tables --max_steps 2", run="other").err
    assert stored("one")["probe"]["output"].equal(stored("other")["probe"]["output"])
    assert call("eval --model other --beam_size 1").json == call("eval --model one --beam_size 1").json


def test_other_columns_are_other_data():
    tsv("all.tsv", ("en", "de", "fr"), [(source, target, target[::-1]) for source, target in PAIRS])
    train("--train_src all.tsv --max_steps 1")
    assert call(TINY, "--train_src all.tsv --tgt_lang fr --run_dir run").refused("train_tgt has changed")
    train("--train_src all.tsv --tgt_lang fr --max_steps 1", run="french")
    assert stored("french")["vocabularies"] != stored()["vocabularies"]
    assert call("test --model run --input all.tsv").refused("no test set")


def test_every_verb_reads_tables(trained):
    tsv("set.tsv", ("en", "de"), PAIRS[:5])
    write("set.en", [source for source, _ in PAIRS[:5]]), write("set.de", [target for _, target in PAIRS[:5]])
    for verb in ("eval", "rank"):
        expected = call(verb, "--input set.en --reference set.de --model", trained).lines
        assert call(verb, "--input set.tsv --model", trained).lines == expected
    write("hyp", call("predict --input set.tsv --model", trained).lines)
    assert Path("hyp").read_text() == call("predict --input set.en --model", trained).out
    assert call("score --input hyp --reference set.tsv").json == call("score --input hyp --reference set.de").json
    assert call("score --input set.tsv --reference set.tsv").refused("against itself")
    assert call("score --reference set.de --input", write("nbest", ['[{"text": "a"}]'] * 5)).refused("JSON lines")
    assert call("prepare --train_data set.tsv").refused("--train_src")
    assert call("prepare --train_src set.en").refused("--train_tgt")
