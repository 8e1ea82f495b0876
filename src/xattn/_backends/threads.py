"""Runs NumPy work on the cores that this process may use.

Threads are started for each call, so that there is no pool for ``fork`` to break. BLAS is held to
one thread meanwhile. That limit is process-wide, so overlapping calls share it, and the last one to
finish puts the user's setting back.
"""

import contextvars
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

Job = TypeVar("Job")


@cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(library: Any, count: int) -> None:
    # From 3.8 the public setter ignores all threads but the first to call it, and stays that
    # thread's. Here any thread may be the one that has to restore the limit.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


@cache
def _container_quota() -> float:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # no cgroup, or "max"
        return math.inf


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(cores or 1, _container_quota()))


class _BlasLimit:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.found: list[int] = []

    def restore(self) -> None:
        for library, count in zip(_blas_libraries(), self.found, strict=True):
            _set_threads(library, count)

    def after_fork(self) -> None:
        """The calls that held the limit do not exist in the child."""
        self.lock = threading.Lock()
        if self.holders:
            self.holders = 0
            self.restore()


_limit = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.after_fork)


@contextmanager
def borrowed_cores() -> Iterator[int]:
    """Hold BLAS to one thread, and give the number of threads that the user's limits allow."""
    with _limit.lock:
        if not _limit.holders:
            _limit.found = [library.get_num_threads() for library in _blas_libraries()]
        _limit.holders += 1
        for library in _blas_libraries():
            _set_threads(library, 1)
        limits = _limit.found
    try:
        if not limits:  # a BLAS that cannot be asked, such as Accelerate
            names = "VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"
            limits = [int(n) for name in names if (n := os.environ.get(name, "")).isdigit()]
        yield max(1, min([_usable_cores(), *limits]))
    finally:
        with _limit.lock:
            _limit.holders -= 1
            if not _limit.holders:
                _limit.restore()


def run_all(work: Callable[[Job], object], jobs: Sequence[Job], threads: int) -> None:
    """Do the jobs in order of starting, on this thread and ``threads - 1`` more."""
    waiting, errors = deque(jobs), []

    def drain() -> None:
        try:
            while True:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                work(job)
        except BaseException as error:
            waiting.clear()
            errors.append(error)

    # A copy of the context carries NumPy's error state into each thread.
    helpers = [
        threading.Thread(target=contextvars.copy_context().run, args=(drain,), name="xattn")
        for _ in range(min(threads, len(jobs)) - 1)
    ]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
