"""Text to meaning graphs with a permutation-invariant parser, after PERIN. Manual: docs/mrp.md.

    python train_mrp.py --config demo
    torchrun --standalone --nproc_per_node 2 train_mrp.py --config amr --train_data train.txt --dev_data dev.txt
    echo "The boy wants to go." | python train_mrp.py predict --model runs/train_mrp/amr --format penman

The model is that of Samuel and Straka 2020 (arXiv 2011.00758). Each token asks Q queries; each query becomes a node or
a blank, and is matched to a gold node by the Hungarian method. Shapes: B sentences; S subwords, T tokens and n nodes
of the one that has most; N queries of all, end to end; D width; H heads; K mixture components; C classes.
"""

import copy
import functools
import math
import re
import sys
from argparse import ArgumentTypeError, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common import devices, distributed, gradients, schedules
from common.attention import Packed, attend
from common.batches import Epochs, chunks, seed_everything, seed_noise, shard
from common.cli import command, config, flags
from common.cli.errors import InputError
from common.cli.flags import Switch, amount, fraction, non_negative_int, optional, positive_float, positive_int
from common.cli.roles import DATA, FREE, LAUNCH, MODEL, TRAINING, VALIDATION, Role
from common.cli.shared import add_run_flags
from common.data import limits, pretrained
from common.data.skipped import Skipped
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
from tasks.mrp import (
    ceiling,
    checkpoint_io,
    decoding,
    demo,
    describing,
    encoders,
    errors,
    graphs,
    locating,
    matching,
    metric,
    notation,
    pairing,
    reading,
    scoring,
    splits,
    validation,
    writing,
)
from tasks.mrp.batch import Batch, Gold, micro_batches, padded
from tasks.mrp.dataset import Dataset
from tasks.mrp.examples import CLASSES, FLAG, SOURCE, TOP, UNKNOWN_CHARACTER, UNSEEN, Example
from tasks.mrp.graphs import Graph
from tasks.mrp.inventory import Inventory
from tasks.mrp.pieces import Piece, pieces_of
from tasks.mrp.spec import DataSpec
from tasks.mrp.tokens import Companion, tokenize

# Flags ---------------------------------------------------------------------------------------------------------------
# A new flag needs no `role`. Giving it one (common/cli/roles.py) lets runs that differ in it share their cache.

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
    training = "train prepare ceiling"
    with_data = "train prepare ceiling eval"
    parsing = "train prepare ceiling eval predict"
    demo_size = flags.number(int, f"from 1 to {demo.MOST_SENTENCES}", lambda size: 1 <= size <= demo.MOST_SENTENCES)
    of_one_use: dict[str, Any] = {"role": LAUNCH, "if_unread": True}
    # fmt: off
    flag = parser.group("model", "eval predict")
    flag("--model", "--checkpoint", role=LAUNCH, reads=True, help="checkpoint or run folder",
         if_unread="it is for eval and predict; to train on from a model, give --init_from")
    flag = parser.group("input and output", "eval predict score ceiling")
    flag("--input", **of_one_use, reads=True, nargs="+",
         help="files of graphs; for predict also text, a sentence a line "
              "[eval and ceiling: the dev set; else standard input]")
    flag("--output", **of_one_use, writes=True, default="-", help="file to write; - is standard output")
    flag = parser.group("references", "score")
    flag("--reference", **of_one_use, reads=True, nargs="+", help="files of gold graphs")
    flag("--pair_by", **of_one_use, type=str.lower, choices=pairing.WAYS, default="auto",
         help="how graphs meet their gold ones; auto goes by id, else by sentence, else by order")
    flag = parser.group("parses", "eval")
    flag("--predictions", **of_one_use, writes=True, help="also write the parses to this file, as predict would")
    flag = parser.group("errors", "eval score")
    flag("--confusions", **of_one_use, type=optional(positive_int),
         help="also list this many of the commonest confusions of node labels, and of edge labels")
    flag("--worst", **of_one_use, type=positive_int, default=10, help="how many sentences --dot draws")
    flag = parser.group("drawings", "eval score predict")
    flag("--dot", **of_one_use, writes=True,
         help="Graphviz file for the parses; in eval and score, for the worst ones beside their gold graphs")
    flag = parser.group("sentences to parse", f"{training} predict")
    flag("--input_format", role=Role.CACHED, if_unread=True, type=str.lower, default="auto",
         choices=("auto", "text", *reading.FORMATS),
         help="format of --test_data, or of predict's --input; auto goes by the content")
    flag = parser.group("parses", "predict")
    flag("--format", **of_one_use, type=str.lower, choices=reading.FORMATS,
         help="format of the output [that of the training files; mrp for PENMAN]")
    flag("--anchors", **of_one_use, action=Switch, help="give AMR and DRG nodes the words that they came from")

    flag = parser.group("graphs", f"{parsing} score")
    flag("--frameworks", role=DATA | VALIDATION, reads=False, nargs="+", type=framework,
         help="frameworks to use, such as amr or drg:deu [all that the files or the model have]")
    flag = parser.group("metrics", f"{with_data} score")
    flag("--metric", role=VALIDATION, type=str.lower, nargs="+", choices=list(scoring.METRICS),
         help="further metrics; the first chooses best.pth [sf1 for sentiment JSON, smatch for SBN, sdp for SDP]")
    flag = parser.group("graphs", with_data)
    flag("--train_data", role=FREE, reads=True, nargs="+", help="graphs in MRP, PENMAN, sentiment JSON, SBN or SDP")
    flag("--dev_data", role=FREE, reads=True, nargs="+",
         help="files to validate on [dev_share of the training graphs]")
    flag("--data_dir", "--data_directory", role=FREE, reads=True,
         help="folder of files named train, dev and test; or the shared task's")
    flag("--dev_share", role=DATA | VALIDATION, type=fraction, default=0.05,
         help="share of sentences held out where there is no dev set")
    flag("--skip_bad_graphs", role=DATA, action=Switch, help="skip and count training graphs that cannot be read")
    flag("--demo_sentences", role=TRAINING, type=optional(demo_size),
         help="train on so many synthetic graphs if none are named")
    flag = parser.group("test set", training)
    flag("--test_data", role=FREE, reads=True, nargs="+", if_unread="give the graphs or sentences as --input",
         help="graphs, parser input or text: kept out of training, and parsed by the best model at the end")
    flag = parser.group("sentences", parsing)
    flag("--companion", role=FREE, reads=True, nargs="+", help="MRP files of tokens with lemmas [a lemma is its form]")
    flag("--forms_as_lemmas", role=VALIDATION, action=Switch,
         help="let a model that is trained with lemmas parse sentences without")
    flag("--window_tokens", role=VALIDATION, type=optional(positive_int),
         help="a sentence of more tokens is parsed in windows, which are joined [200, or max_tokens if that is more]")
    flag("--blank_scale", role=VALIDATION, type=positive_float, default=1.0,
         help="factor on the blank's probability; below 1, parses have more nodes")

    flag = parser.group("preparation", training)
    flag("--max_tokens", role=DATA, type=optional(positive_int),
         help="training sentences of more tokens are skipped [only outliers, over 80]")
    flag("--normalize", role=DATA | MODEL, action=Switch, default=True, help="turn inverted AMR and EDS edges round")
    flag("--rule_min_overlap", role=DATA, type=positive_int, default=1,
         help="fewest characters that a label rule takes from a word")
    flag("--valency_lexicon", role=FREE, reads=True,
         help="file with lines of a lemma and its PTG frames [only those seen in training]")

    flag = parser.group("a framework of one's own; auto reads it off the training graphs", training)
    for trait, meaning in {
        "anchors": "a node's words: one token that no other node has, one span, some tokens, or any number",
        "tops": "how many tops a graph has",
        "shape": "connected has no separate parts; a tree also has one parent for each node",
        "properties": "classes has a softmax for each property; nodes makes values from words, as it does labels",
        "labels": "closed has only the labels of training; open also makes new ones from words",
    }.items():
        choices = "auto", *describing.CHOICES[trait]
        flag(f"--graph_{trait}", role=DATA | MODEL, type=str.lower, choices=choices, default="auto", help=meaning)

    flag = parser.group("encoder", training)
    flag("--encoder", role=MODEL, reads=True, default="FacebookAI/xlm-roberta-base",
         help="pretrained encoder, as a Hugging Face name or a folder; scratch is a small untrained one")
    flag("--encoder_freeze_embedding", role=TRAINING, action=Switch, default=True,
         help="do not train the encoder's embeddings")
    flag("--encoder_freeze_layers", role=TRAINING, type=non_negative_int, default=0,
         help="do not train so many of the encoder's lowest layers")
    flag("--char_embedding", role=DATA | MODEL, action=Switch, default=True,
         help="also read forms and lemmas by character")
    flag("--char_embedding_size", role=MODEL, type=positive_int, default=128, help="width of a character's embedding")

    flag = parser.group("decoder and heads", training)
    flag("--query_length", role=DATA | MODEL, type=optional(positive_int),
         help="queries of each token: the most nodes that it can bring [4, or as many as the graphs need]")
    flag("--hidden_size", role=MODEL, type=optional(positive_int), help="width of the decoder [the encoder's]")
    flag("--n_layers", role=MODEL, type=positive_int, default=3, help="layers of the decoder")
    flag("--n_attention_heads", role=MODEL, type=positive_int, default=8, help="attention heads of the decoder")
    flag("--hidden_size_ff", role=MODEL, type=positive_int, default=3072, help="the decoder's feed-forward width")
    flag("--activation", role=MODEL, type=str.lower, choices=list(ACTIVATIONS), default="relu",
         help="activation in the decoder's feed-forward blocks")
    flag("--pre_norm", role=MODEL, action=Switch, default=True, help="normalise before each block, not after")
    flag("--relative_positions", role=MODEL, type=non_negative_int, default=0,
         help="attention and heads see distances up to so many tokens")
    flag("--n_mixture_components", role=MODEL, type=positive_int, default=15, help="softmaxes of the label head")
    for head, size in {"anchor": 128, "edge_presence": 512, "edge_label": 256, "edge_attribute": 128}.items():
        flag(f"--hidden_size_{head}", role=MODEL, type=positive_int, default=size, help=f"width of the {head} head")

    flag = parser.group("dropout", training)
    for head in ("label", "anchor", "edge_presence", "edge_label", "edge_attribute"):
        flag(f"--dropout_{head}", role=TRAINING, type=fraction, default=0.5, help=f"dropout in the {head} head")
    flag("--dropout_property", role=TRAINING, type=fraction, default=0.7, help="dropout in the property heads")
    flag("--dropout_top", role=TRAINING, type=fraction, default=0.9, help="dropout in the top head")
    flag("--dropout_transformer", role=TRAINING, type=fraction, default=0.1, help="dropout in the decoder's blocks")
    flag("--dropout_transformer_attention", role=TRAINING, type=fraction, default=0.1,
         help="dropout on the decoder's attention weights")
    flag("--dropout_word", role=TRAINING, type=fraction, default=0.1,
         help="dropout of whole token vectors, which leaves their characters")
    flag("--dropout_layer", role=TRAINING, type=fraction, default=0.1,
         help="chance that a sentence's mix leaves out an encoder layer")
    flag("--dropout_encoder", role=TRAINING, type=optional(fraction),
         help="dropout inside the encoder [as it was pretrained]")

    flag = parser.group("loss", training)
    flag("--focal", role=TRAINING, action=Switch, default=True, help="weigh a query's label loss by how wrong it is")
    flag("--label_smoothing", role=TRAINING, type=fraction, default=0.1,
         help="share of each target spread over the wrong rules")
    flag("--blank_weight", role=TRAINING, type=positive_float, default=1.0,
         help="weight of a blank query in the label loss")
    flag("--balance_loss_weights", role=TRAINING, action=Switch, default=True,
         help="learn the losses' weights, by GradNorm")
    flag("--grad_norm_alpha", role=TRAINING, type=amount, default=1.5,
         help="how much GradNorm favours a loss that falls slowly")
    flag("--grad_norm_lr", role=TRAINING, type=amount, default=1e-3, help="learning rate of GradNorm's weights")
    flag("--grad_norm_every", role=TRAINING, type=positive_int, default=1, help="updates between GradNorm's steps")

    flag = parser.group("optimisation", training)
    flag("--epochs", "--max_epochs", role=FREE, type=optional(positive_int),
         help=f"epochs of the whole run [min_epochs, or more if those make under {FEWEST_UPDATES} updates]")
    flag("--min_epochs", role=TRAINING, type=positive_int, default=100,
         help="fewest epochs of a run whose --epochs are not given")
    flag("--batch_size", role=TRAINING, type=positive_int, default=16,
         help="sentences of a batch, which are of about one length, over all processes")
    flag("--accumulation_steps", role=TRAINING, type=positive_int, default=2, help="batches of an update")
    flag("--optimizer", role=TRAINING, type=str.lower, choices=("adamw", "muon"), default="adamw",
         help="optimiser; muon takes the decoder's matrices, and leaves the rest to AdamW")
    flag("--beta_2", role=TRAINING, type=fraction, default=0.98, help="Adam's decay rate for the squared gradient")
    flag("--schedule", role=TRAINING, type=str.lower, choices=schedules.SHAPES, default="noam",
         help="shape of the learning rates after their warm-up")
    flag("--warmup_steps", role=TRAINING, type=optional(non_negative_int),
         help="updates over which a rate rises, after its delay [6000, or a tenth of the run if that is less]")
    flag("--decay_steps", role=TRAINING, type=optional(positive_int),
         help="update at which a linear or cosine rate reaches 0 [the run's last]")
    for part, rate, decay in (("encoder", 6e-5, 1e-2), ("decoder", 6e-4, 1.2e-6)):
        flag(f"--{part}_learning_rate", role=TRAINING, type=amount, default=rate, help=f"peak rate of the {part}")
        flag(f"--{part}_weight_decay", role=TRAINING, type=amount, default=decay,
             help=f"decoupled weight decay of the {part}")
    flag("--encoder_delay_steps", role=TRAINING, type=optional(non_negative_int),
         help="updates before the encoder starts to learn [2000, or a thirtieth of the run if that is less]")
    flag("--decoder_delay_steps", role=TRAINING, type=non_negative_int, default=0,
         help="updates before the decoder starts to learn")
    flag("--layerwise_lr_decay", role=TRAINING, type=positive_float, default=1.0,
         help="factor on the rate, from each encoder layer to the one below")
    flag("--validate_every", role=TRAINING, type=positive_int, default=1, help="epochs between validations")
    flag("--log_every", role=FREE, type=positive_int, default=10, help="updates between training records")
    flag("--name", role=LAUNCH, reads=False, help="names the run folder, runs/<script>/<name>, if --run_dir does not")
    # fmt: on
    parser.ignore(IGNORED)
    micro_batch_unit = "tokens [CPU 1000, GPU 4000]"
    add_run_flags(
        parser, seed=123, max_steps=None, micro_batch_unit=micro_batch_unit, aliases={"--wandb": "--log_wandb"}
    )
    return parser


