"""Encodings, generators and the files that users bring."""

import gzip
import json
import math
from collections import Counter
from pathlib import Path

import pytest
from helpers import CPU, stored, write
from hypothesis import given
from hypothesis import strategies as st
from seq2seq_helpers import SCHEDULE, SHAPE, TINY, call, logged, parse, train

import train_seq2seq
from common.cli.errors import InputError
from common.distributed import World
from tasks.seq2seq import data, optimizer_spec, reading
from tasks.seq2seq.encoding import Encoding, dims_of, flatten, parse_types, spell
from tasks.seq2seq.problem import Generator
from tasks.seq2seq.reading import ExampleFile

NUMBERS = st.integers() | st.integers(-(10**60), 10**60)
ARRAYS = st.integers(1, 4).flatmap(lambda n: st.lists(st.lists(NUMBERS, min_size=n, max_size=n), min_size=1))
GCD = Encoding(10, *parse_types("int[2]:int"))
TOKENS = ["V2 + 1 2 - 1 8\t+ 6", "V2 + 7 + 0\t+ 7"]
ARGS = parse("--numbered_header false")
FROM_FILES = f"{SHAPE} {SCHEDULE} --max_epoch 1 --run_dir run"


def read(lines, encoding=GCD):
    return [example for _, example in ExampleFile(str(write("file", lines)), encoding, ARGS)]


def decoded(examples, encoding):
    return [(encoding.read(source, encoding.source), encoding.answer(target)) for source, target in examples]


@given(st.integers(2, 1200), NUMBERS | st.lists(NUMBERS, min_size=1) | ARRAYS)
def test_values_survive_encoding(base, value):
    kind = "int" + "[]" * len(dims_of(value))
    encoding = Encoding(base, *parse_types(f"{kind}:{kind}"))
    ids = encoding.encode(value, encoding.target)
    assert encoding.answer(ids) == encoding.read(ids, encoding.source) == value
    assert encoding.answer([*ids, *encoding.ids(["(", "+", "1"])]) == value
    for line in (json.dumps(value), " ".join(encoding.words(ids)), json.dumps({"input": value})):
        assert reading.parse_input(line, encoding) == ids


@given(st.sampled_from(["int", "int[3]", "int[2][2]", "range(2,5)", "any"]), st.lists(st.integers(0, 28), max_size=9))
def test_any_tokens_decode_to_integers_or_to_nothing(kind, ids):
    value = Encoding(10, *parse_types(f"int[2]:{kind}")).answer(ids)
    assert value is None or {type(number) for number in flatten(value)} == {int}


@given(
    st.sampled_from(["int[2]:int", "any:any", "int[]:int[]", "range(9):range(2)", "int[2][2]:int[2]"]),
    st.lists(st.lists(st.sampled_from([*'012 ,;\t[]{}":+-.|#e', "V2", '"input"', '"output"'])).map("".join)),
)
def test_any_text_is_read_or_refused_by_line(kinds, lines):
    encoding = Encoding(10, *parse_types(kinds))
    for reader in (ExampleFile, reading.read_inputs):
        try:
            assert len(list(reader(str(write("file", lines)), encoding, ARGS))) <= len(lines)
        except InputError as error:
            assert str(error).startswith("file, line ")


@given(st.lists(st.sampled_from(["adam", "muon", "sgd", "adam_cosine", ",", "=", "lr", "beta1", "1e-3", "-", "2"])))
def test_any_optimiser_string_works_or_is_refused(parts):
    try:
        assert math.isfinite(train_seq2seq.learning_rate(optimizer_spec.parse("".join(parts)), 5000))
    except InputError as error:
        assert str(error).startswith("--optimizer")


