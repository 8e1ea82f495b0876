"""The process in which `xattn check` calls the function. It tells its parent of every call."""

import contextlib
import faulthandler
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, TypeAlias

from xattn._backends.loading import UnavailableError
from xattn.cli._check_work import work
from xattn.cli._console import UsageError
from xattn.conformance._report import Example, Report
from xattn.conformance._runner.call import Call
from xattn.conformance._runner.target import Watcher


class Probing(NamedTuple):
    dtype: str
    check: str


class Calling(NamedTuple):
    words: str
    example: Example | None


class Returned(NamedTuple):
    pass


# A report is that of the run so far. A list of them, or an exception, is the end.
Event: TypeAlias = Report | Probing | Calling | Returned | list[Report] | BaseException


class _Reporter(Watcher):
    def __init__(self, pipe: BinaryIO, seed: int, sends_inputs: bool) -> None:
        self.pipe, self.seed, self.sends_inputs = pipe, seed, sends_inputs
        self.lock = threading.Lock()

    def send(self, event: Event) -> None:
        message = pickle.dumps((threading.get_ident(), event))
        with self.lock:
            try:
                self.pipe.write(message)
                self.pipe.flush()
            except OSError:
                os._exit(1)  # The parent has gone, and nobody waits for the result.

    def so_far(self, report: Report) -> None:
        self.send(report)

    def starts(self, dtype: str, check: str) -> None:
        self.send(Probing(dtype, check))

    @contextlib.contextmanager
    def during(self, call: Call) -> Iterator[None]:
        example = call.example(self.seed, "the probe's input") if self.sends_inputs else None
        self.send(Calling(str(call), example))
        try:
            yield
        finally:
            self.send(Returned())


def serve() -> None:
    """Read a job from stdin, and write events to stdout. What is printed goes to stderr."""
    job, sends_inputs = pickle.load(sys.stdin.buffer)
    reporter = _Reporter(os.fdopen(os.dup(1), "wb"), job.seed, sends_inputs)
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)
    end: Event
    try:
        end = work(job, reporter)
    except (UsageError, UnavailableError, KeyboardInterrupt) as error:
        end = error
    except Exception:
        end = RuntimeError(f"the checker itself has failed:\n{traceback.format_exc()}")
    sys.stdout.flush()
    sys.stderr.flush()
    reporter.send(end)