def parse_args(argv: Sequence[str]) -> Namespace:
    args = config.parse(make_parser(), argv, "mrp")
    if args.verb in ("train", "prepare") and args.model:  # from one of PERIN's configs
        raise InputError("--model (--checkpoint) is for eval and predict; to train on from it, give --init_from")
    if "worst" in args.typed and not args.dot:
        raise InputError("--worst needs --dot, the file to draw them in")
    if args.name and not args.run_dir:
        args.run_dir = str(Path("runs", Path(__file__).stem, args.name))
    return args


def finalize_args(args: Namespace, device: torch.device) -> Namespace:
    """Fill in the settings whose defaults follow from others, and warn of those that do nothing."""
    if args.micro_batch is None:
        args.micro_batch = 1000 if device.type == "cpu" else 4000
    flags.warn_of_idle(args, [
        (not args.balance_loss_weights, flags.starting_with(args, "grad_norm_"), "the losses' weights are fixed"),
        (not args.char_embedding, "char_embedding_size dropout_word", "there is no --char_embedding"),
        (args.data_dir or args.train_data, "demo_sentences", "real graphs are named"),
        ("epochs" in args.given, "min_epochs", "--epochs is given"),
    ])  # fmt: skip
    return args


def plan_updates(args: Namespace, saved: Checkpoint | None, per_epoch: int) -> None:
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
PROBED_COLUMNS = 16


class Dropout(nn.Dropout):
    """The same, and faster on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


class Encoder(nn.Module):
    """A batch -> its tokens (tokens, width): a pretrained transformer's layers mixed, and its subwords summed."""

    def __init__(self, args: Namespace, description: dict[str, Any]) -> None:
        super().__init__()
        self.args = args
        self.tables = description.get("tables", [])  # the names of its embeddings' weights
        settings = description["config"]
        if args.dropout_encoder is not None:
            defaults = pretrained.library("mrp").AutoConfig.for_model(**settings).to_dict()
            rates = [key for key, value in defaults.items() if "drop" in key and isinstance(value, float)]
            settings = settings | dict.fromkeys(rates, args.dropout_encoder)
        self.network = encoders.stack_of(pretrained.rebuild(settings, "mrp"))
        for module in list(self.network.modules()):
            for name, child in module.named_children():
                if type(child) is nn.Dropout:
                    setattr(module, name, Dropout(child.p))
        self.width = self.network.config.hidden_size
        self.depth = self.network.config.num_hidden_layers
        self.takes_full_mask = encoders.takes_full_mask(self.network.config)
        self.norm = nn.LayerNorm(self.width)
        self.mix = nn.Parameter(torch.zeros(self.depth))  # as in ELMo (Peters et al. 2018)
        self.learning = True  # the loop turns this off while the network's rate is 0, which saves its backward pass

        for level, params in enumerate(self.levels()):
            is_frozen = args.encoder_freeze_embedding if level == 0 else level <= args.encoder_freeze_layers
            for param in params:
                param.requires_grad = bool(args.encoder_learning_rate) and not is_frozen

    def levels(self) -> list[list[nn.Parameter]]:
        """The network's parameters from the bottom up: the embeddings', then each layer's. The rest go with the top."""
        lists = [module for module in self.network.modules() if isinstance(module, nn.ModuleList)]
        layers = next((modules for modules in lists if len(modules) == self.depth), nn.ModuleList())
        level_of = {param: level for level, layer in enumerate(layers, 1) for param in layer.parameters()}
        levels: list[list[nn.Parameter]] = [[] for _ in range(self.depth + 1)]
        for name, param in self.network.named_parameters():
            is_embedding = name in self.tables or re.search("embed|^w[tp]e", name.partition(".")[0])
            levels[level_of.get(param, 0 if is_embedding else self.depth)].append(param)
        return levels

    def forward(self, batch: Batch) -> Tensor:
        # Given a (B, S) mask, transformers waits for the device to see whether it hides anything.
        mask = batch.real_subwords[:, None, None, :] if self.takes_full_mask else batch.real_subwords.long()
        with torch.set_grad_enabled(self.learning and torch.is_grad_enabled()):
            output = self.network(input_ids=batch.subword_ids, attention_mask=mask, output_hidden_states=True)
        hidden_states = output.hidden_states[-self.depth :]  # (B, S, width) each
        layers = torch.stack([states.flatten(0, 1).index_select(0, batch.kept) for states in hidden_states])
        mix = self.mix.expand(len(batch.subword_ids), -1)  # (B, layers)
        if self.training and self.args.dropout_layer:  # Kondratyuk and Straka 2019; never all layers
            dropped = torch.rand_like(mix) < self.args.dropout_layer
            mix = mix.masked_fill(dropped & ~dropped.all(1, keepdim=True), -math.inf)
        weights = mix.softmax(1)[batch.kept_sentence].T  # (layers, subwords)
        subwords = (self.norm(layers) * weights[:, :, None]).sum(0)  # (subwords, width)
        return subwords.new_zeros(len(batch.tokens.ids), self.width).index_add(0, batch.kept_token, subwords)


