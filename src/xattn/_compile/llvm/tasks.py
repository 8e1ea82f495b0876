"""Cuts a call into tiles, and into tasks for its threads."""

from functools import cache
from math import prod
from typing import NamedTuple

from xattn._compile.ir import KEYS, Program, inputs_of
from xattn._compile.llvm.elementwise import SIZES, STORED_AS
from xattn._compile.llvm.job import MOST_LANES, Header
from xattn._compile.llvm.target import Unit
from xattn._core.array import ceil_div
from xattn._core.call import Geometry, Spec
from xattn._core.passes import Schedule


class Tiling(NamedTuple):
    """``keys`` and ``chunk_tiles`` order a row's sums, so they must not depend on the call."""

    rows: int
    keys: int
    chunk_tiles: int  # the tiles that are folded before a merge
    panel_blocks: int = 1  # the most that share each tile


def choose_tiling(unit: Unit, schedule: Schedule) -> Tiling:
    """Packing a tile takes hundreds of rows to pay for, while the scores must stay in the L1 cache.

    AMX loads and stores its sums for each product, so those over rows need long blocks.
    """
    if unit.name == "vector":
        return Tiling(rows=64, keys=128, chunk_tiles=8)
    adds = schedule is Schedule.ADD
    rows = (128 if adds else 32) if unit.name == "amx" else 64
    keys, chunk_tiles = (64, 16) if adds else (128, 8)
    return Tiling(rows, keys, chunk_tiles, panel_blocks=512 // rows)


_MOST_WORKSPACE = 2**24  # bytes
_TASKS_PER_THREAD = 4  # with this many, uneven tasks still keep the threads busy
_MOST_ITEMS = 16  # in a panel
_MOST_TOKEN_BYTES = 2048  # of k, for a panel of heads: two tiles of k and v must fit the L2 cache
# What these cost for one score, in the multiply-adds of a product. Other operations cost 1.
_COSTS = dict.fromkeys(("exp", "log", "tanh", "divide", "sqrt"), 16)
_COSTS |= dict.fromkeys(("gather", "sin", "cos", "floor_divide", "fmod"), 64)


class _Division(NamedTuple):
    """The fields of the `Header` that depend on the schedule."""

    tasks: int
    splits: int
    item_sets: int
    shared_axes: int = 0
    workspace_bytes: int = 0
    panel_items: int = 1
    item_axis: int = 0


class Tasks:
    """The sizes of a call, and how its work is divided."""

    def __init__(
        self,
        program: Program,
        spec: Spec,
        capacity: int,
        arrays: dict[str, Geometry],
        tiling: Tiling,
    ) -> None:
        shapes = {name: shape for name, (shape, _) in arrays.items()}
        self.tiling, self.arrays = tiling, arrays
        self.program, self.shapes = program, shapes
        *self.leading, self.groups, self.queries, self.depth = shapes["q"]
        self.keys, self.width = capacity, shapes["v"][-1]
        if "block_table" in shapes and spec.length is not None:
            self.keys = min(capacity, spec.length)
        self.items, self.rows = prod(self.leading), self.groups * self.queries
        self.sequences = shapes["cu_seqlens"][-1] - 1 if program.sequences() else 1
        self.block_rows = max(1, min(self.tiling.rows, self.rows))
        if self.queries <= self.sequences:  # a step of decoding, which wants little scratch memory
            self.block_rows = min(self.block_rows, max(self.groups, MOST_LANES))
        self.blocks = ceil_div(self.rows, self.block_rows)
        # The most keys that a block visits
        self.reach = self.keys if spec.length is None else min(self.keys, spec.length)
        if spec.left is not None and spec.right is not None:
            self.reach = min(self.reach, spec.left + spec.right + self.block_rows)

    def divide(self, threads: int, grain: int) -> tuple[Header[int], int]:
        """The header, and the cost in multiply-adds."""
        adds = self.program.schedule is Schedule.ADD
        # Roughly: no block is cheaper than 8 rows, and a row's set-up costs 8 keys.
        blocks = self.sequences if "block_table" in self.shapes else 1  # that visit all of `reach`
        scores = self.items * max(self.rows, 8 * blocks) * (self.reach + 8)
        cost = scores * ((self.depth + self.width) * (3 if adds else 1) + _score_cost(self.program))
        threads = max(1, min(threads, cost // grain))
        panel_blocks = self._panel_blocks(threads)
        # See `sequences.count_panels`.
        panels = ceil_div(self.blocks, panel_blocks) + self.sequences - 1 if self.rows else 0
        division = self._to_add(panels, threads) if adds else self._to_merge(panels, threads)
        header = Header(
            **division._asdict(),
            threads=max(1, min(threads, division.tasks)),
            rank=len(self.leading) + 3,
            set_size=self.items // (division.item_sets or 1),
            block_rows=self.block_rows,
            panel_rows=self.block_rows * panel_blocks,
            tile_keys=self.tiling.keys,
            chunk_tiles=self.tiling.chunk_tiles,
            groups=self.groups,
            queries=self.queries,
            keys=self.keys,
            depth=self.depth,
            width=self.width,
            next_task=0,
            tasks_done=0,
            cancelled=0,
            workspace=0,
        )
        return header, cost

    def _panel_blocks(self, threads: int) -> int:
        """As many as leave every thread its tasks. So a panel whose keys are split has one."""
        least_panels = 1 if threads == 1 else ceil_div(_TASKS_PER_THREAD * threads, self.items or 1)
        return max(1, min(self.tiling.panel_blocks, self.blocks // least_panels))

    def _to_merge(self, panels: int, threads: int) -> _Division:
        """A task for each panel. Where they are few, several tasks share a panel's keys."""
        if together := self._items_together(panels, threads):
            return together
        program, panels = self.program, self.items * panels
        chunk_keys = self.tiling.keys * self.tiling.chunk_tiles
        splits = _splits(panels, threads, most=ceil_div(self.reach, chunk_keys))
        column_bytes = _round_up(self.block_rows, MOST_LANES) * SIZES[STORED_AS[program.dtype]]
        columns = sum(self.width if len(x.axes) == 2 else 1 for x in program.states)
        # For each panel: a counter, and the states of every chunk.
        workspace = panels * (8 + ceil_div(self.keys, chunk_keys) * columns * column_bytes)
        if splits == 1 or workspace > _MOST_WORKSPACE:
            return _Division(panels, 1, self.items)
        return _Division(panels * splits, splits, self.items, workspace_bytes=workspace)

    def _items_together(self, panels: int, threads: int) -> _Division | None:
        """A step of decoding waits for memory, so items whose keys lie together share a task.

        Those are the items that k and v are broadcast to, or else the heads of each token.
        """
        is_step = self.queries <= self.sequences or self.rows <= MOST_LANES
        axis = self._axis_within_keys() if is_step and self.items else None
        has_one_block = panels == self.blocks + self.sequences - 1
        if axis is None or self.reach < self.tiling.keys or not has_one_block:
            return None
        size, sets = self.leading[axis], self.items // self.leading[axis]
        # One sequence's tasks are alike. Those of several may differ, so a thread needs more.
        least = threads if threads == 1 or sets * panels == 1 else _TASKS_PER_THREAD * threads
        parts = _round_up(ceil_div(size, _MOST_ITEMS), ceil_div(least, sets * self.sequences))
        items = ceil_div(size, parts)
        tasks = sets * ceil_div(size, items) * panels
        division = _Division(tasks, 1, sets, 1 << axis, panel_items=items, item_axis=axis)
        return division if items > 1 else None

    def _axis_within_keys(self) -> int | None:
        def step(name: str, axis: int) -> int:
            shape, strides = self.arrays.get(name, ((1,) * (axis + 1), ()))
            return abs(strides[axis]) if shape[axis] != 1 else 0

        for axis, size in enumerate(self.leading):
            # A panel's items must agree on where their sequences lie.
            shared = all(step(name, axis) == 0 for name in ("k", "v", "cu_seqlens", "origin"))
            if size > 1 and shared:
                return axis
        heads, k = len(self.leading) - 1, self.program.ref("k")
        assert k
        fits = self.leading[heads] * self.depth * SIZES[STORED_AS[k.dtype]] <= _MOST_TOKEN_BYTES
        return heads if fits and 0 < step("k", heads) < step("k", heads + 2) else None

    def _to_add(self, panels: int, threads: int) -> _Division:
        """Items that add to the same numbers are one set. A set is split by rows and by keys."""
        writes = *self.program.full.writes, *self.program.writes
        shapes = [self.shapes[x.ref.name] for x in writes if x.places is None]
        shared_axes, sets = 0, self.items
        for axis, size in enumerate(self.leading):
            if any(shape[axis] != size for shape in shapes):
                shared_axes |= 1 << axis
                sets //= size or 1
        panels_of_a_set = self.items // (sets or 1) * panels
        splits = _splits(sets, threads, most=min(panels_of_a_set, self.reach // self.tiling.keys))
        return _Division(sets * splits * splits if self.items else 0, splits, sets, shared_axes)


def _round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def _splits(units: int, threads: int, most: int) -> int:
    """Into how few parts to cut each unit of work, so that every thread has its share."""
    splits = 1
    while (
        units * splits % threads and units * splits < _TASKS_PER_THREAD * threads and splits < most
    ):
        splits += 1
    return splits


@cache
def _score_cost(program: Program) -> int:
    """What a score costs beside its products. A `score_mod` can make that most of the work."""
    step = program.edge if program.walk.bounds else program.full
    nodes = inputs_of([*step.updates, *[x.value for x in step.writes]])
    return sum(_COSTS.get(x.op, 1) for x in nodes if KEYS in x.axes and x.is_elementwise)
