"""Neutron's files: `.vcb` vocabularies, and `.h5` data, models and embeddings (Xu and Liu 2019)."""

import contextlib
import math
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from common.cli.errors import InputError
from common.data.lines import read_lines
from common.logs import log
from common.storage import paths
from tasks.nmt import vocabulary
from tasks.nmt.text import LONGEST_SENTENCE, Pair
from tasks.nmt.vocabulary import EOS, PAD, SOS, SPECIALS, UNK, Vocabulary

SOURCE_EMBEDDING, TARGET_EMBEDDING, CLASSIFIER = "enc.wemb.weight", "dec.wemb.weight", "dec.classifier.weight"
RENAMES = (
    (r"^enc\.wemb\.", "source_embedding."),
    (r"^dec\.wemb\.", "target_embedding."),
    (r"^dec\.classifier\.", "classifier."),
    (r"^(enc|dec)\.out_normer\.", r"\1oder_norm."),
    (r"^(enc|dec)\.nets\.", r"\1oder."),
    (r"\.(self_)?attn\.", ".self_attention."),
    (r"\.cross_attn\.", ".cross_attention."),
    (r"\.ff\.", ".feed_forward."),
    (r"\.normer\.", ".norm."),
    (r"\.net\.query_adaptor\.", ".block.query."),
    (r"\.net\.kv_adaptor\.", ".block.key_value."),
    (r"\.net\.outer\.", ".block.out."),
    (r"\.net\.0\.", ".block.up."),
    (r"\.net\.[23]\.", ".block.down."),  # its number depends on whether act_drop was 0
)


def is_h5(path: str | Path) -> bool:
    return Path(path).is_file() and (h5py.is_hdf5(path) or Path(path).suffix.lower() == ".h5")


@contextlib.contextmanager
def _open(path: str | Path, what: str) -> Iterator[h5py.File]:
    paths.note_read(path)
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError:
        raise
    except (OSError, KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path}: cannot be read as a Neutron {what} file: {error}") from error


def read_vocabulary(path: str, kind: str, use_unk: bool, encoding: str) -> Vocabulary:
    """Each line is a count, then all tokens with that count."""
    words: dict[str, None] = {}
    previous = math.inf
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not (fields := line.split()):
            continue
        if not re.fullmatch(r"[0-9]{1,18}", fields[0]) or int(fields[0]) > previous:
            raise InputError(
                f"{path}, line {number}: a .vcb line starts with a count, in falling order, not {fields[0]!r}"
            )
        previous = int(fields[0])
        words.update((word, None) for word in fields[1:] if word not in SPECIALS[: UNK + use_unk])
    if not words:
        raise InputError(f"{path}: holds no tokens")
    return vocabulary.of_words(list(words), kind, use_unk)


def data_sizes(path: str) -> list[int]:
    """The source and target vocabulary sizes that a data file was made with."""
    with _open(path, "data") as file:
        return [int(file["nword"][0]), int(file["nword"][-1])]


def read_batches(path: str, vocabularies: Sequence[Vocabulary]) -> Iterator[list[Pair]]:
    """The file's batches in order. Given only a source vocabulary, targets are left empty."""
    with _open(path, "data") as file:
        sides = ("src", "tgt")[: len(vocabularies)]
        if missing := [side for side in sides if side not in file]:
            raise InputError(f"{path}: has no {missing[0]} side")
        for side, size, known in zip(sides, data_sizes(path), vocabularies, strict=False):
            if size != len(known):
                raise InputError(f"{path}: was made with {size} {side} ids, but this vocabulary has {len(known)}")
        for index in range(int(file["ndata"][0])):
            rows = [
                _strip(file[side][str(index)][()], len(known), f"{path}, {side}/{index}")
                for side, known in zip(sides, vocabularies, strict=True)
            ]
            targets = rows[1] if len(rows) > 1 else [[] for _ in rows[0]]
            yield [Pair(*pair) for pair in zip(rows[0], targets, strict=True)]


def _strip(batch: np.ndarray, size: int, place: str) -> list[list[int]]:
    if batch.dtype.kind not in "iu" or batch.min() < 0 or batch.max() >= size:
        raise InputError(f"{place}: holds values that are not ids from 0 to {size - 1}")
    lengths = batch.shape[1] - (batch[:, ::-1] != PAD).argmax(1)
    if (batch[:, 0] != SOS).any() or (batch[np.arange(len(batch)), lengths - 1] != EOS).any():
        raise InputError(f"{place}: every row must be <sos>, tokens, <eos>, then padding")
    if lengths.max() - 2 > LONGEST_SENTENCE:
        raise InputError(f"{place}: a row has {lengths.max() - 2} tokens, and the limit is {LONGEST_SENTENCE}")
    return [row[1 : length - 1] for row, length in zip(batch.tolist(), lengths.tolist(), strict=True)]


