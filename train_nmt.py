"""Transformer translation, after Neutron (Xu and Liu 2019, arXiv 1903.07402). Manual: docs/nmt.md.

    python train_nmt.py --config demo
    python train_nmt.py --train_src train.en --train_tgt train.de --config multi30k --run_dir runs/mine
    torchrun --standalone --nproc_per_node 2 train_nmt.py --config multi30k --data_dir multi30k/tok
    python train_nmt.py predict --model runs/mine --input news.en --output news.de

Shapes: N tokens of a batch, packed with no padding; B sentences; T positions; D width; H heads; E head size;
V target ids; K hypotheses of a sentence.
"""

import json
import math
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import compiling, distributed, precision, schedules
from common.attention import Beams, Memory, Packed, attend, to_device
from common.batches import micro_batches, seed_noise, share_of
from common.cli import command, config, flags
from common.cli.errors import InputError
from common.cli.flags import Switch, amount, count, optional, positive, share, whole
from common.data.skipped import Skipped
from common.distributed import World
from common.dropout import dropout
from common.gradients import Gradients
from common.logs import describe, log, progress
from common.optim import adamw_and_muon
from common.run import Run
from common.smoothing import LabelSmoothing
from common.storage import checkpoints, metrics
from tasks.nmt import (
    data,
    defaults,
    evaluation,
    export,
    inputs,
    models,
    neutron,
    neutron_flags,
    paragraphs,
    scoring,
    streams,
    text,
)
from tasks.nmt.dev import DevSet
from tasks.nmt.paragraphs import Source, Translation
from tasks.nmt.tally import Tally
from tasks.nmt.text import Pair
from tasks.nmt.updates import Batch, UpdateStream, pack_sources
from tasks.nmt.vocabulary import EOS, PAD, SOS, Vocabulary

# Flags ---------------------------------------------------------------------------------------------------------------

# A stored model brings these with it.
ARCHITECTURE = (
    "isize", "ff_hsize", "nhead", "attn_hsize", "nlayer", "computation_order", "norm_output", "ease_optimization",
    "bindDecoderEmb", "share_emb", "use_unk",
)  # fmt: skip
# These may differ between the launches of one run: limits, logging, and paths, whose files are compared instead.
MAY_CHANGE = (
    "maxrun", "earlystop", "batch_report", "save_every", "num_checkpoint", "epoch_start_checkpoint_save", "epoch_save",
    "n_keep_best", "save_auto_clean", "nbest", "test_data", "fused_loss",
    *inputs.FINDING, *inputs.DATA_FILES, *inputs.STARTING_FILES, *neutron_flags.NAMES,
)  # fmt: skip
# Dev scores depend on these. If a forced resume changes one, the bests start anew.
SCORED_WITH = (
    "label_smoothing", "use_fast_loss", "forbidden_indexes", "dev_beam_size", "length_penalty", "bleu_tokenize",
    "encoding", *defaults.LENGTHS,
)  # fmt: skip


