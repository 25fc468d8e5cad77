"""The program that reproduces a failure in another process."""

import ast
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from textwrap import fill
from typing import Any

import torch

import attnlib
from attnlib import Backend
from attnlib.conformance.case import Case


def script(target: Backend | str, case: Case, device: torch.device | str | None) -> str:
    lines = ["from attnlib.conformance import Case, reproduce", "", *_backend(target), _wrapped(f"case = {case!r}")]
    return "\n".join([*lines, f"reproduce(backend, case{f', device={str(device)!r}' if device else ''})", ""])


def _backend(target: Backend | str) -> list[str]:
    """Statements that bind `backend`."""
    if isinstance(target, str):
        return [f"backend = {target!r}"]
    if address := _address(target):
        return [f"backend = {address!r}"]
    return _wrapping(target) or ["backend = ...  # make it here: neither it nor its functions can be imported"]


def _address(backend: Backend) -> str | None:
    if backend.name in attnlib.backend_names() and type(backend).__module__.startswith("attnlib.backends."):
        return backend.name
    for module_name, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        for name in (name for name, value in list(members.items()) if value is backend):
            if "." in module_name:
                return f"{module_name}:{name}"
            if (path := _source(module)) and _binds(path, name):
                return f"{path}:{name}"
    return None


def _binds(path: Path, name: str) -> bool:
    """Whether importing the file defines the name. One under `if __name__ == "__main__"` does not count."""
    statements = (each for each in ast.parse(path.read_bytes(), path).body if not isinstance(each, ast.If))
    names = (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Name))
    return any(node.id == name and isinstance(node.ctx, ast.Store) for node in names)


def _wrapping(backend: Backend) -> list[str] | None:
    """The call of `attnlib.wrap` that makes the backend again, if it came from one with module-level functions."""
    functions: Mapping[str, Callable[..., Any]] = getattr(backend, "functions", {})
    imports, arguments = ["import sys", "import attnlib", "import torch"], [repr(backend.name)]
    for phase, function in functions.items():
        module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
        if module is None or getattr(module, name, None) is not function or not (path := _source(module)):
            return None
        parts = [path.stem] if module.__name__ == "__main__" else module.__name__.split(".")
        root = path.parents[len(parts) - (path.name != "__init__.py")]
        imports += [f"sys.path.insert(0, {str(root)!r})", f"from {'.'.join(parts)} import {name} as {phase}"]
        arguments.append(f"{phase}={phase}")
    if not functions:
        return None
    region = backend.regions[0]
    declared = ((each.name, getattr(region, each.name), each.default) for each in fields(region))
    arguments += [f"{name}={value!r}" for name, value, default in declared if value != default and name != "phase"]
    return [*dict.fromkeys(imports), _wrapped(f"backend = attnlib.wrap({', '.join(arguments)})")]


def _source(module: object) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if isinstance(file, str) and file.endswith(".py") and Path(file).is_file() else None


def _wrapped(statement: str) -> str:
    return fill(statement, 116, subsequent_indent=" " * 8, break_on_hyphens=False, break_long_words=False)
