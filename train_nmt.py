"""Transformer translation, after Neutron (Xu and Liu 2019, arXiv 1903.07402). Manual: docs/nmt.md.

    python train_nmt.py --config demo
    python train_nmt.py --train_src train.en --train_tgt train.de --config multi30k --run_dir runs/mine
    torchrun --standalone --nproc_per_node 2 train_nmt.py --config multi30k --data_dir multi30k/tok
    python train_nmt.py predict --model runs/mine --input news.en --output news.de

Shapes: N tokens of a batch, packed with no padding; B sentences; D width; H heads; E head size; V target ids;
K hypotheses of a sentence; T tokens that they have so far; S keys of a sentence; Q its queries, which are its tokens
in training and its K newest ones in search.
"""

import functools
import itertools
import json
import math
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common import devices, distributed, gradients, schedules
from common.attention import Beams, KeyValues, Packed, attend
from common.batches import keyed_rng, micro_batches, seed_everything, seed_noise, shard
from common.cli import command, config, flags
from common.cli.errors import InputError
from common.cli.flags import Switch, amount, fraction, non_negative_int, optional, positive_float, positive_int
from common.cli.roles import DATA, FREE, LAUNCH, MODEL, TRAINING, VALIDATION, Role
from common.cli.shared import add_run_flags
from common.devices import compilable
from common.distributed import World
from common.dropout import dropout
from common.evaluation import Patience, map_by_length
from common.loading import Loader
from common.logs import Tally, describe, log
from common.losses import LossTerms
from common.optim import Muon
from common.run import Run
from common.smoothing import LabelSmoothing
from common.storage import checkpoints, records, stored, test_scores
from common.storage.test_scores import Scored
from tasks.nmt import (
    checkpoint_io,
    consensus,
    eval_set,
    export,
    fused_loss,
    paragraphs,
    predict_io,
    scoring,
    tags,
    text,
    weights,
)
from tasks.nmt.augmenting import Augmenter
from tasks.nmt.batch import Batch, Example, examples_of, pack_sources
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.data import defaults
from tasks.nmt.data.dataset import Dataset
from tasks.nmt.data.mixture import Mixture
from tasks.nmt.dev import DevSet
from tasks.nmt.embeddings import read_embeddings
from tasks.nmt.fused_loss import FORBIDDEN_LOGIT
from tasks.nmt.neutron import flags as neutron_flags
from tasks.nmt.paragraphs import Source, Translation
from tasks.nmt.text import Pair
from tasks.nmt.updates import Update, UpdateStream
from tasks.nmt.vocabulary import EOS, PAD, SOS, Vocabulary

# Flags ---------------------------------------------------------------------------------------------------------------
# A new flag needs no `role`. Giving it one (common/cli/roles.py) lets runs that differ in it share their cache.


def id_or_auto(value: str) -> str:
    if value.lower() not in ("auto", "none") and not value.isdecimal():
        raise ArgumentTypeError(f"{value!r} is not an id, auto or none")
    return value.lower()


