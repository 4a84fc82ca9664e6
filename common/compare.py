"""Compare run folders: the settings that differ, the best metrics over seeds, and the curves in one picture.

    python -m common.compare runs/train_nmt/* runs/my_idea/* --picture compare.png

Finished runs that differ only in seed make one row. A run's metrics are from the validation that chose best.pth.
"""

import argparse
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from common.cli import command, flags
from common.cli.errors import InputError
from common.data import cache, tables
from common.logs import log
from common.storage import checkpoints, files, run_folder
from common.storage.records import curve, plotted_keys, read_records

# Of the settings that may change between launches, names and switches are left out, and numbers (limits) count.
NEVER_COMPARED = {"seed", "max_minutes", "save_every_minutes", "micro_batch", "master_port", "local_gpu"}
ALWAYS_COMPARED = {"precision"}
PICTURES = ".png", ".svg", ".pdf"


class Result(NamedTuple):
    folder: Path
    settings: dict[str, Any]
    state: str  # as in status.json
    identity: str  # equal for copies of a run, and for runs of the same settings and seed
    records: list[dict[str, Any]]
    best: dict[str, Any]  # the validation record of best.pth
    curves: list[list[str]]


def read(folder: Path, ignored: Iterable[str] = ()) -> Result:
    path = next((folder / name for name in ("best.pth", "checkpoint.pth") if (folder / name).exists()), None)
    if path is None:
        raise InputError(f"{folder}: holds neither best.pth nor checkpoint.pth")
    stored = checkpoints.load(path)
    try:  # best.pth may be from before the run's limits were raised
        config = stored["config"] | yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{folder / 'config.yaml'}: is missing, or is not the run's settings") from error
    free = {name for name in stored["may_change"] if type(config.get(name)) not in (int, float)} - ALWAYS_COMPARED
    code = {"script": stored["script"], "code": stored["script_digest"][:7], "data": cache.key_of(stored["data"])[:7]}
    compared = {name: value for name, value in (code | config).items() if name not in free | NEVER_COMPARED}
    settings = {name: value for name, value in compared.items() if name not in ignored}
    state = run_folder.status_of(folder).get("state", "unknown")
    records = read_records(folder / "metrics.jsonl")
    chosen = [record for record in records if record["kind"] == "valid" and record["step"] == stored["step"]]
    if not (chosen and path.name == "best.pth"):
        log.warning("%s has no best model yet, so it adds only its curves", folder)
        chosen = [{}]
    return Result(
        folder, settings, state, cache.key_of([compared, config["seed"]]), records, chosen[-1], stored["curves"]
    )


def grouped(results: Sequence[Result]) -> tuple[list[str], list[tuple[list[str], list[Result]]]]:
    """The names of the settings that differ, and each row's values of those with its runs.

    A mean is over finished runs with a seed each. An unfinished run, or a repeat of another, stands alone.
    """
    names = dict.fromkeys(name for result in results for name in result.settings)
    differing = [name for name in names if len({_shown(result.settings.get(name)) for result in results}) > 1]
    rows: dict[object, tuple[list[str], list[Result]]] = {}
    first_of: dict[str, Path] = {}
    for result in results:
        values, state = [_shown(result.settings.get(name)) for name in differing], result.state
        if state == "finished" and first_of.setdefault(result.identity, result.folder) != result.folder:
            state = f"repeat of {first_of[result.identity]}"
        row = tuple(values) if state == "finished" else result.folder
        rows.setdefault(row, ([*values, state], []))[1].append(result)
    if all(values[-1] == "finished" for values, _ in rows.values()):
        return differing, [(values[:-1], runs) for values, runs in rows.values()]
    return [*differing, "state"], list(rows.values())


def table(results: Sequence[Result], keys: Sequence[str], exact: bool = False) -> list[list[str]]:
    """A metric is its mean and sample standard deviation over a row's runs; if `exact`, in two unrounded columns."""
    differing, groups = grouped(results)
    titles = [title for key in keys for title in ((key, f"{key}_std") if exact else (key,))]
    rows = [["row", "first_run", "runs", *differing, *titles]]
    for number, (values, runs) in enumerate(groups, 1):
        rows.append([str(number), str(runs[0].folder), str(len(runs)), *values])
        for key in keys:
            scores = [result.best[key] for result in runs if isinstance(result.best.get(key), int | float)]
            numbers = [statistics.fmean(scores)] if scores else []
            numbers += [statistics.stdev(scores)] if len(scores) > 1 else []
            if exact:
                rows[-1] += [*map(str, numbers), "", ""][:2]
            else:
                lacking = f" (of {len(scores)})" if 0 < len(scores) < len(runs) else ""
                rows[-1].append((" ± ".join(map(_rounded, numbers, (4, 2))) or "-") + lacking)
    return rows


