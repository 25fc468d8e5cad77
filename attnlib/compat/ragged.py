"""Batches of unequal lengths: packed sequences with their offsets, and FlashAttention's two kinds of cache."""

from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import Tensor

from attnlib import InvalidInputError, UnsupportedError
from attnlib.compat.attend import Packed, Paged, attend
from attnlib.compat.dense import as_pages, attend_rows
from attnlib.compat.options import Options, Results, custom_op, unseen


@custom_op("varlen", "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor? block_table")
def varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, table: Tensor | None, options: Options
) -> Results:
    """A plan needs the query lengths on the host, so the offsets are read back.

    They are not remembered by tensor: inference mode, a graph or a kernel can rewrite one and leave no trace.
    """
    if (cu_seqlens_q.is_cuda or cu_seqlens_k.is_cuda) and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("cu_seqlens_q and cu_seqlens_k are read back, which a CUDA graph cannot capture")
    query_starts = cu_seqlens_q.tolist()
    kv_starts = query_starts if cu_seqlens_k is cu_seqlens_q else cu_seqlens_k.tolist()
    query_lens, rows = _lengths("cu_seqlens_q", query_starts, len(q)), slice(query_starts[0], query_starts[-1])
    kv_lens = _lengths("cu_seqlens_k", kv_starts, len(k) if table is None else None)
    keys: Packed | Paged
    if table is None:
        if sum(kv_lens) != k.shape[0]:
            k, v = k[kv_starts[0] : kv_starts[-1]], v[kv_starts[0] : kv_starts[-1]]
        keys = Packed(k, v, kv_lens)
    else:
        keys = Paged(k, v, kv_lens, table, max(kv_lens, default=0))
        if keys.longest > table.shape[1] * k.shape[1]:
            raise InvalidInputError(f"cu_seqlens_k has a sequence of {keys.longest}, more than block_table covers")
        _check_table(table, kv_lens, k)
    if sum(query_lens) == len(q):
        return attend(q, query_lens, keys, options)
    results = unseen(q, options.return_lse)
    for whole, part in zip(results, attend(q[rows], query_lens, keys, options), strict=True):
        whole[rows] = part
    return results


@custom_op("cached", "Tensor q, Tensor k, Tensor v, Tensor ends, Tensor? rows, Tensor? starts, Tensor? table")
def cached(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ends: Tensor,
    rows: Tensor | None,
    starts: Tensor | None,
    table: Tensor | None,
    options: Options,
) -> Results:
    """Sequence `i` has the keys from `starts[i]` to `ends[i]` of row `rows[i]`, or of the pages in `table[i]`."""
    _check_places(k, ends, 0, rows, starts, table)
    if table is not None:
        return attend_rows(q, Paged(k, v, ends, table, table.shape[1] * k.shape[1]), options)
    longest = k.shape[1]
    if starts is None:
        paged = as_pages(k, v, q.device) or (k, v, torch.arange(len(k), dtype=torch.int32, device=q.device)[:, None])
    else:  # pages of one key can start anywhere
        dense = (x.new_empty(x.shape).copy_(x) for x in (k, v))
        paged = as_pages(k, v, q.device, 1) or as_pages(next(dense), next(dense), q.device, 1)  # type: ignore[assignment]
    k, v, table = paged
    if rows is not None or table.shape[0] != q.shape[0]:
        table = table[: len(q)] if rows is None else table[rows]
    if starts is not None:
        ends, table = ends - starts, table + starts[:, None]
    return attend_rows(q, Paged(k, v, ends, table, longest), options)


def _append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    lens: Tensor,
    rows: Tensor | None,
    starts: Tensor | None,
    table: Tensor | None,
) -> None:
    _check_places(k_cache, lens, k.shape[1], rows, starts, table)
    places = lens[:, None] + torch.arange(k.shape[1], device=k.device)
    if table is not None:
        rows, places = table.gather(1, places // k_cache.shape[1]), places % k_cache.shape[1]
    else:
        rows = (torch.arange(len(k), device=k.device) if rows is None else rows)[:, None]
    with torch.inference_mode() if k_cache.is_inference() else nullcontext():  # torch allows no other write to it
        k_cache[rows, places], v_cache[rows, places] = k, v


_append_op = torch.library.custom_op("attnlib::compat_append", _append, mutates_args=("k_cache", "v_cache"))


def append(*arguments: Tensor | None) -> None:
    """Write new keys and values after each sequence's `lens`."""
    (_append_op if torch.compiler.is_compiling() else _append)(*arguments)  # type: ignore[arg-type]


def _lengths(name: str, starts: list[int], available: int | None) -> list[int]:
    lens = [end - start for start, end in pairwise(starts)]
    if starts[0] < 0 or min(lens, default=0) < 0:
        raise InvalidInputError(f"{name} must hold running totals, which never fall and are not negative")
    if available is not None and starts[-1] > available:
        raise InvalidInputError(f"{name} ends at {starts[-1]}, but there are only {available} tokens")
    return lens


def _check_places(
    cache: Tensor, lens: Tensor, new: int, rows: Tensor | None, starts: Tensor | None, table: Tensor | None
) -> None:
    """As everywhere in attnlib, host values are validated and device values trusted."""
    if not lens.is_cpu or not len(lens):
        return
    capacity, listed = cache.shape[1] * (1 if table is None else table.shape[1]), lens.tolist()
    if min(listed) < 0 or max(listed) + new > capacity:
        raise InvalidInputError(
            f"cache_seqlens must be from 0 to {capacity - new}, to leave room for {new} new keys in a cache of "
            f"{capacity}, but holds {min(listed) if min(listed) < 0 else max(listed)}"
        )
    if rows is not None and ((rows < 0) | (rows >= len(cache))).any():
        raise InvalidInputError(f"cache_batch_idx must hold rows of the cache, from 0 to {len(cache) - 1}")
    if starts is not None and ((starts < 0) | (starts > lens)).any():
        raise InvalidInputError("cache_leftpad must be from 0 to cache_seqlens, which counts the padding too")
    if table is not None:
        _check_table(table, lens + new, cache)


def _check_table(table: Tensor, lens: list[int] | Tensor, cache: Tensor) -> None:
    if table.is_cpu:
        lens = torch.as_tensor(lens, device="cpu")
        used = table[torch.arange(table.shape[1], device="cpu") * cache.shape[1] < lens[:, None]]
        if ((used < 0) | (used >= len(cache))).any():
            raise InvalidInputError(f"block_table must hold pages of the cache, from 0 to {len(cache) - 1}")
