"""The core's primitives on tensors, and questions about PyTorch's current mode."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as xp
from torch.autograd import forward_ad

from xattn._backends.eager import EagerOps
from xattn._call import Array
from xattn._core.ops import Ops
from xattn._tiling import Tiles


def transformed() -> bool:
    """Whether a ``torch.func`` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def traced() -> bool:
    """Whether operations are being recorded as a graph, so that no value may steer them."""
    if torch.compiler.is_compiling():
        return True
    keys, mode = torch._C._TorchDispatchModeKey, torch._C._get_dispatch_mode
    return torch._C._len_torch_dispatch_stack() > 0 and bool(mode(keys.FAKE) or mode(keys.PROXY))


def autocasting(like: Array) -> bool:
    if like.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return not like.is_meta and torch.is_autocast_enabled(like.device.type)


def no_autocast(like: Array) -> AbstractContextManager[Any]:
    return torch.autocast(like.device.type, enabled=False) if autocasting(like) else nullcontext()


def has_values(x: Array) -> bool:
    return not (x.is_meta or traced())


def to_host(x: Array) -> np.ndarray | None:
    if not has_values(x):
        return None
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def work_dtype(x: Array) -> Any:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def is_finite(x: Array) -> bool:
    """One pass, at the price of a false alarm for numbers near the dtype's limit."""
    return math.isfinite(x.sum(dtype=torch.float32) if x.dtype == torch.float16 else x.sum())


class DenseOps(Ops):
    def __init__(self, like: Array) -> None:
        self.xp, self.dtype, self.device = xp, work_dtype(like), like.device
        self.avoid_tf32 = False
        if like.is_cuda and like.dtype == torch.float32:
            from xattn._backends.torch.cuda import tf32_allowed

            # The setting is global and the user's, so it is stepped around rather than changed.
            self.avoid_tf32 = tf32_allowed()

    def matmul(self, x: Array, y: Array) -> Array:
        return (x.double() @ y.double()).float() if self.avoid_tf32 else x @ y

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()


class TiledOps(EagerOps, DenseOps):
    """Works in place, so it runs only on plain tensors, out of autograd's sight."""

    def __init__(self, like: Array, tiles: Tiles) -> None:
        DenseOps.__init__(self, like)
        self.masks = {}
        self.tiles, self.to_host, self.on_cpu = tiles, to_host, like.is_cpu and has_values(like)

    def exp(self, x: Array) -> Array:
        # On the CPU exp2 is twice as fast as exp, and six times as fast on -inf.
        return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()

    def tanh(self, x: Array) -> Array:
        return x.tanh_()

    def fill(self, x: Array, where: Array, value: float) -> Array:
        if not x.is_cpu or 2 * where.numel() > x.numel():
            return x.masked_fill_(where, value)
        # masked_fill_ is not vectorised on the CPU: with a shared mask, setting bits is faster.
        bits = x.view(torch.int32 if x.dtype == torch.float32 else torch.int64)
        chosen = where.to(bits.dtype).neg_()
        bits.bitwise_and_(~chosen)
        if value != 0:
            bits.bitwise_or_(chosen & x.new_full((), value).view(bits.dtype))
        return x

    def row_peak(self, x: Array) -> Array:
        return x.amax(-1, keepdim=True).clamp_min_(torch.finfo(self.dtype).min)

    def row_sum(self, x: Array) -> Array:
        return x.sum(-1, keepdim=True)

    def scrub(self, x: Array) -> tuple[Array, Array]:
        # A copy in either case: MKL's rounding depends on where in memory a matrix lies.
        taint = None if self.on_cpu and is_finite(x) else (x * 0).sum(-1, keepdim=True)
        return x.nan_to_num(0.0, 0.0, 0.0), taint
