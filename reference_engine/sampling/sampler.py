"""From logits, `[rows, vocabulary]`, to tokens. Nothing here waits for the device."""

import math

import numpy as np
import torch
from torch import Tensor

from attnlib.reference_engine.kernels import Kernels
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.sampling.token_counts import TokenCounts
from attnlib.reference_engine.scheduling.sequence import Sequence
from attnlib.reference_engine.transfer import upload


def sample(
    kernels: Kernels,
    logits: Tensor,
    sequences: list[Sequence],
    masks: dict[int, bytes],
    out: Tensor,
    counts: TokenCounts,
    depths: list[int] | None = None,
) -> None:
    """Sample one token per row into `out`, in vLLM's order: bias, penalties, temperature, min-p, top-k, top-p.

    `masks` holds a bit for each allowed token of the guided rows. A row whose logits are not finite gives -1.
    `depths` has how far into its sequence's draft each row lies.
    """
    params = [sequence.params for sequence in sequences]
    too_short = [row for row, each in enumerate(sequences) if len(each.output.token_ids) < each.params.min_tokens]
    penalised = [row for row, each in enumerate(sequences) if each.penalised]
    filtered = [r for r, p in enumerate(params) if (p.top_k > 1 or p.top_p < 1 or p.min_p) and not p.greedy]
    biases = {row: each.logit_bias for row, each in enumerate(sequences) if each.logit_bias}
    if too_short or penalised or filtered or masks or biases:
        logits, size = logits.to(torch.float32, copy=True).contiguous(), logits.shape[1]
        if biases:
            offsets = np.concatenate([np.asarray(ids) + row * size for row, (ids, _) in biases.items()])
            added = np.concatenate([values for _, values in biases.values()])
            logits.view(-1).index_add_(0, upload(offsets, logits.device), upload(added, logits.device))
        if penalised:
            slots = counts.update([sequences[row] for row in penalised], logits)
            penalties = [(row, slot, *_penalties(params[row])) for row, slot in zip(penalised, slots, strict=True)]
            kernels.penalize(logits, counts.table, np.array(penalties, np.float32))
        if banned := [row * size + token for row in too_short for token in sequences[row].end_tokens]:
            logits.view(-1).index_fill_(0, upload(banned, logits.device), -torch.inf)
        if masks:
            _apply_grammar_masks(logits, masks)
        if filtered:
            kernels.truncate(logits, np.array([(row, *_filters(params[row], size)) for row in filtered], np.float32))
    temperatures = [0.0 if each.greedy or each.top_k == 1 else each.temperature for each in params]
    seeds = map(Sequence.seed, sequences, depths or [0] * len(sequences))
    kernels.sample(logits, temperatures, list(seeds), out)


def _apply_grammar_masks(logits: Tensor, masks: dict[int, bytes]) -> None:
    rows, device = upload(list(masks), logits.device), logits.device
    packed = upload([np.frombuffer(mask, np.uint8) for mask in masks.values()], device)
    bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=device) & 1
    logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _penalties(params: SamplingParams) -> tuple[float, float, float]:
    return params.repetition_penalty, params.presence_penalty, params.frequency_penalty


def _filters(params: SamplingParams, size: int) -> tuple[float, float, int, float]:
    """As `Kernels.truncate` takes them."""
    margin = -params.temperature * math.log(params.min_p) if params.min_p else math.inf
    return params.temperature, margin, params.top_k if 0 < params.top_k < size else size, params.top_p
