"""The work of `xattn check`, once its flags are known to go together: load, and run the checks."""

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
from xattn.conformance._runner.target import Watcher


@dataclass(frozen=True)
class Job:
    """What to check. An empty list stands for a flag that was not given."""

    target: str | None
    spec: Spec
    storage: str | None  # None gives xattn every storage, and a target dense arrays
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
        settings = Settings(seed=job.seed, strict=job.strict, effort=job.effort, watcher=watcher)
        if job.target is None:
            return _check_ours(job, settings)
        return _check_target(job, job.target, settings)


def _check_target(job: Job, name: str, settings: Settings) -> list[Report]:
    fn, reports = load_target(name, STORAGES[job.spec.storage]), []
    for framework in _load_frameworks(job, job.backends or [guess_backend(fn)]):
        dtypes = choose_dtypes(framework, job.dtypes or None)
        try:
            reports.append(run(fn, framework, job.spec, dtypes, name, settings))
        except OutputError as error:
            raise UsageError(f"{name}: {error}") from error
    return reports


def _check_ours(job: Job, settings: Settings) -> list[Report]:
    frameworks = _load_frameworks(job, job.backends or _installed_backends(job))
    dtypes = job.dtypes or (DTYPE_ORDER[:1] if job.effort == "quick" else DTYPE_ORDER)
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


def _installed_backends(job: Job) -> list[str]:
    """Without NumPy where it cannot serve, since it has no attention of its own and no GPU."""
    takes_numpy = not job.peers and job.device == "cpu"
    names = [name for name in loading.installed() if takes_numpy or name != "numpy"]
    if not names:
        raise UnavailableError(
            f"{'--peers' if job.peers else '--device ' + job.device} needs PyTorch or JAX: "
            "install one with pip install 'xattn[torch]' or 'xattn[jax]'"
        )
    return names


def _load_frameworks(job: Job, names: list[str]) -> list[LoadedFramework]:
    """All are loaded before any is checked, so that what is missing is said at once."""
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
