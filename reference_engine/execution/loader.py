"""From a config to a model runner. The constructor refuses what it can before `load` reads any weights."""

import logging

import torch

from attnlib import BackendUnavailableError, NoBackendError, UnsupportedError
from attnlib.reference_engine.config import EngineConfig
from attnlib.reference_engine.distributed import TPGroup
from attnlib.reference_engine.execution.attention import PagedAttention
from attnlib.reference_engine.execution.image_rows import ImageEncoder
from attnlib.reference_engine.execution.memory_profile import default_pages
from attnlib.reference_engine.execution.model_runner import ModelRunner
from attnlib.reference_engine.models import families, weights
from attnlib.reference_engine.models.base import Model
from attnlib.reference_engine.models.checkpoint import Checkpoint, Scales
from attnlib.reference_engine.models.decoder import Decoder
from attnlib.reference_engine.models.hf_model import HFModel
from attnlib.reference_engine.models.layer_specs import context_length, layer_specs, span_rules
from attnlib.reference_engine.models.tower import Prefill, Tower, tower_spec
from attnlib.reference_engine.text.images import ImageReader


class ModelLoader:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.checkpoint = checkpoint = Checkpoint(config.model, config.trust_remote_code, **config.hub)
        checkpoint.check_quantization(config.quantization)
        self.dtype = config.dtype or checkpoint.default_dtype(config.device)
        self.kv_dtype = None if config.kv_dtype == self.dtype else config.kv_dtype
        if self.kv_dtype and self.kv_dtype.itemsize > 1:
            raise UnsupportedError(
                f"kv_cache_dtype must be fp8 or the model's dtype, {self.dtype}, not {self.kv_dtype}"
            )
        layers = layer_specs(
            checkpoint, self.dtype, kv_dtype=self.kv_dtype, device=config.device, page_size=config.page_size
        )
        self.family = checkpoint.family
        if config.tp_size > 1 and not self.family:
            raise UnsupportedError(
                f"tensor_parallel_size={config.tp_size} needs an unquantised model of the families "
                f"{', '.join(families.FAMILIES)}, and {checkpoint.name} ({checkpoint.config.model_type}) is not one"
            )
        self.max_model_len = context_length(checkpoint, config.max_model_len)
        self.attention = PagedAttention([weights.shard_spec(spec, config.tp_size) for spec in layers], config.backend)
        if config.speculation:
            self.attention.allow_drafts()
        self.prefix_lm = False
        """Whether a prompt sees itself whole."""
        if getattr(checkpoint.text_config, "prefix_lm", False) and (rules := span_rules(checkpoint, self.dtype)):
            self.attention.allow_spans(rules)
            self.prefix_lm = True
        self._tower_attention: Prefill | None = None
        self.images = self._allow_images()
        """What reads a request's images, or else why the engine takes none."""

    def load(self, tp_group: TPGroup | None) -> tuple[ModelRunner, int]:
        """The runner, and how many pages it has in each layer. All ranks call this together."""
        config, attention, device = self.config, self.attention, self.config.device
        on_all_ranks = tp_group.all_gather_results if tp_group else lambda work: [work()]
        with torch.accelerator.device_index(device.index):
            choices = on_all_ranks(
                lambda: f"{', '.join(x.name for x in attention.backends.values())} on pages of {attention.page_size}"
            )
            if len(set(choices)) > 1:
                raise UnsupportedError(f"the ranks chose different backends ({'; '.join(choices)}); force one")
            before = self._allocated()
            on_all_ranks(lambda: self._build(tp_group))
            used, runner = self._allocated() - before, self._runner
            runner.warm_up(min(config.max_tokens, self.max_model_len, 64))
            num_pages = min(
                on_all_ranks(lambda: config.num_pages or default_pages(runner, config, self.max_model_len, used))
            )
            on_all_ranks(lambda: attention.allocate(num_pages, self._scales(tp_group)))
            if device.type == "cuda" and not config.enforce_eager:
                runner.capture(config.max_tokens, config.speculation.tokens if config.speculation else 0)
        return runner, num_pages

    def _allow_images(self) -> ImageReader | str:
        config, checkpoint = self.config, self.checkpoint
        if config.images.size and not (self.family and self.family.grid_rope):
            raise UnsupportedError(
                f"mm_processor_kwargs is not supported for {checkpoint.name}, only for Qwen's images"
            )
        if not checkpoint.has_tower:
            return "only unquantised Qwen2.5-VL, Qwen3-VL and Gemma-3 with a vision tower do"
        if not config.images.limit:
            return "limit_mm_per_prompt or language_model_only has turned them off"
        spec = tower_spec(checkpoint.config, self.dtype, config.device)
        try:
            self._tower_attention = self.attention.allow_images(spec, span_rules(checkpoint, self.dtype))
        except (BackendUnavailableError, NoBackendError, UnsupportedError) as error:  # text may still run
            logging.getLogger("attnlib").warning("%s will take no images: %s", checkpoint.name, error)
            return str(error)
        return ImageReader(checkpoint.config, checkpoint.image_processor, config.images, self.dtype, self.max_model_len)

    def _build(self, tp_group: TPGroup | None) -> None:
        config, checkpoint = self.config, self.checkpoint
        self.attention.build(config.max_seqs, config.max_tokens, self.max_model_len)
        host = torch.device("cpu")  # the native decoder then copies only its shard to the device
        if config.dummy_weights:
            source = checkpoint.random_model(self.dtype, host if tp_group else config.device, config.seed or 0)
        else:
            source = checkpoint.model(self.dtype, host if self.family else config.device)
        model: Model = HFModel(source, self.dtype)
        if self.family:
            load = weights.WeightLoader(
                source.config.get_text_config(), self.family, self.attention.layers[0], tp_group
            )
            with checkpoint.reading("weights"):  # they may not fit on the device
                model = Decoder(source, load, self.max_model_len)
        self._runner = ModelRunner(model, self.attention, checkpoint.text_config.vocab_size, config.max_seqs, tp_group)
        if self._tower_attention and not (tp_group and tp_group.rank):  # rank 0 sends the features to the others
            with checkpoint.reading("vision tower"):
                self._runner.encoder = ImageEncoder(Tower(source.model, config.device, self._tower_attention))

    def _scales(self, tp_group: TPGroup | None) -> Scales:
        if self.kv_dtype is None or self.config.dummy_weights:
            return {}
        return {
            layer: {name: weights.shard(values, len(values), tp_group) for name, values in scales.items()}
            for layer, scales in self.checkpoint.kv_scales().items()
        }

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.config.device) if self.config.device.type == "cuda" else 0
