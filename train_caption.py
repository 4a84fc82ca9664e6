"""Image captions in a chosen style: cross-entropy, then SCST or PPO, after 3M. Manual: docs/caption.md.

    python train_caption.py --config demo
    torchrun --standalone --nproc_per_node 2 train_caption.py --config flickr_style --images photos --captions my.csv
    python train_caption.py predict --model runs/train_caption/flickr_style --input photos --html gallery.html

The model is that of Li and Harrison 2021 (arXiv 2103.11186); without styles, dense captions and the word gate it is
UpDown (Anderson et al. 2018). An item is a photo in a style, and a row one caption of it. Shapes: P photos; I items;
B rows still going; K rows of the photo that has most; N tokens of all rows; R regions or dense-caption tokens;
E embedding size; H hidden size; A attention size; V words, of which 0 is start, end and padding.
"""

import functools
import math
import re
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import compiling, distributed, precision, schedules
from common.attention import to_device
from common.batches import keyed_rng, seed_noise
from common.cli import command, config, flags
from common.cli.errors import InputError
from common.cli.flags import Switch, amount, count, optional, positive, share, unset_if_negative, whole
from common.data.held_out import SPLITS
from common.data.lines import windows
from common.data.skipped import Skipped
from common.distributed import World
from common.dropout import dropout
from common.gradients import Gradients
from common.logs import describe, log, progress
from common.optim import Muon
from common.run import Run
from common.smoothing import LabelSmoothing
from common.storage import checkpoints, metrics, stored
from common.stream import Epochs, Tally
from tasks.caption import columns, corpus, data, demo, gallery, inputs, predictions, requests, scoring, splits, text
from tasks.caption.backbone import Backbone
from tasks.caption.batch import DENSE_CAPTIONS, Batch, Features, Item, Rows, Targets, by_photo, own_parts
from tasks.caption.constraints import Constraints
from tasks.caption.recurrent import Reused
from tasks.caption.reward import Reward
from tasks.caption.text import END

# Flags ---------------------------------------------------------------------------------------------------------------

# A stored model brings these with it.
ARCHITECTURE = (
    "backbone", "feature_grid", "rm_punc", "input_encoding_size", "rnn_size", "att_hid_size",
    "use_styles", "use_dense_captions", "word_gate", "norm_att_feat", "use_bn",
)  # fmt: skip
# Those of one use of a model; it does not remember them.
OF_ONE_USE = (
    "split", "style", "partial", "predictions", "html", "attention",
    "beam_size", "sample_method", "temperature", "length_penalty", "group_size", "diversity_lambda",
)  # fmt: skip
# These may differ between the launches of one run: limits, logging, and paths, whose files are compared instead.
MAY_CHANGE = ("max_epochs", "losses_log_every", "allow_unk_references", *OF_ONE_USE, *inputs.PATHS)
# Validation scores depend on these, so bests start anew if a forced resume changes one.
VALIDATION = (
    *corpus.VALIDATION_DIGESTS, "val_beam_size", "language_eval", "label_smoothing", "gate_loss_weight", "max_length",
    "suppress_UNK", "decoding_constraint", "block_trigrams", "remove_bad_endings", "trim_bad_endings",
)  # fmt: skip
# These choose data, a model, a search or an output. A verb that cannot obey them refuses them.
NEVER_IDLE = (
    "model", "init_from", "input", "reference", "output", "captions", "val_captions", "val_images_use", "input_json",
    "val_beam_size", *OF_ONE_USE,
)  # fmt: skip
IGNORED = {
    "cached_tokens": "the reward's n-gram table is built from the training captions",
    "fc_feat_size att_feat_size": "the features show their own widths",
    "id": "name the run with --run_dir",
    "load_best_score": "a resumed run keeps its bests, and --init_from starts without",
    "retrieval_reward_weight_decay_start retrieval_reward_weight_decay_every retrieval_reward_weight_decay_rate": (
        "the original computes this schedule, and never uses it"
    ),
}


def sample_method(name: str) -> str:
    if not re.fullmatch(r"greedy|sample|gumbel|top[1-9]\d{0,8}|top0?\.\d*[1-9]\d*", name.lower()):
        raise ArgumentTypeError(
            f"{name!r} is not greedy, sample, gumbel, top<k> such as top5, or top<p> such as top0.9"
        )
    return name.lower()


def length_penalty(name: str) -> str:
    if not re.fullmatch(r"|none|avg(_0)?|wu_\d(\.\d+)?", name.lower()):
        raise ArgumentTypeError(f"{name!r} is not avg, none, or wu_<alpha> such as wu_0.7")
    return name.lower() or "none"


