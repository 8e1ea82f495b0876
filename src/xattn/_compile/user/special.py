"""PyTorch's elementwise functions, in terms of those of the array API.

Each is written so that its derivative, which follows from the same steps, is PyTorch's too: finite
for large arguments, and from the same side at a kink.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xattn._compile.user.elementwise import ELEMENTWISE, step
from xattn._compile.user.symbols import Symbol, Traced

if TYPE_CHECKING:
    from xattn._compile.user.namespace import Functions


def _magnitude(xp: "Functions", x: Traced) -> Traced:
    """``abs(x)`` with the slope 1 at 0, for a smooth function that is put together from halves."""
    return xp.where(x < 0, -x, x)


def _clamp(
    xp: "Functions", x: Traced, min: Traced | float | None = None, max: Traced | float | None = None
) -> Traced:
    """On a bound all of the gradient goes to ``x``, where `maximum` would share it."""
    bounds = [xp.lift(bound) for bound in (min, max) if bound is not None]
    if all(y.kind != "float" for y in (x, *bounds)):
        return xp.clip(x, min, max)
    if min is not None:
        x = xp.where((x >= min) | (x != x), x, min)
    return x if max is None else xp.where((x <= max) | (x != x), x, max)


def _exp2(xp: "Functions", x: Symbol) -> Traced:
    """Exact at whole numbers up to 30 in size."""
    whole = xp.where(abs(x) <= 30.0, xp.floor(x), 0.0)
    count = step("astype", "int", abs(whole))
    power = step(
        "astype", "float", step("bitwise_left_shift", "int", xp.leaf("constant", 1), count)
    )
    return xp.exp((x - whole) * math.log(2)) * xp.where(whole < 0.0, 1.0 / power, power)


def _fmod(xp: "Functions", a: Traced, b: Traced) -> Traced:
    """With the sign of ``a``."""
    rest = _magnitude(xp, a) % abs(b)
    return xp.where(a < 0, -rest, rest)


def _divide(xp: "Functions", a: Traced, other: Traced, rounding_mode: str | None = None) -> Traced:
    if rounding_mode is None:
        return a / other
    if rounding_mode == "floor":
        return a // other
    if rounding_mode != "trunc":
        xp.refuse(f'divides with the rounding_mode {rounding_mode!r}. Use "floor" or "trunc"')
    if "float" in (a.kind, other.kind):
        return xp.trunc(a / other)
    return (a - _fmod(xp, a, other)) // other


def _sigmoid(xp: "Functions", x: Traced) -> Traced:
    small = xp.exp(-_magnitude(xp, x))
    return xp.where(x < 0, small, 1.0) / (1.0 + small)


def _softplus(
    xp: "Functions", x: Traced, beta: Traced | float = 1.0, threshold: Traced | float = 20.0
) -> Traced:
    return xp.where(x * beta > threshold, x, xp.logaddexp(x * beta, 0.0) / beta)


def _elu(xp: "Functions", x: Traced, alpha: Traced | float = 1.0) -> Traced:
    return xp.where(x > 0, x, alpha * xp.expm1(xp.where(x > 0, 0.0, x)))


def _hardtanh(
    xp: "Functions", x: Traced, min_val: Traced | float = -1.0, max_val: Traced | float = 1.0
) -> Traced:
    return xp.where(x <= min_val, min_val, xp.where(x >= max_val, max_val, x))


def _gelu(xp: "Functions", x: Traced, approximate: str = "none") -> Traced:
    if approximate == "tanh":
        return x * _sigmoid(xp, math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * _erfc(xp, x * -math.sqrt(0.5))


def _nan_to_num(
    xp: "Functions",
    x: Traced,
    nan: Traced | float | None = None,
    posinf: Traced | float | None = None,
    neginf: Traced | float | None = None,
) -> Traced:
    if x.kind != "float":
        return x
    most = 3.4028234663852886e38 if xp.host.precision == "float32" else 1.7976931348623157e308
    y = xp.where(x != x, 0.0 if nan is None else nan, x)
    y = xp.where(x == math.inf, most if posinf is None else posinf, y)
    return xp.where(x == -math.inf, -most if neginf is None else neginf, y)


# For z from 0 to _FAR, erfc(z) is t * exp(-z * z) times a smooth function of t = 3 / (3 + z).
_FAR = 10.0
_LEAST_T = 3 / (3 + _FAR)


def _chebyshev_series(terms: int) -> tuple[float, ...]:
    """Of that function, from its values at Chebyshev's points."""
    angles = [math.pi * (n + 0.5) / terms for n in range(terms)]
    values = []
    for angle in angles:
        t = _LEAST_T + (1 - _LEAST_T) * (math.cos(angle) + 1) / 2
        z = 3 / t - 3
        values.append(math.erfc(z) * math.exp(z * z) / t)
    return tuple(
        2 / terms * math.fsum(y * math.cos(k * a) for y, a in zip(values, angles, strict=True))
        for k in range(terms)
    )


