"""Which pairs are held out: a source sentence of a dev or test set is never trained on, whatever its translation."""

import hashlib
import html
from collections.abc import Iterable, Iterator, Sequence

from common.data import held_out
from common.data.held_out import HeldOut
from common.data.skipped import Skipped
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.text import LONGEST_SENTENCE, Line, TextFile
from tasks.nmt.vocabulary import CONTINUED, WORD_START, Vocabulary, plain_spaced

PAIRS_PER_DEV_PAIR = 20  # at least


def choose_dev(lines: Iterable[Line], dev_size: int) -> list[Line]:
    """Up to `dev_size` pairs with distinct sources, in the file's order. Very long ones only if there are no others."""
    total = 0

    def counted_lines() -> Iterator[Line]:
        nonlocal total
        for line in lines:
            total += 1
            yield line

    chosen = held_out.choose(counted_lines(), _rank, dev_size)
    chosen = chosen[: max(1, total // PAIRS_PER_DEV_PAIR)]
    short_lines = [line for line in chosen if not _may_be_too_long(line)]
    return sorted(short_lines or chosen)


def _may_be_too_long(line: Line) -> bool:
    """By its characters, since there is no vocabulary yet."""
    return max(len(plain_spaced(line.source)), len(plain_spaced(line.target))) >= LONGEST_SENTENCE


def _rank(line: Line) -> tuple[bool, int]:
    """The lowest are held out. Stored runs find their dev sets by this, so it must never change."""
    digest = hashlib.sha1(plain_spaced(line.source).encode()).digest()
    return _may_be_too_long(line), -int.from_bytes(digest[:8], "big")


def content(sentence: str) -> str:
    """What a sentence shares with its tokenised, escaped or segmented forms."""
    unsegmented = sentence.replace(f"{CONTINUED} ", "").replace(WORD_START, "")
    return held_out.text_content(html.unescape(unsegmented))


class HeldOutSentences:
    """Text is compared with text. Where either side is Neutron data, which has only ids, those are compared."""

    def __init__(self, skipped: Skipped, enforced: bool, vocabulary: Vocabulary | None, trains_on_ids: bool) -> None:
        """`vocabulary` is the source's, and None while it is being learned, which needs no ids."""
        self.texts = HeldOut("pair(s)", skipped, enforced)
        self.ids = HeldOut("pair(s)", skipped, enforced)
        self._vocabulary = vocabulary
        self._trains_on_ids = trains_on_ids
        self.on_both_sides = False  # whether a held-out sentence may not be a target either

    def add_sentences(self, sentences: Sequence[str], name: str) -> None:
        """`name` is the set's, for messages."""
        self.texts.add(map(content, sentences), name)
        if self._vocabulary and self._trains_on_ids:
            self.ids.add(map(tuple, self._vocabulary.encode(sentences)), name)

    def add_file(self, file: TextFile, name: str) -> None:
        if not neutron_files.is_h5(file.path):
            self.add_sentences([cell.text for cell in file.cells() if cell.text.strip()], name)
        elif self._vocabulary:
            pairs = neutron_files.read_pairs(file.path, [self._vocabulary])
            self.ids.add((tuple(pair.source) for pair in pairs), name)

    def admits(self, line: Line, place: str) -> bool:
        """Whether this pair of the training text may be trained on. If not, it is counted."""
        sentence = content(line.source)
        if self.on_both_sides and sentence not in self.texts:
            sentence = content(line.target)
        return self.texts.admits(sentence, place)
