"""Evaluates a user's score or mask function on a tile.

A function arrives as text, such as ``input int q_idx;input int kv_idx;less bool 1 0``. Each step
is an operation, the kind of its result and its arguments: the numbers of earlier steps, or for
``input``, ``size``, ``number`` and ``constant`` one word. The last step is the result. ``size``
reads `Spec.sizes` and ``number`` `Spec.numbers`. The user's arrays are laid end to end in
`Call.floats` and `Call.ints`, which ``gather`` reads.
"""

from collections.abc import Callable
from typing import Any

from xattn._core.array import Array, DType
from xattn._core.call import Call
from xattn._core.ops import Block, Ops
from xattn._core.tape import Tape

WITHOUT_OPERANDS = ("input", "size", "number", "constant")


def steps(text: str) -> list[list[str]]:
    return [step.split() for step in text.split(";")]


def function_inputs(
    call: Call, block: Block, q_idx: Array, kv_idx: Array, ops: Ops
) -> dict[str, Array]:
    """The indices that a function takes, from positions among the call's own keys."""
    box = block.at_rows()
    if call.origin is not None:
        origin = ops.take(call.origin, box)
        q_idx, kv_idx = q_idx + origin, kv_idx + origin
    given = {"b": call.items, "h": call.heads}  # only those that some function reads
    inputs = {name: ops.take(x, box) for name, x in given.items() if x is not None}
    return {**inputs, "q_idx": q_idx, "kv_idx": kv_idx}


class Evaluator:
    """``on_read`` may replace the floats that are read from the user's arrays."""

    def __init__(
        self,
        call: Call,
        block: Block,
        inputs: dict[str, Array],
        ops: Ops,
        tape: Tape | None = None,
        on_read: Callable[[Array], Array] | None = None,
    ) -> None:
        self.call, self.block, self.inputs, self.ops = call, block, inputs, ops
        self.tape, self.on_read = tape or Tape(ops.xp), on_read

    def run(self, text: str) -> Array:
        values: list[Array] = []
        for op, kind, *words in steps(text):
            args = words if op in WITHOUT_OPERANDS else [values[int(n)] for n in words]
            values.append(self.step(op, kind, *args))
        return values[-1]

    def number(self, value: Any, kind: str) -> Array:
        return self.ops.number(value, self.dtype(kind))

    def dtype(self, kind: str) -> DType:
        xp = self.ops.xp
        return self.ops.dtype if kind == "float" else xp.int32 if kind == "int" else xp.bool

    def step(self, op: str, kind: str, *args: Any) -> Array:
        call, ops = self.call, self.ops
        if op == "input":
            return self.inputs[args[0]]
        if op == "size":
            return self.number(call.spec.number(f"sizes.{args[0]}"), kind)
        if op == "number":
            return self.number(call.spec.number(f"numbers.{args[0]}"), kind)
        if op == "constant":
            number = float(args[0]) if kind == "float" else int(args[0])
            return self.number(bool(number) if kind == "bool" else number, kind)
        if op == "detach":  # a new array, of which the tape knows nothing
            return ops.stop_gradient(args[0]) * 1.0
        if op == "index":
            return self._within(*args)
        if op == "offset":
            start, index, stride = args
            return start + index * stride
        if op == "astype":
            return ops.xp.astype(args[0], self.dtype(kind))
        if op != "gather":
            return self.tape.apply(op, *args)
        table = call.ints if kind == "int" else call.floats
        assert table is not None
        x = ops.gather(table, self.block, args[0])
        if kind == "int":
            return x
        return self.tape.watch("floats", x if self.on_read is None else self.on_read(x), args[0])

    def _within(self, n: Array, size: Array) -> Array:
        """A negative index counts from the end, and any other that is out of range is clamped."""
        xp = self.ops.xp
        from_end = xp.maximum(n + size, self.number(0, "int"))
        return xp.minimum(xp.where(n < 0, from_end, n), size - 1)
