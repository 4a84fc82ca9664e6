import functools
import itertools
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import imported, words, write

from common.cli import config, flags, roles, signals
from common.cli.errors import InputError, Interrupted, RunError
from common.data import cache
from common.storage import code, files


def parse(*arguments, flags_without_roles=True):
    parser = flags.Parser(None, ["train"])
    flag = parser.group("all")
    flag("--cache_dir", role=roles.FREE, default="cache")
    for name in ("LAUNCH", "FREE", "TRAINING", "VALIDATION", "MODEL", "DATA"):
        flag(f"--{name.lower()}_flag", role=getattr(roles, name))
    if flags_without_roles:
        flag("--no_role")
        flag("--several", nargs="+")
        flag("--label", reads=False)
        flag("--dump", writes=True)
        parser.add_argument("--plain")
    return config.parse(parser, words(arguments), "toy")


def numbers(builds=None, rows=200_000):
    def build(draft):
        if builds is not None:
            builds.append(1)
        for start in range(0, rows, 10_000):
            draft.append("numbers", np.arange(start, start + 10_000), chunk=1024)

    with cache.cached(parse(flags_without_roles=False), "numbers", [], build) as file:
        return file["numbers"][:]


@pytest.mark.parametrize("damage", ["half zeroed", "one byte", "cut", "seal", "memos", "times kept"])
def test_a_damaged_cache_is_built_again(damage, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_SECONDS", -1)
    builds = []
    numbers(builds), numbers(builds)
    assert len(builds) == 1
    (path,) = Path("cache").glob("*/data.h5")
    content, known = path.read_bytes(), cache.digest(path, Path("cache"))
    middle = len(content) // 2
    if damage == "memos":
        for memo in Path("cache/digests").iterdir():
            memo.write_text("")
    elif damage == "seal":
        path.with_suffix(".seal").write_bytes(b"\xff")
    else:
        rest = {"one byte": b"!" + content[middle + 1 :], "cut": b""}.get(damage, bytes(len(content) - middle))
        path.write_bytes(content[:middle] + rest)
        os.utime(path, ns=(0, 10**9))  # the clock may not have ticked since it was written
    if damage == "times kept":
        monkeypatch.setattr(cache, "digest", lambda *_: known)
    assert numbers(builds).tolist() == list(range(200_000))
    assert len(builds) == (1 if damage == "memos" else 2)


def test_a_prepared_cache_serves_when_nothing_can_be_written(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    numbers()
    monkeypatch.setattr(cache, "SETTLED_SECONDS", -1)
    monkeypatch.setattr(Path, "mkdir", refuse)
    monkeypatch.setattr(files, "atomic", refuse)
    assert len(numbers()) == 200_000
    with pytest.raises(InputError, match=r"not prepared.*--cache_dir"):
        cache.cached(parse(), "other", [], refuse)


@pytest.mark.parametrize("room", [2000, 48_000, 1_500_000])
def test_a_full_disk_gives_one_message_and_leaves_no_file(room, capfd):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(RunError, match="could not be written"):
            numbers()

    job = multiprocessing.get_context("fork").Process(target=fill)
    job.start(), job.join()
    assert job.exitcode == 0 and not capfd.readouterr().err
    assert not list(Path("cache").rglob("*.h5"))


def test_a_signal_while_hdf5_writes_ends_the_build_cleanly(capfd):
    def stopped(seconds):
        with signals.as_exceptions(), pytest.raises(Interrupted):
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGTERM))
            signal.setitimer(signal.ITIMER_REAL, seconds)
            numbers(rows=3 * 10**7)

    for milliseconds in range(20, 32):
        job = multiprocessing.get_context("fork").Process(target=stopped, args=(milliseconds / 1000,))
        job.start(), job.join()
        assert job.exitcode == 0, capfd.readouterr().err
    assert not list(Path("cache").rglob("*data.h5"))


def test_a_signal_that_only_ever_arrives_during_a_write_ends_the_build_too(monkeypatch):
    write_to_disk, writes = cache._Disk.write, itertools.count()

    @signals.shielded
    def signalled_write(disk, data):
        if next(writes) == 5:
            signal.raise_signal(signal.SIGTERM)
        return write_to_disk(disk, data)

    monkeypatch.setattr(cache._Disk, "write", signalled_write)
    monkeypatch.setattr(signals, "RETRY_SECONDS", 3600)
    with signals.as_exceptions(), pytest.raises(Interrupted):
        numbers(rows=3 * 10**6)
    assert not list(Path("cache").rglob("*data.h5"))


