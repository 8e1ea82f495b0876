"""Turns a traced pass and its tensors into launches. The host reads no tensor's values."""

import hashlib
import linecache
import sys
import threading
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH, Program, Ref
from xattn._compile.trace import Signature, trace
from xattn._compile.triton import elementwise, kernels, tiles
from xattn._compile.triton.function import Argument, Variant
from xattn._compile.triton.source import Source
from xattn._compile.triton.tiles import Card, Tiles
from xattn._core.call import Array, Spec

Emitter = Callable[[Source, Program], None]

# Triton decides this for its own functions as it is imported.
INTERPRETED = not isinstance(triton.language.sum, triton.JITFunction)
_INTERPRETER = threading.Lock()  # it keeps its place in the grid in a global
_traced = cache(trace)
# A product that is fused into a subtraction does not cancel its own rounded value, and with large
# numbers the difference overflows an exponential.
_UNFUSED = {"enable_fp_fusion": False}


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    arguments: list[Any]
    options: dict[str, Any]


@cache
def card_of(device: Any) -> Card:
    if device.type != "cuda":
        return Card(capability=80, processors=8)
    found = torch.cuda.get_device_properties(device)
    return Card(10 * found.major + found.minor, found.multi_processor_count)


def run(signature: Signature, spec: Spec, arrays: dict[str, Array]) -> None:
    """``arrays`` holds the signature's inputs and outputs."""
    device = arrays["q"].device
    launches = plan(signature, spec, arrays, card_of(device))
    if device.type == "meta":
        deque(launches, maxlen=0)  # planned in full, so that a call fails here if it would on a GPU
        return
    if INTERPRETED:
        with _INTERPRETER, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return _start(launches)
    with torch.cuda.device(device):
        _start(launches)


def _start(launches: Iterator[Launch]) -> None:
    for kernel, grid, arguments, options in launches:
        kernel[grid](*arguments, **options)


def plan(
    signature: Signature, spec: Spec, arrays: dict[str, Array], card: Card
) -> Iterator[Launch]:
    """The pass's kernels, in order. They write each output whole, but add to one of pairs."""
    program, q = _traced(signature), arrays["q"]
    (*leading, groups, queries, depth), (keys, width) = q.shape, arrays["v"].shape[-2:]
    items, rows = prod(leading), groups * queries
    values: dict[str, Any] = {f"size_{axis}": size for axis, size in enumerate(leading)}
    values |= {"queries": queries, "keys": keys}
    for name in (x.detail for x in program.parameters if x.detail not in values):
        values[name] = spec.number(name)

    positive = [x.detail for x in program.parameters if x.dtype != "int32" and values[x.detail] > 0]
    variant = Variant(signature, q.ndim, max(groups, 1), depth, width, tuple(positive))
    inputs, outputs = program.refs[: len(signature.inputs)], program.refs[len(signature.inputs) :]
    values |= {ref.name: _readable(arrays[ref.name], ref, variant) for ref in inputs}
    values |= {ref.name: arrays[ref.name] for ref in outputs}
    pairs = [ref for ref in program.refs if ref.axes == (ROWS, KEYS)]
    variant = variant._replace(
        contiguous=tuple([x.name for x in program.refs if _is_contiguous(values[x.name], x, keys)]),
        one_row=tuple(
            [x.name for x in pairs if x in inputs and values[x.name].shape[-3:-1] == (1, 1)]
        ),
    )

    dtype = signature.operand_dtype or signature.dtype
    work = tiles.work_for_each_pair(program, len(pairs) > len(variant.one_row))

    def tiles_for(kind: str) -> Tiles:
        chosen = tiles.choose_tiles(kind, card.capability, dtype, max(depth, width), work)
        values.update(row_tiles=-(-rows // chosen.rows), key_tiles=-(-keys // chosen.keys))
        return chosen

    def launch(emit: Emitter, chosen: Tiles, programs: int, splits: int = 1) -> Iterator[Launch]:
        if programs:
            kernel, arguments = _generate(emit, variant, chosen)
            options = {"num_warps": chosen.warps, "num_stages": chosen.stages, **_UNFUSED}
            options |= {"maxnreg": chosen.registers} if chosen.registers else {}
            yield Launch(
                kernel, (programs, splits), [_value(x, values) for x in arguments], options
            )

    if program.merge is not None and 0 < items * rows <= items * tiles.FEW_ROWS:
        chosen = tiles_for("decode")
        blocks = items * values["row_tiles"]
        reach = keys if spec.length is None else min(keys, spec.length)
        splits = values["splits"] = tiles.count_splits(card, blocks, -(-reach // chosen.keys))
        for n, state in enumerate(program.states):
            size = chosen.rows * (tiles.padded(width) if WIDTH in state.axes else 1)
            values[f"states_{n}"] = q.new_empty(blocks * splits * size, dtype=torch.float32)
        yield from launch(kernels.split_keys, chosen, blocks, splits)
        yield from launch(kernels.merge_splits, chosen, blocks)
        return

    if not all(map(kernels.is_by_key, outputs)):
        chosen = tiles_for("rows" if program.merge is None else "forward")
        yield from launch(kernels.by_rows, chosen, items * values["row_tiles"])
    if any(map(kernels.is_by_key, outputs)):
        chosen = tiles_for("keys")
        blocks, columns = items * values["row_tiles"], len(kernels.prepared_columns(program))
        values["reaches"] = q.new_empty(blocks * 4, dtype=torch.int32)
        values["columns"] = q.new_empty(blocks * columns * chosen.rows, dtype=torch.int32)
        yield from launch(kernels.prepare_rows, chosen, blocks)
        yield from launch(kernels.by_keys, chosen, items * values["key_tiles"])


def _is_contiguous(x: Array, ref: Ref, keys: int) -> bool:
    if ref.axes[1] != KEYS:
        return ref.axes[1] is not None  # `_readable` sees to that
    return keys <= 1 or (x.shape[-1] > 1 and x.stride(-1) == 1)


def _readable(x: Array, ref: Ref, variant: Variant) -> Array:
    """``x``, or a copy if its heads' vectors are scattered, or not aligned as `Variant` says."""
    if ref.dtype == "bool":
        return x.view(torch.uint8)
    if ref.axes[1] not in (DEPTH, WIDTH):
        return x
    unit, (*strides, last) = variant.unit(ref), x.stride()
    aligned = all(n == 1 or stride % unit == 0 for n, stride in zip(x.shape, strides, strict=False))
    if aligned and (last == 1 or x.shape[-1] <= 1) and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _value(argument: Argument, values: dict[str, Any]) -> Any:
    name, axis, unit = argument
    x = values[name]
    if axis is None:
        return x
    return x.stride(axis) // unit if x.shape[axis] > 1 else 0


@cache
def _generate(emit: Emitter, variant: Variant, chosen: Tiles) -> tuple[Any, list[Argument]]:
    source, name = Source(variant, chosen, KEYS if emit is kernels.by_keys else ROWS), emit.__name__
    emit(source, _traced(variant.signature))
    routines = elementwise.INTERPRETED if INTERPRETED else elementwise.ON_DEVICE
    text = (
        f"import triton\nimport triton.language as tl\n{routines}\n{source.text(f'xattn_{name}')}"
    )
    # Triton reads a function's source, and looks its module up by name.
    module = types.ModuleType(f"xattn_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}")
    filename = f"<{module.__name__}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    exec(compile(text, filename, "exec"), module.__dict__)
    sys.modules[module.__name__] = module
    return getattr(module, f"xattn_{name}"), list(source.arguments.values())
