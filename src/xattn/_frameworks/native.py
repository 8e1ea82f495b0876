"""`Native`: how one library gives a compiled kernel its memory and threads."""

from array import array
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from xattn._compile.llvm.job import Header
from xattn._compile.llvm.launch import Launch, Layout, make_job
from xattn._compile.llvm.threads import run_on_threads
from xattn._core.call import Array, Call, Shape

_TASKS_DONE, _WORKSPACE = map(Header._fields.index, ("tasks_done", "workspace"))
# In multiply-adds for each thread: a fifth of a second or so, beyond which Ctrl-C must get through.
_LONG = 10**10


def memory_order(rank: int, layout: str) -> list[int]:
    """The axes of an array of a call, outermost first, as an array in ``layout`` has them."""
    axes = list(range(rank))
    return axes if layout == "bhsd" else [*axes[:-4], axes[-2], *axes[-4:-2], axes[-1]]


def dense_strides(shape: Shape, order: list[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


class Native:
    def unsupported_reason(self, call: Call) -> str | None:
        return None

    def describe(self, arrays: tuple[Any, ...]) -> tuple[Hashable, list[int]] | None:
        """All that checks can learn of the arrays but their values, and each one's address.

        None unless each is absent, or plain memory that no tracer or gradient follows.
        """
        return None

    def dtype_name(self, x: Array) -> str:
        raise NotImplementedError

    def for_each_item(self, function: Callable[..., Any], x: Array, y: Array) -> list[Array]:
        """Map ``function(x, y, xp)`` over all axes but the last. It gives three arrays like x."""
        raise NotImplementedError

    def run(self, launch: Launch) -> list[Array]:
        """The outputs."""
        raise NotImplementedError


class EagerNative(Native):
    """For arrays whose memory Python can point to. They are read where they lie."""

    grain: int  # the multiply-adds that make one more thread worth its start
    strides_in_bytes: bool

    def locate(self, arrays: list[Array]) -> tuple[list[int], tuple[Layout | None, ...]]:
        """Each array's address, and its shape and strides; 0 and None for one that is None."""
        raise NotImplementedError

    def address(self, x: Array) -> int:
        return self.locate([x])[0][0]

    def allocate(self, shape: Shape, dtype: str, layout: str, zeroed: bool) -> Array:
        raise NotImplementedError

    def thread_limit(self) -> int:
        raise NotImplementedError

    def run_short(self, work: Any, words: array, threads: int, holds: object) -> None:
        run_on_threads(work, words, threads, take_part=True, holds=holds)

    def run_long(self, work: Any, words: array, threads: int, holds: object) -> None:
        run_on_threads(work, words, threads, take_part=False, holds=holds)

    def for_each_item(self, function: Callable[..., Any], x: Array, y: Array) -> list[Array]:
        batch = np.broadcast_shapes(x.shape[:-1], y.shape[:-1])
        x, y = (np.broadcast_to(a, (*batch, a.shape[-1])) for a in (x, y))
        results = np.zeros((3, *x.shape), np.int32)
        for item in np.ndindex(batch if y.shape[-1] else 0):
            results[:, *item] = function(x[item], y[item], np)
        return list(results)

    def run(self, launch: Launch) -> list[Array]:
        layout, adds = launch.spec.layout, launch.adds
        outputs = [x and self.allocate(*x, layout, adds) for x in launch.outputs]
        arrays = launch.inputs + outputs
        self.run_at(launch, *self.locate(arrays), arrays)
        return outputs

    def run_at(
        self,
        launch: Launch,
        addresses: list[int],
        layouts: tuple[Layout | None, ...],
        arrays: list[Any],
    ) -> None:
        """``arrays`` keeps the memory alive."""
        job = make_job(
            launch, layouts, self.thread_limit(), self.grain, in_bytes=self.strides_in_bytes
        )
        header, words, work = job.header, job.words(addresses), launch.kernel.work
        if header.workspace_bytes:
            arrays.append(workspace := np.zeros(header.workspace_bytes // 8, np.int64))
            words[_WORKSPACE] = workspace.ctypes.data
        if job.cost > _LONG * header.threads:
            self.run_long(work, words, header.threads, arrays)
        elif header.threads > 1:
            self.run_short(work, words, header.threads, arrays)
        else:
            work(words.buffer_info()[0])
        if words[_TASKS_DONE] < header.tasks:
            raise MemoryError("xattn could not allocate its scratch memory")