@pytest.mark.parametrize(
    "lines",
    [
        ["input\toutput", "3|v2 + 1 2 - 1 8\t+ 6 ", "", "# more", " V2 +  7 + 0\t+ 7\r"],
        ["12,-18,6", "7,0,7"],
        ["\ufeffa,b,gcd\r", '"12","-18","6"\r', "a,b,gcd\r", "7.0, 0, +7\r"],
        [",a,b,gcd", "0,12,-18,6", "1,7,0,7"],
        ["a,b,gcd,", "12,-18,6,", "7,0,7,", ",,,"],
        ["12;-18;6", "7;0;7"],
        ["12 -18 6", "7  0 7"],
        ["12\t-18\t6", "7\t0\t7"],
        ["12 -18\t6", "7 0\t7"],
        ['"[12, -18]",6', "[7, 0],7"],
        ["[12, -18]\t6", "(7,0)\t7"],
        ["[12, -18, 6]", "[[7, 0], 7]"],
        ['{"Input": [12, -18], "output": 6, "id": "x"}', '{"output": [7], "input": ["7", 0]}'],
    ],
)
def test_every_form_gives_the_same_examples(lines):
    assert read(lines) == read(TOKENS)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("12,18", "has 2 number"),
        ("12,,18,6", "empty cell"),
        ("#DIV/0!,18,6", "not an integer"),
        ("1.2E+15,18,6", "not an integer"),
        ("9007199254740993.0,18,6", "not an integer"),
        ('"1,200",6', "one number or several"),
        ("a,b,gcd", "not an integer"),
        ('{"input": [1, 2]}', 'key "output"'),
        ('{"input": [1, 2, 3], "output": 1}', "3 numbers where"),
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ("1" * 40_000 + ",2,1", "limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_row_is_named(line, cause):
    with pytest.raises(InputError, match=f"file, line 2: .*{cause}"):
        read(["[12, 18, 6]" if line.startswith(("[", "{")) else "12,18,6", line])


def test_integers_of_any_size_are_exact():
    encoding, number = Encoding(1000, *parse_types("int:int")), 7**9000
    for line in (f"{spell(number)},-1", f'{{"input": {spell(number)}, "output": -1}}'):
        assert decoded(read([line], encoding), encoding) == [(number, -1)]
    generator = Generator(parse("--operation modular_mul --minint 1e40 --maxint 1e41 --seed 0"), "")
    for (a, b), product in decoded(generator.training(range(9)), generator.encoding):
        assert 10**40 <= a <= 10**41 and a % 2**30 and product == a * b % 67


def test_convert_goes_there_and_back():
    write("tokens", TOKENS)
    flags = "convert --operation gcd --base 10 --input"
    assert call(flags, "tokens --to csv").lines == ["12,-18,6", "7,0,7"]
    assert call(flags, "tokens --output plain.jsonl.gz").status == 0
    assert json.loads(gzip.decompress(Path("plain.jsonl.gz").read_bytes()).splitlines()[0])["input"] == [12, -18]
    assert call(flags, "plain.jsonl.gz").lines == TOKENS
    assert call(flags, write("odd", ["V2 + 1 ( + 2\t+ 1"]), "--to csv").refused("odd, line 1")


def drawn(flags, count=4000):
    generator = Generator(parse("--operation gcd --seed 0", flags), "")
    pairs = decoded(generator.training(range(count)), generator.encoding)
    assert all(math.gcd(*operands) == gcd and min(operands) > 0 for operands, gcd in pairs)
    return generator, pairs


def test_log_uniform_operands_are_even_over_their_lengths():
    _, pairs = drawn("--operand_distribution log_uniform")
    lengths = Counter(len(str(a)) for (a, _), _ in pairs)
    assert [lengths[digits] / 4000 for digits in range(1, 7)] == pytest.approx([1 / 6] * 6, abs=0.025)


@pytest.mark.parametrize(("name", "power"), [("log_uniform", 1), ("inverse_sqrt", 0.5), ("uniform", 0)])
def test_outcomes_are_drawn_as_asked_in_training_only(name, power):
    generator, pairs = drawn(f"--outcome_distribution {name} --max_outcome 5 --stratified_size 1")
    weights, counts = [k**-power for k in range(1, 6)], Counter(gcd for _, gcd in pairs)
    assert [counts[k] / 4000 for k in range(1, 6)] == pytest.approx([w / sum(weights) for w in weights], abs=0.025)
    natural = [gcd for _, gcd in decoded(generator.evaluation("valid", 0, 2000), generator.encoding)]
    assert natural.count(1) / 2000 == pytest.approx(6 / math.pi**2, abs=0.03)
    assert [gcd for _, gcd in decoded(generator.evaluation("stratified", 0, 10), generator.encoding)] == [
        1,
        2,
        3,
        4,
        5,
    ] * 2


def test_mixed_operands_and_outcomes_with_small_primes():
    _, pairs = drawn("--operand_distribution mixed")
    assert sum(a < 1000 for (a, _), _ in pairs) / 4000 == pytest.approx(1 / 4, abs=0.025)
    _, pairs = drawn("--outcome_distribution uniform --max_outcome 13 --outcome_max_prime 3")
    assert {gcd for _, gcd in pairs} == {1, 2, 3, 4, 6, 8, 9, 12}
    _, pairs = drawn("--max_outcome 2 --switch_after 1000 --later_outcome_distribution uniform")
    assert pairs[:1000] == drawn("")[1][:1000] and {gcd for _, gcd in pairs[1000:]} == {1, 2}


def test_large_matrices_do_not_overflow():
    generator = Generator(parse("--operation matrix_rank --maxint 1e15 --dim1 2 --dim2 2 --seed 0"), "")
    for ((a, b), (c, d)), rank in decoded(generator.training(range(20)), generator.encoding):
        assert rank == 1 + (a * d != b * c)


@pytest.mark.parametrize("flags", ["--operation gcd", "--train_data train.csv --eval_data valid.csv"])
def test_shares_add_up_to_the_same_update(flags):
    write("train.csv", (f"{n},{n},1" for n in range(99)))
    write("valid.csv", ["1,2,1"])
    sources = data.Data(parse(flags, "--seed 0 --batch_size 10"))
    sources.prepare(World(CPU))
    shares = [example for rank in range(64) for example in sources.update(3, World(CPU, rank, 64))]
    assert shares == sources.update(3, World(CPU)) != sources.update(4, World(CPU))


def test_ways_of_drawing_from_a_file():
    write("train.csv", (f"{n},1" for n in range(50)))
    write("valid.csv", ["50,1"])

    def inputs(flags):
        sources = data.Data(parse("--train_data train.csv --eval_data valid.csv --seed 0 --batch_size 600", flags))
        sources.prepare(World(CPU))
        return [value for value, _ in decoded(sources.update(1, World(CPU)), sources.encoding)]

    assert set(inputs("")) == set(range(50)) and set(inputs("--reload_size 7")) == set(range(7))
    assert inputs("--batch_load true --reload_size 7") == list(range(50)) * 12
    assert 440 < sum(n < 5 for n in inputs("--two_classes true --first_class_size 5 --first_class_prob 0.8")) < 520


def test_skipped_lines_are_counted_and_sets_are_named():
    write("a", [*TOKENS, "V2 + 1", "V2 + 1 2 3 4 5 6 + 1\t+ 1"])
    write("b.csv", ["3,6,3"])
    result = train("--train_data a --eval_data b.csv,b.csv,b.csv --max_len 9 --eval_size -1 --num_workers 10")
    assert "1 line(s) without one tab were skipped: a, line 3" in result.err
    assert "1 training example(s) were left out for a side of --max_len 9 tokens or more: a, line 4" in result.err
    sets = [key.split("_")[0] for key in logged(result.err)[0] if key.endswith("xe_loss")]
    assert sets == ["valid", "test", "test2"]


def test_untyped_files_set_the_layout_of_plain_integers():
    write("bits", (f"{n % 2} {n // 2 % 2} {n // 4 % 10}\t{n % 2}" for n in range(40)))
    write("bits.csv", ["1,0,1,1", "0,1,1,0"])
    assert (
        logged(call(FROM_FILES, "--train_data bits --eval_data bits.csv --epoch_size 800").err)[0][
            "valid_arithmetic_acc"
        ]
        == 100
    )
    assert train_seq2seq.predict(train_seq2seq.load("run"), [[1, 1, 1], "0 0 1"]) == [1, 0]


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--train_data bad", ["bad, line 2", "'12'"]),
        ("--eval_data bad", ["bad, line 2", "'12'"]),
        ("--train_data empty", ["empty: holds no usable example"]),
        ("--operation gdc", ["generates no examples", "did you mean gcd?"]),
        ("--operation elliptic --train_data good", ["give --eval_data"]),
        ("--operation data", ["give --train_data"]),
        ("--operation data --data_types int[2]:range(2) --train_data good --eval_data good", ["line 1", "range(0,2)"]),
        ("--operation data --data_types int(2):int --train_data good --eval_data good", ["expected IN:OUT"]),
        ("--validation_metrics valid_acc", ["did you mean valid_arithmetic_acc?"]),
        ("--validation_metrics valid_arithmetic_beam_acc", ["--beam_eval"]),
        ("--stopping_criterion _test_arithmetic_xe_loss,2", ["no metric"]),
        ("--stopping_criterion valid_arithmetic_acc", ["<metric>,<epochs>"]),
        ("--train_data good --two_classes true", ["has 2 examples"]),
        ("--optimizer adam,momentum=0.9", ["no key 'momentum'"]),
        ("--optimizer sgd", ["needs lr"]),
        ("--max_len 2", ["--max_len 2"]),
        ("--outcome_distribution uniform --minint 990", ["lower --max_outcome"]),
        ("--fp16 true", ["--amp"]),
        ("--enc_act true", ["--enc_loop_idx"]),
        ("--n_enc 2", ["could be"]),
        ("--pca_plot true --pca_labels good", ["good, line 1"]),
    ],
)
def test_faults_stop_the_run_at_its_start(flags, phrases):
    write("good", TOKENS), write("bad", [TOKENS[0], "V2 + 12 + 3\t+ 3"]), write("empty", ["", "# nothing"])
    assert call(TINY, "--run_dir run", flags).refused(*phrases)
    assert not list(Path("run").glob("*.pth"))


