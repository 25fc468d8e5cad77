"""Making a failing case simpler, one step at a time."""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, replace
from typing import Any

from attnlib.conformance.case import CHOICES, LEVELS, RANGES, SCORES, TREES, Case


def shrink(case: Case, fails: Callable[[Case], bool], may_continue: Callable[[], bool]) -> Case:
    """The simplest case found that still `fails`."""
    tried = {case}
    for steps in (_fewer_sequences, _simpler_fields, _fewer_sequences, _shorter, _simpler_fields, _shorter):
        pending = steps(case)
        while (candidate := next(pending, None)) and may_continue():
            if candidate not in tried:
                tried.add(candidate)
                if fails(candidate):
                    case, pending = candidate, steps(candidate)
    return case


def _fewer_sequences(case: Case) -> Iterator[Case]:
    lengths, size = case.lengths, len(case.lengths) // 2
    yield replace(case, check="bound")
    if len(lengths) <= 8:
        yield from (replace(case, lengths=(pair,)) for pair in sorted(lengths))
    while size:
        yield replace(case, lengths=lengths[:-size])
        yield replace(case, lengths=lengths[size:])
        size //= 2


def _simpler_fields(case: Case) -> Iterator[Case]:
    kept = "heads", "kv_heads", "lengths", "seed"
    steps: list[dict[str, Any]] = [{"heads": heads, "kv_heads": min(case.kv_heads, heads)} for heads in (1, 2)]
    steps = [step for step in steps if step["heads"] < case.heads]
    steps += [{"heads": case.kv_heads}, {"heads": case.heads // case.kv_heads, "kv_heads": 1}]
    steps += [
        {each.name: each.default} for each in fields(Case) if each.default is not MISSING and each.name not in kept
    ]
    steps += [{"phase": "prefill", "kv_dtype": None, "allow_fp8_query": False}]
    steps += [{"scores": kind} for kind in SCORES if case.scores == "mixed"]
    steps += [{"ranges": kind} for kind in RANGES if case.ranges == "mixed"]
    steps += [{"trees": kind} for kind in TREES if case.trees == "mixed"]
    steps += [{"choices": kind} for kind in CHOICES if case.choices == "mixed"]
    steps += [{"top_k": None, "index_block": 1}]
    steps += [{"top_k": size} for size in (1, 2, 4, 16, 64) if size < (case.top_k or 0)]
    steps += [{"index_block": 2}] * (case.index_block > 2)
    steps += [{"head_dim_v": size} for size in (8, 16, 32, 64) if size < (case.head_dim_v or 0)]
    steps += [{"prefixes": case.prefixes[:1]}]
    steps += [{"level": level} for level in LEVELS if level < case.level]
    steps += [{"head_dim": size} for size in (8, 16, 32, 64) if size < case.head_dim]
    return (replace(case, **step) for step in steps)


def _shorter(case: Case) -> Iterator[Case]:
    for end in case.prefixes[:1]:
        for cut in (end - size for size in _below(end)):
            lengths = tuple((queries, keys - cut if keys > cut else keys) for queries, keys in case.lengths)
            yield replace(case, lengths=lengths, prefixes=tuple(each - cut for each in case.prefixes))
    if len(case.lengths) > 4:
        yield replace(case, lengths=((1, 1),) * len(case.lengths))
        return
    if window := case.sliding_window:
        yield from (replace(case, sliding_window=size) for size in _below(window) if size)
    for i, (queries, keys) in enumerate(case.lengths):
        pairs = [(size, max(keys - queries + size, 0)) for size in _below(queries)]
        pairs += [(size, keys) for size in _below(queries)] + [(queries, size) for size in _below(keys)]
        yield from (replace(case, lengths=(*case.lengths[:i], pair, *case.lengths[i + 1 :])) for pair in pairs)


def _below(size: int) -> list[int]:
    """Smaller sizes, the largest cuts first. Faults tend to begin at or just past a power of two."""
    edge = 2 ** max(size - 1, 1).bit_length() // 2
    return [
        each for each in dict.fromkeys([1, 2, size // 2, edge, edge + 1, size * 7 // 8, size - 1]) if 0 < each < size
    ]
