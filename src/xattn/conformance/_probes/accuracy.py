"""Outputs against float64, each error measured against the natural size of its own row."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from xattn.conformance._probes.expected import cached, expected_output
from xattn.conformance._probes.locate import ROW_AXES, only_at, worst
from xattn.conformance._probes.weights import (
    NORMAL,
    is_short,
    power_of_two,
    with_dropout_pattern,
    with_products,
)
from xattn.conformance._runner.call import Call, Failure, Inputs
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.options import Options
from xattn.conformance._runner.shape import Shape


def agrees(case: Case, notes: Notes, call: Call, errors: np.ndarray, slack: float = 1) -> bool:
    """Judge relative errors `(B, H, n, D)`. Over a row or a head, rounding averages out."""
    squares = errors**2
    verdicts = [notes.accepts(case, call, errors, 3 * slack)]
    if errors.shape[-1] >= 16:
        verdicts.append(notes.accepts(case, call, np.sqrt(squares.mean(axis=-1)), 1.25 * slack))
    if errors[0, 0].size >= 512:
        verdicts.append(notes.accepts(case, call, np.sqrt(squares.mean(axis=(2, 3))), 0.5 * slack))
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
    return text + only_at(wrong, *ROW_AXES[:2], rows, "column")


def _errors(case: Case, found: np.ndarray, wanted: np.ndarray, size: np.ndarray) -> np.ndarray:
    size = np.maximum(size, np.sqrt(np.mean(wanted**2, axis=-1, keepdims=True)))
    return np.where(case.sees()[..., None], np.abs(found - wanted) / size, 0)


def accuracy(case: Case, notes: Notes) -> None:
    """The output is float64's on normal inputs; if short, on peaked and shifted ones too."""
    shape, (q, k, v) = case.shape, case.normal("accuracy")
    compare_output(case, notes, (q, k, v), NORMAL)
    if case.options and shape.features == ("alibi",):
        # Real slopes magnify an error in a position. Alone, they leave each query a near key.
        steep = case.options.with_arrays(alibi=2.0 ** -(1 + np.arange(shape.heads) % 8))
        compare_output(case.with_options(steep), notes, (q, k, v), NORMAL, slack=2)
    if not is_short(shape):
        return
    recipe = "normal q, k and v, with q and v 4 and 1024 times as large"
    compare_output(case, notes, (4 * q, k, 1024 * v), recipe, slack=4)
    if shape.keys <= shape.value_dim and shape.is_plain:
        recipe = "normal q, k and v, with q and v 64 times smaller and k 64 times larger"
        compare_output(case, notes, (case.round(q / 64), 64 * k, case.round(v / 64)), recipe)
        recipe = "normal q, k and v, with q 64 times larger, k 64 times smaller and v shifted by 3"
        compare_output(case, notes, (64 * q, case.round(k / 64), case.round(v + 3)), recipe)


def low_scores(case: Case, notes: Notes) -> None:
    """With every score near -8, a stray score or lse of 0 outweighs thousands of real keys."""
    q, k, v = case.normal("low")
    root = power_of_two(np.sqrt(8 / case.scale))
    q[..., 0], k[..., 0] = root, case.round(-8 / case.scale / root)
    compare_output(case, notes, (q, k, v), f"{NORMAL}, with 8 taken from every score", slack=4)


def stale_state(case: Case, notes: Notes) -> None:
    """A server refills its arrays for each step. Nothing of the last step may be used."""
    if "dropout" in case.shape.features:
        return
    earlier = case.call(case.normal("earlier"))
    later = case.with_shape(replace(case.shape, mirrored=True))
    recipe = f"{NORMAL}, written into the arrays of an earlier call of the same sizes"
    try:
        compare_output(later, notes, later.normal("later"), recipe, after=earlier)
    except Failure as failure:
        message = f"something is kept from an earlier call of the same sizes: {failure.message}"
        raise replace(failure, cause="stale-state", message=message) from failure


