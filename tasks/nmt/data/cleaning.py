"""From the training files to the pairs that are trained on. Whatever is left out is counted."""

import hashlib
import itertools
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
from tasks.nmt import paragraphs, text
from tasks.nmt.data import splits
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.text import Line, Pair, TextFile
from tasks.nmt.vocabulary import Vocabulary, plain_spaced

TOO_MANY_CHARACTERS = f"pair(s) over {text.LONGEST_PARAGRAPH:,} characters dropped"
NEVER_AN_OUTLIER = 256  # tokens
MOST_TOO_LONG = 0.01  # the share of pairs over the model's limit that may be dropped without `--max_len`
# Enough to tell paragraphs from sentences.
SAMPLED_LINES = 200  # of each chunk
SAMPLED_CHARACTERS = 2000  # of each of those lines


class Cleaner:
    """One pass over the training data: `lines` and then `pairs` for text, or `neutron_batches`."""

    def __init__(
        self, args: Namespace, files: Sequence[TextFile], held_out: splits.HeldOutSentences, skipped: Skipped
    ) -> None:
        self.args = args
        self.files = files
        self.path = files[0].path  # for messages
        self.held_out = held_out
        self.skipped = skipped
        self._counts: Counter[str] = Counter()
        self._source_lengths: Counter[int] = Counter()  # of the pairs that are kept
        self._overlap = hashlib.sha256()  # of the places of pairs that a held-out set has too; stored with each run

    def statistics(self) -> dict[str, Any]:
        """What the pass has counted."""
        longest_source = limits.length_limit(self._source_lengths)
        return dict(self._counts) | {"longest source": longest_source, "overlap": self._overlap.hexdigest()[:16]}

    def lines(self, dev_lines: Sequence[Line]) -> Iterator[Line]:
        """The training text, less `dev_lines`, which were taken from it, and the other held-out sets."""
        dev_sources = {plain_spaced(line.source) for line in dev_lines}
        for line in text.read_filled(self.files, self.skipped):
            place = f"{self.path}, line {line.number}"
            if plain_spaced(line.source) in dev_sources:
                self._counts["held out"] += 1
            elif max(len(line.source), len(line.target)) > text.LONGEST_PARAGRAPH:  # not worth segmenting
                self.skipped.note(TOO_MANY_CHARACTERS, place)
            elif self.held_out.admits(line, place):
                yield line
            else:
                self._overlap.update(f"{line.number} ".encode())
        self.held_out.texts.check_rest(self.path)

    def pairs(self, lines: Iterable[Line], vocabularies: Sequence[Vocabulary]) -> Iterator[Pair]:
        """The ids of the lines that are kept. Long pairs wait on disk until all lengths tell which are outliers."""
        lengths: Counter[int] = Counter()
        with tempfile.TemporaryFile("w+", dir=self.args.cache_dir) as waiting:
            for number, pair in self._encode(lines, vocabularies):
                length = max(len(pair.source), len(pair.target))
                lengths[length] += 1
                if self.args.max_len is None and length > NEVER_AN_OUTLIER:
                    print(json.dumps([number, pair.source, pair.target]), file=waiting)
                elif self._keeps(pair, f"line {number}", self.args.max_len, vocabularies):
                    yield pair

            max_len = self.args.max_len or self._outlier_limit(lengths)
            waiting.seek(0)
            for number, source, target in map(json.loads, waiting):
                pair = Pair(source, target)
                if self._keeps(pair, f"line {number}", max_len, vocabularies):
                    yield pair
        self.held_out.ids.check_rest(self.path)

    def neutron_batches(self, vocabularies: Sequence[Vocabulary]) -> Iterator[list[Pair]]:
        """The file's own batches, less the pairs that are not kept."""
        for index, batch in enumerate(neutron_files.read_batches(self.path, vocabularies)):
            kept = []
            for row, pair in enumerate(batch):
                place = f"batch {index}, row {row}"
                # A run of format 1 took the file as it was.
                if not self.held_out.ids.enforced or self._keeps(pair, place, self.args.max_len, vocabularies):
                    kept.append(pair)
            if kept:
                yield kept
        self.held_out.ids.check_rest(self.path)

    def _encode(self, lines: Iterable[Line], vocabularies: Sequence[Vocabulary]) -> Iterator[tuple[int, Pair]]:
        """Each line's number and ids."""
        for chunk in chunks(lines, text.LINES_IN_MEMORY):
            self._count_paragraphs(chunk, vocabularies[0])
            pairs = text.encode_pairs(chunk, vocabularies, self.files, self.skipped)
            for side, vocabulary in zip(Pair._fields, vocabularies, strict=True):
                ids = list(itertools.chain.from_iterable(getattr(pair, side) for pair in pairs))
                self._counts[f"{side} tokens read"] += len(ids)
                self._counts[f"{side} bytes"] += sum(map(vocabulary.byte_ids.__contains__, ids))
            for line, pair in zip(chunk, pairs, strict=True):
                yield line.number, pair

    def _count_paragraphs(self, lines: Sequence[Line], vocabulary: Vocabulary) -> None:
        """How many of a sample of the sources have several sentences, for the default of `--split_over`."""
        stride = 1 + len(lines) // SAMPLED_LINES
        for line in lines[::stride]:
            sentences = paragraphs.split(line.source[:SAMPLED_CHARACTERS], self.args.src_lang, vocabulary)
            self._counts["sampled lines"] += 1
            if len(sentences) > 1:
                self._counts["sampled paragraphs"] += 1

    def _outlier_limit(self, lengths: Counter[int]) -> int:
        """What stands in for `--max_len`. Refuses data of which much is too long for the model."""
        limit = limits.length_limit(lengths, at_least=NEVER_AN_OUTLIER)
        too_long = sum(count for length, count in lengths.items() if length > text.LONGEST_SENTENCE)
        if limit > text.LONGEST_SENTENCE and too_long > MOST_TOO_LONG * lengths.total():
            raise InputError(
                f"{self.path}: {too_long:,} of {lengths.total():,} pairs are over the limit of "
                f"{text.LONGEST_SENTENCE} tokens; split them, or drop them with --max_len {text.LONGEST_SENTENCE}"
            )
        return min(limit, text.LONGEST_SENTENCE)

    def _keeps(self, pair: Pair, place_in_file: str, max_len: int | None, vocabularies: Sequence[Vocabulary]) -> bool:
        """Whether the pair is trained on. Either way, it is counted."""
        place = f"{self.path}, {place_in_file}"
        if not self.held_out.ids.admits(tuple(pair.source), place):
            self._overlap.update(f"{place_in_file} ".encode())
            return False
        if reason := _reason_to_drop(pair, max_len, vocabularies, self.args):
            self.skipped.note(reason, place)
            return False
        self._source_lengths[len(pair.source)] += 1
        return True


def _reason_to_drop(pair: Pair, max_len: int | None, vocabularies: Sequence[Vocabulary], args: Namespace) -> str | None:
    shorter, longer = sorted([len(pair.source), len(pair.target)])
    if not shorter:
        return text.EMPTY_SIDE
    if max_len and longer > max_len:
        return f"pair(s) over {max_len} tokens dropped (--max_len)"
    if args.max_ratio and longer > args.max_ratio * shorter:
        return f"pair(s) with a length ratio over {args.max_ratio:g} dropped"
    if args.max_unk_share is not None:
        for ids, vocabulary in zip(pair, vocabularies, strict=True):
            if vocabulary.count_unlearned(ids) > args.max_unk_share * len(ids):
                return "pair(s) with too many unknown tokens dropped"
    return None
