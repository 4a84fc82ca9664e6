"""For whoever has a GPU: the GPU tests, and each script's speed at its published shape. No network, no data.

    python benchmarks/gpu_report.py [nmt seq2seq sl caption mrp] [-- flags for those scripts]

Each script trains in a process of its own, without validating or saving. They start and compile side by side, beside
the tests, and are timed one at a time while all else stands still. What is not ready in time is reported as such.
The share is the arithmetic of the matrix products, padding included, over the rate of a large product in bf16.
"""

import argparse
import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import measure

sys.path.insert(0, str(measure.ROOT))
import torch
from shapes import SHAPES

LIBRARIES = {
    "nmt": ["sentencepiece", "sacrebleu", "sentencex"],
    "seq2seq": [],
    "sl": ["diplomacy"],
    "caption": [],
    "mrp": ["transformers", "scipy"],
}
SHARED_LIBRARIES = ["h5py", "tqdm", "yaml", "matplotlib", "xopen", "webencodings", "regex"]
TEST_LIBRARIES = ["pytest", "hypothesis"]
WARMUP = 5  # updates
TIMED_SECONDS = 5
TURN_SECONDS = 12  # allowed for one timing
STARTING_SHARE = 0.3  # of the time, at most, for preparing data and the first updates


def missing(libraries: list[str]) -> str:
    return ", ".join(name for name in libraries if not importlib.util.find_spec(name))


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matmul_flops(device: torch.device) -> float:
    size = 8192 if device.type == "cuda" else 1024
    x = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    seconds = []
    for _ in range(10):
        wait_for(device)
        began = time.perf_counter()
        x @ x
        wait_for(device)
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def measurements(state: Any, pipe: Connection) -> Iterator[None]:
    """In a script's process. Each `yield` lets its loop make one update."""
    import arithmetic

    args = state.model.args
    device = state.model.device
    state.tally.add = tallied = mock.Mock(wraps=state.tally.add)

    def items() -> int:
        count = sum(call.args[2] for call in tallied.call_args_list)
        tallied.reset_mock()
        return count

    # The counter cannot follow GradNorm's further backward passes.
    with arithmetic.counted() as counter, mock.patch.dict(vars(args), balance_loss_weights=False):
        yield
    flops = counter.get_total_flops() / items()
    for args.compile in (False, True):
        yield from [None] * WARMUP
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        wait_for(device)
        pipe.send("ready")
        pipe.recv()

        items()
        began = time.perf_counter()
        while time.perf_counter() - began < TIMED_SECONDS:
            yield
        wait_for(device)
        rate = items() / (time.perf_counter() - began)
        memory = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
        pipe.send({"rate": rate, "flops": rate * flops, "memory": memory})
        pipe.recv()


def serve(name: str, flags: list[str], folder: Path, pipe: Connection) -> None:
    os.setsid()
    os.chdir(folder)
    with open("log", "w", buffering=1) as sys.stderr:
        from common.run import Run

        script = importlib.import_module(f"train_{name}")
        train_step = script.train_step
        steps: list[Iterator[None]] = []

        def measured_step(state: Any, *arguments: Any) -> Any:
            if not steps:
                steps.append(measurements(state, pipe))
            next(steps[0])
            return train_step(state, *arguments)

        never = mock.Mock(return_value=False)
        with (
            mock.patch.object(script, "train_step", measured_step),
            mock.patch.multiple(Run, needs_validation=never, must_stop=never, save=never),
        ):
            script.main([*SHAPES[name].flags(folder).split(), *flags])


class Trainer:
    """A script's process, seen from outside."""

    def __init__(self, name: str, flags: list[str], folder: Path) -> None:
        folder.mkdir()
        self.log = folder / "log"
        self.problem = ""
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=(name, flags, folder, theirs))
        self.process.start()
        theirs.close()

    def receive(self, deadline: float) -> Any:
        if self.problem:
            return None
        try:
            if self.pipe.poll(max(0, deadline - time.monotonic())):
                return self.pipe.recv()
            self.problem = "not ready in time"
        except (EOFError, OSError):
            log = self.log.read_text() if self.log.exists() else ""
            print(log[-3000:], file=sys.stderr)
            self.problem = f"failed: {''.join(log.splitlines()[-1:])[:200]}"
        self.end()
        return None

    def go_on(self) -> None:
        if not self.problem:
            self.pipe.send("go")

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid or sys.maxsize, signal.SIGKILL)  # with its compilers
        self.process.kill()
        self.process.join()


