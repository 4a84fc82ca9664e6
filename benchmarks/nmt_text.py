"""The text of the translation benchmarks: Multi30k, or made-up words with about its lengths and vocabulary."""

import itertools
import random
from pathlib import Path

import sentencepiece

PIECES = 10_000
PAIRS = 29_000


def write_segmented(data_dir: Path | None, folder: Path) -> list[Path]:
    """Write train.en and train.de as pieces of one joint vocabulary, so that every system reads the same tokens."""
    sides = _segment(data_dir, folder) if data_dir else _made_up()
    paths = [folder / "train.en", folder / "train.de"]
    for path, lines in zip(paths, sides, strict=True):
        path.write_text("".join(" ".join(tokens) + "\n" for tokens in lines), encoding="utf-8")
    return paths


def _segment(data_dir: Path, folder: Path) -> list[list[list[str]]]:
    paths = [min(data_dir.glob(f"train*.{language}")) for language in ("en", "de")]
    sides = [path.read_text(encoding="utf-8").split("\n")[:-1] for path in paths]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=itertools.chain(*sides),
        model_prefix=str(folder / "joint"),
        model_type="bpe",
        vocab_size=PIECES,
        character_coverage=1.0,
        minloglevel=2,
    )
    segmenter = sentencepiece.SentencePieceProcessor(model_file=str(folder / "joint.model"))
    return [segmenter.encode(lines, out_type=str) for lines in sides]


def _made_up() -> list[list[list[str]]]:
    rng = random.Random(0)
    words = [f"w{index}" for index in range(PIECES)]
    zipf = list(itertools.accumulate(1 / rank for rank in range(1, PIECES + 1)))
    lengths = [rng.lognormvariate(2.58, 0.32) for _ in range(PAIRS)]
    return [
        [rng.choices(words, cum_weights=zipf, k=max(2, round(length * rng.gauss(1, 0.12)))) for length in lengths]
        for _ in range(2)
    ]
