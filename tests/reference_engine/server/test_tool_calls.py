"""The official client and a real server process: a model makes calls, receives their results and answers.

Each checkpoint is built to write one format. Its next token depends on the position alone, so it stays on its script
only if the server's prompt is as long as the one that transformers makes.
"""

import json
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.reference_engine import chat_templates as templates
from tests.reference_engine import models
from tests.reference_engine.chat_templates import WEATHER, calling, calls_of, say
from tests.reference_engine.server.servers import error_of, events, serving

pytestmark = pytest.mark.forks

QUESTION, ANSWER = say("user", "Is it sunny?"), "It is in Tromsø."
ARGUMENTS = [{"city": "Tromsø"}, {"city": "Rome"}]
FIRST, SECOND = (json.dumps({"name": "weather", "arguments": each}, ensure_ascii=False) for each in ARGUMENTS)
OTHER_QUESTION, BROKEN = say("user", "?" * 600), '{"name": "weather", "arguments": {"city": Oslo}}'
CONTEXT = 1280


class Script(NamedTuple):
    markers: str
    reply: str
    arguments: list
    broken: str
    reasoning: str | None = None


SCRIPTS = {
    "hermes": Script(
        "added",
        f"<think>\nLook.\n</think>\n\n<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
        ARGUMENTS,
        f"<tool_call>\n{BROKEN}\n</tool_call>",
        "Look.",
    ),
    "llama": Script("special", "<|python_tag|>" + FIRST.replace("arguments", "parameters"), ARGUMENTS[:1], BROKEN),
    "mistral": Script("special", f"[TOOL_CALLS][{FIRST}, {SECOND}]", ARGUMENTS, f"[TOOL_CALLS][{BROKEN}]"),
}


def save(folder, name):
    """GPT-2 with blocks that add nothing, and each position's embedding set to the token that is to follow."""
    script, template = SCRIPTS[name], templates.WITH_TOOLS[name]
    tokenizer = templates.tokenizer(template, script.markers)
    size, end = len(tokenizer), tokenizer.eos_token_id
    results = [say("tool", "Sunny", tool_call_id="123456789")] * len(script.arguments)
    turns = [
        ([QUESTION], script.reply),
        ([QUESTION, calling(*script.arguments), *results], ANSWER),
        ([OTHER_QUESTION], script.broken),
    ]
    following = torch.full([CONTEXT], end)
    for messages, reply in turns:
        start = len(tokenizer.apply_chat_template(messages, [WEATHER], add_generation_prompt=True).input_ids) - 1
        tokens = tokenizer.encode(reply)
        following[start : start + len(tokens)] = torch.tensor(tokens)
    sizes = {"vocab_size": size, "hidden_size": 320, "num_attention_heads": 5, "max_position_embeddings": CONTEXT}
    config = models.config("gpt2", **sizes, num_hidden_layers=1, n_inner=8, eos_token_id=end)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    model.transformer.wpe.weight.scatter_(1, following[:, None], 1)
    model.transformer.ln_f.weight.fill_(2)
    model.lm_head.weight.fill_diagonal_(1)
    model.save_pretrained(folder)
    if name == "llama":  # this one gets its template and its parser from flags
        (folder / "mine.jinja").write_text(template)
        tokenizer.chat_template = templates.PLAIN
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def server_for(tmp_path_factory):
    def start(name):
        save(folder := tmp_path_factory.mktemp(name), name)
        flags = ["--chat-template", folder / "mine.jinja", "--tool-call-parser", "llama3_json"] * (name == "llama")
        flags += ["--enable-auto-tool-choice", "--served-model-name", "model", "--num-pages", 256]
        return stack.enter_context(serving(folder, folder, *flags))

    with ExitStack() as stack:
        yield cache(start)


@pytest.fixture
def server(server_for):
    return server_for("hermes")


