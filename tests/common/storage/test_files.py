from pathlib import Path

import pytest

from common.data import lines
from common.storage import files


@pytest.mark.parametrize("name", ["out", "out.GZ", "out.bz2", "out.xz", "out.zst"])
def test_an_output_reads_back_and_keeps_the_mode_of_the_file_it_replaces(name):
    Path(name).touch(0o600)
    with files.open_output(name) as file:
        file.write("café\n")
        assert {path.stat().st_mode & 0o777 for path in Path().iterdir()} == {0o600}
    assert list(lines.read_lines(name)) == ["café"] and Path(name).stat().st_mode & 0o777 == 0o600
    assert (Path(name).read_bytes() == "café\n".encode()) == (name == "out")
