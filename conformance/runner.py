"""Running the suite on one backend, in this process."""

import platform
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from datetime import UTC, datetime
from hashlib import sha256
from importlib.util import find_spec
from time import monotonic
from typing import Any

import torch

import attnlib
from attnlib import AttnlibError, Backend, BackendUnavailableError, UnsupportedError
from attnlib.base import checks
from attnlib.conformance.case import VALUED, VARIANTS, Case
from attnlib.conformance.checking.case_run import CaseRun
from attnlib.conformance.checking.compare import Violation
from attnlib.conformance.checking.diagnosis import diagnose
from attnlib.conformance.checking.properties import check_property
from attnlib.conformance.checking.serving import ReplayDeclined
from attnlib.conformance.generation.schedule import Schedule
from attnlib.conformance.generation.shapes import shape_of
from attnlib.conformance.generation.shrinking import shrink
from attnlib.conformance.records import Evidence, source_of
from attnlib.conformance.reporting.report import Report
from attnlib.conformance.reporting.repro_script import script
from attnlib.conformance.reporting.results import Failure, Run
from attnlib.conformance.settings import CheckSettings
from attnlib.conformance.target import BackendUnderTest, end_loading
from attnlib.errors import summarise
from attnlib.hardware import hardware_of

CRASH = "crash"
_NOT_RUN = BackendUnavailableError, ReplayDeclined
_SHRINK_SHARE, _SHRINK_SECONDS, _SHRINK_ATTEMPTS = 0.2, 4.0, 150
_MOST_FAILURES, _MOST_REASONS = 24, 12


def check(
    backend: Backend | str, *, budget: float | None = None, seed: int = 0, cases: int | None = None, **options: Any
) -> Report:
    """Check a backend for `budget` seconds, or on a fixed number of `cases`. The default is 10 seconds.

    `options` are `device`, `only`, `shapes`, `max_len`, `max_score`, `max_failures` and `far_pages`.
    """
    end_loading()
    checks.known_keywords(options, CheckSettings.__annotations__)
    settings = CheckSettings(budget=budget, seed=seed, cases=cases, **options)
    described = environment(settings)
    return Report([SuiteRunner(backend, settings).run()], described)


def reproduce(backend: Backend | str, case: Case, device: torch.device | str | None = None) -> None:
    """Run one case. Raises an `AssertionError` that describes the fault, or the backend's own error."""
    tested = BackendUnderTest.load(backend, device)
    with _torch_settings():
        check_property(CaseRun(tested, case))


def environment(settings: CheckSettings) -> dict[str, Any]:
    if not find_spec("hypothesis"):
        raise AttnlibError("the conformance suite needs Hypothesis: pip install 'attnlib[conformance]'")
    return {
        "attnlib": attnlib.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "date": datetime.now(UTC).date().isoformat(),
        "settings": {name: value for name, value in asdict(settings).items() if value not in (None, {})}
        | ({"device": str(settings.device)} if settings.device else {}),
    }


