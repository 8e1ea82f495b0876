"""Probes of the call itself: it repeats, leaves its inputs alone and keeps heads apart."""

from __future__ import annotations

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._runner.spec import GROUPINGS, Shape
from xattn.conformance._runner.subject import Inputs, Subject

_NORMAL = "standard-normal q, k and v"


def call(subject: Subject, shape: Shape) -> None:
    """The function takes this shape at all."""
    subject(*subject.normal(shape, "call"))


def repeatability(subject: Subject, shape: Shape) -> None:
    """The inputs come back unchanged, and a second call gives the same output."""
    inputs = subject.last = subject.normal(shape, "repeat")
    arrays, keywords = subject.arrays(inputs), subject.keywords()
    result = subject.call(*arrays, **keywords)[0]
    out = subject.read(result)
    given = dict(zip("qkv", arrays, strict=True)) | keywords
    fresh = dict(zip("qkv", subject.arrays(inputs), strict=True)) | subject.keywords()
    for name, array in given.items():
        if not subject.framework.is_array(array):
            continue
        deleted, read = (
            hasattr(array, "is_deleted") and array.is_deleted(),
            subject.framework.to_numpy,
        )
        if deleted or not np.array_equal(read(array), read(fresh[name])):
            message = f"the function writes to its input: {name} is changed by the call"
            raise subject.failure("writes-input", message, _NORMAL)
    framework = subject.framework
    if (device := framework.device_of(result)) != framework.device:
        message = f"the output is on {device}, but the inputs are on {framework.device}"
        raise subject.failure("output-device", message, _NORMAL)
    if (dtype := framework.dtype_of(result)) != subject.dtype:
        message = f"the output is {dtype} for {subject.dtype} inputs"
        subject.warn("output dtype", subject.failure("output-dtype", message, _NORMAL))

    again = subject(*inputs)
    subject(inputs[0], inputs[1], -inputs[2])
    subject.last = inputs
    if not np.array_equal(subject.read(result), out, equal_nan=True):
        message = "the next call overwrites the output: the function returns a buffer that it keeps"
        raise subject.failure("reuses-output", message, _NORMAL)
    if subject.differs(out, again, shape).any():
        subject.repeatable = False
        gap = np.max(np.abs(out - again))
        if (rows := subject.differs(out, again, shape)).any():
            if "dropout" in shape.features:
                message = f"two calls with the same seed differ by {gap:.2g}"
                raise subject.failure("dropout-seed", message, _NORMAL)
            raise subject.failure(
                "not-repeatable",
                f"two calls on the same input differ by {gap:.2g}{only_at(rows, *ROW_AXES)}: "
                "dropout is left on, state is kept, or memory is left uninitialised",
                _NORMAL,
            )
        message = f"two calls differ by {gap:.2g}, so leaks are judged to a tolerance, not by bits"
        subject.warn("repeatability", subject.failure("not-deterministic", message, _NORMAL))


def independence(subject: Subject, shape: Shape) -> None:
    """Changing one batch item or head leaves every bit of the others."""
    inputs, others = subject.normal(shape, "apart"), subject.normal(shape, "instead")
    out = subject(*inputs)
    reads = subject.spec.key_heads(shape)

    def reached(names: str, axis: int, index: int) -> np.ndarray:
        changed = _replace(inputs, others, names, axis, index)
        return np.asarray(subject.differs(out, subject(*changed), shape).any(axis=(1 - axis, 2)))

    grouped = shape.kv_heads != shape.heads
    items, heads = np.arange(shape.batch), np.arange(shape.heads)
    trials = [("qkv", 0, items)]
    trials += [("q", 1, heads), ("kv", 1, reads)] if grouped else [("qkv", 1, heads)]
    for names, axis, owners in trials:
        for index in range(owners.max() + 1 if len(owners) > 1 else 0):
            if not (reached(names, axis, index) & (owners != index)).any():
                continue
            # All were changed at once, which is quicker. Now find the one that crosses over.
            for name in (*names, names):
                if (strays := reached(name, axis, index) & (owners != index)).any():
                    break
            noun = ROW_AXES[axis]
            cause = ("batch-mixed", "heads-mixed")[axis]
            message = (
                f"{noun}s are mixed: {noun} {first(strays)[0]} of the output changes "
                f"with {noun} {index} of {name}"
            )
            if grouped and axis == 1 and name in ("k", "v"):
                seen = np.array([reached(name, 1, head) for head in range(shape.kv_heads)])
                if (seen.sum(axis=0) == 1).all():
                    cause, message = _name_grouping(subject, shape, name, seen.argmax(axis=0))
                reached(name, axis, index)
            recipe = f"{_NORMAL}, then other numbers in {noun} {index} of {name}"
            raise subject.failure(cause, message, recipe, before=inputs)
    if 1 < shape.kv_heads < shape.heads:
        subject.conventions["head grouping"] = subject.spec.grouping


def _replace(inputs: Inputs, others: Inputs, names: str, axis: int, index: int) -> Inputs:
    changed = tuple(x.copy() for x in inputs)
    where = (slice(None),) * axis + (index,)
    for name, x, other in zip("qkv", changed, others, strict=True):
        if name in names:
            x[where] = 4 * other[where]  # Larger, so that a shared maximum or norm moves.
    return changed


def _name_grouping(subject: Subject, shape: Shape, name: str, found: np.ndarray) -> tuple[str, str]:
    spec = subject.spec
    evidence = (
        f"query heads read heads {found.tolist()} of {name}, "
        f"expected {spec.key_heads(shape).tolist()}"
    )
    for grouping in GROUPINGS:
        if np.array_equal(found, spec.key_heads(shape, grouping)):
            subject.conventions["head grouping"] = grouping
            return f"heads-{grouping}", f"key heads are {grouping}, not {spec.grouping}: {evidence}"
    return "heads-mixed", f"heads are mixed: {evidence}"
