"""The state of every kernel library on this machine, found out in child processes."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

import torch

from attnlib import registry
from attnlib.backend import Backend
from attnlib.base.version import __version__
from attnlib.capabilities import objections
from attnlib.diagnostics.rows import MATRIX_ROWS
from attnlib.errors import BackendUnavailableError
from attnlib.hardware import Hardware, hardware_of, resolve_device
from attnlib.libraries import Installed, Library
from attnlib.probing.probe import Probe, probe_for
from attnlib.runtime.support import builds_of

VERSION = 1


@dataclass(frozen=True)
class Checkup:
    """One build of one backend's library."""

    backend: str
    build: str | None
    library: str
    version: str | None
    state: Literal["absent", "broken", "too old", "working", "cannot run here"]
    cause: str = ""
    fix: str = ""
    in_use: bool = False
    launched: int = 0
    """The trial launches that passed. With no GPU there are none, and only the import was checked."""
    missing: dict[str, str] = field(default_factory=dict)
    """Declared features whose trial launch failed, with the library's words."""
    kernel: str | None = None
    """`"tuned"` or `"portable"`, where the backend has both for this card. `cause` says why it is the portable one."""


def environment() -> dict[str, str]:
    """What a bug report needs. It holds no path, user or host name."""
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda
    settings = sorted(name for name in os.environ if name.startswith("ATTNLIB_") and name != "ATTNLIB_CACHE_DIR")
    return {
        "attnlib": __version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
        "torch": str(torch.__version__),
        "CUDA": toolkit or "none: this torch is a CPU build",
        "C++11 ABI": str(torch.compiled_with_cxx11_abi()),
        "device": str(hardware_of(resolve_device(None))),
    } | {name: os.environ[name] for name in settings}


def examine() -> list[Checkup]:
    """Check every build afresh, and keep the findings for `select`."""
    hardware, checkups = hardware_of(resolve_device(None)), []
    jobs: list[tuple[Backend, Library]] = []
    for name in registry.backend_names():
        try:
            backend = registry.declared(name)
        except BackendUnavailableError as error:
            checkups.append(Checkup(name, None, name, None, "broken", str(error), "reinstall or remove the plug-in"))
        else:
            jobs += [(backend, library) for library in backend.libraries]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        list(pool.map(lambda job: _try(job[0], job[1], hardware), jobs))
    return [_checkup(backend, library, hardware) for backend, library in jobs] + checkups


def trials(backend: Backend, found: Installed, hardware: Hardware) -> dict[str, list[Probe]]:
    """The launches that stand for each feature that the build declares here."""
    if all(region.by_name_only or region.misses({"device": hardware.device}) for region in backend.regions):
        return {}
    return {
        feature.name: [probe_for(backend, found, feature.spec(hardware), phase) for phase in phases]
        for feature in MATRIX_ROWS
        if (phases := feature.supported(backend, found, hardware))
    }


def _tried(backend: Backend, found: Installed, hardware: Hardware) -> dict[str, list[Probe]]:
    """For a JIT library, two launches show that its compiler works. Each further one would take minutes."""
    every = trials(backend, found, hardware)
    return dict(list(every.items())[:2]) if backend.compiles_on_demand() else every


def _try(backend: Backend, library: Library, hardware: Hardware) -> None:
    diagnosis = builds_of(backend).diagnose(library)
    if diagnosis.state not in ("absent", "too old"):
        probes = [probe for each in _tried(backend, diagnosis.found, hardware).values() for probe in each]
        findings = builds_of(backend).findings(diagnosis.found)
        findings.examine(probes, afresh=True)
        builds_of(backend).forget()
        runs = any(findings.faults.get(str(probe), "not tried") is None for probe in probes)
        if runs and (trial := builds_of(backend).trial(hardware)) and builds_of(backend).presume() == diagnosis.found:
            trial.run(resolve_device(None), afresh=True)


def _checkup(backend: Backend, library: Library, hardware: Hardware) -> Checkup:
    diagnosis = builds_of(backend).diagnose(library)
    found = diagnosis.found
    subject = backend.name, library.build, library.module, found.version
    if hardware.device != "cpu" and (reason := _wrong_card(backend, hardware)):
        cause, fix = f"it cannot run on {hardware}: {reason}", "none, so do not install it; other backends can run"
        return Checkup(*subject, "absent" if diagnosis.state == "absent" else "cannot run here", cause, fix)
    if diagnosis.state != "present":
        return Checkup(*subject, diagnosis.state, diagnosis.cause, diagnosis.fix)
    known, tried = builds_of(backend).findings(found).faults, _tried(backend, found, hardware)
    faults = {str(probe): known.get(str(probe)) for probes in tried.values() for probe in probes}
    launched = sum(not fault for fault in faults.values())
    if faults and not launched:
        cause = f"it imports, but no kernel runs: {next(iter(faults.values()))}"
        return Checkup(*subject, "broken", cause, library.fix(broken=True))
    missing = {name: fault for name, probes in tried.items() for probe in probes if (fault := faults[str(probe)])}
    in_use = not builds_of(backend).problems(with_fix=False) and builds_of(backend).presume() == found
    fix = f"none is needed, as select avoids what is missing; to have it, {library.fix(broken=True)}" if missing else ""
    cause, kernel = "", builds_of(backend).kernel_name(hardware) if in_use else None
    if in_use and (trial := builds_of(backend).trial(hardware)) and trial.fault:
        cause, fix = trial.fault, "; ".join(filter(None, [trial.kernels.fix, fix]))
    return Checkup(*subject, "working", cause, fix, in_use, launched, missing, kernel)


def _wrong_card(backend: Backend, hardware: Hardware) -> str | None:
    card = {"device": hardware.device, "arch": hardware.arch}
    if any(not region.misses(card) for region in backend.regions):
        return None
    return objections(backend.regions, card | {"phase": "prefill"})[0]
