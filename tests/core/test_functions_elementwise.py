"""Every elementwise function, with its derivative, and seeded random expressions.

Each head computes another function, so one compilation tests many. With one key, lse is the
modified score, and dq its derivative.
"""

import math
import operator
from random import Random

import numpy as np
import pytest
from array_api_compat import array_namespace, is_torch_array
from backends import need, rounded
from variants import assert_results, attend, expected_results, results, seen_pairs

pytestmark = [
    pytest.mark.uses("score_mod", "mask_mod"),
    pytest.mark.only(dtype="float32"),
    pytest.mark.on_jax(backend="jax-jit", implementation="tiled"),
    pytest.mark.usefixtures("quick_compiler"),
]

ANY, POSITIVE, UNIT = (-3, 3), (0.1, 6), (-0.9, 0.9)
# The range of the first argument. The second is always in ANY.
UNARY = {
    **dict.fromkeys(["abs", "asinh", "atan", "ceil", "conj", "cos", "cosh", "exp", "expm1"], ANY),
    **dict.fromkeys(["floor", "isfinite", "isinf", "isnan", "negative", "positive", "real"], ANY),
    **dict.fromkeys(["round", "sign", "signbit", "sin", "sinh", "square", "tanh", "trunc"], ANY),
    **dict.fromkeys(["log", "log10", "log1p", "log2", "reciprocal", "sqrt"], POSITIVE),
    **dict.fromkeys(["acos", "asin", "atanh", "tan"], UNIT),
    "acosh": (1.1, 6),
}
BINARY = {
    **dict.fromkeys(["add", "atan2", "copysign", "divide", "equal", "floor_divide"], ANY),
    **dict.fromkeys(["greater", "greater_equal", "hypot", "less", "less_equal", "logaddexp"], ANY),
    **dict.fromkeys(["maximum", "minimum", "multiply", "nextafter", "not_equal"], ANY),
    **dict.fromkeys(["remainder", "subtract"], ANY),
    "pow": (0.5, 2),
}
LOGICAL = ["logical_and", "logical_or", "logical_xor", "logical_not"]
ON_INTEGERS = [
    "add", "subtract", "multiply", "floor_divide", "remainder", "maximum", "minimum",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift", "pow",
    "abs", "negative", "sign", "square", "bitwise_invert", "round",
]  # fmt: skip


def test_the_lists_hold_every_real_elementwise_function():
    module = need("array_api_strict")._elementwise_functions
    public = {n: x for n, x in vars(module).items() if n in need("array_api_strict").__all__}
    standard = {n for n, x in public.items() if getattr(x, "__module__", "") == module.__name__}
    assert standard - {*UNARY, *BINARY, *LOGICAL, *ON_INTEGERS} == {"clip", "imag"}


def one_for_each_head(functions):
    """A score function that gives head n `functions[n](xp, score, other[h, q_idx])`."""

    def score_mod(score, b, h, q_idx, kv_idx, *, other):
        xp, result = array_namespace(score), score
        for n, function in enumerate(functions):
            # Other heads are outside this function's domain: these stop their NaN gradients.
            x, y = (xp.where(h == n, x, 0.5) for x in (score, other[h, q_idx]))
            result = xp.where(h == n, xp.astype(function(xp, x, y), score.dtype), result)
        return result

    return score_mod


def check_heads(cell, functions, ranges):
    rng = np.random.default_rng(0)
    x, other = (
        rounded([rng.uniform(*r, 40) for r in rs], cell.dtype)
        for rs in (ranges, [ANY] * len(ranges))
    )
    other = rounded(np.where(abs(other) < 0.3, 0.7, other), cell.dtype)  # it may be a divisor
    ones = np.ones((1, len(ranges), 1, 1))
    arrays = [x[None, ..., None], ones, 0 * ones], {"other": other}
    options = {"score_mod": one_for_each_head(functions), "scale": 1.0, "q_offset": 0}
    found = results(cell, *arrays, **options)
    expected = expected_results(*arrays, cell.dtype, **options)
    for head in range(len(ranges)):  # each within a tolerance of its own size
        parts = ({n: x[n] for n in ("lse", "q", "other") if n in x} for x in (found, expected))
        assert_results(
            *({n: x[head] if n == "other" else x[0, head] for n, x in p.items()} for p in parts),
            cell.dtype,
        )