def read_model(path: str | Path, args: Namespace) -> tuple[dict[str, Tensor], dict[str, Any], list[int]]:
    """The weights under our names, the settings that their shapes tell, and the forbidden ids."""
    with _open(path, "model") as file:
        stored = {name: torch.from_numpy(file[name][()]).float() for name in file}
        if "0" in stored:
            stored = _name_by_position(stored, args, path)
        layers = [len({name.split(".")[2] for name in stored if name.startswith(f"{s}.nets.")}) for s in ("enc", "dec")]
        settings = {
            "isize": stored[SOURCE_EMBEDDING].size(1),
            "ff_hsize": stored["enc.nets.0.ff.net.0.weight"].size(0),
            "attn_hsize": stored["enc.nets.0.attn.net.outer.weight"].size(1),
            "nlayer": layers,
            "share_emb": TARGET_EMBEDDING not in stored,
            "bindDecoderEmb": CLASSIFIER not in stored,
            "norm_output": "enc.out_normer.weight" in stored,
            "ease_optimization": "enc.nets.0.attn.net.outer.bias" not in stored,
        }
        forbidden = stored["dec.classifier.bias"] < -1e4
    stored["dec.classifier.bias"][forbidden] = 0
    stored.setdefault(CLASSIFIER, stored.setdefault(TARGET_EMBEDDING, stored[SOURCE_EMBEDDING]))
    weights = {}
    for name, tensor in stored.items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if ".net.adaptor." in name:  # the rows of Q, K and V in one matrix
            weights[name.replace(".net.adaptor.", ".block.query.")] = tensor[: len(tensor) // 3]
            weights[name.replace(".net.adaptor.", ".block.key_value.")] = tensor[len(tensor) // 3 :]
        else:
            weights[name] = tensor
    return weights, settings, forbidden.nonzero()[:, 0].tolist()


def _name_by_position(stored: dict[str, Tensor], args: Namespace, path: str | Path) -> dict[str, Tensor]:
    """Older files number their parameters, so the flags must describe the model."""

    def linear(name: str, bias: bool = not args.ease_optimization) -> list[str]:
        return [f"{name}.weight", f"{name}.bias"][: 1 + bias]

    def sublayer(name: str, *linears: str) -> list[str]:
        inner = [each for part in linears for each in (linear(part, True) if part == "0" else linear(part))]
        return [f"{name}.net.{each}" for each in inner] + linear(f"{name}.normer", True)

    def stack(name: str, depth: int, layer: list[str]) -> list[str]:
        return [f"{name}.nets.{index}.{each}" for index in range(depth) for each in layer]

    feed_forward = sublayer("ff", "0", "3")
    encoder = stack("enc", args.nlayer[0], sublayer("attn", "adaptor", "outer") + feed_forward)
    attentions = sublayer("self_attn", "adaptor", "outer") + sublayer(
        "cross_attn", "query_adaptor", "kv_adaptor", "outer"
    )
    decoder = stack("dec", args.nlayer[-1], attentions + feed_forward)
    names = [SOURCE_EMBEDDING, *encoder, *linear("enc.out_normer", True) * args.norm_output]
    names += [TARGET_EMBEDDING] * (not args.share_emb) + decoder + [CLASSIFIER] * (not args.bindDecoderEmb)
    names += ["dec.classifier.bias", *linear("dec.out_normer", True) * args.norm_output]
    if len(names) != len(stored):
        raise InputError(
            f"{path}: has {len(stored)} numbered parameters, and the flags describe {len(names)}; "
            "give --nlayer, --share_emb, --bindDecoderEmb, --norm_output and --ease_optimization as in training"
        )
    return {name: stored[str(index)] for index, name in enumerate(names)}


def read_embeddings(path: str, known: Vocabulary, width: int, encoding: str) -> Tensor:
    """(ids, width) from Neutron's `.h5`, whose surplus rows are cut, or from text with `word v1 ... vd` a line."""
    if not is_h5(path):
        return _read_text_embeddings(path, known, width, encoding)
    with _open(path, "embedding") as file:
        table = file["0"]
        if table.ndim != 2 or len(table) < len(known) or table.shape[1] != width:
            raise InputError(f"{path}: has shape {list(table.shape)}; the model needs [{len(known)}, {width}]")
        return torch.from_numpy(table[: len(known)]).float()


def _read_text_embeddings(path: str, known: Vocabulary, width: int, encoding: str) -> Tensor:
    """Tokens without a vector get the file's `<unk>` vector, else zeros."""
    vectors: dict[str, np.ndarray] = {}
    entries = ((number, line.split()) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip())
    for index, (number, fields) in enumerate(entries):
        if index == 0 and len(fields) == 2 and fields[0].isdecimal() and fields[1] == str(width):
            continue  # word2vec's header
        word = " ".join(fields[:-width])  # GloVe has words with spaces inside, fastText words of spaces only
        try:
            if len(fields) < width or (index <= 1 and len(fields) != width + 1):
                raise ValueError(f"it has {len(fields) - 1}")
            if word not in vectors and (word in known.ids or word == SPECIALS[UNK]):
                vectors[word] = np.array(fields[-width:], np.float32)
                if not np.isfinite(vectors[word]).all():
                    raise ValueError("one is not finite")
        except ValueError as error:
            raise InputError(
                f"{path}, line {number}: expected a word and {width} numbers (--isize): {error}"
            ) from error
    if not (found := sum(word in known.ids for word in vectors)):
        raise InputError(f"{path}: has no vector for any token of the vocabulary")
    log.info("%s: has vectors for %d of %d tokens", path, found, len(known.ids))
    fallback = vectors.get(SPECIALS[UNK], np.zeros(width, np.float32))
    return torch.from_numpy(np.stack([vectors.get(token, fallback) for token in known.tokens]))
