"""Tile sizes per architecture. `python -m attnlib.benchmarks.tune` measures the candidates."""

from math import ceil, inf
from typing import Literal, NamedTuple, TypeAlias

import triton

from attnlib.backends.triton import compat
from attnlib.hardware import hardware_of
from attnlib.spec import Spec

Kind: TypeAlias = Literal["short", "long"]
"""Sequences with a few queries are bound by memory, and those with many by arithmetic."""
KINDS: tuple[Kind, ...] = ("short", "long")


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    ctas_per_sm: int
    """Keys are split until each multiprocessor has about this many programs."""
    min_keys: int
    """The fewest keys worth a program of their own."""
    kv_heads_per_cta: int = 1
    """More than 1 where a head is a short or unaligned run of bytes, which memory is slow to deliver."""
    registers: int = 0
    """A cap per thread, so that the merge of splits does not decide how many programs fit. NVIDIA only."""
    few_ctas_per_sm: int = 0
    """A lower `ctas_per_sm` for batches that have no more tiles than it asks for: their merge is much of their time."""
    q_stages: int = 1
    """This and the rest are for the Hopper kernel. With 2, the next item's queries arrive during this one."""
    bounds_scores: bool = True
    """Whether a cheap bound on a tile's scores comes before their exact maximum, which it mostly spares."""
    threads_release: bool = False
    """Whether each thread releases a buffer for itself, so that no warp waits for the rest of its warpgroup."""
    overlap_pv: bool = False
    """Whether a warpgroup's own `p @ v` must run beside the whole of its softmax. That costs instructions."""

    @property
    def consumers(self) -> int:
        """The warpgroups that multiply, in the Hopper kernel."""
        return self.block_m // 64

    @property
    def options(self) -> dict[str, int]:
        cap = {"maxnreg": self.registers} if self.registers else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **cap}


# (kind, bytes per cache element) -> {largest head dim: tile}. Float32 queries count as 4 bytes over any cache.
_Table: TypeAlias = dict[tuple[Kind, int], dict[int, Tile]]

# Untuned, and within the 64 KiB of shared memory that the smallest supported card has.
_SMALLEST = Tile(16, 16, 4, 1, 2, 256)
_PORTABLE: _Table = {
    ("short", 1): {128: Tile(16, 64, 4, 2, 4, 256), 256: Tile(16, 32, 4, 2, 4, 256), 576: _SMALLEST},
    ("short", 2): {128: Tile(16, 64, 4, 2, 4, 256), 256: Tile(16, 32, 4, 2, 4, 256), 576: _SMALLEST},
    ("short", 4): {128: Tile(16, 32, 4, 1, 4, 256), 256: Tile(16, 16, 4, 1, 4, 256), 576: _SMALLEST},
    ("long", 1): {128: Tile(64, 32, 4, 2, 2, 1024), 256: Tile(32, 16, 4, 2, 2, 1024), 576: Tile(32, 16, 8, 1, 1, 256)},
    ("long", 2): {128: Tile(64, 32, 4, 2, 2, 1024), 256: Tile(32, 16, 4, 2, 2, 1024), 576: Tile(32, 16, 8, 1, 1, 256)},
    ("long", 4): {128: Tile(32, 16, 4, 1, 2, 1024), 256: Tile(16, 16, 4, 1, 2, 1024), 576: _SMALLEST},
}

TUNED: dict[str, _Table] = {
    "sm90": {
        ("short", 1): {
            128: Tile(16, 64, 4, 2, 4, 128, 1, 128),
            256: Tile(16, 32, 4, 3, 4, 128, 1, 0),
        },
        ("short", 2): {
            64: Tile(16, 64, 4, 3, 2, 128, 1, 128),
            96: Tile(16, 64, 2, 2, 4, 64, 2, 0) if compat.TWO_WARP_DECODE else Tile(16, 128, 4, 2, 4, 64, 2, 0),
            128: Tile(16, 32, 4, 3, 4, 32, 1, 128, 2),
            256: Tile(16, 64, 4, 2, 3, 128, 1, 0),
            576: Tile(16, 32, 4, 2, 2, 128),
        },
        ("long", 1): {128: Tile(128, 128, 8, 2, 1, 1024), 256: Tile(128, 32, 8, 3, 1, 1024)},
        ("long", 2): {128: Tile(128, 64, 8, 3, 1, 1024), 256: Tile(128, 64, 8, 2, 1, 1024)},
    }
}

_MIDDLE = Tile(32, 128, 4, 2, 2, 128, few_ctas_per_sm=1)
_WITHOUT_WGMMA = Tile(32, 32, 2, 2, 4, 1024)  # `wgmma` takes 64 rows at a time

# By the largest head dim. A warpgroup is 4 warps. All of the kernel's start with equal parts of 65,536 registers.
_NARROW = Tile(128, 128, 4, 2, 1, 1024, 1, 168, q_stages=2)  # bound by the softmax
_WIDE = _NARROW._replace(overlap_pv=True)
_SERIAL = Tile(192, 128, 4, 3, 1, 1024, 1, 128, q_stages=2, bounds_scores=False, threads_release=True)
HOPPER = {
    64: _SERIAL._replace(stages=4, bounds_scores=True, threads_release=False),
    96: _SERIAL,
    128: _WIDE,
    256: _WIDE._replace(block_n=64, q_stages=1),
}
HOPPER_WIDE = Tile(64, 64, 4, 2, 1, 256, 1, 168)
_SMALL_WINDOW = 256  # keys; under it, most of a larger tile would be masked
_LENGTHY = 2048  # keys; from there on, the fit of a tile hardly matters
_START = 38_000  # starting and finishing an item takes as long as so many pairs of row and key


