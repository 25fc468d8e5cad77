"""Launchers of the Triton kernels. Matrix products with many tokens, or a few on large weights, stay with cuBLAS."""

from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnlib import KVCache
from attnlib.reference_engine.kernels import experts as moe
from attnlib.reference_engine.kernels import filters, layers, matmul, sampling
from attnlib.reference_engine.kernels.reference import Activation, Experts, Kernels, Linear, Norm
from attnlib.reference_engine.transfer import upload

_NO_NORM = None, 0.0, 0.0
_FMA = {"enable_fp_fusion": True}  # Triton 3.9 warns unless a launch says, and 3.10 is to turn it off
_ACT_BLOCK, _PAIR_BLOCK, _SAMPLE_BLOCK, _ROPE_HEADS = 1024, 2048, 4096, 8


class GemvTile(NamedTuple):
    """The tile of weights that one program of `gemv` loads at a time."""

    elements: int
    max_block_k: int
    num_warps: int
    unroll: int


# Measured on an H100. A small matrix is bound by latency, so each program prefetches more of it before `pdl_wait`.
_SMALL_TILE, _LARGE_TILE, _SMALL = GemvTile(8192, 2048, 4, 2), GemvTile(8192, 2048, 8, 2), 2**23
# `skinny_gemm` beats cuBLAS on a small matrix, up to this many tokens. A tile is (block_n, block_k, num_stages). The
# fastest is the first whose grid has at most one program per SM. The last is the fallback: two of it fit on an SM.
_SKINNY_MAX_TOKENS, _SKINNY_BLOCK_M = 256, 64
_SKINNY_TILES = (16, 256, 4), (32, 256, 4), (64, 128, 6), (128, 128, 4), (128, 64, 4)


class GroupedTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


# For 16 bits on sm90, by the most pairs that an expert has on average. All but the last are bound by reading weights.
_GROUPED_TILES = {
    1: GroupedTile(16, 32, 128, 4, 5),
    8: GroupedTile(16, 64, 128, 4, 4),
    64: GroupedTile(64, 128, 64, 4, 4),
    inf: GroupedTile(128, 256, 64, 8, 4),
}
_PORTABLE_TILE = GroupedTile(32, 64, 32, 4, 3)


