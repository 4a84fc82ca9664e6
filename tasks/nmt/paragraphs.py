"""Paragraphs. A model of sentences stops after the first one, so a line is translated sentence by sentence."""

import heapq
import html
import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from common.cli.errors import require
from tasks.nmt import text
from tasks.nmt.vocabulary import CONTINUED, WORD_START, Vocabulary, single_spaced

Source = list[list[int]]  # the ids of each sentence of a line; a blank line has none

USUAL_SPLIT_OVER = 64  # tokens, for a model that does not record what it was trained on
RUNS_PER_CUT_OVER = 3  # a run of words is then about half as long as the longest training sentence
CHARACTERS_TO_FIND_A_LETTER = 100
ENDING_CHARACTERS = 6  # so many hold a space, if Chinese or Japanese has been split into words
_LETTER = regex.compile(r"\p{L}")
_SPACE = regex.compile(r"\s")
_BEFORE_A_WIDE_STOP = regex.compile(r"(?<=\p{L})\p{L}(?=[\u3002\uff01\uff1f])")
_AFTER_A_STOP = regex.compile(r"(?<=\p{Sentence_Terminal} )\p{Ll}")
_OPENING = regex.compile(r"[\p{Quotation_Mark}\p{Ps}](?=\w)")
_CLOSING = regex.compile(r"[\p{Quotation_Mark}\p{Ps}\p{Pe}]")
_WORD_END = regex.compile(rf"(?<=(?<!{CONTINUED}) |[\u3001\uff0c\uff1b])")  # a space, or a Chinese comma
_PIECES_WORD_END = regex.compile(rf"(?<= )(?={WORD_START})")
_IDEOGRAPHIC = r"[\p{Han}\p{Hiragana}\p{Katakana}\u3001-\u303f\uff01-\uff65]"  # with their punctuation
_ENDS_UNSPACED = regex.compile(rf"{_IDEOGRAPHIC}\p{{Pf}}*$")
_SEGMENTED = regex.compile(f"{_IDEOGRAPHIC} {_IDEOGRAPHIC}")


class Translation(NamedTuple):
    text: str
    score: float  # log p, under the length penalty


def split(line: str, language: str, vocabulary: Vocabulary, inside_quotes: bool = False) -> list[str]:
    """The sentences of a line, which together are that line. A quotation stays whole, unless `inside_quotes`."""
    parts = require("sentencex", "nmt").segment(language, _for_the_splitter(line, language, inside_quotes))
    borders = list(itertools.accumulate(map(len, parts[:-1])))
    borders.append(len(line))
    sentences = [line[: borders[0]]]
    for start, end in itertools.pairwise(borders):
        part = line[start:end]
        if _begins_word(line, start, vocabulary) and _has_words(part) and _has_words(sentences[-1]):
            sentences.append(part)
        else:
            sentences[-1] += part
    return sentences


def _for_the_splitter(line: str, language: str, inside_quotes: bool) -> str:
    """A copy of the same length, without what sentencex stumbles over."""
    copy = _SPACE.sub(" ", line)  # it crashes on a no-break space between an initial and a full stop
    copy = _BEFORE_A_WIDE_STOP.sub(" ", copy)  # from each stop it looks back for a space, which Chinese never has
    if line.islower() and language != "en":  # other languages' rules wait for a capital
        copy = _AFTER_A_STOP.sub(lambda match: match.group().upper()[0], copy)  # the capital of ß has two letters
    if inside_quotes:  # it keeps together whatever lies between quotation marks or brackets
        copy = _OPENING.sub("X", copy)
        copy = _CLOSING.sub(" ", copy)
    return copy


def _begins_word(line: str, start: int, vocabulary: Vocabulary) -> bool:
    """No sentence ends inside `▁3 . 5` or `System.Console`, though Chinese needs no space after one."""
    if vocabulary.kind == "pieces":
        return line.startswith(WORD_START, start)
    border = line[start - 1 : start + 1]
    return " " in border or not border.isascii()


def _has_words(part: str) -> bool:
    """A list's number or a closing `&quot;` is no sentence: given one alone, a model invents the rest."""
    return bool(_LETTER.search(html.unescape(part[:CHARACTERS_TO_FIND_A_LETTER])))


def encode(line: str, ids: list[int], vocabulary: Vocabulary, args: Namespace, place: str) -> Source:
    """The ids of each sentence of a line. `ids` are those of the whole line, and `place` names it in messages."""
    line = single_spaced(line)
    if not line:
        return []
    split_over = USUAL_SPLIT_OVER if args.split_over is None else args.split_over
    if len(ids) <= split_over:
        text.check_length(ids, place)
        return [ids]

    sentences = split(line, args.src_lang, vocabulary)
    encoded = vocabulary.encode(sentences) if len(sentences) > 1 else [ids]
    longest = max(split_over, args.cut_over or USUAL_SPLIT_OVER)
    longest = min(longest, text.LONGEST_SENTENCE)
    source = []
    for sentence, sentence_ids in zip(sentences, encoded, strict=True):
        if len(sentence_ids) > longest:
            source += _encode_long(sentence, longest, vocabulary, args, place)
        else:
            source.append(sentence_ids)
    return source


def _encode_long(passage: str, longest: int, vocabulary: Vocabulary, args: Namespace, place: str) -> Source:
    """What is too long for a sentence is a quotation of several, or else is cut between words."""
    sentences = split(passage, args.src_lang, vocabulary, inside_quotes=True)
    source = []
    for sentence, ids in zip(sentences, vocabulary.encode(sentences), strict=True):
        text.check_length(ids, place)
        if args.cut_over and len(ids) > longest:
            runs = _runs_of_words(sentence, vocabulary, args.cut_over // RUNS_PER_CUT_OVER)
            source += vocabulary.encode(list(runs))
        else:
            source.append(ids)
    return source


def _runs_of_words(sentence: str, vocabulary: Vocabulary, most_tokens: int) -> Iterator[str]:
    """For text that marks no ends of sentences, as Thai and transcripts of speech do not."""
    word_end = _PIECES_WORD_END if vocabulary.kind == "pieces" else _WORD_END
    words = [word for word in word_end.split(sentence) if word]
    run = ""
    tokens = 0
    for word, ids in zip(words, vocabulary.encode(words), strict=True):
        if run and tokens + len(ids) > most_tokens:
            yield run
            run = ""
            tokens = 0
        run += word
        tokens += len(ids)
    yield run


def join(sentences: Sequence[list[Translation]], nbest: int) -> list[Translation]:
    """A line's `nbest` translations, from the best of each of its sentences. Their scores add up."""
    best = [Translation("", 0.0)]
    for translations in sentences:
        extended = []
        for prefix in best:
            for sentence, score in translations:
                extended.append(Translation(_concatenate(prefix.text, sentence), prefix.score + score))
        best = heapq.nlargest(nbest, extended, key=lambda translation: translation.score)
    return best


def join_samples(sentences: Sequence[list[Translation]], count: int) -> list[Translation]:
    """A line's `count` samples: each has the sample of that number from every sentence."""
    return [join([[samples[number]] for samples in sentences], 1)[0] for number in range(count)]


def _concatenate(prefix: str, sentence: str) -> str:
    """With a space between them, unless the script has none."""
    ending = prefix[-ENDING_CHARACTERS:]
    is_unspaced = _ENDS_UNSPACED.search(ending) and not _SEGMENTED.search(ending)
    if is_unspaced or not prefix or not sentence:
        return prefix + sentence
    return f"{prefix} {sentence}"
