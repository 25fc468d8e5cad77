"""FlashAttention's attention functions: their arguments are checked and translated here.

A causal mask or a window aligns the last query with the last key. `window_size` counts the keys on each side of a
query's own, and -1 is no limit. `deterministic`, `num_splits` and `max_seqlen_*` only steer the original's kernels.
"""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from attnlib import InvalidInputError
from attnlib.compat import checks, ragged, shortcuts
from attnlib.compat.dense import dense
from attnlib.compat.flash_attn.ops.triton.rotary import rotate
from attnlib.compat.options import Options, Prefill, Results

_NO_LIMIT = 2**30  # a side this wide hides nothing, and a wider one would overflow a kernel's integers


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[batch, length, heads, head_dim]`. K and V may have fewer heads than Q.

    `return_attn_probs` makes the result `(out, lse, empty)`, with the LSE as `[batch, heads, length]`.
    """
    known = None
    if type(window_size) is tuple and alibi_slopes is None:
        known = shortcuts.key_of(
            q, k, v, None, "flash", dropout_p, softmax_scale, causal, softcap, return_attn_probs, *window_size
        )
    if (out := shortcuts.take(known, q, k, v)) is not None:
        return out
    checks.no_dropout(dropout_p)
    batch = checks.floats("q", q, ("batch", "length", "heads", "head_dim")).shape[0]
    _check_keys(q, ("k", "v"), k, v, (batch, "length"))
    options = _options(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    calls: list[Prefill] = []
    result = _returned(dense(q, k, v, options._replace(calls=calls) if known else options), probabilities=True)
    shortcuts.keep(known, calls, q, k, v, None, result)
    return result


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with `kv` as `[batch, length, 2, kv_heads, head_dim]`."""
    k, v = checks.floats("kv", kv, ("batch", "length", 2, "kv_heads", "head_dim")).unbind(2)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *rest)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with `qkv` as `[batch, length, 3, heads, head_dim]`."""
    q, k, v = checks.floats("qkv", qkv, ("batch", "length", 3, "heads", "head_dim")).unbind(2)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over `[tokens, heads, head_dim]`, where sequence `i` runs from `cu_seqlens[i]` to `cu_seqlens[i + 1]`.

    With `block_table`, K and V are `[pages, page_size, kv_heads, head_dim]`. The LSE is `[heads, tokens]`.
    """
    checks.no_dropout(dropout_p)
    checks.floats("q", q, ("tokens", "heads", "head_dim"))
    _check_keys(q, ("k", "v"), k, v, ("tokens",) if block_table is None else ("pages", "page_size"))
    batch = max(len(checks.indices("cu_seqlens_q", cu_seqlens_q, ("batch + 1",))) - 1, 0)
    checks.indices("cu_seqlens_q", cu_seqlens_q, (batch + 1,))
    checks.indices("cu_seqlens_k", cu_seqlens_k, (batch + 1,))
    if block_table is not None:
        checks.indices("block_table", block_table, (batch, "pages"), q)
    options = _options(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _returned(ragged.varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, options), probabilities=True)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with `kv` as `[tokens, 2, kv_heads, head_dim]`."""
    k, v = checks.floats("kv", kv, ("tokens", 2, "kv_heads", "head_dim")).unbind(1)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with `qkv` as `[tokens, 3, heads, head_dim]`."""
    q, k, v = checks.floats("qkv", qkv, ("tokens", 3, "heads", "head_dim")).unbind(1)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the cache at `cache_seqlens`, then attend over all that it holds up to their end.

    The cache is `[rows, capacity, kv_heads, head_dim]`, or pages with `block_table`. Rotary tables turn `q` and `k`
    from position `cache_seqlens` on; with neither `causal` nor a window, every query takes that first position.
    """
    batch = checks.floats("q", q, ("batch", "length", "heads", "head_dim")).shape[0]
    _check_keys(q, ("k_cache", "v_cache"), k_cache, v_cache, ("rows", "capacity"))
    places = cache_batch_idx, cache_leftpad, block_table
    capacity = _capacity(q, k_cache, v_cache, *places)
    options = _options(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse)
    new = 0
    if k is not None or v is not None:
        k = checks.floats("k", k, (batch, "new", *k_cache.shape[2:]), q)
        v, new = checks.floats("v", v, tuple(k.shape), q), k.shape[1]
        if cache_seqlens is None:
            raise InvalidInputError("k and v need cache_seqlens, which says where to write them")
    lens = _cache_lengths(q, capacity if cache_seqlens is None else cache_seqlens, capacity - new)
    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise InvalidInputError("rotary_cos and rotary_sin apply only with new k and v")
        cos, sin = _rotary_tables(q, rotary_cos, rotary_sin, capacity)
        steps = torch.arange(max(q.shape[1], new), device=q.device)
        positions = (lens[:, None] + steps).clamp(0, len(cos) - 1)
        cos, sin = cos[positions], sin[positions]
        turned = q.shape[1] if causal or window_size[0] >= 0 or window_size[1] >= 0 else 1
        q = rotate(q, cos[:, :turned], sin[:, :turned], rotary_interleaved)
        k = rotate(k, cos[:, :new], sin[:, :new], rotary_interleaved)
    if new:
        ragged.append(k_cache, v_cache, k, v, lens, *places)
    return _returned(ragged.cached(q, k_cache, v_cache, lens + new if new else lens, *places, options))


def _check_keys(q: Tensor, names: tuple[str, str], k: Tensor, v: Tensor, leading: checks.Shape) -> None:
    *_, heads, dim = q.shape
    shape = checks.floats(names[0], k, (*leading, "kv_heads", dim), q).shape
    checks.floats(names[1], v, shape, q)
    if not shape[-2] or heads % shape[-2]:
        raise InvalidInputError(f"{names[0]} has {shape[-2]} heads, which must divide q's {heads}")


def _options(
    q: Tensor, batch: int, scale: float | None, causal: bool, window: Any, cap: float, slopes: Any, return_lse: bool
) -> Options:
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else checks.number("softmax_scale", scale)
    pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not (pair and isinstance(window[0], (int, Integral)) and isinstance(window[1], (int, Integral))):
        raise InvalidInputError(f"window_size must be two integers, (left, right), not {window!r}")
    left, right = [int(side) if 0 <= side < _NO_LIMIT else -1 for side in window]
    if slopes is not None:
        per_row = checks.floats("alibi_slopes", slopes).dim() == 2
        checks.floats("alibi_slopes", slopes, (batch, q.shape[-2]) if per_row else (q.shape[-2],))
        if slopes.device != q.device:
            raise InvalidInputError(f"alibi_slopes is on device {slopes.device}, but must be on {q.device}")
        if per_row and batch and (batch == 1 or slopes.stride(0) == 0):
            slopes = slopes[0]
    cap = max(checks.number("softcap", cap), 0.0)
    return Options(scale, left, 0 if causal else right, cap, slopes, return_lse=bool(return_lse))


def _capacity(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, rows: Tensor | None, starts: Tensor | None, table: Tensor | None
) -> int:
    """The most keys that a sequence can have."""
    if not k_cache.numel() or k_cache.stride(3) != 1 or v_cache.stride(3) != 1:
        raise InvalidInputError("k_cache and v_cache must not be empty, and must have a last stride of 1")
    for name, values in (("cache_batch_idx", rows), ("cache_leftpad", starts)):
        if values is not None:
            checks.indices(name, values, q.shape[:1], q)
            if table is not None:
                raise InvalidInputError(f"{name} cannot be combined with block_table")
    if table is not None:
        return checks.indices("block_table", table, (len(q), "pages"), q).shape[1] * k_cache.shape[1]
    if rows is None and len(k_cache) < len(q):
        raise InvalidInputError(f"k_cache has {len(k_cache)} rows, but q has a batch of {len(q)}")
    return k_cache.shape[1]


def _cache_lengths(q: Tensor, lens: int | Tensor, most: int) -> Tensor:
    if not isinstance(lens, int):
        return checks.indices("cache_seqlens", lens, q.shape[:1], q)
    if not 0 <= lens <= most:
        raise InvalidInputError(f"cache_seqlens is {lens}, but beside any new keys the cache has room for 0 to {most}")
    return torch.full(q.shape[:1], lens, dtype=torch.int32, device=q.device)


def _rotary_tables(q: Tensor, cos: Tensor | None, sin: Tensor | None, capacity: int) -> tuple[Tensor, Tensor]:
    cos = checks.floats("rotary_cos", cos, ("positions", "rotary_dim / 2"), q)
    if len(cos) < capacity or 2 * cos.shape[1] > q.shape[3]:
        raise InvalidInputError(
            f"rotary_cos must cover the cache's {capacity} positions and at most half of head_dim {q.shape[3]}, "
            f"but has shape {list(cos.shape)}"
        )
    return cos, checks.floats("rotary_sin", sin, tuple(cos.shape), q)


def _returned(results: Results, probabilities: bool = False) -> Any:
    """The original gives `+inf` as the LSE of a row that sees nothing, and no probabilities without dropout."""
    out = results[0].contiguous()
    if len(results) == 1:
        return out
    lse = results[1].masked_fill(results[1] == -torch.inf, torch.inf).transpose(-1, -2).contiguous()
    return (out, lse, out.new_empty(0)) if probabilities else (out, lse)
