"""With no flag to ask for it: held-out games stay out of training, scores cover their games, and no input is lost."""

import copy
import gzip
import json
import math
import os
import resource
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import records, status, stored, write
from hypothesis import given, settings
from hypothesis import strategies as st
from sl_helpers import SHAPE, both_sets, call, ids_in, read_games, tiny, train, until, write_games

import train_sl
from common.cli.errors import InputError, RunError
from tasks.sl import demo, engine, workers
from tasks.sl.board import POWERS
from tasks.sl.orders import vocabulary


@pytest.fixture(scope="module")
def model(games, tmp_path_factory):
    """A run whose filters would leave few rows of other games."""
    folder = tmp_path_factory.mktemp("model") / "run"
    train(games, "--only_with_min_final_score 5 --exclude_n_holds 1 --valid_missing_orders drop", run=folder)
    return folder


def put(name, games):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return write_games(name, games)


def one_phase(name, units, centres, orders):
    state = {"units": units, "centers": centres}
    return {"id": "g", "phases": [{"name": name, "state": state, "orders": orders}, {"name": "F1909M", "state": state}]}


# Held-out games


@pytest.mark.parametrize("name", ["test.jsonl", "Test/a.jsonl", "2020/myTestSet.json", "games_valid.jsonl"])
@pytest.mark.parametrize("flags", ["--data_dir d", "--train_set_path d --val_set_path d/valid.jsonl"])
def test_what_is_named_as_held_out_is_never_trained_on(games, name, flags):
    first, second, third, fourth = (until(game, 5) for game in read_games(games))
    put("d/games.jsonl", [first, second, until(third, 3, id="renamed")])
    put("d/valid.jsonl", [fourth])
    put(f"d/{name}", [third])
    training, valid = both_sets(flags)
    assert (ids_in(training), ids_in(valid)) == ({first["id"], second["id"]}, {fourth["id"]})


def test_a_test_file_is_held_out_beside_train_files_and_under_a_limit(games):
    first, second, third, fourth = (until(game, 5) for game in read_games(games))
    put("d/train.jsonl", [third, fourth, first])
    put("d/valid.jsonl", [second, third])
    put("d/test.jsonl", [fourth])
    log = call("prepare", SHAPE, "--data_dir d").err
    assert all(
        f"1 training game(s) were left out, as they are also in the {x} set" in log for x in ("test", "validation")
    )
    assert call("prepare", SHAPE, "--data_dir d --limit_n_games 1").refused("nothing is left to train on")
    assert call("prepare", SHAPE, "--train_set_path d/test.jsonl").refused("named as a test set", "rename")
    assert call("prepare", SHAPE, "--train_set_path d/train.jsonl --val_set_path d/train.jsonl").refused("nothing")
    assert ids_in(both_sets("--skip_validation --train_set_path d/valid.jsonl")[0]) == {second["id"], third["id"]}


def test_a_run_of_format_1_keeps_its_split(games):
    first, second, third, fourth = (until(game, 5) for game in read_games(games))
    put("d/games.jsonl", [first, until(second, 3), until(second, 4, id="renamed")])
    put("d/valid.jsonl", [second])
    put("d/test.jsonl", [third, fourth])
    assert ids_in(both_sets("--data_dir d", first_format=1)[0]) == {first["id"], "renamed", third["id"], fourth["id"]}
    assert ids_in(both_sets("--data_dir d")[0]) == {first["id"]}


def test_the_folders_of_the_place_of_work_name_no_split(games, monkeypatch):
    first, second, *_ = (until(game, 3) for game in read_games(games))
    paths = [Path(put(name, [game])).resolve() for name, game in (("dev/a.jsonl", first), ("mnt/b.jsonl", second))]
    monkeypatch.chdir("dev")
    assert ids_in(both_sets("--skip_validation --train_set_path", *paths)[0]) == {first["id"], second["id"]}
    assert ids_in(both_sets("--skip_validation --train_set_path ..")[0]) == {second["id"]}


