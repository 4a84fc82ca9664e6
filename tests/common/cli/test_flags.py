import pytest
from helpers import call, parse

import train_nmt


@pytest.mark.parametrize(("value", "expected"), [("", True), ("TRUE", True), ("1", True), ("off", False), ("0", False)])
def test_booleans(value, expected):
    assert parse("--share_emb", value).share_emb is expected


def test_bad_flags_and_help():
    assert call("--warm_steps 3").refused("did you mean --warm_step?")
    for far_fetched in ("--sampling", "--lstm", "--metric"):
        assert call(far_fetched).refused("see --help")
    assert call("--encoding klingon").refused("not an encoding")
    assert call("--config nothing").refused("demo, finetune, lowres, multi30k, wmt14_base")
    assert call("--config demo --nhead 7").refused("--nhead 7")
    assert call("predict").refused("--model")
    assert "--nbest has no effect on score" in call("score --nbest 2").err
    assert "--config demo" in call().out
    assert "every layer [512]" in " ".join(train_nmt.make_parser().format_help().split())
