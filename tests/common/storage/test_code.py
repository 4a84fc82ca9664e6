import shutil
from pathlib import Path

import pytest
from helpers import ROOT, train, write

from common.storage import code

SOURCE = 'def rate(step):\n    """Of an update."""\n    return min(step, 10) / 10\n'


def digest(text):
    return code.digests({"file.py": code.CodeFile(text.encode(), 0o644)})["file.py"]


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("    return", "\n    # The warm-up.\n    return", False),
        ("Of an update.", "From 0 to 1.", False),
        ("min(step, 10)", "min(\n        (step),\n        10,\n    )", False),
        ("\n", "\r\n", False),
        ("/ 10", "/ 10.0", True),
        ("/ 10", "// 10", True),
        ("(step, 10)", "(10, step)", True),
    ],
)
def test_only_the_syntax_tree_counts(old, new, counts):
    assert (digest(SOURCE) != digest(SOURCE.replace(old, new))) == counts


def test_source_holds_only_code_and_keeps_its_mode(monkeypatch):
    for folder in ("common", "tasks"):
        shutil.copytree(ROOT / folder, Path("clone", folder))
    for name in (".env", "token.txt", "private.py"):
        write(f"clone/tasks/nmt/{name}", ["SECRET = 1"]).chmod(0o600)
    monkeypatch.setattr(code, "ROOT", Path("clone").absolute())
    train("--max_steps 0")
    copied = {path.name: path.stat().st_mode & 0o777 for path in Path("run/source/tasks").rglob("*") if path.is_file()}
    assert copied["private.py"] == 0o600 and all(name.endswith(".py") for name in copied)
