"""Measure what the harness catches and what it lets pass, into `results/`.

python -m tests.conformance.record wrong
python -m tests.conformance.record right --cases 10000 Flash Rounded torch
"""

import argparse
import json
import platform
from pathlib import Path
from time import process_time

import torch

from attnlib.conformance import check
from tests.conformance.catalogue import RIGHT, WRONG

RESULTS = Path(__file__).with_name("results")
SEEDS, CASES = range(5), 200  # a count, unlike a budget, does not depend on how busy the machine is


def wrong(name):
    """For each dtype and seed, the number of the first case that failed; `None` if none did among `CASES`."""
    found, slowest = {}, 0.0
    for dtype in ("bfloat16", "float32"):
        found[dtype] = []
        for seed in SEEDS:
            began = process_time()
            run = check(WRONG[name].backend(getattr(torch, dtype)), cases=CASES, seed=seed, max_failures=1).runs[0]
            found[dtype].append(run.total("passed") + run.total("refused") + 1 if run.failures else None)
            slowest = max(slowest, process_time() - began)
    return found | {"most_seconds": round(slowest, 1)}


def right(name, cases):
    report = check(RIGHT[name].backend() if name in RIGHT else name, cases=cases, seed=1)
    print(report)
    run = json.loads(report.json())["runs"][0]
    return {field: run[field] for field in ("seeds", "totals", "shapes", "bound_used")}


def save(kind, name, result):
    """One line for each backend. Lines that this run does not measure are kept."""
    path = RESULTS / f"{kind}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    results["environment"] = {"torch": torch.__version__, "machine": platform.machine(), "threads": 1}
    results[name] = result
    RESULTS.mkdir(exist_ok=True)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["wrong", "right"])
    parser.add_argument("names", nargs="*", help="kernels of these tests or, for right, backends; by default, all")
    parser.add_argument("--cases", type=int, default=10_000, help="for each right backend")
    arguments = parser.parse_intermixed_args()
    for name in arguments.names or (WRONG if arguments.kind == "wrong" else RIGHT):
        result = wrong(name) if arguments.kind == "wrong" else right(name, arguments.cases)
        print(name, result, flush=True)
        save(arguments.kind, name, result)


if __name__ == "__main__":
    main()
