"""A count of what was left out of the user's data, by reason, with the first few of each named."""

from collections import Counter

from common.logs import log

NAMED = 3


class Skipped:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = {}

    def note(self, reason: str, place: str) -> None:
        """`reason` follows a count, as in "3 photo(s) not found"."""
        self.counts[reason] += 1
        if self.counts[reason] <= NAMED:
            self.examples.setdefault(reason, []).append(place)

    def lines(self) -> list[str]:
        return [
            f"{count:,} {reason}: {'; '.join(self.examples[reason])}{'; ...' if count > NAMED else ''}"
            for reason, count in self.counts.items()
        ]

    def report(self) -> None:
        for line in self.lines():
            log.warning("%s", line)
        self.counts.clear()
        self.examples.clear()
