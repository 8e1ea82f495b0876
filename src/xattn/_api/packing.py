"""From where each packed sequence starts to the fields of a `Call`, on the host or traced."""

from collections.abc import Callable
from typing import Any, TypeVar

from xattn._api.checks.call import Checked
from xattn._core.array import Array, Arrays
from xattn._core.ops import Span
from xattn._frameworks.base import Framework
from xattn._frameworks.numpy import NUMPY
from xattn._memo import Memo

T = TypeVar("T")


def place(
    function: Callable[[Framework, Any, Any], T],
    framework: Framework,
    q: Array,
    sizes: tuple[int, ...],
    integers: Any,
) -> T:
    """``function(framework, sizes, integers)``, for a named tuple of small arrays or None.

    Where all can be read, NumPy does the work, since it takes a fraction of the time for a step.
    """
    known = [None if x is None else framework.peek(x) for x in integers]
    is_known = all(x is None or y is not None for x, y in zip(integers, known, strict=True))
    if is_known and all(isinstance(n, int) for n in sizes):  # a size may be symbolic
        return place_on_host(function, sizes, integers._make(known))
    beside_q = integers._make([None if x is None else framework.to_device(x, q) for x in integers])
    return framework.execution.jit(function, static=2)(framework, sizes, beside_q)


# Every layer of a step gives the same integers. An answer has a number for each query.
placements: Memo[Any] = Memo(most=8)


def place_on_host(
    function: Callable[[Framework, Any, Any], T], sizes: tuple[int, ...], integers: Any
) -> T:
    """`place` for NumPy's arrays. The answer is kept, so it must not be changed."""
    values = [None if x is None else (x.dtype, x.shape, x.tobytes()) for x in integers]
    key = function, sizes, *values
    return placements.get(key) or placements.keep(key, function(NUMPY, sizes, integers))


def as_int32(framework: Framework, x: Array, low: int, high: int) -> Array:
    return framework.cast(framework.clamp(x, low, high), framework.xp.int32)


def safe_bounds(framework: Framework, bounds: Array, total: int) -> tuple[Array, Array]:
    """Bounds that rise from 0 to ``total``, and whether the given ones do.

    If they do not, the first sequence gets every row.
    """
    xp, x = framework.xp, as_int32(framework, bounds, -1, total + 1)
    is_valid = (x[0] == 0) & (x[-1] == total) & xp.all(x[1:] >= x[:-1])
    one_sequence = xp.concat([xp.zeros_like(x[:1]), xp.zeros_like(x[1:]) + total])
    return xp.where(is_valid, x, one_sequence), is_valid


def packed_fields(
    framework: Framework, bounds: Array, queries: int, by_sequence: Arrays, one_each: bool = False
) -> Arrays:
    """Each row gets its sequence's numbers, as a column.

    ``bounds`` are safe. With ``one_each`` they count up from 0, so the rows are the sequences.
    """
    if one_each:
        columns = by_sequence | {"items": bounds[:-1]}
    else:
        rows = framework.execution.dense_ops(bounds).indices(Span(0, queries))
        # The first bound is 0. Adding it maps the rows under vmap, where PyTorch would warn.
        items = framework.xp.searchsorted(bounds, rows + bounds[:1], side="right") - 1
        columns = {name: x[items] for name, x in by_sequence.items()}
        columns["items"] = framework.cast(items, framework.xp.int32)
    fields = {name: framework.reshape(x, (1, 1, queries, 1)) for name, x in columns.items()}
    return fields | {"cu_seqlens": framework.reshape(bounds, (1, 1, 1, bounds.shape[0]))}


def with_packing(checked: Checked, fields: Arrays) -> Checked:
    """The call with what `packed_fields` gave, from the host or not."""
    framework, call = checked.framework, checked.call
    needed = [name for name in fields if name != "items" or call.items is not None]
    return checked.with_arrays({name: framework.to_device(fields[name], call.q) for name in needed})
