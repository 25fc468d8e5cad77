"""The reference for each kernel, in torch, which runs on any device. Activations are dense `[tokens, features]`."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from attnlib import KVCache
from attnlib.reference_engine.transfer import upload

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


class Routing(NamedTuple):
    """How a router chooses each token's experts, and weighs them by their scores."""

    top_k: int
    normalize: bool
    """Whether the chosen scores are divided by their sum."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """Experts form `groups` equal runs, and are chosen only from so many of the best."""


class Experts(NamedTuple):
    """A mixture of gated MLPs. Those beyond the router's rows are shared: every token takes them, with weight 1."""

    gate_up: Tensor
    """`[experts, 2 * inner, hidden]`."""
    down: Tensor
    """`[experts, hidden, inner]`."""
    router: Linear
    routing: Routing
    choice_bias: Tensor | None = None
    """Without it, scores are a softmax, and a group is as good as its best. With it, as in DeepSeek-V3, scores are
    sigmoids, it is added to them for the choice alone, and a group is as good as the sum of its best two."""


class Kernels:
    routes_on_device = False
    """Whether `add_experts` never waits for the device."""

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
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """A matrix product, after a norm, and before either `act_and_mul` or an addition in place.

        A wider `dtype` keeps the result from being rounded to that of `x`.
        """
        x = self.rms_norm(x, norm) if norm else x
        if dtype:
            x, linear = x.to(dtype), Linear(*(each.to(dtype) for each in linear if each is not None))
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

    def rope_and_write(
        self, qkv: Tensor, cos_sin: Tensor, positions: Tensor, norm: Norm | None, cache: KVCache, slots: Tensor
    ) -> None:
        """Apply `rope` to the queries and keys of `qkv`, and store its keys and values. Only queries are left valid."""
        self.rope(qkv[:, : -cache.num_kv_heads], cos_sin, positions, norm)
        k, v = qkv[:, -2 * cache.num_kv_heads :].chunk(2, dim=1)
        cache.write(k, v, slots)

    def latent_rope(self, q: Tensor, k: Tensor, cos_sin: Tensor, positions: Tensor, norm: Norm) -> Tensor:
        """From MLA's rotary queries, `[tokens, heads, rotary]`, and keys, to `[tokens, heads + 1, rank + rotary]`.

        Every head ends in its rotated part. The last is the key, with its latent normed. The rest is left unset.
        """
        rank, out = len(norm.weight), k.new_empty(len(k), q.shape[1] + 1, k.shape[1])
        out[:, :-1, rank:], out[:, -1, rank:], out[:, -1, :rank] = q, k[:, rank:], self.rms_norm(k[:, :rank], norm)
        self.rope(out[:, :, rank:], cos_sin, positions, None)
        return out

    def route(self, logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        """From the router's float32 logits to each token's experts and their weights, both `[tokens, per_token]`."""
        routing, bias = experts.routing, experts.choice_bias
        scores = logits.softmax(dim=1) if bias is None else logits.sigmoid()
        choice = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
        if dropped := routing.groups - routing.top_groups:
            worst = choice.topk(1 if bias is None else 2).values.sum(dim=2).topk(dropped, largest=False).indices
            choice = choice.scatter(1, worst[:, :, None].expand(-1, -1, choice.shape[2]), -torch.inf)
        ids = choice.flatten(1).topk(routing.top_k).indices
        weights = scores.gather(1, ids)
        if routing.normalize:
            weights /= weights.sum(dim=1, keepdim=True) + 1e-20
        shared = torch.arange(logits.shape[1], len(experts.down), device=ids.device).expand(len(ids), -1)
        return torch.cat([ids, shared], 1).int(), torch.cat([weights * routing.scale, torch.ones_like(shared)], 1)

    def add_experts(
        self, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, activation: Activation, out: Tensor
    ) -> None:
        """Add to `out` the weighted outputs of each token's experts."""
        total = out.to(torch.float32, copy=True)
        for expert in ids.unique().tolist():
            tokens, places = torch.where(ids == expert)
            inner = self.project(x[tokens], Linear(experts.gate_up[expert]), activation=activation)
            total[tokens] += self.project(inner, Linear(experts.down[expert])) * weights[tokens, places, None]
        out.copy_(total)

    def penalize(self, logits: Tensor, counts: Tensor, settings: NDArray[np.float32]) -> None:
        """In place. A row of `settings` is a row of `logits`, one of `counts`, and the three penalties.

        Those are repetition, presence and frequency. `counts` is twice the count in the output, plus 1 for the prompt.
        """
        rows, slots, repetition, presence, frequency = upload(settings, logits.device).T[:, :, None]
        rows, seen = rows[:, 0].long(), counts[slots[:, 0].long()]
        values, written = logits[rows], seen >> 1
        values = torch.where(seen > 0, torch.where(values > 0, values / repetition, values * repetition), values)
        logits[rows] = values - (written > 0) * presence - written * frequency

    def truncate(self, logits: Tensor, settings: NDArray[np.float32]) -> None:
        """Set to -inf what min-p, top-k and top-p leave out. A token that ties with the last one kept stays too.

        A row of `settings` is a row of `logits`, its temperature, how far below its maximum min-p reaches, k and p.
        """
        rows, temperature, margin, top_k, top_p = upload(settings, logits.device).T[:, :, None]
        rows = rows[:, 0].long()
        values = logits[rows]
        ranked = values.topk(int(settings[:, 3].max())).values
        row_max = ranked[:, :1]
        floor = torch.maximum(row_max - margin, ranked.gather(1, top_k.long() - 1))
        mass = ((values - row_max) / temperature).exp_().mul_(values >= floor).sum(dim=1, keepdim=True)
        short = ((ranked[:, :-1] - row_max) / temperature).exp_().cumsum_(dim=1) < top_p * mass
        floor = torch.where(top_p < 1, floor.maximum(ranked.gather(1, short.sum(dim=1, keepdim=True))), floor)
        logits[rows] = values.masked_fill_(values < floor, -torch.inf)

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
