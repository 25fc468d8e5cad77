"""Reading a Hugging Face checkpoint: its config first, and its weights only when asked."""

import copy
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from attnlib import AttnlibError, InvalidInputError, Spec
from attnlib.reference_engine import validation
from attnlib.reference_engine.models import hf_model

Scales: TypeAlias = dict[int, dict[str, torch.Tensor]]
"""For each layer that has them, the `k_scale` and `v_scale` of its fp8 cache."""

_log = logging.getLogger("attnlib")

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
# The spellings of llm-compressor, ModelOpt, AutoFP8 and Quark.
_KV_SCALE = re.compile(r"\.(\d+)\.self_attn\.(?:(?:attn\.|[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)$")


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str], trust_remote_code: bool) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
            validation.refuse("model", "a hub name or a folder", model)
        self.name = os.path.expanduser(model)
        self._options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        if self.name.startswith((os.sep, ".")) and not os.path.isdir(self.name):
            raise InvalidInputError(f"cannot load the model {self.name}: there is no such folder")
        with self.reading("config"):
            self.config: Any = AutoConfig.from_pretrained(self.name, **self._options)
        if _quantises_only_the_cache(getattr(self.config, "quantization_config", None)):
            del self.config.quantization_config
        self.text_config: Any = self.config.get_text_config()

    def default_dtype(self, device: torch.device) -> torch.dtype:
        """What `dtype="auto"` means: float32 on a CPU, and on a GPU a 16-bit type that suits both card and model."""
        usual, saved = Spec(1, 1, device=device).dtype, self.config.dtype
        if device.type == "cpu":
            return usual
        if saved == torch.float16:
            return torch.float16
        if usual == torch.float16:
            usual = torch.float32 if self.config.model_type in _OVERFLOW_FLOAT16 else usual
            _log.warning("this GPU has no bfloat16, so %s runs in %s", self.name, usual)
        return usual

    def tokenizer(self) -> Any:
        hint = "; with skip_tokenizer_init=True, the engine takes token ids and needs none"
        with self.reading("tokenizer", hint):
            tokenizer: Any = AutoTokenizer.from_pretrained(self.name, **self._options)
            # With no files to read, transformers builds a tokenizer that holds only special tokens.
            if not tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).keys() - tokenizer.all_special_tokens:
                raise ValueError("the checkpoint has no vocabulary")
        return tokenizer

    def end_tokens(self, tokenizer: Any) -> frozenset[int]:
        """Every token that ends a completion. Chat models often list several, and only in their generation config."""
        try:
            generation = GenerationConfig.from_pretrained(self.name)
        except OSError:
            generation = self.text_config
        found = [getattr(source, "eos_token_id", None) for source in (generation, tokenizer)]
        ids = [each for entry in found for each in (entry if isinstance(entry, list) else [entry])]
        return frozenset(each for each in ids if each is not None and 0 <= each < self.text_config.vocab_size)

    def meta_model(self, dtype: torch.dtype) -> Any:
        """The model with shapes and no weights. Only `batched_mm` experts run on the meta device."""
        return self._build(dtype, torch.device("meta"), experts_implementation="batched_mm")

    def random_model(self, dtype: torch.dtype, device: torch.device, seed: int) -> Any:
        on_gpu = device.type == "cuda"
        with self.reading("random weights"), torch.random.fork_rng([device] if on_gpu else []):
            (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(seed)
            return self._build(dtype, device)

    def model(self, dtype: torch.dtype, device: torch.device) -> Any:
        with self.reading("weights"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name,
                config=copy.deepcopy(self.config),
                dtype=dtype,
                attn_implementation=hf_model.register(),
                output_loading_info=True,
                **self._options,
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
                raise ValueError(f"the checkpoint lacks {len(missing)} of them, such as {missing[0]}")
            if dropped := sorted(name for name in report["unexpected_keys"] if "weight_scale" in name):
                raise ValueError(f"they are quantised in a way that transformers would load without {dropped[0]}")
            return model.to(device).eval()

    def kv_scales(self) -> Scales:
        """The scales that the checkpoint was calibrated with for an fp8 cache, which transformers does not load."""
        scales: Scales = {}
        with self.reading("KV cache scales"):
            for path in self._safetensors():
                with safe_open(path, "pt") as file:
                    for found in filter(None, map(_KV_SCALE.search, file.keys())):
                        values = file.get_tensor(found.string).float().flatten()
                        scales.setdefault(int(found[1]), {}).update(
                            {f"{x}_scale": values for x in found[2] or found[3]}
                        )
        return scales

    def _safetensors(self) -> list[str]:
        if single := cached_file(self.name, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
            return [single]
        index = cached_file(self.name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
        return list(get_checkpoint_shard_files(self.name, index)[0]) if index else []

    def _build(self, dtype: torch.dtype, device: torch.device, **options: str) -> Any:
        factory: Any = AutoModelForCausalLM
        options["attn_implementation"] = hf_model.register()
        with device:
            return factory.from_config(copy.deepcopy(self.config), dtype=dtype, **options, **self._options).eval()

    @contextmanager
    def reading(self, part: str, hint: str = "") -> Iterator[None]:
        """Report any failure as one error: the hub client, the parsers and transformers each raise their own types."""
        try:
            yield
        except AttnlibError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise InvalidInputError(f"cannot load the {part} of the model {self.name}: {cause}{hint}") from error


def _quantises_only_the_cache(quantization: object) -> bool:
    """Whether a compressed-tensors config leaves the weights as they are, so that loading needs no quantiser."""
    if not isinstance(quantization, dict) or quantization.get("quant_method") != "compressed-tensors":
        return False
    changes_weights = any(quantization.get(name) for name in ("config_groups", "sparsity_config", "transform_config"))
    return bool(quantization.get("kv_cache_scheme")) and not changes_weights
