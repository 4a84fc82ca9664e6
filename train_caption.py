"""Image captions in a chosen style: cross-entropy, then SCST or PPO, after 3M. Manual: docs/caption.md.

    python train_caption.py --config demo
    torchrun --standalone --nproc_per_node 2 train_caption.py --config flickr_style --images photos --captions my.csv
    python train_caption.py predict --model runs/train_caption/flickr_style --input photos --html gallery.html

The model is that of Li and Harrison 2021 (arXiv 2103.11186); without styles, dense captions and the word gate it is
UpDown (Anderson et al. 2018). An item is a photo in a style, and a row one caption of it. Shapes: P photos; I items;
B rows still going; K rows of the photo that has most; N tokens of all rows; R regions or dense-caption tokens;
E embedding size; H hidden size; A attention size; V words, of which 0 is start, end and padding.
"""

import copy
import functools
import math
import re
import sys
from argparse import ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common import devices, distributed, gradients, schedules
from common.batches import Epochs, chunks, keyed_rng, seed_everything, seed_noise, shard, unshard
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
from common.data.held_out import SPLITS
from common.data.skipped import Skipped
from common.devices import compilable, to_device
from common.distributed import World
from common.dropout import dropout
from common.evaluation import Metric, Patience, map_batches
from common.loading import Loader
from common.logs import Tally, describe, log, progress
from common.losses import LossTerms
from common.optim import Muon
from common.run import Run
from common.smoothing import LabelSmoothing
from common.storage import checkpoints, records, stored, test_scores
from common.storage.state import NOT_SAVED
from common.storage.stored import Checkpoint
from common.storage.test_scores import Scored
from tasks.caption import (
    checkpoint_io,
    columns,
    corpus,
    data,
    demo,
    eval_set,
    gallery,
    judge,
    predictions,
    requests,
    scoring,
    splits,
    text,
)
from tasks.caption.backbone import PIXELS, Backbone
from tasks.caption.batch import (
    DENSE_CAPTIONS,
    Batch,
    Features,
    Item,
    Rows,
    Targets,
    by_photo,
    micro_batches,
    shard_by_photo,
)
from tasks.caption.constraints import Constraints
from tasks.caption.records import PLAIN_STYLE
from tasks.caption.recurrent import for_many_steps
from tasks.caption.reward import Endings, Reward
from tasks.caption.spec import DataSpec
from tasks.caption.text import END

