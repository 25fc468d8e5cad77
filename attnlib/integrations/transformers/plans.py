"""`Attention`s that last from step to step, and are planned only when the batch is new."""

import os
from collections import OrderedDict
from collections.abc import Hashable
from functools import lru_cache
from threading import get_ident

import torch
from torch import Tensor

import attnlib
from attnlib import Attention, Backend, Batch, NoBackendError, Spec, UnsupportedError

# Layers with one spec may take turns with several masks, as a decoder's self-attention and cross-attention do.
_MOST_PLANS = 4
_LEAST_LIMITS = {"max_seqs": 256, "max_tokens": 8192, "max_kv_len": 32768}
# `os.environ.get` raises and catches twice for a variable that is not set, which every layer would feel.
_getenv, _FORCED = os.environ._data.get, os.environ.encodekey("ATTNLIB_BACKEND")  # type: ignore[attr-defined]


class Plans:
    """The latest few plans of one spec. Their `Attention`s share a workspace."""

    def __init__(self, backend: Backend, spec: Spec, limits: dict[str, int]) -> None:
        self._backend, self._spec, self._limits = backend, spec, limits
        self._planned: OrderedDict[Batch, Attention] = OrderedDict()
        self._workspace: Tensor | None = None

    def planned(self, batch: Batch) -> Attention:
        """A batch is known by its identity, so it must not be changed."""
        if (attention := self._planned.get(batch)) is not None:
            self._planned.move_to_end(batch)
            return attention
        if len(self._planned) == _MOST_PLANS:
            _, attention = self._planned.popitem(last=False)
        else:
            attention = self._backend.build(self._spec, **self._limits, workspace=self._workspace)
            self._workspace = attention.workspace
        attention.plan(batch)
        self._planned[batch] = attention
        return attention


def caller(x: Tensor) -> Hashable:
    """An `Attention` serves one thread and one stream, and the backend that was asked for when it was built."""
    stream = None
    if x.is_cuda:
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "attnlib plans transformers' steps on the host, which a captured CUDA graph would not repeat; "
                'use torch.compile(mode="reduce-overhead"), or use_cuda_graph=False for continuous batching'
            )
        stream = torch._C._cuda_getCurrentRawStream(x.get_device())  # the public call makes an object each time
    return get_ident(), stream, _getenv(_FORCED)


@lru_cache(maxsize=64)
def can_run(spec: Spec, _caller: Hashable) -> bool:
    """False only where the user has forced a backend, since `torch` runs every spec."""
    try:
        attnlib.select(spec, phase="prefill")
    except NoBackendError:
        return False
    return True


def plans_for(spec: Spec, batch: Batch, caller: Hashable) -> Plans:
    """Limits rise in steps of four, so that a growing cache seldom causes a build."""
    sizes, limits = (len(batch), sum(batch.query_lens), batch.max_kv_len), []
    for size, limit in zip(sizes, _LEAST_LIMITS.values(), strict=True):
        while limit < size:
            limit *= 4
        limits.append(limit)
    return _plans(attnlib.select(spec, phase="prefill"), spec, tuple(limits), caller)


@lru_cache(maxsize=16)
def _plans(backend: Backend, spec: Spec, limits: tuple[int, ...], _: Hashable) -> Plans:
    return Plans(backend, spec, dict(zip(_LEAST_LIMITS, limits, strict=True)))
