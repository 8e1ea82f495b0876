"""The function under test, as the probes see it: float64 NumPy in and out, heads first."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xattn._backends.loading import LoadedFramework
from xattn._backends.pullbacks import Pullback
from xattn._text import describe_error
from xattn.conformance._runner.arrays import as_view, round_to, without_missing_axes
from xattn.conformance._runner.options import PADDINGS, Options
from xattn.conformance._runner.spec import Mask, Shape, Spec

Inputs = tuple[np.ndarray, ...]

CHUNK_ALIGNMENT, SINGLE_ALIGNMENT = "causal alignment", "causal alignment of a lone query"

EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_TOLERANCE = {
    "float64": 1e-12,
    "float32": 32 * EPS["float32"],
    "float16": 4 * EPS["float16"],
    "bfloat16": 4 * EPS["bfloat16"],
}


@dataclass(eq=False)
class Failure(Exception):
    """A probe's verdict. `inputs` reproduce it, and `changed` is the other input of a pair."""

    cause: str
    message: str
    inputs: Inputs
    recipe: str
    changed: Inputs | None = None
    picture: str | None = None
    options: Options | None = None
    form: str | None = None


class CallError(Exception):
    """The function raised."""


class OutputError(ValueError):
    """The function returned something other than an array of the output's shape."""


