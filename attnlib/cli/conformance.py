"""`attnlib conformance`: check backends against the definition of attention."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import attnlib
from attnlib import registry
from attnlib._files import check_writable, write_report
from attnlib.base import checks
from attnlib.cli.shared import Device
from attnlib.conformance.isolation import check_isolated
from attnlib.conformance.records import saved_folder
from attnlib.conformance.reporting.report import Report
from attnlib.conformance.settings import CheckSettings
from attnlib.hardware import require_present
from attnlib.selection.profiles import AUTO

_NARROWING = "Narrowing (repeat an option, or separate values with commas)"
Several = Annotated[list[str] | None, Option(rich_help_panel=_NARROWING, show_default=False)]


def conformance(
    backend: Annotated[
        list[str] | None,
        Option(help="A name, auto, module:attribute or file.py:attribute. By default, every one that runs here."),
    ] = None,
    budget: Annotated[float | None, Option(help="Seconds for each backend and shard. By default, 10.")] = None,
    seed: Annotated[int, Option(help="The first shard's seed.")] = 0,
    cases: Annotated[int | None, Option(help="Run this many cases, however long they take.")] = None,
    shards: Annotated[int, Option(help="Processes for each backend, on successive seeds.")] = 1,
    jobs: Annotated[int, Option(help="Processes at a time.")] = 1,
    device: Device = None,
    shapes: Annotated[int | None, Option(help="The most shapes that a process compiles.")] = None,
    timeout: Annotated[float, Option(help="Seconds after which one case, compilation included, is a hang.")] = 120,
    json: Annotated[Path | None, Option(help="Write the report as JSON here; - is standard output.")] = None,
    junit: Annotated[Path | None, Option(help="Write the report as JUnit XML here.")] = None,
    save: Annotated[bool, Option("--save", help="Keep the report, for the matrix to show as verified.")] = False,
    phase: Several = None,
    dtype: Several = None,
    kv_dtype: Several = None,
    head_dim: Several = None,
    page_size: Several = None,
    group_size: Several = None,
    feature: Annotated[
        list[str] | None,
        Option(help="Only shapes with one of these, such as latent or top_k.", rich_help_panel=_NARROWING),
    ] = None,
    max_len: Annotated[int | None, Option(help="The longest sequence.", rich_help_panel=_NARROWING)] = None,
    max_score: Annotated[int, Option(help="The largest offset of scores.", rich_help_panel=_NARROWING)] = 100_000,
) -> None:
    """Check backends against the definition of attention, each in its own process."""
    narrowing = {"phase": phase, "dtype": dtype, "kv_dtype": kv_dtype, "feature": feature}
    narrowing |= {"head_dim": head_dim, "page_size": page_size, "group_size": group_size}
    only = {name: [_value(name, word) for word in _words(given)] for name, given in narrowing.items() if given}
    limits: dict[str, Any] = {"shapes": shapes, "max_len": max_len, "max_score": max_score}
    settings = CheckSettings(budget=budget, cases=cases, seed=seed, device=device, only=only, **limits)
    if device:
        require_present(device)
    for path in (json, junit):
        if path and str(path) != "-":
            check_writable(path.expanduser())
    names = dict.fromkeys(_words(backend or []))
    for name in names:
        if ":" not in name and name.lower() != AUTO:
            registry.resolve(name)
    targets = list(names) or [name for name in attnlib.backend_names() if name != "reference"]

    counts = {"shards": checks.count("shards", shards), "workers": checks.count("jobs", jobs)}
    report = check_isolated(targets, settings, timeout=checks.positive("timeout", timeout), **counts)
    for run in report.runs:
        run.optional = not names
    typer.echo(report, err="-" in (str(json), str(junit)))
    files = [(path, text) for path, text in ((json, report.json()), (junit, report.junit())) if path]
    for run in report.runs if save else ():
        if run.status != "not run":  # other seeds add to a report, and the same seed replaces it
            label = f"{run.backend} {run.gpu}" + f" seed {seed}" * bool(seed)
            name = re.sub(r"[^\w.]+", "-", label).strip("-").lower()
            files.append((saved_folder() / f"{name}.json", Report([run], report.environment).json()))
    for path, text in files:
        if str(path) == "-":
            typer.echo(text, nl=False)
        else:
            write_report(path.expanduser(), text)
    if not report.passed:
        raise typer.Exit(1)


def _words(given: list[str]) -> list[str]:
    return [word.strip() for each in given for word in ([each] if ".py:" in each else each.split(",")) if word.strip()]


def _value(field: str, word: str) -> int | str | None:
    if field == "feature":
        return word.lower().replace("-", "_")
    if word.lower() == "none":
        return None
    if field.endswith("dtype"):
        return checks.dtype_name(field, word, checks.FLOAT_DTYPES if field == "dtype" else checks.FP8_DTYPES)
    return int(word) if word.isdecimal() else word.lower()
