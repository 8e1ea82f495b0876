"""What `xattn check` runs without a target: xattn in every cell of its matrix, and its peers."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from xattn import attention
from xattn._api.checks.options import IMPLEMENTATIONS
from xattn._api.types import Implementation
from xattn._backends.loading import LoadedFramework
from xattn.conformance._probes.expected import cached
from xattn.conformance._reference import reference_attention
from xattn.conformance._report import Report, Result
from xattn.conformance._runner.forms import Form, Forms
from xattn.conformance._runner.plan import brief_long_form
from xattn.conformance._runner.run import Progress, run
from xattn.conformance._runner.spec import FEATURES, Spec
from xattn.conformance._runner.subject import CallError, Subject

# xattn's promise: the absolute and relative error on standard-normal inputs.
PROMISED = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}

_XATTN = Spec(alignment="bottom-right")
_CHOOSERS = ("auto", "fused")  # These names pick among the kernels.
_FOREIGN = ("sdpa", "cudnn")  # The frameworks' own kernels, which may let hidden NaN through.


def check_xattn(
    frameworks: Sequence[LoadedFramework],
    dtypes: Sequence[str],
    implementations: Sequence[Implementation] | None,
    *,
    seed: int,
    full: bool,
    strict: bool,
    progress: Progress,
) -> list[Report]:
    """One report a cell, named for its implementation, by backend, dtype, implementation.

    With no `implementations`, each backend gets every kernel that runs on it and its device.
    """
    references: dict[Any, Any] = {}
    outputs: dict[tuple[str, str], dict[str, np.ndarray]] = defaultdict(dict)

    def check_cell(
        framework: LoadedFramework, dtype: str, name: Any, entropy: bool, progress: Progress
    ) -> Report:
        fn = functools.partial(attention, causal=True, implementation=name)
        # Where no foreign kernel can run, a warning breaks a promise.
        lenient = name in _FOREIGN or (name in _CHOOSERS and framework.gpu)
        # On the CPU, JAX's compilations would take more time than all the rest.
        slow = framework.name == "jax" and not (full or framework.gpu or dtype == dtypes[0])
        report = run(
            fn,
            framework,
            replace(_XATTN, gradients=not slow, features=() if slow else FEATURES),
            [dtype],
            name=name,
            seed=seed,
            strict=strict or not lenient,
            extent="full" if full else "brief with entropy" if entropy else "brief",
            references=references,
            refusal=f'implementation="{name}"',
            also_checked=dtypes,
            progress=_labelled(progress, f"{framework.name}, {name}"),
        )
        if report.passed:
            subject = Subject(fn, framework, dtype, _XATTN, seed, references)
            with contextlib.suppress(CallError):  # The run has reported this refusal.
                outputs[dtype, name][framework.name], promise = _against_promise(subject)
                report = replace(report, results=(*report.results, promise))
        return report

    def check_cells(framework: LoadedFramework, progress: Progress) -> Iterator[Report]:
        names = implementations or _kernels(framework)
        cells: list[Report] = []
        for dtype, name in product(dtypes, names):
            if dtype in framework.dtypes:
                entropy = not any(cell.entropy for cell in cells)
                cells.append(check_cell(framework, dtype, name, entropy, progress))
        runs = {cell.name for cell in cells if len(cell.unsupported) < len(cell.results)}
        absent = [] if implementations else [name for name in names if name not in runs]
        gap = [f"kernels that cannot run there ({', '.join(absent)})"] * bool(absent)
        for cell in cells:
            if cell.name not in absent:
                yield replace(cell, not_checked=(*cell.not_checked, *gap))

    reports = []
    for report in _for_each(frameworks, check_cells, progress):
        dtype = report.results[0].dtype
        agreement = _against_others(report.backend, outputs[dtype, report.name], dtype)
        reports.append(replace(report, results=(*report.results, *agreement)))
    return reports


def _kernels(framework: LoadedFramework) -> list[Any]:
    """Each kernel once. On a GPU "auto" counts as one, since it has routes that have no name."""
    return ["auto"] * framework.gpu + [name for name in IMPLEMENTATIONS if name not in _CHOOSERS]


def _for_each(
    frameworks: Sequence[LoadedFramework],
    job: Callable[[LoadedFramework, Progress], Iterator[Report]],
    progress: Progress,
) -> list[Report]:
    """Run a job for each framework. JAX spends its time compiling, so it gets its own thread."""
    stopped = threading.Event()

    def unless_stopped(text: str) -> None:
        if stopped.is_set():
            raise KeyboardInterrupt
        progress(text)

    with ThreadPoolExecutor(1) as pool:
        jobs = {f: job(f, unless_stopped) for f in frameworks}
        aside = {f: pool.submit(list, jobs[f]) for f in jobs if f.name == "jax" and not f.gpu}
        try:
            here = {f: list(jobs[f]) for f in jobs if f not in aside}
            return [
                report for f in jobs for report in (here[f] if f in here else aside[f].result())
            ]
        finally:
            stopped.set()


def _labelled(progress: Progress, label: str) -> Progress:
    return lambda text: progress(f"{label}, {text}")


def _against_promise(subject: Subject) -> tuple[np.ndarray, Result]:
    """The outputs for inputs that every backend shares, and their distance from float64."""
    found, wanted = [], []
    with subject.framework.context(subject.dtype):
        forms = Forms(subject)
        for shape in map(forms.shape, (Form(), brief_long_form(forms))):
            inputs = subject.normal(shape, "agreement")
            exact = functools.partial(reference_attention, *inputs, causal=True)
            found.append(subject(*inputs).ravel())
            wanted.append(cached(subject, shape, "agreement", exact)[0].ravel())
    out, tolerance = np.concatenate(found), PROMISED[subject.dtype]
    error = _distance(out, np.concatenate(wanted))
    return out, _verdict("promise", subject.dtype, error, tolerance, "float64")


def _against_others(backend: str, outputs: dict[str, np.ndarray], dtype: str) -> list[Result]:
    """The distance to the farthest other backend, if there are two to compare."""
    if backend not in outputs or len(outputs) < 2:
        return []
    error, other = max(
        (_distance(outputs[backend], x), name) for name, x in outputs.items() if name != backend
    )
    # Each may be a whole tolerance from the truth, on opposite sides.
    return [_verdict("agreement", dtype, error, 2 * PROMISED[dtype], other)]


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(a - b) / (1 + np.abs(b)), nan=np.inf, posinf=np.inf).max())


def _verdict(check: str, dtype: str, error: float, tolerance: float, other: str) -> Result:
    if error <= tolerance:
        return Result(check, dtype, "pass", error=error, tolerance=tolerance)
    message = f"the output is {error:.1e} from {other}'s on the same input, above {tolerance:.0e}"
    return Result(check, dtype, "fail", message, check, error, tolerance)


def peer(framework: LoadedFramework) -> tuple[str, Callable[..., Any], Spec]:
    """A framework's own causal attention, with the conventions that its documentation gives."""
    if framework.name == "torch":
        sdpa = framework.module.nn.functional.scaled_dot_product_attention

        def torch_sdpa(q: Any, k: Any, v: Any) -> Any:
            return sdpa(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])

        return "PyTorch SDPA", torch_sdpa, Spec(alignment="top-left")

    jax = framework.module

    def jax_nn(q: Any, k: Any, v: Any) -> Any:
        # TF32 is JAX's documented default on a GPU, and this is its documented way out.
        with jax.default_matmul_precision("highest" if q.dtype == "float32" else None):
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    return "jax.nn", jax.jit(jax_nn), Spec(layout="bshd", alignment="top-left")


def check_peers(
    frameworks: Sequence[LoadedFramework],
    dtypes: Sequence[str],
    *,
    seed: int,
    full: bool,
    strict: bool,
    progress: Progress,
) -> list[Report]:
    """For each framework, a report on xattn and one on the framework's own attention."""
    ours = functools.partial(attention, causal=True)

    def check_pair(framework: LoadedFramework, progress: Progress) -> Iterator[Report]:
        for name, fn, spec in ((f"xattn on {framework.name}", ours, _XATTN), peer(framework)):
            yield run(
                fn,
                framework,
                spec,
                dtypes,
                name=name,
                seed=seed,
                strict=strict,
                extent="full" if full else "full once",
                progress=_labelled(progress, name),
            )

    return _for_each(frameworks, check_pair, progress)
