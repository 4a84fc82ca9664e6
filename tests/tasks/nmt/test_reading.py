"""Text in any script, paragraphs, long lines, and files that are not what they were given as."""

import itertools
import random
from argparse import Namespace
from pathlib import Path

import pytest
import sacrebleu
from helpers import call, parse, stored, train, write
from hypothesis import given
from hypothesis import strategies as st

import train_nmt
from common.cli.errors import InputError
from tasks.nmt import demo, paragraphs, scoring, subwords, text, vocabulary

# Each has what a normaliser would spoil: full-width marks, SARA AM, a ligature and ZWNJ, and no-break spaces.
SPELLINGS = {
    "zh": "你好\uff0c世界\uff01\u3000①号",
    "th": "ฉันดื่มน้ำ เขาทำงาน",
    "ar": "هل أنتَ بخير؟ \ufefb \u0645\u06cc\u200cروم",
    "fr": "L\u2019été\u202f? «\xa0Oui\xa0», 10\u202f000\xa0€",
}
FILES = "--train_src train.en --train_tgt train.de"


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("我们明天在图书馆门口见面。", "zh"),
        ("我的 iPhone 和 MacBook 都坏了。", "zh"),
        ("明日は図書館の前で会いましょう。", "char"),
        ("내일 도서관 앞에서 만나요.", "char"),
        ("พรุ่งนี้เจอกันหน้าห้องสมุด", "char"),
        ("نلتقي غدا أمام المكتبة.", "13a"),
        ("We meet in 北京 at noon.", "13a"),
    ],
)
def test_bleu_follows_the_script_of_the_references(reference, tokenizer):
    for flags in ("", "--config multi30k"):
        result = call("score --input", write("same", [reference]), "--reference same", flags).json
        assert result["bleu"] == pytest.approx(100) and f"tok:{tokenizer}|" in result["bleu_signature"]


def test_chinese_bleu_is_sacrebleus_and_tokenised_text_keeps_its_tokens():
    hypothesis, reference = "我们明天在图书馆前面见面。", "我们明天在图书馆门口见面。"
    expected = sacrebleu.corpus_bleu([hypothesis], [[reference]], tokenize="zh").score
    assert scoring.score([hypothesis], [[reference]], "auto")["bleu"] == pytest.approx(expected)
    tokenised = ["ein mann im t-shirt , der &quot; hallo &quot; sagt .", "zwei hunde"]
    assert scoring.tokenizer_for(tokenised, parse("--config multi30k").bleu_tokenize) == "none"
    assert scoring.tokenizer_for(tokenised, "auto") == "13a"


@pytest.mark.parametrize("segmented", ["un@@ believ@@ able news for us", "▁un believ able ▁news ▁for ▁us"])
def test_score_joins_subwords_as_eval_does(segmented):
    files = "--input", write("hyp", ["unbelievable news for us"]), "--reference", write("ref", [segmented])
    assert call("score", *files).json["bleu"] == pytest.approx(100)


def test_four_languages_are_learned_written_and_scored():
    marks = ["", *map(str, range(30))]
    write("train.en", [f"{language} {mark}" for language in SPELLINGS for mark in marks[1:]])
    write("train.de", [spelling for spelling in SPELLINGS.values() for _ in marks[1:]])
    write("dev.en", SPELLINGS), write("dev.de", SPELLINGS.values())
    train("--data_dir . --max_steps 50 --lr 0.02 --drop 0 --computation_order v2")
    assert call("predict --model run --input dev.en").lines == list(SPELLINGS.values())
    assert call("eval --model run").json["bleu"] == pytest.approx(100)


def test_stored_models_keep_their_spaces_and_new_ones_take_a_strange_one_as_plain():
    learned = subwords.learn_sentencepiece(["oui\xa0! non ?"], 50, "bpe", 1.0, True)
    assert learned.decode(learned.encode(["non\u202f?"])[0]) == "non ?"
    old = vocabulary.Vocabulary.from_dict({k: v for k, v in learned.to_dict().items() if k != "keeps_spaces"})
    assert old.encode(["oui\xa0!"]) == learned.encode(["oui !"]) != learned.encode(["oui\xa0!"])


