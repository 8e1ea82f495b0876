"""Sums of products by FMAs, in the order of each unit, and so with its bits.

They serve work that would leave most of a matrix unit idle: a dot product, or a few rows.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from xattn._compile.llvm.builder import Function, Value, Variable
from xattn._compile.llvm.elementwise import fma
from xattn._compile.llvm.packing import GROUP, TERM_PAIRS, terms
from xattn._compile.llvm.target import Unit


class Term(NamedTuple):
    """Its number is ``start + offset``. On a matrix unit, ``start`` is even."""

    start: Value
    offset: int = 0


class Chains:
    """The vector unit's order: each sum takes its terms one after another."""

    _multiply_add = staticmethod(fma)

    def __init__(self, g: Function, totals: list[Variable]) -> None:
        self.g, self.totals = g, totals

    def loop(self, count: Value) -> Iterator[Term]:
        """Emit a loop over the terms."""
        with self.g.loop(0, count) as t:
            yield Term(t)

    def unrolled(self, start: Value, factors: Iterable[Value]) -> Iterator[tuple[Term, Value]]:
        """Go through the terms from ``start``, given one factor of each."""
        for n, y in enumerate(factors):
            yield Term(start, n), y

    def add(self, term: Term, factors: Iterable[tuple[Value, Value]]) -> None:
        """This term of each sum."""
        for total, (x, y) in zip(self._chain(term), factors, strict=True):
            total.set(self._multiply_add(x, y, total.get()))

    def finish(self) -> list[Value]:
        return [total.get() for total in self.totals]

    def _chain(self, term: Term) -> list[Variable]:
        return self.totals


def _fused(x: Value, y: Value | float, z: Value | float) -> Value:
    """With one rounding, as on a matrix unit, even on a CPU that has no FMA."""
    return x.intrinsic("fma", y, z)


class SwappedPairs(Chains):
    """The order of AVX512-BF16: the second of each two terms comes first.

    `unrolled` takes whole pairs.
    """

    _multiply_add = staticmethod(_fused)

    def loop(self, count: Value) -> Iterator[Term]:
        with self.g.loop(0, count, 2) as t:
            with self.g.when(t + 1 < count):
                yield Term(t, 1)
            yield Term(t, 0)

    def unrolled(self, start: Value, factors: Iterable[Value]) -> Iterator[tuple[Term, Value]]:
        in_order = super().unrolled(start, factors)
        for first in in_order:
            yield from (next(in_order), first)


class Groups(Chains):
    """The order of AMX: a group's even terms make one chain from zero, and its odd ones another.

    `unrolled` must start at each group's first term, so its steps must divide a group.
    """

    _multiply_add = staticmethod(_fused)

    def __init__(self, g: Function, totals: list[Variable]) -> None:
        super().__init__(g, totals)
        self.chains = [[Variable(g.constant(x.type, 0.0)) for x in totals] for _ in range(2)]

    def loop(self, count: Value) -> Iterator[Term]:
        with self.g.loop(0, count, GROUP) as first:
            for parity in 0, 1:
                with self.g.loop(first, (first + GROUP).min(count - parity), 2) as t:
                    yield Term(t, parity)
            self._end_group()

    def unrolled(self, start: Value, factors: Iterable[Value]) -> Iterator[tuple[Term, Value]]:
        for term, y in super().unrolled(start, factors):
            if term.offset % GROUP == 0:
                with self.g.when((start % GROUP).equals(0)):
                    self._end_group()
            yield term, y

    def finish(self) -> list[Value]:
        self._end_group()
        return super().finish()

    def _chain(self, term: Term) -> list[Variable]:
        return self.chains[term.offset % 2]

    def _end_group(self) -> None:
        for total, even, odd in zip(self.totals, *self.chains, strict=True):
            total.set(total.get() + (even.get() + odd.get()))
            for chain in even, odd:
                chain.set(self.g.constant(chain.type, 0.0))


BY_UNIT = {"vector": Chains, "avx512-bf16": SwappedPairs, "amx": Groups}


def dot(
    zero: Value, count: Value, read: Callable[[Value], tuple[Value, Value]], unit: Unit
) -> Value:
    """One sum of ``count`` products. ``read`` gives the two factors of each."""
    total, pairs = Variable(zero), TERM_PAIRS[unit.terms]
    # Factors that are split make several products, which all go to the one total.
    sums = BY_UNIT[unit.name](zero.function, [total] * len(pairs))
    for term in sums.loop(count):
        a, b = (terms(x, unit) for x in read(term.start + term.offset))
        sums.add(term, [(a[a_term], b[b_term]) for b_term, a_term in pairs])
    return total.get()
