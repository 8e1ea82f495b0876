"""JAX on a GPU, without one: JAX's real cuDNN wrapper is traced and lowered for CUDA.

Only the questions about the device are answered for it. Nothing here runs cuDNN.
"""

import functools
import re

import numpy as np
import pytest
from backends import QUICK_COMPILER, assert_close, need, normal

import xattn
from xattn._kernels import cudnn

FORWARD, BACKWARD = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"


@pytest.fixture
def jax():
    jax = need("jax")
    if jax.default_backend() != "cpu":
        pytest.skip("with a GPU the matrix runs the real kernel")
    jax.clear_caches()
    yield jax
    jax.clear_caches()


@pytest.fixture
def gpu_machine(jax, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as wrapper

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(cudnn, "_has_kernel", lambda: True)
    monkeypatch.setattr(wrapper, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(wrapper, "check_compute_capability", lambda least: float(least) <= 8.0)


def for_cuda(jax, function, *shapes, dtype="bfloat16"):
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


def cudnn_calls(program):
    return set(re.findall(r"__cudnn\$\w+", program))


def transformed(jax, name, attend):
    """A function of (q, k), whose k serves as v too."""

    def loss(q, k):
        return attend(q, k, k).astype("float32").sum()

    def twice(x, axis=0):
        return jax.numpy.stack([x, x * 2], axis)

    grad = jax.grad(loss, (0, 1))
    mesh, heads = jax.sharding.Mesh(jax.devices()[:2], "heads"), jax.P(None, "heads")
    return {
        "plain": loss,
        "grad": grad,
        "checkpoint": jax.grad(jax.checkpoint(loss)),
        "scan": jax.grad(lambda q, k: jax.lax.map(lambda q: loss(q, k), twice(q)).sum()),
        "jvp": lambda q, k: jax.jvp(loss, (q, k), (q, k)),
        "second derivative": jax.grad(lambda q, k: (grad(q, k)[0].astype("float32") ** 2).sum()),
        "vmap of q": lambda q, k: jax.vmap(loss, (0, None))(twice(q), k),
        "vmap of k": lambda q, k: jax.vmap(loss, (None, 2))(q, twice(k, 2)),
        "vmap of grad": lambda q, k: jax.vmap(grad, (1, None))(twice(q, 1), k),
        "shard_map": jax.shard_map(grad, mesh=mesh, in_specs=(heads, heads), out_specs=heads),
        "jacrev": jax.jacrev(lambda q, k: attend(q, k, k)[0, 0, 0, :2]),
    }[name]


@pytest.mark.usefixtures("gpu_machine")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, {FORWARD}) for name in ("plain", "jvp", "vmap of q", "vmap of k")],
        *[
            (name, {FORWARD, BACKWARD})
            for name in (
                "grad",
                "checkpoint",
                "scan",
                "vmap of grad",
                "jacrev",
                "shard_map",
                "second derivative",
            )
        ],
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_each_transform_lowers_with_the_real_wrapper(jax, name, expected):
    attend = functools.partial(xattn.attention, causal=True)
    program = for_cuda(jax, transformed(jax, name, attend), (2, 4, 19, 8), (1, 2, 19, 8))
    assert cudnn_calls(program) >= expected


@pytest.mark.usefixtures("gpu_machine")
@pytest.mark.parametrize("options", [{}, {"causal": True, "window": (3, 0), "q_offset": 0}])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (7, 10), (8, 9)])
def test_any_length_has_a_gradient(jax, options, queries, keys):
    step = transformed(jax, "grad", functools.partial(xattn.attention, **options))
    program = for_cuda(jax, step, (2, queries, 8), (2, keys, 8), dtype="float16")
    assert cudnn_calls(program) == {FORWARD, BACKWARD}


@pytest.mark.usefixtures("gpu_machine")
def test_cpu_arrays_on_a_gpu_machine_are_differentiated_on_the_cpu(jax):
    x = jax.numpy.ones((2, 19, 8), "bfloat16")
    dv = jax.grad(lambda v: xattn.attention(x, x, v).astype("float32").sum())(x)
    assert_close(np.asarray(dv), np.ones(x.shape), "bfloat16")


@pytest.mark.usefixtures("gpu_machine")
@pytest.mark.parametrize(
    ("cause", "dtype", "options"),
    [
        ("float32", "float32", {}),
        ("q_offset", "float16", {"causal": True, "q_offset": 3}),
        ("window", "float16", {"window": (2, 2)}),
        ("kv_lengths", "float16", {"kv_lengths": 3}),
        ("softcap", "bfloat16", {"softcap": 3.0}),
    ],
)
def test_other_calls_get_tiles_whose_products_have_the_inputs_dtype(jax, cause, dtype, options):
    def lowered(implementation):
        attend = functools.partial(xattn.attention, implementation=implementation, **options)
        return for_cuda(jax, transformed(jax, "grad", attend), *[(16, 8192, 128)] * 2, dtype=dtype)

    with pytest.raises(ValueError, match=cause):
        lowered("cudnn")
    program = lowered("auto")
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products and not cudnn_calls(program)
    short = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[dtype]
    for line in products:
        assert re.search(rf"\(tensor<\S*16x\S*x{short}>, tensor<\S*x{short}>\) -> \S*xf32>", line)
        assert ("HIGHEST" in line) == (dtype == "float32")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grad", {}),
        ("second derivative", {"causal": True, "window": (3, 0)}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_padding_and_layouts_around_the_wrapper(jax, monkeypatch, name, options):
    """XLA's attention takes cuDNN's place here, so this tests xattn's side of the call alone."""
    real = jax.nn.dot_product_attention

    def by_xla(*arrays, implementation, **options):
        return real(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", by_xla)
    monkeypatch.setattr(cudnn.Cudnn, "unsupported_reason", lambda *_: None)
    arrays = [x.astype("float32") for x in normal((2, 4, 9, 8), (1, 2, 9, 8))]

    def run(implementation):
        attend = functools.partial(xattn.attention, implementation=implementation, **options)
        return jax.tree.leaves(
            jax.jit(transformed(jax, name, attend), compiler_options=QUICK_COMPILER)(*arrays)
        )

    for actual, expected in zip(run("cudnn"), run("dense"), strict=True):
        assert_close(actual, expected, "float32", factor=np.abs(expected).max())
