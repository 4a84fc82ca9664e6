"""The real commands of train_sl.py."""

import json
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import assert_same_run, last_step, records, started, status, stored, wait_for, write
from sl_helpers import (
    AUGMENTED,
    FEATURES,
    JOINT,
    SHAPE,
    VARIANTS,
    call,
    command,
    launch,
    read_games,
    tiny,
    train,
    write_games,
)

import train_sl
from tasks.sl import engine, reading
from tasks.sl.board import POWERS

NOISY = (
    f"{FEATURES} {AUGMENTED} {JOINT} --shuffle_locs --encoder_dropout 0.1 --lstm_dropout 0.1 --encoder_layerdrop 0.1"
)


def about(number):
    """One step of the rounding, and no more."""
    return pytest.approx(float(number), abs=1.5e-4)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    flags = "--config demo --demo_games 14 --max_steps 70 --batch_size 64 --device cpu"
    result = call(flags, "--run_dir", folder / "run", "--cache_dir", folder / "cache")
    assert result.status == 0 and "synthetic" in result.err and "train_sl.py predict" in result.err, result.err
    return folder / "run"


@pytest.mark.pictures
def test_the_demo_learns_and_eval_repeats_its_validation(learned):
    printed = call("eval --picture out/map.png --model", learned).json
    assert printed["movement_accuracy"] > 0.6 and printed["v_loss"] < 0.02
    best = min(records(learned, having="valid/loss"), key=lambda record: record["valid/loss"])
    assert printed == pytest.approx({key[6:]: value for key, value in best.items() if key.startswith("valid/")})
    assert printed["loss"] == pytest.approx(0.3 * printed["p_loss"] + 0.7 * printed["v_loss"])
    splits = "total step.0 loc.PAR type.- type.B season.W year.1901"
    assert {f"p_accuracy.{name}" for name in splits.split()} | {"v_loss.year.1905", "v_accuracy"} < printed.keys()
    assert "p_accuracy.year.1910" not in printed and Path("out/map.png").stat().st_size > 50_000
    kept = {"best.pth", "best-p_loss.pth", "best-v_loss.pth", "provinces.png", "curves.png"}
    assert kept < {path.name for path in learned.iterdir()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_trains_evaluates_and_predicts(games, variant):
    train(games, VARIANTS[variant])
    printed, answers = call("eval --model run").json, call("predict --model run --input", games).lines
    policy, value = variant != "value_only", variant != "policy_only"
    assert ("p_accuracy" in printed, "v_accuracy" in printed) == (policy, value) and np.isfinite(printed["loss"])
    assert ("valid_all/p_loss" in printed) == ("--all_powers" in VARIANTS[variant])
    assert ("train/p_loss" in records()[0], "optim/value_decoder_grad_norm" in records()[0]) == (policy, value)
    france = json.loads(answers[0])["powers"]["FRANCE"]
    assert len(answers) == 4 and ("orders" in france, "expected_score" in france) == (policy, value)


def test_predicted_orders_are_legal_and_complete_in_every_phase(games, learned):
    for game in reading.read_games(str(games)):
        record = next(each for each in read_games(games) if each["id"] == game.id)
        cut = [record | {"phases": record["phases"][: index + 1]} for index in range(len(game.phases))]
        for phase, answer in zip(
            game.phases, train_sl.predict(train_sl.load(learned, temperature=3), cut), strict=True
        ):
            board = engine.game_at(phase.state)
            assert sum(own["expected_score"] for own in answer["powers"].values()) == pytest.approx(1, abs=1e-3)
            for power, own in answer["powers"].items():
                board.set_orders(power, [each["order"] for each in own["orders"]])
                due = abs(board.get_state()["builds"][power]["count"])
                due = due if phase.state.name[-1] == "A" else len(board.get_orderable_locations(power))
                assert len(board.get_orders(power)) == len(own["orders"]) == due and not board.error


def test_predict_with_a_phase_forced_orders_and_a_picture(games, learned):
    base = "predict --phase s1901m --input", write_games("game.json", read_games(games)[:1]), "--model", learned
    answer = call(*base, "--alternatives 50 --svg board.svg --force", Path("a par s a mar - bur")).json
    orders = {each["order"]: each for each in answer["powers"]["FRANCE"]["orders"]}
    forced = orders["A PAR S A MAR - BUR"]
    assert answer["phase"] == "S1901M" and len(orders) == 3
    assert forced["probability"] + sum(forced["alternatives"].values()) == pytest.approx(1, abs=2e-3)
    layer = next(each for each in ElementTree.parse("board.svg").iter() if each.get("id") == "OrderLayer")
    assert sum(len(part) for part in layer) >= 20
    # The command may multiply with another library than a notebook does (common/cpu.py), which moves a last digit.
    from_python = train_sl.predict(train_sl.load(learned), [engine.new_game()])[0]["powers"]
    assert from_python == json.loads(call(*base).out, parse_float=about)["powers"]
    assert call(*base, "--force", Path("A PAR - MOS")).refused("A PAR - MOS", "not among the legal orders")
    assert call(*base, "--force", Path("A PAR H"), Path("A PAR - BUR")).refused("two orders")
    assert call(*base, "--phase S1950M").refused("has no phase S1950M", "from S1901M")
    assert call(*base, "--input", write("bad.json", ["", "{]}"])).refused("bad.json, line 2", "not valid JSON")
    over = engine.new_game()
    over.draw()
    final = train_sl.predict(train_sl.load(learned), [over])[0]
    assert final["phase"] == "COMPLETED" and final["powers"]["RUSSIA"] == {"orders": [], "expected_score": 0.2286}


def test_play(learned):
    from diplomacy.utils.export import is_valid_saved_game

    result = call("play --opponent random --games 3 --last_year 1903 --save_games out.jsonl --model", learned).json
    assert result["games"] == 3 and result["score"] > 1 / 7 and list(result["score_by_power"]) == list(POWERS[:3])
    assert result["score_error"] > 0 and result["win_rate_interval"] == pytest.approx([0, 0.5615], abs=1e-3)
    saved = read_games(Path("out.jsonl"))
    assert len(saved) == 3 and all(map(is_valid_saved_game, saved))
    assert "read 3 games" in call("eval --input out.jsonl --model", learned).err
    for opponent in ("self", "Greedy", learned / "checkpoint.pth"):
        assert call("play --games 1 --last_year 1901 --model", learned, "--opponent", opponent).json["centres"] >= 3
    assert call("play --opponent gredy --model", learned).refused("gredy", "random, greedy")


@pytest.mark.slow
def test_signals_and_sigkill_end_in_the_weights_of_an_unbroken_run(games):
    flags = tiny(games), NOISY, "--max_steps 40 --minor_phase_share 0.5 --periodic_every 2"
    assert call(*flags, "--run_dir unbroken").status == 0
    for step, number, exit_status in [(6, signal.SIGTERM, 75), (18, signal.SIGKILL, -signal.SIGKILL)]:
        with started(command(*flags, "--run_dir run")) as job:
            wait_for(lambda step=step: last_step() >= step)
            job.send_signal(number)
            assert job.wait(120) == exit_status and status()["step"] < 40
    assert call(*flags, "--run_dir run").status == 0
    assert_same_run("run", "unbroken")
    assert Path("run/periodic-2.pth").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "size"), [(2, 40), (3, 9)])