class Characters(nn.Module):
    """A bidirectional GRU over each word: (words, characters), the longest first -> (words, D)."""

    def __init__(self, known: int, size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Embedding(known + UNKNOWN_CHARACTER + 1, size), nn.LayerNorm(size))
        self.gru = nn.GRU(size, width // 2, bidirectional=True)
        self.norm = nn.LayerNorm(width)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(words).float(), lengths, batch_first=True)
        with torch.autocast(words.device.type, enabled=False):  # on a GPU, autocast would take fp16 even under bf16
            _, final_states = self.gru(packed)  # (2, words, D / 2)
        return self.norm(torch.cat(final_states.unbind(), 1))


def gaps(source: Tensor, target: Tensor, reach: int) -> Tensor:
    """The class of the distance from one token to another: 0 to 2 reach."""
    return (target - source).clamp(-reach, reach) + reach


class Attention(nn.Module):
    """Multi-head attention (Vaswani et al. 2017) from the queries (N, D) to themselves, or to the tokens."""

    def __init__(self, args: Namespace, width: int) -> None:
        super().__init__()
        self.heads = args.n_attention_heads
        self.drop = args.dropout_transformer_attention
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.distance_bias = None
        if reach := args.relative_positions:  # at first each head prefers near tokens, some more and some less
            slopes = 0.5 ** torch.arange(float(self.heads))
            self.distance_bias = nn.Parameter(-slopes[:, None] * torch.arange(-reach, reach + 1).abs())

    def forward(self, x: Tensor, layout: Packed, source: Tensor, source_layout: Packed, gap: Tensor) -> Tensor:
        """`gap` (T Q, keys) is from each query to each of the `source`."""
        (queries,) = layout.split_heads(self.query(x), self.heads)  # (B, H, T Q, E)
        keys, values = source_layout.split_heads(self.key_value(source), self.heads, parts=2)  # (B, H, keys, E)
        bias = None
        if self.distance_bias is not None:
            bias = self.distance_bias.index_select(1, gap.flatten()).view(self.heads, *gap.shape)
        attended = attend(queries, source_layout.key_values(keys, values), self.drop if self.training else 0.0, bias)
        return self.output(layout.merge_heads(attended))


class Layer(nn.Module):
    """A decoder layer, (N, D) -> (N, D). Every query sees all others."""

    def __init__(self, args: Namespace, width: int) -> None:
        super().__init__()
        self.args = args
        self.among_queries = Attention(args, width)
        self.to_tokens = Attention(args, width)
        self.widen = nn.Linear(width, args.hidden_size_ff)
        self.narrow = nn.Linear(args.hidden_size_ff, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.args.dropout_transformer, self.training)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.narrow(self.drop(ACTIVATIONS[self.args.activation](self.widen(x))))

    def residual(self, x: Tensor, norm: nn.Module, block: Callable[[Tensor], Tensor]) -> Tensor:
        if self.args.pre_norm:
            return x + self.drop(block(norm(x)))
        return norm(x + self.drop(block(x)))

    @compilable  # each by itself, so that GradNorm's backward passes can stop at the last
    def forward(self, x: Tensor, token_states: Tensor, queries: Packed, tokens: Packed, gap: Tensor) -> Tensor:
        """`gap` (T Q, T) is from each query to each token."""
        query_gap = gap.repeat_interleave(self.args.query_length, 1)  # (T Q, T Q)
        x = self.residual(x, self.norms[0], lambda y: self.among_queries(y, queries, y, queries, query_gap))
        x = self.residual(x, self.norms[1], lambda y: self.to_tokens(y, queries, token_states, tokens, gap))
        return self.residual(x, self.norms[2], self.feed_forward)


