"""One backend on one workload: run it, check it, then time it. This is what a worker process does."""

from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

import attnlib
from attnlib import Attention, Backend, BackendUnavailableError, NoBackendError, UnsupportedError
from attnlib.benchmarks.kernels.inputs import Inputs
from attnlib.benchmarks.kernels.timing import time_eager, time_graph, time_host
from attnlib.benchmarks.reporting.report import Row, Status
from attnlib.benchmarks.workloads import Workload
from attnlib.errors import summarise
from attnlib.selection import profiles, ranking
from attnlib.selection.profiles import AUTO
from attnlib.selection.router import Routed

DECLINING = UnsupportedError, NoBackendError, BackendUnavailableError
Request: TypeAlias = Literal["load", "warm_up", "measure"]


def prepare(name: str, workload: Workload, device: torch.device) -> tuple[Inputs, Attention]:
    """A workload's inputs, planned on a backend or on `auto`. A refusal comes before anything is allocated."""
    spec = workload.spec(device)
    backend = attnlib.select(spec, phase=workload.phase) if name == AUTO else attnlib.get_backend(name)
    backend.require(spec, workload.phase)
    inputs = Inputs(workload, device)
    return inputs, inputs.plan(backend)


class Measurer:
    """Answers each `Request` with a row, in which a failure is a status. `blank` is a row that names the backend."""

    def __init__(self, blank: Row, device: torch.device, budget_ms: float) -> None:
        self.blank, self.device, self.budget_ms = blank, device, budget_ms

    def answer(self, request: Request, workload: Workload | None) -> tuple[Row, bool]:
        """The row, and whether this process can take another request."""
        try:
            with torch.no_grad():
                row: Row = getattr(self, request)(*([workload] if workload else []))
        except Exception as error:
            detail = str(error) if isinstance(error, attnlib.AttnlibError) else summarise(error)
            if workload and isinstance(error, UnsupportedError):  # the row already names the backend and the spec
                detail = detail.rpartition(f"{workload.spec(self.device)}: ")[2]
            row = replace(self.blank, status=_status(error), detail=" ".join(detail.split())[:600])
        return row, row.status != "out of memory" and self._release()

    def load(self) -> Row:
        """Import the library and start the device."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.set_num_threads(1)  # the host only launches, and many workers share its cores
        if self.blank.backend != AUTO:
            build, version = profiles.identify(attnlib.get_backend(self.blank.backend))
            if self.blank.build not in (None, build):
                raise BackendUnavailableError(f"the {build} build was loaded instead")
            self.blank = replace(self.blank, build=build, version=version)
        if self.device.type == "cuda":  # the check's own kernels take a while to load
            inputs = Inputs(Workload().in_dtype("float32").with_batch("", ((1, 16, 1),)), self.device)
            inputs.error(inputs.q)
        return self.blank

    def warm_up(self, workload: Workload) -> Row:
        """Run once, so that whatever the workload needs is compiled."""
        inputs, attention = prepare(self.blank.backend, workload, self.device)
        inputs.run(attention)
        return self.blank

    def measure(self, workload: Workload) -> Row:
        inputs, attention = prepare(self.blank.backend, workload, self.device)
        outputs: list[Tensor] = []

        def run() -> None:
            outputs[:] = [inputs.run(attention)]

        def wrong(error: float, when: str) -> Row:
            detail = f"{when}, a relative error of {error:.2g}, where {inputs.tolerance:.2g} is allowed"
            return replace(self.blank, status="wrong", detail=detail)

        run()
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
            fields["detail"] = _routed_backend(attention, inputs).name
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


def _routed_backend(attention: Attention, inputs: Inputs) -> Backend:
    """The backend whose kernel ran."""
    backend, spec, phase = attention.backend, attention.spec, inputs.workload.phase
    if not isinstance(backend, Routed):
        return backend
    paged = (ranking.kind_of(inputs.query_lens, inputs.kv_lens, spec.mask),)
    return backend.route(spec, phase, paged if phase == "decode" else ranking.KINDS[phase])


def _status(error: Exception) -> Status:
    if isinstance(error, DECLINING):
        return "unavailable" if isinstance(error, BackendUnavailableError) else "refused"
    # torch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return "out of memory"
    return "failed"
