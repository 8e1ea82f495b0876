"""A pass is a value: its function in the core, the arrays that it takes and gives, and its loops.

Kernels, compilers and frameworks run any pass, and learn all that they need from here.
"""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

from xattn._core.array import Array, Arrays, Shape
from xattn._core.backward import backward
from xattn._core.call import FIELDS, RESULT_FIELDS, Call, Gradients, Result
from xattn._core.fields import Field
from xattn._core.forward import forward
from xattn._core.ops import Ops
from xattn._core.statistics import STATISTICS_FIELDS, row_statistics
from xattn._core.weights import WEIGHTS_FIELDS, weights_by_tiles


class Schedule(StrEnum):
    """How a pass's work may be divided."""

    # A block of rows folds its keys into states, and writes only its own rows. Chunks of keys may
    # be folded apart, and their states merged.
    MERGE = "merge"
    # Every tile adds to outputs that start at zero, and that other blocks add to as well.
    ADD = "add"


class Pass(NamedTuple):
    name: str
    function: Callable[[Call, Arrays, tuple[str, ...], Ops], Arrays]
    inputs: tuple[str, ...]  # beyond the call's own arrays
    outputs: tuple[str, ...]
    schedule: Schedule

    def run(self, call: Call, given: Arrays, ops: Ops) -> Arrays:
        """The outputs by name. ``given`` holds the inputs."""
        return self.function(call, given, self.outputs, ops)


def _forward(call: Call, given: Arrays, outputs: tuple[str, ...], ops: Ops) -> Arrays:
    return forward(call, ops)._asdict()


def _statistics(call: Call, given: Arrays, outputs: tuple[str, ...], ops: Ops) -> Arrays:
    return row_statistics(call, ops)


def _weights_pass(name: str, *outputs: str) -> Pass:
    return Pass(name, weights_by_tiles, ("row_max", "row_sum"), outputs, Schedule.ADD)


FORWARD = Pass("forward", _forward, inputs=(), outputs=Result._fields, schedule=Schedule.MERGE)
STATISTICS = Pass("statistics", _statistics, (), tuple(STATISTICS_FIELDS), Schedule.MERGE)
WEIGHTS = _weights_pass("weights", "weights")
KEY_MASS = _weights_pass("key mass", "key_mass")
PICTURE = _weights_pass("picture", "key_mass", "key_viewers")

# What `Execution.run` takes. Saved programs hold these names.
WITHOUT_GRADIENT = {x.name: x for x in (STATISTICS, WEIGHTS, KEY_MASS, PICTURE)}


def backward_pass(wanted: Iterable[str]) -> Pass:
    """It gives the gradients of these arrays of the call, such as "d_q" for "q"."""
    inputs = *Result._fields, "d_out", "d_log_sum"  # the last may be left out
    outputs = tuple([f"d_{name}" for name in wanted])
    return Pass("backward", backward, inputs, outputs, Schedule.ADD)


def backward_inputs(result: Result, d_out: Array, d_log_sum: Array | None) -> Arrays:
    given = result._asdict() | {"d_out": d_out}
    return given if d_log_sum is None else given | {"d_log_sum": d_log_sum}


def by_array(outputs: Arrays) -> Gradients:
    """The outputs of a backward pass, under the names of the arrays: "q" for "d_q"."""
    return {differentiated(name): x for name, x in outputs.items()}


def differentiated(name: str) -> str:
    """The array that this is the gradient of. Any other name stays as it is."""
    return name.removeprefix("d_")


_FIELDS = FIELDS | RESULT_FIELDS | STATISTICS_FIELDS | WEIGHTS_FIELDS


def field_of(name: str) -> Field:
    """Of any array that a pass takes or gives. A gradient is in the working precision."""
    if name in _FIELDS:
        return _FIELDS[name]
    return _FIELDS[differentiated(name)]._replace(dtype="work")


def output_shape(name: str, call: Call) -> Shape:
    """A gradient is shaped like its array. The others span every item and query head."""
    if differentiated(name) in FIELDS:
        return tuple(getattr(call, differentiated(name)).shape)
    return call.shape_of(field_of(name))
