"""Files, tokens and rules; and gold graphs through preparation and decoding."""

import gzip
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import penman
import pytest
import regex
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from mrp_helpers import SHAPE, TINY, call, f1, made_up, parse, read, train, write_graphs

from common.cli.errors import InputError
from common.data import letters
from tasks.mrp import encoders, graphs, notation, numerals, rules
from tasks.mrp.examples import Example
from tasks.mrp.frameworks import FRAMEWORKS
from tasks.mrp.graphs import Edge, Graph, Node
from tasks.mrp.tokens import tokenize

PENMAN = """# A file's own header

# ::id first ::date today
# ::snt The  boy's wish :: to go
(w / want-01~e.2 :polarity -
    :ARG0 (b / boy :wiki "X" :name (n / name :op1 "A \\"(" :op1 "B"))

    :ARG1 (g / go-02 :ARG0 b :mod (s / "odd word")))
# ::snt
(e / amr-empty)
"""


def test_penman_however_it_is_saved():
    for content in (PENMAN.encode(), gzip.compress(PENMAN.replace("\n", "\r\n").encode("utf-8-sig"))):
        Path("file").write_bytes(content)
        first, second = read("file")
        assert (first.id, first.input, second.id, second.input, second.nodes) == (
            "first",
            "The  boy's wish :: to go",
            "2",
            "",
            [],
        )
        assert [node.label for node in first.nodes] == ["want-01", "boy", "name", "go-02", "odd word"]
        assert [node.properties for node in first.nodes[:3]] == [
            [("polarity", "-")],
            [],
            [("op1", 'A "('), ("op1", "B")],
        ]
        assert Edge(3, 1, "ARG0") in first.edges and len(first.edges) == 5


def test_the_little_prince_in_penman_equals_mtools_conversion(banks):
    by_id = {graph.id: graph for graph in read(banks / "amr_lpp/amr-bank-struct-v3.0.txt.gz")}
    golds = read(banks / "amr_lpp/dev.mrp.gz")
    assert len(by_id) == 1562 and f1(golds, [by_id[each.id] for each in golds]) > 0.999


@st.composite
def connected_graphs(draw):
    text, size = st.text(st.characters(codec="utf-8"), min_size=1, max_size=6), draw(st.integers(1, 5))
    nodes = [
        Node(draw(st.none() | text), draw(st.lists(st.tuples(st.just("op1"), text), max_size=2))) for _ in range(size)
    ]
    nodes[0].anchors = [(0, 1), (2, 3)]
    labels = st.sampled_from(["ARG0", "ARG1-of", "domain", "mod", None])
    ends = [draw(st.permutations([node, draw(st.integers(0, node - 1))])) for node in range(1, size)]
    ends += draw(st.lists(st.tuples(*[st.integers(0, size - 1)] * 2), max_size=2))
    edges = [
        Edge(*pair, draw(labels), None, draw(st.sampled_from([[], [("remote", "true")]])))
        for pair in dict.fromkeys(map(tuple, ends))
    ]
    return Graph("g", "a b", "eds", "eng", nodes, edges, [draw(st.integers(0, size - 1))])


@given(connected_graphs())
def test_any_graph_survives_mrp_and_penman(graph):
    assert read(write_graphs("g.mrp", [graph])) == [graph]
    Path("g.txt").write_text(notation.write(graph))
    assert f1([graph], read("g.txt")) == 1 and len(penman.load("g.txt")) == 1


@given(
    st.sampled_from([PENMAN, json.dumps(graphs.to_json(made_up("ptg", 1)))]),
    st.integers(0, 600),
    st.integers(0, 9),
    st.text('{}[]()":/,\n1a-', max_size=3),
)
def test_damage_is_read_or_refused_by_name(text, at, size, filler):
    Path("file").write_text(text[:at] + filler + text[at + size :])
    try:
        found = read("file")
    except InputError as error:
        assert str(error).startswith("file")
    else:
        assert all(edge.target < len(graph.nodes) for graph in found for edge in graph.edges)


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ('{"id": "x", "input": "ab", "nodes": [{"id": 0, "anchors": [{"from": 1, "to": 5}]}]}', ["id x", "anchor 1:5"]),
        ('{"id": "x", "nodes": [{"id": 3}], "edges": [{"source": 3, "target": 4}]}', ["id x", "node 4"]),
        ('{"id": "x", "nodes": [{"id": 3, "properties": ["a"]}]}', ["id x", "values"]),
        ('{"id": "x", "framework": "amr"}', ["no sentence"]),
        ('{"id": "x", "input": "a", "framework": "ud"}', ["nothing to learn"]),
        ("(a / b :c (d / e)", ["lacks a `)`"]),
        ("(a / b :c (d / e)) :f (g / h)", ["more follows the end"]),
        ("(a / b :c (a / e))", ["defined twice"]),
        ("(a :b " * 5000, ["nested"]),
        ("Plain text.", ["neither MRP"]),
    ],
)
def test_bad_graphs_are_named(line, phrases):
    assert call(TINY, "--train_data", write("bad", ["", line])).refused("bad, line 2", *phrases)


