"""A forward pass of Gemma-2-2B's shape over 8,192 tokens on a GPU, through attnlib and through eager attention.

python -m attnlib.benchmarks.in_transformers
"""

from importlib import import_module

import torch

from attnlib.benchmarks.kernels.timing import time_eager
from attnlib.integrations.transformers import register


@torch.no_grad()
def compare(tokens: int = 8192) -> None:
    register()
    transformers, device = import_module("transformers"), torch.device("cuda")
    with device:  # the config's defaults are Gemma-2-2B's
        model = transformers.AutoModelForCausalLM.from_config(transformers.Gemma2Config(), dtype=torch.bfloat16).eval()
        ids = torch.randint(3, 10_000, (1, tokens))
    weights, logits = torch.cuda.memory_allocated(), []

    def forward() -> torch.Tensor:
        rows: torch.Tensor = model(ids, use_cache=False, logits_to_keep=16).logits
        return rows

    for name in ("eager", "attnlib"):
        model.set_attn_implementation(name)
        torch.cuda.reset_peak_memory_stats()
        logits.append(forward().float())
        gib = (torch.cuda.max_memory_allocated() - weights) / 2**30
        ms = time_eager(forward, device, budget_ms=1500).us / 1e3
        print(f"{name}: {ms:.1f} ms, {gib:.2f} GiB beyond the weights")
    print(f"relative difference of the logits: {(logits[1] - logits[0]).norm() / logits[0].norm():.4f}")


if __name__ == "__main__":
    compare()
