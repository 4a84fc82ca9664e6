import ast
import functools
from pathlib import Path

import helpers
import torch

import train_seq2seq
from common.cli import config
from tasks.seq2seq import problem

SCRIPT = helpers.ROOT / "train_seq2seq.py"
SHAPE = (
    "--enc_emb_dim 16 --dec_emb_dim 16 --n_enc_layers 1 --n_dec_layers 1 --n_enc_heads 2 --n_dec_heads 2 "
    "--n_positions 40 --base 10 --max_output_len 6 --cpu true"
)
SCHEDULE = "--optimizer adam,lr=0.005 --batch_size 8 --epoch_size 40 --eval_size 20 --report_loss_every 5 --seed 1"
TINY = f"{SHAPE} {SCHEDULE} --operation gcd --maxint 999"
VARIANTS = {
    "plain": "",
    "encoder_only": "--architecture encoder_only",
    "decoder_only": "--architecture decoder_only --n_dec_layers 2",
    "looped": "--enc_loop_idx -2 --enc_loops 2 --dec_loop_idx 0 --dec_loops 3 --gated true --norm_attention true "
    "--dec_emb_dim 8 --max_src_len 5 --gelu_activation true --n_dec_hidden_layers 2",
    "act": "--enc_act true --enc_loop_idx 0 --enc_loops 2 --dec_act true --dec_loop_idx 0 --dec_loops 3",
    "decoder_only_act": "--architecture decoder_only --dec_act true --dec_loop_idx 0 --dec_loops 2",
    "lstm": "--lstm true --lstm_hidden_dim 12 --n_enc_layers 2 --n_dec_layers 2 --bidirectional true",
    "gru": "--lstm true --GRU true --lstm_hidden_dim 12",
}

call = functools.partial(helpers.call, main=train_seq2seq.main)
command = functools.partial(helpers.command, script=SCRIPT)
launch = functools.partial(helpers.launch, script=SCRIPT)


def train(*arguments, run="run"):
    result = call(TINY, "--max_epoch 1 --run_dir", Path(run), *arguments)
    assert result.status == 0, result.err
    return result


def parse(*arguments):
    args = config.parse(train_seq2seq.make_parser(), helpers.words(arguments), "seq2seq")
    return train_seq2seq.finalize_args(args, helpers.CPU)


def random_model(flags=""):
    args = parse(TINY, flags)
    torch.manual_seed(0)
    return train_seq2seq.make_model(args, problem.encoding_of(args)).eval()


def logged(text):
    """The `__log__:` lines, read as Int2Int's notebook reads them."""
    return [ast.literal_eval(line.split("__log__:")[1]) for line in text.splitlines() if "__log__:" in line]
