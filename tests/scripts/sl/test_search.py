"""The solver on games whose equilibria are known, and search, tournaments and replays by the real commands."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import write
from sl_helpers import FEATURES, VARIANTS, call, launch, read_games, tiny, train, write_games

import train_sl
from tasks.sl import engine, positions, reading
from tasks.sl.board import POWERS

SMALL = "--search_candidates 4 --search_rival_candidates 2 --search_iterations 4"
POSITION = ["Fall 1901", "France: A Burgundy, F Mid-Atlantic Ocean", "Germany: A RUH", "Italy: A PIE"]


@pytest.fixture(scope="module")
def model(tmp_path_factory, games):
    folder = tmp_path_factory.mktemp("model") / "run"
    assert call(tiny(games), FEATURES, "--max_steps 4 --run_dir", folder).status == 0
    return folder


def solution(payoffs, iterations=3000, pull=0.0, priors=None):
    """`payoffs` is (choices of each player..., players)."""
    payoffs = np.array(payoffs, float)
    priors = priors or [np.ones(size) / size for size in payoffs.shape[:-1]]
    learners = [range(len(priors))] * iterations
    rng = np.random.default_rng(0)
    return train_sl.solve(lambda choices: payoffs[*choices.T], list(map(np.log, priors)), learners, pull, rng)


def zero_sum(matrix):
    return np.stack([np.array(matrix), -np.array(matrix)], axis=2)


@pytest.mark.parametrize(
    ("matrix", "rows", "columns", "value"),
    [
        ([[0, -1, 2], [1, 0, -1], [-2, 1, 0]], [0.25, 0.5, 0.25], [0.25, 0.5, 0.25], 0),  # rock wins double
        ([[2, -1], [-1, 1], [-2, -2]], [0.4, 0.6, 0], [0.4, 0.6], 0.2),
        ([[3, 1], [4, 2]], [0, 1], [0, 1], 2),
    ],
)
def test_regret_matching_finds_the_equilibrium_of_a_zero_sum_game(matrix, rows, columns, value):
    strategies, scores = solution(zero_sum(matrix))
    assert strategies[0] == pytest.approx(rows, abs=0.06) and strategies[1] == pytest.approx(columns, abs=0.06)
    assert strategies[0] @ scores[0] == pytest.approx(value, abs=0.06)


def test_three_prisoners_all_defect():
    defects = np.stack(np.indices((2, 2, 2)), axis=3)
    strategies, _ = solution(defects - 2 * (defects.sum(3, keepdims=True) - defects), iterations=10)
    assert np.array(strategies).tolist() == [[0, 1]] * 3


def test_pikl_finds_the_regularised_equilibrium_and_a_strong_pull_keeps_the_policy():
    matrix = np.array([[1, -1], [-1, 1]])
    priors = [np.array([0.9, 0.1]), np.array([0.5, 0.5])]
    rows, columns = solution(zero_sum(matrix), pull=1.0, priors=priors).strategies
    assert rows == pytest.approx(train_sl.softmax(np.log(priors[0]) + matrix @ columns), abs=0.03)
    assert columns == pytest.approx(train_sl.softmax(-rows @ matrix), abs=0.03) and columns[1] > 0.65
    assert solution(zero_sum(matrix), 20, 1e4, priors).strategies[0] == pytest.approx(priors[0], abs=1e-3)


def test_search_takes_the_centres_that_the_values_ask_for(model, monkeypatch):
    def centres(_, asked, press, draw_size):
        return np.array([np.bincount(each.board[positions.CENTRE_OWNER], minlength=8)[1:] / 34 for each in asked])

    monkeypatch.setattr(train_sl, "values_of", centres)
    searcher = train_sl.load(model, search=True, power="france", search_candidates=100, search_temperature=9)
    (answer,) = train_sl.predict(searcher, [write("position.txt", POSITION[:2])])
    assert answer["powers"]["FRANCE"]["expected_score"] > 4.9 / 34
    assert all(each["order"].split()[-1][:3] in "BEL MUN SPA POR" for each in answer["powers"]["FRANCE"]["orders"])


@pytest.mark.parametrize("variant", ["small", "joint", "transformer"])
def test_predict_with_search_lists_candidates_that_keep_forced_orders(games, variant):
    train(games, VARIANTS[variant])
    flags = (
        "predict --model run --search",
        SMALL,
        "--input",
        write("position.txt", POSITION),
        "--force",
        Path("A BUR H"),
    )
    result = call(*flags)
    assert "lists no centres" in result.err and result.out == call(*flags).out != call(*flags, "--seed 1").out
    france = result.json["powers"]["FRANCE"]
    candidates = france["candidates"]
    assert [each["order"] for each in france["orders"]] == candidates[0]["orders"] and 1 < len(candidates) <= 4
    assert all("A BUR H" in each["orders"] for each in candidates)
    assert sum(each["probability"] for each in candidates) == pytest.approx(1, abs=1e-3)
    mean = sum(each["probability"] * each["expected_score"] for each in candidates)
    assert france["expected_score"] == pytest.approx(mean, abs=1e-3)


def test_a_candidates_probability_is_the_product_of_its_orders(model):
    game = engine.new_game()
    loaded = train_sl.load(model, search=True, power="ITALY", search_candidates=3, search_iterations=1)
    for candidate in train_sl.predict(loaded, [game])[0]["powers"]["ITALY"]["candidates"]:
        forced = train_sl.predict(train_sl.load(model, force=candidate["orders"]), [game])[0]["powers"]["ITALY"]
        product = np.prod([each["probability"] for each in forced["orders"]])
        assert candidate["policy_probability"] == pytest.approx(product, rel=0.02)


def test_a_value_model_of_its_own(games, model):
    train(games, "--has_policy false --use_history false --value_horizon 2 --lr 0.05")
    flags = "predict --search", SMALL, "--power italy --output out.json --input", write("position.txt", POSITION)
    outputs = []
    for value_model in ("", "--value_model run"):
        assert call(*flags, "--model", model, value_model).status == 0
        outputs.append(json.loads(Path("out.json").read_text())["powers"])
    assert list(outputs[0]) == ["ITALY"] and outputs[0] != outputs[1]
    assert call(*flags, "--model run").refused("policy")
    train(games, "--has_value false", run="policy")
    assert call(*flags, "--model policy").refused("--value_model")


def test_one_powers_advice_is_a_table_and_a_picture(model):
    flags = "predict --power France --alternatives 2 --svg board.svg --model", model
    table = call(*flags, "--search", SMALL, "--input", write("club.txt", POSITION)).out
    assert table.startswith('FRANCE in F1901M of "club": expected score 0.') and "A RUH H" not in table
    assert re.search(r"\nA BUR .* \d+% +A BUR .*\(\d+%\), A BUR", table) and re.search(r"\n\d+% +0\.\d+ +none\n", table)
    layers = [each for each in ElementTree.parse("board.svg").iter() if each.get("id") in ("Layer1", "Layer2")]
    assert sum(map(len, layers)) == 2
    winter = write("winter.txt", ["W1901A", "France: A PAR", "France centres: PAR"])
    result = call(*flags, "--search --input", winter)
    assert "No orders are due" in result.out and "only moves are searched" in result.err


def test_the_agent_plays_beside_careless_players(model):
    agent = train_sl.Agent(train_sl.load(model, search=True, search_candidates=3, search_iterations=2))
    game = engine.new_game()
    while game.get_current_phase() != "F1902M":
        orders = agent.orders(game, "Turkey")
        if game.phase_type == "M":
            legal = game.get_all_possible_orders()
            assert len(orders) == len(game.get_units("TURKEY")) and all(each in legal[each[2:5]] for each in orders)
            game.set_orders("FRANCE", ["A MUN - BUR"])
        game.set_orders("TURKEY", orders)
        game.process()
    game.draw()
    assert agent.orders(game, "TURKEY") == []


BOT = """import os, random

