"""The words that a caption may not go on with."""

from argparse import Namespace

import torch
from torch import Tensor

from tasks.caption.spec import DataSpec
from tasks.caption.text import END, is_letter


class Constraints:
    def __init__(self, spec: DataSpec, args: Namespace) -> None:
        words = spec.vocabulary.words
        doubled = set(spec.doubled_words)
        self.args = args
        self.size = len(spec.vocabulary)
        self.unk = spec.vocabulary.unk
        letters = {word for word in words if spec.any_script and is_letter(word)}
        kinds = spec.bad_endings, letters, doubled
        self.kinds = torch.tensor([[False, *(word in kind for word in words)] for kind in kinds])  # (3, V)

    def forbidden(self, history: Tensor) -> Tensor:
        """(rows, words so far) -> (rows, V), True for each word that may not come next."""
        self.kinds = self.kinds.to(history.device)
        is_bad_ending, may_recur, may_double = self.kinds
        args = self.args
        last = history[:, -1:]
        barred = history.new_zeros(len(history), self.size + 1, dtype=torch.bool)  # the last column is for no word
        barred[:, self.unk] = args.suppress_UNK
        if args.decoding_constraint:
            barred.scatter_(1, last.masked_fill(may_double[last], self.size), True)
        if args.block_trigrams and history.size(1) > 2:
            same_start = (history[:, :-2] == history[:, -2:-1]) & (history[:, 1:-1] == last)
            third = history[:, 2:]
            barred.scatter_(1, third.where(same_start & ~may_recur[third], self.size), True)
        if args.remove_bad_endings and history.size(1):
            barred[:, END] = is_bad_ending[last[:, 0]]
        return barred[:, :-1]
