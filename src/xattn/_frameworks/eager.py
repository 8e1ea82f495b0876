"""Python loops over tiles, for any array-API namespace whose arrays can be written."""

from collections.abc import Callable, Collection
from typing import Any

from xattn._core.call import Array, Call, Gradients, Result
from xattn._core.ops import Block, Box, Ops, Span
from xattn._core.visibility import hidden_pairs
from xattn._frameworks.plan import ToHost, index, plan_blocks
from xattn._kernels.tiling import Tiles


class EagerOps(Ops):
    differentiable = False

    def __init__(
        self, xp: Any, dtype: Any, device: Any, tiles: Tiles, to_host: ToHost, on_cpu: bool
    ) -> None:
        Ops.__init__(self, xp, dtype, device)
        self.tiles, self.to_host = tiles, to_host
        self.on_cpu = on_cpu  # so that reading a value makes nobody wait

    def blocks(self, call: Call) -> list[Block]:
        blocks = plan_blocks(call, self.tiles, self, self.to_host, self.on_cpu)
        if call.spec.mask_mod is None or not self.on_cpu:
            return blocks

        def is_seen(block: Block, keys: Span, edge: bool) -> bool:  # where intervals could not tell
            return not (edge and self.xp.all(hidden_pairs(call, block, keys, self)))

        return [x._replace(plan=[tile for tile in x.plan if is_seen(x, *tile)]) for x in blocks]

    def map_rows(self, call: Call, body: Callable[[Block], Result]) -> Result:
        blocks = self.blocks(call)
        if len(blocks) == 1:
            return body(blocks[0])
        rows, widths = call.q.shape[:-1], (call.v.shape[-1], 1, 1)
        results = [self.xp.empty((*rows, n), dtype=self.dtype, device=self.device) for n in widths]
        for block in blocks:
            for result, part in zip(results, body(block), strict=True):
                result[index(block.at_rows(), result.shape)] = part
        return Result(*results)

    def fold_rows(
        self, call: Call, body: Callable[[Gradients, Block], Gradients], wanted: Collection[str]
    ) -> Gradients:
        sums = self.zero_gradients(call, wanted)
        for block in self.blocks(call):
            sums = body(sums, block)
        return sums

    def take(self, x: Array, box: Box) -> Array:
        return x[index(box, x.shape)]

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        x[index(box, x.shape)] += self.sum_like(update, x)
        return x
