"""Several tasks, samples, classes, and training on a part of a problem."""

import csv
import itertools
import json
import math
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest
import sympy
import torch
from helpers import CPU, ROOT, assert_same_run, records, stored, write
from hypothesis import given, settings
from hypothesis import strategies as st
from seq2seq_helpers import SCHEDULE, SHAPE, VARIANTS, call, launch, logged, parse, random_model, train

import train_seq2seq
from common.distributed import World
from tasks.seq2seq import classes, number_theory, problem, task_list
from tasks.seq2seq.batch import Batch
from tasks.seq2seq.encoding import EOS, Example
from tasks.seq2seq.mixture import Mixture
from tasks.seq2seq.reading import ExampleFile, parse_input

OWN_CODE = """
def swap(rng, args):
    a, b = rng.integers(0, 9, 2)
    return [a, b], [b, a]
def first(rng, args):
    a, b = rng.integers(0, 9, 2)
    return [a, b], a
def pair(rng, args):
    return None, sorted(rng.sample(range(4), 2))
def order(inputs, answer):
    return "rising" if inputs[0] < inputs[1] else "other"
def parities(inputs, answer):
    return inputs[0] % 2, -(inputs[1] % 2)
def fraction(inputs, answer):
    return 0.5
def size(inputs, answer, predicted):
    return predicted == answer, [0.25], []
"""
SMALL = f"{SHAPE} {SCHEDULE} --max_epoch 1"
TASKS = (
    "--tasks ops.py:swap,ops.py:first=2,second.csv --eval_data second=valid.csv --task_types second=int[2]:range(10)"
)
DIGIT_PAIRS = list(itertools.product(range(10), repeat=2))


@pytest.fixture(autouse=True)
def files():
    write("ops.py", [OWN_CODE])
    write("second.csv", ["a,b,output", *(f"{a},{b},{b}" for a, b in DIGIT_PAIRS)])
    write("valid.csv", ["b,a,output", *(f"{b},{a},{b}" for a, b in DIGIT_PAIRS[::13])])


def sources_of(flags):
    sources = Mixture(parse("--seed 0 --base 10 --batch_size 500", flags))
    sources.prepare(World(CPU))
    return sources


def inputs(examples):
    return {tuple(example.source) for example in examples}


def test_one_model_learns_tasks_whose_answers_differ_in_shape():
    flags = SMALL, TASKS, "--batch_size 48 --epoch_size 14400 --optimizer muon,lr=0.01 --train_share 1 --run_dir run"
    (scores,) = logged(call(*flags).err)
    by_task = [scores[f"valid_{name}_acc"] for name in ("swap", "first", "second")]
    assert min(by_task) > 80 and scores["valid_arithmetic_acc"] == pytest.approx(sum(by_task) / 3)
    assert call("eval --model run", TASKS).json["valid_swap_acc"] == by_task[0]

    write("ops.py", ["raise SystemExit"])
    write("asked.csv", ["b,a", "7,3"])
    assert call("predict --model run --task second --input asked.csv").lines == ["", "7"]
    assert train_seq2seq.predict(train_seq2seq.load("run", task="swap"), [[3, 7]]) == [[7, 3]]
    assert train_seq2seq.predict(train_seq2seq.load("run", task="first"), ["3 7"]) == [3]
    assert call("eval --model run --task second").json["valid_second_acc"] == by_task[2]
    assert call("eval --model run --task first --input", write("firsts.csv", ["3,7,3"])).json["valid_first_acc"] == 100
    assert call("predict --model run --input asked.csv").refused("--task", "swap, first, second")
    assert call("predict --model run --task third").refused("swap, first, second")
    assert call("eval --model run").refused("--tasks again")


def test_tasks_are_drawn_by_weight_whatever_the_number_of_processes():
    sources = sources_of(f"{TASKS} --batch_size 2000")
    examples = sources.update(3, World(CPU))
    counts = Counter(sources.encoding.tokens[example.source[0]] for example in examples)
    assert counts == pytest.approx({"<task swap>": 500, "<task first>": 1000, "<task second>": 500}, rel=0.15)
    assert sorted(examples) == sorted(each for rank in range(3) for each in sources.update(3, World(CPU, rank, 3)))
    assert not inputs(examples) & inputs(sources.tasks["second"].files["valid"])


