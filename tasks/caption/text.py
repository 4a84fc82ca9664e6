"""Captions as the model sees them: words, their ids, and the way back to text."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from common.letters import marks
from tasks.caption import ptb

END = 0  # also the start of a caption, and padding
UNK = "UNK"
# ImageCaptioning.pytorch's list of words that a caption should not end on.
FUNCTION_WORDS = frozenset({
    "a", "an", "the", "in", "for", "at", "of", "with", "before", "after", "on", "upon", "near", "to", "is", "are", "am",
})  # fmt: skip
_GAP = re.compile(r" (?=[.,!?;:)%]|n't\b|'(?:s|m|d|re|ve|ll)\b)|(?<=\() ")
_SPLIT_WORD = re.compile(r"(?<=\w) (-) (?=\w)|(?<=\w) (') (?=(?:s|t|m|d|re|ve|ll)\b)")


@functools.cache
def _word() -> re.Pattern[str]:
    return re.compile(rf"[\w{marks()}]+|\S")


def words_of(text: str, rm_punc: bool) -> list[str]:
    """3M's tokens: runs of word characters, and single other marks. With `rm_punc`, the scorers' tokens."""
    if rm_punc:
        return [each for each in ptb.tokens(text) if each not in ptb.BRACKETS.values()]
    return _word().findall(unicodedata.normalize("NFC", text).lower())


def text_of(words: Sequence[str]) -> str:
    return _GAP.sub("", _SPLIT_WORD.sub(r"\1\2", " ".join(words)))


def trimmed(words: Sequence[str]) -> list[str]:
    """Without trailing function words, also those before closing punctuation; unchanged if nothing would be left."""
    end = len(words)
    while end and not any(map(str.isalnum, words[end - 1])):
        end -= 1
    kept = end
    while kept and words[kept - 1] in FUNCTION_WORDS:
        kept -= 1
    return [*words[:kept], *words[end:]] if kept else list(words)


class Vocabulary:
    """Words have the ids from 1 up, and `UNK` is one of them."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words) if UNK in words else [*words, UNK]
        self.ids = {word: index for index, word in enumerate(self.words, 1)}
        self.unk = self.ids[UNK]

    @classmethod
    def learn(cls, sentences: Iterable[Sequence[str]], threshold: int) -> "Vocabulary":
        counts = Counter(word for sentence in sentences for word in sentence)
        return cls(
            sorted((word for word in counts if counts[word] > threshold), key=lambda word: (-counts[word], word))
        )

    def __len__(self) -> int:
        return len(self.words) + 1

    def encode(self, words: Iterable[str]) -> list[int]:
        return [self.ids.get(word, self.unk) for word in words]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self.words[each - 1] for each in ids if each != END]