def parts_of(head_dim: int) -> tuple[int, int]:
    """The widths of a head's main part and of its tail, which is 0 where padding wastes little."""
    padded = max(triton.next_power_of_2(head_dim), 16)
    tail = max(triton.next_power_of_2(head_dim - padded // 2), 16)
    return (padded // 2, tail) if tail < padded // 2 else (padded, 0)


def is_wide(spec: Spec) -> bool:
    return max(spec.head_dim, spec.head_dim_v) > 256


def hopper_tile_for(spec: Spec, paged: bool) -> Tile | None:
    """For the persistent kernel or, if the heads are wide, for the one in `hopper/wide.py`."""
    if hardware_of(spec.device).arch != "sm90" or spec.dtype.itemsize != 2 or spec.head_dim_v > spec.head_dim:
        return None
    if is_wide(spec):
        main, tail = parts_of(spec.head_dim)
        if tail > 64 or spec.head_dim_v > main or (paged and spec.fp8_kv):
            return None
        return HOPPER_WIDE._replace(stages=2 if spec.latent else 1)
    if spec.top_k:
        return None
    tile = next((tile for head_dim, tile in HOPPER.items() if spec.head_dim <= head_dim), None)
    if tile and tile.consumers == 3:
        if not _takes_three(spec, paged):
            tile = _NARROW
        elif (spec.mask.max_keys(1) or inf) <= _SMALL_WINDOW:
            tile = _SERIAL._replace(block_n=64, stages=4)
    if tile and spec.head_dim_v <= 128 < spec.head_dim <= 192:
        tile = tile._replace(block_n=128)
    if tile and tile.block_n > 64 and (spec.bias or spec.tree):  # whose masks take registers
        return tile._replace(block_n=64, stages=2 * tile.stages)
    return tile


def _takes_three(spec: Spec, paged: bool) -> bool:
    """Whether a third consumer's fewer registers are enough. Above head dim 64, a soft-cap is faster with two."""
    needs_registers = (paged and spec.fp8_kv) or spec.bias or spec.tree or spec.alibi or spec.key_ranges
    return not needs_registers and not (spec.soft_cap and spec.head_dim > 64)


def encoder_tiles(spec: Spec, usual: Tile) -> dict[Tile, float]:
    """Tiles that may fit a batch of small images, each with its time for a pair of row and key. The usual is first."""
    if spec.causal or spec.sliding_window or spec.soft_cap or spec.batch_invariant or usual.consumers != 3:
        return {}
    two, four = (1.04, 1.08) if spec.head_dim <= 64 else (1.2, 1.25)
    found = {usual: 1.0, _NARROW: two}
    if spec.head_dim <= 80:  # a fourth consumer leaves registers for only 64 keys
        found[usual._replace(block_m=256, block_n=64, stages=6, registers=96)] = four
    return found


def best_fit(choices: dict[Tile, float], rows: int, keys: int, count: int, num_sms: int) -> Tile:
    """Of `encoder_tiles`, the quickest for `count` KV heads, in any sequences, with so many rows and keys each."""

    def time(tile: Tile) -> float:
        waves = ceil(count * ceil(rows / tile.block_m) / num_sms)
        return waves * (_START + tile.block_m * ceil(keys / tile.block_n) * tile.block_n * choices[tile])

    return min(choices, key=time) if keys < _LENGTHY else next(iter(choices))


def middle_tile_for(spec: Spec, paged: bool) -> Tile | None:
    """For a batch of short sequences that would take two tiles each, and so read their keys twice."""
    tuned = hardware_of(spec.device).arch == "sm90" and 96 < max(spec.head_dim, spec.head_dim_v) <= 128
    return _MIDDLE if tuned and spec.dtype.itemsize == 2 and not (paged and spec.fp8_kv) and not spec.top_k else None


def tile_for(spec: Spec, kind: Kind, paged: bool) -> Tile:
    arch, width = hardware_of(spec.device).arch, max(spec.head_dim, spec.head_dim_v)
    key = kind, spec.kv_dtype.itemsize if paged and spec.dtype.itemsize == 2 else spec.dtype.itemsize
    rows = [*TUNED.get(arch, {}).get(key, {}).items(), *_PORTABLE[key].items()]
    tile = next(tile for head_dim, tile in rows if width <= head_dim)
    if arch == "sm90" and tile.block_m >= 64 and not compat.PORTABLE_WGMMA:
        return _WITHOUT_WGMMA
    # Each further KV head multiplies a tile's rows and the time of its merge, so they serve small groups only.
    heads = tile.kv_heads_per_cta
    fits = not spec.top_k and spec.num_kv_heads % heads == 0 and 4 * heads * spec.group_size <= tile.block_m
    return tile if fits else tile._replace(kv_heads_per_cta=1)
