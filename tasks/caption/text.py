"""Captions as the model sees them: words, their ids, and the way back to text.

In scripts without spaces, such as Chinese and Thai, a word is one letter with its marks. Models of format 1, and
prepared vocabularies, have 3M's tokens alone: they pass `any_script=False`.
"""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import regex

from common.data.letters import UNSPACED
from tasks.caption import ptb

END = 0  # also the start of a caption, and padding
UNK = "UNK"
SPACE = "\u2581"  # a word for a space that no rule would put back, as between Thai phrases
# ImageCaptioning.pytorch's list of words that a caption should not end on.
FUNCTION_WORDS = frozenset({
    "a", "an", "the", "in", "for", "at", "of", "with", "before", "after", "on", "upon", "near", "to", "is", "are", "am",
})  # fmt: skip
_WORD_IN_3M = regex.compile(r"[\p{L}\p{N}\p{M}_]+|\S")
_WORD = regex.compile(r"[\p{L}\p{N}\p{M}_\u200c\u200d]+|\S")
_LETTERS = r"\p{L}[\p{L}\p{M}]*+"
# `l'eau` is one word, as it is to the scorers. `it's` is not.
_ELISION = regex.compile(rf"\b({_LETTERS}'(?!(?:s|t|m|d|re|ve|ll)\b){_LETTERS}(?:[-']{_LETTERS})*)")
_TIGHT = rf"[{UNSPACED}\u3001-\u303f\uff01-\uff20]"  # with the wide punctuation, which holds its own space
_SPACE_AT_TIGHT = regex.compile(rf"(?<={_TIGHT}\p{{M}}*) | (?={_TIGHT})")
_SPLIT_WORD = regex.compile(r"(?<=\w) (-) (?=\w)|(?<=\w) (') (?=(?:s|t|m|d|re|ve|ll)\b)")
_GAP_IN_ENGLISH = regex.compile(r" (?=[.,!?;:)%]|n't\b|'(?:s|m|d|re|ve|ll)\b)|(?<=\() ")
_GAP = regex.compile(r" (?=[\p{Terminal_Punctuation}\p{Pe}\u2026/])|(?<=[\p{Ps}\u00bf\u00a1/]) |(?<=\d[.,:]) (?=\d)")
_QUOTATION = regex.compile(r'(["\u201c\u201e]) ?([^"\u201c\u201d\u201e]*?) (["\u201c\u201d])')


def words_of(text: str, rm_punc: bool, any_script: bool = True) -> list[str]:
    """3M's tokens: runs of word characters, and single other marks. With `rm_punc`, the scorers' tokens."""
    text = " ".join(unicodedata.normalize("NFC", text).lower().split())
    if not any_script:
        return _without_punctuation(text, False) if rm_punc else _WORD_IN_3M.findall(text)
    if not text.isascii():
        text = _SPACE_AT_TIGHT.sub(f" {SPACE} ", text)
        text = ptb.letters_apart(text.replace("\u2019", "'"))
    words = []
    for number, piece in enumerate(_ELISION.split(text) if "'" in text else [text]):
        if number % 2:
            words.append(piece)
        else:
            words += _without_punctuation(piece, True) if rm_punc else _WORD.findall(piece)
    return words


def _without_punctuation(text: str, any_script: bool) -> list[str]:
    return [token for token in ptb.tokens(text, any_script) if token not in ptb.BRACKETS.values()]


def text_of(words: Sequence[str], any_script: bool = True) -> str:
    text = _GAP_IN_ENGLISH.sub("", _SPLIT_WORD.sub(r"\1\2", " ".join(words)))
    if not any_script:
        return text
    text = _SPACE_AT_TIGHT.sub("", _QUOTATION.sub(r"\1\2\3", _GAP.sub("", text)))
    return " ".join(text.replace(SPACE, " ").split())


def is_letter(word: str) -> bool:
    """Whether it is one letter of a script without spaces, or a space there: three of them may well recur."""
    return word == SPACE or bool(ptb.UNSPACED_LETTER.fullmatch(word))


def end_of_words(words: Sequence[str]) -> int:
    """Where the closing punctuation begins."""
    end = len(words)
    while end and not any(map(str.isalnum, words[end - 1])):
        end -= 1
    return end


def trimmed(words: Sequence[str], bad_endings: Collection[str]) -> list[str]:
    """Without bad endings, also those before closing punctuation; unchanged if nothing would be left."""
    kept = end = end_of_words(words)
    while kept and words[kept - 1] in bad_endings:
        kept -= 1
    return [*words[:kept], *words[end:]] if kept else list(words)


class Vocabulary:
    """Words have the ids from 1 up, and `UNK` is one of them."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words) if UNK in words else [*words, UNK]
        self.ids = {word: index for index, word in enumerate(self.words, 1)}
        self.unk = self.ids[UNK]

    @classmethod
    def learn(cls, counts: Counter[str], threshold: int, known: Sequence[str] = ()) -> "Vocabulary":
        """The `known` words keep their ids. After them come those that occur more often than `threshold`."""
        new = {word for word in counts if counts[word] > threshold}.difference(known)
        return cls([*known, *sorted(new, key=lambda word: (-counts[word], word))])

    def __len__(self) -> int:
        return len(self.words) + 1

    def encode(self, words: Iterable[str]) -> list[int]:
        return [self.ids.get(word, self.unk) for word in words]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self.words[index - 1] for index in ids if index != END]

    def unknown_share(self, counts: Counter[str]) -> float:
        return sum(counts[word] for word in counts if word == UNK or word not in self.ids) / max(1, counts.total())
