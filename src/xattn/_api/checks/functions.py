"""From `score_mod` and `mask_mod` to the fields of a `Call`."""

from math import prod
from typing import Any

import numpy as np

from xattn._api.checks.shapes import Sizes
from xattn._compile.user.namespace import Functions
from xattn._compile.user.trace import trace_function
from xattn._core.call import MAX_INDEX, Array, Shape
from xattn._core.ops import Span
from xattn._frameworks.base import Framework
from xattn._text import describe

_SIGNATURES = {"score_mod": "(score, b, h, q_idx, kv_idx)", "mask_mod": "(b, h, q_idx, kv_idx)"}


class FunctionOptions:
    """Traces the functions, and lays their arrays end to end: the floats, and all the others."""

    def __init__(self, framework: Framework, sizes: Sizes, q: Array, precision: str) -> None:
        self.framework, self.call_sizes, self.q, self.precision = framework, sizes, q, precision
        self.parts: dict[str, list[Array]] = {"floats": [], "ints": []}
        self.lengths = {"floats": 0, "ints": 0}
        self.sizes: list[int] = []
        self.name, self.all_text = "", ""

    def trace(self, name: str, function: Any) -> str | None:
        if function is None:
            return None
        if not callable(function):
            option = "bias" if name == "score_mod" else "mask"
            raise TypeError(
                f"{name} must be a function of {_SIGNATURES[name]}; got {describe(function)}. "
                f"Pass an array as {option}="
            )
        self.name, sizes = name, self.call_sizes
        batch_and_heads = (*sizes.batch, sizes.kv_heads * sizes.groups)
        in_dynamo = self.framework.execution.rewrites_python()
        xp = Functions(name, self.precision, batch_and_heads, in_dynamo)
        text = trace_function(function, xp, self._add_array)
        self.all_text += f"{text};"
        return text

    def _add_array(self, value: Any) -> tuple[str, Shape, int] | None:
        framework, xp = self.framework, self.framework.xp
        if isinstance(value, (type, np.generic)) or not (
            isinstance(value, np.ndarray) or (hasattr(value, "dtype") and hasattr(value, "shape"))
        ):
            return None
        x = framework.accept(f"an array of {self.name}", value)
        kind, shape = framework.kind(x), tuple(x.shape)
        if kind == "other":
            raise TypeError(f"an array of {self.name} must be real or boolean; got {describe(x)}")
        field, dtype = (
            ("floats", framework.work_dtype(self.q)) if kind == "float" else ("ints", xp.int32)
        )
        count, first_size = prod(shape), len(self.sizes)
        if self.lengths[field] + count > MAX_INDEX:
            raise ValueError(
                f"the arrays of {self.name} may hold {MAX_INDEX} numbers; one is {describe(x)}"
            )
        if count == 0:  # no index is in range, so every one reads a zero
            x, count = np.zeros(1, np.int32), 1
        self.parts[field].append(
            framework.cast(framework.reshape(framework.to_device(x, self.q), (count,)), dtype)
        )
        self.sizes += [self.lengths[field], *([1] * len(shape) if 0 in shape else shape)]
        self.lengths[field] += count
        return kind, shape, first_size

    def fields(self) -> dict[str, Array]:
        """What the functions read."""
        framework, sizes, fields = self.framework, self.call_sizes, {}
        ones, ops = (1,) * len(sizes.batch), framework.execution.dense_ops(self.q)
        for field, parts in self.parts.items():
            if f"gather {field[:-1]} " in self.all_text:
                joined = framework.xp.concat(parts)
                fields[field] = framework.reshape(joined, (*ones, 1, 1, 1, self.lengths[field]))
        numbered = {
            "items": ("b", (*sizes.batch, 1, 1, 1, 1)),
            "heads": ("h", (*ones, sizes.kv_heads, sizes.groups, 1, 1)),
        }
        for field, (argument, shape) in numbered.items():
            if f"input int {argument};" in self.all_text:
                fields[field] = framework.reshape(ops.indices(Span(0, prod(shape))), shape)
        return fields
