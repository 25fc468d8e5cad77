"""A backend in a process of its own, so that a crash or a hang costs one row and not the run.

The parent holds a `BackendWorker`. In the child, a `Measurer` runs, checks and times each workload.
"""

from dataclasses import dataclass, field, replace
from functools import cache
from multiprocessing.connection import Connection
from threading import Event
from typing import Any, Literal, TypeAlias, cast

import torch
from torch import Tensor

import attnlib
from attnlib import Attention, Backend, BackendUnavailableError, NoBackendError, UnsupportedError
from attnlib._process import START_SECONDS, Child, ChildHung, ChildLost
from attnlib.benchmarks.kernels.inputs import Inputs
from attnlib.benchmarks.kernels.timing import time_eager, time_graph, time_host
from attnlib.benchmarks.reporting.report import BenchRow, Status
from attnlib.benchmarks.workloads import Workload
from attnlib.conformance.target import find_backend
from attnlib.errors import summarise
from attnlib.selection import profiles
from attnlib.selection.profiles import AUTO
from attnlib.selection.router import Routed

DECLINING = UnsupportedError, NoBackendError, BackendUnavailableError
Request: TypeAlias = Literal["load", "warm_up", "measure"]
_loaded = cache(find_backend)  # a file runs once


@dataclass(eq=False)
class BackendWorker:
    """The parent's handle. The process starts on the first request, and again after it has been lost."""

    measurer: "Measurer"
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

    def ask(self, request: Request, workload: Workload) -> BenchRow:
        return self._request(request, workload, self.timeout) if self.start() else self.loaded

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def _request(self, request: Request, workload: Workload | None, timeout: float) -> BenchRow:
        assert self._child is not None
        row: BenchRow
        self._child.send((request, workload))
        try:
            row, reusable = self._child.receive(timeout)
        except ChildLost as error:
            row = replace(self.loaded, status="hung" if isinstance(error, ChildHung) else "crashed", detail=str(error))
            reusable = False
        if not reusable:
            self.stop()
        return row


def _child_main(pipe: Connection, measurer: "Measurer") -> None:
    while True:
        pipe.send(measurer.answer(*pipe.recv()))


def _backend(name: str) -> Backend:
    return _loaded(name, None) if ":" in name else attnlib.get_backend(name)


def prepare(name: str, workload: Workload, device: torch.device) -> tuple[Inputs, Attention, Tensor]:
    """A workload's inputs, planned and run once to compile. A refusal comes before anything is allocated."""
    spec = workload.spec(device)
    backend = attnlib.select(spec, phase=workload.phase) if name == AUTO else _backend(name)
    backend.require(spec, workload.phase)
    inputs = Inputs(workload, device)
    attention = inputs.plan(backend)
    return inputs, attention, inputs.run(attention)


class Measurer:
    """Answers each `Request` with a row, in which a failure is a status. `blank` is a row that names the backend."""

    def __init__(self, blank: BenchRow, device: torch.device, budget_ms: float) -> None:
        self.blank, self.device, self.budget_ms = blank, device, budget_ms

    def answer(self, request: Request, workload: Workload | None) -> tuple[BenchRow, bool]:
        """The row, and whether this process can take another request."""
        try:
            with torch.no_grad():
                row: BenchRow = getattr(self, request)(*([workload] if workload else []))
        except Exception as error:
            detail = str(error) if isinstance(error, attnlib.AttnlibError) else summarise(error)
            if workload and isinstance(error, UnsupportedError):  # the row already names the backend and the spec
                detail = detail.rpartition(f"{workload.spec(self.device)}: ")[2]
            row = replace(self.blank, status=_status(error), detail=" ".join(detail.split())[:600])
        return row, row.status != "out of memory" and self._release()

    def load(self) -> BenchRow:
        """Import the library and start the device."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.set_num_threads(1)  # the host only launches, and many workers share its cores
        if self.blank.backend != AUTO:
            backend = _backend(self.blank.backend)
            build, version = profiles.identify(backend)
            if self.blank.build not in (None, build):
                raise BackendUnavailableError(f"the {build} build was loaded instead")
            kernel = profiles.kernel_timed(backend, self.device)
            self.blank = replace(self.blank, build=build, version=version, kernel=kernel)
        if self.device.type == "cuda":  # the check's own kernels take a while to load
            inputs = Inputs(Workload().in_dtype("float32").with_batch("", ((1, 16, 1),)), self.device)
            inputs.error(inputs.q)
        return self.blank

    def warm_up(self, workload: Workload) -> BenchRow:
        """Run once, so that whatever the workload needs is compiled."""
        prepare(self.blank.backend, workload, self.device)
        return self.blank

    def measure(self, workload: Workload) -> BenchRow:
        inputs, attention, *outputs = prepare(self.blank.backend, workload, self.device)

        def run() -> None:
            outputs[:] = [inputs.run(attention)]

        def wrong(error: float, when: str) -> BenchRow:
            detail = f"{when}, a relative error of {error:.2g}, where {inputs.tolerance:.2g} is allowed"
            return replace(self.blank, status="wrong", detail=detail)

        if not (error := inputs.error(outputs[0])) <= inputs.tolerance:
            return wrong(error, "on its first run")
        times = {"plan_us": time_host(lambda: attention.plan(inputs.batch), self.device)}
        times["host_us"] = time_host(run, self.device)
        eager = self.device.type != "cuda" or attention.graph_support == "none"
        timed = time_eager(run, self.device, self.budget_ms) if eager else time_graph(run, self.budget_ms)
        if not (error := inputs.error(outputs[0])) <= inputs.tolerance:
            return wrong(error, "when repeated")
        times |= {"us": timed.us, "spread_us": timed.spread_us}
        fields: dict[str, Any] = {"repeats": timed.repeats, "eager": eager, "error": float(f"{error:.2g}")}
        if self.blank.backend == AUTO:
            times["select_us"] = time_host(lambda: attnlib.select(inputs.spec, phase=workload.phase), self.device)
            fields["detail"] = _routed_backend(attention).name
        fields.update((name, round(us, 2)) for name, us in times.items())
        return replace(self.blank, **fields)

    def _release(self) -> bool:
        """Leave the GPU idle and its memory free for the other workers; false if a fault has corrupted the context."""
        if self.device.type != "cuda" or not torch.cuda.is_initialized():
            return True
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            return torch.cuda.current_stream() == torch.cuda.default_stream()  # a failed capture stays on its stream
        except RuntimeError:
            return False


def _routed_backend(attention: Attention) -> Backend:
    """The backend whose kernel ran."""
    backend: Backend = attention.backend
    return cast(Any, attention)._current.kernel.member if isinstance(backend, Routed) else backend


def _status(error: Exception) -> Status:
    if isinstance(error, DECLINING):
        return "unavailable" if isinstance(error, BackendUnavailableError) else "refused"
    # torch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return "out of memory"
    return "failed"
