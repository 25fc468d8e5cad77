"""A step as a `Batch` over transformers' own tensors, which are `[batch, heads, tokens, head_dim]`.

Such a tensor is packed rows already, if its batch stride is a whole number of token strides. In a contiguous cache,
row `b * heads * tokens + t` is token `t` of `b`, and the rows between two sequences are other heads' keys. Those
become sequences without queries, which no kernel reads.

So nothing is copied, there is no page table to make, and the token stride, for which Triton compiles a kernel, stays
the same while the cache grows.
"""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from attnlib import Batch, Mask
from attnlib.integrations.transformers import masks
from attnlib.integrations.transformers.packing import Pack
from attnlib.integrations.transformers.spans import Indices, Runs

Reader: TypeAlias = Callable[[Tensor], Tensor]
"""Gives `[rows, heads, head_dim]` of any tensor with the shape and strides that it was made for."""


class Layout(NamedTuple):
    mask: Mask
    batch: Batch
    q: Reader
    k: Reader
    v: Reader
    bias: Callable[[Tensor | None], Tensor] | None = None
    """From the layer's bias to the batch's."""
    out_rows: Tensor | None = None
    """Which of the layer's queries `q` gives; `None` for all."""


def by_lengths(pack: Pack, q: Tensor, k: Tensor, v: Tensor) -> Layout | None:
    """Padding is sequences without queries, or without keys. `None` if sequences share keys or skip some."""
    pitch, queries, keys = _pitch(k, v), q.shape[2], k.shape[2]
    query_starts, key_starts = _starts(pack.queries, queries, queries), _starts(pack.keys, keys, pitch or keys)
    if not (query_starts and key_starts):
        return None
    lengths, query_end, key_end = [], 0, key_starts[0]
    for query_start, key_start, own, seen in zip(query_starts, key_starts, pack.queries, pack.keys, strict=True):
        lengths += [(query_start - query_end, 0), (0, key_start - key_end), (len(own), len(seen))]
        query_end, key_end = query_start + len(own), key_start + len(seen)
    lengths.append((q.shape[0] * queries - query_end, 0))
    batch = Batch(*map(list, zip(*filter(any, lengths), strict=True)))
    return Layout(pack.mask, batch, *_readers(q, k, v, pitch, key_starts[0], key_end))


