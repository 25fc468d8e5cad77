"""What Gluon has no words for, in PTX: named barriers, a branch within a warp, and the order of instructions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _named_barrier(action: str, warpgroup: int) -> str:
    """Barriers 12 and up, which Triton leaves free."""
    return f"bar.{action} {12 + warpgroup}, 256; mov.u32 $0, 0;"


@gluon.jit
def await_turn(warpgroup: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_named_barrier("sync", warpgroup), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def give_turn(warpgroup: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_named_barrier("arrive", warpgroup), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_previous_launch() -> None:
    gl.inline_asm_elementwise("griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def allow_next_launch() -> None:
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _products(count: int) -> str:
    """The operands are `count` outputs, as many inputs, and their factors. Factors 0 and 2 cover a thread's rows."""
    factors = 2 * count
    test = f"setp.neu.f32 moved, ${factors}, 1.0; setp.neu.or.f32 moved, ${factors + 2}, 1.0, moved;"
    products = "".join(f"mul.f32 ${i}, ${i}, ${factors + i};" for i in range(count))
    return f"{{ .reg .pred moved; {test} vote.sync.any.pred moved, moved, -1; @!moved bra.uni SAME; {products} SAME: }}"


@gluon.constexpr_function
def _in_place(count: int) -> str:
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def multiply_unless_one(acc: gl.tensor, alpha: gl.tensor) -> gl.tensor:
    """`acc * alpha`, for one `alpha` in each row. A warp whose factors are all 1 skips it."""
    count: gl.constexpr = acc.shape[1] // 2  # of one thread's registers
    return gl.inline_asm_elementwise(_products(count), _in_place(count), [acc, alpha], gl.float32, False, count)


@gluon.jit
def pin(x: gl.tensor) -> gl.tensor:
    """`x`, computed here. LLVM would put that off until its first use, and keep all its inputs in registers so long."""
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, is_pure=False, pack=32 // x.dtype.primitive_bitwidth)


@gluon.jit
def complete(sums: gl.tensor) -> None:
    """A test that never fails. ptxas must finish the softmax for it, and would otherwise wait for `p @ v` first."""
    test: gl.constexpr = (
        "{ .reg .pred bad; setp.lt.f32 bad, $1, 0.0; setp.lt.or.f32 bad, $2, 0.0, bad; @bad nanosleep.u32 0; }"
    )
    gl.inline_asm_elementwise(test, "=r,f,f", [sums], gl.int16, is_pure=False, pack=2)
