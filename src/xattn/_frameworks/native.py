"""Runs a compiled kernel on arrays whose memory Python can point to."""

from array import array
from collections.abc import Callable, Iterable

import numpy as np

from xattn._compile.llvm.job import Header
from xattn._compile.llvm.launch import Launch, Layouts, make_job
from xattn._compile.llvm.tasks import Layout
from xattn._compile.llvm.threads import run_on_threads
from xattn._core.array import Array, Shape
from xattn._kernels.host import Native

Work = Callable[[int], None]

_TASKS_DONE, _WORKSPACE = map(Header._fields.index, ("tasks_done", "workspace"))
# In multiply-adds for each thread: a fifth of a second or so, beyond which Ctrl-C must get through.
_LONG = 10**10
# The multiply-adds that make one more Python thread worth its start.
_THREAD_GRAIN = 10**7


class EagerNative(Native):
    """The arrays are read where they lie."""

    strides_in_bytes: bool

    def layout(self, x: Array) -> Layout:
        raise NotImplementedError

    def addresses(self, arrays: list[Array | None]) -> list[int]:
        """0 for one that is None."""
        raise NotImplementedError

    def allocate(self, shape: Shape, dtype: str, layout: str, zeroed: bool) -> Array:
        raise NotImplementedError

    def thread_limit(self) -> int:
        raise NotImplementedError

    def grain(self) -> int:
        return _THREAD_GRAIN

    def run_short(self, work: Work, words: array, threads: int, holds: object) -> None:
        run_on_threads(work, words, threads, take_part=True, holds=holds)

    def run_long(self, work: Work, words: array, threads: int, holds: object) -> None:
        run_on_threads(work, words, threads, take_part=False, holds=holds)

    def for_each_item(
        self, function: Callable[..., Iterable[Array]], x: Array, y: Array
    ) -> list[Array]:
        batch = np.broadcast_shapes(x.shape[:-1], y.shape[:-1])
        xs, ys = (np.broadcast_to(np.asarray(a), (*batch, a.shape[-1])) for a in (x, y))
        results = np.zeros((3, *xs.shape), np.int32)
        for item in np.ndindex(batch if ys.shape[-1] else 0):
            results[:, *item] = np.asarray(function(xs[item], ys[item], np))
        return list(results)

    def _new_outputs(self, launch: Launch) -> list[Array | None]:
        return [None if x is None else self.allocate(*x, launch.adds) for x in launch.outputs]

    def _layouts(self, arrays: list[Array | None]) -> Layouts:
        return tuple([None if x is None else self.layout(x) for x in arrays])

    def layouts(self, launch: Launch) -> Layouts:
        return self._layouts(launch.inputs + self._new_outputs(launch))

    def run(self, launch: Launch) -> list[Array]:
        outputs = self._new_outputs(launch)
        arrays = launch.inputs + outputs  # which also keeps the memory alive
        layouts, work = launch.layouts or self._layouts(arrays), launch.kernel.work
        job = make_job(
            launch, layouts, self.thread_limit(), self.grain(), in_bytes=self.strides_in_bytes
        )
        header, words = job.header, job.words(self.addresses(arrays), launch.spec)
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
        return [x for x in outputs if x is not None]
