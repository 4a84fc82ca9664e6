"""Relative label rules: how a label is made from tokens, and the smallest set that makes all training labels."""

import functools
import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from common.cli.errors import require
from tasks.mrp import numerals

MOST_DROPPED = 3  # tokens, at each end
MOST_JOINED = 7  # tokens
LONGEST_SOURCE = 64  # characters
SOLVER_NODES = 2_000
SOLVER_ENTRIES = 400_000  # of the matrix; one node of a larger program can take hours
_NUMBER = re.compile(r"-?[\d_.]+")  # all that a number rule can make
_number_of = functools.lru_cache(4096)(numerals.read)  # each label of a sentence asks about the same words
Words = tuple[tuple[str, str], ...]  # (form, lemma), in lower case


class Rule(NamedTuple):
    """Take the tokens, less `skip_first` and `skip_last`; join them; cut characters off both ends; add the affixes."""

    kind: str  # absolute, form, lemma, number or join
    prefix: str = ""  # of an absolute rule, the label
    suffix: str = ""
    separator: str = ""
    cut_left: int = 0
    cut_right: int = 0
    skip_first: int = 0
    skip_last: int = 0
    tokens: int = 0  # if not 0, only so many are read, starting at the query's own

    @property
    def edits_a_word(self) -> bool:
        return self.kind in ("form", "lemma")

    def apply(self, words: Words) -> str | None:
        """None where the rule does not fit."""
        if self.kind == "absolute":
            return self.prefix
        if len(words) < max(self.tokens, self.skip_first + self.skip_last + 1):
            return None
        words = words[: self.tokens] if self.tokens else words[self.skip_first : len(words) - self.skip_last]
        parts = [word[self.kind == "lemma"] for word in words]
        if self.kind == "number":
            number = _number_of(tuple(parts))
            return number and re.sub(r"(?<=\d)(?=(\d{3})+$)", self.separator, number)
        source = self.separator.join(parts)
        if self.cut_left + self.cut_right >= len(source):
            return None
        return self.prefix + source[self.cut_left : len(source) - self.cut_right] + self.suffix

    def complexity(self) -> tuple[int, "Rule"]:
        edits = self.cut_left + self.cut_right + self.skip_first + self.skip_last + len(self.prefix + self.suffix)
        return 2 * edits + (self.kind == "form"), self


class Case(NamedTuple):
    """A node to be labelled, with its anchored words, or if it has no anchor all those of its sentence."""

    label: str
    words: Words


class Options(NamedTuple):
    anchored: bool
    separators: tuple[str, ...]
    kinds: tuple[str, ...]  # form, and lemma if there are any
    thousands: str
    min_overlap: int


def _edits(source: str, label: str, min_overlap: int) -> Iterator[tuple[str, str, int, int]]:
    """(prefix, suffix, cut_left, cut_right) for each occurrence of each common substring."""
    shortest = min(min_overlap, len(source))
    for start in range(len(source) - shortest + 1) if len(source) <= LONGEST_SOURCE else ():
        at = label.find(source[start : start + shortest])
        while at >= 0:
            size = shortest
            while start + size <= len(source) and label.startswith(source[start : start + size], at):
                yield label[:at], label[at + size :], start, len(source) - start - size
                size += 1
            at = label.find(source[start : start + shortest], at + 1)


def candidates(case: Case, options: Options) -> Iterator[Rule]:
    """Every rule but the absolute one that makes this label."""
    label, words = case
    is_number = _NUMBER.fullmatch(label)
    if options.anchored:
        yield from (rule for rule in _number_rules(options, 0) if is_number and rule.apply(words) == label)
        for first in range(min(MOST_DROPPED + 1, len(words))):
            for last in range(min(MOST_DROPPED + 1, len(words) - first)):
                for kind in options.kinds:
                    parts = [word[kind == "lemma"] for word in words[first : len(words) - last]]
                    for separator in options.separators:
                        for prefix, suffix, *cuts in _edits(separator.join(parts), label, options.min_overlap):
                            yield Rule(kind, prefix, suffix, separator, *cuts, first, last)  # type: ignore[call-arg]
        return
    for kind in options.kinds:
        sources = dict.fromkeys(word[kind == "lemma"] for word in words)
        edits = dict.fromkeys(edit for source in sources for edit in _edits(source, label, options.min_overlap))
        yield from (Rule(kind, prefix, suffix, "", left, right, tokens=1) for prefix, suffix, left, right in edits)
    for start, word in enumerate(words):
        for size in range(1, min(MOST_JOINED, len(words) - start) + 1) if is_number else ():
            yield from (rule for rule in _number_rules(options, size) if rule.apply(words[start:]) == label)
        for separator in options.separators if word[0] in label else ():
            for size in range(2, min(MOST_JOINED, len(words) - start) + 1):
                joined = separator.join(form for form, _ in words[start : start + size])
                if (at := label.find(joined)) < 0:
                    break
                yield Rule("join", label[:at], label[at + len(joined) :], separator, tokens=size)


def _number_rules(options: Options, tokens: int) -> list[Rule]:
    return [Rule("number", separator=separator, tokens=tokens) for separator in dict.fromkeys(["", options.thousands])]


