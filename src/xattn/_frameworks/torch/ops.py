"""The core's primitives on tensors."""

import numpy as np
import torch
from array_api_compat import torch as xp
from torch import Tensor

from xattn._core.ops import Ops
from xattn._frameworks.eager import EagerOps
from xattn._frameworks.torch.modes import constant, is_wrapper, traced
from xattn._kernels.tiling import TileShape


def to_host(x: Tensor) -> np.ndarray | None:
    if x.is_meta or traced() or is_wrapper(x):
        return None
    # A CUDA graph replays no Python, so nothing may be decided by what it holds during capture.
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def work_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


class DenseOps(Ops):
    def __init__(self, like: Tensor) -> None:
        Ops.__init__(self, xp, work_dtype(like), like.device)
        # The setting is global and the user's, so it is stepped around rather than changed.
        self.avoid_tf32 = like.is_cuda and self.dtype == torch.float32 and constant(_tf32_allowed)

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        return (x.double() @ y.double()).float() if self.avoid_tf32 else x @ y

    def index_add(self, x: Tensor, index: Tensor, update: Tensor) -> Tensor:
        return x.index_add_(0, index.flatten(), update.flatten())

    def stop_gradient(self, x: Tensor) -> Tensor:
        return x.detach()


class TiledOps(EagerOps, DenseOps):
    """Writes its results in place, so it runs only on plain tensors, out of autograd's sight."""

    def __init__(self, like: Tensor, tiles: TileShape) -> None:
        DenseOps.__init__(self, like)
        self.tiles, self.to_host, self.on_cpu = tiles, to_host, like.is_cpu and not traced()
