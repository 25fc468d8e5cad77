"""`LLM`'s arguments, checked. Under tensor parallelism, every rank loads its shard from a copy."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from attnlib import DTYPE_NAMES, Backend, InvalidInputError, Spec, UnsupportedError
from attnlib.reference_engine.distributed import under_torchrun
from attnlib.reference_engine.validation import (
    choice,
    flag,
    integer,
    number,
    optional_integer,
    optional_text,
    refuse,
    shown,
)

_DTYPES = {"auto": None} | {name: dtype for name, dtype in DTYPE_NAMES.items() if dtype.itemsize in (2, 4)}
_KV_DTYPES = _DTYPES | {name: dtype for name, dtype in DTYPE_NAMES.items() if dtype.itemsize == 1}
_DUMMY_WEIGHTS = {"auto": False, "hf": False, "safetensors": False, "dummy": True}


class Speculation(NamedTuple):
    tokens: int
    """The most in one draft."""
    shortest: int
    longest: int
    """The lengths of the n-grams that are looked up."""


class EngineConfig:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        def named(name: str) -> tuple[str, Any]:
            return name, arguments[name]

        self.model: str | os.PathLike[str] = arguments["model"]
        self.page_size: int | None = arguments["page_size"]
        self.tp_size, device = integer(*named("tensor_parallel_size")), arguments["device"]
        device = None if device == "auto" else device
        if under_torchrun(self.tp_size) and str(device) in ("None", "cuda") and torch.cuda.is_available():
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        self.device = Spec(1, 1, device=device, page_size=self.page_size).device
        self.backend: str | Backend = arguments["backend"]
        default_tokens = 2048 if self.device.type == "cpu" else 8192
        self.max_tokens = optional_integer(*named("max_num_batched_tokens")) or default_tokens
        self.max_seqs = min(integer(*named("max_num_seqs")), self.max_tokens)
        whole_context = arguments["max_model_len"] in (-1, "auto")
        self.max_model_len = None if whole_context else optional_integer(*named("max_model_len"), least=2)
        self.trust_remote_code = flag(*named("trust_remote_code"))
        self.dummy_weights = choice(*named("load_format"), _DUMMY_WEIGHTS)
        self.seed = optional_integer(*named("seed"), least=-(2**63))
        self.dtype = choice(*named("dtype"), _DTYPES)
        self.kv_dtype = choice(*named("kv_cache_dtype"), _KV_DTYPES)
        self.num_pages = optional_integer(*named("num_pages"))
        self.memory_utilization = number(*named("gpu_memory_utilization"), 0, 1, open_below=True)
        self.enforce_eager = flag(*named("enforce_eager"))
        self.skip_tokenizer = flag(*named("skip_tokenizer_init"))
        self.prefix_caching = flag(*named("enable_prefix_caching"))
        self.speculation = _speculation(arguments["speculative_config"])
        self.quantization = optional_text(*named("quantization"))
        self.tokenizer = optional_text(*named("tokenizer"))
        self.tokenizer_revision = optional_text(*named("tokenizer_revision"))
        self.chat_template = optional_text(*named("chat_template"))
        self.generation_config = optional_text(*named("generation_config")) or "vllm"
        overrides = arguments["override_generation_config"]
        if not isinstance(overrides, Mapping | None):
            refuse("override_generation_config", "a mapping from settings to values", overrides)
        self.generation_overrides = dict(overrides or {})
        if not isinstance(token := arguments["hf_token"], str | bool | None):
            raise InvalidInputError("hf_token must be a string, True or False")  # without the value, which is secret
        folder = optional_text(*named("download_dir"))
        self.hub = {
            "revision": optional_text(*named("revision")),
            "cache_dir": folder and os.path.expanduser(folder),
            "token": token,
        }
        """What transformers takes wherever it may download."""


def _speculation(given: object) -> Speculation | None:
    """vLLM's `speculative_config`."""
    if given in (None, {}, [], ""):
        return None
    if not isinstance(given, Mapping):
        refuse("speculative_config", 'a mapping such as {"method": "ngram", "num_speculative_tokens": 5}', given)
    settings = {name: value for name, value in given.items() if value is not None}
    methods = [settings.pop(name) for name in ("method", "model") if name in settings]
    if not methods or any(each not in ("ngram", "[ngram]") for each in methods):
        raise UnsupportedError('speculative_config is not supported with any method or model but "method": "ngram"')

    def size(name: str, default: object, least: int = 1) -> int:
        return integer(f"speculative_config's {name}", settings.pop(name, default), least, most=63)

    tokens, shortest = (
        size("num_speculative_tokens", None),
        size("prompt_lookup_min", settings.get("prompt_lookup_max", 5)),
    )
    longest = size("prompt_lookup_max", shortest, least=shortest)
    if settings:
        raise UnsupportedError(f"speculative_config is not supported with {shown(next(iter(settings)))}")
    return Speculation(tokens, shortest, longest)
