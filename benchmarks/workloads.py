"""What is measured: a layer's shape with one batch of lengths, and the named suites of them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import comb
from random import Random
from typing import Any, TypeAlias

import torch

from attnlib import InvalidInputError, Mask, Spec
from attnlib.base.features import Features, features_on
from attnlib.spec import Phase

Sequences: TypeAlias = tuple[tuple[int, int, int], ...]
"""Each is `(query_len, kv_len, count)`."""

FP8 = "float8_e4m3fn"
_LENGTHS = "sliding_window", "span", "shared", "top_k"


@dataclass(frozen=True)
class Workload(Features):
    """Without `sequences` it stands for a layer, and its name is a prefix for those of its batches.

    With `tree`, each sequence's queries are a binary tree, level by level. A `bias` is one matrix for each head, as
    T5's is. With `top_k`, each query chooses at random among the keys up to its own. The counts of work leave a window
    out of trees, spans, choices and layers that are not causal.
    """

    name: str = ""
    sequences: Sequences = ()
    num_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    dtype: str = "bfloat16"
    kv_dtype: str = "bfloat16"
    page_size: int | None = 16
    """`None` for packed keys."""
    held_out: bool = False
    """Kept out of every profile, so that it can test the ranking."""
    causal: bool = True
    span: int = 0
    """With `key_ranges`: a query sees the keys up to its own, and every second run of so many sees itself whole."""
    shared: int = 0
    """How many leading keys all sequences have in the same pages."""
    scale: float | None = None

    @property
    def phase(self) -> Phase:
        return "prefill" if self.page_size is None else "decode"

    @property
    def layer(self) -> "Workload":
        return replace(self, name="", sequences=(), held_out=False)

    @property
    def query_lens(self) -> list[int]:
        return [queries for queries, _, count in self.sequences for _ in range(count)]

    @property
    def kv_lens(self) -> list[int]:
        return [keys for _, keys, count in self.sequences for _ in range(count)]

    @property
    def shared_pages(self) -> int:
        return self.shared // self.page_size if self.page_size else 0

    @property
    def operations(self) -> int:
        """Multiplications and additions in the two products, for the visible pairs alone."""
        visible = sum(count * self._pairs(queries, keys) for queries, keys, count in self.sequences)
        return 2 * visible * self.num_heads * self._both_widths

    @property
    def bytes_moved(self) -> int:
        """The least traffic: each visible key, value, query and bias read once, and each output written once.

        Latent values come with their keys.
        """
        keys = sum(count * self._keys(queries, n) for queries, n, count in self.sequences)
        keys -= self.shared_pages * (self.page_size or 0) * (sum(count for *_, count in self.sequences) - 1)
        tokens = sum(queries * count for queries, _, count in self.sequences)
        size, kv_size = (int(getattr(torch, name).itemsize) for name in (self.dtype, self.kv_dtype))
        bias = self.bias * self.num_heads * max(x[0] for x in self.sequences) * max(x[1] for x in self.sequences) * size
        per_key = self.num_kv_heads * (self.head_dim if self.latent else self._both_widths) * kv_size
        return keys * per_key + tokens * self.num_heads * self._both_widths * size + bias

    @property
    def _both_widths(self) -> int:
        return self.head_dim + (self.head_dim_v or self.head_dim)

    @property
    def _chosen(self) -> int | None:
        """The most keys that a sparse query sees."""
        return self.top_k and self.top_k * self.index_block

    def _keys(self, queries: int, keys: int) -> int:
        """Those of one sequence that any query sees. Of random choices, the expected number."""
        if self._chosen:
            return round(keys * (1 - max(1 - self._chosen / keys, 0) ** queries))
        return min(keys, Mask(sliding_window=self.sliding_window).max_keys(queries) or keys)

    def _pairs(self, queries: int, keys: int) -> int:
        """Those that one sequence's mask shows."""

        def prefill(length: int) -> int:
            seen = min(length, self._chosen or self.sliding_window or length)
            runs, rest = divmod(length, self.span) if self.span else (0, 0)
            ahead = runs // 2 * comb(self.span, 2) + runs % 2 * comb(rest, 2)
            return comb(seen + 1, 2) + (length - seen) * seen + ahead

        if self.tree:  # a node sees one node of each level down to its own
            return queries * (keys - queries) + sum(queries + 1 - 2**level for level in range(queries.bit_length()))
        if self.causal or self.key_ranges or self.top_k:
            return prefill(keys) - prefill(max(keys - queries, 0))
        return queries * keys

    def spec(self, device: torch.device | str | None = None, **fields: Any) -> Spec:
        fields = {"scale": self.scale} | features_on(self) | fields
        return Spec(
            self.num_heads,
            self.head_dim,
            num_kv_heads=self.num_kv_heads,
            dtype=getattr(torch, self.dtype),
            kv_dtype=getattr(torch, self.kv_dtype),
            page_size=self.page_size,
            device=device,
            causal=self.causal,
            **fields,
        )

    def with_batch(self, name: str, sequences: Sequences | None = None) -> "Workload":
        """This layer with a batch: one of `BATCHES`, unless its `sequences` are given."""
        return replace(self, name=f"{self.name}-{name}".removeprefix("-"), sequences=sequences or BATCHES[name])

    def in_dtype(self, dtype: str) -> "Workload":
        """With queries and keys of another dtype. An fp8 cache stays fp8."""
        return replace(self, dtype=dtype, kv_dtype=dtype if self.kv_dtype == self.dtype else self.kv_dtype)

    def small(self) -> "Workload":
        """For a CPU: a sixteenth of each length, of the window and of `top_k`, and an eighth of the sequences."""

        def shorter(length: int) -> int:
            return max(length // 16, min(length, 8))

        sequences = tuple((shorter(queries), shorter(keys), -(-count // 8)) for queries, keys, count in self.sequences)
        lengths: dict[str, Any] = {name: shorter(n) for name in _LENGTHS if (n := getattr(self, name))}
        return replace(self, name=f"{self.name}-small", sequences=sequences, **lengths)

    def __str__(self) -> str:
        batch = " + ".join(f"{count} x ({queries} of {keys})" for queries, keys, count in self.sequences)
        batch += f", sharing {self.shared}" * bool(self.shared) + f", in spans of {self.span}" * bool(self.span)
        return f"{batch}; {self.spec('cpu')}".replace("page_size any", "packed")


BATCHES: dict[str, Sequences] = {
    "prefill-8k": ((8192, 8192, 1),),
    "prefill-4x2k": ((2048, 2048, 4),),
    "prefill-16x1k": ((1024, 1024, 16),),
    "prefill-64x128": ((128, 128, 64),),
    "prefill-256": ((256, 256, 1),),
    "chunk-2k-of-16k": ((2048, 16384, 1),),
    "chunk-256-of-4k": ((256, 4096, 1),),
    "mixed": ((1, 4096, 63), (2048, 2048, 1)),
    "verify-32x4": ((4, 4096, 32),),
    "verify-16x12-of-16k": ((12, 16384, 16),),
    "verify-6x64-of-16k": ((64, 16384, 6),),
    "decode-1x1k": ((1, 1024, 1),),
    "decode-1x32k": ((1, 32768, 1),),
    "decode-8x2k": ((1, 2048, 8),),
    "decode-64x2k": ((1, 2048, 64),),
    "decode-64x4k": ((1, 4096, 64),),
    "decode-64x8k": ((1, 8192, 64),),
    "decode-128x4k": ((1, 4096, 128),),
    "decode-128x32k": ((1, 32768, 128),),
    "decode-256x1k": ((1, 1024, 256),),
    "decode-skewed": ((1, 65536, 1), (1, 512, 63)),
    # No profile has the ones below.
    "prefill-3571": ((3571, 3571, 1),),
    "prefill-ragged": ((1733, 1733, 1), (611, 611, 3), (187, 187, 7), (43, 43, 5)),
    "chunk-700-of-9100": ((700, 9100, 1),),
    "mixed-ragged": ((1, 5300, 4), (1, 1450, 22), (1, 310, 15), (471, 2519, 1)),
    "verify-11x3": ((3, 2750, 7), (3, 890, 4)),
    "decode-3x700": ((1, 700, 3),),
    "decode-2x19000": ((1, 19000, 2),),
    "decode-ragged": ((1, 3900, 9), (1, 1270, 50), (1, 333, 91)),
    "decode-tail": ((1, 27000, 2), (1, 940, 27)),
}
KINDS = (
    "prefill-8k prefill-16x1k chunk-2k-of-16k mixed verify-32x4 "
    "decode-1x1k decode-1x32k decode-64x4k decode-256x1k decode-skewed"
)
"""A batch of every kind."""


def batches(layer: Workload, names: str = KINDS) -> list[Workload]:
    return [layer.with_batch(name) for name in names.split()]


_FP8 = Workload("fp8", kv_dtype=FP8)
_GEMMA = Workload("gemma", num_heads=16, head_dim=256, soft_cap=50.0, sliding_window=4096)
_D80 = Workload("d80", num_kv_heads=32, head_dim=80, soft_cap=30.0)

BASELINE = (
    *batches(Workload()),
    *batches(_FP8, "decode-64x4k chunk-2k-of-16k"),
    *batches(_GEMMA, "prefill-8k decode-64x8k"),
    *batches(_D80, "prefill-4x2k decode-64x2k"),
)

_T5 = Workload("bias", num_heads=16, num_kv_heads=16, head_dim=64, page_size=None, causal=False, bias=True)
# DeepSeek's layer with its weights absorbed, which keeps the scale of the expanded heads.
_MLA = Workload(num_kv_heads=1, head_dim=576, head_dim_v=512, latent=True, page_size=64, scale=192**-0.5)
_EXPANDED = Workload("mla", num_kv_heads=32, head_dim=192, head_dim_v=128, page_size=None)
_SPARSE64 = replace(_MLA, name="sparse64", num_heads=64, top_k=2048)
_D512 = Workload("d512", num_heads=16, num_kv_heads=2, head_dim=512)
VARIANTS = (
    Workload("spans", causal=False, key_ranges=True, span=256).with_batch("prefill-8k"),
    Workload("tree", tree=True).with_batch("32x16", ((16, 4096, 32),)),
    Workload("shared", shared=8192).with_batch("256x8k", ((1, 8192 + 256, 256),)),
    _T5.with_batch("32x512", ((512, 512, 32),)),
    *batches(replace(_MLA, name="mla16", num_heads=16), "decode-128x4k decode-1x32k"),
    replace(_MLA, name="mla128", num_heads=128).with_batch("decode-128x4k"),
    _EXPANDED.with_batch("prefill-2x4k", ((4096, 4096, 2),)),
    replace(_SPARSE64, name="sparse16", num_heads=16).with_batch("decode-128x32k"),
    _SPARSE64.with_batch("decode-128x32k"),
    _SPARSE64.with_batch("chunk-2k-of-32k", ((2048, 32768, 1),)),
    _D512.with_batch("prefill-4k", ((4096, 4096, 1),)),
    _D512.with_batch("decode-64x4k"),
)


def _dense(name: str, heads: int, head_dim: int) -> Workload:
    """A layer of a vision tower or a diffusion model."""
    return Workload(name, num_heads=heads, num_kv_heads=heads, head_dim=head_dim, page_size=None, causal=False)


_VIT, _D72, _DIT = _dense("vit", 16, 64), _dense("vision-d72", 16, 72), _dense("diffusion", 24, 128)
DENSE = (
    _VIT.with_batch("64x577", ((577, 577, 64),)),
    _D72.with_batch("4x4k", ((4096, 4096, 4),)),
    _DIT.with_batch("16k", ((16384, 16384, 1),)),
)
_IMAGES = {  # how many, and the tokens of each
    _VIT: ((128, 197), (16, 1370), (2, 4096), (1, 12288)),
    _D72: ((64, 256), (32, 729)),
    _dense("vision-d80", 16, 80): ((32, 576), (16, 1024), (8, 2500)),
    _DIT: ((2, 4608),),
}
_ENCODERS = (
    *DENSE,
    *(layer.with_batch(f"{count}x{n}", ((n, n, count),)) for layer, sizes in _IMAGES.items() for count, n in sizes),
)

# A kernel is compiled for each layer, so there are few layers with many batches each.
_MORE = {
    Workload(): "prefill-64x128 chunk-256-of-4k verify-16x12-of-16k verify-6x64-of-16k decode-8x2k",
    _FP8: "prefill-16x1k mixed decode-1x1k decode-1x32k decode-skewed",
    _GEMMA: "prefill-16x1k mixed decode-1x1k decode-skewed",
    _D80: "mixed decode-1x1k decode-skewed",
    Workload("page256", page_size=256): (
        "prefill-8k prefill-16x1k mixed verify-32x4 decode-1x1k decode-1x32k decode-64x4k decode-skewed"
    ),
    Workload("packed", page_size=None): "prefill-8k prefill-16x1k prefill-64x128 prefill-256",
    Workload("d64", num_kv_heads=4, head_dim=64): (
        "prefill-8k prefill-16x1k mixed decode-1x1k decode-1x32k decode-64x4k decode-skewed"
    ),
    Workload("d96-page256", num_kv_heads=32, head_dim=96, page_size=256): "prefill-4x2k mixed decode-1x1k decode-64x2k",
    Workload("group8", num_heads=64): "chunk-2k-of-16k verify-32x4 verify-16x12-of-16k decode-1x32k decode-256x1k",
    Workload("group1", num_kv_heads=32): "prefill-16x1k verify-32x4 decode-1x1k decode-64x2k",
}
_OTHER_LAYERS = [each for layer, names in _MORE.items() for each in batches(layer, names)]
PROFILE = (*BASELINE, *_OTHER_LAYERS, *VARIANTS, *_ENCODERS)

_UNSEEN = {
    Workload("h28", num_heads=28, num_kv_heads=4): "prefill-3571 mixed-ragged verify-11x3 decode-3x700 decode-tail",
    Workload("h40-fp16", num_heads=40).in_dtype("float16"): (
        "prefill-ragged chunk-700-of-9100 decode-2x19000 decode-ragged"
    ),
    Workload("h14-d64-fp16", num_heads=14, num_kv_heads=2, head_dim=64).in_dtype("float16"): (
        "prefill-3571 mixed-ragged decode-3x700 decode-ragged"
    ),
    Workload("h24-page256", num_heads=24, page_size=256): "prefill-ragged verify-11x3 decode-2x19000 decode-tail",
    replace(_GEMMA, name="h8-d256", num_heads=8, num_kv_heads=4): (
        "prefill-ragged chunk-700-of-9100 decode-3x700 decode-ragged"
    ),
    replace(_FP8, name="h16-fp8", num_heads=16): "prefill-3571 mixed-ragged decode-2x19000 decode-ragged",
}
HELD_OUT = tuple(replace(each, held_out=True) for layer, names in _UNSEEN.items() for each in batches(layer, names))


def _decoder(name: str, heads: int, kv_heads: int, head_dim: int = 128, window: int | None = None) -> Workload:
    return Workload(name, num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, sliding_window=window)


_DECODERS = (
    _decoder("llama3.2-3b", 24, 8),
    _decoder("llama3-8b", 32, 8),
    _decoder("llama3-70b", 64, 8),
    _decoder("qwen2.5-7b", 28, 4),
    _decoder("qwen3-0.6b", 16, 8),
    _decoder("qwen3-14b", 40, 8),
    _decoder("qwen3-30b", 32, 4),
)
_NARROW = _decoder("llama3.2-1b", 32, 8, 64), _decoder("qwen2.5-0.5b", 14, 2, 64), _decoder("phi3-mini", 32, 32, 96)
_DIFFUSION = _dense("flux", 24, 128), _dense("wan-1.3b", 12, 128), _dense("sd3.5-large", 38, 64)
_TOWERS = _dense("vit-b", 12, 64), _dense("siglip", 16, 72), _dense("qwen2-vl", 16, 80)
_DRAWN: dict[str, tuple[tuple[Workload, ...], tuple[int, int], tuple[int, int] | None, tuple[int, int]]] = {
    # The layers. Then the ranges of a sequence's queries, of its keys before those, and of a batch's queries.
    "prefill": (_DECODERS, (1500, 16000), None, (4000, 16000)),
    "chunk": (_DECODERS, (500, 4000), (4000, 32000), (1000, 4000)),
    "packed": (tuple(replace(each, page_size=None) for each in _DECODERS), (500, 10000), None, (4000, 20000)),
    "narrow": (_NARROW, (1000, 10000), None, (4000, 16000)),
    "window": ((_decoder("gpt-oss", 64, 8, 64, window=128),), (1000, 16000), None, (4000, 16000)),
    "verify": (_DECODERS, (8, 100), (4000, 32000), (200, 600)),
    "diffusion": (_DIFFUSION, (4000, 20000), None, (4000, 20000)),
    "vision": (_TOWERS, (190, 4000), None, (8000, 40000)),
}
_EACH_KIND = 6


def random_suite(seed: int) -> tuple[Workload, ...]:
    """Real models' layers on batches that are bound by arithmetic. Sizes are uniform in their logarithm."""
    chance = Random(seed).random  # the one method whose results Python keeps from release to release

    def draw(least: int, most: int) -> int:
        return int(least * (most / least) ** chance())

    found = []
    for kind, (layers, query_range, context_range, token_range) in _DRAWN.items():
        first = int(chance() * len(layers))
        for turn in range(_EACH_KIND):
            layer, queries = layers[(first + turn) % len(layers)], draw(*query_range)
            keys, count = queries + (draw(*context_range) if context_range else 0), -(-draw(*token_range) // queries)
            sequences: Sequences = ((queries, keys, count),)
            if layer.causal and count > 1:  # prompts differ in length, and images do not
                shorter = draw(keys // 2, keys)
                other = min(queries, shorter), shorter, count // 2
                sequences = (queries, keys, count - count // 2), other
            name = f"{kind}-{count}x{queries}" + f"-of-{keys}" * (keys > queries)
            found.append(replace(layer, held_out=True).with_batch(name, sequences))
    return tuple(found)


SUITES = {
    "baseline": BASELINE,
    "profile": PROFILE,
    "variants": VARIANTS,
    "dense": DENSE,
    "encoders": _ENCODERS,
    "held-out": HELD_OUT,
    "random": random_suite(0),
}


def suite(name: str) -> tuple[Workload, ...]:
    """One of `SUITES`, or `random-7` for the random one from the seed 7. Empty for any other name."""
    seeded = re.fullmatch("random-([0-9]{1,18})", name)
    return random_suite(int(seeded[1])) if seeded else SUITES.get(name, ())


def named(name: str) -> tuple[Workload, ...]:
    """A suite, or the one workload of that name."""
    key = name.strip().lower()
    if found := suite(key) or tuple({each for listed in SUITES.values() for each in listed if each.name == key}):
        return found
    raise InvalidInputError(
        f"unknown workload {name!r}; the suites are {', '.join(SUITES)} and random-SEED, "
        "and `attnlib bench list` names the workloads"
    )


def sweep(layer: Workload, kind: str, sizes: Iterable[int], lengths: Iterable[int]) -> Iterator[Workload]:
    """Every batch size at every length, for the `kind` "decode" or "prefill"."""
    for length in lengths:
        for size in sizes:
            name = f"{kind}-{size}x{f'{length // 1024}k' if length % 1024 == 0 else length}"
            yield layer.with_batch(name, ((1 if kind == "decode" else length, length, size),))
