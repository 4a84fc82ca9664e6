"""Text to meaning graphs with a permutation-invariant parser, after PERIN. Manual: docs/mrp.md.

    python train_mrp.py --config demo
    torchrun --standalone --nproc_per_node 2 train_mrp.py --config amr --train_data train.txt --dev_data dev.txt
    echo "The boy wants to go." | python train_mrp.py predict --model runs/train_mrp/amr --format penman

The model is that of Samuel and Straka 2020 (arXiv 2011.00758). Each token asks Q queries; each query becomes a node or
a blank, and is matched to a gold node by the Hungarian method. Shapes: B sentences; S subwords, T tokens and n nodes
of the one that has most; N queries of all, end to end; D width; H heads; K mixture components; C classes.
"""

import copy
import math
import re
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common import compiling, distributed, precision, schedules
from common.attention import Packed, attend
from common.batches import seed_noise, share_of
from common.cli import command, config, flags
from common.cli.errors import InputError
from common.cli.flags import Switch, amount, count, optional, positive, share, whole
from common.data import limits, pretrained
from common.data.lines import windows
from common.data.skipped import Skipped
from common.distributed import World
from common.dropout import Dropout, dropout
from common.gradients import Gradients
from common.logs import describe, log, progress
from common.optim import Muon
from common.run import Run
from common.storage import checkpoints, metrics, paths, stored
from common.stream import Epochs, Tally
from tasks.mrp import (
    ceiling,
    data,
    decoding,
    demo,
    encoders,
    graphs,
    matching,
    metric,
    notation,
    pairing,
    reading,
    splits,
    validation,
)
from tasks.mrp.batch import LOSSES, Batch, Gold, cut, padded, weights_of
from tasks.mrp.dataset import Dataset
from tasks.mrp.examples import CLASSES, FLAG, SOURCE, TOP, UNKNOWN_CHARACTER, UNSEEN, Example
from tasks.mrp.graphs import Graph
from tasks.mrp.inventory import Inventory
from tasks.mrp.tokens import Companion

# Flags ---------------------------------------------------------------------------------------------------------------

# A stored model brings these with it.
ARCHITECTURE = (
    "encoder", "normalize", "char_embedding", "char_embedding_size", "query_length", "hidden_size", "n_layers",
    "n_attention_heads", "hidden_size_ff", "activation", "pre_norm", "relative_positions", "n_mixture_components",
    "hidden_size_anchor", "hidden_size_edge_presence", "hidden_size_edge_label", "hidden_size_edge_attribute",
)  # fmt: skip
# Those of one use of a model; it does not remember them.
OF_ONE_USE = "input_format", "format", "anchors", "dot", "predictions", "pair_by"
# These may differ between the launches of one run: limits, logging, and paths, whose files are compared instead.
MAY_CHANGE = ("epochs", "log_every", "name", *OF_ONE_USE, *splits.PATHS)
# If a forced resume changes one of these, new scores do not compare with the old.
VALIDATION = (
    "dev_data",
    "dev_share",
    "frameworks",
    "companion",
    "forms_as_lemmas",
    "encoding",
    "window_tokens",
    "blank_scale",
)
# A verb that does not read one of these refuses it, since the user expects another result than it would give.
NEVER_IDLE = "model", "init_from", "input", "output", "reference", "test_data", *OF_ONE_USE
FEWEST_UPDATES = 500  # of a run whose --epochs are not given
IGNORED = {
    "save_checkpoints": "checkpoints are always saved",
    "wandb_log_mode": "use --wandb_watch",
    "workers": "examples are read from the cache without workers",
    "dist_backend dist_url": "torchrun or srun sets up the processes",
    "group_ops": "PERIN does not use it either",
}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu, "gelu": F.gelu, "sigmoid": torch.sigmoid, "mish": F.mish,
}  # fmt: skip


def framework(name: str) -> str:
    name = name.lower().replace(",", ":")
    if not re.fullmatch(r"[\w.-]+(:[\w-]+)?", name):
        raise ArgumentTypeError(f"{name!r} is no framework such as amr, alone or with a language as in drg:deu")
    return name


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__, list(VERBS))
    parser.takes_pairs.add("frameworks")  # as in PERIN's files: - ["amr", "eng"]
    training, with_data, parsing = (f"train prepare ceiling {x}" for x in ("", "eval", "eval predict"))
    # fmt: off
    flag = parser.group("model", "eval predict")
    flag("--model", "--checkpoint", reads=True, help="checkpoint or run folder")
    flag = parser.group("input and output", "eval predict score ceiling")
    flag("--input", reads=True, nargs="+", help="MRP or PENMAN files; for predict also text, a sentence a line "
         "[eval and ceiling: the dev set; else standard input]")
    flag("--output", writes=True, default="-", help="file to write; - is standard output")
    flag = parser.group("references", "score")
    flag("--reference", reads=True, nargs="+", help="gold graphs, MRP or PENMAN")
    flag("--pair_by", type=str.lower, choices=pairing.WAYS, default="auto",
         help="auto goes by id, else by sentence, else by order, and refuses a pair whose sentences differ")
    flag = parser.group("parses", "eval")
    flag("--predictions", writes=True, help="also write them to this file, as MRP")
    flag = parser.group("sentences to parse", f"{training} predict")
    flag("--input_format", type=str.lower, choices=("auto", "text", "mrp", "penman"), default="auto",
         help="of --test_data, or of predict's --input; auto goes by the first line")
    flag = parser.group("parses", "predict")
    flag("--format", type=str.lower, choices=("mrp", "penman"), default="mrp", help="of the output")
    flag("--anchors", action=Switch, help="give AMR and DRG nodes the words that they came from")
    flag("--dot", writes=True, help="also write the graphs to this Graphviz file")

    flag = parser.group("graphs", f"{parsing} score")
    flag("--frameworks", reads=False, nargs="+", type=framework,
         help="such as amr, or drg:deu [all that the files or model have]")
    flag = parser.group("graphs", with_data)
    flag("--train_data", reads=True, nargs="+", help="MRP or PENMAN files")
    flag("--dev_data", reads=True, nargs="+", help="those to validate on [dev_share of the training graphs]")
    flag("--data_dir", "--data_directory", reads=True,
         help="folder of files named train, dev and test; or the shared task's")
    flag("--dev_share", type=share, default=0.05, help="share of sentences held out where there is no dev set")
    flag("--skip_bad_graphs", action=Switch, help="skip and count training graphs that cannot be read")
    demo_size = flags.number(int, f"from 1 to {demo.MOST_SENTENCES}", lambda size: 1 <= size <= demo.MOST_SENTENCES)
    flag("--demo_sentences", type=optional(demo_size), help="train on so many synthetic graphs if none are named")
    flag = parser.group("test set", training)
    flag("--test_data", reads=True, nargs="+",
         help="graphs, parser input or text: kept out of training, and parsed by the best model at the end")
    flag = parser.group("sentences", parsing)
    flag("--companion", reads=True, nargs="+", help="MRP files of tokens with lemmas [a lemma is its form]")
    flag("--forms_as_lemmas", action=Switch, help="let a model that is trained with lemmas parse sentences without")
    flag("--window_tokens", type=optional(count),
         help="a longer sentence is parsed in windows, which are joined [200, or max_tokens if that is more]")
    flag("--blank_scale", type=positive, default=1.0, help="factor on the blank's probability; below 1, more nodes")

    flag = parser.group("preparation", training)
    flag("--max_tokens", type=optional(count), help="longer training sentences are skipped [only outliers, over 80]")
    flag("--normalize", action=Switch, default=True, help="turn inverted AMR and EDS edges round")
    flag("--rule_min_overlap", type=count, default=1, help="fewest characters that a label rule takes from a word")
    flag("--valency_lexicon", reads=True, help="lines of a lemma and its PTG frames [only those seen in training]")

    flag = parser.group("encoder", training)
    flag("--encoder", reads=True, default="FacebookAI/xlm-roberta-base",
         help="Hugging Face name or folder; scratch is a small one")
    flag("--encoder_freeze_embedding", action=Switch, default=True, help="do not train its embeddings")
    flag("--encoder_freeze_layers", type=whole, default=0, help="nor so many of its lowest layers")
    flag("--char_embedding", action=Switch, default=True, help="also read forms and lemmas by character")
    flag("--char_embedding_size", type=count, default=128, help="width of a character")

    flag = parser.group("decoder and heads", training)
    flag("--query_length", type=optional(count),
         help="queries of each token: the most nodes that it can bring [4, or as many as the graphs need]")
    flag("--hidden_size", type=optional(count), help="width [the encoder's]")
    flag("--n_layers", type=count, default=3, help="layers")
    flag("--n_attention_heads", type=count, default=8, help="attention heads")
    flag("--hidden_size_ff", type=count, default=3072, help="feed-forward width")
    flag("--activation", type=str.lower, choices=list(ACTIVATIONS), default="relu", help="in feed-forward blocks")
    flag("--pre_norm", action=Switch, default=True, help="normalise before each block, not after")
    flag("--relative_positions", type=whole, default=0, help="attention and heads see distances up to so many tokens")
    flag("--n_mixture_components", type=count, default=15, help="softmaxes of the label head")
    for head, size in (("anchor", 128), ("edge_presence", 512), ("edge_label", 256), ("edge_attribute", 128)):
        flag(f"--hidden_size_{head}", type=count, default=size, help="width of that biaffine head")

    flag = parser.group("dropout", training)
    for head, rate in zip(LOSSES, (0.5, 0.5, 0.5, 0.5, 0.5, 0.7, 0.9), strict=True):
        flag(f"--dropout_{head}", type=share, default=rate, help="in that head")
    flag("--dropout_transformer", type=share, default=0.1, help="in the decoder's blocks")
    flag("--dropout_transformer_attention", type=share, default=0.1, help="on its attention weights")
    flag("--dropout_word", type=share, default=0.1, help="of whole token vectors, beside their characters")
    flag("--dropout_layer", type=share, default=0.1, help="chance that a sentence's mix leaves out an encoder layer")
    flag("--dropout_encoder", type=optional(share), help="inside the encoder [as it was pretrained]")

    flag = parser.group("loss", training)
    flag("--focal", action=Switch, default=True, help="weigh a query's label loss by how wrong it is")
    flag("--label_smoothing", type=share, default=0.1, help="probability spread over the wrong rules")
    flag("--blank_weight", type=positive, default=1.0, help="of a blank query in the label loss")
    flag("--balance_loss_weights", action=Switch, default=True, help="learn the losses' weights, by GradNorm")
    flag("--grad_norm_alpha", type=amount, default=1.5, help="how much a loss that falls slowly is favoured")
    flag("--grad_norm_lr", type=amount, default=1e-3, help="rate of those weights")
    flag("--grad_norm_every", type=count, default=1, help="updates between their steps")

    flag = parser.group("optimisation", training)
    flag("--epochs", "--max_epochs", type=optional(count),
         help=f"of the whole run [min_epochs, or more if those make under {FEWEST_UPDATES} updates]")
    flag("--min_epochs", type=count, default=100, help="see --epochs")
    flag("--batch_size", type=count, default=16, help="sentences of about one length, over all processes")
    flag("--accumulation_steps", type=count, default=2, help="such batches in an update")
    flag("--optimizer", type=str.lower, choices=("adamw", "muon"), default="adamw",
         help="muon takes the decoder's matrices, and leaves the rest to AdamW")
    flag("--beta_2", type=share, default=0.98, help="Adam's decay rate for the squared gradient")
    flag("--schedule", type=str.lower, choices=schedules.SHAPES, default="noam", help="of the rates after warm-up")
    flag("--warmup_steps", type=optional(whole),
         help="updates over which a rate rises, after its delay [6000, or a tenth of the run if that is less]")
    flag("--decay_steps", type=optional(count), help="update at which linear and cosine end [the run's last]")
    for part, rate, decay in (("encoder", 6e-5, 1e-2), ("decoder", 6e-4, 1.2e-6)):
        flag(f"--{part}_learning_rate", type=amount, default=rate, help="peak rate")
        flag(f"--{part}_weight_decay", type=amount, default=decay, help="decoupled weight decay")
    flag("--encoder_delay_steps", type=optional(whole),
         help="updates before it starts to learn [2000, or a thirtieth of the run if that is less]")
    flag("--decoder_delay_steps", type=whole, default=0, help="updates before it starts to learn")
    flag("--layerwise_lr_decay", type=positive, default=1.0, help="factor on the rate, from each encoder layer down")
    flag("--validate_every", type=count, default=1, help="epochs between validations")
    flag("--log_every", type=count, default=10, help="updates between training records")
    flag("--name", reads=False, help="names the run folder, runs/<script>/<name>, if --run_dir does not")
    # fmt: on
    parser.ignore(IGNORED)
    flags.add_run_flags(parser, seed=123, max_steps=None, micro_batch_unit="tokens", aliases={"--wandb": "--log_wandb"})
    return parser


