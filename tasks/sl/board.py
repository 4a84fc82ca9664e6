"""The standard map, as the `diplomacy` package has it, and the names of powers, places and phases."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from common.cli.errors import require

POWERS = "AUSTRIA", "ENGLAND", "FRANCE", "GERMANY", "ITALY", "RUSSIA", "TURKEY"
WINNING_CENTRES = 18
# Units are decoded in this order, which goes from neighbour to neighbour. It is Cicero's (Bakhtin et al. 2022).
_ORDER = (
    "YOR EDI LON LVP NTH WAL CLY NWG ENG IRI NAO BEL DEN HEL HOL NWY SKA BAR BRE MAO PIC BUR RUH BAL KIE SWE FIN STP "
    "STP/NC GAS PAR NAF POR SPA SPA/NC SPA/SC WES MAR MUN BER BOT LVN PRU STP/SC MOS TUN LYO TYS PIE BOH SIL TYR WAR "
    "SEV UKR ION TUS NAP ROM VEN GAL VIE TRI ARM BLA RUM ADR AEG ALB APU EAS GRE BUD SER ANK SMY SYR BUL BUL/EC CON "
    "BUL/SC"
)
LOCATIONS = tuple(_ORDER.split())
INDEX = {name: index for index, name in enumerate(LOCATIONS)}
NOWHERE = len(LOCATIONS)
PROVINCE = np.array([*(INDEX[name[:3]] for name in LOCATIONS), NOWHERE])  # of each location: a coast's is its land
AREAS = "LAND", "WATER", "COAST"
SEASONS = "SFW"
PHASES_OF_A_YEAR = "SM", "SR", "FM", "FR", "WA"
FIRST_YEAR, LAST_YEAR = 1901, 2999
UNREACHABLE = 99


class Geography(NamedTuple):
    """Arrays over locations. Coasts share their province's centre, home and neighbours."""

    units: frozenset[str]  # all that can exist, as in `F STP/NC`
    area: np.ndarray  # index in AREAS
    is_centre: np.ndarray
    home_of: np.ndarray  # 1 + the power, or 0
    distance: np.ndarray  # (81, 81) borders to cross, by land or sea
    moves_needed: dict[str, np.ndarray]  # for `A` and for `F`, from a location to a location, without convoys


@functools.cache
def standard_map() -> Any:
    return require("diplomacy", "sl").Map("standard")


@functools.cache
def geography() -> Geography:
    board = standard_map()
    units = frozenset(unit for kind in "AF" for name in LOCATIONS if board.is_valid_unit(unit := f"{kind} {name}"))

    def can_move(kind: str, start: str, end: str) -> bool:
        return {f"{kind} {start}", f"{kind} {end}"} <= units and bool(board.abuts(kind, start, "-", end))

    moves = {kind: np.array([[can_move(kind, a, b) for b in LOCATIONS] for a in LOCATIONS]) for kind in "AF"}
    same = PROVINCE[:NOWHERE, None] == PROVINCE[:NOWHERE]
    homes = {name: 1 + index for index, power in enumerate(POWERS) for name in board.homes[power]}
    return Geography(
        units,
        np.array([AREAS.index(board.area_type(name)) for name in LOCATIONS]),
        np.array([name[:3] in board.scs for name in LOCATIONS]),
        np.array([homes.get(name[:3], 0) for name in LOCATIONS]),
        np.where(same, 0, _shortest_paths(same @ (moves["A"] | moves["F"]) @ same)),
        {kind: _shortest_paths(edges) for kind, edges in moves.items()},
    )


def _shortest_paths(edges: np.ndarray) -> np.ndarray:
    lengths = np.where(edges, 1, UNREACHABLE)
    np.fill_diagonal(lengths, 0)
    for via in range(len(edges)):
        lengths = np.minimum(lengths, lengths[:, via, None] + lengths[via])
    return lengths


def phase_number(name: str) -> int | None:
    """0 for S1901M, 1 for S1901R, and so on; None if that is no phase."""
    match = re.fullmatch(r"([SFW])([0-9]{4})([MRA])", name)
    if not match or match[1] + match[3] not in PHASES_OF_A_YEAR or not FIRST_YEAR <= int(match[2]) <= LAST_YEAR:
        return None
    return (int(match[2]) - FIRST_YEAR) * len(PHASES_OF_A_YEAR) + PHASES_OF_A_YEAR.index(match[1] + match[3])


def phase_name(number: int) -> str:
    years, part = divmod(number, len(PHASES_OF_A_YEAR))
    return f"{PHASES_OF_A_YEAR[part][0]}{FIRST_YEAR + years}{PHASES_OF_A_YEAR[part][1]}"


def final_scores(centres: np.ndarray) -> np.ndarray:
    """Centre counts (..., 7) -> sum-of-squares and draw-size scores (..., 2, 7). A winner takes all."""
    has_won = centres >= WINNING_CENTRES
    centres = np.where(has_won.any(-1, keepdims=True), has_won, centres)
    weights = np.stack([centres.astype(float) ** 2, centres > 0], axis=-2)
    return weights / weights.sum(-1, keepdims=True).clip(min=1)
