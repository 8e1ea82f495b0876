"""The shape that each form of call has, and which forms one function has taken or refused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xattn.conformance._runner import tags
from xattn.conformance._runner.shape import LONG, SHORT, Paging, Shape
from xattn.conformance._runner.spec import FEATURES, Spec
from xattn.conformance._runner.tags import Form, Size, Tag, is_length, size_in
from xattn.conformance._runner.target import Target

_FAR, FARTHEST = 4133, 8209  # Past the usual sliding windows and split-key thresholds.
_MOST_SCORES = 7e7  # What the dense formula can be asked to hold at once.
# The queries of a chunk, for each number of keys: a few, whole tiles, and ragged tiles.
_CHUNKS = {SHORT: 5, 256: 128, 299: 70, LONG: 3, _FAR: 37}
_PAGE_SIZES = (1, 5, 48, 256)  # Two of them fit no tile evenly.
# The sizes of real models, where GPU kernels differ.
_MODELS = {
    tags.GPT2: Shape(
        batch=2, heads=12, kv_heads=12, queries=1024, keys=1024, head_dim=64, value_dim=64
    ),
    tags.LLAMA: Shape(
        batch=1, heads=32, kv_heads=8, queries=2048, keys=2048, head_dim=128, value_dim=128
    ),
    tags.LLAMA_DECODING: Shape(
        batch=2, heads=32, kv_heads=8, queries=1, keys=4096, head_dim=128, value_dim=128
    ),
}
# What the storage itself promises to take.
_NEVER_REFUSED = (tags.ONE_HEAD, tags.UNEQUAL, tags.EMPTY, tags.SHARED, tags.COMMON_PREFIX)


class _Choice(NamedTuple):
    """A batch and a count of heads to use, if the call then costs less than `below`."""

    batch: int
    heads: int
    below: float = float("inf")


def base_shape(spec: Spec, head_dim: int = 64) -> Shape:
    """Batch, heads, length and D all differ, so that none can stand in for another."""
    length = SHORT + 1 if SHORT in (spec.heads, spec.head_dim) else SHORT
    return spec.shape(batch=2, heads=3, length=length, head_dim=head_dim)


def label(form: Form) -> str:
    """A form in words. The feature `mask` is "dense mask", apart from the check of that name."""
    ordered = sorted(form, key=lambda t: (t != tags.GRADIENTS, is_length(t), t in FEATURES, str(t)))
    return " and ".join("dense mask" if tag == "mask" else str(tag) for tag in ordered)


class Forms:
    """The forms that one function's declarations leave, and what it has taken or refused."""

    def __init__(self, target: Target, *, single_query: bool = False) -> None:
        self.spec, self.framework, self.dtype = target.spec, target.framework, target.dtype
        self.single_query = single_query  # For a decoding kernel, the base call has one query.
        self.required = {tag for name, tag in tags.REQUIRED.items() if name in self.spec.require}
        self.checked: set[Form] = set()
        self.refused: set[Form] = set()
        # A factor is a set of tags of which a form has at most one.
        self.factors = {
            name: tuple(dict.fromkeys(filter(self._has_effect, values)))
            for name, values in self._factors().items()
        }
        if tags.GROUPED in self.factors["heads"] and self.shape(Form({tags.GROUPED})).kv_heads == 1:
            self.factors["heads"] = (tags.GROUPED,)

    def _factors(self) -> dict[str, Sequence[Tag]]:
        spec, compiles = self.spec, self.framework.compiles
        decodes = spec.length_multiple == 1 or tags.SINGLE in self.required
        # A D of 40 is no power of two, and one of 20 is not even a multiple of 8.
        head_dims = (20, 128, 256) if compiles else (20, 40, 128, 256)
        lengths = (299,) if compiles else (256, 299, LONG)
        factors: dict[str, Sequence[Tag]] = {
            "queries": [tags.CHUNK, tags.SINGLE] if decodes else [tags.CHUNK],
            "heads": [] if spec.kv_heads else [tags.GROUPED, tags.ONE_KEY_HEAD],
            "values": [tags.NARROW_VALUES, tags.WIDE_VALUES],
            "head_dim": [Size(tags.HEAD_DIM, size) for size in head_dims],
            "keys": [*map(self.length, lengths), self.longest],
            "view": tags.VIEWS if self.framework.has_views else [],
        }
        if self.single_query:
            factors["queries"] = []
        if spec.head_dim:
            factors["values"] = list(self.required & {tags.NARROW_VALUES})
        if spec.storage == "paged" and not spec.page_size:
            factors["page_size"] = [Size(tags.PAGE_SIZE, size) for size in _PAGE_SIZES]
        return factors

    def _has_effect(self, tag: Tag) -> bool:
        """Whether the declared sizes leave this tag any effect."""
        return self._sized(Form({tag}), batch=2, heads=6) != self._sized(Form(), batch=2, heads=6)

    # Tags for a plan to use. A list is empty where they do not apply.

    def length(self, keys: int) -> Size:
        return Size(tags.LENGTH, self.spec.nearest_length(keys))

    @property
    def longest(self) -> Size:
        return self.length(min(self.spec.max_length or _FAR, FARTHEST))

    @property
    def small_head(self) -> list[Tag]:
        """A small D, which makes long calls cheaper."""
        return [] if self.spec.head_dim else self.taken(Size(tags.HEAD_DIM, 16))

    @property
    def unequal(self) -> list[Tag]:
        return [] if self.spec.storage == "dense" else [tags.UNEQUAL]

    def offered(self, *wanted: Tag) -> list[Tag]:
        """Those of the tags that the declarations and the backend leave."""
        return [tag for tag in wanted if any(tag in values for values in self.factors.values())]

    def taken(self, *wanted: Tag) -> list[Tag]:
        """As many of the tags as the function has not refused together."""
        kept: list[Tag] = []
        for tag in wanted:
            if not self.is_refused(Form({*kept, tag})):
                kept.append(tag)
        return kept

    # From a form to its shape.

    def shape(self, form: Form) -> Shape:
        """The call that has this form, with fewer items and heads where it would be costly."""
        for name, model in _MODELS.items():
            if name in form:
                return _arranged(self._nearest_to(model), form)
        *preferred, last = _choices(form)
        for batch, heads, below in preferred:
            if self.cost(shape := self._sized(form, batch, heads)) < below:
                return shape
        return self._sized(form, last.batch, last.heads)

    def _nearest_to(self, model: Shape) -> Shape:
        spec = self.spec
        shape = spec.shape(model.batch, model.heads, model.keys, model.head_dim, model.queries)
        takes_groups = Form({tags.GROUPED}) not in self.refused and shape.heads == model.heads
        kv_heads = spec.kv_heads or (model.kv_heads if takes_groups else shape.heads)
        return replace(shape, kv_heads=kv_heads)

    def _sized(self, form: Form, batch: int, heads: int) -> Shape:
        spec = self.spec
        keys = size_in(form, tags.LENGTH, base_shape(spec).keys)
        shape = spec.shape(batch, heads, keys, size_in(form, tags.HEAD_DIM, 64))
        if keys > SHORT + 1:
            shape = replace(shape, batch=min(shape.batch, batch))

        if tags.SINGLE in form or self.single_query:
            shape = replace(shape, queries=1)
        elif form & {tags.CHUNK, tags.TALL}:
            usual = _CHUNKS[min(_CHUNKS, key=lambda length: abs(length - keys))]
            few = spec.nearest_length(min(usual, keys // 2))
            shape = replace(shape, keys=few) if tags.TALL in form else replace(shape, queries=few)
        elif keys > LONG:
            side = min(keys, spec.nearest_length(int((_MOST_SCORES / shape.heads) ** 0.5)))
            shape = replace(shape, queries=side, keys=side)

        kv_heads, value_dim = shape.kv_heads, shape.head_dim
        if tags.ONE_KEY_HEAD in form:
            kv_heads = 1
        elif tags.GROUPED in form:
            kv_heads = next((n for n in range(2, shape.heads) if shape.heads % n == 0), 1)
        if tags.WIDE_VALUES in form:
            value_dim *= 2
        elif tags.NARROW_VALUES in form:
            value_dim = max(value_dim // 16 * 8, 2) if value_dim > 2 else 3
        return _arranged(replace(shape, kv_heads=kv_heads, value_dim=value_dim), form)

    def cost(self, shape: Shape) -> float:
        """About the number of elements that one call of the dense formula touches."""
        batch, heads, queries, keys = shape.scores
        dims = shape.head_dim + shape.value_dim
        # NumPy multiplies float16 matrices without BLAS, a hundred times more slowly.
        is_slow = (self.framework.name, self.dtype) == ("numpy", "float16")
        scores = heads * queries * keys * (1 + dims / (3 if is_slow else 256))
        return batch * (scores + (heads + shape.kv_heads) * keys * dims / 2)

    # What the function has taken or refused.

    def is_refused(self, form: Form) -> bool:
        return any(refused <= form for refused in self.refused)

    def may_refuse(self, form: Form) -> bool:
        """Whether raising on exactly this form leaves it unsupported, and is no failure."""
        spec = self.spec
        required: set[Tag] = {*self.required, *_NEVER_REFUSED, *spec.features}
        if tags.GROUPED in required:
            required.add(tags.ONE_KEY_HEAD)
        # Serving is what packed and paged calls are for, unless the function takes none of it.
        for tag in (tags.CHUNK, tags.SINGLE):
            if spec.storage != "dense" and form != {tag} and Form({tag}) in self.checked:
                required.add(tag)
        if spec.max_length or size_in(form, tags.LENGTH, 0) <= LONG:
            required |= set(filter(is_length, form))
        return not form <= required

    @property
    def passed(self) -> list[Form]:
        """The forms that have been checked, and of which no part was refused later."""
        return [form for form in self.checked if not self.is_refused(form)]

    def tags_checked(self) -> set[Tag]:
        """The tags that have been checked, with those that the base call has in any case."""
        found, base = set[Tag]().union(*self.passed), self.shape(Form())
        if base.heads > 1 and any(self.shape(Form({tag})).kv_heads == 1 for tag in found):
            found.add(tags.ONE_KEY_HEAD)
        if base.kv_heads < base.heads:
            found.add(tags.GROUPED)
        if self.single_query:
            found.add(tags.SINGLE)
        return found


def _choices(form: Form) -> list[_Choice]:
    """The largest first. The last is used whatever it costs."""
    usual, few = (6, 4) if tags.GROUPED in form else (3, 2)  # A group of 3 is no power of two.
    fewest = few if form & {tags.GROUPED, tags.ONE_KEY_HEAD} else 1
    if tags.MANY_SEQUENCES in form:
        return [_Choice(300, fewest)]
    if not form.isdisjoint(tags.SEQUENCES):
        most = 11 if tags.EMPTY in form else 7
        large = [_Choice(most, usual, 2e6), _Choice(most, fewest, 6e6)]
        return [*large, _Choice(5, fewest, 1.2e7), _Choice(3, fewest)]
    last = _Choice(1, fewest)
    plain = [_Choice(2, usual, 2e6), _Choice(2, few, 6e6), _Choice(1, few, 1.2e7), last]
    if tags.FAR_OFFSETS in form:
        return [_Choice(9, usual, 2e6), *plain]
    if tags.MANY_HEADS in form:
        return [_Choice(5, 9, 1.2e7), last]
    if tags.ONE_HEAD in form:
        return [last]
    if form & {"kv_lengths", tags.SHARED, tags.COMMON_PREFIX}:
        return [_Choice(4, usual, 2e6), *plain]
    return plain


def _arranged(shape: Shape, form: Form) -> Shape:
    """The shape, with all that the form says beside sizes."""
    paging = shape.paging and Paging(
        size=size_in(form, tags.PAGE_SIZE, shape.paging.size),
        placement=next((tag for tag in (tags.SHARED, tags.COMMON_PREFIX) if tag in form), None),
    )
    return replace(
        shape,
        view=next((view for view in (*tags.VIEWS, *tags.RARE_VIEWS) if view in form), None),
        features=tuple(name for name in FEATURES if name in form),
        broadcast=next((axes for tag, axes in tags.BROADCASTS.items() if tag in form), ()),
        sequences=tuple(tag for tag in tags.SEQUENCES if tag in form),
        paging=paging,
    )
