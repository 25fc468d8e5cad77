"""The constants that an attention kernel is compiled for."""

from typing import NamedTuple


class Shape(NamedTuple):
    """Everything that a build of the kernel is specialised on, besides dtypes and strides."""

    rows: int
    keys: int
    bundle: int
    """Neighbouring KV heads that are read together. They count as one in `kv_heads`, with a larger `group`."""
    kv_heads: int
    group: int
    head_dim: int
    main: int
    tail: int
    padded_dim: int
    page_size: int  # 0 for packed keys
    fp8_mantissa: int  # 0 for a cache of the queries' dtype
    hardware_fp8: bool
    hardware_tanh: bool
    merge_rows: int
    merge_splits: int
    early_launch: bool  # it may start before the kernel ahead of it has ended
    stages: int


class Strides(NamedTuple):
    """In elements. Head strides are passed at run time, as counts of `head_step`.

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
