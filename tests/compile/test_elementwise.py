"""The compiler's own exp, log, tanh and 16-bit conversions, against NumPy's wider ones."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest
from backends import numpy_dtype

from xattn._compile.llvm import elementwise, jit, target
from xattn._compile.llvm.builder import Module, vector
from xattn._compile.llvm.system import own_float_mode

INF, NAN = np.inf, np.nan
each_precision = pytest.mark.parametrize("precision", ["float32", "float64"])
each_half = pytest.mark.parametrize("half", ["float16", "bfloat16"])


def apply(function, x, result=None, lanes=8):
    """Compile a loop of `function` over vectors, and run it as a kernel would."""
    padded = np.resize(x, -(-x.size // lanes) * lanes)
    y = np.empty(padded.size, result or x.dtype)
    module = Module()
    f = module.function("void", "apply", ["ptr", "ptr"], exported=True)
    with own_float_mode(f, target.host()), f.loop(0, y.size, lanes) as n:
        given = (
            f.args[0].at(n * x.itemsize).load(vector(elementwise.STORED_AS[x.dtype.name], lanes))
        )
        f.args[1].at(n * y.itemsize).store(function(given))
    f.finish()
    machine = jit.target_machine(target.host())
    engine = llvm.create_mcjit_compiler(jit.optimise(module.text(), machine), machine)
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
    prototype(engine.get_function_address("apply"))(padded.ctypes.data, y.ctypes.data)
    return y[: x.size]


def ulps(name, x):
    exact = getattr(np, name)(x.astype(np.longdouble))
    found = apply(elementwise.FUNCTIONS[name], x)
    return np.abs(found - exact) / np.spacing(np.abs(exact).astype(x.dtype))


def magnitudes(precision, most):
    """Spread over every exponent, and dense between 0 and `most`."""
    rng, info = np.random.default_rng(0), np.finfo(precision)
    spread = 2 ** rng.uniform(info.minexp + 2, np.log2(most), 50_000)
    return np.concatenate([spread, rng.uniform(0, min(most, 4), 100_000)]).astype(precision)


@each_precision
def test_exp(precision):
    """The core subtracts the row's maximum first, so weights come from x <= 0."""
    near = -magnitudes(precision, 16)
    assert ulps("exp", near).max() <= 4
    # Rounding x costs |x| / 2 ulps, so far from 0 there is no use in being as exact.
    far = np.linspace(-1, 1, 100_000, dtype=precision) * (np.finfo(precision).maxexp * 0.69 - 2)
    assert ulps("exp", far).max() <= 8


@pytest.mark.skipif(not target.host().has("avx512dq"), reason="it is made of AVX-512 instructions")
def test_the_rough_exp_of_matrix_units():
    x = -magnitudes("float32", 16)
    found = apply(elementwise.ROUGH_FUNCTIONS["exp"], x, lanes=16)
    np.testing.assert_allclose(found, np.exp(x.astype(np.float64)), rtol=4e-6)
    special = np.float32([0, -0.0, -INF, -1e4, -3e38, 1e4, INF, NAN])
    found = apply(elementwise.ROUGH_FUNCTIONS["exp"], special, lanes=16)
    np.testing.assert_array_equal(found, [1, 1, 0, 0, 0, INF, INF, NAN])


@pytest.mark.skipif(not target.host().has("fma"), reason="its last bits are those of FMAs")
def test_the_rough_tanh_of_matrix_units():
    """A score function may take the root of 1 - tanh**2, so try every float near saturation."""
    tanh = elementwise.ROUGH_FUNCTIONS["tanh"]
    near_1 = np.arange(*np.float32([6, 10]).view(np.int32), dtype=np.int32).view(np.float32)
    x = np.concatenate([magnitudes("float32", 1e3), near_1])
    found = apply(tanh, x)
    np.testing.assert_allclose(found, np.tanh(x.astype(np.float64)), rtol=4e-7)
    np.testing.assert_array_equal(apply(tanh, -x), -found)
    assert found.max() == 1
    special = np.float32([0, 40, -3e38, INF, -INF, NAN])
    np.testing.assert_array_equal(apply(tanh, special), [0, 1, -1, 1, -1, NAN])


@each_precision
def test_log(precision):
    assert ulps("log", magnitudes(precision, np.finfo(precision).max / 2)).max() <= 4


@each_precision
def test_tanh(precision):
    x = magnitudes(precision, 1e3)
    assert ulps("tanh", np.concatenate([x, -x])).max() <= 4


@each_precision
@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("exp", [0, -0.0, -INF, -1e4, -3e38, 1e4, INF, NAN], [1, 1, 0, 0, 0, INF, INF, NAN]),
        ("log", [1, 0, -0.0, INF, -1, -INF, NAN], [0, -INF, -INF, INF, NAN, NAN, NAN]),
        ("tanh", [0, 40, -3e38, INF, -INF, NAN], [0, 1, -1, 1, -1, NAN]),
    ],
)
def test_special_values(precision, name, given, expected):
    found = apply(elementwise.FUNCTIONS[name], np.array(given, precision))
    np.testing.assert_array_equal(found, expected)


@each_half
def test_every_16_bit_number_is_read_exactly(half):
    x = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(half))
    found = apply(lambda x: elementwise.from_stored(x, half, "float32"), x, np.float32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, x.astype(np.float32))


@each_half
def test_writing_16_bits_rounds_to_nearest_even(half):
    """Every tie of either format, its two neighbours, and each kind of NaN and overflow."""
    x = (
        (np.arange(0, 2**32, 2**12)[:, None] + [-1, 0, 1])
        .astype(np.uint32)
        .view(np.float32)
        .ravel()
    )
    found = apply(lambda x: elementwise.to_stored(x, half), x, numpy_dtype(half))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found.astype("f"), x.astype(found.dtype).astype("f"))
