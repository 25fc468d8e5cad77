"""torch's `scaled_dot_product_attention`."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from attnlib import InvalidInputError
from attnlib.compat import checks, shortcuts
from attnlib.compat.dense import dense
from attnlib.compat.options import Options, Prefill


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

    Leading dimensions broadcast. `attn_mask` hides keys where it is false, or is added to the scores.
    """
    if isinstance(query, Tensor) and torch.is_autocast_enabled(query.device.type):
        query, key, value = _autocast(query), _autocast(key), _autocast(value)
    known = shortcuts.key_of(query, key, value, attn_mask, "sdpa", dropout_p, is_causal, scale, enable_gqa)
    if (out := shortcuts.take(known, query, key, value, attn_mask)) is not None:
        return out
    calls: list[Prefill] = []
    checks.no_dropout(dropout_p)
    checks.floats("key", key, like=checks.floats("query", query))
    checks.floats("value", value, like=query)
    q, k, v, shape = _batched(query, key, value, enable_gqa)
    (_, queries, _, dim), keys = q.shape, k.shape[1]
    bias, lower_right = None, False
    if type(attn_mask).__name__ == "CausalBias":  # to import that class would import the compiler
        lower_right = _is_lower_right(attn_mask, is_causal, queries, keys)
        is_causal = not lower_right
    elif attn_mask is not None:
        bias = _bias(checks.mask("attn_mask", attn_mask, query), (*shape[:-1], keys))
    scale = max(dim, 1) ** -0.5 if scale is None else checks.number("scale", scale)
    options = Options(scale, right=0 if is_causal or lower_right else -1, bias=bias, calls=calls if known else None)
    if not is_causal or queries == keys:
        (out,) = dense(q, k, v, options)
    else:  # attnlib aligns the last query with the last key, so make the mask square
        n = min(queries, keys)
        bias = None if bias is None else bias.expand(-1, -1, queries, keys)
        (out,) = dense(q[:, :n], k[:, :n], v[:, :n], options._replace(bias=None if bias is None else bias[..., :n, :n]))
        if queries > keys:  # the rest see every key
            rest = options._replace(right=-1, bias=None if bias is None else bias[:, :, n:])
            out = torch.cat([out, *dense(q[:, n:], k, v, rest)], 1)
    # torch lays the output out as the query is, and callers rely on that when they take a view of it.
    out = out.transpose(1, 2).contiguous() if query.is_contiguous() else out.contiguous().transpose(1, 2)
    out = out if len(shape) == 4 else out.reshape(shape)
    shortcuts.keep(known, calls, query, key, value, attn_mask, out)
    return out


def _is_lower_right(mask: Any, is_causal: bool, queries: int, keys: int) -> bool:
    """`torch.nn.attention.bias` has two causal masks, which are tensors without contents."""
    if is_causal:
        raise InvalidInputError("attn_mask is a CausalBias, which cannot be combined with is_causal")
    if (mask.seq_len_q, mask.seq_len_kv) != (queries, keys):
        raise InvalidInputError(
            f"attn_mask is for {mask.seq_len_q} queries and {mask.seq_len_kv} keys, not {queries} and {keys}"
        )
    return bool(mask.variant.name == "LOWER_RIGHT")


def _bias(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """The mask with one batch dimension. What it does not have is not expanded."""
    if mask.dim() > len(scores) or any(n != 1 and n != m for n, m in zip(mask.shape[::-1], scores[::-1], strict=False)):
        raise InvalidInputError(f"attn_mask must broadcast to {list(scores)}, but has shape {list(mask.shape)}")
    if mask.dim() < max(len(scores), 4):
        mask = mask[(None,) * (max(len(scores), 4) - mask.dim())]
    return mask if mask.dim() == 4 else mask.expand(*scores[:-3], -1, -1, -1).flatten(0, -4)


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
