"""Reading and writing `.pth` files: atomic, checked against their checksums, and never running code."""

import contextlib
import pickle
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from common.cli.errors import InputError, RunError
from common.storage import files, paths

FORMAT_VERSION = 3
KEYS = "format_version", "script", "config", "step", "model"


class DamagedError(InputError):
    """The file is cut short or altered."""


def save(path: Path, content: dict[str, Any], keep_old_as: Path | None = None) -> None:
    """People share these files, so the settings in them give no path of this machine away."""
    content = content | {"config": paths.hidden(content["config"])}
    try:
        with files.atomic(path, keep_old_as) as partial:
            with partial.open("wb") as file:
                torch.save({**content, "format_version": FORMAT_VERSION}, file)
            # Saving such objects succeeds; better to fail now than on the day the run must resume.
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
                raise TypeError(f"{path} may hold only tensors and plain Python values, not {', '.join(unsafe)}")
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(f"{path}: could not be written ({cause}); files saved earlier are intact") from error


def read(path: Path, old_format: bool = False) -> Any:
    """Any file of tensors and plain values that `torch.save` wrote; with `old_format`, also before it wrote zips."""
    paths.note_read(path, "model")
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    with file:
        try:
            checked = not old_format or zipfile.is_zipfile(file)
            if checked and (damaged := zipfile.ZipFile(file).testzip()):  # torch.load takes a changed byte in silence
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # damage to a zip file's headers shows as almost any exception
            if path.suffix.lower() not in (".pth", ".pt") and not zipfile.is_zipfile(file):
                raise InputError(f"{path}: is not a model; give a run folder, or a .pth file from one") from error
            if isinstance(error, pickle.UnpicklingError):
                raise InputError(f"{path}: holds objects other than tensors and plain values; not loaded") from error
            raise DamagedError(f"{path}: is damaged, or is not a checkpoint ({error})") from error


def load(path: Path) -> dict[str, Any]:
    return check(read(path), path)


def check(content: Any, path: Path, task: str | None = None) -> dict[str, Any]:
    """The content, if it is in a format of ours. `first_format` is the one in which its run began."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path}: has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade")
    if version is None or any(key not in content for key in KEYS):
        raise InputError(f"{path}: is not a Pentatrain checkpoint, which holds {', '.join(KEYS)}")
    if task and content.get("task") != task:
        raise InputError(f"{path}: is no model of train_{task}.py; it was trained by {content['script']}")
    return {"first_format": version} | content | {"config": _with_paths(content, path.with_name("config.yaml"))}


def _with_paths(content: dict[str, Any], config_file: Path) -> dict[str, Any]:
    """The stored settings, with the paths that `save` hid, if the file still lies in its run folder."""
    settings = dict(content["config"])
    with contextlib.suppress(OSError, yaml.YAMLError, AttributeError):
        for name, value in yaml.safe_load(config_file.read_bytes()).items():
            moved = name in content.get("may_change", ()) and paths.has_hidden(settings.get(name))
            if name in settings and (moved or settings[name] == paths.hidden(value)):
                settings[name] = value
    return settings


def load_weights(model: nn.Module, weights: dict[str, Tensor], origin: str | Path) -> None:
    """A strict load that names what does not fit, and refuses to squeeze different matrices into a tied one."""
    expected = model.state_dict(keep_vars=True)
    problems = [f"{name} is missing" for name in expected if name not in weights]
    problems += [f"{name} has no place" for name in weights if name not in expected]
    first_names: dict[int, str] = {}
    for name in (name for name in expected if name in weights):
        first = first_names.setdefault(id(expected[name]), name)
        if expected[name].shape != weights[name].shape:
            problems.append(f"{name} is {list(weights[name].shape)}, not {list(expected[name].shape)}")
        elif first != name and not torch.equal(weights[first], weights[name]):
            problems.append(f"{name} differs from {first}, to which it would be tied")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"{origin}: its weights do not fit this model: {'; '.join(problems[:3])}{more}")
    model.load_state_dict(weights)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The state dict on the CPU, so that plain `torch.load` opens it anywhere. Tied tensors stay one tensor."""
    return on_cpu(model.state_dict(keep_vars=True))


def on_cpu(value: Any, moved: dict[int, Tensor] | None = None) -> Any:
    """With every tensor in it on the CPU. `moved` remembers them, so that one with two names stays one."""
    moved = {} if moved is None else moved
    if isinstance(value, Tensor):
        if id(value) not in moved:
            moved[id(value)] = value.detach().cpu()
        return moved[id(value)]
    if isinstance(value, dict) and not isinstance(value, Counter):
        return {key: on_cpu(item, moved) for key, item in value.items()}
    return [on_cpu(item, moved) for item in value] if isinstance(value, list) else value
