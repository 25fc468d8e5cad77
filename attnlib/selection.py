"""Choosing a backend, and saying why."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch

from attnlib import checks, registry
from attnlib.backend import Backend
from attnlib.capabilities import demand_of
from attnlib.errors import BackendUnavailableError, InvalidInputError, NoBackendError
from attnlib.hardware import Hardware, hardware_of, named_gpu
from attnlib.libraries import Installed
from attnlib.spec import PHASES, Phase, Spec

_log = logging.getLogger("attnlib")

_TYPICAL = {"head_dim": 128, "soft_cap": 50.0, "sliding_window": 4096}


@dataclass(frozen=True)
class Verdict:
    backend: str
    status: Literal["chosen", "outranked", "refused"]
    reasons: tuple[str, ...]
    """Each reason against a refused backend; otherwise, why it ranks where it does."""


@dataclass(frozen=True)
class Explanation:
    """Every backend's verdict on one request. Print it."""

    spec: Spec
    hardware: str
    phases: tuple[Phase, ...]
    verdicts: tuple[Verdict, ...]

    @property
    def chosen(self) -> str | None:
        return next((verdict.backend for verdict in self.verdicts if verdict.status == "chosen"), None)

    def __str__(self) -> str:
        lines = [f"{' and '.join(self.phases)} on {self.hardware}: {self.spec}"]
        width = max(len(verdict.backend) for verdict in self.verdicts)
        for verdict in self.verdicts:
            head = f"  {verdict.backend:<{width}}  {verdict.status:<9}  "
            lines.append(head + ("\n" + " " * len(head)).join(verdict.reasons))
        return "\n".join(lines)

    __repr__ = __str__


@dataclass(frozen=True)
class _Request:
    spec: Spec
    hardware: Hardware
    phases: tuple[Phase, ...]
    forced: tuple[str, ...]
    named_card: bool


def select(
    spec: Spec | None = None,
    *,
    phase: Phase | None = None,
    backend: str | None = None,
    gpu: str | None = None,
    **fields: Any,
) -> Backend:
    """The best backend that runs a `Spec`, or its fields as keywords; or `NoBackendError` with every reason.

    `soft_cap`, `sliding_window` and `fp8_kv` may be `True`, for "with some value". `backend` forces one, as
    `ATTNLIB_BACKEND` does. `gpu` names a card to judge by declared support alone, whatever is installed here.
    """
    request = _request(spec, phase, backend, gpu, fields)
    passed_over: list[str] = []
    for name in request.forced or registry.backend_names():
        if next(_reasons(name, request), None) is None:
            _log.info("chose %s for %s%s", name, request.spec, "".join(f"; not {each}" for each in passed_over))
            return registry.declared(name)
        passed_over.append(name)
    subject = f"the forced backend {' or '.join(request.forced)} cannot" if request.forced else "no backend can"
    raise NoBackendError(f"{subject} run {_explain(request)}")


def explain(
    spec: Spec | None = None,
    *,
    phase: Phase | None = None,
    backend: str | None = None,
    gpu: str | None = None,
    **fields: Any,
) -> Explanation:
    """What `select` would do with the same arguments: each backend chosen, outranked, or refused with its reasons."""
    return _explain(_request(spec, phase, backend, gpu, fields))


def _explain(request: _Request) -> Explanation:
    verdicts, chosen = [], None
    for name in registry.backend_names():
        if reasons := tuple(dict.fromkeys(_reasons(name, request))):
            verdicts.append(Verdict(name, "refused", reasons))
        elif request.forced and name not in request.forced:
            verdicts.append(Verdict(name, "outranked", (f"could run it, but {' or '.join(request.forced)} is forced",)))
        elif chosen:
            verdicts.append(Verdict(name, "outranked", (f"could run it, but comes after {chosen}",)))
        else:
            chosen = name
            why = "forced by name" if request.forced else "the first in the default order that can run it"
            verdicts.append(Verdict(name, "chosen", (why,)))
    return Explanation(request.spec, str(request.hardware), request.phases, tuple(verdicts))


def _reasons(name: str, request: _Request) -> Iterator[str]:
    """The reasons against a backend, cheapest first, so that `select` imports no library that it cannot use."""
    try:
        backend = registry.declared(name)
        yield from _declared_reasons(backend, request, None) if request.named_card else _reasons_here(backend, request)
    except BackendUnavailableError as error:
        yield str(error)


def _reasons_here(backend: Backend, request: _Request) -> Iterator[str]:
    if not request.hardware.present:
        yield f"device {request.spec.device} is not in this machine, or this torch cannot use it"
        return
    yield from (declared := _declared_reasons(backend, request, None))
    if (installed := backend.installed) and not declared:
        yield from (f"{reason} by {installed}" for reason in _declared_reasons(backend, request, installed))
    if obstacle := backend.obstacle(request.hardware):
        yield obstacle


def _declared_reasons(backend: Backend, request: _Request, installed: Installed | None) -> list[str]:
    by_phase = {}
    for phase in request.phases:
        demand = demand_of(request.spec, phase, request.hardware) | {"any_lengths": True}
        by_phase[phase] = backend.refusals(demand, installed)
        holding = [region.by_name_only for region in backend.regions if not region.misses(demand)]
        if holding and all(holding) and backend.name not in request.forced:
            by_phase[phase].append(holding[0])
    return list(
        dict.fromkeys(
            reason if all(reason in others for others in by_phase.values()) else f"in {phase}, {reason}"
            for phase, reasons in by_phase.items()
            for reason in reasons
        )
    )


def _request(
    spec: Spec | None, phase: Phase | None, backend: str | None, gpu: str | None, given: dict[str, Any]
) -> _Request:
    card = None if gpu is None else named_gpu(gpu)
    if spec is None:
        spec = _query(given, card)
    elif given:
        raise InvalidInputError(f"pass either a Spec or its fields, not a Spec and {', '.join(given)}")
    checks.instance("spec", spec, Spec)
    if card and spec.device.type != "cuda":
        spec = replace(spec, device=torch.device("cuda"))
    phases = PHASES if phase is None else (checks.one_of("phase", phase, PHASES),)
    return _Request(spec, card or hardware_of(spec.device), phases, registry.forced(backend), card is not None)


def _query(given: dict[str, Any], card: Hardware | None) -> Spec:
    """A spec from some of its fields, with typical values where a `Spec` would insist on one."""
    checks.known_keywords(given, [*(field.name for field in fields(Spec)), "fp8_kv"])
    values = {"head_dim": _TYPICAL["head_dim"], **given}
    for name in ("soft_cap", "sliding_window"):
        if isinstance(values.get(name), bool):
            values[name] = _TYPICAL[name] if values[name] else None
    if "num_heads" not in values:
        kv_heads = checks.count("num_kv_heads", values.get("num_kv_heads") or 32)
        values["num_heads"] = max(32 // kv_heads, 1) * kv_heads
    if "fp8_kv" in values:
        fp8 = checks.flag("fp8_kv", values.pop("fp8_kv"))
        if values.get("kv_dtype") is None:
            values["kv_dtype"] = torch.float8_e4m3fn if fp8 else None
        elif fp8 != (values["kv_dtype"] in checks.FP8_DTYPES):
            raise InvalidInputError(f"fp8_kv={fp8} contradicts kv_dtype={checks.show(values['kv_dtype'])}")
    if card and values.get("dtype") is None:
        values["dtype"] = card.usual_dtype
    return Spec(**values)
