"""Forms: the ways in which a call can differ from the base call, and the shapes that have them.

A form is a set of tags such as `{"L = 1", "grouped heads"}`. The empty set is the base call: short,
square, contiguous, with equal heads, `D = Dv = 64` and no features.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple, TypeAlias

from xattn.conformance._runner.arrays import FAR_OFFSETS, RARE_VIEWS, VIEWS
from xattn.conformance._runner.shape import (
    COMMON_PREFIX,
    EMPTY,
    SEQUENCES,
    SHARED,
    UNEQUAL,
    Paging,
    Shape,
)
from xattn.conformance._runner.spec import FEATURES, Spec
from xattn.conformance._runner.target import Target

LENGTH, HEAD_DIM, PAGE_SIZE = "length", "D =", "page size"


class Size(NamedTuple):
    """A tag that sets a size, such as "length 299"."""

    name: str
    value: int

    def __str__(self) -> str:
        return f"{self.name} {self.value}"


Tag: TypeAlias = str | Size
Form = frozenset[Tag]

SHORT = 12
LONG = 1091  # A prime past the usual tile sizes, so that the last tile is ragged.
_FAR, FARTHEST = 4133, 8209  # Past the usual sliding windows and split-key thresholds.
_MOST_SCORES = 7e7  # What the dense formula can be asked to hold at once.
# The queries of a chunk, for each number of keys: a few, whole tiles, and ragged tiles.
_CHUNKS = {SHORT: 5, 256: 128, 299: 70, LONG: 3, _FAR: 37}
_PAGE_SIZES = (1, 5, 48, 256)  # Two of them fit no tile evenly.

CHUNK, SINGLE, TALL = "L < S", "L = 1", "L > S"
GROUPED, ONE_KEY_HEAD = "grouped heads", "one key head"
MANY_HEADS, ONE_HEAD, MANY_SEQUENCES = "many heads", "one item and head", "many sequences"
NARROW_VALUES, WIDE_VALUES = "Dv != D", "Dv > D"
GRADIENTS = "gradients"  # The tag of a backward pass.
REQUIRED = {
    "gradients": GRADIENTS,
    "grouped": GROUPED,
    "decode": SINGLE,
    "chunks": CHUNK,
    "dv": NARROW_VALUES,
}
# The axes of a mask or bias that have size 1.
BROADCASTS = {
    "broadcast over heads": (1,),
    "broadcast over items": (0,),
    "broadcast over heads and queries": (1, 2),
    "broadcast over items and heads": (0, 1),
}
# Batch, heads, key heads, L, S and D of real models, where GPU kernels differ.
MODELS = {
    "GPT-2's shape": (2, 12, 12, 1024, 1024, 64),
    "Llama's shape": (1, 32, 8, 2048, 2048, 128),
    "Llama's decoding shape": (2, 32, 8, 1, 4096, 128),
}
# What the storage itself promises to take.
_NEVER_REFUSED = (ONE_HEAD, UNEQUAL, EMPTY, SHARED, COMMON_PREFIX)


def base_shape(spec: Spec, head_dim: int = 64) -> Shape:
    """Batch, heads, length and D all differ, so that none can stand in for another."""
    return spec.shape(2, 3, SHORT + (SHORT in (spec.heads, spec.head_dim)), head_dim)


def is_length(tag: Tag) -> bool:
    return isinstance(tag, Size) and tag.name == LENGTH


def size_in(form: Form, name: str, default: int) -> int:
    return next((tag.value for tag in form if isinstance(tag, Size) and tag.name == name), default)


def label(form: Form) -> str:
    """A form in words. The feature `mask` is "dense mask", apart from the check of that name."""
    tags = sorted(form, key=lambda t: (t != GRADIENTS, is_length(t), t in FEATURES, str(t)))
    return " and ".join("dense mask" if tag == "mask" else str(tag) for tag in tags)


def default(factor: int) -> str:
    """The name of a factor's value in the base call."""
    return f"default {factor}"


