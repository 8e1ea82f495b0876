"""The work of `xattn check`, once its flags are known to go together: load, and run the checks."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass

from xattn._api.types import Implementation
from xattn._backends import loading
from xattn._backends.loading import LoadedFramework, UnavailableError
from xattn.cli._console import UsageError
from xattn.cli._target import guess_backend, load_target
from xattn.conformance._check import DTYPE_ORDER, choose_dtypes
from xattn.conformance._report import Report
from xattn.conformance._runner import suite
from xattn.conformance._runner.call import OutputError
from xattn.conformance._runner.run import Settings, run
from xattn.conformance._runner.spec import STORAGES, Spec
from xattn.conformance._runner.target import Function, Watcher


@dataclass(frozen=True)
class Job:
    """What to check. An empty list stands for a flag that was not given."""

    target: str | None
    spec: Spec
    storage: str | None
    backends: list[str]
    dtypes: list[str]
    implementations: list[Implementation]
    device: str
    peers: bool
    full: bool
    effort: str
    strict: bool
    seed: int


def work(job: Job, watcher: Watcher) -> list[Report]:
    if job.device != "cpu":
        # JAX would otherwise take most of the card before PyTorch starts.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Whatever a target prints must stay out of the JSON and the tables.
    with contextlib.redirect_stdout(sys.stderr):
        settings = Settings(job.seed, job.strict, job.effort, watcher)
        if job.target is None:
            return _check_ours(job, _load_frameworks(job, None), settings)
        fn = load_target(job.target, STORAGES[job.spec.storage])
        try:
            return [
                run(
                    fn,
                    each,
                    job.spec,
                    choose_dtypes(each, job.dtypes or None),
                    job.target,
                    settings,
                )
                for each in _load_frameworks(job, fn)
            ]
        except OutputError as error:
            raise UsageError(f"{job.target}: {error}") from error


def _check_ours(job: Job, frameworks: list[LoadedFramework], settings: Settings) -> list[Report]:
    dtypes = job.dtypes or list(DTYPE_ORDER[: 1 if job.effort == "quick" else None])
    if job.peers:
        return suite.check_peers(frameworks, dtypes, settings, full=job.full)
    reports = suite.check_xattn(
        frameworks, dtypes, job.implementations, job.storage, settings, full=job.full
    )
    if not reports:
        raise UsageError("there is nothing to check: no kernel takes this storage and dtype")
    if all(result.status == "unsupported" for report in reports for result in report.results):
        raise UsageError(f"there is nothing to check: {reports[0].results[0].message}")
    return reports


def _load_frameworks(job: Job, fn: Function | None) -> list[LoadedFramework]:
    names = job.backends or ([guess_backend(fn)] if fn is not None else list(loading.installed()))
    if not job.backends and fn is None and (job.peers or job.device != "cpu"):
        names = [name for name in names if name != "numpy"]
        if not names:
            raise UnavailableError(
                f"{'--peers' if job.peers else '--device ' + job.device} needs PyTorch or JAX: "
                "install one with pip install 'xattn[torch]' or 'xattn[jax]'"
            )
    frameworks: list[LoadedFramework] = []
    for name in names:
        try:
            frameworks.append(loading.load(name, job.device))
        except ValueError as error:
            raise UsageError(str(error)) from error
        except UnavailableError as error:
            rest = f". To go without it, pass --backend {frameworks[0].name}" if frameworks else ""
            raise UnavailableError(f"{error}{rest}") from error
        choose_dtypes(frameworks[-1], job.dtypes or None)
    return frameworks
