"""`attnlib bench`."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Argument, Option

from attnlib._files import check_writable, is_stream, write_report
from attnlib.base import checks
from attnlib.benchmarks.kernels import choosing, runner
from attnlib.benchmarks.reporting import compare, tables
from attnlib.benchmarks.reporting.report import BenchReport, load, merge
from attnlib.benchmarks.workloads import SUITES, suite
from attnlib.cli.shared import AsJson, Device, Dtype, KVCacheDtype, LoadFormat, print_json, require_extra
from attnlib.errors import AttnlibError, InvalidInputError
from attnlib.hardware import hardware_of, require_present, resolve_device
from attnlib.selection import profiles

app = typer.Typer(invoke_without_command=True)

Outputs = Annotated[
    list[Path] | None, Option("--output", "-o", help="A .json, .csv, .html or .md file to write. Repeatable.")
]
Names = Annotated[
    list[str] | None,
    Option("--workload", "-w", help=f"Workloads, or the suites {', '.join(SUITES)} and random-SEED."),
]
Brief = Annotated[bool, Option("--brief", help="One line per workload.")]
SaveProfile = Annotated[bool, Option("--save-profile", help="Merge the times into this GPU's profile, for select.")]
_REPORT = "A JSON report, or the name of a recorded one, such as H100."
_LONGEST = 86_400  # seconds
_Renderer = Callable[[BenchReport], str]
_RENDERERS: dict[str, _Renderer] = {".json": BenchReport.to_json, ".csv": tables.to_csv, ".md": tables.to_markdown}


@app.callback()
def bench(
    context: typer.Context,
    workload: Names = None,
    backend: Annotated[
        list[str] | None,
        Option("--backend", "-b", help="NAME, NAME:BUILD, file.py:attribute, auto, or all (the default)."),
    ] = None,
    model: Annotated[str | None, Option(help="Take the layer shapes from this Hugging Face model or folder.")] = None,
    sweep: Annotated[str | None, Option(help="decode or prefill: every --batch at every --length.")] = None,
    batch: Annotated[str | None, Option(help="A sweep's batch sizes, such as 1,8,64.")] = None,
    length: Annotated[str | None, Option(help="A sweep's lengths, such as 512,4k.")] = None,
    page_size: Annotated[int | None, Option(help="Another page size for every paged workload.")] = None,
    dtype: Annotated[str | None, Option(help="float16, bfloat16 or float32.")] = None,
    kv_dtype: Annotated[str | None, Option(help="fp8 or fp8_e5m2, for every paged workload.")] = None,
    device: Device = None,
    small: Annotated[bool | None, Option("--small/--full", help="Sizes for a CPU, where it is the default.")] = None,
    budget: Annotated[float, Option(help="Milliseconds of timing per backend and workload.")] = 60.0,
    timeout: Annotated[float, Option(help="Seconds after which a backend counts as hung.")] = runner.TIMEOUT,
    output: Outputs = None,
    save_profile: SaveProfile = False,
    brief: Brief = False,
    as_json: AsJson = False,
) -> None:
    """Check and time every backend on this machine."""
    if context.invoked_subcommand:
        given = [each for each in context.command.params if context.params[each.name or ""] not in (each.default, ())]
        if given:
            raise InvalidInputError(f"{given[0].opts[0]} came before `{context.invoked_subcommand}`; put it after")
        return
    where, paths = resolve_device(device), _paths(output)
    require_present(where)
    if max(checks.positive("--budget", budget) / 1e3, checks.positive("--timeout", timeout)) > _LONGEST:
        raise InvalidInputError("--budget and --timeout must not exceed a day")
    if model is not None:
        require_extra("--model", "engine")
    blanks = runner.blank_rows(_listed(backend) or ["all"], where)
    chosen = choosing.choose(
        where,
        _listed(workload),
        model=model,
        sweep=sweep,
        batch=batch,
        length=length,
        page_size=page_size,
        dtype=dtype,
        kv_dtype=kv_dtype,
        small=small,
    )
    report = None
    try:
        with (
            _progress(len(chosen) * len(blanks)) as advance,
            closing(runner.run(chosen, blanks, where, budget, timeout)) as rows,
        ):
            for report, current, _ in rows:
                for path in paths:
                    if path.suffix.lower() == ".json" and not is_stream(path):  # a run that is killed keeps its rows
                        write_report(path, report.to_json())
                advance(current.name)
    finally:  # and one that is interrupted shows them
        if report:
            _present(report, paths, save_profile, brief, as_json)
    if not (report and report.timed()):
        raise AttnlibError("no backend ran any of the workloads")


@app.command("report")
def show_report(
    reports: Annotated[list[str], Argument(help=f"{_REPORT} Several are merged, and later rows win.")],
    workload: Annotated[
        list[str] | None, Option("--workload", "-w", help="Keep only these workloads or suites.")
    ] = None,
    output: Outputs = None,
    save_profile: SaveProfile = False,
    brief: Brief = False,
    as_json: AsJson = False,
) -> None:
    """Show, convert or merge saved reports, or save a profile from them."""
    paths, report = _paths(output), merge([load(source) for source in reports])
    if wanted := [name.lower() for name in _listed(workload)]:
        names = {*wanted, *(each.name for name in wanted for each in suite(name))}
        report = report.only([each for each in report.results if {each.name, each.name.removesuffix("-small")} & names])
        if not report.results:
            raise InvalidInputError(f"the report holds none of {', '.join(wanted)}")
    _present(report, paths, save_profile, brief, as_json)


@app.command("compare")
def compare_reports(
    a: Annotated[str, Argument(help=_REPORT)],
    b: Annotated[str, Argument(help="The report to judge against it.")],
    tolerance: Annotated[float, Option(help="A change of this many percent or less is noise.")] = 5.0,
    check: Annotated[bool, Option("--check", help="End with status 1 if anything regressed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Set two GPUs or versions side by side, and flag regressions beyond the noise."""
    before, after = load(a), load(b)
    changes = compare.compare(before, after, tolerance and checks.positive("--tolerance", tolerance) / 100)
    if as_json:
        rows = [change._asdict() | {"a": vars(change.a), "b": vars(change.b)} for change in changes]
        print_json(profiles.VERSION, a=before.gpu, b=after.gpu, changes=rows)
    else:
        tables.show(*compare.describe(before, after, changes))
    if check and any(change.verdict == "regression" for change in changes):
        raise typer.Exit(1)


