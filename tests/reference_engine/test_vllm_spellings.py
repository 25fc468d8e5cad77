"""Command lines and calls that were written for vLLM."""

import json
import shlex
import shutil

import pytest
from huggingface_hub import constants

from attnlib import AttnlibError, reference_engine
from attnlib.reference_engine.server import process
from tests import commands
from tests.reference_engine import models
from tests.reference_engine.models import refused
from tests.reference_engine.server.servers import serving

pytestmark = pytest.mark.forks


def test_a_pasted_launch_command_serves(tmp_path, chat_model):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    models.config("llama", max_position_embeddings=16384).save_pretrained(folder)
    flags = "--gpu-memory-utilization 0.80 --max-model-len 8192 --kv-cache-dtype fp8 --served-model-name Test "
    flags += "--enforce-eager true --max-num-seqs 160"
    with serving(tmp_path, ["--model", folder], *flags.split()) as server:
        [card] = server.http.get("/v1/models").json()["data"]
        assert (card["id"], card["max_model_len"]) == ("Test", 8192)
        answer = server.complete(model="Test", prompt="Once", max_tokens=6, temperature=0).json()
    [expected] = models.load(folder, kv_cache_dtype="fp8", skip_tokenizer_init=False).generate("Once", models.greedy(6))
    assert answer["choices"][0]["text"] == expected.outputs[0].text


