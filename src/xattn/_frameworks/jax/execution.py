"""Runs a kernel on JAX's arrays, under an inner ``jit``, so that an eager call compiles once."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from typing import Any

import jax

from xattn._core.array import Arrays
from xattn._core.call import Array, Call, Gradients, Result, Spec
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
    run: Callable[[Request, Call], T], request: Request, call: Call, pass_: Pass = FORWARD
) -> T:
    """``run`` for the request's platform, or else for each one on which some kernel takes it."""
    if request.platform is not None:
        return run(request, call)
    cpu, other = (request._replace(platform=name) for name in ("cpu", jax.default_backend()))
    if table.consider(call, cpu, pass_).kernel is None:
        return run(other, call)
    if table.consider(call, other, pass_).kernel is None:
        return run(cpu, call)  # lowering it for the other platform raises with the reason
    return jax.lax.platform_dependent(call, cpu=partial(run, cpu), default=partial(run, other))


def _attend(request: Request, call: Call) -> Result:
    def run(request: Request, call: Call) -> Result:
        is_plain = table.choose(call, request).is_differentiable
        result = table.forward(call, request) if is_plain else derivatives.attend(request, call)
        if request.for_backward:
            return result
        # Every platform's kernel must give the same types.
        out = request.framework.cast(result.out, call.q.dtype)
        return result._replace(out=out) if request.need_lse else Result(out)

    return on_explicit_shards(lambda call: _on_each_platform(run, request, vary_alike(call)), call)


def _pull_back(request: Request, wanted: tuple[str, ...], call: Call, *rows: Any) -> Gradients:
    return on_explicit_shards(
        partial(_pull_back_shard, request, wanted), call, *rows, wanted=wanted
    )


def _pull_back_shard(
    request: Request, wanted: tuple[str, ...], call: Call, *rows: Any
) -> Gradients:
    call, (result, d_out, d_log_sum) = vary_alike((call, rows))

    def run(request: Request, call: Call) -> Gradients:
        is_plain = table.choose(call, request).is_differentiable
        backward = table.backward if is_plain else derivatives.pull_back
        return backward(call, request, result, d_out, d_log_sum, wanted)

    return _on_each_platform(run, request, call)


def _run(pass_: Pass, request: Request, call: Call, given: Arrays) -> Arrays:
    def on_shard(call: Call, given: Arrays) -> Arrays:
        call, given = vary_alike((call, given))

        def run(request: Request, call: Call) -> Arrays:
            table.choose(call, request, pass_)  # a refusal comes now, not when it is lowered
            return passes.run(pass_, call, given, request)

        return _on_each_platform(run, request, call, pass_)

    call, given = jax.lax.stop_gradient((call, given))
    return on_explicit_shards(on_shard, call, given, outputs=pass_.outputs)


class JaxExecution(Execution):
    def attend(self, call: Call, request: Request) -> Result:
        return self.jit(_attend, static=1)(request, call)

    def pull_back(
        self,
        call: Call,
        request: Request,
        result: Result,
        d_out: Array,
        d_log_sum: Array | None,
        wanted: Collection[str],
    ) -> Gradients:
        return self.jit(_pull_back, static=2)(
            request, tuple(wanted), call, result, d_out, d_log_sum
        )

    def run(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
        return self.jit(_run, static=2)(pass_, request._replace(need_lse=True), call, given)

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
