"""Text to ids and back: by SentencePiece, or by white space for text that is already segmented."""

import io
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from common.cli.errors import InputError, require
from common.data import cache
from common.storage import paths

PAD, SOS, EOS, UNK = range(4)
SPECIALS = "<pad>", "<sos>", "<eos>", "<unk>"
WORD_START = "▁"
CONTINUED = "@@"
LEARNING_SAMPLE = 1_000_000  # sentences; bounds the memory that SentencePiece needs
LEARNING_CHARACTERS = 1000  # of a sentence: SentencePiece passes over those of more than 4,192 bytes
RESERVED = "\u2585"  # and those that hold this character
LINES_TO_TELL_SEGMENTATION = 2000
DEFAULT_PIECES = 8000
BYTES = 256
_BREAKING_SPACES = re.compile(r"[^\S\xa0\u2000-\u200a\u202f\u3000]+")


def single_spaced(line: str) -> str:
    """Tabs, line breaks and runs of spaces become one space. No-break, thin and ideographic ones are spelling."""
    return plain_spaced(line) if line.isascii() else _BREAKING_SPACES.sub(" ", line).strip()


def plain_spaced(line: str) -> str:
    return " ".join(line.split())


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
        return UNK + self.use_unk

    @property
    def fingerprint(self) -> str:
        """Equal for vocabularies that encode alike."""
        return cache.key_of([self.tokens, self.use_unk, self.spm and self.spm.hex(), self.keeps_spaces])

    @property
    def never_emitted(self) -> list[int]:
        return sorted({*range(self.specials), *self.forbidden} - {EOS})

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens) if index >= self.specials}

    @cached_property
    def _segmenter(self) -> Any:
        return require("sentencepiece", "nmt").SentencePieceProcessor(model_proto=self.spm)

    def _spaced(self, line: str) -> str:
        return single_spaced(line) if self.keeps_spaces else plain_spaced(line)

    def segment(self, lines: Sequence[str]) -> list[list[str]]:
        if self.spm is None:
            return [line.split() for line in lines]
        return self._segmenter.encode(list(map(self._spaced, lines)), out_type=str, num_threads=1)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Ids without specials."""
        return self.encode_and_count(lines)[0]

    def encode_and_count(self, lines: Sequence[str]) -> tuple[list[list[int]], dict[int, int]]:
        """Also the number of unknown tokens, by the index of each line that has any."""
        rows = self._look_up(lines)
        unknown = {}
        for index, (line, row) in enumerate(zip(lines, rows, strict=True)):
            if -1 in row and not line.isascii():
                row = min(row, *self._look_up(_other_spellings(line)), key=lambda ids: ids.count(-1))
                rows[index] = row
            if -1 in row:
                unknown[index] = row.count(-1)
                rows[index] = [UNK if token < 0 else token for token in row if token >= 0 or self.use_unk]
        return rows, unknown

    def _look_up(self, lines: Sequence[str]) -> list[list[int]]:
        ids = self.ids
        return [[ids.get(token, -1) for token in tokens] for tokens in self.segment(lines)]

    def decode(self, ids: Iterable[int]) -> str:
        tokens = [self.tokens[index] for index in ids]
        if self.spm is not None:  # an unknown piece belongs to its word, and byte pieces may spell a line break
            return self._spaced(self._segmenter.decode_pieces(tokens)) if tokens else ""
        return self.join(" ".join(tokens))

    def join(self, line: str) -> str:
        """Undo the segmentation of a line, if it has any."""
        tokens = line.split()
        if self.kind == "bpe":
            return "".join(t.removesuffix(CONTINUED) if _is_continued(t) else f"{t} " for t in tokens).strip()
        if self.kind == "pieces" and WORD_START in line:
            tokens = "".join(tokens).replace(WORD_START, " ").split()
        return " ".join(tokens)


def _other_spellings(line: str) -> list[str]:
    """An accent may be one character or two, as macOS has it, and a no-break space may be new to the model."""
    spacings = dict.fromkeys([line, plain_spaced(line)])
    return [unicodedata.normalize(form, spaced) for spaced in spacings for form in ("NFC", "NFD")]


def _is_continued(token: str) -> bool:
    return token.endswith(CONTINUED) and token != CONTINUED  # a lone @@ is a word


def segmentation_of(tokens: Sequence[str]) -> str:
    """`pieces`, `bpe` or `words`, judged from a sample of tokens or from a vocabulary."""
    if sum(token.startswith(WORD_START) for token in tokens) > 0.05 * len(tokens):
        return "pieces"
    return "bpe" if sum(map(_is_continued, tokens)) > 0.005 * len(tokens) else "words"


def of_words(words: Sequence[str], kind: str, use_unk: bool) -> Vocabulary:
    return Vocabulary([*SPECIALS[: UNK + use_unk], *words], segmentation_of(words) if kind == "auto" else kind, use_unk)


def of_ids(size: int, use_unk: bool) -> Vocabulary:
    return of_words([str(index) for index in range(UNK + use_unk, size)], "ids", use_unk)


def count_words(lines: Iterable[str], size: int, kind: str, use_unk: bool) -> Vocabulary:
    """The most frequent tokens, `size` ids in all."""
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(line.split())
    return of_words([word for word, _ in counts.most_common(max(1, size - UNK - use_unk))], kind, use_unk)


def of_sentencepiece(model: bytes, use_unk: bool) -> Vocabulary:
    """A model's own special ids do not matter: its pieces are numbered anew, after ours."""
    segmenter = require("sentencepiece", "nmt").SentencePieceProcessor()
    segmenter.load_from_serialized_proto(model)
    ordinary = [i for i in range(len(segmenter)) if not (segmenter.is_control(i) or segmenter.is_unknown(i))]
    return Vocabulary([*SPECIALS[: UNK + use_unk], *segmenter.id_to_piece(ordinary)], "sentencepiece", use_unk, model)


