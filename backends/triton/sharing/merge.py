"""Adding what tokens saw of shared pages to what they saw of their own."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnlib.backends.triton.numerics import zero_if_neg_inf

_PARTS = tl.constexpr(4)  # in flight at once


@triton.jit(do_not_specialize=["token_stride", "head_stride"])
def merge_parts(
    out: tl.tensor,
    lse: tl.tensor,
    part_outs: tl.tensor,
    part_lses: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    starts: tl.tensor,
    parts: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    stride_step: tl.constexpr,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """Token `tokens[i]` has the rows `parts[starts[i] : starts[i + 1]]` of `part_outs` and `part_lses`.

    A program takes `step` heads at a time. The strides of `out` are counts of `stride_step`.
    """
    blocks: tl.constexpr = (heads + step - 1) // step
    work = tl.load(count) * blocks
    if use_pdl:
        gdc_launch_dependents()
        if (tl.program_id(0) < work) | (tl.program_id(0) == 0):
            gdc_wait()
    for index in range(tl.program_id(0), work, tl.num_programs(0)):
        i = index // blocks
        token, first, stop = tl.load(tokens + i).to(tl.int64), tl.load(starts + i), tl.load(starts + i + 1)
        head, dims = (index % blocks * step + tl.arange(0, step))[:, None], tl.arange(0, width)[None, :]
        cells, valid = head < heads, (head < heads) & (dims < head_dim)
        own = out + (token * token_stride + head.to(tl.int64) * head_stride) * stride_step + dims
        acc, row_max = tl.load(own, valid, 0).to(tl.float32), tl.load(lse + token * heads + head, cells, 0)
        row_sum = tl.full([step, 1], 1, tl.float32)
        for chunk in tl.range(first, stop, _PARTS, num_stages=1):
            loaded, new_max = (), row_max
            for n in tl.static_range(_PARTS):
                rows = tl.load(parts + chunk + n, chunk + n < stop, 0) * heads + head
                there = head < tl.where(chunk + n < stop, heads, 0)
                part_lse = tl.load(part_lses + rows, there, float("-inf"))
                loaded += ((part_lse, tl.load(part_outs + rows * head_dim + dims, valid & there, 0)),)  # type: ignore[assignment]
                new_max = tl.maximum(new_max, part_lse)
            alpha = tl.exp(row_max - zero_if_neg_inf(new_max))
            row_max, row_sum, acc = new_max, row_sum * alpha, acc * alpha
            for n in tl.static_range(_PARTS):
                part_lse, part_out = loaded[n]  # type: ignore[var-annotated]
                weight = tl.exp(part_lse - zero_if_neg_inf(row_max))
                row_sum, acc = row_sum + weight, acc + weight * part_out
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        tl.store(own, acc / row_sum, valid)
        tl.debug_barrier()  # several threads read each LSE, and one writes it
        tl.store(lse + token * heads + head, row_max + tl.log(row_sum), cells)