def split_name(word: str) -> str:
    if word.lower() not in (*SPLITS, splits.ALL):
        raise ArgumentTypeError(f"{word!r} is not train, val, test or {splits.ALL}")
    return SPLITS.get(word.lower(), splits.ALL)


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__, list(VERBS))
    training, with_data, decoding = "train prepare", "train prepare eval", "train prepare eval predict"
    fraction = flags.number(float, "a share from 0 to 1", lambda value: 0 <= value <= 1)
    length = flags.number(int, "a length from 1 to 1000", lambda value: 1 <= value <= 1000)
    # fmt: off
    flag = parser.group("model", "eval predict")
    flag("--model", reads=True, help="checkpoint or run folder")
    flag = parser.group("input and output", "eval predict score")
    flag("--input", reads=True, nargs="+", help="eval: caption files [the run's own]; score: predictions; "
         "predict: photos, folders, zip files or caption files [paths on standard input]")
    flag("--split", type=split_name, reads=False, help="take only train, val or test records, or all together")
    flag("--style", nargs="+", reads=False, help="predict: styles to write in [all]; eval: ask for this one, whatever "
         "the references' own; score: use only references of this one")
    flag("--output", writes=True, default="-", help="file to write, by predict as a table if it is named .csv or "
         ".tsv; - is standard output")
    flag = parser.group("scores", "eval score")
    flag("--predictions", writes=True, help="also write each caption with its own scores to this JSON or CSV file")
    flag = parser.group("references", "score")
    flag("--reference", reads=True, nargs="+", help="caption files")
    flag("--partial", action=Switch, help="score only what has both a prediction and a reference")
    flag = parser.group("gallery", "predict")
    flag("--html", writes=True, help="also write a page of the photos and their captions")
    flag("--attention", action=Switch, help="add where each word looked")

    flag = parser.group("photos", decoding)
    flag("--images", reads=True, nargs="+", help="folders or zip files of photos")
    flag("--input_att_dir", reads=True, help="or their region features: a folder of <id>.npy or .npz, LMDB, HDF5 or "
         "a .pth dict")
    flag("--input_fc_dir", reads=True, help="and those of whole photos [the mean of the regions]")
    flag("--densecap_dir", reads=True, help="dense captions: JSON of photo -> texts, or prepared ids as HDF5 or .npy")
    flag("--use_dense_captions", action=Switch, default=True, help="read them with a text branch, if there are any")
    flag = parser.group("captions", with_data)
    flag("--captions", reads=True, nargs="+", help="JSON lines, CSV, Flickr8k, FlickrStyle, COCO, Karpathy or "
         "PERSONALITY-CAPTIONS")
    flag("--val_captions", reads=True, nargs="+", help="such files to validate on [the records whose split is val]")
    flag("--val_share", type=share, default=0.05, help="share of photos held out if no record is for validation")
    flag("--val_images_use", type=unset_if_negative, help="validate on only so many records")
    flag("--data_dir", reads=True, help="folder with both the photos and a caption file of a usual name")
    flag("--demo_scenes", type=optional(count), help="train on so many synthetic scenes if no data is named")
    flag = parser.group("columns of caption files, or fields of JSON")
    flag("--image_column", reads=False, help="the photo's name [image, file_name, ...]")
    flag("--caption_column", reads=False, nargs="+", action="extend", help="its captions [caption, text, ...]")
    flag("--style_column", reads=False, help="their style, or off [style, personality]")
    flag("--split_column", reads=False, help="their split, or off [split, or a column of words such as train and test]")
    flag("--train_only", action=Switch, help="Karpathy's restval is not training data")
    flag = parser.group("or prepared captions", with_data)
    flag("--input_json", reads=True, help="talk JSON, or training_ids.json")
    flag("--metadata_json", reads=True, help="ix_to_word and pix_to_personality, if the talk JSON lacks them")
    flag("--input_label_h5", reads=True, help="labels, as HDF5 or .npy")
    flag("--input_label_start_idx", reads=True, help=".npy of each image's first label, counted from 1")
    flag("--input_label_end_idx", reads=True, help="and of its last")
    flag("--perss_onehot_h5", reads=True, help="one-hot styles, as HDF5 or .npy")
    flag("--allow_unk_references", action=Switch, help="score against the labels, though their rare words are UNK")

    flag = parser.group("preparation", training)
    flag("--backbone", reads=True, default="google/siglip-base-patch16-224",
         help="Hugging Face name or folder; pixels needs none")
    flag("--feature_grid", type=count, default=7, help="a photo's features are pooled to this many cells a side")
    flag("--word_count_threshold", type=optional(whole),
         help="keep words that occur more often than this [5, or less until at most 5%% of the words are unknown]")
    flag("--rm_punc", action=Switch, help="learn from the scorers' tokens, without punctuation")

    flag = parser.group("model", training)
    flag("--caption_model", type=str.lower, choices=("densepembed", "3m", "updown", "topdown"), default="3m",
         help="updown and topdown are 3m without styles, dense captions and the gate; edit the script for others")
    flag("--rnn_type", type=str.lower, choices=("lstm",), default="lstm", help="as the original's flag")
    flag("--num_layers", type=int, choices=(1, 2), default=1, help="the same; either way there are UpDown's two LSTMs")
    flag("--logit_layers", type=int, choices=(1,), default=1, help="the same")
    flag("--input_encoding_size", type=count, default=512, help="width of word and style embeddings")
    flag("--rnn_size", type=count, default=512, help="width of the LSTMs")
    flag("--att_hid_size", type=count, default=512, help="width of attention")
    flag("--use_styles", action=Switch, default=True, help="embed the style, if the captions have any")
    flag("--word_gate", action=Switch, default=True, help="scale each word's logit by a gate that sees the photo")
    flag("--norm_att_feat", action=Switch, help="scale each region's features to length 1")
    flag("--use_bn", action=Switch, help="centre and scale each feature by its mean and spread in the training photos")
    flag("--frequency_bias", action=Switch, help="start each word's output bias at its log frequency")
    flag("--drop_prob_lm", type=share, default=0.5, help="dropout, in cross-entropy training")

    flag = parser.group("cross-entropy", training)
    flag("--seq_per_img", type=optional(count), default=1, help="captions drawn for each record; none takes each once")
    flag("--gate_loss_weight", type=share, default=0.1, help="of the gate's loss; the words' loss has the rest")
    flag("--label_smoothing", type=share, default=0.0, help="probability spread over the other words")
    flag("--scheduled_sampling_start", type=unset_if_negative, help="epoch from which the model's words are fed back")
    flag("--scheduled_sampling_increase_every", type=count, default=5, help="their share rises every so many epochs")
    flag("--scheduled_sampling_increase_prob", type=fraction, default=0.05, help="by this much")
    flag("--scheduled_sampling_max_prob", type=fraction, default=0.25, help="up to this")

    flag = parser.group("reinforcement learning", training)
    flag("--self_critical_after", type=unset_if_negative, help="epochs of cross-entropy before it starts [never]")
    flag("--rl_learning_rate", type=amount, default=3e-6, help="its constant rate")
    flag("--baseline", type=str.lower, choices=("greedy", "adaptive", "mean"), default="adaptive",
         help="the greedy caption's reward; that, scaled to the samples' level; or the other samples' mean")
    flag("--adaptive_scale", type=amount, default=0.8, help="further factor on the adaptive baseline")
    flag("--train_sample_n", type=optional(count), help="samples for each record [5 for the mean baseline, else 1]")
    flag("--rl_temperature", type=positive, default=1.0, help="of the policy; below 1 it stays near the greedy caption")
    flag("--cider_reward_weight", type=amount, default=1.0, help="of CIDEr-D in the reward")
    flag("--bleu_reward_weight", type=amount, default=0.0, help="of BLEU-4")
    flag("--ppo", action=Switch, help="PPO instead of SCST")
    flag("--ppo_iters", type=count, default=4, help="optimiser steps on each batch of samples")
    flag("--ppo_clip_param", type=positive, default=0.2, help="how far a caption's probability ratio may leave 1")

    flag = parser.group("optimisation", training)
    flag("--batch_size", type=count, default=16, help="records of an update, over all processes")
    flag("--max_epochs", type=unset_if_negative, default=30, help="epochs of both phases together, or none")
    flag("--min_epoch_updates", type=optional(count), help="an epoch goes through small data as often as this takes "
         "[30, or 1 if --max_epochs is given]")
    flag("--optim", type=str.lower, default="adam", help="muon takes the LSTMs' matrices, and leaves the rest to AdamW",
         choices=("adam", "adamw", "muon", "rmsprop", "adagrad", "sgd", "sgdm", "sgdmom"))
    flag("--optim_alpha", type=share, default=0.9, help="Adam's first decay rate, RMSprop's, or SGD's momentum")
    flag("--optim_beta", type=share, default=0.999, help="Adam's second decay rate")
    flag("--optim_epsilon", type=positive, default=1e-8, help="added to denominators")
    flag("--weight_decay", type=amount, default=0.0, help="L2 penalty; decoupled for adamw and muon")
    flag("--grad_clip", "--grad_clip_value", type=amount, default=0.1, help="limit of each gradient element; 0 is none")
    flag("--learning_rate", type=amount, default=4e-4, help="of cross-entropy training")
    flag("--learning_rate_decay_start", type=unset_if_negative, help="epoch from which it falls in steps [never]")
    flag("--learning_rate_decay_every", type=count, default=3, help="epochs between those")
    flag("--learning_rate_decay_rate", type=positive, default=0.8, help="factor of each")
    flag("--noamopt", action=Switch, help="instead: factor * rnn_size^-0.5 * min(step^-0.5, step * warmup^-1.5)")
    flag("--noamopt_warmup", type=optional(count), help="updates [2000, or a tenth of a shorter run]")
    flag("--noamopt_factor", type=optional(positive), help="scale [1, or what keeps the peak of 2000 updates' warm-up]")
    flag("--reduce_on_plateau", action=Switch, help="instead: lower the rate when validation stops improving")
    flag("--reduce_on_plateau_factor", type=share, default=0.5, help="by this factor")
    flag("--reduce_on_plateau_patience", type=whole, default=3, help="after more epochs than this without a best")

    flag = parser.group("validation and logging", training)
    flag("--language_eval", action=Switch, default=True, help="choose by CIDEr; if false, by loss until RL starts")
    flag("--val_beam_size", type=optional(count), help="beam in validation [1]")
    flag("--save_checkpoint_every", type=optional(count), help="also validate every so many updates")
    flag("--losses_log_every", "--log_every", type=count, default=25, help="updates between training records")

    flag = parser.group("constraints, also on the samples of reinforcement learning", decoding)
    flag("--max_length", type=optional(length), help="most words that are written or learned of a caption "
         "[those of the longest training caption that is no outlier]")
    flag("--suppress_UNK", action=Switch, default=True, help="never write UNK")
    flag("--decoding_constraint", action=Switch, default=True, help="nor a word twice running, unless training does")
    flag("--block_trigrams", action=Switch, default=True, help="nor three words that came before")
    flag("--remove_bad_endings", action=Switch, default=True, help="nor end on a function word that ends no "
         "training caption")
    flag("--trim_bad_endings", action=Switch, default=True, help="cut such words off the end of the text")
    flag = parser.group("search; in training, beam_size is val_beam_size", decoding)
    flag("--beam_size", type=optional(count), help="hypotheses of all groups together [3, or 1 when sampling]")
    flag = parser.group("search", "eval predict")
    flag("--sample_method", type=sample_method, reads=False, default="greedy",
         help="or sample, gumbel, top5 (k), top0.9 (nucleus)")
    flag("--temperature", type=positive, default=1.0, help="of sampling")
    flag("--length_penalty", type=length_penalty, reads=False, default="avg",
         help="ranks a beam's captions: avg, none or wu_0.7")
    flag("--group_size", type=count, default=1, help="groups of a diverse beam search")
    flag("--diversity_lambda", type=amount, default=0.8, help="penalty on a word that an earlier group chose")
    # fmt: on
    parser.ignore(IGNORED)
    aliases = {"--run_dir": "--checkpoint_path", "--init_from": "--start_from"}
    flags.add_run_flags(parser, seed=1, max_steps=None, micro_batch_unit="photos", aliases=aliases)
    parser.verbs_of["seed"] = decoding.split()  # it also seeds sampling
    return parser


def parse(argv: Sequence[str]) -> Namespace:
    parser = make_parser()
    args = config.parse(parser, argv, "caption")
    for name in sorted(args.typed.intersection(NEVER_IDLE)):
        if args.verb not in parser.verbs_of[name] and getattr(args, name) != parser.get_default(name):
            raise InputError(f"--{name} is for {', '.join(parser.verbs_of[name])}; {args.verb} cannot obey it")
    return args


