"""A user's function as a player: `function(game, power)` gives that power's orders in a `diplomacy.Game`."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from common.batches import seed_everything
from common.cli import user_code
from common.cli.errors import InputError, RunError
from tasks.sl import engine, spelling
from tasks.sl.board import POWERS
from tasks.sl.bots import Agent, Answer, Question
from tasks.sl.orders import WAIVE


def agent(name: str, flag: str) -> Agent:
    """`name` is as in `my_bot.py:get_orders`. What it prints goes to standard error, apart from the result."""
    with contextlib.redirect_stdout(sys.stderr):
        function = user_code.load(name, flag)

    def answer(question: Question) -> Answer:
        legal = engine.legal_orders(question.state)
        orders = {}
        illegal = {}
        for power in question.powers:
            texts = _ask(function, name, question, power) if power in question.position.powers else []
            orders[power] = spelling.legal_among(texts, question.state, power, legal)
            illegal[power] = sum(spelling.tidy(text) != WAIVE for text in texts) - len(orders[power])
        return Answer(orders, illegal)

    return lambda questions: [answer(question) for question in questions]


def _ask(function: Callable[..., Any], name: str, question: Question, power: int) -> list[str]:
    occasion = f"for {POWERS[power]} in {question.state.name} of {question.game.game_id}"
    game = engine.copy_of(question.game)
    seed_everything(int(question.rng.integers(1 << 32)))  # so that a seed repeats a bot that uses `random`
    try:
        with contextlib.redirect_stdout(sys.stderr):
            given = function(game, POWERS[power])
            texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | dict) else None
    except (Exception, SystemExit) as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        story = "".join(traceback.format_exception(type(error), error, own_frames))
        raise RunError(f"{name} failed {occasion}:\n{story.rstrip()}") from error
    if texts is None or not all(isinstance(text, str) for text in texts):
        raise InputError(f"{name} gave {repr(given)[:60]} {occasion}; it must return a list such as ['A PAR - BUR']")
    return [text for text in texts if text.strip()]
