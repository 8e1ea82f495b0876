"""What the ranks of a `World` run."""

import contextlib
import datetime
import functools
import itertools
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from backends import tiles
from torch.autograd import forward_ad
from variants import FUNCTIONS, bind

import xattn
from xattn._core.call import Call
from xattn._frameworks.torch.execution import TorchExecution
from xattn._ring.torch import TorchRing

from .cases import LEARNT


def tensor(x, dtype):
    x = torch.tensor(x)
    return x.to(getattr(torch, dtype)) if x.is_floating_point() else x


def train(case, order, members=None, frozen=(), small_tiles=False, **more):
    """This rank's results and gradients by name."""
    group = members and dist.new_group(members)
    if members and dist.get_rank() not in members:
        return None
    place = dist.get_world_size(group), dist.get_rank(group)
    arrays = {
        name: xattn.ring_shard(tensor(x, case.dtype), *place, axis=case.axis(name), order=order)
        for name, x in case.arrays.items()
    }
    learnt = {name: tensor(case.options[name], case.dtype) for name in LEARNT & case.options.keys()}
    inputs = {name: arrays[name] for name in "qkv"} | learnt
    inputs = {name: x.requires_grad_() for name, x in inputs.items() if name not in frozen}
    options = case.with_ids(arrays) | learnt | more
    with tiles(4, 8) if small_tiles else contextlib.nullcontext():
        result = xattn.ring_attention(*map(arrays.get, "qkv"), group=group, order=order, **options)
        results = dict(zip(("out", "lse"), result if "d_lse" in arrays else [result], strict=False))
        assert results["out"].dtype == arrays["q"].dtype
        d_results = [arrays[f"d_{name}"].to(x.dtype) for name, x in results.items()]
        grads = torch.autograd.grad([*results.values()], [*inputs.values()], d_results)
    results |= dict(zip(inputs, grads, strict=True))
    return {name: x.detach().double().numpy() for name, x in results.items()}


def train_with_functions(qkv, tables, order, **options):
    """This rank's out and gradients, for the sum of the squares of out."""
    place = dist.get_world_size(), dist.get_rank()
    qkv = [xattn.ring_shard(tensor(x, "float32"), *place, axis=-2, order=order) for x in qkv]
    tables = {name: tensor(x, "float32") for name, x in tables.items()}
    inputs = [x.requires_grad_() for x in (*qkv, tables["table"])]
    functions = {name: bind(function, tables) for name, function in FUNCTIONS.items()}
    out = xattn.ring_attention(*qkv, order=order, **functions, **options)
    return [x.detach().numpy() for x in (out, *torch.autograd.grad(out.square().sum(), inputs))]


def trace(case, order):
    """The events of a training step, in order."""
    events, send = [], TorchRing.send

    def sending(ring, shard, hop):
        size = sum(x.nbytes for arrays in shard for x in arrays.values())
        events.append(("send", size))
        wait = send(ring, shard, hop)
        return lambda: events.append(("wait", size)) or wait()

    def computing(name):
        method = getattr(TorchExecution, name)

        def run(execution, *args):
            call = next(x for x in args if isinstance(x, Call))
            events.append((name, call.q.shape[-2] * call.k.shape[-2]))
            return method(execution, *args)

        return mock.patch.object(TorchExecution, name, run)

    with mock.patch.object(TorchRing, "send", sending), computing("attend"), computing("pull_back"):
        train(case, order)
    return events


def scale_gradient(whole, scale):
    x = xattn.ring_shard(torch.from_numpy(whole), dist.get_world_size(), dist.get_rank(), axis=-2)
    scale = torch.tensor(scale, dtype=x.dtype, requires_grad=True)
    xattn.ring_attention(x, x, x, scale=scale).square().sum().backward()
    return scale.grad.item()


def peak_bytes(length):
    """The most that a training step on a shard of this length allocates at once."""
    q, k, v = (torch.ones(1, 2, length, 32, requires_grad=True) for _ in "qkv")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        xattn.ring_attention(q, k, v, causal=True, order="zigzag").sum().backward()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def call(shape=(2, 6, 4), dtype="float32", requires_grad=False, q=None, **options):
    x = torch.ones(shape, dtype=getattr(torch, dtype), requires_grad=requires_grad)
    return xattn.ring_attention(x if q is None else q, x, x, **options).sum().item()


def call_with_odd_one(usual, odd):
    return call(**usual | odd) if dist.get_rank() == 1 else call(**usual)


def call_outside_the_group():
    return call(group=dist.new_group([0]))


def _loss(x, sinks):
    return xattn.ring_attention(x, x, x, causal=True, sinks=sinks).square().sum()


def in_mode(mode):
    """The gradients, or whatever else the mode gives, of one loss."""
    torch.manual_seed(dist.get_rank())
    x, sinks = torch.randn(2, 6, 4, requires_grad=True), torch.zeros(2, requires_grad=True)

    def gradients(loss, **options):
        return torch.autograd.grad(loss(x, sinks), (x, sinks), **options)

    def checkpointed(*args):
        return torch.utils.checkpoint.checkpoint(_loss, *args, use_reentrant=False)

    def forward_mode():
        with forward_ad.dual_level():
            return [_loss(torch._make_dual(x, torch.ones_like(x), 0), sinks)]

    modes = {
        "plain": lambda: gradients(_loss),
        "func.grad": lambda: torch.func.grad(_loss, (0, 1))(x.detach(), sinks.detach()),
        "checkpoint": lambda: gradients(checkpointed),
        "autocast": lambda: torch.autocast("cpu")(gradients)(_loss),
        "compile": lambda: gradients(torch.compile(_loss, backend="eager")),
        "second": lambda: gradients(lambda *_: gradients(_loss, create_graph=True)[0].sum()),
        "forward": forward_mode,
        "vmap": lambda: [torch.vmap(_loss, (0, None))(x[None], sinks)],
    }
    with warnings.catch_warnings():
        # torch.compile does this to itself at every graph break.
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        return [x.detach().numpy() for x in modes[mode]()]


@functools.cache
def impatient_group():
    dist.barrier()
    return dist.new_group(timeout=datetime.timedelta(seconds=4))


def join_the_impatient_group():
    impatient_group()


def lose_a_rank(moment):
    """Rank 1 dies at the given moment, or lives on and never makes the call."""
    if dist.get_rank() == 1:
        if moment == "absent":
            return None
        if moment == "before":
            os._exit(1)
        setattr(TorchExecution, moment, lambda *_: os._exit(1))
    x = torch.ones(2, 6, 4, requires_grad=True)
    return xattn.ring_attention(x, x, x, group=impatient_group()).sum().backward()
