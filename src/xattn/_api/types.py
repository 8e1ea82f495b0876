"""The types of the public signatures."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np


class AnyArray(Protocol):
    """An array of NumPy, PyTorch, JAX or another library of the array API."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def ndim(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=AnyArray)  # what goes in as this comes out as this

ArrayLike: TypeAlias = AnyArray | Sequence[Any]  # options may be lists or NumPy arrays too
Integer: TypeAlias = int | np.integer[Any]
Real: TypeAlias = float | np.floating[Any] | np.integer[Any]
Side: TypeAlias = Integer | AnyArray | None
Window: TypeAlias = tuple[Side, Side] | list[int | None] | list[int]
ScoreMod: TypeAlias = Callable[[Any, Any, Any, Any, Any], Any]  # (score, b, h, q_idx, kv_idx)
MaskMod: TypeAlias = Callable[[Any, Any, Any, Any], Any]  # (b, h, q_idx, kv_idx)
Layout: TypeAlias = Literal["bhsd", "bshd"]
Precision: TypeAlias = Literal["highest", "high"]
Implementation: TypeAlias = Literal[
    "auto", "fused", "llvm", "triton", "sdpa", "cudnn", "tiled", "dense"
]
