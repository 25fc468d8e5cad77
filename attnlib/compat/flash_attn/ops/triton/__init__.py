"""Named as in FlashAttention, though nothing here needs Triton."""
