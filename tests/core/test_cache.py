"""`KVCache` and `merge`: what they accept. Their kernels are tested with the backends."""

from math import inf, nan

import numpy as np
import pytest
import torch

import attnlib
from attnlib import InvalidInputError, KVCache, Spec

PAGES = torch.zeros(3, 4, 2, 8)
FP8 = PAGES.to(torch.float8_e4m3fn)
ROWS = torch.ones(2, 2, 8)


def test_a_cache_wraps_the_callers_memory():
    pool = torch.zeros(3, 2, 4, 2, 8)
    KVCache(pool[:, 0], pool[:, 1]).write(ROWS, 2 * ROWS, np.array([6, -1]))
    assert pool[1, :, 2].flatten(1).mean(1).tolist() == [1, 2]
    assert pool.sum() == 3 * 16


@pytest.mark.parametrize(("layout", "strides"), [("NHD", (64, 16, 8, 1)), ("HND", (64, 8, 32, 1))])
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float8_e5m2], ids=str)
def test_allocate(layout, strides, kv_dtype):
    cache = KVCache.allocate(Spec(4, 8, num_kv_heads=2, page_size=4, layout=layout, kv_dtype=kv_dtype, device="cpu"), 3)
    assert cache.layout == layout
    for pages in (cache.k, cache.v):
        assert (pages.shape, pages.stride(), pages.dtype) == ((3, 4, 2, 8), strides, kv_dtype)
        assert not pages.float().any()


def test_scales_are_constant_once_the_cache_is_made():
    k_scale, v_scale = torch.tensor([0.5, 0.25]), torch.tensor(2.0)
    cache = KVCache(FP8.clone(), FP8.clone(), k_scale, v_scale)
    k_scale.fill_(7)
    v_scale.fill_(7)
    cache.write(ROWS, 1000 * ROWS, [0, 1])
    assert cache.k[0, 0, :, 0].tolist() == [2, 4]
    assert cache.v[0, 0, :, 0].tolist() == [448, 448]


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("k_pages must be a Tensor", (PAGES.numpy(), PAGES)),
        ("k_pages must have shape", (PAGES[0], PAGES[0])),
        ("k_pages must have dtype", (PAGES.byte(), PAGES.byte())),
        ("k_pages must not be empty", (PAGES[:0], PAGES[:0])),
        ("k_pages must have a last stride of 1", (PAGES[..., ::2], PAGES[..., :4])),
        ("k_pages must be a dense tensor", (PAGES.to_sparse(), PAGES)),
        ("v_pages.*no overlap", (PAGES, PAGES[:1].expand(3, -1, -1, -1))),
        ("v_pages must have shape", (PAGES, PAGES[:2])),
        ("v_pages must have dtype", (PAGES, FP8)),
        ("v_pages is on device meta", (PAGES, PAGES.to("meta"))),
        ("k_scale applies only to an fp8 cache", (PAGES, PAGES, 0.5)),
        *[("k_scale must be a positive", (FP8, FP8, bad)) for bad in (0, -1.0, nan, inf, True, None, [1.0, 2.0])],
        ("v_scale must be a positive", (FP8, FP8, 1.0, torch.tensor([1.0, 0.0]))),
        ("v_scale.*one per KV head", (FP8, FP8, 1.0, torch.ones(3))),
        ("v_scale.*float32", (FP8, FP8, 1.0, torch.ones(2).half())),
    ],
)
def test_a_bad_cache(message, arguments):
    with pytest.raises(InvalidInputError, match=message):
        KVCache(*arguments)


@pytest.mark.parametrize(
    ("message", "spec", "num_pages"),
    [
        ("spec must be a Spec", {"head_dim": 8}, 1),
        ("page_size is None", Spec(2, 8, page_size=None), 1),
        ("device cuda:99 is not in this machine", Spec(2, 8, device="cuda:99"), 1),
        *[("num_pages", Spec(2, 8), bad) for bad in (0, -1, 2.0, True)],
    ],
)
def test_a_bad_allocation(message, spec, num_pages):
    with pytest.raises(InvalidInputError, match=message):
        KVCache.allocate(spec, num_pages)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("k must be a Tensor", {"k": ROWS.numpy()}),
        ("k must have shape", {"k": ROWS.flatten(1)}),
        ("k must have shape", {"k": ROWS[:, :1]}),
        ("k must have dtype float32", {"k": ROWS.half()}),
        ("k is on device meta", {"k": ROWS.to("meta")}),
        ("k requires gradients", {"k": ROWS.clone().requires_grad_()}),
        ("v must have shape", {"v": ROWS[:1]}),
        ("v must have dtype", {"v": ROWS.double()}),
        ("v must be a Tensor", {"v": None}),
        ("slots has 1 entries", {"slots": [0]}),
        ("slots holds 12, but the cache has slots 0 to 11", {"slots": [0, 12]}),
        ("slots holds -2", {"slots": torch.tensor([0, -2])}),
        ("slots holds 3 twice", {"slots": [3, 3]}),
        ("slots must be", {"slots": [0, 1.0]}),
        ("slots must be", {"slots": [False, True]}),
        ("slots is on device meta", {"slots": torch.tensor([0, 1], device="meta")}),
    ],
)
def test_a_bad_write_leaves_the_cache_as_it_was(message, change):
    cache = KVCache(PAGES.clone(), PAGES.clone())
    with pytest.raises(InvalidInputError, match=message):
        cache.write(**{"k": ROWS, "v": ROWS, "slots": [0, 1], **change})
    assert not cache.k.any()
    assert not cache.v.any()


def test_values_may_not_overwrite_their_keys():
    pages = PAGES.clone()
    with pytest.raises(InvalidInputError, match="k_pages and v_pages"):
        KVCache(pages, pages).write(ROWS, 2 * ROWS, [0, 1])
    assert not pages.any()


LSE = torch.zeros(2, 2)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("out_a", ROWS[0]),
        ("out_a", ROWS.int()),
        ("out_b", ROWS[:1]),
        ("out_b", ROWS.half()),
        ("out_b", ROWS.to("meta")),
        ("lse_a", LSE.half()),
        ("lse_a", None),
        ("lse_b", LSE[..., None]),
        ("lse_b", LSE.numpy()),
    ],
)
def test_a_bad_merge(field, value):
    with pytest.raises(InvalidInputError, match=field):
        attnlib.merge(**{"out_a": ROWS, "lse_a": LSE, "out_b": ROWS, "lse_b": LSE, field: value})
