"""Gradients against their float64 formulas."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from xattn._backends.pullbacks import Pullback
from xattn._text import describe_error
from xattn.conformance._probes.accuracy import agrees, describe
from xattn.conformance._probes.expected import cached, expected_gradients
from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._probes.weights import dropout_pattern, is_short
from xattn.conformance._runner.arrays import without_missing_axes
from xattn.conformance._runner.spec import Shape
from xattn.conformance._runner.subject import CallError, Inputs, OutputError, Subject

# How PyTorch and JAX say that no derivative is defined. Any other error is a fault.
_NO_DERIVATIVE = re.compile(
    r"^NotImplementedError|^TracerArrayConversionError|derivative for .* not implemented"
    r"|no autograd formula|must implement .*backward|numpy\(\) on Tensor that requires grad"
    r"|(do|does) ?(not|n't) (support|work for) .*(differentiation|JVP|autograd|backward|while_loop)"
    r"|cannot be differentiated|Linearization failed|Inference tensors cannot be saved",
    re.IGNORECASE,
)


def gradients(subject: Subject, shape: Shape) -> None:
    """No gradient reaches a hidden key or another query, and every gradient is float64's."""
    inputs = subject.normal(shape, "gradients")
    recipe = "standard-normal q, k, v and output gradient"
    if is_short(shape) and not shape.features:
        _leak(subject, shape, inputs)
    compare_gradients(subject, shape, inputs, recipe)
    subject.has_gradients = True
    if is_short(shape):
        # Larger scores bend a softcap, and show a backward pass that forgets it.
        larger = (4 * inputs[0], *inputs[1:])
        compare_gradients(subject, shape, larger, f"{recipe}, with q 4 times as large", score_std=4)
    if "lse" in shape.features:
        compare_gradients(subject, shape, inputs, f"{recipe}, and an lse gradient of 4", d_lse=4)


def _d_out(subject: Subject, shape: Shape) -> np.ndarray:
    return subject.round(subject.rng("d_out", str(shape)).standard_normal(shape.out))


def _leak(subject: Subject, shape: Shape, inputs: Inputs) -> None:
    early = np.arange(shape.queries) <= shape.queries // 2
    unseen = ~subject.mask(shape).at(np.arange(shape.keys))[early].any(axis=0)
    found = _differentiate(subject, inputs, _d_out(subject, shape) * early[:, None], None)
    for name, idle in (("q", ~early), ("k", unseen), ("v", unseen)):
        gradient = found[name]
        leaks = (gradient != 0).any(axis=-1) & np.isfinite(gradient).all(axis=-1) & idle
        if leaks.any():
            at = first(leaks)
            raise subject.failure(
                "gradient-leak",
                f"the backward pass leaks: a loss on queries 0 to {early.sum() - 1} gives {name} "
                f"at position {at[2]} a gradient of {np.abs(gradient[at]).max():.2g}, expected 0"
                + only_at(leaks, *ROW_AXES[:2]),
                "standard-normal q, k, v and output gradient, the last zero for later queries",
            )


def compare_gradients(
    subject: Subject,
    shape: Shape,
    inputs: Inputs,
    recipe: str,
    *,
    score_std: int = 1,
    d_lse: float = 0,
) -> None:
    dropout_pattern(subject, shape)
    cotangents = _d_out(subject, shape), d_lse * subject.sees(shape).astype(float)
    expected = cached(
        subject, shape, recipe, lambda: expected_gradients(subject, shape, inputs, *cotangents)
    )
    found = _differentiate(subject, inputs, *cotangents)
    # Below this size a dtype rounds to a fixed step, no longer in proportion.
    floor = 2.0**-12 * score_std if subject.dtype == "float16" else 1e-30
    for name, (wanted, size) in expected.items():
        found[name] = np.broadcast_to(found[name], wanted.shape)
        errors = np.abs(found[name] - wanted) / (size + floor)
        if not agrees(subject, shape, errors, 1.5 * score_std):
            rows = {"k": "key", "v": "key", "sinks": "row"}.get(name, "query")
            evidence = describe(found[name], wanted, errors, score_std * subject.limit(shape), rows)
            fault = "is wrong" if found[name].any() else "is zero everywhere, as if detached"
            if d_lse:
                message = f"the gradient that reaches {name} through lse is wrong: {evidence}"
                raise subject.failure("lse-gradient", message, recipe)
            raise subject.failure("gradient", f"the gradient of {name} {fault}: {evidence}", recipe)


