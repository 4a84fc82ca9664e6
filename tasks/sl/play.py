"""Whole games in the engine, and the scores of the seat under test."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from common.batches import keyed_rng
from tasks.sl import engine
from tasks.sl.board import POWERS, WINNING_CENTRES, final_scores
from tasks.sl.bots import Agent, Question
from tasks.sl.orders import vocabulary
from tasks.sl.positions import History

AT_ONCE = 20  # games that one process plays side by side
Z_95 = 1.96


class Outcome(NamedTuple):
    power: int  # that the player had
    centres: list[int]
    saved: str  # the game in the package's format


def play(numbers: Sequence[int], player: Agent, opponent: Agent, seed: int, last_year: int) -> list[Outcome]:
    """In game n the player has power n mod 7, and the opponent the others. Games stop after `last_year`."""
    games = {number: engine.new_game(f"play_{seed}_{number}") for number in numbers}
    rngs = {number: keyed_rng(seed, "play", number) for number in numbers}
    histories = {number: History() for number in numbers}
    known = vocabulary()
    everyone = range(len(POWERS))
    while going := [n for n, game in games.items() if not game.is_game_done and _year(game) <= last_year]:
        phases = {n: engine.Phase(engine.state_of(games[n]), [[] for _ in POWERS]) for n in going}
        positions = {n: histories[n].read(phase).position for n, phase in phases.items()}
        seats = {n: list(everyone) if player is opponent else [n % len(POWERS)] for n in going}
        player_orders = player([Question(positions[n], seats[n], rngs[n]) for n in going])
        rest = [Question(positions[n], [power for power in everyone if power not in seats[n]], rngs[n]) for n in going]
        for n, ours, theirs in zip(
            going, player_orders, player_orders if player is opponent else opponent(rest), strict=True
        ):
            position = positions[n]
            chosen = np.where(np.isin(position.powers, seats[n]), ours, theirs)
            engine.give_orders(games[n], [known.spell(chosen[position.powers == power]) for power in everyone])
            games[n].process()
            histories[n].note(position, [known.ids[order] for order in known.spell(chosen)])
    return [
        Outcome(n % len(POWERS), engine.state_of(game).centre_counts().tolist(), json.dumps(engine.saved_form(game)))
        for n, game in games.items()
    ]


def _year(game: Any) -> int:
    return int(game.get_current_phase()[1:5])


def summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The player's means with their standard errors, and its share of wins with a 95% Wilson interval."""
    count = len(outcomes)
    powers = np.array([outcome.power for outcome in outcomes])
    centres = np.array([outcome.centres[outcome.power] for outcome in outcomes])
    sos, dss = np.array([final_scores(np.array(outcome.centres))[:, outcome.power] for outcome in outcomes]).T
    result: dict[str, Any] = {"games": count}
    for name, values in {"score": sos, "draw_size_score": dss, "centres": centres}.items():
        error = float(values.std(ddof=1) / math.sqrt(count)) if count > 1 else None
        result |= {name: float(values.mean()), f"{name}_error": error}
    wins = int((centres >= WINNING_CENTRES).sum())
    middle = wins + Z_95**2 / 2
    spread = Z_95 * math.sqrt(wins * (count - wins) / count + Z_95**2 / 4)
    interval = [min(1.0, max(0.0, (middle + sign * spread) / (count + Z_95**2))) for sign in (-1, 1)]
    by_power = {POWERS[power]: float(sos[powers == power].mean()) for power in np.unique(powers)}
    shares = {"win_rate": wins / count, "win_rate_interval": interval, "survival_rate": float((centres > 0).mean())}
    return result | shares | {"score_by_power": by_power}
