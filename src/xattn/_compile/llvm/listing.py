"""A `Plan` as text, for people to read. Its values have the names of the program's listing."""

from xattn._compile.ir import Ref
from xattn._compile.listing import Listing, indented, join_sections
from xattn._compile.llvm.instructions import (
    Body,
    Buffer,
    Code,
    IfFits,
    Instruction,
    Map,
    Once,
    Plan,
    Product,
    Read,
    Reduce,
    Store,
)
from xattn._compile.llvm.products import Start

_STAGES = (
    *("begin_thread", "begin_block", "begin_chunk", "full", "edge"),
    *("end_tile", "merge", "write_sums", "write_rest"),
)


def plan_text(plan: Plan, values: Listing) -> str:
    """The queries that steer the walk are left out: the program's listing has their values."""
    writer = _Writer(plan, values)
    sections = {"buffers": [writer.declaration(x) for x in plan.buffers]}
    sections["walk"] = writer.code(plan.walk.code)
    sections |= {stage: writer.code(getattr(plan, stage)) for stage in _STAGES}
    return join_sections(sections)


class _Writer:
    def __init__(self, plan: Plan, values: Listing) -> None:
        self.values = values
        self.buffers = {buffer: f"b{n}" for n, buffer in enumerate(plan.buffers)}

    def declaration(self, buffer: Buffer) -> str:
        lane, other, paired = buffer.layout
        axes = f"{other}, {lane}" if other else lane
        packing = f", {paired} in pairs" if paired else ""
        return f"{self._name(buffer)}: {buffer.dtype}[{axes}]{packing}"

    def code(self, code: Code) -> list[str]:
        return [line for instruction in code for line in self._lines(instruction)]

    def _lines(self, instruction: Instruction) -> list[str]:
        name = self._name
        match instruction:
            case Read(ref, result):
                return [f"Read {name(result)} = {ref.name}"]
            case Store(ref, value, adds):
                return [f"Store {ref.name} {'+=' if adds else '='} {name(value)}"]
            case Map(body):
                return [f"Map, with {body.layout.lane} in the lanes:", *self._body(body)]
            case Reduce(body, value, op, result):
                total = f"{name(result)} = {op} of {self.values.name(value)}"
                return [f"Reduce {total}, with {body.layout.lane} in the lanes:", *self._body(body)]
            case Product():
                return [self._product(instruction)]
            case IfFits(product, otherwise):
                first = ["If the sizes fit:", *indented([self._product(product)])]
                return [*first, "Otherwise:", *indented(self.code(otherwise))]
            case Once(_, code):
                return ["Once for a panel:", *indented(self.code(code))]
        operands = ", ".join(f"{field}={name(x)}" for field, x in instruction._asdict().items())
        return [f"{type(instruction).__name__} {operands}"]

    def _name(self, operand: Buffer | Ref) -> str:
        return operand.name if isinstance(operand, Ref) else self.buffers[operand]

    def _product(self, product: Product) -> str:
        a, b, c = map(self._name, (product.a, product.b, product.c))
        old = "" if product.start is Start.ZERO else f"{c} + "
        if product.factors:
            old = f"{c} * {self._name(product.factors)} + "
        return f"Product {c} = {old}{a} @ {b} over {product.summed}, by {product.microkernel.name}"

    def _body(self, body: Body) -> list[str]:
        value = self.values.name
        reads = [f"{value(x)} = {self._name(buffer)}" for x, buffer in body.inputs.items()]
        steps = [self.values.definition(x) for x in body.computed if self.values.is_numbered(x)]
        stores = [f"{self._name(buffer)} = {value(x)}" for x, buffer in body.outputs]
        return indented(reads + steps + stores)
