"""The host side of the attention kernel: at most two launches, one for short sequences and one for long."""

from dataclasses import dataclass
from functools import cache
from math import ceil

import torch
import triton
from torch import Tensor

from attnlib.backends.triton import tiles
from attnlib.backends.triton.attention import attend
from attnlib.backends.triton.schedule import ITEM_SIZE, schedule
from attnlib.backends.triton.shapes import Shape, Strides
from attnlib.backends.triton.tiles import Tile
from attnlib.backends.triton.utilities import MANTISSA
from attnlib.base.checks import INT32_MAX
from attnlib.base.memory import is_aligned
from attnlib.hardware import hardware_of, sm
from attnlib.kernel import Call, Kernel, Limits, Plan, Result
from attnlib.spec import Phase, Spec

_UNBOUNDED = 2**30  # further than any key, with room to add a length
# Short sequences fill the memory's bandwidth from few multiprocessors, so long ones get more than their share.
_LONG_BIAS = 4
# Beside long sequences, short ones run in several waves, and small programs keep the last wave short.
_PER_CORE_BESIDE = 16
_OPERATIONS_PER_BYTE = 200  # Hopper's attention kernels take as long for this many operations as to read a byte


@dataclass
class _Launch:
    tile: Tile
    shape: Shape
    hopper_shape: Shape | None
    """For the Hopper kernel, which takes the same items, where it serves."""
    query_lens: range
    most_slots: int
    partials: Tensor
    programs: int = 0
    state: tuple[Tensor, ...] = ()
    """The items; their count and the head of the queue; and the arrival counters of split tiles."""