@pytest.mark.parametrize(("characters", "size"), [(9000, None), (900, 400)])
def test_more_characters_than_ids_lose_none(characters, size):
    lines = ["".join(chr(0x4E00 + index) for index in range(start, start + 3)) for start in range(0, characters, 3)]
    learned = subwords.learn_sentencepiece(lines, size, "bpe", 1.0, True)
    assert list(map(learned.decode, learned.encode(lines))) == lines and len(learned) <= (size or 2 * characters)
    with pytest.raises(InputError, match="--vocab_size 100 cannot spell"):
        subwords.learn_sentencepiece(lines, 100, "bpe", 1.0, True)


def test_long_lines_are_learned_on_both_sides():
    rng = random.Random(0)
    write("train.en", [f"line {number}" for number in range(12)])
    write("train.de", [" ".join(rng.choices(["собака", "кошка", "птица"], k=750)) for _ in range(12)])
    result = call("prepare --share_emb --vocab_size 200", FILES)
    assert "train: 11 pairs" in result.err and "target token(s) are unknown" not in result.err


# Paragraphs ----------------------------------------------------------------------------------------------------------

PAIRS = [demo.sentence_pair(random.Random(index)) for index in range(200)]
SOURCES = [f"{source.capitalize()}." for source, _ in PAIRS]


def test_a_paragraph_is_translated_sentence_by_sentence(trained):
    model = train_nmt.load(trained, beam_size=2)
    for count in (2, 20):
        expected = " ".join(train_nmt.predict(model, SOURCES[:count]))
        assert train_nmt.predict(model, [" ".join(SOURCES[:count])]) == [expected]
    write("in", [" ".join(SOURCES[:20])]), write("out", [expected])
    flags = "--beam_size 2 --input in --model", trained
    assert call("predict", *flags).lines == [expected]
    assert call("eval --reference out", *flags).json["bleu"] == pytest.approx(100)
    assert len(call("predict --split_over 2048", *flags).out) < len(expected) / 2

    (best,) = train_nmt.predict(train_nmt.load(trained, beam_size=2, nbest=2), [" ".join(SOURCES[:20])])
    assert best[0]["text"] == expected != best[1]["text"] and best[0]["score"] >= best[1]["score"]


def test_a_model_of_paragraphs_gets_them_whole(trained):
    write("train.en", map(" ".join, itertools.pairwise(SOURCES[:41])))
    write("train.de", [target for _, target in PAIRS[:40]])
    train(FILES, "--max_steps 0")
    assert stored()["config"]["split_over"] > 20 and stored(trained)["config"]["split_over"] == 0


@pytest.mark.parametrize(
    ("language", "kind", "parts"),
    [
        ("en", "words", ["Dr. Lee paid 3.50 dollars. ", "Why?"]),
        ("de", "words", ["Sie kam am 3. Oktober. ", "Er ging."]),
        ("de", "words", ["ein hund rennt . ", "er bellt ."]),
        ("de", "words", ["männer mit hut bzw. mütze dösen . ", "sie kamen am 3. oktober ."]),
        ("fr", "words", ["Voici le plan B\xa0! ", "Il est bon."]),
        ("en", "words", ["Mix CC(=O)O.CCN.Cl now. ", "Call System.Console"]),
        ("ja", "words", ["他说\uff1a“你好。”", "好。", "明日は会いましょう。", "はい\uff1f"]),
        ("en", "words", ["我们见面。", "你呢\uff1f"]),
        ("en", "words", ["1. it says &quot; stop . &quot; . ", "go ."]),
        ("en", "pieces", ["▁It ▁is ▁3 . 5 ▁m . ", "▁Good ."]),
    ],
)
def test_where_sentences_end(language, kind, parts):
    assert paragraphs.split("".join(parts), language, vocabulary.of_words([], kind, True)) == parts


def test_paragraphs_are_seen_also_after_many_short_lines():
    paragraphs_of_two = list(map(" ".join, itertools.pairwise(SOURCES)))
    write("train.en", [*(f"word {number}" for number in range(250)), *paragraphs_of_two])
    write("train.de", ["x"] * (250 + len(paragraphs_of_two)))
    train(FILES, "--max_steps 0")
    assert stored()["config"]["split_over"] > 20


