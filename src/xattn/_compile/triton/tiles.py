"""Tile sizes. They are chosen by what compiles within a card's registers and shared memory.

None has been timed.
"""

from enum import IntEnum
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from xattn._compile.ir import KEYS, ROWS, Node, Program, Step, inputs_of
from xattn._core.array import ceil_div
from xattn._core.passes import Schedule

# A forward pass merges, or splits its keys when it decodes. A backward pass adds.
Loop: TypeAlias = Literal["merge", "split", "add by rows", "add by keys"]


class Config(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # how many tiles of the inner loop are in shared memory at once
    # How much of a head a product takes at once. A warp, or in float32 a thread, holds whole rows
    # of a factor in its registers.
    part: int = 256
    registers: int | None = None  # for each thread; None leaves the choice to the assembler

    def options(self) -> dict[str, int | None]:
        # A product that is fused into a subtraction does not cancel its own rounded value, and
        # with large numbers the difference overflows an exponential.
        launch = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return launch | {"enable_fp_fusion": False}


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    cache_bytes: int  # L2


# A call with no more rows than this for each key head cannot fill a card, so its keys are split.
FEW_ROWS = 64
_PROGRAMS_EACH = 2  # that keep a processor busy


def padded(size: int) -> int:
    """A tile's side along a head: a power of two, and at least what a product needs."""
    return max(_SMALLEST, 1 << (size - 1).bit_length())


# For heads of up to 64, 128 and 256.
_HOPPER = {
    "merge": [Config(128, 64, 8, 3), Config(128, 64, 8, 3), Config(128, 32, 8, 2)],
    "split": [Config(16, 64, 4, 3), Config(16, 64, 4, 3), Config(16, 32, 4, 3)],
    "add by rows": [Config(128, 64, 8, 3), Config(128, 64, 8, 2), Config(32, 32, 8, 2)],
    "add by keys": [
        Config(64, 128, 8, 2),
        Config(32, 128, 8, 3, registers=255),  # the assembler's own choice spills in a loop
        Config(32, 32, 8, 2),
    ],
}
# These fit the 99 KiB of shared memory that every card since Ampere has.
_OTHERS = {
    "merge": [Config(128, 64, 8, 3), Config(128, 32, 8, 3), Config(32, 32, 8, 2)],
    "split": [Config(16, 64, 4, 3), Config(16, 64, 4, 2), Config(16, 32, 4, 2)],
    "add by rows": [Config(128, 32, 8, 3), Config(128, 32, 8, 2), Config(32, 32, 8, 2)],
    "add by keys": [Config(32, 128, 8, 2), Config(32, 64, 8, 2), Config(32, 32, 8, 2)],
}
# Products in float32 use no tensor cores.
_FLOAT32 = {
    "merge": [Config(64, 32, 8, 2), Config(64, 32, 8, 2), Config(32, 16, 8, 2)],
    "split": [Config(16, 32, 4, 2), Config(16, 32, 8, 2), Config(16, 16, 8, 2)],
    "add by rows": [Config(32, 32, 8, 2), Config(32, 32, 8, 2), Config(32, 32, 8, 2)],
    "add by keys": [Config(16, 16, 8, 1), Config(16, 16, 8, 1), Config(16, 16, 8, 1)],
}
# With `precision="high"` a factor is in shared memory as it was loaded, and again as two bfloat16s.
SPLIT = "2 x bfloat16"
_SPLIT_OTHERS = {
    "merge": [Config(128, 32, 8, 2), Config(128, 16, 8, 2), Config(32, 16, 8, 1)],
    "split": [Config(16, 64, 4, 2), Config(16, 32, 4, 2), Config(16, 16, 8, 2)],
    "add by rows": [Config(128, 16, 8, 2), Config(32, 32, 8, 2), Config(32, 32, 8, 1, part=64)],
    "add by keys": [Config(16, 128, 8, 2), Config(16, 32, 8, 2), Config(16, 32, 8, 1, part=64)],
}
_SPLIT_HOPPER = _SPLIT_OTHERS | {
    "merge": [Config(128, 64, 8, 2), Config(128, 32, 8, 2), Config(32, 16, 8, 1)],
    "add by rows": [Config(128, 32, 8, 2), Config(128, 16, 8, 1), Config(32, 32, 8, 1, part=64)],
    "add by keys": [Config(32, 128, 8, 2), Config(16, 32, 8, 2), Config(16, 32, 8, 1, part=64)],
}
_SMALLEST = 16
_PLAIN_STEPS = 9  # the elementwise steps for each pair that fit beside a backward pass's sums


class Work(IntEnum):
    """What a kernel does for each pair. The more it does, the smaller a tile its registers hold."""

    PLAIN = 0
    MORE = 1  # a longer formula, or a rule that is no interval
    MEMORY = 2  # it reads or writes a number
    LOOKUP = 3  # it reads at a place that depends on the score, so it cannot load ahead


@cache
def work_for_each_pair(program: Program, has_arrays_of_pairs: bool) -> Work:
    full, edge = map(_pairs_of, (program.full, program.edge))
    gathers = [x for x in edge if x.op == "gather"]
    if any(x.op == "matmul" for x in inputs_of(gathers)):
        return Work.LOOKUP
    if has_arrays_of_pairs or gathers:
        return Work.MEMORY
    steps = sum(x.is_elementwise for x in full)
    is_long = program.schedule is Schedule.ADD and steps > _PLAIN_STEPS
    return Work.MORE if is_long or program.walk.hidden or program.walk.masked else Work.PLAIN


def _pairs_of(step: Step) -> list[Node]:
    """The step's values that have a number for each pair."""
    found = inputs_of([*step.updates, *(write.value for write in step.writes)])
    return [node for node in found if node.axes == (ROWS, KEYS)]


def choose_config(loop: Loop, capability: int, dtype: str, head_size: int, work: Work) -> Config:
    is_hopper, is_wide, is_by_keys = capability == 90, head_size > 128, loop == "add by keys"
    if dtype == SPLIT:
        return _split_config(loop, is_hopper, head_size, work)
    table = _FLOAT32 if dtype == "float32" else _HOPPER if is_hopper else _OTHERS
    config = table[loop][_column(head_size)]
    # The side that the loop moves along shrinks first, since the other decides what is read twice.
    outer, inner = (config.keys, config.rows) if is_by_keys else (config.rows, config.keys)
    inner = max(inner >> work, _SMALLEST)
    if work and dtype == "float32":
        outer = min(outer, 32)
    if work >= Work.MEMORY:
        outer = min(outer, 64 if is_hopper and not is_wide else 32)
        config = config._replace(stages=min(config.stages, 1 if work == Work.LOOKUP else 2))
    elif work == Work.MORE and is_by_keys and not is_hopper:
        outer = max(outer // 2, min(outer, 32))
    if work == Work.LOOKUP and is_by_keys and is_wide:
        outer = _SMALLEST
    if dtype == "float32":  # left to itself, the assembler spills to fit two programs at once
        config = config._replace(part=32, registers=255)
    elif loop == "merge" and outer == 64:
        config = config._replace(warps=4)  # each takes 16 rows, so more would repeat the scores
    elif work and is_wide and loop in ("add by rows", "add by keys"):
        config = config._replace(part=64)
    rows, keys = (inner, outer) if is_by_keys else (outer, inner)
    return config._replace(rows=rows, keys=keys)


def _column(head_size: int) -> int:
    return 2 if head_size > 128 else 1 if head_size > 64 else 0


def _split_config(loop: Loop, is_hopper: bool, head_size: int, work: Work) -> Config:
    """The terms of the factors leave few registers, so more work soon needs the smallest tiles."""
    table = _SPLIT_HOPPER if is_hopper else _SPLIT_OTHERS
    config = table[loop][_column(head_size)]._replace(registers=255)
    if work == Work.PLAIN:
        return config
    if work == Work.MORE and loop in ("merge", "split"):
        return config._replace(keys=max(config.keys // 2, _SMALLEST))
    rows, keys = (_SMALLEST, 32) if loop == "add by keys" else (min(config.rows, 32), _SMALLEST)
    return config._replace(rows=rows, keys=keys, warps=8, stages=1, part=64)


def items_in_band(card: Card, items: int, item_bytes: int) -> int:
    """Items that run together should keep their keys and values in the cache. Bands are even."""
    most = max(card.cache_bytes // 2 // max(item_bytes, 1), 1)
    return ceil_div(items, ceil_div(items, most)) if items else 1


def fills(card: Card, programs: int) -> bool:
    return programs >= _PROGRAMS_EACH * card.processors


def count_splits(card: Card, blocks: int, key_tiles: int) -> int:
    """Enough to fill the card, while each program still has a few tiles."""
    return max(1, min(ceil_div(_PROGRAMS_EACH * card.processors, blocks), key_tiles // 4, 64))
