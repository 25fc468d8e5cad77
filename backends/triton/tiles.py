"""Tile sizes per architecture. `python -m attnlib.benchmarks.tune` measures the candidates."""

from typing import Literal, NamedTuple, TypeAlias

import triton

from attnlib.hardware import hardware_of
from attnlib.spec import Spec

Kind: TypeAlias = Literal["short", "long"]
"""Sequences with a few queries are bound by memory, and those with many by arithmetic."""
KINDS: tuple[Kind, ...] = ("short", "long")


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    per_core: int
    """Keys are split until each multiprocessor has about this many programs."""
    min_keys: int
    """The fewest keys worth a program of their own."""
    bundle: int = 1
    """How many KV heads one program reads. Memory is slow to deliver short or unaligned runs of bytes."""
    registers: int = 0
    """A cap per thread, so that the merge of splits does not decide how many programs fit. NVIDIA only."""
    few_per_core: int = 0
    """A lower `per_core` for batches that have no more tiles than it asks for: their merge is much of their time."""

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages} | (
            {"maxnreg": self.registers} if self.registers else {}
        )


# (kind, bytes per cache element) -> {largest head dim: tile}. Float32 queries count as 4 bytes over any cache.
_Table: TypeAlias = dict[tuple[Kind, int], dict[int, Tile]]

# Untuned, and within the 64 KiB of shared memory that the smallest supported card has.
_PORTABLE: _Table = {
    ("short", 1): {128: Tile(16, 64, 4, 2, 4, 256), 256: Tile(16, 32, 4, 2, 4, 256)},
    ("short", 2): {128: Tile(16, 64, 4, 2, 4, 256), 256: Tile(16, 32, 4, 2, 4, 256)},
    ("short", 4): {128: Tile(16, 32, 4, 1, 4, 256), 256: Tile(16, 16, 4, 1, 4, 256)},
    ("long", 1): {128: Tile(64, 32, 4, 2, 2, 1024), 256: Tile(32, 16, 4, 2, 2, 1024)},
    ("long", 2): {128: Tile(64, 32, 4, 2, 2, 1024), 256: Tile(32, 16, 4, 2, 2, 1024)},
    ("long", 4): {128: Tile(32, 16, 4, 1, 2, 1024), 256: Tile(16, 16, 4, 1, 2, 1024)},
}

TUNED: dict[str, _Table] = {
    "sm90": {
        ("short", 1): {
            128: Tile(16, 64, 4, 2, 4, 128, 1, 128),
            256: Tile(16, 32, 4, 3, 4, 128, 1, 0),
        },
        ("short", 2): {
            64: Tile(16, 64, 4, 3, 2, 128, 1, 128),
            96: Tile(16, 64, 2, 2, 4, 64, 2, 0),
            128: Tile(16, 32, 4, 3, 4, 128, 1, 128, 2),
            256: Tile(16, 32, 4, 3, 3, 128, 1, 0),
        },
        ("long", 1): {128: Tile(128, 128, 8, 2, 1, 1024), 256: Tile(128, 32, 8, 3, 1, 1024)},
        ("long", 2): {128: Tile(128, 64, 8, 3, 1, 1024), 256: Tile(128, 64, 8, 2, 1, 1024)},
    }
}

# The Hopper kernel's keys per tile and buffers per ring, by the largest head dim. It takes the long tile's rows.
HOPPER = {128: (128, 2), 256: (64, 2)}


def hopper_tile_for(spec: Spec, paged: bool) -> Tile | None:
    """Gluon is experimental and changes with each release, so the kernel serves only the one that it was tested on."""
    tile = tile_for(spec, "long", paged)
    if hardware_of(spec.device).arch != "sm90" or spec.dtype.itemsize != 2 or not triton.__version__.startswith("3.6."):
        return None
    fits = (tile._replace(keys=keys, stages=stages) for dim, (keys, stages) in HOPPER.items() if spec.head_dim <= dim)
    return next(fits, None)


def tile_for(spec: Spec, kind: Kind, paged: bool) -> Tile:
    key = kind, spec.kv_dtype.itemsize if paged and spec.dtype.itemsize == 2 else spec.dtype.itemsize
    by_dim = TUNED.get(hardware_of(spec.device).arch, {}).get(key) or _PORTABLE[key]
    tile = next(tile for head_dim, tile in by_dim.items() if spec.head_dim <= head_dim)
    # A bundle multiplies a tile's rows and the time of its merge, so it serves small groups only.
    bundles = spec.num_kv_heads % tile.bundle == 0 and 4 * tile.bundle * spec.group_size <= tile.rows
    return tile if bundles else tile._replace(bundle=1)
