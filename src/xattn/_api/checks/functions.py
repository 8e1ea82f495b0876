"""From `score_mod` and `mask_mod` to the fields of a `Call`."""

import sys
from math import prod

from xattn._api.checks.shapes import Sizes
from xattn._compile.user.host import Kind, Limit, Range, Source
from xattn._compile.user.trace import Recording
from xattn._core.array import Array, Arrays
from xattn._core.call import Spec
from xattn._core.ops import Span
from xattn._frameworks.base import Framework
from xattn._text import describe

_SIGNATURES = {"score_mod": "(score, b, h, q_idx, kv_idx)", "mask_mod": "(b, h, q_idx, kv_idx)"}
_KINDS: dict[str, Kind] = {"bool": "bool", "int": "int", "float": "float"}


class FunctionOptions:
    """Traces the functions, and lays their arrays end to end: the floats, and all the others.

    To the tracer it is the `Host`.
    """

    def __init__(self, framework: Framework, sizes: Sizes, q: Array, precision: str) -> None:
        self.framework, self.call_sizes, self.q, self.precision = framework, sizes, q, precision
        self.batch_and_heads = (*sizes.batch, sizes.kv_heads * sizes.groups)
        self.torch = sys.modules["torch"] if framework.name == "torch" else None
        self.device = None if self.torch is None else q.device
        self.in_dynamo = framework.execution.rewrites_python()
        self.numbers_compile = framework.compiles_per_spec
        self.limits: list[Limit] = []
        self.recording = Recording(self)
        self._sources: list[tuple[object, Source]] = []

    def trace(self, spec: Spec, score_mod: object, mask_mod: object) -> Spec:
        """``spec``, with the steps of the functions and the numbers that those read."""
        return spec._replace(
            score_mod=self._text("score_mod", score_mod),
            mask_mod=self._text("mask_mod", mask_mod),
            sizes=tuple(self.recording.sizes),
            numbers=tuple(self.recording.numbers),
        )

    def _text(self, name: str, function: object) -> str | None:
        if function is None:
            return None
        if not callable(function):
            option = "bias" if name == "score_mod" else "mask"
            raise TypeError(
                f"{name} must be a function of {_SIGNATURES[name]}; got {describe(function)}. "
                f"Pass an array as {option}="
            )
        return self.recording.trace(name, function)

    def fields(self) -> Arrays:
        """What the functions read."""
        framework, sizes, fields = self.framework, self.call_sizes, {}
        ones = (1,) * len(sizes.batch)
        dtypes = {"floats": framework.work_dtype(self.q), "ints": framework.xp.int32}
        for field, sources in self.recording.arrays.items():
            if sources:
                parts = [framework.to_device(x.array, self.q) for x in sources]
                joined = framework.join(parts, dtypes[field])
                fields[field] = framework.reshape(joined, (*ones, 1, 1, 1, joined.shape[0]))
        numbered = {
            "items": ("b", (*sizes.batch, 1, 1, 1, 1)),
            "heads": ("h", (*ones, sizes.kv_heads, sizes.groups, 1, 1)),
        }
        for field, (argument, shape) in numbered.items():
            if argument in self.recording.inputs:
                indices = framework.execution.dense_ops(self.q).indices(Span(0, prod(shape)))
                fields[field] = framework.reshape(indices, shape)
        return fields

    def source(self, value: object, function: str) -> Source:
        for known, source in self._sources:
            if known is value:
                return source
        x = self.framework.accept(f"an array of {function}", value)
        kind = _KINDS.get(self.framework.kind(x))
        if kind is None:
            raise TypeError(f"an array of {function} must be real or boolean; got {describe(x)}")
        shape, x = tuple(x.shape), self.framework.without_repeats(x)
        source = Source(x, kind, shape, self._extremes(x) if kind == "int" else None)
        self._sources.append((value, source))
        return source

    def _extremes(self, x: Array) -> Range | None:
        known = self.framework.peek(x)
        return None if known is None or known.size == 0 else (int(known.min()), int(known.max()))

    def index_range(self, name: str) -> Range | None:
        """A position is taken to lie among the keys, or else among as many as there are queries."""
        sizes = self.call_sizes
        counts = {
            "b": [prod(sizes.batch)],
            "h": [self.batch_and_heads[-1]],
            "q_idx": [sizes.queries, sizes.keys],
            "kv_idx": [sizes.keys],
        }[name]
        return (0, max(*counts, 1) - 1) if all(self.is_static(n) for n in counts) else None

    def is_static(self, number: object) -> bool:
        if not self.in_dynamo:
            return type(number) is int
        from torch.fx.experimental.symbolic_shapes import has_static_value

        return has_static_value(number)