@app.command()
def engine(
    model: Annotated[
        str,
        Argument(
            help="A hub name, a folder, or the shape qwen3-0.6b, qwen2.5-3b, llama-8b, qwen3-30b-a3b "
            "or deepseek-v2-lite."
        ),
    ],
    backend: Annotated[
        list[str] | None,
        Option("--backend", "-b", help="Backends (auto by default), and the peers vllm and transformers."),
    ] = None,
    workload: Annotated[
        list[str] | None,
        Option(
            "--workload", "-w", help="batch_1, batch_32, batch_256, batch_2560, shared_128, sampling_64 or greedy_1."
        ),
    ] = None,
    repeats: Annotated[int, Option(min=1, max=100, help="Runs of each workload, on different requests.")] = 2,
    dtype: Dtype = "auto",
    kv_cache_dtype: KVCacheDtype = "auto",
    load_format: LoadFormat = "auto",
    max_model_len: Annotated[int | None, Option(min=2, help="By default, the model's.")] = None,
    gpu_memory_utilization: Annotated[float | None, Option(help="By default, each engine's own.")] = None,
    draft_tokens: Annotated[int, Option(min=0, help="Speculate so many tokens, from n-grams of 2 to 5.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Time the reference engine: throughput, time to the first token, and time per token."""
    require_extra("bench engine", "engine")
    from attnlib.benchmarks.end_to_end import engine

    hardware = hardware_of(resolve_device(None))
    names = [name.lower() for name in _listed(workload)] or (
        ["batch_32"] if hardware.device == "cpu" else ["batch_256", "batch_1"]
    )
    if unknown := [name for name in names if name not in engine.TRAFFIC]:
        raise InvalidInputError(f"unknown workload {unknown[0]}; they are {', '.join(engine.TRAFFIC)}")
    checks.one_of("--load-format", load_format, ("auto", "dummy"))
    given: dict[str, object] = {
        "dtype": dtype,
        "kv_cache_dtype": kv_cache_dtype,
        "load_format": load_format,
        "max_model_len": max_model_len,
    }
    if gpu_memory_utilization is not None:
        given["gpu_memory_utilization"] = gpu_memory_utilization
    if draft_tokens:
        lookup = {"prompt_lookup_min": 2, "prompt_lookup_max": 5}
        given["speculative_config"] = {"method": "ngram", "num_speculative_tokens": draft_tokens, **lookup}
    engines, entries = [name.lower() for name in _listed(backend)] or [profiles.AUTO], []
    with engine.model_of(model, given) as options, _progress(len(engines)) as advance:
        for name in engines:
            entries.append(engine.measure(name, options, names, repeats))
            advance(name)
    if as_json:
        print_json(engine.VERSION, device=hardware.name, model=model, engines=[*map(asdict, entries)])
    else:
        tables.show(f"{model} on {hardware.name}", *engine.describe(entries))
    if not any(entry.runs for entry in entries):
        raise AttnlibError(f"no engine ran: {entries[0].detail}")


@app.command("list")
def list_workloads(as_json: AsJson = False) -> None:
    """Name the workloads, with their suites and shapes."""
    suites = {each: name for name in SUITES for each in SUITES[name]} | dict.fromkeys(SUITES["baseline"], "baseline")
    if as_json:
        listed = [profiles.stored_fields(each) | {"suite": name} for each, name in suites.items()]
        print_json(profiles.VERSION, workloads=listed)
    else:
        rows = [[each.name, name, str(each)] for each, name in suites.items()]
        tables.show(tables.Table(["workload", "suite", "sequences x (queries of keys); layer"], rows, 3))


def _listed(values: list[str] | None) -> list[str]:
    """The values of an option that may be repeated, or hold a list with commas."""
    return [name for value in values or () for name in value.replace(",", " ").split()]


@contextmanager
def _progress(total: int) -> Iterator[Callable[[str], None]]:
    """A bar on a terminal, and a line for each tenth of the run in a log."""
    console, start, steps = Console(stderr=True, markup=False, highlight=False), perf_counter(), count(1)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("loading and compiling", total=total)

        def advance(name: str) -> None:
            done = next(steps)
            progress.update(task, completed=done, description=name)
            if not console.is_terminal and (done == 1 or done * 10 // total > (done - 1) * 10 // total):
                console.print(f"{done}/{total} after {perf_counter() - start:.0f} s")

        yield advance


def _paths(output: list[Path] | None) -> list[Path]:
    paths = [path.expanduser() for path in output or ()]
    for path in paths:
        _renderer(path)
        check_writable(path)
    return paths


def _renderer(path: Path) -> _Renderer:
    suffix = path.suffix.lower()
    if suffix in (".html", ".htm"):
        require_extra("HTML", "benchmarks")
        from attnlib.benchmarks.reporting.page import to_html

        return to_html
    if suffix not in _RENDERERS:
        raise InvalidInputError(f"cannot tell the format of {path}; end its name with .json, .csv, .html or .md")
    return _RENDERERS[suffix]


def _present(report: BenchReport, paths: list[Path], save_profile: bool, brief: bool, as_json: bool) -> None:
    try:
        for path in paths:
            write_report(path, _renderer(path)(report))
        if save_profile:
            if not (rows := report.timings()):
                raise AttnlibError("nothing to save: a profile takes timed rows, but not auto's or held-out ones")
            typer.echo(f"Saved {len(rows)} times to {profiles.save(report.gpu, rows)}", err=True)
    finally:  # the figures of a long run survive a full disk
        if as_json:
            print(report.to_json(), end="")
        else:
            table = tables.overview(report) if brief else tables.details(report)
            tables.show(tables.heading(report), table, *tables.findings(report), *tables.notes(report))
