"""A function in a supervised child process, so that a crash or a hang is reported and ends nothing else."""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from tempfile import TemporaryFile
from threading import Event
from time import monotonic
from typing import Any

from attnlib.errors import AttnlibError

START_SECONDS = 300.0
"""How long a child may take to import torch and a library, however short the deadline for its work."""
_TAIL_BYTES = 600
# The watchdog kills its process group when its input closes, which the OS does however the parent ends.
# It is a process because a thread in the child could not run while a hung kernel holds the GIL.
_WATCHDOG = "import os; os.read(0, 1); os.killpg(0, 9)"


class ChildLost(AttnlibError):
    """The child has ended without an answer. The message has its exit status and its last output."""


class ChildHung(ChildLost):
    """The child gave no answer before the deadline."""


class Child:
    """Runs `target(pipe, *arguments)` in a new interpreter, which does not import the parent's `__main__`.

    The child and its descendants share a process group, which ends with `close` or with the parent. Their output goes
    to a log, and with `echo` also to standard error. Setting `cancel` makes `receive` raise `CancelledError`.
    """

    def __init__(
        self,
        target: Callable[..., None],
        *arguments: object,
        environment: Mapping[str, str] = {},
        echo: bool = False,
        cancel: Event | None = None,
    ) -> None:
        self._echo, self._cancel = echo, cancel or Event()
        self._log, self._log_read, self._tail = TemporaryFile("a+b"), 0, b""  # noqa: SIM115
        self._pipe, theirs = Pipe()
        self._watchdog = Popen([sys.executable, "-IS", "-c", _WATCHDOG], stdin=PIPE, process_group=0)
        with theirs:
            self._process = Popen(
                [sys.executable, "-Pu", "-c", f"from {__name__} import _main; _main({theirs.fileno()})"],
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=self._watchdog.pid,
            )
        self.send((target, arguments))

    def send(self, message: object) -> None:
        """A later `ChildLost` quotes only what is printed from here on."""
        if self._log.closed:
            return
        self._read_log()
        self._tail = b""
        with suppress(ConnectionError):  # `receive` reports the death
            self._pipe.send(message)

    def receive(self, timeout: float) -> Any:
        """The child's next message. Raises `ChildLost` if it ends first, and `ChildHung` after `timeout` seconds."""
        deadline = monotonic() + timeout
        with suppress(EOFError, OSError):
            while not self._cancel.is_set():
                if self._log.closed:
                    raise EOFError
                self._read_log()
                ended = self._process.poll() is not None  # its descendants may keep the pipe open
                if self._pipe.poll(0.1):
                    return self._pipe.recv()
                if ended:
                    raise EOFError
                if monotonic() > deadline:
                    raise ChildHung(f"no answer within {timeout:g} seconds")
            raise CancelledError
        self.close(grace=5)
        status, last = self._process.returncode, " ".join(self._tail.decode(errors="replace").split())
        signals = {-each.value: f"on {each.name}" for each in signal.Signals}
        how = signals.get(status, f"with status {status}")
        raise ChildLost(f"it ended the process {how}" + (f", after printing: {last}" if last else ""))

    def close(self, grace: float = 0) -> None:
        """Kill the process group, once the child has had `grace` seconds to exit."""
        if self._log.closed:
            return
        with suppress(TimeoutExpired):
            self._process.wait(grace)
        with self._watchdog, self._process, self._pipe:  # waits for both processes
            os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._process.kill()  # it may have left the group
        with self._log:
            self._read_log()

    def _read_log(self) -> None:
        size = os.fstat(self._log.fileno()).st_size
        new = os.pread(self._log.fileno(), max(size - self._log_read, 0), self._log_read)
        self._log_read, self._tail = size, (self._tail + new)[-_TAIL_BYTES:]
        if self._echo:
            print(new.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def _main(descriptor: int) -> None:
    pipe = Connection(descriptor)
    target, arguments = pipe.recv()
    target(pipe, *arguments)
