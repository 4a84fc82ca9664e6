"""Paragraphs. A model of sentences stops after the first one, so a line is translated sentence by sentence."""

import heapq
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
_WORD_END = regex.compile(rf"(?<=(?<!{CONTINUED}) |[\u3001\uff0c\uff1b])")  # a space, or a Chinese comma
_PIECES_WORD_END = regex.compile(rf"(?<= )(?={WORD_START})")
_ENDS_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3001-\u303f\uff01-\uff65][\p{Pf}]*$")


def split(line: str, language: str, vocabulary: Vocabulary) -> list[str]:
    # Some languages' rules wait for a capital, which lower-cased text never has.
    rules = "en" if line.islower() else language
    sentences: list[str] = []
    for part in require("sentencex", "nmt").segment(rules, line):
        if sentences and vocabulary.kind == "pieces" and not part.startswith(WORD_START):  # as in `▁3 . 5`
            sentences[-1] += part
        else:
            sentences.append(part)
    return sentences or [line]


def encode(line: str, ids: list[int], vocabulary: Vocabulary, args: Namespace, place: str) -> Source:
    """The sentences of a line, whose `ids` as a whole are known."""
    line = single_spaced(line)
    if not line:
        return []
    split_over = USUAL_SPLIT_OVER if args.split_over is None else args.split_over
    sentences = split(line, args.src_lang, vocabulary) if len(ids) > split_over else [line]
    encoded = vocabulary.encode(sentences) if len(sentences) > 1 else [ids]
    source = []
    for sentence, sentence_ids in zip(sentences, encoded, strict=True):
        text.check_length(sentence_ids, place)
        if args.cut_over and len(sentence_ids) > max(args.cut_over, split_over):
            source += vocabulary.encode(list(_cut(sentence, vocabulary, args.cut_over // PARTS_OF_A_RUN_ON)))
        else:
            source.append(sentence_ids)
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
