"""Integer sequences to integer sequences, after Int2Int (Charton 2025, arXiv 2502.17513). Manual: docs/seq2seq.md.

    python train_seq2seq.py --config demo
    python train_seq2seq.py --operation gcd --dump_path dumped --exp_name gcd --exp_id 1
    torchrun --standalone --nproc_per_node 2 train_seq2seq.py --config gcd_fast
    echo 12 18 | python train_seq2seq.py predict --model runs/train_seq2seq/gcd_fast

Shapes: N tokens of a batch, packed with no padding; B examples; T positions; D width; H heads; E head size; V ids;
K hypotheses of an example; S its keys; Q its queries, which are its tokens in training and its K newest ones in search.
Modules have the names that Int2Int's checkpoints give them.
"""

import contextlib
import functools
import itertools
import math
import statistics
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common import devices, distributed, gradients, logs, schedules
from common.attention import Beams, KeyValues, Packed, attend
from common.batches import chunks, keyed_rng, micro_batches, seed_everything, seed_noise
from common.cli import command, config, flags, user_code
from common.cli.errors import InputError
from common.cli.flags import (
    Switch,
    amount,
    fraction,
    non_negative_int,
    optional,
    positive_float,
    positive_int,
    signed_int,
    unset_if_negative,
)
from common.cli.roles import DATA, FREE, LAUNCH, MODEL, TRAINING, VALIDATION, Role
from common.cli.shared import add_run_flags
from common.data import limits
from common.devices import compilable
from common.distributed import World
from common.dropout import dropout
from common.evaluation import Patience, map_batches
from common.logs import Tally, log
from common.losses import LossTerms
from common.optim import Muon
from common.run import Run
from common.storage import checkpoints, files, records, run_folder, stored, test_scores
from common.storage.state import NOT_SAVED
from common.storage.stored import Checkpoint
from common.storage.test_scores import Scored
from tasks.seq2seq import (
    checkpoint_io,
    data,
    export,
    inspection,
    mixture,
    optimizer_spec,
    pictures,
    predict_io,
    problem,
    starting,
    task_list,
)
from tasks.seq2seq.batch import Batch, Padded, Prompts, pad, unpad
from tasks.seq2seq.encoding import (
    EOS,
    LAYOUTS,
    LONGEST_SEQUENCE,
    MOST_SYMBOLS,
    PAD,
    SEP,
    SPECIALS,
    Encoding,
    Example,
    Value,
)
from tasks.seq2seq.int2int import flags as int2int_flags
from tasks.seq2seq.int2int import folder as int2int_folder
from tasks.seq2seq.int2int import log_lines
from tasks.seq2seq.int2int.checkpoint import is_int2int
from tasks.seq2seq.metrics import MEANS_OVER_TASKS, VALID_LOSS, Selection, scored_inputs
from tasks.seq2seq.mixture import Mixture
from tasks.seq2seq.operations import BUILT_IN, OUTCOME_POWERS
from tasks.seq2seq.optimizer_spec import OptimizerSpec
from tasks.seq2seq.scoring import NOT_RUN, Hypothesis, Outcome, Scorer
from tasks.seq2seq.task_list import TASK

# Flags ---------------------------------------------------------------------------------------------------------------
# A new flag needs no `role`. Giving it one (common/cli/roles.py) lets runs that differ in it share their cache.

ADJUSTABLE = TRAINING | Role.INHERITED  # a part of the model that may be changed to use it, such as its loops