def draw(results: Sequence[Result], keys: Sequence[str], path: Path) -> None:
    """A panel for each key, a line for each run, and a colour for each row of the table."""
    from matplotlib.figure import Figure

    differing, groups = grouped(results)
    columns = min(3, len(keys))
    height = -(-len(keys) // columns)
    figure = Figure(figsize=(max(6, 4 * columns), 3 * height + 0.25 * len(groups)), layout="constrained")
    handles = {}
    for place, key in enumerate(keys, 1):
        axes = figure.add_subplot(height, columns, place, xlabel="step")
        axes.set_title(key, parse_math=False)
        axes.grid(alpha=0.3)
        for number, (values, runs) in enumerate(groups):
            label = ", ".join(map("{} {}".format, differing, values)) or str(runs[0].folder)
            for steps, points in (curve(result.records, key) for result in runs):
                style: dict[str, Any] = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":")[number // 10 % 3]}
                (line,) = axes.plot(steps, points, marker="." if len(steps) < 40 else "", linewidth=1, **style)
                handles[f"{number + 1}: {label[: 40 * columns]}"] = line
    legend = figure.legend(handles.values(), handles.keys(), loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    files.make_folder(path.parent)
    with files.atomic(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=100)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _rounded(value: float, digits: int) -> str:
    return f"{value:.0f}" if abs(value) >= 10**digits else f"{value:.{digits}g}"


def _as_text(rows: list[list[str]], as_csv: bool) -> list[str]:
    if as_csv:
        return [tables.as_line(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def compare(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "train-compare", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, or folders with run folders anywhere inside")
    parser.add_argument("--metrics", nargs="+", help="keys of metrics.jsonl to show [those of curves.png]")
    parser.add_argument("--ignore", nargs="+", default=[], help="settings whose differences do not count")
    parser.add_argument("--picture", type=flags.optional(Path), default="compare.png", help="or none [compare.png]")
    parser.add_argument("--csv", action="store_true", help="write the table as CSV, unrounded")
    args = parser.parse_args(argv)
    if args.picture and args.picture.suffix.lower() not in PICTURES:
        raise InputError(f"--picture is one of {', '.join(PICTURES)}, or none")
    if args.picture and run_folder.owns(args.picture):
        raise InputError(f"--picture {args.picture} belongs to the run in that folder; name another file")

    results = [read(folder, args.ignore) for folder in _run_folders(args.runs)]
    all_records = [record for result in results for record in result.records]
    known = set(plotted_keys(["*"], all_records))
    if unknown := sorted(set(args.metrics or ()) - known):
        raise InputError(f"--metrics {unknown[0]}: no run records that; they have {', '.join(sorted(known))}")
    usual = [pattern for result in results for panel in result.curves for pattern in panel]
    keys = args.metrics or plotted_keys(usual, all_records)
    scored = [key for key in dict.fromkeys([*keys, "step"]) if any(key in result.best for result in results)]
    print(*_as_text(table(results, scored, args.csv), args.csv), sep="\n")
    if args.picture and keys:
        draw(results, keys, args.picture)
        log.info("drew %s", args.picture)


def _run_folders(paths: Iterable[Path]) -> list[Path]:
    folders: dict[Path, Path] = {}
    for path in paths:
        if path.is_file():  # as a shell pattern brings them
            log.warning("%s is a file, and is left out", path)
            continue
        inside = [path / "metrics.jsonl"] if (path / "metrics.jsonl").exists() else sorted(path.rglob("metrics.jsonl"))
        if not inside:
            raise InputError(f"{path}: is no run folder, and holds none")
        for folder in (records.parent for records in inside):
            if re.search(r"\.old-\d+$", folder.resolve().name):
                log.info("%s was set aside by --resume restart, and is left out", folder)
            else:
                folders[folder.resolve()] = folder
    if not folders:
        raise InputError("name run folders: not files, nor runs that were set aside as <name>.old-<n>")
    return list(folders.values())


def main(argv: Sequence[str] | None = None) -> int:
    return command.exit_status(compare, __file__, (sys.argv[1:] if argv is None else argv) or ["--help"])


if __name__ == "__main__":
    sys.exit(main())
