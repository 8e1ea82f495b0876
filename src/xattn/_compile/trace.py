"""Runs a pass of the core on traced arrays, and keeps what it did as a `Program`."""

import operator
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from xattn._compile.ir import Graph, Merge, Node, Program, Ref, Step, Walk, Write
from xattn._compile.tracer import Namespace, Tile
from xattn._core import visibility
from xattn._core.array import Arrays, Shapes
from xattn._core.call import ARRAYS, POOLS, Call, Spec
from xattn._core.fields import BY_SEQUENCE, HEADS, KEYS, ROWS, TABLE, Axes
from xattn._core.ops import Block, Box, FoldBody, Join, KeyStep, MapBody, Ops, Span
from xattn._core.passes import Pass, field_of

# What stands for an `Array` here: a `Ref` for one in memory, and a `Tile` for one that is computed.
RefOrTile: TypeAlias = Any

# What `visibility.segment_intervals` gives, which a kernel takes beside the ids.
SEGMENT_BOUNDS = ("segment_start", "segment_stop", "segment_unbroken_stop")


class Signature(NamedTuple):
    """All that a program depends on. Sizes, strides and numbers are not part of it."""

    pass_: Pass
    dtype: str  # the working precision
    inputs: tuple[tuple[str, str], ...]  # the name and dtype of each array, q first
    outputs: tuple[tuple[str, str], ...]
    absent: tuple[str, ...]  # the fields of `Spec` that are None
    score_mod: str | None = None
    mask_mod: str | None = None
    packed: bool = False  # see `Call.is_packed`
    operand_dtype: str | None = None  # of the factors of a product, if not the working precision
    padded: bool = False  # a tile may pass the parameters "queries" and "keys", where arrays end
    precision: str = "highest"  # see `Spec.precision`


def trace(signature: Signature) -> Program:
    pass_, arrays = signature.pass_, signature.inputs + signature.outputs
    pools = POOLS if "block_table" in dict(arrays) else ()
    refs = {name: Ref(name, dtype, _axes(name, signature), name in pools) for name, dtype in arrays}
    ops = _TracedOps(signature, refs)
    pass_.run(ops.call, {name: ops.refs[name] for name in pass_.inputs if name in refs}, ops)
    return Program(
        dtype=signature.dtype,
        schedule=pass_.schedule,
        refs=tuple(refs.values()),
        parameters=tuple(ops.parameters.values()),
        writes=tuple(ops.writes),
        **ops.loop._asdict(),
    )


def _axes(name: str, signature: Signature) -> Axes:
    """The axes along which an array varies within one block and tile."""
    column = ROWS, None
    if name in SEGMENT_BOUNDS:
        return column
    field = field_of(name)
    if field.axes[1] == TABLE:
        return None, None  # it is gathered from, and has no tile
    if field.axes[0] == HEADS:
        return column  # a block's rows may belong to several heads of a group
    if field.axes == (None, None):
        # The gradient of a number that many rows share is a column, to be summed afterwards.
        is_by_row = signature.packed and BY_SEQUENCE in field.roles
        return column if is_by_row or name in signature.pass_.outputs else field.axes
    return field.axes


class _KeyLoop(NamedTuple):
    """The fields of a `Program` that `Ops.fold_keys` decides."""

    walk: Walk
    states: tuple[Node, ...]
    initial: Step
    full: Step
    edge: Step
    merge: Merge | None


def _is_integer(name: str) -> bool:
    """Whether `Spec.number` gives an int for this name."""
    if name in Spec._fields:
        return Spec.__annotations__[name] in (int, int | None)
    if "." in name:
        return name.startswith("sizes.")
    return isinstance(Spec().number(name), int)


class _TracedSpec:
    """Each number that the core reads from a `Spec` becomes a parameter of that name."""

    def __init__(self, ops: "_TracedOps", signature: Signature) -> None:
        self._ops, self._absent = ops, signature.absent
        self.score_mod, self.mask_mod = signature.score_mod, signature.mask_mod

    def number(self, name: str) -> Tile:
        return self._ops.parameter(name, "int32" if _is_integer(name) else self._ops.dtype)

    def __getattr__(self, name: str) -> Tile | None:
        return None if name in self._absent else self.number(name)