class Forms:
    """The forms that one function's declarations leave, and what it has taken or refused."""

    def __init__(self, target: Target, *, single_query: bool = False) -> None:
        self.spec, self.framework = spec, framework = target.spec, target.framework
        self.single_query = single_query  # For a decoding kernel, the base call has one query.
        # NumPy multiplies float16 matrices without BLAS, a hundred times more slowly.
        self.slow = (framework.name, target.dtype) == ("numpy", "float16")
        self.required = {REQUIRED[name] for name in spec.require if name in REQUIRED}
        self.checked: set[Form] = set()
        self.refused: set[Form] = set()

        # JAX compiles for each shape, so it gets two lengths and one D fewer.
        # A D of 40 is no power of two, and one of 20 is not even a multiple of 8.
        jax = framework.name == "jax"
        decodes = spec.length_multiple == 1 or SINGLE in self.required
        values = [NARROW_VALUES] * (not spec.head_dim or NARROW_VALUES in self.required)
        factors: list[Sequence[Tag]] = [
            ([CHUNK] + [SINGLE] * decodes) * (not single_query),
            [GROUPED, ONE_KEY_HEAD] * (not spec.kv_heads),
            values + [WIDE_VALUES] * (not spec.head_dim),
            [Size(HEAD_DIM, d) for d in ((20, 128, 256) if jax else (20, 40, 128, 256))],
            [*map(self.length, (299,) if jax else (256, 299, LONG)), self.longest],
            VIEWS * framework.has_views,
        ]
        if spec.storage == "paged" and not spec.page_size:
            factors.append([Size(PAGE_SIZE, size) for size in _PAGE_SIZES])
        self.factors = [tuple(dict.fromkeys(filter(self._has_effect, tags))) for tags in factors]
        if GROUPED in self.factors[1] and self.shape(Form({GROUPED})).kv_heads == 1:
            self.factors[1] = (GROUPED,)

    def _has_effect(self, tag: Tag) -> bool:
        """Whether the declared sizes leave this tag any effect."""
        return self._sized(Form({tag}), 2, 6) != self._sized(Form(), 2, 6)

    @property
    def tags(self) -> set[Tag]:
        return {tag for tags in self.factors for tag in tags}

    @property
    def longest(self) -> Size:
        return self.length(min(self.spec.max_length or _FAR, FARTHEST))

    def length(self, keys: int) -> Size:
        return Size(LENGTH, self.spec.nearest_length(keys))

    def shape(self, form: Form) -> Shape:
        """The call that has this form, with fewer items and heads where it would be costly."""
        spec = self.spec
        for name in MODELS.keys() & form:
            batch, heads, kv_heads, queries, keys, head_dim = MODELS[str(name)]
            shape = spec.shape(batch, heads, keys, head_dim, queries=queries)
            takes_groups = Form({GROUPED}) not in self.refused and shape.heads == heads
            kv_heads = spec.kv_heads or (kv_heads if takes_groups else shape.heads)
            return _arranged(replace(shape, kv_heads=kv_heads), form)

        # Batch, heads and the highest cost at which to use them. A group of 3 is no power of two.
        usual, few = (6, 4) if GROUPED in form else (3, 2)
        fewest = few if form & {GROUPED, ONE_KEY_HEAD} else 1
        sizes, batch = [(2, usual, 2e6), (2, few, 6e6), (1, few, 1.2e7)], 1
        if MANY_SEQUENCES in form:
            sizes, batch = [], 300
        elif not form.isdisjoint(SEQUENCES):
            most = 11 if EMPTY in form else 7
            sizes, batch = [(most, usual, 2e6), (most, fewest, 6e6), (5, fewest, 1.2e7)], 3
        elif FAR_OFFSETS in form:
            sizes = [(9, usual, 2e6), *sizes]
        elif form & {MANY_HEADS, ONE_HEAD}:
            sizes = [(5, 9, 1.2e7)] * (MANY_HEADS in form)
        elif form & {"kv_lengths", SHARED, COMMON_PREFIX}:
            sizes = [(4, usual, 2e6), *sizes]
        for items, heads, highest in sizes:
            if self.cost(shape := self._sized(form, items, heads)) < highest:
                return shape
        return self._sized(form, batch, fewest)

    def _sized(self, form: Form, batch: int, heads: int) -> Shape:
        spec = self.spec
        keys = size_in(form, LENGTH, base_shape(spec).keys)
        shape = spec.shape(batch, heads, keys, size_in(form, HEAD_DIM, 64))
        shape = shape if keys <= SHORT + 1 else replace(shape, batch=min(shape.batch, batch))
        if SINGLE in form or self.single_query:
            shape = replace(shape, queries=1)
        elif form & {CHUNK, TALL}:
            fewer = _CHUNKS[min(_CHUNKS, key=lambda n: abs(n - keys))]
            fewer = spec.nearest_length(min(fewer, keys // 2))
            shape = replace(shape, keys=fewer) if TALL in form else replace(shape, queries=fewer)
        elif keys > LONG:
            longest = spec.nearest_length(int((_MOST_SCORES / shape.heads) ** 0.5))
            shape = replace(shape, queries=min(keys, longest), keys=min(keys, longest))

        kv_heads, value_dim = shape.kv_heads, shape.value_dim
        if GROUPED in form:
            kv_heads = next((n for n in range(2, shape.heads) if shape.heads % n == 0), 1)
        if form & {NARROW_VALUES, WIDE_VALUES}:
            value_dim = 2 * value_dim if WIDE_VALUES in form else max(value_dim // 16 * 8, 2)
            value_dim += value_dim == shape.head_dim
        kv_heads = 1 if ONE_KEY_HEAD in form else kv_heads
        return _arranged(replace(shape, kv_heads=kv_heads, value_dim=value_dim), form)

    def cost(self, shape: Shape) -> float:
        """About the number of elements that one call of the dense formula touches."""
        batch, heads, queries, keys = shape.scores
        dims = shape.head_dim + shape.value_dim
        per_score = 1 + dims / (3 if self.slow else 256)
        return batch * (
            heads * queries * keys * per_score + (heads + shape.kv_heads) * keys * dims / 2
        )

    def is_refused(self, form: Form) -> bool:
        return any(refused <= form for refused in self.refused)

    def taken(self, *tags: Tag) -> list[Tag]:
        """As many of these tags as the function has not refused together."""
        kept: list[Tag] = []
        for tag in tags:
            kept += [] if self.is_refused(Form({*kept, tag})) else [tag]
        return kept

    @property
    def thin(self) -> list[Tag]:
        """A small D if the function takes one, since that makes long calls cheaper."""
        return [] if self.spec.head_dim else self.taken(Size(HEAD_DIM, 16))

    def may_refuse(self, form: Form) -> bool:
        """Whether raising on exactly this form leaves it unsupported, and is no failure."""
        spec = self.spec
        required: set[Tag] = {*self.required, *_NEVER_REFUSED, *spec.features}
        required |= {ONE_KEY_HEAD} if GROUPED in required else set()
        # Serving is what packed and paged calls are for, unless the function takes none of it.
        required |= {tag for tag in (CHUNK, SINGLE) if self._serves(tag, form)}
        if spec.max_length or size_in(form, LENGTH, 0) <= LONG:
            required |= set(filter(is_length, form))
        return not form <= required

    def _serves(self, tag: str, form: Form) -> bool:
        return self.spec.storage != "dense" and form != {tag} and Form({tag}) in self.checked

    def tags_checked(self) -> set[Tag]:
        """The tags that have been checked, with those that the base call has in any case."""
        base = self.shape(Form())
        always = {SINGLE: self.single_query, GROUPED: base.kv_heads < base.heads}
        tags = {tag for form in self.checked if not self.is_refused(form) for tag in form}
        one_key_head = any(self.shape(Form({tag})).kv_heads == 1 < base.heads for tag in tags)
        return tags | {tag for tag, has in (always | {ONE_KEY_HEAD: one_key_head}).items() if has}

    def pairs_checked(self, *, backward: bool) -> set[Form]:
        """Every pair of tags that has been through this pass, counting defaults as tags."""
        pairs: set[Form] = set()
        for form in self.checked:
            if (GRADIENTS in form) == backward and not self.is_refused(form):
                defaults = [default(i) for i, tags in enumerate(self.factors) if not form & {*tags}]
                pairs |= set(map(Form, combinations([*form, *defaults], 2)))
        return pairs


def _arranged(shape: Shape, form: Form) -> Shape:
    """The shape, with all that the form says beside sizes."""
    paging = shape.paging and Paging(
        size_in(form, PAGE_SIZE, shape.paging.size),
        next((tag for tag in (SHARED, COMMON_PREFIX) if tag in form), None),
    )
    return replace(
        shape,
        view=next((view for view in (*VIEWS, *RARE_VIEWS) if view in form), None),
        features=tuple(name for name in FEATURES if name in form),
        broadcast=next((BROADCASTS[tag] for tag in BROADCASTS if tag in form), ()),
        sequences=tuple(tag for tag in SEQUENCES if tag in form),
        paging=paging,
    )
