"""The supervisor of child processes."""

import ctypes
import os
import signal
import subprocess
import sys
from concurrent.futures import CancelledError
from contextlib import closing
from pathlib import Path
from threading import Event

import pytest

from attnlib._process import START_SECONDS, Child, ChildHung, ChildLost
from tests.processes import assert_ended

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


def serve(pipe):
    """Prints each request, and then does what it names."""
    while True:
        print(request := pipe.recv())
        if request == "fork":
            pipe.send(os.fork() or os.execv(sys.executable, SLEEP))
        elif request == "abort":
            os.abort()
        else:
            pipe.send(os.environ.get(request))


def hang_with_the_gil(pipe):
    pipe.send([os.getpid(), subprocess.Popen(SLEEP).pid])
    ctypes.PyDLL(None).sleep(600)


def test_a_crash_has_its_signal_and_last_output_and_takes_the_descendants_with_it(capfd):
    with closing(Child(serve, environment={"COLOUR": "red"})) as child:
        child.send("COLOUR")
        assert child.receive(START_SECONDS) == "red"
        child.send("fork")
        grandchild = child.receive(START_SECONDS)  # it holds the pipe open
        child.send("abort")
        with pytest.raises(ChildLost) as lost:
            child.receive(START_SECONDS)
    assert str(lost.value) == "it ended the process on SIGABRT, after printing: abort"
    assert_ended([grandchild])
    assert capfd.readouterr() == ("", "")


def test_a_wait_ends_at_the_deadline_or_when_it_is_cancelled():
    with closing(Child(hang_with_the_gil, cancel=(cancel := Event()))) as child:
        pids = child.receive(START_SECONDS)
        with pytest.raises(ChildHung, match=r"no answer within 0\.1 seconds"):
            child.receive(0.1)
        cancel.set()
        with pytest.raises(CancelledError):
            child.receive(START_SECONDS)
    assert_ended(pids)


def test_nothing_outlives_a_parent_that_is_killed():
    script = f"from {__name__} import *; child = Child(hang_with_the_gil); print(*child.receive(300)); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], cwd=Path(__file__).parents[2], **pipes) as parent:
        child, grandchild = map(int, parent.stdout.readline().split())
        parent.send_signal(signal.SIGKILL)
    assert_ended([child, grandchild])
