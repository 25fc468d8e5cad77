"""Running backends in child processes, so that a crash or a hang is a finding and not the end."""

import multiprocessing
import os
import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from threading import Event
from time import monotonic

from attnlib import AttnlibError
from attnlib.conformance.case import Case
from attnlib.conformance.reporting.report import Report
from attnlib.conformance.reporting.repro_script import script
from attnlib.conformance.reporting.results import Failure, Run
from attnlib.conformance.runner import CRASH, Runner, environment
from attnlib.conformance.settings import Settings

HANG = "hang"
_RESTARTS = 2
_RESTART_SEED_STEP = 1_000_003
_START_SECONDS = 300


@dataclass(frozen=True)
class Job:
    target: str
    optional: bool = False


def check_apart(jobs: Sequence[Job], settings: Settings, *, shards: int, workers: int, timeout: float) -> Report:
    """Check each backend on `shards` successive seeds, each with the whole budget, `workers` processes at a time."""
    described, stop = environment(settings), Event()
    seeds = [replace(settings, seed=settings.seed + i, far_pages=settings.far_pages and not i) for i in range(shards)]
    with ThreadPoolExecutor(workers) as pool:
        futures = [[pool.submit(_persist, job, each, timeout, stop) for each in seeds] for job in jobs]
        try:
            runs = [_merged([future.result() for future in group]) for group in futures]
        finally:
            stop.set()
    return Report([replace(run, optional=job.optional) for run, job in zip(runs, jobs, strict=True)], described)


def _merged(runs: list[Run]) -> Run:
    for other in runs[1:]:
        runs[0].absorb(other)
    return runs[0]


def _persist(job: Job, settings: Settings, timeout: float, stop: Event) -> Run:
    """After a crash, a new process spends what is left of the budget on other cases."""
    runs = []
    for _ in range(1 + _RESTARTS):
        runs.append(run := _supervise(job, settings, timeout, stop))
        budget = settings.budget and settings.budget - run.seconds
        cases = settings.cases and settings.cases - run.total("passed") - run.total("failed") - run.total("refused")
        crashed = run.counts and any(failure.symptom in (CRASH, HANG) for failure in run.failures)
        if not crashed or settings.max_failures or any(left is not None and left <= 0 for left in (budget, cases)):
            break
        settings = replace(settings, budget=budget, cases=cases, seed=settings.seed + _RESTART_SEED_STEP)
    return _merged(runs)


def _supervise(job: Job, settings: Settings, timeout: float, stop: Event) -> Run:
    run = Run(job.target, seeds=[settings.seed])
    case: Case | None = None
    if stop.is_set():
        return run
    context = multiprocessing.get_context("spawn")  # a forked child cannot use CUDA
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(job, settings, sender))
    child.start()
    sender.close()
    heard = monotonic()
    try:
        while not stop.is_set():
            limit = timeout if case else max(timeout, _START_SECONDS)
            if receiver.poll(0.2):
                news: tuple[Run, Case | None] = receiver.recv()
                run, case = news
                heard = monotonic()
                if case is None:
                    return run
            elif not child.is_alive():  # its own children may keep the pipe open
                raise EOFError
            elif monotonic() - heard > limit:
                run.seconds += limit
                return _lost(run, job, settings, case, HANG, f"no answer within {limit:g} seconds")
    except (EOFError, OSError):
        child.join(5)
        code = child.exitcode or 0
        cause = (
            f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        )
        return _lost(run, job, settings, case, CRASH, f"the process {cause}")
    finally:
        child.join(0 if case or stop.is_set() else 2)
        child.kill()
        child.join()
        receiver.close()
    return run


def _lost(run: Run, job: Job, settings: Settings, case: Case | None, symptom: str, message: str) -> Run:
    if case is None:
        case, message = Case(phase="prefill", dtype="float16", head_dim=64), f"{message} while loading the backend"
    else:
        run.count(case, "failed")
    program = script(job.target, case, settings.device)
    run.failures.append(Failure(run.backend, symptom, message, case, case, settings.seed, program))
    return run


def _work(job: Job, settings: Settings, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its children
    os.dup2(2, 1)  # standard output may carry a report, which a kernel's prints would spoil
    try:
        run = Runner(job.target, settings, lambda *news: sender.send(news)).run()
    except AttnlibError as error:
        run = Run(job.target, seeds=[settings.seed])
        run.not_run[str(error)] += 1
    sender.send((run, None))
