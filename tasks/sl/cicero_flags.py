"""Options of Cicero's trainer that have no counterpart here or another form, and those that a setting leaves idle."""

from argparse import Namespace

from common.errors import InputError
from common.flags import Parser, Switch, amount, warn_of_idle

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
    parser.ignore(IGNORED)


def apply(args: Namespace) -> None:
    if args.teacher_force != 1:
        raise InputError("--teacher_force must be 1: training is always teacher-forced")
    if args.auto_mixed_precision is False and "precision" not in args.given:
        args.precision = "fp32"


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
    other_schedule = "warmup_steps" if args.schedule == "epoch" else "warmup_epochs lr_decay"
    warn_of_idle(args, [
        (True, other_schedule, f"--schedule is {args.schedule}"),
        (args.has_policy, transformer if args.decoder == "lstm" else lstm, f"--decoder is {args.decoder}"),
        (not args.has_policy, policy, "the model has no policy"),
        (not args.has_value, value, "the model has no value head"),
        (args.val_set_path or args.skip_validation, "val_set_pct", "no games are held out"),
        (not args.data_dir, "train_set val_set", "there is no --data_dir"),
        (args.data_dir or args.train_set_path, "demo_games", "real games are named"),
    ])  # fmt: skip
