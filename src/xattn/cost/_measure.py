"""Take times at growing lengths, and find where attention becomes the slower."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from xattn.cost._count import Stack, stack_cost

FIRST_LENGTH = 128


@dataclass(frozen=True)
class Sample:
    """Seconds per layer at one length, for the quadratic term and for the feed-forward."""

    length: int
    quadratic: float
    ffn: float

    @property
    def reached(self) -> bool:
        return self.quadratic >= self.ffn


Stop = Literal["crossed", "budget", "memory", "lengths"]


@dataclass(frozen=True)
class Sweep:
    """The samples in order of length, and why there are no more."""

    samples: Sequence[Sample]
    stopped: Stop

    @property
    def bracket(self) -> tuple[Sample, Sample] | None:
        """The two samples between which attention overtakes the feed-forward and stays slower.

        The last crossing counts, because on a few tokens the fixed cost of a call can exceed a
        small feed-forward.
        """
        for below, above in reversed(list(itertools.pairwise(self.samples))):
            if not above.reached:
                return None
            if not below.reached:
                return below, above
        return None

    @property
    def crossover(self) -> int | None:
        """The length at which the times are equal, by log-log interpolation within the bracket."""
        if self.bracket is None:
            return None
        below, above = self.bracket
        low, high = (math.log(sample.quadratic / sample.ffn) for sample in self.bracket)
        return round(below.length * (above.length / below.length) ** (low / (low - high)))


def sweep(
    stack: Stack,
    measure: Callable[[int], Sample],
    *,
    lengths: Iterable[int] | None = None,
    budget: float,
    clock: Callable[[], float] = time.perf_counter,
) -> Sweep:
    """Measure `lengths`, or double from 128 until two lengths in a row are past a crossing.

    After the first, a length is started only if it is expected to end within `budget` seconds.
    """
    samples: list[Sample] = []
    deadline = clock() + budget
    for length in lengths or (FIRST_LENGTH * 2**n for n in itertools.count()):
        if samples and clock() + _forecast(stack, samples[-1], length) > deadline:
            return Sweep(samples, "budget")
        try:
            samples.append(measure(length))
        except MemoryError:
            return Sweep(samples, "memory")
        bracket = Sweep(samples, "crossed").bracket
        if not lengths and bracket and bracket[1].length < length:
            return Sweep(samples, "crossed")
    return Sweep(samples, "lengths")


def _forecast(stack: Stack, last: Sample, length: int) -> float:
    """Seconds for a warm-up and a timed call of every distinct part, scaled by the FLOPs."""
    before, after = stack_cost(stack, last.length), stack_cost(stack, length)
    quadratic = last.quadratic * after.quadratic / before.quadratic
    return 2 * len(stack) * (quadratic + last.ffn * after.ffn / before.ffn)
