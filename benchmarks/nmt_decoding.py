"""Beam-search speed of train_nmt.py on the CPU, beside CTranslate2 (float32) on the same model.

    python benchmarks/nmt_decoding.py --model runs/multi30k --input multi30k/data/task1/tok/val.lc.norm.tok.en

Both go from text to text without a length penalty, with the model already loaded. Each setting is timed a few times,
in turns, and its best time counts; each system gets its best way of using the cores (for ours, processes stand for
`predict` under torchrun), and CTranslate2 its best batch size.
"""

import argparse
import functools
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable

import ctranslate2
import measure
import torch

sys.path.insert(0, str(measure.ROOT))
import train_nmt
from common import devices
from common.data.lines import read_lines


@functools.cache
def load(path: str, beam_size: int, threads: int) -> train_nmt.Transformer:
    torch.set_num_threads(threads)
    return train_nmt.load(path, "cpu", beam_size=beam_size, length_penalty=0)


def on_one_thread(path: str, beam_size: int, lines: list[str]) -> list[str]:
    with devices.tuned_cpu():
        return train_nmt.predict(load(path, beam_size, 1), lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--input", required=True)
    parser.add_argument("--beam_size", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    lines = list(read_lines(args.input))
    model = load(args.model, args.beam_size, args.threads)
    pool = multiprocessing.get_context("spawn").Pool(args.threads)
    source, target = model.vocabularies

    def by_ctranslate2(translator: ctranslate2.Translator, batch: int) -> list[str]:
        results = translator.translate_batch(
            source.segment(lines), beam_size=args.beam_size, length_penalty=0, max_batch_size=batch, disable_unk=True
        )
        return [target.decode(target.ids[token] for token in each.hypotheses[0]) for each in results]

    def by_processes() -> list[str]:
        shares = [lines[rank :: args.threads] for rank in range(args.threads)]
        done = pool.map(functools.partial(on_one_thread, args.model, args.beam_size), shares)
        return [done[index % args.threads][index // args.threads] for index in range(len(lines))]

    systems: dict[str, Callable[[], list[str]]] = {"ours": lambda: train_nmt.predict(model, lines)}
    systems[f"ours, {args.threads} x 1 threads"] = by_processes
    with tempfile.TemporaryDirectory() as folder:
        if train_nmt.main(["export", "--model", args.model, "--output", folder]):
            sys.exit(1)
        for workers in sorted({1, args.threads}):
            threads = args.threads // workers
            translator = ctranslate2.Translator(
                folder, compute_type="float32", inter_threads=workers, intra_threads=threads
            )
            for batch in (32, 128):
                name = f"CTranslate2, {workers} x {threads} threads, batch {batch}"
                systems[name] = functools.partial(by_ctranslate2, translator, batch)

    rates, outputs = dict.fromkeys(systems, 0.0), {}
    for _ in range(args.repeats):
        for name, system in systems.items():
            began = time.perf_counter()
            outputs[name] = system()
            rates[name] = max(rates[name], len(lines) / (time.perf_counter() - began))
    pool.terminate()
    best = max(rate for name, rate in rates.items() if name.startswith("ours"))
    print(f"{'':42}{'sentences/s':>12}{'our best / this':>17}{'same as ours':>14}")
    for name, rate in rates.items():
        same = sum(map(str.__eq__, outputs[name], outputs["ours"])) / len(lines)
        print(f"{name:42}{rate:12.0f}{best / rate:17.2f}{same:14.1%}")
    print(json.dumps({"rate": best, "matmul_gflops": measure.matmul_gflops(args.threads), "systems": rates}))


if __name__ == "__main__":
    with devices.tuned_cpu():  # as the command does; it serves both systems
        main()
