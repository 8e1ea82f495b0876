"""Checks of the options that are arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from xattn._api.checks.options import is_integer
from xattn._api.checks.shapes import Sizes, fits
from xattn._core.array import Array, Arrays, Shape
from xattn._core.call import MAX_OFFSET, Spec
from xattn._core.dropout import dropout_streams
from xattn._frameworks.base import Framework
from xattn._text import describe


class ArrayOptions:
    """Checks options, and puts each in `fields` with the framework, device and axes of q."""

    def __init__(self, framework: Framework, sizes: Sizes, q: Array) -> None:
        self.framework, self.sizes, self.q = framework, sizes, q
        self.fields: Arrays = {}  # by their names in `Call`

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

    def _per_item(self, name: str, field: str, value: Any, low: int, high: int) -> int | None:
        """An int if that costs no compilation and all items have the same. Otherwise a field."""
        framework, batch = self.framework, self.sizes.batch
        number = value if type(value) is int else framework.common_integer(value, batch)
        if number is None and is_integer(value):
            number = int(value)
        if number is not None:
            if not low <= number <= high:
                raise _out_of_range(name, number, low, high)
            if not framework.compiles_per_spec:
                return number
        x = self._read(name, value, ("int",), "an int, or integers of the batch shape")
        if not fits(x.shape, batch):
            raise ValueError(
                f"{name} must be an int or have the batch shape {batch}; got shape {tuple(x.shape)}"
            )
        known = framework.peek(x)
        if known is None:
            x = framework.clamp(x, low, high)
        elif numbers := known.ravel().tolist():
            least, most = min(numbers), max(numbers)
            if least < low or most > high:
                raise _out_of_range(name, least if least < low else most, low, high)
            if least == most and not framework.compiles_per_spec:
                return least
        placed = self._place(x, (1, 1, 1, 1), tuple(x.shape))
        self.fields[field] = framework.xp.astype(placed, framework.xp.int32)
        return None

    def place_queries(self, spec: Spec, options: Mapping[str, Any]) -> Spec:
        """``spec`` with its offset and length, from ``q_offset`` and ``kv_lengths``."""
        queries, keys = self.sizes.queries, self.sizes.keys
        q_offset, kv_lengths, length = options.get("q_offset"), options.get("kv_lengths"), None
        if kv_lengths is not None:
            length = self._per_item("kv_lengths", "lengths", kv_lengths, 0, keys)
            if type(keys) is int and length == keys:  # not a traced size
                length = None
            if q_offset is None and keys != queries and reads_positions(spec, options):
                raise ValueError(
                    "q_offset is required with kv_lengths and causal, window, alibi or a function "
                    f"when L != S (L = {queries}, S = {keys}): libraries disagree on where the "
                    "queries stand. If they are the newest tokens, pass q_offset=kv_lengths - L"
                )
        if q_offset is None:
            q_offset = keys - queries
            if type(q_offset) is int or not self.framework.owns(q_offset):
                return spec.at(q_offset, length)  # torch.jit.trace's sizes are tensors, and go on
        if self.framework.compiles_per_spec and is_integer(q_offset) and q_offset == 0:
            return spec.at(0, length)
        offset = self._per_item("q_offset", "offsets", q_offset, -MAX_OFFSET, MAX_OFFSET)
        return spec.at(0 if offset is None else offset, length)

    def segments(self, name: str, value: Any) -> None:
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
        self.fields.update(q_ids=q_ids, k_ids=k_ids)

    def mask(self, name: str, value: Any) -> None:
        expected = (
            'boolean, with True for "may attend": use mask != 0 for a 0/1 mask, '
            "or bias= for an additive one"
        )
        x = self._pairwise(name, self._read(name, value, ("bool",), expected))
        self.fields[name] = self.framework.cast(x, self.framework.xp.bool)  # if it is empty

    def bias(self, name: str, value: Any) -> None:
        expected = (
            "floats, since bias= is an additive mask: pass a boolean one as mask=, "
            "and a 0/1 one as mask != 0"
        )
        if isinstance(value, tuple) and any(getattr(x, "ndim", 0) for x in value):
            raise TypeError(
                f"bias must be one array; got a tuple of {len(value)}. Add them, or read each in a "
                "score_mod, which makes no array of their joint shape"
            )
        self.fields[name] = self._pairwise(name, self._read(name, value, ("float",), expected))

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

    def per_head(self, name: str, value: Any) -> None:
        sizes, framework = self.sizes, self.framework
        heads = sizes.kv_heads * sizes.groups
        x = self._read(name, value, ("float", "int"), "one real number for each query head")
        if tuple(x.shape) != (heads,):
            raise ValueError(f"{name} must have shape (Hq,) = ({heads},); got {tuple(x.shape)}")
        x = self._place(x, (sizes.kv_heads, sizes.groups, 1, 1), ())
        self.fields[name] = framework.xp.astype(x, framework.work_dtype(self.q))

    def scale(self, name: str, value: Array) -> None:
        x = self._read("scale", value, ("float", "int"), "a number. Unscaled is scale=1.0")
        x = self._place(x, (1, 1, 1, 1), ())
        self.fields["scale"] = self.framework.xp.astype(x, self.framework.work_dtype(self.q))

    def streams(self, seed: Any, dropout: float) -> None:
        framework, xp, sizes = self.framework, self.framework.xp, self.sizes
        if seed is None:
            seed = framework.fresh_seed(self.q)
        expected = "an int or a 0-d integer array"
        if not is_integer(seed):
            seed = self._read("seed", seed, ("int",), expected)
            if seed.ndim != 0:
                raise ValueError(f"seed must be {expected}; got shape {tuple(seed.shape)}")
        if not dropout:
            return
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
        self.fields["streams"] = framework.execution.jit(_streams, static=2)(
            framework, heads, low, high
        )


# The check of each option that is only an array
CHECKS: dict[str, Callable[[ArrayOptions, str, Any], None]] = {
    "segment_ids": ArrayOptions.segments,
    "mask": ArrayOptions.mask,
    "bias": ArrayOptions.bias,
    "alibi": ArrayOptions.per_head,
    "sinks": ArrayOptions.per_head,
    "scale_array": ArrayOptions.scale,  # see `split_scale`
}


def reads_positions(spec: Spec, options: Mapping[str, Any]) -> bool:
    """Whether the result depends on where the queries stand."""
    if spec.left is not None or spec.right is not None:
        return True
    get = options.get
    return not (get("alibi") is None and get("score_mod") is None and get("mask_mod") is None)


def _out_of_range(name: str, number: int, low: int, high: int) -> ValueError:
    return ValueError(f"{name} must lie in [{low}, {high}]; got {describe(number)}")


def _streams(framework: Framework, heads: Shape, low: Array, high: Array) -> Array:
    return dropout_streams(low, high, heads, framework.execution.dense_ops(low))
