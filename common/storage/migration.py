"""The training state of formats 1 and 2, as format 3 has it. Each task migrates what is particular to it."""

from typing import Any

from common.storage.state import Saver, family_of


def to_format_3(checkpoint: dict[str, Any], saver: Saver) -> None:
    """In place. Those formats' optimisers held the trained parameters alone, in the order that they still have."""
    state = checkpoint["state"]
    gradients = state.pop("gradients")
    names = saver.names()
    trained = [
        (family_of(optimizer), names[param])
        for optimizer in saver.state.optimizers
        for group in optimizer.param_groups
        for param in group["params"]
        if param.requires_grad
    ]
    moments = [
        optimizer["state"].get(index)
        for optimizer in gradients["optimizers"]
        for group in optimizer["param_groups"]
        for index in group["params"]
    ]
    if len(moments) != len(trained):
        raise ValueError("the optimiser now trains other parameters")
    state["optimizers"] = [
        {"family": family, "names": [name], "state": {0: value}, "param_groups": []}
        for (family, name), value in zip(trained, moments, strict=True)
        if value
    ]
    state |= {"schedulers": [], "requires_grad": {}, "scaler": gradients["scaler"]}
    state["skipped"] = {"skips": gradients["skips"]}
    checkpoint["validated_step"] = state["tally"]["validated_step"]
