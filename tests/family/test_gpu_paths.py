"""What can be checked of a GPU's code paths without one."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import operators
import pytest
import torch
from helpers import ROOT, assert_same_run
from modes import CASES, MODES, WAITS, WITH_AUTOCAST
from torch.utils._pytree import tree_leaves, tree_map_only

import train_caption
from common import attention, devices, gradients, loading


@pytest.fixture(autouse=True)
def own_words_at_once(request, monkeypatch):
    if "own words" in request.node.name:
        monkeypatch.setattr(train_caption, "scheduled_sampling_prob", lambda *_: 0.5)


@pytest.mark.parametrize("name", CASES)
def test_an_update_stays_on_the_device_and_waits_as_documented(name):
    assert operators.count_waits(CASES[name].module, CASES[name].flags.split()) == WAITS.get(name, 0)


def cast(policy, operator, *arguments, **options):
    floats = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    dtype = {"LOWER_PRECISION_FP": torch.get_autocast_dtype("cpu")}.get(policy, torch.float32)
    if policy == "PROMOTE":
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in floats], torch.bfloat16)
    with torch.autocast("cpu", enabled=False):
        eligible = torch.float32, torch.bfloat16
        arguments = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.dtype in eligible else x, arguments)
        return operator(*arguments, **options)


@contextlib.contextmanager
def cudas_autocast():
    """The CPU casts by CUDA's lists, which are read from torch's own header."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    kernels = dict.fromkeys(
        torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU"), torch.library.fallthrough_kernel
    )
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        macro = re.search(rf"#define AT_FORALL_{policy}\(_\)((.*\\\n)*.*)", header)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", macro):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernels[operator.name()] = functools.partial(cast, policy, operator)
    for name in ("lstm.data", "lstm.input", "gru.data", "gru.input", "binary_cross_entropy"):
        kernels[f"aten::{name}"] = lambda *_, name=name: pytest.fail(f"{name} is not safe under CUDA's autocast")
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            if name.startswith("aten::"):
                library.impl(name, kernel, "AutocastCPU")
        yield


def test_cudas_lists_replace_the_cpus():
    def dtypes():
        with torch.autocast("cpu", torch.bfloat16):
            product = torch.ones(2, 2) @ torch.ones(2, 2)
            return product.dtype, product.softmax(0).dtype, torch.layer_norm(product, [2]).dtype

    with cudas_autocast():
        assert dtypes() == (torch.bfloat16, torch.float32, torch.float32)
    assert dtypes() == (torch.bfloat16,) * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_AUTOCAST)
def test_under_cudas_autocast_gradients_follow_fp32_and_search_runs(name, monkeypatch):
    mode, updates = WITH_AUTOCAST[name], []

    def note_gradients(model, _):
        updates.append({key: x.grad.clone() for key, x in model.named_parameters() if x.grad is not None})

    monkeypatch.setattr(gradients, "all_reduce", note_gradients)
    if "--self_critical_after 0" in mode.flags:  # the same samples in both precisions
        monkeypatch.setattr(train_caption, "draw", lambda probs, uniform: (uniform * 7).long())
    mode.train(mode.no_noise, "--max_steps 1 --run_dir exact")
    exact = updates[0]
    updates.clear()
    monkeypatch.setattr(attention, "LONGEST_PLAIN_ATTENTION", 0)
    monkeypatch.setitem(train_caption.WORDS_BETWEEN_LOOKS, "cpu", train_caption.WORDS_BETWEEN_LOOKS["cuda"])
    with cudas_autocast():
        mode.train(mode.no_noise, "--max_steps 2 --precision bf16")
        assert mode.module.predict(mode.module.load("run", precision="bf16"), [mode.item()])
    assert updates[0].keys() == exact.keys()
    ours, reference = (torch.cat([x.flatten() for x in grads.values()]) for grads in (updates[0], exact))
    assert 0 < (ours - reference).norm() < (0.3 if name == "mrp" else 0.1) * reference.norm()  # matchings may differ


@pytest.mark.parametrize("name", ["nmt", "sl", "caption", "mrp"])
def test_batches_that_are_built_ahead_give_the_same_run(name, monkeypatch):
    mode, threads = MODES[name], []
    mode.train("--max_steps 9 --run_dir plain --deterministic")
    make_batches = mode.module.make_batches
    monkeypatch.setattr(loading, "AHEAD_ON", {"cpu"})
    monkeypatch.setattr(
        mode.module, "make_batches", lambda *words: threads.append(threading.current_thread()) or make_batches(*words)
    )
    mode.train("--max_steps 9 --deterministic")
    assert 1 <= threads.count(threading.main_thread()) <= (5 if name == "nmt" else 1) and len(threads) >= 9
    assert_same_run("run", "plain")
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), {"nmt": 2, "seq2seq": 2, "sl": 24, "caption": 16, "mrp": 14}.items())
def test_new_lengths_do_not_recompile(name, most, monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(devices, "_compiled", functools.cache(devices._compiled.__wrapped__))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=name != "sl"))
    MODES[name].train("--compile")
    assert 1 <= len(graphs) <= most  # for 24 updates; a size of 1 needs a graph of its own


@pytest.mark.slow
def test_the_gpu_report_times_what_it_can_and_says_what_it_could_not():
    report = [sys.executable, ROOT / "benchmarks/gpu_report.py", "seq2seq"]
    if not torch.cuda.is_available():
        assert "sees no GPU" in subprocess.run(report, capture_output=True, text=True).stderr
    flags = "--device cpu --no_tests --minutes 3 -- --n_enc_layers 1 --n_dec_layers 1"
    without_compiler = {"TORCH_COMPILE_DISABLE": "1"} | os.environ
    assert subprocess.run([*report, *flags.split()], env=without_compiler).returncode == 0
    cells = Path("gpu-report.md").read_text().splitlines()[-1].split(" | ")
    assert all(float(cells[index].replace(",", "").rstrip("%")) > 0 for index in (2, 5)) and "not run" in cells[-1]
