"""vLLM's arguments that the engine lacks. One that asks for nothing passes, and any other is refused by name."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine import validation

Neutral: TypeAlias = Mapping[str, tuple[object, ...] | None]
"""For each argument, the values besides `None` that ask for nothing. In place of them, `None` admits every value."""

_ALIASES = {"block_size": "page_size", "num_gpu_blocks_override": "num_pages", "attention_backend": "backend"}

_OFF, _EITHER = (False,), (False, True)
_UNSET: tuple[object, ...] = {}, [], ""
ENGINE: Neutral = {
    # These turn off, or make room for, what the engine does not have.
    **dict.fromkeys(["disable_cascade_attn", "disable_custom_all_reduce"], _EITHER),
    **dict.fromkeys(["disable_log_requests", "disable_log_stats", "use_tqdm_on_load"], _EITHER),
    "swap_space": None,
    # Offline, the first is only a label, and any number of log-probabilities may be asked for.
    "served_model_name": None,
    "max_logprobs": None,
    # It always works in this way.
    "async_scheduling": (True,),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "distributed_executor_backend": ("mp", "uni", "external_launcher"),
    "enable_chunked_prefill": (True,),
    "guided_decoding_backend": ("auto", "guidance"),
    "logprobs_mode": ("raw_logprobs",),
    "model_impl": ("auto",),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs",),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
    # It lacks these.
    **dict.fromkeys(["cpu_offload_gb", "node_rank", "offload_group_size"], (0,)),
    **dict.fromkeys(["data_parallel_size", "nnodes", "pipeline_parallel_size", "stream_interval"], (1,)),
    **dict.fromkeys(["decode_context_parallel_size", "prefill_context_parallel_size"], (1,)),
    **dict.fromkeys(["max_loras", "offload_num_in_group", "offload_prefetch_step"], (1,)),
    **dict.fromkeys(["calculate_kv_scales", "disable_sliding_window", "enable_expert_parallel", "enable_lora"], _OFF),
    **dict.fromkeys(["enable_log_requests", "enable_prompt_embeds", "enable_sleep_mode"], _OFF),
    **dict.fromkeys(["enable_extensible_kv_cache", "enable_return_routed_experts", "return_sampling_mask"], _OFF),
    **dict.fromkeys(["allowed_local_media_path", "allowed_media_domains", "attention_config"], _UNSET),
    **dict.fromkeys(["code_revision", "compilation_config", "hf_config_path", "hf_overrides"], _UNSET),
    **dict.fromkeys(["kv_cache_memory_bytes", "kv_transfer_config", "logits_processors", "offload_params"], _UNSET),
    **dict.fromkeys(["pooler_config", "profiler_config"], _UNSET),
    **dict.fromkeys(["quantization_config", "rope_scaling", "structured_outputs_config"], _UNSET),
    **dict.fromkeys(["spec_method", "spec_model", "spec_tokens"], _UNSET),
    "max_lora_rank": (16,),
}
SERVER: Neutral = {
    **ENGINE,
    **dict.fromkeys(["allow_credentials", "disable_uvicorn_access_log", "enable_log_outputs"], _OFF),
    **dict.fromkeys(["enable_prompt_tokens_details", "return_tokens_as_token_ids"], _OFF),
    **dict.fromkeys(["disable_fastapi_docs", "disable_frontend_multiprocessing"], _EITHER),
    "api_server_count": (1,),
    "chat_template_content_format": ("auto",),
    "max_logprobs": (20,),
    "response_role": ("assistant",),
    "trust_request_chat_template": _OFF,
    "uvicorn_log_level": ("info",),
}
CALL: Neutral = {
    **dict.fromkeys(["lora_request", "mm_processor_kwargs", "priority", "tokenization_kwargs"], _UNSET),
    "chat_template_content_format": ("auto",),
}
"""Those of `LLM.generate` and `LLM.chat`."""


def check(table: Neutral, name: str, value: object, spelling: str | None = None) -> None:
    if name not in table:
        raise UnsupportedError(f"the argument {name} is not supported")
    neutral = table[name]
    if neutral is None or value is None or (isinstance(value, str | int | float | dict | list) and value in neutral):
        return
    allowed = " or ".join(repr(each) for each in neutral if each not in _UNSET)
    remedy = "leave it out" + (f", or set it to {allowed}" if allowed else "")
    raise UnsupportedError(f"{spelling or name} is not supported with the value {validation.shown(value)}; {remedy}")


def resolve(arguments: Mapping[str, Any], defaults: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """`LLM`'s own arguments, with those of `others` that are another name for one. `None` asks for the default."""
    resolved = {**arguments, **{name: default for name, default in defaults.items() if arguments[name] is None}}
    for name, value in others.items():
        if (own := _ALIASES.get(name)) is None:
            check(ENGINE, name, value)
        elif value is not None:
            if resolved[own] not in (defaults[own], value):
                raise InvalidInputError(f"{name} is another name for {own}, and their values differ")
            resolved[own] = value
    return resolved
