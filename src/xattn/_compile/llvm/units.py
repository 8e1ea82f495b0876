"""Chooses the unit that multiplies a call's matrices: by the CPU, the dtype and the precision."""

import ctypes
import os
import sys
from functools import cache

from xattn._compile.llvm import isolation, known_product, target
from xattn._compile.llvm.target import Target, Unit

VECTOR, AMX, AVX512_BF16 = Unit("vector"), Unit("amx"), Unit("avx512-bf16")
# The values of XATTN_CPU_UNIT. A unit in software is slow, but lets any CPU test its kernels.
BY_NAME = {unit.name: unit for unit in (VECTOR, AMX, AVX512_BF16)} | {
    f"software-{unit.name}": unit._replace(in_software=True) for unit in (AMX, AVX512_BF16)
}

_PACKING = "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16"
_FEATURES = {AMX: (*_PACKING, "amx-tile", "amx-bf16"), AVX512_BF16: _PACKING}
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def target_for_call(dtype: str, precision: str) -> Target:
    """The host, with the unit for inputs of this dtype."""
    unit, host = VECTOR, target.host()
    if dtype == "bfloat16":
        unit = matrix_unit()
    elif dtype == "float32" and precision == "high" and matrix_unit().name == AMX.name:
        unit = matrix_unit()._replace(terms=2)  # three products are slower than FMAs elsewhere
    return host._replace(unit=unit)


@cache
def matrix_unit() -> Unit:
    """That of this process, which may be none. All its calls must use the same, for their bits."""
    host, name = target.host(), os.environ.get("XATTN_CPU_UNIT")
    if not name:
        return next((x for x in faster_units(host) if problem(x, host) is None), VECTOR)
    if name not in BY_NAME:
        raise ValueError(f"XATTN_CPU_UNIT must be one of {', '.join(BY_NAME)}; got {name!r}")
    if reason := problem(BY_NAME[name], host):
        raise ValueError(f"XATTN_CPU_UNIT is {name!r}, but {reason}")
    return BY_NAME[name]


def faster_units(cpu: Target) -> list[Unit]:
    """Those that would beat FMAs, the fastest first. Intel's AVX512-BF16 does not."""
    is_amd = cpu.has("sse4a")
    return [AMX, AVX512_BF16] if is_amd else [AMX]


def problem(unit: Unit, cpu: Target) -> str | None:
    """Why this process cannot use the unit. It asks Linux for AMX, and tries one product."""
    if unit not in _FEATURES:
        return None
    if missing := [name for name in _FEATURES[unit] if not cpu.has(name)]:
        return f"this CPU lacks {', '.join(missing)}"
    if unit == AMX and not _request_tiles():
        return "the system does not grant AMX's registers"
    verdict: list[bool] = []
    isolation.run_isolated(lambda: verdict.append(known_product.is_right(cpu._replace(unit=unit))))
    return None if verdict == [True] else "it gets a known product wrong"


def _request_tiles() -> bool:
    """It holds for all threads, and across ``fork``. Without it a tile's first use is fatal."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0
