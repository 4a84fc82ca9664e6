"""The installed package: the scripts, `common/`, `tasks/` and `configs/` lie unchanged beside this file.

After `pip install -e` they lie in the clone instead. Importing this puts their folder on `sys.path`, where a script
finds `common` and `tasks` as it does in a clone.
"""

import importlib
import sys
from pathlib import Path

TREE = Path(__file__).resolve().parent
if not (TREE / "common").is_dir():
    TREE = TREE.parents[1]
    __path__.append(str(TREE))
sys.path.insert(0, str(TREE))


def run_seq2seq() -> int:
    return importlib.import_module("pentatrain.train_seq2seq").main()


def run_nmt() -> int:
    return importlib.import_module("pentatrain.train_nmt").main()


def run_sl() -> int:
    return importlib.import_module("pentatrain.train_sl").main()


def run_caption() -> int:
    return importlib.import_module("pentatrain.train_caption").main()


def run_mrp() -> int:
    return importlib.import_module("pentatrain.train_mrp").main()


def run_compare() -> int:
    return importlib.import_module("common.compare.command").main()


def run_sweep() -> int:
    return importlib.import_module("pentatrain.configs.launch.sweep").main()
