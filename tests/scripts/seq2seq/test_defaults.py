"""With default settings: nothing held out is trained on, a score covers all that was given, and no file is lost."""

import math
import os
import pickle
import resource
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import CPU, ROOT, records, stored, write
from hypothesis import given, settings
from hypothesis import strategies as st
from seq2seq_helpers import SHAPE, TINY, call, logged, parse, train

import train_seq2seq
from common.cli.errors import InputError
from common.distributed import World
from common.run import Run
from tasks.seq2seq import data, optimizer_spec, problem, scoring
from tasks.seq2seq.encoding import Example
from tasks.seq2seq.int2int import log_lines
from tasks.seq2seq.scoring import Hypothesis, Outcome

ACCURACY, LOSS = "valid_arithmetic_acc", "valid_arithmetic_xe_loss"
BRIEF = f"{TINY} --max_steps 1"
SMALL = st.tuples(st.integers(1, 6), st.integers(1, 6))


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """They take longer than these runs."""
    monkeypatch.setattr(Run, "draw", lambda *_: None)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A run folder whose model answers 1."""
    folder = tmp_path_factory.mktemp("model") / "run"
    train("--epoch_size 400", run=folder)
    return folder


def rows(pairs):
    return [f"{a},{b},{math.gcd(a, b)}" for a, b in pairs]


def prepared(*flags):
    sources = data.Data(parse("--operation gcd --base 10 --seed 0 --batch_size 200", *flags))
    sources.prepare(World(CPU))
    return sources


def inputs(examples, sources):
    return {tuple(sources.encoding.read(source, sources.encoding.source)) for source, _ in examples}


def trained_on(sources):
    return inputs(sources.update(0, World(CPU)), sources)


@settings(max_examples=20)
@given(st.sets(SMALL, min_size=1), st.sets(SMALL, min_size=1, max_size=9), st.sets(SMALL, min_size=1, max_size=9))
def test_no_held_out_example_is_trained_on(training, valid, test):
    write("train.csv", rows(training))
    write("valid.jsonl", (f"[[{a}, {b}], 99]" for a, b in valid))  # another form, and another answer
    write("test.txt", (f"+ {a} + {b}\t+ 1" for a, b in test))
    flags = "--eval_data valid.jsonl,test.txt --eval_size 1 --maxint 6"
    assert trained_on(prepared(flags)).isdisjoint(valid | test)
    if rest := training - valid - test:
        assert trained_on(prepared(flags, "--train_data train.csv --batch_load")) == rest
    else:
        with pytest.raises(InputError, match="nothing is left to train on"):
            prepared(flags, "--train_data train.csv")


def test_held_out_examples_are_counted_and_other_draws_stay():
    write("train.csv", rows((n, 2) for n in range(1, 31))), write("valid.csv", rows((n, 2) for n in range(1, 6)))
    for _ in ("prepared", "cached"):
        result = call("prepare --operation gcd --train_data train.csv --eval_data valid.csv")
        assert "5 training example(s) were left out, as they are also in the valid set" in result.err
    first = prepared(
        "--train_data train.csv --eval_data valid.csv --two_classes --first_class_size 8 --first_class_prob 1"
    )
    assert trained_on(first) == {(6, 2), (7, 2), (8, 2)}
    free, held = prepared("--maxint 5"), prepared("--maxint 5 --eval_data valid.csv")
    for before, after in zip(free.update(0, World(CPU)), held.update(0, World(CPU)), strict=True):
        assert (before != after) == (before in held.files["valid"])
    write("all.csv", rows([(1, 1), (1, 2), (2, 1), (2, 2)]))
    assert call(BRIEF, "--maxint 2 --eval_data all.csv").refused("nothing is left to train on")


def test_a_generated_set_keeps_clear_of_the_training_file():
    pairs = {(a, b) for a in range(1, 5) for b in range(1, 5)}
    write("train.csv", rows(pairs - {(1, 2), (4, 2)}))
    sources = prepared("--maxint 4 --train_data train.csv --eval_size 50")
    assert inputs(sources.evaluation_sets(3)["valid"], sources) == {(1, 2), (4, 2)}
    train("--maxint 4 --train_data train.csv")
    assert call("eval --model run").json.items() <= records()[-1].items()
    write("train.csv", rows(pairs))
    assert call("eval --model run").refused("train_data has changed")
    assert call(BRIEF, "--maxint 4 --train_data train.csv").refused("none is left to evaluate on")


def test_a_file_is_scored_whole_unless_a_size_is_given():
    write("valid.csv", rows((n, 1) for n in range(1, 10_002)))
    assert len(prepared("--eval_data valid.csv").files["valid"]) == 10_001
    assert parse("--config demo --eval_data valid.csv").eval_size is None
    assert parse("--config", write("mine.yaml", ["eval_size: 7"]), "--eval_data valid.csv").eval_size == 7


def test_what_the_model_cannot_hold_is_wrong(model):
    write("valid.csv", rows([(7, 3), (10**50 + 1, 3)] * 15))
    for flag in ("--input", "--eval_data"):  # the run's own eval_size is 20
        scores = call("eval --model", model, flag, "valid.csv --eval_verbose 1 --run_dir out --export_pred").json
        assert (scores["n"], scores["valid_arithmetic_too_long"], scores[ACCURACY]) == (30, 15, 50)
    assert "Equation 1 (0/0)" in Path("out/eval.valid.arithmetic.0").read_text()
    scores = call("eval --maxint 1e60 --model", model).json
    assert (scores["n"], scores[ACCURACY], scores[LOSS]) == (20, 0, None)


def test_eval_reads_its_input_as_the_model_needs_or_not_at_all(model):
    signed = call("eval --model", model, "--input", write("signed", ["+ 1 2 + 1 8\t+ 6"])).json
    assert signed == call("eval --model", model, "--input", write("plain", ["12,18,6"])).json
    assert call("eval --model", model, "--input", write("torn", ["+ 1 + 8\t+ 1", "+ 1 + 2"])).refused("line 2", "tab")
    write("tens", ["V2 + 1 2 + 1 8\t+ 6"] * 20)
    assert call("prepare --operation gcd --train_data tens").refused("does not seem to be in base 1000")
    assert call("prepare --operation gcd --train_data tens --base 1000").status == 0


def test_eval_obeys_its_flags(model):
    plain = call("eval --model", model).json
    assert call("eval --beam_size 4 --model", model).json == call("eval --beam_size 4 --beam_eval --model", model).json
    assert call("eval --precision bf16 --model", model).json[LOSS] != plain[LOSS]
    assert call("eval --beam_length_penalty 1000 --model", model).refused("from -10 to 10")
    assert train_seq2seq.predict(train_seq2seq.load(model, output_tokens=True, precision="bf16"), ["7 3"]) == ["+ 1"]


def test_the_runs_own_set_must_be_unchanged_and_bests_start_anew():
    flags = "--eval_data", write("valid.csv", rows([(7, 3)])).absolute(), f"--stopping_criterion {LOSS},5"
    train(*flags)
    shutil.copy("run/best.pth", "copy.pth")
    assert str(Path.cwd()) not in str(stored(name="best.pth")["config"])
    assert call("eval --model copy.pth").refused("--input")
    write("valid.csv", rows([(770, 330)]))
    assert call("eval --model run").refused("has changed")
    train(*flags, "--resume force --max_epoch 2")
    assert [record["step"] for record in records(having=LOSS)] == [5, 5, 10]
    assert stored()["state"]["patience"]["best"] == -records()[-1][LOSS] and Path("run/until-5-best.pth").exists()


def test_no_figure_reads_as_an_accuracy_and_is_none(monkeypatch):
    args = parse("--operation gcd --export_pred")
    encoding = problem.encoding_of(args)
    example = Example(encoding.encode([500, 1000], encoding.source), encoding.encode(500, encoding.target))
    wrong = Outcome(1, 1, False, [Hypothesis(encoding.encode(250, encoding.target), 0)])
    lines = []
    monkeypatch.setattr(scoring.log, "info", lambda text, *values: lines.append(text % values))
    scores = scoring.Scorer(args, encoding).score("valid", [example] * 10, [wrong] * 10).metrics
    assert (scores["valid_arithmetic_correct"], scores["valid_arithmetic_well_formed"]) == (0, 100)
    assert lines[-1].startswith("101-102: 10 ")
    released = scoring.Scorer(args, encoding, first_format=1).score("valid", [example], [wrong]).metrics
    assert released["valid_arithmetic_correct"] == 100
    assert logged(log_lines.scores_line(released))[0]["valid_arithmetic_correct"] == 0


def test_metrics_know_their_direction():
    train(f"--validation_metrics {LOSS} --stopping_criterion {LOSS},0 --max_epoch 3 --eval_data", write("v", ["7,3,1"]))
    losses = [record[LOSS] for record in records(having=LOSS)]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)
    assert stored(name="best.pth")["step"] == stored(name=f"best-{LOSS}.pth")["step"] == 15
    assert call(BRIEF, f"--validation_metrics _{ACCURACY}").refused("worst model")
    assert call(BRIEF, f"--eval_data v --stopping_criterion {ACCURACY}_7,2").refused("no example of class 7")


def test_limits_of_length_follow_the_data():
    sources = data.Data(parse("--operation matrix_rank --seed 0"))
    assert {sources.encoding.answer(target) for _, target in sources.update(0, World(CPU))} & {8, 9, 10}
    write("long.csv", [f"{n},{10**600 + n}" for n in range(3)]), write("valid.csv", ["9,9"])
    assert prepared("--operation data --train_data long.csv --eval_data valid.csv").output_limit(World(CPU)) == 602
    assert call("--config demo --operation fraction_add").refused("Give --n_positions 18")
    write("train.csv", rows([(7, 3), (10**50, 3)] * 5))
    assert call(BRIEF, "--train_data train.csv").refused("5 of 10 examples", "Give --n_positions 56")
    write("train.csv", rows([(7, 3)] * 200 + [(10**50, 3)]))
    assert "1 training example(s) were left out for more tokens" in call("prepare", TINY, "--train_data train.csv").err


def test_warm_ups_follow_the_length_of_the_run():
    train("--optimizer adam_warmup --max_epoch 20 --max_steps 1")
    train("--optimizer adam_warmup --max_epoch 90 --max_steps 2")
    assert stored()["config"]["optimizer"] == "adam_warmup,warmup_updates=10"
    too_long = "--optimizer adam_warmup,warmup_updates=6 --max_epoch 1"
    assert call(TINY, too_long).refused("warmup_updates", "--max_epoch")
    train(too_long, "--max_steps 1", run="trial")
    assert optimizer_spec.fit_warmup("adam_warmup", 10**6, is_users=True) == "adam_warmup"
    shortened = optimizer_spec.parse(optimizer_spec.fit_warmup("muon,warmup_updates=20", 10, is_users=False))
    assert train_seq2seq.learning_rate(shortened, 2) == 0.001


@pytest.mark.parametrize("flags", ["--GRU true", "--enc_loops 3", "--first_class_size 5", "--data_types int[5]:int"])
def test_a_flag_that_would_do_nothing_is_refused(flags):
    assert call(BRIEF, flags).refused("has no effect")


def test_a_stored_model_is_scored_with_the_idle_flags_of_its_line():
    train("--GRU true --lstm false --max_steps 1")
    assert call(TINY, "--GRU true --eval_only true --run_dir run").status == 0
    assert call(TINY, "--enc_loops 3 --eval_only true --run_dir run").refused("has no effect")


def test_tokens_of_a_smaller_base_are_not_scored():
    train("--base 30 --max_steps 1")
    write("decimal", (f"V2 + 1 {n % 10} + 2 {n // 10}\t+ 1" for n in range(30)))
    assert call("eval --model run --input decimal").refused("does not seem to be in base 30")


@pytest.mark.parametrize(
    "lines", [["7,3\t1", "8,2\t2"], ["input,output", "7,3,1", "8,2,2"], ["a,b,g", "7,3,1", "8,2,2"]]
)
def test_a_run_of_the_first_format_reads_its_tables_as_before(lines):
    write("train.csv", lines), write("valid.csv", ["b,c,g", "9,6,3"])
    args = parse("--base 10 --seed 0 --batch_size 200 --train_data train.csv --eval_data valid.csv")
    sources = data.Data(args, stored_format=1)
    sources.prepare(World(CPU))
    assert trained_on(sources) == {(7, 3), (8, 2)} and inputs(sources.files["valid"], sources) == {(9, 6)}


def test_a_run_of_the_first_format_keeps_its_split_and_limits():
    with tarfile.open(ROOT / "tests/stored/seq2seq-1.tar.xz") as archive:
        archive.extractall(filter="data")
    write("both.csv", rows([(7, 3), (8, 2)]))
    result = train(
        "--dropout 0.1 --max_epoch 9 --max_steps 8 --resume force --train_data both.csv --eval_data both.csv"
    )
    assert "a stored run keeps its split" in result.err and stored()["config"]["max_len"] == 512


def test_nothing_in_int2ints_folder_is_lost(int2int):
    folder = Path(shutil.copytree(int2int / "checkpoints/resume_run", "run", copy_function=shutil.copyfile))
    folder.chmod(0o755)
    shutil.copy(int2int / "checkpoints/gcd_base10.valid", ".")
    for name in (f"best-{LOSS}.pth", "periodic-2.pth", "eval.valid.arithmetic.0", "eval.valid.arithmetic.2"):
        (folder / name).write_text(name)
    theirs = {path.read_bytes() for path in folder.iterdir() if path.name != "train.log"}
    assert call("eval --model run/checkpoint.pth --run_dir run --eval_verbose 1").status == 0
    flags = (
        f"--run_dir run --epoch_size 32 --max_epoch 3 --save_periodic 1 --eval_verbose 1 --validation_metrics {LOSS}"
    )
    assert call(flags).status == 0 and stored(name="periodic-2.pth")["step"] == 401
    assert theirs <= {path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_lost_layout_is_not_guessed(int2int):
    content = torch.load(int2int / "checkpoints/plain.pth")
    content["params"] |= {"train_data": "gone.train", "eval_data": "gone.valid"}
    torch.save(content, "lost.pth")
    assert call("predict --model lost.pth --input", write("in", ["894 412"])).refused("--input_layout")
    assert call("predict --model lost.pth --input in --input_layout sized").lines == ["2"]
    assert call("predict --model lost.pth --input", write("in", ["V2 + 8 9 4 + 4 1 2"])).lines == ["2"]
    assert call("eval --model lost.pth --input", write("in", ["894,412,2"])).refused("--input_layout")
    assert call("eval --model lost.pth --input", write("in", ["V2 + 8 9 4 + 4 1 2\t+ 2"])).json[ACCURACY] == 100


def test_lines_added_to_an_export_stay():
    train("--export_data")
    exported = Path("run/data.prefix")
    exported.write_text(before := exported.read_text() + "V2 + 1 + 1\t+ 1")
    assert "nothing to train" in train("--export_data").err and exported.read_text() == before
    train("--export_data --max_epoch 2"), train("--export_data --max_epoch 2", run="whole")
    assert exported.read_text().splitlines() == [
        *before.splitlines(),
        *Path("whole/data.prefix").read_text().splitlines()[40:],
    ]


@pytest.mark.parametrize("flags", ["", "--export_data"])
def test_a_finished_run_keeps_its_record(flags):
    train(flags)
    before = {name: os.stat(f"run/{name}").st_ino for name in ("params.pkl", "config.yaml", "checkpoint.pth")}
    train(flags, "--report_loss_every 3")
    assert before == {name: os.stat(f"run/{name}").st_ino for name in before}
    assert pickle.loads(Path("run/params.pkl").read_bytes()).report_loss_every == 5


def test_no_output_replaces_a_file_that_a_flag_names(model):
    write("a.csv", ["7,3,1"]), write("b.csv", ["8,3,1"]), write("ops.py", ["def check(*_): return True"])
    for flags in ("--eval_data a.csv,b.csv --output b.csv", "--checker ops.py:check --output ops.py"):
        assert call("eval --model", model, flags).refused("would overwrite")
    assert call(BRIEF, "--eval_data a.csv --eval_data b.csv").refused("twice")


def test_a_full_disk_ends_prepare_with_one_message():
    write("train.csv", rows((n, n + 1) for n in range(1, 3000)))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (48 << 10, limits[1]))
    try:
        result = call("prepare", SHAPE, "--operation gcd --train_data train.csv")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert result.status == 1 and "could not be written" in result.err and "Traceback" not in result.err
    assert not list(Path("cache").rglob("*.h5"))
