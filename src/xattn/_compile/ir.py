"""The compiler's IR: what happens to one block of rows and one tile of keys.

A value is a pure expression over at most two named axes. It has no shape and no memory order:
sizes are run-time values, and a code generator picks the order. So there is no transpose.
"""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xattn._core.fields import DEPTH, KEYS, ROWS, WIDTH, Axes
from xattn._core.passes import Schedule

# A block's queries, a tile's keys, the head size of q and k, and that of v.
AXES = ROWS, KEYS, DEPTH, WIDTH

LEAVES = ("constant", "parameter", "index", "load", "state", "probe")
REDUCTIONS = ("sum", "max", "all")


class Ref(NamedTuple):
    """An array in memory. ``axes`` names its last two; None is an axis of size 1."""

    name: str
    dtype: str
    axes: Axes
    paged: bool = False  # a load finds its keys through the block table: see `Call`

    @property
    def shape(self) -> tuple[str | int, ...]:
        return (1, *(axis or 1 for axis in self.axes))


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Equal expressions are one node, so identity is equality.

    ``op`` is a leaf, a reduction, ``"matmul"``, ``"gather"`` or one of `tracer.PRIMITIVES`.
    ``detail`` is a constant's value, a parameter's or state's name, the `Ref` of a load or a
    gather, or the axis that a reduction or a product sums over.
    """

    op: str
    dtype: str
    axes: tuple[str, ...]  # in the order of AXES
    args: tuple["Node", ...]
    detail: Any
    varies: bool  # it depends on the tile of keys, or on the state

    @property
    def is_elementwise(self) -> bool:
        return self.op not in (*LEAVES, *REDUCTIONS, "matmul")


def inputs_of(nodes: Iterable[Node], leaves: Container[Node] = ()) -> dict[Node, None]:
    """These nodes and all that they are computed from, in a fixed order."""
    found: dict[Node, None] = {}
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found[node] = None
            waiting += () if node in leaves else node.args
    return found


class Graph:
    """Makes nodes, each expression once."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype  # the working precision
        self._nodes: dict[tuple, Node] = {}

    def node(
        self, op: str, dtype: str, axes: Collection[str], *args: Node, detail: Any = None
    ) -> Node:
        key = op, dtype, frozenset(axes), args, repr(detail)  # repr tells 0.0 from -0.0
        if key not in self._nodes:
            ordered = tuple(axis for axis in AXES if axis in axes)
            varies = op in ("state", "probe") or KEYS in ordered or any(x.varies for x in args)
            self._nodes[key] = Node(op, dtype, ordered, args, detail, varies)
        return self._nodes[key]


class Write(NamedTuple):
    ref: Ref
    value: Node
    adds: bool  # to what the array holds
    places: Node | None = None  # where each number goes, in an array that all blocks share


class Step(NamedTuple):
    updates: tuple[Node, ...]  # the next value of each state
    writes: tuple[Write, ...] = ()


class Walk(NamedTuple):
    """Which tiles a block visits. Each bound is a column: an interval of keys for each row."""

    starts: tuple[Node, ...]  # a row has nothing to do before any of these
    stops: tuple[Node, ...]  # nor from any of these on
    full_stops: tuple[Node, ...] = ()  # to pass a start, a stop or one of these makes an edge
    # The pairs that the mask or the bias hides. One makes a tile an edge; all, and it is skipped.
    masked: Node | None = None
    hidden: Node | None = None  # an edge is skipped if all of these are set
    # Two columns: a row surely sees all keys, and possibly sees some, from the "probe" named
    # "first" to the one named "last". A code generator gives those the values that it likes.
    bounds: tuple[Node, Node] | None = None


class Merge(NamedTuple):
    """Joins the states of two chunks of keys."""

    others: tuple[Node, ...]  # the states of the later chunk
    step: Step


class Program(NamedTuple):
    """For each block: fold `full` and `edge` over the tiles of `walk`, then do `writes`."""

    dtype: str
    schedule: Schedule
    refs: tuple[Ref, ...]
    parameters: tuple[Node, ...]
    walk: Walk
    states: tuple[Node, ...]
    initial: Step
    full: Step
    edge: Step
    merge: Merge | None  # for `Schedule.MERGE`
    writes: tuple[Write, ...]

    def ref(self, name: str) -> Ref | None:
        return next((ref for ref in self.refs if ref.name == name), None)

    def sequences(self) -> Ref | None:
        """`Call.cu_seqlens`, if each block is to stay within one sequence."""
        return self.ref("cu_seqlens") if self.schedule is Schedule.MERGE else None