@given(st.text(max_size=30))
def test_tokens_cover_the_text_and_subwords_find_their_tokens(text):
    tokens = tokenize(text := text.replace("<", ""))
    unseen = regex.compile(rf"[\s\x1c-\x1f\u200b{letters.INVISIBLE}]")
    covered = "".join(text[token.start : token.end] for token in tokens)
    assert unseen.sub("", covered) == unseen.sub("", text) and not re.search(r"\s", covered)
    if tokens and not re.search("[\ud800-\udfff]", text):
        owners = encoders.Subwords(encoders.from_scratch([tokens]))(tokens)[:, 1]
        assert (
            sorted(owners) == list(owners) and np.bincount(owners).max() <= 6 and set(owners) == set(range(len(tokens)))
        )


def test_tokens_leave_tags_out_and_inherit_lemmas():
    assert tokenize("cafe\u0301") == [(0, 5, "café", "café")]
    tokens = tokenize("<i>Ras</i> can't 3rd", [(11, 13, "can"), (13, 16, "not"), (17, 20, "3RD")])
    assert [(x.form, x.lemma) for x in tokens] == [
        ("Ras", "Ras"),
        ("ca", "can"),
        ("n", "not"),
        ("'", "not"),
        ("t", "not"),
        ("3", "3"),
        ("rd", "rd"),
    ]


NUMBERS = {
    "1 , 200": "1200", "1 . 5 million": "1500000", "- 3": "-3", "twenty - one": "21", "a hundred and six": "106",
    "two thousand three hundred": "2300", "sixth": "6", "twentieth": "20", "thousands": "1000", "21 st": "21",
    "march": "3", "三 万 二 千": "32000", "十 五": "15", "二 零 二 零": "2020", "0 . 50": "0.50",
    "dog": None, "one two": None, "1 2": None, "a": None, "-": None, "two dogs": None,
}  # fmt: skip


def test_numbers():
    assert {text: numerals.read(text.split()) for text in NUMBERS} == NUMBERS


WORDS = st.lists(st.text("ab1", min_size=1, max_size=3), min_size=1, max_size=3).map(
    lambda x: tuple((w, w[:2]) for w in x)
)


@pytest.mark.parametrize("anchored", [True, False])
@given(cases=st.lists(st.builds(rules.Case, st.text("ab1-", min_size=1, max_size=5), WORDS), min_size=1, max_size=6))
def test_rules_make_their_labels(anchored, cases):
    options = rules.Options(anchored, ("", "-"), ("form", "lemma"), "", 1)
    for case in cases:
        found = list(rules.candidates(case, options))
        assert {index for _, index in rules.RuleSet(found, anchored).valid(case)} == set(range(1, len(found) + 1))
    chosen, proven = rules.minimal_set(cases, options)
    assert proven and len(chosen) <= len({case.label for case in cases})
    assert all(map(rules.RuleSet(chosen, anchored).valid, cases))


@given(st.lists(st.sets(st.integers(0, 5), min_size=1).map(sorted), max_size=6))
def test_the_cover_is_the_smallest(columns):
    columns += [[0, 1], [2, 3], [4], [5]]
    covers = (x for size in range(5) for x in itertools.combinations(columns, size) if len(set().union(*x)) == 6)
    for chosen in (best := rules.cover(columns, 6)[0], rules.greedy_cover(columns, 6)):
        assert len(set().union(*(columns[each] for each in chosen))) == 6
    assert len(best) == len(next(covers))


def test_one_rule_serves_many_words_and_a_failed_one_gives_nothing():
    cases = [rules.Case(f"{stem}e-01", ((f"{stem}ing",) * 2,)) for stem in ("div", "tak")]
    (rule,), _ = rules.minimal_set(cases, rules.Options(False, ("",), ("form",), "", 1))
    assert [rule.apply(((word, word),)) for word in ("baking", "ing")] == ["bake-01", None]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=9, max_size=9))
def test_an_example_survives_the_cache(shapes):
    example = Example(*(np.arange(rows * columns).reshape(rows, columns) - 1 for rows, columns in shapes))
    assert all(map(np.array_equal, Example.unpacked(example.packed()), example))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_made_up_graphs_come_back_whole(framework):
    path = write_graphs("g.mrp", [made_up(framework, number) for number in range(12)])
    assert call("ceiling", SHAPE, "--train_data", path, "--dev_share 0 --input", path).json["all"]["f"] == 1


