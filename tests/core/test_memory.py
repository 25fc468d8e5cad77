"""Memory that overlaps, and memory that torch protects from writes."""

from random import Random

import pytest
import torch

import attnlib
from attnlib import Batch, InvalidInputError, KVCache, Spec
from attnlib.base import memory
from attnlib.kernel import Kernel

ROWS = torch.arange(1.0, 33).view(2, 2, 8)


def test_overlap_is_exact_for_any_strides():
    random, pool, outcomes = Random(0), torch.arange(400), set()

    def view():
        shape, strides = ([random.randint(least, most) for _ in range(3)] for least, most in ((1, 4), (0, 30)))
        return pool.as_strided(shape, strides, random.randrange(60))

    for _ in range(500):
        a, b = view(), view()
        shared = bool(torch.isin(a.contiguous(), b.contiguous()).any())
        assert memory.overlap(a, b) == shared
        outcomes.add(shared)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "split",
    [
        lambda pool: (pool[:4], pool[1:5]),
        lambda pool: (pool[:, :2], pool[:, 1:3]),
        lambda pool: (pool[..., :8], pool[..., 7:15]),
        lambda pool: (pool[:3], pool[::2]),
    ],
)
def test_a_write_to_keys_and_values_that_overlap_is_refused(split):
    pool = torch.zeros(6, 4, 2, 16)
    cache = KVCache(*split(pool))
    rows = torch.ones(1, 2, cache.head_dim)
    with pytest.raises(InvalidInputError, match="k_pages and v_pages overlap"):
        cache.write(rows, rows, [0])
    assert not pool.any()


@pytest.mark.parametrize(
    "split",
    [
        lambda pool: pool[..., :8].chunk(2, dim=0),
        lambda pool: pool[..., :8].chunk(2, dim=1),
        lambda pool: pool.chunk(2, dim=3),
        lambda pool: (pool[::2, ..., :8], pool[1::2, ..., :8]),
    ],
)
def test_keys_and_values_may_interleave(split):
    cache = KVCache(*split(torch.zeros(6, 4, 2, 16)))
    cache.write(ROWS, -ROWS, [0, 1])
    assert torch.equal(cache.k[0, :2], ROWS)
    assert torch.equal(cache.v[0, :2], -ROWS)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_rows_to_write_may_lie_in_the_cache(kernels, monkeypatch):
    module = pytest.importorskip(f"attnlib.backends.{kernels}.utilities")
    monkeypatch.setattr("attnlib.base.utilities.kernels", lambda device, dtype: module)
    cache = KVCache.allocate(Spec(2, 8, page_size=256, dtype=torch.float32), 1)
    k, v = (pages[0, :255].normal_() for pages in (cache.k, cache.v))
    before = k.clone(), v.clone()
    cache.write(v, k, range(1, 256))
    assert torch.equal(cache.v[0, 1:], before[0])
    assert torch.equal(cache.k[0, 1:], before[1])


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("own_pages", [False, True])
def test_what_was_made_in_inference_mode_works_outside_it(own_pages, kv_dtype):
    spec, rows = Spec(2, 8, kv_dtype=kv_dtype, device="cpu"), torch.full((2, 2, 8), 3.0)
    with torch.inference_mode():
        cache = KVCache.allocate(spec, 1)
        cache = KVCache(cache.k.clone(), cache.v.clone()) if own_pages else cache
        attention, out = attnlib.get_backend("torch").build(spec), torch.zeros(1, 2, 8)
        attention.plan(Batch([1], [1], [[0]]), graph=(1, 1, 1))
    cache.write(rows, rows, [0, 1])
    attention.plan(Batch([1], [2], [[0]]), graph=(1, 1, 1))
    assert attention.run(rows[:1], cache, out=out) is out
    assert torch.equal(out, rows[:1])
    if not own_pages:
        cache.k.zero_()


def test_a_kernel_may_update_its_buffers_and_workspace_outside_the_inference_mode_that_made_them():
    class Counting(Kernel):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.plans = torch.zeros(1)

        def prepare(self, plan):
            self.plans += 1

        def run(self, plan, call):
            self.workspace.fill_(7)
            return self.plans.expand_as(call.q), None

    class Counter(attnlib.Backend):
        name, regions = "counter", attnlib.get_backend("torch").regions

        def kernel(self, spec, phase, limits, workspace):
            return Counting(spec, limits, workspace)

    with torch.inference_mode():
        workspace = torch.zeros(16, dtype=torch.uint8)
        attention = Counter().build(Spec(2, 8, device="cpu"), workspace=workspace)
        attention.plan(Batch([2]))
    attention.plan(Batch([2]))
    assert attention.run(ROWS, k=ROWS, v=ROWS).unique().tolist() == [2]
    assert workspace.unique().tolist() == [7]


def test_pages_that_are_parameters_can_be_written():
    with torch.no_grad():
        cache = KVCache(*(torch.nn.Parameter(torch.zeros(2, 2, 2, 8)) for _ in "kv"))
    cache.write(ROWS, ROWS, [0, 1])
    assert torch.equal(cache.k[0], ROWS)
