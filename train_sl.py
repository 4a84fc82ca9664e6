"""Diplomacy policy and value from recorded games, after Cicero's base strategy model. Manual: docs/sl.md.

    python train_sl.py --config demo
    torchrun --standalone --nproc_per_node 2 train_sl.py --config droidippy --data_dir games
    python train_sl.py predict --model runs/train_sl/droidippy --input game.json --svg board.svg
    python train_sl.py play --model runs/train_sl/droidippy --opponent greedy

The model is that of Bakhtin et al. 2022 (arXiv 2210.05492). A row is one power's orders in one position, and a step
is one of them. Shapes: B positions; L tokens of each (81 locations, 7 powers, 1 for the whole); D width; H heads;
E head size; S steps of all rows, end to end; T those of the longest row; K steps being scored; C their candidates,
end to end; W the most that one of them has.
"""

import contextlib
import functools
import json
import math
import random
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from common import compiling, distributed, precision, schedules
from common.attention import Memory, Packed, attend
from common.batches import keyed_rng, seed_noise, share_of
from common.cli import command, config, flags
from common.cli.errors import InputError
from common.cli.flags import Switch, amount, count, optional, positive, share, unset_if_negative, whole
from common.data import limits
from common.data.lines import windows
from common.distributed import World
from common.dropout import dropout
from common.gradients import Gradients
from common.logs import describe, log, progress
from common.optim import adamw_and_muon
from common.run import Run
from common.storage import checkpoints, files, metrics
from common.stream import Epochs, Tally, Value
from tasks.sl import (
    advice,
    bots,
    cicero_flags,
    data,
    demo,
    features,
    models,
    pictures,
    play,
    reading,
    scoring,
    sources,
    splits,
    views,
)
from tasks.sl.batch import Batch, Choices, Orders, input_widths
from tasks.sl.board import FIRST_YEAR, LOCATIONS, POWERS, geography
from tasks.sl.features import Plan, order_tables
from tasks.sl.orders import KINDS, NO_ORDER, STATIC_FEATURES, vocabulary
from tasks.sl.views import View

# Flags ---------------------------------------------------------------------------------------------------------------

