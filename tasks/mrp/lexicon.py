"""Which frames and constants the training graphs allow. Without this, rules write `lik-01` and `:polarity "Paris"`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from tasks.mrp.frameworks import PROPERTY, Target

NUMBER, TEXT = "<number>", "<text>"  # stand for any value of that kind
FEWEST_USES = 5  # of a property whose values are taken as a closed set
NEW_VALUES = 0.02  # in a closed set, at most this share of the uses is of a value that occurs once (Good 1953)
_SENSE = re.compile(r"(.+?)(?:-\d\d|\.[a-z]\.\d\d)")  # PropBank's like-01, and WordNet's like.v.01


def stem_of(label: str) -> str | None:
    """Of a label that has a sense number."""
    match = _SENSE.fullmatch(label)
    return match[1] if match else None


def learn_stems(targets: Sequence[Target]) -> list[str]:
    """All that is known to be a word: the labels without their senses, and the sentences' forms and lemmas."""
    labels = {point.label.lower() for target in targets for point in target.points}
    if not any(map(stem_of, labels)):
        return []
    words = {word.lower() for target in targets for token in target.tokens for word in (token.form, token.lemma)}
    return sorted(words | {stem_of(label) or label for label in labels})


def learn_values(targets: Sequence[Target]) -> dict[str, list[str]]:
    """For each property whose values are nodes: those values, or else their kinds."""
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for target in targets:
        for edge in target.edges:
            if edge.label and edge.label.startswith(PROPERTY):
                uses[edge.label.lower()][target.points[edge.target].label.lower()] += 1
    values = {}
    for name, counts in sorted(uses.items()):
        singles = sum(times == 1 for times in counts.values())
        is_closed = counts.total() >= FEWEST_USES and singles <= NEW_VALUES * counts.total()
        values[name] = sorted(counts if is_closed else set(map(_kind, counts)))
    return values


def _kind(value: str) -> str:
    return NUMBER if re.fullmatch(r"[-+]?\d[\d.,:/]*", value) else TEXT


def allows(values: Sequence[str], value: str) -> bool:
    return value.lower() in values or _kind(value) in values
