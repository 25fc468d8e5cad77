"""The launches of the Triton kernels. Matrix products that are large both ways stay with torch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnlib.reference_engine.kernels import layers, matmul, sampling
from attnlib.reference_engine.kernels.reference import Activation, Kernels, Linear, Norm
from attnlib.reference_engine.transfer import upload

_NO_NORM = None, 0.0, 0.0
_GATE_BLOCK, _DRAW_BLOCK, _HEADS = 1024, 4096, 8


class Tile(NamedTuple):
    """What one program of `project_one` holds of the weights at a time."""

    elements: int
    most_columns: int
    warps: int
    unroll: int


# Measured on an H100. A small matrix is bound by latency, so each program reads more of it ahead of its input.
_SMALL_TILE, _LARGE_TILE, _SMALL = Tile(8192, 2048, 4, 2), Tile(4096, 1024, 4, 4), 2**23
# `project_few` beats cuBLAS on a small matrix, up to this many tokens. Its tiles are rows, columns and stages, and the
# first that needs no more programs than the card has multiprocessors is the fastest. Of the last, two fit on each.
_FEW, _HEIGHT = 256, 64
_FEW_TILES = (16, 256, 4), (32, 256, 4), (64, 128, 6), (128, 128, 4), (128, 64, 4)


class FusedKernels(Kernels):
    def __init__(self, early: bool, hopper_cores: int = 0) -> None:
        """`early` needs NVIDIA's sm90 or later. `project_few` runs only on sm90, whose shared memory its tiles fill."""
        self._cores = hopper_cores
        self._launch: dict[str, Any] = {"early": True, "launch_pdl": True} if early else {"early": False}

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        out, block = torch.empty_like(x), _power_of_two(x.shape[1])
        layers.norm[(len(x),)](x, out, *norm, x.shape[1], block, num_warps=8 if block > 2048 else 4, **self._launch)
        return out

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        size = x.shape[1] // 2
        out = x.new_empty(len(x), size)
        layers.gate[(len(x), -(-size // _GATE_BLOCK))](x, out, size, activation, _GATE_BLOCK, **self._launch)
        return out

    def project(
        self,
        x: Tensor,
        linear: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        (tokens, inputs), size, small = x.shape, len(linear.weight), linear.weight.numel() <= _SMALL
        if tokens != 1 and not (self._cores and small and 1 < tokens <= _FEW and x.itemsize == 2):
            return super().project(x, linear, norm=norm, activation=activation, add_to=add_to)
        outputs = size // 2 if activation else size
        out = x.new_empty(tokens, outputs) if add_to is None else add_to
        shape = outputs, inputs, activation, add_to is not None
        if tokens == 1:
            tile = _SMALL_TILE if small else _LARGE_TILE
            block = min(max(_power_of_two(inputs), 16), tile.most_columns)
            rows = tile.elements // block
            matmul.project_one[(-(-size // rows),)](
                *(x, out, *linear, *(norm or _NO_NORM), *shape, rows, block, tile.unroll),
                num_warps=tile.warps,
                **self._launch,
            )
        else:
            x, bands = self.norm(x, norm) if norm else x, -(-tokens // _HEIGHT)
            fitting = (tile for tile in _FEW_TILES if bands * -(-size // tile[0]) <= self._cores)
            rows, block, stages = next(fitting, _FEW_TILES[-1])
            matmul.project_few[bands, -(-size // rows)](
                x, out, *linear, tokens, *shape, _HEIGHT, rows, block, num_stages=stages, **self._launch
            )
        return out

    def rotate(self, heads: Tensor, angles: Tensor, positions: Tensor, norm: Norm | None) -> None:
        tokens, count, half = len(heads), heads.shape[1], heads.shape[2] // 2
        layers.rotate[(tokens, -(-count // _HEADS))](
            *(heads, angles, positions, *(norm or _NO_NORM), heads.stride(0), count, half, _HEADS, _power_of_two(half)),
            num_warps=2,
            **self._launch,
        )

    def draw(self, logits: Tensor, temperatures: list[float], seeds: list[int], out: Tensor) -> None:
        (rows, size), logits = logits.shape, logits.contiguous()
        settings = upload(np.column_stack([temperatures, seeds]), logits.device)
        weights = logits.new_empty(rows, -(-size // _DRAW_BLOCK), dtype=torch.float32)
        sampling.weigh_blocks[weights.shape](logits, settings, weights, size, _DRAW_BLOCK)
        most_blocks = max(_power_of_two(weights.shape[1]), 2)
        sampling.pick[(rows,)](logits, settings, weights, out, size, _DRAW_BLOCK, most_blocks, num_warps=16)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
