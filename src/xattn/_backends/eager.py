"""Python loops over tiles, for any array-API namespace whose arrays can be written."""

from collections.abc import Callable
from typing import Any

from xattn._backends.plan import ToHost, index, plan_blocks
from xattn._call import Array, Call, Shape
from xattn._core.backward import Gradients
from xattn._core.ops import Block, Box, Ops
from xattn._tiling import Tiles


class EagerOps(Ops):
    differentiable = False

    def __init__(
        self, xp: Any, dtype: Any, device: Any, tiles: Tiles, to_host: ToHost, on_cpu: bool
    ) -> None:
        self.xp, self.dtype, self.device = xp, dtype, device
        self.tiles, self.to_host = tiles, to_host
        self.on_cpu = on_cpu  # so that reading a value makes nobody wait

    def blocks(self, call: Call) -> list[Block]:
        return plan_blocks(call, self.tiles, self, self.to_host, self.on_cpu)

    def each(self, blocks: list[Block], work: Callable[[Block], None]) -> None:
        for block in blocks:
            work(block)

    def map_rows(
        self, call: Call, body: Callable[[Block], tuple[Array, ...]], widths: Shape
    ) -> tuple[Array, ...]:
        blocks = self.blocks(call)
        if len(blocks) == 1:
            return body(blocks[0])
        rows = call.q.shape[:-1]
        results = [self.xp.empty((*rows, n), dtype=self.dtype, device=self.device) for n in widths]

        def work(block: Block) -> None:
            for result, part in zip(results, body(block), strict=True):
                result[index(block.at_rows(), result.shape)] = part

        self.each(blocks, work)
        return tuple(results)

    def fold_rows(
        self, call: Call, body: Callable[[Gradients, Block], Gradients], sums: Gradients
    ) -> Gradients:
        for block in self.blocks(call):
            sums = body(sums, block)
        return sums

    def take(self, x: Array, box: Box) -> Array:
        shape = x.shape
        if len(box) == 2 and box[1] is None and box[0] is not None and box[0].size == shape[-2]:
            return x
        return x[index(box, shape)]

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        x[index(box, x.shape)] += self.sum_like(update, x)
        return x

    def add(self, x: Array, y: Array) -> Array:
        x += y
        return x

    def subtract(self, x: Array, y: Array) -> Array:
        x -= y
        return x

    def multiply(self, x: Array, y: Array) -> Array:
        x *= y
        return x

    def divide(self, x: Array, y: Array) -> Array:
        x /= y
        return x

    def maybe_any(self, flags: Array) -> bool:
        return not self.on_cpu or bool(self.xp.any(flags))
