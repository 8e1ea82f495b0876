"""A thread's scratch memory, and the copies between it and the caller's arrays."""

from typing import NamedTuple

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH, Ref
from xattn._compile.llvm import routines
from xattn._compile.llvm.builder import Function, Value
from xattn._compile.llvm.elementwise import SIZES
from xattn._compile.llvm.job import MOST_LANES, JobReader
from xattn._compile.llvm.products import NARROW_COLUMNS
from xattn._compile.llvm.target import Target

_CACHE_LINE = 64


class Buffer(NamedTuple):
    """A value with one axis, ``lane``, along memory. ``pitch`` is the other's stride in bytes."""

    address: Value
    dtype: str
    lane: str
    other: str | None
    pitch: Value

    @property
    def itemsize(self) -> int:
        return SIZES[routines.scratch_type(self.dtype)]

    def at(self, index: dict[str, Value]) -> Value:
        offset = index[self.lane] * self.itemsize
        return self.address.at(offset + index[self.other] * self.pitch if self.other else offset)


class Scratch:
    """Its size follows from the buffers that are asked for, so the code that adds it up grows."""

    def __init__(self, f: Function, job: JobReader, target: Target, dtype: str) -> None:
        header = job.header
        self.f, self.job, self.lanes = f, job, target.lanes(dtype)
        # Where the current block and tile start, and how long each axis is.
        self.first: dict[str, Value] = {}
        self.count = {DEPTH: header.depth, WIDTH: header.width}
        most = {ROWS: header.block_rows, KEYS: header.tile_keys, **self.count}
        self._room = {axis: n.round_up(MOST_LANES) for axis, n in most.items()}
        self._group = target.vectors * self.lanes
        self._bytes = f.word(0)
        self._sizing = f.section()
        self._total = f.stack("i64")
        self.memory = f.call("ptr", "malloc", self._total.load("i64") + _CACHE_LINE)
        misalignment = self.memory.cast("ptrtoint", "i64") & (_CACHE_LINE - 1)
        self._base = self.memory.at(f.word(_CACHE_LINE) - misalignment)
        self._placing = f.section()

    def new(self, dtype: str, axes: tuple[str, ...], lane: str) -> Buffer:
        other = next((axis for axis in axes if axis != lane), None)
        room = self._room[lane]
        with self.f.inside(self._sizing):
            pitch = size = room * SIZES[routines.scratch_type(dtype)]
            if other:
                # A product reads part of each row. Unpadded, those parts share few cache sets.
                pitch = pitch + (room > self._group).select(_CACHE_LINE, self.f.word(0))
                size = pitch * (self._room[other] + NARROW_COLUMNS)
            offset, self._bytes = self._bytes, self._bytes + size
            self._total.store(self._bytes)
        with self.f.inside(self._placing):
            return Buffer(self._base.at(offset), dtype, lane, other, pitch)

    def transposed(self, source: Buffer) -> Buffer:
        assert source.other
        result = self.new(source.dtype, (source.lane, source.other), source.other)
        sizes = source.pitch, result.pitch, self.count[source.other], self.count[source.lane]
        routines.transpose(self.f, self.lanes, source.dtype, source.address, result.address, *sizes)
        return result

    def copy(self, mode: str, ref: Ref, buffer: Buffer) -> None:
        """Read, write or add to the current block or tile of ``ref``, along its last axis."""
        (rows, columns), place = ref.axes, self.job.place(ref)
        address = place.address
        if columns == KEYS:
            address = address.at(self.first[KEYS] * place.column_stride)
        routines.copy(
            self.f, self.lanes, mode, ref.dtype, buffer.dtype, address, buffer.address, *place[1:],
            self.job.header.groups if rows == ROWS else 1,
            self.first[rows] if rows else 0,
            self.count[rows] if rows else 1,
            self.count[columns] if columns else 1,
            buffer.pitch if columns else buffer.itemsize,
        )  # fmt: skip