def test_processes_and_micro_batches_do_not_change_the_updates(games, processes, size):
    flags = VARIANTS["joint"], f"--batch_size {size} --value_decoder_clip_grad_norm 1e-4 --lr 1e-4"
    train(games, *flags, run="one")
    result = launch(tiny(games), *flags, "--max_steps 4 --micro_batch 2 --run_dir run", processes=processes)
    assert result.status == 0, result.err
    torch.testing.assert_close(stored()["model"], stored("one")["model"], rtol=0, atol=2e-4)
    for ours, one in zip(records(), records("one"), strict=True):
        assert ours.pop("kind") == one.pop("kind") and ours == pytest.approx(one, rel=1e-4)


def test_limits_fine_tuning_and_refusals(games, trained):
    train(games, FEATURES, "--max_steps none --num_epochs 2 --epoch_max_batches 3 --skip_validation")
    assert (status()["step"], status()["reason"]) == (6, "num_epochs 2") and not Path("run/best.pth").exists()
    assert call("eval --model run").refused("held no games out")
    train(games, "--init_from run --lr 0", run="tuned")
    torch.testing.assert_close(stored("tuned")["model"], stored()["model"])
    assert call(tiny(games), "--run_dir tuned --init_from run").refused("different experiment", "lr was 0")
    assert call("eval --model", trained).refused("is no model of train_sl.py")
    for flags, phrase in [
        ("--all_powers_add_single_chances 1", "need --all_powers"),
        ("--has_value false --value_loss_weight 1", "without a loss"),
        ("--teacher_force 0.5", "must be 1"),
        ("--use_player_ratings", "needs --metadata_path"),
    ]:
        assert call(tiny(games), flags).refused(phrase)


