"""From logits, `[rows, vocabulary]` in float32, to tokens and their log-probabilities."""

import torch
from torch import Tensor

from attnlib.reference_engine.outputs import Logprob, Logprobs
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.sequence import Sequence


def sample(logits: Tensor, sequences: list[Sequence], generator: torch.Generator) -> list[int]:
    """One token per row, in vLLM's order: penalties, temperature, min-p, top-k, top-p."""
    logits = logits.clone()
    for row, sequence in enumerate(sequences):
        _penalise(logits[row], sequence)
    tokens = logits.argmax(dim=1)
    if rows := [row for row, sequence in enumerate(sequences) if not sequence.params.greedy]:
        weights = _weights(logits[rows], [sequences[row].params for row in rows])
        # The first of several exponential clocks to ring is a draw in proportion to their rates.
        clocks = torch.empty_like(weights).exponential_(generator=generator)
        for i, row in enumerate(rows):
            if sequences[row].generator is not None:
                clocks[i].exponential_(generator=sequences[row].generator)
        tokens[rows] = (weights / clocks.clamp_(min=1e-30)).argmax(dim=1)
    return tokens.tolist()


def score(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprobs]:
    """Each row's token, and its likeliest `alternatives`; -1 is all of them."""
    logprobs = logits.log_softmax(dim=1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = (logprobs > own).sum(dim=1) + 1
    best = logprobs.topk(logits.shape[1] if alternatives < 0 else alternatives)
    columns = tokens, own[:, 0].tolist(), ranks.tolist(), best.indices.tolist(), best.values.tolist()
    return [
        {token: Logprob(value, rank)} | {ids[i]: Logprob(each, i + 1) for i, each in enumerate(values)}
        for token, value, rank, ids, values in zip(*columns, strict=True)
    ]


def _penalise(logits: Tensor, sequence: Sequence) -> None:
    params = sequence.params
    if (penalty := params.repetition_penalty) != 1:
        seen = torch.tensor(list(set(sequence.tokens)), device=logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (params.presence_penalty or params.frequency_penalty) and sequence.output.token_ids:
        written, counts = (
            x.to(logits.device) for x in torch.tensor(sequence.output.token_ids).unique(return_counts=True)
        )
        logits[written] -= params.presence_penalty + params.frequency_penalty * counts
    if banned := sequence.banned:
        logits[list(banned)] = -torch.inf


def _weights(logits: Tensor, params: list[SamplingParams]) -> Tensor:
    """Probabilities up to a factor: 1 for the likeliest token, and 0 for those that a filter drops."""
    vocab_size = logits.shape[1]
    settings = [(p.temperature, p.min_p, p.top_p, p.top_k if 0 < p.top_k < vocab_size else vocab_size) for p in params]
    temperature, min_p, top_p, top_k = logits.new_tensor(settings).T[:, :, None]
    weights: Tensor = ((logits - logits.amax(dim=1, keepdim=True)) / temperature).exp_()
    weights.masked_fill_(weights < min_p, 0)
    if all(p.top_p == 1 and p.top_k <= 0 for p in params):
        return weights
    # Stable, so that top_k=1 breaks a tie as greedy decoding does.
    order = logits.argsort(dim=1, descending=True, stable=True)
    ranked = weights.gather(1, order).masked_fill_(torch.arange(vocab_size, device=logits.device) >= top_k, 0)
    mass = ranked.cumsum(dim=1)
    ranked[:, 1:].masked_fill_((mass[:, :-1] >= top_p * mass[:, -1:]) & (top_p < 1), 0)
    return weights.scatter_(1, order, ranked)