# Flags ---------------------------------------------------------------------------------------------------------------
# A new flag needs no `role`. Giving it one (common/cli/roles.py) lets runs that differ in it share their features.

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
    training = "train prepare"
    with_data = "train prepare eval"
    decoding = "train prepare eval predict"
    probability = flags.number(float, "a share from 0 to 1", lambda value: 0 <= value <= 1)
    length = flags.number(int, "a length from 1 to 1000", lambda value: 1 <= value <= 1000)
    strength = flags.number(float, "a strength from 0 to 100", lambda value: 0 <= value <= 100)
    picture_side = flags.number(int, "a size from 32 to 1024", lambda value: 32 <= value <= 1024)
    neighbours = flags.number(int, "a count from 0 to 100", lambda value: 0 <= value <= 100)
    of_one_use: dict[str, Any] = {"role": LAUNCH, "if_unread": True}
    # fmt: off
    flag = parser.group("model", "eval predict")
    flag("--model", **of_one_use, reads=True, help="checkpoint or run folder")
    flag = parser.group("input and output", "eval predict score")
    flag("--input", **of_one_use, reads=True, nargs="+",
         help="eval: caption files [the run's own]; score: predictions; "
              "predict: photos, folders, zip files or caption files [paths on standard input]")
    flag("--split", **of_one_use, type=split_name, reads=False,
         help="take only the train, val or test records, or all together")
    flag("--style", **of_one_use, nargs="+", reads=False,
         help="predict: styles to write in [all]; eval: ask for this one, whatever the references' own; "
              "score: use only references of this one")
    flag("--output", **of_one_use, writes=True, default="-",
         help="file to write, by predict as a table if it is named .csv or .tsv; - is standard output")
    flag = parser.group("scores", "eval score")
    flag("--predictions", **of_one_use, writes=True,
         help="also write each caption with its own scores to this JSON or CSV file")
    flag = parser.group("styles", "eval")
    flag("--cross_styles", **of_one_use, action=Switch,
         help="also ask for each other style, and test whether a style's own captions score differently")
    flag = parser.group("references", "score")
    flag("--reference", **of_one_use, reads=True, nargs="+", help="caption files to score against")
    flag("--partial", **of_one_use, action=Switch, help="score only what has both a prediction and a reference")
    flag = parser.group("gallery", "predict")
    flag("--html", **of_one_use, writes=True, help="also write a page of the photos and their captions to this file")
    flag("--attention", **of_one_use, action=Switch, help="add to each caption where each of its words looked")

    flag = parser.group("photos", decoding)
    flag("--images", role=FREE, reads=True, nargs="+", help="folders or zip files of photos")
    flag("--input_att_dir", role=FREE, reads=True,
         help="region features in place of photos: a folder of <id>.npy or .npz, LMDB, HDF5 or a .pth dict")
    flag("--input_fc_dir", role=FREE, reads=True,
         help="features of whole photos, in a form of --input_att_dir [the mean of the regions]")
    flag("--densecap_dir", role=FREE, reads=True,
         help="dense captions: JSON of photo -> texts, or prepared ids as HDF5 or .npy")
    flag("--use_dense_captions", role=TRAINING | Role.INHERITED, action=Switch, default=True,
         help="read dense captions with a text branch, if there are any")
    flag = parser.group("captions", with_data)
    flag("--captions", role=FREE, reads=True, nargs="+", if_unread=True,
         help="caption files: JSON lines, CSV, Flickr8k, FlickrStyle, COCO, Karpathy or PERSONALITY-CAPTIONS")
    flag("--val_captions", role=FREE, reads=True, nargs="+", if_unread=True,
         help="caption files to validate on [the records whose split is val]")
    flag("--val_share", role=TRAINING, type=fraction, default=0.05,
         help="share of photos held out if no record is for validation")
    flag("--val_images_use", role=TRAINING, type=unset_if_negative, if_unread=True,
         help="validate on only so many records")
    flag("--data_dir", role=FREE, reads=True, help="folder with both the photos and a caption file of a usual name")
    flag("--demo_scenes", role=TRAINING, type=optional(positive_int),
         help="train on so many synthetic scenes if no data is named")
    flag = parser.group("columns of caption files, or fields of JSON")
    flag("--image_column", role=TRAINING, reads=False, help="column of the photo's name [image, file_name, ...]")
    flag("--caption_column", role=TRAINING, reads=False, nargs="+", action="extend",
         help="columns of the captions [caption, text, ...]")
    flag("--style_column", role=TRAINING, reads=False, help="column of the style, or off [style, personality]")
    flag("--split_column", role=TRAINING, reads=False,
         help="column of the split, or off [split, or a column of words such as train and test]")
    flag("--train_only", role=TRAINING, action=Switch, help="do not train on Karpathy's restval")
    flag = parser.group("or prepared captions", with_data)
    flag("--input_json", role=FREE, reads=True, if_unread=True, help="talk JSON, or training_ids.json")
    flag("--metadata_json", role=FREE, reads=True,
         help="JSON with ix_to_word and pix_to_personality, if the talk JSON lacks them")
    flag("--input_label_h5", role=FREE, reads=True, help="labels of --input_json, as HDF5 or .npy")
    flag("--input_label_start_idx", role=FREE, reads=True, help=".npy of each image's first label, counted from 1")
    flag("--input_label_end_idx", role=FREE, reads=True, help=".npy of each image's last label, counted from 1")
    flag("--perss_onehot_h5", role=FREE, reads=True, help="one-hot styles, as HDF5 or .npy")
    flag("--allow_unk_references", role=FREE, action=Switch,
         help="score against the labels, though their rare words are UNK")

    flag = parser.group("preparation", training)
    flag("--backbone", role=MODEL, reads=True, default="google/siglip-base-patch16-224",
         help="frozen image network, as a Hugging Face name or a folder; pixels needs none")
    flag("--image_size", role=MODEL, type=optional(picture_side),
         help="pixels a side that the backbone sees; its time follows their square [as it was trained]")
    flag("--feature_grid", role=MODEL, type=positive_int, default=7,
         help="a photo's features are pooled to this many cells a side")
    flag("--word_count_threshold", role=TRAINING, type=optional(non_negative_int),
         help="keep words that occur more often than this [5, or less until at most 5%% of the words are unknown]")
    flag("--rm_punc", role=MODEL, action=Switch, help="learn from the scorers' tokens, without punctuation")

    flag = parser.group("model", training)
    flag("--caption_model", role=TRAINING, type=str.lower, choices=("densepembed", "3m", "updown", "topdown"),
         default="3m", help="updown and topdown are 3m without styles, dense captions and the gate")
    flag("--rnn_type", role=TRAINING, type=str.lower, choices=("lstm",), default="lstm",
         help="the original's flag for the kind of cell")
    flag("--num_layers", role=TRAINING, type=int, choices=(1, 2), default=1,
         help="the original's flag; either way there are UpDown's two LSTMs")
    flag("--logit_layers", role=TRAINING, type=int, choices=(1,), default=1,
         help="the original's flag for the layers of the classifier")
    flag("--input_encoding_size", role=MODEL, type=positive_int, default=512, help="width of word and style embeddings")
    flag("--rnn_size", role=MODEL, type=positive_int, default=512, help="width of the LSTMs")
    flag("--att_hid_size", role=MODEL, type=positive_int, default=512, help="width of attention")
    flag("--use_styles", role=MODEL, action=Switch, default=True, help="embed the style, if the captions have any")
    flag("--word_gate", role=MODEL, action=Switch, default=True,
         help="scale each word's logit by a gate that sees the photo")
    flag("--retrieve_photos", role=MODEL, type=neighbours, default=0,
         help="with no dense captions, the text branch reads captions of so many nearest training photos; "
              "the model then carries the training captions")
    flag("--copy_words", role=MODEL, action=Switch, help="raise the logits of the words that the text branch reads")
    flag("--norm_att_feat", role=MODEL, action=Switch, help="scale each region's features to length 1")
    flag("--use_bn", role=MODEL, action=Switch,
         help="centre and scale each feature by its mean and spread in the training photos")
    flag("--feature_length", role=MODEL, type=positive_float, default=3.0,
         help="the length to which --use_bn scales a vector of features")
    flag("--photo_shortcut", role=MODEL, action=Switch,
         help="the classifier of words also reads the whole photo's features, past the LSTMs")
    flag("--frequency_bias", role=TRAINING, action=Switch, help="start each word's output bias at its log frequency")
    flag("--drop_prob_lm", role=TRAINING, type=fraction, default=0.5, help="dropout, in cross-entropy training")
    flag("--fast_recurrence", role=FREE, action=Switch, default=True,
         help="sum the gradient of an LSTM's matrix over all steps at once, for as long as that gives the same result")

    flag = parser.group("cross-entropy", training)
    flag("--seq_per_img", role=TRAINING, type=optional(positive_int), default=1,
         help="captions drawn for each record; none takes each once")
    flag("--gate_loss_weight", role=VALIDATION | Role.FIXED, type=fraction, default=0.1,
         help="weight of the gate's loss; the words' loss has the rest")
    flag("--label_smoothing", role=VALIDATION | Role.FIXED, type=fraction, default=0.0,
         help="share of each target spread over the other words")
    flag("--rehearsal_weight", role=TRAINING, type=amount, default=0.0,
         help="with --init_from, weight of the loss that keeps those of its styles that the new captions lack")
    flag("--freeze_photo_layers", role=TRAINING, action=Switch,
         help="with --init_from, the layers that read the photo's features do not learn")
    flag("--scheduled_sampling_start", role=TRAINING, type=unset_if_negative,
         help="epoch from which the model's own words are fed back [never]")
    flag("--scheduled_sampling_increase_every", role=TRAINING, type=positive_int, default=5,
         help="epochs between rises in the share of words that are fed back")
    flag("--scheduled_sampling_increase_prob", role=TRAINING, type=probability, default=0.05,
         help="size of each rise in the share of words that are fed back")
    flag("--scheduled_sampling_max_prob", role=TRAINING, type=probability, default=0.25,
         help="largest share of words that are fed back")

    flag = parser.group("reinforcement learning", training)
    flag("--self_critical_after", role=TRAINING, type=unset_if_negative,
         help="epochs of cross-entropy before reinforcement learning starts [never]")
    flag("--rl_learning_rate", role=TRAINING, type=amount, default=3e-6, help="constant rate of reinforcement learning")
    flag("--baseline", role=TRAINING, type=str.lower, choices=("greedy", "adaptive", "mean"), default="adaptive",
         help="the greedy caption's reward; that, scaled to the samples' level; or the other samples' mean")
    flag("--adaptive_scale", role=TRAINING, type=amount, default=0.8, help="further factor on the adaptive baseline")
    flag("--train_sample_n", role=TRAINING, type=optional(positive_int),
         help="samples for each record [5 for the mean baseline, else 1]")
    flag("--rl_temperature", role=TRAINING, type=positive_float, default=1.0,
         help="temperature of the policy; below 1 it stays near the greedy caption")
    flag("--cider_reward_weight", role=TRAINING, type=amount, default=1.0, help="weight of CIDEr-D in the reward")
    flag("--bleu_reward_weight", role=TRAINING, type=amount, default=0.0, help="weight of BLEU-4 in the reward")
    flag("--ending_penalty", role=TRAINING, type=amount, default=0.0,
         help="a sample's reward loses this times the share of the style's other samples that end as it does")
    flag("--ppo", role=TRAINING, action=Switch, help="PPO instead of SCST")
    flag("--ppo_iters", role=TRAINING, type=positive_int, default=4, help="PPO's steps on each batch of samples")
    flag("--ppo_clip_param", role=TRAINING, type=positive_float, default=0.2,
         help="how far PPO lets a caption's probability ratio leave 1")

    flag = parser.group("optimisation", training)
    flag("--batch_size", role=TRAINING, type=positive_int, default=16, help="records of an update, over all processes")
    flag("--max_epochs", role=FREE, type=unset_if_negative, default=30, help="epochs of both phases together, or none")
    flag("--min_epoch_updates", role=TRAINING, type=optional(positive_int),
         help="an epoch goes through small data until it has so many updates [30, or 1 if --max_epochs is given]")
    flag("--optim", role=TRAINING, type=str.lower, default="adam",
         choices=("adam", "adamw", "muon", "rmsprop", "adagrad", "sgd", "sgdm", "sgdmom"),
         help="optimiser; muon takes the LSTMs' matrices, and leaves the rest to AdamW")
    flag("--optim_alpha", role=TRAINING, type=fraction, default=0.9,
         help="Adam's first decay rate, RMSprop's only one, or SGD's momentum")
    flag("--optim_beta", role=TRAINING, type=fraction, default=0.999, help="Adam's second decay rate")
    flag("--optim_epsilon", role=TRAINING, type=positive_float, default=1e-8,
         help="what the optimiser adds to its denominators")
    flag("--weight_decay", role=TRAINING, type=amount, default=0.0, help="L2 penalty; decoupled for adamw and muon")
    flag("--grad_clip", "--grad_clip_value", role=TRAINING, type=amount, default=0.1,
         help="limit of each element of the gradient; 0 is none")
    flag("--learning_rate", role=TRAINING, type=amount, default=4e-4, help="rate of cross-entropy training")
    flag("--style_lr_factor", role=TRAINING, type=amount, default=1.0,
         help="factor on the rate of the styles' embeddings, which can move without harm to any other style")
    flag("--learning_rate_decay_start", role=TRAINING, type=unset_if_negative,
         help="epoch from which the rate falls in steps [never]")
    flag("--learning_rate_decay_every", role=TRAINING, type=positive_int, default=3,
         help="epochs between the steps in which the rate falls")
    flag("--learning_rate_decay_rate", role=TRAINING, type=positive_float, default=0.8,
         help="factor of each step in which the rate falls")
    flag("--noamopt", role=TRAINING, action=Switch,
         help="the rate is factor * rnn_size^-0.5 * min(step^-0.5, step * warmup^-1.5)")
    flag("--noamopt_warmup", role=TRAINING, type=optional(positive_int),
         help="updates of --noamopt's warm-up [2000, or a tenth of a shorter run]")
    flag("--noamopt_factor", role=TRAINING, type=optional(positive_float),
         help="factor on --noamopt's rate [1, or what keeps the peak of 2000 updates' warm-up]")
    flag("--reduce_on_plateau", role=TRAINING, action=Switch, help="lower the rate when validation stops improving")
    flag("--reduce_on_plateau_factor", role=TRAINING, type=fraction, default=0.5,
         help="factor on the rate at a plateau")
    flag("--reduce_on_plateau_patience", role=TRAINING, type=non_negative_int, default=3,
         help="a plateau is more epochs than this without a best")

    flag = parser.group("validation and logging", training)
    flag("--language_eval", role=VALIDATION, action=Switch, default=True,
         help="choose models by CIDEr; if false, by loss until reinforcement learning starts")
    flag("--val_beam_size", role=VALIDATION, type=optional(positive_int), if_unread="give --beam_size",
         help="beam in validation [1]")
    flag("--save_checkpoint_every", role=TRAINING, type=optional(positive_int),
         help="also validate every so many updates")
    flag("--losses_log_every", "--log_every", role=FREE, type=positive_int, default=25,
         help="updates between training records")

    flag = parser.group("constraints, also on the samples of reinforcement learning", decoding)
    flag("--max_length", role=VALIDATION, type=optional(length),
         help="most words that are written or learned of a caption [of the longest in training that is no outlier]")
    flag("--suppress_UNK", role=VALIDATION, action=Switch, default=True, help="never write UNK")
    flag("--decoding_constraint", role=VALIDATION, action=Switch, default=True,
         help="never write a word twice running, unless a training caption does")
    flag("--block_trigrams", role=VALIDATION, action=Switch, default=True, help="never repeat three words in a caption")
    flag("--remove_bad_endings", role=VALIDATION, action=Switch, default=True,
         help="never end on a function word that ends no training caption")
    flag("--trim_bad_endings", role=VALIDATION, action=Switch, default=True,
         help="cut function words that end no training caption off the end of the text")
    flag = parser.group("search; in training, beam_size is val_beam_size", decoding)
    flag("--beam_size", **of_one_use, type=optional(positive_int),
         help="hypotheses of all groups together [3, or 1 when sampling]")
    flag("--guidance", role=VALIDATION, type=strength, default=0.0,
         help=f"how far the words are pushed away from those of the other styles; not in the {PLAIN_STYLE} one")
    flag = parser.group("search", "eval predict")
    flag("--sample_method", **of_one_use, type=sample_method, reads=False, default="greedy",
         help="how words are chosen: greedy, sample, gumbel, top5 (top-k) or top0.9 (nucleus)")
    flag("--temperature", **of_one_use, type=positive_float, default=1.0, help="temperature of sampling")
    flag("--length_penalty", **of_one_use, type=length_penalty, reads=False, default="avg",
         help="how a beam's captions are ranked: avg, none or wu_0.7")
    flag("--group_size", **of_one_use, type=positive_int, default=1, help="groups of a diverse beam search")
    flag("--diversity_lambda", **of_one_use, type=amount, default=0.8,
         help="penalty on a word that an earlier group of the beam chose")
    # fmt: on
    parser.ignore(IGNORED)
    aliases = {"--run_dir": "--checkpoint_path", "--init_from": "--start_from"}
    add_run_flags(parser, seed=1, max_steps=None, micro_batch_unit="photos [CPU 64, GPU 256]", aliases=aliases)
    parser.verbs_of["seed"] += ["eval", "test", "predict"]  # it also seeds sampling
    return parser


def parse_args(argv: Sequence[str]) -> Namespace:
    return config.parse(make_parser(), argv, "caption")


