"""Outputs against float64, each error measured against the natural size of its own row."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from xattn.conformance._probes.weights import is_short, with_products
from xattn.conformance._reference import reference_weights
from xattn.conformance._runner.spec import Shape
from xattn.conformance._runner.subject import ROW_AXES, Inputs, Subject, extent, worst

T = TypeVar("T")


def reference(subject: Subject, shape: Shape, q: np.ndarray, k: np.ndarray) -> np.ndarray:
    """The declared weights in float64. q and k have the same heads, or those of `shape`."""
    spec = subject.spec
    if k.shape[1] != q.shape[1]:
        k = k[:, spec.key_heads(shape)]
    options: dict[str, Any] = {"scale": spec.scale, "softcap": spec.softcap}
    return np.asarray(
        reference_weights(q, k, window=spec.band, q_offset=subject.offset(shape), **options)
    )


def remembered(subject: Subject, shape: Shape, name: object, compute: Callable[[], T]) -> T:
    """`compute()`, shared among the functions of one run that are declared alike."""
    if subject.references is None:
        return compute()
    spec = subject.spec
    meaning = (spec.band, spec.scale, spec.softcap, spec.grouping, subject.offset(shape))
    key = (name, shape, subject.dtype, subject.seed, meaning)
    if key not in subject.references:
        subject.references[key] = compute()
    result: T = subject.references[key]
    return result


def _expected(subject: Subject, shape: Shape, inputs: Inputs) -> tuple[np.ndarray, ...]:
    """The true output, and the size that each row would have if its terms did not cancel.

    A long row averages many values, so it is small: a fixed tolerance would pass anything there.
    """
    q, k, v = inputs
    out, size = np.empty((*shape.q[:3], shape.width)), np.empty((*shape.q[:3], 1))
    for head, key_head in enumerate(subject.spec.key_heads(shape)):
        weights = reference(subject, shape, q[:, head, None], k[:, key_head, None])[:, 0]
        values = v[:, key_head]
        out[:, head] = weights @ values
        size[:, head] = np.sqrt(np.einsum("bij,bij->bi", weights, weights) * np.mean(v**2))[
            ..., None
        ]
    return out, size


def agrees(subject: Subject, shape: Shape, errors: np.ndarray, slack: float = 1) -> bool:
    """Judge relative errors `(B, H, n, D)`. Over a row or a head, rounding averages out."""
    squares = errors**2
    verdicts = [subject.holds(errors, shape, 3 * slack)]
    if errors.shape[-1] >= 16:
        verdicts.append(subject.holds(np.sqrt(squares.mean(axis=-1)), shape, 1.25 * slack))
    if errors[0, 0].size >= 512:
        verdicts.append(subject.holds(np.sqrt(squares.mean(axis=(2, 3))), shape, 0.5 * slack))
    return all(verdicts)


def describe(
    found: np.ndarray, wanted: np.ndarray, errors: np.ndarray, limit: float, rows: str
) -> str:
    """The worst element, the common factor if that is all there is to it, and where it happens."""
    at = worst(errors)
    wrong = ~(errors <= min(limit, np.nan_to_num(errors[at], nan=np.inf) / 2))
    text = f"{rows} {at[2]}, column {at[3]} is {found[at]:.7g}, expected {wanted[at]:.7g}"
    factor = np.sum(found[wrong] * wanted[wrong]) / np.sum(wanted[wrong] ** 2)
    left_over = np.linalg.norm(found[wrong] - factor * wanted[wrong])
    if wrong.sum() > 4 and left_over < np.linalg.norm(found[wrong] - wanted[wrong]) / 4:
        text += f", a common factor of {factor:.5g}"
    return text + extent(wrong, *ROW_AXES[:2], rows, "column")


def _compare(
    subject: Subject, shape: Shape, inputs: Inputs, expected: Inputs, slack: float
) -> str | None:
    """None if the output is right, or else the evidence."""
    wanted, size = expected
    size = np.maximum(size, np.sqrt(np.mean(wanted**2, axis=-1, keepdims=True)))
    found = subject(*inputs)
    errors = np.where(subject.mask(shape).live[:, None], np.abs(found - wanted) / size, 0)
    if agrees(subject, shape, errors, slack):
        return None
    return describe(found, wanted, errors, slack * subject.limit(shape), "query")


def accuracy(subject: Subject, shape: Shape) -> None:
    """The output is float64's on normal inputs; if short, on peaked and shifted ones too."""
    q, k, v = subject.normal(shape, "accuracy")
    cases = [("standard-normal q, k and v", (q, k, v), 1)]
    if is_short(shape):
        cases += [
            ("normal q, k and v, with q and v 4 and 1024 times as large", (4 * q, k, 1024 * v), 4),
            ("normal q, k and v, with q and v 64 times smaller and k 64 times larger",
             (subject.round(q / 64), 64 * k, subject.round(v / 64)), 1),
            ("normal q, k and v, with q 64 times larger, k 64 times smaller and v shifted by 3",
             (64 * q, subject.round(k / 64), subject.round(v + 3)), 1),
        ]  # fmt: skip
    for recipe, inputs, slack in cases:
        expected = remembered(subject, shape, recipe, partial(_expected, subject, shape, inputs))
        if evidence := _compare(subject, shape, inputs, expected, slack):
            raise subject.failure("accuracy", f"the output is off: {evidence}", recipe)


def rescaling(subject: Subject, shape: Shape) -> None:
    """Scores that rise to a peak at the last key are as right as scores that fall."""
    ramp = np.linspace(-2, 2, shape.keys)
    ramp[-1] = 4
    v = subject.normal(shape, "rescaling")[2]
    spec, mask = subject.spec, subject.mask(shape)
    scale, values = spec.scale_for(shape.depth), np.moveaxis(v[:, spec.key_heads(shape)], 2, 0)

    def compare(targets: np.ndarray) -> str | None:
        q, k = with_products(subject, shape, targets / scale)
        # All queries are alike, so running sums give the truth with no matrix of weights.
        scores = scale * k[0, 0] @ q[0, 0, 0]
        terms = np.exp(spec.softcap * np.tanh(scores / spec.softcap) if spec.softcap else scores)
        total = mask.total(terms)[:, None]
        sums = np.moveaxis(mask.total(terms[:, None, None, None] * values), 0, 2)
        size = np.sqrt(mask.total(terms**2))[:, None]
        return _compare(subject, shape, (q, k, v), (sums / total, size / total), 2)

    if evidence := compare(ramp):
        recipe = "scores that rise from -2 to 2 along the keys, then 4 at the last; normal v"
        failure = subject.failure("accuracy", f"the output is off: {evidence}", recipe)
        if compare(ramp[::-1]) is None:
            failure.cause = "no-rescaling"
            failure.message = (
                "an online softmax does not rescale what it has summed when the maximum grows: "
                f"falling scores are right, but with rising scores {evidence}"
            )
        raise failure
