"""The least script on common/: a linear model whose average is validated and kept, and a flag of each role."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from common import distributed, gradients, schedules
from common.batches import seed_everything, seed_noise
from common.cli import command, config, flags, roles
from common.cli.shared import add_run_flags
from common.evaluation import Metric, map_batches
from common.run import Run
from common.storage import stored

LOSS = Metric("loss", higher_is_better=False)


def parse_args(argv):
    parser = flags.Parser(__doc__, ["train"])
    flag = parser.group("toy")
    flag("--lr", role=roles.TRAINING, type=flags.amount, default=0.1)
    for name in ("LAUNCH", "FREE", "TRAINING", "VALIDATION", "DATA", "MODEL"):
        flag(f"--{name.lower()}_flag", role=getattr(roles, name), default="default")
    flag("--no_role", default="default")
    add_run_flags(parser, seed=0, max_steps=6, micro_batch_unit="rows", aliases={})
    return config.parse(parser, argv, "toy")


@dataclass
class TrainState:
    model: nn.Module
    average: AveragedModel
    optimizers: list
    schedulers: list
    step: int = 0


def score(model, rows):
    return (model(rows) - 5).square().mean().item()


def validate(run, state):
    average = state.average.module
    loss = sum(map_batches(lambda rows: score(average, rows), torch.eye(3), run.world, run.args))
    run.record("valid", {"loss": loss})
    if run.improves(LOSS, loss):
        run.save_as("best", average)
    run.save_as("periodic-", average, limit=2)
    run.save_as("raw", state.model)


def train(args, world):
    with Run(args, world, __file__, task="toy") as run:
        start = stored.starting_point(args, run.saved, lambda path: stored.read(path, __file__, "toy"))
        run.check({})
        seed_everything(args.seed)
        model = nn.Linear(3, 1)
        if start:
            model.load_state_dict(start.weights)
        optimizer = torch.optim.Adam(model.parameters(), args.lr)
        schedule = schedules.Schedule(
            optimizer, lambda update: args.lr * schedules.lr_multiplier("noam", update, 4), args.lr
        )
        state = TrainState(model, AveragedModel(model), [optimizer], [schedule])
        run.start(state, {}, curves=[], validate_first=True)

        while True:
            if run.needs_validation(state.step % 2 == 0):
                with run.validation():
                    validate(run, state)
            if run.must_stop(schedules.step_limit(state.step, args.max_steps)):
                break
            run.save_if_due()

            seed_noise(args.seed, state.step, world.rank)
            model.zero_grad()
            (model(torch.rand(4, 3)) - 5).square().mean().backward()
            gradients.all_reduce(model, world)
            optimizer.step()
            schedule.step()
            state.average.update_parameters(model)
            state.step += 1
        run.finish()


def main(argv):
    def work(argv):
        args = parse_args(argv)
        with distributed.launch("cpu") as world:
            train(args, world)

    return command.exit_status(work, __file__, argv)
