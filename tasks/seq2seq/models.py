"""Stored models, ours or Int2Int's, as weights with their settings and what training needs to go on."""

import itertools
import re
import secrets
from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.cli import config, flags
from common.cli.errors import InputError
from common.data import cache
from common.data.lines import read_lines
from common.gradients import Gradients
from common.logs import log
from common.run import Run
from common.storage import checkpoints, paths
from common.storage.stored import check_own_validation
from tasks.seq2seq import data, int2int_flags, int2int_folder, optimizers, problem, scoring
from tasks.seq2seq.encoding import Encoding
from tasks.seq2seq.reading import ExampleFile
from tasks.seq2seq.tally import Tally

STACKS = "encoder", "decoder"
ENCODING = "operation", "data_types", "input_layout", "output_layout", "fixed_vocabulary"
OPERANDS = "minint", "maxint", "modulus", "dim1", "dim2", "max_len", "max_output_len", "max_class"
LIMITS = "max_len", "max_output_len", "eval_size"  # a run that goes on keeps those that it had
# What one launch is asked to do, and where: never taken from a stored model.
NEVER_INHERITED = frozenset({
    *flags.MAY_CHANGE, *int2int_flags.NAMES, "init_from", "reload_checkpoint", "eval_only", "eval_from_exp",
    "export_data", "num_workers", "eval_verbose", "eval_verbose_print", "pca_plot", "interactive", "store_outputs",
    "output_tokens", "to", "encoding",
})  # fmt: skip


@dataclass
class Stored:
    path: Path
    weights: dict[str, Tensor]
    settings: dict[str, Any]
    vocabulary: list[str]
    step: int = 0
    content: dict[str, Any] = field(default_factory=dict)

    @property
    def first_format(self) -> int | None:
        """None for a model of Int2Int's."""
        return self.content.get("first_format")

    def check_vocabulary(self, encoding: Encoding) -> None:
        if self.vocabulary != encoding.tokens:
            told = ", ".join(f"{name} {self.settings[name]}" for name in ("operation", "base", "data_types"))
            odd = min(set(self.vocabulary) ^ set(encoding.tokens))
            raise InputError(
                f"{self.path}: has a vocabulary of {len(self.vocabulary)} tokens ({told}), but these flags give one of "
                f"{len(encoding)} (base {encoding.base}, {encoding.source}:{encoding.target}); only one has {odd!r}"
            )

    def load_into(self, model: nn.Module, encoding: Encoding) -> None:
        self.check_vocabulary(encoding)
        checkpoints.load_weights(model, self.weights, self.path)


def is_int2int(content: Any) -> bool:
    if not isinstance(content, dict) or "format_version" in content:
        return False
    return isinstance(content.get("params"), dict) and any(isinstance(content.get(name), dict) for name in STACKS)


def of_checkpoint(content: dict[str, Any], path: Path) -> Stored:
    if content.get("task") != "seq2seq":
        raise InputError(f"{path}: is no integer-sequence model; it was trained by {content['script']}")
    if not content["model"]:
        raise InputError(f"{path}: belongs to an export of data, and holds no model")
    return Stored(path, content["model"], content["config"], content["vocabulary"], content["step"], content)


def read(name: str | Path | None, parser: flags.Parser, script: str) -> Stored:
    """A checkpoint, or the best one of a run folder."""
    if not name:
        raise InputError("give --model: a run folder or a checkpoint")
    path = _best_in(Path(name)) if Path(name).is_dir() else Path(name)
    try:
        content = checkpoints.read(path)
    except checkpoints.DamagedError as error:
        latest = path.with_name("checkpoint.pth")
        if path.name.startswith("best") and latest.exists():
            raise checkpoints.DamagedError(f"{error}; the run's latest weights are in {latest}") from error
        raise
    if is_int2int(content):
        return _of_int2int(content, path, parser)
    return of_checkpoint(checkpoints.note_script(checkpoints.check(content, path), path, script), path)


def _best_in(folder: Path) -> Path:
    """Int2Int has no best.pth: there the first of its `validation_metrics` that has a file decides."""
    found = [folder / "checkpoint.pth", *sorted(folder.glob("best-*.pth"))]
    found = [path for path in (folder / "best.pth", *found) if path.exists()]
    if not found:
        raise InputError(f"{folder}: holds no best.pth, checkpoint.pth or best-<metric>.pth")
    if found[0].name != "best.pth" and is_int2int(content := checkpoints.read(found[0])):
        names = [f"best-{key.lstrip('_')}.pth" for key in str(content["params"].get("validation_metrics")).split(",")]
        return next((path for name in names for path in found if path.name == name), found[0])
    return found[0]


