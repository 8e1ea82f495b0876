"""Timing and memory measurement shared by the benchmarks."""

import ctypes
import gc
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

Run = Callable[[], Any]

# In seconds. A framework's idle threads spin for a while, at the cost of whoever runs next.
PAUSE = 0.12
BURST = 0.1  # the least that a sample lasts
_HEAD_START = 10**7  # cycles of a GPU, so about 5 ms


class Timing(NamedTuple):
    median: float  # seconds
    spread: float  # interquartile range over the median


def interleave(runs: dict[str, Run], seconds: float, rounds: int = 7) -> dict[str, Timing]:
    """Time the runs in turn, for at least ``rounds`` rounds and ``seconds`` in all.

    Each run must wait for its own result. Short ones are timed in bursts.
    """
    bursts = {}
    for name, run in runs.items():
        bursts[name] = 1
        run()
        while (once := _time(run, bursts[name])) * bursts[name] < BURST:
            bursts[name] = math.ceil(1.2 * BURST / once)
    samples: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for name, run in runs.items():
            time.sleep(PAUSE)
            samples[name].append(_time(run, bursts[name]))
    return {name: _summarise(times) for name, times in samples.items()}


def _time(run: Run, repeats: int) -> float:
    """A run's ``before``, if it has one, comes ahead of each repeat and is not timed."""
    before, total = getattr(run, "before", lambda: None), 0.0
    for _ in range(repeats):
        before()
        start = time.perf_counter()
        run()
        total += time.perf_counter() - start
    return total / repeats


def _summarise(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, (high - low) / median)


def _status(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def added_memory(run: Run) -> float | None:
    """The MiB by which one run raises this process's resident memory. Linux with glibc only.

    A run that knows its ``planned_memory`` is asked instead.
    """
    if hasattr(run, "planned_memory"):
        return run.planned_memory()
    if platform.libc_ver()[0] != "glibc":
        return None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    run()
    return max(0.0, _status("VmHWM") - before)


def added_cuda_memory(run: Run) -> float:
    """The same for PyTorch's allocator on the GPU."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def device_seconds(queue: Run) -> float:
    """The GPU's time for the work that a run queues. It is kept busy until the host is done."""
    import torch

    def once() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START)
        start.record()
        queue()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return statistics.median(once() for _ in range(7))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware(packages: Iterable[str] = ("numpy", "torch", "jax", "llvmlite")) -> str:
    name, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if info.exists():
        models = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = models[0].partition(":")[2].strip() if models else name
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{name}, {cores()} cores; Python {platform.python_version()}, {versions}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|" + "---|" * len(names))


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.{1 if seconds < 0.1 else 0}f} ms"


def mebibytes(size: float | None) -> str:
    return "n/a" if size is None else f"{size:.0f}"
