"""Int2Int's launch lines: shortened flags, its folders, and its hardware flags."""

import hashlib
import logging
import os
import secrets
import string
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from common import distributed
from common.cli import flags
from common.cli.errors import InputError
from common.cli.flags import Parser, Switch, optional, signed_int, unset_if_negative
from common.cli.roles import LAUNCH
from common.distributed import World
from common.logs import log
from tasks.seq2seq import task_list
from tasks.seq2seq.encoding import parse_types
from tasks.seq2seq.operations import BUILT_IN

IGNORED = {
    "--local_rank": "torchrun and srun tell each process its rank",
    "--local-rank": "torchrun and srun tell each process its rank",
    "--beam_eval_train": "Int2Int never reads it either",
    "--windows": "evaluation starts no subprocesses",
}
# Only Int2Int's own flags may be shortened, so that none of ours makes an old prefix ambiguous.
ORIGINAL = """
GRU accumulate_gradients act_bias act_biased act_ponder_coupling act_threshold amp architecture attention_dropout base
batch_load batch_size batch_size_eval beam_early_stopping beam_eval beam_eval_train beam_length_penalty beam_size
biased_gates bidirectional class_by_length clip_grad_norm cpu data_types debug debug_slurm dec_act dec_emb_dim dec_gated
dec_has_pos_emb dec_loop_idx dec_loops dim1 dim2 dropout dump_path enc_act enc_emb_dim enc_gated enc_has_pos_emb
enc_loop_idx enc_loops env_base_seed env_name epoch_size eval_data eval_from_exp eval_only eval_size eval_verbose
eval_verbose_print exp_id exp_name export_data export_pred first_class_prob first_class_size fp16 gate_bias gated
gelu_activation interactive local_gpu local_rank lstm lstm_hidden_dim master_port max_class max_epoch max_len
max_output_len max_src_len maxint minint modulus n_dec_heads n_dec_hidden_layers n_dec_layers n_enc_heads
n_enc_hidden_layers n_enc_layers n_error_metrics n_eval_metrics norm_attention num_workers operation optimizer pca_id
pca_initial pca_labels pca_layer pca_legend pca_plot reload_checkpoint reload_model reload_size report_loss_every
save_periodic scalar_gate share_inout_emb sinusoidal_embeddings stopping_criterion store_outputs tasks train_data
two_classes validation_metrics windows xav_init
"""


def add(parser: Parser) -> None:
    # fmt: off
    flag = parser.group("Int2Int's folders", "train prepare")
    flag("--dump_path", role=LAUNCH, reads=False,
         help="without --run_dir, this or the next two make the run folder <dump_path>/<exp_name>/<exp_id> [dumped]")
    flag("--exp_name", role=LAUNCH, reads=False, help="name of the experiment's folder in --dump_path [debug]")
    flag("--exp_id", role=LAUNCH, reads=False, help="name of the run's folder [the cluster's job id, or a random one]")
    flag("--debug", role=LAUNCH, action=Switch, help="as --exp_name debug with --debug_slurm")
    flag("--env_name", role=LAUNCH, choices=["arithmetic"], help="Int2Int's only environment")
    flag = parser.group("Int2Int's hardware")
    flag("--cpu", role=LAUNCH, action=Switch, help="as --device cpu")
    flag("--local_gpu", role=LAUNCH, type=unset_if_negative, help="as --device cuda:N")
    flag("--fp16", role=LAUNCH, action=Switch, default=None, help="train in fp16; needs --amp 1, 2 or 3")
    flag("--amp", role=LAUNCH, type=optional(signed_int), help="on a GPU, -1 is --precision tf32, and 0 to 3 are fp16")
    flag("--master_port", role=LAUNCH, type=unset_if_negative, help="port at which srun's tasks meet [from the job id]")
    flag("--debug_slurm", role=LAUNCH, action=Switch, help="ignore SLURM's variables")
    # fmt: on
    parser.ignore(IGNORED)


def expand_prefixes(argv: Sequence[str], parser: Parser) -> list[str]:
    expanded = []
    for word in argv:
        name, equals, value = word.partition("=")
        if name.startswith("--") and len(name) > 2 and name not in parser._option_string_actions:
            matches = [f"--{flag}" for flag in ORIGINAL.split() if flag.startswith(name[2:])]
            if len(matches) > 1:
                raise InputError(f"{name} could be {' or '.join(matches)}")
            name = matches[0] if matches else name
        expanded.append(name + equals + value)
    return expanded


def apply(args: Namespace) -> None:
    """Set our own hardware flags from these, where the user has not. Comes before the processes join."""
    if args.debug or args.debug_slurm:
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            del os.environ[name]
        log.setLevel(logging.INFO if distributed.placement()[0] == 0 else logging.ERROR)
    if args.master_port is not None and "RANK" not in os.environ:
        os.environ["MASTER_PORT"] = str(args.master_port)
    if args.device == "auto" and (args.cpu or args.local_gpu is not None):
        args.device = "cpu" if args.cpu else f"cuda:{args.local_gpu}"
    amp = -1 if args.amp is None else args.amp
    if amp not in ((1, 2, 3) if args.fp16 else (-1, 0)):
        raise InputError("--fp16 true goes with --amp 1, 2 or 3, and --fp16 false with --amp -1 or 0")
    if amp >= 0 and (args.device == "cpu" or not torch.cuda.is_available()):
        log.warning("--amp is ignored: there is no GPU in use")
    elif (args.amp is not None or args.fp16 is False) and args.precision == "auto":
        args.precision = "fp16" if amp >= 0 else "tf32"


