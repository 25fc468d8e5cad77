"""Importing a backend's library."""

from attnlib.backend import Backend
from attnlib.errors import BackendUnavailableError, summarise
from attnlib.libraries import Installed


def load(backend: Backend) -> Installed:
    problems = []
    for library in backend.libraries:
        if library.location() is None:
            problems.append(f"{library.module} is not installed ({library.install})")
            continue
        try:
            backend.load(library)
        except Exception as error:
            problems.append(f"{library.module} is broken: {summarise(error)}")
        else:
            return Installed(library, library.version())
    raise BackendUnavailableError("; ".join(problems))
