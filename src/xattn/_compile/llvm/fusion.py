"""Decides which elementwise steps share a loop, and which values are worth keeping in memory."""

from collections.abc import Container, Iterable
from enum import Enum, auto
from functools import lru_cache

from xattn._compile.ir import KEYS, ROWS, Node, Program, Write, inputs_of

_COSTS = {"exp": 12, "log": 20, "tanh": 20, "gather": 8, "sin": 100, "cos": 100, "floor_divide": 8}
_CHEAP = 3  # instructions: no more than storing a value and reading it back
# Unrolling speeds a deep chain up, but beyond so many instructions it costs seconds to compile.
_LONG = 2000


class Level(Enum):
    """What a value changes with."""

    BLOCK = auto()
    TILE = auto()  # it is the same for all rows
    STEP = auto()  # both


def level_of(node: Node) -> Level:
    if not node.varies:
        return Level.BLOCK
    return Level.STEP if _depends_on_rows(node) else Level.TILE


@lru_cache(maxsize=4096)
def _depends_on_rows(node: Node) -> bool:
    return ROWS in node.axes or node.op == "probe" or any(map(_depends_on_rows, node.args))


@lru_cache(maxsize=1024)
def natural_lane(node: Node) -> str | None:
    """The axis along which a value can be computed with no transposition; None if either can.

    Products put the rows in lanes, so that a row's maximum and sum need no step across lanes.
    """
    if len(node.axes) < 2:
        return node.axes[0] if node.axes else None
    if node.op == "load":
        return node.detail.axes[1]
    if node.op in ("matmul", "state"):
        return ROWS if ROWS in node.axes else node.axes[1]
    lanes = [lane for x in node.args if len(x.axes) == 2 and (lane := natural_lane(x))]
    return ROWS if ROWS in lanes else next(iter(lanes), None)


def fuse(roots: list[Node], lane: str, stored: Container[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that a loop over ``roots`` computes, in order, and those that it reads."""
    computed: dict[Node, None] = {}
    read: dict[Node, None] = {}
    axes, level = roots[0].axes, level_of(roots[0])

    def visit(node: Node) -> None:
        if node in computed or node in read:
            return
        inline = node.is_elementwise and node.axes == axes and level_of(node) is level
        inline = inline and node not in stored and natural_lane(node) in (None, lane)
        if inline or not node.axes or node.op in ("constant", "index"):
            for arg in node.args:
                visit(arg)
            computed[node] = None
        else:
            read[node] = None

    for root in roots:
        visit(root)
    return list(computed), list(read)


def is_long(root: Node, lane: str, stored: Container[Node]) -> bool:
    """Whether a loop over ``root`` has too many steps to be unrolled."""
    computed, _ = fuse([root], lane, stored)
    return sum(_COSTS.get(node.op, 1) for node in computed) > _LONG


def alike_columns(nodes: list[Node]) -> list[Node]:
    """Those of one axis that could share a loop with the first."""
    kind = nodes[0].axes, level_of(nodes[0])
    alike = [x for x in nodes if (x.axes, level_of(x)) == kind]
    return [x for x in alike if x.is_elementwise and len(x.axes) == 1]


def plan_storage(
    computed: list[Node],
    result: Node | None,
    pending: Iterable[Node],
    stored: Container[Node],
    packed: Container[tuple[Node, str | None]],
) -> tuple[list[Node], set[Node]]:
    """Of ``computed``, what to keep for the ``pending`` values; and all that those still need.

    A product no longer needs a factor that is ``packed`` along the axis of its sum.
    """
    cost: dict[Node, int] = {}
    for node in computed:
        own = _COSTS.get(node.op, 1) if node.axes and node.args else 0
        cost[node] = own + sum(cost.get(x, 0) for x in node.args)
        if own and any(x.op == "matmul" for x in node.args):
            cost[node] += _CHEAP  # keeping this frees the product's memory
    kept, needed, waiting = [], set(), list(pending)
    while waiting:
        node = waiting.pop()
        if node in needed:
            continue
        needed.add(node)
        if node is result or node in stored:
            continue
        if cost.get(node, 0) > _CHEAP:
            kept.append(node)
        elif node.op == "matmul":
            waiting += [x for x in node.args if (x, node.detail) not in packed]
        else:
            waiting += node.args
    return kept, needed


def accumulation(state: Node, update: Node) -> tuple[Node, Node | None] | None:
    """``(x @ y, column)`` of ``state * column + x @ y``, in which the column may be left out."""
    if update.op != "add" or update.args[1].op != "matmul":
        return None
    old, product = update.args
    if old is state:
        return product, None
    if old.op == "multiply" and old.args[0] is state and old.args[1].axes == (ROWS,):
        return product, old.args[1]
    return None


def dot_factors(node: Node) -> tuple[Node, ...]:
    """``(x, y)`` if ``node`` is ``sum(x * y)`` of two arrays."""
    (terms,) = node.args
    is_dot = node.op == "sum" and terms.op == "multiply" and not terms.varies
    return terms.args if is_dot and all(x.axes == terms.axes for x in terms.args) else ()


def sum_over_rows(write: Write) -> Node | None:
    """The product, if ``write`` adds one that sums over the rows, times a number or not."""
    product = write.value
    if product.op == "multiply" and not product.args[1].axes:
        product = product.args[0]
    return product if write.adds and product.op == "matmul" and product.detail == ROWS else None


def may_be_rough(program: Program) -> set[Node]:
    """Of whole tiles: each tanh, and each exp whose error no other exp would magnify."""
    steps = program.full, program.edge
    results = [x for step in steps for x in (*step.updates, *(w.value for w in step.writes))]
    calls = [x for x in inputs_of(results) if x.op in ("exp", "tanh")]
    exponents = inputs_of(x.args[0] for x in calls if x.op == "exp")
    return {x for x in calls if x.axes == (ROWS, KEYS)} - {x for x in exponents if x.op == "exp"}
