"""A problem laid out in device memory: packed or in pages, dense or strided."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from random import Random
from typing import Any

import torch
from torch import Tensor

from attnlib import Attention, Backend, Batch, KVCache
from attnlib.base.features import OPTIONS
from attnlib.conformance.generation.values import Problem
from attnlib.kernel import Result

_NO_PAGE = (-1, 2**31 - 1)


@dataclass
class DeviceInputs:
    problem: Problem
    q: Tensor
    k: Tensor
    v: Tensor
    cache: KVCache | None
    table: list[list[int]] | None
    per_layer: dict[str, Any]
    per_query: dict[str, Any]

    def tensors(self) -> dict[str, Tensor]:
        """Everything that a backend is given and must not change."""
        found = {"q": self.q, "k": self.k, "v": self.v, **self.per_layer, **self.per_query}
        if self.cache is not None:
            found |= {"scales": self.cache.scales, "k_scale": self.cache.k_scale, "v_scale": self.cache.v_scale}
        return {name: x for name, x in found.items() if isinstance(x, Tensor)}

    def with_spare_rows(self, count: int) -> "DeviceInputs":
        """Indices for a `q` that has further rows. On a GPU these are stale, as in an engine's buffer."""
        if (indices := self.per_layer.get("indices")) is None:
            return self
        stale = torch.arange(indices.shape[-1], dtype=indices.dtype, device=indices.device)
        spare = (stale.fill_(-1) if indices.is_cpu else stale).expand(count, *indices.shape[1:])
        return replace(self, per_layer=self.per_layer | {"indices": torch.cat([indices, spare])})

    @property
    def given_v(self) -> Tensor | None:
        """A latent V may be left out, if its width is stated."""
        case = self.problem.case
        return None if case.latent and case.head_dim_v and case.seed % 2 else self.v

    def batch(self) -> Batch:
        query_lens, kv_lens = map(list, zip(*self.problem.lengths, strict=True))
        if not self.problem.case.device_lengths:
            return Batch(query_lens, kv_lens, self.table, **self.per_query)
        on_device: dict[str, Any] = {"dtype": torch.int32, "device": self.q.device}
        table = None if self.table is None else torch.tensor(self.table, **on_device)
        lengths = torch.tensor(kv_lens, **on_device)
        return Batch(query_lens, lengths, table, max_kv_len=max(kv_lens) + 1, **self.per_query)

    def build(self, backend: Backend, spare_seqs: int = 0, spare_tokens: int = 0) -> Attention:
        """An `Attention` whose limits this batch meets exactly, with a workspace that holds NaN."""
        batch = self.batch()
        attention = backend.build(
            self.problem.spec,
            max_seqs=len(batch) + spare_seqs,
            max_tokens=max(len(self.q) + spare_tokens, 1),
            max_kv_len=max(batch.max_kv_len, 1),
        )
        attention.workspace.fill_(0xFF)
        return attention

    def run(self, attention: Attention, q: Tensor | None = None, out: Tensor | None = None) -> Result:
        keys = {} if self.cache else {"k": self.k, "v": self.given_v}
        q, lse = self.q if q is None else q, self.problem.case.return_lse
        return _pair(attention.run(q, self.cache, out=out, return_lse=lse, **keys, **self.per_layer))

    def call(self, backend: Backend) -> Result:
        """One call, through `prefill` or `decode` where they can express it."""
        case = self.problem.case
        if case.device_lengths:
            attention = self.build(backend)
            attention.plan(self.batch())
            return self.run(attention)
        options = {name: getattr(case, name) for name in (*OPTIONS, "return_lse")} | self.per_layer | self.per_query
        query_lens, kv_lens = zip(*self.problem.lengths, strict=True)
        if self.cache is None or self.table is None:
            return _pair(backend.prefill(self.q, self.k, self.given_v, query_lens, kv_lens, **options))
        return _pair(backend.decode(self.q, self.cache, self.table, kv_lens, query_lens, **options))


