"""The verb `copy`: a script with all that it needs, in a folder of its own that no upgrade touches."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from common.cli.errors import InputError
from common.storage import code, files


def copy(script: Path, task: str, words: Sequence[str]) -> Path:
    """`words` are those after the verb. Returns the script's copy."""
    if len(words) != 1 or words[0].startswith("-"):
        raise InputError("copy takes one new folder, as in: copy my_idea")
    folder = Path(words[0])
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: is there already; name a new folder")
    source = code.read_source(script, task)
    for configs in (code.ROOT / "configs" / task, code.ROOT / "configs/launch"):
        for path in filter(Path.is_file, configs.glob("[!.]*")):
            source[str(path.relative_to(code.ROOT))] = code.CodeFile.read(path)
    files.make_folder(folder)
    try:
        code.write_files(source, folder)
        (folder / code.COMMIT_FILE).write_text(f"{code.commit() or ''}\n")
    except BaseException:  # half a copy would run on with the wrong code, or not at all
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder / script.name