def parse_flags(argv: Sequence[str]) -> Namespace:
    parser = make_parser()
    args = config.parse(parser, argv, "mrp", warn_unused=False)
    for name in sorted(args.given):
        if args.verb in parser.verbs_of.get(name, [args.verb]):
            continue
        if name == "model" and args.verb in ("train", "prepare"):
            raise InputError("--model (--checkpoint) is for eval and predict; to train on from it, give --init_from")
        if name == "test_data" and name in args.typed:
            raise InputError(f"{args.verb} takes its graphs or sentences as --input, not --test_data")
        if name in NEVER_IDLE and name in args.typed:
            raise InputError(f"--{name} is for {', '.join(parser.verbs_of[name])}, and not for {args.verb}")
        flags.warn_of_idle(args, [(True, name, f"{args.verb} does not read it")])
    return args


def complete(args: Namespace, device: torch.device) -> Namespace:
    """Fill in the settings that depend on others, and warn of those that do nothing."""
    args.micro_batch = args.micro_batch or (1000 if device.type == "cpu" else 4000)
    flags.warn_of_idle(args, [
        (not args.balance_loss_weights, flags.starting_with(args, "grad_norm_"), "the losses' weights are fixed"),
        (not args.char_embedding, "char_embedding_size dropout_word", "there is no --char_embedding"),
        (args.balance_loss_weights and args.n_layers == 1, "compile", "GradNorm needs the last layer as it is"),
        (args.data_dir or args.train_data, "demo_sentences", "real graphs are named"),
        ("epochs" in args.given, "min_epochs", "--epochs is given"),
    ])  # fmt: skip
    return args


def check_fixed(args: Namespace, content: dict[str, Any], names: Iterable[str]) -> None:
    """Refuse another value for a setting that is built into a stored model."""
    for name in sorted(args.given.intersection(names)):
        if getattr(args, name) is None:
            setattr(args, name, content["config"][name])
        if paths.hidden(getattr(args, name)) != paths.hidden(content["config"][name]):
            raise InputError(
                f"--{name} is {getattr(args, name)}, but the stored model was built with {content['config'][name]} "
                "and keeps that; leave it out, or train a new model"
            )


