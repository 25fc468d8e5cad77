"""The layers of FlashAttention that models import."""
