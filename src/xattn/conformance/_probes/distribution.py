"""Probes that each row of weights is a probability distribution, and of its entropy."""

from __future__ import annotations

import numpy as np

from xattn.conformance._probes.accuracy import rescaling
from xattn.conformance._probes.expected import expected_weights
from xattn.conformance._probes.locate import ROW_AXES, first, only_at, worst
from xattn.conformance._probes.weights import is_short, recover
from xattn.conformance._runner.spec import Shape
from xattn.conformance._runner.subject import Failure, Subject

_ENTROPY_ROWS = 576  # Enough for a mean that is good to about 0.02 nats.


def distribution(subject: Subject, shape: Shape) -> None:
    """Rows sum to 1, no weight is negative, and hidden weights are exactly 0."""
    mask = subject.mask(shape)
    zeros = np.zeros(shape.q), np.zeros(shape.k)
    normal = subject.normal(shape, "distribution")[:2]
    for (q, k), recipe in ((zeros, "q = k = 0"), (normal, "standard-normal q and k")):
        sums = subject(q, k, np.ones(shape.v))
        errors = np.where(mask.live[:, None], np.abs(sums - 1), 0)
        if not subject.within_tolerance(errors, shape):
            raise _name_sums(subject, shape, q, k, sums, errors, recipe)
    if not is_short(shape):
        return

    recipe = ", and columns of the identity as v"
    visible, live = mask.at(np.arange(shape.keys)), mask.live[:, None]
    weights = recover(subject, shape, *zeros)
    errors = np.where(visible, np.abs(weights * mask.count[:, None] - 1), 0)
    if not subject.within_tolerance(errors, shape):
        at = worst(errors)
        raise subject.failure(
            "unequal-weights",
            f"equal scores get unequal weights, as from a position bias or a key counted twice: "
            f"query {at[2]} gives key {at[3]} weight {weights[at]:.6g}, expected "
            f"1/{mask.count[at[2]]}{only_at(errors > subject.limit(shape), *ROW_AXES, 'key')}",
            "q = k = 0" + recipe,
        )
    weights = recover(subject, shape, *normal)
    for cause, fault, flags in (
        ("negative-weight", "a weight is negative", (weights < 0) & live),
        ("mask", "the mask depends on the scores", (weights != 0) & ~visible & live),
    ):
        if flags.any():
            at = first(flags)
            message = f"{fault}: query {at[2]} sees key {at[3]} with weight {weights[at]:.3g}"
            raise subject.failure(cause, message, "standard-normal q and k" + recipe)


def _name_sums(
    subject: Subject,
    shape: Shape,
    q: np.ndarray,
    k: np.ndarray,
    sums: np.ndarray,
    errors: np.ndarray,
    recipe: str,
) -> Failure:
    mask, limit, inputs = subject.mask(shape), subject.limit(shape), subject.last
    at = worst(errors)
    evidence = f"the weights of query {at[2]} sum to {sums[at]:.6g}"
    evidence += only_at(~(errors <= limit), *ROW_AXES, "output column")
    rows, count = sums[at[0], at[1], mask.live, at[3]], mask.count[mask.live]

    def near(found: np.ndarray, guess: np.ndarray | float) -> bool:
        return bool(np.all(np.abs(found - guess) <= 2 * limit))

    cause, summary = "row-sums", "rows do not sum to 1"
    if not q.any() and near(rows, count / shape.keys):
        cause, summary = "mask-after-softmax", "the mask is applied after the softmax"
    elif not q.any() and near(rows, count / (count + 1)):
        cause, summary = "softmax-plus-one", "the softmax has +1 in its denominator, like a sink"
    elif not q.any() and near(rows / count, 1):
        cause, summary = "no-normalisation", "the weights are not divided by their sum"
    elif is_short(shape) and near(recover(subject, shape, q, k)[at[:2]].sum(axis=0), 1):
        cause, summary = "softmax-over-queries", "the softmax runs over queries, not keys"
    elif q.any():
        rescaling(subject, shape)
    return Failure(cause, f"{summary}: {evidence}", inputs, f"{recipe}, and v = 1")


def entropy(subject: Subject, shape: Shape) -> None:
    """On unit-variance q and k, mean row entropy is the reference's, with and without the scale.

    Dividing q by the scale undoes it, so the unscaled figure needs no second function.
    """
    rng = subject.rng("entropy", shape.head_dim)
    draws = -(-_ENTROPY_ROWS // (shape.batch * shape.heads * shape.queries))
    gains = (1, 1 / subject.spec.scale_for(shape.head_dim))
    found, wanted = np.zeros((2, len(gains)))
    for _ in range(draws):
        q, k = rng.standard_normal(shape.q), subject.round(rng.standard_normal(shape.k))
        for column, gain in enumerate(gains):
            scaled = subject.round(q * gain)
            found[column] += _mean_entropy(recover(subject, shape, scaled, k)) / draws
            wanted[column] += _mean_entropy(expected_weights(subject, shape, scaled, k)) / draws
    subject.entropy[shape.head_dim] = float(found[0]), float(found[1])
    # Rounding grows with the scores, but it averages out over rows.
    if not subject.within_tolerance(np.abs(found - wanted), shape, slack=2):
        column = worst(np.abs(found - wanted))[0]
        raise subject.failure(
            "entropy",
            f"mean row entropy at D = {shape.head_dim} is {found[column]:.4g} nats, expected "
            f"{wanted[column]:.4g}" + (", with q divided by the scale" if column else ""),
            "unit-variance k, q of deviation 1 / scale, and columns of the identity as v",
        )


def _mean_entropy(weights: np.ndarray) -> float:
    return float(np.mean(np.sum(-weights * np.log(np.where(weights > 0, weights, 1)), axis=-1)))
