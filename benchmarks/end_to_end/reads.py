"""The bytes that decoding must read. A card's bandwidth over them is the limit of any engine's rate."""

from collections import Counter
from typing import Any, NamedTuple

from attnlib import Spec


class Reads(NamedTuple):
    dense: int
    """The bytes of the weights that every step reads."""
    routed: int
    """Those of the routed experts."""
    chosen: float
    """The share of them that one token takes."""
    layers: list[Spec]

    @classmethod
    def of(cls, model: Any, layers: list[Spec]) -> "Reads":
        """`model` is transformers', and may be on the meta device."""
        embedding, config = model.get_input_embeddings().weight, model.config.get_text_config()
        weights = {*model.get_decoder().parameters()} - {embedding} | {model.get_output_embeddings().weight}
        stacks = [each for name, each in model.named_parameters() if ".experts." in name and each.dim() == 3]
        routed, size = sum(each.numel() for each in stacks), layers[0].dtype.itemsize
        chosen = getattr(config, "num_experts_per_tok", 1) / len(stacks[0]) if stacks else 0.0
        return cls(size * (sum(each.numel() for each in weights) - routed), size * routed, chosen, layers)

    def total(self, prompt_lens: list[int], output_lens: list[int], shared: int = 0) -> float:
        """If all requests decode together, and routing is uniform. A step reads their `shared` first keys once."""
        total, layers = 0.0, Counter(self.layers)
        for step in range(1, max(output_lens)):  # the first token comes with the prompt
            lengths = [prompt + step for prompt, output in zip(prompt_lens, output_lens, strict=True) if output > step]
            total += self.dense + self.routed * (1 - (1 - self.chosen) ** len(lengths))
            for spec, count in layers.items():
                window = spec.sliding_window
                keys = sum(min(n - shared, window or n) for n in lengths) + (0 if window else shared)
                width = spec.num_kv_heads * spec.head_dim * (1 if spec.latent else 2)
                total += count * keys * width * spec.kv_dtype.itemsize
        return total
