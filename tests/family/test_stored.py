"""Run folders of earlier releases, which every later one must resume and predict from.

`PYTHONPATH=.:tests python tests/family/test_stored.py` adds those of the present format. None is ever replaced.
"""

import json
import os
import tarfile
import tempfile
from pathlib import Path

import helpers
import pytest
import torch
from modes import MODES

from common.storage import checkpoints

FOLDER = helpers.ROOT / "tests" / "stored"
SMALL = {
    "sl": "--inter_emb_size 2 --prev_order_emb_size 1 --order_emb_size 1 --lstm_size 2",
    "mrp": "--char_embedding false",
}
KEPT = "checkpoint.pth", "best.pth", "config.yaml", "metrics.jsonl"


def answers(mode):
    """Less what changes by the day."""
    found = mode.module.predict(mode.module.load("run"), [mode.item()])
    plain = json.loads(json.dumps(found, default=str))
    return [
        {key: value for key, value in each.items() if key != "time"} if isinstance(each, dict) else each
        for each in plain
    ]


@pytest.fixture(params=sorted(FOLDER.glob("*.tar.xz")), ids=lambda path: path.name.split(".")[0])
def mode(request):
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="data")
    return MODES[request.param.name.split("-")[0]]


def test_every_script_has_a_stored_run_of_the_present_format():
    assert all((FOLDER / f"{name}-{checkpoints.FORMAT_VERSION}.tar.xz").exists() for name in MODES)


def test_it_predicts_as_it_did_and_resumes(mode):
    recorded = json.loads(Path("answers.json").read_text(), parse_float=lambda x: pytest.approx(float(x), abs=0.0052))
    assert answers(mode) == recorded  # some were recorded to two decimals
    before, step = helpers.records(), helpers.stored()["step"]
    result = helpers.call("--config run/config.yaml --resume force --max_steps", step + 2, main=mode.module.main)
    assert result.status == 0 and f"at step {step}" in result.err, result.err
    assert helpers.stored()["step"] == step + 2 and helpers.records()[: len(before)] == before


def test_a_newer_format_is_refused(mode):
    for name in ("checkpoint.pth", "best.pth"):
        torch.save(helpers.stored(name=name) | {"format_version": checkpoints.FORMAT_VERSION + 1}, Path("run", name))
    for flags in ("--config run/config.yaml --resume force", "eval --model run"):
        assert helpers.call(flags, main=mode.module.main).refused("has format", "upgrade")


if __name__ == "__main__":
    for name, own in MODES.items():
        if not (path := FOLDER / f"{name}-{checkpoints.FORMAT_VERSION}.tar.xz").exists():
            os.chdir(tempfile.mkdtemp())
            own.train(SMALL.get(name, ""), "--max_steps 7")
            Path("answers.json").write_text(json.dumps(answers(own)))
            with tarfile.open(path, "w:xz") as archive:
                for each in ("answers.json", *(f"run/{kept}" for kept in KEPT)):
                    if Path(each).exists():
                        archive.add(
                            each,
                            filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False),
                        )
