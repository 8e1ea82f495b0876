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
_BY_POSITION = hf.remap_positions_for_packed_sequence(None, None).__code__


class Rules(NamedTuple):
    left: int | None = None
    right: int | None = None
    ids: tuple[Array, Array] | None = None  # of the queries and of the keys

    def both(self, other: "Rules") -> "Rules | None":
        if self.ids is not None and other.ids is not None:
            return None
        ids = other.ids if self.ids is None else self.ids
        return Rules(_least(self.left, other.left), _least(self.right, other.right), ids)


def _least(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _code(function: Callable[..., Any]) -> Any:
    # torch.compile cannot look inside a closure, so there none is recognised.
    return None if torch.compiler.is_compiling() else getattr(function, "__code__", None)


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def read_rules(
    function: Callable[..., Any], places: Callable[[], tuple[Array, Array]]
) -> Rules | None:
    """None if ``function`` has no exact rules.

    ``places`` gives the indices at which it is asked about the queries and about the keys.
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
        reach = _captured(function, "sliding_window")
        return Rules(reach, reach) if reach >= 0 else None
    if code is _CHUNKS:
        size, start = _captured(function, "chunk_size"), _captured(function, "left_padding")
        queries, keys = places()
        return Rules(ids=((queries - start[:, None]) // size, (keys - start[:, None]) // size))
    if code is _OR:
        first, *others = _captured(function, "mask_functions")
        return read_rules(first, places) if all(_adds_nothing(f) for f in others) else None
    if code is not _AND:
        return None
    parts = _captured(function, "mask_functions")
    if len(parts) == 2 and _code(parts[0]) is _BY_POSITION and _code(parts[1]) is _PACKED:
        return _read_packed(parts[0], _captured(parts[1], "packed_sequence_mask"), places)
    rules: Rules | None = Rules()
    for part in parts:
        found = read_rules(part, places)
        rules = None if rules is None or found is None else rules.both(found)
    return rules


def _adds_nothing(function: Callable[..., Any]) -> bool:
    """Whether it opens up the blocks of image tokens, in an input that has none."""
    if _code(function) is not _BLOCKS:
        return False
    blocks = _captured(function, "block_sequence_ids")
    return not is_tracing(blocks) and bool((blocks < 0).all())


def _read_packed(
    by_position: Callable[..., Any], documents: Array, places: Callable[[], tuple[Array, Array]]
) -> Rules | None:
    """A document's positions rise in steps of one, so they are as far apart as its indices."""
    positions, (queries, keys) = _captured(by_position, "position_ids"), places()
    rules = read_rules(
        _captured(by_position, "mask_function"), lambda: (positions[:, queries], positions[:, keys])
    )
    if rules is None:
        return None
    ids = documents[:, queries], documents[:, keys]
    if rules.ids is not None:
        ids = join_ids(ids, rules.ids)
    return rules._replace(ids=ids)


def join_ids(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Ids that are equal where those of both pairs are."""
    return a[0].to(torch.int64) * 2**32 + b[0], a[1].to(torch.int64) * 2**32 + b[1]
