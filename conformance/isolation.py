"""Running backends in child processes, so that a crash or a hang is reported as a failure."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from multiprocessing.connection import Connection
from threading import Event

from attnlib import AttnlibError
from attnlib._process import START_SECONDS, Child, ChildHung, ChildLost
from attnlib.conformance.case import Case
from attnlib.conformance.reporting.report import Report
from attnlib.conformance.reporting.repro_script import script
from attnlib.conformance.reporting.results import Failure, Run
from attnlib.conformance.runner import CRASH, SuiteRunner, environment
from attnlib.conformance.settings import CheckSettings

HANG = "hang"
_RESTARTS = 2
_RESTART_SEED_STEP = 1_000_003


def check_isolated(targets: list[str], settings: CheckSettings, *, shards: int, workers: int, timeout: float) -> Report:
    """Check each backend on `shards` successive seeds, each with the whole budget, `workers` processes at a time."""
    described, cancel = environment(settings), Event()
    seeds = [replace(settings, seed=settings.seed + i, far_pages=settings.far_pages and not i) for i in range(shards)]
    with ThreadPoolExecutor(workers) as pool:
        futures = [[pool.submit(_run_shard, target, each, timeout, cancel) for each in seeds] for target in targets]
        try:
            return Report([reduce(Run.merge, [future.result() for future in group]) for group in futures], described)
        finally:
            cancel.set()


def _run_shard(target: str, settings: CheckSettings, timeout: float, cancel: Event) -> Run:
    """After a crash, a new process spends what is left of the budget on other cases."""
    runs = []
    for _ in range(1 + _RESTARTS):
        runs.append(run := _run_child(target, settings, timeout, cancel))
        budget = settings.budget and settings.budget - run.seconds
        cases = settings.cases and settings.cases - run.total("passed") - run.total("failed") - run.total("refused")
        crashed = run.counts and any(failure.symptom in (CRASH, HANG) for failure in run.failures)
        if not crashed or settings.max_failures or any(left is not None and left <= 0 for left in (budget, cases)):
            break
        settings = replace(settings, budget=budget, cases=cases, seed=settings.seed + _RESTART_SEED_STEP)
    return reduce(Run.merge, runs)


def _run_child(target: str, settings: CheckSettings, timeout: float, cancel: Event) -> Run:
    run, case = Run(target, seeds=[settings.seed]), None
    child = Child(_child_main, target, settings, echo=True, cancel=cancel)
    try:
        run, case = child.receive(max(timeout, START_SECONDS))
        while case:
            run, case = child.receive(timeout)
        child.close(grace=2)  # lets the backend's exit handlers run
    except ChildLost as error:
        symptom, message = HANG if isinstance(error, ChildHung) else CRASH, str(error)
        if case:
            run.count(case, "failed")
            run.seconds += timeout * (symptom == HANG)
        else:
            case, message = Case(phase="prefill", dtype="float16", head_dim=64), f"while loading the backend, {message}"
        program = script(target, case, settings.device)
        run.failures.append(Failure(run.backend, symptom, message, case, case, settings.seed, program))
    finally:
        child.close()
    return run


def _child_main(pipe: Connection, target: str, settings: CheckSettings) -> None:
    """Sends the results so far with each case that is about to run, and at the end with `None`."""
    try:
        run = SuiteRunner(target, settings, lambda run, case: pipe.send((run, case))).run()
    except AttnlibError as error:
        run = Run(target, seeds=[settings.seed])
        run.not_run[str(error)] += 1
    pipe.send((run, None))
