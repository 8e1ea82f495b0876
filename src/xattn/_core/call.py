"""One checked attention call, a hashable part and the arrays, and what a kernel gives for it.

Every array of a call has the same rank, with axes ``(*batch, Hkv, G, rows, columns)``, where ``G``
counts the query heads that share a key head. An axis that an array does not vary along has size 1.
One slicing rule therefore serves every array, and mapping over a call is one more leading axis.
"""

from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any  # of any framework, or the compiler's traced tile
Shape: TypeAlias = tuple[int, ...]
Gradients: TypeAlias = dict[str, Array]  # by field name of `Call`

MAX_INDEX = 2**31 - 1  # positions and key indices are int32


class Spec(NamedTuple):
    """The options that are Python values. ``causal`` is ``right == 0``.

    A compiled kernel reads each number, those of the properties too, at run time.
    """

    left: int | None
    right: int | None
    offset: int  # position of query 0; `Call.offsets` adds to it
    length: int | None  # see `Call.key_limit`
    scale: float  # `Call.scale` multiplies it
    softcap: float | None
    dropout: float
    layout: str = "bhsd"  # the order in memory that spares the caller a copy of the results
    score_mod: str | None = None  # as text: see `functions`
    mask_mod: str | None = None
    sizes: tuple[int, ...] = ()  # for each of those functions' arrays, its start and its shape

    def number(self, name: str) -> Any:
        """A field, a property, or an entry of `sizes`, as in "sizes.2"."""
        field, _, place = name.partition(".")
        return getattr(self, field)[int(place)] if place else getattr(self, field)

    @property
    def query_scale(self) -> float:
        """What multiplies ``q . k``. Dividing by the softcap here spares each tile that step."""
        return self.scale if self.softcap is None else self.scale / self.softcap

    @property
    def dropout_threshold(self) -> int:
        """A weight is kept if its uniform int32 hash is at least this."""
        return int(self.dropout * 2**32) - 2**31

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.dropout)


class Call(NamedTuple):
    """Shapes below give the last four axes.

    Sequences that are packed end to end have the arrays of `BY_ROW` as columns, ``(1, 1, L, 1)``.
    Each query then sees only its own sequence: the keys from ``-origin`` up to ``lengths``.
    """

    spec: Spec
    q: Array  # (Hkv, G, L, D), with the whole batch shape
    k: Array  # (Hkv, 1, S, D)
    v: Array  # (Hkv, 1, S, Dv)
    bias: Array = None  # (Hkv, G, L, S)
    alibi: Array = None  # (Hkv, G, 1, 1)
    sinks: Array = None  # (Hkv, G, 1, 1)
    scale: Array = None  # (1, 1, 1, 1): a scale that is traced or learnt
    offsets: Array = None  # (1, 1, 1, 1) int32
    lengths: Array = None  # (1, 1, 1, 1) int32: `Spec.length` for each item
    q_ids: Array = None  # (1, 1, L, 1)
    k_ids: Array = None  # (1, 1, 1, S)
    mask: Array = None  # (Hkv, G, L, S)
    streams: Array = None  # (Hkv, G, 1, 1) int32: one dropout stream for each item and head
    origin: Array = None  # (1, 1, 1, 1) int32: where key 0 stands in a longer sequence
    floats: Array = None  # (1, 1, 1, n): the functions' floating arrays, end to end
    ints: Array = None  # (1, 1, 1, n) int32: their other arrays
    items: Array = None  # (1, 1, 1, 1) int32: their argument b
    heads: Array = None  # (Hkv, G, 1, 1) int32: their argument h

    def rules(self) -> list[Array]:
        """The arrays that decide which keys a query sees."""
        given: tuple[Array, ...] = (
            self.offsets,
            self.lengths,
            self.origin,
            self.q_ids,
            self.k_ids,
            self.mask,
            self.bias,
        )
        read = (
            () if self.spec.mask_mod is None else (self.floats, self.ints, self.items, self.heads)
        )
        given = (*given, *read)
        return [x for x in given if x is not None]

    def is_packed(self) -> bool:
        """Whether the arrays of `BY_ROW` are columns."""
        return self.origin is not None and self.origin.shape[-2] != 1

    def has_patterns(self) -> bool:
        """Whether a query's keys can be other than one interval."""
        by_array = self.mask is not None or self.q_ids is not None or self.bias is not None
        return by_array or self.spec.mask_mod is not None

    def hides_keys(self) -> bool:
        spec = self.spec
        by_position = spec.left is not None or spec.right is not None or spec.length is not None
        return by_position or self.lengths is not None or self.has_patterns()

    def key_limit(self) -> int:
        """The index at which the sequence's keys end, unless `lengths` says.

        Keys from there on are padding. For one shard of a longer sequence it lies beyond ``S``.
        """
        return self.k.shape[-2] if self.spec.length is None else self.spec.length

    def key_count(self) -> int:
        """How many of the ``S`` keys come before the padding that every item has."""
        return min(self.key_limit(), self.k.shape[-2])


class Result(NamedTuple):
    """A forward pass. A kernel that cannot give the last two leaves them None.

    The log of a row's denominator is kept as two numbers, since their sum would round away
    ``log_sum`` beside a large ``row_max``, and the backward pass would get other weights.
    """

    out: Array  # (Hkv, G, L, Dv), in q's dtype or the working one
    row_max: Array = None  # (Hkv, G, L, 1): finite, and a constant to differentiation
    log_sum: Array = None  # (Hkv, G, L, 1): log(sum(exp(scores - row_max))); -inf with no key


ARRAYS = Call._fields[1:]
BY_ROW = ("offsets", "lengths", "origin", "items")
DIFFERENTIABLE = ("q", "k", "v", "bias", "alibi", "sinks", "scale", "floats")
