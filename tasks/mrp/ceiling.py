"""What a perfect model would give: gold graphs taken through preparation and decoding."""

from argparse import Namespace

import numpy as np

from common.data.skipped import Skipped
from common.logs import log
from tasks.mrp import examples, metric, splits
from tasks.mrp.decoding import Draft, Guess, joined
from tasks.mrp.examples import CLASSES, FLAG, TOP
from tasks.mrp.frameworks import target_of
from tasks.mrp.graphs import Graph
from tasks.mrp.locating import Files
from tasks.mrp.spec import DataSpec
from tasks.mrp.tokens import Companion

GRAPHS_TRIED = 2000  # by `prepare`, evenly spread


def log_of_own_frameworks(files: Files, spec: DataSpec, args: Namespace) -> None:
    """So that a description that loses much is seen before training."""
    own_pairs = [inventory.pair for inventory in spec.inventories if inventory.description]
    if not own_pairs:
        return
    graphs, _ = splits.training_graphs(files, args, Skipped())
    companion = Companion(files.companion, args.encoding)
    for pair in own_pairs:
        golds = [graph for graph in graphs if graph.pair == pair]
        golds = golds[:: 1 + len(golds) // GRAPHS_TRIED]
        counts = [metric.compare(gold, restored(gold, spec, args, companion), thorough=False) for gold in golds]
        f1 = metric.summary(counts)["all"]["f"]
        log.info("%s: a perfect model would score %.2f%% on %d training graphs", pair, 100 * f1, len(golds))


def restored(gold: Graph, spec: DataSpec, args: Namespace, companion: Companion) -> Graph:
    """Decoded from probabilities of 0 and 1. Limits on tokens and queries do not apply; unseen labels are lost."""
    if gold.pair not in spec.pairs or not gold.nodes:
        return joined(gold, [])
    tokens = spec.tokens_of(gold, companion, args.forms_as_lemmas)
    inventory = spec.inventory_of(gold.pair)
    if not tokens:
        return joined(gold, [])
    target = target_of(gold, tokens, inventory.framework, args.normalize)
    example = examples.with_target(spec.example(gold.pair, tokens), target, inventory)
    size = len(example.nodes)
    framework = inventory.framework

    def marked(rows: np.ndarray, *shape: int) -> np.ndarray:
        table = np.zeros(shape)
        table[tuple(rows.T)] = 1
        return table

    def of_pairs(rows: np.ndarray, classes: int) -> np.ndarray:
        return marked(np.column_stack([example.edges[rows[:, 0]], rows[:, 1]]), size, size, classes)

    token = np.zeros(size, int)
    rules = [np.zeros(0, int)] * size
    for node, at, rule in example.rules:
        token[node] = max(0, at)
        rules[node] = np.array([rule])
    guess = Guess(
        token=token,
        rules=rules,
        anchors=marked(example.anchors, size, len(tokens)) if framework.anchors else None,
        flags=example.nodes[:, FLAG] if framework.has_flags else None,
        tops=example.nodes[:, TOP] if framework.tops else None,
        classes=[
            np.eye(len(values))[example.nodes[:, at].clip(min=0)]
            for at, values in enumerate(inventory.classes.values(), CLASSES)
        ],
        presence=marked(example.edges, size, size),
        attributes=of_pairs(example.attributes, len(inventory.attributes)) if inventory.attributes else None,
    )
    draft = Draft(guess, tokens, gold.input or "", inventory)
    return draft.graph(gold, of_pairs(example.edge_labels, len(inventory.edge_labels))[tuple(draft.pairs.T)])