def by_ranges(runs: Runs, used: Tensor, biased: bool, q: Tensor, k: Tensor, v: Tensor) -> Layout:
    """Each of the batch's rows is a sequence. A bias hides the padding that lies inside a range."""
    (rows, kv_heads, keys, _), pitch, counts = k.shape, _pitch(k, v), runs.end - runs.first
    ranges = (runs.keys.take([runs.first, runs.end - 1], mode="clip").T % keys + (0, 1)) * (counts > 0)[:, None]
    holes = _upload(used[:, None, None], q.device) if (ranges[:, 1] - ranges[:, 0] != counts).any() else None
    read_bias, gaps = None, [pitch - keys] if pitch and pitch > keys else []
    if biased or holes is not None:  # a bias spans the longest sequence, so each other head's keys are one of their own
        pitch = pitch if pitch in (keys, kv_heads * keys) else None
        gaps = [keys] * ((pitch or keys) // keys - 1)
        read_bias = partial(_bias, None if holes is None else _spaced(holes, 1 + len(gaps)), 1 + len(gaps))
    query_lens, kv_lens = ([q.shape[2], *[0] * len(gaps)] * rows, [keys, *gaps] * rows)
    seqs, whole = len(kv_lens) - len(gaps), (ranges == (0, keys)).all()
    batch = Batch(query_lens[:seqs], kv_lens[:seqs], key_ranges=None if whole else torch.from_numpy(ranges))
    return Layout(Mask(causal=False), batch, *_readers(q, k, v, pitch, 0, sum(kv_lens[:seqs])), read_bias)


def by_copying(pack: Pack, q: Tensor, k: Tensor) -> Layout:
    """For a backend that takes lengths alone."""
    queries, keys = (_upload(torch.from_numpy(np.concatenate(each)), q.device) for each in (pack.queries, pack.keys))
    read_q, read_k = (partial(_gather, i // x.shape[2], i % x.shape[2]) for i, x in ((queries, q), (keys, k)))
    batch = Batch([*map(len, pack.queries)], [*map(len, pack.keys)])
    return Layout(pack.mask, batch, read_q, read_k, read_k, out_rows=queries)


def _bias(holes: Tensor | None, apart: int, given: Tensor | None) -> Tensor:
    if given is None:
        assert holes is not None
        return holes
    return _spaced(given if holes is None else masks.add(holes[::apart], given), apart)


def _spaced(bias: Tensor, apart: int) -> Tensor:
    """A view in which sequence `b * apart` has row `b`. No query reads what lies between."""
    rows, *rest = bias.shape
    if apart == 1 or rows == 1:
        return bias
    if bias.stride(0) % apart:
        bias = torch.nn.functional.pad(bias, (0, -rest[2] % apart)).contiguous()
    return bias.as_strided(((rows - 1) * apart + 1, *rest), (bias.stride(0) // apart, *bias.stride()[1:]))


def _pitch(*tensors: Tensor) -> int | None:
    """The rows from one of the batch's sequences to the next, or `None` if the tensors cannot share a view as rows."""
    pitches: set[int | None] = set()
    for x in tensors:
        (batch, _, tokens, _), (batch_stride, _, token_stride, last_stride) = x.shape, x.stride()
        fits = batch_stride >= tokens * token_stride > 0 and batch_stride % token_stride == 0
        pitch = tokens if batch == 1 or tokens == 1 else batch_stride // token_stride if fits else None
        pitches.add(pitch if last_stride == 1 else None)
    return pitches.pop() if len(pitches) == 1 else None


def _starts(sequences: list[Indices], tokens: int, pitch: int) -> list[int] | None:
    """Each sequence's first row, if each is one run of rows that comes after the one before."""
    starts, end = [], 0
    for each in sequences:
        first, last = each.item(0), each.item(-1)
        if first < end or last - first + 1 != len(each):
            return None
        starts.append(first // tokens * pitch + first % tokens)
        end = last + 1
    return starts


def _readers(q: Tensor, k: Tensor, v: Tensor, pitch: int | None, first: int, end: int) -> tuple[Reader, Reader, Reader]:
    total = q.shape[0] * q.shape[2]
    read_q = _viewed(q, 0, total) if _pitch(q) == q.shape[2] else flattened(0, total)
    read_k, read_v = (_viewed(x, first, end) if pitch else flattened(first, end) for x in (k, v))
    return read_q, read_k, read_v


def flattened(first: int, end: int) -> Reader:
    """Rows with a pitch of `tokens`, which may take a copy."""
    return lambda x: x.transpose(1, 2).flatten(0, 1)[first:end]


def _viewed(x: Tensor, first: int, end: int) -> Reader:
    (batch, heads, tokens, head_dim), (batch_stride, head_stride, token_stride, _) = x.shape, x.stride()
    row_stride = batch_stride if batch > 1 and tokens == 1 else token_stride
    offset = first * row_stride
    # `run` would give dimensions of size 1 these strides, in a view of its own.
    head_stride = head_stride if heads > 1 else head_dim
    shape, strides = (
        (end - first, heads, head_dim),
        (row_stride if end - first != 1 else heads * head_stride, head_stride, 1),
    )
    if not offset:
        return methodcaller("as_strided", shape, strides)
    return lambda x: x.as_strided(shape, strides, x.storage_offset() + offset)


def _gather(sequences: Tensor, tokens: Tensor, x: Tensor) -> Tensor:
    """Two indices, because flattening a cache would first copy all of it."""
    return x.transpose(1, 2)[sequences, tokens]


def _upload(x: Tensor, device: torch.device) -> Tensor:
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=device.type == "cuda")
