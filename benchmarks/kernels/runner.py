"""A whole run: workers warm up together, and are then timed one at a time."""

import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.util import find_spec
from itertools import islice, zip_longest
from threading import Timer

import torch

import attnlib
from attnlib import AttnlibError, InvalidInputError, registry
from attnlib.benchmarks.kernels.timing import BUDGET_MS, measure_limits
from attnlib.benchmarks.kernels.worker import BackendWorker, Measurer
from attnlib.benchmarks.reporting.report import BenchReport, BenchRow
from attnlib.benchmarks.workloads import Workload
from attnlib.hardware import hardware_of
from attnlib.selection.profiles import AUTO
from attnlib.selection.router import candidates

TIMEOUT = 300.0
"""Seconds. FlashInfer can take over two minutes to compile a module."""
_COMPILING_SECONDS = 3.0  # a warm-up that takes longer is waiting for a compiler
_BYTES_PER_PROCESS = 5 * 2**30  # of GPU memory, during the warm-up
_MAX_CRASHES_PER_LAYER, _MAX_CRASHES = 2, 6


def blank_rows(names: Iterable[str], device: torch.device) -> list[BenchRow]:
    """A blank row for each name: a backend, `backend:build`, "auto", "all" for every candidate on the device, or
    an address such as `file.py:attribute`.
    """
    found = []
    for text in names:
        if _is_address(text):
            found.append(BenchRow(backend=text))
            continue
        name, _, build = (part.strip() for part in text.lower().partition(":"))
        for each in candidates(device) if name == "all" else [AUTO] if name == AUTO else registry.resolve(name):
            if build:
                builds = [] if name in ("all", AUTO) else [lib.build for lib in registry.declared(each).libraries]
                if build not in builds:
                    raise InvalidInputError(f"{name} has no build {build!r}; it has {', '.join(builds) or 'none'}")
            found.append(BenchRow(backend=each, build=build or None))
    return list(dict.fromkeys(found))


def _is_address(text: str) -> bool:
    source = text.rpartition(":")[0]
    with suppress(InvalidInputError):
        registry.resolve(source.strip())
        return False
    return source.endswith(".py") or ((package := source.partition(".")[0]).isidentifier() and bool(find_spec(package)))


def run(
    workloads: Sequence[Workload],
    blanks: Sequence[BenchRow],
    device: torch.device,
    budget_ms: float = BUDGET_MS,
    timeout: float = TIMEOUT,
) -> Generator[tuple[BenchReport, Workload, BenchRow], None, None]:
    """Each row as it is measured, with the report so far."""
    with ExitStack() as stack:
        workers = deque(BackendWorker(Measurer(blank, device, budget_ms), timeout) for blank in blanks)
        for worker in workers:
            stack.callback(worker.stop)
        warm_up(workers, workloads if device.type == "cuda" else (), _spare_processes(device))
        report = _empty_report(device, budget_ms)
        crashes: dict[BackendWorker, Counter[Workload]] = {worker: Counter() for worker in workers}
        for workload in workloads:
            for worker in workers:
                row = _measure(worker, workload, crashes[worker])
                report.add(workload, row)
                yield report, workload, row
            workers.rotate()  # a card slows as it warms, so no backend is always first


def _measure(worker: BackendWorker, workload: Workload, crashes: Counter[Workload]) -> BenchRow:
    """Restarts and hangs are slow, so a backend that keeps crashing or hanging is skipped."""
    if crashes.total() >= _MAX_CRASHES:
        return replace(worker.loaded, status="skipped", detail=f"it crashed or hung {_MAX_CRASHES} times")
    if crashes[workload.layer] >= _MAX_CRASHES_PER_LAYER:
        return replace(worker.loaded, status="skipped", detail="it crashed or hung twice on this layer shape")
    row = worker.ask("measure", workload)
    if not worker.alive and row is not worker.loaded and row.status != "out of memory":
        crashes[workload.layer] += 1
    return row


def warm_up(workers: Sequence[BackendWorker], workloads: Sequence[Workload], spare: int) -> None:
    """Load every backend, and run each workload once to compile its kernels.

    A backend whose warm-up is slow gets up to `spare` more processes. They share its workloads, and leave their kernels
    in the compiler's disk cache. Failures are left for the timed run to report.
    """
    layers: dict[Workload, list[Workload]] = {}
    for workload in workloads:
        layers.setdefault(workload.layer, []).append(workload)
    # One of each layer in turn, so that two processes seldom compile the same kernel.
    order = [workload for turn in zip_longest(*layers.values()) for workload in turn if workload]

    def drain(worker: BackendWorker, queue: deque[Workload], when_slow: Callable[[], None] = lambda: None) -> None:
        with suppress(IndexError):  # the queue is empty
            while worker.alive:
                workload, timer = queue.popleft(), Timer(_COMPILING_SECONDS, when_slow)
                timer.start()
                try:
                    worker.ask("warm_up", workload)
                finally:
                    timer.cancel()

    def compile_for(worker: BackendWorker, queue: deque[Workload]) -> None:
        extra = replace(worker)
        try:
            if queue and extra.start():
                drain(extra, queue)
        finally:
            extra.stop()

    def prepare(worker: BackendWorker) -> None:
        name, queue, unstarted = worker.measurer.blank.backend, deque(order), iter(range(spare))

        def start_extras() -> None:
            for _ in islice(unstarted, len(queue)):
                extras.submit(compile_for, worker, queue)

        # A backend without a library compiles nothing, and `auto` reuses what the other workers compile.
        if worker.start() and (len(workers) == 1 if name == AUTO else ":" in name or registry.declared(name).libraries):
            drain(worker, queue, start_extras)
            worker.start()  # again, if the warm-up crashed it

    with ThreadPoolExecutor(max(spare, 1)) as extras, ThreadPoolExecutor(max(len(workers), 1)) as pool:
        try:
            list(pool.map(prepare, workers))
            extras.shutdown()
        except BaseException:  # Ctrl-C should not wait for a compiler
            for worker in workers:
                worker.cancel.set()
            raise


def _spare_processes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, int(torch.cuda.get_device_properties(device).total_memory) // _BYTES_PER_PROCESS)


def _empty_report(device: torch.device, budget_ms: float) -> BenchReport:
    try:
        tflops, gbs = measure_limits(device)
    except torch.OutOfMemoryError:
        raise AttnlibError(f"{device} has too little free memory to measure its limits; is it in use?") from None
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
