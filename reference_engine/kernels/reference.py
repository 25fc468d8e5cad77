"""The reference for each kernel, in torch, which runs on any device. Activations are dense `[tokens, features]`."""

from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Activation: TypeAlias = Literal["silu", "gelu_pytorch_tanh"]


_FEW_TOKENS = 64  # up to here, CPU BLAS is faster with the weights as the left operand and tokens padded to fours


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class Norm(NamedTuple):
    """An RMS norm that multiplies by `offset + weight`."""

    weight: Tensor
    eps: float
    offset: float = 0.0


class Kernels:
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        squares: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_()
        scales = norm.weight.float() + norm.offset if norm.offset else norm.weight
        return (x * squares.div_(x.shape[-1]).add_(norm.eps).rsqrt_()).mul_(scales).to(x.dtype)

    def act_and_mul(self, x: Tensor, activation: Activation) -> Tensor:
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
        """A matrix product, after a norm, and before either `act_and_mul` or an addition in place."""
        x = self.rms_norm(x, norm) if norm else x
        if x.is_cpu and 1 < len(x) <= _FEW_TOKENS and linear.bias is None:
            x = (linear.weight @ functional.pad(x, (0, 0, 0, -len(x) % 4)).T).T[: len(x)].contiguous()
        elif add_to is not None and linear.bias is None:
            return add_to.addmm_(x, linear.weight.T)
        else:
            x = functional.linear(x, *linear)
        return add_to.add_(x) if add_to is not None else self.act_and_mul(x, activation) if activation else x

    def rope(self, heads: Tensor, cos_sin: Tensor, positions: Tensor, norm: Norm | None) -> None:
        """Apply RoPE in place to `[tokens, heads, head_dim]`, after a norm with a row of weights for each head.

        A position's row of `cos_sin` holds its cosines and then its sines.
        """
        first, second = (self.rms_norm(heads.float(), norm) if norm else heads).chunk(2, dim=2)
        cos, sin = cos_sin[positions, None].chunk(2, dim=2)
        heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2))

    def sample(self, logits: Tensor, temperatures: list[float], seeds: list[int], out: Tensor) -> None:
        """A token for each row, which depends on that row's 53-bit seed alone. Temperature 0 is greedy.

        A row with NaN, or with no finite maximum, gives -1.
        """
        row_max, tokens = logits.max(dim=1)
        generator = torch.Generator(logits.device)
        for row, (temperature, seed) in enumerate(zip(temperatures, seeds, strict=True)):
            if temperature:
                # The argmax of probability / Exponential(1) noise is a sample from those probabilities.
                probs = ((logits[row].float() - row_max[row]) / temperature).exp_()
                noise = torch.empty_like(probs).uniform_(generator=generator.manual_seed(seed)).log_().neg_()
                tokens[row] = (probs / noise.clamp_(1e-30, 1e30)).argmax()
        out.copy_(tokens.masked_fill_(~row_max.isfinite(), -1))
