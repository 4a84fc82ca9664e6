"""The engine's fast path, the payoffs of a phase, whole games and their scores."""

import json
import random

import numpy as np
import pytest
from sl_helpers import state

from tasks.sl import bots, engine, lookahead, play, positions, reading, spelling, standings
from tasks.sl.board import POWERS
from tasks.sl.positions import History

GREEDY, RANDOM = (play.Player(name, bots.BOTS[name]) for name in ("greedy", "random"))


def plain_after(at, orders):
    game = engine.game_at(at)
    engine.give_orders(game, orders)
    game.process()
    return engine.state_of(game)


def unordered(at):
    retreats = [{unit: sorted(places) for unit, places in each.items()} for each in at.dislodged]
    return at.name, list(map(sorted, at.units)), retreats, list(map(sorted, at.centres))


def assert_adjudicated_alike(game, rng):
    """On the recorded orders, of which a third give way to random ones."""
    for phase in game.phases[:-1]:
        legal = engine.legal_orders(phase.state)
        orders = []
        for power, texts in enumerate(phase.orders):
            given = spelling.legal_among(texts, phase.state, power, legal)
            texts = [rng.choice(sorted(legal[each.split()[1]])) if rng.random() < 0.3 else each for each in given]
            orders.append(spelling.legal_among(texts, phase.state, power, legal))
        assert unordered(engine.after(phase.state, orders)) == unordered(plain_after(phase.state, orders))


def test_fast_adjudication_equals_the_packages_own(games):
    for game in reading.read_games(str(games)):
        assert_adjudicated_alike(game, random.Random(0))


def test_fast_adjudication_equals_it_on_real_games_with_convoys_and_a_win(recorded):
    for game in reading.read_games(str(recorded / "odd")):
        assert_adjudicated_alike(game, random.Random(0))


def test_a_position_without_steps_has_the_same_inputs(games):
    for game in reading.read_games(str(games)):
        history = History()
        for phase in game.phases:
            full, _, orders = history.read(phase)
            bare = positions.without_steps(phase.state, history.board, history.orders)
            np.testing.assert_equal(bare[:5], full[:5])
            history.note(full, orders)


def test_every_order_that_the_package_lists_counts_as_legal_for_one_power(games):
    for phase in next(reading.read_games(str(games))).phases:
        legal = engine.legal_orders(phase.state)
        for order in {order for orders in legal.values() for order in orders} - {"WAIVE"}:
            assert sum(len(spelling.legal_among([order], phase.state, power, legal)) for power in range(7)) == 1


def test_a_copy_has_the_past_and_does_not_change_its_original():
    game = engine.new_game("mine")
    game.set_orders("FRANCE", ["A PAR - BUR"])
    game.process()
    game.set_orders("GERMANY", ["A MUN - RUH"])
    twin = engine.copy_of(game)
    assert twin.game_id == "mine" and not twin.get_orders("GERMANY")
    twin.process()
    assert twin.get_phase_history()[0].orders["FRANCE"] == ["A PAR - BUR"]
    assert (len(twin.get_phase_history()), len(game.get_phase_history())) == (2, 1)


def payoffs_of(at, values_of, **order_sets):
    question = bots.Question(History().read(engine.Phase(at, [[]] * 7)).position, at, [2], None)
    candidates = [[lookahead.Candidate(each, 0.0, None) for each in order_sets.get(name, [[]])] for name in POWERS]
    return lookahead.Payoffs(question, candidates, values_of)


def test_a_position_is_valued_once_and_after_its_retreats():
    units = {"FRANCE": ["A BUR", "A RUH"], "GERMANY": ["A MUN"]}
    at = state("F1902M", units, {"FRANCE": ["PAR", "MAR", "BER"], "GERMANY": ["MUN"]})
    seen = []

    def centres(asked):
        seen.extend(asked)
        owners = [each.board[positions.CENTRE_OWNER] for each in asked]
        return np.array([np.bincount(each, minlength=8)[1:] for each in owners])

    attacks = [["A BUR H", "A RUH H"], ["A BUR - MUN", "A RUH H"], ["A BUR - MUN", "A RUH S A BUR - MUN"]]
    payoffs = payoffs_of(at, centres, FRANCE=attacks, GERMANY=[["A MUN H"]])
    choices = np.zeros((4, 7), int)
    choices[:, 2] = 0, 1, 2, 2
    assert payoffs(choices)[:, 2:4].tolist() == payoffs(choices)[:, 2:4].tolist() == [[3, 1]] * 4
    assert len(seen) == 2  # the bounce changes nothing; the German army retreats to Berlin, and takes it
    assert lookahead.outcome(at, [[], [], attacks[2], [], [], [], []])[1][3] == ["A MUN R BER"]


def test_a_win_needs_no_model():
    centres = sorted({*engine.standard_map().scs} - {"MUN"})
    at = state("F1910M", {"FRANCE": ["A BUR"]}, {"FRANCE": centres[:17], "ITALY": centres[17:]})
    payoffs = payoffs_of(at, None, FRANCE=[["A BUR - MUN"]])
    assert payoffs(np.zeros((1, 7), int)).tolist() == [[0, 0, 1, 0, 0, 0, 0]]


def test_the_greedy_bot_beats_the_random_one_and_a_game_does_not_depend_on_its_neighbours():
    seats = play.one_against_six(GREEDY, RANDOM)
    together = [each.outcome for each in play.play([0, 1, 2], seats, 0, 1904)]
    greedy = play.play([0], [GREEDY] * 7, 0, 1904)[0].saved
    assert "VIA" not in greedy and standings.summary(together, [each.name for each in seats])["score"] > 0.25
    assert play.play([1], seats, 0, 1904)[0].outcome == together[1]


def test_the_others_open_alike_whoever_has_the_first_seat():
    first, second = (
        json.loads(play.play([2], play.one_against_six(one, RANDOM), 0, 1901)[0].saved)
        for one in (GREEDY, play.Player("another", bots.BOTS["random"]))
    )
    assert first["players"] == dict.fromkeys(POWERS, "random") | {"FRANCE": "greedy"}
    openings = [game["phases"][0]["orders"] for game in (first, second)]
    assert [name for name in POWERS if openings[0][name] != openings[1][name]] == ["FRANCE"]


def test_seven_games_give_every_seat_every_power():
    seatings = np.array([play.seating(3, number) for number in range(14)])
    assert seatings[:, 0].tolist() == [*range(7)] * 2 and (seatings[:7] != seatings[7:]).any()
    for table in (seatings[:7], seatings[7:], seatings[:7].T):
        assert (np.sort(table) == np.arange(7)).all()


def test_standings_take_errors_over_games():
    outcomes = [
        play.Outcome([*range(7)], [18, 16, 0, 0, 0, 0, 0], [0, 1, 2, 0, 0, 0, 0]),
        play.Outcome([*range(1, 7), 0], [10, 10, 0, 0, 0, 0, 0], [0] * 7),
    ]
    result = standings.summary(outcomes, ["a", "b", "b", "a", "c", "c", "c"])
    first, b, a, c = result["players"]
    assert [(each["name"], each["seats"]) for each in (first, b, a, c)] == [("a", 1), ("b", 2), ("a", 1), ("c", 3)]
    assert (result["score"], result["score_error"], result["win_rate"]) == pytest.approx((0.75, 0.25, 0.5))
    assert (b["score"], b["score_error"], b["illegal_orders"]) == pytest.approx((0.125, 0.125, 3))
    assert result["win_rate_interval"] == pytest.approx([0.0945, 0.9055], abs=1e-3)
    assert "0.750 +-0.490  50% (9% to 91%)" in standings.table(result["players"])
