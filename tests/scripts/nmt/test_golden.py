"""Our numbers equal Neutron's recorded outputs."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import SHAPE, call, parse, records, stored

import train_nmt
from tasks.nmt.data.dataset import Dataset
from tasks.nmt.neutron import files as neutron


def model_flags(golden, *names):
    files = ["--model", *(golden / f"model_{name}.h5" for name in names), "--nhead 4"]
    if names == ("b",):
        return [*files, "--computation_order v2 --use_fast_loss false --src_vocab", golden / "common.vcb"]
    return [*files, "--computation_order v1 --src_vocab", golden / "src.vcb", "--tgt_vocab", golden / "tgt.vcb"]


@pytest.mark.parametrize(
    ("name", "dev", "loss", "wrong", "nll"),
    [
        ("a", "dev", 5.755, 437, 5.1205),
        ("a_epoch25", "dev", 5.408, 424, 4.7799),
        ("b", "dev.shared", 4.423, 465, 4.9025),
    ],
)
def test_dev_loss_and_error(golden, name, dev, loss, wrong, nll):
    flags = ["eval", *model_flags(golden, name), "--input", golden / f"{dev}.h5"]
    result = call(*flags).json
    assert result["loss"] == pytest.approx(loss, abs=5e-4)
    assert result["error"] == pytest.approx(100 * wrong / 650)
    assert call(*flags, "--label_smoothing 0").json["loss"] == pytest.approx(nll, abs=5e-5)


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("a", "--beam_size 1", "a.greedy.de"),
        ("a", "--beam_size 4", "a.beam4.de"),
        ("a", "--beam_size 4 --length_penalty 0.6", "a.beam4.lp06.de"),
        ("b", "--beam_size 4", "b.beam4.de"),
    ],
)
def test_translations(golden, name, flags, expected):
    for source in ["dev.sorted.en", *["test.h5"] * (name == "a")]:
        result = call("predict", *model_flags(golden, name), flags, "--input", golden / source)
        assert result.lines == (golden / expected).read_text().splitlines()


@pytest.mark.parametrize(("names", "expected"), [("a", "a"), ("b", "b"), ("a a_epoch25", "a.ensemble")])
def test_ranks(golden, names, expected):
    text = "--input", golden / "dev.sorted.en", "--reference", golden / "dev.sorted.de"
    for inputs in (text, ("--input", golden / ("dev.shared.h5" if names == "b" else "dev.h5"))):
        ranks = np.array(call("rank", *model_flags(golden, *names.split()), *inputs).lines, float)
        np.testing.assert_allclose(ranks, np.loadtxt(golden / f"{expected}.rank.txt"), atol=1e-5)


def test_average_stands_on_its_own(golden):
    assert call("average", *model_flags(golden, "a", "a_epoch25"), "--output mean.pth").status == 0
    ranks = call("rank --model mean.pth --input", golden / "dev.sorted.en", "--reference", golden / "dev.sorted.de")
    np.testing.assert_allclose(np.array(ranks.lines, float), np.loadtxt(golden / "a.average.rank.txt"), atol=1e-5)


def test_training_trace(golden):
    result = call(
        "--fine_tune_m", golden / "model_b.h5", "--train_data", golden / "train.shared.h5",
        "--dev_data", golden / "dev.shared.h5", "--nhead 4 --computation_order v2 --use_fast_loss false --drop 0",
        "--tokens_optm 4188 --warm_step 3 --lr_scale 0.05 --maxrun 6 --batch_report 1 --run_dir run",
    )  # fmt: skip
    assert result.status == 0, result.err
    dev = records(having="loss")[1:]
    assert records(having="lr")[0]["lr"] == pytest.approx(0.00170103, abs=1e-8)
    assert [round(each["epoch_train_loss"], 3) for each in dev] == [1.553, 1.491, 1.448, 1.406, 1.348, 1.293]
    assert [round(each["loss"], 3) for each in dev] == [4.391, 4.395, 4.444, 4.417, 4.413, 4.421]
    assert [round(each["error"], 2) for each in dev] == [70.92, 71.38, 72.46, 71.54, 71.38, 70.77]

    # That run knew only ids; the vocabulary gives it words afterwards.
    predict = "predict --model run --input", golden / "dev.sorted.en"
    assert call(*predict).refused("--src_vocab")
    assert "ein mann" in call(*predict, "--src_vocab", golden / "common.vcb").out


def test_text_is_batched_as_neutron_does(golden):
    args = parse(
        "--train_src", golden / "train.en", "--train_tgt", golden / "train.de", "--dev_data", golden / "dev.h5",
        "--src_vocab", golden / "src.vcb", "--tgt_vocab", golden / "tgt.vcb",
        "--max_tokens_gpu 1024 --max_sentences_gpu 170",
    )  # fmt: skip
    vocabularies = Dataset(args).vocabularies()
    corpus = Dataset(args).mixture(vocabularies)
    ours = [corpus.batch(index) for index in range(len(corpus.batch_tokens))]
    theirs = list(neutron.read_batches(golden / "train.h5", vocabularies))
    assert [len(each) for each in vocabularies] == [905, 978]
    assert [len(batch) for batch in ours] == [17, 42, 34, 30, 28, 28, 24, 24, 22, 20, 18, 9, 4]
    assert sorted(pair for batch in ours for pair in batch) == sorted(pair for batch in theirs for pair in batch)
    assert corpus.batch_tokens.sum() == 4188


@pytest.mark.parametrize("embeddings", ["emb.txt", "emb.h5"])
def test_neutron_folders_and_frozen_embeddings(golden, embeddings):
    Path("cache/mine").mkdir(parents=True)
    for name in ("train.h5", "dev.h5", "test.h5"):
        shutil.copy(golden / name, "cache/mine")
    result = call(
        SHAPE, "--data_id mine --run_id first --src_vocab", golden / "src.vcb", "--tgt_vocab", golden / "tgt.vcb",
        "--src_emb", golden / embeddings, "--freeze_srcemb --training_steps 2 --tokens_optm 300 --dev_beam_size 0",
        "--save_train_state true",
    )  # fmt: skip
    assert result.status == 0 and result.err.count("--save_train_state is ignored") == 1, result.err
    with h5py.File(golden / "emb.h5") as file:
        expected = torch.from_numpy(file["0"][()]) / 32**0.5
    torch.testing.assert_close(stored("expm/mine/std/first")["model"]["source_embedding.weight"], expected)
    assert len(call("predict --model expm/mine/std/first --data_id mine --beam_size 1").lines) == 50


def test_forbidden_ids_of_a_neutron_model(golden):
    shutil.copyfile(golden / "model_a.h5", "model.h5")
    settings = dict(nhead=4, computation_order="v1", src_vocab=golden / "src.vcb", tgt_vocab=golden / "tgt.vcb")
    model = train_nmt.load("model.h5", **settings)
    assert "ein" in train_nmt.predict(model, ["a man"])[0].split()
    with h5py.File("model.h5", "r+") as file:
        file["dec.classifier.bias"][[0, 1, model.vocabularies[1].ids["ein"]]] = -np.inf
    model = train_nmt.load("model.h5", **settings)
    assert "ein" not in train_nmt.predict(model, ["a man"])[0].split()
    assert np.isfinite(
        call("eval --model model.h5 --nhead 4 --computation_order v1 --input", golden / "dev.h5").json["loss"]
    )


def test_numbered_parameters(golden):
    norm = ["normer.weight", "normer.bias"]
    attention = ["net.adaptor.weight", "net.outer.weight", *norm]
    cross = ["net.query_adaptor.weight", "net.kv_adaptor.weight", "net.outer.weight", *norm]
    ff = ["net.0.weight", "net.0.bias", "net.3.weight", *norm]
    names = []
    for side, layer, last in [
        ("enc", {"attn": attention, "ff": ff}, []),
        ("dec", {"self_attn": attention, "cross_attn": cross, "ff": ff}, ["classifier.bias"]),
    ]:
        nets = [f"nets.{index}.{block}.{name}" for index in range(2) for block in layer for name in layer[block]]
        names += [f"{side}.{name}" for name in ["wemb.weight", *nets, *last, "out_normer.weight", "out_normer.bias"]]
    with h5py.File(golden / "model_a.h5") as named, h5py.File("old.h5", "w") as numbered:
        for index, name in enumerate(names):
            numbered[str(index)] = named[name][()]
    flags = "eval --model old.h5 --nhead 4 --computation_order v1 --input", golden / "dev.h5"
    assert call(*flags).refused("numbered parameters", "--nlayer")
    assert call(*flags, "--nlayer 2").json["loss"] == pytest.approx(5.755, abs=5e-4)


def test_files_that_do_not_belong_together(golden):
    model = "--model", golden / "model_a.h5", "--nhead 4 --computation_order v1"
    assert call("eval", *model, "--input", golden / "dev.shared.h5").refused("dev.shared.h5", "1835", "905")
    assert call("predict", *model, "--src_vocab", golden / "common.vcb").refused("model_a.h5", "905", "1835")
    assert call("eval", *model, "--input", golden / "test.h5").refused("test.h5", "no tgt side")
    assert call("eval", *model, "--input", golden / "dev.h5", "--ff_hsize 32").refused("--ff_hsize was 64")
    assert call("eval --model", golden / "dev.h5").refused("dev.h5", "Neutron model")
    assert call("--train_data", golden / "train.h5", "--dev_data", golden / "dev.shared.h5").refused("dev.shared.h5")
