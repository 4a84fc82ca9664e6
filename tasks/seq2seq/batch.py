"""Examples as tensors, in the sequences that each architecture reads and predicts."""

from argparse import Namespace
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from common.attention import KeyValues, Packed
from common.devices import to_device
from tasks.seq2seq import problem
from tasks.seq2seq.encoding import EOS, SEP, Example


class Batch:
    """`gold` (N,) holds the tokens to predict, and `answer` says which of them belong to the output.

    encoder_decoder  `source` is x <eos>, `target` is <eos> y, and `gold` is y <eos>.
    encoder_only     `source` is x <eos>, and its tokens `answering` predict y <eos>.
    decoder_only     `target` is <eos> x <sep> y, and `gold` is x <sep> y <eos>.
    """

    def __init__(self, examples: Sequence[Example], args: Namespace, device: torch.device, first: int = 0) -> None:
        """`first` is the place of its first example among all that are being scored or answered."""
        self.examples = examples
        self.first = first
        self.predicted: Tensor | None = None  # (N,) the likeliest tokens, which the loss leaves here
        self.room = [problem.room_for_answer(len(source), args) for source, _ in examples]  # for output tokens
        if args.architecture == "decoder_only":
            golds = [[*source, SEP, *target, EOS] for source, target in examples]
            answer = [place > len(example.source) for example in examples for place in range(example.length())]
        else:
            golds = [[*target, EOS] for _, target in examples]
            answer = [True] * sum(map(len, golds))
            self.source = Packed([[*source, EOS] for source, _ in examples], device)
        if args.architecture == "encoder_only":
            starts = np.cumsum([0, *(len(source) + 1 for source, _ in examples)]).tolist()
            places = [start + place for start, gold in zip(starts, golds, strict=False) for place in range(len(gold))]
            self.answering = to_device(np.array(places), device)  # (N,)
        else:
            self.target = Packed([[EOS, *gold[:-1]] for gold in golds], device, causal=True)
        self.gold = to_device(np.array([index for gold in golds for index in gold]), device)  # (N,)
        self.answer = to_device(np.array(answer), device)  # (N,)
        self._example_of = to_device(np.repeat(np.arange(len(golds)), list(map(len, golds))), device)

    def perfect(self) -> Tensor:
        """How many examples have their whole answer in `predicted`."""
        wrong_tokens = self.sum_by_example(((self.predicted != self.gold) & self.answer).float())
        return (wrong_tokens == 0).sum()

    def sum_by_example(self, values: Tensor) -> Tensor:
        """(N, ...) -> (B, ...)."""
        return values.new_zeros(len(self.examples), *values.shape[1:]).index_add_(0, self._example_of, values)


class Prompts(Packed):
    """<eos> x for a decoder-only search, which goes on from the keys and values left in `cache`."""

    def __init__(self, sources: Sequence[list[int]], device: torch.device) -> None:
        super().__init__([[EOS, *source] for source in sources], device, causal=True)
        self.cache: list[KeyValues] = []

    def key_values(self, keys: Tensor, values: Tensor) -> KeyValues:
        self.cache.append(super().key_values(keys, values))
        return self.cache[-1]


def pad(x: Tensor, tokens: Packed) -> Tensor:
    """(N, D) -> (B, T, D), with zeros for padding."""
    return x.new_zeros(*tokens.real.shape, x.size(1)).index_put((tokens.rows, tokens.positions), x)


def unpad(x: Tensor, tokens: Packed) -> Tensor:
    """(B, T, D) -> (N, D)."""
    return x[tokens.rows, tokens.positions]


class Padded:
    """In the place of `tokens`, for (B * T, D) with its padding, over which Int2Int's ponder penalty is a mean."""

    def __init__(self, tokens: Packed) -> None:
        self.shape = tokens.real.shape
        self.query_positions = tokens.query_positions
        self.key_values = tokens.key_values

    def split_heads(self, x: Tensor, heads: int) -> tuple[Tensor, ...]:
        return (x.view(*self.shape, heads, -1).transpose(1, 2),)

    def merge_heads(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(self.shape.numel(), -1)
