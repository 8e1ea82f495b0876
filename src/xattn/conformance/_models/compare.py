"""`compare`: a port against its original, each in its own framework."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace

import array_api_compat as compat
import numpy as np

from xattn._backends.loading import LoadedFramework, load
from xattn._text import one_line
from xattn.conformance._check import name_of
from xattn.conformance._models import noise, outputs
from xattn.conformance._probes.locate import first, only_at
from xattn.conformance._report import CompareReport, Result

Leaves = dict[str, tuple[str, np.ndarray]]  # By path: the dtype's name, and the values


def compare(
    a: Callable[..., object],
    b: Callable[..., object],
    *inputs: object,
    backends: Sequence[str],
    tolerance: float | None = None,
    reference: Callable[..., object] | None = None,
) -> CompareReport:
    """Run two functions on the same inputs, and find where their results first differ.

        report = compare(torch_model, jax_model, weights, tokens, backends=("torch", "jax"))
        print(report.passed, report.leaf, report.index)

    Args:
        a, b: Functions of the inputs. They return arrays, or nests of tuples, lists, dicts and
            dataclasses, such as the hidden states of each layer. Leaves are taken in `a`'s order.
        inputs: NumPy arrays, or nests of them. Each function gets copies in its own framework,
            with the same dtypes. Anything else is passed as it is.
        backends: The framework of `a` and of `b`: "numpy", "torch" or "jax".
        tolerance: The relative error that counts as rounding. Default: what the dtype explains.
        reference: `a` in float32, which shows how much a 16-bit model rounds. Without it, an error
            that could be rounding or a fault makes the report inconclusive.
    """
    outputs.require_functions(a=a, b=b, reference=a if reference is None else reference)
    if not isinstance(backends, tuple | list) or len(backends) != 2:
        raise ValueError(f'backends must be a pair such as ("torch", "jax"), got {backends!r}')
    outputs.require_tolerance("tolerance", tolerance)
    frameworks = [load(name) for name in backends]
    dtypes = {x.dtype.name for _, x in _leaves(inputs, "") if isinstance(x, np.ndarray)}
    ours, theirs = _run(a, frameworks[0], inputs, dtypes), _run(b, frameworks[1], inputs, dtypes)
    exact = None if reference is None else _run(reference, frameworks[0], inputs, dtypes, wide=True)
    if not any(values.size for _, values in (*ours.values(), *theirs.values())):
        raise ValueError("the functions returned no numbers, so there is nothing to compare")

    def report(
        result: Result, leaf: str | None = None, index: tuple[int, ...] | None = None
    ) -> CompareReport:
        name, gaps = f"{name_of(a)} and {name_of(b)}", ["other inputs", "gradients"]
        found = outputs.make_report(name, frameworks, result, gaps)
        return CompareReport(**vars(found), leaf=leaf, index=index)

    first_dtype, _ = next(iter((ours | theirs).values()))
    closest = Result("compare", first_dtype, "pass", error=0, tolerance=0)
    doubts: list[Result] = []
    for leaf in ours | theirs:
        if leaf not in ours or leaf not in theirs:
            message = f"only {'a' if leaf in ours else 'b'} returns {leaf}"
            return report(Result("compare", closest.dtype, "fail", message, "structure"), leaf)
        (dtype, wanted), (other_dtype, found) = ours[leaf], theirs[leaf]
        if found.shape != wanted.shape:
            message = f"{leaf} has shape {wanted.shape} from a, and {found.shape} from b"
            return report(Result("compare", dtype, "fail", message, "structure"), leaf)
        if not wanted.size:
            continue
        errors = outputs.relative_errors(found, wanted, outputs.natural_size(wanted))
        limits = noise.Limits(0, 0)  # Integers must be equal.
        if noise.tolerance_for(dtype, other_dtype):
            # Floats are as coarse as the coarsest that went into them.
            usual = noise.tolerance_for(dtype, other_dtype, *dtypes)
            rounding = None if exact is None else _rounding(exact, leaf, wanted)
            limits = noise.limits(usual, np.atleast_1d(errors).max(axis=-1), rounding, tolerance)
        worst = float(errors.max())
        result = Result("compare", dtype, "pass", error=worst, tolerance=limits.passes)
        if (wrong := errors > limits.fails).any():
            index = first(wrong) if wrong.ndim else ()
            message = (
                f"{leaf} first differs at index {index}: a gives {wanted[index]:.7g} and b "
                f"{found[index]:.7g}. Errors reach {worst:.2g}, where rounding explains "
                f"{limits.fails:.2g}"
                + only_at(wrong, *(f"axis {n}, index" for n in range(wrong.ndim)))
            )
            failure = replace(result, status="fail", message=message, cause="mismatch")
            return report(failure, leaf, index)
        if worst > limits.passes:
            message = f"in {leaf}, {noise.inconclusive(worst, limits, '`a`')}"
            doubts.append(replace(result, status="warn", message=message, cause="inconclusive"))
        closest = max(result, closest, key=lambda r: (r.error or 0) / (r.tolerance or 1))
    if all(np.isnan(values).all() for _, values in ours.values()):
        message = "both give only NaN, so a difference could not be seen"
        return report(Result("compare", closest.dtype, "fail", message, "not-finite"))
    if doubts:
        return report(doubts[0])
    return report(replace(closest, message=f"all {len(ours)} arrays agree"))


def _rounding(exact: Leaves, leaf: str, wanted: np.ndarray) -> float:
    """How far one of `a`'s arrays is from the reference's."""
    if leaf not in exact or exact[leaf][1].shape != wanted.shape:
        raise ValueError(f"reference must return what a does, but its {leaf} differs")
    errors = outputs.relative_errors(exact[leaf][1], wanted, outputs.natural_size(wanted))
    return noise.require_near(errors, "a")


def _run(
    fn: Callable[..., object],
    framework: LoadedFramework,
    inputs: tuple[object, ...],
    dtypes: set[str],
    *,
    wide: bool = False,
) -> Leaves:
    def convert(x: object) -> object:
        if isinstance(x, np.ndarray):
            widens = wide and x.dtype.name.endswith("float16")
            return framework.from_numpy(x.astype(np.float32) if widens else x)
        if isinstance(x, Mapping):
            return {key: convert(value) for key, value in x.items()}
        if isinstance(x, tuple | list):
            return getattr(type(x), "_make", type(x))(map(convert, x))
        if compat.is_array_api_obj(x) and not isinstance(x, np.generic):
            kind = type(x).__name__
            raise TypeError(f"inputs must be NumPy arrays, got {kind}: convert it first")
        return x

    with framework.context("float64" if "float64" in dtypes else "float32"), framework.no_grad():
        found: Leaves = {}
        for path, x in _leaves(fn(*map(convert, inputs)), "result"):
            x = np.asarray(x) if isinstance(x, int | float | np.generic) else x
            if not compat.is_array_api_obj(x):
                raise TypeError(
                    f"{path} of {name_of(fn)} is {type(x).__name__}, expected an array: "
                    "return only arrays, in tuples, lists, dicts or dataclasses"
                )
            owner = outputs.framework_of(x)
            if "complex" in (dtype := owner.dtype_of(x)):
                raise TypeError(f"{path} of {name_of(fn)} is {dtype}: return its two parts")
            found[path] = dtype, owner.to_numpy(x)
    return found


def _leaves(nest: object, path: str) -> Iterator[tuple[str, object]]:
    """Each leaf that is not None, with a path such as `result['layers'][3]`."""
    if is_dataclass(nest) and not isinstance(nest, Mapping):
        nest = {field.name: getattr(nest, field.name) for field in fields(nest)}
    if isinstance(nest, Mapping | tuple | list):
        for key, value in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from _leaves(value, f"{path}[{one_line(repr(key))}]")
    elif nest is not None:
        yield path, nest
