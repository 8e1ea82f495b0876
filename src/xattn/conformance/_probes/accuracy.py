"""Outputs against float64, each error measured against the natural size of its own row."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from xattn.conformance._probes.expected import cached, expected_output
from xattn.conformance._probes.locate import ROW_AXES, only_at, worst
from xattn.conformance._probes.weights import dropout_pattern, is_short, with_products
from xattn.conformance._runner.options import Options
from xattn.conformance._runner.spec import Shape
from xattn.conformance._runner.subject import Inputs, Subject


def agrees(subject: Subject, shape: Shape, errors: np.ndarray, slack: float = 1) -> bool:
    """Judge relative errors `(B, H, n, D)`. Over a row or a head, rounding averages out."""
    squares = errors**2
    verdicts = [subject.within_tolerance(errors, shape, 3 * slack)]
    if errors.shape[-1] >= 16:
        verdicts.append(
            subject.within_tolerance(np.sqrt(squares.mean(axis=-1)), shape, 1.25 * slack)
        )
    if errors[0, 0].size >= 512:
        verdicts.append(
            subject.within_tolerance(np.sqrt(squares.mean(axis=(2, 3))), shape, 0.5 * slack)
        )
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


def _errors(
    subject: Subject, shape: Shape, found: np.ndarray, wanted: np.ndarray, size: np.ndarray
) -> np.ndarray:
    size = np.maximum(size, np.sqrt(np.mean(wanted**2, axis=-1, keepdims=True)))
    return np.where(subject.sees(shape)[..., None], np.abs(found - wanted) / size, 0)


def accuracy(subject: Subject, shape: Shape) -> None:
    """The output is float64's on normal inputs; if short, on peaked and shifted ones too."""
    q, k, v = subject.normal(shape, "accuracy")
    compare_output(subject, shape, (q, k, v), "standard-normal q, k and v")
    if (options := subject.options) and shape.features == ("alibi",):
        # Real slopes magnify an error in a position. Alone, they leave each query a near key.
        subject.options = options.changed(alibi=2.0 ** -(1 + np.arange(shape.heads) % 8))
        compare_output(subject, shape, (q, k, v), "standard-normal q, k and v", slack=2)
        subject.options = options
    if not is_short(shape):
        return
    recipe = "normal q, k and v, with q and v 4 and 1024 times as large"
    compare_output(subject, shape, (4 * q, k, 1024 * v), recipe, slack=4)
    if shape.keys <= shape.value_dim and not shape.features:
        recipe = "normal q, k and v, with q and v 64 times smaller and k 64 times larger"
        compare_output(
            subject, shape, (subject.round(q / 64), 64 * k, subject.round(v / 64)), recipe
        )
        recipe = "normal q, k and v, with q 64 times larger, k 64 times smaller and v shifted by 3"
        compare_output(
            subject, shape, (64 * q, subject.round(k / 64), subject.round(v + 3)), recipe
        )


def compare_output(
    subject: Subject, shape: Shape, inputs: Inputs, recipe: str, *, slack: float = 1
) -> None:
    """Fail unless the output, and lse if it is asked for, are float64's."""
    dropout_pattern(subject, shape)
    wanted, size, lse = cached(
        subject, shape, recipe, partial(expected_output, subject, shape, inputs)
    )
    found, limit = subject(*inputs), slack * subject.limit(shape)
    errors = _errors(subject, shape, found, wanted, size)
    if not agrees(subject, shape, errors, slack):
        fault = _name_misuse(subject, shape, inputs, found, 3 * limit) or "the output is off"
        evidence = describe(found, wanted, errors, limit, "query")
        raise subject.failure(feature_cause(shape), f"{fault}: {evidence}", recipe)
    if subject.lse is not None:
        errors = np.where(subject.sees(shape), np.abs(subject.lse - lse) / (1 + np.abs(lse) / 4), 0)
        if not subject.within_tolerance(errors, shape, slack):
            found, wanted, errors = (x[..., None] for x in (subject.lse, lse, errors))
            evidence = describe(found, wanted, errors, limit, "query")
            message = f"lse is not the natural log of the softmax's denominator: {evidence}"
            raise subject.failure("lse", message.replace(", column 0", ""), recipe)


def feature_cause(shape: Shape) -> str:
    """The cause for a wrong output: the one feature in the call, if there is just one."""
    if len(shape.features) == 1:
        return shape.features[0].replace("_", "-")
    return "features" if shape.features else "accuracy"


def _name_misuse(
    subject: Subject, shape: Shape, inputs: Inputs, found: np.ndarray, limit: float
) -> str | None:
    """The usual misuse of a feature that would give this output, if there is one."""
    if (options := subject.options) is None:
        return None
    try:
        for words, subject.options in _misuses(options, subject.spec.scale_for(shape.head_dim)):  # noqa: B020
            wanted, size, _ = expected_output(subject, shape, inputs)
            if _errors(subject, shape, found, wanted, size).max() <= limit:
                return words
    finally:
        subject.options = options
    return None


def _misuses(options: Options, scale: float) -> Iterator[tuple[str, Options]]:
    for name in ("bias", "alibi", "sinks"):
        if (x := options.keywords.get(name)) is not None:
            for words, changed in (
                ("is ignored", -np.inf * np.ones_like(x) if name == "sinks" else 0 * x),
                ("has the wrong sign", -x),
                ("is multiplied by the scale", scale * x),
                ("is applied twice", 2 * x),
                ("is taken in base 2", np.log(2) * x),
                (
                    "is taken from head 0 for all heads",
                    0 * x + (x[:1] if x.ndim == 1 else x[:, :1]),
                ),
            ):
                yield (
                    f"{name} {words}",
                    options.changed(**{name: np.where(np.isinf(x), x, changed)}),
                )
    if "dropout" in options.keywords:
        yield "kept weights are not divided by 1 - dropout", options.changed(dropout=0)


def rescaling(subject: Subject, shape: Shape) -> None:
    """Scores that rise to a peak at the last key are as right as scores that fall."""
    ramp = np.linspace(-2, 2, shape.keys)
    ramp[-1] = 4
    v = subject.normal(shape, "rescaling")[2]
    spec, mask = subject.spec, subject.mask(shape)
    scale, values = spec.scale_for(shape.head_dim), np.moveaxis(v, 2, 0)

    def compare(targets: np.ndarray) -> str | None:
        q, k = with_products(subject, shape, targets / scale)
        # All queries are alike, so running sums give the truth with no matrix of weights.
        scores = scale * k[0, 0] @ q[0, 0, 0]
        terms = np.exp(spec.softcap * np.tanh(scores / spec.softcap) if spec.softcap else scores)
        row_sum = mask.total(terms)[:, None]
        sums = np.moveaxis(mask.total(terms[:, None, None, None] * values), 0, 2)
        sums = sums[:, spec.key_heads(shape)]
        size = np.sqrt(mask.total(terms**2))[:, None]
        found, wanted = subject(q, k, v), sums / row_sum
        errors = _errors(subject, shape, found, wanted, size / row_sum)
        if agrees(subject, shape, errors, 2):
            return None
        return describe(found, wanted, errors, 2 * subject.limit(shape), "query")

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
