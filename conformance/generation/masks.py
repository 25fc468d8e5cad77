"""Key ranges, trees, biases and sparse indices: those that models use, and those at the edges of what is allowed."""

import math
from itertools import pairwise
from random import Random

import torch
from torch import Tensor

from attnlib.base.per_query import TREE_NODES
from attnlib.conformance.case import CHOICES, RANGES, TREES, Case


def key_ranges(kind: str, queries: int, keys: int, random: Random) -> Tensor:
    """`[queries, 2]`, for one sequence."""
    kind = random.choice(RANGES[1:]) if kind == "mixed" else kind
    at = torch.arange(keys - queries, keys)
    start, end = torch.zeros_like(at), torch.full_like(at, keys)
    # Most cuts fall among the queries, where they change the range from one row to the next.
    cuts = sorted(random.randint(random.choice([0, *[max(keys - queries, 0)] * 2]), keys) for _ in range(4))
    if kind == "spans":  # images that see themselves whole, in causal text
        end = at + 1
        for first, last in (cuts[:2], cuts[2:]):
            end[(first <= at) & (at < last)] = last
    elif kind == "chunks":
        size = random.choice([n for n in (2, 7, 16, 64, 100, 128, 256, 1024, 8192) if n < max(keys, 3)][-4:])
        start = at // size * size
        end = start + size
    elif kind == "documents":
        for first, last in pairwise([0, *cuts, keys]):
            start[at >= first], end[at >= first] = first, last
    elif kind == "prefix":
        end = (at + 1).clamp(min=cuts[2])
    elif kind == "uneven":
        start, end = at - random.randint(0, keys), at + 1 + random.choice([0, 1, 5, 64, keys // 3])
    elif kind in ("edges", "random"):
        tiles = [tile * random.randint(0, keys // tile) + step for tile in (16, 64, 128) for step in (-1, 0, 1)]
        points = [0, 0, keys, keys, keys - 1, *tiles] if kind == "edges" else range(keys + 1)
        # Runs of rows share a range, so that whole tiles of queries are empty, or skip the same keys.
        run = random.choice([1, 1, 3, 16, 130]) if kind == "edges" else 1
        pairs = torch.tensor(random.choices(points, k=2 * (queries // run + 1))).view(-1, 2).sort().values
        start, end = pairs.repeat_interleave(run, 0)[:queries].T
    return torch.stack([start, end], 1).clamp(0, keys)


def parents(kind: str, queries: int, random: Random) -> list[int]:
    """A chain, as long as it must be, and then a tree of the given kind."""
    kind = random.choice(TREES) if kind == "mixed" else kind
    chain = max(queries - TREE_NODES, 0)

    def parent(node: int) -> int:
        if kind == "star":  # below a root, or below the end of the chain
            return max(chain - 1, min(node - 1, 0))
        if kind == "binary":
            return chain + (node - chain - 1) // 2
        if kind == "forest":
            return -1 if node == chain or random.random() < 0.3 else random.randrange(chain, node)
        if kind == "deep":
            return max(node - random.choice([1, 1, 1, 2, 3]), -1)
        return random.randrange(-1, node) if kind == "random" else node - 1

    return [node - 1 if node < chain else parent(node) for node in range(queries)]


def bias(case: Case, queries: int, keys: int, random: Random) -> Tensor:
    """`[heads, queries, keys]`, as a view that repeats along the dimensions that the case broadcasts."""
    generator, full = torch.Generator().manual_seed(random.getrandbits(62)), (case.heads, queries, keys)
    shape = [size if dim in case.bias_dims else 1 for dim, size in zip("hqk", full, strict=True)]
    dtype, kind = getattr(torch, case.bias_dtype), case.bias_values

    def chance(share: float, *size: int) -> Tensor:
        return torch.rand(size, generator=generator, dtype=torch.float32) < share

    if kind == "padding":  # whole tiles are hidden, before the first key that is seen too
        ends = (torch.rand(2, shape[0], 1, 1, generator=generator, dtype=torch.float32) * shape[2]).sort(0).values
        hidden = ((torch.arange(shape[2]) < ends[0].floor()) | (torch.arange(shape[2]) > ends[1])).expand(shape)
    else:
        hidden = chance(0.3, *shape) | chance(0.1, *shape[:2], 1)
    if dtype == torch.bool:
        return (~hidden).expand(full)
    values = torch.randn(shape, generator=generator, dtype=torch.float32) * (0 if kind in ("mask", "padding") else 2)
    if kind == "large":  # offsets that all of a row's scores share, and the finite stand-in for -inf of older models
        values += torch.randn(*shape[:2], 1, generator=generator, dtype=torch.float32) * min(case.level, 5000)
    if kind != "normal":
        values.masked_fill_(hidden, -10_000 if kind == "large" else -math.inf)
    return values.to(dtype).expand(full)


def indices(case: Case, queries: int, keys: int, random: Random) -> Tensor:
    """`[queries, kv_heads or 1, top_k]`, for one sequence."""
    kind = random.choice(CHOICES) if case.choices == "mixed" else case.choices
    generator, top_k, size = torch.Generator().manual_seed(random.getrandbits(62)), case.top_k or 0, case.index_block
    rows, blocks = (queries, case.kv_heads if case.choices_per_head else 1), -(-keys // size)

    def uniform(count: int) -> Tensor:
        return torch.rand(*rows, count, generator=generator, dtype=torch.float32)

    block = torch.arange(blocks)
    behind = (torch.arange(keys - queries, keys) // size)[:, None, None] - block
    merit = block.float().expand(*rows, -1) if kind == "latest" else uniform(blocks)
    if kind != "latest" and case.sliding_window:  # or most rows would see nothing
        merit += 0.9 * (behind.abs() * size <= case.sliding_window + size)
    if kind == "edges":  # the first block, the last and partial one, and those around the query
        merit += (block == 0) | (block == blocks - 1) | (behind.abs() <= 1)
    if kind in ("latest", "causal"):  # as an indexer chooses: among what the query sees, with -1 at the end
        merit = merit.masked_fill(behind < 0, -1)
    best, found = merit.topk(min(top_k, blocks))
    chosen = torch.full((*rows, top_k), -1, dtype=torch.int32)
    chosen[..., : found.shape[2]] = found.masked_fill_(best < 0, -1)
    if kind in ("holes", "edges"):  # a share of each row, which may be all of it
        chosen.masked_fill_(uniform(top_k) < uniform(1) * (1.2 if kind == "holes" else 0.3), -1)
    if kind == "late":  # whole tiles of -1 come before the first key
        return chosen.masked_fill_(torch.arange(top_k) > uniform(1) * found.shape[2], -1).flip(2)
    return chosen if kind in ("latest", "causal") else chosen[..., torch.randperm(top_k, generator=generator)]