def finalize_args(args: Namespace, device: torch.device) -> Namespace:
    """Fill in the settings whose defaults follow from others, and refuse those that contradict each other."""
    sampling = args.sample_method != "greedy"
    training = args.verb in ("train", "prepare")
    if args.micro_batch is None:
        args.micro_batch = 64 if device.type == "cpu" else 256
    if args.train_sample_n is None:
        args.train_sample_n = 5 if args.baseline == "mean" else 1
    if args.noamopt_warmup and args.noamopt_factor is None:
        args.noamopt_factor = 1.0
    if training:
        args.val_beam_size = args.val_beam_size or args.beam_size or 1
        args.beam_size = args.val_beam_size
        vars(args).update(sample_method="greedy", length_penalty="avg", group_size=1, style=None)
    if training and args.caption_model in ("updown", "topdown"):
        for part in ("use_styles", "use_dense_captions", "word_gate"):
            if part in args.given and getattr(args, part):
                raise InputError(f"choose one of --caption_model {args.caption_model} and --{part}")
            setattr(args, part, False)
    if args.beam_size is None:
        args.beam_size = 1 if sampling else max(3, 2 * args.group_size)

    named = functools.partial(flags.starting_with, args)
    prepared_files = sorted(args.typed.intersection(named("input_label", "perss_", "metadata_")))
    fine_tuning = args.rehearsal_weight or args.freeze_photo_layers
    tempered = "temperature" in args.typed and args.temperature != 1
    for is_wrong, message in [
        (args.noamopt and args.reduce_on_plateau, "choose one of --noamopt and --reduce_on_plateau"),
        (args.baseline == "mean" and args.train_sample_n < 2, "--baseline mean needs --train_sample_n 2 or more"),
        (not args.cider_reward_weight + args.bleu_reward_weight, "both weights of the reward are 0"),
        (args.beam_size % args.group_size, f"--beam_size {args.beam_size} is no multiple of --group_size"),
        (sampling and not training and args.beam_size > 1, "choose one of --sample_method and --beam_size"),
        (args.verb in ("eval", "score") and len(args.style or []) > 1, f"{args.verb} takes one --style"),
        (args.cross_styles and args.style, "choose one of --cross_styles and --style"),
        (training and fine_tuning and not args.init_from, "name the model to go on from as --init_from"),
        (args.input_json and args.captions, "choose one of --captions and --input_json"),
        (args.input and args.typed & {"captions", "val_captions", "input_json"}, "--input names all that is scored"),
        (prepared_files and not args.input_json, f"--{''.join(prepared_files[:1])} needs --input_json"),
        (args.input_fc_dir and not args.input_att_dir, "--input_fc_dir needs --input_att_dir"),
        (tempered and not sampling, "--temperature is that of sampling; add --sample_method sample"),
        (training and args.ppo and args.self_critical_after is None, "--ppo needs --self_critical_after to start"),
    ]:
        if is_wrong:
            raise InputError(message)
    reinforcing = named("rl_", "baseline", "adaptive_", "train_sample_n", "cider_", "bleu_", "ending_")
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
        (not args.use_bn, "feature_length", "there is no --use_bn"),
        (not args.word_gate, "gate_loss_weight", "there is no word gate"),
        (not args.use_dense_captions and training, "retrieve_photos copy_words", "there is no text branch"),
        (args.input_att_dir, "backbone image_size feature_grid images", "the features are given"),
        (args.backbone == PIXELS, "image_size", "--feature_grid sets the size of --backbone pixels"),
        (args.input_json, "word_count_threshold", "the vocabulary is given"),
        (args.data_dir or args.captions or args.input_json, "demo_scenes", "real data is named"),
        (args.beam_size == 1 and not training, "length_penalty", "there is no beam"),
        (args.group_size == 1 and not training, "diversity_lambda", "--group_size is 1"),
    ])  # fmt: skip
    return args


# Model ---------------------------------------------------------------------------------------------------------------

NEVER = -1e30  # the logit of a forbidden word; finite, so that a row in which all is forbidden gives no NaN
PROBED_IDS = 64


def draw(probs: Tensor, uniform: Tensor) -> Tensor:
    """(B, V), (B,) in (0, 1] -> (B,) a word each. The probabilities need not sum to 1."""
    cumulative = probs.cumsum(1)
    words = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])[:, 0]
    return words.clamp(max=probs.size(1) - 1)


class State(NamedTuple):
    """(B, H) each: the hidden and cell states of the attention LSTM, and of the language LSTM."""

    h_att: Tensor
    c_att: Tensor
    h_lang: Tensor
    c_lang: Tensor

    def select(self, index: Tensor | slice) -> "State":
        return State(*(tensor[index] for tensor in self))


class BranchInputs(NamedTuple):
    """All that a branch needs at each step and that does not depend on the state."""

    fixed: Tensor  # (I, 4H) what the whole photo and the style add to the attention LSTM's gates
    keys: Tensor  # (P, R, A)
    values: Tensor  # (P, R, H)
    padding: Tensor  # (P, R) to add to the scores
    # The branch's layers of these names, or with --fast_recurrence their stand-ins.
    from_state: Callable[[Tensor], Tensor]
    query: Callable[[Tensor], Tensor]
    language: Callable[[Tensor], Tensor]


class Encoded(NamedTuple):
    branches: list[BranchInputs]
    gate_logits: Tensor | None  # (P, V)
    gate: Tensor | None  # their sigmoid
    shortcut: Tensor | None  # (P, H) what the whole photo adds to the classifier's input
    dense_words: Tensor | None  # (P, V) the share of a photo's dense captions that have each word