# A stored model brings these with it.
ARCHITECTURE = (
    "input_version", "use_year", "use_player_ratings", "use_counts", "with_order_conditioning", "prev_order_emb_size",
    "featurize_prev_orders", "inter_emb_size", "num_blocks", "num_heads", "ff_channels", "activation", "norm_first",
    "distance_bias", "pad_spatial_size_to_multiple", "has_policy", "decoder", "lstm_size", "lstm_layers",
    "order_emb_size", "featurize_output", "relfeat_output", "tactics_size", "inner_dim", "decoder_num_blocks",
    "decoder_num_heads", "decoder_ff_channels", "decoder_activation", "extra_normalization", "featurize_input",
    "share_input_output_features", "explicit_location_input", "positional_encoding", "has_value", "value_softmax",
    "value_decoder_use_weighted_pool", "value_decoder_extract_from_encoder", "value_decoder_activation",
)  # fmt: skip
# Those of one use of a model; it does not remember them.
OF_ONE_USE = (
    "picture", "phase", "force", "alternatives", "svg", "temperature", "top_p", "joint", "press", "scoring",
    "opponent", "games", "last_year", "save_games",
)  # fmt: skip
# These may differ between the launches of one run: limits, logging, and paths, whose files are compared instead.
MAY_CHANGE = (
    "num_epochs", "log_every", "periodic_every", "periodic_limit", "num_dataloader_workers",
    *OF_ONE_USE, *sources.PATHS, *sources.FINDING, *cicero_flags.NAMES,
)  # fmt: skip
# A verb that does not read one of these refuses it, since its result would not be the one asked for.
NEVER_IDLE = (
    "model", "input", "phase", "force", "temperature", "top_p", "joint", "press", "scoring", "opponent",
    "limit_n_games", "init_from", "svg", "picture", "save_games",
)  # fmt: skip
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__, list(VERBS))
    training, with_data = "train prepare", "train prepare eval"
    fraction = flags.number(float, "a share from 0 to 1", lambda value: 0 <= value <= 1)
    part = flags.number(float, "a share between 0 and 1", lambda value: 0 < value < 1)
    activation: dict[str, Any] = {"type": str.lower, "choices": list(ACTIVATIONS)}
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "reads": False}
    # fmt: off
    flag = parser.group("model and output", "eval predict play")
    flag("--model", reads=True, help="checkpoint or run folder")
    flag("--output", writes=True, default="-", help="file to write; - is standard output")
    flag = parser.group("input", "eval predict")
    flag("--input", reads=True, nargs="+",
         help="game files or folders [eval: the run's validation games; predict: standard input]")

    flag = parser.group("games", with_data)
    flag("--train_set_path", reads=True, nargs="+", help="files or folders of games, in JSON or Droidippy text")
    flag("--val_set_path", reads=True, nargs="+", help="those to validate on [val_set_pct of the training games]")
    flag("--val_set_pct", type=part, default=0.05, help="share of games held out if there is no validation set")
    flag("--data_dir", reads=True, help="folder of the sets; if nothing matches train_set, all but the held-out files")
    flag("--train_set", **several, default=["train*"], help="patterns for the names of its training files")
    flag("--val_set", **several, default=["val*", "dev*"], help="and of its validation files")
    flag("--limit_n_games", type=optional(unset_if_negative), help="read only so many games of each set")
    flag("--metadata_path", reads=True, help="JSON of game id -> press_type, and power -> logit_rating and total")
    flag("--value_dir", reads=True, help="folder of game_<id>.json with each phase's values, in place of final scores")
    flag("--skip_unreadable", action=Switch, help="score the games that can be read, and count the others")
    flag("--demo_games", type=optional(count), help="train on so many synthetic games if none are named")
    flag("--num_dataloader_workers", type=optional(count), help="processes that prepare games [one for each core]")

    flag = parser.group("rows", with_data)
    flag("--missing_orders", type=str.lower, choices=("drop", "hold"), default="drop",
         help="drop a training row in which a unit has no order, or let that unit hold")
    flag("--valid_missing_orders", type=str.lower, choices=("skip", "hold", "drop"),
         help="in validation and eval, skip such a unit, let it hold, or drop all rows that are not sound [skip]")
    flag("--return_hold_for_invalid", action=Switch, help="an order outside the vocabulary counts as a hold")
    flag("--waive_builds", action=Switch, help="keep rows that leave builds unused, and let the model do so")
    flag("--exclude_n_holds", type=unset_if_negative, help="drop rows of at least so many orders that are all holds")
    flag("--min_rating_percentile", type=fraction, default=0.0, help="drop players rated below this share of seats")
    flag("--min_total_games", type=amount, default=0.0, help="drop players with fewer games")
    flag("--only_with_min_final_score", type=whole, default=0, help="drop powers that end with fewer centres")

    flag = parser.group("inputs of the model", training)
    flag("--input_version", type=int, choices=(1, 2, 3), default=3, help="1 does not mark home centres; 2 is 3")
    flag("--use_year", action=Switch, help="show the year")
    flag("--use_player_ratings", action=Switch, help="show each player's rating percentile")
    flag("--use_counts", action=Switch, help="show counts of centres, units and neighbours")
    flag("--with_order_conditioning", action=Switch, help="an input for orders of the present phase")
    flag("--prev_order_emb_size", type=count, default=20, help="width of an order among the inputs")
    flag("--featurize_prev_orders", action=Switch, help="add its static features")

    flag = parser.group("encoder", training)
    flag("--inter_emb_size", type=count, default=120, help="half the width")
    flag("--num_blocks", type=count, default=10, help="layers")
    flag("--num_heads", type=count, default=8, help="attention heads")
    flag("--ff_channels", type=optional(count), help="feed-forward width [the width]")
    flag("--activation", **activation, default="relu", help="in feed-forward blocks")
    flag("--norm_first", action=Switch, help="pre-norm layers, also in the transformer decoder")
    flag("--distance_bias", action=Switch, help="each head learns a bias for each distance on the board")
    flag("--encoder_dropout", type=share, default=0.0, help="on attention weights, activations and each block's output")
    flag("--encoder_layerdrop", type=share, default=0.0, help="chance that a forward pass skips a layer")
    flag("--pad_spatial_size_to_multiple", type=count, default=1, help="add blank tokens up to a multiple of this")

    flag = parser.group("policy", training)
    flag("--has_policy", action=Switch, default=True, help="if false, a value-only model")
    flag("--decoder", type=str.lower, choices=("lstm", "transformer"), default="lstm", help="what decodes the orders")
    flag("--featurize_output", action=Switch, help="also score a candidate by its parts")
    flag("--tactics_size", type=whole, default=0, help="width of a network that judges each candidate; 0 is none")
    flag = parser.group("LSTM decoder", training)
    flag("--lstm_size", type=count, default=200, help="width")
    flag("--lstm_layers", type=count, default=1, help="layers")
    flag("--lstm_dropout", type=share, default=0.0, help="on its input and output, with one mask for a row")
    flag("--order_emb_size", type=count, default=80, help="width of an order that is fed back")
    flag("--relfeat_output", action=Switch, help="also score a candidate by what is at, and ordered at, its two ends")
    flag = parser.group("transformer decoder", training)
    flag("--inner_dim", type=count, default=256, help="width")
    flag("--decoder_num_blocks", type=count, default=4, help="layers")
    flag("--decoder_num_heads", type=count, default=8, help="attention heads")
    flag("--decoder_ff_channels", type=count, default=512, help="feed-forward width")
    flag("--decoder_activation", **activation, default="gelu", help="in feed-forward blocks")
    flag("--decoder_dropout", type=share, default=0.2, help="as encoder_dropout")
    flag("--decoder_layerdrop", type=share, default=0.0, help="as encoder_layerdrop")
    flag("--extra_normalization", action=Switch, help="layer norms on each attention's output and each activation")
    flag("--featurize_input", action=Switch, help="add the parts of an order that is fed back")
    flag("--share_input_output_features", action=Switch, default=True, help="one table of parts for input and output")
    flag("--explicit_location_input", action=Switch, help="add the encoding of a step's location to its input")
    flag("--positional_encoding", action=Switch, help="add a learned position")

    flag = parser.group("value", training)
    flag("--has_value", action=Switch, default=True, help="if false, a policy-only model")
    flag("--value_decoder_use_weighted_pool", action=Switch, help="pool the tokens, instead of flattening them")
    flag("--value_decoder_extract_from_encoder", action=Switch, help="or read one logit from each power's token")
    flag("--value_decoder_activation", **activation, default="relu", help="of its hidden layer")
    flag("--value_dropout", type=share, default=0.0, help="before its last layer")
    flag("--value_decoder_init_scale", type=positive, default=0.01, help="gain of its last layer's initial weights")
    flag("--value_softmax", action=Switch, help="shares by softmax, instead of normalised squares")

    flag = parser.group("loss", with_data)
    flag("--value_loss_weight", type=fraction, default=0.7, help="of the value loss; the policy loss has the rest")
    flag("--value_loss_use_cross_entropy", action=Switch, help="instead of squared error")
    flag("--num_scoring_systems", type=int, choices=(1, 2), default=1, help="2 mixes draw size with sum of squares")

    flag = parser.group("augmentation", training)
    flag("--training_permute_powers", action=Switch, help="relabel the powers at random")
    flag("--shuffle_locs", action=Switch, help="decode each row's units in a random order")
    flag("--all_powers", action=Switch, help="a row of moves or retreats has the units of all powers")
    flag("--all_powers_add_single_chances", type=amount, default=0.0, help="odds, to 1, of keeping only one power")
    flag("--all_powers_add_double_chances", type=amount, default=0.0, help="and of keeping two")
    flag("--power_conditioning_prob", type=fraction, default=0.0, help="chance that whole rows are shown true orders")
    flag("--power_conditioning_min_num_power", type=whole, default=1, help="of at least so many powers")
    flag("--power_conditioning_max_num_power", type=whole, default=1, help="and at most so many")

    flag = parser.group("optimisation", training)
    flag("--batch_size", type=count, default=500, help="rows of an update, over all processes")
    flag("--minor_phase_share", type=fraction, default=1.0, help="share of retreats and adjustments that an epoch uses")
    flag("--optimizer", type=str.lower, choices=("adam", "muon"), default="adam",
         help="muon takes the hidden matrices, and leaves the rest to Adam")
    flag("--adam_beta1", type=share, default=0.9, help="Adam's decay rate for the gradient")
    flag("--adam_beta2", type=share, default=0.99, help="and for its square")
    flag("--weight_decay", type=amount, default=0.0, help="decoupled, on matrices")
    flag("--lr", type=amount, default=2e-3, help="peak learning rate")
    flag("--schedule", type=str.lower, choices=("epoch", *schedules.SHAPES), default="epoch",
         help="epoch follows the next two flags, and the others the two after")
    flag("--lr_decay", type=fraction, default=0.99, help="factor on the rate with each epoch")
    flag("--warmup_epochs", type=whole, default=0, help="epochs of linear warm-up")
    flag("--warmup_steps", type=whole, default=0, help="updates of linear warm-up")
    flag("--decay_steps", type=optional(count), help="update at which linear and cosine end [the first launch's limit]")
    flag("--value_decoder_clip_grad_norm", type=amount, default=0.5, help="largest norm of the value head; 0 is off")
    flag("--clip_grad_norm", type=amount, default=0.5, help="then of the whole model's gradient; 0 is off")

    flag = parser.group("limits, validation and kept models", training)
    flag("--num_epochs", "--max_epochs", type=whole, default=400, help="epochs in the whole run")
    flag("--epoch_max_batches", type=optional(count), help="end each epoch after so many updates")
    flag("--log_every", type=count, default=10, help="updates between training records")
    flag("--skip_validation", action=Switch, help="hold no games out, and keep no bests")
    flag("--periodic_every", type=optional(count), default=10, help="epochs between periodic-<epoch>.pth, or none")
    flag("--periodic_limit", type=count, default=40, help="how many of those stay")

    flag = parser.group("evaluation", "eval")
    flag("--picture", writes=True, help="draw the accuracy by province to this .png, .svg or .pdf file")
    flag = parser.group("choosing orders", "predict play")
    flag("--temperature", type=amount, help="0 takes the likeliest order [play 0.1; predict 0, or with top_p 1]")
    flag("--top_p", type=fraction, default=1.0, help="sample among the likeliest orders that have this much together")
    flag("--joint", action=Switch, default=None, help="decode all powers in one row [if it never saw single ones]")
    flag("--press", action=Switch, default=None, help="whether players can talk [as the game says, if the model knows]")
    flag("--scoring", type=str.lower, choices=("sos", "dss"), help="sum of squares or draw size [as the game says]")
    flag = parser.group("prediction", "predict")
    flag("--phase", reads=False, type=str.upper, help="such as F1903M [each game's last]")
    flag("--force", **several, help="orders to take as given, such as 'A PAR - BUR'")
    flag("--alternatives", type=whole, default=0, help="also list so many other orders for each unit")
    flag("--svg", writes=True, help="draw the board with the orders to this file")
    flag = parser.group("playing", "play")
    flag("--opponent", reads=lambda name: [] if name.lower() in ("self", *bots.BOTS) else [name], default="self",
         help="who has the six other powers: self, random, greedy or another model")
    flag("--games", type=count, default=42, help="games to play; the model takes the powers in turn")
    flag("--last_year", type=count, default=1935, help="a game that nobody has won stops after this year")
    flag("--save_games", writes=True, help="write the games here, one a line, in the diplomacy package's format")
    # fmt: on
    flags.add_run_flags(parser, 0, None, "positions [CPU 32, GPU 512]", {})
    parser.verbs_of["seed"] += ["predict", "play"]
    cicero_flags.add(parser)
    return parser


