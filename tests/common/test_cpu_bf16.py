"""The padding of linear layers under bf16 on a CPU."""

import pytest
import torch
from torch import nn

from common import cpu_bf16, devices


@pytest.mark.parametrize("shape", [(5,), (0, 5), (37, 5), (3, 7, 5)])
def test_padding_changes_no_value_and_no_gradient(shape):
    layer = nn.Linear(5, 4)
    x = torch.randn(shape, requires_grad=True)
    plain = layer(x)
    with devices.ReplacedLinear(cpu_bf16.padded_linear):
        padded = layer(x)
    torch.testing.assert_close(padded, plain)
    gradients = [torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in (padded, plain)]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_compiled_code_keeps_one_graph_for_all_sizes():
    graphs = []
    layer = nn.Linear(5, 4)
    compiled = torch.compile(lambda x: layer(x), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    with devices.ReplacedLinear(cpu_bf16.padded_linear):
        for rows in (7, 40, 300):
            assert compiled(torch.ones(rows, 5)).shape == (rows, 4)
    assert len(graphs) == 1


def test_few_sizes_remain_and_little_is_added():
    sizes = {rows: cpu_bf16.rounded_up(rows) for rows in range(128, 8192)}
    assert len(set(sizes.values())) < 50
    assert all(rows <= size <= 1.125 * rows for rows, size in sizes.items())
