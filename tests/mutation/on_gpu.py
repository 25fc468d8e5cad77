"""Run conformance on a GPU for the survivors that need one, and note in `results.json` those that it catches.

python -m tests.mutation.on_gpu

No mutant changes a barrier, so none can hang the card. Shapes are narrowed to those that run the mutant's function.
"""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

from attnlib import conformance
from tests.mutation import mutants, run

CASES = 130
_PLAIN = {"dtype": ["bfloat16"], "head_dim": [128], "group_size": [4], "kv_dtype": [None]}
_FEATURES = {"_in_bits": "tree", "chosen_keys": "index_block", "fold_masks": "key_ranges"}


def first_failure(function):
    only = _PLAIN | ({"feature": [_FEATURES[function]]} if function in _FEATURES else {})
    options = {"only": only, "shapes": 2, "max_failures": 1, "far_pages": False}
    report = conformance.check("triton", cases=CASES, seed=run.SEED, device="cuda", **options)
    return next(((each.symptom, each.message) for each in report.failures), None)


def failure_of(mutant):
    with TemporaryDirectory() as folder:
        run.load_kernels(folder, {mutant.file: mutants.rewritten(mutant.file, {mutant.place: lambda _: mutant.new})})
        return first_failure(mutant.function)


def main():
    results = json.loads(run.RESULTS.read_text())
    chosen = [each for each in mutants.sample(run.MUTANTS, run.SEED) if results[each.name].get("kind") == "needs a GPU"]
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        if false_alarms := list(filter(None, pool.map(first_failure, {each.function for each in chosen}))):
            raise SystemExit(f"the right kernels fail these cases too: {false_alarms}")
        for mutant, failure in zip(chosen, pool.map(failure_of, chosen), strict=True):
            print(mutant.name, failure or "survived", sep="\n  ", flush=True)
            if failure:
                results[mutant.name] = {"outcome": "caught on a GPU"}
                run.save(results)


if __name__ == "__main__":
    main()
