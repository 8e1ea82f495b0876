"""Checks of the options that are arrays."""

from typing import Any

import numpy as np

from xattn._api.checks.options import MAX_OFFSET, check_scale, is_integer
from xattn._api.checks.shapes import Sizes, fits
from xattn._core.call import Array, Shape
from xattn._core.dropout import dropout_streams
from xattn._frameworks.base import Framework
from xattn._text import describe


class ArrayOptions:
    """Checks each option that is an array, and gives it the framework, device and axes of q."""

    def __init__(self, framework: Framework, sizes: Sizes, q: Array) -> None:
        self.framework, self.sizes, self.q = framework, sizes, q

    def _read(self, name: str, value: Any, kinds: tuple[str, ...], expected: str) -> Array:
        """``value`` as an array of q's framework, or else as a NumPy array."""
        if callable(value):
            option = "mask_mod" if name in ("mask", "segment_ids", "kv_lengths") else "score_mod"
            raise TypeError(f"{name} must be an array, and is a function. Pass that as {option}=")
        x = self.framework.accept(name, value)
        if self.framework.kind(x) not in kinds and 0 not in x.shape:
            raise TypeError(f"{name} must be {expected}; got {describe(x)}")
        return x

    def _place(self, x: Array, last_four: Shape, batch: Shape) -> Array:
        ones = (1,) * (len(self.sizes.batch) - len(batch))
        return self.framework.reshape(
            self.framework.to_device(x, self.q), (*ones, *batch, *last_four)
        )

    def _per_item(self, name: str, value: Any, low: int, high: int) -> int | Array:
        """An int where that costs no compilation and every item has the same value."""
        framework, batch = self.framework, self.sizes.batch

        def check_range(number: int) -> None:
            if not low <= number <= high:
                raise ValueError(f"{name} must lie in [{low}, {high}]; got {describe(number)}")

        if is_integer(value):
            check_range(int(value))
            if not framework.compiles_per_spec:
                return int(value)
        x = self._read(name, value, ("int",), "an int, or integers of the batch shape")
        if not fits(x.shape, batch):
            raise ValueError(
                f"{name} must be an int or have the batch shape {batch}; got shape {tuple(x.shape)}"
            )
        known = framework.peek(x)
        if known is None:
            x = framework.clamp(x, low, high)
        elif known.size:
            numbers = known.ravel().tolist()
            least, most = min(numbers), max(numbers)
            check_range(least)
            check_range(most)
            if least == most and not framework.compiles_per_spec:
                return least
        return framework.xp.astype(self._place(x, (1, 1, 1, 1), tuple(x.shape)), framework.xp.int32)

    def lengths(self, value: Any) -> tuple[int | None, Array]:
        found = self._per_item("kv_lengths", value, 0, self.sizes.keys)
        if isinstance(found, int):
            is_all = type(self.sizes.keys) is int and found == self.sizes.keys  # not a traced size
            return (None if is_all else found), None
        return None, found

    def offsets(self, value: Any) -> tuple[int, Array]:
        if is_integer(value) and value == 0:
            return 0, None
        found = self._per_item("q_offset", value, -MAX_OFFSET, MAX_OFFSET)
        return (found, None) if isinstance(found, int) else (0, found)

    def segments(self, value: Any) -> tuple[Array, Array]:
        sizes, xp = self.sizes, self.framework.xp
        pair = isinstance(value, (tuple, list)) and len(value) == 2 and not is_integer(value[0])
        if pair and isinstance(value, list):  # two rows of ids, if the batch has two items
            pair = sizes.queries != sizes.keys or sizes.batch[-1:] != (2,)
        if not pair and sizes.queries != sizes.keys:
            raise ValueError(
                "segment_ids must be a pair (query_ids, key_ids) when L != S; "
                f"got one array, with L = {sizes.queries} and S = {sizes.keys}"
            )
        ids = [
            self._read("segment_ids", x, ("int",), "integers") for x in (value if pair else [value])
        ]
        for x, length in zip(ids, (sizes.queries, sizes.keys), strict=False):
            if x.ndim == 0 or x.shape[-1] != length or not fits(x.shape[:-1], sizes.batch):
                raise ValueError(
                    f"segment_ids must have shape {(*sizes.batch, length)}, or broadcast to it "
                    f"along the batch axes; got shape {tuple(x.shape)}"
                )
        ids = self.framework.comparable(ids)
        q_ids = self._place(ids[0], (1, 1, sizes.queries, 1), tuple(ids[0].shape[:-1]))
        k_ids = self._place(ids[-1], (1, 1, 1, sizes.keys), tuple(ids[-1].shape[:-1]))
        if q_ids.dtype != k_ids.dtype or q_ids.dtype not in (xp.int32, xp.int64):
            widest = self.framework.widest_integer()
            q_ids, k_ids = xp.astype(q_ids, widest), xp.astype(k_ids, widest)
        return q_ids, k_ids

    def mask(self, value: Any) -> Array:
        expected = (
            'boolean, with True for "may attend": use mask != 0 for a 0/1 mask, '
            "or bias= for an additive one"
        )
        x = self._pairwise("mask", self._read("mask", value, ("bool",), expected))
        return self.framework.xp.astype(x, self.framework.xp.bool) if 0 in x.shape else x

    def bias(self, value: Any) -> Array:
        expected = (
            "floats, since bias= is an additive mask: pass a boolean one as mask=, "
            "and a 0/1 one as mask != 0"
        )
        return self._pairwise("bias", self._read("bias", value, ("float",), expected))

    def _pairwise(self, name: str, x: Array) -> Array:
        sizes, shape = self.sizes, tuple(x.shape)
        if not fits(shape, sizes.scores()):
            hint = ""
            if sizes.batch and shape == (*sizes.batch, sizes.keys):
                hint = f". For one row of keys an item, use {name}[:, None, None, :] or kv_lengths"
            raise ValueError(
                f"{name} must broadcast to (..., Hq, L, S) = {sizes.scores()}; "
                f"got shape {shape}{hint}"
            )
        *batch, heads, rows, keys = (1,) * (3 - len(shape)) + shape
        split = (1, 1) if heads == 1 else (sizes.kv_heads, sizes.groups)
        return self._place(x, (*split, rows, keys), tuple(batch))

    def per_head(self, name: str, value: Any) -> Array:
        sizes, framework = self.sizes, self.framework
        heads = sizes.kv_heads * sizes.groups
        x = self._read(name, value, ("float", "int"), "one real number for each query head")
        if tuple(x.shape) != (heads,):
            raise ValueError(f"{name} must have shape (Hq,) = ({heads},); got {tuple(x.shape)}")
        x = self._place(x, (sizes.kv_heads, sizes.groups, 1, 1), ())
        return framework.xp.astype(x, framework.work_dtype(self.q))

    def scale(self, value: Any, precision: str) -> tuple[float, Array]:
        """``Spec.scale`` and ``Call.scale``. An array stays one if it may be traced or learnt."""
        framework, depth = self.framework, self.q.shape[-1]
        if type(depth) is not int and value is None and framework.owns(depth):
            value = framework.cast(depth, framework.work_dtype(self.q)) ** -0.5  # torch.jit.trace
        is_array = value is not None and (isinstance(value, np.ndarray) or framework.owns(value))
        if not is_array or value.ndim != 0:
            return check_scale(value, depth, precision), None
        known = framework.peek(value)
        if known is not None:
            number = check_scale(known.item(), depth, precision)
            if not framework.compiles_per_spec:
                return number, None
        value = self._read("scale", value, ("float", "int"), "a number. Unscaled is scale=1.0")
        placed = self._place(value, (1, 1, 1, 1), ())
        return 1.0, framework.xp.astype(placed, framework.work_dtype(self.q))

    def streams(self, seed: Any, dropout: float) -> Array:
        framework, xp, sizes = self.framework, self.framework.xp, self.sizes
        if seed is None:
            seed = framework.fresh_seed(self.q)
        expected = "an int or a 0-d integer array"
        if not is_integer(seed):
            seed = self._read("seed", seed, ("int",), expected)
            if seed.ndim != 0:
                raise ValueError(f"seed must be {expected}; got shape {tuple(seed.shape)}")
        if not dropout:
            return None
        # The high word is 0 for every seed that fits in 32 bits, signed or not, so that a seed
        # means the same in each integer type that can hold it.
        if is_integer(seed) or isinstance(seed, np.ndarray):
            seed = (int(seed) + 2**63) % 2**64 - 2**63
            words = seed, (seed >> 32) + (1 if seed < 0 else 0)
            low, high = (framework.int32((word + 2**31) % 2**32 - 2**31, self.q) for word in words)
        else:
            seed = framework.to_device(seed, self.q)
            low = xp.astype(seed, xp.int32)
            high = xp.zeros_like(low)
            if xp.iinfo(seed.dtype).bits == 64:
                seed = xp.astype(seed, xp.int64)
                high = xp.astype(seed >> 32, xp.int32) + xp.astype(seed < 0, xp.int32)
        heads = (*sizes.batch, sizes.kv_heads, sizes.groups)
        return framework.execution.jit(_streams, 2)(framework, heads, low, high)


def _streams(framework: Framework, heads: Shape, low: Array, high: Array) -> Array:
    return dropout_streams(low, high, heads, framework.execution.dense_ops(low))
