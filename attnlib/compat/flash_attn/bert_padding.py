"""Between padded batches, `[batch, length, ...]`, and their real tokens packed end to end."""

import torch
from torch import Tensor
from torch.nn.functional import pad

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, which are zero but for those at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The reverse of `unpad_input`, with zeros for padding."""
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens that either mask keeps, their flat indices, `cu_seqlens`, the longest length, and each row's count
    in `attention_mask` alone.
    """
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_pack(hidden_states, kept, kept.sum(-1)), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that hold several sequences. Each row of the mask lists their lengths, and then zeros."""
    lens = attention_mask_in_length
    kept = torch.arange(lens.shape[1], device=lens.device) < lens.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lens[lens != 0])


def _pack(padded: Tensor, kept: Tensor, lens: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    starts = pad(lens.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(padded.flatten(0, 1), indices), indices, starts, int(lens.max().item())
