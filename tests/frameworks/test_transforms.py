"""Each entry of the table in docs/training.md: the transform is right, or it raises."""

import functools
import types

import numpy as np
import pytest
from backends import Backend, assert_close, normal
from mixes import every_option
from scripts import read_table

import xattn
from xattn.conformance._reference import reference_attention

TABLE = {row["Transform"]: row for row in read_table("training.md", "Transform")}
COLUMNS = {  # the header "PyTorch `tiled`" stands for ("torch", "tiled")
    tuple(header.lower().removeprefix("py").replace("`", "").split()): header
    for header in list(TABLE["Reverse mode"])[1:]
}
SHAPE = (3, 2, 4, 11, 8)  # q, k and v, stacked into the one input of a transform
LEARNED = ("bias", "alibi", "sinks")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        # PyTorch's own: forward mode scripts decompositions, and the CPU kernel loops under vmap.
        "ignore:`torch.jit.script` is deprecated",
        "ignore:There is a performance drop because we have not yet implemented the batching rule",
    ),
]


def torch_transforms(torch, f, x, t):
    """Map each row to the quantity that it computes, and how."""
    from torch.autograd import forward_ad
    from torch.utils.checkpoint import checkpoint

    func = torch.func

    def loss(x):
        return f(x).sin().sum()

    def backward(function, **options):
        leaf = x.clone().requires_grad_()
        return leaf, torch.autograd.grad(function(leaf), leaf, **options)[0]

    def double_backward():
        leaf, gradient = backward(loss, create_graph=True)
        return torch.autograd.grad(gradient, leaf, t)[0]

    def dual():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent

    def slope(x):
        return func.jvp(loss, (x,), (t,))[1]

    def along_t(step):
        return f(x + step * t)

    def checkpointed(x):
        return checkpoint(loss, x, use_reentrant=False)

    def compiled(function):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    zero, pair = torch.zeros((), dtype=x.dtype, device=x.device), torch.stack([t, x])
    return {
        "Reverse mode": ("gradient", lambda: backward(loss)[1], lambda: func.grad(loss)(x)),
        "Forward mode": ("tangent", lambda: func.jvp(f, (x,), (t,))[1], dual),
        "`jacrev`": ("slope", lambda: func.jacrev(lambda s: along_t(s).sin().sum())(zero)),
        "`jacfwd`": ("tangent", lambda: func.jacfwd(along_t)(zero)),
        "Reverse over reverse": (
            "curvature",
            double_backward,
            lambda: func.vjp(func.grad(loss), x)[1](t)[0],
        ),
        "Forward over reverse": ("curvature", lambda: func.jvp(func.grad(loss), (x,), (t,))[1]),
        "Reverse over forward": ("curvature", lambda: func.grad(slope)(x)),
        "Forward over forward": ("bend", lambda: func.jvp(slope, (x,), (t,))[1]),
        "`vmap`": ("value", lambda: torch.vmap(f)(pair)[1]),
        "`vmap` of a gradient": ("gradient", lambda: torch.vmap(func.grad(loss))(pair)[1]),
        "Gradient of a `vmap`": (
            "gradient",
            lambda: backward(lambda x: torch.vmap(loss)(torch.stack([t, x]))[1])[1],
        ),
        "Checkpointing": ("gradient", lambda: backward(checkpointed)[1]),
        "Compilation, with backward": ("gradient", lambda: backward(compiled(loss))[1]),
    }


def jax_transforms(jax, f, x, t):
    jnp = jax.numpy

    def loss(x):
        return jnp.sin(f(x)).sum()

    def slope(x):
        return jax.jvp(loss, (x,), (t,))[1]

    def along_t(step):
        return f(x + step * t)

    pair = jnp.stack([t, x])
    return {
        "Reverse mode": ("gradient", lambda: jax.grad(loss)(x)),
        "Forward mode": ("tangent", lambda: jax.jvp(f, (x,), (t,))[1]),
        "`jacrev`": ("slope", lambda: jax.jacrev(lambda s: jnp.sin(along_t(s)).sum())(0.0)),
        "`jacfwd`": ("tangent", lambda: jax.jacfwd(along_t)(0.0)),
        "Reverse over reverse": ("curvature", lambda: jax.vjp(jax.grad(loss), x)[1](t)[0]),
        "Forward over reverse": ("curvature", lambda: jax.jvp(jax.grad(loss), (x,), (t,))[1]),
        "Reverse over forward": ("curvature", lambda: jax.grad(slope)(x)),
        "Forward over forward": ("bend", lambda: jax.jvp(slope, (x,), (t,))[1]),
        "`vmap`": ("value", lambda: jax.vmap(f)(pair)[1]),
        "`vmap` of a gradient": ("gradient", lambda: jax.vmap(jax.grad(loss))(pair)[1]),
        "Gradient of a `vmap`": (
            "gradient",
            lambda: jax.grad(lambda pair: jax.vmap(loss)(pair)[1])(pair)[1],
        ),
        "Checkpointing": ("gradient", lambda: jax.grad(jax.checkpoint(loss))(x)),
        "Compilation, with backward": ("gradient", lambda: jax.jit(jax.grad(loss))(x)),
    }


