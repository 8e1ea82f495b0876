"""Arrays with axes: the user's own, and what indexing and elementwise functions make of them.

A kernel has one number for each pair of a query and a key, so a `Table` is never computed as a
whole. It is read at an index, or a short axis of it is written out and summed.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING

from xattn._compile.user.elementwise import step
from xattn._compile.user.host import Kind, Source
from xattn._compile.user.symbols import BEFOREHAND, Symbol, Table, Traced, fixed
from xattn._core.array import Shape

if TYPE_CHECKING:
    from xattn._compile.user.namespace import Functions

Element = Callable[[list[Symbol]], Symbol]

MOST_TERMS = 256  # of a reduction, each of which is a step of the kernel


def _make(xp: "Functions", kind: Kind, sizes: Shape, element: Element) -> Traced:
    return Table(xp, kind, sizes, element) if sizes else element([])


def element_of(x: Traced, indices: list[Symbol]) -> Symbol:
    """One number of ``x``, which is broadcast to as many axes as there are ``indices``."""
    if isinstance(x, Symbol):
        return x
    own = zip(indices[len(indices) - x.ndim :], x.sizes, strict=True)
    return x.element([x.xp.leaf("constant", 0) if size == 1 else n for n, size in own])


def _zero(xp: "Functions", kind: Kind) -> Symbol:
    """What an empty array reads as, since no index is in its range."""
    return xp.leaf("constant", {"bool": False, "int": 0, "float": 0.0}[kind])


def from_source(xp: "Functions", source: Source, given: object) -> Traced:
    """The user's arrays lie end to end, each in the order of its axes."""
    start, stored = Symbol(xp, "start", "int", value=source), tuple(source.array.shape)
    strides = [
        Symbol(xp, "size", "int", value=prod(stored[axis + 1 :]) if stored[axis] == size else 0)
        for axis, size in enumerate(source.shape[:-1])
    ]
    strides.append(xp.leaf("constant", 1))
    latest: list[Symbol | None] = [None] * len(strides)  # the offsets of the read before

    def element(indices: list[Symbol]) -> Symbol:
        if 0 in source.shape:
            return _zero(xp, source.kind)
        flat = start
        for axis, n in enumerate(indices):
            known = latest[axis]
            if known is None or known.operands[0] is not flat or known.operands[1] is not n:
                known = latest[axis] = Symbol(xp, "offset", "int", (flat, n, strides[axis]))
            flat = known
        x = Symbol(xp, "gather", "float" if source.kind == "float" else "int", (flat,))
        if source.kind == "bool":
            return step("not_equal", "bool", x, xp.leaf("constant", 0))
        x.range, x.is_int64 = source.range, xp.is_flex and source.kind == "int"
        return x

    return Table(xp, source.kind, source.shape, element, given) if source.shape else element([])


def elementwise(xp: "Functions", function: Callable[..., Symbol], arrays: list[Traced]) -> Traced:
    rank = max([x.ndim for x in arrays])
    shapes = [(1,) * (rank - x.ndim) + x.sizes for x in arrays]
    sizes = []
    for axis in range(rank):
        longer = [shape[axis] for shape in shapes if shape[axis] != 1]
        if any(size != longer[0] for size in longer):
            xp.refuse(f"joins arrays of the shapes {[x.shape for x in arrays]}, which do not fit")
        sizes.append(longer[0] if longer else 1)

    def element(indices: list[Symbol]) -> Symbol:
        return xp.apply(function, *[element_of(x, indices) for x in arrays])

    # The kind of the result follows from the kinds of the operands alone.
    samples = [Symbol(xp, "input", x.kind) if isinstance(x, Table) else x for x in arrays]
    return Table(xp, xp.apply(function, *samples).kind, tuple(sizes), element)


def index(x: Traced, given: object) -> Traced:
    """``x[given]``, with integers, arrays of integers, slices, None and an ellipsis."""
    xp, parts = x.xp, list(given) if isinstance(given, tuple) else [given]
    lifted = [xp.lift(n) if type(n) is int else n for n in parts]
    symbols = [n for n in lifted if isinstance(n, Symbol) and n.kind == "int"]
    if isinstance(x, Table) and len(symbols) == len(parts) == len(x.sizes):  # the common case
        return x.element([x.within(axis, n) for axis, n in enumerate(symbols)])
    parts = _one_for_each_axis(x, parts)
    sizes: list[int] = []
    # For each axis of x, how to find its index from those of the result.
    finders: list[Element] = []
    for part in parts:
        if part is None:
            sizes.append(1)
            continue
        axis, first = len(finders), len(sizes)
        if isinstance(part, slice):
            finder, size = _sliced(x, axis, part, first)
            sizes.append(size)
        else:
            chosen = _integers(xp, part)
            finder = _picked(x, axis, chosen, first)
            sizes += chosen.sizes
        finders.append(finder)
    # Libraries differ on where the axes of the result then go.
    arrays = [part for part in parts if getattr(part, "ndim", 0)]
    if len(arrays) > 1 or (arrays and _has_gap(parts)):
        xp.refuse("indexes an array by an array and more at once. Index one axis at a time")

    def element(indices: list[Symbol]) -> Symbol:
        if 0 in sizes:
            return _zero(xp, x.kind)
        return x if isinstance(x, Symbol) else x.element([find(indices) for find in finders])

    return _make(xp, x.kind, tuple(sizes), element)


