import torch
from torch import nn

from common import optim


def test_muon_equals_its_formula():
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape)) for shape in [(4, 6), (6, 4), (5, 5), (4, 6)]]
    plain, averages = [param.detach().clone() for param in params], [torch.zeros_like(param) for param in params]
    muon = optim.Muon(params, lr=0.1, momentum=0.9, weight_decay=0.2)
    for _ in range(3):
        for param, weight, average in zip(params, plain, averages, strict=True):
            param.grad = torch.randn_like(param)
            average.mul_(0.9).add_(param.grad)
            u, s, v = torch.linalg.svd(param.grad + 0.9 * average, full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            weight.mul_(1 - 0.1 * 0.2).sub_(0.1 * 0.2 * max(weight.shape) ** 0.5 * (u * s) @ v)
        muon.step()
    torch.testing.assert_close([param.data for param in params], plain, rtol=1e-4, atol=1e-4)


def weights_after_three_steps():
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape)) for shape in [(4, 6), (6, 4), (5, 5), (4, 6)]]
    muon = optim.Muon(params, lr=0.1)
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        muon.step()
    return [param.data for param in params]


def test_two_processes_that_share_the_matrices_make_the_step_of_one(in_worlds):
    first, second = in_worlds(lambda world: weights_after_three_steps())
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, weights_after_three_steps())


def test_muon_leaves_a_matrix_without_a_gradient_alone():
    trained, frozen, alone = (nn.Parameter(torch.ones(2, 3)) for _ in range(3))
    muon = optim.Muon([{"params": [trained, frozen]}, {"params": [alone]}], lr=0.1, weight_decay=0.5)
    trained.grad = torch.ones(2, 3)
    muon.step()
    assert (trained < 1).all() and (frozen == 1).all() and (alone == 1).all() and len(muon.state) == 1
