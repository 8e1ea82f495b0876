"""Runs a call that repeats an earlier one's shapes and options without checking it again.

Every layer of a model makes the same call, and for one token the checks take longer than the
kernel. A plan holds what they found. It holds no array, and depends on no array's values.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from xattn._api.checks.shapes import Sizes
from xattn._api.layout import arrange
from xattn._compile.llvm import jit, target
from xattn._compile.llvm.launch import Launch, Layout
from xattn._compile.trace import Signature
from xattn._core.call import Array, Call, Result, Shape, Spec
from xattn._frameworks.lookup import framework_of
from xattn._frameworks.native import dense_strides, memory_order
from xattn._kernels import llvm
from xattn._kernels.base import Request
from xattn._kernels.table import TABLE

_ARRAYS = "q", "k", "v", "mask", "bias"
_PLAIN = frozenset((type(None), bool, int, float, str))
_MOST_PLANS = 256


class Sighting(NamedTuple):
    key: tuple[Any, ...]  # everything that the checks read
    addresses: list[int]  # of `_ARRAYS`, and 0 for one that is absent
    arrays: tuple[Array, ...]


class Plan(NamedTuple):
    native: Any
    signature: Signature
    spec: Spec
    sources: list[int]  # for each of the kernel's inputs, its place in `_ARRAYS`, or -1
    layouts: tuple[Layout | None, ...]
    out: tuple[Shape, str]  # as the user gets it

    def run(self, call: Sighting) -> Array:
        native, found = self.native, [*call.addresses, 0]
        out = native.allocate(*self.out, "bhsd", False)
        addresses = [*[found[n] for n in self.sources], native.address(out), 0, 0]
        launch = Launch(jit.compiled(self.signature, target.host()), self.spec, [], [])
        native.run_at(launch, addresses, self.layouts, [call.arrays, out])
        return out


plans: dict[Hashable, Plan] = {}


def sight(arrays: tuple[Array, ...], window: Any, options: tuple[Any, ...]) -> Sighting | None:
    """None unless ``arrays``, which are `_ARRAYS`, are plain memory and the rest plain values."""
    framework = framework_of(arrays[0])
    found = framework and framework.native and framework.native.describe(arrays)
    if not found:
        return None
    options += window if type(window) is tuple else (window,)
    kinds = tuple(map(type, options))  # 1, 1.0 and True are equal, but are not checked alike
    if not _PLAIN.issuperset(kinds):
        return None
    return Sighting((found[0], options, kinds, type(window)), found[1], arrays)


def make_plan(seen: Sighting, request: Request, sizes: Sizes, given: Call) -> Plan | None:
    """None unless `"llvm"` is sure to get the call, and reads only the user's own memory."""
    if request.need_lse or given.streams is not None:
        return None
    call = arrange(given, sizes, request.framework)
    able = (x for x in TABLE[request.implementation] if not x.unsupported_reason(call, request))
    if not isinstance(next(able, None), llvm.Llvm):
        return None

    native: Any = request.framework.native
    outputs = llvm.forward_outputs(call, request)
    signature, inputs = llvm.bind(call, native, (), Result._fields, outputs)
    addresses, layouts = native.locate(inputs)
    places = {name: n for n, name in enumerate(_ARRAYS)}
    sources = [places.get(name, -1) for name, _ in signature.inputs]
    if addresses != [[*seen.addresses, 0][n] for n in sources]:  # autocast made a copy
        return None

    shape, dtype = outputs[0]
    strides = dense_strides(shape, memory_order(len(shape), sizes.layout))
    heads, rows = sizes.kv_heads * sizes.groups, sizes.queries
    middle = (
        (rows,) if sizes.headless else (heads, rows) if sizes.layout == "bhsd" else (rows, heads)
    )
    layouts = (*layouts, (shape, strides), None, None)
    out = (*sizes.batch, *middle, shape[-1]), dtype
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plan = plans[seen.key] = Plan(native, signature, call.spec, sources, layouts, out)
    return plan
