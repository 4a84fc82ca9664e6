import json

import diplomacy
from diplomacy.utils.export import to_saved_game_format

from readers.sample import Reader, lines
from tasks.sl import metadata, positions
from tasks.sl import reading as sl_reading
from tasks.sl.board import POWERS


def games(path):
    found = sl_reading.read_games(path)
    return [[positions.position_at(x, at).pack().tolist() for at in range(len(x.phases))] for x in found]


def saved_game():
    game = diplomacy.Game(game_id="game")
    for orders in (["A PAR - BUR", "A MAR S A PAR - BUR", "F BRE - MAO"], ["F MAO - SPA/NC", "A BUR - BEL"]):
        game.set_orders("FRANCE", orders)
        game.process()
    saved = to_saved_game_format(game)
    for phase in saved["phases"]:
        phase["state"] = {key: phase["state"][key] for key in ("name", "units", "centers", "retreats")}
    return json.dumps(saved) + "\n"


def seats(path):
    return [each.tolist() for each in metadata.read_seats(path, [["g"]])]


READERS = {
    "game.json": Reader(games, saved_game()),
    "droidippy.txt": Reader(
        games,
        "PHASE 1901 Spring Movement\nPOSITIONS\nFrance: army par\nFrance: fleet bre\nFrance: supply par\nORDERS\n"
        "par move bur\nbre hold\nPHASE 1901 Fall Movement\nPOSITIONS\nFrance: army bur\nFrance: fleet bre\n"
        "France: supply par\nORDERS\n",
    ),
    "metadata.json": Reader(
        seats,
        lines({"g": {"press_type": "NoPress", **{x: {"logit_rating": len(x) / 2, "total": 9} for x in POWERS}}}),
    ),
}
