"""Whether a backend's tuned kernels work with a release of its library that they were not tested on."""

import logging

import torch

from attnlib.hardware import Hardware
from attnlib.kernel import BackendHooks, TunedKernels
from attnlib.libraries import Installed
from attnlib.probing.cache import ProbeCache
from attnlib.probing.probe import Probe
from attnlib.spec import Spec

TUNED, PORTABLE = "tuned", "portable"


class Trial:
    """One build's tuned kernels on one kind of card. They are presumed to work until `run` finds otherwise."""

    def __init__(self, backend: BackendHooks, kernels: TunedKernels, found: Installed, hardware: Hardware) -> None:
        self.kernels, self._found, self._hardware = kernels, found, hardware
        self._findings = ProbeCache(backend, found, tuned_for=hardware.name)
        self._warned = False

    @property
    def fault(self) -> str | None:
        """What went wrong, as a sentence for the warning and the doctor."""
        cause = next(filter(None, self._findings.faults.values()), None)
        return cause and (
            f"the tuned kernels failed their trial with {self._found}, which they were not tested on, so slower, "
            f"portable ones serve the {self._hardware.name}: {cause}"
        )

    def run(self, device: torch.device, *, afresh: bool = False) -> None:
        """Launch them in a child process, unless the result is known."""
        probes = [Probe(Spec(device=device, **fields), "decode") for fields in self.kernels.trials]
        self._findings.examine(probes, afresh=afresh)

    def warn(self) -> None:
        """Of a known fault, once in a process."""
        if self.fault and not self._warned:
            self._warned = True
            logging.getLogger("attnlib").warning("attnlib: %s. Fix: %s", self.fault, self.kernels.fix)
