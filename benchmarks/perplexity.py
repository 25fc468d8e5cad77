"""What an fp8 KV cache does to a model's perplexity, on the Python language reference that ships with Python.

python -m attnlib.benchmarks.perplexity MODEL
"""

import argparse
from contextlib import closing
from math import exp
from pydoc_data.topics import topics
from statistics import mean

from attnlib.reference_engine import LLM, SamplingParams


def perplexity(model: str, kv_cache_dtype: str, passages: int = 8, length: int = 1000) -> float:
    """The perplexity of the longest topics' first tokens. Every key and value is read back from the cache."""
    with closing(LLM(model, kv_cache_dtype=kv_cache_dtype, max_model_len=length + 1)) as llm:
        texts = sorted(set(topics.values()), key=lambda text: (-len(text), text))[:passages]
        prompts = [llm.get_tokenizer().encode(text, truncation=True, max_length=length) for text in texts]
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        results = llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
    scored = (zip(each.prompt_token_ids, each.prompt_logprobs or (), strict=True) for each in results)
    return exp(-mean(entry[token].logprob for passage in scored for token, entry in passage if entry))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    for dtype in ("auto", "fp8_e4m3", "fp8_e5m2"):
        print(f"{dtype}: {perplexity(name, dtype):.3f}", flush=True)
