import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT
from torch import nn

from common import devices
from common.cli.errors import InputError


@pytest.mark.parametrize(
    ("environment", "is_allocated"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, True),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0"}, True),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}, False),
        ({"SLURM_JOB_ID": "1"}, False),
    ],
)
def test_auto_refuses_gpus_that_are_allocated_but_unusable(monkeypatch, environment, is_allocated):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "DRIVER_FILE", Path("version"))
    Path("version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19")
    assert devices.pick_device("cpu").type == "cpu"
    if is_allocated:
        with pytest.raises(InputError, match=r"driver 535\.104\.05.*cu126.*--device cpu"):
            devices.pick_device("auto")
    else:
        assert devices.pick_device("auto").type == "cpu"


@pytest.mark.parametrize("precision", ["auto", "tf32", "fp32"])
def test_a_gpu_uses_its_tensor_cores_unless_fp32_is_asked_for(monkeypatch, precision):
    monkeypatch.setattr(devices, "_start_gpu", lambda _: None)
    with devices.configured(torch.device("cuda"), precision, deterministic=False):
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == (precision != "fp32")
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_torch_that_is_too_old_gets_one_message():
    code = "import torch; torch.__version__ = '2.7.1+cu126'; import train_caption"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "2.7.1" in done.stderr


def test_a_tuned_cpu_multiplies_in_full_fp32_and_is_put_back():
    x = torch.randn(300, 300, generator=torch.Generator().manual_seed(0))
    with devices.tuned_cpu():
        torch.testing.assert_close((x @ x).double(), x.double() @ x.double(), rtol=0, atol=2e-4)
    assert torch.get_float32_matmul_precision() == "highest" and torch.tensor(1e-40) * 1 > 0


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_module_with_a_hook_is_not_bare(kind):
    layer = nn.Linear(1, 1)
    for register in (
        getattr(layer, f"register_{kind}_hook"),
        getattr(nn.modules.module, f"register_module_{kind}_hook"),
    ):
        with register(lambda *_: None):
            assert not devices.is_bare(layer, nn.Linear)
        assert devices.is_bare(layer, nn.Linear)


def test_nor_is_one_that_is_wrapped_parametrised_or_patched():
    patched = nn.Linear(1, 1)
    patched.forward = torch.relu
    for layer in (nn.Sequential(nn.Linear(1, 1)), nn.utils.parametrizations.weight_norm(nn.Linear(1, 1)), patched):
        assert not devices.is_bare(layer, nn.Linear)
