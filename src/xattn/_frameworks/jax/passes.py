"""A kernel's passes, as JAX traces them.

A pass stays one primitive until the program is lowered. Only then are the platform and the devices
known, and whether the program is being exported, so the table is asked again at that point.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef

from xattn._core.array import Array, Arrays
from xattn._core.call import FIELDS, Call
from xattn._core.passes import Pass, differentiated, output_shape
from xattn._frameworks.jax.sharding import as_shared, on_auto_shards
from xattn._kernels import table
from xattn._kernels.base import Request


def run(pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
    """Like `table.run`, but it gives every output: those that nobody needs may be zeros."""
    operands, structure = jax.tree.flatten((call, given))
    outputs = _pass_p.bind(*operands, structure=structure, request=request, pass_=pass_)
    return dict(zip(pass_.outputs, outputs, strict=True))


def _result_types(
    *operands: ShapedArray, structure: PyTreeDef, request: Request, pass_: Pass
) -> list[ShapedArray]:
    call, _ = jax.tree.unflatten(structure, operands)
    work = jnp.dtype(request.framework.work_dtype(call.q))
    types = []
    for name in pass_.outputs:
        like = getattr(call, differentiated(name), call.q)  # whose sharding it has
        dtype = call.q.dtype if request.dtype_of(name) == "input" else work
        types.append(like.update(shape=output_shape(name, call), dtype=dtype, weak_type=False))
    return types


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    structure: PyTreeDef,
    request: Request,
    pass_: Pass,
) -> Any:
    module = ctx.module_context
    platform = next((name for name in ctx.platforms or module.platforms if name != "cpu"), "cpu")
    request = request._replace(platform=platform, exporting=module.lowering_parameters.for_export)
    context = module.axis_context
    if platform != "cpu" and getattr(context, "device_assignment", ()) is None:
        # cuDNN's wrapper wants the devices. JAX lists them only if it has met that wrapper before.
        context = replace(context, device_assignment=tuple(jax.devices()[: context.num_devices]))
        ctx = ctx.replace(module_context=module.replace(axis_context=context))

    def run_kernel(*operands: Array) -> list[Array]:
        call, given = jax.tree.unflatten(structure, operands)
        found = table.run(pass_, call, given, request)
        outputs = []
        for name, aval in zip(pass_.outputs, ctx.avals_out, strict=True):
            x = found[name] if name in found else jnp.zeros(output_shape(name, call))
            outputs.append(jnp.astype(x, aval.dtype))
        return outputs

    # Inside shard_map there is no count. An exported program cannot call back into Python.
    count = 1 if request.exporting else getattr(module.axis_context, "num_devices", 1)
    if count == 1 or count > jax.device_count():
        ctx = ctx.replace(avals_in=_unvarying(ctx.avals_in), avals_out=_unvarying(ctx.avals_out))
        return mlir.lower_fun(run_kernel, multiple_results=True)(ctx, *operands)
    # The partitioner only numbers the devices, so any will do. To ask JAX for the real ones would
    # bar the user's program from abstract meshes, and from having more than one mesh.
    devices = tuple(jax.devices()[:count])
    numbered = replace(module.axis_context, device_assignment=devices, abstract_mesh=None)
    ctx = ctx.replace(module_context=module.replace(axis_context=numbered))
    call, given = jax.tree.unflatten(structure, ctx.avals_in)
    types = jax.tree.leaves((as_shared(call), given))
    whole = on_auto_shards(run_kernel, devices, types, ctx.avals_out)
    return mlir.lower_fun(whole, multiple_results=True)(ctx, *operands)


def _unvarying(types: Sequence[ShapedArray]) -> list[ShapedArray]:
    """Without the axes of ``shard_map`` that they vary over, which no kernel needs to know.

    In JAX 0.10.0, cuDNN's wrapper drops those axes from its results, and then has no gradient.
    """
    nowhere = ShapedArray((), jnp.float32).manual_axis_type
    return [x.update(manual_axis_type=nowhere) for x in types]


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    structure: PyTreeDef,
    request: Request,
    pass_: Pass,
) -> tuple[list[Array], list[int]]:
    """The mapped axis is one more batch axis. q spans it, and so does what gets a gradient."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    leading = [
        x[None] if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True)
    ]
    call, given = jax.tree.unflatten(structure, leading)

    def spread(x: Array) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape[1:]))

    names = "q", *[name for name in map(differentiated, pass_.outputs) if name in FIELDS]
    call = call.with_arrays({name: spread(getattr(call, name)) for name in names})
    outputs = list(run(pass_, call, jax.tree.map(spread, given), request).values())
    return outputs, [0] * len(outputs)


def _evaluate(*operands: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(_pass_p.bind, **parameters))(*operands)


_pass_p = Primitive("xattn_pass")
_pass_p.multiple_results = True
_pass_p.def_impl(_evaluate)
_pass_p.def_abstract_eval(_result_types)
mlir.register_lowering(_pass_p, _lower)
batching.primitive_batchers[_pass_p] = _batch
