"""A backend in a process of its own, so that a crash or a hang costs one row and not the run."""

from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from threading import Event

from attnlib._process import START_SECONDS, Child, ChildHung, ChildLost
from attnlib.benchmarks.kernels.measuring import Measurer, Request
from attnlib.benchmarks.reporting.report import Row
from attnlib.benchmarks.workloads import Workload


@dataclass(eq=False)
class BackendWorker:
    """The parent's handle. The process starts on the first request, and again after it has been lost."""

    measurer: Measurer
    timeout: float
    cancel: Event = field(default_factory=Event)

    def __post_init__(self) -> None:
        self.loaded = self.measurer.blank
        """The answer to the last `load`: the build and version, or why there is none."""
        self._child: Child | None = None

    @property
    def alive(self) -> bool:
        return self._child is not None

    def start(self) -> bool:
        """Whether the backend is ready. One that did not load is not tried again."""
        if not self.alive and self.loaded.status == "ok":
            blank = self.measurer.blank
            build = {f"ATTNLIB_{blank.backend.upper()}_BUILD": blank.build} if blank.build else {}
            self._child = Child(_child_main, self.measurer, environment=build, cancel=self.cancel)
            self.loaded = self._request("load", None, max(self.timeout, START_SECONDS))
            if self.loaded.status != "ok":
                self.stop()
        return self.alive

    def ask(self, request: Request, workload: Workload) -> Row:
        return self._request(request, workload, self.timeout) if self.start() else self.loaded

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def _request(self, request: Request, workload: Workload | None, timeout: float) -> Row:
        assert self._child is not None
        row: Row
        self._child.send((request, workload))
        try:
            row, reusable = self._child.receive(timeout)
        except ChildLost as error:
            row = replace(self.loaded, status="hung" if isinstance(error, ChildHung) else "crashed", detail=str(error))
            reusable = False
        if not reusable:
            self.stop()
        return row


def _child_main(pipe: Connection, measurer: Measurer) -> None:
    while True:
        pipe.send(measurer.answer(*pipe.recv()))
