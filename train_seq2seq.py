"""Integer sequences to integer sequences, after Int2Int (Charton 2025, arXiv 2502.17513). Manual: docs/seq2seq.md.

    python train_seq2seq.py --config demo
    python train_seq2seq.py --operation gcd --dump_path dumped --exp_name gcd --exp_id 1
    torchrun --standalone --nproc_per_node 2 train_seq2seq.py --config gcd_fast
    echo 12 18 | python train_seq2seq.py predict --model runs/train_seq2seq/gcd_fast

Shapes: N tokens of a batch, packed with no padding; B examples; T positions; D width; H heads; E head size;
V ids; K hypotheses of an example. Modules have the names that Int2Int's checkpoints give them.
"""

import contextlib
import itertools
import math
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import compiling, distributed, logs, precision, schedules
from common.attention import Beams, Memory, Packed, attend
from common.batches import micro_batches, seed_noise
from common.cli import command, config, flags
from common.cli.errors import InputError
from common.cli.flags import Switch, amount, count, optional, share, signed, unset_if_negative, whole
from common.data import limits
from common.data.lines import windows
from common.distributed import World
from common.dropout import dropout
from common.gradients import Gradients
from common.logs import log, progress
from common.run import Run
from common.storage import files, metrics, run_folder
from tasks.seq2seq import (
    data,
    export,
    int2int_flags,
    int2int_folder,
    models,
    optimizers,
    pictures,
    probe,
    problem,
    scoring,
    streams,
    user_code,
)
from tasks.seq2seq.batch import Batch, Padded, Prompts, count_tokens, pad, unpad
from tasks.seq2seq.encoding import EOS, LAYOUTS, LONGEST_SEQUENCE, MOST_SYMBOLS, PAD, SEP, Encoding, Example, Value
from tasks.seq2seq.operations import BUILT_IN, OUTCOME_POWERS
from tasks.seq2seq.optimizers import Recipe
from tasks.seq2seq.scoring import NOT_RUN, Hypothesis, Outcome, Scorer
from tasks.seq2seq.tally import Tally

# Flags ---------------------------------------------------------------------------------------------------------------

PER_STACK = "{}_emb_dim n_{}_layers n_{}_heads n_{}_hidden_layers {}_has_pos_emb {}_loop_idx {}_loops {}_gated {}_act"
# A stored model brings these with it.
ARCHITECTURE = (
    *(name.format(side) for name in PER_STACK.split() for side in ("enc", "dec")),
    "architecture", "gelu_activation", "norm_attention", "share_inout_emb", "sinusoidal_embeddings", "n_positions",
    "max_src_len", "gated", "scalar_gate", "act_threshold", "lstm", "GRU", "bidirectional", "lstm_hidden_dim",
    "legacy_model",
)  # fmt: skip
# These may differ between the launches of one run: limits, logging, and paths, whose files are compared instead.
MAY_CHANGE = (
    "max_epoch", "stopping_criterion", "validation_metrics", "save_periodic", "keep_periodic", "report_loss_every",
    "eval_verbose", "eval_verbose_print", "pca_plot", "pca_id", "pca_labels", "pca_initial", "pca_layer", "pca_legend",
    "interactive", "store_outputs", "output_tokens", "to", "num_workers", "batch_size_eval", "train_data", "eval_data",
    "init_from", "reload_checkpoint", *int2int_flags.NAMES,
)  # fmt: skip


