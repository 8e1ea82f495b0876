"""Which probe runs on which shape. The order makes the first failure a cause, not a symptom."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from xattn.conformance._probes.accuracy import accuracy, rescaling
from xattn.conformance._probes.distribution import distribution, entropy
from xattn.conformance._probes.gradients import gradients
from xattn.conformance._probes.leaks import hidden_nan, leak
from xattn.conformance._probes.magnitudes import magnitude, precision
from xattn.conformance._probes.masks import alignment, empty_rows, mask
from xattn.conformance._probes.purity import independence, repeatability, strides
from xattn.conformance._probes.scale import scale
from xattn.conformance._runner.spec import Shape, Spec
from xattn.conformance._runner.subject import Subject

Probe = Callable[[Subject, Shape], None]

SHORT = 12
ENTROPY_DEPTHS = (16, 64, 256)
LONG = 1091  # A prime past the usual tile sizes, so that the last tile is ragged.
_FAR, _FARTHEST = 4133, 8209  # Past the usual sliding windows.
_MOST_SCORES = 7e7  # What the dense formula can be asked to hold at once.

_CORE: tuple[Probe, ...] = (mask, distribution, scale, leak, rescaling, accuracy)


@dataclass(frozen=True)
class Step:
    """One probe on one shape. If it has a `form`, the function may refuse it by raising."""

    probe: Probe
    shape: Shape
    form: str | None = None


def base_shape(spec: Spec, depth: int = 64) -> Shape:
    """Batch, heads, length and D all differ, so that none can stand in for another."""
    return spec.shape(2, 3, SHORT + (SHORT in (spec.heads, spec.head_dim)), depth)


def brief_long_shape(spec: Spec) -> Shape:
    return replace(spec.shape(1, 2, LONG, 16), kv_heads=1)


def plan(
    subject: Subject, *, brief: bool = False, entropies: bool = False, far: bool = True
) -> Iterator[Step]:
    """The steps for one dtype. It is lazy, because later steps depend on what earlier ones found.

    A `brief` plan has two shapes, since JAX compiles once for each; `entropies` adds two more.
    """
    spec, base = subject.spec, base_shape(subject.spec)
    yield from _steps(base, repeatability, independence, mask, distribution, precision, scale)
    yield from _steps(base, leak, rescaling, magnitude, accuracy, hidden_nan)
    if subject.framework.name != "jax":
        yield Step(strides, base, "strides")
    if brief:
        for depth in ENTROPY_DEPTHS if entropies else ():
            yield Step(entropy, base_shape(spec, depth))
        long = brief_long_shape(spec)
        yield from _steps(long, mask, distribution, leak, accuracy)
        yield from _gradient_steps(subject, [long])
    else:
        yield from _every_shape(subject, base, far)
    if subject.framework.gpu:
        yield from model_sized(subject)


def _every_shape(subject: Subject, base: Shape, far: bool) -> Iterator[Step]:
    spec = subject.spec
    depths = {shape.depth: shape for shape in (base_shape(spec, d) for d in (*ENTROPY_DEPTHS, 40))}
    for depth, shape in depths.items():
        form = f"D = {depth}" if shape != base else None
        if depth == 40:
            # Many batch items and heads, and a D that is no power of two.
            shape = spec.shape(5, 9, 37, depth)
            yield from _steps(shape, independence, form=form)
        if shape != base:
            yield from _steps(shape, mask, distribution, scale, rescaling, form=form)
            yield from _steps(shape, magnitude, accuracy, form=form)
        if depth in ENTROPY_DEPTHS or spec.head_dim:
            yield Step(entropy, shape, form)

    if not spec.head_dim:
        yield from _steps(spec.shape(1, 2, 150, 128), *_CORE, form="D = 128")

    # Long inputs cost less with a small D, and less again with one batch item.
    thin = 64 if "D = 16" in subject.unsupported else 16
    medium, long = spec.shape(2, 3, 299, 64), spec.shape(2, 2, LONG, thin)
    long = replace(long, batch=min(long.batch, 2 if long.heads <= 2 else 1))
    if (subject.framework.name, subject.dtype) == ("numpy", "float16"):
        # NumPy multiplies float16 matrices without BLAS, a hundred times more slowly.
        medium, long = spec.shape(2, 1, 299, thin), spec.shape(1, 1, LONG, thin)
    lengths = [spec.shape(2, 3, 1, 64), spec.shape(1, 1, 65, 64), spec.shape(2, 3, 256, thin)]
    for shape in dict.fromkeys([*lengths, medium, long]):
        if shape == medium != base:
            yield from _steps(shape, repeatability, independence, mask, distribution, precision)
            yield from _steps(shape, scale, leak, rescaling, magnitude, accuracy, hidden_nan)
        elif shape != base:
            yield from _steps(shape, *_CORE)
    yield from _gradient_steps(subject, list(dict.fromkeys([base, medium, long])))

    grouped = spec.shape(3, 6, 37, 64)
    if not spec.kv_heads and grouped.heads > 1:
        fewer = next((n for n in range(2, grouped.heads) if grouped.heads % n == 0), 1)
        grouped = replace(grouped, kv_heads=fewer)
        yield from _steps(grouped, independence, mask, scale, accuracy, form="grouped heads")
        yield from _gradient_steps(subject, [grouped], "grouped heads")
    yield from _unequal_lengths(subject)
    if not spec.head_dim:
        yield from _steps(replace(base, width=32), scale, accuracy, form="Dv != D")

    length = min(
        spec.max_length or _FAR, _FARTHEST, int(math.sqrt(_MOST_SCORES / (spec.heads or 1)))
    )
    if far and (shape := spec.shape(1, 1, length, thin)).keys > long.keys:
        form = None if spec.max_length else f"length {shape.keys}"
        yield from _steps(shape, mask, distribution, scale, rescaling, form=form)


def _unequal_lengths(subject: Subject) -> Iterator[Step]:
    for form, queries, keys in (
        ("L < S", 5, 12),
        ("L < S", 70, 299),
        ("L = 1", 1, 299),
        ("L > S", 12, 5),
    ):
        shape = subject.spec.shape(2, 3, keys, 64, queries=queries)
        # Code for square inputs can get through L = 1 by broadcasting alone.
        if shape.queries == shape.keys or "L < S" in subject.unsupported:
            continue
        if form == "L = 1" and shape.queries > 1:
            continue
        yield from _steps(shape, alignment, mask, distribution, scale, accuracy, form=form)
        if form == "L > S":
            yield Step(empty_rows, shape, form)
        if queries == 70:
            yield Step(leak, shape, form)
            yield from _gradient_steps(subject, [shape], form)


def model_sized(subject: Subject) -> Iterator[Step]:
    """The shapes of GPT-2, and of Llama 3 8B in prefill and decoding, where kernels differ."""
    spec = subject.spec
    gpt2 = spec.shape(2, 12, 1024, 64)
    yield from _steps(gpt2, repeatability, mask, leak, accuracy, form="GPT-2's shape")
    yield from _gradient_steps(subject, [gpt2], "GPT-2's shape")
    for form, shape in (
        ("Llama's shape", spec.shape(1, 32, 2048, 128)),
        ("Llama's decoding shape", spec.shape(2, 32, 4096, 128, queries=1)),
    ):
        if not spec.heads and shape.heads > 1 and "grouped heads" not in subject.unsupported:
            shape = replace(shape, kv_heads=8)
        if shape.queries == shape.keys:
            yield Step(accuracy, shape, form)
        elif "L < S" not in subject.unsupported:
            yield from _steps(shape, alignment, accuracy, form=form)


def _gradient_steps(
    subject: Subject, shapes: list[Shape], form: str | None = None
) -> Iterator[Step]:
    if not (subject.framework.differentiable and subject.spec.gradients):
        return
    for index, shape in enumerate(shapes):
        if not subject.unsupported & {"gradients", form}:
            # Once a function has shown that it has gradients, it must have them at any length.
            own = f"gradients with {form}" if form else "gradients" if index == 0 else None
            yield Step(gradients, shape, own)


def _steps(shape: Shape, *probes: Probe, form: str | None = None) -> list[Step]:
    return [Step(probe, shape, form) for probe in probes]
