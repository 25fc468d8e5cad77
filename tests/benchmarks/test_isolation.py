import asyncio

import pytest

from attnlib.benchmarks import isolation

pytestmark = pytest.mark.forks


def test_the_benchmark_measures_ordinary_clients_beside_a_heavy_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(isolation, "CLIENTS", 2)
    heavy = isolation.heavy_inputs()["A schema of 16 MiB of empty lists"]
    with isolation.serving(None) as (server, port):
        result = asyncio.run(isolation.measure(server, port, heavy, 0.5))
    assert list(result.outcomes) == ["413"]
    assert min(result.per_token, result.health, result.peak_mib) > 0
