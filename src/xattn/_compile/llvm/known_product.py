"""One product whose result is known, by which a process tries a matrix unit before it trusts it."""

import ctypes
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from xattn._compile.llvm import amx, jit, packing, products
from xattn._compile.llvm.builder import Function, Module, Value, Word, vector
from xattn._compile.llvm.microkernels import microkernels
from xattn._compile.llvm.products import Operands, Start
from xattn._compile.llvm.system import own_float_mode
from xattn._compile.llvm.target import Target

Matrix = NDArray[np.float32]


def is_right(target: Target) -> bool:
    """It runs each of the unit's instructions. Small integers make every order of sums exact."""
    left = np.arange(32 * 64, dtype=np.float32).reshape(32, 64) % 13 - 6
    right = np.arange(64 * 48, dtype=np.float32).reshape(64, 48) % 17 - 8
    expected, multiply = np.einsum("jt,ti->ji", left, right), compile_product(target)
    once = multiply(left, right, None)
    return np.array_equal(once, expected) and np.array_equal(multiply(left, right, once), 2 * once)


def compile_product(target: Target) -> Callable[[Matrix, Matrix, Matrix | None], Matrix]:
    """``left @ right + start`` as a kernel does it. ``left`` has multiples of 32 for its sizes."""
    module = Module()
    f = module.function("void", "product", ["ptr"] * 5 + ["i64"] * 4, exported=True)
    with own_float_mode(f, target), amx.configured(f, target.unit):
        _emit(f, target, *f.args)
    f.finish()
    _, engine = jit.load(module.text(), target)
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(f.args))

    def multiply(left: Matrix, right: Matrix, start: Matrix | None) -> Matrix:
        shape = len(left), right.shape[1]
        c = np.full(shape, np.nan, np.float32) if start is None else start.copy()
        arrays = c, left.copy(), right.copy(), np.empty_like(left), np.empty_like(right)
        numbers = *shape, len(right), Start.ZERO if start is None else Start.OLD
        prototype(engine.get_function_address("product"))(
            *[x.ctypes.data for x in arrays], *numbers
        )
        return c

    return multiply


def _emit(f: Function, target: Target, *arguments: Value) -> None:
    c, left, right, b, a, columns, length, depth, start = arguments
    lanes, unit, pitch = target.lanes("float32"), target.unit, length * 4
    floats, b_term, a_term = vector("float", lanes), columns * depth * 2, depth * length * 2
    with f.loop(0, columns * depth, 2 * lanes) as n:
        x, y = left.at(n * 4).load(floats), left.at((n + lanes) * 4).load(floats)
        for term, words in enumerate(packing.pack(x, y, unit, pairs_lines=False)):
            b.at(b_term * term + n * 2).store(words)
    with f.loop(0, depth, 2) as t, f.loop(0, pitch, lanes * 4) as at:
        x, y = right.at(t * pitch + at).load(floats), right.at((t + 1) * pitch + at).load(floats)
        for term, words in enumerate(packing.pack(x, y, unit, pairs_lines=True)):
            a.at(a_term * term + (t >> 1) * pitch + at).store(words)
    operands: Operands[Word] = Operands(
        c=c,
        a=a,
        b=b,
        factors=c,
        c_pitch=pitch,
        a_pitch=pitch,
        b_step=4,
        b_stride=depth * 2,
        a_term=a_term,
        b_term=b_term,
        ahead=0,
        length=length,
        columns=columns,
        depth=depth >> 1,
        start=start,
    )
    microkernel = microkernels(target, "float32").general
    products.multiply(f, microkernel, operands, "float32")
