"""What `xattn check` runs without a target: xattn in every cell of its matrix, and its peers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xattn import attention
from xattn.conformance._accuracy import remembered
from xattn.conformance._frameworks import Framework
from xattn.conformance._plan import base_shape, brief_long_shape
from xattn.conformance._reference import reference_attention
from xattn.conformance._report import Report, Result
from xattn.conformance._run import run
from xattn.conformance._spec import Spec
from xattn.conformance._subject import Subject

IMPLEMENTATIONS = ("auto", "tiled", "dense", "fused")
# xattn's promise: the absolute and relative error on standard-normal inputs.
PROMISED = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}

_XATTN = Spec(alignment="bottom-right")

Progress = Callable[[str], None]


def check_xattn(
    frameworks: Sequence[Framework],
    dtypes: Sequence[str],
    implementations: Sequence[str],
    *,
    seed: int,
    full: bool,
    strict: bool,
    progress: Progress,
) -> list[Report]:
    """One report a cell, named for its implementation, in the order backend, dtype, implementation."""
    cells: dict[tuple[str, str, str], Report] = {}
    for dtype in dtypes:
        references: dict[Any, Any] = {}
        for implementation in implementations:
            fn = functools.partial(attention, causal=True, implementation=implementation)
            outputs: dict[str, np.ndarray] = {}
            for framework in (f for f in frameworks if dtype in f.dtypes):
                label = f"{framework.name}, {implementation}"
                # A fused kernel may let hidden NaN through. Elsewhere a warning breaks a promise.
                may_fuse = implementation == "fused" or (implementation == "auto" and framework.gpu)
                has_entropy = any(r.entropy for r in cells.values() if r.backend == framework.name)
                report = run(
                    fn,
                    framework,
                    _XATTN,
                    [dtype],
                    name=implementation,
                    seed=seed,
                    strict=strict or not may_fuse,
                    extent="full" if full else "brief" if has_entropy else "brief with entropy",
                    references=references,
                    progress=lambda text, label=label: progress(f"{label}, {text}"),  # type: ignore[misc]
                )
                results = _judge_refusals(report.results, implementation)
                if all(r.status != "fail" and r.check != "call" for r in results):
                    subject = Subject(fn, framework, dtype, _XATTN, seed, references)
                    outputs[framework.name], promise = _against_promise(subject)
                    results.append(promise)
                cells[framework.name, dtype, implementation] = replace(report, results=(*results,))
            for name, result in _against_each_other(outputs, dtype).items():
                report = cells[name, dtype, implementation]
                cells[name, dtype, implementation] = replace(
                    report, results=(*report.results, result)
                )
    order = [framework.name for framework in frameworks]
    return sorted(cells.values(), key=lambda report: order.index(report.backend))


def _judge_refusals(results: Sequence[Result], implementation: str) -> list[Result]:
    """Only "fused" may refuse a call, and only by saying so. Any other exception is a failure."""
    judged = []
    for result in results:
        if result.status == "unsupported":
            fair = implementation == "fused" and 'implementation="fused"' in result.message
            judged.append(result if fair else replace(result, status="fail", cause="raises"))
        elif result.cause != "unsupported":
            judged.append(result)
    return judged


def _against_promise(subject: Subject) -> tuple[np.ndarray, Result]:
    """The outputs for inputs that every backend shares, and their distance from float64."""
    found, wanted = [], []
    with subject.framework.context(subject.dtype):
        for shape in (base_shape(subject.spec), brief_long_shape(subject.spec)):
            inputs = subject.normal(shape, "agreement")
            exact = functools.partial(reference_attention, *inputs, causal=True)
            found.append(subject(*inputs).ravel())
            wanted.append(remembered(subject, shape, "agreement", exact)[0].ravel())
    out, tolerance = np.concatenate(found), PROMISED[subject.dtype]
    error = _distance(out, np.concatenate(wanted))
    return out, _verdict("promise", subject.dtype, error, tolerance, "float64")


def _against_each_other(outputs: dict[str, np.ndarray], dtype: str) -> dict[str, Result]:
    results = {}
    for name, out in outputs.items():
        if errors := [(_distance(out, x), other) for other, x in outputs.items() if other != name]:
            error, other = max(errors)
            # Each may be a whole tolerance from the truth, on opposite sides.
            results[name] = _verdict("agreement", dtype, error, 2 * PROMISED[dtype], other)
    return results


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(a - b) / (1 + np.abs(b)), nan=np.inf, posinf=np.inf).max())


def _verdict(check: str, dtype: str, error: float, tolerance: float, other: str) -> Result:
    if error <= tolerance:
        return Result(check, dtype, "pass", error=error, tolerance=tolerance)
    message = f"the output is {error:.1e} from {other}'s on the same input, above {tolerance:.0e}"
    return Result(check, dtype, "fail", message, check, error, tolerance)


def peer(framework: Framework) -> tuple[str, Callable[..., Any], Spec]:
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
    frameworks: Sequence[Framework],
    dtypes: Sequence[str],
    *,
    seed: int,
    full: bool,
    strict: bool,
    progress: Progress,
) -> list[Report]:
    """For each framework, a report on xattn and one on the framework's own attention."""
    ours = functools.partial(attention, causal=True)
    return [
        run(
            fn,
            framework,
            spec,
            dtypes,
            name=name,
            seed=seed,
            strict=strict,
            extent="full" if full else "full once",
            progress=lambda text, name=name: progress(f"{name}, {text}"),  # type: ignore[misc]
        )
        for framework in frameworks
        for name, fn, spec in ((f"xattn on {framework.name}", ours, _XATTN), peer(framework))
    ]
