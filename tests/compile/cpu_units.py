"""The matrix units that can run here: each in software, and those that this CPU has."""

import contextlib
import sys

import pytest
from backends import forget_answers

from xattn._compile.llvm import target, units

REAL = [x.name for x in (units.AMX, units.AVX512_BF16) if not units.problem(x, target.host())]
EVERY = ["software-amx", "software-avx512-bf16", *REAL]
AMX = [name for name in EVERY if name.endswith("amx")]


def forget_kernels():
    forget_answers()
    if "jax" in sys.modules:
        sys.modules["jax"].clear_caches()


@contextlib.contextmanager
def on_unit(name):
    """As if this process had started with XATTN_CPU_UNIT set to `name`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(units, "matrix_unit", lambda: units.BY_NAME[name])
        forget_kernels()
        try:
            yield
        finally:
            forget_kernels()
