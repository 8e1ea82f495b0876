"""DTensors that are sharded by batch or heads: each rank runs the call on its own shard.

q's placement decides that of the other arrays, and a plain tensor counts as replicated. A sharded
length or depth is gathered.
"""

from collections.abc import Callable

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from xattn._core.array import Arrays, DType, Shape
from xattn._core.call import Call, Result
from xattn._core.ops import Box, Span
from xattn._core.passes import Pass, output_shape
from xattn._frameworks.torch.ops import DenseOps
from xattn._kernels.base import Request
from xattn._kernels.memory import result_strides


def _distributed(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)


class _Shards:
    def __init__(self, q: Tensor) -> None:
        self.mesh = q.device_mesh
        # For each axis of the mesh, the axis of (*batch, Hkv, G) that it divides.
        self.axes = [
            p.dim if type(p) is Shard and p.dim < q.ndim - 2 else None for p in q.placements
        ]
        self.sizes = q.shape

    def placements(self, shape: Shape, where_broadcast: Placement) -> list[Placement]:
        return [
            Replicate() if a is None else Shard(a) if shape[a] == self.sizes[a] else where_broadcast
            for a in self.axes
        ]

    def local(self, x: Tensor, is_pool: bool = False) -> Tensor:
        """Ranks that share an array each find one term of its gradient."""
        # A pool's pages stand where G does, and every head of a group needs them all.
        shape = (*x.shape[:-3], 1) if is_pool else x.shape
        x = _distributed(x, self.mesh).redistribute(self.mesh, self.placements(shape, Replicate()))
        return x.to_local(grad_placements=self.placements(shape, Partial()))

    def call(self, call: Call) -> Call:
        arrays, pools = call.arrays().items(), call.pools()
        return call.with_arrays({name: self.local(x, name in pools) for name, x in arrays})

    def joined(self, x: Tensor, shape: Shape) -> Tensor:
        placements, strides = self.placements(shape, Partial()), result_strides(shape, "bhsd")
        return DTensor.from_local(
            x.contiguous(), self.mesh, placements, shape=shape, stride=strides
        )


def attend(run: Callable[[Call, Request], Result], call: Call, request: Request) -> Result:
    shards, rows = _Shards(call.q), call.q.shape[:-1]
    found = run(shards.call(call), request)
    return Result(*(None if x is None else shards.joined(x, (*rows, x.shape[-1])) for x in found))


def run_pass(
    run: Callable[[Pass, Call, Arrays, Request], Arrays],
    pass_: Pass,
    call: Call,
    given: Arrays,
    request: Request,
) -> Arrays:
    shards = _Shards(call.q)
    local = {name: shards.local(x) for name, x in given.items()}
    found = run(pass_, shards.call(call), local, request)
    return {name: shards.joined(x, output_shape(name, call)) for name, x in found.items()}


class DistributedOps(DenseOps):
    """For the steps around a kernel. PyTorch refuses to mix DTensors with plain tensors."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(like)
        self.mesh = like.device_mesh

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        """Shard by shard, since PyTorch 2.11 cannot multiply with both batch and heads sharded."""
        if y.ndim == 2 or any(p.is_shard(x.ndim - 2) for p in x.placements):
            return super().matmul(x, y)  # a projection, or rows that hold a group's heads
        shards = _Shards(x)
        product = super().matmul(shards.local(x), shards.local(y))
        return shards.joined(product, (*x.shape[:-1], y.shape[-1]))

    def take(self, x: Tensor, box: Box) -> Tensor:
        return _distributed(x, self.mesh)

    def full(self, shape: Shape, value: float) -> Tensor:
        return _distributed(super().full(shape, value), self.mesh)

    def number(self, value: float, dtype: DType) -> Tensor:
        return _distributed(super().number(value, dtype), self.mesh)

    def indices(self, span: Span, shift: int = 0) -> Tensor:
        return _distributed(super().indices(span, shift), self.mesh)
