"""The cache write and the merge of two attention results."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnlib.backends.triton.compat import OPTIONS
from attnlib.backends.triton.direct import Builds
from attnlib.backends.triton.numerics import encode_fp8, zero_if_neg_inf
from attnlib.cache import KVCache
from attnlib.hardware import hardware_of

MANTISSA = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
_ELEMENTS = 2048  # per program
_writes = Builds()


@triton.jit
def _block(heads: tl.constexpr, head_dim: tl.constexpr, width: tl.constexpr, step: tl.constexpr) -> tl.tuple:
    """This program's token, its heads `[step, 1]`, the dimensions `[1, width]`, and which of them exist."""
    head = (tl.program_id(1) * step + tl.arange(0, step)).to(tl.int64)[:, None]
    dims = tl.arange(0, width)[None, :]
    return tl.program_id(0).to(tl.int64), head, dims, (head < heads) & (dims < head_dim)


@triton.jit
def _vectors(base: tl.tensor, strides: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    token_stride, head_stride = strides
    return base + token * token_stride + head * head_stride


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _write(
    values: tl.tuple,
    pages: tl.tuple,
    value_strides: tl.tuple,
    page_strides: tl.tuple,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    scales: tl.tensor,
    page_size: tl.constexpr,
    mantissa: tl.constexpr,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """Each tuple holds K's, then V's, or one of them alone. `scales` starts with its first one's."""
    if use_pdl:
        gdc_launch_dependents()
        gdc_wait()
    token, head, dims, valid = _block(heads, head_dim, width, step)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    loaded = ()  # no load waits for the slot, or for a store
    for i in tl.static_range(len(values)):
        loaded += (tl.load(_vectors(values[i], value_strides[i], token, head) + dims, valid),)  # type: ignore[assignment]
    if slot >= 0:
        for i in tl.static_range(len(values)):
            x = loaded[i]  # type: ignore[var-annotated]
            if scales is not None:
                scale = tl.load(scales + i * heads + head, head < heads, 1.0)
                x = encode_fp8(tl.div_rn(x.to(tl.float32), scale), mantissa)
            page_stride, token_stride, head_stride = page_strides[i]
            offset = slot // page_size * page_stride + slot % page_size * token_stride + head * head_stride
            tl.store(pages[i] + offset + dims, x, valid)


@triton.jit
def _merge(
    outs: tl.tuple,
    lses: tl.tuple,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Each tuple holds the first part's, then the second's. `out` and `lse` are dense."""
    token, head, dims, valid = _block(heads, head_dim, width, step)
    lse_a = tl.load(_vectors(lses[0], lse_strides[0], token, head), head < heads, 0)
    lse_b = tl.load(_vectors(lses[1], lse_strides[1], token, head), head < heads, 0)
    # A part that saw nothing is not read: a library may have left anything there.
    a = tl.load(_vectors(outs[0], out_strides[0], token, head) + dims, valid & (lse_a != -float("inf")), 0)
    b = tl.load(_vectors(outs[1], out_strides[1], token, head) + dims, valid & (lse_b != -float("inf")), 0)
    row_max = tl.maximum(lse_a, lse_b)
    weight_a, weight_b = tl.exp(lse_a - zero_if_neg_inf(row_max)), tl.exp(lse_b - zero_if_neg_inf(row_max))
    row_sum = tl.where(weight_a + weight_b == 0, 1.0, weight_a + weight_b)
    merged = a.to(tl.float32) * (weight_a / row_sum) + b.to(tl.float32) * (weight_b / row_sum)
    tl.store(out + (token * heads + head) * head_dim + dims, merged, valid)
    tl.store(lse + token * heads + head, row_max + tl.log(row_sum), head < heads)


def _blocks(x: Tensor) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
    """The grid for `[tokens, heads, head_dim]`, and the arguments of `_block`."""
    tokens, heads, head_dim = x.shape
    width = 1 << (head_dim - 1).bit_length()
    step = max(min(_ELEMENTS // width, 1 << (heads - 1).bit_length()), 1)
    return (tokens, -(-heads // step)), (heads, head_dim, width, step)


def write(cache: KVCache, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    if v is not None and v.shape == k.shape:
        _write_alike(cache, (k, v), (cache.k, cache.v), cache.scales, slots)
        return
    _write_alike(cache, (k,), (cache.k,), cache.scales, slots)
    if v is not None:
        _write_alike(cache, (v,), (cache.v,), None if cache.scales is None else cache.scales[1], slots)


def _write_alike(
    cache: KVCache, values: tuple[Tensor, ...], pages: tuple[Tensor, ...], scales: Tensor | None, slots: Tensor
) -> None:
    k, pages = values[0], pages if scales is None else tuple(x.view(torch.uint8) for x in pages)
    strides = tuple(x.stride()[:2] for x in values), tuple(x.stride()[:3] for x in pages)
    grid, block = _blocks(k)
    sizes = cache.page_size, MANTISSA.get(cache.dtype, 0), *block
    device, slot_stride, pdl = k.device, slots.stride(0), hardware_of(k.device).arch == "sm90"
    aligned = not any(x.data_ptr() % 16 for x in (*values, *pages, scales) if x is not None)
    build = (device, k.dtype, slots.dtype, slot_stride, strides, sizes) if aligned else None
    args = values, pages, *strides, slots, slot_stride, scales, *sizes, pdl
    with torch.accelerator.device_index(device.index):
        _writes.launch(_write, build, device, grid, *args, **({"launch_pdl": True} if pdl else {}))


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
    strides = (out_a.stride()[:2], out_b.stride()[:2]), (lse_a.stride(), lse_b.stride())
    grid, block = _blocks(out)
    with torch.accelerator.device_index(out.device.index):
        _merge[grid]((out_a, out_b), (lse_a, lse_b), *strides, out, lse, *block, **OPTIONS)
    return out, lse
