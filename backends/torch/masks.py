"""Trees and biases, cut to a block of queries and keys without reading anything back from the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnlib.base.per_query import TREE_NODES


class Trees(NamedTuple):
    """The trees of sequences with one query length. Each is a chain, and then a tail of nodes that may branch."""

    depth: Tensor  # [seqs, query_len]
    chain_end: Tensor  # [seqs, query_len]: a node sees the chain's nodes before this one
    tail: Tensor  # [seqs, query_len, nodes of the tail]: which of those it sees

    @classmethod
    def of(cls, parents: Tensor) -> "Trees":
        """Ancestors by pointer jumping, which takes six steps for 64 nodes."""
        seqs, query_len = parents.shape
        chain, nodes = max(query_len - TREE_NODES, 0), torch.arange(query_len, device=parents.device)
        up = torch.minimum(parents.long().clamp(min=-1), nodes - 1)
        up[:, :chain] = nodes[:chain] - 1
        tail = (nodes[:, None] == nodes[chain:]).expand(seqs, -1, -1)
        for _ in range((query_len - chain - 1).bit_length()):
            via = torch.where(up >= chain, up, nodes)
            tail, up = tail | tail.gather(1, via[..., None].expand_as(tail)), up.gather(1, via)
        chain_end = torch.where(nodes < chain, nodes, up) + 1
        return cls(chain_end + tail.sum(-1) - 1, chain_end, tail)

    def block(self, queries: slice, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Distances, and which keys are ancestors. `nodes`, `[seqs, 1 or queries, keys]`, count from query 0."""
        query_len, tail = self.depth.shape[1], self.tail[:, queries]
        node_depth = self.depth.gather(1, nodes.clamp(0, query_len - 1).flatten(1)).view_as(nodes)
        key_depth = torch.where(nodes < 0, nodes, node_depth)
        in_tail = nodes - (query_len - tail.shape[2])
        seen = tail.gather(2, in_tail.clamp(0, tail.shape[2] - 1).expand(-1, tail.shape[1], -1)) & (in_tail >= 0)
        return self.depth[:, queries, None] - key_depth, seen | (nodes < self.chain_end[:, queries, None])


def bias_block(bias: Tensor, seqs: Tensor, queries: slice, keys: slice | Tensor) -> Tensor:
    """`[seqs, heads, queries, keys]`, with size 1 where the bias has it. A tensor of keys is `[seqs, 1, keys]`."""
    seqs = seqs.clamp(max=len(bias) - 1)  # a bucket's spare sequences lie outside it, as do keys past the batch's
    if isinstance(keys, slice):
        part = bias[:, :, queries if bias.shape[2] > 1 else slice(1), keys if bias.shape[3] > 1 else slice(1)]
        return part[seqs] if len(bias) > 1 else part
    heads, rows = (torch.arange(*x, device=bias.device) for x in ((bias.shape[1],), (queries.start, queries.stop)))
    rows = rows[: None if bias.shape[2] > 1 else 1].clamp(max=bias.shape[2] - 1)
    keys = keys[..., : None if bias.shape[3] > 1 else 1].clamp(max=bias.shape[3] - 1)
    return bias[seqs[:, None, None, None], heads[:, None, None], rows[:, None], keys[:, None]]
