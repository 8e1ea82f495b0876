"""The types of the public signatures."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar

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
Implementation: TypeAlias = Literal[
    "auto", "fused", "llvm", "triton", "sdpa", "cudnn", "tiled", "dense"
]


# The keywords of overloads, which differ only in the flag that decides the result's type.


class SequenceOptions(TypedDict, total=False):
    """Those that every function takes, the ring too."""

    window: Window | None
    segment_ids: ArrayLike | None
    scale: Real | AnyArray | None
    softcap: Real | None
    alibi: ArrayLike | None
    sinks: ArrayLike | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    dropout: Real
    seed: Integer | AnyArray | None
    implementation: Implementation


class PairOptions(SequenceOptions, total=False):
    mask: ArrayLike | bool | None
    bias: ArrayLike | float | None


class PlacedOptions(PairOptions, total=False):
    q_offset: Integer | ArrayLike | None
    kv_lengths: Integer | ArrayLike | None


class Options(PlacedOptions, total=False):
    causal: bool
    layout: Layout
