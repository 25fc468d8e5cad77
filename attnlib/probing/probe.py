"""Which small launch shows whether a build has the kernel for a spec."""

from dataclasses import replace
from typing import NamedTuple

from attnlib.base.features import FEATURES, features_on
from attnlib.capabilities import demand_of
from attnlib.hardware import hardware_of
from attnlib.kernel import BackendHooks
from attnlib.libraries import Installed
from attnlib.spec import Phase, Spec


class Probe(NamedTuple):
    """One small launch, which stands for every spec that needs the same compiled kernel."""

    spec: Spec
    phase: Phase

    def __str__(self) -> str:
        return f"{self.phase} on {hardware_of(self.spec.device).name}: {self.spec}"


def probe_for(backend: BackendHooks, installed: Installed, spec: Spec, phase: Phase) -> Probe:
    """The spec with one value for everything that no library compiles in. The build must declare the spec."""
    hardware, paged = hardware_of(spec.device), phase == "decode"
    page_size = (spec.page_size or backend.nearest_page_size(spec, installed)) if paged else None
    on = [name for name in features_on(spec) if not FEATURES[name].by_value]
    features = {name: each.small if each.probed else each.default for name, each in FEATURES.items() if name in on}
    features["allow_fp8_query"] = spec.allow_fp8_query and spec.fp8_kv and paged
    small = replace(
        spec,
        num_heads=spec.group_size,
        num_kv_heads=1,
        kv_dtype=spec.kv_dtype if paged else spec.dtype,
        page_size=page_size,
        layout=spec.layout if paged else "NHD",
        scale=spec.head_dim**-0.5,
        **features,
    )
    heads, kv_heads = (16, 1) if spec.latent else (4, 2)
    usual = replace(small, num_heads=heads, num_kv_heads=kv_heads)
    return Probe(small if backend.refusals(demand_of(usual, phase, hardware), installed) else usual, phase)
