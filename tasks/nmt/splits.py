"""Which pairs are held out: a source sentence of a dev or test set is never trained on, whatever its translation."""

import hashlib
import html
from collections.abc import Iterable, Iterator, Sequence

from common.data import held_out
from common.data.held_out import HeldOut
from common.data.lines import read_lines
from common.data.skipped import Skipped
from tasks.nmt import neutron
from tasks.nmt.text import LONGEST_SENTENCE, Line
from tasks.nmt.vocabulary import CONTINUED, WORD_START, Vocabulary, plain_spaced


def choose_dev(lines: Iterable[Line], most: int) -> list[Line]:
    """Up to `most` pairs, and at most one in 20, with distinct sources. Very long ones only if there are no others."""
    total = 0

    def counted() -> Iterator[Line]:
        nonlocal total
        for line in lines:
            total += 1
            yield line

    chosen = held_out.choose(counted(), _rank, most)[: max(1, total // 20)]
    return sorted([line for line in chosen if not _may_be_too_long(line)] or chosen)


def _may_be_too_long(line: Line) -> bool:
    return max(len(plain_spaced(line.source)), len(plain_spaced(line.target))) >= LONGEST_SENTENCE


def _rank(line: Line) -> tuple[bool, int]:
    digest = hashlib.sha1(plain_spaced(line.source).encode()).digest()
    return _may_be_too_long(line), -int.from_bytes(digest[:8], "big")


def content(sentence: str) -> str:
    """What a sentence shares with its tokenised, escaped or segmented forms."""
    joined = sentence.replace(f"{CONTINUED} ", "").replace(WORD_START, "")
    return held_out.text_content(html.unescape(joined) if "&" in joined else joined)


class HeldOutSources:
    """Text is compared with text. Where either side is Neutron data, which has only ids, those are compared."""

    def __init__(self, skipped: Skipped, enforced: bool, vocabulary: Vocabulary | None, trains_on_ids: bool) -> None:
        """`vocabulary` is the source's, and None while it is being learned, which needs no ids."""
        self.texts = HeldOut("pair(s)", skipped, enforced)
        self.ids = HeldOut("pair(s)", skipped, enforced)
        self._vocabulary, self._trains_on_ids = vocabulary, trains_on_ids

    def add_sentences(self, sentences: Sequence[str], name: str) -> None:
        self.texts.add(map(content, sentences), name)
        if self._vocabulary and self._trains_on_ids:
            self.ids.add(map(tuple, self._vocabulary.encode(sentences)), name)

    def add_file(self, path: str, encoding: str, name: str) -> None:
        if not neutron.is_h5(path):
            self.add_sentences([line for line in read_lines(path, encoding) if line.strip()], name)
        elif self._vocabulary:
            batches = neutron.read_batches(path, [self._vocabulary])
            self.ids.add((tuple(pair.source) for batch in batches for pair in batch), name)
