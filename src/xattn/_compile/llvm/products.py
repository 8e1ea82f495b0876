"""What a microkernel is: a routine for ``c[j, i] = start[j, i] + sum over t of a[t, i] * b[t, j]``.

In ``a`` and ``c``, which are scratch memory, ``i`` runs along memory. `microkernels` lists them.
"""

from collections.abc import Callable, Collection
from enum import IntEnum
from typing import Generic, Literal, NamedTuple

from xattn._compile.ir import KEYS, ROWS
from xattn._compile.llvm.builder import Function, Value, W, Word
from xattn._compile.llvm.elementwise import SIZES, STORED_AS
from xattn._compile.llvm.routines import call_routine
from xattn._compile.llvm.target import Unit

SPARE_LINES = 8  # a block may write fewer than this many lines past the last of ``c``


class Start(IntEnum):
    ZERO = 0
    OLD = 1  # what ``c`` holds
    SCALED = 2  # ``c[j, i] * factors[i]``


class Operands(NamedTuple, Generic[W]):
    """Pitches, steps and strides are in bytes.

    For few rows, ``b`` and ``ahead`` are lists of the addresses of keys, which may lie in pages.
    """

    c: W
    a: W
    b: W
    factors: W
    c_pitch: W
    a_pitch: W
    b_step: W  # along t
    b_stride: W  # along j
    a_term: W  # from the high term of a factor that is split, to the low
    b_term: W
    ahead: W  # how far beyond what it reads of b to prefetch
    length: W  # of i
    columns: W  # of j
    depth: W  # of t
    start: W


class RegisterBlock(NamedTuple):
    """The sums that stay in registers: ``vectors`` of ``lanes`` each, for each of ``lines``."""

    lanes: int
    vectors: int
    lines: int


class Microkernel(NamedTuple):
    name: str
    define: Callable[[Function, Operands[Value], "Microkernel", str], None]  # given b's dtype
    unit: Unit
    dtype: str  # of the sums
    block: RegisterBlock
    reads: Collection[str]  # the dtypes of ``b`` that it reads in place; none if it packs ``b``
    multiply_add: Callable[[Value, Value, Value, Unit], Value]  # a step of a sum in a vector
    most_rows: int | None = None  # if it spends the lanes on ``j``, for so few of ``i``
    b_lane: Literal["t", "j"] | None = None  # for few rows, the axis of ``b`` that is along memory
    streams_b: bool = False  # whether it keeps k and v from pushing the scores out of the L1 cache

    @property
    def on_matrix_unit(self) -> bool:
        """If so, ``a`` is packed along ``t``, and sums are made in whole groups of terms."""
        return self.unit.name != "vector"

    @property
    def packs_b(self) -> bool:
        """Whether it takes ``b`` packed along ``t``, which then counts words."""
        return not self.reads

    def takes(self, lane: str, summed: str, start: Start) -> bool:
        """Whether one for few rows is for this product. `fits` looks at a call's sizes."""
        if self.b_lane == "t":
            return lane == ROWS and summed != KEYS and start == Start.ZERO
        return lane == ROWS and summed == KEYS and start != Start.ZERO


class Microkernels(NamedTuple):
    """Those of one unit. A product takes the first that it fits."""

    for_few_rows: list[Microkernel]
    general: Microkernel  # it fits every product


def fits(f: Function, microkernel: Microkernel, operands: Operands[Word], stored: str) -> Value:
    """Whether there are few rows, and ``b`` lies in whole vectors."""
    assert microkernel.most_rows
    p, lanes = Operands(*map(f.word, operands)), microkernel.block.lanes
    stride, count = (p.b_step, p.depth) if microkernel.b_lane == "t" else (p.b_stride, p.columns)
    in_vectors = stride.equals(SIZES[STORED_AS[stored]]) & (count & (lanes - 1)).equals(0)
    return in_vectors & (p.length <= microkernel.most_rows) & (p.columns >= lanes)


def multiply(f: Function, microkernel: Microkernel, operands: Operands[Word], stored: str) -> None:
    def define(g: Function, *arguments: Value) -> None:
        microkernel.define(g, Operands(*arguments), microkernel, stored)

    call_routine(f, f"{microkernel.name}_{stored}", define, *operands)


def start_factor(p: Operands[Value], offset: Word, kind: str) -> Value:
    """What multiplies the old sums whose ``i`` lies ``offset`` bytes along."""
    return p.start.equals(Start.SCALED.value).select(p.factors.at(offset).load(kind), 1.0)
