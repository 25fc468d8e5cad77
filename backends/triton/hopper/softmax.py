"""The online softmax with a lazy maximum.

Any offset gives the same softmax, so a row's maximum follows its scores only once they pass it by a threshold. Most
tiles then need neither their exact maximum nor a rescaled accumulator.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnlib.backends.triton.softmax import exponentiate, final_scores

_THRESHOLD = gl.constexpr(6.0)  # in base 2, so no weight is above 64


@gluon.constexpr_function
def _lazy_max(count: int) -> str:
    """The operands are `count` each of new maxima, scores, units and old maxima.

    Hopper finds the largest of three integers in one instruction, and floats that are not negative order as their bits
    do. That bounds a lane's scores with half the instructions of a maximum, and with no shuffle. A warp finds
    its exact maxima only if a bound passes the threshold.
    """
    bound, exact, end = "", "", ""
    for row in range(2):
        own = [i for i in range(count) if i // 2 % 2 == row]  # a thread's two rows alternate in pairs
        scores, unit, old = [f"${count + i}" for i in own], f"${2 * count + own[0]}", f"${3 * count + own[0]}"
        bound += f"mov.b32 new{row}, {old}; add.f32 limit{row}, {old}, {_THRESHOLD.value};"
        half = len(scores) // 2  # two chains run side by side
        bound += "mov.b32 a, 0;" + "".join(f"max.s32 a, a, {x};" for x in scores[:half])
        bound += f"mov.b32 b, {scores[half]};" + "".join(f"max.s32 b, b, {x};" for x in scores[half + 1 :])
        bound += f"max.s32 a, a, b; mul.f32 a, a, {unit}; setp.gtu.or.f32 grew, a, limit{row}, grew;"
        exact += f"mov.b32 a, {scores[0]};" + "".join(f"max.f32 a, a, {x};" for x in scores[1:])
        exact += "".join(f"shfl.sync.bfly.b32 b, a, {lanes}, 31, -1; max.f32 a, a, b;" for lanes in (1, 2))
        exact += f"mul.f32 a, a, {unit}; setp.gt.f32 grew, a, limit{row}; selp.b32 new{row}, a, {old}, grew;"
        end += "".join(f"mov.b32 ${i}, new{row};" for i in own)
    registers = ".reg .b32 a, b, new<2>, limit<2>; .reg .pred grew; mov.pred grew, 0;"
    return f"{{ {registers} {bound} vote.sync.any.pred grew, grew, -1; @!grew bra.uni SAME; {exact} SAME: {end} }}"


@gluon.constexpr_function
def _operands(count: int) -> str:
    return ",".join(["=r"] * count + ["r"] * (3 * count))


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Reduces values that are all equal. The assembler drops the unused shuffles."""
    return a


@gluon.jit
def softmax_step(
    scores: gl.tensor,
    row_max: gl.tensor,
    first: gl.tensor,
    columns: gl.tensor,
    state: gl.tuple,
    keys: gl.tuple,
    args: gl.tuple,
    CFG: gl.constexpr,
) -> gl.tuple:
    """The weights `p` for the keys `first + columns`, `alpha` and the new row maximum.

    `row_max` may be `None` for an item's first tile.
    """
    scores, unit = final_scores(scores, first, columns, None, state, keys, args, CFG)
    if row_max is None:
        new_max = gl.max(scores, 1) * unit
        row_max = new_max
    elif CFG.bounds_scores:
        count: gl.constexpr = scores.shape[1] // 2  # of one thread's registers
        inputs = [scores, unit[:, None], row_max[:, None]]
        repeated = gl.inline_asm_elementwise(_lazy_max(count), _operands(count), inputs, gl.float32, False, count)
        new_max = gl.reduce(repeated, 1, _either)
    else:
        tile_max = gl.max(scores, 1) * unit
        new_max = gl.where(tile_max > row_max + _THRESHOLD, tile_max, row_max)
    p, alpha = exponentiate(scores, unit, row_max, new_max)
    return p, alpha, new_max
