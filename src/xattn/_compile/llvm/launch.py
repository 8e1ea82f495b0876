"""Cuts a call into tasks, and writes the job that tells a kernel of them."""

import struct
from array import array
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias

from xattn._compile.ir import Program
from xattn._compile.llvm.elementwise import SIZES, STORED_AS
from xattn._compile.llvm.jit import Compiled
from xattn._compile.llvm.job import MOST_LANES, Header, first_address
from xattn._core.call import MAX_INDEX, Array, Shape, Spec


class Tiling(NamedTuple):
    """The last two decide the order of a row's sums, so they must not depend on the call."""

    rows: int
    keys: int
    stretch: int  # in tiles


TILING = Tiling(rows=64, keys=128, stretch=8)

_MOST_WORKSPACE = 2**24  # bytes
_TASKS_PER_THREAD = 4  # with this many, uneven tasks still keep the threads busy


Layout: TypeAlias = tuple[Shape, Shape]  # an array's shape and strides


class Launch(NamedTuple):
    """One run of a kernel. A framework finds memory and threads for it.

    The arrays are in the order of the program's. An absent input reads as 0, and absent lengths
    as the call's `Call.key_limit`. An absent output is not written.
    """

    kernel: Compiled
    spec: Spec
    inputs: list[Array]
    outputs: list[tuple[Shape, str] | None]  # shapes and dtypes

    @property
    def adds(self) -> bool:
        """Whether the outputs must start at zero."""
        return self.kernel.program.merge is None


class Job(NamedTuple):
    template: array
    header: Header
    cost: int  # at most so many multiply-adds
    first_address: int

    def words(self, addresses: list[int]) -> array:
        words = self.template[:]
        words[self.first_address : self.first_address + len(addresses)] = array("q", addresses)
        return words


def make_job(
    launch: Launch, layouts: tuple[Layout | None, ...], threads: int, grain: int, *, in_bytes: bool
) -> Job:
    """``layouts`` are those of the inputs, then the outputs. ``grain`` is a thread's least work."""
    return _make_job(launch.kernel, launch.spec, layouts, threads, grain, in_bytes, TILING)


@lru_cache(maxsize=256)  # every layer of a model asks for the same job
def _make_job(
    kernel: Compiled,
    spec: Spec,
    layouts: Any,
    threads: int,
    grain: int,
    in_bytes: bool,
    tiling: Tiling,
) -> Job:
    program, q, k = kernel.program, layouts[0][0], layouts[1][0]
    header, cost = _schedule(program, spec, layouts, threads, grain, tiling)
    words = [*header, *_parameters(program, spec), *[0] * len(layouts)]
    for ref, layout in zip(program.refs, layouts, strict=True):
        fill = 0 if ref.name != "lengths" else k[-2] if spec.length is None else spec.length
        shape, strides = layout or [(0,) * len(q)] * 2
        words += (fill, 1 if in_bytes else SIZES[STORED_AS[ref.dtype]], *shape, *strides)
    return Job(array("q", words), header, cost, first_address(program))


def _schedule(
    program: Program, spec: Spec, layouts: Any, threads: int, grain: int, tiling: Tiling
) -> tuple[Header, int]:
    q, k, v = (shape for shape, _ in layouts[:3])
    *leading, groups, queries, depth = q
    keys, width, rows, items = k[-2], v[-1], groups * queries, prod(leading)
    block_rows = max(1, min(tiling.rows, rows))
    blocks, adds = -(-rows // block_rows), program.merge is None

    reach = keys if spec.length is None else min(keys, spec.length)
    if spec.left is not None and spec.right is not None:
        reach = min(reach, spec.left + spec.right + block_rows)
    # Roughly: no block is cheaper than 8 rows, a row's set-up costs 8 keys, and a score's
    # exponential 16 multiply-adds.
    cost = items * max(rows, 8) * (reach + 8) * (depth + width + 16) * (3 if adds else 1)
    threads = max(1, min(threads, cost // grain))

    shared, teams, workspace = 0, items, 0
    if adds:
        written = {x.ref for x in (*program.full.writes, *program.writes) if x.places is None}
        shapes = [x[0] for ref, x in zip(program.refs, layouts, strict=True) if ref in written]
        for axis, size in enumerate(leading):
            if any(shape[axis] != size for shape in shapes):
                shared, teams = shared | 1 << axis, teams // (size or 1)
        splits = _splits(teams, threads, min(items // (teams or 1) * blocks, reach // tiling.keys))
        tasks = teams * splits * splits if items else 0
    else:
        units, stretch_keys = items * blocks, tiling.keys * tiling.stretch
        splits = _splits(units, threads, -(-reach // stretch_keys))
        line = -(-block_rows // MOST_LANES) * MOST_LANES * SIZES[STORED_AS[program.dtype]]
        slot = line * sum(width if len(x.axes) == 2 else 1 for x in program.states)
        workspace = units * (8 + -(-keys // stretch_keys) * slot)
        if splits == 1 or workspace > _MOST_WORKSPACE:
            splits, workspace = 1, 0
        tasks = units * splits

    header = Header(
        0, 0, 0, 0, workspace, max(1, min(threads, tasks)), tasks, len(q), shared, teams,
        items // (teams or 1), splits, block_rows, *tiling[1:], groups, queries, keys, depth, width,
    )  # fmt: skip
    return header, cost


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
        value = spec.number(node.detail)
        if node.dtype == "int32":
            words.append(MAX_INDEX if value is None else value)  # an open side, or no limit
        else:
            words += struct.unpack("q", struct.pack("d", value))
    return words
