"""A mask in linear space: the run of keys that each query sees.

Every step makes one, on the host, where NumPy's small operations are several times quicker than torch's.
"""

from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnlib import InvalidInputError, Mask, UnsupportedError

Indices: TypeAlias = NDArray[np.int64]
Bounds: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
"""`cu_seq_lens_q` and `cu_seq_lens_k`."""
ADVICE = 'use attn_implementation="sdpa", or "eager" for a model without it'
_BLOCK = 2**24  # entries of a mask that exist at one time


class Spans(NamedTuple):
    """Query `i` of row `b` sees the used keys from `start[b, i]` up to `stop[b, i]`.

    All are host tensors, so that they can pass through a compiled graph.
    """

    start: Tensor
    stop: Tensor
    used: Tensor
    """Bools, `[batch, keys]`: false for padding, and for the empty part of a static cache."""
    digest: Tensor
    """Of the rest. Layers find their step's plan by it."""


class Runs(NamedTuple):
    """Counting through the whole batch, query `i` sees `keys[first[i] : end[i]]`."""

    keys: Indices
    first: Indices
    end: Indices


class IrregularMaskError(UnsupportedError):
    """No spans express it. Only in a compiled model does this reach the user: elsewhere the mask becomes a bias."""


def scan(rows: Callable[[int, int], Tensor], batch: int, queries: int, keys: int) -> Spans:
    """Read a mask, whose `rows(first, count)` is a bool `[batch, count, keys]`, a block at a time."""
    if torch.compiler.is_compiling():  # a loop would fix the lengths, and the compiler fuses the rule into the sums
        return Spans(*_read_op(*_summarise(rows(0, queries))))
    step = max(_BLOCK // (batch * keys), 1)
    summary, used = _summarise(rows(0, min(step, queries)))
    summaries = [summary]
    for first in range(step, queries, step):
        summary, more = _summarise(rows(first, min(step, queries - first)))
        summaries.append(summary)
        used |= more
    return Spans(*_read(torch.cat(summaries, 2), used))


def _summarise(block: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's first key, the end of its last and how many it sees; and which keys any query sees."""
    # argmax takes no bools, and gives the first of equal values.
    ones = block.to(torch.uint8) if torch.compiler.is_compiling() else block.view(torch.uint8)
    stop = block.shape[2] - ones.flip(2).argmax(2)
    return torch.stack([ones.argmax(2), stop, ones.sum(2, dtype=torch.int32)]), block.any(1)


def _read(summary: Tensor, used: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    start, stop, count = summary.cpu().numpy()
    spans = _made(start, stop * (count > 0), used.cpu().numpy())
    _, first, end = runs(spans)
    if not np.array_equal(end - first, count.ravel()):
        raise IrregularMaskError(
            "a query skips keys that lie between two it sees, which attnlib cannot follow in a mask that a compiled "
            f"model makes; pass it as a 4-D attention_mask, or {ADVICE}"
        )
    return spans.start, spans.stop, spans.used, spans.digest


@lru_cache(maxsize=32)
def unpadded(batch: int, queries: int, keys: int, first: int, causal: bool, window: int | None = None) -> Spans:
    """The spans of queries at positions `first` and on."""
    return _positioned(queries, first, Mask(causal, window), np.ones((batch, keys), bool))


def padded(real: Tensor, queries: int, keys: int, first: int, causal: bool) -> Spans:
    """`real` is false for padding, and may end before the keys do."""
    used = np.zeros((real.shape[0], keys), bool)
    used[:, : real.shape[1]] = real.cpu().numpy()
    return _positioned(queries, first, Mask(causal), used)


def _positioned(queries: int, first: int, mask: Mask, real: NDArray[np.bool_]) -> Spans:
    batch, keys = real.shape
    positions: Any = first if queries == 1 else torch.arange(first, first + queries, device="cpu")  # an int is quicker
    start, stop = (np.asarray(x).reshape(1, queries).repeat(batch, 0) for x in mask.key_range(positions, keys))
    return _made(start, stop, real)


def part(spans: Spans, rows: slice, queries: slice, keys: slice) -> Spans:
    """The spans of a slice of the mask. `keys` has a step of 1."""
    used, total = spans.used[rows, keys], spans.used.shape[1]
    first = total - spans.used[:, keys.start :].shape[1]
    start, stop = ((x[rows, queries] - first).clamp(0, used.shape[1]) for x in (spans.start, spans.stop))
    return Spans(*(_copy_op if torch.compiler.is_compiling() else _copy)(start, stop, used))


def _copy(start: Tensor, stop: Tensor, used: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _made(start.numpy(), stop.numpy(), used.numpy())


def _made(start: Indices, stop: Indices, used: NDArray[np.bool_]) -> Spans:
    start, stop, used = start.copy(), np.maximum(start, stop, order="C"), used.copy()
    digest = blake2b(repr((start.shape, used.shape)).encode(), digest_size=8)
    for x in (start.astype(np.int32), stop.astype(np.int32), np.packbits(used)):
        digest.update(x.data)
    return Spans(*map(torch.from_numpy, (start, stop, used, np.frombuffer(digest.digest(), np.int64).copy())))


def runs(spans: Spans, bounds: Bounds | None = None) -> Runs:
    """`bounds` keep each query to the keys of its own packed sequence."""
    used = spans.used.numpy()
    ends = np.array([spans.start.numpy(), spans.stop.numpy()]) + used.shape[1] * np.arange(len(used))[:, None]
    ends, keys = ends.reshape(2, -1), np.flatnonzero(used)
    if bounds:
        for name, starts, total in zip("qk", bounds, (ends.shape[1], used.size), strict=True):
            if (
                starts[:1] != (0,)
                or starts[-1] != total
                or sorted(starts) != [*starts]
                or len(starts) != len(bounds[0])
            ):
                raise InvalidInputError(
                    f"cu_seq_lens_{name} must rise from 0 to {total}, one step for each sequence, but is {[*starts]}"
                )
        ends = ends.clip(*np.repeat([bounds[1][:-1], bounds[1][1:]], np.diff(bounds[0]), 1))
    return Runs(keys, *keys.searchsorted(ends))


def _shapes(*tensors: Tensor) -> tuple[Tensor, ...]:
    shapes = tensors[0].shape[-2:], tensors[0].shape[-2:], tensors[-1].shape, (1,)
    dtypes = torch.int64, torch.int64, torch.bool, torch.int64
    return tuple(torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in zip(shapes, dtypes, strict=True))


_ON_HOST = torch.Tag.cudagraph_unsafe
_read_op = torch.library.custom_op("attnlib::transformers_read_mask", _read, mutates_args=(), tags=(_ON_HOST,))
_copy_op = torch.library.custom_op("attnlib::transformers_copy_mask", _copy, mutates_args=(), tags=(_ON_HOST,))
_read_op.register_fake(_shapes)
_copy_op.register_fake(_shapes)
