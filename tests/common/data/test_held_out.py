import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.cli.errors import InputError
from common.data import cache, held_out
from common.data.skipped import Skipped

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
