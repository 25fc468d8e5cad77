"""Running transformers' own model classes on packed tokens, with our attention in place of theirs.

A step's attention reaches the layers in a context variable that lasts for one `forward`, since some families drop
keyword arguments on the way. Engines share no state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from attnlib.reference_engine.models.base import Attend, ImageRows
from attnlib.reference_engine.models.masks import MaskInfo

_NAME = "attnlib_engine"


class LayerCall(NamedTuple):
    """One layer's request for attention. Tensors are `[tokens, heads, head_dim]`."""

    module: Any
    q: Tensor
    k: Tensor
    v: Tensor
    mask: object
    sinks: Tensor | None
    options: dict[str, Any]


Handler: TypeAlias = Callable[[LayerCall], Tensor]
_handler: ContextVar[Handler] = ContextVar("handler")


class HFModel:
    """A `Model`. transformers applies the LM head itself, so `hidden` already returns logits, in the model's dtype."""

    capturable: ClassVar[bool] = False

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        # Llama 4 scales the queries of its layers without RoPE by their row, which is not their position once packed.
        self._tuned = {each for each in model.modules() if getattr(each, "attn_temperature_tuning", False)}
        for module in self._tuned:
            module.attn_temperature_tuning = False

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        rows: Tensor | None = None,
        images: ImageRows | None = None,
    ) -> Tensor:
        assert images is None

        def handle(call: LayerCall) -> Tensor:
            q, k, v = (x.to(self.dtype) for x in (call.q, call.k, call.v))  # some families apply RoPE in float32
            if call.module in self._tuned and not call.module.use_rope:
                steps = ((positions.float() + 1) / call.module.floor_scale).floor()
                q = (q * (1 + call.module.attn_scale * steps.log1p())[:, None, None]).to(self.dtype)
            return attend(q, k, v, call.sinks).to(call.v.dtype)

        return forward(self.model, tokens, positions, rows, handle)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()


def register() -> str:
    """Make our attention known to transformers, and return its `attn_implementation`."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    return _NAME


def forward(
    model: Any, tokens: Tensor, positions: Tensor, rows: Tensor | None, attend: Handler, **inputs: Tensor
) -> Tensor:
    """The logits of `rows`, or else of every token, for packed sequences."""
    # Without a padding mask, transformers reads the tokens and positions back to look for padding and packing.
    # Hybrid families read the mask itself, so it cannot be a meta tensor.
    no_padding = torch.ones(1, len(tokens), dtype=torch.bool, device="cpu" if tokens.is_meta else tokens.device)
    with handled_by(attend):
        logits: Tensor = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=no_padding,
            use_cache=False,
            logits_to_keep=0 if rows is None else rows,
            return_dict=True,
            **inputs,
        ).logits
    return logits[0]


@contextmanager
def handled_by(attend: Handler) -> Iterator[None]:
    before = _handler.set(attend)
    try:
        yield
    finally:
        _handler.reset(before)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, None]:
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    out = _handler.get()(LayerCall(module, q, k, v, attention_mask, options.get("s_aux"), options))
    return out.contiguous()[None], None


def _mask(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: object
) -> MaskInfo:
    # transformers asks for vmap exactly when a model adds a mask function of its own.
    return MaskInfo(mask_function, local_size, customised=use_vmap)
