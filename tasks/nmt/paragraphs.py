"""Paragraphs. A model of sentences stops after the first one, so a line is translated sentence by sentence."""

import heapq
import html
import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence

import regex

from common.cli.errors import require
from tasks.nmt import text
from tasks.nmt.vocabulary import CONTINUED, WORD_START, Vocabulary, single_spaced

Source = list[list[int]]  # the ids of each sentence of a line; a blank line has none
Translation = tuple[str, float]  # with its score

USUAL_SPLIT_OVER = 64  # tokens, for a model that does not record what it was trained on
PARTS_OF_A_RUN_ON = 3  # to `cut_over`, which makes each about half of the longest training sentence
SAMPLE_CHARACTERS = 100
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


def split(line: str, language: str, vocabulary: Vocabulary, inside_quotes: bool = False) -> list[str]:
    parts = require("sentencex", "nmt").segment(language, _for_the_splitter(line, language, inside_quotes))
    ends = list(itertools.accumulate(map(len, parts)))
    sentences: list[str] = []
    for start, end in itertools.pairwise([0, *ends[:-1], len(line)]):
        part = line[start:end]
        if not sentences or (_begins_word(line, start, vocabulary) and _has_words(part) and _has_words(sentences[-1])):
            sentences.append(part)
        else:
            sentences[-1] += part
    return sentences


def _for_the_splitter(line: str, language: str, inside_quotes: bool) -> str:
    """A copy of the same length, without what sentencex stumbles over."""
    shown = _SPACE.sub(" ", line)  # it crashes on a no-break space between an initial and a full stop
    shown = _BEFORE_A_WIDE_STOP.sub(" ", shown)  # from each stop it looks back for a space, which Chinese never has
    if line.islower() and language != "en":  # other languages' rules wait for a capital
        shown = _AFTER_A_STOP.sub(lambda letter: letter[0].upper()[0], shown)
    if inside_quotes:  # it keeps together whatever lies between quotation marks or brackets
        shown = _CLOSING.sub(" ", _OPENING.sub("X", shown))
    return shown


def _begins_word(line: str, start: int, vocabulary: Vocabulary) -> bool:
    """No sentence ends inside `▁3 . 5` or `System.Console`, though Chinese needs no space after one."""
    if vocabulary.kind == "pieces":
        return line.startswith(WORD_START, start)
    border = line[start - 1 : start + 1]
    return " " in border or not border.isascii()


def _has_words(part: str) -> bool:
    """A list's number or a closing `&quot;` is no sentence: given one alone, a model invents the rest."""
    return bool(_LETTER.search(html.unescape(part[:SAMPLE_CHARACTERS])))


def encode(line: str, ids: list[int], vocabulary: Vocabulary, args: Namespace, place: str) -> Source:
    """The sentences of a line, whose `ids` as a whole are known."""
    line = single_spaced(line)
    if not line:
        return []
    split_over = USUAL_SPLIT_OVER if args.split_over is None else args.split_over
    if len(ids) <= split_over:
        text.check_length(ids, place)
        return [ids]
    sentences = split(line, args.src_lang, vocabulary)
    encoded = vocabulary.encode(sentences) if len(sentences) > 1 else [ids]
    too_long = min(text.LONGEST_SENTENCE, max(split_over, args.cut_over or USUAL_SPLIT_OVER))
    source = []
    for sentence, sentence_ids in zip(sentences, encoded, strict=True):
        if len(sentence_ids) > too_long:
            source += _encode_long(sentence, too_long, vocabulary, args, place)
        else:
            source.append(sentence_ids)
    return source


def _encode_long(passage: str, too_long: int, vocabulary: Vocabulary, args: Namespace, place: str) -> Source:
    """What is too long for a sentence is a quotation of several, or else is cut between words."""
    sentences = split(passage, args.src_lang, vocabulary, inside_quotes=True)
    source = []
    for sentence, ids in zip(sentences, vocabulary.encode(sentences), strict=True):
        text.check_length(ids, place)
        if args.cut_over and len(ids) > too_long:
            source += vocabulary.encode(list(_cut(sentence, vocabulary, args.cut_over // PARTS_OF_A_RUN_ON)))
        else:
            source.append(ids)
    return source


def _cut(sentence: str, vocabulary: Vocabulary, most_tokens: int) -> Iterator[str]:
    """Runs of whole words, for text that marks no ends of sentences, as Thai and transcripts of speech do not."""
    word_end = _PIECES_WORD_END if vocabulary.kind == "pieces" else _WORD_END
    words = [word for word in word_end.split(sentence) if word]
    part, tokens = "", 0
    for word, ids in zip(words, vocabulary.encode(words), strict=True):
        if part and tokens + len(ids) > most_tokens:
            yield part
            part, tokens = "", 0
        part += word
        tokens += len(ids)
    yield part


def join(sentences: Sequence[list[Translation]], nbest: int) -> list[Translation]:
    """A line's best translations, from those of its sentences. Their scores add up."""
    best = [("", 0.0)]
    for choices in sentences:
        longer = [(_joined(start, end), total + score) for start, total in best for end, score in choices]
        best = heapq.nlargest(nbest, longer, key=lambda translation: translation[1])
    return best


def _joined(start: str, end: str) -> str:
    ending = start[-ENDING_CHARACTERS:]
    unspaced = _ENDS_UNSPACED.search(ending) and not _SEGMENTED.search(ending)
    return f"{start} {end}" if start and end and not unspaced else start + end
