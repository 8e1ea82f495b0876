"""Turns a pass and its tensors into launches. The host reads no tensor's values."""

import hashlib
import linecache
import sys
import threading
import types
import warnings
from collections.abc import Callable
from functools import cache
from math import ceil, prod
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
import triton
from torch import Tensor

from xattn._compile.dump import dump
from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH, Program, Ref
from xattn._compile.listing import Listing
from xattn._compile.trace import Signature, trace
from xattn._compile.triton import elementwise, kernels, tiles
from xattn._compile.triton.function import Argument, Variant
from xattn._compile.triton.source import Source
from xattn._compile.triton.tiles import Card, Config
from xattn._core.call import Call, Spec
from xattn._core.passes import Pass, Schedule

Emitter: TypeAlias = Callable[[Source, Program], None]
Tensors: TypeAlias = dict[str, Tensor]

# Triton decides this for its own functions as it is imported.
INTERPRETED = not isinstance(triton.language.sum, triton.JITFunction)
_INTERPRETER = threading.Lock()  # it keeps its place in the grid in a global
_traced = cache(trace)


class Launch(NamedTuple):
    kernel: triton.JITFunction
    grid: tuple[int, int]
    arguments: list[Tensor | float]
    options: dict[str, int | None]

    def start(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.options)


def run(pass_: Pass, call: Call, inputs: Tensors, outputs: Tensors) -> None:
    """Fill ``outputs``. ``inputs`` has the call's arrays, q first, and whatever else is read.

    An output spans every item, and must start at zero unless it has the axes of q, k or v.
    """
    open_sides = [side for side in ("left", "right") if getattr(call.spec, side) is None]
    signature = Signature(
        pass_=pass_,
        dtype="float32",
        inputs=tuple([(name, _dtype_name(x)) for name, x in inputs.items()]),
        outputs=tuple([(name, _dtype_name(x)) for name, x in outputs.items()]),
        absent=(*open_sides, *call.spec.absent()),
        score_mod=call.spec.score_mod,
        mask_mod=call.spec.mask_mod,
        packed=call.is_packed(),
        operand_dtype=_dtype_name(call.q),
        padded=True,
        precision=call.spec.precision,
    )
    device, spec = call.q.device, call.spec._replace(length=call.key_limit())
    launches = plan(signature, spec, inputs | outputs, card_of(device))
    if device.type == "meta":
        return  # but planned in full, so that a call fails here if it would on a GPU
    for launch in launches:
        if INTERPRETED:
            with _INTERPRETER, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                launch.start()
        else:
            with torch.cuda.device(device):
                launch.start()


def _dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(capability=80, processors=8)
    found = torch.cuda.get_device_properties(device)
    return Card(10 * found.major + found.minor, found.multi_processor_count)


def plan(signature: Signature, spec: Spec, arrays: Tensors, card: Card) -> list[Launch]:
    """The pass's kernels, in order. They follow from its schedule and its outputs' axes."""
    program = _traced(signature)
    outputs = program.refs[len(signature.inputs) :]
    planner = _Planner(signature, spec, arrays, card)
    if program.schedule is Schedule.MERGE:
        is_decoding = planner.items and 0 < planner.rows <= tiles.FEW_ROWS * planner.sequences
        return planner.split_keys() if is_decoding else planner.by_rows("merge")
    by_key = [kernels.is_by_key(ref) for ref in outputs]
    launches = [] if all(by_key) else planner.by_rows("add by rows")
    return launches + planner.by_keys() if any(by_key) else launches


