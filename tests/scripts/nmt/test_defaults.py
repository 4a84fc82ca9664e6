"""Right by default: held-out data, whole scores, settings that follow the data, and outputs that lose nothing."""

import gzip
import json
import random
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, SHAPE, TINY, call, parse, records, status, stored, train, write
from hypothesis import given, settings
from hypothesis import strategies as st

import train_nmt
from common.cli.errors import InputError
from common.distributed import World
from tasks.nmt import demo, text
from tasks.nmt.data import splits
from tasks.nmt.data.dataset import Dataset

PAIRS = list(dict.fromkeys(demo.sentence_pair(random.Random(index)) for index in range(400)))
FILES = "--train_src train.en --train_tgt train.de"
DEV = "--dev_src dev.en --dev_tgt dev.de"


def write_set(name, pairs):
    sources, targets = zip(*pairs, strict=True)
    write(f"{name}.en", sources), write(f"{name}.de", targets)


def write_h5(path, rows):
    """Neutron data of one batch, over 9 ids, whose targets are the sources reversed."""
    with h5py.File(path, "w") as file:
        file["ndata"], file["nword"] = [1], [9, 9]
        file["src/0"] = np.array([[1, *row, 2] for row in rows], np.int32)
        file["tgt/0"] = np.array([[1, *row[::-1], 2] for row in rows], np.int32)


def prepared(*flags):
    """The training sources, the dev set and the vocabularies."""
    vocabularies, corpus, (dev,) = Dataset(parse(*flags)).prepare(World(CPU))
    pairs = [pair for index in range(len(corpus.batch_tokens)) for pair in corpus.batch(index)]
    return sorted(vocabularies[0].decode(pair.source) for pair in pairs), dev, vocabularies


# Held-out data -------------------------------------------------------------------------------------------------------

SENTENCES = st.lists(st.lists(st.sampled_from(["a", "b", "é"]), min_size=1, max_size=3).map(" ".join), max_size=8)


@settings(max_examples=30)
@given(SENTENCES, SENTENCES, SENTENCES, st.sampled_from([str, str.upper, lambda line: f" {line}\t"]))
def test_no_held_out_source_is_trained_on(training, dev, test, respelled):
    shutil.rmtree("d", ignore_errors=True)
    Path("d").mkdir()
    training = [*training, "kept", "kept too"]
    write_set("d/train", [(source, f"t{index}") for index, source in enumerate(training)])
    write("d/test2016.en", map(respelled, test))
    if dev:
        write_set("d/val", [(respelled(source), "other") for source in dev])
    sources, dev_set, _ = prepared("--data_dir d --tokenizer words")
    held_out = {*(dev or dev_set.texts), *test}
    assert sources == sorted(source for source in training if source not in held_out)


def test_test_files_are_found_whatever_their_form_and_teach_no_words():
    Path("d/test").mkdir(parents=True)
    training = ["ze@@ bra &apos;s home .", "in a folder", "named", "kept", "latest news"]
    write_set("d/train", [(source, f"t{index}") for index, source in enumerate(training)])
    write_set("d/dev", [("kept not", "t")])
    Path("d/newstest2014.en.gz").write_bytes(gzip.compress(b"Zebra's home.\n"))
    write("d/test/more.en", ["in a folder"]), write("mine", ["named"]), write("d/latest.en", ["latest news"])
    flags = "--data_dir d --test_data mine --tokenizer bpe"
    sources, _, (vocabulary, _) = prepared(flags)
    assert sources == ["kept", "latest news"] and vocabulary.tokens[4:] == ["kept", "latest", "news"]
    assert "1 training pair(s) were left out, as they are also in newstest2014.en.gz" in call("prepare", flags).err


def test_neutron_data_is_held_out_by_its_ids():
    Path("cache/mine").mkdir(parents=True)
    write_h5("cache/mine/train.h5", [[4, 5], [5, 6], [6, 7], [7, 8]])
    write_h5("cache/mine/dev.h5", [[4, 5]]), write_h5("cache/mine/test.h5", [[6, 7]])
    assert prepared("--data_id mine")[0] == ["5 6", "7 8"]
    words = "--share_emb --src_vocab", write("v", ["1 a b c d e"])
    assert prepared("--data_id mine --test_data", write("t", ["b c"]), *words)[0] == ["d e"]
    write_set("train", [("a b", "c"), ("b a", "c")])
    assert prepared(FILES, "--dev_data cache/mine/dev.h5", *words)[0] == ["b a"]
    assert call("prepare --data_id mine --dev_data cache/mine/train.h5").refused("nothing is left")
    assert call("prepare --data_id mine --max_len 1").refused("over 1 tokens")
    assert call("prepare --data_id mine --max_tokens_gpu 9").refused("--max_tokens_gpu", "keeps its batches")


