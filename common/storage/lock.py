"""A lock that holds on NFS and Lustre, and that a crashed owner does not leave behind.

It is a folder of numbered claims, of which the highest counts. Claims are made with O_EXCL, so only one contender
gets each number. The owner rewrites its claim every second. A claim is void once it is released, its process is
known to be gone, or it has been watched standing still; no two clocks are ever compared.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 60.0
POLL_SECONDS = 0.1


class BusyError(Exception):
    """Another living process holds the lock; the message says which."""


class Lock:
    def __init__(self, folder: Path) -> None:
        """Take the lock, or raise BusyError."""
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._owner = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pid_space": _pid_space(),
            "started": _start_time(os.getpid()),
            "folder": folder.stat().st_ino,
            "token": uuid.uuid4().hex,
        }
        while not self._claim():
            pass
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def held(self) -> bool:
        """False if this process was frozen for so long that another took over."""
        token = self._owner["token"]  # a claim that cannot be read just now is no proof of a takeover
        return self._highest() == self._number and self._read(self._number).get("token", token) == token

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        self._write(beat=-1)

    def _claim(self) -> bool:
        latest = self._highest()
        if latest and (owner := self._living_owner(latest)):
            raise BusyError(f"process {owner.get('pid')} on {owner.get('host')}")
        self._number = latest + 1
        try:
            (self.folder / str(self._number)).touch(exist_ok=False)
        except FileExistsError:
            return False
        self._write(beat=0)
        if self._highest() != self._number:
            return False
        (self.folder / str(latest)).unlink(missing_ok=True)
        return True

    def _living_owner(self, number: int) -> dict[str, Any] | None:
        first = self._read(number)
        if first.get("beat") == -1:
            return None
        if self._owner["pid_space"] and first.get("pid_space") == self._owner["pid_space"]:
            copied = first["folder"] != self._owner["folder"]
            return first if not copied and _start_time(first["pid"]) == first["started"] else None
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline and self._highest() == number:
            time.sleep(POLL_SECONDS)
            if (claim := self._read(number)) != first:
                return None if claim.get("beat", -1) == -1 else claim
        return None

    def _highest(self) -> int:
        return max((int(name) for name in os.listdir(self.folder) if name.isdecimal()), default=0)

    def _read(self, number: int) -> dict[str, Any]:
        try:
            return json.loads((self.folder / str(number)).read_bytes())
        except (OSError, ValueError):
            return {}

    def _write(self, beat: int) -> None:
        # In place and at a fixed length, so that it needs no new block on a full disk.
        with contextlib.suppress(OSError), (self.folder / str(self._number)).open("r+b") as file:
            file.write(json.dumps({**self._owner, "beat": beat}).ljust(512).encode())

    def _beat(self) -> None:
        beat = 0
        while not self._released.wait(BEAT_SECONDS):
            beat += 1
            self._write(beat)


def _pid_space() -> str | None:
    """Equal for two processes only if a process id means the same to both."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with its id. None if it is gone or a zombie."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]
