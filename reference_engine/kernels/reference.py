"""The definitions, which run on any device. Activations are dense `[tokens, features]`."""

from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Activation: TypeAlias = Literal["silu", "gelu_pytorch_tanh"]


_FEW_TOKENS = 64  # up to here, a CPU's BLAS is faster with the weights on the left, and tokens in fours


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class Norm(NamedTuple):
    """An RMS norm that multiplies by `offset + weight`."""

    weight: Tensor
    eps: float
    offset: float = 0.0


class Kernels:
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        squares: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_()
        scales = norm.weight.float() + norm.offset if norm.offset else norm.weight
        return (x * squares.div_(x.shape[-1]).add_(norm.eps).rsqrt_()).mul_(scales).to(x.dtype)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        """The activation of each row's first half, times its second half."""
        gate, up = x.chunk(2, dim=1)
        return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")).mul_(up)

    def project(
        self,
        x: Tensor,
        linear: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """A matrix product, after a norm, and before either a gate or an addition in place."""
        x = self.norm(x, norm) if norm else x
        if x.is_cpu and 1 < len(x) <= _FEW_TOKENS and linear.bias is None:
            x = (linear.weight @ functional.pad(x, (0, 0, 0, -len(x) % 4)).T).T[: len(x)].contiguous()
        elif add_to is not None and linear.bias is None:
            return add_to.addmm_(x, linear.weight.T)
        else:
            x = functional.linear(x, *linear)
        return add_to.add_(x) if add_to is not None else self.gate(x, activation) if activation else x

    def rotate(self, heads: Tensor, angles: Tensor, positions: Tensor, norm: Norm | None) -> None:
        """Apply RoPE in place to `[tokens, heads, head_dim]`, after a norm with a row of weights for each head.

        A position's row of `angles` holds its cosines and then its sines.
        """
        first, second = (self.norm(heads.float(), norm) if norm else heads).chunk(2, dim=2)
        cos, sin = angles[positions, None].chunk(2, dim=2)
        heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2))

    def draw(self, logits: Tensor, temperatures: list[float], seeds: list[int], out: Tensor) -> None:
        """A token for each row, which depends on that row's 53-bit seed alone. At temperature 0 it is the likeliest.

        A row with NaN, or with no finite maximum, gives -1.
        """
        peaks, tokens = logits.max(dim=1)
        generator = torch.Generator(logits.device)
        for row, (temperature, seed) in enumerate(zip(temperatures, seeds, strict=True)):
            if temperature:
                # The first of several exponential clocks to ring is a draw in proportion to their rates.
                rates = ((logits[row].float() - peaks[row]) / temperature).exp_()
                clocks = torch.empty_like(rates).uniform_(generator=generator.manual_seed(seed)).log_().neg_()
                tokens[row] = (rates / clocks.clamp_(1e-30, 1e30)).argmax()
        out.copy_(tokens.masked_fill_(~peaks.isfinite(), -1))