@dataclass
class Subject:
    """One function in one dtype, with what the probes have learnt about it so far."""

    fn: Callable[..., Any]
    framework: LoadedFramework
    dtype: str
    spec: Spec = field(default_factory=Spec)
    seed: int = 0
    # Float64 results that several functions are judged against; None keeps nothing.
    references: dict[Any, Any] | None = None
    # If given, only an error that holds this text is a refusal. Any other is a fault.
    refusal: str | None = None

    # What the probes have learnt.
    repeatable: bool = True
    has_gradients: bool = False
    scores_in_16_bits: bool = False
    longest: int = 0
    paddings: tuple[str, ...] = PADDINGS
    conventions: dict[str, str] = field(default_factory=dict)
    entropy: dict[int, tuple[float, float]] = field(default_factory=dict)
    warnings: dict[str, tuple[str, Failure]] = field(default_factory=dict)
    measured: list[tuple[float, float]] = field(default_factory=list)

    # How the function is being called, and the last call's inputs and lse.
    view: str | None = None
    options: Options | None = None
    last: Inputs = ()
    lse: np.ndarray | None = None
    pullbacks: dict[object, Pullback] = field(default_factory=dict)

    def __call__(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Attention `(B, H, L, Dv)` of inputs that the dtype holds exactly."""
        self.last = q, k, v
        out, *lse = self.call(*self.arrays(self.last), **self.keywords())
        self.lse = self.read_heads_first(lse[0]) if lse else None
        return self.read(out)

    def arrays(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        """The framework's arrays in the function's layout, as the current kind of view."""

        def make(x: np.ndarray) -> Any:
            return self.framework.array(x, self.dtype)

        laid_out = [self.to_layout(x) for x in inputs]
        return [as_view(make, x, self.view, index) for index, x in enumerate(laid_out)]

    def keywords(self) -> dict[str, Any]:
        """The keywords of the current features, with the framework's arrays."""

        def convert(x: Any) -> Any:
            if isinstance(x, tuple):
                return tuple(map(convert, x))
            if not isinstance(x, np.ndarray):
                return x
            floating = x.dtype.kind == "f"
            return self.framework.array(x, self.dtype) if floating else self.framework.from_numpy(x)

        given = self.options.in_layout(self.spec.layout) if self.options else {}
        return {name: convert(x) for name, x in given.items()}

    def read(self, array: Any) -> np.ndarray:
        x = self.read_heads_first(array)
        return x.swapaxes(1, 2) if self.spec.layout == "bshd" else x

    def read_heads_first(self, array: Any) -> np.ndarray:
        """An array such as lse, with the batch and head axes that the layout leaves out."""
        missing = [n for n, axis in enumerate("bh") if axis not in self.spec.layout]
        return np.expand_dims(self.framework.to_numpy(array), missing)

    def to_layout(self, x: np.ndarray) -> np.ndarray:
        layout = self.spec.layout
        return x.swapaxes(1, 2) if layout == "bshd" else without_missing_axes(x, layout)

    def call(self, q: Any, k: Any, v: Any, **keywords: Any) -> list[Any]:
        """`[out]` or `[out, lse]` for the framework's own arrays, checked for type and shape."""
        layout, shapes = self.spec.layout, ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        rows, value_dim = tuple(q.shape[:-1]), v.shape[-1]
        try:
            result = self.fn(q, k, v, **keywords)
            self.framework.synchronize(result)
        except (Exception, SystemExit) as error:
            raise CallError(describe_error(error)) from error
        expected = [((*rows, value_dim), f"the output in q's layout, {layout!r}, with the heads "
                     "not yet joined, or declare another layout")]  # fmt: skip
        if "return_lse" not in keywords:
            result = [result]
        elif isinstance(result, tuple | list) and len(result) == 2:
            lse_shape = (rows[0], rows[2], rows[1]) if layout == "bshd" else rows
            expected.append((lse_shape, "lse with the heads before the queries"))
        else:
            raise OutputError("the function did not return a pair (out, lse) for return_lse=True")
        for out, (shape, advice) in zip(result, expected, strict=True):
            if not self.framework.is_array(out):
                kind = f"{type(out).__module__}.{type(out).__name__}".removeprefix("builtins.")
                fix = "return the output, and name the backend that the function is written in"
                raise OutputError(
                    f"the function returned {kind}, expected one {self.framework.name} array: "
                    + ("use lambda q, k, v: fn(q, k, v)[0]" if type(out) in (tuple, list) else fix)
                )
            if tuple(out.shape) != shape:
                raise OutputError(
                    f"the function returned shape {tuple(out.shape)} for q, k, v of shapes "
                    f"{shapes}, expected {shape}: return {advice}"
                )
        return list(result)

    def rng(self, *purpose: object) -> np.random.Generator:
        """A stream that depends on the seed and its purpose, not on which probes ran before."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(purpose).encode())])

    def round(self, x: Any) -> np.ndarray:
        """The nearest numbers that the dtype holds, in float64."""
        return round_to(x, self.dtype)

    def normal(self, shape: Shape, purpose: object) -> Inputs:
        """Normal q, k and v, whose scores at the declared scale have deviation 1."""
        rng = self.rng(purpose, str(shape))
        gain = 1 / (self.spec.scale_for(shape.head_dim) * math.sqrt(shape.head_dim))
        q, k, v = (rng.standard_normal(size) for size in (shape.q, shape.k, shape.v))
        return self.round(q * gain), self.round(k), self.round(v)

    def alignment(self, shape: Shape) -> str | None:
        """Where the queries stand for `L != S`, if that is declared or has been found."""
        single = self.conventions.get(SINGLE_ALIGNMENT) if shape.queries == 1 else None
        return self.spec.alignment or single or self.conventions.get(CHUNK_ALIGNMENT)

    def offset(self, shape: Shape) -> int:
        """The position of the first query among the keys."""
        return 0 if self.alignment(shape) == "top-left" else shape.keys - shape.queries

    def mask(self, shape: Shape) -> Mask:
        """The keys that `causal` and `window` let each query see."""
        return Mask.band(shape, *self.spec.band, self.offset(shape))

    def sees(self, shape: Shape, keys: np.ndarray | bool = True) -> np.ndarray:
        """The rows `(B, H, L)` that see any of `keys`, which is `(S,)` or `(B, 1, S)`."""
        if self.options:
            keys = np.broadcast_to(keys, (shape.batch, 1, shape.keys))
            return np.asarray((self.options.visible & keys[:, :, None]).any(axis=-1))
        seen = self.mask(shape).total(np.broadcast_to(keys, shape.keys) * 1.0) > 0
        return np.broadcast_to(seen, shape.q[:3])

    def keys_to_hide(self, shape: Shape) -> np.ndarray:
        """Keys that some rows do not see, if there are any: an argument for `sees`."""
        if self.options and not (visible := self.options.visible[:, :1, -1]).all():
            return np.asarray(~visible)
        if self.options or self.mask(shape).stop[0] < shape.keys:
            return np.arange(shape.keys) >= max(shape.keys // 2, self.mask(shape).stop[0])
        return np.arange(shape.keys) < self.mask(shape).first[-1]

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    def tolerance(self, shape: Shape, dtype: str | None = None) -> float:
        """The relative error that rounding explains. It grows with sums held in the dtype."""
        if not self.is_16_bit:
            growth = 1 + shape.keys / 128
        else:
            growth = 1.5 + shape.keys / 256 if self.scores_in_16_bits else 1
        return _TOLERANCE[dtype or self.dtype] * growth

    def limit(self, shape: Shape) -> float:
        """The error that fails. In float64 it is float32's: what lies between is a warning."""
        return self.tolerance(shape, "float32" if self.dtype == "float64" else None)

    def within_tolerance(self, errors: Any, shape: Shape, slack: float = 1) -> bool:
        """Whether the worst of these errors is within `slack` tolerances. It goes on record."""
        error = float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf), initial=0))
        tolerance, limit = slack * self.tolerance(shape), slack * self.limit(shape)
        if tolerance < error <= limit:
            message = f"float64 is computed at about float32 precision: errors reach {error:.1e}"
            self.warn("precision", self.failure("float64-precision", message, "the last input"))
        self.measured.append((error, tolerance if error <= tolerance else limit))
        return error <= limit

    def differs(self, a: np.ndarray, b: np.ndarray, shape: Shape) -> np.ndarray:
        """Rows `(B, H, L)` that differ: in any bit, if the function repeats itself to the bit."""
        noise = 0 if self.repeatable else self.limit(shape)
        same = (a == b) | (np.abs(a - b) <= noise * (1 + np.abs(a))) | (np.isnan(a) & np.isnan(b))
        return np.asarray(~same.all(axis=-1))

    def failure(
        self,
        cause: str,
        message: str,
        recipe: str,
        *,
        before: Sequence[np.ndarray] | None = None,
        picture: str | None = None,
    ) -> Failure:
        """A failure on the last input, or on the step from `before` to it."""
        inputs, changed = (self.last, None) if before is None else (tuple(before), self.last)
        return Failure(cause, message, inputs, recipe, changed, picture, self.options)

    def warn(self, check: str, finding: Failure) -> None:
        """Keep the first finding of each cause as a warning, under the name of its check."""
        self.warnings.setdefault(finding.cause, (check, finding))
