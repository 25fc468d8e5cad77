"""Drop-ins for torch's SDPA and FlashAttention 2, with their originals' signatures, defaults and meanings."""

from attnlib.compat.install import install_flash_attn
from attnlib.compat.sdpa import scaled_dot_product_attention

__all__ = ["install_flash_attn", "scaled_dot_product_attention"]