@pytest.mark.parametrize("variant", ["small", "joint", "transformer"])
def test_mixed_precision(games, variant):
    train(games, VARIANTS[variant], run="plain")
    train(games, VARIANTS[variant], "--precision bf16")
    assert records()[-1]["valid/loss"] == pytest.approx(records("plain")[-1]["valid/loss"], rel=0.03)


@pytest.mark.slow
def test_compiling_changes_nothing(games):
    train(games, VARIANTS["small"], run="plain")
    train(games, VARIANTS["small"], "--compile")
    assert records()[-1]["valid/loss"] == pytest.approx(records("plain")[-1]["valid/loss"], rel=1e-3)


def test_the_working_folder_as_data_with_metadata_and_values(games):
    played = read_games(games)
    write_games("some.jsonl", played[:3])
    seats = {power: {"logit_rating": 0, "total": 1} for power in POWERS}
    write_games("validated_players.json", [{game["id"]: seats for game in played[:3]}])
    Path("values").mkdir()
    write_games(f"values/game_{played[0]['id']}.json", [{"S1901M": dict.fromkeys(POWERS, 1 / 7)}])
    flags = SHAPE, "--data_dir . --metadata_path validated_players.json --value_dir values"
    assert "--inner_dim has no effect: --decoder is lstm" in call(*flags, "--max_steps 1 --run_dir run").err
    assert call(*flags, "--max_steps 2 --run_dir run").status == call("eval --model run").status == 0
    assert call("eval --model run --limit_n_games 2").refused("would change which data is held out")
    new = write_games("new.json", played[3:])
    assert call("eval --model run").refused("train_set_path has changed", "--input")
    shutil.rmtree("cache")
    assert "loss" in call("eval --model run --input", new).json
    plain, sampled = (call("predict --model run --input", new, each).out for each in ("", "--top_p 0.9"))
    assert plain != sampled


def test_single_orders_are_scored_as_predict_gives_them(games, learned):
    game = read_games(games)[3]
    printed = call("eval --decode --input", write_games("game.json", [game]), "--model", learned).json
    cut = [game | {"phases": game["phases"][: index + 1]} for index in range(len(game["phases"]) - 1)]
    rows = [
        [order in [each["order"] for each in answer["powers"][power]["orders"]] for order in orders]
        for phase, answer in zip(game["phases"], train_sl.predict(train_sl.load(learned), cut), strict=False)
        for power, orders in phase["orders"].items()
        if orders
    ]
    assert printed["decoded_order_accuracy"] == pytest.approx(np.concatenate(rows).mean())
    assert printed["decoded_row_accuracy"] == pytest.approx(np.mean(list(map(all, rows))))
    assert printed["forced_order_accuracy"] == pytest.approx(printed["p_accuracy"], abs=0.03)
