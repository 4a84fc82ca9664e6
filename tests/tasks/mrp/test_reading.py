"""PENMAN as people write it, text in any script, and graphs that cannot be read."""

import json
import time
from pathlib import Path

import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from mrp_helpers import SHAPE, call, made_up, read, train

from common.cli.errors import InputError
from tasks.mrp import graphs, notation, reading
from tasks.mrp.tokens import tokenize


def forms(text, **options):
    return [token.form for token in tokenize(text, **options)]


@pytest.mark.parametrize(
    ("comments", "graph_id", "sentence"),
    [
        ("# ::id a ::snt Dogs bark ::annotator x", "a", "Dogs bark"),
        ("# ::snt Dogs bark ::id a ::date today", "a", "Dogs bark"),
        ("# ::snt Call ::open :: or std::move\n# ::id a ::preferred", "a", "Call ::open :: or std::move"),
        ("#::id\ta\n# ::snt-type body\n# ::tok Dogs bark .", "a", "Dogs bark ."),
    ],
)
def test_fields_of_comments(comments, graph_id, sentence):
    (graph,) = read(write("bank", [comments, "(b / bark-01 :ARG0", "(d / dog))  # checked"]))
    assert (graph.id, graph.input, len(graph.nodes)) == (graph_id, sentence, 2)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (" :c (d / e / f)\n :g h)", "line 3: not valid PENMAN"),
        (" :c d)\n :e f\n :g h)", "line 4: more follows"),
        (" :c d))\n", "line 3: more follows"),
        (" :c (d / e)\n :g", "line 2 .id x.: .* lacks a"),
        (" :c d)\n# ::id y\n# ::id z\n(a / b)", "line 4 .id y.: has no graph"),
    ],
)
def test_a_fault_is_named_by_its_line(rest, message):
    with pytest.raises(InputError, match=f"bank, {message}"):
        read(write("bank", ["# ::id x", "(a / b", rest]))


@pytest.mark.parametrize(
    "text", ['(a / b :x "' + '\\"' * 200_000, "# ::anchors " + "a" * 400_000 + "\n(a / b :x)"], ids=len
)
def test_long_nonsense_is_refused_in_linear_time(text):
    began = time.process_time()
    with pytest.raises(InputError, match="bank, line"):
        read(write("bank", ["# ::snt a", text]))
    assert time.process_time() - began < 10  # a quadratic scan takes minutes


@given(st.integers(0, 2), st.integers(1, 200), st.integers(0, 5), st.text('()":/ a', max_size=3))
def test_damage_to_one_graph_leaves_the_others_alone(victim, at, size, filler):
    golds = [made_up("amr", number) for number in range(3)]
    texts = list(map(notation.write, golds))
    whole = list(notation.read("\n".join(texts).split("\n"), "bank"))
    at += texts[victim].index("(")
    texts[victim] = texts[victim][:at] + filler + texts[victim][at + size :]
    by_id = {graph.id: graph for graph in notation.read("\n".join(texts).split("\n"), "bank")}
    assert all(by_id[graph.id] == graph for graph in whole if graph.id != golds[victim].id)


def test_graphs_without_ids_are_numbered_through_all_files():
    names = [write("one", ["A.", "B."]), write("two", ["C."])]
    assert [graph.id for graph in reading.sentences(names, "auto", "utf-8")] == ["1", "2", "3"]


def test_another_encoding_is_read_when_named():
    Path("bank").write_bytes("# ::snt Café\n(c / café)\n".encode("cp1252"))
    assert call("score --input bank --reference bank").refused("bank, line 1", "--encoding")
    assert call("score --input bank --reference bank --encoding cp1252").json["all"]["f"] == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The bad\u00adger, 1\u00ad0\u200e", ["The", "badger", ",", "10"]),
        ("Auf\u200clage a\u200bb", ["Auflage", "a", "b"]),
        ("\u200fمی\u200cخواهم", ["می\u200cخواهم"]),  # noqa: RUF001
        ("كَتَبَ हिन्दी", ["كَتَبَ", "हिन्दी"]),
        ("l\u2019oiseau", ["l", "\u2019", "oiseau"]),
        ("\U00020bb7狗がコーヒーをabc", ["\U00020bb7", "狗", "が", "コーヒー", "を", "abc"]),
        ("แมวกินปลา", ["แม", "ว", "กิ", "น", "ป", "ลา"]),
    ],
)
def test_words_in_any_script(text, expected):
    assert forms(text) == expected


def test_the_first_tokenization_stays_as_it_was():
    assert forms("bad\u00adger แมวกินปลา 狗がm²", version=1) == ["bad", "\u00ad", "ger", "แมวกินปลา", "狗", "がm²"]


@given(st.text("abé", min_size=2, max_size=6), st.integers(1, 5), st.sampled_from("\u00ad\u200c\u200d\u2060\u200e"))
def test_an_invisible_character_does_not_split_a_word(word, at, invisible):
    assert forms(word[:at] + invisible + word[at:]) == [word]


def test_a_bad_training_graph_is_skipped_on_request_and_a_gold_one_never():
    lines = [graphs.json_line(graphs.to_json(made_up("eds", number))) for number in range(8)]
    write("bank", [*lines[:3], lines[3][:-9], json.dumps(json.loads(lines[4]) | {"tops": [99]}), *lines[5:7]])
    flags = "prepare", SHAPE, "--dev_share 0 --train_data"
    assert call(*flags, "bank").refused("bank, line 4", "--skip_bad_graphs")
    result = train(*flags, "bank --skip_bad_graphs")
    assert "2 bad training graph(s)" in result.err and "5 graphs" in result.err
    assert call(*flags, write("one", lines[7:]), "--skip_bad_graphs --dev_data bank").refused("bank, line 4")
