"""The promises of docs/clusters.md, for all five scripts, on real processes."""

import errno
import os
import random
import resource
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import caption_helpers
import h5py
import helpers
import mrp_helpers
import pytest
import torch
from helpers import assert_same_run, records, status, stored, wait_for
from modes import MODES, SCST, ended, forked, log, on_call, run, stall
from torch.distributed.run import get_args_parser

from common import batches, dropout, gradients
from common.run import Run

slow = pytest.mark.slow
SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGKILL


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


@pytest.fixture
def injected(record_property):
    return lambda count=1: record_property("faults", count)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The run folder of a run that nothing disturbed. Its cache is copied here, to save preparing it again."""
    done = {}

    def folder(mode, flags=""):
        if (mode.flags, flags) not in done:
            done[mode.flags, flags] = place = tmp_path_factory.mktemp("unbroken")
            (place / "cache").mkdir()
            mode.train(flags, "--run_dir", place / "run", "--cache_dir", place / "cache")
        shutil.copytree(done[mode.flags, flags] / "cache", "cache", dirs_exist_ok=True)
        return done[mode.flags, flags] / "run"

    return folder


def assert_same_to_rounding(one, other):
    """Adam blows the rounding noise of a gradient that should be 0 up to a whole step, so a few weights may differ."""
    ours, theirs = (torch.cat([x.flatten().float() for x in stored(each)["model"].values()]) for each in (one, other))
    assert stored(one)["step"] == stored(other)["step"] and ((ours - theirs).abs() < 1e-4).float().mean() > 0.99
    assert [each["step"] for each in records(one)] == [each["step"] for each in records(other)]


@slow
@pytest.mark.parametrize("number", SIGNALS, ids=lambda each: each.name)
@pytest.mark.parametrize("mode", [*MODES.values(), SCST], ids=[*MODES, "scst"])
def test_signals_at_any_moment(mode, number, unbroken, injected):
    wanted, rng = unbroken(mode), random.Random(number)
    for path in Path("cache").rglob("*.h5"):
        path.unlink()

    def send(*_):
        Path("sent").touch()
        os.killpg(0, number)

    def at_random(_):
        on_call(Run, "must_stop", lambda *_: timer.start(), 2)
        on_call(Run, "must_stop", lambda *_: timer.join(), 6)  # however fast the machine is, the run has not ended
        timer = threading.Timer(rng.uniform(0, 0.15), send)

    def in_preparation(_):
        on_call(*((Run, "check") if mode is MODES["seq2seq"] else (h5py.Group, "create_dataset")), send)

    def in_save(_):
        on_call(Run, "save", lambda *_: on_call(Path, "replace", send, rng.randint(1, 2)), 2)

    for fault in (
        in_preparation,
        lambda _: on_call(torch, "save", send),
        in_save,
        lambda _: on_call(Run, "_stop_requested", send),
        at_random,
    ):
        injected()
        assert run(mode, "--save_every_minutes 0" * (fault is in_save), fault=fault) == [
            -number if number == signal.SIGKILL else 75
        ], log()
        Path("sent").unlink()
        assert status()["state"] == ("running" if number == signal.SIGKILL else "interrupted")
    mode.train()
    assert_same_run("run", wanted)


@slow
@pytest.mark.parametrize("counts", [(2, 1), (1, 2)], ids=["2 then 1", "1 then 2"])
def test_the_number_of_processes_may_change(mode, counts, unbroken, injected):
    wanted = unbroken(mode, flags := f"{mode.no_noise} --max_steps 12")
    injected()

    def stop(rank):
        on_call(Run, "must_stop", lambda *_: rank or signal.raise_signal(signal.SIGTERM), 8)

    assert run(mode, flags, processes=counts[0], fault=stop) == [75] * counts[0], log()
    assert run(mode, flags, processes=counts[1]) == [0] * counts[1], log()
    assert_same_to_rounding("run", wanted)


@slow
def test_three_processes_with_shares_that_are_uneven_or_empty(mode, unbroken):
    wanted = unbroken(mode, flags := f"{mode.no_noise} {mode.awkward} --max_steps 8")
    assert run(mode, flags, processes=3) == [0, 0, 0], log()
    assert_same_to_rounding("run", wanted)
    ours, one = ({k: v for k, v in records(each)[-1].items() if isinstance(v, int | float)} for each in ("run", wanted))
    assert ours == pytest.approx(one, rel=1e-2, abs=1e-3)


@slow
def test_the_split_for_64_processes(mode, monkeypatch):
    updates, shard = [], batches.shard
    for module in [each for each in list(sys.modules.values()) if vars(each).get("shard") is shard]:
        if module.__name__.startswith(("train_", "tasks.")):
            monkeypatch.setattr(module, "shard", lambda items, *place: updates.append(items) or shard(items, *place))
    mode.train(mode.no_noise, "--max_steps 3")
    assert len(updates) >= 3
    for items in updates:
        shares = [shard(items, rank, 64) for rank in range(64)]
        assert sorted(repr(each) for share in shares for each in share) == sorted(map(repr, items))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


@slow
def test_each_process_draws_its_own_dropout(mode, unbroken):
    def keep_first_mask(rank):
        original = dropout.scaled_mask

        def save(*_):
            with torch.random.fork_rng():
                torch.save(original(torch.Size([200]), 0.5), f"mask{rank}")

        on_call(dropout, "scaled_mask", save)

    unbroken(mode)
    assert run(mode, "--max_steps 1", processes=2, fault=keep_first_mask) == [0, 0], log()
    assert not torch.equal(torch.load("mask0"), torch.load("mask1"))


@slow
@pytest.mark.parametrize("failure", ["killed", "raises"])
def test_when_one_process_ends_the_rest_do(mode, failure, unbroken, injected):
    def fail(*_):
        Path("failed").touch()
        signal.raise_signal(signal.SIGKILL) if failure == "killed" else 1 / 0

    unbroken(mode), injected()
    with forked(mode, processes=2, fault=lambda rank: rank and on_call(gradients, "all_reduce", fail, 3)) as jobs:
        wait_for(Path("failed").exists)
        assert ended(jobs, seconds=60)[0] == 1  # a collective would wait for half an hour
    assert status()["state"] == "failed" and stored()["step"] < 3
    if failure == "raises":
        cause = "process 1 failed: ZeroDivisionError"
        assert cause in status()["reason"] and cause in Path("run/train.log").read_text()


UNDER_TORCHRUN = """
import os, pathlib, signal, sys, time, {module}
from common.run import Run