class SuiteRunner:
    def __init__(
        self, target: Backend | str, settings: CheckSettings, on_case: Callable[[Run, Case], None] = lambda *_: None
    ) -> None:
        """`on_case` gets the results so far before each case, so that a crash can be attributed to that case."""
        self.tested = BackendUnderTest.load(target, settings.device)
        self.target, self.settings, self.on_case = target, settings, on_case
        hardware = hardware_of(self.tested.device)
        self.result = Run(self.tested.backend.name, *self.tested.build, hardware.name, hardware.arch, [settings.seed])
        self.result.source = source_of(self.tested.backend)
        self.start, self.done, self.crashed = monotonic(), 0, False
        self.schedule = Schedule(self.tested, settings, self._progress)
        self.shapes: set[Case] = set()
        self.cost = (0, 0.0)
        """The largest `Case.work` so far, and the fewest seconds per unit of work among cases of about that size."""

    def run(self) -> Run:
        result, settings = self.result, self.settings
        if obstacle := self.tested.regions and self.tested.backend.obstacle(hardware_of(self.tested.device)):
            result.not_run[str(obstacle)] += 1
            return result
        with _torch_settings():
            for case in self.schedule:
                self._run_case(case)
                result.seconds = monotonic() - self.start
                if self._progress() >= 1 or self.crashed or len(result.failures) == settings.max_failures:
                    break
        if not result.counts:
            narrowed = " that the narrowing leaves" if settings.only and self.tested.regions else ""
            result.not_run[f"it declares nothing on {hardware_of(self.tested.device)}{narrowed}"] += 1
        return result

    def _progress(self) -> float:
        budget, cases = self.settings.budget, self.settings.cases
        return max((monotonic() - self.start) / budget if budget else 0, self.done / cases if cases else 0)

    def _run_case(self, case: Case) -> None:
        budget, (largest, unit_cost), began = self.settings.budget, self.cost, monotonic()
        if budget and case.work > largest and case.work * unit_cost > max(self.start + budget - began, budget / 5):
            self._skip(case, "too long for what was left of the budget")
            return
        case_run = CaseRun(self.tested, case)
        try:
            violation = self._attempt(case_run)
        except _NOT_RUN as error:
            if isinstance(error, BackendUnavailableError):
                self.schedule.unavailable(case)
            self._skip(case, str(error))
            return
        taken = (monotonic() - began) / max(case.work, 1)
        if 2 * case.work > largest and self.tested.device.type == "cpu":  # on a GPU, compiling would skew it
            self.cost = max(case.work, largest), min(taken, unit_cost) if case.work < 2 * largest else taken
        self.done += 1
        self.shapes.add(shape_of(case))
        self.result.shapes = len(self.shapes)
        if violation:
            self.result.count(case_run.case, "failed")
            self._record_failure(case_run.case, violation)
        else:
            self._record_pass(case_run)

    def _skip(self, case: Case, reason: str) -> None:
        reasons = self.result.not_run
        self.result.count(case, "not_run")
        reasons[reason if reason in reasons or len(reasons) < _MOST_REASONS else "other reasons"] += 1

    def _record_pass(self, case_run: CaseRun) -> None:
        case, result = case_run.case, self.result
        result.count(case, "refused" if case.check == "refusal" else "passed")
        if case.check != "refusal" and any(queries and keys for queries, keys in case.lengths):
            kind = "fp8 query" if case.allow_fp8_query else case.dtype
            for name, share in zip(("output", "LSE")[: 1 + case.return_lse], case_run.used, strict=False):
                result.note_bound_used(f"{kind} {name}", share)
            evidence = Evidence(1, frozenset([sha256(repr(shape_of(case)).encode()).hexdigest()[:8]]))
            for name, value in case.coordinates().items():
                result.note_checked(name, value, evidence)

    def _attempt(self, case_run: CaseRun) -> Violation | None:
        """Raises only `_NOT_RUN`. Any other error on a declared case is a failure."""
        self.on_case(self.result, case_run.case)
        try:
            check_property(case_run)
        except Violation as violation:
            return violation.with_traceback(None)
        except _NOT_RUN:
            raise
        except (Exception, SystemExit) as error:
            self.crashed = not _device_works(self.tested.device)
            symptom = "refused a declared case" if isinstance(error, UnsupportedError) else type(error).__name__
            frames = traceback.extract_tb(error.__traceback__)[-4:]
            where = " > ".join(f"{'/'.join(frame.filename.split('/')[-2:])}:{frame.lineno}" for frame in frames)
            return Violation(CRASH if self.crashed else symptom, summarise(error)[:2000], raised_at=where)
        return None

    def _record_failure(self, case: Case, violation: Violation) -> None:
        failures = self.result.failures
        if _attribute(case, violation.symptom, failures):
            return
        if len(failures) >= _MOST_FAILURES and not self.crashed:
            self.result.failures[-1].evidence["later"] = "more cases failed, and were counted but not recorded"
            return
        # Record it first, since shrinking may crash the process.
        failures.append(self._failure(case, case, violation))
        seconds = min(self.settings.budget * _SHRINK_SHARE, _SHRINK_SECONDS) if self.settings.budget else 1e9
        began, seen = monotonic(), {case: violation}
        attempts = 0

        def fails(candidate: Case) -> bool:
            nonlocal attempts
            if not self.tested.admits(candidate) or (self.schedule.compiled and shape_of(candidate) != shape_of(case)):
                return False
            attempts += 1
            try:
                found = self._attempt(CaseRun(self.tested, candidate))
            except _NOT_RUN:
                return False
            if found and self.crashed:
                failures.append(self._failure(candidate, candidate, found))
            if found and _kind(found.symptom) == _kind(violation.symptom):
                seen[candidate] = found
            return candidate in seen

        def may_continue() -> bool:
            return not self.crashed and attempts < _SHRINK_ATTEMPTS and monotonic() < began + 0.8 * seconds

        index, small = len(failures) - 1, shrink(case, fails, may_continue)
        failures[index] = failure = self._failure(small, case, seen[small])
        if _attribute(small, failure.symptom, failures[:index]):
            del failures[index]
        elif (wrong := seen[small].wrong) and violation.wrong:
            # Many faults explain a tiny case, so a diagnosis must explain the original case too.
            names = diagnose(*wrong, until=began + seconds)
            names = names and diagnose(*violation.wrong, until=began + seconds, among=names)
            failure.diagnosis = names[0] if names else None

    def _failure(self, case: Case, original: Case, violation: Violation) -> Failure:
        program = script(self.target, case, self.tested.device)
        found = violation.symptom, str(violation), case, original, self.settings.seed, program
        return Failure(self.result.backend, *found, evidence=violation.evidence)


def _kind(symptom: str) -> str:
    """Shrinking can turn "not exact" into "outside the bound" or back, so the two count as one symptom."""
    return symptom.replace("not exact", "outside the bound")


def _attribute(case: Case, symptom: str, failures: list[Failure]) -> bool:
    """Count a failed case under an earlier failure with the same symptom and features. False if there is none."""
    for known in failures:
        if _kind(known.symptom) == _kind(symptom) and _needs(known.case).items() <= _needs(case).items():
            known.count += 1
            if known.count <= 4:
                known.evidence[f"case {known.count}"] = repr(case)
            return True
    return False


def _needs(case: Case) -> dict[str, Any]:
    """The features of a case, without its sizes. A later failure with all of a shrunk case's is the same fault."""
    sizes = "dtype", "head_dim", "heads", "kv_heads", "lengths", "page_size", "scores", "values", "level", "seed"
    kinds = "ranges", "trees", "bias_dims", "bias_values", "choices"
    needs = {name: value for name, value in case.changes().items() if name not in (*sizes, *kinds)}
    needs |= {name: True for name in (*VALUED, *VARIANTS, "prefixes") if name in needs}
    needs |= {f"{size} keys": True for size in (64, 1024) if any(keys > size for _, keys in case.lengths)}
    return needs | ({"level": True} if case.level > 1000 else {})


def _device_works(device: torch.device) -> bool:
    """An illegal memory access corrupts the whole CUDA context."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True


@contextmanager
def _torch_settings() -> Iterator[None]:
    """No gradients, and one thread: on a busy machine, a thread pool is far slower on small tensors."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    # Cases are made on the host. Overriding the default device slows every operator, so it is done only if needed.
    on_host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    try:
        with torch.no_grad(), on_host:
            yield
    finally:
        torch.set_num_threads(threads)
