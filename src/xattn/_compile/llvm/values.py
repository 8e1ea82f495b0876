"""Plans how each value gets into memory: by a fused loop, a product, a copy or packing."""

from xattn._compile.ir import KEYS, REDUCTIONS, ROWS, Node, Ref, inputs_of
from xattn._compile.llvm import fusion
from xattn._compile.llvm.elementwise import PACKED
from xattn._compile.llvm.fusion import Level
from xattn._compile.llvm.instructions import (
    Body,
    Buffer,
    BufferLayout,
    Dot,
    IfFits,
    Instruction,
    Interleave,
    Map,
    Pad,
    Product,
    Read,
    Reduce,
    Transpose,
)
from xattn._compile.llvm.products import Microkernel, Microkernels, Start
from xattn._compile.llvm.scopes import Scopes

Output = tuple[Node, BufferLayout]

_MOST_LOOPS = 8  # for a loop's columns. LLVM's time grows with the square of a kernel's loops.


class Values:
    def __init__(self, scopes: Scopes, microkernels: Microkernels) -> None:
        self.scopes, self.microkernels = scopes, microkernels
        self.packs = microkernels.general.on_matrix_unit

    def add(self, instruction: Instruction) -> None:
        self.scopes.current.code.append(instruction)
        match instruction:
            case Read(_, result) | Interleave(_, result):
                made = [result]
            case Map(body) | Reduce(body):
                made = [buffer for _, buffer in body.outputs]
            case _:
                made = []
        self.scopes.current.code.extend(Pad(x) for x in made if x.layout.paired)

    def buffer(self, node: Node, lane: str | None = None, paired: str | None = None) -> Buffer:
        """``node`` in scratch memory, with ``lane`` along it, or else whichever axis is at hand."""
        natural = self._lane_at_hand(node) or lane or ROWS
        layout = BufferLayout.of(
            node, natural if lane is None or len(node.axes) == 1 else lane, paired
        )
        if found := self.scopes.find(node, layout):
            return found
        with self.scopes.where_it_belongs(node):
            if layout.lane != natural:
                made = self._new(node, layout)
                self.add(Transpose(self.buffer(node, natural, paired), made))
            elif paired:
                made = self._pack(node, layout)
            else:
                made = self._compute(node, layout)
            self.scopes.remember(node, made)
        return made

    def _lane_at_hand(self, node: Node) -> str | None:
        layouts = list(self.scopes.current.stored.get(node, {}))
        return layouts[0].lane if layouts else fusion.natural_lane(node)

    def _new(self, node: Node, layout: BufferLayout) -> Buffer:
        return self.scopes.new(PACKED if layout.paired else node.dtype, layout)

    def _compute(self, node: Node, layout: BufferLayout) -> Buffer:
        if node.op not in ("load", "matmul", *REDUCTIONS):
            body = self.body(node, layout.lane, node, [(node, layout)])
            self.add(Map(body))
            return dict(body.outputs)[node]
        result = self._new(node, layout)
        if node.op == "load":
            self.add(Read(node.detail, result))
        elif node.op == "matmul":
            self.product(node, result, Start.ZERO)
        elif factors := fusion.dot_factors(node):
            x, y = (self.buffer(factor, layout.lane) for factor in factors)
            self.add(Dot(x, y, result))
        else:
            (value,) = node.args
            lane = self._lane_at_hand(value) or layout.lane
            if fusion.is_long(value, lane, self.scopes.current.stored):
                self.buffer(value, lane)  # since the loop of a reduction is unrolled
            # A loop that folds lines can pack them in pairs as it goes.
            ready = self._unpacked_factors(value, lane) if lane == layout.lane else []
            packs = [x for x in ready if x[1].pairs_lines and node not in inputs_of([x[0]])]
            self.add(Reduce(self.body(value, lane, node, packs), value, node.op, result))
        return result

    def _pack(self, node: Node, layout: BufferLayout) -> Buffer:
        if node.op == "load" and node.dtype == "bfloat16":  # there is nothing to round
            result = self._new(node, layout)
            if layout.pairs_lines:
                self.add(Interleave(self.buffer(node, layout.lane, layout.lane), result))
            else:
                self.add(Read(node.detail, result))
            return result
        packs = list(dict.fromkeys([(node, layout), *self._unpacked_factors(node, layout.lane)]))
        body = self.body(node, layout.lane, None, packs)
        self.add(Map(body))
        return body.outputs[0][1]

    def _unpacked_factors(self, like: Node, lane: str) -> list[Output]:
        """The tiles of scores that pending products need, and a loop over ``like`` could pack."""
        if not self.packs or like.axes != (ROWS, KEYS):
            return []
        scope = self.scopes.current
        wanted = [
            (x, BufferLayout.of(x, lane, paired=product.detail))
            for product in inputs_of(scope.pending, scope.stored)
            if product.op == "matmul" and product not in scope.stored
            for x in product.args
            if x.axes == like.axes and fusion.natural_lane(x) == lane
        ]
        return [x for x in dict.fromkeys(wanted) if x not in scope.packed]

    # Fused loops

    def body(self, root: Node, lane: str, result: Node | None, outputs: list[Output]) -> Body:
        """The loop over ``root`` that makes ``result``. It also keeps what later loops need."""
        scope = self.scopes.current
        computed, inputs = self._inputs([root, *(x for x, _ in outputs)], lane)
        packed = {(x, layout.paired) for x, layout in [*scope.packed, *outputs]}
        kept, needed = fusion.plan_storage(computed, result, scope.pending, scope.stored, packed)
        # An output takes the place of an input that nothing needs any more, which is in the cache.
        spent = [
            buffer
            for x, buffer in inputs.items()
            if scope.pending and buffer.level is Level.STEP and x.op != "state"
            if x.axes == root.axes and x not in needed and x in scope.stored.maps[0]
        ]
        stores = []
        for node, layout in dict.fromkeys(
            [*outputs, *((x, BufferLayout.of(x, lane)) for x in kept)]
        ):
            buffer = next((x for x in spent if (x.dtype, x.layout) == (node.dtype, layout)), None)
            if buffer:
                spent.remove(buffer)
            stores.append((node, buffer or self._new(node, layout)))
            self.scopes.remember(*stores[-1])
        return Body(BufferLayout.of(root, lane), inputs, computed, stores)

    def _inputs(self, roots: list[Node], lane: str) -> tuple[list[Node], dict[Node, Buffer]]:
        """Put in memory what a loop over ``roots`` reads. Give what it computes, and those."""
        while True:
            computed, read = fusion.fuse(roots, lane, self.scopes.current.stored)
            missing = [x for x in read if not self._is_stored(x, lane)]
            if not missing:
                return computed, {x: self.buffer(x, lane) for x in read}
            if len(columns := fusion.alike_columns(missing)) > _MOST_LOOPS:
                self._compute_together(columns)
            else:
                self.buffer(missing[0], lane)  # this may store more, and so shorten the loop

    def _compute_together(self, columns: list[Node]) -> None:
        first, (axis,) = columns[0], columns[0].axes
        with self.scopes.where_it_belongs(first):
            self.add(Map(self.body(first, axis, None, [(x, BufferLayout(axis)) for x in columns])))

    def _is_stored(self, node: Node, lane: str) -> bool:
        layouts = self.scopes.current.stored.get(node, {})
        return bool(layouts) if len(node.axes) == 1 else BufferLayout.of(node, lane) in layouts

    # Products

    def product(self, node: Node, c: Buffer, start: Start, factors: Buffer | None = None) -> None:
        """With the first microkernel that the call fits."""
        lane, summed = c.layout.lane, node.detail
        in_lanes, broadcast = node.args if lane in node.args[0].axes else node.args[::-1]

        def product(microkernel: Microkernel) -> Product:
            a = self.buffer(in_lanes, lane, summed if microkernel.on_matrix_unit else None)
            b: Buffer | Ref
            if microkernel.packs_b:
                b = self.buffer(broadcast, summed, summed)
            else:
                b = self._factor(broadcast, microkernel)
            return Product(microkernel, a, b, c, summed, start, factors)

        for_few_rows, general = self.microkernels
        special = [x for x in for_few_rows if x.takes(lane, summed, start)]
        if not special:
            self.add(product(general))
            return
        first = product(special[0])
        with self.scopes.branch() as otherwise:
            self.add(product(general))
        self.add(IfFits(first, otherwise))

    def _factor(self, node: Node, microkernel: Microkernel) -> Buffer | Ref:
        """A tile of k or v is read where it lies, unless the microkernel needs it converted."""
        is_read = node.op == "load" and node.varies and node.detail.dtype in microkernel.reads
        if is_read and (microkernel.most_rows or not node.detail.paged):  # the others need strides
            return node.detail
        return self.buffer(node)
