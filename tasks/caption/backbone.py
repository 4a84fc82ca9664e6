"""The frozen network that turns a photo into features: one vector for the whole, and one for each cell of a grid."""

import functools
import hashlib
import json
import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.cli.errors import InputError
from common.data import cache, pretrained
from common.devices import ReplacedLinear
from common.storage import paths

if TYPE_CHECKING:
    from PIL.Image import Image

PIXELS = "pixels"  # no network: a cell is its 8 x 8 pixels and its place, the whole the colours of its quarters
PIXELS_PER_CELL = 8
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BATCH_SIZES = {"cpu": 4, "cuda": 64}
POSITION_TABLES = "position_embedding", "position_embeddings"
SUITABLE = "use one of transformers' own ResNet, ConvNeXt, ViT, DINOv2, CLIP or SigLIP models"


def fetch(name: str, grid: int, image_size: int | None = None) -> dict[str, Any]:
    """All that makes up a backbone, as plain values and tensors: what a checkpoint carries."""
    if name == PIXELS:
        return {"name": name, "grid": grid, "size": grid * PIXELS_PER_CELL, "key": f"{PIXELS}-{grid}"}
    stored = pretrained.fetch("--backbone", name, "caption", functools.partial(_read, grid=grid)) | {"name": name}
    if image_size:
        stored = _for_size(stored, image_size) | {"asked_size": image_size}
    _try_out(stored)
    return stored


