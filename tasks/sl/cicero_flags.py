"""Options of Cicero's trainer that have no counterpart here, or another form."""

from argparse import Namespace

from common.errors import InputError
from common.flags import Ignored, Parser, Switch, amount

NAMES = "auto_mixed_precision", "teacher_force"
IGNORED = {
    "--checkpoint": "checkpoints go to --run_dir",
    "--write_jsonl": "metrics.jsonl is always written",
    "--debug_no_mp": "the launcher decides how many processes run",
    "--use_v2_base_strategy_model": "there is no other model",
    "--use_simple_alignments": "a step always reads its own location",
    "--use_agent_power": "it serves reinforcement learning only",
    "--power_emb_size": "the LSTM decoder has no power embedding, and the transformer decoder's has its width",
    "--num_encoder_blocks": "there is no graph encoder; see --num_blocks",
    "--residual_linear": "there is no graph encoder",
    "--merged_gnn": "there is no graph encoder",
}


def add(parser: Parser) -> None:
    flag = parser.group("Cicero's other options", "train prepare")
    flag("--auto_mixed_precision", action=Switch, default=None, help="false is --precision fp32; true leaves it auto")
    flag("--teacher_force", type=amount, default=1.0, help="only 1")
    for name, reason in IGNORED.items():
        flag(name, action=Ignored, const=reason)


def apply(args: Namespace) -> None:
    if args.teacher_force != 1:
        raise InputError("--teacher_force must be 1: training is always teacher-forced")
    if args.auto_mixed_precision is False and "precision" not in args.given:
        args.precision = "fp32"
