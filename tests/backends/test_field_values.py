"""Wrong values that users of other engines have met. A backend gives the right one, or refuses."""

import math

import pytest
import torch

import attnlib
from tests.backends.subjects import DTYPE, GPU, HEAD_DIM, LENGTHS, both_phases, case_for, every_backend, refuses
from tests.cases import DEVICE, assert_close

# Libraries give a lone query a kernel of its own.
whole_and_last = pytest.mark.parametrize(("phase", "queries"), [("prefill", 8), ("decode", 8), ("decode", 1)])


def show_weights(case):
    """Make V one-hot by position, so that an output row spells out its weights."""
    case.v[:] = torch.eye(len(case.v), case.spec.head_dim)[:, None]
    case.write()


def assert_weights(row, weights):
    want = torch.zeros_like(row)
    want[:, : len(weights)] = torch.tensor(weights)
    assert_close(row, want)


@every_backend
@whole_and_last
def test_a_window_of_four_is_four_keys_wide(backend, phase, queries):
    case = case_for(backend, [(queries, 8)], gain=0.0, sliding_window=4)
    show_weights(case)
    if not refuses(backend, case, phase):
        assert_weights(case.run(backend, phase)[-1], [0.0] * 4 + [0.25] * 4)


@every_backend
@both_phases
def test_one_causal_query_sees_all_eight_keys(backend, phase):
    case = case_for(backend, [(1, 8)], gain=0.0)
    show_weights(case)
    if not refuses(backend, case, phase):
        assert_weights(case.run(backend, phase)[0], [0.125] * 8)


@every_backend
def test_a_window_holds_across_a_cached_prefix(backend):
    case = case_for(backend, [(64, 64)], sliding_window=8)
    one_pass = case.want("prefill")
    case.q, case.query_lens = case.q[48:], [16]
    if not refuses(backend, case, "decode"):
        assert_close(case.run(backend, "decode"), one_pass[48:])


@every_backend
@both_phases
def test_a_two_sided_window_over_grouped_heads(backend, phase):
    case = case_for(backend, [(300, 4096)], heads=(8, 2), causal=False, sliding_window=334)
    if not refuses(backend, case, phase):
        case.check(backend, phase, return_lse=False)


@every_backend
@both_phases
def test_the_soft_cap_is_applied(backend, phase):
    case = case_for(backend, LENGTHS[phase], gain=12.0, soft_cap=50.0)
    uncapped = case.run(attnlib.get_backend("reference"), phase, soft_cap=None)
    assert (uncapped - case.want(phase)).abs().max() > 1
    if not refuses(backend, case, phase):
        case.check(backend, phase, return_lse=False)


@every_backend
@pytest.mark.parametrize(("phase", "queries"), [("prefill", 16), ("decode", 1)])
def test_the_soft_cap_saturates_on_huge_scores(backend, phase, queries):
    case = case_for(backend, [(queries, 16)], soft_cap=50.0)
    scores = torch.tensor([5000.0, -5000.0, 2500.0, -2500.0] * 4)
    case.q[:], case.k[:] = 16, scores[:, None, None] / (16 * HEAD_DIM**0.5)
    show_weights(case)
    if not refuses(backend, case, phase):
        out = case.run(backend, phase)
        assert out.isfinite().all()
        assert_weights(out[-1], [0.125, 0.0] * 8)


@every_backend
@both_phases
def test_the_lse_is_a_natural_log(backend, phase):
    case = case_for(backend, [(1, 8)], gain=0.0)
    if not refuses(backend, case, phase, return_lse=True):
        _, lse = case.run(backend, phase, return_lse=True)
        torch.testing.assert_close(lse, torch.full((1, 8), math.log(8), device=DEVICE), atol=1e-3, rtol=0)


def test_merging_two_empty_states():
    out, lse = torch.zeros(3, 8, HEAD_DIM, dtype=DTYPE, device=DEVICE), torch.full((3, 8), -math.inf, device=DEVICE)
    merged, merged_lse = attnlib.merge(out, lse, out, lse)
    assert torch.equal(merged, out)
    assert torch.equal(merged_lse, lse)


@every_backend
@both_phases
@pytest.mark.parametrize("head_dim", [72, 80, 96])
def test_head_dims_are_not_truncated(backend, phase, head_dim):
    case = case_for(backend, LENGTHS[phase], head_dim=head_dim)
    if not refuses(backend, case, phase):
        case.check(backend, phase, return_lse=False)


@every_backend
@both_phases
@pytest.mark.parametrize("heads", [(28, 4), (40, 8)], ids=str)
def test_uncommon_group_sizes(backend, phase, heads):
    case = case_for(backend, LENGTHS[phase], heads=heads)
    if not refuses(backend, case, phase):
        case.check(backend, phase, return_lse=False)


def fp8_case(backend, lengths, rounded, **fields):
    """With `rounded` queries a kernel is judged at e4m3's roundoff: two roundings of 2**-4."""
    case = case_for(backend, lengths, kv_dtype=torch.float8_e4m3fn, allow_fp8_query=rounded, **fields)
    return case, 0.125 if rounded else None


exact_and_rounded = pytest.mark.parametrize("rounded", [False, True] if GPU else [False])


@every_backend
@exact_and_rounded
def test_fp8_scales_are_applied_each_to_its_own_tensor(backend, rounded):
    case, tolerance = fp8_case(backend, LENGTHS["decode"], rounded, scales=(0.25, 0.5))
    # Dequantised here, and read as packed keys, so that the oracle's own handling of scales plays no part.
    case.k = (case.k / 0.25).to(torch.float8_e4m3fn).to(DTYPE) * 0.25
    case.v = (case.v / 0.5).to(torch.float8_e4m3fn).to(DTYPE) * 0.5
    if not refuses(backend, case, "decode"):
        assert_close(case.run(backend, "decode"), case.want("prefill"), tolerance)


@every_backend
@exact_and_rounded
def test_fp8_accuracy_holds_over_a_long_context(backend, rounded):
    keys = 131_072 if GPU or backend.name == "torch" else 2048
    case, tolerance = fp8_case(backend, [(1, keys)], rounded)
    # Key 1,000 takes about nine tenths of the weight. The others' values share a sign, so their tenth cannot cancel.
    case.q[:], case.k[1000] = 1, math.log(9 * keys * math.exp(0.5)) / HEAD_DIM**0.5
    case.v += 1
    case.v[1000] = -2
    case.write()
    want = case.want("decode")
    assert ((want > -1.95) & (want < -1.3)).all()
    if not refuses(backend, case, "decode"):
        assert_close(case.run(backend, "decode"), want, tolerance)
