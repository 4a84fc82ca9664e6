"""Sentiment JSON, SBN and SDP: read, written and scored."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from mrp_helpers import SDP, call, made_up, read, reviews, write_graphs

from common.cli.errors import InputError
from tasks.mrp import reading, smatch, writing
from tasks.mrp.banks import sbn, sentiment
from tasks.mrp.graphs import Edge, Graph, Node


def rewritten(graphs, format):
    return read(write("again", "\n".join(writing.lines(graphs, format)).split("\n")))


def content(graphs):
    return [(graph.input, graph.nodes, sorted(map(repr, graph.edges)), graph.tops) for graph in graphs]


# Files ---------------------------------------------------------------------------------------------------------------

TEXT = 'Zoë said "犬" , twice'
PIECES = st.lists(st.sampled_from([(0, 3), (4, 8), (9, 12), (15, 20)]), unique=True).map(
    lambda spans: [[TEXT[a:b] for a, b in sorted(spans)], [f"{a}:{b}" for a, b in sorted(spans)]]
)
OPINION = st.fixed_dictionaries(
    dict.fromkeys(["Source", "Target", "Polar_expression"], PIECES)
    | {"Polarity": st.sampled_from(["Positive", "negative"]), "Intensity": st.sampled_from(["Strong", None])}
)


@given(st.lists(st.lists(OPINION, max_size=3), min_size=1, max_size=3), st.sampled_from([None, 2]))
def test_opinions_round_trip(opinions, indent):
    records = [{"sent_id": str(number), "text": TEXT, "opinions": some} for number, some in enumerate(opinions)]
    graphs = read(write("bank.json", [json.dumps(records, indent=indent)]))
    assert json.loads("\n".join(writing.lines(graphs, "sentiment"))) == records


@st.composite
def any_graph(draw, labels, roles):
    properties = st.lists(st.tuples(roles, st.sampled_from(["now", "-1", 'a "b"', "?", "x.n.01", "%"])), max_size=2)
    nodes = draw(st.lists(st.builds(Node, labels, properties, st.just([])), min_size=1, max_size=6))
    end = st.integers(0, len(nodes) - 1)
    edges = draw(st.lists(st.builds(Edge, end, end, roles, st.none(), st.just([])), max_size=8))
    return Graph("1", "Some text", "sbn", nodes=nodes, edges=edges, tops=[draw(end)])


@given(
    any_graph(
        st.sampled_from(["box", "box", "dog.n.01", "two words", None]),
        st.sampled_from(["member", "Agent", "Part-of", "EQU", "NEGATION", "Proposition", "SY1"]),
    )
)
def test_any_graph_becomes_well_formed_sbn_which_round_trips(graph):
    (parse,) = rewritten([sbn.well_formed(graph)], "sbn")
    assert content([sbn.as_written(sbn.well_formed(graph))]) == content([parse])
    steps = np.zeros((len(parse.nodes),) * 2, bool)
    for edge in parse.edges:
        steps[edge.source, edge.target] = True
    assert not np.linalg.matrix_power(steps, len(steps)).any()  # no cycle
    once = rewritten([graph], "sbn")
    assert content(rewritten(once, "sbn")) == content(once)


def test_sbn_becomes_the_graph_of_the_pmbs_scorer():
    meaning = 'know.v.01 Proposition >1 CONTINUATION <0 male.n.02 Name "Tom B" NEGATION <1 ok.a.01 AttributeOf -1'
    penman = """(b0 / box :member (s0 / know.v.01 :Proposition (b1 / box :member (s1 / male.n.02 :Name "Tom B")
        :NEGATION (b2 / box :member (s2 / ok.a.01 :Attribute-of s1)))))"""
    layouts = [[f"Text\t{meaning}"], ["p00/d1", "Text", f"{meaning} % a comment", ""], ["Text", meaning], [meaning]]
    for lines in layouts:
        (graph,) = read(write("a", lines))
        counts = smatch.counts(graph, read(write("b", [penman]))[0], thorough=False)
        assert counts["g"] == counts["s"] == counts["c"] == 13
        assert sbn.meaning_of(graph) == meaning and graph.input == (None if lines == [meaning] else "Text")


@given(st.data(), st.integers(1, 4))
def test_sdp_round_trips(data, size):
    label = st.sampled_from(["_", "_", "ARG1", "BV"])
    columns = data.draw(st.lists(st.lists(label, min_size=size, max_size=size), min_size=size, max_size=size))
    predicates = [token for token in range(size) if set(columns[token]) != {"_"}]
    lines = ["#SDP 2015", "#7"]
    for token in range(size):
        form, top = data.draw(st.sampled_from(["#", "犬", "1 1/2"])), data.draw(st.sampled_from("+-"))
        cells = [str(token + 1), form, "lemma", "NN", top, "-+"[token in predicates], "n:x" if top == "+" else "_"]
        lines.append("\t".join(cells + [columns[predicate][token] for predicate in predicates]))
    assert "\n".join(writing.lines(read(write("a", lines)), "sdp")).splitlines() == lines


def test_a_graph_without_tokens_is_written_as_sdp():
    graph = made_up("dm", 1)
    (again,) = rewritten([graph], "sdp")
    assert [node.label for node in again.nodes] == [node.label for node in graph.nodes[: len(again.nodes)]]
    assert sorted(map(repr, again.edges)) == sorted(map(repr, graph.edges))


@pytest.mark.parametrize("name", ["pmb5/dev.sbn.gz", "pmb5/dev_first50.blocks.sbn", "sentiment/norec/dev.json.gz"])
def test_real_files_round_trip(banks, name):
    graphs = read(banks / name)
    assert content(rewritten(graphs, graphs[0].format)) == content(graphs)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["A\tdog.n.01", "B\tdog.n.01 Agent +1"], r"line 2: `Agent \+1` points beyond"),
        (["A\tdog.n.01", "", "B\tdog.n Agent +1"], "line 3: 'dog.n' is neither"),
        (['{"text": "é a", "opinions": [{"Polar_expression": [["a"], ["3:4"]]}]}'], "line 1: 3:4 counts bytes"),
        (["A\tdog.n.01", "B"], "line 2: has no SBN"),
        (SDP.replace("\tBV", "").splitlines(), "line 4: has 8 columns"),
        (SDP.replace("3\tbark", "4\tbark").splitlines(), "line 5: expected token 3"),
        (json.dumps([*reviews(1), {"sent_id": "x"}], indent=1).splitlines(), r"line 8 \(id x\): has no `text`"),
        ([json.dumps(reviews(2)).replace("4:", "4-")], r"line 1 \(id r1\): `Target` must be as in"),
    ],
)
def test_a_bad_record_is_named_by_its_line(lines, message):
    with pytest.raises(InputError, match=message):
        read(write("bank", lines))


# Metrics -------------------------------------------------------------------------------------------------------------


def score(system, gold, *flags):
    return call("score --input", system, "--reference", gold, *flags).json


def test_sf1_equals_the_shared_tasks(banks):
    system = banks / "scorer/multibooked_ca_test.system.json.gz"
    found = score(system, banks / "sentiment/multibooked_ca/test.json.gz")["sf1"]
    assert [found[key] for key in "prf"] == pytest.approx([0.6994768, 0.5799397, 0.6341240], abs=1e-6)


@pytest.mark.parametrize("encoding", ["labeled_edge", "node_centric"])
def test_the_published_encodings_hold_the_same_opinions(banks, encoding):
    def opinions(path):
        return {(graph.id, *map(str, each[:4])) for graph in read(path) for each in sentiment.opinions(graph)}

    ours = opinions(banks / "sentiment/multibooked_ca/dev.json.gz")
    theirs = opinions(banks / f"sentiment/multibooked_ca_{encoding}/dev.mrp.gz")
    assert len(ours & theirs) > 0.97 * len(ours | theirs)


def test_sf1_gives_partial_credit_but_needs_the_polarity():
    gold = [
        {"sent_id": "1", "text": "a b c d", "opinions": [{"Polar_expression": [["a b"], ["0:3"]], "Polarity": "P"}]}
    ]
    text = json.dumps(gold)
    found = score(write("system", [text.replace("0:3", "0:1")]), write("gold", [text]))["sf1"]
    assert (found["p"], found["r"]) == pytest.approx((1, 2.5 / 3))
    assert score(write("system", [text.replace('"P"', '"N"')]), "gold")["sf1"]["f"] == 0


def test_smatch_is_that_of_the_pmbs_scorer_on_nearly_every_line(banks):
    with gzip.open(banks / "scorer/pmb5_dev.expected.jsonl.gz", "rt") as file:
        expected = [json.loads(line)["f1"] for line in file]
    systems = reading.entries([banks / "scorer/pmb5_dev.system.sbn.gz"], "utf-8")
    counts = [smatch.counts(*pair, False) for pair in zip(read(banks / "pmb5/dev.sbn.gz"), systems, strict=True)]
    gaps = [2 * each["c"] / (each["g"] + each["s"]) - f1 for each, f1 in zip(counts, expected, strict=True)]
    assert sum(abs(gap) < 1e-5 for gap in gaps) > 0.97 * len(gaps) and sum(gap < -1e-5 for gap in gaps) <= 2


def test_smatch_and_its_breakdown():
    person = '(p / person :wiki "Z" :name (n / name :op1 "Z"))'
    gold = write("gold", [f"(w / want-01 :polarity - :ARG0 {person} :ARG1 (g / go-02 :ARG0 p))"])
    system = write(
        "system", ['(w / want-01 :ARG1 (g / go-01 :ARG1 (p / person :ARG0-of w :name (n / name :op1 "z"))))']
    )
    found = score(system, gold, "--metric smatch")["smatch"]
    assert (found["g"], found["s"], found["p"], found["mean_f"]) == (12, 10, 0.8, pytest.approx(16 / 22))
    recalls = {"unlabelled": 9 / 12, "no_senses": 9 / 12, "no_wiki": 8 / 11, "concepts": 3 / 4, "named_entities": 1}
    recalls |= {"negation": 0, "reentrancies": 3 / 5, "roles": 4 / 6}
    assert {part: found[part]["r"] for part in smatch.PARTS} == pytest.approx(recalls)
    assert call("score --metric sdp --input system --reference gold").refused("compares anchors")


def test_sdp_counts_edges_and_tops():
    found = score(write("system", SDP.replace("BV", "ARG2").splitlines()), write("gold", SDP.splitlines()))["sdp"]
    assert (found["g"], found["s"], found["f"]) == (4, 4, 0.75)


def test_ucca_counts_edges_by_their_words():
    words = [Node(anchors=[(at, at + 1)]) for at in (0, 2, 4, 6)]
    edges = [Edge(4, 0, "A"), Edge(4, 5, "H"), Edge(5, 1, "P"), Edge(5, 2, "A"), Edge(5, 3, "U")]
    edges.append(Edge(5, 0, "A", None, [("remote", "true")]))
    gold = Graph("1", "a b c !", "ucca", nodes=[*words, Node(), Node()], edges=edges, tops=[4])
    system = replace(gold, edges=[*edges[:3], Edge(5, 2, "D"), Edge(4, 3, "U")])
    found = score(write_graphs("system", [system]), write_graphs("gold", [gold]), "--metric ucca")["ucca"]
    assert (found["primary"]["f"], found["remote"]["r"], found["p"], found["r"]) == (0.75, 0, 0.75, 0.6)


def test_errors_are_listed_and_the_worst_drawn():
    gold = write("gold", ["(a / like-01 :ARG0 (b / boy) :ARG1 (c / cat))", "(a / boy)", "(a / run-02 :ARG0 (b / boy))"])
    system = write(
        "system",
        [
            "(a / like-01 :ARG0 (b / girl) :ARG2 (c / cat) :time (d / now))",
            "(a / boy)",
            "(a / run-02 :ARG0 (b / girl))",
        ],
    )
    found = score(system, gold, "--confusions 2 --worst 1 --dot worst.dot")["confusions"]
    rows = {kind: [tuple(row.values()) for row in found[kind]] for kind in found}
    assert rows == {"labels": [("boy", "girl", 2), (None, "now", 1)], "edges": [("arg1", "arg2", 1), (None, "time", 1)]}
    drawing = Path("worst.dot").read_text()
    red = {line.split('"')[1] for line in drawing.splitlines() if "color=red" in line}
    assert drawing.count("digraph") == 1 and red == {"boy", "girl", "now", "ARG1", "ARG2", "time"}