def alpha_or_avg(value: str) -> float | str:
    return (
        "avg" if value.lower() == "avg" else flags.number(float, "avg, or from 0 to 10", lambda x: 0 <= x <= 10)(value)
    )


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__, list(VERBS))
    training = "train prepare"
    with_model = "train prepare eval predict rank average prune export"
    # What a verb that refuses a flag says.
    use_input = "the text to translate or score is --input"
    use_train_src = "the text to train on is --train_src and --train_tgt"
    kept_by_model = "a model keeps those that it was trained with"
    drops_nothing = "every line is read, and none is dropped or cut"
    # fmt: off
    flag = parser.group("models", "eval predict rank average prune export")
    flag("--model", role=LAUNCH, reads=True, nargs="+",
         if_unread="to start from a model, give --init_from; to score one, use eval",
         help="checkpoint, run folder or Neutron .h5; several are an ensemble")
    flag = parser.group("input", "eval predict score rank prune")
    flag("--input", role=LAUNCH, reads=True, nargs="+", if_unread=use_train_src,
         help="source text, a table or Neutron data; for score, translations; eval and score take several; - is stdin")
    flag = parser.group("tags of the input", "eval predict rank")
    flag("--tag", role=LAUNCH, reads=False, type=tags.tag, nargs="+", if_unread="training has --corpus_tags",
         help="tag to put before each source, such as the target language; in eval, one for each set")
    flag = parser.group("references", "eval score rank prune")
    flag("--reference", role=LAUNCH, reads=True, nargs="+",
         if_unread=f"{use_train_src}; to score a model, use eval",
         help="target text, line for line; eval and score take several for each input, in the order of the inputs")
    flag = parser.group("output", "eval predict score rank average prune export")
    flag("--output", role=LAUNCH, writes=True, default="-", if_unread="a run is written to --run_dir",
         help="file to write, or for export a folder; - is standard output")
    flag = parser.group("kept translations", "eval")
    flag("--translations", role=LAUNCH, writes=True, nargs="+", if_unread="predict writes to --output",
         help="also write the translations that are scored, to one file for each set")

    flag = parser.group("data", "train prepare eval")
    flag("--train_src", role=FREE, reads=True, nargs="+",
         help="source text of each corpus, a sentence a line; or a TSV, CSV or JSON-lines table; may be compressed")
    flag("--train_tgt", role=FREE, reads=True, nargs="+",
         help="translation of each --train_src, line for line [the table itself]")
    flag("--dev_src", role=FREE, reads=True, nargs="+", if_unread=use_input,
         help="source text or table of each set to validate on [--dev_size pairs of each corpus]")
    flag("--dev_tgt", role=FREE, reads=True, nargs="+", if_unread=use_input,
         help="translation of each --dev_src, line for line [the table itself]")
    flag("--dev_tags", role=VALIDATION, reads=False, type=tags.tag, nargs="+", if_unread="give --tag",
         help="tag of each dev set, or none [that of its corpus]")
    # A larger one would hold out pairs that the model of --init_from was trained on.
    flag("--dev_size", role=DATA | Role.INHERITED, type=positive_int, default=1000,
         help="most pairs to hold out without a dev set; never over 1 in 20")
    flag("--data_dir", role=FREE, reads=True, nargs="+",
         help="folder of each corpus, with training and dev text named <set>[.*].<lang>[.gz], or tables")
    flag("--train_set", role=FREE, reads=False, nargs="+", default=["train"],
         help="names of the training set in --data_dir; the first that is found counts")
    flag("--dev_set", role=FREE, reads=False, nargs="+", default=["dev", "val", "valid"], if_unread=use_input,
         help="names of the dev set in --data_dir; the first that is found counts")
    flag("--train_data", role=FREE, reads=True, help="Neutron .h5 data in place of training text; its batches are kept")
    flag("--dev_data", role=FREE, reads=True, if_unread=use_input, help="Neutron .h5 data in place of dev text")
    flag("--demo_pairs", role=TRAINING, type=optional(positive_int),
         help="train on this many synthetic pairs if no data is named")
    flag = parser.group("test data", "train prepare predict")
    flag("--test_data", role=FREE, reads=True, nargs="+", if_unread=use_input,
         help="source text to keep out of training; what predict reads without --input")

    flag = parser.group("languages and columns")
    flag("--src_lang", role=FREE | Role.CACHED, reads=False, default="en",
         help="source language: it names files in --data_dir and a table's column, and its rules split sentences")
    flag("--tgt_lang", role=FREE, reads=False, nargs="+", default=["de"],
         help="target language, which names files and a column likewise; several make a corpus and a tag each")
    flag("--columns", role=Role.CHECKED | Role.SCORED, reads=False, nargs=2,
         help="names or numbers of a table's source and target column [the languages, or source and target]")

    flag = parser.group("several corpora", training)
    flag("--corpus_tags", role=TRAINING, reads=False, type=tags.tag, nargs="+", if_unread="give --tag",
         help="reserved token before each corpus's sources, as de, de+bt or none [the target languages, if several]")
    flag("--corpus_weights", role=TRAINING, type=positive_float, nargs="+", default=[1.0],
         help="how often an epoch goes through each corpus")
    flag("--corpus_temperature", role=TRAINING, type=positive_float, default=1.0,
         help="T: a corpus's share follows weight * tokens^(1/T), so above 1 the small ones are repeated")

    flag = parser.group("vocabulary", with_model)
    flag("--tokenizer", role=DATA, type=str.lower, default="auto",
         choices=("auto", "sentencepiece", "bpe", "pieces", "words"),
         help="sentencepiece segments raw text; the others split at spaces, and join '@@ ', word marks or nothing")
    flag("--spm_model", role=LAUNCH, reads=True, nargs="+", help="SentencePiece model, or one for each side [learned]")
    flag("--src_vocab", role=LAUNCH, reads=True, help="Neutron .vcb file of the source, or of both sides")
    flag("--tgt_vocab", role=LAUNCH, reads=True, help="Neutron .vcb file of the target")
    flag("--use_unk", role=DATA | MODEL, action=Switch, default=True,
         help="unknown tokens become <unk>; if false they are dropped")

    flag = parser.group("preparation", training)
    flag("--vocab_size", role=DATA, type=optional(positive_int),
         help="most ids to learn, besides bytes and tags [8000 pieces, more for Chinese; 65536 words]")
    flag("--byte_fallback", role=DATA, action=Switch, default=True,
         help="add 256 ids for bytes, so that no character is unknown")
    flag("--grow_vocab", role=DATA, type=optional(non_negative_int),
         help="most pieces or words of the new text to add to the vocabulary of --init_from")
    flag("--spm_type", role=DATA, type=str.lower, choices=("bpe", "unigram"), default="bpe",
         help="SentencePiece algorithm")
    flag("--character_coverage", role=DATA, type=positive_float, default=1.0,
         help="share of characters kept, from 0.98 to 1")
    flag("--deduplicate", role=DATA, action=Switch, default=None, if_unread=drops_nothing,
         help="keep only one of the equal pairs of a corpus [false]")
    flag("--max_len", role=DATA, type=optional(positive_int), if_unread=drops_nothing,
         help="drop training pairs with a side of more tokens than this [only the outliers]")
    flag("--max_ratio", role=DATA, type=optional(positive_float), if_unread=drops_nothing,
         help="drop training pairs with one side over this many times as long as the other")
    flag("--max_unk_share", role=DATA, type=optional(fraction), if_unread=drops_nothing,
         help="drop training pairs with a side whose share of unknown tokens is above this")
    flag("--max_tokens_gpu", role=DATA, type=positive_int, default=6144,
         help="size of a batch, in source plus target tokens")
    flag("--max_sentences_gpu", role=DATA, type=positive_int, default=1024, help="most pairs in a batch")
    flag("--max_pad_tokens_sentence", role=DATA, type=non_negative_int, default=32,
         help="most tokens by which a batch's pairs differ")
    flag("--normal_tokens_vs_pad_tokens", role=DATA, type=positive_int, default=4,
         help="the lengths of a batch's pairs differ by at most 1 token in this many")

    flag = parser.group("model", with_model)
    flag("--isize", role=MODEL, type=positive_int, default=512, help="width of the embeddings and of every layer")
    flag("--ff_hsize", role=MODEL, type=optional(positive_int),
         help="hidden width of the feed-forward blocks [4 * isize]")
    flag("--nhead", role=MODEL, type=optional(positive_int), help="attention heads [isize // 64]")
    flag("--attn_hsize", role=MODEL, type=optional(positive_int), help="width of all heads together [isize]")
    flag("--nlayer", role=MODEL, type=positive_int, nargs="+", default=[6],
         help="layers of each stack, or of encoder and decoder")
    flag("--computation_order", role=MODEL, type=str.lower, choices=("v1", "v2"), default="v1",
         help="v1 is post-norm, and v2 is pre-norm")
    flag("--norm_output", role=MODEL, action=Switch, default=True, help="end each stack with a LayerNorm")
    flag("--ease_optimization", role=MODEL, action=Switch, default=True,
         help="no biases in attention or feed-forward output")
    flag("--bindDecoderEmb", role=MODEL, action=Switch, default=True, help="tie the classifier to the target embedding")
    flag("--share_emb", role=DATA | MODEL, action=Switch, help="one vocabulary and one embedding for both languages")

    flag = parser.group("initial weights and dropout", training)
    flag("--lipschitz_initialization", role=TRAINING, action=Switch, default=True,
         help="Lipschitz initialisation, for deep post-norm stacks; if false, Glorot uniform")
    flag("--lipschitz_scale", role=TRAINING, type=positive_float, default=1.0,
         help="factor on the bounds of the Lipschitz initialisation")
    flag("--src_emb", role=FREE, reads=True, if_unread=kept_by_model,
         help="pretrained source embeddings: text, or Neutron .h5")
    flag("--tgt_emb", role=FREE, reads=True, if_unread=kept_by_model,
         help="pretrained target embeddings: text, or Neutron .h5")
    flag("--scale_down_emb", role=TRAINING, action=Switch, default=True,
         help="divide pretrained embeddings by sqrt(isize)")
    flag("--freeze_srcemb", role=TRAINING, action=Switch,
         help="do not train the source embedding, nor what is tied to it")
    flag("--freeze_tgtemb", role=TRAINING, action=Switch,
         help="do not train the target embedding, nor what is tied to it")
    flag("--drop", role=TRAINING, type=fraction, default=0.1, help="dropout on embeddings and on each block's output")
    flag("--attn_drop", role=TRAINING, type=optional(fraction), help="dropout on attention weights [drop]")
    flag("--act_drop", role=TRAINING, type=optional(fraction), help="dropout inside feed-forward blocks [drop]")
    flag("--word_drop", role=TRAINING, type=fraction, nargs="+", default=[0.0],
         help="share of input tokens blanked: source, target")
    flag("--subword_drop", role=TRAINING, type=fraction, nargs="+", default=[0.0],
         help="subword sampling: chance that a piece is split in two, drawn anew each epoch: source, target")
    flag("--join_share", role=TRAINING, type=fraction, default=0.0,
         help="share of the pairs that are appended to another, for a corpus whose sentences are short")
    flag("--copy_share", role=TRAINING, type=fraction, default=0.0,
         help="share of the pairs that get rare source words in both sides, so that the model learns to copy names")
    flag("--unlike_share", role=TRAINING, type=fraction, default=0.0,
         help="share of the pairs, least like the dev references, to mark, so that the model writes like the rest")
    flag("--rdrop", role=TRAINING, type=amount, default=0.0,
         help="R-Drop's alpha, such as 5: two passes with their own dropout, held together by a KL term; 0 is off")

    flag = parser.group("loss", "train prepare eval rank average prune")
    flag("--label_smoothing", role=VALIDATION, type=fraction, default=0.1,
         help="share of each target spread over the other ids")
    flag("--use_fast_loss", role=VALIDATION, action=Switch, default=True,
         help="the loss is the cross-entropy; if false, the KL divergence, with no smoothing on <pad>")

    flag = parser.group("optimisation", training)
    flag("--forbidden_indexes", role=VALIDATION, reads=False, type=id_or_auto, nargs="+", if_unread=kept_by_model,
         help="target ids never to produce; auto: all that no training target holds")
    flag("--fused_loss", role=FREE, action=Switch, default=True,
         help="compute the loss without holding all logits, for as long as that gives the same result")
    flag("--tokens_optm", role=TRAINING, type=optional(positive_int),
         help="target tokens of an update, over all processes [25000, or 1/32 of an epoch if that is less]")
    flag("--optimizer", role=TRAINING, type=str.lower, choices=("adam", "adamw", "muon"), default="adam",
         help="optimiser; muon takes the hidden matrices, and leaves the rest to AdamW")
    flag("--betas", role=TRAINING, type=fraction, nargs="+", default=[0.9, 0.98],
         help="Adam's two decay rates, of the gradient and of its square")
    flag("--use_ams", role=TRAINING, action=Switch, help="use AMSGrad, Adam's variant with a running maximum")
    flag("--weight_decay", role=TRAINING, type=amount, default=0.0,
         help="with adam, an L2 penalty on the mean loss; else decoupled decay of the matrices")
    flag("--clip_grad_norm", role=TRAINING, type=amount, default=0.0,
         help="largest gradient norm of the mean loss; 0 is off")
    flag("--schedule", role=TRAINING, type=str.lower, choices=schedules.SHAPES, default="noam",
         help="shape of the learning rate after the warm-up")
    flag("--warm_step", role=TRAINING, type=optional(non_negative_int),
         help="updates of linear warm-up [8000, at most a tenth of maxrun epochs]")
    flag("--lr", role=TRAINING, type=optional(amount),
         help="peak learning rate, before lr_scale [1 / sqrt(isize * warm_step); with no warm_step, as for 8000]")
    flag("--lr_scale", role=TRAINING, type=amount, default=1.0, help="factor on the learning rate")
    flag("--decay_steps", role=TRAINING, type=optional(positive_int),
         help="update at which a linear or cosine rate reaches 0 [the end of the run]")
    flag("--dss_ws", role=TRAINING, type=optional(amount),
         help="dynamic sentence sampling: share of batches kept, such as 0.8")
    flag("--dss_rm", role=TRAINING, type=optional(amount),
         help="dynamic sentence sampling: share of the dropped batches that is reviewed, such as 0.1")

    flag = parser.group("limits, validation and kept models", training)
    flag("--maxrun", "--max_epochs", role=FREE, type=non_negative_int, default=128, help="most epochs in the whole run")
    flag("--earlystop", role=FREE, type=optional(positive_int), default=8,
         help="stop after this many epochs with no gain on the dev set, or none")
    flag("--batch_report", "--log_every", role=FREE, type=optional(positive_int), default=100,
         help="updates between training records, or none")
    flag("--valid_every", role=TRAINING, type=optional(positive_int),
         help="validate every so many updates instead of after each epoch; --earlystop then counts these")
    flag("--report_eva", role=TRAINING, action=Switch,
         help="validate every --batch_report updates, not only after each epoch")
    flag("--dev_beam_size", role=VALIDATION, type=optional(non_negative_int), if_unread="search has --beam_size",
         help="beam of validation; 0 skips BLEU and chrF [beam_size]")
    flag("--best_metric", role=TRAINING, type=str.lower, choices=list(scoring.METRICS),
         help="dev metric that chooses best.pth [bleu, or loss without BLEU]")
    flag("--n_keep_best", role=FREE, type=positive_int, default=1,
         help="above 1, keep this many of the latest best models, as top-<step>.pth")
    flag("--save_auto_clean", role=FREE, action=Switch, default=True,
         help="delete top-<step>.pth beyond --n_keep_best; if false, keep every best model")
    flag("--save_every", role=FREE, type=optional(positive_int), default=1500,
         help="updates between periodic-<step>.pth, or none")
    flag("--num_checkpoint", role=FREE, type=positive_int, default=4, help="how many of the periodic-<step>.pth stay")
    flag("--epoch_start_checkpoint_save", role=FREE, type=non_negative_int, default=1,
         help="first epoch that writes periodic-<step>.pth")
    flag("--epoch_save", role=FREE, action=Switch, help="keep every epoch as epoch-<n>.pth")

    flag = parser.group("search", "train prepare eval predict average prune")
    flag("--beam_size", role=TRAINING, type=positive_int, default=4, help="hypotheses for each sentence; 1 is greedy")
    flag("--length_penalty", role=VALIDATION, reads=False, type=alpha_or_avg, default=0.0,
         help="avg ranks by log p / length; a number is alpha in Neutron's log p / ((5 + length) / 6) ^ alpha")
    flag("--search", role=TRAINING, type=str.lower, choices=("beam", "sample", "mbr"), default="beam",
         help="mbr takes the sample that is most like the others by chrF; validation always has a beam")
    flag("--mbr_samples", role=TRAINING, type=positive_int, default=32, help="samples of a sentence to choose among")
    flag("--temperature", role=TRAINING, type=positive_float, default=1.0, help="divisor of the logits in sampling")
    flag("--top_k", role=TRAINING, type=optional(positive_int), help="sample among this many of the likeliest tokens")
    flag("--top_p", role=TRAINING, type=optional(positive_float),
         help="sample among the fewest tokens that together have this probability")
    flag("--output_ratio", role=VALIDATION, type=optional(positive_float),
         help="most tokens of a translation for each source token, where that raises the usual limit [from the data]")
    flag("--split_over", role=VALIDATION, type=optional(non_negative_int),
         help="lines of more tokens are translated sentence by sentence [0 if the training lines are sentences]")
    flag("--cut_over", role=VALIDATION, type=optional(positive_int),
         help="sentences of more tokens are translated in runs of words [1.5 times the longest in training]")
    flag = parser.group("scoring", "train prepare eval score average prune")
    flag("--bleu_tokenize", role=VALIDATION, type=str.lower, choices=scoring.TOKENIZERS, default="auto",
         help="BLEU's tokeniser; auto is 13a, zh or char, by the script; if_raw is auto, but none on tokenised text")
    flag = parser.group("prediction", "predict")
    flag("--nbest", role=LAUNCH, type=optional(positive_int),
         help="write this many translations of each line, with their scores, as JSON")
    flag("--samples", role=LAUNCH, type=optional(positive_int),
         help="write this many samples of each line, with their scores, as JSON")
    # fmt: on
    aliases = {"--max_steps": "--training_steps", "--init_from": "--fine_tune_m", "--compile": "--use_torch_compile"}
    micro_batch_unit = "source plus target tokens [CPU 6144, GPU 16384]"
    add_run_flags(parser, seed=666666, max_steps=100000, micro_batch_unit=micro_batch_unit, aliases=aliases)
    parser.verbs_of["seed"] += ["eval", "test", "predict"]  # for sampling
    neutron_flags.add(parser)
    return parser