def lstm(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """(B, 4H), (B, H) -> the next hidden and cell states."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell.tanh(), cell


class Attention(nn.Module):
    """Additive attention (Bahdanau et al. 2015): a region scores w . tanh(key + query)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.score = nn.Linear(size, 1, bias=False)  # the softmax would cancel a bias

    def forward(
        self, query: Tensor, keys: Tensor, values: Tensor, padding: Tensor, rows: Rows
    ) -> tuple[Tensor, Tensor]:
        """The query (B, A) -> the context (B, H) and the weights (B, R)."""
        hidden = keys.index_select(0, rows.photo).add_(query[:, None]).tanh_()  # (B, R, A)
        weights = (self.score(hidden)[..., 0] + padding[rows.photo]).softmax(1)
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

    def read(self, fixed: Tensor, values: Tensor, real: Tensor, fast: bool) -> BranchInputs:
        """`fixed` (I, width) is the same at each step; `values` (P, R, H) are attended to where `real` (P, R)."""
        return BranchInputs(
            fixed=self.from_fixed(fixed),
            keys=self.key(values),
            values=values,
            padding=torch.where(real, 0.0, -1e4),  # finite, since a photo may have no dense caption at all
            from_state=for_many_steps(self.from_state, fast),
            query=for_many_steps(self.query, fast),
            language=for_many_steps(self.language, fast),
        )

    def step(self, inputs: BranchInputs, rows: Rows, word_gates: Tensor, state: State) -> tuple[State, Tensor]:
        """The next state and the attention (B, R). `word_gates` (B, 4H) is from the last word and the fixed inputs."""
        gates = word_gates + inputs.from_state(torch.cat([state.h_lang, state.h_att], 1))
        h_att, c_att = lstm(gates, state.c_att)
        context, weights = self.attention(inputs.query(h_att), inputs.keys, inputs.values, inputs.padding, rows)
        # Unlike cat, stack tells the compiler that the three have one width; without that, it fails.
        gates = inputs.language(torch.stack([context, h_att, state.h_lang], 1).flatten(1))
        h_lang, c_lang = lstm(gates, state.c_lang)
        return State(h_att, c_att, h_lang, c_lang), weights


class Standardize(nn.Module):
    """Batch normalisation of (..., width) with fixed statistics: a batch's would depend on how it is shared out."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, sample: Tensor, length: float) -> None:
        variance = sample.var(0, correction=0)
        self.mean.copy_(sample.mean(0))
        # With hundreds of inputs of size 1, a few updates would saturate the attention.
        self.scale.copy_(length * (len(variance) * (variance + 0.01 * variance.mean() + 1e-12)).rsqrt())

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(-self.mean * self.scale, x, self.scale)


class Captioner(nn.Module):
    """A visual branch, and a textual one for dense captions. Training and search run the same `step` and `logits`."""

    def __init__(self, args: Namespace, spec: DataSpec) -> None:
        super().__init__()
        self.args = args
        self.spec = spec
        words = len(spec.vocabulary)
        embedding = args.input_encoding_size
        hidden = args.rnn_size
        fc_width, att_width = spec.widths
        style_width = embedding if spec.styles else 0
        self.embedding = nn.Embedding(words, embedding)
        self.style = None
        if spec.styles:
            self.style = nn.Sequential(nn.Embedding(len(spec.styles), embedding), nn.Linear(embedding, embedding))
        self.standardize: Any = nn.ModuleList(map(Standardize, spec.widths if args.use_bn else []))
        self.whole = nn.Linear(fc_width, hidden)  # of the whole photo's features
        self.cells = nn.Linear(att_width, hidden)  # of each region's
        self.visual = Branch(args, hidden + style_width)
        self.reader = nn.LSTMCell(embedding, hidden) if spec.has_dense else None  # of dense captions
        self.textual = Branch(args, DENSE_CAPTIONS * hidden + style_width) if spec.has_dense else None
        self.classifier = nn.Linear(hidden, words)
        self.gate = nn.Linear(fc_width, words) if args.word_gate else None
        self.shortcut = nn.Linear(fc_width, hidden, bias=False) if args.photo_shortcut else None
        self.copy_strength = nn.Linear(hidden, 1) if spec.has_dense and args.copy_words else None
        self.smoothing = LabelSmoothing(words, args.label_smoothing, kl=True)
        self.constraints = Constraints(spec, args)
        self.scheduled_sampling_prob = 0.0  # the loop sets it for each epoch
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
        return Backbone(self.spec.backbone, self.device) if self.spec.backbone else None

    def drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.args.drop_prob_lm, self.training)

    def embed(self, words: Tensor) -> Tensor:
        return self.drop(F.relu(self.embedding(words)))

    def normalized(self, att_feats: Tensor) -> Tensor:
        return F.normalize(att_feats, dim=-1) if self.args.norm_att_feat else att_feats

    @torch.no_grad()
    def start_from_data(self, dataset: data.Dataset) -> None:
        """The initial weights that the training set decides."""
        if self.standardize:
            fc_feats, att_feats = dataset.sample_features()
            self.standardize[0].fit(fc_feats, self.args.feature_length)
            self.standardize[1].fit(self.normalized(att_feats), self.args.feature_length)
        if self.args.frequency_bias:  # else the LSTMs saturate, to stand in for a bias that moves too slowly
            words = torch.tensor([word for item in dataset.items for caption in item.captions for word in caption])
            log_counts = (words.bincount(minlength=len(self.spec.vocabulary)) + 1).log()
            gain = 2 if self.gate else 1  # a gate starts at 1/2
            self.classifier.bias.copy_(gain * (log_counts - log_counts.mean()))

    def start_from_model(self, checkpoint: Checkpoint) -> None:
        """New words and styles come last, and start so that the model computes what the stored one did."""
        old_spec = DataSpec.of(checkpoint.content)
        fresh = self.state_dict()
        weights = dict(checkpoint.weights)
        # To the stored model the new words were UNK, so they start as that.
        new_words = len(self.spec.vocabulary) - len(old_spec.vocabulary)
        for key in (key for key in weights if key.startswith(("embedding.", "classifier.", "gate."))):
            rows = weights[key][[old_spec.vocabulary.unk] * new_words]
            if key == "classifier.bias":
                rows -= math.log(1 + new_words)
            weights[key] = torch.cat([weights[key], rows])
        if old_spec.styles:  # a new style starts amid the old ones, and a little apart from other new ones
            table = weights["style.0.weight"]
            new_styles = torch.randn(len(self.spec.styles) - len(table), table.size(1))
            weights["style.0.weight"] = torch.cat([table, table.mean(0) + 0.5 * new_styles])
        elif self.style:  # the LSTMs do not listen to the styles yet
            weights |= {key: value for key, value in fresh.items() if key.startswith("style.")}
            for key in (key for key in weights if key.endswith("from_fixed.weight")):
                weights[key] = F.pad(weights[key], (0, self.args.input_encoding_size))
        checkpoints.load_weights(self, weights, checkpoint.path)

    def encode(self, batch: Batch, in_other_styles: bool = False) -> Encoded:
        """Each photo once, for all its styles, captions and samples."""
        dense = [self.read_dense(self.reader, batch.dense)] if self.reader else []
        style = [self.style(batch.style)] if self.style else []  # (I, E)
        if self.style and in_other_styles:  # the mean of all but an item's own
            styles = self.style(torch.arange(len(self.spec.styles), device=self.device))
            style = [(styles.sum(0) - style[0]) / (len(styles) - 1)]
        return self.read_photos(batch, dense, style)

    @compilable
    def read_photos(self, batch: Batch, dense: list[tuple[Tensor, Tensor, Tensor]], style: list[Tensor]) -> Encoded:
        fc_feats = batch.fc_feats
        att_feats = self.normalized(batch.att_feats)
        if self.standardize:
            fc_feats = self.standardize[0](fc_feats)
            att_feats = self.standardize[1](att_feats)
        summary = self.drop(F.relu(self.whole(fc_feats)))  # (P, H)
        regions = self.drop(F.relu(self.cells(att_feats)))  # (P, R, H)
        sources = [(summary, regions, batch.att_mask), *dense]

        branch_inputs = []
        for branch, (summary, values, real) in zip(self.branches, sources, strict=True):
            fixed = torch.cat([summary.index_select(0, batch.photo), *style], 1)
            branch_inputs.append(branch.read(fixed, values, real, self.args.fast_recurrence))
        shortcut = self.drop(self.shortcut(fc_feats)) if self.shortcut else None
        dense_words = None
        if self.copy_strength:
            bags = fc_feats.new_zeros(*batch.dense.shape[:2], len(self.spec.vocabulary))  # (P, 5, V)
            dense_words = bags.scatter_(2, batch.dense, (batch.dense != END).to(bags.dtype)).mean(1)
        if not self.gate:
            return Encoded(branch_inputs, None, None, shortcut, dense_words)
        gate_logits = self.gate(fc_feats)
        return Encoded(branch_inputs, gate_logits, gate_logits.sigmoid(), shortcut, dense_words)

    def read_dense(self, reader: nn.LSTMCell, dense: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(P, 5, length) -> the last hidden states (P, 5H), all cell states (P, R, H), and which are real (P, R)."""
        photos = len(dense)
        words = self.embed(dense.flatten(0, 1))  # (P * 5, length, E)
        real = dense.flatten(0, 1)[:, :, None] != END
        hidden = cell = last_hidden = words.new_zeros(len(words), reader.hidden_size)
        cells = []
        for word, is_word in zip(words.unbind(1), real.unbind(1), strict=True):
            hidden, cell = reader(word, (hidden, cell))
            last_hidden = torch.where(is_word, hidden, last_hidden)
            cells.append(cell * is_word)
        all_cells = torch.stack(cells, 1).view(photos, -1, reader.hidden_size)
        return last_hidden.view(photos, -1), all_cells, real.view(photos, -1)

    def initial_state(self, rows: Rows) -> State:
        zeros = self.embedding.weight.new_zeros(len(rows.item), self.args.rnn_size)
        return State(zeros, zeros, zeros, zeros)

    @compilable
    def word_gates(self, encoded: Encoded, words: Tensor, item: Tensor) -> list[Tensor]:
        """For each branch, (words, 4H): all that enters its attention LSTM besides the state."""
        embedded = self.embed(words)
        return [
            inputs.fixed.index_select(0, item) + branch.from_word(embedded)
            for branch, inputs in zip(self.branches, encoded.branches, strict=True)
        ]

    @compilable
    def step(
        self, encoded: Encoded, rows: Rows, word_gates: Sequence[Tensor], state: State
    ) -> tuple[State, Tensor, Tensor]:
        """The next state, the output (B, H), and the visual attention (B, R)."""
        visual, weights = self.visual.step(encoded.branches[0], rows, word_gates[0], state)
        if not self.textual:
            return visual, self.drop(visual.h_lang), weights
        textual, _ = self.textual.step(encoded.branches[1], rows, word_gates[1], state)
        # The mean: both went on from one state, so a sum would double the cell states at every word.
        mean = State(*(torch.lerp(one, other, 0.5) for one, other in zip(visual, textual, strict=True)))
        return mean, self.drop(visual.h_lang) + self.drop(textual.h_lang), weights

    @compilable
    def logits(self, encoded: Encoded, outputs: Tensor, photo: Tensor) -> Tensor:
        """(N, H), and the photo of each (N,) -> (N, V)"""
        if encoded.shortcut is not None:
            outputs = outputs + encoded.shortcut.index_select(0, photo)
        logits = self.classifier(outputs)
        if encoded.gate is not None:
            logits = logits * encoded.gate.index_select(0, photo)
        if self.copy_strength and encoded.dense_words is not None:
            logits = torch.addcmul(logits, self.copy_strength(outputs), encoded.dense_words.index_select(0, photo))
        return logits.float()

    def forward(self, encoded: Encoded, targets: Targets) -> tuple[Tensor, Tensor]:
        """The logits (N, V) and the visual attention (N, R) along given captions."""
        rows = targets.rows
        state = self.initial_state(rows)
        all_gates = self.word_gates(encoded, targets.inputs, rows.item[targets.row])
        gates_by_time = zip(*(gates.split(targets.sizes) for gates in all_gates), strict=True)
        noise = targets.noise(self.args.seed) if self.training and self.scheduled_sampling_prob else None
        outputs: list[Tensor] = []
        weights = []
        for time_step, word_gates in enumerate(gates_by_time):
            size = targets.sizes[time_step]
            if size < len(rows.item):  # the shortest captions have ended
                rows = rows.select(slice(size))
                state = state.select(slice(size))
            if noise is not None and time_step > 0:
                word_gates = self.with_sampled_words(encoded, rows, word_gates, outputs[-1], noise[:size, time_step])
            state, output, attention = self.step(encoded, rows, word_gates, state)
            outputs.append(output)
            weights.append(attention)
        return self.logits(encoded, torch.cat(outputs), targets.rows.photo[targets.row]), torch.cat(weights)

    def with_sampled_words(
        self, encoded: Encoded, rows: Rows, word_gates: tuple[Tensor, ...], last_outputs: Tensor, noise: np.ndarray
    ) -> tuple[Tensor, ...]:
        """Scheduled sampling (Bengio et al. 2015). `noise` (B, 2) says whether a row gets its own word, and which."""
        chosen = np.flatnonzero(noise[:, 0] <= self.scheduled_sampling_prob)
        if not len(chosen):
            return word_gates
        index = to_device(chosen, self.device)
        probs = self.logits(encoded, last_outputs[index], rows.photo[index]).detach().softmax(1)
        words = draw(probs, to_device(noise[chosen, 1], self.device))
        sampled_gates = self.word_gates(encoded, words, rows.item[index])
        return tuple(
            true.index_copy(0, index, sampled) for true, sampled in zip(word_gates, sampled_gates, strict=True)
        )

    def next_logits(self, encoded: Encoded, rows: Rows, history: Tensor, state: State) -> tuple[State, Tensor]:
        """One step of writing, after the words `history` (B, time): the next state, and the logits (B, V)."""
        last_words = history[:, -1] if history.size(1) else torch.full_like(rows.item, END)
        state, output, _ = self.step(encoded, rows, self.word_gates(encoded, last_words, rows.item), state)
        return state, self.logits(encoded, output, rows.photo)

    def constrained(self, logits: Tensor, history: Tensor) -> Tensor:
        return logits.masked_fill(self.constraints.forbidden(history), NEVER)

    def probe_input(self) -> dict[str, Any]:
        """Two made-up photos, for the checks, each with a dense caption, and two captions of one length."""
        rng = keyed_rng(0, "probe")
        fc_width, att_width = self.spec.widths
        return {
            "fc_feats": torch.from_numpy(rng.random((2, fc_width))).half(),
            "att_feats": torch.from_numpy(rng.random((2, 3, att_width))).half(),
            "dense": rng.integers(1, len(self.spec.vocabulary), size=(2, 3)).tolist(),
            "captions": rng.integers(1, len(self.spec.vocabulary), size=(2, 2, 4)).tolist(),
        }

    def probe_batch(self, photos: dict[str, Any]) -> Batch:
        features = {}
        items = []
        for index, captions in enumerate(photos["captions"]):
            features[str(index)] = photos["fc_feats"][index].numpy(), photos["att_feats"][index].numpy()
            items.append(Item(index, str(index), style=0, dense=(tuple(photos["dense"][index]),), captions=captions))
        return Batch(items, features, self.device)

    def probe(self, photos: dict[str, Any]) -> Tensor:
        """Some logits under teacher forcing. A stored model holds them, and code that gives others does not load it."""
        batch = self.probe_batch(photos)
        logits, _ = self(self.encode(batch), Targets(batch, photos["captions"]))
        return logits[:, :PROBED_IDS]


# Loss and optimisers -------------------------------------------------------------------------------------------------


@compilable
def gate_loss(gate_logits: Tensor, photo: Tensor, words: Tensor) -> Tensor:
    """The gate (P, V) learns which words (B, T) the captions of a photo (B,) hold."""
    logits = gate_logits.index_select(0, photo).float()  # (B, V)
    bags = torch.zeros_like(logits).scatter_(1, words, 1.0)
    bags[:, END] = 0
    return F.binary_cross_entropy_with_logits(logits, bags, reduction="sum") / bags.size(1)


def cross_entropy(model: Captioner, encoded: Encoded, batch: Batch) -> dict[str, Tensor]:
    """The words' loss summed over tokens, and the gate's summed over captions."""
    targets = Targets(batch, [item.captions for item in batch.items])
    logits, _ = model(encoded, targets)  # (N, V)
    sums = {"word": model.smoothing(logits, targets.gold).sum()}
    if encoded.gate_logits is not None:
        sums["gate"] = gate_loss(encoded.gate_logits, targets.rows.photo, targets.words)
    return sums


def training_loss(model: Captioner, batch: Batch) -> dict[str, Tensor]:
    """Each term's sum over a micro-batch. Every term is trained, logged and plotted; its count is in `loss_counts`.

    Reinforcement learning has `policy_loss` instead.
    """
    encoded = model.encode(batch)
    losses = cross_entropy(model, encoded, batch)
    return losses


def rehearsal_loss(model: Captioner, teacher: "Teacher", batch: Batch) -> Tensor:
    """Learning without forgetting (Li and Hoiem 2016), summed over items.

    The starting model captions each new photo in an old style. The loss is the mean KL divergence from it along that.
    """
    args = model.args
    rngs = [keyed_rng(args.seed, "rehearsal", item.visit, item.number) for item in batch.items]
    old_batch = batch.in_styles([rng.choice(teacher.styles) for rng in rngs])
    uniform = np.stack([1 - rng.random(args.max_length) for rng in rngs])
    with torch.no_grad():
        encoded = teacher.model.encode(old_batch)
        rows = old_batch.rows(np.arange(len(rngs)))
        captions, _ = sample(teacher.model, encoded, rows, uniform)
        targets = Targets(old_batch, [[caption] for caption in captions])
        old_logits, _ = teacher.model(encoded, targets)  # (N, V)
    model.eval()  # without dropout, as the teacher
    logits, _ = model(model.encode(old_batch), targets)
    model.train()
    divergences = F.kl_div(logits.log_softmax(1), old_logits.softmax(1), reduction="none").sum(1)  # (N,)
    lengths = to_device(np.array(list(map(len, captions))), model.device)
    return (divergences / lengths[targets.caption]).sum()


class Teacher(NamedTuple):
    model: Captioner  # as the run began
    styles: list[int]  # those that no training caption has


def make_teacher(model: Captioner, dataset: data.Dataset) -> Teacher | None:
    old_styles = sorted(set(range(len(model.spec.styles))) - {item.style for item in dataset.items})
    if not (old_styles and model.args.rehearsal_weight):
        return None
    shared = {id(part): part for part in (model.args, model.spec)}
    return Teacher(copy.deepcopy(model, shared).requires_grad_(False).eval(), old_styles)


def loss_counts(model: Captioner, examples: Sequence[Item]) -> dict[str, float]:
    """What each term is a mean over, in this process's examples."""
    lengths = [len(caption) for item in examples for caption in item.captions]
    counts: dict[str, float] = {"word": sum(lengths)}
    if model.gate:
        counts["gate"] = len(lengths)
    return counts


def loss_weights(model: Captioner) -> dict[str, float]:
    """Of the terms' means; any other term has the weight 1."""
    gate_weight = model.args.gate_loss_weight
    return {"word": 1 - gate_weight, "gate": gate_weight} if model.gate else {}


def caption_log_probs(model: Captioner, batch: Batch, captions: Sequence[Sequence[Sequence[int]]]) -> Tensor:
    """(captions,) under the temperature and constraints that they were sampled with. Each item has a list of them."""
    targets = Targets(batch, captions)
    logits, _ = model(model.encode(batch), targets)  # (N, V)
    forbidden = [model.constraints.forbidden(targets.words[:size, :time]) for time, size in enumerate(targets.sizes)]
    logits = (logits / model.args.rl_temperature).masked_fill_(torch.cat(forbidden), NEVER)
    log_probs = -F.cross_entropy(logits, targets.gold, reduction="none")  # (N,)
    return log_probs.new_zeros(len(targets.words)).index_add(0, targets.caption, log_probs)


def policy_loss(log_probs: Tensor, old: Tensor, advantages: Tensor, args: Namespace) -> tuple[Tensor, Tensor]:
    """For each caption: SCST's loss (Rennie et al. 2017) or PPO's (Schulman et al. 2017), and its probability ratio."""
    ratio = (log_probs - old).clamp(max=20).exp()
    if not args.ppo:
        return -advantages * log_probs, ratio
    clipped = ratio.clamp(1 - args.ppo_clip_param, 1 + args.ppo_clip_param)
    return -torch.minimum(ratio * advantages, clipped * advantages), ratio


@dataclass
class RewardBaseline:
    """What is taken from a sample's reward. The adaptive one scales the greedy reward to this epoch's samples."""

    ratio_sum: float = 0.0  # of the mean sampled to the mean greedy reward, over the batches so far
    ratios: int = 0

    def observe(self, sample_reward: float, greedy_reward: float) -> None:
        if greedy_reward > 0:
            self.ratio_sum += sample_reward / greedy_reward
            self.ratios += 1

    def of(self, sampled: np.ndarray, greedy: np.ndarray, args: Namespace) -> np.ndarray:
        """For rewards (items, samples) and (items, 1)."""
        if args.baseline == "mean":  # of the other samples (Luo 2020)
            return (sampled.sum(1, keepdims=True) - sampled) / (sampled.shape[1] - 1)
        if args.baseline == "greedy":
            return greedy
        return args.adaptive_scale * self.ratio_sum / max(1, self.ratios) * greedy


@dataclass
class Plateau(Patience):
    """The factor that `--reduce_on_plateau` has put on the rate."""

    factor: float = 1.0

    def note_epoch(self, score: float, args: Namespace) -> None:
        self.observe(score)
        self.end_epoch()
        if args.reduce_on_plateau and self.epochs_without_gain > args.reduce_on_plateau_patience:
            self.factor *= args.reduce_on_plateau_factor
            self.epochs_without_gain = 0


def reinforcing(args: Namespace, epoch: int) -> bool:
    return args.self_critical_after is not None and epoch >= args.self_critical_after


def stages(epoch: int, start: int | None, every: int) -> int:
    """How often something that comes `every` so many epochs after `start` has come."""
    return 0 if start is None else max(0, epoch - start) // every


def scheduled_sampling_prob(args: Namespace, epoch: int) -> float:
    rises = stages(epoch, args.scheduled_sampling_start, args.scheduled_sampling_increase_every)
    return min(args.scheduled_sampling_increase_prob * rises, args.scheduled_sampling_max_prob)


def learning_rate(args: Namespace, epoch: int, update: int, plateau: Plateau) -> float:
    """Of update 1, 2, ..., which lies in epoch 0, 1, ..."""
    if reinforcing(args, epoch):
        return args.rl_learning_rate
    if args.noamopt:
        peak = args.noamopt_factor * (args.rnn_size * args.noamopt_warmup) ** -0.5
        return peak * schedules.lr_multiplier("noam", update, args.noamopt_warmup)
    if args.reduce_on_plateau:
        return args.learning_rate * plateau.factor
    decays = stages(epoch, args.learning_rate_decay_start, args.learning_rate_decay_every)
    return args.learning_rate * args.learning_rate_decay_rate**decays


def make_optimizers(model: Captioner, args: Namespace) -> list[Optimizer]:
    """They hold frozen parameters too, which have no gradient and so stay as they are until they thaw."""
    faster = [model.style[0].weight] if model.style and args.style_lr_factor != 1 else []
    style_groups = [{"params": [table], "lr_factor": args.style_lr_factor} for table in faster]
    params = [param for param in model.parameters() if param not in set(faster)]
    groups: list[dict[str, Any]] = [{"params": params}, *style_groups]
    options: dict[str, Any] = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    adam: dict[str, Any] = options | {
        "betas": (args.optim_alpha, args.optim_beta),
        "eps": args.optim_epsilon,
        "fused": True,
    }
    if args.optim == "muon":
        layers = [
            layer for branch in model.branches for layer in (branch.from_word, branch.from_state, branch.language)
        ]
        hidden_matrices = [param for layer in layers for param in layer.parameters() if param.ndim == 2]
        for_muon = set(hidden_matrices)
        rest = [param for param in params if param not in for_muon]
        return [torch.optim.AdamW([{"params": rest}, *style_groups], **adam), Muon(hidden_matrices, **options)]
    if args.optim in ("adam", "adamw"):
        return [torch.optim.Adam(groups, decoupled_weight_decay=args.optim == "adamw", **adam)]
    if args.optim == "rmsprop":
        return [torch.optim.RMSprop(groups, alpha=args.optim_alpha, eps=args.optim_epsilon, **options)]
    if args.optim == "adagrad":
        return [torch.optim.Adagrad(groups, **options)]
    momentum = 0.0 if args.optim == "sgd" else args.optim_alpha
    return [torch.optim.SGD(groups, momentum=momentum, nesterov=args.optim == "sgdmom" and momentum > 0, **options)]


def make_schedulers(
    optimizers: Sequence[Optimizer], args: Namespace, epochs: Epochs[Any], plateau: Plateau
) -> list[LRScheduler]:
    """Each is stepped after every update. Any of `torch.optim.lr_scheduler` can take their place, or be added."""

    def rate(update: int) -> float:
        return learning_rate(args, epochs.done, update, plateau)

    return [schedules.Schedule(optimizer, rate, args.learning_rate) for optimizer in optimizers]


# Search --------------------------------------------------------------------------------------------------------------

WORDS_BETWEEN_LOOKS = {"cpu": 1, "cuda": 8}  # for finished rows to drop; on a GPU each look makes the host wait


def top_filtered(probs: Tensor, method: str) -> Tensor:
    """(B, V) with only the top k or the nucleus left. Gumbel-max draws from the same distribution as `sample`."""
    if not method.startswith("top"):
        return probs
    top = float(method.removeprefix("top"))
    ranked, words = probs.sort(dim=1, descending=True, stable=True)
    in_nucleus = ranked.cumsum(1) - ranked < top  # Holtzman et al. 2020
    in_top_k = torch.arange(ranked.size(1), device=ranked.device) < top
    kept = in_nucleus if top < 1 else in_top_k
    return torch.zeros_like(probs).scatter_(1, words, ranked * kept)


def through_end(words: list[int]) -> list[int]:
    return words[: words.index(END) + 1] if END in words else words


class Guide:
    """Classifier-free guidance (Ho and Salimans 2022). Each row also runs in a blend of the other styles, and

    logits = own + strength * (own - other).
    """

    def __init__(self, model: Captioner, batch: Batch, rows: Rows) -> None:
        self.model = model
        self.encoded = model.encode(batch, in_other_styles=True)
        self.state = model.initial_state(rows)
        strengths = [model.args.guidance * (style.casefold() != PLAIN_STYLE) for style in model.spec.styles]
        self.strength = to_device(np.array(strengths, np.float32), model.device)[batch.style]  # (I,)

    def guided(self, logits: Tensor, rows: Rows, history: Tensor) -> Tensor:
        self.state, other_logits = self.model.next_logits(self.encoded, rows, history, self.state)
        return logits + self.strength[rows.item, None] * (logits - other_logits)

    def select(self, index: Tensor) -> None:
        self.state = self.state.select(index)


def make_guide(model: Captioner, batch: Batch, rows: Rows) -> Guide | None:
    return Guide(model, batch, rows) if model.args.guidance and len(model.spec.styles) > 1 else None


@torch.no_grad()
def sample(
    model: Captioner,
    encoded: Encoded,
    rows: Rows,
    uniform: np.ndarray,
    method: str = "sample",
    temperature: float = 1,
    guide: Guide | None = None,
) -> tuple[list[list[int]], Tensor]:
    """Each row's words, through its end token, and their log-probability.

    `uniform` (rows, most words) has the noise that draws each word. A row whose noise is 0 is greedy.
    """
    noise = to_device(uniform.astype(np.float32), model.device)
    state = model.initial_state(rows)
    written = torch.full_like(noise, -1, dtype=torch.long)
    log_prob = torch.zeros_like(noise[:, 0])
    going = torch.arange(len(noise), device=model.device)  # (B,)
    for time_step in range(noise.size(1)):
        history = written[going, :time_step]
        state, logits = model.next_logits(encoded, rows, history, state)
        if guide:
            logits = guide.guided(logits, rows, history)
        logits = model.constrained(logits, history)
        log_probs = (logits / temperature).log_softmax(1)  # (B, V)
        words = logits.argmax(1)
        if uniform.any():
            step_noise = noise[going, time_step]
            words = torch.where(step_noise > 0, draw(top_filtered(log_probs.exp(), method), step_noise), words)
        written[going, time_step] = words
        had_ended = (history == END).any(1)
        log_prob[going] += log_probs.gather(1, words[:, None])[:, 0].masked_fill(had_ended, 0)

        if (time_step + 1) % WORDS_BETWEEN_LOOKS[words.device.type] == 0:
            kept = (~had_ended & (words != END)).nonzero()[:, 0]
            if not len(kept):
                break
            if len(kept) < len(going):
                going = going[kept]
                rows = rows.select(kept)
                state = state.select(kept)
                if guide:
                    guide.select(kept)
    return list(map(through_end, written.tolist())), log_prob


def length_divisor(penalty: str, length: int) -> float:
    """What a caption's log-probability is divided by, to rank it."""
    if penalty.startswith("avg"):
        return length
    if penalty == "none":
        return 1
    return ((5 + length) / 6) ** float(penalty.removeprefix("wu_"))  # Wu et al. 2016


def best_extensions(scores: Tensor, diversity: float) -> tuple[Tensor, Tensor, Tensor]:
    """The scores of all extensions (I, G, W, V) -> the best W of each group: scores, parents and words, (I, G, W).

    A word costs `diversity` for each time that an earlier group chose it (Vijayakumar et al. 2018).
    """
    items, groups, width, size = scores.shape
    times_chosen = scores.new_zeros(items, size)
    best_scores = []
    best_places = []
    for group in range(groups):
        group_scores = scores[:, group]
        if group:
            group_scores = group_scores - diversity * times_chosen[:, None]
        best = group_scores.flatten(1).topk(width)
        times_chosen.scatter_add_(1, best.indices % size, (best.values > NEVER / 2).float())
        best_scores.append(best.values)
        best_places.append(best.indices)
    places = torch.stack(best_places, 1)
    return torch.stack(best_scores, 1), places // size, places % size


@torch.no_grad()
def beam_search(model: Captioner, encoded: Encoded, batch: Batch) -> list[list[list[int]]]:
    """For each item, the best caption of each group, the best first. It has G groups of W hypotheses."""
    args = model.args
    device = model.device
    items = len(batch.items)
    groups = args.group_size
    width = args.beam_size // groups
    rows = batch.rows(np.arange(items).repeat(args.beam_size))
    state = model.initial_state(rows)
    guide = make_guide(model, batch, rows)
    going = torch.arange(items, device=device)  # (I,) those still being searched
    history = rows.item.new_zeros(len(rows.item), 0)  # (I * G * W, time)
    scores = torch.full((items, groups, width), -math.inf, device=device)  # with the diversity penalties
    scores[:, :, 0] = 0
    winners = rows.item.new_full((items, groups, args.max_length), END)
    winner_scores = torch.full((items, groups), -math.inf, device=device)

    for length in range(1, args.max_length + 1):
        # Extend the hypotheses.
        state, logits = model.next_logits(encoded, rows, history, state)
        if guide:
            logits = guide.guided(logits, rows, history)
        log_probs = model.constrained(logits, history).log_softmax(1).unflatten(0, scores.shape)  # (I, G, W, V)
        scores, parents, words = best_extensions(scores[..., None] + log_probs, args.diversity_lambda)
        first_rows = torch.arange(0, scores.numel(), width, device=device).view(-1, groups, 1)
        parent_rows = (first_rows + parents).flatten()
        history = torch.cat([history[parent_rows], words.view(-1, 1)], 1)
        state = state.select(parent_rows)
        if guide:
            guide.select(parent_rows)

        # The best that has ended in a group may replace its winner.
        ended = (words == END) | (length == args.max_length)
        ended_scores, slots = (scores.where(ended, -math.inf) / length_divisor(args.length_penalty, length)).max(2)
        captions = history[first_rows[:, :, 0] + slots]  # (I, G, time)
        is_better = ended_scores > winner_scores[going]
        winners[going, :, :length] = captions.where(is_better[:, :, None], winners[going, :, :length])
        winner_scores[going] = ended_scores.where(is_better, winner_scores[going])
        scores = scores.masked_fill(ended, -math.inf)

        # Scores only fall, so an item is done once no hypothesis could win even at the greatest length.
        best_in_reach = scores.amax(2) / length_divisor(args.length_penalty, args.max_length)
        kept = (best_in_reach > winner_scores[going]).any(1).nonzero()[:, 0]
        if not len(kept):
            break
        if len(kept) < len(going):
            kept_rows = (kept[:, None] * args.beam_size + torch.arange(args.beam_size, device=device)).flatten()
            going = going[kept]
            scores = scores[kept]
            history = history[kept_rows]
            rows = rows.select(kept_rows)
            state = state.select(kept_rows)
            if guide:
                guide.select(kept_rows)

    ranking = winner_scores.argsort(dim=1, descending=True, stable=True)
    ranked = winners.take_along_dim(ranking[:, :, None], 1).tolist()
    return [[[word for word in caption if word != END] for caption in captions] for captions in ranked]


def search(model: Captioner, encoded: Encoded, batch: Batch) -> list[list[list[str]]]:
    """The words of each item's captions, by whichever search the flags choose."""
    args = model.args
    if args.beam_size > 1:
        item_captions = beam_search(model, encoded, batch)
    else:
        uniform = np.zeros((len(batch.items), args.max_length))
        if args.sample_method != "greedy":
            rngs = (keyed_rng(args.seed, "predict", item.number, item.style) for item in batch.items)
            uniform = np.stack([1 - rng.random(args.max_length) for rng in rngs])
        rows = batch.rows(np.arange(len(batch.items)))
        guide = make_guide(model, batch, rows)
        samples, _ = sample(model, encoded, rows, uniform, args.sample_method, args.temperature, guide)
        item_captions = [[caption] for caption in samples]
    bad_endings = model.spec.bad_endings if args.trim_bad_endings else []
    return [
        [text.trimmed(model.spec.vocabulary.decode(caption), bad_endings) for caption in captions]
        for captions in item_captions
    ]


# Evaluation ----------------------------------------------------------------------------------------------------------

LOSS = Metric("loss", higher_is_better=False)


def evaluate(
    model: Captioner, dataset: data.Dataset, world: World, write: bool = True
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The metrics, and if captions are to be written each with its scores."""

    def score(items: list[Item]) -> tuple[dict[str, float], dict[int, str]]:
        batch = Batch(items, dataset.features, model.device)
        encoded = model.encode(batch)
        sums = {name: float(total) for name, total in cross_entropy(model, encoded, batch).items()}
        if not write:
            return sums, {}
        written = zip(items, search(model, encoded, batch), strict=True)
        return sums, {item.number: model.spec.text_of(captions[0]) for item, captions in written}

    sums: Counter[str] = Counter()
    texts: dict[int, str] = {}
    batches = list(micro_batches(dataset.items, model.args.micro_batch))
    for batch_sums, batch_texts in map_batches(score, batches, world, model.args):
        sums.update(batch_sums)
        texts |= batch_texts
    terms = LossTerms(loss_counts(model, dataset.items), World(model.device), loss_weights(model))
    loss = sum(terms.factor(name) * total for name, total in sums.items())
    if not write:
        return {"loss": loss, "n": len(dataset.items)}, []
    scores, details = scoring.score([texts.get(number, "") for number in range(len(dataset.records))], dataset.records)
    if model.spec.judge:
        asked = model.args.style[0] if model.args.style else None
        judge.add_scores(model.spec.judge, scores, details, dataset.records, asked)
    return {"loss": loss} | scores, details


def add_other_styles(
    model: Captioner, dataset: data.Dataset, world: World, scores: dict[str, Any], details: list[dict[str, Any]]
) -> None:
    """For each style's references: the CIDEr of the captions in each other style, and whether the gap is chance."""
    for style, asked in enumerate(model.spec.styles):
        _, other_details = evaluate(model, dataset.in_style(style), world)
        for name, style_scores in scores["by_style"].items():
            if model.spec.find_style(name) == style:
                continue
            numbers = [number for number, record in enumerate(dataset.records) if record.style == name]
            own, other = ([some[number]["caption"] for number in numbers] for some in (details, other_details))
            style_records = [dataset.records[number] for number in numbers]
            style_scores.setdefault("asked_for", {})[asked] = scoring.against(own, other, style_records)


# Training ------------------------------------------------------------------------------------------------------------

CURVES = (  # the panels of curves.png
    ("train_loss", "loss", "train_*_loss"),
    ("CIDEr",),
    ("Bleu_4", "ROUGE_L"),
    ("style_accuracy", "reference_style_accuracy"),
    ("sample_reward", "greedy_reward"),
    ("lr",),
)
HEADLINES = "loss", "Bleu_4", "ROUGE_L", "CIDEr", "style_accuracy", "bad_count_rate"  # the scores that the log shows


@dataclass
class TrainState:
    """All that changes in training. Every field is saved with the run, and restored when it resumes."""

    model: Captioner
    optimizers: list[Optimizer]
    schedulers: list[LRScheduler]
    scaler: torch.amp.GradScaler
    skipped: gradients.SkippedUpdates
    epochs: Epochs[list[Item]]  # the place in the data
    tally: Tally  # means since the last record
    baseline: RewardBaseline
    plateau: Plateau
    teacher: Teacher | None = field(default=None, metadata=NOT_SAVED)  # `run.start` is given its model to save
    step: int = 0  # updates made so far


def make_batches(dataset: data.Dataset, args: Namespace, world: World, update: list[Item]) -> list[Batch]:
    """This process's shard of an update, as micro-batches. An update is the same whatever the number of processes."""
    items = [dataset.drawn(item) for item in shard_by_photo(update, world.rank, world.size)]
    return [Batch(part, dataset.features, world.device) for part in micro_batches(items, args.micro_batch)]


def train_step(state: TrainState, batches: Sequence[Batch], world: World) -> dict[str, Any]:
    """One cross-entropy update, given this process's micro-batches of it. Returns the metrics of the whole update."""
    model = state.model
    args = model.args
    examples = [item for batch in batches for item in batch.items]
    counts = loss_counts(model, examples)
    weights = loss_weights(model)
    if state.teacher:
        counts["rehearsal"] = len(examples)
        weights["rehearsal"] = args.rehearsal_weight
    terms = LossTerms(counts, world, weights)

    model.zero_grad()
    for batch in batches:
        with devices.autocast(args.precision, world.device), devices.compiling(args.compile):
            losses = training_loss(model, batch)
        if state.teacher:
            with devices.autocast(args.precision, world.device):
                losses["rehearsal"] = rehearsal_loss(model, state.teacher, batch)
        loss = terms.add(losses)  # the weighted sum of each term over its count in the whole update
        state.scaler.scale(loss).backward()
    gradients.all_reduce(model, world)

    grad_norm = clip_gradients(state)
    if state.skipped.allows(state.optimizers, grad_norm):  # unless it is not finite
        for optimizer in state.optimizers:
            optimizer.step()
    state.scaler.update()
    for scheduler in state.schedulers:
        scheduler.step()
    state.step += 1
    return terms.metrics() | {"grad_norm": grad_norm}


def clip_gradients(state: TrainState) -> Tensor:
    """Element by element, in both kinds of update. Returns their norm from before."""
    for optimizer in state.optimizers:
        state.scaler.unscale_(optimizer)
    params = list(state.model.parameters())
    grad_norm = nn.utils.get_total_norm([param.grad for param in params if param.grad is not None])
    if state.model.args.grad_clip:
        nn.utils.clip_grad_value_(params, state.model.args.grad_clip)
    return grad_norm


class Rollout(NamedTuple):
    batch: Batch
    samples: list[list[list[int]]]  # for each item
    log_probs: Tensor  # (I * samples,)
    rewards: np.ndarray  # (I, samples + 1), the greedy caption's last


@torch.no_grad()
def roll_out(model: Captioner, batch: Batch, reward: Reward, step: int) -> Rollout:
    """Each item's samples and its greedy caption, written together."""
    args = model.args
    items = len(batch.items)
    draws = args.train_sample_n
    uniform = np.zeros((items, draws + 1, args.max_length))
    for index, item in enumerate(batch.items):
        uniform[index, :draws] = 1 - keyed_rng(args.seed, "sample", step, item.number).random((draws, args.max_length))
    rows = batch.rows(np.arange(items).repeat(draws + 1))
    with devices.autocast(args.precision, model.device):
        encoded = model.encode(batch)
        noise = uniform.reshape(-1, args.max_length)
        captions, log_probs = sample(model, encoded, rows, noise, temperature=args.rl_temperature)
    rewards = reward(captions, [item.number for item in batch.items for _ in range(draws + 1)]).reshape(items, -1)
    samples = [item_captions[:draws] for item_captions in chunks(captions, draws + 1)]
    return Rollout(batch, samples, log_probs.view(items, -1)[:, :draws].flatten(), rewards)


def reinforce_step(state: TrainState, rollouts: Sequence[Rollout], world: World) -> dict[str, Any]:
    """SCST's update or PPO's several, given this process's rollouts. Returns the metrics of the whole update."""
    model = state.model
    args = model.args
    lengths = [len(caption) for rollout in rollouts for captions in rollout.samples for caption in captions]
    totals = world.sum_by_name({
        "captions": len(lengths),
        "sample_length": sum(lengths),
        "sample_reward": sum(rollout.rewards[:, :-1].sum() for rollout in rollouts),
        "greedy_reward": sum(rollout.rewards[:, -1].sum() for rollout in rollouts) * args.train_sample_n,
    })  # fmt: skip
    captions = totals.pop("captions")
    metrics: dict[str, Any] = {name: total / captions for name, total in totals.items()}
    state.baseline.observe(metrics["sample_reward"], metrics["greedy_reward"])
    endings = None
    if args.ending_penalty:
        endings = Endings([(rollout.batch.items, rollout.samples) for rollout in rollouts], world)
    advantages = []
    for rollout in rollouts:
        sampled = rollout.rewards[:, :-1]
        if endings:
            sampled = sampled - args.ending_penalty * endings.shares(rollout.batch.items, rollout.samples)
        advantage = sampled - state.baseline.of(sampled, rollout.rewards[:, -1:], args)
        advantages.append(to_device(advantage.ravel().astype(np.float32), world.device))

    passes = args.ppo_iters if args.ppo else 1
    count = captions if args.ppo else totals["sample_length"]  # SCST's loss is a mean over tokens
    sums = torch.zeros(3, device=world.device)  # of advantages, probability ratios, and clipped captions
    grad_norms = []
    for _ in range(passes):
        model.zero_grad()
        for rollout, advantage in zip(rollouts, advantages, strict=True):
            with devices.autocast(args.precision, world.device), devices.compiling(args.compile):
                log_probs = caption_log_probs(model, rollout.batch, rollout.samples)
            losses, ratio = policy_loss(log_probs, rollout.log_probs, advantage, args)
            state.scaler.scale(losses.sum() / count).backward()
            is_clipped = (ratio - 1).abs() > args.ppo_clip_param
            sums += torch.stack([advantage.sum(), ratio.detach().sum(), is_clipped.sum()])
        gradients.all_reduce(model, world)

        grad_norms.append(clip_gradients(state))
        if state.skipped.allows(state.optimizers, grad_norms[-1]):
            for optimizer in state.optimizers:
                optimizer.step()
        state.scaler.update()
    for scheduler in state.schedulers:
        scheduler.step()
    state.step += 1

    mean_advantage, mean_ratio, clipped_share = world.sum(sums) / (captions * passes)
    if args.ppo:
        metrics |= {"ppo_ratio": mean_ratio, "ppo_clipped": clipped_share}
    return metrics | {"advantage": mean_advantage, "grad_norm": torch.stack(grad_norms).mean()}


def limit_reached(args: Namespace, state: TrainState) -> str | None:
    """Why training is over, if it is."""
    if limit := schedules.step_limit(state.step, args.max_steps):
        return limit
    if args.max_epochs is not None and state.epochs.done >= args.max_epochs:
        return f"max_epochs {args.max_epochs}"
    return None


def self_check(run: Run, model: Captioner) -> None:
    """Does the code still do what it says? The fast recurrence must equal the plain one, and search teacher forcing."""
    photos = model.probe_input()
    batch = model.probe_batch(photos)
    run.check_fast_path("fast_recurrence", lambda: training_loss(model, batch))

    def stepwise() -> Tensor:
        """As `sample` and `beam_search` run the model."""
        encoded = model.encode(batch)
        targets = Targets(batch, photos["captions"])
        state = model.initial_state(targets.rows)
        logits = []
        for time_step in range(len(targets.sizes)):
            state, step_logits = model.next_logits(encoded, targets.rows, targets.words[:, :time_step], state)
            logits.append(step_logits[:, :PROBED_IDS])
        return torch.cat(logits)

    run.check_decoding(lambda: model.probe(photos), stepwise)


def validate(run: Run, state: TrainState, model: Captioner, valid: data.Dataset) -> None:
    """Score `model` on the validation records, and keep its weights wherever they are the best."""
    args = model.args
    epochs = state.epochs
    if not valid.items:
        return
    writes = args.language_eval or reinforcing(args, epochs.done)
    scores, details = evaluate(model.eval(), valid, run.world, writes)
    run.record("valid", {"epoch": epochs.elapsed} | scores, logged=False)
    headlines = {key: scores[key] for key in HEADLINES if key in scores}
    by_style = {style: style_scores["CIDEr"] for style, style_scores in scores.get("by_style", {}).items()}
    of_styles = f"  (CIDEr {describe(by_style)})" if 0 < len(by_style) <= 5 else ""
    log.info("valid %s%s", describe({"step": state.step, "epoch": epochs.elapsed} | headlines), of_styles)
    if details and run.world.is_main:
        predictions.write(str(run.folder / "predictions-valid.json"), details)

    metric = LOSS if scores.get("CIDEr") is None else scoring.CIDER
    if run.improves(metric, scores[metric.name]):
        run.save_as("best", model)
    xe_metric = metric if args.language_eval else LOSS
    last_epoch = epochs.done - 1 if epochs.position == 0 else epochs.done  # that of the last update
    best_xe = xe_metric._replace(name=f"xe_{xe_metric.name}")
    if not reinforcing(args, last_epoch) and run.improves(best_xe, scores[xe_metric.name]):
        run.save_as("best-xe", model)
    if epochs.just_ended:
        state.plateau.note_epoch(xe_metric.gain(scores[xe_metric.name]), args)
        for scheduler in state.schedulers:
            if isinstance(scheduler, schedules.Schedule):
                scheduler.refresh()


def prepare(
    args: Namespace, world: World, start: Checkpoint | None, run: Run | None = None
) -> tuple[DataSpec, data.Dataset, data.Dataset, Reward | None]:
    """The training and the validation set, with their features. Refuses to resume another experiment."""
    with world.main_first():
        run_data = corpus.Corpus(args, start)
    if run:
        run.check(run_data.digests, scored=corpus.VALIDATION_DIGESTS)
    with world.main_first():
        backbone = run_data.backbone()
    spec, dataset, valid = run_data.prepare(backbone, world.device)
    reward = None if args.self_critical_after is None else Reward(dataset.words, spec.vocabulary, args)
    return spec, dataset, valid, reward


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
        checkpoint_io.migrate(run.saved)
        start = checkpoint_io.starting_point(args, run.saved, __file__)
        check_phases(args, resuming=bool(run.saved))
        finalize_args(args, world.device)
        spec, dataset, valid, reward = prepare(args, world, start, run)

        seed_everything(args.seed)
        model = Captioner(args, spec)
        if start is None:
            model.start_from_data(dataset)
        elif not start.resumed:
            model.start_from_model(start)
        if args.freeze_photo_layers:
            for layer in filter(None, (model.whole, model.cells, model.shortcut)):
                layer.requires_grad_(False)
        del start  # its weights would stay in memory
        model.to(world.device)
        epochs = Epochs(dataset.plan)
        plateau = Plateau()
        optimizers = make_optimizers(model, args)
        state = TrainState(
            model=model,
            optimizers=optimizers,
            schedulers=make_schedulers(optimizers, args, epochs, plateau),
            scaler=gradients.make_scaler(args.precision, world.device),
            skipped=gradients.SkippedUpdates(world.device),
            epochs=epochs,
            tally=Tally("captions"),
            baseline=RewardBaseline(),
            plateau=plateau,
            teacher=make_teacher(model, dataset),
        )
        also_saved = {"starting_model": state.teacher.model} if state.teacher else {}
        run.start(state, spec.metadata(), CURVES, validate_first=bool(args.init_from), **also_saved)
        if run.scored_anew:
            plateau.best = -math.inf
            plateau.epochs_without_gain = 0
        self_check(run, model)

        loader = Loader(functools.partial(make_batches, dataset, args, world), world.device)
        while True:
            is_due = args.save_checkpoint_every and state.step % args.save_checkpoint_every == 0
            if run.needs_validation(is_due or epochs.position == 0 or limit_reached(args, state)):
                with run.validation(), state.tally.paused():
                    self_check(run, model)
                    validate(run, state, model, valid)
            if run.must_stop(limit_reached(args, state)):
                break
            run.save_if_due()

            seed_noise(args.seed, state.step, world.rank)
            epoch = epochs.done
            if epochs.position == 0:
                state.baseline = RewardBaseline()
            items = epochs.next_update()
            batches = loader.load(items, epochs.upcoming)
            lr = optimizers[0].param_groups[0]["lr"]
            if reward and reinforcing(args, epoch):
                model.eval()  # with dropout, samples would come from another policy than the one that is updated
                rollouts = [roll_out(model, batch, reward, state.step) for batch in batches]
                metrics = reinforce_step(state, rollouts, world)
                captions = len(items) * args.train_sample_n
            else:
                model.train()
                model.scheduled_sampling_prob = scheduled_sampling_prob(args, epoch)
                metrics = train_step(state, batches, world)
                if model.scheduled_sampling_prob:
                    metrics["own_words"] = model.scheduled_sampling_prob
                captions = sum(args.seq_per_img or len(item.captions) for item in items)

            state.tally.add(metrics, metrics["grad_norm"], captions)
            if state.step % args.losses_log_every == 0:
                report = state.tally.report() | {"lr": lr, "skipped_updates": state.skipped.total()}
                run.record("train", {"epoch": epochs.elapsed} | report)

        run.finish()
        if run.finished and state.step > run.step_at_launch and world.is_main:
            show_result(run, model, valid)


def show_result(run: Run, model: Captioner, valid: data.Dataset) -> None:
    """Some captions by the last weights, the best metrics, and what to try next."""
    args = model.args
    for items in by_photo(valid.items)[:2]:
        for item, result in zip(items, caption(model.eval(), items, valid.features), strict=True):
            record = valid.records[item.number]
            photo = record.identity()["image_id"]
            log.info("sample, %s: %s\n  reference: %s", photo, result["caption"], record.captions[0])
    if run.kept.bests:
        log.info("best on validation: %s", describe(run.kept.bests))
    next_command = ["eval", "--model", run.folder]
    if model.spec.backbone:
        is_demo = not (args.data_dir or args.captions or args.input_json)
        photos = demo.write(Path(args.cache_dir), args.demo_scenes) / "unseen" if is_demo else "photos"
        next_command = ["predict", "--model", run.folder, "--input", photos, "--html", "gallery.html"]
    log.info("next: %s", command.how_to_run(__file__, *next_command))


# From a notebook -----------------------------------------------------------------------------------------------------


def build(checkpoint: Checkpoint, args: Namespace, device: torch.device) -> Captioner:
    """A stored model, with its own settings under those that the user gave."""
    settings = finalize_args(checkpoint_io.settings_under(checkpoint, args), device)
    if settings.guidance and "guidance" in args.typed and len(checkpoint.content["styles"]) < 2:
        raise InputError("--guidance sets a style off from the others, and this model has no two")
    return stored.build(checkpoint, lambda: Captioner(settings, DataSpec.of(checkpoint.content)), device)


def fit(**settings: Any) -> dict[str, Any]:
    """Train or resume, with flags as keywords, as in `fit(config="demo", seed=2)`. Returns the best dev metrics."""
    return command.fit(train, parse_args(config.as_argv(settings)), __file__)


def load(path: str | Path, device: str | torch.device = "cpu", **settings: Any) -> Captioner:
    """A checkpoint or a run folder. `settings` are flags, such as `style="romantic"` or `beam_size=5`."""
    if file_flags := sorted(settings.keys() & {"model", "input", "output", "html"}):
        raise InputError(
            f"{file_flags[0]} is for the command; `predict(model, items)` takes photos and returns captions"
        )
    args = parse_args(["predict", *config.as_argv(settings)])
    return build(stored.read(path, __file__, "caption"), args, devices.pick_device(device))


def attention_of(model: Captioner, encoded: Encoded, batch: Batch, captions: list[list[str]]) -> list[list[dict]]:
    """For each item's caption, each word with its weights over the photo's regions."""
    targets = Targets(batch, [[[*model.spec.vocabulary.encode(words), END]] for words in captions])
    _, weights = model(encoded, targets)  # (N, R)
    weights = weights.double().round(decimals=4)
    attention = []
    for index, words in enumerate(captions):
        rows = weights[targets.caption == index][:, batch.att_mask[batch.photo[index]]].tolist()
        attention.append([{"word": word, "weights": row} for word, row in zip(words, rows, strict=False)])
    return attention


@torch.no_grad()
def caption(model: Captioner, items: Sequence[Item], features: Features) -> list[dict[str, Any]]:
    """For each item its `caption`; with the flags for them, also `alternatives` and `attention`."""
    batch = Batch(items, features, model.device)
    with devices.autocast(model.args.precision, model.device):
        encoded = model.encode(batch)
        item_captions = search(model, encoded, batch)
        best_captions = [captions[0] for captions in item_captions]
        attention = attention_of(model, encoded, batch, best_captions) if model.args.attention else None
    results = []
    for index, (best, *others) in enumerate(item_captions):
        result: dict[str, Any] = {"caption": model.spec.text_of(best)}
        if others:
            result["alternatives"] = list(map(model.spec.text_of, others))
        if attention:
            result["attention"] = attention[index]
        results.append(result)
    return results


def answer(model: Captioner, numbered: Sequence[tuple[int, requests.Request]]) -> list[list[dict[str, Any]]]:
    """For each request, a result in each of its styles."""
    items, features = requests.items_of(numbered, model.spec, model.backbone, model.args)
    written = iter(caption(model, items, features) if items else [])
    answers = []
    for _, request in numbered:
        results = [{"error": request.error} if request.error else next(written) for _ in request.styles]
        answers.append(
            [request.identity(style) | result for style, result in zip(request.styles, results, strict=True)]
        )
    return answers


def predict(model: Captioner, items: Iterable[Any]) -> list[dict[str, Any]]:
    """A result for each photo and style. An item is a path, a Pillow image, or {image, style, dense_captions}."""
    if isinstance(items, str | dict):
        raise TypeError("predict takes a list of photos, not one")
    asked = list(enumerate(requests.requests_of(list(items), model.args, model.spec), model.requests_answered))
    model.requests_answered += len(asked)
    answers = [results for numbered in chunks(asked, model.args.micro_batch) for results in answer(model, numbered)]
    return [result for results in answers for result in results]


# The other verbs -----------------------------------------------------------------------------------------------------


def run_prepare(args: Namespace, world: World) -> None:
    start = checkpoint_io.starting_point(args, None, __file__)
    prepare(finalize_args(args, world.device), world, start)
    log.info("the data is ready in %s", args.cache_dir)


def score_model(args: Namespace, world: World) -> Scored:
    command.check_stdin(*args.input or [])
    checkpoint = stored.read(args.model, __file__, "caption")
    model = build(checkpoint, args, world.device)
    if (args.style or args.cross_styles) and not model.spec.styles:
        raise InputError(f"--{'style' if args.style else 'cross_styles'}: this model was trained without styles")
    dataset = eval_set.evaluation_set(model.args, model.spec, checkpoint, world.device)
    scores, details = evaluate(model, dataset, world)
    if args.cross_styles:
        add_other_styles(model, dataset, world, scores, details)
    if args.predictions and world.is_main:
        predictions.write(args.predictions, details)
    means_over_items = [key for key in ("CIDEr", "ROUGE_L") if scores[key] is not None]
    ratios = {key: [(item_scores[key], 1.0) for item_scores in details] for key in means_over_items}
    return Scored(scores, data=[[record.style, record.captions] for record in dataset.records], ratios=ratios)


def run_eval(args: Namespace, world: World) -> None:
    command.write(args.output, world, [records.as_json(score_model(args, world).metrics)])


def run_test(args: Namespace, world: World) -> None:
    """As `eval`, for each run that `--model` holds; the scores are kept in its folder, for `compare`.

    Without `--input`, the set is the records of the run's own files whose split is test.
    """
    if args.split in ("train", "val") or (args.split and not args.input and args.split != "test"):
        raise InputError(f"--split {args.split} is no test set; `eval` scores it")
    if not args.input:
        args.split = "test"
    test_scores.score_runs(args, world, score_model, default_name="test")


def run_predict(args: Namespace, world: World) -> None:
    command.check_stdin(*args.input or ["-"])
    checkpoint = stored.read(args.model, __file__, "caption")
    model = build(checkpoint, args, world.device)
    asked = requests.requests_of(args.input or ["-"], model.args, model.spec)
    failed = Skipped()
    for_gallery = []

    def results() -> Iterator[dict[str, Any]]:
        rounds = list(chunks(enumerate(asked), model.args.micro_batch * world.size))
        for numbered in progress(rounds, "captioning", "batches"):
            answers = unshard(world.gather(answer(model, shard(numbered, world.rank, world.size))))
            for (_, request), photo_results in zip(numbered, answers, strict=True):
                if args.html:
                    for_gallery.append((request, photo_results))
                if error := photo_results[0].get("error"):
                    failed.note("photo(s) have no caption", f"{request.record.image} ({error})")
                yield from photo_results

    command.write(args.output, world, predictions.as_lines(results(), args.output))
    if args.html and world.is_main:
        command.write(args.html, world, gallery.page(for_gallery, Path(checkpoint.path), checkpoint.content["step"]))
    if failed.counts.total() == len(asked):
        raise InputError(failed.lines()[0])
    failed.report()


def run_score(args: Namespace, world: World) -> None:
    finalize_args(args, world.device)
    if not args.reference:
        raise InputError("name the caption files to score against as --reference")
    paths = args.input or ["-"]
    command.check_stdin(*paths)
    style = args.style[0] if args.style else None
    pairs = predictions.paired(paths, args.reference, columns.Options.of(args), style, args.split, args.partial)
    scores, details = scoring.score(pairs.captions, pairs.records)
    if len(judge.styles_of(pairs.training)) > 1:
        judge.add_scores(judge.fit(pairs.training), scores, details, pairs.records)
    if args.predictions and world.is_main:
        predictions.write(args.predictions, details)
    command.write(args.output, world, [records.as_json(scores)])


VERBS = {
    "train": train,
    "prepare": run_prepare,
    "eval": run_eval,
    "test": run_test,
    "predict": run_predict,
    "score": run_score,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""

    def work(argv: Sequence[str]) -> None:
        args = parse_args(argv)
        with distributed.launch(args.device, args.precision, args.deterministic) as world:
            VERBS[args.verb](args, world)

    return command.exit_status(work, __file__, argv, "caption")


if __name__ == "__main__":
    sys.exit(main())
