"""With no flag, nothing held out is trained on, a score covers what was given, and the model is the one asked for."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import CPU, records, stored, write
from hypothesis import given
from hypothesis import strategies as st
from mrp_helpers import NO_DROPOUT, SHAPE, TINY, call, encoder_folder, made_up, parse, read, train, write_graphs

import train_mrp
from common.cli.errors import InputError
from common.data import cache
from common.data.skipped import Skipped
from common.distributed import World
from common.storage import checkpoints
from common.storage.stored import Checkpoint
from tasks.mrp import demo, locating, splits
from tasks.mrp.graphs import Edge, Graph, Node


def amr(numbers):
    return [made_up("amr", number) for number in numbers]


def prepared(*flags):
    args = parse(SHAPE, *flags)
    return args, train_mrp.prepare(args, World(CPU), None)[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `run`, of two updates on `train.mrp` with a share held out."""
    folder = tmp_path_factory.mktemp("defaults")
    write_graphs(folder / "train.mrp", amr(range(20)))
    places = "--train_data", folder / "train.mrp", "--run_dir", folder / "run", "--cache_dir", folder / "cache"
    train(TINY, "--max_steps 2 --dev_share 0.2", *places)
    return folder


COPIES = str, str.upper, lambda text: text.replace(".", " ."), lambda text: text.replace("e", "e\u00ad")
NUMBERS = st.lists(st.integers(0, 9), max_size=4)


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(COPIES)), min_size=1), NUMBERS, NUMBERS, NUMBERS)
def test_no_held_out_sentence_is_trained_on(training, dev, named_test, lying_test):
    shutil.rmtree("data", ignore_errors=True)
    originals = amr(range(10))
    copies = [
        replace(originals[n], id=f"{n}-{at}", input=copy(originals[n].input)) for at, (n, copy) in enumerate(training)
    ]
    write_graphs("data/train.mrp", copies)
    write_graphs("data/test/part.mrp", [originals[number] for number in lying_test])
    if dev:
        write_graphs("data/devSet.mrp", [originals[number] for number in dev])
    args = parse("--data_dir data --dev_share 0.3 --test_data", write("in", [originals[n].input for n in named_test]))
    files = locating.locate(args)
    _, dev_share = splits.validation_graphs(files, args, ["amr:eng"], Skipped())
    held = {*dev, *named_test, *lying_test, *(int(graph.id[0]) for graph in dev_share)}
    expected = [graph for graph in copies if int(graph.id[0]) not in held]
    if expected:
        assert splits.training_graphs(files, args, Skipped())[0] == expected
    else:
        with pytest.raises(InputError, match="nothing is left"):
            splits.training_graphs(files, args, Skipped())


def test_what_is_held_out_is_counted_and_teaches_nothing():
    secret = Graph("x", "A zyzzyva, a zyzzyva.", "amr", nodes=[Node("weevil")], tops=[0])
    write_graphs("data/train.mrp", [*amr(range(6)), secret]), write_graphs("data/dev.mrp", amr([0]))
    assert "weevil" in str(prepared("--data_dir data")[1].spec.metadata())
    write_graphs("data/test.mrp", [replace(secret, id="y")])
    for _ in range(2):  # also from the cache
        err = train("prepare", SHAPE, "--data_dir data").err
        assert all(
            f"1 training graph(s) were left out, as they are also in the {x} set" in err for x in ("dev", "test")
        )
    learned = str(prepared("--data_dir data")[1].spec.metadata())
    assert "weevil" not in learned and "zyzzyva" not in learned
    assert call(TINY, "--train_data data/train.mrp --dev_data data/train.mrp").refused("nothing is left")
    assert call(TINY, "--train_data data/train.mrp data/test.mrp").refused("named as a test set")
    in_folders = write_graphs("bank/train/amr.mrp", amr([0])), write_graphs("bank/test/amr.mrp", amr([1]))
    assert call(TINY, "--train_data", *in_folders).refused("bank/test/amr.mrp: is named as a test set")


def test_the_dev_share_is_the_first_formats_whose_runs_keep_their_split():
    golds = amr(range(20))
    args = parse("--dev_share 0.1 --train_data", write_graphs("bank", golds), "--test_data bank")
    files = locating.locate(args, first_format=1)
    _, dev_share = splits.validation_graphs(files, args, ["amr:eng"], Skipped())
    assert {graph.input for graph in dev_share} == set(sorted((graph.input for graph in golds), key=cache.key_of)[:2])
    assert len(splits.training_graphs(files, args, Skipped())[0]) == 18