class _TracedOps(Ops):
    """There is one block and one tile, wherever the loops put them, so no box is read."""

    differentiable = False
    loop: _KeyLoop  # `fold_keys` sets it

    def __init__(self, signature: Signature, refs: dict[str, RefOrTile]) -> None:
        super().__init__(Namespace(Graph(signature.dtype)), signature.dtype, None)
        spec: Any = _TracedSpec(self, signature)
        arrays: list[RefOrTile] = [refs.get(name) for name in ARRAYS]
        self.call, self.refs = Call(spec, *arrays), refs
        self.parameters: dict[str, Node] = {}
        self.writes: list[Write] = []
        self.operand_dtype = signature.operand_dtype or signature.dtype
        self.repeats_products = signature.operand_dtype is None  # a GPU's vary with the tile
        queries, keys = (
            self.parameter(name, "int32") if signature.padded else None
            for name in ("queries", "keys")
        )
        self.block, self.tile = Block((), Span(0, ROWS, end=queries)), Span(0, KEYS, end=keys)

    def parameter(self, name: str, dtype: str) -> Tile:
        parameter = self.xp.make("parameter", dtype, (), detail=name)
        self.parameters[name] = parameter.node
        return parameter

    def map_rows(self, call: Call, body: MapBody, outputs: Shapes) -> Arrays:
        rows: dict[str, Any] = body(self.block)
        self.writes += [Write(self.refs[name], rows[name].node, adds=False) for name in outputs]
        return rows

    def fold_rows(self, call: Call, body: FoldBody, outputs: Shapes) -> Arrays:
        refs: dict[str, Any] = {name: self.refs[name] for name in outputs}
        return body(refs, self.block)

    def fold_keys(
        self, block: Block, step: KeyStep[Any], state: Any, merge: Join[Any] | None = None
    ) -> Any:
        """``state`` is a tuple. Its tiles are carried from step to step, and the rest is fixed."""

        def nodes(state: Any) -> tuple[Node, ...]:
            return tuple(x.node for x in state if isinstance(x, Tile))

        def carried(owner: str) -> Any:
            names = getattr(state, "_fields", [f"state_{n}" for n in range(len(state))])
            parts = [
                self.xp.make("state", x.dtype, x.shape, detail=(owner, name))
                if isinstance(x, Tile)
                else x
                for name, x in zip(names, state, strict=True)
            ]
            return state._make(parts) if hasattr(state, "_make") else tuple(parts)

        def traced_step(edge: bool) -> Step:
            outer, self.writes = self.writes, []
            traced = Step(nodes(step(own, self.tile, edge)), tuple(self.writes))
            self.writes = outer
            return traced

        own, other = carried("own"), carried("other")
        joined = None if merge is None else Merge(nodes(other), Step(nodes(merge(own, other))))
        # The step is traced twice, since an edge has a mask and a guard that a full tile lacks.
        full, edge = traced_step(edge=False), traced_step(edge=True)
        self.loop = _KeyLoop(self._walk(), nodes(own), Step(nodes(state)), full, edge, joined)
        return own

    def _walk(self) -> Walk:
        call, block = self.call, self.block
        start, stop = visibility.row_intervals(call, block, self)
        if not isinstance(start, Tile):
            start = self.xp.full((), start, "int32")
        walk = Walk(starts=(start.node,), stops=(stop.node,))
        reasons: list[RefOrTile] = visibility.masked_pairs(call, block, self.tile, self)
        if reasons:
            walk = walk._replace(masked=reduce(operator.or_, reasons).node)
        if call.q_ids is not None:
            first, last, unbroken = (self.take(self.refs[name], ()).node for name in SEGMENT_BOUNDS)
            starts, stops = (start.node, first), (stop.node, last)
            walk = walk._replace(starts=starts, stops=stops, full_stops=(unbroken,))
        if call.spec.mask_mod is not None:
            p = visibility.positions(call, block, self)
            low, high = (self.xp.make("probe", "int32", (), detail=x) for x in ("first", "last"))
            bounds = visibility.mask_mod_bounds(call, block, (p, p), (low, high), self)
            surely, possibly = (self.xp.broadcast_to(x, p.shape).node for x in bounds)
            walk = walk._replace(bounds=(surely, possibly))
        if walk.full_stops or walk.bounds:  # neither says which of the edges are empty
            hidden: RefOrTile = visibility.hidden_pairs(call, block, self.tile, self)
            walk = walk._replace(hidden=hidden.node)
        return walk

    def take(self, x: RefOrTile, box: Box) -> RefOrTile:
        dtype = self.dtype if "float" in x.dtype else x.dtype
        return self.xp.make("load", dtype, x.shape, detail=x)

    def operand(self, x: RefOrTile, box: Box) -> RefOrTile:
        return self.xp.make("load", self.operand_dtype, x.shape, detail=x)

    def take_from_pages(self, call: Call, block: Block, keys: Span) -> Arrays:
        """A code generator follows the table as it loads."""
        return {name: x for name in POOLS if (x := getattr(call, name)) is not None}

    def add_at(self, x: RefOrTile, box: Box, update: RefOrTile) -> RefOrTile:
        self.writes.append(Write(x, update.node, adds=True))
        return x

    def put_at(self, x: RefOrTile, box: Box, update: RefOrTile) -> RefOrTile:
        self.writes.append(Write(x, update.node, adds=False))
        return x

    def gather(self, x: RefOrTile, block: Block, index: RefOrTile) -> RefOrTile:
        return self.xp.make("gather", x.dtype, index.shape, index, detail=x)

    def scatter_add(
        self, x: RefOrTile, block: Block, index: RefOrTile, update: RefOrTile
    ) -> RefOrTile:
        places = self.xp.broadcast_to(index, update.shape)
        self.writes.append(Write(x, update.node, adds=True, places=places.node))
        return x

    def number(self, value: float | Tile, dtype: str) -> RefOrTile:
        return value if isinstance(value, Tile) else super().number(value, dtype)

    def matmul(self, x: RefOrTile, y: RefOrTile) -> RefOrTile:
        return self.xp.matmul(x, y)

    def indices(self, span: Span, shift: int | Tile = 0) -> RefOrTile:
        index = self.xp.make("index", "int32", (span.size,))
        return index + shift if isinstance(shift, Tile) or shift else index
