"""A run is never lost, and never resumed as another experiment. Real faults are in tests/family/test_faults.py."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import (
    TINY,
    assert_same_run,
    call,
    edited_script,
    imported,
    last_step,
    records,
    status,
    stored,
    train,
    write,
)

from common.run import Run
from tasks.nmt import demo

# Dropout, dynamic sampling, two optimisers and the ring: everything that has a state.
LONG = f"{TINY} --max_steps 70 --dss_ws 0.7 --dss_rm 0.3 --save_every 20 --num_checkpoint 2 --run_dir run"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert call(LONG, "--run_dir", folder / "run", "--cache_dir", folder / "cache").status == 0
    return folder / "run"


def test_max_minutes_pauses_and_a_finished_run_says_so(unbroken):
    for step in (1, 2):
        assert call(LONG, "--max_minutes 1e-9").status == 0
        assert (status()["state"], status()["step"]) == ("paused", step)
    shutil.rmtree("cache")
    assert call(LONG).status == 0
    again = call(LONG)
    assert again.status == 0 and "nothing to train" in again.err and status()["state"] == "finished"
    assert_same_run("run", unbroken)


def test_raising_the_limit_goes_on_as_if_it_had_been_higher(unbroken):
    assert call(LONG, "--max_steps 33").status == call(LONG).status == 0
    torch.testing.assert_close(stored()["model"], stored(unbroken)["model"], rtol=0, atol=0)


def test_a_decaying_schedule_keeps_its_end():
    train("--schedule linear --max_steps 4")
    assert "decay_steps 4" in train("--schedule linear --max_steps 8").err and stored()["step"] == 4
    train("--schedule linear --max_steps 8 --decay_steps 8 --resume force")
    assert stored()["step"] == 8


@pytest.mark.parametrize("damage", ["cut", "altered", "gone"])
def test_the_checkpoint_before_stands_in_and_bests_roll_back(unbroken, damage):
    shutil.copytree(unbroken, "run")
    path = Path("run/checkpoint.pth")
    content = path.read_bytes()
    at = content.index(stored()["model"]["classifier.weight"].numpy().tobytes()) + 1000
    path.write_bytes(content[:5000] if damage == "cut" else content[:at] + b"damage" + content[at + 6 :])
    if damage == "gone":
        path.unlink()
    before = stored(name="checkpoint.prev.pth")
    result = call(LONG, "--max_steps 1")
    assert result.status == 0 and "going on from checkpoint.prev.pth" in result.err
    assert last_step() == before["step"] and stored(name="best.pth")["step"] <= before["step"] < 70

    shutil.rmtree("run"), shutil.copytree(unbroken, "run"), path.write_bytes(b"")
    assert call(LONG).status == 0
    assert_same_run("run", unbroken)


def test_another_experiment_is_refused_and_named():
    source, target = demo.write(Path("text"), 300)
    flags = TINY, f"--train_src {source} --train_tgt {target} --run_dir run --max_steps 2"
    assert call(*flags).status == 0
    before = status()
    assert call(*flags, "--lr 0.5").refused("lr was 0.005, is now 0.5")
    copy = edited_script("train_nmt.py", ('eps": 1e-9', 'eps": 1e-8'))
    assert call(*flags, main=imported(copy).main).refused("the code has changed in train_nmt.py")
    assert status() == before

    shutil.copy(source, "moved")
    moved = flags[1].replace(source, "moved")
    assert call(TINY, moved, "--max_steps 3 --micro_batch 99 --batch_report 1").status == 0
    assert call("--config run/config.yaml --max_steps 4").status == 0 and stored()["step"] == 4
    Path(source).write_text(Path(source).read_text().replace("dog", "the big hound"))
    assert call(*flags).refused("the data in train_src has changed")
    forced = call(*flags, "--resume force --max_steps 6")
    assert forced.status == 0 and "resuming by force" in forced.err and stored()["step"] == 6
    assert call(*flags, "--resume force --isize 16").refused("do not fit")
    other_optimizer = call(*flags, "--resume force --optimizer adam")
    assert other_optimizer.status == 0 and "their moments are dropped" in other_optimizer.err
    assert call(*flags, "--resume force --use_ams").refused("cannot resume")
    assert call(*flags, "--resume restart --isize 16").status == 0
    assert (stored()["step"], stored("run.old-1")["step"]) == (2, 6)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_stop_signal_saves_and_the_same_command_goes_on(toy, number):
    toy.train("--max_steps 6 --run_dir unbroken")
    with toy.signalled(number, Run, "must_stop", call_number=4):
        assert toy.call("--max_steps 6").status == 75
    assert (status()["state"], status()["reason"]) == ("interrupted", number.name)
    assert stored()["step"] == status()["step"] == 3
    toy.train("--max_steps 6")
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(("call_number", "step"), [(1, 0), (5, 2), (10, 6)], ids=["first", "between", "last"])
def test_a_signal_cuts_a_validation_short_and_the_next_launch_repeats_it(toy, call_number, step):
    toy.train("--max_steps 6 --run_dir unbroken")
    with toy.signalled(signal.SIGTERM, toy.script, "score", call_number):
        assert toy.call("--max_steps 6").status == 75
    assert (status()["state"], stored()["step"]) == ("interrupted", step) and len(records(having="loss")) == step // 2
    toy.train("--max_steps 6")
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    ("flag", "checked", "scored"),
    [
        ("launch_flag", False, False),
        ("free_flag", False, False),
        ("training_flag", True, False),
        ("data_flag", True, False),
        ("model_flag", True, False),
        ("validation_flag", True, True),
        ("no_role", True, True),
    ],
)
def test_a_flags_role_says_whether_it_may_change_and_whether_bests_then_start_anew(toy, flag, checked, scored):
    toy.train("--max_steps 2")
    if checked:
        assert toy.call(f"--max_steps 3 --{flag} other").refused(f"{flag} was default, is now other")
    toy.train(f"--max_steps 3 --{flag} other", "--resume force" if checked else "")
    assert [record["step"] for record in records(having="loss")] == ([0, 2, 2] if scored else [0, 2])
    assert Path("run/until-2-best.pth").exists() == scored
    toy.train(f"--max_steps 4 --{flag} other")


def test_a_file_that_a_flag_without_a_role_names_is_checked(toy):
    toy.train("--max_steps 1 --no_role", write("stop_words", ["a"]))
    toy.train("--max_steps 1 --run_dir child --init_from run")
    toy.train("--config child/config.yaml --max_steps 2 --run_dir child")
    write("stop_words", ["b"])
    assert toy.call("--max_steps 2 --no_role stop_words").refused("the data in no_role has changed")
    assert toy.call("--max_steps 3 --run_dir child --init_from run").refused("the data in no_role has changed")


def test_a_forced_resume_obeys_a_new_rate(toy):
    toy.train("--max_steps 2")
    before = stored()["model"]
    toy.train("--max_steps 4 --lr 0 --resume force")
    torch.testing.assert_close(stored()["model"], before, rtol=0, atol=0)
    toy.train("--max_steps 5 --lr 0.4 --resume force")
    assert stored()["state"]["optimizers"][0]["param_groups"][0]["lr"] == pytest.approx(0.4 * (4 / 6) ** 0.5)


def test_replicas_start_equal_however_they_were_drawn(toy, forked):
    def weights_at_the_end():
        finished = []
        toy.script.seed_everything = lambda seed: torch.seed()
        Run.finish = lambda run: finished.append(run._state)
        toy.train("--max_steps 0")
        return finished[0].model.state_dict(), finished[0].average.state_dict()

    torch.testing.assert_close(*forked(weights_at_the_end), rtol=0, atol=0)
