"""`attnlib generate`: one completion from the reference engine."""

import json
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from attnlib.errors import AttnlibError


def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face model name, or a folder.")],
    prompt: Annotated[str, typer.Argument(help="The text to continue, or the question to answer.")],
    backend: Annotated[str, typer.Option(help="Force an attention backend.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto, float32, float16 or bfloat16.")] = "auto",
    kv_cache_dtype: Annotated[str, typer.Option(help="auto, fp8, fp8_e4m3 or fp8_e5m2.")] = "auto",
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 128,
    max_model_len: Annotated[int | None, typer.Option(help="A shorter context than the model's saves memory.")] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[
        bool | None, typer.Option("--chat/--no-chat", help="Apply the chat template. By default, if there is one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Generate text from a model, and say on stderr which backend ran and why."""
    if find_spec("transformers") is None:
        raise AttnlibError("generate needs the engine extra: pip install 'attnlib[engine]'")
    if not prompt:
        raise AttnlibError("the prompt is empty")
    from attnlib.reference_engine import LLM, SamplingParams

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=seed)
    llm = LLM(
        model, backend=backend, dtype=dtype, kv_cache_dtype=kv_cache_dtype, max_model_len=max_model_len, max_num_seqs=1
    )
    chat = bool(llm.get_tokenizer().chat_template) if chat is None else chat
    if chat:
        [result] = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
    else:
        [result] = llm.generate(prompt, params, use_tqdm=False)
    [output] = result.outputs
    names = list(dict.fromkeys(each.name for each in llm.backends.values()))
    print(f"backend: {', '.join(names)}", *llm.explanations, sep="\n", file=sys.stderr)
    if output.finish_reason == "length":
        print(f"stopped at the limit of {len(output.token_ids)} tokens", file=sys.stderr)
    report = {
        "version": 1,
        "model": model,
        "backends": names,
        "dtype": str(llm.dtype).removeprefix("torch."),
        "chat": chat,
        "prompt": prompt,
        "prompt_token_ids": result.prompt_token_ids,
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
    }
    print(json.dumps(report) if as_json else output.text)
