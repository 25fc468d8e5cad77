"""Choosing a backend, and saying why."""

import logging
import os
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from attnlib import registry
from attnlib.backend import Backend
from attnlib.base import checks, discovery
from attnlib.base.features import FEATURES
from attnlib.errors import InvalidInputError, NoBackendError
from attnlib.hardware import Hardware, hardware_of, named_gpu, resolve_device
from attnlib.runtime.support import builds_of
from attnlib.selection import profiles, ranking
from attnlib.selection.explanation import Explanation, explain_choice
from attnlib.selection.ranking import Batches, Sample
from attnlib.selection.router import Routed
from attnlib.selection.selector import Request, Route, Selector
from attnlib.spec import FIELDS, PHASES, Phase, Spec

_log = logging.getLogger("attnlib")
_reported: set[str] = set()
"""The faults that have been warned of. A model selects for several specs, and its user needs to hear once."""
# `os.environ.get` raises and catches twice for a variable that is not set, which takes as long as the rest of `select`.
_getenv = os.environ._data.get  # type: ignore[attr-defined]
_FORCE, _CACHE_DIR = map(os.environ.encodekey, (discovery.FORCE, "ATTNLIB_CACHE_DIR"))


def select(
    spec: Spec | None = None,
    *,
    phase: Phase | None = None,
    backend: str | None = None,
    gpu: str | None = None,
    **fields: Any,
) -> Backend:
    """The best backend that runs a `Spec`, or its fields as keywords; or `NoBackendError` with every reason.

    `fp8_kv`, and a feature such as `soft_cap`, may be `True`, for "with some value". `backend` forces one, as
    `ATTNLIB_BACKEND` does. `gpu` names a card to judge by declared support alone, whatever is installed here.
    The backend does not remember the request: pass the spec on to `build`, `prefill` or `decode`.
    """
    state = _getenv(_FORCE), _getenv(_CACHE_DIR), profiles.revision()
    current = resolve_device(fields.get("device")) if spec is None else None  # "cuda" is whichever card is current
    try:
        return _select(spec, phase, backend, gpu, state, current, **fields)
    except TypeError:
        pass  # an argument cannot be hashed, and the checks will name it
    return _select.__wrapped__(spec, phase, backend, gpu, state, current, **fields)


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


@lru_cache(maxsize=1024, typed=True)
def _select(
    spec: Spec | None, phase: Phase | None, backend: str | None, gpu: str | None, /, *_state: object, **given: Any
) -> Backend:
    request, names = _request(spec, phase, backend, gpu, given), registry.backend_names()
    selector = Selector(request)
    routes = _routes(selector)
    if not routes:
        subject = f"the forced backend {' or '.join(request.forced)} cannot" if request.forced else "no backend can"
        raise NoBackendError(f"{subject} run {_explain(request)}")
    members = tuple(registry.declared(name) for name in dict.fromkeys(routes.values()))
    chosen = members[0] if len(members) == 1 else _routed(members, profiles.timings(request.hardware))
    faults = [] if request.named_card or request.forced else [f"{n}: {f}" for n in names if (f := _fault(n, selector))]
    message = f"attnlib chose {chosen.name} for {request.spec}" + "".join(f"; passed over {each}" for each in faults)
    _log.log(logging.INFO if _reported.issuperset(faults) else logging.WARNING, "%s", message)
    _reported.update(faults)
    return chosen


@lru_cache(maxsize=64)
def _routed(members: tuple[Backend, ...], _: profiles.Profile) -> Routed:
    """One object, so that its routes and kept plans serve every way to spell a request."""
    return Routed(members)


def _fault(name: str, selector: Selector) -> str | None:
    """Why a library that is installed, and declares the request, was passed over. That deserves a warning."""
    if next(Selector(replace(selector.request, named_card=True)).reasons(name), None):
        return None
    backend = registry.declared(name)
    if all(each.state == "absent" for each in builds_of(backend).diagnoses()):
        return None
    if problems := builds_of(backend).problems(with_fix=False):
        return problems[0]
    undeclared = f" by {selector.build(name)}"  # only another build declares it, so this one is not faulty
    return next((reason for reason in selector.reasons(name) if not reason.endswith(undeclared)), None)


def _routes(selector: Selector) -> dict[Batches, str]:
    request = selector.request
    kinds = [kind for phase, each in ranking.KINDS.items() if phase in request.phases for kind in each]
    # Two kernels round differently, so under invariance one serves every kind.
    routes: list[Route] = [tuple(kinds)] if request.spec.batch_invariant else [(kind,) for kind in kinds]
    if not (request.spec.batch_invariant or request.forced):
        routes += [(each,) for kind in kinds for each in ranking.samples(request.spec, request.hardware, kind)]
        routes += [(kind,) for phase, kind in ranking.HOST_BOUND.items() if phase in request.phases]
    winners = selector.winners(request.forced or registry.backend_names(), routes)
    found = {kind: name for route, name in winners.items() for kind in route}
    return {x: name for x, name in found.items() if not isinstance(x, Sample) or name != found[x.kind]}


def _explain(request: Request) -> Explanation:
    selector = Selector(request)
    if not request.named_card:
        selector.check_imports()
    return explain_choice(selector, _routes(selector))


def _request(
    spec: Spec | None, phase: Phase | None, backend: str | None, gpu: str | None, given: dict[str, Any]
) -> Request:
    card = None if gpu is None else named_gpu(gpu)
    if spec is None:
        spec = _query(given, card)
    elif given:
        raise InvalidInputError(f"pass either a Spec or its fields, not a Spec and {', '.join(given)}")
    checks.instance("spec", spec, Spec)
    if card and spec.device.type != "cuda":
        spec = replace(spec, device=torch.device("cuda"))
    phases = PHASES if phase is None else (checks.one_of("phase", phase, PHASES),)
    return Request(spec, card or hardware_of(spec.device), phases, discovery.forced(backend), card is not None)


def _query(given: dict[str, Any], card: Hardware | None) -> Spec:
    """A spec from some of its fields, with typical values where a `Spec` would insist on one."""
    checks.known_keywords(given, [*FIELDS, "fp8_kv"])
    values = dict(given)
    for name, feature in reversed(FEATURES.items()):  # `latent` has more to say of the widths than `head_dim_v`
        if isinstance(values.get(name), bool):
            values[name] = feature.typical if values[name] else feature.default
        usual_width = feature.beside.get("head_dim")
        if given.get(name) is True and (usual_width is None or given.get("head_dim", usual_width) == usual_width):
            values |= {other: x for other, x in feature.beside.items() if isinstance(values.get(other, True), bool)}
    values.setdefault("head_dim", 128)
    if "num_heads" not in values:
        kv_heads = checks.count("num_kv_heads", values.get("num_kv_heads") or 32)
        values["num_heads"] = max(32 // kv_heads, 1) * kv_heads
    if "fp8_kv" in values:
        fp8 = checks.flag("fp8_kv", values.pop("fp8_kv"))
        if values.get("kv_dtype") is None:
            values["kv_dtype"] = torch.float8_e4m3fn if fp8 else None
        elif fp8 != (values["kv_dtype"] in checks.FP8_DTYPES):
            raise InvalidInputError(f"fp8_kv={fp8} contradicts kv_dtype={checks.show(values['kv_dtype'])}")
    if card and values.get("device") is not None and resolve_device(values["device"]).type != card.device:
        raise InvalidInputError(f"gpu={card.name} contradicts device={values['device']}")
    if card and values.get("dtype") is None:
        values["dtype"] = card.usual_dtype
    return Spec(**values)
