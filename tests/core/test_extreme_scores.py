"""Scales that are arrays, and scores and positions so large that rounding could hide a term."""

import numpy as np
import pytest
from backends import JAX, TORCH, assert_close, normal, rounded

import xattn

pytestmark = [
    pytest.mark.only(dtype="float32"),
    pytest.mark.on_jax(backend="jax-jit"),
    pytest.mark.uses("D%8", "return_lse"),
    pytest.mark.usefixtures("quick_compiler"),
]
SHAPES = [(2, 4, 9, 4), (2, 2, 13, 4), (2, 2, 13, 4), (2, 4, 9, 4)]


def exact(q, k, v, d_out, **options):
    out, pullback = xattn.attention_vjp(q, k, v, implementation="dense", **options)
    return out, *pullback(d_out)


def learnt(cell, value):
    """A float32 scale whose value xattn cannot read: "jax-jit" traces every array."""
    scale = cell.backend.array(value, "float32")
    return scale.requires_grad_() if cell.backend.framework == "torch" else scale


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"softcap": 0.5}, marks=pytest.mark.uses("softcap"))], ids=str
)
def test_an_array_as_scale_gives_the_gradients_of_the_number(cell, options):
    inputs = cell.normal(*SHAPES)
    found = cell.vjp(*inputs, scale=learnt(cell, 0.1), **options)
    for x, y in zip(found, exact(*inputs, scale=0.1, **options), strict=True):
        cell.assert_close(x, y)


@pytest.mark.only(backend=(*TORCH, *JAX))
@pytest.mark.parametrize("value", [0.1, 0.0])
@pytest.mark.uses("softcap")
def test_the_gradient_of_the_scale(cell, value):
    q, k, v, d_out = cell.normal(*SHAPES)
    *qkv, weights = cell.backend.arrays((q, k, v, d_out))

    def loss(scale):
        options = {"softcap": 2.0, "implementation": cell.implementation}
        return (xattn.attention(*qkv, scale=scale, **options) * weights).sum()

    scale, module = learnt(cell, value), cell.backend.module
    if cell.backend.framework == "torch":
        (found,) = module.autograd.grad(loss(scale), scale)
    else:
        found = cell.backend.jit(module.grad(loss))(scale)
    above, below = (exact(q, k, v, d_out, scale=value + h, softcap=2.0)[0] for h in (1e-6, -1e-6))
    cell.assert_close(cell.backend.numpy(found), np.sum((above - below) * d_out) / 2e-6)


@pytest.mark.only(dtype="float16")
def test_a_learnt_scale_does_not_overflow_float16(cell):
    q, one = np.array([[1e4]]), np.ones((1, 1))
    assert cell.attention(q, one, one, scale=learnt(cell, 10.0)) == 1


@pytest.mark.on_jax(backend="jax")
@pytest.mark.parametrize("scale", [np.array(0.25), np.float32(0.25)], ids=["array", "scalar"])
def test_a_numpy_scale_beside_any_arrays(cell, scale):
    q, k, v, d_out = cell.normal(*SHAPES)
    arrays = cell.backend.arrays((q, k, v))
    out = xattn.attention(*arrays, scale=scale, implementation=cell.implementation)
    cell.assert_close(cell.backend.numpy(out), exact(q, k, v, d_out, scale=0.25)[0])


@pytest.mark.only(backend="jax")
@pytest.mark.on_jax(backend="jax")
def test_a_new_array_as_scale_does_not_recompile(cell, caplog):
    jax, (x,) = cell.backend.module, cell.backend.arrays(cell.normal((3, 23)))

    def compilations(*scales):
        caplog.clear()
        with jax.log_compiles():
            for scale in scales:
                xattn.attention(x, x, x, scale=scale, implementation=cell.implementation)
        return caplog.text.count("Compiling")

    first, second = ([make(value) for make in (np.array, jax.numpy.array)] for value in (0.1, 0.2))
    assert compilations(*first) > 0
    assert compilations(*second) == 0


def test_large_equal_scores_share_the_gradient(cell):
    q, k, ones = np.full((1, 1), 2.0**14), np.full((8, 1), 2.0**14), np.ones((8, 1))
    *_, dv = cell.vjp(q, k, ones, ones[:1], scale=1.0)
    cell.assert_close(dv, ones / 8)


def test_huge_queries_and_keys_give_finite_gradients(cell):
    q, k, v, d_out = cell.normal(*[(1, 2, 40, 128)] * 4)
    q, k = rounded(q * 1e4, "float32"), rounded(k * 1e4, "float32")
    found = cell.vjp(q, k, v, d_out, causal=True)
    assert all(np.isfinite(x).all() for x in found)
    cell.assert_close(found[3], exact(q, k, v, d_out, causal=True)[3])


@pytest.mark.uses("alibi")
@pytest.mark.parametrize("offset", [10**6, -(10**6)])
def test_alibi_far_from_the_keys(cell, offset):
    inputs = cell.normal((1, 3, 4), (1, 64, 4), (1, 64, 4), (1, 3, 4))
    found = cell.vjp(*inputs, alibi=np.array([0.5]), q_offset=offset)
    # Beyond either end, moving further adds the same to every score of a row.
    bias = -0.5 * np.abs((63 if offset > 0 else 0) - np.arange(64))
    for x, y in zip(found, exact(*inputs, bias=bias), strict=True):
        cell.assert_close(x, y)


@pytest.mark.uses("window", "q_offset", "lookahead")
@pytest.mark.parametrize(
    ("window", "offset", "seen"),
    [
        ((2**29, 0), 2**30, 0),
        ((0, 2**29), -(2**30), 0),
        ((2**30 - 6, 0), 2**30, 2),
        ((0, 2**30 + 2), -(2**30), 3),
        ((2**31 - 2, 2**31 - 2), 2**30, 8),
        ((10**30, 10**30), -(2**30), 8),
    ],
)
def test_huge_windows_and_offsets(cell, window, offset, seen):
    q, k, options = np.zeros((1, 1)), np.ones((8, 1)), {"window": window, "q_offset": offset}
    out, lse = cell.attention(q, k, k, return_lse=True, **options)
    assert out == min(seen, 1)
    cell.assert_close(np.exp(lse), [seen])


@pytest.mark.only(backend="torch", implementation=("llvm", "tiled", "auto"))
def test_rows_that_see_only_a_large_negative_bias(cell):
    inputs = cell.backend.arrays(normal(*[(1, 1, 2600, 8)] * 3))
    bias = cell.backend.array(np.where(np.arange(2600) < 2000, -1e9, 0))
    found, dense = (
        cell.backend.numpy(xattn.attention(*inputs, causal=True, bias=bias, implementation=name))
        for name in (cell.implementation, "dense")
    )
    assert_close(found, dense, "float32")
