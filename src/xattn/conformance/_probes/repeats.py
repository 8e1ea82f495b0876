"""The same call, made again: to tell a race from a steady fault, and to find one that is rare."""

import math
import time
from dataclasses import replace

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._runner.call import Backward, Call, Failure, Outputs
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes

# A soak makes this many calls of each kind, or as many as fit in the time, but never too few.
MOST_REPEATS, SECONDS, FEWEST_REPEATS = 1000, 60.0, 30


def require_same(case: Case, call: Call, before: Outputs, now: Outputs, when: str = "") -> None:
    """Fail if two results of one call differ by more than a changed order of sums explains."""
    for name, a in before.items():
        if np.array_equal(a, b := now[name]):
            continue
        size = float(np.sqrt(np.mean(np.where(np.isfinite(a), a, 0) ** 2)))
        a, b = (x[..., None] if name == "lse" else x for x in np.broadcast_arrays(a, b))
        if (rows := case.differs_widely(a, b, size)).any():
            what = f"the gradient of {name}" if call.backward else name.replace("out", "the output")
            axes = (*ROW_AXES[:2], "key" if name in ("k", "v") else "query")
            message = (
                f"two calls on the same input differ{when}: {what} changes by "
                f"{np.max(np.abs(a - b)[first(rows)]):.2g}{only_at(rows, *axes)}. There is a race, "
                "state is kept, or memory is left uninitialised"
            )
            raise Failure("not-repeatable", message, "the probe's input, many times over", call)


def rare_faults(case: Case, notes: Notes) -> None:
    """Many calls on the same inputs all give the same output."""
    _repeat(case, notes, [case.call(case.normal(("soak", n))) for n in range(2)])


def rare_backward_faults(case: Case, notes: Notes) -> None:
    """Many backward passes on the same inputs all give the same gradients."""
    shape, rng = case.shape, case.rng("soak")
    backward = Backward(case.round(rng.standard_normal(shape.out)), np.zeros(shape.q[:3]))
    _repeat(case, notes, [case.call(case.normal(("soak", n)), backward) for n in range(2)])


def _repeat(case: Case, notes: Notes, calls: list[Call]) -> None:
    """The calls take turns, so that a row which is never written keeps the other's numbers."""
    target = replace(case.target, journal=None)
    results = [target.run(call) for call in calls]
    count, deadline = len(calls), time.monotonic() + SECONDS
    while count < MOST_REPEATS and (count < FEWEST_REPEATS or time.monotonic() < deadline):
        turn, count = count % len(calls), count + 1
        found = target.run(calls[turn])
        require_same(case, calls[turn], results[turn], found, f", after {count} calls")
    notes.repeats = count
    text = (
        f"none in {count} model-sized calls, which find a fault of 1 call in "
        f"{rarest_found(count)} with probability 95%"
    )
    notes.found("rare faults", text, weight=-count)


def rarest_found(repeats: int) -> int:
    """The largest n for which that many calls meet a fault of one call in n, 19 times in 20."""
    return math.floor(1 / (1 - 0.05 ** (1 / repeats)))
