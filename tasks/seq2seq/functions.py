"""Operations and checkers in a user's own file, and the values that they give."""

import operator
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.cli import user_code
from common.cli.errors import InputError
from tasks.seq2seq.encoding import MOST_DIMENSIONS, Value


def load(args: Namespace, flag: str) -> Callable[..., Any]:
    """Run the file, but only at the user's word: never because a stored model names it."""
    name = getattr(args, flag)
    if flag not in args.given:
        way_on = "give the run's --tasks again" if args.task and flag == "operation" else f"give it as --{flag}"
        raise InputError(f"the model names the code {name}, which is run only if you {way_on}")
    return user_code.guarded(user_code.load(name, flag), Path(name.rpartition(":")[0]))


def as_value(result: Any, depth: int = 0) -> Value:
    """Python's own integers and lists, from whatever NumPy, SymPy or a tuple made of them."""
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, list | tuple | range) and depth < MOST_DIMENSIONS:
        return [as_value(part, depth + 1) for part in result]
    try:
        return int(operator.index(result))
    except TypeError:
        raise InputError(f"{repr(result)[:40]} is neither an integer nor a list of them") from None
