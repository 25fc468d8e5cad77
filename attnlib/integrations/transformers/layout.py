"""Where a pack's queries and keys lie in transformers' tensors, which are `[batch, heads, tokens, head_dim]`.

Such a tensor is packed rows already, if its batch stride is a whole number of token strides. In a contiguous cache,
row `b * heads * tokens + t` is token `t` of `b`, and the rows between two sequences are other heads' keys. Those, and
padding, become sequences without queries, which no kernel reads. Padding among the queries becomes sequences without
keys, whose output is 0.

So nothing is copied, there is no page table to make, and the token stride, for which Triton compiles a kernel, stays
the same while the cache grows.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from attnlib.integrations.transformers.packing import Pack
from attnlib.integrations.transformers.spans import Indices

Lengths: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
"""Of queries, and of keys."""
Reader: TypeAlias = Callable[[Tensor], Tensor]
"""Gives `[rows, heads, head_dim]` of any tensor with the shape and strides that it was made for."""


class Layout(NamedTuple):
    lengths: Lengths
    q: Reader
    k: Reader
    v: Reader
    out_rows: Tensor | None
    """Which of the batch's queries `q` gives; `None` for all."""


def lay_out(pack: Pack, q: Tensor, k: Tensor, v: Tensor, alone: bool) -> Layout:
    """A pack that is `alone` in its step gives the whole output."""
    tokens, pitch = k.shape[2], _pitch(k)
    in_place = pitch is not None and pitch == _pitch(v)
    key_starts = _starts(pack.keys, tokens, pitch if pitch and in_place else tokens)
    query_starts = _starts(pack.queries, q.shape[2], q.shape[2]) if alone else None
    lengths, query_end, key_end = [], 0, key_starts[0] if key_starts else 0
    for i, (queries, keys) in enumerate(zip(map(len, pack.queries), map(len, pack.keys), strict=True)):
        if query_starts:
            lengths.append((query_starts[i] - query_end, 0))
            query_end = query_starts[i] + queries
        if key_starts:
            lengths.append((0, key_starts[i] - key_end))
            key_end = key_starts[i] + keys
        lengths.append((queries, keys))

    out_rows = None
    if query_starts:
        total = q.shape[0] * q.shape[2]
        lengths.append((total - query_end, 0))
        read_q = _viewed(q, 0, total) if _pitch(q) == q.shape[2] else flattened(0, total)
    else:
        out_rows = _upload(pack.queries, q.device)
        read_q = partial(_gather, out_rows // q.shape[2], out_rows % q.shape[2])
    if key_starts:
        span = key_starts[0], key_end
        read_k, read_v = (_viewed(x, *span) if in_place else flattened(*span) for x in (k, v))
    else:
        index = _upload(pack.keys, k.device)
        read_k = read_v = partial(_gather, index // tokens, index % tokens)
    query_lens, kv_lens = zip(*filter(any, lengths), strict=True)
    return Layout((query_lens, kv_lens), read_q, read_k, read_v, out_rows)


def _pitch(x: Tensor) -> int | None:
    """The rows from one of the batch's sequences to the next, or `None` if the tensor cannot be viewed as rows."""
    (batch, _, tokens, _), (batch_stride, _, token_stride, last_stride) = x.shape, x.stride()
    if last_stride != 1:
        return None
    if batch == 1 or tokens == 1:
        return tokens
    fits = batch_stride >= tokens * token_stride > 0 and batch_stride % token_stride == 0
    return batch_stride // token_stride if fits else None


def _starts(sequences: list[Indices], tokens: int, pitch: int) -> list[int] | None:
    """Each sequence's first row, if each is one run of rows that comes after the one before."""
    starts, end = [], 0
    for each in sequences:
        first, last = int(each[0]), int(each[-1])
        if first < end or last - first + 1 != len(each):
            return None
        starts.append(first // tokens * pitch + first % tokens)
        end = last + 1
    return starts


def flattened(first: int, end: int) -> Reader:
    """Rows with a pitch of `tokens`, which may take a copy."""
    return lambda x: x.transpose(1, 2).flatten(0, 1)[first:end]


def _viewed(x: Tensor, first: int, end: int) -> Reader:
    (batch, heads, tokens, head_dim), (batch_stride, head_stride, token_stride, _) = x.shape, x.stride()
    row_stride = batch_stride if batch > 1 and tokens == 1 else token_stride
    shape, strides, offset = (end - first, heads, head_dim), (row_stride, head_stride, 1), first * row_stride
    if not offset:
        return lambda x: x.as_strided(shape, strides)
    return lambda x: x.as_strided(shape, strides, x.storage_offset() + offset)


def _gather(sequences: Tensor, tokens: Tensor, x: Tensor) -> Tensor:
    """Two indices, because flattening a cache would first copy all of it."""
    return x.transpose(1, 2)[sequences, tokens]


def _upload(parts: list[Indices], device: torch.device) -> Tensor:
    index = torch.from_numpy(np.concatenate(parts))
    return (index.pin_memory() if device.type == "cuda" else index).to(device, non_blocking=device.type == "cuda")
