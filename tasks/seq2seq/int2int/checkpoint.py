"""Int2Int's checkpoints, in the form of ours."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.cli import config, flags
from common.cli.errors import InputError
from common.cli.roles import Role
from common.storage import checkpoints
from common.storage.stored import Checkpoint
from tasks.seq2seq import data, problem
from tasks.seq2seq.encoding import Encoding
from tasks.seq2seq.reading import ExampleFile

STACKS = "encoder", "decoder"
UNSET_BEST = 1e12  # the size of a best score before the first evaluation


def is_int2int(content: Any) -> bool:
    if not isinstance(content, dict) or "format_version" in content:
        return False
    return isinstance(content.get("params"), dict) and any(isinstance(content.get(name), dict) for name in STACKS)


def best_in(folder: Path) -> Path:
    """Int2Int has no best.pth: there the first of its `validation_metrics` that has a file decides."""
    candidates = folder / "best.pth", folder / "checkpoint.pth", *sorted(folder.glob("best-*.pth"))
    paths = [path for path in candidates if path.exists()]
    if not paths:
        raise InputError(f"{folder}: holds no best.pth, checkpoint.pth or best-<metric>.pth")
    if paths[0].name != "best.pth" and is_int2int(content := checkpoints.read(paths[0])):
        for key in str(content["params"].get("validation_metrics")).split(","):
            if (path := folder / f"best-{key.lstrip('_')}.pth") in paths:
                return path
    return paths[0]


def convert(content: Any, path: Path, parser: flags.Parser) -> Checkpoint | None:
    """None unless it is Int2Int's. What it held stays under the key `int2int`."""
    if not is_int2int(content):
        return None
    args = _settings(content["params"], path, parser)
    all_weights = _weights(content)
    position_tables = [table for name, table in all_weights.items() if "position_emb" in name]
    args.n_positions = max(map(len, position_tables), default=args.n_positions)
    weights = {name: tensor for name, tensor in all_weights.items() if not _is_unused(name, args)}

    size = next((len(table) for name, table in weights.items() if name.endswith(".embeddings.weight")), 0)
    if "report_loss_every" in content["params"] and args.operation == "data":  # the 2025 release ignores data_types
        args.fixed_vocabulary = size == len(problem.encoding_of(Namespace(**vars(args) | {"fixed_vocabulary": True})))
    encoding = _encoding(args)
    if size != len(encoding):
        raise InputError(
            f"{path}: its embeddings are for {size} tokens, but its own flags (operation {args.operation}, base "
            f"{args.base}, data_types {args.data_types}) give {len(encoding)}; was it trained by a changed Int2Int?"
        )
    if args.train_data:  # it holds only generated examples to this limit
        args.max_len = None
    step = -(-content.get("n_total_iter", 0) // args.accumulate_gradients)
    ours = {"model": weights, "config": config.settings_of(args), "vocabulary": encoding.tokens, "step": step}
    return Checkpoint(path, ours | {"int2int": content})


def _settings(params: dict[str, Any], path: Path, parser: flags.Parser) -> Namespace:
    params = params | {"seed": params.get("env_base_seed"), "legacy_model": True}
    restored = [name for name in parser.verbs_of if Role.RESTORED in parser.roles.get(name, Role.RESTORED)]
    argv = config.as_argv({name: value for name, value in params.items() if name in restored})
    try:
        args = config.parse(parser, argv, "seq2seq", warn_unused=False)
    except InputError as error:
        raise InputError(f"{path}: among its flags, {error}") from error
    if args.lstm and args.bidirectional:
        raise InputError(f"{path}: Int2Int's bidirectional decoder saw the answer, so it cannot predict; train anew")
    return args


def _encoding(args: Namespace) -> Encoding:
    """Int2Int does not record whether its files had V tokens; they tell, if they are still there."""
    encoding = problem.encoding_of(args)
    names = [args.train_data, *data.eval_files(args).values()] if args.train_data else []
    present = [name for name in names if Path(name).is_file()]
    data.settle_layout(args, encoding, ExampleFile(present[0], encoding, args) if present else None)
    if names and not present:
        args.input_layout = args.output_layout = None
    return encoding


def _weights(content: dict[str, Any]) -> dict[str, Tensor]:
    return {
        f"{stack}.{name.removeprefix('module.')}": tensor
        for stack in STACKS
        for name, tensor in content.get(stack, {}).items()
    }


def _is_unused(name: str, args: Namespace) -> bool:
    """Int2Int stores some weights that nothing reads."""
    if args.architecture == "decoder_only" and re.search(r"\.(cross_attention|layer_norm15)\.", name):
        return True
    return name.startswith("encoder.gru_out.")


def epoch_of(checkpoint: Checkpoint) -> int:
    """The one in which training goes on."""
    return checkpoint.content["int2int"].get("epoch", -1) + 1


def bests_of(checkpoint: Checkpoint) -> dict[str, float]:
    bests = checkpoint.content["int2int"].get("best_metrics") or {}
    return {key: value for key, value in bests.items() if abs(value) < UNSET_BEST}


def moments_of(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """The optimiser's state by parameter. Int2Int numbers them in state-dict order, without tied and frozen ones."""
    content = checkpoint.content["int2int"]
    left_out = {
        "proj": checkpoint.settings["share_inout_emb"],
        "position_embeddings": checkpoint.settings["sinusoidal_embeddings"],
    }
    names = [name for name in _weights(content) if not (left_out.get(name.split(".")[1]) and "weight" in name)]
    if len(names) != len(content["optimizer"]["param_groups"][0]["params"]):
        raise ValueError("its parameters are not the model's")
    moments = {}
    for number, state in content["optimizer"]["state"].items():
        if names[number] in checkpoint.weights:
            step = {"step": torch.tensor(float(state["step"]))} if "step" in state else {}
            moments[names[number]] = state | step
    return moments
