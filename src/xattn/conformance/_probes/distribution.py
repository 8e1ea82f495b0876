"""Probes that each row of weights is a probability distribution, and of its entropy."""

import math

import numpy as np

from xattn.conformance._probes.accuracy import rescaling
from xattn.conformance._probes.expected import expected_weights
from xattn.conformance._probes.locate import ROW_AXES, first, only_at, worst
from xattn.conformance._probes.weights import is_short
from xattn.conformance._runner.call import Failure, Inputs
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes

_ENTROPY_ROWS = 576  # Enough for a mean that is good to about 0.02 nats.


def distribution(case: Case, notes: Notes) -> None:
    """Rows sum to 1, no weight is negative, and hidden weights are exactly 0."""
    shape, mask = case.shape, case.mask
    zeros = case.zeros()
    normal = case.normal("distribution")[:2]
    for (q, k), recipe in ((zeros, "q = k = 0"), (normal, "standard-normal q and k")):
        inputs: Inputs = q, k, np.ones(shape.v)
        sums = case(*inputs)
        errors = np.where(mask.live[:, None], np.abs(sums - 1), 0)
        if not notes.accepts(case, case.call(inputs), errors):
            raise _name_sums(case, notes, inputs, sums, errors, recipe)
    if not is_short(shape):
        return

    recipe = ", and columns of the identity as v"
    visible, live = mask.at(np.arange(shape.keys)), mask.live[:, None]
    weights = case.weights(*zeros)
    errors = np.where(visible, np.abs(weights * mask.count[:, None] - 1), 0)
    at = worst(errors)
    inputs = case.flat_inputs(at[3])
    if not notes.accepts(case, case.call(inputs), errors):
        raise case.failure(
            "unequal-weights",
            f"equal scores get unequal weights, as from a position bias or a key counted twice: "
            f"query {at[2]} gives key {at[3]} weight {weights[at]:.6g}, expected "
            f"1/{mask.count[at[2]]}{only_at(errors > case.limit, *ROW_AXES, 'key')}",
            "q = k = 0" + recipe,
            inputs,
        )
    weights = case.weights(*normal)
    for cause, fault, flags in (
        ("negative-weight", "a weight is negative", (weights < 0) & live),
        ("mask", "the mask depends on the scores", (weights != 0) & ~visible & live),
    ):
        if flags.any():
            at = first(flags)
            message = f"{fault}: query {at[2]} sees key {at[3]} with weight {weights[at]:.3g}"
            inputs = (*normal, case.identity(at[3]))
            raise case.failure(cause, message, "standard-normal q and k" + recipe, inputs)


def _name_sums(
    case: Case, notes: Notes, inputs: Inputs, sums: np.ndarray, errors: np.ndarray, recipe: str
) -> Failure:
    shape, mask, limit, (q, k, _) = case.shape, case.mask, case.limit, inputs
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
    elif is_short(shape) and near(case.weights(q, k)[at[:2]].sum(axis=0), 1):
        cause, summary = "softmax-over-queries", "the softmax runs over queries, not keys"
    elif q.any():
        rescaling(case, notes)
    return case.failure(cause, f"{summary}: {evidence}", f"{recipe}, and v = 1", inputs)


def entropy(case: Case, notes: Notes) -> None:
    """On unit-variance q and k, mean row entropy is the reference's, with and without the scale.

    Dividing q by the scale undoes it, so the unscaled figure needs no second function.
    """
    shape = case.shape
    rng = case.rng("entropy", shape.head_dim)
    draws = math.ceil(_ENTROPY_ROWS / (shape.batch * shape.heads * shape.queries))
    gains = (1, 1 / case.scale)
    found, wanted = np.zeros((2, len(gains)))
    for _ in range(draws):
        q, k = rng.standard_normal(shape.q), case.round(rng.standard_normal(shape.k))
        for column, gain in enumerate(gains):
            scaled = case.round(q * gain)
            found[column] += _mean_entropy(case.weights(scaled, k)) / draws
            wanted[column] += _mean_entropy(expected_weights(case, scaled, k)) / draws
    notes.entropy[shape.head_dim] = float(found[0]), float(found[1])
    # Rounding grows with the scores, but it averages out over rows.
    inputs = scaled, k, case.identity()
    if not notes.accepts(case, case.call(inputs), np.abs(found - wanted), slack=2):
        column = worst(np.abs(found - wanted))[0]
        raise case.failure(
            "entropy",
            f"mean row entropy at D = {shape.head_dim} is {found[column]:.4g} nats, expected "
            f"{wanted[column]:.4g}" + (", with q divided by the scale" if column else ""),
            "unit-variance k, q of deviation 1 / scale, and columns of the identity as v",
            inputs,
        )


def _mean_entropy(weights: np.ndarray) -> float:
    return float(np.mean(np.sum(-weights * np.log(np.where(weights > 0, weights, 1)), axis=-1)))