def time_each(trainers: dict[str, Trainer]) -> dict[str, Any]:
    results = {}
    for name, trainer in trainers.items():
        trainer.go_on()
        results[name] = trainer.receive(time.monotonic() + TURN_SECONDS) or trainer.problem
    return results


def start_tests(name: str, device: str, log: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", "-k", name]
    command += [f"--basetemp={log.with_suffix('')}", "tests/family/test_gpu.py"]
    environment = os.environ | {"PENTATRAIN_TEST_DEVICE": device}
    with log.open("w") as file:
        return subprocess.Popen(command, cwd=measure.ROOT, env=environment, stdout=file, stderr=file, process_group=0)


def end_tests(process: subprocess.Popen[bytes], log: Path, deadline: float) -> str:
    """pytest's last line. At the deadline it is interrupted, and so still says what it has done."""
    for number, seconds in ((signal.SIGINT, deadline - time.monotonic()), (signal.SIGKILL, 2)):
        try:
            process.wait(max(0, seconds))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, number)
    if process.wait():
        print(log.read_text()[-6000:], file=sys.stderr)
    outcome = "".join(log.read_text().splitlines()[-1:])
    return outcome if process.returncode in (0, 1) else f"cut short: {outcome}"


def cell(result: Any, peak_flops: float) -> str:
    if isinstance(result, str):
        return f"{result} | | "
    return f"{result['rate']:,.0f} | {result['flops'] / peak_flops:.1%} | {result['memory'] / 2**30:.1f}"


def main() -> int:
    began = time.monotonic()
    words = sys.argv[1:] if "--" in sys.argv else [*sys.argv[1:], "--"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=list(SHAPES), metavar="script", help=", ".join(SHAPES))
    parser.add_argument("--device", default="cuda", help="cpu tries out this command itself [cuda]")
    parser.add_argument("--minutes", type=float, default=7.5, help="time for it all [7.5]")
    parser.add_argument("--no_tests", action="store_true")
    parser.add_argument("--output", type=Path, default="gpu-report.md")
    args = parser.parse_args(words[: words.index("--")])
    if unknown := set(args.scripts) - set(SHAPES):
        parser.error(f"no script named {unknown.pop()}")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} under {sys.executable} sees no GPU")
    device = torch.device(args.device)
    peak_flops = matmul_flops(device)
    lacking = {name: missing([*SHARED_LIBRARIES, *LIBRARIES[name]]) for name in args.scripts}
    names = [name for name in args.scripts if not lacking[name]]
    flags = ["--device", args.device, "--run_dir", "run", *words[words.index("--") + 1 :]]

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        trainers = {name: Trainer(name, flags, Path(folder, name)) for name in names}
        for trainer in trainers.values():
            stack.callback(trainer.end)
        for trainer in trainers.values():
            trainer.receive(began + 60 * args.minutes * STARTING_SHARE)
        eager = time_each(trainers)

        deadline = began + 60 * args.minutes - TURN_SECONDS * len(names)
        why_not = "--no_tests" if args.no_tests else missing(TEST_LIBRARIES)
        logs = {name: Path(folder, f"tests-{name}.log") for name in names if not why_not}
        tests = {name: start_tests(name, args.device, log) for name, log in logs.items()}
        for trainer in trainers.values():
            trainer.go_on()
        for trainer in trainers.values():
            trainer.receive(deadline)
        outcomes = {name: end_tests(process, logs[name], deadline) for name, process in tests.items()}
        compiled = time_each(trainers)

    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    lines = [
        f"{card}, PyTorch {torch.__version__}: {peak_flops / 1e12:.1f} TFLOP/s in a large bf16 product\n",
        "| Script | Shape | A second | Share | GiB | With `--compile` | Share | GiB | Tests |",
        "|---" * 9 + "|",
    ]
    for name in args.scripts:
        shape = SHAPES[name]
        if lacking[name]:
            lines.append(f"| {name} | skipped: needs {lacking[name]} {'| ' * 7}|")
            continue
        speeds = f"{cell(eager[name], peak_flops)} | {cell(compiled[name], peak_flops)}"
        outcome = outcomes.get(name, f"not run: {why_not}")
        lines.append(f"| {name} | {shape.title}; {shape.unit} | {speeds} | {outcome} |")
    args.output.write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")
    has_failed = any(trainer.problem.startswith("failed") for trainer in trainers.values())
    return int(has_failed or any(process.returncode == 1 for process in tests.values()))


if __name__ == "__main__":
    sys.exit(main())
