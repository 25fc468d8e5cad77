"""`attnlib doctor`."""

from dataclasses import asdict
from itertools import groupby
from typing import Annotated

import typer
from rich.console import Console

from attnlib import explain, registry
from attnlib.cli.shared import AsJson, print_json
from attnlib.diagnostics.doctor import VERSION, Checkup, environment, examine
from attnlib.errors import AttnlibError, BackendUnavailableError
from attnlib.libraries import NO_CUDA


def doctor(
    require: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Exit non-zero unless this backend works. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether each kernel library is absent, broken, too old or working, and how to mend it."""
    required = {name: registry.resolve(name) for name in require or ()}
    with Console(stderr=True).status("Trying each library in a process of its own"):
        checkups = examine()
    if as_json:
        print_json(VERSION, indent=2, environment=environment(), libraries=[*map(asdict, checkups)])
    else:
        print("\n".join(f"{name}: {value}" for name, value in environment().items()))
        for checkup in checkups:
            print("\n" + "\n  ".join(_lines(checkup)))
        if any(checkup.fix.startswith(NO_CUDA) for checkup in checkups):
            print(f"\nTo run a GPU's libraries: {NO_CUDA}.")
        print(f"\nFor a usual layer, {_choice()}.")
    for name, backends in required.items():
        own = [each for each in checkups if each.backend in backends]
        if own and not any(each.in_use for each in own):
            states = ", ".join(f"{each.library} is {each.state}" for each in own).replace("is cannot", "cannot")
            raise BackendUnavailableError(f"{name} is required, but does not work: {states}")


def _choice() -> str:
    try:
        return f"select chooses {explain().chosen or 'no backend; `attnlib select` says why'}"
    except AttnlibError as error:  # such as a misspelt ATTNLIB_BACKEND
        return f"select fails: {error}"


def _lines(checkup: Checkup) -> list[str]:
    library = " ".join(filter(None, [checkup.library, checkup.version]))
    lines = [f"{checkup.backend} ({library}): {checkup.state}" + ", in use" * (checkup.in_use and checkup.launched > 0)]
    if checkup.state == "working":
        lines.append(
            f"{checkup.launched} trial launches passed" if checkup.launched else "it imports; no kernel was tried"
        )
    if checkup.kernel:
        lines.append(f"its {checkup.kernel} kernels serve this card")
    for fault, group in groupby(sorted(checkup.missing, key=checkup.missing.__getitem__), checkup.missing.get):
        lines.append(f"missing {'; '.join(group)}: {fault}")
    notes = {"cause": checkup.cause, "fix": checkup.fix.removeprefix(f"{NO_CUDA}; then ")}
    return lines + [f"{label}: {text}" for label, text in notes.items() if text]
