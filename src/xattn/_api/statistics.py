"""`attention_stats`."""

from typing import Any, Generic, NamedTuple, Unpack

from xattn._api.checks.call import Checked, check_call
from xattn._api.checks.limits import check_limits
from xattn._api.checks.options import check_flag
from xattn._api.checks.shapes import Sizes
from xattn._api.keywords import StatsOptions, check_keywords, with_keywords
from xattn._api.layout import arrange, from_call
from xattn._api.types import ArrayT
from xattn._core.array import Arrays
from xattn._core.call import Call
from xattn._core.passes import KEY_MASS, STATISTICS, Pass
from xattn._frameworks.base import Framework
from xattn._kernels.base import Request


class AttentionStats(NamedTuple, Generic[ArrayT]):
    lse: ArrayT
    max_score: ArrayT
    entropy: ArrayT
    key_mass: ArrayT | None


@with_keywords
def attention_stats(
    q: ArrayT,
    k: ArrayT,
    /,
    *,
    key_mass: bool = False,
    **options: Unpack[StatsOptions],
) -> AttentionStats[ArrayT]:
    """Statistics of the weights, in linear memory. They carry no gradient.

    >>> import numpy as np, xattn
    >>> q = k = np.ones((2, 4))
    >>> stats = xattn.attention_stats(q, k, causal=True, key_mass=True)
    >>> stats.max_score, stats.entropy.round(3), stats.key_mass
    (array([2., 2.]), array([0.   , 0.693]), array([1.5, 0.5]))

    The options are those of `attention_weights`, but for dropout.

    Returns:
        A named tuple, in float32, or in float64 for float64 input.

        lse: ``(..., Hq, L)``, as `attention` gives it.
        max_score: ``(..., Hq, L)``, the largest visible score, or -inf. Sinks are not scores.
        entropy: ``(..., Hq, L)``, which is ``row_entropy(weights)``.
        key_mass: ``(..., Hq, S)``, which is ``weights.sum(-2)``, or None unless it is asked for.
    """
    check_keywords("attention_stats", options)
    check_flag("key_mass", key_mass)
    return measure(check_call({"q": q, "k": k}, **options), key_mass=bool(key_mass))


def measure(checked: Checked, *, key_mass: bool) -> AttentionStats[Any]:
    """`attention_stats` on what `check_call` gave."""
    check_limits(checked.framework, checked.sizes, checked.call)
    return checked.framework.execution.jit(_measure, static=4)(key_mass, *checked)


def _measure(
    key_mass: bool, framework: Framework, request: Request, sizes: Sizes, given: Call
) -> AttentionStats[Any]:
    call = arrange(given, sizes, framework)
    rows = run_statistics(call, request, framework)
    lse, max_score, entropy = [
        from_call(rows[name], sizes, framework)[..., 0] for name in ("lse", "max_score", "entropy")
    ]
    if not key_mass:
        return AttentionStats(lse, max_score, entropy, None)
    mass = run_with_statistics(KEY_MASS, call, rows, request, framework)["key_mass"]
    return AttentionStats(lse, max_score, entropy, from_call(mass, sizes, framework)[..., 0, :])


def run_statistics(call: Call, request: Request, framework: Framework) -> Arrays:
    # Dropout comes after the softmax, and without it the same compiled kernel serves.
    plain = call._replace(spec=call.spec._replace(dropout=0.0), streams=None)
    return framework.execution.run(STATISTICS, plain, {}, request)


def run_with_statistics(
    pass_: Pass, call: Call, rows: Arrays, request: Request, framework: Framework
) -> Arrays:
    """A pass that makes weights, from what `run_statistics` gave."""
    given = {name: rows[name] for name in pass_.inputs}
    return framework.execution.run(pass_, call, given, request)
