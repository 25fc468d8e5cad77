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

from attnlib import Mask, UnsupportedError

Indices: TypeAlias = NDArray[np.int64]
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
    first, end = np.flatnonzero(spans.used.numpy()).searchsorted(flat(spans))
    if not np.array_equal(end - first, count.ravel()):
        raise UnsupportedError(
            f"attnlib cannot express this attention mask: a query skips keys that lie between two it sees; {ADVICE}"
        )
    return spans.start, spans.stop, spans.used, spans.digest


def plain(batch: int, queries: int, keys: int, first: int, mask: Mask, real: Tensor | None = None) -> Spans:
    """The spans of queries at positions `first` and on. `real` is false for padding, and may end before the keys do."""
    if real is None:
        return _unpadded(batch, queries, keys, first, mask)
    used = np.zeros((batch, keys), bool)
    used[:, : real.shape[1]] = real.cpu().numpy()
    return _positioned(queries, first, mask, used)


@lru_cache(maxsize=32)
def _unpadded(batch: int, queries: int, keys: int, first: int, mask: Mask) -> Spans:
    return _positioned(queries, first, mask, np.ones((batch, keys), bool))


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


def flat(spans: Spans) -> Indices:
    """Starts and stops as `[2, batch * queries]`, counting the keys of the whole batch."""
    batch, keys = spans.used.shape
    ends: Indices = np.array([spans.start.numpy(), spans.stop.numpy()]) + keys * np.arange(batch)[:, None]
    return ends.reshape(2, -1)


def _shapes(*tensors: Tensor) -> tuple[Tensor, ...]:
    shapes = tensors[0].shape[-2:], tensors[0].shape[-2:], tensors[-1].shape, (1,)
    dtypes = torch.int64, torch.int64, torch.bool, torch.int64
    return tuple(torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in zip(shapes, dtypes, strict=True))


_ON_HOST = torch.Tag.cudagraph_unsafe
_read_op = torch.library.custom_op("attnlib::transformers_read_mask", _read, mutates_args=(), tags=(_ON_HOST,))
_copy_op = torch.library.custom_op("attnlib::transformers_copy_mask", _copy, mutates_args=(), tags=(_ON_HOST,))
_read_op.register_fake(_shapes)
_copy_op.register_fake(_shapes)
