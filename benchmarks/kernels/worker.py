"""A backend in a process of its own, so that a crash or a hang costs one row and not the run."""

import multiprocessing
import os
import signal
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Thread
from typing import Any
from uuid import uuid4

from attnlib.benchmarks.kernels.measuring import Cells
from attnlib.benchmarks.reporting.report import Row
from attnlib.benchmarks.workloads import Workload

_LEAST_LOAD_TIME = 120.0  # seconds, however short the limit on a workload is


class Worker:
    """The parent's handle. The process starts on the first request, and again after it has been lost."""

    def __init__(self, cells: Cells, timeout: float, logs: Path) -> None:
        self.cells, self.timeout, self._log = cells, timeout, logs / uuid4().hex
        self.loaded = cells.blank
        """The answer to the last `load`: the build and version, or why there is none."""
        self._child: tuple[BaseProcess, Connection] | None = None

    @property
    def alive(self) -> bool:
        return self._child is not None

    def twin(self) -> "Worker":
        return Worker(self.cells, self.timeout, self._log.parent)

    def start(self) -> bool:
        """Whether the backend is ready. One that did not load is not tried again."""
        if not self.alive and self.loaded.status == "ok":
            # A fork server pays for importing torch once. It has no CUDA context, so its children may make their own.
            forks = "forkserver" in multiprocessing.get_all_start_methods()
            context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
            context.set_forkserver_preload([__name__, "attnlib.runtime.custom_op"])
            ours, theirs = context.Pipe()
            blank, environment = self.cells.blank, dict(os.environ)
            if blank.build:
                environment[f"ATTNLIB_{blank.backend.upper()}_BUILD"] = blank.build
            self._log.write_bytes(b"")
            process = context.Process(target=_serve, args=(theirs, self.cells, environment, self._log), daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
            self.loaded = self._exchange("load", None, max(self.timeout, _LEAST_LOAD_TIME))
            if self.loaded.status != "ok":
                self.stop()
        return self.alive

    def ask(self, method: str, workload: Workload) -> Row:
        return self._exchange(method, workload, self.timeout) if self.start() else self.loaded

    def kill(self) -> None:
        """Safe from any thread: a request that is under way comes back as a crash."""
        if child := self._child:
            child[0].kill()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child[0].kill()
            child[0].join()
            child[1].close()

    def _exchange(self, method: str, workload: Workload | None, timeout: float) -> Row:
        assert self._child is not None
        (process, pipe), seen, fit = self._child, self._log.stat().st_size, False
        try:
            pipe.send((method, workload))
            if pipe.poll(timeout):
                row: Row
                row, fit = pipe.recv()
            else:
                row = replace(self.loaded, status="hung", detail=f"no answer in {timeout:g} s")
        except (EOFError, OSError):
            process.join(5)
            code = process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            last_words = " ".join(self._log.read_bytes()[seen:].decode(errors="replace").split())[-300:]
            row = replace(self.loaded, status="crashed", detail=f"{cause}: {last_words}".removesuffix(": "))
        if not fit:
            self.stop()
        return row


def _serve(pipe: Connection, cells: Cells, environment: dict[str, str], log: Path) -> None:
    os.environ.clear()  # the fork server's is as old as the server
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError):
        while True:
            pipe.send(cells.answer(*pipe.recv()))


def _end_with_parent() -> None:
    """A hung worker must not hold the GPU after the run has been killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
