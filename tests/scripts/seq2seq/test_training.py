"""The real command: what it learns, writes and logs, and that it never loses a run."""

import json
import os
import pickle
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_run, edited_script, last_step, records, started, status, stored, wait_for, write
from seq2seq_helpers import SCRIPT, TINY, VARIANTS, call, command, launch, logged, train

import train_seq2seq
from tasks.seq2seq import optimizer_spec
from tasks.seq2seq.int2int import log_lines

ACCURACY = "valid_arithmetic_acc"
CHECKPOINTS = "checkpoint.pth", "checkpoint.prev.pth"
LONG = (
    f"{TINY} --max_epoch 12 --epoch_size 160 --dropout 0.1 --save_periodic 2 --keep_periodic 2 --run_dir run "
    f"--validation_metrics {ACCURACY} --stopping_criterion {ACCURACY},99 --optimizer muon,lr=0.005,warmup_updates=100"
)
OWN_CODE = """
def smaller(rng, args):
    a, b = rng.operands(2)
    return ((a, b), min(a, b)) if a != b else None

def first(rng, args):
    numbers = rng.operands(2)
    return numbers, numbers[0]

def anything(inputs, answer, predicted):
    return True, [answer == min(inputs)], [predicted != answer]

def broken(rng, args):
    return 1 / 0
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    assert call(LONG, "--run_dir", folder).status == 0
    return folder


def test_the_demo_learns():
    result = call("--config demo --max_epoch 1 --eval_size 400")
    assert logged(result.err)[0][ACCURACY] > 80 and "| " in result.err.splitlines()[-1]  # always 1 would give 61
    assert train_seq2seq.predict(train_seq2seq.load("runs/train_seq2seq/demo"), [[4568, 1234], [7919, 5003]]) == [2, 1]


@pytest.mark.parametrize("variant", ["sinusoidal", *(pytest.param(each, marks=pytest.mark.slow) for each in VARIANTS)])
def test_every_model_learns_what_needs_positions(variant):
    write("ops.py", [OWN_CODE])
    result = train(
        VARIANTS.get(variant, "--sinusoidal_embeddings true"),
        "--operation ops.py:first --maxint 4 --batch_size 16 --epoch_size 3600 --lstm_hidden_dim 32 --eval_size 50",
        "--optimizer adam_warmup,lr=0.01,warmup_updates=10 --beam_eval true --beam_size 2",
    )
    assert logged(result.err)[0]["valid_arithmetic_perfect"] >= 98


@pytest.mark.parametrize("name", [*optimizer_spec.OWN, *optimizer_spec.TORCH])
def test_every_optimiser_trains_and_resumes(name):
    flags = f"--optimizer {name},lr=0.01 --eval_size 1 --epoch_size 16 --max_output_len 1"
    train(flags), train(flags, "--max_epoch 2"), train(flags, "--max_epoch 2", run="whole")
    assert_same_run("run", "whole")
    assert not torch.equal(*(stored(name=each)["model"]["decoder.proj.bias"] for each in CHECKPOINTS))


@pytest.mark.pictures
def test_the_folder_and_log_are_int2ints():
    flags = "--dump_path out --exp_name x --max_epochs 9 --n_enc_hidden_layer 2 --windows true --amp 0 --fp16 off"
    flags += f" --validation_metrics {ACCURACY},_valid_arithmetic_xe_loss --stopping_criterion {ACCURACY},1"
    result = call(TINY, flags, "--optimizer adam,lr=0 --save_periodic 2 --accumulate_gradients 5 --env_base_seed -1")
    (folder,) = Path("out/x").iterdir()
    assert re.fullmatch("[a-z0-9]{10}", folder.name) and "--windows is ignored" in result.err
    kept = f"best best-{ACCURACY} best-valid_arithmetic_xe_loss periodic-0 periodic-2 checkpoint checkpoint.prev"
    assert {path.stem for path in folder.glob("*.pth")} == set(kept.split())
    assert (folder / "curves.png").exists() and (folder / "classes.png").exists()
    params = pickle.loads((folder / "params.pkl").read_bytes())
    assert (params.env_base_seed, params.n_enc_hidden_layers) == (stored(folder)["config"]["seed"], 2)

    lines = (folder / "train.log").read_text().splitlines()
    assert all(re.match(r"(INFO|WARNING) - \d\d/\d\d/\d\d \d\d:\d\d:\d\d - \d:\d\d:\d\d - ", line) for line in lines)
    assert [each["epoch"] for each in logged("\n".join(lines))] == [0, 1, 2]
    reports = [line for line in lines if "- LR:" in line]
    assert [int(line.split(" - ")[3]) for line in reports] == [5, 10, 15]  # batches, not updates
    assert float(reports[0].split()[-4]) == pytest.approx(records(folder)[0]["train_loss"], abs=1e-4)
    for phrase in ("Starting epoch 2 ... =", "End of epoch 2 =", "Memory allocated:", "best value for more than 1"):
        assert sum(phrase in line for line in lines)
    again = call("--config", folder / "config.yaml")
    assert "nothing to train" in again.err and not logged(again.err)


def test_a_drawn_seed_is_kept_and_eval_meets_the_runs_own_set():
    train("--seed -1"), train("--seed -1 --max_epoch 2"), train("--seed -1", run="other")
    assert stored()["config"]["seed"] != stored("other")["config"]["seed"]
    scores = call("eval --model run/checkpoint.pth").json
    assert scores.items() <= records()[-1].items() and scores != call("eval --model run --seed 5").json
    assert logged(call(TINY, "--run_dir run --eval_only true --seed -1").err) == logged(
        log_lines.scores_line({"epoch": 2} | scores)
    )


def test_classes_and_pairs():
    write("valid", [f"{a},{b},{gcd}" for a, b, gcd in [(7, 3, 1), (104, 3, 1), (600, 300, 300), (14, 21, 7)] * 10])
    train("--epoch_size 400")
    evaluate = "eval --model run --input valid"
    accuracies = [key[21:] for key in call(evaluate, "--class_by_length true").json if f"{ACCURACY}_" in key]
    assert accuracies[3:] == ["1", "1-7", "2-1", "2-101"]
    result = call(evaluate, "--max_class 500 --export_pred true --beam_search true --beam_size 2")
    assert result.json[f"{ACCURACY}_300"] == 0 and result.json["valid_arithmetic_beam_acc_1"] == 100
    assert re.search(r"- valid predicted pairs\n.* - 1-1: 20 \(100.000000%\)\n", result.err)
    assert "300-1: 10" in result.err and result.json["valid_arithmetic_well_formed"] == 100
    learned = call("eval --model run --stratified_size 30 --max_outcome 10").json
    by_class = [learned[f"stratified_arithmetic_acc_{gcd}"] for gcd in range(1, 11)]
    assert learned["stratified_arithmetic_classes_learned"] == sum(each >= 90 for each in by_class)
    assert logged(log_lines.scores_line({"loss": float("nan")})) == [{"loss": float("inf")}]


def test_a_users_operation_and_checker_run_only_at_their_word():
    write("ops.py", [OWN_CODE])
    own = "--operation ops.py:smaller --checker ops.py:anything --n_eval_metrics 1 --n_error_metrics 1"
    (scores,) = logged(train(own, "--epoch_size 400").err)
    assert scores[ACCURACY] == scores["valid_arithmetic_correct"] == scores[f"{ACCURACY}_eval1"] > 50
    assert scores[f"{ACCURACY}_error1"] == scores[ACCURACY] - scores["valid_arithmetic_perfect"] > 0
    assert stored()["config"]["data_types"] == "int[2]:int" and Path("run/source/user/ops.py").exists()
    assert call("eval --model run", own).json[ACCURACY] == scores[ACCURACY]
    assert call(TINY, "--run_dir b --operation ops.py:broken").refused("ops.py, line 14", "ZeroDivisionError")
    assert call(TINY, "--run_dir b --operation ops.py:smallest").refused("it has smaller, first")
    assert call(TINY, "--run_dir b --checker ops.py:anything").refused("must return true or false")

    write("ops.py", [OWN_CODE, "open('ran', 'w').close()"])
    assert len(call("predict --model run --input", write("in", ["5 3"])).lines) == 1
    assert call("eval --model run --input", write("valid", ["5,3,3"])).refused("--checker none")
    assert call("eval --model run --input valid --checker none").json["n"] == 1
    assert call("eval --model run").refused("only if you give it as --operation") and not Path("ran").exists()
    assert call(TINY, own, "--epoch_size 400 --run_dir run").refused("the data in operation has changed")


def test_the_problem_in_the_docs_runs():
    page = (ROOT / "docs/seq2seq.md").read_text()
    write("my_ops.py", [re.search(r"```python\n(# my_ops.py.*?)```", page, re.DOTALL)[1]])
    for line in re.findall(r"^python train_seq2seq.py (--config demo .*my_ops.*)$", page, re.MULTILINE):
        assert logged(call(line, "--max_epoch 1 --epoch_size 64 --eval_size 9 --max_output_len 4").err)
    assert len(list(Path("runs").glob("*/best.pth"))) == 3


def test_pictures_and_stored_outputs():
    write("groups.json", [json.dumps({"$x^$</script>": [0, 2], "1": ["1"]})])
    train("--interactive 1 --pca_legend 1 --pca_labels groups.json --pca_id $a^$<b> --store_outputs true")
    page = Path("run/Encoder_initial_emb_0.html").read_text()
    points = json.loads(re.search(r'id="points">(.*?)</script>', page)[1])
    assert [point["label"] for point in points] == list("+0123456789") and "<b>" not in page and "http" not in page
    assert [point["group"] for point in points[:5]] == [None, "$x^$</script>", "1", "$x^$</script>", None]
    table = stored()["model"]["encoder.embeddings.weight"][[15, *range(17, 27)]].double()
    variances = torch.linalg.eigvalsh(table.T.cov())[[-1, -2]]
    torch.testing.assert_close(torch.tensor([[p["x"], p["y"]] for p in points]).double().var(0), variances)

    outputs = np.load("run/outputs_0.npz")
    weights, real = outputs["decoder.layers.0.cross_attention"], outputs["encoder.real"]
    assert outputs["encoder.state.1"].shape == (*real.shape, 16) and weights.shape[:3] == (1, 20, 2)
    assert np.allclose((weights * real[:, None, None]).sum(-1), 1)
    assert "gets no plot" in call("eval --model run --run_dir a --pca_plot 1 --pca_initial 0 --pca_layer 2").err
    train(VARIANTS["lstm"], "--pca_plot true --pca_initial 0 --store_outputs true", run="lstm")
    names = {f"{stack}_final_hidden_state_layer_0.png" for stack in ("Encoder", "Decoder")}
    assert {path.name for path in Path("lstm").glob("*state*")} == names


def test_an_export_resumes_and_is_the_same_for_every_architecture():
    flags = "--export_data true --num_workers 3 --max_epoch 3"
    train(flags, "--max_steps 7")
    train(flags, "--architecture decoder_only", run="whole")
    Path("run/data.prefix").write_text(Path("whole/data.prefix").read_text()[:-200])  # as a crash leaves it
    train(flags), train(flags, "--num_workers 1", run="one")
    lines, whole, one = (Path(run, "data.prefix").read_text().splitlines() for run in ("run", "whole", "one"))
    assert lines == whole and len(lines) == 120 and lines[:8] + lines[24:32] == one[:16]  # workers take turns


@pytest.mark.slow
def test_signals_and_sigkill_end_as_an_unbroken_run(unbroken):
    for step, number, workers in [(25, signal.SIGTERM, 2), (110, signal.SIGKILL, 1)]:
        with started(command(LONG, "--num_workers", workers)) as job:
            wait_for(lambda step=step: last_step() >= step)
            os.killpg(job.pid, number)
            assert job.wait(120) == (75 if number == signal.SIGTERM else -number)
    assert call(LONG).status == 0
    assert_same_run("run", unbroken)
    log = Path("run/train.log").read_text()
    assert logged(log) == logged((unbroken / "train.log").read_text()) and "called with signal 15" in log


@pytest.mark.parametrize("wrapper", [{}, {"PENTATRAIN_WRAPPER": "1"}])
@pytest.mark.slow
def test_sigusr1_saves_and_then_requeues(wrapper):
    write("scontrol", ["#!/bin/sh", 'echo "$@" > asked; cp dumped/debug/77/status.json seen.json']).chmod(0o755)
    env = os.environ | wrapper | {"SLURM_JOB_ID": "77", "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    with started(command(TINY, "--dump_path dumped"), env=env) as job:
        wait_for(lambda: last_step("dumped/debug/77") > 0)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(120) == 75 and Path("asked").exists() != bool(wrapper)
    if not wrapper:
        assert Path("asked").read_text() == "requeue 77\n"
        assert json.loads(Path("seen.json").read_text()) == status("dumped/debug/77")


def test_reload_checkpoint_goes_on_in_another_folder(unbroken):
    assert call(LONG, "--max_epoch 10 --run_dir first").status == call(LONG, "--reload_checkpoint first").status == 0
    torch.testing.assert_close(stored()["model"], stored(unbroken)["model"], rtol=0, atol=0)
    assert call(LONG, "--run_dir b --reload_checkpoint first/best.pth").refused("weights only", "--reload_model")
    assert call(LONG, "--batch_size 9").refused("batch_size was 8, is now 9")


def assert_same_updates(one, other):
    torch.testing.assert_close(stored(one)["model"], stored(other)["model"], rtol=0, atol=1e-4)
    assert records(one)[-1] == pytest.approx(records(other)[-1], abs=1e-4)


EXACT = f"{VARIANTS['act']} --optimizer sgd,lr=0.1 --max_epoch 2 --epoch_size 42"


def test_accumulation_and_micro_batches_change_nothing():
    train(EXACT, "--batch_size 6"), train(EXACT, "--batch_size 2 --accumulate_gradients 3 --micro_batch 25", run="b")
    assert_same_updates("run", "b")


@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.slow
def test_several_processes_make_the_updates_of_one(processes):
    flags = EXACT, f"--batch_size {7 if processes == 2 else 2} --batch_size_eval 15"
    result = launch(TINY, *flags, "--run_dir run", processes=processes)
    assert result.status == 0 and len(logged(result.err)) == 2, result.err
    train(*flags, "--max_epoch 2", run="one")
    assert_same_updates("run", "one")


@pytest.mark.parametrize("flags", ["--precision bf16", "--precision fp16"])
@pytest.mark.parametrize("variant", ["act", "looped", "lstm"])
def test_mixed_precision_trains_and_resumes(flags, variant):
    train(flags, VARIANTS[variant]), train(flags, VARIANTS[variant], "--max_epoch 2")
    first, second = (each["train_loss"] for each in records(having="train_loss"))
    assert second < first


@pytest.mark.slow
def test_compiled_layers_make_the_same_updates():
    train("--optimizer sgd,lr=0.1", run="plain")
    assert launch(TINY, "--optimizer sgd,lr=0.1 --max_epoch 1 --run_dir run --compile").status == 0
    assert_same_updates("run", "plain")


@pytest.mark.slow
def test_a_copy_with_another_loss_runs():
    edit = 'reduction="sum")', 'reduction="sum", label_smoothing=0.5)'
    assert launch(TINY, "--max_epoch 1", script=edited_script("my_idea.py", edit, script=SCRIPT)).status == 0
    train()
    mine, plain = (stored(run)["model"]["decoder.proj.bias"] for run in ("runs/my_idea/default", "run"))
    assert not torch.allclose(mine, plain, atol=1e-3)


def test_token_files_of_other_shapes():
    def fit(lines, *flags, run):
        path = write(f"{run}.txt", lines * 20)
        valid = write(f"{run}.valid", [line.replace("+ 1 2", "+ 2 4").replace("+ 4 +", "+ 8 +") for line in lines])
        return train("--operation data --eval_data", valid, "--train_data", path, *flags, run=run)

    fit(["+ 1 2 + 1 8\t+ 6"], run="base")
    fit(["+ 1 2 <sep> + 1 8\t+ 6"], run="sep")
    assert call("predict --model sep --input", write("plain", ["12 18"])).refused("line 1", "give tokens")
    assert len(call("predict --model sep --input", write("tokens", ["+ 1 2 <sep> + 1 8"])).lines) == 1
    fit(["+ 4 + 6\t+ 2 + 3"], "--data_types int[2]:int[2] --epoch_size 600", run="pairs")
    assert call("predict --model pairs --input", write("indexed", [",a,b", "0,4,6"])).lines == ["", "2 3"]
    fit(["V2 + 4 + 6\tV2 + 2 + 3"], "--data_types int[2]:int[2] --reload_model pairs", run="tuned")
    assert (stored("pairs")["config"]["input_layout"], stored("tuned")["config"]["input_layout"]) == ("signed", "sized")
    assert (
        call("convert --operation gcd --input_layout sized --input base.txt --base 10").lines[0]
        == "V2 + 1 2 + 1 8\t+ 6"
    )
    piped = launch("eval --model base --input -", stdin="+ 1 2 + 1 8\t+ 6\n" * 20)
    assert piped.json == call("eval --model base --input base.txt").json


def test_mistakes_that_would_show_late_are_refused_at_once():
    write("checks.py", ["def forgets(*_): pass"])
    assert call(TINY, "--minint 0 --switch_after 8 --later_operand_distribution mixed").refused("--minint from 1")
    assert call(TINY, "--checker absent.py:f").refused("no Python file absent.py")
    train("--epoch_size 400")
    assert call("eval --model run --checker checks.py:forgets").refused("must return true or false")
    assert call(TINY, "--run_dir run --reload_checkpoint run/checkpoint.pth --resume restart").refused(
        "cannot be moved"
    )
