import itertools
import json
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mrp_helpers import call, f1, made_up, shuffled, write_graphs

from tasks.mrp import correspondence, metric
from tasks.mrp.graphs import MOST_NODES, Edge, Graph, Node

NAMES = "dm", "psd", "ptg", "eds", "amr", "amr_large", "drg", "ucca", "ucca_large"


@pytest.mark.parametrize("name", NAMES)
def test_scores_equal_mtools(banks, name):
    folder = banks / "scorer"
    ours = call("score --reference", folder / f"{name}.gold.mrp.gz", "--input", folder / f"{name}.system.mrp.gz").json
    mtool = json.loads((folder / f"{name}.mtool.json").read_text())
    assert (
        list(ours) == [key for key in mtool if key not in ("time", "cpu")] and ours["exact"] == ours["n"] == mtool["n"]
    )
    assert all(ours[kind][key] == mtool[kind][key] for kind in metric.KINDS for key in "gs")
    if mtool["exact"] == mtool["n"]:
        assert ours["all"] == pytest.approx(mtool["all"])
    else:  # where its search was cut short, mtool can only have missed something
        optimum = {"amr_large": 826, "drg": 1987, "ucca": 1336, "ucca_large": 1092}[name]
        assert mtool["all"]["c"] <= ours["all"]["c"] <= optimum
        assert name.startswith("ucca") == (ours["all"]["c"] < optimum)


@st.composite
def small_graphs(draw, framework):
    size = draw(st.integers(0, 4))
    nodes = [
        Node(draw(st.sampled_from(["a", "B", "b", None])), draw(st.sampled_from([[], [("p", "1")]])))
        for _ in range(size)
    ]
    ends = st.integers(0, max(0, size - 1))
    edge = st.builds(
        Edge, ends, ends, st.sampled_from(["x", "y", "x-of"]), st.none(), st.sampled_from([[], [("m", "true")]])
    )
    return Graph("1", "text", framework, None, nodes, draw(st.lists(edge, max_size=7 * bool(size))), [0] * bool(size))


@pytest.mark.parametrize("rounds", [1, 40], ids=["branching", "relaxation"])
@pytest.mark.parametrize("framework", ["amr", "dm"])
@given(data=st.data())
def test_the_search_equals_trying_every_correspondence(framework, rounds, data):
    gold, system = data.draw(small_graphs(framework)), data.draw(small_graphs(framework))
    ours, theirs = metric.Tuples(gold, "text"), metric.Tuples(system, "text")
    best, others = 0, theirs.renamed(range(theirs.size))
    for names in itertools.permutations([*range(theirs.size), *range(-ours.size, 0)], ours.size):
        mapped = [each for each in names if each >= 0]
        if framework == "amr" or mapped == sorted(mapped):
            best = max(best, len(ours.renamed(names) & others))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(correspondence, "ROUNDS", rounds)
        result = metric.summary([metric.compare(gold, system)])
    assert (result["all"]["c"], result["exact"]) == (best, 1)


@given(small_graphs("ucca"), small_graphs("ucca"), st.sampled_from([0, 200_000, 10**9]))
def test_under_uccas_nesting_the_optimum_lies_between_the_score_and_its_bound(gold, system, budget):
    problem, _ = metric.problem_of(metric.Tuples(gold, "text"), metric.Tuples(system, "text"), "ucca")
    size, best = len(gold.nodes), 0
    for partners in set(itertools.permutations([*range(len(system.nodes)), *[-1] * size], size)):
        choice = np.array(partners, int)
        paired = [(node, partner) for node, partner in enumerate(partners) if partner >= 0]
        if paired and all(problem.gains[pair] >= 0 for pair in paired) and (problem.mended(choice) == choice).all():
            best = max(best, problem.value(choice))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(correspondence, "ROUNDS", 1)
        patch.setattr(correspondence, "BRANCH_WORK", budget)
        result = metric.summary([metric.compare(gold, system)])
    assert result["all"]["c"] <= best <= result["all"].get("c_upper_bound", result["all"]["c"])
    assert result["exact"] or budget < 10**9


