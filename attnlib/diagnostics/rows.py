"""The rows that the matrix lists and the doctor tries: each is the usual spec with one change."""

from dataclasses import dataclass, field
from typing import Any

import torch

from attnlib.backend import Backend
from attnlib.base.features import FEATURES
from attnlib.capabilities import Demand, demand_of
from attnlib.hardware import Hardware
from attnlib.libraries import Installed
from attnlib.spec import PHASES, Phase, Spec


@dataclass(frozen=True)
class MatrixRow:
    name: str
    change: dict[str, Any] = field(default_factory=dict)
    """Fields of a `Spec`, or `return_lse`."""
    phases: tuple[Phase, ...] = PHASES

    def spec(self, hardware: Hardware) -> Spec:
        usual = {"head_dim": 128, "dtype": hardware.usual_dtype, "device": hardware.device, "page_size": None}
        fields: dict[str, Any] = usual | {name: value for name, value in self.change.items() if name != "return_lse"}
        return Spec(32, num_kv_heads=fields.pop("num_kv_heads", 8), **fields)

    def supported(self, backend: Backend, installed: Installed | None, hardware: Hardware) -> list[Phase]:
        """The phases in which one build or, with `None`, some build declares it, with no known fault at any length."""
        spec, lse = self.spec(hardware), {"return_lse": "return_lse" in self.change}
        build = (installed.library.build, installed.version) if installed else (None, None)

        def has(demand: Demand) -> bool:
            faulty = any(fault.applies({**demand, "any_lengths": True}, *build) for fault in backend.exclusions)
            return not (faulty or backend.refusals(demand, installed))

        return [phase for phase in self.phases if has(demand_of(spec, phase, hardware) | lse)]


_PAGED: tuple[Phase, ...] = ("decode",)
_LATENT = {"latent": True, **FEATURES["latent"].beside}
MATRIX_ROWS = (
    MatrixRow("packed keys", phases=("prefill",)),
    MatrixRow("paged keys", phases=_PAGED),
    *(MatrixRow(f"pages of {size}", {"page_size": size}, _PAGED) for size in (1, 16, 256)),
    MatrixRow("HND layout", {"layout": "HND"}, _PAGED),
    *(MatrixRow(name, {"dtype": getattr(torch, name)}) for name in ("float16", "bfloat16", "float32")),
    *(MatrixRow(f"head dim {size}", {"head_dim": size}) for size in (64, 72, 80, 96, 128, 256, 512)),
    MatrixRow("not causal", {"causal": False}),
    *(MatrixRow(each.row, {name: each.typical, **each.beside}) for name, each in FEATURES.items() if each.row),
    MatrixRow("latent and sparse", _LATENT | {"top_k": FEATURES["top_k"].typical}),
    MatrixRow("window, not causal", {"sliding_window": 4096, "causal": False}),
    MatrixRow("LSE", {"return_lse": True}),
    MatrixRow("e4m3 cache", {"kv_dtype": torch.float8_e4m3fn}, _PAGED),
    MatrixRow("e4m3 latent cache", _LATENT | {"kv_dtype": torch.float8_e4m3fn}, _PAGED),
    MatrixRow("e5m2 cache", {"kv_dtype": torch.float8_e5m2}, _PAGED),
    MatrixRow("e4m3, fp8 queries allowed", {"kv_dtype": torch.float8_e4m3fn, "allow_fp8_query": True}, _PAGED),
)
