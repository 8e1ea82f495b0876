"""How an array of a call is described. `call` declares each with one `Field`.

All that is not mathematics follows from these: what gets a gradient, how a kernel lays the array
out, the shapes of results, PyTorch's operators, and which kernels refuse the call.
"""

from typing import Literal, NamedTuple, TypeAlias

# Queries, keys, the head size of q and k, and that of v.
ROWS, KEYS, DEPTH, WIDTH = "rows", "keys", "depth", "width"
HEADS = "heads"  # in place of the rows: one number serves all of a head's queries
TABLE = "table"  # of any length, and read by computed indices

Axes: TypeAlias = tuple[str | None, str | None]  # None is an axis of size 1
# "input" is q's dtype, "work" the precision of scores and sums, and "given" whatever the user gave.
Kind: TypeAlias = Literal["input", "work", "given", "int32", "bool"]

# Roles
LEARNT = "learnt"  # it may get a gradient
BOUND = "bound"  # it moves an end of each query's interval of keys
PATTERN = "pattern"  # it may hide any pair
FUNCTION = "function"  # `score_mod` and `mask_mod` read it
BY_SEQUENCE = "by sequence"  # where sequences are packed end to end, it is a column
PAGED = "paged"  # beside a block table it is a pool, and its axes G and rows are pages and slots


class Field(NamedTuple):
    axes: Axes  # the last two
    dtype: Kind
    option: str = ""  # what users call it, if not by its own name
    roles: tuple[str, ...] = ()


def field(rows: str | None, columns: str | None, dtype: Kind, *roles: str, of: str = "") -> Field:
    """``of`` is the option that the array comes from, where the two have different names."""
    return Field((rows, columns), dtype, of, roles)


def declared(record: type) -> dict[str, Field]:
    """The `Field` in the annotation of each of a named tuple's arrays."""
    hints = record.__annotations__.items()
    return {name: hint.__metadata__[0] for name, hint in hints if hasattr(hint, "__metadata__")}
