"""`--export_data`: generated examples appended to data.prefix. It stops and resumes like a training run."""

import os
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from common import schedules
from common.cli import user_code
from common.cli.errors import InputError
from common.logs import log
from common.run import Run
from common.storage import paths
from tasks.seq2seq.int2int import folder as int2int_folder
from tasks.seq2seq.int2int import log_lines
from tasks.seq2seq.operations import Int2IntSampler
from tasks.seq2seq.problem import Generator

NAME = "data.prefix"


class Exporter:
    """Draws Int2Int's own stream wherever that has one, and else the examples that training would see."""

    def __init__(self, run: Run, generator: Generator) -> None:
        args = run.args
        self.generator = generator
        self.path = run.folder / NAME
        is_natural = args.operand_distribution == "uniform" and args.outcome_distribution == "natural"
        fits_numpy = max(args.maxint, -args.minint) < 2**63 - 1 and args.seed < 2**32
        has_int2int_stream = is_natural and fits_numpy and not (args.switch_after or user_code.file_of(args.operation))
        workers = max(1, args.num_workers or 0) if has_int2int_stream else 0
        self.samplers = [Int2IntSampler(args=args, worker=worker) for worker in range(workers)]
        self.size = self._size_on_disk()  # where this run's lines end; what was there stays
        paths.note_written(self.path)

    def _size_on_disk(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def batch(self, number: int, args: Namespace) -> bytes:
        if self.samplers:
            examples = [self.generator.draw(self.samplers[number % len(self.samplers)]) for _ in range(args.batch_size)]
        else:
            examples = self.generator.training(range(number * args.batch_size, (number + 1) * args.batch_size))
        words = self.generator.encoding.words
        return "".join(
            f"{' '.join(words(source))}\t{' '.join(words(target))}\n" for source, target in examples
        ).encode()

    def append(self, lines: bytes) -> None:
        """Nothing is ever cut off. Lines that a launch wrote after its last checkpoint are drawn again, and found."""
        with self.path.open("a+b") as file:
            file.seek(self.size)
            present = file.read(len(lines))
            if present and lines.startswith(present):
                file.write(lines[len(present) :])
                self.size += len(lines)
                return
            end = file.seek(0, os.SEEK_END)
            file.seek(max(0, end - 1))
            if file.read(1) not in (b"", b"\n"):  # the last line of someone else's
                lines = b"\n" + lines
            self.size = end + file.write(lines)

    def check_size(self) -> None:
        if self._size_on_disk() < self.size:
            raise InputError(f"{self.path}: is shorter than this run left it; --resume restart starts anew")

    def state_dict(self) -> dict[str, Any]:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
        states = [sampler.state.get_state(legacy=False)["state"] for sampler in self.samplers]
        streams = [{"key": state["key"].tolist(), "pos": state["pos"]} for state in states]
        return {"size": self.size, "streams": streams}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size = state["size"]
        for sampler, stream in zip(self.samplers, state["streams"], strict=True):
            sampler.state.set_state(("MT19937", stream["key"], stream["pos"], 0, 0.0))


@dataclass
class ExportState:
    """What `Run` saves. It has the fields of a training state, with nothing to train."""

    exporter: Exporter
    model: nn.Module = field(default_factory=nn.Module)
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    step: int = 0  # batches written


def export(run: Run, generator: Generator) -> None:
    """Only the first process draws, so that any number of them writes the same file."""
    args = run.args
    exporter = Exporter(run, generator)
    state = ExportState(exporter)
    resuming = bool(run.saved)
    per_epoch = -(-args.epoch_size // args.batch_size)

    def limit_reached() -> str | None:
        if state.step >= args.max_epoch * per_epoch:
            return f"max_epoch {args.max_epoch}"
        return schedules.step_limit(state.step, args.max_steps)

    run.start(state, {"vocabulary": generator.encoding.tokens}, ())
    if run.world.is_main and not resuming:
        int2int_folder.make_room(run.folder)
    if run.world.is_main and not (resuming and limit_reached()):
        exporter.check_size()
        int2int_folder.write_params(args, generator.encoding, run.folder, run.world)
        log.info("Data will be stored in prefix in: %s ...", exporter.path)
    while not run.must_stop(limit_reached()):
        run.save_if_due()
        epoch = state.step // per_epoch
        if state.step % per_epoch == 0:
            log_lines.log_epoch_start(epoch)
        if run.world.is_main:
            exporter.append(exporter.batch(state.step, args))
        state.step += 1
        if state.step % per_epoch == 0:
            log_lines.log_epoch_end(epoch)
            counts = {"epoch": epoch, "total": state.step * args.batch_size}
            run.record("export", counts, logged=False)
            run.save()
            log.info("%s", log_lines.scores_line(counts))
    run.finish()