def operand(value: str) -> int:
    """Exact, also when written as 1e30."""
    with contextlib.suppress(InvalidOperation):
        number = Decimal(value)
        if number.adjusted() < 600 and number.is_finite() and number == number.to_integral():
            return int(number)
    raise ArgumentTypeError(f"{value[:40]!r} is not an integer of at most 600 digits")


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__, list(VERBS))
    training = "train prepare"
    scored = "train prepare eval"
    with_model = "train prepare eval predict"
    text = optional(str)
    real = flags.number(float, "a number", math.isfinite)
    exponent = flags.number(float, "a number from -10 to 10", lambda value: abs(value) <= 10)
    answers = flags.number(int, "a count from 1 to 1,000,000", lambda value: 1 <= value <= 10**6)
    width = flags.number(int, "a count from 1 to 10,000", lambda value: 1 <= value <= 10**4)
    share = flags.number(float, "a share above 0, up to 1", lambda value: 0 < value <= 1)
    of_one_use: dict[str, Any] = {"role": LAUNCH, "if_unread": True}
    functions_in = task_list.or_by_task(user_code.paths_in)
    operands = "uniform", "log_uniform", "mixed"
    outcomes = "natural", *OUTCOME_POWERS
    # fmt: off
    flag = parser.group("models", "eval predict")
    flag("--model", role=LAUNCH, reads=True, help="checkpoint or run folder, ours or Int2Int's")
    flag("--task", **of_one_use, reads=False, help="one of the model's --tasks, by its name [eval: all]")
    flag = parser.group("input and output", "eval predict convert")
    flag("--input", role=LAUNCH, reads=True,
         help="examples, or for predict inputs, as tokens or plain integers; - is standard input")
    flag("--output", role=LAUNCH, writes=True, default="-", help="file to write; - is standard output")
    flag = parser.group("prediction", "predict")
    flag("--output_tokens", role=LAUNCH, action=Switch, help="answer in tokens, not in plain integers")
    flag("--samples", **of_one_use, type=optional(answers), help="draw so many answers, and give them as a JSON list")
    flag("--temperature", **of_one_use, type=positive_float, default=1.0, help="temperature of --samples")
    flag("--top_p", **of_one_use, type=share, default=1.0,
         help="--samples draws among the likeliest tokens that together have this probability")
    flag("--nbest", **of_one_use, type=optional(width), help="give a beam's best so many answers, as a JSON list")
    flag = parser.group("predictions", "eval")
    flag("--predictions", **of_one_use, writes=True,
         help="also write each input, answer, prediction and verdict to this .csv, .tsv or .jsonl file")
    flag = parser.group("conversion", "convert")
    flag("--to", role=LAUNCH, type=str.lower, choices=predict_io.FORMS,
         help="form to write [by the ending of --output, else tokens]")

    flag = parser.group("problem", f"{with_model} convert")
    flag("--operation", role=VALIDATION | ADJUSTABLE, reads=user_code.paths_in, default="data",
         help=f"problem to generate: {', '.join(BUILT_IN)}, or your own as my_ops.py:function; data for files alone")
    flag("--data_types", role=ADJUSTABLE, reads=False, type=text,
         help="types of input and output, as IN:OUT, each of int, int[n], int[n][m], int[], range(n), range(a,b), any;"
              " IN may be none")
    flag("--low_digits_first", role=DATA | MODEL, action=Switch,
         help="write each number from its lowest digit, the order in which carries go")
    flag("--min_digits", role=DATA | MODEL, type=positive_int, default=1,
         help="fill each number of an input with zeros up to so many digits, so that a position tells a digit's weight")
    flag("--base", role=DATA | ADJUSTABLE, type=positive_int, default=1000, help="base of the digits")
    flag("--input_layout", role=ADJUSTABLE, type=optional(str.lower), choices=LAYOUTS,
         help="plain inputs become V2 + 1 + 2, or + 1 + 2, or 1 2 [as in the training file]")
    flag("--output_layout", role=ADJUSTABLE, type=optional(str.lower), choices=LAYOUTS,
         help="as --input_layout, for outputs of the type any and arrays of a fixed size")
    flag("--fixed_vocabulary", role=DATA | ADJUSTABLE, action=Switch,
         help="the vocabulary is signs, digits, V1 and V2 whatever the types, as in Int2Int of 2025")
    flag("--minint", role=VALIDATION, type=operand, default=1, help="smallest operand")
    flag("--maxint", role=VALIDATION, type=operand, default=1000000, help="largest operand")
    flag("--modulus", "--modulo", role=VALIDATION, type=operand, default=67,
         help="modulus of modular_add and modular_mul")
    flag("--dim1", role=VALIDATION, type=positive_int, default=10, help="rows of matrix_rank's matrices")
    flag("--dim2", role=VALIDATION, type=positive_int, default=10, help="columns of matrix_rank's matrices")
    flag("--max_len", role=DATA | VALIDATION, type=optional(signed_int),
         help="do not generate or train on an input or output of so many tokens [no limit]")
    flag("--max_outcome", role=VALIDATION, type=positive_int, default=100,
         help="largest gcd, where gcds are drawn first")

    flag = parser.group("several problems", with_model)
    flag("--tasks", role=VALIDATION | ADJUSTABLE, reads=task_list.paths_in, type=text,
         help="operations, my_ops.py:functions and training files between commas, each with an optional =weight")
    flag("--task_types", role=DATA | ADJUSTABLE, reads=False, type=text,
         help="--data_types for some of --tasks, as NAME=IN:OUT,NAME=IN:OUT [inferred; for a file, any:any]")

    flag = parser.group("tables", f"{with_model} convert")
    flag("--input_columns", role=DATA | VALIDATION, reads=False, nargs="+",
         help="names of the input columns in a header [as in the training file]")
    flag("--output_columns", role=DATA | VALIDATION, reads=False, nargs="+",
         help="names of the output columns [as in the training file; else output, target, ..., or the last]")
    flag("--n_inputs", role=DATA, type=optional(non_negative_int),
         help="plain integers of an input; 0 is any number [as in the training table]")
    flag("--numbered_header", role=DATA, action=Switch, default=None,
         help="a first row of 0,1,2,... is a header, not an example")

    flag = parser.group("training data", training)
    flag("--operand_distribution", role=TRAINING, choices=operands, default="uniform",
         help="distribution of the training examples' operands")
    flag("--outcome_distribution", role=TRAINING, choices=outcomes, default="natural",
         help="distribution of the training examples' gcds")
    flag("--outcome_max_prime", role=TRAINING, type=optional(positive_int),
         help="train only on drawn gcds with no larger prime factor")
    flag("--switch_after", role=TRAINING, type=optional(positive_int),
         help="training examples after which the --later_ distributions take over")
    flag("--later_operand_distribution", role=TRAINING, choices=operands,
         help="distribution of operands after --switch_after [operand_distribution]")
    flag("--later_outcome_distribution", role=TRAINING, choices=outcomes,
         help="distribution of gcds after --switch_after [outcome_distribution]")
    flag("--train_size", role=VALIDATION, type=optional(positive_int),
         help="train on a fixed set of so many generated examples, and validate on other inputs")
    flag("--train_share", role=VALIDATION, type=optional(share),
         help="train on this share of a generated problem's inputs, and validate on the rest [0.9 if it is small]")
    flag("--split_seed", role=VALIDATION, type=non_negative_int, default=0,
         help="seed that chooses the inputs of --train_size and --train_share")
    flag("--num_workers", role=LAUNCH, type=optional(non_negative_int),
         help="processes that generate examples [CPU 0, GPU 4]")
    flag("--train_data", role=FREE, reads=True, type=text,
         help="file to train on: token lines, CSV or JSON lines; may be compressed")
    flag("--reload_size", role=TRAINING, type=unset_if_negative,
         help="use only the first so many examples of --train_data [all]")
    flag("--batch_load", role=TRAINING, action=Switch, help="go through --train_data or --train_size in order")
    flag("--two_classes", role=TRAINING, action=Switch,
         help="draw the first examples of --train_data or --train_size more often than the rest")
    flag("--first_class_size", role=TRAINING, type=positive_int, default=1000000,
         help="how many examples --two_classes draws more often")
    flag("--first_class_prob", role=TRAINING, type=amount, default=0.25,
         help="share of the draws that --two_classes takes from the first examples")
    flag("--export_data", role=Role.CHECKED, action=Switch,
         help="do not train; append generated examples to data.prefix")

    flag = parser.group("model", with_model)
    flag("--architecture", role=DATA | MODEL, choices=("encoder_decoder", "encoder_only", "decoder_only"),
         default="encoder_decoder", help="which stacks a transformer has")
    for side, stack in (("enc", "encoder"), ("dec", "decoder")):
        flag(f"--{side}_emb_dim", role=MODEL, type=positive_int, default=256, help=f"width of the {stack}")
        flag(f"--n_{side}_layers", role=MODEL, type=positive_int, default=4, help=f"layers of the {stack}")
        flag(f"--n_{side}_heads", role=MODEL, type=positive_int, default=8, help=f"attention heads of the {stack}")
        flag(f"--n_{side}_hidden_layers", role=MODEL, type=positive_int, default=1,
             help=f"hidden layers, each 4 times its width, in a feed-forward block of the {stack}")
        flag(f"--{side}_has_pos_emb", role=MODEL, action=Switch, default=True,
             help=f"the {stack} has position embeddings")
        flag(f"--{side}_loop_idx", role=ADJUSTABLE, type=signed_int, default=-1,
             help=f"layer of the {stack} to loop, from 0; -1 is none, and -2 each")
        flag(f"--{side}_loops", role=ADJUSTABLE, type=positive_int, default=1,
             help=f"times that a looped layer of the {stack} runs in a row")
        flag(f"--{side}_gated", role=MODEL, action=Switch, help=f"a copy gate on all layers of the {stack}")
        flag(f"--{side}_act", role=MODEL, action=Switch, help=f"adaptive halting on the looped layer of the {stack}")
    flag("--gated", role=MODEL, action=Switch, help="a copy gate on looped layers")
    flag("--scalar_gate", role=MODEL, action=Switch, help="one gate value for a token, not for each channel")
    flag("--act_threshold", role=ADJUSTABLE, type=fraction, default=0.01,
         help="a token halts once its halting probabilities pass 1 less this")
    flag("--gelu_activation", role=MODEL, action=Switch, help="GELU in the place of ReLU")
    flag("--norm_attention", role=MODEL, action=Switch, help="cosine attention scores, with a learned scale")
    flag("--share_inout_emb", role=MODEL, action=Switch, default=True,
         help="tie the output matrix to the token embedding")
    flag("--sinusoidal_embeddings", role=MODEL, action=Switch, help="fixed position embeddings, not learned ones")
    flag("--n_positions", role=DATA | ADJUSTABLE, type=positive_int, default=LONGEST_SEQUENCE,
         help="longest sequence; fewer positions speed small models up")
    flag("--max_src_len", role=ADJUSTABLE, type=non_negative_int, default=0,
         help="cross-attention sees only so many input tokens; 0 is all")
    flag("--lstm", role=MODEL, action=Switch, help="a recurrent model in the place of the transformer")
    flag("--GRU", role=MODEL, action=Switch, help="the recurrent model has GRU cells")
    flag("--bidirectional", role=MODEL, action=Switch, help="the recurrent encoder reads both ways")
    flag("--lstm_hidden_dim", role=MODEL, type=positive_int, default=2048, help="size of the recurrent model's state")
    flag("--legacy_model", role=ADJUSTABLE, action=Switch,
         help="set by Int2Int's checkpoints, whose LSTM and adaptive halting count padding")

    flag = parser.group("initial weights and dropout", training)
    flag("--xav_init", role=TRAINING, action=Switch, help="Xavier initialisation of all linear layers")
    flag("--biased_gates", role=TRAINING, action=Switch, help="start the gates' bias at --gate_bias")
    flag("--gate_bias", role=TRAINING, type=real, default=0.0, help="initial bias of the gates, with --biased_gates")
    flag("--act_biased", role=TRAINING, action=Switch, help="start the halting bias at --act_bias")
    flag("--act_bias", role=TRAINING, type=real, default=0.0, help="initial bias of halting, with --act_biased")
    flag("--dropout", role=TRAINING, type=fraction, default=0.0,
         help="dropout on embeddings, attention outputs and hidden layers")
    flag("--attention_dropout", role=TRAINING, type=fraction, default=0.0, help="dropout on attention weights")

    flag = parser.group("optimisation", training)
    flag("--optimizer", role=TRAINING, reads=False, default="adam,lr=0.0001",
         help="optimiser and schedule, as name,key=number,...; see docs/seq2seq.md")
    flag("--batch_size", role=TRAINING, type=positive_int, default=32, help="examples of a batch, over all processes")
    flag("--accumulate_gradients", role=TRAINING, type=positive_int, default=1, help="batches of an update")
    flag("--clip_grad_norm", role=TRAINING, type=amount, default=5.0, help="largest gradient norm; 0 is off")
    flag("--act_ponder_coupling", role=TRAINING, type=amount, default=0.01, help="weight of adaptive halting's penalty")

    flag = parser.group("limits and kept models", training)
    flag("--epoch_size", role=TRAINING, type=unset_if_negative, default=300000,
         help="examples between evaluations; -1 is all of --train_data or --train_size")
    flag("--max_epoch", "--max_epochs", role=FREE, type=non_negative_int, default=100000,
         help="most epochs in the whole run")
    flag("--stopping_criterion", role=FREE, reads=False, type=text,
         help="metric,N: stop after N + 1 epochs with no gain")
    flag("--validation_metrics", role=FREE, reads=False, type=text,
         help="metrics, between commas, that keep a best-<key>.pth; the first also chooses best.pth")
    flag("--save_periodic", role=FREE, type=non_negative_int, default=0,
         help="epochs between periodic-<epoch>.pth; 0 is none")
    flag("--keep_periodic", role=FREE, type=optional(positive_int),
         help="how many of the periodic-<epoch>.pth stay [all]")
    flag("--report_loss_every", "--log_every", role=FREE, type=positive_int, default=200,
         help="batches between progress lines")
    flag("--reload_checkpoint", role=LAUNCH, reads=True, type=text,
         help="checkpoint whose weights, optimiser, epoch and bests start a new run")
    flag("--eval_only", role=Role.CHECKED, action=Switch, help="do not train; evaluate once, into the log")
    flag("--eval_from_exp", role=Role.CHECKED, reads=True, type=text,
         help="as --eval_only, with the best model and the flags of this run folder")

    flag = parser.group("evaluation", scored)
    flag("--eval_data", role=FREE, reads=task_list.or_by_task(data.paths_in), type=text,
         help="files between commas, named valid, test, test2, ...; never trained on [generated anew]")
    flag("--eval_size", "--eval_data_size", role=VALIDATION, type=unset_if_negative,
         help=f"examples of each evaluation set [all of a file; {data.GENERATED_EVAL_SIZE} generated]")
    flag("--stratified_size", role=VALIDATION, type=non_negative_int, default=0,
         help="examples of a further set that holds all gcds evenly")
    flag("--checker", role=VALIDATION, reads=functions_in, type=text,
         help="my_ops.py:function that also accepts other answers than the given one")
    flag("--n_eval_metrics", role=TRAINING, type=non_negative_int, default=0,
         help="further scores that --checker returns")
    flag("--n_error_metrics", role=TRAINING, type=non_negative_int, default=0,
         help="kinds of error that --checker returns")
    flag("--check_perfect", role=VALIDATION, action=Switch,
         help="ask --checker for its further scores on perfect examples too, in the place of 1 and 0")
    flag("--classes", role=VALIDATION, reads=functions_in, type=text,
         help="my_ops.py:function that gives the class of an input and its answer [by the answer]")
    flag("--max_class", role=VALIDATION, type=positive_int, default=101,
         help="answers are classed up to this, or modulo this")
    flag("--class_by_length", role=VALIDATION, action=Switch,
         help="also class gcd and modular examples by the size of their operands")
    flag("--export_pred", role=VALIDATION, action=Switch, help="log the frequent pairs of true and predicted answers")
    flag("--eval_verbose", role=LAUNCH, type=non_negative_int, choices=(0, 1, 2), default=0,
         help="1 writes the predictions of wrong examples to a file, and 2 those of all")
    flag("--eval_verbose_print", role=LAUNCH, action=Switch, help="copy what --eval_verbose writes to the log")

    flag = parser.group("search", with_model)
    flag("--batch_size_eval", role=FREE, type=positive_int, default=128, help="examples evaluated at once")
    flag("--max_output_len", role=VALIDATION, type=optional(positive_int),
         help="most tokens of a generated answer [512, or as the data needs]")
    flag("--beam_eval", "--beam_search", role=VALIDATION, action=Switch,
         help="beam search; an example is right if any hypothesis is")
    flag("--beam_size", role=VALIDATION, type=positive_int, default=1,
         help="hypotheses of beam search; more than 1 turns it on")
    flag("--beam_length_penalty", role=VALIDATION, type=exponent, default=1.0,
         help="rank hypotheses by log p / length ^ this")
    flag("--beam_early_stopping", role=VALIDATION, action=Switch, default=True,
         help="stop searching once beam_size hypotheses are finished")

    flag = parser.group("looking inside, at each evaluation's first batch", scored)
    flag("--pca_plot", role=LAUNCH, action=Switch, help="draw a PCA of embeddings or states")
    flag("--interactive", role=LAUNCH, action=Switch, help="as --pca_plot, also as an HTML page")
    flag("--pca_initial", role=FREE, action=Switch, default=True,
         help="the PCA is of token embeddings; if false, of each example's state")
    flag("--pca_layer", role=FREE, type=signed_int, default=-1,
         help="layer whose states the PCA shows: 0 is the embedding, -1 the last")
    flag("--pca_labels", role=FREE, reads=True, type=text,
         help='JSON file of the PCA\'s colour groups, {"0": [tokens or example indices], ...}')
    flag("--pca_legend", role=FREE, action=Switch, help="add a legend to the PCA")
    flag("--pca_id", role=FREE, reads=False, type=text, help="words for the PCA's title")
    flag("--store_outputs", role=LAUNCH, action=Switch,
         help="write all states and attention weights to outputs_<epoch>.npz")
    # fmt: on
    aliases = {"--seed": "--env_base_seed --base_env_seed", "--init_from": "--reload_model"}
    micro_batch_unit = "input plus output tokens [CPU 8192, GPU 65536]"
    add_run_flags(parser, seed=None, max_steps=None, micro_batch_unit=micro_batch_unit, aliases=aliases)
    parser.roles["init_from"] = LAUNCH  # Int2Int's users drop --reload_model once a run has begun
    for name in ("seed", "run_dir"):  # of generated examples; for verbose files and pictures
        parser.verbs_of[name].append("eval")
    parser.verbs_of["seed"].append("predict")  # and of samples
    int2int_flags.add(parser)
    return parser