def parse(argv: Sequence[str], warn_unused: bool = True) -> Namespace:
    parser = make_parser()
    args = config.parse(parser, argv, "sl", warn_unused)
    cicero_flags.apply(args)
    for name in sorted(args.typed.intersection(NEVER_IDLE)):
        if args.verb not in parser.verbs_of[name]:
            raise InputError(f"--{name} is for {' and '.join(parser.verbs_of[name])}, not for {args.verb}")
    return args


def complete(args: Namespace, device: torch.device) -> Namespace:
    """Fill in the settings whose defaults follow from others, and refuse those that contradict each other."""
    args.ff_channels = args.ff_channels or 2 * args.inter_emb_size
    args.micro_batch = args.micro_batch or (32 if device.type == "cpu" else 512)
    subsampled = args.all_powers_add_single_chances or args.all_powers_add_double_chances
    conditioned, lstm = args.power_conditioning_prob, args.decoder == "lstm"
    for wrong, message in [
        (args.top_p < 1 and args.temperature == 0, "--top_p needs a --temperature above 0"),
        (args.picture and args.picture.lower()[-4:] not in (".png", ".svg", ".pdf"), "--picture is .png, .svg or .pdf"),
        (2 * args.inter_emb_size % args.num_heads, "--num_heads must divide the width, which is 2 * inter_emb_size"),
        (not lstm and args.inner_dim % args.decoder_num_heads, "--decoder_num_heads must divide --inner_dim"),
        (not (args.has_policy or args.has_value), "a model needs --has_policy or --has_value"),
        (args.value_loss_weight == (not args.has_value) and not (args.has_policy and args.has_value),
         "that --value_loss_weight leaves the model's only head without a loss"),
        (lstm and args.relfeat_output and not args.featurize_output, "--relfeat_output needs --featurize_output"),
        (args.value_decoder_use_weighted_pool and args.value_decoder_extract_from_encoder,
         "choose --value_decoder_use_weighted_pool or --value_decoder_extract_from_encoder"),
        ((subsampled or conditioned) and not args.all_powers, "sub-sampling and power conditioning need --all_powers"),
        (conditioned and not args.with_order_conditioning, "--power_conditioning_prob needs --with_order_conditioning"),
        (args.power_conditioning_min_num_power > args.power_conditioning_max_num_power,
         "--power_conditioning_min_num_power is above --power_conditioning_max_num_power"),
        (args.use_player_ratings and args.verb == "train" and not args.metadata_path,
         "--use_player_ratings needs --metadata_path"),
        (args.typed & set(sources.FINDING) and not args.data_dir,
         "--train_set and --val_set are patterns within --data_dir; files are --train_set_path and --val_set_path"),
        (args.output.lower().endswith((".csv", ".tsv")), "--output is written as JSON; name a .json or .jsonl file"),
        (args.limit_n_games == 0, "--limit_n_games 0 leaves no game"),
        (args.last_year < FIRST_YEAR, f"--last_year is before {FIRST_YEAR}"),
    ]:  # fmt: skip
        if wrong:
            raise InputError(message)
    return args


# Model ---------------------------------------------------------------------------------------------------------------

PLACES = len(LOCATIONS)
FARTHEST = 5  # the distance bias treats all longer distances as this one
MOST_STEPS = PLACES


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, drop: float, extra_norm: bool) -> None:
        super().__init__()
        self.heads, self.drop = heads, drop
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width) if extra_norm else nn.Identity()

    def remember(self, x: Tensor, bias: Tensor | None = None) -> Memory:
        keys, values = self.key_value(x).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (B, H, L, E)
        return Memory(keys, values, bias)

    def forward(self, x: Tensor, steps: Packed | None, memory: Memory | None) -> Tensor:
        """Tokens (B, L, D), or with `steps` (S, D). Without a memory, each step attends to those before it."""
        drop = self.drop if self.training else 0.0
        if steps is None:
            assert memory is not None
            queries = self.query(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            return self.out(attend(queries, memory, drop, causal=False).transpose(1, 2).flatten(2))
        (queries,) = steps.split_heads(self.query(x), self.heads)
        seen = memory or steps.memory(*steps.split_heads(self.key_value(x), self.heads, parts=2))
        return self.norm(self.out(steps.merge_heads(attend(queries, seen, drop, causal=memory is None))))


class Layer(nn.Module):
    """A transformer layer: of the encoder, or with `cross` of the decoder."""

    def __init__(self, args: Namespace, cross: bool) -> None:
        super().__init__()
        if cross:
            width, heads, hidden = args.inner_dim, args.decoder_num_heads, args.decoder_ff_channels
            self.drop, self.activation = args.decoder_dropout, ACTIVATIONS[args.decoder_activation]
        else:
            width, heads, hidden = 2 * args.inter_emb_size, args.num_heads, args.ff_channels
            self.drop, self.activation = args.encoder_dropout, ACTIVATIONS[args.activation]
        self.norm_first, extra_norm = args.norm_first, cross and args.extra_normalization
        self.attentions: Any = nn.ModuleList(Attention(width, heads, self.drop, extra_norm) for _ in range(1 + cross))
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.hidden_norm = nn.LayerNorm(hidden) if extra_norm else nn.Identity()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + cross))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.down(dropout(self.hidden_norm(self.activation(self.up(x))), self.drop, self.training))

    def forward(
        self, x: Tensor, bias: Tensor | None, batch: Batch | None = None, encoded: Tensor | None = None
    ) -> Tensor:
        own, other = self.attentions[0], self.attentions[-1]
        if batch is None:
            blocks = [lambda y: own(y, None, own.remember(y, bias))]
        else:  # all rows of a position read the same keys and values
            blocks = [
                lambda y: own(y, batch.steps, None),
                lambda y: other(y, batch.by_position, other.remember(encoded)),
            ]
        for block, norm in zip([*blocks, self.feed_forward], self.norms, strict=True):
            x = dropout(block(norm(x) if self.norm_first else x), self.drop, self.training, add_to=x)
            x = x if self.norm_first else norm(x)
        return x


