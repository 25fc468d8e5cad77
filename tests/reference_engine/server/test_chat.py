"""What a chat request asks for either takes effect or is refused. The model is random, so only a grammar holds it."""

import asyncio
import json
import shutil
from functools import cache

import jsonschema
import pytest

from attnlib import InvalidInputError
from attnlib.reference_engine.server import preprocess
from attnlib.reference_engine.server.chat import ChatSettings
from attnlib.reference_engine.server.pacing import LARGE, Pacer
from attnlib.reference_engine.server.preprocess import Preprocessor
from attnlib.reference_engine.server.protocol import MAX_ARGUMENT_VALUES, MAX_PARTS, ApiError, ChatBody
from attnlib.reference_engine.text.reply_parser import ReplyParser
from tests.reference_engine import chat_templates as templates
from tests.reference_engine import models
from tests.reference_engine.chat_templates import HERMES, PLAIN, WEATHER, calling, say, tool
from tests.reference_engine.server.servers import PATIENCE

ADD = tool("math.add", {"terms": {"type": "array", "items": {"$ref": "#/$defs/digit"}, "maxItems": 2}})
ADD["function"]["parameters"]["$defs"] = {"digit": {"type": "integer", "minimum": 1, "maximum": 9}}
TOOLS = [WEATHER, ADD, {"type": "function", "function": {"name": "now"}}]
STRICT = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
SCHEMAS = {each["function"]["name"]: each["function"].get("parameters", {"const": {}}) for each in TOOLS}
YES_OR_NO = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}


@pytest.fixture(scope="module")
def engine(checkpoint, tmp_path_factory):
    def load(markers):
        folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp(markers), dirs_exist_ok=True)
        (tokenizer := templates.tokenizer(PLAIN, markers)).save_pretrained(folder)
        models.config("llama", eos_token_id=tokenizer.eos_token_id, max_position_embeddings=2048).save_pretrained(
            folder
        )
        (folder / "generation_config.json").unlink()
        return models.load(folder, skip_tokenizer_init=False, max_model_len=2048, num_pages=512)

    return cache(load)


def prepare(llm, settings, **fields):
    body = ChatBody.parse(json.dumps({"messages": [say("user", "Hi")]} | fields).encode())
    return Preprocessor(llm, settings).chat(body)


def replies(llm, settings, **fields):
    """Those that end in time. Markers and the end token are made likely, so that most do."""
    likely = [*llm.get_tokenizer().added_tokens_decoder, *llm.get_tokenizer().encode("]")]
    sampling = {"n": 12, "seed": 0, "temperature": 2, "max_tokens": 130, "logit_bias": dict.fromkeys(likely, 7)}
    sampling["logit_bias"][llm.get_tokenizer().eos_token_id] = 8
    inputs, syntax = prepare(llm, settings, **sampling | fields)
    [result] = llm.generate({"prompt_token_ids": inputs.prompts[0][1]}, inputs.params, use_tqdm=False)
    ended = [each.text for each in result.outputs if each.finish_reason == "stop"]
    assert len(ended) >= 4
    found = [ReplyParser(syntax).feed(text, last=True) for text in ended]
    for name, arguments in (call for reply in found for call in reply.calls):
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    return found


FORMATS = {name: ChatSettings(template) for name, template in templates.WITH_TOOLS.items()}


@pytest.mark.parametrize("markers", ["special", "added", "spelled"])
@pytest.mark.parametrize("name", [*FORMATS, "unknown"])
def test_a_required_call_always_fits_its_schema(engine, name, markers):
    settings = FORMATS.get(name, ChatSettings())
    fields = {"tools": TOOLS, "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": False}}
    found = replies(engine(markers), settings, **fields)
    assert all(reply.calls and not reply.content for reply in found)
    assert len({call.name for reply in found for call in reply.calls}) > 1
    assert name != "llama" or all(len(reply.calls) == 1 for reply in found)  # its template takes no more back


@pytest.mark.parametrize("name", FORMATS)
def test_a_named_call_is_the_only_one(engine, name):
    for reply in replies(engine("special"), FORMATS[name], tools=TOOLS, tool_choice=ADD):
        assert ([call.name for call in reply.calls], reply.content) == (["math.add"], "")


@pytest.mark.parametrize("markers", ["special", "added"])
def test_a_forced_call_comes_after_the_thinking(engine, markers):
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "chat_template_kwargs": {"must_think": True}}
    found = replies(engine(markers), FORMATS["hermes"], tools=TOOLS, **fields)
    assert all(len(reply.calls) == 1 and not reply.content for reply in found)
    assert any(reply.reasoning for reply in found)


@pytest.mark.parametrize("name", FORMATS)
def test_a_strict_tool_fits_its_schema_if_the_model_chooses_to_call(engine, name):
    found = replies(engine("added"), FORMATS[name], tools=STRICT)
    assert {bool(reply.calls) for reply in found} == {False, True}


def test_tools_and_a_response_format_give_a_call_or_such_content(engine):
    found = replies(engine("added"), FORMATS["mistral"], tools=STRICT, response_format=YES_OR_NO, logit_bias={})
    assert {reply.content for reply in found if reply.calls} == {""}
    assert {reply.content for reply in found if not reply.calls} == {'"yes"', '"no"'}


