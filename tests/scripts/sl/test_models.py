"""The shared, packed computations equal plain ones that take a row and a candidate at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU
from sl_helpers import FEATURES, JOINT, TRANSFORMER, VARIANTS, dataset, parse, random_model, reading, state, tiny

import train_sl
from common.distributed import World
from common.losses import LossTerms
from tasks.sl import features, predict_io, views
from tasks.sl.batch import Batch
from tasks.sl.board import NOWHERE, PROVINCE
from tasks.sl.bots import Question
from tasks.sl.orders import vocabulary
from tasks.sl.positions import BUILDABLE, CENTRE_OWNER, REMOVABLE, UNIT_OWNER


def some_views(args, every=3):
    found = dataset(args)
    indices = sorted({*found.indices[::every], *(i for i in found.indices if found.kind[i] == "R")})
    return [views.augmented(found[index], args, np.random.default_rng(index)) for index in indices]


def question(position, seed=0):
    return Question(position, None, list(range(7)), np.random.default_rng(seed))


@pytest.mark.parametrize("variant", VARIANTS)
def test_encoding_once_gives_the_loss_and_gradients_of_row_by_row(games, variant):
    args = parse(tiny(games), VARIANTS[variant])
    model, seen = random_model(args), some_views(args, every=7)
    steps = sum(view.weighted_steps for view in seen)
    terms = LossTerms(train_sl.loss_counts(model, seen), World(CPU))
    terms.weights = train_sl.loss_weights(args, terms.counts, steps)
    loss = terms.add(train_sl.training_loss(model, Batch(seen, args, CPU)))
    plain = 0
    for view in seen:
        rows = [
            row._replace(weights=row.weights / row.copies, copies=1) for row in view.rows for _ in range(row.copies)
        ]
        for row in rows or [None]:
            batch = Batch([view._replace(rows=[row] if row else [])], args, CPU)
            encoded = model.encoder(batch)
            if row:
                losses, weights, _ = train_sl.policy_losses(model, encoded, batch)
                plain += 0.3 * (losses * weights).sum() / steps
            if model.value:
                plain += 0.7 * train_sl.value_losses(model.value(encoded), batch, args)[0] / max(1, len(rows)) / 40
    torch.testing.assert_close(loss, plain)
    gradients = [torch.autograd.grad(each, list(model.parameters())) for each in (loss, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-5)


def plain_lstm_log_probs(decoder, encoded, position, row):
    known, state_now, previous, ordered = vocabulary(), None, 0, {}
    for step, order in zip(row.steps, row.orders, strict=True):
        board, place, owner = position.board, position.locations[step], position.powers[step] + 1
        acts = (board[BUILDABLE] * board[CENTRE_OWNER] == owner) | (board[REMOVABLE] * board[UNIT_OWNER] == owner)
        here = encoded[:81][torch.from_numpy(acts)].sum(0) if place == NOWHERE else encoded[place]
        h, state_now = decoder.lstm(torch.cat([here, decoder.embed(torch.tensor([previous]))[0]])[None], state_now)
        h, logits = h[0], []
        for c in position.candidates_by_step()[step]:
            logit = h @ decoder.candidate_embedding.weight[c]
            logit = logit + decoder.feature_scores(h) @ train_sl.static_features(torch.tensor([c]))[0]
            for side, end in enumerate((known.source[c], known.destination[c])):
                if end != NOWHERE:
                    logit = logit + decoder.place_queries(h).chunk(2)[side] @ encoded[end]
                if end != NOWHERE and PROVINCE[end] in ordered:
                    logit = logit + decoder.order_queries(h).chunk(2)[side] @ ordered[PROVINCE[end]]
            logits.append(logit if c not in row.orders[: list(row.steps).index(step)] else torch.tensor(-torch.inf))
        yield torch.stack(logits).log_softmax(0)
        previous, ordered[PROVINCE[known.location[order]]] = order, decoder.embed(torch.tensor([order]))[0]


@torch.no_grad()
def test_the_lstm_decoder_equals_its_formula(games):
    args = parse(tiny(games), FEATURES, "--lstm_layers 2 --shuffle_locs")
    model, seen = random_model(args), some_views(args, every=8)
    batch = Batch(seen, args, CPU)
    encoded = model.encoder(batch)
    packed = iter(model.policy(encoded, batch, batch.given, batch.scored()))
    for own, view in zip(encoded, seen, strict=True):
        for plain in (
            each for row in view.rows for each in plain_lstm_log_probs(model.decoder, own, view.position, row)
        ):
            torch.testing.assert_close(next(packed)[: len(plain)], plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_equals_pytorchs(norm_first):
    args = parse(f"--inter_emb_size 8 --num_heads 2 --activation gelu --norm_first {norm_first}")
    ours = train_sl.Layer(args, cross=False)
    theirs = torch.nn.TransformerEncoderLayer(16, 2, 16, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    attention = ours.attentions[0]
    theirs.self_attn.in_proj_weight.data = torch.cat([attention.query.weight, attention.key_value.weight])
    theirs.self_attn.in_proj_bias.data = torch.cat([attention.query.bias, attention.key_value.bias])
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = attention.out, ours.up, ours.down
    x, bias = torch.randn(3, 89, 16), torch.randn(2, 89, 89)
    torch.testing.assert_close(ours(x, None), theirs(x))
    torch.testing.assert_close(ours(x, bias), theirs(x, bias.repeat(3, 1, 1)))


def test_the_2021_model_has_the_published_size():
    # Not on the meta device: torch.linspace may ignore it in a process where transformers has loaded a model.
    model = train_sl.Model(parse("--config base_2021"))

    def size(*parts):
        return sum(param.numel() for part in parts for param in part.parameters())

    assert size(model.encoder.layers, model.encoder.mix) + model.encoder.position.numel() == 3_103_072
    assert size(model.value) == 26_216
    assert size(model) == pytest.approx(8_123_779 - (13_426 - len(vocabulary())) * 300, abs=2500)  # less idle biases


@pytest.mark.parametrize("flags", [f"{FEATURES} --tactics_size 8", TRANSFORMER])
@torch.no_grad()
def test_no_step_sees_its_own_order_or_a_later_one(games, flags):
    args = parse(tiny(games), flags)
    model, seen = random_model(args), some_views(args)
    batch = Batch(seen, args, CPU)
    encoded, choices = model.encoder(batch), batch.scored()
    late = batch.steps.positions >= 1
    changed = torch.where(late, choices.padded[:, 0], batch.given)
    one, other = (model.policy(encoded, batch, each, choices) for each in (batch.given, changed))
    torch.testing.assert_close(one[batch.steps.positions <= 1], other[batch.steps.positions <= 1])
    assert not torch.allclose(one, other)


def test_plan_facts():
    args, known = parse("--tactics_size 4"), vocabulary()
    position = reading(state("S1902M", {"FRANCE": ["A PIC", "A PAR", "A MAR"]})).position
    given = np.array([known.ids["A PIC S A MAR - BUR"], known.ids["A PAR - GAS"], 0])
    batch = Batch([predict_io.view_of(question(position), args, given)], args, CPU)
    plan = features.Plan(batch.given, batch.steps)

    def facts(order):
        return plan.facts(torch.tensor([known.ids[order]]), torch.tensor([2]), batch.step_places)[0].tolist()

    assert facts("A MAR - BUR")[:4] == [0, 0, 1, 0] and facts("A MAR - GAS")[:7] == [0, 0, 0, 1, 0, 0, 1]
    assert facts("A MAR S A PAR - GAS")[:2] == [1, 0] and facts("A MAR S A PAR - BUR")[:2] == [0, 1]


def test_sampling_follows_the_probabilities_and_never_removes_a_unit_twice(games):
    args = parse(tiny(games), FEATURES, "--micro_batch 500")
    model = random_model(args).eval()
    position = reading(state("W1902A", {"ITALY": ["A ROM", "F ION", "A TYR", "A VEN"]}, {"ITALY": ["ROM"]})).position
    asked = [predict_io.view_of(question(position, seed), args) for seed in range(500)]
    decisions = train_sl.decide(model, asked, 1.0, explain=True)
    assert all(len(set(each.orders)) == 3 for each in decisions)
    shares = (np.array([each.orders[0] for each in decisions])[:, None] == position.candidates[:4]).mean(0)
    np.testing.assert_allclose(shares, decisions[0].probabilities[0], atol=0.07)
    likeliest = position.candidates[decisions[0].probabilities[0].argmax()]
    assert train_sl.decide(model, asked[:1], 0.0)[0].orders[0] == likeliest
    args.top_p = 0.01
    assert {each.orders[0] for each in train_sl.decide(model, asked[:30], 1.0)} == {likeliest}


def test_all_powers_rows(games):
    args = parse(tiny(games), JOINT)
    found = dataset(args)
    example = next(found[i] for i in found.indices if found.kind[i] == "M" and not found[i].valid[1])
    example = example._replace(used=example.used & (np.arange(7) != 2))  # England is invalid, and France weak
    position, count = example.position, example.used.sum()
    drawn = [views.augmented(example, args, np.random.default_rng(seed)) for seed in range(300)]
    sizes = [len(set(position.powers[view.rows[0].steps])) for view in drawn if view.rows]
    assert [sizes.count(size) for size in (7, 1, 2)] == pytest.approx([100] * 3, abs=25)
    whole = [view for view in drawn if view.rows and len(view.rows[0].steps) == len(position.powers)]
    (row,) = whole[0].rows
    assert row.copies == count and row.weights.tolist() == pytest.approx(1.0 * example.used[position.powers])
    assert (row.orders == 0).tolist() == (~example.valid[position.powers]).tolist()
    conditioned = [view for view in drawn if len(view.current_orders)]
    assert len(conditioned) == pytest.approx(0.7 * len(whole), abs=15) and {*map(id, conditioned)} <= {*map(id, whole)}
    shown = {len(set(position.powers[np.isin(position.targets, view.current_orders)])) for view in conditioned}
    assert shown == {1, 2, 3}


def test_relabelling_moves_every_input_and_target_of_a_power(games):
    args = parse(tiny(games), "--use_counts")
    found = dataset(args)
    view = views.plain(found[np.flatnonzero(found.kind == "A")[0]], args)
    labels = np.array([3, 0, 6, 1, 2, 5, 4])
    plain, moved = (Batch([each], args, CPU) for each in (view, view._replace(labels=labels)))
    assert torch.equal(moved.powers[0, labels], plain.powers[0]) and torch.equal(
        moved.values[0, labels], plain.values[0]
    )
    assert moved.step_powers.tolist() == labels[plain.step_powers].tolist()
    for start in (2, 13, 23, 31, 38 + 2, 38 + 13, 38 + 23, 38 + 31):
        assert torch.equal(moved.locations[..., start + labels], plain.locations[..., start : start + 7])


def test_value_losses(games):
    args = parse(tiny(games))
    batch = Batch(some_views(args), args, CPU)
    logits = torch.randn(len(batch.views), 7)
    squared = F.mse_loss(logits.softmax(1), batch.values)
    torch.testing.assert_close(train_sl.value_losses(logits.log_softmax(1), batch, args).mean(), squared)
    args.value_loss_use_cross_entropy = True
    entropy = F.cross_entropy(logits, batch.values) / 7
    torch.testing.assert_close(train_sl.value_losses(logits.log_softmax(1), batch, args).mean(), entropy)


@pytest.mark.parametrize("size", [1, 5, 40, 10000])
def test_an_epoch_has_each_position_once_in_updates_of_about_batch_size_rows(games, size):
    args = parse(tiny(games), f"--batch_size {size}")
    updates = (found := dataset(args)).plan(0)
    assert sorted(np.concatenate(updates)) == found.indices.tolist()
    assert all(len(each) and abs(found.rows[each].sum() - size) <= 6 for each in updates[:-1])
    assert found.plan(1)[0].tolist() != updates[0].tolist()


def test_the_epoch_schedule():
    args = parse("--config cicero_joint")
    rates = [train_sl.learning_rate(args, epoch, 1) for epoch in (0, 4, 100)]
    assert rates == pytest.approx([2e-4, 1e-3 * 0.99**4, 2e-3 * 0.99**100])