def minimal_set(cases: Iterable[Case], options: Options) -> tuple[list[Rule], bool]:
    """The fewest rules that give each case its label, and whether that is proven.

    A rule that makes only one of the labels can do no more than that label's absolute rule, which is taken instead.
    """
    by_label: dict[str, list[Case]] = defaultdict(list)
    for case in sorted(set(cases), key=lambda case: (case.label, len(case.words), case.words)):
        by_label[case.label].append(case)
    forced = []
    rows = 0
    hits: dict[Rule, list[int]] = defaultdict(list)
    label_of_row: list[str] = []
    for label, label_cases in by_label.items():
        choices: dict[frozenset[Rule], None] = {}
        for case in label_cases:
            if not (rules := frozenset(candidates(case, options))):
                forced.append(Rule("absolute", label))
                break
            choices[rules] = None
        else:
            for rules in choices:
                for rule in (Rule("absolute", label), *rules):
                    hits[rule].append(rows)
                rows += 1
                label_of_row.append(label)
    simplest: dict[tuple[int, ...], Rule] = {}
    for rule, covered in hits.items():
        if rule.kind == "absolute" or label_of_row[covered[0]] != label_of_row[covered[-1]]:
            rival = simplest.setdefault(tuple(covered), rule)
            simplest[tuple(covered)] = min(rival, rule, key=Rule.complexity)
    columns = sorted(simplest.items(), key=lambda scored_rule: scored_rule[1].complexity())
    chosen, proven = cover([covered for covered, _ in columns], rows)
    return sorted([*forced, *(columns[index][1] for index in chosen)]), proven


def cover(columns: Sequence[Sequence[int]], rows: int) -> tuple[list[int], bool]:
    """The fewest columns that together have every row. The solver is bounded by nodes, not time, so that it repeats."""
    optimize = require("scipy.optimize", "mrp", "scipy")
    sparse = require("scipy.sparse", "mrp", "scipy")
    greedy = greedy_cover(columns, rows)
    starts = np.cumsum([0, *map(len, columns)])
    if not rows or starts[-1] > SOLVER_ENTRIES:
        return greedy, not rows
    matrix = sparse.csc_array((np.ones(starts[-1]), np.concatenate(columns), starts), shape=(rows, len(columns)))
    result = optimize.milp(
        np.ones(len(columns)),
        integrality=1,
        bounds=(0, 1),
        constraints=optimize.LinearConstraint(matrix, lb=1),
        options={"node_limit": SOLVER_NODES},
    )
    solved = greedy if result.x is None else np.flatnonzero(result.x > 0.5).tolist()
    return min(greedy, solved, key=len), result.status == 0  # on a tie the greedy one, which prefers general rules


def greedy_cover(columns: Sequence[Sequence[int]], rows: int) -> list[int]:
    """Take the column with most open rows, the earliest on a tie; then drop those that later ones made needless."""
    times = np.zeros(rows, int)
    chosen = []
    heap = sorted((-len(column), index) for index, column in enumerate(columns))
    while heap:
        promised, index = heapq.heappop(heap)
        gain = int((times[list(columns[index])] == 0).sum())
        if gain == -promised:
            times[list(columns[index])] += 1
            chosen.append(index)
        elif gain:
            heapq.heappush(heap, (-gain, index))
    for index in chosen[::-1]:
        if times[list(columns[index])].min() > 1:
            times[list(columns[index])] -= 1
            chosen.remove(index)
    return chosen


ANYWHERE = -1


class RuleSet:
    """Rules with their classes, which count from 1: class 0 is the blank."""

    def __init__(self, rules: Sequence[Rule], anchored: bool) -> None:
        self.rules = list(rules)
        self.anchored = anchored
        self._absolute = {rule.prefix: index for index, rule in enumerate(rules, 1) if rule.kind == "absolute"}
        self._relative = [(index, rule) for index, rule in enumerate(rules, 1) if rule.kind != "absolute"]
        self._fitting = functools.cache(self._with_affixes_of)

    def _with_affixes_of(self, label: str) -> list[tuple[int, Rule]]:
        return [
            (index, rule)
            for index, rule in self._relative
            if label.startswith(rule.prefix) and label.endswith(rule.suffix)
            if rule.kind != "number" or _NUMBER.fullmatch(label)
        ]

    def valid(self, case: Case) -> list[tuple[int, int]]:
        """(token, class) of each way to make the label. The token is ANYWHERE if any query may ask."""
        label, words = case
        ways = [(ANYWHERE, self._absolute[label])] if label in self._absolute else []
        for index, rule in self._fitting(label):
            if self.anchored:
                ways += [(ANYWHERE, index)] if rule.apply(words) == label else []
                continue
            for start in _possible_starts(rule, case):
                ways += [(start, index)] if rule.apply(words[start : start + MOST_JOINED]) == label else []
        return ways


def _possible_starts(rule: Rule, case: Case) -> Iterable[int]:
    """The few words worth applying the rule to: all words times all rules would be most of a bank's preparation."""
    label, words = case
    stem = label[len(rule.prefix) : len(label) - len(rule.suffix)]
    column = rule.kind == "lemma"
    if rule.kind == "join":
        return [start for start, word in enumerate(words) if stem.startswith(word[column])]
    if rule.kind != "number" and rule.tokens == 1:
        return [start for start, word in enumerate(words) if word[column].startswith(stem, rule.cut_left)]
    return range(len(words))
