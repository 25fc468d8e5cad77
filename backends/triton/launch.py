"""The host side of the attention kernel: one launch for short sequences, and one for long."""

from collections.abc import Hashable
from functools import cache, cached_property, lru_cache
from importlib import import_module
from math import ceil, prod
from typing import Any, TypeAlias

import torch
from torch import Tensor

from attnlib.backends.triton import direct, sharing, tiles
from attnlib.backends.triton.arguments import Args, Strides
from attnlib.backends.triton.attention import attend
from attnlib.backends.triton.direct import Builds, Memo, kind_of
from attnlib.backends.triton.mask import MASK_SIZE
from attnlib.backends.triton.output import merge_splits
from attnlib.backends.triton.query_masks import fold_masks
from attnlib.backends.triton.sharing import SharedPass
from attnlib.backends.triton.work import Work, config_for, num_sms, split_floats, window
from attnlib.base.checks import INT32_MAX
from attnlib.kernel import Call, Kernel, Launcher, Limits, Plan, Result
from attnlib.spec import Phase, Spec

# Short sequences fill the memory's bandwidth from few multiprocessors, so long ones get more than their share.
_LONG_BIAS = 4
_OPERATIONS_PER_BYTE = 200  # Hopper's attention kernels take as long for this many operations as to read a byte
_LAYER_TENSORS, _MOST_REPEATS = Args._fields.index("bias") + 1, 16
_MERGE_PROGRAMS = 8  # for each split
Sizes: TypeAlias = tuple[int, ...]
_NO_BIAS = None, (None,) * 4, None


