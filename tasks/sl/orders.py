"""The order vocabulary, generated from the map, and what each order consists of."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tasks.sl.board import INDEX, LOCATIONS, NOWHERE, POWERS, geography, standard_map

NO_ORDER = 0  # the id that pads, and that stands for an order still to be chosen
WAIVE = "WAIVE"  # all builds left unused
MOST_FLEETS = 4  # longer convoys are left out
KINDS = "H", "-", "S", "S-", "C", "R", "B", "D", ""  # S supports a hold and S- a move
HOLD, MOVE, SUPPORT_HOLD, SUPPORT_MOVE, CONVOY, RETREAT, BUILD, DISBAND, NO_KIND = range(len(KINDS))
STATIC_FEATURES = 2 * len(LOCATIONS) + 2 + 2 * len(KINDS)  # source, destination, unit type, kind, inner kind


class Vocabulary:
    """Arrays over ids. For supports and convoys, source and destination are those of the helped unit."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = ["", *names]
        self.ids = {name: index for index, name in enumerate(self.names) if name}
        parts = np.array([_parts(name) for name in self.names]).T
        self.location, self.is_fleet, self.kind, self.source, self.destination, inner_kind = parts
        self.by_convoy = np.array([name.endswith(" VIA") for name in self.names])
        self.builds = np.array([name.count(";") + name.endswith(" B") for name in self.names])

        # (V, 5) the places of an order's ones among the static features; a build has none, and points past them.
        starts = np.cumsum([0, len(LOCATIONS), len(LOCATIONS), 2, len(KINDS)])
        ones = np.stack([self.source, self.destination, self.is_fleet, self.kind, inner_kind], axis=1) + starts
        self.static = np.where(self.source[:, None] == NOWHERE, STATIC_FEATURES, ones)

        # (V, 6) ids of unit, action, inner unit, inner source, inner action and inner destination.
        numbered: dict[tuple[int, str], int] = {}
        tokens = [[numbered.setdefault(token, len(numbered)) for token in enumerate(_tokens(n))] for n in self.names]
        self.tokens = np.array(tokens)
        self.token_count = len(numbered)

    def __len__(self) -> int:
        return len(self.names)

    def ids_of(self, orders_by_power: Iterable[Iterable[str]]) -> list[int]:
        """Without the orders that the vocabulary lacks."""
        orders = itertools.chain.from_iterable(orders_by_power)
        return [self.ids[order] for order in orders if order in self.ids]

    def spell(self, ids: Iterable[int]) -> list[str]:
        """As the engine takes them: each build on its own, and nothing for a waiver."""
        return [order for index in ids for order in self.names[index].split(";") if order not in ("", WAIVE)]


@functools.cache
def vocabulary() -> Vocabulary:
    homes = standard_map().homes
    builds = (name for power in POWERS for name in build_sets(_builds_at(homes[power])))
    return Vocabulary([*sorted({*_unit_orders(), *builds}), WAIVE])


def build_sets(builds: Iterable[str], most: int = 4) -> Iterator[str]:
    """All builds of a power are one token: up to `most` of these in different provinces, sorted and joined."""
    ordered = sorted(builds)
    for size in range(1, most + 1):
        for chosen in itertools.combinations(ordered, size):
            if len({order[2:5] for order in chosen}) == size:
                yield ";".join(chosen)


def _builds_at(homes: Sequence[str]) -> list[str]:
    return [f"{unit} B" for unit in geography().units if unit[2:5] in homes]


def _unit_orders() -> Iterator[str]:
    board = standard_map()
    known = geography()
    movers = defaultdict(list)  # province -> (unit that can go there, the fleets that this takes)
    for unit in known.units:
        yield from (f"{unit} H", f"{unit} D")
        for index in np.flatnonzero(known.moves_needed[unit[0]][INDEX[unit[2:]]] == 1):
            yield from (f"{unit} - {LOCATIONS[index]}", f"{unit} R {LOCATIONS[index]}")
            movers[LOCATIONS[index][:3]].append((unit, frozenset[str]()))
    for start, fleets, ends in itertools.chain(*(board.convoy_paths[count + 1] for count in range(MOST_FLEETS))):
        for end in ends:
            yield from (f"A {start} - {end} VIA", *(f"F {fleet} C A {start} - {end}" for fleet in fleets))
            movers[end].append((f"A {start}", fleets))
    for unit, province in itertools.product(known.units, list(movers)):
        if board.abuts(unit[0], unit[2:], "S", province):
            yield from (f"{unit} S {other}" for other in known.units if other[2:5] == province)
            for other, fleets in movers[province]:
                if other[2:5] != unit[2:5] and unit[2:] not in fleets:
                    yield f"{unit} S {other} - {province}"


def _parts(name: str) -> tuple[int, int, int, int, int, int]:
    """Location, whether a fleet, kind, source, destination and inner kind. Builds count at their first location."""
    words = name.split(";")[0].split()
    if len(words) < 3:
        return NOWHERE, 0, BUILD if words else NO_KIND, NOWHERE, NOWHERE, NO_KIND
    here = INDEX[words[1]]
    fleet = int(words[0] == "F")
    kind = KINDS.index(words[2])
    if kind == BUILD:
        return here, fleet, kind, NOWHERE, NOWHERE, NO_KIND
    if kind not in (SUPPORT_HOLD, CONVOY):
        return here, fleet, kind, here, INDEX[words[3]] if words[3:] else here, NO_KIND
    if len(words) == 5:
        return here, fleet, kind, INDEX[words[4]], INDEX[words[4]], HOLD
    return here, fleet, SUPPORT_MOVE if kind == SUPPORT_HOLD else kind, INDEX[words[4]], INDEX[words[6]], MOVE


def _tokens(name: str) -> list[str]:
    words = name.split(";")[0].removesuffix(" VIA").split()
    inner = words[3:] if len(words) != 4 else ["", "", "", words[3]]
    return [" ".join(words[:2]), "".join(words[2:3]), *inner, "", "", "", ""][:6]
