"""A look inside the model on one batch: its states and attention weights, as a file and as PCA plots."""

import contextlib
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.attention import Packed
from common.cli.errors import InputError
from common.data.json_values import json_file
from common.logs import log
from common.storage import files
from tasks.seq2seq import pictures, predict_io
from tasks.seq2seq.batch import Batch, pad
from tasks.seq2seq.encoding import SPECIALS, Encoding
from tasks.seq2seq.int2int.folder import vacated
from tasks.seq2seq.pictures import Point


def read_labels(path: str | None, text_encoding: str) -> dict[str, str]:
    """Token or example index -> the name of its colour group."""
    if not path:
        return {}
    groups = json_file(path, text_encoding)
    if not isinstance(groups, dict) or not all(isinstance(members, list) for members in groups.values()):
        raise InputError(f'{path}: expected groups of tokens or example indices, as {{"0": [1, 3], "1": [2, 4]}}')
    return {str(member): name for name, members in groups.items() for member in members}


@contextlib.contextmanager
def _recording(model: Any, attention: bool) -> Iterator[dict[str, list[Tensor]]]:
    """By name, what each pass gave: `encoder.state.<layer>` (N, D), and attention weights (B, H, queries, keys)."""
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def note(name: str, module: Any, weights: bool = False) -> Any:
        def hook(_: nn.Module, inputs: Any, output: Any) -> None:
            seen[name].append(module.weights(*inputs) if weights else output[0] if type(output) is tuple else output)

        return module.register_forward_hook(hook)

    with contextlib.ExitStack() as hooks:
        for name, stack in model.stacks.items():
            layers = stack.layers if isinstance(stack.layers, nn.ModuleList) else [stack]  # recurrent: the top only
            for number, layer in enumerate([stack.layer_norm_emb, *layers]):
                hooks.enter_context(note(f"{name}.state.{number}", layer))
        for name, module in model.named_modules():
            if attention and name.endswith("_attention"):
                hooks.enter_context(note(name, module, weights=True))
        yield seen


def look(model: Any, batch: Batch, args: Namespace, folder: Path, epoch: int) -> None:
    with _recording(model, args.store_outputs) as seen:
        model(batch)
    tokens = {name: batch.source if name == "encoder" else batch.target for name in model.stacks}
    if args.store_outputs:
        _store(seen, tokens, model.encoding, vacated(folder / f"outputs_{epoch}.npz"))
    if not (args.pca_plot or args.interactive):
        return
    groups = read_labels(args.pca_labels, args.encoding)
    plots = {}
    for name, packed in tokens.items():
        if args.pca_initial:
            table = getattr(model, name).embeddings.weight
            plots[f"{name.title()}_initial_emb"] = _embeddings(table, packed, model.encoding, groups)
            break
        depth = sum(key.startswith(f"{name}.state.") for key in seen) - 1
        if args.pca_layer > depth:
            log.warning("--pca_layer %d: the %s has only %d layer(s), and gets no plot", args.pca_layer, name, depth)
            continue
        states = seen[f"{name}.state.{depth if args.pca_layer < 0 else args.pca_layer}"][-1]
        kind = "final_hidden_state_layer" if args.pca_layer < 0 else f"hidden_state_layer{args.pca_layer}"
        plots[f"{name.title()}_{kind}"] = _last_states(states, packed, batch, model.encoding, groups)
    for stem, points in plots.items():
        title = " ".join(filter(None, ["PCA:", stem.replace("_", " "), f"(epoch {epoch})", args.pca_id]))
        pictures.draw_scatter(points, title, args.pca_legend, vacated(folder / f"{stem}_{epoch}.png"))
        if args.interactive:
            pictures.write_page(points, title, vacated(folder / f"{stem}_{epoch}.html"))


def principal_components(vectors: Tensor) -> list[list[float]]:
    """(n, D) -> n points in the plane, centred. Each axis has the sign that makes its largest coordinate positive."""
    vectors = vectors.double().cpu().nan_to_num(0, 0, 0)
    directions, sizes, _ = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    plane = torch.nn.functional.pad((directions * sizes)[:, :2], (0, max(0, 2 - len(sizes))))
    return (plane * plane.gather(0, plane.abs().argmax(0, keepdim=True)).sign()).tolist()


def _embeddings(table: Tensor, tokens: Packed, encoding: Encoding, groups: dict[str, str]) -> list[Point]:
    ids = [
        index for index in tokens.ids.unique().tolist() if index >= len(SPECIALS) and encoding.tokens[index][0] != "V"
    ]
    ids.sort(key=lambda index: int(word) if (word := encoding.tokens[index])[-1].isdigit() else -np.inf)
    words = encoding.words(ids)
    named = [groups.get(word) if groups else word if word[-1].isdigit() else None for word in words]
    places = principal_components(table[ids]) if ids else []
    return [Point(x, y, word, word, group) for (x, y), word, group in zip(places, words, named, strict=True)]


def _last_states(
    states: Tensor, tokens: Packed, batch: Batch, encoding: Encoding, groups: dict[str, str]
) -> list[Point]:
    places = principal_components(states[tokens.real.sum(1).cumsum(0) - 1])
    points = []
    for index, ((x, y), (source, target)) in enumerate(zip(places, batch.examples, strict=True)):
        question = predict_io.as_question(source, encoding)
        answer = predict_io.as_text(target, encoding)
        detail = f"{index}: {question} \N{RIGHTWARDS ARROW} {answer}"
        points.append(Point(x, y, str(index), detail, groups.get(str(index)) if groups else "examples"))
    return points


def _store(seen: dict[str, list[Tensor]], tokens: dict[str, Packed], encoding: Encoding, path: Path) -> None:
    arrays: dict[str, Any] = {"vocabulary": np.array(encoding.tokens)}
    for name, packed in tokens.items():
        arrays[f"{name}.ids"] = pad(packed.ids[:, None], packed)[..., 0].cpu().numpy()
        arrays[f"{name}.real"] = packed.real.cpu().numpy()
    for name, passes in seen.items():
        whole = pad(passes[-1], tokens[name.split(".")[0]]) if ".state." in name else torch.stack(passes)
        arrays[name] = whole.float().cpu().numpy()
    with files.atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)
