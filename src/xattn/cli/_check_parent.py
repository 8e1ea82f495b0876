"""Running the checks in a child process, so that a crash or a hang is a failure with a report."""

import contextlib
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import IO

from xattn.cli._check_child import Calling, Event, Probing, Returned
from xattn.cli._check_work import Job
from xattn.cli._console import UsageError
from xattn.conformance._report import Report, Result
from xattn.conformance._runner.gaps import AFTER_FAILURE

# Without --timeout, a call may take this long, or this many times as long as any before it.
PATIENCE, SLOWDOWN = 120, 50
_EXIT_SECONDS = 5  # What the target's threads and exit handlers get, once the verdict is in
# The child takes this process's path, so that it imports the same xattn and the same target.
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from xattn.cli._check_child import serve; serve()"
)


@dataclass
class _Run:
    """What is known of one run. Each thread of the child has one at a time."""

    report: Report
    probing: Probing = field(default=Probing("", ""))
    last: Calling | None = None
    started: list[float] = field(default_factory=list)  # A backward call holds a forward one.

    def failed(self, cause: str, what: str) -> Report:
        when = "in" if self.started else "after"
        where = f"{when} {self.last.words}" if self.last else "before the first call"
        message = f"{what}. That was {where}, with seed {self.report.seed}"
        example = self.last.example if self.last else None
        dtype, check = self.probing
        failure = Result(check, dtype, "fail", message, cause, example=example)
        results = (*self.report.results, failure)
        return replace(self.report, results=results, not_checked=(AFTER_FAILURE,))


class _Follower:
    """Keeps what the child has said."""

    def __init__(self, progress: Callable[[str], None], timeout: float | None) -> None:
        self.progress, self.timeout, self.slowest = progress, timeout, 0.0
        self.runs: list[_Run] = []
        self.current: dict[int, _Run] = {}  # By thread, in the order in which they last spoke

    def hear(self, thread: int, event: Report | Probing | Calling | Returned) -> None:
        if isinstance(event, Report):
            if not event.results:
                self.current[thread] = _Run(event)
                self.runs.append(self.current[thread])
            self.current[thread].report = event
            return
        run = self.current[thread] = self.current.pop(thread)
        if isinstance(event, Probing):
            run.probing = event
        elif isinstance(event, Calling):
            run.last = event
            run.started.append(time.monotonic())
            words = [run.report.name, run.report.backend, *run.probing, event.words]
            self.progress(", ".join(words))
        else:
            self.slowest = max(self.slowest, time.monotonic() - run.started.pop())

    def hung(self) -> list[Report] | None:
        limit = max(PATIENCE, SLOWDOWN * self.slowest) if self.timeout is None else self.timeout
        for run in self.current.values():
            if run.started and time.monotonic() - run.started[0] > limit:
                advice = "if it is only slow, raise --timeout or use --effort quick"
                what = f"the function gave no result in {limit:.3g} s ({advice})"
                return self._ending(run, "hang", what)
        return None

    def crashed(self, status: int) -> list[Report]:
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if not self.current:
            raise UsageError(f"Python {how} while it imported the target or its framework")
        runs = list(self.current.values())
        suspects = [run for run in runs if run.started] or runs
        return self._ending(suspects[-1], "crash", f"the process {how}")

    def _ending(self, culprit: _Run, cause: str, what: str) -> list[Report]:
        others = [run.report for run in self.runs if run is not culprit]
        return [*(report for report in others if report.results), culprit.failed(cause, what)]


def supervise(
    job: Job, progress: Callable[[str], None], *, timeout: float | None, keeps_inputs: bool
) -> list[Report]:
    """The reports of `work(job)`. If it ends early, the last says why, and names the call."""
    command, pipe = [sys.executable, "-P", "-c", _START], subprocess.PIPE
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe)
    assert child.stdin and child.stdout
    # A pipe cannot be read with a time limit on every system, and a queue can.
    events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
    reader = threading.Thread(target=_read, args=(child.stdout, events), daemon=True)
    reader.start()
    try:
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(pickle.dumps(sys.path) + pickle.dumps((job, keeps_inputs)))
        return _follow(child, reader, events, _Follower(progress, timeout))
    finally:
        child.kill()
        child.wait()


def _read(pipe: IO[bytes], events: queue.SimpleQueue[tuple[int, Event]]) -> None:
    with pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            events.put(pickle.load(pipe))


def _follow(
    child: subprocess.Popen[bytes],
    reader: threading.Thread,
    events: queue.SimpleQueue[tuple[int, Event]],
    follower: _Follower,
) -> list[Report]:
    while True:
        try:
            thread, event = events.get(timeout=0.1)
        except queue.Empty:
            if (status := child.poll()) is not None:
                reader.join(1)  # A process that the child has forked may keep the pipe open.
                if events.empty():
                    return follower.crashed(status)
            elif reports := follower.hung():
                return reports
            continue
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, list):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_SECONDS)
            return event
        follower.hear(thread, event)