def complete(args: Namespace, device: torch.device) -> Namespace:
    """Fill in the settings that depend on others, and refuse those that contradict each other."""
    sampling, training = args.sample_method != "greedy", args.verb in ("train", "prepare")
    args.micro_batch = args.micro_batch or (64 if device.type == "cpu" else 256)
    args.train_sample_n = args.train_sample_n or (5 if args.baseline == "mean" else 1)
    if args.noamopt_warmup:
        args.noamopt_factor = args.noamopt_factor or 1.0
    if training:
        args.beam_size = args.val_beam_size = args.val_beam_size or args.beam_size or 1
        vars(args).update(sample_method="greedy", length_penalty="avg", group_size=1, style=None)
    if training and args.caption_model in ("updown", "topdown"):
        for part in ("use_styles", "use_dense_captions", "word_gate"):
            if part in args.given and getattr(args, part):
                raise InputError(f"choose one of --caption_model {args.caption_model} and --{part}")
            setattr(args, part, False)
    args.beam_size = args.beam_size or (1 if sampling else 3 if args.group_size == 1 else 2 * args.group_size)
    named = functools.partial(flags.starting_with, args)
    prepared_files = sorted(args.typed.intersection(named("input_label", "perss_", "metadata_")))
    tempered = "temperature" in args.typed and args.temperature != 1
    for broken, message in [
        (args.noamopt and args.reduce_on_plateau, "choose one of --noamopt and --reduce_on_plateau"),
        (args.baseline == "mean" and args.train_sample_n < 2, "--baseline mean needs --train_sample_n 2 or more"),
        (not args.cider_reward_weight + args.bleu_reward_weight, "both weights of the reward are 0"),
        (args.beam_size % args.group_size, f"--beam_size {args.beam_size} is no multiple of --group_size"),
        (sampling and not training and args.beam_size > 1, "choose one of --sample_method and --beam_size"),
        (args.verb in ("eval", "score") and len(args.style or []) > 1, f"{args.verb} takes one --style"),
        (args.input_json and args.captions, "choose one of --captions and --input_json"),
        (args.input and args.typed & {"captions", "val_captions", "input_json"}, "--input names all that is scored"),
        (prepared_files and not args.input_json, f"--{''.join(prepared_files[:1])} needs --input_json"),
        (args.input_fc_dir and not args.input_att_dir, "--input_fc_dir needs --input_att_dir"),
        (tempered and not sampling, "--temperature is that of sampling; add --sample_method sample"),
        (training and args.ppo and args.self_critical_after is None, "--ppo needs --self_critical_after to start"),
    ]:
        if broken:
            raise InputError(message)
    reinforcing = named("rl_", "baseline", "adaptive_", "train_sample_n", "cider_", "bleu_")
    other_schedule = args.noamopt or args.reduce_on_plateau
    flags.warn_of_idle(args, [
        (args.self_critical_after is None, reinforcing, "there is no --self_critical_after"),
        (not args.ppo, named("ppo_"), "there is no --ppo"),
        (args.baseline != "adaptive", "adaptive_scale", f"--baseline is {args.baseline}"),
        (args.scheduled_sampling_start is None, named("scheduled_sampling_i", "scheduled_sampling_m"), "it is off"),
        (other_schedule, named("learning_rate_decay"), "another schedule is chosen"),
        (args.learning_rate_decay_start is None, "learning_rate_decay_every learning_rate_decay_rate", "it is off"),
        (args.noamopt, "learning_rate", "--noamopt_factor sets the rate"),
        (not args.noamopt, named("noamopt_"), "there is no --noamopt"),
        (not args.reduce_on_plateau, named("reduce_on_plateau_"), "there is no --reduce_on_plateau"),
        (not args.word_gate, "gate_loss_weight", "there is no word gate"),
        (args.input_att_dir, "backbone feature_grid images", "the features are given"),
        (args.input_json, "word_count_threshold", "the vocabulary is given"),
        (args.data_dir or args.captions or args.input_json, "demo_scenes", "real data is named"),
        (args.beam_size == 1 and not training, "length_penalty", "there is no beam"),
        (args.group_size == 1 and not training, "diversity_lambda", "--group_size is 1"),
    ])  # fmt: skip
    return args


# Model ---------------------------------------------------------------------------------------------------------------

NEVER = -1e30  # finite, so that a row in which all is forbidden gives no NaN


def draw(chances: Tensor, uniform: Tensor) -> Tensor:
    """(B, V), (B,) in (0, 1] -> (B,) a word each. The chances need not sum to 1."""
    totals = chances.cumsum(1)
    return torch.searchsorted(totals, uniform[:, None] * totals[:, -1:])[:, 0].clamp(max=chances.size(1) - 1)


class State(NamedTuple):
    """(B, H) each: the hidden and cell states of the attention LSTM, and of the language LSTM."""

    h_att: Tensor
    c_att: Tensor
    h_lang: Tensor
    c_lang: Tensor

    def select(self, index: Tensor | slice) -> "State":
        return State(*(each[index] for each in self))


class Reading(NamedTuple):
    """All that a branch needs at each step and that does not depend on the state."""

    fixed: Tensor  # (I, 4H) what the whole photo and the style add to the attention LSTM's gates
    keys: Tensor  # (P, R, A)
    values: Tensor  # (P, R, H)
    padding: Tensor  # (P, R) to add to the scores
    from_state: Callable[[Tensor, Tensor], Tensor]
    query: Callable[[Tensor, Tensor], Tensor]
    language: Callable[[Tensor, Tensor], Tensor]


class Encoded(NamedTuple):
    readings: list[Reading]
    gate_logits: Tensor | None  # (P, V)
    gate: Tensor | None