def classifier(width: int, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(width, len(bias))
    layer.bias = nn.Parameter(bias)
    return layer


class LabelHead(nn.Module):
    """(N, D) -> (N, C) probabilities, by a mixture of softmaxes (Yang et al. 2018); with no components, by one."""

    def __init__(self, width: int, components: int, rate: float, counts: Tensor) -> None:
        super().__init__()
        self.components = components
        self.classes = len(counts)
        self.dropout = Dropout(rate)
        self.gates = nn.Linear(width, components, bias=False) if components > 1 else None
        self.parts = nn.Linear(width, components * width) if components else None
        self.classifier = classifier(width, (counts + 1).log() - (counts + 1).sum().log())

    def forward(self, states: Tensor) -> Tensor:
        states = self.dropout(states)
        most_rows = 1 + MIXTURE_LOGITS // max(1, self.components * self.classes)
        if len(states) <= most_rows:
            return self.mixture(states)
        recomputed = functools.partial(torch.utils.checkpoint.checkpoint, self.mixture, use_reentrant=False)
        return torch.cat([recomputed(rows) for rows in states.split(most_rows)])

    @compilable
    def mixture(self, states: Tensor) -> Tensor:
        parts = states[:, None]
        if self.parts:
            parts = self.parts(states).tanh().unflatten(1, (self.components, -1))  # (rows, K, D)
        probs = self.classifier(parts).float().softmax(2)  # (rows, K, C)
        if self.gates is None:
            return probs[:, 0]
        weights = F.logsigmoid(self.gates(states).float()).softmax(1)  # sigmoids, normalised
        return (weights[:, :, None] * probs).sum(1)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """(..., i), (i, j, k) -> (..., j, k)."""
    return (x @ weight.flatten(1)).unflatten(-1, weight.shape[1:])


class Biaffine(nn.Module):
    """x' W y + U x + V y + b for each class (Dozat and Manning 2017), as one product with a 1 appended to x and y."""

    def __init__(self, width: int, size: int, rate: float, reach: int, bias: Tensor) -> None:
        super().__init__()
        self.source = nn.Linear(width, size)
        self.target = nn.Linear(width, size)
        self.dropout = Dropout(rate)
        weight = torch.empty(size + 1, len(bias), size + 1).uniform_(-(size**-0.5), size**-0.5)
        weight[:-1, :, :-1] = 0  # W
        weight[-1, :, -1] = bias
        self.weight = nn.Parameter(weight)
        # What each side adds for each distance between the two.
        self.by_gap = nn.Parameter(torch.zeros(2, size + 1, 2 * reach + 1, len(bias))) if reach else None

    def side(self, projection: nn.Module, x: Tensor) -> Tensor:
        return F.pad(self.dropout(F.elu(projection(x))), (0, 1), value=1.0)

    @compilable
    def forward(self, x: Tensor, y: Tensor, gap: Tensor) -> Tensor:
        """All pairs: (B, n, D), (B, m, D), (B or 1, n, m) -> (B, n, m, C)."""
        x = self.side(self.source, x)
        y = self.side(self.target, y)
        logits = product(x, self.weight).flatten(1, 2) @ y.mT  # (B, n * C, m)
        logits = logits.unflatten(1, (x.size(1), -1)).mT
        if self.by_gap is not None:
            index = gap[..., None].expand_as(logits)
            logits = logits + product(x, self.by_gap[0]).gather(2, index)
            logits = logits + product(y, self.by_gap[1]).transpose(1, 2).gather(1, index)
        return logits.float()

    def of_pairs(self, x: Tensor, y: Tensor, gap: Tensor) -> Tensor:
        """Only some: (pairs, D), (pairs, D), (pairs,) -> (pairs, C)."""
        x = self.side(self.source, x)
        y = self.side(self.target, y)
        logits = (product(x, self.weight) * y[:, None]).sum(2)
        if self.by_gap is not None:
            by_gap = product(torch.cat([x, y], 1), self.by_gap.flatten(0, 1))  # (pairs, distances, C)
            logits = logits + by_gap.gather(1, gap[:, None, None].expand(-1, 1, by_gap.size(2)))[:, 0]
        return logits.float()


def log_odds(times: Any, total: float) -> Tensor:
    return ((torch.tensor(times).flatten() + 0.5) / (total + 1)).logit(1e-6)


class Heads(nn.Module):
    """Those of one framework and language. Each output's bias starts at its frequency in the training set."""

    def __init__(self, args: Namespace, inventory: Inventory, encoder_width: int, width: int) -> None:
        super().__init__()
        framework = inventory.framework
        counts = inventory.counts

        def biaffine(name: str, times: Any, total: float) -> Biaffine:
            size = getattr(args, f"hidden_size_{name}")
            rate = getattr(args, f"dropout_{name}")
            return Biaffine(width, size, rate, args.relative_positions, log_odds(times, total))

        def of_nodes(rate: float, bias: Tensor) -> nn.Module:
            return nn.Sequential(Dropout(rate), classifier(width, bias))

        self.queries = nn.Linear(encoder_width, args.query_length * width)
        nn.init.zeros_(self.queries.bias)
        rule_counts = torch.tensor(counts["rules"])
        rule_counts[0] = max(0, args.query_length * counts["tokens"] - counts["nodes"]) * args.blank_weight  # blanks
        components = 0 if framework.labels == "closed" and not framework.has_flags else args.n_mixture_components
        self.label = LabelHead(width, components, args.dropout_label, rule_counts)
        self.anchor = biaffine("anchor", counts["anchors"], counts["node_tokens"]) if framework.anchors else None
        self.edge_presence = biaffine("edge_presence", counts["edges"], counts["node_pairs"])
        self.edge_label = biaffine("edge_label", counts["edge_labels"], counts["edges"])
        self.edge_attribute: Biaffine | None = None
        if inventory.attributes:
            self.edge_attribute = biaffine("edge_attribute", counts["attributes"], counts["edges"])
        # A framework's properties are either nodes with a flag, or a class for each property.
        self.flag: nn.Module | None = None
        if framework.has_flags:
            self.flag = of_nodes(args.dropout_property, log_odds(counts["flags"], counts["nodes"]))
        class_biases = [(torch.tensor(class_counts) + 1.0).log() for class_counts in counts["classes"]]
        self.classes = nn.ModuleList(of_nodes(args.dropout_property, bias) for bias in class_biases)
        self.top: nn.Module | None = None
        if framework.tops == "one":  # the softmax over nodes would cancel a bias
            self.top = nn.Sequential(Dropout(args.dropout_top), nn.Linear(width, 1, bias=False))
        elif framework.tops:
            self.top = of_nodes(args.dropout_top, log_odds(counts["tops"], counts["nodes"]))


class ParserOutput(NamedTuple):
    states: Tensor  # (N, D) of the queries
    labels: Tensor  # (N, C) the probability of each rule; class 0 is the blank
    anchors: Tensor | None  # (B, T Q, T) logits


class Parser(nn.Module):
    """A batch -> what each query says. The heads for edges, properties and tops then read the chosen queries."""

    def __init__(self, args: Namespace, spec: DataSpec) -> None:
        super().__init__()
        self.args = args
        self.spec = spec
        self.encoder = Encoder(args, spec.encoder)
        width = args.hidden_size or self.encoder.width
        if width % args.n_attention_heads or width % 2:
            raise InputError(f"the width {width} must be even, and a multiple of --n_attention_heads")
        self.to_width = nn.Identity() if width == self.encoder.width else nn.Linear(self.encoder.width, width)
        self.characters = nn.ModuleList()
        if spec.characters is not None:  # one reader for forms, and one for lemmas
            self.characters.extend(Characters(len(spec.characters), args.char_embedding_size, width) for _ in range(2))
        self.layers = nn.ModuleList(Layer(args, width) for _ in range(args.n_layers))
        self.heads: Any = nn.ModuleList(
            Heads(args, inventory, self.encoder.width, width) for inventory in spec.inventories
        )

        # The languages of a framework share some heads with its first.
        first_of: dict[str, nn.Module] = {}
        for heads, inventory in zip(self.heads, spec.inventories, strict=True):
            for name, head in first_of.setdefault(inventory.framework.name, heads).named_children():
                if name.startswith(inventory.framework.shared):
                    setattr(heads, name, head)

    @property
    def device(self) -> torch.device:
        return self.encoder.mix.device

    @compilable
    def embed(self, batch: Batch, spellings: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The queries (N, D), the tokens (tokens, D), and the gap from each query to each token (T Q, T)."""
        args = self.args
        encoded = self.encoder(batch)  # (tokens, the encoder's width)
        states = self.heads[batch.pair].queries(encoded).tanh().view(len(encoded) * args.query_length, -1)
        token_states = self.to_width(encoded)
        if spellings is not None:
            kept = dropout(torch.ones_like(token_states[:, :1]), args.dropout_word, self.training)
            token_states = token_states * kept + spellings
        positions = torch.arange(batch.tokens.real.size(1), device=self.device)
        gap = gaps(positions.repeat_interleave(args.query_length)[:, None], positions, args.relative_positions)
        return states, token_states, gap

    def spell(self, batch: Batch) -> Tensor:
        """(tokens, D) from the characters of each token's form and lemma."""
        words, lengths, word_of = batch.words()
        forms = self.characters[0](words, lengths)[word_of[:, 0]]
        lemmas = self.characters[1](words, lengths)[word_of[:, 1]]
        return forms + lemmas

    def forward(self, batch: Batch) -> ParserOutput:
        heads = self.heads[batch.pair]
        states, token_states, gap = self.embed(batch, self.spell(batch) if self.characters else None)
        for layer in self.layers:
            states = layer(states, token_states, batch.queries, batch.tokens, gap)
        anchors = None
        if heads.anchor:
            anchors = heads.anchor(batch.queries.padded(states), batch.tokens.padded(token_states), gap[None])[..., 0]
        return ParserOutput(states, heads.label(states), anchors)

    def nodes(self, output: ParserOutput, batch: Batch, chosen: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """For some queries of each sentence: their states (B, n, D), and the gaps between their tokens (B, n, n)."""
        queries = padded(chosen)
        rows, tokens = batch.tensor(np.stack([queries + batch.first_query[:, None], queries // batch.per_token]))
        states = output.states.index_select(0, rows.flatten()).view(*rows.shape, -1)
        return states, gaps(tokens[:, :, None], tokens[:, None], self.args.relative_positions)

    def probe_input(self) -> list[Tensor]:
        """The arrays of a short sentence, for the checks."""
        example = self.spec.example(self.spec.pairs[0], tokenize("The dog ran."))
        return [torch.from_numpy(array) for array in (example.sizes, example.subwords, example.characters)]

    def probe(self, arrays: list[Tensor]) -> Tensor:
        """Some of each head's output. A stored model holds it, and code that gives another does not load it."""
        batch = Batch([Example(*(array.numpy() for array in arrays))], self.args.query_length, self.device)
        heads = self.heads[batch.pair]
        output = self(batch)
        states, gap = self.nodes(output, batch, [np.arange(batch.lengths[0]) * batch.per_token])
        edge_heads = heads.edge_presence, heads.edge_label, heads.edge_attribute
        node_heads = heads.flag, *heads.classes, heads.top
        outputs = [(output.labels + 1e-8).log(), output.anchors]
        outputs += [head(states, states, gap) for head in edge_heads if head]
        outputs += [head(states) for head in node_heads if head]
        return torch.cat([values[..., :PROBED_COLUMNS].flatten() for values in outputs if values is not None])


# Loss and optimisers -------------------------------------------------------------------------------------------------

# The terms whose weights GradNorm learns, which sum to 1 for a framework. Any other term has the weight 1.
LOSSES = "label", "anchor", "edge_presence", "edge_label", "edge_attribute", "property", "top"
CLIP_HISTORY = 1000  # updates


@compilable
def match_scores(output: ParserOutput, batch: Batch, gold: Gold) -> Tensor:
    """(B, T Q, n): the chance of a right rule times the geometric mean chance of the anchors."""
    query, node, rule = gold.valid
    scores = output.labels.new_zeros(len(output.labels), gold.real.size(1))  # (N, n)
    scores.index_put_((query, node), output.labels[query, rule], accumulate=True)
    scores = batch.queries.padded(scores)
    if output.anchors is None:
        return scores
    real = batch.tokens.real[:, None]
    # log a = logit + log(1 - a), so the sum over tokens is one product.
    log_chance = (F.logsigmoid(-output.anchors) * real).sum(2, keepdim=True) + output.anchors @ gold.anchored.mT
    return scores * (log_chance / real.sum(2, keepdim=True)).exp()


@torch.no_grad()
def match(model: Parser, output: ParserOutput, batch: Batch, gold: Gold) -> list[np.ndarray]:
    """Each gold node's query. This is the one place where a micro-batch waits for the device."""
    tables = match_scores(output, batch, gold)  # (B, T Q, n)
    most_nodes = tables.size(2)
    has_twins = any(map(matching.has_twins, batch.examples))
    if has_twins:  # they are told apart by their edges
        states, gap = model.nodes(output, batch, [np.arange(length * batch.per_token) for length in batch.lengths])
        presence = model.heads[batch.pair].edge_presence(states.float(), states.float(), gap)[..., 0]  # (B, T Q, T Q)
        tables = torch.cat([tables, presence], dim=2)

    matched = []
    for table, example in zip(tables.cpu().numpy(), batch.examples, strict=True):
        scores = table[: example.length * batch.per_token, : len(example.nodes)]
        queries = matching.assign(scores, example, batch.per_token)
        if has_twins:
            queries = queries[matching.among_twins(table[np.ix_(queries, most_nodes + queries)], example)]
        matched.append(queries)
    return matched


@compilable
def label_loss(probs: Tensor, queries: Tensor, classes: Tensor, args: Namespace) -> Tensor:
    """(N, C), and each right (query, class) -> (N,). The target gives 1 - epsilon to the right classes together."""
    right_classes = torch.zeros_like(probs[:, 0]).index_add_(0, queries, torch.ones_like(queries, dtype=probs.dtype))
    wrong_target = args.label_smoothing / (probs.size(1) - right_classes).clamp(min=1)  # (N,)
    right_target = (1 - args.label_smoothing) / right_classes.clamp(min=1)
    # Every class is first taken as wrong, and the right ones then get the rest.
    excess = (right_target - wrong_target)[queries]
    right_probs = probs.flatten().index_select(0, queries * probs.size(1) + classes)
    log_likelihood = wrong_target * (probs + 1e-8).log().sum(1)
    log_likelihood = log_likelihood.index_add(0, queries, excess * (right_probs + 1e-8).log())
    if not args.focal:
        return -log_likelihood
    likelihood = wrong_target.index_add(0, queries, excess * right_probs)
    return -((1 - likelihood) ** 2) * log_likelihood  # Lin et al. 2017


def binary_loss(logits: Tensor, gold: Tensor, counted: Tensor | None = None) -> Tensor:
    weight = None if counted is None else counted.float()
    return F.binary_cross_entropy_with_logits(logits.float(), gold.float(), weight, reduction="sum")


@compilable
def anchor_loss(logits: Tensor, queries: Tensor, batch: Batch, gold: Gold) -> Tensor:
    """Of the logits (B, T Q, T), given each node's query (B, n)."""
    logits = logits.take_along_dim(queries[:, :, None], 1)  # (B, n, T)
    return binary_loss(logits, gold.anchored, gold.real[:, :, None] & batch.tokens.real[:, None])


@compilable
def presence_loss(head: Biaffine, states: Tensor, gap: Tensor, gold: Gold) -> Tensor:
    logits = head(states, states, gap)[..., 0]  # (B, n, n)
    distinct = ~torch.eye(gold.real.size(1), dtype=torch.bool, device=states.device)
    may_be_edge = (gold.nodes[:, :, SOURCE, None] == 1) & gold.real[:, None] & distinct
    return binary_loss(logits, gold.present, may_be_edge)


@compilable
def edge_loss(head: Biaffine, states: Tensor, gap: Tensor, edges: Tensor, classes: Tensor, needs_one: bool) -> Tensor:
    """Of the gold edges' classes (edges, C). With `needs_one`, an edge that has none does not count."""
    sentence, source, target = edges.T
    logits = head.of_pairs(states[sentence, source], states[sentence, target], gap[sentence, source, target])
    return binary_loss(logits, classes, classes.any(1, keepdim=True) if needs_one else None)


@compilable
def property_loss(heads: Heads, states: Tensor, gold: Gold) -> Tensor:
    losses = []
    if heads.flag:
        losses.append(binary_loss(heads.flag(states)[..., 0], gold.nodes[:, :, FLAG] == 1, gold.real))
    for column, head in enumerate(heads.classes, CLASSES):
        logits = head(states).flatten(0, 1).float()  # a GPU has no deterministic kernel for more axes
        losses.append(F.cross_entropy(logits, gold.nodes[:, :, column].flatten(), ignore_index=UNSEEN, reduction="sum"))
    return functools.reduce(torch.add, losses)


@compilable
def top_loss(head: nn.Module, states: Tensor, gold: Gold, has_one_top: bool) -> Tensor:
    logits = head(states)[..., 0].float()  # (B, n)
    is_top = gold.nodes[:, :, TOP] == 1
    if has_one_top:
        return -logits.masked_fill(~gold.real, -math.inf).log_softmax(1).where(is_top, 0).sum()
    return binary_loss(logits, is_top, gold.real)


def graph_losses(model: Parser, output: ParserOutput, batch: Batch) -> dict[str, Tensor]:
    """Match queries to gold nodes, and sum the loss of each head that the batch's framework has."""
    heads = model.heads[batch.pair]
    inventory = model.spec.inventories[batch.pair]
    gold = Gold(batch)
    with torch.autocast(model.device.type, enabled=False):
        matched = match(model, output, batch, gold)
    states, gap = model.nodes(output, batch, matched)  # in the order of the gold nodes

    queries, classes, weights = gold.right_classes(matched, model.args.blank_weight)
    sums = {"label": (label_loss(output.labels, queries, classes, model.args) * weights).sum()}
    if output.anchors is not None:
        sums["anchor"] = anchor_loss(output.anchors, batch.tensor(padded(matched)), batch, gold)
    sums["edge_presence"] = presence_loss(heads.edge_presence, states, gap, gold)
    labels = gold.of_edges("edge_labels", len(inventory.edge_labels))
    sums["edge_label"] = edge_loss(heads.edge_label, states, gap, gold.edges, labels, needs_one=True)
    if heads.edge_attribute:
        attributes = gold.of_edges("attributes", len(inventory.attributes))
        sums["edge_attribute"] = edge_loss(heads.edge_attribute, states, gap, gold.edges, attributes, needs_one=False)
    if has_loss(heads, "property"):
        sums["property"] = property_loss(heads, states, gold)
    if heads.top:
        sums["top"] = top_loss(heads.top, states, gold, has_one_top=inventory.framework.tops == "one")
    return sums


def training_loss(model: Parser, batch: Batch) -> dict[str, Tensor]:
    """Each term's sum over a micro-batch. Every term is trained, logged and plotted; its count is in `loss_counts`."""
    output = model(batch)
    losses = graph_losses(model, output, batch)
    return losses


def loss_counts(model: Parser, examples: Sequence[Example]) -> dict[str, float]:
    """What each term is a mean over, in this process's examples of one framework and language."""
    args = model.args
    counts: dict[str, float] = defaultdict(float)
    for example in examples:
        inventory = model.spec.inventories[example.pair]
        framework = inventory.framework
        nodes = len(example.nodes)
        blanks = example.length * args.query_length - nodes
        counts["label"] += len(np.unique(example.rules[:, 0])) + args.blank_weight * blanks
        counts["anchor"] += nodes * example.length if framework.anchors else 0
        counts["edge_presence"] += example.nodes[:, SOURCE].sum() * (nodes - 1)
        counts["edge_label"] += len(np.unique(example.edge_labels[:, 0]))
        counts["edge_attribute"] += len(example.edges) if inventory.attributes else 0
        counts["property"] += nodes if framework.has_flags else (example.nodes[:, CLASSES:] != UNSEEN).sum()
        counts["top"] += {"one": example.nodes[:, TOP].sum(), "any": nodes, None: 0}[framework.tops]
    return counts


def has_loss(heads: Heads, name: str) -> bool:
    if name == "property":
        return heads.flag is not None or len(heads.classes) > 0
    return getattr(heads, name, True) is not None


class LossWeights:
    """GradNorm (Chen et al. 2018): weights that even out the losses' gradients at the decoder's last layer.

    Its tables are (pairs, LOSSES), on the host. A pair is a framework in a language.
    """

    def __init__(self, model: Parser) -> None:
        self.args = model.args
        self.used = torch.tensor([[has_loss(heads, name) for name in LOSSES] for heads in model.heads])
        self.values = (self.used / self.used.sum(1, keepdim=True)).double()
        self.first_losses = torch.zeros_like(self.values)  # a running mean over the first epoch
        self.optimizer = torch.optim.Adam([self.values], lr=0.0)

    def of(self, pair: int) -> dict[str, float]:
        weights = zip(LOSSES, self.values[pair].tolist(), self.used[pair].tolist(), strict=True)
        return {name: weight for name, weight, is_used in weights if is_used}

    def step(self, norms: Tensor, means: Tensor, lr: float, first_epoch: bool) -> None:
        """Given the unweighted losses and their gradients' norms; both are 0 for a loss that the update lacks."""
        if not (norms.isfinite().all() and means.isfinite().all()):
            return
        present = means > 0
        settling = present & (first_epoch | (self.first_losses == 0))
        self.first_losses = torch.where(settling, 0.9 * self.first_losses + 0.1 * means, self.first_losses)

        def mean(x: Tensor) -> Tensor:
            return x.where(present, 0).sum(1, keepdim=True) / present.sum(1, keepdim=True)

        remaining = means / self.first_losses
        weighted_norms = self.values * norms
        wanted_norms = mean(weighted_norms) * (remaining / mean(remaining)) ** self.args.grad_norm_alpha
        # The gradient of sum |weighted_norms - wanted_norms|, with the latter held constant.
        self.values.grad = ((weighted_norms - wanted_norms).sign() * norms).where(present, 0)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.values.clamp_(min=1e-3).mul_(self.used)
        self.values.mul_(len(self.values) / self.values.sum())

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.values, "first_losses": self.first_losses, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["values"].shape != self.values.shape:
            raise ValueError("GradNorm now balances other losses")
        self.values.copy_(state["values"])
        self.first_losses = state["first_losses"]
        self.optimizer.load_state_dict(state["optimizer"])


class AutoClip:
    """Clips each tensor's gradient to the median of its last norms (Seetharaman et al. 2020), all on the device."""

    def __init__(self, device: torch.device) -> None:
        self.row_of: dict[str, int] = {}  # a parameter gets its row with its first gradient
        self.history = torch.zeros(0, CLIP_HISTORY, device=device)
        self.seen = torch.zeros(0, dtype=torch.long, device=device)  # how many norms each row has had

    def rows(self, names: Iterable[str]) -> Tensor:
        rows = [self.row_of.setdefault(name, len(self.row_of)) for name in names]
        if added := len(self.row_of) - len(self.seen):
            self.history = F.pad(self.history, (0, 0, 0, added), value=0.1)
            self.seen = F.pad(self.seen, (0, added))
        return devices.to_device(np.array(rows), self.history.device)

    def __call__(self, model: nn.Module) -> Tensor:
        """Returns the mean norm from before. Norms of 0, and those of an update that will be skipped, do not count."""
        named_grads = {name: param.grad for name, param in model.named_parameters() if param.grad is not None}
        grads = list(named_grads.values())
        rows = self.rows(named_grads)
        norms = torch.stack(torch._foreach_norm(grads))
        counted = (norms > 0) & norms.isfinite().all()
        columns = self.seen[rows] % CLIP_HISTORY
        self.history[rows, columns] = norms.where(counted, self.history[rows, columns])
        self.seen[rows] += counted
        medians = self.history[rows].kthvalue(CLIP_HISTORY // 2 + 1, dim=1).values
        torch._foreach_mul_(grads, (medians / norms).clamp(max=1).unbind())
        return norms.sum() / norms.count_nonzero().clamp(min=1)

    def state_dict(self) -> dict[str, Any]:
        return {"names": list(self.row_of), "history": self.history, "seen": self.seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.row_of = {name: row for row, name in enumerate(state["names"])}
        self.history = state["history"].to(self.history.device)
        self.seen = state["seen"].to(self.seen.device)


def delayed_multiplier(args: Namespace, update: int, delay: int) -> float:
    """The rate over its peak, for a part of the model that starts to learn after `delay` updates."""
    since = update + 1 - delay
    if since <= 0:
        return 0.0
    end = args.decay_steps + 1 - delay if args.decay_steps else None
    return schedules.lr_multiplier(args.schedule, since, args.warmup_steps, end)


def learning_rates(args: Namespace, update: int) -> tuple[float, float]:
    """Of the encoder's top layer, and of the decoder, in update 1, 2, ..."""
    return (
        args.encoder_learning_rate * delayed_multiplier(args, update, args.encoder_delay_steps),
        args.decoder_learning_rate * delayed_multiplier(args, update, args.decoder_delay_steps),
    )


def make_optimizers(model: Parser, args: Namespace) -> list[Optimizer]:
    """The pretrained network's, with a group for each level; then those of all else.

    They hold frozen parameters too, which have no gradient and so stay as they are until they thaw.
    """
    adam: dict[str, Any] = {"betas": (0.9, args.beta_2), "fused": True}
    encoder: dict[str, Any] = {"lr": args.encoder_learning_rate, "weight_decay": args.encoder_weight_decay}
    decoder: dict[str, Any] = {"lr": args.decoder_learning_rate, "weight_decay": args.decoder_weight_decay}
    groups = [
        {"params": params, "lr_factor": args.layerwise_lr_decay ** (model.encoder.depth - level)}
        for level, params in enumerate(model.encoder.levels())
    ]
    hidden_matrices = []
    if args.optimizer == "muon":
        hidden_matrices = [module.weight for module in model.layers.modules() if isinstance(module, nn.Linear)]
    taken = {*model.encoder.network.parameters(), *hidden_matrices}
    rest = [param for param in model.parameters() if param not in taken]
    optimizers: list[Optimizer] = [
        torch.optim.AdamW(groups, **encoder, **adam),
        torch.optim.AdamW(rest, **decoder, **adam),
    ]
    if hidden_matrices:
        optimizers.append(Muon(hidden_matrices, **decoder))
    return optimizers


def make_schedulers(optimizers: Sequence[Optimizer], args: Namespace) -> list[LRScheduler]:
    """Each is stepped after every update. Any of `torch.optim.lr_scheduler` can take their place, or be added."""

    def encoder_rate(update: int) -> float:
        return learning_rates(args, update)[0]

    def decoder_rate(update: int) -> float:
        return learning_rates(args, update)[1]

    encoder, *decoders = optimizers
    return [
        schedules.Schedule(encoder, encoder_rate, args.encoder_learning_rate),
        *(schedules.Schedule(optimizer, decoder_rate, args.decoder_learning_rate) for optimizer in decoders),
    ]


# Search --------------------------------------------------------------------------------------------------------------

RULES_TRIED = 50  # the likeliest may not fit its words, or misspell them


def on_host(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


def node_queries(margins: np.ndarray) -> np.ndarray:
    """A sentence's queries whose best rule beats the blank; at least one."""
    return np.flatnonzero(margins > 0) if margins.max() > 0 else np.array([margins.argmax()])


def decode(model: Parser, output: ParserOutput, batch: Batch, pieces: Sequence[Piece]) -> list[Graph]:
    """Choose the nodes, run the other heads on them, and let tasks/mrp/decoding.py make well-formed graphs."""
    args = model.args
    heads = model.heads[batch.pair]
    rule_probs, rules = output.labels[:, 1:].topk(min(RULES_TRIED, output.labels.size(1) - 1))
    margins = on_host(rule_probs[:, 0] - args.blank_scale * output.labels[:, 0])  # (N,)
    margins_by_sentence = np.split(margins, batch.first_query[1:])
    chosen = list(map(node_queries, margins_by_sentence))
    states, gap = model.nodes(output, batch, chosen)

    best_rules = rules.cpu().numpy() + 1  # (N, RULES_TRIED)
    anchors = None if output.anchors is None else on_host(output.anchors.sigmoid())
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
            rules=best_rules[batch.first_query[row] + queries],
            anchors=None if anchors is None else anchors[row, queries, : len(piece.tokens)],
            flags=None if flagged is None else flagged[row, :size],
            tops=None if tops is None else tops[row, :size],
            classes=[logits[row, :size] for logits in classes],
            presence=presence[row, :size, :size],
            attributes=None if attributes is None else attributes[row, :size, :size],
        )
        drafts.append(
            decoding.Draft(guess, piece.tokens, piece.request.input or "", model.spec.inventories[batch.pair])
        )

    # Only the pairs of nodes that get an edge get a label.
    edge_counts = [len(draft.pairs) for draft in drafts]
    sentence = batch.tensor(np.arange(len(drafts)).repeat(edge_counts))
    source, target = batch.tensor(np.concatenate([draft.pairs for draft in drafts])).T
    ends = states[sentence, source], states[sentence, target], gap[sentence, source, target]
    label_probs = np.split(on_host(heads.edge_label.of_pairs(*ends).sigmoid()), np.cumsum(edge_counts)[:-1])
    parses = []
    for draft, piece, probs, own_margins in zip(drafts, pieces, label_probs, margins_by_sentence, strict=True):
        is_empty = draft.framework.may_be_empty and own_margins.max() <= 0
        parses.append(piece.request if is_empty else draft.graph(piece.request, probs, args.anchors))
    return parses


# Evaluation ----------------------------------------------------------------------------------------------------------


class Evaluation(NamedTuple):
    result: dict[str, Any]  # the mean losses, the MRP metric as mtool reports it, and any further metrics
    parses: list[Graph]
    counts: list[scoring.Counts]  # of each graph's tuples


def prefix_of(model: Parser, pair: int) -> str:
    """For keys such as `label_loss`, which with several pairs become `amr:eng/label_loss`."""
    return f"{model.spec.pairs[pair]}/" if len(model.spec.pairs) > 1 else ""


def parse(
    model: Parser, sentences: Sequence[Graph], pieces: Sequence[Piece], world: World
) -> tuple[list[Graph], dict[int, Counter[str]]]:
    """A graph for each sentence; and for each pair, the sums of the losses of the pieces that have a target."""

    def parse_batch(places: list[int]) -> tuple[list[Graph], dict[str, float]]:
        batch_pieces = [pieces[place] for place in places]
        batch = Batch([piece.example for piece in batch_pieces], model.args.query_length, model.device)
        output = model(batch)
        losses = graph_losses(model, output, batch) if batch.examples[0].has_target else {}
        return decode(model, output, batch, batch_pieces), {name: float(loss) for name, loss in losses.items()}

    batches = list(micro_batches([piece.example for piece in pieces], model.args.micro_batch, model.device))
    results = map_batches(parse_batch, batches, world, model.args)
    graph_of: dict[int, Graph] = {}
    sums: dict[int, Counter[str]] = defaultdict(Counter)
    for places, (batch_graphs, losses) in zip(batches, results, strict=True):
        graph_of |= dict(zip(places, batch_graphs, strict=True))
        sums[pieces[places[0]].example.pair].update(losses)
    windows: list[list[Graph]] = [[] for _ in sentences]
    for place, piece in enumerate(pieces):
        windows[piece.number].append(graph_of[place])
    return list(map(decoding.joined, sentences, windows)), sums


def compare_all(
    pairs: Sequence[tuple[Graph, Graph]], thorough: bool, args: Namespace, world: World
) -> list[scoring.Counts]:
    """Each metric's counts for each gold and system graph. Unless `thorough`, searches do not branch."""
    names = scoring.chosen(args.metric, [gold for gold, _ in pairs])
    return map_batches(lambda pair: scoring.compare(*pair, names, thorough), pairs, world, args)


def evaluate(
    model: Parser, golds: Sequence[Graph], pieces: Sequence[Piece], world: World, thorough: bool
) -> Evaluation:
    parses, sums = parse(model, golds, pieces, world)
    counts = compare_all(list(zip(golds, parses, strict=True)), thorough, model.args, world)
    with_target = [piece.example for piece in pieces if piece.example.has_target]
    means: dict[str, float] = {}
    for pair, pair_sums in sums.items():
        totals = loss_counts(model, [example for example in with_target if example.pair == pair])
        prefix = prefix_of(model, pair)
        means |= {f"{prefix}{name}_loss": total / totals[name] for name, total in pair_sums.items() if totals[name]}
    return Evaluation(means | scoring.report(golds, counts), parses, counts)


# Training ------------------------------------------------------------------------------------------------------------


def curves(model: Parser) -> list[list[str]]:
    """The panels of curves.png."""
    pairs = model.spec.pairs
    if len(pairs) > 1:
        return [["train_loss"], ["f1", *(f"{pair}/f1" for pair in pairs), *scoring.METRICS], ["lr", "encoder_lr"]]
    return [
        ["train_*_loss"],
        [f"{name}_loss" for name in LOSSES],
        ["f1", *(f"{kind}_f1" for kind in metric.KINDS), *scoring.METRICS],
        [f"{name}_weight" for name in LOSSES],
    ]


@dataclass
class TrainState:
    """All that changes in training. Every field is saved with the run, and restored when it resumes."""

    model: Parser
    optimizers: list[Optimizer]
    schedulers: list[LRScheduler]
    scaler: torch.amp.GradScaler
    skipped: gradients.SkippedUpdates
    weights: LossWeights
    clip: AutoClip
    epochs: Epochs[np.ndarray]  # the place in the data
    tally: Tally  # means since the last record
    step: int = 0  # updates made so far


def make_batches(dataset: Dataset, args: Namespace, world: World, update: list[int]) -> list[Batch]:
    """This process's shard of an update, as micro-batches. An update is the same whatever the number of processes."""
    examples = [dataset[index] for index in shard(update, world.rank, world.size)]
    return [
        Batch([examples[place] for place in places], args.query_length, world.device)
        for places in micro_batches(examples, args.micro_batch, world.device)
    ]


def loss_terms(state: TrainState, examples: Sequence[Example], world: World) -> dict[int, LossTerms]:
    """For each pair of the update. A pair weighs by its nodes, over those that the update's sentences usually have."""
    model = state.model
    sizes = torch.zeros(len(model.heads), 2)  # sentences and nodes
    for example in examples:
        sizes[example.pair] += torch.tensor([1, len(example.nodes)])
    sentences, nodes = world.sum(sizes).T.tolist()
    terms = {}
    for pair in np.flatnonzero(sentences).tolist():
        training_set = model.spec.inventories[pair].counts
        importance = nodes[pair] / (sum(sentences) * training_set["nodes"] / training_set["sentences"])
        terms[pair] = LossTerms(loss_counts(model, [example for example in examples if example.pair == pair]), world)
        balanced = state.weights.of(pair)
        terms[pair].weights = {name: importance * balanced.get(name, 1.0) for name in terms[pair].counts}
    return terms


def sum_gradients(
    state: TrainState, batches: Sequence[Batch], terms: dict[int, LossTerms], measuring: bool, world: World
) -> Tensor:
    """The forward and backward passes of an update, and the exchange between processes.

    Returns (pairs, LOSSES): if `measuring` for GradNorm, the norm of each mean loss's gradient at the last layer.
    """
    model = state.model
    args = model.args
    last_layer = [param for param in model.layers[-1].parameters() if param.requires_grad]
    measured = [(pair, name) for pair in terms for name in LOSSES if measuring and terms[pair].counts[name]]
    last_layer_grads = torch.zeros(len(measured), sum(param.numel() for param in last_layer), device=world.device)

    model.zero_grad()
    for batch in batches:
        with devices.autocast(args.precision, world.device), devices.compiling(args.compile):
            losses = training_loss(model, batch)
        for row, (pair, name) in enumerate(measured):
            if pair == batch.pair and last_layer:  # autograd goes no further down than that layer
                mean = state.scaler.scale(losses[name] / terms[pair].counts[name])
                grads = torch.autograd.grad(mean, last_layer, retain_graph=True, materialize_grads=True)
                last_layer_grads[row] += torch.cat([grad.flatten() for grad in grads])
        loss = terms[batch.pair].add(losses)  # the weighted sum of each term over its count in the whole update
        state.scaler.scale(loss).backward()
    gradients.all_reduce(model, world)

    norms = torch.zeros(len(model.heads), len(LOSSES), device=world.device)
    if measured:
        loss_scale = state.scaler.scale(torch.ones((), device=world.device))
        for (pair, name), norm in zip(measured, world.sum(last_layer_grads).norm(dim=1) / loss_scale, strict=True):
            norms[pair, LOSSES.index(name)] = norm
    return norms


def train_step(state: TrainState, batches: Sequence[Batch], world: World) -> dict[str, Any]:
    """One update, given this process's micro-batches of it. Returns the metrics of the whole update."""
    model = state.model
    args = model.args
    examples = [example for batch in batches for example in batch.examples]
    terms = loss_terms(state, examples, world)
    measuring = args.balance_loss_weights and state.step % args.grad_norm_every == 0
    model.encoder.learning = any(group["lr"] > 0 for group in state.optimizers[0].param_groups)
    norms = sum_gradients(state, batches, terms, measuring, world)

    for optimizer in state.optimizers:
        state.scaler.unscale_(optimizer)
    grad_norm = state.clip(model)
    if state.skipped.allows(state.optimizers, grad_norm):  # unless it is not finite
        for optimizer in state.optimizers:
            optimizer.step()
    state.scaler.update()
    for scheduler in state.schedulers:
        scheduler.step()
    state.step += 1

    metrics: dict[str, Any] = {"train_loss": 0.0}
    means = torch.zeros_like(norms)
    for pair, pair_terms in terms.items():
        pair_metrics: dict[str, Any] = pair_terms.metrics("total", "{}")
        metrics["train_loss"] += pair_metrics.pop("total")
        for name, (total, count) in pair_metrics.items():
            metrics[f"{prefix_of(model, pair)}train_{name}_loss"] = total, count
            if count and name in LOSSES:
                means[pair, LOSSES.index(name)] = total / count
    if measuring:
        rate = args.grad_norm_lr * delayed_multiplier(args, state.step, args.encoder_delay_steps)
        norms, means = torch.stack([norms, means]).cpu().double()
        state.weights.step(norms, means, rate, first_epoch=state.step <= len(state.epochs))
    return metrics | {"grad_norm": grad_norm}


def limit_reached(args: Namespace, state: TrainState) -> str | None:
    """Why training is over, if it is."""
    if state.epochs.done >= args.epochs:
        return f"epochs {args.epochs}"
    return schedules.step_limit(state.step, args.max_steps, args.decay_steps)


class HeldOutSet(NamedTuple):
    graphs: list[Graph]
    pieces: list[Piece]


def validate(run: Run, state: TrainState, model: Parser, dev: HeldOutSet) -> None:
    """Score `model` on the dev set, and keep its weights if they are the best."""
    if not dev.graphs:
        return
    result = evaluate(model.eval(), dev.graphs, dev.pieces, run.world, thorough=False).result
    by_pair = validation.by_pair(result, dev.graphs)
    scores = {"epoch": state.epochs.elapsed} | validation.scores(result, by_pair)
    losses = {key: value for key, value in result.items() if key.endswith("_loss")}
    run.record("valid", scores | losses, logged=False)
    log.info("valid %s", describe({"step": state.step} | scores))
    best_metric = validation.choosing_best(scoring.chosen(model.args.metric, dev.graphs))
    if run.improves(best_metric, scores[best_metric.name]):
        run.save_as("best", model)
    if run.world.is_main:
        validation.write_results(run.folder, {pair: by_pair[pair] for pair in model.spec.pairs if pair in by_pair})


def predict_test_set(run: Run, model: Parser, test: HeldOutSet) -> None:
    """With the best weights, into the run folder."""
    run.save()
    best_path = run.folder / "best.pth"
    best = copy.deepcopy(model, {id(model.spec): model.spec})
    if weights := run.world.on_main(lambda: checkpoints.load(best_path)["model"] if best_path.exists() else None):
        checkpoints.load_weights(best, weights, best_path)
    parses, _ = parse(best.eval(), test.graphs, test.pieces, run.world)
    for pair in sorted({sentence.pair for sentence in test.graphs}):
        format = model.spec.inventory_of(pair).format
        path = run.folder / f"prediction_{pair.replace(':', '_')}.{writing.EXTENSIONS[format]}"
        command.write(str(path), run.world, writing.lines((graph for graph in parses if graph.pair == pair), format))
        log.info("wrote %s", path)


def prepare(
    args: Namespace, world: World, start: Checkpoint | None
) -> tuple[locating.Files, Dataset, dict[str, Tensor] | None]:
    """The files, the training set, and the weights of an encoder that was just fetched."""
    saved = start if start and start.resumed else None
    encoder = None
    encoder_weights = None
    with world.main_first():
        data_files = locating.locate(args, saved.content["first_format"] if saved else checkpoints.FORMAT_VERSION)
        if not start and args.encoder != encoders.SCRATCH:
            encoder, encoder_weights = encoders.fetch(args.encoder)
    dataset = Dataset(args, data_files, encoder, DataSpec.of(start.content) if start else None, saved)
    limits.settle(args, saved, "window_tokens", lambda: max(checkpoint_io.USUAL_WINDOW, args.max_tokens))
    return data_files, dataset, encoder_weights


def held_out_sets(run: Run, data_files: locating.Files, dataset: Dataset) -> tuple[HeldOutSet, HeldOutSet]:
    """The dev set and the test set. Refuses to resume another experiment."""
    args = run.args
    spec = dataset.spec
    skipped = Skipped()
    dev, dev_share = splits.validation_graphs(data_files, args, spec.pairs, skipped)
    digests = data_files.digests(["train_data", "dev_data", "companion", "valency_lexicon"], args.cache_dir)
    if dataset.test_overlap:  # else the test set may change, as it does not shape the experiment
        digests["test_data"] = dataset.test_overlap
    run.check(digests, scored=["dev_data", "companion", "train_data"] if dev_share else ["dev_data", "companion"])
    args.forms_as_lemmas |= run.first_format == 1  # such runs began without being asked

    companion = Companion(data_files.companion, args.encoding)
    golds = dev + dev_share
    scoring.chosen(args.metric, golds)  # which refuses one that does not fit, before training
    dev_set = HeldOutSet(golds, pieces_of(golds, spec, args, companion, skipped))
    sentences = list(sentences_of(data_files.test_data, spec, args, skipped))
    test_set = HeldOutSet(sentences, pieces_of(sentences, spec, args, companion, skipped))
    skipped.report()
    return dev_set, test_set


def train(args: Namespace, world: World) -> None:
    with Run(args, world, __file__, task="mrp") as run:
        start = checkpoint_io.starting_point(args, run.saved, __file__)
        finalize_args(args, world.device)
        data_files, dataset, encoder_weights = prepare(args, world, start)
        epochs = Epochs(dataset.plan)
        plan_updates(args, run.saved, len(epochs))
        dev, test = held_out_sets(run, data_files, dataset)

        seed_everything(args.seed)
        model = Parser(args, dataset.spec)
        if encoder_weights:
            checkpoints.load_weights(model.encoder.network, encoder_weights, args.encoder)
        elif start and not start.resumed:
            checkpoints.load_weights(model, start.weights, start.path)
        del start, encoder_weights  # they would stay in memory
        model.to(world.device)
        optimizers = make_optimizers(model, args)
        state = TrainState(
            model=model,
            optimizers=optimizers,
            schedulers=make_schedulers(optimizers, args),
            scaler=gradients.make_scaler(args.precision, world.device),
            skipped=gradients.SkippedUpdates(world.device),
            weights=LossWeights(model),
            clip=AutoClip(world.device),
            epochs=epochs,
            tally=Tally("sentences"),
        )
        checkpoint_io.migrate(run.saved, state)
        run.start(state, dataset.spec.metadata(), curves(model))

        loader = Loader(functools.partial(make_batches, dataset, args, world), world.device)
        while True:
            is_due = epochs.just_ended and epochs.done % args.validate_every == 0
            if run.needs_validation(is_due or limit_reached(args, state)):
                with run.validation(), state.tally.paused():
                    validate(run, state, model, dev)
            if run.must_stop(limit_reached(args, state)):
                break
            run.save_if_due()

            seed_noise(args.seed, state.step, world.rank)
            indices = epochs.next_update()
            batches = loader.load(indices.tolist(), epochs.upcoming.tolist())
            rates = {
                "lr": optimizers[-1].param_groups[0]["lr"],
                "encoder_lr": optimizers[0].param_groups[-1]["lr"],
            }
            model.train()
            metrics = train_step(state, batches, world)

            state.tally.add(metrics, metrics["grad_norm"], len(indices))
            if state.step % args.log_every == 0:
                report = state.tally.report() | rates | {"skipped_updates": state.skipped.total()}
                record_training(run, state, {"epoch": epochs.elapsed} | report)

        if run.finished and test.graphs:
            with run.interruptible():
                predict_test_set(run, model, test)
        run.finish()
        if run.finished and state.step > run.step_at_launch and world.is_main:
            show_result(run, model, dev.pieces)


def record_training(run: Run, state: TrainState, report: dict[str, Any]) -> None:
    """The log gets a short form, without GradNorm's weights and the losses of single pairs."""
    weights = {
        f"{prefix_of(state.model, pair)}{name}_weight": weight
        for pair in range(len(state.model.heads))
        for name, weight in state.weights.of(pair).items()
    }
    run.record("train", report | weights, logged=False)
    shown = {key.removeprefix("train_"): value for key, value in report.items() if "/" not in key}
    log.info("train %s", describe({"step": state.step} | shown))


def show_result(run: Run, model: Parser, pieces: Sequence[Piece]) -> None:
    """A parse by the last weights, the best score, and what to try next."""
    sentence = demo.EXAMPLE
    format = "penman" if model.spec.format == "mrp" else model.spec.format
    if short := [piece for piece in pieces if len(piece.request.input or "") < 100]:
        piece = next((piece for piece in short if len(piece.request.input or "") > 20), short[0])
        (graph,), _ = parse(model.eval(), [piece.request], [piece._replace(number=0)], World(model.device))
        log.info("sample\n%s", "\n".join(writing.lines([graph], format)).rstrip())
        sentence = piece.request.input or sentence
    if run.kept.bests:
        log.info("best on validation: %s", describe(run.kept.bests))
    next_command = ["predict", "--model", run.folder, "--format", format]
    if any(inventory.has_lemmas for inventory in model.spec.inventories):
        next_command.append("--forms_as_lemmas")
    log.info("next: %s", command.how_to_run(__file__, *next_command, stdin=sentence))


# From a notebook -----------------------------------------------------------------------------------------------------

SENTENCES_AT_ONCE = 2000


def build(checkpoint: Checkpoint, args: Namespace, device: torch.device) -> Parser:
    """A stored model, with its own settings under those that the user gave."""
    settings = finalize_args(checkpoint_io.settings_under(checkpoint, args), device)
    return stored.build(checkpoint, lambda: Parser(settings, DataSpec.of(checkpoint.content)), device)


def fit(**settings: Any) -> dict[str, Any]:
    """Train or resume, with flags as keywords, as in `fit(config="demo", seed=2)`. Returns the best dev metrics."""
    return command.fit(train, parse_args(config.as_argv(settings)), __file__)


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Parser:
    """A checkpoint or a run folder. `settings` are flags, such as `format="penman"` or `frameworks=["amr"]`."""
    if file_flags := sorted(settings.keys() & {"model", "input", "input_format", "output", "dot"}):
        raise InputError(f"{file_flags[0]} is for the command; `predict` takes a list of sentences, and returns graphs")
    args = parse_args(["predict", *config.as_argv(settings)])
    return build(stored.read(path, __file__, "mrp"), args, devices.pick_device(device))


def sentences_of(paths: Iterable[str], spec: DataSpec, args: Namespace, skipped: Skipped) -> Iterator[Graph]:
    """A graph without nodes for each sentence of the files, and each framework that it is to be parsed in."""
    sentences = reading.sentences(paths, args.input_format, args.encoding)
    return reading.requests(sentences, spec.chosen_pairs(args.frameworks), skipped)


def parses_of(model: Parser, sentences: Iterable[Graph], skipped: Skipped, world: World) -> Iterator[Graph]:
    companion = Companion(model.args.companion, model.args.encoding)
    for chunk in chunks(sentences, SENTENCES_AT_ONCE):
        parses, _ = parse(model, chunk, pieces_of(chunk, model.spec, model.args, companion, skipped), world)
        yield from parses
    skipped.report()


def parsed(model: Parser, items: Iterable[Any]) -> list[Graph]:
    """As `predict`, but as `Graph`s."""
    skipped = Skipped()
    sentences = reading.requests(reading.given(items), model.spec.chosen_pairs(model.args.frameworks), skipped)
    return list(parses_of(model, sentences, skipped, World(model.device)))


def predict(model: Parser, items: Iterable[Any]) -> list[Any]:
    """For each sentence (text, or an MRP dict) and framework: a dict if the format is JSON, else text."""
    if isinstance(items, str | dict):
        raise TypeError("predict takes a list of sentences, not one")
    as_result = writing.AS_VALUE[model.args.format or model.spec.format]
    return [as_result(graph) for graph in parsed(model, items)]


# The other verbs -----------------------------------------------------------------------------------------------------


def run_prepare(args: Namespace, world: World) -> None:
    start = checkpoint_io.starting_point(args, None, __file__)
    data_files, dataset, _ = prepare(finalize_args(args, world.device), world, start)
    if world.is_main:
        ceiling.log_of_own_frameworks(data_files, dataset.spec, args)
    log.info("the data is ready in %s", args.cache_dir)


def show_errors(
    pairs: Sequence[tuple[Graph, Graph]], counts: Sequence[scoring.Counts], args: Namespace, world: World
) -> dict[str, Any]:
    """Draw the worst parses, and return the confusions, as far as they are asked for."""
    if args.dot:
        command.write(args.dot, world, errors.worst(pairs, [of_pair["mrp"] for of_pair in counts], args.worst))
    return {"confusions": errors.confusions(pairs, args.confusions)} if args.confusions else {}


def evaluate_stored(args: Namespace, world: World) -> tuple[list[Graph], Evaluation]:
    """`--model` on the graphs of `--input`, or else on its run's dev set. Returns those graphs too."""
    if args.input and "dev_data" in args.typed:
        raise InputError("eval would score --input and not --dev_data; name all the files to score as --input")
    command.check_stdin(*args.input or [])
    checkpoint = stored.read(args.model, __file__, "mrp")
    model = build(checkpoint, args, world.device)
    settings = model.args
    skipped = Skipped()
    if "frameworks" in args.given:
        model.spec.chosen_pairs(args.frameworks)  # which refuses one that the model lacks
    if args.input:
        golds = splits.gold_graphs(args.input, settings, model.spec.pairs, skipped)
        companion = Companion(settings.companion, settings.encoding)
    else:
        with world.main_first():
            golds, data_files = splits.own_validation(checkpoint, settings, model.spec.pairs, skipped)
        companion = Companion(data_files.companion, data_files.encoding)
        settings.forms_as_lemmas |= checkpoint.content["first_format"] == 1  # as its run was validated
    del checkpoint  # its weights would stay in memory
    if not golds:
        raise InputError("this run has no validation graphs; name some as --input")
    pieces = pieces_of(golds, model.spec, settings, companion, skipped)
    skipped.report()
    evaluation = evaluate(model, golds, pieces, world, thorough=True)
    if args.predictions:
        command.write(args.predictions, world, writing.lines(evaluation.parses, model.spec.format))
    pairs = list(zip(golds, evaluation.parses, strict=True))
    evaluation.result.update(show_errors(pairs, evaluation.counts, args, world))
    return golds, evaluation


def score_model(args: Namespace, world: World) -> Scored:
    """Under the keys of a run's validation records."""
    golds, (result, _, counts) = evaluate_stored(args, world)
    scores = validation.scores(result, validation.by_pair(result, golds))
    return Scored(scores, data=list(map(graphs.to_json, golds)), ratios=validation.f1_ratios(golds, counts))


def run_eval(args: Namespace, world: World) -> None:
    _, evaluation = evaluate_stored(args, world)
    command.write(args.output, world, [records.as_json(evaluation.result)])


def run_test(args: Namespace, world: World) -> None:
    """As `eval`, for each run that `--model` holds; the scores are kept in its folder, for `compare`."""
    if args.confusions or args.dot:
        raise InputError("--confusions and --dot show the errors of one model, so they are for eval")
    test_scores.score_runs(args, world, score_model)


def run_predict(args: Namespace, world: World) -> None:
    paths = args.input or ["-"]
    command.check_stdin(*paths)
    model = build(stored.read(args.model, __file__, "mrp"), args, world.device)
    skipped = Skipped()
    sentences = sentences_of(paths, model.spec, model.args, skipped)
    drawings = []

    def parses() -> Iterator[Graph]:
        for graph in parses_of(model, sentences, skipped, world):
            if args.dot:
                drawings.append(notation.dot(graph))
            yield graph

    command.write(args.output, world, writing.lines(parses(), args.format or model.spec.format))
    if args.dot:
        command.write(args.dot, world, drawings)


def write_scores(pairs: Sequence[tuple[Graph, Graph]], args: Namespace, world: World) -> None:
    counts = compare_all(pairs, True, args, world)
    result = scoring.report([gold for gold, _ in pairs], counts) | show_errors(pairs, counts, args, world)
    command.write(args.output, world, [records.as_json(result)])


def run_score(args: Namespace, world: World) -> None:
    if not args.reference:
        raise InputError("name the gold graphs as --reference")
    paths = args.input or ["-"]
    command.check_stdin(*paths, *args.reference)
    if "-" in args.reference and "-" in paths:
        raise InputError("--input and --reference cannot both be standard input; name a file")
    skipped = Skipped()
    golds = map(reading.sound, reading.wanted_graphs(args.reference, args.frameworks, skipped, args.encoding))
    systems = reading.wanted_graphs(paths, args.frameworks, Skipped(), args.encoding)
    pairs = pairing.paired(golds, systems, skipped, args.pair_by)
    skipped.report()
    write_scores(pairs, args, world)


def run_ceiling(args: Namespace, world: World) -> None:
    """The score of a perfect model: gold graphs taken through preparation and decoding."""
    data_files, dataset, _ = prepare(finalize_args(args, world.device), world, None)
    skipped = Skipped()
    if args.input:
        golds = splits.gold_graphs(args.input, args, dataset.spec.pairs, skipped)
    else:
        dev, dev_share = splits.validation_graphs(data_files, args, dataset.spec.pairs, skipped)
        golds = dev + dev_share
    if not golds:
        raise InputError("there are no validation graphs; name some as --input")
    skipped.report()
    companion = Companion(data_files.companion, args.encoding)
    write_scores([(gold, ceiling.restored(gold, dataset.spec, args, companion)) for gold in golds], args, world)


VERBS = {
    "train": train,
    "prepare": run_prepare,
    "eval": run_eval,
    "test": run_test,
    "predict": run_predict,
    "score": run_score,
    "ceiling": run_ceiling,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""

    def work(argv: Sequence[str]) -> None:
        args = parse_args(argv)
        with distributed.launch(args.device, args.precision, args.deterministic) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv, "mrp")


if __name__ == "__main__":
    sys.exit(main())
