import os
import pickle
import signal
import socket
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
    last_step,
    launch,
    records,
    started,
    status,
    stored,
    wait_for,
    words,
)

from common import distributed
from tasks.nmt import demo

EXACT = f"{TINY} --drop 0 --max_steps 12 --run_dir run"


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("SLURM_NTASKS=2 SLURM_PROCID=0", (0, 1, 0)),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1", (3, 4, 1)),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", (5, 8, 1)),
    ],
)
def test_placement(monkeypatch, env, expected):
    monkeypatch.setattr(os, "environ", dict(each.split("=") for each in env.split()))
    assert distributed.placement() == expected


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b", "a"), ("g[07-09,12],c", "g07"), ("r[1,2]n[3-4]", "r1n3")]
)
def test_first_host(nodes, first):
    assert distributed.first_host(nodes) == first


def test_collectives(in_worlds):
    def work(world):
        transposed = torch.full((2, 3), float(world.rank)).add(torch.arange(3)).T
        world.broadcast([transposed])
        counts = world.sum_by_name({"both": 1, f"rank {world.rank}": 5})
        return list(counts.items()), world.gather(world.rank), world.on_main(os.getpid), transposed.tolist()

    first, second = in_worlds(work)
    assert first == second
    counts, ranks, _, transposed = first
    assert counts == [("both", 2), ("rank 0", 5), ("rank 1", 5)]
    assert ranks == [0, 1] and transposed == [[0, 0], [1, 1], [2, 2]]


def assert_close_to_one_process(flags=""):
    assert call(EXACT, flags, "--run_dir one").status == 0
    torch.testing.assert_close(stored()["model"], stored("one")["model"], rtol=0, atol=2e-4)
    ours, one = ({k: v for k, v in records(run)[-1].items() if not isinstance(v, str)} for run in ("run", "one"))
    assert ours == pytest.approx(one, rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    ["--dev_beam_size 2", "--optimizer adam --clip_grad_norm 0.5 --max_sentences_gpu 1 --tokens_optm 1 --dev_size 1"],
)
def test_two_processes_make_the_updates_of_one(forked, flags):
    first, second = forked(lambda: call(EXACT, flags))
    assert first.status == second.status == 0 and (first.err + second.err).count("learning the") == 1, first.err
    assert_close_to_one_process(flags)


@pytest.mark.slow
def test_torchrun_passes_a_stop_signal_on():
    flags = TINY, "--max_steps 60 --run_dir run"
    assert launch(*flags, "--run_dir unbroken", processes=2).status == 0
    with started(command(*flags, processes=2)) as job:
        wait_for(lambda: last_step() >= 15)
        job.send_signal(signal.SIGTERM)
        job.wait(120)
    wait_for(lambda: status()["state"] == "interrupted" and not Path(f"/proc/{status()['launch']['pid']}/cwd").exists())
    assert launch(*flags, processes=2).status == 0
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


def test_tensors_from_the_first_process_are_not_pickled_and_keep_their_layout_and_ties(in_worlds):
    def content():
        tied = torch.arange(1e5)
        turned = torch.arange(6).view(2, 3).T
        return {"a": tied, "b": [tied, turned, torch.zeros(0), torch.tensor(True), torch.ones(2, dtype=torch.int16)]}

    def work(world):
        sizes, send = [], torch.distributed.broadcast_object_list
        torch.distributed.broadcast_object_list = lambda values: send(values) or sizes.append(len(pickle.dumps(values)))
        return world.on_main(content), sizes

    for received, sizes in in_worlds(work):
        torch.testing.assert_close(received, content(), check_stride=True)
        assert received["a"] is received["b"][0] and 0 < sum(sizes) < 5000


def test_a_worker_whose_torchrun_has_gone_ends_at_once(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(unused.getsockname()[1]),
            "RANK": "0",
            "WORLD_SIZE": "2",
        }
        monkeypatch.setattr(os, "environ", os.environ | place | {"TORCHELASTIC_USE_AGENT_STORE": "True"})
        result = call(EXACT)
    assert result.status == 1 and "torchrun ended" in result.err
