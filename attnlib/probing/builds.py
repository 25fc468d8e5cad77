"""Which build of a backend's library is used, and what is wrong with the others."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch

from attnlib.base import checks, discovery
from attnlib.errors import BackendUnavailableError, summarise
from attnlib.hardware import Hardware, hardware_of
from attnlib.kernel import BackendHooks
from attnlib.libraries import Installed, Library
from attnlib.probing.cache import IMPORT, ProbeCache
from attnlib.probing.probe import Probe
from attnlib.probing.tuning import PORTABLE, TUNED, Trial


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


class Builds:
    """All that this process knows of one backend's builds, and which of them it uses."""

    def __init__(self, backend: BackendHooks) -> None:
        self.backend = backend
        self.refusals: dict[tuple[Any, ...], list[str]] = {}
        """The reasons against each request that was put to the build in use."""
        self.in_probe: bool | None = None
        """In a probe's child, which starts no trial of its own: whether to run tuned kernels that are in doubt."""
        self._confirmed = False
        self._in_use: Installed | None = None
        self._found: dict[Library, Installed | None] = {}
        self._findings: dict[Installed, ProbeCache] = {}
        self._import_faults: dict[Installed, str | None] = {}
        self._trials: dict[tuple[Installed, Hardware], Trial | None] = {}

    def findings(self, found: Installed) -> ProbeCache:
        return self._findings.get(found) or self._findings.setdefault(found, ProbeCache(self.backend, found))

    def diagnose(self, library: Library) -> Diagnosis:
        """What is known of one build, without importing it or starting a process."""
        if library not in self._found:
            self._found[library] = None if library.location() is None else Installed(library, library.version())
        found = self._found[library]
        if found is None:
            return Diagnosis(Installed(library, None), "absent")
        if library.too_old(found.version):
            return Diagnosis(found, "too old", f"attnlib needs {library.minimum} or later")
        fault = self.findings(found).faults.get(IMPORT)
        return Diagnosis(found, "broken", fault) if fault else Diagnosis(found, "present")

    def diagnoses(self) -> list[Diagnosis]:
        """Of every build or, where `ATTNLIB_<NAME>_BUILD` names one, of that alone."""
        variable = f"ATTNLIB_{self.backend.name.upper()}_BUILD"
        builds = {library.build: library for library in self.backend.libraries}
        if wanted := os.environ.get(variable, "").strip().lower():
            return [self.diagnose(builds[checks.one_of(variable, wanted, builds)])]
        return [self.diagnose(library) for library in self.backend.libraries]

    def problems(self, *, with_fix: bool) -> list[str]:
        """Why no build can be used; empty if one can. Faulty builds are reported in preference to absent ones."""
        known = self.diagnoses()
        if self._confirmed or any(each.state == "present" for each in known):
            return []
        reported = [each for each in known if each.state != "absent"] or known
        return [*map(str, reported), *(f"Fix: {each.fix}" for each in reported[-1:] if with_fix)]

    def presume(self) -> Installed | None:
        """The build that will be used unless it proves broken; `None` if the backend needs no library."""
        if self._confirmed or not self.backend.libraries:
            return self._in_use
        for diagnosis in self.diagnoses():
            if diagnosis.state == "present":
                return diagnosis.found
        raise BackendUnavailableError(". ".join(self.problems(with_fix=True)))

    def confirm(self) -> Installed | None:
        """The first build that is known to import."""
        if not self._confirmed:
            while (found := self.presume()) and IMPORT not in self.findings(found).faults:
                self.examine(found)
            self.use(found)
        return self._in_use

    def use(self, found: Installed | None) -> None:
        self._in_use, self._confirmed = found, True
        self.refusals.clear()

    def forget(self) -> None:
        """Choose the build afresh, because the one in use may be broken."""
        self._confirmed, self._in_use = False, None
        self.refusals.clear()

    def examine(self, found: Installed, probes: Sequence[Probe] = ()) -> None:
        """Learn whether a build imports and, if it is a third party's, whether it has these kernels."""
        known = self.findings(found)
        # A module that this process has already imported needs no child to show that it imports.
        imported = found.library.module in sys.modules and not found.library.has_stand_in()
        if self.backend.third_party and self._registered() and (probes or not imported):
            known.examine(probes)
        elif IMPORT not in known.faults:
            known.faults[IMPORT] = self._import(found)
        if known.faults[IMPORT]:
            self.forget()

    def activate(self) -> None:
        """Import the build into this process, where it may still clash with something that a child did not have."""
        while (found := self.confirm()) and (fault := self._import(found)):
            self.findings(found).faults[IMPORT] = fault
            self.forget()

    def trial(self, hardware: Hardware) -> Trial | None:
        """That of the tuned kernels, where this card has some and they were not tested on the build."""
        kernels, found = self.backend._tuned_kernels, None
        if not (kernels and kernels.arch == hardware.arch and hardware.present):
            return None
        with suppress(BackendUnavailableError):
            found = self.presume()
        if found is None:
            return None
        if (found, hardware) not in self._trials:
            tested = kernels.tested_on(found.version)
            self._trials[found, hardware] = None if tested else Trial(self.backend, kernels, found, hardware)
        return self._trials[found, hardware]

    def tuned(self, device: torch.device) -> bool:
        """False if tuned kernels must give way to portable ones. It runs their trial if need be, and warns."""
        hardware = hardware_of(device)
        if (trial := self.trial(hardware)) is None:
            return True
        if self.in_probe is not None:
            return self.in_probe
        if not self.backend.obstacle(hardware):  # or its fault would be remembered as theirs
            trial.run(device)
        trial.warn()
        return not trial.fault

    def kernel_name(self, hardware: Hardware) -> str | None:
        """Which kernels serve, by what is known so far; `None` where the backend has only one kind for this card."""
        if not (self.backend._tuned_kernels and self.backend._tuned_kernels.arch == hardware.arch):
            return None
        return PORTABLE if (trial := self.trial(hardware)) and trial.fault else TUNED

    def _registered(self) -> bool:
        """Whether a child process could find this very backend by its name."""
        name = self.backend.name
        return name in discovery.backend_names() and discovery.load(name) is self.backend

    def _import(self, found: Installed) -> str | None:
        if found not in self._import_faults:
            try:
                self.backend.load(found.library)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self._import_faults[found] = summarise(error)
        return self._import_faults.setdefault(found, None)
