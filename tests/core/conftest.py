from contextlib import closing

import pytest

from tests.core.machine import Machine


@pytest.fixture
def machine(tmp_path):
    with closing(Machine(tmp_path, pytest.MonkeyPatch())) as made:
        yield made
