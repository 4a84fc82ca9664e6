"""The words that a caption may not go on with."""

from argparse import Namespace

import torch
from torch import Tensor

from tasks.caption.text import END, FUNCTION_WORDS, Vocabulary


class Constraints:
    def __init__(self, vocabulary: Vocabulary, args: Namespace) -> None:
        self.args, self.size, self.unk = args, len(vocabulary), vocabulary.unk
        self.is_function_word = torch.tensor([False, *(word in FUNCTION_WORDS for word in vocabulary.words)])

    def forbidden(self, history: Tensor) -> Tensor:
        """(rows, words so far) -> (rows, V), True for each word that may not come next."""
        args, last = self.args, history[:, -1:]
        barred = history.new_zeros(len(history), self.size + 1, dtype=torch.bool)  # the last column is for no word
        barred[:, self.unk] = args.suppress_UNK
        if args.decoding_constraint:
            barred.scatter_(1, last, True)
        if args.block_trigrams and history.size(1) > 2:
            same_start = (history[:, :-2] == history[:, -2:-1]) & (history[:, 1:-1] == last)
            barred.scatter_(1, history[:, 2:].where(same_start, self.size), True)
        if args.remove_bad_endings and history.size(1):
            self.is_function_word = self.is_function_word.to(history.device)
            barred[:, END] = self.is_function_word[last[:, 0]]
        return barred[:, :-1]
