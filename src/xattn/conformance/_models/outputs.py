"""Reading what a model returns, and judging whether two results agree."""

from collections.abc import Sequence

import array_api_compat as compat
import numpy as np

from xattn._backends.loading import LoadedFramework, Native, load
from xattn.conformance._report import Report, Result
from xattn.conformance._runner.run import versions
from xattn.conformance._runner.spec import require_integer


def make_report(
    name: str,
    frameworks: Sequence[LoadedFramework],
    result: Result,
    gaps: Sequence[str],
    seed: int = 0,
) -> Report:
    return Report(
        name=name,
        backend=" and ".join(framework.name for framework in frameworks),
        device=frameworks[0].device,
        hardware=frameworks[0].hardware,
        seed=seed,
        results=(result,),
        versions=versions(frameworks),
        not_checked=tuple(gaps),
    )


def framework_of(x: Native) -> LoadedFramework:
    for name, test in (
        ("numpy", compat.is_numpy_array),
        ("torch", compat.is_torch_array),
        ("jax", compat.is_jax_array),
    ):
        if test(x):
            device = load(name).device_of(x)
            return load(name, device if device.startswith("cuda") else None)
    raise TypeError(f"expected a NumPy, PyTorch or JAX array, got {type(x).__name__}")


def sequence_axis(x: Native, axis: int | None) -> int:
    """The axis of `x` that holds positions: by default the last for tokens, else the one before."""
    dtype = framework_of(x).dtype_of(x)
    if "int" not in dtype and "float" not in dtype:
        raise TypeError(f"x must hold floats or integer tokens, got {dtype}")
    default = -1 if "int" in dtype or x.ndim < 2 else -2
    axis = _axis("axis", default if axis is None else axis, x.ndim)
    if x.shape[axis] < 2 or 0 in x.shape:
        raise ValueError(
            f"x must have at least 2 positions along axis {axis}, got shape {tuple(x.shape)}"
        )
    return axis


def output_array(out: Native, who: str) -> Native:
    """The array in a model's result: itself, its logits or hidden states, or a tuple's first."""
    for name in ("logits", "last_hidden_state"):
        found = out.get(name) if isinstance(out, dict) else getattr(out, name, None)
        out = out if found is None else found
    if isinstance(out, tuple | list) and out:
        out = out[0]
    if not compat.is_array_api_obj(out):
        raise TypeError(
            f"{who} returned {type(out).__name__}, expected an array: "
            "wrap it, as in lambda x: model(x).scores"
        )
    return out


def by_position(out: Native, axis: int, length: int, who: str) -> np.ndarray:
    """An output in float64, with its `length` positions along the first axis."""
    values = framework_of(out).to_numpy(out)
    axis = _axis("out_axis", axis, values.ndim)
    if values.shape[axis] != length:
        raise ValueError(
            f"{who} returned shape {values.shape}, whose axis {axis} is not the {length} "
            "positions of its input: pass out_axis, or return an output for every position"
        )
    return np.moveaxis(values, axis, 0)


def _axis(name: str, axis: int, ndim: int) -> int:
    require_integer(name, axis, -ndim)
    if axis >= ndim:
        raise ValueError(f"{name} must be below the number of axes, {ndim}, got {axis}")
    return axis % ndim


def require_functions(**functions: object) -> None:
    for name, fn in functions.items():
        if not callable(fn):
            raise TypeError(f"{name} must be a function, got {type(fn).__name__}")


def require_tolerance(name: str, value: float | None) -> None:
    if value is not None and not 0 <= value < np.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}")


def natural_size(wanted: np.ndarray) -> np.ndarray:
    """What an error in each element is measured against: the element, and its row's magnitude.

    A row that happens to be small gets the median row's magnitude, since it may have cancelled.
    """
    finite = np.atleast_1d(np.where(np.isfinite(wanted), np.abs(wanted), 0))
    # Fills such as the lowest float would set the size of all their neighbours.
    rows = np.sqrt(np.mean(np.where(finite < 1e8, finite, 0) ** 2, axis=-1, keepdims=True))
    return np.reshape(finite + np.maximum(rows, np.median(rows)), wanted.shape)


def relative_errors(found: np.ndarray, wanted: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Errors over `size`: 0 where both hold the same infinity or NaN, and inf where one does."""
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(found - wanted) / size, nan=np.inf, posinf=np.inf)
    return np.where(same, 0, errors)
