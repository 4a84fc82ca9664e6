"""The flags that every script has."""

from common.cli import flags
from common.cli.flags import Switch, amount, non_negative_int, optional, positive_float, positive_int
from common.cli.roles import FREE, LAUNCH, TRAINING, Role
from common.devices import DTYPES


def add_run_flags(
    parser: flags.Parser, seed: int | None, max_steps: int | None, micro_batch_unit: str, aliases: dict[str, str]
) -> None:
    """`aliases` maps one of these flags to the original system's names for it.

    A script whose default `seed` is None draws one, also when it is given a negative one.
    """

    def names(name: str) -> list[str]:
        return [name, *aliases.get(name, "").split()]

    seed_type = flags.unset_if_negative if seed is None else non_negative_int
    seed_default = " [drawn once, and stored]" if seed is None else ""
    # fmt: off
    flag = parser.group("run", "train prepare")
    flag(*names("--run_dir"), role=LAUNCH, reads=False, help="folder of the run [runs/<script>/<config name>]")
    flag(*names("--seed"), role=TRAINING, type=seed_type, default=seed,
         help=f"seed of the initial weights, the batch order and all noise{seed_default}")
    flag(*names("--max_steps"), role=LAUNCH, type=optional(non_negative_int), default=max_steps,
         help="most updates in the whole run, or none")
    flag(*names("--init_from"), role=Role.CHECKED, reads=True, if_unread="give --model",
         help="model whose weights start a new run; a run that has a checkpoint resumes from that")
    flag("--max_minutes", role=LAUNCH, type=optional(positive_float),
         help="save and stop after this many minutes of this launch")
    flag("--save_every_minutes", role=LAUNCH, type=amount, default=10.0,
         help="most minutes between checkpoints")
    flag("--resume", role=LAUNCH, type=str.lower, choices=("auto", "force", "restart"), default="auto",
         help="if the run folder holds another experiment: auto refuses, force goes on, restart moves it aside")
    flag(*names("--compile"), role=LAUNCH, action=Switch,
         help="torch.compile what the script marks @compilable, in training; slow to start")
    flag("--log_axis", role=LAUNCH, action=Switch, help="draw curves.png over a logarithmic axis of steps")
    flag("--tensorboard", role=LAUNCH, action=Switch, help="also log to <run folder>/tensorboard")
    flag("--wandb", role=LAUNCH, action=Switch, help="also log to Weights & Biases, as set up by its WANDB_* variables")
    flag("--wandb_watch", role=LAUNCH, action=Switch, help="as --wandb, with histograms of weights and gradients")

    flag = parser.group("test sets", "test")
    flag("--test_name", role=LAUNCH, reads=False, if_unread="`test` keeps scores under a name",
         help="name under which the scores are kept [that of --input]")

    flag = parser.group("checks")
    flag("--self_check", role=LAUNCH, action=Switch, default=True,
         help="stop if search and teacher forcing differ, replicas drift, or this code is not a stored model's")

    flag = parser.group("text files")
    flag("--encoding", role=Role.CHECKED | Role.SCORED | Role.CACHED, reads=False, type=flags.encoding, default="utf-8",
         help="encoding of the text files that are read, such as cp1252")

    flag = parser.group("hardware")
    flag(*names("--cache_dir"), role=FREE, reads=False, default="cache",
         help="folder of prepared data, shared between runs")
    flag(*names("--device"), role=LAUNCH, reads=False, type=str.lower, default="auto",
         help="device to compute on: auto, cpu, cuda or cuda:N")
    flag("--precision", role=LAUNCH, type=str.lower, choices=("auto", *DTYPES), default="auto",
         help="number format of forward passes; auto is fp32 on a CPU, and on a GPU bf16 if it has that, else fp16. "
              "tf32 is fp32 whose products may use a GPU's tensor cores")
    flag("--deterministic", role=LAUNCH, action=Switch,
         help="use only kernels that repeat bit for bit, so that a run on a GPU resumes exactly; slower")
    flag(*names("--micro_batch"), role=LAUNCH, type=optional(positive_int),
         help=f"the most that one forward pass holds, in {micro_batch_unit}; it never changes the experiment")
    # fmt: on
