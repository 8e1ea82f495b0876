"""The entry point for XLA's foreign function interface, which runs a job on XLA's own threads.

It is native code, so a compiled JAX program needs neither Python nor its lock to run a kernel.
The call's one attribute is the job, whose addresses hold the numbers of XLA's buffers, from 1.
"""

from xattn._compile.ir import Program
from xattn._compile.llvm.builder import Function, Module, Value
from xattn._compile.llvm.job import first_address, header_field
from xattn._compile.llvm.system import give_way
from xattn._compile.llvm.target import Target

# XLA drops a version a year after the next, so this is the newest that our lowest JAX has.
API_MAJOR, API_MINOR = 0, 3

# In bytes, for the structures of xla/ffi/api/c_api.h, whose names there start with XLA_FFI_.
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.args.size": 56,
    "CallFrame.args.args": 72,
    "CallFrame.rets.rets": 112,
    "CallFrame.attrs.attrs": 160,
    "Metadata_Extension.extension_base.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "Metadata.traits": 32,
    "Buffer.data": 24,
    "Array.size": 8,
    "Array.data": 16,
    "Api.XLA_FFI_Error_Create": 48,
    "Api.XLA_FFI_ThreadPool_Schedule": 136,
    "Api.XLA_FFI_ThreadPool_NumThreads": 144,
}
_METADATA_EXTENSION = 1
_RESOURCE_EXHAUSTED = 8
_NO_MEMORY = "xattn could not allocate its scratch memory"


def emit_handler(module: Module, program: Program, target: Target) -> None:
    """The handler and its helpers share one allocation: a count of users, the job, its workspace.

    A helper may start after the handler has returned, so the last user frees it.
    """
    _emit_helper(module)
    module.definitions.append(
        f'@message = private constant [{len(_NO_MEMORY) + 1} x i8] c"{_NO_MEMORY}\\00"'
    )
    f = module.function("ptr", "xla_handler", ["ptr"], exported=True)
    (frame,) = f.args
    succeeded, failed = f.label(), f.label()

    _answer_version_query(f, frame, then=succeeded)
    shared = _copy_job(f, frame, no_memory=failed)
    job = _job_in(shared)
    _fill_in_addresses(f, frame, job, program)
    _start_helpers(f, frame, shared)
    f.call("void", "work", job)
    all_done = _wait_for_helpers(f, job, target)
    _release(f, shared)
    f.leave(all_done, succeeded)

    f.place(failed)
    message = Value(f, "ptr", "@message")
    error = _call_xla(f, frame, "Error_Create", message, f.word(_RESOURCE_EXHAUSTED))
    f.return_and_begin(error, succeeded)
    f.finish(f.constant("ptr", 0))


def _field(structure: Value, name: str, type: str = "ptr") -> Value:
    return structure.at(OFFSETS[name]).load(type)


def _job_in(shared: Value) -> Value:
    return shared.at(8)


def _call_xla(f: Function, frame: Value, name: str, *arguments: Value) -> Value:
    """Each of XLA's functions takes a structure: its size, an extension, then the arguments."""
    words = [f.word(8 * (2 + len(arguments))), f.constant("ptr", 0), *arguments]
    structure = f.stack(f"[{len(words)} x i64]")
    for n, word in enumerate(words):
        structure.at(8 * n).store(word)
    function = _field(_field(frame, "CallFrame.api"), f"Api.XLA_FFI_{name}")
    return f.call("ptr", function, structure)


def _answer_version_query(f: Function, frame: Value, then: str) -> None:
    """XLA calls a handler once with no job, when it is registered."""
    answers = {
        "Metadata.api_version.major_version": API_MAJOR,
        "Metadata.api_version.minor_version": API_MINOR,
        "Metadata.traits": 0,
    }
    extension = _field(frame, "CallFrame.extension_start")
    with f.when(extension.differs(0)):
        kind = _field(extension, "Metadata_Extension.extension_base.type", "i32")
        is_query = kind.equals(_METADATA_EXTENSION)
        with f.when(is_query):
            metadata = _field(extension, "Metadata_Extension.metadata")
            for name, number in answers.items():
                metadata.at(OFFSETS[name]).store(f.constant("i32", number))
        f.leave(is_query, then)


def _copy_job(f: Function, frame: Value, no_memory: str) -> Value:
    """Gives the shared allocation, with the handler as its one user."""
    attribute = _field(frame, "CallFrame.attrs.attrs").load("ptr")
    template = _field(attribute, "Array.data")
    job_bytes = _field(attribute, "Array.size", "i64") * 8
    workspace_bytes = header_field(template, "workspace_bytes").load("i64")
    shared = f.call("ptr", "calloc", job_bytes + workspace_bytes + 8, 1)
    f.leave(shared.equals(0), no_memory)
    shared.store(f.word(1))
    job = _job_in(shared)
    f.call("ptr", "memcpy", job, template, job_bytes)
    header_field(job, "workspace").store(job.at(job_bytes))
    return shared


def _fill_in_addresses(f: Function, frame: Value, job: Value, program: Program) -> None:
    """The buffers are numbered through the arguments, and then through the results."""
    argument_count = _field(frame, "CallFrame.args.size", "i64")
    arguments = _field(frame, "CallFrame.args.args")
    results = _field(frame, "CallFrame.rets.rets")
    with f.loop(0, len(program.refs)) as n:
        slot = job.at((n + first_address(program)) * 8)
        index = slot.load("i64") - 1
        with f.when(index >= 0):
            as_argument = arguments.at(index * 8)
            as_result = results.at((index - argument_count) * 8)
            buffer = (index < argument_count).select(as_argument, as_result).load("ptr")
            slot.store(_field(buffer, "Buffer.data"))


def _start_helpers(f: Function, frame: Value, shared: Value) -> None:
    context = _field(frame, "CallFrame.ctx")
    threads = header_field(_job_in(shared), "threads").load("i64")
    pool_size = f.stack("i64")
    pool_size.store(f.word(1))
    with f.when(threads > 1):
        _call_xla(f, frame, "ThreadPool_NumThreads", context, pool_size)
    helper = Value(f, "ptr", "@help")
    with f.loop(1, threads.min(pool_size.load("i64"))):
        shared.atomic("add", 1)
        error = _call_xla(f, frame, "ThreadPool_Schedule", context, helper, shared)
        with f.when(error.differs(0)):
            shared.atomic("sub", 1)


def _wait_for_helpers(f: Function, job: Value, target: Target) -> Value:
    """Gives whether every task was done. Only a lack of memory leaves some untaken."""
    tasks = header_field(job, "tasks").load("i64")
    taken = header_field(job, "next_task").atomic("xchg", tasks).min(tasks)
    with f.repeat() as finished:
        f.leave(header_field(job, "tasks_done").atomic_load() >= taken, finished)
        give_way(f, target)
    return taken.equals(tasks)


def _emit_helper(module: Module) -> None:
    f = module.function("void", "help", ["ptr"])
    (shared,) = f.args
    f.call("void", "work", _job_in(shared))
    _release(f, shared)
    f.finish()


def _release(f: Function, shared: Value) -> None:
    with f.when(shared.atomic("sub", 1).equals(1)):
        f.call("void", "free", shared)
