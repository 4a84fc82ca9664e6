"""Speed of train_mrp.py on the CPU, beside the ceiling that its arithmetic and a large matrix product set.

    python benchmarks/mrp.py --data_dir eds_wescience [--parse RUN FILE] [train_mrp.py flags]

Training: the `eds` recipe with the encoder learning, by the command's own records. Its arithmetic is counted by
PyTorch, over the same sentences one at a time: so it has no padding, and leaves out the optimiser and GradNorm.
Parsing: the sentences of FILE by the model RUN, from text to MRP, with loading left out.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import measure

sys.path.insert(0, str(measure.ROOT))
import arithmetic
import numpy as np
import torch

import train_mrp
from common import devices, distributed
from common.cli import config
from tasks.mrp import reading
from tasks.mrp.batch import Batch

SHAPE = "--config eds --query_length 3 --device cpu --encoder_delay_steps 0"
WARMUP, LOG_EVERY = 8, 8
COUNTED_EVERY = 8  # sentences, in order of length
CPU = torch.device("cpu")


def gflop_per_sentence(flags: list[str], steps: int) -> float:
    args = train_mrp.finalize_args(config.parse(train_mrp.make_parser(), flags, "mrp"), CPU)
    _, dataset, _ = train_mrp.prepare(args, distributed.World(CPU), None)
    model = train_mrp.Parser(args, dataset.spec)
    timed = sorted(np.concatenate(dataset.plan(0)[WARMUP : WARMUP + steps]), key=lambda each: dataset.lengths[each])
    counted = timed[COUNTED_EVERY // 2 :: COUNTED_EVERY]
    with arithmetic.counted() as counter:
        for index in counted:
            batch = Batch([dataset[index]], args.query_length, CPU)
            torch.stack(list(train_mrp.training_loss(model, batch).values())).sum().backward()
    return counter.get_total_flops() / len(counted) / 1e9


def parsing_rate(run: str, path: str) -> float:
    model, sentences = train_mrp.load(run), [graph.input for graph in reading.read_graphs(path)]
    train_mrp.predict(model, sentences[:8])
    began = time.perf_counter()
    return len(train_mrp.predict(model, sentences)) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parse", nargs=2, metavar=("RUN", "FILE"))
    parser.add_argument("--steps", type=int, default=64, help="timed updates")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1), help="cores to use")
    args, extra = parser.parse_known_args()

    flags, rates = f"{SHAPE} --log_every {LOG_EVERY}".split() + extra, {}
    torch.set_num_threads(args.threads)
    work = gflop_per_sentence(flags, args.steps)
    with tempfile.TemporaryDirectory() as name:
        for processes in sorted({1, args.threads}):
            limits = ["--run_dir", Path(name, str(processes)), "--max_steps", WARMUP + args.steps]
            measure.run("train_mrp.py", [*flags, *limits], args.threads, processes)
            rates[f"{processes} process(es)"] = measure.logged_rate(
                Path(name, str(processes)), "sentences_per_second", WARMUP
            )
    gflops, parsing = measure.matmul_gflops(args.threads), args.parse and parsing_rate(*args.parse)

    print(f"{args.threads} cores, {gflops:.0f} GFLOP/s in a large matrix product; {work:.2f} GFLOP a sentence")
    print(f"{'training':16}{'sentences/s':>13}{'share of the ceiling':>22}")
    for system, own in (*rates.items(), ("ceiling", gflops / work)):
        print(f"{system:16}{own:13.1f}{own * work / gflops:22.0%}")
    if parsing:
        print(f"{'parsing':16}{parsing:13.1f}")
    print(
        json.dumps(
            {"rate": max(rates.values()), "matmul_gflops": gflops, "gflop_per_sentence": work, "parsing": parsing}
        )
    )


if __name__ == "__main__":
    with devices.tuned_cpu():
        main()
