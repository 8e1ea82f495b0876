"""`check` and `assert_conforms`."""

from collections.abc import Iterable
from typing import Any

from xattn._backends.loading import LoadedFramework, load
from xattn.conformance._report import CAUSES, Report
from xattn.conformance._runner.run import Settings, run
from xattn.conformance._runner.spec import (
    EFFORTS,
    FEATURES,
    REQUIREMENTS,
    Spec,
    chosen_names,
    require_choice,
    require_integer,
)
from xattn.conformance._runner.target import Function

# float32 goes first: every function has it, and it shows a fault most plainly.
DTYPE_ORDER = ("float32", "float64", "float16", "bfloat16")


def check(
    fn: Function,
    *,
    backend: str,
    device: object = None,
    dtypes: object = None,
    storage: str = "dense",
    page_size: int | None = None,
    layout: str = "bhsd",
    causal: bool = True,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alignment: str | None = None,
    grouping: str = "grouped",
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    max_length: int | None = None,
    length_multiple: int = 1,
    gradients: bool = True,
    features: Iterable[str] = (),
    require: Iterable[str] = (),
    allow: Iterable[str] = (),
    strict: bool = False,
    effort: str = "normal",
    seed: int = 0,
) -> Report:
    """Test an attention function, and say what is wrong with it.

        report = check(my_attention, backend="torch", window=(127, 0))
        print(report.passed, report)

    It calls `fn(q, k, v)`, adding keywords only for `features`. The other arguments declare what
    it is meant to compute. `report.not_checked` lists what a pass says nothing about.

    Args:
        backend: "numpy", "torch" or "jax".
        device: "cpu" (the default), "cuda" or "cuda:N". A missing one is an error.
        dtypes: One dtype or several, by name or as the framework's own. Default: all it has.
        storage: "dense"; "packed" for `fn(q, k, v, cu_seqlens_q, cu_seqlens_k)`, as
            `varlen_attention`; or "paged" for `fn(q, k_pages, v_pages, block_table, kv_lengths,
            cu_seqlens_q)`, as `paged_attention`.
        page_size: The only size of page that it takes. Default: several.
        layout: The axes of q, k, v and the output: "bhsd", "bshd", or for one head "bsd" or "sd".
        causal, window, scale, softcap: As in `xattn.attention`, but `causal` is on by default.
        alignment: "top-left" or "bottom-right" for `L != S`. Default: report it, accept either.
        grouping: How query heads read key heads: "grouped" (0, 0, 1, 1) or "cycled" (0, 1, 0, 1).
        heads, kv_heads, head_dim: Fixed sizes, for a function that takes no others.
        max_length, length_multiple: Limits on the lengths that it takes.
        gradients: False for a function that has only a forward pass.
        features: The keywords that `fn` also takes, as `xattn.attention` does: "mask",
            "kv_lengths", "segment_ids", "bias", "alibi", "sinks", "dropout" (with `seed`) and "lse"
            (`return_lse=True`).
        require: Forms that fail if they are unsupported: "gradients", "grouped", "decode" (one
            query), "chunks" (`L < S`) and "dv" (`Dv != D`). With "batch-invariance", a row's bits
            must not depend on the batch, the chunking or the pages.
        allow: Causes that only warn, so that the run goes on.
        strict: Turn warnings, such as hidden NaN getting through, into failures.
        effort: "quick" takes a few seconds, beside the function's own time. "soak" adds to "normal"
            many repeats of model-sized calls, longer inputs, and offsets past 2**31.
        seed: The same seed gives the same inputs.

    Raises:
        ValueError: A keyword is invalid, or the function returns the wrong type or shape.
        UnavailableError: The backend, the device or a dtype that was asked for is missing.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of q, k and v, got {type(fn).__name__}")
    require_integer("seed", seed, 0)
    require_choice("effort", effort, EFFORTS)
    spec = Spec(
        storage=storage,
        page_size=page_size,
        layout=layout,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alignment=alignment,
        grouping=grouping,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_length=max_length,
        length_multiple=length_multiple,
        gradients=gradients,
        features=chosen_names("features", features, FEATURES),
        require=chosen_names("require", require, REQUIREMENTS),
        allow=chosen_names("allow", allow, CAUSES),
    )
    framework = load(backend, device)
    names = choose_dtypes(framework, dtypes)
    settings = Settings(seed=int(seed), strict=strict, effort=effort)
    return run(fn, framework, spec, names, name_of(fn), settings)


def assert_conforms(fn: Function, *, backend: str, **declared: Any) -> Report:
    """Raise `AssertionError`, with the report as its message, unless `fn` passes `check`.

        def test_attention():
            assert_conforms(my_attention, backend="torch")

    It takes the keywords of `check`, and returns the report.
    """
    __tracebackhide__ = True
    report = check(fn, backend=backend, **declared)
    if not report.passed:
        raise AssertionError(str(report))
    return report


def choose_dtypes(framework: LoadedFramework, dtypes: object) -> list[str]:
    """The names of the dtypes to check."""
    if dtypes is None:
        return [name for name in DTYPE_ORDER if name in framework.dtypes]
    if isinstance(dtypes, str | type) or not isinstance(dtypes, Iterable):
        dtypes = [dtypes]
    names = [getattr(dtype, "__name__", str(dtype)).rpartition(".")[2] for dtype in dtypes]
    if not names:
        raise ValueError("dtypes is empty: name at least one, or pass None for all")
    for name in names:
        framework.require(name)
    return list(dict.fromkeys(names))


def name_of(fn: object) -> str:
    fn = getattr(fn, "func", fn)  # A partial is known by the function inside it.
    return str(getattr(fn, "__name__", type(fn).__name__))
