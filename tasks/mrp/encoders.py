"""The pretrained encoder's description, and its subwords, aligned to our tokens by character offsets."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from common.cli.errors import InputError, require
from common.data import pretrained
from common.storage import paths
from tasks.mrp.tokens import Token

SCRATCH = "scratch"
MOST_SUBWORDS = 6  # of one token
SCRATCH_WORDS = 8_000
SCRATCH_SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}


def fetch(name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What a checkpoint carries of the encoder besides its weights; and those."""
    return pretrained.fetch("--encoder", name, "mrp", _read)


def _read(transformers: ModuleType, source: pretrained.Source) -> tuple[dict[str, Any], dict[str, Tensor]]:
    name = source.name
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source.options)
    network, _ = pretrained.load_model(transformers, source)
    for path in Path(name).glob("*"):
        paths.note_read(path, "--encoder")
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"--encoder {name}: has no fast tokenizer, whose offsets are needed")
    config = network.config
    longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 514) - 2
    described = {"config": json.loads(config.to_json_string(False)), "tokenizer": tokenizer.backend_tokenizer.to_str()}
    described |= pretrained.revision_of(source)
    stack = stack_of(network)
    tables = [f"{name}.weight" for name, module in stack.named_modules() if isinstance(module, nn.Embedding)]
    return without_path(described) | {"longest": min(longest, 510), "tables": tables}, stack.state_dict()


def without_path(described: dict[str, Any]) -> dict[str, Any]:
    """`transformers` notes in a config where it was loaded from, which is not for those who get the checkpoint."""
    return {
        key: without_path(value) if isinstance(value, dict) else value
        for key, value in described.items()
        if key != "_name_or_path"
    }


def stack_of(network: Any) -> Any:
    return network.get_encoder() if getattr(network.config, "is_encoder_decoder", False) else network


def takes_full_mask(config: Any) -> bool:
    """Whether the network hands a boolean (B, 1, 1, S) mask to its attention as it is, and needs no other."""
    is_plain = config.model_type in ("bert", "roberta", "xlm-roberta", "camembert", "electra")
    return is_plain and not getattr(config, "is_decoder", False) and config._attn_implementation == "sdpa"


def from_scratch(sentences: Iterable[Sequence[Token]]) -> dict[str, Any]:
    """A small BERT to be trained from nothing, on the frequent words of these sentences and single characters."""
    tokenizers = require("tokenizers", "mrp")
    counts = Counter(token.form.lower() for tokens in sentences for token in tokens)
    letters = sorted({letter for word in counts for letter in word})
    words = sorted((word for word in counts if counts[word] > 1), key=lambda word: (-counts[word], word))
    pieces = dict.fromkeys(["[PAD]", "[UNK]", *letters, *(f"##{letter}" for letter in letters), *words[:SCRATCH_WORDS]])
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    config = {"model_type": "bert", "vocab_size": len(pieces), **SCRATCH_SHAPE}
    return {"config": config, "tokenizer": tokenizer.to_str(), "longest": 510}


class Subwords:
    def __init__(self, encoder: dict[str, Any]) -> None:
        self.tokenizer = require("tokenizers", "mrp").Tokenizer.from_str(encoder["tokenizer"])
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.longest = encoder["longest"]
        self.unknown_ids = {self.tokenizer.token_to_id(name) for name in ("[UNK]", "<unk>")} - {None}

    def __call__(self, tokens: Sequence[Token]) -> np.ndarray:
        """(subwords, 2): each one's id and its token, or -1 for a special one. A token may have none."""
        forms = [token.form[:100] for token in tokens]
        encoding = self.tokenizer.encode(" ".join(forms))
        ends = np.cumsum([len(form) + 1 for form in forms]) - 1
        # By its last character; a subword that is only the blank before a token belongs to that token.
        owners = ends.searchsorted([max(start + 1, end) for start, end in encoding.offsets]).clip(max=len(forms) - 1)
        owners[np.array([sequence is None for sequence in encoding.sequence_ids], bool)] = -1
        first = np.maximum.accumulate(owners).searchsorted(owners)
        kept = (owners < 0) | (np.arange(len(owners)) - first < MOST_SUBWORDS)
        pairs = np.column_stack([np.array(encoding.ids, np.int64), owners])[kept]
        return pairs if len(pairs) else np.array([[0, -1]])
