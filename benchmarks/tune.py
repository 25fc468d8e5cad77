"""Finds the tiles of our Triton kernels for this GPU, and prints them as rows of `backends/triton/tiles.py`.

    python -m attnlib.benchmarks.tune [--log FILE] [ROW ...]     # a ROW is like short-2-128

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

from triton import OutOfResources

import attnlib
from attnlib.backends.triton import tiles
from attnlib.backends.triton.tiles import Kind, Tile
from attnlib.benchmarks.inputs import Inputs
from attnlib.benchmarks.timing import time_graph
from attnlib.benchmarks.workloads import FP8, Workload, batches
from attnlib.hardware import hardware_of

_FINALISTS = 3
_BATCHES = {
    "short": "decode-64x2k decode-1x32k decode-1x1k decode-skewed decode-256x1k",
    "long": "prefill-4x2k chunk-256-of-4k",
}


class Row(NamedTuple):
    """An entry of the table, and the layer that stands for it."""

    kind: Kind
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
_ROWS = [Row(kind, size, layer) for kind in tiles.KINDS for size, layer in _LAYERS]


def _builds(row: Row) -> Iterator[Tile]:
    """The candidates that need a compilation each."""
    if row.kind == "short":
        shapes = [(16, keys, warps) for keys, warps in ((16, 1), (32, 1), (32, 2), (64, 2), (32, 4), (64, 4), (128, 4))]
    else:
        shapes = [(128, 32, 8), (128, 64, 8), (128, 128, 8)]
    for (rows, keys, warps), stages in product(shapes, (2, 3, 4) if row.kind == "short" else (2, 3)):
        if keys * row.layer.head_dim <= 4096 * warps:  # larger ones spill registers
            yield Tile(rows, keys, warps, stages, *((8 // min(warps, 2), 128) if row.kind == "short" else (1, 1024)))


def _splits(row: Row, tile: Tile) -> Iterator[Tile]:
    choices = product((1, 2, 3, 4, 8), (64, 128)) if row.kind == "short" else product((1, 2), (1024,))
    return (tile._replace(per_core=per_core, min_keys=min_keys) for per_core, min_keys in choices)


def _plan(row: Row, tile: Tile, inputs: Inputs) -> attnlib.Attention:
    tiles.TUNED.setdefault(hardware_of(inputs.spec.device).arch, {})[row.kind, row.cache_bytes] = {256: tile}
    if row.kind == "long":
        tiles.HOPPER.clear()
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
    return time_graph(lambda: inputs.run(attention), budget_ms=5).us


def _tune(row: Row, log: list[dict[str, Any]]) -> Tile:
    every = [Inputs(workload) for workload in batches(row.layer, _BATCHES[row.kind])]

    def score(tile: Tile, cases: list[Inputs]) -> float:
        times = {inputs.workload.name: round(_time(row, tile, inputs), 1) for inputs in cases}
        log.append({"row": row.name, "tile": tile, "us": times})
        return geometric_mean(times.values())

    finalists = sorted(_builds(row), key=lambda tile: score(tile, every[:2]))[:_FINALISTS]
    return min((each for tile in finalists for each in _splits(row, tile)), key=lambda tile: score(tile, every))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=[[], *(row.name for row in _ROWS)], metavar="ROW")
    parser.add_argument("--log", type=Path, help="write every timing here, as JSON")
    arguments = parser.parse_args()
    rows = [row for row in _ROWS if row.name in arguments.rows or not arguments.rows]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for build in [pool.submit(_compile, row, tile) for row in rows for tile in _builds(row)]:
            build.result()
    log: list[dict[str, Any]] = []
    for row in rows:
        print(f"{row.name}: {_tune(row, log)}", flush=True)
        if arguments.log:
            arguments.log.write_text(json.dumps(log))


if __name__ == "__main__":
    main()