def operand(value: str) -> int:
    """Exact, also when written as 1e30."""
    with contextlib.suppress(InvalidOperation):
        if (number := Decimal(value)).adjusted() < 600 and number.is_finite() and number == number.to_integral():
            return int(number)
    raise ArgumentTypeError(f"{value[:40]!r} is not an integer of at most 600 digits")


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__, list(VERBS))
    training, scored, with_model = "train prepare", "train prepare eval", "train prepare eval predict"
    text, real = optional(str), flags.number(float, "a number", math.isfinite)
    exponent = flags.number(float, "a number from -10 to 10", lambda value: abs(value) <= 10)
    # fmt: off
    flag = parser.group("models", "eval predict")
    flag("--model", reads=True, help="checkpoint or run folder, ours or Int2Int's")
    flag = parser.group("input and output", "eval predict convert")
    flag("--input", reads=True,
         help="examples, or for predict inputs, as tokens or plain integers; - is standard input")
    flag("--output", writes=True, default="-", help="file to write; - is standard output")
    flag = parser.group("prediction", "predict")
    flag("--output_tokens", action=Switch, help="answer in tokens, not in plain integers")
    flag = parser.group("conversion", "convert")
    flag("--to", type=str.lower, choices=streams.FORMS, help="form to write [by the ending of --output, else tokens]")

    flag = parser.group("problem", f"{with_model} convert")
    flag("--operation", reads=user_code.paths_in, default="data",
         help=f"{', '.join(BUILT_IN)}, data, or your own as my_ops.py:function")
    flag("--data_types", reads=False, type=text,
         help="IN:OUT, each of int, int[n], int[n][m], int[], range(n), range(a,b), any")
    flag("--base", type=count, default=1000, help="base of the digits")
    flag("--input_layout", type=optional(str.lower), choices=LAYOUTS,
         help="plain inputs become V2 + 1 + 2, or + 1 + 2, or 1 2 [as in the training file]")
    flag("--output_layout", type=optional(str.lower), choices=LAYOUTS, help="the same for any, and fixed arrays")
    flag("--fixed_vocabulary", action=Switch, help="signs, digits, V1 and V2 whatever the types, as Int2Int of 2025")
    flag("--minint", type=operand, default=1, help="smallest operand")
    flag("--maxint", type=operand, default=1000000, help="largest operand")
    flag("--modulus", "--modulo", type=operand, default=67, help="of modular_add and modular_mul")
    flag("--dim1", type=count, default=10, help="rows of matrix_rank")
    flag("--dim2", type=count, default=10, help="its columns")
    flag("--max_len", type=optional(signed), help="do not generate or train on a side of so many tokens [no limit]")
    flag("--max_outcome", type=count, default=100, help="largest gcd, where gcds are drawn first")

    flag = parser.group("tables", f"{with_model} convert")
    flag("--input_columns", reads=False, nargs="+", help="their names in the header [as in the training file]")
    flag("--output_columns", reads=False, nargs="+", help="the same [else output, target, ..., or the last]")
    flag("--n_inputs", type=optional(whole), help="plain integers of an input; 0 is any [as in the training table]")
    flag("--numbered_header", action=Switch, default=None, help="a first row of 0,1,2,... is a header, not an example")

    flag = parser.group("training data", training)
    operands, outcomes = ("uniform", "log_uniform", "mixed"), ("natural", *OUTCOME_POWERS)
    flag("--operand_distribution", choices=operands, default="uniform", help="of training operands")
    flag("--outcome_distribution", choices=outcomes, default="natural", help="of the training examples' gcds")
    flag("--outcome_max_prime", type=optional(count), help="train only on drawn gcds with no larger prime factor")
    flag("--switch_after", type=optional(count), help="training examples after which the next two flags take over")
    flag("--later_operand_distribution", choices=operands, help="of later operands [operand_distribution]")
    flag("--later_outcome_distribution", choices=outcomes, help="of later gcds [outcome_distribution]")
    flag("--num_workers", type=optional(whole), help="processes that generate examples [CPU 0, GPU 4]")
    flag("--train_data", reads=True, type=text,
         help="file to train on: token lines, CSV or JSON lines; may be compressed")
    flag("--reload_size", type=unset_if_negative, help="use only its first so many examples [all]")
    flag("--batch_load", action=Switch, help="go through the whole file in order, not drawing at random")
    flag("--two_classes", action=Switch, help="draw its first examples more often than the rest")
    flag("--first_class_size", type=count, default=1000000, help="how many those are")
    flag("--first_class_prob", type=amount, default=0.25, help="their share of the draws")
    flag("--export_data", action=Switch, help="do not train; append generated examples to data.prefix")

    flag = parser.group("model", with_model)
    flag("--architecture", choices=("encoder_decoder", "encoder_only", "decoder_only"), default="encoder_decoder",
         help="which stacks a transformer has")
    for side, stack in (("enc", "encoder"), ("dec", "decoder")):
        flag(f"--{side}_emb_dim", type=count, default=256, help=f"width of the {stack}")
        flag(f"--n_{side}_layers", type=count, default=4, help="its layers")
        flag(f"--n_{side}_heads", type=count, default=8, help="its attention heads")
        flag(f"--n_{side}_hidden_layers", type=count, default=1, help="hidden layers, 4 * width, of its FFNs")
        flag(f"--{side}_has_pos_emb", action=Switch, default=True, help="it has position embeddings")
        flag(f"--{side}_loop_idx", type=signed, default=-1, help="its layer to loop, from 0; -1 none, -2 each")
        flag(f"--{side}_loops", type=count, default=1, help="times that layer runs in a row")
        flag(f"--{side}_gated", action=Switch, help="a copy gate on all its layers")
        flag(f"--{side}_act", action=Switch, help="adaptive halting on its looped layer")
    flag("--gated", action=Switch, help="a copy gate on looped layers")
    flag("--scalar_gate", action=Switch, help="one gate value for a token, not for each channel")
    flag("--act_threshold", type=share, default=0.01, help="a token halts once its probabilities pass 1 less this")
    flag("--gelu_activation", action=Switch, help="GELU in the place of ReLU")
    flag("--norm_attention", action=Switch, help="cosine attention scores, with a learned scale")
    flag("--share_inout_emb", action=Switch, default=True, help="tie the output matrix to the token embedding")
    flag("--sinusoidal_embeddings", action=Switch, help="fixed positions, not learned ones")
    flag("--n_positions", type=count, default=LONGEST_SEQUENCE, help="longest sequence; fewer speed small models up")
    flag("--max_src_len", type=whole, default=0, help="cross-attention sees only so many input tokens; 0 is all")
    flag("--lstm", action=Switch, help="a recurrent model")
    flag("--GRU", action=Switch, help="its cell is a GRU")
    flag("--bidirectional", action=Switch, help="its encoder reads both ways")
    flag("--lstm_hidden_dim", type=count, default=2048, help="size of its state")
    flag("--legacy_model", action=Switch, help="set by Int2Int's checkpoints, whose LSTM and ACT count padding")

    flag = parser.group("initial weights and dropout", training)
    flag("--xav_init", action=Switch, help="Xavier initialisation of all linear layers")
    flag("--biased_gates", action=Switch, help="start the gates' bias at --gate_bias")
    flag("--gate_bias", type=real, default=0.0, help="that bias")
    flag("--act_biased", action=Switch, help="start the halting bias at --act_bias")
    flag("--act_bias", type=real, default=0.0, help="that bias")
    flag("--dropout", type=share, default=0.0, help="on embeddings, attention outputs and hidden layers")
    flag("--attention_dropout", type=share, default=0.0, help="on attention weights")

    flag = parser.group("optimisation", training)
    flag("--optimizer", reads=False, default="adam,lr=0.0001", help="name,key=number,...; see docs/seq2seq.md")
    flag("--batch_size", type=count, default=32, help="examples of a batch, over all processes")
    flag("--accumulate_gradients", type=count, default=1, help="batches of an update")
    flag("--clip_grad_norm", type=amount, default=5.0, help="largest gradient norm; 0 is off")
    flag("--act_ponder_coupling", type=amount, default=0.01, help="weight of adaptive halting's penalty")

    flag = parser.group("limits and kept models", training)
    flag("--epoch_size", type=unset_if_negative, default=300000, help="examples between evaluations; -1 is the file's")
    flag("--max_epoch", "--max_epochs", type=whole, default=100000, help="epochs in the whole run")
    flag("--stopping_criterion", reads=False, type=text, help="metric,N: stop after N + 1 epochs with no gain")
    flag("--validation_metrics", reads=False, type=text,
         help="keys that keep a best-<key>.pth; the first also chooses best.pth")
    flag("--save_periodic", type=whole, default=0, help="epochs between periodic-<epoch>.pth; 0 is none")
    flag("--keep_periodic", type=optional(count), help="how many of those stay [all]")
    flag("--report_loss_every", "--log_every", type=count, default=200, help="batches between progress lines")
    flag("--reload_checkpoint", reads=True, type=text, help="start from its weights, optimiser, epoch and bests")
    flag("--eval_only", action=Switch, help="do not train; evaluate once, into the log")
    flag("--eval_from_exp", reads=True, type=text, help="do so with the best model and the flags of this run folder")

    flag = parser.group("evaluation", scored)
    flag("--eval_data", reads=data.paths_in, type=text,
         help="files between commas, named valid, test, test2, ...; never trained on [generated anew]")
    flag("--eval_size", "--eval_data_size", type=unset_if_negative,
         help=f"examples of each [all of a file; {data.GENERATED_EVAL_SIZE} generated]")
    flag("--stratified_size", type=whole, default=0, help="examples of a further set that holds all gcds evenly")
    flag("--checker", reads=user_code.paths_in, type=text,
         help="my_ops.py:function that also accepts other answers than the given one")
    flag("--n_eval_metrics", type=whole, default=0, help="further scores that the checker returns")
    flag("--n_error_metrics", type=whole, default=0, help="and kinds of error")
    flag("--max_class", type=count, default=101, help="answers are classed up to this, or modulo this")
    flag("--class_by_length", action=Switch, help="also class gcd and modular examples by the size of their operands")
    flag("--export_pred", action=Switch, help="log the frequent pairs of true and predicted answers")
    flag("--eval_verbose", type=whole, choices=(0, 1, 2), default=0, help="1 writes predictions; 2 also right ones")
    flag("--eval_verbose_print", action=Switch, help="copy them to the log")

    flag = parser.group("search", with_model)
    flag("--batch_size_eval", type=count, default=128, help="examples evaluated at once")
    flag("--max_output_len", type=optional(count), help="most tokens of a generated answer [512, or as the data needs]")
    flag("--beam_eval", "--beam_search", action=Switch, help="beam search; an example is right if any hypothesis is")
    flag("--beam_size", type=count, default=1, help="its hypotheses; more than 1 turns it on")
    flag("--beam_length_penalty", type=exponent, default=1.0, help="rank by log p / length ^ this")
    flag("--beam_early_stopping", action=Switch, default=True, help="stop once beam_size hypotheses are finished")

    flag = parser.group("looking inside, at each evaluation's first batch", scored)
    flag("--pca_plot", action=Switch, help="draw a PCA of embeddings or states")
    flag("--interactive", action=Switch, help="--pca_plot, also as an HTML page")
    flag("--pca_initial", action=Switch, default=True, help="of token embeddings; if false, of each example's state")
    flag("--pca_layer", type=signed, default=-1, help="that state's layer: 0 is the embedding, -1 the last")
    flag("--pca_labels", reads=True, type=text,
         help='JSON file of colour groups, {"0": [tokens or example indices], ...}')
    flag("--pca_legend", action=Switch, help="add a legend")
    flag("--pca_id", reads=False, type=text, help="words for the title")
    flag("--store_outputs", action=Switch, help="write all states and attention weights to outputs_<epoch>.npz")
    # fmt: on
    aliases = {"--seed": "--env_base_seed --base_env_seed", "--init_from": "--reload_model"}
    flags.add_run_flags(parser, None, None, "input plus output tokens [CPU 8192, GPU 65536]", aliases)
    for name in ("seed", "run_dir"):  # of generated examples; for verbose files and pictures
        parser.verbs_of[name].append("eval")
    int2int_flags.add(parser)
    return parser


