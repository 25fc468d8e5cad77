"""Everything that attnlib raises."""


class AttnlibError(Exception):
    """The base of every error that attnlib raises on purpose."""


class InvalidInputError(AttnlibError, ValueError):
    """An argument that no backend could accept. The message names the field."""


class UnsupportedError(AttnlibError, ValueError):
    """A valid request that lies outside the backend's declared regions."""


class NoBackendError(AttnlibError):
    """No backend can do the job. The message lists every reason for every backend."""


class BackendUnavailableError(AttnlibError):
    """The backend's library is absent, too old, broken, or was built without the kernel."""


class UnknownBackendError(BackendUnavailableError, InvalidInputError):
    """No backend has this name."""


def summarise(error: BaseException) -> str:
    """A foreign error on one line, with the errors that caused it: libraries often bury the loader's message."""
    chain: dict[int, BaseException] = {}
    link: BaseException | None = error
    while link is not None and id(link) not in chain:
        chain[id(link)] = link
        link = link.__cause__ or link.__context__
    return "; caused by ".join(" ".join(f"{type(each).__name__}: {each}".split()) for each in chain.values())
