"""Timers: device time with a cold L2, host time, and the limits of the card."""

from collections.abc import Callable
from functools import partial
from statistics import median, quantiles
from time import perf_counter
from typing import NamedTuple

import torch

from attnlib.hardware import hardware_of

BUDGET_MS = 60.0
_MOST_REPEATS = 300
# Several times any card's L2. Clearing it also takes long enough for the host to queue the timed work behind it.
_FLUSH_BYTES = 256 * 2**20


class Timed(NamedTuple):
    us: float
    """The median."""
    spread_us: float
    """The interquartile range."""
    repeats: int


def time_graph(fn: Callable[[], object], budget_ms: float = BUDGET_MS) -> Timed:
    """Capture `fn` on the current GPU, and time replays with a cold L2. Call `fn` once first, to compile it."""
    return time_eager(capture(fn), torch.device("cuda"), budget_ms)


def capture(fn: Callable[[], object]) -> Callable[[], None]:
    """A function that replays `fn` as a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn()
    return graph.replay


def flusher() -> Callable[[], object]:
    """A function that empties the current GPU's L2."""
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda").zero_


def time_eager(fn: Callable[[], object], device: torch.device, budget_ms: float = BUDGET_MS) -> Timed:
    """Time plain calls: on a GPU between events, with a cold L2, and elsewhere by the wall clock."""
    sample = partial(_event_times, fn, flusher()) if device.type == "cuda" else partial(_wall_times, fn, device)
    budget = budget_ms / 1e3

    def probe(repeats: int) -> tuple[list[float], float]:
        start = perf_counter()
        return sample(repeats), (perf_counter() - start) / repeats

    times, each = probe(1)
    if times[0] > budget_ms * 1e3:  # so slow that warming up would change nothing
        times += sample(1)
    else:
        each = probe(_repeats(budget / 12, each, 1))[1]
        sample(_repeats(budget / 6, each, 0))
        times = sample(_repeats(budget, each, 3))
    low, middle, high = quantiles(times, n=4, method="inclusive")
    return Timed(middle, high - low, len(times))


def time_host(fn: Callable[[], object], device: torch.device, budget_ms: float = 5.0) -> float:
    """The median µs that `fn` takes on the host, starting from an idle device. GPU work is not waited for."""
    times: list[float] = []
    synchronize(device)
    deadline = perf_counter() + budget_ms / 1e3
    while not times or (len(times) < 15 and perf_counter() < deadline):
        start = perf_counter()
        fn()
        times.append((perf_counter() - start) * 1e6)
        synchronize(device)
    return median(times)


def measure_limits(device: torch.device) -> tuple[float, float]:
    """What this device reaches, in TFLOP/s on a large matrix product and in GB/s on a large sum."""
    on_gpu = device.type == "cuda"
    size = min(2**32, torch.cuda.mem_get_info(device)[0] // 4) if on_gpu else 2**28
    side = 8192 if on_gpu else 1024

    def time(fn: Callable[[], object]) -> float:
        fn()
        return (time_graph(fn, BUDGET_MS / 2) if on_gpu else time_eager(fn, device)).us

    with torch.accelerator.device_index(device.index):
        values = torch.rand(size // 4, device=device) if on_gpu else torch.ones(size // 4, device=device)
        a, b = torch.randn(2, side, side, dtype=hardware_of(device).usual_dtype, device=device)
        return 2 * side**3 / time(lambda: a @ b.T) / 1e6, values.nbytes / time(values.sum) / 1e3


def _repeats(budget: float, each: float, least: int) -> int:
    return min(max(int(budget / each), least), _MOST_REPEATS)


def _event_times(fn: Callable[[], object], flush: Callable[[], object], repeats: int) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    for start, end in events:
        flush()
        start.record()
        fn()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in events]


def _wall_times(fn: Callable[[], object], device: torch.device, repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        start = perf_counter()
        fn()
        synchronize(device)
        times.append((perf_counter() - start) * 1e6)
    return times


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()
