"""From logits, `[rows, vocabulary]`, to tokens. Nothing here waits for the device."""

import numpy as np
import torch
from torch import Tensor

from attnlib.reference_engine.kernels import Kernels
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.scheduling.sequence import Sequence
from attnlib.reference_engine.transfer import upload


def sample(kernels: Kernels, logits: Tensor, sequences: list[Sequence], masks: dict[int, bytes], out: Tensor) -> None:
    """Sample one token per row into `out`, in vLLM's order: bias, penalties, temperature, min-p, top-k, top-p.

    `masks` holds a bit for each allowed token of the guided rows. A row whose logits are not finite gives -1.
    """
    params = [sequence.params for sequence in sequences]
    too_short = [row for row, each in enumerate(sequences) if len(each.output.token_ids) < each.params.min_tokens]
    penalised = [
        r for r, p in enumerate(params) if p.repetition_penalty != 1 or p.presence_penalty or p.frequency_penalty
    ]
    filtered = [r for r, p in enumerate(params) if (p.top_k > 1 or p.top_p < 1 or p.min_p) and not p.greedy]
    biases = {row: each.logit_bias for row, each in enumerate(sequences) if each.logit_bias}
    if too_short or penalised or filtered or masks or biases:
        logits, size = logits.to(torch.float32, copy=True), logits.shape[1]
        if biases:
            offsets = np.concatenate([np.asarray(ids) + row * size for row, (ids, _) in biases.items()])
            added = np.concatenate([values for _, values in biases.values()])
            logits.view(-1).index_add_(0, upload(offsets, logits.device), upload(added, logits.device))
        if penalised:
            _apply_penalties(logits, penalised, [sequences[row] for row in penalised])
        if banned := [row * size + token for row in too_short for token in sequences[row].end_tokens]:
            logits.view(-1).index_fill_(0, upload(banned, logits.device), -torch.inf)
        if masks:
            _apply_grammar_masks(logits, masks)
        if filtered:
            rows = upload(filtered, logits.device)
            logits[rows] = _apply_filters(logits[rows], [params[row] for row in filtered])
    temperatures = [0.0 if each.greedy or each.top_k == 1 else each.temperature for each in params]
    kernels.sample(logits, temperatures, [sequence.random.getrandbits(53) for sequence in sequences], out)


def _apply_penalties(logits: Tensor, rows: list[int], sequences: list[Sequence]) -> None:
    flat, size = logits.view(-1), logits.shape[1]
    settings = [(s.params.repetition_penalty, s.params.presence_penalty, s.params.frequency_penalty) for s in sequences]
    repetition, presence, frequency = upload(np.array(settings, np.float32).T.copy(), logits.device)

    def occurrences(starts: list[int]) -> Tensor:
        """For each sequence's tokens from its `start` on: their offsets in `flat`, and that sequence's index."""
        offsets = [
            np.array(s.tokens[start:], np.int64) + row * size
            for row, s, start in zip(rows, sequences, starts, strict=True)
        ]
        owners = np.arange(len(rows)).repeat([len(each) for each in offsets])
        return upload([np.concatenate(offsets), owners], logits.device)

    # Indexed assignment penalises a repeated token once. Only `index_add_` counts each occurrence.
    seen, owners = occurrences([0 if s.params.repetition_penalty != 1 else len(s.tokens) for s in sequences])
    values, factors = flat[seen], repetition[owners]
    flat[seen] = torch.where(values > 0, values / factors, values * factors)
    written, owners = occurrences([len(s.request.prompt_token_ids) for s in sequences])
    flat[written] = flat[written] - presence[owners]
    flat.index_add_(0, written, frequency[owners], alpha=-1)


def _apply_grammar_masks(logits: Tensor, masks: dict[int, bytes]) -> None:
    rows, device = upload(list(masks), logits.device), logits.device
    packed = upload([np.frombuffer(mask, np.uint8) for mask in masks.values()], device)
    bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=device) & 1
    logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _apply_filters(logits: Tensor, params: list[SamplingParams]) -> Tensor:
    """Drop what min-p, top-k and top-p leave out. A token that ties with the last one kept stays too."""
    size = logits.shape[1]
    counts = [each.top_k if 0 < each.top_k < size else size for each in params]
    settings = [(each.temperature, each.min_p, each.top_p, count) for each, count in zip(params, counts, strict=True)]
    temperature, min_p, top_p, top_k = upload(np.array(settings, np.float32), logits.device).T[:, :, None]
    ranked = logits.topk(max(counts)).values if max(counts) < size else logits.sort(descending=True).values
    probs = ((ranked - ranked[:, :1]) / temperature).exp_()
    kept = (probs >= min_p) & (torch.arange(ranked.shape[1], device=logits.device) < top_k)
    mass = probs.mul_(kept).cumsum(dim=1)
    kept[:, 1:] &= (mass[:, :-1] < top_p * mass[:, -1:]) | (top_p == 1)
    threshold = ranked.gather(1, (kept.sum(dim=1, keepdim=True) - 1).clamp_(min=0))
    return logits.masked_fill_(logits < threshold, -torch.inf)