def parse_args(argv: Sequence[str], warn_unused: bool = True) -> Namespace:
    args = config.parse(make_parser(), argv, "nmt", warn_unused)
    neutron_flags.apply(args)
    if len(args.nlayer) == 1:
        args.nlayer = 2 * args.nlayer
    return args


def finalize_args(args: Namespace, device: torch.device) -> Namespace:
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
    for name, value in derived.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    check_search(args)
    has_noise = max(args.drop, args.attn_drop, args.act_drop, *args.word_drop) > 0
    for is_wrong, message in [
        (max(len(args.nlayer), len(args.word_drop)) > 2, "--nlayer and --word_drop take one number, or two"),
        (len(args.subword_drop) > 2, "--subword_drop takes one number, or two"),
        (args.rdrop and not has_noise, "--rdrop needs dropout"),
        (args.valid_every and args.epoch_save, "--epoch_save needs a validation each epoch; leave out --valid_every"),
        (len(args.betas) != 2, "--betas takes two numbers"),
        (args.attn_hsize % args.nhead, f"--nhead {args.nhead} does not divide the width {args.attn_hsize}"),
        ((args.max_len or 0) > text.LONGEST_SENTENCE, f"--max_len is at most {text.LONGEST_SENTENCE}"),
        (not 0.98 <= args.character_coverage <= 1, "--character_coverage is from 0.98 to 1"),
        (args.max_unk_share is not None and not args.use_unk, "--max_unk_share needs --use_unk"),
        (max(args.dss_ws or 0, args.dss_rm or 0) > 1, "--dss_ws and --dss_rm are shares, from 0 to 1"),
        (args.dss_rm and not args.dss_ws, "--dss_rm needs --dss_ws"),
        (args.report_eva and not args.batch_report, "--report_eva needs --batch_report"),
        (args.best_metric in ("bleu", "chrf") and not args.dev_beam_size, "that --best_metric needs --dev_beam_size"),
        (args.share_emb and args.src_emb and args.tgt_emb not in (None, args.src_emb), "--share_emb has one embedding"),
    ]:
        if is_wrong:
            raise InputError(message)
    return args


def check_search(args: Namespace) -> None:
    """The settings of search, which may also change from one call of `predict` to the next."""
    is_sampling = args.samples or args.search != "beam"
    sampling_flags = sorted(args.typed & {"temperature", "top_k", "top_p"})
    for is_wrong, message in [
        ((args.nbest or 0) > args.beam_size, f"--nbest {args.nbest} needs a --beam_size at least as large"),
        (args.nbest and is_sampling, "--nbest needs --search beam; to draw several translations, give --samples alone"),
        (args.samples and args.search != "sample" and "search" in args.typed, "--samples needs --search sample"),
        (sampling_flags and not is_sampling, f"--{', --'.join(sampling_flags)}: for --search sample or mbr"),
        ("mbr_samples" in args.typed and args.search != "mbr", "--mbr_samples needs --search mbr"),
        ((args.samples or 0) > MOST_SAMPLES, f"a line may have {MOST_SAMPLES:,} samples at most"),
        (args.mbr_samples > consensus.MOST_SAMPLES, f"mbr compares {consensus.MOST_SAMPLES:,} samples at most"),
        ((args.top_p or 0) > 1, "--top_p is at most 1"),
    ]:
        if is_wrong:
            raise InputError(message)
    if args.verb != "train":
        flags.warn_of_idle(args, [(is_sampling, "beam_size", "the translations are sampled")])
    if args.verb in ("eval", "predict"):
        flags.warn_of_idle(args, [(not is_sampling, "seed", "nothing is sampled")])


# Model ---------------------------------------------------------------------------------------------------------------

PROBED_IDS = 64


class Attention(nn.Module):
    """Multi-head attention (Vaswani et al. 2017), (N, D) -> (N, D).

    For rotary or relative positions, use `tokens.query_positions` (B, Q) and `key_values.positions` (B, S). They hold
    in search too. `attend` takes an additive `bias`.
    """

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.heads = args.nhead
        self.drop = args.attn_drop
        self.query = nn.Linear(args.isize, args.attn_hsize, bias=not args.ease_optimization)
        self.key_value = nn.Linear(args.isize, 2 * args.attn_hsize, bias=not args.ease_optimization)
        self.out = nn.Linear(args.attn_hsize, args.isize, bias=not args.ease_optimization)

    def project_kv(self, x: Tensor, tokens: Packed | Beams) -> KeyValues:
        """The keys and values of these tokens; in search, after those of the tokens before them."""
        keys, values = tokens.split_heads(self.key_value(x), self.heads, parts=2)  # (B, H, Q, E)
        return tokens.key_values(keys, values)  # (B, H, S, E)

    def forward(self, x: Tensor, tokens: Packed | Beams, key_values: KeyValues | None = None) -> Tensor:
        """Without `key_values`, this is self-attention."""
        (queries,) = tokens.split_heads(self.query(x), self.heads)  # (B, H, Q, E)
        if key_values is None:
            key_values = self.project_kv(x, tokens)
        attended = attend(queries, key_values, self.drop if self.training else 0.0)  # (B, H, Q, E)
        return self.out(tokens.merge_heads(attended))


