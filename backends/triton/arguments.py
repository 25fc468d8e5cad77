"""What the attention kernels take: `Config` and `Strides` at compile time, and `Args` at run time."""

from typing import NamedTuple

from torch import Tensor


class Config(NamedTuple):
    """Everything that a build of the kernel is specialised on, besides dtypes and strides."""

    block_m: int  # rows of a tile
    block_n: int  # keys of a tile
    kv_heads_per_cta: int
    """Neighbouring KV heads that are read together. They count as one in `kv_heads`, with a larger `group`."""
    kv_heads: int
    group: int
    head_dim: int
    main: int
    tail: int
    v_dim: int
    v_main: int
    v_tail: int
    padded_v_dim: int
    latent: bool  # whether a tile of keys serves as its values too
    chosen_keys: int  # the most keys that `indices` gives a query, or 0
    index_block: int
    page_size: int  # 0 for packed keys
    fp8_mantissa: int  # 0 for a cache of the queries' dtype
    hardware_fp8: bool
    hardware_tanh: bool
    merge_rows: int  # 0 where a kernel of its own merges the splits
    merge_splits: int
    use_pdl: bool  # programmatic dependent launch: it may start before the previous kernel has ended
    stages: int
    q_stages: int
    bounds_scores: bool
    threads_release: bool
    overlap_pv: bool
    chained: bool  # whether an item's last `p @ v` runs in the first step of the next
    use_tma: bool
    windowed: bool
    tree: bool


class Strides(NamedTuple):
    """In elements. Head strides are in `Args`, as counts of `head_step`.

    That tells the compiler their alignment without a build for each value: in a transposed input they grow with the
    length.
    """

    head_step: int
    q_token: int
    k_page: int
    k_token: int
    v_page: int
    v_token: int
    out_token: int
    v_paired: bool  # whether V is fp8 that can be read two bytes at a time
    indices_token: int
    indices_head: int


class Args(NamedTuple):
    """Flat, since Triton 3.6 loses a 1 in a nested tuple when it passes the outer one to a helper."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    page_table: Tensor | None
    lse: Tensor | None
    sinks: Tensor | None
    kv_scales: Tensor | None
    alibi_slopes: Tensor | None
    indices: Tensor | None
    bias: Tensor | None
    """Bytes, if it is boolean."""
    q_head_stride: int
    k_head_stride: int
    v_head_stride: int
    out_head_stride: int
    bias_seq_stride: int | None
    """This and the next two are `2 * stride + 3`, which is never a value that Triton makes another build for."""
    bias_head_stride: int | None
    bias_query_stride: int | None
    bias_key_stride: int | None
    scale: float
    soft_cap: float | None
    window_left: int
    window_right: int
    query_masks: Tensor | None
    """What `query_masks.py` has found, for key ranges, trees and indices."""
    query_rows: Tensor | None
    """For a pass over shared prefixes: the row of `q` that each of its tokens reads."""
    items: Tensor
    queue: Tensor
    """The count of items, then the head of the Hopper kernel's queue."""
    arrivals: Tensor
    """For each tile whose keys are split, how many of its splits have finished."""
    split_workspace: Tensor
    """`[slots, kv_heads, block_m, v_dim + 4]`: a split's accumulator, then its row maximum and row sum.

    The persistent kernel fills the space of each 64 rows in its own order: see `hopper/output.py`.
    """