def _for_size(stored: dict[str, Any], size: int) -> dict[str, Any]:
    """The same network for pictures of another size. A transformer's table of positions is resampled."""
    if size == stored["size"]:
        return stored
    config = stored["config"]
    weights = dict(stored["weights"])
    tables = [key for key in weights if key.removesuffix(".weight").endswith(POSITION_TABLES)]
    if tables and size % config["patch_size"]:
        raise InputError(f"--image_size {size} is no multiple of the backbone's patches of {config['patch_size']}")
    for key in tables:
        weights[key] = _resampled(weights[key], size // config["patch_size"])
    return stored | {
        "size": size,
        "key": cache.key_of([stored["key"], size]),
        "config": config | {"image_size": size},
        "weights": weights,
    }


def _resampled(table: Tensor, side: int) -> Tensor:
    """(..., positions, width) with a square of `side` patches. A class token comes before them, and stays."""
    old_side = math.isqrt(table.size(-2))
    others, patches = table.split([table.size(-2) - old_side**2, old_side**2], -2)
    square = patches.float().mT.reshape(1, -1, old_side, old_side)
    square = F.interpolate(square, (side, side), mode="bilinear", align_corners=True)  # the edges stay edges
    return torch.cat([others, square.flatten(2).mT.reshape(*table.shape[:-2], side**2, -1).to(table.dtype)], -2)


def _try_out(stored: dict[str, Any]) -> None:
    """Refuse a network that needs more than pixels, as SigLIP 2 NaFlex does, or that draws its patches, as ViT-MAE."""
    backbone = Backbone(stored, torch.device("cpu"))
    picture = np.random.default_rng(0).integers(256, size=(stored["size"], stored["size"], 3), dtype=np.uint8)
    kind = f"--backbone {stored['name']}: this {stored['config']['model_type']} model"
    try:
        with torch.random.fork_rng(devices=[]):
            first, second = (backbone.features([picture])[1] for _ in range(2))
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise InputError(f"{kind} gives no grid of features for a square picture ({error}); {SUITABLE}") from error
    if not np.allclose(first, second, rtol=1e-2, atol=1e-2):
        raise InputError(f"{kind} gives other features each time that it sees a picture; {SUITABLE}")


def _read(transformers: ModuleType, source: pretrained.Source, grid: int) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(source.name, **source.options)
    config = getattr(config, "vision_config", None) or config  # of CLIP and its kin, the image tower alone
    if type(config) not in transformers.MODEL_MAPPING or config.model_type.startswith("timm"):
        raise InputError(f"--backbone {source.name}: {config.model_type} models are not supported; {SUITABLE}")
    about_input = transformers.ImageProcessingMixin.get_image_processor_dict(source.name, **source.options)[0]
    network, missing = pretrained.load_model(transformers, source, config=config)
    if network.main_input_name != "pixel_values":
        raise InputError(f"--backbone {source.name}: is a {config.model_type} model, which takes no pictures")
    size = about_input.get("crop_size") or about_input.get("size") or 224
    stored = {
        "grid": grid,
        "size": size if isinstance(size, int) else min(filter(None, size.values())),
        "mean": about_input.get("image_mean", IMAGENET_MEAN),
        "std": about_input.get("image_std", IMAGENET_STD),
        "pooled": not missing,  # a classifier's file may lack the pooler
    }
    # Half precision halves every checkpoint. Extraction uses the rounded weights, so prediction sees the same.
    weights = {key: _halved(value) for key, value in network.state_dict().items() if key not in missing}
    content = hashlib.sha256()
    for key in sorted(weights):
        content.update(weights[key].numpy().tobytes())
    key = cache.key_of([stored, content.hexdigest()])
    stored |= pretrained.revision_of(source)
    return stored | {"key": key, "config": json.loads(config.to_json_string(False)), "weights": weights}


def shared(stored: dict[str, Any]) -> dict[str, Any]:
    """As a checkpoint carries it, without the folder that it came from."""
    return stored | paths.hidden({key: stored[key] for key in ("name", "config") if key in stored})


def is_named(stored: dict[str, Any], name: str, grid: int, image_size: int | None) -> bool:
    same_size = name == PIXELS or stored.get("asked_size") == image_size
    return same_size and paths.hidden([stored["name"], stored["grid"]]) == paths.hidden([name, grid])


def _halved(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.ndim > 1 and tensor.is_floating_point() else tensor


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in oneDNN, which on an EPYC (Zen 5) is twice as fast as MKL.

    It compiles a kernel for each shape, and so suits a network whose pictures all have one size.
    """
    if input.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return F.linear(input, weight, bias)
    return F.linear(input.contiguous().to_mkldnn(), weight, bias).to_dense()


class Backbone:
    def __init__(self, stored: dict[str, Any], device: torch.device) -> None:
        self.stored = stored
        self.device = device
        self.batch_size = BATCH_SIZES[device.type]

    @functools.cached_property
    def network(self) -> nn.Module:
        network = pretrained.rebuild(self.stored["config"], "caption")
        lacking = network.load_state_dict(self.stored["weights"], strict=False).missing_keys
        if any("pooler" not in key for key in lacking):
            raise InputError(f"the stored backbone does not fit this version of transformers: it lacks {lacking[0]}")
        return network.to(self.device).eval()

    def pixels(self, image: "Image") -> np.ndarray:
        """(size, size, 3). The whole photo is squeezed in, since a crop would hide what its captions may mention."""
        from PIL.Image import Resampling

        return np.asarray(image.resize((self.stored["size"],) * 2, Resampling.BICUBIC, reducing_gap=3.0))

    @torch.no_grad()
    def features(self, pixels: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """(B, width) and (B, cells, width), in float16."""
        x = torch.from_numpy(np.stack(pixels)).to(self.device) / 255
        grid = self.stored["grid"]
        if self.stored["name"] == PIXELS:
            ink = 1 - x.permute(0, 3, 1, 2)
            patches = F.unfold(ink, PIXELS_PER_CELL, stride=PIXELS_PER_CELL).mT
            cells = torch.cat([patches, torch.eye(grid**2, device=x.device).expand(len(x), -1, -1)], 2)
            whole = F.adaptive_avg_pool2d(ink, 2).flatten(1)
        else:
            x = (x - x.new_tensor(self.stored["mean"])) / x.new_tensor(self.stored["std"])
            with ReplacedLinear(_onednn_linear):
                output = self.network(pixel_values=x.permute(0, 3, 1, 2))
            maps = output.last_hidden_state
            if maps.ndim == 3:  # a transformer's class and register tokens come before the square of patches
                side = math.isqrt(maps.size(1))
                maps = maps[:, -(side**2) :].mT.unflatten(2, (side, side))
            cells = F.adaptive_avg_pool2d(maps, grid).flatten(2).mT
            pooled = getattr(output, "pooler_output", None) if self.stored["pooled"] else None
            whole = maps.mean((2, 3)) if pooled is None else pooled.flatten(1)
        limit = torch.finfo(torch.float16).max
        whole, cells = (features.clamp(-limit, limit).half().cpu() for features in (whole, cells))
        return whole.numpy(), cells.numpy()