def id_or_auto(value: str) -> str:
    if value.lower() not in ("auto", "none") and not value.isdecimal():
        raise ArgumentTypeError(f"{value!r} is not an id, auto or none")
    return value.lower()


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__, list(VERBS))
    training, with_model = "train prepare", "train prepare eval predict rank average prune export"
    # fmt: off
    flag = parser.group("models", "eval predict rank average prune export")
    flag("--model", reads=True, nargs="+", help="checkpoint, run folder or Neutron .h5; several are an ensemble")
    flag = parser.group("input", "eval predict score rank prune")
    flag("--input", reads=True, help="source text or Neutron data; for score, translations; - is standard input")
    flag = parser.group("references", "eval score rank prune")
    flag("--reference", reads=True, nargs="+", help="target text, line for line; eval and score take several")
    flag = parser.group("output", "eval predict score rank average prune export")
    flag("--output", writes=True, default="-", help="file to write, or for export a folder; - is standard output")

    flag = parser.group("data", "train prepare eval")
    flag("--train_src", reads=True, help="source text, a sentence a line; may be compressed")
    flag("--train_tgt", reads=True, help="its translation, line for line")
    flag("--dev_src", reads=True, help="source text to validate on [--dev_size pairs of the training text]")
    flag("--dev_tgt", reads=True, help="its translation")
    flag("--dev_size", type=count, default=1000, help="most pairs to hold out without a dev set; never over 1 in 20")
    flag("--data_dir", reads=True, help="folder in which to find those four files, as <set>[.*].<lang>[.gz]")
    flag("--tgt_lang", reads=False, default="de", help="ending of its target files")
    flag("--train_set", reads=False, nargs="+", default=["train"], help="names to try for its training files")
    flag("--dev_set", reads=False, nargs="+", default=["dev", "val", "valid"], help="names to try for its dev files")
    flag("--train_data", reads=True, help="Neutron .h5 data in place of training text; its batches are kept")
    flag("--dev_data", reads=True, help="Neutron .h5 data in place of dev text")
    flag("--demo_pairs", type=optional(count), help="train on so many synthetic pairs if no data is named")
    flag = parser.group("test data", "train prepare predict")
    flag("--test_data", reads=True, help="source text to keep out of training; what predict reads without --input")

    flag = parser.group("vocabulary", with_model)
    flag("--tokenizer", type=str.lower, choices=("auto", "sentencepiece", "bpe", "pieces", "words"), default="auto",
         help="sentencepiece segments raw text; the others split at spaces, and join '@@ ', word marks or nothing")
    flag("--spm_model", reads=True, nargs="+", help="SentencePiece model, or one for each side [learned]")
    flag("--src_vocab", reads=True, help="Neutron .vcb file of the source, or of both sides")
    flag("--tgt_vocab", reads=True, help="Neutron .vcb file of the target")
    flag("--use_unk", action=Switch, default=True, help="unknown tokens become <unk>; if false they are dropped")

    flag = parser.group("preparation", training)
    flag("--vocab_size", type=optional(count), help="most ids to learn [8000 pieces, more for Chinese; 65536 words]")
    flag("--spm_type", type=str.lower, choices=("bpe", "unigram"), default="bpe", help="SentencePiece algorithm")
    flag("--character_coverage", type=positive, default=1.0, help="share of characters kept, from 0.98 to 1")
    flag("--max_len", type=optional(count), help="training pairs with a side over so many tokens go [the outliers]")
    flag("--max_ratio", type=optional(positive), help="so do those with a side so many times as long as the other")
    flag("--max_unk_share", type=optional(share), help="and those with a side that has more unknown tokens than this")
    flag("--max_tokens_gpu", type=count, default=6144, help="size of a batch, in source plus target tokens")
    flag("--max_sentences_gpu", type=count, default=1024, help="most pairs in a batch")
    flag("--max_pad_tokens_sentence", type=whole, default=32, help="most tokens by which a batch's pairs differ")
    flag("--normal_tokens_vs_pad_tokens", type=count, default=4, help="they also differ by at most 1 token in so many")

    flag = parser.group("model", with_model)
    flag("--isize", type=count, default=512, help="width")
    flag("--ff_hsize", type=optional(count), help="feed-forward width [4 * isize]")
    flag("--nhead", type=optional(count), help="attention heads [isize // 64]")
    flag("--attn_hsize", type=optional(count), help="width of all heads together [isize]")
    flag("--nlayer", type=count, nargs="+", default=[6], help="layers of each stack, or of encoder and decoder")
    flag("--computation_order", type=str.lower, choices=("v1", "v2"), default="v1", help="v1 post-norm, v2 pre-norm")
    flag("--norm_output", action=Switch, default=True, help="end each stack with a LayerNorm")
    flag("--ease_optimization", action=Switch, default=True, help="no biases in attention or feed-forward output")
    flag("--bindDecoderEmb", action=Switch, default=True, help="tie the classifier to the target embedding")
    flag("--share_emb", action=Switch, help="one vocabulary and one embedding for both languages")

    flag = parser.group("initial weights and dropout", training)
    flag("--lipschitz_initialization", action=Switch, default=True, help="if false, Glorot uniform")
    flag("--lipschitz_scale", type=positive, default=1.0, help="factor on the bounds of that initialisation")
    flag("--src_emb", reads=True, help="pretrained source embeddings: text, or Neutron .h5")
    flag("--tgt_emb", reads=True, help="pretrained target embeddings")
    flag("--scale_down_emb", action=Switch, default=True, help="divide pretrained embeddings by sqrt(isize)")
    flag("--freeze_srcemb", action=Switch, help="do not train the source embedding, nor what is tied to it")
    flag("--freeze_tgtemb", action=Switch, help="do not train the target embedding, nor what is tied to it")
    flag("--drop", type=share, default=0.1, help="dropout on embeddings and on each block's output")
    flag("--attn_drop", type=optional(share), help="dropout on attention weights [drop]")
    flag("--act_drop", type=optional(share), help="dropout inside feed-forward blocks [drop]")
    flag("--word_drop", type=share, nargs="+", default=[0.0], help="share of input tokens blanked: source, target")

    flag = parser.group("loss", "train prepare eval rank average prune")
    flag("--label_smoothing", type=share, default=0.1, help="share of each target spread over the other ids")
    flag("--use_fast_loss", action=Switch, default=True, help="cross-entropy; if false, KL with no share for <pad>")

    flag = parser.group("optimisation", training)
    flag("--forbidden_indexes", reads=False, type=id_or_auto, nargs="+",
         help="target ids never to produce; auto: all that no training target holds")
    flag("--fused_loss", action=Switch, default=True, help="the same loss, faster and without holding all logits")
    flag("--tokens_optm", type=optional(count),
         help="target tokens of an update, over all processes [25000, or 1/32 of an epoch if that is less]")
    flag("--optimizer", type=str.lower, choices=("adam", "adamw", "muon"), default="adam",
         help="muon takes the hidden matrices, and leaves the rest to AdamW")
    flag("--betas", type=share, nargs="+", default=[0.9, 0.98], help="Adam's two decay rates")
    flag("--use_ams", action=Switch, help="AMSGrad")
    flag("--weight_decay", type=amount, default=0.0, help="adam: L2 on the mean loss; else decoupled, on matrices")
    flag("--clip_grad_norm", type=amount, default=0.0, help="largest gradient norm of the mean loss; 0 is off")
    flag("--schedule", type=str.lower, choices=schedules.SHAPES, default="noam", help="the rate after the warm-up")
    flag("--warm_step", type=optional(whole), help="updates of linear warm-up [8000, at most a tenth of maxrun epochs]")
    flag("--lr", type=optional(amount),
         help="peak learning rate, before lr_scale [1 / sqrt(isize * warm_step); with no warm_step, as for 8000]")
    flag("--lr_scale", type=amount, default=1.0, help="factor on the learning rate")
    flag("--decay_steps", type=optional(count), help="update at which linear and cosine end [the end of the run]")
    flag("--dss_ws", type=optional(amount), help="dynamic sentence sampling: share of batches kept, such as 0.8")
    flag("--dss_rm", type=optional(amount), help="share of the other batches that is reviewed, such as 0.1")

    flag = parser.group("limits, validation and kept models", training)
    flag("--maxrun", "--max_epochs", type=whole, default=128, help="epochs in the whole run")
    flag("--earlystop", type=optional(count), default=8, help="stop after so many epochs with no dev gain, or none")
    flag("--batch_report", "--log_every", type=optional(count), default=100, help="updates between records, or none")
    flag("--report_eva", action=Switch, help="validate at each of those records, not only after each epoch")
    flag("--dev_beam_size", type=optional(whole), help="beam of validation; 0 skips BLEU and chrF [beam_size]")
    flag("--best_metric", type=str.lower, choices=list(scoring.METRICS),
         help="what chooses best.pth [bleu, or loss without BLEU]")
    flag("--n_keep_best", type=count, default=1, help="above 1, keep the last so many bests as top-<step>.pth")
    flag("--save_auto_clean", action=Switch, default=True, help="if false, keep every best as top-<step>.pth")
    flag("--save_every", type=optional(count), default=1500, help="updates between periodic-<step>.pth, or none")
    flag("--num_checkpoint", type=count, default=4, help="how many of those stay")
    flag("--epoch_start_checkpoint_save", type=whole, default=1, help="first epoch that writes them")
    flag("--epoch_save", action=Switch, help="keep every epoch as epoch-<n>.pth")

    flag = parser.group("search", "train prepare eval predict average prune")
    flag("--beam_size", type=count, default=4, help="hypotheses for each sentence; 1 is greedy")
    flag("--length_penalty", type=amount, default=0.0, help="alpha: rank by log p / ((5 + length) / 6) ^ alpha")
    flag("--output_ratio", type=optional(positive),
         help="most tokens of a translation for each source token, where that raises the usual limit [from the data]")
    flag("--split_over", type=optional(whole),
         help="lines of more tokens are translated sentence by sentence [0 if the training lines are sentences]")
    flag("--cut_over", type=optional(count),
         help="sentences of more tokens are translated in runs of words [1.5 times the longest in training]")
    flag("--src_lang", reads=False, default="en",
         help="source language: its rules split sentences, and it ends the names of the source files in --data_dir")
    flag = parser.group("scoring", "train prepare eval score average prune")
    flag("--bleu_tokenize", type=str.lower, choices=scoring.TOKENIZERS, default="auto",
         help="auto follows the references' script: 13a, zh or char; if_raw does so too, but is none on tokenised text")
    flag = parser.group("prediction", "predict")
    flag("--nbest", type=optional(count), help="write so many translations of each line, with scores, as JSON")
    # fmt: on
    aliases = {"--max_steps": "--training_steps", "--init_from": "--fine_tune_m", "--compile": "--use_torch_compile"}
    flags.add_run_flags(parser, 666666, 100000, "source plus target tokens [CPU 6144, GPU 16384]", aliases)
    neutron_flags.add(parser)
    return parser


