"""The baseline workloads under pytest-benchmark: `pytest benchmarks`, or `pytest --pyargs attnlib.benchmarks`.

Its clock is the host's, so on a GPU a time includes one launch and one wait. `extra_info` has the device's own time.
"""

from collections.abc import Callable

import pytest
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import attnlib
from attnlib.benchmarks.kernels import timing
from attnlib.benchmarks.kernels.choosing import choose
from attnlib.benchmarks.kernels.inputs import Inputs
from attnlib.benchmarks.kernels.worker import DECLINING, prepare
from attnlib.benchmarks.workloads import Workload
from attnlib.hardware import resolve_device
from attnlib.selection.profiles import AUTO
from attnlib.selection.router import candidates

DEVICE = resolve_device(None)
ON_GPU = DEVICE.type == "cuda"
ROUNDS = 50 if ON_GPU else 3

each_backend = pytest.mark.parametrize("backend", [*candidates(DEVICE), AUTO])
each_workload = pytest.mark.parametrize("workload", choose(DEVICE), ids=lambda workload: workload.name)


@each_backend
@each_workload
def test_kernel(benchmark: BenchmarkFixture, workload: Workload, backend: str) -> None:
    inputs, attention, *outputs = _prepare_or_skip(backend, workload)
    assert inputs.error(outputs[0]) <= inputs.tolerance

    def run() -> None:
        outputs[:] = [inputs.run(attention)]

    step = timing.capture(run) if ON_GPU and attention.graph_support != "none" else run
    flush = timing.flusher() if ON_GPU else lambda: None
    benchmark.group = workload.name
    benchmark.extra_info |= {"operations": workload.operations, "bytes": workload.bytes_moved}
    if ON_GPU:
        benchmark.extra_info["device_us"] = timing.time_eager(step, DEVICE).us
    benchmark.pedantic(_waiting(step), setup=_waiting(flush), rounds=ROUNDS)  # type: ignore[no-untyped-call]
    assert inputs.error(outputs[0]) <= inputs.tolerance


@each_backend
@pytest.mark.parametrize("call", ["plan", "run"])
def test_host(benchmark: BenchmarkFixture, call: str, backend: str) -> None:
    """The time until the call returns, on an idle device."""
    inputs, attention, _ = _prepare_or_skip(backend, choose(DEVICE, ["decode-64x4k"])[0])
    calls: dict[str, Callable[[], Tensor | None]] = {
        "plan": lambda: attention.plan(inputs.batch),
        "run": lambda: inputs.run(attention),
    }
    benchmark.group = f"host time of {call}"
    benchmark.pedantic(calls[call], setup=_waiting(lambda: None), rounds=ROUNDS)  # type: ignore[no-untyped-call]
    assert inputs.error(inputs.run(attention)) <= inputs.tolerance


@pytest.mark.benchmark(group="a repeated select")
@pytest.mark.parametrize("given", ["spec", "fields"])
def test_select(benchmark: BenchmarkFixture, given: str) -> None:
    spec = attnlib.Spec(32, 128, num_kv_heads=8)
    calls = {"spec": lambda: attnlib.select(spec), "fields": lambda: attnlib.select(head_dim=128, num_kv_heads=8)}
    first = calls[given]()
    assert benchmark(calls[given]) is first


def _prepare_or_skip(backend: str, workload: Workload) -> tuple[Inputs, attnlib.Attention, Tensor]:
    try:
        return prepare(backend, workload, DEVICE)
    except DECLINING as error:
        pytest.skip(str(error))


def _waiting(fn: Callable[[], object]) -> Callable[[], None]:
    def call() -> None:
        fn()
        timing.synchronize(DEVICE)

    return call