def random_tree(size, framework, seed):
    """Two seeds give unrelated trees, as a very poor parser would."""
    rng = random.Random(seed)
    spans = [[(2 * at, 2 * at + 1)] * (framework != "amr") for at in range(size)]
    nodes = [Node(f"l{rng.randrange(20)}", [], anchors) for anchors in spans]
    edges = [Edge(rng.randrange(at), at, f"ARG{rng.randrange(4)}") for at in range(1, size)]
    return Graph("1", " ".join("w" * size), framework, None, nodes, edges, [0])


def test_unrelated_dependency_graphs_are_solved_without_branching():
    assert metric.compare(random_tree(100, "dm", 1), random_tree(100, "dm", 2), thorough=False)["exact"]


@pytest.mark.parametrize("thorough", [True, False])
def test_a_search_that_spends_its_budget_gives_an_upper_bound(monkeypatch, thorough):
    monkeypatch.setattr(correspondence, "BRANCH_WORK", 10**7)
    pair = random_tree(150, "amr", 1), random_tree(150, "amr", 2)
    result = metric.summary([metric.compare(*pair, thorough), metric.compare(pair[0], pair[0], thorough)])
    scores = result["all"]
    assert (result["n"], result["exact"]) == (2, 1) and scores["c"] < scores["c_upper_bound"] < scores["g"]
    assert scores["f_upper_bound"] == pytest.approx(scores["f"] * scores["c_upper_bound"] / scores["c"])


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["amr", "dm", "ucca"])
def test_a_pair_at_the_size_limit_is_scored(framework):
    scores = metric.summary([metric.compare(*(random_tree(MOST_NODES, framework, seed) for seed in (1, 2)))])["all"]
    assert 0.1 < scores["f"] < scores["f_upper_bound"] <= 1
    assert f1(*[[random_tree(MOST_NODES, framework, 1)]] * 2) == 1


@given(*[st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=3)] * 2, st.text("ab ,", min_size=9))
def test_anchors_are_equal_if_their_letters_are(one, other, text):
    found = [metric.positions(spans, text) for spans in (one, other)]
    letters = [{at for start, end in spans for at in range(start, end) if text[at] != " "} for spans in found]
    assert (found[0] == found[1]) == (letters[0] == letters[1])
    assert {at for start, end in one for at in range(start, end) if text[at].isalpha()} <= letters[0]


@pytest.mark.parametrize("framework", ["amr", "drg", "eds", "ptg", "ucca"])
def test_a_graph_scores_1_against_itself_in_any_order_and_with_repeats(framework):
    golds = [made_up(framework, number) for number in range(5)]
    assert f1(golds, [replace(x := shuffled(each, 1), edges=x.edges * 2) for each in golds]) == 1


def test_normalisation():
    def graph(label, source, anchors, marks=()):
        return Graph(
            "1",
            "Hi, you there!",
            "eds",
            None,
            [Node("A", [], anchors), Node("b")],
            [Edge(source, 1 - source, label, None, list(marks))],
        )

    gold = graph("domain", 0, [(0, 7)])
    assert f1([gold], [graph("mod", 1, [(0, 4), (4, 8)], [("remote", "false")])]) == 1
    assert f1([gold], [graph("DOMAIN-of", 1, [(0, 3), (3, 7)])]) == 1
    assert f1([gold], [graph("domain", 0, [(0, 3), (4, 7)])]) < 1  # apart, the first loses its comma
    assert f1([graph("prep-on", 0, [])], [graph("prep-on-of", 1, [])]) < 1


def test_ucca_pairs_leaves_with_leaves():
    def graph(*edges):
        nodes = [Node(), Node(anchors=[(0, 1)]), Node(anchors=[(2, 3)])]
        return Graph("1", "a b", "ucca", None, nodes, [Edge(*each, "A") for each in edges], [0])

    gold, system = graph((0, 1), (0, 2)), graph((0, 1), (1, 2))
    assert metric.compare(gold, system)["anchors/c"] == 1
    assert metric.compare(replace(gold, framework="eds"), system)["anchors/c"] == 2


def test_a_search_that_is_cut_short_gives_its_bound(monkeypatch):
    monkeypatch.setattr(metric, "MOST_LINKS", 5)
    tree = random_tree(30, "amr", 1)
    result = call(
        "score --reference", write_graphs("gold", [tree]), "--input", write_graphs("system", [shuffled(tree, 1)])
    )
    assert not result.json["exact"] and result.json["all"]["f"] < result.json["all"]["f_upper_bound"] == 1