def test_a_run_takes_a_new_test_set_only_if_it_has_not_trained_on_it_and_new_dev_sets_start_anew():
    write_graphs("bank", amr(range(8))), write_graphs("dev", amr([8]))
    flags = TINY, "--run_dir run --max_steps 1 --train_data bank --dev_data dev"
    train(*flags)
    train(*flags, "--test_data", write_graphs("new", amr([9])))
    assert call(*flags, "--test_data", write_graphs("old", amr([0]))).refused("test_data is new")
    write_graphs("dev", amr([10, 11]))
    assert call("eval --model run").refused("dev_data has changed", "--input")
    train(*flags, "--resume force")
    assert [record["n"] for record in records(having="f1")] == [1, 2]
    assert stored()["shelf"]["bests"]["f1"] == records(having="f1")[-1]["f1"]


def test_eval_scores_the_runs_own_validation_set_or_refuses(folder):
    assert call("eval --dev_share 0.2 --model", folder / "run").json["n"] == 4
    assert call("eval --dev_share 0.5 --model", folder / "run").refused("--dev_share was 0.2")
    shutil.copy(folder / "train.mrp", "moved")
    assert call("eval --train_data moved --model", folder / "run").json["n"] == 4
    write_graphs("moved", amr(range(21)))
    assert call("eval --train_data moved --model", folder / "run").refused("train_data has changed")
    shutil.copy(folder / "run/best.pth", "copy.pth")
    assert call("eval --model copy.pth").refused("--input")
    assert call("eval --model copy.pth --input moved --dev_data moved").refused("not --dev_data")
    assert call("eval --model copy.pth --input moved").json["n"] == 21


def test_gold_graphs_that_the_model_cannot_parse_count_against_it(folder):
    write_graphs("gold", [*amr([30]), made_up("eds", 30), made_up("amr", 31, "deu")])
    result = call("eval --input gold --model", folder / "run").json
    assert (result["n"], result["null"]) == (3, 2) and result["by_framework"]["eds:eng"]["all"]["g"] > 0
    assert call("eval --input gold --frameworks amr:eng --model", folder / "run").json["n"] == 1


def test_parses_of_plain_text_are_scored_against_their_bank(folder):
    golds = [replace(graph, id=str(number)) for number, graph in enumerate(amr(range(30, 34)))]
    write_graphs("gold", golds), write("text", ["", *(graph.input for graph in golds)])
    train("predict --input text --output parses --model", folder / "run")
    by_eval = call("eval --input gold --model", folder / "run").json
    assert call("score --input parses --reference gold").json["all"] == by_eval["all"]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--config demo --checkpoint RUN", "--init_from"),
        ("--config demo --test_data f --output f", "--output"),
        ("predict --model RUN --test_data f --output f", "overwrite"),
        ("predict --model RUN --test_data f", "--input"),
        ("predict --model RUN --input f --n_attention_heads 4", "built with 2"),
        ("eval --model RUN --reference f", "--reference: it is for score"),
        ("eval --model RUN --format penman", "--format: it is for predict"),
        ("--init_from RUN --train_data f --encoder other", "built with scratch"),
        ("--init_from RUN --train_data f --rule_min_overlap 3", "built with 1"),
        ("--init_from RUN --train_data f --valency_lexicon f", "--valency_lexicon"),
        ("ceiling --encoder scratch --data_dir . --output test.mrp", "overwrite"),
    ],
)
def test_a_flag_that_would_not_be_obeyed_is_refused(folder, flags, phrase):
    for name in ("f", "train.mrp", "test.mrp"):
        write_graphs(name, amr(range(3)))
    assert call(*(folder / "run" if word == "RUN" else word for word in flags.split())).refused(phrase)
    assert read("f") == read("test.mrp") == amr(range(3))


def test_lemmas_are_found_by_sentence_and_never_missed_in_silence():
    golds = amr(range(6))
    lemmas = [Graph(f"other {graph.id}", graph.input, nodes=[Node("x", [("lemma", "z")], [(0, 3)])]) for graph in golds]
    write_graphs("bank", golds), write_graphs("lemmas", lemmas)
    train(TINY, "--train_data bank --companion lemmas --max_steps 1 --run_dir run")
    flags = "predict --model run --input", write("in", [golds[0].input, ""])
    assert call(*flags).refused("in, line 1", "--companion", "--forms_as_lemmas")
    assert len(call(*flags, "--companion lemmas").lines) == len(call(*flags, "--forms_as_lemmas").lines) == 2
    assert call("eval --model run --input bank").refused("--companion") and call("eval --model run").json["n"] == 1


def test_limits_of_size_follow_the_data_and_drop_only_outliers():
    long = [replace(graph, input=graph.input + " a" * (200 + n)) for n, graph in enumerate(amr(range(10)))]
    args, dataset = prepared("--dev_share 0 --train_data", write_graphs("long", long))
    assert len(dataset.lengths) == 10 and args.window_tokens == args.max_tokens == dataset.lengths.max()
    args, dataset = prepared("--dev_share 0 --train_data", write_graphs("one", [*amr(range(10, 50)), long[0]]))
    assert (len(dataset.lengths), args.max_tokens, args.query_length) == (40, 80, 4)

    crowded = [Graph(word, word, "amr", nodes=[Node(f"n{n}") for n in range(6)], tops=[0]) for word in "abcd"]
    flags = "--dev_share 0 --train_data", write_graphs("crowded", [*crowded, *amr(range(4))])
    args, dataset = prepared(*flags)
    assert (len(dataset.lengths), args.query_length) == (8, 6)
    assert call("prepare --config demo", *flags).refused("4 of the 8", "--query_length none")
    assert len(prepared("--query_length 3", *flags)[1].lengths) == 4


