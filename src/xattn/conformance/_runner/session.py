"""Running steps on one function in one dtype, and keeping what they find."""

from collections.abc import Iterable
from dataclasses import replace

from xattn.conformance._probes.gradients import prepare_gradients
from xattn.conformance._report import Result
from xattn.conformance._runner.call import CallError, Failure, NoRoom, Refusal
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.diagnose import diagnose, least_form, unrepeatable
from xattn.conformance._runner.forms import Forms, label
from xattn.conformance._runner.notes import Margin, Notes
from xattn.conformance._runner.spec import FEATURES
from xattn.conformance._runner.steps import Outcome, Step, attempt
from xattn.conformance._runner.tags import REQUIRED, SEQUENCES, Form, is_length
from xattn.conformance._runner.target import Target

FIXED_SIZES = "If its sizes are fixed, declare heads, head_dim, max_length or length_multiple"


class Session:
    """The only state that outlives a step. Probes see none of it but the traits in their case."""

    def __init__(
        self, target: Target, seed: int = 0, forms: Forms | None = None, *, shrinks: bool = True
    ) -> None:
        """Without `shrinks`, the input of a failure keeps its size, which saves a costly search."""
        self.target, self.forms, self.shrinks = target, forms or Forms(target), shrinks
        self.case = Case(target, self.forms.shape(Form()), seed)
        self.notes = Notes(self.case.traits)  # The conventions and entropy of all steps
        self.margins: dict[str, list[Margin]] = {}  # By check
        self.warnings: dict[str, tuple[str, Failure]] = {}  # By cause: the first, and its check
        self.refusals: list[Result] = []
        self.failure: tuple[str, Failure] | None = None
        self.finished = False
        self.longest = 0
        self.repeats: int | None = None  # The fewest that any repeated call got

    def run(self, steps: Iterable[Step]) -> None:
        """Run the steps up to the first failure."""
        for step in steps:
            if not self.forms.is_refused(step.form):
                self.target.watcher.starts(self.target.dtype, step.name)
                self._run(step)
            if self.failure:
                return
        self.finished = True
        self._require_forms()

    def prepare(self, step: Step) -> bool:
        """Start to compile a backward step, where that is done and is known to be possible."""
        compiles = self.target.framework.compiles and self.case.traits.has_gradients
        if compiles:
            prepare_gradients(self.case.with_shape(step.shape))
        return compiles

    def _run(self, step: Step) -> None:
        found, forms = attempt(step, self.case), self.forms
        if isinstance(found.fault, Refusal):
            self._refused(least_form(found, forms))
            return
        is_new = any(warning.cause not in self.warnings for _, warning in found.notes.warnings)
        if is_new and found.fault is None and (race := unrepeatable(found, forms)):
            found = replace(race, notes=Notes(found.case.traits))
        self._keep(found)
        is_known = found.cause in self.target.spec.allow and found.cause in self.warnings
        if found.fault is None or is_known:
            return
        found = diagnose(replace(found, case=self.case), forms, shrinks=self.shrinks)
        assert isinstance(found.fault, Failure)
        # Naming a fault can find a window or a scale.
        for topic, convention in found.notes.conventions.items():
            self.notes.found(topic, convention.text, convention.weight + 1)
        self._fail(found.step.name, found.fault)

    def _keep(self, found: Outcome) -> None:
        step, notes = found.step, found.notes
        if step.covers:
            self.forms.checked.add(step.form)
        self.longest = max(self.longest, step.shape.keys)
        self.margins.setdefault(step.name, []).extend(notes.margins)
        for check, warning in notes.warnings:
            self.warnings.setdefault(warning.cause, (check, warning))
        for topic, convention in notes.conventions.items():
            self.notes.found(topic, *convention)
        self.notes.entropy |= notes.entropy
        if notes.repeats:
            self.repeats = min(self.repeats or notes.repeats, notes.repeats)
        # The probes of one shape share a case, and with it what has been drawn and read for it.
        is_same = notes.traits == found.case.traits
        self.case = found.case if is_same else replace(found.case, traits=notes.traits)

    def _allows(self, failure: Failure) -> bool:
        return failure.cause in self.target.spec.allow

    def _fail(self, check: str, failure: Failure) -> None:
        if self._allows(failure):
            self.warnings.setdefault(failure.cause, (check, failure))
        else:
            self.failure = check, failure

    def _refused(self, found: Outcome) -> None:
        """The function gave no result on this least form: that is unsupported, or a failure."""
        form, fault, refusal = found.step.form, found.fault, self.target.refusal
        assert isinstance(fault, Refusal)
        self.forms.refused.add(form)
        raises = isinstance(fault, CallError)
        message = f"at {found.step.shape}, " + (f"it raises {fault}" if raises else str(fault))
        if refusal is None:
            is_excused = self.forms.may_refuse(form)
        else:
            is_excused = bool(form) and refusal in str(fault)
        if is_excused or isinstance(fault, NoRoom):
            self.refusals.append(Result(label(form), self.target.dtype, "unsupported", message))
            return
        if form:
            message = f"with {label(form)}, {message}"
        if not form.isdisjoint(FEATURES):
            message += ". It must take the keywords of its declared features"
        elif not form.isdisjoint(SEQUENCES):
            message += f". {self.target.spec.storage.capitalize()} storage can hold those"
        elif not form.isdisjoint(self.forms.required):
            message += ". That form is required"
        else:
            message += f". {FIXED_SIZES}"
        cause = "raises" if raises else "output-shape"
        failure = Failure(cause, message, "the probe's input", fault.call, form=label(form) or None)
        self._fail(found.step.name, failure)

    def _require_forms(self) -> None:
        """Fail on a required form that never ran, because something declared rules it out."""
        backend = self.target.framework.name
        had = self.forms.tags_checked() | {tag for form in self.forms.refused for tag in form}
        for name in self.target.spec.require:
            if name in REQUIRED and REQUIRED[name] not in had and not self.failure:
                message = (
                    f"{name!r} is required, but cannot be checked: the {backend} "
                    "backend, the declarations or the only call that the function takes rule it out"
                )
                self._fail(REQUIRED[name], Failure("unsupported", message))

    @property
    def conventions(self) -> dict[str, str]:
        return {topic: found.text for topic, found in self.notes.conventions.items()}

    def results(self, *, strict: bool = False) -> list[Result]:
        """One result for each probe, tag, refused form and warning, and for the failure."""
        findings = [
            self._result(check, "fail" if strict and not self._allows(each) else "warn", each)
            for check, each in self.warnings.values()
        ]
        passed = list(self.margins)
        if self.failure:
            findings.append(self._result(self.failure[0], "fail", self.failure[1]))
        else:
            tags = {tag for form in self.forms.passed for tag in form if not is_length(tag)}
            passed += [label(Form({tag})) for tag in sorted(tags, key=str)]
        noted = {result.check for result in findings}
        passes = [
            self._result(check, "pass") for check in dict.fromkeys(passed) if check not in noted
        ]
        return passes + self.refusals + findings

    def _result(self, check: str, status: str, failure: Failure | None = None) -> Result:
        """With the error and tolerance of the measurement that came closest to failing."""
        result = Result(check, self.target.dtype, status)
        if margins := self.margins.get(check):
            closest = max(margins, key=lambda margin: margin.error / margin.tolerance)
            result = replace(result, error=closest.error, tolerance=closest.tolerance)
        if failure is None:
            return result
        call = failure.call
        return replace(
            result,
            message=failure.message,
            cause=failure.cause,
            picture=failure.picture,
            example=call.example(self.case.seed, failure.recipe, failure.changed) if call else None,
            form=failure.form,
        )
