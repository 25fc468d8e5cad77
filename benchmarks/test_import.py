"""What `import attnlib` adds to `import torch`, each time in a fresh interpreter."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

import attnlib

BUDGET_MS = 100
_SCRIPT = "import time, torch; start = time.perf_counter(); import attnlib; print(1000 * (time.perf_counter() - start))"


@pytest.mark.benchmark(group="import torch, then attnlib")
def test_import(benchmark: BenchmarkFixture, tmp_path: Path) -> None:
    """The table shows the whole process. `extra_info` has attnlib's part."""
    # pip compiles a package as it installs it, so the first round, which fills a bytecode cache, does not count.
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(tmp_path), "PYTHONDONTWRITEBYTECODE": ""}
    added: list[float] = []

    def start() -> None:
        command, beside = [sys.executable, "-c", _SCRIPT], Path(attnlib.__file__).parents[1]
        added.append(float(subprocess.check_output(command, env=environment, cwd=beside)))

    start()
    benchmark.pedantic(start, rounds=5)  # type: ignore[no-untyped-call]
    benchmark.extra_info["added_ms"] = ms = median(added[1:])
    print(f"import attnlib adds {ms:.0f} ms")
    assert ms < BUDGET_MS
