import contextlib
import importlib.util
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

import train_nmt
from common.storage import records as stored_records
from tasks.nmt import vocabulary

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = ROOT / "train_nmt.py"
DATA = Path(os.environ.get("PENTATRAIN_DATA", ROOT.parent / "shared" / "data"))
CPU = torch.device("cpu")
SHAPE = "--isize 32 --ff_hsize 48 --nhead 2 --nlayer 1 --device cpu"
TINY = (
    f"{SHAPE} --demo_pairs 400 --vocab_size 280 --share_emb --max_tokens_gpu 150 --tokens_optm 250 --optimizer muon "
    "--lr 0.005 --warm_step 10 --batch_report 5 --dev_beam_size 0"
)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def lines(self):
        assert self.status == 0, self.err
        return self.out.split("\n")[:-1]

    def refused(self, *phrases):
        assert self.status == 2 and "Traceback" not in self.err, self.err
        message = self.err.strip().splitlines()[-1]
        assert all(phrase in message for phrase in phrases), message
        return True


def words(arguments):
    """Strings are split at spaces; paths and numbers stay whole."""
    return [word for each in arguments for word in (each.split() if isinstance(each, str) else [str(each)])]


def call(*arguments, main=train_nmt.main):
    """The command, run in this process, which saves its start-up time."""
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(words(arguments))
    out.seek(0)
    return Result(status, out.read(), err.getvalue())


def train(*arguments, run="run"):
    result = call(TINY, "--run_dir", Path(run), *arguments)
    assert result.status == 0, result.err
    return result


def command(*arguments, processes=1, script=SCRIPT):
    launcher = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc_per_node {processes}"
    return [sys.executable, *(launcher.split() if processes > 1 else []), str(script), *words(arguments)]


def launch(*arguments, stdin="", **options):
    """The command, in real processes."""
    done = subprocess.run(
        command(*arguments, **options),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=900,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    return Result(done.returncode, done.stdout, done.stderr)


@contextlib.contextmanager
def started(argv, **options):
    with open("launches.log", "a") as log, subprocess.Popen(argv, stderr=log, start_new_session=True, **options) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, Path("launches.log").read_text()
        time.sleep(0.005)


def status(run="run"):
    return json.loads(Path(run, "status.json").read_text())


def records(run="run", having="step"):
    """Without timings."""
    found = stored_records.read_records(Path(run, "metrics.jsonl"))
    return [
        {key: value for key, value in each.items() if not key.endswith("_per_second")}
        for each in found
        if having in each
    ]


def last_step(run="run"):
    return max((record["step"] for record in records(run)), default=-1)


def stored(run="run", name="checkpoint.pth"):
    return torch.load(Path(run, name), weights_only=True)


def assert_same_run(one, other):
    """Bit for bit: every model file, and the records."""
    names = {path.name for path in Path(one).glob("*.pth")} - {"checkpoint.prev.pth"}
    assert names == {path.name for path in Path(other).glob("*.pth")} - {"checkpoint.prev.pth"}
    for name in names:
        assert stored(one, name)["step"] == stored(other, name)["step"]
        torch.testing.assert_close(stored(one, name)["model"], stored(other, name)["model"], rtol=0, atol=0)
    assert records(one) == records(other)


def write(name, lines):
    Path(name).write_bytes("".join(f"{line}\n" for line in lines).encode())
    return Path(name)


def parse(*arguments):
    return train_nmt.parse_args(words(arguments))


def random_model(flags="", size=20, forbidden=(), seed=0):
    known = vocabulary.of_words([f"w{index}" for index in range(4, size)], "words", use_unk=True)
    known.forbidden = list(forbidden)
    torch.manual_seed(seed)
    return train_nmt.Transformer(train_nmt.finalize_args(parse(SHAPE, "--nlayer 2", flags), CPU), [known, known]).eval()


def edited_script(name, *replacements, script=SCRIPT):
    source = script.read_text()
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(name).write_text(source)
    return Path(name)


def imported(path):
    """A script as a module, from its present text."""
    module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location(Path(path).stem, Path(path).absolute())
    )
    if not module.__name__.startswith("train_"):
        sys.modules[module.__name__] = module  # for pickle
    exec(compile(Path(path).read_text(), module.__file__, "exec"), vars(module))
    return module
