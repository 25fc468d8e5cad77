"""The host side of the attention kernel: at most two launches, one for short sequences and one for long."""

from functools import cache, cached_property
from math import ceil

import torch
import triton
from torch import Tensor

from attnlib.backends.triton import compat, tiles
from attnlib.backends.triton.arguments import Args, Config, Strides
from attnlib.backends.triton.attention import attend
from attnlib.backends.triton.schedule import ITEM_SIZE, schedule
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
_CTAS_PER_SM_OVERLAPPED = 16
_OPERATIONS_PER_BYTE = 200  # Hopper's attention kernels take as long for this many operations as to read a byte


class _Launch:
    """One kernel's work: the sequences whose query lengths are in `query_lens`."""

    def __init__(self, spec: Spec, tile: Tile, config: Config, query_lens: range, split_workspace: Tensor) -> None:
        self.spec, self.tile, self.config, self.query_lens = spec, tile, config, query_lens
        self.split_workspace, self.options = split_workspace, tile.options
        self.most_slots = len(split_workspace) // _slot_floats(spec, tile)
        self.programs = 0
        self.work: tuple[Tensor, ...] = ()
        """The last fields of `Args`, from `items` on."""

    def schedule(self, plan: Plan, window_left: int, overlapped: bool = False) -> None:
        spec, tile, config, seqs = self.spec, self.tile, self.config, len(plan.host_query_lens)
        row_tiles = _most_tiles(plan, self.query_lens, config.group, tile.block_m)
        if overlapped:
            tile = tile._replace(ctas_per_sm=_CTAS_PER_SM_OVERLAPPED)
        elif row_tiles * config.kv_heads <= tile.few_ctas_per_sm * _num_sms(spec.device):
            tile = tile._replace(ctas_per_sm=tile.few_ctas_per_sm)
        slots = _slots(spec, tile)
        items = row_tiles + min(slots, row_tiles * (plan.max_kv_len // tile.min_keys))
        self.programs = items * config.kv_heads
        if not items:
            return
        if not self.work or len(self.work[0]) <= items:
            sizes = (items + 1, ITEM_SIZE.value), (2,), (self.most_slots, config.kv_heads, 2)
            self.work = *(torch.zeros(n, dtype=torch.int32, device=spec.device) for n in sizes), self.split_workspace
        lengths = plan.query_starts, plan.kv_lens, plan.kv_starts, seqs, self.query_lens[0], self.query_lens[-1]
        table_stride = 0 if plan.page_table is None else plan.page_table.shape[1]
        limits = window_left, table_stride, slots, tile.min_keys
        schedule[(seqs,)](*self.work[:2], *lengths, *limits, config.group, tile.block_m, **compat.OPTIONS)


class TritonKernel(Kernel):
    def __init__(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor, tuned: bool) -> None:
        """Without `tuned`, the portable kernel serves long sequences on Hopper too."""
        super().__init__(spec, limits, workspace)
        self.paged, hopper = phase == "decode", tiles.hopper_tile_for(spec) if tuned else None
        short, long = tiles.tile_for(spec, "short", self.paged), hopper or tiles.tile_for(spec, "long", self.paged)
        # A sequence's kind depends on its own length alone, which batch invariance needs.
        boundary = max(2 * short.block_m // (spec.group_size * short.kv_heads_per_cta), 1) + 1
        sizes = _split_floats(spec, self.paged)
        short_floats, long_floats = workspace[: 4 * sum(sizes)].view(torch.float32).split(sizes)
        self.on_hopper = hopper is not None
        self.short = _Launch(
            spec, short, _config(spec, short, self.paged, self.on_hopper), range(1, boundary), short_floats
        )
        self.long = _Launch(spec, long, _config(spec, long, self.paged), range(boundary, INT32_MAX), long_floats)
        self.short.options |= {"launch_pdl": True} if self.on_hopper else {}
        sides = spec.mask.window_left, spec.mask.window_right
        self.window_left, self.window_right = (_UNBOUNDED if n is None else min(n, _UNBOUNDED) for n in sides)
        self.long_sms = _num_sms(spec.device)

    @cached_property
    def unaligned(self) -> _Launch:
        """Takes the long sequences where the Hopper kernel cannot read the tensors."""
        spec, tile = self.spec, tiles.tile_for(self.spec, "long", self.paged)
        return _Launch(spec, tile, _config(spec, tile, self.paged), self.long.query_lens, self.long.split_workspace)

    def prepare(self, plan: Plan) -> None:
        share = self._long_share(plan)
        self.long_sms = ceil(_num_sms(self.spec.device) * share)
        self.short.schedule(plan, self.window_left, overlapped=share < 1)
        self.long.schedule(plan, self.window_left)

    def _long_share(self, plan: Plan) -> float:
        """The part of the card for long sequences. Short ones are bound by memory, so they can run on the rest."""
        alone = plan.max_query_len in self.short.query_lens or not self.on_hopper
        if alone or plan.graph or plan.host_kv_lens is None:
            return 1.0
        spec, long, short = self.spec, 1.0, 0.0
        for queries, keys in zip(plan.host_query_lens, plan.host_kv_lens, strict=True):
            if queries in self.short.query_lens:
                short += min(keys, self.window_left) * spec.kv_dtype.itemsize * _OPERATIONS_PER_BYTE
            else:
                long += 2 * queries * spec.group_size * min(max(keys - queries / 2 * spec.causal, 0), self.window_left)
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
        k_head, v_head = k_strides[-2], v_strides[-2]
        step = 1 if (q_head | k_head | v_head | out_head) % 8 else 8
        paired = scales is not None and is_aligned(v, 2)
        strides = Strides(step, q_token, k_strides[0], k_strides[-3], v_strides[0], v_strides[-3], out_token, paired)
        common = (
            *(q, k, v, out, plan.page_table, lse, call.sinks, scales, call.alibi_slopes),
            *(q_head // step, k_head // step, v_head // step, out_head // step),
            *(spec.scale, spec.soft_cap, self.window_left, self.window_right),
        )
        long, short, overlapped = self.long, self.short, 0
        if long.programs and self.on_hopper and all(is_aligned(x, 8 * x.itemsize) for x in (q, k, v, out)):
            from attnlib.backends.triton import hopper

            grid, overlapped = (min(long.programs, self.long_sms),), 1
            hopper.attend[grid](Args(*common, *long.work), strides, long.config, **long.options)
        elif long.programs:
            if self.on_hopper:
                long = self.unaligned
                long.schedule(plan, self.window_left)
            attend[(long.programs,)](Args(*common, *long.work), strides, long.config, 0, **long.options)
        if short.programs:
            grid = (short.programs + overlapped,)
            attend[grid](Args(*common, *short.work), strides, short.config, overlapped, **short.options)
        return out, lse


def _config(spec: Spec, tile: Tile, paged: bool, use_pdl: bool = False) -> Config:
    arch, padded = hardware_of(spec.device).arch, max(triton.next_power_of_2(spec.head_dim), 16)
    tail = max(triton.next_power_of_2(spec.head_dim - padded // 2), 16)
    main, tail = (padded // 2, tail) if tail < padded // 2 else (padded, 0)
    # A merge step holds about 72 values per thread: many splits of a decode step's few rows, or the reverse.
    group, threads = spec.group_size * tile.kv_heads_per_cta, 32 * tile.warps
    rows = min(triton.next_power_of_2(group), tile.block_m) if tile.block_m <= 16 else tile.block_m
    merge_rows = min(rows, max(16 * threads // padded, 1))
    return Config(
        block_m=tile.block_m,
        block_n=tile.block_n // tile.kv_heads_per_cta,
        kv_heads_per_cta=tile.kv_heads_per_cta,
        kv_heads=spec.num_kv_heads // tile.kv_heads_per_cta,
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
        use_pdl=use_pdl,
        stages=tile.stages,
        q_stages=tile.q_stages,
        rescale_threshold=tile.rescale_threshold,
        overlap_pv=tile.overlap_pv,
        windowed=spec.mask.window_left is not None,
    )


def workspace_bytes(spec: Spec) -> int:
    return 4 * max(sum(_split_floats(spec, paged)) for paged in (False, True))


def _split_floats(spec: Spec, paged: bool) -> list[int]:
    """The split workspaces of the short launch and of the long one, which may run at once."""
    short, long = ([tiles.tile_for(spec, kind, paged)] for kind in tiles.KINDS)
    if hopper := tiles.hopper_tile_for(spec):
        short.append(short[0]._replace(ctas_per_sm=_CTAS_PER_SM_OVERLAPPED))
        long.append(hopper)
    return [max(max(_slots(spec, tile), 1) * _slot_floats(spec, tile) for tile in each) for each in (short, long)]


def _slot_floats(spec: Spec, tile: Tile) -> int:
    return spec.num_kv_heads // tile.kv_heads_per_cta * tile.block_m * (spec.head_dim + 4)


def _slots(spec: Spec, tile: Tile) -> int:
    """How many items may be parts of split tiles. The split depends on the batch, so invariance allows none."""
    programs = _num_sms(spec.device) * tile.ctas_per_sm
    return 0 if spec.batch_invariant else programs * tile.kv_heads_per_cta // spec.num_kv_heads


@cache
def _num_sms(device: torch.device) -> int:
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
