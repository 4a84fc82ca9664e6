"""`make test-gpu`. With PENTATRAIN_TEST_DEVICE=cpu the same tests run on a CPU, which checks the tests themselves."""

import os
import signal

import pytest
import torch
from helpers import command, last_step, launch, records, started, status, stored, wait_for
from modes import MODES

DEVICE = os.environ.get("PENTATRAIN_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.gpu


@pytest.fixture(params=MODES.values(), ids=MODES)
def mode(request):
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.fail("PyTorch sees no GPU", pytrace=False)
    return request.param


def train(mode, *flags, processes=1):
    result = launch(mode.flags, mode.no_noise, "--device", DEVICE, *flags, script=mode.script, processes=processes)
    assert result.status == 0 and f"{processes} processes on" in result.err, result.err


def losses(run):
    return [value for each in records(run, "skipped_updates") for key, value in each.items() if key.endswith("loss")]


def assert_like_the_cpu(mode, rel):
    mode.train(mode.no_noise, "--device cpu --run_dir plain")
    assert stored()["step"] == stored("plain")["step"]
    assert losses("run") == pytest.approx(losses("plain"), rel=rel, abs=rel / 10)


@pytest.mark.parametrize("flags", ["fp32", "bf16", "fp32 --compile", "bf16 --compile"])
def test_training_follows_the_cpu(mode, flags):
    train(mode, "--precision", flags)
    assert_like_the_cpu(mode, rel=0.2 if "bf16" in flags else 0.05)
    for device in (DEVICE, "cpu"):
        assert len(mode.module.predict(mode.module.load("run", device), [mode.item()])) >= 1


def test_fp16_finds_its_loss_scale(mode):
    train(mode, "--precision fp16")
    first, *_, last = (each["skipped_updates"] for each in records(having="skipped_updates"))
    assert first <= last < 16 and stored()["state"]["scaler"]["scale"] >= 1
    assert all(each.isfinite().all() for each in stored()["model"].values())


def test_two_processes_follow_the_cpu(mode):
    if DEVICE == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    train(mode, "--precision fp32", processes=2)
    assert_like_the_cpu(mode, rel=0.05)


@pytest.mark.parametrize("goes_on_with", dict.fromkeys([DEVICE, "cpu"]))
def test_a_stopped_run_resumes(mode, goes_on_with):
    argv = command(mode.flags, mode.no_noise, "--precision fp32 --device", DEVICE, script=mode.script)
    with started(argv) as job:
        wait_for(lambda: last_step() > 0)
        job.send_signal(signal.SIGTERM)
        assert job.wait() == 75 and status()["state"] == "interrupted"
    train(mode, "--precision fp32 --device", goes_on_with)
    assert_like_the_cpu(mode, rel=0.05)