def prepare_gradients(subject: Subject, shape: Shape) -> None:
    """Let the backward pass of this shape compile while other probes run."""
    zeros = [np.zeros(size) for size in (shape.q, shape.k, shape.v, shape.out)]
    pullback, arguments, _ = _bind(subject, subject.arrays(zeros), np.zeros(shape.q[:3]))
    pullback.prepare(*arguments)


def _bind(
    subject: Subject, arrays: list[Any], d_lse: np.ndarray | None
) -> tuple[Pullback, tuple[Any, Any, Any], list[str]]:
    """For q, k, v and d_out: the pullback, its arguments, and the names of its gradients."""
    framework, keywords, cotangents = subject.framework, subject.keywords(), arrays[3:]
    learnt = [name for name in ("bias", "sinks") if name in keywords]
    if d_lse is not None and "return_lse" in keywords:
        cotangents.append(
            framework.array(without_missing_axes(d_lse, subject.spec.layout), subject.dtype)
        )

    scalars = {name: x for name, x in keywords.items() if isinstance(x, int | float)}
    constants = {name: x for name, x in keywords.items() if name not in (*learnt, *scalars)}

    def call(leaves: list[Any], constants: dict[str, Any]) -> list[Any]:
        q, k, v, *others = leaves
        given = dict(zip(learnt, others, strict=True))
        return subject.call(q, k, v, **scalars, **constants, **given)

    # JAX compiles a pullback, so each set of keywords keeps its own.
    pullback = subject.pullbacks.setdefault(
        (*learnt, *scalars.items()), framework.differentiate(call)
    )
    leaves = [*arrays[:3], *map(keywords.get, learnt)]
    return pullback, (leaves, constants, cotangents), [*"qkv", *learnt]


def _differentiate(
    subject: Subject, inputs: Inputs, d_out: np.ndarray, d_lse: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The function's gradients by name, heads first. d_out is the same kind of view as q."""
    framework, subject.last = subject.framework, (*inputs, d_out)
    arrays = subject.arrays(subject.last)
    pullback, arguments, names = _bind(subject, arrays, d_lse)
    recipe = "standard-normal q, k, v and output gradient"
    try:
        found = pullback(*arguments)
        framework.synchronize(found)
    except OutputError:
        raise
    except Exception as error:
        text = str(error) if isinstance(error, CallError) else describe_error(error)
        if _NO_DERIVATIVE.search(text) or (subject.refusal and subject.refusal in text):
            raise CallError(text) from error
        raise subject.failure(
            "backward-raises", f"the backward pass raises {text}", recipe
        ) from error
    if all(gradient is None for gradient in found):
        message = "the output is detached from q, k and v (declare gradients=False if it is meant)"
        raise subject.failure("gradient", message, recipe)
    for name, array, x in zip(("q", "k", "v", "d_out"), arrays, subject.last, strict=True):
        if framework.name == "torch" and not np.array_equal(subject.read(array), x):
            message = f"the backward pass writes to its input: {name} is changed"
            raise subject.failure("writes-input", message, recipe)

    gradients = {}
    for name, gradient in zip(names, found, strict=True):
        if gradient is None:
            gradients[name] = np.zeros((1, 1, 1, 1))
        elif name == "sinks":
            gradients[name] = framework.to_numpy(gradient).reshape(1, -1, 1, 1)
        else:
            gradients[name] = (subject.read_heads_first if name == "bias" else subject.read)(
                gradient
            )
    return gradients