def static_features(orders: Tensor) -> Tensor:
    """(n,) -> (n, 182) one-hots of source, destination, unit type, kind and inner kind."""
    zeros = torch.zeros(len(orders), STATIC_FEATURES + 1, device=orders.device)
    return zeros.scatter_(1, order_tables(orders.device).static[orders], 1.0)[:, :-1]


def order_embedding(width: int, std: float = 0.1) -> nn.Embedding:
    table = nn.Embedding(len(vocabulary()), width, padding_idx=NO_ORDER)
    table.weight.data *= std
    return table


class Encoder(nn.Module):
    distances: Tensor

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args, width = args, 2 * args.inter_emb_size
        self.locations, self.powers, self.overall = (nn.Linear(inputs, width) for inputs in input_widths(args))
        self.order_embedding = order_embedding(args.prev_order_emb_size)
        order_width = args.prev_order_emb_size + args.featurize_prev_orders * STATIC_FEATURES
        self.previous_orders = nn.Linear(order_width, width, bias=False)
        self.current_orders = nn.Linear(order_width, width, bias=False) if args.with_order_conditioning else None
        multiple = args.pad_spatial_size_to_multiple
        self.length = math.ceil((PLACES + len(POWERS) + 1) / multiple) * multiple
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
        x = torch.cat([x, static_features(orders.ids)], dim=1) if self.args.featurize_prev_orders else x
        return tokens.flatten(0, 1).index_add(0, orders.at, linear(x)).view_as(tokens)

    def forward(self, batch: Batch) -> Tensor:
        places = self.add_orders(self.locations(batch.locations), batch.previous_orders, self.previous_orders)
        if self.current_orders:
            places = self.add_orders(places, batch.current_orders, self.current_orders)
        x = torch.cat([places, self.powers(batch.powers), self.overall(batch.overall)[:, None]], dim=1)
        x = F.pad(self.mix(x), (0, 0, 0, self.length - x.size(1))) + self.position  # (B, L, D)
        for number, layer in enumerate(self.layers):
            if self.training and random.random() < self.args.encoder_layerdrop:
                continue
            x = layer(x, self.attention_bias(number))
        return self.norm(x)  # (B, L, D)


def read_locations(encoded: Tensor, batch: Batch) -> Tensor:
    """(S, D) the encoding of each step's location; in an adjustment, the sum over all where its power can act."""
    places = encoded[:, :PLACES]
    return torch.cat([places, batch.adjustable @ places], dim=1).flatten(0, 1).index_select(0, batch.steps.ids)


def pick(table: Tensor, step: Tensor, columns: Tensor) -> Tensor:
    """table[step, columns] of (S, n), summed over the columns (C, m) of each candidate. Column n counts as 0."""
    index = step[:, None] * (table.size(1) + 1) + columns
    return F.pad(table, (0, 1)).flatten().gather(0, index.flatten()).view_as(index).sum(1)


