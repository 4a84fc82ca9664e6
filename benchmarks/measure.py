"""What the benchmarks share. Importing it loads no torch: Linux starts a child's peak memory at its parent's."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
MATMUL = """
import timeit, torch
from common import devices
x = torch.randn(2048, 2048)
with devices.tuned_cpu():
    print(2 * 2048**3 / min(timeit.repeat(lambda: x @ x, number=1, repeat=15)) / 1e9)
"""


class Cost(NamedTuple):
    seconds: float
    peak_mb: float  # of the largest single process
    cpu_seconds: float


def run(script: str, arguments: Sequence[object], threads: int, processes: int = 1) -> Cost:
    """Run a training script as a user would, on so many threads in all."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"] if processes > 1 else []
    command = [sys.executable, *launcher, str(ROOT / script), *map(str, arguments)]
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment(threads // processes))
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return Cost(time.perf_counter() - began, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def matmul_gflops(threads: int) -> float:
    return float(subprocess.check_output([sys.executable, "-c", MATMUL], env=environment(threads), cwd=ROOT))


def environment(threads: int) -> dict[str, str]:
    return os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


def logged_rate(run_dir: Path, key: str, after_step: int) -> float:
    """Over the training records after that step, each of as many updates."""
    records = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return statistics.harmonic_mean([each[key] for each in records if key in each and each["step"] > after_step])
