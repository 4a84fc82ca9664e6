"""The installed package: the scripts, `common/`, `tasks/` and `configs/` lie unchanged beside this file.

`train-nmt` runs a script from here, and `from pentatrain import train_nmt` imports it. Either puts this folder on
`sys.path`, where the script finds `common` and `tasks` as it does in a clone.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

FOLDER = Path(__file__).resolve().parent


def __getattr__(name: str) -> ModuleType:
    if not (name.startswith("train_") and (FOLDER / f"{name}.py").exists()):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if str(FOLDER) not in sys.path:
        sys.path.insert(0, str(FOLDER))
    return importlib.import_module(name)


def run_nmt() -> int:
    return __getattr__("train_nmt").main()
