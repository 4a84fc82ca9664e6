"""Compare run folders: the settings that differ, dev and test scores over seeds, and the curves in one picture.

    python -m common.compare runs/base runs/my_idea --format latex --paired 1 2

Finished runs that differ only in seed make one row. Dev scores are those of the validation that chose best.pth, and
so are too high; test scores are those that a script's verb `test` has kept.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from common.cli import command, flags
from common.cli.errors import InputError
from common.compare import bootstrap, picture, runs, table
from common.logs import log
from common.storage import records, run_folder

PICTURES = ".png", ".svg", ".pdf"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "train-compare", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flag = parser.add_argument
    flag("runs", nargs="+", type=Path, help="run folders, or folders with run folders anywhere inside")
    flag("--metrics", nargs="+", help="keys of the metrics to show [those of curves.png, and the tests' main ones]")
    flag("--ignore", nargs="+", default=[], help="settings whose differences do not count")
    flag(
        "--picture", type=flags.optional(Path), default="compare.png", help="file for the curves, or none [compare.png]"
    )
    flag(
        "--format", type=str.lower, choices=table.FORMATS, default="text", help="of the table; csv is unrounded [text]"
    )
    flag("--csv", dest="format", action="store_const", const="csv", help="the same as --format csv")
    flag("--paired", nargs=2, type=flags.positive_int, metavar="ROW", help="test two rows against each other")
    return parser


def compare(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)
    if args.picture and args.picture.suffix.lower() not in PICTURES:
        raise InputError(f"--picture is one of {', '.join(PICTURES)}, or none")
    if args.picture and run_folder.owns(args.picture):
        raise InputError(f"--picture {args.picture} belongs to the run in that folder; name another file")

    results = [runs.read(folder, args.ignore) for folder in run_folder.runs_in(args.runs)]
    runs.check_same_test_sets(results)
    rows = runs.grouped(results)
    history = [record for result in results for record in result.records]
    known = records.plotted_keys(["*"], history + [test["metrics"] for run in results for test in run.tests.values()])
    if unknown := sorted(set(args.metrics or ()) - set(known)):
        raise InputError(f"--metrics {unknown[0]}: no run records that; they have {', '.join(sorted(known))}")
    usual = [pattern for result in results for panel in result.curves for pattern in panel]
    keys = args.metrics or records.plotted_keys(usual, history)

    exact = args.format == "csv"
    cells = table.cells(rows, table.columns(results, keys, keys_are_chosen=bool(args.metrics)), exact)
    lines = table.as_lines(cells, args.format, numeric_from=3 + len(rows[0].settings))
    if args.paired:
        lines += ["", *table.as_lines(bootstrap.cells(rows, args.paired, exact), args.format, numeric_from=3)]
    print(*lines, sep="\n")
    if args.picture and (drawn := [key for key in keys if records.curve(history, key)[0]]):
        picture.draw(rows, drawn, args.picture)
        log.info("drew %s", args.picture)


def main(argv: Sequence[str] | None = None) -> int:
    return command.exit_status(compare, __file__, (sys.argv[1:] if argv is None else argv) or ["--help"])
