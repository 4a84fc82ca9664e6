"""A position as the model is to see it, with its rows. All that is drawn at random is drawn here."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tasks.sl.board import POWERS
from tasks.sl.data import Example
from tasks.sl.orders import NO_ORDER
from tasks.sl.positions import Position

NO_ORDERS = np.zeros(0, np.int64)
OWN_LABELS = np.arange(len(POWERS))


class Row(NamedTuple):
    """One decoded sequence."""

    steps: np.ndarray  # indices among the position's steps, in decoding order
    orders: np.ndarray  # NO_ORDER where the model chooses
    weights: np.ndarray  # in the loss
    copies: int = 1  # it stands for so many equal rows; `weights` has the sum of theirs

    def undecided(self) -> "Row":
        return Row(self.steps, np.full_like(self.orders, NO_ORDER), np.ones(len(self.steps)))


class View(NamedTuple):
    position: Position
    rows: list[Row]
    dss_share: float  # the scoring input is (1 - this, this)
    press: bool
    ratings: np.ndarray = np.ones(len(POWERS))
    values: np.ndarray = np.zeros(len(POWERS))  # the target
    labels: np.ndarray = OWN_LABELS  # under which the model sees each power
    current_orders: np.ndarray = NO_ORDERS  # to condition on
    draws: np.ndarray | None = None  # (steps,) uniform numbers, with which orders are sampled
    impossible: np.ndarray = NO_ORDERS  # the steps whose recorded order the model cannot give

    @property
    def weighted_steps(self) -> int:
        return sum(row.copies * int(np.count_nonzero(row.weights)) for row in self.rows)


def recorded_row(example: Example, powers: Iterable[int], weight: float = 1.0, copies: int = 1) -> Row:
    """Weak powers are teacher-forced without loss, and steps without a usable order are left to the model."""
    position = example.position
    chosen = np.zeros(len(POWERS), bool)
    chosen[list(powers)] = True
    steps = np.flatnonzero(chosen[position.powers])
    owners = position.powers[steps]
    answered = example.valid[owners] & (position.targets[steps] > NO_ORDER)
    orders = np.where(answered, position.targets[steps], NO_ORDER)
    has_loss = answered & example.used[owners] & ~example.skipped[steps]
    return Row(steps, orders, has_loss * (weight * copies), copies)


def plain(example: Example, args: Namespace, joint: bool = False) -> View:
    """With no augmentation, under the game's own scoring. If `joint`, all powers move or retreat in one row."""
    used = np.flatnonzero(example.used).tolist()
    if joint and used and example.position.name[-1] != "A":
        rows = [recorded_row(example, OWN_LABELS, 1 / len(used), len(used))]
    else:
        rows = [recorded_row(example, [power]) for power in used]
    values = example.scores[int(example.draw_size and args.num_scoring_systems == 2)]
    position = example.position
    impossible = np.flatnonzero(example.used[position.powers] & (position.targets < NO_ORDER))
    return View(position, rows, float(example.draw_size), example.press, example.ratings, values, impossible=impossible)


def augmented(example: Example, args: Namespace, rng: np.random.Generator) -> View:
    """What the encoder sees is drawn once for the position, so that one pass serves all its rows."""
    view = plain(example, args)
    moving = example.position.name[-1] != "A"
    if args.num_scoring_systems == 2:
        share = rng.random()
        view = view._replace(dss_share=share, values=(1 - share) * example.scores[0] + share * example.scores[1])
    if args.training_permute_powers:
        view = view._replace(labels=rng.permutation(len(POWERS)))
    if args.all_powers and moving:
        view = _with_joint_rows(view, example, args, rng)
    if args.shuffle_locs and moving:
        view = view._replace(rows=[_shuffled(row, rng) for row in view.rows for _ in range(row.copies)])
    return view._replace(rows=view.rows if args.has_policy else [])


def _with_joint_rows(view: View, example: Example, args: Namespace, rng: np.random.Generator) -> View:
    position = example.position
    count = len(view.rows)
    present = np.unique(position.powers)
    odds = np.array([1, args.all_powers_add_single_chances, args.all_powers_add_double_chances])
    kept = rng.choice(len(odds), p=odds / odds.sum())  # 0 keeps all
    groups = Counter(frozenset(rng.permutation(present)[: kept or None].tolist()) for _ in range(count))
    rows = [recorded_row(example, powers, 1 / count, copies) for powers, copies in groups.items()]
    view = view._replace(rows=[row for row in rows if row.weights.any()], draws=rng.random(len(position.powers)))
    if not kept and rng.random() < args.power_conditioning_prob:
        most = min(args.power_conditioning_max_num_power, len(present))
        shown = rng.permutation(present)[: rng.integers(min(args.power_conditioning_min_num_power, most), most + 1)]
        view = view._replace(current_orders=position.targets[np.isin(position.powers, shown) & (position.targets > 0)])
    return view


def _shuffled(row: Row, rng: np.random.Generator) -> Row:
    order = rng.permutation(len(row.steps))
    return Row(row.steps[order], row.orders[order], row.weights[order] / row.copies)
