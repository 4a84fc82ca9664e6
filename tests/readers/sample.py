import json
from collections.abc import Callable
from typing import NamedTuple


class Reader(NamedTuple):
    read: Callable[[str], object]
    sample: str


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


TEXT = 'The café opens at 9.\nShe said "no", didn\'t she?\nA dog runs - fast.\n'
