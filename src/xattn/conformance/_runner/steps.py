"""A step is one probe on one shape. This says which probes apply, and runs one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from xattn.conformance._probes.accuracy import accuracy, rescaling, stale_state
from xattn.conformance._probes.distribution import distribution
from xattn.conformance._probes.dropout import dropout
from xattn.conformance._probes.features import empty_rows, visibility
from xattn.conformance._probes.leaks import leak
from xattn.conformance._probes.magnitudes import magnitude, overflow
from xattn.conformance._probes.masks import alignment, mask
from xattn.conformance._probes.poison import hidden_nan, padding_nan, sequence_nan, spare_slots
from xattn.conformance._probes.precision import precision
from xattn.conformance._probes.purity import independence, repeatability
from xattn.conformance._probes.scale import scale
from xattn.conformance._runner.call import CallError, Failure, Refusal
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.options import AT_OFFSET
from xattn.conformance._runner.shape import Shape
from xattn.conformance._runner.tags import RARE_VIEWS, Form

Probe: TypeAlias = Callable[[Case, Notes], None]

# Each probe, with the highest cost of a call (`Forms.cost`) at which it runs unless another fails.
# The order makes the first failure a cause, not a symptom.
_ANY = float("inf")
_PLAIN: dict[Probe, float] = {
    repeatability: 2e6,
    independence: 5e5,
    alignment: _ANY,
    mask: _ANY,
    spare_slots: 2e6,
    distribution: 1e6,
    precision: 1e5,
    scale: 6e6,
    leak: 2e6,
    rescaling: _ANY,
    magnitude: 2e6,
    accuracy: _ANY,
    overflow: 6e6,
    stale_state: 2e4,
    hidden_nan: 1e5,
    empty_rows: 1e5,
}
_WITH_FEATURES: dict[Probe, float] = {
    repeatability: 1e5,
    visibility: _ANY,
    spare_slots: 1e6,
    dropout: _ANY,
    accuracy: _ANY,
    leak: 1e6,
    magnitude: 1e5,
    hidden_nan: 1e5,
    padding_nan: 1e5,
    empty_rows: 1e5,
}
_RAGGED: dict[Probe, float] = {
    repeatability: 2e5,
    independence: 1e5,
    visibility: 1e6,
    spare_slots: _ANY,
    dropout: _ANY,
    accuracy: _ANY,
    leak: 1e6,
    magnitude: 2e6,
    stale_state: 1e6,
    sequence_nan: 2e5,
    empty_rows: 6e6,
}
# The other probes give each item keys of its own, which shared pages cannot hold.
_WITH_SHARED_PAGES = (mask, visibility, spare_slots, accuracy)


@dataclass(frozen=True)
class Step:
    """One probe on one shape, which has this form."""

    probe: Probe
    shape: Shape
    form: Form = frozenset()
    covers: bool = True  # Whether its form gets all the probes that are worth their cost

    @property
    def name(self) -> str:
        return self.probe.__name__.replace("_", " ").replace("nan", "NaN")


@dataclass(frozen=True)
class Outcome:
    step: Step
    case: Case
    notes: Notes
    fault: Failure | Refusal | None = None

    @property
    def cause(self) -> str | None:
        return self.fault.cause if isinstance(self.fault, Failure) else None


def probes_for(shape: Shape, dtype: str, cost: float = 0) -> list[Probe]:
    """The forward probes that apply to this shape and are worth their cost, in order."""
    if shape.view in RARE_VIEWS:
        return [accuracy]
    applies: dict[Probe, bool] = {
        alignment: shape.queries != shape.keys,
        spare_slots: shape.paging is not None,
        dropout: "dropout" in shape.features,
        overflow: dtype == "float16",
        padding_nan: "kv_lengths" in shape.features,
        empty_rows: shape.queries > shape.keys or not shape.is_plain,
    }
    limits = _RAGGED if shape.sequences else _WITH_FEATURES if shape.features else _PLAIN
    probes = [probe for probe, most in limits.items() if cost <= most and applies.get(probe, True)]
    if shape.paging and shape.paging.placement:
        return [probe for probe in probes if probe in _WITH_SHARED_PAGES]
    return probes


def attempt(step: Step, case: Case) -> Outcome:
    """Run a step on the function of `case`, with what is known there.

    Beside `kv_lengths`, `L != S` queries may stand in several places. Each that earlier steps have
    not ruled out gets a turn, but `q_offset` is only passed to a function that raises without it.
    """
    shape, rules = step.shape, case.traits.offset_rules
    case = case if case.shape == shape else case.with_shape(shape)
    if case.target.journal:
        case.target.journal.clear()
    if "kv_lengths" not in shape.features or shape.queries == shape.keys:
        return _run(step, case)
    failed: list[Outcome] = []
    for index, rule in enumerate(rules):
        if failed:
            if rule == AT_OFFSET and not isinstance(failed[0].fault, CallError):
                break
            case = replace(case, traits=replace(case.traits, offset_rules=rules[index:]))
        outcome = _run(step, case)
        if outcome.fault is None:
            outcome.notes.found("L != S queries with kv_lengths", rule, weight=-len(rules[index:]))
            return outcome
        failed.append(outcome)
    outcome = next((each for each in failed if each.cause), failed[0])
    outcome.notes.traits = replace(outcome.notes.traits, offset_rules=rules)
    return outcome


def _run(step: Step, case: Case) -> Outcome:
    notes = Notes(case.traits)
    try:
        step.probe(case, notes)
    except (Failure, Refusal) as fault:
        return Outcome(step, case, notes, fault)
    return Outcome(step, case, notes)
