"""What a function is declared to compute."""

import difflib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from xattn.conformance._runner.shape import Paging, Shape

# The axes that each layout has, in its order: batch, heads, sequence and head dimension.
LAYOUTS = ("bhsd", "bshd", "bsd", "sd")
ALIGNMENTS = ("bottom-right", "top-left")
GROUPINGS = ("grouped", "cycled")
FEATURES = ("mask", "kv_lengths", "segment_ids", "bias", "alibi", "sinks", "dropout", "lse")
REQUIREMENTS = ("gradients", "grouped", "decode", "chunks", "dv", "batch-invariance")
EFFORTS = ("quick", "normal", "soak")
# What each storage passes after q, k and v, and the features that it can have.
STORAGES = {
    "dense": (),
    "packed": ("cu_seqlens_q", "cu_seqlens_k"),
    "paged": ("block_table", "kv_lengths", "cu_seqlens_q"),
}
FEATURES_OF = {
    "dense": FEATURES,
    "packed": ("alibi", "sinks", "dropout", "lse"),
    "paged": ("alibi", "sinks", "lse"),
}
USUAL_PAGE_SIZE = 16


@dataclass(frozen=True)
class Spec:
    """The keywords of `check` that describe the function. `check` documents them."""

    storage: str = "dense"
    page_size: int | None = None
    layout: str = "bhsd"
    causal: bool = True
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    softcap: float | None = None
    alignment: str | None = None
    grouping: str = "grouped"
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    max_length: int | None = None
    length_multiple: int = 1
    gradients: bool = True
    features: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, allowed in (
            ("storage", tuple(STORAGES)),
            ("layout", LAYOUTS),
            ("alignment", (None, *ALIGNMENTS)),
            ("grouping", GROUPINGS),
            ("causal", (True, False)),
            ("gradients", (True, False)),
        ):
            require_choice(name, getattr(self, name), allowed)
        for name in ("scale", "softcap"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _positive(name, getattr(self, name)))
        for name, least in (("heads", 1), ("kv_heads", 1), ("head_dim", 2), ("max_length", 2)):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), least)
        require_integer("length_multiple", self.length_multiple, 1)
        self._check_window()
        self._check_storage()
        if self.kv_heads and (self.heads is None or self.heads % self.kv_heads):
            raise ValueError(
                f"kv_heads={self.kv_heads} needs heads to be a multiple of it, got {self.heads}"
            )
        if "h" not in self.layout and self.heads not in (None, 1):
            raise ValueError(f"layout {self.layout!r} has one head, got heads={self.heads}")
        if self.max_length and self.max_length < self.length_multiple:
            raise ValueError(
                f"max_length must be at least length_multiple={self.length_multiple}, "
                f"got {self.max_length}"
            )

    def _check_storage(self) -> None:
        if self.page_size is not None:
            require_integer("page_size", self.page_size, 1)
            if self.storage != "paged":
                raise ValueError(f"page_size needs storage 'paged', got {self.storage!r}")
        if self.storage == "dense":
            return
        if self.layout != "bhsd":
            raise ValueError(
                f"{self.storage} storage has the axes (tokens, heads, D): "
                f"leave out layout {self.layout!r}"
            )
        known = FEATURES_OF[self.storage]
        if others := [name for name in self.features if name not in known]:
            raise ValueError(
                f"{self.storage} storage is checked with the features {', '.join(known)}, "
                f"not with {', '.join(others)}"
            )
        # A sequence's queries are its newest tokens, and pages are for inference.
        object.__setattr__(self, "alignment", self.alignment or "bottom-right")
        object.__setattr__(self, "gradients", self.gradients and self.storage != "paged")

    def _check_window(self) -> None:
        if self.window is None:
            return
        if not isinstance(self.window, tuple | list) or len(self.window) != 2:
            raise ValueError(
                f"window must be a pair (left, right), got {self.window!r}; "
                "the last 128 tokens are (127, 0)"
            )
        for side in self.window:
            if side is not None:
                require_integer("each side of window", side, 0)
        sides = tuple(None if side is None else int(side) for side in self.window)
        object.__setattr__(self, "window", sides)

    @property
    def band(self) -> tuple[int | None, int | None]:
        """How far back and ahead a query sees, None being all the way."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    def scale_for(self, head_dim: int) -> float:
        return self.scale or 1 / math.sqrt(head_dim)

    def key_heads(self, shape: Shape, grouping: str | None = None) -> np.ndarray:
        """The key head that each query head reads."""
        heads = np.arange(shape.heads)
        if (grouping or self.grouping) == "cycled":
            return heads % shape.kv_heads
        return heads // (shape.heads // shape.kv_heads)

    def shape(
        self, batch: int, heads: int, length: int, head_dim: int, queries: int | None = None
    ) -> Shape:
        """The nearest shape that the function's fixed sizes allow."""
        heads = self.heads or (heads if "h" in self.layout else 1)
        if "b" not in self.layout:
            batch = 1
        elif batch == heads > 1:
            batch += 1  # So that a function which swaps the two axes is found out
        head_dim = self.head_dim or head_dim
        keys = self.nearest_length(length)
        queries = keys if queries is None else self.nearest_length(queries)
        paging = Paging(self.page_size or USUAL_PAGE_SIZE) if self.storage == "paged" else None
        kv_heads = self.kv_heads or heads
        return Shape(batch, heads, kv_heads, queries, keys, head_dim, head_dim, paging=paging)

    def nearest_length(self, length: int) -> int:
        step = self.length_multiple
        count = math.ceil(length / step)
        return step * min(count, self.max_length // step if self.max_length else count)


def chosen_names(keyword: str, given: object, known: Sequence[str]) -> tuple[str, ...]:
    """One name or several, in the order of `known`."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            fix = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise ValueError(f"{keyword} does not take {name!r}: {fix}")
    return tuple(name for name in known if name in names)


def _positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        hint = "; unscaled is scale=1.0" if name == "scale" else ""
        raise ValueError(f"{name} must be a positive, finite number or None, got {value!r}{hint}")
    return float(value)


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def require_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
