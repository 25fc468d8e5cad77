"""A workload's tensors, and the check of an output against float32."""

import random
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attnlib import Attention, Backend, Batch, KVCache
from attnlib.benchmarks.workloads import Workload


class Inputs:
    """Seeded normal values, made on the device, in shuffled pages. `fields` go to the `Spec`."""

    def __init__(self, workload: Workload, device: torch.device | str | None = None, **fields: Any) -> None:
        self.workload = workload
        self.spec = spec = workload.spec(device, **fields)
        self.query_lens, self.kv_lens = workload.query_lens, workload.kv_lens
        generator = torch.Generator(spec.device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(*shape, dtype=spec.dtype, device=spec.device, generator=generator)

        self.q = normal(sum(self.query_lens), spec.num_heads, spec.head_dim)
        if spec.soft_cap:
            self.q[-1] *= 4  # ordinary scores are too small to tell whether the cap was applied
        page_size = spec.page_size or 1  # packed keys are pages of one, in order
        counts = [-(-length // page_size) for length in self.kv_lens]
        shared = workload.shared_pages
        own = [count - shared for count in counts]
        total = shared + sum(own)
        slots = total, page_size, spec.num_kv_heads
        self._k = normal(*slots, spec.head_dim).to(spec.kv_dtype)
        self._v = self._k[..., : spec.head_dim_v] if spec.latent else normal(*slots, spec.head_dim_v).to(spec.kv_dtype)
        self.keys: dict[str, Any]
        """What `Attention.run` takes beside `q`."""
        if spec.page_size is None:
            self._pages, table = list(torch.arange(total).split(counts)), None
            self.keys = {"k": self._k[:, 0], "v": self._v[:, 0]}
        else:
            prefix, *rests = torch.randperm(total, generator=torch.Generator().manual_seed(0)).split([shared, *own])
            self._pages = [torch.cat([prefix, rest]) for rest in rests]
            table = torch.nn.utils.rnn.pad_sequence(self._pages, batch_first=True)
            self.keys = {"cache": KVCache(self._k, self._v)}
        parents = [(node - 1) // 2 for count in self.query_lens for node in range(count)] if spec.tree else None
        ranges = self._key_ranges() if spec.key_ranges else None
        self.batch = Batch(self.query_lens, self.kv_lens, table, key_ranges=ranges, parents=parents)
        if spec.bias:
            shape = 1, spec.num_heads, max(self.query_lens), max(self.kv_lens)
            self.keys["bias"] = torch.randn(shape, dtype=spec.dtype, device=spec.device, generator=generator)
        if spec.sinks:
            self.keys["sinks"] = torch.linspace(0, 8, spec.num_heads, device=spec.device)
        if spec.top_k:
            self.keys["indices"] = self._indices(spec.top_k, generator)

    def plan(self, backend: Backend) -> Attention:
        """Build for exactly this batch, and plan it."""
        attention = backend.build(
            self.spec, max_seqs=len(self.kv_lens), max_tokens=len(self.q), max_kv_len=max(self.kv_lens)
        )
        attention.plan(self.batch)
        return attention

    def run(self, attention: Attention) -> Tensor:
        out: Tensor = attention.run(self.q, **self.keys)
        return out

    @property
    def tolerance(self) -> float:
        """The largest `error` of a right output: four roundings, or the error of a GPU's approximate tanh."""
        tanh = 1e-2 if self.spec.soft_cap and self.spec.dtype.itemsize == 2 else 0.0
        return max(2 * torch.finfo(self.spec.dtype).eps, tanh, 1e-4)

    def error(self, out: Tensor) -> float:
        """The worst relative L2 error of the sampled rows; infinite if any row at all is not finite."""
        if not out.isfinite().all():
            return torch.inf
        rows, expected = self._sample
        return float(((out[rows].float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max())

    def _key_ranges(self) -> Tensor:
        span, ends = self.workload.span or 1, []
        for queries, keys in zip(self.query_lens, self.kv_lens, strict=True):
            positions = torch.arange(keys - queries, keys)
            run = positions // span
            ends.append(torch.where(run % 2 == 1, (run + 1) * span, positions + 1).clamp(max=keys))
        return torch.nn.functional.pad(torch.cat(ends)[:, None], (1, 0))

    def _indices(self, top_k: int, generator: torch.Generator) -> Tensor:
        """In random order, one block from each of `top_k` equal runs, so that none comes twice. Empty runs give -1."""
        device, lengths = self.spec.device, zip(self.query_lens, self.kv_lens, strict=True)
        positions = torch.cat([torch.arange(keys - queries, keys) for queries, keys in lengths])
        blocks = positions.to(device)[:, None] // self.spec.index_block + 1
        order, place = torch.randint(2**30, (2, len(blocks), top_k), device=device, generator=generator)
        runs = order.argsort()
        first, end = runs * blocks // top_k, (runs + 1) * blocks // top_k
        return torch.where(first < end, first + place % (end - first).clamp(min=1), -1).int()

    @cached_property
    def _sample(self) -> tuple[list[int], Tensor]:
        """The first, last and two random rows of the first, last, longest and one random sequence."""
        chance, seqs = random.Random(0), len(self.kv_lens)
        starts = list(accumulate(self.query_lens, initial=0))
        rows, expected = [], []
        for seq in sorted({0, seqs - 1, self.kv_lens.index(max(self.kv_lens)), chance.randrange(seqs)}):
            length = self.query_lens[seq]
            whole = min(self.workload.span, length - 1)  # the first row that sees keys after its own
            queries = sorted({0, whole, length - 1, chance.randrange(length), chance.randrange(length)})
            rows += [starts[seq] + query for query in queries]
            expected.append(self._attend(seq, queries, self.q[rows[-len(queries) :]].float()))
        return rows, torch.cat(expected)

    def _attend(self, seq: int, queries: list[int], q: Tensor) -> Tensor:
        spec, length = self.spec, self.kv_lens[seq]
        pages = self._pages[seq].to(spec.device)
        # As bytes, since not every device can index fp8.
        k, v = (x.view(torch.uint8)[pages].view(x.dtype).flatten(0, 1)[:length].float() for x in (self._k, self._v))
        scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (spec.num_kv_heads, -1)), k) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        if spec.bias:
            scores = scores + self.keys["bias"][0, :, queries, :length].unflatten(0, (spec.num_kv_heads, -1))
        scores = scores.masked_fill(~self._seen(seq, queries).to(spec.device), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if spec.sinks:
            total = torch.logaddexp(total, self.keys["sinks"].view(spec.num_kv_heads, -1, 1, 1))
        return torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), v).flatten(1, 2)

    def _seen(self, seq: int, queries: list[int]) -> Tensor:
        """`[queries, keys]`, from the workload's description and not from what the batch was given."""
        spec, length, span = self.spec, self.kv_lens[seq], self.workload.span or 1
        prefix = length - self.query_lens[seq]
        keys, positions = torch.arange(length), torch.tensor(queries)[:, None] + prefix
        start, end = spec.mask.key_range(positions, length)
        seen = (start <= keys) & (keys < end)
        if spec.key_ranges:
            seen &= (keys <= positions) | ((keys // span == positions // span) & (keys // span % 2 == 1))
        if spec.tree:  # numbered from 1, a node's ancestors are its leading bits
            ancestors = (positions - prefix + 1)[..., None] >> torch.arange(32)
            seen[:, prefix:] &= (ancestors == (keys[prefix:] - prefix + 1)[:, None]).any(-1)
        if spec.top_k:
            rows = self.keys["indices"][sum(self.query_lens[:seq]) :][queries].cpu()
            seen &= torch.stack([torch.isin(keys // spec.index_block, row) for row in rows])
        return seen