@pytest.mark.parametrize(
    "name",
    [
        *(f"lpp100/{x}.train" for x in ("amr", "dm", "psd", "eds", "ucca", "ptg_from_psd")),
        "drg_pmb/dev",
        "ucca_20k_deu/test",
    ],
)
def test_real_graphs_come_back(banks, name):
    path = banks / f"{name}.mrp.gz"
    assert call("ceiling", SHAPE, "--train_data", path, "--dev_share 0 --input", path).json["all"]["f"] > 0.995


def test_a_perin_config_on_the_shared_tasks_folders():
    eng, deu = [made_up("drg", each) for each in range(8)], [made_up("drg", each, None) for each in range(8, 16)]
    for split, part in (("training", eng[:6]), ("validation", eng[6:])):
        write_graphs(f"data/2020/cf/{split}/drg.mrp", part)
        write(f"data/2020/cf/{split}/amr.mrp", ["not read"])
    for name, own in (("", deu), ("_train", deu[:5]), ("_val", deu[5:])):
        write_graphs(f"data/2020/cl/training/drg.deu{name}.mrp", own)
    asked = [{"id": "1", "input": "One.", "targets": ["amr", "drg"]}, {"id": "2", "input": "Two.", "targets": ["amr"]}]
    Path("data/2020/cf/evaluation").mkdir()
    write("data/2020/cf/evaluation/input.mrp", [json.dumps(each | {"language": "eng"}) for each in asked])
    lemmas = [replace(each, nodes=[Node("x", [("lemma", "zed")], [(0, 3)])], edges=[], tops=[]) for each in eng]
    write_graphs("data/2020/cf/companion/udpipe.mrp", lemmas)
    write(
        "perin.yaml",
        ["frameworks:", '  - ["drg", "eng"]', '  - ["drg", "deu"]', "group_ops: false", "grad_norm_lr: 1.0e-3"],
    )
    flags = TINY, "--config perin.yaml --data_directory data --name mine --save_checkpoints --workers 2 --epochs 3"
    assert call(*flags).refused("input.mrp, line 1", "--forms_as_lemmas")
    result = train(*flags, "--forms_as_lemmas")
    assert "1 sentence(s) were left out" in result.err and "5 training sentence(s) have no companion" in result.err
    run = Path("runs/train_mrp/mine")
    assert [each.id for each in read(run / "prediction_drg_eng.json")] == ["1"] and (
        run / "results_drg_deu.json"
    ).exists()
    assert call("predict --input", write("in", ["A."]), "--model", run).refused("trained with lemmas")
    assert parse("--config perin_ucca").frameworks == ["ucca:eng", "ucca:deu"]


def test_a_folder_of_plain_files():
    write_graphs("data/train.mrp", [made_up(name, number) for name in ("amr", "dm") for number in range(10)])
    write_graphs("data/dev.mrp", [made_up("amr", 11)])
    write("data/train.mrp.bak", ["not read"]), write("data/dev.pred.mrp", ["not read"])
    scores = call("ceiling", SHAPE, "--data_dir data --dev_share 0.2").json["by_framework"]
    assert (scores["amr:eng"]["n"], scores["dm:eng"]["n"]) == (1, 2)
    write("data/train+dev.mrp", [])
    assert call("prepare", SHAPE, "--data_dir data").refused("train+dev.mrp")


def test_a_valency_lexicon_adds_frames_of_unseen_lemmas():
    golds = [made_up("ptg", number) for number in range(6)]
    unseen = made_up("ptg", 0)
    unseen.nodes[0].properties.append(("frame", "ev-w77f1"))
    write_graphs("train", golds), write_graphs("dev", [unseen])
    flags = "ceiling", SHAPE, "--train_data train --dev_share 0 --input dev"
    lexicon = write("lexicon", [f"{unseen.nodes[0].label} ev-w77f0 ev-w77f1"])
    assert (
        call(*flags).json["properties"]["r"] < call(*flags, "--valency_lexicon", lexicon).json["properties"]["r"] == 1
    )
    assert call(*flags, "--valency_lexicon", write("bad", ["a b"])).refused("bad, line 1")


def test_skipped_graphs_are_counted():
    golds = [made_up("eds", number) for number in range(12)]
    crowded = replace(golds[0], input="a", nodes=[Node(str(each), [], [(0, 1)]) for each in range(5)], edges=[])
    path = write_graphs("g.mrp", [*golds, crowded, replace(golds[0], input=golds[0].input + " a" * 90)])
    for _ in range(2):  # also from the cache
        err = train("prepare", SHAPE, "--train_data", path, "--dev_share 0 --query_length 4").err
        assert re.search(r"1 training .* more nodes .* line 13", err) and re.search(
            r"1 training .* 80 tokens.* line 14", err
        )
