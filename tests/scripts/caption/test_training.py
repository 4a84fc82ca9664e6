"""The real command."""

import html.parser
import json
import os
import shutil
from pathlib import Path

import helpers
import pytest
import torch
from caption_helpers import DEMO, SCRIPT, TINY, backbone_folder, call, launch, photos, train
from helpers import assert_same_run, records, stored, write
from PIL import Image

import train_caption
from tasks.caption import demo

RL = f"{DEMO} --self_critical_after 1 --max_epochs 3"
NOISY = "--scheduled_sampling_start 0 --scheduled_sampling_increase_every 1 --scheduled_sampling_increase_prob 0.2"


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    train(
        "--config demo --demo_scenes 600 --max_epochs 6 --self_critical_after none --batch_size 32 --run_dir",
        folder / "run",
        "--cache_dir",
        folder,
    )
    return folder / "run"


def test_the_demo_is_learned_and_the_text_branch_knows_what_the_picture_does_not(learned):
    result = call("eval --predictions each.json --model", learned).json
    assert result["CIDEr"] > 5 and set(result["by_style"]) == set(demo.TEMPLATES)
    (folder,) = learned.parent.glob("caption-demo-*")
    lines = [
        each for each in map(json.loads, (folder / "captions.jsonl").read_text().splitlines()) if each["split"] == "val"
    ]
    told = [(each, material) for each in lines for material in demo.MATERIALS if material in each["captions"][0]]

    def named(dense):
        write("asked.jsonl", [json.dumps(each | {"dense_captions": dense(each, material)}) for each, material in told])
        found = call("predict --input asked.jsonl --model", learned, "--images", folder / "photos.zip").lines
        return sum(
            material in json.loads(line)["caption"] for line, (_, material) in zip(found, told, strict=True)
        ) / len(told)

    assert named(lambda each, _: each["dense_captions"]) > 0.95
    assert named(lambda *_: []) < 0.4
    other = call("eval --style romantic --model", learned).json["by_style"]
    assert other["humorous"]["CIDEr"] < result["by_style"]["humorous"]["CIDEr"]
    assert call("score --input each.json --reference", folder / "captions.jsonl").json["CIDEr"] == result["CIDEr"]


def test_predict_and_its_gallery_keep_names_as_text(learned):
    name = '<img src=x onerror="alert(1)">&amp;.png'
    photos("photos", 1)
    Image.new("LA", (9, 30)).save(Path("photos", name))
    write("photos/broken.jpg", ["no photo"]), write("photos/notes.doc", ["x"])
    result = call("predict --input photos --html page.html --attention --style Romantic factual --model", learned)
    found = list(map(json.loads, result.lines))
    assert [(Path(x["image"]).name, x["style"], "error" in x) for x in found] == [
        (photo, style, photo == "broken.jpg")
        for photo in (name, "broken.jpg", "photo0.jpg")
        for style in ("romantic", "factual")
    ]
    assert "broken.jpg (not a picture" in result.err and "notes.doc" in result.err
    assert [each["word"] for each in found[0]["attention"]] == found[0]["caption"].split()
    assert sum(found[0]["attention"][0]["weights"]) == pytest.approx(1, abs=0.01)
    page, texts, attributes = html.parser.HTMLParser(), [], set()
    page.handle_data, page.handle_starttag = texts.append, lambda _, own: attributes.update(dict(own))
    page.feed(Path("page.html").read_text())
    assert f"photos/{name}" in texts and found[0]["caption"] in texts and "onerror" not in attributes
    listed = call("predict --style factual --model", learned, "--input", write("list.txt", ["photos/photo0.jpg"]))
    assert json.loads(listed.lines[0])["caption"] == found[-1]["caption"]
    references = write("references.csv", ["image,style,caption", "photo0.jpg,factual,a", "photo0.jpg,romantic,b"])
    scored = call("score --partial --style romantic --input", write("p", result.lines), "--reference", references)
    assert scored.json["items"] == 1
    assert call("predict --input photos --style grim --model", learned).refused("grim", "factual, humorous, romantic")
    assert call("predict --input photos/broken.jpg --model", learned).refused("broken.jpg")


def test_from_a_notebook(learned):
    (unseen,) = learned.parent.glob("*/unseen")
    path = min(unseen.iterdir())
    model = train_caption.load(learned, "cpu", beam_size=4, group_size=2)
    asked = {"image": Image.open(path), "style": "humorous", "dense_captions": ["a glass thing"]}
    *of_path, of_image = train_caption.predict(model, [path, asked])
    assert [each["style"] for each in of_path] == list(demo.TEMPLATES) and len(of_image["alternatives"]) == 1
    assert "glass" in of_image["caption"] and "squash" in of_image["caption"]

    def sampled(**settings):
        return train_caption.predict(
            train_caption.load(learned, sample_method="top3", temperature=3, **settings), [unseen]
        )

    assert sampled() == sampled(micro_batch=1) != sampled(seed=2)


@pytest.mark.parametrize(
    "flags", ["--baseline greedy", "--baseline adaptive --bleu_reward_weight 0.5", "--baseline mean --ppo"]
)
def test_reinforcement_learning_raises_the_reward_and_keeps_the_best_before_it(flags):
    train(RL, "--max_epochs 9 --rl_learning_rate 0.01 --train_sample_n 4 --losses_log_every 10", flags)
    rewards = [each["sample_reward"] for each in records(having="sample_reward")]
    assert rewards[-1] > 1.15 * rewards[0]
    assert stored(name="best-xe.pth")["step"] == 5 < stored(name="best.pth")["step"]


