"""Runs a kernel on JAX's arrays, under an inner ``jit``, so that an eager call compiles once."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from typing import Any, TypeAlias

import jax

from xattn._core.array import Array, Arrays
from xattn._core.call import Call, Result, Spec
from xattn._core.ops import Ops
from xattn._core.passes import FORWARD, Pass
from xattn._frameworks.execution import Execution, T
from xattn._frameworks.jax import derivatives, passes
from xattn._frameworks.jax.loops import DenseOps, StagedOps, vary_alike
from xattn._frameworks.jax.sequences import SequenceOps
from xattn._frameworks.jax.sharding import on_explicit_shards
from xattn._frameworks.jax.symbolic import SymbolicOps, has_symbolic_size
from xattn._kernels import table
from xattn._kernels.base import Request

jax.tree_util.register_static(Spec)

_Run: TypeAlias = Callable[[Pass, Call, Arrays, Request], Arrays]  # as `table.run`


@cache
def _jit(function: Callable[..., Any], static: int) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=tuple(range(static)))


@cache
def _with_rank_promotion(function: Callable[..., T]) -> Callable[..., T]:
    """xattn broadcasts by rank, whatever the user asks of their own code."""

    @wraps(function)
    def promoting(*arguments: Any) -> T:
        with jax.numpy_rank_promotion("allow"):
            return function(*arguments)

    return promoting


def _on_each_platform(
    run: _Run, pass_: Pass, call: Call, given: Arrays, request: Request
) -> Arrays:
    """``run`` for the request's platform, or else for each one on which some kernel takes it."""

    def run_on(platform: str, call: Call) -> Arrays:
        return run(pass_, call, given, request._replace(platform=platform))

    def is_refused_on(platform: str) -> bool:
        return table.consider(call, request._replace(platform=platform), pass_).kernel is None

    if request.platform is not None:
        return run(pass_, call, given, request)
    other = jax.default_backend()
    if is_refused_on("cpu"):
        return run_on(other, call)
    if is_refused_on(other):
        return run_on("cpu", call)  # lowering it for the other platform raises with the reason
    return jax.lax.platform_dependent(
        call, cpu=partial(run_on, "cpu"), default=partial(run_on, other)
    )


def _everywhere(run: _Run, pass_: Pass, request: Request, call: Call, given: Arrays) -> Arrays:
    """``run`` on each device's shard, and for each platform. It gives the needed outputs."""
    needed = [name for name in pass_.outputs if request.needs(name)]

    def on_shard(call: Call, given: Arrays) -> Arrays:
        call, given = vary_alike((call, given))
        return _on_each_platform(run, pass_, call, given, request)

    return on_explicit_shards(on_shard, call, given, needed)


def _forward(pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
    is_plain = table.choose(call, request).is_differentiable
    result = table.forward(call, request) if is_plain else derivatives.attend(request, call)
    # Every platform's kernel must give the same types.
    if not request.for_backward:
        result = result._replace(out=request.framework.cast(result.out, call.q.dtype))
    return {name: x for name, x in result._asdict().items() if request.needs(name)}


def _backward(pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
    is_plain = table.choose(call, request).is_differentiable
    return (table.backward if is_plain else derivatives.pull_back)(pass_, call, given, request)


def _without_gradient(pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
    table.choose(call, request, pass_)  # a refusal comes now, not when it is lowered
    call, given = jax.lax.stop_gradient((call, given))
    return passes.run(pass_, call, given, request)


class JaxExecution(Execution):
    def attend(self, call: Call, request: Request) -> Result:
        return Result(**self.jit(_everywhere, static=3)(_forward, FORWARD, request, call, {}))

    def pull_back(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
        return self.jit(_everywhere, static=3)(_backward, pass_, request, call, given)

    def run(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
        request = request._replace(need_lse=True)
        return self.jit(_everywhere, static=3)(_without_gradient, pass_, request, call, given)

    def unless_differentiated(
        self, fast: Callable[[Call], Array], plain: Callable[[Call], Array], call: Call
    ) -> Array:
        return derivatives.unless_differentiated(fast, plain, call)

    def dense_ops(self, like: Array) -> Ops:
        return DenseOps(like)

    def tiled_ops(self, call: Call, platform: str | None) -> Ops:
        if has_symbolic_size(call):
            return SymbolicOps(call)
        return (StagedOps if call.cu_seqlens is None else SequenceOps)(call, platform)

    def exact(self, like: Array) -> AbstractContextManager[Any]:
        strict = jax.config.jax_numpy_rank_promotion != "allow"
        return jax.numpy_rank_promotion("allow") if strict else nullcontext()

    def jit(self, function: Callable[..., T], static: int) -> Callable[..., T]:
        return _jit(_with_rank_promotion(function), static)
