"""The little that generated code needs from the processor and the operating system."""

from collections.abc import Iterator
from contextlib import contextmanager

from xattn._compile.llvm.builder import Function
from xattn._compile.llvm.target import Target

# Round to nearest, raise nothing, and treat denormal numbers as zero.
_X86_MXCSR = 0x9FC0
_ARM_FPCR = 1 << 24


@contextmanager
def own_float_mode(f: Function, target: Target) -> Iterator[None]:
    """Frameworks leave their threads in different modes, and denormal weights are slow."""
    if target.is_x86:
        before, ours = f.stack("i32"), f.stack("i32")
        ours.store(f.constant("i32", _X86_MXCSR))
        f.call("void", "llvm.x86.sse.stmxcsr", before)
        f.call("void", "llvm.x86.sse.ldmxcsr", ours)
        yield
        f.call("void", "llvm.x86.sse.ldmxcsr", before)
    else:
        before = f.call("i64", "llvm.aarch64.get.fpcr")
        f.call("void", "llvm.aarch64.set.fpcr", _ARM_FPCR)
        yield
        f.call("void", "llvm.aarch64.set.fpcr", before)


def give_way(f: Function, target: Target) -> None:
    """Let another thread have this core, while waiting for it."""
    f.call("i32", "SwitchToThread" if "windows" in target.triple else "sched_yield")
