"""A whole run: workers warm up together, and are then timed one at a time."""

import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Timer

import torch

import attnlib
from attnlib import AttnlibError, InvalidInputError, registry
from attnlib.benchmarks.kernels.measuring import Cells
from attnlib.benchmarks.kernels.timing import BUDGET_MS, measure_limits
from attnlib.benchmarks.kernels.worker import Worker
from attnlib.benchmarks.reporting.report import BenchReport, Row
from attnlib.benchmarks.workloads import Workload
from attnlib.hardware import hardware_of
from attnlib.selection.profiles import AUTO
from attnlib.selection.router import candidates

TIMEOUT = 300.0
"""Seconds. FlashInfer can take over two minutes to compile a module."""
_COMPILING = 3.0  # seconds; a rehearsal that takes longer is waiting for a compiler
_REHEARSAL_BYTES = 5 * 2**30
_LOSSES_PER_LAYER, _LOSSES = 2, 6


def entrants(names: Iterable[str], device: torch.device) -> list[Row]:
    """A blank row for each name: a backend, `backend:build`, "auto", or "all" for every candidate on the device."""
    found = []
    for text in names:
        name, _, build = (part.strip() for part in text.lower().partition(":"))
        for each in candidates(device) if name == "all" else [AUTO] if name == AUTO else registry.resolve(name):
            if build:
                builds = [] if name in ("all", AUTO) else [lib.build for lib in registry.declared(each).libraries]
                if build not in builds:
                    raise InvalidInputError(f"{name} has no build {build!r}; it has {', '.join(builds) or 'none'}")
            found.append(Row(backend=each, build=build or None))
    return list(dict.fromkeys(found))


def run(
    workloads: Sequence[Workload],
    blanks: Sequence[Row],
    device: torch.device,
    budget_ms: float = BUDGET_MS,
    timeout: float = TIMEOUT,
) -> Generator[tuple[BenchReport, Workload, Row], None, None]:
    """Each row as it is measured, with the report so far. A script that calls this needs a `__main__` guard."""
    with TemporaryDirectory(prefix="attnlib-bench-") as logs, ExitStack() as stack:
        workers = deque(Worker(Cells(blank, device, budget_ms), timeout, Path(logs)) for blank in blanks)
        for worker in workers:
            stack.callback(worker.stop)
        warm_up(workers, workloads if device.type == "cuda" else (), _spare_processes(device))
        report = _empty_report(device, budget_ms)
        losses: dict[Worker, Counter[Workload]] = {worker: Counter() for worker in workers}
        for workload in workloads:
            for worker in workers:
                row = _measure(worker, workload, losses[worker])
                report.add(workload, row)
                yield report, workload, row
            workers.rotate()  # a card slows as it warms, so no backend is always first


def _measure(worker: Worker, workload: Workload, losses: Counter[Workload]) -> Row:
    """Restarts and hangs are slow, so a backend that keeps losing its process is given up."""
    if losses.total() >= _LOSSES:
        return replace(worker.loaded, status="skipped", detail=f"it crashed or hung {_LOSSES} times")
    if losses[workload.layer] >= _LOSSES_PER_LAYER:
        return replace(worker.loaded, status="skipped", detail="it crashed or hung twice on this layer shape")
    row = worker.ask("measure", workload)
    if not worker.alive and row is not worker.loaded and row.status != "out of memory":
        losses[workload.layer] += 1
    return row


def warm_up(workers: Sequence[Worker], workloads: Sequence[Workload], spare: int) -> None:
    """Load every backend, and run each workload once to compile its kernels.

    A backend that turns out to compile gets up to `spare` twins, which share its workloads out among them and leave
    their kernels in the compiler's disk cache. Failures are left for the timed run to find.
    """
    layers: dict[Workload, list[Workload]] = {}
    for workload in workloads:
        layers.setdefault(workload.layer, []).append(workload)
    # One of each layer in turn, so that twins seldom wait for the same kernel.
    order = [workload for turn in zip_longest(*layers.values()) for workload in turn if workload]
    everyone, over = list(workers), Event()

    def drain(worker: Worker, queue: deque[Workload], when_slow: Callable[[], None] = lambda: None) -> None:
        with suppress(IndexError):  # the queue is empty
            while not over.is_set() and queue and worker.start():
                workload, timer = queue.popleft(), Timer(_COMPILING, when_slow)
                timer.start()
                worker.ask("rehearse", workload)
                timer.cancel()
                if not worker.alive:
                    return

    def assist(worker: Worker, queue: deque[Workload]) -> None:
        everyone.append(twin := worker.twin())
        try:
            drain(twin, queue)
        finally:
            twin.stop()

    def lead(worker: Worker) -> None:
        queue, helped = deque(order), Event()

        def call_twins() -> None:
            if spare and not helped.is_set():
                helped.set()
                for _ in range(min(len(queue), spare)):
                    twins.submit(assist, worker, queue)

        if worker.start() and _may_compile(worker, alone=len(workers) == 1):
            drain(worker, queue, call_twins)
            if not over.is_set():
                worker.start()

    with ThreadPoolExecutor(max(spare, 1)) as twins, ThreadPoolExecutor(max(len(workers), 1)) as leads:
        try:
            list(leads.map(lead, workers))
            twins.shutdown()
        except BaseException:  # Ctrl-C should not wait for a compiler
            over.set()
            for worker in everyone:
                worker.kill()
            raise


def _may_compile(worker: Worker, alone: bool) -> bool:
    """`auto` runs the kernels that the other workers compile, and a backend without a library has none."""
    name = worker.cells.blank.backend
    return alone if name == AUTO else bool(registry.declared(name).libraries)


def _spare_processes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, int(torch.cuda.get_device_properties(device).total_memory) // _REHEARSAL_BYTES)


def _empty_report(device: torch.device, budget_ms: float) -> BenchReport:
    try:
        tflops, gbs = measure_limits(device)
    except torch.OutOfMemoryError:
        raise AttnlibError(f"{device} has too little free memory to measure its limits; is it in use?") from None
    if device.type == "cuda":
        torch.cuda.empty_cache()
    software = f"attnlib {attnlib.__version__}, torch {torch.__version__}"
    return BenchReport(
        gpu=hardware_of(device).name,
        date=datetime.now(UTC).date().isoformat(),
        software=software if device.type == "cuda" else f"{software}, threads: {torch.get_num_threads()}",
        budget_ms=budget_ms,
        peak_tflops=float(f"{tflops:.4g}"),
        peak_gbs=float(f"{gbs:.4g}"),
    )
