from pathlib import Path

import pytest
import yaml
from helpers import call, parse, write
from hypothesis import given
from hypothesis import strategies as st

from common.cli import config
from common.cli.errors import InputError


def test_command_line_over_config_over_defaults():
    content = [
        "\ufefflr: 1e-3\r",
        "ISIZE: 8",
        "src_lang: no",
        "nlayer: [2, 3]",
        "training_steps: None",
        "share_emb: On",
    ]
    args = parse("--config", write("c.yaml", content), "--isize 16")
    assert (args.lr, args.isize, args.src_lang, args.nlayer, args.drop) == (0.001, 16, "no", [2, 3], 0.1)
    assert args.max_steps is None and args.share_emb is True and "drop" not in args.given


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("warm_steps: 5", "did you mean warm_step?"),
        ("isize: 1.5", "whole number"),
        ("drop: 1", "share"),
        ("isize: [1, 2]", "one value"),
        ("isize: {a: 1}", "flat"),
        ("seed: 2", "already set on line 1"),
        ("cache_dir:", "needs a value"),
        ("isize: 'unclosed", "not valid YAML"),
        ("isize: !!python/object/apply:os.getpid []", "whole number"),
    ],
)
def test_a_bad_config_names_file_and_line(line, message):
    assert call("--config", write("c.yaml", ["seed: 1", line])).refused("c.yaml, line 2", message)


@given(st.text(st.sampled_from("lr:[]{}-&*!'\"#,|>\n\t 1e.~"), max_size=20) | st.just("[" * 5000))
def test_any_config_gives_settings_or_a_message(content):
    try:
        assert parse("--config", write("c.yaml", [content])).isize == 512
    except InputError as error:
        assert str(error).startswith("c.yaml")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1).filter(lambda text: text != "--"))
def test_stored_settings_read_back(text):
    settings = config.settings_of(parse("--config demo")) | {"train_src": [text], "train_data": text, "lr": 1e-7}
    Path("c.yaml").write_text(yaml.safe_dump(settings))
    assert config.settings_of(parse("--config c.yaml")) == settings
