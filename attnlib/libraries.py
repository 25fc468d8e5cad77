"""The libraries behind backends, and how to find one without importing it."""

import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import torch
from packaging.version import InvalidVersion, Version

NO_CUDA = f"torch {torch.__version__} has no CUDA, so install a CUDA build of it first"


@dataclass(frozen=True, kw_only=True)
class Library:
    """One build of a kernel library."""

    module: str
    """What the backend imports."""
    distribution: str
    """The package whose version it has."""
    minimum: str
    install: str
    """How to get it. `{torch}`, `{cuda}` and `{python}` stand for the versions in use."""
    repair: str = ""
    """What to do when it is there but does not load, if not the same as `install`."""
    build: str = "upstream"
    needs_gpu: bool = True

    def fix(self, broken: bool) -> str:
        versions = {"torch": torch.__version__.partition("+")[0], "python": ".".join(map(str, sys.version_info[:2]))}
        text = ((broken and self.repair) or self.install).format(**versions, cuda=torch.version.cuda or "of that build")
        if self.needs_gpu and not (torch.version.cuda or torch.version.hip):
            return f"{NO_CUDA}; then {text}"
        return text

    def too_old(self, version: str | None) -> bool:
        """A pre-release counts as its release, unless the minimum is itself one."""
        try:
            found, minimum = Version(version or ""), Version(self.minimum)
            return (found if minimum.is_prerelease else Version(found.base_version)) < minimum
        except InvalidVersion:
            return False

    def has_stand_in(self) -> bool:
        """Whether importing it would give one of `attnlib.compat`'s modules, which is never the library."""
        return _is_stand_in(self.module)

    def location(self) -> Path | None:
        """The module's file or folder, or `None` if it is absent. Imports nothing, not even a parent package."""
        top, *rest = self.module.split(".")
        if _is_stand_in(top):
            spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
        else:
            spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
        for name in rest:
            spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        if spec is None or (spec.origin is None and not self.version()):  # FA4 leaves a bare folder `flash_attn`
            return None
        return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))

    def version(self) -> str | None:
        """`None` for a library that is on the path without its metadata, as in a source checkout."""
        found = metadata.distributions(name=self.distribution)
        return next((each.version for each in found if each.read_text("INSTALLER") != "attnlib"), None)


def _is_stand_in(module: str) -> bool:
    return getattr(sys.modules.get(module), "__name__", "").startswith("attnlib.compat.")


@dataclass(frozen=True)
class Installed:
    """The build that a backend uses in this process."""

    library: Library
    version: str | None

    def __str__(self) -> str:
        return f"{self.library.module} {self.version or '(version unknown)'}"
