"""The real command."""

import json
import shutil
import subprocess
from pathlib import Path

import penman
import pytest
import torch
from helpers import assert_same_run, records, stored, write
from modes import assert_same_to_rounding
from mrp_helpers import DEMO, NO_DROPOUT, TINY, call, encoder_folder, launch, made_up, read, train, write_graphs

import train_mrp
from tasks.mrp import demo, encoders
from tasks.mrp.frameworks import FRAMEWORKS
from tasks.mrp.tokens import tokenize


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    train("--config demo --demo_sentences 600 --epochs 5 --run_dir", folder / "run", "--cache_dir", folder)
    return folder / "run"


def test_the_demo_is_learned_and_its_test_set_parsed_by_the_best_model(learned):
    assert call("eval --model", learned).json["all"]["f"] == pytest.approx(
        max(x["f1"] for x in records(learned, "f1")), abs=0.005
    )
    (test,) = learned.parent.glob("*/test.mrp")
    scores = call("score --reference", test, "--input", learned / "prediction_amr_eng.json").json
    assert (
        scores["all"]["f"] > 0.9
        and scores["all"] == call("eval --predictions p --model", learned, "--input", test).json["all"]
    )
    assert read("p") == read(learned / "prediction_amr_eng.json")


def test_each_line_gets_one_graph_in_every_format(learned):
    lines = ["Ada greets the fox.", "", "imperative", '"a\\" (b / c) :d \u2028 # <b>', "The dog helps Hiro. " * 15]
    flags = "predict --input", write("in", lines), "--window_tokens 20 --model", learned
    result = call(*flags, "--anchors --dot graphs.dot")
    found = read(write("out", result.lines))
    assert [each.input for each in found] == lines and all("time" in json.loads(each) for each in result.lines)
    assert "1 long sentence(s) were parsed in windows" in result.err
    (fox,) = (node for node in found[0].nodes if node.label == "fox")
    assert fox.anchors == [(15, 18)] and not any(x.anchors for x in read(write("plain", call(*flags).lines))[0].nodes)
    trees = penman.loads(call(*flags, "--format penman --anchors").out)
    assert len(trees) == len(lines) and "=15:18" in trees[0].metadata["anchors"]
    assert call(*flags, "--format penman --output out.txt").status == 0
    scores = call("score --reference out --input out.txt").json  # it cannot match the last line's repeats in full
    assert (
        scores["edges"]["g"] == scores["edges"]["s"]
        and scores["all"].get("c_upper_bound", scores["all"]["c"]) == scores["all"]["s"]
    )
    assert Path("graphs.dot").read_text().count("digraph {") == len(lines)
    if shutil.which("dot"):
        assert subprocess.run(["dot", "-Tcanon", "graphs.dot"], capture_output=True, check=True).stderr == b""
    assert call(*flags, "--frameworks eds").refused("amr:eng")
    for name in (write("text", ["(s/he) sleeps."]), write_graphs("eds", [made_up("eds", 0)])):
        assert len(call("predict --model", learned, "--input", name).lines) == 1
    assert call("predict --model", learned, "--input", write_graphs("deu", [made_up("amr", 0, "deu")])).refused(
        "nothing"
    )


def test_from_a_notebook(learned):
    by_text, by_dict = train_mrp.predict(train_mrp.load(learned), [demo.EXAMPLE, {"id": "x", "input": demo.EXAMPLE}])
    assert by_text["nodes"] == by_dict["nodes"] and by_dict["id"] == "x"
    assert "visit-01" in train_mrp.predict(train_mrp.load(learned, "cpu", format="penman"), [demo.EXAMPLE])[0]


def test_one_model_learns_all_frameworks():
    path = write_graphs("all.mrp", [made_up(name, number) for name in FRAMEWORKS for number in range(3)])
    train(
        TINY,
        NO_DROPOUT,
        "--epochs 25 --validate_every 24 --batch_size 21 --decoder_learning_rate 0.03 --run_dir run --train_data",
        path,
        "--dev_share 0",
    )
    scores = call("eval --model run --input", path).json["by_framework"]
    assert len(scores) == 7 and all(each["all"]["f"] > 0.3 for each in scores.values())
    asked = "predict --model run --input", write("in", ["A dog."])
    assert (len(call(*asked).lines), len(call(*asked, "--frameworks dm ucca").lines)) == (7, 2)