class TritonKernel(Kernel):
    def __init__(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor, tuned: bool) -> None:
        """Without `tuned`, the portable kernel serves long sequences on Hopper too."""
        super().__init__(spec, limits, workspace)
        self.paged = paged = phase == "decode"
        hopper = tiles.hopper_tile_for(spec, paged) if tuned else None
        short, long = tiles.tile_for(spec, "short", paged), hopper or tiles.tile_for(spec, "long", paged)
        # A sequence's kind depends on its own length alone, which batch invariance needs.
        boundary = max(2 * short.block_m // (spec.group_size * short.kv_heads_per_cta), 1) + 1
        if tiles.is_wide(spec) or spec.top_k:
            # Hopper's wide kernel reads memory faster than the portable one, even with most of its rows empty.
            most_queries = 0 if hopper else 2 * short.block_m // spec.group_size
            boundary = INT32_MAX if spec.top_k and most_queries else most_queries + 1
        sizes = _workspace_floats(spec, paged)
        short_floats, long_floats, parts = workspace[: 4 * sum(sizes)].view(torch.float32).split(sizes)
        self.on_hopper = hopper is not None
        self.persistent = self.on_hopper and not tiles.is_wide(spec)
        self.short = Work(spec, short, config_for(spec, short, paged, self.on_hopper), range(1, boundary), short_floats)
        long_config = config_for(spec, long, paged, self.on_hopper and not self.persistent, self.on_hopper)
        self.long = Work(spec, long, long_config, range(boundary, INT32_MAX), long_floats)
        self._usual = self.short, self.long
        # `prepare` chooses among these by the batch.
        middle = None if spec.batch_invariant else tiles.middle_tile_for(spec, paged)
        self._middle = self.short.with_tile(middle, paged, hopper=False)
        self._encoder_tiles = tiles.encoder_tiles(spec, hopper) if hopper else {}
        self._encoders = {tile: self.long.with_tile(tile, paged, hopper=True) for tile in self._encoder_tiles}
        self._two_tiles = range(short.block_m // spec.group_size + 1, boundary)
        shares = paged and sharing.can_share(spec)
        self.shared = SharedPass(spec, long, self.on_hopper, boundary - 1, parts) if shares else None
        self.window, self.long_sms = window(spec), num_sms(spec.device)
        self.masks: Tensor | None = None
        self._own_v = spec.head_dim_v != spec.head_dim
        self._mask_builds, self._repeats = Builds(), Memo()

    @cached_property
    def unaligned(self) -> tuple[Work, Work]:
        """The short and the long sequences, where the Hopper kernel cannot read the tensors. Nothing is shared then."""
        spec, short, tile = self.spec, self._usual[0], tiles.tile_for(self.spec, "long", self.paged)
        return (
            Work(spec, short.tile, short.config, short.query_lens, short.split_workspace),
            Work(spec, tile, config_for(spec, tile, self.paged), self.long.query_lens, self.long.split_workspace),
        )

    def prepare(self, plan: Plan) -> None:
        self._repeats.clear()
        self.short = self._middle if plan.max_query_len in self._two_tiles else self._usual[0]
        if self._encoders and plan.max_query_len:  # the longest sequence stands for all
            rows, count = plan.max_query_len * self.spec.group_size, ceil(plan.tokens / plan.max_query_len)
            sizes = rows, plan.max_kv_len, count * self.spec.num_kv_heads, self.long.num_sms
            self.long = self._encoders[tiles.best_fit(self._encoder_tiles, *sizes)]
        if plan.key_ranges is not None or plan.parents is not None or self.spec.top_k:
            self._fold_masks(plan)
        share = self._long_share(plan)
        self.long_sms = ceil(self.long.num_sms * share)
        self.long.schedule(plan, self.masks, even_waves=self.persistent and share == 1)
        skipped = self.shared.prepare(plan, beside_short=not self.long.programs) if self.shared else None
        self.short.schedule(plan, self.masks, skipped, overlapped=share < 1)

    def _fold_masks(self, plan: Plan) -> None:
        device = self.spec.device
        if self.masks is None or len(self.masks) < plan.tokens:
            self.masks = torch.empty(plan.tokens, MASK_SIZE.value, dtype=torch.int32, device=device)
        batch = plan.query_starts, plan.kv_lens, plan.key_ranges, plan.parents
        self._mask_builds.launch(fold_masks, (), device, (len(plan.kv_lens), 1), self.masks, *batch, *self.window)

    def _long_share(self, plan: Plan) -> float:
        """The part of the card for long sequences. Short ones are bound by memory, so they can run on the rest."""
        alone = plan.max_query_len in self.short.query_lens or not self.persistent
        if alone or plan.graph or plan.host_kv_lens is None:
            return 1.0
        spec, long, short, most = self.spec, 1.0, 0.0, self.window[0]
        for queries, keys in zip(plan.host_query_lens, plan.host_kv_lens, strict=True):
            if queries in self.short.query_lens:
                short += min(keys, most) * spec.kv_dtype.itemsize * _OPERATIONS_PER_BYTE
            else:
                long += 2 * queries * spec.group_size * min(max(keys - queries / 2 * spec.causal, 0), most)
        return min(_LONG_BIAS * long / (long + short), 1.0)

    def run(self, plan: Plan, call: Call) -> Result:
        q, k, v, cache, slopes, sinks, out, return_lse, bias, indices = call
        if out is None and self._own_v:
            out = q.new_empty(*q.shape[:2], self.spec.head_dim_v)
        elif out is None:  # quicker than `new_empty`
            out = torch.empty_like(q, memory_format=torch.contiguous_format)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
        scales = None if cache is None else cache.scales
        tensors = q, k, v, out, plan.page_table, lse, sinks, scales, slopes, indices, bias
        pointers, bits = [None if x is None else x.data_ptr() for x in tensors], 0
        for pointer in pointers:
            bits |= pointer or 0
        strides, key = (
            (q.stride(), k.stride(), v.stride(), out.stride(), None if indices is None else indices.shape[1:]),
            None,
        )
        if bits % 16 == 0:  # later layers of a step repeat the first one's launches, at other addresses
            key = strides, return_lse, None if bias is None else (bias.shape, bias.stride(), bias.dtype)
            if launches := self._repeats.get(key):
                for build, device, grid, numbers, rest in launches:
                    direct.call(build, device, grid, ((*pointers, *numbers), *rest))
                return out, lse
        launches = self._launch_all(plan, tensors, strides, aligned=key is not None)
        if launches and all(launches):
            if len(self._repeats) == _MOST_REPEATS:
                self._repeats.clear()
            self._repeats[key] = launches
        return out, lse

    def _launcher(self, plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> Launcher | None:
        width = self.spec.head_dim_v
        strides = q.stride(), k.stride(), v.stride(), (self.spec.num_heads * width, width, 1), None
        if not (launches := self._repeats.get((strides, False, None))):
            return None
        absent = (None,) * (_LAYER_TENSORS - 4)
        steps = [(build, device, grid, (*absent, *numbers), rest) for build, device, grid, numbers, rest in launches]

        def launch(*addresses: int) -> None:
            for build, device, grid, numbers, rest in steps:
                direct.call(build, device, grid, (addresses + numbers, *rest))

        return launch

    def _launch_all(self, plan: Plan, tensors: tuple[Any, ...], layout: tuple[Any, ...], aligned: bool) -> list[Any]:
        """Returns how to repeat each launch, or `None` where it cannot be."""
        q, k, v, out, table, lse, sinks, scales, slopes, indices, bias = tensors
        spec, short, long, shared = self.spec, self.short, self.long, self.shared
        offsets = (0, 0, 0) if aligned else ((q.data_ptr() | out.data_ptr()) % 16, k.data_ptr() % 16, v.data_ptr() % 16)
        strides, head_strides, hopper_can_read, build = _layout(*layout, scales is not None, *offsets)
        if scales is not None:
            k, v = k.view(torch.uint8), v.view(torch.uint8)
        bias, bias_strides, bias_build = _NO_BIAS if bias is None else _bias(bias)
        build = (build, bias_build, lse is None) if aligned else None
        numbers = *head_strides, *bias_strides, spec.scale, spec.soft_cap, *self.window
        rest: Any = sinks, scales, slopes, indices, bias, *numbers
        hopper, launches = self.on_hopper and hopper_can_read, list[Any]()
        if shared and not shared.active:
            shared = None
        if self.on_hopper and not hopper and (long.programs or shared):
            (short, long), shared = self.unaligned, None
            short.schedule(plan, self.masks)
            long.schedule(plan, self.masks)
            launches.append(None)

        short_lse = lse
        if shared:
            short_lse = q.new_empty(q.shape[:2], dtype=torch.float32) if lse is None else lse
            args, own_strides = shared.arguments(Args(q, k, v, out, table, lse, *rest, *short.tensors), strides)
            self._launch(shared, hopper, build, shared.programs, args, own_strides)
        persistent = hopper and self.persistent
        if long.programs:
            args = Args(q, k, v, out, table, lse, *rest, *long.tensors)
            programs = min(long.programs, self.long_sms) if persistent else long.programs
            launches += self._launch(long, hopper, build, programs, args, strides)
        if short.programs:
            args = Args(q, k, v, out, table, short_lse, *rest, *short.tensors)
            overlapped, own_build = int(persistent and bool(long.programs or shared)), build and (build, not shared)
            launches += self._launch(short, False, own_build, short.programs, args, strides, overlapped)
        if shared:
            shared.merge(out, short_lse, build)
            launches.append(None)
        return launches

    def _launch(
        self,
        work: Work | SharedPass,
        hopper: bool,
        key: Hashable,
        programs: int,
        args: Args,
        strides: Strides,
        overlapped: int = 0,
    ) -> list[Any]:
        rest: tuple[Any, ...] = strides, work.config
        if hopper:
            steps = [(work.builds, _hopper_kernel(self.persistent), (programs, 1), rest, work.options)]
        else:
            steps = [(work.builds, attend, (programs + overlapped, 1), (*rest, overlapped), work.options)]
        if isinstance(work, Work) and work.may_split and not work.config.merge_rows:
            options: dict[str, int] = {"launch_pdl": True} if work.config.use_pdl else {}
            steps.append((work.merges, merge_splits, (programs, _MERGE_PROGRAMS), rest, options))
        device, numbers, repeats = self.spec.device, direct.addresses(args[_LAYER_TENSORS:]), []
        for builds, kernel, grid, last, options in steps:
            build = builds.launch(kernel, key, device, grid, args, *last, **options)
            repeats.append(build and (build, device.index, grid, numbers, last))
        return repeats


@cache
def _hopper_kernel(persistent: bool) -> Any:
    """Imported late: on an untested Triton, the import may fail."""
    return import_module("attnlib.backends.triton.hopper" + ("" if persistent else ".wide")).attend


@lru_cache(maxsize=256)
def _layout(
    q: Sizes, k: Sizes, v: Sizes, out: Sizes, indices: Sizes | None, fp8: bool, *offsets: int
) -> tuple[Strides, Sizes, bool, Hashable]:
    """The kernel's strides, its head strides, whether all is aligned to 8 elements, and a key for the build.

    It takes four tensors' strides, the shape of a query's indices, and the addresses of `q | out`, `k` and `v` mod 16.
    """
    heads: tuple[int, ...] = q[1], k[-2], v[-2], out[1]
    step = 1 if any(n % 8 for n in heads) else 8
    paired = fp8 and not any(n % 2 for n in (*v[:-1], offsets[2]))
    lists = (prod(indices), indices[-1] * (len(indices) - 1)) if indices else (0, 0)
    strides = Strides(step, q[0], k[0], k[-3], v[0], v[-3], out[0], paired, *lists)
    heads = tuple(n // step for n in heads)
    rows_aligned = not any(n % 8 for each in (q, k, v, out) for n in each[:-1])
    aligned = rows_aligned and not offsets[0] and not (offsets[1] | offsets[2]) % (8 if fp8 else 16)
    # A string keeps its hash.
    return strides, heads, aligned, str((strides, *map(kind_of, heads)))


def _bias(bias: Tensor) -> tuple[Tensor, tuple[int, ...], Hashable]:
    """The tensor and the strides for `Args`, and a key for the build."""
    *outer, key = (0 if size == 1 else stride for size, stride in zip(bias.shape, bias.stride(), strict=True))
    strides = *(2 * n + 3 for n in outer), key
    build = bias.dtype, *map(kind_of, strides)
    return bias.view(torch.uint8) if bias.dtype == torch.bool else bias, strides, build


def workspace_bytes(spec: Spec) -> int:
    return 4 * max(sum(_workspace_floats(spec, paged)) for paged in (False, True))


def _workspace_floats(spec: Spec, paged: bool) -> list[int]:
    return [*split_floats(spec, paged), sharing.workspace_floats(spec) if paged and not tiles.is_wide(spec) else 0]
