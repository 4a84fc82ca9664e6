"""One power's answer, as a table for a player to read."""

import json
from collections.abc import Sequence
from typing import Any

SHOWN_CANDIDATES = 8


def table(answer: dict[str, Any]) -> str:
    ((power, own),) = answer["powers"].items()
    title = f"{power} in {answer['phase']} of {json.dumps(answer['id'], ensure_ascii=False)}"
    if "expected_score" in own:
        title += f": expected score {own['expected_score']:.3f}"
    parts = [title]
    if own.get("orders"):
        parts.append(_orders(own["orders"]))
    elif "orders" in own:
        parts.append("No orders are due.")
    if own.get("orders") and "candidates" in own:
        parts.append(_candidates(own["candidates"]))
    return "\n\n".join(parts) + "\n"


def _orders(entries: Sequence[dict[str, Any]]) -> str:
    rows = [["Order", "Policy", "Otherwise" if "alternatives" in entries[0] else ""]]
    for entry in entries:
        others = ", ".join(f"{order} ({chance:.0%})" for order, chance in entry.get("alternatives", {}).items())
        rows.append([entry["order"], f"{entry['probability']:.0%}", others])
    return _aligned(rows)


def _candidates(candidates: Sequence[dict[str, Any]]) -> str:
    best = candidates[0]["orders"]
    rows = [["Search", "Score", "Differences from the orders above"]]
    for candidate in candidates[:SHOWN_CANDIDATES]:
        differences = ", ".join(order for order in candidate["orders"] if order not in best)
        rows.append([f"{candidate['probability']:.0%}", f"{candidate['expected_score']:.3f}", differences or "none"])
    return _aligned(rows)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