def check_idle(args: Namespace, parser: Parser, stored: Mapping[str, Any]) -> None:
    """Flags that do nothing without another, which Int2Int takes in silence.

    Whoever gives one would not get the experiment that they asked for. So it is refused, unless they turned the other
    off themselves, or the run or model at hand, whose settings are `stored`, was made with it.
    """
    looped = (args.enc_loop_idx, args.dec_loop_idx) != (-1, -1)
    has_gate = args.gated or args.enc_gated or args.dec_gated
    has_cross_attention = args.architecture == "encoder_decoder" and not args.lstm
    has_tasks = task_list.has_tasks(args)
    has_fixed_set = args.train_data or args.train_size or has_tasks
    needs = {  # flags: those of which one must be on, and whether it is
        "GRU bidirectional": ("lstm", args.lstm),
        "gated": ("enc_loop_idx dec_loop_idx", looped),
        "enc_loops": ("enc_loop_idx", args.enc_loop_idx != -1),
        "dec_loops": ("dec_loop_idx", args.dec_loop_idx != -1),
        "scalar_gate biased_gates": ("gated enc_gated dec_gated", has_gate),
        "first_class_size first_class_prob": ("two_classes", args.two_classes),
        "gate_bias": ("biased_gates", args.biased_gates),
        "act_bias": ("act_biased", args.act_biased),
        "beam_size": ("beam_eval", args.beam_eval or args.verb == "predict"),
        "two_classes": ("train_data train_size", has_fixed_set),
        "temperature top_p": ("samples", args.samples),
    }
    changed = {name for name in args.given if getattr(args, name, None) != parser.get_default(name)}
    for names, (others, is_on) in needs.items():
        if is_on:
            continue
        for name in sorted(changed.intersection(names.split())):
            message = f"--{name} has no effect without --{' or --'.join(others.split())}"
            if getattr(args, name) != stored.get(name) and args.given.isdisjoint(others.split()):
                raise InputError(f"{message}; give both, or neither")
            log.warning("%s", message)
    built_in_types = BUILT_IN.get(args.operation, (None, None))[1]
    if (
        built_in_types
        and not has_tasks
        and "data_types" in changed
        and parse_types(args.data_types) != parse_types(built_in_types)
    ):
        message = f"--data_types has no effect: {args.operation} has the types {built_in_types}"
        if args.data_types != stored.get("data_types"):
            raise InputError(f"{message}. Leave it out, or give --operation data")
        log.warning("%s", message)
    distributions = "operand_distribution outcome_distribution outcome_max_prime switch_after"
    classed = has_tasks or args.operation in ("gcd", "modular_add", "modular_mul")
    pictured = args.pca_plot or args.interactive
    rules = [
        (args.lstm, "compile", "only transformers are compiled"),
        (not has_cross_attention, "max_src_len", "this model has no cross-attention"),
        (not classed, "class_by_length", "it is for gcd and the modular operations"),
        (not (args.train_data or has_tasks), "reload_size", "there is no --train_data"),
        (not has_fixed_set, "batch_load", "there is no --train_data"),
        (args.train_data, distributions, "the examples come from --train_data"),
        (args.pca_initial, "pca_layer", "it needs --pca_initial 0"),
        (not pictured, "pca_id pca_labels pca_legend pca_layer", "it needs --pca_plot"),
    ]
    flags.warn_of_idle(args, [(applies, changed.intersection(names.split()), why) for applies, names, why in rules])


def name_folder(args: Namespace, world: World) -> None:
    is_named = any(name is not None for name in (args.dump_path, args.exp_name, args.exp_id))
    if args.run_dir or not (args.debug or is_named):
        return
    args.exp_name = "debug" if args.debug else args.exp_name or "debug"
    args.exp_id = args.exp_id or world.on_main(lambda: _new_id(args.debug))
    args.run_dir = str(Path(args.dump_path or "dumped", args.exp_name, args.exp_id))


def _new_id(debug: bool) -> str:
    if debug:
        return f"debug_{secrets.randbelow(10**8):08d}"
    if job := os.environ.get("CHRONOS_JOB_ID") or os.environ.get("SLURM_JOB_ID"):
        return job
    launch = os.environ.get("TORCHELASTIC_RUN_ID", "")
    # The workers of a standalone torchrun, which has a random id, must find their folder again after a restart.
    noise = hashlib.sha256(launch.encode()).digest() if len(launch) == 36 else secrets.token_bytes(10)
    alphabet = string.ascii_lowercase + string.digits
    return "".join(alphabet[byte % len(alphabet)] for byte in noise[:10])
