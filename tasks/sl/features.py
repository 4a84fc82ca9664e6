"""The encoder's inputs, and facts about each candidate order that are derived from them.

Shapes: B positions, S decoding steps, T the steps of the longest row, C candidates.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.attention import Packed
from tasks.sl import positions
from tasks.sl.board import AREAS, NOWHERE, PHASES_OF_A_YEAR, POWERS, PROVINCE, SEASONS, geography
from tasks.sl.orders import CONVOY, KINDS, MOVE, NO_ORDER, RETREAT, SUPPORT_HOLD, SUPPORT_MOVE, vocabulary
from tasks.sl.positions import BUILDABLE, CENTRE_OWNER, REMOVABLE, UNIT_OWNER, UNIT_TYPE
from tasks.sl.views import View

BOARD_CHANNELS = {1: 35, 2: 38, 3: 38}  # by input version
LOCATION_COUNTS, POWER_COUNTS = 8, 4
BOARD_FACTS, PLAN_FACTS = 18, 12
_OWNERS = [UNIT_OWNER, positions.DISLODGED_OWNER, CENTRE_OWNER]
_IS_PROVINCE = PROVINCE[:NOWHERE] == np.arange(NOWHERE)


def board_channels(boards: np.ndarray, labels: np.ndarray, version: int) -> np.ndarray:
    """(B, 7, 81) -> (B, 81, channels), with power p seen as `labels[b, p]`. NO_BOARD gives zeros."""
    known = geography()
    relabel = np.concatenate([np.zeros_like(labels[:, :1]), labels + 1], axis=1)
    rows = np.arange(len(boards))[:, None]
    unit, dislodged, centre = (relabel[rows, boards[:, row]] for row in _OWNERS)
    home = relabel[:, known.home_of]
    area = np.broadcast_to(known.area + 1, unit.shape)
    centre = np.where(known.is_centre & (centre == 0), len(POWERS) + 1, centre)
    # Each group is one-hot over the values 1 to its width; 0 sets nothing.
    groups = [
        (boards[:, UNIT_TYPE], 2), (unit, len(POWERS)), (boards[:, BUILDABLE], 1), (boards[:, REMOVABLE], 1),
        (boards[:, positions.DISLODGED_TYPE], 2), (dislodged, len(POWERS)), (area, len(AREAS)),
        (centre, len(POWERS) + 1),
    ]  # fmt: skip
    if version == 1:  # no homes, and a channel for "none" in the groups of units
        groups = [
            (np.where(values == 0, width + 1, values), width + 1) if place in (0, 1, 4, 5) else (values, width)
            for place, (values, width) in enumerate(groups)
        ]
    else:
        groups.append((home, len(POWERS)))
    total = BOARD_CHANNELS[version]
    channels = np.zeros((unit.size, total + 1), np.float32)
    start = -1
    for values, width in groups:
        channels[np.arange(unit.size), np.where(values > 0, start + values, total).ravel()] = 1
        start += width
    return channels.reshape(*unit.shape, -1)[..., :total] * boards.any((1, 2), keepdims=True)


def relabelled(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(B, 7, ...) by power -> by label."""
    return values[np.arange(len(values))[:, None], labels.argsort(1)].astype(np.float32)


def global_inputs(views: Sequence[View], use_year: bool) -> np.ndarray:
    """Season, adjustment flag, press, scoring weights and perhaps the year."""

    def inputs(view: View) -> list[float]:
        name = view.position.name
        years = view.position.phase // len(PHASES_OF_A_YEAR)
        rest = [name[-1] == "A", view.press, 1 - view.dss_share, view.dss_share]
        return [*(name[0] == season for season in SEASONS), *rest, *([min(years / 10, 5)] if use_year else [])]

    return np.array([inputs(view) for view in views], np.float32)


