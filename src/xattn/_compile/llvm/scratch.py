"""A thread's scratch memory. Buffers are padded to whole vectors, so loops need no ragged end."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH
from xattn._compile.llvm.builder import Function, Value
from xattn._compile.llvm.elementwise import SIZES
from xattn._compile.llvm.instructions import Buffer, Layout
from xattn._compile.llvm.job import MOST_LANES, Header
from xattn._compile.llvm.products import SPARE_LINES
from xattn._compile.llvm.routines import Lines, scratch_type

_CACHE_LINE = 64

Index: TypeAlias = dict[str | None, Value]  # by axis


class View(NamedTuple):
    """Where a buffer lies. ``pitch`` is the distance between its lines, in bytes."""

    address: Value
    pitch: Value
    layout: Layout
    itemsize: int

    def lines(self) -> Lines:
        return Lines(self.address, self.pitch)

    def at(self, index: Index) -> Value:
        lane, other = self.layout
        offset = index[lane] * self.itemsize
        return self.address.at(offset + index[other] * self.pitch if other else offset)


class Scratch:
    def __init__(self, f: Function, header: Header, buffers: Sequence[Buffer], span: int) -> None:
        """``span`` is how many numbers of each line a product reads at a time."""
        most = {ROWS: header.block_rows, KEYS: header.tile_keys}
        most |= {DEPTH: header.depth, WIDTH: header.width}
        room = {axis: count.round_up(MOST_LANES) for axis, count in most.items()}
        places, total = {}, f.word(0)
        for buffer in buffers:
            (lane, other), itemsize = buffer.layout, SIZES[scratch_type(buffer.dtype)]
            pitch = size = room[lane] * itemsize
            if other:
                # Without this padding, the parts of the lines that it reads share few cache sets.
                pitch = pitch + (room[lane] > span).select(_CACHE_LINE, f.word(0))
                size = pitch * (room[other] + SPARE_LINES)
            places[buffer] = total, pitch, itemsize
            total = total + size
        self.memory = f.call("ptr", "malloc", total + _CACHE_LINE)
        misalignment = self.memory.cast("ptrtoint", "i64") & (_CACHE_LINE - 1)
        base = self.memory.at(f.word(_CACHE_LINE) - misalignment)
        self._views = {
            buffer: View(base.at(offset), pitch, buffer.layout, itemsize)
            for buffer, (offset, pitch, itemsize) in places.items()
        }

    def __getitem__(self, buffer: Buffer) -> View:
        return self._views[buffer]
