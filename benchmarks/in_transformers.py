"""transformers' models through attnlib and through transformers' own attention, with random weights.

python -m attnlib.benchmarks.in_transformers          # for a GPU
python -m attnlib.benchmarks.in_transformers --small  # two layers and short inputs, which a CPU can run
"""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnlib.benchmarks.kernels.timing import synchronize
from attnlib.hardware import hardware_of, resolve_device
from attnlib.integrations.transformers import register

_QWEN3_0_6B = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
_SMALL = {"vocab_size": 1000, "intermediate_size": 256, "num_hidden_layers": 2}
_NEW_TOKENS = 24


class _Case(NamedTuple):
    name: str
    model: Any
    run: Callable[[], Tensor]
    """Gives the first logits, which no choice of a token has affected."""
    rounds: int = 5
    baseline: str = "sdpa"


def _cases(device: torch.device, longest: int, small: bool) -> Iterator[_Case]:
    transformers, shrink = import_module("transformers"), 32 if small else 1

    def build(kind: Any, family: str, **settings: Any) -> Any:
        config = transformers.AutoConfig.for_model(family, **settings | (_SMALL if small else {}))
        with device:
            return kind.from_config(config, dtype=hardware_of(device).usual_dtype, attn_implementation="eager").eval()

    model = build(transformers.AutoModelForCausalLM, "qwen3", **_QWEN3_0_6B)
    for rows, tokens in ((1, 512 // shrink), (16, 512 // shrink), (8, longest // shrink)):
        ids = torch.randint(3, 1000, (rows, tokens), device=device)
        real = torch.arange(tokens) >= torch.arange(rows)[:, None] * tokens // (2 * rows)  # up to half is padding
        name = f"Qwen3-0.6B, generate, {rows} x {tokens:,} in{' (left-padded)' * (rows > 1)}, {_NEW_TOKENS} out"
        yield _Case(name, model, partial(_generate, model, ids, real.to(device, torch.long)))

    model = build(transformers.AutoModelForImageClassification, "vit", num_labels=1000)  # the defaults are ViT-base's
    for images in (1, 64 // shrink):
        pixels = torch.randn(images, 3, 224, 224, dtype=model.dtype, device=device)
        yield _Case(
            f"ViT-base, forward, a batch of {images}", model, partial(_forward, model, pixels), 5 if small else 50
        )

    # The defaults are Gemma-2-2B's. transformers' `sdpa` has no soft-cap.
    model = build(transformers.AutoModelForCausalLM, "gemma2")
    ids = torch.randint(3, 1000, (1, longest // shrink), device=device)
    run = partial(_forward, model, ids, use_cache=False, logits_to_keep=16)
    yield _Case(f"Gemma-2-2B, forward, {ids.numel():,} tokens", model, run, baseline="eager")


def _generate(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    result = model.generate(ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
    first: Tensor = result.logits[0]
    return first


def _forward(model: Any, inputs: Tensor, **options: Any) -> Tensor:
    logits: Tensor = model(inputs, **options).logits
    return logits


def _measure(case: _Case, device: torch.device) -> str:
    """Wall time, since the host's share is much of the question. The two take turns, so that drift affects both."""
    names, on_gpu = (case.baseline, "attnlib"), device.type == "cuda"
    logits, peaks, times = [], [], {name: list[float]() for name in names}
    for name in names:  # this also compiles the kernels
        case.model.set_attn_implementation(name)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device) if on_gpu else 0
        logits.append(case.run().float())
        peaks.append(f"{(torch.cuda.max_memory_allocated(device) - before) / 2**30:.2f}" if on_gpu else "-")
    for _ in range(case.rounds):
        for name, samples in times.items():
            case.model.set_attn_implementation(name)
            synchronize(device)
            start = perf_counter()
            case.run()
            synchronize(device)
            samples.append((perf_counter() - start) * 1e3)
    (theirs, ours), difference = map(median, times.values()), (logits[1] - logits[0]).norm() / logits[0].norm()
    figures = f"{theirs:,.1f} | {ours:,.1f} | {theirs / ours:.2f} | {'; '.join(peaks)} | {difference:.1e}"
    return f"| {case.name} | {case.baseline} | {figures} |"


@torch.no_grad()
def compare(tokens: int = 8192, *, small: bool = False) -> None:
    register()
    torch.manual_seed(0)
    device = resolve_device(None)
    print(f"{hardware_of(device)}, torch {torch.__version__}, transformers {import_module('transformers').__version__}")
    print("\n| Case | Baseline | Its ms | attnlib's ms | Speed-up | Peak GiB of each | Relative difference of logits |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for case in _cases(device, tokens, small):
        print(_measure(case, device), flush=True)


if __name__ == "__main__":
    parser = ArgumentParser(description="Time transformers' models through attnlib and through their own attention.")
    parser.add_argument("--small", action="store_true", help="two layers and short inputs, which a CPU can run")
    compare(small=parser.parse_args().small)
