import pytest
import torch

import attnlib
from attnlib import AttnlibError, InvalidInputError, UnsupportedError
from tests.cases import REFERENCE, Case, assert_close


def small(lengths=((3, 20), (1, 5)), **fields):
    return Case(lengths, **{"device": "cpu", "dtype": torch.float32, **fields})


def recording(**declared):
    """The oracle as a wrapped backend, and the arguments of each call to it."""
    calls = []

    def record(function):
        def call(*arguments, **options):
            calls.append((arguments, options))
            return function(*arguments, **options)

        return call

    functions = {"prefill": record(REFERENCE.prefill), "decode": record(REFERENCE.decode)}
    return attnlib.wrap("mine", **functions | {"device": "cpu"} | declared), calls


def test_a_function_gets_lists_a_table_and_only_its_options():
    backend, calls = recording(dtype=[torch.float32], head_dim=[32, 64], soft_cap=True, sliding_window=True)
    case = small(soft_cap=3.0)
    case.q = torch.cat([case.q, case.q])
    for phase in ("prefill", "decode"):
        assert_close(case.run(backend, phase), case.want(phase))
    (prefill, options), (decode, decode_options) = calls
    assert options == decode_options == {"causal": True, "scale": 32**-0.5, "soft_cap": 3.0, "sliding_window": None}
    assert (prefill[3:], decode[3:]) == (([3, 1], [20, 5]), ([20, 5], [3, 1]))
    assert len(prefill[0]) == len(decode[0]) == 4
    assert (decode[1], decode[2].shape) == (case.cache, (2, 2))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_everything_that_may_be_declared(phase):
    features = {"alibi": True, "sinks": True}
    backend, _ = recording(**features, soft_cap=True, sliding_window=True, return_lse=True, fp8_kv=True)
    small(**features, soft_cap=3.0, sliding_window=4, kv_dtype=torch.float8_e5m2).check(backend, phase)


def test_groups_scales_masks_and_lengths_are_declared_by_default():
    small([(5, 2), (0, 3), (1, 0)], heads=(7, 1), scale=0.3, causal=False).check(recording()[0], "prefill", False)


@pytest.mark.parametrize(
    ("reason", "declared", "fields"),
    [
        ("soft_cap", {}, {"soft_cap": 3.0}),
        ("sliding_window", {"soft_cap": True}, {"sliding_window": 3}),
        ("alibi", {}, {"alibi": True}),
        ("sinks", {"sinks": False}, {"sinks": True}),
        ("batch_invariant", {}, {"batch_invariant": True}),
        ("dtype float16", {}, {"dtype": torch.float16}),
        ("kv_dtype", {"kv_dtype": torch.float8_e4m3fn}, {"kv_dtype": torch.float8_e5m2}),
        ("head_dim 32", {"head_dim": 64}, {}),
        ("group_size 2", {"group_size": [1]}, {}),
        ("page_size 16", {"page_size": range(64, 257, 64)}, {}),
        ("layout HND", {"layout": "NHD"}, {"layout": "HND"}),
        ("causal False", {"causal": True}, {"causal": False}),
        ("scale", {"scale": False}, {"scale": 0.5}),
        ("query_len 3", {"query_len": 1}, {}),
        ("kv_len 20", {"kv_len": range(17)}, {}),
        ("above the KV length", {"excess_queries": False}, {"lengths": [(3, 2)]}),
        ("device cpu", {"device": "cuda", "dtype": torch.float32}, {}),
        ("phase decode", {"decode": None}, {}),
    ],
)
def test_what_is_not_declared_never_reaches_the_function(reason, declared, fields):
    backend, calls = recording(**declared)
    with pytest.raises(UnsupportedError, match=f"mine.*{reason}"):
        small(**fields).run(backend, "decode")
    assert not calls


def test_an_undeclared_lse_is_refused():
    with pytest.raises(UnsupportedError, match="return_lse"):
        small().run(recording()[0], "prefill", return_lse=True)


def test_an_attention_refuses_the_phase_that_its_backend_lacks():
    case = small()
    attention = recording(decode=None)[0].build(case.spec)
    assert attention.graph_support == "none"
    with pytest.raises(UnsupportedError, match="phase decode"):
        attention.plan(case.batch("decode"))


@pytest.mark.parametrize(
    ("result", "return_lse"),
    [
        (lambda q: None, False),
        (lambda q: q[:1], False),
        (lambda q: q.double(), False),
        (lambda q: q, True),
        (lambda q: (q, q[..., 0].half()), True),
    ],
    ids=["nothing", "shape", "dtype", "no LSE", "LSE dtype"],
)
def test_a_malformed_result_is_the_functions_fault(result, return_lse):
    backend = attnlib.wrap("mine", prefill=lambda q, *_, **__: result(q), device="cpu", return_lse=True)
    with pytest.raises(AttnlibError, match="mine's prefill") as caught:
        small().run(backend, "prefill", return_lse=return_lse)
    assert not isinstance(caught.value, InvalidInputError)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("name", {"name": None}),
        ("name", {"name": " "}),
        ("prefill", {"prefill": None}),
        ("prefill", {"prefill": "my_prefill"}),
        ("decode", {"decode": False}),
        ("unknown option softcap", {"softcap": True}),
        ("unknown option device_lengths", {"device_lengths": True}),
        ("soft_cap", {"soft_cap": 30.0}),
        ("head_dim", {"head_dim": []}),
        ("head_dim", {"head_dim": [64, 0]}),
        ("head_dim", {"head_dim": range(64, -1, -32)}),
        ("dtype", {"dtype": "float32"}),
        ("device", {"device": "gpu"}),
        ("fp8_kv=False contradicts", {"fp8_kv": False, "kv_dtype": torch.float8_e5m2}),
        ("fp8_kv=True contradicts", {"fp8_kv": True, "kv_dtype": torch.float32}),
    ],
)
def test_a_bad_declaration(message, change):
    with pytest.raises(InvalidInputError, match=message):
        attnlib.wrap(**{"name": "mine", "prefill": REFERENCE.prefill, **change})
