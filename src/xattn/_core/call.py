"""One checked attention call, a hashable part and the arrays, and what a kernel gives for it.

Every array of a call has the same rank, with axes ``(*batch, Hkv, G, rows, columns)``, where ``G``
counts the query heads that share a key head. An axis that an array does not vary along has size 1.
One slicing rule therefore serves every array, and mapping over a call is one more leading axis.
"""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

from xattn._core.array import Array as Array
from xattn._core.array import Arrays
from xattn._core.array import Shape as Shape
from xattn._core.fields import (
    BOUND,
    BY_SEQUENCE,
    DEPTH,
    FUNCTION,
    HEADS,
    KEYS,
    LEARNT,
    PAGED,
    PATTERN,
    ROWS,
    TABLE,
    WIDTH,
    Field,
    declared,
    field,
)

Gradients: TypeAlias = Arrays  # by field name of `Call`
Maybe: TypeAlias = Array | None
Geometry: TypeAlias = tuple[Shape, Shape]  # an array's shape and strides
# By name, of those arrays of a `Call` that grow with the keys: k and v, then any mask and bias
Growing: TypeAlias = tuple[tuple[str, Geometry], ...]

MAX_INDEX = 2**31 - 1  # positions and key indices are int32
MAX_OFFSET = 2**30
# An offset plus a row, and the end of the last tile, must still be an index.
MOST_KEYS, MOST_QUERIES = 2**31 - 2**16, MAX_OFFSET - 2**16


def check_lengths(queries: int, keys: int) -> None:
    """A size that is symbolic is checked when the program runs."""
    for name, size, most in ("queries", queries, MOST_QUERIES), ("keys", keys, MOST_KEYS):
        if type(size) is int and size > most:
            raise ValueError(
                f"a call may have at most {most:,} {name}, since positions are int32; got {size:,}"
            )


class Spec(NamedTuple):
    """The options that are Python values. ``causal`` is ``right == 0``.

    A compiled kernel reads each number, those of the properties too, at run time. New fields go
    last, since saved programs hold the others by position.
    """

    left: int | None = None
    right: int | None = None
    offset: int = 0  # position of query 0; `Call.offsets` adds to it
    length: int | None = None  # see `Call.key_limit`
    scale: float = 1.0  # `Call.scale` multiplies it
    softcap: float | None = None
    dropout: float = 0.0
    layout: str = "bhsd"  # the order in memory that spares the caller a copy of the results
    score_mod: str | None = None  # as text: see `functions`
    mask_mod: str | None = None
    sizes: tuple[int, ...] = ()  # the integers that those read: their own, and of their arrays
    precision: str = "highest"  # "high" lets a kernel split float32 factors into two bfloat16s
    numbers: tuple[float, ...] = ()  # the floats that the functions read

    def number(self, name: str) -> float | None:
        """A field, a property, or an entry of a tuple, as in "sizes.2"."""
        attribute, _, place = name.partition(".")
        return getattr(self, attribute)[int(place)] if place else getattr(self, attribute)

    def absent(self) -> tuple[str, ...]:
        """The steps that a compiled kernel leaves out: those whose real number is None."""
        return tuple([name for name in _OPTIONAL_REALS if getattr(self, name) is None])

    def at(self, offset: int, length: int | None) -> "Spec":
        rest: tuple[Any, ...] = self[_AFTER_LENGTH:]
        return Spec(self.left, self.right, offset, length, *rest)

    def settings(self) -> tuple[object, ...]:
        """All but `offset` and `length`, which change from one step of decoding to the next."""
        return (self.left, self.right, *self[_AFTER_LENGTH:])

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


_OPTIONAL_REALS = [name for name, kind in Spec.__annotations__.items() if kind == float | None]
_AFTER_LENGTH = Spec._fields.index("length") + 1