def wanderer(game, power):
    print("thinking")
    if game.game_id == os.environ.get("FAILS_IN"):
        return lost()
    legal = game.get_all_possible_orders()
    orders = [random.choice(sorted(legal[place])) for place in game.get_orderable_locations(power)]
    game.process()  # on its own copy
    return orders

def lost():
    return {}["way"]

def careless(game, power):
    return ["A Paris - Burgundy", "A PAR H", "A MAR - MOS", "A MUN H", "dance"] if game.phase_type == "M" else []

def silent(game, power):
    pass
"""


def test_seven_different_seats(model):
    write("bot.py", [BOT])
    names = ["search", "self", "greedy", "random", "bot.py:wanderer", f"search:{model}", str(model / "best.pth")]
    flags = "play --games 2 --last_year 1901 --save_games out.jsonl", SMALL, "--model", model, "--players", *names
    result = call(*flags)
    players = result.json["players"]
    assert sum(each["score"] for each in players) == pytest.approx(1) and "bot.py:wanderer" in result.err
    assert [each["name"] for each in players[:5]] == names[:5] and not any(each["illegal_orders"] for each in players)
    saved = read_games(Path("out.jsonl"))
    assert saved[1]["players"]["ENGLAND"] == "search" and len({*saved[0]["players"].values()}) == 7
    assert str(model.parent) not in Path("out.jsonl").read_text()
    assert call(*flags).json == result.json and not list(Path("cache").glob("sl-play-*"))


def test_a_bots_illegal_orders_are_counted_and_left_out():
    write("bot.py", [BOT])
    result = call("play --games 3 --last_year 1901 --save_games out.jsonl --players bot.py:careless greedy").json
    french = read_games(Path("out.jsonl"))[2]["phases"][0]["orders"]["FRANCE"]
    assert french == ["A PAR - BUR"] and result["illegal_orders"] in (28, 29)
    assert call("play --players bot.py:silent greedy").refused("gave None for AUSTRIA in S1901M", "must return a list")


def test_a_bots_exception_has_its_traceback_and_the_tournament_goes_on_after_it(monkeypatch):
    write("bot.py", [BOT])
    flags = "play --games 3 --last_year 1901 --save_games out.jsonl --players greedy bot.py:wanderer"
    unbroken = call(flags).json

    def stop():
        with monkeypatch.context() as patch:
            patch.setenv("FAILS_IN", "play_0_2")
            return call(flags)

    failed = stop()
    assert failed.status == 1 and "in S1901M of play_0_2" in failed.err and "KeyError: 'way'" in failed.err
    assert re.findall(r'File ".*/(.*)", line \d+, in (.*)', failed.err) == [("bot.py", "wanderer"), ("bot.py", "lost")]
    assert "going on" not in call(flags, "--seed 1").err
    resumed = call(flags)
    assert "going on after 2 of 3 games" in resumed.err and resumed.json == unbroken
    assert len(read_games(Path("out.jsonl"))) == 3
    stop()
    assert "going on" not in call(flags, "--resume restart").err
    stop()
    write("bot.py", [BOT, "CHANGED = True"])
    assert "going on" not in call(flags).err


def test_an_output_that_cannot_be_written_loses_no_game():
    Path("taken").mkdir()
    flags = "play --games 2 --last_year 1901 --players greedy random"
    assert call(flags, "--output taken").refused("is a folder")
    assert "going on after 2 of 2 games" in call(flags).err


@pytest.mark.slow
def test_two_processes_play_the_same_games(model):
    flags = "play --search --opponent greedy --games 3 --last_year 1901 --device cpu", SMALL, "--model", model
    assert launch(*flags, processes=2).json == call(*flags).json


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("play --players self greedy random", "two names"),
        ("play --players self greedy --search", "leave out --opponent and --search"),
        ("play --players random greedy", "--model would have no seat"),
        ("play --search_lambda 0.1", "give --search too"),
        ("predict --value_model x.pth", "give --search too"),
        ("play --opponent search:nothing", "is no model"),
        ("play --opponent nothing.py:bot", "there is no Python file"),
    ],
)
def test_seats_and_settings_that_cannot_be_obeyed(model, flags, phrase):
    assert call(flags, "--model", model).refused(phrase)


MARKUP = "</script><img src=x onerror='document.title=1'>@MAP@"


def replay_of(games, *flags):
    game = read_games(games)[0] | {"id": MARKUP, "players": dict.fromkeys(POWERS, MARKUP)}
    game["phases"] = game["phases"][:4]
    game["phases"][1]["orders"]["ITALY"].append(MARKUP)
    result = call("replay --output page.html --input", write_games("game.json", [game]), *flags)
    assert result.status == 0 and "1 order(s) are listed, but not drawn" in result.err, result.err
    return Path("page.html").read_text()


def test_a_replay_has_the_models_values_and_no_markup_of_the_user(games, model):
    page = replay_of(games, "--model", model)
    assert "<img" not in page and len(page) < 200_000
    content = json.loads(re.search('id="game">(.*?)</script>', page)[1])
    assert content["id"] == MARKUP and content["players"] == [MARKUP] * 7
    frame = content["frames"][1]
    answer = call("predict --input game.json --phase", frame["name"], "--model", model).json
    assert frame["values"] == pytest.approx([each["expected_score"] for each in answer["powers"].values()], abs=1e-3)
    assert call("replay --input", games).refused("second game", "--game 1")
    assert call("replay --game 9 --input", games).refused("these 4 games")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_a_phase_with_the_users_text_as_text(games, model):
    keys = "next.click(); back.click(); document.dispatchEvent(new KeyboardEvent('keydown', {key: 'ArrowLeft'}))"
    write("page.html", [replay_of(games, "--model", model), f"<script>{keys}</script>"])
    _, phase, linked, _ = next(reading.read_games("game.json")).phases
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --user-data-dir=profile --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    address = f"{Path('page.html').absolute().as_uri()}#{linked.state.name}"
    shown = subprocess.run(["chromium", *flags.split(), address], capture_output=True, text=True, timeout=120).stdout
    shown = re.sub(r"(?s)<script.*?</script>", "", shown)
    assert f'<b id="phase">{phase.state.name}</b>' in shown and "<img" not in shown
    assert shown.count(html.escape(MARKUP, quote=False)) == 10  # the title, the heading, the players and the order
    assert len(re.findall('href="#(Army|Fleet)"', shown)) == sum(map(len, phase.state.units))
    assert shown.count('fill="none" stroke-width="1.5"') == 7
