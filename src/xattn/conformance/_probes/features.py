"""Probes of declared features: which keys they hide, and what a query with no keys gives."""

import contextlib

import numpy as np

from xattn.conformance._probes.accuracy import compare_output, feature_cause
from xattn.conformance._probes.gradients import compare_gradients
from xattn.conformance._probes.locate import first
from xattn.conformance._probes.mask_names import Recovered, draw
from xattn.conformance._probes.weights import IDENTITY, NORMAL
from xattn.conformance._runner.call import CallError, Inputs
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes

_MOST_CALLS = 20


def visibility(case: Case, notes: Notes) -> None:
    """Each query gives weight to the keys that its options leave it, and to no other."""
    shape, options = case.shape, case.options
    assert options
    if shape.keys > _MOST_CALLS * shape.value_dim:
        return  # The accuracy probe is left to judge the longest calls.
    weights = case.flat_weights
    # Dropout hides keys too, so beside it only a key that is wrongly seen counts.
    expected = options.visible & (weights != 0) if "dropout" in shape.features else options.visible
    found = Recovered(np.arange(shape.keys), weights, expected, case.sees())
    if found.wrong.any():
        inputs = case.flat_inputs(found.focus[3])
        message = f"the wrong keys are visible: {found.evidence()}"
        flat = case.with_options(options.scaled(0))
        raise flat.failure(feature_cause(shape), message, IDENTITY, inputs, picture=draw(found))


def empty_rows(case: Case, notes: Notes) -> None:
    """Note what a query gives when it sees no key. Beside it, the other rows must stay right."""
    shape = case.shape
    if shape.features:
        case = case.with_options(case.draw_options(empty_rows=True))
    if not (empty := ~case.sees() & case.lengths.has_query(shape)[:, None]).any():
        return
    inputs = case.normal("empty")
    found = case.outputs(inputs)
    out = found["out"][empty]
    gives = "NaN" if np.isnan(out).any() else "hidden values" if out.any() else "zeros"
    notes.found("a query with no keys", f"gives {gives}")
    if shape.is_plain:
        return
    recipe = f"{NORMAL}, and options that leave some queries no key"
    if gives == "hidden values":
        _probe_zero_length(case, inputs, out, empty)
    message, (item, _, query) = None, first(empty)
    if gives != "zeros":
        message = f"query {query} of batch item {item} sees no key, and gives {gives}, not zeros"
    elif "lse" in found and "sinks" not in shape.features:
        lse = found["lse"][empty].max()
        if lse != -np.inf:
            message = f"a query that sees no key has an lse of {lse:g}, not minus infinity"
    if message and shape.sequences:
        # `varlen_attention` promises zeros: servers pad batches, and join results by their lse.
        raise case.failure("empty-rows", message, NORMAL, inputs)
    if message:
        notes.warn("empty rows", case.failure("empty-rows", message, recipe, inputs))
    compare_output(case, notes, inputs, recipe)
    if gives == "zeros" and case.traits.has_gradients:
        with contextlib.suppress(CallError):  # The gradient probe reports a missing derivative.
            compare_gradients(case, notes, inputs, recipe)


def _probe_zero_length(case: Case, inputs: Inputs, out: np.ndarray, empty: np.ndarray) -> None:
    """Fail if an item of length 0 attends as one of full length does."""
    shape, options = case.shape, case.options
    # An added fill does this too, if it is small enough to leave the scores their digits.
    filled = case.traits.finite_fill or case.dtype == "float16"
    if not options or shape.features != ("kv_lengths",) or shape.keys == 1 or filled:
        return
    lengths = options.arrays["kv_lengths"]
    full = options.with_arrays(kv_lengths=np.where(lengths, lengths, np.int32(shape.keys)))
    if np.array_equal(out, case.with_options(full)(*inputs)[empty]):
        message = "a length of 0 is taken for no limit: the item sees all of its padding"
        raise case.failure("kv-lengths", message, NORMAL, inputs)
