"""Faults that show only at one size of tile, or with many heads, are caught within 300 cases."""

import pytest
import torch

import attnlib
from attnlib.conformance import reproduce
from attnlib.conformance.generation.reach import TILES
from attnlib.conformance.generation.schedule import Schedule
from attnlib.conformance.settings import CheckSettings
from attnlib.conformance.target import BackendUnderTest
from tests.conformance.kernels import Everything, Plain


class TileSkippedOneKeyEarly(Plain):
    """It passes over a tile of keys whose last one is the first in the window."""

    tile = 208

    def visible(self, distance, o):
        seen = super().visible(distance, o)
        if o.sliding_window and distance.numel() and distance[0, 0] - o.sliding_window + 2 == self.tile:
            seen[:, : self.tile] = False
        return seen


class LateHeadsZeroed(Plain):
    def round(self, out, o):
        out[:, 64:] = 0
        return out.to(o.dtype)


def first_cases(backend, seed, **settings):
    schedule = Schedule(BackendUnderTest.load(backend, "cpu"), CheckSettings(seed=seed, **settings), lambda: 0)
    return [case for _, case in zip(range(300), schedule, strict=False)]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("kernel", [TileSkippedOneKeyEarly, LateHeadsZeroed])
def test_it_is_caught(kernel, seed):
    def fails(case):
        try:
            reproduce(backend, case)
        except AssertionError:
            return True
        return False

    backend = kernel.backend(torch.bfloat16)
    aimed = (case for case in first_cases(backend, seed) if len(case.lengths) == 3 * len(TILES) or case.heads > 64)
    assert any(map(fails, aimed))


@pytest.mark.parametrize(("kernel", "seed"), [(Plain, 2), (Everything, 4)])
def test_the_first_cases_meet_every_edge_and_many_heads(kernel, seed):
    cases = first_cases(kernel.backend(), seed)
    lengths = [(q, k, case.sliding_window) for case in cases for q, k in case.lengths if q]
    edges = {tile + step for tile in TILES for step in (-1, 0, 1)}
    assert {k for _, k, window in lengths if not window} >= edges
    assert {k - q - window + 1 for q, k, window in lengths if window} >= edges
    assert {q for q, _, _ in lengths} >= {tile + step for tile in TILES for step in (0, 1)}
    assert max(case.heads for case in cases) > 64


def test_many_heads_keep_to_the_groups_that_were_asked_for():
    cases = first_cases(attnlib.get_backend("reference"), 0, only={"group_size": [3]})
    assert {case.heads // case.kv_heads for case in cases} == {3}
    assert max(case.heads for case in cases) > 64
