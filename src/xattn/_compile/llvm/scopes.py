"""The planner's memory: which values lie in which buffers, at the point that it has reached."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from xattn._compile.ir import Node
from xattn._compile.llvm.fusion import Level, level_of
from xattn._compile.llvm.instructions import Buffer, BufferLayout, Code, Once

States: TypeAlias = dict[Node, Buffer]  # where each state lies


class Scope(NamedTuple):
    """A stretch of code. The first map of each chain is its own, and the last is the block's."""

    code: Code
    level: Level
    stored: ChainMap[Node, dict[BufferLayout, Buffer]]
    packed: ChainMap[tuple[Node, BufferLayout], Buffer]  # factors, which no loop can read back
    pending: list[Node]  # what the current step has yet to compute


class Scopes:
    def __init__(self, *, shares_tiles: bool) -> None:
        """If it ``shares_tiles``, what depends only on the keys is computed once for a panel."""
        self.shares_tiles, self.shared_values = shares_tiles, 0
        self.buffers: list[Buffer] = []
        self.block = self.current = Scope([], Level.BLOCK, ChainMap(), ChainMap(), [])

    def new(self, dtype: str, layout: BufferLayout, level: Level | None = None) -> Buffer:
        self.buffers.append(Buffer(dtype, layout, level or self.current.level))
        return self.buffers[-1]

    def find(self, node: Node, layout: BufferLayout) -> Buffer | None:
        if layout.paired:
            return self.current.packed.get((node, layout))
        return self.current.stored.get(node, {}).get(layout)

    def remember(self, node: Node, buffer: Buffer) -> None:
        stored, packed = self.current.stored, self.current.packed
        if buffer.layout.paired:
            packed[node, buffer.layout] = buffer
        else:
            stored[node] = stored.get(node, {}) | {buffer.layout: buffer}

    def take_block_code(self) -> Code:
        code = self.block.code.copy()
        self.block.code.clear()
        return code

    @contextmanager
    def branch(self, states: States | None = None) -> Iterator[Code]:
        """Give the code of a branch. What is computed inside is forgotten outside."""
        outer = self.current
        stored = outer.stored.new_child({x: {b.layout: b} for x, b in (states or {}).items()})
        self.current = Scope([], Level.STEP, stored, outer.packed.new_child(), outer.pending.copy())
        yield self.current.code
        self.current = outer

    @contextmanager
    def where_it_belongs(self, node: Node) -> Iterator[None]:
        """Move to the code that runs no more often than ``node`` changes."""
        here, level = self.current, level_of(node)
        if level is Level.BLOCK:
            self.current = self.block
        elif level is Level.TILE and here.level is Level.STEP and self.shares_tiles:
            self.current = here._replace(code=[], level=Level.TILE, pending=[])
            here.code.append(Once(self.shared_values, self.current.code))
            self.shared_values += 1
        yield
        self.current = here
