"""`check_decoding`: a model's cached steps against its own full pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple, TypeVar

import array_api_compat as compat
import numpy as np

from xattn._backends.loading import Native
from xattn._text import describe_error
from xattn.conformance._check import name_of
from xattn.conformance._models import noise, outputs
from xattn.conformance._report import DecodingReport, Example, Result
from xattn.conformance._runner.spec import require_integer

State = TypeVar("State")


class _Split(NamedTuple):
    """The error at each position of one split, up to a step that raised."""

    cuts: tuple[int, ...]
    errors: np.ndarray
    raised: str | None = None


class _Fault(NamedTuple):
    position: int
    cause: str
    message: str
    recipe: str


def check_decoding(
    full: Callable[[Native], object],
    step: Callable[[Native, State | None], tuple[object, State]],
    x: Native,
    *,
    axis: int | None = None,
    out_axis: int | None = None,
    tolerance: float | None = None,
    reference: Callable[[Native], object] | None = None,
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
        reference: `full` in float32, which shows how much a 16-bit model rounds. Without it, an
            error that could be rounding or a fault makes the report inconclusive.
        seed: The same seed gives the same splits.
    """
    outputs.require_functions(
        full=full, step=step, reference=full if reference is None else reference
    )
    require_integer("seed", seed, 0)
    outputs.require_tolerance("tolerance", tolerance)
    framework, xp = outputs.framework_of(x), compat.array_namespace(x)
    axis = outputs.sequence_axis(x, axis)
    length, out_axis = x.shape[axis], axis if out_axis is None else out_axis

    def piece(start: int, stop: int) -> Native:
        return xp.asarray(x[(slice(None),) * axis + (slice(start, stop),)], copy=True)

    def whole() -> Native:
        with framework.no_grad():
            return outputs.output_array(full(piece(0, length)), "full")

    x = x.detach() if framework.name == "torch" else x
    out = whole()
    dtype = outputs.framework_of(out).dtype_of(out)
    usual = noise.tolerance_for(dtype, framework.dtype_of(x))
    wanted = outputs.by_position(out, out_axis, length, "full")
    size = outputs.natural_size(wanted.reshape(length, 1) if wanted.ndim == 1 else wanted)
    size = size.reshape(wanted.shape)

    def errors_of(y: Native, start: int, stop: int, who: str) -> np.ndarray:
        """The largest error at each of these positions."""
        found = outputs.by_position(y, out_axis, stop - start, who)
        if found.shape[1:] != wanted.shape[1:]:
            raise ValueError(
                f"{who} returned shape {tuple(y.shape)}, but full returned {tuple(out.shape)}: "
                f"they may differ only along axis {out_axis}"
            )
        errors = outputs.relative_errors(found, wanted[start:stop], size[start:stop])
        return np.asarray(errors.reshape(stop - start, -1).max(axis=1))

    def run(cuts: tuple[int, ...]) -> _Split:
        state, errors = None, np.zeros(length)
        for start, stop in pairwise(cuts):
            try:
                with framework.no_grad():
                    result = step(piece(start, stop), state)
            except Exception as error:
                return _Split(cuts, errors[:start], describe_error(error))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"step must return (y_new, state), got {type(result).__name__}")
            y, state = outputs.output_array(result[0], "step"), result[1]
            errors[start:stop] = errors_of(y, start, stop, "step")
        return _Split(cuts, errors)

    def report(result: Result, at: int | None = None) -> DecodingReport:
        gaps = [f"more than {length} positions"]
        found = outputs.make_report(name_of(step), [framework], result, gaps, seed)
        return DecodingReport(**vars(found), first_mismatch=at)

    def failure(cause: str, message: str) -> DecodingReport:
        return report(Result("decoding", dtype, "fail", message, cause))

    if np.isnan(wanted).any():
        return failure("not-finite", "the full pass gives NaN, so a mismatch could not be seen")
    if errors_of(whole(), 0, length, "full").max() > (usual if tolerance is None else tolerance):
        message = "two full passes differ: turn dropout off, as with model.eval()"
        return failure("not-repeatable", message)
    rounding = None
    if reference is not None:
        wide = piece(0, length)
        wide = xp.astype(wide, xp.float32) if framework.dtype_of(x).endswith("float16") else wide
        with framework.no_grad():
            exact = outputs.output_array(reference(wide), "reference")
        rounding = noise.require_near(errors_of(exact, 0, length, "reference"), "full")

    splits = [run(cuts) for cuts in dict.fromkeys(_splits(length, np.random.default_rng(seed)))]
    worst = np.max([np.pad(s.errors, (0, length - len(s.errors))) for s in splits], axis=0)
    limits = noise.limits(usual, worst, rounding, tolerance)
    result = Result("decoding", dtype, "pass", error=float(worst.max()), tolerance=limits.passes)
    if fault := _first_fault(splits, limits.fails):
        values = framework.to_numpy(x).astype(int if "int" in framework.dtype_of(x) else float)
        result = replace(result, status="fail", message=fault.message, cause=fault.cause)
        example = Example(seed, fault.recipe, {"x": values})
        return report(replace(result, tolerance=limits.fails, example=example), fault.position)
    if worst.max() > limits.passes:
        message = noise.inconclusive(worst.max(), limits, "`full`")
        return report(replace(result, status="warn", message=message, cause="inconclusive"))
    message = f"{len(splits)} splits of {length} positions equal the full pass"
    return report(replace(result, message=message))


def _first_fault(splits: Sequence[_Split], limit: float) -> _Fault | None:
    """The earliest wrong position of any split."""

    def first_wrong(split: _Split) -> float:
        wrong = np.flatnonzero(split.errors > limit)
        if len(wrong):
            return wrong[0]
        return len(split.errors) if split.raised else np.inf

    split = min(splits, key=first_wrong)
    if first_wrong(split) == np.inf:
        return None
    at = int(first_wrong(split))
    start, stop = next(piece for piece in pairwise(split.cuts) if piece[1] > at)
    cause, place = _kind(start, stop)
    if at < len(split.errors):
        evidence = f"it is {split.errors[at]:.2g} from the full pass, above {limit:.2g}"
    else:
        cause, evidence = "raises", f"step raises {split.raised}"
    recipe = f"x in pieces of {_sizes([cut for cut in split.cuts if cut <= stop])}"
    return _Fault(at, cause, f"position {at} is wrong, in {place}: {evidence}", recipe)


def _kind(start: int, stop: int) -> tuple[str, str]:
    """The cause and the words for a piece."""
    if start == 0:
        return "prefill", "the prefill"
    return ("single-step", "a single step") if stop - start == 1 else ("chunk", "a chunk")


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
