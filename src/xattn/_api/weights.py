"""`attention_weights`."""

from functools import partial
from typing import Any, Unpack

from xattn._api.checks.call import check_call
from xattn._api.checks.limits import check_limits
from xattn._api.checks.shapes import Sizes
from xattn._api.keywords import Options, check_keywords, with_keywords
from xattn._api.layout import arrange, from_call
from xattn._api.statistics import run_statistics, run_with_statistics
from xattn._api.types import ArrayT
from xattn._core.array import Array
from xattn._core.call import Call
from xattn._core.passes import WEIGHTS
from xattn._core.weights import weights_at_once
from xattn._frameworks.base import Framework
from xattn._kernels import table
from xattn._kernels.base import Request
from xattn._kernels.portable import Tiled


@with_keywords
def attention_weights(
    q: ArrayT,
    k: ArrayT,
    /,
    **options: Unpack[Options],
) -> ArrayT:
    """The weights ``(..., Hq, L, S)`` that `attention` gives the values, in both layouts.

    >>> import numpy as np, xattn
    >>> xattn.attention_weights(np.zeros((2, 4)), np.zeros((2, 4)), causal=True)
    array([[1. , 0. ],
           [0.5, 0.5]])

    The options are those of `attention`, dropout included. A compiled kernel writes the weights
    where no gradient is needed. Otherwise the framework's own operations make them as one tile.
    """
    check_keywords("attention_weights", options)
    framework, request, sizes, given = check_call({"q": q, "k": k}, **options)
    check_limits(framework, sizes, given)
    return framework.execution.jit(_weigh, static=3)(framework, request, sizes, given)


def _weigh(framework: Framework, request: Request, sizes: Sizes, given: Call) -> Any:
    call, at_once = arrange(given, sizes, framework), partial(_at_once, framework)
    somewhere = request._replace(platform=request.platform or framework.likely_platform(call.q))
    # The result is as large as one tile, so array operations gain nothing from smaller ones.
    if isinstance(table.choose(call, somewhere, WEIGHTS), Tiled):
        found = at_once(call)
    else:
        compiled = partial(_by_kernel, framework, request)
        found = framework.execution.unless_differentiated(compiled, at_once, call)
    return from_call(found, sizes, framework)


def _by_kernel(framework: Framework, request: Request, call: Call) -> Array:
    rows = run_statistics(call, request, framework)
    found = run_with_statistics(WEIGHTS, call, rows, request, framework)["weights"]
    return framework.cast(found, call.q.dtype)


def _at_once(framework: Framework, call: Call) -> Array:
    with framework.execution.exact(call.q):
        found = weights_at_once(call, framework.execution.dense_ops(call.q))
    return framework.cast(found, call.q.dtype)
