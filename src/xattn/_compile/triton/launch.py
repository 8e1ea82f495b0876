"""From a kernel's text to a function that Triton compiles, and its start on the device."""

import hashlib
import linecache
import sys
import threading
import types
import warnings
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch
import triton
from torch import Tensor

from xattn._compile.dump import dump
from xattn._compile.ir import KEYS, ROWS, Program
from xattn._compile.listing import Listing
from xattn._compile.trace import trace
from xattn._compile.triton import elementwise, kernels
from xattn._compile.triton.function import Argument, Variant
from xattn._compile.triton.source import Source
from xattn._compile.triton.tiles import Config

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

Emitter: TypeAlias = Callable[[Source, Program], None]

# Triton decides this for its own functions as it is imported.
INTERPRETED = not isinstance(triton.language.sum, triton.JITFunction)
_INTERPRETER = threading.Lock()  # it keeps its place in the grid in a global
program_of = cache(trace)


class DeviceKernel:
    def __init__(self, function: triton.JITFunction, options: dict[str, int | None]) -> None:
        self.function, self.options = function, options
        # Triton would look at every argument to find the binary, and it depends on none.
        self.binaries: dict[torch.device, CompiledKernel] = {}


class Launch(NamedTuple):
    kernel: DeviceKernel
    grid: tuple[int, int, int]
    arguments: list[Tensor | float]

    def start(self, device: torch.device) -> None:
        kernel, grid, arguments = self
        if device.type == "meta":
            return
        if INTERPRETED:
            with _INTERPRETER, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                kernel.function[grid](*arguments, **kernel.options)
            return
        with torch.cuda.device(device.index):
            if device not in kernel.binaries:
                binary = kernel.function.warmup(*arguments, grid=grid, **kernel.options)
                kernel.binaries[device] = binary
            kernel.binaries[device][grid](*arguments)


@cache
def generate(
    emit: Emitter, variant: Variant, config: Config
) -> tuple[DeviceKernel, list[Argument]]:
    source = Source(variant, config, outer=KEYS if emit is kernels.by_keys else ROWS)
    program = program_of(variant.signature)
    emit(source, program)
    name = f"xattn_{emit.__name__}"
    routines = elementwise.INTERPRETED if INTERPRETED else elementwise.ON_DEVICE
    text = f"import triton\nimport triton.language as tl\n{routines}\n{source.text(name)}"
    key = hashlib.sha256(text.encode()).hexdigest()
    dump(
        f"{variant.signature.pass_.name}-triton-{emit.__name__}-{key[:8]}",
        lambda: {"program.txt": Listing(program).text, "kernel.py": text},
    )
    # Triton reads a function's source, and looks its module up by name.
    module = types.ModuleType(f"xattn_kernel_{key[:16]}")
    filename = f"<{module.__name__}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    exec(compile(text, filename, "exec"), module.__dict__)
    sys.modules[module.__name__] = module
    return DeviceKernel(getattr(module, name), config.options()), list(source.arguments.values())