@settings(max_examples=15)
@given(st.data())
def test_no_held_out_game_is_trained_on_at_any_stage_or_under_any_name(games, drawn):
    played, folder = read_games(games), Path(tempfile.mkdtemp(dir="."))
    saves = st.tuples(st.integers(0, 3), st.integers(2, 6), st.booleans())
    files = {"games": drawn.draw(st.lists(saves, min_size=2, max_size=6))}
    files |= {name: drawn.draw(st.lists(saves, max_size=2)) for name in ("valid", "test")}
    for name, chosen in files.items():
        if chosen:
            ids = [f"{number} {name} {length}" if renamed else f"{number}" for number, length, renamed in chosen]
            games_of_file = [until(played[x[0]], x[1], id=game_id) for x, game_id in zip(chosen, ids, strict=True)]
            put(folder / f"{name}.jsonl", games_of_file)
    free = {x[0] for x in files["games"]} - {x[0] for x in files["valid"] + files["test"]}
    try:
        training, valid = both_sets("--val_set_pct 0.4 --data_dir", folder)
    except InputError:
        assert len(free) < (1 if files["valid"] else 2)
        return
    trained_on, validated_on = ({int(name[0]) for name in ids_in(dataset)} for dataset in (training, valid))
    assert trained_on == free - validated_on and not trained_on & validated_on


def test_an_excerpt_or_a_branch_of_a_held_out_game_is_not_trained_on(games):
    first, second, *_ = read_games(games)
    branch = copy.deepcopy(second) | {"id": "branch"}
    branch["phases"][-2]["orders"] = {}
    excerpt = second | {"id": "excerpt", "phases": second["phases"][1:4]}
    flags = "--train_set_path", put("a.jsonl", [first, branch, excerpt]), "--val_set_path", put("b.jsonl", [second])
    assert ids_in(both_sets(*flags)[0]) == {first["id"]}


# Scores


