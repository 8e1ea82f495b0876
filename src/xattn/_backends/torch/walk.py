"""Cuts a call into the tiles that a fused kernel is given: few, wide, and masked only at edges."""

from collections.abc import Callable
from itertools import groupby
from math import prod

import torch

from xattn._backends.plan import reach
from xattn._backends.torch import kernels
from xattn._backends.torch.kernels import Tile
from xattn._backends.torch.ops import TiledOps
from xattn._call import Array, Call
from xattn._core.ops import Block, Span
from xattn._core.visibility import hidden_pairs, tile_geometry
from xattn._tiling import Budget, Tiles, choose_tiles, forced

_ALL = 2**40
_CPU = Budget(queries=256, keys=_ALL, scores=_ALL, fewest_queries=64, grain=1024)
_GPU = Budget(queries=2048, keys=_ALL, scores=_ALL, fewest_queries=512, grain=_ALL)
_WORTH_A_KERNEL = 2**19  # scores
_STACK_SIZE = 2**20  # numbers of output from one stack of strips, which should stay in cache


def _tiles(call: Call, slide: bool) -> Tiles:
    spec, rules, (*heads, rows, _) = call.spec, call.rules(), call.q.shape
    tiles = choose_tiles(call, _CPU if call.q.is_cpu else _GPU)
    top_row_sees_a_key = spec.right is None or spec.offset + spec.right >= 0
    triangle = not rules and spec.left is None and top_row_sees_a_key
    if triangle and kernels.gives_lse(call.q) and not forced():
        # The keys before the diagonal, then the kernel's own causal mode.
        return Tiles(tuple(n or 1 for n in heads), rows or 1, _ALL, 1)
    # Items are taken one at a time where they need their own tiles, if each fills a kernel call.
    work = heads[-2] * heads[-1] * (rows if slide else tiles.queries) * call.key_count()
    apart = call.q.is_cpu and work >= _WORTH_A_KERNEL
    batch = [
        1 if apart and (slide or any(x.shape[axis] > 1 for x in rules)) else size or 1
        for axis, size in enumerate(heads[:-2])
    ]
    if slide:  # a strip in a stack has no fixed cost, so it can hug the window
        tiles = tiles._replace(queries=max(tiles.queries // 2, 1), keys=_ALL, grain=_ALL)
    return tiles._replace(heads=(*batch, heads[-2] or 1, heads[-1] or 1))


class KernelWalk(TiledOps):
    """With ``slide``, the strips along a window, which share one mask, go to the kernel stacked."""

    def __init__(self, call: Call, *, slide: bool) -> None:
        spec, q = call.spec, call.q
        band = _ALL if spec.left is None or spec.right is None else spec.left + spec.right
        self.slide = slide and q.is_cpu and q.shape[-2] > band and not call.rules()
        super().__init__(q, _tiles(call, self.slide))
        self.call = call
        self.last_mask: tuple[tuple, tuple[Array, Array]] = (), (None, None)

    def blocks(self, call: Call) -> list[Block]:
        blocks = super().blocks(call)
        if not self.slide or prod(self.tiles.heads[:-2]) > 1:
            return blocks
        most = max(
            1, _STACK_SIZE // (prod(self.tiles.heads) * self.tiles.queries * call.q.shape[-1])
        )

        def likeness(block: Block) -> tuple:
            return block.heads, [tile_geometry(call.spec, block, keys) for keys, _ in block.plan]

        stacks = []
        for _, group in groupby(sorted(blocks, key=lambda block: block.heads), likeness):
            strips = list(group)
            for at in range(0, len(strips), most):
                first, rows = strips[at], sum(strip.rows.size for strip in strips[at : at + most])
                stacks.append(first._replace(rows=Span(first.rows.start, rows)))
        return stacks

    def spans(self, block: Block) -> list[tuple[Span, bool]]:
        # Without lse, results cannot be merged, so one tile spans them all.
        whole = len(block.plan) > 1 and not kernels.gives_lse(self.call.q)
        return [(reach(block), True)] if whole else block.plan

    def run(
        self, kernel: Callable[[Tile], tuple[Array, ...]], block: Block, keys: Span, edge: bool
    ) -> tuple[Array, ...]:
        """``kernel`` on one tile; for a stack, ``keys`` are those of its first strip."""
        step, dtype = self.tiles.queries, self.call.q.dtype
        if block.rows.size <= step:
            return kernel(self.tile(block, keys, edge, dtype))
        tile = self.tile(block._replace(rows=Span(block.rows.start, step)), keys, edge, dtype)
        count = block.rows.size // step
        q, k, v = (
            x.as_strided((count, *x.shape), (step * x.stride(-2), *x.stride())) for x in tile[:3]
        )
        return tuple(x.movedim(0, -3).flatten(-3, -2) for x in kernel(Tile(q, k, v, *tile[3:])))

    def tile(self, block: Block, keys: Span, edge: bool, dtype: torch.dtype) -> Tile:
        call, spec = self.call, self.call.spec
        q = self.take(call.q, block.at_rows()).to(dtype)
        k, v = (self.take(x, block.at_keys(keys)).to(dtype) for x in (call.k, call.v))
        if call.rules():
            return Tile(q, k, v, spec.scale, False, *self._mask(block, keys, edge))
        if not edge:
            return Tile(q, k, v, spec.scale, False)
        geometry = left, right, lead, rows, _ = tile_geometry(spec, block, keys)
        if right is not None and lead + right == 0 and (left is None or lead + rows - 1 <= left):
            return Tile(q, k, v, spec.scale, True)
        if self.last_mask[0] != geometry:
            self.last_mask = geometry, self._mask(block, keys, edge)
        return Tile(q, k, v, spec.scale, False, *self.last_mask[1])

    def _mask(self, block: Block, keys: Span, edge: bool) -> tuple[Array, Array]:
        call = self.call
        dtype = self.dtype if kernels.gives_lse(call.q) else call.q.dtype
        bias = None if call.bias is None else self.take(call.bias, block.at_pairs(keys)).to(dtype)
        hidden = hidden_pairs(call, block, keys, self) if edge else None
        if hidden is None:
            return bias, None
        if bias is None:
            bias = torch.zeros((), dtype=dtype, device=self.device)
        empty = hidden.all(-1, keepdim=True)
        return torch.where(hidden, -torch.inf, bias), empty if self.maybe_any(empty) else None
