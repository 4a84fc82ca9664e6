"""Each script's published model and batch, on made-up data of about the real sizes. Nothing is downloaded."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

PHOTOS = 512
STYLES = 215


class Shape(NamedTuple):
    title: str
    unit: str
    flags: Callable[[Path], str]  # writes the data into a folder


def sentences(count: int, words: int, length: int, seed: int) -> list[str]:
    """With lengths that are the same for any seed. Together they hold nearly every word."""
    lengths = np.random.default_rng(0).lognormal(np.log(length), 0.35, count).astype(int) + 1
    ids = np.random.default_rng(seed).integers(words, size=lengths.sum())
    return [" ".join(f"w{word}" for word in sentence) for sentence in np.split(ids, lengths.cumsum()[:-1])]


def of_nmt(folder: Path) -> str:
    for seed, side in enumerate(("en", "de")):
        (folder / f"train.{side}").write_text("\n".join(sentences(40_000, 32_000, 27, seed)) + "\n")
    return "--config wmt14_base --data_dir . --tokenizer words --tokens_optm 25000 --dev_size 10 --maxrun 9999"


def of_sl(folder: Path) -> str:
    return "--config base_2021 --demo_games 60 --skip_validation --min_rating_percentile 0 --min_total_games 0"


def of_caption(folder: Path) -> str:
    rng = np.random.default_rng(0)
    (folder / "features").mkdir()
    captions = iter(sentences(PHOTOS * 15, 10_000, 11, seed=1))
    records = []
    for photo in range(PHOTOS):
        np.save(folder / f"features/{photo}.npy", rng.random((49, 2048), np.float32).astype(np.float16))
        dense = [" ".join(next(captions).split()[:6]) for _ in range(5)]
        texts = [next(captions) for _ in range(10)]
        records.append({"image": f"{photo}", "style": f"s{photo % STYLES}", "captions": texts, "dense_captions": dense})
    (folder / "captions.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return (
        "--config personality_captions --captions captions.jsonl --input_att_dir features --word_count_threshold 0 "
        "--batch_size 128 --seq_per_img 1 --val_images_use 2 --self_critical_after none"
    )


def of_mrp(folder: Path) -> str:
    """With random weights in the shape of XLM-R base, but for its vocabulary."""
    from common.data import pretrained
    from tasks.mrp import demo, encoders, reading, tokens

    transformers = pretrained.library("mrp")
    (train,) = demo.write(folder, 2000).glob("train.*")
    described = encoders.from_scratch([tokens.tokenize(graph.input or "") for graph in reading.read_graphs(str(train))])
    (folder / "tokenizer.json").write_text(described["tokenizer"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.save_pretrained(folder / "encoder")
    config = transformers.AutoConfig.for_model("xlm-roberta", vocab_size=len(tokenizer))
    transformers.AutoModel.from_config(config).save_pretrained(folder / "encoder")
    data = f"--train_data {train.relative_to(folder)} --frameworks amr --encoder encoder"
    return f"--config perin_amr {data} --encoder_delay_steps 0"


SHAPES = {
    "nmt": Shape("Transformer base, 25,000 tokens", "tokens", of_nmt),
    "seq2seq": Shape("Int2Int's gcd model, 32 examples", "examples", lambda _: "--config gcd"),
    "sl": Shape("the 2021 model and batch", "rows", of_sl),
    "caption": Shape("3M with dense captions, 128 captions", "captions", of_caption),
    "mrp": Shape("PERIN base for AMR, 32 sentences", "sentences", of_mrp),
}
