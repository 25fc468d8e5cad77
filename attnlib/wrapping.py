"""A backend made of plain functions."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, TypeAlias

import torch
from torch import Tensor

from attnlib.backend import Backend
from attnlib.base import checks
from attnlib.base.features import DECLARED, PER_QUERY
from attnlib.capabilities import Region
from attnlib.conventions import Dense, Varlen
from attnlib.errors import AttnlibError, InvalidInputError
from attnlib.hardware import resolve_device
from attnlib.kernel import Call, Kernel, Limits, Plan, Result
from attnlib.spec import LAYOUTS, Phase, Spec

Function: TypeAlias = Callable[..., Tensor | tuple[Tensor, Tensor]]

# A function gets its lengths as lists and has one build, so these are not its to declare.
_FIXED = ("phase", "device_lengths", "build", "by_name_only", "latent_only", "own_v_only")
_VALUE_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "device": lambda _, value: resolve_device(value).type,
    "arch": lambda name, value: checks.instance(name, value, str),
    "dtype": lambda name, value: checks.one_of(name, value, checks.FLOAT_DTYPES),
    "kv_dtype": lambda name, value: checks.one_of(name, value, checks.FLOAT_DTYPES + checks.FP8_DTYPES),
    "layout": lambda name, value: checks.one_of(name, value, LAYOUTS),
    "causal": checks.flag,
    **dict.fromkeys(("head_dim", "head_dim_v", "index_block", "page_size", "group_size"), checks.count),
    **dict.fromkeys(("query_len", "kv_len"), lambda name, value: checks.count(name, value, least=0)),
}


def wrap(
    name: str,
    *,
    prefill: Function | None = None,
    decode: Function | None = None,
    sdpa: Function | None = None,
    varlen: Function | None = None,
    **declared: Any,
) -> Backend:
    """A backend from functions with the signatures of `Backend.prefill` and `Backend.decode`.

    In place of `prefill`, `sdpa` takes a function like torch's SDPA, and `varlen` one like `flash_attn_varlen_func`.

    `declared` holds the fields of a `Region`, each as one value or several; `fp8_kv=True` declares both fp8 types.
    Left out, `device` and `dtype` are `Spec`'s defaults, and any head dim is declared. A function receives `causal`,
    `scale` and the options that it declared, lengths as lists, and the page table as a 2-D tensor.
    """
    if not checks.instance("name", name, str).strip():
        raise InvalidInputError("name must not be blank: refusals and reports are labelled with it")
    given = {"prefill": prefill, "sdpa": sdpa, "varlen": varlen, "decode": decode}
    functions = {keyword: each for keyword, each in given.items() if each is not None}
    if not functions or not all(map(callable, functions.values())):
        raise InvalidInputError("wrap needs a function for prefill, for decode, or for both")
    if len(packed := [keyword for keyword in functions if keyword != "decode"]) > 1:
        raise InvalidInputError(f"wrap takes one function for packed keys, not {' and '.join(packed)}")
    checks.known_keywords(declared, [*(field.name for field in fields(Region) if field.name not in _FIXED), "fp8_kv"])
    fp8 = declared.pop("fp8_kv", None)
    if fp8 is not None and checks.flag("fp8_kv", fp8) and declared.get("kv_dtype") is None:
        declared["kv_dtype"] = checks.FP8_DTYPES
    region = {field: _declaration(field, value) for field, value in declared.items() if value is not None}
    region["kv_dtype"] = tuple(dtype for dtype in region.get("kv_dtype", ()) if dtype in checks.FP8_DTYPES)
    if fp8 not in (None, bool(region["kv_dtype"])):
        raise InvalidInputError(f"fp8_kv={fp8} contradicts kv_dtype={declared['kv_dtype']}")
    usual = Spec(1, 1, device=next(iter(region.get("device", [None]))))
    defaults: dict[str, Any] = {"device": (usual.device.type,), "dtype": (usual.dtype,), "head_dim": None}
    callers = {"decode" if keyword == "decode" else "prefill": each for keyword, each in functions.items()}
    if sdpa or varlen:
        callers["prefill"] = convention = (Dense if sdpa else Varlen)(callers["prefill"])
        features = {field for field in (*DECLARED, "return_lse") if region.get(field)} - {"scale", "device_lengths"}
        region = convention.narrow(region, features)
    return _Wrapped(name, Region(phase=tuple(callers), **defaults | region), functions, callers)


def _declaration(field: str, value: Any) -> Any:
    if field not in _VALUE_CHECKS or (field in DECLARED and isinstance(value, bool)):
        return checks.flag(field, value)
    check = _VALUE_CHECKS[field]
    if isinstance(value, range) and value:
        check(field, min(value[0], value[-1]))
        return value
    values = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not values:
        raise InvalidInputError(f"{field} must list at least one value")
    return tuple(check(field, each) for each in values)


class _Wrapped(Backend):
    def __init__(self, name: str, region: Region, functions: dict[str, Function], callers: dict[str, Function]) -> None:
        """`functions` are by `wrap`'s keywords, and `callers` by phase."""
        self.name, self.regions, self.functions, self.callers = name, (region,), functions, callers

    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel:
        return _Caller(spec, limits, workspace, self, phase)


class _Caller(Kernel):
    def __init__(self, spec: Spec, limits: Limits, workspace: Tensor, backend: _Wrapped, phase: Phase) -> None:
        super().__init__(spec, limits, workspace)
        self.label, self.function = f"{backend.name}'s {phase}", backend.callers[phase]
        (region,) = backend.regions
        features = (
            each.tensor or each.per_query or name
            for name, each in DECLARED.items()
            if each.changes_result and getattr(region, name) and name != "head_dim_v"  # V itself shows that
        )
        self.options = ["causal", "scale", *features, *["return_lse"] * region.return_lse]

    def run(self, plan: Plan, call: Call) -> Result:
        spec = self.spec
        sources = {name: call if name in Call._fields else plan if name in PER_QUERY else spec for name in self.options}
        options = {name: getattr(source, name) for name, source in sources.items()}
        query_lens, kv_lens = list(plan.host_query_lens), list(plan.host_kv_lens or ())
        if call.cache is None:
            keys = sum(kv_lens)
            result = self.function(call.q, call.k[:keys], call.v[:keys], query_lens, kv_lens, **options)
        else:
            result = self.function(call.q, call.cache, plan.page_table, kv_lens, query_lens, **options)
        shape = torch.Size((*call.q.shape[:2], spec.head_dim_v))
        if not call.return_lse:
            return self._checked("output", result, shape, spec.dtype), None
        if not isinstance(result, tuple) or len(result) != 2:
            raise AttnlibError(f"{self.label} must return (output, LSE) when return_lse is true")
        out = self._checked("output", result[0], shape, spec.dtype)
        return out, self._checked("LSE", result[1], call.q.shape[:2], torch.float32)

    def _checked(self, what: str, value: object, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        try:
            return checks.tensor(f"the {what} of {self.label}", value, tuple(shape), (dtype,), self.spec.device)
        except InvalidInputError as error:
            raise AttnlibError(str(error)) from None  # the function's fault, not the caller's
