"""Choosing shapes, the part of a case that kernels are compiled for, so that a few cover many combinations."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from random import Random
from typing import Any, TypeAlias

from attnlib import Region
from attnlib.base.checks import show
from attnlib.base.features import features_on
from attnlib.conformance.case import BIAS_DTYPES, BIAS_STRIDES, STRIDES, SWITCHES, VALUED, VARIANTS, Case
from attnlib.conformance.generation import variants
from attnlib.conformance.settings import CheckSettings
from attnlib.conformance.target import BackendUnderTest

Space: TypeAlias = tuple[dict[str, list[Any]], Region]
"""The values to draw for each field, and the region that they lie in."""

# Tried wherever a region allows them. Repeats make the sizes that models use likelier.
_USUAL = {
    "head_dim": (64, 128, 64, 128, 32, 16, 8, 24, 40, 72, 80, 96, 112, 160, 192, 256),
    "page_size": (16, 16, 1, 2, 4, 8, 32, 64, 128, 256, 512, 3, 24, 48),
    "group_size": (1, 1, 2, 4, 8, 3, 5, 6, 7, 16),
}
_CANDIDATES = 6
_MOST_HEADS_ON_A_CPU = 32
UNSHARED = ("alibi", "key_ranges", "bias", "batch_invariant", "device_lengths")
"""With these, kernels tend to read a shared prefix once for each sequence."""


class ShapeSampler:
    """A source of shapes. Each new one is the candidate with the most values, and pairs of values, not yet tried."""

    def __init__(self, tested: BackendUnderTest, settings: CheckSettings) -> None:
        only, seed = settings.only, settings.seed
        self.tested, self.random = tested, Random(f"shapes {seed}")
        self.spaces = [box for region in tested.regions if all((box := _axes(region, only))[0].values())]
        self.only, self.seed, self.max_len, wanted = only, seed, settings.max_len, only.get("feature", ())
        self.features = [name for name in wanted if any(getattr(region, name) for _, region in self.spaces)]
        if "feature" in only and not self.features:
            self.spaces = []
        self.tried: Counter[Any] = Counter()
        self.count, self.layer = 0, seed

    def new(self, context: str = "", light: bool = False, feature: str | None = None) -> Case | None:
        """`context` names the kind of lengths, to be paired with every value. A `light` shape has few heads.

        For `"prefixes"`, the shape is one in which a kernel would share them, if the backend has any. It has
        `feature`, unless the run is aimed at features of its own.
        """
        self.count += 1
        feature = self.features[(self.count + self.seed) % len(self.features)] if self.features else feature
        candidates: list[Case] = []
        for draw in self._ways(feature, light, context == "prefixes"):
            for _ in range(200):
                case = draw()
                if feature is None or feature in features_on(case):
                    candidates += filter(None, [self.tested.fit(case)])
                if len(candidates) == (1 if "layer" in draw.keywords else _CANDIDATES):  # novelty prefers the unusual
                    break
            if candidates:
                break
        else:
            return None
        scored = [(case, _combinations(case, context)) for case in candidates]
        best, covered = max(scored, key=lambda each: self._novelty(each[1]))
        self.tried.update(covered)
        return best

    def _ways(self, feature: str | None, light: bool, sharing: bool) -> Iterator[partial[Case]]:
        """Ways to draw the next shape, best first. One shape in four has `VARIANTS`, at a place that keeps moving."""
        spaces = [space for space in self.spaces if feature is None or getattr(space[1], feature)]
        plain = [
            space for space in spaces if not (space[1].latent_only or space[1].own_v_only) and feature not in VARIANTS
        ]
        varied = [space for space in spaces if variants.declares_any(space[1])]
        draw = partial(self._draw, feature=feature, light=light, sharing=sharing)
        four, place = divmod(self.count - 1, 4)
        if varied and (not plain or place == (four + self.seed + 3) % 4):
            for _ in variants.LAYERS:
                layer = variants.LAYERS[self.layer % len(variants.LAYERS)]
                self.layer += 4  # shards, whose seeds are successive, take the layers in between
                if layer is None:
                    yield partial(draw, varied, varied=True)
                elif self._suits(layer, feature, light) and (fit := [each for each in spaces if layer.fits(each[1])]):
                    yield partial(draw, fit, varied=True, layer=layer)
        if plain:
            yield partial(draw, plain)

    def _suits(self, layer: variants.Layer, feature: str | None, light: bool) -> bool:
        sizes = layer.sizes
        if self.tested.device.type == "cpu" and (light or layer.kv_heads * sizes["group_size"] > _MOST_HEADS_ON_A_CPU):
            return False
        narrowed = all(sizes[name] in self.only[name] for name in sizes if name in self.only)
        return narrowed and (feature not in VARIANTS or feature in sizes)

    def _novelty(self, covered: Sequence[tuple[Any, ...]]) -> float:
        weights = [8 if len(each) == 1 else 4 if each[0][0] == "context" else 1 for each in covered]
        return sum(w / (1 + self.tried[each]) ** 2 for w, each in zip(weights, covered, strict=True)) / sum(weights)

    def _draw(
        self,
        spaces: Sequence[Space],
        *,
        feature: str | None,
        light: bool,
        sharing: bool,
        varied: bool = False,
        layer: variants.Layer | None = None,
    ) -> Case:
        random = self.random
        axes, region = random.choice(spaces)
        drawn = {name: random.choice(values) for name, values in axes.items()}
        # Fast paths need every feature off, and interactions need many on, so the first three shapes try both.
        density = {1: 0.5, 2: 0.0, 3: 1.0}.get(self.count, random.choice([0.1, 0.3, 0.5, 0.8]))
        if layer:
            density = random.choice([0, 0, 0.1, 0.4])
            drawn |= variants.as_served(layer, axes, random)
        elif varied:
            wide = [size for size in variants.WIDE if region.head_dim is None or size in region.head_dim]
            if wide and not light and "head_dim" not in self.only and random.random() < 0.4:
                drawn["head_dim"] = random.choice(wide)
            drawn |= variants.draw(region, drawn["head_dim"], feature, self.max_len, random)
        drawn |= {name: on for name, on in VALUED.items() if getattr(region, name) and random.random() < density}
        drawn |= {name: getattr(region, name) and random.random() < density for name in SWITCHES}
        drawn["return_lse"] = region.return_lse and random.random() < 0.6
        if sharing and "decode" in axes["phase"]:
            drawn |= {"phase": "decode", **dict.fromkeys(UNSHARED, False)}
        if feature and feature not in VARIANTS:
            drawn[feature] = VALUED.get(feature, True)
        if drawn.get("top_k"):
            drawn["choices_per_head"] = random.random() < 0.5
        if drawn["bias"]:
            drawn["bias_dtype"] = random.choice([*BIAS_DTYPES, "bool", drawn["dtype"], drawn["dtype"]])
            drawn["bias_strides"] = random.choice(BIAS_STRIDES)
        if drawn["phase"] == "prefill":
            drawn |= {"page_size": 16, "layout": "NHD", "kv_dtype": None}
        group = drawn.pop("group_size")
        most = min(8 // group, 128 // drawn["head_dim"]) if light else min(40 // group, 1024 // drawn["head_dim"])
        kv_heads = random.choice([count for count in (1, 2, 2, 2, 3, 4, 8) if count <= max(most, 1)])
        kv_heads = layer.kv_heads if layer else kv_heads
        return Case(
            **drawn,
            heads=kv_heads * group,
            kv_heads=kv_heads,
            allow_fp8_query=bool(drawn["kv_dtype"]) and not region.exact_queries,
            strides=random.choice(("dense", *STRIDES)),
        )


def _axes(region: Region, only: Mapping[str, Collection[Any]]) -> Space:
    axes: dict[str, list[Any]] = {name: sorted(getattr(region, name)) for name in ("phase", "layout", "causal")}
    axes["dtype"] = sorted(map(show, region.dtype))
    if len(axes["dtype"]) > 1 and "float64" in axes["dtype"]:
        axes["dtype"] += [name for name in axes["dtype"] if name != "float64"] * 2
    axes["kv_dtype"] = [None] * max(len(region.kv_dtype), 1) + sorted(map(show, region.kv_dtype))
    for name, usual in _USUAL.items():
        allowed = getattr(region, name)
        axes[name] = [size for size in only.get(name, usual) if allowed is None or size in allowed]
        if name not in only and allowed is not None:
            # Sizes beyond any model's are left out, unless there are no others.
            declared = sorted(allowed[:4096] if isinstance(allowed, range) else allowed)
            declared = [size for size in declared if size <= 2 * max(usual)] or declared[:1]
            declared = declared if len(declared) <= 32 else [declared[0], declared[-1]]
            axes[name] += axes[name] + [size for size in declared if size not in usual]
    return {name: [v for v in values if v in only.get(name, values)] for name, values in axes.items()}, region


def _combinations(case: Case, context: str) -> list[tuple[Any, ...]]:
    point = {"context": context, **case.coordinates(), "kv_heads": min(case.kv_heads, 3), "strides": case.strides}
    # These count only when they are on, so that a backend without them keeps the shapes that its seeds gave.
    point = {name: value for name, value in point.items() if value or name not in ("key_ranges", "tree", "bias")}
    point |= {"bias_dtype": case.bias_dtype, "bias_strides": case.bias_strides} if case.bias else {}
    return [*combinations(point.items(), 1), *combinations(point.items(), 2)]


def shape_of(case: Case) -> Case:
    """The case with everything that is not compiled in reset."""
    compiled = "phase", "dtype", "head_dim", "heads", "kv_heads", "kv_dtype", "page_size", "layout", "causal", "strides"
    shape = Case(**{name: getattr(case, name) for name in (*compiled, *SWITCHES, *VARIANTS, "allow_fp8_query")})
    options: dict[str, Any] = {name: on for name, on in VALUED.items() if getattr(case, name) is not None}
    options |= {"bias_dtype": case.bias_dtype, "bias_strides": case.bias_strides} if case.bias else {}
    return replace(shape, choices_per_head=case.choices_per_head, **options)
