"""Functions that PyTorch has and the array API lacks, in terms of those that it has.

Each is written so that its derivative, which follows from the same steps, is PyTorch's too: finite
for large arguments, and from the same side at a kink.
"""

import math
from typing import TYPE_CHECKING

from xattn._compile.user.elementwise import step
from xattn._compile.user.symbols import Symbol, Traced

if TYPE_CHECKING:
    from xattn._compile.user.namespace import Functions


def _magnitude(xp: "Functions", x: Traced) -> Traced:
    """``abs(x)`` with the slope 1 at 0, for a smooth function that is put together from halves."""
    return xp.where(x < 0, -x, x)


def clamp(
    xp: "Functions", x: Traced, min: Traced | float | None = None, max: Traced | float | None = None
) -> Traced:
    """On a bound all of the gradient goes to ``x``, where `maximum` would share it."""
    bounds = [xp.lift(bound) for bound in (min, max) if bound is not None]
    if all(y.kind != "float" for y in (x, *bounds)):
        return xp.clip(x, min, max)
    if min is not None:
        x = xp.where((x >= min) | (x != x), x, min)
    return x if max is None else xp.where((x <= max) | (x != x), x, max)


def exp2(xp: "Functions", x: Symbol) -> Traced:
    """Exact at whole numbers up to 30 in size."""
    whole = xp.where(abs(x) <= 30.0, xp.floor(x), 0.0)
    count = step("astype", "int", abs(whole))
    power = step(
        "astype", "float", step("bitwise_left_shift", "int", xp.leaf("constant", 1), count)
    )
    return xp.exp((x - whole) * math.log(2)) * xp.where(whole < 0.0, 1.0 / power, power)


def fmod(xp: "Functions", a: Traced, b: Traced) -> Traced:
    """With the sign of ``a``."""
    rest = _magnitude(xp, a) % abs(b)
    return xp.where(a < 0, -rest, rest)


def divide(xp: "Functions", a: Traced, other: Traced, rounding_mode: str | None = None) -> Traced:
    if rounding_mode is None:
        return a / other
    if rounding_mode == "floor":
        return a // other
    if rounding_mode != "trunc":
        xp.refuse(f'divides with the rounding_mode {rounding_mode!r}. Use "floor" or "trunc"')
    if "float" in (a.kind, other.kind):
        return xp.trunc(a / other)
    return (a - fmod(xp, a, other)) // other


def sigmoid(xp: "Functions", x: Traced) -> Traced:
    small = xp.exp(-_magnitude(xp, x))
    return xp.where(x < 0, small, 1.0) / (1.0 + small)


def softplus(
    xp: "Functions", x: Traced, beta: Traced | float = 1.0, threshold: Traced | float = 20.0
) -> Traced:
    return xp.where(x * beta > threshold, x, xp.logaddexp(x * beta, 0.0) / beta)


def elu(xp: "Functions", x: Traced, alpha: Traced | float = 1.0) -> Traced:
    return xp.where(x > 0, x, alpha * xp.expm1(xp.where(x > 0, 0.0, x)))


def hardtanh(
    xp: "Functions", x: Traced, min_val: Traced | float = -1.0, max_val: Traced | float = 1.0
) -> Traced:
    return xp.where(x <= min_val, min_val, xp.where(x >= max_val, max_val, x))


def gelu(xp: "Functions", x: Traced, approximate: str = "none") -> Traced:
    if approximate == "tanh":
        return x * sigmoid(xp, math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * erfc(xp, x * -math.sqrt(0.5))


def nan_to_num(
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


def erfc(xp: "Functions", x: Traced) -> Traced:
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