def by_name(name):
    def function(xp, x, y):
        if name in LOGICAL:
            x, y = x > 0, y > 0
        if name == "floor_divide" and hasattr(x, "detach"):  # PyTorch has no derivative for it
            x, y = x.detach(), y.detach()
        if name == "nextafter" and is_torch_array(x):  # the reference: PyTorch 2.11 has none either
            return x + (xp.nextafter(x.detach(), y.detach()) - x.detach())
        return getattr(xp, name)(*((x,) if name in (*UNARY, "logical_not") else (x, y)))

    return function


@pytest.mark.slow
@pytest.mark.only(
    backend=("strict", "torch", "torch-cuda", "jax-jit"), dtype=("float32", "float64")
)
@pytest.mark.on_jax(dtype="float32")
@pytest.mark.parametrize("ranges", [UNARY, BINARY | dict.fromkeys(LOGICAL, ANY)], ids=["1", "2"])
def test_functions_of_floats_and_their_derivatives(cell, ranges):
    check_heads(cell, [by_name(name) for name in ranges], list(ranges.values()))


# Each is smooth almost everywhere, and keeps moderate numbers moderate.
FLOAT_STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: 0.5 - a * xp.tanh(b),
    lambda xp, a, b: a / (1 + b**2),
    lambda xp, a, b: xp.where(a > b + 0.1, xp.sin(a), -b),
    lambda xp, a, b: xp.clip(a, -1, 1.5) - xp.maximum(a, b + 0.1),
    lambda xp, a, b: xp.log1p(abs(a)) * xp.cos(b),
    lambda xp, a, b: xp.logaddexp(a, b) - xp.sqrt(2 + xp.atan(a)),
    lambda xp, a, b: 2.0 ** xp.tanh(a) + xp.astype(b > 0.1, b.dtype),
]


def random_program(random, steps, inputs, length):
    """A function of `xp` and the inputs. A step may read any earlier one, so values are shared."""
    program = [
        (random.choice(steps), inputs + n - random.choice([1, 1, 2]), random.randrange(inputs + n))
        for n in range(length)
    ]

    def run(xp, *values):
        for step, a, b in program:
            values = (*values, step(xp, values[a], values[b]))
        return values[-1]

    return run


@pytest.mark.slow
@pytest.mark.only(backend=("numpy", "torch", "torch-cuda", "jax-jit"))
def test_random_score_functions(cell):
    functions = [random_program(Random(seed), FLOAT_STEPS, 2, 4) for seed in range(8)]
    check_heads(cell, functions, [ANY] * len(functions))


INTEGERS = np.array([0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 100, -(2**31), 2**31 - 1], np.int32)


def in_python(name, a, b):
    """The result, wrapped to int32. None where the docs promise nothing."""
    if name in ("floor_divide", "remainder"):
        result = 0 if b == 0 else a // b if name == "floor_divide" else a % b
    elif name == "pow":
        result = a**b if 0 <= b < 32 else None
    elif name.endswith("shift"):
        count = 32 if b < 0 else min(b, 32)  # as in NumPy, PyTorch and JAX
        result = a << count if "left" in name else a >> count
    else:
        function = getattr(np, name)
        result = int(function(*np.int64([a, b])[: getattr(function, "nin", 1)]))
    return None if result is None else (result + 2**31) % 2**32 - 2**31


def test_integers_follow_python_and_wrap_as_int32(cell):
    def mask_mod(b, h, q_idx, kv_idx, *, numbers, expected):
        xp, x, y = array_namespace(h), numbers[q_idx], numbers[kv_idx]
        result = x
        for n, name in enumerate(ON_INTEGERS):
            args = (x, y) if n <= ON_INTEGERS.index("pow") else (x,)
            result = xp.where(h == n, getattr(xp, name)(*args), result)
        return result == expected[h, q_idx, kv_idx]

    numbers = INTEGERS.tolist()
    expected = np.array(
        [[[in_python(f, a, b) for b in numbers] for a in numbers] for f in ON_INTEGERS]
    )
    promised = np.not_equal(expected, None)
    tables = {"numbers": INTEGERS, "expected": np.where(promised, expected, 0).astype(np.int32)}
    (agrees,) = seen_pairs(cell, (1, *expected.shape), mask_mod, tables)
    assert not [ON_INTEGERS[n] for n, _, _ in np.argwhere(promised & ~agrees)]


