"""Several corpora with weights and tags, subword sampling, and vocabularies that grow."""

import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import sentencepiece
import torch
from helpers import CPU, ROOT, TINY, assert_same_run, call, launch, parse, records, stored, train, write
from hypothesis import given
from hypothesis import strategies as st

import train_nmt
from common.distributed import World
from tasks.nmt import demo, subwords, vocabulary
from tasks.nmt.augmenting import Augmenter
from tasks.nmt.data.dataset import Dataset
from tasks.nmt.data.mixture import repeats_of
from tasks.nmt.splitting import Splitter
from tasks.nmt.text import Pair
from tasks.nmt.updates import UpdateStream

PAIRS = list(dict.fromkeys(demo.sentence_pair(random.Random(index)) for index in range(330)))
SOURCES = [source for source, _ in PAIRS]
CYRILLIC = str.maketrans("abdefghiklmnoprstuvz", "абдефгхиклмнопрстувз")
MIXED = "--data_dir . --tgt_lang de ru --corpus_weights 1 0.5 --subword_drop 0.2 --join_share 0.3 --copy_share 0.3"
MIXED += " --unlike_share 0.3"


def write_languages(folder=Path()):
    """The demo's language as `de`, and in Cyrillic as `ru`."""
    for name, pairs in {"train": PAIRS[20:], "dev": PAIRS[:10], "test": PAIRS[10:20]}.items():
        write(folder / f"{name}.en", [source for source, _ in pairs])
        write(folder / f"{name}.de", [target for _, target in pairs])
        write(folder / f"{name}.ru", [target.translate(CYRILLIC) for _, target in pairs])


def training_text(*flags):
    (source, target), data, dev_sets = Dataset(parse("--tokenizer words", *flags)).prepare(World(CPU))
    pairs = [pair for index in range(len(data.batch_tokens)) for pair in data.batch(index)]
    return sorted(f"{source.decode(pair.source)} = {target.decode(pair.target)}" for pair in pairs), dev_sets


@pytest.fixture(scope="module")
def bilingual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bilingual")
    write_languages(folder)
    flags = (
        "--tgt_lang de ru --max_steps 160 --lr 0.02 --computation_order v2 --drop 0 --dev_beam_size 1 --valid_every 160"
    )
    train(flags, "--data_dir", folder, "--cache_dir", folder / "cache", run=folder / "run")
    return folder / "run"


# Weights -------------------------------------------------------------------------------------------------------------


def test_repeated_pairs_keep_their_weight_unless_asked():
    write("a", ["x", "x", "x", "y"]), write("b", ["1", "1", "1", "2"]), write("c", ["z"]), write("d", ["3"])
    flags = "--train_src a --train_tgt b --dev_src c --dev_tgt d"
    assert training_text(flags)[0] == ["x = 1"] * 3 + ["y = 2"]
    assert training_text(flags, "--deduplicate")[0] == ["x = 1", "y = 2"]


@given(st.lists(st.sampled_from([0.25, 0.5, 1, 1.5, 3]), max_size=3), st.integers(1, 9))
def test_an_epoch_has_each_batch_as_often_as_its_weight(weights, batches):
    batch_weights = np.repeat([1, *weights], batches)
    stream = UpdateStream(np.ones(len(batch_weights), int), batch_weights, parse("--tokens_optm 1 --maxrun 4"), CPU)
    seen = Counter()
    while not stream.exhausted:
        seen.update((stream.epoch, batch) for batch in stream.next_update().batches)
    for batch, weight in enumerate(batch_weights):
        copies = [seen[epoch, batch] for epoch in range(1, 5)]
        assert sum(copies) == 4 * weight and max(copies) - min(copies) <= 1


def test_temperature_evens_out_the_shares():
    sizes = np.array([8000, 1000, 8])
    assert repeats_of(sizes, [1, 1, 1], 1).tolist() == [1, 1, 1]
    assert sizes * repeats_of(sizes, [1, 1, 2], 3) == pytest.approx([8000, 4000, 1600])
    assert repeats_of(sizes, [0.2, 0.1, 0.1], 1) == pytest.approx([1, 0.5, 0.5])


def test_a_mixture_resumes_exactly():
    write_languages()
    train(MIXED, "--max_steps 8 --valid_every 4", run="unbroken")
    train(MIXED, "--max_steps 4 --valid_every 4")
    assert call(TINY, MIXED, "--run_dir run --corpus_temperature 2").refused("corpus_temperature was 1")
    assert call("--config run/config.yaml --max_steps 8").status == 0
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_two_processes_make_the_same_updates_and_samples():
    write_languages()
    train(MIXED, "--max_steps 6 --drop 0", run="one")
    assert launch(TINY, MIXED, "--max_steps 6 --drop 0 --run_dir two", processes=2).status == 0
    torch.testing.assert_close(stored("two")["model"], stored("one")["model"], rtol=1e-3, atol=1e-4)
    flags = "predict --model one --input dev.en --tag ru --search sample --top_k 3 --micro_batch 40"
    assert launch(flags, processes=2).lines == call(flags).lines


