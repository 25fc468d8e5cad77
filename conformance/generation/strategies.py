"""Hypothesis strategies: cases in given shapes, biased towards edge cases."""

from collections.abc import Sequence
from dataclasses import replace

import hypothesis
from hypothesis import strategies as st

from attnlib.conformance.case import KV_SCALES, LEVELS, PAGES, SCORES, Case
from attnlib.conformance.generation.sweep import SCALES, SOFT_CAPS, WINDOWS, mask_fields

_CHECKS = ("bound",) * 6 + ("packed", "pages", "chunked", "neighbours", "merge", "out", "repeat", "replan", "graph")
_MOST_WORK = 2**21


def _around(*edges: int) -> st.SearchStrategy[int]:
    return st.sampled_from([edge + step for edge in edges for step in (0, 1, -1)])


@st.composite
def _sequence(draw: st.DrawFn, page_size: int) -> tuple[int, int]:
    pages = st.builds(lambda count, step: count * page_size + step, st.integers(1, 4), st.integers(-1, 1))
    keys = draw(st.integers(0, 200) | pages | _around(1, 16, 32, 64, 128, 192, 256, 512) | st.integers(0, 2500))
    return draw(st.integers(1, 8) | _around(1, 16, 32, 64, 128) | st.just(min(keys, 300)) | st.just(1)), keys


@st.composite
def cases(draw: st.DrawFn, shapes: Sequence[Case]) -> Case:
    shape = draw(st.sampled_from(shapes))
    lengths = draw(st.lists(_sequence(shape.page_size), min_size=1, max_size=6))
    if draw(st.integers(0, 3)) == 3:
        lengths = [(lengths[0][0], keys) for _, keys in lengths]
    paged, longest = shape.phase == "decode", max(keys for _, keys in lengths)
    case = replace(
        shape,
        lengths=tuple(lengths),
        scale=shape.scale and draw(st.sampled_from(SCALES) | st.floats(0.01, 2)),
        soft_cap=shape.soft_cap and draw(st.sampled_from(SOFT_CAPS) | st.floats(0.5, 200)),
        sliding_window=shape.sliding_window and draw(st.sampled_from(WINDOWS) | st.integers(1, longest + 2)),
        scores=draw(st.just("mixed") | st.sampled_from(SCORES)),
        level=draw(st.sampled_from(LEVELS)),
        values=draw(st.sampled_from(["mixed", "mixed", "one-hot"])),
        kv_scales=draw(st.sampled_from(KV_SCALES)) if shape.kv_dtype else "one",
        pages=draw(st.sampled_from(PAGES[::-1])) if paged else "ordered",
        unused=draw(st.sampled_from(["junk", "junk", "zero"])) if paged else "zero",
        check=draw(st.sampled_from(_CHECKS)),
        seed=draw(st.integers(0, 2**24)),
        **mask_fields(shape, lambda values: draw(st.sampled_from(values))),
    )
    while case.work > _MOST_WORK:
        case = replace(case, lengths=tuple((-(-queries // 2), keys // 2) for queries, keys in case.lengths))
    if case.pages == "shared" and case.seed % 2:  # groups that divide where some sequence's queries begin
        return replace(case, prefixes=tuple(sorted({keys - n for n, keys in case.lengths if keys > n}))[:3])
    return case


def draw_cases(shapes: Sequence[Case], count: int, seed: int) -> list[Case]:
    """Hypothesis only draws. The runner enforces the budget, and shrinks in a way that avoids recompiling."""
    drawn: list[Case] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases(shapes))
    def collect(case: Case) -> None:
        drawn.append(case)

    collect()
    return drawn