def parse_args(argv: Sequence[str], warn_unused: bool = True) -> Namespace:
    parser = make_parser()
    args = config.parse(parser, int2int_flags.expand_prefixes(argv, parser), "seq2seq", warn_unused)
    int2int_flags.apply(args)
    if args.export_data:  # each worker has a random stream of its own there
        args.roles["num_workers"] = Role.CHECKED
    return args


def stack_settings(args: Namespace, side: str) -> Namespace:
    """The flags, with those of one stack (`enc` or `dec`) also under names without it: emb_dim, n_layers, ..."""
    of_stack = {name.replace(f"{side}_", ""): value for name, value in vars(args).items() if f"{side}_" in name}
    of_stack["all_gated"] = of_stack.pop("gated")  # there is a --gated too
    return Namespace(**vars(args) | of_stack)


def finalize_args(args: Namespace, device: torch.device, stored_settings: dict[str, Any] | None = None) -> Namespace:
    """Fill in the settings whose defaults follow from others, and refuse those that contradict each other.

    `stored_settings` are those of the run that goes on, or of the model that is scored.
    """
    if args.micro_batch is None:
        args.micro_batch = 8192 if device.type == "cpu" else 65536
    asks_for_beam = any("beam_size" in names and "beam_eval" not in names for names in (args.typed, args.given))
    if asks_for_beam and args.beam_size > 1:
        args.beam_eval = True
    if args.eval_data and "eval_size" in args.given and not data.is_chosen(args, "eval_size"):
        args.eval_size = None
    sides = [side for side in ("enc", "dec") if side in args.architecture]
    has_fixed_set = args.train_data or args.train_size
    faults = [
        (not 2 <= args.base <= MOST_SYMBOLS, f"--base is from 2 to {MOST_SYMBOLS:,}"),
        (args.modulus < 1, "--modulus is from 1 up"),
        (args.n_positions > LONGEST_SEQUENCE, f"--n_positions is at most {LONGEST_SEQUENCE}"),
        (args.min_digits > LONGEST_SEQUENCE, f"--min_digits is at most {LONGEST_SEQUENCE}"),
        (args.lstm and len(sides) == 1, "--lstm needs --architecture encoder_decoder"),
        (args.lstm and args.n_enc_layers != args.n_dec_layers, "--lstm needs as many decoder as encoder layers"),
        (0 in (args.epoch_size, args.eval_size, args.reload_size), "sizes are from 1 up, or -1 for all"),
        (args.epoch_size is None and not has_fixed_set, "--epoch_size -1 needs --train_data or --train_size"),
        (args.samples and args.nbest, "choose one of --samples and --nbest"),
        (args.samples and args.typed & {"beam_size", "beam_eval"}, "choose one of --samples and beam search"),
        (args.export_data and args.train_data, "--export_data writes generated examples; leave out --train_data"),
        (args.two_classes and args.batch_load, "--two_classes draws at random, and --batch_load reads in order"),
        (args.first_class_prob > 1, "--first_class_prob is from 0 to 1"),
        (args.eval_verbose_print and not args.eval_verbose, "--eval_verbose_print needs --eval_verbose 1 or 2"),
    ]
    transformer_sides = [] if args.lstm else sides
    for side in transformer_sides:
        stack = stack_settings(args, side)
        faults += [
            (stack.emb_dim % stack.n_heads, f"--n_{side}_heads {stack.n_heads} does not divide {stack.emb_dim}"),
            (not -2 <= stack.loop_idx < stack.n_layers, f"--{side}_loop_idx is from -2 to {stack.n_layers - 1}"),
            (stack.act and stack.loop_idx < 0, f"--{side}_act needs a --{side}_loop_idx from 0 up"),
        ]
    for is_wrong, message in faults:
        if is_wrong:
            raise InputError(message)
    int2int_flags.check_idle(args, make_parser(), stored_settings or {})
    return args


# Model ---------------------------------------------------------------------------------------------------------------

Tokens = Packed | Padded | Beams
# A search's view of a model: it yields the next token's logits (B * K, V), and is sent `Beams.advance`'s arguments.
Steps = Generator[Tensor, tuple[Tensor, Tensor, Tensor | None], None]
PROBED_IDS = 64


