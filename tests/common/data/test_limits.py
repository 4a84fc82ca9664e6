from argparse import Namespace
from collections import Counter

import pytest

from common.data import limits
from common.storage.stored import Checkpoint


@pytest.mark.parametrize(
    ("lengths", "limit"),
    [({10: 860, 20: 130, 38: 10}, 38), ({10: 50, 12: 9, 9000: 1}, 12), ({10: 97, 700: 3}, 700), ({750: 1}, 750)],
)
def test_only_outliers_are_over_the_limit_of_length(lengths, limit):
    assert limits.length_limit(Counter(lengths)) == limit


@pytest.mark.parametrize(("given", "kept", "expected"), [(None, None, 3), (None, 2, 2), (None, 0, 0), (1, 2, 1)])
def test_a_setting_is_the_users_else_the_runs_else_follows_the_data(given, kept, expected):
    args = Namespace(max_len=given)
    limits.settle(args, Checkpoint("run", {"config": {"max_len": kept}}), "max_len", lambda: 3)
    assert args.max_len == expected
