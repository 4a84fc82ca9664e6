"""Diplomacy policy and value from recorded games, after Cicero's base strategy model. Manual: docs/sl.md.

    python train_sl.py --config demo
    torchrun --standalone --nproc_per_node 2 train_sl.py --config droidippy --data_dir games
    python train_sl.py predict --model runs/train_sl/droidippy --input game.json --svg board.svg
    python train_sl.py play --model runs/train_sl/droidippy --search --opponent greedy

The model is that of Bakhtin et al. 2022 (arXiv 2210.05492). A row is one power's orders in one position, and a step
is one of them. Shapes: B positions; L tokens of each (81 locations, 7 powers, 1 for the whole); D width; H heads;
E head size; S steps of all rows, end to end; T those of the longest row; K steps being scored; C their candidates,
end to end; W the most that one of them has.
"""

import functools
import itertools
import json
import math
import random
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common import devices, distributed, gradients, schedules
from common.attention import KeyValues, Packed, attend
from common.batches import Epochs, chunks, keyed_rng, seed_everything, seed_noise, shard
from common.cli import command, config, flags
from common.cli.errors import InputError
from common.cli.flags import (
    Switch,
    amount,
    fraction,
    non_negative_int,
    optional,
    positive_float,
    positive_int,
    unset_if_negative,
)
from common.cli.roles import FREE, LAUNCH, MODEL, TRAINING, VALIDATION, Role
from common.cli.shared import add_run_flags
from common.data import limits
from common.devices import compilable
from common.distributed import World
from common.dropout import dropout
from common.evaluation import map_batches
from common.loading import Loader
from common.logs import Tally, describe, log
from common.losses import LossTerms
from common.optim import Muon
from common.run import Run
from common.storage import checkpoints, records, stored, test_scores
from common.storage.stored import Checkpoint
from common.storage.test_scores import Scored
from tasks.sl import (
    advice,
    bots,
    checkpoint_io,
    cicero_flags,
    data,
    demo,
    features,
    lookahead,
    pictures,
    predict_io,
    probe,
    reading,
    replay,
    scoring,
    seats,
    sources,
    splits,
    tournament,
    views,
)
from tasks.sl.batch import Batch, Choices, Orders, input_widths
from tasks.sl.board import FIRST_YEAR, LOCATIONS, POWERS, geography
from tasks.sl.features import Plan, order_tables
from tasks.sl.orders import KINDS, NO_ORDER, STATIC_FEATURES, vocabulary
from tasks.sl.positions import Position
from tasks.sl.views import View

