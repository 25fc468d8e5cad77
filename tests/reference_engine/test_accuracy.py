"""16-bit runs against float32, position by position. Each GPU test has a CPU twin that shares its body."""

import pytest
import torch

import attnlib
from attnlib.reference_engine import LLM
from tests.backends.subjects import OURS
from tests.reference_engine import models

PYTHIA = "EleutherAI/pythia-14m"
PASSAGES = [
    "The capital of France is",
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n",
    "The river rises in the hills north of the town, and for most of the year it is shallow enough to wade. In spring, "
    "when the snow melts, it fills the whole valley, and the farmers move their sheep to higher ground. The old bridge "
    "was carried away twice before anyone thought of building it from stone. Its three arches still stand, although "
    "the road now crosses a mile downstream, where the banks are firmer and the water is slow.",
    "Attention compares each query with every key, turns the scores into weights, and averages the values. A cache "
    "keeps the keys and values of earlier tokens, so that each new token costs one row of work rather than a square.",
    "Dear Sir or Madam,\n\nI am writing about the invoice of 3 March, which lists twelve chairs, but we ordered ten.",
    "To make the soup, chop two onions and fry them gently in butter. Add the carrots, a litre of stock and some salt.",
]
RATIO = 1.5
"""The bound on our RMS error against float32, as a multiple of that of transformers' own 16-bit run."""


def run_and_record(llm, prompts, max_tokens):
    """Generate, and keep the logits of every position as the engine's steps computed them."""
    run, found, kinds = llm.engine.runner.run, {}, set()

    def recording(chunks):
        logits = run(chunks)
        rows = [(chunk, chunk.end - 1) for chunk in chunks if chunk.samples]
        rows += [(chunk, position) for chunk in chunks for position in chunk.scored]
        for (chunk, position), row in zip(rows, logits.float().cpu(), strict=True):
            found[chunk.sequence.request.request_id, position] = row
        step = {"decode" if c.end - c.start == 1 else "chunk" if c.start else "prefill" for c in chunks}
        kinds.update(step, ["mixed"] if "decode" in step and len(step) > 1 else [])
        return logits

    llm.engine.runner.run = recording
    results = llm.generate(prompts, models.greedy(max_tokens, ignore_eos=True, prompt_logprobs=0), use_tqdm=False)
    assert kinds == {"prefill", "chunk", "decode", "mixed"}
    places = [(r.request_id, i) for r in results for i in range(len(r.prompt_token_ids) + max_tokens - 1)]
    return results, torch.stack([found[place] for place in places])


def errors(llm, name, results, logits):
    """Our RMS error against float32, and that of transformers in our dtype on our device."""
    attention = "eager" if any(spec.soft_cap for spec in llm.backends) else "sdpa"  # which drops a soft-cap
    judges = models.judge(name).to(llm.device), models.judge(name, llm.dtype, attention).to(llm.device)
    exact, theirs = (torch.cat([models.forced_logits(judge, result) for result in results]) for judge in judges)
    return [(each - exact).square().mean().sqrt().item() for each in (logits, theirs)]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("device", "backend", "dtype"),
    [
        ("cpu", "torch", "float16"),
        pytest.param("cuda", "triton", "auto", marks=pytest.mark.gpu),
        pytest.param("cuda", "triton", "bfloat16", marks=pytest.mark.gpu),
    ],
)
def test_real_weights_are_as_accurate_as_in_transformers(device, backend, dtype):
    llm = LLM(PYTHIA, backend=backend, dtype=dtype, device=device, num_pages=64, max_num_batched_tokens=64)
    results, logits = run_and_record(llm, PASSAGES, 24)
    ours, theirs = errors(llm, PYTHIA, results, logits)
    print(f"\n{PYTHIA} on {backend}, {llm.dtype}: logits' RMS error {ours:.4f}, transformers' {theirs:.4f}")
    print(f"{PASSAGES[0]!r} -> {results[0].outputs[0].text!r}")
    assert llm.dtype.itemsize == 2
    assert [explanation.chosen for explanation in llm.explanations] == [backend]
    assert results[0].outputs[0].text == llm.get_tokenizer().decode(results[0].outputs[0].token_ids)
    assert ours <= RATIO * theirs


def save_wide(folder, family):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "initializer_range": 0.1}
    sizes |= {"query_pre_attn_scalar": 128} if family == "gemma2" else {}
    models.save(folder, family, num_attention_heads=8, **sizes)
    models.judge(folder, torch.bfloat16).save_pretrained(folder)  # so that float32 starts from the same weights
    return folder


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return save_wide(tmp_path_factory.mktemp("wide"), "llama")


def logit_errors(folder, device, backend):
    llm = models.load(
        folder, backend=backend, dtype="bfloat16", device=device, max_num_batched_tokens=96, max_num_seqs=8
    )
    # The longest prompt crosses a page of 256 while it decodes, and the last one ends alone.
    results, logits = run_and_record(llm, models.prompts(5, 33, 250, 1, 70), 12)
    ours, theirs = errors(llm, folder, results, logits)
    [name] = {each.name for each in llm.backends.values()}
    print(f"\n{name}, pages of {llm.page_size}: logits' RMS error {ours:.4f}, transformers' {theirs:.4f}")
    return ours, theirs


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "torch"),
        *(
            pytest.param("cuda", name, marks=pytest.mark.gpu)
            for name in ("fa2", "fa3", "flashinfer", "xformers", "triton")
        ),
    ],
)
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma2"])
def test_every_backend_runs_the_engine(tmp_path, device, backend, family):
    try:
        ours, theirs = logit_errors(save_wide(tmp_path, family), device, backend)
    except (attnlib.BackendUnavailableError, attnlib.NoBackendError) as error:
        if backend in OURS:
            raise
        pytest.skip(str(error))
    assert ours <= RATIO * theirs


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_latent_attention_and_experts_in_16_bits(tmp_path, device):
    # Every expert is chosen, since a near tie in a router would swamp the errors of rounding.
    sizes = {"hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 16, "initializer_range": 0.05}
    sizes |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "intermediate_size": 256}
    models.judge(models.save(tmp_path, "deepseek_v2", **sizes), torch.bfloat16).save_pretrained(tmp_path)
    ours, theirs = logit_errors(tmp_path, device, "auto")
    assert ours <= RATIO * theirs


FAULTS = {
    "sees the future": lambda queries, keys: (keys, {"causal": False}),
    "misses its own key": lambda queries, keys: ([n - 1 for n in keys], {}),
    "misses its own key in decode alone": lambda queries, keys: (
        [n - (q == 1 and n > 1) for q, n in zip(queries, keys, strict=True)],
        {},
    ),
    "forgets keys 200 back": lambda queries, keys: (keys, {"sliding_window": 200}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_mask_breaks_the_bound(wide_llama, fault):
    def decode(q, cache, page_table, kv_lens, query_lens, **options):
        kv_lens, changes = FAULTS[fault](query_lens, kv_lens)
        return attnlib.get_backend("torch").decode(q, cache, page_table, kv_lens, query_lens, **options | changes)

    wrong = attnlib.wrap(fault, decode=decode, device="cpu", dtype=torch.bfloat16)
    ours, theirs = logit_errors(wide_llama, "cpu", wrong)
    assert ours > RATIO * theirs
