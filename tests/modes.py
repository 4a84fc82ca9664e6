"""Each script in its mode with the most state, and real processes of it that start without importing anything."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import caption_helpers
import helpers
import mrp_helpers
import pytest
import seq2seq_helpers
import sl_helpers
import torch
from PIL import Image
from tqdm import tqdm

import train_caption
import train_mrp
import train_nmt
import train_seq2seq
import train_sl
from tasks.nmt import demo as nmt_demo
from tasks.sl import demo as sl_demo


def parallel_text(size):
    source, target = nmt_demo.write(Path("text"), 300)
    helpers.write("in.src", Path(source).read_text().splitlines()[: 200 + size])
    helpers.write("in.tgt", Path(target).read_text().splitlines()[: 200 + size])
    return "--train_src in.src --train_tgt in.tgt"


def integers(size):
    return f"--train_data {helpers.write('in.csv', [f'{2 * x},{3 * x},{x}' for x in range(1, 20 + size)])}"


def game_file(size):
    game = Path(sl_demo.write_unseen(Path("games"), 1)).read_text()
    other = json.loads(game)
    other["phases"] = other["phases"][: 3 + size]
    return f"--skip_validation --train_set_path {helpers.write('in.jsonl', [json.dumps(other)])}"


def captions(size):
    rows = [f"{name},a nice photo" for name in caption_helpers.photos("photos", 4 + size)]
    return f"--images photos --captions {helpers.write('in.csv', rows)}"


def graph_file(size):
    return (
        f"--train_data {mrp_helpers.write_graphs('in.mrp', [mrp_helpers.made_up('amr', x) for x in range(6 + size)])}"
    )


class Mode(NamedTuple):
    module: ModuleType
    flags: str  # 24 updates with dropout, and a validation at least every 8
    no_noise: str
    awkward: str  # for three processes: a batch that does not divide, and less to validate on than one each
    other_setting: str
    own_data: Callable[[int], str]  # writes files whose content depends on the number, and gives their flags

    @property
    def script(self):
        return Path(self.module.__file__)

    def item(self):
        """Something to predict from."""
        return {
            "train_nmt": lambda: "the dog greets the farmer",
            "train_seq2seq": lambda: "12 18",
            "train_sl": lambda: pytest.importorskip("diplomacy").Game(game_id="game"),
            "train_caption": lambda: Image.new("RGB", (16, 16), "red"),
            "train_mrp": lambda: "The dog greets Ada.",
        }[self.module.__name__]()

    def call(self, *arguments):
        return helpers.call(self.flags, *arguments, main=self.module.main)

    def train(self, *arguments):
        result = self.call(*arguments)
        assert result.status == 0, result.err
        return result


LIMITS = "--max_steps 24 --run_dir run"
CAPTION = f"{caption_helpers.DEMO} {LIMITS} --max_epochs 9 --self_critical_after 1 --optim sgdm --rl_learning_rate 0.05"
MODES = {
    "nmt": Mode(
        train_nmt,
        f"{helpers.TINY} {LIMITS} --demo_pairs 150 --dss_ws 0.7 --dss_rm 0.3 "
        "--save_every 6 --num_checkpoint 2 --batch_report 2",
        "--drop 0",
        "--dev_size 2 --max_sentences_gpu 2 --tokens_optm 1",
        "--lr 0.5",
        parallel_text,
    ),
    "seq2seq": Mode(
        train_seq2seq,
        f"{seq2seq_helpers.TINY} {LIMITS} --max_epoch 9 --num_workers 1 --dropout 0.1 --report_loss_every 2",
        "--dropout 0 --num_workers 0",
        "--eval_size 2 --batch_size 5",
        "--batch_size 9",
        integers,
    ),
    "sl": Mode(
        train_sl,
        f"{sl_helpers.SHAPE} {sl_helpers.VARIANTS['joint']} {LIMITS} --shuffle_locs --encoder_dropout 0.1 "
        "--log_every 2 --demo_games 2 --batch_size 14 --epoch_max_batches 6",
        "--encoder_dropout 0",
        "--batch_size 8 --micro_batch 999",
        "--batch_size 9",
        game_file,
    ),
    "caption": Mode(
        train_caption,
        f"{CAPTION} --ppo --ppo_iters 2",
        "--drop_prob_lm 0",
        "--val_images_use 2 --batch_size 5",
        "--batch_size 9",
        captions,
    ),
    "mrp": Mode(
        train_mrp,
        f"{mrp_helpers.DEMO} {LIMITS} --epochs 9 --encoder_delay_steps 1",
        mrp_helpers.NO_DROPOUT,
        "--demo_sentences 20 --batch_size 1",
        "--batch_size 9",
        graph_file,
    ),
}
SCST = MODES["caption"]._replace(flags=CAPTION)
SL = MODES["sl"]
WAITS = {"mrp": 2}  # as in docs/speed.md: the matching, and GradNorm's losses and norms


def variant(name, flags):
    return MODES[name]._replace(flags=f"{MODES[name].flags} {flags}")


CASES = {
    **MODES,
    "nmt pre-norm": variant("nmt", "--computation_order v2 --optimizer muon --fused_loss false"),
    "seq2seq halting": variant("seq2seq", "--enc_loop_idx 0 --enc_loops 2 --enc_act --gated"),
    "seq2seq decoder": variant("seq2seq", "--architecture decoder_only --beam_size 2"),
    "sl lstm": SL._replace(flags=SL.flags.replace(sl_helpers.VARIANTS["joint"], "--tactics_size 4 --distance_bias")),
    "caption own words": variant("caption", "--word_gate false --scheduled_sampling_start 0 --beam_size 2"),
}
WITH_AUTOCAST = {
    **CASES,
    "seq2seq lstm": variant("seq2seq", "--lstm"),
    "seq2seq encoder": variant("seq2seq", "--architecture encoder_only"),
    "caption ppo": variant("caption", "--self_critical_after 0"),
    "caption scst": SCST._replace(flags=f"{SCST.flags} --self_critical_after 0"),
}


def assert_same_to_rounding(one, other):
    """The training losses, and the weights but for the few whose gradient is only noise, which Adam scales up."""
    for first, second in zip(
        helpers.records(one, "skipped_updates"), helpers.records(other, "skipped_updates"), strict=True
    ):
        losses = [key for key in first if key.endswith("loss")]
        assert [first[key] for key in losses] == pytest.approx([second[key] for key in losses], rel=5e-3, abs=1e-4)
    weights = [
        torch.cat([tensor.flatten() for tensor in helpers.stored(run)["model"].values()]) for run in (one, other)
    ]
    assert ((weights[0] - weights[1]).abs() > 1e-3).float().mean() < 0.01


def on_call(owner, name, action, first=1, last=None):
    """From now on, in this process, do something before those calls of a function."""
    original, calls = getattr(owner, name), iter(range(1, 1 << 60))

    def patched(*arguments, **options):
        if first <= next(calls) <= (last or first):
            action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, patched)


@contextlib.contextmanager
def forked(mode, *arguments, processes=1, fault=None):
    """Real processes of the command, as srun would start them. Each first calls `fault(rank)`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(processes)}

    def work(rank):
        os.setsid()
        tqdm.set_lock(threading.RLock())  # a killed process would keep the inherited one for ever
        os.environ.update(meeting | {"RANK": str(rank)} if processes > 1 else {})
        with open("launches.log", "a", buffering=1) as sys.stderr:
            sys.stdout = sys.stderr
            if fault:
                fault(rank)
            os._exit(mode.module.main(helpers.words([mode.flags, *arguments])))

    Path("launches.log").write_text("")
    jobs = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(processes)]
    try:
        for job in jobs:
            job.start()
        yield jobs
    finally:
        for job in jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.join()


def ended(jobs, seconds=240):
    helpers.wait_for(lambda: all(job.exitcode is not None for job in jobs), seconds)
    return [job.exitcode for job in jobs]


def run(mode, *arguments, **options):
    """Every process's exit status."""
    with forked(mode, *arguments, **options) as jobs:
        return ended(jobs)


def log():
    return Path("launches.log").read_text()


def stall(*_):
    Path("stalled").touch()
    time.sleep(600)