def test_one_text_cannot_play_two_parts():
    write_set("train", PAIRS[:20])
    Path("copy.gz").write_bytes(gzip.compress(Path("train.en").read_bytes().replace(b"\n", b"\r\n")))
    assert call("prepare", FILES, "--dev_src train.en --dev_tgt train.de").refused("nothing is left")
    for target in ("train.en", "copy.gz"):
        assert call("prepare --train_src train.en --train_tgt", target).refused("the same text")
    assert call("prepare", FILES, "--train_src copy.gz").err.count("train: 19 pairs") == 2  # a second corpus


def test_the_dev_pairs_are_those_that_format_1_chose():
    lines = [text.Line(number, f"s{number % 70}", "t") for number in range(100)]
    assert [line.number for line in splits.choose_dev(lines, 1000)] == [15, 27, 42, 58, 66]


def test_forbidden_ids_come_from_the_training_data_alone():
    write_set("train", [("a", "x"), ("b", "y")]), write_set("dev", [("a b", "x b")])
    train(FILES, DEV, "--tokenizer words --forbidden_indexes auto --max_steps 2")
    target = train_nmt.load("run").vocabularies[1]
    assert target.ids["b"] in target.forbidden
    assert 45 / 3 < records(having="loss")[-1]["loss"] < 60 / 3  # one token of three, which counts against the model


def test_a_new_test_file_stops_a_resume_only_if_it_was_trained_on():
    write_set("train", PAIRS[:100]), write_set("dev", PAIRS[100:104])
    train("--data_dir . --max_steps 1")
    write("test.en", ["something else"])
    train("--data_dir . --max_steps 2")
    write("test.en", [PAIRS[0][0]])
    assert call(TINY, "--run_dir run --data_dir . --max_steps 3").refused("both training and held-out files")


def test_a_run_of_format_1_keeps_its_split_and_limits():
    with tarfile.open(ROOT / "tests/stored/nmt-1.tar.xz") as archive:
        archive.extractall(filter="data")
    settings = stored()["config"]
    everything = demo.write(Path("text"), settings["demo_pairs"])[0]
    flags = TINY, "--demo_pairs", settings["demo_pairs"], "--test_data", everything
    result = call(*flags, "--dss_ws 0.7 --dss_rm 0.3 --run_dir run --resume force --max_steps 9")
    assert result.status == 0 and "batches have changed" not in result.err and "start anew" not in result.err
    assert stored()["config"]["max_len"] == 256
    assert call(*flags, "--run_dir run --resume force --max_steps 9 --vocab_size 9").status == 0  # as idle as it was
    assert call(*flags).refused("nothing is left")


def test_a_run_of_format_1_validates_on_whole_lines_as_it_did():
    write_set("train", PAIRS[:20]), write_set("dev", [("The dog sees the cat. " * 20, "x"), ("a", "")])
    for flags, sentences in [("", 1), ("--split_over 0", 20)]:
        args = parse("--data_dir . --tokenizer words", flags)
        (source, _), _, (dev,) = Dataset(args, first_format=1).prepare(World(CPU))
        assert list(map(len, dev.sources(source, args))) == [sentences]


# Scores --------------------------------------------------------------------------------------------------------------


def test_eval_scores_only_the_dev_set_that_was_held_out(trained):
    assert call("eval --beam_size 1 --dev_size 1000 --model", trained).json["n"] == 20
    assert call("eval --dev_size 300 --model", trained).refused("--dev_size was 1000", "--input")
    assert call("eval --demo_pairs 500 --model", trained).refused("--demo_pairs was 400")
    write_set("train", PAIRS)
    assert call("eval", FILES, "--model", trained).refused("has changed", "--input")
    train(FILES, "--dev_size 5 --max_steps 1")
    assert call(TINY, FILES, "--run_dir run --dev_size 9 --resume force").refused("--dev_size 9", "trained on")
    assert call(TINY, FILES, "--run_dir other --dev_size 9 --init_from run").refused("--dev_size 9", "trained on")
    for steps in (1, 2):
        train(FILES, "--init_from run --max_steps", steps, run="tuned")
    assert call("eval --beam_size 1 --model run tuned").json["n"] == 5
    train(FILES, "--init_from run --max_steps 1 --dev_size 2", run="wider")
    assert call("eval --model run wider").refused("may have been trained on", "--input")
    assert call("eval --model run --dev_src train.en").refused("--dev_tgt")


