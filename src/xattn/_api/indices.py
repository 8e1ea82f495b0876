"""What the functions of `xattn.mods` do with their indices and arrays.

In an attention call the indices are the tracer's symbols. A user may also pass plain arrays, to
draw a mask or to build FlexAttention's `BlockMask`.
"""

import sys
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xattn._api.checks.options import is_integer
from xattn._compile.user.host import Limit
from xattn._compile.user.symbols import Symbol, Traced, fixed
from xattn._core.array import Array, Shape
from xattn._frameworks.lookup import framework_of
from xattn._frameworks.numpy import NUMPY

Index: TypeAlias = Any  # an array of any library, an int or a symbol


class Count(NamedTuple):
    """An int that may vary under a compiler, where a bare one in a partial would be fixed."""

    value: int


Held: TypeAlias = Array | Traced | Count


def hold(value: Any) -> Array | Count:
    """An argument of a ready-made function, as it is kept until the call."""
    torch = sys.modules.get("torch")
    if is_integer(value) or (torch is not None and isinstance(value, torch.SymInt)):
        return Count(value)
    is_flat = isinstance(value, (list, tuple)) and value and all(is_integer(n) for n in value)
    if is_flat and torch is not None and torch.compiler.is_compiling():
        return torch.tensor(value)  # NumPy's function would fix the ints that vary
    is_array = hasattr(value, "shape") and not isinstance(value, np.generic)
    return value if is_array else np.asarray(value)


class Lookup(NamedTuple):
    """An array beside the indices."""

    array: Any
    kind: str
    shape: Shape

    def read(self, *indices: Index) -> Index:
        """An axis of size 1 is broadcast, which the tracer's clamping does by itself."""
        if not isinstance(self.array, Traced):
            pairs = zip(indices, self.shape, strict=True)
            indices = tuple([n * 0 if size == 1 else n for n, size in pairs])
        return self.array[indices] if indices else self.array

    def numbers(self) -> list[Index]:
        return [self.array[n] for n in range(fixed(self.shape[0]))]


class Indices:
    def __init__(self, b: Index, h: Index, q_idx: Index, kv_idx: Index) -> None:
        self.b, self.h = b, h
        given = q_idx, kv_idx, b, h
        symbols = [x for x in given if isinstance(x, Traced)]
        arrays = [x for x in given if not isinstance(x, Traced) and framework_of(x) is not None]
        self.tracer = symbols[0].xp if symbols else None
        self.like = arrays[0] if arrays else np.asarray(0)
        self.framework = framework_of(self.like) or NUMPY

    def constant(self, value: bool) -> Index:
        if self.tracer is not None:
            return self.tracer.asarray(value)
        return self.like == self.like if value else self.like != self.like

    def clip(self, x: Index, reach: int) -> Index:
        if self.tracer is not None:
            return self.tracer.clip(x, -reach, reach)
        xp = self.framework.xp
        return xp.where(x < -reach, -reach, xp.where(x > reach, reach, x))

    def table(self, name: str, held: Held, *kinds: str) -> Lookup:
        """The kind is checked only now, since ``torch.compile`` cannot read NumPy's dtypes."""
        tracer, value = self.tracer, held.value if isinstance(held, Count) else held
        if tracer is not None:
            is_number = isinstance(held, Count) and not tracer.host.numbers_compile
            traced = tracer.lift(value) if is_number else tracer.array(value)
            found = Lookup(traced, traced.kind, traced.sizes)
        elif isinstance(held, Count):
            found = Lookup(value, "int", ())
        else:
            x = self.framework.to_device(self.framework.accept(name, value), self.like)
            found = Lookup(x, self.framework.kind(x), tuple(x.shape))
        if found.kind not in kinds and 0 not in found.shape:
            raise TypeError(f"{name} must hold {'s or '.join(kinds)}s; got {found.kind}s")
        return found

    def item(self, name: str, shape: Shape) -> tuple[Index, ...]:
        """The indices of item ``b`` in batch axes of ``shape``."""
        batch = shape if self.tracer is None else self.tracer.host.batch_and_heads[:-1]
        extra = len(batch) - len(shape)
        if extra < 0 or any(n != 1 and n != batch[extra + axis] for axis, n in enumerate(shape)):
            raise ValueError(f"the batch axes of {name} must broadcast to {batch}; got {shape}")
        return unravel(self.b, batch)[extra:] if shape else ()

    def head(self, name: str, size: int) -> Index:
        heads = size if self.tracer is None else self.tracer.host.batch_and_heads[-1]
        if size != 1 and size != heads:
            raise ValueError(f"{name} must have {heads} heads, as q has, or 1; got {size}")
        return self.h

    def must_cover(self, name: str, index: Index, entries: int, each: int = 1) -> None:
        """An axis of ``entries`` is read at ``index // each``. One entry serves every index."""
        if isinstance(index, Symbol) and index.op == "input" and entries != 1:
            index.xp.host.limits.append(Limit(name, index.value, entries * each))


def unravel(index: Index, shape: Shape) -> tuple[Index, ...]:
    """The coordinates of a flat index. Along the first axis they go on past its end."""
    coordinates: list[Index] = []
    for size in reversed(shape[1:]):
        coordinates.insert(0, index % size)
        index = index // size
    return (index, *coordinates) if shape else ()
