"""From a signature to machine code in this process. Only this file and `target` use llvmlite."""

import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xattn._compile.ir import Program
from xattn._compile.llvm import disk_cache
from xattn._compile.llvm.kernel import generate
from xattn._compile.llvm.target import Target
from xattn._compile.trace import Signature, trace


@dataclass(frozen=True, eq=False)
class Compiled:
    key: str  # a hash of the code and of the CPU that it is for
    program: Program
    work: Callable[[int], None]  # takes a job's address, and releases the GIL while it runs
    xla_handler: int
    engine: Any  # owns the code


_compiled: dict[tuple[Signature, Target], Compiled] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a compilation
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compiled(signature: Signature, target: Target) -> Compiled:
    found = _compiled.get((signature, target))
    if found is None:
        with _lock:
            found = _compiled.get((signature, target)) or _load(trace(signature), target)
            _compiled[signature, target] = found
    return found


def target_machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )


def optimise(assembly: str, machine: Any) -> Any:
    """The loops are already vectorised and unrolled, so a few cheap passes are enough."""
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(assembly)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _load(program: Program, target: Target) -> Compiled:
    import llvmlite
    import llvmlite.binding as llvm

    assembly, machine = generate(program, target), target_machine(target)
    key = hashlib.sha256(f"{llvmlite.__version__} {target} {assembly}".encode()).hexdigest()
    code = disk_cache.read(key)
    if code is None:
        code = machine.emit_object(optimise(assembly, machine))
        disk_cache.write(key, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("work"))
    return Compiled(key, program, work, engine.get_function_address("xla_handler"), engine)
