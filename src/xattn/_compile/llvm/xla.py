"""The entry point for XLA's foreign function interface, which runs a job on XLA's own threads.

It is native code, so a compiled JAX program needs neither Python nor its lock to run a kernel.
The call's one attribute is the job, whose addresses hold the numbers of XLA's buffers, from 1.
"""

from xattn._compile.ir import Program
from xattn._compile.llvm.builder import Function, Module, Value
from xattn._compile.llvm.job import first_address, header_field
from xattn._compile.llvm.system import give_way
from xattn._compile.llvm.target import Target

# Byte offsets in the structures of xla/ffi/api/c_api.h, whose layout XLA keeps stable.
_EXTENSION, _API, _CONTEXT, _ARG_COUNT, _ARGS, _RESULTS, _ATTRIBUTES = 8, 16, 24, 56, 72, 112, 160
_EXTENSION_TYPE, _METADATA, _METADATA_TYPE = 8, 24, 1
_MAJOR, _MINOR, _TRAITS, _VERSION = 24, 28, 32, (0, 1)
_BUFFER_DATA, _ARRAY_SIZE, _ARRAY_DATA = 24, 8, 16
_CREATE_ERROR, _SCHEDULE, _THREAD_COUNT = 48, 136, 144
_RESOURCE_EXHAUSTED = 8

_NO_MEMORY = "xattn could not allocate its scratch memory"


def emit_handler(module: Module, program: Program, target: Target) -> None:
    _emit_helper(module)
    module.definitions.append(
        f'@message = private constant [{len(_NO_MEMORY) + 1} x i8] c"{_NO_MEMORY}\\00"'
    )
    f = module.function("ptr", "xla_handler", ["ptr"], exported=True)
    (frame,), null = f.args, f.constant("ptr", 0)
    succeeded, failed = f.label(), f.label()

    def ask_xla(function: int, *fields: Value) -> Value:
        words = [f.word(8 * (len(fields) + 2)), null, *fields]
        request = f.stack(f"[{len(words)} x i64]")
        for n, word in enumerate(words):
            request.at(8 * n).store(word)
        return f.call("ptr", frame.at(_API).load("ptr").at(function).load("ptr"), request)

    extension = frame.at(_EXTENSION).load("ptr")
    with f.when(extension.differs(0)):
        wants_version = extension.at(_EXTENSION_TYPE).load("i32").equals(_METADATA_TYPE)
        with f.when(wants_version):
            for at, number in zip((_MAJOR, _MINOR, _TRAITS), (*_VERSION, 0), strict=True):
                extension.at(_METADATA).load("ptr").at(at).store(f.constant("i32", number))
        f.leave(wants_version, succeeded)

    # One allocation holds a count of its users, the job and the workspace. A helper may start
    # after this call has returned, so the last user frees it.
    attribute = frame.at(_ATTRIBUTES).load("ptr").load("ptr")
    template, size = (
        attribute.at(_ARRAY_DATA).load("ptr"),
        attribute.at(_ARRAY_SIZE).load("i64") * 8,
    )
    memory = f.call(
        "ptr", "calloc", size + 8 + header_field(template, "workspace_bytes").load("i64"), 1
    )
    f.leave(memory.equals(0), failed)
    memory.store(f.word(1))
    job = memory.at(8)
    f.call("ptr", "memcpy", job, template, size)
    header_field(job, "workspace").store(job.at(size))
    _fill_in_addresses(f, frame, job, program)

    context, pool_size = frame.at(_CONTEXT).load("ptr"), f.stack("i64")
    pool_size.store(f.word(1))
    with f.when(header_field(job, "threads").load("i64") > 1):
        ask_xla(_THREAD_COUNT, context, pool_size)
    with f.loop(1, header_field(job, "threads").load("i64").min(pool_size.load("i64"))):
        memory.atomic("add", 1)
        with f.when(ask_xla(_SCHEDULE, context, Value(f, "ptr", "@help"), memory).differs(0)):
            memory.atomic("sub", 1)
    f.call("void", "work", job)

    # Wait for the tasks that helpers have taken. Only a lack of memory leaves others untaken.
    tasks = header_field(job, "tasks").load("i64")
    taken = header_field(job, "next_task").atomic("xchg", tasks).min(tasks)
    with f.repeat() as finished:
        f.leave(header_field(job, "tasks_done").atomic_load() >= taken, finished)
        give_way(f, target)
    _release(f, memory)
    f.leave(taken.equals(tasks), succeeded)

    f.place(failed)
    error = ask_xla(_CREATE_ERROR, Value(f, "ptr", "@message"), f.word(_RESOURCE_EXHAUSTED))
    f.return_and_begin(error, succeeded)
    f.finish(null)


def _fill_in_addresses(f: Function, frame: Value, job: Value, program: Program) -> None:
    count = frame.at(_ARG_COUNT).load("i64")
    with f.loop(0, len(program.refs)) as n:
        slot = job.at((n + first_address(program)) * 8)
        number = slot.load("i64") - 1
        with f.when(number >= 0):
            buffers = (number < count).select(frame.at(_ARGS), frame.at(_RESULTS)).load("ptr")
            buffer = buffers.at((number < count).select(number, number - count) * 8).load("ptr")
            slot.store(buffer.at(_BUFFER_DATA).load("ptr"))


def _emit_helper(module: Module) -> None:
    f = module.function("void", "help", ["ptr"])
    f.call("void", "work", f.args[0].at(8))
    _release(f, f.args[0])
    f.finish()


def _release(f: Function, memory: Value) -> None:
    with f.when(memory.atomic("sub", 1).equals(1)):
        f.call("void", "free", memory)
