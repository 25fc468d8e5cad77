"""Cases at the edges of every size of tile that kernels use, and with as many heads as large models have."""

from collections.abc import Collection
from dataclasses import replace
from random import Random

from attnlib.conformance.case import Case
from attnlib.conformance.generation.sweep import SweepStep, sweep_case

TILES = range(16, 257, 16)
_AROUND = -1, 0, 1
_QUERY_TILES_AT_ONCE = 8
_MANY_HEADS = 71, 96, 128, 128
_GROUPS = 1, 2, 4, 6, 8, 12, 16, 32, 48, 64, 71, 96, 128


def key_edges(shape: Case, random: Random) -> Case:
    """For every tile, a sequence whose window starts, or else which ends, on its edge and one key to each side."""
    case, queries = _plain(shape, random), random.choice([1, 1, 2])
    window = shape.sliding_window and random.choice([1, 2, 4, 7])
    behind = window + queries - 1 if window else 0
    lengths = [(queries, tile + step + behind) for tile in TILES for step in _AROUND]
    return replace(case, lengths=tuple(lengths), sliding_window=window)


def query_edges(shape: Case, turn: int, random: Random) -> Case:
    """Prompts that end around a tile of queries, whose diagonal runs through tiles' corners or just beside them.

    Two rounds go through every tile. A kernel that packs a group's heads into its rows ends its tiles sooner.
    """
    tiles = [TILES[(turn * _QUERY_TILES_AT_ONCE + i) % len(TILES)] for i in range(_QUERY_TILES_AT_ONCE)]
    group = shape.heads // shape.kv_heads
    sizes = [tile + step for tile in tiles for step in (0, 1)] + [tile // group + 1 for tile in tiles] * (group > 1)
    lengths = [(size, size + random.choice([0, 0, 1, 2, random.choice(TILES) - 1])) for size in sizes]
    window = shape.sliding_window and random.choice(tiles) + random.choice(_AROUND)
    return replace(_plain(shape, random), lengths=tuple(lengths), sliding_window=window)


def many_heads(shape: Case, groups: Collection[int] | None, random: Random) -> Case:
    """A short batch, since each head costs its share. `groups` are the sizes that may be drawn, if not any."""
    heads, own = random.choice(_MANY_HEADS), shape.heads // shape.kv_heads
    group = random.choice([n for n in _GROUPS if heads % n == 0 and (groups is None or n in groups)] or [own])
    wide = replace(shape, kv_heads=max(heads // group, 1), heads=max(heads // group, 1) * group)
    return replace(_plain(wide, random), lengths=((1, 70), (3, 19), (9, 9)))


def split_keys(shape: Case, random: Random) -> Case:
    """Two decodes that are each long enough to be split, and then a plan in which only one is."""
    case, lengths = _plain(shape, random), ((1, random.randint(513, 530)), (1, random.randint(513, 530)))
    return replace(case, lengths=lengths, sliding_window=shape.sliding_window and 1024, check="replan")


def _plain(shape: Case, random: Random) -> Case:
    """With ordinary scores, so that no one key decides the output."""
    return replace(sweep_case(shape, SweepStep("small"), 0, random), scores="normal")
