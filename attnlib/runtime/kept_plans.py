"""The attentions that single calls have built, and their plans, kept for the next call."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnlib.base import checks
from attnlib.batch import Batch
from attnlib.errors import InvalidInputError
from attnlib.kernel import Limits
from attnlib.spec import Spec

# A model has few kinds of layer. Those of one kind may alternate between batches, as self- and cross-attention do.
SPECS, BATCHES_PER_SPEC = 16, 4


class _Planned(NamedTuple):
    batch: Batch
    attention: Any  # that class lies in a layer above
    limits: Limits


class _Kept(threading.local):
    """An attention serves one thread and one stream. The most recently used come last."""

    def __init__(self) -> None:
        self.layers: dict[tuple[Hashable, Spec], list[_Planned]] = {}


_kept = _Kept()


def planned(owner: int, build: Callable[..., Any], spec: Spec, batch: Batch, q: Tensor, k: Tensor | None) -> Any:
    """An attention of the backend numbered `owner`, planned for `batch`, which nothing else may hold."""
    # A graph would go on reading a plan that later calls replace, so a captured call has one of its own.
    if not (q.is_cpu or (q.is_cuda and not torch.cuda.is_current_stream_capturing())):
        return _plan(build, spec, batch, q, k, None).attention
    place = owner, torch.accelerator.current_stream(q.device.index) if q.is_cuda else None
    layers = _kept.layers
    known = layers[place, spec] = layers.pop((place, spec), [])
    if len(layers) > SPECS:
        del layers[next(iter(layers))]
    for i in reversed(range(len(known))):
        if _same(known[i].batch, batch):
            known.append(known.pop(i))
            return known[-1].attention
    spare = known.pop(0) if len(known) == BATCHES_PER_SPEC else None
    others = [each.attention.workspace for (where, _), kept in layers.items() if where == place for each in kept]
    known.append(_plan(build, spec, batch, q, k, spare, max(others, key=len, default=None)))
    return known[-1].attention


def forget() -> None:
    """Free what this thread has kept."""
    _kept.layers.clear()


def _plan(
    build: Callable[..., Any],
    spec: Spec,
    batch: Batch,
    q: Tensor,
    k: Tensor | None,
    spare: _Planned | None,
    workspace: Tensor | None = None,
) -> _Planned:
    sizes = Limits(len(batch), sum(batch.query_lens), batch.max_kv_len)
    # `run` checks these too, but only after `plan` has done work in proportion to the lengths.
    if sizes.max_tokens > len(q):
        raise InvalidInputError(f"q has {len(q)} rows, but query_lens add up to {sizes.max_tokens}")
    if k is not None and isinstance(batch.kv_lens, list) and sum(batch.kv_lens) > len(k):
        raise InvalidInputError(f"k has {len(k)} rows, but kv_lens add up to {sum(batch.kv_lens)}")
    if spare and all(size <= limit for size, limit in zip(sizes, spare.limits, strict=True)):
        attention, limits = spare.attention, spare.limits
    else:  # with room to grow, as a decode loop's lengths do
        limits = Limits(*(max(min(1 << max(n - 1, 0).bit_length(), checks.INT32_MAX), n) for n in sizes))
        attention = build(spec, **limits._asdict())
        if workspace is not None and len(workspace) >= len(attention.workspace):
            attention.workspace = workspace
    attention.plan(batch)
    return _Planned(batch, attention, limits)


def _same(a: Batch, b: Batch) -> bool:
    """By value, so that no edit in place goes unseen. Values on the device may have changed, and never count."""
    if not (isinstance(a.kv_lens, list) and isinstance(b.kv_lens, list)):
        return False
    if (a.query_lens, a.kv_lens, a.pages_per_row) != (b.query_lens, b.kv_lens, b.pages_per_row):
        return False
    if a.page_table is None or b.page_table is None:
        return a.page_table is b.page_table
    return a.page_table.is_cpu and b.page_table.is_cpu and a.page_table.equal(b.page_table)
