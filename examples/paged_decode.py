"""A serving loop over a paged cache: prompts are cut into chunks, and share their steps with decodes.

Random tensors stand in for a model's projections. Run it with `python examples/paged_decode.py`.
"""

import torch

import attnlib

LAYERS, PAGES, CHUNK = 2, 12, 32
spec = attnlib.Spec(num_heads=8, num_kv_heads=2, head_dim=80, soft_cap=30.0, page_size=16)

# Once: choose a backend, bind it to the layer's shape, and give each layer a cache.
attention = attnlib.select(spec).build(spec, max_seqs=3, max_tokens=3 * CHUNK, max_kv_len=128)
caches = [attnlib.KVCache.allocate(spec, PAGES) for _ in range(LAYERS)]
free_pages = list(range(PAGES))


class Request:
    def __init__(self, prompt_len: int, new_tokens: int) -> None:
        self.prompt_len, self.total, self.cached = prompt_len, prompt_len + new_tokens, 0
        self.pages: list[int] = []
        self.qkv = torch.randn(LAYERS, self.total, 8 + 2 + 2, 80, dtype=spec.dtype, device=spec.device)
        self.outputs: list[torch.Tensor] = []

    def advance(self) -> range:
        """The positions that this step computes, which now have pages."""
        start = self.cached
        self.cached += max(min(self.prompt_len - start, CHUNK), 1)
        while len(self.pages) * 16 < self.cached:
            self.pages.append(free_pages.pop())
        return range(start, self.cached)


requests = [Request(70, 4), Request(5, 20), Request(30, 9)]
while running := [each for each in requests if each.cached < each.total]:
    # Once per step: say how long the sequences are, and where their keys live.
    steps = [(each, each.advance()) for each in running]
    query_lens = [len(new) for _, new in steps]
    slots = [each.pages[i // 16] * 16 + i % 16 for each, new in steps for i in new]
    attention.plan(attnlib.Batch(query_lens, [each.cached for each in running], [each.pages for each in running]))

    # Once per layer: store the new keys and values, then attend.
    for layer, cache in enumerate(caches):
        q, k, v = torch.cat([each.qkv[layer, new] for each, new in steps]).split([8, 2, 2], dim=1)
        cache.write(k, v, slots)
        out = attention.run(q, cache)

    for each, rows in zip(running, out.split(query_lens), strict=True):
        each.outputs.append(rows)
        if each.cached == each.total:
            free_pages += each.pages

# Step by step, each request got what one pass over all its tokens gives.
tolerance = 10 * torch.finfo(spec.dtype).eps + 1e-5
for each in requests:
    q, k, v = each.qkv[-1].split([8, 2, 2], dim=1)
    whole = attnlib.get_backend("reference").prefill(q, k, v, [each.total], soft_cap=30.0)
    torch.testing.assert_close(torch.cat(each.outputs), whole, atol=tolerance, rtol=0)
print(f"{attention.backend.name} served {len(requests)} requests, and matches the reference")
