import pytest
import torch
from torch import nn

from common import devices


@pytest.mark.parametrize("has", [{}, {"sse4a": True, "avx512_f": True}])
def test_a_tuned_cpu_multiplies_in_full_fp32_and_is_put_back(monkeypatch, has):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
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