_SERIES = {"float32": _chebyshev_series(10), "float64": _chebyshev_series(20)}


def _erfc(xp: "Functions", x: Traced) -> Traced:
    z = _magnitude(xp, x)
    t = 3.0 / (3.0 + xp.minimum(z, _FAR))
    twice_u = (t - _LEAST_T) * (4 / (1 - _LEAST_T)) - 2.0
    first, *middle, last = _SERIES[xp.host.precision]
    # Clenshaw's recurrence
    newer, older = xp.lift(last), xp.lift(0.0)
    for coefficient in reversed(middle):
        newer, older = twice_u * newer + (coefficient - older), newer
    tail = (0.5 * twice_u * newer + (0.5 * first - older)) * t * xp.exp(-z * z)
    return xp.where(x < 0, 2.0 - tail, tail)


def _detach(xp: "Functions", x: Symbol) -> Symbol:
    return step("detach", "float", x) if x.kind == "float" else x


# These take symbols, as those of `ELEMENTWISE` do. The activations may be asked to work in place.
ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "elu": _elu,
    "hardtanh": _hardtanh,
    "leaky_relu": lambda xp, x, negative_slope=0.01: xp.where(x > 0, x, x * negative_slope),
    "mish": lambda xp, x: x * xp.tanh(xp.logaddexp(x, 0.0)),
    "relu": lambda xp, x: xp.where(x <= 0, 0, x),
    "relu6": lambda xp, x: _hardtanh(xp, x, 0, 6),
    "silu": lambda xp, x: x * _sigmoid(xp, x),
}
TORCH_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    **ACTIVATIONS,
    "add": lambda xp, a, b, alpha=None: a + (b if alpha is None else b * alpha),
    "subtract": lambda xp, a, b, alpha=None: a - (b if alpha is None else b * alpha),
    "addcdiv": lambda xp, x, tensor1, tensor2, value=1: x + value * tensor1 / tensor2,
    "addcmul": lambda xp, x, tensor1, tensor2, value=1: x + value * tensor1 * tensor2,
    "clamp": _clamp,
    "clamp_max": lambda xp, x, max: _clamp(xp, x, None, max),
    "clamp_min": lambda xp, x, min: _clamp(xp, x, min, None),
    "clone": lambda xp, x: x,
    "contiguous": lambda xp, x: x,
    "detach": _detach,
    "divide": _divide,
    "erf": lambda xp, x: 1.0 - _erfc(xp, x),
    "erfc": _erfc,
    "exp2": _exp2,
    "fmod": _fmod,
    "frac": lambda xp, x: x - xp.trunc(x),
    "gelu": _gelu,
    "isneginf": lambda xp, x: x == -math.inf,
    "isposinf": lambda xp, x: x == math.inf,
    "lerp": lambda xp, x, end, weight: x + weight * (end - x),
    "log_sigmoid": lambda xp, x: -xp.logaddexp(-x, 0.0),
    "masked_fill": lambda xp, x, mask, value: xp.where(mask, xp.astype(value, x.dtype), x),
    "nan_to_num": _nan_to_num,
    "rsqrt": lambda xp, x: 1.0 / xp.sqrt(x),
    "rsub": lambda xp, a, b: b - a,
    "sigmoid": _sigmoid,
    "sign": lambda xp, x: xp.where(x != x, 0, xp.sign(x)),
    "softplus": _softplus,
}
