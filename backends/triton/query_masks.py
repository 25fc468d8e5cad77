"""What each query sees under key ranges or a tree, worked out on the device once per plan.

Every rule is folded into one run of keys, and a bit for each of the sequence's last 64.
"""

import triton
import triton.language as tl

from attnlib.backends.triton.mask import (
    BITS,
    END,
    HIGH,
    LOW,
    MASK_SIZE,
    POSITION,
    START,
    TREE_KEYS,
    first_key,
    last_key,
)

_BLOCK = tl.constexpr(512)
_NO_KEY = tl.constexpr(2**31 - 1)


@triton.jit
def _allowed(key_ranges: tl.tensor, tokens: tl.tensor, valid: tl.tensor, kv_len: tl.tensor) -> tl.tuple:
    start, end = tokens * 0, tokens * 0 + kv_len
    if key_ranges is not None:
        start = tl.maximum(tl.load(key_ranges + 2 * tokens, valid, 0), start)
        end = tl.minimum(tl.load(key_ranges + 2 * tokens + 1, valid, 0), end)
    return start, end


@triton.jit
def _store(at: tl.tensor, valid: tl.tensor, run: tl.tuple, position: tl.tensor, bits: tl.tuple) -> None:
    """`bits` holds the bits, and the bounds of the keys that they stand for."""
    start, end = run
    seen, low, high = bits
    end = tl.maximum(end, 0)
    start = tl.minimum(start, end)
    tl.store(at + START, start, valid)
    tl.store(at + END, end, valid)
    tl.store(at + LOW, tl.minimum(tl.where(start < end, start, _NO_KEY), low), valid)
    tl.store(at + HIGH, tl.maximum(tl.where(start < end, end, 0), high), valid)
    tl.store((at + BITS).to(tl.pointer_type(tl.uint64)), seen, valid)
    tl.store(at + POSITION, position, valid)


@triton.jit(do_not_specialize=["window_left", "window_right"])
def fold_masks(
    masks: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    key_ranges: tl.tensor,
    parents: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
) -> None:
    """One program per sequence writes its rows of `masks`, `[tokens, MASK_SIZE]`."""
    query_start, kv_len = tl.load(query_starts + tl.program_id(0)), tl.load(kv_lens + tl.program_id(0))
    query_len = tl.load(query_starts + tl.program_id(0) + 1) - query_start
    prefix, chain = kv_len - query_len, query_len
    if parents is not None:  # the queries before the last 64 are a causal chain
        chain, window_right = tl.maximum(query_len - TREE_KEYS, 0), 0
    for first in range(0, chain, _BLOCK):
        i = first + tl.arange(0, _BLOCK)
        start, end = _allowed(key_ranges, query_start + i, i < chain, kv_len)
        start = tl.maximum(start, first_key(prefix + i, window_left))
        end = tl.minimum(end, last_key(prefix + i, window_right, kv_len) + 1)
        _store(masks + (query_start + i) * MASK_SIZE, i < chain, (start, end), prefix + i, (0, _NO_KEY, 0))
    if parents is not None:
        node = query_len - TREE_KEYS + tl.arange(0, TREE_KEYS)
        since, until = _allowed(key_ranges, query_start + node, node >= 0, kv_len)
        bits, low, high = tl.zeros([TREE_KEYS], tl.uint64), node * 0 + _NO_KEY, node * 0
        ancestor, steps = node, node * 0
        while tl.max(ancestor) >= chain:  # every node climbs until it leaves the last 64
            climbing, key = ancestor >= chain, prefix + ancestor
            seen = climbing & (steps <= window_left) & (key >= since) & (key < until)
            bits |= seen.to(tl.uint64) << ((key - kv_len) & (TREE_KEYS - 1)).to(tl.uint64)
            low, high = tl.where(seen, key, low), tl.maximum(high, tl.where(seen, key + 1, 0))
            parent = tl.load(parents + query_start + ancestor, climbing, -1)
            ancestor = tl.where(climbing, tl.maximum(tl.minimum(parent, ancestor - 1), -1), ancestor)
            steps += climbing.to(tl.int32)
        position = prefix + ancestor + steps
        run = tl.maximum(since, first_key(position, window_left)), tl.minimum(until, prefix + ancestor + 1)
        _store(masks + (query_start + node) * MASK_SIZE, node >= 0, run, position, (bits, low, high))
