"""In all five scripts: no flag can overwrite an input, and no file that a flag names is dropped."""

import argparse
import contextlib
import os
import runpy
import shutil
import signal
from pathlib import Path

import pytest
from helpers import call, edited_script, write
from hypothesis import given
from hypothesis import strategies as st
from modes import MODES, on_call, run

import train_nmt
from common.cli import config, flags
from common.cli.errors import InputError
from common.data.lines import read_lines
from common.storage import files, paths

PARSERS = {name: mode.module.make_parser() for name, mode in MODES.items()}
each_script = pytest.mark.parametrize("name", MODES)


def takes_a_file_name(action):
    if not action.option_strings or action.choices or action.nargs in (0, "*") or action.dest == "config":
        return False
    with contextlib.suppress(argparse.ArgumentTypeError, ValueError):
        return isinstance((action.type or str)("folder/file.txt"), str)
    return False


def parse(name, *argv):
    with paths.guarded():
        return config.parse(PARSERS[name], argv, name, warn_unused=False)


def verb_of(name, flag):
    return PARSERS[name].verbs_of.get(flag, ["predict"])[0]


def declarations(name, monkeypatch):
    """The options that each flag was defined with."""
    options_of, group = {}, flags.Parser.group

    def noting_group(*arguments):
        add = group(*arguments)
        return lambda *names, **options: options_of.setdefault(add(*names, **options).dest, options)

    monkeypatch.setattr(flags.Parser, "group", noting_group)
    MODES[name].module.make_parser()
    return options_of


def reading_flags(name):
    parser = PARSERS[name]
    actions = [action for action in parser._actions if action.dest in parser.reads and takes_a_file_name(action)]
    values = {action.dest: ("sub/file.py", "sub/file.py:function") for action in actions}
    return [
        (flag, next(value for value in values[flag] if "sub/file.py" in parser.reads[flag](value))) for flag in values
    ]


@each_script
def test_every_flag_that_takes_text_says_whether_it_reads_or_writes(name, monkeypatch):
    parser = PARSERS[name]
    declared = declarations(name, monkeypatch)
    undeclared = {flag for flag, options in declared.items() if not options.keys() & {"reads", "writes"}}
    assert {action.dest for action in parser._actions if takes_a_file_name(action)} & undeclared == set()
    assert "output" in parser.writes and {"input", "model", "init_from"} <= parser.reads.keys()


@each_script
@given(data=st.data())
def test_no_flag_can_overwrite_an_input(name, data):
    if not Path("sub").exists():
        Path("sub").mkdir()
        write("sub/file.py", ["precious"])
        os.symlink("sub/file.py", "soft"), os.link("sub/file.py", "hard"), os.symlink("sub", "linked")
    reader, value = data.draw(st.sampled_from(reading_flags(name)))
    writer = data.draw(st.sampled_from(sorted(PARSERS[name].writes)))
    spellings = "sub/file.py", "./sub/../sub/file.py", os.path.abspath("sub/file.py"), "soft", "hard", "linked/file.py"
    output = data.draw(st.sampled_from(spellings))
    reading = data.draw(st.sampled_from([(f"--{reader}", value), ("--config", "c.yaml")]))
    write("c.yaml", [f"{reader}: '{value}'"])
    result = call(verb_of(name, writer), f"--{writer}", Path(output), *reading, main=MODES[name].module.main)
    assert result.refused(f"--{writer}", f"would overwrite the --{reader}")
    assert Path("sub/file.py").read_text() == "precious\n"


@each_script
def test_nor_its_config_another_output_or_a_runs_own_files(name):
    Path("run/source").mkdir(parents=True)
    write("run/checkpoint.pth", []), write("c.yaml", ["seed: 1"])
    for writer in PARSERS[name].writes:
        verb = verb_of(name, writer)
        with pytest.raises(InputError, match="would overwrite"):
            parse(name, verb, "--config", "c.yaml", f"--{writer}", "c.yaml")
        for kept in ("best.pth", "periodic-3.pth", "metrics.jsonl", "source/train.py"):
            with pytest.raises(InputError, match="belongs to the run"):
                parse(name, verb, f"--{writer}", f"run/{kept}")
        assert parse(name, verb, "--model", "run", f"--{writer}", "run/mine.png")
        if writer != "output" and verb in PARSERS[name].verbs_of["output"]:
            with pytest.raises(InputError, match="both name"):
                parse(name, verb, f"--{writer}", "new.png", "--output", "./new.png")


@each_script
def test_a_repeated_file_is_used_or_refused(name):
    Path("sub").mkdir()
    write("sub/file.py", []), write("sub/other.py", [])
    for flag, value in reading_flags(name):
        other = value.replace("file", "other")
        try:
            assert getattr(parse(name, f"--{flag}", value, f"--{flag}", other), flag) == [value, other]
        except InputError as error:
            assert f"--{flag} is given twice" in str(error) or f"train does not take --{flag}" in str(error)
    assert parse(name, "--seed", "1", "--run_dir", "sub", "--seed", "2", "--run_dir", "b").seed == 2


@pytest.mark.parametrize("read_first", [True, False])
def test_files_that_no_flag_names_are_guarded_when_they_are_opened(read_first):
    write("found", ["precious"])
    with paths.guarded(), pytest.raises(InputError, match="would overwrite"):
        lines = list(read_lines("found")) if read_first else read_lines("found")
        with files.open_output("found") as file:
            file.writelines(lines)
    assert Path("found").read_text() == "precious\n" and os.listdir() == ["found"]


def test_a_file_that_inherits_the_inode_of_a_replaced_output_is_no_output():
    with paths.guarded():
        paths.note_written(write("results", []))
        Path("results").rename("best")
        write("results", [])
        paths.note_read("best")
        with pytest.raises(InputError, match="would overwrite"):
            paths.note_written("best")


def test_a_new_flag_that_declares_nothing_counts_as_an_input():
    parser = train_nmt.make_parser()
    parser.group("mine", "predict")("--glossary")
    with paths.guarded(), pytest.raises(InputError, match="would overwrite the --glossary"):
        config.parse(parser, ["predict", "--glossary", str(write("words", [])), "--output", "words"], "nmt")


def test_a_signal_leaves_no_part_of_an_output(trained):
    def stop(_):
        on_call(train_nmt, "translate", lambda *_: signal.raise_signal(signal.SIGTERM))

    arguments = "predict --model", trained, "--input", write("in", ["the dog"]), "--output out/new"
    assert run(MODES["nmt"]._replace(flags=""), *arguments, fault=stop) == [75]
    assert os.listdir("out") == []


def test_only_the_users_own_faults_get_a_traceback():
    edit = "def make_optimizers(", "def make_optimizers(*_):\n    open('my_table.txt')\n\n\ndef unused("
    main = runpy.run_path(str(edited_script("my_idea.py", edit)))["main"]
    result = call(MODES["nmt"].flags, main=main)
    assert result.status == 1 and "Traceback" in result.err and "my_idea.py" in result.err
    shutil.rmtree("run")
    result = MODES["nmt"].call("--ff_hsize", 10**13)
    assert result.status == 1 and "the model itself does not fit" in result.err and "micro_batch" not in result.err
