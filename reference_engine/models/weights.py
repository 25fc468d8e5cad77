"""Fusing the weights that transformers has loaded, and sharding them for tensor parallelism."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnlib import InvalidInputError, Spec
from attnlib.reference_engine.distributed import TPGroup
from attnlib.reference_engine.kernels import Linear, Norm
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

        def stack(name: str) -> Tensor:
            shards = (shard(getattr(module, name).data, heads, self.tp_group) for module, heads in modules)
            return torch.cat([each.to(self.spec.device) for each in shards])

        return Linear(stack("weight"), None if modules[0][0].bias is None else stack("bias"))

    def row_parallel(self, module: Any, heads: int) -> Linear:
        """The ranks' outputs are all-reduced, so only rank 0 adds the bias."""
        device, tp_group = self.spec.device, self.tp_group
        bias = None if module.bias is None or (tp_group and tp_group.rank) else module.bias.data.to(device)
        return Linear(shard(module.weight.data, heads, tp_group, dim=1).to(device).contiguous(), bias)