def complete(args: Namespace, device: torch.device) -> Namespace:
    """Fill in the settings whose defaults follow from others, and refuse those that contradict each other."""
    derived = {
        "ff_hsize": 4 * args.isize,
        "nhead": max(1, args.isize // 64),
        "attn_hsize": args.isize,
        "attn_drop": args.drop,
        "act_drop": args.drop,
        "dev_beam_size": args.beam_size,
        "best_metric": "loss" if args.dev_beam_size == 0 else "bleu",
        "micro_batch": 6144 if device.type == "cpu" else 16384,
    }
    vars(args).update({name: value for name, value in derived.items() if getattr(args, name) is None})
    for wrong, message in [
        (max(len(args.nlayer), len(args.word_drop)) > 2, "--nlayer and --word_drop take one number, or two"),
        (len(args.betas) != 2, "--betas takes two numbers"),
        (args.attn_hsize % args.nhead, f"--nhead {args.nhead} does not divide the width {args.attn_hsize}"),
        ((args.max_len or 0) > text.LONGEST_SENTENCE, f"--max_len is at most {text.LONGEST_SENTENCE}"),
        (not 0.98 <= args.character_coverage <= 1, "--character_coverage is from 0.98 to 1"),
        (args.length_penalty > 10, "--length_penalty is at most 10"),
        (args.max_unk_share is not None and not args.use_unk, "--max_unk_share needs --use_unk"),
        (max(args.dss_ws or 0, args.dss_rm or 0) > 1, "--dss_ws and --dss_rm are shares, from 0 to 1"),
        (args.dss_rm and not args.dss_ws, "--dss_rm needs --dss_ws"),
        (args.report_eva and not args.batch_report, "--report_eva needs --batch_report"),
        (args.best_metric in ("bleu", "chrf") and not args.dev_beam_size, "that --best_metric needs --dev_beam_size"),
        ((args.nbest or 0) > args.beam_size, f"--nbest {args.nbest} needs a --beam_size at least as large"),
        (args.share_emb and args.src_emb and args.tgt_emb not in (None, args.src_emb), "--share_emb has one embedding"),
    ]:
        if wrong:
            raise InputError(message)
    args.nlayer = [args.nlayer[0], args.nlayer[-1]]
    return args


# Model ---------------------------------------------------------------------------------------------------------------

FORBIDDEN_LOGIT = -50.0  # no probability in fp32, yet every loss stays finite


class Attention(nn.Module):
    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.heads, self.drop = args.nhead, args.attn_drop
        self.query = nn.Linear(args.isize, args.attn_hsize, bias=not args.ease_optimization)
        self.key_value = nn.Linear(args.isize, 2 * args.attn_hsize, bias=not args.ease_optimization)
        self.out = nn.Linear(args.attn_hsize, args.isize, bias=not args.ease_optimization)

    def remember(self, x: Tensor, tokens: Packed | Beams) -> Memory:
        keys, values = tokens.split_heads(self.key_value(x), self.heads, parts=2)  # (B, H, T, E)
        return tokens.memory(keys, values)

    def forward(self, x: Tensor, tokens: Packed | Beams, memory: Memory | None = None) -> Tensor:
        """(N, D) -> (N, D). Without a memory, x attends to itself."""
        (queries,) = tokens.split_heads(self.query(x), self.heads)  # (B, H, T, E)
        memory = self.remember(x, tokens) if memory is None else memory
        return self.out(tokens.merge_heads(attend(queries, memory, self.drop if self.training else 0.0)))


class FeedForward(nn.Module):
    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.drop = args.act_drop
        self.up = nn.Linear(args.isize, args.ff_hsize)
        self.down = nn.Linear(args.ff_hsize, args.isize, bias=not args.ease_optimization)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(dropout(self.up(x).relu_(), self.drop, self.training))


class Sublayer(nn.Module):
    """With y = LayerNorm(x), order v1 gives y + dropout(block(y)), and v2 gives x + dropout(block(y))."""

    def __init__(self, args: Namespace, block: nn.Module) -> None:
        super().__init__()
        self.drop, self.pre_norm = args.drop, args.computation_order == "v2"
        self.norm = nn.LayerNorm(args.isize, eps=1e-6)
        self.block: Any = block

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        y = self.norm(x)
        return dropout(self.block(y, *context), self.drop, self.training, add_to=x if self.pre_norm else y)


class EncoderLayer(nn.Module):
    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.self_attention = Sublayer(args, Attention(args))
        self.feed_forward = Sublayer(args, FeedForward(args))

    def forward(self, x: Tensor, source: Packed) -> Tensor:
        return self.feed_forward(self.self_attention(x, source))


class DecoderLayer(nn.Module):
    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.self_attention = Sublayer(args, Attention(args))
        self.cross_attention = Sublayer(args, Attention(args))
        self.feed_forward = Sublayer(args, FeedForward(args))

    def forward(self, x: Tensor, target: Packed | Beams, memory: Memory) -> Tensor:
        x = self.self_attention(x, target)
        return self.feed_forward(self.cross_attention(x, target, memory))


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(N,) -> (N, D): dimension 2k is sin(position / 10000^(2k / D)), and 2k + 1 its cosine."""
    angles = positions[:, None] * 10000 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width]


class Transformer(nn.Module):
    """Training and search run the same `decode`, so an edit to a layer reaches both."""

    forbidden: Tensor

    def __init__(self, args: Namespace, vocabularies: Sequence[Vocabulary]) -> None:
        super().__init__()
        self.args, self.vocabularies = args, vocabularies
        source, target = vocabularies
        self.source_embedding = nn.Embedding(len(source), args.isize)
        self.target_embedding = self.source_embedding if args.share_emb else nn.Embedding(len(target), args.isize)
        self.encoder = nn.ModuleList(EncoderLayer(args) for _ in range(args.nlayer[0]))
        self.decoder: Any = nn.ModuleList(DecoderLayer(args) for _ in range(args.nlayer[1]))
        self.encoder_norm = nn.LayerNorm(args.isize, eps=1e-6) if args.norm_output else nn.Identity()
        self.decoder_norm = nn.LayerNorm(args.isize, eps=1e-6) if args.norm_output else nn.Identity()
        self.classifier = nn.Linear(args.isize, len(target))
        if args.bindDecoderEmb:
            self.classifier.weight = self.target_embedding.weight
        unsmoothed = [] if args.use_fast_loss else [PAD]
        self.smoothing = LabelSmoothing(
            len(target), args.label_smoothing, unsmoothed, target.forbidden, kl=not args.use_fast_loss
        )
        self.register_buffer("forbidden", torch.tensor(target.forbidden, dtype=torch.long), persistent=False)
        self.initialize()

    @torch.no_grad()
    def initialize(self) -> None:
        """Lipschitz initialisation (Xu et al. 2020), which lets deep post-norm stacks converge."""
        modules: list[nn.Linear | nn.Embedding] = [each for each in self.modules() if isinstance(each, nn.Linear)]
        for module in (*modules, self.source_embedding, self.target_embedding):  # last, since they may be tied
            rows, columns = module.weight.shape
            if not self.args.lipschitz_initialization:
                bound = math.sqrt(6 / (rows + columns))
            elif isinstance(module, nn.Embedding):
                bound = self.args.lipschitz_scale * math.sqrt(2 / (rows + columns))
            else:
                bound = self.args.lipschitz_scale / math.sqrt(columns)
            module.weight.uniform_(-bound, bound)
            if isinstance(module, nn.Embedding):
                module.weight[PAD] = 0
            elif module.bias is not None:
                module.bias.zero_()

    @property
    def device(self) -> torch.device:
        return self.classifier.weight.device

    def embed(self, table: nn.Embedding, tokens: Packed | Beams, word_drop: float) -> Tensor:
        x = table(tokens.ids) * math.sqrt(self.args.isize)  # (N, D)
        if self.training and word_drop:  # a blanked token keeps only its position
            x = x * (torch.rand(len(x), 1, device=x.device) >= word_drop)
        return dropout(x + sinusoids(tokens.positions, self.args.isize), self.args.drop, self.training)

    def encode(self, source: Packed) -> list[Memory]:
        """The keys and values that each decoder layer reads from the source."""
        x = self.embed(self.source_embedding, source, self.args.word_drop[0])
        for layer in self.encoder:
            x = layer(x, source)
        x = self.encoder_norm(x)
        return [layer.cross_attention.block.remember(x, source) for layer in self.decoder]

    def decode(self, target: Packed | Beams, memories: Sequence[Memory]) -> Tensor:
        x = self.embed(self.target_embedding, target, self.args.word_drop[-1])
        for layer, memory in zip(self.decoder, memories, strict=True):
            x = layer(x, target, memory)
        return self.decoder_norm(x)  # (N, D)

    def forward(self, batch: Batch) -> Tensor:
        return self.decode(batch.target, self.encode(batch.source))

    def logits(self, states: Tensor) -> Tensor:
        return self.classifier(states).index_fill_(1, self.forbidden, FORBIDDEN_LOGIT)  # (N, V)


# Loss and optimisers -------------------------------------------------------------------------------------------------


def training_loss(model: Transformer, batch: Batch) -> tuple[Tensor, Tensor]:
    """The sum to minimise, and each token's loss (N,) to log. The loop divides by the update's tokens."""
    states = model(batch)  # (N, D)
    if model.args.fused_loss:
        return model.smoothing.fused(states, model.classifier, batch.gold)
    losses = model.smoothing(model.logits(states), batch.gold)  # (N,)
    return losses.sum(), losses.detach()


def make_optimizers(model: Transformer, args: Namespace) -> list[torch.optim.Optimizer]:
    """The loop sets their learning rates."""
    trained = [param for param in model.parameters() if param.requires_grad]
    adam: dict[str, Any] = {"betas": tuple(args.betas), "eps": 1e-9, "amsgrad": args.use_ams, "fused": True}
    if args.optimizer == "adam":
        return [torch.optim.Adam(trained, weight_decay=args.weight_decay, **adam)]
    layers = [*model.encoder.parameters(), *model.decoder.parameters()] if args.optimizer == "muon" else []
    return adamw_and_muon(trained, layers, args.weight_decay, **adam)


def learning_rate(args: Namespace, update: int) -> float:
    peak = (args.isize * max(1, args.warm_step)) ** -0.5 if args.lr is None else args.lr
    return args.lr_scale * peak * schedules.share_of_peak(args.schedule, update, args.warm_step, args.decay_steps)


# Search --------------------------------------------------------------------------------------------------------------

SEARCH_BUDGET = 3  # times micro_batch: a search holds no activations for a backward pass


class Hypothesis(NamedTuple):
    ids: list[int]
    score: float


def ensemble_log_probs(logits: Sequence[Tensor]) -> Tensor:
    """The log of the mean of the models' probabilities, (N, V)."""
    each = [x.float().log_softmax(-1) for x in logits]
    return each[0] if len(each) == 1 else torch.stack(each).logsumexp(0) - math.log(len(each))


def length_limits(source_lengths: Tensor, output_ratio: float | None) -> Tensor:
    """(B,) -> (B,): Neutron's limit, or more for a target language that takes far more tokens."""
    usual = source_lengths + (source_lengths // 4).clamp(min=64)
    by_ratio = (source_lengths * (output_ratio or 0)).clamp(max=text.LONGEST_SENTENCE)
    return usual.maximum(by_ratio.long())


def beam_search(
    ensemble: Sequence[Transformer], sources: Sequence[list[int]], width: int, alpha: float, nbest: int
) -> list[list[Hypothesis]]:
    """Each step keeps the best of the live hypotheses' extensions and of the finished ones."""
    device, target = ensemble[0].device, ensemble[0].vocabularies[1]
    source = pack_sources(sources, device)
    memories = [model.encode(source) for model in ensemble]
    beams = [Beams(torch.full((len(sources),), SOS, device=device)) for _ in ensemble]
    never = torch.tensor(target.never_emitted, device=device)
    choices = min(width, len(target) - len(never))
    limits = length_limits(source.real.sum(1), ensemble[0].args.output_ratio)  # (B,) each sentence has its own
    sentences = torch.arange(len(sources), device=device)  # (B,) those still being searched
    history = torch.zeros(len(sources), 1, 0, dtype=torch.long, device=device)  # (B, K, T)
    sums, lengths = torch.zeros(2, len(sources), 1, device=device)  # (B, K) log p, and tokens with <eos>
    finished = torch.zeros_like(sums, dtype=torch.bool)
    carry_on = F.pad(sums.new_zeros(1), (0, choices - 1), value=-math.inf)  # a finished one has one free extension
    results: list[list[Hypothesis]] = [[] for _ in sources]
    while len(sentences):
        logits = [model.logits(model.decode(beams[n], memories[n])) for n, model in enumerate(ensemble)]
        log_probs, ids = ensemble_log_probs(logits).index_fill_(1, never, -math.inf).topk(choices)
        log_probs = torch.where(finished[..., None], carry_on, log_probs.view(*sums.shape, -1))  # (B, K, choices)
        extended, lengths = sums[..., None] + log_probs, lengths + ~finished
        ranked = (extended / ((5 + lengths[..., None]) / 6) ** alpha).flatten(1)
        scores, best = ranked.topk(min(width, ranked.size(1)))  # (B, K)
        parents = best // choices
        sums, lengths = extended.flatten(1).gather(1, best), lengths.gather(1, parents)
        ids = ids.view(len(sentences), -1).gather(1, best).masked_fill(finished.gather(1, parents), EOS)
        history = torch.cat([history.take_along_dim(parents[..., None], dim=1), ids[..., None]], dim=2)
        finished = ids == EOS

        # Without a length penalty scores only fall, so nothing can overtake finished leaders.
        done = finished[:, : width if alpha else nbest].all(1) | (history.size(2) >= limits)
        kept = (~done).nonzero()[:, 0] if done.any() else None
        if kept is not None:
            for index, rows, values in zip(*(x[done].tolist() for x in (sentences, history, scores)), strict=True):
                found = [Hypothesis(row[: [*row, EOS].index(EOS)], v) for row, v in zip(rows, values, strict=True)]
                results[index] = found[:1] + [each for each in found[1:nbest] if each.score > -math.inf]
            state = sentences, limits, history, sums, lengths, finished
            sentences, limits, history, sums, lengths, finished = (x[kept] for x in state)
            memories = [[memory.select(kept) for memory in each] for each in memories]
        for each in beams:
            each.advance(parents, ids, kept)
    return results


# Evaluation ----------------------------------------------------------------------------------------------------------


def in_batches(
    work: Callable[[Sequence[Any]], list[Any]],
    items: Sequence[Any],
    length: Callable[[Any], int],
    budget: int,
    model: Transformer,
    world: World,
    watch: Callable[[Iterable[Any]], Iterable[Any]],
) -> list[Any]:
    """`work` on batches of similar lengths, shared among the processes. One result an item, in the items' order."""

    def do_share(mine: Sequence[Any]) -> list[Any]:
        eager = compiling.eager(model.args.compile)
        with eager, torch.inference_mode(), precision.autocast(model.args.precision, model.device):
            return [result for batch in watch(list(micro_batches(mine, length, budget))) for result in work(batch)]

    order = sorted(range(len(items)), key=lambda index: length(items[index]))
    results = dict(zip(order, world.map(do_share, [items[index] for index in order]), strict=True))
    return [results[index] for index in range(len(items))]


def with_bar(batches: Iterable[Any]) -> Iterable[Any]:
    return progress(batches, "running", "batches")


def translate(
    ensemble: Sequence[Transformer],
    sources: Sequence[Source],
    world: World,
    width: int,
    nbest: int = 1,
    watch: Callable = with_bar,
) -> list[list[Translation]]:
    """The best translations of each line, with their scores. A blank line has no sentences, and stays blank."""
    model, args = ensemble[0], ensemble[0].args

    def search(batch: Sequence[list[int]]) -> list[list[Translation]]:
        found = beam_search(ensemble, batch, width, args.length_penalty, nbest)
        return [[(model.vocabularies[1].decode(ids), score) for ids, score in each] for each in found]

    all_sentences = [ids for source in sources for ids in source]
    budget = SEARCH_BUDGET * args.micro_batch // width
    results = iter(in_batches(search, all_sentences, lambda ids: len(ids) + 2, budget, model, world, watch))
    # A search that a signal cut short gives None.
    return [paragraphs.join([next(results) or [] for _ in source], nbest) for source in sources]


def score_pairs(
    ensemble: Sequence[Transformer], pairs: Sequence[Pair], world: World, watch: Callable = with_bar
) -> list[list[float]]:
    """For each pair under teacher forcing: its summed loss, and how many of its tokens are not the argmax."""
    model = ensemble[0]

    def score(some: Sequence[Pair]) -> list[list[float]]:
        batch = Batch(some, model.device)
        log_probs = ensemble_log_probs([each.logits(each(batch)) for each in ensemble])  # (N, V)
        losses, wrong = model.smoothing(log_probs, batch.gold), log_probs.argmax(1) != batch.gold
        return torch.stack([batch.sum_by_pair(losses), batch.sum_by_pair(wrong.float())], dim=1).tolist()

    budget = model.args.micro_batch // 4  # unlike a training pass, this one holds all its logits
    return in_batches(score, pairs, Pair.length, budget, model, world, watch)


def evaluate(
    ensemble: Sequence[Transformer], dev: DevSet, world: World, width: int, run: Run | None = None
) -> dict[str, Any] | None:
    """Loss and error, and with a beam also BLEU and chrF. None if a signal to the run cut it short."""
    model = ensemble[0]
    watch = run.until_signal if run else with_bar
    scores = score_pairs(ensemble, dev.pairs, world, watch)
    sources = dev.sources(model.vocabularies[0], model.args) if width else []
    translations = translate(ensemble, sources, world, width, watch=watch) if width else []
    if run and run.signalled():
        return None
    result: dict[str, Any] = scoring.per_token(scores, dev.pairs)
    if width:
        hypotheses = [best[0][0] for best in translations]
        result |= scoring.score(hypotheses, dev.references, model.args.bleu_tokenize)
        if model.vocabularies[1].kind == "ids":  # not to be compared with a score over words
            result["bleu_signature"] += "|over:ids"
    return result | {"n": len(dev.references)}


# Training ------------------------------------------------------------------------------------------------------------

CURVES = ("train_loss", "loss"), ("error",), ("bleu", "chrf"), ("lr",)


def train_step(
    model: Transformer, gradients: Gradients, batches: Sequence[list[Pair]], lr: float, world: World
) -> tuple[Tensor, Tensor]:
    """One update on the given batches. Returns the summed loss of each, and the gradient norm, both global."""
    args = model.args
    update = [(pair, number) for number, batch in enumerate(batches) for pair in batch]
    update.sort(key=lambda item: item[0].length())
    tokens = sum(len(pair.target) + 1 for pair, _ in update)
    batch_losses = torch.zeros(len(batches), device=world.device)

    gradients.zero()
    for some in micro_batches(share_of(update, world.rank, world.size), lambda x: x[0].length(), args.micro_batch):
        pairs, numbers = zip(*some, strict=True)
        batch = Batch(pairs, world.device)
        with precision.autocast(args.precision, world.device):
            loss, token_losses = training_loss(model, batch)
        gradients.scale(loss / tokens).backward()
        batch_losses.index_add_(0, to_device(np.array(numbers), world.device), batch.sum_by_pair(token_losses))

    gradients.exchange()
    norm = gradients.clip(args.clip_grad_norm)
    gradients.step(norm, lr)
    return world.sum(batch_losses), norm


def limit_reached(args: Namespace, step: int, stream: UpdateStream, tally: Tally) -> str | None:
    if limit := schedules.step_limit(step, args.max_steps, args.decay_steps):
        return limit
    if stream.exhausted:
        return f"maxrun {args.maxrun}"
    if args.earlystop is not None and tally.epochs_without_gain >= args.earlystop:
        return f"earlystop: no dev gain in {tally.epochs_without_gain} epochs"
    return None


def validate(run: Run, model: Transformer, dev: DevSet, stream: UpdateStream, tally: Tally) -> None:
    """Record the dev metrics, count patience, and keep the model wherever it is the best."""
    args, began = model.args, time.perf_counter()
    result = evaluate([model.eval()], dev, run.world, args.dev_beam_size, run)
    if result is None:
        return
    better = [key for key, metric in scoring.METRICS.items() if key in result and run.improves(metric, result[key])]
    trained = tally.count_patience(bool(better), stream.epoch_ended)
    tally.note_validation(run.step, time.perf_counter() - began)
    run.record("valid", {"epoch": stream.epoch} | trained | result)
    if not (run.step or args.init_from):
        return  # an untrained model sets the marks, but is not worth keeping

    best_metric = scoring.METRICS[args.best_metric]
    if run.improves(scoring.choosing_best(best_metric), scoring.headline(best_metric, result)):
        run.keep("best")
        if args.n_keep_best > 1 or not args.save_auto_clean:
            run.keep("top-", limit=args.n_keep_best if args.save_auto_clean else None)
    for key in set(better) - {args.best_metric}:
        run.keep(f"best-{key}")
    if stream.epoch_ended and trained:
        if run.improves(scoring.TRAIN_LOSS, trained["epoch_train_loss"]):
            run.keep("best-train_loss")
        if args.epoch_save:
            run.keep(f"epoch-{stream.epoch}")


def starting_model(args: Namespace, vocabularies: list[Vocabulary], start: models.Stored | None) -> Transformer:
    """Initialised, then given the weights of `init_from`, then pretrained embeddings. A resumed run has its own."""
    torch.manual_seed(args.seed)
    model = Transformer(args, vocabularies)
    if start:
        checkpoints.load_weights(model, start.weights, start.path)
    tables = model.source_embedding.weight, model.target_embedding.weight
    for table, vocabulary, path in zip(tables, vocabularies, (args.src_emb, args.tgt_emb), strict=True):
        if path and not (start and start.resumed):
            scale = args.isize**-0.5 if args.scale_down_emb else 1.0
            table.data.copy_(neutron.read_embeddings(path, vocabulary, args.isize, args.encoding) * scale)
    for table, frozen in zip(tables, (args.freeze_srcemb, args.freeze_tgtemb), strict=True):
        if frozen:
            table.requires_grad_(False)
    return model


def train(args: Namespace, world: World) -> None:
    with Run(args, world, __file__, task="nmt") as run:
        start = models.starting_point(args, run.saved, run.folder, ARCHITECTURE, __file__)
        complete(args, world.device)
        sources = data.Data(args, run.first_format)
        digests = world.on_main(lambda: sources.digests(resuming=bool(run.saved)))
        if run.saved:
            defaults.keep_settled(args, run.saved)
        if run.saved and args.resume != "force":
            run.check(digests, MAY_CHANGE)  # another experiment is refused before its data is prepared
        vocabularies, corpus, dev = sources.prepare(world, start)
        if not run.saved:
            defaults.settle(args, corpus, start)
        run.check(digests | sources.overlap(corpus), MAY_CHANGE, validation=(*sources.dev_inputs, *SCORED_WITH))

        model = starting_model(args, vocabularies, start).to(world.device)
        del start
        if args.compile:
            compiling.compile_each([*model.encoder, *model.decoder])
        gradients = Gradients(make_optimizers(model, args), world, precision.resolve(args.precision, world.device))
        stream, tally = UpdateStream(corpus.batch_tokens, args, world.device), Tally(world)
        run.start(model, models.carried(vocabularies), CURVES, gradients=gradients, stream=stream, tally=tally)
        if run.scored_anew:
            tally.restart_patience()
            validate(run, model, dev, stream, tally)

        while True:
            reporting = args.report_eva and run.step % args.batch_report == 0
            ending = stream.epoch_ended or limit_reached(args, run.step, stream, tally)
            if (reporting or ending) and tally.validated_step != run.step:
                validate(run, model, dev, stream, tally)
            # If a signal cut the last validation short, the run is not finished yet.
            limit = limit_reached(args, run.step, stream, tally) if tally.validated_step == run.step else None
            if limit or run.must_stop():
                break
            if run.save_due:
                run.save()

            batches = stream.next_update()
            lr = learning_rate(args, run.step + 1)
            seed_noise(args.seed, run.step, world.rank)
            losses, norm = train_step(model.train(), gradients, [corpus.batch(each) for each in batches], lr, world)
            run.step += 1
            stream.note_losses(batches, losses)
            tokens = int(corpus.batch_tokens[batches].sum())
            tally.add({"train_loss": (losses.sum(), tokens), "grad_norm": norm}, norm, tokens)

            if args.batch_report and run.step % args.batch_report == 0:
                extras = {"lr": lr, "skipped_updates": gradients.skipped_updates()}
                run.record("train", {"epoch": stream.epoch} | tally.report() | extras)
            if args.save_every and run.step % args.save_every == 0 and stream.epoch >= args.epoch_start_checkpoint_save:
                run.keep("periodic-", limit=args.num_checkpoint)

        run.finish(limit)
        if limit and run.step > run.step_at_launch and world.is_main:
            show_result(run, model, dev)


def show_result(run: Run, model: Transformer, dev: DevSet) -> None:
    """Some dev translations by the last weights, the best metrics, and what to try next."""
    vocabulary = model.vocabularies[0]
    samples = dev.sources(vocabulary, model.args)[:3]
    translations = translate([model.eval()], samples, World(model.device), model.args.beam_size)
    sources = dev.texts or [vocabulary.decode(pair.source) for pair in dev.pairs[:3]]
    for source, best, references in zip(sources, translations, dev.references, strict=False):
        log.info("sample\n  source       %s\n  translation  %s\n  reference    %s", source, best[0][0], references[0])
    bests = {key: value for key, value in run.shelf.bests.items() if key in scoring.METRICS}
    log.info("best on validation: %s", describe(bests))
    if vocabulary.kind != "ids":  # such a model cannot read text
        log.info("next: %s", command.how_to_run(__file__, "predict", "--model", run.folder, stdin=sources[0]))


# From a notebook -----------------------------------------------------------------------------------------------------


def build(stored: models.Stored, args: Namespace, device: torch.device) -> Transformer:
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = Transformer(complete(stored.settings_under(args), device), stored.vocabularies)
    checkpoints.load_weights(model, stored.weights, stored.path)
    return model.to(device).eval()


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Transformer:
    """A checkpoint, run folder or Neutron model. `settings` are flags, such as `beam_size=5` or `src_vocab=path`."""
    args = config.parse(make_parser(), ["predict", *config.as_argv(settings)], "nmt", warn_unused=False)
    inputs.check_verb(args)
    if files := sorted(args.typed & {"model", "input", "output", "test_data"}):
        raise InputError(f"load does not take {files[0]}: predict takes a list of sentences, and returns one")
    return build(models.read(path, args, __file__), args, distributed.pick_device(device))


def predict(model: Transformer | Sequence[Transformer], items: Iterable[str]) -> list[Any]:
    """One translation for each item, by a model or an ensemble, searching as the (first) model's `args` say.

    With `nbest`, each is a list of `{"text", "score"}`.
    """
    ensemble = [model] if isinstance(model, Transformer) else list(model)
    if isinstance(items, str):
        raise TypeError("predict takes a list of sentences, not one string")
    first, args = ensemble[0], ensemble[0].args
    if not all(models.encode_alike(first.vocabularies, other.vocabularies) for other in ensemble):
        raise InputError("the models of an ensemble must have the same vocabularies")
    sources = streams.encode_sources(list(items), 1, first.vocabularies[0], args, "items", Skipped())
    results = translate(ensemble, sources, World(first.device), args.beam_size, args.nbest or 1)
    return [streams.as_nbest(best) if args.nbest else best[0][0] for best in results]


# The other verbs -----------------------------------------------------------------------------------------------------


def load_ensemble(args: Namespace, world: World) -> list[Transformer]:
    return [build(stored, args, world.device) for stored in models.read_all(args, __file__)]


def run_prepare(args: Namespace, world: World) -> None:
    start = models.starting_point(args, None, Path(), ARCHITECTURE, __file__)
    data.Data(complete(args, world.device)).prepare(world, start)
    log.info("the data is ready in %s", args.cache_dir)


def run_eval(args: Namespace, world: World) -> None:
    stored = models.read_all(args, __file__)
    ensemble = [build(model, args, world.device) for model in stored]
    dev = evaluation.chosen_set(args, stored)
    result = evaluate(ensemble, dev, world, ensemble[0].args.beam_size)
    command.write(args.output, world, [metrics.as_json(result or {})])


def run_predict(args: Namespace, world: World) -> None:
    ensemble = load_ensemble(args, world)
    first = ensemble[0]
    windows = streams.read_sources(args.input or args.test_data or "-", first.vocabularies[0], first.args)
    width = first.args.beam_size
    results = (best for sources in windows for best in translate(ensemble, sources, world, width, args.nbest or 1))
    lines = (json.dumps(streams.as_nbest(best), ensure_ascii=False) if args.nbest else best[0][0] for best in results)
    command.write(args.output, world, lines)


def run_score(args: Namespace, world: World) -> None:
    if not args.reference:
        raise InputError("score needs --input (translations) and --reference")
    result = scoring.score_files(args.input or "-", args.reference, args.bleu_tokenize, args.encoding)
    command.write(args.output, world, [metrics.as_json(result)])


def run_rank(args: Namespace, world: World) -> None:
    ensemble = load_ensemble(args, world)

    def fits(pair: Pair) -> bool:
        return max(map(len, pair)) <= text.LONGEST_SENTENCE

    def rank(pairs: Sequence[Pair]) -> list[float]:
        """Ranking is for dirty corpora, and must get through: a pair that is too long ranks last."""
        scores = iter(score_pairs(ensemble, list(filter(fits, pairs)), world))
        return [next(scores)[0] / (len(pair.target) + 1) if fits(pair) else math.inf for pair in pairs]

    windows = streams.read_pairs(args, ensemble[0].vocabularies)
    command.write(args.output, world, (f"{loss:.6f}" for pairs in windows for loss in rank(pairs)))


def write_model(stored: models.Stored, args: Namespace, world: World) -> None:
    if world.is_main:
        model = build(stored, args, torch.device("cpu"))
        models.write(args.output, stored, model, model.args, __file__)


def run_average(args: Namespace, world: World) -> None:
    write_model(models.average(models.read_all(args, __file__)), args, world)


def run_prune(args: Namespace, world: World) -> None:
    (stored,) = models.read_all(args, __file__)
    pairs = (pair for window in streams.read_pairs(args, stored.vocabularies) for pair in window)
    write_model(models.prune(stored, pairs, stored.settings["share_emb"]), args, world)


def run_export(args: Namespace, world: World) -> None:
    (model,) = load_ensemble(args, world)
    positions = sinusoids(torch.arange(2 * text.LONGEST_SENTENCE), model.args.isize)
    if world.is_main:
        export.to_ctranslate2(model.state_dict(), model.args, model.vocabularies, positions, args.output)


VERBS = {
    "train": train,
    "prepare": run_prepare,
    "eval": run_eval,
    "predict": run_predict,
    "score": run_score,
    "rank": run_rank,
    "average": run_average,
    "prune": run_prune,
    "export": run_export,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""

    def work(argv: Sequence[str]) -> None:
        args = config.parse(make_parser(), argv, "nmt")
        inputs.check_verb(args)
        neutron_flags.apply(args)
        with distributed.launch(args.device) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv)


if __name__ == "__main__":
    sys.exit(main())
