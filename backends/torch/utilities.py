"""The cache write and the merge, from torch's own operators."""

import torch
from torch import Tensor

from attnlib.cache import KVCache


def write(cache: KVCache, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    parts = [(cache.k, k)] if v is None else [(cache.k, k), (cache.v, v)]
    if slots.is_cpu and cache.scales is None and slots.min() >= 0:
        pages, offsets = slots.long() // cache.page_size, slots.long() % cache.page_size
        for target, values in parts:
            target[pages, offsets] = values
        return
    # Dropping the rows with slot -1 would wait for the device, so they repeat a real row's write instead.
    # If there is no real row, they write back what slot 0 holds.
    slots = slots.long()
    rows = torch.where(slots >= 0, torch.arange(len(slots), device=slots.device), slots.argmax())
    real, slots = (slots[rows] >= 0)[:, None, None], slots[rows].clamp(min=0)
    index = slots // cache.page_size, slots % cache.page_size
    for i, (pages, values) in enumerate(parts):
        values = values[rows]
        if cache.scales is not None:
            largest = torch.finfo(cache.dtype).max
            values = (values / cache.scales[i, :, None]).clamp(-largest, largest).to(cache.dtype)
            pages, values = pages.view(torch.uint8), values.view(torch.uint8)
        pages[index] = torch.where(real, values, pages[index])


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    def share(out: Tensor, lse: Tensor, other: Tensor) -> Tensor:
        # The weight comes from the difference: the merged LSE is too coarse when scores are large.
        weight = torch.sigmoid(lse.to(torch.promote_types(lse.dtype, out.dtype)) - other)
        return torch.where(lse[..., None] == -torch.inf, 0, out * weight[..., None])

    merged = share(out_a, lse_a, lse_b) + share(out_b, lse_b, lse_a)
    return merged.to(out_a.dtype), torch.logaddexp(lse_a, lse_b)
