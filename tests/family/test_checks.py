"""A faulty edit is named by the run, and a sound one is let through."""

import shutil
from pathlib import Path

import helpers
import modes
import pytest
import torch
import yaml
from helpers import assert_same_run, edited_script, imported, status, stored
from modes import MODES

from common import checks
from common.compare.command import main as compare

NMT = MODES["nmt"]
BY_ARANGE = "{0} = {0} * (1 + torch.arange({0}.size(2))[:, None])"  # in search, that axis holds hypotheses
# Teacher forcing and step-by-step decoding then differ.
SEARCH_FAULTS = {
    "nmt": (
        "        if key_values is None:\n",
        f"        {BY_ARANGE.format('queries')}\n        if key_values is None:\n",
    ),
    "seq2seq": ("self.position_embeddings(tokens.positions)", "self.position_embeddings(torch.arange(len(x)) % 9)"),
    "sl": ("self.embed(plan.previous)]", "self.embed(plan.chosen)]"),
    "caption": ("            outputs.append(output)\n", "            outputs.append(output + output.mean(0))\n"),
}
# Another function of the same weights.
OTHER_FUNCTIONS = {
    "nmt": ("F.relu(self.up(x))", "F.relu(self.up(x)).square()"),
    "seq2seq": ("self.activation(linear(x))", "self.activation(linear(x)).square()"),
    "sl": ("self.activation(self.up(x))", "self.activation(self.up(x)).square()"),
    "caption": ("F.relu(self.cells(att_feats))", "F.relu(self.cells(att_feats)).square()"),
    "mrp": ("(self.widen(x))))", "(self.widen(x)).square()))"),
}
each_script = pytest.mark.parametrize("name", MODES)


def edited(mode, *edits, name="my_idea.py"):
    return mode._replace(module=imported(edited_script(name, *edits, script=mode.script)))


def settings():
    return yaml.safe_load(Path("run/config.yaml").read_text())


@pytest.mark.parametrize("name", SEARCH_FAULTS)
def test_a_model_that_decodes_otherwise_than_it_trains_stops_at_once(name):
    mode = edited(MODES[name], SEARCH_FAULTS[name])
    assert mode.call().status == 1 and status()["step"] == 0
    assert all(phrase in status()["reason"] for phrase in ("teacher forcing", "future", "positions", "--self_check"))
    mode.train("--self_check false --max_steps 1")


def test_a_bias_by_distance_keeps_causality_and_holds_in_search():
    distance = "tokens.query_positions[:, None, :, None] - key_values.positions[:, None, None, :]"
    alibi = "self.drop if self.training else 0.0)", f"self.drop if self.training else 0.0, -({distance}).abs())"
    edited(NMT, alibi).train("--max_steps 2")
    NMT.train("--max_steps 2 --run_dir plain")
    assert not torch.equal(stored()["model"]["classifier.bias"], stored("plain")["model"]["classifier.bias"])


@pytest.mark.parametrize(
    "edit",
    [
        ("logits = self.classifier(states)\n", "logits = 30 * torch.tanh(self.classifier(states) / 30)\n"),
        (
            "        self.initialize()\n",
            "        self.initialize()\n        self.classifier.register_forward_hook(lambda *x: 2 * x[2])\n",
        ),
        ("total = token_losses.sum()", "total = token_losses.square().sum()"),
    ],
    ids=["a loose cap", "a hook", "the plain loss alone"],
)
def test_the_fused_loss_gives_way_to_an_edit_and_the_run_says_so(edit):
    mode = edited(NMT, edit)
    assert "takes the plain path" in mode.train("--max_steps 2").err and settings()["fused_loss"] is False
    mode.train("--max_steps 3")
    mode.train("--max_steps 3 --fused_loss false --run_dir plain")
    torch.testing.assert_close(stored()["model"], stored("plain")["model"], rtol=0, atol=0)


