"""`LLM`'s arguments, once they are checked. Every rank loads its share from the same ones."""

import os
from dataclasses import dataclass

import torch

from attnlib import Backend


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str | os.PathLike[str]
    trust_remote_code: bool
    dummy: bool
    seed: int | None
    device: torch.device
    dtype: torch.dtype | None
    kv_dtype: torch.dtype | None
    backend: str | Backend
    page_size: int | None
    num_pages: int | None
    utilization: float
    max_model_len: int | None
    max_seqs: int
    max_tokens: int
    eager: bool
    ranks: int
