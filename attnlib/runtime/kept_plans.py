"""The attentions that single calls have built, and their plans, kept for the next call."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnlib.base import checks
from attnlib.base.features import PER_QUERY
from attnlib.batch import Batch
from attnlib.errors import InvalidInputError
from attnlib.kernel import Limits
from attnlib.spec import Spec

# A model has few kinds of layer. Those of one kind may alternate between batches, as self- and cross-attention do.
SPECS, BATCHES_PER_SPEC = 16, 4
_PLAIN_OPTIONS = {bool, int, float, type(None), Spec}


class _Planned(NamedTuple):
    batch: Batch
    attention: Any  # that class lies in a layer above
    limits: Limits


class _Kept(threading.local):
    """An attention serves one thread and one stream. The most recently used come last."""

    def __init__(self) -> None:
        self.layers: dict[tuple[Hashable, Spec], list[_Planned]] = {}
        self.calls: dict[Hashable, Any] = {}
        """A short cut to some of those attentions, by `key_of`. Any new plan may replace one of theirs."""


_kept = _Kept()


def key_of(owner: int, q: Any, k: Any, query_lens: Any, kv_lens: Any, options: dict[str, Any]) -> Hashable:
    """All that decides the spec and the plan of a `prefill`; `None` unless the arguments are of the plainest kind."""
    kinds, kv_lens = (*map(type, options.values()),), query_lens if kv_lens is None else kv_lens
    if not (type(q) is type(k) is Tensor and type(query_lens) is type(kv_lens) is list) or q.is_nested or k.is_nested:
        return None
    if {*map(type, query_lens), *map(type, kv_lens)} != {int} or not _PLAIN_OPTIONS.issuperset(kinds):
        return None
    place = _place(owner, q)
    return place and (place, q.shape, k.shape, q.dtype, (*query_lens,), (*kv_lens,), kinds, *options.items())


def recall(key: Hashable) -> Any:
    return _kept.calls.get(key)


def remember(key: Hashable, attention: Any) -> None:
    if len(_kept.calls) >= SPECS * BATCHES_PER_SPEC:
        _kept.calls.clear()
    _kept.calls[key] = attention


def _place(owner: int, q: Tensor) -> Hashable:
    """A graph would go on reading a plan that later calls replace, so a captured call has no place to keep one."""
    if q.is_cuda and not torch.cuda.is_current_stream_capturing():
        device = q.get_device()
        return owner, device, torch._C._cuda_getCurrentRawStream(device)  # the public call makes an object each time
    return (owner,) if q.is_cpu else None


def planned(owner: int, build: Callable[..., Any], spec: Spec, batch: Batch, q: Tensor, k: Tensor | None) -> Any:
    """An attention of the backend numbered `owner`, planned for `batch`, which nothing else may hold."""
    if not (place := _place(owner, q)):
        return _plan(build, spec, batch, q, k, None).attention
    layers = _kept.layers
    known = layers[place, spec] = layers.pop((place, spec), [])
    if len(layers) > SPECS:
        del layers[next(iter(layers))]
    for i in reversed(range(len(known))):
        if _same(known[i].batch, batch):
            known.append(known.pop(i))
            return known[-1].attention
    _kept.calls.clear()
    spare = known.pop(0) if len(known) == BATCHES_PER_SPEC else None
    others = [each.attention.workspace for (where, _), kept in layers.items() if where == place for each in kept]
    known.append(_plan(build, spec, batch, q, k, spare, max(others, key=len, default=None)))
    return known[-1].attention


def forget() -> None:
    """Free what this thread has kept."""
    _kept.layers.clear()
    _kept.calls.clear()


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
    tables = a._table, b._table
    if not (tables[0] is tables[1] is None or (all(type(x) is np.ndarray for x in tables) and np.array_equal(*tables))):  # type: ignore[arg-type]
        return False
    tensors = ((getattr(a, name), getattr(b, name)) for name in PER_QUERY)
    return a._given_max_kv_len == b._given_max_kv_len and all(
        x is y if x is None or y is None else x.is_cpu and y.is_cpu and x.equal(y) for x, y in tensors
    )
