"""What a model's layers are given in place of a mask tensor, and how a tensor is read where they are given one."""

from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, eager_mask, sdpa_mask

from attnlib import InvalidInputError, UnsupportedError
from attnlib.integrations.transformers.spans import ADVICE, IrregularMaskError, Spans, padded, part, scan, unpadded

_NOT_A_TENSOR = (
    "this model computes with its attention mask outside transformers' attention interface, so attnlib cannot run it; "
    + ADVICE
)
_IS_CAUSAL = {causal_mask_function: True, bidirectional_mask_function: False}


class _NoSuchAttributeError(UnsupportedError, AttributeError):
    """A refusal that leaves `hasattr` working."""


class MaskProxy:
    """One forward pass's mask.

    transformers lets a model with attention code of its own ask for any implementation, and hands it that one's mask.
    Given `None` or a bool tensor, such code would run and be wrong. So this can be sliced, and no more.
    """

    ndim = 4  # which tells transformers that it is not a padding mask

    def __init__(self, spans: Spans) -> None:
        self.spans = spans

    @property
    def shape(self) -> torch.Size:
        batch, queries = self.spans.start.shape
        return torch.Size((batch, 1, queries, self.spans.used.shape[1]))

    def __getitem__(self, index: object) -> "MaskProxy":
        given = index if isinstance(index, tuple) else (index,)
        slices: list[slice] = []
        for each in given:
            if each is not Ellipsis and not isinstance(each, slice):
                self._refuse()
            slices += [each] if isinstance(each, slice) else [slice(None)] * (5 - len(given))
        rows, heads, queries, keys = slices + [slice(None)] * (4 - len(slices))
        if len(range(1)[heads]) != 1 or keys.step not in (None, 1):
            self._refuse()
        return MaskProxy(part(self.spans, rows, queries, keys))

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(_NOT_A_TENSOR)

    __invert__ = __eq__ = __ne__ = __lt__ = __gt__ = __rsub__ = __mul__ = __truediv__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttributeError(f"{_NOT_A_TENSOR} (it reads the mask's {name})")

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(_NOT_A_TENSOR)


def create_mask(
    *, batch_size: int, q_length: int, kv_length: int, q_offset: int | Tensor = 0, **options: Any
) -> MaskProxy | Tensor:
    """transformers' mask interface. Any rule but its two plain ones is evaluated, so no overlay can be missed."""
    real = options.get("attention_mask")
    if isinstance(real, MaskProxy):
        return real  # with a static cache, `generate` makes the mask before the model does
    rule = options.get("mask_function", causal_mask_function)
    causal = None if torch.compiler.is_compiling() else _IS_CAUSAL.get(rule)
    if causal is not None and (real is None or (real.dim() == 2 and real.shape[0] == batch_size)):
        first_key = int(options.get("kv_offset", 0))
        rest = q_length, kv_length, int(q_offset) - first_key, causal
        if real is None:
            return MaskProxy(unpadded(batch_size, *rest))
        return MaskProxy(padded(real[:, first_key : first_key + kv_length], *rest))
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def rows(first: int, count: int, make: Any = sdpa_mask) -> Tensor:
        block: Tensor = make(batch_size, count, kv_length, q_offset + first, **options)
        return block[:, 0]

    try:
        return MaskProxy(scan(rows, batch_size, q_length, kv_length))
    except IrregularMaskError:  # eager attention's own tensor, with which any code of the model's is right too
        return rows(0, q_length, eager_mask)[:, None]


def check(name: str, bias: Tensor, shape: tuple[int, ...]) -> None:
    if bias.dim() != 4 or any(size not in (1, wanted) for size, wanted in zip(bias.shape, shape, strict=True)):
        raise InvalidInputError(f"{name} must be 4-D and broadcast to {list(shape)}, not {list(bias.shape)}")
    if not (bias.is_floating_point() or bias.dtype == torch.bool):
        raise InvalidInputError(f"a 4-D {name} must hold bools or floats, not {bias.dtype}")


def from_tensor(mask: Tensor, batch: int, queries: int, keys: int) -> Spans | None:
    """The spans, if it has any, of a mask that is true or 0 where a key is seen, and else false or the least float."""
    if mask.shape[1] > 1 and mask.stride(1) and (mask != mask[:, :1]).any():
        return None
    seen = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    if mask.dtype == torch.bool or (seen | (mask[:, 0] <= torch.finfo(mask.dtype).min)).all():
        seen = seen.expand(batch, queries, keys)
        with suppress(IrregularMaskError):
            return scan(lambda first, count: seen[:, first : first + count], batch, queries, keys)
    return None


def add(a: Tensor, b: Tensor) -> Tensor:
    """Two biases as one."""
    if a.dtype == torch.bool:
        return a & b if b.dtype == torch.bool else torch.where(a, b, -torch.inf)
    return add(b, a) if b.dtype == torch.bool else a + b
