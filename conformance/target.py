"""The backend under test: finding it by name, and which cases it has declared."""

import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import torch

import attnlib
from attnlib import Backend, BackendUnavailableError, InvalidInputError, Region
from attnlib.capabilities import demand_of
from attnlib.conformance.case import Case, Lengths
from attnlib.errors import summarise
from attnlib.hardware import hardware_of, require_present, resolve_device
from attnlib.selection import router
from attnlib.selection.profiles import AUTO

EXTREME = 1000
"""Cases with a `level` above this meet an `Exclusion` whose `when` has `"extreme_scores": [True]`."""
_loading: ContextVar[tuple[ModuleType, str] | None] = ContextVar("loading", default=None)


class _Loaded(BaseException):
    """No `except Exception` of the user's can stop it."""


@dataclass(frozen=True)
class BackendUnderTest:
    backend: Backend
    device: torch.device

    @classmethod
    def load(cls, target: Backend | str, device: torch.device | str | None) -> "BackendUnderTest":
        """On the device asked for, or else on the GPU, unless the backend runs only on a CPU."""
        backend, found = find_backend(target, device), resolve_device(device)
        require_present(found)
        if device is None and all(region.misses({"device": found.type}) for region in backend.regions):
            found = torch.device("cpu")
        return cls(backend, found)

    @cached_property
    def build(self) -> tuple[str | None, str | None]:
        """The library's build and version."""
        installed = self.backend.installed
        return (installed.library.build, installed.version) if installed else (None, None)

    @cached_property
    def regions(self) -> list[Region]:
        """The regions that apply to this device and this build."""
        hardware, build = hardware_of(self.device), self.build[0]
        here = {"device": hardware.device, "arch": hardware.arch}
        ours = [region for region in self.backend.regions if build is None or region.build in (None, build)]
        return [region for region in ours if not region.misses(here)]

    def admits(self, case: Case) -> bool:
        """Whether one region holds the whole case, and no exclusion applies to any of its sequences."""
        if not case.has_spec:
            return False
        demands = list(self._demands(case))
        faults, values = self.backend.exclusions, {"extreme_scores": case.level > EXTREME}
        if any(fault.applies(demand | values, *self.build) for fault in faults for demand in demands):
            return False
        return any(not any(map(region.misses, demands)) for region in self.regions)

    def declares(self, case: Case) -> bool:
        """Whether each sequence lies in some region. A case that does not must be refused."""
        return all(any(not region.misses(demand) for region in self.regions) for demand in self._demands(case))

    def fit(self, case: Case, longest: int | None = None) -> Case | None:
        """The case with the nearest lengths and level that the backend admits, if there are any."""
        if longest:
            case = replace(case, lengths=tuple((min(q, longest), min(k, longest)) for q, k in case.lengths))
        if self.admits(case):
            return case
        mild = replace(case, level=min(case.level, 300))
        shape = self._shape(case)
        for region in (region for region in self.regions if not region.misses(shape)):
            lengths = _within(region, case.lengths)
            for each in (case, mild):
                kept = tuple(pair for pair in lengths if self.admits(replace(each, lengths=(pair,))))
                if kept and self.admits(fitted := replace(each, lengths=kept)):
                    return fitted
        return None

    def _shape(self, case: Case) -> dict[str, Any]:
        return demand_of(case.spec(self.device), case.phase, hardware_of(self.device))  # type: ignore[arg-type]

    def _demands(self, case: Case) -> Iterator[dict[str, Any]]:
        shape = self._shape(case) | {"return_lse": case.return_lse}
        for queries, keys in set(case.lengths):
            lengths = {"query_len": queries, "kv_len": keys, "excess_queries": queries > keys}
            yield shape | lengths | ({"any_lengths": True} if case.device_lengths else {})


def find_backend(target: Backend | str, device: torch.device | str | None) -> Backend:
    """A backend from itself, its registered name, `auto`, `module:attribute` or `file.py:attribute`."""
    if isinstance(target, Backend):
        return target
    if not isinstance(target, str):
        raise InvalidInputError(f"backend must be a Backend or a name, not {type(target).__name__}; see attnlib.wrap")
    if ":" not in target:
        return router.everything(device) if target.lower() == AUTO else attnlib.get_backend(target)
    source, name = target.rsplit(":", 1)
    try:
        found = _from_file(Path(source).expanduser(), name) if source.endswith(".py") else resolve_name(target)
    except Exception as error:
        raise BackendUnavailableError(f"cannot load {target}: {summarise(error)}") from error
    if not isinstance(found, Backend):
        raise InvalidInputError(f"{target} is a {type(found).__name__}, not a Backend; see attnlib.wrap")
    return found


def _from_file(path: Path, name: str) -> object:
    code = compile(path.read_bytes(), path, "exec")
    module = ModuleType(f"_conformance_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and Triton look a definition's module up
    sys.path.insert(0, str(path.resolve().parent))  # as Python does for a script, which may import its siblings
    token = _loading.set((module, name))
    try:
        with suppress(_Loaded):
            exec(code, vars(module))
    finally:
        _loading.reset(token)
    return getattr(module, name)


def end_loading() -> None:
    """A file may go on to check the backend that it defines. Loading it ends there, so as not to repeat that."""
    if (loading := _loading.get()) and hasattr(*loading):
        raise _Loaded


def _within(region: Region, lengths: Lengths) -> Lengths:
    pairs = [(queries, _nearest(region.kv_len, keys)) for queries, keys in lengths]
    return tuple((_nearest(region.query_len, q if region.excess_queries else min(q, k)), k) for q, k in pairs)


def _nearest(allowed: Collection[int] | None, wanted: int) -> int:
    if allowed is None or wanted in allowed:
        return wanted
    if isinstance(allowed, range):  # it may be too long to iterate over
        return allowed[min(max((wanted - allowed.start) // allowed.step, 0), len(allowed) - 1)]
    return min(allowed, key=lambda length: abs(length - wanted))