def test_a_changed_dev_set_is_another_one():
    write_set("train", PAIRS[:100]), write_set("dev", PAIRS[100:104])
    flags = "--data_dir", Path.cwd(), "--max_steps 8"
    train(*flags)
    assert str(Path.cwd()) not in repr(stored(name="best.pth"))
    shutil.copy("run/best.pth", "alone.pth")
    assert call("eval --model alone.pth").refused("--input")

    write_set("dev", [(source, "unlike anything else") for source, _ in PAIRS[104:107]])
    assert call("eval --model run").refused("dev_src has changed", "--input")
    assert call("eval --model run --data_dir", Path.cwd()).refused("has changed")
    assert call("eval --model run --beam_size 1", DEV).json["n"] == 3
    train(*flags, "--resume force")
    old, new = records(having="loss")[-2:]
    assert (old["step"], old["n"], new["step"], new["n"]) == (8, 4, 8, 3) and new["loss"] > old["loss"]
    assert stored()["shelf"]["bests"]["loss"] == new["loss"]

    Path("dev.en").unlink(), Path("dev.de").unlink()
    assert call("eval --model run").refused("has changed")


def test_eval_and_score_use_every_line_and_every_reference(trained):
    sources = [PAIRS[0][0], "", PAIRS[1][0], "", PAIRS[2][0]]
    write("src", sources), write("first", [PAIRS[0][1], PAIRS[3][1], "", "", PAIRS[2][1]])
    write("hyp", call("predict --input src --model", trained).lines)
    write("other", ["one two three four"] * 5), shutil.copy("hyp", "same")
    for references in ("first", "first --reference other", "other first"):
        result = call("eval --input src --model", trained, "--reference", references).json
        scored = call("score --input hyp --reference", references).json
        assert scored == {key: result[key] for key in scored} and result["n"] == 5

    write_set("set", PAIRS[:3]), write("hyp", call("predict --input set.en --model", trained).lines)
    for verb in (["score --input hyp"], ["eval --input set.en --model", trained]):
        result = call(*verb, "--reference hyp --reference set.de").json
        assert result["bleu"] == pytest.approx(100) and "nrefs:2" in result["bleu_signature"]
    assert call("rank --input set.en --reference hyp set.de --model", trained).refused("one --reference")
    assert call("eval --input set.en --reference set.en --model", trained).refused("the same text")


# The model that was asked for ----------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "flags",
    [
        "predict --forbidden_indexes 9",
        "predict --max_len 5",
        "predict --tokenizer words",
        "predict --length_penalty 1000",
        "eval --dev_beam_size 1",
        "eval --test_data test.en",
        "eval --input a --reference b --dev_set test",
        "score",
        "train",
    ],
)
def test_a_flag_that_would_change_the_result_is_not_passed_over(trained, flags):
    assert call(flags, "--model", trained).refused([*(word for word in flags.split() if "--" in word), "--model"][0])


def test_what_a_neutron_file_does_not_tell_is_asked_for(golden):
    flags = "predict --model", golden / "model_a.h5", "--input", golden / "test.h5"
    assert call(*flags, "--computation_order v1").refused("does not record --nhead,")
    assert call(*flags, "--nhead 4").refused("does not record --computation_order,")
    flags = "eval --nhead 4 --computation_order v1 --beam_size 1 --model", golden / "model_a.h5"
    assert call(*flags, "--input", golden / "dev.h5").json["bleu_signature"].endswith("|over:ids")
    assert call(TINY, "--train_statesf train.states.t7").refused("--train_statesf")


def test_a_model_of_ids_is_not_said_to_translate_text():
    write_h5("train.h5", [[4, 5], [5, 6]]), write_h5("dev.h5", [[6, 7]])
    result = call(SHAPE, "--train_data train.h5 --dev_data dev.h5 --max_steps 1 --beam_size 1")
    assert result.status == 0 and "next:" not in result.err


