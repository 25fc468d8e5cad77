"""Penalties and filters over a vocabulary of several blocks, against transformers' own."""

import gc
import weakref

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from attnlib.reference_engine.kernels import Kernels
from attnlib.reference_engine.sampling import sampler
from attnlib.reference_engine.sampling.token_counts import TokenCounts
from tests.reference_engine.models import DEVICE, normal, sequence

SIZE = 151936 if DEVICE.type == "cuda" else 9000
FILTERS = [
    {"top_k": 40},
    {"top_k": 5000},  # more than there are maxima
    {"top_p": 0.9, "temperature": 0.5},
    {"top_p": 0.9, "temperature": 9.0},  # so flat that the maxima hold too little
    {"top_p": 1e-9},
    {},
    {"min_p": 0.01, "temperature": 0.7},
    {"min_p": 0.001, "top_k": 40, "top_p": 0.9},
]


@pytest.fixture(params=["fused", "plain"])
def processed(request, kernels, monkeypatch):
    """The logits from which the sampler would draw."""
    each, drawn_from, counts = kernels if request.param == "fused" else Kernels(), [], TokenCounts()
    monkeypatch.setattr(each, "sample", lambda logits, *_: drawn_from.append(logits))
    return lambda logits, sequences: sampler.sample(each, logits, sequences, {}, None, counts) or drawn_from.pop().cpu()


def test_filters_keep_what_transformers_keeps(processed):
    logits = 3 * normal(len(FILTERS), SIZE) - 12  # the floors have either sign
    logits[:, 1::7], logits[::2] = -torch.inf, logits[::2] + 12
    sequences = [sequence([0], **each) for each in FILTERS]
    for row, found, each in zip(logits.cpu(), processed(logits, sequences), sequences, strict=True):
        params, scores = each.params, row[None].double() / each.params.temperature
        scores = TopKLogitsWarper(params.top_k or SIZE)(None, MinPLogitsWarper(params.min_p)(None, scores))
        # A sum in float32 may end a little to either side of p.
        fewest, most = (TopPLogitsWarper(min(params.top_p * x, 1))(None, scores)[0] for x in (1 - 1e-4, 1 + 1e-4))
        kept = found.isfinite()
        assert (fewest.isfinite() <= kept).all()
        assert (kept <= most.isfinite()).all()
        assert found[kept].equal(row[kept])


def test_ties_stay_and_so_do_values_that_are_not_finite(processed):
    logits = torch.full((4, SIZE), -1.0, device=DEVICE)
    logits[:, [5, 4101, 8000]], logits[1, 9], logits[2, 9], logits[3] = 20, torch.nan, torch.inf, -torch.inf
    found = processed(logits, [sequence([0], top_k=2, top_p=0.5)] * 4)
    assert found[0].isfinite().nonzero().flatten().tolist() == [5, 4101, 8000]
    assert found[1, 9].isnan()
    assert found[2, 9] == torch.inf
    assert not found[3].isfinite().any()


def test_counts_follow_sequences_that_join_pause_and_leave(processed):
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.25, "frequency_penalty": 0.5, "max_tokens": 99}
    sequences = [sequence([i, 4100, 4100, SIZE - 1], **penalties) for i in range(4)]
    for step, running in enumerate([[0], [1, 0], [0, 2], [2, 1], [3, 0, 1], [1, 3], [1, 3]]):
        batch, logits = [sequences[i] for i in running], normal(len(running), SIZE)
        for row, found, each in zip(logits.cpu(), processed(logits, batch), batch, strict=True):
            written = torch.tensor(each.output.token_ids, dtype=torch.int64).bincount(minlength=SIZE)
            expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([each.tokens]), row[None])[0]
            torch.testing.assert_close(found, expected - 0.25 * (written > 0) - 0.5 * written)
            for token in (4100, 10 + step):
                each.append(token)


def test_the_counts_keep_no_sequence_alive():
    counts, ended = TokenCounts(), sequence([1], repetition_penalty=2)
    counts.update([ended], torch.zeros(1, 4))
    ended = weakref.ref(ended)
    gc.collect()
    assert ended() is None
