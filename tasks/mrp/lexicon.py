"""Which labels and constants the training graphs allow. Without this, rules write `lik-01` and `:polarity "Paris"`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tasks.mrp.frameworks import PROPERTY, Target
from tasks.mrp.rules import ANYWHERE, Rule, RuleSet, Words

NUMBER, CONCEPT, TEXT = "<number>", "<concept>", "<text>"  # stand for any value of that kind
FEWEST_USES = 5  # of a property whose values are taken as a closed set
NEW_VALUES = 0.02  # in a closed set, at most this share of the uses is of a value that occurs once (Good 1953)
_SENSE = re.compile(r"(-|\.[a-z]\.)\d\d$")  # PropBank's like-01, and WordNet's like.v.01


class Spelling:
    """The labels of training, and the edits that made them from words. It only serves graphs without anchors."""

    def __init__(self, labels: Iterable[str], edits: Iterable[str]) -> None:
        self.labels = set(labels)
        self.stems = set(map(_stem, self.labels))
        self.edits = set(edits)

    def doubts(self, label: str, rule: Rule) -> bool:
        return bool(self.labels) and rule.edits_a_word and label not in self.labels

    def best(self, made: Sequence[tuple[str, Rule]], words: Words) -> tuple[str, Rule]:
        """Of the labels whose edit is known: the first that is known too, else the first whose stem is, else the first.

        Without any, the very first.
        """
        usual = [(label, rule) for label, rule in made if rule.edits_a_word and _edit(rule, words) in self.edits]
        known = [(label, rule) for label, rule in usual if label in self.labels]
        of_known_stem = [(label, rule) for label, rule in usual if _stem(label) in self.stems]
        return (known or of_known_stem or usual or made)[0]


def _stem(label: str) -> str:
    return _SENSE.sub("", label)


def _edit(rule: Rule, words: Words) -> str:
    """What the rule cuts off each end of the first word, and what it adds there, but for the number of a sense."""
    word = words[0][rule.kind == "lemma"]
    cut = word[: rule.cut_left], word[len(word) - rule.cut_right :]
    return " ".join([*cut, rule.prefix, _SENSE.sub(r"\1", rule.suffix)])


def learn_spelling(targets: Sequence[Target], rule_set: RuleSet) -> tuple[list[str], list[str]]:
    """The arguments of `Spelling`."""
    cases = {target.case(point) for target in targets if not target.framework.anchors for point in target.points}
    edits = set()
    for case in cases:
        for token, rule_id in rule_set.valid(case):
            rule = rule_set.rules[rule_id - 1]
            if token != ANYWHERE and rule.edits_a_word:
                edits.add(_edit(rule, case.words[token:]))
    return sorted({case.label for case in cases}), sorted(edits)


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
    if re.fullmatch(r"[-+]?\d[-\d.,:/]*", value):
        return NUMBER
    return CONCEPT if _SENSE.search(value) else TEXT


def allows(values: Sequence[str], value: str) -> bool:
    return value.lower() in values or _kind(value) in values
