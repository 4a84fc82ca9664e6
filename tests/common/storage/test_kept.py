import shutil
from pathlib import Path

import pytest
import torch
from helpers import TINY, assert_same_run, call, records, status, stored, train, write
from torch import nn

from common.run import Run
from common.storage import checkpoints
from common.storage.kept import KeptCheckpoints
from tasks.nmt import demo


def test_damaged_bookkeeping_and_a_cut_off_best_model_are_mended():
    train("--max_steps 4 --save_every 2")
    best = stored(name="best.pth")
    Path("run/best.pth").write_bytes(Path("run/best.pth").read_bytes()[:999])
    assert call("eval --model run").refused("best.pth: is damaged", "checkpoint.pth")
    assert "written again" in train("--max_steps 4 --save_every 2").err
    Path("run/.undo/published.json").write_text("")
    train("--max_steps 4 --save_every 2")
    torch.testing.assert_close(stored(name="best.pth")["model"], best["model"], rtol=0, atol=0)
    assert stored(name="periodic-2.pth")["step"] == 2 and not list(Path("run").glob("*.old-*"))


def test_a_model_that_the_run_did_not_write_is_set_aside():
    Path("run").mkdir()
    write("run/periodic-2.pth", ["mine"])
    train("--max_steps 2 --save_every 2")
    assert Path("run/periodic-2.pth.old-1").read_text() == "mine\n" and stored(name="periodic-2.pth")["step"] == 2


def test_bests_start_anew_when_the_validation_set_changes():
    source, target = (Path(path).read_text().splitlines() for path in demo.write(Path("text"), 20))
    flags = "--max_steps 6 --dev_src dev.src --dev_tgt dev.tgt"
    write("dev.src", source), write("dev.tgt", target)
    train(flags)
    write("dev.tgt", [line[::-1] for line in target])
    assert call("eval --model run").refused("has changed", "--input")
    assert call(TINY, flags, "--run_dir run").refused("has changed")
    train(flags, "--resume force")
    *_, easy, hard = records(having="loss")
    assert (easy["step"], hard["step"]) == (6, 6) and hard["loss"] > easy["loss"]
    assert stored()["shelf"]["bests"]["loss"] == hard["loss"]
    assert call("eval --model run").json["loss"] == pytest.approx(hard["loss"], rel=1e-4)
    assert stored(name="until-6-best.pth")["data"] != stored(name="best.pth")["data"]


def test_kept_models_are_the_users_to_change_or_delete():
    train("--max_steps 4 --save_every 2")
    shutil.copyfile("run/periodic-2.pth", "run/best.pth")
    Path("run/periodic-2.pth").unlink()
    train("--max_steps 4 --save_every 2")
    assert [stored(name=name)["step"] for name in ("best.pth", "periodic-4.pth")] == [2, 4]
    assert not Path("run/periodic-2.pth").exists()
    assert call("average --model run --output run/checkpoint.pth").refused("belongs to the run")
    assert call(TINY, "--run_dir run --resume restart --init_from run").refused("--init_from")


def assert_holds_the_average(name):
    average = stored()["state"]["average"]
    kept = stored(name=name)["model"]
    torch.testing.assert_close(kept, {key: average[f"module.{key}"] for key in kept}, rtol=0, atol=0)
    assert not torch.equal(kept["weight"], stored()["model"]["weight"])


def test_each_file_holds_the_weights_that_it_was_given(toy):
    toy.train("--max_steps 6")
    assert_holds_the_average("best.pth")
    assert_holds_the_average("periodic-6.pth")
    torch.testing.assert_close(stored(name="raw.pth")["model"], stored()["model"], rtol=0, atol=0)
    assert sorted(path.name for path in Path("run").glob("periodic-*")) == ["periodic-4.pth", "periodic-6.pth"]
    assert stored()["shelf"]["models"].keys() == {"best.pth", "periodic-6.pth"}  # the raw ones are not stored twice


@pytest.mark.parametrize("unwritten", ["best.pth", "periodic-4.pth", "raw.pth"])
def test_an_average_outlives_a_crash_between_the_checkpoint_and_its_kept_files(toy, unwritten):
    save = checkpoints.save

    def crashing(path, content, **options):
        if (path.name, content["step"]) == (unwritten, 4):
            raise ZeroDivisionError
        save(path, content, **options)

    toy.train("--max_steps 6 --run_dir unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "save", crashing)
        assert toy.call("--max_steps 6").status == 1 and stored()["step"] == 4
    toy.train("--max_steps 4")
    assert_holds_the_average("best.pth")
    assert_holds_the_average("periodic-4.pth")
    toy.train("--max_steps 6")
    assert_same_run("run", "unbroken")


def test_an_average_rolls_back_with_the_checkpoint(toy):
    toy.train("--max_steps 4 --run_dir unbroken")
    toy.train("--max_steps 6")
    Path("run/checkpoint.pth").write_bytes(b"")
    toy.train("--max_steps 4")
    for name in ("best.pth", "raw.pth", "periodic-2.pth", "periodic-4.pth"):
        torch.testing.assert_close(stored("run", name)["model"], stored("unbroken", name)["model"], rtol=0, atol=0)
    assert not Path("run/periodic-6.pth").exists()


def test_a_cut_off_average_is_never_mended_with_other_weights(toy):
    toy.train("--max_steps 4")
    Path("run/best.pth").write_bytes(b"cut")
    assert "written again" in toy.train("--max_steps 5").err
    best, periodic = stored(name="best.pth"), stored(name="periodic-4.pth")
    torch.testing.assert_close(best["model"], periodic["model"], rtol=0, atol=0)

    Path("run/best.pth").write_bytes(b"cut")  # now neither the checkpoint nor raw.pth has its weights
    assert "best.pth is damaged and cannot be used" in toy.train("--max_steps 5").err


def test_two_processes_resume_a_run_that_keeps_an_average(toy, forked):
    toy.train("--max_steps 2")
    for result in forked(lambda: toy.call("--max_steps 4")):
        assert result.status == 0, result.err
    assert_holds_the_average("best.pth")


def test_weights_are_copied_when_they_are_kept():
    kept, model = KeptCheckpoints(Path()), nn.LayerNorm(2)
    kept.add("best", 1, model, None)
    model.bias.data += 1  # as when an average is swapped out again
    assert kept.state_dict(1, model.state_dict())["models"]["best.pth"]["model"]["bias"].tolist() == [0, 0]


def test_a_limit_counts_only_names_that_differ_in_their_number():
    kept = KeptCheckpoints(Path())
    for step in (8, 9, 10):
        for name in ("periodic-ema-", "periodic-", f"epoch-{step - 7}"):
            kept.add(name, step, nn.Module(), limit=2)
    expected = "periodic-ema-9 periodic-ema-10 periodic-9 periodic-10 epoch-2 epoch-3"
    assert kept.steps.keys() == {f"{name}.pth" for name in expected.split()}


def test_a_wrapper_of_the_model_is_not_kept(toy, monkeypatch):
    save_as = Run.save_as
    monkeypatch.setattr(Run, "save_as", lambda run, name, model: save_as(run, name, nn.Sequential(model)))
    assert toy.call("--max_steps 2").status == 1 and "averaged_model.module" in status()["reason"]
