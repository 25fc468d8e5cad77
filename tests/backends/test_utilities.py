"""The cache write and the merge, in torch's operators and in Triton."""

import math

import pytest
import torch

import attnlib
from attnlib.base.checks import FP8_DTYPES
from tests.cases import DEVICE, assert_close


@pytest.fixture(params=["torch", "triton"], autouse=True)
def _utilities(request, monkeypatch):
    """A CPU would otherwise never reach Triton's."""
    module = pytest.importorskip(f"attnlib.backends.{request.param}.utilities")
    monkeypatch.setattr("attnlib.base.utilities.kernels", lambda device, dtype: module)


def draw(*shape, dtype=torch.float16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def cache_of(heads, head_dim, pages=3, scales=(), **fields):
    spec = attnlib.Spec(heads, head_dim, **{"dtype": torch.float16, "page_size": 4, **fields})
    return attnlib.KVCache.allocate(spec, pages, *scales)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("slots", [[7, -1, 0, 11, -1], [-1] * 5, [-1, -1, 5, -1, -1]], ids=str)
def test_write_changes_its_slots_and_no_others(layout, slots):
    cache = cache_of(3, 24, layout=layout)
    cache.k[:], cache.v[:] = draw(3, 4, 3, 24, seed=1), draw(3, 4, 3, 24, seed=2)
    want = torch.stack([cache.k, cache.v])
    k, v = draw(5, 6, 24).split(3, 1)
    for row, slot in enumerate(slots):
        if slot >= 0:
            want[:, slot // 4, slot % 4] = torch.stack([k[row], v[row]])
    cache.write(k, v, torch.tensor(slots, device=DEVICE, dtype=torch.int32).repeat_interleave(2)[::2])
    assert torch.equal(torch.stack([cache.k, cache.v]), want)


@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("head_dim", "head_dim_v", "latent"), [(576, 512, True), (192, 128, False), (24, 40, False), (512, 512, False)]
)
def test_write_takes_latent_keys_and_values_of_their_own_width(head_dim, head_dim_v, latent, kv_dtype):
    k_scale = torch.linspace(0.25, 2, 5) if kv_dtype else torch.ones(5)
    v_scale = k_scale if latent else k_scale.flip(0)
    fields = {"head_dim_v": head_dim_v, "latent": latent, "kv_dtype": kv_dtype, "layout": "HND"}
    cache = cache_of(5, head_dim, scales=(k_scale, v_scale) if kv_dtype else (), **fields)
    k, v = draw(3, 5, head_dim + head_dim_v).split([head_dim, head_dim_v], 2)
    cache.write(k, None if latent else v, [7, -1, 2])
    for pages, given, scale in ((cache.k, k, k_scale), (cache.v, k[..., :head_dim_v] if latent else v, v_scale)):
        want = torch.zeros(12, *given.shape[1:])
        want[[7, 2]] = (given[::2].cpu().float() / scale[:, None]).to(cache.dtype).float()
        assert torch.equal(pages.float().cpu().flatten(0, 1), want)


def test_write_reaches_beyond_int32_offsets():
    far = 2**31 // (16 * 8 * 128)
    pool = torch.empty(far + 2, 16, 8, 128, dtype=torch.uint8, device=DEVICE)
    pool[far:] = 0
    pages = pool.view(torch.float8_e4m3fn)
    k, v = draw(1, 8, 128), draw(1, 8, 128, seed=1)
    attnlib.KVCache(pages[0::2], pages[1::2]).write(k, v, [far // 2 * 16 + 3])
    assert torch.equal(pool[far:, 3], torch.cat([k, v]).to(torch.float8_e4m3fn).view(torch.uint8))
    del pool, pages
    torch.cuda.empty_cache()


@pytest.mark.parametrize("kv_dtype", FP8_DTYPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_write_rounds_every_16_bit_value_as_torchs_saturating_cast_does(dtype, kv_dtype):
    """These include every fp8 value, every tie between two, both zeros, the infinities and NaN."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(32, 8, 256)
    scales, largest = (1.0, torch.linspace(0.3, 7, 8)), torch.finfo(kv_dtype).max
    cache = cache_of(8, 256, pages=8, scales=scales, dtype=dtype, kv_dtype=kv_dtype)
    cache.write(values.to(DEVICE), values.to(DEVICE), range(32))
    for pages, scale in zip((cache.k, cache.v), scales, strict=True):
        want = (values.float() / torch.as_tensor(scale).view(-1, 1)).clamp(-largest, largest).to(kv_dtype)
        stored, nan = pages.cpu().view(want.shape), values.isnan()
        assert torch.equal(stored.float().isnan(), nan)
        assert torch.equal(stored.view(torch.uint8)[~nan], want.view(torch.uint8)[~nan])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("offset", [0.0, 5000.0, -5000.0])
def test_merge_weighs_each_part_by_its_lse(dtype, offset):
    a, b = draw(5, 6, 24, dtype=dtype).split(3, 1)
    lses = (draw(2, 3, 5, dtype=torch.float32) * 3 + offset).mT
    out, lse = attnlib.merge(a, lses[0], b, lses[1])
    weights = lses.double().softmax(0)[..., None]
    assert_close(out, (a * weights[0] + b * weights[1]).to(dtype))
    torch.testing.assert_close(lse, lses.logsumexp(0))


@pytest.mark.parametrize("left_behind", [0.0, math.nan])
def test_a_part_that_saw_nothing_is_the_identity_of_merge(left_behind):
    part = draw(5, 3, 24), draw(5, 3, dtype=torch.float32)
    empty = torch.full_like(part[0], left_behind), torch.full_like(part[1], -math.inf)
    for merged in (attnlib.merge(*part, *empty), attnlib.merge(*empty, *part)):
        torch.testing.assert_close(merged, part, atol=0, rtol=0)
    torch.testing.assert_close(attnlib.merge(*empty, *empty), (torch.zeros_like(part[0]), empty[1]), atol=0, rtol=0)


def test_no_tokens():
    cache, nothing = cache_of(3, 24), draw(0, 3, 24)
    cache.write(nothing, nothing, [])
    assert not cache.k.any()
    out, lse = attnlib.merge(nothing, nothing[..., 0].float(), nothing, nothing[..., 0].float())
    assert (out.shape, lse.shape) == ((0, 3, 24), (0, 3))
