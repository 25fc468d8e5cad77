"""flash-attn 2: with a page table, the LSE of rows that see no key goes to the wrong place. Exits with 1 if so.

The paged kernel's early exit indexes the LSE as `[batch, heads, max_seqlen_q]`, but the variable-length entry point
lays it out as `[heads, tokens]`. The query lengths here are equal, which keeps the stray writes inside the tensor.
"""

import sys

import torch
from flash_attn import __version__, flash_attn_varlen_func

PAGE, QUERIES, HEADS, HEAD_DIM = 256, 128, 2, 64
KEYS = 1, PAGE  # under a causal mask, all but the last query of the first sequence see nothing

q = torch.randn(2 * QUERIES, HEADS, HEAD_DIM, dtype=torch.float16, device="cuda")
k, v = torch.randn(2, 2, PAGE, HEADS, HEAD_DIM, dtype=torch.float16, device="cuda")
starts = torch.tensor([[0, QUERIES, 2 * QUERIES], [0, KEYS[0], sum(KEYS)]], dtype=torch.int32, device="cuda")


def lse_of(k: torch.Tensor, v: torch.Tensor, table: torch.Tensor | None) -> torch.Tensor:
    options = {"causal": True, "block_table": table, "return_attn_probs": True}
    return flash_attn_varlen_func(q, k, v, starts[0], starts[1], QUERIES, PAGE, **options)[1]


paged = lse_of(k, v, torch.tensor([[0], [1]], dtype=torch.int32, device="cuda"))
packed = lse_of(*(torch.cat([x[0, : KEYS[0]], x[1]]) for x in (k, v)), None)
wrong = int((~torch.isclose(paged, packed, atol=1e-2)).sum())
print(f"flash-attn {__version__}: {wrong} of {paged.numel()} LSE values differ between paged and packed keys")
sys.exit(wrong > 0)
