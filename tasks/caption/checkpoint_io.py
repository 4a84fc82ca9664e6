"""Stored captioning models: which of their settings a later command takes over."""

from argparse import Namespace

from common.cli.errors import InputError
from common.storage import stored
from common.storage.stored import Checkpoint
from tasks.caption import inputs


def starting_point(args: Namespace, saved: Checkpoint | None, script: str) -> Checkpoint | None:
    """The run's own checkpoint, else `init_from`."""
    return stored.starting_point(args, saved, lambda path: stored.read(path, script, "caption"))


def settings_under(checkpoint: Checkpoint, args: Namespace) -> Namespace:
    """The model's settings under the user's. Its paths and columns hold only for the data that it was trained on."""
    trained = checkpoint.settings
    not_restored = {"seed"}
    if args.verb == "predict" or "data_dir" in args.given:
        not_restored |= {*inputs.PATHS}
    if args.input or args.given & {"captions", "input_json"}:
        # Dense captions as text are found by a photo's name, and so hold for any caption file.
        by_name = {"densecap_dir"} if str(trained["densecap_dir"]).endswith("json") else set()
        not_restored |= {*inputs.CAPTION_PATHS} - by_name
    if args.given & {"images", "input_att_dir"}:
        not_restored |= {*inputs.FEATURE_PATHS}
        if args.input:
            not_restored.add("data_dir")
    settings = stored.settings_for(checkpoint, args, not_restored)
    if args.verb == "eval" and not args.input and "encoding" not in args.given:
        settings.encoding = trained.get("encoding", "utf-8")
    asks_for_dense = args.use_dense_captions and args.typed & {"densecap_dir", "use_dense_captions"}
    if asks_for_dense and not checkpoint.content["has_dense"]:
        raise InputError("this model was trained without dense captions, and cannot read any")
    settings.max_length = settings.max_length or trained["max_length"]
    return settings


def migrate(saved: Checkpoint | None) -> None:
    """Formats 1 and 2 kept the reward's baseline and the plateau schedule together."""
    if saved and saved.content["format_version"] < 3:
        state = saved.content["state"]
        old = state.pop("steering")
        state["baseline"] = {"ratio_sum": old["ratio_sum"], "ratios": old["ratios"]}
        state["plateau"] = {
            "factor": old["rate_factor"],
            "best": old["best_score"],
            "epochs_without_gain": old["epochs_since_best"],
        }
