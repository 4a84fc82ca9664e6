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
from tasks.nmt.corpus import Corpus

NEUTRON_TOKENS, NEUTRON_WARMUP = 25000, 8000  # meant for millions of pairs
UPDATES_AN_EPOCH = 32  # at least, if there are so many batches
PARAGRAPH_SHARE = 0.2  # of the training lines; from here on, a model has learned to go on after a full stop
TRIAL_STEPS = 1000
MARGIN = 1.5  # over the lengths that training had
LENGTHS = "split_over", "cut_over", "output_ratio"


def keep_settled(args: Namespace, saved: Checkpoint) -> None:
    """For a run that resumes."""
    for name in ("tokens_optm", "max_len", *LENGTHS):
        limits.settle(args, saved, name, lambda: None)
    if args.warm_step is None:
        args.warm_step = saved.settings["warm_step"]
        limits.settle(args, saved, "lr", lambda: None)
    if saved.content["first_format"] == 1 and args.bleu_tokenize in scoring.AUTOMATIC:
        args.bleu_tokenize = saved.settings["bleu_tokenize"]  # by which its bests were chosen
    schedules.fix_end(args, saved)


def settle(args: Namespace, corpus: Corpus, start: StoredModel | None) -> None:
    """For a run that begins."""
    _settle_schedule(args, corpus)
    lengths = _lengths(corpus.facts)
    for name in LENGTHS:
        value = lengths[name]
        if start and start.settings.get(name) is not None:  # it has seen both corpora
            value = max(value or 0, start.settings[name])
        elif start and not lengths["split_over"] and name != "output_ratio":
            value = None  # a few short sentences do not tell how long a source it has seen
        if getattr(args, name) is None:
            setattr(args, name, value)


def _settle_schedule(args: Namespace, corpus: Corpus) -> None:
    epoch_tokens = corpus.facts["target tokens"]
    if args.tokens_optm is None:
        args.tokens_optm = min(NEUTRON_TOKENS, math.ceil(epoch_tokens / UPDATES_AN_EPOCH))
    # No fewer than the run will make, since an update takes whole batches.
    planned = min(math.ceil(args.maxrun * epoch_tokens / args.tokens_optm), args.maxrun * len(corpus.batch_tokens))
    if args.warm_step is None:
        args.warm_step = limits.warmup(NEUTRON_WARMUP, planned)
        if args.lr is None:  # Neutron's formula would answer a short warm-up with a rate that diverges
            args.lr = (args.isize * NEUTRON_WARMUP) ** -0.5
        log.info("updates of %d target tokens or more, with a warm-up of %d", args.tokens_optm, args.warm_step)
    elif not _is_trial(args):
        limits.check_warmup("--warm_step", args.warm_step, planned, "--maxrun")
    schedules.fix_end(args, None, planned)


def _is_trial(args: Namespace) -> bool:
    most = max(args.warm_step, TRIAL_STEPS) if "max_steps" in args.typed else args.warm_step
    return args.max_steps is not None and args.max_steps <= most


def _lengths(facts: dict[str, Any]) -> dict[str, Any]:
    too_long = math.ceil(MARGIN * facts["longest source"])
    of_paragraphs = facts.get("sampled paragraphs", 0) > PARAGRAPH_SHARE * facts.get("sampled lines", 0)
    return {
        "split_over": too_long if of_paragraphs else 0,
        "cut_over": too_long,
        "output_ratio": round(MARGIN * facts["target tokens"] / max(1, facts["source tokens"]), 2),
    }
