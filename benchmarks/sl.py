"""Speed of train_sl.py on the CPU at the 2021 model, beside a large matrix product.

    python benchmarks/sl.py [--games games.jsonl.gz] [train_sl.py flags]

Training: updates of 32 rows, dropout 0.3, Adam, fp32, by the command's own records.
Preparation: by the clock, less start-up.
Cicero's trainer needs a compiled engine, and is not run here.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import h5py
import measure

WARMUP = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--games", help="a file or folder of games [synthetic ones, which have more rows a position]")
    parser.add_argument("--steps", type=int, default=100, help="timed updates")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1), help="cores to use")
    args, extra = parser.parse_known_args()

    rates = {}
    with tempfile.TemporaryDirectory() as name:
        flags = ["--config", "base_2021", "--batch_size", 32, "--device", "cpu", "--skip_validation"]
        flags += ["--min_rating_percentile", 0, "--min_total_games", 0]
        flags += ["--train_set_path", args.games] if args.games else ["--demo_games", 60]
        flags += ["--cache_dir", name, "--num_dataloader_workers", args.threads, *extra]
        if not args.games:  # make the games first, outside the timing
            measure.run("train_sl.py", ["prepare", *flags, "--limit_n_games", 1], args.threads)
        seconds = measure.run("train_sl.py", ["prepare", *flags], args.threads).seconds
        seconds -= measure.run("train_sl.py", ["prepare", *flags], args.threads).seconds  # start-up alone
        phases = max(len(h5py.File(path)["phase"]) for path in Path(name).glob("sl-*/data.h5"))
        for processes in sorted({1, args.threads}):
            run_dir = Path(name, f"run-{processes}")
            limits = ["--run_dir", run_dir, "--max_steps", WARMUP + args.steps, "--log_every", WARMUP]
            measure.run("train_sl.py", [*flags, *limits], args.threads, processes)
            rates[f"ours, {processes} process(es)"] = measure.logged_rate(run_dir, "rows_per_second", WARMUP)
    gflops, rate = measure.matmul_gflops(args.threads), max(rates.values())

    print(f"{args.games or 'synthetic games'}, {args.threads} cores, {gflops:.0f} GFLOP/s in a large matrix product")
    print(f"preparation: {phases:,} phases, {phases / seconds:.0f} a second")
    print(f"{'':22}{'rows/s':>10}{'our best / this':>17}")
    for system, own in rates.items():
        print(f"{system:22}{own:10.1f}{rate / own:17.2f}")
    print(json.dumps({"rate": rate, "matmul_gflops": gflops, "phases_per_second": phases / seconds, "systems": rates}))


if __name__ == "__main__":
    main()
