"""What a model's layers are given in place of a mask tensor."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from attnlib import InvalidInputError, Mask, UnsupportedError
from attnlib.integrations.transformers.spans import ADVICE, Spans, part, plain, scan

_NOT_A_TENSOR = (
    "this model computes with its attention mask outside transformers' attention interface, so attnlib cannot run it; "
    + ADVICE
)
_CANNOT = "attnlib cannot express this attention mask: {}; " + ADVICE
_PLAIN = {causal_mask_function: Mask(causal=True), bidirectional_mask_function: Mask(causal=False)}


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
) -> MaskProxy:
    """transformers' mask interface. Any rule but its two plain ones is evaluated, so no overlay can be missed."""
    real = options.get("attention_mask")
    if isinstance(real, MaskProxy):
        return real  # with a static cache, `generate` makes the mask before the model does
    mask = None if torch.compiler.is_compiling() else _PLAIN.get(options.get("mask_function", causal_mask_function))
    if mask and (real is None or (real.dim() == 2 and len(real) == batch_size)):
        first_key = int(options.get("kv_offset", 0))
        real = None if real is None else real[:, first_key : first_key + kv_length]
        return MaskProxy(plain(batch_size, q_length, kv_length, int(q_offset) - first_key, mask, real))
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def rows(first: int, count: int) -> Tensor:
        make: Any = sdpa_mask  # its annotations leave out the offset of a static cache, which is a tensor
        block: Tensor = make(batch_size, count, kv_length, q_offset + first, **options)
        return block[:, 0]

    return MaskProxy(scan(rows, batch_size, q_length, kv_length))


def from_tensor(mask: Tensor, batch: int, queries: int, keys: int) -> Spans:
    """A mask that a user or a model made: true or 0 where a key is seen, and false or the least float elsewhere."""
    shape = (batch, 1, queries, keys)
    if mask.dim() == 4 and mask.shape[1] > 1:
        if (mask != mask[:, :1]).any():
            raise UnsupportedError(_CANNOT.format("it differs from head to head"))
        mask = mask[:, :1]
    if mask.dim() != 4 or any(size not in (1, wanted) for size, wanted in zip(mask.shape, shape, strict=True)):
        raise InvalidInputError(f"attention_mask must be 4-D and broadcast to {list(shape)}, not {list(mask.shape)}")
    if mask.dtype != torch.bool:
        if not mask.is_floating_point():
            raise InvalidInputError(f"a 4-D attention_mask must hold bools or floats, not {mask.dtype}")
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            raise UnsupportedError(_CANNOT.format("it adds a bias to the scores"))
        mask = mask == 0
    seen = mask.expand(shape)[:, 0]
    return scan(lambda first, count: seen[:, first : first + count], batch, queries, keys)