@pytest.mark.parametrize("name", ["cut.jsonl.gz", "cut.jsonl", "cut.json"])
def test_a_file_that_is_cut_off_is_refused(games, model, name):
    played = [until(game, 3) for game in read_games(games)]
    text = json.dumps(played, indent=1) if name == "cut.json" else "\n".join(map(json.dumps, played))
    content = gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()
    Path(name).write_bytes(content[: len(content) * 7 // 8])
    assert call("eval --skip_unreadable --model", model, "--input", name).refused(name, "cut off")
    assert call(SHAPE, "--train_set_path", name).refused(name, "cut off")


def test_an_unreadable_game_or_order_stops_a_score(games, model):
    first, second, third, _ = (until(game, 3) for game in read_games(games))
    put("some.jsonl", [first, second | {"map": "ancmed"}])
    assert call("eval --input some.jsonl --model", model).refused(
        "some.jsonl, line 2", "other map", "--skip_unreadable"
    )
    assert call(tiny(games), "--val_set_path some.jsonl").refused("some.jsonl, line 2", "other map")
    result = call("eval --input some.jsonl --skip_unreadable --model", model).json
    assert (result["n_games"], result["n_unreadable_games"]) == (1, 1)
    third["phases"][0]["orders"]["FRANCE"] = ["A PAR - XYZ"]
    assert call("eval --model", model, "--input", put("typo.json", [third])).refused(
        "'A PAR - XYZ', of FRANCE in S1901M"
    )


def test_a_score_covers_every_order_whatever_filters_the_model_was_trained_with(games, model):
    phases = [phase for game in read_games(games) for phase in game["phases"][:-1]]
    waivers = 1  # once, the order that England leaves out is its only build
    given_orders = [orders for phase in phases for orders in phase["orders"].values() if orders]
    steps = sum(1 if orders[0].endswith(" B") else len(orders) for orders in given_orders)  # builds are one choice
    result = call("eval --input", games, "--model", model).json
    assert (result["n"], result["n_rows"], result["n_positions"]) == (
        steps + waivers,
        len(given_orders) + waivers,
        len(phases),
    )
    assert (result["n_games"], result["n_rows_left_out"]) == (4, 0)
    strict = call("eval --valid_missing_orders drop --input", games, "--model", model).json
    assert strict["n_rows"] + strict["n_rows_left_out"] == result["n_rows"] and strict["n"] < steps
    assert records(model, "valid/loss")[-1]["n"] == call("eval --model", model / "checkpoint.pth").json["n"]


SEAS = ["F TYS", "F WES", "F MAO", "F ENG", "F NTH"]
CONVOYED = {"ITALY": ["A NAP", *SEAS]}, {"ITALY": ["ROM"]}
BUILDING = {"ITALY": ["A TUS"]}, {"ITALY": ["ROM", "NAP", "VEN"]}


@pytest.mark.parametrize(
    ("phase", "position", "orders", "flags"),
    [
        ("S1905M", CONVOYED, ["A NAP - NWY VIA"], ""),
        ("S1905M", CONVOYED, ["A NAP - NWY VIA"], "--return_hold_for_invalid"),
        ("S1905M", CONVOYED, ["A NAP - MOS"], ""),
        ("W1905A", BUILDING, ["A ROM B"], ""),
        ("W1905A", BUILDING, ["A ROM B"], "--valid_missing_orders drop"),
    ],
)
def test_an_order_that_the_model_cannot_give_counts_against_it(model, phase, position, orders, flags):
    game = put("game.json", [one_phase(phase, *position, {"ITALY": orders})])
    result = call("eval --input", game, "--model", model, flags).json
    assert (result["n"], result["n_impossible"], result["p_accuracy"]) == (1, 1, 0)
    assert result["p_loss"] == pytest.approx(math.log(len(vocabulary())))


def test_eval_of_a_run_of_format_1_scores_the_rows_that_it_validated_on(games):
    game = one_phase("W1905A", *BUILDING, {"ITALY": ["A ROM B", "A VEN B"]})
    with_waiver = one_phase("W1906A", *BUILDING, {"ITALY": ["A ROM B"]})
    train(games, "--valid_missing_orders drop --val_set_path", put("b.jsonl", [game, with_waiver]))
    assert call("eval --model run").json["n"] == 2
    torch.save(torch.load("run/best.pth") | {"first_format": 1}, "run/early.pth")
    result = call("eval --model run/early.pth").json
    assert (result["n"], result["n_impossible"], result["n_rows_left_out"]) == (1, 0, 1)
    assert call("eval --model run/early.pth --valid_missing_orders skip").json["n"] == 2


def test_a_folder_of_several_splits_has_no_one_score(games, model):
    for name, game in zip(("train", "test"), read_games(games), strict=False):
        put(f"d/{name}.jsonl", [game])
    assert call("eval --input d --model", model).refused("several splits")


def test_after_the_validation_set_changes_eval_refuses_and_bests_start_anew(games):
    played = [until(game, 4) for game in read_games(games)]
    flags = SHAPE, "--run_dir run --max_steps 2 --train_set_path", put("a.jsonl", played[:2]), "--val_set_path b.jsonl"
    put("b.jsonl", played[2:3])
    assert call(*flags).status == 0
    assert call("eval --model", shutil.copy("run/best.pth", "shared.pth")).refused("give --input")
    assert str(Path.cwd()) not in str({key: value for key, value in stored().items() if key != "model"})
    put("b.jsonl", played[3:])
    assert call("eval --model run").refused("val_set_path has changed", "--input")
    assert call(*flags).refused("val_set_path has changed")
    assert call(*flags, "--resume force").status == 0
    loss = call("eval --model run").json["loss"]
    assert records()[-1]["valid/loss"] == pytest.approx(loss) and Path("run/until-2-best.pth").exists()


def test_press_reaches_only_a_model_that_learned_it(games, model):
    game = until(read_games(games)[0], 3)
    seats = {power: {"logit_rating": 0, "total": 9} for power in POWERS}
    metadata = put("meta.json", [{record["id"]: seats | {"press_type": "Regular"} for record in read_games(games)}])
    scored = "eval --input", put("talk.json", [game | {"is_full_press": True}])
    assert call(*scored, "--model", model).json == call(*scored, "--model", model, "--metadata_path", metadata).json
    train(games, "--metadata_path", metadata)
    assert call(*scored, "--model run").json == call(*scored, "--model run --metadata_path", metadata).json


# Settings


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("predict --scoring dss", "--num_scoring_systems 2"),
        ("play --press", "--metadata_path"),
        ("predict --activation gelu", "was relu in training"),
        ("predict --waive_builds", "was False in training"),
        ("eval --temperature 1", "is for predict, play"),
        ("play --phase S1902M", "is for predict"),
        ("play --opponent my_bot.py", "name a function in it"),
        ("eval --min_total_games 3", "--metadata_path"),
        ("eval --missing_orders hold", "was drop in training"),
        ("predict --output orders.csv", "written as JSON"),
    ],
)
def test_what_a_stored_model_cannot_obey_is_refused(model, flags, phrase):
    assert call(flags, "--model", model).refused(phrase)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--config base_2021", "--min_rating_percentile 0 --min_total_games 0"),
        ("--warmup_steps 3", "needs another --schedule"),
        ("--warmup_epochs 9 --num_epochs 2", "Lower --warmup_epochs"),
        ("--schedule noam --warmup_steps 900 --num_epochs 2", "Lower --warmup_steps"),
        ("--use_agent_power true", "cannot be obeyed"),
        ("--checkpoint .", "--init_from"),
        ("--model run", "give --init_from"),
    ],
)
def test_what_training_cannot_obey_is_refused(games, flags, phrase):
    assert call(tiny(games), flags).refused(phrase)


