"""The launches of the Triton kernels. Matrix products of more than one token stay with torch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnlib.reference_engine.kernels import drawing, layers
from attnlib.reference_engine.kernels.plain import Activation, Kernels, Linear, Norm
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


class FusedKernels(Kernels):
    def __init__(self, early: bool) -> None:
        """`early` needs NVIDIA's sm90 or later."""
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
        if len(x) != 1:
            return super().project(x, linear, norm=norm, activation=activation, add_to=add_to)
        inputs, outputs = x.shape[1], len(linear.weight) // (2 if activation else 1)
        out = x.new_empty(1, outputs) if add_to is None else add_to
        tile = _SMALL_TILE if linear.weight.numel() <= _SMALL else _LARGE_TILE
        block = min(max(_power_of_two(inputs), 16), tile.most_columns)
        rows = tile.elements // block
        layers.project_one[(-(-len(linear.weight) // rows),)](
            *(x, out, *linear, *(norm or _NO_NORM), outputs, inputs, activation, add_to is not None, rows, block),
            tile.unroll,
            num_warps=tile.warps,
            **self._launch,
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
        drawing.weigh_blocks[weights.shape](logits, settings, weights, size, _DRAW_BLOCK)
        most_blocks = max(_power_of_two(weights.shape[1]), 2)
        drawing.pick[(rows,)](logits, settings, weights, out, size, _DRAW_BLOCK, most_blocks, num_warps=16)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
