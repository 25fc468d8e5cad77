"""Log-probabilities, computed on the device and read later."""

from torch import Tensor

from attnlib.reference_engine.outputs import Logprob, Logprobs
from attnlib.reference_engine.text.vocabulary import Vocabulary
from attnlib.reference_engine.transfer import Download


class PendingLogprobs:
    """For each row of `logits`: that row's token in `tokens`, and the `num_top` likeliest tokens. -1 is all."""

    def __init__(self, logits: Tensor, tokens: Tensor, num_top: int) -> None:
        logprobs, tokens = logits.float().log_softmax(dim=1), tokens.clamp(min=0)
        own = logprobs.gather(1, tokens[:, None])
        best = logprobs.topk(logits.shape[1] if num_top < 0 else num_top)
        self._download = Download(tokens, own[:, 0], (logprobs > own).sum(dim=1) + 1, best.indices, best.values)

    def wait(self, vocabulary: Vocabulary | None) -> list[Logprobs]:
        def entry(token: int, logprob: float, rank: int) -> Logprob:
            return Logprob(logprob, rank, vocabulary.text(token) if vocabulary else None)

        return [
            {token: entry(token, value, rank)} | {ids[i]: entry(ids[i], each, i + 1) for i, each in enumerate(values)}
            for token, value, rank, ids, values in zip(*self._download.wait(), strict=True)
        ]
