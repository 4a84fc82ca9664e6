"""Speed of train_caption.py on the CPU at UpDown's shape, beside ImageCaptioning.pytorch and a large matrix product.

    python benchmarks/caption.py [--icp CLONE] --data_dir flickr [train_caption.py flags]

Batches of 32 captions of 32 photos, E 256, H 512, ResNet-50 features, dropout 0.5, Adam, fp32: first cross-entropy,
then SCST with one sample and a greedy baseline from those weights. Ours is timed by the command's own records.
CLONE is github.com/ruotianluo/ImageCaptioning.pytorch with its submodules; it gets the same batches, ready in memory.
With `pycocoevalcap` installed, CIDEr-D is timed too: each record's first caption against its others.
"""

import argparse
import importlib
import importlib.util
import json
import os
import pickle
import sys
import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path
from typing import Any

import measure

sys.path.insert(0, str(measure.ROOT))
import numpy as np
import torch

import train_caption
from common import distributed
from common.cli import config
from tasks.caption import batch, data, scoring
from tasks.caption.spec import DataSpec

SHAPE = (
    "--backbone microsoft/resnet-50 --input_encoding_size 256 --rnn_size 512 --word_gate false --use_styles false "
    "--use_dense_captions false --batch_size 32 --device cpu --val_images_use 2 --max_epochs none --losses_log_every 5 "
    "--max_length 16"
)
SCST = "--self_critical_after 0 --baseline greedy"
WARMUP = 5


def time_peer(clone: Path, dataset: data.Dataset, spec: DataSpec, steps: dict[str, int]) -> dict[str, float]:
    """Run in a folder of its own, where the peer's reward looks for its n-gram table."""
    sys.path += [str(clone / each) for each in ("", "cider", "coco-caption")]
    options, models, wrapper, rewards = (
        importlib.import_module(f"captioning.{each}")
        for each in ("utils.opts", "models", "modules.loss_wrapper", "utils.rewards")
    )
    sys.argv[1:] = ["--caption_model=updown", "--input_encoding_size=256", "--rnn_size=512", "--train_sample_n=1"]
    settings, words = options.parse_opt(), spec.vocabulary.words
    vars(settings).update(vocab={str(at): x for at, x in enumerate(words, 1)}, vocab_size=len(words), max_length=16)
    vars(settings).update(fc_feat_size=spec.widths[0], att_feat_size=spec.widths[1])
    documents = (
        {tuple(map(str, x[at : at + n])) for x in item.captions for n in range(1, 5) for at in range(len(x) - n + 1)}
        for item in dataset.items
    )
    frequencies: Any = Counter(gram for document in documents for gram in document)
    Path("data").mkdir()
    Path("data/table.p").write_bytes(pickle.dumps({"document_frequency": frequencies, "ref_len": len(dataset.items)}))
    rewards.init_scorer("table")
    model = wrapper.LossWrapper(models.setup(settings), settings).train()
    optimizer, rates = torch.optim.Adam(model.parameters(), 4e-4), {}
    for phase, count in steps.items():
        seconds, captions = 0.0, 0
        batches = (items for epoch in range(count) for items in dataset.plan(epoch))
        for step, items in zip(range(WARMUP + count), batches, strict=False):
            ready = batch.Batch(items, dataset.features, torch.device("cpu"))
            labels = torch.tensor([[0, *(dataset.drawn(x).captions[0] + [0] * 17)[:17]] for x in items])
            masks = (torch.arange(18) < (labels > 0).sum(1, keepdim=True) + 2).float()
            references = [np.array([(x + [0] * 16)[:16] for x in item.captions]) for item in items]
            inputs = ready.fc_feats[ready.photo], ready.att_feats[ready.photo], labels, masks, None, references
            optimizer.param_groups[0]["lr"], began = 4e-4 if phase == "cross-entropy" else 3e-6, time.perf_counter()
            optimizer.zero_grad()
            model(*inputs, torch.arange(len(items)), phase == "SCST", False, False)["loss"].backward()
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
            optimizer.step()
            if step >= WARMUP:
                seconds, captions = seconds + time.perf_counter() - began, captions + len(items)
        rates[phase] = captions / seconds
    return rates


def time_cider(dataset: data.Dataset) -> float | None:
    """How many times as fast ours is."""
    several = [own for own in dataset.words if len(own) > 1]
    if not several or not importlib.util.find_spec("pycocoevalcap"):
        return None
    scorer = importlib.import_module("pycocoevalcap.cider.cider").Cider()
    texts = [
        {at: list(map(" ".join, own[part])) for at, own in enumerate(several)} for part in (slice(1, None), slice(1))
    ]

    def ours() -> np.ndarray:
        references, candidates = ([[x.split() for x in own] for own in side.values()] for side in texts)
        return scoring.matches([own[0] for own in candidates], references).cider()

    np.testing.assert_allclose(ours(), scorer.compute_score(*texts)[1], atol=1e-9)
    seconds = [min(timeit.repeat(each, number=1, repeat=3)) for each in (ours, lambda: scorer.compute_score(*texts))]
    print(f"CIDEr-D of {len(several):,} items: ours {seconds[0]:.3f} s, pycocoevalcap {seconds[1]:.3f} s")
    return seconds[1] / seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--icp", type=Path)
    parser.add_argument("--steps", type=int, default=40, help="timed updates of cross-entropy; SCST gets half")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1), help="cores to use")
    args, extra = parser.parse_known_args()

    flags, steps = [*SHAPE.split(), *extra], {"cross-entropy": args.steps, "SCST": args.steps // 2}
    rates: dict[str, dict[str, float]] = {}
    torch.set_num_threads(args.threads)
    settings = train_caption.finalize_args(
        config.parse(train_caption.make_parser(), flags, "caption"), torch.device("cpu")
    )
    settings.cache_dir = os.path.abspath(settings.cache_dir)
    spec, dataset, _, _ = train_caption.prepare(settings, distributed.World(torch.device("cpu")), None)
    with tempfile.TemporaryDirectory() as name:
        for processes in sorted({1, args.threads}):
            runs, own = [Path(name, f"{processes}-{each}") for each in steps], dict[str, float]()
            for (phase, count), run_dir, more in zip(
                steps.items(), runs, ([], [*SCST.split(), "--init_from", runs[0]]), strict=True
            ):
                measure.run(
                    "train_caption.py",
                    [*flags, *more, "--run_dir", run_dir, "--max_steps", WARMUP + count],
                    args.threads,
                    processes,
                )
                own[phase] = measure.logged_rate(run_dir, "captions_per_second", WARMUP)
            rates[f"ours, {processes} process(es)"] = own
        best = {phase: max(own[phase] for own in rates.values()) for phase in steps}
        if args.icp:
            clone = args.icp.absolute()
            os.chdir(name)
            rates["ImageCaptioning.pytorch"] = time_peer(clone, dataset, spec, steps)
            os.chdir(measure.ROOT)
    cider, gflops = time_cider(dataset), measure.matmul_gflops(args.threads)

    print(f"{len(spec.vocabulary):,} words, {args.threads} cores, {gflops:.0f} GFLOP/s in a large matrix product")
    print(f"{'captions/s':26}" + "".join(f"{phase:>15}{'our best / this':>17}" for phase in steps))
    for system, own in rates.items():
        print(f"{system:26}" + "".join(f"{own[phase]:15.1f}{best[phase] / own[phase]:17.2f}" for phase in steps))
    print(json.dumps({"rate": best["cross-entropy"], "matmul_gflops": gflops, "cider_ratio": cider, "systems": rates}))


if __name__ == "__main__":
    main()
