"""Views as tensors. Nothing is padded: steps and candidates lie end to end.

Shapes: B positions, R rows, S decoding steps, K of them being scored, C their candidates, W the most that one has.
"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.attention import Packed
from common.devices import to_device
from tasks.sl import features
from tasks.sl.board import NOWHERE, POWERS, PROVINCE
from tasks.sl.orders import NO_ORDER, vocabulary
from tasks.sl.positions import BUILDABLE, CENTRE_OWNER, REMOVABLE, UNIT_OWNER
from tasks.sl.views import View

READABLE = NOWHERE + len(POWERS)  # what a step can read: a location, or all at which a power adjusts


class Orders(NamedTuple):
    ids: Tensor
    at: Tensor  # the location of each one's unit, among the B * 81


class Choices(NamedTuple):
    """The candidates of some steps."""

    steps: Tensor  # (K,)
    padded: Tensor  # (K, W) ids
    targets: Tensor  # (K,) where in `padded` the row's own order is; 0 if it has none
    orders: Tensor  # (C,) ids
    step: Tensor  # (C,) among all S
    position: Tensor  # (C,)
    slot: Tensor  # (C,) among the K * W
    facts: Tensor | None  # (C, BOARD_FACTS), with `tactics_size`


def input_widths(args: Namespace) -> tuple[int, int, int]:
    """Of a location, a power and the whole position."""
    locations = 2 * features.BOARD_CHANNELS[args.input_version] + args.use_counts * features.LOCATION_COUNTS
    return locations, 1 + args.use_player_ratings + args.use_counts * features.POWER_COUNTS, 7 + args.use_year


class Batch:
    """Whatever is by power is in the order of each view's `labels`."""

    def __init__(self, views: Sequence[View], args: Namespace, device: torch.device) -> None:
        if not args.use_history:
            views = [view._replace(position=view.position.without_history()) for view in views]
        self.views = views
        self._args = args
        self._device = device
        self._scored: Choices | None = None
        labels = np.stack([view.labels for view in views])
        boards = np.stack([view.position.board for view in views])
        previous = np.stack([view.position.previous_board for view in views])
        locations = [features.board_channels(board, labels, args.input_version) for board in (boards, previous)]
        powers = [np.stack([view.position.builds for view in views])[..., None]]
        if args.use_player_ratings:
            powers.append(np.stack([view.ratings for view in views])[..., None])
        forces = features.Forces(boards) if args.use_counts or args.tactics_size else None
        if forces and args.use_counts:
            locations.append(forces.of_locations())
            powers.append(forces.of_powers())
        self.locations = self._send(np.concatenate(locations, axis=2))  # (B, 81, .)
        self.powers = self._send(features.relabelled(np.concatenate(powers, axis=2), labels))  # (B, 7, .)
        self.overall = self._send(features.global_inputs(views, args.use_year))  # (B, .)
        self.previous_orders = self._placed([view.position.previous_orders for view in views])
        self.current_orders = self._placed([view.current_orders for view in views])
        self.values = self._send(features.relabelled(np.stack([view.values for view in views]), labels))  # (B, 7)
        self.has_steps = any(view.rows for view in views)
        if self.has_steps:
            self._add_steps(boards, labels)
        if self.has_steps and forces and args.tactics_size:
            self._places = forces.by_power_and_place()
            self._last = features.last_orders(views)

    def _add_steps(self, boards: np.ndarray, labels: np.ndarray) -> None:
        views = self.views
        rows = [(number, row) for number, view in enumerate(views) for row in view.rows]
        lengths = np.array([len(row.steps) for _, row in rows])
        self._position = np.repeat([number for number, _ in rows], lengths)
        first_step = np.cumsum([0, *(len(view.position.powers) for view in views)])
        steps = np.concatenate([row.steps for _, row in rows]) + first_step[self._position]

        def joined(field: str) -> np.ndarray:
            return np.concatenate([getattr(view.position, field) for view in views])

        counts = joined("counts")
        self._candidates = joined("candidates")
        self._counts = counts[steps]
        self._starts = (counts.cumsum() - counts)[steps]
        self._power = joined("powers")[steps]
        location = joined("locations")[steps]
        self._row = np.repeat(np.arange(len(rows)), lengths)
        self.recorded = np.concatenate([row.orders for _, row in rows])  # (S,) on the host, as are the next two
        self.step_weights = np.concatenate([row.weights for _, row in rows]).astype(np.float32)
        self.columns = np.arange(len(steps)) - (lengths.cumsum() - lengths)[self._row]  # each step's place in its row

        reads = self._position * READABLE + np.where(location == NOWHERE, NOWHERE + self._power, location)
        self.steps = Packed(np.split(reads, lengths.cumsum())[:-1], self._device, causal=True)  # by row
        by_position = np.split(reads, np.bincount(self._position, minlength=len(views)).cumsum())[:-1]
        self.by_position = Packed(by_position, self._device)  # the same steps, all rows of a position together
        self.given = self._send(self.recorded)  # (S,)
        self.weights = self._send(self.step_weights)  # (S,)
        self.step_powers = self._send(labels[self._position, self._power])
        self.step_places = self._send(PROVINCE[location])
        draws = [np.zeros(len(view.position.powers)) if view.draws is None else view.draws for view in views]
        self.draws = self._send(np.concatenate(draws)[steps].astype(np.float32))

        # An LSTM takes all first steps, then all second ones, each with the longest rows first.
        by_time = np.lexsort((self._row, -lengths[self._row], self.columns))
        self.by_time = self._send(by_time)
        self.by_row = self._send(by_time.argsort())
        self.rows_at_time = torch.from_numpy(np.bincount(self.columns))

        adjuster = boards[:, BUILDABLE] * boards[:, CENTRE_OWNER] + boards[:, REMOVABLE] * boards[:, UNIT_OWNER]
        self.adjustable = self._send((adjuster[:, None] == np.arange(1, len(POWERS) + 1)[:, None]).astype(np.float32))

    def scored(self) -> Choices:
        """The steps that have a weight."""
        if self._scored is None:
            self._scored = self._choices(np.flatnonzero(self.step_weights))
        return self._scored

    def open_steps(self) -> Iterator[Choices]:
        """The first step without an order of every row, then the second, and so on."""
        waiting = np.flatnonzero(self.recorded == NO_ORDER)
        turn = np.arange(len(waiting)) - self._row[waiting].searchsorted(self._row[waiting])
        return (self._choices(waiting[turn == number]) for number in np.unique(turn))

    def _choices(self, steps: np.ndarray) -> Choices:
        real = np.arange(self._counts[steps].max()) < self._counts[steps, None]
        which, column = real.nonzero()
        step = steps[which]
        orders = self._candidates[self._starts[step] + column]
        padded = np.zeros(real.shape, np.int64)
        padded[real] = orders
        targets = ((padded == self.recorded[steps, None]) & real).argmax(1)
        arrays = steps, padded, targets, orders, step, self._position[step], np.flatnonzero(real)
        facts = self._send(self._facts(orders, step)) if self._args.tactics_size else None
        return Choices(*map(self._send, arrays), facts=facts)  # type: ignore[misc]

    def _facts(self, orders: np.ndarray, step: np.ndarray) -> np.ndarray:
        known = vocabulary()
        position = self._position[step]
        power = self._power[step]
        unit, source, destination = (
            PROVINCE[locations[orders]] for locations in (known.location, known.source, known.destination)
        )
        came_by = self._last[position, 1, unit]
        habits = [
            self._last[position, 0, unit] == orders,
            (came_by > 0) & (PROVINCE[known.source[came_by]] == destination),
        ]
        facts = self._places[position, power, destination], self._places[position, power, source], np.stack(habits, 1)
        return np.concatenate(facts, axis=1, dtype=np.float32)

    def _placed(self, orders: Sequence[np.ndarray]) -> Orders:
        ids = np.concatenate(orders)
        position = np.repeat(np.arange(len(orders)), [len(ids_of_one) for ids_of_one in orders])
        return Orders(self._send(ids), self._send(position * NOWHERE + vocabulary().location[ids]))

    def _send(self, array: np.ndarray) -> Tensor:
        return to_device(np.ascontiguousarray(array), self._device)
