"""Random inputs, held both packed and in shuffled pages, and their comparison with the oracle."""

import torch

import attnlib

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Allowed error per element, for values of unit size: a few roundings of the output type.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
REFERENCE = attnlib.get_backend("reference")


class Case:
    """`lengths` holds (query length, KV length) pairs, and each sequence has pages for at least `room` keys.

    Unused slots hold `unused`. They include all of page 0, where the core sends the entries that no query reaches.
    With `top_k`, each query chooses its blocks at random, and with `own_indices` so does each KV head.
    """

    def __init__(
        self, lengths, *, heads=(4, 2), head_dim=32, gain=1.0, unused=9.0, room=0, scales=(1.0, 1.0), seed=0, **fields
    ):
        own_indices = fields.pop("own_indices", False)
        fields = {"device": DEVICE, "dtype": torch.float16, **fields}
        self.spec = spec = attnlib.Spec(heads[0], head_dim, num_kv_heads=heads[1], **fields)
        self.query_lens, self.kv_lens = [q for q, _ in lengths], [n for _, n in lengths]
        generator = torch.Generator().manual_seed(seed)

        def draw(*shape, gain=1.0, dtype=spec.dtype):
            return (torch.randn(shape, generator=generator) * gain).to(spec.device, dtype)

        self.q = draw(sum(self.query_lens), heads[0], head_dim, gain=gain)
        self.k = draw(sum(self.kv_lens), heads[1], head_dim, gain=gain)
        self.v = self.k[..., : spec.head_dim_v] if spec.latent else draw(*self.k.shape[:2], spec.head_dim_v)
        self.tensors = {
            "alibi_slopes": draw(heads[0], gain=0.2, dtype=torch.float32).abs() if spec.alibi else None,
            "sinks": draw(heads[0], gain=2.0, dtype=torch.float32) if spec.sinks else None,
        }
        counts = [-(-max(n, room) // spec.page_size) for n in self.kv_lens]
        order = torch.randperm(sum(counts) + 1, generator=generator) + 1
        self.table = [pages.tolist() for pages in order[: sum(counts)].split(counts)]
        self.cache = attnlib.KVCache.allocate(spec, len(order) + 1, *scales)
        for pages in (self.cache.k, self.cache.v):
            pages.copy_(torch.full(pages.shape, unused, device=spec.device))
        self.write()
        if spec.top_k:
            self.tensors["indices"] = self._choose(heads[1:] if own_indices else (), generator)

    def _choose(self, heads, generator):
        """Blocks in any order, some of them ahead of the query, with -1 in about a fifth of the places."""
        spec = self.spec
        keys = [n for queries, n in zip(self.query_lens, self.kv_lens, strict=True) for _ in range(queries)]
        indices = torch.full((len(keys), *heads, spec.top_k), -1, dtype=torch.int32)
        for lists, n in zip(indices, keys, strict=True):
            for chosen in lists.view(-1, spec.top_k):
                blocks = torch.randperm(-(-n // spec.index_block), generator=generator)[: spec.top_k - spec.top_k // 5]
                chosen[torch.randperm(spec.top_k, generator=generator)[: len(blocks)]] = blocks.int()
        return indices.to(spec.device)

    def write(self):
        """Store `k` and `v` in the cache, after a test has changed them."""
        self.cache.write(self.k, None if self.spec.latent else self.v, self.slots)

    @property
    def slots(self):
        size, rows = self.spec.page_size, zip(self.table, self.kv_lens, strict=True)
        return [row[i // size] * size + i % size for row, n in rows for i in range(n)]

    @property
    def options(self):
        names = "causal", "scale", "soft_cap", "sliding_window", "batch_invariant", "allow_fp8_query"
        return {name: getattr(self.spec, name) for name in (*names, "latent", "index_block")} | self.tensors

    def batch(self, phase="decode"):
        return attnlib.Batch(self.query_lens, self.kv_lens, self.table if phase == "decode" else None)

    def run(self, backend, phase, **options):
        options = self.options | options
        if phase == "prefill":
            return backend.prefill(self.q, self.k, self.v, self.query_lens, self.kv_lens, **options)
        return backend.decode(self.q, self.cache, self.table, self.kv_lens, self.query_lens, **options)

    def want(self, phase):
        return self.run(REFERENCE, phase)

    def check(self, backend, phase, return_lse=None):
        """Compare the output, and the LSE if it is asked for. By default, run both with and without it."""
        want, want_lse = self.run(REFERENCE, phase, return_lse=True)
        if not return_lse:
            assert_close(self.run(backend, phase), want)
        if return_lse is not False:
            out, lse = self.run(backend, phase, return_lse=True)
            assert_close(out, want)
            assert_lse_close(lse, want_lse, self.spec.dtype)


def assert_close(out, want, tolerance=None):
    """The bound shrinks with each token's values: an average over many keys is so small that zeros would pass."""
    assert (out.shape, out.dtype, out.device) == (want.shape, want.dtype, want.device)
    tolerance = tolerance or TOLERANCE[want.dtype]
    size = want.double().abs().flatten(1).amax(1).clamp(1e-30, 1).view(-1, *[1] * (want.dim() - 1))
    torch.testing.assert_close(out.double() / size, want.double() / size, atol=tolerance, rtol=tolerance)


def assert_lse_close(lse, want, dtype):
    tolerance = TOLERANCE[torch.float32 if dtype.itemsize > 2 else torch.float16]
    torch.testing.assert_close(lse, want, atol=tolerance, rtol=tolerance)