@pytest.mark.parametrize("parser", [None, "qwen3"])
def test_a_response_format_waits_for_the_thinking_if_a_parser_is_named(engine, parser):
    settings, fields = ChatSettings(HERMES, reasoning_parser=parser), {"chat_template_kwargs": {"must_think": True}}
    found = replies(engine("added"), settings, response_format=YES_OR_NO, **fields)
    assert {reply.content for reply in found} <= {'"yes"', '"no"'}
    assert any(reply.reasoning for reply in found) == bool(parser)


def test_the_reasoning_parser_none_leaves_thinking_in_the_content(engine):
    _, syntax = prepare(engine("added"), ChatSettings(HERMES, reasoning_parser="none"))
    assert ReplyParser(syntax).feed("<think>a</think>b", last=True).content == "<think>a</think>b"


@pytest.mark.parametrize(
    ("template", "effort", "ending"),
    [(PLAIN + "{{ reasoning_effort }}", "low", "low"), (HERMES, "none", "</think>\n\n"), (PLAIN, "none", "<|end|>")],
    ids=["its variable", "a switch", "no thinking"],
)
def test_reasoning_effort_reaches_the_template(engine, template, effort, ending):
    inputs, _ = prepare(engine("added"), ChatSettings(template), reasoning_effort=effort)
    assert inputs.prompts[0][0].endswith(ending)


def test_a_slow_template_ends_at_its_budget_or_when_its_client_leaves(engine, monkeypatch):
    cubic = "{% for a in messages %}{% for b in messages %}{% for c in messages if c.role %}"
    settings, llm = ChatSettings(cubic + "{% endfor %}" * 3 + PLAIN), engine("added")

    async def run():
        pacer = Pacer(lambda: False)

        def chat(length):
            return pacer.run(lambda: prepare(llm, settings, messages=[say("user", "a")] * length), LARGE + 1)

        monkeypatch.setattr(preprocess, "TEMPLATE_SECONDS", 0.1)
        with pytest.raises(ApiError, match=r"more than 0\.1 s for these 9999 messages"):
            await chat(9999)
        monkeypatch.setattr(preprocess, "TEMPLATE_SECONDS", 2 * PATIENCE)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(chat(9999), 0.2)
        return await asyncio.wait_for(chat(1), PATIENCE)  # on the same thread, so the one before has ended

    assert asyncio.run(run())[0].prompts[0][0] == "<|turn|>user\na<|end|>"


def function(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f"} | fields}]}


FORCED = {"tools": TOOLS, "tool_choice": "required"}
REFUSALS = [
    (PLAIN, {"tools": TOOLS}, "the chat template leaves out tools"),
    ("{{ tools }}" + PLAIN, {"tools": TOOLS}, "name one with --tool-call-parser"),
    (HERMES, {"tool_choice": "required"}, "needs tools"),
    (HERMES, {"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
    (HERMES, {"tools": [WEATHER], "tool_choice": ADD}, "'math.add', which is not among the tools"),
    (HERMES, {"tools": [WEATHER, WEATHER]}, "two functions named 'weather'"),
    (HERMES, {"tools": [{"type": "web_search"}]}, r"tools\[0\] must be"),
    (HERMES, function(name='a" | "b'), r"tools\[0\].function.name must be"),
    (HERMES, function(parameters={"type": "string"}), "the JSON schema of an object"),
    (HERMES, function(strict="yes"), "strict must be"),
    (HERMES, function(strict=True, parameters={"properties": {"a": {"uniqueItems": True}}}), "tools.*uniqueItems"),
    (HERMES, function(strict=True, parameters={"properties": {"a": {"const": 10**18 + 1}}}), "tools.*rounded"),
    (HERMES, {"tools": TOOLS, "guided_regex": "a"}, "cannot be combined with tools"),
    (HERMES, FORCED | {"min_tokens": 3}, "min_tokens cannot be combined"),
    (HERMES, FORCED | {"continue_final_message": True, "add_generation_prompt": False}, "continue_final_message can"),
    (HERMES, {"messages": [say("user", ["a"] * MAX_PARTS), calling("{}")]}, f"calls, and the limit is {MAX_PARTS}"),
    (HERMES, {"messages": [calling(json.dumps({"a": [0] * MAX_ARGUMENT_VALUES}))]}, "commas and brackets"),
    (HERMES, {"functions": [{"name": "f"}]}, "'functions' is not supported"),
    (HERMES, {"reasoning_effort": "high"}, "no place for reasoning_effort='high'"),
    (HERMES, {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "contradicts"),
    (HERMES, {"chat_template_kwargs": {"tools": TOOLS}}, "may not set tools"),
]


@pytest.mark.parametrize(("template", "fields", "cause"), REFUSALS, ids=[cause for *_, cause in REFUSALS])
def test_what_cannot_take_effect_is_refused(engine, template, fields, cause):
    llm = engine("added")
    with pytest.raises((ApiError, InvalidInputError), match=cause):
        llm.engine.admission.sequences([5], prepare(llm, ChatSettings(template), **fields)[0].params, None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"tool_call_parser": "pythonic"}, "--tool-call-parser must be one of hermes, .*, not 'pythonic'"),
        ({"reasoning_parser": "granite"}, "--reasoning-parser must be one of"),
        ({"enable_auto_tool_choice": True}, "--enable-auto-tool-choice cannot work"),
        ({"chat_template": "chatml"}, "'chatml' is not Jinja"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_at_the_start(engine, flags, cause):
    with models.refused(cause):
        Preprocessor(engine("added"), ChatSettings(**flags))
