"""Emits a kernel: the function ``work(job)``, which every thread runs until no task is left.

Tiles of keys lie on a fixed grid from a sequence's first key, and so do the chunks of tiles that
are folded apart and merged. A row therefore meets the same sums in the same order whatever the
other rows, the batch and the thread count are: a pair that it cannot see adds exactly zero.

``with f.when`` and ``with f.loop`` emit a branch and a loop. A plain ``if`` picks what to emit.
"""

from collections.abc import Iterator
from functools import reduce

from xattn._compile.ir import Program
from xattn._compile.llvm import amx, xla
from xattn._compile.llvm.builder import Function, Module, Value, Word
from xattn._compile.llvm.emitter import Emitter
from xattn._compile.llvm.job import MOST_LANES, JobReader, header_field
from xattn._compile.llvm.microkernels import microkernels
from xattn._compile.llvm.planner import plan
from xattn._compile.llvm.scratch import Keys
from xattn._compile.llvm.sequences import count_panels, find_panel
from xattn._compile.llvm.system import give_way, own_float_mode
from xattn._compile.llvm.target import Target
from xattn._compile.llvm.walk import Walker
from xattn._core.passes import Schedule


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
        self.f, self.schedule, self.target = f, program.schedule, target
        table = microkernels(target, program.dtype)
        self.plan = plan(program, table)
        self.job = JobReader(f, f.args[0], program)
        self.header = self.job.header
        self.panels = count_panels(self.job)  # of an item
        self.emitter = Emitter(self.job, self.plan, target, table.general)
        self.walker = Walker(self.emitter, self.plan, cancelled=f.label())

    def emit(self) -> None:
        f, memory = self.f, self.emitter.scratch.memory
        run_task = {Schedule.MERGE: self._merging_task, Schedule.ADD: self._adding_task}
        # A thread that gets no memory takes no task. The launcher sees if any are left undone.
        with (
            f.when(memory.differs(0)),
            own_float_mode(f, self.target),
            amx.configured(f, self.target.unit),
        ):
            self.emitter.run(self.plan.begin_thread)
            with f.repeat() as done:
                task = self._shared("next_task").atomic("add", 1)
                f.leave(task >= self.header.tasks, done)
                run_task[self.schedule](task)
                self._shared("tasks_done").atomic("add", 1)
            f.place(self.walker.cancelled)
            f.call("void", "free", memory)

    def _shared(self, name: str) -> Value:
        return header_field(self.f.args[0], name)

    def _go_to_panel(self, panel: Value, items: Word = 1) -> Keys:
        """``panel`` is its number in the item."""
        return self.walker.go_to_panel(find_panel(self.job, panel), self.f.word(items))

    def _merging_task(self, task: Value) -> None:
        """One panel, or one split of its chunks. The last split to finish merges them all."""
        f, header, plan = self.f, self.header, self.plan
        for_each_block = self.walker.for_each_block
        panel, split = task // header.splits, task % header.splits
        items, of_a_set = panel // self.panels, header.set_size.divide_up(header.panel_items)
        member = items % of_a_set * header.panel_items
        self.job.go_to(items // of_a_set, member)
        # Later rows see more keys, so they go first, and the threads end together.
        reach = self._go_to_panel(
            self.panels - 1 - panel % self.panels,
            (header.set_size - member).min(header.panel_items),
        )
        for_each_block(plan.begin_block)

        chunk_keys, is_split = header.tile_keys * header.chunk_tiles, header.splits > 1
        first, last = reach.start // chunk_keys, reach.stop.divide_up(chunk_keys)
        share = (last - first).max(0).divide_up(header.splits)
        first_slot = panel * header.keys.divide_up(chunk_keys)
        with f.loop(first + split * share, (first + (split + 1) * share).min(last)) as chunk:
            for_each_block(plan.begin_chunk)
            first_tile = (chunk * header.chunk_tiles).max(reach.start // header.tile_keys)
            self.walker.fold_tiles(reach, first_tile, (chunk + 1) * header.chunk_tiles, f.word(1))
            with f.when(is_split):
                for saved, line, size in self._chunk_lines(first_slot + chunk):
                    f.call("ptr", "memcpy", saved, line, size)
            with f.when(~is_split):
                for_each_block(plan.merge)

        done = f.label()
        with f.when(is_split):
            arrivals = self._shared("workspace").load("ptr").at(panel * 8)
            f.leave(arrivals.atomic("add", 1) + 1 < header.splits, done)
            with f.loop(first, last) as chunk:
                for saved, line, size in self._chunk_lines(first_slot + chunk):
                    f.call("ptr", "memcpy", line, saved, size)
                for_each_block(plan.merge)
        for_each_block(plan.write_sums + plan.write_rest)
        f.place(done)

    def _chunk_lines(self, slot: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the lines of a chunk's states: in the workspace, in scratch, and their bytes.

        A panel that is split has one block. The workspace holds a counter for each, and then a
        slot for each of their chunks.
        """
        f, header, count = self.f, self.header, self.emitter.cursor.count
        states = [self.emitter.scratch[x] for x in self.plan.chunk_states]
        heights = [count[x.layout.other] if x.layout.other else f.word(1) for x in states]
        size = header.block_rows.round_up(MOST_LANES) * states[0].itemsize
        counters = header.tasks // header.splits * 8
        slot_bytes = reduce(Value.__add__, heights) * size
        saved = self._shared("workspace").load("ptr").at(counters + slot * slot_bytes)
        for state, height in zip(states, heights, strict=True):
            with f.loop(0, height) as n:
                yield saved.at(n * size), state.address.at(n * state.pitch), size
            saved = saved.at(height * size)

    def _adding_task(self, task: Value) -> None:
        """Every ``splits``-th panel of a set of items, against every ``splits``-th tile.

        With two splits, the rounds are:

                         even tiles   odd tiles
            even panels    round 0     round 1
            odd panels     round 1     round 0

        The tasks of a round share no row and no key, and a round waits for the one before. So no
        two threads add to one number at once, and the order of the sums is fixed.
        """
        f, header, plan = self.f, self.header, self.plan
        for_each_block = self.walker.for_each_block
        splits, per_round = header.splits, header.item_sets * header.splits
        round_number, item_set, split = task // per_round, task % per_round // splits, task % splits
        with f.repeat() as ready:
            f.leave(self._shared("tasks_done").atomic_load() >= round_number * per_round, ready)
            self.walker.stop_if_cancelled()
            give_way(f, self.target)

        with f.loop(split, header.set_size * self.panels, splits) as panel:
            self.job.go_to(item_set, panel // self.panels)
            reach = self._go_to_panel(panel % self.panels)
            # The first tile within reach whose number leaves this task's remainder.
            nearest = reach.start // header.tile_keys
            first_tile = nearest + (split + round_number + splits - nearest % splits) % splits
            with f.when(round_number.equals(0) | (first_tile * header.tile_keys < reach.stop)):
                for_each_block(plan.begin_block)
                self.walker.fold_tiles(reach, first_tile, header.keys, splits)
                for_each_block(plan.write_sums)
                with f.when(round_number.equals(0)):
                    for_each_block(plan.write_rest)
