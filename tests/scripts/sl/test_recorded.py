"""Real games: every form reads, and the counts equal those that were published with them."""

import gzip
import json

import pytest
from sl_helpers import SHAPE, dataset, parse

from tasks.sl import reading
from tasks.sl.orders import vocabulary
from tasks.sl.positions import position_at

LONG = "convoys too long for the vocabulary"
VALID = {"read": 146903, "respelled": 660, LONG: 41}  # 562 repairs, and destinations of supports that name a coast
VALID |= {"illegal supports": 82, "illegal moves": 10, "illegal retreats": 8, "illegal convoys": 5, "illegal builds": 1}


def strict(path):
    return dataset(parse(SHAPE, "--exclude_n_holds 3 --num_dataloader_workers 2 --train_set_path", path))


def movement_orders(found):
    return sum(int(found.corpus.steps[i][found[i].used].sum()) for i in found.indices if found.kind[i] == "M")


def test_the_vocabulary_equals_the_reference_list(recorded):
    if not (path := recorded / "order_vocab_by_unit.json.gz").exists():
        pytest.skip("Cicero's order_vocab_by_unit.json.gz is not among the data")
    listed = {order for orders in json.loads(gzip.decompress(path.read_bytes())).values() for order in orders}
    assert set(vocabulary().ids) - {"WAIVE"} == listed


@pytest.mark.parametrize(("name", "games", "positions"), [("odd", 7, 269), ("package_saved_games.jsonl.gz", 3, 159)])
def test_every_game_is_read(recorded, name, games, positions):
    corpus = strict(recorded / name).corpus
    assert (len(corpus.names), len(corpus.game)) == (games, positions)


@pytest.mark.parametrize(
    ("name", "positions", "tally", "orders"),
    [
        ("cicero", 1233, {"read": 19508, "respelled": 60, "illegal convoys": 2, LONG: 1}, 17316),
        pytest.param("droidippy/valid.jsonl.gz", 9367, VALID, 99933, marks=pytest.mark.slow),
    ],
)
def test_counts(recorded, name, positions, tally, orders):
    found = strict(recorded / name)
    assert len(found.corpus.game) == positions and found.corpus.orders == tally
    assert 0 <= orders - movement_orders(found) <= 17 * tally[LONG]  # the published count keeps rows with long convoys


def test_droidippy_text_equals_the_same_games_in_json(recorded):
    native = {f"droidippy_{game.id}": game for game in reading.read_games(str(recorded / "droidippy/native"))}
    twins = [game for game in reading.read_games(str(recorded / "droidippy/valid.jsonl.gz")) if game.id in native]
    assert len(twins) == 12
    for twin in twins:
        phases = native[twin.id].phases
        assert [phase.state.name for phase in phases] == [phase.state.name for phase in twin.phases]
        assert phases[-1].state.centre_counts().tolist() == twin.phases[-1].state.centre_counts().tolist()
        for index in range(0, len(phases) - 1, 3):
            assert position_at(native[twin.id], index).pack().tolist() == position_at(twin, index).pack().tolist()