class FeedForward(nn.Module):
    """(N, D) -> (N, D), through one hidden layer."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.drop = args.act_drop
        self.up = nn.Linear(args.isize, args.ff_hsize)
        self.down = nn.Linear(args.ff_hsize, args.isize, bias=not args.ease_optimization)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.relu(self.up(x))  # (N, ff_hsize)
        return self.down(dropout(hidden, self.drop, self.training))


class Sublayer(nn.Module):
    """A block with its norm and its residual, (N, D) -> (N, D).

    Post-norm is written as Neutron has it: each sublayer begins with the norm that ends the one before.
    """

    def __init__(self, args: Namespace, block: nn.Module) -> None:
        super().__init__()
        self.drop = args.drop
        self.pre_norm = args.computation_order == "v2"
        self.norm = nn.LayerNorm(args.isize, eps=1e-6)
        self.block: Any = block

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        normed = self.norm(x)
        residual = x if self.pre_norm else normed
        return residual + dropout(self.block(normed, *context), self.drop, self.training)


class EncoderLayer(nn.Module):
    """(N, D) -> (N, D), over the source tokens."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.self_attention = Sublayer(args, Attention(args))
        self.feed_forward = Sublayer(args, FeedForward(args))

    def forward(self, x: Tensor, source: Packed) -> Tensor:
        x = self.self_attention(x, source)
        return self.feed_forward(x)


class DecoderLayer(nn.Module):
    """(N, D) -> (N, D), over the target tokens. `target` hides the future from the self-attention."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.self_attention = Sublayer(args, Attention(args))
        self.cross_attention = Sublayer(args, Attention(args))
        self.feed_forward = Sublayer(args, FeedForward(args))

    def forward(self, x: Tensor, target: Packed | Beams, encoded: KeyValues) -> Tensor:
        x = self.self_attention(x, target)
        x = self.cross_attention(x, target, encoded)
        return self.feed_forward(x)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(N,) -> (N, D): dimension 2k is sin(position / 10000^(2k / D)), and 2k + 1 its cosine."""
    frequencies = 10000 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[:, None] * frequencies  # (N, D / 2)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width]


class Transformer(nn.Module):
    """A batch -> the decoder's states (N, D). Training and search run the same `decode` and `logits`."""

    def __init__(self, args: Namespace, vocabularies: Sequence[Vocabulary]) -> None:
        super().__init__()
        self.args = args
        self.vocabularies = vocabularies
        source, target = vocabularies
        encoder_layers, decoder_layers = args.nlayer
        self.source_embedding = nn.Embedding(len(source), args.isize)
        self.target_embedding = self.source_embedding if args.share_emb else nn.Embedding(len(target), args.isize)
        self.encoder = nn.ModuleList(EncoderLayer(args) for _ in range(encoder_layers))
        self.decoder: Any = nn.ModuleList(DecoderLayer(args) for _ in range(decoder_layers))
        self.encoder_norm = nn.LayerNorm(args.isize, eps=1e-6) if args.norm_output else nn.Identity()
        self.decoder_norm = nn.LayerNorm(args.isize, eps=1e-6) if args.norm_output else nn.Identity()
        self.classifier = nn.Linear(args.isize, len(target))
        if args.bindDecoderEmb:
            self.classifier.weight = self.target_embedding.weight
        unsmoothed = [] if args.use_fast_loss else [PAD]
        self.smoothing = LabelSmoothing(
            len(target), args.label_smoothing, unsmoothed, target.forbidden, kl=not args.use_fast_loss
        )
        self.lines_sampled = 0  # by `predict`, whose random numbers go on from call to call
        self.initialize()

    @torch.no_grad()
    def initialize(self) -> None:
        """Lipschitz initialisation (Xu et al. 2020), which lets deep post-norm stacks converge."""
        modules: list[nn.Linear | nn.Embedding] = [module for module in self.modules() if isinstance(module, nn.Linear)]
        modules += [self.source_embedding, self.target_embedding]  # last, since the classifier may be tied to them
        for module in modules:
            rows, columns = module.weight.shape
            if not self.args.lipschitz_initialization:
                bound = math.sqrt(6 / (rows + columns))  # Glorot and Bengio 2010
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
        return self.source_embedding.weight.device

    def embed(self, table: nn.Embedding, tokens: Packed | Beams, word_drop: float) -> Tensor:
        """The tokens' ids and positions -> (N, D)"""
        x = table(tokens.ids) * math.sqrt(self.args.isize)
        if self.training and word_drop:  # a blanked token keeps only its position
            x = x * (torch.rand(len(x), 1, device=x.device) >= word_drop)
        x = x + sinusoids(tokens.positions, self.args.isize)
        return dropout(x, self.args.drop, self.training)

    def encode(self, source: Packed) -> list[KeyValues]:
        """The keys and values that each decoder layer reads from the source. Search projects them only once."""
        x = self.embed(self.source_embedding, source, self.args.word_drop[0])
        for layer in self.encoder:
            x = layer(x, source)
        x = self.encoder_norm(x)
        return [layer.cross_attention.block.project_kv(x, source) for layer in self.decoder]

    def decode(self, target: Packed | Beams, encoded: Sequence[KeyValues]) -> Tensor:
        """The state (N, D) from which each token's successor is predicted."""
        x = self.embed(self.target_embedding, target, self.args.word_drop[-1])
        for layer, key_values in zip(self.decoder, encoded, strict=True):
            x = layer(x, target, key_values)
        return self.decoder_norm(x)

    def forward(self, batch: Batch) -> Tensor:
        return self.decode(batch.target, self.encode(batch.source))

    def logits(self, states: Tensor) -> Tensor:
        """(N, D) -> (N, V)"""
        logits = self.classifier(states)
        return logits.index_fill(1, self.smoothing.forbidden, FORBIDDEN_LOGIT)

    def probe_input(self) -> list[list[list[int]]]:
        """Made-up pairs of ids, for the checks: two sources, each with two targets of one length."""
        rng = keyed_rng(0, "probe")
        source_ids = len(self.vocabularies[0])
        target_ids = self.smoothing.allowed.tolist()
        sources = [rng.integers(source_ids, size=length).tolist() for length in (6, 3)]
        return [[source, rng.choice(target_ids, size=4).tolist()] for source in sources for _ in range(2)]

    def probe(self, pairs: list[list[list[int]]]) -> Tensor:
        """Some logits under teacher forcing. A stored model holds them, and code that gives others does not load it."""
        batch = Batch([Pair(*pair) for pair in pairs], self.device)
        return self.logits(self(batch))[:, self.smoothing.allowed[:PROBED_IDS]]  # (N, PROBED_IDS)


# Loss and optimisers -------------------------------------------------------------------------------------------------


@compilable
def training_loss(model: Transformer, batch: Batch) -> dict[str, Tensor]:
    """Each term's sum over a micro-batch. Every term is trained, logged and plotted; its count is in `loss_counts`."""
    if model.args.rdrop:
        return rdrop_loss(model, batch)
    states = model(batch)  # (N, D)
    is_fused = model.args.fused_loss and not torch.compiler.is_compiling()  # the compiler fuses the plain one
    if is_fused and fused_loss.applies(model.smoothing, model.logits, model.classifier):
        total, token_losses = fused_loss.summed(model.smoothing, states, model.classifier, batch.gold)
    else:  # the same, and what runs once `logits` is edited or hooked
        token_losses = model.smoothing(model.logits(states), batch.gold)  # (N,)
        total = token_losses.sum()
    batch.token_losses = token_losses.detach()
    losses = {"token": total}
    return losses


def rdrop_loss(model: Transformer, batch: Batch) -> dict[str, Tensor]:
    """R-Drop (Liang et al. 2021): half of loss(p) + loss(q) + alpha * (KL(p || q) + KL(q || p)) / 2."""
    log_p = model.logits(model(batch)).float().log_softmax(1)  # (N, V)
    log_q = model.logits(model(batch)).float().log_softmax(1)  # under other dropout
    token_losses = (
        model.smoothing.of_log_probs(log_p, batch.gold) + model.smoothing.of_log_probs(log_q, batch.gold)
    ) / 2
    batch.token_losses = token_losses.detach()
    both_divergences = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum()
    return {"token": token_losses.sum(), "rdrop": model.args.rdrop * both_divergences / 4}


def loss_counts(model: Transformer, examples: Sequence[Example]) -> dict[str, float]:
    """What each term is a mean over, in this process's examples."""
    tokens = sum(len(example.target) + 1 for example in examples)  # with <eos>
    counts: dict[str, float] = {"token": tokens}
    if model.args.rdrop:
        counts["rdrop"] = tokens
    return counts


def peak_rate(args: Namespace) -> float:
    """Without `--lr`, that of Vaswani et al. 2017, equation 3."""
    peak = (args.isize * max(1, args.warm_step)) ** -0.5 if args.lr is None else args.lr
    return args.lr_scale * peak