@pytest.fixture
def parsed(monkeypatch):
    """What `attnlib serve` passes on for a command line, or its message."""
    seen = {}

    class Recorded:
        explanations = ()

        def __init__(self, model, **options):
            seen.update(options, model=model)

        def close(self):
            pass

    monkeypatch.setattr(reference_engine, "LLM", Recorded)
    monkeypatch.setattr(process, "run", lambda llm, listener, names, *_: seen.update(names=names))

    def parse(line):
        seen.clear()
        outcome = commands.run("serve", "--port", 0, *shlex.split(line))
        return outcome.err if outcome.status else dict(seen)

    return parse


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("--model M", {}),
        ("--model=M M", {}),
        ("M --enforce-eager true", {"enforce_eager": True}),
        ("--enforce-eager M", {"enforce_eager": True}),
        ("--enforce_eager=True --trust-remote-code False M", {"enforce_eager": True}),
        ("M --enforce-eager --no-enforce-eager", {}),
        ("M -tp 2", {"tensor_parallel_size": 2}),
        ("M -tp=2", {"tensor_parallel_size": 2}),
        ("M --tensor-parallel 2", {"tensor_parallel_size": 2}),
        ("M --block-size 32 --num_gpu_blocks_override=9", {"page_size": 32, "num_pages": 9}),
        ("M --max_model_len 32k --max-num-batched-tokens 2K", {"max_model_len": 32000, "max_num_batched_tokens": 2048}),
        ("M --max-model-len auto", {"max_model_len": -1}),
        ("M --max-model-len -1", {"max_model_len": -1}),
        ("M --revision v1_0 --tokenizer a_b/c.d", {"revision": "v1_0", "tokenizer": "a_b/c.d"}),
        ("M --download_dir=/x_y/z=1", {"download_dir": "/x_y/z=1"}),
        ("M --enable-prefix-caching", {}),
        ("M --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("M --disable-prefix-caching", {"enable_prefix_caching": False}),
        ("M --enable_prefix_caching false", {"enable_prefix_caching": False}),
        ("M --served-model-name a b --seed 3", {"names": ["a", "b"], "seed": 3}),
        ("--served-model-name a M --served-model-name b", {"names": ["a", "b"]}),
        ("M -q awq --attention-backend FLASHINFER", {"quantization": "awq", "backend": "FLASHINFER"}),
        ("M --quantization None --hf-token --dtype auto", {}),
        ("M --override-generation-config '{\"top_k\": 5}'", {"override_generation_config": {"top_k": 5}}),
        ("M --override-generation-config.top_k 5", {"override_generation_config": {"top_k": 5}}),
        ("M --enable_auto_tool_choice true --tool_call_parser hermes", {}),
        ("--disable-log-requests M --disable-log-stats --no-enable-log-requests --swap-space 16", {}),
        ("M -pp 1 -dp=1 --enable-chunked-prefill --tokenizer-mode auto --cpu-offload-gb 0 --no-enable-lora", {}),
        (
            "M --limit-mm-per-prompt '{\"image\": 0}' --limit-mm-per-prompt.video 0 --uvicorn-log-level info",
            {"limit_mm_per_prompt": {"image": 0, "video": 0}},
        ),
        (
            "M --language-model-only -sc.method ngram",
            {"language_model_only": True, "speculative_config": {"method": "ngram"}},
        ),
    ],
)
def test_a_spelling_changes_what_it_names_and_nothing_else(parsed, line, changed):
    assert parsed(line) == parsed("M") | changed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("M --enable-lora", "--enable-lora is not supported"),
        ("M -pp 2", "-pp is not supported with the value 2; leave it out, or set it to 1"),
        ("M --no-enable-chunked-prefill", "--no-enable-chunked-prefill is not supported"),
        ("M --hf_overrides '{\"a\": 1}'", "--hf_overrides is not supported"),
        ("M -cc.mode=3", "-cc.mode is not supported"),
        ("M --max-logprobs 100", "--max-logprobs is not supported"),
        ("M -O3", "-O3 is not supported"),
        ("M --lora-modules a=b", "--lora-modules"),
        ("M --ssl-keyfile key.pem", "--ssl-keyfile"),
        ("M --enforce-eager=maybe", "--enforce-eager must be true or false"),
        ("M --max-model-len 1.5K", "--max-model-len"),
        ("M --revision", "--revision needs a value"),
        ("--model M other", "other"),
        ("M --api-key one two", "--api-key takes a single key"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(parsed, line, cause):
    assert cause in parsed(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_flags(parsed, tmp_path, encoding):
    lines = "model: M", "max_num_seqs: 4", "seed: 1", "enable-prefix-caching: false", "served-model-name: [a, b]"
    (file := tmp_path / "config.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    changed = {"max_num_seqs": 4, "seed": 2, "enable_prefix_caching": False, "names": ["a", "b"]}
    assert parsed(f"--seed 2 --config {file}") == parsed("M") | changed
    assert parsed(f"N --config {file}")["model"] == "N"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read --config"),
        ("- seed", "must map"),
        ("seed: [", "cannot read --config"),
        ("#" * (2**20 + 1), "larger than 1 MiB"),
        ("enable-lora: true", "--enable-lora is not supported"),
    ],
    ids=["absent", "a list", "cut short", "large", "unsupported"],
)
def test_a_bad_config_file_is_named(parsed, tmp_path, text, cause):
    if text:
        (tmp_path / "config.yaml").write_text(text)
    assert cause in parsed(f"M --config {tmp_path / 'config.yaml'}")


def test_generate_takes_them_too_and_a_prompt_stays_a_prompt(chat_model, llm):
    flags = "--enforce_eager", "true", "--block-size", 4, "--num-pages", 8, "--disable-log-stats", "--max_tokens", 4
    report = json.loads(commands.run("generate", "--model", chat_model, *flags, "--json", "--no-chat", "true").out)
    assert (report["prompt"], report["text"]) == ("true", llm.generate("true", models.greedy(4))[0].outputs[0].text)
    report = json.loads(commands.run("generate", chat_model, *flags, "--json", "--", "--max_tokens").out)
    assert report["prompt"] == "--max_tokens"


@pytest.mark.parametrize("command", ["serve", "generate"])
def test_every_argument_of_llm_is_a_flag(command):
    names = reference_engine.LLM.__init__.__kwdefaults__.keys() - {"skip_tokenizer_init"}
    assert {f"--{name.replace('_', '-')}" for name in names} <= set(commands.run(command, "--help=all").out.split())


def test_llm_takes_arguments_that_ask_for_nothing(chat_model, llm):
    nothing = dict.fromkeys(["quantization", "revision", "enable_prefix_caching", "max_num_seqs", "block_size"])
    nothing |= {"disable_log_stats": True, "swap_space": 4, "tokenizer_mode": "auto", "pipeline_parallel_size": 1}
    nothing |= {"max_model_len": -1, "kv_cache_dtype": "float32", "load_format": "safetensors", "hf_overrides": {}}
    found = models.load(chat_model, **nothing).generate(models.prompts(9), models.greedy(), lora_request=None)
    assert models.tokens_of(found) == models.tokens_of(llm.generate(models.prompts(9), models.greedy()))


def test_llm_takes_other_names_and_a_template(chat_model):
    options = {"block_size": 4, "num_pages": None, "num_gpu_blocks_override": 9, "attention_backend": "TORCH_SDPA"}
    llm = models.load(chat_model, **options, skip_tokenizer_init=False, chat_template="Q: {{ messages[0].content }}")
    assert (llm.page_size, llm.num_pages, llm.explanations[0].chosen) == (4, 9, "torch")
    assert llm.chat([{"role": "user", "content": "Hi"}], models.greedy(1))[0].prompt == "Q: Hi"
    with pytest.raises(AttnlibError, match="forced backend fa3 or fa2 cannot"):
        models.load(chat_model, attention_backend="FLASH_ATTN")
    with refused("block_size is another name for page_size"):
        models.load(chat_model, block_size=4, page_size=8)


@pytest.mark.parametrize(
    ("name", "value"), [("enable_lora", True), ("cpu_offload_gb", 4), ("speculative_config", {"k": 1}), ("typo", None)]
)
def test_llm_refuses_the_rest_by_name(chat_model, llm, name, value):
    with refused(f"{name} is not supported"):
        models.load(chat_model, **{name: value})
    with refused("lora_request is not supported"):
        llm.generate("Hi", lora_request=object())


OWN_CODE = """
from transformers import LlamaForCausalLM

class Own(LlamaForCausalLM):
    pass
"""


@pytest.mark.parametrize("trusted", [False, True])
def test_every_file_comes_from_the_revision_in_the_download_folder(tmp_path, monkeypatch, chat_model, trusted):
    """The hub is offline, and its cache holds one revision, which is not `main`."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    repository, commit = tmp_path / "models--some--model", "1" * 40
    snapshot = shutil.copytree(chat_model, repository / "snapshots" / commit)
    models.config("llama", auto_map={"AutoModelForCausalLM": "own.Own"}).save_pretrained(snapshot)
    (snapshot / "own.py").write_text(OWN_CODE)
    (snapshot / "generation_config.json").write_text('{"top_k": 7}')
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    options = {"download_dir": tmp_path, "skip_tokenizer_init": False, "trust_remote_code": trusted}
    llm = models.load("some/model", revision="v2", generation_config="auto", **options)
    assert llm.get_default_sampling_params().top_k == 7
    models.assert_greedy_like(models.judge(chat_model), llm, [5], [4])
    with refused("cannot load the config"):
        models.load("some/model", **options)
    with refused("cannot load the tokenizer"):
        models.load("some/model", revision="v2", tokenizer_revision="v3", **options)
