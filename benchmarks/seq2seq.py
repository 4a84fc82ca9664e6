"""Speed of train_seq2seq.py on the CPU at Int2Int's default gcd model, beside Int2Int and a large matrix product.

    python benchmarks/seq2seq.py [--int2int path/to/Int2Int] [train_seq2seq.py flags]

Training: batches of 32, Adam, fp32, by each command's own progress lines. Evaluation: beam 4 in batches of 128, on the
same weights and examples, with start-up and loading left out. The systems take turns, and each one's best round counts.
On PyTorch 2, Int2Int's generation needs `.bool()` in the place of `.byte()`.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure

PROBLEM = "--operation gcd --cpu true --env_base_seed 1 --num_workers 0 --exp_name bench"
BATCH, REPORT_EVERY = 32, 200  # Int2Int of 2024 cannot report more often


def timed_log(script: Path, flags: str, folder: Path, run: str, threads: int) -> list[tuple[float, str]]:
    """Each line that the command logs, with the time at which it came."""
    command = [sys.executable, str(script), *f"{PROBLEM} {flags} --dump_path . --exp_id {run}".split()]
    env = measure.environment(threads)
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter(), line) for line in process.stderr or ()]
    if process.returncode:
        sys.exit("".join(line for _, line in lines[-30:]))
    return lines


def training_rate(lines: list[tuple[float, str]]) -> float:
    return statistics.harmonic_mean(
        [float(match[1]) for _, line in lines if (match := re.search(r"([\d.]+) e\w+/s - .*- LR:", line))]
    )


def evaluation_rate(lines: list[tuple[float, str]], examples: int) -> float:
    """From the line that says the file is read, to the one that gives the score."""
    began = max(at for at, line in lines if re.search(r"Loaded \d+ |Evaluating ", line))
    return examples / (next(at for at, line in lines if "evaluated correctly" in line) - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--int2int", type=Path, help="a clone of github.com/f-charton/Int2Int")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--eval_size", type=int, default=2560)
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1), help="cores to use")
    args, extra = parser.parse_known_args()

    systems = {"Int2Int": (args.int2int.absolute() / "train.py", "")} if args.int2int else {}
    systems["ours"] = measure.ROOT / "train_seq2seq.py", " ".join(extra)
    results = {name: {"training": 0.0, "beam_4": 0.0} for name in systems}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        export = f"--export_data true --env_base_seed 2 --max_epoch 1 --epoch_size {args.eval_size}"
        timed_log(systems["ours"][0], export, folder, "valid", args.threads)
        valid = "--eval_data bench/valid/data.prefix --max_output_len 16"
        weights = f"--reload_model bench/{next(iter(systems))}-0/checkpoint.pth"  # Int2Int's, which both can read
        for number in range(args.rounds):
            for name, (script, own) in systems.items():
                flags = f"{valid} --eval_size 1 --max_epoch 1 --epoch_size {BATCH * REPORT_EVERY} {own}"
                rate = training_rate(timed_log(script, flags, folder, f"{name}-{number}", args.threads))
                results[name]["training"] = max(results[name]["training"], rate)
            for name, (script, own) in systems.items():
                flags = f"{valid} --eval_size {args.eval_size} --eval_only true --beam_eval true --beam_size 4"
                lines = timed_log(script, f"{flags} {weights} {own}", folder, "eval", args.threads)
                results[name]["beam_4"] = max(results[name]["beam_4"], evaluation_rate(lines, args.eval_size))
    gflops, ours = measure.matmul_gflops(args.threads), results["ours"]

    print(f"{args.threads} cores, {gflops:.0f} GFLOP/s in a large matrix product; examples/s")
    print(f"{'':10}{'training':>10}{'ours / this':>13}{'beam 4':>10}{'ours / this':>13}")
    for name, result in results.items():
        print(f"{name:10}" + "".join(f"{rate:10.0f}{ours[key] / rate:13.2f}" for key, rate in result.items()))
    if not args.int2int:
        print("Int2Int was not timed: give --int2int.")
    print(json.dumps({"rate": ours["training"], "matmul_gflops": gflops, "systems": results}))


if __name__ == "__main__":
    main()
