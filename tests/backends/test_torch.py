"""What is particular to the `torch` backend: any type and shape, in blocks of bounded size."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnlib
from attnlib import conformance
from attnlib.backends.torch import attention as blocks
from attnlib.backends.torch import sdpa
from attnlib.base.checks import FLOAT_DTYPES, FP8_DTYPES
from tests.backends.subjects import both_phases, build, device_batch, keys_of
from tests.cases import DEVICE, REFERENCE, Case, assert_close

TORCH = attnlib.get_backend("torch")


@pytest.mark.parametrize("seed", range(60))
def test_random_features_over_small_blocks(seed, monkeypatch):
    monkeypatch.setenv("ATTNLIB_BACKEND", "torch")  # or a GPU would compile a Triton write for each shape
    pick = random.Random(seed).choice
    size = pick([1, 600, 2**22])
    monkeypatch.setattr(blocks, "_block_size", lambda spec: size)
    fp8 = pick([None, None, *FP8_DTYPES])
    case = Case(
        [(pick([0, 1, 1, 3, 3, 17]), pick([0, 1, 2, 16, 17, 29])) for _ in range(pick([1, 3, 6]))],
        heads=pick([(1, 1), (3, 1), (4, 2)]),
        head_dim=pick([5, 8, 24]),
        dtype=pick(FLOAT_DTYPES),
        kv_dtype=fp8,
        scales=(0.25, 0.5) if fp8 else (1.0, 1.0),
        page_size=pick([1, 3, 16]),
        layout=pick(["NHD", "HND"]),
        causal=pick([True, False]),
        sliding_window=pick([None, 1, 4, 20]),
        soft_cap=pick([None, None, 2.0]),
        alibi=pick([False, False, True]),
        sinks=pick([False, False, True]),
        unused=torch.nan,
        room=32,
        seed=seed,
    )
    attention = build(TORCH, case)
    for phase in ("prefill", "decode"):
        case.check(TORCH, phase)
        attention.plan(device_batch(case, phase, max_kv_len=32))
        assert_close(attention.run(case.q, **keys_of(case, phase)), case.want(phase))


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.bytes = max([self.bytes, *sizes])
        return result


@both_phases
@pytest.mark.parametrize("fields", [{}, {"soft_cap": 5.0, "alibi": True}], ids=["fused", "explicit"])
def test_memory_grows_linearly_with_length(phase, fields):
    def largest(length):
        case = Case([(length, length)], heads=(4, 1), head_dim=8, dtype=torch.float32, device="cpu", **fields)
        with LargestTensor() as seen:
            case.run(TORCH, phase)
        return seen.bytes

    short, long = largest(1024), largest(4096)
    assert long <= 4 * short
    assert long < 4096**2 * 4  # one head's scores


def test_a_long_sequence_does_not_pad_its_short_neighbours():
    case = Case([(1, 4096)] + [(1, 8)] * 63, dtype=torch.float32, device="cpu")
    with LargestTensor() as seen:
        case.run(TORCH, "decode")
    assert seen.bytes <= case.cache.k.nbytes


@both_phases
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("lengths", [(9, 9), (1, 9), (5, 9), (9, 5), (3, 0)], ids=str)
@pytest.mark.parametrize("causal", [True, False])
def test_batches_of_like_sequences(phase, dtype, lengths, causal):
    for window in (None, 4, 5, 8, 9):
        for heads in ((2, 2), (4, 2)):
            case = Case([lengths] * 3, heads=heads, head_dim=16, dtype=dtype, causal=causal, sliding_window=window)
            case.check(TORCH, phase)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.switches = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        self.switches.add(torch.backends.cuda.cudnn_sdp_enabled())
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("causal", [True, False])
def test_a_dense_batch_is_one_call_of_sdpa_on_the_tensors_themselves(causal):
    case = Case([(40, 40)] * 3, causal=causal)
    attention = build(TORCH, case)
    attention.plan(case.batch("prefill"))
    with Operators() as seen:
        attention.run(case.q, k=case.k, v=case.v)
    assert len([name for name in seen.names if "scaled_dot_product" in name]) == 1
    assert not [name for name in seen.names if name.startswith(("index", "masked_fill"))]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_dense_batch_with_a_bias_is_one_call_of_sdpa_and_the_bias_is_not_expanded(dtype, transposed):
    case = Case([(150, 150)] * 4, head_dim=8, causal=False, bias=True)
    bias = torch.randn(150, 150, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    bias[3] = bias[:, 5] = -torch.inf
    bias = bias > 0 if dtype == torch.bool else bias.to(dtype)
    case.tensors["bias"] = (bias.T if transposed else bias).expand(4, 4, -1, -1)
    with Operators() as seen, LargestTensor() as largest:
        out = case.run(TORCH, "prefill")
    assert_close(out, case.want("prefill"))
    assert len([name for name in seen.names if "scaled_dot_product" in name]) == 1
    assert largest.bytes < 4 * 150**2  # one head's scores


def test_keys_that_host_ranges_hide_are_not_gathered():
    case = Case([(1, 4096)], heads=(8, 1), head_dim=8, device="cpu", key_ranges=True)
    case.v[:4000] = torch.nan
    case.write()
    out = case.run(TORCH, "decode", key_ranges=[(4000, 4096)])
    assert_close(out, REFERENCE.prefill(case.q, case.k[4000:], case.v[4000:], [1], [96]))


@pytest.mark.parametrize("size", [1, 600])
def test_masks_over_small_blocks(size, monkeypatch):
    monkeypatch.setattr(blocks, "_block_size", lambda spec: size)
    masks = {"key_ranges": True, "tree": True, "bias": True, "ranges": "mixed", "trees": "random", "scores": "normal"}
    for phase, more in (("prefill", {"sliding_window": 5}), ("decode", {"alibi": True, "causal": False})):
        lengths = (70, 80), (3, 9), (3, 16), (4, 2)
        case = conformance.Case(phase=phase, dtype="float16", head_dim=8, heads=2, lengths=lengths, **masks, **more)
        conformance.reproduce(TORCH, case, DEVICE)


@both_phases
def test_other_threads_never_see_sdpas_switches_change(phase):
    with Operators() as seen:
        Case([(9, 20), (1, 7), (4, 4)]).run(TORCH, phase)
    assert seen.switches == {torch.backends.cuda.cudnn_sdp_enabled()}


@pytest.mark.gpu
def test_cudnn_compiles_for_a_bounded_number_of_shapes(monkeypatch):
    monkeypatch.setattr(sdpa, "_compiled", set())
    monkeypatch.setattr(sdpa, "_CUDNN_SHAPES", 2)
    monkeypatch.setattr(sdpa, "_CUDNN_PRODUCTS", 0)
    served = []
    for length in (70, 71, 72, 70):
        with Operators() as seen:
            Case([(length, length)] * 2, head_dim=64, causal=length == 70).check(TORCH, "prefill")
        served.append(any("cudnn" in name for name in seen.names))
    assert served == ([True, True, False, True] if torch.cuda.get_device_capability() >= (9, 0) else [False] * 4)


def test_autocast_does_not_lower_the_precision():
    case = Case([(9, 20)], dtype=torch.float32)
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        case.check(TORCH, "prefill")


def test_float16_products_beyond_float16s_range():
    Case([(9, 20)], gain=150.0, scale=1e-5).check(TORCH, "prefill")
