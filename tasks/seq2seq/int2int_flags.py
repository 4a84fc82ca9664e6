"""Int2Int's launch lines: shortened flags, its folders, and its hardware flags."""

import hashlib
import logging
import os
import secrets
import string
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch

from common import distributed
from common.distributed import World
from common.errors import InputError
from common.flags import Parser, Switch, optional, signed, unset_if_negative
from common.logs import log

NAMES = (
    "dump_path", "exp_name", "exp_id", "debug", "debug_slurm", "cpu", "local_gpu", "master_port", "fp16", "amp",
    "env_name", "tasks",
)  # fmt: skip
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
    flag = parser.group("Int2Int's folders", "train prepare")
    flag("--dump_path", help="without --run_dir, any of these makes it <dump_path>/<exp_name>/<exp_id> [dumped]")
    flag("--exp_name", help="[debug]")
    flag("--exp_id", help="[the cluster's job id, or a random one]")
    flag("--debug", action=Switch, help="--exp_name debug and --debug_slurm")
    flag("--env_name", choices=["arithmetic"], help="there is one")
    flag("--tasks", choices=["arithmetic"], help="there is one")
    flag = parser.add_argument_group("Int2Int's hardware").add_argument
    flag("--cpu", action=Switch, help="--device cpu")
    flag("--local_gpu", type=unset_if_negative, help="--device cuda:N")
    flag("--fp16", action=Switch, default=None, help="needs --amp 1, 2 or 3")
    flag("--amp", type=optional(signed), help="on a GPU, -1 is --precision fp32, and 0 to 3 are fp16")
    flag("--master_port", type=unset_if_negative, help="where the tasks of srun meet [from the job id]")
    flag("--debug_slurm", action=Switch, help="ignore SLURM's variables")
    parser.ignore(IGNORED)


def expand_prefixes(argv: Sequence[str], parser: Parser) -> list[str]:
    expanded = []
    for word in argv:
        name, equals, value = word.partition("=")
        if name.startswith("--") and len(name) > 2 and name not in parser._option_string_actions:
            matches = [f"--{each}" for each in ORIGINAL.split() if each.startswith(name[2:])]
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
        args.precision = "fp16" if amp >= 0 else "fp32"


def warn_of_idle(args: Namespace, parser: Parser) -> None:
    """Int2Int takes these in silence."""
    needs = {  # a flag, and the one without which it does nothing
        "GRU bidirectional": ("--lstm", args.lstm),
        "compile": ("a transformer", not args.lstm),
        "gated": ("a looped layer", (args.enc_loop_idx, args.dec_loop_idx) != (-1, -1)),
        "enc_loops": ("--enc_loop_idx", args.enc_loop_idx != -1),
        "dec_loops": ("--dec_loop_idx", args.dec_loop_idx != -1),
        "scalar_gate biased_gates": ("a gate", args.gated or args.enc_gated or args.dec_gated),
        "max_src_len": ("cross-attention", args.architecture == "encoder_decoder" and not args.lstm),
        "class_by_length": ("gcd or a modular operation", args.operation in ("gcd", "modular_add", "modular_mul")),
        "first_class_size first_class_prob": ("--two_classes", args.two_classes),
        "pca_layer": ("--pca_initial 0", not args.pca_initial),
        "gate_bias": ("--biased_gates", args.biased_gates),
        "act_bias": ("--act_biased", args.act_biased),
        "beam_size": ("--beam_eval", args.beam_eval or args.verb == "predict"),
        "reload_size batch_load two_classes": ("--train_data", args.train_data),
        "operand_distribution outcome_distribution outcome_max_prime switch_after": (
            "generated examples",
            not args.train_data,
        ),
        "pca_id pca_labels pca_legend pca_layer": ("--pca_plot", args.pca_plot or args.interactive),
    }
    for names, (other, present) in needs.items():
        for name in args.given.intersection(names.split()):
            if not present and getattr(args, name) != parser.get_default(name):
                log.warning("--%s has no effect without %s", name, other)


def name_folder(args: Namespace, world: World) -> None:
    if args.run_dir or not (args.debug or any(getattr(args, name) is not None for name in NAMES[:3])):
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
