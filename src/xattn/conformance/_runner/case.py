"""A `Case` is all that a probe depends on: the function, one shape, and what is known of it."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from xattn.conformance._runner.arrays import round_to
from xattn.conformance._runner.call import Backward, Call, Failure, Inputs, Outputs
from xattn.conformance._runner.options import OFFSET_RULES, Options, draw_options
from xattn.conformance._runner.sequences import Lengths, draw_lengths
from xattn.conformance._runner.shape import Mask, Paging, Shape
from xattn.conformance._runner.spec import Spec
from xattn.conformance._runner.storage import Dense, Packed, Paged
from xattn.conformance._runner.tags import ZERO_STRIDES
from xattn.conformance._runner.target import Target

EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_TOLERANCE = {
    "float64": 1e-12,
    "float32": 32 * EPS["float32"],
    "float16": 4 * EPS["float16"],
    "bfloat16": 4 * EPS["bfloat16"],
}


@dataclass(frozen=True)
class Traits:
    """What earlier probes have found, where it changes how later ones must judge."""

    repeatable: bool = True
    has_gradients: bool = False
    scores_in_16_bits: bool = False
    finite_fill: bool = False
    scale_was_right: bool = False
    chunk_alignment: str | None = None
    single_alignment: str | None = None
    offset_rules: tuple[str, ...] = OFFSET_RULES  # Those not ruled out. A case uses the first.


@dataclass(frozen=True, eq=False)
class Case:
    """`case(q, k, v)` is the function's output, with float64 NumPy arrays `(B, H, n, D)`."""

    target: Target
    shape: Shape
    seed: int = 0
    traits: Traits = field(default_factory=Traits)
    fixed_options: Options | None = None  # In place of those that the shape draws

    def __call__(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self.outputs((q, k, v))["out"]

    def outputs(self, inputs: Inputs) -> Outputs:
        return self.target.run(self.call(inputs))

    def call(self, inputs: Inputs, backward: Backward | None = None) -> Call:
        return Call(self.storage, inputs, self.options, backward)

    def failure(
        self,
        cause: str,
        message: str,
        recipe: str,
        inputs: Inputs,
        *,
        changed: Inputs | None = None,
        picture: str | None = None,
    ) -> Failure:
        """A failure on these inputs, or on the step from them to `changed`."""
        other = self.call(changed) if changed else None
        return Failure(cause, message, recipe, self.call(inputs), other, picture)

    def with_options(self, options: Options) -> Case:
        return replace(self, fixed_options=options)

    def with_shape(self, shape: Shape) -> Case:
        return replace(self, shape=shape, fixed_options=None)

    def with_paging(self, paging: Paging) -> Case:
        """The same sequences and options, on other pages."""
        return replace(self, shape=replace(self.shape, paging=paging), fixed_options=self.options)

    def declaring(self, spec: Spec) -> Case:
        return replace(self, target=replace(self.target, spec=spec))

    @property
    def spec(self) -> Spec:
        return self.target.spec

    @property
    def dtype(self) -> str:
        return self.target.dtype

    @property
    def scale(self) -> float:
        return self.spec.scale_for(self.shape.head_dim)

    # What is drawn for the case. It depends on the seed and the shape, not on what ran before.

    def rng(self, *purpose: object) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(repr(purpose).encode())])

    def round(self, x: ArrayLike) -> np.ndarray:
        """The nearest numbers that the dtype holds, in float64."""
        return round_to(x, self.dtype)

    def normal(self, purpose: object) -> Inputs:
        """Normal q, k and v, whose scores at the declared scale have deviation 1."""
        shape, rng = self.shape, self.rng(purpose, str(self.shape))
        q, k, v = (rng.standard_normal(size) for size in (shape.q, shape.k, shape.v))
        q *= 1 / (self.scale * math.sqrt(shape.head_dim))
        if shape.view == ZERO_STRIDES:
            k[:], v[:] = k[:1, :1], v[:1, :1]
        k, v = (self.storage.as_stored(self.round(x)) for x in (k, v))
        return self.round(q), k, v

    def zeros(self) -> tuple[np.ndarray, np.ndarray]:
        """q and k that make every score 0."""
        return np.zeros(self.shape.q), np.zeros(self.shape.k)

    @cached_property
    def lengths(self) -> Lengths:
        rng = self.rng("lengths", str(self.shape))
        return draw_lengths(self.shape, self.spec.length_multiple, rng)

    @cached_property
    def storage(self) -> Dense:
        shape, left = self.shape, self.spec.band[0]
        if self.spec.storage == "dense":
            return Dense(shape, self.spec.layout)
        if shape.paging is None:
            return Packed(shape, self.lengths)
        oldest = np.maximum(self.offsets - (shape.keys if left is None else left), 0)
        rng = self.rng("pages", str(shape), shape.mirrored)
        return Paged(shape, shape.paging, self.lengths, oldest, rng)

    @cached_property
    def options(self) -> Options | None:
        """The values of the shape's features, and the keys that each query then sees."""
        return self.fixed_options or (None if self.shape.is_plain else self.draw_options())

    def draw_options(self, *, empty_rows: bool = False) -> Options:
        return draw_options(
            self.shape,
            self.rng("options", str(self.shape)),
            band=self.spec.band,
            sequences=self.lengths,
            offsets=self.offsets,
            offset_rule=self.traits.offset_rules[0],
            dtype=self.dtype,
            empty_rows=empty_rows,
        )

    @cached_property
    def flat_weights(self) -> np.ndarray:
        """The function's weights `(B, H, L, S)` where every visible key scores 0.

        None is lost to underflow, so they show the mask and the dropout pattern.
        """
        flat = self.with_options(self.options.scaled(0)) if self.options else self
        return flat.weights(*self.zeros())

    def identity(self, key: int = 0) -> np.ndarray:
        """The values for which the output is the weights of the run of Dv keys that holds `key`."""
        start = key - key % self.shape.value_dim
        return np.broadcast_to(np.eye(self.shape.keys, self.shape.value_dim, -start), self.shape.v)

    def flat_inputs(self, key: int = 0) -> Inputs:
        """The inputs for which the output is that run of `flat_weights`."""
        return *self.zeros(), self.identity(key)

    def weights_from(self, q: np.ndarray, k: np.ndarray, start: int) -> np.ndarray:
        """As many of the weights as one call can tell: `(B, H, L, <= Dv)`."""
        return self(q, k, self.identity(start))[..., : self.shape.keys - start]

    def weights(self, q: np.ndarray, k: np.ndarray) -> np.ndarray:
        """All the weights, `(B, H, L, S)`."""
        starts = range(0, self.shape.keys, self.shape.value_dim)
        return np.concatenate([self.weights_from(q, k, start) for start in starts], axis=-1)

    # Which keys each query should see.

    @property
    def alignment(self) -> str | None:
        """Where the queries stand for `L != S`, if that is declared or has been found."""
        single = self.traits.single_alignment if self.shape.queries == 1 else None
        return self.spec.alignment or single or self.traits.chunk_alignment

    @property
    def offset(self) -> int:
        """The position of the first query among the keys."""
        return 0 if self.alignment == "top-left" else self.shape.keys - self.shape.queries

    @property
    def offsets(self) -> np.ndarray:
        """The same for each item, whose lengths may be less than the shape's."""
        ends = self.lengths.keys - self.lengths.queries
        return np.zeros_like(ends) if self.alignment == "top-left" else ends

    @cached_property
    def mask(self) -> Mask:
        """The keys that `causal` and `window` let each query see."""
        return Mask.band(self.shape, *self.spec.band, self.offset)

    def sees(self, keys: np.ndarray | bool = True) -> np.ndarray:
        """The rows `(B, H, L)` that see any of `keys`, which is `(S,)` or `(B, 1, S)`."""
        shape = self.shape
        if self.options:
            keys = np.broadcast_to(keys, (shape.batch, 1, shape.keys))
            return np.asarray((self.options.visible & keys[:, :, None]).any(axis=-1))
        seen = self.mask.total(np.broadcast_to(keys, shape.keys) * 1.0) > 0
        return np.broadcast_to(seen, shape.q[:3])

    def keys_to_hide(self) -> np.ndarray:
        """Keys that some rows do not see, if there are any: an argument for `sees`."""
        key, mask = np.arange(self.shape.keys), self.mask
        if self.shape.sequences:
            return key >= np.maximum(self.lengths.keys // 2, self.offsets + 1)[:, None, None]
        if self.options and not (visible := self.options.visible[:, :1, -1]).all():
            return np.asarray(~visible)
        if self.options or mask.stop[0] < len(key):
            return key >= max(len(key) // 2, mask.stop[0])
        return key < mask.first[-1]

    # What counts as equal.

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    @property
    def tolerance(self) -> float:
        """The relative error that rounding explains. It grows with sums held in the dtype."""
        if not self.is_16_bit:
            growth = 1 + self.shape.keys / 128
        else:
            growth = 1.5 + self.shape.keys / 256 if self.traits.scores_in_16_bits else 1
        return _TOLERANCE[self.dtype] * growth

    @property
    def limit(self) -> float:
        """The error that fails. In float64 it is float32's: what lies between is a warning."""
        if self.dtype == "float64":
            return _TOLERANCE["float32"] * (1 + self.shape.keys / 128)
        return self.tolerance

    def differs(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Rows `(B, H, L)` that differ: in any bit, if the function repeats itself to the bit."""
        if not self.traits.repeatable:
            return self.differs_widely(a, b)
        same = a == b
        if not same.all():
            same |= np.isnan(a) & np.isnan(b)
        return np.asarray(~same.all(axis=-1))

    def differs_widely(self, a: np.ndarray, b: np.ndarray, size: float = 1) -> np.ndarray:
        """Rows that differ by more than the rounding of numbers of that size."""
        close = np.abs(a - b) <= self.limit * (size + np.abs(a))
        return np.asarray(~(close | (a == b) | (np.isnan(a) & np.isnan(b))).all(axis=-1))
