"""Gradients against their float64 formulas."""

from __future__ import annotations

import numpy as np

from xattn._text import describe_error
from xattn.conformance._probes.accuracy import agrees, describe, reference, remembered
from xattn.conformance._probes.weights import is_short
from xattn.conformance._runner.spec import Shape
from xattn.conformance._runner.subject import (
    ROW_AXES,
    CallError,
    Inputs,
    OutputError,
    Subject,
    extent,
    first,
)


def gradients(subject: Subject, shape: Shape) -> None:
    """No gradient reaches a hidden key or another query, and dq, dk and dv are float64's."""
    mask = subject.mask(shape)
    d_out = subject.round(
        subject.rng("d_out", str(shape)).standard_normal(shape.q[:3] + shape.v[3:])
    )
    inputs = subject.normal(shape, "gradients")

    early = np.arange(shape.queries) <= shape.queries // 2
    unseen = ~mask.at(np.arange(shape.keys))[early].any(axis=0)
    found = _differentiate(subject, inputs, d_out * early[:, None])
    for name, gradient, idle in zip("qkv", found, (~early, unseen, unseen), strict=True):
        if (
            leaks := (gradient != 0).any(axis=-1) & np.isfinite(gradient).all(axis=-1) & idle
        ).any():
            at = first(leaks)
            raise subject.failure(
                "gradient-leak",
                f"the backward pass leaks: a loss on queries 0 to {early.sum() - 1} gives {name} "
                f"at position {at[2]} a gradient of {np.abs(gradient[at]).max():.2g}, expected 0"
                + extent(leaks, *ROW_AXES[:2]),
                "standard-normal q, k, v and output gradient, the last zero for later queries",
            )

    # Larger scores bend a softcap, and show a backward pass that forgets it.
    for loudness in (1, 4) if is_short(shape) else (1,):
        _compare(subject, shape, (loudness * inputs[0], *inputs[1:]), d_out, loudness)


def _compare(
    subject: Subject, shape: Shape, inputs: Inputs, d_out: np.ndarray, loudness: int
) -> None:
    wanted, sizes = remembered(
        subject, shape, ("gradients", loudness), lambda: _expected(subject, shape, inputs, d_out)
    )
    found = _differentiate(subject, inputs, d_out)
    # Below this size a dtype rounds to a fixed step, no longer in proportion.
    floor = 2.0**-12 * loudness if subject.dtype == "float16" else 1e-30
    for name, gradient, true, size in zip("qkv", found, wanted, sizes, strict=True):
        errors = np.abs(gradient - true) / (size + floor)
        if not agrees(subject, shape, errors, 1.5 * loudness):
            rows = "query" if name == "q" else "key"
            evidence = describe(gradient, true, errors, loudness * subject.limit(shape), rows)
            fault = "is wrong" if gradient.any() else "is zero everywhere, as if detached"
            recipe = f"standard-normal k, v and output gradient, and q of deviation {loudness}"
            raise subject.failure("gradient", f"the gradient of {name} {fault}: {evidence}", recipe)


def _differentiate(subject: Subject, inputs: Inputs, d_out: np.ndarray) -> list[np.ndarray]:
    subject.last = (*inputs, d_out)
    *arrays, cotangent = map(subject.array, subject.last)
    try:
        found = subject.framework.gradients(subject.call, arrays, cotangent)
        subject.framework.synchronize(found)
    except (CallError, OutputError):
        raise
    except Exception as error:
        raise CallError(describe_error(error)) from error
    if all(gradient is None for gradient in found):
        message = "the output is detached from q, k and v (declare gradients=False if it is meant)"
        raise subject.failure("gradient", message, "standard-normal q, k and v")
    return [
        np.zeros_like(x) if gradient is None else subject.read(gradient)
        for x, gradient in zip(inputs, found, strict=True)
    ]


def _expected(
    subject: Subject, shape: Shape, inputs: Inputs, d_out: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The true dq, dk and dv, and the size of each row if its terms did not cancel."""
    scale, cap = subject.spec.scale_for(shape.depth), subject.spec.softcap
    dq, dk, dv = found = [np.zeros_like(x) for x in inputs]
    q_power, k_power, v_power = powers = [np.zeros(x.shape[:3]) for x in inputs]
    for head, key_head in enumerate(subject.spec.key_heads(shape)):
        q, k, v = inputs[0][:, head], inputs[1][:, key_head], inputs[2][:, key_head]
        weights = reference(subject, shape, q[:, None], k[:, None])[:, 0]
        d_weights = d_out[:, head] @ v.mT
        mean = np.einsum("bij,bij->bi", weights, d_weights)[..., None]
        d_products = weights * (d_weights - mean) * scale
        if cap:
            d_products *= 1 - np.tanh(scale * (q @ k.mT) / cap) ** 2
        dq[:, head] = d_products @ k
        dk[:, key_head] += d_products.mT @ q
        dv[:, key_head] += weights.mT @ d_out[:, head]

        terms = (weights * scale) ** 2 * (d_weights**2 + mean**2 + shape.width)
        q_power[:, head] = terms.sum(axis=2) * np.mean(k**2)
        k_power[:, key_head] += terms.sum(axis=1) * np.mean(q**2)
        v_power[:, key_head] += np.einsum("bij,bij->bj", weights, weights)
    return found, [np.sqrt(power)[..., None] for power in powers]
