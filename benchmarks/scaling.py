"""How the time of preparation and the memory of training grow with ten times the data.

    python benchmarks/scaling.py [nmt seq2seq sl caption mrp] [--bank train.mrp.gz]

The data is synthetic, but for `bank`: a tenth of those real graphs, then all of them. Times are CPU seconds of the
whole `prepare` command, on one thread. Memory is the peak of the largest process.
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

import measure
from xopen import xopen

SIZES = {
    "nmt": ("--demo_pairs", 30_000),
    "seq2seq": ("--train_data", 50_000),
    "sl": ("--demo_games", 20),
    "caption": ("--demo_scenes", 1_000),
    "mrp": ("--demo_sentences", 2_000),
}


def write_sums(path: Path, count: int) -> Path:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            a, b = rng.randrange(1000), rng.randrange(1000)
            file.write(f"{a},{b},{a + b}\n")
    return path


def costs(name: str, size: int, folder: Path) -> dict[str, float]:
    script, cache = f"train_{name}.py", folder / "cache"
    flags = ["--config", "demo", "--device", "cpu", "--cache_dir", cache, SIZES[name][0], size]
    if name == "seq2seq":
        flags[-1] = write_sums(folder / "sums.csv", size)
    else:  # make the data first, and keep nothing else
        measure.run(script, ["prepare", *flags], 1)
        for path in (each for each in cache.iterdir() if each.is_dir() and "demo" not in each.name):
            shutil.rmtree(path)
    return measured(script, flags, folder)


def costs_of_bank(bank: Path, tenths: int, folder: Path) -> dict[str, float]:
    with xopen(bank) as file:
        graphs = file.readlines()
    (folder / "train.mrp").write_text("".join(graphs[: len(graphs) // 10 * tenths]), encoding="utf-8")
    flags = [
        "--config",
        "demo",
        "--device",
        "cpu",
        "--cache_dir",
        folder / "cache",
        "--train_data",
        folder / "train.mrp",
    ]
    return measured("train_mrp.py", [*flags, "--query_length", 4], folder)


def measured(script: str, flags: list[object], folder: Path) -> dict[str, float]:
    preparing = measure.run(script, ["prepare", *flags], 1)
    training = measure.run(script, [*flags, "--run_dir", folder / "run", "--max_steps", 10], 1)
    return {"prepare, s": preparing.cpu_seconds, "prepare, MiB": preparing.peak_mb, "train, MiB": training.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=list(SIZES), metavar="script", help=", ".join(SIZES))
    parser.add_argument("--bank", type=Path, help="real graphs as MRP, one a line")
    args = parser.parse_args()
    results: dict[str, list[dict[str, float]]] = {}
    print(f"{'':24}{'once':>8}{'10 times':>10}{'ratio':>7}")
    for name in args.scripts + ["bank"] * bool(args.bank):
        for copies in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                if name == "bank":
                    cost = costs_of_bank(args.bank, copies, Path(folder))
                else:
                    cost = costs(name, copies * SIZES[name][1], Path(folder))
                results.setdefault(name, []).append(cost)
        small, large = results[name]
        for key in small:
            print(f"{name:9}{key:15}{small[key]:8.1f}{large[key]:10.1f}{large[key] / small[key]:7.2f}", flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
