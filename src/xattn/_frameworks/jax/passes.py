"""A kernel's two passes, as JAX traces them.

A pass stays one primitive until the program is lowered. Only then are the platform and the devices
known, and whether the program is being exported, so the table is asked again at that point.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from xattn._core.call import Array, Call, Gradients, Result
from xattn._frameworks.jax.sharding import on_auto_shards
from xattn._kernels.base import Request
from xattn._kernels.table import choose


def forward(call: Call, request: Request) -> Result:
    return Result(*_bind(request, None, call))


def backward(
    call: Call,
    request: Request,
    result: Result,
    d_out: Array,
    d_log_sum: Array,
    wanted: tuple[str, ...],
) -> Gradients:
    return dict(zip(wanted, _bind(request, wanted, call, result, d_out, d_log_sum), strict=True))


def _bind(request: Request, wanted: tuple[str, ...] | None, *arguments: Any) -> list[Array]:
    """The forward pass if nothing is ``wanted``, else the backward pass."""
    operands, structure = jax.tree.flatten(arguments)
    return _pass_p.bind(*operands, structure=structure, request=request, wanted=wanted)


def _result_types(*operands: Any, structure: Any, request: Request, wanted: Any) -> list[Any]:
    call, *_ = jax.tree.unflatten(structure, operands)
    q, work = call.q, jnp.dtype(request.framework.work_dtype(call.q))
    if wanted is not None:
        return [getattr(call, name).update(dtype=work, weak_type=False) for name in wanted]
    types = (call.v.shape[-1], work if request.for_backward else q.dtype), (1, work), (1, work)
    return [q.update(shape=(*q.shape[:-1], n), dtype=dtype, weak_type=False) for n, dtype in types]


def _lower(ctx: Any, *operands: Any, structure: Any, request: Request, wanted: Any) -> Any:
    module = ctx.module_context
    platform = next((name for name in ctx.platforms or module.platforms if name != "cpu"), "cpu")
    request = request._replace(platform=platform, exporting=module.lowering_parameters.for_export)
    context = module.axis_context
    if platform != "cpu" and getattr(context, "device_assignment", ()) is None:
        # cuDNN's wrapper wants the devices. JAX lists them only if it has met that wrapper before.
        context = replace(context, device_assignment=tuple(jax.devices()[: context.num_devices]))
        ctx = ctx.replace(module_context=module.replace(axis_context=context))

    def run(*operands: Array) -> list[Array]:
        call, *rest = jax.tree.unflatten(structure, operands)
        kernel = choose(call, request._replace(for_backward=True))
        if wanted is None:
            results = list(kernel.forward(call, request._replace(need_lse=True)))
        else:
            result, d_out, d_log_sum = rest
            grads = kernel.backward(call, request, result, d_out, d_log_sum, wanted)
            results = [grads[name] for name in wanted]
        return [x.astype(aval.dtype) for x, aval in zip(results, ctx.avals_out, strict=True)]

    # Inside shard_map there is no count. An exported program cannot call back into Python.
    count = 1 if request.exporting else getattr(module.axis_context, "num_devices", 1)
    if count == 1 or count > jax.device_count():
        return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)
    # The partitioner only numbers the devices, so any will do. To ask JAX for the real ones would
    # bar the user's program from abstract meshes, and from having more than one mesh.
    devices = tuple(jax.devices()[:count])
    numbered = replace(module.axis_context, device_assignment=devices, abstract_mesh=None)
    ctx = ctx.replace(module_context=module.replace(axis_context=numbered))
    whole = on_auto_shards(run, devices, ctx.avals_in, ctx.avals_out)
    return mlir.lower_fun(whole, multiple_results=True)(ctx, *operands)


def _batch(
    operands: Sequence[Array], axes: Sequence[Any], *, structure: Any, request: Request, wanted: Any
) -> Any:
    """The mapped axis is one more batch axis. q spans it, and so does what gets a gradient."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    leading = [
        x[None] if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True)
    ]
    call, *rest = jax.tree.unflatten(structure, leading)

    def spread(x: Array) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape[1:]))

    call = call._replace(**{name: spread(getattr(call, name)) for name in ("q", *(wanted or ()))})
    results = _bind(request, wanted, call, *jax.tree.map(spread, rest))
    return results, [0] * len(results)


def _evaluate(*operands: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(_pass_p.bind, **parameters))(*operands)


_pass_p = Primitive("xattn_pass")
_pass_p.multiple_results = True
_pass_p.def_impl(_evaluate)
_pass_p.def_abstract_eval(_result_types)
mlir.register_lowering(_pass_p, _lower)
batching.primitive_batchers[_pass_p] = _batch
