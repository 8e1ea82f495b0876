"""A covering design: a few forms that between them hold every pair of tags."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, product

from xattn.conformance._runner.forms import (
    BROADCASTS,
    GRADIENTS,
    HEAD_DIM,
    LENGTH,
    LONG,
    NARROW_VALUES,
    Form,
    Forms,
    Tag,
    default,
    size_in,
)

# With many features at once, a function may take a general path that hides a fault of one.
_FEATURES_A_CALL = 3
_CANDIDATES = 12


def covering(forms: Forms, *, backward: bool) -> Iterator[Form]:
    """Yield forms until every pair that can be checked in this pass has been.

    The caller runs each form before it asks for the next. So when the function refuses one, the
    other pairs that it held come up again in forms that it takes.
    """
    features = forms.spec.features
    factors = [(default(index), *tags) for index, tags in enumerate(forms.factors)]
    defaults = {tags[0] for tags in factors}
    # The pairs of the two largest factors need a form each, so all other pairs ride with them.
    factors.sort(key=len, reverse=True)
    named = [*factors, *((name,) for name in features)]
    wanted = [Form(pair) for a, b in combinations(named, 2) for pair in product(a, b)]
    wanted += [Form(pair) for pair in product(BROADCASTS, features) if pair[1] in ("mask", "bias")]

    def takes(row: Form) -> bool:
        length = size_in(row, LENGTH, 0)
        # Long square calls cost too much to repeat, so the plan has a few of its own.
        if default(0) in row and not forms.single_query and length >= LONG:
            return False
        # Reading a dropout pattern takes a call for each Dv keys.
        if (
            "dropout" in row
            and length > LONG
            and (NARROW_VALUES in row or size_in(row, HEAD_DIM, 64) < 64)
        ):
            return False
        return not forms.is_refused(row | {GRADIENTS} if backward else row)

    def complete(row: Form, left: set[Form]) -> Form | None:
        """Give each open factor the tag that adds the most new pairs. Ties go to the default."""

        def gain(tag: Tag) -> int:
            return sum(Form({tag, other}) in left for other in row)

        for tags in factors:
            if row.isdisjoint(tags):
                if not (possible := [tag for tag in tags if takes(row | {tag})]):
                    return None
                row |= {max(possible, key=gain)}
        for tags, most in ((features, _FEATURES_A_CALL), (tuple(BROADCASTS), 1)):
            while len(row.intersection(tags)) < most:
                useful = [
                    tag for tag in tags if tag not in row and gain(tag) and takes(row | {tag})
                ]
                if not useful:
                    break
                row |= {max(useful, key=gain)}
        return row

    while True:
        done = forms.pairs_checked(backward=backward)
        left = [pair for pair in wanted if pair not in done and takes(pair)]
        if not left:
            return
        starts = left[:_CANDIDATES]
        rows = [row for pair in starts if (row := complete(pair, set(left)))]
        best = max(rows, key=lambda row: sum(pair <= row for pair in left), default=None)
        if best is None:
            wanted = [pair for pair in wanted if pair not in starts]
        else:
            yield best - defaults
