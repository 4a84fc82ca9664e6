import json
import os
import time
from pathlib import Path

import pytest

from common.storage import lock


def test_a_lock_has_one_owner():
    first = lock.Lock(Path("lock"))
    with pytest.raises(lock.BusyError, match=str(os.getpid())):
        lock.Lock(Path("lock"))
    first.release()
    second = lock.Lock(Path("lock"))
    assert second.held() and not first.held()
    second.release()


def test_an_owner_on_another_host_holds_the_lock_only_while_its_heart_beats(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_pid_space", lambda: str(time.monotonic_ns()))
    first = lock.Lock(Path("lock"))
    with pytest.raises(lock.BusyError):
        lock.Lock(Path("lock"))
    first.release()
    Path("lock/1").write_text(json.dumps({"pid_space": "elsewhere", "beat": 7}))
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.3)
    second = lock.Lock(Path("lock"))
    assert second.held()
    second.release()
