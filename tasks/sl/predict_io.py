"""What `predict` is asked and what it answers: a position of a game, and each power's orders and expected score."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.cli.errors import InputError
from common.logs import log
from common.storage import files, paths
from tasks.sl import engine, reading, saved_games
from tasks.sl.board import POWERS, final_scores
from tasks.sl.bots import Question
from tasks.sl.engine import COMPLETED, BadGame, Game, Phase, State
from tasks.sl.orders import NO_ORDER, WAIVE, vocabulary
from tasks.sl.positions import History, Note, Position, position_at
from tasks.sl.views import Row, View

DIGITS = 4


class Case(NamedTuple):
    game: Game
    state: State
    question: Question | None = None  # None if the game is over
    forced: np.ndarray | None = None  # (steps,) orders, or NO_ORDER


class Option(NamedTuple):
    """A power's orders, as the search sees them."""

    orders: list[str]
    probability: float
    expected_score: float
    policy_probability: float


class Decision(NamedTuple):
    """Arrays over a position's steps. Probabilities are the model's own, given the orders decoded before."""

    orders: np.ndarray
    probabilities: np.ndarray | None  # (steps, .) of each step's candidates
    values: np.ndarray | None  # (7,)
    options: dict[int, list[Option]] | None = None  # by power, after a search


def games_of(item: Any, encoding: str) -> list[Game]:
    """From a path, a saved game's dict, or a `diplomacy.Game`."""
    if isinstance(item, str | Path):
        return list(reading.read_games(str(item), encoding=encoding))
    try:
        return [saved_games.parse(engine.saved_form(item) if hasattr(item, "get_phase_history") else item, "game")]
    except BadGame as problem:
        raise InputError(str(problem)) from problem


def case_of(game: Game, args: Namespace, rng: np.random.Generator) -> Case:
    names = [phase.state.name for phase in game.phases]
    if args.phase and args.phase not in names:
        span = f"it runs from {names[0]} to {names[-1]}"
        raise InputError(f"{game.place}: {game.id!r} has no phase {args.phase}; {span}")
    index = names.index(args.phase) if args.phase else len(names) - 1
    state = game.phases[index].state
    if state.name == COMPLETED:
        return Case(game, state)
    question = Question(position_at(game, index), state, _asked(args), rng, game.press, game.draw_size)
    return Case(game, state, question, _forced(state, args.force) if args.force else None)


def question_of(item: Any, power: str, rng: np.random.Generator) -> Question | None:
    """For one player in the last phase of a game, whatever the others have ordered before. None if it is over."""
    if power.upper() not in POWERS:
        raise InputError(f"{power!r} is none of {', '.join(POWERS)}")
    (game,) = games_of(item, "utf-8")
    state = game.phases[-1].state
    if state.name == COMPLETED:
        return None
    position = position_at(game, len(game.phases) - 1, strict=False)
    return Question(position, state, [POWERS.index(power.upper())], rng, game.press, game.draw_size)


def _asked(args: Namespace) -> list[int]:
    return [POWERS.index(args.power)] if args.power else list(range(len(POWERS)))


def view_without_rows(position: Position, args: Namespace, press: bool, draw_size: bool) -> View:
    return View(
        position,
        rows=[],
        dss_share=float(draw_size if args.scoring is None else args.scoring == "dss"),
        press=bool(press and args.metadata_path) if args.press is None else args.press,  # it is 0 without metadata
    )


def view_of(question: Question, args: Namespace, forced: np.ndarray | None = None) -> View:
    """Rows in which the model chooses the asked powers' orders, except those `forced` (steps,)."""
    position = question.position if args.waive_builds else question.position.without_waivers()
    orders = np.full(len(position.powers), NO_ORDER) if forced is None else forced
    moving = position.name[-1] != "A"
    if not np.isin(orders[orders != NO_ORDER], position.candidates).all():
        raise InputError("--force: give all builds of a power; this model was not trained to waive any")
    joint = args.all_powers and not args.all_powers_add_single_chances if args.joint is None else args.joint
    groups = [range(len(POWERS))] if joint and moving else [[power] for power in question.powers]
    steps = [np.flatnonzero(np.isin(position.powers, group)) for group in groups]
    if not moving:  # a forced removal goes first, so that no other step can choose the same unit
        steps = [row_steps[np.argsort(orders[row_steps] == NO_ORDER, kind="stable")] for row_steps in steps]
    rows = [Row(row_steps, orders[row_steps], np.ones(len(row_steps))) for row_steps in steps if len(row_steps)]
    return view_without_rows(position, args, question.press, question.draw_size)._replace(
        rows=rows if args.has_policy else [],
        current_orders=orders[(orders != NO_ORDER) & (moving and args.with_order_conditioning)],
        draws=question.rng.random(len(position.powers)),
    )


