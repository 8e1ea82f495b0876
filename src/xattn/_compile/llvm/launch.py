"""Cuts a call into tasks, and writes the job that tells a kernel of them."""

import struct
from array import array
from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from xattn._compile.ir import Program
from xattn._compile.llvm.jit import Compiled
from xattn._compile.llvm.job import MOST_LANES, Header
from xattn._core.call import MAX_INDEX, Array, Shape, Spec


class Tiling(NamedTuple):
    """The last two decide the order of a row's sums, so they must not depend on the call."""

    rows: int
    keys: int
    stretch: int  # in tiles


TILING = Tiling(rows=64, keys=128, stretch=8)

_MOST_WORKSPACE = 2**24  # bytes
_TASKS_PER_THREAD = 4  # with this many, uneven tasks still keep the threads busy


class Memory(NamedTuple):
    """Where an array lies."""

    address: int
    unit: int  # the bytes in a stride of 1
    shape: Shape
    strides: Shape


class Output(NamedTuple):
    shape: Shape
    dtype: str


class Launch(NamedTuple):
    """One run of a kernel. A framework finds memory and threads for it."""

    kernel: Compiled
    spec: Spec
    inputs: dict[str, Array]  # in the program's order. An input of None reads as its fill, or 0
    fills: dict[str, int]
    outputs: dict[str, Output]

    @property
    def adds(self) -> bool:
        """Whether the outputs must start at zero."""
        return self.kernel.program.merge is None


class Job(NamedTuple):
    words: array
    header: Header
    cost: int  # at most so many multiply-adds


def make_job(
    launch: Launch, memory: Sequence[Memory | None], thread_limit: Callable[[], int], grain: int
) -> Job:
    """``memory`` is that of the inputs, then the outputs. ``grain`` is a thread's least work."""
    program, spec, tiling = launch.kernel.program, launch.spec, TILING
    q, k, v = (x.shape for x in memory[:3] if x is not None)
    *leading, groups, queries, depth = q
    keys, width, rows, items = k[-2], v[-1], groups * queries, prod(leading)
    block_rows = max(1, min(tiling.rows, rows))
    blocks = -(-rows // block_rows)

    reach = keys if spec.length is None else min(keys, spec.length)
    if spec.left is not None and spec.right is not None:
        reach = min(reach, spec.left + spec.right + block_rows)
    # A thin block costs as much as half a vector of rows, and a row as much as a few keys.
    cost = items * max(rows, 8) * (reach + 8) * (depth + width + 16) * (3 if launch.adds else 1)
    threads = 1 if cost < 2 * grain else min(thread_limit(), cost // grain)

    shared, teams, splits, workspace = 0, items, 1, 0
    if launch.adds:
        for axis, size in enumerate(leading):
            if any(x.shape[axis] != size for x in launch.outputs.values()):
                shared, teams = shared | 1 << axis, teams // (size or 1)
        most = min(items // (teams or 1) * blocks, reach // tiling.keys)
        splits = _splits(teams, threads, most)
        tasks = teams * splits * splits
    else:
        units, stretch_keys = items * blocks, tiling.keys * tiling.stretch
        if (
            reach > stretch_keys
            and (splits := _splits(units, threads, -(-reach // stretch_keys))) > 1
        ):
            line = (
                -(-block_rows // MOST_LANES) * MOST_LANES * (8 if program.dtype == "float64" else 4)
            )
            slot = line * sum(width if len(x.axes) == 2 else 1 for x in program.states)
            workspace = units * (8 + -(-keys // stretch_keys) * slot)
            if workspace > _MOST_WORKSPACE:
                splits, workspace = 1, 0
        tasks = units * splits

    header = Header(
        0, 0, 0, 0, workspace, max(1, min(threads, tasks)), tasks, len(q), shared, teams,
        items // (teams or 1), splits, block_rows, *tiling[1:], groups, queries, keys, depth, width,
    )  # fmt: skip
    words = [*header, *_parameters(program, spec), *[0 if x is None else x[0] for x in memory]]
    absent = (0,) * (2 * len(q) + 1)
    for ref, x in zip(program.refs, memory, strict=True):
        words += (launch.fills.get(ref.name, 0), *absent) if x is None else (0, x[1], *x[2], *x[3])
    return Job(array("q", words), header, cost)


def _splits(units: int, threads: int, most: int) -> int:
    """Into how few parts to cut each unit of work, so that every thread has its share."""
    splits = 1
    while (
        units * splits % threads and units * splits < _TASKS_PER_THREAD * threads and splits < most
    ):
        splits += 1
    return splits


def _parameters(program: Program, spec: Spec) -> list[int]:
    words = []
    for node in program.parameters:
        value = getattr(spec, node.detail)
        if node.dtype == "int32":
            words.append(MAX_INDEX if value is None else value)  # an open side, or no limit
        else:
            words += struct.unpack("q", struct.pack("d", value))
    return words
