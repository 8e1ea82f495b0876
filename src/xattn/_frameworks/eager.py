"""Python loops over tiles, for any array-API namespace whose arrays can be written."""

from collections.abc import Iterable

import numpy as np

from xattn._core.array import Array, Arrays, Device, DType, Namespace, Shapes
from xattn._core.call import Call
from xattn._core.ops import Block, Box, FoldBody, KeyTile, MapBody, Ops
from xattn._core.visibility import hidden_pairs, key_visibility
from xattn._frameworks.plan import StripKeys, ToHost, index, plan_blocks
from xattn._kernels.tiling import TileShape


class EagerOps(Ops):
    differentiable = False

    def __init__(
        self,
        xp: Namespace,
        dtype: DType,
        device: Device,
        tiles: TileShape,
        to_host: ToHost,
        on_cpu: bool,
    ) -> None:
        Ops.__init__(self, xp, dtype, device)
        self.tiles, self.to_host = tiles, to_host
        self.on_cpu = on_cpu  # so that reading a value makes nobody wait

    def blocks(self, call: Call) -> list[Block]:
        blocks = plan_blocks(call, self.tiles, self.to_host, self.read_visibility)
        if call.spec.mask_mod is None or not self.on_cpu:
            return blocks

        def is_empty(block: Block, tile: KeyTile) -> bool:  # where intervals could not tell
            return tile.is_edge and self.xp.all(hidden_pairs(call, block, tile.keys, self))

        return [x._replace(visits=[t for t in x.visits if not is_empty(x, t)]) for x in blocks]

    def read_visibility(self, call: Call, strips: list[StripKeys]) -> Iterable[np.ndarray | None]:
        flags = (self.xp.stack(key_visibility(call, x.strip, x.keys, self)) for x in strips)
        if self.on_cpu or not strips:
            return map(self.to_host, flags)
        # One transfer for all of them, since each makes the host wait for the device.
        joined = self.to_host(self.xp.concat(list(flags), axis=1))
        if joined is None:
            return [None] * len(strips)
        return np.split(joined, np.cumsum([x.keys.size for x in strips[:-1]], dtype=int), axis=1)

    def map_rows(self, call: Call, body: MapBody, outputs: Shapes) -> Arrays:
        blocks = self.blocks(call)
        if len(blocks) == 1:
            return body(blocks[0])
        results = {
            name: self.xp.empty(shape, dtype=self.dtype, device=self.device)
            for name, shape in outputs.items()
        }
        for block in blocks:
            for name, rows in body(block).items():
                results[name][index(block.at_rows(), outputs[name])] = rows
        return results

    def fold_rows(self, call: Call, body: FoldBody, outputs: Shapes) -> Arrays:
        sums = self.zeros(outputs)
        for block in self.blocks(call):
            sums = body(sums, block)
        return sums

    def take(self, x: Array, box: Box) -> Array:
        return x[index(box, x.shape)]

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        x[index(box, x.shape)] += self.sum_like(update, x)
        return x