@pytest.mark.pictures
def test_a_run_of_several_tasks_resumes_and_notices_a_changed_file():
    flags = SMALL, TASKS, "--max_epoch 2 --classes swap=ops.py:order --validation_metrics valid_swap_acc --run_dir"
    (
        call(*flags, "unbroken"),
        call(*flags, "run --max_minutes 1e-9"),
        call("--config run/config.yaml --max_minutes none"),
    )
    assert_same_run("run", "unbroken")
    assert "valid_swap_acc_is_rising" in records()[-1] and Path("run/classes.png").exists()
    write("valid.csv", ["1,2,2"])
    assert call(*flags, "run").refused("eval_data (valid) of second")


@pytest.mark.slow
def test_two_processes_train_several_tasks_as_one():
    flags = SMALL, TASKS, "--optimizer sgd,lr=0.1 --train_size 50 --run_dir"
    assert launch(*flags, "run", processes=2).status == call(*flags, "one").status == 0
    torch.testing.assert_close(stored()["model"], stored("one")["model"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--tasks gdc", "did you mean gcd"),
        ("--tasks gcd,gcd", "is taken"),
        ("--tasks gcd=0", "above 0"),
        ("--tasks gcd --operation modular_add", "leave out --operation"),
        ("--tasks gcd,second.csv", "--eval_data second="),
        ("--tasks gcd,second.csv --eval_data valid.csv", "NAME=VALUE"),
        ("--operation gcd --maxint 5 --train_size 26", "only about 25"),
        ("--operation gcd --maxint 5 --train_size 25", "leaves too few"),
        ("--operation gcd --maxint 20 --stratified_size 10 --max_outcome 10", "for the stratified set"),
        ("--operation ops.py:swap --classes ops.py:fraction", "must return an integer"),
    ],
)
def test_mistakes_are_refused_before_training(flags, phrase):
    assert call(SMALL, flags, "--run_dir run").refused(phrase)


def test_int2ints_own_task_is_no_list_of_tasks():
    train("--tasks arithmetic --env_name arithmetic"), train(run="plain")
    assert_same_run("run", "plain")


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.dictionaries(
        st.from_regex(r"[a-z_]\w{0,5}", fullmatch=True), st.sampled_from(["range(1,5):int", "a.csv,b.csv"]), min_size=1
    )
)
def test_values_by_task_may_hold_commas(values):
    assert task_list.named_values(", ".join(f"{name}={value}" for name, value in values.items())) == values


@pytest.mark.parametrize("variant", ["plain", "encoder_only", "decoder_only", "lstm"])
def test_samples_follow_the_models_distribution(variant):
    model = random_model(f"{VARIANTS[variant]} --max_output_len 2 --base 2")
    vars(model.args).update(samples=3000, temperature=2, batch_size_eval=1000)
    source = model.encoding.encode([5, 3], model.encoding.source)
    (samples,) = train_seq2seq.answer(model, [source], World(CPU))
    for answer, count in Counter(map(tuple, samples)).most_common(3):
        batch = Batch([Example(source, list(answer))], model.args, CPU)
        log_probs = (model(batch)[batch.answer] / 2).log_softmax(1)
        chance = math.exp(sum(log_probs[place, token].item() for place, token in enumerate([*answer, EOS][:2])))
        assert abs(count - 3000 * chance) < 5 * math.sqrt(3000 * chance)


def test_the_nucleus():
    drawn = train_seq2seq.draw(
        torch.tensor([[0.1, 0.5, 0.4]]).log().expand(900, -1), torch.arange(1, 901).double() / 900, 1, 0.6
    )
    assert drawn.bincount().tolist() == pytest.approx([0, 500, 400], abs=1)


def test_samples_and_nbest_are_json_lists_and_the_stream_moves_on():
    train("--epoch_size 400")
    asked = "predict --model run --input", write("in", ["12 18", "", "12 18"])
    first, blank, second = call(*asked, "--samples 20 --temperature 2").lines
    assert not blank and first != second and len(json.loads(first)) == 20
    assert call(*asked, "--samples 20 --temperature 2 --batch_size_eval 3").lines == [first, "", second]
    assert call(*asked, "--samples 20 --temperature 2 --seed 2").lines[0] != first
    model = train_seq2seq.load("run", samples=20, temperature=2)
    assert [train_seq2seq.predict(model, [[12, 18]])[0] for _ in range(2)] == [json.loads(first), json.loads(second)]
    best = json.loads(call(*asked, "--nbest 3 --output_tokens").lines[0])
    assert len(set(best)) == 3 and best[0] == call(*asked, "--beam_size 3 --output_tokens").lines[0]
    assert call(*asked, "--temperature 2").refused("without --samples")
    assert call(*asked, "--samples 2 --output out.csv").refused("JSON list")