def place(problem: Problem, alignment: int) -> DeviceInputs:
    case, device = problem.case, problem.spec.device
    per_layer = {"alibi_slopes": problem.slopes, "sinks": problem.sinks}
    per_layer = {name: None if x is None else x.to(device, copy=True) for name, x in per_layer.items()}
    per_layer |= {"indices": _indices(problem)} if case.top_k else {}
    extras = per_layer | ({"bias": _bias(problem)} if case.bias else {}), _per_query(problem)
    q = strided(torch.cat([each.q for each in problem.sequences]).to(device), case.strides)
    if case.phase == "prefill":
        k, v = (torch.cat([getattr(each, name) for each in problem.sequences]).to(device) for name in "kv")
        k = strided(k, case.strides, 1)
        v = k[..., : case.v_dim] if case.latent else strided(v, case.strides, 2)
        return DeviceInputs(problem, q, k, v, None, None, *extras)
    table, pages = page_table(problem)
    firsts = list(_already_stored(problem, table))
    k, v = (torch.cat([getattr(s, name)[n:] for s, n in zip(problem.sequences, firsts, strict=True)]) for name in "kv")
    position = [torch.arange(first, keys) for first, (_, keys) in zip(firsts, problem.lengths, strict=True)]
    page = torch.cat([torch.tensor(row)[at // case.page_size] for row, at in zip(table, position, strict=True)])
    slots = page.to(device), (torch.cat(position) % case.page_size).to(device)
    k_pages, v_pages = _pool(problem, pages, alignment)
    for pool, rows in ((k_pages, k), (v_pages, v))[: 2 - case.latent]:
        bits(pool)[slots] = bits(rows).to(device)
    for row, (queries, keys) in zip(table, problem.lengths, strict=True):
        if case.unused != "zero":
            freed = problem.spec.mask.first_key(keys - queries) // case.page_size
            row[:freed] = _NO_PAGE[:1] * freed
    scales = [row.clone() if case.kv_scales == "heads" else float(row[0]) for row in problem.scales]
    cache = KVCache(k_pages, v_pages, *scales)
    return DeviceInputs(problem, q, cache.k, cache.v, cache, table, *extras)


def _already_stored(problem: Problem, table: list[list[int]]) -> Iterator[int]:
    """How many of each sequence's first keys lie on pages that an earlier one has filled."""
    size, filled = problem.case.page_size, set[int]()
    for row, (_, keys) in zip(table, problem.lengths, strict=True):
        yield size * len(list(takewhile(filled.__contains__, row[: keys // size])))
        filled.update(row[: keys // size])


def _per_query(problem: Problem) -> dict[str, Any]:
    case, device, found = problem.case, problem.spec.device, {}
    if case.key_ranges:
        found["key_ranges"] = ranges = torch.cat([each.ranges for each in problem.sequences if each.ranges is not None])
        if case.masks_on_device and device.type != "cpu" and case.seed % 2:  # device ranges may overshoot
            keys = torch.tensor([keys for queries, keys in problem.lengths for _ in range(queries)])
            ranges += torch.stack([(ranges[:, 0] == 0) * -70, (ranges[:, 1] == keys) * 300], 1)
    if case.tree:
        found["parents"] = torch.tensor([parent for each in problem.sequences for parent in each.parents or ()])
    return {name: x.to(device, torch.int32) if case.masks_on_device else x.tolist() for name, x in found.items()}


def _indices(problem: Problem) -> Tensor:
    case, device = problem.case, problem.spec.device
    indices = torch.cat([each.indices for each in problem.sequences if each.indices is not None])
    if case.masks_on_device and device.type != "cpu" and case.seed % 2:
        indices = overshooting(indices, problem)
    return (indices if case.choices_per_head else indices[:, 0]).contiguous().to(device)


def overshooting(indices: Tensor, problem: Problem) -> Tensor:
    """With blocks past the sequence's end for every other -1. On a GPU they are not refused, and must not be seen."""
    blocks = [-(-keys // problem.case.index_block) for queries, keys in problem.lengths for _ in range(queries)]
    place = torch.arange(indices.shape[2])
    past = torch.tensor(blocks, dtype=torch.int64)[:, None, None] + place // 2
    return torch.where((indices < 0) & (place % 2 == 0), past.int(), indices)


def _bias(problem: Problem) -> Tensor:
    """The sequences' biases in one tensor. What lies past a sequence's end would show if it were read."""
    case, device = problem.case, problem.spec.device
    (seqs, heads, queries, keys), dtype = case.bias_shape, getattr(torch, case.bias_dtype)
    keys += case.device_lengths and "k" in case.bias_dims  # as far as the batch's max_kv_len
    junk = True if dtype == torch.bool else torch.nan if case.unused == "nan" else 384
    values = torch.full((seqs, heads, queries, keys), junk, dtype=dtype)
    for seq, each in enumerate(problem.sequences):
        assert each.bias is not None
        own = each.bias[:heads, :queries, :keys]
        values[seq % seqs, :, : own.shape[1], : own.shape[2]] = own
    values = values.to(device)
    if case.bias_strides == "odd":
        return values.new_full((seqs, heads + 1, queries + 2, keys + 3), junk)[:, 1:, 1:-1, 1:-2].copy_(values)
    if case.bias_strides == "transposed":  # as T5 makes it
        return values.new_full((seqs, queries, keys, heads + 1), junk)[..., 1:].permute(0, 3, 1, 2).copy_(values)
    if case.bias_strides == "expanded":
        return values.expand(*replace(case, bias_dims="shqk").bias_shape[:3], -1)
    return values[(0,) * len(list(takewhile(lambda dim: dim not in case.bias_dims, "shqk")))]


def bits(x: Tensor) -> Tensor:
    """The same memory as integers, so that NaN equals NaN, and fp8 can be indexed on every device."""
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def strided(x: Tensor, kind: str, index: int = 0) -> Tensor:
    """A copy of `[tokens, heads, head_dim]` inside a larger buffer. Tensors of different `index` differ in strides."""
    tokens, heads, width = x.shape
    if kind == "fused":
        view = x.new_full((tokens, heads + 2 + index, width), 77)[:, 1 : heads + 1]
    elif kind == "transposed":
        view = x.new_full((heads, (tokens + index) // 16 * 16 + 16, width), 77).transpose(0, 1)[:tokens]
    elif kind == "odd":
        view = _unit_strides(x.new_full((tokens, heads, width + 1 + 2 * index), 77)[..., 1 : width + 1])
    else:
        return x
    return view.copy_(x)


def _unit_strides(x: Tensor) -> Tensor:
    """Stride 1 for every dimension of size 1. Torch ignores such strides, and a kernel must too."""
    return x.as_strided(x.shape, [1 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)])


def page_table(problem: Problem) -> tuple[list[list[int]], int]:
    """Rows of equal width with at least one spare entry, and the number of pages in the cache."""
    case, size = problem.case, problem.case.page_size
    names = []
    for seq, each in enumerate(problem.sequences):
        row: list[tuple[object, int]] = []
        for owner, end in (*each.shared, (seq, len(each.k))):
            # A sequence that ends within a shared run shares its last page too, as a fork does.
            pages = end // size if end < len(each.k) else -(-len(each.k) // size)
            row += [(owner, page) for page in range(len(row), pages)]
        names.append(row)
    distinct = dict.fromkeys(name for row in names for name in row)
    order = list(range(len(distinct) + 2))
    if case.pages != "ordered":
        Random(f"{case.seed} {case.pages}").shuffle(order)
    numbers, width = dict(zip(distinct, order, strict=False)), max(map(len, names)) + 1
    spare = [0 if case.unused == "zero" else _NO_PAGE[i % 2] for i in range(width)]
    return [[numbers[name] for name in row] + spare[len(row) :] for row in names], len(order)


def _pool(problem: Problem, pages: int, alignment: int) -> list[Tensor]:
    """K and V pages in the case's layout and strides, filled with what unused slots hold."""
    case = problem.case
    step = max(alignment // problem.spec.kv_dtype.itemsize, 1)
    if case.latent:
        k = _pool_pair(problem, pages, step, case.head_dim)[0]
        return [k, k[..., : case.v_dim]]
    if case.v_dim == case.head_dim:
        return _pool_pair(problem, pages, step, case.head_dim)
    if case.strides == "fused":  # each head's V follows its K
        start = -(-case.head_dim // step) * step
        both = _pool_pair(problem, pages, step, start + case.v_dim)[0]
        return [both[..., : case.head_dim], both[..., start:]]
    return [_pool_pair(problem, pages, step, size)[0] for size in (case.head_dim, case.v_dim)]


def _pool_pair(problem: Problem, pages: int, step: int, head_dim: int) -> list[Tensor]:
    case, spec = problem.case, problem.spec
    page = (case.page_size, case.kv_heads)[:: 1 if case.layout == "NHD" else -1]
    width = -(-head_dim // step) * step + (16 * step if case.strides == "transposed" else 0)
    fill = {"zero": 0.0, "junk": 384.0, "nan": torch.nan}[case.unused]
    row = (fill * (-1) ** (torch.arange(width) // 3)).to(spec.kv_dtype)
    shape = (pages, 2, *page, width) if case.strides == "fused" else (2, pages, *page, width)
    both = bits(row).to(spec.device).expand(shape).contiguous().view(spec.kv_dtype)[..., :head_dim]
    pools = both.unbind(1 if case.strides == "fused" else 0)
    views = [x if case.layout == "NHD" else x.transpose(1, 2) for x in pools]
    return [_unit_strides(x) for x in views] if case.strides == "odd" else views


def _pair(result: Tensor | tuple[Tensor, Tensor]) -> Result:
    return result if isinstance(result, tuple) else (result, None)
