import shutil
import socket
from pathlib import Path

import caption_helpers
import huggingface_hub.constants
import mrp_helpers
import pytest
import torch

from common.cli.errors import InputError
from common.data import pretrained
from tasks.caption import backbone
from tasks.mrp import encoders

COMMIT = "a" * 40


@pytest.mark.parametrize("revision", ["", f"@{COMMIT}"])
@pytest.mark.parametrize(
    ("make", "fetch"),
    [
        (lambda: caption_helpers.backbone_folder("resnet"), lambda name: backbone.fetch(name, 2)),
        (lambda: mrp_helpers.encoder_folder("roberta"), lambda name: encoders.fetch(name)[0]),
    ],
    ids=["backbone", "encoder"],
)
def test_a_downloaded_model_is_used_without_asking_the_hub_and_its_revision_is_kept(make, fetch, revision, monkeypatch):
    shutil.copytree(make(), f"hub/models--some--model/snapshots/{COMMIT}")
    Path("hub/models--some--model/refs").mkdir()
    Path("hub/models--some--model/refs/main").write_text("b" * 40 if revision else COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it looked for a host"))
    assert fetch(f"some/model{revision}")["revision"] == COMMIT


@pytest.mark.parametrize("kind", ["vit_mae", "siglip2", "blip"])
def test_a_backbone_that_gives_no_steady_grid_is_refused_for_that_reason(kind):
    with pytest.raises(InputError, match=f"{kind}.* ResNet") as refusal:
        backbone.fetch(caption_helpers.backbone_folder(kind), 2)
    assert "network" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "camembert", "electra"])
def test_a_full_mask_gives_what_transformers_own_does(kind):
    network = pretrained.rebuild({"model_type": kind, "vocab_size": 9, **encoders.SCRATCH_SHAPE}, "mrp").eval()
    ids, real = torch.randint(2, 9, (2, 5)), torch.arange(5) < torch.tensor([[5], [2]])
    assert encoders.takes_full_mask(network.config)
    ours, theirs = (network(input_ids=ids, attention_mask=mask)[0][real] for mask in (real[:, None, None], real.long()))
    torch.testing.assert_close(ours, theirs)
