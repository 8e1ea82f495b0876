"""Runs a compiled kernel on arrays whose memory Python can point to."""

import operator
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from xattn._compile.llvm.elementwise import SIZES, STORED_AS
from xattn._compile.llvm.job import Header
from xattn._compile.llvm.launch import JobWriter, Launch, Output, Relaunch
from xattn._compile.llvm.threads import run_on_threads
from xattn._core.array import Array, Shape
from xattn._core.call import Geometry, Growing, Spec
from xattn._kernels.host import Native
from xattn._kernels.memory import result_strides

Work = Callable[[int], None]

_TASKS_DONE, _WORKSPACE = map(Header._fields.index, ("tasks_done", "workspace"))
# In multiply-adds for each thread: a fifth of a second or so, beyond which Ctrl-C must get through.
_LONG = 10**10
# The multiply-adds that make one more Python thread worth its start.
_THREAD_GRAIN = 10**7


class EagerNative(Native):
    """The arrays are read where they lie."""

    strides_in_bytes: bool
    address: Callable[[Any], int]

    def geometry(self, x: Array) -> Geometry:
        raise NotImplementedError

    def allocator(self, output: Output, zeroed: bool) -> Callable[[], Array]:
        """It makes an array with `result_strides`."""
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

    def run(self, launch: Launch) -> list[Array]:
        inputs = [x for x in launch.inputs if x is not None]
        return self._prepare(launch, launch.outputs)(inputs, launch.spec, ())

    def relaunch(self, launch: Launch, out_shape: Shape) -> Relaunch | None:
        out, *others = launch.outputs
        assert out is not None
        return self._prepare(launch, [Output(out_shape, out.dtype, "bhsd"), *others])

    def _prepare(self, launch: Launch, allocated: list[Output | None]) -> Relaunch:
        """``allocated`` are the launch's outputs, or others with the same memory."""
        inputs = [None if x is None else self.geometry(x) for x in launch.inputs]
        outputs = [x and self._output_geometry(x) for x in launch.outputs]
        writer = JobWriter(
            launch, (*inputs, *outputs), self.grain(), strides_in_bytes=self.strides_in_bytes
        )
        return partial(self._run, writer, [self.allocator(x, launch.adds) for x in allocated if x])

    def _output_geometry(self, output: Output) -> Geometry:
        step = SIZES[STORED_AS[output.dtype]] if self.strides_in_bytes else 1
        return output.shape, tuple([n * step for n in result_strides(output.shape, output.layout)])

    def _run(
        self,
        writer: JobWriter,
        allocators: list[Callable[[], Array]],
        inputs: Sequence[Array],
        spec: Spec,
        growing: Growing,
    ) -> list[Array]:
        outputs = list(map(operator.call, allocators))
        arrays = [*inputs, *outputs]  # which also keeps the memory alive
        job = writer.job(spec.length, growing, self.thread_limit())
        words = job.words(map(self.address, arrays), spec)
        work, header = writer.kernel.work, job.header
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
        return outputs