class Forces:
    """Counts on boards (B, 7, 81) that a model would take long to learn. Owners are 1 + the power."""

    def __init__(self, boards: np.ndarray) -> None:
        self.boards = boards
        owners = np.arange(len(POWERS) + 1)[:, None]
        units, centres = ((boards[:, None, row] == owners) & (owners > 0) for row in (UNIT_OWNER, CENTRE_OWNER))
        self.units, self.centres = ((occupied & _IS_PROVINCE).sum(2) for occupied in (units, centres))  # (B, 8)
        by_type = np.concatenate([units & (boards[:, None, UNIT_TYPE] == kind) for kind in (1, 2)], axis=2)
        self.reach = by_type.astype(np.float32) @ _reach()  # (B, 8, 81) units that could move to each place
        self.all_reach = self.reach.sum(1)

    def of_powers(self) -> np.ndarray:
        centres = self.centres[:, 1:]
        units = self.units[:, 1:]
        shares = centres**2 / np.maximum(1, (centres**2).sum(1, keepdims=True))
        return np.stack([centres / 6, units / 6, 3 * shares, np.log(shares + 1e-3) / 3], axis=2)

    def of_locations(self) -> np.ndarray:
        rows = np.arange(len(self.boards))[:, None]
        places = np.arange(NOWHERE)
        unit = self.boards[:, UNIT_OWNER]
        centre = self.boards[:, CENTRE_OWNER]
        friends = self.reach[rows, unit, places]
        guards = self.reach[rows, centre, places]
        counts = [
            self.centres[rows, unit] / 9, self.centres[rows, centre] / 9, (unit > 0) & (unit == centre),
            (unit > 0) & (unit != centre) & geography().is_centre, friends / 2, (self.all_reach - friends) / 2,
            guards / 2, (centre > 0) * (self.all_reach - guards) / 2,
        ]  # fmt: skip
        return np.stack(counts, axis=2, dtype=np.float32)

    def by_power_and_place(self) -> np.ndarray:
        """(B, 7, 82, 8) what each place is to each power."""
        me = np.arange(1, len(POWERS) + 1)[:, None]
        known = geography()
        unit = self.boards[:, None, UNIT_OWNER]
        centre = self.boards[:, None, CENTRE_OWNER]
        wanted = known.is_centre & (centre != me)
        steps_away = np.zeros(wanted.shape, np.float32)
        for distance in range(4):
            steps_away += wanted.astype(np.float32) @ (known.distance <= distance).astype(np.float32) == 0
        facts = [
            unit == me, (unit > 0) & (unit != me), centre == me, wanted & (centre > 0), wanted & (centre == 0),
            self.reach[:, 1:] / 2, (self.all_reach[:, None] - self.reach[:, 1:]) / 2, steps_away / 2,
        ]  # fmt: skip
        return np.pad(np.stack(facts, axis=3, dtype=np.float32), [(0, 0), (0, 0), (0, 1), (0, 0)])


@functools.cache
def _reach() -> np.ndarray:
    """(2 * 81, 81): the provinces, with their coasts, to which an army or a fleet can move from each location."""
    moves = np.concatenate([geography().moves_needed[kind] == 1 for kind in "AF"])
    return (moves @ (PROVINCE[:NOWHERE, None] == PROVINCE[:NOWHERE])).astype(np.float32)


class OrderTables(NamedTuple):
    """The vocabulary's arrays on a device. Places are provinces, except those `_location`."""

    location: Tensor
    source_location: Tensor
    destination_location: Tensor
    unit: Tensor
    source: Tensor
    destination: Tensor
    ends_in: Tensor  # where the ordered unit means to be
    helps_into: Tensor  # the destination of a support or convoy
    kind: Tensor
    static: Tensor
    tokens: Tensor


_TABLES: dict[torch.device, OrderTables] = {}  # torch.compile would look through a functools.cache


def order_tables(device: torch.device) -> OrderTables:
    if device not in _TABLES:
        _TABLES[device] = _make_tables(device)
    return _TABLES[device]


