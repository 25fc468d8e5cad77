"""What child processes found out about one build of a library, kept until that build or its surroundings change."""

import hashlib
import json
import os
import sys
import sysconfig
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from attnlib._files import cache_folder, write_atomically
from attnlib._process import START_SECONDS, Child, ChildHung, ChildLost
from attnlib.base.version import __version__
from attnlib.errors import InvalidInputError
from attnlib.kernel import BackendHooks
from attnlib.libraries import Installed
from attnlib.probing.child import serve
from attnlib.probing.probe import Probe

IMPORT = "import"
TIMEOUT = "ATTNLIB_PROBE_TIMEOUT"

_VERSION = 1
_STEP_SECONDS, _COMPILE_SECONDS = 60.0, 900.0
# These faults may be transient, so they are remembered for ten minutes only.
_TRANSIENT, _TRANSIENT_SECONDS = ("did not finish", "out of memory", "busy or unavailable", "SIGKILL", "not start"), 600


class ProbeCache:
    """Maps `IMPORT`, and each probe's text, to what went wrong, or to `None`.

    With `tuned_for`, a card's name, the probes run the backend's tuned kernels. Those findings have a file of their
    own, so that they never count against the library, and the first fault settles them.
    """

    def __init__(self, backend: BackendHooks, installed: Installed, tuned_for: str = "") -> None:
        self.backend, self.installed, self.path = backend, installed, _path(backend, installed, tuned_for)
        self._tuned = bool(tuned_for)
        self.faults = {step: entry["fault"] for step, entry in self._stored().items()}

    def examine(self, probes: Sequence[Probe] = (), *, afresh: bool = False) -> None:
        """Find out what is not known yet, or with `afresh`, forget everything first."""
        if afresh:
            self.faults.clear()
            with suppress(OSError):
                self.path.unlink()
        else:  # another process may have found out since
            self.faults = {step: entry["fault"] for step, entry in self._stored().items()} | self.faults
        while not (any(self.faults.values()) if self._tuned else self.faults.get(IMPORT)):
            unknown = [probe for probe in dict.fromkeys(probes) if str(probe) not in self.faults]
            if IMPORT in self.faults and not unknown:
                return
            found = dict(zip([IMPORT, *map(str, unknown)], self._ask_child(unknown), strict=False))
            self.faults |= found
            self._store(found)

    def _ask_child(self, probes: list[Probe]) -> list[str | None]:
        """The fault of the import, then of as many probes as the child lived to try."""
        limit = _step_seconds()
        # Tuned kernels compile in seconds, and a broken barrier in one hangs.
        compiling = _COMPILE_SECONDS if self.backend.compiles_on_demand() and not self._tuned else 0
        answers: list[str | None] = []
        with closing(Child(serve, self.backend.name, self.installed, probes, self._tuned)) as child:
            try:
                for seconds in [START_SECONDS, limit, *[max(limit, compiling)] * len(probes)]:
                    if (answer := child.receive(seconds)) is False:
                        break
                    answers.append(answer)
            except ChildHung:
                answers.append(f"it did not finish in {seconds:g} s ({TIMEOUT} sets the limit)")
            except ChildLost as error:
                answers.append(str(error))
        return [f"the probing process could not start: {answers[0]}"] if answers[0] else answers[1:]

    def _stored(self) -> dict[str, Any]:
        """A file that cannot be read is only a cache, and is made again."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            document = json.loads(self.path.read_bytes())
            if document["version"] == _VERSION:
                live = (
                    (step, entry) for step, entry in document["steps"].items() if isinstance(entry["fault"], str | None)
                )
                return {step: entry for step, entry in live if entry.get("until", float("inf")) > time.time()}
        return {}

    def _store(self, found: dict[str, str | None]) -> None:
        steps = self._stored()
        for step, fault in found.items():
            transient = fault and any(words in fault for words in _TRANSIENT)
            steps[step] = {"fault": fault} | ({"until": time.time() + _TRANSIENT_SECONDS} if transient else {})
        with suppress(OSError):  # with a read-only home, each process finds out for itself
            write_atomically(self.path, json.dumps({"version": _VERSION, "steps": steps}, indent=1))


def _path(backend: BackendHooks, installed: Installed, tuned_for: str) -> Path:
    """A file whose name changes with anything that could change a finding."""
    place = installed.library.location() or Path()
    site = place.parents[installed.library.module.count(".")] if place.is_absolute() else place
    # Installing or removing any package touches its folder, and a fix is often another package.
    watched = place / "__init__.py" if place.is_dir() else place, site, Path(sysconfig.get_path("purelib"))
    times = [path.stat().st_mtime_ns for path in watched if path.exists()]
    loader = [os.environ.get(name) for name in ("LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_HOME")]
    machine = sys.executable, torch.__version__, torch.cuda.is_available(), loader, backend.compiles_on_demand()
    digest = hashlib.sha256((repr((__version__, installed, place, times, machine)) + tuned_for).encode()).hexdigest()
    return cache_folder() / "findings" / f"{backend.name}-{'tuned-' * bool(tuned_for)}{digest[:16]}.json"


def _step_seconds() -> float:
    text = os.environ.get(TIMEOUT) or str(_STEP_SECONDS)
    with suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise InvalidInputError(f"{TIMEOUT} must be a number of seconds, up to a day, not {text!r}")
