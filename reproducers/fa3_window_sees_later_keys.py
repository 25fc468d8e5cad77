"""vLLM's FlashAttention 3: under a sliding window, a query may see keys that come after it. Exits with 1 if so.

In `mainloop_fwd_sm90_tma_gmma_ws.hpp`, tiles of keys start at the window's left edge, but `tot_seqlen_k` decides which
of them need a mask, and it counts from key 0. A tile on the diagonal then goes unmasked, for queries that are between
one and two windows into their sequence. Here the first query is on key 398, and sees up to key 422.
"""

import sys

import torch
from vllm import __version__
from vllm.vllm_flash_attn import flash_attn_varlen_func

QUERIES, KEYS, WINDOW, HEAD_DIM = 150, 548, 264, 144

q = torch.zeros(QUERIES, 6, HEAD_DIM, dtype=torch.float16, device="cuda")
k, v = torch.zeros(2, KEYS, 2, HEAD_DIM, dtype=torch.float16, device="cuda")
v[KEYS - QUERIES + 1 :] = 1  # only the keys after the first query have a value
starts = torch.tensor([[0, QUERIES], [0, KEYS]], dtype=torch.int32, device="cuda")
# The last tile of each split is always masked, so splits hide the fault.
options = {"causal": True, "window_size": [WINDOW - 1, 0], "num_splits": 1, "fa_version": 3}
weight = float(flash_attn_varlen_func(q, k, v, QUERIES, starts[0], KEYS, starts[1], **options)[0].max())
print(f"vLLM {__version__}: the first query gives a weight of {weight:.3f} to keys after it")
sys.exit(weight > 0)