# Tags ----------------------------------------------------------------------------------------------------------------


def test_one_model_writes_two_languages_and_scores_each(bilingual):
    model = train_nmt.load(bilingual, beam_size=1)
    assert all(line.isascii() for line in train_nmt.predict(model, SOURCES[:10], tag="de"))
    assert not any(re.search("[a-z]", line) for line in train_nmt.predict(model, SOURCES[:10], tag="<ru>"))
    best = records(bilingual, "chrf")[-1]
    assert best["chrf"] == pytest.approx((best["chrf/de"] + best["chrf/ru"]) / 2) and best["n"] == 20
    assert min(best["chrf/de"], best["chrf/ru"]) > 20
    result = call("eval --beam_size 1 --model", bilingual).json
    assert result == {key: best[key] for key in result}

    flags = "predict --input", write("in", SOURCES[:1]), "--model", bilingual
    assert call(*flags).refused("--tag", "de or ru")
    assert call(*flags, "--tag fr").refused("tag fr", "de, ru")


def test_several_test_sets_are_each_scored_kept_and_written(bilingual):
    shutil.copytree(bilingual, "run"), write_languages()
    flags = "--model run --beam_size 1 --input test.en --reference test.de test.ru --tag de ru"
    result = call("eval", flags, "--translations out.de out.ru").json
    for language in ("de", "ru"):
        alone = call(
            f"eval --model run --beam_size 1 --input test.en --reference test.{language} --tag {language}"
        ).json
        assert (result[f"bleu/{language}"], result[f"loss/{language}"]) == (alone["bleu"], alone["loss"])
    scored = call("score --input out.de out.ru --reference test.de test.ru").json
    assert scored == {key: result[key] for key in scored} and "chrf++/ru" in scored
    assert call("score --input out.de out.ru --reference test.de out.de test.ru out.ru").json["chrf"] == 100
    assert call("score --input out.de out.ru --reference test.de").refused("2 inputs")
    assert call("eval", flags, "--translations one").refused("one file for each")
    assert len(call("test", flags).lines) == 2
    assert {path.name for path in Path("run/test").iterdir()} == {"test-de.json", "test-ru.json"}


def test_text_cannot_spell_a_tag_and_no_corpus_holds_a_held_out_sentence():
    write("a.en", ["<bt> one", "dev"]), write("a.de", ["eins", "anders"])
    write("b.en", ["two", "made up", "made up too"]), write("b.de", ["zwei", "Referenz", "Test"])
    write("dev.en", ["dev"]), write("dev.de", ["referenz"]), write("test.de", ["test"])
    flags = "--data_dir . --train_src a.en b.en --train_tgt a.de b.de --corpus_tags none bt"
    pairs, (dev,) = training_text(flags)
    assert pairs == ["<bt> one = eins", "<bt> two = zwei"] and dev.tag is None
    source, _ = Dataset(parse(flags, "--tokenizer words")).vocabularies()
    assert source.encode(["<bt>"]) != [source.tag_ids("bt")]
    assert call("prepare", flags, "--corpus_weights 1 2 3").refused("--corpus_weights has 3 values for 2")


def test_each_corpus_gives_a_dev_set_if_none_is_named():
    write_languages()
    pairs, dev_sets = training_text("--train_src train.en --train_tgt train.de train.ru --dev_size 4")
    assert [(dev.name, len(dev.pairs)) for dev in dev_sets] == [("de", 4), ("ru", 4)]
    assert len(pairs) == 2 * (len(PAIRS) - 24)


def test_tags_survive_pruning_and_export(bilingual):
    write_languages()
    expected = train_nmt.predict(train_nmt.load(bilingual, beam_size=1), SOURCES[:10], tag="ru")
    assert (
        call("prune --output small.pth --input dev.en --reference", write("ru", expected), "--model", bilingual).status
        == 0
    )
    assert train_nmt.predict(train_nmt.load("small.pth", beam_size=1), SOURCES[:10], tag="ru") == expected
    assert exported_translations(bilingual, SOURCES[:10], "<ru>") == expected


def exported_translations(run, lines, tag):
    assert call("export --output exported --model", run).status == 0
    source, target = (sentencepiece.SentencePieceProcessor(f"exported/{side}.spm") for side in ("source", "target"))
    pieces = [[tag, *line] for line in source.encode(lines, out_type=str)]
    found = ctranslate2.Translator("exported").translate_batch(pieces, beam_size=1)
    return [vocabulary.plain_spaced(target.decode(each.hypotheses[0])) for each in found]


# Subwords ------------------------------------------------------------------------------------------------------------


@given(st.text(st.characters(categories=["L", "N", "P", "S"], exclude_characters="▁"), min_size=1, max_size=9))
def test_no_character_is_unknown(trained, line):
    known = vocabulary.Vocabulary.from_dict(stored(trained)["vocabularies"][0])
    (ids,), unknown = known.encode_and_count([line])
    assert not unknown and known.decode(ids) == line


