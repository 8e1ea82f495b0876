"""Emits a kernel: the function ``work(job)``, which every thread runs until no task is left.

Tiles of keys lie on a fixed grid from key 0, and so do the stretches that are folded apart and
merged. A row therefore meets the same sums in the same order whatever the other rows, the batch
and the thread count are: a pair that it cannot see adds exactly zero.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from xattn._compile.ir import KEYS, ROWS, Merge, Node, Program
from xattn._compile.llvm import xla
from xattn._compile.llvm.builder import Function, Module, Value, Variable
from xattn._compile.llvm.job import MOST_LANES, JobReader, header_field
from xattn._compile.llvm.reductions import reduce_all
from xattn._compile.llvm.scratch import Buffer, Scratch
from xattn._compile.llvm.system import give_way, own_float_mode
from xattn._compile.llvm.target import Target
from xattn._compile.llvm.tiles import Tiles

Homes = dict[Node, Buffer]


class _Reach(NamedTuple):
    """Some row of the block sees keys in ``[start, stop)``, and all see ``[low, high)``."""

    start: Value
    stop: Value
    low: Value
    high: Value


def generate(program: Program, target: Target) -> str:
    """LLVM assembly that exports ``work``, and ``xla_handler``, by which JAX calls it."""
    module = Module()
    f = module.function("void", "work", ["ptr"], exported=True)
    _Kernel(f, program, target).emit()
    f.finish()
    xla.emit_handler(module, program, target)
    return module.text()


class _Kernel:
    def __init__(self, f: Function, program: Program, target: Target) -> None:
        self.f, self.program, self.target = f, program, target
        self.job = JobReader(f, f.args[0], program)
        self.header = header = self.job.header
        self.rows = header.queries * header.groups
        self.blocks = self.rows.divide_up(header.block_rows)
        self.scratch = Scratch(f, self.job, target, program.dtype)
        self.tiles = Tiles(self.scratch, target, program.dtype, decodes=program.merge is not None)
        self.stopped = f.label()

    def emit(self) -> None:
        f, merge = self.f, self.program.merge
        # A thread that gets no memory takes no task. The launcher sees if any are left undone.
        with f.when(self.scratch.memory.differs(0)), own_float_mode(f, self.target):
            with f.repeat() as done:
                task = self._shared("next_task").atomic("add", 1)
                f.leave(task >= self.header.tasks, done)
                if merge is None:
                    self._adding_task(task)
                else:
                    self._merging_task(task, merge)
                self._shared("tasks_done").atomic("add", 1)
            f.place(self.stopped)
            f.call("void", "free", self.scratch.memory)

    def _shared(self, name: str) -> Value:
        return header_field(self.f.args[0], name)

    def _stop_if_cancelled(self) -> None:
        self.f.leave(self._shared("cancelled").atomic_load().differs(0), self.stopped)

    def _new_homes(self, states: tuple[Node, ...]) -> Homes:
        return {x: self.scratch.new(x.dtype, x.axes, ROWS) for x in states}

    def _merging_task(self, task: Value, merge: Merge) -> None:
        """One block, or its share of the block's stretches. The last to finish merges them all."""
        f, header, program, tiles = self.f, self.header, self.program, self.tiles
        unit, share, is_split = task // header.splits, task % header.splits, header.splits > 1
        self.job.go_to(unit // self.blocks, f.word(0))
        # Later rows see more keys, so they go first, and the threads end together.
        reach = self._begin_block(self.blocks - 1 - unit % self.blocks)
        tiles.before_loop = f.section()
        total, part = self._new_homes(program.states), self._new_homes(program.states)
        both = total | dict(zip(merge.others, part.values(), strict=True))

        stretch_keys = header.tile_keys * header.chunk_tiles
        first, last = reach.start // stretch_keys, reach.stop.divide_up(stretch_keys)
        each = (last - first).max(0).divide_up(header.splits)
        units = header.tasks // header.splits
        first_slot = unit * header.keys.divide_up(stretch_keys)

        tiles.step(program.initial, program.states, total)
        with f.loop(first + share * each, (first + (share + 1) * each).min(last)) as stretch:
            tiles.step(program.initial, program.states, part)
            start = (stretch * header.chunk_tiles).max(reach.start // header.tile_keys)
            self._walk(reach, start, (stretch + 1) * header.chunk_tiles, f.word(1), part)
            with f.when(is_split):
                self._exchange(part, units, first_slot + stretch, save=True)
            with f.when(~is_split):
                tiles.step(merge.step, program.states, both)

        done = f.label()
        with f.when(is_split):
            arrivals = self._shared("workspace").load("ptr").at(unit * 8)
            f.leave(arrivals.atomic("add", 1) + 1 < header.splits, done)
            with f.loop(first, last) as stretch:
                self._exchange(part, units, first_slot + stretch, save=False)
                tiles.step(merge.step, program.states, both)
        with tiles.scope(total):
            for write in program.writes:
                tiles.write(write)
        f.place(done)

    def _exchange(self, homes: Homes, units: Value, slot: Value, *, save: bool) -> None:
        """Copy states to or from the workspace, which holds a counter a block, and then slots."""
        f, count = self.f, self.scratch.count
        lines = [count[home.other] if home.other else f.word(1) for home in homes.values()]
        line_bytes = (
            self.header.block_rows.round_up(MOST_LANES) * next(iter(homes.values())).itemsize
        )
        address = self._shared("workspace").load("ptr")
        address = address.at(units * 8 + slot * reduce(Value.__add__, lines) * line_bytes)
        for home, height in zip(homes.values(), lines, strict=True):
            with f.loop(0, height) as n:
                ends = address.at(n * line_bytes), home.address.at(n * home.pitch)
                f.call("ptr", "memcpy", *(ends if save else ends[::-1]), line_bytes)
            address = address.at(height * line_bytes)

    def _adding_task(self, task: Value) -> None:
        """Every ``splits``-th block of a team, against every ``splits``-th tile.

        The tasks of one round share no row and no key, and a round waits for the one before. So
        no two threads add to one number at once, and the order of the sums is fixed.
        """
        f, header, program, tiles = self.f, self.header, self.program, self.tiles
        per_round = header.item_sets * header.splits
        round_number, team, share = (
            task // per_round,
            task % per_round // header.splits,
            task % header.splits,
        )
        with f.repeat() as ready:
            f.leave(self._shared("tasks_done").atomic_load() >= round_number * per_round, ready)
            self._stop_if_cancelled()
            give_way(f, self.target)

        with f.loop(share, header.set_size * self.blocks, header.splits) as unit:
            self.job.go_to(team, unit // self.blocks)
            reach, done = self._begin_block(unit % self.blocks), f.label()
            start = reach.start // header.tile_keys
            start = (
                start
                + (share + round_number + header.splits - start % header.splits) % header.splits
            )
            f.leave((round_number > 0) & (start * header.tile_keys >= reach.stop), done)
            tiles.before_loop, sums = f.section(), self._new_homes(program.states)
            tiles.step(program.initial, program.states, sums)
            self._walk(reach, start, header.keys, header.splits, sums)
            for write in program.writes:
                # What does not come from the tiles is added in the first round only.
                with f.when(round_number.equals(0) | int(write.value.varies)), tiles.scope(sums):
                    tiles.write(write)
            f.place(done)

    def _begin_block(self, block: Value) -> _Reach:
        header, walk = self.header, self.program.walk
        self._stop_if_cancelled()
        first = self.scratch.first[ROWS] = block * header.block_rows
        self.scratch.count[ROWS] = (self.rows - first).min(header.block_rows)

        def extremes(columns: tuple[Node, ...]) -> Iterator[list[Value]]:
            found = [reduce_all(self.tiles, x, "least", "greatest") for x in columns]
            return ([pair[n].cast("sext", "i64") for pair in found] for n in (0, 1))

        (starts, lows), (highs, stops) = extremes(walk.starts), extremes(walk.stops)
        highs += next(extremes(walk.full_stops))
        # Bounds come from the caller's lengths and offsets, so they are cut to the arrays here.
        start = reduce(Value.max, starts).max(0)
        stop = reduce(Value.min, stops).min(header.keys).max(0)
        if walk.bounds is not None:
            start = self._trim(start, stop, forwards=True)
            stop = self._trim(start, stop, forwards=False)
        return _Reach(start, stop, reduce(Value.max, lows), reduce(Value.min, highs))

    def _probe(self, start: Value, stop: Value, *, every: bool) -> Value:
        """Whether all rows surely see all of these keys; or else, whether some may see some."""
        assert self.program.walk.bounds
        surely, possibly = self.program.walk.bounds
        self.tiles.probes = {"first": start, "last": stop - 1}
        with self.tiles.scope():
            return reduce_all(self.tiles, *((surely, "all") if every else (possibly, "any")))[0]

    def _trim(self, start: Value, stop: Value, *, forwards: bool) -> Value:
        """Move one end in, past the keys that no row can see, by ever shorter steps.

        Long steps end on the grid of tiles, where a mask of blocks has its borders. Steps within
        a tile are tried once each, so there are few more probes than tiles, whatever the mask.
        """
        f, size = self.f, self.header.tile_keys
        ends, length = (Variable(start), Variable(stop)), Variable(stop - start)
        with f.repeat() as done:
            low, high = (end.get() for end in ends)
            step = length.get().min(high - low)
            f.leave(step <= 0, done)
            grid = (step < size).select(1, size)
            moved = (low + step) // grid * grid if forwards else (high - step).round_up(grid)
            seen = self._probe(*((low, moved) if forwards else (moved, high)), every=False)
            ends[not forwards].set(seen.select(low if forwards else high, moved))
            half = (step > size).select((step >> 1).max(size), step >> 1)
            length.set((seen | (step < size)).select(half, step))
        return ends[not forwards].get()

    def _walk(self, reach: _Reach, first: Value, last: Value, every: Value, homes: Homes) -> None:
        """Fold tiles ``first``, ``first + every`` and so on below ``last`` into the states."""
        f, program, tiles, size = self.f, self.program, self.tiles, self.header.tile_keys
        with self._each_tile(reach, first, last.min(reach.stop.divide_up(size)), every) as done:
            start = self.scratch.first[KEYS]
            stop = start + self.scratch.count[KEYS]
            edge = (start < reach.low) | (stop > reach.high)
            if program.walk.bounds is not None:
                f.leave(~self._probe(start, stop, every=False), done)
                edge = edge | ~self._probe(start, stop, every=True)
            if program.walk.masked is not None:
                some, all_hidden = reduce_all(tiles, program.walk.masked, "any", "all")
                f.leave(all_hidden, done)
                edge = edge | some
            with f.when(~edge):
                tiles.step(program.full, program.states, homes)
            with f.when(edge), tiles.scope():
                if program.walk.hidden is not None:
                    tiles.buffer(program.walk.hidden)  # the step reads it again
                    f.leave(reduce_all(tiles, program.walk.hidden, "all")[0], done)
                tiles.step(program.edge, program.states, homes)

    @contextmanager
    def _each_tile(self, reach: _Reach, first: Value, last: Value, every: Value) -> Iterator[str]:
        """Each is trimmed to the block's reach. It gives the label at which a tile is done."""
        f, size, done = self.f, self.header.tile_keys, self.f.label()
        with f.loop(first, last, every) as n, self.tiles.scope():
            self._stop_if_cancelled()
            start = self.scratch.first[KEYS] = (n * size).max(reach.start)
            count = self.scratch.count[KEYS] = ((n + 1) * size).min(reach.stop) - start
            f.leave(count <= 0, done)
            yield done
            f.place(done)