def key(*arguments, inputs=(), **options):
    return cache.key_for(parse(*arguments), inputs, numbers, **options)


def test_the_key_has_the_inputs_the_flags_of_the_data_and_those_without_a_role():
    for name in ("launch_flag", "free_flag", "training_flag", "validation_flag", "model_flag", "cache_dir"):
        assert key(f"--{name} 1") == key()
    assert len({key(), key(inputs=[1]), key("--data_flag 1"), key("--no_role 1"), key("--plain 1")}) == 5
    assert key("--data_flag 1", without=["data_flag"]) == key(without=["data_flag"])


@pytest.mark.parametrize("flag", ["--no_role", "--several other", "--plain", "--data_flag"])
def test_the_key_has_the_content_of_a_file_that_such_a_flag_names(flag):
    keys = [key(flag, write("stop_words", [word])) for word in ("a", "b", "a")]
    assert keys[0] == keys[2] != keys[1]


def test_and_so_when_that_flag_is_inherited():
    args = parse()
    config.inherit(args, {"no_role": "stop_words"}, ["no_role"])
    for word in ("a", "b"):
        write("stop_words", [word])
        assert cache.key_for(args, (), numbers) == key("--no_role stop_words")


@pytest.mark.parametrize("flag", ["--label", "--dump", "--training_flag"])
def test_but_not_of_a_file_that_is_no_input_of_the_data(flag):
    assert key(flag, write("notes", ["a"])) == key(flag, write("notes", ["b"]))


PROJECT = {
    "tasks/toy/data.py": """
import torch

def build(draft):
    from tasks.toy import text
    from common import logs
    return 1

@torch.no_grad()
def decorated(draft):
    pass
""",
    "tasks/toy/text.py": "import tasks.toy.data\nfrom common.data.lines import LIMIT\nSIZE = 1\n",
    "tasks/toy/scoring.py": "SIZE = 1\n",
    "common/data/lines.py": "LIMIT = 1\n",
    "common/logs.py": "LEVEL = 1\n",
}


@pytest.mark.parametrize("kind", ["plain", "partial", "decorated"])
@pytest.mark.parametrize(
    ("path", "old", "new", "counts"),
    [
        ("tasks/toy/data.py", "return 1", "return 2", True),
        ("tasks/toy/text.py", "1", "2", True),
        ("common/data/lines.py", "1", "2", True),
        ("tasks/toy/data.py", "return 1", "return (  1  )  # a comment\n", False),
        ("tasks/toy/data.py", "(draft):\n", "(draft):\n    'A docstring.'\n", False),
        ("tasks/toy/scoring.py", "1", "2", False),
        ("common/logs.py", "1", "2", False),
    ],
    ids=["own", "imported", "indirect", "comment", "docstring", "not imported", "not of data"],
)
def test_the_key_has_the_code_that_prepares_the_data(monkeypatch, kind, path, old, new, counts):
    monkeypatch.setattr(code, "ROOT", Path.cwd().resolve())
    for name, text in PROJECT.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    module = imported("tasks/toy/data.py")
    build = {"plain": module.build, "partial": functools.partial(module.build), "decorated": module.decorated}[kind]
    before = cache.key_for(parse(), (), build)
    Path(path).write_text(PROJECT[path].replace(old, new))
    os.utime(path, ns=(0, 10**9))  # the clock may not have ticked since it was written
    assert (cache.key_for(parse(), (), build) != before) == counts


def test_each_key_has_its_own_file_and_a_new_flag_is_named(monkeypatch):
    builds, messages = itertools.count(), []
    monkeypatch.setattr(cache.log, "info", lambda text, *values: messages.append(text % values))

    def build(draft):
        draft["build"] = next(builds)

    def opened(arguments):
        with cache.cached(parse(arguments), "toy", [], build) as file:
            return file["build"][()]

    assert [opened(f"--no_role {value}") for value in (1, 2, 1)] == [0, 1, 0]
    assert len(messages) == 2 and "--no_role" in messages[0] and "--data_flag" not in messages[0]


def test_a_file_that_nfs_lists_but_still_takes_for_missing_is_waited_for(monkeypatch):
    path = Path("made/data.h5")
    path.parent.mkdir()
    cache.write(path, Path("cache"), lambda draft: draft.create_dataset("x", data=[1]))
    path.with_suffix(".seal").rename("unseen")
    monkeypatch.setattr(cache.os, "listdir", lambda _: ["data.h5", "data.seal"])
    monkeypatch.setattr(cache.time, "sleep", lambda _: Path("unseen").rename(path.with_suffix(".seal")))
    assert cache.open_sound(path, Path("cache"))["x"][0] == 1
