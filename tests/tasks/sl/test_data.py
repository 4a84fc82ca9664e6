"""Orders, positions, files and row filters, on games made here."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from sl_helpers import (
    SHAPE,
    both_sets,
    call,
    corpus_of,
    dataset,
    ids_in,
    names,
    parse,
    read_games,
    reading,
    state,
    tiny,
    write_games,
)

from common.cli.errors import InputError
from tasks.sl import engine, features, spelling, splits, views
from tasks.sl import reading as files
from tasks.sl.board import INDEX, LOCATIONS, POWERS, final_scores, phase_name, phase_number
from tasks.sl.orders import CONVOY, HOLD, MOVE, RETREAT, SUPPORT_HOLD, SUPPORT_MOVE, vocabulary
from tasks.sl.positions import ILLEGAL_ORDER, UNKNOWN_ORDER, Note, Position, position_at

IBERIA = state(
    "F1902M",
    {"FRANCE": ["F MAO", "F GAS", "A BRE", "F POR"], "ITALY": ["F SPA/SC", "A NAF"], "ENGLAND": ["F ENG", "A LON"]},
)


def test_the_vocabulary_has_the_published_counts():
    known = vocabulary()
    kinds = [SUPPORT_MOVE, SUPPORT_HOLD, CONVOY, MOVE, RETREAT, HOLD]
    assert [int((known.kind == kind).sum()) for kind in kinds] == [7457, 833, 2608, 820 + 504, 504, 120]
    assert (len(known) - 2, (known.builds == 1).sum(), (known.builds > 1).sum()) == (13136, 39, 131)
    assert "A LON - ROM VIA" in known.ids and "A NAP - NWY VIA" not in known.ids
    source, destination = INDEX["LON"], 81 + INDEX["BRE"]
    assert known.static[known.ids["F ENG C A LON - BRE"]].tolist() == [
        source,
        destination,
        163,
        164 + CONVOY,
        173 + MOVE,
    ]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("F MAO S F SPA", "F MAO S F SPA/SC"),
        ("F MAO S F GAS - SPA/NC", "F MAO S F GAS - SPA"),
        ("F POR \N{EN DASH} MAO", "F POR - MAO"),
        ("f gas-spa", "F GAS - SPA/NC"),
        ("F MAO -> SPA(nc)", "F MAO - SPA/NC"),
        ("A BRE - POR", "A BRE - POR VIA"),
        ("A BRE - SPA/NC", "A BRE - SPA VIA"),
        ("A BRE - PAR VIA", "A BRE - PAR"),
        ("A BRE - PIC", "A BRE - PIC"),
        ("A BRE - PIC VIA", "A BRE - PIC VIA"),
        ("F MAO C A BRE - POR VIA", "F MAO C A BRE - POR"),
        ("mid support bre", "F MAO S A BRE"),
        ("F MAO - SPA", UNKNOWN_ORDER),  # which coast?
        ("F MAO S A PAR - GAS", ILLEGAL_ORDER),
        ("F POR S A NAF - SPA", "F POR S A NAF - SPA"),
        ("F MAO S A NAF - SPA", ILLEGAL_ORDER),  # its only convoy is the supporter
    ],
)
def test_spellings(written, meant):
    assert [each for each in names(reading(IBERIA, FRANCE=[written]).position.targets) if each] == [meant]


def test_retreats_builds_and_removals():
    dislodged = {"FRANCE": {"A BUR": ["GAS", "PAR"]}}
    retreat = reading(state("S1902R", {"GERMANY": ["A BUR", "A PAR"]}, dislodged=dislodged), FRANCE=["A BUR - GAS"])
    assert names(retreat.position.candidates) == ["A BUR D", "A BUR R GAS"]
    assert names(retreat.position.targets) == ["A BUR R GAS"]

    units = {"RUSSIA": ["A MOS"], "ITALY": ["A ROM", "F ION", "A TYR"]}
    winter = state("W1902A", units, {"RUSSIA": ["MOS", "STP", "WAR", "RUM", "SWE"], "ITALY": ["ROM"]})
    position, notes, _ = reading(winter, RUSSIA=["F STP/NC B", "A WAR B"], ITALY=["F ION D", "A TYR D"])
    assert position.builds.tolist() == [0, 0, 0, 0, -2, 2, 0] and notes[4] == notes[5] == Note.ACTIVE
    assert names(position.targets) == ["A TYR D", "F ION D", "A WAR B;F STP/NC B"]
    full = ["A STP B;A WAR B", "A WAR B;F STP/NC B", "A WAR B;F STP/SC B"]
    assert names(position.without_waivers().candidates_by_step()[2]) == full
    assert {"WAIVE", "A WAR B"} < set(names(position.candidates_by_step()[2]))
    notes = reading(winter, RUSSIA=["A WAR B", "WAIVE"], ITALY=["A ROM D"]).notes
    assert notes[5] & Note.WAIVED and notes[4] & Note.MISSING
    assert reading(winter, RUSSIA=["A MOS B", "A WAR B"]).notes[5] & Note.ILLEGAL


def test_board_channels_and_their_relabelling():
    at = state("S1902R", {"RUSSIA": ["F STP/NC"]}, {"ENGLAND": ["STP"]}, {"ENGLAND": {"A STP": []}})
    board = reading(at).position.board[None]

    def ones(place, labels=range(7), version=3):
        return np.flatnonzero(features.board_channels(board, np.array([labels]), version)[0, INDEX[place]]).tolist()

    # fleet, of Russia; dislodged army, of England; coast; England's centre; Russia's home
    assert ones("STP") == [1, 2 + 5, 11, 13 + 1, 22, 23 + 1, 31 + 5]
    assert ones("STP/NC") == [1, 2 + 5, 22, 23 + 1, 31 + 5] and ones("STP/SC") == [22, 23 + 1, 31 + 5]
    assert (ones("BEL"), ones("NTH")) == ([22, 30], [21])
    assert ones("STP", labels=[1, 2, 3, 4, 5, 6, 0]) == [1, 2 + 6, 11, 13 + 2, 22, 23 + 2, 31 + 6]
    assert ones("BEL", version=1) == [2, 10, 15, 23, 26, 34]
    assert not features.board_channels(0 * board, np.arange(7)[None], 3).any()


def test_final_scores():
    assert final_scores(np.array([18, 16, 0, 0, 0, 0, 0])).tolist() == [[1, 0, 0, 0, 0, 0, 0]] * 2
    np.testing.assert_allclose(final_scores(np.array([12, 16, 0, 0, 0, 0, 0]))[:, :3], [[0.36, 0.64, 0], [0.5, 0.5, 0]])


def test_the_quick_lists_and_the_cache_equal_the_plain_ones(games):
    game, corpus = next(files.read_games(str(games))), corpus_of(games)
    for index, phase in enumerate(game.phases[:-1]):
        quick, plain = engine.legal_orders(phase.state), engine.game_at(phase.state).get_all_possible_orders()
        assert {k: set(v) for k, v in quick.items()} == {k: set(v) for k, v in plain.items()}
        np.testing.assert_equal(tuple(corpus[index]), tuple(position_at(game, index)))
    first, second = corpus[0], corpus[1]
    assert not first.previous_board.any() and (second.previous_board == first.board).all()
    assert sorted(names(second.previous_orders)) == sorted(order for own in game.phases[0].orders for order in own)


@given(st.integers(0, 5000), st.randoms(use_true_random=False))
def test_phases_and_positions_survive_storage(phase, random):
    assert phase_number(phase_name(phase)) == phase
    rng = np.random.default_rng(random.randrange(1 << 30))
    boards = rng.integers(np.array([3, 8, 3, 8, 8, 2, 2])[:, None], size=(2, 7, 81))
    steps, orders = rng.integers(0, 9, 2)
    rest = (rng.integers(-2, len(vocabulary()), size) for size in (orders, steps, steps, steps, steps, 5 * steps))
    position = Position(phase, rng.integers(-5, 5, 7), *boards, *rest)
    np.testing.assert_equal(tuple(Position.unpack(position.pack())), tuple(position))


@given(st.data())
def test_a_legal_order_means_itself_in_any_case_and_spacing(drawn):
    order = drawn.draw(st.sampled_from(names(reading(IBERIA).position.candidates)))
    text = drawn.draw(st.sampled_from([" ", "  ", "\t"])).join(order.split())
    units = {unit[2:5]: unit for own in IBERIA.units for unit in own}
    assert spelling.canonical(f" {text.lower()} ", units, engine.legal_orders(IBERIA), "M") == order


WORDS = st.sampled_from([*"AFHSCRDB-", "VIA", "WAIVE", "MAO", "BRE", "SPA/NC", "SPA/EC", "GAS", "PAR", "XYZ", "/", ""])


@given(st.lists(st.lists(WORDS, max_size=7).map(" ".join) | st.text(max_size=9), max_size=4), st.sampled_from("MA"))
def test_junk_orders_are_noted_and_never_become_illegal_targets(texts, kind):
    at = IBERIA._replace(name="F1902M" if kind == "M" else "W1902A")
    position = reading(
        at._replace(centres=[[], [], ["PAR", "BRE", "MAR", "SPA", "POR"], [], [], [], []]), FRANCE=texts
    )[0]
    assert all(t <= 0 or t in own for t, own in zip(position.targets, position.candidates_by_step(), strict=True))


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["A PAR", "S1901M", "FRANCE", "*F BRE", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["FRANCE", "A PAR", "x"]), inner),
    max_leaves=4,
)


@given(st.sampled_from(["name", "orders", "state", "units", "centers", "retreats"]), JSON)
def test_a_damaged_game_is_read_or_refused_with_a_cause(games, key, value):
    game = json.loads(games.read_text().partition("\n")[0])
    phase = game["phases"][1]
    (phase if key in ("name", "orders", "state") else phase["state"])[key] = value
    (entry,) = files.parse(files.Piece("file", 1, json.dumps(game), "1"))
    if isinstance(entry, files.Unreadable):
        assert entry.reason == "broken game" and "Error" not in entry.message
        return
    try:
        assert position_at(entry.game, 2).name == entry.game.phases[2].state.name
    except InputError as error:  # the damage took a unit that has an order, or made a text that is none
        assert "file, line 1" in str(error) and "correct or remove it" in str(error)


def as_droidippy(game):
    def order(text):
        words = [word.lower() for word in text.split()]
        if words[-1] == "b":
            return f"build {'Army' if words[0] == 'a' else 'Fleet'} {words[1]}"
        longer = {"h": "hold", "-": "move", "r": "move", "s": "support", "c": "convoy", "via": "via convoy"}
        longer |= {"d": "disband", "mao": "mid", "lyo": "gol"}
        return " ".join(longer.get(word, word) for word in words if word not in ("a", "f"))

    for phase in game["phases"]:
        name, at = phase["name"], phase["state"]
        kind = {"M": "Movement", "R": "Retreat", "A": "Adjustment"}[name[-1]]
        yield from (f"PHASE {name[1:5]} {'Spring' if name[0] == 'S' else 'Fall'} {kind}", "POSITIONS")
        for power in POWERS:
            yield from (f"\t{power.title()}: supply {centre.lower()}" for centre in at["centers"][power])
            for kind, place in map(str.split, at["units"][power]):
                what = ("army" if kind[-1] == "A" else "fleet") + "/dislodged" * (kind[0] == "*")
                yield f"\t{power.title()}: {what} {place.lower()}"
        yield from ("ORDERS", *(f"\t{order(text)}" for own in phase["orders"].values() for text in own or []))


def test_every_container_gives_the_same_positions(games):
    played, clean = read_games(games), corpus_of(games).fingerprint.tolist()
    lines = [json.dumps(game) for game in played]
    forms = {
        "windows.JSONL": ("\ufeff" + "\r\n\r\n".join(lines)).encode(),
        "packed.json": gzip.compress("\n".join(lines).encode()),
        "glued.json": "".join(lines).encode(),
        "pretty.json": "\n".join(json.dumps(game, indent=1) for game in played).encode(),
        "list.json": json.dumps(played, indent=1).encode(),
        "line_list.json": json.dumps(played).encode(),
        "paths.txt": "\n".join(f"/my games/game_{n}.json {line}" for n, line in enumerate(lines)).encode(),
        "lower.jsonl": "\n".join(lines).lower().encode(),
        "latin.jsonl": "\n".join(lines).replace('"note": ""', '"note": "café"').encode("latin-1"),
    }
    for name, content in forms.items():
        Path(name).write_bytes(content)
        assert corpus_of(name).fingerprint.tolist() == clean, name
    assert corpus_of("paths.txt").names[2] == [played[2]["id"], "2"]
    Path("folder/deeper").mkdir(parents=True)
    write("folder/README.md", ["no game"])
    write_games("folder/some.jsonl", played[:3])
    write("folder/deeper/game_3.txt", as_droidippy(played[3]))
    assert corpus_of("folder").fingerprint.tolist() == clean
    assert len(corpus_of("folder", flags="--limit_n_games 3").names) == 3


def test_workers_prepare_what_one_process_does(games):
    many = [game | {"phases": game["phases"][:end]} for game in read_games(games) for end in (3, 4, 5, 6)]
    one = corpus_of(write_games("many.jsonl", many))
    two = corpus_of("many.jsonl", flags="--num_dataloader_workers 2 --cache_dir other")
    assert len(one.names) == 16 and one.fingerprint.tolist() == two.fingerprint.tolist()


def test_bad_games_are_counted_and_none_ends_the_preparation(games):
    first, second, third, fourth = read_games(games)
    third["phases"][2]["state"]["units"]["FRANCE"].append("F PAR")
    second["phases"][0]["orders"]["FRANCE"] = ["A PAR - MOS", "F BRE S A MUN", "A MAR H", "A BER H"]
    lines = [json.dumps(first)[:500], *map(json.dumps, [first, first, second, third, first | {"map": "ancmed"}, {}])]
    fourth["phases"][0]["orders"]["FRANCE"] = []
    write("wrong.txt", as_droidippy(fourth))
    result = call("prepare", SHAPE, "--train_set_path wrong.txt", write("a.jsonl", [*lines, "[" * 10**5, "{}"]))
    assert result.status == 0, result.err
    for phrase in [
        "read 2 games", "2 game(s) skipped (not JSON): a.jsonl, line 1", "1 game(s) skipped (same as an earlier game)",
        "1 game(s) skipped (other map): a.jsonl, line 6: other map: 'ancmed'",
        "1 game(s) skipped (broken game): a.jsonl, line 5", "'F PAR' is no unit", "2 game(s) skipped (not a game)",
        "1 game(s) skipped (does not replay)", "1 illegal moves", "1 illegal supports", "1 for no unit",
    ]:  # fmt: skip
        assert phrase in result.err.replace(f"{Path.cwd()}/", ""), phrase
    assert call("prepare --train_set_path", write("b.jsonl", lines[-2:])).refused(
        "b.jsonl: no usable game", "other map"
    )
    assert call("prepare --train_set_path absent").refused("absent: no such file")
    assert call("prepare --train_set_path", write("c.jsonl", lines[1:2])).refused("one game cannot be split")


def test_which_rows_are_valid(games):
    game = read_games(games)[0]
    game["phases"][0]["orders"] |= {
        "AUSTRIA": None,
        "ENGLAND": ["F LON - NTH"],
        "FRANCE": ["A PAR H", "A MAR H", "F BRE H"],
        "GERMANY": ["A MUN - MOS", "A BER - SIL", "F KIE H"],
        "ITALY": ["A ROM S A TUS", "A VEN - TYR", "F NAP H"],
        "RUSSIA": [*game["phases"][0]["orders"]["RUSSIA"], "A UKR H"],
    }

    def first(flags=""):
        return dataset(parse(SHAPE, "--train_set_path", write_games("one.json", [game]), flags))[0]

    def used(flags=""):
        return "".join(power[0] for power, on in zip(POWERS, first(flags).used, strict=True) if on)

    assert (used(), used("--exclude_n_holds 3"), used("--exclude_n_holds 4")) == ("FT", "T", "FT")
    assert (used("--missing_orders hold"), used("--return_hold_for_invalid")) == ("EFT", "FGT")
    position = first("--missing_orders hold --return_hold_for_invalid").position
    assert names(position.targets[position.powers == 1]) == ["F EDI H", "F LON - NTH", "A LVP H"]
    assert "A MUN H" in names(position.targets) and LOCATIONS[position.locations[0]] == "EDI"


def test_ratings_final_scores_and_value_files(games):
    played = read_games(games)

    def rows(flags):
        found = dataset(parse(tiny(games), flags))
        return found, {(int(found.corpus.game[i]), int(p)) for i in found.indices for p in found[i].used.nonzero()[0]}

    table = {
        game["id"]: {"press_type": "NoPress" if number else "Regular"}
        | {power: {"logit_rating": 7 * number + index, "total": index} for index, power in enumerate(POWERS)}
        for number, game in enumerate(played[:2])
    }
    write_games("meta.json", [table])
    found, seats = rows("--metadata_path meta.json")
    assert seats == {(game, power) for game in (0, 1) for power in range(7)}
    assert found[0].press and not found[found.indices[-1]].press and found[0].ratings[1] == pytest.approx(1 / 13)
    assert rows("--metadata_path meta.json --min_rating_percentile 0.5 --min_total_games 5")[1] == {(1, 5), (1, 6)}
    centres = found.corpus.centres
    small = {(g, p) for g in range(4) for p in range(7) if centres[g, p] < 5 <= centres[g].max()}
    assert small and rows("--only_with_min_final_score 5")[1] == rows("--only_with_min_final_score 30")[1] - small
    del table[played[0]["id"]]["ITALY"]["total"]
    with pytest.raises(InputError, match="ITALY needs the numbers"):
        rows(f"--metadata_path {write_games('bad.json', [table])}")

    Path("values").mkdir()
    sos, dss = ({"S1901M": {power: float(power == name) for power in POWERS}} for name in ("ITALY", "TURKEY"))
    write_games(f"values/game_{played[0]['id']}.json", [sos])
    both = {"version": 2, "sos_values_by_phase": sos, "dss_values_by_phase": dss}
    write_games(f"values/game_{played[1]['id']}.json", [both])
    found, _ = rows("--value_dir values")
    assert found[0].scores.argmax(1).tolist() == [4, 4]
    assert found[found.corpus.game.searchsorted(1)].scores.argmax(1).tolist() == [4, 6]
    np.testing.assert_equal(found[1].scores, final_scores(centres[0]))
    valid = both_sets(tiny(games), "--value_dir values --val_set_path", write_games("valid.json", played[1:2]))[1]
    np.testing.assert_equal(valid[0].scores, final_scores(centres[1]))


def test_no_game_is_in_both_sets(games):
    Path("folder").mkdir()
    write_games("folder/all.jsonl", read_games(games))
    assert "in 3 games" in (split := call("prepare", SHAPE, "--data_dir folder").err) and "in 1 games" in split
    write_games("folder/Valid.jsonl", read_games(games)[:2])
    named = call("prepare", SHAPE, "--data_dir folder").err
    assert named.count("in 2 games") == 2


def test_saves_of_one_game_count_once(games):
    played = read_games(games)
    early = [game | {"phases": game["phases"][:4]} for game in played]
    saves = write_games("saves.json", [early[0], played[0], played[1], early[1], early[2] | {"id": played[0]["id"]}])
    corpus = corpus_of(saves)
    assert splits.last_saves(corpus, 1).tolist() == splits.last_saves(corpus, 2).tolist() == [0, 1, 1, 0, 1]
    training, _ = both_sets(tiny(games), "--val_set_path", write_games("early.json", early[1:3]))
    assert ids_in(training) == {played[0]["id"], played[3]["id"]}
    assert "in 3 games" in call("prepare", SHAPE, "--skip_validation --train_set_path", saves).err


def test_silence_in_winter_is_a_waiver_of_a_power_that_plays(games):
    game = read_games(games)[3]
    winter = next(index for index, phase in enumerate(game["phases"]) if phase["name"] == "W1901A")
    game["phases"][winter]["orders"] = {}
    flags = SHAPE, "--train_set_path", write_games("one.json", [game])
    assert not dataset(parse(*flags))[winter].used.any()
    example = dataset(parse(*flags, "--waive_builds"))[winter]
    assert set(names(example.position.targets[example.used[example.position.powers]])) == {"WAIVE"}


def test_a_skipped_unit_holds_without_a_loss(games):
    held, skipping = (dataset(parse(tiny(games), "--missing_orders", way)) for way in ("hold", "skip"))
    args = parse(tiny(games))
    without_loss = []
    for index in held.indices:
        for one, other in zip(*(views.plain(each[index], args).rows for each in (held, skipping)), strict=True):
            assert one.orders.tolist() == other.orders.tolist() and one.weights.all()
            without_loss += names(other.orders[other.weights == 0])
    assert without_loss and all(order[-2:] in (" H", " D") for order in without_loss)


def test_values_range_from_the_next_centres_to_the_final_ones_with_the_horizon(games):
    final, near, middle, far = (
        dataset(parse(tiny(games), "--value_horizon", years)) for years in ("none", "0.001", "1", "1e9")
    )
    phases = next(iter(read_games(games)))["phases"]
    for index, phase in enumerate(phases[1:]):
        centres = np.array([len(phase["state"]["centers"][power]) for power in POWERS])
        assert near[index].scores[0] == pytest.approx(centres**2 / (centres**2).sum())
        assert far[index].scores == pytest.approx(final[index].scores)
        assert middle[index].scores.sum(1) == pytest.approx([1, 1])
