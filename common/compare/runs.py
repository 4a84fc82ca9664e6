"""Reading run folders, and grouping those that differ only in their seed."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from common.cli.errors import InputError
from common.data import cache
from common.logs import log
from common.storage import checkpoints, records, run_folder, test_scores

# Of the settings that may change between launches, names and switches are left out, and numbers (limits) count.
NEVER_COMPARED = {"seed", "max_minutes", "save_every_minutes", "micro_batch", "master_port", "local_gpu"}
ALWAYS_COMPARED = {"precision"}


class Result(NamedTuple):
    folder: Path
    settings: dict[str, Any]
    seed: int
    state: str  # as in status.json
    identity: str  # equal for copies of a run, and for runs of the same settings and seed
    records: list[dict[str, Any]]
    best: dict[str, Any]  # the validation record of best.pth
    tests: dict[str, dict[str, Any]]  # by name, what the verb `test` kept
    curves: list[list[str]]


class Row(NamedTuple):
    settings: dict[str, str]  # those that differ between rows
    runs: list[Result]


def read(folder: Path, ignored: Collection[str] = ()) -> Result:
    path = folder / "best.pth" if (folder / "best.pth").exists() else folder / "checkpoint.pth"
    if not path.exists():
        raise InputError(f"{folder}: holds neither best.pth nor checkpoint.pth")
    stored = checkpoints.load(path)
    try:  # best.pth may be from before the run's limits were raised
        config = stored["config"] | yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{folder / 'config.yaml'}: is missing, or is not the run's settings") from error
    free = {name for name in stored["may_change"] if type(config.get(name)) not in (int, float)} - ALWAYS_COMPARED
    digests = {
        "script": stored["script"],
        "code": stored["script_digest"][:7],
        "data": cache.key_of(stored["data"])[:7],
    }
    compared = {name: value for name, value in (digests | config).items() if name not in free | NEVER_COMPARED}

    history = records.read_records(folder / "metrics.jsonl")
    best = records.validation_at(history, stored["step"]) if path.name == "best.pth" else {}
    if not best:
        log.warning("%s has no best model yet, so it adds only its curves", folder)
    return Result(
        folder=folder,
        settings={name: value for name, value in compared.items() if name not in ignored},
        seed=config["seed"],
        state=run_folder.status_of(folder).get("state", "unknown"),
        identity=cache.key_of([compared, config["seed"]]),
        records=history,
        best=best,
        tests=test_scores.read_all(folder, stored),
        curves=stored["curves"],
    )


def grouped(results: Sequence[Result]) -> list[Row]:
    """A row has finished runs with a seed each. An unfinished run, or a repeat of another, stands alone."""
    names = dict.fromkeys(name for result in results for name in result.settings)
    differing = [name for name in names if len({_shown(result.settings.get(name)) for result in results}) > 1]
    rows: dict[object, Row] = {}
    first_of: dict[str, Path] = {}
    for result in results:
        settings = {name: _shown(result.settings.get(name)) for name in differing}
        state = result.state
        if state == "finished" and first_of.setdefault(result.identity, result.folder) != result.folder:
            state = f"repeat of {first_of[result.identity]}"
        key = tuple(settings.values()) if state == "finished" else result.folder
        rows.setdefault(key, Row(settings | {"state": state}, [])).runs.append(result)
    if all(row.settings["state"] == "finished" for row in rows.values()):
        for row in rows.values():
            del row.settings["state"]
    return list(rows.values())


def check_same_test_sets(results: Sequence[Result]) -> None:
    first_with: dict[str, Result] = {}
    for result in results:
        for name, test in result.tests.items():
            first = first_with.setdefault(name, result)
            if first.tests[name]["data"] != test["data"]:
                raise InputError(
                    f"{first.folder} and {result.folder} have different test sets named {name}; "
                    "test them on the same one, or give each a --test_name of its own"
                )


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
