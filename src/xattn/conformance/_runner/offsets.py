"""Small inputs at the far end of a large allocation, where an index needs more bits.

Nothing writes to the rest of the allocation, so on a CPU it takes addresses and no memory.
"""

import math
import os

from xattn._backends.loading import LoadedFramework, Native
from xattn.conformance._runner.tags import FAR_OFFSETS

_ALIGNMENT = 256  # Fast kernels demand aligned rows.


def move_far(
    framework: LoadedFramework, dtype: str, view: str, arrays: dict[str, Native]
) -> dict[str, Native]:
    """The arguments of a call, with that kind of view. Without room it raises `MemoryError`."""
    if "block_table" not in arrays:
        return arrays | _spread(framework, dtype, {name: arrays[name] for name in "qkv"})
    sizes = [math.prod(arrays[name].shape[1:]) for name in ("k_pages", "v_pages")]
    before = math.ceil(2**31 / min(sizes)) if view == FAR_OFFSETS else 2**16
    used = len(arrays["k_pages"])
    pages = before + used
    # The pools overlap, in pages that neither uses, which halves the allocation.
    memory = _allocate(framework, dtype, (pages + used) * max(sizes))
    pools = {}
    for name, start in (("k_pages", 0), ("v_pages", used * max(sizes))):
        shape = (pages, *arrays[name].shape[1:])
        pools[name] = memory[start : start + math.prod(shape)].reshape(shape)
        pools[name][before:] = arrays[name]
    return arrays | pools | {"block_table": arrays["block_table"] + before}


def _spread(framework: LoadedFramework, dtype: str, arrays: dict[str, Native]) -> dict[str, Native]:
    """Views whose first stride fits in 32 bits, while the offset of their last rows does not."""
    rows = max(len(x) for x in arrays.values())
    stride = _aligned(2**31 / max(rows * 7 // 8, 2))
    memory = _allocate(framework, dtype, rows * stride).reshape(rows, stride)
    views, start = {}, 0
    for name, x in arrays.items():
        size = math.prod(x.shape[1:])
        views[name] = memory[: len(x), start : start + size].reshape(x.shape)
        views[name][...] = x
        start += _aligned(size)
    return views


def _aligned(size: float) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _allocate(framework: LoadedFramework, dtype: str, size: int) -> Native:
    # POSIX systems promise memory that they lack, and the function may copy its arguments.
    if not framework.gpu and os.name == "posix":
        needed = 2 * size * framework.empty(1, dtype).itemsize
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise MemoryError(f"it needs {needed / 2**30:.0f} GiB of memory")
    return framework.empty(size, dtype)
