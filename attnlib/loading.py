"""Which build of a backend's library is used, and what is wrong with the others."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from attnlib import checks, findings
from attnlib.backend import Backend
from attnlib.errors import BackendUnavailableError, summarise
from attnlib.findings import IMPORT
from attnlib.libraries import Installed, Library
from attnlib.probes import Probe


@dataclass(frozen=True)
class Diagnosis:
    found: Installed
    state: Literal["absent", "too old", "broken", "present"]
    """`"present"` means that nothing is known against it."""
    cause: str = ""

    @property
    def fix(self) -> str:
        return "" if self.state == "present" else self.found.library.fix(broken=self.state == "broken")

    def __str__(self) -> str:
        if self.state == "absent":
            return f"{self.found.library.module} is not installed"
        return f"{self.found} is {self.state}: {self.cause}"


def diagnose(backend: Backend, library: Library) -> Diagnosis:
    """What is known of one build, without importing it or starting a process."""
    found = _find(library)
    if found is None:
        return Diagnosis(Installed(library, None), "absent")
    if library.too_old(found.version):
        return Diagnosis(found, "too old", f"attnlib needs {library.minimum} or later")
    fault = findings.of(backend, found).faults.get(IMPORT)
    return Diagnosis(found, "broken", fault) if fault else Diagnosis(found, "present")


def diagnoses(backend: Backend) -> list[Diagnosis]:
    """Of every build or, where `ATTNLIB_<NAME>_BUILD` names one, of that alone."""
    variable = f"ATTNLIB_{backend.name.upper()}_BUILD"
    builds = {library.build: library for library in backend.libraries}
    if wanted := os.environ.get(variable, "").strip().lower():
        return [diagnose(backend, builds[checks.one_of(variable, wanted, builds)])]
    return [diagnose(backend, library) for library in backend.libraries]


def presume(backend: Backend) -> Installed | None:
    """The build that will be used unless it proves broken; `None` if the backend needs no library."""
    if "installed" in vars(backend) or not backend.libraries:
        return vars(backend).get("installed")
    for diagnosis in diagnoses(backend):
        if diagnosis.state == "present":
            return diagnosis.found
    raise BackendUnavailableError(". ".join(problems(backend, with_fix=True)))


def problems(backend: Backend, *, with_fix: bool) -> list[str]:
    """Why no build can be used; empty if one can. A build that is there but faulty says more than an absent one."""
    known = diagnoses(backend)
    if "installed" in vars(backend) or any(each.state == "present" for each in known):
        return []
    telling = [each for each in known if each.state != "absent"] or known
    return [*map(str, telling), *(f"Fix: {each.fix}" for each in telling[-1:] if with_fix)]


def confirm(backend: Backend) -> Installed | None:
    """The first build that is known to import."""
    while (found := presume(backend)) and IMPORT not in findings.of(backend, found).faults:
        examine(backend, found)
    return found


def examine(backend: Backend, found: Installed, probes: Sequence[Probe] = ()) -> None:
    """Learn whether a build imports and, if it is a third party's, whether it has these kernels."""
    from attnlib import registry

    known = findings.of(backend, found)
    # A child finds its backend by name. A module that this process has imported cannot end it any more.
    apart = backend.third_party and backend.name in registry.backend_names()
    if apart and registry.declared(backend.name) is backend and (probes or found.library.module not in sys.modules):
        known.examine(probes)
    elif IMPORT not in known.faults:
        known.faults[IMPORT] = _import(backend, found)
    if known.faults[IMPORT]:
        backend._forget_build()


def activate(backend: Backend) -> None:
    """Import the build into this process, where it may still clash with something that a child did not have."""
    while (found := backend.installed) and (fault := _import(backend, found)):
        findings.of(backend, found).faults[IMPORT] = fault
        backend._forget_build()


@cache
def _find(library: Library) -> Installed | None:
    return None if library.location() is None else Installed(library, library.version())


@cache
def _import(backend: Backend, found: Installed) -> str | None:
    try:
        backend.load(found.library)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return summarise(error)
    return None
