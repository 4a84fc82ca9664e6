"""The scores of a tournament's players, with 95% intervals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tasks.sl.board import POWERS, WINNING_CENTRES, final_scores
from tasks.sl.play import Outcome

Z_95 = 1.96


def summary(outcomes: Sequence[Outcome], names: Sequence[str]) -> dict[str, Any]:
    """The first seat's scores; and as `players` the same, and those of each name in the other seats."""
    others: dict[str, list[int]] = {}
    for seat, name in enumerate(names[1:], 1):
        others.setdefault(name, []).append(seat)
    groups = [[0], *others.values()]
    players = [{"name": names[seats[0]], "seats": len(seats)} | _scores(outcomes, seats) for seats in groups]
    return {"games": len(outcomes)} | _scores(outcomes, [0]) | {"players": players}


def _scores(outcomes: Sequence[Outcome], seats: list[int]) -> dict[str, Any]:
    """Of one of these seats. Those of a game are not independent, so errors are taken over games."""
    powers, all_centres, illegal = (np.array(column) for column in zip(*outcomes, strict=True))  # (games, 7) each
    centres = all_centres[:, seats]
    sos, dss = final_scores(all_centres)[:, :, seats].swapaxes(0, 1)
    games = len(outcomes)
    result: dict[str, Any] = {}
    for name, values in {"score": sos, "draw_size_score": dss, "centres": centres}.items():
        error = float(values.mean(1).std(ddof=1) / math.sqrt(games)) if games > 1 else None
        result |= {name: float(values.mean()), f"{name}_error": error}
    wins = int((centres >= WINNING_CENTRES).sum())
    powers = powers[:, seats]
    return result | {
        "win_rate": wins / centres.size,
        "win_rate_interval": [bound / len(seats) for bound in _wilson_interval(wins, games)],
        "survival_rate": float((centres > 0).mean()),
        "illegal_orders": int(illegal[:, seats].sum()),
        "score_by_power": {POWERS[power]: float(sos[powers == power].mean()) for power in np.unique(powers)},
    }


def _wilson_interval(wins: int, games: int) -> list[float]:
    middle = wins + Z_95**2 / 2
    spread = Z_95 * math.sqrt(wins * (games - wins) / games + Z_95**2 / 4)
    return [min(1.0, max(0.0, (middle + sign * spread) / (games + Z_95**2))) for sign in (-1, 1)]


def table(players: Sequence[dict[str, Any]]) -> str:
    lines = [f"{'score (95%)':<15}{'wins (95%)':<21}{'centres':>7}{'illegal':>9}{'seats':>7}  player"]
    for player in players:
        score = f"{player['score']:.3f}"
        if player["score_error"] is not None:
            score += f" +-{Z_95 * player['score_error']:.3f}"
        wins = "{:.0%} ({:.0%} to {:.0%})".format(player["win_rate"], *player["win_rate_interval"])
        counts = f"{player['centres']:>7.1f}{player['illegal_orders']:>9}{player['seats']:>7}"
        lines.append(f"{score:<15}{wins:<21}{counts}  {player['name']}")
    return "\n".join(lines)
