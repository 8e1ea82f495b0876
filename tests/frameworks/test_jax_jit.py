"""JAX compiles a call once, to a program whose size does not depend on the length."""

import contextlib
import functools

import numpy as np
import pytest
from backends import assert_close, normal, tiles
from mixes import keep_pattern

import xattn
from xattn.conformance._reference import reference_attention

pytestmark = pytest.mark.only(backend=("jax", "jax-gpu"))


@contextlib.contextmanager
def no_compilation(jax):
    events = []

    def listen(event, duration, **_):
        if "/compile/" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not events


def data_options(n):
    return {
        "kv_lengths": np.array([19 - n, 7 + n]),
        "q_offset": np.array([n, -n]),
        "segment_ids": np.arange(19) // (5 + n),
        "seed": np.array(n),
    }


def test_the_listener_hears_a_compilation(backend):
    jax = backend.module
    with pytest.raises(AssertionError), no_compilation(jax):
        jax.jit(lambda x: x + 1)(1.0)


@pytest.mark.parametrize("jitted", [True, False], ids=["under-jit", "eager"])
def test_new_lengths_offsets_ids_and_seeds_do_not_recompile(backend, small_tiles, jitted):
    jax, (x,) = backend.module, normal((2, 2, 19, 4))
    fixed = {"causal": True, "dropout": 0.2}

    def attend(x, options):
        return xattn.attention(x, x, x, **fixed, **options)

    attend = jax.jit(attend) if jitted else attend
    attend(*backend.arrays((x, data_options(0))))
    for options in map(data_options, (1, 4)):
        arguments = backend.arrays((x, options))
        with no_compilation(jax):
            out = attend(*arguments)
        keep = keep_pattern((2, 2, 19, 19), **fixed, **options)
        expected, _ = reference_attention(x, x, x, keep=keep, **fixed, **options)
        assert_close(backend.read(out, "float32"), expected, "float32")


def test_new_python_integers_do_not_recompile_an_eager_call(backend):
    """A decoding loop passes a new length, offset and seed at each step."""
    q, k = backend.arrays(normal((2, 2, 1, 4), (2, 2, 19, 4)))

    def step(n):
        xattn.attention(q, k, k, causal=True, kv_lengths=n, q_offset=n - 1, dropout=0.1, seed=n)

    step(5)
    with no_compilation(backend.module):
        step(6)


@pytest.mark.parametrize("mode", ["value", "grad", "jvp"])
def test_the_program_does_not_grow_with_length(backend, mode):
    jax = backend.module

    def loss(x):
        return xattn.attention(x, x, x, causal=True, softcap=9.0, window=(3000, 0)).sum()

    function = {"value": loss, "grad": jax.grad(loss), "jvp": lambda x: jax.jvp(loss, (x,), (x,))}

    def lines(length):
        x = jax.ShapeDtypeStruct((1, 2, length, 8), "float32")
        return jax.jit(function[mode]).lower(x).as_text().count("\n")

    with tiles(512, 512):  # the same on a GPU, where these lengths could be a single tile
        assert lines(64 * 1024 + 1) <= lines(8 * 1024 + 1)


def test_inside_scan_with_a_traced_offset(backend):
    jax, (x,) = backend.module, normal((2, 6, 4))
    tokens = backend.array(x)

    def step(position, q):
        out = xattn.attention(q[:, None], tokens, tokens, causal=True, q_offset=position)
        return position + 1, out[:, 0]

    _, rows = jax.lax.scan(step, 0, tokens.swapaxes(0, 1))
    expected, _ = reference_attention(x, x, x, causal=True)
    assert_close(backend.numpy(rows).swapaxes(0, 1), expected, "float32")


@pytest.mark.parametrize("implementation", ["tiled", "dense"])
@pytest.mark.slow
def test_strict_promotion_and_leak_checks(backend, small_tiles, implementation):
    jax, (x,) = backend.module, backend.arrays(normal((2, 2, 19, 4)), "bfloat16")
    options = {"causal": True, "alibi": [0.5, 0.25], "sinks": [0.0, 1.0], "dropout": 0.1}
    options |= data_options(1) | {"implementation": implementation}

    def loss(x):
        return xattn.attention(x, x, x, **options).sum()

    with jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        assert jax.eval_shape(jax.grad(loss), x).dtype == x.dtype


@pytest.mark.only(dtype="float64")
def test_float32_stays_float32_when_x64_is_on(backend, dtype, small_tiles):
    (x,) = normal((2, 2, 19, 4))
    options = {"causal": True, "alibi": [0.5, 0.25], "sinks": np.ones(2), "kv_lengths": [19, 4]}
    results = xattn.attention(*[backend.array(x, "float32")] * 3, return_lse=True, **options)
    for actual, expected in zip(results, reference_attention(x, x, x, **options), strict=True):
        assert_close(backend.read(actual, "float32"), expected, "float32")


@pytest.mark.parametrize("implementation", ["tiled", "dense"])
def test_float32_products_ask_for_full_precision(backend, implementation):
    """On a GPU, JAX's default precision for float32 is TF32."""
    jax = backend.module

    def loss(x):
        return xattn.attention(x, x, x, causal=True, implementation=implementation).sum()

    program = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((2, 2, 19, 4), "float32"))
    products = [line for line in program.as_text().splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("outer", ["reverse", "forward"])
def test_first_and_second_derivatives_are_those_of_jax(backend, quick_compiler, outer):
    """The table of transforms needs PyTorch. This runs where JAX is alone, as the newest is."""
    jax, (x, t) = backend.module, backend.arrays(normal(*[(3, 1, 5, 2, 4)] * 2), "float32")

    def derivatives(attention):
        gradient = jax.grad(lambda x: jax.numpy.sin(attention(*x)).sum())
        if outer == "forward":
            return jax.jvp(gradient, (x,), (t,))
        first, pullback = jax.vjp(gradient, x)
        return first, pullback(t)[0]

    ours = functools.partial(xattn.attention, causal=True, layout="bshd")
    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    with jax.default_matmul_precision("highest"):
        actual, expected = backend.jit(lambda: (derivatives(ours), derivatives(theirs)))()
    assert_close(actual, expected, "float32")
