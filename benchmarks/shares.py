"""Training and prediction of all five scripts, as shares of the rate of a large matrix product on this CPU.

    python benchmarks/shares.py [--data FOLDER] [nmt seq2seq sl caption mrp]

The shapes are those of each script's own benchmark. FOLDER has nmt/multi30k/tok, sl/droidippy/valid.jsonl.gz,
caption/captions.jsonl with its photos, and mrp/eds_wescience; without it the data is synthetic and nothing is
downloaded. Training is timed by the command's own records, with one process and with one for each core. Prediction is
`predict` in one process, by a briefly trained model. Arithmetic is that of the matrix products of the forward and
backward passes, counted an item at a time; padding, the optimiser and all else count as lost.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import json
import os
import random
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import measure

sys.path.insert(0, str(measure.ROOT))
import arithmetic
import caption
import mrp
import nmt
import nmt_text
import torch
from PIL import Image

from common import devices
from common.data import lines
from common.logs import Tally
from tasks.caption import demo as caption_demo
from tasks.mrp import demo as mrp_demo
from tasks.mrp import reading
from tasks.sl import demo as sl_demo

WARMUP = 8
COUNTED_STEPS, COUNTED_ITEMS = 2, 16
PHOTOS = 1000


class Case(NamedTuple):
    flags: list[Any]
    unit: str
    steps: int  # timed
    items: list[Any]  # to predict
    item_unit: str
    to_predict: str = ""  # further flags for a second run, if the timed one leaves a model that never ends its answers


def of_nmt(data: Path | None, folder: Path) -> Case:
    source, _ = nmt_text.write_segmented(data and data / "nmt/multi30k/tok", folder)
    learning = "--optimizer muon --lr 0.003 --warm_step 20 --max_tokens_gpu 384 --tokens_optm 1500 --max_steps 100"
    items = source.read_text().splitlines()[:1000]
    return Case([*nmt.SHAPE.split(), "--data_dir", folder], "tokens", 32, items, "sentences", learning)


def of_seq2seq(data: Path | None, folder: Path) -> Case:
    rng, flags = random.Random(0), "--operation gcd --seed 1 --eval_size 1 --max_output_len 16"
    items = [[rng.randint(1, 10**6), rng.randint(1, 10**6)] for _ in range(2000)]
    return Case(flags.split(), "examples", 120, items, "examples")


def of_sl(data: Path | None, folder: Path) -> Case:
    games = data / "sl/droidippy/valid.jsonl.gz" if data else sl_demo.write(folder, 30)
    saved = map(json.loads, itertools.islice(lines.read_lines(str(games)), 100))
    items = [game | {"phases": game["phases"][:8]} for game in saved]
    flags = ["--config", "base_2021", "--batch_size", 32, "--skip_validation", "--train_set_path", games]
    flags += ["--min_rating_percentile", 0, "--min_total_games", 0]  # these games have no ratings
    return Case(flags, "rows", 64, items, "positions")


def of_caption(data: Path | None, folder: Path) -> Case:
    origin = data / "caption" if data else caption_demo.write(folder, PHOTOS)
    records = list(map(json.loads, lines.read_lines(str(origin / "captions.jsonl"))))
    photos = set(list(dict.fromkeys(record["image"] for record in records))[:PHOTOS])
    (folder / "some.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records if x["image"] in photos))
    flags = [*caption.SHAPE.split(), "--data_dir", origin, "--captions", folder / "some.jsonl"]
    flags += ["--word_count_threshold", 0, *([] if data else ["--backbone", "pixels"])]
    items = [Image.effect_noise((500, 375), 10 + number).convert("RGB") for number in range(64)]
    return Case(flags, "captions", 48, items, "photos")


def of_mrp(data: Path | None, folder: Path) -> Case:
    bank = data / "mrp/eds_wescience" if data else mrp_demo.write(folder, 2000)
    (train,), (dev,) = bank.glob("train.*"), bank.glob("dev.*")
    flags = [*mrp.SHAPE.split(), "--train_data", train, "--dev_share", 0]
    flags += [] if data else ["--frameworks", "amr", "--encoder", "scratch", "--encoder_freeze_layers", 0]
    return Case(flags, "sentences", 48, [graph.input for graph in reading.read_graphs(str(dev))], "sentences")


CASES: dict[str, Callable[[Path | None, Path], Case]] = {
    "nmt": of_nmt, "seq2seq": of_seq2seq, "sl": of_sl, "caption": of_caption, "mrp": of_mrp,
}  # fmt: skip


def training_gflop(script: Any, flags: Sequence[Any], steps: int) -> float:
    """For one item, in the real command's first updates."""
    if script.__name__ == "train_mrp":  # its updates differ too much in length for a few to stand for all
        return mrp.gflop_per_sentence(list(map(str, flags)), steps)
    total = 0
    sizes: list[int] = []
    train_step = script.train_step
    add = Tally.add

    def counting(state: Any, batches: Any, world: Any) -> Any:
        nonlocal total
        with arithmetic.counted() as counter, mock.patch.object(state.skipped, "allows", return_value=False):
            metrics = train_step(state, batches, world)
        total += counter.get_total_flops()
        return metrics

    def noting(tally: Any, values: dict[str, Any], grad_norm: Any, items: int) -> None:
        if "epoch_train_loss" not in values:
            sizes.append(items)
        add(tally, values, grad_norm, items)

    counted_steps = COUNTED_STEPS * (8 if script.__name__ == "train_sl" else 1)  # rows of a position vary widely
    with (
        mock.patch.object(script, "train_step", counting),
        mock.patch.object(Tally, "add", noting),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        if script.main(list(map(str, [*flags, "--micro_batch", 1, "--max_steps", counted_steps]))):
            sys.exit(log.getvalue())
    return total / sum(sizes) / 1e9


def measure_script(name: str, data: Path | None, cache: Path, threads: int) -> list[dict[str, Any]]:
    script = importlib.import_module(f"train_{name}")
    with tempfile.TemporaryDirectory() as temporary:
        folder, rows = Path(temporary), list[dict[str, Any]]()
        case = CASES[name](data, folder)
        flags = [*case.flags, "--device", "cpu", "--cache_dir", cache, "--log_every", WARMUP]
        work = training_gflop(script, [*flags, "--run_dir", folder / "counted"], case.steps)
        for processes in sorted({1, threads}):
            run = folder / f"run-{processes}"
            measure.run(
                f"train_{name}.py", [*flags, "--run_dir", run, "--max_steps", WARMUP + case.steps], threads, processes
            )
            rate = measure.logged_rate(run, f"{case.unit}_per_second", WARMUP)
            rows.append({"work": f"training, {processes} process(es)", "unit": case.unit, "rate": rate, "gflop": work})
        if case.to_predict:
            run = folder / "learned"
            measure.run(f"train_{name}.py", [*flags, *case.to_predict.split(), "--run_dir", run], threads, threads)
        model = script.load(run / "checkpoint.pth")
    with devices.tuned_cpu():
        seconds = min(timeit.repeat(lambda: script.predict(model, case.items), number=1, repeat=2))
    some = case.items[:: max(1, len(case.items) // COUNTED_ITEMS)]
    with arithmetic.counted() as counter:
        for item in some:
            script.predict(model, [item])
    work = counter.get_total_flops() / len(some) / 1e9
    rows.append({"work": "prediction", "unit": case.item_unit, "rate": len(case.items) / seconds, "gflop": work})
    gflops = measure.matmul_gflops(threads)
    return [{"script": name, **x, "matmul_gflops": gflops, "share": x["rate"] * x["gflop"] / gflops} for x in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=list(CASES), metavar="script", help=", ".join(CASES))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--cache_dir", type=Path, default="cache")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1), help="cores to use")
    args = parser.parse_args()
    if unknown := set(args.scripts) - set(CASES):
        parser.error(f"no script named {unknown.pop()}")
    torch.set_num_threads(args.threads)

    print(f"{args.data or 'synthetic data'}, {args.threads} cores")
    print(f"{'':34}{'a second':>20}{'MFLOP each':>12}{'product GFLOP/s':>17}{'share':>7}")
    rows = []
    for name in args.scripts:
        for row in measure_script(name, args.data, args.cache_dir, args.threads):
            rows.append(row)
            figures = f"{row['rate']:10.0f} {row['unit']:9}{1e3 * row['gflop']:12.1f}{row['matmul_gflops']:17.0f}"
            print(f"{name:9}{row['work']:25}{figures}{row['share']:7.0%}", flush=True)
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