def test_a_config_is_refused_if_its_schedule_would_pass_over_its_warm_up(games):
    write("mine.yaml", ["warmup_steps: 100"])
    assert call(tiny(games), "--config mine.yaml").refused("--warmup_steps needs another --schedule")
    train(games, "--config demo --schedule epoch --max_steps 0 --skip_validation")


def test_a_bundled_warm_up_follows_the_data_and_stays_when_the_run_resumes(games):
    flags = "--config droidippy --num_epochs 4 --epoch_max_batches 5 --tactics_size 0 --skip_validation"
    train(games, flags, "--max_steps 1 --decay_steps 99")
    train(games, flags, "--max_steps 2 --decay_steps 99 --num_epochs 90")
    assert stored()["config"]["warmup_steps"] == 2
    train(games, "--schedule linear --warmup_steps 500 --max_steps 1 --skip_validation", run="trial")


def test_samples_move_on_from_call_to_call_and_a_seed_repeats_them(model):
    def samples(**settings):
        loaded = train_sl.load(model, temperature=1.0, **settings)
        answers = [train_sl.predict(loaded, [engine.new_game()])[0]["powers"] for _ in range(3)]
        return [str([order["order"] for power in answer.values() for order in power["orders"]]) for answer in answers]

    assert len(set(samples())) == 3 and samples(seed=4) == samples(seed=4) != samples(seed=5)
    for ignored in ({"svg": "board.svg"}, {"num_heads": 4}, {"scoring": "dss"}):
        with pytest.raises(InputError):
            train_sl.load(model, **ignored)


# Files


@pytest.mark.parametrize(
    ("flags", "victim"),
    [
        ("predict --input g.json --svg g.json", "g.json"),
        ("predict --input g.json g-2.json --svg g.json.svg --output g.json-2.svg", "g.json"),
        ("predict --input d --svg d/g.json", "d/g-2.json"),
        ("predict --input d --micro_batch 1 --svg d/z.json", "d/z.json"),
        ("play --save_games x.pth", "x.pth"),
        ("play --opponent y.pth --save_games y.pth", "y.pth"),
        ("eval --input g.svg --picture g.svg", "g.svg"),
        ("eval --input d --output d/z.json", "d/z.json"),
    ],
)
def test_no_output_replaces_an_input(games, model, flags, victim):
    for name in ("g.json", "g-2.json", "g.svg", "d/g-2.json", "d/z.json"):
        put(name, [until(read_games(games)[0], 2)])
    for name in ("x.pth", "y.pth"):
        shutil.copy(model / "best.pth", name)
    before = Path(victim).read_bytes()
    assert call(flags, "--model x.pth").refused("name another file") and Path(victim).read_bytes() == before


def test_a_further_picture_replaces_only_a_picture_of_a_board(games, model):
    two = put("two.jsonl", [until(game, 2) for game in read_games(games)[:2]])
    write("board-2.svg", ["my drawing"])
    for _ in range(2):
        assert len(call("predict --svg board.svg --input", two, "--model", model).lines) == 2
    assert [path.read_text() for path in Path().glob("*.old-*")] == ["my drawing\n"]


def test_damaged_caches_are_rebuilt():
    flags = SHAPE, "--demo_games 2 --max_steps 1 --run_dir"
    assert call(*flags, "one").status == 0
    for path in (*Path("cache").glob("*/data.h5"), Path(demo.write(Path("cache"), 2))):
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert call(*flags, "other").status == 0
    torch.testing.assert_close(stored("one")["model"], stored("other")["model"], rtol=0, atol=0)


def test_a_full_disk_gives_one_message_and_leaves_no_part_of_a_cache(games):
    many = put("many.jsonl", [until(game, end) for game in read_games(games) for end in (3, 4, 5, 6)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (48 << 10, limits[1]))
    try:
        result = call(SHAPE, "--run_dir run --num_dataloader_workers 2 --train_set_path", many)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.status == 1 and "could not be written" in result.err and "Traceback" not in result.err
    assert status()["state"] == "failed" and not list(Path("cache").glob("sl-*/*data.h5"))


def dies_late(task):
    return os._exit(1) if task > workers.WITHOUT_WORKERS else task


def test_the_death_of_a_worker_is_explained():
    with pytest.raises(RunError, match="--num_dataloader_workers"):
        list(workers.in_parallel(dies_late, range(12), 2))
