"""`attnlib serve`: the reference engine behind OpenAI's HTTP API."""

import os
import sys
from contextlib import closing, nullcontext
from typing import Annotated, Any

import typer

from attnlib.cli.engine_options import with_engine_options
from attnlib.cli.shared import ChatTemplate, Model, require_extra
from attnlib.errors import AttnlibError


@with_engine_options
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The name that clients use, if not MODEL. Repeat it for several.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(envvar=["ATTNLIB_API_KEY", "VLLM_API_KEY"], help="Require this on every route but /health."),
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="The most completions that may run or wait at once.")] = 4096,
    chat_template: ChatTemplate = None,
    tool_call_parser: Annotated[
        str | None, typer.Option(help="hermes, llama3_json or mistral, if the chat template does not show which.")
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", help="Refuse to start unless the model's calls can be read.")
    ] = False,
    reasoning_parser: Annotated[
        str | None, typer.Option(help="deepseek_r1, qwen3, mistral or none, in place of what the chat template shows.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="For requests without a seed of their own.")] = None,
    skip_tokenizer_init: Annotated[
        bool, typer.Option("--skip-tokenizer-init", help="Take and return token ids only.")
    ] = False,
    **engine: Any,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    require_extra("serve", "server")
    if not host:  # to a socket, that means every address
        raise AttnlibError("--host is empty")
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise AttnlibError("--api-key must be one or more printable ASCII characters, without spaces")
    from attnlib.reference_engine import LLM
    from attnlib.reference_engine.distributed import under_torchrun
    from attnlib.reference_engine.server import process
    from attnlib.reference_engine.server.chat import ChatSettings

    chat = ChatSettings(chat_template, tool_call_parser, enable_auto_tool_choice, reasoning_parser)
    engine |= {"seed": seed, "skip_tokenizer_init": skip_tokenizer_init}
    follows = under_torchrun(engine["tensor_parallel_size"]) and os.environ["RANK"] != "0"
    with nullcontext() if follows else process.listen(host, port) as listener, closing(LLM(model, **engine)) as llm:
        if listener is None:
            process.follow(llm)
        else:
            print(*llm.explanations, sep="\n", file=sys.stderr)
            process.run(llm, listener, served_model_name or [model], api_key, max_queue, chat)
