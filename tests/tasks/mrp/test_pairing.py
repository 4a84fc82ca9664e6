"""`score` gives each gold graph the system graph that was meant for it, or refuses."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from mrp_helpers import call, made_up, write_graphs

from common.cli.errors import InputError
from common.data.skipped import Skipped
from tasks.mrp import graphs, pairing
from tasks.mrp.graphs import Graph, Node

BANK = {
    "The train arrives.": "(a / arrive-01 :ARG1 (t / train))",
    "Dogs bark.": "(b / bark-01 :ARG0 (d / dog))",
    "Cats sleep.": "(s / sleep-01 :ARG0 (c / cat))",
}


def bank(name, ids=(None,) * 3, entries=None, sentences=True):
    lines = []
    for graph_id, (sentence, graph) in zip(ids, entries or BANK.items(), strict=False):
        lines += [f"# ::id {graph_id}"] * (graph_id is not None) + [f"# ::snt {sentence}"] * sentences + [graph, ""]
    return write(name, lines)


def score(*flags):
    return call("score --input system --reference gold", *flags)


@pytest.mark.parametrize("gold_ids", [("a.1", "a.2", "a.3"), (0, 1, 2), (3, 2, 1), (None,) * 3])
@pytest.mark.parametrize(("system_ids", "sentences"), [((None,) * 3, True), ((None,) * 3, False), ((1, 2, 3), True)])
def test_graphs_without_real_ids_find_their_gold_graphs(gold_ids, system_ids, sentences):
    bank("gold", gold_ids), bank("system", system_ids, sentences=sentences)
    assert (score().json["all"]["f"], score().json["n"]) == (1, 3)


@pytest.mark.parametrize("left_out", [{"id"}, {"id", "input"}])
def test_mrp_graphs_need_no_ids(left_out):
    golds = [made_up("eds", number) for number in range(3)]
    entries = [{key: value for key, value in graphs.to_json(gold).items() if key not in left_out} for gold in golds]
    write_graphs("gold", golds), write("system", list(map(json.dumps, entries)))
    assert (score().json["all"]["f"], score().json["null"]) == (1, 0)


def test_parser_input_is_no_reference():
    write_graphs("gold", [Graph("s0", "Dogs bark.", "amr")]), write_graphs("system", [made_up("amr", 0)])
    assert score().refused("no gold graph", "--reference")


def test_repeated_ids_are_refused():
    bank("gold", [1]), bank("more", [1], list(BANK.items())[1:])
    bank("system", [1, 1], [next(iter(BANK.items())), ("Dogs bark.", "(x / nonsense)")])
    assert score("--reference more").refused("more, line 3", "repeats the id of gold, line 3", "--pair_by order")
    assert score().refused("system, line 7", "repeats")
    result = score("--reference more --pair_by order").json
    assert (result["n"], result["all"]["g"], result["all"]["c"]) == (2, 8, 5)


def test_other_sentences_are_no_pair_unless_asked_for():
    other = [("A bus leaves.", BANK["The train arrives."]), *list(BANK.items())[1:]]
    bank("gold", [1, 2, 3]), bank("system", [1, 2, 3], other)
    assert score().refused("'A bus leaves.' is not 'The train arrives.'", "--pair_by id")
    assert score("--pair_by id").json["all"]["f"] == 1
    bank("system", entries=other)
    assert score().refused("'A bus leaves.'")
    bank("system", [1, 2, 3], [(sentence.lower().replace(".", " ."), graph) for sentence, graph in BANK.items()])
    assert score().json["all"]["f"] == 1


def test_bare_graphs_must_line_up():
    bank("gold", [0, 1, 2]), bank("system", [1, 2, 3], sentences=False)
    assert score().refused("no gold graph has its id", "--pair_by order")
    bank("system", [None] * 2, sentences=False)
    assert score().refused("3 gold graph(s)", "with 2")


def test_missing_graphs_count_as_empty_and_extra_ones_are_named():
    golds = [made_up("amr", number) for number in range(3)]
    write_graphs("gold", [*golds, made_up("drg", 0)]), write_graphs("system", [golds[0], made_up("amr", 7)])
    result = score()
    assert (result.json["n"], result.json["null"], result.json["all"]["p"]) == (4, 3, 1)
    assert list(result.json["by_framework"]) == ["amr:eng", "drg:eng"]
    assert "1 system graph(s) have no" in result.err and "3 gold graph(s)" in result.err
    write_graphs("system", [made_up("eds", 0)])
    assert score().refused("is eds:eng, but the gold graphs are amr:eng, drg:eng")


@pytest.mark.parametrize("bad", ["(b / bark-01 :ARG0 (d / dog)", "(b / bark-01))", "(b / x :y (b / z))", '(b / "x'])
@pytest.mark.parametrize(("ids", "sentences"), [((1, 2, 3), True), ((None,) * 3, True), ((None,) * 3, False)])
def test_a_bad_system_graph_is_empty_and_a_bad_gold_graph_is_refused(bad, ids, sentences):
    bank("gold", [1, 2, 3]), bank("system", ids, (BANK | {"Dogs bark.": bad}).items(), sentences)
    result = score().json
    assert (result["n"], result["null"], result["all"]["c"], result["all"]["s"]) == (3, 1, 8, 8)
    assert call("score --input gold --reference system").refused("system, line")


def test_a_bad_line_of_mrp_spoils_only_itself():
    golds = [made_up("eds", number) for number in range(4)]
    lines = Path(write_graphs("gold", golds)).read_text().splitlines()
    write("system", [lines[0][:-30], lines[1], json.dumps(json.loads(lines[2]) | {"tops": [99]}), lines[3]])
    result = score()
    assert (result.json["n"], result.json["null"], result.json["all"]["p"]) == (4, 2, 1)
    assert "system, line 1" in result.err and "system, line 3" in result.err


def test_anchors_on_amr_count_against_precision_as_in_mtool():
    gold = made_up("amr", 0)
    nodes = [replace(node, anchors=[(0, 1)]) for node in gold.nodes]
    write_graphs("gold", [gold]), write_graphs("system", [replace(gold, nodes=nodes)])
    result = score().json
    assert (result["anchors"]["s"], result["all"]["s"]) == (len(nodes), result["all"]["g"] + len(nodes))


@pytest.mark.parametrize("ids", [(1, 2, 3), (None,) * 3])
def test_a_parser_may_escape_a_part_of_its_sentence(ids):
    graph, others = BANK["The train arrives."], list(BANK.items())[1:]
    bank("gold", [1, 2, 3], [("The (last) train arrives & stops.", graph), *others])
    bank("system", ids, [("The -LRB- last -RRB- train arrives &amp; stops .", graph), *others])
    assert score().json["all"]["f"] == 1


def test_like_sentences_that_are_out_of_step_are_refused():
    entries = [(f"The train arrives at platform {number}.", BANK["The train arrives."]) for number in range(4)]
    bank("gold", [1, 2, 3], entries), bank("system", [1, 2, 3], entries[1:])
    assert score().refused("its sentence", "--pair_by id")


def test_anchors_in_a_sentence_with_other_spacing_are_refused():
    gold = made_up("eds", 0)
    nodes = [replace(node, anchors=[(start + 1, end + 1) for start, end in node.anchors]) for node in gold.nodes]
    write_graphs("gold", [gold]), write_graphs("system", [replace(gold, input=f" {gold.input}", nodes=nodes)])
    assert score().refused("anchors do not compare", "--pair_by id")
    assert score("--pair_by id").json["anchors"]["f"] < 1
    write_graphs("system", [replace(gold, input=f"{gold.input[:-1].lower()} .")])
    assert score().json["all"]["f"] == 1


def test_frameworks_may_go_unnamed():
    gold = made_up("amr", 0, "deu")
    write_graphs("gold", [gold]), write_graphs("system", [replace(gold, framework=None, language=None)])
    assert score().json["all"]["f"] == score("--frameworks amr").json["all"]["f"] == 1
    for name in ("gold", "system"):
        write(name, [json.dumps(graphs.to_json(replace(gold, framework=framework))) for framework in ("ud", "amr")])
    assert score("--frameworks ud").json["n"] == 1


SIDE = st.lists(st.tuples(st.none() | st.sampled_from("12345"), st.sampled_from("abcd")), min_size=1, max_size=4)


@given(SIDE, SIDE)
def test_no_gold_graph_is_lost_and_no_pair_has_two_sentences(gold_side, system_side):
    golds, systems = (
        [
            Graph(graph_id or str(number), sentence, "amr", nodes=[Node()], has_id=bool(graph_id))
            for number, (graph_id, sentence) in enumerate(side, 1)
        ]
        for side in (gold_side, system_side)
    )
    try:
        pairs = pairing.paired(golds, systems, Skipped())
    except InputError as error:
        assert "--pair_by" in str(error)
        return
    answers = [system for _, system in pairs if system.nodes]
    assert [gold for gold, _ in pairs] == golds and len(set(map(id, answers))) == len(answers)
    assert all(gold.input == system.input for gold, system in pairs if system.nodes)
