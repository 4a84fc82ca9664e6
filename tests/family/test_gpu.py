"""`make test-gpu`. With PENTATRAIN_TEST_DEVICE=cpu the same tests run on a CPU, which checks the tests themselves."""

import os
import signal
import warnings

import pytest
import torch
from helpers import assert_same_run, command, last_step, launch, records, started, status, stored, wait_for
from modes import CASES, MODES, WAITS, WITH_AUTOCAST

DEVICE = os.environ.get("PENTATRAIN_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def with_a_device():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.fail("PyTorch sees no GPU", pytrace=False)


@pytest.fixture(params=MODES.values(), ids=MODES)
def mode(request):
    return request.param


def train(mode, *flags, processes=1):
    flags = mode.no_noise, "--device", DEVICE, *flags
    result = launch(mode.flags, *flags, script=mode.script, processes=processes) if processes > 1 else mode.call(*flags)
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


def stop_early(mode, *flags):
    with started(command(mode.flags, "--device", DEVICE, *flags, script=mode.script)) as job:
        wait_for(lambda: last_step() > 0)
        job.send_signal(signal.SIGTERM)
        assert job.wait() == 75 and status()["state"] == "interrupted"


@pytest.mark.parametrize("goes_on_with", dict.fromkeys([DEVICE, "cpu"]))
def test_a_stopped_run_resumes(mode, goes_on_with):
    stop_early(mode, mode.no_noise, "--precision fp32")
    train(mode, "--precision fp32 --device", goes_on_with)
    assert_like_the_cpu(mode, rel=0.05)


def test_a_deterministic_run_resumes_bit_for_bit(mode):
    stop_early(mode, "--deterministic")
    for folder in ("run", "unbroken"):
        result = launch(mode.flags, "--deterministic --device", DEVICE, "--run_dir", folder, script=mode.script)
        assert result.status == 0, result.err
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("name", [name for name in WITH_AUTOCAST if name not in MODES])
def test_each_variant_trains_and_predicts(name):
    mode = WITH_AUTOCAST[name]
    train(mode, "--max_steps 4 --precision bf16")
    assert all(each["skipped_updates"] == 0 for each in records(having="skipped_updates"))
    assert mode.module.predict(mode.module.load("run", DEVICE), [mode.item()])


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU is waited for")
@pytest.mark.parametrize("name", CASES)
def test_an_update_waits_as_documented(name, monkeypatch):
    mode, waits = CASES[name], []
    train_step = mode.module.train_step

    def watched(*arguments):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                metrics = train_step(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append([f"{each.filename}:{each.lineno}" for each in caught if "called a sync" in str(each.message)])
        return metrics

    monkeypatch.setattr(mode.module, "train_step", watched)
    train(mode, "--max_steps 3 --micro_batch 99999")
    assert len(waits[-1]) == WAITS.get(name, 0), "\n".join(waits[-1])