def test_fine_tuning_a_model_that_records_no_lengths_takes_the_ratio_of_the_data(golden):
    start = "--nhead 4 --computation_order v1 --init_from", golden / "model_a.h5"
    files = "--train_data", golden / "train.h5", "--dev_data", golden / "dev.h5"
    assert call(*start, *files, "--run_dir run --max_steps 0 --dev_beam_size 0").status == 0
    assert stored()["config"]["output_ratio"] > 1 and stored()["config"]["cut_over"] is None


def test_load_obeys_nbest(trained):
    (best,) = train_nmt.predict(train_nmt.load(trained, nbest=2), [PAIRS[0][0]])
    assert len(best) == 2 and best[0]["text"] == train_nmt.predict(train_nmt.load(trained), [PAIRS[0][0]])[0]
    for setting in ("max_len", "output"):
        with pytest.raises(InputError, match=setting):
            train_nmt.load(trained, **{setting: 5})


def test_fine_tuning_on_a_hundred_pairs_learns_with_no_further_flag(trained):
    write_set("train", [(source, " ".join(target.split()[::-1])) for source, target in PAIRS[:100]])
    flags = FILES, "--dev_beam_size 0 --run_dir run --init_from", trained
    assert call(*flags, "--max_steps 60").status == 0
    settings, losses = stored()["config"], [record["loss"] for record in records(having="loss")]
    assert settings["warm_step"] < 200 and settings["lr"] == pytest.approx((32 * 8000) ** -0.5)
    assert losses[-1] < 0.8 * losses[0]
    assert call(*flags, "--max_steps 61 --maxrun 500").status == 0
    assert stored()["config"]["warm_step"] == settings["warm_step"] and status()["step"] == 61


def test_what_cannot_learn_is_refused_but_a_short_trial_runs(trained):
    write_set("train", PAIRS[:100])
    assert call(SHAPE, FILES, "--warm_step 8000").refused("--warm_step", "--maxrun")
    assert call(SHAPE, FILES, "--warm_step 8000 --max_steps 1 --dev_beam_size 0").status == 0
    write_set("train", [(source, f"собака {index}") for index, (source, _) in enumerate(PAIRS[:100])])
    assert call("prepare", FILES, "--init_from", trained).refused("train.de", "not in the vocabulary", "--grow_vocab")


def test_only_outliers_of_length_are_dropped():
    write_set("dev", [("x", "y")])
    write_set("train", [(f"s{index} " * 300, "t") for index in range(200)] + [("outlier " * 1500, "t")])
    result = call("prepare --tokenizer words", FILES, DEV)
    assert "train: 200 pairs" in result.err and "1 pair(s) over 300 tokens dropped" in result.err
    write_set("train", [("s " * 3000, "t"), ("s", "t")] * 20)
    assert call("prepare --tokenizer words", FILES, DEV).refused("20 of 40", "--max_len 2048")
    assert train_nmt.length_limits(torch.tensor([10, 100]), 3.0).tolist() == [74, 300]


# Outputs -------------------------------------------------------------------------------------------------------------


def test_export_replaces_only_what_an_export_wrote(trained):
    flags = "export --output out --model", trained
    Path("out").mkdir()
    write("out/notes.txt", ["mine"])
    assert call(*flags).status == call(*flags).status == 0
    for name in ("config.json", "model.bin"):
        exported = Path("out", name).read_bytes()
        write(f"out/{name}", ["mine"])
        assert call(*flags).refused(name, "would be lost") and Path("out", name).read_text() == "mine\n"
        Path("out", name).write_bytes(exported)
    assert Path("out/notes.txt").read_text() == "mine\n" and json.loads(Path("out/config.json").read_text())


def test_no_model_is_written_over_an_input(trained):
    shutil.copytree(trained, "run"), shutil.copy("run/best.pth", "copy.pth")
    write_set("set", PAIRS[:3])
    assert call("average --model copy.pth --output copy.pth").refused("would overwrite")
    assert call("average --model copy.pth --output run/periodic-40.pth").refused("belongs to the run")
    assert call("prune --model run --input set.en --reference set.de --output set.de").refused("would overwrite")
    assert call("average --model run --output mean.pth").status == 0
    assert str(trained.parent) not in repr(stored(".", "mean.pth"))
    assert call("eval --model mean.pth --beam_size 1").json == call("eval --model run --beam_size 1").json


def test_damaged_demo_files_are_made_again():
    source, _ = demo.write(Path("cache"), 30)
    sound = Path(source).read_bytes()
    Path(source).write_bytes(sound[:100] + bytes(len(sound) - 100))
    assert Path(demo.write(Path("cache"), 30)[0]).read_bytes() == sound
