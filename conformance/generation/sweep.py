"""A fixed schedule of the edge cases that find the most faults, so that even a short run covers them all."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

from attnlib.conformance.case import (
    BIAS_VALUES,
    CHOICES,
    KV_SCALES,
    LEVELS,
    PAGES,
    RANGES,
    SCORES,
    TREES,
    Case,
    Lengths,
)

SCALES = (0.3, 1.0, 0.0625, 0.02, 0.11, 1.7)
SOFT_CAPS = (50.0, 30.0, 5.0, 1.0, 2.5, 100.0)
WINDOWS = (1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 127, 128, 129, 256, 334, 512, 1024, 2048, 4096)


class SweepStep(NamedTuple):
    lengths: str
    checks: tuple[str, ...] = ("bound",)
    """Successive rounds take these in turn."""

    @property
    def heavy(self) -> bool:
        return self.lengths in ("medium", "long", "tall", "crowd", "longest", "prefixes", "chunk", "drafts")


# Cheap steps come first, so that a gross fault is found, and a slow backend timed, before a costly one.
ROUND = (
    SweepStep("probe"),
    SweepStep("ragged"),
    SweepStep("decode", ("pages", "merge")),
    SweepStep("square", ("chunked", "bound")),
    SweepStep("long"),
    SweepStep("small", ("repeat",)),
    SweepStep("medium"),
    SweepStep("uniform", ("graph", "packed")),
    SweepStep("ragged", ("out", "neighbours", "replan")),
    SweepStep("tall"),
    SweepStep("decode", ("graph", "bound")),
    SweepStep("single", ("bound", "merge")),
    SweepStep("crowd"),
    SweepStep("long", ("bound", "neighbours", "graph")),
    SweepStep("small", ("refusal", "merge", "graph")),
    SweepStep("equal", ("replan", "out")),
    SweepStep("medium", ("bound", "chunked", "packed", "repeat")),
    SweepStep("small", ("merge", "neighbours", "pages")),
    SweepStep("single"),
    SweepStep("longest"),
)
SHARING = SweepStep("prefixes"), SweepStep("prefixes", ("graph", "replan", "graph", "neighbours", "repeat"))
"""Steps for paged shapes alone."""
MASKS = (SweepStep("masks"),) * 3 + (SweepStep("uniform", ("graph",)),) * 3
"""Steps for shapes with key ranges, a tree or a bias."""
VARIED = SweepStep("chunk"), SweepStep("drafts", ("graph",)), SweepStep("drafts", ("graph", "merge", "repeat"))
"""Steps for shapes with a V of its own width, a latent cache or sparse keys."""


def sweep_case(shape: Case, step: SweepStep, turn: int, random: Random, gpu: bool = False) -> Case:
    """The case for a step of round `turn`, in a given shape."""
    if step.lengths == "prefixes":
        lengths, prefixes = _sharing(shape, gpu, step.checks[turn % len(step.checks)] == "graph", random)
    else:
        lengths, prefixes = _lengths(step.lengths, shape, turn, random), ()
    longest, probe = max(keys for _, keys in lengths), step.lengths == "probe"
    windows = [size for size in WINDOWS if size < longest] or [1]
    # A narrow window would hide most of a long sequence.
    windows = windows[-3:] + windows[-1:] * 2 + [random.choice(windows)] if step.heavy else windows
    window = random.choice([*windows, *windows, max(longest + random.randint(-1, 1), 1), 2 * longest + 5])
    if prefixes and random.random() < 0.6:  # kernels may share only what every query sees
        window = longest + random.choice([-1, 0, 1, longest])
    if shape.tree and step.checks == ("graph",):  # a narrower one would hide that a replay kept its first tree
        window = max(window, *(queries for queries, _ in lengths))
    return replace(
        shape,
        lengths=lengths,
        prefixes=prefixes,
        scale=shape.scale and random.choice(SCALES),
        soft_cap=shape.soft_cap and random.choice(SOFT_CAPS),
        sliding_window=shape.sliding_window and window,
        scores="flat" if probe else "mixed" if random.random() < 0.85 else random.choice(SCORES),
        level=LEVELS[0] if probe else random.choice([*LEVELS, LEVELS[-1]]),
        values="one-hot" if probe else "mixed",
        kv_scales=random.choice([*KV_SCALES, "heads"]) if shape.kv_dtype else "one",
        pages=random.choice([*PAGES, "shuffled"]) if shape.phase == "decode" else "ordered",
        unused="junk" if shape.phase == "decode" else "zero",
        check=step.checks[turn % len(step.checks)],
        seed=random.getrandbits(24),
        **mask_fields(shape, random.choice),
    )


def mask_fields(shape: Case, choose: Callable[[Sequence[Any]], Any]) -> dict[str, Any]:
    """The kinds of ranges, trees, bias and indices for a shape that has them. None needs another compilation."""
    options: dict[str, Sequence[Any]] = {}
    if shape.key_ranges:
        options |= {"ranges": (*["mixed"] * 3, *RANGES[1:], "edges"), "masks_on_device": (False, True)}
    if shape.tree:
        options |= {"trees": (*["mixed"] * 3, *TREES[1:]), "masks_on_device": (False, True)}
    if shape.bias:
        # Kernels are compiled for whether keys have a stride of 1, which a bias that is constant along them lacks.
        dims = ("shqk", "shqk", "hqk", "hqk", "sqk", "shk", "qk", "sk", "hk", "k")
        constant = ("shq", "hq", "sq", "sh", "s", "h", "q", "") * (shape.bias_strides == "transposed")
        options |= {"bias_dims": dims + constant, "bias_values": BIAS_VALUES}
    if shape.top_k:
        options |= {"choices": (*["mixed"] * 3, *CHOICES[1:]), "masks_on_device": (False, True)}
    return {name: choose(values) for name, values in options.items()}


def _sharing(shape: Case, gpu: bool, uniform: bool, random: Random) -> tuple[Lengths, tuple[int, ...]]:
    """Decode steps behind nested prefixes. A GPU's kernels share only those that are megabytes long."""
    width, page = shape.kv_heads * shape.head_dim, min(shape.page_size, 256)
    size = min(random.randint(2**21, 2**22) // width, 2**15) if gpu else random.randint(130, 300)
    ends = [size, size + size // 2 + 64, 2 * size][: random.choice([1, 2, 2, 3])]
    ends = sorted({random.choice([end, *[-(-end // page) * page] * 2]) for end in ends})
    count = max(min(random.choice([32, 48, 64]), 2**27 // (ends[-1] * width)), 16) if gpu else random.randint(5, 12)
    few = random.choice([1, 1, 2, 4])
    # Where each has whole pages of its own, nothing but the page table ends what a group shares.
    own = random.choice([0, 2 * page, 2 * page])
    pairs = [(few, random.choice([*ends, ends[-1]]) + own + random.randint(few, 70)) for _ in range(count)]
    if not own:  # forks, whose own keys lie on shared pages too
        pairs += [(few, random.choice(ends) - random.choice([0, 0, 1, page // 2])) for _ in range(3)]
    if not uniform:
        prompt, keys = random.randint(33, 150), ends[0] + own
        pairs += random.sample([(prompt, keys + prompt), (prompt, prompt), (0, keys + 1), (1, 5), (3, keys + 2)], 3)
    random.shuffle(pairs)
    return tuple(pairs), tuple(ends)


def _lengths(kind: str, shape: Case, turn: int, random: Random) -> Lengths:
    def near(*edges: int) -> int:
        return max(random.choice(edges) + random.choice([-1, 0, 0, 1, 1, random.randint(2, 13)]), 1)

    def beyond(*sizes: int) -> int:
        """A length beyond one of the sizes, by a little or by a lot. Each round takes the next size."""
        size = sizes[turn % len(sizes)]
        return size + random.choice([1, random.randint(2, 70), random.randint(2, size // 4 + 2)])

    page, few, queries = min(shape.page_size, 256), random.randint(2, 9), random.choice([1, 1, 1, 2, 3, 5])
    if kind == "probe":
        pairs = [(8, 8), (1, 8), (16, 64), (5, 3)]
    elif kind == "ragged":
        tile = near(16, 32, 64)
        pairs = [(tile, tile), (1, near(page, 64)), (few, near(page, 2 * page, 128)), (few + near(2, 16), few)]
        pairs += random.sample([(0, few), (few, 0), (0, 0), (1, 1), (1, 0)], 3)
    elif kind == "decode":
        pairs = [(1, keys) for keys in (page, page + 1, max(page - 1, 1), 2 * page, near(32, 64), near(128, 256), 1)]
        pairs += [(1, 0)] * (turn % 2)
    elif kind == "square":
        pairs = [(size, size) for size in (near(16, 32), near(64, 128), few)]
    elif kind == "small":
        pairs = [(random.randint(1, 6), random.randint(1, 40)) for _ in range(random.randint(2, 3))]
    elif kind == "uniform":
        pairs = [(few, few + near(1, page, 32, 64, 128)) for _ in range(3)]
    elif kind == "equal":
        size = near(8, 16, 32, 64)
        pairs = [(random.choice([1, few, size, size]), size)] * random.randint(2, 4)
    elif kind == "single":
        size = random.choice([near(16, 32, 64, 128), random.randint(1, 200)])
        pairs = [(random.choice([1, few, size, size, near(16, 64)]), size)]
    elif kind == "medium":
        pairs = [(near(2, 16, 32, 64), near(256, 384, 512)), (queries, random.choice([256, 512, 768, 1024]))]
        pairs.append((1, random.randint(130, 1000)))
    elif kind == "long":
        size = beyond(4096, 2048, 4096, 1024)
        pairs = [(random.choice([queries, queries, near(16)]), size), (queries, near(2, 100, 1024))]
        pairs = random.choice([pairs, pairs[:1], [(queries, size // 1024 * 1024), (queries, size)]])
    elif kind == "tall":
        size = beyond(256, 512, 128, 1024, 256, 299, 512, 2048)
        size = min(size, int((2**23 / shape.heads) ** 0.5))
        pairs = [(size, random.choice([size, size, size + near(64, 256), size - near(64)]))]
        pairs = [(300, 4096)] if turn % 8 == 5 and shape.heads <= 8 else pairs
    elif kind == "masks":  # trees at and past 64 nodes, and ranges over several tiles each way
        pairs = [(size, size + near(1, 128, 256)) for size in (64, near(64), near(72, 96), near(128), near(16, 32))]
    elif kind in ("chunk", "drafts"):  # a prompt's chunk, or multi-token prediction, with more keys than can be chosen
        size, drafts = max((shape.top_k or 0) * shape.index_block, 128), random.randint(1, 4)
        pairs = [(drafts, keys) for keys in (near(size), size + near(64, 256), 2 * size + few, near(16, 64))]
        pairs = [(near(32, 64), size + near(16, 128)), pairs[2]] if kind == "chunk" else pairs
    elif kind == "crowd":
        count = (33, 9, 65, 17, 129, 12, 40, 257)[turn % 8]
        pairs = [(random.choice([1, 1, queries]), random.randint(1, 40)) for _ in range(count)]
    else:
        size = beyond(8192, 16384, 8192, 32768, 8192, 65536, 16384, 131072)
        while size * shape.kv_heads * shape.head_dim > 2**23:
            size = size // 2 + 1
        pairs = [(min(queries, 2), size)]
    random.shuffle(pairs)
    return tuple(pairs)
