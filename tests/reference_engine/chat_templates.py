"""Short chat templates, each with the habits of a family of real ones, and a tokenizer and messages to go with them."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

END = "<|end|>"

HERMES = r"""
{%- if tools %}<|turn|>system
Call these as <tool_call>{"name": ..., "arguments": ...}</tool_call>: {{ tools | tojson }}<|end|>
{%- endif %}
{%- for m in messages if m.role in ["system", "user", "assistant", "tool"] %}
    {{- "<|turn|>" + m.role + "\n" + (m.content or "").split("</think>")[-1] }}
    {%- for call in m.tool_calls %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}{{ "}\n</tool_call>" }}
    {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|turn|>assistant\n" }}
    {{- "<think>\n\n</think>\n\n" if enable_thinking is false }}{{ "<think>\n" if must_think }}
{%- endif %}"""
"""As Qwen's: it passes over other roles, and encodes arguments itself."""

LLAMA = r"""
{%- if tools %}<|turn|>Functions: {{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}
    {{- "<|turn|>" + m.role + "\n" }}
    {%- if "tool_calls" not in m %}{{ m.content | trim }}
    {%- elif m.tool_calls | length != 1 %}{{ raise_exception("One call at a time") }}
    {%- else %}{% set call = m.tool_calls[0].function %}
        {{- '{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + "}" }}
    {%- endif %}<|end|>
{%- endfor %}
{{- "<|turn|>assistant\n" if add_generation_prompt }}"""
"""It takes one call a turn, drops the text beside it, and would print a list of parts as Python."""

_MISTRAL = r"""
{%- if tools %}[TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages %}
    {%- if m.tool_calls %}CALLS<|end|>
    {%- elif m.role == "tool" and m.tool_call_id | length != 9 %}{{ raise_exception("An id has 9 characters") }}
    {%- else %}{{ "[" + m.role + "]" + m.content }}
    {%- endif %}
{%- endfor %}"""
MISTRAL = _MISTRAL.replace("CALLS", '[TOOL_CALLS]{{ m.tool_calls | map(attribute="function") | list | tojson }}')
NEW_MISTRAL = _MISTRAL.replace(
    "CALLS",
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
)
WITH_TOOLS = {"hermes": HERMES, "llama": LLAMA, "mistral": MISTRAL, "new mistral": NEW_MISTRAL}
PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]


def tokenizer(template=None, markers="special"):
    """A token for each byte. The markers are special tokens as Mistral's, added ones as Qwen's, or spelled out."""
    inner = Tokenizer(BPE({word: i for i, word in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=END, extra_special_tokens=["<|turn|>"], chat_template=template
    )
    if markers != "spelled":
        made.add_tokens([AddedToken(each, special=markers == "special") for each in MARKERS])
    return made


def tool(name, properties, **more):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*arguments, content=None):
    """An assistant's turn that calls `weather` with each of these."""
    calls = [{"name": "weather", "arguments": each} for each in arguments]
    listed = [{"id": f"call{i:05}", "type": "function", "function": call} for i, call in enumerate(calls)]
    return say("assistant", content, tool_calls=listed)


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


WEATHER = tool("weather", {"city": {"type": "string", "maxLength": 12}})
