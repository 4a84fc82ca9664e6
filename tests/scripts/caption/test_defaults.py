"""With no flag: no held-out photo is trained on, a score is of all that was given, and small data is learned."""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import helpers
import numpy as np
import pytest
import torch
from caption_helpers import SHAPE, backbone_folder, batch_of, call, parse, random_items, random_model, train, write_json
from helpers import stored, write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import train_caption
from common import distributed
from common.cli.errors import InputError
from common.storage.stored import Checkpoint
from tasks.caption import backbone, corpus, demo, feature_store
from tasks.caption.text import END

FLAGS = f"{SHAPE} --backbone pixels --feature_grid 1"
QUICK = f"{FLAGS} --max_epochs 1 --run_dir run"
COLOURS = "red", "green", "blue", "white"


def photo(name, number):
    """Its bytes depend on the number alone."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", (8, 8), COLOURS[number % 4])
    image.putpixel((0, 0), (number, number, number))
    image.save(name)


def rows(folder, numbers, **fields):
    for number in numbers:
        photo(f"ph/{folder}/{number}.png", number)
    return [{"image": f"{folder}/{n}.png", "caption": f"a {COLOURS[n % 4]} wall here"} | fields for n in numbers]


def data(*groups, name="c.json"):
    return f"--images ph --captions {write_json(name, [row for group in groups for row in group])}"


def read(*flags):
    return corpus.Corpus(parse(FLAGS, *flags), None)


def prepared(*flags):
    args = parse(FLAGS, *flags)
    return args, *train_caption.prepare(args, distributed.World(helpers.CPU), None)[:3]


def images(records):
    return sorted(record.image for record in records)


@pytest.fixture
def run():
    train(QUICK, data(rows("a", range(8), split="train"), rows("b", range(8, 12), split="val")))


# Held-out data


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from("abc"), st.sampled_from(["train", "val", "test", ""]))))
def test_no_held_out_photo_is_trained_on(entries):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        groups = [rows(name, [number], split=split) for number, name, split in entries]
        records = read(data(rows("safe", range(20, 24), split="train"), *groups))
        trained_on = {Path("ph", record.image).read_bytes() for record in records.train}
        held = [f"{name}/{number}.png" for number, name, split in entries if split in ("val", "test")]
        assert trained_on and trained_on.isdisjoint(Path("ph", x).read_bytes() for x in held + images(records.valid))


def test_copies_are_counted_and_a_set_of_nothing_else_is_refused():
    training = rows("a", range(8), split="train")
    err = train("prepare", FLAGS, data(training, rows("b", [0, 1], split="val"), rows("a", [2], split="test"))).err
    assert "2 training record(s) were left out, as they are also in the validation set" in err
    assert "1 training record(s) were left out, as they are also in the test set" in err and "train: 5 records" in err
    assert call(QUICK, data(training, rows("b", range(8), split="val"))).refused("nothing is left to train on")


def test_features_from_elsewhere_are_held_out_by_content_too():
    Path("att").mkdir()
    for name, value in zip("abcde", (1, 2, 3, 1, 2), strict=True):
        np.save(f"att/{name}.npy", np.full((2, 3), value))
    lines = ["id,caption,split", *(f"{name},a wall,train" for name in "abc"), "d,a wall,val", "e,a wall,test"]
    assert images(read("--input_att_dir att --captions", write("c.csv", lines)).train) == ["c"]


def test_folders_give_the_split_and_tell_photos_of_one_name_apart():
    for split, first in (("train", 0), ("validation", 10), ("test", 20)):
        for number in range(3):
            photo(f"hf/{split}/{number}.png", first + number)
        write(f"hf/{split}/metadata.csv", ["file_name,text", *(f"{number}.png,a wall" for number in range(3))])
    listed = write("all.csv", [f"{path.relative_to('hf')},a wall" for path in sorted(Path("hf").glob("*/*.png"))])
    for flags in ("--data_dir hf", f"--images hf --captions {listed}"):
        records = read(flags)
        assert images(records.train) == [f"train/{number}.png" for number in range(3)]
        assert images(records.valid) == [f"validation/{number}.png" for number in range(3)]


def test_work_that_merely_lies_in_a_folder_called_dev_is_trained_on():
    assert len(read(data(rows("a", range(6)), name="dev/captions.json")).train) == 4


def test_a_test_file_that_lies_in_the_data_folder_is_held_out():
    write_json("ph/captions.json", rows("a", range(8), split="train") + rows("a", [8, 9], split="val"))
    write_json("ph/myTestSet.json", rows("b", [0, 1]))
    write("ph/test_notes.txt", ["not a list of photos"])
    assert images(read("--data_dir ph").train) == [f"a/{number}.png" for number in range(2, 8)]


@pytest.mark.parametrize("name", ["valid", "dev"])
def test_a_validation_file_beside_the_training_file_is_validated_on(name):
    write_json("ph/train.json", rows("a", range(8))), write_json(f"ph/{name}.json", rows("a", [8, 9, 10]))
    records = read("--data_dir ph")
    assert (len(records.train), len(records.valid)) == (8, 3)


def test_the_photos_of_all_splits_may_lie_in_one_folder_unless_their_names_clash():
    def moved(folder, numbers):
        return [row | {"image": f"{folder}/{row['image']}"} for row in rows(".", numbers, split=folder)]

    records = read(data(moved("train", range(4)), moved("val", [4, 5])))
    assert (len(records.train), len(records.valid)) == (4, 2)
    assert call(QUICK, data(moved("train", range(4)), moved("val", [3, 5]))).refused("train/3.png", "val/")


def test_train_only_leaves_restval_out():
    flags = data(rows("a", range(3), split="train"), rows("b", [4, 5], split="restval"), rows("c", [6], split="val"))
    assert (len(read(flags).train), len(read(flags, "--train_only 1").train)) == (5, 3)


def test_a_run_of_format_1_keeps_its_split_and_its_cut_captions():
    flags = data(rows("a", range(4), split="train"), rows("b", [0, 1], split="val")), "--max_length 2"
    train(QUICK, *flags)
    saved = stored() | {"first_format": 1}
    records = corpus.Corpus(parse(FLAGS, *flags), Checkpoint("run", saved, resumed=True))
    _, dataset, _ = records.prepare(records.backbone(), helpers.CPU)
    assert len(dataset.items) == 4 and all(item.captions[0][2:] == [END] for item in dataset.items)


# Scores


def test_eval_takes_one_split_and_every_photo(run):
    assert call("eval --model run --input c.json").refused("train, val", "--split")
    assert [call("eval --model run --input c.json --split", x).json["n"] for x in ("val", "all")] == [4, 12]
    gone = [{"image": "b/gone.png", "caption": "a wall", "split": "val"}]
    missing = data(rows("b", [8], split="val"), gone, name="missing.json")
    assert call("eval --model run --input missing.json").refused("b/gone.png")
    assert call(FLAGS, missing, "--captions c.json --run_dir other").refused("validation needs", "b/gone.png")
    Path("ph/b/gone.png").write_text("no photo")
    assert call("eval --model run --input missing.json").refused("cannot be read", "b/gone.png")
    assert call(FLAGS, missing, "--captions c.json --run_dir other").refused("validation needs", "cannot be read")
    elsewhere = write_json("elsewhere.json", [{"image": "test/0.png", "caption": "a wall"}])
    for folder in ("ph", "ph/a"):
        assert call("eval --model run --images", folder, "--input", elsewhere).refused("test/0.png")


def test_only_a_folder_that_is_named_for_them_stands_in_for_the_captions_own():
    train(QUICK, data(rows(".", range(6))))
    other = write_json("other.json", [{"image": "later/0.png", "caption": "a wall"}])
    assert call("eval --model run --input", other).refused("later/0.png", "--images")
    assert call("eval --model run --images ph --input", other).json["n"] == 1


def test_a_bare_file_of_features_never_stands_in_for_another_photo():
    def listing(name, *photos):
        return write_json(name, [{"image": photo, "caption": f"a wall {photo[-5]}"} for photo in photos])

    Path("att").mkdir()
    for number in range(6):
        np.save(f"att/{number}.npy", np.full((2, 3), number))
    own = "train/0.png", "train/1.png", "val/2.png", "val/3.png", "test/4.png", "test/5.png"
    train(QUICK, "--input_att_dir att --captions", listing("c.json", *own))
    for flags in ("", "--split test", "--input c.json --split test"):
        assert call("eval --model run", flags).json["n"] == 2
    listing("other.json", "test/0.png"), listing("later.json", "later/0.png")
    for flags in ("eval", "eval --input_att_dir att", "predict --input_att_dir att"):
        assert call(flags, "--model run --input other.json").refused("att/0.npy", "test/0.png", "att_test")
    assert call("eval --model run --input later.json").refused("later/0.png", "--input_att_dir")
    shutil.copytree("att", "att_test")
    for name in ("other.json", "later.json"):
        assert call("eval --model run --input_att_dir att_test --input", name).json["n"] == 1
    listing("c.json", *own, "test/0.png")
    assert call("eval --model run --split test").refused("train/0.png", "test/0.png")


def test_dense_captions_do_not_pass_to_another_photo_of_the_same_name():
    flags = data(rows(".", [0], image="0.png", dense_captions=["a brick"]), rows("b", [1], image="b/0.png"))
    photo("ph/b/0.png", 1)
    assert [record.dense for record in read(flags, "--val_share 0").train] == [["a brick"], []]
    flags = data(rows("a", [0]), rows("b", [0])), "--densecap_dir", write_json("dense.json", {"0.png": ["a brick"]})
    assert call(QUICK, *flags).refused("dense.json", "a/0.png", "b/0.png")


def test_eval_refuses_another_validation_set_than_the_runs():
    flags = data(rows("a", range(12)))
    train(QUICK, flags)
    assert call("eval --model run").json["n"] == helpers.records(having="loss")[0]["n"] == 2
    assert call("eval --model run --input c.json").refused("train, val", "--split")
    assert call("eval --model run --input c.json --split val").json == call("eval --model run").json
    assert call("eval --model run --val_share 0.5").refused("--val_share was 0.05")
    photo(Path("ph", read(flags).valid[0].image), 99)
    assert call("eval --model run").refused("validation photos has changed")


def test_bests_start_anew_when_the_validation_is_changed_by_force(run):
    train(QUICK, data(rows("a", range(8), split="train"), rows("b", range(8, 11), split="val")), "--resume force")
    assert [record["n"] for record in helpers.records(having="loss")] == [4, 3]
    assert Path("run/until-1-best.pth").exists()


def test_a_style_that_the_model_lacks_counts_against_it():
    valid = rows("b", [8], split="val", style="plain"), rows("b", [9], split="val", style="rare")
    train(QUICK, data(rows("a", range(8), split="train", style="plain"), *valid))
    result = call("eval --model run").json
    assert result["n"] == helpers.records(having="loss")[0]["n"] == 2
    assert result["by_style"]["rare"]["mean_length"] == 0 and result["by_style"]["rare"]["CIDEr"] is None


def test_references_with_unk_are_refused():
    Path("att").mkdir()
    for number in range(4):
        np.save(f"att/{number}.npy", np.full((2, 3), number))
    entries = [{"id": number, "split": "val" if number > 1 else "train"} for number in range(4)]
    write_json("talk.json", {"ix_to_word": {"1": "a", "2": "UNK"}, "images": entries})
    np.save("labels.npy", np.tile([1, 2], (4, 1))), np.save("rows.npy", np.arange(1, 5))
    flags = (
        "--input_att_dir att --input_json talk.json --input_label_h5 labels.npy "
        "--input_label_start_idx rows.npy --input_label_end_idx rows.npy"
    )
    assert call(QUICK, flags).refused("UNK", "--val_captions")
    whole = write("whole.csv", ["id,caption", "2,a zebra", "3,a yak"])
    assert [record.captions for record in read(flags, "--val_captions", whole).valid] == [["a zebra"], ["a yak"]]


def test_score_counts_failures_and_refuses_a_part():
    references = [{"image": f"{n}.jpg", "caption": f"w{n} x{n} y{n} z{n} here"} for n in range(10)]
    flags = "score --reference", write_json("references.json", references), "--input"
    failed = [{"image": row["image"], "error": "unreadable"} for row in references[2:]]
    result = call(*flags, write_json("p.json", references[:2] + failed)).json
    assert (result["n"], result["ROUGE_L"], result["CIDEr"]) == pytest.approx((10, 0.2, 2))
    assert call(*flags, write_json("p.json", references[:2])).refused("2 of the 10", "--partial")
    assert call(*flags, "p.json --partial").json["n"] == 2
    write_json("references.json", [row | {"split": "test" if n < 2 else "train"} for n, row in enumerate(references)])
    assert call(*flags, "p.json").json["n"] == 2
    assert call(*flags, write_json("p.json", references)).refused("test, train", "--split")


def test_where_cider_is_undefined_the_loss_chooses():
    train(QUICK, data(rows("a", range(8), caption="a wall")), "--max_epochs 3 --learning_rate 0.01")
    assert helpers.records(having="loss")[0]["CIDEr"] is None and stored(name="best.pth")["step"] == 3


# The model that was asked for


@pytest.mark.parametrize(
    "flags",
    [
        "--caption_model transformer",
        "--rnn_type gru",
        "--logit_layers 2",
        "--ppo",
        "--style romantic",
        "--model other",
        "--sample_method sample",
        "--self_critical_after 1",
        "--noamopt_warmup 500 --noamopt",
        "--word_count_threshold 50",
    ],
)
def test_what_cannot_be_obeyed_is_refused(flags):
    assert call(QUICK, data(rows("a", range(8))), flags).refused(flags.split()[0])


def test_a_stored_model_refuses_flags_that_would_change_it(run):
    for flags in ("--norm_att_feat", "--temperature 0.5", "--html page.html", "--densecap_dir c.json"):
        assert call("eval --model run", flags).refused()
    with pytest.raises(InputError, match="html"):
        train_caption.load("run", html="page.html")


def test_updown_is_obeyed():
    args = parse("--caption_model updown")
    assert not (args.word_gate or args.use_styles or args.use_dense_captions)


def test_lengths_of_training_follow_the_data_and_not_a_trial():
    flags = data(rows("a", range(10)))
    args, spec, dataset, _ = prepared(flags, "--noamopt --max_steps 1")
    assert len(dataset.plan(0)) == 30 and args.noamopt_warmup == 90 and "red" in spec.vocabulary.words
    assert train_caption.learning_rate(args, 0, 90, train_caption.Plateau()) == pytest.approx((12 * 2000) ** -0.5)
    assert len(prepared(flags, "--max_epochs 3")[2].plan(0)) == 1
    assert len(prepared(flags, "--config flickr_style")[2].plan(0)) == 100


def test_fine_tuning_gains_the_words_that_the_model_lacks(run):
    other = data(rows("c", range(20, 26), caption="a zebra grazes"), name="other.json")
    train(FLAGS, other, "--init_from run --run_dir tuned --max_steps 0")
    before, after = stored(name="best.pth"), stored("tuned")
    assert after["vocabulary"] == [*before["vocabulary"], "grazes", "zebra"]
    assert torch.equal(after["model"]["classifier.weight"][:-2], before["model"]["classifier.weight"])


def test_only_outliers_are_dropped_and_no_end_is_taught_at_a_cut():
    def of_length(words, numbers):
        return rows("a", numbers, split="train", caption=" ".join(f"w{index}" for index in range(words)))

    flags = data(of_length(10, range(20)), of_length(25, [20]), of_length(300, [21])), "--val_share 0"
    args, _, dataset, _ = prepared(*flags)
    assert args.max_length == 25 and [len(item.captions[0]) for item in dataset.items] == [11] * 20 + [26]
    assert "1 training caption(s) of over 25 words" in train("prepare", FLAGS, *flags).err
    cut = prepared(*flags, "--max_length 12")[2].items[-1].captions[0]
    assert len(cut) == 12 and END not in cut


def test_scheduled_sampling_does_not_depend_on_the_batch():
    model, (items, features) = random_model("--drop_prob_lm 0").train(), random_items()
    model.scheduled_sampling_prob = 0.5

    def loss(part):
        return train_caption.training_loss(model, batch_of(part, features))["word"].item()

    assert loss(items) == pytest.approx(sum(loss([item]) for item in items), abs=1e-4)
    assert loss(items) != pytest.approx(loss([item._replace(visit=1) for item in items]), abs=1e-4)


def test_samples_from_python_move_on_and_a_seed_repeats_them(run):
    def sequence():
        model = train_caption.load("run", sample_method="sample", seed=3)
        return [train_caption.predict(model, ["ph/a/0.png"])[0]["caption"] for _ in range(6)]

    assert len(set(first := sequence())) > 1 and sequence() == first


@pytest.mark.parametrize(
    "caption",
    [
        "一只猫慢慢地走，一只猫睡。",  # noqa: RUF001
        "หมาสองตัววิ่งบนถนน ตอนเช้า",
        "كلب يركض، وقطة تنام.",
        "l'oiseau boit de l'eau.",
        "die frau, die die jacke trägt, zieht sie an.",
        "a dog with a red collar on",
    ],
)
def test_any_language_is_learned_written_and_scored(caption):
    sizes = "--input_encoding_size 32 --rnn_size 32 --drop_prob_lm 0 --word_gate false --use_bn"
    flags = QUICK, data(rows("a", range(4), caption=caption.capitalize())), sizes
    train(*flags, "--learning_rate 0.02 --min_epoch_updates 100 --losses_log_every 99")
    result = call("eval --model run --predictions each.json").json
    assert json.loads(Path("each.json").read_text())[0]["caption"] == caption
    assert result["Bleu_4"] == pytest.approx(1) and result["mean_length"] > 3


# Nothing is lost or given away


def test_no_output_replaces_an_input_or_another_output(run):
    before = Path("ph/a/0.png").read_bytes()
    listed = write("list.txt", ["ph/a/0.png"])
    for flags in (
        "predict --input ph --output f --html f",
        "predict --input ph --output ph/a/0.png",
        f"predict --input {listed} --html ph/a/0.png",
        "eval --predictions ph/a/0.png",
        "eval --output c.json",
    ):
        assert call(flags, "--model run").refused("overwrite")
    assert Path("ph/a/0.png").read_bytes() == before and not Path("f").exists()


def test_a_damaged_cache_is_mended_and_a_read_only_one_serves(run):
    wanted = call("eval --model run").json
    for path in [*Path("cache").glob("*/*.h5"), *Path("cache/digests").iterdir()]:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert call("eval --model run").json == wanted
    with mock.patch.object(feature_store, "Lock", side_effect=PermissionError(13, "Permission denied")):
        assert call("eval --model run").json == wanted
        assert call("eval --model run --split train").refused("Permission denied", "--cache_dir")
    archive = demo.write(Path("cache"), 3) / "photos.zip"
    content = archive.read_bytes()
    archive.write_bytes(content[:50])
    assert (demo.write(Path("cache"), 3) / "photos.zip").read_bytes() == content


def test_a_model_names_no_folder_of_its_machine_and_works_elsewhere():
    data(rows("a", range(6)))
    paths = "--images", Path("ph").absolute(), "--captions", Path("c.json").absolute()
    train(QUICK, *paths, "--backbone", Path(backbone_folder("resnet")).absolute())
    assert str(Path.cwd()).encode() not in Path("run/best.pth").read_bytes()
    shutil.copy("run/best.pth", "shared.pth")
    assert call("eval --model shared.pth").refused("--input")
    assert call("eval --model shared.pth --input c.json --images ph --split all").json["n"] == 6
    shutil.rmtree("tower")
    train(SHAPE, *paths, "--init_from shared.pth --max_steps 1 --run_dir tuned")


def test_a_backbone_without_its_weights_is_refused():
    from safetensors.torch import load_file, save_file

    path = Path(backbone_folder("resnet"), "model.safetensors")
    save_file({f"other.{name}": tensor.clone() for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    with pytest.raises(InputError, match="lacks"):
        backbone.fetch("tower", 1)
