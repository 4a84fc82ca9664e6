"""Options of Cicero's trainer that have no counterpart here or another form, and those that a setting leaves idle."""

import argparse
import os
from argparse import Namespace
from typing import Any

from common.cli.errors import InputError
from common.cli.flags import Ignored, Parser, Switch, amount, boolean, warn_of_idle
from common.cli.roles import LAUNCH

IGNORED = {
    "--write_jsonl": "metrics.jsonl is always written",
    "--debug_no_mp": "the launcher decides how many processes run",
    "--power_emb_size": "the LSTM decoder has no power embedding, and the transformer decoder's has its width",
    "--residual_linear": "there is no graph encoder",
    "--merged_gnn": "there is no graph encoder",
}
# With some values these would give another model than ours.
IGNORED_OR_REFUSED = {
    "--checkpoint": "checkpoints go to --run_dir, and weights to start from are --init_from",
    "--use_v2_base_strategy_model": "there is no other model",
    "--use_simple_alignments": "a step always reads its own location",
    "--use_agent_power": "it serves reinforcement learning only",
    "--num_encoder_blocks": "there is no graph encoder; the transformer's depth is --num_blocks",
}


class _IgnoredOrRefused(Ignored):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        value = values[0] if values else "true"
        if self.dest == "checkpoint":
            harmless = not os.path.exists(value)  # Cicero would resume from it
        elif self.dest == "num_encoder_blocks":
            harmless = False
        else:
            harmless = _is_on(self, value) == (self.dest != "use_agent_power")
        if not harmless:
            raise InputError(f"{option_string} {value} cannot be obeyed: {self.const}")
        super().__call__(parser, namespace, values, option_string)


def _is_on(action: argparse.Action, value: str) -> bool:
    try:
        return boolean(value)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentError(action, str(error)) from error


def add(parser: Parser) -> None:
    flag = parser.group("Cicero's other options", "train prepare")
    mixed_help = "false is --precision tf32; true leaves it auto"
    flag("--auto_mixed_precision", role=LAUNCH, action=Switch, default=None, help=mixed_help)
    flag("--teacher_force", role=LAUNCH, type=amount, default=1.0, help="share of teacher-forced steps; must be 1")
    parser.ignore(IGNORED)
    for name, reason in IGNORED_OR_REFUSED.items():
        parser.add_argument(name, action=_IgnoredOrRefused, const=reason)


def apply(args: Namespace) -> None:
    if args.teacher_force != 1:
        raise InputError("--teacher_force must be 1: training is always teacher-forced")
    if args.auto_mixed_precision is False and "precision" not in args.given:
        args.precision = "tf32"


def warn_of_unused(args: Namespace) -> None:
    """Only of typed flags: a config may hold them for other settings."""
    lstm = "lstm_size lstm_layers lstm_dropout order_emb_size relfeat_output"
    transformer = (
        "inner_dim decoder_num_blocks decoder_num_heads decoder_ff_channels decoder_activation decoder_dropout "
        "decoder_layerdrop extra_normalization featurize_input share_input_output_features explicit_location_input "
        "positional_encoding"
    )
    value = (
        "value_decoder_use_weighted_pool value_decoder_extract_from_encoder value_decoder_activation value_dropout "
        "value_decoder_init_scale value_softmax value_loss_use_cross_entropy value_decoder_clip_grad_norm value_dir"
    )
    policy = f"{lstm} {transformer} decoder featurize_output tactics_size shuffle_locs"
    warn_of_idle(args, [
        (args.has_policy, transformer if args.decoder == "lstm" else lstm, f"--decoder is {args.decoder}"),
        (not args.has_policy, policy, "the model has no policy"),
        (not args.has_value, value, "the model has no value head"),
        (args.val_set_path or args.skip_validation, "val_set_pct", "no games are held out"),
        (args.data_dir or args.train_set_path, "demo_games", "real games are named"),
    ])  # fmt: skip
