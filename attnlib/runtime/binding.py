"""`Attention.bind`: a run over views of a model's own tensors, repeated without making those views again."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from attnlib.base import checks
from attnlib.errors import InvalidInputError
from attnlib.kernel import Launcher

_ALIGNMENT = 16


class Bound:
    def __init__(self, attention: Any, inputs: Sequence[Tensor], views: Sequence[Tensor], shape: Sequence[int]) -> None:
        """`attention` is an `Attention`, a class in a layer above."""
        if not len(inputs) == len(views) == 3:
            raise InvalidInputError(f"bind takes q, k and v and a view of each, not {len(inputs)} and {len(views)}")
        self._views = [*map(_place_in, "qkv", inputs, views)]
        self._shape, spec = tuple(shape), attention.spec
        if prod(self._shape) != (size := len(views[0]) * spec.num_heads * spec.head_dim_v):
            raise InvalidInputError(f"shape must hold the output's {size} elements, but is {list(shape)}")
        self._attention, self._state, self._plan = attention, attention._current, attention._current.plan
        self._signature = _signature(*inputs)
        self._offsets = [offset * x.element_size() for (*_, offset), x in zip(self._views, inputs, strict=True)]
        self._launch: Launcher | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        state = self._state
        if self._attention._current is not state or state.plan is not self._plan:
            return None
        if _signature(q, k, v) != self._signature:
            return None
        if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
            return None
        q_offset, k_offset, v_offset = self._offsets
        q_at, k_at, v_at = q.data_ptr() + q_offset, k.data_ptr() + k_offset, v.data_ptr() + v_offset
        aligned = not (q_at | k_at | v_at) % _ALIGNMENT
        if aligned and self._launch:
            out = q.new_empty(self._shape)
            self._launch(q_at, k_at, v_at, out.data_ptr())
            return out
        q, k, v = (
            x.as_strided(shape, strides, x.storage_offset() + offset)
            for x, (shape, strides, offset) in zip((q, k, v), self._views, strict=True)
        )
        result: Tensor = self._attention.run(q, k=k, v=v)
        self._launch = self._attention._launcher(q, k, v)
        return result.contiguous().view(self._shape)


def _signature(q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...] | None:
    try:
        return (
            q.shape, q.stride(), q.dtype, q.device, k.shape, k.stride(), k.dtype, k.device,
            v.shape, v.stride(), v.dtype, v.device,
        )  # fmt: skip
    except (AttributeError, RuntimeError):  # no tensor, or a nested one
        return None


def _place_in(name: str, whole: Tensor, view: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    """The view's shape, its strides, and its offset from the start of `whole`."""
    checks.instance(name, whole, Tensor)
    size = checks.instance(f"the view of {name}", view, Tensor).element_size()
    offset, between = divmod(view.data_ptr() - whole.data_ptr(), size) if view.numel() else (0, 0)
    if view.dtype != whole.dtype or between or offset < 0 or offset + _extent(view) > _extent(whole):
        raise InvalidInputError(f"the view of {name} must have its dtype, and lie within its memory")
    return view.shape, view.stride(), offset


def _extent(x: Tensor) -> int:
    return x.numel() and 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
