"""Batches of equal lengths, `[batch, length, heads, head_dim]`, with K and V read in place wherever strides allow."""

from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnlib.compat.attend import Packed, Paged, attend, takes_own_v
from attnlib.compat.options import Options, Results, custom_op, unseen

_PAGE_SIZE = 256


@custom_op("dense", "Tensor q, Tensor k, Tensor v")
def dense(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Results:
    (batch, length, kv_heads, dim), dim_v = k.shape, v.shape[3]
    if dim != dim_v and not (q.numel() and v.numel() and takes_own_v(q, v, options)):
        q, k, v = (pad(x, (0, max(dim, dim_v) - x.shape[3])) for x in (q, k, v))  # zeros add nothing to a score
        out, *lse = dense(q, k, v, options)
        return [out[..., :dim_v], *lse]
    if not q.numel() or not k.numel():
        return unseen(q, options.return_lse)
    # Where the queries outweigh the keys, a copy of the keys costs little beside the arithmetic.
    if min(batch, length) > 1 and not (_end_to_end(k) and _end_to_end(v)) and q.numel() <= k.numel():
        # A sequence for each head may take a copy of the bias, which must be smaller than one of the keys.
        alike = options.slopes is None and (options.bias is None or q.shape[1] * q.shape[2] < kv_heads * dim)
        if kv_heads > 1 and alike and _heads_first(k) and _heads_first(v):
            return _head_by_head(q, k, v, options)
        pitch = _pitch(k)
        if pitch > length and _pitch(v) == pitch and options.slopes is None and options.bias is None:
            return _with_gaps(q, k, v, pitch, options)
        if paged := as_pages(k, v, "cpu"):  # a plan made from host values is kept for the next call
            return attend_rows(q, Paged(*paged[:2], [length] * batch, paged[2], length), options)
    return attend_rows(q, Packed(k.flatten(0, 1), v.flatten(0, 1), [length] * batch), options)


def attend_rows(q: Tensor, keys: Packed | Paged, options: Options) -> Results:
    batch, queries = q.shape[:2]
    return [torch.unflatten(x, 0, (batch, queries)) for x in attend(q.flatten(0, 1), [queries] * batch, keys, options)]


def as_pages(
    k: Tensor, v: Tensor, device: torch.device | str, largest: int = _PAGE_SIZE
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Views of K and V as pages, and each row's page table on `device`; `None` if their strides rule that out.

    The page size is a power of two that depends on how far apart the rows lie. So a slice of a longer cache keeps its
    page size, and its compiled kernel, as it grows.
    """
    rows, length = k.shape[:2]
    pitch = _pitch(k) if rows > 1 else -(-length // largest) * largest
    if pitch < length or not (_tokens_first(k) and _tokens_first(v)) or (rows > 1 and _pitch(v) != pitch):
        return None
    size = gcd(pitch, largest)
    if length % size and -length % size > min(_room(k), _room(v)):
        size = gcd(size, length)
    used, apart = -(-length // size), pitch // size
    pages = (rows - 1) * apart + used
    k, v = (x.as_strided((pages, size, *x.shape[2:]), (size * x.stride(1), *x.stride()[1:])) for x in (k, v))
    table = torch.arange(rows * apart, dtype=torch.int32, device=device)
    return k, v, table.as_strided((rows, used), (apart, 1))


def _with_gaps(q: Tensor, k: Tensor, v: Tensor, pitch: int, options: Options) -> Results:
    """For slices of a longer cache: what lies between two rows is a sequence without queries."""
    (batch, length, *_), queries = k.shape, q.shape[1]
    k, v = (x.as_strided(((batch - 1) * pitch + length, *x.shape[2:]), x.stride()[1:]) for x in (k, v))
    keys = Packed(k, v, ([length, pitch - length] * batch)[:-1], gaps=True)
    results = attend(q.flatten(0, 1), ([queries, 0] * batch)[:-1], keys, options)
    return [torch.unflatten(x, 0, (batch, queries)) for x in results]


def _head_by_head(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Results:
    """Each KV head becomes a sequence of its own, with the query heads that read it."""
    (batch, length, kv_heads, dim), queries = k.shape, q.shape[1]
    q = q.reshape(batch, queries, kv_heads, -1, dim).transpose(1, 2).flatten(0, 1)
    if (bias := options.bias) is not None:
        bias = bias.unflatten(1, (kv_heads if bias.shape[1] > 1 else 1, -1))
        options = options._replace(bias=bias.expand(batch, kv_heads, -1, -1, -1))
    shape = batch * kv_heads, length, 1
    k, v = (x.as_strided((*shape, x.shape[3]), (x.stride(2), x.stride(1), x.shape[3], x.stride(3))) for x in (k, v))
    results = (x.reshape(batch, kv_heads, *x.shape[1:]).transpose(1, 2) for x in dense(q, k, v, options))
    return [x.flatten(2, 3) for x in results]


def _end_to_end(x: Tensor) -> bool:
    return x.is_contiguous() or x.stride(0) == x.shape[1] * x.stride(1)


def _heads_first(x: Tensor) -> bool:
    return x.stride(0) == x.shape[2] * x.stride(2)


def _tokens_first(x: Tensor) -> bool:
    """Whether each token's heads lie apart, and before the next token's."""
    (_, _, heads, dim), (_, token, head, channel) = x.shape, x.stride()
    return channel == 1 and (heads == 1 or head >= dim) and (heads - 1) * head + dim <= token


def _pitch(x: Tensor) -> int:
    """The tokens from the start of one row to that of the next, or 0 if that is no whole number."""
    row, token = x.stride()[:2]
    return row // token if token and row % token == 0 else 0


def _room(x: Tensor) -> int:
    """How many more tokens the storage holds after the last row."""
    last = int(x.storage_offset()) + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (x.untyped_storage().nbytes() // x.element_size() - 1 - last) // x.stride(1)
