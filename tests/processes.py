"""Checking that processes have ended."""

import time
from contextlib import suppress

import psutil


def assert_ended(pids, seconds=30):
    """A process that lives on is killed, so that a failed test leaves nothing behind."""
    deadline = time.monotonic() + seconds
    while (living := [pid for pid in pids if _lives(pid)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in living:
        psutil.Process(pid).kill()
    assert not living


def _lives(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE  # a container's init may never reap an orphan
    return False
