"""The ring on a ``torch.distributed`` process group."""

import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Any, NoReturn, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from xattn._api.checks.limits import check_shards
from xattn._api.layout import arrange
from xattn._core.call import ARRAYS, DIFFERENTIABLE, Call, Result, Spec
from xattn._core.passes import backward_inputs
from xattn._kernels.table import choose
from xattn._ring import schedule
from xattn._ring.request import (
    CheckedRank,
    Facts,
    Settings,
    check_agreement,
    replicated,
    with_checksums,
)
from xattn._ring.ring import Ring
from xattn._text import describe, type_name

Group: TypeAlias = "dist.ProcessGroup | None"  # None is the whole world
Shard: TypeAlias = list[dict[str, Tensor]]


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.add_note(
            "ring_attention could not reach another rank. It has died, or has not made the same "
            "call, forward or backward, within the process group's timeout."
        )
        raise


@dataclass(frozen=True)
class TorchRing(Ring):
    group: Group

    def rank(self) -> int:
        return dist.get_rank(self.group)

    def send(self, shard: Shard, shift: int) -> Callable[[], Shard]:
        to, source = ((self.rank() + n) % self.size for n in (shift, -shift))
        leaving = [x.contiguous() for arrays in shard for x in arrays.values()]
        arriving = [{n: x.new_empty(x.shape) for n, x in arrays.items()} for arrays in shard]
        buffers = [x for arrays in arriving for x in arrays.values()]
        ops = [dist.P2POp(dist.irecv, x, group=self.group, group_peer=source) for x in buffers]
        ops += [dist.P2POp(dist.isend, x, group=self.group, group_peer=to) for x in leaving]
        with _talking():
            transfers = dist.batch_isend_irecv(ops)

        def wait() -> Shard:
            with _talking():
                while transfers:
                    transfers.pop().wait()
            return arriving

        return wait


def _detached(tensors: tuple[Tensor | None, ...]) -> list[Any]:
    return [x if x is None else x.detach() for x in tensors]


def _checksum(x: Tensor) -> int:
    return zlib.crc32(x.numpy(force=True).tobytes())


def _gather_facts(group: Group, facts: Facts) -> list[Facts]:
    by_rank: list[Any] = [None] * dist.get_world_size(group)
    with _talking():
        dist.all_gather_object(by_rank, facts, group=group)
    return by_rank


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError("ring_attention has no forward-mode derivative: use backward")

    @staticmethod
    def vmap(info: object, *arguments: object) -> NoReturn:
        raise NotImplementedError("ring_attention does not run under vmap: use a batch axis")


class _Forward(_FirstOrder):
    @staticmethod
    def forward(ring: TorchRing, facts: Facts | None, spec: Spec, *tensors: Tensor) -> Any:
        call = Call(spec, *_detached(tensors))
        # Values can be read here, where the transforms of torch.func have unwrapped them.
        if facts is not None:
            checksums = {name: _checksum(x) for name, x in replicated(call).items()}
            check_agreement(_gather_facts(ring.group, with_checksums(facts, checksums)))
        return tuple(schedule.forward(ring, call))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.ring, _, ctx.spec, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output, *tensors)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor, d_log_sum: Tensor) -> tuple[Tensor, ...]:
        saved, (_, _, _, *needs_grad) = ctx.saved_tensors, ctx.needs_input_grad
        wanted = list(compress(ARRAYS, needs_grad))
        d_out = torch.zeros_like(saved[0]) if d_out is None else d_out
        found = _Backward.apply(ctx.ring, wanted, ctx.spec, d_out, d_log_sum, *saved)
        grads = dict(zip(wanted, found, strict=True))
        return None, None, None, *map(grads.get, ARRAYS)


class _Backward(_FirstOrder):
    """A function of its own, so that differentiating a gradient raises instead of giving zero."""

    @staticmethod
    def forward(ring: TorchRing, wanted: list[str], spec: Spec, *tensors: Tensor) -> Any:
        d_out, d_log_sum, out, row_max, log_sum, *arrays = _detached(tensors)
        given = backward_inputs(Result(out, row_max, log_sum), d_out, d_log_sum)
        grads = schedule.backward(ring, wanted, Call(spec, *arrays), given)
        return tuple(grads[name] for name in wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError("ring_attention has no second derivative")


def _check_group(group: Group) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            "ring_attention on PyTorch needs a process group: start the program with torchrun, "
            "and call torch.distributed.init_process_group first"
        )
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group must include this process, which is rank {dist.get_rank()}")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup, such as mesh.get_group(name); got {describe(group)}"
        )


def _check_tensors(settings: Settings, call: Call, group: Group, axis_name: Hashable) -> None:
    if settings.framework.name != "torch":
        raise TypeError(f"a process group moves PyTorch tensors; q is {type_name(call.q)}")
    if axis_name is not None:
        raise TypeError("axis_name is for JAX arrays: with PyTorch tensors, pass group")
    device = call.q.device.type
    engines = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    # Gloo claims CUDA, but its send and recv read the address as the host's.
    if device not in engines or (engines[device] == "gloo" and device != "cpu"):
        raise ValueError(
            f"a {dist.get_backend(group)} process group cannot send tensors on {device}: "
            "use gloo on the CPU and nccl on CUDA"
        )


def attend(
    check: Callable[[], CheckedRank], group: Group, axis_name: Hashable, check_ranks: bool
) -> Any:
    if torch.compiler.is_compiling():  # a graph break: the schedule depends on the rank
        return torch.compiler.disable(attend)(check, group, axis_name, check_ranks)
    _check_group(group)
    size = dist.get_world_size(group)
    check_ranks = check_ranks and size > 1
    try:
        settings, given, facts = check()
        _check_tensors(settings, given, group, axis_name)
        check_shards(settings.sizes, given.spec.right, size)
        call = arrange(given, settings.sizes, settings.framework)
        ring = TorchRing(settings.request, size, settings.order, group)
        choose(call, ring.pair_request)  # hear a refusal before any shard is on its way
    except Exception as error:
        if check_ranks:
            _gather_facts(group, {"error": str(error)})
        raise

    # A rank that wants other gradients would send other arrays, or none, on the way back.
    learnt = [n for n in DIFFERENTIABLE if (x := getattr(call, n)) is not None and x.requires_grad]
    facts["requires_grad"] = str(learnt if torch.is_grad_enabled() else [])
    facts["device"] = call.q.device.type
    result = Result(*_Forward.apply(ring, facts if check_ranks else None, *call))
    return settings.present(ring, call, result)
