"""Running one step, and cutting a failure down to its least form, cause and input."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from xattn.conformance._probes.accuracy import accuracy
from xattn.conformance._probes.features import options_for
from xattn.conformance._probes.gradients import gradients
from xattn.conformance._runner.arrays import VIEWS
from xattn.conformance._runner.forms import (
    CHUNK,
    GRADIENTS,
    SHORT,
    SINGLE,
    TALL,
    Form,
    Forms,
    is_length,
    label,
)
from xattn.conformance._runner.options import AT_OFFSET
from xattn.conformance._runner.plan import Step, probes_for
from xattn.conformance._runner.subject import CallError, Failure, OutputError, Subject

Fault = Failure | CallError | OutputError

_IN_WORDS = {
    SINGLE: "a single query (L = 1)",
    CHUNK: "a chunk of queries (L < S)",
    TALL: "more queries than keys (L > S)",
    VIEWS[0]: "views whose heads and length are transposed",
    VIEWS[1]: "slices of larger arrays",
    VIEWS[2]: "views whose last two axes are transposed",
    VIEWS[3]: "transposed views of k and d_out alone",
}
_MOST_COST = 4e7  # Dropping a tag can make a call dearer, as when a chunk becomes a square.


@dataclass(frozen=True)
class Finding:
    step: Step
    fault: Fault


def perform(subject: Subject, step: Step) -> Fault | None:
    """Run a step, and return what went wrong.

    Beside `kv_lengths`, `L != S` queries may stand in several places. Each that earlier steps have
    not ruled out gets a turn, but `q_offset` is only passed to a function that raises without it.
    """
    shape, faults = step.shape, list[Fault]()
    unsettled = "kv_lengths" in shape.features and shape.queries != shape.keys
    paddings, recorded = subject.paddings, len(subject.measured)
    for index, padding in enumerate(paddings if unsettled else paddings[:1]):
        if padding == AT_OFFSET and faults and not isinstance(faults[0], CallError):
            break
        del subject.measured[recorded:]
        subject.paddings = paddings[index:]
        subject.view, subject.options = shape.view, options_for(subject, shape)
        try:
            step.probe(subject, shape)
        except (Failure, CallError, OutputError) as fault:
            faults.append(fault)
        else:
            if unsettled:
                subject.conventions["L != S queries with kv_lengths"] = padding
            return None
    subject.paddings = paddings
    return next((fault for fault in faults if isinstance(fault, Failure)), faults[0])


def _attempt(subject: Subject, step: Step) -> Fault | None:
    """Run a step on a copy of the subject, so that it leaves no measurement or warning."""
    copy = replace(subject, measured=[], warnings={}, conventions=dict(subject.conventions))
    if isinstance(fault := perform(copy, step), Failure):
        subject.conventions = copy.conventions  # Naming a fault can find a window or a scale.
    return fault


def least_form(subject: Subject, forms: Forms, found: Finding) -> Finding:
    """Drop each tag that the fault does not need. Lengths go first, which makes the rest quick."""
    tags = sorted(
        found.step.form, key=lambda tag: (not is_length(tag), tag in (SINGLE, CHUNK), tag)
    )
    for tag in tags:
        form = found.step.form - {tag}
        step = Step(found.step.probe, forms.shape(form), form)
        applies = step.probe in (gradients, *probes_for(step.shape))
        if not applies and not isinstance(found.fault, Failure):
            step = replace(step, probe=accuracy)
        elif not applies or tag == GRADIENTS or forms.cost(step.shape) > _MOST_COST:
            continue
        fault = _attempt(subject, step)
        if fault and isinstance(fault, Failure) == isinstance(found.fault, Failure):
            found = Finding(step, fault)
    return found


def diagnose(subject: Subject, forms: Forms, found: Finding, *, shrink: bool) -> Finding:
    """The first cause on the least form, with about the smallest input that shows it."""
    if found.step.form - {GRADIENTS}:
        found = least_form(subject, forms, found)
        if forms.cost(found.step.shape) <= _MOST_COST / 10:
            found = _first_cause(subject, found)
    elif found.step.shape == forms.shape(Form()):
        found = _wrong_layout(subject, found) or found
    if shrink:
        found = _least_input(subject, found)

    assert isinstance(found.fault, Failure)
    failure, form = found.fault, found.step.form - {GRADIENTS}
    form = Form(f"length {found.step.shape.keys}" if is_length(tag) else tag for tag in form)
    if not form.isdisjoint(VIEWS):
        cause = failure.cause if found.step.probe is gradients else "strides"
        message = f"{failure.message}. Contiguous copies are right"
        recipe = f"{failure.recipe}; all as {_IN_WORDS[str(found.step.shape.view)]}"
        failure = replace(failure, cause=cause, message=message, recipe=recipe)
    if form:
        words = label(Form(_IN_WORDS.get(tag, tag) for tag in form))
        failure = replace(failure, message=f"with {words}, {failure.message}", form=label(form))
    return Finding(found.step, failure)


def _first_cause(subject: Subject, found: Finding) -> Finding:
    """Costly forms get only some of the probes. One that was left out may know the cause."""
    for probe in probes_for(found.step.shape):
        if probe is found.step.probe:
            break
        step = replace(found.step, probe=probe)
        fault = _attempt(subject, step)
        if isinstance(fault, Failure) and fault.cause not in subject.spec.allow:
            return Finding(step, fault)
    return found


def _least_input(subject: Subject, found: Finding) -> Finding:
    spec = subject.spec

    def shrinks(**sizes: int) -> bool:
        nonlocal found
        step = replace(found.step, shape=replace(found.step.shape, **sizes))  # type: ignore[arg-type]
        fault, old = _attempt(subject, step), found.fault
        same = isinstance(fault, Failure) and isinstance(old, Failure) and fault.cause == old.cause
        found = Finding(step, fault) if fault and same else found
        return same

    shape = found.step.shape
    if shape.keys <= SHORT + 1:
        return found
    shrinks(batch=1)
    if not spec.heads and shape.kv_heads == shape.heads:
        shrinks(heads=1, kv_heads=1)
    if math.prod(found.step.shape.scores) > _MOST_COST / 10:
        return found
    square = shape.queries == shape.keys
    passing = SHORT - 1 if square else max(SHORT - 1, shape.queries)
    # Near the shortest length, a fault touches so few rows that little can be said of it.
    while found.step.shape.keys - passing > max(8, 2 * spec.length_multiple):
        length = spec.nearest_length((passing + found.step.shape.keys) // 2)
        if not shrinks(queries=length if square else shape.queries, keys=length):
            passing = length
    return found


def _wrong_layout(subject: Subject, found: Finding) -> Finding | None:
    declared, failure = subject.spec.layout, found.fault
    other = {"bhsd": "bshd", "bshd": "bhsd"}.get(declared)
    assert isinstance(failure, Failure)
    if other is None or failure.cause not in ("heads-mixed", "mask", "no-mask"):
        return None
    swapped = replace(subject, spec=replace(subject.spec, layout=other))
    if _attempt(swapped, Step(accuracy, found.step.shape)):
        return None
    message = f"the function is right in layout {other!r}, not {declared!r}: declare that"
    return Finding(found.step, replace(failure, cause="layout", message=message, picture=None))
