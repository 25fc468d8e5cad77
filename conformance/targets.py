"""Finding a backend from its name, and writing the script that finds it again."""

import runpy
import sys
from pathlib import Path
from pkgutil import resolve_name
from textwrap import fill

import torch

import attnlib
from attnlib import Backend, BackendUnavailableError, InvalidInputError
from attnlib.conformance.cases import Case
from attnlib.errors import summarise
from attnlib.hardware import hardware_of, resolve_device


def load(target: Backend | str) -> Backend:
    """A backend from itself, its registered name, `module:attribute` or `file.py:attribute`."""
    if isinstance(target, Backend):
        return target
    if not isinstance(target, str):
        raise InvalidInputError(f"backend must be a Backend or a name, not {type(target).__name__}; see attnlib.wrap")
    if ":" not in target:
        return attnlib.get_backend(target)
    source, name = target.rsplit(":", 1)
    try:
        if source.endswith(".py"):
            path = Path(source).expanduser()
            sys.path.insert(0, str(path.resolve().parent))  # as Python does for a script, which may import its siblings
            found = runpy.run_path(str(path))[name]
        else:
            found = resolve_name(target)
    except Exception as error:
        raise BackendUnavailableError(f"cannot load {target}: {summarise(error)}") from error
    if not isinstance(found, Backend):
        raise InvalidInputError(f"{target} is a {type(found).__name__}, not a Backend; see attnlib.wrap")
    return found


def device_for(backend: Backend, device: torch.device | str | None) -> torch.device:
    """The device asked for, or else the GPU, unless the backend runs only on a CPU."""
    found = resolve_device(device)
    if not hardware_of(found).present:
        raise InvalidInputError(f"device {found} is not in this machine, or this torch cannot use it")
    if device is None and all(region.misses({"device": found.type}) for region in backend.regions):
        return torch.device("cpu")
    return found


def address(target: Backend | str) -> str | None:
    """A name by which another process could `load` the backend, if it has one."""
    if isinstance(target, str):
        return target
    if target.name in attnlib.backend_names() and type(target).__module__.startswith("attnlib.backends."):
        return target.name
    for module_name, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        for name in (name for name, value in list(members.items()) if value is target):
            if isinstance(file := members.get("__file__"), str):
                return f"{module_name if '.' in module_name else file}:{name}"
    return None


def script(where: str | None, case: Case, device: torch.device | str | None) -> str:
    backend = repr(where) if where else "backend"
    lines = ["from attnlib.conformance import Case, reproduce", ""]
    lines += [] if where else ["# The backend was not a module-level variable: make it here, as `backend`."]
    lines.append(fill(f"case = {case!r}", 116, subsequent_indent=" " * 12, break_on_hyphens=False))
    return "\n".join([*lines, f"reproduce({backend}, case{f', device={str(device)!r}' if device else ''})", ""])
