"""Reads a mask function of transformers as xattn's rules, where that can be done exactly.

transformers composes a mask from a few closures. Each is recognised by its code object, so no
function from elsewhere is mistaken for one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import masking_utils as hf
from transformers.utils.import_utils import is_tracing

from xattn._core.call import Array

_AND = hf.and_masks().__code__
_OR = hf.or_masks().__code__
_WINDOW = hf.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = hf.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = hf.chunked_overlay(1, None).__code__
_BLOCKS = hf.blockwise_overlay(None).__code__
_PACKED = hf.packed_sequence_mask_function(None).__code__
# Later releases restart the indices in each packed document. 5.17 has no such function.
_remap = getattr(hf, "remap_positions_for_packed_sequence", None)
_REMAPPED = _remap(None, None).__code__ if _remap else object()

Pair = tuple[Array, Array]  # One array for the queries, and one for the keys.


class Rules(NamedTuple):
    """A mask as xattn's ``window=(left, right)`` and ``segment_ids``."""

    left: int | None = None
    right: int | None = None
    segment_ids: Pair | None = None

    def intersect(self, other: "Rules") -> "Rules | None":
        """The rules that show a key only if both do, or None if both have segments."""
        if self.segment_ids is not None and other.segment_ids is not None:
            return None
        ids = other.segment_ids if self.segment_ids is None else self.segment_ids
        return Rules(_narrower(self.left, other.left), _narrower(self.right, other.right), ids)


def _narrower(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _code(function: Callable[..., Any]) -> Any:
    # torch.compile cannot look inside a closure, so there none is recognised.
    return None if torch.compiler.is_compiling() else getattr(function, "__code__", None)


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def read_rules(function: Callable[..., Any], indices: Callable[[], Pair]) -> Rules | None:
    """The rules that equal the mask ``function``, or None if there are none.

    ``indices()`` gives the ``q_idx`` and ``kv_idx`` at which ``function`` would be evaluated.
    """
    code = _code(function)
    if function is hf.causal_mask_function:
        return Rules(right=0)
    if function is hf.bidirectional_mask_function:
        return Rules()
    if code is _WINDOW:
        size = _captured(function, "sliding_window")
        return Rules(left=size - 1) if size > 0 else None
    if code is _TWO_SIDED_WINDOW:
        radius = _captured(function, "sliding_window")
        return Rules(radius, radius) if radius >= 0 else None
    if code is _CHUNKS:
        size, start = _captured(function, "chunk_size"), _captured(function, "left_padding")
        q_chunk, kv_chunk = ((idx - start[:, None]) // size for idx in indices())
        return Rules(segment_ids=(q_chunk, kv_chunk))
    if code is _OR:
        first, *others = _captured(function, "mask_functions")
        return read_rules(first, indices) if all(_is_empty_overlay(f) for f in others) else None
    if code is not _AND:
        return None
    parts = _captured(function, "mask_functions")
    if len(parts) == 2 and _code(parts[1]) is _PACKED:
        return _read_packed(parts[0], _captured(parts[1], "packed_sequence_mask"), indices)
    rules: Rules | None = Rules()
    for part in parts:
        found = read_rules(part, indices)
        rules = None if rules is None or found is None else rules.intersect(found)
    return rules


def _is_empty_overlay(function: Callable[..., Any]) -> bool:
    """Whether ``function`` lets the tokens of an image see each other, and there is no image."""
    if _code(function) is not _BLOCKS:
        return False
    blocks = _captured(function, "block_sequence_ids")
    return not is_tracing(blocks) and bool((blocks < 0).all())


def _read_packed(
    function: Callable[..., Any], documents: Array, indices: Callable[[], Pair]
) -> Rules | None:
    """The rules of ``function`` within each of the packed ``documents``, which is ``(B, T)``."""
    q_idx, kv_idx = indices()
    if _code(function) is _REMAPPED:
        # Positions rise by one within a document, so a window on them is a window on the indices.
        positions, inner = _captured(function, "position_ids"), _captured(function, "mask_function")
        rules = read_rules(inner, lambda: (positions[:, q_idx], positions[:, kv_idx]))
    else:
        rules = read_rules(function, indices)
    if rules is None:
        return None
    ids = documents[:, q_idx], documents[:, kv_idx]
    if rules.segment_ids is not None:
        ids = join_segment_ids(ids, rules.segment_ids)
    return rules._replace(segment_ids=ids)


def join_segment_ids(a: Pair, b: Pair) -> Pair:
    """Segment ids that match where those of ``a`` and those of ``b`` both match.

    Only the low 32 bits of ``a`` count. Joining twice therefore loses the first ``a``, the packed
    documents, which is safe only because the cumulative lengths then repeat them.
    """
    return a[0].to(torch.int64) * 2**32 + b[0], a[1].to(torch.int64) * 2**32 + b[1]
