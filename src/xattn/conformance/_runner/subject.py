"""The function under test, as the probes see it: float64 NumPy in and out, heads first."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xattn._frameworks.loading import LoadedFramework
from xattn._text import describe_error
from xattn.conformance._runner.spec import Mask, Shape, Spec

Inputs = tuple[np.ndarray, ...]

EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_UNIT = {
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

    repeatable: bool = True
    narrow_scores: bool = False
    longest: int = 0
    offsets: dict[tuple[int, int], int] = field(default_factory=dict)
    unsupported: set[str] = field(default_factory=set)
    conventions: dict[str, str] = field(default_factory=dict)
    entropy: dict[int, tuple[float, float]] = field(default_factory=dict)
    warnings: dict[str, Failure] = field(default_factory=dict)
    measured: list[tuple[float, float]] = field(default_factory=list)
    last: Inputs = ()

    def __call__(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Attention `(B, H, L, Dv)` of inputs that the dtype holds exactly."""
        self.last = q, k, v
        return self.read(self.call(*map(self.array, self.last)))

    def array(self, x: np.ndarray) -> Any:
        return self.framework.array(self.to_layout(x), self.dtype)

    def read(self, array: Any) -> np.ndarray:
        x = self.framework.to_numpy(array)
        if self.spec.layout == "bshd":
            return x.swapaxes(1, 2)
        return np.expand_dims(x, [n for n, axis in enumerate("bh") if axis not in self.spec.layout])

    def to_layout(self, x: np.ndarray) -> np.ndarray:
        layout = self.spec.layout
        return {"bhsd": x, "bshd": x.swapaxes(1, 2), "bsd": x[:, 0], "sd": x[0, 0]}[layout]

    def call(self, q: Any, k: Any, v: Any) -> Any:
        """Call the function on the framework's own arrays, and check what kind of thing it gave."""
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        expected = (*q.shape[:-1], v.shape[-1])
        try:
            out = self.fn(q, k, v)
            self.framework.synchronize(out)
        except (Exception, SystemExit) as error:
            raise CallError(describe_error(error)) from error
        if not self.framework.is_array(out):
            kind = f"{type(out).__module__}.{type(out).__name__}".removeprefix("builtins.")
            fix = "use lambda q, k, v: fn(q, k, v)[0]" if isinstance(out, tuple | list) else None
            raise OutputError(
                f"the function returned {kind}, expected one {self.framework.name} array: "
                + (fix or "return the output, and name the backend that the function is written in")
            )
        if tuple(out.shape) != expected:
            raise OutputError(
                f"the function returned shape {tuple(out.shape)} for q, k, v of shapes {shapes}, "
                f"expected {expected}: return the output in q's layout, {self.spec.layout!r}, "
                "with the heads not yet joined, or declare another layout"
            )
        return out

    def rng(self, *purpose: object) -> np.random.Generator:
        """A stream that depends on the seed and its purpose, not on which probes ran before."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(purpose).encode())])

    def round(self, x: Any) -> np.ndarray:
        """The nearest numbers that the dtype holds, in float64."""
        if self.dtype != "bfloat16":
            return np.asarray(x).astype(self.dtype).astype(np.float64)
        fraction, exponent = np.frexp(x)
        return np.asarray(np.ldexp(np.rint(fraction * 256) / 256, exponent))

    def normal(self, shape: Shape, purpose: object, *, loudness: float = 1) -> Inputs:
        """Normal q, k and v, whose scores at the declared scale have deviation `loudness`."""
        rng = self.rng(purpose, str(shape))
        gain = loudness / (self.spec.scale_for(shape.depth) * math.sqrt(shape.depth))
        q, k, v = (rng.standard_normal(size) for size in (shape.q, shape.k, shape.v))
        return self.round(q * gain), self.round(k), self.round(v)

    def offset(self, shape: Shape) -> int:
        """The position of the first query among the keys."""
        declared = 0 if self.spec.alignment == "top-left" else shape.keys - shape.queries
        return self.offsets.get((shape.queries, shape.keys), declared)

    def mask(self, shape: Shape) -> Mask:
        return Mask.band(shape, *self.spec.band, self.offset(shape))

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    def tolerance(self, shape: Shape, dtype: str | None = None) -> float:
        """The relative error that rounding explains. It grows with sums held in the dtype."""
        if not self.is_16_bit:
            growth = 1 + shape.keys / 128
        else:
            growth = 1.5 + shape.keys / 256 if self.narrow_scores else 1
        return _UNIT[dtype or self.dtype] * growth

    def limit(self, shape: Shape) -> float:
        """The error that fails. In float64 it is float32's: what lies between is a warning."""
        return self.tolerance(shape, "float32" if self.dtype == "float64" else None)

    def holds(self, errors: Any, shape: Shape, slack: float = 1) -> bool:
        """Whether the worst of these errors is within `slack` tolerances. It goes on record."""
        error = float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf), initial=0))
        tolerance, limit = slack * self.tolerance(shape), slack * self.limit(shape)
        if tolerance < error <= limit:
            message = f"float64 is computed at about float32 precision: errors reach {error:.1e}"
            self.warn("float64-precision", message, "the last input of the probe")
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
        return Failure(cause, message, inputs, recipe, changed, picture)

    def warn(self, cause: str, message: str, recipe: str) -> None:
        self.warnings.setdefault(cause, self.failure(cause, message, recipe))


def first(flags: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))


def worst(errors: np.ndarray) -> tuple[int, ...]:
    """The index of the largest error, NaN counting as largest."""
    return first(np.nan_to_num(errors, nan=np.inf))


def extent(flags: np.ndarray, *nouns: str) -> str:
    """Where `flags` is true, naming only the axes that confine it: " (only in head 2)"."""
    parts = []
    for axis, noun in enumerate(nouns):
        hit = np.flatnonzero(flags.any(axis=tuple(a for a in range(flags.ndim) if a != axis)))
        if len(hit) in (0, flags.shape[axis]):
            continue
        if len(hit) <= 3:
            parts.append(f"{noun} {', '.join(map(str, hit))}")
        else:
            some = "" if hit[-1] - hit[0] + 1 == len(hit) else f" ({len(hit)} of them)"
            parts.append(f"{noun} {hit[0]} to {hit[-1]}{some}")
    return f" (only at {'; '.join(parts)})" if parts else ""


ROW_AXES = ("batch item", "head", "query")
