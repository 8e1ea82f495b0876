"""Tags: the ways in which a call can differ from the base call. Reports show them as they stand.

A form is a set of tags such as `{"L = 1", "grouped heads"}`. The empty set is the base call: short,
square, contiguous, with equal heads, `D = Dv = 64` and no features. A feature's name is a tag too.
"""

from typing import NamedTuple, TypeAlias

LENGTH, HEAD_DIM, PAGE_SIZE = "length", "D =", "page size"


class Size(NamedTuple):
    """A tag that sets one of those sizes, such as "length 299"."""

    name: str
    value: int

    def __str__(self) -> str:
        return f"{self.name} {self.value}"


Tag: TypeAlias = str | Size
Form = frozenset[Tag]

GRADIENTS = "gradients"  # A backward pass
CHUNK, SINGLE, TALL = "L < S", "L = 1", "L > S"
GROUPED, ONE_KEY_HEAD = "grouped heads", "one key head"
MANY_HEADS, ONE_HEAD, MANY_SEQUENCES = "many heads", "one item and head", "many sequences"
NARROW_VALUES, WIDE_VALUES = "Dv != D", "Dv > D"
GPT2, LLAMA, LLAMA_DECODING = "GPT-2's shape", "Llama's shape", "Llama's decoding shape"

# The tag that each name in `require` stands for.
REQUIRED = {
    "gradients": GRADIENTS,
    "grouped": GROUPED,
    "decode": SINGLE,
    "chunks": CHUNK,
    "dv": NARROW_VALUES,
}

TRANSPOSED, SLICED, COLUMN_MAJOR, MIXED = VIEWS = (
    "strides",
    "sliced strides",
    "column-major strides",
    "mixed strides",
)
# Views that only some inputs can have, so that each gets calls of its own.
ZERO_STRIDES, FAR_OFFSETS, HIGH_PAGES = RARE_VIEWS = (
    "zero strides",
    "offsets past 2**31",
    "page numbers past 2**16",
)
# The axes of a mask or bias that have size 1.
BROADCASTS = {
    "broadcast over heads": (1,),
    "broadcast over items": (0,),
    "broadcast over heads and queries": (1, 2),
    "broadcast over items and heads": (0, 1),
}
# How the sequences of a packed or paged call differ. Without these, all have the same lengths.
UNEQUAL, EMPTY, KEYLESS, BALANCED = SEQUENCES = (
    "unequal sequences",
    "empty sequences",
    "queries with no keys",
    "as many queries as sequences",
)
# Where the pages of a call lie. Without one of these they are shuffled, each with one owner.
IN_ORDER, SHARED, COMMON_PREFIX = "pages in order", "shared pages", "a common prefix of pages"

# What a message says, where the tag alone would be too terse.
IN_WORDS: dict[Tag, str] = {
    SINGLE: "a single query (L = 1)",
    CHUNK: "a chunk of queries (L < S)",
    TALL: "more queries than keys (L > S)",
    TRANSPOSED: "views whose heads and length are transposed",
    SLICED: "slices of larger arrays",
    COLUMN_MAJOR: "views whose last two axes are transposed",
    MIXED: "transposed views of k and d_out alone",
    ZERO_STRIDES: "broadcast views, whose strides are 0",
    FAR_OFFSETS: "parts of one allocation, at offsets past 2**31",
    HIGH_PAGES: "parts of a pool of more than 2**16 pages",
}


def is_length(tag: Tag) -> bool:
    return isinstance(tag, Size) and tag.name == LENGTH


def size_in(form: Form, name: str, default: int) -> int:
    return next((tag.value for tag in form if isinstance(tag, Size) and tag.name == name), default)
