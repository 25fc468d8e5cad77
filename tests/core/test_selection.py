"""`select`, `explain` and `get_backend`: names, statuses and reasons. The order among GPU libraries is not fixed."""

import pytest
import torch

import attnlib
from attnlib import BackendUnavailableError, InvalidInputError, NoBackendError, Spec, UnsupportedError

NAMES = {"fa2", "fa3", "fa4", "flashinfer", "xformers", "triton", "torch", "reference"}


def verdicts(*arguments, **fields):
    return {verdict.backend: verdict for verdict in attnlib.explain(*arguments, **fields).verdicts}


def test_the_names():
    assert set(attnlib.backend_names()) >= NAMES


def test_explain_gives_every_backend_a_verdict_and_a_reason():
    explanation = attnlib.explain(head_dim=80, soft_cap=True, device="cpu")
    assert sorted(verdict.backend for verdict in explanation.verdicts) == sorted(attnlib.backend_names())
    assert [verdict.backend for verdict in explanation.verdicts if verdict.status == "chosen"] == ["torch"]
    assert explanation.chosen == attnlib.select(head_dim=80, soft_cap=True, device="cpu").name
    for verdict in explanation.verdicts:
        assert verdict.reasons
        assert all(text in str(explanation) for text in (verdict.backend, verdict.status, *verdict.reasons))


@pytest.mark.parametrize("feature", ["soft_cap", "sliding_window", "alibi", "sinks", "fp8_kv"])
def test_true_means_with_some_value(feature):
    assert getattr(attnlib.explain(**{feature: True}).spec, feature)
    assert not getattr(attnlib.explain(**{feature: False}).spec, feature)


def test_a_spec_and_its_fields_ask_the_same():
    fields = {"num_heads": 28, "num_kv_heads": 4, "head_dim": 72, "sliding_window": 9}
    assert attnlib.explain(**fields) == attnlib.explain(Spec(**fields))


@pytest.mark.parametrize("num_kv_heads", [1, 7, 64])
def test_a_query_needs_no_head_count(num_kv_heads):
    assert attnlib.explain(num_kv_heads=num_kv_heads).spec.num_kv_heads == num_kv_heads


def test_a_refusal_lists_every_reason_of_every_backend():
    request = {"head_dim": 20, "page_size": 24, "batch_invariant": True, "device_lengths": True, "gpu": "H100"}
    with pytest.raises(NoBackendError) as caught:
        attnlib.select(**request)
    for name, verdict in verdicts(**request).items():
        assert verdict.status == "refused"
        assert all(text in str(caught.value) for text in (name, *verdict.reasons))
    assert "head_dim 20" in verdicts(**request)["triton"].reasons[0]
    assert "page_size 24" in verdicts(**request)["triton"].reasons[1]


def test_the_reference_runs_only_by_name():
    request = {"batch_invariant": True, "device_lengths": True, "device": "cpu", "head_dim": 20}
    with pytest.raises(NoBackendError, match="never chosen automatically"):
        attnlib.select(**request)
    assert attnlib.select(**request, backend="reference").name == "reference"


def test_a_phase_is_asked_for_alone():
    assert verdicts(page_size=24, gpu="H100", phase="prefill")["triton"].status != "refused"
    for phase in ("decode", None):
        assert verdicts(page_size=24, gpu="H100", phase=phase)["triton"].status == "refused"


def test_any_page_size():
    backend = attnlib.wrap("large pages", decode=print, device="cpu", page_size=[512, 256])
    spec = Spec(4, 64, device="cpu", page_size=None)
    assert backend.page_size(spec) == backend.build(spec).spec.page_size == 256
    assert attnlib.select(spec).page_size(spec) == 16
    with pytest.raises(UnsupportedError, match="page_size 16"):
        backend.build(Spec(4, 64, device="cpu"))


def test_a_named_card_is_judged_by_its_architecture():
    t4 = attnlib.explain(head_dim=128, gpu="t4")
    assert (t4.spec.dtype, "sm75" in str(t4)) == (torch.float16, True)
    assert verdicts(gpu="T4")["triton"].status != "refused"
    assert "bfloat16" in verdicts(gpu="T4", dtype=torch.bfloat16)["triton"].reasons[0]
    assert "sm70" in verdicts(gpu="V100")["triton"].reasons[0]
    assert verdicts(gpu="H100")["torch"].status == "outranked"
    assert verdicts(gpu="T4")["fa3"].status == "refused"
    assert verdicts(gpu="H100")["fa3"].status != "refused"


