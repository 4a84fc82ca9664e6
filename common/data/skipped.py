"""A count of what was left out of the user's data, by reason, with the first few of each named."""

import json
from collections import Counter

from common.logs import log

NAMED = 3


class Skipped:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = {}

    def note(self, reason: str, place: str, count: int = 1) -> None:
        """`reason` follows a count, as in "3 photo(s) not found". `place` is usually a file and a line."""
        if count:
            self.counts[reason] += count
            places = self.examples.setdefault(reason, [])
            if len(places) < NAMED:
                places.append(place)

    def lines(self) -> list[str]:
        lines = []
        for reason, count in self.counts.items():
            more = ["..."] if count > len(self.examples[reason]) else []
            lines.append(f"{count:,} {reason}: {'; '.join(self.examples[reason] + more)}")
        return lines

    def summary(self) -> str:
        return "; ".join(self.lines())

    def report(self) -> None:
        for line in self.lines():
            log.warning("%s", line)
        self.counts.clear()
        self.examples.clear()

    def to_json(self) -> str:
        """For a cache, so that every launch reports what its preparation left out."""
        return json.dumps([self.counts, self.examples])

    @classmethod
    def from_json(cls, text: str | bytes) -> "Skipped":
        skipped = cls()
        counts, skipped.examples = json.loads(text)
        skipped.counts.update(counts)
        return skipped
