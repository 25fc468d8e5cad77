"""`Attention.run` as a custom op, so that `torch.compile` passes through it without tracing a backend."""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from attnlib.cache import KVCache
from attnlib.kernel import Call, Result

# An op takes only tensors and numbers, so an `Attention` travels as a number. That class lies in a layer above.
_attentions: WeakValueDictionary[int, Any] = WeakValueDictionary()
_handles = count()


def register(attention: object) -> int:
    handle = next(_handles)
    _attentions[handle] = attention
    return handle


def trace(handle: int, call: Call) -> Result:
    q, cache = call.q, call.cache
    scales, shared = None, [1.0, 1.0]
    if cache is not None:
        scales = cache.scales
        shared = [0.0 if isinstance(scale, Tensor) else scale for scale in (cache.k_scale, cache.v_scale)]
    out, lse = _run(handle, q, call.k, call.v, scales, shared, call.alibi_slopes, call.sinks, call.return_lse)
    return out if call.out is None else call.out.copy_(out), lse if call.return_lse else None


@torch.library.custom_op("attnlib::run", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _run(
    handle: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scales: Tensor | None,
    shared_scales: list[float],
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    """`shared_scales` holds 0 for a scale that differs by head. The compiler's own graphs cannot follow a new plan."""
    cache = KVCache._reassemble(k, v, scales, shared_scales) if k.dim() == 4 else None
    if cache is not None:
        k, v = cache.k, cache.v
    out, lse = _attentions[handle]._execute(Call(q, k, v, cache, alibi_slopes, sinks, None, return_lse))
    return out.contiguous(), q.new_empty(0, dtype=torch.float32) if lse is None else lse.contiguous()


@_run.register_fake
def _shapes(handle: int, q: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2] if rest[-1] else 0, dtype=torch.float32)
