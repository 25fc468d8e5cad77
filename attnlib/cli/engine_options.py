"""The options that `serve` and `generate` pass to `LLM`."""

import inspect
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any

from typer import BadParameter, Option

from attnlib.cli.shared import Device, Dtype, KVCacheDtype, LoadFormat


def _size(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)([km])|(\d+)([KM])", text.strip()):
        unit = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}[found[2] or found[4]]
        return int(Decimal(found[1] or found[3]) * unit)
    try:
        return int(text)
    except ValueError:
        raise BadParameter(f"{text!r} is not a number such as 32768, 32K or 25.6k") from None


def _length(text: str) -> int:
    return -1 if text.strip().lower() == "auto" else _size(text)


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"it is not JSON: {error}") from None


def _engine(
    *,
    backend: Annotated[str, Option(help="Force an attention backend.")] = "auto",
    device: Device = None,
    dtype: Dtype = "auto",
    kv_cache_dtype: KVCacheDtype = "auto",
    max_model_len: Annotated[
        int | None, Option(parser=_length, metavar="SIZE", help="A shorter context than the model's saves memory.")
    ] = None,
    tensor_parallel_size: Annotated[
        int, Option("--tensor-parallel-size", "-tp", help="How many devices share the model.")
    ] = 1,
    gpu_memory_utilization: Annotated[float, Option(help="The share of the card to use.")] = 0.9,
    max_num_seqs: Annotated[int, Option(help="The most sequences in a step.")] = 256,
    max_num_batched_tokens: Annotated[
        int | None, Option(parser=_size, metavar="SIZE", help="The most tokens in a step.")
    ] = None,
    page_size: Annotated[int | None, Option(help="Tokens in a page of the KV cache.")] = None,
    num_pages: Annotated[int | None, Option(help="Pages in the KV cache.")] = None,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the pages of a prefix that has run before.")] = True,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="Capture no CUDA graphs.")] = False,
    load_format: LoadFormat = "auto",
    quantization: Annotated[
        str | None, Option("--quantization", "-q", help="Refuse a checkpoint that is not quantised in this way.")
    ] = None,
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None,
    tokenizer: Annotated[str | None, Option(help="A name or a folder, if not the model's.")] = None,
    tokenizer_revision: Annotated[str | None, Option(help="The tokenizer's branch, tag or commit.")] = None,
    download_dir: Annotated[str | None, Option(help="Where to keep downloads.")] = None,
    hf_token: Annotated[str | None, Option(help="For a private or gated model.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the checkpoint's own Python run.")
    ] = False,
    generation_config: Annotated[
        str, Option(help="Whose sampling defaults apply: vllm's, auto for the checkpoint's, or a folder's.")
    ] = "vllm",
    override_generation_config: Annotated[
        Any, Option(parser=_json, metavar="JSON", help="Sampling defaults of your own.")
    ] = None,
    speculative_config: Annotated[
        Any, Option(parser=_json, metavar="JSON", help='Such as {"method": "ngram", "num_speculative_tokens": 5}.')
    ] = None,
    limit_mm_per_prompt: Annotated[
        Any, Option(parser=_json, metavar="JSON", help='The most images in a prompt, such as {"image": 4}.')
    ] = None,
    mm_processor_kwargs: Annotated[
        Any, Option(parser=_json, metavar="JSON", help="min_pixels and max_pixels, for Qwen's images.")
    ] = None,
    language_model_only: Annotated[bool, Option(help="Leave out the vision tower.")] = False,
) -> None: ...


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer these options in place of the command's `**engine`, which then receives them."""
    *own, _ = inspect.signature(command).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*own, *inspect.signature(_engine).parameters.values()])
    return command
