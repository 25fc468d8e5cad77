"""Running transformers' own model classes on packed tokens, with our attention in place of theirs.

A step's attention travels down to the layers as a keyword argument of `forward`, so engines share no state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from attnlib.reference_engine.models.base import Attend

_NAME = "attnlib_engine"


@dataclass(frozen=True)
class Mask:
    """Stands where transformers would pass a mask tensor. Some families state their window nowhere else."""

    window: int | None
    customised: bool


class LayerCall(NamedTuple):
    """One layer's request for attention. Tensors are `[tokens, heads, head_dim]`."""

    module: torch.nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    mask: object
    options: dict[str, Any]

    @property
    def sinks(self) -> Tensor | None:
        return self.options.get("s_aux")


Handler: TypeAlias = Callable[[LayerCall], Tensor]


class Bridged(NamedTuple):
    """A model of transformers, with the native decoder's `forward`."""

    model: Any
    dtype: torch.dtype

    def forward(self, tokens: Tensor, positions: Tensor, rows: Tensor, attend: Attend) -> Tensor:
        def handle(call: LayerCall) -> Tensor:
            q, k, v = (x.to(self.dtype) for x in (call.q, call.k, call.v))  # some families apply RoPE in float32
            return attend(q, k, v, call.sinks).to(call.v.dtype)

        return forward(self.model, tokens, positions, rows, handle)


def register() -> str:
    """Make our attention known to transformers, and return its `attn_implementation`."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    return _NAME


def forward(model: Any, tokens: Tensor, positions: Tensor, rows: Tensor, attend: Handler) -> Tensor:
    """The float32 logits of `rows`, for tokens of any number of sequences laid end to end."""
    logits: Tensor = model(
        input_ids=tokens[None],
        position_ids=positions[None],
        # Without a padding mask, transformers reads the tokens and positions back to look for padding and packing.
        attention_mask=torch.ones_like(tokens, dtype=torch.bool)[None],
        use_cache=False,
        logits_to_keep=rows,
        return_dict=True,
        attnlib_attend=attend,
    ).logits
    return logits[0].float()


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    attnlib_attend: Handler,
    **options: Any,
) -> tuple[Tensor, None]:
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return attnlib_attend(LayerCall(module, q, k, v, attention_mask, options)).contiguous()[None], None


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: object) -> Mask:
    # transformers asks for vmap exactly when a model lays a rule of its own over the mask.
    return Mask(local_size, customised=use_vmap)
