"""From a drop-in's options to a `Spec`, a backend and its one-shot call."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import attnlib
from attnlib.compat.options import Options, Results, unseen

_TINY = torch.finfo(torch.float32).tiny
_BLOCK = 2**24  # the most scores that an uneven window holds at once
_spec = lru_cache(maxsize=256)(attnlib.Spec)


class Packed(NamedTuple):
    """Keys and values as `[total keys, kv_heads, head_dim]`."""

    k: Tensor
    v: Tensor
    lens: list[int]


class Paged(NamedTuple):
    """Keys and values as `[pages, page_size, kv_heads, head_dim]`. Device lengths stay there, below `longest`."""

    k: Tensor
    v: Tensor
    lens: Tensor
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
    uneven, slopes = options.right not in (0, options.left), options.slopes
    if not uneven and (slopes is None or slopes.dim() == 1):
        return _on_backend(q, query_lens, keys, options)
    parts = []
    for i, (rows, own) in enumerate(zip(q.split(query_lens), _sequences(keys), strict=True)):
        each = options if slopes is None or slopes.dim() == 1 else options._replace(slopes=slopes[i])
        parts.append(_uneven_window(rows, own, each) if uneven else attend(rows, [len(rows)], own, each))
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def _even_out(options: Options, queries: int) -> Options:
    """No query has more than `queries - 1` keys after its own, so all right sides from there on mean the same."""
    if 0 <= options.right < queries - 1:
        return options
    if options.left < 0 or options.left >= queries - 1:
        return options._replace(right=options.left)
    return options


def _on_backend(q: Tensor, query_lens: list[int], keys: Packed | Paged, options: Options) -> Results:
    fields: dict[str, Any] = {
        "num_kv_heads": keys.k.shape[-2],
        "dtype": q.dtype,
        "device": q.device,
        "causal": options.right == 0,
        "scale": options.scale,
        "soft_cap": options.soft_cap or None,
        "sliding_window": None if options.left < 0 else options.left + 1,
        "alibi": options.slopes is not None,
    }
    given: dict[str, Any] = {"alibi_slopes": options.slopes, "return_lse": options.return_lse}
    if isinstance(keys, Packed):
        spec = _spec(*q.shape[1:], **fields)
        backend = _select(spec, "prefill", options.return_lse)
        result = backend.prefill(q, keys.k, keys.v, query_lens, keys.lens, spec=spec, **given)
    else:
        cache, on_device = attnlib.KVCache(keys.k, keys.v), not keys.lens.is_cpu
        spec = _spec(*q.shape[1:], **fields, page_size=cache.page_size, layout=cache.layout, device_lengths=on_device)
        backend = _select(spec, "decode", options.return_lse)
        if on_device:
            given["max_kv_len"] = keys.longest
        result = backend.decode(q, cache, keys.table, keys.lens, query_lens, spec=spec, **given)
    return list(result) if options.return_lse else [result]


def _select(spec: attnlib.Spec, phase: Literal["prefill", "decode"], return_lse: bool) -> attnlib.Backend:
    """`select`'s choice, if it also meets the two needs that a spec cannot state."""
    backend = attnlib.select(spec, phase=phase)
    # FlashAttention's callers make caches with `torch.empty`, and some kernels let a NaN past the length through.
    if phase == "decode" and not backend.ignores_unused_nan:
        return _own_backend(spec, phase)
    if return_lse:
        try:
            backend.require(spec, phase, return_lse=True)
        except attnlib.UnsupportedError:
            return _own_backend(spec, phase)
    return backend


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
        for lens, table in zip(keys.lens.split(1), keys.table.split(1), strict=True):
            yield keys._replace(lens=lens, table=table)


def _uneven_window(q: Tensor, keys: Packed | Paged, options: Options) -> Results:
    """One sequence in torch's own operators, a block of queries at a time. No `Spec` has such a window."""
    k, v, length = keys.k, keys.v, int(keys.lens[0])
    if isinstance(keys, Paged):
        pages = keys.table[0, : -(-length // k.shape[1])]
        k, v = k[pages].flatten(0, 1), v[pages].flatten(0, 1)
    left, right = (length + len(q) if side < 0 else side for side in (options.left, options.right))
    dtype, (out, lse) = torch.promote_types(q.dtype, torch.float32), unseen(q, True)
    step, shift = max(_BLOCK // (q.shape[1] * max(length, 1)), 1), length - len(q)
    for first in range(max(-shift - right, 0), len(q) if length else 0, step):  # earlier queries see nothing
        last = min(first + step, len(q))
        start, stop = max(first + shift - left, 0), min(last + shift + right, length)
        distance = torch.arange(first + shift, last + shift, device=q.device)[:, None, None, None]
        distance = distance - torch.arange(start, stop, device=q.device)
        with torch.autocast(q.device.type, enabled=False):
            block = q[first:last].unflatten(1, (k.shape[1], -1)).to(dtype)
            scores = torch.einsum("qhgd,khd->qhgk", block, k[start:stop].to(dtype)) * options.scale
            if options.soft_cap:
                scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
            if options.slopes is not None:
                scores -= options.slopes.reshape(k.shape[1], -1, 1).to(dtype) * distance.abs()
            scores.masked_fill_((distance > left) | (distance < -right), -torch.inf)
            out[first:last] = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), v[start:stop].to(dtype)).flatten(1, 2)
        lse[first:last] = scores.logsumexp(-1).flatten(1)
    return [out, lse] if options.return_lse else [out]
