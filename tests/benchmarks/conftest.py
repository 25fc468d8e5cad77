import pytest

from tests.benchmarks.support import machine_in


@pytest.fixture
def machine(tmp_path):
    with machine_in(tmp_path) as machine:
        yield machine
