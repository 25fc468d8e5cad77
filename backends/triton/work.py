"""One launch's share of a batch: its build's configuration, its work items, and its scratch memory."""

from functools import cache

import torch
import triton
from torch import Tensor

from attnlib.backends.triton import direct, tiles, waves
from attnlib.backends.triton.arguments import Config
from attnlib.backends.triton.direct import Builds, Memo
from attnlib.backends.triton.schedule import ITEM_SIZE, schedule
from attnlib.backends.triton.tiles import Tile
from attnlib.backends.triton.utilities import MANTISSA
from attnlib.hardware import hardware_of, sm
from attnlib.kernel import Plan
from attnlib.spec import Spec

UNBOUNDED = 2**30  # further than any key, with room to add a length
# Beside long sequences, short ones run in several waves, and small programs keep the last wave short.
_CTAS_PER_SM_OVERLAPPED = 16
_MOST_WIDE_SPLITS = 64  # of the average tile; more cost their merge more than they save


class Work:
    """The sequences whose query lengths are in `query_lens`."""

    def __init__(self, spec: Spec, tile: Tile, config: Config, query_lens: range, split_workspace: Tensor) -> None:
        self.spec, self.tile, self.config, self.query_lens = spec, tile, config, query_lens
        self.split_workspace, self.options = split_workspace, tile.options
        self.options |= {"launch_pdl": True} if config.use_pdl else {}
        self.window_left, self.num_sms = window(spec)[0], num_sms(spec.device)
        self.programs, self.may_split = 0, False
        self.tensors: tuple[Tensor | None, ...] = ()
        """The last fields of `Args`, from `query_masks` on."""
        self.builds, self.merges, self._schedules = Builds(), Builds(), Builds()
        self._queue: tuple[Tensor, ...] = ()
        self._room, self._row_tiles = 0, 0
        self._counted: list[int] | None = None
        self._last = Memo()

    def with_tile(self, tile: Tile | None, paged: bool, hopper: bool) -> "Work":
        """The same sequences in another tile, if there is one."""
        if tile is None or tile == self.tile:
            return self
        config = config_for(self.spec, tile, paged, self.config.use_pdl, hopper)
        return Work(self.spec, tile, config, self.query_lens, self.split_workspace)

    def schedule(
        self,
        plan: Plan,
        masks: Tensor | None,
        skipped: Tensor | None = None,
        overlapped: bool = False,
        even_waves: bool = False,
    ) -> None:
        """`overlapped`: it runs beside the long launch. `even_waves`: it is persistent, and has the whole card."""
        spec, tile, config, seqs = self.spec, self.tile, self.config, len(plan.host_query_lens)
        if plan.host_query_lens != self._counted:
            self._counted = plan.host_query_lens
            self._row_tiles = _most_tiles(plan, self.query_lens, config)
            self._last.clear()
        if not (row_tiles := self._row_tiles):
            self.programs = 0
            return
        # From one step to the next, only the lengths on the device differ. The memo's tensors keep their ids in use.
        most_splits = (config.chosen_keys or plan.max_kv_len) // tile.min_keys
        late = waves.late_split(spec, tile, plan, self.query_lens, row_tiles, self.num_sms) if even_waves else None
        same = id(plan.kv_lens), id(masks), id(skipped), most_splits, overlapped, late
        width = 0 if plan.page_table is None else plan.page_table.shape[1]
        if last := self._last.get((same, width)):
            direct.call(*last[0])
            return
        ctas_per_sm = tile.ctas_per_sm
        if overlapped:
            ctas_per_sm = _CTAS_PER_SM_OVERLAPPED
        elif row_tiles * config.kv_heads <= tile.few_ctas_per_sm * self.num_sms:
            ctas_per_sm = tile.few_ctas_per_sm
        slots = _slots(spec, tile, ctas_per_sm)
        if config.chosen_keys and row_tiles >= slots and not plan.graph:  # all are equally long
            slots = 0
        if tiles.is_wide(spec):
            slots = min(slots, row_tiles * _MOST_WIDE_SPLITS)
        items = row_tiles + min(slots, row_tiles * most_splits)
        if late:
            slots, items = 0, late.whole_tiles + (row_tiles - late.whole_tiles) * late.splits
        self.programs, self.may_split = items * config.kv_heads, slots > 1 and most_splits > 1
        if self._room <= items:
            self._room, most_slots = items + 1, len(self.split_workspace) // _slot_floats(spec, tile)
            sizes = (self._room, ITEM_SIZE.value), (2,), (most_slots, config.kv_heads, max(tile.consumers, 1))
            self._queue = tuple(torch.zeros(n, dtype=torch.int32, device=spec.device) for n in sizes)
        self.tensors = masks, None, *self._queue, self.split_workspace
        args = (
            *(*self._queue[:2], plan.query_starts, plan.kv_lens, plan.kv_starts, masks, skipped),
            *(seqs, self.query_lens[0], self.query_lens[-1], self.window_left, width, slots, tile.min_keys),
            *(config.merge_splits, *(late or (0, 1))),
            *(config.page_size, config.group, tile.block_m, config.chosen_keys),
        )
        self._last.clear()
        if build := self._schedules.launch(schedule, skipped is None, spec.device, (seqs, 1), *args):
            self._last[same, width] = (build, spec.device.index, (seqs, 1), direct.addresses(args)), args


