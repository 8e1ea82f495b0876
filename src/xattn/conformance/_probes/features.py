"""Probes of declared features: which keys they hide, and what a query with no keys gives."""

from __future__ import annotations

import contextlib

import numpy as np

from xattn.conformance._probes.accuracy import compare_output, feature_cause
from xattn.conformance._probes.gradients import compare_gradients
from xattn.conformance._probes.locate import first
from xattn.conformance._probes.mask_names import Recovered, draw
from xattn.conformance._probes.weights import flat_weights, recover_from
from xattn.conformance._runner.options import Options, draw_options
from xattn.conformance._runner.spec import Shape
from xattn.conformance._runner.subject import CallError, Inputs, Subject

_MOST_CALLS = 20


def options_for(subject: Subject, shape: Shape, *, empty_rows: bool = False) -> Options | None:
    """The values of the shape's features. The probes of one shape share them."""
    if not shape.features:
        return None
    purpose = (shape, subject.offset(shape), subject.paddings[0], empty_rows)
    if subject.options and subject.options.purpose == purpose:
        return subject.options
    given = (subject.spec.band, subject.offset(shape), subject.paddings[0], subject.dtype)
    options = draw_options(shape, *given, subject.rng("options", str(shape)), empty_rows=empty_rows)
    options.purpose = purpose
    return options


def visibility(subject: Subject, shape: Shape) -> None:
    """Each query gives weight to the keys that its features leave it, and to no other."""
    options, dropout = subject.options, "dropout" in shape.features
    assert options
    if shape.keys > _MOST_CALLS * shape.value_dim:
        return  # The accuracy probe is left to judge the longest calls.
    weights = flat_weights(subject, shape)
    # Dropout hides keys too, so beside it only a key that is wrongly seen counts.
    expected = options.visible & (weights != 0) if dropout else options.visible
    found = Recovered(np.arange(shape.keys), weights, expected, subject.sees(shape))
    if found.wrong.any():
        subject.options = options.scaled(0)
        start = found.focus[3] - found.focus[3] % shape.value_dim
        recover_from(subject, shape, np.zeros(shape.q), np.zeros(shape.k), start)
        raise subject.failure(
            feature_cause(shape),
            f"the wrong keys are visible: {found.evidence()}",
            "q = k = 0, and columns of the identity as v, so that the output is the weights",
            picture=draw(found),
        )


def empty_rows(subject: Subject, shape: Shape) -> None:
    """Note what a query gives when it sees no key. Beside it, the other rows must stay right."""
    subject.options = options_for(subject, shape, empty_rows=True)
    if not (empty := ~subject.sees(shape)).any():
        return
    inputs = subject.normal(shape, "empty")
    out = subject(*inputs)[empty]
    gives = "NaN" if np.isnan(out).any() else "hidden values" if out.any() else "zeros"
    subject.conventions.setdefault("a query with no keys", f"gives {gives}")
    if not shape.features:
        return
    recipe = "standard-normal q, k and v, and options that leave some queries no key"
    if gives == "hidden values":
        _zero_length(subject, shape, inputs, out, empty)
    if gives != "zeros":
        item, _, query = first(empty)
        message = f"query {query} of batch item {item} sees no key, and gives {gives}, not zeros"
        subject.warn("empty rows", subject.failure("empty-rows", message, recipe))
    elif subject.lse is not None and "sinks" not in shape.features:
        lse = subject.lse[empty].max()
        message = f"a query that sees no key has an lse of {lse:g}, not minus infinity"
        if lse != -np.inf:
            subject.warn("empty rows", subject.failure("empty-rows", message, recipe))
    compare_output(subject, shape, inputs, recipe)
    if gives == "zeros" and subject.has_gradients:
        with contextlib.suppress(CallError):  # The gradient probe reports a missing derivative.
            compare_gradients(subject, shape, inputs, recipe)


def _zero_length(
    subject: Subject, shape: Shape, inputs: Inputs, out: np.ndarray, empty: np.ndarray
) -> None:
    """Fail if an item of length 0 attends as one of full length does."""
    options = subject.options
    # An added fill does this too, if it is small enough to leave the scores their digits.
    filled = "finite-fill" in subject.warnings or subject.dtype == "float16"
    if not options or shape.features != ("kv_lengths",) or shape.keys == 1 or filled:
        return
    lengths = options.keywords["kv_lengths"]
    subject.options = options.changed(kv_lengths=np.where(lengths, lengths, np.int32(shape.keys)))
    full = subject(*inputs)[empty]
    subject.options = options
    if np.array_equal(out, full):
        message = "a length of 0 is taken for no limit: the item sees all of its padding"
        raise subject.failure("kv-lengths", message, "standard-normal q, k and v")
