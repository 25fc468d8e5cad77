"""Padding, sharing and strides mean the same on every backend."""

import math

import pytest
import torch

import attnlib
from tests.backends.subjects import (
    LENGTHS,
    both_phases,
    build,
    case_for,
    declares,
    device_batch,
    every_backend,
    keys_of,
    our_backends,
    refuses,
)
from tests.cases import DEVICE, REFERENCE, assert_close, assert_lse_close


@every_backend
@both_phases
@pytest.mark.parametrize(
    "lengths",
    [[], [(0, 0), (0, 5)], [(2, 0)], [(1, 9), (0, 4), (1, 0), (1, 20)], [(5, 2), (3, 3)]],
    ids=["no sequences", "no queries", "no keys", "idle among decodes", "more queries than keys"],
)
def test_rows_with_nothing_to_see(backend, phase, lengths):
    case = case_for(backend, lengths)
    for return_lse in (False, True):
        if not refuses(backend, case, phase, return_lse=return_lse):
            case.check(backend, phase, return_lse=return_lse)


@every_backend
@both_phases
def test_surplus_rows_of_q_are_ignored(backend, phase):
    case = case_for(backend, LENGTHS[phase])
    if not refuses(backend, case, phase):
        want, rows = case.want(phase), len(case.q)
        case.q = torch.cat([case.q, torch.full_like(case.q[:2], math.nan)])
        out = case.run(backend, phase)
        assert_close(out[:rows], want)
        assert torch.equal(out[rows:], torch.zeros_like(out[:2]))


@every_backend
@pytest.mark.parametrize("garbage", [-1, 2**40])
def test_entries_past_the_length_or_behind_the_window_may_hold_anything(backend, garbage):
    case = case_for(backend, [(1, 300), (1, 37)], sliding_window=20)
    if not refuses(backend, case, "decode"):
        want, behind = case.want("decode"), 280 // case.spec.page_size
        case.table = [[garbage] * behind + case.table[0][behind:], case.table[1] + [garbage] * 30]
        assert_close(case.run(backend, "decode"), want)


@our_backends
def test_nan_behind_the_window_has_no_effect(backend):
    case = case_for(backend, [(2, 70)], sliding_window=20)
    want = case.want("decode")
    case.k[:49] = case.v[:49] = math.nan
    case.write()
    assert_close(case.run(backend, "decode"), want)


@every_backend
def test_sequences_may_share_pages(backend):
    case = case_for(backend, [(1, 70), (1, 33), (1, 70)])
    case.table = [case.table[0]] * 3
    if not refuses(backend, case, "decode"):
        case.check(backend, "decode", return_lse=False)


@every_backend
@both_phases
def test_slices_of_fused_tensors_equal_dense_copies(backend, phase):
    case = case_for(backend, [(37, 37), (18, 18)] if phase == "prefill" else LENGTHS[phase])
    if refuses(backend, case, phase):
        return
    dense = case.run(backend, phase)
    if phase == "prefill":
        case.q, case.k, case.v = torch.cat([case.q, case.k, case.v], 1).split([8, 2, 2], 1)
    else:
        case.q = torch.cat([case.q, case.q], 1)[:, 8:]
        case.cache = attnlib.KVCache(*torch.stack([case.cache.k, case.cache.v], 1).unbind(1))
    assert torch.equal(case.run(backend, phase), dense)


@every_backend
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    ],
    ids=["heads first", "last stride 2", "misaligned"],
)
def test_awkward_views(backend, view):
    case = case_for(backend, LENGTHS["prefill"])
    if not refuses(backend, case, "prefill"):
        want = case.want("prefill")
        case.q, case.k, case.v = view(case.q), view(case.k), view(case.v)
        assert_close(case.run(backend, "prefill"), want)


@every_backend
def test_a_misaligned_cache_is_right_or_refused(backend):
    case = case_for(backend, LENGTHS["decode"])
    if refuses(backend, case, "decode"):
        return
    pages = case.cache.k, case.cache.v
    case.cache = attnlib.KVCache(*(torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in pages))
    if backend.alignment > 2:
        with pytest.raises(attnlib.UnsupportedError, match="aligned"):
            case.run(backend, "decode")
    else:
        case.check(backend, "decode", return_lse=False)


@every_backend
@both_phases
@pytest.mark.parametrize("onto_q", [False, True], ids=["a new tensor", "q itself"])
def test_out_is_filled_and_returned(backend, phase, onto_q):
    case = case_for(backend, LENGTHS[phase])
    if not refuses(backend, case, phase):
        want, attention = case.want(phase), build(backend, case)
        out = case.q if onto_q else torch.full_like(case.q, math.nan)
        attention.plan(case.batch(phase))
        assert attention.run(case.q, **keys_of(case, phase), out=out) is out
        assert_close(out, want)


@every_backend
@both_phases
@pytest.mark.parametrize("sliding_window", [None, 20])
def test_lengths_that_only_the_device_knows(backend, phase, sliding_window):
    lengths = [*LENGTHS[phase], (LENGTHS[phase][1][0], 0)]
    case = case_for(backend, lengths, room=96, sliding_window=sliding_window)
    if refuses(backend, case, phase):
        return
    attention, batch = build(backend, case), device_batch(case, phase, max_kv_len=96)
    if not declares(backend, case, phase, device_lengths=True, any_lengths=True):
        with pytest.raises(attnlib.UnsupportedError, match=backend.name):
            attention.plan(batch)
        return
    if phase == "decode":
        batch.page_table[-1] = -5
    attention.plan(batch)
    assert_close(attention.run(case.q, **keys_of(case, phase)), case.want(phase))


@our_backends
def test_two_parts_merge_into_the_whole_when_one_has_the_sink(backend):
    fields = {"causal": False, "soft_cap": 5.0, "sinks": True}
    case = case_for(backend, [(1, 48)], **fields)
    first = case.table[0][:1], 16, case.tensors["sinks"]
    second = case.table[0][1:], 32, torch.full((8,), -math.inf, device=DEVICE)
    parts = [
        backend.decode(case.q, case.cache, [pages], [keys], **case.options | {"sinks": sinks}, return_lse=True)
        for pages, keys, sinks in (first, second)
    ]
    out, lse = attnlib.merge(*parts[0], *parts[1])
    want, want_lse = case.run(REFERENCE, "decode", return_lse=True)
    assert_close(out, want)
    assert_lse_close(lse, want_lse, out.dtype)