def test_a_problem_without_input_is_sampled():
    train("--operation ops.py:pair --epoch_size 2400")
    assert stored()["config"]["data_types"] == "none:int[2]"
    (line,) = call("predict --model run --samples 100").lines
    pairs = [list(pair) for pair in itertools.combinations(range(4), 2)]
    assert all(pair in json.loads(line) for pair in pairs) and sum(each in pairs for each in json.loads(line)) > 80


@pytest.mark.parametrize(
    "lines",
    [
        ["1,2,4", "3,5"],
        ["[1, 2, 4]", "[[], [3, 5]]"],
        ['{"output": [1, 2, 4]}', '{"input": [], "output": [3, 5]}'],
        ["set", "1 2 4", "3 5"],
    ],
)
def test_a_file_of_a_problem_without_input_holds_answers_alone(lines):
    args = parse("--data_types none:int[]")
    encoding = problem.encoding_of(args)
    examples = [example for _, example in ExampleFile(str(write("f", lines)), encoding, args)]
    assert [encoding.answer(example.target) for example in examples] == [[1, 2, 4], [3, 5]]
    assert examples[0].fingerprint() != examples[1].fingerprint()


def test_the_loop_in_the_docs_proposes_larger_sets():
    (code,) = re.findall(r"```python\n(# boost.py.*?)```", (ROOT / "docs/seq2seq.md").read_text(), re.DOTALL)
    shorter = code.replace("range(4):", "range(2):")
    found = runpy.run_path(str(write("boost.py", [shorter])))
    assert shorter != code and all(found["completed"](list(numbers)) == numbers for numbers in found["pool"])
    assert sum(map(len, found["pool"])) > sum(map(len, found["first_pool"]))


def test_classes_counts_the_baseline_and_the_table_of_predictions():
    train("--operation ops.py:first --epoch_size 400 --classes ops.py:order")
    write("test.csv", ["1,2,1", "1,3,1", "1,5,9", "4,3,4", f"{10**60},1,-3"])
    scores = call("eval --model run --input test.csv --classes ops.py:parities --predictions out.csv").json
    assert scores["valid_arithmetic_baseline"] == 40
    counts = {key.rpartition("_")[2]: value for key, value in scores.items() if "_count_" in key}
    assert list(counts.items()) == [("0--1", 2), ("1--1", 2), ("1-0", 1)]
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [json.loads(row["input"]) for row in rows] == [[1, 2], [1, 3], [1, 5], [4, 3], [10**60, 1]]
    assert [row["prediction"] for row in rows[:4]] == call(
        "predict --model run --input", write("in", ["1 2", "1 3", "1 5", "4 3"])
    ).lines
    assert [row["verdict"] for row in rows[:4]] == [
        "right" if row["answer"] == row["prediction"] else "wrong" for row in rows[:4]
    ]
    assert (rows[4]["answer"], rows[4]["verdict"]) == ("-3", "too long")
    right = Counter(row["class"] for row in rows if row["verdict"] == "right")
    assert all(scores[f"valid_arithmetic_acc_{label}"] == 100 * right[label] / count for label, count in counts.items())
    write("ops.py", ["raise SystemExit"])
    assert call("eval --model run --input test.csv --predictions out.jsonl").json["n"] == 5
    assert json.loads(Path("out.jsonl").read_text().splitlines()[4])["input"] == [10**60, 1]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(), st.integers()), unique=True))
def test_classes_are_in_the_order_of_their_numbers(labels):
    assert sorted(map(classes.spelt, labels), key=classes.order) == list(map(classes.spelt, sorted(labels)))


def test_a_checkers_scores_can_count_on_perfect_examples():
    own = "--operation ops.py:first --checker ops.py:size --n_eval_metrics 1"
    (scores,) = logged(train(own, "--epoch_size 800").err)
    assert scores["valid_arithmetic_acc_eval1"] > 25
    assert call("eval --model run --check_perfect", own).json["valid_arithmetic_acc_eval1"] == 25


@pytest.mark.parametrize(("flags", "size"), [("--train_size 150", 150), ("--train_share 0.4", 160), ("", 360)])
def test_validation_inputs_of_a_small_problem_are_never_trained_on(flags, size):
    sources = sources_of(f"--operation modular_add --maxint 20 --eval_size 300 {flags}")
    trained = inputs(example for step in range(10) for example in sources.update(step, World(CPU)))
    assert len(trained) == pytest.approx(size, abs=0 if "size" in flags else 20)
    assert not trained & inputs(sources.first.evaluation_sets(5)["valid"])


