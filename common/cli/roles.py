"""What a flag means for a stored model, a resumed run and the cache. Each flag says so where it is defined.

    flag("--depth", role=MODEL, ...)
    flag("--vocab_size", role=DATA | MODEL, ...)

A flag that says nothing has the role `DEFAULT`, which is safe whatever the flag does.
"""

import enum
from argparse import Namespace


class Role(enum.Flag):
    RESTORED = enum.auto()  # `eval`, `predict` and `load` take the stored model's value, unless the user gives one
    FIXED = enum.auto()  # and they refuse another
    INHERITED = enum.auto()  # `--init_from` takes the stored model's value, unless the user gives one
    CHECKED = enum.auto()  # a run does not resume with another value, except by force
    SCORED = enum.auto()  # if it is changed by force, scores no longer compare, so bests start anew
    CACHED = enum.auto()  # it is a part of the cache's key


LAUNCH = Role(0)  # of one launch or one use of a model: hardware, outputs
FREE = Role.RESTORED  # may change as a run goes on: limits, logging, and paths, whose files are compared instead
TRAINING = Role.RESTORED | Role.CHECKED
VALIDATION = TRAINING | Role.SCORED
DATA = TRAINING | Role.CACHED
MODEL = TRAINING | Role.INHERITED | Role.FIXED
DEFAULT = TRAINING | Role.INHERITED | Role.SCORED | Role.CACHED


def has(args: Namespace, name: str, trait: Role) -> bool:
    return trait in args.roles.get(name, DEFAULT)
