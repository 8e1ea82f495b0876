"""What a run did not check, for the last line of its verdict."""

from __future__ import annotations

from xattn.conformance._runner.arrays import VIEWS
from xattn.conformance._runner.forms import (
    CHUNK,
    GRADIENTS,
    GROUPED,
    NARROW_VALUES,
    ONE_KEY_HEAD,
    SINGLE,
    Form,
    Forms,
    label,
)
from xattn.conformance._runner.spec import FEATURES
from xattn.conformance._runner.subject import Subject

_FORMS = (GRADIENTS, CHUNK, SINGLE, GROUPED, ONE_KEY_HEAD, NARROW_VALUES)


def gaps(subject: Subject, forms: Forms, *, brief: bool) -> list[str]:
    """Forms that the function refused, that its declarations rule out, or that were not reached."""
    spec, had = subject.spec, forms.tags_checked()
    undeclared = ", ".join(name for name in FEATURES if name not in spec.features)
    features = [f"features {undeclared}"] * bool(undeclared)
    if not forms.finished:
        return ["whatever comes after the first failure", *features]

    views = () if subject.framework.name == "jax" else VIEWS[:1]
    missing = [Form({tag}) for tag in (*_FORMS, *views) if tag not in had]
    found = ["more than one query"] * forms.single_query
    found += [label(form) for form in (*missing, *sorted(forms.refused, key=label))]
    if spec.head_dim:
        found.append(f"D other than {spec.head_dim}")
    if spec.heads:
        found.append(f"head counts other than {spec.heads}")
    if brief:
        found.append("most pairs of forms")
    longest = max(forms.shape(form).keys for form in forms.checked if not forms.is_refused(form))
    return [*dict.fromkeys(found), *features, f"more than {longest} keys"]