def _of_int2int(content: dict[str, Any], path: Path, parser: flags.Parser) -> Stored:
    params = content["params"] | {"seed": content["params"].get("env_base_seed"), "legacy_model": True}
    known = {name: value for name, value in params.items() if name in parser.verbs_of.keys() - NEVER_INHERITED}
    try:
        args = config.parse(parser, config.as_argv(known), "seq2seq", warn_unused=False)
    except InputError as error:
        raise InputError(f"{path}: among its flags, {error}") from error
    if args.lstm and args.bidirectional:
        raise InputError(f"{path}: Int2Int's bidirectional decoder saw the answer, so it cannot predict; train anew")
    args.n_positions = max((len(x) for name, x in _named(content) if "position_emb" in name), default=args.n_positions)
    weights = {name: tensor for name, tensor in _named(content) if not _is_unused(name, args)}
    size = next((len(tensor) for name, tensor in weights.items() if name.endswith(".embeddings.weight")), 0)
    if "report_loss_every" in params and args.operation == "data":  # the 2025 release ignores data_types
        args.fixed_vocabulary = size == len(problem.encoding_of(Namespace(**vars(args) | {"fixed_vocabulary": True})))
    # It does not record whether its files had V tokens; they do, if they are still there.
    example_files = [args.train_data, *data.eval_files(args).values()] if args.train_data else []
    example_file = next((name for name in example_files if Path(name).is_file()), None)
    encoding = problem.encoding_of(args)
    data.settle_layout(args, encoding, ExampleFile(example_file, encoding, args) if example_file else None)
    if example_files and not example_file:
        args.input_layout = args.output_layout = None
    if args.train_data:  # it holds only generated examples to this limit
        args.max_len = None
    if size != len(encoding):
        raise InputError(
            f"{path}: its embeddings are for {size} tokens, but its own flags (operation {args.operation}, base "
            f"{args.base}, data_types {args.data_types}) give {len(encoding)}; was it trained by a changed Int2Int?"
        )
    batches = content.get("n_total_iter", 0)
    step = -(-batches // args.accumulate_gradients)
    return Stored(path, weights, config.settings_of(args), encoding.tokens, step, content)


def _named(content: dict[str, Any]) -> list[tuple[str, Tensor]]:
    stacks = [(stack, content[stack]) for stack in STACKS if stack in content]
    return [(f"{stack}.{name.removeprefix('module.')}", x) for stack, each in stacks for name, x in each.items()]


def _is_unused(name: str, args: Namespace) -> bool:
    """Int2Int stores some weights that nothing reads."""
    if args.architecture == "decoder_only" and re.search(r"\.(cross_attention|layer_norm15)\.", name):
        return True
    return name.startswith("encoder.gru_out.")


def _differ(args: Namespace, stored: Stored, names: Collection[str]) -> bool:
    return any(paths.hidden(getattr(args, name)) != paths.hidden(stored.settings.get(name)) for name in names)


def inherit(args: Namespace, stored: Stored, names: Collection[str] | None = None) -> list[str]:
    """Take those settings (by default all) that the user did not give, and return their names."""
    names = [name for name in (stored.settings if names is None else names) if name not in NEVER_INHERITED]
    if _differ(args, stored, args.given & {"operation", "data_types"}):
        names = [name for name in names if name not in ENCODING or name == "fixed_vocabulary"]
    if _differ(args, stored, args.given & {"eval_data"}):  # the size was that of other data
        names = [name for name in names if name != "eval_size"]
    if _differ(args, stored, args.given & {"minint", "maxint", "dim1", "dim2"}):  # and so was this limit
        names = [name for name in names if name != "max_len"]
    names = [name for name in names if name in stored.settings and name not in args.given and hasattr(args, name)]
    config.inherit(args, stored.settings, names)
    return names


def _has_tokens(args: Namespace) -> bool:
    return any("\t" in line for line in itertools.islice(read_lines(args.train_data, args.encoding), 20))


def check_own_data(args: Namespace, stored: Stored) -> None:
    """For a model that is scored on its run's own sets: refuse if the files that give them are gone or changed."""
    names = list(data.eval_files(args).values())
    generates = not names or args.stratified_size
    inherits_file = generates and args.train_data and "train_data" not in args.given and (stored.first_format or 0) > 1
    for name in [*names, *[args.train_data] * bool(inherits_file)]:
        if not Path(name).is_file():
            raise InputError(f"{stored.path}: its run's file {name} is not here; name the data to score with --input")
    if stored.first_format:
        digests = data.eval_digests(args)
        if inherits_file:
            digests["train_data"] = cache.digest(args.train_data, Path(args.cache_dir))
        check_own_validation(stored.content, args, (), digests)
    if "encoding" not in args.given:
        args.encoding = stored.settings.get("encoding", "utf-8")


def inherit_for_reload(args: Namespace, stored: Stored, architecture: Sequence[str], whole: bool) -> list[str]:
    """A launch line that names its problem keeps its defaults; one that does not takes more from the model."""
    names: list[str] | None = [*architecture, *ENCODING, "base", *["optimizer", "seed", *LIMITS] * whole]
    if names and not args.given & {"operation", "data_types", "train_data"}:
        names = None if whole else [*names, *OPERANDS]
    if names and args.train_data and _has_tokens(args):  # it has a layout of its own
        names = [name for name in names if not name.endswith("_layout")]
    before = dict(vars(args))
    taken = inherit(args, stored, names)
    if whole:
        args.optimizer = optimizers.keep_warmup(args.optimizer, stored.settings["optimizer"])
    changed = [f"{name} {getattr(args, name)}" for name in taken if getattr(args, name) != before[name]]
    log.info("Reloading %s%s", stored.path, f", with its {', '.join(changed)}" if changed else "")
    return taken


def _keep_old_defaults(args: Namespace, settings: dict[str, Any]) -> None:
    """A run of format 1 goes on with the defaults of its time, as though they were typed."""
    kept = {"max_len", "max_output_len"}
    if paths.hidden(args.eval_data) == paths.hidden(settings["eval_data"]):
        kept.add("eval_size")
    if args.beam_size == settings["beam_size"]:
        kept.add("beam_eval")
    vars(args).update({name: settings[name] for name in kept if not data.is_chosen(args, name)})
    args.given |= kept
    args.typed |= kept


def starting_point(
    run: Run, architecture: Sequence[str], parser: flags.Parser
) -> tuple[Stored | None, bool, list[str]]:
    """The model to start from, whether with its whole state, and the settings that the run takes from it.

    The run's own checkpoint comes first; then one that Int2Int left in the folder, and then the reload flags.
    """
    args = run.args
    if run.saved:
        inherited = [name for name in run.saved.get("inherited", []) if name not in args.given]
        config.inherit(args, run.saved["config"], inherited)
        args.seed = run.saved["config"]["seed"] if args.seed is None else args.seed
        args.optimizer = optimizers.keep_warmup(args.optimizer, run.saved["config"]["optimizer"])
        if run.first_format == 1:
            _keep_old_defaults(args, run.saved["config"])
        return None, False, inherited

    def read_start() -> tuple[Stored | None, bool]:
        left = run.folder / "checkpoint.pth"
        whole = left if left.exists() else args.reload_checkpoint
        if whole and Path(whole).is_dir():
            whole = Path(whole, "checkpoint.pth")
        path = whole or args.init_from
        return read(path, parser, str(run.script)) if path else None, bool(whole)

    start, whole = run.world.on_main(read_start)
    inherited = inherit_for_reload(args, start, architecture, whole) if start else []
    if args.seed is None:
        args.seed = run.world.on_main(lambda: secrets.randbelow(10**9))
        log.info("drew the seed %d", args.seed)
    return start, whole, inherited


def for_eval_only(
    args: Namespace, folder: Path, architecture: Sequence[str], parser: flags.Parser, script: str
) -> tuple[Stored, int]:
    """The model that Int2Int would evaluate, and the epoch that it would log. Sets what `args` takes from it."""
    if args.eval_from_exp:
        stored = read(args.eval_from_exp, parser, script)
        inherit(args, stored)
        args.eval_size = args.eval_size if "eval_size" in args.given else None
        return stored, 0
    named = args.reload_checkpoint or args.init_from
    own = folder / "checkpoint.pth"  # a folder that nobody named does not win over a model that somebody did
    path = own if own.exists() and (args.run_dir or not named) else named
    if not path:
        raise InputError(f"--eval_only has no model: give --reload_model or --eval_from_exp, or train {folder} first")
    stored, whole = read(path, parser, script), path != args.init_from
    inherit_for_reload(args, stored, architecture, whole)
    has_epoch = whole and (is_int2int(stored.content) or "state" in stored.content)
    return stored, _progress(stored)["epoch"] if has_epoch else 0


def take_over(stored: Stored, run: Run, model: nn.Module, gradients: Gradients, tally: Tally) -> None:
    """Make a new run go on where another's checkpoint stands."""
    progress = _progress(stored)
    _restore_optimizer(stored, model, gradients, run.args.optimizer)
    tally.load_state_dict(progress)
    run.step = run.step_at_launch = stored.step
    if _scored_alike(stored, run.args):
        run.shelf.bests.update(progress["bests"])
    else:
        tally.start_anew()
        log.info("the validation is not that of %s, so bests and patience start anew", stored.path)
    if run.world.is_main and stored.path == run.folder / "checkpoint.pth":
        int2int_folder.keep_original(run.folder)
    log.info("Checkpoint reloaded. Resuming at epoch %d / update %d ...", tally.epoch, run.step)


def _scored_alike(stored: Stored, args: Namespace) -> bool:
    if _differ(args, stored, [name for name in scoring.SCORED_BY if name in stored.settings]):
        return False
    if not stored.first_format:
        return not _differ(args, stored, ["eval_data"])
    stored_digests = {name: digest for name, digest in stored.content["data"].items() if name.startswith("eval_data")}
    return stored_digests == data.eval_digests(args)


def _progress(stored: Stored) -> dict[str, Any]:
    """The epoch in which to go on, the step at which it began, and the bests and patience so far."""
    content = stored.content
    if is_int2int(content):
        marks = {"epoch": content.get("epoch", -1) + 1, "epoch_began": stored.step}
        bests = {key: value for key, value in (content.get("best_metrics") or {}).items() if abs(value) < 1e12}
        key = (stored.settings["stopping_criterion"] or "").rpartition(",")[0]
        best = content.get("best_stopping_criterion")
        return marks | {"bests": bests, "patience": [key, best, 0]}
    if "state" not in content:
        raise InputError(f"{stored.path}: holds weights only; give it as --reload_model, or name a checkpoint.pth")
    bests = {key: value for key, value in content["shelf"]["bests"].items() if not key.startswith("best.pth")}
    return content["state"]["tally"] | {"bests": bests, "last_line": ""}


def _restore_optimizer(stored: Stored, model: nn.Module, gradients: Gradients, optimizer: str) -> None:
    kinds = {
        re.sub(r"^adam_(?!torch).*", "adam", text.split(",")[0]) for text in (optimizer, stored.settings["optimizer"])
    }
    try:
        if len(kinds) > 1:
            raise ValueError(f"it is of {stored.settings['optimizer']}")
        if is_int2int(stored.content):
            gradients.load_state_dict(_int2int_optimizer(stored, model, gradients))
        else:
            gradients.load_state_dict(stored.content["state"]["gradients"])
    except (KeyError, ValueError) as error:
        raise InputError(f"{stored.path}: has no state for this optimiser ({error}); try --reload_model") from error


def _int2int_optimizer(stored: Stored, model: nn.Module, gradients: Gradients) -> dict[str, Any]:
    """Int2Int numbers its parameters in state-dict order, leaving out tied and frozen ones."""
    settings, saved = stored.settings, stored.content["optimizer"]
    left_out = {"proj": settings["share_inout_emb"], "position_embeddings": settings["sinusoidal_embeddings"]}
    names = [name for name, _ in _named(stored.content) if not (left_out.get(name.split(".")[1]) and "weight" in name)]
    if len(names) != len(saved["param_groups"][0]["params"]):
        raise ValueError("its parameters are not the model's")
    by_name = {name: saved["state"][number] for number, name in enumerate(names) if number in saved["state"]}
    name_of = {id(param): name for name, param in model.named_parameters()}
    state = gradients.state_dict()
    state["optimizers"][0]["state"] = {
        number: {key: torch.tensor(float(x)) if key == "step" else x for key, x in by_name[name_of[id(param)]].items()}
        for number, param in enumerate(gradients.params)
        if name_of[id(param)] in by_name
    }
    return state | {"scaler": stored.content.get("scaler")}
