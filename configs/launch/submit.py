"""What a wrapper does when it is run by hand: take a snapshot of the code and config, then queue that snapshot.

The job's folder has `code/`, `job.json` (what to run), the logs, and for each task a record of its launches.
"""

import argparse
import importlib.util
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
OWN_CODE = ".py", ".yaml", ".yml"
# cron starts with almost no environment. Nothing that may hold a secret is stored.
KEPT_FOR_CRON = (
    "PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "HF_HOME",
    "HF_HUB_OFFLINE", "WANDB_MODE", "WANDB_PROJECT",
)  # fmt: skip


def make_parser(wrapper: Path) -> argparse.ArgumentParser:
    options = "options" if wrapper.stem == "cron" else "options, and those of sbatch"
    parser = argparse.ArgumentParser(wrapper.name, f"%(prog)s [{options}] -- SCRIPT [its flags]", allow_abbrev=False)
    parser.add_argument("--jobs_dir", type=Path, default="jobs", help="where snapshots and logs go [jobs]")
    if wrapper.stem == "cron":
        parser.add_argument("--minutes", type=float, required=True, help="budget of each launch")
        parser.add_argument("--processes", type=int, default=1, help="more than 1 start under torchrun [1]")
        parser.add_argument("--at", default="0 22 * * *", help="when, in crontab's five fields [0 22 * * *]")
    else:
        parser.add_argument("--seeds", default="", help="makes an array: seeds, with commas between")
        parser.add_argument("--configs", default="", help="makes an array: configs, with commas between")
    return parser


def snapshot(script: Path, job: Path) -> Path:
    """The script's copy, beside copies of all that it imports."""
    root = script.parent if (script.parent / "common").is_dir() and (script.parent / "tasks").is_dir() else ROOT
    for source in (root / "common", root / "tasks", (root if (root / "configs/launch").is_dir() else ROOT) / "configs"):
        shutil.copytree(source, job / "code" / source.name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for module in {script, *script.parent.glob("*.py")} - {script.with_name("__init__.py")}:
        shutil.copy(module, job / "code")
    return job / "code" / script.name


def frozen(arguments: list[str], folder: Path) -> list[str]:
    """With each config or Python file that they name replaced by a copy of the same name."""
    found: list[str] = []
    for number, (before, word) in enumerate(itertools.pairwise(["", *arguments])):
        flag, sign, value = word.partition("=") if word.startswith("--") else ("", "", word)
        if os.path.isfile(value) and ("--config" in (before, flag) or value.lower().endswith(OWN_CODE)):
            if Path(value).name == "config.yaml" and Path(value).with_name("status.json").exists():
                found[:0] = ["--run_dir", str(Path(value).parent)]  # the copy would not know where its run now is
            (folder / str(number)).mkdir(parents=True)
            value = str(shutil.copy(value, folder / str(number)))
        found.append(flag + sign + value)
    return found


def tasks_of(seeds: str, configs: str) -> list[tuple[str, list[str]]]:
    """For each task of an array, the name of its run folder and its own flags."""
    each_config = [(Path(each).stem, ["--config", each]) for each in configs.split(",") if each]
    each_seed = [(f"seed-{each.strip()}", ["--seed", each.strip()]) for each in seeds.split(",") if each]
    chosen = itertools.product(*filter(None, (each_config, each_seed)))
    return [("-".join(name for name, _ in own), [word for _, flags in own for word in flags]) for own in chosen]


def main() -> int:
    wrapper, words = Path(sys.argv[1]).absolute(), sys.argv[2:]
    parser = make_parser(wrapper)
    cut = words.index("--") if "--" in words else len(words) if words and words[0].startswith("-") else 0
    args, for_sbatch = parser.parse_known_args(words[:cut])
    name, *arguments = words[cut + ("--" in words) :] or [""]
    script, is_cron = next((x for x in (Path(name).absolute(), ROOT / name) if x.is_file()), None), "minutes" in args
    tasks = [("", [])] if is_cron else tasks_of(args.seeds, args.configs)
    for broken, message in [
        (not script, f"no such script: {name!r}; name it after `--`"),
        (
            not importlib.util.find_spec("torch"),
            f"{sys.executable} has no torch; activate its environment, or set PYTHON",
        ),
        (is_cron and for_sbatch, f"unknown option {' '.join(for_sbatch)}"),
        (is_cron and not (args.minutes > 0 and args.processes > 0), "--minutes and --processes must be above 0"),
        (not is_cron and not shutil.which("sbatch"), "there is no sbatch on this machine"),
        (wrapper.stem == "array" and not tasks[0][0], "give --seeds, --configs or both"),
        (any(each.startswith(("-a", "--array")) for each in for_sbatch), "make an array with --seeds or --configs"),
        (
            not is_cron and args.configs and any(word.partition("=")[0] == "--config" for word in arguments),
            "a run has one config: give --configs, or the script's --config",
        ),
        (len(dict(tasks)) < len(tasks), "two tasks would share a run folder; give each config a name of its own"),
    ]:
        if broken:
            parser.error(message)
    assert script

    args.jobs_dir.mkdir(parents=True, exist_ok=True)
    job = Path(
        tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{script.stem}-", dir=args.jobs_dir)
    ).absolute()
    copy, arguments = snapshot(script, job), frozen(arguments, job / "given")
    described: dict[str, Any] = {
        "folder": os.getcwd(),
        "tasks": [
            {"name": own, "command": [str(copy), *arguments, *frozen(flags, job / f"given-{number}")]}
            for number, (own, flags) in enumerate(tasks)
        ],
    }
    if is_cron:
        described["cron"] = {
            "minutes": args.minutes,
            "env": {x: os.environ[x] for x in KEPT_FOR_CRON if x in os.environ},
        }
    (job / "job.json").write_text(json.dumps(described, indent=1))
    print(f"snapshot and logs: {job}", file=sys.stderr)
    if is_cron:
        torchrun = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc_per_node {args.processes}"
        launcher = [sys.executable, *(torchrun.split() if args.processes > 1 else [])]
        line = shlex.join([sys.executable, str(job / "code/configs/launch/watch.py"), str(job), *launcher])
        print(args.at, line.replace("%", "\\%"))  # cron ends a command at a bare %, and drops this backslash
        return 0
    is_array = bool(tasks[0][0])
    log = f"{str(job).replace('%', '%%')}/slurm-{'%A_%a' if is_array else '%j'}.log"
    options = [f"--job-name={script.stem}", f"--output={log}", *[f"--array=0-{len(tasks) - 1}"] * is_array]
    return subprocess.call(["sbatch", *options, *for_sbatch, str(wrapper), "--queued", sys.executable, str(job)])


if __name__ == "__main__":
    sys.exit(main())
