"""Orders and places as people and programs write them, brought into the vocabulary's spelling."""

import functools
import re
from collections.abc import Collection, Mapping

from tasks.sl.board import AREAS, INDEX, LOCATIONS, geography

OTHER_NAMES = {"GOL": "LYO", "MID": "MAO", "NRG": "NWG", "NAT": "NAO", "TYN": "TYS"}
OTHER_WORDS = {
    "HOLD": "H", "HOLDS": "H", "MOVE": "-", "SUPPORT": "S", "SUPPORTS": "S", "CONVOY": "C", "CONVOYS": "C",
    "RETREAT": "R", "DISBAND": "D", "REMOVE": "D", "BUILD": "B", "ARMY": "A", "FLEET": "F", **OTHER_NAMES,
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
    text = re.sub(r"\s*[(/]\s*([NSE]C)\s*\)?", r"/\1 ", text[:LONGEST_ORDER].upper())
    words = [OTHER_WORDS.get(word, word) for word in re.sub("->|[-\u2010-\u2015\u2212]", " - ", text).split()]
    return " ".join(words[1:] + words[:1] if words[:1] in (["B"], ["D"]) else words)  # `build Army war`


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
