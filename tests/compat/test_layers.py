"""`bert_padding` and `layers.rotary`."""

from importlib import import_module

import pytest
import torch

from attnlib import InvalidInputError
from attnlib.compat.flash_attn import bert_padding
from attnlib.compat.flash_attn.layers import rotary
from tests.compat.calls import Calls, assert_close
from tests.compat.definition import rotated


def listed(results):
    return [x.tolist() if isinstance(x, torch.Tensor) else x for x in results]


def test_padding_comes_off_and_goes_back_on():
    x, mask = torch.arange(1, 9).view(2, 4, 1), torch.tensor([[0, 1, 1, 1], [1, 0, 0, 0]])
    tokens, indices, starts, *_ = results = bert_padding.unpad_input(x, mask)
    assert listed(results) == [[[2], [3], [4], [5]], [1, 2, 3, 4], [0, 3, 4], 3, [3, 1]]
    assert starts.dtype == results[4].dtype == torch.int32
    assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 4), x * mask[..., None])
    unused = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]])
    assert listed(bert_padding.unpad_input(x, mask.bool(), unused.bool())[1:]) == [
        [1, 2, 3, 4, 5],
        [0, 3, 5],
        3,
        [3, 1],
    ]
    several = bert_padding.unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert listed(several[1:]) == [[0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4]


def rotary_arguments(seed, **settings):
    calls = Calls(seed, **settings)
    angles, packed = calls.randn(12, calls.pick([2, calls.dim // 2])), calls.pick([False, True])
    offsets = calls.pick([0, 3, calls.ints([4, 0, 6])])
    return {
        "x": calls.randn(*([7] if packed else [3, 5]), 2, calls.dim),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "interleaved": calls.pick([False, True]),
        "inplace": calls.pick([False, True]),
        "seqlen_offsets": offsets,
    } | ({"cu_seqlens": calls.ints([0, 5, 5, 7]), "max_seqlen": 5} if packed else {})


def test_rotary_embedding_computes_the_definition():
    for seed in range(40):
        call = rotary_arguments(seed)
        x, lens = call["x"].clone(), [5, 0, 2] if "cu_seqlens" in call else [5, 5, 5]
        offsets = torch.as_tensor(call["seqlen_offsets"]).expand(3).tolist()
        positions = [first + i for first, n in zip(offsets, lens, strict=True) for i in range(n)]
        want = rotated(x.flatten(0, -3), call["cos"], call["sin"], positions, call["interleaved"]).view(x.shape)
        got = rotary.apply_rotary_emb(**call)
        assert_close(got, want, x.dtype)
        assert got is call["x"] if call["inplace"] else torch.equal(call["x"], x)
        tables = (call[name][positions].view(*x.shape[:-2], -1) for name in ("cos", "sin"))
        assert_close(rotary.apply_rotary_emb_torch(x, *tables, call["interleaved"]), want, x.dtype)


def test_rotate_half():
    x = torch.tensor([1, 2, 3, 4])
    assert listed(rotary.rotate_half(x, each) for each in (False, True)) == [[-3, -4, 1, 2], [-2, 1, -4, 3]]


def through_the_module(module, qkv, form, **options):
    """Q, K and V after `module` has taken them in one of its three forms."""
    qkv = qkv.clone()
    if form == "apart":
        module(qkv[:, :, 0], qkv[:, :, 1:], **options)
    else:
        module(qkv, **options) if form == "stacked" else module(qkv.flatten(2, 3), num_heads_q=qkv.shape[3], **options)
    return qkv.unbind(2)


@pytest.mark.parametrize("form", ["stacked", "fused heads", "apart"])
@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_turns_q_and_k_in_place(form, scale_base):
    module, qkv = rotary.RotaryEmbedding(4, 100, scale_base=scale_base), torch.randn(1, 3, 3, 2, 6)
    through_the_module(module, qkv, form)  # its tables must then grow
    got = through_the_module(module, qkv, form, seqlen_offset=5)
    angles = torch.arange(8.0)[:, None] * torch.tensor([1, 0.1])
    gain = torch.tensor([0.4 / 1.4, 0.9 / 1.4]) ** ((torch.arange(8.0)[:, None] - 4) / 16) if scale_base else 1
    for i, factor in enumerate((gain, 1 / gain)):
        want = rotated(qkv[0, :, i], angles.cos() * factor, angles.sin() * factor, [5, 6, 7], False)
        torch.testing.assert_close(got[i][0], want)
    assert torch.equal(got[2], qkv[:, :, 2])
    assert not module.state_dict()


def test_the_angles_stay_exact_in_a_model_cast_to_half_precision():
    qkv = torch.ones(1, 1, 3, 1, 8, dtype=torch.bfloat16)
    cast, plain = rotary.RotaryEmbedding(8).bfloat16(), rotary.RotaryEmbedding(8)
    assert torch.equal(cast(qkv.clone(), seqlen_offset=3000), plain(qkv.clone(), seqlen_offset=3000))


def test_too_short_a_table_is_refused():
    with pytest.raises(InvalidInputError, match="too few for 3 tokens at seqlen_offsets=2"):
        rotary.apply_rotary_emb(torch.ones(1, 3, 1, 4), *torch.ones(2, 4, 2), seqlen_offsets=2)


@pytest.mark.gpu
def test_rotary_embedding_agrees_with_the_real_library():
    pytest.importorskip("flash_attn")
    real = import_module("flash_attn.layers.rotary")
    assert real is not rotary
    for seed in range(12):
        got, want = (
            each.apply_rotary_emb(**rotary_arguments(seed, device="cuda", real=True)) for each in (rotary, real)
        )
        assert_close(got, want, got.dtype)
    qkv = torch.randn(2, 5, 3, 2, 64, dtype=torch.float16, device="cuda")
    for form in ("stacked", "fused heads", "apart"):
        modules = (each.RotaryEmbedding(32, scale_base=512, device="cuda") for each in (rotary, real))
        got, want = (torch.stack(through_the_module(module, qkv, form, seqlen_offset=3)) for module in modules)
        assert_close(got, want, torch.float16)
