"""The IR's elementwise functions as Triton source, and the routines that a kernel may call."""

import math

LOG2_E = math.log2(math.e)
_MOST_BFLOAT16 = float.fromhex("0x1.fep127")

FUNCTIONS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "tl.div_rn({}, {})",
    "floor_divide": "floor_divide({}, {})",
    "fmod": "fmod({}, {})",
    "negative": "-{}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "bitwise_invert": "~{}",
    "bitwise_right_shift": "{} >> ({} & 31)",
    "bitwise_left_shift": "{} << ({} & 31)",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "where": "tl.where({}, {}, {})",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "abs": "tl.abs({})",
    "isfinite": 'tl.abs({}.to(tl.float32)) < float("inf")',
    "exp": f"tl.exp2({{}} * {LOG2_E})",
    "log": "tl.log({})",
    "sqrt": "tl.sqrt_rn({})",
    "floor": "tl.floor({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "tanh": "tanh({})",
}

REDUCTIONS = {
    "sum": "tl.sum({}, {})",
    "max": "tl.max({}, {})",
    "all": "tl.min({}.to(tl.int32), {}) != 0",
}


def type_of(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"


def convert(x: str, source: str, target: str) -> str:
    if source == target:
        return x
    if source == "float8_e4m3fn":
        return convert(f"from_float8({x})", "float32", target)
    if target == "bool":
        return f"({x} != 0)"
    if target == "bfloat16":
        return f"to_bfloat16({x}.to(tl.float32))"
    return f"{x}.to({type_of(target)})"


def constant(value: float, dtype: str, shape: list[int]) -> str:
    literal = repr(value) if math.isfinite(value) else f'float("{value}")'
    held = "float32" if dtype == "bfloat16" else dtype
    return convert(f"tl.full({shape}, {literal}, {type_of(held)})", held, dtype)


# Near 0, tanh's formula loses its relative accuracy, so a series takes over. Triton's own integer
# division rounds towards zero. Its float8 needs sm_89, so that is read as bytes: their bits are
# those of a float16 that is 256 times as small, but for NaN.
# `split` gives two bfloat16s whose sum is x to 16 bits. The high term is always finite, since it
# meets the other factor's low term, which may be 0 or of either sign. So inf is 1 + inf.
_ROUTINES = f"""
def tanh(x):
    t = x * x
    series = tl.fma(tl.fma(tl.fma(t, 62 / 2835, -17 / 315), t, 2 / 15), t, -1 / 3)
    far = tl.fma(reciprocal(tl.exp2(x * {2 * LOG2_E}) + 1), -2.0, 1.0)
    return tl.where(t < 1 / 16, tl.fma(x * t, series, x), far)
def floor_divide(x, y):
    y = tl.where(y == 0, 1, y)
    return x // y - ((x % y != 0) & ((x ^ y) < 0)).to(tl.int32)
def from_float8(x):
    bits = (x.to(tl.int32) << 7) & ~0x4000
    bits |= (bits + 0x80) & 0x4000
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
def split(x):
    most = tl.where(tl.abs(x) == float("inf"), 1.0, {_MOST_BFLOAT16})
    high = to_bfloat16(tl.minimum(tl.maximum(x, -most), most))
    return high, to_bfloat16(x - high.to(tl.float32))
"""

# `pin` changes no bit. Without it Triton moves the work on a loaded factor into the layout of the
# product, where every warp repeats it on the whole tile, and kilobytes of registers spill.
ON_DEVICE = f"""from triton.language.extra import libdevice{_ROUTINES}
def dot(x, y, total):
    return tl.dot(x, y, total, input_precision="ieee")
def to_bfloat16(x):
    return x.to(tl.bfloat16)
def fmod(x, y):
    return libdevice.fmod(x, y)
def reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)
def pin(x):
    pack: tl.constexpr = 32 // x.dtype.primitive_bitwidth
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, pack)
""".replace("\ndef ", "\n@triton.jit\ndef ")

# Triton's interpreter has no assembly and no libdevice. It multiplies bfloat16's bits as integers,
# and it truncates to bfloat16 where a GPU rounds to even.
INTERPRETED = f"""{_ROUTINES}
def dot(x, y, total):
    return tl.dot(x.to(tl.float32), y.to(tl.float32), total, input_precision="ieee")
def to_bfloat16(x):
    bits = x.to(tl.int32, bitcast=True)
    rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
def fmod(x, y):
    return x % y
def reciprocal(x):
    return 1 / x
def pin(x):
    return x
"""
