"""The metrics: loss and error under teacher forcing, and corpus BLEU and chrF by sacreBLEU (Post 2018)."""

import itertools
import statistics
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from common.cli.errors import InputError, require
from common.evaluation import Metric
from tasks.nmt import dev, predict_io, tags, text, vocabulary
from tasks.nmt.text import Pair

BLEU = Metric("bleu", higher_is_better=True)
CHRF = Metric("chrf", higher_is_better=True)
LOSS = Metric("loss", higher_is_better=False)
ERROR = Metric("error", higher_is_better=False)
TRAIN_LOSS = Metric("train_loss", higher_is_better=False)
METRICS = {metric.name: metric for metric in (BLEU, CHRF, LOSS, ERROR)}

AUTOMATIC = "auto", "if_raw"
TOKENIZERS = *AUTOMATIC, "13a", "none", "intl", "char", "zh", "ja-mecab", "ko-mecab"  # the others download a model
_HAN = regex.compile(r"\p{Han}")
_BY_CHARACTER = regex.compile(r"[\p{Hiragana}\p{Katakana}\p{Hangul}\p{Tibetan}\p{Line_Break=SA}]")  # SA: Thai and kin
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*")


def choosing_best(metric: Metric) -> Metric:
    """The record that `best.pth` holds, when it follows this metric. Its values are those of `tie_broken`."""
    return Metric(f"best.pth by {metric.name}", higher_is_better=True)


def tie_broken(metric: Metric, scores: dict[str, Any]) -> float:
    """The metric's value, so that more is better, and a lower loss wins a tie."""
    return metric.gain(scores[metric.name]) + 1e-9 * LOSS.gain(scores[LOSS.name])


def per_token(scores: Sequence[Sequence[float]], pairs: Sequence[Pair]) -> dict[str, float]:
    """Loss and error, from each pair's summed loss and count of wrong tokens."""
    loss, errors = np.sum(scores, axis=0).tolist()
    tokens = sum(len(pair.target) + 1 for pair in pairs)  # with <eos>
    return {LOSS.name: loss / tokens, ERROR.name: 100 * errors / tokens}


def tokenizer_for(references: Sequence[str], setting: str) -> str:
    """What `--bleu_tokenize` means for this text. Never MeCab: a score must not depend on what is installed."""
    if setting not in AUTOMATIC:
        return setting
    if setting == "if_raw" and _is_tokenised(references):
        return "none"
    rest, han_characters = _HAN.subn(" ", "\n".join(references))
    rest, other_characters = _BY_CHARACTER.subn(" ", rest)
    _, spaced_words = _WORD.subn("", rest)
    if han_characters + other_characters <= spaced_words:  # a few names in another script change nothing
        return "13a"
    if other_characters > han_characters / 10:  # Japanese has kana among its Han characters
        return "char"
    return "zh"


def _is_tokenised(references: Sequence[str]) -> bool:
    """Whether most final full stops stand alone."""
    with_stop = [line for line in references if line.endswith((".", "\u3002"))]
    with_lone_stop = [line for line in with_stop if line[:-1].endswith(" ")]
    return len(with_lone_stop) > len(with_stop) / 2


def for_sacrebleu(hypotheses: Sequence[str], references: Sequence[Sequence[str]], setting: str) -> dict[str, Any]:
    """`references` has those of each hypothesis, and `setting` is `--bleu_tokenize`."""
    return {
        "hypotheses": hypotheses,
        "references": list(zip(*map(_blanks_as_missing, references), strict=True)),  # by file
        "tokenize": tokenizer_for(list(itertools.chain.from_iterable(references)), setting),
    }


def score(hypotheses: Sequence[str], references: Sequence[Sequence[str]], setting: str) -> dict[str, Any]:
    """BLEU with its two measures of length, chrF, and chrF++, which also counts words and their pairs."""
    sacrebleu = require("sacrebleu", "nmt")
    texts = for_sacrebleu(hypotheses, references, setting)
    tokenizer = texts["tokenize"]
    try:
        bleu = sacrebleu.BLEU(tokenize=tokenizer, force=True)
    except RuntimeError as error:  # it says which package to install
        raise InputError(f"--bleu_tokenize {tokenizer}: {vocabulary.plain_spaced(str(error))}") from error
    chrf = sacrebleu.CHRF()
    chrf_plus_plus = sacrebleu.CHRF(word_order=2)
    reference_files = texts["references"]
    bleu_score = bleu.corpus_score(hypotheses, reference_files)
    return {
        BLEU.name: bleu_score.score,
        "brevity_penalty": bleu_score.bp,
        "length_ratio": bleu_score.ratio,
        CHRF.name: chrf.corpus_score(hypotheses, reference_files).score,
        "chrf++": chrf_plus_plus.corpus_score(hypotheses, reference_files).score,
        "bleu_signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
        "chrf++_signature": str(chrf_plus_plus.get_signature()),
    }


def combined(by_set: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The scores of one set; or the means of several, each counting alike, and then their own as `<key>/<set>`."""
    first, *others = by_set.values()
    if not others:
        return first
    overall: dict[str, Any] = {}
    of_each: dict[str, Any] = {}
    for key, value in first.items():
        values = [scores[key] for scores in by_set.values()]
        if isinstance(value, str) and len(set(values)) == 1:
            overall[key] = value
            continue
        of_each |= {f"{key}/{name}": scores[key] for name, scores in by_set.items()}
        if not isinstance(value, str):
            overall[key] = sum(values) if key == "n" else statistics.fmean(values)
    return overall | of_each


def headlines(scores: dict[str, Any]) -> dict[str, Any]:
    """For the log: no signatures, and of each single set only BLEU and chrF."""
    shown = {key: value for key, value in scores.items() if not isinstance(value, str)}
    return {key: value for key, value in shown.items() if "/" not in key or key.startswith(("bleu/", "chrf/"))}


def _blanks_as_missing(references: Sequence[str]) -> Sequence[str | None]:
    """A blank reference beside others is a missing one, not a very short one."""
    if not any(references):
        return references
    return [reference or None for reference in references]


def score_files(args: Namespace) -> dict[str, Any]:
    """`score` and the number of lines, of each `--input` against its references."""
    if not args.reference:
        raise InputError("score needs --input (translations) and --reference")
    inputs = args.input or ["-"]
    references = predict_io.references_by_input(args, len(inputs))
    languages = tags.for_each(args.tgt_lang, len(inputs), "tgt_lang", "inputs")
    first_paths = [[path, of_input[0]] for path, of_input in zip(inputs, references, strict=True)]
    by_set = {}
    for index, name in enumerate(dev.distinct_names(first_paths, [None] * len(inputs))):
        files = [
            text.target_file(path, args, language=languages[index]) for path in [inputs[index], *references[index]]
        ]
        if files[0].is_table and files[0] in files[1:]:
            raise InputError(f"{files[0]}: would be scored against itself; give the translations as a file of lines")
        rows = [row for _, row in text.read_to_score(files)]
        hypotheses, *reference_files = (_unsegmented(lines) for lines in zip(*rows, strict=True))
        by_line = list(zip(*reference_files, strict=True))
        by_set[name] = score(hypotheses, by_line, args.bleu_tokenize) | {"n": len(rows)}
    return combined(by_set)


def _unsegmented(lines: Sequence[str]) -> list[str]:
    """A file's lines with their subwords joined, as they are by `predict` and `eval`."""
    sample = " ".join(lines[: vocabulary.LINES_TO_TELL_SEGMENTATION])
    kind = vocabulary.segmentation_of(sample.split())
    return [vocabulary.join_subwords(line, kind) for line in lines]
