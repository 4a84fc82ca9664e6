"""Held-out data, limits that follow the data, and the cache."""

import multiprocessing
import os
import random
import resource
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.cli import signals
from common.cli.errors import InputError, Interrupted, RunError
from common.data import cache, held_out, limits
from common.data.skipped import Skipped
from common.storage import files

NUMBERS = st.lists(st.integers(0, 30), max_size=40)


@given(NUMBERS, NUMBERS, NUMBERS)
def test_no_held_out_example_is_admitted_and_all_are_counted(train, valid, test):
    skipped = Skipped()
    guard = held_out.HeldOut("number(s)", skipped)
    guard.add(valid, "the validation set")
    guard.add(test, "the test set")
    admitted = [number for number in train if guard.admits(number, "here")]
    assert admitted == [number for number in train if number not in valid + test]
    assert Skipped.from_json(skipped.to_json()).counts.total() == len(train) - len(admitted)
    if train and not admitted:
        with pytest.raises(InputError, match="nothing is left"):
            guard.check_rest("file")
    else:
        guard.check_rest("file")


@given(NUMBERS, st.integers(0, 8), st.integers())
def test_the_choice_depends_on_content_alone(examples, count, seed):
    expected = sorted(set(examples), key=cache.key_of)[:count]
    random.Random(seed).shuffle(examples)
    assert held_out.choose(iter(examples), cache.key_of, count) == expected


def test_copies_of_a_sentence_have_one_content():
    assert len(set(map(held_out.text_content, ["The café.", "the cafe\u0301 .", " THE\u00a0CAFÉ. "]))) == 1


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("test2016.en", "test"),
        ("myTestSet.csv", "test"),
        ("VALID_games.jsonl", "val"),
        ("train-dev.txt", "train val"),
        ("latest_contest_values.json", ""),
    ],
)
def test_splits_in_names(name, splits):
    assert held_out.splits_named(name) == set(splits.split())


@pytest.mark.parametrize(
    ("lengths", "limit"),
    [({10: 860, 20: 130, 38: 10}, 38), ({10: 50, 12: 9, 9000: 1}, 12), ({10: 97, 700: 3}, 700), ({750: 1}, 750)],
)
def test_only_outliers_are_over_the_limit_of_length(lengths, limit):
    assert limits.length_limit(Counter(lengths)) == limit


def numbers(builds=None, rows=200_000):
    def build(draft):
        if builds is not None:
            builds.append(1)
        for start in range(0, rows, 10_000):
            draft.append("numbers", np.arange(start, start + 10_000), chunk=1024)

    with cache.cached(Path("cache"), "numbers", [], build) as file:
        return file["numbers"][:]


@pytest.mark.parametrize("damage", ["half zeroed", "one byte", "cut", "seal", "memos", "times kept"])
def test_a_damaged_cache_is_built_again(damage, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_SECONDS", -1)
    builds = []
    numbers(builds), numbers(builds)
    assert len(builds) == 1
    (path,) = Path("cache").glob("*/data.h5")
    content, known = path.read_bytes(), cache.digest(path, Path("cache"))
    middle = len(content) // 2
    if damage == "memos":
        for memo in Path("cache/digests").iterdir():
            memo.write_text("")
    elif damage == "seal":
        path.with_suffix(".seal").write_bytes(b"\xff")
    else:
        rest = {"one byte": b"!" + content[middle + 1 :], "cut": b""}.get(damage, bytes(len(content) - middle))
        path.write_bytes(content[:middle] + rest)
        os.utime(path, ns=(0, 10**9))  # the clock may not have ticked since it was written
    if damage == "times kept":
        monkeypatch.setattr(cache, "digest", lambda *_: known)
    assert numbers(builds).tolist() == list(range(200_000))
    assert len(builds) == (1 if damage == "memos" else 2)


def test_a_prepared_cache_serves_when_nothing_can_be_written(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    numbers()
    monkeypatch.setattr(cache, "SETTLED_SECONDS", -1)
    monkeypatch.setattr(Path, "mkdir", refuse)
    monkeypatch.setattr(files, "atomic", refuse)
    assert len(numbers()) == 200_000
    with pytest.raises(InputError, match=r"not prepared.*--cache_dir"):
        cache.cached(Path("cache"), "other", [], print)


@pytest.mark.parametrize("room", [2000, 48_000, 1_500_000])
def test_a_full_disk_gives_one_message_and_leaves_no_file(room, capfd):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(RunError, match="could not be written"):
            numbers()

    job = multiprocessing.get_context("fork").Process(target=fill)
    job.start(), job.join()
    assert job.exitcode == 0 and not capfd.readouterr().err
    assert not list(Path("cache").rglob("*.h5"))


def test_a_signal_while_hdf5_writes_ends_the_build_cleanly(capfd):
    def stopped(seconds):
        with signals.as_exceptions(), pytest.raises(Interrupted):
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGTERM))
            signal.setitimer(signal.ITIMER_REAL, seconds)
            numbers(rows=3 * 10**7)

    for milliseconds in range(20, 32):
        job = multiprocessing.get_context("fork").Process(target=stopped, args=(milliseconds / 1000,))
        job.start(), job.join()
        assert job.exitcode == 0, capfd.readouterr().err
    assert not list(Path("cache").rglob("*data.h5"))
