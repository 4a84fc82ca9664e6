"""The installed package, and the promise that an experiment is one file."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import ROOT, edited_script, records, status


def run(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command_runs_the_demo(origin):
    shutil.copytree(ROOT, "project", ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "cache"))
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./project")
        source = next(Path("dist").glob("*.whl"))
    else:
        for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *arguments.split(), cwd="project")
        head = run("git", "rev-parse", "HEAD", cwd="project").stdout.strip()
        source = f"git+{Path('project').absolute().as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", source)
    shutil.rmtree("project")
    (site,) = Path("env/lib").glob("*/site-packages")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["pentatrain"]
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # spares installing torch again

    env = os.environ | {"PATH": f"{Path('env/bin').absolute()}{os.pathsep}{os.environ['PATH']}"}
    first = run("train-nmt", "--config", "demo", "--max_steps", 5, env=env)
    assert "| train-nmt predict" in first.stderr
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc_per_node 2 --no-python"
    run(sys.executable, *torchrun.split(), "train-nmt", "--config", "demo", "--max_steps", 200, env=env)
    assert status("runs/train_nmt/demo")["launch"]["processes"] == 2
    assert records("runs/train_nmt/demo")[-1]["bleu"] > 80
    run("train-seq2seq", "--config", "demo", "--max_steps", 2, "--eval_size", 2, "--interactive", env=env)
    assert Path("runs/train_seq2seq/demo/Encoder_initial_emb_0.html").exists()
    assert (
        "train-sl predict" in run("train-sl", "--config", "demo", "--demo_games", 2, "--max_steps", 2, env=env).stderr
    )
    assert (
        "train-caption predict"
        in run("train-caption", "--config=demo", "--demo_scenes=20", "--max_steps=2", env=env).stderr
    )
    assert (
        "| train-mrp predict"
        in run("train-mrp", "--config=demo", "--demo_sentences=20", "--max_steps=2", env=env).stderr
    )
    commit = run("train-nmt", "--version", env=env).stdout.split()[-1]
    assert commit == (head if origin == "git" else "unknown")
    run("train-mrp", "copy", "my_idea", env=env)
    assert run(sys.executable, "my_idea/train_mrp.py", "--version").stdout.split()[-1] == commit
    run(
        "train-sweep",
        *["--grid", "seed", "1", "--", "train-nmt", "--config", "demo", "--max_steps", "1", "--run_dir", "swept"],
        env=env,
    )
    assert status("swept/seed=1")["state"] == "finished"
    assert "train_sl.py" in run("train-compare", "runs", env=env).stdout
    notebook = "from pentatrain import train_nmt as t; print(t.predict(t.load('runs/train_nmt/demo'), ['', ' ']))"
    assert run("env/bin/python", "-c", notebook).stdout == "['', '']\n"


@pytest.mark.slow
def test_an_editable_install_runs_the_clone():
    shutil.copytree(ROOT, "project", ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "cache"))
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", "-e", "./project")
    (site,) = Path("env/lib").glob("*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    script = Path("project/train_nmt.py")
    edited_script(script, ("Transformer translation,", "My own idea,"), script=script)
    assert "My own idea," in run("env/bin/train-nmt", "--help").stdout


def test_importing_loading_and_predicting_touch_nothing(trained):
    code = f"""
import os, signal, sys, torch
sys.argv, sys.path[0] = ["notebook", "--nonsense"], {str(ROOT)!r}
def state():
    handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)]
    return handlers, torch.get_rng_state().tolist(), torch.distributed.is_initialized(), os.listdir()
before = state()
import train_nmt
print(len(train_nmt.predict(train_nmt.load({str(trained)!r}, "cpu"), ["the dog"])), state() == before)
"""
    assert run(sys.executable, "-c", code, env=os.environ | {"RANK": "1", "WORLD_SIZE": "2"}).stdout == "1 True\n"
