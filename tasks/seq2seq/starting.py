"""What a launch starts from: its own checkpoint, one that Int2Int left, or what the reload flags name."""

import re
import secrets
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from common.cli import config, flags
from common.cli.errors import InputError
from common.cli.roles import Role
from common.logs import log
from common.run import Run
from common.storage import migration, paths
from common.storage.state import Saver, family_of
from common.storage.stored import Checkpoint
from tasks.seq2seq import checkpoint_io, data, mixture, optimizer_spec
from tasks.seq2seq.int2int import checkpoint as int2int
from tasks.seq2seq.int2int import folder as int2int_folder


class Start(NamedTuple):
    reloaded: Checkpoint | None  # another run's; None if the run resumes, or starts from nothing
    whole: bool  # its optimiser, epoch and bests are taken too
    inherited: list[str]  # the settings that the run took from it


def starting_point(run: Run, parser: flags.Parser) -> Start:
    """Also settles the seed and the inherited settings in `run.args`."""
    args = run.args
    if run.saved:
        return Start(None, False, _resume_settings(args, run.saved))

    def read_reloaded() -> tuple[Checkpoint | None, bool]:
        left_by_int2int = run.folder / "checkpoint.pth"
        whole = left_by_int2int if left_by_int2int.exists() else args.reload_checkpoint
        if whole and Path(whole).is_dir():
            whole = Path(whole, "checkpoint.pth")
        path = whole or args.init_from
        return checkpoint_io.read(path, parser, str(run.script)) if path else None, bool(whole)

    reloaded, whole = run.world.on_main(read_reloaded)
    inherited = checkpoint_io.inherit_for_reload(args, reloaded, whole) if reloaded else []
    if args.seed is None:
        args.seed = run.world.on_main(lambda: secrets.randbelow(10**9))
        log.info("drew the seed %d", args.seed)
    return Start(reloaded, whole, inherited)


def _resume_settings(args: Namespace, saved: Checkpoint) -> list[str]:
    checkpoint_io.migrate(saved)
    inherited = [name for name in saved.content.get("inherited", []) if name not in args.given]
    config.inherit(args, saved.settings, inherited)
    if args.seed is None:
        args.seed = saved.settings["seed"]
    if args.train_share is None:  # which a run settles once
        args.train_share = saved.settings.get("train_share")
    args.optimizer = optimizer_spec.keep_warmup(args.optimizer, saved.settings["optimizer"])
    if checkpoint_io.first_format(saved) == 1:
        _keep_old_defaults(args, saved.settings)
    return inherited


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


def for_eval_only(args: Namespace, folder: Path, parser: flags.Parser, script: str) -> tuple[Checkpoint, int]:
    """The model that Int2Int would evaluate, and the epoch that it would log. Sets what `args` takes from it."""
    if args.eval_from_exp:
        checkpoint = checkpoint_io.read(args.eval_from_exp, parser, script)
        checkpoint_io.take_settings(args, checkpoint)
        if "eval_size" not in args.given:
            args.eval_size = None
        return checkpoint, 0

    path = args.reload_checkpoint or args.init_from
    # A folder that nobody named does not win over a model that somebody did.
    if (folder / "checkpoint.pth").exists() and (args.run_dir or not path):
        path = folder / "checkpoint.pth"
    if not path:
        raise InputError(f"--eval_only has no model: give --reload_model or --eval_from_exp, or train {folder} first")
    checkpoint = checkpoint_io.read(path, parser, script)
    whole = path != args.init_from
    checkpoint_io.inherit_for_reload(args, checkpoint, whole)
    if whole and "int2int" in checkpoint.content:
        return checkpoint, int2int.epoch_of(checkpoint)
    if whole and "state" in checkpoint.content:
        checkpoint_io.migrate(checkpoint)
        return checkpoint, checkpoint.content["state"]["epoch"]
    return checkpoint, 0


def take_over(checkpoint: Checkpoint, run: Run, state: Any) -> bool:
    """Make a new run go on where another's checkpoint stands. Returns whether its earlier scores still compare."""
    if not checkpoint.content.keys() & {"state", "int2int"}:
        raise InputError(f"{checkpoint.path}: holds weights only; give it as --reload_model, or name a checkpoint.pth")
    state.step = run.step_at_launch = checkpoint.content["step"]
    try:
        _restore_state(checkpoint, state, run.args.optimizer)
    except (KeyError, ValueError) as error:
        raise InputError(f"{checkpoint.path}: has no state for this optimiser ({error}); try --reload_model") from error
    state.last_line = ""  # it is in the other run's log

    is_scored_alike = _scored_alike(checkpoint, run.args)
    if not is_scored_alike:
        log.info("the validation is not that of %s, so bests and patience start anew", checkpoint.path)
    elif "int2int" in checkpoint.content:
        run.kept.bests |= int2int.bests_of(checkpoint)
    else:
        bests = checkpoint.content["shelf"]["bests"]
        run.kept.bests |= {key: value for key, value in bests.items() if not key.startswith("best.pth")}
    if run.world.is_main and checkpoint.path == run.folder / "checkpoint.pth":
        int2int_folder.keep_original(run.folder)
    log.info("Checkpoint reloaded. Resuming at epoch %d / update %d ...", state.epoch, state.step)
    return is_scored_alike


def _restore_state(checkpoint: Checkpoint, state: Any, optimizer: str) -> None:
    if _kind_of(optimizer) != _kind_of(checkpoint.settings["optimizer"]):
        raise ValueError(f"it is of {checkpoint.settings['optimizer']}")
    saver = Saver(state, {})
    if "int2int" in checkpoint.content:
        saved = saver.state_dict() | _int2int_state(checkpoint, family_of(state.optimizers[0]))
    else:
        checkpoint_io.migrate(checkpoint)
        if checkpoint.content["format_version"] < 3:
            migration.to_format_3(checkpoint.content, saver)
        saved = checkpoint.content["state"]
    saver.load_state_dict(saved, same_experiment=False)


def _kind_of(optimizer: str) -> str:
    """Int2Int's own Adams differ only in their schedules."""
    return re.sub(r"^adam_(?!torch).*", "adam", optimizer.split(",")[0])


def _int2int_state(checkpoint: Checkpoint, family: str) -> dict[str, Any]:
    original = checkpoint.content["int2int"]
    moments = int2int.moments_of(checkpoint)
    names = [f"model.{name}" for name in moments]
    optimizer = {"family": family, "names": names, "state": dict(enumerate(moments.values())), "param_groups": []}
    criterion = (checkpoint.settings["stopping_criterion"] or "").rpartition(",")[0]
    return checkpoint_io.patience_of(criterion, original.get("best_stopping_criterion"), 0) | {
        "optimizers": [optimizer],
        "schedulers": [],
        "scaler": original.get("scaler"),
        "epoch": int2int.epoch_of(checkpoint),
        "epoch_began": checkpoint.content["step"],
    }


def _scored_alike(checkpoint: Checkpoint, args: Namespace) -> bool:
    if checkpoint_io.differ(args, checkpoint, config.settings_of(args, Role.SCORED).keys() & checkpoint.settings):
        return False
    if "int2int" in checkpoint.content:
        return not checkpoint_io.differ(args, checkpoint, ["eval_data"])
    digests = {name: digest for name, digest in checkpoint.content["data"].items() if name.startswith("eval_data")}
    return digests == mixture.eval_digests(args)
