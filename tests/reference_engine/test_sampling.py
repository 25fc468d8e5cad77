"""Drawing tokens from known logits."""

import math

import pytest
import torch

import attnlib
from attnlib.reference_engine import SamplingParams
from attnlib.reference_engine.kernels import Kernels
from attnlib.reference_engine.sampling import sampler
from attnlib.reference_engine.sampling.token_counts import TokenCounts
from tests.reference_engine import models
from tests.reference_engine.models import refused, sequence

PROBABILITIES = [0.1, 0.4, 0.05, 0.3, 0.15]
FILTERS = [
    ({}, PROBABILITIES),
    ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
    ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
    ({"top_k": 2}, [0, 4, 0, 3, 0]),
    ({"top_k": 99}, PROBABILITIES),
    ({"top_p": 0.8}, [0, 4, 0, 3, 1.5]),
    ({"top_p": 1e-60}, [0, 1, 0, 0, 0]),
    ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),  # top-p is of what top-k leaves
    ({"min_p": 0.2}, [1, 4, 0, 3, 1.5]),
    ({"min_p": 1}, [0, 1, 0, 0, 0]),
]


def frequencies(sequences, draws=3000):
    for i, each in enumerate(sequences):
        each.random.seed(i)
    logits = torch.tensor(PROBABILITIES).log().expand(draws * len(sequences), -1)
    tokens = torch.empty(len(logits), dtype=torch.int64)
    sampler.sample(Kernels(), logits, sequences * draws, {}, tokens, TokenCounts())
    return [(column.bincount(minlength=5) / draws).tolist() for column in tokens.view(draws, -1).T]


def assert_follows(found, weights):
    assert found == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)
    assert [share == 0 for share in found] == [weight == 0 for weight in weights]


def test_each_row_of_a_batch_follows_its_own_filters():
    for found, (_, weights) in zip(frequencies([sequence([0], **each) for each, _ in FILTERS]), FILTERS, strict=True):
        assert_follows(found, weights)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"presence_penalty": math.log(2)}, [0.1, 0.2, 0.05, 0.15, 0.15]),
        ({"frequency_penalty": math.log(2)}, [0.1, 0.1, 0.05, 0.15, 0.15]),
        ({"repetition_penalty": 2}, [0.01, 0.16, 0.05, 0.09, 0.15]),  # the only one that counts the prompt
    ],
)
def test_penalties(options, weights):
    written = sequence([0], **options)
    for token in (1, 3, 1):
        written.append(token)
    assert_follows(frequencies([written])[0], weights)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("temperature", -1),
        ("temperature", math.nan),
        ("top_k", 0.5),
        ("top_p", 0),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("seed", 2**70),
        ("stop", ""),
        ("stop", [3]),
        ("stop_token_ids", 3),
        ("logprobs", True),
        ("ignore_eos", "yes"),
        ("guided_regex", 3),
        ("guided_json", "{"),
        ("structured_outputs", object()),
    ],
)
def test_a_bad_or_unsupported_parameter_is_named(name, value):
    with refused(name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_defaults_and_every_sampling_option_work_on_the_device(checkpoint, device):
    # On a GPU the pool is measured from free memory, and stops at what four sequences can fill.
    pages = {"cpu": 64, "cuda": None}[device]
    llm = models.load(checkpoint("llama"), device=device, load_format="dummy", num_pages=pages, max_num_seqs=4)
    assert llm.num_pages == (pages or 4 * 512 // llm.page_size)
    assert llm.dtype == attnlib.Spec(1, 1, device=device).dtype
    filters = {"top_k": 50, "top_p": 0.9, "min_p": 0.01, "min_tokens": 6, "stop_token_ids": [7]}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    params = SamplingParams(n=2, seed=3, max_tokens=6, logprobs=2, prompt_logprobs=1, **filters, **penalties)
    first, again = (llm.generate(models.prompts(9), params, use_tqdm=False)[0] for _ in range(2))
    assert [len(output.token_ids) for output in first.outputs] == [6, 6]
    assert [output.token_ids for output in first.outputs] == [output.token_ids for output in again.outputs]
    assert first.outputs[0].token_ids != first.outputs[1].token_ids
