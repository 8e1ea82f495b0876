"""A kernel's work as data: `planner` writes these instructions, and `emitter` makes code of them.

They say what lies in which buffer, and in which order, so the emitter decides nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from xattn._compile.ir import Node, Ref
from xattn._compile.llvm.fusion import Level
from xattn._compile.llvm.products import Microkernel, Start


class BufferLayout(NamedTuple):
    lane: str  # the axis along memory, and so in the lanes of a vector
    other: str | None = None  # the axis of the lines; a column has one line
    paired: str | None = None  # either of those, for a factor of a matrix unit: see `packing`

    @staticmethod
    def of(node: Node, lane: str, paired: str | None = None) -> "BufferLayout":
        return BufferLayout(lane, next((axis for axis in node.axes if axis != lane), None), paired)

    @property
    def pairs_lines(self) -> bool:
        return self.paired not in (None, self.lane)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A piece of scratch memory."""

    dtype: str
    layout: BufferLayout
    level: Level


class Body(NamedTuple):
    """What a fused loop does for one vector: read, compute in this order, and store."""

    layout: BufferLayout
    inputs: dict[Node, Buffer]
    computed: list[Node]
    outputs: list[tuple[Node, Buffer]]


class Read(NamedTuple):
    """Copy the current block or tile of an array."""

    ref: Ref
    result: Buffer


class Store(NamedTuple):
    ref: Ref
    value: Buffer
    adds: bool


class Scatter(NamedTuple):
    ref: Ref
    values: Buffer
    places: Buffer


class Transpose(NamedTuple):
    source: Buffer
    result: Buffer


class Interleave(NamedTuple):
    """Pair the lines of a packed buffer that pairs neighbours."""

    source: Buffer
    result: Buffer


class Pad(NamedTuple):
    """Fill the last group of a packed buffer's paired axis with zeros."""

    buffer: Buffer


class Clear(NamedTuple):
    buffer: Buffer


class Map(NamedTuple):
    body: Body


class Reduce(NamedTuple):
    """Fold ``value``, which the body gives, along the axis that ``result`` lacks."""

    body: Body
    value: Node
    op: str
    result: Buffer


class Dot(NamedTuple):
    """Sum ``x * y`` over the lines in the order of a matrix product, so that equal sums cancel."""

    x: Buffer
    y: Buffer
    result: Buffer


class Product(NamedTuple):
    """The letters are those of `products`."""

    microkernel: Microkernel
    a: Buffer
    b: Buffer | Ref  # the latter is read where it lies
    c: Buffer
    summed: str
    start: Start
    factors: Buffer | None


class IfFits(NamedTuple):
    """``product`` if the sizes and strides of the call fit its microkernel."""

    product: Product
    otherwise: "Code"


class Once(NamedTuple):
    """The first block of a panel to come here runs ``code``, on the whole of the panel's tile."""

    number: int
    code: "Code"


_Move: TypeAlias = Read | Store | Scatter | Transpose | Interleave | Pad | Clear
Instruction: TypeAlias = _Move | Map | Reduce | Dot | Product | IfFits | Once
Code: TypeAlias = list[Instruction]


class Query(NamedTuple):
    """Fold ``value`` over every axis by each of ``ops``. The scalars steer the walk."""

    code: Code  # it runs first
    body: Body
    value: Node
    ops: tuple[str, ...]


class WalkPlan(NamedTuple):
    """The fields of `ir.Walk`, as queries."""

    code: Code  # for each block, before any query
    starts: list[Query]  # these three give the least and the greatest
    stops: list[Query]
    full_stops: list[Query]
    all_see_all: Query | None  # of the keys that are probed
    some_see_some: Query | None
    masked: Query | None  # any, and all
    all_hidden: Query | None  # the edge step reads what this leaves


class Plan(NamedTuple):
    buffers: list[Buffer]
    shared_values: int  # how many `Once` there are
    rough: set[Node]  # these may use `elementwise.ROUGH_FUNCTIONS`
    walk: WalkPlan
    begin_thread: Code
    begin_block: Code  # what does not depend on the keys, and the first value of `totals`
    full: Code
    edge: Code
    end_tile: Code  # after the last of the panel's blocks
    # For `Schedule.MERGE`, tiles are folded into `chunk_states`, which `merge` joins to the totals.
    chunk_states: list[Buffer]
    begin_chunk: Code
    merge: Code
    write_sums: Code
    write_rest: Code  # the outputs to which no key contributes
