"""What vLLM asks before it builds a model. Whether a kernel exists for a layer is left to `select`, which says why."""

from typing import ClassVar

import torch

from attnlib.integrations.vllm.releases import cache_layout, naming_versions, warn_if_untested

warn_if_untested()
with naming_versions():
    from vllm.v1.attention.backend import AttentionBackend

    from attnlib.integrations.vllm.builder import PAGE_SIZES, AttnlibBuilder
    from attnlib.integrations.vllm.layer import ATTENTION_TYPES, KV_DTYPES, AttnlibImpl


class AttnlibBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(KV_DTYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks this up in its enum

    @staticmethod
    def get_impl_cls() -> type[AttnlibImpl]:
        return AttnlibImpl

    @staticmethod
    def get_builder_cls() -> type[AttnlibBuilder]:
        return AttnlibBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        return list(PAGE_SIZES)

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """Each key is followed by its value, as in vLLM's own caches. From 0.29, vLLM no longer asks."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """The order of those dimensions in memory. vLLM may put one for layers before them."""
        dims = ["layer", "page", "head", "token", "vector"][0 if include_num_layers_dimension else 1 :]
        within = {"NHD": ("layer", "token", "head"), "HND": ("head", "layer", "token")}[cache_layout()]
        return tuple(dims.index(dim) for dim in ("page", *within, "vector") if dim in dims)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ATTENTION_TYPES

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # a plan takes the query lengths from the host
