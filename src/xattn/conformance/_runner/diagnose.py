"""From a step that went wrong to its cause: replay it, cut it down, and try what would mend it."""

from dataclasses import replace

from xattn.conformance._probes.accuracy import accuracy
from xattn.conformance._probes.repeats import require_same
from xattn.conformance._runner import tags
from xattn.conformance._runner.call import Failure, Refusal
from xattn.conformance._runner.forms import Forms, label
from xattn.conformance._runner.shrink import MOST_COST, fewer_tags, shrink, smaller_sizes
from xattn.conformance._runner.steps import Outcome, Step, attempt, probes_for
from xattn.conformance._runner.tags import GRADIENTS, IN_WORDS, Form, Size, is_length

_REPLAYS = 3  # One replay may well repeat a fault that is frequent.
# Making such a call again shows nothing new, or hides the cause behind its symptom.
_NOT_REPLAYED = ("not-repeatable", "dropout-seed", "stale-state", "backward-state")


def unrepeatable(found: Outcome, forms: Forms) -> Outcome | None:
    """Make the calls of the step that has just run again. A race explains any other symptom."""
    if found.cause in _NOT_REPLAYED:
        return None
    case = found.case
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
            if found.cause and not found.step.shape.sequences:
                return None
            step = replace(step, probe=accuracy)
        outcome = attempt(step, found.case)
        kind = Failure if found.cause else Refusal
        return outcome if isinstance(outcome.fault, kind) else None

    return shrink(found, fewer_tags(found.step, forms), still_fails)


def diagnose(found: Outcome, forms: Forms, *, shrinks: bool) -> Outcome:
    """The first cause on the least form, on about the smallest input if it `shrinks`."""
    found = unrepeatable(found, forms) or found
    if found.cause == "not-repeatable":
        return _in_words(found)  # A search would follow chance.
    if found.step.form - {GRADIENTS}:
        found = least_form(found, forms)
        if forms.cost(found.step.shape) <= MOST_COST / 10:
            found = _first_cause(found)
    elif found.step.shape == forms.shape(Form()):
        found = _wrong_layout(found) or found

    def same_cause(step: Step) -> Outcome | None:
        outcome = attempt(step, found.case)
        return outcome if outcome.cause == found.cause else None

    if shrinks:
        found = shrink(found, smaller_sizes(found.step, forms.spec), same_cause)
    return _in_words(_wrong_pages(found) or found)


def _in_words(found: Outcome) -> Outcome:
    """Put the form into the failure."""
    failure, shape = found.fault, found.step.shape
    assert isinstance(failure, Failure)
    forward = found.step.form - {GRADIENTS}
    form = Form(Size(tags.LENGTH, shape.keys) if is_length(tag) else tag for tag in forward)
    if shape.view:
        failure = replace(failure, recipe=f"{failure.recipe}; all as {IN_WORDS[shape.view]}")
    if failure.cause != "not-repeatable":
        failure = _blame_form(failure, found.step)
    if form:
        words = label(Form(IN_WORDS.get(tag, tag) for tag in form))
        failure = replace(failure, message=f"with {words}, {failure.message}", form=label(form))
    return replace(found, fault=failure)


def _blame_form(failure: Failure, step: Step) -> Failure:
    """Some forms are themselves the cause, since the same call without them is right."""
    if step.shape.view in (tags.FAR_OFFSETS, tags.HIGH_PAGES):
        message = f"an index wraps: {failure.message}. Small arrays are right"
        return replace(failure, cause="index-overflow", message=message)
    if step.shape.view:
        message = f"{failure.message}. Contiguous copies are right"
        cause = failure.cause if GRADIENTS in step.form else "strides"
        return replace(failure, cause=cause, message=message)
    if step.form & {tags.SHARED, tags.COMMON_PREFIX}:
        return replace(failure, cause="shared-pages")
    return failure


def _first_cause(found: Outcome) -> Outcome:
    """Costly forms get only some of the probes. One that was left out may know the cause."""
    for probe in probes_for(found.step.shape, found.case.dtype):
        if probe is found.step.probe:
            break
        outcome = attempt(replace(found.step, probe=probe), found.case)
        if outcome.cause not in (None, *found.case.spec.allow):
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
    in_order = replace(shape, paging=replace(shape.paging, placement=tags.IN_ORDER))
    if any(attempt(Step(p, in_order), found.case).fault for p in (found.step.probe, accuracy)):
        return None
    message = f"the wrong pages are read: {failure.message}. Pages that lie in order are right"
    return replace(found, fault=replace(failure, cause="page-table", message=message))
