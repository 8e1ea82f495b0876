"""A covering design: a few forms that between them hold every pair of tags.

Here a factor's value in the base call has a tag too, such as "default heads", so that it meets the
values of the other factors like any other.
"""

from collections.abc import Iterator
from itertools import combinations, product

from xattn.conformance._runner import tags
from xattn.conformance._runner.forms import Forms
from xattn.conformance._runner.shape import LONG
from xattn.conformance._runner.tags import Form, Tag, size_in

# With many features at once, a function may take a general path that hides a fault of one.
_FEATURES_A_CALL = 3
_CANDIDATES = 12


def covering(forms: Forms, *, backward: bool) -> Iterator[Form]:
    """Yield forms until every pair that can be checked in this pass has been.

    The caller runs each form before it asks for the next. So when the function refuses one, the
    other pairs that it held come up again in forms that it takes.
    """
    features = forms.spec.features
    factors = [(_default(name), *values) for name, values in forms.factors.items()]
    # The pairs of the two largest factors need a form each, so all other pairs ride with them.
    factors.sort(key=len, reverse=True)
    named = [*factors, *((name,) for name in features)]
    wanted = [Form(pair) for a, b in combinations(named, 2) for pair in product(a, b)]
    wanted += map(Form, product(tags.BROADCASTS, [x for x in features if x in ("mask", "bias")]))

    def takes(form: Form) -> bool:
        is_refused = forms.is_refused(form | {tags.GRADIENTS} if backward else form)
        return not is_refused and not _is_too_costly(form, forms)

    def complete(form: Form, left: set[Form]) -> Form | None:
        """Give each open factor the tag that adds the most new pairs. Ties go to the default."""

        def gain(tag: Tag) -> int:
            return sum(Form({tag, other}) in left for other in form)

        for values in factors:
            if form.isdisjoint(values):
                if not (possible := [tag for tag in values if takes(form | {tag})]):
                    return None
                form |= {max(possible, key=gain)}
        for values, most in ((features, _FEATURES_A_CALL), (tuple(tags.BROADCASTS), 1)):
            while len(form.intersection(values)) < most:
                useful = [x for x in values if x not in form and gain(x) and takes(form | {x})]
                if not useful:
                    break
                form |= {max(useful, key=gain)}
        return form

    while True:
        done = _pairs_checked(forms, backward)
        left = [pair for pair in wanted if pair not in done and takes(pair)]
        if not left:
            return
        starts = left[:_CANDIDATES]
        candidates = [form for pair in starts if (form := complete(pair, set(left)))]
        if candidates:
            best = max(candidates, key=lambda form: sum(pair <= form for pair in left))
            yield best.difference(map(_default, forms.factors))
        else:
            wanted = [pair for pair in wanted if pair not in starts]


def _default(factor: str) -> str:
    return f"default {factor}"


def _is_too_costly(form: Form, forms: Forms) -> bool:
    length = size_in(form, tags.LENGTH, 0)
    if _default("queries") in form and not forms.single_query and length >= LONG:
        return True  # The plan has a few long square calls of its own.
    # Reading a dropout pattern takes a call for each Dv keys.
    is_narrow = tags.NARROW_VALUES in form or size_in(form, tags.HEAD_DIM, 64) < 64
    return "dropout" in form and length > LONG and is_narrow


def _pairs_checked(forms: Forms, backward: bool) -> set[Form]:
    """Every pair of tags that has been through this pass."""
    pairs: set[Form] = set()
    for form in forms.passed:
        if (tags.GRADIENTS in form) == backward:
            defaults = [_default(name) for name, x in forms.factors.items() if form.isdisjoint(x)]
            pairs.update(map(Form, combinations([*form, *defaults], 2)))
    return pairs