class _Planner:
    """One call's `Variant`, and the values of its kernels' arguments."""

    def __init__(self, signature: Signature, spec: Spec, arrays: Tensors, card: Card) -> None:
        self.program = program = _traced(signature)
        *leading, groups, queries, depth = arrays["q"].shape
        pages, keys, width = arrays["v"].shape[-3:]
        page_size = keys if "block_table" in arrays else None
        if page_size is not None:
            keys = arrays["block_table"].shape[-1] * page_size if pages else 0
        self.sequences = arrays["cu_seqlens"].shape[-1] - 1 if program.sequences() else 1
        self.items, self.rows, self.keys = prod(leading), groups * queries, keys
        self.card, self.key_count = card, min(keys, spec.length or 0)
        self.numbers = {"queries": queries, "keys": keys, "pages": pages}
        self.numbers["sequences"] = self.sequences
        self.numbers |= {f"size_{axis}": size for axis, size in enumerate(leading)}
        for name in (x.detail for x in program.parameters if x.detail not in self.numbers):
            self.numbers[name] = spec.number(name)

        inputs = program.refs[: len(signature.inputs)]
        floats = [x.detail for x in program.parameters if x.dtype != "int32"]
        pairs = [ref for ref in program.refs if ref.axes == (ROWS, KEYS)]
        one_row = [x.name for x in pairs if x in inputs and arrays[x.name].shape[-3:-1] == (1, 1)]
        contiguous = [x.name for x in program.refs if _is_contiguous(arrays[x.name], x, keys)]
        pools = [x for x in inputs if x.paged and x.axes[1] is not None]
        self.variant = Variant(
            signature=signature,
            rank=arrays["q"].ndim,
            groups=max(groups, 1),
            depth=depth,
            width=width,
            positive=frozenset([name for name in floats if self.numbers[name] > 0]),
            contiguous=frozenset(contiguous),
            one_row=frozenset(one_row),
            page_size=page_size,
            unaligned=frozenset([x.name for x in pools if not _is_aligned(arrays[x.name])]),
        )
        self.arrays = arrays | {x.name: _readable(arrays[x.name], x) for x in inputs}
        self.work = tiles.work_for_each_pair(program, len(pairs) > len(one_row))

    def by_rows(self, loop: tiles.Loop) -> list[Launch]:
        config = self._configure(loop)
        return self._launch(kernels.by_rows, config, self.items * self.numbers["row_tiles"])

    def split_keys(self) -> list[Launch]:
        config = self._configure("split")
        blocks = self.items * self.numbers["row_tiles"]
        splits = tiles.count_splits(self.card, blocks, ceil(self.key_count / config.keys))
        if splits == 1 and self.sequences > 1:  # so many that the workspace would be large
            return self._launch(kernels.by_rows, config, blocks)
        self.numbers["splits"] = splits
        for n, state in enumerate(self.program.states):
            heads = [tiles.padded(self.variant.head_size(x)) for x in state.axes if x != ROWS]
            self._allocate(f"states_{n}", blocks * splits * config.rows * prod(heads), state.dtype)
        first = self._launch(kernels.split_keys, config, blocks, splits)
        return first + self._launch(kernels.merge_splits, config, blocks)

    def by_keys(self) -> list[Launch]:
        config = self._configure("add by keys")
        blocks = self.items * self.numbers["row_tiles"]
        columns = len(kernels.prepared_columns(self.program))
        self._allocate("reaches", blocks * 4, "int32")
        self._allocate("columns", blocks * columns * config.rows, "int32")
        first = self._launch(kernels.prepare_rows, config, blocks)
        return first + self._launch(kernels.by_keys, config, self.items * self.numbers["key_tiles"])

    def _configure(self, loop: tiles.Loop) -> Config:
        head_size = max(self.variant.depth, self.variant.width)
        dtype = tiles.SPLIT if self.variant.splits_factors() else _dtype_name(self.arrays["q"])
        config = tiles.choose_config(loop, self.card.capability, dtype, head_size, self.work)
        self.numbers["row_tiles"] = ceil(self.rows / config.rows)
        if self.rows:  # see `go_to_sequence`
            self.numbers["row_tiles"] += self.sequences - 1
        self.numbers["key_tiles"] = ceil(self.keys / config.keys)
        return config

    def _allocate(self, name: str, size: int, dtype: str) -> None:
        self.arrays[name] = self.arrays["q"].new_empty(size, dtype=getattr(torch, dtype))

    def _launch(self, emit: Emitter, config: Config, count: int, splits: int = 1) -> list[Launch]:
        if count == 0:
            return []
        kernel, arguments = _generate(emit, self.variant, config)
        return [
            Launch(kernel, (count, splits), list(map(self._value, arguments)), config.options())
        ]

    def _value(self, argument: Argument) -> Tensor | float:
        if argument.axis is None:
            return (self.numbers if argument.dtype else self.arrays)[argument.name]
        x = self.arrays[argument.name]
        return x.stride(argument.axis) // argument.unit if x.shape[argument.axis] > 1 else 0


def _is_contiguous(x: Tensor, ref: Ref, keys: int) -> bool:
    if ref.paged:
        return x.stride(-1) == 1
    if ref.axes[1] != KEYS:
        return ref.axes[1] is not None  # `_readable` sees to that
    return keys <= 1 or (x.shape[-1] > 1 and x.stride(-1) == 1)


def _is_aligned(x: Tensor) -> bool:
    """Whether its heads' vectors lie as `Variant.stride_unit` assumes."""
    (*strides, last), size = x.stride(), x.shape[-1]
    unit = min(size & -size, 8) or 1
    in_units = all(
        n == 1 or stride % unit == 0 for n, stride in zip(x.shape, strides, strict=False)
    )
    return in_units and (last == 1 or size <= 1) and x.data_ptr() % 16 == 0


def _readable(x: Tensor, ref: Ref) -> Tensor:
    """``x``, or a copy if its heads' vectors are not aligned. A pool is never copied."""
    if ref.dtype == "bool":
        return x.view(torch.uint8)
    if ref.dtype == "float8_e4m3fn":
        return x.view(torch.int8)
    if ref.paged or ref.axes[1] not in (DEPTH, WIDTH) or _is_aligned(x):
        return x
    return x.clone(memory_format=torch.contiguous_format)


@cache
def _generate(
    emit: Emitter, variant: Variant, config: Config
) -> tuple[triton.JITFunction, list[Argument]]:
    source = Source(variant, config, outer=KEYS if emit is kernels.by_keys else ROWS)
    program = _traced(variant.signature)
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
    return getattr(module, name), list(source.arguments.values())