def plan_updates(args: Namespace, saved: dict[str, Any] | None, per_epoch: int) -> None:
    """Fit the run's length, its warm-up and the encoder's delay to the data, unless they are given."""
    limits.settle(args, saved, "epochs", lambda: max(args.min_epochs, math.ceil(FEWEST_UPDATES / per_epoch)))
    updates = args.epochs * per_epoch
    limits.settle(args, saved, "warmup_steps", lambda: limits.warmup(6000, updates))
    limits.settle(args, saved, "encoder_delay_steps", lambda: limits.warmup(2000, updates // 3))
    schedules.fix_end(args, saved, updates)
    if saved or args.max_steps is not None:
        return
    limits.check_warmup("--warmup_steps", args.warmup_steps, updates, "--epochs")
    for part in ("encoder", "decoder"):
        if getattr(args, f"{part}_learning_rate"):
            peak = getattr(args, f"{part}_delay_steps") + args.warmup_steps
            limits.check_warmup(f"--{part}_delay_steps", peak, updates, "--epochs")


# Model ---------------------------------------------------------------------------------------------------------------

MIXTURE_LOGITS = 1 << 24  # held at once; beyond that they are formed again in the backward pass


class Encoder(nn.Module):
    """A pretrained transformer whose layers are mixed, and whose subwords are summed into tokens."""

    def __init__(self, args: Namespace, described: dict[str, Any]) -> None:
        super().__init__()
        self.args, settings = args, described["config"]
        if args.dropout_encoder is not None:
            defaults = pretrained.library("mrp").AutoConfig.for_model(**settings).to_dict()
            rates = (key for key, value in defaults.items() if "drop" in key and isinstance(value, float))
            settings = settings | dict.fromkeys(rates, args.dropout_encoder)
        self.network = encoders.stack_of(pretrained.rebuild(settings, "mrp"))
        for module in list(self.network.modules()):
            for name, child in module.named_children():
                if type(child) is nn.Dropout:
                    setattr(module, name, Dropout(child.p))
        self.width, self.depth = self.network.config.hidden_size, self.network.config.num_hidden_layers
        self.norm, self.mix = nn.LayerNorm(self.width), nn.Parameter(torch.zeros(self.depth))
        self.learning = True  # False while its rate is 0, which saves its backward pass

    def levels(self) -> list[list[nn.Parameter]]:
        """The network's parameters from the bottom up: the embeddings', then each layer's."""
        lists = (each for each in self.network.modules() if isinstance(each, nn.ModuleList) and len(each) == self.depth)
        level_of = {param: level for level, layer in enumerate(next(lists, []), 1) for param in layer.parameters()}
        levels: list[list[nn.Parameter]] = [[] for _ in range(self.depth + 1)]
        for name, param in self.network.named_parameters():
            is_embedding = re.search("embed|^w[tp]e", name.partition(".")[0])
            levels[level_of.get(param, 0 if is_embedding else self.depth)].append(param)
        return levels

    def forward(self, batch: Batch) -> Tensor:
        """(tokens, width)."""
        with torch.set_grad_enabled(self.learning and torch.is_grad_enabled()):
            output = self.network(
                input_ids=batch.subword_ids, attention_mask=batch.real_subwords.long(), output_hidden_states=True
            )
        layers = torch.stack(
            [each.flatten(0, 1).index_select(0, batch.kept) for each in output.hidden_states[-self.depth :]]
        )
        mix = self.mix.expand(len(batch.examples), -1)  # (B, layers)
        if self.training and self.args.dropout_layer:
            dropped = torch.rand_like(mix) < self.args.dropout_layer
            mix = mix.masked_fill(dropped & ~dropped.all(1, keepdim=True), -math.inf)
        subwords = (self.norm(layers) * mix.softmax(1)[batch.kept_sentence].T[:, :, None]).sum(0)
        return subwords.new_zeros(len(batch.tokens.ids), self.width).index_add(0, batch.kept_token, subwords)


class Characters(nn.Module):
    def __init__(self, known: int, size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Embedding(known + UNKNOWN_CHARACTER + 1, size), nn.LayerNorm(size))
        self.gru, self.norm = nn.GRU(size, width // 2, bidirectional=True), nn.LayerNorm(width)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        """(words, characters) -> (words, D)."""
        packed = nn.utils.rnn.pack_padded_sequence(
            self.embedding(words), lengths, batch_first=True, enforce_sorted=False
        )
        return self.norm(torch.cat(self.gru(packed)[1].unbind(), 1))


def gaps(source: Tensor, target: Tensor, reach: int) -> Tensor:
    """The class of the distance from one token to another: 0 to 2 reach."""
    return (target - source).clamp(-reach, reach) + reach


class Attention(nn.Module):
    def __init__(self, args: Namespace, width: int) -> None:
        super().__init__()
        self.args, heads, reach = args, args.n_attention_heads, args.relative_positions
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        # At first each head prefers near tokens, some more and some less.
        slopes = -(0.5 ** torch.arange(float(heads)))[:, None] * torch.arange(-reach, reach + 1).abs()
        self.distance_bias = nn.Parameter(slopes) if reach else None

    def forward(self, x: Tensor, layout: Packed, memory: Tensor, memory_layout: Packed, gap: Tensor) -> Tensor:
        heads = self.args.n_attention_heads
        (queries,) = layout.split_heads(self.query(x), heads)
        seen = memory_layout.memory(*memory_layout.split_heads(self.key_value(memory), heads, 2))
        if self.distance_bias is not None:
            bias = self.distance_bias.index_select(1, gap.flatten()).view(heads, *gap.shape)
            seen = seen._replace(
                mask=(bias + torch.where(memory_layout.real, 0, -math.inf)[:, None, None]).to(queries.dtype)
            )
        drop = self.args.dropout_transformer_attention * self.training
        return self.output(layout.merge_heads(attend(queries, seen, drop)))


class Layer(nn.Module):
    def __init__(self, args: Namespace, width: int) -> None:
        super().__init__()
        self.args = args
        self.among_queries, self.to_tokens = Attention(args, width), Attention(args, width)
        self.widen, self.narrow = nn.Linear(width, args.hidden_size_ff), nn.Linear(args.hidden_size_ff, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def forward(self, x: Tensor, memory: Tensor, queries: Packed, tokens: Packed, gap: Tensor) -> Tensor:
        """(N, D) -> (N, D). `gap` (T Q, T) is from each query to each token."""
        args, rate = self.args, self.args.dropout_transformer * self.training
        blocks = (
            lambda y: self.among_queries(y, queries, y, queries, gap.repeat_interleave(args.query_length, 1)),
            lambda y: self.to_tokens(y, queries, memory, tokens, gap),
            lambda y: self.narrow(dropout(ACTIVATIONS[args.activation](self.widen(y)), rate)),
        )
        for block, norm in zip(blocks, self.norms, strict=True):
            x = dropout(block(norm(x)), rate, add_to=x) if args.pre_norm else norm(dropout(block(x), rate, add_to=x))
        return x


class LabelHead(nn.Module):
    """A mixture of softmaxes (Yang et al. 2018); with no components, one plain softmax."""

    def __init__(self, width: int, components: int, rate: float, counts: Tensor) -> None:
        super().__init__()
        self.dropout, self.components = Dropout(rate), components
        self.gates = nn.Linear(width, components, bias=False) if components > 1 else None
        self.parts = nn.Linear(width, components * width) if components else None
        self.classifier = classifier(width, (counts + 1).log() - (counts + 1).sum().log())

    def forward(self, states: Tensor) -> Tensor:
        """(N, D) -> (N, C) probabilities."""
        states, rows = (
            self.dropout(states),
            1 + MIXTURE_LOGITS // max(1, self.components * self.classifier.out_features),
        )
        if len(states) <= rows:
            return self.mixture(states)
        return torch.cat([checkpoint(self.mixture, each, use_reentrant=False) for each in states.split(rows)])

    def mixture(self, states: Tensor) -> Tensor:
        parts = self.parts(states).tanh().unflatten(1, (self.components, -1)) if self.parts else states[:, None]
        chances = self.classifier(parts).float().softmax(2)  # (rows, K, C)
        if self.gates is None:
            return chances[:, 0]
        shares = F.logsigmoid(self.gates(states).float()).softmax(1)  # sigmoids, normalised
        return (shares[:, :, None] * chances).sum(1)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """(..., i), (i, j, k) -> (..., j, k)."""
    return (x @ weight.flatten(1)).unflatten(-1, weight.shape[1:])


class Biaffine(nn.Module):
    """x' W y + U x + V y + b for each class, as one product of x and y with a 1 appended to each."""

    def __init__(self, width: int, size: int, rate: float, reach: int, bias: Tensor) -> None:
        super().__init__()
        self.source, self.target, self.dropout = nn.Linear(width, size), nn.Linear(width, size), Dropout(rate)
        weight = torch.empty(size + 1, len(bias), size + 1).uniform_(-(size**-0.5), size**-0.5)
        weight[:-1, :, :-1], weight[-1, :, -1] = 0, bias
        self.weight = nn.Parameter(weight)
        # What each side adds for each distance between the two.
        self.by_gap = nn.Parameter(torch.zeros(2, size + 1, 2 * reach + 1, len(bias))) if reach else None

    def sides(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x, y = (F.pad(self.dropout(F.elu(each)), (0, 1), value=1.0) for each in (self.source(x), self.target(y)))
        return x, y

    def forward(self, x: Tensor, y: Tensor, gap: Tensor) -> Tensor:
        """All pairs: (B, n, D), (B, m, D), (B or 1, n, m) -> (B, n, m, C)."""
        x, y = self.sides(x, y)
        logits = (product(x, self.weight).flatten(1, 2) @ y.mT).unflatten(1, (x.size(1), -1)).mT
        if self.by_gap is not None:
            index = gap[..., None].expand_as(logits)
            logits = logits + product(x, self.by_gap[0]).gather(2, index)
            logits = logits + product(y, self.by_gap[1]).transpose(1, 2).gather(1, index)
        return logits.float()

    def of_pairs(self, x: Tensor, y: Tensor, gap: Tensor) -> Tensor:
        """Only some: (pairs, D), (pairs, D), (pairs,) -> (pairs, C)."""
        x, y = self.sides(x, y)
        logits = (product(x, self.weight) * y[:, None]).sum(2)
        if self.by_gap is not None:
            by_gap = torch.cat([x, y], 1) @ self.by_gap.flatten(0, 1).flatten(1)
            logits = logits + by_gap.unflatten(1, self.by_gap.shape[2:]).take_along_dim(gap[:, None, None], 1)[:, 0]
        return logits.float()


def classifier(width: int, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(width, len(bias))
    layer.bias = nn.Parameter(bias)
    return layer


def log_odds(times: Any, total: float) -> Tensor:
    return ((torch.tensor(times).flatten() + 0.5) / (total + 1)).logit(1e-6)


class Heads(nn.Module):
    """Those of one framework and language. Each output's bias starts at its frequency in the training set."""

    def __init__(self, args: Namespace, inventory: Inventory, encoder_width: int, width: int) -> None:
        super().__init__()
        kind, counts = inventory.framework, inventory.counts

        def biaffine(name: str, times: Any, total: float) -> Biaffine:
            size, rate = getattr(args, f"hidden_size_{name}"), getattr(args, f"dropout_{name}")
            return Biaffine(width, size, rate, args.relative_positions, log_odds(times, total))

        def of_nodes(rate: float, bias: Tensor) -> nn.Module:
            return nn.Sequential(Dropout(rate), classifier(width, bias))

        self.queries = nn.Linear(encoder_width, args.query_length * width)
        nn.init.zeros_(self.queries.bias)
        rules = torch.tensor(counts["rules"])
        rules[0] = max(0, args.query_length * counts["tokens"] - counts["nodes"]) * args.blank_weight
        self.label = LabelHead(
            width, 0 if kind.name == "ucca" else args.n_mixture_components, args.dropout_label, rules
        )
        self.anchor = biaffine("anchor", counts["anchors"], counts["node_tokens"]) if kind.anchors else None
        self.edge_presence = biaffine("edge_presence", counts["edges"], counts["node_pairs"])
        self.edge_label = biaffine("edge_label", counts["edge_labels"], counts["edges"])
        self.edge_attribute = (
            biaffine("edge_attribute", counts["attributes"], counts["edges"]) if inventory.attributes else None
        )
        self.flag = (
            of_nodes(args.dropout_property, log_odds(counts["flags"], counts["nodes"])) if kind.has_flags else None
        )
        self.classes = nn.ModuleList(
            of_nodes(args.dropout_property, (torch.tensor(x) + 1.0).log()) for x in counts["classes"]
        )
        self.top: nn.Module | None = None
        if kind.tops == "one":  # the softmax over nodes would cancel a bias
            self.top = nn.Sequential(Dropout(args.dropout_top), nn.Linear(width, 1, bias=False))
        elif kind.tops:
            self.top = of_nodes(args.dropout_top, log_odds(counts["tops"], counts["nodes"]))


class Reading(NamedTuple):
    states: Tensor  # (N, D)
    labels: Tensor  # (N, C) the probability of each rule; class 0 is the blank
    anchors: Tensor | None  # (B, T Q, T) logits


class Parser(nn.Module):
    def __init__(self, args: Namespace, setting: data.Setting) -> None:
        super().__init__()
        self.args, self.setting = args, setting
        self.encoder = Encoder(args, setting.encoder)
        width = args.hidden_size or self.encoder.width
        if width % args.n_attention_heads or width % 2:
            raise InputError(f"the width {width} must be even, and a multiple of --n_attention_heads")
        self.to_width = nn.Identity() if width == self.encoder.width else nn.Linear(self.encoder.width, width)
        known = setting.characters  # one reader for forms, and one for lemmas
        self.characters = nn.ModuleList(
            [] if known is None else (Characters(len(known), args.char_embedding_size, width) for _ in "fl")
        )
        self.layers = nn.ModuleList(Layer(args, width) for _ in range(args.n_layers))
        heads = [Heads(args, inventory, self.encoder.width, width) for inventory in setting.inventories]
        first: dict[str, Heads] = {}
        for own, inventory in zip(heads, setting.inventories, strict=True):
            kin = first.setdefault(inventory.framework.name, own)  # the framework's first language
            for name, head in kin.named_children():
                if name.startswith(inventory.framework.shared):
                    setattr(own, name, head)
        self.heads = nn.ModuleList(heads)

    @property
    def device(self) -> torch.device:
        return self.encoder.mix.device

    def heads_of(self, batch: Batch) -> tuple[Heads, Inventory]:
        heads = self.heads[batch.pair]
        assert isinstance(heads, Heads)
        return heads, self.setting.inventories[batch.pair]

    def forward(self, batch: Batch) -> Reading:
        args, (heads, _), tokens = self.args, self.heads_of(batch), self.encoder(batch)
        states, memory = heads.queries(tokens).tanh().view(len(tokens) * args.query_length, -1), self.to_width(tokens)
        if self.characters:
            words, lengths, which = batch.words()
            memory = memory * dropout(torch.ones_like(memory[:, :1]), args.dropout_word, self.training)
            memory = memory + sum(read(words, lengths)[own] for read, own in zip(self.characters, which.T, strict=True))
        places = torch.arange(batch.tokens.real.size(1), device=self.device)
        gap = gaps(places.repeat_interleave(args.query_length)[:, None], places, args.relative_positions)
        for layer in self.layers:
            states = layer(states, memory, batch.queries, batch.tokens, gap)
        anchors = (
            heads.anchor(batch.queries.padded(states), batch.tokens.padded(memory), gap[None])[..., 0]
            if heads.anchor
            else None
        )
        return Reading(states, heads.label(states), anchors)

    def nodes(self, reading: Reading, batch: Batch, chosen: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """For some queries of each sentence: their states (B, n, D), and the gaps between their tokens (B, n, n)."""
        queries = padded(chosen)
        index, tokens = batch.tensor(np.stack([queries + batch.first_query[:, None], queries // batch.per_token]))
        states = reading.states.index_select(0, index.flatten()).view(*index.shape, -1)
        return states, gaps(tokens[:, :, None], tokens[:, None], self.args.relative_positions)


# Loss and optimisers -------------------------------------------------------------------------------------------------


@torch.no_grad()
def match(reading: Reading, batch: Batch, gold: Gold) -> list[np.ndarray]:
    """Each gold node's query. A score is the chance of a right rule times the geometric mean chance of the anchors."""
    query, node, rule = gold.valid
    scores = reading.labels.new_zeros(len(reading.labels), gold.real.size(1))
    scores = batch.queries.padded(scores.index_put_((query, node), reading.labels[query, rule], accumulate=True))
    if reading.anchors is not None:
        real = batch.tokens.real[:, None]
        # log a = logit + log(1 - a), so the sum over tokens is one product.
        total = (F.logsigmoid(-reading.anchors) * real).sum(2, keepdim=True) + reading.anchors @ gold.anchored.mT
        scores = scores * (total / real.sum(2, keepdim=True)).exp()
    return [
        matching.assign(own[: example.length * batch.per_token, : len(example.nodes)], example, batch.per_token)
        for own, example in zip(scores.double().cpu().numpy(), batch.examples, strict=True)
    ]


def label_loss(chances: Tensor, queries: Tensor, classes: Tensor, args: Namespace) -> Tensor:
    """(N,) against a target of 1 - epsilon, shared by a query's right classes, and epsilon shared by the others."""
    right = torch.zeros_like(chances[:, 0]).index_add_(0, queries, torch.ones_like(queries, dtype=chances.dtype))
    on_wrong = args.label_smoothing / (chances.size(1) - right).clamp(min=1)
    excess = ((1 - args.label_smoothing) / right.clamp(min=1) - on_wrong)[queries]
    of_right = chances.flatten().index_select(0, queries * chances.size(1) + classes)
    log_chance = (on_wrong * (chances + 1e-8).log().sum(1)).index_add(0, queries, excess * (of_right + 1e-8).log())
    chance = on_wrong.index_add(0, queries, excess * of_right)
    return -((1 - chance) ** 2 if args.focal else 1) * log_chance


def binary_loss(logits: Tensor, gold: Tensor, counted: Tensor | None = None) -> Tensor:
    weight = None if counted is None else counted.float()
    return F.binary_cross_entropy_with_logits(logits.float(), gold.float(), weight, reduction="sum")


def training_loss(model: Parser, reading: Reading, batch: Batch) -> dict[str, Tensor]:
    """The sum of each of the framework's losses; `weights_of` says what each is divided by."""
    args, (heads, inventory) = model.args, model.heads_of(batch)
    gold = Gold(batch)
    with torch.autocast(model.device.type, enabled=False):
        matched = match(reading, batch, gold)
    states, gap = model.nodes(reading, batch, matched)
    presence = heads.edge_presence(states, states, gap)[..., 0]
    # Twins are told apart by their edges; from here on, queries are in the order of the gold nodes.
    swaps = list(map(matching.among_twins, presence.detach().cpu().numpy(), batch.examples))
    matched = [queries[order] for queries, order in zip(matched, swaps, strict=True)]
    order, (states, gap) = batch.tensor(padded(swaps)), model.nodes(reading, batch, matched)
    presence = presence.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)

    queries, classes, weights = gold.right_classes(matched, args.blank_weight)
    found = {"label": (label_loss(reading.labels, queries, classes, args) * weights).sum()}
    if reading.anchors is not None:
        logits = reading.anchors.take_along_dim(batch.tensor(padded(matched))[:, :, None], 1)
        found["anchor"] = binary_loss(logits, gold.anchored, gold.real[:, :, None] & batch.tokens.real[:, None])
    distinct = ~torch.eye(gold.real.size(1), dtype=torch.bool, device=model.device)
    counted = (gold.nodes[:, :, SOURCE, None] == 1) & gold.real[:, None] & distinct
    found["edge_presence"] = binary_loss(presence, gold.present, counted)
    sentence, source, target = gold.edges.T
    ends = states[sentence, source], states[sentence, target], gap[sentence, source, target]
    labels = gold.of_edges("edge_labels", len(inventory.edge_labels))
    found["edge_label"] = binary_loss(heads.edge_label.of_pairs(*ends), labels, labels.any(1, keepdim=True))
    if heads.edge_attribute:
        attributes = gold.of_edges("attributes", len(inventory.attributes))
        found["edge_attribute"] = binary_loss(heads.edge_attribute.of_pairs(*ends), attributes)
    if heads.flag:
        found["property"] = binary_loss(heads.flag(states)[..., 0], gold.nodes[:, :, FLAG] == 1, gold.real)
    for column, head in enumerate(heads.classes, CLASSES):
        own = F.cross_entropy(head(states).float().mT, gold.nodes[:, :, column], ignore_index=UNSEEN, reduction="sum")
        found["property"] = found.get("property", 0) + own
    if heads.top:
        logits, is_top = heads.top(states)[..., 0].float(), gold.nodes[:, :, TOP] == 1
        if inventory.framework.tops == "one":
            found["top"] = -logits.masked_fill(~gold.real, -math.inf).log_softmax(1).where(is_top, 0).sum()
        else:
            found["top"] = binary_loss(logits, is_top, gold.real)
    return found


def in_a_row(found: dict[str, Tensor]) -> Tensor:
    return torch.stack([found.get(name, torch.zeros_like(found["label"])) for name in LOSSES])


def divisors(model: Parser, examples: Iterable[Example]) -> Tensor:
    """(pairs, losses + 1) on the host: what each loss is a mean over in these examples; and last, their nodes."""
    args, inventories = model.args, model.setting.inventories
    totals = np.zeros((len(inventories), len(LOSSES) + 1))
    for each in examples:
        totals[each.pair] += [
            *weights_of(each, inventories[each.pair], args.query_length, args.blank_weight),
            len(each.nodes),
        ]
    return torch.from_numpy(totals)


class LossWeights:
    """GradNorm (Chen et al. 2018): weights that even out the losses' gradients at the decoder's last layer."""

    def __init__(self, model: Parser) -> None:
        self.args = model.args
        has = [[1, x.anchor, 1, 1, x.edge_attribute, x.flag or x.classes, x.top] for x in model.heads]
        self.used = torch.tensor([list(map(bool, row)) for row in has])  # (pairs, losses)
        self.values = (self.used / self.used.sum(1, keepdim=True)).double()
        self.first_losses = torch.zeros_like(self.values)
        self.optimizer = torch.optim.Adam([self.values], lr=0.0)

    def step(self, norms: Tensor, means: Tensor, lr: float, first_epoch: bool) -> None:
        """Given the unweighted losses and their gradients' norms; both are 0 for a loss that the update lacks."""
        if not (norms.isfinite().all() and means.isfinite().all()):
            return
        there = means > 0
        settling = there & (first_epoch | (self.first_losses == 0))
        self.first_losses = torch.where(settling, 0.9 * self.first_losses + 0.1 * means, self.first_losses)

        def mean(x: Tensor) -> Tensor:
            return x.where(there, 0).sum(1, keepdim=True) / there.sum(1, keepdim=True)

        remaining, weighted = means / self.first_losses, self.values * norms
        wanted = mean(weighted) * (remaining / mean(remaining)) ** self.args.grad_norm_alpha
        self.values.grad = ((weighted - wanted).sign() * norms).where(there, 0)  # of sum |weighted - wanted|
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.values.clamp_(min=1e-3).mul_(self.used)
        self.values.mul_(len(self.values) / self.values.sum())

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.values, "first_losses": self.first_losses, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.values.copy_(state["values"])
        self.first_losses = state["first_losses"]
        self.optimizer.load_state_dict(state["optimizer"])


class AutoClip:
    """Clips each tensor's gradient to the median of its last 1,000 norms (Seetharaman et al. 2020)."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.params, self.history = params, torch.full((len(params), 1000), 0.1)
        self.seen = torch.zeros(len(params), dtype=torch.long)

    def __call__(self) -> Tensor:
        """Returns the mean norm from before. A gradient that is all zero is removed, so the optimiser skips it."""
        grads = [param.grad for param in self.params if param.grad is not None]
        on_device = torch.stack([torch.dot(each, each) for each in map(torch.flatten, grads)]).sqrt()
        norms = on_device.cpu()
        if norms.isfinite().all():
            (active,) = norms.nonzero(as_tuple=True)
            self.history[active, self.seen[active] % self.history.size(1)] = norms[active]
            self.seen[active] += 1
            limits = np.partition(self.history.numpy(), 500, axis=1)[:, 500].tolist()
            for param, grad, norm, limit in zip(self.params, grads, norms.tolist(), limits, strict=True):
                param.grad = None if not norm else grad.mul_(limit / norm) if norm > limit else grad
        return on_device.sum() / on_device.count_nonzero().clamp(min=1)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "seen": self.seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.seen = state["history"], state["seen"]


def make_optimizers(model: Parser, args: Namespace) -> list[torch.optim.Optimizer]:
    """A group for each level of the encoder that learns, and one for the rest. The loop sets their rates."""
    groups, levels = [], model.encoder.levels()
    for level, params in enumerate(levels):
        if not args.encoder_learning_rate or (
            level <= args.encoder_freeze_layers if level else args.encoder_freeze_embedding
        ):
            for param in params:
                param.requires_grad = False
        elif params:
            groups.append(
                {"params": params, "weight_decay": args.encoder_weight_decay, "below_top": len(levels) - 1 - level}
            )
    taken = {param for params in levels for param in params}
    hidden = dict.fromkeys(
        x.weight for x in model.layers.modules() if isinstance(x, nn.Linear) and args.optimizer == "muon"
    )
    rest = [param for param in model.parameters() if param not in taken and param not in hidden]
    groups.append({"params": rest, "weight_decay": args.decoder_weight_decay})
    adam = torch.optim.AdamW(groups, betas=(0.9, args.beta_2), fused=True)
    return [adam, Muon(list(hidden), lr=0.0, weight_decay=args.decoder_weight_decay)] if hidden else [adam]


def share_of_rate(args: Namespace, update: int, delay: int) -> float:
    """The rate over its peak, for a part of the model that starts to learn after `delay` updates."""
    since = update + 1 - delay
    end = args.decay_steps and args.decay_steps + 1 - delay
    return schedules.share_of_peak(args.schedule, since, args.warmup_steps, end) if since > 0 else 0.0


def learning_rates(args: Namespace, update: int) -> tuple[float, float]:
    """Of the encoder's top layer, and of the decoder."""
    return (
        args.encoder_learning_rate * share_of_rate(args, update, args.encoder_delay_steps),
        args.decoder_learning_rate * share_of_rate(args, update, args.decoder_delay_steps),
    )


# Search --------------------------------------------------------------------------------------------------------------

RULES_TRIED = 5  # the likeliest may not fit its words


def decode(model: Parser, reading: Reading, batch: Batch, pieces: Sequence[data.Piece]) -> list[Graph]:
    args, (heads, inventory) = model.args, model.heads_of(batch)

    def on_host(tensor: Tensor) -> np.ndarray:
        return tensor.float().cpu().numpy()

    chances, rules = reading.labels[:, 1:].topk(min(RULES_TRIED, reading.labels.size(1) - 1))
    margins = np.split(on_host(chances[:, 0] - args.blank_scale * reading.labels[:, 0]), batch.first_query[1:])
    chosen = [np.flatnonzero(each > 0) if each.max() > 0 else np.array([each.argmax()]) for each in margins]
    (states, gap), all_rules = model.nodes(reading, batch, chosen), rules.cpu().numpy() + 1
    anchors = None if reading.anchors is None else on_host(reading.anchors.sigmoid())
    presence = on_host(heads.edge_presence(states, states, gap)[..., 0].sigmoid())
    attributes = on_host(heads.edge_attribute(states, states, gap).sigmoid()) if heads.edge_attribute else None
    flagged = on_host(heads.flag(states)[..., 0].float().sigmoid()) if heads.flag else None
    tops = on_host(heads.top(states)[..., 0]) if heads.top else None
    classes = [on_host(head(states)) for head in heads.classes]
    drafts = []
    for row, (queries, piece) in enumerate(zip(chosen, pieces, strict=True)):
        size = len(queries)
        guess = decoding.Guess(
            token=queries // batch.per_token,
            rules=all_rules[batch.first_query[row] + queries],
            anchors=None if anchors is None else anchors[row, queries, : len(piece.tokens)],
            flags=None if flagged is None else flagged[row, :size],
            tops=None if tops is None else tops[row, :size],
            classes=[each[row, :size] for each in classes],
            presence=presence[row, :size, :size],
            attributes=None if attributes is None else attributes[row, :size, :size],
        )
        drafts.append(decoding.Draft(guess, piece.tokens, piece.request.input or "", inventory))
    # Only the pairs that get an edge get a label.
    sizes = [len(draft.pairs) for draft in drafts]
    sentence = batch.tensor(np.arange(len(drafts)).repeat(sizes))
    source, target = batch.tensor(np.concatenate([draft.pairs for draft in drafts])).T
    logits = heads.edge_label.of_pairs(
        states[sentence, source], states[sentence, target], gap[sentence, source, target]
    )
    labels = np.split(on_host(logits.sigmoid()), np.cumsum(sizes)[:-1])
    return [x.graph(piece.request, own, args.anchors) for x, piece, own in zip(drafts, pieces, labels, strict=True)]


# Evaluation ----------------------------------------------------------------------------------------------------------


@torch.no_grad()
def parse(
    model: Parser, sentences: Sequence[Graph], pieces: Sequence[data.Piece], world: World, run: Run | None = None
) -> tuple[list[Graph], Tensor] | None:
    """A graph for each sentence, and (pairs, losses) the sums of pieces with a target. None after a signal."""

    def work(parts: Sequence[list[int]]) -> list[tuple[list[Graph], Tensor]]:
        found = []
        for part in run.until_signal(parts) if run else progress(parts, "parsing", "batches"):
            own, sums = [pieces[each] for each in part], torch.zeros(len(model.heads), len(LOSSES), dtype=torch.float64)
            batch = Batch([piece.example for piece in own], model.args.query_length, model.device)
            with compiling.eager(model.args.compile), precision.autocast(model.args.precision, model.device):
                reading = model(batch)
                if len(own[0].example.nodes):
                    sums[batch.pair] = in_a_row(training_loss(model, reading, batch)).cpu()
                found.append((decode(model, reading, batch, own), sums))
        return found

    parts = list(cut([piece.example for piece in pieces], model.args.micro_batch, model.device))
    results = world.map(work, parts)
    if run and run.signalled():
        return None
    of_piece = {
        index: graph
        for part, (own, _) in zip(parts, results, strict=True)
        for index, graph in zip(part, own, strict=True)
    }
    of_sentence: list[list[Graph]] = [[] for _ in sentences]
    for index, piece in enumerate(pieces):
        of_sentence[piece.number].append(of_piece[index])
    return list(map(decoding.joined, sentences, of_sentence)), sum((sums for _, sums in results), torch.zeros(()))


def evaluate(
    model: Parser, golds: Sequence[Graph], pieces: Sequence[data.Piece], world: World, run: Run | None = None
) -> tuple[dict[str, Any], list[Graph]] | None:
    """The losses and the MRP metric, and the parses. In a run, the metric's search does not branch."""

    def score(pairs: Sequence[tuple[Graph, Graph]]) -> list[Counter[str]]:
        return [metric.compare(*pair, thorough=not run) for pair in (run.until_signal(pairs) if run else pairs)]

    if (outcome := parse(model, golds, pieces, world, run)) is None:
        return None
    parses, sums = outcome
    counts = world.map(score, list(zip(golds, parses, strict=True)))
    if run and run.signalled():
        return None
    totals = divisors(model, (piece.example for piece in pieces if len(piece.example.nodes)))[:, :-1]
    means = named(model, sums / totals.clamp(min=1e-9), totals > 0, "{}_loss")
    return means | metric.report(golds, counts), parses


def named(model: Parser, values: Tensor, shown: Tensor, pattern: str) -> dict[str, Any]:
    """(pairs, losses) under keys such as `label_loss`; with several pairs, `amr:eng/label_loss`."""
    pairs, numbers = model.setting.pairs, values.tolist()
    return {
        f"{pairs[pair]}/" * (len(pairs) > 1) + pattern.format(LOSSES[loss]): numbers[pair][loss]
        for pair, loss in shown.nonzero().tolist()
    }


# Training ------------------------------------------------------------------------------------------------------------


def curves(model: Parser) -> list[list[str]]:
    pairs = model.setting.pairs
    if len(pairs) > 1:
        return [["train_loss"], ["f1", *(f"{pair}/f1" for pair in pairs)], ["lr", "encoder_lr"]]
    return [
        [f"train_{name}_loss" for name in LOSSES],
        [f"{name}_loss" for name in LOSSES],
        ["f1", *(f"{kind}_f1" for kind in metric.KINDS)],
        [f"{name}_weight" for name in LOSSES],
    ]


def sum_gradients(
    model: Parser,
    gradients: Gradients,
    weights: LossWeights,
    examples: Sequence[Example],
    sentences: int,
    measuring: bool,
    world: World,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum the gradients of an update of so many `sentences`, of which `examples` are this process's share.

    Returns, globally and on the host: the loss; and (pairs, losses) each mean loss and, if `measuring`, the norm of its
    gradient at the decoder's last layer.
    """
    args, totals = model.args, world.sum(divisors(model, examples))
    usual_nodes = torch.tensor([x.counts["nodes"] / x.counts["sentences"] for x in model.setting.inventories])
    importance = (totals[:, -1] / (usual_nodes * sentences))[:, None]  # a pair's share of the batch, by nodes
    inverse = (1 / totals[:, :-1]).where(totals[:, :-1] > 0, 0)
    to_mean, to_total = (
        each.to(world.device, torch.float32) for each in (inverse, inverse * importance * weights.values)
    )
    last_layer, sums = list(model.layers[-1].parameters()), torch.zeros_like(to_mean)
    places = {tuple(each): index for index, each in enumerate((inverse > 0).nonzero().tolist())}
    at_last_layer = sums.new_zeros(len(places) * measuring, sum(map(Tensor.numel, last_layer)))

    gradients.zero()
    for part in cut(examples, args.micro_batch, world.device):
        batch = Batch([examples[each] for each in part], args.query_length, world.device)
        with precision.autocast(args.precision, world.device):
            found = training_loss(model, model(batch), batch)
        for name, loss in found.items() if measuring else ():
            if (key := (batch.pair, LOSSES.index(name))) in places:  # autograd goes no further down than that layer
                grads = torch.autograd.grad(gradients.scale(loss * to_mean[key]), last_layer, retain_graph=True)
                at_last_layer[places[key]] += torch.cat([each.flatten() for each in grads])
        gradients.scale((in_a_row(found) * to_total[batch.pair]).sum()).backward()
        sums[batch.pair] += in_a_row(found).detach()
    gradients.exchange()

    means, norms = world.sum(sums).cpu() * inverse, torch.zeros_like(inverse)
    if measuring:
        norms[inverse > 0] = world.sum(at_last_layer).norm(dim=1).double().cpu() / gradients.scaler.get_scale()
    return (means * importance * weights.values).sum(), means, norms


def train_step(
    model: Parser,
    gradients: Gradients,
    weights: LossWeights,
    clip: AutoClip,
    examples: Sequence[Example],
    sentences: int,
    step: int,
    first_epoch: bool,
    world: World,
) -> tuple[dict[str, Any], Tensor]:
    """One update, given this process's share of it. Returns what to log and the gradient norm, both global."""
    args = model.args
    encoder_lr, lr = learning_rates(args, step + 1)
    for group in (group for optimizer in gradients.optimizers for group in optimizer.param_groups):
        group["lr_factor"] = encoder_lr * args.layerwise_lr_decay ** group["below_top"] if "below_top" in group else lr
    model.encoder.learning = encoder_lr > 0
    measuring = args.balance_loss_weights and step % args.grad_norm_every == 0

    loss, means, norms = sum_gradients(model, gradients, weights, examples, sentences, measuring, world)
    norm = clip()
    if measuring:
        rate = args.grad_norm_lr * share_of_rate(args, step + 1, args.encoder_delay_steps)
        weights.step(norms, means, rate, first_epoch)
    gradients.step(norm, 1.0)
    return {"train_loss": float(loss)} | named(model, means, means > 0, "train_{}_loss") | {"grad_norm": norm}, norm


def limit_reached(args: Namespace, step: int, epochs: Epochs[Any]) -> str | None:
    if epochs.done >= args.epochs:
        return f"epochs {args.epochs}"
    return schedules.step_limit(step, args.max_steps, args.decay_steps)


def validate(
    run: Run, model: Parser, golds: Sequence[Graph], pieces: Sequence[data.Piece], epoch: float, tally: Tally
) -> None:
    """Record the validation metrics, and keep the model if it is the best."""
    began = time.perf_counter()
    if golds:
        if (outcome := evaluate(model.eval(), golds, pieces, run.world, run)) is None:
            return
        result = outcome[0]
        of_pairs = result.get("by_framework", {golds[0].pair: result})
        scores = validation.scores(result, of_pairs)
        means = {key: value for key, value in result.items() if key.endswith("_loss")}
        run.record("valid", {"epoch": epoch} | scores | means, logged=False)
        log.info("valid %s", describe({"step": run.step, "epoch": epoch} | scores))
        if run.improves(validation.F1, scores[validation.F1.name]):
            run.keep("best")
        if run.world.is_main:
            validation.write_results(
                run.folder, {pair: of_pairs[pair] for pair in model.setting.pairs if pair in of_pairs}
            )
    tally.note_validation(run.step, time.perf_counter() - began)


def predict_test_set(run: Run, model: Parser, sentences: Sequence[Graph], pieces: Sequence[data.Piece]) -> bool:
    """With the best weights. False if a signal cut it short."""
    run.save()
    path, best = run.folder / "best.pth", copy.deepcopy(model, {id(model.setting): model.setting})
    if weights := run.world.on_main(lambda: checkpoints.load(path)["model"] if path.exists() else None):
        checkpoints.load_weights(best, weights, path)
    outcome = parse(best.eval(), sentences, pieces, run.world, run)
    if outcome is None:
        return False
    for pair in sorted({each.pair for each in sentences}):
        path = run.folder / f"prediction_{pair.replace(':', '_')}.json"
        command.write(str(path), run.world, (graphs.as_mrp(each) for each in outcome[0] if each.pair == pair))
        log.info("wrote %s", path)
    return True


def prepare(
    args: Namespace, world: World, origin: dict[str, Any] | None, saved: dict[str, Any] | None = None
) -> tuple[splits.Files, Dataset, dict[str, Tensor] | None]:
    """The files, the training set, and the weights of an encoder that was just fetched."""
    if origin:
        check_fixed(args, origin, {"encoder", "char_embedding", "normalize"})
    if origin and not saved:  # it brings its rules and frames
        check_fixed(args, origin, {"valency_lexicon"} | (args.typed & {"rule_min_overlap"}))
    with world.main_first():
        data_files = splits.locate(args, saved["first_format"] if saved else checkpoints.FORMAT_VERSION)
        fetching = not origin and args.encoder != encoders.SCRATCH
        encoder, weights = encoders.fetch(args.encoder) if fetching else (None, None)
    dataset = Dataset(args, data_files, encoder, data.Setting.of(origin) if origin else None, saved)
    limits.settle(args, saved, "window_tokens", lambda: max(200, args.max_tokens))
    return data_files, dataset, weights


def train(args: Namespace, world: World) -> None:
    args.run_dir = args.run_dir or (args.name and str(Path("runs", Path(__file__).stem, args.name)))
    with Run(args, world, __file__, task="mrp") as run:
        origin = stored.origin(args, run.saved, ARCHITECTURE, __file__, "mrp")
        data_files, dataset, encoder_weights = prepare(complete(args, world.device), world, origin, run.saved)
        setting, epochs, skipped = dataset.setting, Epochs(dataset.plan), Skipped()
        plan_updates(args, run.saved, len(epochs))
        digests = data_files.digests(["train_data", "dev_data", "companion", "valency_lexicon"], args.cache_dir)
        if dataset.test_overlap:  # else the test set may change, as it does not shape the experiment
            digests["test_data"] = dataset.test_overlap
        dev, dev_share = splits.validation_graphs(data_files, args, setting.pairs, skipped)
        run.check(digests, MAY_CHANGE, [*VALIDATION, "train_data"] if dev_share else VALIDATION)
        golds = dev + dev_share
        args.forms_as_lemmas |= run.first_format == 1  # such runs began without being asked
        companion = Companion(data_files.companion, args.encoding)
        pieces = data.pieces_of(golds, setting, args, companion, skipped)
        tests = list(sentences_of(data_files.test_data, setting, args, skipped))
        test_pieces = data.pieces_of(tests, setting, args, companion, skipped)
        skipped.report()

        torch.manual_seed(args.seed)
        model = Parser(args, setting)
        if encoder_weights:
            checkpoints.load_weights(model.encoder.network, encoder_weights, args.encoder)
        elif origin and not run.saved:
            checkpoints.load_weights(model, origin["model"], args.init_from)
        del origin, encoder_weights
        model.to(world.device)
        if args.compile:
            # GradNorm goes back through the last layer several times, which compiled code does not allow.
            compiling.compile_each(model.layers[: -1 if args.balance_loss_weights else None])
        gradients = Gradients(make_optimizers(model, args), world, precision.resolve(args.precision, world.device))
        weights, clip, tally = LossWeights(model), AutoClip(gradients.params), Tally(world, "sentences")
        state = {"gradients": gradients, "epochs": epochs, "weights": weights, "clip": clip, "tally": tally}
        run.start(model, setting.carried(), curves(model), **state)
        if run.scored_anew:
            tally.validated_step = -1

        while True:
            limit = limit_reached(args, run.step, epochs)
            due = tally.validated_step < 0 or (epochs.just_ended and epochs.done % args.validate_every == 0)
            if (due or limit) and tally.validated_step != run.step:
                validate(run, model, golds, pieces, epochs.elapsed, tally)
                # If a signal cut it short, the run is not finished yet.
                limit = limit if tally.validated_step == run.step else None
            if limit or run.must_stop():
                break
            if run.save_due:
                run.save()

            first_epoch, indices = epochs.done == 0, epochs.next_update()
            examples = [dataset[index] for index in share_of(indices, world.rank, world.size)]
            seed_noise(args.seed, run.step, world.rank)
            logged, norm = train_step(
                model.train(), gradients, weights, clip, examples, len(indices), run.step, first_epoch, world
            )
            tally.add(logged, norm, len(indices))
            run.step += 1

            if run.step % args.log_every == 0:
                encoder_lr, lr = learning_rates(args, run.step)
                extras = {"lr": lr, "encoder_lr": encoder_lr, "skipped_updates": gradients.skipped_updates()}
                report = {"epoch": epochs.elapsed} | tally.report() | extras
                run.record("train", report | named(model, weights.values, weights.used, "{}_weight"), logged=False)
                shown = {key.removeprefix("train_"): value for key, value in report.items() if "/" not in key}
                log.info("train %s", describe({"step": run.step} | shown))

        if limit and tests and not predict_test_set(run, model, tests, test_pieces):
            limit = None
        run.finish(limit)
        if limit and run.step > run.step_at_launch and world.is_main:
            show_result(run, model, pieces)


def show_result(run: Run, model: Parser, pieces: Sequence[data.Piece]) -> None:
    """A parse by the last weights, the best score, and what to try next."""
    sentence = demo.EXAMPLE
    if short := [piece for piece in pieces if len(piece.request.input or "") < 100]:
        piece = next((piece for piece in short if len(piece.request.input or "") > 20), short[0])
        outcome = parse(model.eval(), [piece.request], [piece._replace(number=0)], World(model.device))
        assert outcome
        log.info("sample\n%s", notation.write(outcome[0][0]).rstrip())
        sentence = piece.request.input or sentence
    if run.shelf.bests:
        log.info("best on validation: %s", describe(run.shelf.bests))
    predicting = ["predict", "--model", run.folder, "--format", "penman"]
    if any(inventory.has_lemmas for inventory in model.setting.inventories):
        predicting.append("--forms_as_lemmas")
    log.info("next: %s", command.how_to_run(__file__, *predicting, stdin=sentence))


# From a notebook -----------------------------------------------------------------------------------------------------


def build(content: dict[str, Any], args: Namespace, device: torch.device) -> Parser:
    check_fixed(args, content, ARCHITECTURE)
    not_inherited = {*OF_ONE_USE}
    if args.verb == "predict" or args.input:
        not_inherited |= {*splits.PATHS, "frameworks", "forms_as_lemmas"}
    elif args.given & {"data_dir", "train_data"}:  # the run's data, in another place
        not_inherited |= {*splits.PATHS}
    settings = complete(stored.settings_under(content, args, not_inherited), device)
    limits.settle(settings, content, "window_tokens", lambda: 200)
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = Parser(settings, data.Setting.of(content))
    checkpoints.load_weights(model, content["model"], args.model)
    return model.to(device).eval()


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Parser:
    """A checkpoint or a run folder. `settings` are flags, such as `format="penman"` or `frameworks=["amr"]`."""
    for name in sorted(settings.keys() & {"model", "input", "input_format", "output", "dot"}):
        raise InputError(f"{name} is for the command; `predict` takes its sentences as a list, and returns the graphs")
    args = parse_flags(["predict", *config.as_argv({"model": path} | settings)])
    return build(stored.read(path, __file__, "mrp"), args, distributed.pick_device(device))


def sentences_of(names: Iterable[str], setting: data.Setting, args: Namespace, skipped: Skipped) -> Iterator[Graph]:
    sentences = reading.sentences(names, args.input_format, args.encoding)
    return reading.requests(sentences, data.chosen_pairs(setting, args.frameworks), skipped)


def parses_of(model: Parser, sentences: Iterable[Graph], skipped: Skipped, world: World) -> Iterator[Graph]:
    companion = Companion(model.args.companion, model.args.encoding)
    for window in windows(sentences, 2000):
        outcome = parse(model, window, data.pieces_of(window, model.setting, model.args, companion, skipped), world)
        yield from outcome[0] if outcome else ()
    skipped.report()


def parsed(model: Parser, items: Iterable[Any]) -> list[Graph]:
    skipped = Skipped()
    sentences = reading.requests(reading.given(items), data.chosen_pairs(model.setting, model.args.frameworks), skipped)
    return list(parses_of(model, sentences, skipped, World(model.device)))


def predict(model: Parser, items: Iterable[Any]) -> list[Any]:
    """For each sentence (text, or an MRP dict) and framework: an MRP dict, or with `format="penman"` text."""
    if isinstance(items, str | dict):
        raise TypeError("predict takes a list of sentences, not one")
    return list(map(notation.write if model.args.format == "penman" else graphs.to_json, parsed(model, items)))


# The other verbs -----------------------------------------------------------------------------------------------------


def run_prepare(args: Namespace, world: World) -> None:
    origin = stored.origin(args, None, ARCHITECTURE, __file__, "mrp")
    prepare(complete(args, world.device), world, origin)
    log.info("the data is ready in %s", args.cache_dir)


def run_eval(args: Namespace, world: World) -> None:
    if args.input and "dev_data" in args.typed:
        raise InputError("eval would score --input and not --dev_data; name all the files to score as --input")
    command.check_stdin(*args.input or [])
    content = stored.read(args.model, __file__, "mrp")
    model, skipped = build(content, args, world.device), Skipped()
    settings, pairs = model.args, model.setting.pairs
    if "frameworks" in args.given:
        data.chosen_pairs(model.setting, args.frameworks)
    if args.input:
        golds = splits.gold_graphs(args.input, settings, pairs, skipped)
        companion = Companion(settings.companion, settings.encoding)
    else:
        with world.main_first():
            golds, data_files = splits.own_validation(content, settings, pairs, skipped)
        companion = Companion(data_files.companion, data_files.encoding)
        settings.forms_as_lemmas |= content["first_format"] == 1  # as its run was validated
    del content
    if not golds:
        raise InputError("this run has no validation graphs; name some as --input")
    pieces = data.pieces_of(golds, model.setting, settings, companion, skipped)
    skipped.report()
    outcome = evaluate(model, golds, pieces, world)
    assert outcome
    if args.predictions:
        command.write(args.predictions, world, map(graphs.as_mrp, outcome[1]))
    command.write(args.output, world, [metrics.as_json(outcome[0])])


def run_predict(args: Namespace, world: World) -> None:
    def lines() -> Iterator[str]:
        for graph in parses_of(model, sentences, skipped, world):
            if args.dot:
                drawings.append(notation.dot(graph))
            yield notation.write(graph) if model.args.format == "penman" else graphs.as_mrp(graph)

    command.check_stdin(*args.input or ["-"])
    model = build(stored.read(args.model, __file__, "mrp"), args, world.device)
    skipped, drawings = Skipped(), list[str]()
    sentences = sentences_of(args.input or ["-"], model.setting, model.args, skipped)
    command.write(args.output, world, lines())
    if args.dot:
        command.write(args.dot, world, drawings)


def run_score(args: Namespace, world: World) -> None:
    if not args.reference:
        raise InputError("name the gold graphs as --reference")
    command.check_stdin(*args.input or ["-"], *args.reference)
    if "-" in args.reference and "-" in (args.input or ["-"]):
        raise InputError("--input and --reference cannot both be standard input; name a file")
    skipped = Skipped()
    golds = map(reading.sound, reading.wanted_graphs(args.reference, args.frameworks, skipped, args.encoding))
    systems = reading.wanted_graphs(args.input or ["-"], args.frameworks, Skipped(), args.encoding)
    pairs = pairing.paired(golds, systems, skipped, args.pair_by)
    skipped.report()
    score(args, world, pairs)


def run_ceiling(args: Namespace, world: World) -> None:
    data_files, dataset, _ = prepare(complete(args, world.device), world, None)
    setting, skipped = dataset.setting, Skipped()
    if args.input:
        golds = splits.gold_graphs(args.input, args, setting.pairs, skipped)
    else:
        dev, dev_share = splits.validation_graphs(data_files, args, setting.pairs, skipped)
        golds = dev + dev_share
    if not golds:
        raise InputError("there are no validation graphs; name some as --input")
    skipped.report()
    companion = Companion(data_files.companion, args.encoding)
    score(args, world, [(gold, ceiling.restored(gold, setting, args, companion)) for gold in golds])


def score(args: Namespace, world: World, pairs: Sequence[tuple[Graph, Graph]]) -> None:
    counts = world.map(lambda own: [metric.compare(*pair) for pair in progress(own, "scoring", "graphs")], pairs)
    command.write(args.output, world, [metrics.as_json(metric.report([gold for gold, _ in pairs], counts))])


VERBS = {
    "train": train, "prepare": run_prepare, "eval": run_eval, "predict": run_predict, "score": run_score,
    "ceiling": run_ceiling,
}  # fmt: skip


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""

    def work(argv: Sequence[str]) -> None:
        args = parse_flags(argv)
        with distributed.launch(args.device) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv)


if __name__ == "__main__":
    sys.exit(main())
