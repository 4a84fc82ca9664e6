"""What the training captions decide: the vocabulary, the limits of length, and the length of an epoch and a warm-up."""

import itertools
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from common.cli.errors import InputError
from common.data import limits
from common.data.skipped import Skipped
from common.logs import log
from common.storage.checkpoints import FORMAT_VERSION
from common.storage.stored import Checkpoint
from tasks.caption import ptb
from tasks.caption.batch import DENSE_CAPTIONS
from tasks.caption.data import passes_per_epoch, sentences_of
from tasks.caption.records import PLAIN_STYLE, Record
from tasks.caption.spec import DataSpec
from tasks.caption.text import Vocabulary, end_of_words, words_of

LONGEST = 1000  # words that a model may write
USUAL_THRESHOLD = 5
USUAL_UNKNOWN_SHARE = 0.05  # of the training words; the default threshold is lowered until no more are unknown
MOST_UNKNOWN_SHARE = 1 / 3
USUAL_EPOCH_UPDATES = 30
USUAL_WARMUP = 2000


def start(records: Sequence[Record], initial: Checkpoint | None, prepared: bool) -> DataSpec:
    """What a new run's spec grows from: that of --init_from, or an empty one."""
    if not initial:
        return DataSpec(Vocabulary([]), [], False, [], None, any_script=not prepared)
    spec = replace(DataSpec.of(initial.content), first_format=FORMAT_VERSION)
    # To 3M's tokens a Chinese clause is one word, which cannot be learned.
    unspaced = not prepared and any(ptb.UNSPACED_LETTER.search(record.captions[0]) for record in records)
    return replace(spec, any_script=spec.any_script or unspaced)


def without_outliers(
    records: Sequence[Record], spec: DataSpec, args: Namespace, start: Checkpoint | None, skipped: Skipped
) -> list[Record]:
    """Settle `max_length`. Captions far longer than the rest are left out, unless a given limit admits them."""
    lengths = Counter(len(words) for record in records for words in sentences_of(record, args.rm_punc, spec.any_script))
    usual = min(LONGEST, limits.length_limit(lengths))
    of_start = start.settings["max_length"] if start else 0  # its own styles' captions must still fit
    limits.settle(args, start if start and start.resumed else None, "max_length", lambda: max(usual, of_start))
    if spec.first_format == 1:
        return list(records)
    limit = max(usual, args.max_length)
    for record in records:
        sentences = record.words or []
        record.words = [words for words in sentences if len(words) <= limit]
        reason = f"training caption(s) of over {limit} words, far more than the rest have, were left out"
        skipped.note(reason, record.place, len(sentences) - len(record.words))
    if not (kept := [record for record in records if record.words]):
        raise InputError(f"{records[0].place}: every training caption has more than {limit:,} words")
    return kept


def learn(
    records: Sequence[Record], spec: DataSpec, args: Namespace, prepared_words: list[str] | None, is_new: bool
) -> DataSpec:
    """The spec for these training records. A starting model keeps its parts, and may gain words and styles."""
    dense = {record.image: record.dense[:DENSE_CAPTIONS] for record in records if args.use_dense_captions}
    styles = sorted({record.style for record in records if record.style and args.use_styles})
    if is_new:
        neighbours = _neighbours(args, has_dense=any(dense.values()))
        spec = replace(spec, styles=styles, has_dense=any(dense.values()) or neighbours > 0, neighbours=neighbours)
    else:
        _check_fit(records, spec, args)
        spec = _with_styles(spec, styles)
    captions = [words for record in records for words in record.words or ()]
    dense_captions = [words_of(text, args.rm_punc, spec.any_script) for texts in dense.values() for text in texts]
    if prepared_words and is_new:
        vocabulary = Vocabulary(prepared_words)
    else:
        counts = Counter(word for words in captions + dense_captions for word in words)
        vocabulary = _vocabulary(counts, args, [] if is_new else spec.vocabulary.words)
    endings = {words[end - 1] for words in captions if (end := end_of_words(words))}
    doubled = {word for words in captions for word, following in itertools.pairwise(words) if word == following}
    return replace(
        spec,
        vocabulary=vocabulary,
        bad_endings=sorted(set(spec.bad_endings) - endings),
        doubled_words=sorted(doubled.union(spec.doubled_words)),
        dense_length=limits.length_limit(Counter(map(len, dense_captions)), at_least=spec.dense_length),
        needs_dense=spec.has_dense and not spec.neighbours and all(dense.values()),
    )


