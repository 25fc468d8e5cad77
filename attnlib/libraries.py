"""The libraries behind backends: finding one without importing it, and saying why one does not load."""

import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Library:
    """One build of a kernel library."""

    module: str
    """What the backend imports."""
    distribution: str
    """The package whose version it has."""
    minimum: str
    install: str
    """A shell command that installs it against the torch that is already there."""
    build: str = "upstream"

    def location(self) -> Path | None:
        """The module's file or folder, or `None` if it is absent. Imports nothing, not even a parent package."""
        top, *rest = self.module.split(".")
        spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
        for name in rest:
            spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        if spec is None:
            return None
        return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))

    def version(self) -> str | None:
        """`None` for a library that is on the path without its metadata, as in a source checkout."""
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None


@dataclass(frozen=True)
class Installed:
    """The build that a backend uses in this process."""

    library: Library
    version: str | None

    def __str__(self) -> str:
        return f"{self.library.module} {self.version or '(version unknown)'}"
