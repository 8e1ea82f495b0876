"""A thread's scratch memory. Buffers are padded to whole vectors, so loops need no ragged end.

Each block of a panel has its own copy of the buffers of `Level.BLOCK`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH
from xattn._compile.llvm import packing
from xattn._compile.llvm.builder import Value
from xattn._compile.llvm.elementwise import SIZES
from xattn._compile.llvm.fusion import Level
from xattn._compile.llvm.instructions import Buffer, BufferLayout
from xattn._compile.llvm.job import MOST_LANES, Header
from xattn._compile.llvm.products import SPARE_LINES, Microkernel
from xattn._compile.llvm.routines import CACHE_LINE, Lines, scratch_type

Position: TypeAlias = dict[str | None, Value]  # an index for each axis of a buffer


class Keys(NamedTuple):
    start: Value
    stop: Value


@dataclass
class Cursor:
    """Where the loops over blocks and tiles stand, for the code that is being emitted."""

    count: dict[str, Value]  # the length of each axis
    block: Value  # its number in the panel
    # The panel's tile. A block's may be a part of it. Keys before the first needed are padding.
    tile: Keys
    first_needed_key: Value
    first: dict[str, Value] = field(default_factory=dict)  # the block's row, and its tile's key
    sequence: Value | None = None  # to which the panel belongs
    probes: dict[str, Value] = field(default_factory=dict)  # see `ir.Walk.bounds`

    def go_to_keys(self, keys: Keys) -> None:
        self.first[KEYS], self.count[KEYS] = keys.start, keys.stop - keys.start


class View(NamedTuple):
    """Where a buffer lies. Distances are in bytes."""

    address: Value
    pitch: Value  # between lines, or between pairs of them
    line_stride: Value  # half of that, if lines are paired
    term_size: Value  # between the terms of a factor that is split
    layout: BufferLayout
    itemsize: int

    def lines(self, term: int = 0) -> Lines:
        return Lines(self.address.at(self.term_size * term), self.pitch)

    def stride(self, axis: str | None) -> Value:
        if axis == self.layout.lane:
            return self.address.function.word(self.itemsize)
        return self.line_stride

    def at(self, index: Position) -> Value:
        lane, other, _ = self.layout
        offset = index[lane] * self.itemsize
        return self.address.at(offset + index[other] * self.stride(other) if other else offset)


class Scratch:
    def __init__(
        self,
        header: Header[Value],
        cursor: Cursor,
        buffers: Sequence[Buffer],
        microkernel: Microkernel,
    ) -> None:
        f, self.cursor, self.microkernel = cursor.block.function, cursor, microkernel
        most = {ROWS: header.block_rows, KEYS: header.tile_keys}
        most |= {DEPTH: header.depth, WIDTH: header.width}
        multiple = packing.GROUP if microkernel.on_matrix_unit else MOST_LANES
        self._room = {axis: count.round_up(multiple) for axis, count in most.items()}

        self._block_size, shared_size = f.word(CACHE_LINE), f.word(0)
        self._views: dict[Buffer, View] = {}  # with offsets for addresses
        for buffer in buffers:
            if buffer.level is Level.BLOCK:
                self._views[buffer] = self._view(buffer, self._block_size)
                self._block_size += self.size(buffer)
            else:
                self._views[buffer] = self._view(buffer, shared_size)
                shared_size += self.size(buffer)
        self._block_size = self._block_size.frozen()
        blocks = header.panel_rows.divide_up(header.block_rows) * header.panel_items
        self.memory = f.call("ptr", "malloc", shared_size + blocks * self._block_size + CACHE_LINE)
        misalignment = self.memory.cast("ptrtoint", "i64") & (CACHE_LINE - 1)
        self._shared = self.memory.at(f.word(CACHE_LINE) - misalignment).frozen()
        self._blocks = self._shared.at(shared_size).frozen()

    def _view(self, buffer: Buffer, offset: Value) -> View:
        f, layout, (lanes, vectors, _) = offset.function, buffer.layout, self.microkernel.block
        itemsize = SIZES[scratch_type(buffer.dtype)] * (2 if layout.pairs_lines else 1)
        pitch = size = self._room[layout.lane] * itemsize
        if layout.other:
            # A product reads part of each line. Unpadded, those parts share few cache sets.
            is_long = pitch > lanes * vectors * max(itemsize, 4)
            pitch += is_long.select(CACHE_LINE, f.word(0))
            size = pitch * ((self._room[layout.other] >> int(layout.pairs_lines)) + SPARE_LINES)
        # Or LLVM would spend most of its time on the sums behind each loop's addresses.
        distances = offset, pitch, pitch >> int(layout.pairs_lines), size
        offset, pitch, line_stride, size = (x.frozen() for x in distances)
        return View(offset, pitch, line_stride, size, layout, itemsize)

    def terms(self, buffer: Buffer) -> range:
        return range(self.microkernel.unit.terms if buffer.layout.paired else 1)

    def size(self, buffer: Buffer) -> Value:
        return self._views[buffer].term_size * len(self.terms(buffer))

    def block_words(self) -> Value:
        """The address of eight words that belong to the current block. Its buffers follow."""
        return self._blocks.at(self.cursor.block * self._block_size)

    def whole(self, buffer: Buffer) -> View:
        view = self._views[buffer]
        base = self.block_words() if buffer.level is Level.BLOCK else self._shared
        return view._replace(address=base.at(view.address))

    def __getitem__(self, buffer: Buffer) -> View:
        """Of a buffer for the panel's tile, the part for the current keys."""
        view = self.whole(buffer)
        if buffer.level is not Level.TILE or KEYS not in buffer.layout:
            return view
        skipped = self.cursor.first[KEYS] - self.cursor.tile.start
        return view._replace(address=view.address.at(skipped * view.stride(KEYS)))
