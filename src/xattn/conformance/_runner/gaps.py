"""What a run did not check, for the last line of its verdict."""

from xattn.conformance._probes.repeats import rarest_found
from xattn.conformance._runner import tags
from xattn.conformance._runner.forms import Forms, label
from xattn.conformance._runner.session import Session
from xattn.conformance._runner.spec import FEATURES_OF
from xattn.conformance._runner.tags import Form

AFTER_FAILURE = "whatever comes after the first failure"


def gaps(session: Session, effort: str) -> list[str]:
    """Forms that the function refused, that its declarations rule out, or that were not reached."""
    forms, spec = session.forms, session.forms.spec
    undeclared = [name for name in FEATURES_OF[spec.storage] if name not in spec.features]
    features = [f"features {', '.join(undeclared)}"] if undeclared else []
    if not session.finished:
        return [AFTER_FAILURE, *features]

    found = ["more than one query"] if forms.single_query else []
    found += map(label, [*_not_reached(forms, effort), *sorted(forms.refused, key=label)])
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


def _not_reached(forms: Forms, effort: str) -> list[Form]:
    wanted = [] if forms.spec.storage == "paged" else [tags.GRADIENTS]
    wanted += [tags.CHUNK, tags.SINGLE, tags.GROUPED, tags.ONE_KEY_HEAD, tags.NARROW_VALUES]
    if forms.framework.has_views:
        wanted.append(tags.TRANSPOSED)
    if effort == "soak":
        wanted.append(tags.FAR_OFFSETS)
    checked = forms.tags_checked()
    return [Form({tag}) for tag in wanted if tag not in checked]
