import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.cli.errors import InputError
from common.storage import checkpoints

CONTENT = {"script": "train_nmt.py", "config": {}, "step": 1, "model": {"w": torch.arange(99.0)}}


@given(st.integers(0, 10**6), st.booleans())
def test_a_damaged_checkpoint_is_never_misread(place, truncate):
    checkpoints.save(Path("c.pth"), CONTENT)
    content = bytearray(Path("c.pth").read_bytes())
    content[place % len(content)] ^= 0x10
    Path("c.pth").write_bytes(content[: place % len(content)] if truncate else content)
    try:
        assert torch.equal(checkpoints.load(Path("c.pth"))["model"]["w"], CONTENT["model"]["w"])
    except checkpoints.DamagedError as error:
        assert "c.pth" in str(error)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_foreign_files_are_refused_and_run_no_code():
    for content, message in [
        (CONTENT | {"format_version": 1, "extra": MakesAFolder()}, "not loaded"),
        (CONTENT | {"format_version": checkpoints.FORMAT_VERSION + 1}, "upgrade"),
        ({"w": torch.ones(1)}, "not a Pentatrain checkpoint"),
    ]:
        torch.save(content, "c.pth")
        with pytest.raises(InputError, match=message):
            checkpoints.load(Path("c.pth"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["mybot.py", "model.safetensors"])
def test_a_file_of_another_kind_is_not_called_damaged(name):
    Path(name).write_text("def orders(game): ...")
    with pytest.raises(InputError, match="is not a model"):
        checkpoints.load(Path(name))


def test_state_that_could_not_be_loaded_is_not_saved():
    with pytest.raises(TypeError, match="Path"):
        checkpoints.save(Path("c.pth"), CONTENT | {"extra": Path()})
    assert not os.listdir()
