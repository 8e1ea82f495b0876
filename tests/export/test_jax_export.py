"""`jax.export` with symbolic sizes, and a window that is traced."""

from functools import partial

import numpy as np
import pytest
from backends import assert_close, need, normal
from scripts import implementations, run_python

import xattn

jax = need("jax")
jnp = jax.numpy

pytestmark = pytest.mark.slow


def exported(function, *specs):
    scope = jax.export.SymbolicScope()
    types = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtype)
        for shape, dtype in specs
    ]
    return jax.export.export(jax.jit(function))(*types)


def floats(*shapes):
    return [x.astype(np.float32) for x in normal(*shapes)]


@pytest.mark.parametrize("implementation", implementations("`jax.export` with symbolic sizes"))
def test_symbolic_batch_and_lengths_forward_and_backward(implementation):
    options = {"window": (300, 0), "dropout": 0.1, "seed": 3, "alibi": [0.0, 0.01], "sinks": [1, 0]}

    def step(q, k, lengths):
        offsets = lengths - q.shape[-2]
        more = {"kv_lengths": lengths, "q_offset": offsets, "implementation": implementation}
        out, pullback = jax.vjp(lambda q, k: xattn.attention(q, k, k, **more, **options), q, k)
        return out, *pullback(out)

    program = exported(step, ("b, 2, l, 8", "f4"), ("b, 1, s, 8", "f4"), ("b", "i4"))
    for lengths, queries, keys in ([5], 1, 7), ([700, 333], 290, 700):
        q, k = floats((len(lengths), 2, queries, 8), (len(lengths), 1, keys, 8))
        n = np.int32(lengths)
        more = {"kv_lengths": n, "q_offset": n - queries, "implementation": "dense"}
        out, pullback = xattn.attention_vjp(q, k, k, **more, **options)
        dq, dk, dv = pullback(out)
        for x, y in zip(program.call(q, k, n), (out, dq, dk + dv), strict=True):
            assert_close(x, y, "float32", factor=np.abs(y).max(initial=1))


def test_a_symbolic_offset_a_mask_and_linear_memory():
    def function(q, k, mask):
        return xattn.attention(q, k, k, causal=True, mask=mask, layout="bshd")

    program = exported(function, ("b, l, 2, 8", "f4"), ("b, s, 2, 8", "f4"), ("b, 1, 1, s", "?"))
    q, k, mask = floats((2, 9, 2, 8), (2, 20, 2, 8), (2, 1, 1, 20))
    assert_close(program.call(q, k, mask > 0), function(q, k, mask > 0), "float32")

    x, mask = (
        jax.ShapeDtypeStruct((1, 8192, 2, 8), "f4"),
        jax.ShapeDtypeStruct((1, 1, 1, 8192), "?"),
    )
    memory = jax.jit(program.call).lower(x, x, mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8192**2 / 4


def test_the_result_runs_without_xattn(tmp_path):
    need("flatbuffers")
    (x,) = floats((3, 2, 11, 8))
    np.save(tmp_path / "x.npy", x)
    for name, shape in ("fixed", "3, 2, 11, 8"), ("open", "b, 2, l, 8"):
        program = exported(lambda x: xattn.attention(x, x, x, causal=True), (shape, "f4"))
        (tmp_path / name).write_bytes(program.serialize(vjp_order=1))
    run_python(f"""
        import os, pathlib, sys
        sys.modules["xattn"] = None
        import jax, numpy as np
        os.chdir({str(tmp_path)!r})
        for name in "fixed", "open":
            program = jax.export.deserialize(bytearray(pathlib.Path(name).read_bytes()))
            out, pullback = jax.vjp(program.call, np.load("x.npy"))
            np.save(name + ".npy", [out, *pullback(out)])
    """)
    out, pullback = xattn.attention_vjp(x, x, x, causal=True)
    for name in "fixed", "open":
        assert_close(np.load(tmp_path / f"{name}.npy"), [out, sum(pullback(out))], "float32")


def test_a_keras_functional_model(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = need("keras")

    class Causal(keras.Layer):
        def call(self, x):
            return xattn.attention(x, x, x, causal=True, layout="bshd")

    tokens, (x,) = keras.Input((None, 2, 8)), floats((3, 11, 2, 8))
    model = keras.Model(tokens, Causal()(tokens))
    assert model.output_shape == (None, None, 2, 8)
    assert_close(model(x), Causal().call(x), "float32")


def test_a_named_native_kernel_is_refused():
    with pytest.raises(ValueError, match="cannot hold native code"):
        exported(lambda x: xattn.attention(x, x, x, implementation="llvm"), ("b, 2, 4, 8", "f4"))


@pytest.mark.parametrize("implementation", ["llvm", "tiled"])
def test_a_scan_gives_each_layer_its_own_window(implementation):
    def layer(x, size, **more):
        def not_third(b, h, q_idx, kv_idx):
            return kv_idx != 3

        return xattn.attention(x, x, x, window=(size, size // 2), mask_mod=not_third, **more), None

    (x,), sizes = floats((2, 2, 40, 8)), [0, 5, 2**31 - 1, 17]
    found, _ = jax.lax.scan(partial(layer, implementation=implementation), x, jnp.array(sizes))
    for size in sizes:
        x, _ = layer(x, size, implementation="dense")
    assert_close(found, x, "float32")


def test_a_side_of_a_window_is_one_integer():
    x = jnp.ones((4, 8))
    with pytest.raises(TypeError, match="0-d integer array"):
        xattn.attention(x, x, x, window=(jnp.array(2.0), 0))
    with pytest.raises(ValueError, match=">= 0"):
        xattn.attention(x, x, x, window=(jnp.array(-1), 0))