def must_stop(run, limit, plain=Run.must_stop):
    pathlib.Path(f"worker-{{os.getpid()}}").touch()
    case = os.environ["TORCHELASTIC_RESTART_COUNT"], run.world.rank, run.step
    if case == ("0", 1, 9):
        os.kill(os.getpid(), signal.SIGKILL)
    if case == ("1", 0, 14):
        os.kill(os.getppid(), signal.SIGKILL)
        while not run._signals.received:
            time.sleep(0.05)
    return plain(run, limit)

if __name__ == "__main__":
    Run.must_stop = must_stop
    sys.exit({module}.main())
"""


@slow
def test_torchrun_restarts_after_a_killed_worker_and_leaves_none_behind_when_killed(mode, unbroken, injected):
    unbroken(mode), injected(2)
    assert run(mode, "--run_dir unbroken", processes=2) == [0, 0], log()
    Path("faulty.py").write_text(UNDER_TORCHRUN.format(module=mode.module.__name__))
    env = os.environ | {"PET_MAX_RESTARTS": "1", "PYTHONPATH": str(helpers.ROOT)}
    with helpers.started(helpers.command(mode.flags, script=Path("faulty.py"), processes=2), env=env) as job:
        assert job.wait(400) == -signal.SIGKILL, log()
    workers = [path.name.removeprefix("worker-") for path in Path().glob("worker-*")]
    wait_for(lambda: not any(Path(f"/proc/{pid}/cwd").exists() for pid in workers))
    assert len(workers) == 4 and (status()["state"], status()["step"]) == ("interrupted", 14)
    last_words = log().partition("interrupted at step 14")[2]
    assert "and saved" in last_words and "Traceback" not in last_words and "frame #" not in last_words
    assert run(mode, processes=2) == [0, 0], log()
    assert_same_run("run", "unbroken")


def stopped_at(mode, step, *flags):
    def stop(_):
        on_call(Run, "must_stop", lambda run, _: run.step == step and signal.raise_signal(signal.SIGTERM), last=99)

    assert run(mode, *flags, fault=stop) == [75], log()


@slow
def test_a_full_disk_or_quota_and_a_damaged_checkpoint(mode, unbroken, injected):
    wanted = unbroken(mode)
    stopped_at(mode, 9)
    path, content = Path("run/checkpoint.pth"), Path("run/checkpoint.pth").read_bytes()

    def over_quota(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    def fill_disk(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2,) * 2)

    for fault in (fill_disk, lambda *_: on_call(os, "fsync", over_quota)):
        injected()
        assert run(mode, fault=lambda _, fault=fault: on_call(torch, "save", fault)) == [1]
        assert "could not be written" in log() and "Traceback" not in log()
        assert status()["state"] == "failed" and path.read_bytes() == content
    shutil.copytree("run", "before")
    middle = len(content) // 2
    for damaged in (
        content[:middle],
        content[:middle] + bytes(255 - x for x in content[middle : middle + 300]) + content[middle + 300 :],
    ):
        injected()
        shutil.rmtree("run"), shutil.copytree("before", "run"), path.write_bytes(damaged)
        assert "going on from checkpoint.prev.pth" in mode.train().err
        assert_same_run("run", wanted)


@slow
def test_a_gradient_that_is_not_finite_on_one_process(mode, unbroken, injected):
    def spoil_a_gradient(model):
        next(param.grad for param in model.parameters() if param.grad is not None).fill_(torch.nan)

    def poison(last):
        def fault(rank):
            gradients.MOST_SKIPS_IN_A_ROW = 4
            on_call(gradients, "all_reduce", lambda model, _: rank and spoil_a_gradient(model), 3, last)
            on_call(Run, "finish", lambda run: torch.save(run._state.model.state_dict(), f"weights{rank}"))

        return fault

    unbroken(mode), injected(2)
    assert run(mode, "--max_steps 8", processes=2, fault=poison(3)) == [0, 0], log()
    torch.testing.assert_close(torch.load("weights0"), torch.load("weights1"), rtol=0, atol=0)  # and so without NaN
    assert records(having="skipped_updates")[-1]["skipped_updates"] == 1
    assert run(mode, processes=2, fault=poison(999)) == [1, 1]
    assert "were not finite" in status()["reason"] and "Traceback" not in log()
    assert all(each.isfinite().all() for each in stored()["model"].values())
    mode.train()


@slow
def test_out_of_memory(mode, unbroken, injected):
    wanted = unbroken(mode, flags := f"{mode.no_noise} --max_steps 12")
    injected()
    assert run(
        mode,
        flags,
        fault=lambda _: on_call(gradients, "all_reduce", lambda *_: torch.empty(1 << 60, dtype=torch.int8), 9),
    ) == [1]
    assert "lower --micro_batch" in log() and "Traceback" not in log()
    assert "resuming" in mode.train(flags, "--micro_batch 2").err
    assert_same_to_rounding("run", wanted)


@slow
def test_a_changed_setting_script_or_data_set_is_refused(mode, monkeypatch):
    flags = f"{mode.own_data(0)} --max_steps 1"
    mode.train(flags)
    assert mode.call(flags, mode.other_setting).refused(
        "different experiment", f"{mode.other_setting.split()[0][2:]} was"
    )
    copy = helpers.edited_script(
        mode.script.name, ("seed_everything(args.seed)", "seed_everything(7)"), script=mode.script
    )
    assert helpers.call(mode.flags, flags, main=helpers.imported(copy).main).refused(f"has changed in {copy.name}")
    mode.own_data(1)
    assert mode.call(flags).refused("the data in", "has changed")
    assert stored()["step"] == 1


@slow
def test_resuming_and_predicting_need_no_network_and_no_pretrained_files(mode, monkeypatch):
    flags = {
        "train_caption": lambda: f"--backbone {caption_helpers.backbone_folder('resnet')}",
        "train_mrp": lambda: f"--encoder {mrp_helpers.encoder_folder('roberta')}",
    }.get(mode.module.__name__, str)()
    mode.train(flags, "--max_steps 2")
    shutil.rmtree(flags.split()[-1]) if flags else None
    monkeypatch.setenv("HF_HOME", "empty")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it looked for a host"))
    for path in Path("cache").rglob("*.h5"):
        path.unlink()
    assert "resuming" in mode.train(flags, "--max_steps 3").err
    assert len(mode.module.predict(mode.module.load("run"), [mode.item()])) >= 1


@slow
def test_a_busy_folder_is_refused_and_a_crashed_one_is_not(mode, unbroken, injected):
    wanted = unbroken(mode)
    injected(2)
    with forked(mode, fault=lambda _: on_call(Run, "must_stop", stall, 3)) as (job,):
        wait_for(Path("stalled").exists)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
            assert mode.call().refused("in use", str(job.pid))
    mode.train()
    assert_same_run("run", wanted)


def test_torchrun_passes_every_flag_on(mode):
    for flag in mode.module.make_parser()._option_string_actions:
        assert get_args_parser().parse_args(["script.py", flag, "1"]).training_script_args == [flag, "1"]
