"""The metrics: loss and error under teacher forcing, and corpus BLEU and chrF by sacreBLEU (Post 2018)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from common.cli.errors import InputError, require
from common.evaluation import Metric
from tasks.nmt import text, vocabulary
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
    """What `best.pth` follows, and `headline` computes."""
    return Metric(f"best.pth by {metric.name}", higher_is_better=True)


def headline(metric: Metric, result: dict[str, Any]) -> float:
    return metric.gain(result[metric.name]) + 1e-9 * LOSS.gain(result[LOSS.name])  # the loss breaks ties


def per_token(scores: Sequence[Sequence[float]], pairs: Sequence[Pair]) -> dict[str, float]:
    """Loss and error, from each pair's summed loss and count of wrong tokens."""
    loss, wrong = np.sum(scores, axis=0).tolist()
    tokens = sum(len(pair.target) + 1 for pair in pairs)
    return {LOSS.name: loss / tokens, ERROR.name: 100 * wrong / tokens}


def tokenizer_for(references: Sequence[str], setting: str) -> str:
    """MeCab is never chosen: a score must not depend on which packages are installed."""
    if setting not in AUTOMATIC:
        return setting
    if setting == "if_raw" and _is_tokenised(references):
        return "none"
    whole = "\n".join(references)
    without_han, han = _HAN.subn(" ", whole)
    rest, by_character = _BY_CHARACTER.subn(" ", without_han)
    if han + by_character <= _WORD.subn("", rest)[1]:  # a few names in another script change nothing
        return "13a"
    return "char" if by_character > han / 10 else "zh"  # Japanese has kana among its Han characters


def _is_tokenised(references: Sequence[str]) -> bool:
    """Whether most final full stops stand alone."""
    stops = [line for line in references if line.endswith((".", "\u3002"))]
    return sum(line[-2:-1] == " " for line in stops) > len(stops) / 2


def for_sacrebleu(hypotheses: Sequence[str], references: Sequence[Sequence[str]], setting: str) -> dict[str, Any]:
    """`references` has those of each hypothesis. A blank one beside others is missing, not a very short one."""
    present = [[line or None for line in lines] if any(lines) else lines for lines in references]
    tokenize = tokenizer_for([line for lines in references for line in lines], setting)
    return {"hypotheses": hypotheses, "references": list(zip(*present, strict=True)), "tokenize": tokenize}


def score(hypotheses: Sequence[str], references: Sequence[Sequence[str]], setting: str) -> dict[str, Any]:
    sacrebleu = require("sacrebleu", "nmt")
    texts = for_sacrebleu(hypotheses, references, setting)
    tokenize = texts["tokenize"]
    try:
        bleu, chrf = sacrebleu.BLEU(tokenize=tokenize, force=True), sacrebleu.CHRF()
    except RuntimeError as error:  # it says which package to install
        raise InputError(f"--bleu_tokenize {tokenize}: {' '.join(str(error).split())}") from error
    by_file = texts["references"]
    return {
        BLEU.name: bleu.corpus_score(hypotheses, by_file).score,
        CHRF.name: chrf.corpus_score(hypotheses, by_file).score,
        "bleu_signature": str(bleu.get_signature()),
    }


def score_files(hypotheses: str, references: Sequence[str], setting: str, encoding: str) -> dict[str, Any]:
    rows = text.read_to_score([hypotheses, *references], encoding)
    translations, *by_file = map(_unsegmented, zip(*rows, strict=True))
    return score(translations, list(zip(*by_file, strict=True)), setting) | {"n": len(rows)}


def _unsegmented(lines: Sequence[str]) -> list[str]:
    """Subwords are joined, as they are by `predict` and `eval`."""
    kind = vocabulary.segmentation_of(" ".join(lines[: vocabulary.LINES_TO_TELL_SEGMENTATION]).split())
    return list(map(vocabulary.of_words([], kind, use_unk=True).join, lines))
