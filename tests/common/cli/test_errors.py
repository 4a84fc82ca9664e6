import pytest

from common.cli.errors import InputError, require


def test_a_missing_library_gives_the_install_line():
    with pytest.raises(InputError, match=r"pip install.*\[nmt\]"):
        require("no_such_library", "nmt")
