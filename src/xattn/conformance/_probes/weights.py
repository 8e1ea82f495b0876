"""Recovering weights from outputs: where v is columns of the identity, the output is weights."""

from __future__ import annotations

import numpy as np

from xattn.conformance._runner.spec import Shape
from xattn.conformance._runner.subject import Subject

# Beyond this many calls for one weight matrix, probes use sums over keys instead.
FEW_CALLS = 5


def is_short(shape: Shape) -> bool:
    return shape.keys <= FEW_CALLS * shape.value_dim


def as_values(columns: np.ndarray, shape: Shape) -> np.ndarray:
    """Values that hold these columns, `(S, n)`, in every head, and zeros beside them."""
    v = np.zeros(shape.v)
    v[..., : columns.shape[-1]] = columns
    return v


def recover_from(
    subject: Subject, shape: Shape, q: np.ndarray, k: np.ndarray, start: int
) -> np.ndarray:
    """The weights of the keys from `start` on, as many as one call can tell: `(B, H, L, <=Dv)`."""
    count = min(shape.value_dim, shape.keys - start)
    return subject(q, k, as_values(np.eye(shape.keys, count, -start), shape))[..., :count]


def recover(subject: Subject, shape: Shape, q: np.ndarray, k: np.ndarray) -> np.ndarray:
    """All the weights, `(B, H, L, S)`."""
    starts = range(0, shape.keys, shape.value_dim)
    return np.concatenate([recover_from(subject, shape, q, k, s) for s in starts], axis=-1)


def flat_weights(subject: Subject, shape: Shape) -> np.ndarray:
    """The weights where every visible key scores 0, so that none is lost to underflow."""
    options = subject.options
    assert options
    subject.options = options.scaled(0)
    weights = recover(subject, shape, np.zeros(shape.q), np.zeros(shape.k))
    subject.options = options
    if "dropout" in shape.features:
        options.keep = weights != 0
    return weights


def dropout_pattern(subject: Subject, shape: Shape) -> np.ndarray | None:
    """The weights that the function keeps. The reference then drops the same ones."""
    options = subject.options
    if options and options.keep is None and "dropout" in shape.features:
        flat_weights(subject, shape)
    return options.keep if options else None


def power_of_two(x: float) -> float:
    """The nearest power of two, which every dtype holds exactly."""
    return float(2.0 ** np.rint(np.log2(x)))


def with_products(
    subject: Subject, shape: Shape, products: np.ndarray | float, common: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """q and k for which `q_i . k_j = common + products[j]`, up to the rounding of each term.

    The terms use separate coordinates, and q and k share their size, so a large `common` neither
    swallows the products nor overflows on the way in.
    """
    q, k = np.zeros(shape.q), np.zeros(shape.k)
    for coordinate, term in enumerate((products, common)):
        root = power_of_two(np.sqrt(np.max(np.abs(term))) or 1)
        q[..., coordinate], k[..., coordinate] = root, subject.round(np.divide(term, root))
    return q, k