class LSTMDecoder(nn.Module):
    """Each linear term of a logit is found once for a step, as a small table in which its candidates are looked up."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args, self.width, encoded = args, args.lstm_size, 2 * args.inter_emb_size
        self.order_embedding = order_embedding(args.order_emb_size)
        self.lstm = nn.LSTM(encoded + args.order_emb_size, self.width, args.lstm_layers)
        self.candidate_embedding = order_embedding(self.width, std=0.01)
        if args.featurize_output:
            self.order_features = nn.Linear(STATIC_FEATURES, args.order_emb_size, bias=False)
            self.feature_scores = nn.Linear(self.width, STATIC_FEATURES)
        if args.relfeat_output:
            self.place_queries = nn.Linear(self.width, 2 * encoded)  # for a candidate's source and its destination
            self.order_queries = nn.Linear(self.width, 2 * args.order_emb_size)
            nn.init.zeros_(self.place_queries.weight)
            nn.init.zeros_(self.place_queries.bias)

    def embed(self, orders: Tensor) -> Tensor:
        x = self.order_embedding(orders)
        return x + self.order_features(static_features(orders)) if self.args.featurize_output else x

    def drop_by_row(self, x: Tensor, steps: Packed) -> Tensor:
        if not (self.training and self.args.lstm_dropout):
            return x
        return x * dropout(x.new_ones(len(steps.lengths), x.size(1)), self.args.lstm_dropout)[steps.rows]

    def forward(self, encoded: Tensor, batch: Batch, plan: Plan, choices: Choices) -> tuple[Tensor, Tensor]:
        """The state of each step (S, .), and the logit of each candidate (C,)."""
        steps, tables, orders, step = batch.steps, plan.tables, choices.orders, choices.step
        x = self.drop_by_row(torch.cat([read_locations(encoded, batch), self.embed(plan.previous)], dim=1), steps)
        with torch.autocast(x.device.type, enabled=False):  # not every device has it in every precision
            packed, _ = self.lstm(PackedSequence(x.float().index_select(0, batch.by_time), batch.rows_at_time))
        states = self.drop_by_row(packed.data.index_select(0, batch.by_row), steps)

        logits = (states.index_select(0, step) * self.candidate_embedding(orders)).sum(1)
        if self.args.featurize_output:
            logits = logits + pick(self.feature_scores(states), step, tables.static[orders])
        if self.args.relfeat_output:
            (queries,) = batch.by_position.split_heads(self.place_queries(states), 2)  # (B, 2, steps, D)
            on_places = (queries.flatten(1, 2) @ encoded[:, :PLACES].mT).unflatten(1, (2, -1))
            (queries,) = steps.split_heads(self.order_queries(states), 2)  # (rows, 2, T, .)
            (chosen,) = steps.split_heads(self.embed(plan.chosen), 1)
            ends = zip(
                batch.by_position.merge_heads(on_places).chunk(2, dim=1),  # (S, 81)
                steps.merge_heads(queries @ chosen.mT).chunk(2, dim=1),  # (S, T)
                (tables.source_location[orders], tables.destination_location[orders]),
                (tables.source[orders], tables.destination[orders]),
                strict=True,
            )
            for place_scores, order_scores, location, province in ends:
                logits = logits + pick(place_scores, step, location[:, None])
                logits = logits + pick(order_scores, step, plan.column_at[step, province][:, None])
        return states, logits


class TransformerDecoder(nn.Module):
    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args, self.width, encoded = args, args.inner_dim, 2 * args.inter_emb_size
        self.project = nn.Linear(encoded, self.width)
        self.order_embedding = order_embedding(self.width, std=0.01)
        self.power_embedding = nn.Embedding(len(POWERS), self.width)
        self.position = nn.Embedding(MOST_STEPS, self.width) if args.positional_encoding else None
        tables = args.featurize_input + args.featurize_output
        tables = min(tables, 1) if args.share_input_output_features else tables
        self.parts = nn.Parameter(torch.randn(tables, vocabulary().token_count, self.width) * 0.1) if tables else None
        self.layers = nn.ModuleList(Layer(args, cross=True) for _ in range(args.decoder_num_blocks))
        self.norm = nn.LayerNorm(self.width) if args.norm_first else nn.Identity()
        # linear(order) . h + bias(order) is order . query(h), which costs one product a step and not one a candidate.
        self.query = nn.Linear(self.width, self.width)

    def forward(self, encoded: Tensor, batch: Batch, plan: Plan, choices: Choices) -> tuple[Tensor, Tensor]:
        encoded, tokens = self.project(encoded), plan.tables.tokens
        x = self.order_embedding(plan.previous) + self.power_embedding(batch.step_powers)  # (S, .)
        if self.parts is not None and self.args.featurize_input:
            x = x + F.embedding(tokens[plan.previous], self.parts[0]).mean(1)
        if self.args.explicit_location_input:
            x = x + read_locations(encoded, batch)
        if self.position:
            x = x + self.position(batch.steps.positions)
        for layer in self.layers:
            if not (self.training and random.random() < self.args.decoder_layerdrop):
                x = layer(x, None, batch, encoded)
        states = self.norm(x)
        queries = self.query(states)
        logits = (queries.index_select(0, choices.step) * self.order_embedding(choices.orders)).sum(1)
        if self.parts is not None and self.args.featurize_output:
            logits = logits + pick(queries @ self.parts[-1].T, choices.step, tokens[choices.orders]) / tokens.size(1)
        return states, logits


class Tactics(nn.Module):
    """A second opinion on each candidate, from who is at its ends and how it fits the orders chosen before it.

    The decoders can learn all this from the board, but need many more games to.
    """

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.facts = nn.Linear(features.BOARD_FACTS + features.PLAN_FACTS + len(KINDS), args.tactics_size)
        self.places = nn.Linear(2 * args.inter_emb_size, 2 * args.tactics_size, bias=False)
        self.states = nn.Linear(args.lstm_size if args.decoder == "lstm" else args.inner_dim, 2 * args.tactics_size)

    def forward(self, encoded: Tensor, states: Tensor, batch: Batch, plan: Plan, choices: Choices) -> Tensor:
        assert choices.facts is not None
        orders, tables = choices.orders, plan.tables
        kind = F.one_hot(tables.kind[orders], len(KINDS))
        x = self.facts(torch.cat([choices.facts, plan.facts(orders, choices.step, batch.step_places), kind], dim=1))
        # A build has no ends, and so reads the token after the locations.
        places = self.places(encoded[:, : PLACES + 1]).view(-1, x.size(1))  # (B * 82 * 2, .)
        for side, end in enumerate((tables.source, tables.destination)):
            x = x + places.index_select(0, (choices.position * (PLACES + 1) + end[orders]) * 2 + side)
        context, weights = (part.index_select(0, choices.step) for part in self.states(states).chunk(2, dim=1))
        return (F.relu(x + context) * weights).sum(1)  # (C,)


class ValueHead(nn.Module):
    def __init__(self, args: Namespace, tokens: int) -> None:
        super().__init__()
        self.args, width = args, 2 * args.inter_emb_size
        self.pool = nn.Linear(width, 1) if args.value_decoder_use_weighted_pool else None
        self.by_power = args.value_decoder_extract_from_encoder
        self.hidden = None if self.by_power else nn.Linear(width if self.pool else tokens * width, width // 2)
        self.out = nn.Linear(width, 1) if self.by_power else nn.Linear(width // 2, len(POWERS))
        bound = args.value_decoder_init_scale / math.sqrt(len(POWERS))
        nn.init.xavier_normal_(self.out.weight, gain=args.value_decoder_init_scale)
        nn.init.uniform_(self.out.bias, -bound, bound)

    def forward(self, encoded: Tensor) -> Tensor:
        """(B, L, D) -> (B, 7) the logarithms of shares that sum to 1."""
        if self.hidden is None:
            x = encoded[:, PLACES : PLACES + len(POWERS)]
        else:
            x = (self.pool(encoded).softmax(1).mT @ encoded if self.pool else encoded).flatten(1)
            x = ACTIVATIONS[self.args.value_decoder_activation](self.hidden(x))
        x = self.out(dropout(x, self.args.value_dropout, self.training)).flatten(1).float()
        return (x if self.args.value_softmax else (x.square() + 1e-20).log()).log_softmax(1)


class Model(nn.Module):
    """Training and sampling run the same `policy`, so an edit to a decoder reaches both."""

    content: dict[str, Any]  # of a loaded model: its stored settings, and a digest of each input

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args = args
        self.games_answered = 0  # by `predict`, whose samples move on from call to call
        self.encoder = Encoder(args)
        decoder = {"lstm": LSTMDecoder, "transformer": TransformerDecoder}[args.decoder]
        self.decoder: Any = decoder(args) if args.has_policy else None
        self.tactics = Tactics(args) if args.has_policy and args.tactics_size else None
        self.value = ValueHead(args, self.encoder.length) if args.has_value else None

    @property
    def device(self) -> torch.device:
        return self.encoder.position.device

    def policy(self, encoded: Tensor, batch: Batch, chosen: Tensor, choices: Choices) -> Tensor:
        """(K, W) log-probabilities of the candidates, each step seeing the orders `chosen` (S,) before it."""
        plan = Plan(chosen, batch.steps)
        states, logits = self.decoder(encoded, batch, plan, choices)
        if self.tactics:
            logits = logits + self.tactics(encoded, states, batch, plan, choices)
        logits = logits.float().masked_fill(plan.repeats_a_unit(choices.orders, choices.step), -math.inf)
        padded = logits.new_full((choices.padded.numel(),), -math.inf).index_copy(0, choices.slot, logits)
        return padded.view_as(choices.padded).log_softmax(1)

    @torch.no_grad()
    def choose(self, encoded: Tensor, batch: Batch, temperature: float, top_p: float = 1.0) -> Tensor:
        """(S,) the batch's given orders, with those that it leaves open sampled one after another."""
        chosen = batch.given.clone()
        for choices in batch.open_steps():
            log_probs, ranking = self.policy(encoded, batch, chosen, choices).sort(dim=1, descending=True, stable=True)
            rank = torch.zeros_like(ranking[:, :1])
            if temperature:
                chances = ((log_probs - log_probs[:, :1]) / temperature).softmax(1)
                totals = (chances * (chances.cumsum(1) - chances <= top_p)).cumsum(1)
                rank = (totals < batch.draws[choices.steps, None] * totals[:, -1:]).sum(1, keepdim=True)
            chosen[choices.steps] = choices.padded.gather(1, ranking.gather(1, rank))[:, 0]
        return chosen


