"""`attnlib select`, and the mistakes that every command must turn into one message."""

import json
import subprocess
import sys

import pytest

import attnlib
from tests import commands
from tests.core import machine as faults


def test_select_prints_the_name_and_then_the_explanation():
    status, out, _ = commands.run("select", "--head-dim", 80, "--soft-cap", "--device", "cpu")
    assert (status, out) == (0, f"torch\n\n{attnlib.explain(head_dim=80, soft_cap=True, device='cpu')}\n")


def test_a_t4_hears_at_once_that_flash_attention_cannot_run(machine):
    machine.install("flash_attn", faults.HANGS)
    status, out, _ = commands.run("select", "--gpu", "T4", "--json")
    verdicts = {each["backend"]: each for each in json.loads(out)["verdicts"]}
    able = {name for name, each in verdicts.items() if each["status"] != "refused"}
    assert (status, able) == (0, {"flashinfer", "triton", "xformers", "torch"})
    assert json.loads(out)["chosen"] in able
    for name in ("fa2", "fa3"):
        [reason] = verdicts[name]["reasons"]
        assert reason.startswith("arch sm75 is not supported")
    assert not machine.importers("flash_attn")


def test_each_option_of_select_reaches_the_spec():
    sizes = "--head-dim 72 --num-heads 28 --num-kv-heads 4 --page-size 0 --layout hnd --dtype BF16 --kv-dtype fp8_e5m2"
    switches = ["soft_cap", "sliding_window", "alibi", "sinks", "batch_invariant", "allow_fp8_query", "device_lengths"]
    flags = [f"--{name.replace('_', '-')}" for name in switches]
    report = json.loads(commands.run("select", *sizes.split(), *flags, "--no-causal", "--gpu", "L4", "--json").out)
    expected = {"head_dim": 72, "num_heads": 28, "num_kv_heads": 4, "page_size": None, "layout": "HND"}
    expected |= {"dtype": "bfloat16", "kv_dtype": "float8_e5m2", "causal": False}
    assert expected.items() <= report["spec"].items()
    assert all(report["spec"][name] for name in switches)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--sliding-window 512 --soft-cap=2.5", {"sliding_window": 512, "soft_cap": 2.5, "head_dim_v": 128}),
        ("--latent --top-k", {"head_dim": 576, "head_dim_v": 512, "num_kv_heads": 1, "top_k": 2048}),
        ("--head-dim-v 64 --top-k 8 --index-block", {"head_dim": 128, "head_dim_v": 64, "top_k": 8, "index_block": 64}),
    ],
)
def test_a_features_value_may_be_given_or_left_out(line, expected):
    report = json.loads(commands.run("select", "--gpu", "L4", "--json", *line.split()).out)
    assert expected.items() <= report["spec"].items()


def test_select_fails_when_nothing_can_run():
    status, out, _ = commands.run("select", "--gpu", "T4", "--backend", "FLASH_ATTN")
    assert (status, out.splitlines()[0]) == (1, "No backend can run this.")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("select --head-dim 0", "head_dim"),
        ("select --num-heads 6 --num-kv-heads 4", "multiple of num_kv_heads"),
        ("select --page-size -1", "page_size"),
        ("select --sliding-window -1", "sliding_window must be an integer"),
        ("select --top-k many", "top_k must be an integer"),
        ("select --index-block 4", "needs top_k"),
        ("select --dtype int8", "dtype"),
        ("select --dtype fp16 --kv-dtype bf16", "kv_dtype"),
        ("select --layout DHN", "layout"),
        ("select --phase both", "phase"),
        ("select --device abacus", "not a torch device"),
        ("select --gpu T4 --device cpu", "contradicts"),
        ("select --gpu T5", "unknown gpu"),
        ("select --backend fa9", "unknown backend"),
        ("matrix --gpu T5", "unknown gpu"),
        ("matrix --gpu all", "--markdown"),
        ("matrix --markdown --json", "choose one"),
        ("doctor --require fa9", "unknown backend"),
        ("generate ./nowhere Hi", "no such folder"),
    ],
)
def test_a_mistake_ends_with_one_message(line, cause):
    status, out, err = commands.run(*line.split())
    [message] = err.splitlines()
    assert (status, out) == (1, "")
    assert message.startswith("attnlib: ")
    assert cause in message


def test_the_module_runs_and_needs_no_extra():
    hidden = "transformers", "hypothesis", "pytest", "matplotlib", "triton"
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden})); runpy.run_module('attnlib')"
    out = subprocess.check_output([sys.executable, "-c", script, "matrix", "--gpu", "T4"], text=True)
    assert out.startswith("T4 (sm75), in float16")


def test_select_takes_each_kind_of_layer_from_a_model(tmp_path):
    from transformers import Gemma2Config

    Gemma2Config(num_hidden_layers=2, architectures=["Gemma2ForCausalLM"]).save_pretrained(tmp_path)
    status, out, _ = commands.run("explain", "--model", tmp_path, "--gpu", "RTX4090", "--json")
    specs = [layer["spec"] for layer in json.loads(out)["layers"]]
    assert status == 0
    assert [(x["head_dim"], x["soft_cap"], x["sliding_window"]) for x in specs] == [(256, 50, 4096), (256, 50, None)]
    assert "leave out --head-dim" in commands.run("select", "--model", tmp_path, "--head-dim", 64).err