def test_the_warm_up_and_the_length_follow_the_data():
    def planned(flags, per_epoch, saved=None):
        train_mrp.plan_updates(args := parse(flags), saved, per_epoch)
        return args.epochs, args.warmup_steps, args.encoder_delay_steps

    assert planned("--config perin_eds", 1000) == (100, 6000, 2000)
    assert planned("", 30) == planned("--max_steps 3", 30) == (100, 300, 100)
    assert (planned("--config amr", 80), planned("--config amr", 2)) == ((21, 100, 50), (250, 100, 50))
    saved = Checkpoint("run", {"config": {"epochs": 7, "warmup_steps": 6000, "encoder_delay_steps": 9}})
    assert planned("", 2, saved) == (7, 6000, 9)
    assert planned("--warmup_steps 6000 --max_steps 3", 30)[1] == 6000
    for flag in ("--warmup_steps", "--encoder_delay_steps"):
        with pytest.raises(InputError, match=flag):
            planned(f"{flag} 6000", 30)


def test_a_resumed_run_needs_no_other_cache_and_damaged_demo_files_are_mended():
    flags = TINY, "--demo_sentences 12 --run_dir run"
    train(*flags, "--max_steps 1")
    before = sorted(Path("cache").rglob("*.h5"))
    (demo.write(Path("cache"), 12) / "train.mrp").write_text("")
    train(*flags, "--max_steps 2")
    assert sorted(Path("cache").rglob("*.h5")) == before


def test_an_encoder_must_have_its_weights_and_its_path_is_not_given_away():
    from safetensors.torch import load_file, save_file

    encoder = Path(encoder_folder("roberta")).absolute()
    flags = TINY, "--demo_sentences 12 --max_steps 1 --encoder", encoder
    train(*flags, "--run_dir run")
    content = torch.load("run/best.pth")
    assert str(encoder.parent) not in str(content | {"model": None})
    weights = load_file(encoder / "model.safetensors")
    save_file({f"module.{name}": x for name, x in weights.items()}, encoder / "model.safetensors", {"format": "pt"})
    assert call(*flags, "--run_dir other").refused("lacks", "weights")


def test_a_model_is_not_tuned_on_what_it_cannot_read_or_write(folder):
    flags = "prepare --init_from", folder / "run", "--train_data bank"
    write_graphs("bank", [replace(graph, input=f"狗追猫{'们' * n}") for n, graph in enumerate(amr(range(4)))])
    assert call(*flags).refused("does not know 100%")
    write_graphs("bank", [replace(graph, nodes=[Node("狗") for _ in graph.nodes]) for graph in amr(range(4))])
    assert call(*flags).refused("cannot make 100%")


def test_a_model_of_the_first_format_keeps_its_tokenization(folder):
    content = checkpoints.load(folder / "run/best.pth")
    assert train_mrp.load(folder / "run").spec.tokenization == content.pop("tokenization") == 2
    checkpoints.save(Path("old.pth"), content)
    assert train_mrp.load("old.pth").spec.tokenization == 1


LANGUAGES = {
    "zho": ("{}{}{}。", "狗 熊猫 老师 孩子", "追 看见"),
    "tha": ("{}{}{}", "หมา แมว ครู เด็ก", "ไล่ เห็น"),
    "ara": ("{} {} {}.", "كلب قطة معلم طفل", "يطارد يرى"),
    "fra": ("L\u2019{} {} l\u2019{}.", "élève oiseau âne écureuil", "suit écoute"),
}


@pytest.mark.slow
@pytest.mark.parametrize("language", LANGUAGES)
def test_any_script_is_learned_written_and_scored(language):
    pattern, nouns, verbs = LANGUAGES[language]
    golds = []
    for verb, (one, other) in itertools.product(verbs.split(), itertools.permutations(nouns.split(), 2)):
        nodes, edges = [Node(f"{verb}-01"), Node(one), Node(other)], [Edge(0, 1, "ARG0"), Edge(0, 2, "ARG1")]
        golds.append(Graph(str(len(golds)), pattern.format(one, verb, other), "amr", language, nodes, edges, [0]))
    write_graphs("train", golds[1:-1]), write_graphs("test", [golds[0], golds[-1]])
    train("--config demo --epochs 60 --validate_every 60 --train_data train --test_data test --run_dir run", NO_DROPOUT)
    parses = Path(f"run/prediction_amr_{language}.json")
    assert call("score --reference test --input", parses).json["all"]["f"] > 0.8
    assert golds[0].input in parses.read_text(encoding="utf-8")
