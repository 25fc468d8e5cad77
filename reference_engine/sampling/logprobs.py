"""Log-probabilities, computed on the device and read later."""

from tokenizers import Tokenizer
from torch import Tensor

from attnlib.reference_engine.outputs import Logprob, Logprobs
from attnlib.reference_engine.transfer import Download


class Scores:
    """For each row of `logits`: its token in `tokens`, and its likeliest `alternatives`, where -1 is all."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        logprobs, tokens = logits.float().log_softmax(dim=1), tokens.clamp(min=0)
        own = logprobs.gather(1, tokens[:, None])
        best = logprobs.topk(logits.shape[1] if alternatives < 0 else alternatives)
        self._download = Download(tokens, own[:, 0], (logprobs > own).sum(dim=1) + 1, best.indices, best.values)

    def wait(self, tokenizer: Tokenizer | None) -> list[Logprobs]:
        def entry(token: int, logprob: float, rank: int) -> Logprob:
            return Logprob(logprob, rank, tokenizer and tokenizer.decode([token], skip_special_tokens=False))

        return [
            {token: entry(token, value, rank)} | {ids[i]: entry(ids[i], each, i + 1) for i, each in enumerate(values)}
            for token, value, rank, ids, values in zip(*self._download.wait(), strict=True)
        ]
