"""From a signature to machine code in this process. Only this file and `target` use llvmlite."""

import ctypes
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from xattn._compile.dump import dump
from xattn._compile.ir import Program
from xattn._compile.listing import Listing
from xattn._compile.llvm import disk_cache, isolation
from xattn._compile.llvm.kernel import generate
from xattn._compile.llvm.listing import plan_text
from xattn._compile.llvm.microkernels import microkernels
from xattn._compile.llvm.planner import plan
from xattn._compile.llvm.target import Target, host
from xattn._compile.trace import Signature, trace

if TYPE_CHECKING:
    from llvmlite.binding import ExecutionEngine, ModuleRef, TargetMachine

# Whatever steers LLVM goes here, and so into `_cache_key`. The loops are already vectorised and
# unrolled, so a few cheap passes are enough.
MACHINE_OPTIONS = {"opt": 2, "jit": True}
PASSES = ("sroa", "simplify_cfg", "loop_rotate")


@dataclass(frozen=True, eq=False)
class Compiled:
    key: str  # a hash of all that shapes the code
    program: Program
    target: Target
    work: Callable[[int], None]  # takes a job's address, and releases the GIL while it runs
    xla_handler: int  # an address
    engine: "ExecutionEngine"  # owns the code


_compiled: dict[tuple[Signature, Target], Compiled] = {}


def host_problem() -> str | None:
    """Why this process cannot run compiled kernels, if it cannot."""
    with isolation.lock:
        return _installation_problem() or _permission_problem()


@cache
def _installation_problem() -> str | None:
    try:
        cpu = host()
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be imported: {error}"
    return None if cpu.is_x86 or cpu.is_arm else f"it has no code for the CPU {cpu.triple}"


def _permission_problem() -> str | None:
    """The answer is not kept, since a process can give up the permission at any time."""
    import llvmlite.binding as llvm

    try:
        llvm.check_jit_execution()
    except OSError:
        return (
            "this process may not make memory executable, "
            "as under systemd's MemoryDenyWriteExecute or SELinux"
        )
    return None


def compiled(signature: Signature, target: Target) -> Compiled:
    key = signature, target
    if kernel := _compiled.get(key):
        return kernel

    def compile_once() -> None:
        if key not in _compiled:  # another thread may have had the lock first
            _compiled[key] = _compile(signature, target)

    isolation.run_isolated(compile_once)
    return _compiled[key]


def target_machine(target: Target) -> "TargetMachine":
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = llvm.Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, **MACHINE_OPTIONS)


def optimise(assembly: str, machine: "TargetMachine") -> "ModuleRef":
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(assembly)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    manager = llvm.create_new_module_pass_manager()
    for name in PASSES:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _cache_key(assembly: str, target: Target) -> str:
    import llvmlite
    import llvmlite.binding as llvm

    # Distributions link one llvmlite with different releases of LLVM.
    compiler = llvmlite.__version__, llvm.llvm_version_info, MACHINE_OPTIONS, PASSES
    return hashlib.sha256(f"{compiler} {target} {assembly}".encode()).hexdigest()


def _stages(program: Program, assembly: str, target: Target) -> dict[str, str]:
    """What the kernel is at each stage, by the names of the files that show it."""
    listing, machine = Listing(program), target_machine(target)
    return {
        "program.txt": listing.text,
        "plan.txt": plan_text(plan(program, microkernels(target, program.dtype)), listing),
        "kernel.ll": assembly,
        "kernel.s": machine.emit_assembly(optimise(assembly, machine)),
    }


def _compile(signature: Signature, target: Target) -> Compiled:
    program = trace(signature)
    assembly = generate(program, target)
    key, engine = load(assembly, target)
    dump(f"{signature.pass_.name}-llvm-{key[:8]}", lambda: _stages(program, assembly, target))
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("work"))
    return Compiled(key, program, target, work, engine.get_function_address("xla_handler"), engine)


def load(assembly: str, target: Target) -> tuple[str, "ExecutionEngine"]:
    """The key of its code in the cache, and that code. See `isolation.run_isolated`."""
    import llvmlite.binding as llvm

    # A backward pass, or a traced program, can come here long after its kernel was chosen.
    if problem := _permission_problem():
        raise PermissionError(f'xattn cannot load a kernel: {problem}. Use implementation="tiled"')

    machine = target_machine(target)
    key = _cache_key(assembly, target)
    code = disk_cache.read(key)
    if code is None:
        code = machine.emit_object(optimise(assembly, machine))
        disk_cache.write(key, code)

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return key, engine