def learning_rate(args: Namespace, update: int) -> float:
    """Of update 1, 2, ..."""
    return peak_rate(args) * schedules.lr_multiplier(args.schedule, update, args.warm_step, args.decay_steps)


def make_optimizers(model: Transformer, args: Namespace) -> list[Optimizer]:
    """They hold frozen parameters too, which have no gradient and so stay as they are until they thaw."""
    lr = peak_rate(args)
    adam: dict[str, Any] = {"lr": lr, "betas": tuple(args.betas), "eps": 1e-9, "amsgrad": args.use_ams, "fused": True}
    if args.optimizer == "adam":
        return [torch.optim.Adam(model.parameters(), weight_decay=args.weight_decay, **adam)]

    hidden_matrices = []
    if args.optimizer == "muon":
        layer_params = [*model.encoder.parameters(), *model.decoder.parameters()]
        hidden_matrices = [param for param in layer_params if param.ndim == 2]
    for_muon = set(hidden_matrices)
    rest = [param for param in model.parameters() if param not in for_muon]
    groups = [
        {"params": [param for param in rest if param.ndim == 2], "weight_decay": args.weight_decay},
        {"params": [param for param in rest if param.ndim != 2], "weight_decay": 0.0},  # biases and norms
    ]
    optimizers: list[Optimizer] = [torch.optim.AdamW(groups, **adam)]
    if hidden_matrices:
        optimizers.append(Muon(hidden_matrices, lr=lr, weight_decay=args.weight_decay))
    return optimizers


def make_schedulers(optimizers: Sequence[Optimizer], args: Namespace) -> list[LRScheduler]:
    """Each is stepped after every update. Any of `torch.optim.lr_scheduler` can take their place, or be added."""
    rate = functools.partial(learning_rate, args)
    return [schedules.Schedule(optimizer, rate, peak_rate(args)) for optimizer in optimizers]


# Search --------------------------------------------------------------------------------------------------------------

SEARCH_BUDGET = 3  # times micro_batch: a search holds no activations for a backward pass
MOST_SAMPLES = 10_000


class Hypothesis(NamedTuple):
    ids: list[int]
    score: float


def ensemble_log_probs(logits: Sequence[Tensor]) -> Tensor:
    """The log of the mean of the models' probabilities, (N, V)."""
    log_probs = [model_logits.float().log_softmax(-1) for model_logits in logits]
    if len(log_probs) == 1:
        return log_probs[0]
    return torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs))


