"""Shapes with a V of its own width, a latent cache, sparse keys or wide heads: models' own, and any others."""

from collections.abc import Collection, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from attnlib import Region
from attnlib.conformance.case import VARIANTS
from attnlib.spec import PHASES

WIDE = (288, 320, 384, 512, 576)
_NARROW = (8, 16, 24, 32, 40, 64, 64, 96, 128, 128, 192, 256)
_TOP_K = (1, 2, 3, 6, 16, 17, 33, 64, 100, 128, 256, 1000)
_BLOCKS = (2, 3, 4, 16, 24, 64, 64, 128)
_MOST_CHOSEN = 2048


class Layer(NamedTuple):
    """The attention of a family of models."""

    phase: str
    """The one that they mostly run it in."""
    kv_heads: int
    sizes: dict[str, Any]

    def fits(self, region: Region) -> bool:
        return not region.misses(self.sizes | ({"top_k": True} if "top_k" in self.sizes else {}))


_MLA = {"head_dim": 576, "head_dim_v": 512, "latent": True}
LAYERS = (
    Layer("decode", 1, _MLA | {"group_size": 16}),  # DeepSeek-V3 on eight GPUs
    Layer("decode", 1, _MLA | {"group_size": 64, "top_k": 2048}),
    None,
    Layer("prefill", 8, {"head_dim": 192, "head_dim_v": 128, "group_size": 1}),  # MLA with its heads expanded
    Layer("decode", 1, _MLA | {"group_size": 128}),
    None,
    Layer("prefill", 2, {"head_dim": 512, "group_size": 8}),  # Gemma-4's global layers
    Layer("decode", 1, _MLA | {"group_size": 16, "top_k": 2048}),
    None,
    Layer("decode", 1, _MLA | {"group_size": 64}),
    Layer("decode", 2, {"head_dim": 128, "group_size": 16, "top_k": 16, "index_block": 64}),
    None,
    Layer("decode", 1, {"head_dim": 320, "head_dim_v": 256, "latent": True, "group_size": 32}),
    Layer("decode", 2, {"head_dim": 512, "group_size": 4}),
    None,
    Layer("decode", 1, {"head_dim": 512, "latent": True, "group_size": 64, "top_k": 512}),  # no rotary part
    None,
)
"""Shapes take these in turn. `None` stands for sizes drawn at random."""
_SERVED: dict[str, Sequence[Any]] = {
    "dtype": ("bfloat16", "bfloat16", "float16"),
    "page_size": (64, 64, 16, 16, 1, 256),
    "kv_dtype": (None,) * 6 + ("float8_e4m3fn", "float8_e4m3fn", "float8_e5m2"),
    "causal": (True, True, True, False),
}


def as_served(layer: Layer, axes: Mapping[str, Sequence[Any]], random: Random) -> dict[str, Any]:
    """A layer's sizes and, of the values that `axes` allow, mostly those that tuned kernels are written for."""
    usual = _SERVED | {"phase": (layer.phase, layer.phase, *PHASES)}
    allowed = {name: [value for value in values if value in axes[name]] for name, values in usual.items()}
    return {name: random.choice(values) for name, values in allowed.items() if values} | layer.sizes


def declares_any(region: Region) -> bool:
    return any(getattr(region, name) for name in VARIANTS)


def draw(region: Region, head_dim: int, wanted: str | None, max_len: int | None, random: Random) -> dict[str, Any]:
    """Fields that the region declares, with `wanted` or else any one of them on, if the head dim allows it."""
    declared = [name for name in VARIANTS if getattr(region, name)]
    on = {wanted if wanted in declared else random.choice(declared)}
    on |= {name for name in declared if random.random() < 0.3 or (region.latent_only and name in VARIANTS[:2])}
    on |= {"head_dim_v"} if region.own_v_only else set()
    if "latent" in on and random.random() < 0.7:
        on.add("head_dim_v")
    fields: dict[str, Any] = {"latent": "latent" in on}
    if "head_dim_v" in on:
        # Latent kernels split a head into V and a rotary part.
        usual = [head_dim - 64, head_dim - 32, head_dim // 2, *_NARROW, *WIDE * (head_dim > 256)]
        widths = [n for n in _allowed(region.head_dim_v, usual) if 0 < n != head_dim]
        narrower = [n for n in widths if n < head_dim]
        if widths := narrower if fields["latent"] else widths + narrower:
            fields["head_dim_v"] = random.choice(widths)
    if region.top_k and on & {"top_k", "index_block"}:
        blocks = _allowed(region.index_block, _BLOCKS) if "index_block" in on else []
        most = min(max_len or _MOST_CHOSEN, _MOST_CHOSEN)
        fields["index_block"] = block = random.choice([n for n in blocks if n <= most] or blocks or [1])
        fields["top_k"] = random.choice([n for n in _TOP_K if n == 1 or n * block <= most])
    return fields


def _allowed(declared: Collection[int] | bool, usual: Sequence[int]) -> list[int]:
    """The usual sizes that are declared and, where few are, all of those."""
    if isinstance(declared, bool):
        return list(usual) if declared else []
    return [n for n in usual if n in declared] + (sorted(declared) if len(declared) <= 8 else [next(iter(declared))])
