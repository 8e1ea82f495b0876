"""Plans a pass's launches from the shapes and strides. The host reads no tensor's values."""

from functools import cache
from math import prod
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH, Ref
from xattn._compile.trace import Signature
from xattn._compile.triton import kernels, tiles
from xattn._compile.triton.function import Argument, Variant
from xattn._compile.triton.launch import DeviceKernel, Emitter, Launch, generate, program_of
from xattn._compile.triton.tiles import Card, Config
from xattn._core.array import ceil_div
from xattn._core.call import Call
from xattn._core.passes import Pass, Schedule

Tensors: TypeAlias = dict[str, Tensor]


class _Step(NamedTuple):
    kernel: DeviceKernel
    grid: tuple[int, int, int]
    arguments: list[float | str]  # what changes from call to call is here by its name


class Plan(NamedTuple):
    """It holds no tensor, and serves every call with the same `plan_key`."""

    steps: list[_Step]
    reread: list[Ref]  # the inputs that `_readable` changes
    workspace: dict[str, tuple[int, torch.dtype]]

    def run(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        """Fill ``outputs``."""
        device, arrays = call.q.device, inputs | outputs
        for ref in self.reread:
            arrays[ref.name] = _readable(arrays[ref.name], ref)
        for name, (size, dtype) in self.workspace.items():
            arrays[name] = torch.empty(size, dtype=dtype, device=device)
        values: dict[str, Tensor | float] = {"offset": call.spec.offset, "length": call.key_limit()}
        values.update(arrays)
        for kernel, grid, arguments in self.steps:
            found = [values[x] if type(x) is str else x for x in arguments]
            Launch(kernel, grid, found).start(device)


def plan_key(call: Call, inputs: Tensors) -> object:
    """What a plan depends on, beyond the kind of call."""
    memory = [(x.shape, x.stride(), x.data_ptr() % 16) for x in inputs.values()]
    return _most_keys(call), *memory


def _most_keys(call: Call) -> int:
    """Rounded up to a power of two, so that the steps of decoding share a plan."""
    return min(1 << max(call.key_count() - 1, 0).bit_length(), call.capacity())


def make_plan(pass_: Pass, call: Call, inputs: Tensors, outputs: Tensors) -> Plan:
    """The pass's kernels follow from its schedule and its outputs' axes.

    ``inputs`` has the call's arrays, q first, and whatever else is read. An output spans every
    item, and must start at zero unless it has the axes of q, k or v.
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
    planner = _Planner(signature, call, inputs | outputs)
    if pass_.schedule is Schedule.ADD:
        by_key = [kernels.is_by_key(ref) for ref in planner.program.refs[len(inputs) :]]
        if not all(by_key):
            planner.by_rows("add by rows")
        if any(by_key):
            planner.by_keys()
    elif planner.items and 0 < planner.rows <= tiles.FEW_ROWS * planner.sequences:
        planner.split_keys()
    else:
        planner.by_rows("merge")
    return planner.plan


def _dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # a small card, so that the interpreter meets splits and bands
        return Card(capability=80, processors=8, cache_bytes=2**14)
    found = torch.cuda.get_device_properties(device)
    return Card(10 * found.major + found.minor, found.multi_processor_count, found.L2_cache_size)


class _Planner:
    """One call's `Variant`, and the values of its kernels' arguments."""

    def __init__(self, signature: Signature, call: Call, arrays: Tensors) -> None:
        self.program = program = program_of(signature)
        *leading, groups, queries, depth = call.q.shape
        pages, page_size, width = call.v.shape[-3:]
        self.sequences = arrays["cu_seqlens"].shape[-1] - 1 if program.sequences() else 1
        self.items, self.rows, self.keys = prod(leading), groups * queries, call.capacity()
        self.card, self.most_keys = card_of(call.q.device), _most_keys(call)
        self.numbers = {"queries": queries, "keys": self.keys, "pages": pages}
        self.numbers["sequences"] = self.sequences
        item_bytes = self.most_keys * (depth + width) * arrays["k"].itemsize
        self.numbers["band"] = tiles.items_in_band(self.card, self.items, item_bytes)
        self.numbers |= {f"size_{axis}": size for axis, size in enumerate(leading)}
        self.spec = call.spec

        inputs = program.refs[: len(signature.inputs)]
        floats = [x.detail for x in program.parameters if x.dtype != "int32"]
        pairs = [ref for ref in program.refs if ref.axes == (ROWS, KEYS)]
        one_row = [x.name for x in pairs if x in inputs and arrays[x.name].shape[-3:-1] == (1, 1)]
        contiguous = [x.name for x in program.refs if _is_contiguous(arrays[x.name], x, self.keys)]
        pools = [x for x in inputs if x.paged and x.axes[1] is not None]
        self.variant = Variant(
            signature=signature,
            rank=arrays["q"].ndim,
            groups=max(groups, 1),
            depth=depth,
            width=width,
            positive=frozenset([name for name in floats if self._number(name) > 0]),
            contiguous=frozenset(contiguous),
            one_row=frozenset(one_row),
            page_size=None if call.block_table is None else page_size,
            unaligned=frozenset([x.name for x in pools if not _is_aligned(arrays[x.name])]),
        )
        self.arrays = arrays | {x.name: _readable(arrays[x.name], x) for x in inputs}
        reread = [x for x in inputs if self.arrays[x.name] is not arrays[x.name]]
        self.plan = Plan([], reread, {})
        self.work = tiles.work_for_each_pair(program, len(pairs) > len(one_row))

    def by_rows(self, loop: tiles.Loop) -> None:
        config = self._configure(loop)
        self._launch(kernels.by_rows, config, self.items * self.numbers["row_tiles"])

    def split_keys(self) -> None:
        config = self._configure("split")
        blocks = self.items * self.numbers["row_tiles"]
        if tiles.fills(self.card, blocks):
            self._launch(kernels.by_rows, config, blocks)
            return
        splits = tiles.count_splits(self.card, blocks, ceil_div(self.most_keys, config.keys))
        self.numbers["splits"] = splits
        for n, state in enumerate(self.program.states):
            heads = [tiles.padded(self.variant.head_size(x)) for x in state.axes if x != ROWS]
            self._allocate(f"states_{n}", blocks * splits * config.rows * prod(heads), state.dtype)
        self._launch(kernels.split_keys, config, blocks, splits)
        self._launch(kernels.merge_splits, config, blocks)

    def by_keys(self) -> None:
        config = self._configure("add by keys")
        blocks = self.items * self.numbers["row_tiles"]
        columns = len(kernels.prepared_columns(self.program))
        self._allocate("reaches", blocks * 4, "int32")
        self._allocate("columns", blocks * columns * config.rows, "int32")
        self._launch(kernels.prepare_rows, config, blocks)
        self._launch(kernels.by_keys, config, self.items * self.numbers["key_tiles"])

    def _configure(self, loop: tiles.Loop) -> Config:
        head_size = max(self.variant.depth, self.variant.width)
        dtype = tiles.SPLIT if self.variant.splits_factors() else _dtype_name(self.arrays["q"])
        config = tiles.choose_config(loop, self.card.capability, dtype, head_size, self.work)
        self.numbers["row_tiles"] = ceil_div(self.rows, config.rows)
        if self.rows:  # see `go_to_sequence`
            self.numbers["row_tiles"] += self.sequences - 1
        self.numbers["key_tiles"] = ceil_div(self.keys, config.keys)
        return config

    def _allocate(self, name: str, size: int, dtype: str) -> None:
        self.plan.workspace[name] = size, getattr(torch, dtype)

    def _launch(self, emit: Emitter, config: Config, count: int, splits: int = 1) -> None:
        if count == 0:
            return
        kernel, arguments = generate(emit, self.variant, config)
        self.plan.steps.append(_Step(kernel, (count, splits, 1), list(map(self._value, arguments))))

    def _number(self, name: str) -> float:
        number = self.numbers[name] if name in self.numbers else self.spec.number(name)
        assert number is not None
        return number

    def _value(self, argument: Argument) -> float | str:
        if argument.axis is None:
            changes = argument.dtype is None or argument.name in ("offset", "length")
            return argument.name if changes else self._number(argument.name)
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
