"""Positions as a player types them.

Fall 1904
France: A Burgundy, F ENG
France centres: Paris, MAR, BRE
France retreats: A MUN - TYR or BOH
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from common.logs import log
from tasks.sl import spelling
from tasks.sl.board import INDEX, POWERS, geography, standard_map
from tasks.sl.engine import BadGame, Game, Phase, State
from tasks.sl.saved_games import checked

Lines = list[tuple[int, str]]
LONGEST_LINE = 10_000  # characters
PARTS = {"units": "units", "centres": "centres", "centers": "centres", "scs": "centres", "retreats": "retreats"}
_PART = rf"(?:supply\s+)?(?P<part>{'|'.join(PARTS)})"
POWER_LINE = re.compile(rf"\s*(?P<power>{'|'.join(POWERS)})(?:\s+{_PART})?\s*[:\t](?P<items>.*)", re.IGNORECASE)
_HEADING = re.compile(rf"\s*{_PART}\s*(?::\s*)?", re.IGNORECASE)


@dataclass
class _Lists:
    """What the lines have said so far, by power."""

    units: dict[str, list[str]] = field(default_factory=dict)
    centres: dict[str, list[str]] = field(default_factory=dict)
    retreats: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def state(self, name: str) -> State:
        return State(
            name,
            [self.units.get(power, []) for power in POWERS],
            [self.retreats.get(power, {}) for power in POWERS],
            [self.centres.get(power, []) for power in POWERS],
        )


def sections(lines: Iterable[tuple[int, str]]) -> Iterator[Lines]:
    """The lines of each position, from its phase on. Comments and a title at the top are left out."""
    section: Lines = []
    for number, whole_line in lines:
        line = whole_line.partition("#")[0].strip()
        if spelling.phase(line) and section:
            yield section
            section = []
        if line and (section or spelling.phase(line) or POWER_LINE.match(line)):
            section.append((number, line))
    if section:
        yield section


def parse(lines: Lines, name: str) -> Game:
    (start, heading), *rest = lines
    if not (phase := spelling.phase(heading)):
        raise BadGame("broken position", f"line {start}: a line with the phase comes first, as in F1904M or Fall 1904")
    lists = _Lists()
    part = "units"
    for number, line in rest:
        try:
            if match := _HEADING.fullmatch(line):
                part = PARTS[match["part"].lower()]
            else:
                _add(lists, line, part)
                checked(lists.state(phase))
        except BadGame as problem:
            raise BadGame("broken position", f"line {number}: {problem.detail}") from problem
    if problem_of_whole := _lack(lists, phase):
        raise BadGame("broken position", f"line {start}: {problem_of_whole}")
    if not lists.centres:
        lists.centres = _likeliest_centres(lists)
        counts = ", ".join(f"{power} {len(centres)}" for power, centres in lists.centres.items())
        log.warning(
            "%s lists no centres. Each is taken to be the power's that stands on it, else its home power's (%s); "
            "to say otherwise, add lines such as `France centres: PAR, MAR, BRE`", name, counts,
        )  # fmt: skip
    return Game(name, [Phase(lists.state(phase), [[] for _ in POWERS])])


def _add(lists: _Lists, line: str, part: str) -> None:
    if len(line) > LONGEST_LINE or not (match := POWER_LINE.fullmatch(line)):
        raise BadGame("broken position", f"{line[:40]!r} should be a phase, or as in `France: A PAR, F BRE`")
    power = match["power"].upper()
    part = PARTS[match["part"].lower()] if match["part"] else part
    items = [item.strip() for item in re.split("[,;\t]", match["items"].strip(":. \t"))]
    items = [item for item in items if item.lower() not in ("", "none", "-")]
    if part == "units":
        lists.units.setdefault(power, []).extend(map(spelling.tidy, items))
    elif part == "centres":
        names = [name for item in items for name in spelling.tidy(item).split()]
        lists.centres.setdefault(power, []).extend(name.partition("/")[0] for name in names)
    else:
        lists.retreats.setdefault(power, {}).update(map(_retreat, items))


def _retreat(text: str) -> tuple[str, list[str]]:
    unit, _, options = spelling.tidy(text).partition(" - ")
    places = [place for place in options.split() if place != "OR"]
    if not places or unit not in geography().units:
        raise BadGame("broken position", f"{text[:40]!r} should be as in `A MUN - TYR or BOH`")
    moves_needed = geography().moves_needed[unit[0]][INDEX[unit[2:]]]
    if far := [place for place in places if place not in INDEX or moves_needed[INDEX[place]] != 1]:
        raise BadGame("broken position", f"{unit} cannot reach {far[0]!r}")
    return unit, places


def _lack(lists: _Lists, phase: str) -> str | None:
    if not any(lists.units.values()):
        return "no units follow this phase"
    if any(lists.retreats.values()) != (phase[-1] == "R"):
        return "a retreat phase, and no other, has lines such as `France retreats: A MUN - TYR or BOH`"
    if not lists.centres and phase[-1] == "A":
        return "builds follow from the centres; add lines such as `France centres: PAR, MAR, BRE`"
    unlisted = [power for power, units in lists.units.items() if units and power not in lists.centres]
    if lists.centres and unlisted:
        return f"{unlisted[0]} has units, and no line of centres as others have"
    return None


def _likeliest_centres(lists: _Lists) -> dict[str, list[str]]:
    alive = [power for power in POWERS if lists.units.get(power) or lists.retreats.get(power)]
    owners = {centre: power for power in alive for centre in standard_map().homes[power]}
    owners |= {unit[2:5]: power for power, units in lists.units.items() for unit in units}
    centres = sorted(standard_map().scs)
    return {power: [centre for centre in centres if owners.get(centre) == power] for power in alive}
