"""`Attention.bind`, on tensors in the layout that SDPA takes."""

import pytest
import torch

from attnlib import Batch, InvalidInputError
from tests.backends.subjects import build, case_for, our_backends
from tests.cases import DEVICE, REFERENCE, assert_close

QUERIES, KEYS, SKIPPED = 5, 40, 8


def layer(spec, offset=0):
    sizes = (spec.num_heads, QUERIES), *[(spec.num_kv_heads, SKIPPED + KEYS)] * 2
    flat = (torch.randn(offset + heads * rows * spec.head_dim, device=DEVICE).to(spec.dtype) for heads, rows in sizes)
    return [x[offset:].view(1, *size, -1) for x, size in zip(flat, sizes, strict=True)]


def packed(q, k, v):
    return [x[0].transpose(0, 1) for x in (q, k[:, :, SKIPPED:], v[:, :, SKIPPED:])]


def bound_for(backend):
    case = case_for(backend, [(QUERIES, KEYS)])
    attention, first = build(backend, case), layer(case.spec)
    attention.plan(Batch([QUERIES], [KEYS]))
    return attention, attention.bind(first, packed(*first), (1, QUERIES, case.spec.num_heads, case.spec.head_dim))


@our_backends
def test_each_layer_gets_its_own_result_wherever_it_lies(backend):
    attention, bound = bound_for(backend)
    layers = [layer(attention.spec, offset) for offset in (0, 0, 8, 1, 0, 0)]
    for tensors, out in [(each, bound(*each)) for each in layers]:
        assert_close(out, REFERENCE.prefill(*packed(*tensors), [QUERIES], [KEYS])[None])


@our_backends
def test_it_declines_other_tensors_and_any_after_a_new_plan(backend):
    attention, bound = bound_for(backend)
    q, k, v = layer(attention.spec)
    assert bound(q, k, v) is not None
    strided = k.transpose(1, 2).contiguous().transpose(1, 2)
    others = (q, k[:, :, 1:], v), (q, strided, v), (q, k, v.double()), (q.clone().requires_grad_(), k, v), (q, k, None)
    assert [bound(*each) for each in others] == [None] * len(others)
    attention.plan(Batch([QUERIES], [KEYS - 1]))
    assert bound(q, k, v) is None


@our_backends
def test_a_copy_is_no_view_and_the_shape_must_fit(backend):
    attention, _ = bound_for(backend)
    q, k, v = layer(attention.spec)
    with pytest.raises(InvalidInputError, match="the view of k must have its dtype, and lie within its memory"):
        attention.bind((q, k, v), packed(q, k.clone(), v), q.shape)
    with pytest.raises(InvalidInputError, match=f"shape must hold the output's {q.numel()} elements"):
        attention.bind((q, k, v), packed(q, k, v), (1, 2))