def test_only_bytes_that_targets_hold_are_ever_written():
    write("train.en", ["a", "b"]), write("dev.en", ["c"]), write("dev.de", ["ü"])
    write("train.de", ["x" * 300, "x é"])
    (_, target), _, _ = Dataset(parse("--data_dir . --character_coverage 0.99")).prepare(World(CPU))
    assert {target.tokens[index] for index in target.byte_ids - set(target.never_emitted)} == {"<0xC3>", "<0xA9>"}


def test_a_known_accent_is_not_spelled_as_bytes():
    known = subwords.learn_sentencepiece(["café"], 50, "bpe", 1.0, True, byte_fallback=True)
    assert known.encode(["cafe\u0301"]) == known.encode(["café"])


@given(st.sampled_from(["bpe", "unigram", "@@"]), st.floats(0.05, 0.95), st.integers(0, 99))
def test_sampled_subwords_spell_the_same_text(kind, rate, seed):
    if kind == "@@":
        line = "abc ab@@ c"
        known = vocabulary.of_words(["abc", "ab@@", "a@@", "b@@", "bc", "c", "b", "a"], "bpe", True)
    else:
        line = SOURCES[seed]
        known = subwords.learn_sentencepiece(SOURCES[:100], 80, kind, 1.0, True, byte_fallback=True)
    (ids,) = known.encode([line])
    known.forbidden = [index for index in range(4, len(known), 5) if index not in ids]
    sampled = Splitter(known, rate)(ids, np.random.default_rng(seed))
    assert known.decode(sampled) == known.decode(ids) and set(sampled).isdisjoint(known.forbidden)


def test_subwords_are_drawn_by_seed_and_place():
    known = subwords.learn_sentencepiece(SOURCES, 80, "bpe", 1.0, True)
    batches = [[Pair(ids, ids) for ids in known.encode(SOURCES[:20])]]

    def drawn(seed, place):
        return Augmenter([known, known], None, [], parse("--subword_drop 0.3 0 --seed", seed))(batches, place)[0]

    assert drawn(1, (1, 9)) == drawn(1, (1, 9))
    assert drawn(1, (2, 9)) != drawn(1, (1, 9)) != drawn(2, (1, 9))
    assert [pair.target for pair in drawn(1, (1, 9))] == [pair.target for pair in batches[0]]
    assert call(TINY, "--tokenizer words --subword_drop 0.1").refused("needs subwords")


@pytest.mark.parametrize("flags", ["--spm_type unigram --share_emb false", "--tokenizer words"])
def test_a_grown_model_starts_with_its_parents_ids_and_weights(flags):
    write_languages()
    train("--data_dir . --max_steps 0", flags, run="parent")
    growing = "--data_dir . --tgt_lang ru --init_from parent --grow_vocab 30 --max_unk_share 0.99"
    assert call(growing, "--max_steps 0 --dev_beam_size 0 --run_dir run").status == 0
    parent, child = train_nmt.load("parent"), train_nmt.load("run")
    old, new = parent.vocabularies[1], child.vocabularies[1]
    assert new.tokens[: len(old)] == old.tokens and len(new) == len(old) + 30
    assert child.classifier.weight[: len(old)].equal(parent.classifier.weight)
    assert max(new.encode(Path("train.ru").read_text().splitlines())[0]) >= len(old)


def test_finetune_teaches_a_new_script_and_tag(trained):
    write_languages()
    flags = "--config finetune --data_dir . --tgt_lang de ru --dev_beam_size 1 --run_dir run --init_from", trained
    assert call(*flags, "--grow_vocab 100 --tokens_optm 250 --maxrun 12 --valid_every 1000 --lr 0.01").status == 0
    first, last = records(having="chrf")
    assert first["chrf/de"] > 30 and first["chrf/ru"] < 5 and min(last["chrf/de"], last["chrf/ru"]) > 25
    model = train_nmt.load("run", beam_size=1)
    target = model.vocabularies[1]
    assert not any(map(target.count_unlearned, target.encode(Path("test.ru").read_text().splitlines())))
    ours = train_nmt.predict(model, SOURCES[:5], tag="ru")
    for exported, line in zip(exported_translations("run", SOURCES[:5], "<ru>"), ours, strict=True):
        assert exported[:80] == line[:80]  # a line that never ends is cut at another length
    assert call(TINY, "--grow_vocab 9").refused("--init_from")


@pytest.mark.slow
def test_the_manuals_back_translation():
    write_languages()
    write("mono.de", [target for _, target in PAIRS[:10] + PAIRS[20:30]])  # half of it is the dev set's
    section = (ROOT / "docs/nmt.md").read_text().partition("## Back-translation")[2]
    commands = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[0]
    small = "--isize 32 --nlayer 1 --max_steps 30 --warm_step 5 --tokens_optm 250"
    commands = commands.replace("--config lowres", f"--config lowres {small}")
    commands = commands.replace("python train_nmt.py", f"{sys.executable} {ROOT}/train_nmt.py")
    done = subprocess.run(["bash", "-ec", commands], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(Path("mono.en").read_text().splitlines()) == 20 and "mono.de: tag bt" in done.stderr
    assert re.search(r"left out, as they are also in the dev set: \S*mono", done.stderr)
