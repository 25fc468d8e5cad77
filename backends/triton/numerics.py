"""Elementwise pieces of the kernels: tanh, and fp8 on cards with or without the type."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def tanh(x: tl.tensor, hardware: tl.constexpr) -> tl.tensor:
    """NVIDIA's instruction has a relative error of 2**-11, so it serves 16-bit inputs only."""
    if hardware:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # One exponential of a negative number cannot overflow. Near 0 it cancels, and the series takes over.
        decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))  # newer interpreters need the tensor first
        far = (1 - decay) / (1 + decay)
        x2 = x * x
        near = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835))))
        y = tl.where(x2 < 0.0625, near, tl.where(x < 0, -far, far))
    return y


@triton.jit
def decode_fp8(byte: tl.tensor, mantissa: tl.constexpr, hardware: tl.constexpr) -> tl.tensor:
    """Bytes of e4m3 (`mantissa` 3) or e5m2 (2) as float16, which holds both exactly."""
    if mantissa == 2:
        x = (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif hardware:
        x = byte.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = byte.to(tl.uint16)
        bits = ((wide & 0x80) << 8) | tl.where((wide & 0x7F) == 0x7F, 0x7E00, (wide & 0x7F) << 7).to(tl.uint16)
        x = (bits.to(tl.float16, bitcast=True) * 256).to(tl.float16)  # the exponent biases differ by 8
    return x


@triton.constexpr_function
def _convert_two(half: str) -> str:
    """PTX that gathers the low bytes of two pairs, and their high bytes, and converts one of those halves."""
    gather = "prmt.b32 both, $1, 0, 0x3120; mov.b32 {low, high}, both;"
    return f"{{ .reg .b32 both; .reg .b16 low, high; {gather} cvt.rn.f16x2.e4m3x2 $0, {half}; }}"


@triton.jit
def decode_of_pair(pairs: tl.tensor, half: tl.constexpr, CFG: tl.constexpr) -> tl.tensor:
    """The "low" or the "high" fp8 byte of each uint16, as float16."""
    if CFG.hardware_fp8 and CFG.fp8_mantissa == 3:
        x = tl.inline_asm_elementwise(_convert_two(half), "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    else:
        x = decode_fp8((pairs if half == "low" else pairs >> 8).to(tl.uint8), CFG.fp8_mantissa, CFG.hardware_fp8)
    return x


@triton.jit
def recast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Values that `dtype` holds exactly, as decoded fp8 is. Cutting bits off is faster than rounding."""
    if x.dtype == tl.float16 and dtype == tl.bfloat16:
        x = (x.to(tl.float32).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def encode_fp8(x: tl.tensor, mantissa: tl.constexpr) -> tl.tensor:
    """Float32 as fp8 bytes: saturated, and rounded to nearest even."""
    bias: tl.constexpr = 7 if mantissa == 3 else 15
    dropped: tl.constexpr = 23 - mantissa
    size = tl.minimum(tl.abs(x), 448.0 if mantissa == 3 else 57344.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped) - ((127 - bias) << mantissa)
    # Adding a number whose last place is the subnormal step makes the hardware do the rounding.
    subnormal = (size + 2.0 ** (dropped + 1 - bias)).to(tl.int32, bitcast=True) & 0xFF
    byte = tl.where(x != x, 0x7F, tl.where(size < 2.0 ** (1 - bias), subnormal, normal))
    return (byte | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def zero_if_neg_inf(row_max: tl.tensor) -> tl.tensor:
    """A row maximum that is safe to subtract: a row that has seen nothing would give `-inf - -inf`."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)
