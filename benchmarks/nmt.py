"""Training speed and memory of train_nmt.py on the CPU, beside Eole and a large matrix product.

    python benchmarks/nmt.py [--data_dir multi30k/data/task1/tok] [--eole path/to/bin/eole] [train_nmt.py flags]

The shape: 4+4 layers of width 128, a joint vocabulary of 10,000, updates of about 4,096 target tokens, dropout on
embeddings and residuals only, Adam, fp32. The rate counts real target tokens, <eos> included, per second.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import measure
import nmt_text

SHAPE = (
    "--tokenizer words --share_emb --isize 128 --ff_hsize 256 --nhead 4 --nlayer 4 --drop 0.3 --attn_drop 0 "
    "--act_drop 0 --max_tokens_gpu 11264 --tokens_optm 1 --warm_step 2000 --lr_scale 2.53 "
    "--device cpu --dev_size 10 --dev_beam_size 0"
)
WARMUP = 5


def time_ours(folder: Path, steps: int, threads: int, processes: int, extra: list[str]) -> dict[str, float]:
    """The real command, timed by its own records after the first."""
    run_dir = folder / f"run-{processes}"
    flags = [*SHAPE.split(), "--data_dir", folder, "--cache_dir", folder / "cache", "--run_dir", run_dir]
    flags += ["--max_steps", WARMUP + steps, "--batch_report", WARMUP, *extra]
    cost = measure.run("train_nmt.py", flags, threads, processes)
    return {"rate": measure.logged_rate(run_dir, "tokens_per_second", WARMUP), "peak_mb": cost.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir", type=Path, help="folder with train*.en and train*.de [made-up text]")
    parser.add_argument("--eole", type=Path, default=shutil.which("eole"), help="an installed `eole` command")
    parser.add_argument("--steps", type=int, default=40, help="timed updates")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1), help="cores to use")
    args, extra = parser.parse_known_args()

    results = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, target = nmt_text.write_segmented(args.data_dir, folder)
        for processes in sorted({1, args.threads}):
            results[f"ours, {processes} process(es)"] = time_ours(folder, args.steps, args.threads, processes, extra)
        rate = max(result["rate"] for result in results.values())
        if args.eole:
            from eole_peer import time_eole

            results["Eole"] = time_eole(args.eole, source, target, folder / "eole", WARMUP, args.steps, args.threads)
    gflops = measure.matmul_gflops(args.threads)

    print(f"{args.data_dir or 'made-up text'}, {args.threads} cores, {gflops:.0f} GFLOP/s in a large matrix product")
    print(f"{'':22}{'tokens/s':>10}{'our best / this':>17}{'peak MiB':>10}")
    for name, result in results.items():
        print(f"{name:22}{result['rate']:10.0f}{rate / result['rate']:17.2f}{result['peak_mb']:10.0f}")
    if not args.eole:
        print("Eole was not timed: give --eole.")
    print(json.dumps({"rate": rate, "matmul_gflops": gflops, "systems": results}))


if __name__ == "__main__":
    main()
