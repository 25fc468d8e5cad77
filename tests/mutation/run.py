"""Run conformance on mutants of the portable Triton kernels, in the interpreter, into `results.json`.

python -m tests.mutation.run             # the sample's mutants that have no result yet
python -m tests.mutation.run --again     # and those that survived with no reason given

One pass over the right kernels notes the cases in which each mutant's expression has another value. No other case
could fail, so a mutant runs only those, the quickest first.

After changing a kernel's function, delete its results: names such as `0 => 1 (8)` may have moved to other expressions.
"""

import argparse
import builtins
import json
import multiprocessing
import os
import shutil
import signal
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import torch

import attnlib
from attnlib.conformance import reproduce
from attnlib.conformance.generation.schedule import Schedule
from attnlib.conformance.settings import CheckSettings
from attnlib.conformance.target import BackendUnderTest
from tests.mutation import mutants

RESULTS = Path(__file__).with_name("results.json")
MUTANTS, SEED, CASES = 300, 0, 500
MOST_WORK = 600_000  # larger cases take the interpreter over ten seconds
_FORK = multiprocessing.get_context("fork")


def draw_cases():
    tested = BackendUnderTest.load("triton", "cpu")
    schedule = Schedule(tested, CheckSettings(cases=CASES, seed=SEED), lambda: 0)
    return list(islice((case for case in schedule if case.work <= MOST_WORK), CASES))


def load_kernels(folder, sources):
    """Later imports of the kernels find these sources. None may have been imported yet."""
    shutil.copytree(mutants.KERNELS, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file, text in sources.items():
        assert f"attnlib.backends.triton.{file.replace('/', '.')}" not in sys.modules
        Path(folder, f"{file}.py").write_text(text)
    attnlib.backends.triton.__path__[:] = [folder]


def values_of(x):
    x = getattr(x, "value", x)
    return x.handle.data if hasattr(x, "handle") else x


def reach(chosen, cases):
    """For each case, its seconds on the right kernels, and the mutants whose expression differed in it."""
    differed, places = set(), defaultdict(lambda: defaultdict(list))

    def watched(value, others):
        for number, other in others.items():
            try:
                same = number in differed or np.all(values_of(value) == values_of(other()))
            except Exception:
                same = False
            if not same:
                differed.add(number)
        return value

    for number, mutant in enumerate(chosen):
        places[mutant.file][mutant.place].append(f"{number}: lambda: {mutant.new}")
    builtins._watched, sources, found = watched, {}, []
    for file, others in places.items():
        calls = {at: partial("_watched({1}, {{{0}}})".format, ", ".join(each)) for at, each in others.items()}
        sources[file] = mutants.rewritten(file, calls)
    with TemporaryDirectory() as folder:
        load_kernels(folder, sources)
        for case in cases:
            differed.clear()
            began = process_time()
            reproduce("triton", case, "cpu")
            found.append((process_time() - began, set(differed)))
    return found


def _try_cases(pipe, folder, mutant, cases):
    load_kernels(folder, {mutant.file: mutants.rewritten(mutant.file, {mutant.place: lambda _: mutant.new})})
    for seconds, case in cases:
        signal.setitimer(signal.ITIMER_PROF, 20 + 10 * seconds)
        try:
            reproduce("triton", case, "cpu")
        except Exception as error:
            pipe.send("wrong result" if isinstance(error, AssertionError) else "error")
            return
    pipe.send("survived")


def outcome(mutant, cases):
    """In a process of its own, since the interpreter follows a wrong address as a GPU would."""
    ours, theirs = _FORK.Pipe()
    with TemporaryDirectory() as folder:
        child = _FORK.Process(target=_try_cases, args=(theirs, folder, mutant, cases))
        child.start()
        child.join()
    return ours.recv() if ours.poll() else "hang" if child.exitcode == -signal.SIGPROF else "crash"


def within(seconds, cases):
    spent = np.cumsum([each for each, _ in cases])
    return cases[: int(np.searchsorted(spent, seconds)) + 1]


def prepare():
    os.environ["TRITON_INTERPRET"] = "1"
    from tests import interpreter

    interpreter.speed_up()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # NumPy's, of what mutants compute


def reaching_cases(chosen, cases, jobs):
    """For each mutant's name, the seconds and the case of each that it could fail, the quickest first."""
    shares = [cases[i::jobs] for i in range(jobs)]
    with ProcessPoolExecutor(jobs, _FORK) as pool:
        reached = [each for share in pool.map(partial(reach, chosen), shares) for each in share]
    timed = sorted(zip(reached, (case for share in shares for case in share), strict=True), key=lambda x: x[0][0])
    return {
        mutant.name: [(seconds, case) for (seconds, numbers), case in timed if i in numbers]
        for i, mutant in enumerate(chosen)
    }


def save(results):
    lines = (f" {json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(results.items()) if each)
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--seconds", type=float, default=20, help="of cases for each mutant")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    prepare()
    stored, chosen = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}, mutants.sample(MUTANTS, SEED)
    results = {each.name: stored.get(each.name) for each in chosen}
    due = [None, {"outcome": "survived"}][: 1 + options.again]
    chosen = [each for each in chosen if results[each.name] in due]
    cases = reaching_cases(chosen, draw_cases(), options.jobs)
    with ProcessPoolExecutor(options.jobs, _FORK) as pool:
        found = pool.map(outcome, chosen, [within(options.seconds, cases[each.name]) for each in chosen])
        for mutant, result in zip(chosen, found, strict=True):
            results[mutant.name] = {"outcome": result}
            save(results)
            print(result, mutant.name, flush=True)
    print(Counter(each["outcome"] for each in results.values()))


if __name__ == "__main__":
    main()
