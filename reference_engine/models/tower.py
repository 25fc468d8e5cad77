"""transformers' vision towers, with attnlib's attention over packed keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnlib import Spec
from attnlib.reference_engine.models import hf_model
from attnlib.reference_engine.text.images import Image

Prefill = Callable[[Tensor, Tensor, Tensor, list[int]], Tensor]
"""From q, k and v, and the lengths of the runs that see themselves whole, to the output."""


def tower_spec(config: Any, dtype: torch.dtype, device: torch.device) -> Spec:
    vision = config.vision_config
    heads = getattr(vision, "num_heads", None) or vision.num_attention_heads
    return Spec(heads, vision.hidden_size // heads, causal=False, dtype=dtype, device=device)


class Tower:
    def __init__(self, model: Any, device: torch.device, prefill: Prefill) -> None:
        """`model` is transformers', without its LM head. It gives up its language model."""
        del model.language_model
        self._model, self._device, self._prefill = model.to(device), device, prefill
        self._lengths: list[int] | None = None
        for block in model.visual.blocks if hasattr(model, "visual") else ():
            block.attn.register_forward_pre_hook(self._join_windows, with_kwargs=True)

    def __call__(self, image: Image) -> Tensor:
        """`[levels, tokens, hidden]`: its embeddings, then what Qwen3-VL adds to them after its first layers."""
        inputs = [each.to(self._device) for each in (image.pixels, image.patches) if each is not None]
        with hf_model.handled_by(lambda call: self._prefill(call.q, call.k, call.v, self._lengths or [len(call.q)])):
            found = self._model.get_image_features(*inputs, return_dict=True)
        # Some releases split each level by image.
        deeper = [each if isinstance(each, Tensor) else each[0] for each in found.get("deepstack_features") or ()]
        return torch.stack([found.pooler_output[0], *deeper])

    def peak_bytes(self, tokens: int) -> int:
        """A generous estimate for an image of up to `tokens`. Qwen's towers rotate their heads in float32."""
        vision = self._model.config.vision_config
        merged = getattr(vision, "spatial_merge_size", None)
        patches = tokens * merged**2 if merged else (vision.image_size // vision.patch_size) ** 2
        return int(patches * (24 * vision.hidden_size + 4 * vision.intermediate_size) * self._model.dtype.itemsize)

    def _join_windows(self, module: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Qwen's layers would call attention once for each window. Show them one, and keep the real lengths."""
        self._lengths = options["cu_seqlens"].diff().tolist()
        return args, options | {"cu_seqlens": torch.tensor([0, sum(self._lengths)])}
