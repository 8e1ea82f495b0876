"""Runs a job on several threads. They are started for the call, so ``fork`` finds no pool."""

import contextlib
import threading
from array import array
from collections.abc import Callable

from xattn._compile.llvm.job import Header

CANCELLED = Header._fields.index("cancelled")


def run_on_threads(
    work: Callable[[int], None], words: array, count: int, *, take_part: bool, holds: object
) -> None:
    """Run ``work`` on ``count`` threads. ``holds`` is all the memory that the job points to.

    Python sees Ctrl-C only outside native code. So for a long job the caller does not
    ``take_part``, but waits, and on any exception tells the threads to stop at their next tile.
    """
    address, _ = words.buffer_info()
    finished = threading.Semaphore(0)

    def help_out(*_keep_alive: object) -> None:
        work(address)
        finished.release()

    helpers = [
        threading.Thread(target=help_out, args=(words, holds), name="xattn")
        for _ in range(count - 1 if take_part else count)
    ]

    def started() -> list[threading.Thread]:
        return [helper for helper in helpers if helper.ident is not None]

    try:
        with contextlib.suppress(RuntimeError):  # the system has no more threads to give
            for helper in helpers:
                helper.start()
        if take_part or not started():
            work(address)
        for _ in started():
            while not finished.acquire(timeout=0.05):  # Windows cannot interrupt an endless wait
                pass
    finally:
        words[CANCELLED] = 1
        for helper in started():
            helper.join()
