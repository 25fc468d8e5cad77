import json
import sys
from functools import partial
from pathlib import Path

import pytest

from attnlib.reference_engine.execution import memory_profile
from tests import commands
from tests.reference_engine import models

# Written by the first release, with `--file`, `--json` and `--max-tokens 12`. Never regenerate it.
SAMPLE = Path(__file__).with_name("samples") / "generate-version-1.jsonl"
VERSION_1 = [json.loads(line) for line in SAMPLE.read_text().splitlines()]


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.setattr(memory_profile, "_CPU_POOL_BYTES", 0)  # one sequence's worth, which is quick to clear
    return partial(commands.run, "generate")


def test_text_goes_to_stdout_and_the_backend_to_stderr(generate, chat_model, llm):
    options = "--no-chat", "--max-tokens", 6, "--dtype", "float32", "--backend", "torch"
    status, out, err = generate(chat_model, "[bold]Once", *options)
    assert (status, out) == (0, llm.generate("[bold]Once", models.greedy(6))[0].outputs[0].text + "\n")
    assert "backend: torch" in err
    assert "forced by name" in err


def test_json_with_the_chat_template_and_a_seed(generate, chat_model, llm):
    options = "--json", "--max-tokens", 6, "--temperature", 1.5, "--seed"
    first, same, other = (json.loads(generate(chat_model, "Hi", *options, seed).out) for seed in (1, 1, 2))
    assert first == same != other
    assert (first["chat"], first["finish_reason"], len(first["token_ids"])) == (True, "length", 6)
    assert llm.get_tokenizer().decode(first["prompt_token_ids"]) == "<s>user: Hi\nbot:"


def rerun_version_1(generate, model, tmp_path):
    """Today's reports for the sample's prompts, with only the sample's fields."""
    (file := tmp_path / "prompts.txt").write_text("\n".join(each["prompt"] for each in VERSION_1), "utf-8")
    options = "--json", "--max-tokens", 12, "--max-model-len", 256, "--dtype", "float32", "--backend", "torch"
    reports = map(json.loads, generate(model, "--file", file, *options).out.splitlines())
    return [{name: report[name] for name in stored} for report, stored in zip(reports, VERSION_1, strict=True)]


def test_the_json_keeps_every_field_of_version_1(generate, chat_model, llm, tmp_path):
    for report, stored in zip(rerun_version_1(generate, chat_model, tmp_path), VERSION_1, strict=True):
        [result] = llm.chat([{"role": "user", "content": stored["prompt"]}], models.greedy(12), use_tqdm=False)
        own = {name: getattr(result.outputs[0], name) for name in ("text", "token_ids", "finish_reason")}
        assert report == stored | own | {"model": str(chat_model), "prompt_token_ids": result.prompt_token_ids}
        assert list(map(type, report.values())) == list(map(type, stored.values()))


@pytest.mark.hub
def test_the_sample_of_version_1_is_written_again(generate, tmp_path):
    assert rerun_version_1(generate, VERSION_1[0]["model"], tmp_path) == VERSION_1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either a prompt or --file"),
        ([""], "the prompt is empty"),
        (["x" * 600], "too long"),
        (["Hi", "--backend", "nonesuch"], "unknown backend"),
        (["Hi", "--max-tokens", "0"], "max_tokens"),
        (["Hi", "--dtype", "int4"], "dtype must be one of"),
    ],
)
def test_a_mistake_ends_with_one_message(generate, chat_model, arguments, cause):
    status, out, err = generate(chat_model, *arguments)
    assert (status, out) == (1, "")
    assert cause in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-8", "Café au lait\nHi\n"),
        ("utf-8-sig", "Café au lait\r\n\ufeffHi"),
        ("utf-16", "Café au lait \r\n\r\nHi\r\n"),
        ("utf-8", "\r  Café au lait\rHi\r\r"),
    ],
)
def test_a_file_of_prompts_reads_the_same_however_it_was_saved(generate, chat_model, llm, tmp_path, encoding, text):
    (file := tmp_path / "prompts.txt").write_bytes(text.encode(encoding))
    out = generate(chat_model, "--file", file, "--no-chat", "--json", "--max-tokens", 4).out
    reports = map(json.loads, out.splitlines())
    expected = llm.generate(["Café au lait", "Hi"], models.greedy(4))
    assert [(each["prompt"], each["text"]) for each in reports] == [(x.prompt, x.outputs[0].text) for x in expected]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Café".encode("cp1252"), "save it as UTF-8"),
        ("你好\n世界".encode("utf-16-le"), "save it as UTF-8"),
        (b"\n" + b"x" * 600, "line 2: the prompt is too long"),
        (b" \n", "holds no prompts"),
        (b"Hi\n\n" + b"x" * 600, "line 3: the prompt is too long"),
        (None, "cannot read"),
    ],
    ids=["cp1252", "UTF-16 without a mark", "long second line", "blank", "long third line", "absent"],
)
def test_a_bad_file_is_named(generate, chat_model, tmp_path, data, cause):
    file = tmp_path / "prompts.txt"
    if data:
        file.write_bytes(data)
    status, out, err = generate(chat_model, "--file", file)
    assert (status, out) == (1, "")
    assert cause in err.splitlines()[-1]
    assert str(file) in err


def test_a_missing_extra_is_named(generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, err = generate("any", "Hi")
    assert status == 1
    assert "attnlib[engine]" in err