def test_predict_takes_integers_or_tokens_line_for_line():
    train("--epoch_size 400")
    forms = ["12 18", "12,18", "[12, 18]", "(12, 18)", "12\t18", "V2 + 1 2 + 1 8\t+ 6", "4|+ 1 2 + 1 8", "+12 18"]
    model = train_seq2seq.load("run")
    assert {tuple(reading.parse_input(line, model.encoding)) for line in forms} == {
        tuple(GCD.encode([12, 18], GCD.source))
    }
    (answer,) = train_seq2seq.predict(model, [(12, 18)])
    assert call("predict --model run --input", write("in", ["a,b", "", *forms[:5]])).lines == [
        "",
        "",
        *[str(answer)] * 5,
    ]
    assert call("predict --model run --input", write("in", ["# a,b", "", *forms])).lines == ["", "", *[str(answer)] * 8]
    assert call("predict --model run --output_tokens --input in").lines[-1] == f"+ {answer}"
    for line, cause in [("1 2 3", "3 numbers"), ("12 - 18", "mixes"), ("1.5 2", "integer"), ("9" * 50 + " 2", "40")]:
        assert call("predict --model run --output out --input", write("in", ["1 2", line])).refused("line 2", cause)
    assert not Path("out").exists() and stored()["vocabulary"] == GCD.tokens
