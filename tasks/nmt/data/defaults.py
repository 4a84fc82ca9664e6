"""Settings that follow the training data unless given. A run settles them once, and they are stored with it."""

import math
from argparse import Namespace
from typing import Any

from common import schedules
from common.data import limits
from common.logs import log
from common.storage.stored import Checkpoint
from tasks.nmt import scoring
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.data.mixture import Mixture

# Neutron's defaults, which are meant for millions of pairs.
NEUTRON_TOKENS = 25000
NEUTRON_WARMUP = 8000
FEWEST_UPDATES_AN_EPOCH = 32  # if there are so many batches
TRIAL_STEPS = 1000  # a `--max_steps` up to this is a trial, which may end within its warm-up
PARAGRAPH_SHARE = 0.2  # of the training lines; from here on, a model has learned to go on after a full stop
LENGTH_MARGIN = 1.5  # over the lengths that training had


def keep_settled(args: Namespace, saved: Checkpoint) -> None:
    """For a run that resumes: what is not given stays as it was settled. Only format 1 settled `max_len`."""
    settled = ["tokens_optm", "max_len", "split_over", "cut_over", "output_ratio"]
    if args.warm_step is None:  # then `lr` was settled with it
        settled += ["warm_step", "lr"]
    if args.deduplicate is None:  # format 1 always did
        args.deduplicate = saved.settings.get("deduplicate", True)
    for name in settled:
        limits.settle(args, saved, name, from_data=lambda: None)
    if saved.content["first_format"] == 1 and args.bleu_tokenize in scoring.AUTOMATIC:
        args.bleu_tokenize = saved.settings["bleu_tokenize"]  # by which its bests were chosen
    schedules.fix_end(args, saved)


def settle(args: Namespace, corpus: Mixture, start: StoredModel | None) -> None:
    """For a run that begins, perhaps from the model `start`."""
    _settle_schedule(args, corpus)
    of_each = [_length_limits(part.statistics) for part in corpus.corpora]
    length_limits = {name: max(part[name] for part in of_each) for name in of_each[0]}
    if start:
        length_limits = _after_fine_tuning(length_limits, start.settings)
    for name, value in length_limits.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def _settle_schedule(args: Namespace, corpus: Mixture) -> None:
    epoch_tokens = corpus.epoch_tokens
    if args.tokens_optm is None:
        args.tokens_optm = min(NEUTRON_TOKENS, math.ceil(epoch_tokens / FEWEST_UPDATES_AN_EPOCH))

    # No fewer than the run will make, since an update takes whole batches.
    updates_by_tokens = math.ceil(args.maxrun * epoch_tokens / args.tokens_optm)
    planned_updates = min(updates_by_tokens, math.ceil(args.maxrun * corpus.batch_weights.sum()))
    if args.warm_step is None:
        args.warm_step = limits.warmup(NEUTRON_WARMUP, planned_updates)
        if args.lr is None:  # Neutron's formula would answer a short warm-up with a rate that diverges
            args.lr = (args.isize * NEUTRON_WARMUP) ** -0.5
        log.info("updates of %d target tokens or more, with a warm-up of %d", args.tokens_optm, args.warm_step)
    elif not _is_trial(args):
        limits.check_warmup("--warm_step", args.warm_step, planned_updates, "--maxrun")
    schedules.fix_end(args, None, planned_updates)


def _is_trial(args: Namespace) -> bool:
    """Whether `--max_steps` ends the run so early that it is not meant to learn."""
    if args.max_steps is None:
        return False
    is_typed_and_short = "max_steps" in args.typed and args.max_steps <= TRIAL_STEPS
    return is_typed_and_short or args.max_steps <= args.warm_step


def _length_limits(statistics: dict[str, Any]) -> dict[str, Any]:
    """How long a source and a translation the model will have seen."""
    longest_source = math.ceil(LENGTH_MARGIN * statistics["longest source"])
    has_paragraphs = statistics.get("sampled paragraphs", 0) > PARAGRAPH_SHARE * statistics.get("sampled lines", 0)
    output_ratio = LENGTH_MARGIN * statistics["target tokens"] / max(1, statistics["source tokens"])
    return {
        "split_over": longest_source if has_paragraphs else 0,
        "cut_over": longest_source,
        "output_ratio": round(output_ratio, 2),
    }


def _after_fine_tuning(length_limits: dict[str, Any], earlier_settings: dict[str, Any]) -> dict[str, Any]:
    """The model will have seen both corpora, so the larger limit holds."""
    merged = dict(length_limits)
    if not length_limits["split_over"]:  # a few short sentences do not tell how long a source it has seen before
        merged["split_over"] = merged["cut_over"] = None
    for name, value in length_limits.items():
        if earlier_settings.get(name) is not None:
            merged[name] = max(value, earlier_settings[name])
    return merged