# Flags ---------------------------------------------------------------------------------------------------------------
# A new flag needs no `role`. Giving it one (common/cli/roles.py) lets runs that differ in it share their cache.

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__, list(VERBS))
    training = "train prepare"
    with_data = "train prepare eval"
    probability = flags.number(float, "a share from 0 to 1", lambda value: 0 <= value <= 1)
    part = flags.number(float, "a share between 0 and 1", lambda value: 0 < value < 1)
    search_size = flags.number(int, "a whole number from 1 to 10,000", lambda value: 1 <= value <= 10_000)
    activation: dict[str, Any] = {"type": str.lower, "choices": list(ACTIVATIONS)}
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "reads": False}
    # fmt: off
    flag = parser.group("model and output", "eval predict play replay")
    flag("--model", role=LAUNCH, reads=True, if_unread="to start from its weights, give --init_from",
         help="checkpoint or run folder")
    flag("--output", role=LAUNCH, writes=True, default="-", help="file to write; - is standard output")
    flag = parser.group("input", "eval predict replay")
    flag("--input", role=LAUNCH, reads=True, nargs="+", if_unread=True,
         help="game files or folders [eval: the run's validation games; else standard input]")

    flag = parser.group("games", with_data)
    flag("--train_set_path", role=FREE, reads=True, nargs="+",
         help="files or folders of games to train on, in JSON or Droidippy text")
    flag("--val_set_path", role=FREE, reads=True, nargs="+",
         help="files or folders of games to validate on [val_set_pct of the training games]")
    flag("--val_set_pct", role=TRAINING, type=part, default=0.05,
         help="share of games held out if there is no validation set")
    flag("--data_dir", role=FREE, reads=True,
         help="folder of the sets; if nothing matches train_set, all but the held-out files are trained on")
    flag("--train_set", role=FREE, **several, default=["train*"],
         help="patterns for the names of the training files in --data_dir")
    flag("--val_set", role=FREE, **several, default=["val*", "dev*"],
         help="patterns for the names of the validation files in --data_dir")
    flag("--limit_n_games", role=VALIDATION, type=optional(unset_if_negative), if_unread=True,
         help="read only so many games of each set")
    flag("--metadata_path", role=FREE, reads=True,
         help="JSON of game id -> press_type, and power -> logit_rating and total")
    flag("--value_dir", role=FREE, reads=True,
         help="folder of game_<id>.json with each phase's values, in place of final scores")
    flag("--skip_unreadable", role=VALIDATION, action=Switch,
         help="score the games that can be read, and count the others")
    flag("--demo_games", role=TRAINING, type=optional(positive_int),
         help="train on so many synthetic games if none are named")
    flag("--num_dataloader_workers", role=LAUNCH, type=optional(positive_int),
         help="processes that prepare games [one for each core]")

    flag = parser.group("rows", with_data)
    flag("--missing_orders", role=TRAINING | Role.FIXED, type=str.lower, choices=("drop", "hold", "skip"),
         default="drop", help="drop a training row in which a unit has no order, let it hold, or do so without a loss")
    flag("--valid_missing_orders", role=VALIDATION, type=str.lower, choices=("skip", "hold", "drop"),
         help="in validation and eval, skip a unit with no order, let it hold, or drop all unsound rows [skip]")
    flag("--return_hold_for_invalid", role=VALIDATION, action=Switch,
         help="an order outside the vocabulary counts as a hold")
    flag("--waive_builds", role=VALIDATION, action=Switch,
         help="keep rows that leave builds unused, and let the model do so")
    flag("--exclude_n_holds", role=VALIDATION, type=unset_if_negative,
         help="drop rows of at least so many orders that are all holds")
    flag("--min_rating_percentile", role=VALIDATION, type=probability, default=0.0,
         help="drop players rated below this share of seats")
    flag("--min_total_games", role=VALIDATION, type=amount, default=0.0, help="drop players with fewer games")
    flag("--only_with_min_final_score", role=VALIDATION, type=non_negative_int, default=0,
         help="drop powers that end with fewer centres")

    flag = parser.group("inputs of the model", training)
    flag("--input_version", role=MODEL, type=int, choices=(1, 2, 3), default=3,
         help="Cicero's version of the board's channels: 1 does not mark home centres, and 2 is as 3")
    flag("--use_history", role=MODEL, action=Switch, default=True,
         help="show the model the last movement phase's board, and the orders since")
    flag("--use_year", role=MODEL, action=Switch, help="show the model the year")
    flag("--use_player_ratings", role=MODEL, action=Switch, help="show the model each player's rating percentile")
    flag("--use_counts", role=MODEL, action=Switch, help="show the model counts of centres, units and neighbours")
    flag("--with_order_conditioning", role=MODEL, action=Switch, help="add an input for orders of the present phase")
    flag("--prev_order_emb_size", role=MODEL, type=positive_int, default=20, help="width of an order among the inputs")
    flag("--featurize_prev_orders", role=MODEL, action=Switch, help="add the static features of orders in the inputs")

    flag = parser.group("encoder", training)
    flag("--inter_emb_size", role=MODEL, type=positive_int, default=120, help="half the encoder's width")
    flag("--num_blocks", role=MODEL, type=positive_int, default=10, help="layers of the encoder")
    flag("--num_heads", role=MODEL, type=positive_int, default=8, help="attention heads of the encoder")
    flag("--ff_channels", role=MODEL, type=optional(positive_int), help="the encoder's feed-forward width [its width]")
    flag("--activation", role=MODEL, **activation, default="relu",
         help="activation in the encoder's feed-forward blocks")
    flag("--norm_first", role=MODEL, action=Switch, help="pre-norm layers, also in the transformer decoder")
    flag("--distance_bias", role=MODEL, action=Switch, help="each head learns a bias for each distance on the board")
    flag("--encoder_dropout", role=TRAINING, type=fraction, default=0.0,
         help="the encoder's dropout, on attention weights, activations and each block's output")
    flag("--encoder_layerdrop", role=TRAINING, type=fraction, default=0.0,
         help="chance that a forward pass skips a layer of the encoder")
    flag("--pad_spatial_size_to_multiple", role=MODEL, type=positive_int, default=1,
         help="add blank tokens up to a multiple of this")

    flag = parser.group("policy", training)
    flag("--has_policy", role=MODEL, action=Switch, default=True, help="predict orders; if false, only values")
    flag("--decoder", role=MODEL, type=str.lower, choices=("lstm", "transformer"), default="lstm",
         help="what decodes the orders")
    flag("--featurize_output", role=MODEL, action=Switch, help="also score a candidate order by its parts")
    flag("--tactics_size", role=MODEL, type=non_negative_int, default=0,
         help="width of a network that judges each candidate order; 0 is none")
    flag = parser.group("LSTM decoder", training)
    flag("--lstm_size", role=MODEL, type=positive_int, default=200, help="width of the LSTM")
    flag("--lstm_layers", role=MODEL, type=positive_int, default=1, help="layers of the LSTM")
    flag("--lstm_dropout", role=TRAINING, type=fraction, default=0.0,
         help="dropout on the LSTM's input and output, with one mask for a row")
    flag("--order_emb_size", role=MODEL, type=positive_int, default=80,
         help="width of an order that is fed back to the LSTM")
    flag("--relfeat_output", role=MODEL, action=Switch,
         help="also score a candidate order by what is at, and ordered at, its two ends")
    flag = parser.group("transformer decoder", training)
    flag("--inner_dim", role=MODEL, type=positive_int, default=256, help="width of the transformer decoder")
    flag("--decoder_num_blocks", role=MODEL, type=positive_int, default=4, help="layers of the transformer decoder")
    flag("--decoder_num_heads", role=MODEL, type=positive_int, default=8, help="the decoder's attention heads")
    flag("--decoder_ff_channels", role=MODEL, type=positive_int, default=512, help="the decoder's feed-forward width")
    flag("--decoder_activation", role=MODEL, **activation, default="gelu",
         help="activation in the decoder's feed-forward blocks")
    flag("--decoder_dropout", role=TRAINING, type=fraction, default=0.2,
         help="the decoder's dropout, on attention weights, activations and each block's output")
    flag("--decoder_layerdrop", role=TRAINING, type=fraction, default=0.0,
         help="chance that a forward pass skips a layer of the decoder")
    flag("--extra_normalization", role=MODEL, action=Switch,
         help="layer norms on each of the decoder's attention outputs and activations")
    flag("--featurize_input", role=MODEL, action=Switch, help="add the parts of an order that is fed back")
    flag("--share_input_output_features", role=MODEL, action=Switch, default=True,
         help="one table of orders' parts for the decoder's input and output")
    flag("--explicit_location_input", role=MODEL, action=Switch,
         help="add the encoding of a step's location to its input")
    flag("--positional_encoding", role=MODEL, action=Switch, help="add a learned position to each step's input")

    flag = parser.group("value", training)
    flag("--has_value", role=MODEL, action=Switch, default=True, help="predict final scores; if false, only orders")
    flag("--value_decoder_use_weighted_pool", role=MODEL, action=Switch,
         help="the value head pools the tokens, instead of flattening them")
    flag("--value_decoder_extract_from_encoder", role=MODEL, action=Switch,
         help="the value head reads one logit from each power's token")
    flag("--value_decoder_activation", role=MODEL, **activation, default="relu",
         help="activation of the value head's hidden layer")
    flag("--value_dropout", role=TRAINING, type=fraction, default=0.0,
         help="dropout before the value head's last layer")
    flag("--value_decoder_init_scale", role=TRAINING, type=positive_float, default=0.01,
         help="gain of the initial weights of the value head's last layer")
    flag("--value_softmax", role=MODEL, action=Switch, help="values by softmax, instead of normalised squares")

    flag = parser.group("loss", with_data)
    flag("--value_loss_weight", role=VALIDATION, type=probability, default=0.7,
         help="weight of the value loss; the policy loss has the rest")
    flag("--value_loss_use_cross_entropy", role=VALIDATION, action=Switch,
         help="the value loss is a cross-entropy, instead of a squared error")
    flag("--value_horizon", role=VALIDATION, type=optional(positive_float),
         help="values are of a game that stops at random, after so many years on average [it is played out]")
    flag("--num_scoring_systems", role=VALIDATION, type=int, choices=(1, 2), default=1,
         help="1 learns sum-of-squares scores, and 2 mixes them with draw size")

    flag = parser.group("augmentation", training)
    flag("--training_permute_powers", role=TRAINING, action=Switch, help="relabel the powers at random")
    flag("--shuffle_locs", role=TRAINING, action=Switch, help="decode each row's units in a random order")
    flag("--all_powers", role=TRAINING | Role.FIXED, action=Switch,
         help="a row of moves or retreats has the units of all powers")
    flag("--all_powers_add_single_chances", role=TRAINING | Role.FIXED, type=amount, default=0.0,
         help="odds, to 1, that --all_powers keeps only one power")
    flag("--all_powers_add_double_chances", role=TRAINING, type=amount, default=0.0,
         help="odds, to 1, that --all_powers keeps only two powers")
    flag("--power_conditioning_prob", role=TRAINING, type=probability, default=0.0,
         help="chance that a row of all powers is shown some powers' true orders")
    flag("--power_conditioning_min_num_power", role=TRAINING, type=non_negative_int, default=1,
         help="fewest powers whose true orders are shown")
    flag("--power_conditioning_max_num_power", role=TRAINING, type=non_negative_int, default=1,
         help="most powers whose true orders are shown")

    flag = parser.group("optimisation", training)
    flag("--batch_size", role=TRAINING, type=positive_int, default=500, help="rows of an update, over all processes")
    flag("--minor_phase_share", role=TRAINING, type=probability, default=1.0,
         help="share of retreats and adjustments that an epoch uses")
    flag("--optimizer", role=TRAINING, type=str.lower, choices=("adam", "muon"), default="adam",
         help="optimiser; muon takes the hidden matrices, and leaves the rest to Adam")
    flag("--adam_beta1", role=TRAINING, type=fraction, default=0.9, help="Adam's decay rate for the gradient")
    flag("--adam_beta2", role=TRAINING, type=fraction, default=0.99, help="Adam's decay rate for the gradient's square")
    flag("--weight_decay", role=TRAINING, type=amount, default=0.0, help="decoupled weight decay of the matrices")
    flag("--lr", role=TRAINING, type=amount, default=2e-3, help="peak learning rate")
    flag("--schedule", role=TRAINING, type=str.lower, choices=("epoch", *schedules.SHAPES), default="epoch",
         help="shape of the rate: epoch follows lr_decay and warmup_epochs; the others warmup_steps and decay_steps")
    flag("--lr_decay", role=TRAINING, type=probability, default=0.99, help="factor on the rate with each epoch")
    flag("--warmup_epochs", role=TRAINING, type=non_negative_int, default=0, help="epochs of linear warm-up")
    flag("--warmup_steps", role=TRAINING, type=non_negative_int, default=0, help="updates of linear warm-up")
    flag("--decay_steps", role=TRAINING, type=optional(positive_int),
         help="update at which a linear or cosine rate reaches 0 [the first launch's limit]")
    flag("--value_decoder_clip_grad_norm", role=TRAINING, type=amount, default=0.5,
         help="largest gradient norm of the value head; 0 is off")
    flag("--clip_grad_norm", role=TRAINING, type=amount, default=0.5,
         help="largest gradient norm of the whole model, after the value head is clipped; 0 is off")

    flag = parser.group("limits, validation and kept models", training)
    flag("--num_epochs", "--max_epochs", role=FREE, type=non_negative_int, default=400,
         help="most epochs in the whole run")
    flag("--epoch_max_batches", role=TRAINING, type=optional(positive_int), help="end each epoch after so many updates")
    flag("--log_every", role=FREE, type=positive_int, default=10, help="updates between training records")
    flag("--skip_validation", role=VALIDATION, action=Switch, help="hold no games out, and keep no bests")
    flag("--periodic_every", role=FREE, type=optional(positive_int), default=10,
         help="epochs between periodic-<epoch>.pth, or none")
    flag("--periodic_limit", role=FREE, type=positive_int, default=40, help="how many of the periodic-<epoch>.pth stay")

    flag = parser.group("evaluation", "eval")
    flag("--picture", role=LAUNCH, writes=True, if_unread=True,
         help="draw the accuracy by province to this .png, .svg or .pdf file")
    flag("--decode", role=LAUNCH, action=Switch, if_unread=True,
         help="also score single orders as DipNet does, teacher-forced and decoded")
    flag = functools.partial(parser.group("choosing orders", "predict play"), if_unread=True)
    flag("--temperature", role=LAUNCH, type=amount,
         help="temperature of sampling; 0 takes the likeliest order [play 0.1; predict 0, or with top_p 1]")
    flag("--top_p", role=LAUNCH, type=probability, default=1.0,
         help="sample among the likeliest orders that have this much probability together")
    flag("--joint", role=LAUNCH, action=Switch, default=None,
         help="decode all powers in one row [if the model never saw single ones]")
    flag("--press", role=LAUNCH, action=Switch, default=None,
         help="whether players can talk [as the game says, if the model knows]")
    flag("--scoring", role=LAUNCH, type=str.lower, choices=("sos", "dss"),
         help="the game is scored by sum of squares or by draw size [as the game says]")
    flag = functools.partial(parser.group("search", "predict play"), if_unread=True)
    flag("--search", role=LAUNCH, action=Switch, help="choose moves by solving the game of one phase")
    flag("--value_model", role=LAUNCH, reads=True, help="model that values positions in search [the one that searches]")
    flag("--search_candidates", role=LAUNCH, type=search_size, default=24,
         help="most order sets that a searching power chooses among; twice as many are sampled")
    flag("--search_rival_candidates", role=LAUNCH, type=search_size, default=8,
         help="the same for each other power")
    flag("--search_iterations", role=LAUNCH, type=positive_int, default=24,
         help="iterations of the solver; each tries all candidates of the searching powers and of one rival")
    flag("--search_temperature", role=LAUNCH, type=positive_float, default=0.75,
         help="temperature at which candidates are sampled")
    flag("--search_lambda", role=LAUNCH, type=amount, default=0.0,
         help="piKL's pull towards the policy, in score for each nat; 0 is regret matching")
    flag = parser.group("prediction", "predict")
    flag("--power", role=LAUNCH, type=str.upper, choices=POWERS, if_unread=True,
         help="advise only this power, in a table unless --output is .json or .jsonl")
    flag("--phase", role=LAUNCH, reads=False, type=str.upper, if_unread=True,
         help="phase to give orders for, such as F1903M [each game's last]")
    flag("--force", role=LAUNCH, **several, if_unread=True,
         help="orders to take as given, such as 'A PAR - BUR'")
    flag("--alternatives", role=LAUNCH, type=non_negative_int, default=0,
         help="also list so many other orders for each unit")
    flag("--svg", role=LAUNCH, writes=True, if_unread=True,
         help="draw the board with the orders to this file")
    flag = parser.group("playing", "play")
    flag("--opponent", role=LAUNCH, reads=seats.paths_in, default="self", if_unread=True,
         help="who has the six other powers: self (without search), search, random, greedy, MODEL, search:MODEL "
              "or file.py:function")
    flag("--players", role=LAUNCH, reads=seats.paths_in, nargs="+", if_unread=True,
         help="such names for all seven seats; or two, for one against six")
    flag("--games", role=LAUNCH, type=positive_int, default=42,
         help="games to play; each seat takes the powers in turn")
    flag("--last_year", role=LAUNCH, type=positive_int, default=1935,
         help="a game that nobody has won stops after this year")
    flag("--save_games", role=LAUNCH, writes=True, if_unread=True,
         help="write the games to this file, one a line, in the diplomacy package's format")
    flag = parser.group("replaying", "replay")
    flag("--game", role=LAUNCH, reads=False, if_unread=True, help="id or number of the game, if the input has several")
    # fmt: on
    add_run_flags(parser, seed=0, max_steps=None, micro_batch_unit="positions [CPU 32, GPU 512]", aliases={})
    parser.verbs_of["seed"] += ["predict", "play"]
    parser.verbs_of["resume"] += ["play"]
    cicero_flags.add(parser)
    return parser


