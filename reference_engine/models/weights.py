"""Fusing the weights that transformers has loaded, and sharding them for tensor parallelism."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnlib import InvalidInputError, Spec
from attnlib.reference_engine.distributed import TPGroup
from attnlib.reference_engine.kernels import Experts, Linear, Norm
from attnlib.reference_engine.models.families import Family


def shard_spec(spec: Spec, tp_size: int) -> Spec:
    """The spec of one rank's shard of a layer. KV heads are replicated if there are fewer of them than ranks."""
    if spec.num_heads % tp_size or (spec.num_kv_heads % tp_size and tp_size % spec.num_kv_heads):
        raise InvalidInputError(
            f"tensor_parallel_size={tp_size} must divide the model's {spec.num_heads} heads, and either divide its "
            f"{spec.num_kv_heads} KV heads or be a multiple of them"
        )
    return replace(spec, num_heads=spec.num_heads // tp_size, num_kv_heads=max(spec.num_kv_heads // tp_size, 1))


def shard(x: Tensor, heads: int, tp_group: TPGroup | None, dim: int = 0) -> Tensor:
    """This rank's shard of a dimension that holds `heads` heads."""
    if tp_group is None:
        return x
    parts = min(heads, tp_group.size)
    return x.tensor_split(parts, dim)[tp_group.rank * parts // tp_group.size]


class DenseMLP(NamedTuple):
    gate_up: Linear
    down: Linear


class WeightLoader(NamedTuple):
    """Takes this rank's weights out of transformers' modules, and puts them on its device."""

    config: Any
    family: Family
    spec: Spec
    """This rank's shard of a layer."""
    tp_group: TPGroup | None

    def norm(self, weight: Tensor) -> Norm:
        return Norm(weight.data.to(self.spec.device), self.config.rms_norm_eps, self.family.norm_offset)

    def column_parallel(self, *modules: tuple[Any, int]) -> Linear:
        """Projections of one input, fused. Each comes with its number of heads."""

        def stack(tensors: list[Tensor]) -> Tensor:
            shards = (shard(x.data, heads, self.tp_group) for x, (_, heads) in zip(tensors, modules, strict=True))
            return torch.cat([each.to(self.spec.device) for each in shards])

        weight = stack([module.weight for module, _ in modules])
        if all(module.bias is None for module, _ in modules):
            return Linear(weight)
        return Linear(
            weight, stack([x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x, _ in modules])
        )

    def row_parallel(self, module: Any, heads: int) -> Linear:
        """The ranks' outputs are all-reduced, so only rank 0 adds the bias."""
        device, tp_group = self.spec.device, self.tp_group
        bias = None if module.bias is None or (tp_group and tp_group.rank) else module.bias.data.to(device)
        return Linear(shard(module.weight.data, heads, tp_group, dim=1).to(device).contiguous(), bias)

    def dense_mlp(self, mlp: Any) -> DenseMLP:
        heads = self.config.num_attention_heads
        gate_up = self.column_parallel((mlp.gate_proj, heads), (mlp.up_proj, heads))
        return DenseMLP(gate_up, self.row_parallel(mlp.down_proj, heads))

    def experts(self, mlp: Any) -> Experts:
        """A shared MLP is cut into experts of the routed ones' size, so that one grouped product runs them all."""
        assert self.family.routing
        device, heads, inner = self.spec.device, self.config.num_attention_heads, mlp.experts.down_proj.shape[2]
        gate_up, down = mlp.experts.gate_up_proj.data.unflatten(1, (2, inner)), mlp.experts.down_proj.data
        if shared := getattr(mlp, "shared_experts", None):
            halves = [each.weight.data.unflatten(0, (-1, inner)) for each in (shared.gate_proj, shared.up_proj)]
            gate_up = torch.cat([gate_up, torch.stack(halves, dim=1)])
            down = torch.cat([down, shared.down_proj.weight.data.unflatten(1, (-1, inner)).transpose(0, 1)])
        gate_up, down = (shard(x, heads, self.tp_group, dim=2).to(device).contiguous() for x in (gate_up, down))
        router, bias = Linear(mlp.gate.weight.data.to(down)), getattr(mlp.gate, "e_score_correction_bias", None)
        bias = None if bias is None else bias.data.to(device, torch.float32)
        return Experts(gate_up.flatten(1, 2), down, router, self.family.routing(self.config), bias)