class Attention(nn.Module):
    """Multi-head attention (Vaswani et al. 2017), (N, D) -> (N, D).

    For rotary or relative positions, use `tokens.query_positions` (B, Q) and `key_values.positions` (B, S). They hold
    in search too. `attend` takes an additive `bias`.
    """

    def __init__(self, args: Namespace, source_width: int) -> None:
        super().__init__()
        self.heads = args.n_heads
        self.drop = args.attention_dropout
        self.q_lin = nn.Linear(args.emb_dim, args.emb_dim)
        self.k_lin = nn.Linear(source_width, args.emb_dim)
        self.v_lin = nn.Linear(source_width, args.emb_dim)
        self.out_lin = nn.Linear(args.emb_dim, args.emb_dim)
        self.attention_scale = None
        if args.norm_attention:  # scores are cosines times this (Henry et al. 2020)
            self.attention_scale = nn.Parameter(torch.tensor((args.emb_dim // self.heads) ** -0.5))

    def project_kv(self, x: Tensor, tokens: Tokens) -> KeyValues:
        """The keys and values of these tokens; in search, after those of the tokens before them."""
        (keys,) = tokens.split_heads(self.k_lin(x), self.heads)  # (B, H, Q, E)
        (values,) = tokens.split_heads(self.v_lin(x), self.heads)
        if self.attention_scale is not None:
            keys = F.normalize(keys, dim=3)
        return tokens.key_values(keys, values)  # (B, H, S, E)

    def queries(self, x: Tensor, tokens: Tokens) -> Tensor:
        (queries,) = tokens.split_heads(self.q_lin(x), self.heads)  # (B, H, Q, E)
        if self.attention_scale is None:
            return queries
        return F.normalize(queries, dim=3) * (self.attention_scale * queries.size(3) ** 0.5)  # `attend` divides again

    def forward(self, x: Tensor, tokens: Tokens, key_values: KeyValues | None = None) -> Tensor:
        """Without `key_values`, this is self-attention."""
        if key_values is None:
            key_values = self.project_kv(x, tokens)
        attended = attend(self.queries(x, tokens), key_values, self.drop if self.training else 0.0)  # (B, H, Q, E)
        return self.out_lin(tokens.merge_heads(attended))

    def weights(self, x: Tensor, tokens: Tokens, key_values: KeyValues | None = None) -> Tensor:
        """What `forward` attends to, (B, H, Q, S), for `--store_outputs`."""
        if key_values is None:
            key_values = self.project_kv(x, tokens)
        examples, heads, keys, _ = key_values.keys.shape
        one_hot = torch.eye(keys, device=x.device).expand(examples, heads, -1, -1)
        return attend(self.queries(x, tokens), key_values._replace(values=one_hot))


class FeedForward(nn.Module):
    """(N, D) -> (N, D), through one or more hidden layers of 4 * D."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.drop = args.dropout
        self.activation: Any = F.gelu if args.gelu_activation else F.relu
        hidden = 4 * args.emb_dim
        self.lin1 = nn.Linear(args.emb_dim, hidden)
        self.midlin = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(args.n_hidden_layers - 1))
        self.lin2 = nn.Linear(hidden, args.emb_dim)

    def forward(self, x: Tensor) -> Tensor:
        for linear in (self.lin1, *self.midlin):
            x = dropout(self.activation(linear(x)), self.drop, self.training)
        return self.lin2(x)


class Gate(nn.Module):
    """The copy gate of Csordas et al. 2022: how much of a layer's result replaces its input. (N, D) -> (N, D or 1)"""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.drop = args.dropout
        self.gate1 = nn.Linear(args.emb_dim, 4 * args.emb_dim)
        self.gate2 = nn.Linear(4 * args.emb_dim, 1 if args.scalar_gate else args.emb_dim)

    def forward(self, x: Tensor) -> Tensor:
        hidden = dropout(F.relu(self.gate1(x)), self.drop, self.training)
        return self.gate2(hidden).sigmoid()


class Layer(nn.Module):
    """A post-norm layer, (N, D) -> (N, D). With a `source_width` it also attends to the encoder."""

    def __init__(self, args: Namespace, source_width: int | None, gated: bool) -> None:
        super().__init__()
        self.drop = args.dropout
        self.self_attention = Attention(args, args.emb_dim)
        self.layer_norm1 = nn.LayerNorm(args.emb_dim, eps=1e-12)
        if source_width:
            self.cross_attention = Attention(args, source_width)
            self.layer_norm15 = nn.LayerNorm(args.emb_dim, eps=1e-12)
        self.ffn = FeedForward(args)
        self.layer_norm2 = nn.LayerNorm(args.emb_dim, eps=1e-12)
        self.gate = Gate(args) if gated else None

    def forward(self, x: Tensor, tokens: Tokens, encoded: KeyValues | None) -> Tensor:
        attended = self.self_attention(x, tokens)
        y = self.layer_norm1(x + dropout(attended, self.drop, self.training))
        gate = self.gate(y) if self.gate else None
        if encoded is not None:
            attended = self.cross_attention(x, tokens, encoded)  # as in Int2Int, the queries come from x, not y
            y = self.layer_norm15(y + dropout(attended, self.drop, self.training))
        y = self.layer_norm2(y + self.ffn(y))
        return y if gate is None else x + gate * (y - x)


class Halting(nn.Module):
    """Adaptive computation time (Graves 2016) around a layer, (N, D) -> (N, D).

    As in Int2Int, each of up to `loops` rounds runs `loops` passes.
    """

    ponder: Tensor  # the last call's remainders, summed over its tokens

    def __init__(self, args: Namespace, layer: Layer) -> None:
        super().__init__()
        self.loops = args.loops
        self.threshold = 1 - args.act_threshold
        self.counts_padding = args.legacy_model
        self.halt_prob = nn.Linear(args.emb_dim, 1)
        self.layer = layer

    def forward(self, x: Tensor, tokens: Any, encoded: KeyValues | None) -> Tensor:
        if self.counts_padding and self.training and type(tokens) is Packed:  # that changes only the penalty
            padded = self(pad(x, tokens).flatten(0, 1), Padded(tokens), encoded)  # (B * T, D)
            self.ponder = self.ponder * len(x) / len(padded)
            return unpad(padded.view(*tokens.real.shape, -1), tokens)

        result = torch.zeros_like(x)
        spent = x.new_zeros(len(x), 1)  # (N, 1) the sum of the halting probabilities so far
        remainder = torch.zeros_like(spent)
        running = torch.ones_like(spent, dtype=torch.bool)
        for _ in range(self.loops):
            probability = self.halt_prob(x).float().sigmoid()
            halts = running & (spent + probability > self.threshold)
            running = running & ~halts
            weight = halts * (1 - spent) + running * probability
            remainder = remainder + halts * (1 - spent)
            spent = spent + running * probability
            for _ in range(self.loops):
                x = self.layer(x, tokens, encoded)
            result = result + weight * (x - result)
            # Further rounds would change nothing; but a search caches every pass, and a GPU would have to wait.
            if type(tokens) is Packed and x.is_cpu and not running.any():
                break
        self.ponder = (remainder + running * (1 - spent)).sum()
        return result


def embedding(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.randn(rows, width) * width**-0.5, freeze=False)


def sinusoids(rows: int, width: int) -> nn.Embedding:
    """Column 2k is sin(position / 10000^(2k / D)), and 2k + 1 its cosine."""
    angles = torch.arange(rows)[:, None] * 10000 ** (-torch.arange(0, width, 2).double() / width)
    table = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width]
    return nn.Embedding.from_pretrained(table.float().contiguous(), freeze=True)


class Stack(nn.Module):
    """A transformer encoder or decoder: tokens -> states (N, D). Training and search run the same `forward`."""

    proj: nn.Linear  # (N, D) -> (N, V), added to the stack that gives the output

    def __init__(self, args: Namespace, ids: int, source_width: int | None = None) -> None:
        super().__init__()
        self.drop = args.dropout
        position_table = sinusoids if args.sinusoidal_embeddings else embedding
        self.position_embeddings = position_table(args.n_positions, args.emb_dim) if args.has_pos_emb else None
        self.embeddings = embedding(ids, args.emb_dim)
        self.layer_norm_emb = nn.LayerNorm(args.emb_dim, eps=1e-12)
        self.layers: Any = nn.ModuleList()
        self.passes = []  # of each layer
        for index in range(args.n_layers):
            is_named = args.loop_idx == index
            is_looped = is_named or args.loop_idx == -2
            takes_gate = is_named if args.legacy_model else is_looped  # Int2Int's --gated misses a loop_idx of -2
            layer = Layer(args, source_width, gated=args.all_gated or (args.gated and takes_gate))
            self.layers.append(Halting(args, layer) if args.act and is_named else layer)
            self.passes.append(args.loops if is_looped and not args.act else 1)

    def forward(self, tokens: Packed | Beams, encoded: Sequence[KeyValues] = ()) -> Tensor:
        """`encoded` is what each layer reads from the encoder, if there is one."""
        x = self.embeddings(tokens.ids)  # (N, D)
        if self.position_embeddings:
            x = x + self.position_embeddings(tokens.positions)
        x = dropout(self.layer_norm_emb(x), self.drop, self.training)
        for index, layer in enumerate(self.layers):
            for _ in range(self.passes[index]):
                x = layer(x, tokens, encoded[index] if encoded else None)
        return x


class RecurrentStack(nn.Module):
    """An LSTM or a GRU. Its state is one tensor (1 or 2, layers, B, hidden): a GRU's h, or an LSTM's h and c."""

    proj: nn.Linear

    def __init__(self, args: Namespace, ids: int, is_encoder: bool) -> None:
        super().__init__()
        self.drop = args.dropout
        self.skips_padding = is_encoder and not args.legacy_model
        self.embeddings = embedding(ids, args.emb_dim)
        self.layer_norm_emb = nn.LayerNorm(args.emb_dim, eps=1e-12)
        self.layers = (nn.GRU if args.GRU else nn.LSTM)(
            args.emb_dim,
            args.lstm_hidden_dim,
            args.n_layers,
            batch_first=True,
            dropout=args.dropout if args.n_layers > 1 else 0.0,
            bidirectional=args.bidirectional and is_encoder,
        )
        self.gru_out = nn.Identity() if is_encoder else nn.Linear(args.lstm_hidden_dim, args.emb_dim)

    def embed(self, ids: Tensor) -> Tensor:
        return dropout(self.layer_norm_emb(self.embeddings(ids)), self.drop, self.training)

    def recur(self, x: Any, state: Tensor | None) -> tuple[Any, Tensor]:
        """(B, T, D) -> (B, T, hidden), and the final state.

        Always in fp32: on a GPU, autocast would run it in fp16 even under bf16, where no loss scale protects it.
        """
        with torch.autocast(x.data.device.type, enabled=False):
            if isinstance(self.layers, nn.GRU):
                x, h = self.layers(x.float(), None if state is None else state[0])
                return x, h[None]
            x, (h, c) = self.layers(x.float(), None if state is None else (state[0], state[1]))
            return x, torch.stack([h, c])

    def forward(self, tokens: Packed, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Whole sequences -> their outputs (N, D), and the final state."""
        x: Any = pad(self.embed(tokens.ids), tokens)  # (B, T, D)
        if self.skips_padding:
            x = nn.utils.rnn.pack_padded_sequence(x, tokens.lengths, batch_first=True, enforce_sorted=False)
        x, state = self.recur(x, state)
        if self.skips_padding:
            x, _ = nn.utils.rnn.pad_packed_sequence(x, batch_first=True)
        return self.gru_out(unpad(x, tokens)), state

    def step(self, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One token of each hypothesis (N,) -> its output (N, D), and the next state."""
        x, state = self.recur(self.embed(ids)[:, None], state)
        return self.gru_out(x[:, 0]), state


class Model(nn.Module):
    """A batch -> the logits of `batch.gold`, (N, V). The four architectures below fill in its three methods."""

    encoder: Any
    decoder: Any

    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        super().__init__()
        self.args = args
        self.encoding = encoding
        self.inputs_answered = 0  # by `predict`, which keys its samples by an input's place among them all

    def encode(self, batch: Batch) -> Any:
        """Whatever the inputs alone decide."""
        raise NotImplementedError

    def decode(self, batch: Batch, encoded: Any) -> Tensor:
        """The logits under teacher forcing."""
        raise NotImplementedError

    def steps(self, batch: Batch, encoded: Any, rows: Tensor) -> Steps:
        """The logits step by step, for a search of these rows (B,) of the batch."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        return self.decode(batch, self.encode(batch))

    def logits(self, states: Tensor) -> Tensor:
        """(N, D) -> (N, V), in training and in search."""
        *_, last_stack = self.stacks.values()
        return last_stack.proj(states)

    def decoder_steps(self, beams: Beams, encoded: Sequence[KeyValues] = ()) -> Steps:
        """`steps` for a transformer decoder."""
        while True:
            parents, ids, kept = yield self.logits(self.decoder(beams, encoded))
            beams.advance(parents, ids, kept)
            if kept is not None:
                encoded = [key_values.select(kept) for key_values in encoded]

    @property
    def stacks(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("encoder", "decoder") if hasattr(self, name)}

    @property
    def halting_layers(self) -> dict[str, Halting]:
        """By the name of their stack."""
        layers = [(name, layer) for name, stack in self.stacks.items() for layer in stack.layers.children()]
        return {name: layer for name, layer in layers if isinstance(layer, Halting)}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def probe_input(self) -> list[list[list[int]]]:
        """Made-up examples, for the checks: two inputs, each with two outputs of one length."""
        rng = keyed_rng(0, "probe")

        def draw(length: int) -> list[int]:
            return rng.integers(len(SPECIALS), len(self.encoding), size=length).tolist()

        length = max(0, min(4, self.args.n_positions // 2 - 2))  # so that every architecture has room
        sources = draw(length + 1), draw(max(1, length))
        return [[source, draw(length)] for source in sources for _ in range(2)]

    def probe(self, examples: list[list[list[int]]]) -> Tensor:
        """Some logits under teacher forcing. A stored model holds them, and code that gives others does not load it."""
        batch = Batch([Example(*example) for example in examples], self.args, self.device)
        return self(batch)[batch.answer, :PROBED_IDS]


class EncoderDecoder(Model):
    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        super().__init__(args, encoding)
        self.encoder = Stack(stack_settings(args, "enc"), len(encoding))
        self.decoder = Stack(stack_settings(args, "dec"), len(encoding), source_width=args.enc_emb_dim)

    def encode(self, batch: Batch) -> list[KeyValues]:
        """The keys and values that each decoder layer reads from the input. Search projects them only once."""
        states = self.encoder(batch.source)
        seen = slice(self.args.max_src_len or None)
        encoded = []
        for layer in self.decoder.layers:
            attention: Any = layer.layer.cross_attention if isinstance(layer, Halting) else layer.cross_attention
            keys, values, positions, mask, _ = attention.project_kv(states, batch.source)
            encoded.append(KeyValues(keys[:, :, seen], values[:, :, seen], positions[:, seen], mask[..., seen]))
        return encoded

    def decode(self, batch: Batch, encoded: list[KeyValues]) -> Tensor:
        return self.logits(self.decoder(batch.target, encoded))

    def steps(self, batch: Batch, encoded: list[KeyValues], rows: Tensor) -> Steps:
        beams = Beams(torch.full_like(rows, EOS))
        return self.decoder_steps(beams, [key_values.select(rows) for key_values in encoded])


class EncoderOnly(Model):
    """Output token i is read from the state of input token i."""

    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        super().__init__(args, encoding)
        self.encoder = Stack(stack_settings(args, "enc"), len(encoding))

    def encode(self, batch: Batch) -> Tensor:
        return self.encoder(batch.source)  # (N, D)

    def decode(self, batch: Batch, encoded: Tensor) -> Tensor:
        return self.logits(encoded.index_select(0, batch.answering))

    def steps(self, batch: Batch, encoded: Tensor, rows: Tensor) -> Steps:
        states = pad(encoded, batch.source)  # (B, T, D)
        hypotheses = 1
        for position in itertools.count():
            _, ids, kept = yield self.logits(states[rows, position]).repeat_interleave(hypotheses, dim=0)
            hypotheses = ids.size(1)
            if kept is not None:
                rows = rows[kept]


class DecoderOnly(Model):
    """One causal stack over the input, a separator and the output."""

    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        super().__init__(args, encoding)
        self.decoder = Stack(stack_settings(args, "dec"), len(encoding))

    def encode(self, batch: Batch) -> None:
        return None

    def decode(self, batch: Batch, encoded: None) -> Tensor:
        return self.logits(self.decoder(batch.target))

    def steps(self, batch: Batch, encoded: None, rows: Tensor) -> Steps:
        prompts = Prompts([batch.examples[row].source for row in rows.tolist()], rows.device)
        self.decoder(prompts)  # which fills their cache
        return self.decoder_steps(Beams(torch.full_like(rows, SEP), prompts, prompts.cache))


class Recurrent(Model):
    """The decoder starts from the encoder's final state, and has no attention."""

    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        super().__init__(args, encoding)
        self.encoder = RecurrentStack(stack_settings(args, "enc"), len(encoding), is_encoder=True)
        self.decoder = RecurrentStack(stack_settings(args, "dec"), len(encoding), is_encoder=False)

    def encode(self, batch: Batch) -> Tensor:
        _, state = self.encoder(batch.source)
        return state.unflatten(1, (self.args.n_enc_layers, -1)).sum(2)  # over the directions

    def decode(self, batch: Batch, encoded: Tensor) -> Tensor:
        outputs, _ = self.decoder(batch.target, encoded)
        return self.logits(outputs)

    def steps(self, batch: Batch, encoded: Tensor, rows: Tensor) -> Steps:
        state = encoded
        ids = torch.full_like(rows, EOS)[:, None]  # (B, K)
        while True:
            outputs, state = self.decoder.step(ids.flatten(), state.index_select(2, rows.flatten()))
            first_rows = torch.arange(0, ids.numel(), ids.size(1), device=ids.device)  # (B,) in `state`
            parents, ids, kept = yield self.logits(outputs)
            rows = first_rows[:, None] + parents  # (B, K)
            if kept is not None:
                rows = rows[kept]
                ids = ids[kept]


TRANSFORMERS = {"encoder_decoder": EncoderDecoder, "encoder_only": EncoderOnly, "decoder_only": DecoderOnly}


@torch.no_grad()
def make_model(args: Namespace, encoding: Encoding) -> Model:
    """With its output layer and its initial weights."""
    model = Recurrent(args, encoding) if args.lstm else TRANSFORMERS[args.architecture](args, encoding)
    *_, last_stack = model.stacks.values()
    last_stack.proj = nn.Linear(last_stack.embeddings.embedding_dim, len(encoding))
    for module in model.modules():
        if isinstance(module, nn.Linear) and args.xav_init:
            nn.init.xavier_uniform_(module.weight)
            module.bias.zero_()
    for module in model.modules():
        if isinstance(module, Gate) and args.biased_gates:
            module.gate2.bias.fill_(args.gate_bias)
        if isinstance(module, Halting) and args.act_biased:
            module.halt_prob.bias.fill_(args.act_bias)
    for stack in model.stacks.values():
        stack.embeddings.weight[PAD] = 0
    if args.share_inout_emb:
        last_stack.proj.weight = last_stack.embeddings.weight
    return model


# Loss and optimisers -------------------------------------------------------------------------------------------------


@compilable
def training_loss(model: Model, batch: Batch) -> dict[str, Tensor]:
    """Each term's sum over a micro-batch. Every term is trained, logged and plotted; its count is in `loss_counts`."""
    logits = model(batch)  # (N, V)
    batch.predicted = logits.detach().argmax(1)
    losses = {"token": F.cross_entropy(logits.float(), batch.gold, reduction="sum")}
    for stack, layer in model.halting_layers.items():
        losses[f"{stack}_ponder"] = model.args.act_ponder_coupling * layer.ponder
    return losses


def loss_counts(model: Model, examples: Sequence[Example]) -> dict[str, float]:
    """What each term is a mean over, in this process's examples."""
    read = sum(len(example.source) + 1 for example in examples)  # with <eos>
    predicted = sum(len(example.target) + 1 for example in examples)
    if model.args.architecture == "decoder_only":  # it predicts the input too
        predicted += read
    counts: dict[str, float] = {"token": predicted}
    for stack in model.halting_layers:
        counts[f"{stack}_ponder"] = read if stack == "encoder" else predicted
    return counts


def learning_rate(spec: OptimizerSpec, update: int) -> float:
    """Of update 1, 2, ..., by Int2Int's schedules."""
    options = spec.options
    done = update - 1
    peak = options["lr"]
    warmup = options.get("warmup_updates", 0)
    if done < warmup:
        return options["warmup_init_lr"] + done * (peak - options["warmup_init_lr"]) / warmup
    if spec.name == "adam_inverse_sqrt":
        return peak * (max(1, warmup) / max(1, done)) ** options["exp_factor"]
    if spec.end < math.inf:  # constant, then linear to 0
        return peak * min(1, max(0, spec.end - done) / (spec.end - max(warmup, options["decay_start"])))
    if "cosine" in spec.name:
        return cosine_rate(spec, done - warmup)
    return peak


def cosine_rate(spec: OptimizerSpec, elapsed: float) -> float:
    """Cycles that shrink in height and may grow in length (Loshchilov and Hutter 2017)."""
    options = spec.options
    period = options["init_period"]
    growth = options["period_mult"]
    if spec.name == "adam_smooth_cosine":  # down and up again; it starts in cycle -1, above lr, as Int2Int's does
        cycle = math.floor(elapsed / period - 0.5)
        phase = 2 * elapsed / period
    elif growth == 1:
        cycle = int(elapsed // period)
        phase = elapsed % period / period
    else:
        cycle = math.floor(math.log(1 + elapsed * (growth - 1) / period, growth) + 1e-12)
        cycle_began = period * (growth**cycle - 1) / (growth - 1)
        phase = (elapsed - cycle_began) / (period * growth**cycle)
    low = options["min_lr"] * options["lr_shrink_min"] ** cycle
    high = max(low, options["lr"] * options["lr_shrink"] ** cycle)
    return low + (high - low) * (1 + math.cos(math.pi * phase)) / 2


def scale_eps(adam: Optimizer, *_: Any) -> None:
    """Int2Int's Adam adds eps before the bias correction. With this as a hook before each step, torch's does too."""
    for group in adam.param_groups:
        if "updates" not in group:
            steps = [adam.state[param]["step"] for param in group["params"] if adam.state.get(param)]
            group["updates"] = int(max(steps, default=0))
            group["initial_eps"] = group["eps"]
        group["updates"] += 1
        group["eps"] = group["initial_eps"] / math.sqrt(1 - group["betas"][1] ** group["updates"])


def make_optimizers(model: Model, args: Namespace) -> list[Optimizer]:
    """They hold frozen parameters too, which have no gradient and so stay as they are until they thaw."""
    spec = optimizer_spec.parse(args.optimizer)
    if spec.name in optimizer_spec.TORCH:
        return [optimizer_spec.TORCH[spec.name](model.parameters(), **spec.keywords)]
    if spec.name != "muon":
        adam = torch.optim.AdamW(model.parameters(), **spec.keywords)
        adam.register_step_pre_hook(scale_eps)
        return [adam]

    layer_params = [param for stack in model.stacks.values() for param in stack.layers.parameters()]
    hidden_matrices = [param for param in layer_params if param.ndim == 2 and len(param) > 1]
    for_muon = set(hidden_matrices)
    rest = [param for param in model.parameters() if param not in for_muon]
    groups: list[dict[str, Any]] = [
        {"params": [param for param in rest if param.ndim >= 2]},
        {"params": [param for param in rest if param.ndim < 2], "weight_decay": 0.0},  # biases and norms
    ]
    muon = Muon(hidden_matrices, spec.options["lr"], spec.options["momentum"], spec.options["weight_decay"])
    return [torch.optim.AdamW(groups, **spec.keywords), muon]


def make_schedulers(optimizers: Sequence[Optimizer], args: Namespace) -> list[LRScheduler]:
    """Each is stepped after every update. Any of `torch.optim.lr_scheduler` can take their place, or be added."""
    spec = optimizer_spec.parse(args.optimizer)
    rate = functools.partial(learning_rate, spec)
    return [schedules.Schedule(optimizer, rate, spec.options["lr"]) for optimizer in optimizers]


# Search --------------------------------------------------------------------------------------------------------------


class Extension(NamedTuple):
    parent: int  # the hypothesis that it extends
    token: int
    log_p: float  # of the whole sequence


def split_extensions(ranked: Iterable[Extension], width: int) -> tuple[list[Extension], list[Extension]]:
    """Walk down the ranking until `width` are unfinished. Returns those, and the ones met that end in <eos>."""
    unfinished: list[Extension] = []
    finished: list[Extension] = []
    for extension in ranked:
        if len(unfinished) == width:
            break
        if extension.token == EOS:
            finished.append(extension)
        else:
            unfinished.append(extension)
    return unfinished, finished


def search(model: Model, batch: Batch, encoded: Any, rows: Sequence[int], width: int) -> list[list[Hypothesis]]:
    """Int2Int's beam search for these rows of the batch; with a width of 1 and early stopping it is greedy.

    Each row has a beam of live hypotheses, scored by log p, and a pool of the `width` best finished ones, scored by
    log p / length ^ penalty. K starts as 1, and B falls as rows end.
    """
    args = model.args
    device = model.device
    penalty = args.beam_length_penalty
    stops_early = args.beam_early_stopping or not (args.beam_eval or width > 1)
    beams = {row: [Hypothesis([], 0.0)] for row in rows}
    pools: dict[int, list[Hypothesis]] = {row: [] for row in rows}
    steps = model.steps(batch, encoded, torch.tensor(rows, device=device))
    logits = next(steps)  # (B * K, V)

    for length in itertools.count():
        log_p = torch.tensor([[hypothesis.score for hypothesis in beam] for beam in beams.values()], device=device)
        log_probs = logits.float().log_softmax(-1).nan_to_num(-1e30)
        extended = log_p[..., None] + log_probs.unflatten(0, log_p.shape)  # (B, K, V)
        best = extended.flatten(1).topk(min(2 * width, extended[0].numel()))  # at most `width` of them are <eos>
        best_log_p = best.values.tolist()
        best_parents = (best.indices // extended.size(2)).tolist()
        best_tokens = (best.indices % extended.size(2)).tolist()
        eos_log_p = extended[..., EOS].tolist()  # (B, K)

        choices = []
        kept = []
        for index, row in enumerate(list(beams)):
            beam = beams.pop(row)
            pool = pools[row]
            ranked = map(Extension, best_parents[index], best_tokens[index], best_log_p[index])
            unfinished, finished = split_extensions(ranked, width)
            choices.append([(parent, token) for parent, token, _ in unfinished])
            best_in_reach = best_log_p[index][0] / (args.max_output_len + 1) ** penalty
            if len(pool) == width and pool[-1].score >= best_in_reach:
                continue
            at_limit = length >= min(args.max_output_len, batch.room[row])
            if at_limit:
                finished = [Extension(parent, EOS, score) for parent, score in enumerate(eos_log_p[index])]
            pool += [Hypothesis(beam[parent].ids, score / (length + 1) ** penalty) for parent, _, score in finished]
            pool.sort(key=lambda hypothesis: -hypothesis.score)
            del pool[width:]
            if at_limit or (stops_early and len(pool) == width):
                continue
            beams[row] = [Hypothesis([*beam[parent].ids, token], score) for parent, token, score in unfinished]
            kept.append(index)
        if not beams:
            break
        parents, ids = torch.tensor(choices, device=device).unbind(2)  # (B, K)
        kept_rows = torch.tensor(kept, device=device) if len(kept) < len(choices) else None
        logits = steps.send((parents, ids, kept_rows))
    return [pools[row] for row in rows]


def draw(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> Tensor:
    """(B, V), (B,) in (0, 1] -> (B,) a token each, from the nucleus (Holtzman et al. 2020)."""
    probs, tokens = (logits.double() / temperature).softmax(1).sort(dim=1, descending=True, stable=True)
    cumulative = (probs * (probs.cumsum(1) - probs < top_p)).cumsum(1)
    ranks = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])
    return tokens.gather(1, ranks.clamp(max=probs.size(1) - 1))[:, 0]


def sample(model: Model, batch: Batch, rngs: Sequence[np.random.Generator]) -> list[list[int]]:
    """An answer for each example, drawn by its own generator."""
    args = model.args
    device = model.device
    answers: list[list[int]] = [[] for _ in batch.examples]
    going = list(range(len(answers)))
    steps = model.steps(batch, model.encode(batch), torch.tensor(going, device=device))
    logits = next(steps)  # (B, V)
    for length in itertools.count():
        uniform = torch.tensor([1 - rngs[row].random() for row in going], dtype=torch.float64, device=device)
        tokens = draw(logits, uniform, args.temperature, args.top_p)
        kept = []
        for index, (row, token) in enumerate(zip(going, tokens.tolist(), strict=True)):
            if token != EOS and length < min(args.max_output_len, batch.room[row]):
                answers[row].append(token)
                kept.append(index)
        if not kept:
            break
        kept_rows = torch.tensor(kept, device=device) if len(kept) < len(going) else None
        logits = steps.send((torch.zeros_like(tokens)[:, None], tokens[:, None], kept_rows))
        going = [going[index] for index in kept]
    return answers


# Evaluation ----------------------------------------------------------------------------------------------------------


def in_batches(
    work: Callable[[Batch], list[Any]], examples: Sequence[Example], model: Model, world: World
) -> list[Any]:
    """`work` on batches in the examples' order, shared among the processes. One result an example.

    As in Int2Int it runs in fp32, unless a command that does not train is given a --precision.
    """
    args = model.args
    is_training = args.verb == "train" and not (args.eval_only or args.eval_from_exp)
    precision = "fp32" if is_training or args.precision == "auto" else args.precision
    batches = [
        micro_batch
        for chunk in chunks(examples, args.batch_size_eval)
        for micro_batch in micro_batches(chunk, Example.length, args.micro_batch)
    ]
    model.eval()
    settings = Namespace(precision=precision)
    placed = list(zip(batches, itertools.accumulate(map(len, batches), initial=0), strict=False))
    results = map_batches(lambda part: work(Batch(part[0], args, model.device, part[1])), placed, world, settings)
    return list(itertools.chain.from_iterable(results))


def judge(model: Model, batch: Batch) -> list[Outcome]:
    """Teacher forcing first; only the examples that it does not find perfect need a search."""
    args = model.args
    encoded = model.encode(batch)
    logits = model.decode(batch, encoded).float()  # (N, V)
    losses = F.cross_entropy(logits, batch.gold, reduction="none")  # (N,)
    errors = logits.argmax(1) != batch.gold
    sums = batch.sum_by_example(torch.stack([losses * batch.answer, losses, errors * batch.answer], dim=1))  # (B, 3)

    outcomes = []
    for example, (loss, sequence_loss, wrong_tokens) in zip(batch.examples, sums.tolist(), strict=True):
        # An answer that the search would cut off is not perfect, since `predict` could not give it.
        is_perfect = not wrong_tokens and len(example.target) <= args.max_output_len
        outcomes.append(Outcome(loss, sequence_loss, is_perfect, hypotheses=[]))
    if rows := [row for row, outcome in enumerate(outcomes) if not outcome.perfect or args.eval_verbose == 2]:
        pools = search(model, batch, encoded, rows, args.beam_size if args.beam_eval else 1)
        for row, pool in zip(rows, pools, strict=True):
            outcomes[row].hypotheses.extend(pool)
    return outcomes


def judge_all(model: Model, examples: list[Example], world: World) -> list[Outcome]:
    """An outcome for every example. One that the model cannot hold is wrong."""
    fits = [not problem.beyond_model(example, model.args) for example in examples]
    fitting = list(itertools.compress(examples, fits))
    outcomes = iter(in_batches(functools.partial(judge, model), fitting, model, world))
    return [next(outcomes) if it_fits else NOT_RUN for it_fits in fits]


def make_scorers(sources: Mixture, first_format: int | None) -> dict[str, Scorer]:
    return {name: Scorer(task.args, task.encoding, first_format) for name, task in sources.tasks.items()}


def evaluate(
    model: Model, sources: Mixture, scorers: dict[str, Scorer], world: World, folder: Path, step: int, epoch: int
) -> Scored:
    """The scores of each task on each of its sets, with verbose files and pictures in `folder`."""
    args = model.args
    sets: dict[tuple[str, str], list[Example]] = {}  # by their name and task
    for task, task_data in sources.tasks.items():
        sets |= {(name, task): examples for name, examples in task_data.evaluation_sets(step).items()}
    by_title = {name if task == TASK else f"{name}_{task}": examples for (name, task), examples in sets.items()}
    log.info("Evaluating %s", ", ".join(f"{len(examples)} examples of {title}" for title, examples in by_title.items()))
    outcomes = {key: judge_all(model, examples, world) for key, examples in sets.items()}
    inspects = world.is_main and (args.pca_plot or args.interactive or args.store_outputs)
    is_verbose = world.is_main and args.eval_verbose
    if inspects or is_verbose:
        files.make_folder(folder)

    metrics: dict[str, float] = {}
    ratios = {}
    rows = []
    for (name, task), examples in sets.items():
        verbose_file = folder / f"eval.{'beam.' if args.beam_eval else ''}{name}.{task}.{epoch}"
        scores = scorers[task].score(name, examples, outcomes[name, task], verbose_file if is_verbose else None)
        metrics |= scores.metrics
        ratios[f"{name}_{task}_acc"] = [(100.0 * is_right, 1.0) for is_right in scores.right]
        rows += scores.rows
    for key in MEANS_OVER_TASKS:
        metrics[f"valid_{TASK}_{key}"] = statistics.fmean(metrics[f"valid_{task}_{key}"] for task in sources.tasks)
    if args.predictions and world.is_main:
        predict_io.write_predictions(args.predictions, rows)
    first_set = next(iter(sets.values()))
    if inspects and (shown := [example for example in first_set if not problem.beyond_model(example, args)]):
        with torch.inference_mode():
            inspection.look(model, Batch(shown[: args.batch_size_eval], args, world.device), args, folder, epoch)
    return Scored(metrics | {"n": sum(map(len, sets.values()))}, data=by_title, ratios=ratios)


def answer(model: Model, sources: Sequence[list[int]], world: World) -> list[list[list[int]]]:
    """For each input, the ids of its answers: the best one, the `nbest`, or its `samples`."""
    args = model.args
    first_input = model.inputs_answered
    model.inputs_answered += len(sources)
    width = max(args.nbest or 1, args.beam_size if args.beam_eval or "beam_size" in args.given else 1)

    def best(batch: Batch) -> list[list[list[int]]]:
        pools = search(model, batch, model.encode(batch), range(len(batch.examples)), width)
        return [[hypothesis.ids for hypothesis in pool[: args.nbest or 1]] for pool in pools]

    def drawn(batch: Batch) -> list[list[int]]:
        places = (divmod(batch.first + row, args.samples) for row in range(len(batch.examples)))
        rngs = [keyed_rng(args.seed or 0, "sample", first_input + place, number) for place, number in places]
        return sample(model, batch, rngs)

    examples = [Example(source, []) for source in sources for _ in range(args.samples or 1)]
    if args.samples:
        return list(chunks(in_batches(drawn, examples, model, world), args.samples))
    return in_batches(best, examples, model, world)


# Training ------------------------------------------------------------------------------------------------------------

CURVES = (  # the panels of curves.png
    ("train_loss", "train_*_loss"),
    tuple(f"{name}_arithmetic_xe_loss" for name in ("valid", "test", "stratified")),
    ("train_acc", *(f"{name}_*_acc" for name in ("valid", "test", "stratified")), "valid_arithmetic_baseline"),
    ("lr",),
)
PICTURE_SECONDS = 120
SHOWN_SAMPLES = 5


@dataclass
class TrainState:
    """All that changes in training. Every field is saved with the run, and restored when it resumes."""

    model: Model
    optimizers: list[Optimizer]
    schedulers: list[LRScheduler]
    scaler: torch.amp.GradScaler
    skipped: gradients.SkippedUpdates
    tally: Tally  # means since the last record
    patience: Patience
    selection: Selection = field(metadata=NOT_SAVED)
    criterion: str = ""  # the metric that `patience` has counted
    epoch: int = 0
    epoch_began: int = 0  # at this step
    last_line: str = ""  # the `__log__:` line of the last whole epoch
    step: int = 0  # updates made so far


def make_batches(args: Namespace, world: World, examples: Sequence[Example]) -> list[Batch]:
    """This process's shard of an update, as micro-batches."""
    examples = sorted(examples, key=Example.length)
    return [Batch(part, args, world.device) for part in micro_batches(examples, Example.length, args.micro_batch)]


def train_step(state: TrainState, batches: Sequence[Batch], world: World) -> dict[str, Any]:
    """One update, given this process's micro-batches of it. Returns the metrics of the whole update."""
    model = state.model
    args = model.args
    examples = [example for batch in batches for example in batch.examples]
    terms = LossTerms(loss_counts(model, examples), world)

    model.zero_grad()
    for batch in batches:
        with devices.autocast(args.precision, world.device), devices.compiling(args.compile):
            losses = training_loss(model, batch)
        loss = terms.add(losses)  # the sum of each term over its count in the whole update
        state.scaler.scale(loss).backward()
    gradients.all_reduce(model, world)

    for optimizer in state.optimizers:
        state.scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip_grad_norm or math.inf)
    if state.skipped.allows(state.optimizers, grad_norm):  # unless it is not finite
        for optimizer in state.optimizers:
            optimizer.step()
    state.scaler.update()
    for scheduler in state.schedulers:
        scheduler.step()
    state.step += 1
    return terms.metrics() | training_accuracy(batches, world) | {"grad_norm": grad_norm}


def training_accuracy(batches: Sequence[Batch], world: World) -> dict[str, tuple[Tensor, Tensor]]:
    """The percentage of the update's examples that were perfect, as (sum, count). It needs `batch.predicted`."""
    judged = [batch for batch in batches if batch.predicted is not None]
    zero = torch.zeros((), device=world.device)
    sums = sum((batch.perfect() for batch in judged), zero), zero + sum(len(batch.examples) for batch in judged)
    perfect, examples = world.sum(torch.stack(sums))
    return {"train_acc": (100 * perfect, examples)}


def limit_reached(args: Namespace, state: TrainState) -> str | None:
    """Why training is over, if it is."""
    allowed_epochs = state.selection.allowed_epochs
    if state.selection.criterion and state.patience.epochs_without_gain > allowed_epochs:
        return f"Stopping criterion has been below its best value for more than {allowed_epochs} epochs"
    if state.epoch >= args.max_epoch:
        return f"max_epoch {args.max_epoch}"
    if limit := schedules.step_limit(state.step, args.max_steps):
        return limit
    if state.step >= (end := optimizer_spec.parse(args.optimizer).end):
        return f"decay_end {end:.0f}: the rate is 0; --resume force with a larger one goes on"
    return None


@contextlib.contextmanager
def without_halting(model: Model) -> Iterator[None]:
    """Rounding can tip a token over the threshold on one path alone, which would look like a fault."""
    thresholds = {layer: layer.threshold for layer in model.halting_layers.values()}
    for layer in thresholds:
        layer.threshold = math.inf
    try:
        yield
    finally:
        for layer, threshold in thresholds.items():
            layer.threshold = threshold


def self_check(run: Run, model: Model) -> None:
    """Does the code still do what it says? Search must give the logits of teacher forcing."""
    examples = model.probe_input()

    def forced() -> Tensor:
        return model.probe(examples).unflatten(0, (len(examples), -1))  # (B * K, T, PROBED_IDS)

    def stepwise() -> Tensor:
        """As `search` runs the model, with each input's two outputs as its hypotheses."""
        batch = Batch([Example(source, []) for source, _ in examples], model.args, model.device)
        targets = torch.tensor([target for _, target in examples], device=model.device).unflatten(0, (-1, 2))
        steps = model.steps(batch, model.encode(batch), torch.arange(0, len(examples), 2, device=model.device))
        logits = [next(steps).repeat_interleave(2, dim=0)]
        parents = torch.zeros(len(targets), 2, dtype=torch.long, device=model.device)  # both come from the start,
        for ids in targets.unbind(2):
            logits.append(steps.send((parents, ids, None)))
            parents = torch.arange(2, device=model.device).expand_as(parents)  # and then each from itself
        return torch.stack(logits, dim=1)[..., :PROBED_IDS]

    with without_halting(model):
        run.check_decoding(forced, stepwise)


def validate(
    run: Run, state: TrainState, model: Model, sources: Mixture, scorers: dict[str, Scorer], epoch_ended: bool
) -> None:
    """Score `model`, and keep its weights wherever they are the best. At the end of an epoch, count patience."""
    args = model.args
    selection = state.selection
    log_lines.log_memory(run.world.device)
    if epoch_ended:
        log_lines.log_epoch_end(state.epoch)
    scores = evaluate(model, sources, scorers, run.world, run.folder, state.step, state.epoch).metrics
    log_lines.log_memory(run.world.device)
    run.record("valid", {"epoch": state.epoch} | scores, logged=False)

    for metric in selection.kept:
        if metric.name not in scores:
            log.warning("Metric %s not found in scores: the set has no example of that class", metric.name)
        elif run.improves(metric, scores[metric.name]):
            log.info("New best score for %s: %.6f", metric.name, scores[metric.name])
            run.save_as(f"best-{metric.name}", model)
    gain = selection.headline.gain(scores.get(selection.headline.name, math.nan))
    if run.improves(selection.choosing_best, gain - 1e-9 * scores[VALID_LOSS]):  # the loss breaks ties
        run.save_as("best", model)
    if not epoch_ended:
        return

    if args.save_periodic and state.epoch % args.save_periodic == 0:
        run.save_as(f"periodic-{state.epoch}", model, limit=args.keep_periodic)
    if criterion := selection.criterion:
        value = scores.get(criterion.name, math.nan)
        if state.patience.observe(criterion.gain(value)):
            log.info("New best validation score: %f", value)
        else:
            waited = state.patience.epochs_without_gain
            log.info("Not a better validation score (%d / %d).", waited, selection.allowed_epochs)
        state.patience.end_epoch()
    state.last_line = log_lines.scores_line({"epoch": state.epoch} | scores)
    state.epoch += 1
    state.epoch_began = state.step


def prepare(run: Run, start: starting.Start) -> Mixture:
    """The data, and the settings that follow from it. Refuses to resume another experiment."""
    args = run.args
    if run.saved:
        sources = Mixture(args, stored_format=run.first_format, settled=run.saved.content.get("tasks"))
    else:
        sources = Mixture(args)
    if not args.export_data:
        limits.settle(args, run.saved, "max_output_len", lambda: sources.output_limit(run.world))
    if not (args.export_data or run.saved or start.whole):
        sources.prepare(run.world)
        args.optimizer = optimizer_spec.fit_warmup(
            args.optimizer,
            planned_updates=args.max_epoch * sources.updates_per_epoch,
            is_users=data.is_chosen(args, "optimizer"),
            is_trial=args.max_steps is not None,
        )
    optimizer_spec.parse(args.optimizer)
    for path in mixture.own_code(args):
        run.include(path)
    run.check(run.world.on_main(lambda: mixture.digests(args)), scored=scored_inputs(args, run.saved))
    if run.saved and run.saved.content["format_version"] == 1 and sources.first.has_long_examples:
        run.scored_anew = True  # its scores so far left those out
    sources.prepare(run.world)
    return sources


def train(args: Namespace, world: World) -> None:
    log_lines.restyle()
    int2int_flags.name_folder(args, world)
    if args.eval_only or args.eval_from_exp:
        run_eval_only(args, world)
        return
    with int2int_folder.requeueing(world), Run(args, world, __file__, "seq2seq", foreign=is_int2int) as run:
        log_lines.log_other_ranks(run.folder, world)
        start = starting.starting_point(run, make_parser())
        earlier = start.reloaded or run.saved
        finalize_args(args, world.device, earlier.settings if earlier else None)
        selection = Selection(args)
        sources = prepare(run, start)
        if args.export_data and sources.first.generator:
            export.export(run, sources.first.generator)
            return
        scorers = make_scorers(sources, run.first_format)
        for name, task in sources.tasks.items():
            scorers[name].try_functions(task.examples(0, [0])[0])
            scorers[name].check_classes(selection.all_metrics, task.files)
        inspection.read_labels(args.pca_labels, args.encoding)

        seed_everything(args.seed)
        model = make_model(args, sources.encoding)
        if earlier:
            checkpoint_io.check_vocabulary(checkpoint_io.with_model(earlier), sources.encoding)
        if start.reloaded:
            checkpoints.load_weights(model, start.reloaded.weights, start.reloaded.path)
        model.to(world.device)
        optimizers = make_optimizers(model, args)
        state = TrainState(
            model=model,
            optimizers=optimizers,
            schedulers=make_schedulers(optimizers, args),
            scaler=gradients.make_scaler(args.precision, world.device),
            skipped=gradients.SkippedUpdates(world.device),
            tally=Tally("examples"),
            patience=Patience(),
            selection=selection,
        )
        is_scored_alike = True
        if start.reloaded and start.whole:
            is_scored_alike = starting.take_over(start.reloaded, run, state)
        metadata = sources.metadata() | {"inherited": start.inherited}
        resuming = bool(run.saved)
        del start, earlier  # their weights would stay in memory
        if world.is_main and not resuming:
            int2int_folder.make_room(run.folder)
        run.start(state, metadata, CURVES, validate_first=not is_scored_alike)
        if run.scored_anew or not is_scored_alike or state.criterion != selection.criterion_text:
            state.patience = Patience()
            state.criterion = selection.criterion_text
        if world.is_main and not (resuming and limit_reached(args, state)):
            int2int_folder.write_params(args, sources.encoding, run.folder, world)
        if world.is_main and resuming:
            log_lines.log_if_missing(state.last_line, run.folder)
        self_check(run, model)

        drawn_at = -math.inf
        with contextlib.closing(sources.updates(state.step, world)) as updates:
            while True:
                epoch_ended = state.step - state.epoch_began >= sources.updates_per_epoch
                if run.needs_validation(epoch_ended or limit_reached(args, state)):
                    with run.validation(), state.tally.paused():
                        self_check(run, model)
                        validate(run, state, model, sources, scorers, epoch_ended)
                    if epoch_ended and state.epoch_began == state.step:  # unless a signal cut the validation short
                        run.save()
                        log.info("%s", state.last_line)
                    if world.is_main and time.monotonic() - drawn_at > PICTURE_SECONDS:
                        run.draw("classes.png", pictures.draw_classes)
                        drawn_at = time.monotonic()
                if run.must_stop(limit_reached(args, state)):
                    break
                run.save_if_due()
                if state.step in (state.epoch_began, run.step_at_launch):
                    log_lines.log_epoch_start(state.epoch)

                # An update is the same whatever the number of processes; each takes its shard.
                seed_noise(args.seed, state.step, world.rank)
                examples = next(updates)
                lr = optimizers[0].param_groups[0]["lr"]
                model.train()
                metrics = train_step(state, make_batches(args, world, examples), world)

                words = sum(example.length() - 1 for example in examples), len(examples)  # as Int2Int counts them
                update_size = args.batch_size * args.accumulate_gradients
                state.tally.add(metrics | {"words": words}, metrics["grad_norm"], update_size)
                batches = state.step * args.accumulate_gradients
                if batches % args.report_loss_every < args.accumulate_gradients:
                    report = state.tally.report() | {"lr": lr, "skipped_updates": state.skipped.total()}
                    log_lines.log_progress(batches, report, report.pop("words", math.nan))
                    run.record("train", {"epoch": state.epoch} | report, logged=False)

            run.finish()
        if world.is_main and state.step > run.step_at_launch:
            run.draw("classes.png", pictures.draw_classes)
            if run.finished:
                show_result(run, model, sources)


def show_result(run: Run, model: Model, sources: Mixture) -> None:
    """Some answers by the last weights, and what to try next."""
    next_command = command.how_to_run(__file__, "eval", "--model", run.folder)
    for name, task in list(sources.tasks.items())[:SHOWN_SAMPLES]:
        samples = task.samples(max(1, SHOWN_SAMPLES // len(sources.tasks)))
        answers = answer(model, [example.source for example in samples], World(model.device))
        questions = [predict_io.as_question(example.source, task.encoding) for example in samples]
        for question, (ids,), example in zip(questions, answers, samples, strict=True):
            predicted = predict_io.as_text(ids, task.encoding)
            expected = predict_io.as_text(example.target, task.encoding)
            verdict = "right" if predicted == expected else f"expected {expected}"
            log.info("sample %s%s -> %s (%s)", "" if name == TASK else f"of {name}: ", question, predicted, verdict)
        if questions and task is sources.first:
            choice = [] if name == TASK else ["--task", name]
            next_command = command.how_to_run(__file__, "predict", "--model", run.folder, *choice, stdin=questions[0])
    log.info("next: %s", next_command)


# From a notebook -----------------------------------------------------------------------------------------------------


def build(checkpoint: Checkpoint, args: Namespace, encoding: Encoding, device: torch.device) -> Model:
    """A stored model. `args` have taken its settings."""
    checkpoint_io.check_vocabulary(checkpoint, encoding)
    return stored.build(checkpoint, lambda: make_model(args, encoding), device)


def for_prediction(path: str | Path | None, args: Namespace, device: torch.device) -> Model:
    checkpoint = checkpoint_io.read(path, make_parser(), __file__)
    checkpoint_io.take_settings(args, checkpoint)
    if args.n_inputs is None:
        args.n_inputs = checkpoint.content.get("n_inputs")
    args = task_list.the_one(finalize_args(args, device), checkpoint.content.get("tasks"), "predict")
    encoding = problem.encoding_of(args)
    problem.mark_lost_layouts(args, encoding)
    return build(checkpoint, args, encoding, device)


def fit(**settings: Any) -> dict[str, Any]:
    """Train or resume, with flags as keywords, as in `fit(config="demo", base=30)`. Returns the best dev metrics."""
    return command.fit(train, parse_args(config.as_argv(settings)), __file__)


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Model:
    """A checkpoint or run folder, ours or Int2Int's. `settings` are flags, such as `beam_size=4`."""
    args = parse_args(["predict", *config.as_argv(settings)], warn_unused=False)
    return for_prediction(path, args, devices.pick_device(device))


def predict(model: Model, items: Iterable[Value | str]) -> list[Value | None]:
    """For each input (integers, or a line as the command takes it): an integer or list, or None if malformed.

    With `samples` or `nbest`, each input has a list of those. Every call draws new samples.
    """
    if isinstance(items, str):
        raise TypeError("predict takes a list of inputs, not one string")
    args = model.args
    results = []
    for answers in answer(model, predict_io.encode_items(items, model.encoding, args), World(model.device)):
        values = [predict_io.as_value(ids, model.encoding, args) for ids in answers]
        results.append(values if args.samples or args.nbest else values[0])
    return results


# The other verbs -----------------------------------------------------------------------------------------------------


def run_prepare(args: Namespace, world: World) -> None:
    if path := args.reload_checkpoint or args.init_from:
        checkpoint_io.inherit_for_reload(args, checkpoint_io.read(path, make_parser(), __file__), whole=False)
    args.seed = args.seed or 0  # the cache does not depend on it
    sources = Mixture(finalize_args(args, world.device))
    sources.prepare(world)
    is_cached = any(task.args.train_data or task.args.train_size for task in sources.tasks.values())
    log.info("%s", f"the data is ready in {args.cache_dir}" if is_cached else "generated data needs no cache")


def evaluate_stored(checkpoint: Checkpoint, args: Namespace, world: World, folder: Path, epoch: int) -> Scored:
    """On generated data, with the seed of its run, a model meets the very set that the run gave it."""
    if args.seed is None:
        args.seed = checkpoint.settings["seed"] or 0
    first_format = checkpoint_io.first_format(checkpoint)
    stored_format = None
    if "eval_data" not in args.given:
        checkpoint_io.check_own_data(args, checkpoint)
        stored_format = first_format or 1  # like such a run, Int2Int drew its sets with no regard to a training file
    finalize_args(args, world.device, checkpoint.settings)
    sources = Mixture(args, training=False, stored_format=stored_format, settled=checkpoint.content.get("tasks"))
    scorers = make_scorers(sources, first_format)
    sources.prepare(world)
    limits.settle(args, None, "max_output_len", lambda: sources.output_limit(world))
    model = build(checkpoint, args, sources.encoding, world.device)
    return evaluate(model, sources, scorers, world, folder, checkpoint.content["step"], epoch)


def score_model(args: Namespace, world: World) -> Scored:
    if args.input and "eval_data" in args.typed:
        raise InputError("--input and --eval_data both name the data to score; give one")
    checkpoint = checkpoint_io.read(args.model, make_parser(), __file__)
    checkpoint_io.take_settings(args, checkpoint)
    if args.input:
        command.check_stdin(args.input)
        args.task = task_list.the_one(args, None, "--input").task
        args.eval_data = f"{args.task}={args.input}" if task_list.has_tasks(args) else args.input
        args.given = args.given | {"eval_data"}
        if "stratified_size" not in args.typed:
            args.stratified_size = 0
    names_files = args.input or (args.eval_data and "eval_data" in args.typed)
    if names_files and "eval_size" not in args.typed:
        args.eval_size = None
    if args.eval_data and "max_len" in args.typed and (args.max_len or 0) > 0:
        raise InputError("--max_len limits training and generated examples; a file is scored whole")
    folder = Path(args.run_dir or Path("runs", Path(__file__).stem, "eval"))
    return evaluate_stored(checkpoint, args, world, folder, epoch=0)


def run_eval(args: Namespace, world: World) -> None:
    command.write(args.output, world, [records.as_json(score_model(args, world).metrics)])


def run_test(args: Namespace, world: World) -> None:
    """As `eval`, for each run that `--model` holds; the scores are kept in its folder, for `compare`."""
    test_scores.score_runs(args, world, score_model)


def run_eval_only(args: Namespace, world: World) -> None:
    """Int2Int's way to evaluate: into the log of a run folder, in which it saves no model."""
    folder = run_folder.path_of(args, __file__)
    if "precision" not in args.given:  # Int2Int's --amp is for training alone
        args.precision = "fp32"
    checkpoint, epoch = starting.for_eval_only(args, folder, make_parser(), __file__)
    if world.is_main:
        files.make_folder(folder)
        logs.to_file(folder / "train.log")
    scores = {"epoch": epoch} | evaluate_stored(checkpoint, args, world, folder, epoch).metrics
    if world.is_main and not (folder / "params.pkl").exists():
        int2int_folder.write_params(args, problem.encoding_of(args), folder, world)
    for key, value in scores.items():
        log.info("%s -> %.6f", key, value)
    log.info("%s", log_lines.scores_line(scores))


def run_predict(args: Namespace, world: World) -> None:
    predict_io.check_output(args)
    model = for_prediction(args.model, args, world.device)
    args = model.args

    def output_lines() -> Iterable[str]:
        for sources in predict_io.read_sources(model.encoding, args):
            results = iter(answer(model, [ids for ids in sources if ids], world))
            for ids in sources:  # a blank line stays blank
                yield predict_io.as_result(next(results), model.encoding, args) if ids else ""

    command.write(args.output, world, output_lines())


def run_convert(args: Namespace, world: World) -> None:
    command.write(args.output, world, predict_io.convert(finalize_args(args, world.device)))


VERBS = {
    "train": train,
    "prepare": run_prepare,
    "eval": run_eval,
    "test": run_test,
    "predict": run_predict,
    "convert": run_convert,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""

    def work(argv: Sequence[str]) -> None:
        log_lines.restyle()
        args = parse_args(argv)
        with distributed.launch(args.device, args.precision, args.deterministic) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv, "seq2seq")


if __name__ == "__main__":
    sys.exit(main())
