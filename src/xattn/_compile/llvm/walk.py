"""Emits a panel's walk over the tiles of keys: which a block skips, and which are full or edges.

A panel is a run of blocks that visit each tile in turn, and so share the work of packing it for a
matrix unit. With nothing to pack, it is one block.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from xattn._compile.ir import ROWS
from xattn._compile.llvm import packing
from xattn._compile.llvm.builder import Value, Variable
from xattn._compile.llvm.emitter import Emitter
from xattn._compile.llvm.instructions import Code, Plan, Query
from xattn._compile.llvm.job import header_field
from xattn._compile.llvm.scratch import Keys
from xattn._compile.llvm.sequences import Panel
from xattn._core.visibility import BlockBounds


class Walker:
    def __init__(self, emitter: Emitter, plan: Plan, cancelled: str) -> None:
        """``cancelled`` is the label at which a thread stops."""
        self.emitter, self.plan, self.cancelled = emitter, plan, cancelled
        self.f, self.cursor, self.header = emitter.f, emitter.cursor, emitter.job.header

    def stop_if_cancelled(self) -> None:
        flag = header_field(self.emitter.job.job, "cancelled").atomic_load()
        self.f.leave(flag.differs(0), self.cancelled)

    def go_to_panel(self, panel: Panel, items: Value) -> Keys:
        """Give the keys that its blocks reach between them, counted from the grid's start."""
        self.rows, self.grid_start = (panel.first_row, panel.end_row), panel.first_key
        self.cursor.sequence, self.items = panel.sequence, items
        start, stop = Variable(self.header.keys), Variable(self.f.word(0))
        with self._each_block():
            self.stop_if_cancelled()
            bounds = self._find_bounds()
            for n, word in enumerate(bounds):
                self.emitter.scratch.block_words().at(8 * n).store(word)
            with self.f.when(bounds.start < bounds.stop):
                start.set(start.get().min(bounds.start))
                stop.set(stop.get().max(bounds.stop))
        self.cursor.first_needed_key = start.get()
        return Keys((start.get() - self.grid_start).max(0), (stop.get() - self.grid_start).max(0))

    @contextmanager
    def _each_block(self) -> Iterator[None]:
        (first_row, end_row), size, job = self.rows, self.header.block_rows, self.emitter.job
        blocks = (end_row - first_row).max(0).divide_up(size) * self.items
        with self.f.loop(0, blocks) as block:
            job.item = (self.items > 1).select(block, 0)
            first = first_row + (block - job.item) * size
            self.cursor.block, self.cursor.first[ROWS] = block, first
            self.cursor.count[ROWS] = (end_row - first).min(size)
            yield
        self.cursor.block = job.item = self.f.word(0)

    def for_each_block(self, code: Code) -> None:
        with self._each_block():
            self.emitter.run(code)

    def _find_bounds(self) -> BlockBounds:
        header, walk = self.header, self.plan.walk
        self.emitter.run(walk.code)

        least_starts, greatest_starts = self._extremes(walk.starts)
        least_stops, greatest_stops = self._extremes(walk.stops)
        least_full_stops, _ = self._extremes(walk.full_stops)
        # Bounds come from the caller's lengths and offsets, so they are cut to the arrays here.
        start = reduce(Value.max, least_starts).max(0)
        stop = reduce(Value.min, greatest_stops).min(header.keys).max(0)
        if walk.some_see_some:
            start = self._first_visible_key(walk.some_see_some, start, stop)
            stop = self._end_of_visible_keys(walk.some_see_some, start, stop)
        full_start = reduce(Value.max, greatest_starts)
        full_stop = reduce(Value.min, least_stops + least_full_stops)
        return BlockBounds(start, stop, full_start, full_stop)

    def _extremes(self, columns: list[Query]) -> tuple[list[Value], list[Value]]:
        """The least of each column, and the greatest."""
        found = [[x.cast("sext", "i64") for x in self.emitter.ask(query)] for query in columns]
        return [least for least, _ in found], [greatest for _, greatest in found]

    def _probe(self, query: Query, start: Value, stop: Value) -> Value:
        self.cursor.probes = {"first": start, "last": stop - 1}
        (answer,) = self.emitter.ask(query)
        return answer

    # These two move an end in, past the keys that no row can see, by ever shorter steps. Long
    # steps end on the grid of tiles, where a mask of blocks has its borders.

    def _first_visible_key(self, some_see_some: Query, start: Value, stop: Value) -> Value:
        first, length = Variable(start), Variable(stop - start)
        with self.f.repeat() as found:
            step = length.get().min(stop - first.get())
            self.f.leave(step <= 0, found)
            grid = self._grid(step)
            moved = (first.get() + step) // grid * grid
            seen = self._probe(some_see_some, first.get(), moved)
            first.set(seen.select(first.get(), moved))
            length.set(self._next_step(step, seen))
        return first.get()

    def _end_of_visible_keys(self, some_see_some: Query, start: Value, stop: Value) -> Value:
        end, length = Variable(stop), Variable(stop - start)
        with self.f.repeat() as found:
            step = length.get().min(end.get() - start)
            self.f.leave(step <= 0, found)
            moved = (end.get() - step).round_up(self._grid(step))
            seen = self._probe(some_see_some, moved, end.get())
            end.set(seen.select(end.get(), moved))
            length.set(self._next_step(step, seen))
        return end.get()

    def _grid(self, step: Value) -> Value:
        return (step < self.header.tile_keys).select(1, self.header.tile_keys)

    def _next_step(self, step: Value, seen: Value) -> Value:
        """A step within a tile is tried once, so there are few more probes than tiles."""
        size = self.header.tile_keys
        half = (step > size).select((step >> 1).max(size), step >> 1)
        return (seen | (step < size)).select(half, step)

    def fold_tiles(self, reach: Keys, first: Value, last: Value, every: Value) -> None:
        """Tiles ``first``, ``first + every`` and so on below ``last``, trimmed to the reach."""
        f, size = self.f, self.header.tile_keys
        with f.loop(first, last.min(reach.stop.divide_up(size)), every) as n:
            self.stop_if_cancelled()
            start, stop = self._trimmed(Keys(n * size, ((n + 1) * size).min(reach.stop)), reach)
            tile = Keys(self.grid_start + start, self.grid_start + stop)
            self.emitter.go_to_tile(tile)
            is_seen = Variable(f.constant("i1", 0))
            with self._each_block():
                self._prefetch_share_of(n + every)
                with f.when(self.items > 1):  # each item has keys of its own
                    self.emitter.go_to_tile(tile)
                own = self._saved_bounds()
                with f.when(tile.start.max(own.start) < tile.stop.min(own.stop)):
                    self._fold_tile(own, self._trimmed(tile, Keys(own.start, own.stop)), is_seen)
            with f.when(is_seen.get()):
                self.cursor.go_to_keys(tile)
                self.emitter.run(self.plan.end_tile)

    def _saved_bounds(self) -> BlockBounds:
        """What `go_to_panel` found for the current block."""
        words, count = self.emitter.scratch.block_words(), len(BlockBounds._fields)
        return BlockBounds(*(words.at(8 * n).load("i64") for n in range(count)))

    def _prefetch_share_of(self, tile: Value) -> None:
        """Packing does too little to hide the wait for memory, so each block fetches some ahead."""
        header = self.header
        blocks = header.panel_rows // header.block_rows
        if self.emitter.scratch.microkernel.on_matrix_unit:
            with self.f.when(blocks > 1):
                share = header.tile_keys.divide_up(blocks)
                start = self.grid_start + tile * header.tile_keys + self.cursor.block * share
                self.emitter.arrays.prefetch(Keys(start, start + share))

    def _trimmed(self, tile: Keys, reach: Keys) -> Keys:
        """A matrix unit sums keys in groups, which must not move: it loses only whole ones."""
        group = packing.GROUP if self.emitter.scratch.microkernel.on_matrix_unit else 1
        start = tile.start + ((reach.start - tile.start).max(0) & -group)
        return Keys(start, (tile.start + (reach.stop - tile.start).round_up(group)).min(tile.stop))

    def _fold_tile(self, bounds: BlockBounds, keys: Keys, is_seen: Variable) -> None:
        f, emitter, walk, skip = self.f, self.emitter, self.plan.walk, self.f.label()
        self.cursor.go_to_keys(keys)
        start, stop = keys
        is_edge = (start < bounds.full_start) | (stop > bounds.full_stop)
        if walk.some_see_some and walk.all_see_all:
            f.leave(~self._probe(walk.some_see_some, start, stop), skip)
            is_edge = is_edge | ~self._probe(walk.all_see_all, start, stop)
        if walk.masked:
            some_masked, all_masked = emitter.ask(walk.masked)
            f.leave(all_masked, skip)
            is_edge = is_edge | some_masked
        with f.when(~is_edge):
            emitter.run(self.plan.full)
        with f.when(is_edge):
            if walk.all_hidden:
                f.leave(emitter.ask(walk.all_hidden)[0], skip)
            emitter.run(self.plan.edge)
        is_seen.set(f.constant("i1", 1))
        f.place(skip)
