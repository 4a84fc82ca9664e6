"""A damaged file is read, or refused with a message that names it; never does it end in a traceback."""

import gzip
import json
import os
import random
import re
import resource
from pathlib import Path

import pytest
from readers import READERS

from common.cli.errors import LONGEST_MESSAGE, InputError
from tasks.nmt import vocabulary

ROUNDS = int(os.environ.get("PENTATRAIN_FUZZ_ROUNDS", 150))
WORDS = [
    *"{}[](),;:/\"'\\#-+.~*&!|0²٣\0\r\t\n\u2028\ufeff ", "null", "NaN", "-1", "1e999", "1e-3", "\\ud800",
    "", "9" * 5000, "[" * 2000, "(a / b :c " * 2000,
]  # fmt: skip
VALUES = [None, True, -1, 0, 1.5, 10**30, float("nan"), "", " ", "x", "1", [], [[]], [None], [1, "x"], {}, {"x": None}]
each_reader = pytest.mark.parametrize("name", READERS)


def with_damaged_text(text, rng):
    words = re.findall(r"\w+|\W", text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(words))
        words[at : at + rng.choice([0, 1, 1, 5])] = [rng.choice(WORDS if rng.random() < 0.7 else words)]
    return "".join(words[: rng.randrange(len(words)) if rng.random() < 0.05 else None])


def with_damaged_value(text, rng):
    """Still JSON, with one value gone, of another type, or taken from elsewhere."""
    values = list(map(json.loads, text.splitlines()))
    slots = [(values, at) for at in range(len(values))]
    for owner, key in slots:
        if isinstance(inner := owner[key], dict | list):
            slots += [(inner, each) for each in (inner if isinstance(inner, dict) else range(len(inner)))]
    (owner, key), (other, other_key) = rng.choices(slots, k=2)
    owner[key] = rng.choice(VALUES) if rng.random() < 0.7 else json.loads(json.dumps(other[other_key]))
    if rng.random() < 0.15:
        del owner[key]
    return "".join(json.dumps(value) + "\n" for value in values)


@each_reader
def test_damage_never_crashes_a_reader(name):
    read, sample = READERS[name]
    refused = 0
    for seed in range(ROUNDS):
        damage = with_damaged_value if ".json" in name and seed % 3 else with_damaged_text
        Path(name).write_bytes(damage(sample, random.Random(seed)).encode())
        try:
            read(name)
        except InputError as error:
            refused += 1
            assert name in str(error) and len(str(error)) <= LONGEST_MESSAGE, seed
    assert 0 < refused < ROUNDS


@each_reader
def test_ways_of_saving_change_nothing(name):
    read, sample = READERS[name]
    Path(name).write_bytes(sample.encode())
    clean = read(name)
    windows = "\ufeff" + sample.replace("\n", "\r\n")
    for content in (windows.encode(), windows.encode("utf-16-le"), gzip.compress(f"{sample}\n\n".encode())):
        Path(name).write_bytes(content)
        assert clean and read(name) == clean


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("integers.csv", lambda text: "sep=,\n" + re.sub(r"(?m)^(.*),(.*)$", r"\2,\1", text)),
        ("integers.jsonl", lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=1)),
        ("questions.csv", lambda text: text.replace("\n", ",\n") + ",,\n"),
        ("metadata.json", lambda text: text.replace("NoPress", " No press.")),
        ("coco.json", lambda text: re.sub(r": (\d)", r": \1.0", text)),
        ("graphs.jsonl", lambda text: re.sub(r'("from": \d+)', r"\1.0", text)),
        ("Flickr8k.token.txt", lambda text: text.replace("\n", "\t\n")),
        ("penman.txt", lambda text: text.replace("\n", " \n")),
    ],
)
def test_what_spreadsheets_and_pandas_do_changes_nothing(name, change):
    read, sample = READERS[name]
    results = []
    for text in (sample, change(sample)):
        Path(name).write_bytes(text.encode())
        results.append(read(name))
    assert change(sample) != sample and results[0] == results[1]


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [("integers.csv", "-1500", "(1500)", "line 3.*negative"), ("metadata.json", ": 9", ": " + "9" * 5000, "too long")],
    ids=["an accountant's minus", "a huge number"],
)
def test_these_are_refused(name, old, new, cause):
    Path(name).write_bytes(READERS[name].sample.replace(old, new).encode())
    with pytest.raises(InputError, match=cause):
        READERS[name].read(name)


def test_accents_are_known_in_either_of_their_forms():
    forms = "caf\u00e9", "cafe\u0301"
    for known in forms:
        assert vocabulary.of_words([known], "words", True).encode(forms) == [[4], [4]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["config.yaml", "parallel.txt", "integers.csv", "game.json", "coco.json", "penman.txt"]
)
def test_an_endless_line_is_refused_within_a_cap_on_memory(name):
    """Eight gigabytes of text, with room for three more than the process has."""
    Path(name).write_bytes(gzip.compress(b"a" * (1 << 24), 1) * 512)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (3 << 30), limits[1]))
    try:
        with pytest.raises(InputError, match="line 1: longer than the limit"):
            READERS[name].read(name)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
