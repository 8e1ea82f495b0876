"""Telling a fault from the rounding of a whole model, which in 16 bits no fixed bound can do."""

from typing import NamedTuple

import numpy as np

# What rounding explains after the layers of a small model, relative to the size of a row.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


class Limits(NamedTuple):
    """An error up to `passes` is rounding, and one above `fails` is a fault."""

    passes: float
    fails: float


def tolerance_for(*dtypes: str) -> float:
    """That of the coarsest float among these dtypes."""
    return max(TOLERANCES.get(dtype, 0) for dtype in dtypes)


def require_near(errors: np.ndarray, original: str) -> float:
    """The largest of a model's errors against its reference, which must be the same model."""
    if not (largest := float(errors.max())) < 1:
        raise ValueError(
            f"reference is {largest:.2g} from {original}, relative to the size of a row, so it can "
            f"show no rounding: it must be {original} in float32"
        )
    return largest


def limits(
    usual: float, row_errors: np.ndarray, noise: float | None, tolerance: float | None
) -> Limits:
    """The limits for these errors, given any distance of the model from its float32 run."""
    if tolerance is not None:
        return Limits(tolerance, tolerance)
    if noise is not None:
        # Two right results may each be that far from the truth, on opposite sides.
        limit = max(usual, 2 * noise)
        return Limits(limit, limit)
    if usual <= TOLERANCES["float32"]:
        return Limits(usual, usual)
    # The better rows show the noise of this model, unless a fault is in nearly all of them.
    own = float(np.quantile(np.minimum(row_errors, 1), 0.25))
    return Limits(usual, min(max(3 * usual, 5 * own), 1))


def inconclusive(error: float, found: Limits, reference: str) -> str:
    return (
        f"errors reach {error:.2g}, which may be a fault or a deep model's rounding in 16 bits: "
        f"up to {found.passes:.2g} would pass, and above {found.fails:.2g} fail. To decide, pass "
        f"reference=, which is {reference} in float32, or run the whole check in float32"
    )
