"""From settings to a runner, in two parts: all that can be refused is settled before any weights load."""

import torch

from attnlib import UnsupportedError
from attnlib.reference_engine.config import Settings
from attnlib.reference_engine.distributed import Ranks
from attnlib.reference_engine.execution import memory_profile
from attnlib.reference_engine.execution.attention import PagedAttention
from attnlib.reference_engine.execution.model_runner import Runner
from attnlib.reference_engine.models import families, weights
from attnlib.reference_engine.models.base import Model
from attnlib.reference_engine.models.checkpoint import Checkpoint, Scales
from attnlib.reference_engine.models.hf_model import HFModel
from attnlib.reference_engine.models.layer_specs import context_length, layer_specs


class Blueprint:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.checkpoint = checkpoint = Checkpoint(settings.model, settings.trust_remote_code)
        self.dtype = settings.dtype or checkpoint.usual_dtype(settings.device)
        layers = layer_specs(
            checkpoint, self.dtype, kv_dtype=settings.kv_dtype, device=settings.device, page_size=settings.page_size
        )
        self.family = families.native_family(checkpoint.config, settings.trust_remote_code)
        if settings.ranks > 1 and not self.family:
            raise UnsupportedError(
                f"tensor_parallel_size={settings.ranks} needs an unquantised model of the families "
                f"{', '.join(families.FAMILIES)}, and {checkpoint.name} ({checkpoint.config.model_type}) is not one"
            )
        self.max_model_len = context_length(checkpoint, settings.max_model_len)
        self.attention = PagedAttention([weights.shard_spec(spec, settings.ranks) for spec in layers], settings.backend)

    def load(self, ranks: Ranks | None) -> tuple[Runner, int]:
        """The runner, and how many pages it has in each layer. All ranks call this together."""
        settings, attention, device = self.settings, self.attention, self.settings.device
        agreed = ranks.gather if ranks else lambda work: [work()]
        with torch.accelerator.device_index(device.index):
            choices = agreed(
                lambda: f"{', '.join(x.name for x in attention.backends.values())} on pages of {attention.page_size}"
            )
            if len(set(choices)) > 1:
                raise UnsupportedError(f"the ranks chose different backends ({'; '.join(choices)}); force one")
            before = self._allocated()
            agreed(lambda: self._build(ranks))
            held, runner = self._allocated() - before, self._runner
            runner.warm_up(min(settings.max_tokens, self.max_model_len, 64))
            num_pages = min(
                agreed(
                    lambda: (
                        settings.num_pages or memory_profile.default_pages(runner, settings, self.max_model_len, held)
                    )
                )
            )
            agreed(lambda: attention.allocate(num_pages, self._scales(ranks)))
            if device.type == "cuda" and not settings.eager:
                runner.capture(settings.max_tokens)
        return runner, num_pages

    def _build(self, ranks: Ranks | None) -> None:
        settings, checkpoint = self.settings, self.checkpoint
        self.attention.build(settings.max_seqs, settings.max_tokens, self.max_model_len)
        host = torch.device("cpu")  # from there, the native decoder takes only what it needs
        if settings.dummy:
            source = checkpoint.random_model(self.dtype, host if ranks else settings.device, settings.seed or 0)
        else:
            source = checkpoint.model(self.dtype, host if self.family else settings.device)
        model: Model = HFModel(source, self.dtype)
        if self.family:
            with checkpoint.reading("weights"):  # they may not fit on the device
                model = weights.fuse(source, self.family, self.attention.layers[0], self.max_model_len, ranks)
        self._runner = Runner(model, self.attention, checkpoint.text_config.vocab_size, settings.max_seqs, ranks)

    def _scales(self, ranks: Ranks | None) -> Scales:
        if self.settings.kv_dtype is None or self.settings.dummy:
            return {}
        return {
            layer: {name: weights.shard(values, len(values), ranks) for name, values in scales.items()}
            for layer, scales in self.checkpoint.kv_scales().items()
        }

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.settings.device) if self.settings.device.type == "cuda" else 0
