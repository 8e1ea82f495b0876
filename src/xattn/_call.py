"""One checked attention call: a static, hashable part and the arrays.

Every array of a call has the same rank, with axes ``(*batch, Hkv, G, rows, columns)``, where ``G``
counts the query heads that share a key head. An axis that an array does not vary along has size 1.
One slicing rule therefore serves every array, and mapping over a call is one more leading axis.
"""

from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]


class Spec(NamedTuple):
    """The options that are Python numbers. ``causal`` is ``right == 0``."""

    left: int | None
    right: int | None
    offset: int  # position of query 0; `Call.offsets` adds to it
    length: int | None  # keys from here on are hidden; None where `Call.lengths` says, or none is
    scale: float
    softcap: float | None
    dropout: float


class Call(NamedTuple):
    """Shapes below give the last four axes."""

    spec: Spec
    q: Array  # (Hkv, G, L, D), with the whole batch shape
    k: Array  # (Hkv, 1, S, D)
    v: Array  # (Hkv, 1, S, Dv)
    bias: Array = None  # (Hkv, G, L, S)
    alibi: Array = None  # (Hkv, G, 1, 1)
    sinks: Array = None  # (Hkv, G, 1, 1)
    offsets: Array = None  # (1, 1, 1, 1) int32
    lengths: Array = None  # (1, 1, 1, 1) int32, within [0, S]
    q_ids: Array = None  # (1, 1, L, 1)
    k_ids: Array = None  # (1, 1, 1, S)
    mask: Array = None  # (Hkv, G, L, S)
    streams: Array = None  # (Hkv, G, 1, 1) int32: one dropout stream for each item and head
    origin: Array = None  # (1, 1, 1, 1) int32: where key 0 stands in a longer sequence, for dropout

    def rules(self) -> list[Array]:
        """The arrays that decide which keys a query sees."""
        given = self.offsets, self.lengths, self.q_ids, self.k_ids, self.mask, self.bias
        return [x for x in given if x is not None]

    def has_patterns(self) -> bool:
        """Whether a query's keys can be other than one interval."""
        return self.mask is not None or self.q_ids is not None or self.bias is not None

    def hides_keys(self) -> bool:
        spec = self.spec
        by_position = spec.left is not None or spec.right is not None or spec.length is not None
        return by_position or self.lengths is not None or self.has_patterns()

    def key_count(self) -> int:
        """How many keys come before the padding that every item has."""
        return self.k.shape[-2] if self.spec.length is None else self.spec.length


DIFFERENTIABLE = ("q", "k", "v", "bias", "alibi", "sinks")