class FusedKernels(Kernels):
    routes_on_device = True

    def __init__(self, use_pdl: bool, hopper_sms: int = 0) -> None:
        """PDL needs sm90 or later. `hopper_sms` is 0 on any card but sm90, since `skinny_gemm` is sized for its SMs."""
        self._num_sms = hopper_sms
        self._launch: dict[str, Any] = {"use_pdl": use_pdl, **_FMA} | ({"launch_pdl": True} if use_pdl else {})

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out, block = torch.empty_like(x), _next_power_of_2(x.shape[1])
        layers.rms_norm[(len(x),)](x, out, *norm, x.shape[1], block, num_warps=8 if block > 2048 else 4, **self._launch)
        return out

    def act_and_mul(self, x: Tensor, activation: Activation) -> Tensor:
        size = x.shape[1] // 2
        out = x.new_empty(len(x), size)
        layers.act_and_mul[(len(x), -(-size // _ACT_BLOCK))](x, out, size, activation, _ACT_BLOCK, **self._launch)
        return out

    def project(
        self,
        x: Tensor,
        linear: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        (tokens, inputs), size, small = x.shape, len(linear.weight), linear.weight.numel() <= _SMALL
        if tokens != 1 and not (self._num_sms and small and 1 < tokens <= _SKINNY_MAX_TOKENS and x.itemsize == 2):
            return super().project(x, linear, norm=norm, activation=activation, add_to=add_to, dtype=dtype)
        outputs = size // 2 if activation else size
        out = x.new_empty(tokens, outputs, dtype=dtype) if add_to is None else add_to
        shape = outputs, inputs, activation, add_to is not None
        if tokens == 1:
            tile = _SMALL_TILE if small else _LARGE_TILE
            block_k = min(max(_next_power_of_2(inputs), 16), tile.max_block_k)
            block_n = tile.elements // block_k
            matmul.gemv[(-(-size // block_n),)](
                *(x, out, *linear, *(norm or _NO_NORM), *shape, block_n, block_k, tile.unroll),
                num_warps=tile.num_warps,
                **self._launch,
            )
        else:
            x, grid_m = self.rms_norm(x, norm) if norm else x, -(-tokens // _SKINNY_BLOCK_M)
            fitting = (tile for tile in _SKINNY_TILES if grid_m * -(-size // tile[0]) <= self._num_sms)
            block_n, block_k, stages = next(fitting, _SKINNY_TILES[-1])
            matmul.skinny_gemm[grid_m, -(-size // block_n)](
                x, out, *linear, tokens, *shape, _SKINNY_BLOCK_M, block_n, block_k, num_stages=stages, **self._launch
            )
        return out

    def rope(self, heads: Tensor, cos_sin: Tensor, positions: Tensor, norm: Norm | None) -> None:
        self._rope(heads, cos_sin, positions, norm, (None, None, None, None, 0, 0))

    def rope_and_write(
        self, qkv: Tensor, cos_sin: Tensor, positions: Tensor, norm: Norm | None, cache: KVCache, slots: Tensor
    ) -> None:
        if cache.dtype != qkv.dtype:  # fp8, which attnlib scales and rounds
            super().rope_and_write(qkv, cos_sin, positions, norm, cache, slots)
            return
        layout = cache.k.stride()[:3], cache.page_size, cache.num_kv_heads  # the engine lays V out as it does K
        self._rope(qkv, cos_sin, positions, norm, (cache.k, cache.v, slots, *layout))

    def _rope(self, x: Tensor, cos_sin: Tensor, positions: Tensor, norm: Norm | None, cache: tuple[Any, ...]) -> None:
        tokens, count, half = len(x), x.shape[1], x.shape[2] // 2
        block = _next_power_of_2(half)
        layers.rope[(tokens, -(-count // _ROPE_HEADS))](
            *(x, cos_sin, positions, *(norm or _NO_NORM), *cache, x.stride(0), count, half, _ROPE_HEADS, block),
            num_warps=2,
            **self._launch,
        )

    def latent_rope(self, q: Tensor, k: Tensor, cos_sin: Tensor, positions: Tensor, norm: Norm) -> Tensor:
        sizes = q.shape[1], len(norm.weight), q.shape[2] // 2
        out, strides = k.new_empty(len(k), q.shape[1] + 1, k.shape[1]), (*q.stride()[:2], k.stride(0))
        layers.latent_rope[(len(k),)](
            q, k, out, cos_sin, positions, *norm, *strides, *sizes, *map(_next_power_of_2, sizes), **self._launch
        )
        return out

    def route(self, logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        (tokens, routed), routing = logits.shape, experts.routing
        shared, blocks = len(experts.down) - routed, map(_next_power_of_2, (routing.groups, routed // routing.groups))
        weights = logits.new_empty(tokens, routing.top_k + shared)
        ids = torch.empty_like(weights, dtype=torch.int32)
        moe.route[(tokens,)](
            logits, experts.choice_bias, ids, weights, *routing, shared, routed, *blocks, num_warps=1, **self._launch
        )
        return ids, weights

    def add_experts(
        self, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, activation: Activation, out: Tensor
    ) -> None:
        (tokens, per_token), pairs, (count, hidden, inner) = ids.shape, ids.numel(), experts.down.shape
        tile, members, counts = _PORTABLE_TILE, None, None
        if self._num_sms and x.itemsize == 2:
            tile = next(tile for most, tile in _GROUPED_TILES.items() if pairs <= most * count)
        if tokens > 1:
            members, counts = ids.new_empty(count, tokens), ids.new_empty(count)
            moe.group_pairs[(count,)](ids, members, counts, tokens, per_token, _PAIR_BLOCK, num_warps=8, **self._launch)

        def product(rows: Tensor, weight: Tensor, outputs: int, activation: Activation | None) -> Tensor:
            result = rows.new_empty(pairs, outputs)
            moe.grouped_gemm[-(-weight.shape[1] // tile.block_n), min(pairs, pairs // tile.block_m + count)](
                *(rows, result, weight, ids, members, counts, tokens, count, pairs // len(rows)),
                *(outputs, weight.shape[2], activation, _next_power_of_2(count)),
                **tile._asdict(),
                **self._launch,
            )
            return result

        results = product(product(x, experts.gate_up, inner, activation), experts.down, hidden, None)
        moe.add_weighted[tokens, -(-hidden // _ACT_BLOCK)](
            results, weights, out, per_token, hidden, _ACT_BLOCK, **self._launch
        )

    def penalize(self, logits: Tensor, counts: Tensor, settings: NDArray[np.float32]) -> None:
        size = logits.shape[1]
        filters.penalize[len(settings), -(-size // _SAMPLE_BLOCK)](
            logits, counts, upload(settings, logits.device), size, _SAMPLE_BLOCK, num_warps=8, **_FMA
        )

    def truncate(self, logits: Tensor, settings: NDArray[np.float32]) -> None:
        size = logits.shape[1]
        scratch = logits.new_empty(len(settings), _SAMPLE_BLOCK + size)
        filters.truncate[(len(settings),)](
            logits, upload(settings, logits.device), scratch, size, _SAMPLE_BLOCK, num_warps=16, **_FMA
        )

    def sample(self, logits: Tensor, temperatures: list[float], seeds: list[int], out: Tensor) -> None:
        (rows, size), logits = logits.shape, logits.contiguous()
        settings = upload(np.array((temperatures, seeds), np.float64).T.copy(), logits.device)
        block_lse = logits.new_empty(rows, -(-size // _SAMPLE_BLOCK), dtype=torch.float32)
        sampling.block_logsumexp[block_lse.shape](logits, settings, block_lse, size, _SAMPLE_BLOCK, **_FMA)
        max_blocks = max(_next_power_of_2(block_lse.shape[1]), 2)
        sampling.sample_token[(rows,)](
            logits, settings, block_lse, out, size, _SAMPLE_BLOCK, max_blocks, num_warps=16, **_FMA
        )


def _next_power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()
