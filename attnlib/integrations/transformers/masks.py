"""What a model's layers are given in place of a mask tensor."""

from collections.abc import Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from attnlib import InvalidInputError, UnsupportedError
from attnlib.integrations.transformers.spans import Spans, scan

_NOT_A_TENSOR = (
    "this model computes with its attention mask outside transformers' attention interface, so attnlib cannot run it; "
    'use attn_implementation="eager"'
)


class _NoSuchAttributeError(UnsupportedError, AttributeError):
    """A refusal that leaves `hasattr` working."""


class MaskProxy:
    """One forward pass's mask, and the plans that its layers share.

    transformers lets a model with attention code of its own ask for any implementation, and hands it that one's mask.
    Given `None` or a bool tensor, such code would run and be wrong. So this refuses to be used as a tensor.
    """

    ndim = 4  # which tells transformers that it is not a padding mask

    def __init__(self, spans: Spans, batch: int, queries: int, keys: int) -> None:
        self.spans, self.shape = spans, torch.Size((batch, 1, queries, keys))
        self.plans: dict[Hashable, Any] = {}

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(_NOT_A_TENSOR)

    __getitem__ = __invert__ = __eq__ = __ne__ = __lt__ = __gt__ = __rsub__ = __mul__ = __truediv__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttributeError(f"{_NOT_A_TENSOR} (it reads the mask's {name})")

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(_NOT_A_TENSOR)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def create_mask(
    *, batch_size: int, q_length: int, kv_length: int, q_offset: int | Tensor = 0, **options: Any
) -> MaskProxy:
    """transformers' mask interface. Its own rule is evaluated, so nothing that a model lays over it can be missed."""
    if isinstance(made := options.get("attention_mask"), MaskProxy):
        return made  # with a static cache, `generate` makes the mask before the model does
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def rows(first: int, count: int) -> Tensor:
        make: Any = sdpa_mask  # its annotations leave out the offset of a static cache, which is a tensor
        block: Tensor = make(batch_size, count, kv_length, q_offset + first, **options)
        return block[:, 0]

    return MaskProxy(scan(rows, batch_size, q_length, kv_length), batch_size, q_length, kv_length)


def from_tensor(mask: object, batch: int, queries: int, keys: int) -> MaskProxy:
    """A mask that a user or a model made: true or 0 where a key is seen, and false or the least float elsewhere."""
    if not isinstance(mask, Tensor):
        raise UnsupportedError(f"attnlib cannot read an attention mask of type {type(mask).__name__}")
    shape = (batch, 1, queries, keys)
    if mask.dim() == 4 and mask.shape[1] > 1:
        if (mask != mask[:, :1]).any():
            raise UnsupportedError("attnlib cannot express this attention mask: it differs from head to head")
        mask = mask[:, :1]
    if mask.dim() != 4 or any(size not in (1, wanted) for size, wanted in zip(mask.shape, shape, strict=True)):
        raise InvalidInputError(f"attention_mask must be 4-D and broadcast to {list(shape)}, not {list(mask.shape)}")
    if mask.dtype != torch.bool:
        if not mask.is_floating_point():
            raise InvalidInputError(f"a 4-D attention_mask must hold bools or floats, not {mask.dtype}")
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            raise UnsupportedError("attnlib cannot express this attention mask: it adds a bias to the scores")
        mask = mask == 0
    seen = mask.expand(shape)[:, 0]
    spans = scan(lambda first, count: seen[:, first : first + count], batch, queries, keys)
    return MaskProxy(spans, batch, queries, keys)
