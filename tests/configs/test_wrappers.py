"""The wrappers in configs/launch: in cron's bare environment, under a real SLURM, and on two network namespaces."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import helpers
import pytest
import torch
from helpers import ROOT, assert_same_run, status, stored, wait_for
from modes import MODES, log, run

# In its first launch, waits at step 3 for a signal.
WAITING = (
    "while state.step == 3 and not run.step_at_launch and not run._signals.received: __import__('time').sleep(0.1)\n"
)


@pytest.fixture(autouse=True)
def in_awkward_folder(in_empty_folder, monkeypatch):
    Path("my 100% 'own' work").mkdir()
    monkeypatch.chdir("my 100% 'own' work")
    Path("launches.log").touch()


def edited(mode, line=WAITING):
    """A copy of the script with this line just before its loop asks whether to stop."""
    check = re.search(r"^( +).*run\.must_stop\(.*\n", mode.script.read_text(), re.MULTILINE)
    return helpers.edited_script("my idea.py", (check[0], check[1] + line + check[0]), script=mode.script)


def submit(wrapper, options, *arguments, prefix=()):
    argv = [*prefix, ROOT / "configs/launch" / wrapper, *options.split(), "--", *helpers.words(arguments)]
    done = subprocess.run(argv, capture_output=True, text=True, env=os.environ | {"PYTHON": sys.executable})
    return helpers.Result(done.returncode, done.stdout, done.stderr)


def nightly(*arguments, options="--minutes=1e-9"):
    """The command of the crontab line, as cron hands it to the shell."""
    (line,) = submit("cron.sh", options, *arguments).lines
    assert line.startswith("0 22 * * * ") and line.count("%") == line.count("\\%")
    return ["/bin/sh", "-c", line.removeprefix("0 22 * * * ").replace("\\%", "%")]


def night(command):
    done = subprocess.run(command, capture_output=True, text=True, env={}, cwd="/")
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_cron_runs_its_snapshot_quietly_night_after_night():
    mode = MODES["seq2seq"]
    script, config = edited(mode, "pass\n"), helpers.write("my config.yaml", ["clip_grad_norm: 2"])
    flags = mode.flags.replace("--run_dir run", "--dump_path dump"), "--max_steps 2 --num_workers 0 --resume restart"
    command = nightly(script, *flags, "--config", config, options="--minutes=1e-9 --processes=2")
    script.write_text("broken"), config.write_text("broken")
    for step, state in [(1, "paused"), (2, "finished"), (2, "finished")]:
        assert night(command) == (0, "")
        (folder,) = Path("dump").glob("*/*")
        assert (status(folder)["state"], stored(folder)["step"], status(folder)["launch"]["processes"]) == (
            state,
            step,
            2,
        )
    assert stored(folder)["config"]["clip_grad_norm"] == 2


@pytest.mark.slow
def test_cron_goes_on_with_a_run_that_was_moved():
    helpers.train("--max_steps 1", run="a")
    Path("a").rename("b")
    assert night(nightly(helpers.SCRIPT, "--config b/config.yaml --max_steps 2")) == (0, "")
    assert stored("b")["step"] == 2 and not Path("a").exists()


@pytest.mark.slow
def test_cron_does_not_overlap_with_itself_and_stops_on_a_signal():
    mode = MODES["nmt"]
    command = nightly(edited(mode), mode.flags, options="--minutes=60")
    command[-1] = f"exec {command[-1]}"
    with helpers.started(command, env={}) as job:
        wait_for(lambda: helpers.last_step() >= 2)
        assert night(command) == (0, "") and job.poll() is None
        job.terminate()
        assert job.wait(120) == 0 and status()["state"] == "interrupted"


def test_cron_speaks_up_about_a_failure_and_gives_up_after_three():
    command = nightly(helpers.write("fails.py", ["print(open('count', 'a').write('x'), 'out of luck'); exit(1)"]))
    for number in range(5):
        code, mail = night(command)
        assert code == 1 and ("out of luck" if number < 3 else "no progress in 3 launches") in mail
    assert Path("count").read_text() == "xxx"


def test_a_bad_submission_is_refused():
    assert submit("cron.sh", "--minutes=5", "missing.py").refused("missing.py")
    assert submit("cron.sh", "--minutes=5 --gpus=1", "train_nmt.py").refused("--gpus=1")
    for when in ("25:00", "0 22 * *", "0 24 * * *"):
        argv = [ROOT / "configs/launch/cron.sh", "--minutes=5", "--at", when, "--", "train_nmt.py"]
        assert "--at" in subprocess.run(argv, capture_output=True, text=True).stderr.splitlines()[-1]
    assert not Path("jobs").exists()


@pytest.mark.slow
def test_flags_are_checked_at_once_and_the_hubs_cache_is_remembered(monkeypatch):
    assert submit("cron.sh", "--minutes=5", "train_nmt.py --nonsense").refused("--nonsense")
    assert submit("cron.sh", "--minutes=5", "train_nmt.py --config missing.yaml").refused("missing.yaml")
    assert not list(Path("jobs").iterdir())
    monkeypatch.setenv("HF_HUB_CACHE", "/models")
    assert submit("cron.sh", "--minutes=5 --at=3:07", "train-nmt --config demo").out.startswith("7 3 * * * ")
    assert '"HF_HUB_CACHE": "/models"' in next(Path("jobs").glob("*/job.json")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("import os, time; os.kill(os.getpid(), 9) if world.rank else time.sleep(99)", "process 1 was killed"),
        ("1 / (1 - world.rank)", "process 1 failed: ZeroDivisionError"),
        ("args.data_dir = 'missing'", "error: "),
    ],
    ids=["killed", "raises", "refused"],
)
def test_crons_mail_names_the_cause_in_any_process(fault, cause):
    line = "        checkpoint_io.migrate(run.saved)\n"
    script = helpers.edited_script("faulty.py", (line, f"{line}        {fault}\n"))
    code, mail = night(nightly(script, MODES["nmt"].flags, options="--minutes=9 --processes=2"))
    assert code == 1 and cause in mail and "ChildFailedError" not in mail, mail
    assert status()["state"] == "failed" and cause in Path("run/train.log").read_text()


@contextlib.contextmanager
def namespace(name):
    """Yields the prefix that runs a command in a network of its own."""
    if not hasattr(os, "geteuid") or os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    name = f"pentatrain-{name}-{os.getpid()}"
    if (made := subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)).returncode:
        pytest.skip(f"no network namespace can be made here: {made.stderr}")
    prefix = ["nsenter", f"--net=/run/netns/{name}"]  # `ip netns exec` would hide the cgroups that slurmd looks for
    try:
        subprocess.run([*prefix, "ip", "link", "set", "lo", "up"], check=True)
        yield prefix
    finally:
        for pid in subprocess.check_output(["ip", "netns", "pids", name]).split():  # all were started by these tests
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), 9)
        subprocess.run(["ip", "netns", "delete", name], check=True)


class Slurm:
    def __init__(self, prefix):
        self.prefix = prefix

    def __call__(self, command):
        return subprocess.run([*self.prefix, *command.split()], capture_output=True, text=True).stdout

    def submit(self, wrapper, options, *arguments):
        return submit(wrapper, f"--parsable {options}", *arguments, prefix=self.prefix).lines[0]

    def job(self, name):
        return dict(each.partition("=")[::2] for each in self(f"scontrol show job -o {name}").split())

    def wait(self, name, condition):
        deadline = time.monotonic() + 400
        while not condition(job := self.job(name)):
            over = job.get("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
            assert not over and time.monotonic() < deadline, (job, self.logs())
            if job.get("Reason") == "BeginTime":  # a requeued job is held for two minutes
                time.sleep(3)  # in the second of the requeue, slurmd would take its credential for the revoked one
                self(f"scontrol update JobId={name} StartTime=now")
            time.sleep(0.5)
        return job

    def end_of(self, name):
        job = self.wait(name, lambda job: job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
        return job["JobState"], int(job["Restarts"])

    def logs(self):
        return "".join(path.read_text() for path in Path("jobs").glob("*/slurm-*.log"))


@pytest.fixture(scope="module")
def slurm():
    if lacking := [each for each in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(each)]:
        pytest.skip(f"SLURM is not installed: there is no {lacking[0]}")
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,  # a socket's path must be short
        namespace("slurm") as prefix,
    ):
        host = socket.gethostname().split(".")[0]
        settings = f"""ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmUser=root
            AuthInfo=socket={folder}/munge.sock
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny ProctrackType=proctrack/linuxproc TaskPlugin=task/none
            SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides MpiDefault=none
            GresTypes=gpu
            ReturnToService=2 KillWait=120 MessageTimeout=60 SchedulerParameters=batch_sched_delay=0,sched_interval=1
            StateSaveLocation={folder} SlurmdSpoolDir={folder}/spool SlurmctldPidFile={folder}/1.pid
            SlurmdPidFile={folder}/2.pid SlurmctldLogFile={folder}/1.log SlurmdLogFile={folder}/2.log"""
        nodes = [
            f"NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:2 State=UNKNOWN",
            "PartitionName=main Nodes=localhost Default=YES State=UP",
        ]
        Path(folder, "spool").mkdir()
        helpers.write(f"{folder}/gres.conf", [f"Name=gpu File=/dev/{name}" for name in ("zero", "full")])  # fake GPUs
        conf = helpers.write(f"{folder}/slurm.conf", [*settings.split(), *nodes])
        cluster = Slurm([*prefix, "env", f"SLURM_CONF={conf}", "GLOO_SOCKET_IFNAME=lo"])
        munge = " ".join(f"--{each}-file={folder}/munge.{each}" for each in ("key", "pid", "log", "seed"))
        for command in (
            "ip address add 127.0.0.2/8 dev lo",  # SLURM's resolver wants an address other than 127.0.0.1
            f"mungekey -c -k {folder}/munge.key",
            f"munged --force --socket={folder}/munge.sock {munge}",
            "slurmctld",
            "slurmd -N localhost",
        ):
            done = subprocess.run([*cluster.prefix, *command.split()], stdin=subprocess.DEVNULL)
            assert not done.returncode, "".join(path.read_text() for path in Path(folder).glob("*.log"))
        deadline = time.monotonic() + 120
        while cluster("sinfo -h -o %T").strip() != "idle":
            assert time.monotonic() < deadline, "".join(path.read_text() for path in Path(folder).glob("*.log"))
            time.sleep(0.5)
        yield cluster


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("wrapper", "options", "name", "stop"),
    [
        ("one_node.sh", "--cpus-per-task=2 --time=10 --signal=B:USR1@560", "nmt", None),  # SLURM's own timed signal
        ("multi_node.sh", "--cpus-per-task=2", "caption", "scancel --batch --signal=USR1"),
        ("srun.sh", "--ntasks=2", "sl", "scancel --batch --signal=USR1"),
        ("srun.sh", "--ntasks=2", "seq2seq", "scontrol requeue"),  # as pre-emption does
    ],
)
def test_a_job_saves_requeues_and_ends_as_an_unbroken_one(slurm, wrapper, options, name, stop, record_property):
    record_property("faults", 1)
    mode = MODES[name]
    assert run(mode, "--run_dir unbroken", processes=2) == [0, 0], log()
    job = slurm.submit(wrapper, options, script := edited(mode), mode.flags)
    script.write_text("broken")
    if stop:
        slurm.wait(job, lambda _: helpers.last_step() >= 2)
        slurm(f"{stop} {job}")
    state, restarts = slurm.end_of(job)
    assert state == "COMPLETED" and restarts >= 1, slurm.logs()
    assert status()["launch"]["processes"] == 2
    assert_same_run("run", "unbroken")


@pytest.mark.cluster
def test_each_task_of_an_array_has_its_own_folder_and_requeues_alone(slurm):
    mode = MODES["mrp"]
    config = helpers.write("small.yaml", ["focal: false"])
    job = slurm.submit("array.sh", f"--seeds=4,5 --configs={config}", edited(mode), mode.flags, "--max_steps 6")
    folders = [f"run/small-seed-{seed}" for seed in (4, 5)]
    slurm.wait(f"{job}_1", lambda _: min(map(helpers.last_step, folders)) >= 2)
    slurm(f"scancel --batch --signal=USR1 {job}_1")
    assert slurm.end_of(f"{job}_1") == ("COMPLETED", 1), slurm.logs()
    assert status(folders[0])["state"] == "running"
    slurm(f"scancel {job}_0")
    assert slurm.end_of(f"{job}_0") == ("CANCELLED", 0), slurm.logs()
    assert [(stored(x)["config"]["seed"], stored(x)["step"], status(x)["state"]) for x in folders] == [
        (4, 3, "interrupted"),
        (5, 6, "finished"),
    ]


@pytest.mark.cluster
def test_a_job_that_fails_or_makes_no_progress_is_not_requeued(slurm):
    stuck = helpers.write(
        "stuck.py", ["import os, signal", "os.system('scancel --batch --signal=USR1 $SLURM_JOB_ID')", "signal.pause()"]
    )
    jobs = slurm.submit("srun.sh", "", stuck), slurm.submit("one_node.sh", "", "train_nmt.py --data_dir nonsense")
    assert [slurm.end_of(each) for each in jobs] == [("FAILED", 2), ("FAILED", 0)], slurm.logs()
    assert "no progress in 3 launches" in slurm.logs() and "error: " in slurm.logs()


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("wrapper", "options", "cores"),
    [
        ("one_node.sh", "--gpus=2", 8),
        ("multi_node.sh", "--nodes=1 --gpus-per-node=2 --srun=--job-name=passed", 8),
        ("multi_node.sh", "--gres=gpu:2 --cpus-per-task=6 --srun=--job-name=passed", 6),
        ("srun.sh", "--ntasks=2 --gpus-per-task=1 --srun=--job-name=passed", 8),
    ],
)
def test_each_gpu_gets_a_process_that_has_cores_and_sees_the_other_gpu(slurm, wrapper, options, cores):
    report = helpers.write(
        "report.py",
        ["import json, os", "json.dump(dict(os.environ), open(f'seen-{os.getpid()}', 'w'))"],
    )
    assert slurm.end_of(slurm.submit(wrapper, options, report)) == ("COMPLETED", 0), slurm.logs()
    seen = [json.loads(path.read_text()) for path in Path().glob("seen-*")]
    assert sorted(each.get("LOCAL_RANK", each["SLURM_LOCALID"]) for each in seen) == ["0", "1"]
    for environment in seen:
        assert (environment["CUDA_VISIBLE_DEVICES"], int(environment["SLURM_CPUS_ON_NODE"])) == ("0,1", cores)
        assert (environment["SLURM_JOB_NAME"] == "passed") == ("--srun" in options)
        assert int(environment["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) > 150


@pytest.mark.cluster
def test_a_job_whose_gpus_cannot_be_used_fails_and_is_not_requeued(slurm):
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU can be used")
    assert slurm.end_of(slurm.submit("one_node.sh", "--gpus=1", "train_nmt.py --config demo")) == ("FAILED", 0)
    assert "PyTorch can use no GPU" in slurm.logs()


@pytest.mark.cluster
def test_two_network_namespaces_give_the_result_of_one_node():
    mode = MODES["nmt"]
    assert run(mode, "--run_dir one", processes=2) == [0, 0], log()
    with namespace("0") as first, namespace("1") as second, contextlib.ExitStack() as stack:
        wire = f"ip link add wire type veth peer name wire netns {Path(second[-1]).name}"
        subprocess.run([*first, *wire.split()], check=True)
        nodes = []
        for rank, prefix in enumerate((first, second)):
            for command in (f"ip address add 192.0.2.{rank + 1}/24 dev wire", "ip link set wire up"):
                subprocess.run([*prefix, *command.split()], check=True)
        for rank, prefix in enumerate((first, second)):
            meeting = "--master_addr 192.0.2.1 --master_port 29500"
            torchrun = f"-m torch.distributed.run --nnodes 2 --node_rank {rank} {meeting}"
            argv = [
                *prefix,
                sys.executable,
                *helpers.words([torchrun, mode.script, mode.flags, f"--cache_dir node{rank}"]),
            ]
            nodes.append(stack.enter_context(helpers.started(argv, env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"})))
        assert [each.wait(400) for each in nodes] == [0, 0], log()
    assert_same_run("run", "one")