def test_a_long_quotation_is_split_too():
    known = vocabulary.count_words(SOURCES, 999, "words", True)
    line = f'"{" ".join(SOURCES[:20])}"'
    args = Namespace(split_over=0, cut_over=30, src_lang="en")
    source = paragraphs.encode(line, known.encode([line])[0], known, args, "here")
    assert list(map(len, source)) == [len(sentence.split()) for sentence in SOURCES[:20]]


def test_translations_are_joined_as_their_script_does():
    for parts, joined in [(["好。", "", "对。"], "好。对。"), (["Oui.", "Non."], "Oui. Non."), (["ดี", "มาก"], "ดี มาก")]:
        assert paragraphs.join([[(part, -1.0)] for part in parts], 1) == [(joined, -len(parts))]
    assert paragraphs.join([[("你 好 。", -1.0)], [("再见 。", -1.0)]], 1) == [("你 好 。 再见 。", -2)]


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u3000"])
def test_an_unusual_space_after_an_initial_is_no_crash(space):
    line = f"Le plan B{space}. Oui"
    assert "".join(paragraphs.split(line, "fr", vocabulary.of_words([], "words", True))) == line


WORDS = ["a", "Dog", "runs.", "Mr.", "?", '"', "(", "ทำ", "好。", "un@@"]


@given(st.lists(st.sampled_from(WORDS), max_size=60), st.integers(1, 20))
def test_splitting_and_cutting_lose_no_character(words, cut_over):
    line = " ".join(words)
    known = vocabulary.of_words([*WORDS, "好", "。"], "words", True)
    args = Namespace(split_over=0, cut_over=cut_over, src_lang="en")
    source = paragraphs.encode(line, known.encode([line])[0], known, args, "here")
    assert " ".join(map(known.decode, source)).split() == words
    assert "un@@" in words or all(len(ids) <= cut_over for ids in source)


# Files ---------------------------------------------------------------------------------------------------------------

LINES = st.lists(st.text(st.sampled_from("ab \x0c\xa0\u2028"), max_size=4), min_size=1, max_size=5)


@given(LINES, LINES, LINES)
def test_files_pair_line_by_line_or_are_refused(first, second, third):
    columns = [[vocabulary.single_spaced(line) for line in lines] for lines in (first, second, third)]
    files = [text.TextFile(str(write(f"file{index}", lines))) for index, lines in enumerate((first, second, third))]
    ends = [max((number for number, line in enumerate(lines, 1) if line), default=0) for lines in columns]
    if all(len(lines) == len(first) or end == ends[0] for lines, end in zip(columns, ends, strict=True)):
        expected = list(map(list, itertools.zip_longest(*columns, fillvalue="")))[: len(first)]
        assert [row for _, row in text.read_aligned(files)] == expected
    else:
        with pytest.raises(InputError, match="must pair line by line"):
            list(text.read_aligned(files))


def test_an_endless_line_is_refused_at_once_or_dropped_from_training():
    assert call("score --input", write("long", ["ab " * 100_000]), "--reference long").refused("long, line 1", "limit")
    write("train.en", ["a", "b", "ab " * 100_000]), write("train.de", ["x", "y", "z"])
    assert "1 pair(s) over 200,000 characters dropped" in call("prepare", FILES).err


def test_the_encoding_reaches_every_text_file_and_is_not_inherited():
    for name, line in {"train.en": "café", "train.de": "Käse", "dev.en": "café café", "dev.de": "Käse Käse"}.items():
        Path(name).write_bytes(f"{line}\n".encode("cp1252"))
    Path("v").write_bytes("1 café Käse\n".encode("cp1252"))
    assert call("prepare --data_dir .").refused("line 1", "--encoding")
    train("--data_dir . --encoding cp1252 --src_vocab v --max_steps 1")
    assert stored()["vocabularies"][0]["tokens"][4:] == ["café", "Käse"]
    assert call("eval --model run --beam_size 1").json["n"] == 1
    assert call("predict --model run --input dev.en").refused("--encoding")
    for verb in ("predict --model run", "rank --model run --reference dev.de", "score --reference dev.de"):
        assert len(call(verb, "--input dev.en --encoding cp1252").lines) == 1
