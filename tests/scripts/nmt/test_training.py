"""What the training flags do."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, SHAPE, TINY, call, launch, parse, random_model, records, status, stored, train, write
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_nmt
from common.attention import Packed
from common.distributed import World
from tasks.nmt import demo
from tasks.nmt.batch import Batch, examples_of
from tasks.nmt.text import Pair
from tasks.nmt.updates import UpdateStream


@pytest.mark.pictures
def test_the_demo_learns_and_its_model_stands_alone():
    result = launch("--config demo")
    run = Path("runs/train_nmt/demo")
    assert result.status == 0 and "synthetic" in result.err and f"predict --model {run}" in result.err
    assert max(each["bleu"] for each in records(run, "bleu")) > 95
    assert status(run)["state"] == "finished"
    for name in [
        "config.yaml",
        "train.log",
        "curves.png",
        "checkpoint.prev.pth",
        "source/common/run.py",
        "source/launches.jsonl",
    ]:
        assert (run / name).stat().st_size
    assert (run / "source/train_nmt.py").read_bytes() == (ROOT / "train_nmt.py").read_bytes()
    shutil.copy(run / "best.pth", "alone.pth")
    shutil.rmtree("runs"), shutil.rmtree("cache")
    assert train_nmt.predict(train_nmt.load("alone.pth"), ["the dogs see the red cat"]) == [
        "kuroni mishelam ruzam vident"
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--isize 128 --warm_step 2000 --lr_scale 2.53", {1000: 0.0025, 2000: 0.005, 8000: 0.0025}),
        ("--lr 1 --warm_step 2 --schedule linear --decay_steps 5", {1: 0.5, 2: 1, 3: 0.75, 5: 0.25}),
        ("--lr 1 --warm_step 0 --schedule cosine --decay_steps 5", {2: 0.75, 3: 0.5}),
        ("--lr 2 --lr_scale 0.5 --warm_step 2 --schedule constant", {1: 0.5, 99: 1}),
    ],
)
def test_schedules(flags, expected):
    assert {step: train_nmt.learning_rate(parse(flags), step) for step in expected} == pytest.approx(expected, rel=1e-3)


def test_word_dropout_blanks_whole_tokens_in_training_only():
    model, tokens = random_model("--drop 0"), Packed([[4]] * 4000, CPU)
    position = train_nmt.sinusoids(tokens.positions, 32)
    for training, share in [(True, 0.25), (False, 0)]:
        x = model.train(training).embed(model.source_embedding, tokens, word_drop=0.25)
        assert (x == position).all(1).float().mean().item() == pytest.approx(share, abs=0.03)
        assert len(x.unique(dim=0)) == 1 + training


def test_rdrop_is_the_papers_loss_over_two():
    model = random_model("--rdrop 5 --drop 0.3").train()
    batch = Batch([Pair([4, 5, 6], [7, 8]), Pair([9], [10, 11, 12])], CPU)
    torch.manual_seed(1)
    losses = train_nmt.training_loss(model, batch)
    torch.manual_seed(1)
    logits = [model.logits(model(batch)) for _ in range(2)]
    p, q = (torch.distributions.Categorical(logits=each) for each in logits)
    divergences = torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)
    torch.testing.assert_close(2 * losses["token"], sum(model.smoothing(each, batch.gold).sum() for each in logits))
    torch.testing.assert_close(2 * losses["rdrop"], 5 / 2 * divergences.sum())
    assert losses["rdrop"] > 0 and call(TINY, "--rdrop 5 --drop 0").refused("--rdrop needs dropout")


def test_rdrop_learns_and_validates_when_it_is_told_to():
    train("--rdrop 5 --max_steps 20 --valid_every 8")
    validations = records(having="loss")
    assert [each["step"] for each in validations] == [0, 8, 16, 20] and validations[-1]["loss"] < 0.8 * records()[0][
        "loss"
    ]
    last = records(having="train_loss")[-1]
    assert last["train_loss"] == pytest.approx(last["train_token_loss"] + last["train_rdrop_loss"])


def test_initialisation():
    model = random_model("--lipschitz_scale 2 --bindDecoderEmb false", size=400)
    glorot = random_model("--lipschitz_initialization false")
    for weight, bound in [
        (model.source_embedding.weight, 2 * math.sqrt(2 / 432)),
        (model.classifier.weight, 2 / math.sqrt(32)),
        (model.encoder[0].feed_forward.block.down.weight, 2 / math.sqrt(48)),
        (glorot.encoder[0].feed_forward.block.down.weight, math.sqrt(6 / 80)),
    ]:
        assert 0.98 * bound < weight.abs().max() <= bound
    assert not model.target_embedding.weight[0].any() and not model.classifier.bias.any()


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(1, 100), st.integers(1, 4))
def test_updates_fill_up_and_use_every_batch_once_an_epoch(sizes, tokens, epochs):
    stream = UpdateStream(np.array(sizes), np.ones(len(sizes)), parse("--tokens_optm", tokens, "--maxrun", epochs), CPU)
    updates = []
    while not stream.exhausted:
        updates.append(stream.next_update().batches)
    assert Counter(batch for update in updates for batch in update) == dict.fromkeys(range(len(sizes)), epochs)
    assert all(sum(sizes[batch] for batch in update) >= tokens for update in updates[:-1])
    assert all(sum(sizes[batch] for batch in update[:-1]) < tokens for update in updates)


def test_dynamic_sampling_keeps_the_batches_whose_loss_fell_most():
    stream = UpdateStream(
        np.ones(100, int), np.ones(100), parse("--tokens_optm 1 --dss_ws 0.8 --dss_rm 0.1 --maxrun 3"), CPU
    )
    seen = {1: [], 2: [], 3: []}
    while not stream.exhausted:
        (batch,) = stream.next_update().batches
        seen[stream.epoch].append(batch)
        loss = 0.0 if batch == 0 else 100.0 if stream.epoch == 1 else 100.0 - batch
        examples = examples_of([[Pair([], [])]])
        tensors = Batch(examples, CPU)
        tensors.token_losses = torch.tensor([loss])
        stream.note_losses(tensors)
        stream.end_update(World(CPU))
    assert sorted(seen[1]) == sorted(seen[2]) == list(range(100)) and seen[1] != seen[2]
    assert len(set(seen[3])) == 82 and set(seen[3]) > set(range(20, 100))


def test_ties_are_no_gain_and_more_patience_goes_on():
    train("--lr 0 --earlystop 2")
    assert "earlystop" in status()["reason"] and records(having="loss")[-1]["epoch"] == 2
    assert stored(name="best.pth")["step"] == records(having="loss")[1]["step"]
    train("--lr 0 --earlystop 3")
    assert records(having="loss")[-1]["epoch"] == 3


def test_the_best_model_is_a_trained_one_even_if_bleu_stays_zero():
    files = "--train_src", write("a", [f"s{n}" for n in range(60)]), "--train_tgt", write("b", ["yes", "no"] * 30)
    train(*files, "--tokenizer words --tokens_optm 50 --dev_beam_size 1 --maxrun 3 --max_steps 10")
    assert {each["bleu"] for each in records(having="bleu")} == {0}
    assert stored(name="best.pth")["step"] == stored(name="best-loss.pth")["step"] == status()["step"]


def test_kept_models():
    kept = "--save_every 4 --num_checkpoint 2 --epoch_save --n_keep_best 2 --best_metric loss"
    train(kept, "--maxrun 3 --report_eva --dev_beam_size 1")
    dev, last = records(having="loss"), status()["step"]
    assert {each["step"] for each in dev} >= set(range(0, last, 5))
    ring = {f"periodic-{last // 4 * 4 - back}.pth" for back in (0, 4)}
    assert {path.name for path in Path("run").glob("periodic-*")} == ring
    assert {path.name for path in Path("run").glob("epoch-*")} == {"epoch-1.pth", "epoch-2.pth", "epoch-3.pth"}
    assert len(list(Path("run").glob("top-*"))) == 2
    for name, key, best in [("best", "loss", min), ("best-bleu", "bleu", max), ("best-error", "error", min)]:
        assert stored(name=f"{name}.pth")["step"] == best(dev[1:], key=lambda record, key=key: record[key])["step"]


def test_fine_tuning_starts_at_step_0_with_the_models_shape_and_words(trained):
    shutil.copy(trained / "checkpoint.pth", "start.pth")
    source, target = demo.write(Path("text"), 100)
    flags = f"--fine_tune_m start.pth --train_src {source} --train_tgt {target} --tokens_optm 100 --run_dir run"
    assert call(flags, "--max_steps 2 --freeze_tgtemb").status == 0
    before, after = stored(".", "start.pth"), stored()
    assert after["step"] == 2 and after["vocabularies"] == before["vocabularies"]
    assert records()[0]["loss"] < records(trained)[0]["loss"] / 2
    assert torch.equal(after["model"]["classifier.weight"], before["model"]["classifier.weight"])
    assert not torch.equal(after["model"]["classifier.bias"], before["model"]["classifier.bias"])
    assert call(flags, "--run_dir other --isize 16").refused("start.pth", "do not fit")
    assert call(flags, "--run_dir other --nhead 4").refused("start.pth", "trained with nhead 2")
    Path("start.pth").unlink()
    assert call(flags, "--max_steps 3 --freeze_tgtemb").status == 0 and stored()["step"] == 3


@pytest.mark.parametrize("flags", ["--use_fast_loss true", "--use_fast_loss false", "--fused_loss false"])
def test_forbidden_ids_keep_the_loss_finite(flags):
    train("--max_steps 10 --forbidden_indexes auto", flags)
    model = train_nmt.load("run")
    target = model.vocabularies[1]
    assert {0, 1, target.ids["▁the"]} < set(target.forbidden)
    assert 0 < records(having="loss")[-1]["loss"] < records()[0]["loss"] < 6
    assert model.logits(torch.randn(3, 32)).softmax(1)[:, target.forbidden].sum() < 1e-12
    train("--max_steps 0 --init_from run --forbidden_indexes none", run="free")
    assert not train_nmt.load("free").vocabularies[1].forbidden
    assert call(TINY, "--forbidden_indexes 2").refused("<eos>", "occurs")


@pytest.mark.parametrize("flags", ["--precision bf16", "--precision fp16", "--micro_batch 40", "--fused_loss false"])
def test_hardware_settings_make_the_same_experiment(flags):
    train("--max_steps 10 --drop 0", run="plain")
    train("--max_steps 5 --drop 0", flags)
    train("--max_steps 10 --drop 0")
    expected = records("plain")[-1]["loss"]
    assert records()[-1]["loss"] == pytest.approx(expected, rel=0.01 if "precision" in flags else 1e-4)
    assert expected < records()[0]["loss"] - 0.1


@pytest.mark.slow
def test_compiled_training_equals_eager():
    train("--max_steps 10 --drop 0", run="eager")
    result = launch(TINY, "--max_steps 10 --drop 0 --compile --run_dir run")
    assert result.status == 0 and "recompile_limit" not in result.err, result.err
    torch.testing.assert_close(stored()["model"], stored("eager")["model"], rtol=1e-3, atol=1e-4)


def test_two_text_files_are_enough():
    source, target = (Path(path).read_text().splitlines() for path in demo.write(Path("text"), 200))
    result = call(SHAPE, "--train_src", write("a", source), "--train_tgt", write("b", target), "--maxrun 1")
    assert result.status == 0 and "10 pairs held out" in result.err
    assert {"loss", "error", "bleu", "chrf", "bleu_signature"} < records("runs/train_nmt/default")[-1].keys()


def test_prepare_leaves_training_nothing_to_build():
    assert call("prepare", TINY).status == 0 and not Path("runs").exists()
    built = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.h5")}
    train("--max_steps 1")
    assert len(built) == 3 and built == {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.h5")}


@pytest.mark.slow
def test_tensorboard_and_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    result = launch(TINY, "--run_dir run --max_steps 5 --tensorboard --wandb_watch")
    assert result.status == 0, result.err
    scalars = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [each.value for each in scalars] == pytest.approx([each["loss"] for each in records(having="loss")])
    logged = next(Path("run/wandb").glob("offline-*/*.wandb")).read_bytes()
    assert b"gradients/classifier.bias" in logged and json.dumps(records()[-1]["loss"]).encode() in logged
