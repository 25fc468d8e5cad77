"""From a drop-in's options to a `Spec`, a backend and its one-shot call."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import attnlib
from attnlib.compat.options import Options, Prefill, Results, unseen

_TINY = torch.finfo(torch.float32).tiny
_spec = lru_cache(maxsize=256)(attnlib.Spec)


class Packed(NamedTuple):
    """Keys and values as `[total keys, kv_heads, head_dim]`."""

    k: Tensor
    v: Tensor
    lens: list[int]
    gaps: bool = False
    """Whether some sequences are unused memory, which has no queries and may hold anything."""


class Paged(NamedTuple):
    """Keys and values as `[pages, page_size, kv_heads, head_dim]`. Device lengths stay there, below `longest`."""

    k: Tensor
    v: Tensor
    lens: list[int] | Tensor
    table: Tensor
    longest: int


def attend(q: Tensor, query_lens: list[int], keys: Packed | Paged, options: Options) -> Results:
    """`q` is `[sum(query_lens), heads, head_dim]`."""
    if not q.numel() or not keys.k.numel():
        return unseen(q, options.return_lse)
    if options.scale < _TINY:  # a spec's scale is positive, and both of these products are exact
        sign = -1 if options.scale <= -_TINY else 0
        q, options = q * sign, options._replace(scale=-options.scale if sign else 1.0)
    if options.right not in (0, options.left):
        options = _even_out(options, max(query_lens))
    if options.slopes is None or options.slopes.dim() == 1:
        return _on_backend(q, query_lens, keys, options)
    each = zip(q.split(query_lens), _sequences(keys), options.slopes, strict=True)
    parts = [attend(rows, [len(rows)], own, options._replace(slopes=slopes)) for rows, own, slopes in each]
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def _even_out(options: Options, queries: int) -> Options:
    """No query has more than `queries - 1` keys after its own, so all right sides from there on mean the same."""
    if 0 <= options.right < queries - 1:
        return options
    if options.left < 0 or options.left >= queries - 1:
        return options._replace(right=options.left)
    return options


def _on_backend(q: Tensor, query_lens: list[int], keys: Packed | Paged, options: Options) -> Results:
    scale, left, right, soft_cap, slopes, bias, return_lse, calls = options
    uneven = right not in (0, left)  # a spec's window is the same on both sides, so key ranges narrow one
    fields: dict[str, Any] = {
        "num_kv_heads": keys.k.shape[-2],
        "head_dim_v": keys.v.shape[-1],
        "dtype": q.dtype,
        "device": q.device,
        "causal": right == 0,
        "scale": scale,
        "soft_cap": soft_cap or None,
        "sliding_window": None if min(left, right) < 0 else max(left, right) + 1,
        "alibi": slopes is not None,
        "key_ranges": uneven,
        "bias": bias is not None,
    }
    ranges = _key_ranges(query_lens, keys.lens, left, right) if uneven else None
    tensors = ("alibi_slopes", slopes), ("key_ranges", ranges)
    given: dict[str, Any] = {name: x for name, x in tensors if x is not None}
    flat = {} if bias is None else {"bias": bias.flatten(0, -4)}
    if isinstance(keys, Packed):
        given["spec"] = spec = _spec(*q.shape[1:], **fields)
        backend = select(spec, "prefill", keys.gaps, return_lse)
        result = backend.prefill(q, keys.k, keys.v, query_lens, keys.lens, return_lse=return_lse, **given, **flat)
    else:
        cache, on_device = attnlib.KVCache(keys.k, keys.v), isinstance(keys.lens, Tensor) and not keys.lens.is_cpu
        spec = _spec(*q.shape[1:], **fields, page_size=cache.page_size, layout=cache.layout, device_lengths=on_device)
        given["spec"] = spec
        if on_device or not keys.table.is_cpu:  # without a bound, they would be read back
            given["max_kv_len"] = keys.longest
        backend = select(spec, "decode", True, return_lse)
        result = backend.decode(q, cache, keys.table, keys.lens, query_lens, return_lse=return_lse, **given, **flat)
    if not isinstance(result, Tensor):
        return list(result)
    if calls is not None and isinstance(keys, Packed):
        calls.append(Prefill(q, keys.k, keys.v, result, bias, keys.gaps, query_lens, keys.lens, given))
    return [result]


def _key_ranges(query_lens: list[int], kv_lens: list[int] | Tensor, left: int, right: int) -> Tensor:
    """Made where the lengths are. Only a cache has them in a tensor, and its sequences have equally many queries."""
    if isinstance(kv_lens, Tensor):
        lens = kv_lens[:, None].long()
        position = lens + torch.arange(-query_lens[0], 0, device=lens.device)
    else:
        counts, lens = torch.tensor([query_lens, kv_lens], device="cpu")
        lens, ends = torch.stack([lens, counts.cumsum(0)]).repeat_interleave(counts, 1)
        position = torch.arange(len(lens), device="cpu") - ends + lens
    start = position * 0 if left < 0 else (position - left).clamp(min=0)
    end = lens.expand_as(position) if right < 0 else (position + (right + 1)).clamp(min=0).minimum(lens)
    return torch.stack([start, end], -1).view(-1, 2)


def select(spec: attnlib.Spec, phase: Literal["prefill", "decode"], unused: bool, return_lse: bool) -> attnlib.Backend:
    """`select`'s choice, if it also meets the two needs that a spec cannot state."""
    backend = attnlib.select(spec, phase=phase)
    # FlashAttention's callers make caches with `torch.empty`, and some kernels let a NaN past the length through.
    if unused and not backend.ignores_unused_nan:
        return _own_backend(spec, phase)
    if return_lse:
        try:
            backend.require(spec, phase, return_lse=True)
        except attnlib.UnsupportedError:
            return _own_backend(spec, phase)
    return backend


def takes_own_v(q: Tensor, v: Tensor, options: Options) -> bool:
    """Whether V need not be as wide as the queries. Only a forced backend can lack that."""
    layer = {"num_kv_heads": v.shape[-2], "head_dim_v": v.shape[-1], "dtype": q.dtype, "device": q.device}
    spec = _spec(*q.shape[-2:], **layer, causal=options.right == 0, bias=options.bias is not None)
    return _has_backend(spec, os.environ.get("ATTNLIB_BACKEND"))


@lru_cache(maxsize=256)
def _has_backend(spec: attnlib.Spec, _forced: str | None) -> bool:
    with suppress(attnlib.NoBackendError):
        return bool(attnlib.select(spec, phase="prefill"))
    return False


@lru_cache(maxsize=256)
def _own_backend(spec: attnlib.Spec, phase: Literal["prefill", "decode"]) -> attnlib.Backend:
    if spec.device.type == "cuda":
        with suppress(attnlib.NoBackendError):
            return attnlib.select(spec, phase=phase, backend="triton")
    return attnlib.select(spec, phase=phase, backend="torch")


def _sequences(keys: Packed | Paged) -> Iterator[Packed | Paged]:
    if isinstance(keys, Packed):
        for k, v in zip(keys.k.split(keys.lens), keys.v.split(keys.lens), strict=True):
            yield Packed(k, v, [len(k)])
    else:
        for i in range(len(keys.lens)):
            yield keys._replace(lens=keys.lens[i : i + 1], table=keys.table[i : i + 1])
