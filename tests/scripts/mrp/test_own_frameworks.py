"""Frameworks that are none of the seven, from their own files to answers in the same form."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import records, write
from mrp_helpers import NO_DROPOUT, SDP, SHAPE, TINY, call, made_up, read, reviews, train, write_graphs

import train_mrp


@pytest.mark.parametrize(
    ("like", "description"),
    [
        ("amr", "anchors none --graph_tops one"),
        ("eds", "anchors span --graph_tops one --graph_shape connected --graph_properties nodes --graph_labels open"),
        ("dm", "anchors token --graph_tops any --graph_shape any --graph_properties classes"),
        ("ptg", "anchors any --graph_tops one --graph_shape tree"),
    ],
)
def test_a_description_is_read_off_the_graphs_and_loses_nothing(like, description):
    bank = write_graphs("bank.mrp", [replace(made_up(like, number), framework="mine") for number in range(20)])
    log = train("prepare", SHAPE, "--train_data", bank).err
    assert f"mine:eng is taken as: --graph_{description}" in log and "would score 100.00%" in log


def test_flags_override_a_description_but_not_the_seven():
    bank = write_graphs("bank.mrp", [replace(made_up("eds", number), framework="mine") for number in range(9)])
    result = call("ceiling", SHAPE, "--train_data", bank, "--input", bank, "--graph_shape tree --graph_tops none").json
    assert result["tops"]["s"] == 0 and result["edges"]["r"] < 0.9  # as a node has lost its second parent
    assert call("prepare", SHAPE, "--demo_sentences 9 --graph_tops any").refused("for other frameworks")
    write_graphs("bank.mrp", [replace(made_up("eds", number), framework="../up") for number in range(9)])
    assert call("prepare", SHAPE, "--train_data", bank).refused("bank.mrp, line", "is no name")


def test_opinions_are_learned_and_so_is_having_none():
    bank = reviews(69)
    for name, part in {"train": bank[9:], "dev": bank[:6], "test": bank[6:9]}.items():
        write(f"{name}.json", [json.dumps(part)])
    flags = "--epochs 8 --validate_every 8 --decoder_learning_rate 0.02 --query_length 1"
    train(TINY, NO_DROPOUT, flags, "--data_dir . --run_dir run")
    assert records(having="sf1")[-1]["sf1"] == 1
    assert json.loads(Path("run/prediction_sentiment_eng.json").read_text()) == bank[6:9]
    assert json.loads(call("predict --model run --input test.json").out) == bank[6:9]
    assert train_mrp.predict(train_mrp.load("run"), [bank[7]["text"]])[0]["opinions"] == bank[7]["opinions"]
    assert call("test --model run --input test.json").status == 0


def test_an_update_may_hold_only_graphs_without_nodes():
    write("train.json", [json.dumps(reviews(7))])
    train(
        TINY,
        "--train_data train.json --batch_size 1 --accumulation_steps 1 --log_every 1 --graph_tops one --run_dir run",
    )
    assert records(having="skipped_updates")[-1]["skipped_updates"] == 0


def test_sbn_and_sdp_are_answered_in_their_own_form():
    meaning = 'male.n.02 Name "{}" NEGATION <1 swim.v.01 Agent -1'
    write("train.sbn", [f"{name} does not swim.\t{meaning.format(name)}" for name in ("Tom", "Bob", "Al", "Ed")])
    train(TINY, "--train_data train.sbn --run_dir sbn --epochs 6")
    assert "smatch_mean" in records("sbn", having="smatch")[-1]
    assert call("predict --model sbn --input train.sbn --output parses").status == 0
    assert [graph.input for graph in read("parses")] == [graph.input for graph in read("train.sbn")]

    write("en.pas.sdp", SDP.splitlines())
    train(TINY, "--train_data en.pas.sdp --dev_share 0 --run_dir sdp --epochs 6")
    assert call("predict --model sdp --input en.pas.sdp --output parses").status == 0
    assert [graph.input for graph in read("parses")] == ["The dogs bark .", "Zoë"]
    evaluated = call("eval --model sdp --input en.pas.sdp").json["sdp"]
    assert call("score --input parses --reference en.pas.sdp").json["sdp"] == evaluated
