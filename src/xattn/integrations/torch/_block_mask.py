"""FlexAttention's `BlockMask` as a mask function."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from xattn._api.types import MaskMod
from xattn._frameworks.torch import TORCH
from xattn._text import describe

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_PARTIAL, _FULL = 1, 2  # a block that neither list names is 0
_ANY_LENGTH = 2**30  # the block size by which PyTorch marks a mask that fits every call


def as_function(block_mask: "BlockMask", q: Tensor, k: Tensor) -> MaskMod:
    """A pair is seen in a full block, and in a partial block where ``mask_mod`` allows it.

    Both functions below say just that. The second reads nothing for each pair, and lets a kernel
    find a row's keys by halving. An axis of size 1 is broadcast, since indices are clamped.
    """
    _check(block_mask, q, k)
    (height, width), mask_mod = block_mask.BLOCK_SIZE, block_mask.mask_mod
    states = _states(block_mask, (k.shape[-2] + width - 1) // width)
    runs = _runs(states, width, k.shape[-2])

    def by_blocks(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        state = states[b, h, q_idx // height, kv_idx // width]
        return (state == _FULL) | ((state == _PARTIAL) & mask_mod(b, h, q_idx, kv_idx))

    if runs is None:
        return by_blocks

    def by_runs(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        row = q_idx // height
        start, stop, full_start, full_stop = (runs[b, h, row, n] for n in range(4))
        is_listed = (start <= kv_idx) & (kv_idx < stop)
        is_full = (full_start <= kv_idx) & (kv_idx < full_stop)
        return is_full | (is_listed & mask_mod(b, h, q_idx, kv_idx))

    return by_runs


def _states(block_mask: "BlockMask", columns: int) -> Tensor:
    """Whether each block is hidden, partial or full: ``(B, H, rows, columns)``."""
    # The column after the last takes the entries that a list does not use.
    shape = (*block_mask.kv_indices.shape[:-1], columns + 1)
    states = block_mask.kv_indices.new_zeros(shape, dtype=torch.int8)
    for counts, indices, state in (
        (block_mask.kv_num_blocks, block_mask.kv_indices, _PARTIAL),
        (block_mask.full_kv_num_blocks, block_mask.full_kv_indices, _FULL),
    ):
        if counts is not None:
            is_unused = torch.arange(indices.shape[-1], device=indices.device) >= counts[..., None]
            places = indices.long().masked_fill(is_unused | (indices < 0), columns)
            states = states.scatter(-1, places.clamp(max=columns), state)
    return states[(None,) * (4 - states.ndim)][..., :columns]


def _runs(states: Tensor, width: int, keys: int) -> Tensor | None:
    """Four keys for each row of blocks: the start and stop of those listed, and of the full ones.

    None unless the states can be read and neither kind has a gap, as in a band or a triangle.
    """
    known = TORCH.peek(states)
    if known is None or known.size == 0:
        return None
    ends = []
    for blocks in (known != 0, known == _FULL):
        first, count = blocks.argmax(-1), blocks.sum(-1)
        stop = blocks.shape[-1] - blocks[..., ::-1].argmax(-1)
        if np.any((count > 0) & (first + count != stop)):
            return None
        ends += [first, first + count]
    return torch.from_numpy(np.minimum(np.stack(ends, axis=-1) * width, keys))


def _check(block_mask: "BlockMask", q: Tensor, k: Tensor) -> None:
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(block_mask, BlockMask):
        raise TypeError(
            f"block_mask must be a BlockMask, as create_block_mask makes from a function; "
            f"got {describe(block_mask)}"
        )
    lengths, made_for = (q.shape[-2], k.shape[-2]), tuple(block_mask.seq_lengths)
    if lengths != made_for and min(block_mask.BLOCK_SIZE) < _ANY_LENGTH:
        raise ValueError(
            f"block_mask was made for the lengths {made_for}; got {lengths}. Make a new one"
        )
    shape = tuple(block_mask.kv_indices.shape)
    items, heads, rows, _ = ((1,) * 4 + shape)[-4:]
    fits = (items == 1 or items >= q.shape[0]) and (heads == 1 or heads >= q.shape[1])
    if len(shape) > 4 or not fits or rows * block_mask.BLOCK_SIZE[0] < lengths[0]:
        raise ValueError(
            f"the lists of block_mask must cover {q.shape[0]} items or 1, {q.shape[1]} heads or 1, "
            f"and {lengths[0]} queries; got shape {shape}, with blocks of {block_mask.BLOCK_SIZE}"
        )
