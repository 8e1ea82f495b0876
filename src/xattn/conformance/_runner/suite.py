"""What `xattn check` runs without a target: xattn in every cell of its matrix, and its peers."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from xattn import attention, paged_attention, varlen_attention
from xattn._api.checks.options import IMPLEMENTATIONS
from xattn._backends.loading import LoadedFramework, Native
from xattn.conformance._probes.expected import cached
from xattn.conformance._reference import reference_attention
from xattn.conformance._report import Report, Result
from xattn.conformance._runner.call import CallError
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.forms import Forms
from xattn.conformance._runner.plan import long_form
from xattn.conformance._runner.run import Settings, run
from xattn.conformance._runner.spec import FEATURES_OF, STORAGES, Spec
from xattn.conformance._runner.tags import Form
from xattn.conformance._runner.target import Function, Target

# xattn's promise: the absolute and relative error on standard-normal inputs.
PROMISED = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}

_XATTN = Spec(alignment="bottom-right")
_CHOOSERS = ("auto", "fused")  # These names pick among the kernels.
_FOREIGN = ("sdpa", "cudnn")  # The frameworks' own kernels, which may let hidden NaN through.


def check_xattn(
    frameworks: Sequence[LoadedFramework],
    dtypes: Sequence[str],
    implementations: Sequence[str],
    storage: str | None,
    settings: Settings,
    *,
    full: bool,
) -> list[Report]:
    """One report a cell, by backend, storage, dtype and implementation, and named for the last.

    With no `implementations`, each backend gets every kernel that runs on it and its device.
    """
    effort = "soak" if settings.effort == "soak" else "normal" if full else "quick"
    settings = replace(settings, effort=effort, also_checked=dtypes, references={})
    matrix = _Matrix(dtypes, implementations, storage, settings)
    return [matrix.with_agreement(report) for report in _for_each(frameworks, matrix.check)]


@dataclass
class _Matrix:
    """The cells that were asked for, and what each gave on the inputs that all share."""

    dtypes: Sequence[str]
    implementations: Sequence[str]
    storage: str | None
    settings: Settings
    outputs: dict[tuple[str, str], dict[str, np.ndarray]] = field(default_factory=dict)

    def check(self, framework: LoadedFramework) -> Iterator[Report]:
        kernels = list(self.implementations or _kernels(framework))
        dtypes = [dtype for dtype in self.dtypes if dtype in framework.dtypes]
        is_thorough = self.settings.effort != "quick" or framework.gpu
        absent: list[str] = []
        has_entropies = False
        for storage in [self.storage] if self.storage else STORAGES:
            # The other storages add rules to the kernels that the dense cells check in every dtype.
            is_sample = storage != "dense" and not (self.storage or is_thorough)
            present = [kernel for kernel in kernels if kernel not in absent]
            cells: list[tuple[str, Report]] = []
            for dtype, kernel in itertools.product(dtypes[:1] if is_sample else dtypes, present):
                spec = replace(_XATTN, storage=storage, features=FEATURES_OF[storage])
                if framework.compiles and not is_thorough and (is_sample or dtype != dtypes[0]):
                    # On the CPU, these compilations would take more time than all the rest.
                    spec = replace(spec, gradients=False, features=())
                report = self._check_cell(framework, spec, dtype, kernel, not has_entropies)
                cells.append((kernel, report))
                has_entropies |= bool(report.entropy)
                if is_sample and report.passed:
                    break
            if not self.implementations:
                ran = {kernel for kernel, report in cells if _ran(report)}
                absent += dict.fromkeys(kernel for kernel, _ in cells if kernel not in ran)
            gaps = [f"kernels that cannot run there ({', '.join(absent)})"] if absent else []
            if is_sample:
                gaps.append("other kernels and dtypes")
            for kernel, report in cells:
                if kernel not in absent:
                    yield replace(report, not_checked=(*report.not_checked, *gaps))

    def _check_cell(
        self, framework: LoadedFramework, spec: Spec, dtype: str, kernel: str, entropies: bool
    ) -> Report:
        fn = functools.partial(_FUNCTIONS[spec.storage], causal=True, implementation=kernel)
        name = kernel if spec.storage == "dense" else f"{kernel} {spec.storage}"
        # Where no foreign kernel can run, a warning breaks a promise.
        lenient = kernel in _FOREIGN or (kernel in _CHOOSERS and framework.gpu)
        refusal, strict = f'implementation="{kernel}"', self.settings.strict or not lenient
        settings = replace(self.settings, strict=strict, entropies=entropies, refusal=refusal)
        report = run(fn, framework, spec, [dtype], name, settings)
        if not report.passed:
            return report
        target = Target(fn, framework, dtype, spec, refusal, settings.watcher, settings.references)
        try:
            out, promise = _against_promise(target, settings.seed)
        except CallError:
            return report  # The run has reported this refusal.
        self.outputs.setdefault((dtype, name), {})[framework.name] = out
        return replace(report, results=(*report.results, promise))

    def with_agreement(self, report: Report) -> Report:
        dtype = report.results[0].dtype
        outputs = self.outputs.get((dtype, report.name), {})
        agreement = _against_others(report.backend, outputs, dtype)
        return replace(report, results=(*report.results, *agreement))


def _paged(*arrays: Native, **options: Native) -> Native:
    q, k_pages, v_pages, table, lengths, bounds = arrays
    return paged_attention(q, k_pages, v_pages, table, lengths, cu_seqlens_q=bounds, **options)


_FUNCTIONS: dict[str, Function] = {"dense": attention, "packed": varlen_attention, "paged": _paged}


def _ran(report: Report) -> bool:
    return len(report.unsupported) < len(report.results)


def _kernels(framework: LoadedFramework) -> list[str]:
    """Each kernel once. On a GPU "auto" counts as one, since it has routes that have no name."""
    kernels = [name for name in IMPLEMENTATIONS if name not in _CHOOSERS]
    return ["auto", *kernels] if framework.gpu else [*kernels]


def _for_each(
    frameworks: Sequence[LoadedFramework], job: Callable[[LoadedFramework], Iterator[Report]]
) -> list[Report]:
    """Run a job for each framework. JAX spends its time compiling, so it gets its own thread."""
    stopped = threading.Event()

    def reports(framework: LoadedFramework) -> list[Report]:
        return list(itertools.takewhile(lambda _: not stopped.is_set(), job(framework)))

    with ThreadPoolExecutor(1) as pool:
        aside = {f: pool.submit(reports, f) for f in frameworks if f.compiles and not f.gpu}
        try:
            here = {f: reports(f) for f in frameworks if f not in aside}
            return [r for f in frameworks for r in (here[f] if f in here else aside[f].result())]
        finally:
            stopped.set()


def _against_promise(target: Target, seed: int) -> tuple[np.ndarray, Result]:
    """The outputs for inputs that every backend shares, and their distance from float64."""
    found, wanted = [], []
    target.watcher.starts(target.dtype, "promise")
    with target.framework.context(target.dtype):
        forms = Forms(target)
        for shape in map(forms.shape, (Form(), long_form(forms))):
            case = Case(target, shape, seed)
            inputs = case.normal("agreement")
            exact = functools.partial(reference_attention, *inputs, causal=True)
            found.append(case(*inputs).ravel())
            wanted.append(cached(case, "agreement", exact)[0].ravel())
    out, tolerance = np.concatenate(found), PROMISED[target.dtype]
    error = _distance(out, np.concatenate(wanted))
    return out, _verdict("promise", target.dtype, error, tolerance, "float64")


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
    return Result(check, dtype, "fail", message, cause=check, error=error, tolerance=tolerance)


def _peer(framework: LoadedFramework) -> tuple[str, Function, Spec]:
    """A framework's own causal attention, with the conventions that its documentation gives."""
    if framework.name == "torch":
        sdpa = framework.module.nn.functional.scaled_dot_product_attention

        def torch_sdpa(q: Native, k: Native, v: Native) -> Native:
            return sdpa(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])

        return "PyTorch SDPA", torch_sdpa, Spec(alignment="top-left")

    jax = framework.module

    def jax_nn(q: Native, k: Native, v: Native) -> Native:
        # TF32 is JAX's documented default on a GPU, and this is its documented way out.
        with jax.default_matmul_precision("highest" if q.dtype == "float32" else None):
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    return "jax.nn", jax.jit(jax_nn), Spec(layout="bshd", alignment="top-left")


def check_peers(
    frameworks: Sequence[LoadedFramework], dtypes: Sequence[str], settings: Settings, *, full: bool
) -> list[Report]:
    """For each framework, a report on xattn and one on the framework's own attention."""
    ours = functools.partial(attention, causal=True)
    if settings.effort == "normal" and not full:
        settings = replace(settings, later_effort="quick")

    def check_pair(framework: LoadedFramework) -> Iterator[Report]:
        for name, fn, spec in ((f"xattn on {framework.name}", ours, _XATTN), _peer(framework)):
            yield run(fn, framework, spec, dtypes, name, settings)

    return _for_each(frameworks, check_pair)
