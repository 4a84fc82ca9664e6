"""Text to ids and back: by SentencePiece, or by white space for text that is already segmented."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from common.cli.errors import InputError, require
from common.data import cache

PAD, SOS, EOS, UNK = range(4)
SPECIALS = "<pad>", "<sos>", "<eos>", "<unk>"
WORD_START = "▁"  # begins the first piece of a word, in SentencePiece
CONTINUED = "@@"  # ends every piece of a word but its last, in subword-nmt
LINES_TO_TELL_SEGMENTATION = 2000
_MISSING = -1  # in place of the id of a token that a vocabulary lacks
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
_BREAKING_SPACES = re.compile(r"[^\S\xa0\u2000-\u200a\u202f\u3000]+")


def single_spaced(line: str) -> str:
    """Tabs, line breaks and runs of spaces become one space. No-break, thin and ideographic ones are spelling."""
    if line.isascii():  # the same, and faster
        return plain_spaced(line)
    return _BREAKING_SPACES.sub(" ", line).strip()


def plain_spaced(line: str) -> str:
    """All white space becomes single spaces."""
    return " ".join(line.split())


def special_tokens(use_unk: bool) -> list[str]:
    """Those with which a vocabulary begins."""
    return list(SPECIALS if use_unk else SPECIALS[:UNK])


@dataclass
class Vocabulary:
    """`tokens[id]`, specials first. A special's spelling in the text is an ordinary word, never the control id.

    `kind` is `sentencepiece` (raw text, segmented by the `spm` model); `words`, `bpe` (`@@ `) or `pieces` (`▁`) for
    segmented text; or `ids` where the words are unknown and numbers stand in for them.
    """

    tokens: list[str]
    kind: str
    use_unk: bool = True  # without it words start at id 3, and unknown ones are dropped
    spm: bytes | None = None
    forbidden: list[int] = field(default_factory=list)  # ids that a model never produces
    keeps_spaces: bool = False  # whether the `spm` model learned no-break spaces and their kin as they are
    tags: dict[str, int] = field(default_factory=dict)  # the reserved id of each, which no text can spell

    def __len__(self) -> int:
        return len(self.tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary.from_dict, (self.to_dict(),)  # leaves the cached properties behind

    def to_dict(self) -> dict[str, Any]:
        """As stored in checkpoints."""
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Vocabulary":
        return Vocabulary(**stored)

    @property
    def specials(self) -> int:
        """How many ids come before the first word."""
        return len(special_tokens(self.use_unk))

    @property
    def fingerprint(self) -> str:
        """Equal for vocabularies that encode alike."""
        spm = self.spm.hex() if self.spm else None
        return cache.key_of([self.tokens, self.use_unk, spm, self.keeps_spaces, self.tags])

    @property
    def never_emitted(self) -> list[int]:
        """The ids that search leaves out: the forbidden ones, tags, and every special but <eos>."""
        return sorted({*range(self.specials), *self.tags.values(), *self.forbidden} - {EOS})

    @cached_property
    def ids(self) -> dict[str, int]:
        """Of every token but the specials and the tags."""
        reserved = {*range(self.specials), *self.tags.values()}
        return {token: index for index, token in enumerate(self.tokens) if index not in reserved}

    @cached_property
    def byte_ids(self) -> frozenset[int]:
        """Those that spell, byte by byte, a character that the `spm` model has not learned."""
        return frozenset(index for token, index in self.ids.items() if self.spm and _BYTE_PIECE.fullmatch(token))

    def tag_ids(self, tag: str | None) -> list[int]:
        """What a source of this tag begins with. `de+bt` is two tags."""
        parts = tag.split("+") if tag else []
        for part in parts:
            if part not in self.tags:
                known = f"its tags are {', '.join(self.tags)}" if self.tags else "it was trained without tags"
                raise InputError(f"this model does not know the tag {part}; {known}")
        return [self.tags[part] for part in parts]

    def count_unlearned(self, ids: Sequence[int]) -> int:
        """How many are bytes, or stand for a token that is missing."""
        return sum(index in self.byte_ids or index == _MISSING or (self.use_unk and index == UNK) for index in ids)

    @cached_property
    def _segmenter(self) -> Any:
        return require("sentencepiece", "nmt").SentencePieceProcessor(model_proto=self.spm)

    def spaced(self, line: str) -> str:
        """With its white space as this vocabulary was learned."""
        return single_spaced(line) if self.keeps_spaces else plain_spaced(line)

    def segment(self, lines: Sequence[str]) -> list[list[str]]:
        """The tokens of each line."""
        if self.spm is None:
            return [line.split() for line in lines]
        return self._segmenter.encode(list(map(self.spaced, lines)), out_type=str, num_threads=1)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Ids without specials."""
        return self.encode_and_count(lines)[0]

    def encode_and_count(self, lines: Sequence[str]) -> tuple[list[list[int]], dict[int, int]]:
        """`encode`, and the number of unknown tokens by the index of each line that has any."""
        encoded = []
        unknown_counts = {}
        for index, (line, ids) in enumerate(zip(lines, self._look_up(lines), strict=True)):
            if not line.isascii() and (_MISSING in ids or not self.byte_ids.isdisjoint(ids)):
                ids = min([ids, *self._look_up(_other_spellings(line))], key=self.count_unlearned)
            if _MISSING in ids:
                unknown_counts[index] = ids.count(_MISSING)
                ids = self._replace_missing(ids)
            encoded.append(ids)
        return encoded, unknown_counts

    def _look_up(self, lines: Sequence[str]) -> list[list[int]]:
        id_of = self.ids.get
        return [[id_of(token, _MISSING) for token in tokens] for tokens in self.segment(lines)]

    def _replace_missing(self, ids: list[int]) -> list[int]:
        if self.use_unk:
            return [UNK if index == _MISSING else index for index in ids]
        return [index for index in ids if index != _MISSING]

    def decode(self, ids: Iterable[int]) -> str:
        """The text, with its subwords joined."""
        tokens = [self.tokens[index] for index in ids]
        if self.spm is None or not tokens:
            return self.join(" ".join(tokens))
        return self.spaced(self._segmenter.decode_pieces(tokens))  # byte pieces may spell a line break

    def join(self, line: str) -> str:
        """Undo the segmentation of a line, if it has any."""
        return join_subwords(line, self.kind)


