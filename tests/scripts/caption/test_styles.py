"""Style accuracy, guidance, retrieval, and teaching a trained model a style."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from caption_helpers import DEMO, backbone_folder, batch_of, call, launch, random_items, random_model, train
from helpers import CPU, assert_same_run, stored, write
from hypothesis import given, settings
from hypothesis import strategies as st

import train_caption
from common.distributed import World
from tasks.caption import backbone, demo, feature_store, judge, retrieval, scoring
from tasks.caption.batch import Item, Targets
from tasks.caption.records import Record
from tasks.caption.reward import Endings

LEARN = "--config demo --max_epochs 4 --self_critical_after none --batch_size 16 --use_dense_captions false"


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return demo.write(tmp_path_factory.mktemp("scenes"), 300)


def captions_of(scenes, name, styles, most=None, **changes):
    rows = map(json.loads, (scenes / "captions.jsonl").read_text().splitlines())
    rows = [row | {"dense_captions": []} | changes for row in rows if row["style"] in styles][:most]
    return "--images", scenes / "photos.zip", "--captions", write(name, map(json.dumps, rows))


@pytest.fixture(scope="module")
def parent(scenes, tmp_path_factory):
    """It has never seen the romantic style."""
    folder = tmp_path_factory.mktemp("parent")
    data = captions_of(scenes, folder / "old.jsonl", ("factual", "humorous"))
    train(LEARN, *data, "--run_dir", folder / "run", "--cache_dir", folder)
    return folder / "run"


def written(model, scenes, *flags):
    lines = call("predict --input", scenes / "unseen", "--model", model, *flags).lines
    return [json.loads(line)["caption"] for line in lines]


def test_the_judge_weighs_styles_alike_and_fails_an_empty_caption():
    records = [Record("p", "", ["a dog runs"] * 30 + ["a cat"] * 6, "plain"), Record("p", "", ["a cat"] * 2, "rare")]
    assert judge.verdicts(judge.fit(records), ["A dog runs.", "a cat", ""]) == ["plain", "rare", None]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.text(max_size=30), min_size=1, max_size=5))
def test_a_verdict_does_not_depend_on_the_other_captions(captions):
    fitted = {"styles": ["x", "y"], "ngrams": torch.tensor(judge._ngrams("a b")), "weights": torch.eye(6, 2).flip(1)}
    assert judge.verdicts(fitted, captions) == [judge.verdicts(fitted, [caption])[0] for caption in captions]


def test_the_commonest_ending_is_counted():
    captions = ["a dog runs to win the game", "a cat to win the game.", "to lose the game", "a bird"]
    scores, _ = scoring.score(captions, [Record(str(n), "", [f"word{n}"]) for n in range(4)])
    assert scores["commonest_ending_share"] == 0.5


def test_style_accuracy_is_of_the_style_that_was_asked_for(parent, scenes):
    scores = call("eval --cross_styles --predictions each.json --model", parent).json
    assert scores["style_accuracy"] == scores["reference_style_accuracy"] == 1
    humorous = scores["by_style"]["humorous"]
    as_factual = call("eval --style factual --predictions factual.json --model", parent).json["by_style"]["humorous"]
    assert as_factual["style_accuracy"] == 1
    assert humorous["asked_for"] == {"factual": {"CIDEr": as_factual["CIDEr"], "p": pytest.approx(0.001, abs=1e-4)}}
    references = "--reference", parent.parent / "old.jsonl"
    assert call("score --input each.json", *references).json["style_accuracy"] == 1
    assert call("score --input factual.json", *references).json["by_style"]["humorous"]["style_accuracy"] == 0


@pytest.mark.parametrize("beam", [1, 3])
def test_guided_search_equals_a_plain_one(beam):
    model = random_model(f"--guidance 2 --max_length 5 --beam_size {beam} --length_penalty none")
    items, features = random_items()

    def log_probs(item, words):
        logits = []
        for style in (item.style, 1 - item.style):  # of two styles, the blend of the others is the other
            batch = batch_of([item._replace(style=style)], features)
            logits.append(model(model.encode(batch), Targets(batch, [[[*words, 0]]]))[0][-1:])
        guided = 3 * logits[0] - 2 * logits[1]
        return model.constrained(guided, torch.tensor([words], dtype=torch.long)).log_softmax(1)[0].tolist()

    def plain(item):
        going, ended = [(0, [])], []
        for length in range(1, 6):
            longer = [(s + p, [*words, w]) for s, words in going for w, p in enumerate(log_probs(item, words))]
            best = sorted(longer, reverse=True)[:beam]
            going = [(score, words) for score, words in best if words[-1] and length < 5]
            ended += [hypothesis for hypothesis in best if hypothesis not in going]
        return [model.spec.vocabulary.decode(max(ended)[1])]

    model.args.trim_bad_endings = False
    batch = batch_of(items, features)
    with torch.no_grad():
        guided = train_caption.search(model, model.encode(batch), batch)
        assert guided == list(map(plain, items))
        model.args.guidance = 0
        assert guided != train_caption.search(model, model.encode(batch), batch)


def test_guidance_leaves_the_factual_style_alone(parent, scenes):
    assert written(parent, scenes, "--style factual --guidance 50") == written(parent, scenes, "--style factual")
    assert written(parent, scenes, "--style humorous --guidance 50") != written(parent, scenes, "--style humorous")


def test_retrieval_takes_the_nearest_photos_but_never_the_photo_itself_or_a_copy():
    vectors = np.random.default_rng(0).normal(size=(20, 30)).astype("e")
    vectors[1] = vectors[0] + 0.01
    features = {str(number): (vector, None) for number, vector in enumerate(vectors)}
    memory = retrieval.memorise({key: [[int(key) + 1]] for key in features}, features, length=4)
    centred = vectors.astype(float) - vectors.astype(float).mean(0)
    distances = -centred @ (centred / np.linalg.norm(centred, axis=1, keepdims=True)).T
    for key, texts in retrieval.Retriever(memory, 4)(list(features), features).items():
        own = {0, 1} if int(key) < 2 else {int(key)}
        nearest = [photo for photo in distances[int(key)].argsort() if photo not in own][:4]
        assert sorted(texts) == sorted((photo + 1,) for photo in nearest)


def test_of_a_neighbours_captions_the_most_typical_is_read():
    features = {key: (vector, None) for key, vector in zip("abcq", np.eye(4, dtype="e"), strict=True)}
    memory = retrieval.memorise({"a": [[7], [1, 2]], "b": [[1, 3], [8]], "c": [[9], [1, 2, 3]]}, features, length=4)
    assert retrieval.Retriever(memory, 3)(["q"], features)["q"] == ((1, 2, 3), (1, 2), (1, 3))


def test_a_retrieving_model_says_that_it_carries_captions_and_predicts_alone(scenes):
    flags = DEMO, *captions_of(scenes, "c.jsonl", demo.TEMPLATES, most=90), "--retrieve_photos 3 --copy_words"
    assert "carries 81 training captions" in call("prepare", *flags).err
    train(*flags, "--max_epochs 1"), train(*flags), train(*flags, "--run_dir unbroken")
    assert_same_run("run", "unbroken")
    with_text = call("eval --model run --predictions each.json").json
    assert with_text["loss"] != call("eval --model run --use_dense_captions false").json["loss"]
    shutil.move("run/best.pth", "alone.pth"), shutil.rmtree("cache")
    lines = call("predict --model alone.pth --input c.jsonl --split val --images", scenes / "photos.zip").lines
    assert [json.loads(line)["caption"] for line in lines] == [
        each["caption"] for each in json.loads(Path("each.json").read_text())
    ]


@pytest.mark.parametrize("config", ["demo", "flickr_style", "finetune"])
def test_the_recipes_for_ones_own_photos_carry_no_captions(config):
    assert train_caption.parse_args(["--config", config]).retrieve_photos == 0


def test_copied_words_are_those_that_the_text_branch_reads():
    model, (items, features) = random_model("--copy_words"), random_items()
    batch = batch_of(items, features)
    shares = [[0, 0.2, 0.2, 0.2, 0.2, 0, 0], [0] * 7, [0, 0, 0, 0, 0, 0.2, 0]]
    encoded, outputs = model.encode(batch), torch.randn(3, 12)
    with_copy, without = (
        model.logits(each, outputs, torch.arange(3)) for each in (encoded, encoded._replace(dense_words=None))
    )
    torch.testing.assert_close(with_copy - without, model.copy_strength(outputs) * torch.tensor(shares))


def test_a_new_style_is_learned_and_the_old_ones_stay_without_their_data(parent, scenes):
    flags = "--config finetune --learning_rate 0.01 --style_lr_factor 5 --drop_prob_lm 0 --init_from", parent
    data = captions_of(scenes, "new.jsonl", ["romantic"], most=60)
    assert "gains the style(s) romantic" in train(*flags, *data, "--run_dir kept").err
    train(*flags, *data, "--run_dir forgot --rehearsal_weight 0")
    assert all("gazes lovingly" in caption for caption in written("kept", scenes, "--style romantic"))
    old = "eval --split val --images", scenes / "photos.zip", "--input", parent.parent / "old.jsonl", "--model"
    before, kept, forgot = (call(*old, model).json["CIDEr"] for model in (parent, "kept", "forgot"))
    assert kept > 0.75 * before and forgot < 0.5 * before
    assert call("--config finetune --run_dir none", *data).refused("--init_from")


@pytest.mark.parametrize("styled", [True, False])
def test_a_model_that_gains_styles_and_words_starts_as_it_was(scenes, styled):
    changes = {} if styled else {"style": None}
    train(DEMO, *captions_of(scenes, "old.jsonl", ["factual"], most=40, **changes), "--word_gate false")
    data = captions_of(scenes, "new.jsonl", ["romantic"], most=20)
    train("--config finetune --init_from run --run_dir tuned --max_steps 0", *data)
    assert stored("tuned")["styles"] == ["factual", "romantic"] and "lovingly" in stored("tuned")["vocabulary"]
    old, new = train_caption.load("run"), train_caption.load("tuned")
    photos = old.probe_input()
    torch.testing.assert_close(new.probe(photos)[:, : len(old.spec.vocabulary)], old.probe(photos))


def test_fine_tuning_resumes_after_its_starting_model_is_gone(parent, scenes):
    shutil.copy(parent / "best.pth", "parent.pth")
    flags = (
        "--config finetune --init_from parent.pth --max_steps 4",
        *captions_of(scenes, "new.jsonl", ["romantic"], 20),
    )
    train(*flags, "--run_dir unbroken"), train(*flags, "--run_dir run --max_minutes 1e-9")
    Path("parent.pth").unlink()
    train(*flags, "--run_dir run")
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_two_processes_rehearse_as_one(parent, scenes):
    flags = "--config finetune --max_steps 4 --drop_prob_lm 0 --optim sgd --learning_rate 0.1 --init_from", parent
    data = captions_of(scenes, "new.jsonl", ["romantic"], 20)
    train(*flags, *data, "--run_dir one")
    assert launch(*flags, *data, "--run_dir run", processes=2).status == 0
    torch.testing.assert_close(stored()["model"], stored("one")["model"], rtol=0, atol=1e-5)


def test_the_gallery_names_its_model_and_shows_the_references(parent, scenes):
    write("asked.csv", ["image,style,caption", "scene-1.png,factual,<i>plain", "scene-1.png,humorous,so funny"])
    call("predict --input asked.csv --html page.html --model", parent, "--images", scenes / "photos.zip")
    page = Path("page.html").read_text()
    assert "<h1>Captions by run/best.pth</h1>" in page and str(parent.parent) not in page
    assert "factual reference: &lt;i&gt;plain" in page and "humorous reference: so funny" in page
    assert page.count("<figure") == 1


@pytest.mark.parametrize("kind", ["resnet", "siglip", "vit"])
def test_a_backbone_takes_smaller_pictures(kind):
    folder = backbone_folder(kind, size=64)
    whole, same, small = (backbone.fetch(folder, 2, size) for size in (None, 64, 32))
    assert whole["key"] == same["key"] != small["key"]
    assert backbone.Backbone(small, CPU).features([np.zeros((32, 32, 3), np.uint8)])[1].shape == (1, 4, 8)
    if kind != "resnet":
        assert call(DEMO, "--backbone tower --image_size 36").refused("no multiple")


@pytest.mark.parametrize("kind", ["convnext", "siglip", "vit"])
def test_features_by_onednn_equal_those_of_plain_layers(kind, monkeypatch):
    tower = backbone.Backbone(backbone.fetch(backbone_folder(kind), 2), CPU)
    torch.manual_seed(0)
    for parameter in tower.network.parameters():
        torch.nn.init.normal_(parameter, std=0.5)  # biases start at 0
    pictures = list(np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8))
    with torch.profiler.profile() as profile:
        fast = tower.features(pictures)
    assert "aten::mkldnn_linear" in {event.name for event in profile.events()}
    monkeypatch.setattr(backbone, "ReplacedLinear", contextlib.nullcontext)
    for ours, plain in zip(fast, tower.features(pictures), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=2e-3, atol=1e-4)  # a step of float16


def test_resampled_positions_keep_the_class_token_and_the_corners():
    table = torch.arange(17.0)[None, :, None]
    assert backbone._resampled(table, 2).flatten().tolist() == [0, 1, 4, 13, 16]


def test_a_sample_pays_for_an_ending_that_other_items_of_its_style_have():
    items = [Item(number, "", style, (), []) for number, style in enumerate([0, 0, 0, 1])]
    samples = [[[9, 1, 2, 3, 0], [1, 2, 3]], [[1, 2, 3, 0], [4, 0]], [[5, 0], [5, 0]], [[1, 2, 3, 0], [4, 0]]]
    endings = Endings([(items[:1], samples[:1]), (items[1:], samples[1:])], World(CPU))
    assert endings.shares(items, samples).tolist() == [[0.25, 0.25], [0.5, 0], [0, 0], [0, 0]]


def test_the_log_tells_how_long_extraction_will_take(monkeypatch):
    monkeypatch.setattr(feature_store, "LOG_SECONDS", -1)
    monkeypatch.setattr(feature_store, "SHARD", 9)
    assert "extracted 9 of 18 photos; 0 min left" in call("prepare", DEMO).err
