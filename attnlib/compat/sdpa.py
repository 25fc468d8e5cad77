"""torch's `scaled_dot_product_attention`."""

from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from attnlib import InvalidInputError
from attnlib.compat import checks
from attnlib.compat.dense import dense
from attnlib.compat.options import Options


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over `[..., heads, tokens, head_dim]`. With `is_causal`, query `i` sees keys 0 to `i`.

    Leading dimensions broadcast. A call with `attn_mask` runs on torch's own function.
    """
    checks.no_dropout(dropout_p)
    if torch.is_autocast_enabled(checks.floats("query", query).device.type):
        query, key, value = _autocast(query), _autocast(key), _autocast(value)
    checks.floats("key", key, like=query)
    checks.floats("value", value, like=query)
    if attn_mask is not None:
        checks.no_gradient("attn_mask", attn_mask)
        return torch_sdpa(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    q, k, v, shape = _batched(query, key, value, enable_gqa)
    (_, queries, _, dim), (_, keys, _, dim_v) = q.shape, v.shape
    scale = max(dim, 1) ** -0.5 if scale is None else checks.number("scale", scale)
    if dim != dim_v:  # zeros add nothing to a score
        q, k, v = (pad(x, (0, max(dim, dim_v) - x.shape[3])) for x in (q, k, v))
    if not is_causal or queries == keys:
        (out,) = dense(q, k, v, Options(scale, right=0 if is_causal else -1))
    elif queries < keys:  # attnlib aligns the last query with the last key, so make the mask square
        (out,) = dense(q, k[:, :queries], v[:, :queries], Options(scale, right=0))
    else:
        square, rest = dense(q[:, :keys], k, v, Options(scale, right=0)), dense(q[:, keys:], k, v, Options(scale))
        out = torch.cat(square + rest, 1)
    if dim > dim_v:
        out = out[..., :dim_v]
    # torch lays the output out as the query is, and callers rely on that when they take a view of it.
    out = out.transpose(1, 2).contiguous() if query.is_contiguous() else out.contiguous().transpose(1, 2)
    return out if len(shape) == 4 else out.reshape(shape)


def _autocast(x: Tensor) -> Tensor:
    if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _batched(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Each as `[batch, tokens, heads, head_dim]`, and the shape of the result."""
    given = q.shape, k.shape, v.shape
    if q.dim() == 4 and _is_plain(*given, enable_gqa):
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), given[0]
    if min(map(len, given)) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise _mismatch("must be [..., L, E], [..., S, E] and [..., S, Ev]", given)
    dims = max(map(len, given))
    if min(map(len, given)) < max(dims, 4):
        q, k, v = (x[(None,) * (max(dims, 4) - x.dim())] for x in (q, k, v))
    heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if not enable_gqa:
        (heads,) = _broadcast([(heads,), (k_heads,), (v_heads,)], "differ in heads, which needs enable_gqa=True", given)
    elif not k_heads or not v_heads or heads % k_heads or heads % v_heads:
        raise _mismatch("need key and value heads that divide the query's", given)
    if k_heads != v_heads:
        k, v = (x.repeat_interleave(heads // max(x.shape[-3], 1), -3) for x in (k, v))
    batch = _broadcast([q.shape[:-3], k.shape[:-3], v.shape[:-3]], "differ in their batch dimensions", given)
    if heads != q.shape[-3]:
        q = q.expand(*q.shape[:-3], heads, -1, -1)
    if len(batch) > 1 or not q.shape[0] == k.shape[0] == v.shape[0]:
        q, k, v = (x.expand(*batch, -1, -1, -1).reshape(prod(batch), *x.shape[-3:]) for x in (q, k, v))
    shape = (*batch, heads, q.shape[2], v.shape[3])[-dims:]
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), shape


def _is_plain(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    """Whether nothing broadcasts, as in nearly every call."""
    if len(k) != 4 or k != v or q[0] != k[0] or q[3] != k[3]:
        return False
    return q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0)


def _broadcast(shapes: list[tuple[int, ...]], problem: str, given: tuple[torch.Size, ...]) -> tuple[int, ...]:
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise _mismatch(problem, given) from None


def _mismatch(problem: str, given: tuple[torch.Size, ...]) -> InvalidInputError:
    return InvalidInputError(f"query, key and value {problem}; their shapes are {[list(shape) for shape in given]}")