def window(spec: Spec) -> tuple[int, int]:
    """How many keys a query sees on each side of its own."""
    left, right = spec.mask.window_left, spec.mask.window_right
    return min(UNBOUNDED if left is None else left, UNBOUNDED), min(UNBOUNDED if right is None else right, UNBOUNDED)


def config_for(spec: Spec, tile: Tile, paged: bool, use_pdl: bool = False, hopper: bool = False) -> Config:
    arch, (main, tail) = hardware_of(spec.device).arch, tiles.parts_of(spec.head_dim)
    v_main, v_tail = tiles.parts_of(spec.head_dim_v)
    if spec.latent or hopper:  # values are held as keys are
        v_main, v_tail = main, tail if spec.head_dim_v > main else 0
    padded = max(triton.next_power_of_2(spec.head_dim_v), 16)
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
        v_dim=spec.head_dim_v,
        v_main=v_main,
        v_tail=v_tail,
        padded_v_dim=padded,
        latent=spec.latent,
        chosen_keys=min((spec.top_k or 0) * spec.index_block, UNBOUNDED),
        index_block=spec.index_block,
        page_size=(spec.page_size or 0) if paged else 0,
        fp8_mantissa=MANTISSA.get(spec.kv_dtype, 0) if paged else 0,
        hardware_fp8=arch in sm(89),
        hardware_tanh=arch in sm(75) and spec.dtype.itemsize == 2,
        merge_rows=0 if tiles.is_wide(spec) else merge_rows,
        merge_splits=min(72 // (max(merge_rows * padded // threads, 1) + 2), 16),
        use_pdl=use_pdl,
        stages=tile.stages,
        q_stages=tile.q_stages,
        bounds_scores=tile.bounds_scores,
        threads_release=tile.threads_release,
        overlap_pv=tile.overlap_pv,
        chained=tile.q_stages > 1 and tile.consumers == 2,
        use_tma=hopper and not (paged and (spec.fp8_kv or (spec.page_size or 0) < tile.block_n)),
        windowed=spec.mask.window_left is not None,
        tree=spec.tree,
    )


def split_floats(spec: Spec, paged: bool) -> list[int]:
    """The split workspaces of the short launch and of the long one, which may run at once."""
    short, long = ([tiles.tile_for(spec, kind, paged)] for kind in tiles.KINDS)
    short += filter(None, [tiles.middle_tile_for(spec, paged)])
    if (hopper := tiles.hopper_tile_for(spec, paged)) and tiles.is_wide(spec):
        long.append(hopper)
    elif hopper:
        short.append(short[0]._replace(ctas_per_sm=_CTAS_PER_SM_OVERLAPPED))
        long += hopper._replace(ctas_per_sm=waves.MOST_SPLIT_WAVES), *tiles.encoder_tiles(spec, hopper)
    return [max(max(_slots(spec, t, t.ctas_per_sm), 1) * _slot_floats(spec, t) for t in each) for each in (short, long)]


def _slot_floats(spec: Spec, tile: Tile) -> int:
    return spec.num_kv_heads // tile.kv_heads_per_cta * tile.block_m * (spec.head_dim_v + 4)


def _slots(spec: Spec, tile: Tile, ctas_per_sm: int) -> int:
    """How many items may be parts of split tiles. The split depends on the batch, so invariance allows none."""
    programs = num_sms(spec.device) * ctas_per_sm
    return 0 if spec.batch_invariant else programs * tile.kv_heads_per_cta // spec.num_kv_heads


@cache
def num_sms(device: torch.device) -> int:
    """The interpreter acts as a small card, so that it splits keys too."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 8


def _most_tiles(plan: Plan, query_lens: range, config: Config) -> int:
    """The row tiles of the sequences in `query_lens`: in this batch, or in any batch of its bucket."""
    group, rows = config.group, config.block_m
    if not query_lens:
        return 0
    if config.chosen_keys:  # one launch takes every sequence
        return plan.tokens * -(-group // rows)
    if not plan.graph:
        return sum(-(-n * group // rows) for n in plan.host_query_lens if n in query_lens)
    if plan.max_query_len < query_lens[0]:
        return 0
    seqs = min(len(plan.host_query_lens), plan.tokens // query_lens[0])
    return min(seqs * -(-min(plan.max_query_len, query_lens[-1]) * group // rows), plan.tokens * group // rows + seqs)
