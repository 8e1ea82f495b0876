"""The cores and threads that this process may use."""

import math
import os
from functools import cache
from pathlib import Path
from typing import Any

_FIRST_PROCESS = os.getpid()


def is_forked_child() -> bool:
    return os.getpid() != _FIRST_PROCESS


@cache
def _container_quota() -> float:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # no cgroup, or "max"
        return math.inf


def usable_cores() -> int:
    """Within the calling thread's affinity and the container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(cores or 1, _container_quota()))


@cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def blas_threads() -> int:
    """NumPy has no thread count of its own, so users limit it through its BLAS."""
    limits = [library.get_num_threads() for library in _blas_libraries()]
    if not limits:  # a BLAS that cannot be asked, such as Accelerate
        names = "VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"
        limits = [int(n) for name in names if (n := os.environ.get(name, "")).isdigit()]
    return max(1, min([usable_cores(), *limits]))
