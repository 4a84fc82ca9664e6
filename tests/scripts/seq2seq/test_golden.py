"""Our numbers against Int2Int's recorded outputs."""

import json
import re
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from helpers import CPU, stored, write
from seq2seq_helpers import TINY, call, logged, parse

import train_seq2seq
from tasks.seq2seq import problem
from tasks.seq2seq.batch import Batch
from tasks.seq2seq.reading import ExampleFile

NAMES = "plain", "looped", "act", "decloop", "lstm", "gru", "encoder_only", "decoder_only", "resume"
EXPORTS = {
    **{f"fraction_{name}": "" for name in ("add", "compare", "determinant", "product", "round", "simplify")},
    **dict.fromkeys(("gcd", "modular_add", "modular_mul"), ""),
    "matrix_rank": "--max_len 512",  # Int2Int's default
    "gcd_base30": "--base 30",
    "matrix_rank_3x4": "--dim1 3 --dim2 4 --maxint 5 --base 10",
    "fraction_round_small": "--maxint 6 --base 10",
    "fraction_simplify_small": "--maxint 6 --base 10",
}


def checkpoint(int2int, name):
    return int2int / "checkpoints" / ("resume_run/checkpoint.pth" if name == "resume" else f"{name}.pth")


def recorded(int2int, name):
    return json.loads((int2int / "checkpoints" / f"{name}.json").read_text())


@pytest.fixture
def valid(int2int):
    return Path(shutil.copyfile(int2int / "checkpoints/gcd_base10.valid", "gcd_base10.valid"))


def first_eight(model, valid):
    return Batch([example for _, example in ExampleFile(str(valid), model.encoding, model.args)][:8], model.args, CPU)


@pytest.mark.parametrize("name", EXPORTS)
def test_exports(int2int, name):
    flags = "--export_data true --env_base_seed 1 --num_workers 0 --batch_size 50 --epoch_size 200 --max_epoch 1"
    operation = re.sub(r"_(base30|3x4|small)", "", name)
    result = call(flags, EXPORTS[name], f"--operation {operation} --cpu true --dump_path out --exp_id 1")
    assert logged(result.err) == [{"epoch": 0, "total": 200}]
    assert Path("out/debug/1/data.prefix").read_bytes() == (int2int / "exports" / f"{name}.txt").read_bytes()
    assert ("such are redrawn" in result.err) == (name == "matrix_rank")


@pytest.mark.parametrize("name", NAMES)
def test_logits(int2int, valid, name):
    model, expected = train_seq2seq.load(checkpoint(int2int, name)), recorded(int2int, name)
    batch = first_eight(model, valid)
    logits = torch.tensor([row for example in expected["logits_first8"] for row in example])
    assert model.encoding.tokens == expected["vocabulary"]
    torch.testing.assert_close(model(batch), logits, rtol=0, atol=5e-5)


def test_the_ponder_penalty(int2int, valid):
    model = train_seq2seq.load(checkpoint(int2int, "act")).train()
    batch = first_eight(model, valid)
    losses = train_seq2seq.training_loss(model, batch)
    counts = train_seq2seq.loss_counts(model, batch.examples)
    penalty = sum(losses[name].item() / counts[name] for name in losses if name.endswith("_ponder"))
    assert penalty == pytest.approx(recorded(int2int, "act")["ponder_penalty_first8"], abs=1e-6)


def hypotheses(path):
    """For each example, (score or 0, tokens before <eos>) of each hypothesis."""
    lines = (re.findall(r"^[01] (\S+e\S+ )?\[(.*)\]$", block, re.M) for block in path.read_text().split("\n\n")[:-1])
    return [[(float(a or 0), b.split("'<eos>'")[0].strip(", ")) for a, b in each] for each in lines]


@pytest.mark.parametrize("name", NAMES)
def test_scores_and_predictions(int2int, valid, name):
    for search, expected in recorded(int2int, name)["scores"].items():
        beam = "--beam_eval false" if search == "greedy" else f"--beam_eval true --beam_size {search[4:]}"
        ours = call("eval --eval_verbose 2 --run_dir out --model", checkpoint(int2int, name), beam).json
        del expected["epoch"]
        if name == "decoder_only":  # Int2Int scores the input too
            assert ours["valid_arithmetic_sequence_xe_loss"] == pytest.approx(expected["valid_arithmetic_xe_loss"])
            assert ours["valid_arithmetic_acc"] == 73
        else:
            assert {key: value for key, value in ours.items() if key in expected} == pytest.approx(expected, rel=1e-5)
            assert [key for key in ours if key in expected] == list(expected)
        if name != "decloop":  # its recorded tokens come from a faulty cache
            written = Path("out", f"eval.{'' if search == 'greedy' else 'beam.'}valid.arithmetic.0")
            theirs = hypotheses(int2int / "verbose" / f"{name}.{search}.txt")
            assert len(theirs) == 200
            for mine, each in zip(hypotheses(written), theirs, strict=True):
                assert [tokens for _, tokens in mine] == [tokens for _, tokens in each]
                assert [score for score, _ in mine] == pytest.approx([score for score, _ in each], rel=2e-3)