class TritonKernel(Kernel):
    def __init__(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> None:
        super().__init__(spec, limits, workspace)
        paged, arch = phase == "decode", hardware_of(spec.device).arch
        short, long = (tiles.tile_for(spec, kind, paged) for kind in tiles.KINDS)
        # A sequence's kind depends on its own length alone, which batch invariance needs.
        boundary = max(2 * short.rows // (spec.group_size * short.bundle), 1) + 1
        floats, middle = workspace[: len(workspace) // 4 * 4].view(torch.float32), _partials(spec, long)
        hopper = tiles.hopper_tile_for(spec, paged)
        self.short = _Launch(
            *(short, shape_of(spec, short, paged, arch, early_launch=hopper is not None), None),
            *(range(1, boundary), _slots(spec, _beside(spec, short)), floats[middle:]),
        )
        self.long = _Launch(
            *(long, shape_of(spec, long, paged, arch), hopper and shape_of(spec, hopper, paged, arch)),
            *(range(boundary, INT32_MAX), _slots(spec, long), floats[:middle]),
        )
        self.behind = min((spec.sliding_window or _UNBOUNDED) - 1, _UNBOUNDED)
        self.reach = self.behind, 0 if spec.causal else self.behind
        self.long_cores = _cores(spec.device)

    def prepare(self, plan: Plan) -> None:
        spec, seqs = self.spec, len(plan.host_query_lens)
        share = self._long_share(plan)
        self.long_cores = ceil(_cores(spec.device) * share)
        for launch in (self.short, self.long):
            tile, shape, query_lens = launch.tile, launch.shape, launch.query_lens
            row_tiles = _most_tiles(plan, query_lens, shape.group, tile.rows)
            if tile.few_per_core and row_tiles * shape.kv_heads <= tile.few_per_core * _cores(spec.device):
                tile = tile._replace(per_core=tile.few_per_core)
            slots = launch.most_slots if share < 1 else _slots(spec, tile)
            items = row_tiles + min(slots, row_tiles * (plan.max_kv_len // tile.min_keys))
            launch.programs = items * shape.kv_heads
            if not items:
                continue
            if not launch.state or len(launch.state[0]) <= items:
                sizes = (items + 1, ITEM_SIZE.value), (2,), (max(launch.most_slots, 1), shape.kv_heads, 2)
                launch.state = tuple(torch.zeros(size, dtype=torch.int32, device=spec.device) for size in sizes)
            schedule[(seqs,)](
                *launch.state[:2],
                plan.query_starts,
                plan.kv_lens,
                plan.kv_starts,
                seqs,
                query_lens[0],
                query_lens[-1],
                self.behind,
                0 if plan.page_table is None else plan.page_table.shape[1],
                slots,
                tile.min_keys,
                shape.group,
                tile.rows,
            )

    def _long_share(self, plan: Plan) -> float:
        """The part of the card for long sequences. Short ones are bound by memory, so they can run on the rest."""
        alone = plan.max_query_len in self.short.query_lens or not self.long.hopper_shape
        if alone or plan.graph or plan.host_kv_lens is None:
            return 1.0
        spec, long, short = self.spec, 1.0, 0.0
        for queries, keys in zip(plan.host_query_lens, plan.host_kv_lens, strict=True):
            if queries in self.short.query_lens:
                short += min(keys, self.behind) * spec.kv_dtype.itemsize * _OPERATIONS_PER_BYTE
            else:
                long += 2 * queries * spec.group_size * min(max(keys - queries / 2 * spec.causal, 0), self.behind)
        return min(_LONG_BIAS * long / (long + short), 1.0)

    def run(self, plan: Plan, call: Call) -> Result:
        spec, q, k, v = self.spec, call.q, call.k, call.v
        out = q.new_empty(q.shape) if call.out is None else call.out
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if call.return_lse else None
        scales = None if call.cache is None else call.cache.scales
        if scales is not None:
            k, v = k.view(torch.uint8), v.view(torch.uint8)
        (q_token, q_head, _), (out_token, out_head, _) = q.stride(), out.stride()
        k_strides, v_strides = k.stride(), v.stride()
        heads = q_head, k_strides[-2], v_strides[-2], out_head
        step = 1 if (heads[0] | heads[1] | heads[2] | heads[3]) % 8 else 8
        tensors = q, k, v, out, plan.page_table, lse, call.sinks
        head_strides = tuple(stride // step for stride in heads)
        paired = scales is not None and is_aligned(v, 2)
        strides = Strides(step, q_token, k_strides[0], k_strides[-3], v_strides[0], v_strides[-3], out_token, paired)
        # Flat, since Triton 3.6 loses a 1 in a nested tuple when it passes the outer one to a helper.
        scoring = spec.scale, spec.soft_cap, scales, call.alibi_slopes, *self.reach
        common, long, short, beside = (tensors, head_strides, scoring), self.long, self.short, 0
        if long.programs:
            work = *long.state, long.partials
            if long.hopper_shape and all(is_aligned(x, 16) for x in (q, k, v, out)):
                from attnlib.backends.triton import hopper

                grid, beside = (min(long.programs, self.long_cores),), 1
                # Its 12 warps share 65,536 registers, and start with equal parts.
                hopper.attend[grid](*common, work, strides, long.hopper_shape, num_warps=4, maxnreg=168)
            else:
                attend[(long.programs,)](*common, work, strides, long.shape, 0, **long.tile.options)
        if short.programs:
            work, early = (*short.state, short.partials), {"launch_pdl": True} if short.shape.early_launch else {}
            attend[(short.programs + beside,)](
                *common, work, strides, short.shape, beside, **short.tile.options, **early
            )
        return out, lse


def shape_of(spec: Spec, tile: Tile, paged: bool, arch: str, early_launch: bool = False) -> Shape:
    padded = max(triton.next_power_of_2(spec.head_dim), 16)
    tail = max(triton.next_power_of_2(spec.head_dim - padded // 2), 16)
    main, tail = (padded // 2, tail) if tail < padded // 2 else (padded, 0)
    # A merge step holds about 72 values per thread: many splits of a decode step's few rows, or the reverse.
    group, threads = spec.group_size * tile.bundle, 32 * tile.warps
    merge_rows = min(
        triton.next_power_of_2(group) if tile.rows <= 16 else tile.rows, tile.rows, max(16 * threads // padded, 1)
    )
    return Shape(
        rows=tile.rows,
        keys=tile.keys // tile.bundle,
        bundle=tile.bundle,
        kv_heads=spec.num_kv_heads // tile.bundle,
        group=group,
        head_dim=spec.head_dim,
        main=main,
        tail=tail,
        padded_dim=padded,
        page_size=(spec.page_size or 0) if paged else 0,
        fp8_mantissa=MANTISSA.get(spec.kv_dtype, 0) if paged else 0,
        hardware_fp8=arch in sm(89),
        hardware_tanh=arch in sm(75) and spec.dtype.itemsize == 2,
        merge_rows=merge_rows,
        merge_splits=min(72 // (max(merge_rows * padded // threads, 1) + 2), 16),
        early_launch=early_launch,
        stages=tile.stages,
    )


def workspace_bytes(spec: Spec) -> int:
    """Both launches may run at once, so each has its own part."""
    both = ([tiles.tile_for(spec, kind, paged) for kind in tiles.KINDS] for paged in (False, True))
    return 4 * max(_partials(spec, _beside(spec, short)) + _partials(spec, long) for short, long in both)


def _beside(spec: Spec, short: Tile) -> Tile:
    """The short tile as it is split beside the Hopper kernel."""
    return (
        short._replace(per_core=max(short.per_core, _PER_CORE_BESIDE)) if tiles.hopper_tile_for(spec, True) else short
    )


def _partials(spec: Spec, tile: Tile) -> int:
    """The floats in which split tiles park their sums."""
    return max(_slots(spec, tile), 1) * (spec.num_kv_heads // tile.bundle) * tile.rows * (spec.head_dim + 4)


def _slots(spec: Spec, tile: Tile) -> int:
    """How many items may be parts of split tiles. The split depends on the batch, so invariance allows none."""
    return 0 if spec.batch_invariant else _cores(spec.device) * tile.per_core * tile.bundle // spec.num_kv_heads


@cache
def _cores(device: torch.device) -> int:
    """The interpreter acts as a small card, so that it splits keys too."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 8


def _most_tiles(plan: Plan, query_lens: range, group: int, rows: int) -> int:
    """The row tiles of the sequences in `query_lens`: in this batch, or in any batch of its bucket."""
    if not plan.graph:
        return sum(-(-n * group // rows) for n in plan.host_query_lens if n in query_lens)
    if plan.max_query_len < query_lens[0]:
        return 0
    seqs = min(len(plan.host_query_lens), plan.tokens // query_lens[0])
    return min(seqs * -(-min(plan.max_query_len, query_lens[-1]) * group // rows), plan.tokens * group // rows + seqs)
