"""One of vLLM's attention layers: its `Spec`, its view of vLLM's cache, and its two calls."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from attnlib import DTYPE_NAMES, Attention, KVCache, Spec, UnsupportedError
from attnlib.integrations.vllm.releases import cache_layout, naming_versions

KV_DTYPES = {name: DTYPE_NAMES.get(name) for name in ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")}
"""The values of vLLM's `kv_cache_dtype` that attnlib runs."""
ATTENTION_TYPES = AttentionType.DECODER, AttentionType.ENCODER_ONLY, AttentionType.ENCODER_DECODER
"""The fourth is for the encoder of an encoder-decoder model, whose steps vLLM describes to no backend."""


class AttnlibImpl(AttentionImpl):
    supports_dcp = False

    @naming_versions()
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # vLLM binds the shared cache, and skips the write
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if attn_type not in ATTENTION_TYPES:
            raise UnsupportedError(f"attnlib's vLLM backend does not run attention of the type {attn_type}")
        if unknown := sorted(name for name, value in others.items() if value is not None):
            raise UnsupportedError(
                f"this model's attention takes {', '.join(unknown)}, which attnlib would have to drop"
            )
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.sliding_window, self.kv_cache_dtype, self.sinks = sliding_window, kv_cache_dtype, sinks
        self.causal, self.paged = attn_type == AttentionType.DECODER, attn_type != AttentionType.ENCODER_ONLY
        self.logits_soft_cap = logits_soft_cap or None  # some models say 0 for none
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        # Weak, because vLLM measures its graphs on a trial cache, and counts on getting that memory back.
        self._caches = WeakTensorKeyDictionary()
        self._scales: Tensor | None = None

    def spec(self, dtype: torch.dtype, page_size: int, cache_config: Any, device: torch.device) -> Spec:
        return Spec(
            self.num_heads,
            self.head_size,
            num_kv_heads=self.num_kv_heads,
            dtype=dtype,
            kv_dtype=KV_DTYPES[self.kv_cache_dtype] if self.paged else None,
            device=device,
            page_size=page_size,
            layout=cache_layout(cache_config) if self.paged else "NHD",  # an encoder is set up before vLLM has one
            causal=self.causal,
            scale=self.scale,
            soft_cap=self.logits_soft_cap,
            sliding_window=self.sliding_window,
            alibi=self.alibi_slopes is not None,
            sinks=self.sinks is not None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            device_lengths=self.paged,
        )

    @naming_versions()
    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        rows = len(slot_mapping)  # keys may be padded further than slots
        if self.paged and kv_cache.numel():  # there is no cache yet while vLLM measures the model's memory
            self._cache(layer, kv_cache, read_scales=True).write(key[:rows], value[:rows], slot_mapping)

    @naming_versions()
    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,  # the builder's `Step`, or `None`
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("attnlib does not quantise attention's output; turn fuse_attn_quant off")
        if attn_metadata is None:  # a pass that only measures memory, or captures what lies between attention layers
            return output.zero_()
        attention: Attention = attn_metadata.builder.attention_for(attn_metadata, layer.layer_name)
        if attention.spec.scale != self.scale:
            raise UnsupportedError(f"{layer.layer_name} changed its scale to {self.scale} after attnlib was set up")
        if not self.paged:
            return attention.run(query, k=key, v=value, alibi_slopes=self.alibi_slopes, sinks=self.sinks, out=output)
        # A layer that shares another's cache makes no write, which would have read its scales.
        cache = self._cache(layer, kv_cache, read_scales=layer.kv_sharing_target_layer_name is not None)
        return attention.run(query, cache, alibi_slopes=self.alibi_slopes, sinks=self.sinks, out=output)

    def _cache(self, layer: Any, kv_cache: Tensor, read_scales: bool) -> KVCache:
        cache: KVCache | None = self._caches.get(kv_cache)
        if cache is None:
            pages = kv_cache.transpose(1, 2).view(KV_DTYPES[self.kv_cache_dtype] or kv_cache.dtype)  # fp8 is in bytes
            cache = self._caches[kv_cache] = KVCache(*pages.chunk(2, dim=3))
            # Graphs keep the address of the scales, and may outlive the view of the cache that they captured.
            cache.scales = self._scales = cache.scales if self._scales is None else self._scales
            read_scales = True
        if read_scales and cache.scales is not None:
            # vLLM rewrites its scales in place when it reloads weights or wakes. A graph replays this copy too.
            torch.stack([x.expand(cache.num_kv_heads) for x in (layer._k_scale, layer._v_scale)], out=cache.scales)
        return cache
