"""Thinking, content and calls are told apart in the same way, wherever a stream's chunks end."""

from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest

from attnlib.reference_engine.text import reply_formats as formats
from attnlib.reference_engine.text.reply_parser import MAX_FALSE_STARTS, Hidden, Reply, ReplyParser, ReplySyntax

HERMES, LLAMA, MISTRAL = (
    ReplySyntax(formats.THINK, calls=form, tools={"f", "g"})
    for form in (formats.HERMES, formats.LLAMA, formats.MISTRAL)
)
ARGUMENTS = r'{"a": [1.10, 12345678901234567890], "b": "}\"</tool_call>[TOOL_CALLS]\\"}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", ARGUMENTS), ("g", "{}")


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def parse(syntax, text, cuts=()):
    parser, whole, edges = ReplyParser(syntax), Reply(), [0, *cuts, len(text)]
    for i, (start, end) in enumerate(pairwise(edges)):
        new = parser.feed(text[start:end], last=i == len(edges) - 2)
        whole = Reply(whole.reasoning + new.reasoning, whole.content + new.content, whole.calls + new.calls)
    return whole


PARSED = [
    (HERMES, tagged(F), Reply(calls=[CALL_F])),
    (HERMES, f"Let me see.\n{tagged(F)}\n{tagged(G)}\n", Reply("", "Let me see.", [CALL_F, CALL_G])),
    (HERMES, f"<tool_call>{F}</tool_c", Reply(calls=[CALL_F])),
    (HERMES, tagged('{"arguments": "{\\"a\\": 1}", "name": "f"}'), Reply(calls=[("f", '{"a": 1}')])),
    (HERMES, tagged('{"name": "g"}'), Reply(calls=[CALL_G])),
    (HERMES, f"{tagged('{oops')} {tagged(G)} Done", Reply("", f"{tagged('{oops')}  Done", [CALL_G])),
    (HERMES, f"<think>\nMaybe {tagged(F)}\n</think>\n\n{tagged(G)}", Reply(f"Maybe {tagged(F)}", "", [CALL_G])),
    (HERMES, "\n<think>Cut off </thi", Reply("Cut off </thi")),
    (HERMES, "<think>\n\n</think>\n\nYes\n", Reply(content="Yes\n")),
    (replace(HERMES, thinking=True), "Hm.</think>Yes", Reply("Hm.", "Yes")),
    (replace(HERMES, think=formats.MISTRAL_THINK), "[THINK]Hm.[/THINK]Yes", Reply("Hm.", "Yes")),
    (replace(HERMES, parallel=False), tagged(F) + tagged(G), Reply(calls=[CALL_F])),
    (replace(HERMES, calls=None), tagged(F), Reply(content=tagged(F))),
    (LLAMA, f" {F}\n", Reply(calls=[CALL_F])),
    (LLAMA, f"<|python_tag|>{F}; {G}", Reply(calls=[CALL_F, CALL_G])),
    (LLAMA, f"First:<|python_tag|>{G}", Reply("", "First:", [CALL_G])),
    (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", Reply(calls=[CALL_F, CALL_G])),
    (MISTRAL, f"So[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}", Reply("", "So", [CALL_F, CALL_G])),
    (replace(MISTRAL, hidden=Hidden(["<s>", "[TOOL_CALLS]"])), "a<s>b<[TOOL_CALLS]c", Reply(content="ab<c")),
]
UNPARSED = [
    (HERMES, " 1 < 2, and <think> and <tool_call> are tags. <tool_"),
    (HERMES, tagged('{"name": "unknown", "arguments": {}}')),
    (HERMES, tagged('{"name": ["f"], "arguments": {}}')),
    (HERMES, tagged('{"name": "f", "arguments": [1]}')),
    (HERMES, tagged('{"name": "f", "arguments": {"a": NaN}}')),
    (HERMES, tagged('{"name": "f", "city": "Oslo"}')),
    (HERMES, tagged("{'name': 'f', 'arguments': {}}")),
    (HERMES, tagged('{"name": "f", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}")),
    (HERMES, tagged(G + " and more")),
    (HERMES, f"<tool_call>{F[:40]}"),
    (HERMES, "<tool_call>" * MAX_FALSE_STARTS + tagged(G)),
    (LLAMA, '{"name": "Oslo", "size": 1}'),
    (LLAMA, f"A call looks like {G}"),
    (LLAMA, "<|python_tag|>print(1)"),
    (MISTRAL, "[TOOL_CALLS][]"),
    (MISTRAL, f"[TOOL_CALLS][{G}, 7]"),
    (MISTRAL, "[TOOL_CALLS]f[ARGS]{"),
]
CASES = PARSED + [(syntax, text, Reply(content=text)) for syntax, text in UNPARSED]


@pytest.mark.parametrize(("syntax", "text", "expected"), CASES, ids=[text[:40] for _, text, _ in CASES])
def test_whole_and_character_by_character(syntax, text, expected):
    assert parse(syntax, text) == parse(syntax, text, range(len(text) + 1)) == expected


def test_text_and_finished_calls_are_not_held_back():
    parser = ReplyParser(HERMES)
    chunks = ["<think>Hm", "</think>Yes <tool", f"_call>{G}", "</tool_call>"]
    expected = [Reply("Hm"), Reply(content="Yes"), Reply(), Reply(calls=[CALL_G])]
    assert [parser.feed(chunk, last=False) for chunk in chunks] == expected


@pytest.mark.parametrize("syntax", [HERMES, LLAMA, MISTRAL], ids=["hermes", "llama", "mistral"])
def test_any_text_is_kept_and_any_chunks_agree(syntax):
    random, form, with_calls = Random(0), syntax.calls, 0
    pieces = [F, G, f"[{G}]", "g[ARGS]{}", *form.markers, form.open, "<think>", "</think>", "<s>", *' \n;{}["\\<x']
    for _ in range(2000):
        text = "".join(random.choices(pieces, k=random.randint(0, 7)))
        cuts = sorted(random.choices(range(len(text) + 1), k=random.randint(1, 12)))
        for each in (replace(syntax, hidden=Hidden(["<s>", form.open])), syntax):
            whole = parse(each, text)
            assert parse(each, text, cuts) == whole, text
        with_calls += bool(whole.calls)
        assert (whole.reasoning + whole.content).count("x") == text.count("x"), text
        if not whole.calls and "<think>" not in text:
            assert whole == Reply(content=text)
    assert with_calls > 10
