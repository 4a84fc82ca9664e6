"""Text to ids and back: by SentencePiece, or by white space for text that is already segmented."""

import io
import random
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from common import cache
from common.errors import InputError, require

PAD, SOS, EOS, UNK = range(4)
SPECIALS = "<pad>", "<sos>", "<eos>", "<unk>"
WORD_START = "▁"
CONTINUED = "@@"
LEARNING_SAMPLE = 1_000_000  # sentences; bounds the memory that SentencePiece needs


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

    def __len__(self) -> int:
        return len(self.tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary.from_dict, (self.to_dict(),)  # leaves the cached properties behind

    def to_dict(self) -> dict[str, Any]:
        """As stored in checkpoints."""
        return {
            "tokens": self.tokens,
            "kind": self.kind,
            "use_unk": self.use_unk,
            "spm": self.spm,
            "forbidden": self.forbidden,
        }

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Vocabulary":
        return Vocabulary(stored["tokens"], stored["kind"], stored["use_unk"], stored["spm"], stored["forbidden"])

    @property
    def specials(self) -> int:
        return UNK + self.use_unk

    @property
    def fingerprint(self) -> str:
        """Equal for vocabularies that encode alike."""
        return cache.key_of([self.tokens, self.use_unk, self.spm and self.spm.hex()])

    @property
    def never_emitted(self) -> list[int]:
        return sorted({*range(self.specials), *self.forbidden} - {EOS})

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens) if index >= self.specials}

    @cached_property
    def _segmenter(self) -> Any:
        return require("sentencepiece", "nmt").SentencePieceProcessor(model_proto=self.spm)

    def segment(self, lines: Sequence[str]) -> list[list[str]]:
        if self.spm is None:
            return [line.split() for line in lines]
        return self._segmenter.encode([" ".join(line.split()) for line in lines], out_type=str, num_threads=1)

    def encode(self, lines: Sequence[str], counts: Counter[str] | None = None) -> list[list[int]]:
        """Ids without specials. Unknown tokens are added to `counts`."""
        ids = self.ids
        encoded = [[ids.get(token, -1) for token in tokens] for tokens in self.segment(lines)]
        for line, row in zip(lines, encoded, strict=True):
            if -1 in row and not line.isascii():  # an accent may be one character or two, as macOS has it
                forms = self.segment([unicodedata.normalize(form, line) for form in ("NFC", "NFD")])
                row[:] = min(row, *([ids.get(token, -1) for token in x] for x in forms), key=lambda x: x.count(-1))
        for row in (row for row in encoded if -1 in row):
            if counts is not None:
                counts["unknown tokens" if self.use_unk else "unknown tokens dropped"] += row.count(-1)
            row[:] = [UNK if each < 0 else each for each in row if each >= 0 or self.use_unk]
        return encoded

    def decode(self, ids: Iterable[int]) -> str:
        tokens = [self.tokens[each] for each in ids]
        if self.spm is not None:  # an unknown piece belongs to its word, and byte pieces may spell a line break
            return " ".join(self._segmenter.decode_pieces(tokens).split()) if tokens else ""
        return self.join(" ".join(tokens))

    def join(self, line: str) -> str:
        """Undo the segmentation of a line, if it has any."""
        tokens = line.split()
        if self.kind == "bpe":
            return "".join(t.removesuffix(CONTINUED) if _is_continued(t) else f"{t} " for t in tokens).strip()
        if self.kind == "pieces" and WORD_START in line:
            tokens = "".join(tokens).replace(WORD_START, " ").split()
        return " ".join(tokens)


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
    try:
        return of_sentencepiece(Path(path).read_bytes(), use_unk)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{path}: is not a SentencePiece .model file") from error


def learn_sentencepiece(lines: Iterable[str], size: int, algorithm: str, coverage: float, use_unk: bool) -> Vocabulary:
    """At most `size` ids. Nothing is normalised but white space, so decoding gives the text back."""
    sample: list[str] = []
    rng = random.Random(0)
    for seen, line in enumerate(lines):
        if seen < LEARNING_SAMPLE:
            sample.append(line)
        elif (place := rng.randrange(seen + 1)) < LEARNING_SAMPLE:
            sample[place] = line
    model = io.BytesIO()
    try:
        require("sentencepiece", "nmt").SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type=algorithm,
            vocab_size=size + 1 - UNK - use_unk,  # its only special is its own unknown piece
            hard_vocab_limit=False,
            character_coverage=coverage,
            normalization_rule_name="identity",
            bos_id=-1,
            eos_id=-1,
            unk_piece="<|unknown piece|>",  # no piece holds a space, so a literal <unk> stays text
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2] or str(error)
        raise InputError(f"SentencePiece cannot learn --vocab_size {size} from this text: {cause}") from error
    return of_sentencepiece(model.getvalue(), use_unk)
