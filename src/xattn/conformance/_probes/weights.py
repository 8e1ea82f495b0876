"""Inputs whose right answer is plain, and the weights that can be read from the output."""

from dataclasses import replace

import numpy as np

from xattn.conformance._runner.case import Case
from xattn.conformance._runner.shape import Shape

NORMAL = "standard-normal q, k and v"
IDENTITY = "q = k = 0, and columns of the identity as v, so that the output is the weights"
# Beyond this many calls for one weight matrix, probes use sums over keys instead.
_FEW_CALLS = 5


def is_short(shape: Shape) -> bool:
    return shape.keys <= _FEW_CALLS * shape.value_dim


def as_values(columns: np.ndarray, shape: Shape) -> np.ndarray:
    """Values that hold these columns, `(S, n)`, in every head, and zeros beside them."""
    v = np.zeros(shape.v)
    v[..., : columns.shape[-1]] = columns
    return v


def with_dropout_pattern(case: Case) -> Case:
    """The case, with the weights that the function keeps. The reference then drops the same."""
    if "dropout" not in case.shape.features or not case.options or case.options.keep is not None:
        return case
    return case.with_options(replace(case.options, keep=case.flat_weights != 0))


def power_of_two(x: float) -> float:
    """The nearest power of two, which every dtype holds exactly."""
    return float(2.0 ** np.rint(np.log2(x)))


def with_products(
    case: Case, products: np.ndarray | float, common: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """q and k for which `q_i . k_j = common + products[j]`, up to the rounding of each term.

    The terms use separate coordinates, and q and k share their size, so a large `common` neither
    swallows the products nor overflows on the way in.
    """
    q, k = case.zeros()
    for coordinate, term in enumerate((products, common)):
        root = power_of_two(np.sqrt(np.max(np.abs(term))) or 1)
        q[..., coordinate], k[..., coordinate] = root, case.round(np.divide(term, root))
    return q, k
