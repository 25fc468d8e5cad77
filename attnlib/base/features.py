"""The table of features: the fields of a `Spec` that are off by default, and that a backend may lack.

A new field of `Features` is at once a field of `Spec`, `Region`, conformance's `Case`, benchmarks' `Workload` and a
profile's rows; an option of `prefill`, `decode`, `select` and `wrap`; a flag of `attnlib select`; and a row of the
matrix. Every backend refuses it until one of its regions names it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from attnlib.base import checks


@dataclass(frozen=True, kw_only=True)
class Feature:
    """What the rest of attnlib needs to know of one field. The defaults describe a switch."""

    help: str
    row: str | None
    """Its row in the matrix. With `None`, regions do not name it, and `demand_of` must ask about it in another way."""
    default: Any = False
    """The value that means off."""
    check: Callable[[str, Any], Any] = checks.flag
    typical: Any = True
    """A value that models use. `True` stands for it in `select`, and the matrix asks about it."""
    small: Any = True
    """A value that has an effect on a few dozen keys, for probes and conformance."""
    beside: Mapping[str, Any] = field(default_factory=dict)
    """The other fields of a `Spec` that go with `typical`."""
    by_value: bool = False
    """Whether kernels are built for each value, so that a `Region` may list values, and a probe keeps the spec's."""
    tensor: str | None = None
    """The tensor that it brings to each layer. For speed, `Attention.run`, `Call` and the custom op spell it out."""
    per_query: str | None = None
    """The integers that it brings to each step, as `Batch` and `Plan` name them."""
    changes_result: bool = True
    """False for a promise about how a kernel runs. Functions given to `wrap` are not told of those."""
    probed: bool = True
    """Whether a library may have compiled it out, so that a probe has to try it."""
    one_shot: bool = True
    """Whether `prefill` and `decode` take it, or its tensor, as an option."""

    def checked(self, name: str, value: Any) -> Any:
        return None if value is None and self.default is None else self.check(name, value)


def _field(**facts: Any) -> Any:
    feature = Feature(**facts)
    return field(default=feature.default, metadata={"feature": feature})


@dataclass(frozen=True, kw_only=True)
class Features:
    soft_cap: float | None = _field(
        help="With a soft-cap.", row="soft-cap", default=None, check=checks.positive, typical=50.0, small=2.0
    )
    sliding_window: int | None = _field(
        help="With a sliding window.", row="sliding window", default=None, check=checks.count, typical=4096, small=24
    )
    alibi: bool = _field(help="With ALiBi.", row="ALiBi", tensor="alibi_slopes")
    sinks: bool = _field(help="With attention sinks.", row="sinks", tensor="sinks", probed=False)
    key_ranges: bool = _field(help="With a run of keys for each query.", row="key ranges", per_query="key_ranges")
    tree: bool = _field(help="With trees of draft tokens.", row="draft trees", per_query="parents")
    bias: bool = _field(help="With a mask or a bias as a tensor.", row="bias", tensor="bias")
    head_dim_v: int | None = _field(
        help="The width of V and of the output, if not the head dim.",
        row="V of its own width",
        default=None,
        check=checks.count,
        typical=128,
        small=8,
        beside={"head_dim": 192},
        by_value=True,
    )
    latent: bool = _field(
        help="V is the first channels of K, as in MLA.",
        row="latent attention",
        beside={"head_dim": 576, "head_dim_v": 512, "num_kv_heads": 1},
    )
    top_k: int | None = _field(
        help="With sparse attention over chosen keys.",
        row="sparse, top-k keys",
        default=None,
        check=checks.count,
        typical=2048,
        small=6,
        tensor="indices",
    )
    index_block: int = _field(
        help="The keys in each block that sparse attention chooses.",
        row="sparse, top-k blocks",
        default=1,
        check=checks.count,
        typical=64,
        small=4,
        beside={"top_k": 16},
        by_value=True,
    )
    batch_invariant: bool = _field(
        help="The same bits whatever shares the batch.", row="batch invariance", changes_result=False
    )
    allow_fp8_query: bool = _field(help="Admit kernels that round queries to fp8.", row=None, changes_result=False)
    device_lengths: bool = _field(
        help="KV lengths stay on the device.",
        row="lengths on the device",
        changes_result=False,
        probed=False,
        one_shot=False,
    )


FEATURES: dict[str, Feature] = {each.name: each.metadata["feature"] for each in fields(Features)}
DECLARED = {name: feature for name, feature in FEATURES.items() if feature.row}
"""The features that a `Region` names."""
TENSORS = {feature.tensor: name for name, feature in FEATURES.items() if feature.tensor}
"""The feature that each of `run`'s optional tensors belongs to."""
PER_QUERY = {feature.per_query: name for name, feature in FEATURES.items() if feature.per_query}
"""Likewise for the optional values of a `Batch`."""
INPUTS = TENSORS | PER_QUERY
OPTIONS = ("causal", "scale", *(name for name, f in FEATURES.items() if f.one_shot and name not in INPUTS.values()))
"""The fields of a `Spec` that `prefill` and `decode` take as keywords, besides `INPUTS`."""


def features_on(holder: Features) -> dict[str, Any]:
    """The features that are not off, with their values. A `head_dim_v` that equals the head dim is off."""
    on = {name: value for name, each in FEATURES.items() if (value := getattr(holder, name)) != each.default}
    if on.get("head_dim_v", 0) == getattr(holder, "head_dim", None):
        del on["head_dim_v"]
    return on