def test_operators_with_a_python_number_on_either_side(cell):
    operators = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    operators += [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]

    def mask_mod(b, h, q_idx, kv_idx):
        total = sum(f(q_idx - 9, 3) + f(-77, kv_idx + 1) for f in operators)
        return ((total + (q_idx - 9) // -4 + 2**kv_idx + (+q_idx) ** 2) % 3 == 0) & (q_idx < 1e12)

    expected = [[mask_mod(0, 0, i, j) for j in range(16)] for i in range(16)]
    assert (seen_pairs(cell, (1, 1, 16, 16), mask_mod) == expected).all()


def test_logarithms_of_powers_are_whole(cell):
    def score_mod(score, b, h, q_idx, kv_idx, *, numbers):
        xp, x = array_namespace(score), numbers[h, q_idx]
        return xp.where(h == 0, xp.log2(x), xp.log10(x))

    exponents = np.stack([np.arange(31), np.arange(31) % 10])
    q, tables = np.zeros((2, 31, 8)), {"numbers": np.array([[2], [10]]) ** exponents}
    _, lse = cell.call(attend, q, q[:, :1], q[:, :1], tables, score_mod=score_mod, q_offset=0)
    assert np.array_equal(cell.backend.numpy(lse), exponents)


def test_whole_powers_and_roots_of_floats_are_exact(cell):
    """A window such as `3.0**h` would otherwise gain or lose a key."""

    def mask_mod(b, h, q_idx, kv_idx, *, bases, powers):
        root, base = q_idx * 16 + kv_idx, bases[q_idx]
        is_root = (root * root) ** 0.5 == root
        return is_root & (base ** (kv_idx - 1) == powers[q_idx, kv_idx])

    bases = np.array([2.0, 3.0, -3.0, 5.0, 10.0, 0.5, 0.25, 1.5])
    tables = {"bases": bases, "powers": bases[:, None] ** np.arange(-1, 10)}
    assert seen_pairs(cell, (1, 1, 8, 11), mask_mod, tables).all()


def test_casts_and_rounding_at_the_edges(cell):
    def mask_mod(b, h, q_idx, kv_idx, *, floats, cut, nearest):
        xp, x = array_namespace(h), floats[kv_idx]
        is_number = xp.isfinite(x) == ~(xp.isnan(x) | xp.isinf(x))
        small = xp.clip(xp.astype(x, xp.int32), -99, 99), xp.clip(xp.round(x), -99, 99)
        return is_number & (small[0] == cut[kv_idx]) & (xp.isnan(x) | (small[1] == nearest[kv_idx]))

    tables = {
        "floats": np.array([0.5, 1.5, 2.5, -0.5, -1.5, -2.75, 1e30, -math.inf, math.nan]),
        "cut": np.array([0, 1, 2, 0, -1, -2, 99, -99, 0]),
        "nearest": np.array([0, 2, 2, 0, -2, -3, 99, -99, 0]),
    }
    assert seen_pairs(cell, (1, 1, 1, 9), mask_mod, tables).all()


@pytest.mark.only(backend=("numpy", "torch", "torch-cuda"), dtype="float64")
@pytest.mark.uses("score_mod", "return_lse")
@pytest.mark.slow
def test_floats_divide_as_python_divides_them(cell):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score // 0.1 + score % -0.7

    numbers = [3.0, -3.0, 1.0, 0.35, 1e6]
    q, ones = np.array(numbers)[:, None], np.ones((1, 1))
    _, lse = cell.attention(q, ones, ones, score_mod=score_mod, return_lse=True)
    cell.assert_close(lse, [x // 0.1 + x % -0.7 for x in numbers])
