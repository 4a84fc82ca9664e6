"""From the training files to the pairs that are trained on. Whatever is left out is counted."""

import hashlib
import json
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from common.batches import chunks
from common.cli.errors import InputError
from common.data import limits
from common.data.skipped import Skipped
from tasks.nmt import neutron, paragraphs, splits, text
from tasks.nmt.text import Line, Pair
from tasks.nmt.vocabulary import UNK, Vocabulary, plain_spaced

ENDLESS = f"pair(s) over {text.LONGEST_PARAGRAPH:,} characters dropped"
NEVER_AN_OUTLIER = 256  # tokens
SAMPLED_LINES, SAMPLED_CHARACTERS = 200, 2000  # of each window and each line: enough to tell paragraphs from sentences


class Cleaning:
    """One pass over the training data."""

    def __init__(self, args: Namespace, paths: Sequence[str], held: splits.HeldOutSources, skipped: Skipped) -> None:
        self.args, self.paths, self.held, self.skipped = args, paths, held, skipped
        self.counts: Counter[str] = Counter()
        self.source_lengths: Counter[int] = Counter()
        self._overlap = hashlib.sha256()

    def facts(self) -> dict[str, Any]:
        """What the pass has learned. `overlap` is a digest of which pairs were also held out."""
        longest = limits.length_limit(self.source_lengths)
        return dict(self.counts) | {"longest source": longest, "overlap": self._overlap.hexdigest()[:16]}

    def lines(self, dev_lines: Sequence[Line]) -> Iterator[Line]:
        """The training text, less `dev_lines`, which were taken from it, and the other held-out sets."""
        dev_sources = {plain_spaced(line.source) for line in dev_lines}
        source, target = self.paths
        for line in text.drop_empty(text.read_parallel(source, target, self.args.encoding), source, self.skipped):
            if plain_spaced(line.source) in dev_sources:
                self.counts["held out"] += 1
            elif max(len(line.source), len(line.target)) > text.LONGEST_PARAGRAPH:  # not worth segmenting
                self.skipped.note(ENDLESS, f"{source}, line {line.number}")
            elif self.held.texts.admits(splits.content(line.source), f"{source}, line {line.number}"):
                yield line
            else:
                self._overlap.update(f"{line.number} ".encode())
        self.held.texts.check_rest(source)

    def pairs(self, lines: Iterable[Line], vocabularies: Sequence[Vocabulary]) -> Iterator[Pair]:
        """Long pairs wait on disk until all lengths are known, which tell the outliers among them."""
        lengths: Counter[int] = Counter()
        with tempfile.TemporaryFile("w+", dir=self.args.cache_dir) as waiting:
            for number, pair in self._encoded(lines, vocabularies):
                length = max(map(len, pair))
                lengths[length] += 1
                if self.args.max_len is None and length > NEVER_AN_OUTLIER:
                    print(json.dumps([number, *pair]), file=waiting)
                elif self._keeps(pair, f"line {number}", self.args.max_len):
                    yield pair
            max_len = self.args.max_len or self._length_limit(lengths)
            waiting.seek(0)
            for number, source, target in map(json.loads, waiting):
                if self._keeps(pair := Pair(source, target), f"line {number}", max_len):
                    yield pair
        self.held.ids.check_rest(self.paths[0])

    def neutron_batches(self, vocabularies: Sequence[Vocabulary]) -> Iterator[list[Pair]]:
        for index, batch in enumerate(neutron.read_batches(self.paths[0], vocabularies)):
            if self.held.ids.enforced:  # a run of format 1 took the file as it was
                places = (f"batch {index}, row {row}" for row in range(len(batch)))
                rows = zip(batch, places, strict=True)
                batch = [pair for pair, place in rows if self._keeps(pair, place, self.args.max_len)]
            if batch:
                yield batch
        self.held.ids.check_rest(self.paths[0])

    def _encoded(self, lines: Iterable[Line], vocabularies: Sequence[Vocabulary]) -> Iterator[tuple[int, Pair]]:
        for window in chunks(lines, text.WINDOW):
            for line in window[:: 1 + len(window) // SAMPLED_LINES]:
                parts = paragraphs.split(line.source[:SAMPLED_CHARACTERS], self.args.src_lang, vocabularies[0])
                self.counts["sampled lines"] += 1
                self.counts["sampled paragraphs"] += len(parts) > 1
            pairs = text.encode_pairs(window, vocabularies, self.paths, self.skipped)
            self.counts["source tokens read"] += sum(len(pair.source) for pair in pairs)
            self.counts["target tokens read"] += sum(len(pair.target) for pair in pairs)
            yield from zip((line.number for line in window), pairs, strict=True)

    def _length_limit(self, lengths: Counter[int]) -> int:
        limit = limits.length_limit(lengths, at_least=NEVER_AN_OUTLIER)
        too_long = sum(count for length, count in lengths.items() if length > text.LONGEST_SENTENCE)
        if limit > text.LONGEST_SENTENCE and too_long > 0.01 * lengths.total():
            raise InputError(
                f"{self.paths[0]}: {too_long:,} of {lengths.total():,} pairs are over the limit of "
                f"{text.LONGEST_SENTENCE} tokens; split them, or drop them with --max_len {text.LONGEST_SENTENCE}"
            )
        return min(limit, text.LONGEST_SENTENCE)

    def _keeps(self, pair: Pair, place: str, max_len: int | None) -> bool:
        if not self.held.ids.admits(tuple(pair.source), f"{self.paths[0]}, {place}"):
            self._overlap.update(f"{place} ".encode())
            return False
        if reason := _reason_to_drop(pair, max_len, self.args):
            self.skipped.note(reason, f"{self.paths[0]}, {place}")
            return False
        self.source_lengths[len(pair.source)] += 1
        return True


def _reason_to_drop(pair: Pair, max_len: int | None, args: Namespace) -> str | None:
    shorter, longer = sorted(map(len, pair))
    if not shorter:
        return text.EMPTY_SIDE
    if max_len and longer > max_len:
        return f"pair(s) over {max_len} tokens dropped (--max_len)"
    if args.max_ratio and longer > args.max_ratio * shorter:
        return f"pair(s) with a length ratio over {args.max_ratio:g} dropped"
    if args.max_unk_share is not None and any(side.count(UNK) > args.max_unk_share * len(side) for side in pair):
        return "pair(s) with too many unknown tokens dropped"
    return None
