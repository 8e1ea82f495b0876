"""What a run did not check, for the last line of its verdict."""

from __future__ import annotations

from xattn.conformance._probes.repeats import rarest_found
from xattn.conformance._runner.arrays import FAR_OFFSETS, VIEWS
from xattn.conformance._runner.forms import (
    CHUNK,
    GRADIENTS,
    GROUPED,
    NARROW_VALUES,
    ONE_KEY_HEAD,
    SINGLE,
    Form,
    label,
)
from xattn.conformance._runner.session import Session
from xattn.conformance._runner.spec import FEATURES_OF

AFTER_FAILURE = "whatever comes after the first failure"
_FORMS = (CHUNK, SINGLE, GROUPED, ONE_KEY_HEAD, NARROW_VALUES)


def gaps(session: Session, effort: str) -> list[str]:
    """Forms that the function refused, that its declarations rule out, or that were not reached."""
    forms, spec = session.forms, session.forms.spec
    undeclared = ", ".join(name for name in FEATURES_OF[spec.storage] if name not in spec.features)
    features = [f"features {undeclared}"] * bool(undeclared)
    if not session.finished:
        return [AFTER_FAILURE, *features]

    wanted = [GRADIENTS] * (spec.storage != "paged") + [*_FORMS]
    wanted += [VIEWS[0]] * forms.framework.has_views + [FAR_OFFSETS] * (effort == "soak")
    had = forms.tags_checked()
    missing = [Form({tag}) for tag in wanted if tag not in had]
    found = ["more than one query"] * forms.single_query
    found += [label(form) for form in (*missing, *sorted(forms.refused, key=label))]
    if spec.head_dim:
        found.append(f"D other than {spec.head_dim}")
    if spec.heads:
        found.append(f"head counts other than {spec.heads}")
    if spec.page_size:
        found.append(f"page sizes other than {spec.page_size}")
    if spec.storage == "paged":
        found.append("8-bit pages")
    if effort == "quick":
        found.append("most pairs of forms")
    if session.repeats:
        found.append(f"faults rarer than 1 call in {rarest_found(session.repeats)}")
    return [*dict.fromkeys(found), *features, f"more than {session.longest} keys"]
