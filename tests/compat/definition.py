"""FlashAttention's documented meanings, one query at a time in float64. It shares no code with attnlib."""

import torch


def attention(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """One sequence. Gives the output, and the LSE as `[heads, queries]`."""
    queries, heads, dim = q.shape
    k, v = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    out = q.new_zeros(q.shape, dtype=torch.float64)
    lse = q.new_full((heads, queries), torch.inf, dtype=torch.float64)
    left, right = window_size[0], 0 if causal else window_size[1]
    for i in range(queries):
        own = i + len(k) - queries
        seen = [j for j in range(len(k)) if (left < 0 or j >= own - left) and (right < 0 or j <= own + right)]
        if seen:
            scores = (k[seen] * q[i].double()).sum(-1) * (dim**-0.5 if softmax_scale is None else softmax_scale)
            if softcap > 0:
                scores = softcap * (scores / softcap).tanh()
            if alibi_slopes is not None:
                scores = scores - alibi_slopes * (torch.tensor(seen, device=q.device) - own).abs()[:, None]
            out[i], lse[:, i] = (scores.softmax(0)[..., None] * v[seen]).sum(0), scores.logsumexp(0)
    return out, lse


def each_sequence(qs, ks, vs, alibi_slopes=None, **options):
    slopes = [None] * len(qs) if alibi_slopes is None else alibi_slopes.expand(len(qs), -1)
    results = [attention(*each, alibi_slopes=s, **options) for *each, s in zip(qs, ks, vs, slopes, strict=True)]
    return zip(*results, strict=True)


def rotated(x, cos, sin, positions, interleaved):
    """`x` is `[tokens, heads, head_dim]`. Each pair of channels is a complex number."""
    pairs, out = cos.shape[1], x.double().clone()
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    for token, position in enumerate(positions):
        z = torch.complex(out[token, :, real], out[token, :, imaginary])
        z = z * torch.complex(cos[position].double(), sin[position].double())
        out[token, :, real], out[token, :, imaginary] = z.real, z.imag
    return out.to(x.dtype)


def flash_attn_func(q, k, v, return_attn_probs, **options):
    return [torch.stack(each) for each in each_sequence(q, k, v, **options)]


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, return_attn_probs, block_table=None, **options
):
    lens = cu_seqlens_k.diff().tolist()
    if block_table is None:
        ks, vs = k.split(lens), v.split(lens)
    else:
        ks, vs = ([x[row].flatten(0, 1)[:n] for row, n in zip(block_table, lens, strict=True)] for x in (k, v))
    outs, lses = each_sequence(q.split(cu_seqlens_q.diff().tolist()), ks, vs, **options)
    return torch.cat(outs), torch.cat(lses, 1)


def flash_attn_with_kvcache(
    q, k_cache, v_cache, return_softmax_lse, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, rotary_interleaved=True, **options,
):  # fmt: skip
    qs, ks, vs, size = [], [], [], k_cache.shape[1]
    for b, queries in enumerate(q):
        if block_table is None:
            places = [(b if cache_batch_idx is None else int(cache_batch_idx[b]), j) for j in range(size)]
        else:
            places = [(page, j) for page in block_table[b].tolist() for j in range(size)]
        end = len(places) if cache_seqlens is None else int(torch.as_tensor(cache_seqlens).expand(len(q))[b])
        if k is not None:
            keys = k[b]
            if rotary_cos is not None:
                step = options["causal"] or options["window_size"] != (-1, -1)
                positions = [end + i * step for i in range(len(queries))]
                queries = rotated(queries, rotary_cos, rotary_sin, positions, rotary_interleaved)
                keys = rotated(keys, rotary_cos, rotary_sin, range(end, end + len(keys)), rotary_interleaved)
            for key, value in zip(keys, v[b], strict=True):
                k_cache[places[end]], v_cache[places[end]] = key, value
                end += 1
        seen = places[0 if cache_leftpad is None else int(cache_leftpad[b]) : end]
        index = [row for row, _ in seen], [j for _, j in seen]
        qs.append(queries), ks.append(k_cache[index]), vs.append(v_cache[index])
    return [torch.stack(each) for each in each_sequence(qs, ks, vs, **options)]
