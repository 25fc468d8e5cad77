"""What the penalties need to know of each sequence's tokens. It stays on the device, and a step sends only new ones."""

from weakref import ref

import numpy as np
import torch
from torch import Tensor

from attnlib.reference_engine.scheduling.sequence import Sequence
from attnlib.reference_engine.transfer import upload


class TokenCounts:
    def __init__(self) -> None:
        self.table = torch.empty(0, 0, dtype=torch.int32)
        """`[slots, vocabulary]`: twice a token's count in the output, plus 1 if it is in the prompt."""
        self._held: dict[ref[Sequence], tuple[int, int]] = {}
        """Each sequence's slot, and how many of its tokens are counted there."""

    def update(self, sequences: list[Sequence], logits: Tensor) -> list[int]:
        """Count the new tokens, and return each sequence's slot. One that sits out a step is counted afresh later."""
        wanted, size, device = dict.fromkeys(sequences), logits.shape[1], logits.device
        held, self._held = {each: found for each in wanted if (found := self._held.get(ref(each)))}, {}
        if len(wanted) > len(self.table):
            held, self.table = {}, logits.new_empty(1 << (len(wanted) - 1).bit_length(), size, dtype=torch.int32)
        if new := [each for each in wanted if each not in held]:
            free = sorted(set(range(len(self.table))) - {slot for slot, _ in held.values()})[: len(new)]
            prompts = [np.asarray(each.tokens[: len(each.request.prompt_token_ids)]) for each in new]
            offsets = np.concatenate([prompt + slot * size for prompt, slot in zip(prompts, free, strict=True)])
            self.table.index_fill_(0, upload(free, device), 0).view(-1).index_fill_(0, upload(offsets, device), 1)
            held |= {each: (slot, len(prompt)) for each, slot, prompt in zip(new, free, prompts, strict=True)}
        if written := [slot * size + token for each, (slot, done) in held.items() for token in each.tokens[done:]]:
            self.table.view(-1).index_add_(0, upload(written, device), self.table.new_full([len(written)], 2))
        self._held = {ref(each): (slot, len(each.tokens)) for each, (slot, _) in held.items()}
        return [held[each][0] for each in sequences]
