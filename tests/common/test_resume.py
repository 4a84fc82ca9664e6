"""A run is never lost, and never resumed as another experiment. Signals go to real processes."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    SCRIPT,
    TINY,
    assert_same_run,
    call,
    command,
    edited_script,
    last_step,
    launch,
    records,
    started,
    status,
    stored,
    train,
    wait_for,
    words,
)

from tasks.nmt import demo

# Dropout, dynamic sampling, two optimisers and the ring: everything that has a state.
LONG = f"{TINY} --max_steps 150 --dss_ws 0.7 --dss_rm 0.3 --save_every 20 --num_checkpoint 2 --run_dir run"
EXACT = f"{TINY} --drop 0 --max_steps 12 --run_dir run"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert call(LONG, "--run_dir", folder / "run", "--cache_dir", folder / "cache").status == 0
    return folder / "run"


def stop_at(step, number, *flags, processes=1):
    with started(command(LONG, *flags, processes=processes)) as job:
        wait_for(lambda: last_step() >= step)
        job.send_signal(number)
        return job.wait(120)


def assert_close_to_one_process(flags=""):
    assert call(EXACT, flags, "--run_dir one").status == 0
    torch.testing.assert_close(stored()["model"], stored("one")["model"], rtol=0, atol=2e-4)
    ours, one = ({k: v for k, v in records(run)[-1].items() if not isinstance(v, str)} for run in ("run", "one"))
    assert ours == pytest.approx(one, rel=1e-4)


def test_stop_signals_save_and_the_same_command_goes_on(unbroken):
    for step, number in [(15, signal.SIGTERM), (55, signal.SIGINT), (95, signal.SIGUSR1)]:
        assert stop_at(step, number) == 75
        assert (status()["state"], status()["reason"]) == ("interrupted", number.name)
        assert step <= stored()["step"] == status()["step"] < 150
    assert launch(LONG).status == 0
    assert_same_run("run", unbroken)


@pytest.mark.slow
def test_sigkill(unbroken):
    for step in (25, 85):
        assert stop_at(step, signal.SIGKILL) == -signal.SIGKILL
        assert status()["state"] == "running"
    assert launch(LONG).status == 0
    assert_same_run("run", unbroken)


@pytest.mark.slow
def test_sigkill_during_preparation_and_saves(unbroken):
    for folder, step in [("cache", -1), *(("run", each) for each in range(0, 120, 20))]:
        with started(command(LONG, "--save_every_minutes 0")) as job:
            wait_for(lambda step=step: last_step() >= step)
            pattern = "*/.partial-*" if folder == "cache" else ".partial-*.pth"
            wait_for(lambda folder=folder, pattern=pattern: any(Path(folder).glob(pattern)) or job.poll() is not None)
            job.kill()
    assert launch(LONG).status == 0 and not list(Path("run").rglob(".partial-*"))
    assert_same_run("run", unbroken)


@pytest.mark.slow
def test_a_signal_during_validation_stops_at_once_and_repeats_it(unbroken):
    old = "    scores = score_pairs(ensemble, dev.pairs, world, watch)\n"
    new = "    if run.step and not run.step_at_launch:\n        __import__('signal').raise_signal(15)\n"
    script = edited_script("stops.py", (old, new + old))
    assert launch(LONG, script=script).status == 75 and len(records(having="loss")) == 1
    assert launch(LONG, script=script).status == 0
    assert_same_run("run", unbroken)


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
    assert last_step() == before["step"] and stored(name="best.pth")["step"] <= before["step"] < 150

    shutil.rmtree("run"), shutil.copytree(unbroken, "run"), path.write_bytes(b"")
    assert call(LONG).status == 0
    assert_same_run("run", unbroken)


def test_with_no_sound_checkpoint_nothing_is_overwritten():
    train("--max_steps 2")
    for path in Path("run").glob("checkpoint*"):
        path.write_bytes(b"junk")
    assert call(TINY, "--run_dir run").refused("damaged", "--resume restart")
    assert stored(name="best.pth")["step"] == 2


def test_a_full_disk_leaves_the_last_checkpoint():
    train("--max_steps 2")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (Path("run/checkpoint.pth").stat().st_size // 2,) * 2)

    done = subprocess.run(
        command(TINY, "--run_dir run --max_steps 4"), preexec_fn=limit, capture_output=True, text=True
    )
    assert done.returncode == 1 and "could not be written" in done.stderr and "Traceback" not in done.stderr
    assert status()["state"] == "failed" and stored()["step"] == stored(name="best.pth")["step"] == 2


def test_another_experiment_is_refused_and_named():
    source, target = demo.write(Path("text"), 300)
    flags = TINY, f"--train_src {source} --train_tgt {target} --run_dir run --max_steps 2"
    assert call(*flags).status == 0
    before = status()
    assert call(*flags, "--lr 0.5").refused("lr was 0.005, is now 0.5")
    assert launch(*flags, script=edited_script("train_nmt.py", ('eps": 1e-9', 'eps": 1e-8'))).refused(
        "script has changed"
    )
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
    assert call(*flags, "--resume force --optimizer adam").refused("cannot resume")
    assert call(*flags, "--resume force --use_ams").refused("cannot resume")
    assert call(*flags, "--resume restart --isize 16").status == 0
    assert (stored()["step"], stored("run.old-1")["step"]) == (2, 6)


def test_a_folder_of_the_users_is_not_overwritten():
    Path("mine").mkdir()
    Path("mine/status.json").write_text("{}")
    assert call(TINY, "--run_dir mine --resume restart").refused("no run folder")


def test_kept_models_are_the_users_to_change_or_delete():
    train("--max_steps 4 --save_every 2")
    shutil.copyfile("run/periodic-2.pth", "run/best.pth")
    Path("run/periodic-2.pth").unlink()
    train("--max_steps 4 --save_every 2")
    assert [stored(name=name)["step"] for name in ("best.pth", "periodic-4.pth")] == [2, 4]
    assert not Path("run/periodic-2.pth").exists()
    assert call("average --model run --output run/checkpoint.pth").refused("belongs to the run")
    assert call(TINY, "--run_dir run --resume restart --init_from run").refused("--init_from")


def test_a_busy_folder_is_refused():
    with started(command(LONG, "--max_steps none --maxrun 9999 --earlystop none")) as job:
        wait_for(lambda: last_step() > 0)
        assert call(LONG, "--resume restart").refused("in use", str(job.pid))
        assert job.poll() is None


@pytest.mark.parametrize(
    ("processes", "flags"),
    [
        (2, "--dev_beam_size 2"),
        (2, "--optimizer adam --clip_grad_norm 0.5 --max_sentences_gpu 1 --tokens_optm 1 --dev_size 1"),
        pytest.param(3, "--dev_size 2 --dss_ws 0.5 --max_steps 40 --lr 0.001", marks=pytest.mark.slow),
    ],
)
def test_several_processes_make_the_updates_of_one(processes, flags):
    result = launch(EXACT, flags, processes=processes)
    assert result.status == 0 and result.err.count("learning the") == 1, result.err
    assert_close_to_one_process(flags)


def test_the_number_of_processes_may_change():
    assert call(EXACT, "--max_steps 3").status == launch(EXACT, "--max_steps 8", processes=2).status == 0
    assert call(EXACT).status == call(EXACT, "--run_dir one").status == 0
    torch.testing.assert_close(stored()["model"], stored("one")["model"], rtol=0, atol=2e-4)


@pytest.mark.slow
def test_torchrun_stopped_or_killed_ends_as_an_unbroken_run():
    assert launch(LONG, "--run_dir unbroken", processes=2).status == 0
    for step, number in [(15, signal.SIGTERM), (50, signal.SIGKILL)]:
        stop_at(step, number, processes=2)
        wait_for(
            lambda: status()["state"] == "interrupted" and not Path(f"/proc/{status()['launch']['pid']}/cwd").exists()
        )
    with started(command(LONG, processes=2), env=os.environ | {"PET_MAX_RESTARTS": "1"}) as job:
        step = stored()["step"]
        wait_for(lambda: last_step() > step + 5)
        os.kill(status()["launch"]["pid"], signal.SIGKILL)
        assert job.wait(180) == 0, Path("launches.log").read_text()
    assert_same_run("run", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["srun", "two nodes"])
def test_other_launchers(launcher):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def task(rank):
        if launcher == "srun":  # as the variables that it sets
            slurm = {
                "PROCID": rank,
                "LOCALID": rank,
                "STEP_NUM_TASKS": 2,
                "STEP_NODELIST": "127.0.0.[1-2]",
                "JOB_ID": port,
            }
            return started(
                command(EXACT), env=os.environ | {f"SLURM_{key}": str(value) for key, value in slurm.items()}
            )
        torchrun = (
            f"-m torch.distributed.run --nnodes 2 --node_rank {rank} --master_addr 127.0.0.1 --master_port {port}"
        )
        return started([sys.executable, *words([torchrun, SCRIPT, EXACT, f"--cache_dir node{rank}"])])

    with task(0) as first, task(1) as second:
        assert first.wait(180) == second.wait(180) == 0, Path("launches.log").read_text()
    assert status()["launch"]["processes"] == 2
    assert_close_to_one_process()


def test_two_processes_predict_as_one_and_report_bad_input_once(trained):
    source, _ = demo.write(Path("text"), 9)
    flags = "predict --model", trained, "--input", source
    assert launch(*flags, processes=2).lines == call(*flags).lines
    Path("bad").write_bytes(b"\xff\n")
    Path("good").write_bytes(b"text\n")
    result = launch(TINY, "--train_src bad --train_tgt good --run_dir run", processes=2)
    assert result.err.count("bad, line 1") == 1 and "bad, line 1" in status()["reason"]


def test_no_thread_of_the_process_group_outlives_a_launch():
    """One that did would now and then abort the exit of a finished run."""
    code = """
import pathlib, torch
from common import distributed
with distributed.launch("cpu") as world:
    torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))])
    world.sum(torch.zeros(1))
print("threads:", *(path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    Path("threads.py").write_text(code)
    result = launch(script=Path("threads.py"), processes=2)
    assert result.status == 0 and result.out.count("threads:") == 2 and "gloo" not in result.out
