"""Invariances, and the fast paths against plain ones."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU
from mrp_helpers import NO_DROPOUT, encoder_folder, made_up, parse, pieces, random_model, read, shuffled
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

import train_mrp
from common import gradients
from common.distributed import World
from tasks.mrp import matching
from tasks.mrp.batch import Batch, Gold
from tasks.mrp.examples import Example
from tasks.mrp.frameworks import FRAMEWORKS
from train_mrp import LOSSES


def losses(model, golds):
    batch = Batch([each.example for each in pieces(model, golds)], model.args.query_length, CPU)
    return train_mrp.training_loss(model, batch)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_loss_depends_neither_on_the_order_of_nodes_nor_on_the_batch(framework):
    model = random_model(golds := [made_up(framework, number) for number in range(6)])
    together, alone = losses(model, golds), [losses(model, [each]) for each in golds]
    assert all(value > 0 for value in together.values())
    torch.testing.assert_close(losses(model, [shuffled(each, 3) for each in golds]), together, rtol=0, atol=0)
    torch.testing.assert_close(
        {name: sum(each[name] for each in alone) for name in together}, together, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("name", ["drg_pmb/dev", "lpp100/amr.train", "lpp100/ucca.dev"])
def test_nor_on_the_order_of_nodes_in_real_graphs(banks, name):
    model = random_model(golds := read(banks / f"{name}.mrp.gz")[:30])
    torch.testing.assert_close(
        losses(model, [shuffled(each, 3) for each in golds]), losses(model, golds), rtol=0, atol=0
    )


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("blank_scale", [1e-3, 1, 1e9])
def test_any_model_gives_well_formed_graphs_whatever_the_batch(framework, blank_scale):
    model = random_model(
        golds := [made_up(framework, number) for number in range(6)], f"--blank_scale {blank_scale} --window_tokens 12"
    )
    sentences = [*(each.input for each in golds), "\ufffd", 'imperative "(:/', golds[0].input * 3]
    found = train_mrp.parsed(model, sentences)
    assert found == [replace(train_mrp.parsed(model, [each.input])[0], id=each.id) for each in found]
    for graph in found[:-1] if framework in ("eds", "ptg") else found:  # their windows are not linked
        reached = np.eye(len(graph.checked().nodes))
        for edge in graph.edges:
            assert edge.source != edge.target
            reached[edge.source, edge.target] = 1
        if framework in ("dm", "psd"):
            assert [x.anchors[0] for x in graph.nodes] == sorted({x.anchors[0] for x in graph.nodes})
            continue
        assert len(graph.tops) == connected_components(reached)[0] == 1
        if framework == "ucca":
            below = np.linalg.matrix_power(reached > 0, len(reached))
            parents = Counter(target for _, target in {(x.source, x.target) for x in graph.edges if not x.attributes})
            assert (
                (below & below.T).sum() == len(below)
                and set(parents.values()) == {1}
                and len(parents) == len(below) - 1
            )
            assert [bool(x.anchors) for x in graph.nodes] == (below.sum(1) == 1).tolist()


@pytest.mark.parametrize("framework", ["amr", "eds"])
def test_matching_has_the_greatest_sum_of_the_papers_scores(framework):
    model = random_model(golds := [made_up(framework, number) for number in range(4)])
    batch = Batch([each.example for each in pieces(model, golds)], 4, CPU)
    with torch.no_grad():
        reading = model(batch)
    for row, (example, matched) in enumerate(
        zip(batch.examples, train_mrp.match(model, reading, batch, Gold(batch)), strict=True)
    ):
        scores = np.full((example.length * 4, len(example.nodes)), -1e6)
        for query, node in np.ndindex(scores.shape):
            anchored = example.anchors[example.anchors[:, 0] == node, 1]
            valid = [rule for own, token, rule in example.rules if own == node and token in (-1, query // 4)]
            if valid and (query // 4 in anchored or not len(anchored)):
                scores[query, node] = reading.labels[batch.first_query[row] + query, valid].sum()
                for token in range(example.length) if len(anchored) else ():
                    chance = reading.anchors[row, query, token].double().sigmoid().item()
                    scores[query, node] *= (chance if token in anchored else 1 - chance) ** (1 / example.length)
        best = scores[linear_sum_assignment(scores, maximize=True)].sum()
        assert scores[matched, range(len(matched))].sum() == pytest.approx(best, rel=1e-4)


def test_twins_take_the_least_edge_loss(monkeypatch):
    rng, twin = np.random.default_rng(0), np.array([0, 1, 0, 2, 1, 0])
    example = Example(*[twin] * 3, nodes=twin[:, None], edges=np.array([[0, 1], [2, 3], [3, 4], [5, 0]]))
    allowed = [np.array(each) for each in itertools.permutations(range(6)) if (twin[list(each)] == twin).all()]
    for logits in rng.normal(size=(20, 6, 6)):

        def gain(order, logits=logits):
            return logits[order][:, order][tuple(example.edges.T)].sum()

        assert gain(matching.among_twins(logits, example)) == pytest.approx(max(map(gain, allowed)))
        with monkeypatch.context() as patch:
            patch.setattr(matching, "MOST_COMBINATIONS", 1)
            greedy = matching.among_twins(logits, example)
        assert any((greedy == each).all() for each in allowed) and gain(greedy) >= gain(np.arange(6))


@pytest.mark.parametrize("focal", [True, False])
def test_the_label_loss_equals_the_dense_one(focal):
    logits, right = torch.randn(3, 12, requires_grad=True), [[0], [2, 5], list(range(1, 11))]
    target = torch.stack(
        [torch.tensor([0.9 / len(x) if y in x else 0.1 / (12 - len(x)) for y in range(12)]) for x in right]
    )
    plain = -(target * (logits.softmax(1) + 1e-8).log()).sum(1) * (1 - focal * (target * logits.softmax(1)).sum(1)) ** 2
    pairs = torch.tensor([(query, rule) for query, own in enumerate(right) for rule in own])
    ours = train_mrp.label_loss(logits.softmax(1), *pairs.T, parse(f"--focal {focal}"))
    torch.testing.assert_close(
        (ours, torch.autograd.grad(ours.sum(), logits)), (plain, torch.autograd.grad(plain.sum(), logits))
    )


def test_the_mixture_in_chunks_equals_the_whole(monkeypatch):
    head, states = train_mrp.LabelHead(4, 3, 0.0, torch.arange(5.0)), torch.randn(9, 4)
    shares = F.normalize(head.gates(states).sigmoid(), p=1)
    plain = sum(
        shares[:, k, None] * head.classifier(head.parts(states).tanh().chunk(3, 1)[k]).softmax(1) for k in range(3)
    )
    monkeypatch.setattr(train_mrp, "MIXTURE_LOGITS", 30)
    results = [(each, torch.autograd.grad(each.log().sum(), list(head.parameters()))) for each in (head(states), plain)]
    torch.testing.assert_close(*results)


def test_biaffine_on_some_pairs_equals_that_on_all():
    head = train_mrp.Biaffine(4, 3, 0.0, 2, torch.tensor([1.0, -2.0]))
    x, y, gap = torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.randint(5, (2, 3, 5))
    with torch.no_grad():
        head.weight.normal_(), head.by_gap.normal_()
    row, source, target = torch.cartesian_prod(*map(torch.arange, gap.shape)).T
    torch.testing.assert_close(
        head(x, y, gap).flatten(0, 2), head.of_pairs(x[row, source], y[row, target], gap.flatten())
    )


def test_each_loss_weight_is_applied_once_and_measured_at_the_last_layer():
    model = random_model(golds := [made_up("eds", number) for number in range(4)], f"{NO_DROPOUT} --micro_batch 20")
    examples, world, weights = [each.example for each in pieces(model, golds)], World(CPU), train_mrp.LossWeights(model)
    weights.values *= torch.arange(1, 8)
    state = SimpleNamespace(model=model, weights=weights, scaler=gradients.make_scaler("fp32", CPU))
    terms = train_mrp.loss_terms(state, examples, world)
    batches = train_mrp.make_batches(examples, model.args, world, list(range(4)))
    norms = train_mrp.sum_gradients(state, batches, terms, True, world)
    metrics = terms[0].metrics()
    layer, counts, plain = list(model.layers[-1].parameters()), train_mrp.loss_counts(model, examples), 0
    for name, loss in losses(model, golds).items():
        mean, at = loss / counts[name], LOSSES.index(name)
        norm = torch.cat([each.flatten() for each in torch.autograd.grad(mean, layer, retain_graph=True)]).norm()
        total, count = metrics[f"train_{name}_loss"]
        assert (total.item() / count, norms[0, at].item()) == pytest.approx((mean.item(), norm.item()), rel=1e-3)
        plain = plain + weights.values[0, at] * mean
    assert metrics["train_loss"].item() == pytest.approx(plain.item(), rel=1e-4)
    torch.testing.assert_close(
        [each.grad for each in layer], list(torch.autograd.grad(plain, layer)), rtol=1e-3, atol=1e-4
    )


def test_loss_weights_even_out_the_gradients_and_stay_positive():
    weights = train_mrp.LossWeights(random_model([made_up("amr", 0)]))
    norms = weights.used * torch.tensor([1.0, 0, 2, 4, 0, 1, 1e6]).double()
    for _ in range(300):
        weights.step(norms, weights.used.double(), 0.003, first_epoch=True)
    label, _, presence, edge, _, _, top = weights.values[0].tolist()
    assert weights.values.sum() == pytest.approx(1) and min(label, presence, edge) > 50 * top > 0
    weights.values[0] = weights.used[0] / 5
    for _ in range(1500):
        weights.step(norms.clamp(max=4), weights.used.double(), 0.001, first_epoch=False)
    assert (weights.values * norms.clamp(max=4))[weights.used].tolist() == pytest.approx([1 / 3] * 5, abs=0.03)


def test_autoclip():
    params = torch.nn.ParameterList(torch.zeros(2) for _ in range(3))
    clip = train_mrp.AutoClip(CPU)
    for step in range(1, 502):
        params[0].grad, params[1].grad = torch.tensor([3.0, 4.0]), torch.zeros(2)
        assert clip(params) == 5 and not params[1].grad.any()
        assert params[0].grad.norm().item() == pytest.approx(0.1 if step < 500 else 5)
    params[0].grad, params[2].grad = torch.tensor([math.inf, 0]), torch.ones(2)
    assert not clip(params).isfinite() and clip.seen.tolist() == [501, 0, 0]


def test_rates_and_groups():
    args = parse("--warmup_steps 4")
    shares = [train_mrp.delayed_multiplier(args, update, delay=3) for update in (1, 2, 3, 6, 18)]
    assert shares == [0, 0, 0.25, 1, math.sqrt(4 / 16)]
    for flags, levels in [
        ("", [1, 0]),
        ("--encoder_freeze_embedding false", [2, 1, 0]),
        ("--encoder_freeze_layers 1", [0]),
    ]:
        model = random_model([made_up("amr", 0)], f"{flags} --layerwise_lr_decay 0.5")
        encoder, decoder = train_mrp.make_optimizers(model, model.args)
        learning = [group for group in encoder.param_groups if group["params"][0].requires_grad]
        assert [group["lr_factor"] for group in learning] == [0.5**level for level in levels]
        groups = encoder.param_groups + decoder.param_groups
        assert {param for group in groups for param in group["params"]} == set(model.parameters())


def test_embeddings_outside_the_embedding_module_are_frozen_too():
    model = random_model([made_up("amr", 0)], f"--encoder {encoder_folder('deberta-v2')}")
    assert not model.encoder.network.encoder.rel_embeddings.weight.requires_grad


def test_layer_dropout_never_drops_every_layer():
    model = random_model(golds := [made_up("amr", number) for number in range(6)], "--dropout_layer 0.95")
    assert all(each.isfinite() for each in losses(model.train(), golds).values())


def test_languages_share_their_frameworks_heads():
    model = random_model([made_up(name, 0, language) for name in ("amr", "ucca") for language in ("deu", "eng")])
    shared = [
        {name for name, head in x.named_children() if head is getattr(y, name)}
        for x, y in (model.heads[:2], model.heads[2:])
    ]
    edges = {"edge_presence", "edge_label"}
    assert shared == [edges | {"top", "flag"}, edges | {"edge_attribute", "label", "anchor"}]
