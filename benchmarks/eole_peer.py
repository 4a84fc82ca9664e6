"""Time an installed Eole (0.6.4) on the CPU at the translation benchmark's shape."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import yaml

# Eole charges a sentence the padded length of its longer side; on Multi30k this holds about 4,096 real target tokens.
BATCH_SIZE = 5120

# Both figures count the predicted, non-padding target tokens (<eos> included) since the previous report.
REPORT = re.compile(r"Step .*bsz: *\d+/ *(?P<tokens>\d+)/ *\d+; *\d+/ *(?P<rate>\d+) tok/s")


def _write_config(source: Path, target: Path, folder: Path, updates: int) -> Path:
    source_text, target_text = source.read_text(encoding="utf-8"), target.read_text(encoding="utf-8")
    counts = Counter(source_text.split() + target_text.split())
    vocab = folder / "vocab.txt"
    vocab.write_text("".join(f"{piece}\t{count}\n" for piece, count in counts.most_common()), encoding="utf-8")
    config = {
        "seed": 1,
        "report_every": 1,
        "src_vocab": str(vocab),
        "share_vocab": True,
        "data": {"train": {"path_src": str(source), "path_tgt": str(target)}},
        "model": {
            "architecture": "transformer",
            "layers": 4,
            "hidden_size": 128,
            "transformer_ff": 256,
            "heads": 4,
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "embeddings": {"word_vec_size": 128, "position_encoding_type": "SinusoidalInterleaved"},
        },
        "training": {
            "model_path": str(folder / "model"),
            "train_steps": updates,
            "gpu_ranks": [],
            "compute_dtype": "fp32",
            "self_attn_backend": "pytorch",
            "batch_type": "tokens",
            "batch_size": BATCH_SIZE,
            "bucket_size": source_text.count("\n"),  # Sorting the whole corpus at once gives the least padding.
            "num_workers": 0,  # Loader processes would use cores and memory outside the measurement.
            "normalization": "tokens",
            "label_smoothing": 0.1,
            "dropout": [0.3],  # Eole applies this to the feed-forward activations too, with no separate setting.
            "attention_dropout": [0.0],
            "param_init_method": "xavier_uniform",
            "optim": "adam",
            "adam_beta2": 0.98,
            "decay_method": "noam",
            "learning_rate": 2.53,
            "warmup_steps": 2000,
            # Both are on by default and cost time that the shape does not ask for.
            "max_grad_norm": 0,
            "log_attention_entropy": False,
        },
    }
    path = folder / "eole.yaml"
    path.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
    return path


def time_eole(
    executable: Path, source: Path, target: Path, folder: Path, warmup: int, steps: int, threads: int
) -> dict[str, float]:
    """Train on two segmented files and measure the `steps` updates that follow the first `warmup`.

    Returns `rate` (real target tokens a second), `tokens_per_update` and `peak_mb` (resident MiB). Linux starts a
    child's peak at its parent's, so `peak_mb` is Eole's own only while the caller has stayed smaller than Eole.
    """
    if warmup < 1 or steps < 1:
        raise ValueError("warmup and steps must be at least 1: Eole's first update includes loading the corpus")
    folder.mkdir(parents=True, exist_ok=True)
    config = _write_config(source.resolve(), target.resolve(), folder.resolve(), warmup + steps)
    log = folder / "eole.log"
    # MKL_NUM_THREADS, if inherited, would override OMP_NUM_THREADS in torch.
    env = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    command = [str(executable), "train", "-config", str(config)]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, env=env) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    reports = list(REPORT.finditer(log.read_text(encoding="utf-8", errors="replace")))
    if process.returncode or len(reports) != warmup + steps:
        raise RuntimeError(
            f"Eole exited with {process.returncode} after {len(reports)} of {warmup + steps} updates: see {log}"
        )
    tokens = sum(int(report["tokens"]) for report in reports[warmup:])
    # The log's own elapsed time is in whole seconds; tokens over rate gives each update's time far more finely.
    seconds = sum(int(report["tokens"]) / int(report["rate"]) for report in reports[warmup:])
    return {"rate": tokens / seconds, "peak_mb": usage.ru_maxrss / 1024, "tokens_per_update": tokens / steps}
