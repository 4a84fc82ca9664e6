"""Paragraphs. A model of sentences stops after the first one, so a line is translated sentence by sentence."""

import heapq
import html
import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence

import regex

from common.errors import require
from tasks.nmt import text
from tasks.nmt.vocabulary import CONTINUED, WORD_START, Vocabulary, single_spaced

Source = list[list[int]]  # the ids of each sentence of a line; a blank line has none
Translation = tuple[str, float]  # with its score

USUAL_SPLIT_OVER = 64  # tokens, for a model that does not record what it was trained on
PARTS_OF_A_RUN_ON = 3  # to `cut_over`, which makes each about half of the longest training sentence
SAMPLE_CHARACTERS = 100
_LETTER = regex.compile(r"\p{L}")
_OPENING = regex.compile(r"[\p{Quotation_Mark}\p{Ps}](?=\w)")
_CLOSING = regex.compile(r"[\p{Quotation_Mark}\p{Ps}\p{Pe}]")
_WORD_END = regex.compile(rf"(?<=(?<!{CONTINUED}) |[\u3001\uff0c\uff1b])")  # a space, or a Chinese comma
_PIECES_WORD_END = regex.compile(rf"(?<= )(?={WORD_START})")
_ENDS_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3001-\u303f\uff01-\uff65][\p{Pf}]*$")


def split(line: str, language: str, vocabulary: Vocabulary, inside_quotes: bool = False) -> list[str]:
    # Some languages' rules wait for a capital, which lower-cased text never has.
    rules = "en" if line.islower() else language
    # The splitter keeps whatever lies between quotation marks or brackets together, unless they are hidden from it.
    shown = _CLOSING.sub(" ", _OPENING.sub("X", line)) if inside_quotes else line
    ends = list(itertools.accumulate(map(len, require("sentencex", "nmt").segment(rules, shown))))
    sentences: list[str] = []
    for start, end in itertools.pairwise([0, *ends[:-1], len(line)]):
        part = line[start:end]
        inside_word = vocabulary.kind == "pieces" and not part.startswith(WORD_START)  # as in `▁3 . 5`
        if sentences and (inside_word or not _has_words(part) or not _has_words(sentences[-1])):
            sentences[-1] += part
        else:
            sentences.append(part)
    return sentences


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
    unspaced = not start or not end or _ENDS_UNSPACED.search(start[-4:])
    return start + end if unspaced else f"{start} {end}"
