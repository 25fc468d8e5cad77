"""A mask in linear space: the run of keys that each query sees."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnlib import InvalidInputError, Mask, UnsupportedError

_BLOCK = 2**24  # entries of a mask that exist at one time


class Spans(NamedTuple):
    """Query `i` sees the used keys from `start[i]` up to `stop[i]`. Both axes run over the whole batch, on the host."""

    start: Tensor
    stop: Tensor
    used: Tensor
    """One bool per key: false for padding, and for the empty part of a static cache."""


def scan(rows: Callable[[int, int], Tensor], batch: int, queries: int, keys: int) -> Spans:
    """Read a mask, whose `rows(first, count)` is a bool `[batch, count, keys]`, a block at a time."""
    step, summaries, used = max(_BLOCK // (batch * keys), 1), [], torch.tensor(False, device="cpu")
    for first in range(0, queries, step):
        block = rows(first, min(step, queries - first))
        ones = block.view(torch.uint8)  # argmax takes no bools, and gives the first of equal values
        summaries.append(torch.stack([ones.argmax(2), keys - ones.flip(2).argmax(2), ones.sum(2, dtype=torch.int32)]))
        used = used | block.any(1)
    start, stop, count = torch.cat(summaries, 2).cpu()
    origins = keys * torch.arange(batch, device="cpu")[:, None]
    spans = Spans((origins + start).flatten(), (origins + stop * (count > 0)).flatten(), used.cpu().flatten())
    start, stop = among_used(spans)
    if not torch.equal(stop - start, count.flatten()):
        raise UnsupportedError(
            "attnlib cannot express this attention mask: a query skips keys that lie between two that it sees"
        )
    return spans


def regular(batch: int, queries: int, keys: int, causal: bool, window: int | None) -> Spans:
    """The spans of a batch without padding."""
    positions = torch.arange(keys - queries, keys, device="cpu")
    origins = keys * torch.arange(batch, device="cpu")[:, None]
    start, stop = (origins + x for x in Mask(bool(causal), window or None).key_range(positions, keys))
    return Spans(start.flatten(), stop.flatten(), torch.ones(batch * keys, dtype=torch.bool, device="cpu"))


def confine(spans: Spans, query_starts: tuple[int, ...], key_starts: tuple[int, ...]) -> Spans:
    """Keep each query to the keys of its own packed sequence."""
    for name, starts, total in (("q", query_starts, len(spans.start)), ("k", key_starts, len(spans.used))):
        if starts[:1] != (0,) or starts[-1] != total or sorted(starts) != [*starts] or len(starts) != len(query_starts):
            raise InvalidInputError(
                f"cu_seq_lens_{name} must rise from 0 to {total}, one step for each sequence, but is {list(starts)}"
            )
    query_lens, bounds = torch.tensor(query_starts, device="cpu").diff(), torch.tensor(key_starts, device="cpu")
    start, stop = (x.repeat_interleave(query_lens) for x in (bounds[:-1], bounds[1:]))
    return Spans(spans.start.maximum(start), spans.stop.minimum(stop), spans.used)


def among_used(spans: Spans) -> tuple[Tensor, Tensor]:
    """Starts and stops that count used keys alone. They are equal for a query that sees nothing."""
    before = torch.nn.functional.pad(spans.used.cumsum(0), (1, 0))
    return before[spans.start], before[spans.stop.maximum(spans.start)]
