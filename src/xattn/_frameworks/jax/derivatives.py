"""Gives any kernel forward and reverse derivatives in JAX, to any order.

``custom_vjp`` forbids forward mode, and reverse mode cannot transpose a loop with traced bounds.
So the pass has a ``custom_jvp`` whose tangent is one linear primitive, which states its transpose:
the kernel's backward pass. Reverse mode then runs only that. Forward mode and higher derivatives
differentiate the core's tiled pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from xattn._core.array import Arrays
from xattn._core.call import DIFFERENTIABLE, Call, Result
from xattn._core.forward import forward
from xattn._core.passes import FORWARD, Pass, backward_inputs, backward_pass, differentiated
from xattn._frameworks.jax import passes
from xattn._frameworks.jax.loops import DenseOps, StagedOps
from xattn._frameworks.jax.symbolic import has_symbolic_size
from xattn._kernels.base import Request
from xattn._kernels.table import choose

# (reversible, constants, x) -> y, which is linear in x. For ``reversible``, see `StagedOps`.
Map = Callable[[bool, list[Array], list[Array]], list[Array]]


@dataclass(frozen=True)  # JAX takes a weak reference to it, which no tuple allows
class _Linear:
    apply: Map
    transpose: Map
    constants: int  # how many operands of the primitive come before x

    def transposed(self) -> "_Linear":
        return _Linear(self.transpose, self.apply, self.constants)

    def __call__(self, *operands: Array, reversible: bool = False) -> list[Array]:
        at = self.constants
        with jax.numpy_rank_promotion("allow"):
            return self.apply(reversible, list(operands[:at]), list(operands[at:]))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend(request: Request, call: Call) -> Result:
    return _as_requested(Result(**passes.run(FORWARD, call, {}, request)), call, request)


def _as_requested(result: Result, call: Call, request: Request) -> Result:
    dtype = result.out.dtype if request.for_backward else call.q.dtype
    return result._replace(out=jnp.astype(result.out, dtype))


@partial(attend.defjvp, symbolic_zeros=True)
def _attend_jvp(
    request: Request, primals: tuple[Call], tangents: tuple[Call]
) -> tuple[Result, ...]:
    (call,), (d_call,) = primals, tangents
    call.check_differentiable()
    precise = request._replace(for_backward=True)
    result = attend(precise, call)
    moving = {name: d.astype(result.out.dtype) for name, d in _moving(d_call).items()}
    constants, structure = jax.tree.flatten((call, result))
    jacobian = _jacobian(precise, structure, tuple(moving))
    d_out, d_log_sum = _linear_p.bind(*constants, *moving.values(), linear=jacobian)
    tangent = Result(d_out, jnp.zeros_like(result.row_max), d_log_sum)
    return _as_requested(result, call, request), _as_requested(tangent, call, request)


def pull_back(pass_: Pass, call: Call, given: dict[str, Array], request: Request) -> Arrays:
    result = Result(*[given[name] for name in Result._fields])
    constants, structure = jax.tree.flatten((call, result))
    jacobian = _jacobian(request, structure, tuple(map(differentiated, pass_.outputs)))
    d_log_sum = given["d_log_sum"] if "d_log_sum" in given else jnp.zeros_like(result.log_sum)
    cotangents = [x.astype(result.out.dtype) for x in (given["d_out"], d_log_sum)]
    grads = _linear_p.bind(*constants, *cotangents, linear=jacobian.transposed())
    return dict(zip(pass_.outputs, grads, strict=True))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def unless_differentiated(
    fast: Callable[[Call], Array], plain: Callable[[Call], Array], call: Call
) -> Array:
    return fast(call)


@partial(unless_differentiated.defjvp, symbolic_zeros=True)
def _plain_jvp(
    _: object, plain: Callable[[Call], Array], primals: tuple[Call], tangents: tuple[Call]
) -> tuple[Array, Array]:
    (call,), (d_call,) = primals, tangents
    moving = _moving(d_call)
    arrays = {name: getattr(call, name) for name in moving}
    return jax.jvp(lambda arrays: plain(call.with_arrays(arrays)), (arrays,), (moving,))


def _moving(d_call: Call) -> dict[str, Array]:
    """The tangents that are not known to be zero."""
    tangents = {name: getattr(d_call, name) for name in DIFFERENTIABLE}
    return {n: d for n, d in tangents.items() if d is not None and not isinstance(d, SymbolicZero)}


def _differentiable_ops(call: Call, request: Request, reversible: bool) -> DenseOps:
    if has_symbolic_size(call):
        return DenseOps(call.q)
    return StagedOps(call, request.platform, differentiable=True, reversible=reversible)


@lru_cache(maxsize=256)
def _jacobian(request: Request, structure: PyTreeDef, names: tuple[str, ...]) -> _Linear:
    """From the tangents of ``names`` to those of ``(out, log_sum)``, in the working precision."""

    def apply(reversible: bool, constants: list[Array], tangents: list[Array]) -> list[Array]:
        call, _ = jax.tree.unflatten(structure, constants)
        ops = _differentiable_ops(call, request, reversible)

        def run(*inputs: Array) -> list[Array]:
            result = forward(call._replace(**dict(zip(names, inputs, strict=True))), ops)
            return [result.out, result.log_sum]

        return jax.jvp(run, [getattr(call, name).astype(ops.dtype) for name in names], tangents)[1]

    def transpose(reversible: bool, constants: list[Array], cotangents: list[Array]) -> list[Array]:
        call, result = jax.tree.unflatten(structure, constants)
        pass_ = backward_pass(names)
        if reversible:
            ops = _differentiable_ops(call, request, reversible)
            if not choose(call, request).gives_lse:
                result = forward(call, ops)
            grads = pass_.run(call, backward_inputs(result, *cotangents), ops)
        else:
            grads = passes.run(pass_, call, backward_inputs(result, *cotangents), request)
        return [grads[name] for name in pass_.outputs]

    jit = partial(jax.jit, static_argnums=0)
    return _Linear(jit(apply), jit(transpose), structure.num_leaves)


def _evaluate(*operands: Array, linear: _Linear) -> list[Array]:
    return linear(*operands)


def _result_types(*operands: ShapedArray, linear: _Linear) -> list[ShapedArray]:
    return jax.make_jaxpr(linear.__call__)(*operands).out_avals


def _transpose(
    cotangents: Sequence[Array], *operands: Array, linear: _Linear
) -> list[Array | None]:
    at = linear.constants
    cotangents = [ad.instantiate_zeros(x) for x in cotangents]
    grads = _linear_p.bind(*operands[:at], *cotangents, linear=linear.transposed())
    wanted = map(ad.is_undefined_primal, operands[at:])
    return [None] * at + [grad if want else None for grad, want in zip(grads, wanted, strict=True)]


def _jvp(
    primals: list[Array], tangents: list[Array], *, linear: _Linear
) -> tuple[list[Array], ...]:
    """Higher derivatives, by JAX's own rules, through loops that reverse mode can transpose."""
    moving = [n for n, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def run(*inputs: Array) -> list[Array]:
        given = dict(zip(moving, inputs, strict=True))
        return linear(*(given.get(n, x) for n, x in enumerate(primals)), reversible=True)

    return jax.jvp(run, [primals[n] for n in moving], [tangents[n] for n in moving])


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, linear: _Linear
) -> tuple[list[Array], list[int]]:
    at = linear.constants
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    # Every x and y is batched along axis 0, so that the transpose maps the same axes.
    xs = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[at:], axes[at:], strict=True)
    ]

    def mapped(function: Map) -> Map:
        return lambda reversible, *arrays: jax.vmap(
            partial(function, reversible), (list(axes[:at]), 0)
        )(*arrays)

    batched = _Linear(mapped(linear.apply), mapped(linear.transpose), at)
    results = _linear_p.bind(*operands[:at], *xs, linear=batched)
    return results, [0] * len(results)


_linear_p = Primitive("xattn_jacobian")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(_result_types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
