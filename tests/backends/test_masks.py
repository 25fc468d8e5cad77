"""Key ranges, trees, biases and shared prefixes, on every backend that declares them.

Among hundreds of random values one key more or less is lost in the rounding, so these use conformance's one-hot values
and its bound. Each entry of `MASKS` and `SHARING` is one spec, and costs a GPU two or three kernel builds.
"""

from dataclasses import replace

import pytest
import torch

import attnlib
from attnlib.conformance import Case, reproduce
from attnlib.conformance.generation.layout import place
from attnlib.conformance.generation.values import generate
from attnlib.conformance.target import BackendUnderTest
from tests.backends.subjects import GPU, capture, every_backend, our_backends
from tests.cases import DEVICE, REFERENCE, assert_close

HALF, NARROW = ("bfloat16", 80) if GPU else ("float16", 24)
BASE = Case(phase="decode", dtype=HALF, head_dim=128 if GPU else 32, heads=8 if GPU else 4, kv_heads=2, seed=1)
BASE = replace(BASE, scores="mixed", values="mixed", pages="shuffled", unused="junk", ranges="mixed", trees="mixed")
BASE = replace(BASE, bias_values="holes")
FP8 = {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads"}
PACKED = {"phase": "prefill", "causal": False}
SCORES = {"soft_cap": 30.0, "sinks": True, "return_lse": True}
MASKS = {
    "ranges": PACKED | {"key_ranges": True},
    "ranges-fp8-window": FP8 | {"key_ranges": True, "head_dim": NARROW, "sliding_window": 200, "return_lse": True},
    "tree": {"tree": True, "return_lse": True},
    "tree-alibi-window": PACKED | {"tree": True, "head_dim": NARROW, "alibi": True, "sliding_window": 9},
    "bias": PACKED | {"bias": True, "bias_dtype": HALF, "bias_dims": "hqk", "return_lse": True},
    "bool": PACKED | {"bias": True, "bias_dtype": "bool", "bias_dims": "sqk", "bias_strides": "expanded"},
    "bool-fp8": FP8 | {"bias": True, "bias_dtype": "bool", "bias_strides": "odd", "bias_dims": "sqk"},
    "strided-bias": PACKED | SCORES | {"bias": True, "head_dim": NARROW, "bias_strides": "transposed"},
    "all": SCORES
    | dict.fromkeys(("key_ranges", "tree", "bias", "alibi", "device_lengths", "masks_on_device"), True)
    | {"sliding_window": 300},
}
SHARING = {"plain": {}, "fp8-cap-sinks": FP8 | SCORES, "tree": {"tree": True, "return_lse": True}}
# Few queries, with empty sequences and more queries than keys; then several tiles, and keys enough to be split.
SHORT = ((4, 150), (1, 17), (0, 9), (4, 2), (3, 0), (4, 3000) if GPU else (2, 2))
LONG = ((300, 300), (200, 2500), (64, 700), (65, 65), (1, 130), (140, 100)) if GPU else ((70, 90), (1, 20))


def declared(backend, fields, **more):
    """The case, with the nearest lengths that the backend takes."""
    case = BackendUnderTest(backend, torch.device(DEVICE)).fit(replace(BASE, **fields | more))
    return case or pytest.skip(f"{backend.name} does not declare it")


def placed(backend, case):
    """With values of one size, for a comparison with `reference`."""
    case = replace(case, scores="normal", values="one-hot")
    return place(generate(case, torch.empty(0, device=DEVICE).device), backend.alignment)


@every_backend
@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("name", MASKS)
def test_masks(backend, name, lengths):
    reproduce(backend, declared(backend, MASKS[name], lengths=lengths), DEVICE)


@pytest.mark.gpu
@our_backends
@pytest.mark.parametrize(
    ("name", "field", "kinds"),
    [
        ("ranges", "ranges", ["whole", "spans", "chunks", "documents", "prefix", "uneven", "edges", "random"]),
        ("ranges-fp8-window", "ranges", ["chunks", "edges"]),
        ("tree", "trees", ["chain", "star", "binary", "forest", "deep", "random"]),
        ("tree-alibi-window", "trees", ["deep", "random"]),
        ("bias", "bias_values", ["normal", "mask", "padding", "large"]),
        ("bias", "bias_dims", ["shqk", "sk", "qk", "k"]),
        ("bool-fp8", "bias_values", ["padding"]),
        ("strided-bias", "bias_dims", ["hq", "s", ""]),
    ],
)
def test_each_kind_of_mask_over_many_tiles(backend, name, field, kinds):
    for seed, kind in enumerate(kinds):  # on odd seeds, ranges on the device reach outside their sequences
        more = {field: kind, "lengths": LONG[:3], "seed": seed, "masks_on_device": seed % 2 == 1}
        reproduce(backend, declared(backend, MASKS[name], **more), DEVICE)


@every_backend
@pytest.mark.parametrize(
    "lengths", [((4, 150), (4, 17)), pytest.param(LONG, marks=pytest.mark.gpu)], ids=["few", "long"]
)
@pytest.mark.parametrize("name", ["ranges", "tree", "all"])
def test_a_graph_follows_new_ranges_and_parents(backend, name, lengths):
    case = declared(backend, MASKS[name], lengths=lengths, check="graph")
    if backend.graph_support(case.spec(DEVICE)) not in ("any", "any" if lengths is LONG else "uniform"):
        pytest.skip("it has no such graph buckets")
    reproduce(backend, case, DEVICE)


@our_backends
def test_a_buckets_bias_may_be_larger_than_its_batch_and_smaller_than_the_bucket(backend):
    inputs = placed(backend, declared(backend, MASKS["bool-fp8"], lengths=((4, 70), (4, 70))))
    attention, bias, replay = inputs.build(backend, 1, 4), inputs.per_layer["bias"], None
    q = torch.cat([inputs.q, inputs.q[:4]])
    for kv_lens in ([9], [70, 33]):
        seqs = len(kv_lens)
        attention.plan(attnlib.Batch([4] * seqs, kv_lens, inputs.table[:seqs]), graph=(3, 12, 4))
        replay = replay or capture(lambda: attention.run(q, inputs.cache, bias=bias))
        bias.copy_(bias.flip(3))
        batch = inputs.table[:seqs], kv_lens, [4] * seqs
        want, out = REFERENCE.decode(q[: 4 * seqs], inputs.cache, *batch, bias=bias[:seqs, ..., : kv_lens[0]]), replay()
        assert_close(out[: len(want)], want)
        assert not out[len(want) :].any()


@our_backends
def test_the_lowest_finite_bias_hides_keys_and_makes_no_nan(backend):
    """transformers' masks hold it in place of -inf, and all along a row of padding."""
    inputs = placed(backend, declared(backend, MASKS["bias"], lengths=((70, 70),) * 2))
    bias = inputs.per_layer["bias"]
    seen = (bias > -torch.inf).any(-1).T.repeat(2, 1)
    want = inputs.call(REFERENCE)[0]
    bias.clamp_(min=torch.finfo(bias.dtype).min)
    for with_lse in (True, False) if backend.name == "torch" else (True,):
        inputs.problem = replace(inputs.problem, case=replace(inputs.problem.case, return_lse=with_lse))
        out = inputs.call(backend)[0]
        assert_close(out[seen], want[seen])
        assert out.isfinite().all()


@our_backends
@pytest.mark.parametrize("form", ["run", "decode"])
def test_masks_under_torch_compile(backend, form):
    case = declared(backend, MASKS["all"], lengths=((4, 70), (2, 9)), device_lengths=form == "run")
    inputs = placed(backend, case)
    attention, tensors = inputs.build(backend), inputs.per_layer
    options = {"spec": inputs.problem.spec, **inputs.per_query}
    calls = {
        "run": lambda q: attention.run(-q, inputs.cache, **tensors),
        "decode": lambda q: backend.decode(-q, inputs.cache, inputs.table, [70, 9], [4, 2], **options, **tensors),
    }
    torch.compiler.reset()
    layer = torch.compile(calls[form], fullgraph=True, backend="aot_eager")
    for _ in range(2):
        attention.plan(inputs.batch())
        assert_close(layer(-inputs.q), inputs.call(REFERENCE)[0])
        inputs.per_query["parents"].fill_(-1)
        inputs.per_query["key_ranges"][:, 0] = 0


@pytest.mark.gpu
@our_backends
def test_masks_on_the_device_are_never_read_back(backend):
    inputs = placed(backend, declared(backend, MASKS["all"], lengths=SHORT))
    attention, batch = inputs.build(backend), inputs.batch()
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            attention.plan(batch)
            out, _ = inputs.run(attention)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(out, inputs.call(REFERENCE)[0])


def sharing(backend, name, depths, others=(), **more):
    """Decode steps in groups. On a GPU, prefixes are as long as it takes for sharing them to pay."""
    prefixes, count = ((2048, 3080)[:depths], 48) if GPU else ((128, 264)[:depths], 7)
    heads = {"heads": 32, "kv_heads": 8} if GPU else {"heads": 2, "kv_heads": 1}
    queries = 4 if name == "tree" else 1
    lengths = [(queries, prefixes[-1] + queries + 5 * i) for i in range(count)]
    lengths[2:2] = [(n, prefixes[0] + more_keys) for n, more_keys in others]
    return declared(backend, SHARING[name], lengths=tuple(lengths), prefixes=prefixes, **heads, **more)


@our_backends
@pytest.mark.parametrize(
    ("name", "depths", "others"),
    [
        ("plain", 1, ()),
        # A prompt, a sequence with no query, and forks, whose own keys lie on shared pages.
        ("plain", 2, ((40, 40), (0, 3), (1, 0), (2, 0), (2, -5))),
        ("fp8-cap-sinks", 2, ()),
        ("tree", 2, ((4, 0), (3, 1))),
    ],
    ids=["groups", "nested-and-mixed", "fp8-cap-sinks", "tree"],
)
def test_shared_prefixes(backend, name, depths, others):
    reproduce(backend, sharing(backend, name, depths, others), DEVICE)


@our_backends
@pytest.mark.parametrize("steps", [("apart", "shared"), ("shared", "apart", "fewer")], ids="-".join)
def test_a_graph_follows_plans_that_share_and_plans_that_do_not(backend, steps):
    inputs = placed(backend, sharing(backend, "plain", 1 + GPU))
    kv_lens, count = [keys for _, keys in inputs.problem.lengths], len(inputs.table)
    batches = {
        "shared": (inputs.table, kv_lens),
        "apart": ([row[i : i + 1] + row[:i] + row[i + 1 :] for i, row in enumerate(inputs.table)], kv_lens),
        "fewer": (inputs.table[:0:-1], kv_lens[:0:-1]),
    }
    attention, replay = inputs.build(backend), None
    for table, lens in map(batches.get, steps):
        attention.plan(attnlib.Batch([1] * len(lens), lens, table), graph=(count, count, 1))
        replay = replay or capture(lambda: attention.run(inputs.q, inputs.cache))
        out = replay()
        assert_close(out[: len(lens)], REFERENCE.decode(inputs.q[: len(lens)], inputs.cache, table, lens))
        assert not out[len(lens) :].any()
