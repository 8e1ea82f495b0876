"""Emits the code of each instruction of a `Plan`, at the cursor's block and tile."""

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH, Ref
from xattn._compile.llvm import products, routines, tables
from xattn._compile.llvm.arrays import Arrays, Cursor, Strided
from xattn._compile.llvm.builder import Function, Value, Word
from xattn._compile.llvm.instructions import (
    Choice,
    Code,
    Dot,
    Instruction,
    Map,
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
from xattn._compile.llvm.scratch import Scratch
from xattn._compile.llvm.target import Target

_KEYS_AHEAD = 64  # how far a product with few rows prefetches


class Emitter:
    def __init__(self, f: Function, job: JobReader, plan: Plan, target: Target) -> None:
        self.f, self.job, self.lanes = f, job, target.lanes(job.program.dtype)
        self.cursor = Cursor({DEPTH: job.header.depth, WIDTH: job.header.width})
        self.scratch = Scratch(f, job.header, plan.buffers, target.vectors * self.lanes)
        self.arrays = Arrays(f, job, self.cursor, self.lanes)
        self.loops = Loops(self.arrays, self.scratch, target.vectors)

    def run(self, code: Code) -> None:
        for instruction in code:
            self._emit(instruction)

    def ask(self, query: Query) -> list[Value]:
        self.run(query.code)
        return self.loops.query(query)

    def _emit(self, instruction: Instruction) -> None:
        f, scratch, count = self.f, self.scratch, self.cursor.count
        match instruction:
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
                shape = count[result.layout.lane], count[source.layout.lane]
                ends = scratch[source].lines(), scratch[result].lines()
                routines.transpose(f, self.lanes, source.dtype, *ends, shape)
            case Map(body):
                self.loops.map(body)
            case Reduce():
                self.loops.reduce(instruction)
            case Dot():
                self.loops.dot(instruction)
            case Product():
                products.multiply(f, instruction.microkernel, *self._operands(instruction))
            case Choice(product, otherwise):
                operands = self._operands(product)
                fits = products.fits(f, product.microkernel, *operands)
                with f.when(fits):
                    products.multiply(f, product.microkernel, *operands)
                with f.when(~fits):
                    self.run(otherwise)

    def _operands(self, product: Product) -> tuple[products.Operands[Word], str]:
        """Also the dtype of ``b``."""
        a, c, count = self.scratch[product.a], self.scratch[product.c], self.cursor.count
        if isinstance(product.b, Ref):
            b = self.arrays.in_place(product.b)
        else:
            view = self.scratch[product.b]
            strides = {view.layout.lane: self.f.word(view.itemsize), view.layout.other: view.pitch}
            b = Strided(view.address, strides, product.b.dtype)
        lane, other = c.layout
        assert other
        operands: products.Operands[Word] = products.Operands(
            c=c.address,
            a=a.address,
            b=b.address,
            factors=self.scratch[product.factors or product.c].address,
            c_pitch=c.pitch,
            a_pitch=a.pitch,
            b_step=b.strides[product.summed],
            b_stride=b.strides[other],
            ahead=b.strides[KEYS] * _KEYS_AHEAD if KEYS in b.strides else 0,
            length=count[lane],
            columns=count[other],
            depth=count[product.summed],
            start=product.start.value,
        )
        return operands, b.dtype
