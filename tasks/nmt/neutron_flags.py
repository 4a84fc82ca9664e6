"""Neutron's settings that are spelled differently here, or that have no meaning."""

import re
from argparse import Namespace
from pathlib import Path

import torch

from common import distributed
from common.cli.errors import InputError
from common.cli.flags import Parser, Switch
from common.cli.roles import LAUNCH
from common.logs import log

IGNORED = {
    "--save_train_state": "the training state is always saved",
    "--overwrite_eva": "each metric keeps its own best model",
    "--multi_gpu_optimizer": "launch one process for each GPU with torchrun",
    "--multi_gpu_decoding": "under torchrun every process decodes",
}


def add(parser: Parser) -> None:
    flag = parser.group("Neutron's folders", "train prepare predict")
    flag(
        "--exp_dir",
        role=LAUNCH,
        reads=False,
        help="with any of these four, the run folder is <exp_dir>/<data_id>/... [expm]",
    )
    flag(
        "--data_id",
        role=LAUNCH,
        reads=False,
        help="also finds train.h5, dev.h5 and test.h5 in <cache_dir>/<data_id> [w14ed32]",
    )
    flag("--group_id", role=LAUNCH, reads=False, help="the folder in that [std]")
    flag("--run_id", role=LAUNCH, reads=False, help="and the run's own in that [base]")
    flag("--train_statesf", role=LAUNCH, reads=True, help="refused: a run resumes from its own folder")
    flag = parser.group("Neutron's hardware")
    flag("--use_cuda", role=LAUNCH, action=Switch, default=None, help="false is --device cpu")
    flag("--gpuid", role=LAUNCH, reads=False, help="one GPU, as cuda:N, if there is any")
    flag(
        "--use_amp",
        role=LAUNCH,
        action=Switch,
        default=None,
        help="on a GPU, true is --precision fp16 and false is fp32",
    )
    parser.ignore(IGNORED)


def apply(args: Namespace) -> None:
    """Set our own flags from these, where the user has not."""
    if args.train_statesf and args.verb == "train":
        raise InputError(
            "--train_statesf: Neutron's training state cannot be taken over. Without it, --fine_tune_m starts from "
            "the weights at step 0, and the same command resumes that run"
        )
    if not args.run_dir and (args.exp_dir or args.data_id or args.group_id or args.run_id):
        parts = args.exp_dir or "expm", args.data_id or "w14ed32", args.group_id or "std", args.run_id or "base"
        args.run_dir = str(Path(*parts))
    if args.data_id and not args.test_data and args.verb == "predict":
        args.test_data = str(Path(args.cache_dir, args.data_id, "test.h5"))
    if args.use_cuda is False and args.device == "auto":
        args.device = "cpu"
    on_gpu = args.device != "cpu" and torch.cuda.is_available()
    if args.gpuid and not (on_gpu and re.fullmatch(r"cuda:\d+", args.gpuid) and distributed.placement()[1] == 1):
        log.warning("--gpuid is ignored: it picks the GPU of a single process; for several, use torchrun")
    elif args.gpuid and args.device == "auto":
        args.device = args.gpuid
    if args.use_amp and not on_gpu:
        log.warning("--use_amp is ignored: there is no GPU in use")
    elif args.use_amp is not None and args.precision == "auto":
        args.precision = "fp16" if args.use_amp else "fp32"
