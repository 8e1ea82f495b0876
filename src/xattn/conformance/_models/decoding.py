"""`check_decoding`: a model's cached steps against its own full pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import array_api_compat as compat
import numpy as np

from xattn._text import describe_error
from xattn.conformance._check import name_of
from xattn.conformance._models import results
from xattn.conformance._report import DecodingReport, Example, Result
from xattn.conformance._runner.spec import require_integer


def check_decoding(
    full: Callable[[Any], Any],
    step: Callable[[Any, Any], tuple[Any, Any]],
    x: Any,
    *,
    axis: int | None = None,
    out_axis: int | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> DecodingReport:
    """Test that feeding `x` to `step` in pieces gives what `full(x)` gives.

        def step(tokens, cache):
            cache = new_cache() if cache is None else cache
            return model(tokens, cache), cache

        report = check_decoding(model, step, token_ids)
        print(report.passed, report.first_mismatch)

    It tries many splits of `x` into a prefill, chunks and single steps.

    Args:
        full: A function of all of `x`. It returns an array, a tuple that starts with one, or an
            object with `logits` or `last_hidden_state`.
        step: `step(x_new, state)` returns `(y_new, state)`. Each split starts with `state=None`,
            and no state is used twice.
        x: Floats or integer tokens, as a NumPy, PyTorch or JAX array. It is not written to.
        axis: The sequence axis of `x`. Default: the last for tokens, the one before for floats.
        out_axis: The sequence axis of the output. Default: the same, counted from the front.
        tolerance: The relative error that counts as rounding. Default: what the dtype explains.
        seed: The same seed gives the same splits.
    """
    for name, fn in (("full", full), ("step", step)):
        if not callable(fn):
            raise TypeError(f"{name} must be a function, got {type(fn).__name__}")
    require_integer("seed", seed, 0)
    results.require_tolerance("tolerance", tolerance)
    framework, xp = results.framework_of(x), compat.array_namespace(x)
    axis = results.sequence_axis(x, axis)
    length, out_axis = x.shape[axis], axis if out_axis is None else out_axis

    def piece(start: int, stop: int) -> Any:
        return xp.asarray(x[(slice(None),) * axis + (slice(start, stop),)], copy=True)

    def whole() -> Any:
        with framework.no_grad():
            return results.output_array(full(piece(0, length)), "full")

    x = x.detach() if framework.name == "torch" else x
    out = whole()
    dtype = results.framework_of(out).dtype_of(out)
    limit = results.tolerance_for(dtype, framework.dtype_of(x)) if tolerance is None else tolerance
    wanted = results.by_position(out, out_axis, length, "full")
    size = results.natural_size(wanted.reshape(length, 1) if wanted.ndim == 1 else wanted)
    size, largest = size.reshape(wanted.shape), 0.0

    def mismatch(cuts: Sequence[int], before: int) -> tuple[int, str, str] | None:
        """The position, cause and evidence of this split's first fault, if it is `before` that."""
        nonlocal largest
        state = None
        for start, stop in pairwise(cuts):
            if start >= before:
                break
            try:
                with framework.no_grad():
                    result = step(piece(start, stop), state)
            except Exception as error:
                return start, "raises", f"step raises {describe_error(error)}"
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"step must return (y_new, state), got {type(result).__name__}")
            y, state = results.output_array(result[0], "step"), result[1]
            found, part = results.by_position(y, out_axis, stop - start, "step"), slice(start, stop)
            if found.shape[1:] != wanted.shape[1:]:
                raise ValueError(
                    f"step returned shape {tuple(y.shape)}, but full returned {tuple(out.shape)}: "
                    f"they may differ only along axis {out_axis}"
                )
            errors = results.relative_errors(found, wanted[part], size[part])
            errors = errors.reshape(stop - start, -1).max(axis=1)
            largest = max(largest, errors.max())
            if (errors > limit).any():
                row = int(np.argmax(errors > limit))
                evidence = f"it is {errors[row]:.2g} from the full pass, above {limit:.2g}"
                return (start + row, _kind(start, stop), evidence) if start + row < before else None
        return None

    def report(
        message: str, cause: str | None, at: int | None = None, how: str = ""
    ) -> DecodingReport:
        values = {
            "x": framework.to_numpy(x).astype(int if "int" in framework.dtype_of(x) else float)
        }
        example = Example(seed, how, values) if how else None
        status = "fail" if cause else "pass"
        result = Result("decoding", dtype, status, message, cause, largest, limit, example=example)
        gaps = [f"more than {length} positions"]
        return results.make_report(
            DecodingReport, name_of(step), [framework], result, gaps, seed, first_mismatch=at
        )

    if np.isnan(wanted).any():
        return report("the full pass gives NaN, so a mismatch could not be seen", "not-finite")
    again = results.by_position(whole(), out_axis, length, "full")
    if results.relative_errors(again, wanted, size).max() > limit:
        message = "two full passes differ: turn dropout off, as with model.eval()"
        return report(message, "not-repeatable")
    splits = list(dict.fromkeys(_splits(length, np.random.default_rng(seed))))
    earliest = None
    for cuts in splits:
        if found := mismatch(cuts, length if earliest is None else earliest[0]):
            earliest = *found, cuts
    if earliest is None:
        return report(f"{len(splits)} splits of {length} positions equal the full pass", None)
    at, cause, evidence, cuts = earliest
    place = {"prefill": "the prefill", "chunk": "a chunk", "single-step": "a single step"}
    start, stop = next(piece for piece in pairwise(cuts) if piece[1] > at)
    message = f"position {at} is wrong, in {place[_kind(start, stop)]}: {evidence}"
    return report(message, cause, at, f"x in pieces of {_sizes([c for c in cuts if c <= stop])}")


def _kind(start: int, stop: int) -> str:
    return "prefill" if start == 0 else "single-step" if stop - start == 1 else "chunk"


def _sizes(cuts: Sequence[int]) -> str:
    """The lengths of the pieces, as "8, 1 (3 times)"."""
    runs = [(size, len(list(run))) for size, run in groupby(np.diff(cuts).tolist())]
    return ", ".join(f"{size} ({count} times)" if count > 1 else str(size) for size, count in runs)


def _splits(length: int, rng: np.random.Generator) -> Iterator[tuple[int, ...]]:
    """Where pieces start and end. Every position is a single step in one split."""

    def split(*cuts: int) -> tuple[int, ...]:
        return tuple(sorted({0, length, *(int(cut) for cut in cuts if 0 < cut < length)}))

    yield split()
    yield split(*range(length))
    # Caches grow, and kernels change, at powers of two.
    edges = [2**n for n in range(2, length.bit_length())][-4:]
    for prefill in (1, 2, length // 2, length - 2, length - 1, *edges):
        yield split(prefill)
    for prefill in (2, length // 2, *(edge - 1 for edge in edges)):
        yield split(*range(prefill, prefill + 4))
    for size in (max(2, length // 16), max(3, length // 5)):
        yield split(*range(size, length, size))
    for _ in range(3):
        cuts = rng.integers(1, length, 3)
        yield split(*cuts, *(cuts[:2] + 1))