def decisions(
    views: Sequence[View], chosen: np.ndarray, chances: np.ndarray | None, shares: np.ndarray | None
) -> Iterator[Decision]:
    """A batch's orders (S,), probabilities (S, W) and values (B, 7), sorted back to its positions' steps."""
    start = 0
    for number, view in enumerate(views):
        steps = [step for row in view.rows for step in row.steps]
        row_steps = slice(start, start + len(steps))
        start = start + len(steps)
        orders = np.zeros(len(view.position.powers), np.int64)
        probabilities = None
        orders[steps] = chosen[row_steps]
        if chances is not None:
            probabilities = np.zeros((len(orders), chances.shape[1]))
            probabilities[steps] = chances[row_steps]
        yield Decision(orders, probabilities, None if shares is None else shares[number])


def _forced(state: State, texts: list[str]) -> np.ndarray:
    def read(orders: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
        position, notes, _ = History().read(Phase(state, orders))
        return np.maximum(position.targets, 0), np.array(notes)

    orders: list[list[str]] = [[] for _ in POWERS]
    for text in texts:
        # It is the order of whichever power can give it.
        trials = ([[text] * (other == power) for other in range(len(POWERS))] for power in range(len(POWERS)))
        able = [power for power, trial in enumerate(trials) if text.upper() != WAIVE and read(trial)[0].any()]
        if not able:
            raise InputError(f"--force {text!r}: is not among the legal orders of {state.name}")
        orders[able[0]].append(text)
    forced, notes = read(orders)
    if (notes & int(Note.SURPLUS)).any():
        raise InputError("--force: gives a unit two orders, or a power more builds or removals than are due")
    return forced


def answer(case: Case, decision: Decision | None, args: Namespace) -> dict[str, Any]:
    """Without a decision the game is over, and the scores are final."""
    draw_size = case.game.draw_size if args.scoring is None else args.scoring == "dss"
    values = decision.values if decision else final_scores(case.state.centre_counts())[int(draw_size)]
    powers: dict[str, dict[str, Any]] = {name: {"orders": []} if args.has_policy else {} for name in POWERS}
    for name, value in zip(POWERS, values, strict=True) if values is not None else ():
        powers[name]["expected_score"] = round(float(value), DIGITS)
    if decision and case.question and decision.probabilities is not None:
        known = vocabulary()
        position = case.question.position if args.waive_builds else case.question.position.without_waivers()
        steps = zip(
            position.powers, position.candidates_by_step(), decision.orders, decision.probabilities, strict=True
        )
        for power, candidates, order, chances in (step for step in steps if step[0] in case.question.powers):
            ranking = np.argsort(-chances[: len(candidates)], kind="stable")
            ranked = {int(candidates[place]): round(float(chances[place]), DIGITS) for place in ranking}
            explained: dict[str, Any] = {"probability": ranked.pop(order)}
            if args.alternatives:
                explained["alternatives"] = {
                    known.names[other]: ranked[other] for other in list(ranked)[: args.alternatives]
                }
            powers[POWERS[power]]["orders"] += [{"order": text} | explained for text in known.names[order].split(";")]
    for power, options in decision.options.items() if decision and decision.options else ():
        ranking_of_sets = sorted(options, key=lambda option: (-option.probability, -option.expected_score))
        powers[POWERS[power]]["candidates"] = list(map(_rounded, ranking_of_sets))
    asked = {POWERS[power]: powers[POWERS[power]] for power in _asked(args)}
    return {"id": case.game.id, "phase": case.state.name, "powers": asked}


def _rounded(option: Option) -> dict[str, Any]:
    return {
        "orders": option.orders,
        "probability": round(float(option.probability), DIGITS),
        "expected_score": round(float(option.expected_score), DIGITS),
        "policy_probability": float(f"{option.policy_probability:.3g}"),
    }


def picture_path(args: Namespace, number: int) -> str:
    """`--svg` for the first game, `name-2.svg` for the second, and so on."""
    first = Path(args.svg)
    if number == 1 or args.svg == "-" or (first.exists() and not first.is_file()):
        return args.svg
    path = first.with_stem(f"{first.stem}-{number}")
    paths.note_written(path, f"--svg, for game {number}:")
    if os.path.realpath(path) == os.path.realpath(args.output):
        raise InputError(f"--svg would draw game {number} to {path}, which is --output; name another file")
    if path.is_file() and not _is_board(path):  # the user did not name this file
        log.info("%s is no picture of a board, and is now %s", path, files.set_aside(path))
    return str(path)


def _is_board(path: Path) -> bool:
    with path.open("rb") as file:
        return b"xmlns:jdipNS" in file.read(1 << 12)


def draw(case: Case, answered: dict[str, Any], path: str) -> None:
    """The board with the orders, as SVG."""
    game = engine.game_at(case.state)
    if case.question:
        listed = (answered["powers"].get(name, {}).get("orders", []) for name in POWERS)
        engine.give_orders(
            game, [[entry["order"] for entry in entries if entry["order"] != WAIVE] for entries in listed]
        )
    with files.open_output(path) as file:
        file.write(game.render(incl_orders=True, incl_abbrev=True))