@pytest.mark.parametrize("name", ["fa3", "flashinfer"])
def test_a_librarys_latent_kernel_serves_only_latent_attention(name):
    ask = {"gpu": "H100", "phase": "decode", "backend": name, "head_dim": 576}
    assert attnlib.select(**ask, latent=True, head_dim_v=512).name == name
    for fields in ({}, {"head_dim_v": 512}, {"latent": True, "head_dim_v": 576}):
        with pytest.raises(attnlib.NoBackendError, match=r"head_dim 576 is not supported \(only [^)]*(of 8|512)\)"):
            attnlib.select(**ask, **fields)


def test_a_device_that_is_not_there():
    with pytest.raises(NoBackendError, match="cuda:99 is not in this machine"):
        attnlib.select(device="cuda:99")


@pytest.mark.parametrize("function", [attnlib.select, attnlib.explain])
@pytest.mark.parametrize(
    ("message", "request_"),
    [
        ("unknown option softcap", {"softcap": True}),
        ("head_dim", {"head_dim": "80"}),
        ("head_dim", {"head_dim": [80]}),
        ("head_dim", {"head_dim": ([80],)}),
        ("num_kv_heads", {"num_kv_heads": 0}),
        ("phase", {"phase": "both"}),
        ("unknown gpu 'H1000'.*H100", {"gpu": "H1000"}),
        ("unknown backend 'fa9'.*triton", {"backend": "fa9"}),
        ("spec must be a Spec", {"spec": 80}),
        ("either a Spec or its fields", {"spec": Spec(4, 64), "soft_cap": True}),
        ("fp8_kv", {"fp8_kv": "e4m3"}),
        ("fp8_kv=False contradicts", {"fp8_kv": False, "kv_dtype": torch.float8_e5m2}),
    ],
)
def test_a_bad_request(function, message, request_):
    with pytest.raises(InvalidInputError, match=message):
        function(**request_)


@pytest.mark.parametrize(
    ("spelling", "names"),
    [
        ("Reference", {"reference"}),
        (" TORCH\r\n", {"torch"}),
        ("TORCH_SDPA", {"torch"}),
        ("TRITON_ATTN", {"triton"}),
        ("TRITON_ATTN_VLLM_V1", {"triton"}),
        ("FA2", {"fa2"}),
        ("FLASH_ATTN", {"fa2", "fa3"}),
        ("flash-attn", {"fa2", "fa3"}),
        ("FLASHINFER", {"flashinfer"}),
        ("XFORMERS", {"xformers"}),
    ],
)
def test_forcing(spelling, names, monkeypatch):
    monkeypatch.setenv("ATTNLIB_BACKEND", spelling)
    request = {"gpu": "H100", "phase": "prefill"}
    assert attnlib.select(**request).name == attnlib.explain(**request).chosen
    assert attnlib.select(**request).name in names


@pytest.mark.parametrize("value", ["", "auto", "AUTO"])
def test_forcing_nothing(value, monkeypatch):
    monkeypatch.setenv("ATTNLIB_BACKEND", value)
    assert attnlib.select(device="cpu").name == "torch"


def test_an_argument_outranks_the_environment(monkeypatch):
    monkeypatch.setenv("ATTNLIB_BACKEND", "torch")
    assert attnlib.select(backend="reference").name == attnlib.get_backend("REFERENCE").name == "reference"


def test_a_forced_backend_never_falls_back(monkeypatch):
    monkeypatch.setenv("ATTNLIB_BACKEND", "triton")
    with pytest.raises(NoBackendError, match=r"(?s)triton.*head_dim 20"):
        attnlib.select(head_dim=20)
    assert attnlib.explain(head_dim=20).chosen is None


def test_a_repeated_select_follows_the_variable_and_tells_true_from_one(monkeypatch):
    spec = Spec(4, 64, device="cpu")
    assert attnlib.select(spec).name == "torch"
    monkeypatch.setenv("ATTNLIB_BACKEND", "reference")
    assert attnlib.select(spec).name == attnlib.select(num_heads=1).name == "reference"
    with pytest.raises(InvalidInputError, match="num_heads"):
        attnlib.select(num_heads=True)


def test_a_misspelt_variable_is_named(monkeypatch):
    monkeypatch.setenv("ATTNLIB_BACKEND", "trition")
    with pytest.raises(InvalidInputError, match=r"ATTNLIB_BACKEND.*'trition'.*triton"):
        attnlib.select()


@pytest.mark.parametrize("name", ["fa9", "", None, "torch.utilities"])
def test_get_backend_refuses_an_unknown_name(name):
    with pytest.raises(BackendUnavailableError, match="unknown backend") as caught:
        attnlib.get_backend(name)
    assert isinstance(caught.value, ValueError)
