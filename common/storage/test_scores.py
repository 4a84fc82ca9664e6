"""The verb `test`: a run's best model on a test set. The scores stay in its folder, where training never reads them."""

import copy
import json
import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from common.cli import command
from common.cli.errors import InputError
from common.data import cache
from common.distributed import World
from common.logs import log
from common.storage import checkpoints, files, records, run_folder

FOLDER = "test"


class Scored(NamedTuple):
    """What `eval` computes."""

    metrics: dict[str, Any]
    data: Any  # JSON values that are equal only for the same items in the same order, such as their references
    # For a paired bootstrap. A metric that is sum(numerators) / sum(denominators) gives those two for each item.
    ratios: dict[str, list[tuple[float, float]]]
    sacrebleu: dict[str, Any] | None = None  # for BLEU and chrF: `hypotheses`, `references` by file, and `tokenize`


def score_runs(
    args: Namespace, world: World, evaluate: Callable[[Namespace, World], Scored], default_name: str | None = None
) -> None:
    """`evaluate` each run that `--model` holds, keep the outcome, and print a line for each."""
    command.write(args.output, world, scored_runs(args, world, evaluate, default_name))


def scored_runs(
    args: Namespace, world: World, evaluate: Callable[[Namespace, World], Scored], default_name: str | None = None
) -> list[str]:
    """The lines of `score_runs`. The set is named by `--test_name`, else after `--input`, else `default_name`."""
    inputs = args.input or []
    if isinstance(inputs, str):
        inputs = [inputs]
    if not (inputs or default_name):
        raise InputError("test needs the test set as --input; `eval` scores a run's own validation set")
    if "-" in inputs:
        raise InputError("test reads its set once for each run; name a file as --input")
    name = args.test_name or (Path(inputs[0]).name.split(".")[0] if inputs else default_name)
    if not re.fullmatch(r"\w[\w.-]{0,99}", name or ""):
        raise InputError(f"{name!r} cannot name a test set; give a --test_name of letters, digits, dots and dashes")
    if not args.model:
        raise InputError("name a run folder, or a folder with runs inside, as --model")
    takes_several = isinstance(args.model, list)
    folders = run_folder.runs_in(map(Path, args.model if takes_several else [args.model]))

    lines = []
    for folder in folders:
        if not (folder / "best.pth").exists():
            log.warning("%s has no best model yet, and is left out", folder)
            continue
        best = checkpoints.load(folder / "best.pth")
        _check_unseen(inputs, Path(args.cache_dir), best, folder)
        run_args = copy.copy(args)
        run_args.verb = "eval"
        run_args.model = [str(folder)] if takes_several else str(folder)
        scored = evaluate(run_args, world)
        if world.is_main:
            _keep(folder / FOLDER / f"{name}.json", scored, best, args)
        lines.append(records.as_json({"run": str(folder), "test": name, "step": best["step"]} | scored.metrics))
    if not lines:
        raise InputError("none of these runs has a best.pth")
    return lines


def _check_unseen(inputs: list[str], cache_dir: Path, best: dict[str, Any], folder: Path) -> None:
    for path in filter(os.path.isfile, inputs):
        digest = cache.digest(path, cache_dir)
        for flag, known in best["data"].items():
            if {digest, cache.key_of([digest])} & set(str(known).split()) and "test" not in flag:
                raise InputError(f"{path}: is the {flag} of {folder}, and so no test set; `eval` scores it")


def _keep(path: Path, scored: Scored, best: dict[str, Any], args: Namespace) -> None:
    data = cache.key_of(scored.data)
    if path.exists() and _read(path)["data"] != data:
        raise InputError(f"{path}: holds the scores of other data; give another --test_name, or delete it")
    flags = {name: getattr(args, name) for name in sorted(args.given - {"verb", "model", "output"}) if name in args}
    content = scored._asdict() | {"data": data, "run_id": best["run_id"], "step": best["step"], "flags": flags}
    files.make_folder(path.parent)
    files.write_text(path, json.dumps(content, ensure_ascii=False) + "\n")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        return {key: content[key] for key in (*Scored._fields, "run_id", "step")}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is not what the verb `test` wrote; delete it, and test again") from error


def read_all(folder: Path, best: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By the test set's name. Those of an earlier best model are left out."""
    tests = {}
    for path in sorted((folder / FOLDER).glob("[!.]*.json")):
        content = _read(path)
        if (content["run_id"], content["step"]) == (best["run_id"], best["step"]):
            tests[path.stem] = content
        else:
            log.warning("%s is of step %d, and best.pth has changed since; test again", path, content["step"])
    return tests
