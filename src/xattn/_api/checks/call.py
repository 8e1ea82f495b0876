"""From a user's arguments to a checked `Call`."""

from typing import Any, NamedTuple

from xattn._api.checks.array_options import CHECKS, ArrayOptions
from xattn._api.checks.functions import FunctionOptions
from xattn._api.checks.recipe import Recipe, find_recipe
from xattn._api.checks.settings import UserOptions
from xattn._api.checks.shapes import Sizes
from xattn._core.array import Arrays
from xattn._core.call import Call
from xattn._frameworks.base import Framework
from xattn._kernels.base import Request


class Checked(NamedTuple):
    framework: Framework
    request: Request
    sizes: Sizes
    # Its q, k and v stay in the user's layout until `arrange`. A replay never needs that, and JAX
    # does it under ``jit``, where a reshape copies nothing.
    call: Call

    def with_arrays(self, arrays: Arrays) -> "Checked":
        framework, request, sizes, call = self
        if sizes.kind is not None:
            memory = framework.describe_memory(arrays.values())
            sizes = sizes._replace(kind=None if memory is None else (sizes.kind, memory, *arrays))
        return Checked(framework, request, sizes, call.with_arrays(arrays))


def check_call(arrays: dict[str, Any], /, **options: Any) -> Checked:
    """``arrays`` holds q, k and, unless the pass reads no values, v."""
    return check_options(*find_recipe(arrays, options))


def check_newest(arrays: dict[str, Any], length: int, options: UserOptions) -> Checked:
    """For queries that are the newest of the first ``length`` keys, which k is known to have."""
    recipe, arrays, options = find_recipe(arrays, options)
    framework, request, spec, sizes = recipe
    offset = length - sizes.queries
    if options or spec.dropout:
        return check_options(recipe, arrays, options | {"q_offset": offset, "kv_lengths": length})
    spec = spec.at(offset, None if length == sizes.keys else length)
    return Checked(framework, request, sizes, Call(spec, **arrays))


def check_options(recipe: Recipe, arrays: Arrays, options: UserOptions) -> Checked:
    """The checks that a recipe does not keep."""
    framework, request, spec, sizes = recipe
    if "v" not in arrays:
        arrays = arrays | {"v": arrays["k"]}
    if not (options or spec.dropout):  # a recipe that was kept has said it all
        return Checked(framework, request, sizes, Call(spec, **arrays))

    checker = ArrayOptions(framework, sizes, arrays["q"])
    spec = checker.place_queries(spec, options)
    for name, value in options.items():
        if name in CHECKS and value is not None:
            CHECKS[name](checker, name, value)
    if spec.dropout or options.get("seed") is not None:
        checker.streams(options.get("seed"), spec.dropout)

    fields, q = checker.fields, checker.q
    if options.get("score_mod") is not None or options.get("mask_mod") is not None:
        functions = FunctionOptions(framework, sizes, q, framework.work_name(q))
        spec = functions.trace(spec, options.get("score_mod"), options.get("mask_mod"))
        kind = sizes.kind and (sizes.kind, spec.settings())
        sizes = sizes._replace(limits=tuple(functions.limits), kind=kind)
        fields.update(functions.fields())
    checked = Checked(framework, request, sizes, Call(spec, **arrays))
    return checked.with_arrays(fields) if fields else checked
