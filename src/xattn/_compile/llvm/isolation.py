"""Keeps LLVM safe from the process around it: from small stacks, ``fork`` and exit."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

_STACK_BYTES = 16 * 2**20

# Held for every call into LLVM.
lock = threading.RLock()


class _ExitGuard:
    """Takes the lock for good, since exit frees LLVM's globals under a daemon thread that compiles.

    It waits until `atexit` drops it, which is after all handlers: one of them may join that thread.
    """

    exiting = False

    def notice_exit(self) -> None:
        self.exiting = True

    def __del__(self) -> None:
        if self.exiting:
            lock.acquire()


atexit.register(_ExitGuard().notice_exit)
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a compilation
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


def run_isolated(task: Callable[[], None]) -> None:
    """Run ``task`` under the lock, on a thread whose stack is large enough for LLVM."""
    errors: list[BaseException] = []

    def run() -> None:
        try:
            with lock:
                task()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="xattn compiler")
    if _start_with_large_stack(thread):
        thread.join()
    else:
        run()
    if errors:
        raise errors.pop()


def _start_with_large_stack(thread: threading.Thread) -> bool:
    if sys.is_finalizing():
        return False
    with lock:  # the size is one setting for the whole process
        usual_size = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        except RuntimeError:  # the system has no more threads to give, or Python is exiting
            return False
        finally:
            threading.stack_size(usual_size)
    return True
