"""`attnlib generate`: completions from the reference engine."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from attnlib.cli.engine_options import with_engine_options
from attnlib.cli.shared import AsJson, ChatTemplate, Model, require_extra
from attnlib.errors import AttnlibError, InvalidInputError

_DEFAULTS: dict[str, Any] = {"temperature": 0, "max_tokens": 128}
_MAX_FILE_MIB = 64


@with_engine_options
def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="The text to continue, or the question to answer.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to generate.", show_default="128")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default="0")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[
        bool | None, typer.Option("--chat/--no-chat", help="Apply the chat template. By default, if there is one.")
    ] = None,
    as_json: AsJson = False,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="A text file with a prompt on each line.")] = None,
    chat_template: ChatTemplate = None,
    **engine: Any,
) -> None:
    """Generate text from a model, and say on stderr which backend ran and why."""
    require_extra("generate", "engine")
    if (prompt is None) == (file is None):
        raise AttnlibError("give either a prompt or --file")
    if prompt == "":
        raise AttnlibError("the prompt is empty")
    prompts = _read(file) if file else {1: prompt or ""}
    from attnlib.reference_engine import LLM, SamplingParams

    flags: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    given = {name: value for name, value in flags.items() if value is not None}
    SamplingParams(**given)  # a mistake is reported before the model loads
    engine["max_num_seqs"] = min(len(prompts), engine["max_num_seqs"])
    llm = LLM(model, chat_template=chat_template, **engine)
    params = SamplingParams(**_DEFAULTS | llm.sampling_defaults.fields | given)
    chat = bool(chat_template or llm.get_tokenizer().chat_template) if chat is None else chat
    try:
        if chat:
            turns = [[{"role": "user", "content": each}] for each in prompts.values()]
            results = llm.chat(turns, params, use_tqdm=len(prompts) > 1)
        else:
            results = llm.generate(prompts.values(), params, use_tqdm=len(prompts) > 1)
    except InvalidInputError as error:
        if file is None:
            raise
        numbered = re.match(r"request (\d+): ", str(error))  # the engine numbers a request only among several
        index, cause = (int(numbered[1]), str(error)[numbered.end() :]) if numbered else (0, error)
        raise InvalidInputError(f"{file}, line {[*prompts][index]}: {cause}") from None
    names = list(dict.fromkeys(each.name for each in llm.backends.values()))
    print(f"backend: {', '.join(names)}", *llm.explanations, sep="\n", file=sys.stderr)
    for (line, text), result in zip(prompts.items(), results, strict=True):
        [output] = result.outputs
        if output.finish_reason == "length":
            print(
                f"{f'line {line} ' if file else ''}stopped at the limit of {len(output.token_ids)} tokens",
                file=sys.stderr,
            )
        report = {
            "version": 1,
            "model": model,
            "backends": names,
            "dtype": str(llm.dtype).removeprefix("torch."),
            "chat": chat,
            "prompt": text,
            "prompt_token_ids": result.prompt_token_ids,
            "text": output.text,
            "token_ids": output.token_ids,
            "finish_reason": output.finish_reason,
        }
        print(json.dumps(report) if as_json else f"> {text}\n{output.text}\n" if file else output.text)


def _read(file: Path) -> dict[int, str]:
    """The lines that hold text, by their numbers."""
    try:
        with file.expanduser().open("rb") as stream:
            data = stream.read(_MAX_FILE_MIB * 2**20 + 1)
        if len(data) > _MAX_FILE_MIB * 2**20:
            raise AttnlibError(f"{file} is larger than {_MAX_FILE_MIB} MiB; split it")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise AttnlibError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise AttnlibError(f"{file} is not Unicode text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:  # as UTF-16 does without its byte order mark
        raise AttnlibError(f"{file} is not plain text; save it as UTF-8")
    text = text.replace("\N{BYTE ORDER MARK}", "")  # files that were joined have several
    lines = {number: line.strip() for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}
    if not lines:
        raise AttnlibError(f"{file} holds no prompts")
    return lines
