"""The cores and threads that this process may use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import LibController

_FIRST_PROCESS = os.getpid()
_PROC = Path("/proc/self")


def is_forked_child() -> bool:
    return os.getpid() != _FIRST_PROCESS


def usable_cores() -> int:
    """Within the calling thread's affinity and the process's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(cores or 1, _cpu_quota()))


@cache
def _cpu_quota() -> float:
    """The least quota of this process's cgroup and those above it, in cores.

    joblib's ``cpu_count`` reads only the topmost group, and so misses a systemd unit's quota.
    """
    try:
        return min(map(_quota_of, _cgroup_folders()), default=math.inf)
    except OSError:  # not Linux
        return math.inf


def _cgroup_folders() -> Iterator[Path]:
    groups = {}  # by the type of file system, which is "cgroup" for version 1
    for line in _read_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = Path(path)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = Path(path)

    for line in _read_lines("mountinfo"):
        mount, _, source = line.partition(" - ")
        group = groups.get(source.partition(" ")[0])
        if group is None:
            continue
        # A container mounts only its own part of the tree.
        mounted_group, mount_point = map(_unescape, mount.split(" ")[3:5])
        yield mount_point
        for ancestor in (group, *group.parents):
            if mounted_group in ancestor.parents:
                yield mount_point / ancestor.relative_to(mounted_group)


def _read_lines(name: str) -> list[str]:
    return [os.fsdecode(line) for line in (_PROC / name).read_bytes().splitlines()]


def _unescape(path: str) -> Path:
    """Linux writes a space in a mount's path as ``\\040``."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path))


def _quota_of(folder: Path) -> float:
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # versions 2 and 1
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return math.ceil(int(quota) / int(period))
    return math.inf


@cache
def _blas_libraries() -> list["LibController"]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def blas_threads() -> int:
    """NumPy has no thread count of its own, so users limit it through its BLAS."""
    limits = [library.get_num_threads() for library in _blas_libraries()]
    if not limits:  # a BLAS that cannot be asked, such as Accelerate
        settings = os.getenv("VECLIB_MAXIMUM_THREADS", ""), os.getenv("OMP_NUM_THREADS", "")
        limits = [int(setting) for setting in settings if setting.isdecimal()]
    return max(1, min([usable_cores(), *limits]))
