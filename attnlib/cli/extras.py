"""The check that a command's extra is installed."""

from importlib.util import find_spec

from attnlib.errors import AttnlibError

_MODULES = {
    "benchmarks": ("matplotlib",),
    "engine": ("transformers",),
    "server": ("transformers", "llguidance", "fastapi", "uvicorn", "prometheus_client"),
}


def require_extra(command: str, extra: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        raise AttnlibError(f"{command} needs the {extra} extra: pip install 'attnlib[{extra}]'")
