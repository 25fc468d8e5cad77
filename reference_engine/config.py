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
_MAX_IMAGES = 32
_PIXELS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_DUMMY_WEIGHTS = {"auto": False, "hf": False, "safetensors": False, "dummy": True}


class Speculation(NamedTuple):
    tokens: int
    """The most in one draft."""
    shortest: int
    longest: int
    """The lengths of the n-grams that are looked up."""


class ImageSettings(NamedTuple):
    limit: int
    """Images in one prompt."""
    size: dict[str, int]
    """The range of pixels that Qwen's processor resizes an image into, as it spells them."""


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
        self.images = _image_settings(arguments)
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


def _settings(name: str, given: object, example: str) -> dict[Any, Any]:
    """A mapping, without the keys that it leaves unset."""
    if given in (None, [], ""):
        return {}
    if not isinstance(given, Mapping):
        refuse(name, f"a mapping such as {example}", given)
    return {key: value for key, value in given.items() if value is not None}


def _image_settings(arguments: Mapping[str, Any]) -> ImageSettings:
    limits = _settings("limit_mm_per_prompt", arguments["limit_mm_per_prompt"], '{"image": 4}')
    limit = integer("limit_mm_per_prompt's image", limits.pop("image", _MAX_IMAGES), least=0)
    if any(limits.values()):
        raise UnsupportedError(f"limit_mm_per_prompt is not supported with {shown(limits)}; only images are read")
    pixels = _settings("mm_processor_kwargs", arguments["mm_processor_kwargs"], '{"max_pixels": 1000000}')
    if pixels.keys() - _PIXELS.keys():
        raise UnsupportedError(f"mm_processor_kwargs is not supported with any key but {' and '.join(_PIXELS)}")
    size = {_PIXELS[name]: integer(f"mm_processor_kwargs' {name}", value) for name, value in pixels.items()}
    return ImageSettings(0 if flag("language_model_only", arguments["language_model_only"]) else limit, size)


def _speculation(given: object) -> Speculation | None:
    """vLLM's `speculative_config`."""
    if not (settings := _settings("speculative_config", given, '{"method": "ngram", "num_speculative_tokens": 5}')):
        return None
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
