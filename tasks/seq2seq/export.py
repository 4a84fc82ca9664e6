"""`--export_data`: generated examples appended to data.prefix. It stops and resumes like a training run."""

import os
from argparse import Namespace
from typing import Any

from torch import nn

from common.cli.errors import InputError
from common.logs import log
from common.run import Run
from common.storage import paths
from tasks.seq2seq import int2int_folder, scoring, user_code
from tasks.seq2seq.operations import Int2IntSampler
from tasks.seq2seq.problem import Generator

NAME = "data.prefix"


class Exporter:
    """Draws Int2Int's own stream wherever that has one, and else the examples that training would see."""

    def __init__(self, run: Run, generator: Generator) -> None:
        args, self.generator, self.path = run.args, generator, run.folder / NAME
        natural = (args.operand_distribution, args.outcome_distribution) == (
            "uniform",
            "natural",
        ) and not args.switch_after
        in_range = max(args.maxint, -args.minint) < 2**63 - 1 and args.seed < 2**32
        workers = max(1, args.num_workers or 0) if natural and in_range and not user_code.file_of(args.operation) else 0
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
        return {"size": self.size, "streams": [{"key": each["key"].tolist(), "pos": each["pos"]} for each in states]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size = state["size"]
        for sampler, stream in zip(self.samplers, state["streams"], strict=True):
            sampler.state.set_state(("MT19937", stream["key"], stream["pos"], 0, 0.0))


def export(run: Run, generator: Generator) -> None:
    """A step is a batch. Only the first process draws, so that any number of them writes the same file."""
    args, exporter = run.args, Exporter(run, generator)
    resuming = bool(run.saved)
    run.start(nn.Module(), {"vocabulary": generator.encoding.tokens}, (), exporter=exporter)
    per_epoch = -(-args.epoch_size // args.batch_size)
    last = min(args.max_epoch * per_epoch, args.max_epoch * per_epoch if args.max_steps is None else args.max_steps)
    if run.world.is_main and not resuming:
        int2int_folder.make_room(run.folder)
    if run.world.is_main and (run.step < last or not resuming):
        exporter.check_size()
        int2int_folder.write_params(args, generator.encoding, run.folder, run.world)
        log.info("Data will be stored in prefix in: %s ...", exporter.path)
    while run.step < last and not run.must_stop():
        if run.save_due:
            run.save()
        if run.step % per_epoch == 0:
            log.info("============ Starting epoch %d ... ============", run.step // per_epoch)
        if run.world.is_main:
            exporter.append(exporter.batch(run.step, args))
        run.step += 1
        if run.step % per_epoch == 0:
            epoch = run.step // per_epoch - 1
            log.info("============ End of epoch %d ============", epoch)
            scores = {"epoch": epoch, "total": run.step * args.batch_size}
            run.record("export", scores, logged=False)
            run.save()
            log.info("%s", scoring.log_line(scores))
    limit = f"max_steps {last}" if last == args.max_steps else f"max_epoch {args.max_epoch}"
    run.finish(limit if run.step >= last else None)
