"""What a wrapper does when it is run by hand: take a snapshot of the code and config, then queue that snapshot.

The job's folder has `code/`, `job.json` (what to run), the logs, and for each task a record of its launches.
"""

import argparse
import hashlib
import importlib.util
import itertools
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
LONGEST_NAME = 200  # of a folder
MOST_POINTS = 10_000
OWN_CODE = ".py", ".yaml", ".yml"
# cron starts with almost no environment. Nothing that may hold a secret is stored.
KEPT_FOR_CRON = (
    "PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "HF_HOME",
    "HF_HUB_CACHE", "XDG_CACHE_HOME", "HF_HUB_OFFLINE", "TORCHINDUCTOR_CACHE_DIR", "WANDB_MODE", "WANDB_PROJECT",
)  # fmt: skip
CORES_PER_GPU = 4  # SLURM's own default is one core for a task, however many GPUs that has
GPU_OPTION = re.compile(r"(^|\s)(-G|--gpus|--gres[= ]\S*gpu)")
CORE_OPTION = re.compile(r"(^|\s)(-c|--cpus-per-|--mincpus|--exclusive)")
CRON_TIME = re.compile(r"([\w*/,-]+\s+){4}[\w*/,-]+|@(hourly|daily|midnight|weekly|monthly|yearly|annually|reboot)")
# Run in the snapshot, so that a mistyped flag shows now and not when the job starts.
FLAG_CHECK = """
import json, os, runpy, sys
script, commands = sys.argv[1], json.load(sys.stdin)
sys.path.insert(0, os.path.dirname(script))
parse_args = runpy.run_path(script)["parse_args"]
try:
    for arguments in commands:
        parse_args(arguments)
except ValueError as error:
    sys.exit(str(error))
"""


def add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    grid_help = "a flag of the script's and its values, as in `--grid lr 0.001 0.01`; repeat it for each flag"
    parser.add_argument("--grid", nargs="+", action="append", default=[], metavar=("FLAG", "VALUE"), help=grid_help)
    parser.add_argument("--seeds", default="", help="seeds to run each point with, with commas between")
    parser.add_argument("--configs", default="", help="configs to run each point with, with commas between")
    parser.add_argument("--jobs_dir", type=Path, default="jobs", help="where snapshots and logs go [jobs]")


def make_parser(wrapper: Path) -> argparse.ArgumentParser:
    options = "options" if wrapper.stem == "cron" else "options, and those of sbatch"
    parser = argparse.ArgumentParser(wrapper.name, f"%(prog)s [{options}] -- SCRIPT [its flags]", allow_abbrev=False)
    if wrapper.stem == "cron":
        parser.add_argument("--minutes", type=float, required=True, help="budget of each launch")
        parser.add_argument("--processes", type=int, default=1, help="more than 1 start under torchrun [1]")
        parser.add_argument("--at", type=cron_time, default="22:00", help="HH:MM, or crontab's five fields [22:00]")
        parser.add_argument("--jobs_dir", type=Path, default="jobs", help="where snapshots and logs go [jobs]")
        parser.set_defaults(grid=[], seeds="", configs="")
    else:
        add_sweep_flags(parser)
    if wrapper.stem in ("srun", "multi_node"):
        srun_help = "options of srun, as in --srun='--cpu-bind=cores --mpi=none'"
        parser.add_argument("--srun", type=shlex.split, action="extend", help=srun_help)
    parser.set_defaults(srun=[])
    return parser


