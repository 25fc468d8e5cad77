"""`attnlib serve`: the reference engine behind OpenAI's HTTP API."""

import os
import sys
from contextlib import closing, nullcontext
from typing import Annotated

import typer

from attnlib.cli.shared import Dtype, ForcedBackend, KVCacheDtype, LoadFormat, MaxModelLen, Model, require_extra
from attnlib.errors import AttnlibError

_CHAT_OPTIONS = ("chat_template", "tool_call_parser", "enable_auto_tool_choice", "reasoning_parser")
_SERVER_OPTIONS = ("host", "port", "served_model_name", "api_key", "max_queue", *_CHAT_OPTIONS)
"""Every other option is an argument of `LLM`."""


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
    chat_template: Annotated[str | None, typer.Option(help="A Jinja file or text, in place of the model's.")] = None,
    tool_call_parser: Annotated[
        str | None, typer.Option(help="hermes, llama3_json or mistral, if the chat template does not show which.")
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", help="Refuse to start unless the model's calls can be read.")
    ] = False,
    reasoning_parser: Annotated[
        str | None, typer.Option(help="deepseek_r1, qwen3, mistral or none, in place of what the chat template shows.")
    ] = None,
    backend: ForcedBackend = "auto",
    dtype: Dtype = "auto",
    kv_cache_dtype: KVCacheDtype = "auto",
    max_model_len: MaxModelLen = None,
    tensor_parallel_size: Annotated[
        int, typer.Option("--tensor-parallel-size", "-tp", help="How many devices share the model.")
    ] = 1,
    gpu_memory_utilization: Annotated[float, typer.Option(help="The share of the card to use.")] = 0.9,
    max_num_seqs: Annotated[int, typer.Option(help="The most sequences in a step.")] = 256,
    max_num_batched_tokens: Annotated[int | None, typer.Option(help="The most tokens in a step.")] = None,
    page_size: Annotated[int | None, typer.Option(help="Tokens in a page of the KV cache.")] = None,
    num_pages: Annotated[int | None, typer.Option(help="Pages in the KV cache.")] = None,
    enforce_eager: Annotated[bool, typer.Option("--enforce-eager", help="Capture no CUDA graphs.")] = False,
    seed: Annotated[int | None, typer.Option(help="For requests without a seed of their own.")] = None,
    load_format: LoadFormat = "auto",
    skip_tokenizer_init: Annotated[
        bool, typer.Option("--skip-tokenizer-init", help="Take and return token ids only.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the checkpoint's own Python run.")
    ] = False,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    options = {name: value for name, value in locals().items() if name not in _SERVER_OPTIONS}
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
    follows = under_torchrun(tensor_parallel_size) and os.environ["RANK"] != "0"
    with nullcontext() if follows else process.listen(host, port) as listener, closing(LLM(**options)) as llm:
        if listener is None:
            process.follow(llm)
        else:
            print(*llm.explanations, sep="\n", file=sys.stderr)
            process.run(llm, listener, served_model_name or [model], api_key, max_queue, chat)
