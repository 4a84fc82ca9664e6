"""Orders, places and phases as people and programs write them, brought into the vocabulary's spelling."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from tasks.sl.board import AREAS, INDEX, LOCATIONS, geography, phase_number, standard_map
from tasks.sl.engine import State

OTHER_NAMES = {"GOL": "LYO", "MID": "MAO", "NRG": "NWG", "NAT": "NAO", "TYN": "TYS"}
OTHER_WORDS = {
    "HOLD": "H", "HOLDS": "H", "MOVE": "-", "SUPPORT": "S", "SUPPORTS": "S", "CONVOY": "C", "CONVOYS": "C",
    "RETREAT": "R", "DISBAND": "D", "REMOVE": "D", "BUILD": "B", "ARMY": "A", "FLEET": "F", **OTHER_NAMES,
}  # fmt: skip
OTHER_FULL_NAMES = {
    "ADRIATIC": "ADR", "AEGEAN": "AEG", "BALTIC": "BAL", "BARENTS": "BAR", "BOTHNIA": "BOT", "CHANNEL": "ENG",
    "EAST MED": "EAS", "EASTERN MED": "EAS", "GULF OF LYONS": "LYO", "HELGOLAND": "HEL", "HELIGOLAND": "HEL",
    "HELIGOLAND BIGHT": "HEL", "IONIAN": "ION", "MARSEILLE": "MAR", "MID ATLANTIC": "MAO", "NORTH ATLANTIC": "NAO",
    "ROMANIA": "RUM", "SAINT PETERSBURG": "STP", "SKAGERRACK": "SKA", "TYROL": "TYR", "TYRRHENIAN": "TYS",
    "WEST MED": "WES", "WESTERN MED": "WES",
}  # fmt: skip
SEASON_WORDS = {"S": "S", "SPRING": "S", "F": "F", "FALL": "F", "AUTUMN": "F", "W": "W", "WINTER": "W"}
KIND_WORDS = {
    "M": "M", "MOVEMENT": "M", "MOVES": "M", "R": "R", "RETREAT": "R", "RETREATS": "R",
    "A": "A", "ADJUSTMENT": "A", "ADJUSTMENTS": "A", "BUILD": "A", "BUILDS": "A",
}  # fmt: skip
LONGEST_ORDER = 200  # characters
COASTS = {name[:3]: [location for location in LOCATIONS if location.startswith(f"{name[:3]}/")] for name in LOCATIONS}
_PLACE = r"[A-Z]{3}(?:/[NSE]C)?"
_ROUTE = rf"(?:{_PLACE} - )*"  # the seas of a convoy, as in A LON - NTH - BEL
_VIA = rf" VIA(?: C| {_PLACE}(?: (?:- )?{_PLACE})*)?"
_ORDER = re.compile(
    rf"(?:(?P<type>[AF]) )?(?P<place>{_PLACE}) (?:"
    rf"(?P<simple>[HDB])|[-R] (?P<route>{_ROUTE})(?P<to>{_PLACE})(?P<via>{_VIA})?|"
    rf"(?P<help>[SC]) (?P<helped_type>[AF] )?(?P<helped>{_PLACE})"
    rf"(?: H| - (?P<helped_route>{_ROUTE})(?P<helped_to>{_PLACE})(?:{_VIA})?)?)"
)


@functools.lru_cache(1 << 15)
def tidy(text: str) -> str:
    """Capitals, single spaces, short words, and coasts as in `SPA/NC`."""
    text = re.sub(r"[(/]?\s*\b([NSE])(?:ORTH|OUTH|AST)\s+COAST\b", r"/\1C", text[:LONGEST_ORDER].upper())
    text = re.sub(r"\s*[(/]\s*([NSE]C)\s*\)?", r"/\1 ", text)
    text = _full_names().sub(lambda match: str(match.lastgroup)[:3], text)
    words = [OTHER_WORDS.get(word, word) for word in re.sub("->|[-\u2010-\u2015\u2212]", " - ", text).split()]
    return " ".join(words[1:] + words[:1] if words[:1] in (["B"], ["D"]) else words)  # `build Army war`


@functools.cache
def _full_names() -> re.Pattern[str]:
    """Of provinces. The name of each one's group begins with its abbreviation."""
    names = {name: short for name, short in standard_map().loc_name.items() if "/" not in short} | OTHER_FULL_NAMES
    groups = []
    for number, name in enumerate(sorted(names, key=len, reverse=True)):
        words = r"[\s.-]*".join(re.findall("[A-Z]+", name))
        groups.append(f"(?P<{names[name]}{number}>{words})")
    return re.compile(rf"\b(?=[A-Z]{{4}}|ST\b|MID\b)(?:{'|'.join(groups)})\b")


