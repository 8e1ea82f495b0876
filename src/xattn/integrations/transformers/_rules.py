"""Reads a mask function of transformers as xattn's rules, where that can be done exactly."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import masking_utils as hf
from transformers.utils.import_utils import is_tracing

from xattn.integrations.transformers._closures import MaskFunction, read_closure

Pair = tuple[torch.Tensor, torch.Tensor]  # One array for the queries, and one for the keys.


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
    if a is None or b is None:
        return b if a is None else a
    return min(a, b)


def read_rules(function: MaskFunction, indices: Callable[[], Pair]) -> Rules | None:
    """The rules that equal the mask ``function``, or None if there are none.

    ``indices()`` gives the ``q_idx`` and ``kv_idx`` at which ``function`` would be evaluated.
    """
    if function is hf.causal_mask_function:
        return Rules(right=0)
    if function is hf.bidirectional_mask_function:
        return Rules()
    maker, given = read_closure(function)
    if maker == "sliding_window_overlay":
        size = given["sliding_window"]
        return Rules(left=size - 1) if size > 0 else None
    if maker == "sliding_window_bidirectional_overlay":
        radius = given["sliding_window"]
        return Rules(radius, radius) if radius >= 0 else None
    if maker == "chunked_overlay":
        size, start = given["chunk_size"], given["left_padding"][:, None]
        q_idx, kv_idx = indices()
        return Rules(segment_ids=((q_idx - start) // size, (kv_idx - start) // size))
    if maker == "or_masks":
        first, *others = given["mask_functions"]
        return read_rules(first, indices) if all(_is_empty_overlay(f) for f in others) else None
    return _read_all(given["mask_functions"], indices) if maker == "and_masks" else None


def _read_all(parts: tuple[MaskFunction, ...], indices: Callable[[], Pair]) -> Rules | None:
    if len(parts) == 2:
        maker, given = read_closure(parts[1])
        if maker == "packed_sequence_mask_function":
            return _read_packed(parts[0], given["packed_sequence_mask"], indices)
    rules: Rules | None = Rules()
    for part in parts:
        found = read_rules(part, indices)
        rules = None if rules is None or found is None else rules.intersect(found)
    return rules


def _is_empty_overlay(function: MaskFunction) -> bool:
    """Whether ``function`` lets the tokens of an image see each other, and there is no image."""
    maker, given = read_closure(function)
    if maker != "blockwise_overlay":
        return False
    blocks = given["block_sequence_ids"]
    return not is_tracing(blocks) and bool((blocks < 0).all())


def _read_packed(
    function: MaskFunction, documents: torch.Tensor, indices: Callable[[], Pair]
) -> Rules | None:
    """The rules of ``function`` within each of the packed ``documents``, which is ``(B, T)``."""
    q_idx, kv_idx = indices()
    maker, given = read_closure(function)
    if maker == "remap_positions_for_packed_sequence":
        # Positions rise by one within a document, so a window on them is a window on the indices.
        positions, inner = given["position_ids"], given["mask_function"]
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