def _neighbours(args: Namespace, has_dense: bool) -> int:
    if args.retrieve_photos and has_dense:
        log.info("the text branch reads the data's dense captions, so --retrieve_photos has no effect")
    return args.retrieve_photos if args.use_dense_captions and not has_dense else 0


def _with_styles(spec: DataSpec, styles: Sequence[str]) -> DataSpec:
    """New styles come last. What a model without styles wrote becomes its plain style."""
    if styles and not spec.styles:
        spec = replace(spec, styles=[PLAIN_STYLE])
    if new_styles := [style for style in styles if spec.find_style(style) is None]:
        log.info("the starting model gains the style(s) %s", ", ".join(new_styles))
    return replace(spec, styles=[*spec.styles, *new_styles])


def _check_fit(records: Sequence[Record], spec: DataSpec, args: Namespace) -> None:
    """A model that is gone on from cannot lose a part, or gain a text branch."""
    gains_branch = args.use_dense_captions and not spec.has_dense and any(record.dense for record in records)
    changes_retrieval = "retrieve_photos" in args.given and args.retrieve_photos != spec.neighbours
    for is_changed, setting in (
        (spec.styles and not args.use_styles, "use_styles true"),
        (spec.has_dense and not args.use_dense_captions, "use_dense_captions true"),
        (gains_branch, "use_dense_captions false"),
        (changes_retrieval, f"retrieve_photos {spec.neighbours}"),
    ):
        if is_changed:
            raise InputError(f"the starting model was trained as with --{setting}; give that")


def _vocabulary(counts: Counter[str], args: Namespace, known: Sequence[str]) -> Vocabulary:
    given = args.word_count_threshold
    for threshold in range(USUAL_THRESHOLD, -1, -1) if given is None else [given]:
        vocabulary = Vocabulary.learn(counts, threshold, known)
        if (unknown := vocabulary.unknown_share(counts)) <= USUAL_UNKNOWN_SHARE:
            break
    if not counts:
        raise InputError("the training captions have no words")
    if unknown > MOST_UNKNOWN_SHARE:
        raise InputError(
            f"--word_count_threshold {threshold} leaves {unknown:.0%} of the training words unknown, so no caption "
            "could be learned; lower it, or leave it out and it follows the data"
        )
    args.word_count_threshold = threshold
    if known and len(vocabulary.words) > len(known):
        log.info("the starting model gains %s words", f"{len(vocabulary.words) - len(known):,}")
    return vocabulary


def settle_schedule(records: int, args: Namespace, saved: Checkpoint | None) -> None:
    """`max_steps` plays no part: a short trial is the start of the whole run."""
    if saved and saved.content["first_format"] == 1 and "min_epoch_updates" not in args.typed:  # its epoch was one pass
        args.min_epoch_updates = saved.settings.get("min_epoch_updates", 1)
    limits.settle(args, saved, "min_epoch_updates", lambda: 1 if "max_epochs" in args.given else USUAL_EPOCH_UPDATES)
    if (passes := passes_per_epoch(records, args)) > 1:
        log.info("the data is small, so an epoch goes through it %d times (--min_epoch_updates)", passes)
    epochs = min((count for count in (args.max_epochs, args.self_critical_after) if count is not None), default=0)
    planned = epochs * passes * math.ceil(records / args.batch_size)
    if args.noamopt and args.noamopt_warmup and not saved and args.max_steps is None:
        limits.check_warmup("--noamopt_warmup", args.noamopt_warmup, planned, "--max_epochs")
    warmup = max(1, limits.warmup(USUAL_WARMUP, planned)) if planned else USUAL_WARMUP
    # Noam's peak rises as its warm-up shrinks. One that we shorten keeps the usual peak.
    limits.settle(args, saved, "noamopt_factor", lambda: math.sqrt(warmup / USUAL_WARMUP))
    limits.settle(args, saved, "noamopt_warmup", lambda: warmup)
