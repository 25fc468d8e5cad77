"""`torch.compile(fullgraph=True)` through `Attention.run`: one graph serves every plan.

Run it with `python examples/compiled_layer.py`. The compiler is Inductor, unless an argument names another.
"""

import sys

import torch

import attnlib

spec = attnlib.Spec(num_heads=8, num_kv_heads=2, head_dim=64, sliding_window=24)
attention = attnlib.select(spec).build(spec, max_seqs=2, max_tokens=4, max_kv_len=64)
like = {"dtype": spec.dtype, "device": spec.device}
cache = attnlib.KVCache(torch.randn(8, 16, 2, 64, **like), torch.randn(8, 16, 2, 64, **like))
to_queries, to_output = (torch.nn.Linear(512, 512, **like).requires_grad_(False) for _ in range(2))


def layer(hidden: torch.Tensor) -> torch.Tensor:
    out = attention.run(to_queries(hidden).unflatten(1, (8, 64)), cache)
    return hidden + to_output(out.flatten(1))


compiled = torch.compile(layer, fullgraph=True, backend=sys.argv[1] if sys.argv[1:] else "inductor")
batches = [
    attnlib.Batch([1, 3], [40, 9], [[0, 1, 2], [3]]),
    attnlib.Batch([2, 2], [17, 64], [[3, 0], [4, 5, 6, 7]]),
    attnlib.Batch([4], [4], [[2]]),
]
tolerance = 4 * torch.finfo(spec.dtype).eps + 1e-5
for step, batch in enumerate(batches):
    attention.plan(batch)  # outside the compiled region, as `cache.write` would be
    hidden = torch.randn(4, 512, **like)
    with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
        torch.testing.assert_close(compiled(hidden), layer(hidden), atol=tolerance, rtol=tolerance)
print(f"one graph ran {len(batches)} plans on {attention.backend.name}, and matches eager mode")
