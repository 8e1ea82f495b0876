"""Gradients against their float64 formulas."""

import contextlib
from dataclasses import replace

import numpy as np

from xattn.conformance._probes.accuracy import agrees, describe
from xattn.conformance._probes.expected import cached, expected_gradients
from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._probes.weights import NORMAL, is_short, with_dropout_pattern
from xattn.conformance._runner.call import Backward, CallError, Failure, Inputs
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.shape import SHORT
from xattn.conformance._runner.tags import ZERO_STRIDES
from xattn.conformance._runner.target import GRADIENT_RECIPE

# The axes along which a loss makes d_out a broadcast view.
_LOSSES = {"out.sum()": (0, 1, 2, 3), "a mean over queries": (2,), "a sum over columns": (3,)}


def gradients(case: Case, notes: Notes) -> None:
    """No gradient reaches a hidden key or another query, and every gradient is float64's."""
    shape, inputs, recipe = case.shape, case.normal("gradients"), GRADIENT_RECIPE
    if shape.view == ZERO_STRIDES:
        for loss, axes in _LOSSES.items():
            backward = _backward(case, constant=axes)
            compare_gradients(case, notes, inputs, f"{NORMAL}, and the d_out of {loss}", backward)
        return
    if shape.queries > shape.keys and case(*inputs)[~case.sees()].any():
        return  # What a query with no keys gives is a convention, and only zeros have a gradient.
    if is_short(shape) and shape.is_plain:
        _require_no_leak(case, inputs)
    compare_gradients(case, notes, inputs, recipe)
    notes.traits = replace(notes.traits, has_gradients=True)
    if is_short(shape):
        # Larger scores bend a softcap, and show a backward pass that forgets it.
        larger = (4 * inputs[0], *inputs[1:])
        compare_gradients(case, notes, larger, f"{recipe}, with q 4 times as large", score_std=4)
    if shape.keys <= SHORT + 1:
        _require_finite(case, (64 * inputs[0], *inputs[1:]))
    if "lse" in shape.features:
        backward = _backward(case, d_lse=4)
        compare_gradients(case, notes, inputs, f"{recipe}, and an lse gradient of 4", backward)


def backward_state(case: Case, notes: Notes) -> None:
    """The gradients stay right when another layer runs first, or when fewer or more are taken."""
    inputs, backward = case.normal("gradients"), _backward(case)

    def compare(changed: Backward, words: str) -> None:
        try:
            compare_gradients(case, notes, inputs, f"{GRADIENT_RECIPE}, {words}", changed)
        except Failure as failure:
            cause = "backward-state" if failure.cause == "gradient" else failure.cause
            raise replace(failure, cause=cause, message=f"{words}, {failure.message}") from failure

    compare_gradients(case, notes, inputs, GRADIENT_RECIPE)
    # The other layer has the same shape, and other numbers, lengths and options.
    other = replace(case, seed=case.seed + 1, fixed_options=None)
    between = replace(backward, between=other.call(other.normal("gradients")))
    compare(between, "after another forward call between the two passes")
    for name in "qkv":
        compare(replace(backward, only=name), f"when only {name} asks for a gradient")
    try:
        with contextlib.suppress(CallError):
            compare(replace(backward, twice=True), "in a second backward pass, with retain_graph")
    except Failure as failure:
        # A kernel may free what it has saved, if it says so.
        if failure.cause != "backward-raises":
            raise


def _backward(case: Case, *, d_lse: float = 0, constant: tuple[int, ...] = ()) -> Backward:
    """Normal output gradients, which are the same along the `constant` axes."""
    size = [1 if axis in constant else n for axis, n in enumerate(case.shape.out)]
    d_out = case.round(case.rng("d_out", str(case.shape)).standard_normal(size))
    return Backward(np.broadcast_to(d_out, case.shape.out), d_lse * case.sees().astype(float))


def _require_no_leak(case: Case, inputs: Inputs) -> None:
    shape, backward = case.shape, _backward(case)
    early = np.arange(shape.queries) <= shape.queries // 2
    unseen = ~case.mask.at(np.arange(shape.keys))[early].any(axis=0)
    call = case.call(inputs, replace(backward, d_out=backward.d_out * early[:, None]))
    found = case.target.run(call)
    for name, idle in (("q", ~early), ("k", unseen), ("v", unseen)):
        gradient = found[name]
        leaks = (gradient != 0).any(axis=-1) & np.isfinite(gradient).all(axis=-1) & idle
        if leaks.any():
            at = first(leaks)
            raise Failure(
                "gradient-leak",
                f"the backward pass leaks: a loss on queries 0 to {early.sum() - 1} gives {name} "
                f"at position {at[2]} a gradient of {np.abs(gradient[at]).max():.2g}, expected 0"
                + only_at(leaks, *ROW_AXES[:2]),
                f"{GRADIENT_RECIPE}, the last zero for later queries",
                call,
            )


def _require_finite(case: Case, inputs: Inputs) -> None:
    """A hidden or padded score may lie so far above a row's lse that its exponential overflows."""
    call = case.call(inputs, _backward(case))
    for name, gradient in case.target.run(call).items():
        if (broken := ~np.isfinite(gradient)).any():
            message = (
                f"the gradient of {name} is {gradient[first(broken)]:g} at position "
                f"{first(broken)[2]} when scores are large, as when exp runs before the mask"
            )
            raise Failure("gradient", message, f"{GRADIENT_RECIPE}, with q 64 times as large", call)


def compare_gradients(
    case: Case,
    notes: Notes,
    inputs: Inputs,
    recipe: str,
    backward: Backward | None = None,
    *,
    score_std: int = 1,
) -> None:
    case, given = with_dropout_pattern(case), backward or _backward(case)
    expected = cached(
        case, recipe, lambda: expected_gradients(case, inputs, given.d_out, given.d_lse)
    )
    call = case.call(inputs, given)
    # Below this size a dtype rounds to a fixed step, no longer in proportion.
    floor = 2.0**-12 * score_std if case.dtype == "float16" else 1e-30
    for name, gradient in case.target.run(call).items():
        wanted, size = expected[name]
        found = np.broadcast_to(gradient, wanted.shape)
        errors = np.abs(found - wanted) / (size + floor)
        if not agrees(case, notes, call, errors, 1.5 * score_std):
            rows = {"k": "key", "v": "key", "sinks": "row"}.get(name, "query")
            evidence = describe(found, wanted, errors, score_std * case.limit, rows)
            if given.d_lse.any():
                message = f"the gradient that reaches {name} through lse is wrong: {evidence}"
                raise Failure("lse-gradient", message, recipe, call)
            fault = "is wrong" if found.any() else "is zero everywhere, as if detached"
            raise Failure("gradient", f"the gradient of {name} {fault}: {evidence}", recipe, call)


def prepare_gradients(case: Case) -> None:
    """Let the backward pass of this case compile while other probes run."""
    shape = case.shape
    backward = Backward(np.zeros(shape.out), np.zeros(shape.q[:3]))
    case.target.prepare(case.call((*case.zeros(), np.zeros(shape.v)), backward))