def length_limits(source_lengths: Tensor, output_ratio: float | None) -> Tensor:
    """(B,) -> (B,): Neutron's limit, or more for a target language that takes far more tokens."""
    usual = source_lengths + (source_lengths // 4).clamp(min=64)
    by_ratio = (source_lengths * (output_ratio or 0)).clamp(max=text.LONGEST_SENTENCE)
    return usual.maximum(by_ratio.long())


def normalised(log_p: Tensor, lengths: Tensor, penalty: float | str) -> Tensor:
    """What translations are ranked by. Lengths count <eos>."""
    if isinstance(penalty, str):  # avg
        return log_p / lengths
    return log_p / ((5 + lengths) / 6) ** penalty  # Wu et al. 2016


def best_hypotheses(beam_ids: list[list[int]], beam_scores: list[float], nbest: int) -> list[Hypothesis]:
    """Of one sentence's final beam, which is sorted. A beam wider than the vocabulary has empty places."""
    outputs = [ids[: ids.index(EOS)] if EOS in ids else ids for ids in beam_ids]
    winner, *runners_up = map(Hypothesis, outputs, beam_scores)
    return [winner] + [hypothesis for hypothesis in runners_up[: nbest - 1] if hypothesis.score > -math.inf]


def beam_search(
    ensemble: Sequence[Transformer], sources: Sequence[list[int]], width: int, penalty: float | str, nbest: int
) -> list[list[Hypothesis]]:
    """The `nbest` translations of each source, ranked by their `normalised` log p.

    Each step keeps the best `width` of the live hypotheses' extensions and of the finished ones. K starts as 1, and
    B falls as sentences end. C is the number of next tokens that are tried for each hypothesis.
    """
    device = ensemble[0].device
    vocabulary = ensemble[0].vocabularies[1]
    never_emitted = torch.tensor(vocabulary.never_emitted, device=device)
    choices = min(width, len(vocabulary) - len(never_emitted))  # C
    source = pack_sources(sources, device)
    encoded = [model.encode(source) for model in ensemble]
    beams = [Beams(torch.full((len(sources),), SOS, device=device)) for _ in ensemble]

    sentences = torch.arange(len(sources), device=device)  # (B,) those still being searched
    limits = length_limits(source.real.sum(1), ensemble[0].args.output_ratio)  # (B,)
    history = torch.zeros(len(sources), 1, 0, dtype=torch.long, device=device)  # (B, K, T)
    log_p = torch.zeros(len(sources), 1, device=device)  # (B, K)
    lengths = torch.zeros_like(log_p)  # (B, K) with <eos>
    finished = torch.zeros_like(log_p, dtype=torch.bool)  # (B, K)
    # A finished hypothesis has one extension, which costs nothing.
    after_eos = F.pad(log_p.new_zeros(1), (0, choices - 1), value=-math.inf)  # (C,)
    results: list[list[Hypothesis]] = [[] for _ in sources]

    while len(sentences):
        # Extend each hypothesis by its likeliest tokens.
        logits = [model.logits(model.decode(beams[index], encoded[index])) for index, model in enumerate(ensemble)]
        log_probs = ensemble_log_probs(logits).index_fill_(1, never_emitted, -math.inf)  # (B * K, V)
        log_probs, ids = log_probs.topk(choices)  # (B * K, C)
        log_probs = torch.where(finished[..., None], after_eos, log_probs.view(*log_p.shape, choices))  # (B, K, C)
        extended_log_p = log_p[..., None] + log_probs
        lengths = lengths + ~finished

        # Keep the best of each sentence's K * C candidates.
        candidate_scores = normalised(extended_log_p, lengths[..., None], penalty).flatten(1)  # (B, K * C)
        scores, best = candidate_scores.topk(min(width, candidate_scores.size(1)))  # (B, K)
        parents = best // choices
        log_p = extended_log_p.flatten(1).gather(1, best)
        lengths = lengths.gather(1, parents)
        ids = ids.view(len(sentences), -1).gather(1, best)
        ids = ids.masked_fill(finished.gather(1, parents), EOS)
        history = torch.cat([history.take_along_dim(parents[..., None], dim=1), ids[..., None]], dim=2)
        finished = ids == EOS

        # Without a length penalty scores only fall, so nothing can overtake finished leaders.
        leaders = width if penalty else nbest
        done = finished[:, :leaders].all(1) | (history.size(2) >= limits)  # (B,)
        kept = None
        if done.any():
            done_beams = zip(sentences[done].tolist(), history[done].tolist(), scores[done].tolist(), strict=True)
            for sentence, beam_ids, beam_scores in done_beams:
                results[sentence] = best_hypotheses(beam_ids, beam_scores, nbest)
            kept = (~done).nonzero()[:, 0]
            sentences = sentences[kept]
            limits = limits[kept]
            history = history[kept]
            log_p = log_p[kept]
            lengths = lengths[kept]
            finished = finished[kept]
            encoded = [[key_values.select(kept) for key_values in layers] for layers in encoded]
        for model_beams in beams:
            model_beams.advance(parents, ids, kept)
    return results


class Draw(NamedTuple):
    """One sample that is to be made."""

    source: list[int]
    place: tuple[int, int, int]  # the numbers of its line, its sentence and itself, which key its random numbers


def sample_tokens(log_probs: Tensor, uniforms: Tensor, args: Namespace) -> Tensor:
    """(B, V) and random numbers (B,) -> ids (B,): after the temperature, among the top k, and of those the top p."""
    classes = log_probs.size(1)
    ids = torch.arange(classes, device=log_probs.device).expand_as(log_probs)
    if args.top_k or args.top_p:
        log_probs, ids = log_probs.topk(min(args.top_k or classes, classes))
    probs = (log_probs / args.temperature).softmax(1)
    if args.top_p:
        probs = probs * (probs.cumsum(1) - probs < args.top_p)
    cumulative = probs.cumsum(1)
    # The threshold is above 0 and at most the total, so it never falls on a token without probability.
    chosen = torch.searchsorted(cumulative, (1 - uniforms[:, None]) * cumulative[:, -1:])
    return ids.gather(1, chosen)[:, 0]


def sample(ensemble: Sequence[Transformer], draws: Sequence[Draw], args: Namespace) -> list[Hypothesis]:
    """A translation for each draw, scored by the untempered model. B falls as they end."""
    device = ensemble[0].device
    never_emitted = torch.tensor(ensemble[0].vocabularies[1].never_emitted, device=device)
    row_of = {source: row for row, source in enumerate(dict.fromkeys(tuple(draw.source) for draw in draws))}
    source = pack_sources([list(ids) for ids in row_of], device)  # each is encoded once
    rows = torch.tensor([row_of[tuple(draw.source)] for draw in draws], device=device)  # (B,)
    encoded = [[key_values.select(rows) for key_values in model.encode(source)] for model in ensemble]
    beams = [Beams(torch.full_like(rows, SOS)) for _ in ensemble]

    limits = length_limits(source.real.sum(1), ensemble[0].args.output_ratio)[rows]  # (B,)
    longest = int(limits.max())
    generators = [keyed_rng(args.seed, "sample", *draw.place) for draw in draws]
    uniforms = devices.to_device(np.stack([rng.random(longest, np.float32) for rng in generators]), device)  # (B, T)
    history = torch.full((len(draws), longest), EOS, device=device)  # (B, T)
    log_p = torch.zeros(len(draws), device=device)  # (B,)
    lengths = torch.zeros_like(log_p)
    live = torch.arange(len(draws), device=device)

    for position in range(longest):
        logits = [model.logits(model.decode(beams[index], encoded[index])) for index, model in enumerate(ensemble)]
        log_probs = ensemble_log_probs(logits).index_fill_(1, never_emitted, -math.inf)  # (B, V)
        ids = sample_tokens(log_probs, uniforms[live, position], args)
        history[live, position] = ids
        log_p[live] += log_probs.gather(1, ids[:, None])[:, 0]
        lengths[live] += 1

        done = (ids == EOS) | (position + 1 >= limits[live])
        kept = None
        if done.all():
            break
        if done.any():
            kept = (~done).nonzero()[:, 0]
            live = live[kept]
            encoded = [[key_values.select(kept) for key_values in layers] for layers in encoded]
        for model_beams in beams:
            model_beams.advance(torch.zeros_like(ids[:, None]), ids[:, None], kept)
    outputs = [ids[: ids.index(EOS)] if EOS in ids else ids for ids in history.tolist()]
    return list(map(Hypothesis, outputs, normalised(log_p, lengths, args.length_penalty).tolist()))


# Evaluation ----------------------------------------------------------------------------------------------------------


def translate(
    ensemble: Sequence[Transformer], sources: Sequence[Source], world: World, args: Namespace, first_line: int = 0
) -> list[list[Translation]]:
    """The translations of each line, with their scores, as `args` ask. A blank line has no sentences, and stays blank.

    Samples depend on the seed and the line's number, and not on its batch or process.
    """
    if args.search == "beam" and not args.samples:
        nbest = args.nbest or 1
        found = search_sentences(ensemble, sources, world, args)
        return [paragraphs.join(sentences, nbest) for sentences in found]

    chooses = args.search == "mbr" and not args.samples
    count = args.mbr_samples if chooses else args.samples or 1
    translations = []
    lines_at_once = max(1, MOST_SAMPLES // count)
    for start in range(0, len(sources), lines_at_once):
        some_sources = sources[start : start + lines_at_once]
        for sentences in sample_sentences(ensemble, some_sources, world, args, count, first_line + start):
            if chooses:
                translations.append(paragraphs.join([[consensus.choose(samples)] for samples in sentences], 1))
            else:
                translations.append(paragraphs.join_samples(sentences, count))
    return translations


def search_sentences(
    ensemble: Sequence[Transformer], sources: Sequence[Source], world: World, args: Namespace
) -> list[list[list[Translation]]]:
    """For each sentence of each line, its best translations."""
    vocabulary = ensemble[0].vocabularies[1]

    def search(sentences: Sequence[list[int]]) -> list[list[Translation]]:
        beams = beam_search(ensemble, sentences, args.beam_size, args.length_penalty, args.nbest or 1)
        return [[Translation(vocabulary.decode(ids), score) for ids, score in beam] for beam in beams]

    all_sentences = [ids for source in sources for ids in source]
    budget = SEARCH_BUDGET * args.micro_batch // args.beam_size
    results = iter(map_by_length(search, all_sentences, lambda ids: len(ids) + 2, budget, world, args))
    return [[next(results) for _ in source] for source in sources]


def sample_sentences(
    ensemble: Sequence[Transformer],
    sources: Sequence[Source],
    world: World,
    args: Namespace,
    count: int,
    first_line: int,
) -> list[list[list[Translation]]]:
    """For each sentence of each line, `count` samples."""
    vocabulary = ensemble[0].vocabularies[1]

    def make(draws: Sequence[Draw]) -> list[Translation]:
        return [Translation(vocabulary.decode(ids), score) for ids, score in sample(ensemble, draws, args)]

    all_draws = []
    for line, source in enumerate(sources, first_line):
        for sentence, ids in enumerate(source):
            all_draws += [Draw(ids, (line, sentence, number)) for number in range(count)]
    results = iter(map_by_length(make, all_draws, lambda draw: len(draw.source) + 2, args.micro_batch, world, args))
    return [[list(itertools.islice(results, count)) for _ in source] for source in sources]


def score_pairs(ensemble: Sequence[Transformer], pairs: Sequence[Pair], world: World) -> list[list[float]]:
    """For each pair under teacher forcing: its summed loss, and how many of its tokens are not the argmax."""
    first = ensemble[0]

    def score(batch_pairs: Sequence[Pair]) -> list[list[float]]:
        batch = Batch(batch_pairs, first.device)
        log_probs = ensemble_log_probs([model.logits(model(batch)) for model in ensemble])  # (N, V)
        losses = first.smoothing(log_probs, batch.gold)  # (N,)
        errors = (log_probs.argmax(1) != batch.gold).float()  # (N,)
        return torch.stack([batch.sum_by_pair(losses), batch.sum_by_pair(errors)], dim=1).tolist()

    budget = first.args.micro_batch // 4  # unlike a training pass, this one holds all its logits
    return map_by_length(score, pairs, Pair.length, budget, world, first.args)


def losses_per_token(ensemble: Sequence[Transformer], pairs: Sequence[Pair], world: World) -> list[float]:
    """This is for dirty corpora, and must get through: too long a pair gets inf."""

    def fits(pair: Pair) -> bool:
        return max(map(len, pair)) <= text.LONGEST_SENTENCE

    scores = iter(score_pairs(ensemble, list(filter(fits, pairs)), world))
    return [next(scores)[0] / (len(pair.target) + 1) if fits(pair) else math.inf for pair in pairs]


def evaluate(ensemble: Sequence[Transformer], dev: DevSet, world: World, args: Namespace) -> Scored:
    """Loss and error; with a `beam_size` above 0, also BLEU and chrF."""
    source_vocabulary, target_vocabulary = ensemble[0].vocabularies
    pair_scores = score_pairs(ensemble, dev.pairs, world)
    scores: dict[str, Any] = scoring.per_token(pair_scores, dev.pairs)
    texts = None
    if args.beam_size:
        translations = translate(ensemble, dev.sources(source_vocabulary, args), world, args)
        hypotheses = [nbest[0].text for nbest in translations]
        texts = scoring.for_sacrebleu(hypotheses, dev.references, args.bleu_tokenize)
        scores |= scoring.score(hypotheses, dev.references, args.bleu_tokenize)
        if target_vocabulary.kind == "ids":  # not to be compared with a score over words
            scores["bleu_signature"] += "|over:ids"
    return Scored(scores | {"n": len(dev.references)}, data=dev.references, ratios={}, sacrebleu=texts)


def with_settings(args: Namespace, **settings: Any) -> Namespace:
    return Namespace(**vars(args) | settings)


# Training ------------------------------------------------------------------------------------------------------------

# The panels of curves.png.
CURVES = ("train_loss", "train_*_loss", "loss"), ("error",), ("bleu", "chrf", "chrf/*"), ("lr",)


@dataclass
class TrainState:
    """All that changes in training. Every field is saved with the run, and restored when it resumes."""

    model: Transformer
    optimizers: list[Optimizer]
    schedulers: list[LRScheduler]
    scaler: torch.amp.GradScaler
    skipped: gradients.SkippedUpdates
    stream: UpdateStream  # the place in the data
    tally: Tally  # means since the last record
    epoch_tally: Tally
    patience: Patience
    step: int = 0  # updates made so far


def make_batches(data: Mixture, augment: Augmenter, args: Namespace, world: World, update: Update) -> list[Batch]:
    """This process's shard of an update, as micro-batches. An update is the same whatever the number of processes."""
    pairs_by_batch = augment([data.batch(index) for index in update.batches], update.place)
    examples = shard(examples_of(pairs_by_batch), world.rank, world.size)
    return [Batch(part, world.device) for part in micro_batches(examples, Example.length, args.micro_batch)]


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
        state.stream.note_losses(batch)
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
    return terms.metrics() | {"grad_norm": grad_norm}


def limit_reached(args: Namespace, state: TrainState) -> str | None:
    """Why training is over, if it is."""
    if limit := schedules.step_limit(state.step, args.max_steps, args.decay_steps):
        return limit
    if state.stream.exhausted:
        return f"maxrun {args.maxrun}"
    if args.earlystop is not None and state.patience.epochs_without_gain >= args.earlystop:
        return f"earlystop: no dev gain in {state.patience.epochs_without_gain} epochs"
    return None


def self_check(run: Run, model: Transformer) -> None:
    """Does the code still do what it says? The fused loss must equal the plain one, and search teacher forcing."""
    pairs = model.probe_input()
    batch = Batch([Pair(*pair) for pair in pairs], model.device)
    applies = fused_loss.applies(model.smoothing, model.logits, model.classifier)
    run.check_fast_path("fused_loss", lambda: training_loss(model, batch), applies)

    def forced() -> Tensor:
        return model.probe(pairs).unflatten(0, (len(pairs), -1))[:, 1:]  # (B * K, T, PROBED_IDS)

    def stepwise() -> Tensor:
        """As `beam_search` runs the model, with each source's two targets as its hypotheses."""
        encoded = model.encode(pack_sources([source for source, _ in pairs[::2]], model.device))
        targets = torch.tensor([target for _, target in pairs], device=model.device).unflatten(0, (-1, 2))  # (B, K, T)
        beams = Beams(torch.full_like(targets[:, 0, 0], SOS))
        model.decode(beams, encoded)
        parents = torch.zeros_like(targets[..., 0])  # (B, K) both come from <sos>, and then each from itself
        logits = []
        for ids in targets.unbind(2):
            beams.advance(parents, ids, None)
            logits.append(model.logits(model.decode(beams, encoded)))
            parents = torch.arange(2, device=model.device).expand_as(parents)
        return torch.stack(logits, dim=1)[..., model.smoothing.allowed[:PROBED_IDS]]

    run.check_decoding(forced, stepwise)


def period_ended(args: Namespace, state: TrainState) -> bool:
    """The period between validations is an epoch, unless `--valid_every` sets it."""
    return state.step % args.valid_every == 0 if args.valid_every else state.stream.epoch_ended


def validate(run: Run, state: TrainState, model: Transformer, dev_sets: Sequence[DevSet]) -> None:
    """Score `model` on the dev sets, count patience, and keep its weights wherever their mean is the best."""
    args = model.args
    search = with_settings(args, search="beam", beam_size=args.dev_beam_size)
    scores = scoring.combined({dev.name: evaluate([model.eval()], dev, run.world, search).metrics for dev in dev_sets})
    epoch_means = state.epoch_tally.means()
    record = {"epoch": state.stream.epoch} | epoch_means | scores
    run.record("valid", record, logged=False)
    log.info("valid %s", describe({"step": state.step} | scoring.headlines(record)))

    improved = [key for key, metric in scoring.METRICS.items() if key in scores and run.improves(metric, scores[key])]
    if improved:
        state.patience.note_gain()
    if period_ended(args, state):
        state.patience.end_epoch()
        state.epoch_tally = Tally("tokens")
    if state.step == 0 and not args.init_from:
        return  # an untrained model sets the marks, but is not worth keeping

    best_metric = scoring.METRICS[args.best_metric]
    if run.improves(scoring.choosing_best(best_metric), scoring.tie_broken(best_metric, scores)):
        run.save_as("best", model)
        if not args.save_auto_clean:
            run.save_as("top-", model)
        elif args.n_keep_best > 1:
            run.save_as("top-", model, limit=args.n_keep_best)
    for key in improved:
        if key != args.best_metric:
            run.save_as(f"best-{key}", model)
    if period_ended(args, state) and epoch_means:
        if run.improves(scoring.TRAIN_LOSS, epoch_means["epoch_train_loss"]):
            run.save_as("best-train_loss", model)
        if args.epoch_save:
            run.save_as(f"epoch-{state.stream.epoch}", model)


def starting_model(args: Namespace, vocabularies: list[Vocabulary], start: StoredModel | None) -> Transformer:
    """Initialised, then given the weights of `init_from`, then pretrained embeddings. A resumed run has its own."""
    model = Transformer(args, vocabularies)
    resumed = start and start.resumed
    if start and not resumed:
        checkpoints.load_weights(model, weights.grown(start, vocabularies), start.path)
    embeddings = model.source_embedding, model.target_embedding
    for embedding, vocabulary, path in zip(embeddings, vocabularies, (args.src_emb, args.tgt_emb), strict=True):
        if path and not resumed:
            scale = args.isize**-0.5 if args.scale_down_emb else 1.0
            embedding.weight.data.copy_(read_embeddings(path, vocabulary, args.isize, args.encoding) * scale)
    if args.freeze_srcemb:
        model.source_embedding.requires_grad_(False)
    if args.freeze_tgtemb:
        model.target_embedding.requires_grad_(False)
    return model


def prepare(run: Run, start: StoredModel | None) -> tuple[list[Vocabulary], Mixture, list[DevSet]]:
    """The data, and the settings that follow from it. Refuses to resume another experiment."""
    args = run.args
    dataset = Dataset(args, start, run.first_format)
    digests = run.world.on_main(dataset.digests)
    if run.saved:
        defaults.keep_settled(args, run.saved)
    if run.saved and args.resume != "force":
        run.check(digests)  # before other data is prepared in vain
    vocabularies, data, dev_sets = dataset.prepare(run.world)
    if not run.saved:
        defaults.settle(args, data, start)
    run.check(digests | dataset.overlap(data), scored=dataset.dev_inputs)
    return vocabularies, data, dev_sets


def train(args: Namespace, world: World) -> None:
    with Run(args, world, __file__, task="nmt") as run:
        checkpoint_io.migrate(run.saved)
        start = checkpoint_io.starting_point(args, run.saved, __file__)
        finalize_args(args, world.device)
        vocabularies, data, dev_sets = prepare(run, start)
        augment = Augmenter(vocabularies, data, dev_sets, args)

        seed_everything(args.seed)
        model = starting_model(args, vocabularies, start).to(world.device)
        del start  # its weights would stay in memory
        optimizers = make_optimizers(model, args)
        state = TrainState(
            model=model,
            optimizers=optimizers,
            schedulers=make_schedulers(optimizers, args),
            scaler=gradients.make_scaler(args.precision, world.device),
            skipped=gradients.SkippedUpdates(world.device),
            stream=UpdateStream(data.batch_tokens, data.batch_weights, args, world.device),
            tally=Tally("tokens"),
            epoch_tally=Tally("tokens"),
            patience=Patience(),
        )
        run.start(state, checkpoint_io.metadata(vocabularies), CURVES, validate_first=True)
        if run.scored_anew:
            state.patience = Patience()
        self_check(run, model)

        loader = Loader(functools.partial(make_batches, data, augment, args, world), world.device)
        while True:
            reporting = args.report_eva and state.step % args.batch_report == 0
            if run.needs_validation(reporting or period_ended(args, state) or limit_reached(args, state)):
                with run.validation(), state.tally.paused():
                    self_check(run, model)
                    validate(run, state, model, dev_sets)
            if run.must_stop(limit_reached(args, state)):
                break
            run.save_if_due()

            seed_noise(args.seed, state.step, world.rank)
            update = state.stream.next_update()
            batches = loader.load(update, state.stream.upcoming)
            lr = optimizers[0].param_groups[0]["lr"]
            model.train()
            metrics = train_step(state, batches, world)
            state.stream.end_update(world)

            tokens = int(data.batch_tokens[update.batches].sum())
            loss_by_tokens = metrics["train_loss"] * tokens, tokens  # so that means are over tokens, not updates
            state.tally.add(metrics | {"train_loss": loss_by_tokens}, metrics["grad_norm"], tokens)
            state.epoch_tally.add({"epoch_train_loss": loss_by_tokens}, metrics["grad_norm"], tokens)
            if args.batch_report and state.step % args.batch_report == 0:
                report = state.tally.report() | {"lr": lr, "skipped_updates": state.skipped.total()}
                run.record("train", {"epoch": state.stream.epoch} | report)
            keeps_periodic = args.save_every and state.stream.epoch >= args.epoch_start_checkpoint_save
            if keeps_periodic and state.step % args.save_every == 0:
                run.save_as("periodic-", model, limit=args.num_checkpoint)

        run.finish()
        if run.finished and state.step > run.step_at_launch and world.is_main:
            show_result(run, model, dev_sets[0])


def show_result(run: Run, model: Transformer, dev: DevSet) -> None:
    """Some dev translations by the last weights, the best metrics, and what to try next."""
    vocabulary = model.vocabularies[0]
    samples = dev.sources(vocabulary, model.args)[:3]
    translations = translate([model.eval()], samples, World(model.device), model.args)
    sources = dev.texts or [vocabulary.decode(pair.source) for pair in dev.pairs[:3]]
    for source, nbest, references in zip(sources, translations, dev.references, strict=False):
        translation = nbest[0].text
        log.info("sample\n  source       %s\n  translation  %s\n  reference    %s", source, translation, references[0])
    bests = {key: value for key, value in run.kept.bests.items() if key in scoring.METRICS}
    log.info("best on validation: %s", describe(bests))
    if vocabulary.kind != "ids":  # such a model cannot read text
        tag_flag = ["--tag", dev.tag] if dev.tag else []
        log.info(
            "next: %s", command.how_to_run(__file__, "predict", "--model", run.folder, *tag_flag, stdin=sources[0])
        )


# From a notebook -----------------------------------------------------------------------------------------------------


SEARCH_SETTINGS = {
    "tag", "search", "beam_size", "length_penalty", "nbest", "samples", "mbr_samples", "temperature", "top_k", "top_p",
    "seed",
}  # fmt: skip


def build(checkpoint: StoredModel, args: Namespace, device: torch.device) -> Transformer:
    """A stored model, with its own settings under those that the user gave."""
    settings = finalize_args(checkpoint.settings_under(args), device)
    return stored.build(checkpoint, lambda: Transformer(settings, checkpoint.vocabularies), device)


def fit(**settings: Any) -> dict[str, Any]:
    """Train or resume, with flags as keywords, as in `fit(config="demo", lr=1e-3)`. Returns the best dev metrics."""
    return command.fit(train, parse_args(config.as_argv(settings)), __file__)


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Transformer:
    """A checkpoint, run folder or Neutron model. `settings` are flags, such as `beam_size=5` or `src_vocab=path`."""
    args = parse_args(["predict", *config.as_argv(settings)], warn_unused=False)
    if file_flags := sorted(args.typed & {"model", "input", "output", "test_data"}):
        raise InputError(f"load does not take {file_flags[0]}: predict takes a list of sentences, and returns one")
    return build(checkpoint_io.read(path, args, __file__), args, devices.pick_device(device))


def as_ensemble(model: Transformer | Sequence[Transformer]) -> list[Transformer]:
    ensemble = [model] if isinstance(model, Transformer) else list(model)
    if not all(checkpoint_io.encode_alike(ensemble[0].vocabularies, other.vocabularies) for other in ensemble):
        raise InputError("the models of an ensemble must have the same vocabularies")
    return ensemble


def settings_of_call(model: Transformer, settings: dict[str, Any]) -> Namespace:
    """The model's own settings, under those of one call."""
    if not settings:
        return model.args
    if unknown := sorted(settings.keys() - SEARCH_SETTINGS):
        raise InputError(f"{unknown[0]} is not among {', '.join(sorted(SEARCH_SETTINGS))}; give others to `load`")
    given = make_parser().parse_args(config.as_argv(settings))
    args = with_settings(model.args, typed=set(settings), **{name: getattr(given, name) for name in settings})
    check_search(args)
    return args


def predict(model: Transformer | Sequence[Transformer], items: Iterable[str], **settings: Any) -> list[Any]:
    """One translation for each item, by a model or an ensemble. `settings` override the (first) model's for this call.

    With `nbest` or `samples`, each is a list of `{"text", "score"}`. Calls draw new samples, unless given a `seed`.
    """
    if isinstance(items, str):
        raise TypeError("predict takes a list of sentences, not one string")
    ensemble = as_ensemble(model)
    first = ensemble[0]
    args = settings_of_call(first, settings)
    (tag,) = tags.of_inputs(args, 1)
    sources = predict_io.encode_sources(enumerate(items, 1), first.vocabularies[0], args, tag, "items")
    first_line = 0
    if "seed" not in settings and (args.samples or args.search == "sample"):
        first_line = first.lines_sampled
        first.lines_sampled += len(sources)
    translations = translate(ensemble, sources, World(first.device), args, first_line)
    if args.nbest or args.samples:
        return [predict_io.as_nbest(nbest) for nbest in translations]
    return [nbest[0].text for nbest in translations]


def rank(model: Transformer | Sequence[Transformer], pairs: Iterable[tuple[str, str]], **settings: Any) -> list[float]:
    """The loss per token of each (source, translation), as the verb gives it. `settings` may hold a `tag`."""
    ensemble = as_ensemble(model)
    source_vocabulary, target_vocabulary = ensemble[0].vocabularies
    (tag,) = tags.of_inputs(settings_of_call(ensemble[0], settings), 1)
    texts = list(pairs)
    sources = source_vocabulary.encode([source for source, _ in texts])
    targets = target_vocabulary.encode([target for _, target in texts])
    encoded = text.tagged(map(Pair, sources, targets), source_vocabulary.tag_ids(tag))
    return losses_per_token(ensemble, encoded, World(ensemble[0].device))


# The other verbs -----------------------------------------------------------------------------------------------------


def load_ensemble(args: Namespace, world: World) -> list[Transformer]:
    return [build(checkpoint, args, world.device) for checkpoint in checkpoint_io.read_all(args, __file__)]


def run_prepare(args: Namespace, world: World) -> None:
    start = checkpoint_io.starting_point(args, None, __file__)
    Dataset(finalize_args(args, world.device), start).prepare(world)
    log.info("the data is ready in %s", args.cache_dir)


def score_sets(args: Namespace, world: World) -> dict[str, Scored]:
    stored_models = checkpoint_io.read_all(args, __file__)
    ensemble = [build(checkpoint, args, world.device) for checkpoint in stored_models]
    dev_sets = eval_set.choose(args, stored_models)
    if args.translations and len(args.translations) != len(dev_sets):
        raise InputError(f"--translations takes one file for each of the {len(dev_sets)} set(s)")
    return {dev.name: evaluate(ensemble, dev, world, ensemble[0].args) for dev in dev_sets}


def run_eval(args: Namespace, world: World) -> None:
    by_set = score_sets(args, world)
    for path, scored in zip(args.translations or (), by_set.values(), strict=False):
        command.write(path, world, scored.sacrebleu["hypotheses"] if scored.sacrebleu else ())
    scores = scoring.combined({name: scored.metrics for name, scored in by_set.items()})
    command.write(args.output, world, [records.as_json(scores)])


def run_test(args: Namespace, world: World) -> None:
    """As `eval`, for each run that `--model` holds; each set's scores are kept in its folder, for `compare`."""

    def score_set(args: Namespace, world: World) -> Scored:
        (scored,) = score_sets(args, world).values()
        return scored

    lines = [line for alone in eval_set.each_alone(args) for line in test_scores.scored_runs(alone, world, score_set)]
    command.write(args.output, world, lines)


def run_predict(args: Namespace, world: World) -> None:
    ensemble = load_ensemble(args, world)
    first = ensemble[0]
    input_path = predict_io.one_path(args.input or args.test_data, "input", args)

    def output_lines() -> Iterable[str]:
        first_line = 0
        for sources in predict_io.read_sources(input_path, first.vocabularies[0], first.args):
            for nbest in translate(ensemble, sources, world, first.args, first_line):
                if args.nbest or args.samples:
                    yield json.dumps(predict_io.as_nbest(nbest), ensure_ascii=False)
                else:
                    yield nbest[0].text
            first_line += len(sources)

    command.write(args.output, world, output_lines())


def run_score(args: Namespace, world: World) -> None:
    command.write(args.output, world, [records.as_json(scoring.score_files(args))])


def run_rank(args: Namespace, world: World) -> None:
    ensemble = load_ensemble(args, world)
    first = ensemble[0]
    (tag,) = tags.of_inputs(first.args, 1)

    def output_lines() -> Iterable[str]:
        for pairs in predict_io.read_pairs(first.args, first.vocabularies, tag):
            yield from (f"{loss:.6f}" for loss in losses_per_token(ensemble, pairs, world))

    command.write(args.output, world, output_lines())


def write_model(checkpoint: StoredModel, original: StoredModel, args: Namespace, world: World) -> None:
    """`checkpoint` was made from `original`, which must be a model of this code."""
    if world.is_main:
        build(original, args, torch.device("cpu"))
        model = build(checkpoint, args, torch.device("cpu"))
        checkpoint_io.write(args.output, checkpoint, model, model.args, __file__)


def run_average(args: Namespace, world: World) -> None:
    stored_models = checkpoint_io.read_all(args, __file__)
    write_model(weights.average(stored_models, args), stored_models[0], args, world)


def run_prune(args: Namespace, world: World) -> None:
    """Write the model without the ids that the given text does not hold."""
    (checkpoint,) = checkpoint_io.read_all(args, __file__)
    pairs = itertools.chain.from_iterable(
        predict_io.read_pairs(checkpoint.settings_under(args), checkpoint.vocabularies, None)
    )
    write_model(weights.prune(checkpoint, pairs), checkpoint, args, world)


def run_export(args: Namespace, world: World) -> None:
    (model,) = load_ensemble(args, world)
    positions = sinusoids(torch.arange(2 * text.LONGEST_SENTENCE), model.args.isize)
    pairs = [Pair(*pair) for pair in model.probe_input()]
    batch = Batch(pairs, model.device)
    with torch.no_grad():
        sample = export.Sample(pairs, -F.cross_entropy(model.logits(model(batch)), batch.gold, reduction="none"))
    if world.is_main:
        export.to_ctranslate2(model.state_dict(), model.args, model.vocabularies, positions, sample, args.output)


VERBS = {
    "train": train,
    "prepare": run_prepare,
    "eval": run_eval,
    "test": run_test,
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
        args = parse_args(argv)
        with distributed.launch(args.device, args.precision, args.deterministic) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv, "nmt")


if __name__ == "__main__":
    sys.exit(main())
