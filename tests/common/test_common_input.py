"""Lines, configs and flags."""

import bz2
import gzip
import lzma
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, call, parse, write
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.run import get_args_parser

import train_nmt
from common.cli import config
from common.cli.errors import InputError
from common.data import lines
from common.storage import files

LINE = st.text(st.characters(codec="utf-8", exclude_characters="\n\0\ufeff"), max_size=8).filter(
    lambda line: not line.endswith("\r")
)


@given(
    st.lists(LINE, max_size=5),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress]),
    st.sampled_from([1, 5, lines.BLOCK]),
)
def test_lines_are_the_same_however_they_were_saved(content, ending, encoding, compress, block):
    Path("file").write_bytes(compress("".join(line + ending for line in content).encode(encoding)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK", block)
        assert list(lines.read_lines("file")) == content


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (b"a\rb\r\rc\r", {}, ["a", "b", "", "c"]),
        (b"a\rb\nc", {}, ["a\rb", "c"]),
        (b"a\rb\nc\r\nd", {"any_end": True}, ["a", "b", "c", "d"]),
        (b"It\x92s a caf\xe9\r\n", {"encoding": "cp1252"}, ["It\u2019s a café"]),
        ("\ufeffcafé\n".encode(), {"encoding": "cp1252"}, ["café"]),
        ("中文\n".encode("gb18030"), {"encoding": "gb18030"}, ["中文"]),
    ],
    ids=range(6),
)
def test_line_endings_and_encodings(content, options, expected):
    Path("unpacked.gz").write_bytes(content)
    assert list(lines.read_lines("unpacked.gz", **options)) == expected


@pytest.mark.parametrize("name", ["out", "out.GZ", "out.bz2", "out.xz", "out.zst"])
def test_an_output_reads_back_and_keeps_the_mode_of_the_file_it_replaces(name):
    Path(name).touch(0o600)
    with files.open_output(name) as file:
        file.write("café\n")
        assert {path.stat().st_mode & 0o777 for path in Path().iterdir()} == {0o600}
    assert list(lines.read_lines(name)) == ["café"] and Path(name).stat().st_mode & 0o777 == 0o600
    assert (Path(name).read_bytes() == "café\n".encode()) == (name == "out")


@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\xfd7zXZ\x00", b"BZh91AY&SY"]), st.binary(max_size=30))
def test_any_bytes_give_text_or_a_message(start, rest):
    Path("file").write_bytes(start + rest)
    try:
        assert b"\0" not in "".join(lines.read_lines("file")).encode()
    except InputError as error:
        assert str(error).startswith("file")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\0c\n", "line 2: a NUL byte"),
        (b"a\n\nb\xff\n", "line 3: byte 0xff"),
        (b"a\n" * 99_999 + b"caf\xe9\n", "line 100000: byte 0xe9.*--encoding"),
        (gzip.compress(b"a\n" * 99)[:-9], "cannot be read"),
        (b"PK\x03\x04\x14\0", "archive"),
        (b"a\n" + b"b" * (lines.LONGEST_LINE + 1), "line 2: longer than"),
    ],
    ids=range(6),
)
def test_bad_text_is_named(content, message):
    Path("file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(lines.read_lines("file"))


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


@pytest.mark.parametrize(("value", "expected"), [("", True), ("TRUE", True), ("1", True), ("off", False), ("0", False)])
def test_booleans(value, expected):
    assert parse("--share_emb", value).share_emb is expected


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
    settings = config.settings_of(parse("--config demo")) | {"train_src": text, "lr": 1e-7}
    Path("c.yaml").write_text(yaml.safe_dump(settings))
    assert config.settings_of(parse("--config c.yaml")) == settings


def test_bad_flags_and_help(capsys):
    assert call("--warm_steps 3").refused("did you mean --warm_step?")
    for far_fetched in ("--sampling", "--lstm", "--metric"):
        assert call(far_fetched).refused("see --help")
    assert call("--encoding klingon").refused("not an encoding")
    assert call("--config demo --config multi30k").refused("--config is given twice")
    assert call("--config nothing").refused("demo, multi30k, wmt14_base")
    assert call("--config demo --nhead 7").refused("--nhead 7")
    assert call("predict").refused("--model")
    assert "--nbest has no effect on score" in call("score --nbest 2").err
    assert "--config demo" in call().out
    assert "width [512]" in train_nmt.make_parser().format_help()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/nmt/*.yaml")), ids=lambda path: path.stem)
def test_bundled_configs_are_valid(path):
    assert train_nmt.complete(parse("--config", path.stem), train_nmt.torch.device("cpu")).max_steps


def test_torchrun_passes_every_flag_on():
    for flag in train_nmt.make_parser()._option_string_actions:
        assert get_args_parser().parse_args(["script.py", flag, "1"]).training_script_args == [flag, "1"]
