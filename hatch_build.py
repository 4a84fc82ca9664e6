"""Adds the scripts to a wheel, and the commit to it and to a source archive, which have no repository to ask."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ScriptsAndCommit(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = tempfile.TemporaryDirectory()
        if version == "editable":  # which runs the clone itself
            return
        root = Path(self.root)
        commit_file = root / "commit.txt"  # a source archive has it
        if (root / ".git").exists():
            commit_file = Path(self.folder.name, "commit.txt")
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit_file.write_bytes(subprocess.run(command, cwd=root, capture_output=True).stdout)
        prefix = "pentatrain/" if self.target_name == "wheel" else ""
        for path in filter(Path.exists, [commit_file, *root.glob("train_*.py")]):
            build_data["force_include"][str(path)] = prefix + path.name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
