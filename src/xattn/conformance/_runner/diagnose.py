"""From a step that went wrong to its cause: replay it, cut it down, and try what would mend it."""

from __future__ import annotations

from dataclasses import replace

from xattn.conformance._probes.accuracy import accuracy
from xattn.conformance._probes.repeats import require_same
from xattn.conformance._runner.arrays import FAR_OFFSETS, HIGH_PAGES, VIEWS, ZERO_STRIDES
from xattn.conformance._runner.call import Failure, Refusal
from xattn.conformance._runner.forms import (
    CHUNK,
    GRADIENTS,
    LENGTH,
    SINGLE,
    TALL,
    Form,
    Forms,
    Size,
    Tag,
    is_length,
    label,
)
from xattn.conformance._runner.shape import COMMON_PREFIX, IN_ORDER, SHARED
from xattn.conformance._runner.shrink import MOST_COST, fewer_tags, shrink, smaller_sizes
from xattn.conformance._runner.steps import Outcome, Step, attempt, probes_for

_IN_WORDS: dict[Tag, str] = {
    SINGLE: "a single query (L = 1)",
    CHUNK: "a chunk of queries (L < S)",
    TALL: "more queries than keys (L > S)",
    VIEWS[0]: "views whose heads and length are transposed",
    VIEWS[1]: "slices of larger arrays",
    VIEWS[2]: "views whose last two axes are transposed",
    VIEWS[3]: "transposed views of k and d_out alone",
    ZERO_STRIDES: "broadcast views, whose strides are 0",
    FAR_OFFSETS: "parts of one allocation, at offsets past 2**31",
    HIGH_PAGES: "parts of a pool of more than 2**16 pages",
}
_REPLAYS = 3  # One replay may well repeat a fault that is frequent.
# Making such a call again shows nothing new, or hides the cause behind its symptom.
_NOT_REPLAYED = ("not-repeatable", "dropout-seed", "stale-state", "backward-state")


def unrepeatable(found: Outcome, forms: Forms) -> Outcome | None:
    """Make the calls of the step that has just run again. A race explains any other symptom."""
    case, fault = found.case, found.fault
    if isinstance(fault, Failure) and fault.cause in _NOT_REPLAYED:
        return None
    calls, target = list(case.target.journal or ()), replace(case.target, journal=None)
    try:
        for call, outputs in calls * (_REPLAYS if forms.cost(case.shape) < 2e6 else 1):
            require_same(case, call, outputs, target.run(call))
    except Failure as failure:
        return replace(found, fault=failure) if failure.cause in _NOT_REPLAYED else None
    except Refusal as refusal:
        message = f"a call that has worked before now gives no result: {refusal}"
        return replace(found, fault=Failure("not-repeatable", message, "as before", refusal.call))
    return None


def least_form(found: Outcome, forms: Forms) -> Outcome:
    """Drop each tag without which the step still fails, or is still refused."""
    probe, dtype = found.step.probe, found.case.dtype
    has_rule = probe in probes_for(found.step.shape, dtype)

    def still_fails(step: Step) -> Outcome | None:
        if has_rule and probe not in probes_for(step.shape, dtype):
            if isinstance(found.fault, Failure) and not found.step.shape.sequences:
                return None
            step = replace(step, probe=accuracy)
        outcome = attempt(step, found.case)
        kind = Failure if isinstance(found.fault, Failure) else Refusal
        return outcome if isinstance(outcome.fault, kind) else None

    return shrink(found.step, found, fewer_tags(found.step, forms), still_fails)


def diagnose(found: Outcome, forms: Forms, *, small: bool) -> Outcome:
    """The first cause on the least form, and if `small`, about the smallest input that shows it."""
    found = unrepeatable(found, forms) or found
    if _cause(found) == "not-repeatable":
        return _in_words(found)  # A search would follow chance.
    if found.step.form - {GRADIENTS}:
        found = least_form(found, forms)
        if forms.cost(found.step.shape) <= MOST_COST / 10:
            found = _first_cause(found)
    elif found.step.shape == forms.shape(Form()):
        found = _wrong_layout(found) or found

    def same_cause(step: Step) -> Outcome | None:
        outcome = attempt(step, found.case)
        return outcome if _cause(outcome) == _cause(found) else None

    if small:
        found = shrink(found.step, found, smaller_sizes(found.step, forms.spec), same_cause)
    return _in_words(_wrong_pages(found) or found)


def _cause(outcome: Outcome) -> str | None:
    return outcome.fault.cause if isinstance(outcome.fault, Failure) else None


def _in_words(found: Outcome) -> Outcome:
    """Put the form into the failure. Some forms are themselves the cause."""
    failure, shape = found.fault, found.step.shape
    assert isinstance(failure, Failure)
    tags = found.step.form - {GRADIENTS}
    form = Form(Size(LENGTH, shape.keys) if is_length(tag) else tag for tag in tags)
    if shape.view:
        recipe = f"{failure.recipe}; all as {_IN_WORDS[shape.view]}"
        failure = replace(failure, recipe=recipe)
    is_steady = failure.cause != "not-repeatable"
    if is_steady and shape.view in (FAR_OFFSETS, HIGH_PAGES):
        message = f"an index wraps: {failure.message}. Small arrays are right"
        failure = replace(failure, cause="index-overflow", message=message)
    elif is_steady and shape.view:
        cause = failure.cause if GRADIENTS in found.step.form else "strides"
        failure = replace(
            failure, cause=cause, message=f"{failure.message}. Contiguous copies are right"
        )
    elif is_steady and form & {SHARED, COMMON_PREFIX}:
        failure = replace(failure, cause="shared-pages")
    if form:
        words = label(Form(_IN_WORDS.get(tag, tag) for tag in form))
        failure = replace(failure, message=f"with {words}, {failure.message}", form=label(form))
    return replace(found, fault=failure)


def _first_cause(found: Outcome) -> Outcome:
    """Costly forms get only some of the probes. One that was left out may know the cause."""
    for probe in probes_for(found.step.shape, found.case.dtype):
        if probe is found.step.probe:
            break
        outcome = attempt(replace(found.step, probe=probe), found.case)
        if _cause(outcome) not in (None, *found.case.spec.allow):
            return outcome
    return found


def _wrong_layout(found: Outcome) -> Outcome | None:
    spec, failure = found.case.spec, found.fault
    other = {"bhsd": "bshd", "bshd": "bhsd"}.get(spec.layout) if spec.storage == "dense" else None
    assert isinstance(failure, Failure)
    if other is None or failure.cause not in ("heads-mixed", "mask", "no-mask"):
        return None
    swapped = found.case.declaring(replace(spec, layout=other))
    if attempt(Step(accuracy, found.step.shape), swapped).fault:
        return None
    message = f"the function is right in layout {other!r}, not {spec.layout!r}: declare that"
    return replace(found, fault=replace(failure, cause="layout", message=message, picture=None))


def _wrong_pages(found: Outcome) -> Outcome | None:
    """If pages that lie in order mend the fault, the table is not read for every page."""
    shape, failure = found.step.shape, found.fault
    assert isinstance(failure, Failure)
    if not shape.paging or shape.paging.placement or failure.cause in _NOT_REPLAYED:
        return None
    in_order = replace(shape, paging=replace(shape.paging, placement=IN_ORDER))
    if any(attempt(Step(p, in_order), found.case).fault for p in (found.step.probe, accuracy)):
        return None
    message = f"the wrong pages are read: {failure.message}. Pages that lie in order are right"
    return replace(found, fault=replace(failure, cause="page-table", message=message))