def test_a_fast_path_that_differs_later_stops_the_run():
    late_factor = "total = token_losses.sum()", "total = token_losses.sum() * getattr(model, 'factor', 1)"
    mode = edited(NMT, late_factor, ("    state.step += 1\n", "    state.step += 1\n    model.factor = 2\n"))
    assert mode.call("--max_steps 2").status == 1 and "--fused_loss false" in status()["reason"]
    assert stored()["step"] == 2


def test_the_fast_recurrence_gives_way_to_what_it_cannot_see():
    mode = edited(MODES["caption"], ("for_many_steps(self.query, fast)", "(torch.zeros_like if fast else self.query)"))
    assert "takes the plain path" in mode.train("--max_steps 1 --att_hid_size 12").err
    assert settings()["fast_recurrence"] is False


@pytest.mark.slow
@each_script
def test_replicas_that_drift_apart_stop(name):
    update = "    state.step += 1\n    return" if name == "caption" else "    state.step += 1\n"
    mode = edited(MODES[name], (update, f"    next(model.parameters()).data += torch.rand(())\n{update}"))
    assert modes.run(mode, "--max_steps 2", processes=2) == [1, 1]
    assert "drifted apart" in status()["reason"]


@each_script
def test_a_stored_model_is_loaded_only_by_code_that_computes_the_same(name):
    mode = MODES[name]
    mode.train("--max_steps 2")
    other = edited(mode, OTHER_FUNCTIONS[name], name=mode.script.name).module
    assert helpers.call("eval --model run", main=other.main).refused("something else", f"run/source/{mode.script.name}")
    assert other.predict(other.load("run", self_check=False), [mode.item()])
    old, new = OTHER_FUNCTIONS[name]
    refactored = edited(mode, (old, new.replace(".square()", ".mul(3).div(3)"))).module
    assert refactored.predict(refactored.load("run"), [mode.item()])


@pytest.mark.slow
@each_script
def test_the_checks_change_nothing_in_a_run(name, monkeypatch):
    MODES[name].train("--max_steps 10")
    monkeypatch.setattr(checks, "fast_path_gap", lambda *_: 0.0)
    monkeypatch.setattr(checks, "make_probe", lambda *_: None)
    MODES[name].train("--max_steps 10 --self_check false --run_dir unchecked")
    assert_same_run("run", "unchecked")


def test_export_and_average_refuse_a_model_that_they_would_change():
    main = edited(NMT, OTHER_FUNCTIONS["nmt"]).module.main
    assert helpers.call(NMT.flags, "--max_steps 2", main=main).status == 0
    assert helpers.call("export --model run --output out", main=main).refused("would not reproduce")
    assert helpers.call("average --model run run --output mean.pth").refused("something else")
    assert not list(Path().glob("out*")) and not Path("mean.pth").exists()
    assert helpers.call("average --model run run --output mean.pth", main=main).status == 0
    assert helpers.call("eval --model mean.pth").refused("something else")


@pytest.mark.slow
def test_an_edit_in_tasks_is_another_experiment_and_a_comment_is_not():
    def launch(*flags):
        return helpers.launch(NMT.flags, "--max_steps 2", *flags, script=Path("my_idea/train_nmt.py"))

    assert helpers.call("copy my_idea").status == 0 and launch().status == 0
    for name in ("train_nmt.py", "common/run.py", "tasks/nmt/sampling.py"):
        with Path("my_idea", name).open("a") as file:
            file.write("\n# A note.\n")
    assert launch("--max_steps 3").status == 0
    shutil.copytree("run", "runs/before")
    with Path("my_idea/tasks/nmt/sampling.py").open("a") as file:
        file.write("LIMIT = 3\n")
    assert launch("--max_steps 4").refused("the code has changed in tasks/nmt/sampling.py")
    assert launch("--max_steps 3 --seed 2 --run_dir runs/after").status == 0
    header, *rows = helpers.call("runs --picture none", main=compare).lines
    assert "code" in header.split() and len(rows) == 2