def phase(text: str) -> str | None:
    """`F1904M` from that, `Fall 1904`, `1904 autumn movement` or `F1904`; None if it is no phase."""
    parts = re.findall(r"\d+|[^\W\d]+", text[:LONGEST_ORDER].upper())
    if parts and parts[0] == "PHASE":
        parts = parts[1:]
    years = [part for part in parts if part.isdigit()]
    words = [part for part in parts if not part.isdigit()]
    if len(years) != 1 or not 1 <= len(words) <= 2 or words[0] not in SEASON_WORDS:
        return None
    season = SEASON_WORDS[words[0]]
    usual_kind = "A" if season == "W" else "M"
    name = season + years[0] + (KIND_WORDS.get(words[1], "?") if words[1:] else usual_kind)
    return None if phase_number(name) is None else name


def is_order(text: str) -> bool:
    """Whether this has the form of an order and names only places of the map, whatever the position."""
    match = _match(text)
    if not match:
        return False
    return all(place[:3] in INDEX for place in match.group("to", "helped", "helped_to") if place)


def _match(text: str) -> re.Match[str] | None:
    match = _ORDER.fullmatch(tidy(text))
    if not match or match["place"] not in INDEX:
        return None
    seas = re.findall(_PLACE, match["route"] or match["helped_route"] or "")
    return match if all(sea in INDEX and AREAS[geography().area[INDEX[sea]]] == "WATER" for sea in seas) else None


def canonical(text: str, units: Mapping[str, str], legal: Mapping[str, Collection[str]], phase_kind: str) -> str | None:
    """The order that is meant, legal or not; None if it is no order, or is for a unit that is not there.

    `units` has those that take orders in this phase, by province, and `legal` their orders by location.
    """
    if not (match := _match(text)):
        return None
    if match["simple"] == "B":
        kind = match["type"] or ""
        place = match["place"]
        return f"{kind} {place[:3] if kind == 'A' else place} B" if kind else None
    unit = units.get(match["place"][:3])
    if unit is None or match["type"] not in (None, unit[0]):
        return None
    if match["simple"]:
        return f"{unit} {match['simple']}"
    if match["help"]:
        helped = units.get(match["helped"][:3], (match["helped_type"] or "") + match["helped"])
        return f"{unit} {match['help']} {helped}" + (f" - {match['helped_to'][:3]}" if match["helped_to"] else "")

    start = f"{unit} {'R' if phase_kind == 'R' else '-'} "
    to = match["to"]
    allowed = legal[unit[2:]]
    if match["route"] and (unit[0] == "F" or phase_kind != "M"):
        return None
    if unit[0] == "F":
        coasts = [coast for coast in COASTS.get(to, ()) if start + coast in allowed]
        return start + (coasts[0] if len(coasts) == 1 else to)
    by_land = start + to[:3]
    by_sea = f"{start}{to[:3]} VIA"
    written, other = (by_sea, by_land) if match["via"] or match["route"] else (by_land, by_sea)
    return other if written not in allowed and other in allowed else written


def legal_among(texts: Iterable[str], state: State, power: int, legal: Mapping[str, Collection[str]]) -> list[str]:
    """The orders that this power may give: the first for each unit, and no more builds or removals than are due."""
    kind = state.name[-1]
    owned: Sequence[Collection[str]] = state.dislodged if kind == "R" else state.units
    units = {unit[2:5]: unit for power_units in owned for unit in power_units}
    by_province: dict[str, str] = {}
    for order in filter(None, (canonical(text, units, legal, kind) for text in texts)):
        province = order[2:5]
        is_own = province in state.centres[power] if order.endswith(" B") else units[province] in owned[power]
        if is_own and order in legal[order.split()[1]]:
            by_province.setdefault(province, order)
    due = abs(len(state.centres[power]) - len(state.units[power])) if kind == "A" else None
    return list(by_province.values())[:due]