def problem(backend, attention, mixed):
    """Return `(f, x, t)`. If mixed, x also feeds bias, alibi and sinks, and f uses lse."""
    x, t = backend.arrays(normal(SHAPE, SHAPE), "float64")
    options = every_option("float64", length=11) if mixed else {"causal": True}
    options = backend.arrays(options, "float64")

    def f(x):
        if not mixed:
            return attention(x[0], x[1], x[2], **options)
        bump = {
            "bias": x[0, 0, :, None, :, 0],
            "alibi": x[1, 0, :, 0, 0],
            "sinks": x[2, 0, :, 0, 0],
        }
        learned = {name: options[name] + bump[name] / 16 for name in LEARNED}
        out, lse = attention(x[0], x[1], x[2], **{**options, **learned}, return_lse=True)
        return out + lse[..., None]

    return f, x, t


@functools.cache
def expected(mixed):
    def attention(*inputs, return_lse=False, **options):
        out, lse = reference_attention(*inputs, **options)
        return (out, lse) if return_lse else out

    backend = Backend("torch")
    f, x, t = problem(backend, attention, mixed)
    functional = backend.module.autograd.functional
    value, tangent = functional.jvp(f, x, t)
    gradient = functional.vjp(lambda x: f(x).sin().sum(), x)[1]
    curvature = functional.vhp(lambda x: f(x).sin().sum(), x, t)[1]
    return types.SimpleNamespace(
        value=value,
        tangent=tangent,
        gradient=gradient,
        slope=(gradient * t).sum(),
        curvature=curvature,
        bend=(curvature * t).sum(),
    )


@pytest.mark.only(dtype="float64")
@pytest.mark.parametrize(("backend", "implementation"), COLUMNS, indirect=["backend"])
@pytest.mark.parametrize("transform", TABLE)
def test_the_table(cell, small_tiles, quick_compiler, transform):
    backend = cell.backend
    entry = TABLE[transform][COLUMNS[backend.name, cell.implementation]]
    assert entry in ("yes", "raises")
    attention = functools.partial(xattn.attention, implementation=cell.implementation)
    transforms = torch_transforms if backend.framework == "torch" else jax_transforms
    for mixed in [True] if backend.framework == "jax" else [False, True]:
        f, x, t = problem(backend, attention, mixed)
        quantity, *ways = transforms(backend.module, f, x, t)[transform]
        if backend.framework == "jax":  # as one program, which is quicker to compile than its parts
            ways = [backend.jit(compute) for compute in ways]
        wanted = getattr(expected(mixed), quantity).numpy()
        for compute in ways:
            if entry == "raises":
                with pytest.raises((RuntimeError, TypeError, ValueError)):
                    compute()
            else:
                size = np.abs(wanted).max(initial=1)
                assert_close(backend.numpy(compute()), wanted, "float64", factor=size)


@pytest.mark.only(backend=("torch", "torch-cuda"), dtype="float64", implementation="tiled")
@pytest.mark.parametrize("kv_lengths", [1050, np.array([1100, 700])], ids=["int", "array"])
def test_higher_derivatives_keep_positions_across_strips(cell, kv_lengths):
    torch = cell.backend.module
    x, t = cell.backend.arrays(cell.normal((2, 1, 1100, 4), (2, 1, 1100, 4)), "float64")
    options = {"window": (40, 3), "kv_lengths": kv_lengths, "dropout": 0.3, "seed": 1}
    options |= {"alibi": [0.1], "sinks": [0.5]}

    def derivatives(implementation):
        def f(x):
            return xattn.attention(x, x, x, implementation=implementation, **options)

        gradient = torch.func.grad(lambda x: f(x).sin().sum())
        return [torch.func.jvp(g, (x,), (t,))[1] for g in (f, gradient)]

    for actual, expected in zip(derivatives("tiled"), derivatives("dense"), strict=True):
        cell.assert_close(cell.backend.numpy(actual), cell.backend.numpy(expected))