def test_the_verbose_file_and_log_of_eval_only(int2int, valid):
    flags = recorded(int2int, "plain")["flags"]
    result = call(flags, "--eval_only true --eval_verbose 1 --reload_model", checkpoint(int2int, "plain"))
    expected = (int2int / "verbose/plain.greedy.level1.txt").read_text()
    folder = Path("dumped/golden/plain")
    assert (folder / "eval.valid.arithmetic.0").read_text() == re.sub(r", '<(eos|pad)>'", "", expected)
    log = (folder / "train.log").read_text()
    assert "156/200 (78.0%) equations were evaluated correctly." in log and " - 2: 28 / 31 (90.32%)" in log
    assert "valid_arithmetic_acc -> 78.000000" in result.err and not list(folder.glob("*.pth"))
    assert list(logged(log)[0]) == list(logged((int2int / "logs/log_lines.txt").read_text())[0])


def test_a_run_folder_of_int2int_resumes(int2int, valid):
    folder = Path(
        shutil.copytree(int2int / "checkpoints/resume_run", "dumped/golden/resume", copy_function=shutil.copy)
    )
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    original, flags = torch.load(folder / "checkpoint.pth"), recorded(int2int, "resume")["flags"]
    assert "148/200 (74.0%)" in call("--eval_only true --eval_from_exp", folder).err
    assert "/100 (" in call("--eval_only true --eval_size 100 --eval_from_exp", folder).err

    assert "nothing to train" in call(flags).err
    ours = stored(folder)
    moments = ours["state"]["optimizers"][0]["state"]
    names = [name for name in ours["model"] if name != "decoder.proj.weight"]
    theirs = [
        f"{stack}.{name}" for stack in ("encoder", "decoder") for name in original[stack] if name != "proj.weight"
    ]
    for number, name in enumerate(names):
        expected = original["optimizer"]["state"][theirs.index(name)]
        assert torch.equal(moments[number]["exp_avg_sq"], expected["exp_avg_sq"]) and moments[number]["step"] == 400

    result = call(flags, "--max_epoch 3")
    assert "Starting epoch 2" in result.err and " 600 - " in result.err and "LR: 5.0000e-03" in result.err
    history = logged((folder / "train.log").read_text())
    assert [each["epoch"] for each in history] == [0, 1, 2]
    assert history[2]["valid_arithmetic_xe_loss"] < history[1]["valid_arithmetic_xe_loss"]
    assert (folder / "int2int-checkpoint.pth").read_bytes() == checkpoint(int2int, "resume").read_bytes()


def test_reloading_needs_no_flags(int2int, valid):
    path = checkpoint(int2int, "resume")
    for steps in (401, 402):
        assert call(f"--run_dir whole --max_epoch 9 --max_steps {steps} --reload_checkpoint", path).status == 0
        assert stored("whole")["step"] == steps and stored("whole")["state"]["epoch"] == 2
    assert call("--run_dir part --max_steps 1 --eval_size 9 --reload_model", checkpoint(int2int, "looped")).status == 0
    assert stored("part")["step"] == 1 and stored("part")["config"]["enc_loops"] == 3
    assert call("--run_dir a --reload_checkpoint", checkpoint(int2int, "plain")).refused("--reload_model")
    assert call("--run_dir b --base 30 --reload_model", path).refused("29 tokens", "base 10", "one of 49", "base 30")


def test_checkpoints_of_several_gpus_and_of_the_2025_release(int2int):
    content = torch.load(checkpoint(int2int, "plain"))
    for stack in ("encoder", "decoder"):
        content[stack] = {f"module.{name}": tensor for name, tensor in content[stack].items()}
    content["params"] |= {"report_loss_every": 200, "operation": "data", "data_types": "int[7]:int", "gated": True}
    content["params"] |= {"enc_loop_idx": -2, "multi_gpu": True}
    torch.save(content, "r25.pth")
    inputs = write("in", ["V2 + 8 9 4 + 4 1 2", "V2 + 3 0 3 + 5 9 6"])
    assert call("predict --model r25.pth --input", inputs).lines == ["2", "1"]
    del content["params"]["report_loss_every"]
    torch.save(content, "r24.pth")
    assert call("predict --model r24.pth --input in").refused("for 29 tokens", "give 34")


def test_a_users_file_without_v_tokens(int2int):
    path = int2int / "user_files/signed_gcd_base10.txt"
    valid = write("valid", ["- 1 2 + 7\t+ 1"])
    result = call(TINY, "--run_dir run --max_epoch 1 --epoch_size -1 --train_data", path, "--eval_data", valid)
    assert result.status == 0 and stored()["step"] == 63
    encoding = train_seq2seq.load("run").encoding
    assert encoding.words(encoding.encode([-12, 7], encoding.source)) == ["-", "1", "2", "+", "7"]


def test_optimiser_traces(int2int):
    for text, expected in json.loads((int2int / "optimizers.json").read_text()).items():
        model = torch.nn.ParameterList([torch.tensor([1.0, -2.0], dtype=torch.float64)])
        (weights,) = model
        (optimizer,) = train_seq2seq.make_optimizers(model, Namespace(optimizer=text))
        (scheduler,) = train_seq2seq.make_schedulers([optimizer], Namespace(optimizer=text))
        for lr, after in zip(expected["lr"], expected["w"], strict=True):
            weights.grad = weights.detach().clone()
            assert optimizer.param_groups[0]["lr"] == pytest.approx(lr, rel=1e-9), text
            optimizer.step()
            scheduler.step()
            assert weights.tolist() == pytest.approx(after, rel=1e-9), text


def test_the_default_model_has_int2ints_size():
    args = parse("--operation gcd")
    model = train_seq2seq.make_model(args, problem.encoding_of(args))
    assert [sum(param.numel() for param in stack.parameters()) for stack in model.children()] == [4468992, 5524731]