@pytest.mark.parametrize(
    "flags", [f"{NOISY} --self_critical_after 2 --reduce_on_plateau", "--ppo --ppo_iters 2 --optim muon"]
)
def test_stopping_after_every_update_changes_nothing(flags):
    flags += " --batch_size 20"
    train(RL, flags, "--run_dir unbroken")
    for _ in range(9):
        train(RL, flags, "--max_minutes 1e-9")
    assert helpers.status()["state"] == "finished"
    assert_same_run("run", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "flags"),
    [
        (2, "--ppo --ppo_iters 2"),
        (3, "--baseline mean --batch_size 5 --ending_penalty 1"),
        (2, f"{NOISY} --self_critical_after 2"),
    ],
)
def test_processes_stay_in_step_and_make_the_updates_of_one(processes, flags):
    old = "        run.finish()\n"
    script = helpers.edited_script(
        "each.py", (old, f'        torch.save(model.state_dict(), f"{{world.rank}}.pt")\n{old}'), script=SCRIPT
    )
    flags = RL, "--drop_prob_lm 0 --optim sgdm --learning_rate 0.1 --rl_learning_rate 0.1", flags
    result = launch(*flags, script=script, processes=processes)
    assert result.status == 0, result.err
    torch.testing.assert_close(torch.load("0.pt"), torch.load("1.pt"), rtol=0, atol=0)
    train(*flags, "--run_dir one --micro_batch 1")
    torch.testing.assert_close(stored()["model"], stored("one")["model"], rtol=0, atol=1e-5)
    for ours, one in zip(records(having="advantage"), records("one", "advantage"), strict=True):
        assert ours == pytest.approx(one, abs=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--optim rmsprop --label_smoothing 0.1 --word_gate false --use_styles false --use_dense_captions false",
        "--optim adagrad --norm_att_feat --use_bn --frequency_bias --seq_per_img 4 --language_eval false",
        "--optim sgdmom --learning_rate 0.5 --batch_size 1 --max_epochs 1 --val_images_use 2 --beam_size 2",
        f"--precision bf16 --noamopt --noamopt_warmup 4 --noamopt_factor 0.1 {NOISY}",
        "--precision fp16 --self_critical_after 2 --max_epochs 3 --ppo",
        pytest.param("--compile", marks=pytest.mark.slow),
    ],
)
def test_options_learn(flags):
    train(DEMO, flags)
    losses = [each["train_loss"] for each in records(having="train_loss")]
    assert losses[-1] < losses[0] and call("eval --model run").json["items"]


@pytest.mark.slow
def test_compiled_training_equals_eager():
    flags = "--drop_prob_lm 0 --optim sgd --learning_rate 0.5 --max_steps 6"
    train(DEMO, flags, "--run_dir eager")
    train(DEMO, flags, "--compile")
    torch.testing.assert_close(stored()["model"], stored("eager")["model"], rtol=1e-4, atol=1e-5)


def test_starting_from_a_model_keeps_it_until_something_is_better():
    train(DEMO)
    train("--demo_scenes 20 --init_from run --run_dir tuned --self_critical_after 0 --max_steps 1 --rl_learning_rate 0")
    torch.testing.assert_close(stored("tuned", "best-xe.pth")["model"], stored(name="best.pth")["model"])


def test_a_starting_model_without_styles_does_not_drop_them_in_silence():
    train(DEMO, "--max_steps 1 --use_styles false")
    train(DEMO, "--init_from run --run_dir tuned --use_styles true --max_steps 1")
    assert stored("tuned")["styles"] == list(demo.TEMPLATES)
    assert call(DEMO, "--init_from tuned --run_dir again --use_styles false").refused("--use_styles true")


def test_changed_captions_or_photos_are_refused():
    rows = ["image,caption", *(f"{name},a nice photo" for name in photos("photos"))]
    flags = TINY, "--images photos --captions c.csv --run_dir run"
    write("c.csv", rows), train(*flags)
    write("c.csv", [*rows, "photo1.jpg,another"])
    assert call(*flags).refused("captions has changed")
    write("c.csv", rows), Image.new("RGB", (5, 5)).save("photos/photo1.jpg")
    assert call(*flags).refused("photos has changed")


@pytest.mark.parametrize("kind", ["resnet", "siglip"])
def test_a_checkpoint_carries_its_backbone(kind):
    backbone_folder(kind)
    flags = DEMO, "--backbone tower --use_bn --use_dense_captions false"
    train(*flags, "--max_epochs 1")
    shutil.rmtree("tower")
    shutil.rmtree(next(Path("cache").glob("caption-features-*")))
    train(*flags)
    call("eval --model run --beam_size 1 --predictions cached.json")
    wanted = [each["caption"] for each in json.loads(Path("cached.json").read_text())]
    os.rename(next(Path("cache").glob("caption-demo-*")), "demo")
    shutil.rmtree("cache")
    found = call("predict --model run --beam_size 1 --input demo/captions.jsonl --split val --images demo/photos.zip")
    assert [json.loads(line)["caption"] for line in found.lines] == wanted
    Path("empty").mkdir()
    assert call(DEMO, "--backbone empty --run_dir other").refused("--backbone empty")
