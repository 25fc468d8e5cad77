"""Filling the last wave of the persistent kernel, where all tiles take about equally long.

200 such tiles would keep 132 multiprocessors for two whole turns. With the keys of the last 68 split in three, they
take one and two thirds.
"""

from typing import NamedTuple

from attnlib.backends.triton.tiles import Tile
from attnlib.kernel import Plan
from attnlib.spec import Spec

MOST_SPLIT_WAVES = 3
"""The split workspace holds so many items for each multiprocessor."""
_MOST_SPLITS, _LEAST_GAIN = 8, 0.02
# As so many keys: starting an item, storing a split, and merging one.
_START, _STORE, _MERGE = 128, 256, 160


class LateSplit(NamedTuple):
    whole_tiles: int
    splits: int
    """Of each tile after those."""


def late_split(spec: Spec, tile: Tile, plan: Plan, query_lens: range, tiles: int, num_sms: int) -> LateSplit | None:
    """For the `tiles` of each KV head that the sequences in `query_lens` have. `None` where it would not pay."""
    heads, longest = spec.num_kv_heads, plan.max_kv_len
    if longest < 2 * tile.min_keys or 2 * tiles * heads <= num_sms or plan.graph or plan.host_kv_lens is None:
        return None
    if spec.batch_invariant or spec.key_ranges or spec.mask.max_keys(1):
        return None
    lengths = zip(plan.host_query_lens, plan.host_kv_lens, strict=False)
    shortest = min(keys - queries * spec.causal for queries, keys in lengths if queries in query_lens)
    if 3 * shortest < longest:
        return None
    whole_waves = tiles * heads // num_sms
    whole = whole_waves * num_sms // heads
    late, keys = (tiles - whole) * heads, (shortest + longest) / 2

    def time(splits: int) -> float:
        last = -(-late * splits // num_sms) * (keys / splits + _START + _STORE * (splits > 1))
        return whole_waves * (keys + _START) + last + _MERGE * splits * (splits > 1)

    most = min(shortest // tile.min_keys, MOST_SPLIT_WAVES * num_sms // max(late, 1), _MOST_SPLITS)
    best = min(range(1, max(most, 1) + 1), key=time)
    return LateSplit(whole, best) if time(best) < (1 - _LEAST_GAIN) * time(1) else None
