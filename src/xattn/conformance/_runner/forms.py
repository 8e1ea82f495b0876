"""Forms: the ways in which a call can differ from the base call, and the shapes that have them.

A form is a set of tags such as `{"L = 1", "grouped heads"}`. The empty set is the base call: short,
square, contiguous, with equal heads, `D = Dv = 64` and no features.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

from xattn.conformance._runner.arrays import VIEWS
from xattn.conformance._runner.spec import FEATURES, Shape, Spec
from xattn.conformance._runner.subject import Subject

Form = frozenset[str]

SHORT = 12
LONG = 1091  # A prime past the usual tile sizes, so that the last tile is ragged.
_FAR, _FARTHEST = 4133, 8209  # Past the usual sliding windows and split-key thresholds.
_MOST_SCORES = 7e7  # What the dense formula can be asked to hold at once.
# The queries of a chunk, for each number of keys: a few, whole tiles, and ragged tiles.
_CHUNKS = {SHORT: 5, 256: 128, 299: 70, LONG: 3, _FAR: 37}

CHUNK, SINGLE, TALL = "L < S", "L = 1", "L > S"
GROUPED, ONE_KEY_HEAD, MANY_HEADS, ONE_HEAD = (
    "grouped heads",
    "one key head",
    "many heads",
    "one item and head",
)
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


def base_shape(spec: Spec, head_dim: int = 64) -> Shape:
    """Batch, heads, length and D all differ, so that none can stand in for another."""
    return spec.shape(2, 3, SHORT + (SHORT in (spec.heads, spec.head_dim)), head_dim)


def is_length(tag: str) -> bool:
    return tag.startswith("length ")


def number(form: Form, prefix: str, default: int) -> int:
    """The number in a tag such as "length 299" or "D = 128"."""
    return next((int(tag.removeprefix(prefix)) for tag in form if tag.startswith(prefix)), default)


def label(form: Form) -> str:
    """A form in words. The feature `mask` is "dense mask", apart from the check of that name."""
    tags = sorted(form, key=lambda tag: (tag != GRADIENTS, is_length(tag), tag in FEATURES, tag))
    return " and ".join("dense mask" if tag == "mask" else tag for tag in tags)


class Forms:
    """The forms that one function's declarations leave, and what it has taken or refused."""

    def __init__(self, subject: Subject, *, single_query: bool = False) -> None:
        self.spec = spec = subject.spec
        self.single_query = single_query  # For a decoding kernel, the base call has one query.
        # NumPy multiplies float16 matrices without BLAS, a hundred times more slowly.
        self.slow = (subject.framework.name, subject.dtype) == ("numpy", "float16")
        self.checked: set[Form] = set()
        self.refused: set[Form] = set()
        self.finished = False

        required = {REQUIRED[name] for name in spec.require}
        # JAX compiles for each shape, so it gets two lengths and one D fewer. It has no views.
        # A D of 40 is no power of two, and one of 20 is not even a multiple of 8.
        jax = subject.framework.name == "jax"
        queries = [CHUNK, SINGLE] if spec.length_multiple == 1 or SINGLE in required else [CHUNK]
        values = [NARROW_VALUES] * (not spec.head_dim or NARROW_VALUES in required)
        factors = [
            queries * (not single_query),
            [GROUPED, ONE_KEY_HEAD] * (not spec.kv_heads),
            values + [WIDE_VALUES] * (not spec.head_dim),
            [f"D = {d}" for d in ((20, 128, 256) if jax else (20, 40, 128, 256))],
            [*map(self.length, (299,) if jax else (256, 299, LONG)), self.longest],
            VIEWS * (not jax),
        ]
        base = self.shape(Form())
        self.factors = [
            tuple(dict.fromkeys(tag for tag in tags if self._changes(tag, base)))
            for tags in factors
        ]
        if GROUPED in self.factors[1] and self.shape(Form({GROUPED})).kv_heads == 1:
            self.factors[1] = (GROUPED,)

    def _changes(self, tag: str, base: Shape) -> bool:
        """Whether the declared sizes leave this tag any effect."""
        return self._sized(Form({tag}), base.batch, 6) != self._sized(Form(), base.batch, 6)

    @property
    def tags(self) -> set[str]:
        return {tag for tags in self.factors for tag in tags}

    @property
    def longest(self) -> str:
        return self.length(min(self.spec.max_length or _FAR, _FARTHEST))

    def length(self, keys: int) -> str:
        return f"length {self.spec.nearest_length(keys)}"

    def shape(self, form: Form) -> Shape:
        """The call that has this form, with fewer items and heads where it would be costly."""
        spec = self.spec
        for name in form & MODELS.keys():
            batch, heads, kv_heads, queries, keys, head_dim = MODELS[name]
            shape = spec.shape(batch, heads, keys, head_dim, queries=queries)
            takes_groups = Form({GROUPED}) not in self.refused and shape.heads == heads
            kv_heads = spec.kv_heads or (kv_heads if takes_groups else shape.heads)
            return replace(shape, kv_heads=kv_heads, features=_features(form))

        # Batch, heads and the highest cost at which to use them. A group of 3 is no power of two.
        usual, few = (6, 4) if GROUPED in form else (3, 2)
        sizes = [(2, usual, 2e6), (2, few, 6e6), (1, few, 1.2e7)]
        sizes = [(4, usual, 2e6), *sizes] if "kv_lengths" in form else sizes
        sizes = [(5, 9, 1.2e7)] if MANY_HEADS in form else [] if ONE_HEAD in form else sizes
        for batch, heads, most in sizes:
            if self.cost(shape := self._sized(form, batch, heads)) < most:
                return shape
        return self._sized(form, 1, few if form & {GROUPED, ONE_KEY_HEAD} else 1)

    def _sized(self, form: Form, batch: int, heads: int) -> Shape:
        spec = self.spec
        keys = number(form, "length ", base_shape(spec).keys)
        shape = spec.shape(batch, heads, keys, number(form, "D = ", 64))
        shape = shape if keys <= SHORT + 1 else replace(shape, batch=min(shape.batch, batch))
        if SINGLE in form or self.single_query:
            shape = replace(shape, queries=1)
        elif form & {CHUNK, TALL}:
            fewer = _CHUNKS[min(_CHUNKS, key=lambda n: abs(n - keys))]
            fewer = spec.nearest_length(min(fewer, keys // 2))
            shape = replace(shape, **{"keys" if TALL in form else "queries": fewer})  # type: ignore[arg-type]
        elif keys > LONG:
            longest = spec.nearest_length(int((_MOST_SCORES / shape.heads) ** 0.5))
            shape = replace(shape, queries=min(keys, longest), keys=min(keys, longest))

        kv_heads, value_dim = shape.kv_heads, shape.value_dim
        if GROUPED in form:
            kv_heads = next((n for n in range(2, shape.heads) if shape.heads % n == 0), 1)
        if form & {NARROW_VALUES, WIDE_VALUES}:
            value_dim = 2 * value_dim if WIDE_VALUES in form else max(value_dim // 16 * 8, 2)
            value_dim += value_dim == shape.head_dim
        return replace(
            shape,
            kv_heads=1 if ONE_KEY_HEAD in form else kv_heads,
            value_dim=value_dim,
            view=next((view for view in VIEWS if view in form), None),
            features=_features(form),
            broadcast=next((BROADCASTS[tag] for tag in BROADCASTS if tag in form), ()),
        )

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

    def may_refuse(self, form: Form) -> bool:
        """Whether raising on exactly this form leaves it unsupported, and is no failure."""
        spec = self.spec
        required = {REQUIRED[name] for name in spec.require} | {ONE_HEAD, *spec.features}
        required |= {ONE_KEY_HEAD} if GROUPED in required else set()
        required |= {tag for tag in form if number(Form({tag}), "length ", _FAR) <= LONG}
        required |= {tag for tag in form if is_length(tag) and spec.max_length}
        return not form <= required

    def tags_checked(self) -> set[str]:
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


def default(factor: int) -> str:
    """The name of a factor's value in the base call."""
    return f"default {factor}"


def _features(form: Form) -> tuple[str, ...]:
    return tuple(name for name in FEATURES if name in form)
