"""Emits the code of each instruction of a `Plan`, at the cursor's block and tile."""

from collections.abc import Iterator
from contextlib import contextmanager

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH, Ref
from xattn._compile.llvm import packing, products, routines, tables
from xattn._compile.llvm.arrays import KEYS_AHEAD, CallerArrays, KeyList, Strided
from xattn._compile.llvm.builder import Value, Variable, Word
from xattn._compile.llvm.fusion import Level
from xattn._compile.llvm.instructions import (
    Buffer,
    BufferLayout,
    Clear,
    Code,
    Dot,
    IfFits,
    Instruction,
    Interleave,
    Map,
    Once,
    Pad,
    Plan,
    Product,
    Query,
    Read,
    Reduce,
    Scatter,
    Store,
    Transpose,
)
from xattn._compile.llvm.job import JobReader
from xattn._compile.llvm.loops import Loops
from xattn._compile.llvm.scratch import Cursor, Keys, Scratch
from xattn._compile.llvm.target import Target


class Emitter:
    def __init__(
        self, job: JobReader, plan: Plan, target: Target, microkernel: products.Microkernel
    ) -> None:
        """``microkernel`` is the unit's general one, for which the buffers are laid out."""
        self.f, self.job, self.lanes = job.f, job, target.lanes(job.program.dtype)
        zero, sizes = self.f.word(0), {DEPTH: job.header.depth, WIDTH: job.header.width}
        self.cursor = Cursor(sizes, block=zero, tile=Keys(zero, zero), first_needed_key=zero)
        lists = [Buffer("int64", BufferLayout(KEYS), Level.STEP) for _ in KeyList._fields]
        self.scratch = Scratch(job.header, self.cursor, plan.buffers + lists, microkernel)
        key_list = KeyList(*[self.scratch[x].address for x in lists])
        self.arrays = CallerArrays(self.f, job, self.cursor, self.lanes, key_list)
        self.loops = Loops(self.arrays, self.scratch, plan.rough if target.has("avx512dq") else ())
        self.is_done = [Variable(self.f.constant("i1", 0)) for _ in range(plan.shared_values)]

    def go_to_tile(self, tile: Keys) -> None:
        self.cursor.tile = tile
        self.cursor.go_to_keys(tile)
        for flag in self.is_done:
            flag.set(self.f.constant("i1", 0))

    def run(self, code: Code) -> None:
        for instruction in code:
            self._emit(instruction)

    def ask(self, query: Query) -> list[Value]:
        self.run(query.code)
        return self.loops.query(query)

    def _emit(self, instruction: Instruction) -> None:
        f, scratch, count = self.f, self.scratch, self.cursor.count
        match instruction:
            case Read(ref, result) if ref.axes[0] == KEYS and result.level is Level.TILE:
                self._read_needed_keys(ref, result)
            case Read(ref, result):
                self.arrays.copy("read", ref, scratch[result], result.dtype)
            case Store(ref, value, adds):
                with f.when(self.job.is_present(ref)):
                    self.arrays.copy("add" if adds else "write", ref, scratch[value], value.dtype)
            case Scatter(ref, values, places):
                terms, indices = scratch[values].lines(), scratch[places].lines()
                table, shape = self.arrays.table(ref), (count[KEYS], count[ROWS])
                tables.scatter_add(f, self.lanes, values.dtype, table, indices, terms, shape)
            case Transpose(source, result):
                shape = (
                    self._extent(source, result.layout.lane),
                    self._extent(source, source.layout.lane),
                )
                dtype = "int32" if source.layout.paired else source.dtype
                for term in scratch.terms(source):
                    ends = scratch[source].lines(term), scratch[result].lines(term)
                    routines.transpose(f, self.lanes, dtype, *ends, shape)
            case Interleave(source, result):
                ends = scratch[source].lines(), scratch[result].lines()
                packing.interleave(f, self.lanes, *ends, *self._shape(source))
            case Pad(buffer):
                pad = packing.pad_with_lines if buffer.layout.pairs_lines else packing.pad_each_line
                for term in scratch.terms(buffer):
                    pad(f, scratch[buffer].lines(term), *self._shape(buffer))
            case Clear(buffer):
                self._clear(scratch.whole(buffer).address, scratch.size(buffer))
            case Once(number, code):
                with f.when(~self.is_done[number].get()), self._at_keys(self.cursor.tile):
                    self.is_done[number].set(f.constant("i1", 1))
                    self.run(code)
            case Map(body):
                self.loops.map(body)
            case Reduce():
                self.loops.reduce(instruction)
            case Dot():
                self.loops.dot(instruction)
            case Product():
                products.multiply(f, instruction.microkernel, *self._operands(instruction))
            case IfFits(product, otherwise):
                operands, stored = self._operands(product)
                fits = products.fits(f, product.microkernel, operands, stored)
                with f.when(fits):
                    keys, ahead = self._list_keys(product)
                    listed = operands._replace(b=keys, ahead=ahead)
                    products.multiply(f, product.microkernel, listed, stored)
                with f.when(~fits):
                    self.run(otherwise)

    def _list_keys(self, product: Product) -> KeyList:
        if not isinstance(product.b, Ref):
            return self.arrays.list_keys(self._matrix_b(product), self.cursor.count[KEYS])
        listed = self.arrays.list_keys(product.b, self.cursor.count[KEYS])
        if product.microkernel.on_matrix_unit:
            # The first tile starts with its group, maybe in a freed page. A needed key stands in
            # for the early ones, whose scores are masked. On later tiles this loop is empty.
            early = self.cursor.first_needed_key - self.cursor.first[KEYS]
            with self.f.loop(0, early) as n:
                listed.keys.at(n * 8).store(listed.keys.at(early * 8).load("ptr"))
        return listed

    def _shape(self, buffer: Buffer) -> tuple[Value, Value]:
        """Its lines, and their length."""
        lane, other, _ = buffer.layout
        assert other
        return self.cursor.count[other], self.cursor.count[lane]

    def _extent(self, buffer: Buffer, axis: str) -> Value:
        """In words, if the buffer is packed."""
        count = self.cursor.count[axis]
        return packing.words(count) if axis == buffer.layout.paired else count

    def _clear(self, address: Value, size: Value) -> None:
        self.f.call("ptr", "memset", address, self.f.constant("i32", 0), size)

    @contextmanager
    def _at_keys(self, keys: Keys) -> Iterator[None]:
        first, count = self.cursor.first[KEYS], self.cursor.count[KEYS]
        self.cursor.go_to_keys(keys)
        yield
        self.cursor.first[KEYS], self.cursor.count[KEYS] = first, count

    def _read_needed_keys(self, ref: Ref, result: Buffer) -> None:
        """A tile may start early, on the grid of a matrix unit. Those keys are zeros, unread."""
        (start, stop), view = self.cursor.tile, self.scratch[result]
        needed = Keys(start.max(self.cursor.first_needed_key), stop)
        self._clear(view.address, (needed.start - start) * view.stride(KEYS))
        with self._at_keys(needed):
            self.arrays.copy("read", ref, self.scratch[result], result.dtype)

    def _matrix_b(self, product: Product) -> Strided:
        if isinstance(product.b, Ref):
            return self.arrays.in_place(product.b)
        view = self.scratch[product.b]
        step = self.f.word(self.scratch[product.c].itemsize)  # a packed word is as long as a sum
        strides = {view.layout.lane: step, view.layout.other: view.pitch}
        return Strided(view.address, strides, product.c.dtype)

    def _operands(self, product: Product) -> tuple[products.Operands[Word], str]:
        """Also the dtype of ``b``."""
        a, c, count = self.scratch[product.a], self.scratch[product.c], self.cursor.count
        b, (lane, other, _) = self._matrix_b(product), c.layout
        b_term = 0 if isinstance(product.b, Ref) else self.scratch[product.b].term_size
        assert other
        summed, packs_b = product.summed, product.microkernel.packs_b
        operands: products.Operands[Word] = products.Operands(
            c=c.address,
            a=a.address,
            b=b.address,
            factors=self.scratch[product.factors or product.c].address,
            c_pitch=c.pitch,
            a_pitch=a.pitch,
            b_step=b.strides[summed],
            b_stride=b.strides[other],
            a_term=a.term_size,
            b_term=b_term,
            ahead=b.strides[KEYS] * KEYS_AHEAD if KEYS in b.strides else 0,
            length=count[lane],
            columns=count[other],
            depth=packing.words(count[summed]) if packs_b else count[summed],
            start=product.start.value,
        )
        return operands, b.dtype
