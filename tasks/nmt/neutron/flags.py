"""Neutron's settings that are spelled differently here, or that have no meaning."""

import re
from argparse import Namespace
from pathlib import Path

import torch

from common import distributed
from common.cli.errors import InputError
from common.cli.flags import Parser, Switch
from common.cli.roles import FREE, LAUNCH
from common.logs import log

IGNORED = {
    "--save_train_state": "the training state is always saved",
    "--overwrite_eva": "each metric keeps its own best model",
    "--multi_gpu_optimizer": "launch one process for each GPU with torchrun",
    "--multi_gpu_decoding": "under torchrun every process decodes",
}
FOLDER_DEFAULTS = {"exp_dir": "expm", "data_id": "w14ed32", "group_id": "std", "run_id": "base"}  # outermost first


def add(parser: Parser) -> None:
    # fmt: off
    flag = parser.group("Neutron's folders", "train prepare predict")
    flag("--exp_dir", role=LAUNCH, reads=False,
         help="without --run_dir, the run folder is <exp_dir>/<data_id>/<group_id>/<run_id> if one is given [expm]")
    flag("--data_id", role=FREE, reads=False,
         help="folder in --cache_dir with train.h5, dev.h5 and test.h5; also a part of the run folder [w14ed32]")
    flag("--group_id", role=LAUNCH, reads=False, help="folder of a group of runs, in <exp_dir>/<data_id> [std]")
    flag("--run_id", role=LAUNCH, reads=False, help="folder of this run, in <exp_dir>/<data_id>/<group_id> [base]")
    flag("--train_statesf", role=LAUNCH, reads=True,
         help="Neutron's training state, which is refused: a run resumes from its own folder")

    flag = parser.group("Neutron's hardware")
    flag("--use_cuda", role=LAUNCH, action=Switch, default=None, help="use a GPU; false means --device cpu")
    flag("--gpuid", role=LAUNCH, reads=False, help="GPU of a single process, as cuda:N; ignored if there is no GPU")
    flag("--use_amp", role=LAUNCH, action=Switch, default=None,
         help="mixed precision on a GPU: true means --precision fp16, and false tf32")
    # fmt: on
    parser.ignore(IGNORED)


def apply(args: Namespace) -> None:
    """Set our own flags from Neutron's, where the user has not."""
    if args.train_statesf and args.verb == "train":
        raise InputError(
            "--train_statesf: Neutron's training state cannot be taken over. Without it, --fine_tune_m starts from "
            "the weights at step 0, and the same command resumes that run"
        )
    _apply_folders(args)
    _apply_hardware(args)


def data_path(args: Namespace, split: str) -> Path:
    """Where Neutron keeps the `train`, `dev` or `test` data of `--data_id`."""
    return Path(args.cache_dir, args.data_id, f"{split}.h5")


def _apply_folders(args: Namespace) -> None:
    if not args.run_dir and any(getattr(args, name) for name in FOLDER_DEFAULTS):
        folders = [getattr(args, name) or default for name, default in FOLDER_DEFAULTS.items()]
        args.run_dir = str(Path(*folders))
    if args.data_id and not args.test_data and args.verb == "predict":
        args.test_data = [str(data_path(args, "test"))]


def _apply_hardware(args: Namespace) -> None:
    if args.use_cuda is False and args.device == "auto":
        args.device = "cpu"
    on_gpu = args.device != "cpu" and torch.cuda.is_available()

    if args.gpuid:
        names_one_gpu = re.fullmatch(r"cuda:\d+", args.gpuid)
        if not (on_gpu and names_one_gpu and distributed.placement()[1] == 1):
            log.warning("--gpuid is ignored: it picks the GPU of a single process; for several, use torchrun")
        elif args.device == "auto":
            args.device = args.gpuid

    if args.use_amp and not on_gpu:
        log.warning("--use_amp is ignored: there is no GPU in use")
    elif args.use_amp is not None and args.precision == "auto":
        args.precision = "fp16" if args.use_amp else "tf32"
