"""The end of the attention kernel: normalising rows, and merging the splits of a tile."""

import triton
import triton.language as tl

from attnlib.backends.triton.numerics import LN_2, LOG2_E, finite


@triton.jit
def store_rows(
    vectors: tl.tensor,
    parts: tl.tuple,
    main: tl.constexpr,
    tail: tl.constexpr,
    factor: tl.tensor,
    real: tl.tensor,
    head_dim: tl.constexpr,
) -> None:
    for i in tl.static_range(2 if tail else 1):
        dims = (main + tl.arange(0, tail) if i else tl.arange(0, main))[None, :]
        tl.store(vectors[:, None] + dims, parts[i] * factor[:, None], real[:, None] & (dims < head_dim))


@triton.jit
def normalise(
    peak: tl.tensor, total: tl.tensor, rows: tl.tensor, place: tl.tuple, results: tl.tuple, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Write the LSE of `rows`, whose weights add up to `total * 2**peak`.

    Returns where their outputs go, the factor for their weighted sums, and which of them exist.
    """
    query_start, query_len, kv_head = place
    out, lse, sinks, kv_scales = results[0], results[3], results[4], results[5]
    real = rows < query_len * S.group
    tokens, heads = (query_start + rows // S.group).to(tl.int64), kv_head * S.group + rows % S.group
    factor = 1.0
    if sinks is not None:
        sink = tl.load(sinks + heads) * LOG2_E
        new_peak = finite(tl.maximum(peak, sink))
        factor = tl.exp2(peak - new_peak)
        peak, total = new_peak, total * factor + tl.exp2(sink - new_peak)
    if kv_scales is not None:
        factor *= tl.load(kv_scales + S.kv_heads * S.bundle + heads // (S.group // S.bundle))
    divisor = tl.where(total == 0, 1.0, total)
    if lse is not None:
        natural = tl.where(total == 0, float("-inf"), (peak + tl.log2(divisor)) * LN_2)
        tl.store(lse + tokens * (S.kv_heads * S.group) + heads, natural, real)
    return out + tokens * results[1] + heads * results[2], factor / divisor, real


@triton.jit
def finish_split(
    parts: tl.tuple,
    peak: tl.tensor,
    total: tl.tensor,
    part: tl.tuple,
    partials: tl.tensor,
    arrivals: tl.tensor,
    place: tl.tuple,
    results: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Park one split's sums. The last split of the tile to arrive merges them all, which saves a second launch.

    `partials` is `[slots, kv_heads, rows, head_dim + 4]`: the sums, then their peak and total. The merge goes in
    slot order whoever does it, so repeats agree to the bit.
    """
    first_row, split, splits, slot = part
    query_len, kv_head = place[1], place[2]
    width: tl.constexpr = S.head_dim + 4
    split_stride: tl.constexpr = S.kv_heads * S.rows * width
    tile = partials + slot.to(tl.int64) * split_stride + kv_head * (S.rows * width)
    real_rows = tl.minimum(query_len * S.group - first_row, S.rows)

    rows = tl.arange(0, S.rows)
    mine = tile + split * split_stride + rows * width
    store_rows(mine, parts, S.main, S.tail, tl.full([S.rows], 1.0, tl.float32), rows < real_rows, S.head_dim)
    tl.store(mine + S.head_dim, peak, rows < real_rows)
    tl.store(mine + S.head_dim + 1, total, rows < real_rows)
    tl.debug_barrier()  # every thread's stores come before the one thread's arrival
    arrived = arrivals + slot * S.kv_heads + kv_head
    if tl.atomic_add(arrived, 1, sem="acq_rel") == splits - 1:
        tl.store(arrived, 0)  # ready for the next layer
        for first in range(0, real_rows, S.merge_rows):
            chunk = first + tl.arange(0, S.merge_rows)
            sums, chunk_peak, chunk_total = _merge(tile + chunk * width, chunk < real_rows, splits, split_stride, S)
            vectors, factor, real = normalise(chunk_peak, chunk_total, first_row + chunk, place, results, S)
            store_rows(vectors, (sums,), S.padded_dim, 0, factor, real, S.head_dim)


@triton.jit
def _merge(
    rows: tl.tensor, real: tl.tensor, splits: tl.tensor, split_stride: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sums, peak and total of `rows` over all splits. Loads bypass L1, which others' stores do not reach."""
    peak = tl.full([S.merge_rows, 1], float("-inf"), tl.float32)
    total = tl.full([S.merge_rows, 1], 0, tl.float32)
    sums = tl.full([S.merge_rows, S.padded_dim], 0, tl.float32)
    dims = tl.arange(0, S.padded_dim)[None, :]
    # Each thread keeps its own elements through all splits, and has `merge_splits` of them in flight.
    step: tl.constexpr = S.merge_splits
    for first in tl.range(0, splits, step, num_stages=1):
        loaded, new_peak = (), peak
        for i in tl.static_range(step):
            vectors, mask = rows[:, None] + (first + i) * split_stride, real[:, None] & (first + i < splits)
            its_peak = tl.load(vectors + S.head_dim, mask, float("-inf"), cache_modifier=".cg")
            its_total = tl.load(vectors + S.head_dim + 1, mask, 0, cache_modifier=".cg")
            its_sums = tl.load(vectors + dims, mask & (dims < S.head_dim), 0, cache_modifier=".cg")
            loaded += ((its_peak, its_total, its_sums),)  # type: ignore[assignment]
            new_peak = tl.maximum(new_peak, its_peak)
        decay = tl.exp2(peak - finite(new_peak))
        peak, total, sums = new_peak, total * decay, sums * decay
        for i in tl.static_range(step):
            weight = tl.exp2(loaded[i][0] - finite(peak))
            total, sums = total + weight * loaded[i][1], sums + weight * loaded[i][2]
    return sums, tl.max(peak, 1), tl.max(total, 1)