class Call(NamedTuple):
    """New fields go last, as in `Spec`.

    Where sequences are packed end to end, each query sees only its own: the keys from ``-origin``
    up to ``lengths``. With a ``block_table`` they are packed too, but each one's keys count from 0,
    and lie in pools of shape ``(*batch, Hkv, pages, page_size, columns)``.
    """

    spec: Spec
    q: Annotated[Array, field(ROWS, DEPTH, "input", LEARNT)]  # with the whole batch shape
    k: Annotated[Array, field(KEYS, DEPTH, "input", LEARNT, PAGED)]
    v: Annotated[Array, field(KEYS, WIDTH, "input", LEARNT, PAGED)]  # k, if no values are read
    bias: Annotated[Maybe, field(ROWS, KEYS, "given", LEARNT, PATTERN)] = None
    alibi: Annotated[Maybe, field(HEADS, None, "work", LEARNT)] = None
    sinks: Annotated[Maybe, field(HEADS, None, "work", LEARNT)] = None
    scale: Annotated[Maybe, field(None, None, "work", LEARNT)] = None  # if it is traced or learnt
    # `Spec.offset` and `Spec.length` for each item
    offsets: Annotated[Maybe, field(None, None, "int32", BOUND, BY_SEQUENCE, of="q_offset")] = None
    lengths: Annotated[Maybe, field(None, None, "int32", BOUND, BY_SEQUENCE, of="kv_lengths")] = (
        None
    )
    q_ids: Annotated[Maybe, field(ROWS, None, "given", PATTERN, of="segment_ids")] = None
    k_ids: Annotated[Maybe, field(None, KEYS, "given", PATTERN, of="segment_ids")] = None
    mask: Annotated[Maybe, field(ROWS, KEYS, "bool", PATTERN)] = None
    streams: Annotated[Maybe, field(HEADS, None, "int32", of="dropout")] = None  # a hash a head
    # Where key 0 stands in a longer sequence
    origin: Annotated[Maybe, field(None, None, "int32", BOUND, BY_SEQUENCE, of="packing")] = None
    # The functions' floating arrays end to end, their other arrays, and their arguments b and h
    floats: Annotated[Maybe, field(None, TABLE, "work", FUNCTION, LEARNT)] = None
    ints: Annotated[Maybe, field(None, TABLE, "int32", FUNCTION)] = None
    items: Annotated[Maybe, field(None, None, "int32", FUNCTION, BY_SEQUENCE)] = None
    heads: Annotated[Maybe, field(HEADS, None, "int32", FUNCTION)] = None
    # The row at which each packed sequence starts, and the last one's end. A kernel that keeps each
    # block within one sequence wastes no rows. Without pages that changes no result.
    cu_seqlens: Annotated[Maybe, field(None, TABLE, "int32", of="packing")] = None
    block_table: Annotated[Maybe, field(TABLE, TABLE, "given")] = None  # a row for each sequence
    k_scale: Annotated[Maybe, field(KEYS, None, "given", LEARNT, PAGED)] = None
    v_scale: Annotated[Maybe, field(KEYS, None, "given", LEARNT, PAGED)] = None

    def arrays(self) -> Arrays:
        """Those that are present."""
        return {name: x for name, x in zip(ARRAYS, self[1:], strict=True) if x is not None}

    def with_arrays(self, arrays: Mapping[str, Any]) -> "Call":
        """The call with these in place of its own."""
        return self._replace(**arrays)

    def rules(self) -> list[Array]:
        """The arrays that decide which keys a query sees."""
        names = _RULES if self.spec.mask_mod is None else _RULES + _READ_BY_FUNCTIONS
        return [x for name, x in self.arrays().items() if name in names]

    def bounds(self) -> Arrays:
        """The arrays that move an end of each query's interval of keys."""
        return {name: x for name in _BOUNDS if (x := getattr(self, name)) is not None}

    def shape_of(self, output: Field) -> Shape:
        """An output spans every item and query head."""
        *heads, rows, depth = self.q.shape
        sizes = {ROWS: rows, KEYS: self.k.shape[-2], DEPTH: depth, WIDTH: self.v.shape[-1], None: 1}
        return *heads, sizes[output.axes[0]], sizes[output.axes[1]]

    def is_packed(self) -> bool:
        """Whether the arrays of `BY_SEQUENCE` are columns."""
        has_column = self.origin is not None and self.origin.shape[-2] != 1
        return has_column or self.cu_seqlens is not None

    def pools(self) -> tuple[str, ...]:
        """The names of the arrays that lie in pages, whether they are present or not."""
        return () if self.block_table is None else POOLS

    def capacity(self) -> int:
        """``S``: how many keys there is room for, in k or in a row of the block table."""
        if self.block_table is None:
            return self.k.shape[-2]
        pages, page_size = self.k.shape[-3:-1]
        return self.block_table.shape[-1] * page_size if pages != 0 else 0

    def check_differentiable(self) -> None:
        if self.block_table is not None:
            raise RuntimeError(
                "paged_attention is for inference, and has no gradient. To train, gather each "
                "sequence's keys and call varlen_attention"
            )

    def has_patterns(self) -> bool:
        """Whether a query's keys can be other than one interval."""
        by_array = any(getattr(self, name) is not None for name in _PATTERNS)
        return by_array or self.spec.mask_mod is not None

    def hides_keys(self) -> bool:
        spec = self.spec
        by_position = spec.left is not None or spec.right is not None or spec.length is not None
        return by_position or self.lengths is not None or self.has_patterns()

    def key_limit(self) -> int:
        """The index at which the sequence's keys end, unless `lengths` says.

        Keys from there on are padding. For one shard of a longer sequence it lies beyond ``S``.
        """
        return self.capacity() if self.spec.length is None else self.spec.length

    def key_count(self) -> int:
        """How many of the ``S`` keys come before the padding that every item has."""
        return min(self.key_limit(), self.capacity())


_LEFT_OUT: Any = None


class Result(NamedTuple):
    """A forward pass. The last two may be left out where neither lse nor a gradient is asked for.

    The log of a row's denominator is kept as two numbers, since their sum would round away
    ``log_sum`` beside a large ``row_max``, and the backward pass would get other weights.
    """

    out: Annotated[Array, field(ROWS, WIDTH, "input")]  # in the working precision, for a backward
    row_max: Annotated[Array, field(ROWS, None, "work")] = _LEFT_OUT  # finite, with no gradient
    # log(sum(exp(scores - row_max))), which is -inf in a row with no key
    log_sum: Annotated[Array, field(ROWS, None, "work")] = _LEFT_OUT


FIELDS, RESULT_FIELDS = declared(Call), declared(Result)
ARRAYS = tuple(FIELDS)


def with_role(role: str) -> tuple[str, ...]:
    return tuple(name for name in ARRAYS if role in FIELDS[name].roles)


DIFFERENTIABLE, POOLS = with_role(LEARNT), with_role(PAGED)
_PATTERNS, _READ_BY_FUNCTIONS = with_role(PATTERN), with_role(FUNCTION)
_BOUNDS = with_role(BOUND)
_RULES = _BOUNDS + _PATTERNS
