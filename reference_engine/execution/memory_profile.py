"""The default size of the KV cache, from the memory that the model and its largest step leave."""

import torch

from attnlib import InvalidInputError
from attnlib.reference_engine.config import EngineConfig
from attnlib.reference_engine.execution.model_runner import ModelRunner
from attnlib.reference_engine.scheduling.scheduler import MAX_SCORED
from attnlib.reference_engine.text import images

_CPU_POOL_BYTES = 2**30
_SAMPLER_BYTES = 48  # for each logit of a step; ranking all log-probabilities holds values, int64 indices and scratch


def default_pages(runner: ModelRunner, config: EngineConfig, max_model_len: int, model_bytes: int) -> int:
    """`model_bytes` is the GPU memory of the weights and workspaces."""
    page_bytes, longest = runner.attention.page_bytes, -(-max_model_len // runner.attention.page_size)
    if runner.device.type != "cuda":
        return max(_CPU_POOL_BYTES // page_bytes, longest)
    rows, utilization = min(config.max_seqs + MAX_SCORED, config.max_tokens), config.memory_utilization
    torch.cuda.reset_peak_memory_stats(runner.device)
    before = torch.cuda.memory_allocated(runner.device)
    runner.dummy_run(config.max_tokens, rows)
    forward = torch.cuda.max_memory_allocated(runner.device) - before
    graphs = 0 if config.enforce_eager else forward  # they keep their memory between steps
    tower = runner.encoder.tower.peak_bytes(min(max_model_len, images.MAX_TOKENS)) if runner.encoder else 0
    step = max(forward + tower, _SAMPLER_BYTES * rows * runner.vocab_size) + graphs
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(runner.device)
    # The fraction is of the whole card, but other engines and processes may already hold some of it.
    spare = int(min(utilization * total - model_bytes, utilization * free)) - step
    if spare < page_bytes:
        raise InvalidInputError(
            f"gpu_memory_utilization={utilization} leaves no room for a KV cache: the model holds "
            f"{model_bytes / 2**30:.1f} GiB, a step needs {step / 2**30:.1f}, and {free / 2**30:.1f} of "
            f"{total / 2**30:.1f} are free; raise it, or lower max_num_batched_tokens or max_num_seqs"
        )
    return min(spare // page_bytes, config.max_seqs * longest)