def _has_gap(parts: list[object]) -> bool:
    """Whether a slice or None stands between two indices."""
    places = [n for n, part in enumerate(parts) if not (part is None or isinstance(part, slice))]
    return places[-1] - places[0] >= len(places)


def _one_for_each_axis(x: Traced, parts: list[object]) -> list[object]:
    missing = x.ndim - len([part for part in parts if part is not None and part is not ...])
    if missing < 0 and x.ndim == 0:
        x.xp.refuse("indexes a single number. Give one index for each axis of an array")
    if missing < 0:
        x.xp.refuse(f"must give one integer for each axis of an array of shape {x.shape}")
    places = [n for n, part in enumerate(parts) if part is ...]
    at = places[0] if places else len(parts)
    return [*parts[:at], *[slice(None)] * missing, *parts[at + 1 :]]


def _sliced(x: Traced, axis: int, part: slice, place: int) -> tuple[Element, int]:
    xp, ends = x.xp, (part.start, part.stop, part.step)
    if all(end is None for end in ends):
        return lambda indices: indices[place], x.sizes[axis]
    if any(isinstance(end, Traced) for end in ends):
        xp.refuse("slices an array by an argument. Index it by that plus an array of offsets")
    kept = range(x.shape[axis])[part]
    first, stride = (Symbol(xp, "size", "int", value=n) for n in (kept.start, kept.step))

    def find(indices: list[Symbol]) -> Symbol:
        return step("add", "int", first, step("multiply", "int", indices[place], stride))

    return find, len(kept)


def _integers(xp: "Functions", part: object) -> Traced:
    chosen = xp.lift(part)
    if chosen.kind != "int":
        xp.refuse("indexes an array by floats or booleans. Use xp.astype(index, xp.int32)")
    return chosen


def _picked(x: Traced, axis: int, chosen: Traced, place: int) -> Element:
    return lambda indices: x.within(axis, element_of(chosen, indices[place : place + chosen.ndim]))


def stack(xp: "Functions", arrays: Sequence[Traced], axis: int) -> Traced:
    if any(x.shape != arrays[0].shape for x in arrays):
        xp.refuse(f"stacks arrays of the shapes {[x.shape for x in arrays]}, which differ")
    sizes = arrays[0].sizes
    axis = checked_axis(xp, axis, len(sizes) + 1)
    kinds = [x.kind for x in arrays]
    kind: Kind = "float" if "float" in kinds else "int" if "int" in kinds else "bool"
    alike = [x if x.kind == kind else xp.astype(x, kind) for x in arrays]

    def element(indices: list[Symbol]) -> Symbol:
        which, others = indices[axis], indices[:axis] + indices[axis + 1 :]
        if which.op == "constant":
            return element_of(alike[which.value], others)
        chosen = element_of(alike[0], others)
        for n in range(1, len(alike)):
            chosen = xp.where(which == xp.leaf("constant", n), element_of(alike[n], others), chosen)
        return chosen

    return Table(xp, kind, (*sizes[:axis], len(arrays), *sizes[axis:]), element)


def checked_axis(xp: "Functions", axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        xp.refuse(f"names axis {axis} of an array that has {rank}")
    return fixed(axis) % rank


# The function that joins two terms, and the result of none.
REDUCTIONS: dict[str, tuple[str, float | None]] = {
    "sum": ("add", 0),
    "prod": ("multiply", 1),
    "any": ("bitwise_or", False),
    "all": ("bitwise_and", True),
    "max": ("maximum", None),
    "min": ("minimum", None),
}


def reduce(name: str, x: Traced, axis: int | Sequence[int] | None, keepdims: bool) -> Traced:
    xp = x.xp
    if x.ndim == 0:
        xp.refuse(f"calls {name}, which is a reduction, on a single number. {BEFOREHAND}")
    named = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = sorted({checked_axis(xp, n, x.ndim) for n in named})
    count = prod([fixed(x.sizes[n]) for n in axes])
    if count > MOST_TERMS or (count == 0 and REDUCTIONS[name][1] is None):
        xp.refuse(
            f"calls {name}, which is a reduction, over {count} numbers; it takes from 1 to "
            f"{MOST_TERMS}. {BEFOREHAND}"
        )
    if name in ("any", "all"):
        x = xp.astype(x, "bool")
    elif name in ("sum", "prod") and x.kind == "bool":
        x = xp.astype(x, "int64")
    for n in reversed(axes):
        x = _reduce_axis(name, x, n, keepdims)
    return x


def _reduce_axis(name: str, x: Traced, axis: int, keepdims: bool) -> Traced:
    xp, (op, of_none) = x.xp, REDUCTIONS[name]

    def element(indices: list[Symbol]) -> Symbol:
        before, after = indices[:axis], indices[axis + 1 :] if keepdims else indices[axis:]
        terms = [
            x.element([*before, xp.leaf("constant", n), *after])
            for n in range(fixed(x.sizes[axis]))
        ]
        if not terms:
            return xp.astype(xp.leaf("constant", of_none), x.dtype)
        while len(terms) > 1:  # by pairs, which rounds least and keeps the chain short
            pairs = [xp.call(op, *terms[n : n + 2]) for n in range(0, len(terms) - 1, 2)]
            terms = pairs + terms[2 * len(pairs) :]
        return terms[0]

    kept = (1,) if keepdims else ()
    return _make(xp, x.kind, (*x.sizes[:axis], *kept, *x.sizes[axis + 1 :]), element)
