"""The drop-in against torch's own SDPA, on the same arguments."""

from importlib import reload
from unittest.mock import patch

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as original

from attnlib import Attention, AttnlibError
from attnlib.backends.torch import sdpa as torch_backend_sdpa
from attnlib.compat import scaled_dot_product_attention
from tests.compat.calls import Calls, assert_close
from tests.forcing import lengths_alone


def arguments(seed, device="cpu"):
    calls = Calls(seed, device, real=device != "cpu")
    pick, lengths = calls.pick, [n for n in calls.lengths if n]
    queries, keys, gqa = pick(lengths), pick(lengths), pick([False, True])
    heads = [calls.heads, *[calls.kv_heads if gqa else calls.heads] * 2]
    if pick(range(5)) == 0:
        heads[pick([1, 2] if gqa else [0, 1, 2])] = 1
    leading = pick([(), (2,), (3,), (3,), (2, 2)])
    layouts = ["dense", "fused", "slice", "heads first", "heads first", "heads first, slice"]
    tensors = []
    for length, count, layout in zip((queries, keys, keys), heads, [pick(layouts), *[pick(layouts)] * 2], strict=True):
        batch = torch.Size(pick([leading] * 8 + [leading[1:], (1,) * len(leading)]))
        x = calls.strided(batch.numel(), length, count, layout).transpose(1, 2)
        tensors.append(x.unflatten(0, batch) if batch else x[0])
    if not leading and not gqa and pick([False, True]):
        tensors = [x[0] for x in tensors]
    if pick(range(6)) == 0:
        tensors[2] = calls.randn(*tensors[2].shape[:-1], pick([calls.dim // 2, calls.dim * 2]))
    options = {"is_causal": pick([False, True]), "scale": pick([None, None, 0.1, -0.1, 0.0]), "enable_gqa": gqa}
    if not options["is_causal"] and pick([False, True]):
        scores = original(*tensors[:2], tensors[1], enable_gqa=gqa).shape[:-1] + torch.Size([keys])
        bias = calls.randn(*[pick([n, n, 1]) for n in scores[pick([0, 0, -2]) :]])
        options["attn_mask"] = pick([bias, bias > -0.5, bias.masked_fill(bias < -0.5, -torch.inf)])
    return tensors, options


def compare(function, seed, device="cpu"):
    tensors, options = arguments(seed, device)
    got = function(*tensors, **options)
    if function is scaled_dot_product_attention:  # a repeated call takes a shortcut, here with other values
        tensors = [x.copy_(x.flip(-1)) for x in tensors]
        options |= {name: x.copy_(x.flip(-1)) for name, x in options.items() if name == "attn_mask"}
        first, got = got, function(*tensors, **options)
        assert got.stride() == first.stride(), f"seed {seed}"
    # torch's fused kernels scale a causal mask's -inf too, which gives NaN where the scale is not positive.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = original(*tensors, **options)
    assert (got.shape, got.dtype, want.isnan().any()) == (want.shape, want.dtype, False), f"seed {seed}"
    try:
        assert_close(got, want, got.dtype)
    except AssertionError as error:
        error.add_note(f"seed {seed}")
        raise


@pytest.mark.parametrize(("device", "seeds"), [("cpu", 400), pytest.param("cuda", 16, marks=pytest.mark.gpu)])
def test_it_agrees_with_torch(device, seeds):
    for seed in range(seeds):
        compare(scaled_dot_product_attention, seed, device)


@pytest.mark.parametrize(("dim", "dim_v"), [(24, 16), (16, 40), (576, 512), (512, 512)])
@pytest.mark.parametrize("layout", ["dense", "slice", "heads first", "heads first, slice"])
def test_v_of_its_own_width_and_wide_heads_are_read_in_place(dim, dim_v, layout):
    q = Calls(0, dtype=torch.float32).randn(3, 2, 1, dim)
    k, v = (_laid_out(width, layout) for width in (dim, dim_v))
    for values in (v, k[..., :dim_v]) if dim_v < dim else (v,):
        with patch.object(Attention, "run", autospec=True, side_effect=Attention.run) as run:
            got = scaled_dot_product_attention(q, k, values)
        assert_close(got, original(q, k, values), torch.float32)
        read = run.call_args.kwargs.get("v", getattr(run.call_args.kwargs.get("cache"), "v", None))
        assert (read.data_ptr(), read.shape[-1]) == (values.data_ptr(), dim_v)


def _laid_out(width, layout):
    calls = Calls(width, dtype=torch.float32)
    calls.dim = width
    return calls.strided(3, 9, 2, layout).transpose(1, 2)


@pytest.mark.parametrize(("dim", "dim_v", "keys"), [(24, 16, 5), (16, 24, 5), (0, 8, 5), (8, 0, 5), (24, 16, 0)])
def test_v_of_its_own_width_compiles_and_runs_on_a_backend_without_it(dim, dim_v, keys):
    calls = Calls(0, dtype=torch.float32)
    tensors = calls.randn(2, 2, 3, dim), calls.randn(2, 2, keys, dim), calls.randn(2, 2, keys, dim_v)
    want = (tensors[0] @ tensors[1].mT / 2).softmax(-1) @ tensors[2]
    assert_close(scaled_dot_product_attention(*tensors, scale=0.5), want, torch.float32)
    with lengths_alone():
        assert_close(scaled_dot_product_attention(*tensors, scale=0.5), want, torch.float32)
    if dim and dim_v and keys:
        compiled = torch.compile(scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
        assert_close(compiled(*tensors, scale=0.5), want, torch.float32)


@pytest.mark.parametrize("lengths", [(3, 7), (7, 7), (7, 3)])
def test_causal_masks_of_each_kind(lengths):
    (queries, keys), calls = lengths, Calls(0, dtype=torch.float32)
    q, k, v = (calls.randn(2, 3, n, 8) for n in (queries, keys, keys))
    everything, some = torch.ones(lengths, dtype=torch.bool), calls.randn(2, 1, 1, keys) > -0.5
    masks = [({"attn_mask": some, "is_causal": True}, some & everything.tril())]
    masks += [({"attn_mask": causal_upper_left(*lengths)}, everything.tril())]
    if queries <= keys:
        masks += [({"attn_mask": causal_lower_right(*lengths)}, everything.tril(keys - queries))]
    for options, seen in masks:
        torch.testing.assert_close(scaled_dot_product_attention(q, k, v, **options), original(q, k, v, seen))


def test_a_mask_reaches_the_backend_as_it_is():
    mask = torch.ones(2, 1, 3, 3, dtype=torch.bool)
    with patch.object(Attention, "run", autospec=True, side_effect=Attention.run) as run:
        scaled_dot_product_attention(*[X.transpose(1, 2).contiguous().transpose(1, 2)] * 3, mask)
    bias = run.call_args.kwargs["bias"]
    assert (run.call_count, bias.data_ptr(), bias.shape) == (1, mask.data_ptr(), mask.shape)


def test_it_compiles_whole():
    for seed in range(5):
        torch.compiler.reset()
        compare(torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager"), seed)


def test_one_compiled_graph_serves_growing_keys():
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, keys in enumerate((9, 10, 21)):
        q, k, v = (torch.randn(2, heads, length, 8) for heads, length in ((6, 1), (3, keys), (3, keys)))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            torch.testing.assert_close(compiled(q, k, v, enable_gqa=True), original(q, k, v, enable_gqa=True))


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_an_empty_dimension(empty, is_causal):
    sizes = {"batch": 2, "heads": 2, "queries": 3, "keys": 4} | {empty: 0}
    q, k = (torch.ones(sizes["batch"], sizes["heads"], sizes[each], 8) for each in ("queries", "keys"))
    assert torch.equal(scaled_dot_product_attention(q, k, k, is_causal=is_causal), torch.zeros(q.shape))


@pytest.mark.parametrize("tokens_first", [False, True])
def test_the_output_is_laid_out_as_torch_has_it(tokens_first):
    x = torch.randn(2, 5, 3, 8).transpose(1, 2) if tokens_first else torch.randn(2, 3, 5, 8)
    assert scaled_dot_product_attention(x, x, x).stride() == original(x, x, x).stride()


def test_autocast_casts_the_inputs():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    scaled_dot_product_attention(q, k, v)
    with torch.autocast("cpu", torch.bfloat16):
        assert scaled_dot_product_attention(q, k, v).dtype == torch.bfloat16
        got, want = (each(q, k, v.bfloat16()) for each in (scaled_dot_product_attention, original))
    assert got.dtype == want.dtype
    assert_close(got, want, torch.bfloat16)


def test_it_can_take_the_place_of_torchs_function(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    reload(torch_backend_sdpa)  # as if the backend were first imported after the patch
    for mask in (None, torch.ones(3, 3).bool()):
        torch.testing.assert_close(torch.nn.functional.scaled_dot_product_attention(X, X, X, mask), X)


X = torch.ones(2, 4, 3, 8)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"dropout_p": 0.1}, "dropout_p"),
        ({"dropout_p": 0.1, "attn_mask": torch.ones(3, 3)}, "dropout_p"),
        ({"value": X.clone().requires_grad_()}, "value requires gradients"),
        ({"attn_mask": torch.ones(3, 3, requires_grad=True)}, "attn_mask requires gradients"),
        ({"attn_mask": torch.ones(3, 4)}, r"attn_mask must broadcast to \[2, 4, 3, 3\]"),
        ({"attn_mask": torch.ones(3, 3, dtype=torch.long)}, "attn_mask must have dtype"),
        ({"attn_mask": causal_lower_right(2, 3)}, "attn_mask is for 2 queries"),
        ({"attn_mask": causal_lower_right(3, 3), "is_causal": True}, "attn_mask is a CausalBias"),
        ({"key": X.double()}, "key must have dtype"),
        ({"key": X[:, :2], "value": X[:, :2]}, "enable_gqa=True"),
        ({"key": X[:, :3], "enable_gqa": True}, "divide"),
        ({"key": torch.ones(3, 4, 3, 8)}, "batch dimensions"),
        ({"value": X[:, :, :2]}, r"\[\.\.\., S, Ev\]"),
        ({"query": torch.nested.as_nested_tensor([X[0], X[0, :2]], layout=torch.jagged)}, "query must be a dense"),
        ({"scale": float("inf")}, "scale"),
    ],
)
def test_a_refusal_names_the_argument(mistake, words):
    scaled_dot_product_attention(X, X, X)  # its shortcut must not let the mistake through
    with pytest.raises(AttnlibError, match=words):
        scaled_dot_product_attention(**{"query": X, "key": X, "value": X} | mistake)
