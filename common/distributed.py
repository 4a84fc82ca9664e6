"""Process set-up under python, torchrun or srun, and the few collectives that the scripts need."""

import contextlib
import importlib
import io
import os
import pickle
import re
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from common import devices
from common.cli.errors import RunError
from common.cli.peers import Peers
from common.logs import log

T = TypeVar("T")
TIMEOUT = timedelta(minutes=30)


@dataclass
class World:
    """This process among all those of the launch. Every process must make the same calls in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    store: dist.Store | None = None
    stop_requested: Callable[[], bool] = lambda: False  # by a signal, within `Run.interruptible`
    peers: Peers | None = None
    _turns: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up in place. CPU tensors go through gloo, so they never wait for a GPU."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum_by_name(self, counts: Mapping[str, float]) -> dict[str, float]:
        """Add up numbers on the host. A process need not have every name."""
        totals: dict[str, float] = {}
        for local_counts in self.gather({name: float(count) for name, count in counts.items()}):
            for name, count in local_counts.items():
                totals[name] = totals.get(name, 0.0) + count
        return totals

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors the values that they have in the first process."""
        for tensor in tensors if self.size > 1 else ():
            received = tensor.detach().contiguous()
            if received.numel():
                dist.broadcast(received.view(-1).view(torch.uint8), 0)  # gloo lacks some dtypes
            if not tensor.is_contiguous():
                tensor.detach().copy_(received)

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """The others enter the block once the first process has left it. They poll, so no time limit applies."""
        self._turns += 1
        key = f"turn/{self._turns}"
        try:
            while self.store and not self.is_main and not self.store.check([key]):
                time.sleep(0.05)
        except dist.DistError as error:
            raise RunError("the first process has ended; its message says why") from error
        yield
        if self.store and self.is_main:
            self.store.set(key, "done")

    def on_main(self, work: Callable[[], T]) -> T:
        """Do the work in the first process alone; all get its result."""
        with self.main_first():
            result: Any = work() if self.is_main else None
        if self.size == 1:
            return result
        # Tensors travel by themselves: in a pickle, a checkpoint would take several times its size in each process.
        sender = _WithoutTensors(pickled := io.BytesIO())
        sender.dump(result)
        outline: list[Any] = [pickled.getvalue(), [tensor.detach().to("meta") for tensor in sender.tensors]]
        dist.broadcast_object_list(outline)
        if self.is_main:
            self.broadcast(sender.tensors)
            return result
        receiver = _WithTensors(outline[0], [torch.empty_like(tensor, device="cpu") for tensor in outline[1]])
        self.broadcast(receiver.tensors)
        return receiver.load()

    def root_cause(self, error: BaseException) -> BaseException:
        """This process's error; or if that only follows from the end of another process, one that names the cause."""
        return self.peers.root_cause(error) if self.peers else error


class _WithoutTensors(pickle.Pickler):
    """Sets the tensors aside, and writes their numbers in their place."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[Tensor, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is Tensor and value.is_cpu and value.layout == torch.strided:
            return self.tensors.setdefault(value, len(self.tensors))
        return None


class _WithTensors(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self.tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self.tensors[number]


def placement() -> tuple[int, int, int]:
    """(rank, number of processes, rank on this node). A batch script's own SLURM_NTASKS starts no processes."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env:
        return int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env.get("SLURM_LOCALID", 0))
    return 0, 1, 0


@contextlib.contextmanager
def launch(device_name: str, precision: str = "fp32", deterministic: bool = False) -> Iterator[World]:
    """Set up this process and join the others."""
    rank, size, local_rank = placement()
    _check_launcher()
    world = World(devices.pick_device(device_name, local_rank), rank, size)
    with devices.configured(world.device, precision, deterministic):
        if size > 1:
            world.store = _join(rank, size, world.device)
            world.peers = Peers(world.store, rank, world.gather((socket.gethostname(), os.getpid())))
        try:
            yield world
        except BaseException as error:
            if (cause := world.root_cause(error)) is not error:
                raise cause from None
            raise
    if size > 1:  # not after a failure, when peers may be stuck in a collective that only our exit ends
        dist.destroy_process_group()


def _check_launcher() -> None:
    """torchrun serves its store before it starts a worker. If it has died since, we would wait for half an hour."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and placement()[1] > 1:
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))).close()
        except ConnectionRefusedError as error:
            raise RunError("torchrun ended before this process had started") from error


def first_host(node_list: str) -> str:
    """The first name in a SLURM list such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[([^-,\]]+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _join(rank: int, size: int, device: torch.device) -> dist.Store:
    # Optimisers import this module later. Its default arguments would then hold on to the group, whose threads would
    # outlive `destroy_process_group` and now and then abort the exit of a run that had finished.
    importlib.import_module("torch.distributed.nn.functional")
    env = os.environ
    if "RANK" not in env:  # srun names no meeting point
        step = int(env["SLURM_JOB_ID"]) * 31 + int(env.get("SLURM_STEP_ID", 0))
        env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
        env.setdefault("MASTER_PORT", str(15000 + step % 15000))
        log.info("waiting for %d SLURM tasks at %s:%s", size, env["MASTER_ADDR"], env["MASTER_PORT"])
        if device.type == "cpu" and "OMP_NUM_THREADS" not in env:
            torch.set_num_threads(int(env.get("SLURM_CPUS_PER_TASK", 1)))
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=TIMEOUT))
    # torchrun's store outlives a restart, and would hand out the addresses of the dead attempt.
    store = dist.PrefixStore(_attempt(store, rank, size), store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    return store


def _attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that all processes of this attempt agree on; torchrun's restart count can differ between nodes.

    Each process posts a fresh token, and the first one answers whatever tokens it finds until all have replied.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", token)
        name = store.get(f"answer/{token}").decode()
        store.add(f"joined/{name}", 1)
        return name
    while store.add(f"joined/{token}", 0) < size - 1:
        for peer in range(1, size):
            store.set(f"answer/{store.get(f'hello/{peer}').decode()}", token)
        time.sleep(0.02)
    return token