def parse_args(argv: Sequence[str], warn_unused: bool = True) -> Namespace:
    args = config.parse(make_parser(), argv, "sl", warn_unused)
    cicero_flags.apply(args)
    searches = any(map(seats.searches, seats.names(args))) if args.verb == "play" else args.search
    if not searches and (idle := sorted(args.typed & {"value_model", *flags.starting_with(args, "search_")})):
        raise InputError(f"--{idle[0]} is for search; give --search too")
    if args.output.lower().endswith((".csv", ".tsv")):
        raise InputError("--output is written as JSON; name a .json or .jsonl file")
    if args.last_year < FIRST_YEAR:
        raise InputError(f"--last_year is before {FIRST_YEAR}")
    return args


def finalize_args(args: Namespace, device: torch.device) -> Namespace:
    """Fill in the settings whose defaults follow from others, and refuse those that contradict each other."""
    if args.ff_channels is None:
        args.ff_channels = 2 * args.inter_emb_size
    if args.micro_batch is None:
        args.micro_batch = 32 if device.type == "cpu" else 512
    subsampled = args.all_powers_add_single_chances or args.all_powers_add_double_chances
    conditioned = args.power_conditioning_prob
    lstm = args.decoder == "lstm"
    has_loss = (args.has_policy and args.value_loss_weight < 1) or (args.has_value and args.value_loss_weight > 0)
    for is_wrong, message in [
        (args.top_p < 1 and args.temperature == 0, "--top_p needs a --temperature above 0"),
        (args.picture and args.picture.lower()[-4:] not in (".png", ".svg", ".pdf"), "--picture is .png, .svg or .pdf"),
        (2 * args.inter_emb_size % args.num_heads, "--num_heads must divide the width, which is 2 * inter_emb_size"),
        (not lstm and args.inner_dim % args.decoder_num_heads, "--decoder_num_heads must divide --inner_dim"),
        (not (args.has_policy or args.has_value), "a model needs --has_policy or --has_value"),
        (not has_loss, "that --value_loss_weight leaves the model's only head without a loss"),
        (lstm and args.relfeat_output and not args.featurize_output, "--relfeat_output needs --featurize_output"),
        (args.value_decoder_use_weighted_pool and args.value_decoder_extract_from_encoder,
         "choose --value_decoder_use_weighted_pool or --value_decoder_extract_from_encoder"),
        ((subsampled or conditioned) and not args.all_powers, "sub-sampling and power conditioning need --all_powers"),
        (conditioned and not args.with_order_conditioning, "--power_conditioning_prob needs --with_order_conditioning"),
        (args.power_conditioning_min_num_power > args.power_conditioning_max_num_power,
         "--power_conditioning_min_num_power is above --power_conditioning_max_num_power"),
        (args.use_player_ratings and args.verb == "train" and not args.metadata_path,
         "--use_player_ratings needs --metadata_path"),
        (args.typed & {"train_set", "val_set"} and not args.data_dir,
         "--train_set and --val_set are patterns within --data_dir; files are --train_set_path and --val_set_path"),
        (args.limit_n_games == 0, "--limit_n_games 0 leaves no game"),
        (args.decode and not args.has_policy, "--decode scores orders, and this model has no policy"),
    ]:  # fmt: skip
        if is_wrong:
            raise InputError(message)
    return args


# Model ---------------------------------------------------------------------------------------------------------------

PLACES = len(LOCATIONS)
FARTHEST = 5  # the distance bias treats all longer distances as this one
MOST_STEPS = PLACES


