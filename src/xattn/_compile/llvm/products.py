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

SPARE_LINES = 8  # a block may write fewer than this many lines past the last of ``c``


class Start(IntEnum):
    ZERO = 0
    OLD = 1  # what ``c`` holds
    SCALED = 2  # ``c[j, i] * factors[i]``


class Operands(NamedTuple, Generic[W]):
    """Pitches, steps and strides are in bytes."""

    c: W
    a: W
    b: W
    factors: W
    c_pitch: W
    a_pitch: W
    b_step: W  # along t
    b_stride: W  # along j
    ahead: W  # how far beyond what it reads of b to prefetch
    length: W  # of i
    columns: W  # of j
    depth: W  # of t
    start: W


class Block(NamedTuple):
    """The sums that stay in registers: ``vectors`` of ``lanes`` each, for each of ``lines``."""

    lanes: int
    vectors: int
    lines: int


class FewRows(NamedTuple):
    """``i`` is so few rows that lanes are better spent on ``j``. Then ``b`` is read by vectors."""

    most: int
    contiguous: Literal["t", "j"]  # the axis along which ``b`` must lie, in whole vectors


class Microkernel(NamedTuple):
    name: str
    define: Callable[[Function, Operands[Value], "Microkernel", str], None]  # given b's dtype
    dtype: str  # of the sums
    block: Block
    reads: Collection[str]  # the dtypes of a ``b`` that it reads from the caller's array
    few_rows: FewRows | None = None

    def takes(self, lane: str, summed: str, start: Start) -> bool:
        """Whether it is for this product. `fits` says if it is for a call's sizes."""
        if self.few_rows is None:
            return True
        if self.few_rows.contiguous == "t":
            return lane == ROWS and summed != KEYS and start == Start.ZERO
        return lane == ROWS and summed == KEYS and start != Start.ZERO


def fits(f: Function, microkernel: Microkernel, operands: Operands[Word], stored: str) -> Value:
    assert microkernel.few_rows
    p, lanes = Operands(*map(f.word, operands)), microkernel.block.lanes
    along_t = microkernel.few_rows.contiguous == "t"
    stride, count = (p.b_step, p.depth) if along_t else (p.b_stride, p.columns)
    in_vectors = stride.equals(SIZES[STORED_AS[stored]]) & (count & (lanes - 1)).equals(0)
    return in_vectors & (p.length <= microkernel.few_rows.most) & (p.columns >= lanes)


def multiply(f: Function, microkernel: Microkernel, operands: Operands[Word], stored: str) -> None:
    def define(g: Function, *arguments: Value) -> None:
        microkernel.define(g, Operands(*arguments), microkernel, stored)

    call_routine(f, f"{microkernel.name}_{stored}", define, *operands)


def start_factor(p: Operands[Value], offset: Word, kind: str) -> Value:
    """What multiplies the old sums whose ``i`` lies ``offset`` bytes along."""
    return p.start.equals(Start.SCALED.value).select(p.factors.at(offset).load(kind), 1.0)
