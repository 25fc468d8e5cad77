"""Reading a Hugging Face checkpoint: its config first, and its weights only when asked."""

import copy
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files
from transformers.utils.peft_utils import find_adapter_config_file

from attnlib import AttnlibError, InvalidInputError, Spec, UnsupportedError
from attnlib.reference_engine import validation
from attnlib.reference_engine.models import hf_model
from attnlib.reference_engine.models.families import Family, native_family

Scales: TypeAlias = dict[int, dict[str, torch.Tensor]]
"""For each layer that has them, the `k_scale` and `v_scale` of its fp8 cache."""

_log = logging.getLogger("attnlib")

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_IN_THE_EXTRA = ("compressed-tensors", "fp8")
_WEIGHT_SCALE = re.compile(r"weight_scale|scale_weight|\.scales$|\.SCB$")
# The spellings of llm-compressor, ModelOpt, AutoFP8 and Quark.
_KV_SCALE = re.compile(r"\.(\d+)\.self_attn\.(?:(?:attn\.|[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)$")


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str], trust_remote_code: bool, **hub: Any) -> None:
        """`hub` is transformers' `revision`, `cache_dir` and `token`."""
        if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
            validation.refuse("model", "a hub name or a folder", model)
        self.name, self._hub, self._trusted = _located("model", model), hub, trust_remote_code
        with self.reading("config"):
            if find_adapter_config_file(self.name, **hub):  # without peft, transformers would load the base alone
                raise self._adapter_error("adapter_config.json")
            self.config: Any = AutoConfig.from_pretrained(self.name, trust_remote_code=self._trusted, **hub)
        try:
            self.text_config: Any = self.config.get_text_config()
        except ValueError as error:
            raise UnsupportedError(f"cannot run {self.name}: it is made of several text models") from error
        found = (getattr(each, "quantization_config", None) for each in (self.config, self.text_config))
        self._quantization: dict[str, Any] = next((each for each in found if isinstance(each, dict)), {})
        if _quantises_only_the_cache(getattr(self.config, "quantization_config", None)):
            del self.config.quantization_config

    @property
    def family(self) -> Family | None:
        """How the native decoder runs it, if it does."""
        return native_family(self.config, self._trusted)

    @property
    def has_tower(self) -> bool:
        """Whether it has one that the engine can run."""
        return bool(self.family and self.family.image_processor)

    def image_processor(self) -> Any:
        name = self.family.image_processor if self.family else None
        assert name
        with self.reading("image processor"):
            return getattr(transformers, name).from_pretrained(self.name, **self._hub)

    def check_quantization(self, wanted: str | None) -> None:
        """vLLM's `quantization` also names kernels, as in `awq_marlin`, and quantises plain weights as they load."""
        method = self._quantization.get("quant_method")
        if wanted and wanted.lower().removeprefix("auto_").removesuffix("_marlin") != method:
            saved = f"quantised with {method}" if method else "not quantised"
            raise UnsupportedError(
                f"quantization={wanted!r} is not supported for {self.name}, which is {saved}: "
                "the engine runs weights as they were saved"
            )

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

    def tokenizer(self, name: str | None = None, revision: str | None = None) -> Any:
        """The model's own, unless another is named."""
        name = self.name if name is None else _located("tokenizer", name)
        hub = self._hub | ({"revision": revision} if revision or name != self.name else {})
        hint = "; with skip_tokenizer_init=True, the engine takes token ids and needs none"
        with self.reading("tokenizer" if name == self.name else f"tokenizer {name}", hint):
            tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=self._trusted, **hub)
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise ValueError(
                    f"{type(tokenizer).__name__} is written in Python, and the engine needs a fast tokenizer, "
                    "as saved in a tokenizer.json; name one with --tokenizer"
                )
            # With no files to read, transformers builds a tokenizer that holds only special tokens.
            if not tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).keys() - tokenizer.all_special_tokens:
                raise ValueError("the checkpoint has no vocabulary")
            # Older checkpoints keep the template that knows images with their processor.
            if self.has_tower and name == self.name and (path := self._file("chat_template.json")):
                tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"]
        return tokenizer

    def generation_settings(self, folder: str | None = None) -> dict[str, Any] | None:
        """The `generation_config.json` of a folder, or else the model's own if it has one."""
        with self.reading(GENERATION_CONFIG_NAME if folder is None else f"generation_config {folder}"):
            path = self._file(GENERATION_CONFIG_NAME) if folder is None else Path(folder, GENERATION_CONFIG_NAME)
            if path is None:
                return None
            settings = json.loads(Path(path).expanduser().read_bytes())  # transformers skips a file with a BOM
            if not isinstance(settings, dict):
                raise ValueError("it is not a JSON object")
            return settings

    def end_tokens(self, tokenizer: Any, settings: dict[str, Any] | None) -> frozenset[int]:
        """Every token that ends a completion. Chat models often list several, and only in their generation config."""
        listed = getattr(self.text_config, "eos_token_id", None) if settings is None else settings.get("eos_token_id")
        found = [*(listed if isinstance(listed, list) else [listed]), getattr(tokenizer, "eos_token_id", None)]
        ids = [validation.integer("eos_token_id", each, least=-(2**63)) for each in found if each is not None]
        return frozenset(each for each in ids if 0 <= each < self.text_config.vocab_size)

    def meta_model(self, dtype: torch.dtype) -> Any:
        """The model with shapes and no weights. Only `batched_mm` experts run on the meta device."""
        return self._build(dtype, torch.device("meta"), experts_implementation="batched_mm")

    def random_model(self, dtype: torch.dtype, device: torch.device, seed: int) -> Any:
        on_gpu = device.type == "cuda"
        with self.reading("random weights"), torch.random.fork_rng([device] if on_gpu else []):
            (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(seed)
            return self._build(dtype, device)

    def model(self, dtype: torch.dtype, device: torch.device) -> Any:
        with self.reading("weights"), self._naming_the_quantizer():
            loaded: Any = self._auto_class.from_pretrained(
                self.name,
                config=copy.deepcopy(self.config),
                dtype=dtype,
                attn_implementation=hf_model.register(),
                output_loading_info=True,
                trust_remote_code=self._trusted,
                **self._hub,
            )
            model, report = loaded
            unused = sorted(report["unexpected_keys"])
            if adapter := [name for name in unused if "lora_" in name]:
                raise self._adapter_error(adapter[0])
            if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
                raise ValueError(f"the checkpoint lacks {len(missing)} of them, such as {missing[0]}")
            if dropped := [name for name in unused if _WEIGHT_SCALE.search(name)]:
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

    @property
    def _auto_class(self) -> Any:
        return AutoModelForImageTextToText if self.has_tower else AutoModelForCausalLM

    def _file(self, name: str) -> str | None:
        return cached_file(
            self.name,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,  # offline, a file that is not in the cache is absent
            **self._hub,
        )

    def _safetensors(self) -> list[str]:
        if single := self._file(SAFE_WEIGHTS_NAME):
            return [single]
        index = self._file(SAFE_WEIGHTS_INDEX_NAME)
        return list(get_checkpoint_shard_files(self.name, index, **self._hub)[0]) if index else []

    def _build(self, dtype: torch.dtype, device: torch.device, **options: str) -> Any:
        factory: Any = partial(self._auto_class.from_config, trust_remote_code=self._trusted)
        if self._trusted and (own := getattr(self.config, "auto_map", {}).get("AutoModelForCausalLM")):
            # `from_config` takes no revision, and would run the code of the main branch.
            hub: Any = self._hub | ({"revision": None} if "--" in own else {})  # that names another repository
            kind: Any = get_class_from_dynamic_module(own, self.name, **hub)
            factory = kind._from_config
        options["attn_implementation"] = hf_model.register()
        with device:
            return factory(copy.deepcopy(self.config), dtype=dtype, **options).eval()

    def _adapter_error(self, sign: str) -> UnsupportedError:
        return UnsupportedError(
            f"cannot run {self.name}: it holds a LoRA or other PEFT adapter ({sign}), which the engine does not "
            "apply; merge it into the weights with peft's merge_and_unload, and save them to a new folder"
        )

    @contextmanager
    def _naming_the_quantizer(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            if not (method := self._quantization.get("quant_method")):
                raise
            remedy = "pip install 'attnlib[quantized]'" if method in _IN_THE_EXTRA else "no extra of attnlib holds it"
            raise ValueError(f"{method} quantisation needs a missing package ({remedy}): {error}") from error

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


def _located(what: str, given: str | os.PathLike[str]) -> str:
    name = os.path.expanduser(given)
    if name.startswith((os.sep, ".")) and not os.path.isdir(name):
        raise InvalidInputError(f"cannot load the {what} {name}: there is no such folder")
    return name


def _quantises_only_the_cache(quantization: object) -> bool:
    """Whether a compressed-tensors config leaves the weights as they are, so that loading needs no quantiser."""
    if not isinstance(quantization, dict) or quantization.get("quant_method") != "compressed-tensors":
        return False
    changes_weights = any(quantization.get(name) for name in ("config_groups", "sparsity_config", "transform_config"))
    return bool(quantization.get("kv_cache_scheme")) and not changes_weights