def test_the_split_outlasts_a_resume_and_another_seed_in_eval():
    flags = "--maxint 20 --eval_size 300"
    train(flags), train(flags, "--max_epoch 2")
    assert stored()["config"]["train_share"] == 0.9
    call("eval --model run --seed 5 --predictions out.jsonl")
    scored = {tuple(json.loads(line)["input"]) for line in Path("out.jsonl").read_text().splitlines()}
    sources = sources_of(f"--operation gcd {flags} --seed 1")
    examples = [example for step in range(10) for example in sources.update(step, World(CPU))]
    assert not scored & {tuple(sources.encoding.read(source, sources.encoding.source)) for source, _ in examples}
    assert len(scored) + len(inputs(examples)) == pytest.approx(400, abs=2)


def test_a_large_problem_and_a_tiny_one_are_not_split():
    assert sources_of("--operation gcd --eval_size 1000").args.train_share is None
    assert sources_of("--operation gcd --eval_size 1000 --maxint 5").args.train_share is None


def test_the_two_set_mix_repeats_the_first_examples():
    flags = "--operation gcd --train_size 2000 --two_classes --first_class_size 5 --first_class_prob 0.5"
    counts = Counter(tuple(example.source) for example in sources_of(flags).update(0, World(CPU)))
    assert sum(count for _, count in counts.most_common(5)) == pytest.approx(250, abs=35) and len(counts) > 200


@pytest.mark.pictures
def test_training_accuracy_shows_what_is_only_memorised():
    train("--operation modular_add --train_size 8 --epoch_size 1200 --log_axis")
    accuracies = [record["train_acc"] for record in records(having="train_acc")]
    assert accuracies[0] < 50 and accuracies[-1] == 100 and records()[-1]["valid_arithmetic_acc"] < 50
    assert Path("run/curves.png").exists()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 10**13) | st.builds(lambda a, b: a * a * b, st.integers(1, 10**6), st.integers(1, 30)))
def test_the_mobius_function_equals_sympys(n):
    assert number_theory.mobius(n) == sympy.mobius(n)


def test_long_collatz_steps():
    assert list(map(number_theory.collatz_loops, (1, 7, 27, 21))) == [(1, 1, 1), (13, 3, 1), (31, 2, 1), (1, 1, 5)]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(), min_size=1, max_size=4))
def test_low_digits_first_is_the_same_numbers_with_their_digits_turned_round(numbers):
    encoding = problem.encoding_of(parse("--data_types int[]:int[] --base 10 --low_digits_first"))
    ids = encoding.encode(numbers, encoding.target)
    assert encoding.answer(ids) == numbers
    assert "".join(encoding.words(ids[1:])) == "".join("+-"[n < 0] + str(abs(n))[::-1] for n in numbers)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(), min_size=1, max_size=4), st.booleans(), st.sampled_from(["sized", "signed"]))
def test_min_digits_fills_inputs_with_zeros_whether_they_come_as_integers_or_as_tokens(numbers, low_first, layout):
    flags = f"--data_types int[]:int[] --base 10 --low_digits_first {low_first}"
    plain = problem.encoding_of(parse(flags))
    filled = problem.encoding_of(parse(f"{flags} --min_digits 3 --input_layout {layout}"))
    ids = filled.encode(numbers, filled.source)
    spelt = "".join("+-"[n < 0] + f"{abs(n):03}"[:: -1 if low_first else 1] for n in numbers)
    assert "".join(filled.words(ids)).removeprefix(f"V{len(numbers)}") == spelt
    assert filled.read(ids, filled.source) == numbers
    for tokens in (plain.encode(numbers, plain.source), ids):
        assert parse_input(" ".join(plain.words(tokens)), filled) == ids
    assert filled.encode(numbers, filled.target) == plain.encode(numbers, plain.target)


def test_min_digits_holds_for_files_of_tokens_and_is_refused_where_there_are_no_digits():
    args = parse("--operation gcd --base 10 --min_digits 2")
    encoding = problem.encoding_of(args)
    for name, line in {"tokens": "V2 + 4 + 1 2\t+ 4", "table.csv": "4,12,4"}.items():
        ((_, example),) = ExampleFile(str(write(name, [line])), encoding, args)
        assert [" ".join(encoding.words(side)) for side in example] == ["V2 + 0 4 + 1 2", "+ 4"]
    refused = call("--config grokking --min_digits 2")
    assert refused.status == 2 and "--min_digits is for inputs" in refused.err
