"""The operators of FlashAttention that models import."""
