"""The order of a run's cases: the sweep first, then the sweep and Hypothesis in turn."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, cycle
from math import prod
from random import Random

from attnlib.base.checks import FP8_DTYPES, show
from attnlib.conformance.case import VARIANTS, Case
from attnlib.conformance.generation import reach
from attnlib.conformance.generation.shapes import UNSHARED, ShapeSampler, shape_of
from attnlib.conformance.generation.sweep import MASKS, ROUND, SHARING, VARIED, SweepStep, sweep_case
from attnlib.conformance.settings import CheckSettings
from attnlib.conformance.target import BackendUnderTest

_SWEEP_FIRST = 8
"""Without compilation, Hypothesis starts after this many rounds, in which each step has met all its sizes."""
_DRAWN = 30  # cases from Hypothesis per round
_OPEN_UNTIL = 0.7
"""The share of the budget after which no new shape is compiled."""
_LARGEST_BIAS = 2**23
_MOST_MISSES = 3000  # draws in a row that the backend does not admit, after which the run ends


class Schedule:
    """If the backend compiles kernels, one shape serves a whole round. Otherwise every case has a new shape."""

    def __init__(self, tested: BackendUnderTest, settings: CheckSettings, progress: Callable[[], float]) -> None:
        self.tested, self.settings, self.progress = tested, settings, progress
        prebuilt = bool(tested.backend.libraries) and not tested.backend.compiles_on_demand()
        self.compiled = settings.shapes is not None or not (prebuilt or tested.device.type == "cpu")
        self.source, self.random = ShapeSampler(tested, settings), Random(f"sweep {settings.seed}")
        self.extra_source = ShapeSampler(tested, settings)
        varied = [name for name in settings.only.get("feature", VARIANTS) if name in VARIANTS]
        self.varied_source = ShapeSampler(tested, replace(settings, only={**settings.only, "feature": varied}))
        fp8 = {"phase": ["decode"], "kv_dtype": [show(each) for each in FP8_DTYPES]}
        self.fp8_source = ShapeSampler(tested, replace(settings, only={**fp8, **settings.only, "feature": varied}))
        self.wide_source = ShapeSampler(tested, replace(settings, only={"head_dim": [512], **settings.only}))
        self.extra_random = Random(f"extras {settings.seed}")
        self.shapes: list[Case] = []
        self.missing: set[Case] = set()
        self.misses = self.admitted = self.reaches = 0
        self.reach_random = Random(f"reach {settings.seed}")
        self.masks = [name for name in ("key_ranges", "tree", "bias") if any(getattr(r, name) for r in tested.regions)]
        """Without any, shared prefixes wait for Hypothesis's first turn, so that stored seeds keep their sweep."""
        self.far_pages_due = settings.far_pages and tested.device.type == "cuda"

    def unavailable(self, case: Case) -> None:
        """Replace a shape whose kernel this build lacks."""
        self.missing.add(shape := shape_of(case))
        self.shapes = [each for each in self.shapes if each != shape]

    def __iter__(self) -> Iterator[Case]:
        for turn in count():
            if not self.source.spaces or self.misses > _MOST_MISSES:
                return
            yield from self._admitted(self._round(turn))
            if self.compiled or self.masks or self.varied_source.spaces or turn + 1 >= _SWEEP_FIRST:
                yield from self._admitted(self._extras(turn))
            if self.shapes and (self.compiled or self.admitted >= _SWEEP_FIRST * len(ROUND)):
                yield from self._admitted(self._reach())
            if self.shapes and turn + 1 >= (1 if self.compiled else _SWEEP_FIRST):
                from attnlib.conformance.generation.strategies import draw_cases  # Hypothesis takes a while to import

                yield from self._admitted(draw_cases(self.shapes, _DRAWN, self.random.getrandbits(32)))

    def _round(self, turn: int) -> Iterator[Case]:
        shape = None
        for step in ROUND:
            while self.misses <= _MOST_MISSES:
                if shape is None or shape in self.missing or not self.compiled:
                    shape = self._shape(SHARING[0] if self.compiled and turn % 4 == 3 else step)
                if shape is None:
                    self.misses += _MOST_MISSES // 10
                    continue
                yield sweep_case(shape, step, turn, self.random)
                if shape not in self.missing:
                    break
            if self.far_pages_due and shape and shape.phase == "decode" and step.lengths == "uniform":
                yield sweep_case(shape, SweepStep("uniform", ("far_pages",)), turn, self.random)
                self.far_pages_due = shape in self.missing
        if shape and self.compiled:
            # This shape may not be drawn again, so run the properties of the other rounds on it too.
            for step in (step for step in ROUND if not step.heavy):
                yield from (sweep_case(shape, step, turn + i, self.random) for i in range(1, len(step.checks)))

    def _extras(self, turn: int) -> Iterator[Case]:
        """Steps that suit only some shapes: new ones or, where those cost a compilation, the latest that suit."""
        gpu = self.tested.device.type != "cpu"
        for step in SHARING:
            shapes = self.shapes[::-1] if self.compiled else [self.extra_source.new(step.lengths, light=True)]
            if paged := [shape_of(shape) for shape in shapes if shape and shape.phase == "decode"]:
                shape = min(paged, key=lambda shape: any(getattr(shape, name) for name in UNSHARED))
                yield sweep_case(shape, step, turn, self.extra_random, gpu)
        for step, mask in zip(MASKS, cycle(self.masks)):  # in turn, so that one round replays each in a graph
            reused = self.compiled and self.shapes
            latest = self.shapes[-1] if reused else self.extra_source.new(step.lengths, True, mask)
            if latest and (latest.key_ranges or latest.tree or latest.bias):
                yield sweep_case(shape_of(latest), step, turn, self.extra_random)
        for step in VARIED * bool(self.varied_source.spaces):
            over_fp8 = turn % 3 == 2 and "graph" in step.checks and self.fp8_source.spaces
            source = self.fp8_source if over_fp8 else self.varied_source
            latest = self.shapes[-1] if self.compiled and self.shapes else source.new(step.lengths, not gpu)
            if latest and (latest.head_dim_v or latest.latent or latest.top_k):
                yield sweep_case(shape_of(latest), step, turn, self.extra_random)

    def _reach(self) -> Iterator[Case]:
        """More heads are one more compilation, which a limit on shapes does not allow."""
        turn, random, windows = self.reaches, self.reach_random, any(x.sliding_window for x in self.tested.regions)
        self.reaches += 1

        def shapes(*features: str | None) -> list[Case]:
            drawn = self.shapes[-1:] if self.compiled else [self.extra_source.new("", True, each) for each in features]
            return [shape_of(shape) for shape in drawn if shape]

        for shape in shapes("sliding_window" if windows else None):
            yield reach.key_edges(shape, random)
            if shape.sliding_window and not self.compiled:
                yield reach.key_edges(replace(shape, sliding_window=None), random)
        yield from (reach.query_edges(shape, turn + self.settings.seed, random) for shape in shapes(None))
        if self.settings.shapes is None and (not self.compiled or (turn % 4 == 0 and self.progress() < _OPEN_UNTIL)):
            groups = self.settings.only.get("group_size")
            yield from (reach.many_heads(shape, groups, random) for shape in shapes(None, None))
            if not self.compiled and any(x.top_k for x in self.tested.regions):  # one query's heads may fill tiles
                yield from (reach.many_heads(shape, groups, random) for shape in shapes("top_k"))
        if self.varied_source.spaces:  # wide heads' splits merge in another way, and the long steps draw narrow ones
            wide = self.shapes[-1] if self.compiled else self.wide_source.new("", True)
            if wide and wide.head_dim > 256:
                yield reach.split_keys(shape_of(wide), random)

    def _shape(self, step: SweepStep) -> Case | None:
        full = len(self.shapes) >= (self.settings.shapes or 2**62) or self.progress() > _OPEN_UNTIL
        if self.compiled and self.shapes and full:
            return self.random.choice(self.shapes)
        found = self.source.new(step.lengths, light=step.heavy and not self.compiled)
        if found and shape_of(found) not in self.missing:
            self.shapes.append(shape_of(found))
        return found and shape_of(found)

    def _admitted(self, cases: Iterable[Case]) -> Iterator[Case]:
        for case in cases:
            fitted = None if shape_of(case) in self.missing else self._fit(case)
            if fitted:
                self.admitted += 1
                yield fitted
            self.misses = 0 if fitted and shape_of(case) not in self.missing else self.misses + 1

    def _fit(self, case: Case) -> Case | None:
        # Queries rounded to fp8 share a scale, so one large query would cost the others their precision.
        level = min(case.level, 30 if case.allow_fp8_query else self.settings.max_score)
        nan = case.unused == "junk" and self.tested.backend.ignores_unused_nan and case.seed % 2
        case = replace(case, level=level, unused="nan" if nan else case.unused)
        while case.bias and prod(case.bias_shape) > _LARGEST_BIAS:
            case = replace(case, bias_dims=case.bias_dims[1:])
        if case.check == "packed" and self.compiled and shape_of(case) not in self.shapes[:2]:
            case = replace(case, check="pages")  # the other phase is another compilation
        return self.tested.fit(case, self.settings.max_len)
