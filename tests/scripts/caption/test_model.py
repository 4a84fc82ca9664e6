"""The fast model and searches against slow, plain ones."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from caption_helpers import batch_of, parse, random_items, random_model
from helpers import CPU

import train_caption
from common.distributed import World
from common.losses import LossTerms
from tasks.caption.batch import Targets
from tasks.caption.spec import DataSpec
from tasks.caption.text import FUNCTION_WORDS, Vocabulary


def plain_logits(model, item, features, words):
    """One caption, by the paper's equations and PyTorch's LSTM cell: the logits after each of [start, *words]."""
    whole, cells = (torch.from_numpy(each).float() for each in features[item.photo])
    zero = torch.zeros(1, model.args.rnn_size)
    style = [model.style(torch.tensor(item.style))] if model.style else []
    sources = [(F.relu(model.whole(whole)), F.relu(model.cells(cells)))]
    if model.reader:
        lasts, memory = [zero[0]] * 5, []
        for number, dense in enumerate(item.dense):
            state = zero, zero
            for word in dense:
                state = model.reader(F.relu(model.embedding.weight[word])[None], state)
                lasts[number] = state[0][0]
                memory.append(state[1][0])
        sources.append((torch.cat(lasts), torch.stack(memory or [zero[0]])))
    attention_state = language_state = zero, zero
    found = []
    for word in [0, *words]:
        steps = []
        for branch, (summary, memory) in zip(model.branches, sources, strict=True):
            of_language, own = branch.from_state.weight.chunk(2, 1)
            weight = torch.cat([of_language, branch.from_fixed.weight, branch.from_word.weight], 1)
            x = torch.cat([language_state[0][0], summary, *style, F.relu(model.embedding.weight[word])])
            first = torch.lstm_cell(x[None], attention_state, weight, own, branch.from_fixed.bias)
            weights = branch.attention.score((branch.key(memory) + branch.query(first[0])).tanh()).softmax(0)
            x = torch.cat([(weights * memory).sum(0), first[0][0]])
            weight, own = branch.language.weight.split([len(x), zero.size(1)], 1)
            steps.append((*first, *torch.lstm_cell(x[None], language_state, weight, own, branch.language.bias)))
        mean = [sum(parts) / len(parts) for parts in zip(*steps, strict=True)]
        attention_state, language_state = mean[:2], mean[2:]
        logits = model.classifier(sum(step[2][0] for step in steps) + (model.shortcut(whole) if model.shortcut else 0))
        found.append(logits * model.gate(whole).sigmoid() if model.gate else logits)
    return torch.stack(found)


def allowed(model, words, word):
    names = [None, *model.spec.vocabulary.words]
    trigrams = {tuple(words[at : at + 3]) for at in range(len(words) - 2)}
    ends_badly = word == 0 and words and names[words[-1]] in FUNCTION_WORDS
    return not (names[word] == "UNK" or words[-1:] == [word] or (*words[-2:], word) in trigrams or ends_badly)


def plain_log_prob(model, item, features, words):
    logits = plain_logits(model, item, features, words[:-1])
    masks = torch.tensor([[allowed(model, words[:at], x) for x in range(logits.size(1))] for at in range(len(words))])
    return logits.masked_fill(~masks, -torch.inf).log_softmax(1)[range(len(words)), words].sum().item()


@pytest.mark.parametrize("whole_model", [True, False], ids=["3M", "UpDown"])
@pytest.mark.parametrize("fast", [True, False])
def test_loss_and_gradients_equal_the_plain_ones(whole_model, fast):
    simple = "--word_gate false --photo_shortcut"
    model = random_model() if whole_model else random_model(simple, styles=(), dense=False)
    model.args.fast_recurrence = fast
    items, features = random_items(whole_model)
    batch = batch_of(items, features)
    terms = LossTerms(train_caption.loss_counts(model, items), World(CPU), train_caption.loss_weights(model))
    ours = terms.add(train_caption.training_loss(model, batch))
    pairs = [(item, caption) for item in items for caption in item.captions]
    logits = torch.cat([plain_logits(model, item, features, caption[:-1]) for item, caption in pairs])
    plain = F.cross_entropy(logits, torch.tensor([word for _, caption in pairs for word in caption]))
    if whole_model:
        gates = torch.stack([model.gate(torch.from_numpy(features[item.photo][0]).float()) for item, _ in pairs])
        bags = torch.tensor([[word > 0 and word in caption for word in range(7)] for _, caption in pairs])
        plain = 0.9 * plain + 0.1 * F.binary_cross_entropy(gates.sigmoid(), bags.float())
    torch.testing.assert_close(ours, plain)
    params = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(ours, params), torch.autograd.grad(plain, params))


def test_a_hook_on_any_layer_is_called():
    model, (items, features) = random_model(), random_items()
    layers = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    called = set()
    for name in layers:
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: called.add(name))
    train_caption.training_loss(model, batch_of(items, features))
    assert called == layers


def test_the_published_size():
    spec = DataSpec(Vocabulary([*map(str, range(10450))]), [*map(str, range(217))], True, [2048, 2048], None)
    with torch.device("meta"):
        sizes = "--input_encoding_size 1024 --rnn_size 2048 --label_smoothing 0"
        args = parse(sizes)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(train_caption, "LabelSmoothing", lambda *_, **__: None)  # it reads its tensors
            model = train_caption.Captioner(args, spec)
    assert sum(map(torch.numel, model.parameters())) == pytest.approx(394.6e6, abs=0.1e6)


def test_two_branches_do_not_blow_the_cell_state_up():
    model, (items, features) = random_model(), random_items()
    batch = batch_of(items, features)
    encoded, rows = model.encode(batch), batch.rows(np.arange(4))
    state = model.initial_state(rows)
    for _ in range(30):
        state, _, _ = model.step(encoded, rows, model.word_gates(encoded, torch.ones(4).long(), rows.item), state)
    assert state.c_lang.abs().max() <= 30


def test_greedy_and_sampled_captions_keep_the_constraints_and_know_their_probability():
    model, (items, features) = random_model("--max_length 9"), random_items()
    batch, item_of_row = batch_of(items, features), np.arange(4).repeat(6)
    uniform = 1 - np.random.default_rng(0).random((24, 9))
    uniform[::6] = 0
    captions, log_probs = train_caption.sample(model, model.encode(batch), batch.rows(item_of_row), uniform)
    assert len({len(each) for each in captions}) > 3
    with mock.patch.object(train_caption, "WORDS_BETWEEN_LOOKS", {"cpu": 4}):  # as on a GPU
        again, same = train_caption.sample(model, model.encode(batch), batch.rows(item_of_row), uniform)
    assert again == captions and torch.allclose(same, log_probs, atol=1e-5)
    for row, (words, index) in enumerate(zip(captions, item_of_row, strict=True)):
        assert log_probs[row].item() == pytest.approx(plain_log_prob(model, items[index], features, words), abs=1e-4)
        assert 0 not in words[:-1] and (words[-1] == 0 or len(words) == 9)
        for at, logits in enumerate(plain_logits(model, items[index], features, words[:-1])) if row % 6 == 0 else ():
            assert words[at] == max((x for x in range(7) if allowed(model, words[:at], x)), key=logits.__getitem__)


def test_the_ppo_ratio_is_1_before_the_first_update():
    model, (items, features) = (
        random_model("--ppo --drop_prob_lm 0.5 --train_sample_n 3 --rl_temperature 0.6"),
        random_items(),
    )
    rollout = train_caption.roll_out(model, batch_of(items, features), lambda x, _: np.ones(len(x)), step=0)
    log_probs = train_caption.caption_log_probs(model, rollout.batch, rollout.samples)
    _, ratio = train_caption.policy_loss(log_probs, rollout.log_probs, torch.ones(12), model.args)
    torch.testing.assert_close(ratio, torch.ones(12))


def test_ppo_stops_pushing_a_ratio_that_has_left_its_range():
    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    args = parse("--ppo --self_critical_after 0")
    losses, _ = train_caption.policy_loss(log_probs, torch.zeros(5), torch.tensor([1, -1, 1, -1, 2]), args)
    assert torch.autograd.grad(losses.sum(), log_probs)[0].tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])


@pytest.mark.parametrize("penalty", ["avg", "none", "wu_0.7"])
def test_a_wide_beam_finds_the_best_of_all_captions(penalty):
    model = random_model(f"--max_length 3 --beam_size 40 --length_penalty {penalty}", words=("a", "dog", "cat"))
    items, features = random_items(dense=False)
    batch = batch_of(items, features)
    endings = (list(words) for size in (1, 2, 3) for words in itertools.product(range(5), repeat=size))
    every = [words for words in endings if 0 not in words[:-1] and (words[-1] == 0 or len(words) == 3)]
    with torch.no_grad():
        for item, (found,) in zip(items, train_caption.beam_search(model, model.encode(batch), batch), strict=True):
            ranks = [
                plain_log_prob(model, item, features, x) / train_caption.length_divisor(penalty, len(x)) for x in every
            ]
            assert found == [word for word in every[np.argmax(ranks)] if word]


def test_diverse_groups_start_differently_and_no_item_depends_on_its_batch():
    items, features = random_items()

    def search(flags, some=items):
        model, batch = random_model(flags), batch_of(some, features)
        return train_caption.beam_search(model, model.encode(batch), batch)

    diverse = "--beam_size 3 --group_size 3 --diversity_lambda 100"
    assert all(len({tuple(caption[:1]) for caption in own}) == 3 for own in search(diverse))
    assert search("--beam_size 4 --group_size 2 --diversity_lambda 0") == [own * 2 for own in search("--beam_size 2")]
    assert search(diverse) == [search(diverse, [item])[0] for item in items]


@pytest.mark.parametrize(
    ("method", "wanted"),
    [
        ("sample", [0.1, 0.5, 0.0, 0.4]),
        ("gumbel", [0.1, 0.5, 0.0, 0.4]),
        ("top2", [0, 5 / 9, 0, 4 / 9]),
        ("top0.45", [0, 1, 0, 0]),
        ("top0.6", [0, 5 / 9, 0, 4 / 9]),
    ],
)
def test_sampling_distributions(method, wanted):
    chances = train_caption.top_filtered(torch.tensor([[0.1, 0.5, 0.0, 0.4]]).expand(1000, -1), method)
    drawn = train_caption.draw(chances, torch.arange(1, 1001) / 1000)
    assert (drawn.bincount(minlength=4) / 1000).tolist() == pytest.approx(wanted, abs=0.002)


def test_scheduled_sampling_feeds_back_words_from_the_second_on():
    model, (items, features) = random_model("--drop_prob_lm 0").train(), random_items()
    batch = batch_of(items, features)
    targets = Targets(batch, [item.captions for item in items])
    true, _ = model(model.encode(batch), targets)
    model.scheduled_sampling_prob = 1.0
    own, _ = model(model.encode(batch), targets)
    assert torch.equal(true[:7], own[:7]) and not torch.allclose(true[7:], own[7:])


def test_baselines():
    baseline, sampled, greedy = train_caption.RewardBaseline(), np.array([[1.0, 2, 6]]), np.array([[4.0]])
    assert baseline.of(sampled, greedy, parse("--baseline mean")).tolist() == [[4, 3.5, 1.5]]
    assert baseline.of(sampled, greedy, parse("--baseline greedy")) == 4
    for sample, best, mean_ratio in [(1, 0, 0), (1, 2, 0.5), (3, 0, 0.5), (1, 1, 0.75)]:
        baseline.observe(sample, best)
        assert baseline.of(sampled, greedy, parse()) == pytest.approx(0.8 * mean_ratio * 4)


def test_schedules():
    plateau = train_caption.Plateau()

    def rates(flags, epochs=range(6)):
        return [
            train_caption.learning_rate(parse("--learning_rate 1", flags), each, each + 1, plateau) for each in epochs
        ]

    stepped = "--learning_rate_decay_start 1 --learning_rate_decay_every 2 --learning_rate_decay_rate 0.5"
    assert rates(f"{stepped} --self_critical_after 5") == [1, 1, 1, 0.5, 0.5, 3e-6]
    assert rates("--noamopt --noamopt_warmup 4 --rnn_size 16", [0, 3, 15]) == pytest.approx([1 / 32, 1 / 8, 1 / 16])
    for score in (1, 2, 2, 1, 3, 3):
        plateau.note_epoch(score, parse("--reduce_on_plateau --reduce_on_plateau_patience 1"))
    assert rates("--reduce_on_plateau", [6]) == [0.5]
    args = parse(
        "--scheduled_sampling_start 1 --scheduled_sampling_increase_every 2 --scheduled_sampling_max_prob 0.08"
    )
    assert [train_caption.scheduled_sampling_prob(args, each) for each in range(6)] == [0, 0, 0, 0.05, 0.05, 0.08]
