"""Every reader of users' text files, with a small file that it takes. Each returns plain values."""

import functools
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import diplomacy
import helpers
import mrp_helpers
import seq2seq_helpers
from diplomacy.utils.export import to_saved_game_format

from common import config
from common.skipped import Skipped
from tasks.caption import layouts, predictions
from tasks.mrp import graphs, metric, notation, tokens
from tasks.mrp import reading as mrp_reading
from tasks.nmt import neutron, text, vocabulary
from tasks.seq2seq import problem
from tasks.seq2seq import reading as seq2seq_reading
from tasks.sl import metadata, positions
from tasks.sl import reading as sl_reading
from tasks.sl.board import POWERS


class Reader(NamedTuple):
    read: Callable[[str], object]
    sample: str


def settings(path):
    found = config.settings_of(helpers.parse("--config", Path(path)))
    return {name: found[name] for name in ("isize", "lr", "nlayer", "share_emb", "src_lang", "optimizer")}


def parallel(path):
    other = helpers.write("other.txt", ["one", "two", "three"])
    return [line[1:] for line in text.drop_empty(text.read_parallel(path, str(other)), Counter())]


def embeddings(path):
    return neutron.read_embeddings(path, vocabulary.of_words(["the", "café"], "words", True), 3).tolist()


@functools.cache
def integer_settings():
    return seq2seq_helpers.parse("--data_types int[2]:int")


def examples(path):
    return [example for _, example in seq2seq_reading.ExampleFile(path, problem.encoding_of(integer_settings()))]


def questions(path):
    return [ids for _, ids in seq2seq_reading.read_inputs(path, problem.encoding_of(integer_settings())) if ids]


def games(path):
    found = sl_reading.read_games(path)
    return [[positions.position_at(x.phases, at).pack().tolist() for at in range(len(x.phases))] for x in found]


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


def captions(path):
    return [(x.image, x.style, x.split, x.captions) for x in layouts.merged(layouts.read_records([path], Skipped()))]


def predicted(path):
    found, records = predictions.paired([path], [str(helpers.write("references.csv", [TABLE]))], None, None)
    return found, [each.image for each in records]


def meanings(path):
    found = mrp_reading.gold_graphs([path], None, Skipped())
    for each in found:  # whatever is read must also be scored and written
        metric.compare(each, each, thorough=False), notation.write(each), notation.dot(each)
    return [graphs.to_json(each) | {"time": None} for each in found]


def sentences(path):
    found = mrp_reading.read_graphs(path, text_allowed=True)
    return [tokens.tokenize(each.input) for each in found if each.input]


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


TEXT = 'The café opens at 9.\nShe said "no", didn\'t she?\nA dog runs - fast.\n'
TABLE = 'image,style,split,caption\na.jpg,humorous,train,"A dog, at a café"\nb.jpg,romantic,val,Two cats\n'
PHOTOS = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}]
BANK = [mrp_helpers.made_up(framework, 1) for framework in ("amr", "eds", "ucca")]
READERS = {
    "config.yaml": Reader(
        settings, "isize: 64\nlr: 0.001\nnlayer: [2, 3]\nshare_emb: true\nsrc_lang: no\noptimizer: muon\n"
    ),
    "parallel.txt": Reader(parallel, TEXT),
    "vocabulary.vcb": Reader(lambda path: neutron.read_vocabulary(path, "words", True).tokens, "9 the a\n2 café\n"),
    "embeddings.txt": Reader(embeddings, "the 0.5 -1 2e-1\ncafé 1 2 3\n<unk> 0 0 1\n"),
    "tokens.txt": Reader(examples, "V2 + 12 + 18\t+ 6\nV2 - 1 500 + 35\t+ 5\n"),
    "integers.csv": Reader(examples, "a,b,output\n12,18,6\n-1500,35,5\n1234567,7,1\n"),
    "integers.jsonl": Reader(examples, lines({"input": [12, 18], "output": 6}, {"input": [-1500, 35], "output": 5})),
    "questions.csv": Reader(questions, "a,b\n12,18\n-1500,35\n"),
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
    "captions.csv": Reader(captions, TABLE),
    "captions.jsonl": Reader(
        captions,
        lines(*({"image": f"{x}.jpg", "style": "wry", "split": "val", "captions": ["A café", x]} for x in "ab")),
    ),
    "Flickr8k.token.txt": Reader(captions, 'a.jpg#0\tA dog , at a café .\na.jpg#1\t" Two " cats\nb.jpg#0\tA hill\n'),
    "coco.json": Reader(
        captions, lines({"images": PHOTOS, "annotations": [{"image_id": x, "caption": "A café"} for x in (1, 2)]})
    ),
    "karpathy.json": Reader(
        captions, lines({"images": [{"filename": "a.jpg", "split": "restval", "sentences": [{"raw": "A café"}]}]})
    ),
    "personality.json": Reader(captions, lines([{"image_hash": "0a1", "personality": "Wry", "comment": "A café"}])),
    "predictions.json": Reader(predicted, lines([{"image_id": f"{x}.jpg", "caption": "a café"} for x in "ab"])),
    "graphs.jsonl": Reader(meanings, lines(*map(graphs.to_json, BANK))),
    "penman.txt": Reader(
        meanings,
        "# ::id 1\n# ::snt Zoë does not want to go\n(w / want-01 :polarity -\n"
        '  :ARG0 (p / person :name (n / name :op1 "Zoë"))'
        "\n  :ARG1 (g / go-02 :ARG0 p))\n\n# ::id 2\n# ::snt Sad boy\n(b / boy :domain-of (s / sad))\n",
    ),
    "sentences.txt": Reader(sentences, TEXT),
}
