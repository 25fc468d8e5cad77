"""A checkpoint's sampling defaults are either applied or reported."""

import json
import shutil

import pytest

from attnlib.reference_engine import SamplingParams
from attnlib.reference_engine.server.preprocess import Preprocessor
from attnlib.reference_engine.server.protocol import ChatBody, CompletionBody
from tests import commands
from tests.reference_engine import models
from tests.reference_engine.models import refused

SETTINGS = {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.8, "top_p": 1.0, "max_new_tokens": 20}
FIELDS = {"temperature": 0.6, "repetition_penalty": 1.8, "max_tokens": 20}


@pytest.fixture
def with_settings(chat_model, tmp_path):
    def write(settings, encoding="utf-8"):
        shutil.copytree(chat_model, tmp_path, dirs_exist_ok=True)
        text = settings if isinstance(settings, str) else json.dumps(settings)
        (tmp_path / "generation_config.json").write_text(text, encoding)
        return tmp_path

    return write


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "attnlib"]


def test_unused_settings_get_one_line(with_settings, caplog):
    llm = models.load(with_settings(SETTINGS | {"no_repeat_ngram_size": 3, "num_beams": 1}))
    assert llm.get_default_sampling_params() == SamplingParams()
    assert logged(caplog) == [
        "generation_config.json sets temperature=0.6, repetition_penalty=1.8, max_new_tokens=20, which only "
        "--generation-config auto applies; and no_repeat_ngram_size=3, which the engine cannot apply"
    ]


def test_auto_gives_transformers_tokens(with_settings, caplog):
    folder = with_settings({"do_sample": False, "repetition_penalty": 1.8, "max_new_tokens": 40})
    [result] = models.load(folder, generation_config="auto").generate(models.prompts(9))
    judge, prompt = models.judge(folder), result.prompt_token_ids
    assert result.outputs[0].token_ids == models.greedy_tokens(judge, prompt, 40)
    assert result.outputs[0].token_ids != models.greedy_tokens(judge, prompt, 40, repetition_penalty=1.0)
    assert not logged(caplog)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_reads_the_same_however_it_was_saved(with_settings, encoding):
    llm = models.load(with_settings(SETTINGS | {"eos_token_id": [7, 8]}, encoding), generation_config="auto")
    assert llm.get_default_sampling_params() == SamplingParams(**FIELDS)
    [result] = llm.generate(models.prompts(3), models.greedy(logit_bias={8: 100}))
    assert result.outputs[0].token_ids == [8]


def test_another_folder_and_overrides(with_settings, chat_model):
    folder = with_settings(SETTINGS | {"do_sample": False})
    llm = models.load(chat_model, generation_config=folder, override_generation_config={"temperature": 0.3})
    assert llm.get_default_sampling_params() == SamplingParams(**FIELDS | {"temperature": 0.3})
    with refused("generation_config .*absent"):
        models.load(chat_model, generation_config=folder / "absent")
    with refused("does not support num_beams"):
        models.load(chat_model, override_generation_config={"num_beams": 2})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('{"temperature": ', "generation_config.json"),
        ("[]", "not a JSON object"),
        ({"temperature": "hot"}, "cannot be applied: temperature"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be an integer"),
    ],
)
def test_a_damaged_file_is_named(with_settings, settings, cause):
    with refused(cause):
        models.load(with_settings(settings), generation_config="auto")


@pytest.mark.parametrize(("overrides", "most"), [({}, 30), ({"max_new_tokens": 20}, 20)])
def test_the_server_fills_in_what_a_request_leaves_out(with_settings, overrides, most):
    options = {"generation_config": "auto", "override_generation_config": overrides, "skip_tokenizer_init": False}
    server = Preprocessor(models.load(with_settings(SETTINGS), **options))

    def both_routes(**fields):
        completion = server.completion(CompletionBody(prompt="Hi", **fields))
        chat, _ = server.chat(ChatBody(messages=[{"role": "user", "content": "Hi"}], **fields))
        return {(x.params.temperature, x.params.repetition_penalty, x.params.max_tokens) for x in (completion, chat)}

    assert both_routes() == both_routes(temperature=None) == {(0.6, 1.8, 20)}
    assert both_routes(temperature=0, max_tokens=30) == {(0, 1.8, most)}


def test_generate_puts_its_flags_over_the_defaults(with_settings, llm):
    command = "generate", with_settings(SETTINGS), "Hi", "--no-chat", "--json", "--num-pages", 8, "--seed", 1
    for flags, fields in [((), FIELDS), (("--temperature", 0), FIELDS | {"temperature": 0})]:
        report = json.loads(commands.run(*command, "--generation-config", "auto", *flags).out)
        assert [report["token_ids"]] == models.tokens_of(llm.generate("Hi", SamplingParams(seed=1, **fields)))