# Loss and optimisers -------------------------------------------------------------------------------------------------


def policy_losses(model: Model, encoded: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """(K,) for each step that has a weight: cross-entropy, weight, and whether the top candidate is the target."""
    # Where a power's orders are unknown, the model's own stand in. Autocast must not keep those passes' casts.
    with torch.autocast(model.device.type, enabled=False):
        chosen = model.choose(encoded.float(), batch, temperature=float(model.training))
    choices = batch.scored()
    log_probs = model.policy(encoded, batch, chosen, choices)
    losses = F.nll_loss(log_probs, choices.targets, reduction="none")
    return losses, batch.weights[choices.steps], log_probs.argmax(1) == choices.targets


def value_losses(log_shares: Tensor, batch: Batch, args: Namespace) -> Tensor:
    """(B,) the mean over the powers."""
    if args.value_loss_use_cross_entropy:
        return -(batch.values * log_shares).mean(1)
    return (log_shares.exp() - batch.values).square().mean(1)


def training_loss(model: Model, batch: Batch, weighted_steps: int) -> tuple[Tensor, Tensor]:
    """This batch's part of the update's loss; and (2, 2), the sum and the weight of the policy and the value loss."""
    args, encoded = model.args, model.encoder(batch)  # once for all rows of a position
    policy = policy_weight = value = value_weight = torch.zeros((), device=model.device)
    if batch.has_steps:
        losses, weights, _ = policy_losses(model, encoded, batch)
        policy, policy_weight = (losses * weights).sum(), weights.sum()
    if model.value:  # a position's n rows would each have the weight 1 / n
        value, value_weight = value_losses(model.value(encoded), batch, args).sum(), value_weight + len(batch.views)
    value_share = args.value_loss_weight
    loss = (1 - value_share) * policy / max(1, weighted_steps) + value_share * value / args.batch_size
    return loss, torch.stack([policy, policy_weight, value, value_weight]).detach().view(2, 2)


def make_optimizers(model: Model, args: Namespace) -> list[torch.optim.Optimizer]:
    """The loop sets their learning rates."""
    stacks = [each for each in model.modules() if isinstance(each, Layer | nn.LSTM) and args.optimizer == "muon"]
    hidden, betas = [param for each in stacks for param in each.parameters()], (args.adam_beta1, args.adam_beta2)
    return adamw_and_muon(model.parameters(), hidden, args.weight_decay, betas=betas, fused=True)


def check_schedule(args: Namespace) -> None:
    """Refuse the settings of another schedule. Those of a config give way to a `--schedule` on the command line."""
    parser = make_parser()
    asked_for = args.typed if "schedule" in args.typed else args.given
    for name in ["warmup_steps"] if args.schedule == "epoch" else ["warmup_epochs", "lr_decay"]:
        if name in asked_for and getattr(args, name) != parser.get_default(name):
            raise InputError(f"--{name} needs another --schedule than {args.schedule}; choose one, or leave it out")


def fit_schedule(args: Namespace, saved: dict[str, Any] | None, updates_an_epoch: int) -> None:
    """Settle where the rate peaks and ends. A bundled config's warm-up shrinks to fit the data; any other must."""
    name, unit = ("warmup_epochs", updates_an_epoch) if args.schedule == "epoch" else ("warmup_steps", 1)
    warmup = getattr(args, name)
    updates = args.num_epochs * updates_an_epoch
    planned, limiting_flag = updates, "--num_epochs"
    if "decay_steps" in args.typed and args.decay_steps and args.decay_steps < updates:
        planned, limiting_flag = args.decay_steps, "--decay_steps"

    bundled = args.config and config.find_config(args.config, "sl").resolve().is_relative_to(config.BUNDLED)
    if bundled and name not in args.typed:
        setattr(args, name, None)
        limits.settle(args, saved, name, lambda: limits.warmup(warmup, planned // unit))
    elif not saved:
        limits.check_warmup(f"--{name}", warmup * unit, planned, limiting_flag)
    schedules.fix_end(args, saved, updates)


def learning_rate(args: Namespace, epoch: int, update: int) -> float:
    if args.schedule == "epoch":
        return args.lr * args.lr_decay**epoch * min(1, (epoch + 1) / max(1, args.warmup_epochs))
    return args.lr * schedules.share_of_peak(args.schedule, update, args.warmup_steps, args.decay_steps)


# Search --------------------------------------------------------------------------------------------------------------


@torch.no_grad()
def decide(model: Model, asked: Sequence[View], temperature: float, explain: bool = False) -> list[advice.Decision]:
    """Orders for the views' rows; with `explain`, also each candidate's probability and each power's value."""
    args, decisions = model.args, list[advice.Decision]()
    for some in windows(asked, args.micro_batch):
        batch, chosen, chances, shares = Batch(some, args, model.device), np.zeros(0), None, None
        with compiling.eager(args.compile), precision.autocast(args.precision, model.device):
            encoded = model.encoder(batch)
            if batch.has_steps:
                orders = model.choose(encoded, batch, temperature, args.top_p)
                chances = model.policy(encoded, batch, orders, batch.scored()).exp().cpu().numpy() if explain else None
                chosen = orders.cpu().numpy()
            if model.value and explain:
                shares = model.value(encoded).exp().cpu().numpy()
        decisions += advice.decisions(some, chosen, chances, shares)
    return decisions


# Evaluation ----------------------------------------------------------------------------------------------------------


@torch.no_grad()
def score_positions(model: Model, examples: Sequence[data.Example]) -> list[scoring.Sums]:
    """Teacher-forced, power by power; for an all-powers model, then also jointly."""
    args, found = model.args, []
    with compiling.eager(args.compile), precision.autocast(args.precision, model.device):
        batches = [
            Batch([views.plain(each, args, joint) for each in examples], args, model.device)
            for joint in ([False, True] if args.all_powers else [False])
        ]
        encoded, value_sums = model.encoder(batches[0]), {}
        if model.value:
            shares = model.value(encoded)
            losses = value_losses(shares, batches[0], args)
            value_sums = scoring.of_value(batches[0], losses.cpu().numpy(), shares.cpu().numpy())
        for batch in batches:
            parts = [value_sums]
            if args.has_policy:
                parts.append(scoring.of_impossible(batch.views))
            if args.has_policy and any(view.weighted_steps for view in batch.views):
                losses, _, right = policy_losses(model, encoded, batch)
                parts.append(scoring.of_policy(batch, losses.cpu().numpy(), right.cpu().numpy()))
            found.append(scoring.added(parts))
    return found


def evaluate(model: Model, dataset: data.Dataset, world: World, run: Run | None = None) -> list[scoring.Sums] | None:
    """The sums of `score_positions` over the set. None if a signal to the run cut it short."""

    def score(chunks: Sequence[list[int]]) -> list[list[scoring.Sums]]:
        watched = run.until_signal(chunks) if run else progress(chunks, "evaluating", "batches")
        return [score_positions(model, [dataset[index] for index in chunk]) for chunk in watched]

    totals: list[scoring.Sums] = []
    for chunks in windows(windows(map(int, dataset.indices), model.args.micro_batch), 100 * world.size):
        scores = world.map(score, chunks)
        if run and run.signalled():
            return None
        totals = [scoring.added(parts) for parts in zip(*scores, *([totals] if totals else []), strict=True)]
    return totals


def named_metrics(
    sums: Sequence[scoring.Sums], dataset: data.Dataset, args: Namespace, prefix: str
) -> dict[str, float]:
    """What the scores cover, and the scores."""
    plain = scoring.counts(sums[0]) | dataset.coverage | scoring.means(sums[0], args.value_loss_weight)
    joint = scoring.means(sums[1], args.value_loss_weight) if args.all_powers else {}
    named = (prefix, plain), ("valid_all/", joint)
    return {start + key: value for start, values in named for key, value in values.items()}


# Training ------------------------------------------------------------------------------------------------------------

BESTS = {scoring.LOSS: "best", scoring.POLICY_LOSS: "best-p_loss", scoring.VALUE_LOSS: "best-v_loss"}
CURVES = (
    ("train/p_loss", "valid/p_loss", "valid_all/p_loss"), ("train/v_loss", "valid/v_loss"),
    ("valid/p_accuracy", "valid/movement_accuracy", "valid/v_accuracy"), ("optim/lr",),
)  # fmt: skip


def train_step(
    model: Model, gradients: Gradients, own_views: Sequence[View], lr: float, world: World
) -> tuple[dict[str, Value], Tensor]:
    """One update, given this process's share. Returns what to log and the gradient norm, both global."""
    args, sums = model.args, torch.zeros(2, 2, device=world.device)
    weighted_steps = int(world.sum(torch.tensor(sum(view.weighted_steps for view in own_views))))

    gradients.zero()
    for some in windows(own_views, args.micro_batch):
        with precision.autocast(args.precision, world.device):
            loss, own_sums = training_loss(model, Batch(some, args, world.device), weighted_steps)
        if loss.requires_grad:  # sub-sampling can leave a policy-only model without targets
            gradients.scale(loss).backward()
        sums += own_sums

    gradients.exchange()
    policy, value = world.sum(sums)
    logged: dict[str, Value] = {"train/p_loss": (policy[0], policy[1]), "train/v_loss": (value[0], value[1])}
    if model.value:
        limit = args.value_decoder_clip_grad_norm
        logged["optim/value_decoder_grad_norm"] = gradients.clip(limit, model.value.parameters())
    norm = gradients.clip(args.clip_grad_norm)
    gradients.step(norm, lr)
    return logged | {"optim/grad_norm": norm}, norm


def limit_reached(args: Namespace, step: int, epochs: Epochs[Any]) -> str | None:
    if limit := schedules.step_limit(step, args.max_steps, args.decay_steps):
        return limit
    return f"num_epochs {args.num_epochs}" if epochs.done >= args.num_epochs else None


def validate(run: Run, model: Model, valid: data.Dataset | None, epochs: Epochs[Any], tally: Tally) -> None:
    """Record the validation metrics, and keep the model wherever it is the best."""
    args, began, epoch = model.args, time.perf_counter(), epochs.done - epochs.just_ended  # that of the last update
    if valid:
        if (sums := evaluate(model.eval(), valid, run.world, run)) is None:
            return
        result = named_metrics(sums, valid, args, "valid/")
        run.record("valid", {"epoch": epoch, "n": result["valid/n"]} | result, logged=False)
        headlines = {key.removeprefix("valid/"): value for key, value in result.items() if "." not in key}
        log.info("valid %s", describe({"step": run.step, "epoch": epoch} | headlines))
        for metric, name in BESTS.items():
            if metric.name in headlines and run.improves(metric, headlines[metric.name]):
                run.keep(name)
        if args.has_policy and run.world.is_main:
            run.draw("provinces.png", functools.partial(pictures.draw_provinces, sums[0], f"Update {run.step:,}"))
    if epochs.just_ended and args.periodic_every and epoch % args.periodic_every == 0:
        run.keep(f"periodic-{epoch}", limit=args.periodic_limit)
    tally.note_validation(run.step, time.perf_counter() - began)


def train(args: Namespace, world: World) -> None:
    with Run(args, world, __file__, task="sl") as run:
        weights = models.starting_weights(args, run.saved, ARCHITECTURE, __file__)
        cicero_flags.warn_of_unused(complete(args, world.device))
        if not run.saved:
            check_schedule(args)
        limits.settle(args, run.saved, "valid_missing_orders", lambda: "skip")
        with world.main_first():
            game_files = sources.locate(args, run.first_format)
            dataset, valid = splits.prepare(args, game_files, run.first_format)
        fit_schedule(args, run.saved, len(dataset.plan(0)))
        digests = world.on_main(lambda: sources.digests(args, game_files, run.first_format))
        run.check(digests, MAY_CHANGE, validation=splits.validation_inputs(game_files))

        torch.manual_seed(args.seed)
        model = Model(args).to(world.device)
        if weights:
            checkpoints.load_weights(model, weights, args.init_from)
        if args.compile:
            compiling.compile_each(model.encoder.layers)
        gradients = Gradients(make_optimizers(model, args), world, precision.resolve(args.precision, world.device))
        epochs, tally = Epochs(dataset.plan), Tally(world, "rows")
        run.start(model, models.carried(), CURVES, gradients=gradients, epochs=epochs, tally=tally)
        if run.scored_anew:
            tally.validated_step = -1
            validate(run, model, valid, epochs, tally)

        while True:
            limit = limit_reached(args, run.step, epochs)
            if (epochs.just_ended or limit) and tally.validated_step != run.step:
                validate(run, model, valid, epochs, tally)
                # If a signal cut it short, the run is not finished yet.
                limit = limit if tally.validated_step == run.step else None
            if limit or run.must_stop():
                break
            if run.save_due:
                run.save()

            epoch, batch, positions = epochs.done, epochs.position + 1, epochs.next_update()
            own_views = [
                views.augmented(dataset[index], args, keyed_rng(args.seed, "view", epoch, index))
                for index in share_of(positions, world.rank, world.size)
            ]
            lr = learning_rate(args, epoch, run.step + 1)
            seed_noise(args.seed, run.step, world.rank)
            logged, norm = train_step(model.train(), gradients, own_views, lr, world)
            tally.add(logged, norm, int(dataset.rows[positions].sum()))
            run.step += 1

            if run.step % args.log_every == 0:
                extras = {"optim/lr": lr, "skipped_updates": gradients.skipped_updates()}
                run.record("train", {"epoch": epoch, "batch": batch} | tally.report() | extras)

        run.finish(limit)
        if limit and run.step > run.step_at_launch and world.is_main:
            show_result(run, model)


def show_result(run: Run, model: Model) -> None:
    """The best metrics, on synthetic data some orders by the last weights, and what to try next."""
    args, game = model.args, "game.json"
    if not (args.data_dir or args.train_set_path):
        game = demo.write_unseen(run.folder, args.demo_games)
        (answer,) = predict(model.eval(), [game])
        for power in POWERS[:3]:
            log.info("sample, %s in %s: %s", power, answer["phase"], json.dumps(answer["powers"][power]))
    if run.shelf.bests:
        log.info("best on validation: %s", describe(run.shelf.bests))
    log.info("next: %s", command.how_to_run(__file__, "predict", "--model", run.folder, "--input", game))


# From a notebook -----------------------------------------------------------------------------------------------------


def build(path: str | Path | None, args: Namespace, device: torch.device) -> Model:
    stored = models.read(path, __file__)
    fixed = [*ARCHITECTURE, "all_powers", "all_powers_add_single_chances"]
    if args.verb == "eval":
        fixed += ["missing_orders"]  # which is easily typed for valid_missing_orders
    else:
        fixed += ["waive_builds", "metadata_path", "num_scoring_systems"]
    settings = models.settings_under(stored, args, (*OF_ONE_USE, "seed"), fixed)
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = Model(complete(settings, device))
    checkpoints.load_weights(model, stored["model"], str(path))
    model.content = {key: stored[key] for key in ("config", "data", "first_format")}
    return model.to(device).eval()


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Model:
    """A checkpoint or a run folder. `settings` are flags, such as `phase="F1901M"` or `temperature=0.5`."""
    args = parse(["predict", *config.as_argv(settings)], warn_unused=False)
    if for_files := sorted(args.typed & {"model", "input", "output", "svg"}):
        raise InputError(f"{for_files[0]} is for the command; `predict` takes games and returns its answers")
    return build(path, args, distributed.pick_device(device))


def advise(model: Model, games: Iterable[advice.Game]) -> Iterator[tuple[advice.Case, dict[str, Any]]]:
    args = model.args
    temperature = float(args.top_p < 1) if args.temperature is None else args.temperature
    for some in windows(games, args.micro_batch):
        numbered = enumerate(some, model.games_answered)
        cases = [advice.case_of(game, args, keyed_rng(args.seed, "predict", number)) for number, game in numbered]
        model.games_answered += len(cases)
        decisions = iter(decide(model, [case.view for case in cases if case.view], temperature, explain=True))
        yield from ((case, advice.answer(case, next(decisions) if case.view else None, args)) for case in cases)


def predict(model: Model, items: Iterable[Any]) -> list[dict[str, Any]]:
    """Orders and expected scores for each game. An item is a `diplomacy.Game`, a saved game's dict, or a path."""
    if isinstance(items, str | dict):
        raise TypeError("predict takes a list of games, not one")
    games = (game for item in items for game in advice.games_of(item, model.args.encoding))
    return [answer for _, answer in advise(model, games)]


def as_agent(model: Model) -> bots.Agent:
    args = model.args
    if not args.has_policy:
        raise InputError("a value-only model gives no orders, so it cannot play")

    def agent(questions: Sequence[bots.Question]) -> list[np.ndarray]:
        asked = [advice.view_of(question, args, press=False, draw_size=False) for question in questions]
        return [each.orders for each in decide(model, asked, 0.1 if args.temperature is None else args.temperature)]

    return agent


# The other verbs -----------------------------------------------------------------------------------------------------


def run_prepare(args: Namespace, world: World) -> None:
    with world.main_first():
        game_files = sources.locate(complete(args, world.device), checkpoints.FORMAT_VERSION)
        splits.prepare(args, game_files, checkpoints.FORMAT_VERSION)
    log.info("the data is ready in %s", args.cache_dir)


def run_eval(args: Namespace, world: World) -> None:
    model = build(args.model, args, world.device)
    if args.picture and not model.args.has_policy:
        raise InputError("--picture shows the accuracy of orders, and this model has no policy")
    with world.main_first():
        dataset = splits.evaluation_set(model.args, model.content)
    sums = evaluate(model, dataset, world) or []
    command.write(args.output, world, [metrics.as_json(named_metrics(sums, dataset, model.args, ""))])
    if args.picture and world.is_main:
        pictures.draw_provinces(sums[0], "Accuracy by province", Path(args.picture))


def run_predict(args: Namespace, world: World) -> None:
    def answers() -> Iterator[str]:
        games = reading.read_games(*args.input or ["-"], encoding=args.encoding)
        for number, (case, answer) in enumerate(advise(model, games), 1):
            if args.svg:
                advice.draw(case, answer, advice.picture_path(args, number))
            yield json.dumps(answer)

    model = build(args.model, args, world.device)
    command.write(args.output, world, answers() if world.is_main else [])  # the engine, not the model, takes the time


def run_play(args: Namespace, world: World) -> None:
    player, outcomes = as_agent(build(args.model, args, world.device)), list[play.Outcome]()
    named = {"self": player, **bots.BOTS}
    if args.opponent.lower().endswith(".py"):
        raise InputError(f"--opponent {args.opponent}: a program cannot play; give a model, or {', '.join(named)}")
    if args.opponent.lower() not in named and not Path(args.opponent).exists():
        raise InputError(f"--opponent {args.opponent}: is no model, nor one of {', '.join(named)}")
    opponent = named.get(args.opponent.lower()) or as_agent(build(args.opponent, args, world.device))
    keeping = args.save_games and world.is_main
    with files.open_output(args.save_games) if keeping else contextlib.nullcontext() as file:
        for numbers in progress(list(windows(range(args.games), play.AT_ONCE * world.size)), "playing", "rounds"):
            played = world.map(lambda own: play.play(own, player, opponent, args.seed, args.last_year), numbers)
            if file:
                file.writelines(f"{each.saved}\n" for each in played)
            outcomes += [each._replace(saved="") for each in played]
    command.write(args.output, world, [json.dumps(play.summary(outcomes))])


VERBS = {"train": train, "prepare": run_prepare, "eval": run_eval, "predict": run_predict, "play": run_play}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""

    def work(argv: Sequence[str]) -> None:
        args = parse(argv)
        with distributed.launch(args.device) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv)


if __name__ == "__main__":
    sys.exit(main())