def compare_output(
    case: Case,
    notes: Notes,
    inputs: Inputs,
    recipe: str,
    *,
    slack: float = 1,
    after: Call | None = None,
) -> None:
    """Fail unless the output, and lse if it is asked for, are float64's."""
    case = with_dropout_pattern(case)
    wanted, size, lse = cached(case, recipe, partial(expected_output, case, inputs))
    call, limit = replace(case.call(inputs), after=after), slack * case.limit
    found = case.target.run(call)
    errors = _errors(case, found["out"], wanted, size)
    if not agrees(case, notes, call, errors, slack):
        fault = _name_misuse(case, inputs, found["out"], 3 * limit) or "the output is off"
        evidence = describe(found["out"], wanted, errors, limit, "query")
        raise Failure(feature_cause(case.shape), f"{fault}: {evidence}", recipe, call)
    if "lse" in found:
        errors = np.where(case.sees(), np.abs(found["lse"] - lse) / (1 + np.abs(lse) / 4), 0)
        if not notes.accepts(case, call, errors, slack):
            columns = found["lse"][..., None], lse[..., None], errors[..., None]
            evidence = describe(*columns, limit, "query").replace(", column 0", "")
            message = f"lse is not the natural log of the softmax's denominator: {evidence}"
            raise Failure("lse", message, recipe, call)


def feature_cause(shape: Shape) -> str:
    """The cause for a wrong output: the one feature in the call, if there is just one."""
    if len(shape.features) == 1:
        return shape.features[0].replace("_", "-")
    return "features" if shape.features else "sequences" if shape.sequences else "accuracy"


def _name_misuse(case: Case, inputs: Inputs, found: np.ndarray, limit: float) -> str | None:
    """The usual misuse of a feature that would give this output, if there is one."""
    if (options := case.options) is None:
        return None
    for words, misused in _misuses(options, case.scale):
        wanted, size, _ = expected_output(case.with_options(misused), inputs)
        if _errors(case, found, wanted, size).max() <= limit:
            return words
    return None


def _misuses(options: Options, scale: float) -> Iterator[tuple[str, Options]]:
    for name in ("bias", "alibi", "sinks"):
        if (x := options.arrays.get(name)) is None:
            continue
        misused = {
            "is ignored": np.full_like(x, -np.inf if name == "sinks" else 0),
            "has the wrong sign": -x,
            "is multiplied by the scale": scale * x,
            "is applied twice": 2 * x,
            "is taken in base 2": np.log(2) * x,
            "is taken from head 0 for all heads": x[:1] if x.ndim == 1 else x[:, :1],
        }
        for words, changed in misused.items():
            yield (
                f"{name} {words}",
                options.with_arrays(**{name: np.where(np.isinf(x), x, changed)}),
            )
    if "dropout" in options.numbers:
        yield "kept weights are not divided by 1 - dropout", options.with_numbers(dropout=0)


def rescaling(case: Case, notes: Notes) -> None:
    """Scores that rise to a peak at the last key are as right as scores that fall."""
    shape = case.shape
    ramp = np.linspace(-2, 2, shape.keys)
    ramp[-1] = 4
    v = case.normal("rescaling")[2]
    spec, mask = case.spec, case.mask
    scale, values = case.scale, np.moveaxis(v, 2, 0)

    def compare(targets: np.ndarray) -> str | None:
        q, k = with_products(case, targets / scale)
        # All queries are alike, so running sums give the truth with no matrix of weights.
        scores = scale * k[0, 0] @ q[0, 0, 0]
        terms = np.exp(spec.softcap * np.tanh(scores / spec.softcap) if spec.softcap else scores)
        row_sum = mask.total(terms)[:, None]
        sums = np.moveaxis(mask.total(terms[:, None, None, None] * values), 0, 2)
        sums = sums[:, spec.key_heads(shape)]
        size = np.sqrt(mask.total(terms**2))[:, None]
        found, wanted = case(q, k, v), sums / row_sum
        errors = _errors(case, found, wanted, size / row_sum)
        if agrees(case, notes, case.call((q, k, v)), errors, slack=2):
            return None
        return describe(found, wanted, errors, 2 * case.limit, "query")

    if evidence := compare(ramp):
        recipe = "scores that rise from -2 to 2 along the keys, then 4 at the last; normal v"
        cause, message = "accuracy", f"the output is off: {evidence}"
        if compare(ramp[::-1]) is None:
            cause = "no-rescaling"
            message = (
                "an online softmax does not rescale what it has summed when the maximum grows: "
                f"falling scores are right, but with rising scores {evidence}"
            )
        raise case.failure(cause, message, recipe, (*with_products(case, ramp / scale), v))
