"""What the training graphs allow a parse to hold."""

import json
from unittest import mock

import numpy as np
import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from mrp_helpers import read, reviews

from tasks.mrp import decoding, describing, inventory
from tasks.mrp.banks import sentiment
from tasks.mrp.frameworks import FRAMEWORKS, PROPERTY, target_of
from tasks.mrp.graphs import Graph, Node
from tasks.mrp.rules import Rule
from tasks.mrp.tokens import tokenize


def learned(graphs, framework, rules=()):
    targets = [target_of(graph, tokenize(graph.input), framework, True) for graph in graphs]
    with mock.patch.object(inventory.rules, "minimal_set", return_value=(rules or [Rule("absolute", "x")], True)):
        return inventory.learn(graphs[0].pair, targets, graphs, [], 3)[0]


@pytest.fixture
def amr():
    graphs = [
        Graph(str(number), text, "amr", nodes=[Node(label, properties)], tops=[0])
        for number, (text, label) in enumerate(
            [("I walked", "walk-01"), ("I smiled", "smile-01"), ("I", "like-02")] * 2
        )
        for properties in [[("polarity", "-"), ("quant", str(number)), ("op1", "Ada" * (number + 1))]]
    ]
    cutting = [Rule("form", suffix="-01", cut_right=cut, tokens=1) for cut in (2, 1, 0)]
    return learned(graphs, FRAMEWORKS["amr"], [*cutting, Rule("form", tokens=1), Rule("absolute", "-")])


def draft(known, text, tokens, rules, flags=None, anchors=None):
    size = len(tokens)
    classes = [np.ones((size, len(values))) for values in known.classes.values()]
    guess = decoding.Guess(np.array(tokens), rules, anchors, flags, np.ones(size), classes, np.ones((size, size)), None)
    return decoding.Draft(guess, tokenize(text), text, known)


@pytest.mark.parametrize(("word", "label"), {"liked": "like-01", "winked": "wink-01"}.items())
def test_a_new_frame_is_made_by_a_known_edit_and_if_possible_of_a_known_stem(amr, word, label):
    assert draft(amr, word, [0], [[1, 2, 3]]).nodes[0].label == label


@pytest.mark.parametrize(("word", "rule", "name"), [("not", 5, "polarity"), ("77", 4, "quant"), ("Paris", 4, "op1")])
def test_a_constant_goes_to_the_likeliest_property_that_may_have_it(amr, word, rule, name):
    chances = {f"{PROPERTY}polarity": 0.9, f"{PROPERTY}quant": 0.8, f"{PROPERTY}op1": 0.1}
    parse = draft(amr, f"like {word}", [0, 1], [[3], [rule]], flags=np.array([0, 1]))
    graph = parse.graph(Graph("1", parse.text, "amr"), np.array([[chances[label] for label in amr.edge_labels]]))
    assert [key for key, _ in graph.nodes[0].properties] == [name]


def test_a_constant_is_no_frame(amr):
    assert draft(amr, "like Paris", [0, 1], [[3], [3, 4]], flags=np.array([0, 1])).nodes[1].label == "paris"


def test_a_model_that_has_no_lexicon_parses_as_it_did(amr):
    amr.labels = []
    assert draft(amr, "liked", [0], [[1, 2, 3]]).nodes[0].label == "lik-01"


@given(st.lists(st.floats(0.01, 0.99), min_size=1, max_size=8))
def test_a_span_is_the_likeliest_of_all(chances):
    logits = np.log(chances) - np.log1p(-np.array(chances))
    best = max(logits[start:end].sum() for end in range(1, len(chances) + 1) for start in range(end))
    assert logits[decoding._likeliest_run(np.array(chances))].sum() == pytest.approx(best, abs=1e-9)


def test_spans_are_of_whole_words_if_those_of_the_bank_are():
    graphs = read(write("bank.json", [json.dumps(reviews(9))]))
    known = learned(graphs, describing.describe("sentiment", graphs, {}))
    parse = draft(known, "a well-run inn", [1], [[1]], anchors=np.array([[0, 1, 0, 0, 0]]))
    assert parse.nodes[0].anchors == [(2, 10)]


SPANS = st.lists(st.sampled_from([(0, 1), (2, 3)]), unique=True).map(sorted)


@given(st.lists(st.builds(sentiment.Opinion, SPANS, SPANS, SPANS, st.sampled_from("PN"), st.none()), max_size=6))
def test_merging_opinions_loses_none(opinions):
    graph = sentiment._of_groups(Graph("1", "a b", "sentiment"), [[each] for each in opinions])
    merged = sentiment.merged(graph)
    assert sorted(sentiment.opinions(sentiment.apart(merged))) == sorted(opinions)
    expressions = {repr(each._replace(target=[])) for each in opinions if each.target}
    assert len(merged.tops) == len(expressions) + sum(not each.target for each in opinions)
