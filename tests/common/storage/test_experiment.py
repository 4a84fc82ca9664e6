import shutil
from pathlib import Path

from helpers import ROOT, train, write

from common.storage import experiment


def test_source_holds_only_code_and_keeps_its_mode(monkeypatch):
    for folder in ("common", "tasks"):
        shutil.copytree(ROOT / folder, Path("clone", folder))
    for name in (".env", "token.txt", "private.py"):
        write(f"clone/tasks/nmt/{name}", ["SECRET = 1"]).chmod(0o600)
    monkeypatch.setattr(experiment, "ROOT", Path("clone").absolute())
    train("--max_steps 0")
    copied = {path.name: path.stat().st_mode & 0o777 for path in Path("run/source/tasks").rglob("*") if path.is_file()}
    assert copied["private.py"] == 0o600 and all(name.endswith(".py") for name in copied)
