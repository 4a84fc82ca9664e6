import pytest
import torch
from helpers import CPU

from common.cli.errors import RunError
from common.distributed import World
from common.losses import LossTerms

ROWS = torch.tensor([1.0, -2.0, 3.0, 4.0, -5.0])


def update(world, micro_batches):
    """One term is a mean over all rows, and the other, with a weight, over the negative ones."""
    weight = torch.tensor(2.0, requires_grad=True)
    counts = {"all": sum(map(len, micro_batches))}
    if negative := sum(int((rows < 0).sum()) for rows in micro_batches):
        counts = {"negative": negative} | counts
    terms = LossTerms(counts, world, weights={"negative": 0.5})
    for rows in micro_batches:
        terms.add({"all": (weight * rows).square().sum(), "negative": (weight * rows[rows < 0]).sum()}).backward()
    return world.sum(torch.zeros(()) if weight.grad is None else weight.grad), terms.metrics()


def assert_equals_the_means(grad, metrics):
    weight = torch.tensor(2.0, requires_grad=True)
    loss = (weight * ROWS).square().mean() + 0.5 * (weight * ROWS[ROWS < 0]).mean()
    torch.testing.assert_close(grad, torch.autograd.grad(loss, weight)[0])
    torch.testing.assert_close(metrics["train_loss"], loss.detach())
    assert metrics.keys() == {"train_loss", "train_all_loss", "train_negative_loss"}
    assert (metrics["train_all_loss"], metrics["train_negative_loss"]) == ((220, 5), (-14, 2))
    assert not metrics["train_loss"].requires_grad


@pytest.mark.parametrize("size", [1, 2, 5])
def test_micro_batches_give_the_weighted_means_of_the_whole_update(size):
    assert_equals_the_means(*update(World(CPU), ROWS.split(size)))


def test_so_do_processes_whose_shards_lack_a_term_or_are_empty(in_worlds):
    splits = [([ROWS[:1]], ROWS[1:].split(3)), ([], [ROWS]), ([ROWS], [])]
    for results in in_worlds(lambda world: [update(world, shards[world.rank]) for shards in splits]):
        for grad, metrics in results:
            assert_equals_the_means(grad, metrics)


def test_a_term_with_nothing_to_count_is_left_out():
    terms = LossTerms({"token": 2, "rare": 0}, World(CPU))
    assert terms.add({"token": torch.tensor(6.0), "rare": torch.tensor(1.0)}) == 3
    assert terms.metrics()["train_loss"] == 3


def test_a_lone_term_is_logged_once_and_keys_can_be_named():
    lone, weighted = (LossTerms({"token": 2}, World(CPU), weights) for weights in (None, {"token": 3}))
    for terms in (lone, weighted):
        terms.add({"token": torch.tensor(6.0)})
    assert lone.metrics() == {"train_loss": 3}
    assert weighted.metrics("loss", "{}_part") == {"loss": 9, "token_part": (6, 2)}


@pytest.mark.parametrize(
    ("sums", "message"), [({"z": torch.ones(())}, "'z' has no count"), ({"token": torch.ones(2)}, r"shape \[2\]")]
)
def test_a_term_without_a_count_or_that_is_no_sum_is_an_error(sums, message):
    with pytest.raises(RunError, match=message):
        LossTerms({"token": 2}, World(CPU)).add(sums)