def ask(server, messages, stream=False, **fields):
    """The choices. A stream's are put together from its deltas by the client."""
    request = {"model": "model", "messages": messages, "tools": [WEATHER], "temperature": 0} | fields
    if not stream:
        return server.openai.chat.completions.create(**request).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**request, stream=True):
        state.handle_chunk(openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot.choices


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_model_calls_receives_the_result_and_answers(server_for, name, stream):
    server, script = server_for(name), SCRIPTS[name]
    [choice] = ask(server, [QUESTION], stream)
    message = choice.message
    assert (choice.finish_reason, message.content) == ("tool_calls", None)
    assert calls_of(message) == [("weather", each) for each in script.arguments]
    assert [getattr(message, field, None) for field in ("reasoning", "reasoning_content")] == [script.reasoning] * 2
    assert len({call.id for call in message.tool_calls}) == len(script.arguments)

    results = [say("tool", "Sunny", tool_call_id=call.id) for call in message.tool_calls]
    [choice] = ask(server, [QUESTION, message, *results], stream)
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", ANSWER, None)


@both_ways
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_call_that_does_not_parse_is_content(server_for, name, stream):
    [choice] = ask(server_for(name), [OTHER_QUESTION], stream)
    expected = SCRIPTS[name].broken.removeprefix("[TOOL_CALLS]")  # a special token is skipped, as ever
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", expected, None)


@both_ways
def test_the_request_decides_which_calls_are_read(server, stream):
    [none] = ask(server, [QUESTION], stream, tool_choice="none")
    assert (none.finish_reason, none.message.tool_calls, none.message.reasoning) == ("stop", None, "Look.")
    assert none.message.content == SCRIPTS["hermes"].reply.partition("\n\n")[2]
    for fields in ({"parallel_tool_calls": False}, {"tool_choice": WEATHER}):
        [one] = ask(server, [QUESTION], stream, **fields)
        assert (one.finish_reason, calls_of(one.message)) == ("tool_calls", [("weather", ARGUMENTS[0])])
    both = ask(server, [QUESTION], stream, tool_choice="required", n=2)
    assert [calls_of(each.message) for each in both] == [[("weather", each) for each in ARGUMENTS]] * 2


@both_ways
def test_a_call_that_is_cut_short_is_content(server, stream):
    [cut] = ask(server, [QUESTION], stream, max_tokens=90)
    assert (cut.finish_reason, calls_of(cut.message)) == ("length", [("weather", ARGUMENTS[0])])
    assert cut.message.content == f"<tool_call>\n{SECOND[:19]}"


def test_a_stream_ends_once_and_numbers_its_calls(server):
    body = {"messages": [QUESTION], "tools": [WEATHER], "temperature": 0, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        choices = [chunk["choices"][0] for chunk in events(response.iter_lines())]
    assert [each["finish_reason"] for each in choices] == [None] * (len(choices) - 1) + ["tool_calls"]
    assert [call["index"] for each in choices for call in each["delta"].get("tool_calls", [])] == [0, 1]


def test_logit_bias_takes_effect_on_both_routes(server):
    [token] = templates.tokenizer().encode("z")
    fields = {"logit_bias": {str(token): 100}, "max_tokens": 3}
    assert ask(server, [QUESTION], **fields)[0].message.content == "zzz"
    assert server.complete(prompt="a", **fields).json()["choices"][0]["text"] == "zzz"


def test_tokenize_gives_the_tokens_of_a_chats_prompt(server_for):
    server, tokenizer = server_for("llama"), templates.tokenizer(templates.LLAMA)
    expected = tokenizer.apply_chat_template([QUESTION], [WEATHER], add_generation_prompt=True).input_ids
    body = {"model": "model", "messages": [QUESTION], "tools": [WEATHER]}
    answer = server.http.post("/tokenize", json=body).json()
    assert answer == {"tokens": expected, "count": len(expected), "max_model_len": CONTEXT, "token_strs": None}
    assert server.openai.chat.completions.create(**body).usage.prompt_tokens == len(expected)
    assert server.http.post("/detokenize", json={"tokens": expected}).json() == {"prompt": tokenizer.decode(expected)}
    assert error_of(server.http.post("/tokenize", json=body | {"model": "other"}), 404)["param"] == "model"
