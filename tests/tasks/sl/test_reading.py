"""Forms of games and orders that users bring, and what is said of those that cannot be read."""

import json
from pathlib import Path

import diplomacy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sl_helpers import corpus_of, names, read_games, reading, state, until, write_games

from common.cli.errors import InputError
from tasks.sl import engine, predict_io, spelling
from tasks.sl import reading as files
from tasks.sl.board import POWERS
from tasks.sl.positions import position_at

CHANNEL = state("S1902M", {"ENGLAND": ["A LON", "F NTH", "F ENG", "A PIC"]})


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("A LON - NTH - BEL", "A LON - BEL VIA"),
        ("a lon-eng-nth-hol", "A LON - HOL VIA"),
        ("A LON - NTH - YOR", "A LON - YOR VIA"),
        ("A LON - BEL VIA NTH", "A LON - BEL VIA"),
        ("F NTH C A LON - NTH - BEL", "F NTH C A LON - BEL"),
        ("A PIC S A LON - NTH - BEL", "A PIC S A LON - BEL"),
        ("A LON - YOR - EDI", None),
        ("F ENG - NTH - HOL", None),
    ],
)
def test_a_convoys_route(written, meant):
    targets = names(reading(CHANNEL, ENGLAND=[written]).position.targets)
    assert [target for target in targets if target] == ([meant] if meant else [])


@given(
    st.lists(st.sampled_from(["NTH", "ENG", "mid", "IRI"]), min_size=1, max_size=5), st.sampled_from([" - ", "-", "->"])
)
def test_any_route_by_sea_is_a_convoy(seas, dash):
    units = {unit[2:5]: unit for unit in CHANNEL.units[1]}
    text = dash.join(["A LON", *seas, "BEL"])
    assert spelling.canonical(text, units, engine.legal_orders(CHANNEL), "M") == "A LON - BEL VIA"


def positions(game):
    return [position_at(game, index).pack().tolist() for index in range(len(game.phases))]


def test_to_dict_is_the_same_game_in_every_phase(games):
    kinds = set()
    for record in read_games(games):
        game = diplomacy.Game(game_id="mine")
        for phase in record["phases"][:-1]:
            engine.give_orders(game, [phase["orders"].get(power) or [] for power in POWERS])
            game.process()
            if (kind := game.get_current_phase()[-1]) in kinds:
                continue
            kinds.add(kind)
            Path("game.json").write_text(json.dumps(game.to_dict(), sort_keys=True))
            (saved,), (snapshot,), (filed,) = (
                predict_io.games_of(x, "utf-8") for x in (game, game.to_dict(), "game.json")
            )
            assert positions(snapshot) == positions(filed) == positions(saved) and snapshot.id == "mine"
    game.draw()
    assert predict_io.games_of(game.to_dict(), "utf-8")[0].phases[-1].state.name == "COMPLETED" and kinds == set("MRA")


def test_a_shared_province_is_named(games):
    game = until(read_games(games)[0], 1)
    game["phases"][0]["state"]["units"]["FRANCE"].append("A MUN")
    with pytest.raises(InputError, match=r"g.json, line 1.*two units share MUN: A MUN of FRANCE and A MUN of GERMANY"):
        list(files.read_games(str(write_games("g.json", [game]))))


@pytest.mark.parametrize(
    ("order", "cause"),
    [("A Paris to Burgundy", "cannot be read"), ("A BUR - BEL", "for no unit"), ("A PAR H", "has an order already")],
)
def test_no_order_that_the_model_is_to_be_shown_is_left_out(games, order, cause):
    record = until(read_games(games)[0], 2)
    record["phases"][0]["orders"]["FRANCE"] = ["A PAR - BUR", order]
    (game,) = files.read_games(str(write_games("g.json", [record])))
    with pytest.raises(InputError, match=f"g.json, line 1: '{order}', of FRANCE in S1901M, .*{cause}"):
        position_at(game, 1)


def test_the_encoding_is_obeyed_and_chat_never_costs_a_game(games):
    game = until(read_games(games)[0], 2, id="café")
    text = json.dumps(game, ensure_ascii=False).replace('"note": ""', '"note": "half an emoji: \\ud83d"')
    Path("g.json").write_bytes(text.encode("cp1252"))
    assert len(corpus_of("g.json").names) == 1
    assert corpus_of("g.json", flags="--encoding cp1252").names == [["café", "g"]]


@settings(max_examples=25)
@given(st.integers(1, 3), st.sampled_from([None, 1]), st.sampled_from(["\n", "\n\n", " ", "list"]), st.floats(0, 1))
def test_games_are_read_in_any_layout_and_a_cut_within_one_is_noticed(games, count, indent, joint, share):
    records = [until(game, 2) for game in read_games(games)[:count]]
    texts = [json.dumps(record, indent=indent) for record in records]
    text = f"[{','.join(texts)}]" if joint == "list" else joint.join(texts)
    Path("g.json").write_text(text)
    assert [game.id for game in files.read_games("g.json")] == [record["id"] for record in records]
    Path("g.json").write_text(text[: -1 - int(share * (len(texts[-1]) - 2))])
    entries = [entry for piece in files.cut("g.json", "utf-8") for entry in files.parse(piece)]
    assert isinstance(entries[-1], files.BadFile) and "g.json, line" in entries[-1].message