def cron_time(text: str) -> str:
    if clock := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", text):
        return f"{int(clock[2])} {int(clock[1])} * * *"
    if not CRON_TIME.fullmatch(text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is no time such as 22:00, nor five fields such as '0 22 * * 1-5'")
    numbers = (re.findall(r"(?<![/\d])\d+", field) for field in text.split())  # but for the steps after a slash
    allowed = range(60), range(24), range(1, 32), range(1, 13), range(8)
    if any(int(number) not in span for field, span in zip(numbers, allowed, strict=False) for number in field):
        raise argparse.ArgumentTypeError(f"{text!r} is out of range; the fields are minute, hour, day, month, weekday")
    return " ".join(text.split())


def split_command(words: list[str]) -> tuple[list[str], list[str]]:
    """The wrapper's options, and the script with its flags."""
    if "--" in words:
        return words[: words.index("--")], words[words.index("--") + 1 :]
    return (words, []) if words and words[0].startswith("-") else ([], words)


def snapshot(script: Path, job: Path) -> Path:
    """The script's copy, beside copies of all that it imports."""
    root = script.parent if (script.parent / "common").is_dir() and (script.parent / "tasks").is_dir() else ROOT
    for source in (root / "common", root / "tasks", (root if (root / "configs/launch").is_dir() else ROOT) / "configs"):
        shutil.copytree(source, job / "code" / source.name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for module in {script, *script.parent.glob("*.py")} - {script.with_name("__init__.py")}:
        shutil.copy(module, job / "code")
    if (root / "commit.txt").exists():
        shutil.copy(root / "commit.txt", job / "code")
    elif (root / ".git").exists() and shutil.which("git"):
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        (job / "code/commit.txt").write_bytes(subprocess.run(describe, cwd=root, capture_output=True).stdout)
    return job / "code" / script.name


def frozen(arguments: list[str], folder: Path) -> list[str]:
    """With each config or Python file that they name replaced by a copy of the same name."""
    words: list[str] = []
    for number, (before, word) in enumerate(itertools.pairwise(["", *arguments])):
        flag, sign, value = word.partition("=") if word.startswith("--") else ("", "", word)
        if os.path.isfile(value) and ("--config" in (before, flag) or value.lower().endswith(OWN_CODE)):
            if Path(value).name == "config.yaml" and Path(value).with_name("status.json").exists():
                words[:0] = ["--run_dir", str(Path(value).parent)]  # the copy would not know where its run now is
            (folder / str(number)).mkdir(parents=True)
            value = str(shutil.copy(value, folder / str(number)))
        words.append(flag + sign + value)
    return words


class Choice(NamedTuple):
    """One value of one axis of a grid, or one point of it."""

    name: str
    words: list[str]  # for the script


def grid_choice(flag: str, value: str) -> Choice:
    """A value with spaces is several, as `--nlayer` takes, unless it is a path."""
    words = [f"--{flag}", *value.split()] if " " in value and not os.path.exists(value) else [f"--{flag}={value}"]
    shown = Path(value).stem if flag == "config" else value
    return Choice(f"{quoted(flag)}={quoted(shown)}", words)


def quoted(text: str) -> str:
    return urllib.parse.quote(text, safe="+")


def points_of(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Choice]:
    """For each point, the name of its run folder and its own flags. Without a grid there is one, with neither."""
    configs = [Choice(Path(name).stem, ["--config", name]) for name in args.configs.split(",") if name]
    seeds = [Choice(f"seed-{seed.strip()}", ["--seed", seed.strip()]) for seed in args.seeds.split(",") if seed]
    swept = [flag for flag, *_ in args.grid] + (["seed"] if seeds else [])
    for flag, *values in args.grid:
        if not values or flag == "run_dir" or (flag != "config" and swept.count(flag) > 1):
            parser.error(
                f"--grid {flag}: name each flag once, with its values, as in --grid lr 0.001 0.01; not run_dir"
            )
    axes = [[grid_choice(flag, value) for value in values] for flag, *values in args.grid]
    axes += [axis for axis in (configs, seeds) if axis]
    if math.prod(map(len, axes)) > MOST_POINTS:
        parser.error(f"this grid has {math.prod(map(len, axes)):,} points, and the limit is {MOST_POINTS:,}")
    points = []
    for choices in itertools.product(*axes):
        name = ("," if args.grid else "-").join(choice.name for choice in choices)
        if len(name) > LONGEST_NAME:
            name = f"{name[: LONGEST_NAME - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        points.append(Choice(name, [word for choice in choices for word in choice.words]))
    if len({point.name.lower() for point in points}) < len(points):
        parser.error("two tasks would share a run folder; give each value once, and each config a name of its own")
    return points


def flag_problem(commands: list[Any]) -> str:
    """What the script says against these command lines, if it is one of ours or a copy of one."""
    script = commands[0][0]
    if b"\ndef parse_args(argv" not in Path(script).read_bytes():
        return ""
    arguments = json.dumps([command[1:] for command in commands])
    check = subprocess.run([sys.executable, "-c", FLAG_CHECK, script], input=arguments, capture_output=True, text=True)
    return (check.stderr.strip() or f"exit status {check.returncode}") if check.returncode else ""


def core_options(wrapper: Path, for_sbatch: list[str]) -> list[str]:
    """Cores for each GPU, unless the command line or the wrapper's own #SBATCH lines ask for some."""
    own_lines = [line for line in wrapper.read_text().splitlines() if line.startswith("#SBATCH")]
    options = " ".join([*own_lines, *for_sbatch])
    return [f"--cpus-per-gpu={CORES_PER_GPU}"] if GPU_OPTION.search(options) and not CORE_OPTION.search(options) else []


def make_job(parser: argparse.ArgumentParser, args: argparse.Namespace, command: list[str]) -> Path:
    """The job's folder, with the snapshot and job.json."""
    name, *arguments = command or [""]
    bundled = ROOT / f"{name.replace('-', '_').removesuffix('.py')}.py"  # also as the installed `train-nmt`
    script = next((path for path in (Path(name).absolute(), bundled) if path.is_file()), None)
    if not script:
        parser.error(f"no such script: {name!r}; name it after `--`")
    if not importlib.util.find_spec("torch"):
        parser.error(f"{sys.executable} has no torch; activate its environment, or set PYTHON")
    points = points_of(parser, args)

    args.jobs_dir.mkdir(parents=True, exist_ok=True)
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{script.stem}-"
    job = Path(tempfile.mkdtemp(prefix=prefix, dir=args.jobs_dir)).absolute()
    shared_words = [str(snapshot(script, job)), *frozen(arguments, job / "given")]
    tasks = [
        {"name": point.name, "command": [*shared_words, *frozen(point.words, job / f"given-{number}")]}
        for number, point in enumerate(points)
    ]
    if problem := flag_problem([task["command"] for task in tasks]):
        shutil.rmtree(job)
        parser.exit(2, f"{parser.prog}: error: {script.name}: {problem}\n")
    described: dict[str, Any] = {"folder": os.getcwd(), "tasks": tasks}
    if "minutes" in args:
        environment = {name: os.environ[name] for name in KEPT_FOR_CRON if name in os.environ}
        described["cron"] = {"minutes": args.minutes, "env": environment}
    (job / "job.json").write_text(json.dumps(described, indent=1))
    print(f"snapshot and logs: {job}", file=sys.stderr)
    return job


def cron_line(job: Path, args: argparse.Namespace) -> str:
    launcher = [sys.executable]
    if args.processes > 1:
        torchrun = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc_per_node {args.processes}"
        launcher += torchrun.split()
    line = shlex.join([sys.executable, str(job / "code/configs/launch/watch.py"), str(job), *launcher])
    return f"{args.at} " + line.replace("%", "\\%")  # cron ends a command at a bare %, and drops this backslash


def main(wrapper: Path, words: list[str]) -> int:
    parser = make_parser(wrapper)
    options, command = split_command(words)
    args, for_sbatch = parser.parse_known_args(options)
    if wrapper.stem == "cron":
        if for_sbatch:
            parser.error(f"unknown option {' '.join(for_sbatch)}")
        if not (args.minutes > 0 and args.processes > 0):
            parser.error("--minutes and --processes must be above 0")
        print(cron_line(make_job(parser, args, command), args))
        return 0

    points = points_of(parser, args)
    is_array = bool(points[0].name)
    if not shutil.which("sbatch"):
        parser.error("there is no sbatch on this machine")
    if wrapper.stem == "array" and not is_array:
        parser.error("give --seeds, --configs or --grid")
    if any(option.startswith(("-a", "--array")) for option in for_sbatch):
        parser.error("make an array with --seeds, --configs or --grid")
    job = make_job(parser, args, command)
    log = f"{str(job).replace('%', '%%')}/slurm-{'%A_%a' if is_array else '%j'}.log"
    sbatch = ["sbatch", f"--job-name={Path(command[0]).stem}", f"--output={log}"]
    if is_array:
        sbatch.append(f"--array=0-{len(points) - 1}")
    sbatch += [*core_options(wrapper, for_sbatch), *for_sbatch]
    return subprocess.call([*sbatch, str(wrapper), "--queued", sys.executable, str(job), *args.srun])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
