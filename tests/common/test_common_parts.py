"""Locks, checkpoints, placement and the sharing out of batches."""

import json
import os
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import batches, distributed
from common.cli.errors import InputError, require
from common.storage import checkpoints, lock

CONTENT = {"script": "train_nmt.py", "config": {}, "step": 1, "model": {"w": torch.arange(99.0)}}


def test_a_lock_has_one_owner():
    first = lock.Lock(Path("lock"))
    with pytest.raises(lock.BusyError, match=str(os.getpid())):
        lock.Lock(Path("lock"))
    first.release()
    second = lock.Lock(Path("lock"))
    assert second.held() and not first.held()
    second.release()


def test_an_owner_on_another_host_holds_the_lock_only_while_its_heart_beats(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_pid_space", lambda: str(time.monotonic_ns()))
    first = lock.Lock(Path("lock"))
    with pytest.raises(lock.BusyError):
        lock.Lock(Path("lock"))
    first.release()
    Path("lock/1").write_text(json.dumps({"pid_space": "elsewhere", "beat": 7}))
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.3)
    second = lock.Lock(Path("lock"))
    assert second.held()
    second.release()


@given(st.integers(0, 10**6), st.booleans())
def test_a_damaged_checkpoint_is_never_misread(place, truncate):
    checkpoints.save(Path("c.pth"), CONTENT)
    content = bytearray(Path("c.pth").read_bytes())
    content[place % len(content)] ^= 0x10
    Path("c.pth").write_bytes(content[: place % len(content)] if truncate else content)
    try:
        assert torch.equal(checkpoints.load(Path("c.pth"))["model"]["w"], CONTENT["model"]["w"])
    except checkpoints.DamagedError as error:
        assert "c.pth" in str(error)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_foreign_files_are_refused_and_run_no_code():
    for content, message in [
        (CONTENT | {"format_version": 1, "extra": MakesAFolder()}, "not loaded"),
        (CONTENT | {"format_version": checkpoints.FORMAT_VERSION + 1}, "upgrade"),
        ({"w": torch.ones(1)}, "not a Pentatrain checkpoint"),
    ]:
        torch.save(content, "c.pth")
        with pytest.raises(InputError, match=message):
            checkpoints.load(Path("c.pth"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["mybot.py", "model.safetensors"])
def test_a_file_of_another_kind_is_not_called_damaged(name):
    Path(name).write_text("def orders(game): ...")
    with pytest.raises(InputError, match="is not a model"):
        checkpoints.load(Path(name))


def test_state_that_could_not_be_loaded_is_not_saved():
    with pytest.raises(TypeError, match="Path"):
        checkpoints.save(Path("c.pth"), CONTENT | {"extra": Path()})
    assert not os.listdir()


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


@given(st.lists(st.integers(1, 50), max_size=100), st.sampled_from([1, 2, 3, 64]), st.integers(1, 200))
def test_shares_and_micro_batches_cover_an_update_once(lengths, processes, budget):
    shares = [batches.share_of(sorted(lengths), rank, processes) for rank in range(processes)]
    pieces = [piece for share in shares for piece in batches.micro_batches(share, int, budget)]
    assert sorted(each for piece in pieces for each in piece) == sorted(lengths)
    assert all(len(piece) == 1 or len(piece) * max(piece) <= budget for piece in pieces)
    assert max(map(sum, shares)) - min(map(sum, shares)) <= max(lengths, default=0)


def test_noise_differs_by_seed_step_and_process():
    def draw(*key):
        batches.seed_noise(*key)
        return torch.rand(()).item()

    assert len({draw(*key) for key in [(1, 0, 0), (1, 0, 0), (2, 0, 0), (1, 1, 0), (1, 0, 1)]}) == 4


def test_a_missing_library_gives_the_install_line():
    with pytest.raises(InputError, match=r"pip install.*\[nmt\]"):
        require("no_such_library", "nmt")
