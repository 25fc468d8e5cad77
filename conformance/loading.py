"""Finding a backend from its name."""

import ast
import sys
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType

import torch

import attnlib
from attnlib import Backend, BackendUnavailableError, InvalidInputError
from attnlib.errors import summarise
from attnlib.hardware import require_present, resolve_device
from attnlib.selection import router
from attnlib.selection.profiles import AUTO


def load(target: Backend | str, device: torch.device | str | None = None) -> Backend:
    """A backend from itself, its registered name, `auto`, `module:attribute` or `file.py:attribute`."""
    if isinstance(target, Backend):
        return target
    if not isinstance(target, str):
        raise InvalidInputError(f"backend must be a Backend or a name, not {type(target).__name__}; see attnlib.wrap")
    if ":" not in target:
        return router.everything(device) if target.lower() == AUTO else attnlib.get_backend(target)
    source, name = target.rsplit(":", 1)
    try:
        found = _from_file(Path(source).expanduser(), name) if source.endswith(".py") else resolve_name(target)
    except Exception as error:
        raise BackendUnavailableError(f"cannot load {target}: {summarise(error)}") from error
    if not isinstance(found, Backend):
        raise InvalidInputError(f"{target} is a {type(found).__name__}, not a Backend; see attnlib.wrap")
    return found


def _from_file(path: Path, name: str) -> object:
    code = compile(prelude(path, name), path, "exec")
    module = ModuleType(f"_conformance_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and Triton look a definition's module up
    sys.path.insert(0, str(path.resolve().parent))  # as Python does for a script, which may import its siblings
    exec(code, vars(module))
    return getattr(module, name)


def prelude(path: Path, name: str) -> ast.Module:
    """A file as far as the statement that checks the backend `name`, which loading it must not repeat."""
    tree = ast.parse(path.read_bytes(), path)
    for index, statement in enumerate(tree.body):
        words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(statement)}
        if {"check", name} <= words and not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            del tree.body[index:]
            break
    return tree


def device_for(backend: Backend, device: torch.device | str | None) -> torch.device:
    """The device asked for, or else the GPU, unless the backend runs only on a CPU."""
    found = resolve_device(device)
    require_present(found)
    if device is None and all(region.misses({"device": found.type}) for region in backend.regions):
        return torch.device("cpu")
    return found