def lstm(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """(B, 4H), (B, H) -> the next hidden and cell states."""
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = torch.addcmul(forget.sigmoid() * cell, enter.sigmoid(), new.tanh())
    return leave.sigmoid() * cell.tanh(), cell


class Attention(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.score = nn.Linear(size, 1, bias=False)  # the softmax would cancel a bias

    def forward(
        self, query: Tensor, keys: Tensor, values: Tensor, padding: Tensor, rows: Rows
    ) -> tuple[Tensor, Tensor]:
        """The context (B, H) and the weights (B, R)."""
        hidden = keys.index_select(0, rows.photo).add_(query[:, None]).tanh_()  # (B, R, A)
        weights = (hidden @ self.score.weight[0] + padding[rows.photo]).softmax(1)
        # A photo's rows go side by side, so that its values are read once, and never copied.
        table = weights.new_zeros(len(values) * rows.per_photo, weights.size(1)).index_copy(0, rows.slot, weights)
        contexts = table.view(len(values), rows.per_photo, -1) @ values  # (P, K, H)
        return contexts.flatten(0, 1).index_select(0, rows.slot), weights


class Branch(nn.Module):
    """UpDown's two LSTMs. The first one's matrix is in three parts, by how often their inputs change."""

    def __init__(self, args: Namespace, fixed_width: int) -> None:
        super().__init__()
        hidden = args.rnn_size
        self.from_fixed = nn.Linear(fixed_width, 4 * hidden)
        self.from_word = nn.Linear(args.input_encoding_size, 4 * hidden, bias=False)
        self.from_state = nn.Linear(2 * hidden, 4 * hidden, bias=False)
        self.language = nn.Linear(3 * hidden, 4 * hidden)
        for param in self.parameters():
            nn.init.uniform_(param, -(hidden**-0.5), hidden**-0.5)  # as nn.LSTMCell
        self.key = nn.Linear(hidden, args.att_hid_size)
        self.query = nn.Linear(hidden, args.att_hid_size)
        self.attention = Attention(args.att_hid_size)

    def read(self, fixed: Tensor, memory: Tensor, real: Tensor) -> Reading:
        """`fixed` (I, width) is the same at each step; `memory` (P, R, H) is attended to where `real` (P, R)."""
        # For plain autograd: lambda x, add: add + x @ layer.weight.T
        from_state, query, language = (Reused(layer.weight) for layer in (self.from_state, self.query, self.language))
        padding = torch.where(real, 0.0, -1e4)  # finite, since a photo may have no dense caption at all
        return Reading(self.from_fixed(fixed), self.key(memory), memory, padding, from_state, query, language)

    def step(self, reading: Reading, rows: Rows, inputs: Tensor, state: State) -> tuple[State, Tensor]:
        h_att, c_att = lstm(reading.from_state(torch.cat([state.h_lang, state.h_att], 1), inputs), state.c_att)
        query = reading.query(h_att, self.query.bias)
        context, weights = self.attention(query, reading.keys, reading.values, reading.padding, rows)
        gates = reading.language(torch.cat([context, h_att, state.h_lang], 1), self.language.bias)
        return State(h_att, c_att, *lstm(gates, state.c_lang)), weights


class Standardize(nn.Module):
    """Batch normalisation with fixed statistics: those of a batch would depend on how it is shared out."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, sample: Tensor) -> None:
        variance = sample.var(0, correction=0)
        self.mean.copy_(sample.mean(0))
        # To a length of about 3, since with hundreds of inputs of size 1 a few updates would saturate the attention.
        self.scale.copy_(3 * (len(variance) * (variance + 0.01 * variance.mean() + 1e-12)).rsqrt())

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(-self.mean * self.scale, x, self.scale)


class Captioner(nn.Module):
    def __init__(self, args: Namespace, setting: data.Setting) -> None:
        super().__init__()
        self.args, self.setting = args, setting
        words, embedding, hidden = len(setting.vocabulary), args.input_encoding_size, args.rnn_size
        whole_width, cell_width = setting.widths
        style_width = embedding if setting.styles else 0
        self.embedding = nn.Embedding(words, embedding)
        self.style = None
        if setting.styles:
            self.style = nn.Sequential(nn.Embedding(len(setting.styles), embedding), nn.Linear(embedding, embedding))
        self.standardize = nn.ModuleList(map(Standardize, setting.widths if args.use_bn else []))
        self.whole, self.cells = nn.Linear(whole_width, hidden), nn.Linear(cell_width, hidden)
        self.visual = Branch(args, hidden + style_width)
        self.reader = nn.LSTMCell(embedding, hidden) if setting.has_dense else None
        self.textual = Branch(args, DENSE_CAPTIONS * hidden + style_width) if setting.has_dense else None
        self.classifier = nn.Linear(hidden, words)
        self.gate = nn.Linear(whole_width, words) if args.word_gate else None
        self.smoothing = LabelSmoothing(words, args.label_smoothing, kl=True)
        self.constraints = Constraints(setting, args)
        self.requests_answered = 0  # by `predict`, which keys its samples by a photo's place among them all

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def branches(self) -> list[Branch]:
        return [self.visual, self.textual] if self.textual else [self.visual]

    @functools.cached_property
    def backbone(self) -> Backbone | None:
        """Frozen, and no part of the state dict."""
        return Backbone(self.setting.backbone, self.device) if self.setting.backbone else None

    def drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.args.drop_prob_lm, self.training)

    def embed(self, words: Tensor) -> Tensor:
        return self.drop(F.relu(self.embedding(words)))

    def unit_cells(self, cells: Tensor) -> Tensor:
        return F.normalize(cells, dim=-1) if self.args.norm_att_feat else cells

    @torch.no_grad()
    def start_from_data(self, dataset: data.Dataset) -> None:
        if self.standardize:
            whole, cells = dataset.sample_features()
            for layer, features in zip(self.standardize, (whole, self.unit_cells(cells)), strict=True):
                layer.fit(features)  # type: ignore[operator]
        if self.args.frequency_bias:  # else the LSTMs saturate, to stand in for a bias that moves too slowly
            words = torch.tensor([word for item in dataset.items for caption in item.captions for word in caption])
            log_counts = (words.bincount(minlength=self.classifier.out_features) + 1).log()
            gain = 2 if self.gate else 1  # a gate starts at 1/2
            self.classifier.bias.copy_(gain * (log_counts - log_counts.mean()))

    def start_from_model(self, weights: dict[str, Tensor], name: str) -> None:
        """Words that the stored model lacks come last, and keep their fresh rows."""
        weights = dict(weights)
        for key, fresh in self.state_dict().items():
            by_word = key.startswith(("embedding.", "classifier.", "gate."))
            if by_word and key in weights and weights[key].shape[1:] == fresh.shape[1:]:
                weights[key] = torch.cat([weights[key], fresh[len(weights[key]) :]])
        checkpoints.load_weights(self, weights, name)

    def encode(self, batch: Batch) -> Encoded:
        """Each photo once, for all its styles, captions and samples."""
        whole, cells = batch.whole, self.unit_cells(batch.cells)
        if self.standardize:
            whole, cells = self.standardize[0](whole), self.standardize[1](cells)
        sources = [(self.drop(F.relu(self.whole(whole))), self.drop(F.relu(self.cells(cells))), batch.real_cells)]
        if self.reader:
            sources.append(self.read_dense(self.reader, batch.dense))
        style = [self.style(batch.style)] if self.style else []
        readings = [
            branch.read(torch.cat([summary.index_select(0, batch.photo), *style], 1), memory, real)
            for branch, (summary, memory, real) in zip(self.branches, sources, strict=True)
        ]
        gate_logits = self.gate(whole) if self.gate else None
        return Encoded(readings, gate_logits, None if gate_logits is None else gate_logits.sigmoid())

    def read_dense(self, reader: nn.LSTMCell, dense: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(P, 5, length) -> the last hidden states (P, 5H), all cell states (P, R, H), and which are real."""
        words, real = self.embed(dense.flatten(0, 1)), dense.flatten(0, 1)[:, :, None] != END
        hidden = cell = last = words.new_zeros(len(words), reader.hidden_size)
        cells = []
        for word, is_word in zip(words.unbind(1), real.unbind(1), strict=True):
            hidden, cell = reader(word, (hidden, cell))
            last = torch.where(is_word, hidden, last)
            cells.append(cell * is_word)
        return (
            last.view(len(dense), -1),
            torch.stack(cells, 1).view(len(dense), -1, cell.size(1)),
            real.view(len(dense), -1),
        )

    def start(self, rows: Rows) -> State:
        return State(*[self.embedding.weight.new_zeros(len(rows.item), self.args.rnn_size)] * 4)

    def inputs(self, encoded: Encoded, words: Tensor, item: Tensor) -> list[Tensor]:
        """For each branch, (words, 4H): all that enters its attention LSTM besides the state."""
        embedded = self.embed(words)
        return [
            torch.addmm(reading.fixed.index_select(0, item), embedded, branch.from_word.weight.T)
            for branch, reading in zip(self.branches, encoded.readings, strict=True)
        ]

    def step(
        self, encoded: Encoded, rows: Rows, inputs: Sequence[Tensor], state: State
    ) -> tuple[State, Tensor, Tensor]:
        """The next state, the output (B, H), and the visual attention (B, R)."""
        visual, weights = self.visual.step(encoded.readings[0], rows, inputs[0], state)
        if not self.textual:
            return visual, self.drop(visual.h_lang), weights
        textual, _ = self.textual.step(encoded.readings[1], rows, inputs[1], state)
        # The mean: both went on from one state, so a sum would double the cell states at every word.
        fused = State(*(torch.lerp(one, other, 0.5) for one, other in zip(visual, textual, strict=True)))
        return fused, self.drop(visual.h_lang) + self.drop(textual.h_lang), weights

    def logits(self, encoded: Encoded, outputs: Tensor, photo: Tensor) -> Tensor:
        logits = self.classifier(outputs)
        return (logits if encoded.gate is None else logits * encoded.gate.index_select(0, photo)).float()

    def forward(self, encoded: Encoded, targets: Targets, own_words: float = 0.0) -> tuple[Tensor, Tensor]:
        """The outputs (N, H) and visual attention (N, R) along given captions; a share of inputs are `own_words`."""
        rows, state = targets.rows, self.start(targets.rows)
        inputs = [each.split(targets.sizes) for each in self.inputs(encoded, targets.inputs, rows.item[targets.row])]
        outputs, weights = list[Tensor](), list[Tensor]()
        noise = targets.noise(self.args.seed) if own_words else None  # whether to feed a word back, and which
        for time_step, (size, *now) in enumerate(zip(targets.sizes, *inputs, strict=True)):
            if size < len(rows.item):
                rows, state = rows.select(slice(size)), state.select(slice(size))
            if outputs and noise is not None and len(chosen := np.flatnonzero(noise[:size, time_step, 0] <= own_words)):
                swapped, uniform = to_device(chosen, self.device), to_device(noise[chosen, time_step, 1], self.device)
                with torch.no_grad():
                    chances = self.logits(encoded, outputs[-1][swapped], rows.photo[swapped]).softmax(1)
                drawn = self.inputs(encoded, draw(chances, uniform), rows.item[swapped])
                now = [true.index_copy(0, swapped, own) for true, own in zip(now, drawn, strict=True)]
            state, output, attention = self.step(encoded, rows, now, state)
            outputs.append(output)
            weights.append(attention)
        return torch.cat(outputs), torch.cat(weights)

    def next_logits(self, encoded: Encoded, rows: Rows, history: Tensor, state: State) -> tuple[State, Tensor]:
        """One step of writing, after the words `history` (B, time). Forbidden words get the lowest logit."""
        last = history[:, -1] if history.size(1) else torch.full_like(rows.item, END)
        state, output, _ = self.step(encoded, rows, self.inputs(encoded, last, rows.item), state)
        return state, self.logits(encoded, output, rows.photo).masked_fill_(self.constraints.forbidden(history), NEVER)


# Loss and optimisers -------------------------------------------------------------------------------------------------


def cross_entropy(model: Captioner, encoded: Encoded, batch: Batch, own_words: float = 0.0) -> Tensor:
    """(2,) the words' loss summed over tokens, and the gate's summed over captions."""
    targets = Targets(batch, [item.captions for item in batch.items])
    outputs, _ = model(encoded, targets, own_words)
    if encoded.gate_logits is None:
        words, _ = model.smoothing.fused(outputs, model.classifier, targets.gold)  # as below, in less memory
        return torch.stack([words, torch.zeros_like(words)])
    words = model.smoothing(model.logits(encoded, outputs, targets.rows.photo[targets.row]), targets.gold).sum()
    gate_logits = encoded.gate_logits.index_select(0, targets.rows.photo).float()  # (B, V)
    bags = torch.zeros_like(gate_logits).scatter_(1, targets.words, 1.0)
    bags[:, END] = 0
    return torch.stack([words, F.binary_cross_entropy_with_logits(gate_logits, bags, reduction="sum") / bags.size(1)])


def mixed(model: Captioner, sums: Tensor, items: Sequence[Item]) -> Tensor:
    """The loss that these sums of `cross_entropy` are part of, if the whole is over `items`."""
    lengths = [len(caption) for item in items for caption in item.captions]
    gate_share = model.args.gate_loss_weight if model.gate else 0.0
    return (1 - gate_share) * sums[0] / sum(lengths) + gate_share * sums[1] / len(lengths)


def training_loss(model: Captioner, batch: Batch, update_items: Sequence[Item], own_words: float) -> Tensor:
    """This batch's part of a cross-entropy update's loss. Reinforcement learning has `policy_loss` instead."""
    return mixed(model, cross_entropy(model, model.encode(batch), batch, own_words), update_items)


def caption_log_probs(model: Captioner, batch: Batch, captions: Sequence[Sequence[Sequence[int]]]) -> Tensor:
    """(captions,) under the temperature and constraints that they were sampled with."""
    encoded, targets = model.encode(batch), Targets(batch, captions)
    logits = model.logits(encoded, model(encoded, targets)[0], targets.rows.photo[targets.row])
    logits = logits / model.args.rl_temperature
    forbidden = [model.constraints.forbidden(targets.words[:size, :time]) for time, size in enumerate(targets.sizes)]
    tokens = -F.cross_entropy(logits.masked_fill_(torch.cat(forbidden), NEVER), targets.gold, reduction="none")
    return tokens.new_zeros(len(targets.words)).index_add(0, targets.caption, tokens)


def policy_loss(log_probs: Tensor, old: Tensor, advantages: Tensor, args: Namespace) -> tuple[Tensor, Tensor]:
    """For each caption: SCST's loss (Rennie et al. 2017) or PPO's (Schulman et al. 2017), and its probability ratio."""
    ratio = (log_probs - old).clamp(max=20).exp()
    if not args.ppo:
        return -advantages * log_probs, ratio
    clipped = ratio.clamp(1 - args.ppo_clip_param, 1 + args.ppo_clip_param)
    return -torch.minimum(ratio * advantages, clipped * advantages), ratio


@dataclass
class Steering:
    """What earlier updates and validations have told the loop."""

    ratio_sum: float = 0.0  # of sampled to greedy reward, over this epoch's batches
    ratios: int = 0
    rate_factor: float = 1.0  # of the plateau schedule
    best_score: float = -math.inf
    epochs_since_best: int = 0

    def baselines(
        self, sampled: np.ndarray, greedy: np.ndarray, totals: dict[str, float], args: Namespace
    ) -> np.ndarray:
        """For rewards (items, samples) and (items, 1). `totals` has the means of the whole batch."""
        if args.baseline == "mean":
            return (sampled.sum(1, keepdims=True) - sampled) / (sampled.shape[1] - 1)
        if args.baseline == "greedy":
            return greedy
        if totals["greedy_reward"] > 0:
            self.ratio_sum += totals["sample_reward"] / totals["greedy_reward"]
            self.ratios += 1
        return args.adaptive_scale * self.ratio_sum / max(1, self.ratios) * greedy

    def note_epoch(self, score: float, args: Namespace) -> None:
        self.epochs_since_best = 0 if score > self.best_score else self.epochs_since_best + 1
        self.best_score = max(self.best_score, score)
        if args.reduce_on_plateau and self.epochs_since_best > args.reduce_on_plateau_patience:
            self.rate_factor, self.epochs_since_best = self.rate_factor * args.reduce_on_plateau_factor, 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def make_optimizers(model: Captioner, args: Namespace) -> list[torch.optim.Optimizer]:
    """The loop sets their learning rates."""
    params, decay, alpha = list(model.parameters()), args.weight_decay, args.optim_alpha
    adam = {"betas": (alpha, args.optim_beta), "eps": args.optim_epsilon, "weight_decay": decay, "fused": True}
    if args.optim == "muon":
        layers = [layer for each in model.branches for layer in (each.from_word, each.from_state, each.language)]
        hidden = dict.fromkeys(layer.weight for layer in layers)
        rest = [param for param in params if param not in hidden]
        return [torch.optim.AdamW(rest, **adam), Muon(list(hidden), lr=0.0, weight_decay=decay)]
    if args.optim in ("adam", "adamw"):
        return [torch.optim.Adam(params, decoupled_weight_decay=args.optim == "adamw", **adam)]
    if args.optim == "rmsprop":
        return [torch.optim.RMSprop(params, alpha=alpha, eps=args.optim_epsilon, weight_decay=decay)]
    if args.optim == "adagrad":
        return [torch.optim.Adagrad(params, weight_decay=decay)]
    momentum = 0.0 if args.optim == "sgd" else alpha
    return [
        torch.optim.SGD(params, momentum=momentum, weight_decay=decay, nesterov=args.optim == "sgdmom" and alpha > 0)
    ]


def reinforcing(args: Namespace, epoch: int) -> bool:
    return args.self_critical_after is not None and epoch >= args.self_critical_after


def stages(epoch: int, start: int | None, every: int) -> int:
    return 0 if start is None else max(0, epoch - start) // every


def learning_rate(args: Namespace, epoch: int, update: int, steering: Steering) -> float:
    if reinforcing(args, epoch):
        return args.rl_learning_rate
    if args.noamopt:
        peak = args.noamopt_factor * (args.rnn_size * args.noamopt_warmup) ** -0.5
        return peak * schedules.share_of_peak("noam", update, args.noamopt_warmup)
    if args.reduce_on_plateau:
        return args.learning_rate * steering.rate_factor
    decays = stages(epoch, args.learning_rate_decay_start, args.learning_rate_decay_every)
    return args.learning_rate * args.learning_rate_decay_rate**decays


def own_word_share(args: Namespace, epoch: int) -> float:
    rises = stages(epoch, args.scheduled_sampling_start, args.scheduled_sampling_increase_every)
    return min(args.scheduled_sampling_increase_prob * rises, args.scheduled_sampling_max_prob)


# Search --------------------------------------------------------------------------------------------------------------

WORDS_BETWEEN_LOOKS = {"cpu": 1}  # for finished rows to drop; on a GPU each look makes the host wait


def narrowed(chances: Tensor, method: str) -> Tensor:
    """The chances to draw from. Gumbel-max draws from the same distribution as `sample`."""
    if not method.startswith("top"):
        return chances
    top, (ranked, words) = float(method[3:]), chances.sort(dim=1, descending=True, stable=True)
    kept = ranked.cumsum(1) - ranked < top if top < 1 else torch.arange(ranked.size(1), device=ranked.device) < top
    return torch.zeros_like(chances).scatter_(1, words, ranked * kept)


@torch.no_grad()
def sample(
    model: Captioner, encoded: Encoded, rows: Rows, uniform: np.ndarray, method: str = "sample", temperature: float = 1
) -> tuple[list[list[int]], Tensor]:
    """Each row's words, through its end token, and their log-probability. A row whose `uniform` is 0 is greedy."""
    draws, state = to_device(uniform.astype(np.float32), model.device), model.start(rows)
    written, log_prob = torch.full_like(draws, -1, dtype=torch.long), torch.zeros_like(draws[:, 0])
    going = torch.arange(len(draws), device=model.device)
    for time_step in range(draws.size(1)):
        state, logits = model.next_logits(encoded, rows, written[going, :time_step], state)
        log_probs, own = (logits / temperature).log_softmax(1), draws[going, time_step]
        words = draw(narrowed(log_probs.exp(), method), own) if uniform.any() else None
        if words is None or not uniform.all():
            words = logits.argmax(1) if words is None else torch.where(own > 0, words, logits.argmax(1))
        written[going, time_step] = words
        ended = (written[going, :time_step] == END).any(1)
        log_prob[going] += log_probs.gather(1, words[:, None])[:, 0].masked_fill(ended, 0)
        if (time_step + 1) % WORDS_BETWEEN_LOOKS.get(words.device.type, 8):
            continue
        if not len(kept := (~ended & (words != END)).nonzero()[:, 0]):
            break
        if len(kept) < len(going):
            going, rows, state = going[kept], rows.select(kept), state.select(kept)
    return [row[: [*row, END].index(END) + 1] for row in written.tolist()], log_prob


def length_divisor(penalty: str, length: int) -> float:
    return length if penalty.startswith("avg") else 1 if penalty == "none" else ((5 + length) / 6) ** float(penalty[3:])


@torch.no_grad()
def beam_search(model: Captioner, encoded: Encoded, batch: Batch) -> list[list[list[int]]]:
    """For each item, the best caption of each group, the best first (Vijayakumar et al. 2018, Hamming diversity)."""
    args, items, device = model.args, len(batch.items), model.device
    groups, width = args.group_size, args.beam_size // args.group_size
    rows = batch.rows(np.arange(items).repeat(args.beam_size))
    state, going = model.start(rows), torch.arange(items, device=device)
    history = rows.item.new_zeros(len(rows.item), 0)
    scores = torch.full((items, groups, width), -math.inf, device=device)  # with the diversity penalties
    scores[:, :, 0] = 0
    best = torch.full((items, groups), -math.inf, device=device)
    winners = rows.item.new_full((items, groups, args.max_length), END)
    for length in range(1, args.max_length + 1):
        state, logits = model.next_logits(encoded, rows, history, state)
        size, count_going = logits.size(1), len(going)
        totals = scores[..., None] + logits.log_softmax(1).view(count_going, groups, width, size)
        taken, choices = logits.new_zeros(count_going, size), []
        for group in range(groups):
            own = totals[:, group] - args.diversity_lambda * taken[:, None] if group else totals[:, group]
            scores[:, group], choice = own.flatten(1).topk(width)
            taken.scatter_add_(1, choice % size, (scores[:, group] > NEVER / 2).float())
            choices.append(choice)
        chosen = torch.stack(choices, 1)  # (items going, groups, width)
        parents = (
            torch.arange(count_going * groups, device=device).view(-1, groups, 1) * width + chosen // size
        ).flatten()
        history, state = torch.cat([history[parents], (chosen % size).view(-1, 1)], 1), state.select(parents)

        ended = (chosen % size == END) | (length == args.max_length)
        ranks, slots = scores.where(ended, -math.inf).div(length_divisor(args.length_penalty, length)).max(2)
        better = ranks > best[going]
        captions = history.view(count_going, groups, width, -1).take_along_dim(slots[:, :, None, None], 2)[:, :, 0]
        winners[going, :, :length] = captions.where(better[:, :, None], winners[going, :, :length])
        best[going] = ranks.where(better, best[going])
        scores = scores.masked_fill(ended, -math.inf)

        # Scores only fall, so an item is done once no hypothesis could win even at the greatest length.
        hopes = scores.amax(2) / length_divisor(args.length_penalty, args.max_length)
        if not len(kept := (hopes > best[going]).any(1).nonzero()[:, 0]):
            break
        if len(kept) < count_going:
            index = (kept[:, None] * args.beam_size + torch.arange(args.beam_size, device=device)).flatten()
            going, scores, history = going[kept], scores[kept], history[index]
            rows, state = rows.select(index), state.select(index)
    ranked = winners.take_along_dim(best.argsort(dim=1, descending=True, stable=True)[:, :, None], 1)
    return [[[word for word in caption if word != END] for caption in own] for own in ranked.tolist()]


def search(model: Captioner, encoded: Encoded, batch: Batch) -> list[list[list[str]]]:
    """The words of each item's captions, by whichever search the flags choose."""
    args = model.args
    if args.beam_size > 1:
        found = beam_search(model, encoded, batch)
    else:
        uniform = np.zeros((len(batch.items), args.max_length))
        if args.sample_method != "greedy":
            keys = (keyed_rng(args.seed, "predict", item.number, item.style) for item in batch.items)
            uniform = np.stack([1 - rng.random(args.max_length) for rng in keys])
        rows = batch.rows(np.arange(len(batch.items)))
        found = [[each] for each in sample(model, encoded, rows, uniform, args.sample_method, args.temperature)[0]]
    vocabulary, bad_endings = model.setting.vocabulary, model.setting.bad_endings if args.trim_bad_endings else []
    return [[text.trimmed(vocabulary.decode(caption), bad_endings) for caption in captions] for captions in found]


# Evaluation ----------------------------------------------------------------------------------------------------------

LOSS = metrics.Metric("loss", higher_is_better=False)


@torch.no_grad()
def evaluate(
    model: Captioner, dataset: data.Dataset, world: World, write: bool = True, run: Run | None = None
) -> tuple[dict[str, Any], list[dict[str, Any]]] | None:
    """The metrics, and if captions are to be written each with its scores. None if a signal cut it short."""

    def work(parts: Sequence[list[Item]]) -> list[tuple[Tensor, dict[int, str]]]:
        found = []
        for items in run.until_signal(parts) if run else progress(parts, "evaluating", "batches"):
            batch = Batch(items, dataset.features, model.device)
            with compiling.eager(model.args.compile), precision.autocast(model.args.precision, model.device):
                encoded = model.encode(batch)
                sums, written = cross_entropy(model, encoded, batch), search(model, encoded, batch) if write else []
            texts = {item.number: model.setting.text_of(best) for item, (best, *_) in zip(items, written, strict=False)}
            found.append((sums.double().cpu(), texts))
        return found

    results = world.map(work, list(own_parts(dataset.items, 0, 1, model.args.micro_batch)))
    if run and run.signalled():
        return None
    loss = {"loss": float(mixed(model, torch.stack([sums for sums, _ in results]).sum(0), dataset.items))}
    if not write:
        return loss | {"n": len(dataset.items)}, []
    captions = {number: caption for _, own in results for number, caption in own.items()}
    scores, details = scoring.score([captions.get(n, "") for n in range(len(dataset.records))], dataset.records)
    return loss | scores, details


# Training ------------------------------------------------------------------------------------------------------------

CURVES = (("train_loss", "loss"), ("CIDEr",), ("Bleu_4", "ROUGE_L"), ("sample_reward", "greedy_reward"), ("lr",))


def update(model: Captioner, gradients: Gradients, lr: float) -> Tensor:
    """Apply the gradients that each process has summed. Returns their norm from before the clamp."""
    gradients.exchange()
    norm = gradients.clip(None)
    if model.args.grad_clip:
        nn.utils.clip_grad_value_(gradients.params, model.args.grad_clip)
    gradients.step(norm, lr)
    return norm


def train_step(
    model: Captioner,
    gradients: Gradients,
    items: list[Item],
    features: Features,
    lr: float,
    own_words: float,
    world: World,
) -> tuple[dict[str, Tensor | float], Tensor]:
    """One cross-entropy update on a global batch. Returns what to log, and the gradient norm."""
    args, total = model.args, torch.zeros((), device=world.device)
    gradients.zero()
    for part in own_parts(items, world.rank, world.size, args.micro_batch):
        batch = Batch(part, features, world.device)
        with precision.autocast(args.precision, world.device):
            loss = training_loss(model, batch, items, own_words)
        gradients.scale(loss).backward()
        total += loss.detach()
    norm = update(model, gradients, lr)
    return {"train_loss": world.sum(total)}, norm


class Rollout(NamedTuple):
    batch: Batch
    samples: list[list[list[int]]]  # for each item
    log_probs: Tensor  # (I * samples,)
    rewards: np.ndarray  # (I, samples + 1), the greedy caption's last


@torch.no_grad()
def roll_out(model: Captioner, batch: Batch, reward: Reward, step: int) -> Rollout:
    """Each item's samples and its greedy caption, written together."""
    args, size = model.args, len(batch.items)
    draws = args.train_sample_n
    uniform = np.zeros((size, draws + 1, args.max_length))
    for index, item in enumerate(batch.items):
        uniform[index, :draws] = 1 - keyed_rng(args.seed, "sample", step, item.number).random((draws, args.max_length))
    rows, uniform = batch.rows(np.arange(size).repeat(draws + 1)), uniform.reshape(-1, args.max_length)
    with compiling.eager(args.compile), precision.autocast(args.precision, model.device):
        captions, log_probs = sample(model, model.encode(batch), rows, uniform, temperature=args.rl_temperature)
    rewards = reward(captions, [item.number for item in batch.items for _ in range(draws + 1)]).reshape(size, -1)
    samples = [own[:draws] for own in windows(captions, draws + 1)]
    return Rollout(batch, samples, log_probs.view(size, -1)[:, :draws].flatten(), rewards)


def reinforce_step(
    model: Captioner, gradients: Gradients, rollouts: list[Rollout], steering: Steering, lr: float, world: World
) -> tuple[dict[str, Tensor | float], Tensor]:
    """SCST's update or PPO's several, given this process's rollouts. Returns what to log, and the gradient norm."""
    args = model.args
    rewards = np.concatenate([np.zeros((0, args.train_sample_n + 1)), *(each.rewards for each in rollouts)])
    sampled, greedy = rewards[:, :-1], rewards[:, -1:]
    lengths = [len(caption) for each in rollouts for own in each.samples for caption in own]
    own = [sampled.sum(), greedy.sum() * args.train_sample_n, sum(lengths), len(lengths)]
    sample_total, greedy_total, tokens, captions = world.sum(torch.tensor(own, dtype=torch.float64)).tolist()
    means = {"sample_reward": sample_total / captions, "greedy_reward": greedy_total / captions}
    advantages = to_device(
        (sampled - steering.baselines(sampled, greedy, means, args)).ravel().astype("f"), world.device
    )

    passes = args.ppo_iters if args.ppo else 1
    sums, norms = torch.zeros(3, device=world.device), []
    for _ in range(passes):
        gradients.zero()
        for rollout, advantage in zip(rollouts, advantages.split([len(x.log_probs) for x in rollouts]), strict=False):
            with precision.autocast(args.precision, world.device):
                log_probs = caption_log_probs(model, rollout.batch, rollout.samples)
            losses, ratio = policy_loss(log_probs, rollout.log_probs, advantage, args)
            gradients.scale(losses.sum() / (captions if args.ppo else tokens)).backward()
            sums += torch.stack(
                [advantage.sum(), ratio.sum(), ((ratio - 1).abs() > args.ppo_clip_param).sum()]
            ).detach()
        norms.append(update(model, gradients, lr))
    advantage, ratio, clipped = world.sum(sums) / (captions * passes)
    of_ppo = {"ppo_ratio": ratio, "ppo_clipped": clipped} if args.ppo else {}
    return {**means, "advantage": advantage, "sample_length": tokens / captions, **of_ppo}, torch.stack(norms).mean()


def limit_reached(args: Namespace, step: int, epochs: Epochs[Any]) -> str | None:
    if limit := schedules.step_limit(step, args.max_steps):
        return limit
    return f"max_epochs {args.max_epochs}" if args.max_epochs is not None and epochs.done >= args.max_epochs else None


def validate(
    run: Run, model: Captioner, valid: data.Dataset, epochs: Epochs[Any], steering: Steering, tally: Tally
) -> None:
    """Record the validation metrics, and keep the model wherever it is the best."""
    args, began = model.args, time.perf_counter()
    reinforced = reinforcing(args, epochs.done - (epochs.position == 0))  # was the last update?
    write = args.language_eval or reinforcing(args, epochs.done)
    if valid.items:
        if (outcome := evaluate(model.eval(), valid, run.world, write, run)) is None:
            return
        result, details = outcome
        run.record("valid", {"epoch": epochs.elapsed} | result, logged=False)
        shown = {key: result[key] for key in ("loss", "Bleu_4", "ROUGE_L", "CIDEr", "bad_count_rate") if key in result}
        styles = {style: own["CIDEr"] for style, own in result.get("by_style", {}).items()}
        of_styles = f"  (CIDEr {describe(styles)})" if 0 < len(styles) <= 5 else ""
        log.info("valid %s%s", describe({"step": run.step, "epoch": epochs.elapsed} | shown), of_styles)
        metric = LOSS if result.get("CIDEr") is None else scoring.CIDER
        if run.improves(metric, result[metric.name]):
            run.keep("best")
        metric = metric if args.language_eval else LOSS
        if not reinforced and run.improves(metric._replace(name=f"xe_{metric.name}"), result[metric.name]):
            run.keep("best-xe")
        if epochs.just_ended:
            steering.note_epoch(metric.gain(result[metric.name]), args)
        if details and run.world.is_main:
            predictions.write(str(run.folder / "predictions-valid.json"), details)
    tally.note_validation(run.step, time.perf_counter() - began)


def prepare(
    args: Namespace, world: World, origin: dict[str, Any] | None, run: Run | None = None
) -> tuple[data.Setting, data.Dataset, data.Dataset, Reward | None]:
    with world.main_first():
        records = corpus.Corpus(args, origin, run.saved if run else None)
    if run:
        run.check(records.digests, MAY_CHANGE, VALIDATION)
    with world.main_first():
        backbone = records.backbone()
    setting, dataset, valid = records.prepare(backbone, world.device)
    if args.self_critical_after is None:
        return setting, dataset, valid, None
    weights = args.cider_reward_weight, args.bleu_reward_weight
    return setting, dataset, valid, Reward(dataset.words, setting.vocabulary, Path(args.cache_dir), *weights)


def check_phases(args: Namespace, resuming: bool) -> None:
    """Reinforcement learning that is asked for must start, unless the command line only cuts a recipe short."""
    if None in (args.self_critical_after, args.max_epochs) or args.self_critical_after < args.max_epochs:
        return
    problem = f"--max_epochs {args.max_epochs} ends the run before --self_critical_after {args.self_critical_after}"
    cut_short = "max_epochs" in args.typed and "self_critical_after" not in args.typed
    if not (cut_short or resuming or args.max_steps is not None):
        raise InputError(f"{problem}; it counts both phases, so raise it")
    log.warning("%s, so there is no reinforcement learning unless it is raised", problem)


def train(args: Namespace, world: World) -> None:
    with Run(args, world, __file__, task="caption") as run:
        origin = stored.origin(args, run.saved, ARCHITECTURE, __file__, "caption")
        check_phases(args, resuming=bool(run.saved))
        setting, dataset, valid, reward = prepare(complete(args, world.device), world, origin, run)

        torch.manual_seed(args.seed)
        model = Captioner(args, setting)
        if origin and not run.saved:
            model.start_from_model(origin["model"], args.init_from)
        elif not origin:
            model.start_from_data(dataset)
        model.to(world.device)
        if args.compile:
            compiling.compile_each(branch.attention for branch in model.branches)
        gradients = Gradients(make_optimizers(model, args), world, precision.resolve(args.precision, world.device))
        epochs, steering = Epochs(dataset.plan), Steering()
        tally = Tally(world, "captions", validated_step=-1 if args.init_from else 0)
        run.start(model, setting.carried(), CURVES, gradients=gradients, epochs=epochs, steering=steering, tally=tally)
        del origin
        if run.scored_anew:
            tally.validated_step, steering.best_score, steering.epochs_since_best = -1, -math.inf, 0

        while True:
            limit = limit_reached(args, run.step, epochs)
            due = epochs.position == 0 or (args.save_checkpoint_every and run.step % args.save_checkpoint_every == 0)
            if (due or limit or tally.validated_step < 0) and tally.validated_step != run.step:
                validate(run, model, valid, epochs, steering, tally)
                # If a signal cut it short, the run is not finished yet.
                limit = limit if tally.validated_step == run.step else None
            if limit or run.must_stop():
                break
            if run.save_due:
                run.save()

            epoch = epochs.done
            if epochs.position == 0:
                steering.ratio_sum, steering.ratios = 0.0, 0
            items = epochs.next_update()
            lr = learning_rate(args, epoch, run.step + 1, steering)
            seed_noise(args.seed, run.step, world.rank)
            if reward and reinforcing(args, epoch):
                model.eval()  # with dropout, samples would come from another policy than the one that is updated
                parts = own_parts(items, world.rank, world.size, args.micro_batch)
                rollouts = [roll_out(model, Batch(x, dataset.features, world.device), reward, run.step) for x in parts]
                means, norm = reinforce_step(model, gradients, rollouts, steering, lr, world)
                tally.add(means | {"grad_norm": norm}, norm, len(items) * args.train_sample_n)
            else:
                items, own_words = [dataset.drawn(item) for item in items], own_word_share(args, epoch)
                means, norm = train_step(model.train(), gradients, items, dataset.features, lr, own_words, world)
                means |= {"own_words": own_words} if own_words else {}
                tally.add(means | {"grad_norm": norm}, norm, sum(len(item.captions) for item in items))
            run.step += 1

            if run.step % args.losses_log_every == 0:
                extras = {"lr": lr, "skipped_updates": gradients.skipped_updates()}
                run.record("train", {"epoch": epochs.elapsed} | tally.report() | extras)

        run.finish(limit)
        if limit and run.step > run.step_at_launch and world.is_main:
            show_result(run, model, valid)


def show_result(run: Run, model: Captioner, valid: data.Dataset) -> None:
    """Some captions by the last weights, the best metrics, and what to try next."""
    args, photos = model.args, Path("photos")
    for items in by_photo(valid.items)[:2]:
        for item, result in zip(items, caption(model.eval(), items, valid.features), strict=True):
            record = valid.records[item.number]
            log.info(
                "sample, %s: %s\n  reference: %s", record.identity()["image_id"], result["caption"], record.captions[0]
            )
    if run.shelf.bests:
        log.info("best on validation: %s", describe(run.shelf.bests))
    if not (args.data_dir or args.captions or args.input_json):
        photos = demo.write(Path(args.cache_dir), args.demo_scenes) / "unseen"
    then = ["predict", "--input", photos, "--html", "gallery.html"] if model.setting.backbone else ["eval"]
    log.info("next: %s", command.how_to_run(__file__, then[0], "--model", run.folder, *then[1:]))


# From a notebook -----------------------------------------------------------------------------------------------------


def settings_of(content: dict[str, Any], args: Namespace) -> Namespace:
    """The model's settings under the user's. Its paths and columns hold only for the data that it was trained on."""
    trained, not_inherited = content["config"], {*OF_ONE_USE, "seed"}
    if args.verb == "predict" or "data_dir" in args.given:
        not_inherited |= {*inputs.PATHS}
    if args.input or args.given & {"captions", "input_json"}:
        dense_texts = {"densecap_dir"} if str(trained["densecap_dir"]).endswith("json") else set()
        not_inherited |= {*inputs.CAPTION_PATHS} - dense_texts
    if args.given & {"images", "input_att_dir"}:
        not_inherited |= {*inputs.FEATURE_PATHS, *(["data_dir"] if args.input else [])}
    settings = stored.settings_under(content, args, not_inherited)
    if args.verb == "eval" and not args.input and "encoding" not in args.given:
        settings.encoding = trained.get("encoding", "utf-8")
    for name in sorted({*ARCHITECTURE, "label_smoothing", "gate_loss_weight"} - {"use_dense_captions"}):
        if name in args.typed and getattr(args, name) != trained[name]:
            raise InputError(f"--{name} was {trained[name]} in training, and is a part of the model; leave it out")
        setattr(settings, name, trained[name])
    if not content["has_dense"] and args.use_dense_captions and args.typed & {"densecap_dir", "use_dense_captions"}:
        raise InputError("this model was trained without dense captions, and cannot read any")
    settings.max_length = settings.max_length or trained["max_length"]
    return settings


def build(content: dict[str, Any], path: str | Path, args: Namespace, device: torch.device) -> Captioner:
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = Captioner(complete(settings_of(content, args), device), data.Setting.of(content))
    checkpoints.load_weights(model, content["model"], str(path))
    return model.to(device).eval()


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Captioner:
    """A checkpoint or a run folder. `settings` are flags, such as `style="romantic"` or `beam_size=5`."""
    if files := sorted(settings.keys() & {"model", "input", "output", "html"}):
        raise InputError(f"{files[0]} is for the command; `predict(model, items)` takes photos and returns captions")
    args = parse(["predict", *config.as_argv(settings)])
    return build(stored.read(path, __file__, "caption"), path, args, distributed.pick_device(device))


@torch.no_grad()
def caption(model: Captioner, items: Sequence[Item], features: Features) -> list[dict[str, Any]]:
    """For each item its `caption`; with the flags for them, also `alternatives` and `attention`."""
    batch = Batch(items, features, model.device)
    with compiling.eager(model.args.compile), precision.autocast(model.args.precision, model.device):
        encoded = model.encode(batch)
        found = search(model, encoded, batch)
        texts = [list(map(model.setting.text_of, captions)) for captions in found]
        results: list[dict[str, Any]] = [
            {"caption": best} | ({"alternatives": others} if others else {}) for best, *others in texts
        ]
        if model.args.attention:
            targets = Targets(batch, [[[*model.setting.vocabulary.encode(own[0]), END]] for own in found])
            weights = model(encoded, targets)[1].double().round(decimals=4)
            for index, result in enumerate(results):
                own = weights[targets.caption == index][:, batch.real_cells[batch.photo[index]]].tolist()
                result["attention"] = [{"word": x, "weights": y} for x, y in zip(found[index][0], own, strict=False)]
    return results


def answer(model: Captioner, numbered: Sequence[tuple[int, requests.Request]]) -> list[list[dict[str, Any]]]:
    """For each request, a result in each of its styles."""
    items, features = requests.items_of(numbered, model.setting, model.backbone, model.args)
    written = iter(caption(model, items, features) if items else [])
    return [
        [each.identity(x) | ({"error": each.error} if each.error else next(written)) for x in each.styles]
        for _, each in numbered
    ]


def predict(model: Captioner, items: Iterable[Any]) -> list[dict[str, Any]]:
    """A result for each photo and style. An item is a path, a Pillow image, or {image, style, dense_captions}."""
    if isinstance(items, str | dict):
        raise TypeError("predict takes a list of photos, not one")
    asked = list(enumerate(requests.requests_of(list(items), model.args, model.setting), model.requests_answered))
    model.requests_answered += len(asked)
    return [result for some in windows(asked, model.args.micro_batch) for own in answer(model, some) for result in own]


# The other verbs -----------------------------------------------------------------------------------------------------


def run_prepare(args: Namespace, world: World) -> None:
    origin = stored.origin(args, None, ARCHITECTURE, __file__, "caption")
    prepare(complete(args, world.device), world, origin)
    log.info("the data is ready in %s", args.cache_dir)


def report(args: Namespace, world: World, result: dict[str, Any], details: list[dict[str, Any]]) -> None:
    if args.predictions and world.is_main:
        predictions.write(args.predictions, details)
    command.write(args.output, world, [metrics.as_json(result)])


def run_eval(args: Namespace, world: World) -> None:
    command.check_stdin(*args.input or [])
    content = stored.read(args.model, __file__, "caption")
    model = build(content, args.model, args, world.device)
    if args.style and not model.setting.styles:
        raise InputError("--style: this model was trained without styles")
    outcome = evaluate(model, corpus.evaluation_set(model.args, model.setting, content, world.device), world)
    assert outcome
    report(args, world, *outcome)


def run_predict(args: Namespace, world: World) -> None:
    def results() -> Iterator[dict[str, Any]]:
        for numbered in progress(
            list(windows(enumerate(asked), model.args.micro_batch * world.size)), "captioning", "batches"
        ):
            for (_, request), own in zip(numbered, world.map(functools.partial(answer, model), numbered), strict=True):
                if args.html:
                    shown.append((request, own))
                if "error" in own[0]:
                    failed.note("photo(s) have no caption", f"{request.record.image} ({own[0]['error']})")
                yield from own

    command.check_stdin(*args.input or ["-"])
    model = build(stored.read(args.model, __file__, "caption"), args.model, args, world.device)
    failed, shown = Skipped(), list[Any]()
    asked = requests.requests_of(args.input or ["-"], model.args, model.setting)
    command.write(args.output, world, predictions.as_lines(results(), args.output))
    if args.html and world.is_main:
        command.write(args.html, world, gallery.page(shown))
    if failed.counts.total() == len(asked):
        raise InputError(failed.lines()[0])
    failed.report()


def run_score(args: Namespace, world: World) -> None:
    if not complete(args, world.device).reference:
        raise InputError("name the caption files to score against as --reference")
    command.check_stdin(*args.input or ["-"])
    options, style = columns.Options.of(args), args.style and args.style[0]
    pairs = predictions.paired(args.input or ["-"], args.reference, options, style, args.split, args.partial)
    report(args, world, *scoring.score(*pairs))


VERBS = {"train": train, "prepare": run_prepare, "eval": run_eval, "predict": run_predict, "score": run_score}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""

    def work(argv: Sequence[str]) -> None:
        args = parse(argv)
        with distributed.launch(args.device) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv)


if __name__ == "__main__":
    sys.exit(main())
