"""Corpus BLEU and chrF, by sacreBLEU (Post 2018)."""

from collections.abc import Sequence
from typing import Any

from common.errors import InputError, require
from tasks.nmt import text

# sacreBLEU's other tokenizers download a model.
TOKENIZERS = "13a", "none", "intl", "char", "zh", "ja-mecab", "ko-mecab"


def score(hypotheses: Sequence[str], references: Sequence[str], tokenize: str) -> dict[str, Any]:
    sacrebleu = require("sacrebleu", "nmt")
    try:
        bleu, chrf = sacrebleu.BLEU(tokenize=tokenize, force=True), sacrebleu.CHRF()
    except RuntimeError as error:  # it says which package to install
        raise InputError(f"--bleu_tokenize {tokenize}: {' '.join(str(error).split())}") from error
    return {
        "bleu": bleu.corpus_score(hypotheses, [references]).score,
        "chrf": chrf.corpus_score(hypotheses, [references]).score,
        "bleu_signature": str(bleu.get_signature()),
    }


def score_files(hypotheses: str, references: str, tokenize: str) -> dict[str, Any]:
    lines = list(text.read_parallel(hypotheses, references))
    if not any(line.target for line in lines):
        raise InputError(f"{references}: holds no text to score against")
    return score([line.source for line in lines], [line.target for line in lines], tokenize)
