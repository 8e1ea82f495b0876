"""Probes of the call itself: it repeats, leaves its inputs alone and keeps heads apart."""

from dataclasses import replace

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._probes.weights import NORMAL
from xattn.conformance._runner.call import Failure, Inputs
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.spec import GROUPINGS


def repeatability(case: Case, notes: Notes) -> None:
    """The inputs come back unchanged, and a second call gives the same output."""
    if paging := case.shape.paging:
        # Spare slots are the caller's too, and zeros there would hide a kernel that clears them.
        case = case.with_paging(replace(paging, spare_slot=1.0))
    target, framework, inputs = case.target, case.target.framework, case.normal("repeat")
    call, read = case.call(inputs), framework.to_numpy
    arguments, keywords = target.arguments(call), target.keywords(call)
    result = target.apply(call, arguments, keywords)[0]
    out = case.storage.load_rows(read(result))

    def failure(cause: str, message: str) -> Failure:
        return Failure(cause, message, NORMAL, call)

    fresh = target.arguments(call) | target.keywords(call)
    for name, array in (arguments | keywords).items():
        if not framework.is_array(array):
            continue
        deleted = hasattr(array, "is_deleted") and array.is_deleted()
        if deleted or not np.array_equal(read(array), read(fresh[name])):
            message = f"the function writes to its input: {name} is changed by the call"
            raise failure("writes-input", message)
    if (device := framework.device_of(result)) != framework.device:
        message = f"the output is on {device}, but the inputs are on {framework.device}"
        raise failure("output-device", message)
    if (dtype := framework.dtype_of(result)) != case.dtype:
        message = f"the output is {dtype} for {case.dtype} inputs"
        notes.warn("output dtype", failure("output-dtype", message))

    again = case(*inputs)
    case(inputs[0], inputs[1], -inputs[2])
    if not np.array_equal(case.storage.load_rows(read(result)), out, equal_nan=True):
        message = "the next call overwrites the output: the function returns a buffer that it keeps"
        raise failure("reuses-output", message)
    if case.differs(out, again).any():
        notes.traits = replace(notes.traits, repeatable=False)
        gap = np.max(np.abs(out - again))
        if (rows := case.differs_widely(out, again)).any():
            if "dropout" in case.shape.features:
                raise failure("dropout-seed", f"two calls with the same seed differ by {gap:.2g}")
            raise failure(
                "not-repeatable",
                f"two calls on the same input differ by {gap:.2g}{only_at(rows, *ROW_AXES)}: "
                "dropout is left on, state is kept, or memory is left uninitialised",
            )
        message = f"two calls differ by {gap:.2g}, so leaks are judged to a tolerance, not by bits"
        notes.warn("repeatability", failure("not-deterministic", message))


def independence(case: Case, notes: Notes) -> None:
    """Changing one batch item or head leaves every bit of the others."""
    shape, inputs, others = case.shape, case.normal("apart"), case.normal("instead")
    out = case(*inputs)
    reads = case.spec.key_heads(shape)

    def reached(names: str, axis: int, index: int) -> np.ndarray:
        changed = _with_other_numbers(inputs, others, names, axis, index)
        return np.asarray((case.differs(out, case(*changed)) & case.sees()).any(axis=(1 - axis, 2)))

    grouped = shape.kv_heads != shape.heads
    items, heads = np.arange(shape.batch), np.arange(shape.heads)
    # The inputs to change, the axis, and for each output along it the index that it may read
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
                    cause, message = _name_grouping(case, notes, name, seen.argmax(axis=0))
            recipe = f"{NORMAL}, then other numbers in {noun} {index} of {name}"
            changed = _with_other_numbers(inputs, others, name, axis, index)
            raise case.failure(cause, message, recipe, inputs, changed=changed)
    if 1 < shape.kv_heads < shape.heads:
        notes.found("head grouping", case.spec.grouping)


def _with_other_numbers(
    inputs: Inputs, others: Inputs, names: str, axis: int, index: int
) -> Inputs:
    changed = tuple(x.copy() for x in inputs)
    where = (slice(None),) * axis + (index,)
    for name, x, other in zip("qkv", changed, others, strict=True):
        if name in names:
            x[where] = 4 * other[where]  # Larger, so that a shared maximum or norm moves.
    return changed


def _name_grouping(case: Case, notes: Notes, name: str, found: np.ndarray) -> tuple[str, str]:
    shape, spec = case.shape, case.spec
    evidence = (
        f"query heads read heads {found.tolist()} of {name}, "
        f"expected {spec.key_heads(shape).tolist()}"
    )
    for grouping in GROUPINGS:
        if np.array_equal(found, spec.key_heads(shape, grouping)):
            notes.found("head grouping", grouping, weight=1)
            return f"heads-{grouping}", f"key heads are {grouping}, not {spec.grouping}: {evidence}"
    return "heads-mixed", f"heads are mixed: {evidence}"