def test_stopping_after_every_update_changes_nothing():
    flags = DEMO, "--grad_norm_every 2 --optimizer muon --schedule linear"
    train(*flags, "--run_dir unbroken")
    for _ in range(8):
        train(*flags, "--max_minutes 1e-9")
    assert_same_run("run", "unbroken")
    assert read("run/prediction_amr_eng.json") == read("unbroken/prediction_amr_eng.json")
    assert len({each["top_weight"] for each in records(having="top_weight")}) > 2


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "batch"), [(2, 3), (3, 1)])
def test_several_processes_make_the_updates_of_one(processes, batch):
    write_graphs("g.mrp", [made_up(name, number) for name in ("eds", "ucca") for number in range(7)])
    path = write_graphs("t.mrp", [made_up(name, number) for name in ("eds", "ucca") for number in range(7, 14)])
    flags = TINY, NO_DROPOUT, f"--max_steps 6 --batch_size {batch} --run_dir run --train_data g.mrp --test_data", path
    result = launch(*flags, processes=processes)
    assert result.status == 0, result.err
    train(*flags, "--run_dir one --micro_batch 1")
    for ours, one in zip(records(), records("one"), strict=True):
        assert ours.pop("kind") == one.pop("kind") and ours == pytest.approx(one, rel=2e-3)
    assert len(read("run/prediction_ucca_eng.json")) == 7


@pytest.mark.parametrize(
    "flags",
    [
        "--balance_loss_weights false --pre_norm false --activation mish --relative_positions 0 --normalize false",
        "--precision bf16 --activation sigmoid --blank_weight 0.5 --encoder_learning_rate 0",
        "--precision fp16 --char_embedding false --batch_size 99 --epochs 10",
        pytest.param("--compile --n_layers 2", marks=pytest.mark.slow),
    ],
)
def test_options_learn(flags):
    train(DEMO, NO_DROPOUT, "--epochs 3 --validate_every 99", flags)
    losses = [each["train_label_loss"] for each in records(having="train_label_loss")]
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_compiled_training_equals_eager():
    flags = f"{DEMO} {NO_DROPOUT} --n_layers 2 --max_steps 8"
    train(flags, "--run_dir eager")
    train(flags, "--compile")
    assert_same_to_rounding("run", "eager")


def test_fine_tuning_and_changed_data():
    train(DEMO, "--max_steps 1")
    flags = "--init_from run --run_dir tuned --max_steps 1 --decoder_learning_rate 0 --train_data g"
    write_graphs("g", [made_up("amr", number) for number in range(4)])
    train(flags)
    torch.testing.assert_close(stored("tuned")["model"], stored()["model"])
    write_graphs("g", [made_up("amr", number) for number in range(5)])
    assert call(flags).refused("train_data has changed")


@pytest.mark.parametrize("kind", ["roberta", "t5", "albert"])
def test_any_encoder_is_carried_by_its_checkpoint(kind):
    encoder_folder(kind)
    described, weights = encoders.fetch("encoder")
    owners = encoders.Subwords(described)(tokenize("The zebra, café"))[:, 1].tolist()
    assert owners[0] == owners[-1] == -1 and sorted(owners[1:-1]) == owners[1:-1] and set(owners) == {-1, 0, 1, 2, 3}

    flags = DEMO, "--encoder encoder --encoder_delay_steps 4"
    train(*flags, "--max_steps 3")
    torch.testing.assert_close({key: stored()["model"][f"encoder.network.{key}"] for key in weights}, dict(weights))
    shutil.rmtree("encoder"), shutil.rmtree("cache")
    train(*flags, "--max_steps 5")
    assert not all(torch.equal(stored()["model"][f"encoder.network.{key}"], weights[key]) for key in weights)
    assert len(call("predict --model run --input", write("in", ["A dog."])).lines) == 1
