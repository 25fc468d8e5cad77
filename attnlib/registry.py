"""Backends by name."""

from contextlib import suppress

from attnlib.backend import Backend
from attnlib.base import discovery
from attnlib.base.discovery import backend_names, resolve
from attnlib.errors import BackendUnavailableError
from attnlib.hardware import hardware_of, resolve_device
from attnlib.runtime.support import builds_of

__all__ = ["backend_names", "declared", "get_backend", "loadable", "resolve"]


def declared(name: str) -> Backend:
    """A backend for its declarations, whether or not its library works."""
    backend = discovery.load(name)
    if not isinstance(backend, Backend):
        target = discovery.plugins()[name].value
        raise BackendUnavailableError(f"the plug-in {target} is a {type(backend).__name__}, not a Backend")
    return backend


def loadable() -> dict[str, Backend]:
    """Every backend by name, except the plug-ins that are broken."""
    backends = {}
    for name in backend_names():
        with suppress(BackendUnavailableError):
            backends[name] = declared(name)
    return backends


def get_backend(name: str) -> Backend:
    """A backend by name, or `BackendUnavailableError` with the real cause."""
    names, problems = resolve(name), []
    if len(names) > 1:
        arch = {"arch": hardware_of(resolve_device(None)).arch}
        names = tuple(sorted(names, key=lambda each: all(region.misses(arch) for region in declared(each).regions)))
    for each in names:
        try:
            backend = declared(each)
            builds_of(backend).activate()
        except BackendUnavailableError as error:
            problems.append(f"{each} is unavailable: {error}")
        else:
            return backend
    raise BackendUnavailableError("\n".join(problems))
