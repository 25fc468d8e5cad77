"""Finds the tiles of our Triton kernels for this GPU, and prints them as rows of `backends/triton/tiles.py`.

    python -m attnlib.benchmarks.tune [--log FILE] [ROW ...]     # a ROW is like short-2-128 or hopper-2-64

Candidates are compiled on all cores first. Then each is checked and timed, and the best few try each way to split keys.
"""

import argparse
import json
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import inf
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest.mock import patch

from triton import OutOfResources

import attnlib
from attnlib._files import check_writable, write_report
from attnlib.backends.triton import tiles
from attnlib.backends.triton.tiles import Tile
from attnlib.benchmarks.kernels.inputs import Inputs
from attnlib.benchmarks.kernels.timing import time_graph
from attnlib.benchmarks.workloads import FP8, Workload, batches
from attnlib.hardware import hardware_of

_FINALISTS = 4
_SHORT_BATCHES = "decode-64x2k decode-1x32k verify-32x4 decode-1x1k decode-skewed decode-256x1k decode-64x4k"
_LONG_BATCHES = "prefill-4x2k chunk-256-of-4k"


class Row(NamedTuple):
    """An entry of the tables, and the layer that stands for it."""

    kind: str
    cache_bytes: int
    layer: Workload

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.cache_bytes}-{self.layer.head_dim}"


_LAYERS = (
    (2, Workload(num_kv_heads=4, head_dim=64)),
    (2, Workload(num_kv_heads=32, head_dim=80, soft_cap=30.0)),
    (2, Workload()),
    (2, Workload(num_heads=16, head_dim=256, soft_cap=50.0, sliding_window=4096)),
    (1, Workload(kv_dtype=FP8)),
    (1, Workload(num_heads=16, head_dim=256, kv_dtype=FP8)),
)
_ROWS = [Row(kind, size, layer) for kind in (*tiles.KINDS, "hopper") for size, layer in _LAYERS]


def _builds(row: Row) -> Iterator[Tile]:
    """The candidates that need a compilation each."""
    head_dim = row.layer.head_dim
    if row.kind != "short":
        hopper = [tiles.HOPPER[dim]._replace(q_stages=n) for dim, n in product((96, 128), (1, 2))]
        bases = hopper if row.kind == "hopper" else [Tile(128, 64, 8, 2, 1, 1024)]
        builds = product(bases, (32, 64, 128) if row.kind == "long" else (64, 128), (2, 3))
        yield from (base._replace(block_n=keys, stages=n) for base, keys, n in builds if keys * head_dim <= 2**14)
        return
    kv_heads = (1, 2, 4) if head_dim % 64 else (1,)
    for (keys, warps), stages, heads in product(((32, 2), (64, 2), (32, 4), (64, 4), (128, 4)), (2, 3, 4), kv_heads):
        if keys * head_dim <= 4096 * warps and keys >= 16 * heads:  # larger ones spill registers
            yield Tile(16, keys, warps, stages, 4, 128, heads, 128 if warps == 4 and head_dim <= 128 else 0)


def _plan(row: Row, tile: Tile, inputs: Inputs) -> attnlib.Attention:
    table = tiles.TUNED.setdefault(hardware_of(inputs.spec.device).arch, {})
    entries = {} if row.kind == "hopper" else {(row.kind, row.cache_bytes): {256: tile}}
    hopper = {"short": tiles.HOPPER.copy(), "long": {}, "hopper": {256: tile}}[row.kind]
    with patch.dict(table, entries), patch.dict(tiles.HOPPER, hopper, clear=True):
        return inputs.plan(attnlib.get_backend("triton"))


def _compile(row: Row, tile: Tile) -> None:
    inputs = Inputs(replace(row.layer, sequences=((1 if row.kind == "short" else 256, 256, 1),)))
    with suppress(OutOfResources):
        inputs.run(_plan(row, tile, inputs))


def _time(row: Row, tile: Tile, inputs: Inputs) -> float:
    attention = _plan(row, tile, inputs)
    try:
        right = inputs.error(inputs.run(attention)) <= inputs.tolerance
    except OutOfResources:
        return inf
    if not right:
        raise AssertionError(f"{tile} gives a wrong result on {inputs.workload}")
    return time_graph(lambda: inputs.run(attention), budget_ms=4).us


def _tune(row: Row, log: list[dict[str, Any]]) -> Tile:
    every = [Inputs(each) for each in batches(row.layer, _SHORT_BATCHES if row.kind == "short" else _LONG_BATCHES)]

    def score(tile: Tile, cases: list[Inputs] = every) -> float:
        times = {inputs.workload.name: round(_time(row, tile, inputs), 1) for inputs in cases}
        log.append({"row": row.name, "tile": tile, "us": times})
        return geometric_mean(times.values())

    finalists = sorted(_builds(row), key=lambda tile: score(tile, every[:2]))[:_FINALISTS]
    if row.kind != "short":
        return finalists[0]
    counts = (2, 0), (3, 0), (4, 0), (4, 2), (6, 2)
    best = min(
        (tile._replace(ctas_per_sm=n, few_ctas_per_sm=few) for tile in finalists for n, few in counts), key=score
    )
    return min((best._replace(min_keys=keys) for keys in (32, 64, 128, 256)), key=score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=[[], *(row.name for row in _ROWS)], metavar="ROW")
    parser.add_argument("--log", type=Path, help="write every timing here, as JSON")
    arguments = parser.parse_args()
    if arguments.log:
        check_writable(arguments.log)
    rows = [row for row in _ROWS if row.name in arguments.rows or not arguments.rows]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for build in [pool.submit(_compile, row, tile) for row in rows for tile in _builds(row)]:
            build.result()
    log: list[dict[str, Any]] = []
    for row in rows:
        print(f"{row.name}: {_tune(row, log)}", flush=True)
        if arguments.log:
            write_report(arguments.log, json.dumps(log))


if __name__ == "__main__":
    main()