def stack_settings(args: Namespace, side: str) -> Namespace:
    """The flags, with those of one stack (`enc` or `dec`) also under names without it: emb_dim, n_layers, ..."""
    own = {name.replace("{}_", ""): getattr(args, name.format(side)) for name in PER_STACK.split()}
    own["all_gated"] = own.pop("gated")
    return Namespace(**vars(args) | own)


def complete(args: Namespace, device: torch.device, stored: dict[str, Any] | None = None) -> Namespace:
    """Fill in the settings whose defaults follow from others, and refuse those that contradict each other.

    `stored` has the settings of the run that goes on, or of the model that is scored.
    """
    args.micro_batch = args.micro_batch or (8192 if device.type == "cpu" else 65536)
    asks_for_beam = any("beam_size" in names and "beam_eval" not in names for names in (args.typed, args.given))
    if asks_for_beam and args.beam_size > 1:
        args.beam_eval = True
    if args.eval_data and "eval_size" in args.given and not data.is_chosen(args, "eval_size"):
        args.eval_size = None
    sides = [side for side in ("enc", "dec") if side in args.architecture]
    stacks = {side: stack_settings(args, side) for side in sides}
    faults = [
        (not 2 <= args.base <= MOST_SYMBOLS, f"--base is from 2 to {MOST_SYMBOLS:,}"),
        (args.modulus < 1, "--modulus is from 1 up"),
        (args.n_positions > LONGEST_SEQUENCE, f"--n_positions is at most {LONGEST_SEQUENCE}"),
        (args.lstm and len(sides) == 1, "--lstm needs --architecture encoder_decoder"),
        (args.lstm and args.n_enc_layers != args.n_dec_layers, "--lstm needs as many decoder as encoder layers"),
        (0 in (args.epoch_size, args.eval_size, args.reload_size), "sizes are from 1 up, or -1 for all"),
        (args.epoch_size is None and not args.train_data, "--epoch_size -1 needs --train_data"),
        (args.export_data and args.train_data, "--export_data writes generated examples; leave out --train_data"),
        (args.two_classes and args.batch_load, "--two_classes draws at random, and --batch_load reads in order"),
        (args.first_class_prob > 1, "--first_class_prob is from 0 to 1"),
        (args.eval_verbose_print and not args.eval_verbose, "--eval_verbose_print needs --eval_verbose 1 or 2"),
    ]
    for side, stack in () if args.lstm else stacks.items():
        faults += [
            (stack.emb_dim % stack.n_heads, f"--n_{side}_heads {stack.n_heads} does not divide {stack.emb_dim}"),
            (not -2 <= stack.loop_idx < stack.n_layers, f"--{side}_loop_idx is from -2 to {stack.n_layers - 1}"),
            (stack.act and stack.loop_idx < 0, f"--{side}_act needs a --{side}_loop_idx from 0 up"),
        ]
    for wrong, message in faults:
        if wrong:
            raise InputError(message)
    int2int_flags.check_idle(args, make_parser(), stored or {})
    return args


# Model ---------------------------------------------------------------------------------------------------------------

Tokens = Packed | Padded | Beams
# A search's view of a model: it yields the next token's logits (B * K, V), and is sent `Beams.advance`'s arguments.
Steps = Generator[Tensor, tuple[Tensor, Tensor, Tensor | None], None]