def _make_tables(device: torch.device) -> OrderTables:
    known = vocabulary()
    unit = PROVINCE[known.location]
    source = PROVINCE[known.source]
    destination = PROVINCE[known.destination]
    ends_in = np.where(np.isin(known.kind, (MOVE, RETREAT)), destination, unit)
    helps_into = np.where(np.isin(known.kind, (SUPPORT_HOLD, SUPPORT_MOVE, CONVOY)), destination, NOWHERE)
    arrays = known.location, known.source, known.destination, unit, source, destination, ends_in, helps_into
    with torch.inference_mode(False):  # they outlive the call, and may meet autograd
        return OrderTables(*(torch.tensor(a, device=device) for a in (*arrays, known.kind, known.static, known.tokens)))


class Plan:
    """For each step, the orders chosen earlier in its row, looked up by province. Tables are (S, 82)."""

    def __init__(self, chosen: Tensor, steps: Packed) -> None:
        self.chosen = chosen
        self.tables = order_tables(chosen.device)
        self.longest = steps.real.size(1)
        self._columns = torch.arange(self.longest, device=chosen.device).expand(len(chosen), -1)
        by_row = chosen.new_zeros(steps.real.shape).index_put_((steps.rows, steps.positions), chosen)
        self._earlier = by_row[steps.rows].where(self._columns < steps.positions[:, None], NO_ORDER)  # (S, T)
        self.previous = self._earlier.gather(1, (steps.positions[:, None] - 1).clamp(min=0))[:, 0]
        self.column_at = self._by_unit(self._columns, self.longest)  # of the step that ordered the unit there, or T

    def _by_unit(self, values: Tensor, nothing: int) -> Tensor:
        table = values.new_full((len(values), NOWHERE + 1), nothing).scatter_(
            1, self.tables.unit[self._earlier], values
        )
        table[:, NOWHERE] = nothing
        return table

    def _count(self, places: Tensor) -> Tensor:
        table = torch.zeros(len(places), NOWHERE + 1, device=places.device)
        table.scatter_add_(1, places, torch.ones_like(places, dtype=table.dtype))
        table[:, NOWHERE] = 0
        return table

    def repeats_a_unit(self, orders: Tensor, step: Tensor) -> Tensor:
        return self.column_at[step, self.tables.unit[orders]] < self.longest

    def facts(self, orders: Tensor, step: Tensor, step_places: Tensor) -> Tensor:
        """(C, PLAN_FACTS) how each candidate fits the earlier orders. `step_places` (S,) are provinces."""
        tables = self.tables
        earlier = self._earlier
        unit = tables.unit[orders]
        source = tables.source[orders]
        destination = tables.destination[orders]
        order_at = self._by_unit(earlier, NO_ORDER)
        arrivals = self._count(tables.ends_in[earlier])
        helps = tables.helps_into[earlier]
        help_into = self._count(helps)
        help_for_me = self._count(helps.where(tables.source[earlier] == step_places[:, None], NOWHERE))
        helped = order_at[step, source]
        resident = order_at[step, destination]
        fits = tables.ends_in[helped] == destination
        help_given = help_for_me[step, tables.ends_in[orders]]
        facts = [
            (helped > 0) & fits, (helped > 0) & ~fits, help_given > 0, help_for_me.sum(1)[step] > help_given,
            (resident > 0) & (tables.ends_in[resident] == destination),
            (resident > 0) & (tables.ends_in[resident] != destination),
            arrivals[step, destination], arrivals[step, unit], arrivals[step, source],
            help_into[step, destination], help_into[step, unit], help_into[step, source],
        ]  # fmt: skip
        return torch.stack([fact.float() for fact in facts], dim=1)


def last_orders(views: Sequence[View]) -> np.ndarray:
    """(B, 2, 82) the last order given to the unit in each province, and one that sent a unit there."""
    known = vocabulary()
    table = np.zeros((len(views), 2, NOWHERE + 1), np.int64)
    for row, view in enumerate(views):
        orders = view.position.previous_orders
        orders = orders[known.kind[orders] < KINDS.index("R")]
        moves = orders[known.kind[orders] == MOVE]
        table[row, 0, PROVINCE[known.location[orders]]] = orders
        table[row, 1, PROVINCE[known.destination[moves]]] = moves
    return table
