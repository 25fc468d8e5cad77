"""The prompt is the one that transformers makes from the same conversation, or the loss is named."""

import copy
import json

import pytest

from attnlib.reference_engine.text import chat_template, reply_formats
from attnlib.reference_engine.text.prompts import encode_chat
from tests.reference_engine import chat_templates as templates
from tests.reference_engine.chat_templates import HERMES, LLAMA, MISTRAL, PLAIN, WEATHER, calling, say
from tests.reference_engine.models import greedy, refused

TOKENIZER = templates.tokenizer()
HI, RESULT = say("user", "Hi"), say("tool", "Sunny", tool_call_id="call00000")


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def each_call(body):
    return each_message("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}" + body + "{% endfor %}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ONLY_PARTS = each_message("{% for part in m.content %}[{{ part.text }}]{% endfor %}")
TEXT_OR_PARTS = each_message("{{ m.content if m.content is string else m.content | map(attribute='text') | join }}")
ONLY_TEXT = each_message("{{ m.content if m.content is string }}")
KNOWS_DEVELOPER = each_message("{{ 'Rules: ' if m.role == 'developer' }}{{ m.content }}")
ONE_SYSTEM = each_message("{{ m.content if m.role != 'system' or loop.first }}")
NO_SYSTEM = each_message("{{ raise_exception('No system role') if m.role == 'system' else m.content }}")
LAST_ONLY = "{{ messages[-1].content }}"
LISTS_ARGUMENTS = each_call("{% for key, value in c.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}")

SAME = {
    "developer counts as system": (HERMES, say("developer", "Be brief"), say("system", "Be brief")),
    "developer, where any role prints": (PLAIN, say("developer", "Be brief"), say("system", "Be brief")),
    "developer, where it is known": (KNOWS_DEVELOPER, say("developer", "Be brief"), say("developer", "Be brief")),
    "a role of the user's own": (PLAIN, say("critic", "No"), say("critic", "No")),
    "parts, added to text": (HERMES, say("user", parts("a", "b")), say("user", "a\nb")),
    "parts, printed": (LLAMA, say("user", parts("a", "b")), say("user", "a\nb")),
    "parts, passed over": (ONLY_TEXT, say("user", parts("a", "b")), say("user", "a\nb")),
    "parts, understood": (TEXT_OR_PARTS, say("user", parts("a", "b")), say("user", parts("a", "b"))),
    "an empty part": (PLAIN, say("tool", parts("")), say("tool", "")),
    "no parts": (PLAIN, say("tool", []), say("tool", "")),
    "text, where parts are expected": (ONLY_PARTS, say("user", "a"), say("user", parts("a"))),
    "text that looks like parts": (PLAIN, say("user", str(parts("zq0qz"))), say("user", str(parts("zq0qz")))),
    "arguments, encoded": (HERMES, calling('{"x": 2}'), calling({"x": 2})),
    "arguments, listed": (LISTS_ARGUMENTS, calling('{"x": "é"}', "{}"), calling({"x": "é"}, {})),
    "arguments, added to text": (each_call("{{ ' ' + c.function.arguments }}"), calling({"x": 2}), calling('{"x": 2}')),
    "arguments, printed": (each_call("{{ c.function.arguments }}"), calling('{"x":null}'), calling('{"x":null}')),
    "a call from OpenAI's client": (
        MISTRAL,
        say(
            "assistant", None, tool_calls=[{"function": {"arguments": "{}", "name": "weather", "parsed_arguments": {}}}]
        ),
        calling({}),
    ),
    "no arguments": (HERMES, calling("", None), calling({}, {})),
    "null content, added to text": (
        each_call("{{ m.content + c.function.arguments }}"),
        calling("{}"),
        calling("{}", content=""),
    ),
    "no calls": (LLAMA, say("assistant", "Yes", tool_calls=[], refusal=None, audio=None), say("assistant", "Yes")),
    "a name": (HERMES, say("user", "a", name="first"), say("user", "a")),
    "thinking": (
        each_message("{{ m.reasoning_content }}{{ m.content }}"),
        say("assistant", "Yes", reasoning="Hm"),
        say("assistant", "Yes", reasoning_content="Hm"),
    ),
}


def prompt(template, messages, **options):
    return encode_chat(TOKENIZER, 4096, {"chat_template": template, **options}, messages)


def judged(template, messages, **options):
    options |= {"chat_template": template, "return_dict": False}
    return tuple(TOKENIZER.apply_chat_template(messages, tokenize=each, **options) for each in (False, True))


@pytest.mark.parametrize(("template", "given", "meant"), SAME.values(), ids=SAME)
def test_a_message_takes_the_shape_that_the_template_expects(template, given, meant):
    before = copy.deepcopy(given)
    assert prompt(template, [given]) == judged(template, [meant])
    assert given == before


@pytest.mark.parametrize("template", templates.WITH_TOOLS.values(), ids=templates.WITH_TOOLS)
def test_a_call_and_its_result_as_a_client_sends_them(template):
    arguments, options = {"city": 'Tromsø "N"', "id": 2**70}, {"tools": [WEATHER], "add_generation_prompt": True}
    sent = [say("developer", parts("Be brief")), HI, calling(json.dumps(arguments)), RESULT]
    meant = [say("system", "Be brief"), HI, calling(arguments), RESULT]
    assert prompt(template, sent, **options) == judged(template, meant, **options)


def test_a_python_function_is_a_tool_as_in_transformers():
    def weather(city: str):
        """Look up the weather.

        Args:
            city: Its name.
        """

    assert prompt(HERMES, [HI], tools=[weather]) == judged(HERMES, [HI], tools=[weather])


LOST = [
    (HERMES, [HI, say("User", "Hi")], r"leaves out the content of messages\[1\], whose role is 'User'"),
    (HERMES, [say("function", "Sunny"), HI], "whose role is 'function'"),
    (ONE_SYSTEM, [say("system", "a"), HI, say("developer", "a")], r"content of messages\[2\]"),
    (LAST_ONLY, [HI, HI], r"content of messages\[0\]"),
    (NO_SYSTEM, [say("developer", "a"), HI], "No system role"),
    (PLAIN, [HI, calling("{}")], r"leaves out messages\[1\].tool_calls\[0\]"),
    (each_call(""), [calling('{"x": 2}')], r"the arguments of messages\[0\].tool_calls\[0\]"),
    ("{{ messages[0].tool_calls[0] | tojson }}", [calling("{}", "{}")], r"tool_calls\[1\]"),
    (LLAMA, [HI, calling("{}", content="Let me look")], r"content of messages\[1\]"),
    (LLAMA, [HI, calling("{}", "{}")], "One call at a time"),
    (MISTRAL, [HI, calling("{}"), RESULT | {"tool_call_id": "1"}], "An id has 9 characters"),
    (HERMES, [say("assistant", "", function_call={"name": "f"})], r"no place for messages\[0\].function_call"),
    (HERMES, [say("assistant", "", refusal="No")], r"no place for messages\[0\].refusal"),
    (HERMES, [HI, say("user", [*parts("a"), {"type": "image_url"}])], r"messages\[1\]: .*content must be text"),
    (HERMES, [say("user", None)], "content must be text"),
    (HERMES, [calling('{"x": ')], "arguments are not valid JSON"),
    (HERMES, [calling("[" * 100_000)], "arguments are not valid JSON"),
    (HERMES, [calling("[1]")], "arguments must be a JSON object"),
    (HERMES, [calling(r'{"x": "\ud800"}')], "not valid Unicode"),
    (HERMES, [say("assistant", None, tool_calls=[{"id": "1"}])], "a tool call must be"),
]


@pytest.mark.parametrize(("template", "messages", "cause"), LOST, ids=[cause for *_, cause in LOST])
def test_what_would_be_lost_is_refused_by_name(template, messages, cause):
    with refused(cause):
        prompt(template, messages)


def test_the_offline_engine_follows_the_same_rules(llm):
    [result] = llm.chat([say("developer", "Be brief"), HI], greedy(1), use_tqdm=False)
    assert result.prompt == "<s>system: Be brief\n<s>user: Hi\nbot:"
    with refused("leaves out tools"):
        llm.chat([HI], tools=[WEATHER])


def test_a_tokenizer_with_several_templates_uses_its_one_for_tools():
    tokenizer = templates.tokenizer({"default": PLAIN, "tool_use": HERMES})
    assert encode_chat(tokenizer, 4096, {"tools": [WEATHER]}, [HI]) == judged(HERMES, [HI], tools=[WEATHER])
    assert encode_chat(tokenizer, 4096, {"chat_template": "tool_use"}, [HI]) == judged(HERMES, [HI])
    assert reply_formats.find_call_format(tokenizer, None, None) == reply_formats.HERMES
    with refused(r"'rag' is not Jinja, nor among the tokenizer's names \(default, tool_use\)"):
        encode_chat(tokenizer, 4096, {"chat_template": "rag"}, [HI])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (HERMES, ("tagged", True)),
        (LLAMA, ("bare", False)),
        (MISTRAL, ("list", True)),
        (templates.NEW_MISTRAL, ("named", True)),
        (PLAIN, None),
        ("Write <tool_call>{function-name}</tool_call>" + LISTS_ARGUMENTS, None),
    ],
    ids=[*templates.WITH_TOOLS, "no tools", "the same tag around another syntax"],
)
def test_the_template_shows_the_format_of_calls(template, expected):
    found = reply_formats.find_call_format(TOKENIZER, template, None)
    assert (found and (found.layout, found.parallel)) == expected


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.jinja", HERMES.encode()),
        ("windows.jinja", HERMES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("tokenizer_config.json", json.dumps({"eos_token": "x", "chat_template": HERMES}).encode()),
        ("copied.txt", json.dumps(HERMES).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_template_file_as_people_save_it(tmp_path, name, data):
    (path := tmp_path / name).write_bytes(data)
    loaded = chat_template.load_template(str(path))
    assert prompt(loaded, [HI], tools=[WEATHER]) == judged(HERMES, [HI], tools=[WEATHER])


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("missing.jinja", None, "neither a file nor Jinja"),
        ("empty.jinja", b"", "must hold one chat template"),
        ("wide.jinja", PLAIN.encode("utf-16"), "as UTF-8"),
        ("cut.jinja", b"\n{% for m in messages %}", "invalid at line 2"),
        ("cut.json", b'{"chat_template": "{{ 1 }}"', "not valid JSON"),
    ],
)
def test_a_bad_template_file_is_refused(tmp_path, name, data, cause):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with refused(cause):
        chat_template.load_template(str(tmp_path / name))