class Attention(nn.Module):
    """Multi-head attention (Vaswani et al. 2017), of tokens (B, L, D) or of steps (S, D)."""

    def __init__(self, width: int, heads: int, drop: float, extra_norm: bool) -> None:
        super().__init__()
        self.heads = heads
        self.drop = drop
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width) if extra_norm else nn.Identity()

    def project_kv(self, tokens: Tensor) -> KeyValues:
        """Of tokens (B, L, D), which every query may see."""
        keys, values = self.key_value(tokens).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (B, H, L, E)
        positions = torch.arange(tokens.size(1), device=tokens.device).expand(len(tokens), -1)
        return KeyValues(keys, values, positions)

    def forward(
        self, x: Tensor, steps: Packed | None = None, encoded: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Tokens attend to each other. Each of the `steps` attends to `encoded`, or else to those before it."""
        drop = self.drop if self.training else 0.0
        if steps is None:
            key_values = self.project_kv(x)
            queries = self.query(x).unflatten(2, (self.heads, -1)).transpose(1, 2)  # (B, H, L, E)
            attended = attend(queries, key_values, drop, bias).transpose(1, 2).flatten(2)  # (B, L, D)
        else:
            (queries,) = steps.split_heads(self.query(x), self.heads)  # (sequences, H, their most steps, E)
            if encoded is None:
                key_values = steps.key_values(*steps.split_heads(self.key_value(x), self.heads, parts=2))
            else:
                key_values = self.project_kv(encoded)
            attended = steps.merge_heads(attend(queries, key_values, drop, bias))  # (S, D)
        return self.norm(self.out(attended))


class Layer(nn.Module):
    """A transformer layer: of the encoder, (B, L, D) -> (B, L, D), or with `cross` of the decoder, (S, D) -> (S, D)."""

    def __init__(self, args: Namespace, cross: bool) -> None:
        super().__init__()
        if cross:
            width = args.inner_dim
            heads = args.decoder_num_heads
            hidden = args.decoder_ff_channels
            self.drop = args.decoder_dropout
            self.activation = ACTIVATIONS[args.decoder_activation]
        else:
            width = 2 * args.inter_emb_size
            heads = args.num_heads
            hidden = args.ff_channels
            self.drop = args.encoder_dropout
            self.activation = ACTIVATIONS[args.activation]
        extra_norm = cross and args.extra_normalization
        attentions = 2 if cross else 1
        self.norm_first = args.norm_first
        self.attentions = nn.ModuleList(Attention(width, heads, self.drop, extra_norm) for _ in range(attentions))
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)
        self.hidden_norm = nn.LayerNorm(hidden) if extra_norm else nn.Identity()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(attentions + 1))

    def feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.hidden_norm(self.activation(self.up(x)))
        return self.down(dropout(hidden, self.drop, self.training))

    def residual(self, x: Tensor, norm: nn.Module, block: Callable[..., Tensor], **context: Any) -> Tensor:
        if self.norm_first:
            return x + dropout(block(norm(x), **context), self.drop, self.training)
        return norm(x + dropout(block(x, **context), self.drop, self.training))

    def forward(
        self, x: Tensor, bias: Tensor | None, batch: Batch | None = None, encoded: Tensor | None = None
    ) -> Tensor:
        """The decoder's layers are given the `batch`, and the `encoded` tokens (B, L, D)."""
        if batch is None:
            x = self.residual(x, self.norms[0], self.attentions[0], bias=bias)
        else:
            x = self.residual(x, self.norms[0], self.attentions[0], steps=batch.steps, bias=bias)
            # All rows of a position read the same keys and values.
            x = self.residual(x, self.norms[1], self.attentions[1], steps=batch.by_position, encoded=encoded)
        return self.residual(x, self.norms[-1], self.feed_forward)


def static_features(orders: Tensor) -> Tensor:
    """(n,) -> (n, 182) one-hots of source, destination, unit type, kind and inner kind."""
    zeros = torch.zeros(len(orders), STATIC_FEATURES + 1, device=orders.device)
    return zeros.scatter_(1, order_tables(orders.device).static[orders], 1.0)[:, :-1]


def order_embedding(width: int, std: float = 0.1) -> nn.Embedding:
    table = nn.Embedding(len(vocabulary()), width, padding_idx=NO_ORDER)
    table.weight.data *= std
    return table


class Encoder(nn.Module):
    """A batch -> its tokens (B, L, D), by a transformer over the locations, the powers and the whole position."""

    distances: Tensor  # (kinds of distance, L * L) one-hots

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args = args
        width = 2 * args.inter_emb_size
        location_inputs, power_inputs, overall_inputs = input_widths(args)
        self.locations = nn.Linear(location_inputs, width)
        self.powers = nn.Linear(power_inputs, width)
        self.overall = nn.Linear(overall_inputs, width)
        self.order_embedding = order_embedding(args.prev_order_emb_size)
        order_width = args.prev_order_emb_size + (STATIC_FEATURES if args.featurize_prev_orders else 0)
        self.previous_orders = nn.Linear(order_width, width, bias=False)
        self.current_orders = nn.Linear(order_width, width, bias=False) if args.with_order_conditioning else None
        multiple = args.pad_spatial_size_to_multiple
        self.length = math.ceil((PLACES + len(POWERS) + 1) / multiple) * multiple  # L
        self.mix = nn.Linear(width, width, bias=False)
        self.position = nn.Parameter(torch.randn(self.length, width) * 0.1)
        self.layers = nn.ModuleList(Layer(args, cross=False) for _ in range(args.num_blocks))
        self.norm = nn.LayerNorm(width) if args.norm_first else nn.Identity()

        distances = torch.full((self.length, self.length), FARTHEST + 1)  # the last kind is for the other tokens
        distances[:PLACES, :PLACES] = torch.from_numpy(geography().distance).clamp(max=FARTHEST)
        self.register_buffer("distances", F.one_hot(distances.flatten(), FARTHEST + 2).T.float(), persistent=False)
        # At first the heads range from looking only at neighbours to looking everywhere.
        near = -torch.linspace(3, 0, args.num_heads)[:, None] * torch.tensor([0, *range(FARTHEST), 1.0])
        self.distance_bias = nn.Parameter(near.repeat(args.num_blocks, 1, 1)) if args.distance_bias else None

    def attention_bias(self, layer: int) -> Tensor | None:
        if self.distance_bias is None:
            return None
        return (self.distance_bias[layer] @ self.distances).view(1, -1, self.length, self.length)  # (1, H, L, L)

    def add_orders(self, tokens: Tensor, orders: Orders, linear: nn.Linear) -> Tensor:
        """Each order enters at the location of its unit."""
        x = self.order_embedding(orders.ids)
        if self.args.featurize_prev_orders:
            x = torch.cat([x, static_features(orders.ids)], dim=1)
        return tokens.flatten(0, 1).index_add(0, orders.at, linear(x)).view_as(tokens)

    @compilable
    def forward(self, batch: Batch) -> Tensor:
        places = self.locations(batch.locations)  # (B, 81, D)
        places = self.add_orders(places, batch.previous_orders, self.previous_orders)
        if self.current_orders:
            places = self.add_orders(places, batch.current_orders, self.current_orders)
        powers = self.powers(batch.powers)  # (B, 7, D)
        overall = self.overall(batch.overall)[:, None]  # (B, 1, D)
        x = self.mix(torch.cat([places, powers, overall], dim=1))
        x = F.pad(x, (0, 0, 0, self.length - x.size(1))) + self.position  # (B, L, D)
        for number, layer in enumerate(self.layers):
            if self.training and self.args.encoder_layerdrop and random.random() < self.args.encoder_layerdrop:
                continue
            x = layer(x, self.attention_bias(number))
        return self.norm(x)


def read_locations(encoded: Tensor, batch: Batch) -> Tensor:
    """(S, D) the encoding of each step's location; in an adjustment, the sum over all where its power can act."""
    places = encoded[:, :PLACES]
    return torch.cat([places, batch.adjustable @ places], dim=1).flatten(0, 1).index_select(0, batch.steps.ids)


def pick(table: Tensor, step: Tensor, columns: Tensor) -> Tensor:
    """table[step, columns] of (S, n), summed over the columns (C, m) of each candidate. Column n counts as 0."""
    index = step[:, None] * (table.size(1) + 1) + columns
    return F.pad(table, (0, 1)).flatten().gather(0, index.flatten()).view_as(index).sum(1)


class LSTMDecoder(nn.Module):
    """Tokens and the orders chosen so far -> the state of each step (S, .), and the logit of each candidate (C,).

    Each linear term of a logit is computed once for a step, as a small table in which its candidates are looked up.
    """

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args = args
        width = args.lstm_size
        encoder_width = 2 * args.inter_emb_size
        self.order_embedding = order_embedding(args.order_emb_size)
        self.lstm = nn.LSTM(encoder_width + args.order_emb_size, width, args.lstm_layers)
        self.candidate_embedding = order_embedding(width, std=0.01)
        if args.featurize_output:
            self.order_features = nn.Linear(STATIC_FEATURES, args.order_emb_size, bias=False)
            self.feature_scores = nn.Linear(width, STATIC_FEATURES)
        if args.relfeat_output:
            self.place_queries = nn.Linear(width, 2 * encoder_width)  # for a candidate's source and its destination
            self.order_queries = nn.Linear(width, 2 * args.order_emb_size)
            nn.init.zeros_(self.place_queries.weight)
            nn.init.zeros_(self.place_queries.bias)

    def embed(self, orders: Tensor) -> Tensor:
        x = self.order_embedding(orders)
        if self.args.featurize_output:
            x = x + self.order_features(static_features(orders))
        return x

    def drop_by_row(self, x: Tensor, steps: Packed) -> Tensor:
        """Dropout on (S, .) with one mask for all steps of a row (Gal and Ghahramani 2016)."""
        if not (self.training and self.args.lstm_dropout):
            return x
        masks = dropout(x.new_ones(len(steps.lengths), x.size(1)), self.args.lstm_dropout)
        return x * masks[steps.rows]

    def forward(self, encoded: Tensor, batch: Batch, plan: Plan, choices: Choices) -> tuple[Tensor, Tensor]:
        x = torch.cat([read_locations(encoded, batch), self.embed(plan.previous)], dim=1)  # (S, .)
        x = self.drop_by_row(x, batch.steps)
        with torch.autocast(x.device.type, enabled=False):  # on a GPU, autocast would take fp16 even under bf16
            outputs, _ = self.lstm(PackedSequence(x.float().index_select(0, batch.by_time), batch.rows_at_time))
        states = self.drop_by_row(outputs.data.index_select(0, batch.by_row), batch.steps)

        logits = (states.index_select(0, choices.step) * self.candidate_embedding(choices.orders)).sum(1)
        if self.args.featurize_output:
            logits = logits + pick(self.feature_scores(states), choices.step, plan.tables.static[choices.orders])
        if self.args.relfeat_output:
            logits = logits + self.relation_logits(encoded, states, batch, plan, choices)
        return states, logits

    def relation_logits(self, encoded: Tensor, states: Tensor, batch: Batch, plan: Plan, choices: Choices) -> Tensor:
        """(C,) from a candidate's source and destination: the token there, and the order that its unit was given."""
        (queries,) = batch.by_position.split_heads(self.place_queries(states), 2)  # (B, 2, steps, D)
        scores = (queries.flatten(1, 2) @ encoded[:, :PLACES].mT).unflatten(1, (2, -1))
        place_scores = batch.by_position.merge_heads(scores).chunk(2, dim=1)  # (S, 81) for each end
        (queries,) = batch.steps.split_heads(self.order_queries(states), 2)  # (rows, 2, T, .)
        (chosen,) = batch.steps.split_heads(self.embed(plan.chosen), 1)
        order_scores = batch.steps.merge_heads(queries @ chosen.mT).chunk(2, dim=1)  # (S, T) for each end

        locations = plan.tables.source_location, plan.tables.destination_location
        provinces = plan.tables.source, plan.tables.destination
        terms = []
        for end in range(2):
            earlier_step = plan.column_at[choices.step, provinces[end][choices.orders]]
            terms.append(pick(place_scores[end], choices.step, locations[end][choices.orders, None]))
            terms.append(pick(order_scores[end], choices.step, earlier_step[:, None]))
        return torch.stack(terms).sum(0)


class TransformerDecoder(nn.Module):
    """Tokens and the orders chosen so far -> the state of each step (S, .), and the logit of each candidate (C,)."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args = args
        width = args.inner_dim
        self.project = nn.Linear(2 * args.inter_emb_size, width)
        self.order_embedding = order_embedding(width, std=0.01)
        self.power_embedding = nn.Embedding(len(POWERS), width)
        self.position = nn.Embedding(MOST_STEPS, width) if args.positional_encoding else None
        tables = args.featurize_input + args.featurize_output  # of the words in an order
        if args.share_input_output_features:
            tables = min(tables, 1)
        self.parts = nn.Parameter(torch.randn(tables, vocabulary().token_count, width) * 0.1) if tables else None
        self.layers = nn.ModuleList(Layer(args, cross=True) for _ in range(args.decoder_num_blocks))
        self.norm = nn.LayerNorm(width) if args.norm_first else nn.Identity()
        # linear(order) . h + bias(order) is order . query(h), which costs one product a step and not one a candidate.
        self.query = nn.Linear(width, width)

    def forward(self, encoded: Tensor, batch: Batch, plan: Plan, choices: Choices) -> tuple[Tensor, Tensor]:
        encoded = self.project(encoded)
        words = plan.tables.tokens  # (orders, words of one)
        x = self.order_embedding(plan.previous) + self.power_embedding(batch.step_powers)  # (S, .)
        if self.parts is not None and self.args.featurize_input:
            x = x + F.embedding(words[plan.previous], self.parts[0]).mean(1)
        if self.args.explicit_location_input:
            x = x + read_locations(encoded, batch)
        if self.position:
            x = x + self.position(batch.steps.positions)
        for layer in self.layers:
            if self.training and random.random() < self.args.decoder_layerdrop:
                continue
            x = layer(x, None, batch, encoded)
        states = self.norm(x)

        queries = self.query(states)
        logits = (queries.index_select(0, choices.step) * self.order_embedding(choices.orders)).sum(1)
        if self.parts is not None and self.args.featurize_output:
            logits = logits + pick(queries @ self.parts[-1].T, choices.step, words[choices.orders]) / words.size(1)
        return states, logits


class Tactics(nn.Module):
    """A second logit (C,) for each candidate, from who is at its ends and how it fits the orders chosen before it.

    The decoders can learn all this from the board, but need many more games to.
    """

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        state_width = args.lstm_size if args.decoder == "lstm" else args.inner_dim
        self.facts = nn.Linear(features.BOARD_FACTS + features.PLAN_FACTS + len(KINDS), args.tactics_size)
        self.places = nn.Linear(2 * args.inter_emb_size, 2 * args.tactics_size, bias=False)  # as source, destination
        self.states = nn.Linear(state_width, 2 * args.tactics_size)

    def forward(self, encoded: Tensor, states: Tensor, batch: Batch, plan: Plan, choices: Choices) -> Tensor:
        assert choices.facts is not None
        plan_facts = plan.facts(choices.orders, choices.step, batch.step_places)
        kind = F.one_hot(plan.tables.kind[choices.orders], len(KINDS))
        x = self.facts(torch.cat([choices.facts, plan_facts, kind], dim=1))  # (C, .)
        # A build has no ends, and so reads the token after the locations.
        places = self.places(encoded[:, : PLACES + 1]).view(-1, x.size(1))  # (B * 82 * 2, .)
        for end, province_of in enumerate((plan.tables.source, plan.tables.destination)):
            token = choices.position * (PLACES + 1) + province_of[choices.orders]
            x = x + places.index_select(0, 2 * token + end)
        context, weights = self.states(states).index_select(0, choices.step).chunk(2, dim=1)
        return (F.relu(x + context) * weights).sum(1)


class ValueHead(nn.Module):
    """Tokens (B, L, D) -> (B, 7), the logarithms of the powers' expected shares of the final score."""

    def __init__(self, args: Namespace, tokens: int) -> None:
        super().__init__()
        self.args = args
        width = 2 * args.inter_emb_size
        self.pool = nn.Linear(width, 1) if args.value_decoder_use_weighted_pool else None
        self.hidden = None
        if args.value_decoder_extract_from_encoder:
            self.out = nn.Linear(width, 1)
        else:
            self.hidden = nn.Linear(width if self.pool else tokens * width, width // 2)
            self.out = nn.Linear(width // 2, len(POWERS))
        bound = args.value_decoder_init_scale / math.sqrt(len(POWERS))
        nn.init.xavier_normal_(self.out.weight, gain=args.value_decoder_init_scale)
        nn.init.uniform_(self.out.bias, -bound, bound)

    @compilable
    def forward(self, encoded: Tensor) -> Tensor:
        x = encoded
        if self.pool:
            x = self.pool(x).softmax(1).mT @ x  # (B, 1, D)
        if self.hidden:
            x = ACTIVATIONS[self.args.value_decoder_activation](self.hidden(x.flatten(1)))
        else:
            x = x[:, PLACES : PLACES + len(POWERS)]  # (B, 7, D)
        logits = self.out(dropout(x, self.args.value_dropout, self.training)).flatten(1).float()  # (B, 7)
        if not self.args.value_softmax:  # shares in proportion to the squares
            logits = (logits.square() + 1e-20).log()
        return logits.log_softmax(1)


class Model(nn.Module):
    """An encoder with a policy and a value head. Training and sampling run the same `policy`."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args = args
        self.games_answered = 0  # by `predict`, whose samples move on from call to call
        self.encoder = Encoder(args)
        decoder = LSTMDecoder if args.decoder == "lstm" else TransformerDecoder
        self.decoder: Any = decoder(args) if args.has_policy else None
        self.tactics = Tactics(args) if args.has_policy and args.tactics_size else None
        self.value = ValueHead(args, self.encoder.length) if args.has_value else None

    @property
    def device(self) -> torch.device:
        return self.encoder.position.device

    @compilable
    def policy(self, encoded: Tensor, batch: Batch, chosen: Tensor, choices: Choices) -> Tensor:
        """(K, W) log-probabilities of the candidates, each step seeing the orders `chosen` (S,) before it."""
        plan = Plan(chosen, batch.steps)
        states, logits = self.decoder(encoded, batch, plan, choices)
        if self.tactics:
            logits = logits + self.tactics(encoded, states, batch, plan, choices)
        logits = logits.float().masked_fill(plan.repeats_a_unit(choices.orders, choices.step), -math.inf)  # (C,)
        padded = logits.new_full((choices.padded.numel(),), -math.inf).index_copy(0, choices.slot, logits)
        return padded.view_as(choices.padded).log_softmax(1)

    @torch.no_grad()
    def choose(self, encoded: Tensor, batch: Batch, temperature: float, top_p: float = 1.0) -> Tensor:
        """(S,) the batch's given orders, with those that it leaves open sampled one after another."""
        chosen = batch.given.clone()
        for choices in batch.open_steps():
            log_probs = self.policy(encoded, batch, chosen, choices)  # (K, W)
            log_probs, ranking = log_probs.sort(dim=1, descending=True, stable=True)
            rank = torch.zeros_like(ranking[:, :1])  # (K, 1)
            if temperature:
                probs = ((log_probs - log_probs[:, :1]) / temperature).softmax(1)
                in_nucleus = probs.cumsum(1) - probs <= top_p  # Holtzman et al. 2020
                cumulative = (probs * in_nucleus).cumsum(1)
                rank = (cumulative < batch.draws[choices.steps, None] * cumulative[:, -1:]).sum(1, keepdim=True)
            chosen[choices.steps] = choices.padded.gather(1, ranking.gather(1, rank))[:, 0]
        return chosen

    def probe_input(self) -> dict[str, Any]:
        """A made-up game, for the checks."""
        return probe.game()

    def probe(self, game: dict[str, Any]) -> Tensor:
        """Its log-probabilities and values. A stored model holds them, and code that gives others does not load it."""
        batch = Batch(probe.views_of(game), self.args, self.device)
        encoded = self.encoder(batch)
        outputs = []
        if self.decoder:
            outputs.append(self.policy(encoded, batch, batch.given, batch.scored()).flatten())
        if self.value:
            outputs.append(self.value(encoded).flatten())
        return torch.cat(outputs)


# Loss and optimisers -------------------------------------------------------------------------------------------------


def policy_losses(model: Model, encoded: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """(K,) for each step that has a weight: cross-entropy, weight, and whether the top candidate is the target."""
    # Where a power's orders are unknown, the model's own stand in. Autocast must not keep those passes' casts.
    with torch.autocast(model.device.type, enabled=False):
        chosen = model.choose(encoded.float(), batch, temperature=1.0 if model.training else 0.0)
    choices = batch.scored()
    log_probs = model.policy(encoded, batch, chosen, choices)  # (K, W)
    losses = F.nll_loss(log_probs, choices.targets, reduction="none")
    return losses, batch.weights[choices.steps], log_probs.argmax(1) == choices.targets


@compilable
def value_losses(log_shares: Tensor, batch: Batch, args: Namespace) -> Tensor:
    """(B, 7) -> (B,), the mean over the powers."""
    if args.value_loss_use_cross_entropy:
        return -(batch.values * log_shares).mean(1)
    return (log_shares.exp() - batch.values).square().mean(1)


def training_loss(model: Model, batch: Batch) -> dict[str, Tensor]:
    """Each term's sum over a micro-batch. Every term is trained, logged and plotted; its count is in `loss_counts`."""
    encoded = model.encoder(batch)  # (B, L, D), once for all rows of a position
    losses = {}
    if batch.has_steps:
        step_losses, weights, _ = policy_losses(model, encoded, batch)
        losses["p"] = (step_losses * weights).sum()
    if model.value:
        losses["v"] = value_losses(model.value(encoded), batch, model.args).sum()
    if not losses:  # sub-sampling can leave a policy-only model without targets
        losses["p"] = 0 * encoded.sum()
    return losses


def loss_counts(model: Model, examples: Sequence[View]) -> dict[str, float]:
    """What each term is a mean over, in this process's examples."""
    counts: dict[str, float] = {
        "p": sum(float(row.weights.sum()) for view in examples for row in view.rows),
        "v": len(examples) if model.value else 0,
    }
    return counts


def loss_weights(args: Namespace, counts: dict[str, float], weighted_steps: int) -> dict[str, float]:
    """Of the terms' means; any other term has the weight 1. The counts are those of the whole update.

    As in Cicero, the policy's sum is divided by its steps and not by their weights, and the value's by the rows of a
    batch and not by its positions.
    """
    return {
        "p": (1 - args.value_loss_weight) * counts["p"] / max(1, weighted_steps),
        "v": args.value_loss_weight * counts["v"] / args.batch_size,
    }


def learning_rate(args: Namespace, epoch: int, update: int) -> float:
    """Of update 1, 2, ..., which lies in epoch 0, 1, ..."""
    if args.schedule == "epoch":
        warmup = min(1, (epoch + 1) / max(1, args.warmup_epochs))
        return args.lr * args.lr_decay**epoch * warmup
    return args.lr * schedules.lr_multiplier(args.schedule, update, args.warmup_steps, args.decay_steps)


def make_optimizers(model: Model, args: Namespace) -> list[Optimizer]:
    """They hold frozen parameters too, which have no gradient and so stay as they are until they thaw."""
    hidden_matrices = []
    if args.optimizer == "muon":
        layers = [module for module in model.modules() if isinstance(module, Layer | nn.LSTM)]
        hidden_matrices = [param for layer in layers for param in layer.parameters() if param.ndim == 2]
    for_muon = set(hidden_matrices)
    rest = [param for param in model.parameters() if param not in for_muon]
    groups = [
        {"params": [param for param in rest if param.ndim == 2], "weight_decay": args.weight_decay},
        {"params": [param for param in rest if param.ndim != 2], "weight_decay": 0.0},  # biases and norms
    ]
    betas = args.adam_beta1, args.adam_beta2
    optimizers: list[Optimizer] = [torch.optim.AdamW(groups, lr=args.lr, betas=betas, fused=True)]
    if hidden_matrices:
        optimizers.append(Muon(hidden_matrices, lr=args.lr, weight_decay=args.weight_decay))
    return optimizers


def make_schedulers(optimizers: Sequence[Optimizer], args: Namespace, epochs: Epochs[Any]) -> list[LRScheduler]:
    """Each is stepped after every update. Any of `torch.optim.lr_scheduler` can take their place, or be added."""

    def rate(update: int) -> float:
        return learning_rate(args, epochs.done, update)

    return [schedules.Schedule(optimizer, rate, args.lr) for optimizer in optimizers]


def check_schedule(args: Namespace) -> None:
    """Refuse the settings of another schedule. Those of a config give way to a `--schedule` on the command line."""
    parser = make_parser()
    asked_for = args.typed if "schedule" in args.typed else args.given
    of_other_schedules = ["warmup_steps"] if args.schedule == "epoch" else ["warmup_epochs", "lr_decay"]
    for name in of_other_schedules:
        if name in asked_for and getattr(args, name) != parser.get_default(name):
            raise InputError(f"--{name} needs another --schedule than {args.schedule}; choose one, or leave it out")


def fit_schedule(args: Namespace, saved: Checkpoint | None, updates_an_epoch: int) -> None:
    """Settle where the rate peaks and ends. A bundled config's warm-up shrinks to fit the data; any other must."""
    name = "warmup_epochs" if args.schedule == "epoch" else "warmup_steps"
    unit = updates_an_epoch if args.schedule == "epoch" else 1
    warmup = getattr(args, name)
    updates = args.num_epochs * updates_an_epoch
    planned = updates
    limiting_flag = "--num_epochs"
    if "decay_steps" in args.typed and args.decay_steps and args.decay_steps < updates:
        planned = args.decay_steps
        limiting_flag = "--decay_steps"

    if name in args.from_bundled:
        setattr(args, name, None)
        limits.settle(args, saved, name, lambda: limits.warmup(warmup, planned // unit))
    elif not saved:
        limits.check_warmup(f"--{name}", warmup * unit, planned, limiting_flag)
    schedules.fix_end(args, saved, updates)


# Search --------------------------------------------------------------------------------------------------------------


@torch.no_grad()
def decide(model: Model, asked: Sequence[View], temperature: float, explain: bool = False) -> list[predict_io.Decision]:
    """Orders for the views' rows; with `explain`, also each candidate's probability and each power's value."""
    args = model.args
    decisions: list[predict_io.Decision] = []
    for batch_views in chunks(asked, args.micro_batch):
        batch = Batch(batch_views, args, model.device)
        orders = torch.zeros(0)
        probs = None
        shares = None
        with devices.autocast(args.precision, model.device):
            encoded = model.encoder(batch)
            if batch.has_steps:
                orders = model.choose(encoded, batch, temperature, args.top_p)
            if explain and batch.has_steps:
                probs = model.policy(encoded, batch, orders, batch.scored()).exp().cpu().numpy()
            if explain and model.value:
                shares = model.value(encoded).exp().cpu().numpy()
        decisions += predict_io.decisions(batch_views, orders.cpu().numpy(), probs, shares)
    return decisions


@torch.no_grad()
def values_of(model: Model, positions: Sequence[Position], press: bool, draw_size: bool) -> np.ndarray:
    """(positions, 7) each power's expected score."""
    args = model.args
    assert model.value
    shares = []
    for some_positions in chunks(positions, args.micro_batch):
        batch_views = [predict_io.view_without_rows(position, args, press, draw_size) for position in some_positions]
        with devices.autocast(args.precision, model.device):
            log_shares = model.value(model.encoder(Batch(batch_views, args, model.device)))
        shares.append(log_shares.cpu().double().exp().numpy())
    return np.concatenate(shares)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def solve(
    payoffs: Callable[[np.ndarray], np.ndarray],
    log_priors: Sequence[np.ndarray],
    learners: Sequence[Sequence[int]],
    pull: float,
    rng: np.random.Generator,
) -> lookahead.Solution:
    """Sampled regret matching (Gray et al. 2020), or with a `pull` towards the priors, piKL (Jacob et al. 2022).

    `payoffs` maps choices (n, players) to values (n, players). `learners` has the players that each iteration updates.
    """
    priors = list(map(softmax, log_priors))
    strategies = list(priors)
    regrets = [np.zeros_like(prior) for prior in priors]
    scores = [np.zeros_like(prior) for prior in priors]
    strategy_sums = [np.zeros_like(prior) for prior in priors]
    updates = [0] * len(priors)
    for iteration, players in enumerate(learners):
        played = [rng.choice(len(strategy), p=strategy) for strategy in strategies]
        for player in players:
            choices = np.tile(played, (len(priors[player]), 1))
            choices[:, player] = np.arange(len(choices))
            values = payoffs(choices)[:, player]  # of each of its candidates, against what the others played
            regrets[player] += values - strategies[player] @ values
            updates[player] += 1
            scores[player] += (values - scores[player]) / updates[player]
            if pull:  # the best strategy, if each nat of KL(strategy | prior) costs `pull`
                strategies[player] = softmax(log_priors[player] + scores[player] / pull)
            elif (gains := regrets[player].clip(min=0)).any():
                strategies[player] = gains / gains.sum()
        if iteration >= len(learners) // 2:  # it is the mean that converges, and the first iterations know little
            strategy_sums = [total + strategy for total, strategy in zip(strategy_sums, strategies, strict=True)]
    return lookahead.Solution([total / total.sum() for total in strategy_sums], scores)


def sample_candidates(
    model: Model, question: bots.Question, forced: np.ndarray | None
) -> list[list[lookahead.Candidate]]:
    """Order sets from the policy, for each power."""
    args = model.args
    powers = range(len(POWERS))
    sizes = [args.search_candidates if power in question.powers else args.search_rival_candidates for power in powers]
    asked = []
    for number in range(2 * max(sizes)):
        sampled_powers = [power for power in powers if number < 2 * sizes[power]]
        asked.append(predict_io.view_of(question._replace(powers=sampled_powers), args, forced))
    asked[0] = asked[0]._replace(draws=None)  # which takes the likeliest order at each step
    samples = decide(model, asked, args.search_temperature, explain=True)
    return [lookahead.candidates(question.position, samples, power, sizes[power]) for power in powers]


def is_searched(question: bots.Question) -> bool:
    """Retreats and builds are left to the policy."""
    return question.state.name[-1] == "M" and bool(np.isin(question.powers, question.position.powers).any())


def search(
    model: Model, value_model: Model, question: bots.Question, sampled: bool, forced: np.ndarray | None = None
) -> predict_io.Decision:
    """Solve the game of one movement phase, whose payoffs are the values of the positions that it leads to."""
    args = model.args
    candidates = sample_candidates(model, question, forced)
    valuation = functools.partial(values_of, value_model, press=question.press, draw_size=question.draw_size)
    payoffs = lookahead.Payoffs(question, candidates, valuation)
    log_priors = [np.array([candidate.log_probability for candidate in own]) for own in candidates]

    # The rivals take turns, which leaves most of the adjudications to the powers whose orders are asked for.
    rivals = [power for power, own in enumerate(candidates) if power not in question.powers and len(own) > 1]
    learners = [list(question.powers) for _ in range(args.search_iterations)]
    for players, rival in zip(learners, itertools.cycle(rivals), strict=False):
        players.append(rival)
    solution = solve(payoffs, log_priors, learners, args.search_lambda, question.rng)
    return lookahead.decision(question, candidates, solution, sampled)


# Evaluation ----------------------------------------------------------------------------------------------------------

BATCHES_AT_ONCE = 100  # for each process; their sums are then added up, so that a set of any size fits in memory


class Scores(NamedTuple):
    by_power: scoring.Sums
    joint: scoring.Sums  # with all powers in one row, for a model that was trained so
    ratios: dict[str, np.ndarray]  # metric -> (positions, 2), what each adds to its sum and its weight


def score_policy(model: Model, encoded: Tensor, batch: Batch) -> tuple[scoring.Sums, np.ndarray]:
    """The sums, and for each step that has a weight whether it is right."""
    impossible = scoring.of_impossible(batch.views)
    if not any(view.weighted_steps for view in batch.views):
        return impossible, np.zeros(0, bool)
    losses, _, right = (tensor.cpu().numpy() for tensor in policy_losses(model, encoded, batch))
    return scoring.added([impossible, scoring.of_policy(batch, losses, right)]), right


def score_unit_orders(model: Model, encoded: Tensor, batch: Batch) -> scoring.Sums:
    """DipNet's accuracies (Paquette et al. 2019): given the recorded orders before each one, and given its own."""
    if not batch.has_steps:
        return {}
    open_views = [view._replace(rows=[row.undecided() for row in view.rows]) for view in batch.views]
    open_batch = Batch(open_views, model.args, model.device)
    choices = open_batch.scored()  # of every step
    log_probs = model.policy(encoded, open_batch, model.choose(encoded, batch, temperature=0.0), choices)
    forced = choices.padded.gather(1, log_probs.argmax(1, keepdim=True))[:, 0]
    decoded = model.choose(encoded, open_batch, temperature=0.0)
    sums = scoring.of_unit_orders(batch, forced.cpu().numpy(), "forced")
    return sums | scoring.of_unit_orders(batch, decoded.cpu().numpy(), "decoded")


def score_positions(model: Model, examples: Sequence[data.Example]) -> Scores:
    """Under teacher forcing."""
    args = model.args
    batch = Batch([views.plain(example, args) for example in examples], args, model.device)
    encoded = model.encoder(batch)
    value: scoring.Sums = {}
    policy: scoring.Sums = {}
    joint_policy: scoring.Sums = {}
    ratios = {}
    if model.value:
        log_shares = model.value(encoded)
        losses = value_losses(log_shares, batch, args).cpu().numpy()
        value = scoring.of_value(batch, losses, log_shares.cpu().numpy())
        ratios["v_loss"] = np.stack([losses, np.ones_like(losses)], axis=1)
    if model.decoder:
        policy, right = score_policy(model, encoded, batch)
        ratios["p_accuracy"] = scoring.accuracy_by_position(batch.views, right)
    if args.decode:
        policy |= score_unit_orders(model, encoded, batch)
    if model.decoder and args.all_powers:
        joint_views = [views.plain(example, args, joint=True) for example in examples]
        joint_policy, _ = score_policy(model, encoded, Batch(joint_views, args, model.device))
    return Scores(value | policy, value | joint_policy, ratios)


def evaluate(model: Model, dataset: data.Dataset, world: World) -> Scores:
    def score(indices: list[int]) -> Scores:
        return score_positions(model, [dataset[index] for index in indices])

    by_power: scoring.Sums = {}
    joint: scoring.Sums = {}
    ratios = []
    batches = chunks(map(int, dataset.indices), model.args.micro_batch)
    for some_batches in chunks(batches, BATCHES_AT_ONCE * world.size):
        for scores in map_batches(score, some_batches, world, model.args):
            by_power = scoring.added([by_power, scores.by_power])
            joint = scoring.added([joint, scores.joint])
            ratios.append(scores.ratios)
    return Scores(by_power, joint, {key: np.concatenate([ratio[key] for ratio in ratios]) for key in ratios[0]})


def named_metrics(scores: Scores, dataset: data.Dataset, args: Namespace, prefix: str) -> dict[str, float]:
    """What the scores cover, and the scores."""
    plain = scoring.counts(scores.by_power) | dataset.coverage | scoring.means(scores.by_power, args.value_loss_weight)
    metrics = {prefix + key: value for key, value in plain.items()}
    if args.all_powers:
        joint = scoring.means(scores.joint, args.value_loss_weight)
        metrics |= {f"valid_all/{key}": value for key, value in joint.items()}
    return metrics


# Training ------------------------------------------------------------------------------------------------------------

# The file that each metric chooses. A metric knows which way is up, so `scoring.POLICY_ACCURACY` can be added too.
BESTS = {scoring.LOSS: "best", scoring.POLICY_LOSS: "best-p_loss", scoring.VALUE_LOSS: "best-v_loss"}
CURVES = (  # the panels of curves.png
    ("train/p_loss", "valid/p_loss", "valid_all/p_loss", "train/[!v]*_loss", "train/v?*_loss"),
    ("train/v_loss", "valid/v_loss"),
    ("valid/p_accuracy", "valid/movement_accuracy", "valid/v_accuracy"),
    ("optim/lr",),
)


@dataclass
class TrainState:
    """All that changes in training. Every field is saved with the run, and restored when it resumes."""

    model: Model
    optimizers: list[Optimizer]
    schedulers: list[LRScheduler]
    scaler: torch.amp.GradScaler
    skipped: gradients.SkippedUpdates
    epochs: Epochs[np.ndarray]  # the place in the data
    tally: Tally  # means since the last record
    step: int = 0  # updates made so far


def make_batches(dataset: data.Dataset, args: Namespace, world: World, update: tuple[int, list[int]]) -> list[Batch]:
    """This process's shard of an update, as micro-batches. An update is the same whatever the number of processes."""
    epoch, positions = update
    examples = [
        views.augmented(dataset[index], args, keyed_rng(args.seed, "view", epoch, index))
        for index in shard(positions, world.rank, world.size)
    ]
    batches = [Batch(part, args, world.device) for part in chunks(examples, args.micro_batch)]
    for batch in batches:
        if batch.has_steps:
            batch.scored()  # it keeps them for the loss
    return batches


def train_step(state: TrainState, batches: Sequence[Batch], world: World) -> dict[str, Any]:
    """One update, given this process's micro-batches of it. Returns the metrics of the whole update."""
    model = state.model
    args = model.args
    examples = [view for batch in batches for view in batch.views]
    terms = LossTerms(loss_counts(model, examples), world)
    weighted_steps = world.sum(torch.tensor(sum(view.weighted_steps for view in examples)))
    terms.weights = loss_weights(args, terms.counts, int(weighted_steps))

    model.zero_grad()
    for batch in batches:
        with devices.autocast(args.precision, world.device), devices.compiling(args.compile):
            losses = training_loss(model, batch)
        loss = terms.add(losses)  # the weighted sum of each term over its count in the whole update
        state.scaler.scale(loss).backward()
    gradients.all_reduce(model, world)

    for optimizer in state.optimizers:
        state.scaler.unscale_(optimizer)
    metrics = terms.metrics("train/loss", "train/{}_loss")
    if model.value:
        largest_norm = args.value_decoder_clip_grad_norm or math.inf
        metrics["optim/value_decoder_grad_norm"] = nn.utils.clip_grad_norm_(model.value.parameters(), largest_norm)
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip_grad_norm or math.inf)
    if state.skipped.allows(state.optimizers, grad_norm):  # unless it is not finite
        for optimizer in state.optimizers:
            optimizer.step()
    state.scaler.update()
    for scheduler in state.schedulers:
        scheduler.step()
    state.step += 1
    return metrics | {"optim/grad_norm": grad_norm}


def limit_reached(args: Namespace, state: TrainState) -> str | None:
    """Why training is over, if it is."""
    if limit := schedules.step_limit(state.step, args.max_steps, args.decay_steps):
        return limit
    if state.epochs.done >= args.num_epochs:
        return f"num_epochs {args.num_epochs}"
    return None


def self_check(run: Run, model: Model) -> None:
    """Does the code still do what it says? In `choose` a step has only earlier orders, and must not need more."""
    if not model.decoder:
        return
    batch = Batch(probe.views_of(model.probe_input()), model.args, model.device)

    def forced() -> Tensor:
        return model.policy(model.encoder(batch), batch, batch.given, batch.scored())  # (S, W)

    def stepwise() -> Tensor:
        encoded = model.encoder(batch)
        positions = batch.steps.positions
        log_probs = torch.zeros((), device=model.device)
        for turn in range(int(batch.steps.lengths.max())):
            chosen = batch.given.where(positions < turn, NO_ORDER)
            log_probs = model.policy(encoded, batch, chosen, batch.scored()).where(
                positions[:, None] == turn, log_probs
            )
        return log_probs

    run.check_decoding(forced, stepwise)


def validate(run: Run, state: TrainState, model: Model, valid: data.Dataset | None) -> None:
    """Score `model` on the validation games, and keep its weights wherever they are the best."""
    args = model.args
    epoch = state.epochs.done - 1 if state.epochs.just_ended else state.epochs.done  # that of the last update
    if valid:
        scores = evaluate(model.eval(), valid, run.world)
        metrics = named_metrics(scores, valid, args, "valid/")
        run.record("valid", {"epoch": epoch, "n": metrics["valid/n"]} | metrics, logged=False)
        headlines = {key.removeprefix("valid/"): value for key, value in metrics.items() if "." not in key}
        log.info("valid %s", describe({"step": state.step, "epoch": epoch} | headlines))
        for metric, name in BESTS.items():
            if metric.name in headlines and run.improves(metric, headlines[metric.name]):
                run.save_as(name, model)
        if args.has_policy and run.world.is_main:
            title = f"Update {state.step:,}"
            run.draw("provinces.png", functools.partial(pictures.draw_provinces, scores.by_power, title))
    if state.epochs.just_ended and args.periodic_every and epoch % args.periodic_every == 0:
        run.save_as(f"periodic-{epoch}", model, limit=args.periodic_limit)


def prepare(run: Run) -> tuple[data.Dataset, data.Dataset | None]:
    """The training and the validation set, and the settings that follow from them. Refuses another experiment."""
    args = run.args
    if not run.saved:
        check_schedule(args)
    limits.settle(args, run.saved, "valid_missing_orders", lambda: "skip")
    with run.world.main_first():
        game_files = sources.locate(args, run.first_format)
        dataset, valid = splits.prepare(args, game_files, run.first_format)
    fit_schedule(args, run.saved, len(dataset.plan(0)))
    digests = run.world.on_main(lambda: sources.digests(args, game_files, run.first_format))
    run.check(digests, scored=splits.validation_inputs(game_files))
    return dataset, valid


def train(args: Namespace, world: World) -> None:
    with Run(args, world, __file__, task="sl") as run:
        start = checkpoint_io.starting_point(args, run.saved, __file__)
        finalize_args(args, world.device)
        cicero_flags.warn_of_unused(args)
        dataset, valid = prepare(run)

        seed_everything(args.seed)
        model = Model(args).to(world.device)
        if start and not start.resumed:
            checkpoints.load_weights(model, start.weights, start.path)
        del start  # its weights would stay in memory
        epochs = Epochs(dataset.plan)
        optimizers = make_optimizers(model, args)
        state = TrainState(
            model=model,
            optimizers=optimizers,
            schedulers=make_schedulers(optimizers, args, epochs),
            scaler=gradients.make_scaler(args.precision, world.device),
            skipped=gradients.SkippedUpdates(world.device),
            epochs=epochs,
            tally=Tally("rows"),
        )
        run.start(state, checkpoint_io.metadata(), CURVES)
        self_check(run, model)

        loader = Loader(functools.partial(make_batches, dataset, args, world), world.device)
        while True:
            if run.needs_validation(epochs.just_ended or limit_reached(args, state)):
                with run.validation(), state.tally.paused():
                    self_check(run, model)
                    validate(run, state, model, valid)
            if run.must_stop(limit_reached(args, state)):
                break
            run.save_if_due()

            seed_noise(args.seed, state.step, world.rank)
            place = {"epoch": epochs.done, "batch": epochs.position + 1}
            positions = epochs.next_update()
            batches = loader.load((place["epoch"], positions.tolist()), (epochs.done, epochs.upcoming.tolist()))
            lr = optimizers[0].param_groups[0]["lr"]
            model.train()
            metrics = train_step(state, batches, world)

            state.tally.add(metrics, metrics["optim/grad_norm"], int(dataset.rows[positions].sum()))
            if state.step % args.log_every == 0:
                report = state.tally.report() | {"optim/lr": lr, "skipped_updates": state.skipped.total()}
                run.record("train", place | report)

        run.finish()
        if run.finished and state.step > run.step_at_launch and world.is_main:
            show_result(run, model)


def show_result(run: Run, model: Model) -> None:
    """The best metrics, on synthetic data some orders by the last weights, and what to try next."""
    args = model.args
    game = "game.json"
    if not (args.data_dir or args.train_set_path):
        game = demo.write_unseen(run.folder, args.demo_games)
        (answer,) = predict(model.eval(), [game])
        for power in POWERS[:3]:
            log.info("sample, %s in %s: %s", power, answer["phase"], json.dumps(answer["powers"][power]))
    if run.kept.bests:
        log.info("best on validation: %s", describe(run.kept.bests))
    log.info("next: %s", command.how_to_run(__file__, "predict", "--model", run.folder, "--input", game))


# From a notebook -----------------------------------------------------------------------------------------------------


def build(checkpoint: Checkpoint, args: Namespace, device: torch.device) -> Model:
    """A stored model, with its own settings under those that the user gave."""
    settings = finalize_args(checkpoint_io.settings_under(checkpoint, args), device)
    return stored.build(checkpoint, lambda: Model(settings), device)


def fit(**settings: Any) -> dict[str, Any]:
    """Train or resume, with flags as keywords, as in `fit(config="demo", lr=1e-3)`. Returns the best dev metrics."""
    return command.fit(train, parse_args(config.as_argv(settings)), __file__)


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Model:
    """A checkpoint or a run folder. `settings` are flags, such as `phase="F1901M"` or `temperature=0.5`."""
    args = parse_args(["predict", *config.as_argv(settings)], warn_unused=False)
    if file_flags := sorted(args.typed & {"model", "input", "output", "svg"}):
        raise InputError(f"{file_flags[0]} is for the command; `predict` takes games and returns its answers")
    return build(checkpoint_io.read(path, __file__), args, devices.pick_device(device))


def value_model_of(model: Model) -> Model:
    """The one with which `model` searches."""
    args = model.args
    if not args.has_policy:
        raise InputError("search samples its candidates from a policy, and this model has none")
    value_model = model
    if args.value_model:
        shared = {name: getattr(args, name) for name in args.given & {"scoring", "press", "precision", "self_check"}}
        value_model = load(args.value_model, model.device, **shared)
    if not value_model.value:
        raise InputError("search needs a value head; name a model that has one as --value_model")
    return value_model


def advise(model: Model, games: Iterable[predict_io.Game]) -> Iterator[tuple[predict_io.Case, dict[str, Any]]]:
    """For each game, what it asks of the model, and the answer."""
    args = model.args
    value_model = value_model_of(model) if args.search else None
    temperature = args.temperature
    if temperature is None:
        temperature = 1.0 if args.top_p < 1 else 0.0
    for batch_games in chunks(games, args.micro_batch):
        cases = []
        for game in batch_games:
            cases.append(predict_io.case_of(game, args, keyed_rng(args.seed, "predict", model.games_answered)))
            model.games_answered += 1
        asked = [predict_io.view_of(case.question, args, case.forced) for case in cases if case.question]
        decisions = iter(decide(model, asked, temperature, explain=True))
        for case in cases:
            decision = next(decisions) if case.question else None  # a finished game has no question
            if value_model and case.question and is_searched(case.question):
                decision = search(model, value_model, case.question, temperature > 0, case.forced)
            elif value_model:
                log.info("%s: only moves are searched, and none is due in %s", case.game.place, case.state.name)
            yield case, predict_io.answer(case, decision, args)


def predict(model: Model, items: Iterable[Any]) -> list[dict[str, Any]]:
    """Orders and expected scores for each game. An item is a `diplomacy.Game`, a saved game's dict, or a path."""
    if isinstance(items, str | dict):
        raise TypeError("predict takes a list of games, not one")
    games = (game for item in items for game in predict_io.games_of(item, model.args.encoding))
    return [answer for _, answer in advise(model, games)]


class Agent:
    """A model as a player, with search if it was loaded so. Its samples move on from call to call."""

    def __init__(self, model: Model, search: bool | None = None) -> None:
        args = model.args
        if not args.has_policy:
            raise InputError("a value-only model gives no orders, so it cannot play")
        searches = args.search if search is None else search
        self.model = model
        self.value_model = value_model_of(model) if searches else None
        self.temperature = 0.1 if args.temperature is None else args.temperature
        self.rng = keyed_rng(args.seed, "agent")

    def orders(self, game: Any, power: str) -> list[str]:
        """What `game.set_orders(power, ...)` takes, for a `diplomacy.Game`."""
        question = predict_io.question_of(game, power, self.rng)
        return self([question])[0].orders[question.powers[0]] if question else []

    def __call__(self, questions: Sequence[bots.Question]) -> list[bots.Answer]:
        decisions = {}
        for number, question in enumerate(questions):
            if self.value_model and is_searched(question):
                decisions[number] = search(self.model, self.value_model, question, sampled=True)
        rest = [number for number in range(len(questions)) if number not in decisions]
        asked = [predict_io.view_of(questions[number], self.model.args) for number in rest]
        decisions |= dict(zip(rest, decide(self.model, asked, self.temperature), strict=True))
        return [bots.answer_of(question, decisions[number].orders) for number, question in enumerate(questions)]


# The other verbs -----------------------------------------------------------------------------------------------------


def run_prepare(args: Namespace, world: World) -> None:
    with world.main_first():
        game_files = sources.locate(finalize_args(args, world.device), checkpoints.FORMAT_VERSION)
        splits.prepare(args, game_files, checkpoints.FORMAT_VERSION)
    log.info("the data is ready in %s", args.cache_dir)


def score_model(args: Namespace, world: World) -> Scored:
    checkpoint = checkpoint_io.read(args.model, __file__)
    model = build(checkpoint, args, world.device)
    if args.picture and not model.args.has_policy:
        raise InputError("--picture shows the accuracy of orders, and this model has no policy")
    with world.main_first():
        dataset = splits.evaluation_set(model.args, checkpoint)
    scores = evaluate(model, dataset, world)
    if args.picture and world.is_main:
        pictures.draw_provinces(scores.by_power, "Accuracy by province", Path(args.picture))
    # The positions of a game are far from independent, so a bootstrap draws whole games.
    games, first_positions = np.unique(dataset.corpus.game[dataset.indices], return_index=True)
    ratios = {key: np.add.reduceat(ratio, first_positions).tolist() for key, ratio in scores.ratios.items()}
    metrics = named_metrics(scores, dataset, model.args, prefix="")
    return Scored(metrics, data=dataset.corpus.fingerprint[games].tolist(), ratios=ratios)


def run_eval(args: Namespace, world: World) -> None:
    command.write(args.output, world, [records.as_json(score_model(args, world).metrics)])


def run_test(args: Namespace, world: World) -> None:
    """As `eval`, for each run that `--model` holds; the scores are kept in its folder, for `compare`."""
    test_scores.score_runs(args, world, score_model)


def run_predict(args: Namespace, world: World) -> None:
    model = build(checkpoint_io.read(args.model, __file__), args, world.device)
    is_table = args.power and not {".json", ".jsonl"} & {*Path(args.output.lower()).suffixes}

    def output_lines() -> Iterator[str]:
        games = reading.read_games(*args.input or ["-"], encoding=args.encoding)
        for number, (case, answer) in enumerate(advise(model, games), 1):
            if args.svg:
                predict_io.draw(case, answer, predict_io.picture_path(args, number))
            yield advice.table(answer) if is_table else json.dumps(answer)

    if world.is_main:  # the engine, not the model, takes the time
        command.write(args.output, world, output_lines())


def run_play(args: Namespace, world: World) -> None:
    def model_agent(path: str | None, searches: bool) -> Agent:
        return Agent(build(checkpoint_io.read(path, __file__), args, world.device), searches)

    tournament.run(seats.players(args, model_agent), args, world, __file__)


def run_replay(args: Namespace, world: World) -> None:
    command.check_stdin(*args.input or ["-"])
    game = replay.chosen_game(reading.read_games(*args.input or ["-"], encoding=args.encoding), args.game)
    positions = replay.positions_of(game)
    values = None
    if args.model:
        model = build(checkpoint_io.read(args.model, __file__), args, world.device)
        if not model.value:
            raise InputError("--model draws the curves of its value head, and this one has none; leave it out")
        values = list(values_of(model, positions, game.press, game.draw_size)) if positions else []
    command.write(args.output, world, [replay.page(game, values)])


VERBS = {
    "train": train,
    "prepare": run_prepare,
    "eval": run_eval,
    "test": run_test,
    "predict": run_predict,
    "play": run_play,
    "replay": run_replay,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""

    def work(argv: Sequence[str]) -> None:
        args = parse_args(argv)
        with distributed.launch(args.device, args.precision, args.deterministic) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv, "sl")


if __name__ == "__main__":
    sys.exit(main())