class Attention(nn.Module):
    def __init__(self, args: Namespace, source_width: int) -> None:
        super().__init__()
        self.heads, self.drop, width = args.n_heads, args.attention_dropout, args.emb_dim
        self.q_lin, self.k_lin, self.v_lin = (nn.Linear(size, width) for size in (width, source_width, source_width))
        self.out_lin = nn.Linear(width, width)
        self.attention_scale = (
            nn.Parameter(torch.tensor((width // self.heads) ** -0.5)) if args.norm_attention else None
        )

    def remember(self, x: Tensor, tokens: Tokens) -> Memory:
        (keys,), (values,) = (tokens.split_heads(each(x), self.heads) for each in (self.k_lin, self.v_lin))
        return tokens.memory(keys if self.attention_scale is None else F.normalize(keys, dim=3), values)

    def queries(self, x: Tensor, tokens: Tokens) -> Tensor:
        (queries,) = tokens.split_heads(self.q_lin(x), self.heads)  # (B, H, T, E)
        if self.attention_scale is None:
            return queries
        return F.normalize(queries, dim=3) * (self.attention_scale * queries.size(3) ** 0.5)  # `attend` divides again

    def forward(self, x: Tensor, tokens: Tokens, memory: Memory | None = None) -> Tensor:
        """(N, D) -> (N, D). Without a memory, x attends to itself."""
        memory = self.remember(x, tokens) if memory is None else memory
        mixed = attend(self.queries(x, tokens), memory, self.drop if self.training else 0.0)
        return self.out_lin(tokens.merge_heads(mixed))

    def weights(self, x: Tensor, tokens: Tokens, memory: Memory | None = None) -> Tensor:
        """What `forward` attends to, (B, H, queries, keys), for `--store_outputs`."""
        keys, _, mask = self.remember(x, tokens) if memory is None else memory
        one_hot = torch.eye(keys.size(2), device=x.device).expand(*keys.shape[:2], -1, -1)
        return attend(self.queries(x, tokens), Memory(keys, one_hot, mask))


class FeedForward(nn.Module):
    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.drop, self.activation = args.dropout, F.gelu if args.gelu_activation else F.relu_
        hidden = 4 * args.emb_dim
        self.lin1 = nn.Linear(args.emb_dim, hidden)
        self.midlin = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(args.n_hidden_layers - 1))
        self.lin2 = nn.Linear(hidden, args.emb_dim)

    def forward(self, x: Tensor) -> Tensor:
        for linear in (self.lin1, *self.midlin):
            x = dropout(self.activation(linear(x)), self.drop, self.training)
        return self.lin2(x)


class Gate(nn.Module):
    """The copy gate of Csordas et al. (2022): how much of a layer's result replaces its input."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.drop = args.dropout
        self.gate1 = nn.Linear(args.emb_dim, 4 * args.emb_dim)
        self.gate2 = nn.Linear(4 * args.emb_dim, 1 if args.scalar_gate else args.emb_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.gate2(dropout(self.gate1(x).relu_(), self.drop, self.training)).sigmoid()


class Layer(nn.Module):
    """Post-norm. With a `source_width` it also attends to the encoder."""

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

    def forward(self, x: Tensor, tokens: Tokens, memory: Memory | None) -> Tensor:
        y = self.layer_norm1(dropout(self.self_attention(x, tokens), self.drop, self.training, add_to=x))
        gate = self.gate(y) if self.gate else None
        if memory is not None:  # as in Int2Int, the queries come from the layer's input
            y = self.layer_norm15(dropout(self.cross_attention(x, tokens, memory), self.drop, self.training, add_to=y))
        y = self.layer_norm2(y + self.ffn(y))
        return y if gate is None else x + gate * (y - x)


class Halting(nn.Module):
    """Adaptive computation time (Graves 2016). As in Int2Int, each of up to `loops` rounds runs `loops` passes."""

    ponder: Tensor  # the last call's remainders, summed over its tokens

    def __init__(self, args: Namespace, layer: Layer) -> None:
        super().__init__()
        self.loops, self.threshold, self.legacy = args.loops, 1 - args.act_threshold, args.legacy_model
        self.halt_prob = nn.Linear(args.emb_dim, 1)
        self.layer = layer

    def forward(self, x: Tensor, tokens: Any, memory: Memory | None) -> Tensor:
        if self.legacy and self.training and type(tokens) is Packed:  # padding changes only the penalty
            result = self(pad(x, tokens).flatten(0, 1), Padded(tokens), memory)
            self.ponder = self.ponder * len(x) / len(result)
            return unpad(result.view(*tokens.real.shape, -1), tokens)
        result, spent, remainder = torch.zeros_like(x), x.new_zeros(len(x), 1), x.new_zeros(len(x), 1)
        running = torch.ones_like(spent, dtype=torch.bool)  # (N, 1)
        for _ in range(self.loops):
            probability = self.halt_prob(x).float().sigmoid()
            halts = running & (spent + probability > self.threshold)
            running = running & ~halts
            weight = halts * (1 - spent) + running * probability
            remainder, spent = remainder + halts * (1 - spent), spent + running * probability
            for _ in range(self.loops):
                x = self.layer(x, tokens, memory)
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
    """A transformer encoder or decoder. Training and search run the same `forward`."""

    proj: nn.Linear  # added to the stack that gives the output

    def __init__(self, args: Namespace, ids: int, source_width: int | None = None) -> None:
        super().__init__()
        self.drop = args.dropout
        table = sinusoids if args.sinusoidal_embeddings else embedding
        self.position_embeddings = table(args.n_positions, args.emb_dim) if args.has_pos_emb else None
        self.embeddings = embedding(ids, args.emb_dim)
        self.layer_norm_emb = nn.LayerNorm(args.emb_dim, eps=1e-12)
        self.layers: Any = nn.ModuleList()
        self.passes = []
        for index in range(args.n_layers):
            chosen, looped = index == args.loop_idx, args.loop_idx in (index, -2)
            gated = args.all_gated or (args.gated and (chosen if args.legacy_model else looped))
            layer = Layer(args, source_width, gated)
            self.layers.append(Halting(args, layer) if args.act and chosen else layer)
            self.passes.append(args.loops if looped and not args.act else 1)

    def forward(self, tokens: Packed | Beams, memories: Sequence[Memory | None] = ()) -> Tensor:
        x = self.embeddings(tokens.ids)  # (N, D)
        if self.position_embeddings:
            x = x + self.position_embeddings(tokens.positions)
        x = dropout(self.layer_norm_emb(x), self.drop, self.training)
        for layer, passes, memory in itertools.zip_longest(self.layers, self.passes, memories):
            for _ in range(passes):
                x = layer(x, tokens, memory)
        return x

    def steps(self, beams: Beams, memories: Sequence[Memory] = ()) -> Steps:
        while True:
            parents, ids, kept = yield self.proj(self(beams, memories))
            beams.advance(parents, ids, kept)
            memories = memories if kept is None else [memory.select(kept) for memory in memories]


# Each model has `encode` (whatever the input alone decides), `decode` (the logits of `batch.gold`), and `steps`.


class EncoderDecoder(nn.Module):
    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        super().__init__()
        self.args, self.encoding = args, encoding
        self.encoder = Stack(stack_settings(args, "enc"), len(encoding))
        self.decoder = Stack(stack_settings(args, "dec"), len(encoding), source_width=args.enc_emb_dim)

    def encode(self, batch: Batch) -> list[Memory]:
        x, seen = self.encoder(batch.source), slice(self.args.max_src_len or None)
        readers = (getattr(layer, "layer", layer).cross_attention for layer in self.decoder.layers)
        memories: Any = (reader.remember(x, batch.source) for reader in readers)
        return [Memory(keys[:, :, seen], values[:, :, seen], mask[..., seen]) for keys, values, mask in memories]

    def decode(self, batch: Batch, memories: list[Memory]) -> Tensor:
        return self.decoder.proj(self.decoder(batch.target, memories))

    def steps(self, batch: Batch, memories: list[Memory], rows: Tensor) -> Steps:
        return self.decoder.steps(Beams(torch.full_like(rows, EOS)), [memory.select(rows) for memory in memories])


class EncoderOnly(nn.Module):
    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        super().__init__()
        self.args, self.encoding = args, encoding
        self.encoder = Stack(stack_settings(args, "enc"), len(encoding))

    def encode(self, batch: Batch) -> Tensor:
        return self.encoder(batch.source)

    def decode(self, batch: Batch, states: Tensor) -> Tensor:
        return self.encoder.proj(states.index_select(0, batch.answering))

    def steps(self, batch: Batch, states: Tensor, rows: Tensor) -> Steps:
        states, width = pad(states, batch.source), 1
        for position in itertools.count():
            _, ids, kept = yield self.encoder.proj(states[rows, position]).repeat_interleave(width, dim=0)
            rows, width = rows if kept is None else rows[kept], ids.size(1)


class DecoderOnly(nn.Module):
    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        super().__init__()
        self.args, self.encoding = args, encoding
        self.decoder = Stack(stack_settings(args, "dec"), len(encoding))

    def encode(self, batch: Batch) -> None:
        return None

    def decode(self, batch: Batch, _: None) -> Tensor:
        return self.decoder.proj(self.decoder(batch.target))

    def steps(self, batch: Batch, _: None, rows: Tensor) -> Steps:
        prompts = Prompts([batch.examples[row].source for row in rows.tolist()], rows.device)
        self.decoder(prompts)
        return self.decoder.steps(Beams(torch.full_like(rows, SEP), prompts, prompts.cache))


class RecurrentStack(nn.Module):
    """A state is one tensor (1 or 2, layers, B, hidden): a GRU's h, or an LSTM's h and c."""

    proj: nn.Linear

    def __init__(self, args: Namespace, ids: int, is_encoder: bool) -> None:
        super().__init__()
        self.drop, self.skips_padding = args.dropout, is_encoder and not args.legacy_model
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

    def forward(self, tokens: Packed | Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Whole sequences, or one id for each. Returns the outputs (N, D) and the final state."""
        ids = tokens.ids if isinstance(tokens, Packed) else tokens
        x: Any = dropout(self.layer_norm_emb(self.embeddings(ids)), self.drop, self.training)
        x = pad(x, tokens) if isinstance(tokens, Packed) else x[:, None]  # (B, T, D)
        if x.is_cpu and torch.is_autocast_enabled("cpu"):  # so that torch picks a kernel which this CPU has for it
            x = x.to(torch.get_autocast_dtype("cpu"))
        if isinstance(tokens, Packed) and self.skips_padding:
            x = nn.utils.rnn.pack_padded_sequence(x, tokens.lengths, batch_first=True, enforce_sorted=False)
        x, final = self.layers(x, state if state is None else state[0] if len(state) == 1 else state.unbind())
        x = nn.utils.rnn.pad_packed_sequence(x, batch_first=True)[0] if self.skips_padding else x
        x = unpad(x, tokens) if isinstance(tokens, Packed) else x[:, 0]
        return self.gru_out(x), torch.stack(final) if isinstance(final, tuple) else final[None]


class Recurrent(nn.Module):
    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        super().__init__()
        self.args, self.encoding = args, encoding
        self.encoder = RecurrentStack(stack_settings(args, "enc"), len(encoding), is_encoder=True)
        self.decoder = RecurrentStack(stack_settings(args, "dec"), len(encoding), is_encoder=False)

    def encode(self, batch: Batch) -> Tensor:
        _, state = self.encoder(batch.source)
        return state.unflatten(1, (self.args.n_enc_layers, -1)).sum(2)  # over the directions

    def decode(self, batch: Batch, state: Tensor) -> Tensor:
        return self.decoder.proj(self.decoder(batch.target, state)[0])

    def steps(self, batch: Batch, state: Tensor, rows: Tensor) -> Steps:
        ids = torch.full_like(rows, EOS)[:, None]  # (B, K)
        while True:
            x, state = self.decoder(ids.flatten(), state.index_select(2, rows.flatten()))
            first_rows = torch.arange(0, ids.numel(), ids.size(1), device=ids.device)
            parents, ids, kept = yield self.decoder.proj(x)
            rows = first_rows[:, None] + parents
            rows, ids = (rows, ids) if kept is None else (rows[kept], ids[kept])


Model = EncoderDecoder | EncoderOnly | DecoderOnly | Recurrent


@torch.no_grad()
def make_model(args: Namespace, encoding: Encoding) -> Model:
    transformers: Any = {"encoder_decoder": EncoderDecoder, "encoder_only": EncoderOnly, "decoder_only": DecoderOnly}
    model = (Recurrent if args.lstm else transformers[args.architecture])(args, encoding)
    stacks: list[Any] = list(model.children())
    last = stacks[-1]
    last.proj = nn.Linear(last.embeddings.embedding_dim, len(encoding))
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and args.xav_init:
            nn.init.xavier_uniform_(module.weight)
            module.bias.zero_()
        if name.endswith(".gate2") and args.biased_gates:
            module.bias.fill_(args.gate_bias)
        if name.endswith(".halt_prob") and args.act_biased:
            module.bias.fill_(args.act_bias)
    for stack in stacks:
        stack.embeddings.weight[PAD] = 0
    if args.share_inout_emb:
        last.proj.weight = last.embeddings.weight
    return model


def device_of(model: Model) -> torch.device:
    return next(model.parameters()).device


# Loss and optimisers -------------------------------------------------------------------------------------------------


def training_loss(model: Any, batch: Batch, read: int, predicted: int) -> Tensor:
    """This batch's part of the update's loss. The update's encoder reads `read` tokens, and `predicted` are scored."""
    logits = model.decode(batch, model.encode(batch))  # (N, V)
    loss = F.cross_entropy(logits.float(), batch.gold, reduction="sum") / predicted
    for name, stack in model.named_children():
        for layer in stack.layers.children():
            if isinstance(layer, Halting):
                loss = loss + model.args.act_ponder_coupling * layer.ponder / (read if name == "encoder" else predicted)
    return loss


def make_optimizers(model: Model, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """The loop sets their learning rates."""
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    hidden = [param for name, param in trained.items() if ".layers." in name and param.ndim == 2 and len(param) > 1]
    return recipe.build(list(trained.values()), hidden)


# Search --------------------------------------------------------------------------------------------------------------


def search(model: Any, batch: Batch, encoded: Any, rows: Sequence[int], width: int) -> list[list[Hypothesis]]:
    """Int2Int's beam search for these rows of the batch; with a width of 1 and early stopping it is greedy.

    Each step walks down the 2 * width best extensions until `width` are unfinished. Those met that end in <eos> join
    a pool of the `width` best.
    """
    args, device, size = model.args, batch.gold.device, len(model.encoding)
    patient, penalty = (args.beam_eval or width > 1) and not args.beam_early_stopping, args.beam_length_penalty
    live = {row: [Hypothesis([], 0.0)] for row in rows}  # scored by their sum of log p
    pools: dict[int, list[Hypothesis]] = {row: [] for row in rows}
    steps = model.steps(batch, encoded, torch.tensor(rows, device=device))
    logits = next(steps)
    for length in itertools.count():
        sums = torch.tensor([[each.score for each in beam] for beam in live.values()], device=device)  # (B, K)
        log_probs = logits.float().log_softmax(-1).nan_to_num(-1e30)
        extended = sums[..., None] + log_probs.view(*sums.shape, size)  # (B, K, V)
        best, places = extended.flatten(1).topk(min(2 * width, extended[0].numel()))
        candidates = zip(list(live), best.tolist(), places.tolist(), extended[..., EOS].tolist(), strict=True)
        choices, kept = [], []
        for index, (row, totals, options, endings) in enumerate(candidates):
            beam, pool = live.pop(row), pools[row]
            chosen: list[tuple[int, int, float]] = []
            ended: list[tuple[int, int, float]] = []
            for total, (parent, token) in zip(totals, (divmod(place, size) for place in options), strict=True):
                if len(chosen) < width:
                    (ended if token == EOS else chosen).append((parent, token, total))
            choices.append([(parent, token) for parent, token, _ in chosen])
            if len(pool) == width and pool[-1].score >= totals[0] / (args.max_output_len + 1) ** penalty:
                continue  # even a patient search has no more to hope for
            if at_limit := length >= min(args.max_output_len, batch.room[row]):
                ended = [(parent, EOS, total) for parent, total in enumerate(endings)]
            pool += [Hypothesis(beam[parent].ids, total / (length + 1) ** penalty) for parent, _, total in ended]
            pool[:] = sorted(pool, key=lambda each: -each.score)[:width]
            if not at_limit and (patient or len(pool) < width):
                live[row] = [Hypothesis([*beam[parent].ids, token], total) for parent, token, total in chosen]
                kept.append(index)
        if not live:
            break
        parents, ids = torch.tensor(choices, device=device).unbind(2)  # (B, K)
        logits = steps.send((parents, ids, torch.tensor(kept, device=device) if len(kept) < len(choices) else None))
    return [pools[row] for row in rows]


# Evaluation ----------------------------------------------------------------------------------------------------------


@contextlib.contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Never compiled. In fp32, unless a command that does not train is given a --precision."""
    args = model.args
    is_training = args.verb == "train" and not (args.eval_only or args.eval_from_exp)
    number_format = "fp32" if is_training or args.precision == "auto" else args.precision
    with compiling.eager(args.compile), torch.inference_mode(), precision.autocast(number_format, device_of(model)):
        model.eval()
        yield


def in_batches(
    work: Callable[[Batch], list[Any]], examples: Sequence[Example], model: Model, world: World, watch: Callable
) -> list[Any]:
    """`work` on batches in the examples' order, shared among the processes. One result an example."""

    def do_share(mine: Sequence[Sequence[Example]]) -> list[list[Any]]:
        with evaluating(model):
            return [work(Batch(some, model.args, device_of(model))) for some in watch(mine)]

    runs = windows(examples, model.args.batch_size_eval)
    batches = [some for run in runs for some in micro_batches(run, Example.length, model.args.micro_batch)]
    return [result for results in world.map(do_share, batches) for result in results or ()]


def with_bar(batches: Iterable[Any]) -> Iterable[Any]:
    return progress(batches, "running", "batches")


def judge(model: Any, batch: Batch) -> list[Outcome]:
    """Teacher forcing first; only the examples that it does not find perfect need a search."""
    args, encoded = model.args, model.encode(batch)
    logits = model.decode(batch, encoded).float()
    losses, wrong = F.cross_entropy(logits, batch.gold, reduction="none"), logits.argmax(1) != batch.gold
    sums = batch.sum_by_example(torch.stack([losses * batch.answer, losses, wrong * batch.answer], dim=1)).tolist()
    # An answer that the search would cut off is not perfect, since `predict` could not give it.
    too_long = [len(example.target) > args.max_output_len for example in batch.examples]
    perfect = [not errors and not is_cut for (*_, errors), is_cut in zip(sums, too_long, strict=True)]
    rows = [row for row in range(len(sums)) if not perfect[row] or args.eval_verbose == 2]
    found = search(model, batch, encoded, rows, args.beam_size if args.beam_eval else 1) if rows else []
    hypotheses = dict(zip(rows, found, strict=True))
    return [Outcome(loss, full, perfect[row], hypotheses.get(row, [])) for row, (loss, full, _) in enumerate(sums)]


def judge_all(model: Model, examples: list[Example], world: World, watch: Callable) -> list[Outcome]:
    """An outcome for every example. One that the model cannot hold is wrong."""
    fits = [not problem.beyond_model(example, model.args) for example in examples]
    fitting = list(itertools.compress(examples, fits))
    outcomes = iter(in_batches(lambda batch: judge(model, batch), fitting, model, world, watch))
    return [next(outcomes, NOT_RUN) if fit else NOT_RUN for fit in fits]


def evaluate(
    model: Any,
    sets: dict[str, list[Example]],
    scorer: Scorer,
    world: World,
    folder: Path,
    epoch: int,
    run: Run | None = None,
) -> dict[str, float] | None:
    """The scores of all sets, with verbose files and pictures in `folder`. None if a signal to the run cut it short."""
    args, watch = model.args, run.until_signal if run else with_bar
    scores: dict[str, float] = {}
    log.info("Evaluating %s", ", ".join(f"{len(examples)} examples of {name}" for name, examples in sets.items()))
    outcomes = {name: judge_all(model, examples, world, watch) for name, examples in sets.items()}
    if run and run.signalled():
        return None
    looking = args.pca_plot or args.interactive or args.store_outputs
    if world.is_main and (args.eval_verbose or looking):
        files.make_folder(folder)
    for name, examples in sets.items():
        verbose_file = folder / f"eval.{'beam.' * args.beam_eval}{name}.{scoring.TASK}.{epoch}"
        wanted = args.eval_verbose and world.is_main
        scores |= scorer.score(name, examples, outcomes[name], verbose_file if wanted else None)
    shown = [example for example in sets["valid"] if looking and not problem.beyond_model(example, args)]
    if world.is_main and shown:
        batch = Batch(shown[: args.batch_size_eval], args, world.device)
        with evaluating(model):
            probe.look(model, batch, args, folder, epoch)
    return scores | {"n": sum(map(len, sets.values()))}


def answer(model: Any, sources: Sequence[list[int]], world: World) -> list[list[int]]:
    """The ids of the best hypothesis for each input."""
    args = model.args
    width = args.beam_size if args.beam_eval or "beam_size" in args.given else 1

    def best(batch: Batch) -> list[list[int]]:
        return [pool[0].ids for pool in search(model, batch, model.encode(batch), range(len(batch.examples)), width)]

    return in_batches(best, [Example(source, []) for source in sources], model, world, with_bar)


# Training ------------------------------------------------------------------------------------------------------------

CURVES = (
    ("train_loss",),
    tuple(f"{name}_arithmetic_xe_loss" for name in ("valid", "test", "stratified")),
    tuple(f"{name}_arithmetic_acc" for name in ("valid", "test", "stratified")),
    ("lr",),
)
PICTURE_SECONDS = 120


def train_step(
    model: Model, gradients: Gradients, examples: list[Example], lr: float, world: World
) -> tuple[Tensor, Tensor, int]:
    """One update, given this process's share of it. Returns its loss, gradient norm and words, all global."""
    args = model.args
    read, predicted, words = world.sum(count_tokens(examples, args)).tolist()
    total = torch.zeros((), device=world.device)

    gradients.zero()
    for some in micro_batches(sorted(examples, key=Example.length), Example.length, args.micro_batch):
        with precision.autocast(args.precision, world.device):
            loss = training_loss(model, Batch(some, args, world.device), read, predicted)
        gradients.scale(loss).backward()
        total += loss.detach()

    gradients.exchange()
    norm = gradients.clip(args.clip_grad_norm)
    gradients.step(norm, lr)
    return world.sum(total), norm, words


def limit_reached(args: Namespace, step: int, tally: Tally, recipe: Recipe) -> str | None:
    if tally.out_of_patience:
        return f"Stopping criterion has been below its best value for more than {tally.allowed_epochs} epochs"
    if tally.epoch >= args.max_epoch:
        return f"max_epoch {args.max_epoch}"
    if limit := schedules.step_limit(step, args.max_steps):
        return limit
    if step >= recipe.end:
        return f"decay_end {recipe.end:.0f}: the rate is 0; --resume force with a larger one goes on"
    return None


def validate(run: Run, model: Model, sources: data.Data, scorer: Scorer, tally: Tally, epoch_ended: bool) -> None:
    """Record the scores, keep the model wherever it is the best, and at the end of an epoch count patience."""
    args, began, epoch = model.args, time.perf_counter(), tally.epoch
    int2int_folder.log_memory(run.world.device)
    if epoch_ended:
        log.info("============ End of epoch %d ============", epoch)
    scores = evaluate(model, sources.evaluation_sets(run.step), scorer, run.world, run.folder, epoch, run)
    if scores is None:
        return
    int2int_folder.log_memory(run.world.device)
    run.record("valid", {"epoch": epoch} | scores, logged=False)
    tally.note_validation(run.step, time.perf_counter() - began)
    tally.keep_bests(run, scores)
    if epoch_ended:
        if args.save_periodic and epoch % args.save_periodic == 0:
            run.keep(f"periodic-{epoch}", limit=args.keep_periodic)
        tally.end_epoch(run.step, scores)
        run.save()
        log.info("%s", tally.last_line)


def train(args: Namespace, world: World) -> None:
    int2int_flags.name_folder(args, world)
    if args.eval_only or args.eval_from_exp:
        return run_eval_only(args, world)
    run = Run(args, world, __file__, "seq2seq", foreign=models.is_int2int)
    with int2int_folder.requeueing(world), run:
        int2int_folder.log_other_ranks(run.folder, world)
        start, whole, inherited = models.starting_point(run, ARCHITECTURE, make_parser())
        is_new = not (run.saved or whole)
        earlier = start.settings if start else (run.saved or {}).get("config")
        tally = Tally(complete(args, world.device, earlier), world)
        sources = data.Data(args, stored_format=run.first_format if run.saved else None)
        if not args.export_data:
            limits.settle(args, run.saved, "max_output_len", lambda: sources.output_limit(world))
        if is_new and not args.export_data:
            sources.prepare(world)
            planned_updates = args.max_epoch * sources.updates_per_epoch
            is_users, is_trial = data.is_chosen(args, "optimizer"), args.max_steps is not None
            args.optimizer = optimizers.fit_warmup(args.optimizer, planned_updates, is_users, is_trial)
        recipe = Recipe(args.optimizer)
        for path in data.own_code(args).values():
            run.include(path)
        may_change = {*MAY_CHANGE} - {"num_workers"} if args.export_data else MAY_CHANGE
        run.check(world.on_main(lambda: data.digests(args)), may_change, scoring.validation_keys(args, run.saved))
        if args.export_data and sources.generator:
            return export.export(run, sources.generator)
        if run.saved and run.saved["format_version"] == 1 and sources.has_long_examples:
            run.scored_anew = True  # its scores so far left those out
        scorer = Scorer(args, sources.encoding, run.first_format)
        sources.prepare(world)
        scorer.try_checker(sources.share(0, World(world.device))[0])
        scorer.check_classes([*tally.metrics, *filter(None, [tally.criterion])], sources.files)
        probe.read_labels(args.pca_labels, args.encoding)

        torch.manual_seed(args.seed)
        model = make_model(args, sources.encoding)
        if start or run.saved:
            (start or models.of_checkpoint(run.saved or {}, run.folder)).load_into(model, sources.encoding)
        model.to(world.device)
        if args.compile:
            compiling.compile_each(layer for layer in model.modules() if isinstance(layer, Layer))
        gradients = Gradients(make_optimizers(model, recipe), world, precision.resolve(args.precision, world.device))
        if start and whole:
            models.take_over(start, run, model, gradients, tally)
        del start
        carried = {"vocabulary": sources.encoding.tokens, "inherited": inherited, "n_inputs": sources.n_inputs}
        resuming = bool(run.saved)
        run.start(model, carried, CURVES, gradients=gradients, tally=tally)
        if run.scored_anew:
            tally.start_anew()
        if world.is_main and not resuming:
            int2int_folder.make_room(run.folder)
        if world.is_main and not (resuming and limit_reached(args, run.step, tally, recipe)):
            int2int_folder.write_params(args, sources.encoding, run.folder, world)
        if world.is_main and resuming:
            int2int_folder.log_if_missing(tally.last_line, run.folder)
        if run.scored_anew:
            validate(run, model, sources, scorer, tally, epoch_ended=False)

        drawn_at = -math.inf
        with contextlib.closing(sources.shares(run.step, world)) as shares:
            while True:
                epoch_ended = run.step - tally.epoch_began >= sources.updates_per_epoch
                if epoch_ended or (limit_reached(args, run.step, tally, recipe) and tally.validated_step != run.step):
                    validate(run, model, sources, scorer, tally, epoch_ended)
                    if world.is_main and time.monotonic() - drawn_at > PICTURE_SECONDS:
                        run.draw("classes.png", pictures.draw_classes)
                        drawn_at = time.monotonic()
                # If a signal cut the last validation short, the run is not finished yet.
                limit = limit_reached(args, run.step, tally, recipe) if tally.validated_step == run.step else None
                if limit or run.must_stop():
                    break
                if run.save_due:
                    run.save()

                tally.announce_epoch()
                lr = recipe.begin_update(gradients.optimizers, run.step)
                examples = next(shares)
                seed_noise(args.seed, run.step, world.rank)
                loss, norm, words = train_step(model.train(), gradients, examples, lr, world)
                tally.add({"train_loss": loss, "grad_norm": norm}, norm, words)
                run.step += 1

                if tally.report_due(run.step):
                    report = tally.progress_line(run.step, lr) | {"skipped_updates": gradients.skipped_updates()}
                    run.record("train", report, logged=False)

            run.finish(limit)
        if world.is_main and run.step > run.step_at_launch:
            run.draw("classes.png", pictures.draw_classes)
            if limit:
                show_result(run, model, sources)
    return None


def show_result(run: Run, model: Model, sources: data.Data) -> None:
    """Some answers by the last weights, and what to try next."""
    encoding, samples = model.encoding, sources.samples()
    answers = answer(model, [each.source for each in samples], World(device_of(model)))
    questions = [streams.as_question(each.source, encoding) for each in samples]
    for question, ids, example in zip(questions, answers, samples, strict=True):
        given, right = (streams.as_text(each, encoding) for each in (ids, example.target))
        log.info("sample %s -> %s (%s)", question, given, "right" if given == right else f"expected {right}")
    stdin = questions[0] if questions else None
    log.info("next: %s", command.how_to_run(__file__, "predict", "--model", run.folder, stdin=stdin))


# From a notebook -----------------------------------------------------------------------------------------------------


def build(stored: models.Stored, args: Namespace, encoding: Encoding, device: torch.device) -> Model:
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = make_model(args, encoding)
    stored.load_into(model, encoding)
    return model.to(device).eval()


def for_prediction(path: str | Path | None, args: Namespace, device: torch.device) -> Model:
    stored = models.read(path, make_parser(), __file__)
    models.inherit(args, stored)
    if args.n_inputs is None:
        args.n_inputs = stored.content.get("n_inputs")
    encoding = problem.encoding_of(complete(args, device))
    problem.mark_lost_layouts(args, encoding)
    return build(stored, args, encoding, device)


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Model:
    """A checkpoint or run folder, ours or Int2Int's. `settings` are flags, such as `beam_size=4`."""
    args = config.parse(make_parser(), ["predict", *config.as_argv(settings)], "seq2seq", warn_unused=False)
    return for_prediction(path, args, distributed.pick_device(device))


def predict(model: Model, items: Iterable[Value | str]) -> list[Value | None]:
    """For each input (integers, or a line as the command takes it): an integer or list, or None if malformed."""
    if isinstance(items, str):
        raise TypeError("predict takes a list of inputs, not one string")
    sources = streams.encode_items(items, model.encoding, model.args)
    answers = answer(model, sources, World(device_of(model)))
    if model.args.output_tokens:
        return [streams.as_text(ids, model.encoding, tokens=True) for ids in answers]
    return [model.encoding.answer(ids) for ids in answers]


# The other verbs -----------------------------------------------------------------------------------------------------


def run_prepare(args: Namespace, world: World) -> None:
    if path := args.reload_checkpoint or args.init_from:
        models.inherit_for_reload(args, models.read(path, make_parser(), __file__), ARCHITECTURE, whole=False)
    args.seed = args.seed or 0  # the cache does not depend on it
    data.Data(complete(args, world.device)).prepare(world)
    log.info("%s", f"the data is ready in {args.cache_dir}" if args.train_data else "generated data needs no cache")


def evaluate_stored(stored: models.Stored, args: Namespace, world: World, folder: Path, epoch: int) -> dict[str, float]:
    """On generated data, with the seed of its run, a model meets the very set that the run gave it."""
    args.seed = stored.settings["seed"] or 0 if args.seed is None else args.seed
    is_own = "eval_data" not in args.given
    if is_own:
        models.check_own_data(args, stored)
    # Like a run of format 1, Int2Int drew its generated sets with no regard to a training file.
    stored_format = (stored.first_format or 1) if is_own else None
    sources = data.Data(complete(args, world.device, stored.settings), training=False, stored_format=stored_format)
    scorer = Scorer(args, sources.encoding, stored.first_format)
    sources.prepare(world)
    limits.settle(args, None, "max_output_len", lambda: sources.output_limit(world))
    model = build(stored, args, sources.encoding, world.device)
    return evaluate(model, sources.evaluation_sets(stored.step), scorer, world, folder, epoch) or {}


def run_eval(args: Namespace, world: World) -> None:
    if args.input and "eval_data" in args.typed:
        raise InputError("--input and --eval_data both name the data to score; give one")
    stored = models.read(args.model, make_parser(), __file__)
    models.inherit(args, stored)
    if args.input:
        command.check_stdin(args.input)
        args.eval_data = args.input
        args.given.add("eval_data")
        args.stratified_size = args.stratified_size if "stratified_size" in args.typed else 0
    if (args.input or (args.eval_data and "eval_data" in args.typed)) and "eval_size" not in args.typed:
        args.eval_size = None
    if args.eval_data and "max_len" in args.typed and (args.max_len or 0) > 0:
        raise InputError("--max_len limits training and generated examples; a file is scored whole")
    folder = Path(args.run_dir or Path("runs", Path(__file__).stem, "eval"))
    command.write(args.output, world, [metrics.as_json(evaluate_stored(stored, args, world, folder, epoch=0))])


def run_eval_only(args: Namespace, world: World) -> None:
    """Int2Int's way to evaluate: into the log of a run folder, in which it saves no model."""
    folder = run_folder.path_of(args, __file__)
    if "precision" not in args.given:  # Int2Int's --amp is for training alone
        args.precision = "fp32"
    stored, epoch = models.for_eval_only(args, folder, ARCHITECTURE, make_parser(), __file__)
    if world.is_main:
        files.make_folder(folder)
        logs.to_file(folder / "train.log")
    scores = {"epoch": epoch} | evaluate_stored(stored, args, world, folder, epoch)
    if world.is_main and not (folder / "params.pkl").exists():
        int2int_folder.write_params(args, problem.encoding_of(args), folder, world)
    for key, value in scores.items():
        log.info("%s -> %.6f", key, value)
    log.info("%s", scoring.log_line(scores))


def run_predict(args: Namespace, world: World) -> None:
    model = for_prediction(args.model, args, world.device)

    def lines(sources: Sequence[list[int] | None]) -> list[str]:
        found = iter(answer(model, [ids for ids in sources if ids], world))
        return [streams.as_result(next(found), model.encoding, args) if ids else "" for ids in sources]

    inputs = streams.read_sources(args.input or "-", model.encoding, args)
    command.write(args.output, world, (line for sources in inputs for line in lines(sources)))


def run_convert(args: Namespace, world: World) -> None:
    command.write(args.output, world, streams.convert(complete(args, world.device)))


VERBS = {"train": train, "prepare": run_prepare, "eval": run_eval, "predict": run_predict, "convert": run_convert}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""

    def work(argv: Sequence[str]) -> None:
        logs.restyle(int2int_folder.LogFormat())
        parser = make_parser()
        args = config.parse(parser, int2int_flags.expand_prefixes(argv, parser), "seq2seq")
        int2int_flags.apply(args)
        with distributed.launch(args.device) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv)


if __name__ == "__main__":
    sys.exit(main())