def join_subwords(line: str, kind: str) -> str:
    """The words of a line that is segmented as `bpe` or `pieces`. Other kinds of text are only single-spaced."""
    tokens = line.split()
    if kind == "bpe":
        spelled = [token.removesuffix(CONTINUED) if _is_continued(token) else f"{token} " for token in tokens]
        return "".join(spelled).strip()
    if kind == "pieces" and WORD_START in line:
        return plain_spaced("".join(tokens).replace(WORD_START, " "))
    return " ".join(tokens)


def _other_spellings(line: str) -> list[str]:
    """An accent may be one character or two, as macOS has it, and a no-break space may be new to the model."""
    spellings = []
    for spaced in dict.fromkeys([line, plain_spaced(line)]):
        spellings += [unicodedata.normalize("NFC", spaced), unicodedata.normalize("NFD", spaced)]
    return spellings


def _is_continued(token: str) -> bool:
    return token.endswith(CONTINUED) and token != CONTINUED  # a lone @@ is a word


def segmentation_of(tokens: Sequence[str]) -> str:
    """`pieces`, `bpe` or `words`, judged from a sample of tokens or from a vocabulary."""
    if sum(token.startswith(WORD_START) for token in tokens) > 0.05 * len(tokens):
        return "pieces"
    if sum(map(_is_continued, tokens)) > 0.005 * len(tokens):
        return "bpe"
    return "words"


def of_words(words: Sequence[str], kind: str, use_unk: bool) -> Vocabulary:
    """The specials, then these tokens. The `kind` may be `auto`."""
    if kind == "auto":
        kind = segmentation_of(words)
    return Vocabulary([*special_tokens(use_unk), *words], kind, use_unk)


def of_ids(size: int, use_unk: bool) -> Vocabulary:
    """For a model or data whose words are unknown: each id is spelled as its number."""
    first_word = len(special_tokens(use_unk))
    return of_words([str(index) for index in range(first_word, size)], "ids", use_unk)


def with_tags(known: Vocabulary, tags: Iterable[str | None]) -> Vocabulary:
    """With a reserved id for each of these tags that it lacks."""
    parts = dict.fromkeys(part for tag in tags if tag for part in tag.split("+"))
    new_tags = [part for part in parts if part not in known.tags]
    new_ids = {tag: len(known) + place for place, tag in enumerate(new_tags)}
    return replace(known, tokens=known.tokens + [f"<{tag}>" for tag in new_tags], tags=known.tags | new_ids)


def with_new_words(known: Vocabulary, lines: Iterable[str], count: int) -> Vocabulary:
    """With up to `count` of the most frequent tokens that it lacks."""
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(word for word in line.split() if word not in known.ids)
    return replace(known, tokens=known.tokens + [word for word, _ in counts.most_common(count)])


def count_words(lines: Iterable[str], size: int, kind: str, use_unk: bool) -> Vocabulary:
    """The most frequent tokens, `size` ids in all."""
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(line.split())
    room = max(1, size - len(special_tokens(use_unk)))
    return of_words([word for word, _ in counts.most_common(room)], kind, use_unk)