def read_sentencepiece(path: str, use_unk: bool) -> Vocabulary:
    paths.note_read(path)
    try:
        return of_sentencepiece(Path(path).read_bytes(), use_unk)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{path}: is not a SentencePiece .model file") from error


def learn_sentencepiece(
    lines: Iterable[str], size: int | None, algorithm: str, coverage: float, use_unk: bool
) -> Vocabulary:
    """At most `size` ids. Nothing is normalised but breaking white space, so decoding gives the text back."""
    sample = _learning_sample(lines)
    characters: Counter[str] = Counter()
    for sentence in sample:
        characters.update(sentence)
    size = size or max(DEFAULT_PIECES, 2 * len(characters))
    pieces = size - UNK - use_unk
    needed = len(characters.keys() | {" "})
    by_bytes = coverage == 1 and needed > pieces
    if by_bytes and pieces < BYTES + 4:
        enough = size - pieces + min(needed, BYTES + 4)
        raise InputError(f"--vocab_size {size} cannot spell the {needed} characters of this text; {enough} would")
    if by_bytes:  # rare characters are spelled as bytes, which leaves room for pieces of several frequent ones
        rare = [character for character, _ in characters.most_common()[(pieces - BYTES) * 3 // 4 :]]
        blanked = str.maketrans(dict.fromkeys(rare, " "))
        sample = [sentence.translate(blanked) for sentence in sample]
    model = io.BytesIO()
    try:
        require("sentencepiece", "nmt").SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type=algorithm,
            vocab_size=pieces + 1,  # its only special is its own unknown piece
            hard_vocab_limit=False,
            character_coverage=coverage,
            byte_fallback=by_bytes,
            normalization_rule_name="identity",
            bos_id=-1,
            eos_id=-1,
            unk_piece="<|unknown piece|>",  # no piece holds a space, so a literal <unk> stays text
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2] or str(error)
        raise InputError(f"SentencePiece cannot learn --vocab_size {size} from this text: {cause}") from error
    return replace(of_sentencepiece(model.getvalue(), use_unk), keeps_spaces=True)


def _learning_sample(lines: Iterable[str]) -> list[str]:
    sentences = (
        line[start : start + LEARNING_CHARACTERS].replace(RESERVED, " ")
        for line in lines
        for start in range(0, len(line), LEARNING_CHARACTERS)
    )
    sample: list[str] = []
    rng = random.Random(0)
    for seen, sentence in enumerate(sentences):
        if seen < LEARNING_SAMPLE:
            sample.append(sentence)
        elif (place := rng.randrange(seen + 1)) < LEARNING_SAMPLE:
            sample[place] = sentence
    return sample
